import math

import numpy as np
import other_tools
import pytest
import tifffile
from PIL import Image
from skimage.measure import regionprops

from sightword import Detection, measure
from sightword.datasets import Annotation
from sightword.datasets.formats.object_table import write_instance_mask
from sightword.images import Picture
from sightword.images.geometry import Region

BLANK = np.zeros((20, 30), np.uint16)


def make_detection(mask):
    region = Region.from_mask(mask)
    return Detection(region.box, "object", None, 1, region.mask())


def make_imagej_options(unit, resolution, **metadata):
    return {"imagej": True, "resolution": resolution, "metadata": {"unit": unit, **metadata}}


def make_ome_options(**sizes):
    return {"ome": True, "metadata": {f"PhysicalSize{key}": size for key, size in sizes.items()}}


def make_geo_options(keys, scale=(2, 3), northing=0, matrix=None):
    directory = [1, 1, 0, len(keys), *(n for key in keys for n in (key, 0, 1, keys[key]))]
    tags = {33550: (*scale, 0), 33922: (0, 0, 0, 10, northing, 0)}
    doubles = [(code, "d", len(v), v) for code, v in ({34264: matrix} if matrix else tags).items()]
    return {"extratags": [*doubles, (34735, "H", len(directory), directory)]}


@pytest.mark.parametrize("spacing", [(1, 1), (0.25, 0.25), (0.5, 2)])
@pytest.mark.parametrize(("dtype", "bands"), [("u1", 3), ("u2", 1), ("u2", 3), ("f4", 1)])
def test_measure_equals_regionprops(tmp_path, spacing, dtype, bands):
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 255 if dtype == "u1" else 60000, (20, 30, bands)).astype(dtype)
    size = {} if spacing == (1, 1) else make_ome_options(X=spacing[1], Y=spacing[0])
    photometric = "rgb" if bands == 3 else None
    tifffile.imwrite(tmp_path / "a.tif", values.squeeze(), photometric=photometric, **size)
    masks = [rng.random((20, 30)) < density for density in (0.02, 0.3, 0.6, 0.9, 1)]
    masks += [np.eye(20, 30, 4, bool), np.arange(600).reshape(20, 30) == 77]
    for mask, actual in zip(
        masks, measure(tmp_path / "a.tif", map(make_detection, masks)), strict=True
    ):
        (expected,) = regionprops(mask.astype(int), values.astype(float), spacing=spacing)
        assert actual.unit == ("µm" if size else "px")
        assert [actual.area, *actual.centroid, actual.major_axis] == pytest.approx(
            [expected.area, *expected.centroid[::-1], expected.axis_major_length]
        )
        assert actual.minor_axis == pytest.approx(expected.axis_minor_length, abs=1e-4)
        assert actual.mean_intensity == pytest.approx(tuple(np.ravel(expected.intensity_mean)))
        assert np.multiply(make_detection(mask).centroid, spacing[::-1]) == pytest.approx(
            actual.centroid
        )
        if spacing[0] == spacing[1]:
            assert actual.perimeter == pytest.approx(expected.perimeter)


def test_measure_non_square_pixels_scale_perimeter(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", BLANK, **make_ome_options(X=3, Y=4))
    y, x = np.indices(BLANK.shape)
    diamond, rectangle = abs(x - 10) + abs(y - 10) <= 7, (x <= 12) & (y <= 5)
    measured = measure(tmp_path / "a.tif", [make_detection(diamond), make_detection(rectangle)])
    assert [m.perimeter for m in measured] == pytest.approx([4 * 7 * 5, 2 * (12 * 3 + 5 * 4)])


def test_measure_intensity_uses_raw_samples(tmp_path):
    values = np.arange(600).reshape(20, 30)
    gray, top = (values // 3).astype(np.uint8), make_detection(values < 60)
    tifffile.imwrite(tmp_path / "inverted.tif", gray, photometric="miniswhite")
    tifffile.imwrite(tmp_path / "lut.tif", gray, colormap=np.ones((3, 256), np.uint16))
    Image.fromarray(gray).save(tmp_path / "gray.png")
    Image.fromarray(gray).convert("LA").save(tmp_path / "alpha.png")
    other_tools.save_with_orientation(tmp_path / "turned.png", gray, 6)
    other_tools.save_with_orientation(tmp_path / "deep.png", gray.astype(np.uint16), 8)
    for image in [*tmp_path.iterdir(), gray]:
        assert measure(image, [top])[0].mean_intensity == (9.5,), image
    with_nodata = np.where(values < 30, -9999, values).astype(np.float32)
    with_nodata[1, 0] = np.nan
    tifffile.imwrite(
        tmp_path / "with_nodata.tif", with_nodata, extratags=[(42113, "s", 0, "-9999")]
    )
    measured = measure(tmp_path / "with_nodata.tif", [top, make_detection(values < 30)])
    assert [m.mean_intensity for m in measured] == [(45,), (None,)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"resolution": (300, 300), "resolutionunit": "INCH"}, None),
        ({"resolution": (118.11, 118.11), "resolutionunit": "CENTIMETER"}, None),
        ({"resolution": (20000, 40000), "resolutionunit": "CENTIMETER"}, (0.5, 0.25, "µm")),
        (make_imagej_options("micron", (4, 2)), (0.25, 0.5, "µm")),
        (make_imagej_options("\\u00B5m", (4, 4)), (0.25, 0.25, "µm")),
        (make_imagej_options("mm", (4, 2), yunit="um"), (0.25, 0.0005, "mm")),
        (make_imagej_options("cm", (50, 50)), (0.02, 0.02, "cm")),
        (make_imagej_options("inch", (72, 72)), None),
        (make_imagej_options("pixel", (1, 1)), None),
        (make_imagej_options("um", (0, 0)), None),
        (make_imagej_options("um", (4, 2)) | {"extratags": [(274, "H", 1, 6)]}, (0.5, 0.25, "µm")),
        (make_ome_options(), None),
        (make_ome_options(X=65, XUnit="nm", Y=0.13), (65, 130, "nm")),
        (make_ome_options(X="wide"), None),
        (make_ome_options(X=-1), None),
        (make_geo_options({1024: 1, 3072: 32633}), (2, 3, "m")),
        (make_geo_options({1024: 1, 3072: 2263, 3076: 9002}), (0.6096, 0.9144, "m")),
        (make_geo_options({1024: 1, 3072: 2263}), (0.6096, 0.9144, "m")),
        (make_geo_options({1024: 1}), (2, 3, "map unit")),
        (
            make_geo_options({1024: 1, 3076: 9001}, matrix=(3, 8, 0, 0, 4, -6, *[0] * 9, 1)),
            (5, 10, "m"),
        ),
        # At 60° north, a degree is 55,800 m wide and 111,412 m high.
        (make_geo_options({1024: 2, 2048: 4326}, (1e-5, 1e-5), 60), (0.558, 1.11412, "m")),
        (
            make_geo_options({1024: 1, 3072: 3857, 3076: 9001}, (1, 1), 8399738),
            (0.50126, 0.50042, "m"),
        ),
    ],
)
def test_pixel_size_is_parsed_and_copied_to_instance_masks(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", BLANK, **options)
    write_instance_mask(tmp_path / "objects.tif", Picture(tmp_path / "a.tif"), [])
    for name in "a.tif", "objects.tif":
        size = Picture(tmp_path / name).pixel_size
        assert (size and size.unit) == (expected and expected[2])
        assert not size or (size.width, size.height) == pytest.approx(expected[:2], rel=1e-4)


def test_measure_real_micrograph_uses_micrometers(shared_data):
    path = shared_data / "stacks" / "hela-cells.tif"
    (measured,) = measure(path, [Annotation("cell", Region((100, 50, 300, 150)))])
    assert (measured.area, measured.unit) == (pytest.approx(20000 / 19.420064**2), "µm")
    assert math.isclose(Picture(path).pixel_size.meters, 1e-6 / 19.420064)
    means = tifffile.imread(path)[50:150, 100:300].mean(axis=(0, 1))
    assert measured.mean_intensity == pytest.approx(tuple(means))
