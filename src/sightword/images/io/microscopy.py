"""Reading Zeiss CZI, Leica LIF and Nikon ND2 files, with the libraries of the `microscopy` extra.

Each scene, image, stage position or unstitched tile is a series.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from itertools import product
from typing import IO, Any

import numpy as np

from sightword.images.io.calibration import clean_channel_names, make_pixel_size, parse_magnitude
from sightword.images.io.container import Container
from sightword.images.io.files import FileOpener, SharedFile, silence_decoder_log
from sightword.images.io.multi_series import join_series
from sightword.images.metadata import (
    Header,
    Layout,
    make_channel_names,
    select_stack_axes,
    validate_stack_shape,
)
from sightword.runtime.errors import ImageError

_LIBRARIES = {"CZI": "czifile", "LIF": "liffile", "ND2": "nd2"}
_LIF_MAGIC, _LIF_TEST_CODE, _LIF_TEST_CODE_OFFSET = b"\x70\0\0\0", b"\x2a", 8
_ND2_MAGIC, _LEGACY_ND2_MAGIC = b"\xda\xce\xbe\x0a", b"\0\0\0\x0c"  # the latter is JPEG 2000's
_CHANNEL_DIMENSIONS = ("C", "λ", "Λ")  # with liffile's emission and excitation wavelengths
_FRAME_DIMENSIONS = ("Y", "X", "S")
_MICROMETERS_PER_METER = 1e6

type _Coordinates = Mapping[str, int]  # zero-based, by dimension


@dataclass(frozen=True)
class _Acquisition:
    """An N-dimensional image, as a library describes it.

    Attributes:
        name: For messages.
        sizes: The length of each dimension, by the library's code.
        dtype: The type of the samples.
        read_frame: Returns the samples at all coordinates but `_FRAME_DIMENSIONS`, with shape
            (height, width) or (height, width, RGB). Pixels that were not acquired are masked.
        channel_names: As stated.
        steps: The sampling interval of X, Y and Z in micrometers, and of T in seconds.
        read_time: Returns the time in seconds at the given coordinates, if the file records it.
        has_gaps: Whether `read_frame` may mask pixels.
    """

    name: str
    sizes: Mapping[str, int]
    dtype: np.dtype
    read_frame: Callable[[_Coordinates], np.ndarray]
    channel_names: Sequence[str] = ()
    steps: Mapping[str, float] = field(default_factory=dict)
    read_time: Callable[[_Coordinates], float] | None = None
    has_gaps: bool = False


def detect_microscopy_format(file: IO[bytes], name: str) -> str | None:
    """Return "CZI", "LIF" or "ND2" for the content of `file`, whose name is `name`; else None."""
    file.seek(0)
    prefix = file.read(16)
    if prefix.startswith(b"ZISRAWFILE"):
        return "CZI"
    if prefix.startswith(_LIF_MAGIC) and prefix[_LIF_TEST_CODE_OFFSET:].startswith(_LIF_TEST_CODE):
        return "LIF"
    is_legacy_nd2 = prefix.startswith(_LEGACY_ND2_MAGIC) and name.lower().endswith(".nd2")
    return "ND2" if is_legacy_nd2 or prefix.startswith(_ND2_MAGIC) else None


def open_microscopy_file(open_file: FileOpener, file_format: str) -> Container:
    """Read the metadata of a file in the `file_format` that `detect_microscopy_format` returned.

    Raises:
        ImageError: If the format's library is not installed, or the file has no readable image.
    """
    try:
        library = import_module(_LIBRARIES[file_format])
    except ImportError:
        raise ImageError(
            f"reading {file_format} files needs Sightword's microscopy extra: "
            f'pip install "sightword[microscopy]", or pip install {_LIBRARIES[file_format]}'
        ) from None
    silence_decoder_log(library.__name__)
    describe = {"CZI": _describe_czi, "LIF": _describe_lif, "ND2": _describe_nd2}[file_format]
    file, series = SharedFile(open_file), []
    notices: list[str] = []
    with file.connect():
        for acquisition in describe(library, file, notices):
            if min(acquisition.sizes.get(axis, 1) for axis in "YX") < 2:
                notices.append(f"skipping {acquisition.name}, which is not a scan in X and Y")
                continue
            known = (*_CHANNEL_DIMENSIONS, *_FRAME_DIMENSIONS, "T", "Z")
            positions = {code: n for code, n in acquisition.sizes.items() if code not in known}
            validate_stack_shape("P", [math.prod(positions.values())])
            for position in _iter_coordinates(positions):
                series.append(_MicroscopySeries(file, file_format, acquisition, position))
    return join_series(series, notices)


def _iter_coordinates(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    return (dict(zip(sizes, key, strict=True)) for key in product(*map(range, sizes.values())))


class _MicroscopySeries(Container):
    """The frames and slices of an acquisition at one `position` of its other dimensions."""

    def __init__(
        self, file: SharedFile, file_format: str, acquisition: _Acquisition, position: _Coordinates
    ) -> None:
        self._file, self._acquisition, self._position = file, acquisition, position
        sizes, steps = acquisition.sizes, acquisition.steps
        self._channel_sizes = {code: sizes[code] for code in _CHANNEL_DIMENSIONS if code in sizes}
        channel_count, sample_count = math.prod(self._channel_sizes.values()), sizes.get("S", 1)
        is_color = channel_count == 1 and sample_count >= 3
        band_count = channel_count * min(sample_count, 3)
        lengths = [sizes.get("T", 1), sizes.get("Z", 1)]
        validate_stack_shape("TZC", [*lengths, band_count])
        names = clean_channel_names(acquisition.channel_names)
        self.header = Header(
            (sizes["X"], sizes["Y"]),
            file_format,
            is_high_bit_depth=acquisition.dtype != np.uint8,
            may_have_nodata=acquisition.has_gaps,
            channel_names=(
                names if len(names) == band_count else make_channel_names(band_count, is_color)
            ),
            is_color=is_color,
            is_float=acquisition.dtype.kind == "f",
        )
        axes, shape = select_stack_axes("TZ", lengths)
        pixel_size = make_pixel_size(steps.get("X"), steps.get("Y"))
        self.layout = Layout(
            self.header.size,
            axes,
            shape,
            self.header.channel_names,
            pixel_size,
            parse_magnitude(steps.get("Z")) if pixel_size and "Z" in axes else None,
            parse_magnitude(steps.get("T")) if "T" in axes else None,
        )

    def read_plane(self, index: int) -> np.ndarray:
        """Decode one plane, with shape (height, width, channels). Gaps in a mosaic are masked."""
        position = {**self._position, **self.layout.get_plane_position(index)}
        with self._file.connect():
            frames = [
                np.atleast_3d(self._acquisition.read_frame(position | channel))[..., :3]
                for channel in _iter_coordinates(self._channel_sizes)
            ]
        concatenate: Any = np.ma.concatenate if any(map(np.ma.isMA, frames)) else np.concatenate
        return np.asanyarray(concatenate(frames, axis=2))

    def read_valid_mask(self, index: int) -> np.ndarray | None:
        """Return a mask that is False between the tiles of a mosaic, or None without gaps."""
        is_valid = ~np.ma.getmaskarray(self.read_plane(index)).all(axis=2)
        return None if is_valid.all() else is_valid

    def get_timestamp(self, index: int) -> float | None:
        """Return the recorded time of a plane's frame, or else one from the frame interval."""
        frame = self.layout.get_plane_position(index).get("T")
        if frame is None or not (read_time := self._acquisition.read_time):
            return super().get_timestamp(index)
        return read_time({**self._position, "T": frame}) - read_time({**self._position, "T": 0})


def _describe_czi(czifile: Any, file: SharedFile, notices: list[str]) -> Iterator[_Acquisition]:
    czi = czifile.CziFile(file, squeeze=False)
    attachments = {attachment.attachment_entry.name for attachment in czi.attachments()}
    if names := sorted(attachments & {"Label", "SlidePreview"}):
        notices.append(f"skipping the associated images {', '.join(names)}")
    for scene in czi.scenes.values():
        starts = dict(zip(scene.dims, scene.start, strict=True))
        outer = [code for code in scene.dims if code not in _FRAME_DIMENSIONS]
        # czifile's own selection scans all subblocks for each plane.
        subblocks = defaultdict(list)
        for entry in scene.directory_entries:
            entry_starts = dict(zip(entry.dims, entry.start, strict=True))
            subblocks[tuple(entry_starts[code] - starts[code] for code in outer)].append(entry)
        steps = {code: step * _MICROMETERS_PER_METER for code, step in scene.coord_scales.items()}
        first_channel, times = starts.get("C", 0), czi.timestamps
        acquisition = _Acquisition(
            scene.name,
            scene.sizes,
            scene.dtype,
            partial(_read_czi_frame, partial(czifile.CziImage, czi), scene, outer, subblocks),
            list(scene.channels)[first_channel : first_channel + scene.sizes.get("C", 1)],
            steps | {"T": scene.coord_scales.get("T")},
            has_gaps=any(len(entries) > 1 for entries in subblocks.values())
            or len(subblocks) < math.prod(scene.sizes[code] for code in outer),
        )
        first_frame = starts.get("T", 0)
        if times is not None and len(times) >= first_frame + scene.sizes.get("T", 1):
            read_time = partial(_get_frame_time, times[first_frame:], {"T": len(times)})
            acquisition = replace(acquisition, read_time=read_time)
        yield acquisition


def _read_czi_frame(
    make_image: Any, scene: Any, outer: list[str], subblocks: dict, coordinates: _Coordinates
) -> np.ndarray:
    left, top, width, height = scene.bbox
    shape = (height, width, scene.sizes.get("S", 1))
    if not (entries := subblocks.get(tuple(coordinates.get(code, 0) for code in outer))):
        return np.ma.MaskedArray(np.zeros(shape, scene.dtype), True)  # a channel skips this plane
    image = make_image(tuple(entries), roi=scene.bbox, pixeltype=scene.pixeltype)
    values, is_gap = image.asarray(maxworkers=1).reshape(shape), np.ones(shape, bool)
    for entry in entries:
        x, y = (entry.dims.index(axis) for axis in "XY")
        is_gap[entry.start[y] - top :, entry.start[x] - left :][
            : entry.shape[y], : entry.shape[x]
        ] = False
    return np.ma.MaskedArray(values, is_gap) if is_gap.any() else np.asarray(values)


def _get_frame_time(times: np.ndarray, sizes: _Coordinates, coordinates: _Coordinates) -> float:
    return float(times[_ravel_coordinates(coordinates, sizes)])


def _ravel_coordinates(coordinates: _Coordinates, sizes: _Coordinates) -> int:
    index = 0
    for code, length in sizes.items():
        index = index * length + coordinates.get(code, 0)
    return index


def _describe_lif(liffile: Any, file: SharedFile, notices: list[str]) -> Iterator[_Acquisition]:
    for image in liffile.LifFile(file).images:
        try:
            if image.is_flim or image.memory_block.frames:
                raise ValueError("it holds lifetime histograms, or refers to other files")
            sizes, dtype, coordinates = image.sizes, image.dtype, image.coords
        except (LookupError, ValueError) as error:
            notices.append(f"skipping {image.name} ({error})")
            continue
        steps = {
            code: float(values[1] - values[0]) * (1 if code == "T" else _MICROMETERS_PER_METER)
            for code in "XYZT"
            if len(values := coordinates.get(code, ())) > 1
        }
        outer = {code: n for code, n in sizes.items() if code not in _FRAME_DIMENSIONS}
        read_time, stamps = None, image.timestamps
        if stamps is not None and len(stamps) == math.prod(outer.values()):
            times = (stamps - stamps[0]) / np.timedelta64(1, "s")
            read_time = partial(_get_frame_time, times, outer)
        names = coordinates.get("C", ())
        read_frame = partial(_read_lif_frame, image)
        yield _Acquisition(image.name, sizes, dtype, read_frame, names, steps, read_time)


def _read_lif_frame(image: Any, coordinates: _Coordinates) -> np.ndarray:
    frame = np.asarray(image.frame(**coordinates))
    return frame.swapaxes(0, 1) if image.dims.index("X") < image.dims.index("Y") else frame


def _describe_nd2(nd2: Any, file: SharedFile, notices: list[str]) -> Iterator[_Acquisition]:
    reader = nd2.ND2File(file)
    sizes = dict(reader.sizes)
    loops = {code: n for code, n in sizes.items() if code not in ("C", *_FRAME_DIMENSIONS)}
    channels = reader.metadata.channels or []
    steps = {}
    if channels:
        volume = channels[0].volume
        calibration = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True)
        steps = {axis: step for axis, step, is_calibrated in calibration if is_calibrated}
    for loop in reader.experiment:
        if loop.type == "TimeLoop":
            steps["T"] = (loop.parameters.periodMs or loop.parameters.periodDiff.avg) / 1000

    def get_frame_index(coordinates: _Coordinates) -> int:
        index = _ravel_coordinates(coordinates, loops)
        if index >= reader.attributes.sequenceCount:  # nd2 would return zeros
            raise ImageError(f"the acquisition ended before frame {index}")
        return index

    def read_frame(coordinates: _Coordinates) -> np.ndarray:
        shape = [sizes.get(code, 1) for code in "CYXS"]
        frame = reader.read_frame(get_frame_index(coordinates)).reshape(shape)
        return np.asarray(frame[coordinates.get("C", 0), ..., ::-1])  # color is stored as BGR

    def read_time(coordinates: _Coordinates) -> float:
        with file.connect():
            metadata = reader.frame_metadata(get_frame_index(coordinates))
        return float(metadata.channels[0].time.relativeTimeMs / 1000)

    names = [channel.channel.name for channel in channels]
    has_times = not reader.is_legacy
    yield _Acquisition(
        "the image", sizes, reader.dtype, read_frame, names, steps, read_time if has_times else None
    )
