"""TIFF stacks written by tifffile, compared with the input arrays."""

import pickle
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone
from itertools import product

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from sightword.images import MAX_CHANNELS, MAX_PLANES, Picture, PixelSize, PlaneRef, open_planes
from sightword.runtime.errors import ImageError

TZCYX = np.random.default_rng(0).integers(0, 4000, (2, 5, 4, 24, 32), np.uint16)
ZYX = TZCYX[0, :, 0]
NAMES = ["DAPI", "GFP", "RFP", "Cy5"]


def stack_values(planes):
    return np.array([np.moveaxis(plane.values(), 2, 0) for plane in planes])


def write_pages(path, pages, **options):
    with tifffile.TiffWriter(path) as file:
        for page in pages:
            file.write(page, **options)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("flavor", "axes"),
    [
        ("imagej", "TZCYX"),
        *product(["ome", "shaped"], ["TZCYX", "CZTYX", "ZCTYX"]),
        ("shaped", "TZYXC"),
    ],
)
def test_open_planes_any_axis_order_keeps_channels_within_planes(
    tmp_path, flavor, axes, compression
):
    stored = TZCYX.transpose(["TZCYX".index(axis) for axis in axes])
    options = {flavor: True, "compression": compression, "metadata": {"axes": axes}}
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", **options)
    for planes in open_planes(tmp_path / "a.tif"), open_planes(stored, axes):
        assert (planes.layout.axes, planes.layout.shape, len(planes)) == ("TZ", (2, 5), 10)
        assert np.array_equal(stack_values(planes), TZCYX.reshape(10, 4, 24, 32))
        assert [(p.index, p.t, p.z) for p in planes.every(4, 1)] == [
            (1, 0, 1),
            (5, 1, 0),
            (9, 1, 4),
        ]
        assert planes[-1].pixels().shape == (24, 32, 3)


def test_layout_imagej_and_ome_give_calibration_and_channel_names(tmp_path):
    imagej = {"unit": "um", "spacing": 2, "finterval": 3, "tunit": "min", "Labels": NAMES * 10}
    ome = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2000}
    ome |= {"PhysicalSizeZUnit": "nm", "TimeIncrement": 180, "Channel": {"Name": NAMES}}
    for flavor, metadata in ("imagej", imagej), ("ome", ome):
        options = {flavor: True, "metadata": metadata | {"axes": "TZCYX"}, "resolution": (2, 2)}
        tifffile.imwrite(tmp_path / f"{flavor}.tif", TZCYX, photometric="minisblack", **options)
        planes = open_planes(tmp_path / f"{flavor}.tif")
        assert planes.layout.channel_names == tuple(NAMES)
        assert planes[7].pixel_size == PixelSize(0.5, 0.5, "µm")
        assert planes.layout.slice_spacing == pytest.approx(2)
        assert [plane.time for plane in planes.every(5)] == [0, 180]


WRITERS = {
    "shaped": lambda path: tifffile.imwrite(path, ZYX),
    "compressed": lambda path: tifffile.imwrite(path, ZYX, compression="zlib"),
    "bare": lambda path: tifffile.imwrite(path, ZYX, metadata=None),
    "loop": lambda path: write_pages(path, ZYX),
    "imagej": lambda path: tifffile.imwrite(path, ZYX, imagej=True, metadata={"axes": "ZYX"}),
    "imagej, one directory": lambda path: tifffile.imwrite(
        path, ZYX, imagej=True, truncate=True, byteorder=">", metadata={"axes": "ZYX"}
    ),
    "ome": lambda path: tifffile.imwrite(path, ZYX, ome=True, metadata={"axes": "ZYX"}),
    "bigtiff": lambda path: tifffile.imwrite(path, ZYX, bigtiff=True, tile=(16, 16)),
    "pillow": lambda path: Image.fromarray(ZYX[0]).save(
        path, save_all=True, append_images=map(Image.fromarray, ZYX[1:]), compression="tiff_lzw"
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_truncated_stack_yields_complete_planes_then_raises(tmp_path, writer):
    WRITERS[writer](path := tmp_path / "a.tif")
    assert open_planes(path).layout.axes == "Z"
    assert np.array_equal(stack_values(open_planes(path))[:, 0], ZYX)
    content = path.read_bytes()
    (truncated_path := tmp_path / "cut.tif").write_bytes(content[: len(content) * 6 // 10])
    decoded = []
    with pytest.raises(ImageError, match=r"cut\.tif: the stack is truncated"):
        decoded.extend(plane.values()[..., 0] for plane in open_planes(truncated_path))
    assert len(decoded) in (2, 3) and np.array_equal(decoded, ZYX[: len(decoded)])


def test_thumbnails_and_pyramids_are_not_planes(tmp_path):
    write_pages(tmp_path / "a.tif", [ZYX[0, ::4, ::4], *ZYX, ZYX[0, ::2, ::2]], metadata=None)
    with tifffile.TiffWriter(tmp_path / "b.tif", ome=True) as file:
        file.write(ZYX, subifds=1, metadata={"axes": "ZYX"})
        file.write(ZYX[:, ::2, ::2], subfiletype=1)
        file.write(ZYX[0, ::4, ::4], metadata={"Name": "thumbnail"})
    for name in "a.tif", "b.tif":
        assert np.array_equal(stack_values(open_planes(tmp_path / name))[:, 0], ZYX)
    write_pages(tmp_path / "c.tif", [ZYX[0], ZYX[0].T])
    assert [plane.size for plane in open_planes(tmp_path / "c.tif")] == [(32, 24), (24, 32)]


def test_ome_stage_positions_are_planes(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        for position in TZCYX:
            file.write(position, photometric="minisblack", metadata={"axes": "ZCYX"})
    planes = open_planes(tmp_path / "a.ome.tif")
    assert planes.layout.axes == "PZ"
    assert np.array_equal(stack_values(planes), TZCYX.reshape(10, 4, 24, 32))


@pytest.mark.parametrize("config", ["contig", "separate", None])
def test_multiband_page_gives_channels(tmp_path, config):
    bands = ZYX if config == "separate" else np.moveaxis(ZYX, 0, 2)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig=config)
    assert np.array_equal(stack_values(open_planes(tmp_path / "a.tif")), [ZYX])
    assert Picture(tmp_path / "a.tif").read_channels((0, 0, 32, 24), (5, 3)).shape == (3, 5, 6)


@pytest.mark.parametrize(("shape", "channels"), [((90, 80, 20), 20), ((90, 80, 30), 1)])
def test_unlabeled_last_axis_is_channels_only_if_short(tmp_path, shape, channels):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8))
    assert open_planes(tmp_path / "a.tif").layout.channels == channels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("extreme_value", [np.nan, np.inf, -1e200])
def test_read_all_channels_non_finite_values_keep_contrast(extreme_value):
    bands = ZYX.astype(float)
    bands[1], bands[2, :9] = extreme_value, extreme_value
    assert np.ptp(open_planes(bands, "CYX")[0].read_all_channels()[..., 0]) > 200


def test_open_planes_unknown_axes_accept_user_axes(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", TZCYX[0], photometric="minisblack")
    with pytest.raises(ImageError, match="does not specify which axes"):
        open_planes(tmp_path / "a.tif")
    assert np.array_equal(stack_values(open_planes(tmp_path / "a.tif", "zcyx")), TZCYX[0])
    for axes in "ZYX", "ZZYX", "ABYX":
        with pytest.raises(ImageError, match="the axes"):
            open_planes(TZCYX[0], axes)


def test_planes_have_distinct_keys_and_reopen_from_source(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.stack([ZYX[0]] * 5))
    planes = list(open_planes(path))
    assert len({p.cache_key for p in planes}) == len({p.digest for p in planes}) == 5
    reopened = Picture(pickle.loads(pickle.dumps(planes[3].source)))
    assert planes[3].source == PlaneRef(path, 3)
    assert (reopened.cache_key, reopened.digest, reopened.z) == (
        planes[3].cache_key,
        planes[3].digest,
        3,
    )
    with pytest.raises(ImageError, match=r"plane index must be in \[0, 4\], got 5"):
        Picture(PlaneRef(path, 5))


def test_pixels_dark_slice_uses_range_of_stack():
    stack = np.stack([np.full((8, 8), level, np.uint16) for level in (200, 4001)])
    assert [plane.pixels().max() for plane in open_planes(stack, "ZYX")] == [12, 249]


def test_open_planes_single_image_has_one_plane(tmp_path):
    Image.new("RGB", (8, 6)).save(path := tmp_path / "a.png")
    (plane,) = open_planes(path)
    assert (plane.index, plane.z, plane.t, plane.time, plane.captured) == (0, *[None] * 4)
    assert plane.digest == Picture(path).digest and not list(open_planes(path).every(1, 1))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [(f"frames={MAX_PLANES + 1}", "planes"), (f"channels={MAX_CHANNELS + 1}", "channels")],
)
def test_open_planes_header_above_limit_raises(tmp_path, metadata, cause):
    description = f"ImageJ=1.11a\n{metadata}\n"
    tifffile.imwrite(tmp_path / "a.tif", ZYX[0], description=description, metadata=None)
    with pytest.raises(ImageError, match=f"{cause} exceed the limit"):
        open_planes(tmp_path / "a.tif")


def test_iteration_longer_stack_uses_no_more_memory(tmp_path):
    peaks = []
    for length in 20, 200:
        stack = np.full((length, 256, 256), 300, np.uint16)
        tifffile.imwrite(path := tmp_path / f"{length}.tif", stack, compression="zlib")
        tracemalloc.start()
        assert all(plane.digest and plane.pixels().any() for plane in open_planes(path))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("suffix", ["jpg", "tif", "png", "webp"])
@pytest.mark.parametrize(
    ("metadata", "offset", "expected"),
    [
        ("2021:03:04 05:06:07", None, datetime(2021, 3, 4, 5, 6, 7)),
        ("2021:03:04 05:06:07", "+00:00", datetime(2021, 3, 4, 5, 6, 7, 0, UTC)),
        (
            "2021:03:04 05:06:07",
            "-03:30",
            datetime(2021, 3, 4, 5, 6, 7, 0, timezone(-timedelta(hours=3.5))),
        ),
        ("0000:00:00 00:00:00", "   :  ", None),
    ],
)
def test_captured_parses_exif_time_and_offset(tmp_path, suffix, metadata, offset, expected):
    exif = Image.Exif()
    exif[ExifTags.Base.DateTime] = "2024:01:01 00:00:00"
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: metadata} | (
        {ExifTags.Base.OffsetTimeOriginal: offset} if offset else {}
    )
    Image.new("RGB", (8, 6)).save(tmp_path / f"a.{suffix}", exif=exif.tobytes())
    assert Picture(tmp_path / f"a.{suffix}").captured == expected


def test_imagej_stack_with_single_ifd_keeps_channels(tmp_path):
    """ImageJ writes one IFD for files over 4 GB, and truncation leaves only the first."""
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, TZCYX, imagej=True, truncate=True, metadata={"axes": "TZCYX"})
    assert np.array_equal(stack_values(open_planes(path)), TZCYX.reshape(10, 4, 24, 32))


@pytest.mark.parametrize("lost_bytes", [10, 20_000])
def test_truncated_ome_stack_error_mentions_lost_axes(tmp_path, lost_bytes):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, TZCYX, photometric="minisblack", metadata={"axes": "TZCYX"})
    path.write_bytes(path.read_bytes()[:-lost_bytes])
    with pytest.raises(ImageError, match=r"truncated.*wrong if it had several channels"):
        list(open_planes(path))


def test_smaller_ome_stack_is_not_dropped_as_preview(tmp_path):
    options = {"metadata": {"axes": "ZYX"}, "photometric": "minisblack"}
    write_pages(tmp_path / "a.ome.tif", [ZYX, ZYX[:2, ::2, ::2]], **options)
    sizes = [plane.size for plane in open_planes(tmp_path / "a.ome.tif")]
    assert sizes == [(32, 24)] * 5 + [(16, 12)] * 2


def test_user_axes_may_include_axes_of_length_one(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", TZCYX[:1, :, :1], photometric="minisblack")
    for axes in "ZTCYX", "TYX":
        planes = open_planes(tmp_path / "a.tif", axes)
        assert planes.layout.axes == "T" and np.array_equal(stack_values(planes)[:, 0], ZYX)
