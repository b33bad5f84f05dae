"""Writing test videos with the options that cameras and editors use."""

from fractions import Fraction
from pathlib import Path

import av


def save_video(
    path,
    frames,
    milliseconds=None,
    codec="libx264",
    pixel_format="yuv420p",
    prepare=lambda stream: None,
    muxing=None,
    **conversion,
):
    """Write at 10 fps, or at the timestamps `milliseconds`. `prepare` may modify the stream."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tick = Fraction(1, 1000 if milliseconds else 10)
    with av.open(str(path), "w", container_options=muxing or {}) as container:
        options = {"crf": "8", "preset": "veryfast"} if codec == "libx264" else {}
        stream = container.add_stream(codec, 10, options)
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.time_base, encoder.thread_count = pixel_format, tick, 1
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels).reformat(format=pixel_format, **conversion)
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, tick
            if not index:
                encoder.width, encoder.height = frame.width, frame.height
                encoder.colorspace, encoder.color_range = frame.colorspace, frame.color_range
                prepare(stream)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)
