"""TIFFs with several images, and the metadata of OME, ImageJ and slide scanners."""

import io
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from sightword.images import Picture, PixelSize, open_planes
from sightword.images.io.tiff_writer import StackMetadata, write_stack

RANDOM = np.random.default_rng(0)
STACKS = RANDOM.integers(0, 4000, (2, 5, 24, 32), np.uint16)


def make_ome_metadata(size, axes="TYX", **fields):
    return {"axes": axes, "PhysicalSizeX": size, "PhysicalSizeY": size, **fields}


def test_ome_series_keep_own_pixel_size_and_times(tmp_path):
    times = [[0, 1, 2, 3, 5], [-10, 10, 20, 30, 45]]
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        for stack, size, seconds in zip(STACKS, (1, 0.25), times, strict=True):
            file.write(stack, metadata=make_ome_metadata(size, Plane={"DeltaT": seconds}))
    planes = open_planes(path)
    assert (planes.layout.axes, planes.layout.shape, planes.layout.pixel_size) == (
        "PT",
        (2, 5),
        None,
    )
    reopened = [Picture(pickle.loads(pickle.dumps(plane.source))) for plane in planes]
    for each in list(planes), reopened:
        assert [plane.pixel_size.width for plane in each] == [1] * 5 + [0.25] * 5
        assert [plane.time for plane in each] == [*times[0], *times[1]]


@pytest.mark.parametrize("options", [{"ome": True}, {}])
def test_series_of_different_shapes_are_all_read(tmp_path, options):
    arrays = {
        "ZYX": STACKS[0],
        "TYX": STACKS[1, :2],
        "YX": RANDOM.random((12, 16), np.float32),  # the size of an overview, but another image
        "CYX": STACKS[1, 3:, :9, :7],
    }
    with tifffile.TiffWriter(path := tmp_path / "a.tif", **options) as file:
        for axes, array in arrays.items():
            file.write(array, photometric="minisblack", metadata={"axes": axes})
    planes = open_planes(path)
    expected = [*arrays["ZYX"], *arrays["TYX"], arrays["YX"], np.moveaxis(arrays["CYX"], 0, 2)]
    assert len(planes) == len(expected)
    with ThreadPoolExecutor(4) as pool:
        for actual, values in zip(pool.map(Picture.values, planes), expected, strict=True):
            assert np.array_equal(actual, np.atleast_3d(values))
    positions = [(plane.index, plane.z, plane.t) for plane in planes.every(2, 2)]
    assert positions == [(2, 2, None), (4, 4, None), (6, None, 1), (8, None, None)]


def test_pages_after_imagej_stack_are_read(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", STACKS[0], imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(path, STACKS[1, 0], append="force", metadata=None)
    assert np.array_equal(
        [p.values()[..., 0] for p in open_planes(path)], [*STACKS[0], STACKS[1, 0]]
    )


def test_unmarked_overview_is_skipped_with_notice(tmp_path, caplog):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(STACKS[0, 0], metadata=None)
        file.write(cv2.resize(STACKS[0, 0], (16, 12), interpolation=cv2.INTER_AREA), metadata=None)
    assert len(open_planes(path)) == 1 and "1 of 16×12" in caplog.text


def test_stereo_photo_gives_notice(tmp_path, caplog):
    view = Image.new("RGB", (8, 8))
    view.save(path := tmp_path / "a.mpo", save_all=True, append_images=[view])
    content = bytearray(path.read_bytes())
    entries = content.index(struct.pack("<I", 0x030000), content.index(b"MPF\0") + 50)
    for start in entries, entries + 16:
        content[start : start + 4] = struct.pack("<I", 0x020002)  # the type "Disparity"
    assert Picture(path).size == (8, 8) and not caplog.text
    path.write_bytes(content)
    assert Picture(path).size == (8, 8) and "only the first view" in caplog.text


def test_user_axes_may_span_ome_series(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        for stack in STACKS:
            file.write(stack, metadata={"axes": "ZYX"})
    assert [open_planes(path, axes).layout.axes for axes in ("TZYX", "TYX")] == ["TZ", "PT"]


def test_ome_companion_file_gives_calibration_and_own_part(tmp_path):
    namespace = 'xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    blocks = "".join(
        f'<TiffData FirstC="{c}" PlaneCount="5"><UUID>urn:uuid:{c}</UUID></TiffData>'
        for c in (0, 1)
    )
    (tmp_path / "a.companion.ome").write_text(
        f'<OME {namespace}><Image><Pixels DimensionOrder="XYTCZ" SizeX="32" SizeY="24" SizeT="5" '
        'SizeC="2" SizeZ="1" PhysicalSizeX="0.5" TimeIncrement="2"><Channel Name="405"/>'
        f'<Channel Name="488"/>{blocks}</Pixels></Image></OME>'
    )
    description = (
        f'<?xml version="1.0"?><OME {namespace} UUID="urn:uuid:1">'
        '<BinaryOnly MetadataFile="a.companion.ome"/></OME>'
    )
    tifffile.imwrite(tmp_path / "b.tif", STACKS[1], description=description, metadata=None)
    layout = open_planes(tmp_path / "b.tif").layout
    assert (layout.axes, layout.frame_interval, layout.channel_names) == ("T", 2, ("488",))
    assert layout.pixel_size == PixelSize(0.5, 0.5, "µm")


def test_ome_stack_ten_times_longer_reads_ten_times_the_bytes(tmp_path, monkeypatch):
    class CountingFile(io.BytesIO):
        byte_count = 0

        def read(self, size=-1):
            CountingFile.byte_count += len(content := super().read(size))
            return content

    byte_counts = []
    for length in 20, 200:
        metadata = make_ome_metadata(1, Plane={"DeltaT": list(range(length))})
        tifffile.imwrite(
            path := tmp_path / "a.ome.tif", np.ones((length, 8, 8), "u1"), metadata=metadata
        )
        with monkeypatch.context() as patch:
            patch.setattr(io, "BytesIO", CountingFile)
            assert sum(plane.values().any() for plane in open_planes(path.read_bytes())) == length
        byte_counts.append(CountingFile.byte_count - sum(byte_counts))
    assert 0 < byte_counts[1] < 12 * byte_counts[0]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["405", "488"], ("405", "488")),
        (["C2", "C1"], ("C2", "C1")),
        (["DAPI", ""], ("DAPI", "")),
        (["Channel 1", "Channel 2"], ("", "")),
        (["Channel:0:0", "Channel:0:1"], ("", "")),
        (["c:1/2 - a", "c:2/2 - a"], ("", "")),
    ],
)
def test_channel_names_are_dropped_only_if_positional(tmp_path, names, expected):
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    tifffile.imwrite(tmp_path / "a.ome.tif", STACKS[:, 0], metadata=metadata)
    assert open_planes(tmp_path / "a.ome.tif").layout.channel_names == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"unit": "micron"}, 1), ({"unit": "um", "zunit": "nm"}, 0.001), ({}, None)],
)
def test_imagej_stack_without_spacing_has_spacing_of_one_unit(tmp_path, fields, expected):
    options = {"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYX", **fields}}
    tifffile.imwrite(tmp_path / "a.tif", STACKS[0], **options)
    assert open_planes(tmp_path / "a.tif").layout.slice_spacing == pytest.approx(expected)


def test_write_stack_unknown_spacing_stays_unknown(tmp_path):
    write_stack(tmp_path / "a.tif", STACKS[0], StackMetadata(1, 5, PixelSize(1, 1, "mm")), 1)
    assert open_planes(tmp_path / "a.tif").layout.slice_spacing is None


def test_aperio_slide_gives_mpp_and_names_its_label(tmp_path, caplog):
    slide = RANDOM.integers(0, 255, (64, 64, 3), np.uint8)
    header = "Aperio Image Library v12.0.15\r\n64x64 (32x32)|AppMag = 20|MPP = 0.499"
    with tifffile.TiffWriter(path := tmp_path / "a.svs") as file:
        file.write(slide, tile=(32, 32), description=header, metadata=None)
        file.write(slide[::4, ::4], description=header, metadata=None)
        file.write(slide[::2, ::2], tile=(32, 32), metadata=None)
        file.write(slide[:9, :20], subfiletype=1, description="Aperio\r\nlabel", metadata=None)
    image = Picture(path)
    assert image.pixel_size.width == pytest.approx(0.499) and image.pixel_size.unit == "µm"
    assert np.array_equal(image.pixels(), slide) and "Label" in caplog.text


def test_lsm_gives_channels_and_voxel_size(tmp_path):
    info = np.zeros(1, tifffile.TIFF.CZ_LSMINFO)
    fields = {"MagicNumber": 0x0400494C, "StructureSize": info.nbytes, "DimensionTime": 1}
    fields |= {"DimensionX": 32, "DimensionY": 24, "DimensionZ": 5, "DimensionChannels": 2}
    for name, value in (
        fields | {"VoxelSizeX": 5e-7, "VoxelSizeY": 5e-7, "VoxelSizeZ": 2e-6}
    ).items():
        info[name] = value
    options = {"photometric": "minisblack", "planarconfig": "separate", "metadata": None}
    with tifffile.TiffWriter(path := tmp_path / "a.lsm") as file:
        for channels in STACKS.swapaxes(0, 1):
            file.write(channels, extratags=[(34412, "B", info.nbytes, info.tobytes())], **options)
            file.write(np.zeros((3, 6, 8), np.uint8), subfiletype=1, **options)
    # Zeiss tags two channels as RGB, and stores their bit depths at an offset.
    content = path.read_bytes()
    for code, count, old, new in (262, 1, 1, 2), (258, 2, 0x100010, len(content)):
        content = content.replace(*(struct.pack("<HHII", code, 3, count, v) for v in (old, new)))
    path.write_bytes(content + struct.pack("<HH", 16, 16))
    planes = open_planes(path)
    assert (planes.layout.pixel_size.width, planes.layout.slice_spacing) == pytest.approx((0.5, 2))
    assert np.array_equal([plane.values() for plane in planes], np.moveaxis(STACKS, 0, 3))


METASERIES = (
    '<MetaData><PlaneInfo><prop id="spatial-calibration-state" type="bool" value="on"/>'
    '<prop id="spatial-calibration-x" type="float" value="0.25"/>'
    '<prop id="spatial-calibration-y" type="float" value="0.25"/>'
    '<prop id="spatial-calibration-units" type="string" value="um"/></PlaneInfo></MetaData>'
)


@pytest.mark.parametrize(
    "options",
    [
        {"description": "Aperio Image Library|MPP = 0,25", "resolution": (72, 72)},
        {"description": METASERIES, "software": "MetaSeries"},
        {
            "extratags": [
                (34682, "s", 0, "[Scan]\r\nPixelWidth=2.5e-007\r\nPixelHeight=2.5e-007\r\n")
            ]
        },
        {"extratags": [(34118, "s", 0, "0\r\nAP_IMAGE_PIXEL_SIZE\r\nSize = 250.0 nm\r\n")]},
    ],
)
def test_vendor_tag_gives_pixel_size(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", STACKS[0, 0], metadata=None, **options)
    assert Picture(tmp_path / "a.tif").pixel_size.meters == pytest.approx(0.25e-6)
