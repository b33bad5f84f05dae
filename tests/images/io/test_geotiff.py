"""Georeferencing and nodata, compared with GDAL."""

import warnings

import numpy as np
import pytest
import rasterio
import rasterio.warp
import tifffile
from PIL import Image
from pyproj import CRS, Geod
from rasterio import Affine

from sightword import measure
from sightword.datasets import Annotation
from sightword.images import Picture, open_planes, write_geotiff
from sightword.images.geometry import Region

VALUES = np.random.default_rng(0).integers(1, 200, (3, 20, 30), np.uint8)
FLT_MAX = np.finfo(np.float32).max
IS_VALID = np.indices((20, 30))[1] >= 10

# A CRS, and a longitude and latitude in its domain.
CRS_CASES = [
    ("EPSG:3395", 10, 60),
    ("EPSG:3857", 10, 60),
    ("ESRI:102100", 10, 60),
    ("EPSG:2154", 2, 47),
    ("EPSG:2263", -74, 40.7),  # in feet
    ("EPSG:31467", 9, 50),  # northing first
    ("EPSG:27572", 2, 47),  # in grads from Paris
    ("EPSG:3413", -45, 85),
    ("EPSG:3035", -20, 65),  # equal-area and sheared
    ("EPSG:4326", 10, 60),
    ("EPSG:4807", 2, 47),
    ("EPSG:32633+5773", 15, 50),
    ("ESRI:54009", 100, 50),
    ("ESRI:54030", 100, 50),
    ("ESRI:102003", -120, 48),
    ("+proj=sinu +R=6371007.181", 100, 50),
    ("+proj=merc +lat_ts=30 +lon_0=5 +ellps=GRS80 +units=us-ft +x_0=1000", 10, 60),
    ("+proj=stere +lat_0=-90 +lat_ts=-60 +lon_0=20 +datum=WGS84", 10, -85),
    ("+proj=lcc +lat_1=20 +lat_2=60 +lat_0=40 +lon_0=-96 +datum=NAD83", -100, 40),
    ("+proj=lcc +lat_1=20 +lat_0=20 +k_0=0.9 +datum=WGS84", 5, 40),
    ("+proj=tmerc +lon_0=3 +k=0.95 +x_0=70000 +ellps=bessel", 9, 40),
    ("+proj=omerc +lat_0=40 +lonc=5 +alpha=30 +gamma=10 +k=0.9 +datum=WGS84", 9, 42),
    ("+proj=utm +zone=33 +ellps=intl +units=ft", 15, 50),
    ("+proj=eqc +lat_ts=20 +datum=WGS84", 10, 60),
    ("+proj=longlat +ellps=bessel", 10, 60),
]


def write_raster(path, values=VALUES, driver="GTiff", **options):
    options.setdefault("transform", Affine(2, 0, 500_000, 0, -2, 6_000_000))
    count, height, width = values.shape
    with rasterio.open(path, "w", driver, width, height, count, dtype=values.dtype, **options) as f:
        f.write(values)
    return path


def make_transform(crs, longitude, latitude):
    (x,), (y,) = rasterio.warp.transform("EPSG:4326", crs, [longitude], [latitude])
    step = 1e-5 if CRS(crs).is_geographic else 2
    return Affine(step, 0, x, 0, -1.5 * step, y)


def compute_geodesic_area(crs, transform, box):
    x0, y0, x1, y1 = box
    corners = [transform @ point for point in ((x0, y0), (x1, y0), (x1, y1), (x0, y1))]
    degrees = rasterio.warp.transform(crs, "EPSG:4326", *zip(*corners, strict=True))
    return abs(Geod(ellps="WGS84").polygon_area_perimeter(*degrees)[0])


def measure_box(path, box=(0, 0, 30, 20)):
    return measure(path, [Annotation("roof", Region(box))])[0]


@pytest.mark.parametrize(("crs", "longitude", "latitude"), CRS_CASES)
def test_area_in_any_crs_equals_geodesic_area(tmp_path, crs, longitude, latitude):
    transform = make_transform(crs, longitude, latitude)
    path = write_raster(tmp_path / "a.tif", crs=crs, transform=transform)
    measured, georeference = measure_box(path), Picture(path).layout.georeference
    expected = compute_geodesic_area(crs, transform, (0, 0, 30, 20))
    assert (measured.area, measured.unit) == (pytest.approx(expected, rel=0.005), "m")
    assert georeference.transform == pytest.approx(transform[:6])
    x, y = georeference.transform_point(0, 0)
    degrees = rasterio.warp.transform(georeference.crs, "EPSG:4326", [x], [y])
    assert np.ravel(degrees) == pytest.approx([longitude, latitude], abs=1e-5)


def test_area_on_wide_map_uses_latitude_of_object(tmp_path):
    transform = Affine(0.5, 0, 0, 0, -2, 70)
    path = write_raster(tmp_path / "a.tif", crs="EPSG:4326", transform=transform)
    for box in (0, 0, 1, 1), (0, 19, 1, 20):
        expected = compute_geodesic_area("EPSG:4326", transform, box)
        assert measure_box(path, box).area == pytest.approx(expected, rel=0.01)


def test_transform_of_point_raster_equals_gdal(tmp_path):
    with rasterio.open(write_raster(tmp_path / "a.tif", crs="EPSG:32633"), "r+") as file:
        file.update_tags(AREA_OR_POINT="Point")
    with rasterio.open(tmp_path / "a.tif") as file:
        assert Picture(tmp_path / "a.tif").layout.georeference.transform == file.transform[:6]


@pytest.mark.parametrize("crs", ["EPSG:3395", "ESRI:54009", "EPSG:4326"])
@pytest.mark.parametrize("crs_file", ["aux.xml", "prj"])
@pytest.mark.parametrize(
    ("name", "driver"), [("a.png", "PNG"), ("a.jpg", "JPEG"), ("a.tif", "GTiff")]
)
def test_world_file_gives_area_and_georeferenced_output(tmp_path, name, driver, crs_file, crs):
    transform = make_transform(crs, 10, 60) @ Affine.rotation(20)
    options = {"tfw": "YES", "profile": "BASELINE"} if driver == "GTiff" else {"worldfile": "YES"}
    path = write_raster(tmp_path / name, VALUES, driver, crs=crs, transform=transform, **options)
    if crs_file == "prj":
        (tmp_path / f"{name}.aux.xml").unlink()
        (tmp_path / "a.prj").write_text(CRS(crs).to_wkt("WKT1_ESRI"))
    expected = compute_geodesic_area(crs, transform, (0, 0, 30, 20))
    assert measure_box(path).area == pytest.approx(expected, rel=0.005)
    write_geotiff(tmp_path / "mask.tif", np.zeros((20, 30), int), [(0, 0, 0)], Picture(path))
    assert measure_box(tmp_path / "mask.tif").area == pytest.approx(expected, rel=0.005)
    with rasterio.open(tmp_path / "mask.tif") as file:
        assert file.transform[:6] == pytest.approx(transform[:6], abs=1e-9)
        area = compute_geodesic_area(file.crs, file.transform, (0, 0, 30, 20))
    assert area == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["a.pgw", "a.PGW", "a.pngw", "a.wld"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_world_file_from_windows_gives_corner_transform(tmp_path, name, encoding):
    Image.new("L", (30, 20)).save(tmp_path / "a.png")
    assert Picture(tmp_path / "a.png").pixel_size is None
    (tmp_path / name).write_text("  0,5\r\n0\r\n\r\n0\r\n-0,5\r\n100,25\r\n199,75\r\n", encoding)
    layout = Picture(tmp_path / "a.png").layout
    assert layout.georeference.transform == (0.5, 0, 100, 0, -0.5, 200)
    assert (layout.pixel_size.width, layout.pixel_size.unit) == (0.5, "map unit")


def test_geojp2_gives_transform_and_area(tmp_path):
    transform = make_transform("EPSG:3395", 10, 60)
    path = write_raster(
        tmp_path / "a.jp2", VALUES, "JP2OpenJPEG", crs="EPSG:3395", transform=transform
    )
    expected = compute_geodesic_area("EPSG:3395", transform, (0, 0, 30, 20))
    assert measure_box(path.read_bytes()).area == pytest.approx(expected, rel=0.005)


def test_unreadable_sidecar_gives_notice(tmp_path, caplog):
    Image.new("L", (30, 20)).save(tmp_path / "a.png")
    (tmp_path / "a.pgw").write_text("1 0 0")
    (tmp_path / "a.prj").write_text("Projection UTM")
    assert Picture(tmp_path / "a.png").pixel_size is None
    assert "ignoring a.pgw" in caplog.text and "ignoring a.prj" in caplog.text


def test_large_jpeg_with_world_file_has_same_thumbnail(tmp_path):
    Image.fromarray(VALUES[0].repeat(80, 0).repeat(80, 1)).save(tmp_path / "a.jpg")
    expected = Picture(tmp_path / "a.jpg").read((0, 0, 2400, 1600), (30, 20))
    (tmp_path / "a.jgw").write_text("1 0 0 -1 0 0")
    actual = Picture(tmp_path / "a.jpg").read((0, 0, 2400, 1600), (30, 20))
    assert abs(actual.astype(int) - expected).max() <= 3


@pytest.mark.parametrize(
    ("dtype", "fill", "tag"),
    [
        ("f4", -FLT_MAX, "-3.40282e+38"),
        ("f4", -FLT_MAX, "-3.4028234663852886e+38"),
        ("f4", -FLT_MAX, "-3.4e+38"),
        ("f4", -FLT_MAX, "-1.79769e+308"),
        ("f4", FLT_MAX, "3.402823e+038"),
        ("f4", -FLT_MAX, None),
        ("f8", -FLT_MAX, "-3.40282e+38"),
        ("f8", np.finfo("f8").min, "-1.79769e+308"),
        ("f4", 9.969209968386869e36, "9.96921e+36"),
        ("f4", -9999.9, "-9999,9 "),
        ("f4", np.nan, "1.#QNAN"),
        ("f4", np.nan, None),
        ("i4", -(2**31), "-2.14748e+09"),
        ("u4", 2**32 - 1, "4.29497e+09"),
        ("i2", -32768, "-32768.000"),
        ("u1", 255, "255"),
        ("u1", 0, "0.000000"),
    ],
)
def test_nodata_tag_as_written_gives_valid_mask_and_keeps_contrast(tmp_path, dtype, fill, tag):
    values = VALUES[0].astype(dtype)
    values[~IS_VALID] = fill
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, tag)] if tag else [])
    with warnings.catch_warnings(action="error"):
        image = Picture(tmp_path / "a.tif")
        assert np.array_equal(image.read_valid_mask(), IS_VALID)
        assert len(np.unique(image.pixels()[IS_VALID])) > 100


@pytest.mark.parametrize("way", ["tag", "alpha", "mask", "msk", "aux", "png", "png alpha"])
def test_valid_mask_equals_gdal_dataset_mask(tmp_path, way):
    values = VALUES * IS_VALID
    values[0, 5, 20] = 0  # in one band only
    path, driver = (tmp_path / "a.png", "PNG") if "png" in way else (tmp_path / "a.tif", "GTiff")
    options = {"nodata": 0} if way in ("tag", "aux", "png") else {}
    if "alpha" in way:
        values = np.concatenate([VALUES, 255 * IS_VALID[None].astype(np.uint8)])
    write_raster(
        path, values, driver, **options | ({"profile": "BASELINE"} if way == "aux" else {})
    )
    if way in ("mask", "msk"):
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=way == "mask"), rasterio.open(path, "r+") as file:
            file.write_mask(IS_VALID)
    with rasterio.open(path) as file:
        assert np.array_equal(file.dataset_mask() > 0, IS_VALID)
    assert np.array_equal(Picture(path).read_valid_mask(), IS_VALID)


def test_nodata_in_one_float_band_is_masked_in_that_band(tmp_path):
    values = VALUES.astype("f4")
    values[1, ~IS_VALID] = -9999
    path = write_raster(tmp_path / "a.tif", values, nodata=-9999)
    with rasterio.open(path) as file:
        expected = file.read(masked=True).mean(axis=(1, 2))
    assert Picture(path).read_valid_mask() is None
    assert measure_box(path).mean_intensity == pytest.approx(tuple(expected))


def test_masked_and_nan_arrays_give_valid_mask():
    masked = np.ma.MaskedArray(VALUES[0], ~IS_VALID)
    for array in masked, masked.astype("f4").filled(np.nan):
        for planes in open_planes(array), open_planes(array[None], "CYX"):
            assert np.array_equal(planes[0].read_valid_mask(), IS_VALID)
