"""CZI, LIF and ND2 files: real ones against their libraries, and generated ones."""

import struct
import sys

import czifile
import liffile
import numpy as np
import pytest

from sightword.images import open_planes
from sightword.runtime.errors import ImageError

RANDOM = np.random.default_rng(0)


def encode_nd2_item(name, value):
    """Encode a value in Nikon's CLX Lite format."""
    types = {bool: (1, "<?"), int: (2, "<i"), float: (6, "<d"), str: (8, ""), dict: (11, "")}
    code, number_format = types[type(value)]
    header = bytes([code, len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if isinstance(value, dict):
        body = b"".join(encode_nd2_item(*item) for item in value.items())
        sizes = struct.pack("<IQ", len(value), len(header) + 12 + len(body))
        return header + sizes + body + bytes(8 * len(value))
    content = (
        struct.pack(number_format, value) if number_format else f"{value}\0".encode("utf-16-le")
    )
    return header + content


def write_nd2(path, frames, channel_names, is_calibrated=True):
    """Write `frames`, (frames, height, width, components), as 2 time points of 3 slices."""
    frame_count, height, width, component_count = frames.shape
    attributes = {"uiWidth": width, "uiHeight": height, "uiWidthBytes": frames[0, 0].nbytes}
    attributes |= {"uiComp": component_count, "uiSequenceCount": frame_count}
    attributes |= {"uiBpcInMemory": 8 * frames.itemsize, "uiBpcSignificant": 8 * frames.itemsize}
    channels = {
        f"a{n}": {"sDescription": name, "uiCompCount": component_count // len(channel_names)}
        for n, name in enumerate(channel_names)
    }
    for channel in channels.values():
        channel["pFluorescentProbe"] = {"m_ExcitationSpectrum": {"uiCount": 0}}
    picture = {"bCalibrated": is_calibrated, "dCalibration": 0.5}
    picture["sPicturePlanes"] = {"uiCount": len(channels), "sPlaneNew": channels}
    z_loop = {"eType": 4, "uLoopPars": {"uiCount": 3, "dZStep": 2.0}}
    time_parameters = {"uiCount": 2, "dStart": 0.0, "dPeriod": 5000.0, "dDuration": 0.0}
    time_loop = {"eType": 1, "uLoopPars": time_parameters, "ppNextLevelEx": {"a0": z_loop}}
    chunks = {
        "ImageAttributesLV!": encode_nd2_item("SLxImageAttributes", attributes),
        "ImageMetadataSeqLV|0!": encode_nd2_item("SLxPictureMetadata", picture),
        "ImageMetadataLV!": encode_nd2_item("SLxExperiment", time_loop),
        "CustomData|AcqTimesCache!": np.array([100.0, 200, 300, 5600, 5700, 5800]).tobytes(),
        **{f"ImageDataSeq|{n}!": bytes(8) + frame.tobytes() for n, frame in enumerate(frames)},
    }

    def encode_chunk(name, data, name_length=4072):
        header = struct.pack("<IIQ", 0x0ABECEDA, name_length, len(data))
        return header + name.encode().ljust(name_length, b"\0") + data

    content = encode_chunk("ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32)
    chunk_map = b""
    for name, data in chunks.items():
        chunk_map += name.encode() + struct.pack("<QQ", len(content), len(data))
        content += encode_chunk(name, data)
    chunk_map += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(content))
    path.write_bytes(content + encode_chunk("ND2 FILEMAP SIGNATURE NAME 0001!", chunk_map))
    return path


def write_czi(path, tiles):
    """Write `tiles`, pairs of uint16 pixels and their start in X, Y and other dimensions."""

    def encode_segment(name, data):
        return struct.pack("<16sqq", name, len(data), len(data)) + data

    offset, subblocks, directory = 32 + 512, b"", b""
    for pixels, starts in tiles:
        entry = struct.pack("<2siqiiB5xi", b"DV", 1, offset + len(subblocks), 0, 0, 0, len(starts))
        for code, start in starts.items():
            size = {"X": pixels.shape[1], "Y": pixels.shape[0]}.get(code, 1)
            entry += struct.pack("<4siifi", code.encode(), start, size, 0, size)
        header = (struct.pack("<iiq", 0, 0, pixels.nbytes) + entry).ljust(256, b"\0")
        subblocks += encode_segment(b"ZISRAWSUBBLOCK", header + pixels.tobytes())
        directory += entry
    header = struct.pack("<4i32xiqqiq", 1, 0, 0, 0, 0, offset + len(subblocks), 0, 0, 0)
    directory = encode_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(tiles)) + directory)
    path.write_bytes(
        encode_segment(b"ZISRAWFILE", header.ljust(512, b"\0")) + subblocks + directory
    )
    return path


def test_real_czi_gives_both_scenes(shared_data):
    planes = open_planes(path := shared_data / "stacks" / "multiple-images.czi")
    with czifile.CziFile(path) as file:
        expected = np.concatenate([scene.asarray() for scene in file.scenes.values()])
    assert np.array_equal([plane.values()[..., 0] for plane in planes], expected)
    assert (planes.layout.axes, planes.layout.slice_spacing) == ("PZ", pytest.approx(0.3))
    assert planes[3].pixel_size.meters == pytest.approx(1.956444e-7)


def test_real_lif_gives_each_image_with_own_size_and_channels(shared_data):
    first, second = open_planes(path := shared_data / "stacks" / "two-images.lif")
    assert np.array_equal(np.moveaxis(first.values(), 2, 0), liffile.imread(path, 0))
    assert np.array_equal(second.values()[..., 0], liffile.imread(path, 1))
    sizes = [plane.pixel_size.meters for plane in (first, second)]
    assert sizes == pytest.approx([1.804844e-7, 3.613219e-7])


def test_czi_mosaic_is_stitched_and_gaps_are_nodata(tmp_path):
    tiles = RANDOM.integers(1, 4000, (2, 2, 2, 6, 8), np.uint16)  # T, C, M
    starts = [
        {"X": 8 * m - 3, "Y": 6 * m + 5, "C": c, "T": t + 4, "M": m}
        for t, c, m in np.ndindex(2, 2, 2)
    ]
    path = write_czi(tmp_path / "a.czi", list(zip(tiles.reshape(-1, 6, 8), starts, strict=True)))
    _, plane = open_planes(path)
    assert np.array_equal(plane.values()[6:, 8:], np.moveaxis(tiles[1, :, 1], 0, 2))
    assert np.array_equal(plane.read_valid_mask(), np.eye(2, dtype=bool).repeat(6, 0).repeat(8, 1))


def test_nd2_gives_planes_channels_calibration_and_times(tmp_path):
    frames = RANDOM.integers(0, 4000, (6, 6, 8, 2), np.uint16)
    planes = open_planes(write_nd2(tmp_path / "a.nd2", frames, ["DAPI", "GFP"]))
    layout = planes.layout
    assert (layout.axes, layout.shape, layout.channel_names) == ("TZ", (2, 3), ("DAPI", "GFP"))
    assert (layout.pixel_size.width, layout.slice_spacing, layout.frame_interval) == (0.5, 2, 5)
    assert np.array_equal([plane.values() for plane in planes], frames)
    assert [plane.time for plane in planes.every(3)] == pytest.approx([0, 5.5])


def test_nd2_color_is_converted_from_bgr_and_aborted_run_raises(tmp_path):
    frames = RANDOM.integers(0, 255, (3, 6, 8, 3), np.uint8)
    planes = open_planes(write_nd2(tmp_path / "a.nd2", frames, ["Color"], is_calibrated=False))
    assert planes.layout.pixel_size is None
    assert np.array_equal(planes[2].pixels(), frames[2, ..., ::-1])
    with pytest.raises(ImageError, match="ended before frame 3"):
        planes[3].pixels()


def test_missing_extra_raises_with_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "czifile", None)
    (tmp_path / "a.czi").write_bytes(b"ZISRAWFILE" + bytes(100))
    with pytest.raises(ImageError, match=r'a\.czi: reading CZI .* pip install "sightword\[micro'):
        open_planes(tmp_path / "a.czi")


@pytest.mark.parametrize("name", ["multiple-images.czi", "two-images.lif"])
def test_truncated_file_raises_image_error(shared_data, name):
    content = (shared_data / "stacks" / name).read_bytes()
    with pytest.raises(ImageError):
        for plane in open_planes(content[: len(content) // 2]):
            plane.values()
