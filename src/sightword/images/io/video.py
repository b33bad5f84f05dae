"""Reading and writing video with PyAV."""

import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np

from sightword.images.io.container import Container, Frame
from sightword.images.io.files import FileOpener
from sightword.images.io.video_formats import detect_video_format, is_truncated
from sightword.images.metadata import Header, Layout, make_channel_names
from sightword.runtime.errors import ImageError
from sightword.runtime.files import replace_atomically

MAX_FRAMES = 10_000_000  # per video
MAX_FRAME_PIXELS = 64_000_000  # about twice those of 8K

_DEFAULT_FPS = 25  # for a file that specifies no frame rate
_MICROSECONDS_PER_SECOND = 10**6
_TIMESTAMP_DECIMALS = 6  # timestamps are rounded to microseconds
# The EXIF orientation of each display matrix, by the signs of its upper left four entries.
_ORIENTATIONS = {
    **{(1, 0, 0, 1): 1, (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4},
    **{(0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8},
}

# Values of FFmpeg's AVColorPrimaries, AVColorSpace and AVColorTransferCharacteristic.
_UNSPECIFIED = 2
_MATRICES_BY_PRIMARIES = {1: "ITU709", 5: "ITU601", 6: "ITU601"}
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_MIN_HD_WIDTH, _MAX_SD_HEIGHT = 1280, 576  # pixels; players assume BT.709 for an untagged HD video
_RANGE_SAMPLE_FRAMES = 50  # the first frames, which give a high-bit-depth video its range

_TICKS_PER_SECOND = 90_000  # the MPEG clock, which the usual frame rates divide
# Without cpu-independent, x264 with AVX-512 writes different bytes from run to run.
_ENCODER_OPTIONS = {"crf": "20", "preset": "veryfast", "x264-params": "cpu-independent=1"}
_ENCODER_THREADS = 4  # fixed, because the output depends on the thread count


class Video(Container):
    """The frames of a video, with the cropping, rotation and aspect ratio that a player applies.

    Opening it decodes one frame. Random access to frame n decodes all earlier frames.
    """

    def __init__(self, open_file: FileOpener) -> None:
        self._open_file, self._frame_count = open_file, 0
        with open_file() as file:
            self.is_truncated = is_truncated(file, detect_video_format(file) or "")
        with self._open_stream() as (container, stream):
            _validate_size(stream.frames, stream.codec_context.width * stream.codec_context.height)
            frames = filter(None, _decode_frames(container, stream))
            if (first := next(frames, None)) is None:
                fault = "truncated" if self.is_truncated else "damaged or empty"
                raise ImageError(f"the video is {fault}, and has no complete frame")
            self._interval = _find_frame_interval(container, stream, first, frames)
            seconds = (container.duration or 0) / _MICROSECONDS_PER_SECOND
            frame_count = stream.frames or round(seconds / self._interval)
            self._coded_size = first.width, first.height
            self._is_interlaced = first.interlaced_frame
            self._crop = rows, columns = _read_crop(stream, *self._coded_size)
            width = round((columns.stop - columns.start) * float(stream.sample_aspect_ratio or 1))
            height = rows.stop - rows.start
            self.notices = _describe_other_streams(container, stream)
        _validate_size(frame_count, width * height)
        (component, *others) = first.format.components
        is_deep_gray = not others and component.bits > 8
        self.header = Header(
            (width, height),
            "video",
            _read_orientation(first),
            is_high_bit_depth=is_deep_gray,
            channel_names=make_channel_names(1 if is_deep_gray else 3, not is_deep_gray),
            is_color=not is_deep_gray,
        )
        self.layout = Layout(
            self.header.size,
            "T",
            (frame_count or None,),
            self.header.channel_names,
            frame_interval=self._interval,
            is_video=True,
        )

    def iter_frames(self, start: int, step: int) -> Iterator[Frame]:
        """Yield decoded frames. A truncated or damaged file then raises `ImageError`."""
        frames = self._iter_timed_frames()
        frames = _deinterlace(frames) if self._is_interlaced else frames
        for index, (time, frame) in islice(enumerate(frames), start, None, step):
            yield Frame(index, time, self._convert_frame(frame))

    def count_planes(self) -> int:
        """Count packets, as the header may reflect a longer audio track or trimmed frames."""
        if not self._frame_count:
            with self._open_stream() as (container, stream):
                packets = (p for p in _demux_packets(container, stream) if p is not None)
                self._frame_count = sum(bool(p.size) and not p.is_discard for p in packets)
        return self._frame_count

    def read_plane(self, index: int) -> np.ndarray:
        """Decode up to the frame `index`, and return it as uint8 RGB or as uint16 gray."""
        return cast(np.ndarray, self._read_frame(index).pixels)

    def get_timestamp(self, index: int) -> float | None:
        """Decode up to the frame `index`, and return its time in seconds."""
        return self._read_frame(index).time

    def _get_stack_indices(self) -> range:
        if not self.header.is_high_bit_depth:
            return range(1)
        return range(min(self.layout.plane_count or _RANGE_SAMPLE_FRAMES, _RANGE_SAMPLE_FRAMES))

    def _convert_frame(self, frame: Any) -> np.ndarray:
        if self.header.is_high_bit_depth:  # the camera's counts, as in a TIFF
            pixel_format = f"gray{min(frame.format.components[0].bits, 16)}le"
            options: dict[str, Any] = {"src_color_range": "JPEG", "dst_color_range": "JPEG"}
        else:
            pixel_format = "rgb24"
            options = {"interpolation": "BICUBIC", **_select_color_options(frame)}
        frame = frame.reformat(*self._coded_size, pixel_format, **options)
        pixels = np.ascontiguousarray(frame.to_ndarray()[self._crop])
        if pixels.shape[1::-1] == self.header.stored_size:
            return pixels
        return cv2.resize(pixels, self.header.stored_size, interpolation=cv2.INTER_CUBIC)

    def _read_frame(self, index: int) -> Frame:
        if frame := next(self.iter_frames(index, 1), None):
            return frame
        raise ImageError(f"the video ends before frame {index}")

    def _iter_timed_frames(self) -> Iterator[tuple[float, Any]]:
        frame_count, is_damaged = 0, False
        origin, time = None, -self._interval
        with self._open_stream() as (container, stream):
            frames = _decode_frames(container, stream)
            if self.is_truncated and container.format.name == "gif":
                # Drop the last frame: the decoder does not report that it is incomplete.
                frames = (frame for frame, _ in pairwise(frames))
            for frame in frames:
                if frame is None:
                    is_damaged = True
                    continue
                # AVI stores only decoding timestamps.
                ticks = frame.dts if container.format.name == "avi" else frame.pts
                if ticks is None:
                    time += self._interval
                else:
                    seconds = ticks * stream.time_base.numerator / stream.time_base.denominator
                    origin = seconds - time - self._interval if origin is None else origin
                    time = seconds - origin
                frame_count += 1
                is_damaged |= frame.is_corrupt
                yield round(time, _TIMESTAMP_DECIMALS) or 0.0, frame  # never -0.0
            # FFmpeg merges the frames of a GIF that state no delay, and decodes only the first.
            is_damaged |= container.format.name == "gif" and frame_count < stream.frames
        if self.is_truncated:
            raise ImageError(
                f"the video is truncated after {frame_count:,} frames, at {time:.1f} s"
            )
        if is_damaged:
            raise ImageError("the video is damaged: some of its frames are missing or corrupt")

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[Any, Any]]:
        """Yield the PyAV container and its main video stream.

        FFmpeg receives an open file and its format, and may open nothing else. By default it would
        follow a playlist to other files and to the network, whatever the playlist's suffix.
        """
        import av

        with self._open_file() as file:
            if not (video_format := detect_video_format(file)):
                raise ImageError("not a video in a known format")
            file.seek(0)
            options = {"protocol_whitelist": "none", "format_whitelist": video_format}
            no_index_message = (
                "the video is truncated or damaged, and lacks the index to its frames"
            )
            try:
                container = av.open(file, "r", video_format, container_options=options)
            except av.FFmpegError:
                raise ImageError(no_index_message) from None
            with container:
                stream = container.streams.best("video")
                if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                    raise ImageError(
                        no_index_message if self.is_truncated else "the file has no video stream"
                    )
                if stream.codec_context is None:
                    raise ImageError("the video is in a codec that cannot be decoded")
                stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
                yield container, stream


def _validate_size(frame_count: int, pixel_count: int) -> None:
    if frame_count > MAX_FRAMES:
        raise ImageError(f"{frame_count:,} frames exceed the limit of {MAX_FRAMES:,}")
    if pixel_count > MAX_FRAME_PIXELS:
        raise ImageError(
            f"frames of {pixel_count:,} pixels exceed the limit of "
            f"{MAX_FRAME_PIXELS // 10**6} megapixels"
        )


def _find_frame_interval(container: Any, stream: Any, first: Any, others: Iterator[Any]) -> float:
    """Return the seconds per frame. Without a stated rate, FFmpeg may guess the clock's instead."""
    # For a bare stream, `average_rate` is the demuxer's default.
    if stream.average_rate and container.format.name not in ("h264", "hevc"):
        return 1 / float(stream.average_rate)
    second = None if first.pts is None or container.format.name == "gif" else next(others, None)
    if second and second.pts is not None and (ticks := second.pts - first.pts) > 0:
        return float(ticks * stream.time_base.numerator / stream.time_base.denominator)
    return 1 / float(stream.guessed_rate or _DEFAULT_FPS)


def _deinterlace(frames: Iterator[tuple[float, Any]]) -> Iterator[tuple[float, Any]]:
    """Replace each timed frame with the picture at the time of its first field."""
    import av
    from av.filter.graph import Graph

    graph, times, error = Graph(), deque[float](), None

    def push_frame(frame: Any) -> Iterator[tuple[float, Any]]:
        graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):  # the filter waits for the next frame
            while True:
                output = graph.vpull()
                yield times.popleft(), output

    try:
        for number, (time, frame) in enumerate(frames):
            if not number:
                source = graph.add_buffer(
                    None, frame.width, frame.height, frame.format, None, Fraction(1)
                )
                deinterlacer = graph.add("bwdif", "mode=send_frame:deint=interlaced")
                graph.link_nodes(source, deinterlacer, graph.add("buffersink")).configure()
            times.append(time)
            yield from push_frame(frame)
    except ImageError as truncation:  # raised after the frames that the filter still holds
        error = truncation
    if times:
        yield from push_frame(None)
    if error:
        raise error


def _read_crop(stream: Any, width: int, height: int) -> tuple[slice, slice]:
    """Return the visible rows and columns. The decoder applies only the codec's own cropping."""
    margins = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
    top, bottom, left, right = struct.unpack_from("<4I", margins)
    if top + bottom >= height or left + right >= width:
        return slice(0, height), slice(0, width)
    return slice(top, height - bottom), slice(left, width - right)


def _describe_other_streams(container: Any, stream: Any) -> tuple[str, ...]:
    import av

    cover = av.stream.Disposition.attached_pic
    count = sum(not other.disposition & cover for other in container.streams.video)
    notice = f"reading only stream {stream.index} of the file's {count} video streams"
    return (notice,) if count > 1 else ()


def _select_color_options(frame: Any) -> dict[str, Any]:
    """Return arguments for `reformat`: tone mapping for HDR, or the matrix of an untagged frame."""
    from av.video.reformatter import ColorPrimaries, ColorTrc

    if frame.color_trc in _HDR_TRANSFERS:
        return {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
    if frame.colorspace != _UNSPECIFIED or frame.format.is_rgb:
        return {}
    is_hd = frame.width >= _MIN_HD_WIDTH or frame.height > _MAX_SD_HEIGHT
    default = "ITU709" if is_hd else "ITU601"
    return {"src_colorspace": _MATRICES_BY_PRIMARIES.get(frame.color_primaries, default)}


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yield frames in presentation order, and None for each corrupt packet."""
    import av

    for packet in _demux_packets(container, stream):
        try:
            if packet is None or packet.is_corrupt:
                yield None
            elif packet.size:
                yield from stream.decode(packet)
        except av.FFmpegError:
            yield None
    yield from stream.decode()  # flushes the decoder


def _demux_packets(container: Any, stream: Any) -> Iterator[Any]:
    import av

    try:
        yield from container.demux(stream)
    except av.FFmpegError:
        yield None


def _read_orientation(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    rotation = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    signs = np.sign(rotation) * (2 * abs(rotation) > abs(rotation).max())
    return _ORIENTATIONS.get(tuple(signs.astype(int).tolist()), 1)


def write_video(
    path: Path, frames: Iterable[tuple[np.ndarray, float]], frame_interval: float
) -> None:
    """Write an H.264 MP4 file, which browsers, phones and presentation programs all play.

    Args:
        path: The destination, replaced atomically.
        frames: Pairs of uint8 RGB pixels, all of one size, and a timestamp in seconds.
        frame_interval: The nominal duration of a frame, and that of the last one, in seconds.
    """
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

    time_base = Fraction(1, _TICKS_PER_SECOND)
    muxer_options = {"movflags": "faststart"}  # allows playback during a download
    with (
        replace_atomically(path) as temp_path,
        av.open(f"file:{temp_path}", "w", "mp4", container_options=muxer_options) as container,
    ):
        rate = Fraction(1 / frame_interval).limit_denominator(_TICKS_PER_SECOND)
        stream = container.add_stream("libx264", rate, _ENCODER_OPTIONS)
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.time_base = "yuv420p", time_base
        encoder.thread_count = _ENCODER_THREADS
        encoder.max_b_frames = 0  # at a variable frame rate, they make the stored duration wrong
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.IEC61966_2_1
        ticks = -1
        for pixels, time in frames:
            frame = av.VideoFrame.from_ndarray(_pad_to_even_size(pixels), "rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            if ticks < 0:
                encoder.width, encoder.height = frame.width, frame.height
            ticks = max(round(time * _TICKS_PER_SECOND), ticks + 1)
            frame.pts, frame.time_base = ticks, time_base
            frame.duration = round(frame_interval * _TICKS_PER_SECOND)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _pad_to_even_size(pixels: np.ndarray) -> np.ndarray:
    """4:2:0 chroma subsampling works on blocks of 2×2 pixels."""
    height, width = pixels.shape[:2]
    return np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
