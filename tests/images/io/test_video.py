import re
import socket
import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from videos import save_video

from sightword import open_planes
from sightword.images.io.files import is_video_name
from sightword.images.io.video import write_video
from sightword.runtime.errors import ImageError

QUADRANT_COLORS = np.array(
    [[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (235, 235, 235)]], np.uint8
)
QUADRANTS = QUADRANT_COLORS.repeat(24, 0).repeat(32, 1)
CODECS = [
    ("a.mp4", "libx264"),
    ("a.mov", "libx264"),
    ("a.mkv", "libx264"),
    ("a.webm", "libvpx"),
    ("a.avi", "mpeg4"),
    ("a.avi", "libx264"),
]


def make_numbered_frames(count):
    """The top of frame n has the gray level 10n. The noise below gives each frame some bytes."""
    frames = np.random.default_rng(0).integers(0, 255, (count, 48, 64, 3), np.uint8)
    frames[:, :32] = 10 * np.arange(count)[:, None, None, None]
    return frames


def read_frame_number(pixels):
    return round(pixels[:16].mean() / 10)


def sample_quadrants(pixels):
    height, width = pixels.shape[:2]
    return pixels[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


@pytest.mark.parametrize(("name", "codec"), CODECS)
def test_video_frames_have_correct_order_and_timestamps(tmp_path, name, codec):
    video = open_planes(save_video(tmp_path / name, make_numbered_frames(12), codec=codec))
    assert (video.layout.size, len(video), video.layout.frame_interval) == ((64, 48), 12, 0.1)
    actual = [(frame.t, frame.time, read_frame_number(frame.pixels())) for frame in video]
    assert actual == [(n, n / 10, n) for n in range(12)]
    assert [read_frame_number(frame.pixels()) for frame in video.every(4, 3)] == [3, 7, 11]
    assert (read_frame_number(video[5].pixels()), video[5].time) == (5, 0.5)


def test_video_without_stated_rate_takes_interval_from_timestamps(tmp_path):
    video = open_planes(save_video(tmp_path / "a.wmv", make_numbered_frames(2), codec="wmv2"))
    assert video.layout.frame_interval == pytest.approx(0.1)


def test_video_gif_without_delays_loses_no_frame_silently(tmp_path):
    first, *others = map(Image.fromarray, make_numbered_frames(3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, optimize=False)
    with pytest.raises(ImageError, match="frames are missing"):
        list(open_planes(tmp_path / "a.gif"))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_video_variable_frame_rate_keeps_timestamps(tmp_path, name):
    times = [0, 33, 70, 500, 520, 2000]
    video = open_planes(save_video(tmp_path / name, make_numbered_frames(6), times))
    assert [frame.time for frame in video] == [time / 1000 for time in times]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_video_display_rotation_is_applied(tmp_path, quarter_turns, mirrored):
    def set_rotation(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=mirrored)

    (frame,) = open_planes(save_video(tmp_path / "a.mov", [QUADRANTS], prepare=set_rotation))
    expected = np.rot90(QUADRANTS, quarter_turns)[:, :: -1 if mirrored else 1]
    assert frame.pixels().shape == expected.shape
    assert abs(sample_quadrants(frame.pixels()) - sample_quadrants(expected)).max() < 8


def test_video_non_square_pixels_are_stretched_before_rotation(tmp_path):
    def set_aspect_and_rotation(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    video = open_planes(
        save_video(tmp_path / "a.mp4", [QUADRANTS], prepare=set_aspect_and_rotation)
    )
    assert video.layout.size == video[0].pixels().shape[1::-1] == (48, 96)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p10le"])
@pytest.mark.parametrize("color_range", ["MPEG", "JPEG"])
@pytest.mark.parametrize("matrix", ["ITU601", "ITU709"])
def test_video_colors_follow_declared_range_and_matrix(tmp_path, matrix, color_range, pixel_format):
    options = {
        "pixel_format": pixel_format,
        "dst_colorspace": matrix,
        "dst_color_range": color_range,
    }
    (frame,) = open_planes(save_video(tmp_path / "a.mkv", [QUADRANTS], **options))
    assert abs(sample_quadrants(frame.pixels()) - QUADRANT_COLORS).max() <= 4


@pytest.mark.parametrize(("name", "codec"), CODECS)
def test_truncated_video_yields_complete_frames_then_raises(tmp_path, name, codec):
    muxing = {"movflags": "faststart"} if name.endswith(("mp4", "mov")) else {}
    path = save_video(tmp_path / name, make_numbered_frames(24), codec=codec, muxing=muxing)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    actual = []
    with pytest.raises(ImageError, match="truncated after"):
        for frame in open_planes(path):
            actual.append(read_frame_number(frame.pixels()))
    assert actual[:6] == list(range(6)) and len(actual) < 24


def test_video_without_index_raises_with_cause(tmp_path):
    path = save_video(tmp_path / "a.mp4", make_numbered_frames(12))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ImageError, match="truncated or damaged, and lacks the index"):
        open_planes(path)


def test_live_recording_and_camera_trailer_are_not_truncated(tmp_path):
    live = save_video(tmp_path / "a.mkv", make_numbered_frames(5), muxing={"live": "1"})
    with_trailer = save_video(tmp_path / "a.mp4", make_numbered_frames(5))
    with_trailer.write_bytes(with_trailer.read_bytes() + b"CAMERADATA" * 20)
    assert [len(list(open_planes(path))) for path in (live, with_trailer)] == [5, 5]


@pytest.mark.parametrize("name", ["list.mp4", "list.avi", "list.mkv"])
def test_playlist_is_not_followed(tmp_path, name):
    save_video(tmp_path / "other.mp4", make_numbered_frames(3))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for playlist in (
            "ffconcat version 1.0\nfile other.mp4\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
            "\0\0\0\x08ftypffconcat version 1.0\nfile other.mp4\n",
        ):
            (tmp_path / name).write_text(playlist)
            with pytest.raises(ImageError):
                open_planes(tmp_path / name)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_write_video_keeps_timestamps_and_colors(tmp_path):
    times = [0, 0.1, 0.25, 1.5]
    write_video(path := tmp_path / "a:b.mp4", ((QUADRANTS[:47, :63], t) for t in times), 0.1)
    frames = list(open_planes(path))
    assert [frame.time for frame in frames] == times
    assert abs(sample_quadrants(frames[-1].pixels()) - QUADRANT_COLORS).max() <= 5
    other_reader = cv2.VideoCapture(str(path))
    assert other_reader.get(cv2.CAP_PROP_FRAME_COUNT) == 4
    assert other_reader.read()[1].shape == (48, 64, 3)


def test_video_header_above_frame_limit_raises(tmp_path):
    content = bytearray(
        save_video(tmp_path / "a.avi", make_numbered_frames(3), codec="mpeg4").read_bytes()
    )
    length = content.index(b"strh") + 40
    content[length : length + 4] = (20_000_000).to_bytes(4, "little")
    with pytest.raises(ImageError, match="20,000,000 frames exceed the limit of 10,000,000"):
        open_planes(bytes(content))


def test_video_length_at_variable_frame_rate_counts_frames(tmp_path):
    video = open_planes(
        save_video(tmp_path / "a.mkv", make_numbered_frames(4), [0, 100, 200, 5000])
    )
    assert (len(video), video[-1].time) == (4, 5)


OTHER_CODECS = [
    ("a.mts", "libx264"),
    ("a.ts", "libx264"),
    ("a.wmv", "wmv2"),
    ("a.flv", "flv"),
    ("a.3gp", "mpeg4"),
    ("a.vob", "libx264"),
    ("a.h264", "libx264"),
]


@pytest.mark.parametrize(("name", "codec"), OTHER_CODECS)
def test_video_in_other_container_gives_all_frames(tmp_path, name, codec):
    video = open_planes(save_video(tmp_path / name, make_numbered_frames(12), codec=codec))
    actual = [(frame.time, read_frame_number(frame.pixels())) for frame in video]
    assert is_video_name(name) and actual == [(n / 10, n) for n in range(12)]


@pytest.mark.parametrize(
    ("name", "codec"), [*OTHER_CODECS[:4], ("a.ogv", "libvpx"), ("a.mkv", "libx264")]
)
def test_truncated_video_without_declared_length_raises(tmp_path, name, codec):
    muxing = {"live": "1"} if name == "a.mkv" else {}
    path = save_video(tmp_path / name, make_numbered_frames(24), codec=codec, muxing=muxing)
    with pytest.raises(ImageError, match="truncated after"):
        list(open_planes(path.read_bytes()[: path.stat().st_size * 3 // 4 + 1]))


def test_matroska_with_clusters_of_unknown_size_is_truncated_only_if_cut(tmp_path):
    """Browsers record such files."""
    path = save_video(
        tmp_path / "a.webm", make_numbered_frames(9), None, "libvpx", muxing={"live": "1"}
    )
    content = bytearray(path.read_bytes())
    for cluster in re.finditer(b"\x1f\x43\xb6\x75", bytes(content)):
        width = 9 - content[cluster.end()].bit_length()
        content[cluster.end() : cluster.end() + width] = (2 ** (7 * width + 1) - 1).to_bytes(width)
    assert len(list(open_planes(bytes(content)))) == 9
    with pytest.raises(ImageError, match="truncated after"):
        list(open_planes(bytes(content[:-20])))


def test_video_container_cropping_is_applied(tmp_path):
    content = bytearray(save_video(tmp_path / "a.mov", [QUADRANTS]).read_bytes())
    # A clean aperture of 32×24 pixels, whose center is 16 to the right and 12 above the frame's.
    box = struct.pack(">I4s8i", 40, b"clap", 32, 1, 24, 1, 16, 1, -12, 1)
    for parent in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":
        start = content.rindex(parent) - 4
        content[start : start + 4] = (int.from_bytes(content[start : start + 4]) + 40).to_bytes(4)
    start = content.rindex(b"avcC") - 4
    (frame,) = open_planes(bytes(content[:start] + box + content[start:]))
    assert frame.size == (32, 24)
    assert abs(sample_quadrants(frame.pixels()) - QUADRANT_COLORS[0, 1]).max() < 8


@pytest.mark.parametrize(("factor", "matrix"), [(1, "ITU601"), (20, "ITU709")])
def test_untagged_video_uses_matrix_of_its_size(tmp_path, factor, matrix):
    planar = av.VideoFrame.from_ndarray(QUADRANTS.repeat(factor, 1)).reformat(
        format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG"
    )
    header = f"YUV4MPEG2 W{planar.width} H{planar.height} F10:1 C420\nFRAME\n".encode()
    (frame,) = open_planes(header + planar.to_ndarray().tobytes())
    assert abs(sample_quadrants(frame.pixels()) - QUADRANT_COLORS).max() <= 4


@pytest.mark.parametrize("pixel_format", ["mono12", "mono16"])
def test_12_bit_gray_video_keeps_values_and_contrast(pixel_format):
    values = np.linspace(0, 4095, 48 * 64).astype("<u2").reshape(48, 64)
    header = f"YUV4MPEG2 W64 H48 F10:1 C{pixel_format}\n".encode()
    bright, dark = open_planes(
        header + b"".join(b"FRAME\n" + (values // n).tobytes() for n in (1, 4))
    )
    assert np.array_equal(bright.values()[..., 0], values)
    assert bright.pixels().max() > 240 and dark.pixels().max() < 70


def test_interlaced_video_has_no_combing():
    frames = np.full((4, 48, 64), 16, np.uint8)
    for field in range(8):
        frames[field // 2, field % 2 :: 2, 8 * field : 8 * field + 8] = 235
    content = b"".join(b"FRAME\n" + frame.tobytes() for frame in frames)
    video = list(open_planes(b"YUV4MPEG2 W64 H48 F10:1 It Cmono\n" + content))
    assert [frame.time for frame in video] == [0, 0.1, 0.2, 0.3]
    rows = video[1].pixels()[8:40, :, 0].astype(int)
    assert np.ptp(rows, axis=0).max() < 40 and rows[:, 16:24].min() > 200


@pytest.mark.slow
def test_hdr_video_is_tone_mapped(tmp_path):
    """HLG, as phones record it. BT.2408 puts SDR white at a signal of 75%."""

    def set_hlg(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 18, 9

    frames = [np.full((48, 64, 3), 191, np.uint8)] * 3
    video = open_planes(save_video(tmp_path / "a.mp4", frames, prepare=set_hlg))
    assert [frame.pixels().min() > 230 for frame in video] == [True] * 3
