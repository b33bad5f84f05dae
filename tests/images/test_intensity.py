import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage import data

import sightword
from sightword.images import Picture, write_geotiff
from sightword.images.channels import compute_dataset_range

REFERENCE = np.ascontiguousarray(data.astronaut()[:256:4, :320:4])
GEO_TAGS = [
    (33550, 12, 3, (0.5, 0.5, 0.0), True),
    (33922, 12, 6, (0.0, 0.0, 0.0, 500000.0, 4649776.0, 0.0), True),
    (34735, 3, 8, (1, 1, 0, 1, 3072, 0, 1, 32633), True),
    (34736, 12, 1, 298.257, True),
    (34737, 2, 0, "WGS 84 / UTM zone 33N|", True),
]


def scale_to_bit_depth(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ppm", "gray.png", "gray.pgm"])
def test_pixels_any_bit_depth_in_16_bit_file_equal_reference(tmp_path, bits, name):
    reference = REFERENCE[..., :1] if "gray" in name else REFERENCE
    cv2.imwrite(str(tmp_path / name), scale_to_bit_depth(reference, bits)[..., ::-1])
    assert (Picture(tmp_path / name).pixels() == reference).all()


def test_pixels_dark_image_scaled_from_8_bits_stays_dark():
    assert np.array_equal(Picture(REFERENCE // 8 * np.uint16(257)).pixels(), REFERENCE // 8)


def test_pixels_dark_frame_in_training_range_stays_dark():
    bright, dark = scale_to_bit_depth(REFERENCE, 12), scale_to_bit_depth(REFERENCE // 16, 12)
    training_range = compute_dataset_range([bright, dark])
    assert (
        training_range
        == (0, 4095)
        == compute_dataset_range([bright, dark, scale_to_bit_depth(REFERENCE // 2, 12)])
    )
    assert np.array_equal(Picture(dark, training_range).pixels(), REFERENCE // 16)


@pytest.mark.parametrize("training_range", [(0, 1), (0, 4095)])
@pytest.mark.parametrize(
    "image",
    [REFERENCE, REFERENCE / 255, REFERENCE * np.uint16(257), scale_to_bit_depth(REFERENCE, 12)],
)
def test_pixels_other_units_ignore_training_range(training_range, image):
    assert np.array_equal(Picture(image, training_range).pixels(), REFERENCE)


@pytest.mark.parametrize(("offset", "gain"), [(29000, 2), (290.5, 0.04), (-3e5, 2e3), (0, 1e-8)])
def test_compute_dataset_range_narrow_or_signed_band_keeps_contrast(offset, gain):
    frame = offset + gain * REFERENCE.astype(np.float64)
    pixels = Picture(frame, compute_dataset_range([frame])).pixels()
    assert np.ptp(pixels) > 100 and np.corrcoef(pixels.ravel(), REFERENCE.ravel())[0, 1] > 0.999


def test_saved_model_keeps_value_range(tmp_path):
    dark = scale_to_bit_depth(REFERENCE // 16, 12)
    model = sightword.train(
        {"lit": [scale_to_bit_depth(REFERENCE, 12)], "dark": [dark]},
        method="words",
        initial_words=20,
    )
    model.save(tmp_path / "m.sightword")
    assert (
        sightword.load(tmp_path / "m.sightword").name(np.fliplr(dark), threshold=0).label == "dark"
    )


def test_compute_dataset_range_8_bit_data_is_none(tmp_path):
    Image.fromarray(REFERENCE).save(tmp_path / "a.png")
    assert compute_dataset_range([tmp_path / "a.png", REFERENCE]) is None


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("f4", "-9999"), ("f4", "nan"), ("f4", "-3.40282346638529e+38"), ("u2", "65535"), ("u1", "0")],
)
def test_nodata_pixels_are_black_and_invalid(tmp_path, dtype, nodata):
    reference = REFERENCE.clip(1)
    values = reference.astype(dtype)
    values[:10] = float(nodata)
    tifffile.imwrite(
        tmp_path / "a.tif",
        values,
        photometric="rgb",
        extratags=[*GEO_TAGS, (42113, 2, 0, nodata, True)],
    )
    image = Picture(tmp_path / "a.tif", compute_dataset_range([tmp_path / "a.tif"]))
    assert np.array_equal(image.pixels()[10:], reference[10:]) and not image.pixels()[:10].any()
    assert image.read_valid_mask()[10:].all() and not image.read_valid_mask()[:10].any()


def test_read_valid_mask_follows_alpha_band_and_mask_page(tmp_path):
    valid = np.broadcast_to(np.arange(80) > 20, (64, 80))
    tifffile.imwrite(
        tmp_path / "alpha.tif", np.dstack([REFERENCE, valid * np.uint8(255)]), extratags=GEO_TAGS
    )
    with tifffile.TiffWriter(tmp_path / "mask.tif") as tiff:
        tiff.write(REFERENCE, extratags=GEO_TAGS)
        tiff.write(valid, subfiletype=4, photometric="mask")
    for name in ("alpha.tif", "mask.tif"):
        assert np.array_equal(Picture(tmp_path / name).read_valid_mask(), valid)
    assert Picture(REFERENCE).read_valid_mask() is None and not Picture(REFERENCE).is_georeferenced


@pytest.mark.parametrize(("class_count", "nodata"), [(3, 255), (300, 65535)])
def test_write_geotiff_keeps_georeferencing_and_nodata(tmp_path, class_count, nodata):
    tifffile.imwrite(tmp_path / "in.tif", REFERENCE, extratags=GEO_TAGS)
    labels = np.random.default_rng(0).integers(-1, class_count, (64, 80)).astype(np.int16)
    write_geotiff(
        tmp_path / "out.tif", labels, [(9, 8, 7)] * class_count, Picture(tmp_path / "in.tif")
    )
    with (
        tifffile.TiffFile(tmp_path / "in.tif") as source,
        tifffile.TiffFile(tmp_path / "out.tif") as result,
    ):
        for code, *_ in GEO_TAGS:
            assert result.pages[0].tags[code].value == source.pages[0].tags[code].value
        assert result.pages[0].nodata == nodata
        assert np.array_equal(result.asarray(), np.where(labels < 0, nodata, labels.astype(int)))
    assert np.array_equal(Picture(tmp_path / "out.tif").read_valid_mask(), labels >= 0)
