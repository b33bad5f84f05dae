import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from skimage import data

from sightword.images import Picture, find_images
from sightword.images import image as image_module
from sightword.runtime.errors import ImageError

REFERENCE = np.ascontiguousarray(data.astronaut()[20:212:2, 100:356:2])
GRAY = np.asarray(Image.fromarray(REFERENCE).convert("L"))
# No HEIC encoder is installed, so the fixtures hold this image in three EXIF orientations.
FIXTURES = Path(__file__).parent / "fixtures"
QUADRANTS = np.uint8([[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (220, 220, 220)]])
QUADRANTS = QUADRANTS.repeat(32, axis=0).repeat(48, axis=1)
# The inverse of each EXIF orientation: it maps the displayed pixels to the stored ones.
INVERSE_ORIENTATIONS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def compute_mean_error(a, b):
    assert a.shape[:2] == b.shape[:2]
    return np.abs(np.atleast_3d(a).astype(int) - np.atleast_3d(b)).mean()


def save_with_orientation(path, pixels, orientation, **options):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(INVERSE_ORIENTATIONS[orientation](pixels)).save(path, exif=exif, **options)
    return path


@pytest.fixture(scope="module")
def large_pixels():
    return np.asarray(Image.fromarray(REFERENCE).resize((2003, 1501), Image.Resampling.BICUBIC))


@pytest.mark.parametrize("orientation", INVERSE_ORIENTATIONS)
@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
def test_pixels_every_exif_orientation_is_applied(tmp_path, orientation, suffix):
    options = {} if suffix == "tif" else {"quality": 98}
    path = save_with_orientation(tmp_path / f"a.{suffix}", REFERENCE, orientation, **options)
    with Image.open(path) as pil_image:
        for source in (path, path.read_bytes(), pil_image):
            image = Picture(source)
            assert image.size == (128, 96)
            assert compute_mean_error(image.pixels(), REFERENCE) <= (
                0 if suffix in ("png", "tif") else 4
            )


@pytest.mark.parametrize("orientation", INVERSE_ORIENTATIONS)
def test_pixels_16_bit_tiff_orientation_is_applied(tmp_path, orientation):
    stored = INVERSE_ORIENTATIONS[orientation](REFERENCE).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=[(274, 3, 1, orientation, True)])
    assert np.array_equal(Picture(tmp_path / "a.tif").pixels(), REFERENCE)


@pytest.mark.parametrize(
    ("format", "mode", "tolerance"),
    [
        ("BMP", "RGB", 0), ("PPM", "RGB", 0), ("PPM", "L", 0), ("PNG", "RGBA", 0), ("PNG", "LA", 0),
        ("PNG", "P", 4), ("GIF", "P", 4), ("TIFF", "P", 4), ("TIFF", "CMYK", 0), ("TIFF", "LAB", 2),
        ("TIFF", "YCbCr", 2), ("TIFF", "RGBA", 0), ("TIFF", "LA", 0), ("JPEG", "CMYK", 7),
        ("JPEG", "L", 6), ("AVIF", "RGB", 6), ("JPEG2000", "RGB", 0),
    ],
)  # fmt: skip
def test_format_with_wrong_suffix_is_detected_by_content(tmp_path, format, mode, tolerance):
    path = tmp_path / "ünï côde.JPG"
    image = Image.fromarray(REFERENCE)
    (image.quantize() if mode == "P" else image.convert(mode)).save(path, format)
    assert (
        compute_mean_error(Picture(path).pixels(), GRAY if mode in ("L", "LA") else REFERENCE)
        <= tolerance
    )


@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_pixels_heic_and_avif_orientation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    stored = Image.fromarray(INVERSE_ORIENTATIONS[orientation](REFERENCE))
    stored.save(tmp_path / "a.avif", quality=95, exif=exif, speed=10)
    assert compute_mean_error(Picture(tmp_path / "a.avif").pixels(), REFERENCE) < 4
    assert (
        compute_mean_error(Picture(FIXTURES / f"quarters-{orientation}.heic").pixels(), QUADRANTS)
        < 4
    )


@pytest.mark.slow
def test_every_format_opens_in_fresh_process(tmp_path):
    """Saving an image registers all of Pillow's plugins, which would hide a missing import."""
    paths = [FIXTURES / "quarters-1.heic"]
    for suffix in ("jpg", "png", "tif", "bmp", "ppm", "gif", "webp", "avif", "jp2", "j2k"):
        paths.append(tmp_path / f"a.{suffix}")
        Image.fromarray(QUADRANTS).save(paths[-1])
    (tmp_path / "page.jpg").write_text("<html>")
    script = (
        "import sys; from sightword.images import Picture\n"
        "for path in sys.argv[1:]: print(*Picture(path).pixels()[8, 8])"
    )
    command = [sys.executable, "-c", script, *paths, tmp_path / "page.jpg"]
    result = subprocess.run(command, text=True, capture_output=True)
    corners = np.array([line.split() for line in result.stdout.splitlines()], int)
    assert len(corners) == len(paths) and np.abs(corners - QUADRANTS[8, 8]).max() < 8
    assert "page.jpg: not an image in a known format" in result.stderr.splitlines()[-1]


GEO_TAGS = [(33550, 12, 3, (1.0, 1.0, 0.0), True)]


@pytest.mark.parametrize("tags", [GEO_TAGS, []])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("zero_row_count", [1, 40])
def test_tiff_infrared_tagged_as_alpha_hides_no_pixels(tmp_path, tags, scale, zero_row_count):
    infrared, scene = GRAY.copy(), REFERENCE | 1
    infrared[:zero_row_count], infrared[-9:] = 0, 255
    bands = np.dstack([scene, infrared]) * scale
    tifffile.imwrite(tmp_path / "a.tif", bands, extrasamples=["unassalpha"], extratags=tags)
    image = Picture(tmp_path / "a.tif")
    assert np.array_equal(image.pixels(), scene) and image.read_valid_mask() is None


@pytest.mark.parametrize("suffix", ["png", "jp2"])
def test_png_and_jp2_infrared_in_alpha_hides_no_pixels(tmp_path, suffix):
    infrared = GRAY | 1
    infrared[0, :5] = 0
    Image.fromarray(np.dstack([REFERENCE, infrared])).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(Picture(tmp_path / f"a.{suffix}").pixels(), REFERENCE)


def test_geotiff_true_alpha_marks_nodata(tmp_path):
    alpha = np.full(GRAY.shape, 255, np.uint8)
    alpha[:30], alpha[30] = 0, 128
    bands = np.dstack([REFERENCE, alpha])
    tifffile.imwrite(tmp_path / "a.tif", bands, extrasamples=["unassalpha"], extratags=GEO_TAGS)
    image = Picture(tmp_path / "a.tif")
    assert np.array_equal(image.read_valid_mask(), alpha > 0) and image.pixels()[:30].min() == 255


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw"},
        {"compression": "zlib", "tile": (32, 32), "bigtiff": True},
        {"compression": "jpeg"},
        {"byteorder": ">"},
        {"planarconfig": "separate"},
    ],
)
def test_tiff_storage_variants_decode_alike(tmp_path, options):
    pixels = np.moveaxis(REFERENCE, 2, 0) if "planarconfig" in options else REFERENCE
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", **options)
    assert compute_mean_error(Picture(tmp_path / "a.tif").pixels(), REFERENCE) <= (
        4 if "jpeg" in options.values() else 0
    )


def test_tiff_bilevel_and_inverted_scans_decode(tmp_path):
    Image.fromarray(GRAY > 128).save(tmp_path / "fax.tif", compression="group4")
    tifffile.imwrite(tmp_path / "negative.tif", 255 - GRAY, photometric="miniswhite")
    assert compute_mean_error(Picture(tmp_path / "fax.tif").pixels(), 255 * (GRAY > 128)) == 0
    assert compute_mean_error(Picture(tmp_path / "negative.tif").pixels(), GRAY) == 0


@pytest.mark.parametrize(
    "array",
    [
        REFERENCE,
        REFERENCE / 255,
        REFERENCE / 127.5 - 1,
        REFERENCE.astype(np.float32),
        REFERENCE.astype(np.int64),
        REFERENCE * np.uint16(257),
        np.asfortranarray(REFERENCE),
        np.dstack([REFERENCE, np.full(GRAY.shape, 200, np.uint8)]),
        np.dstack([REFERENCE / 255, np.ones(GRAY.shape)]),
        (REFERENCE / 255).astype(np.float16),
    ],
)
def test_pixels_any_array_dtype_equals_reference_and_input_is_unchanged(array):
    before, was_writeable = array.copy(), array.flags.writeable
    assert np.array_equal(Picture(array).pixels(), REFERENCE)
    assert np.array_equal(array, before) and array.flags.writeable == was_writeable


def test_pixels_gray_and_bool_arrays_become_rgb():
    assert (
        compute_mean_error(Picture(GRAY).pixels(), GRAY)
        == compute_mean_error(Picture(GRAY[..., None]).pixels(), GRAY)
        == 0
    )
    assert compute_mean_error(Picture(GRAY > 99).pixels(), 255 * (GRAY > 99)) == 0


def test_pixels_cutout_is_composited_onto_white(tmp_path):
    alpha = np.where(GRAY > 100, 255, 0).astype(np.uint8)
    Image.fromarray(np.dstack([REFERENCE, alpha])).save(tmp_path / "a.png")
    assert np.array_equal(
        Picture(tmp_path / "a.png").pixels(), np.where(alpha[..., None], REFERENCE, 255)
    )


def test_pixels_icc_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Swapping two tag names makes a profile whose "red" is blue.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for name in ("a.png", "a.tif"):
        Image.fromarray(REFERENCE[..., ::-1]).save(tmp_path / name, icc_profile=swapped)
        assert compute_mean_error(Picture(tmp_path / name).pixels(), REFERENCE) < 1
    pixels_16_bit = REFERENCE[..., ::-1] * np.uint16(257)
    tifffile.imwrite(tmp_path / "pixels_16_bit.tif", pixels_16_bit, iccprofile=swapped)
    assert compute_mean_error(Picture(tmp_path / "pixels_16_bit.tif").pixels(), REFERENCE) < 1
    Image.fromarray(REFERENCE).save(tmp_path / "b.png", icc_profile=swapped[:200])
    assert np.array_equal(Picture(tmp_path / "b.png").pixels(), REFERENCE)


def test_previews_and_overviews_are_not_planes(tmp_path):
    image = Image.fromarray(REFERENCE)
    image.save(
        tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image.reduce(2)], quality=98
    )
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(REFERENCE)
        tiff.write(REFERENCE[::2, ::2], subfiletype=1)
    assert compute_mean_error(Picture(tmp_path / "a.jpg").pixels(), REFERENCE) < 4
    assert np.array_equal(Picture(tmp_path / "a.tif").pixels(), REFERENCE)


def test_open_stack_or_video_as_one_image_raises(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([GRAY] * 5))
    Image.fromarray(GRAY).save(
        tmp_path / "film.gif", append_images=[Image.fromarray(~GRAY)], save_all=True
    )
    for name, cause in [
        ("stack.tif", "5 planes.*open_planes"),
        ("film.gif", "got a video"),
    ]:
        with pytest.raises(ImageError, match=f"{name}: .*{cause}"):
            Picture(tmp_path / name)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "got NoneType"),
        (np.zeros((0, 4, 3)), "empty"),
        (np.zeros((3, 40, 40)), "channels first"),
        (np.zeros(5), "shape"),
        (b"", "empty"),
        (b"<html>", "not an image"),
        ("no.jpg", "no such file"),
        (".", "a directory"),
    ],
)
def test_open_invalid_source_raises_with_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        Picture(source)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp", "ppm", "avif", "gif"])
def test_pixels_truncated_file_raises_without_stderr_output(tmp_path, suffix, capfd):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(REFERENCE).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ImageError, match=rf"cut\.{suffix}: .*truncated"):
        Picture(path).pixels()
    assert not capfd.readouterr().err


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM"]),
    st.dictionaries(st.integers(0, 200), st.integers(0, 255), max_size=3),
)
@pytest.mark.slow
def test_pixels_corrupt_file_decodes_or_raises_one_line_error(format, changes):
    file = io.BytesIO()
    Image.fromarray(REFERENCE[:16, :16]).save(file, format)
    content = bytearray(file.getvalue())
    for position, byte in changes.items():
        content[position % len(content)] = byte
    try:
        image = Picture(bytes(content))
        if image.size[0] * image.size[1] < 10**6:
            assert image.pixels().shape == (*image.size[::-1], 3)
    except ImageError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.slow
def test_read_downscaled_in_any_order_matches_full_decode(tmp_path, large_pixels, orientation):
    path = save_with_orientation(tmp_path / "a.jpg", large_pixels, orientation, quality=92)
    requests = [((0, 0, 2003, 1501), (side, side)) for side in (40, 120, 500)]
    requests += [((1203, 701, 2003, 1501), (100, 100)), ((5, 7, 55, 47), (100, 80))]
    shared_image = Picture(path)
    with ThreadPoolExecutor(3) as pool:
        concurrent_results = list(
            pool.map(lambda request: shared_image.read(*request), requests[::-1])
        )[::-1]
    for (window, size), pixels in zip(requests, concurrent_results, strict=True):
        assert np.array_equal(pixels, Picture(path).read(window, size))
        expected = Image.fromarray(large_pixels).resize(size, Image.Resampling.BOX, window)
        assert compute_mean_error(pixels, np.asarray(expected)) < 6


def test_read_jpeg_decodes_once_at_reduced_size(tmp_path, large_pixels, monkeypatch):
    downscale_factors, decode = [], image_module.decode_image
    monkeypatch.setattr(
        image_module, "decode_image", lambda *a: downscale_factors.append(a[1]) or decode(*a)
    )
    for pixels, side, expected in [(large_pixels, 250, [4]), (REFERENCE, 30, [1])]:
        downscale_factors.clear()
        image = Picture(save_with_orientation(tmp_path / "a.jpg", pixels, 1))
        assert not downscale_factors
        image.read((0, 0, *image.size), (side, side))
        assert image.read_preview((0, 0, *image.size), (12, 9)).shape == (9, 12, 3)
        assert downscale_factors == expected


def test_digest_follows_content_and_cache_key_follows_pixels(tmp_path):
    first, second = (
        save_with_orientation(tmp_path / name, REFERENCE, 1) for name in ("a.bmp", "b.bmp")
    )
    assert Picture(first).digest == Picture(second).digest == Picture(first.read_bytes()).digest
    assert (
        Picture(REFERENCE).digest
        == Picture(Image.fromarray(REFERENCE)).digest
        != Picture(~REFERENCE).digest
    )
    key = Picture(first).cache_key
    save_with_orientation(first, ~REFERENCE, 1)
    os.utime(first, (1, 1))
    assert Picture(first).cache_key != key
    pixels_16_bit = GRAY.astype(np.uint16)
    assert Picture(pixels_16_bit, (0, 255)).cache_key != Picture(pixels_16_bit, (0, 4095)).cache_key


def test_common_formats_import_no_heavy_library(tmp_path):
    paths = [
        str(save_with_orientation(tmp_path / name, REFERENCE, 6)) for name in ("a.jpg", "a.png")
    ]
    script = (
        "import sys, sightword.datasets; from sightword.images import Picture;"
        f"[Picture(path).pixels() for path in {paths}];"
        "print({'tifffile', 'imagecodecs', 'pillow_heif', 'scipy', 'yaml', 'pydantic'}"
        " & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_real_sample_files_agree_with_pillow(shared_data):
    rejected_names = []
    for path in find_images(shared_data / "formats" / "images"):
        if path.stem in ("arrow", "pug") or path.stem[:-1] == "Portrait_":
            assert Picture(path).size[0] > 1000  # too large to decode in a quick test
            continue
        try:
            image = Picture(path)
        except ImageError:
            rejected_names.append(path.name)
            continue
        assert image.pixels().shape == (*image.size[::-1], 3)
        if not image.is_high_bit_depth and image.format != "HEIF":
            with Image.open(path) as pil_image:
                if not pil_image.has_transparency_data:
                    expected = np.asarray(ImageOps.exif_transpose(pil_image).convert("RGB"))
                    assert compute_mean_error(image.pixels(), expected) < 1, path
    assert rejected_names == ["zPug_3.heic", "iss634.webp"]
