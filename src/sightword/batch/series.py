"""Stacks and videos: selecting their planes, linking objects across slices, and writing stacks."""

import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, groupby, islice, repeat, starmap
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import IO, Any

import numpy as np

from sightword.batch.results import Result, Row
from sightword.images import Picture, PixelSize, Planes
from sightword.images.io.tiff_writer import StackMetadata, write_series_stacks, write_stack
from sightword.images.io.video import write_video
from sightword.model import Model
from sightword.runtime.errors import ImageError
from sightword.runtime.parallel import ordered_map
from sightword.runtime.progress import logger, track_progress
from sightword.tasks.detection import Detection
from sightword.tasks.detection.volumes import (
    SectionChain,
    compute_enclosing_box,
    compute_volume,
    get_largest_section,
    link_sections,
)

VOLUME_FIELDS = ("volume", "voxels", "z0", "z1", "centroid_z")

_FADE_IN_FRAMES = 50  # skipped when choosing a representative frame
_MIN_DRAWING_SIDE_PIXELS = 480  # leaves room for text
_MAX_DRAWING_SIDE_PIXELS = 1920  # all video players accept it

_ASSUMED_SLICES_NOTICE = (
    "They are taken for slices, and objects that overlap in them count once. "
    "If they are time points, add --axes TYX."
)
_ASSUMED_FRAMES_NOTICE = (
    "Its objects last from the first page to the last, as in a time series, so each page is "
    "counted on its own. If they are slices, add --axes ZYX."
)
_DEFAULT_SPACING_NOTICE = (
    "the slice spacing is taken as 1, which ImageJ omits. If the depth was never calibrated, set "
    "the voxel depth in Image > Properties."
)

type _Stack = tuple[Iterable[np.ndarray], StackMetadata]


class Series:
    """Every `step`th frame with all its slices or, without a T axis, every `step`th slice.

    Args:
        planes: The file.
        step: The stride, at least 1.
        number: Restricts the selection to this entry of `planes.layout.series`.
    """

    def __init__(self, planes: Planes, step: int, number: int | None = None) -> None:
        self.planes, self._step = planes, step
        self.layout = planes.layout if number is None else planes.layout.series[number]
        self._first_index = 0 if number is None else planes.layout.series_starts[number]
        self._frame_step, self.slice_step = (step, 1) if "T" in self.layout.axes else (1, step)
        position_step = step if self.layout.axes == "P" else 1
        self._axis_steps = {"T": self._frame_step, "Z": self.slice_step, "P": position_step}
        self.slice_count = math.ceil((self.layout.get_axis_length("Z") or 1) / self.slice_step)

    @property
    def plane_count(self) -> int:
        """The number of selected planes according to the header, or 0 if it gives none."""
        return math.prod(
            math.ceil((self.layout.get_axis_length(axis) or 0) / self._axis_steps[axis])
            for axis in self.layout.axes
        )

    @property
    def indices(self) -> range:
        """The indices in the file of all planes of a stack, selected or not."""
        return range(self._first_index, self._first_index + (self.layout.plane_count or 0))

    def get_part(self, index: int) -> Series:
        """Return the planes that share their size and calibration with the plane `index`."""
        return self

    def split_items[Item](self, items: Iterable[Item]) -> Iterator[tuple[Series, Iterator[Item]]]:
        """Group one item per selected plane by `get_part`. Consume each group before the next."""
        yield self, iter(items)

    def is_selected(self, index: int) -> bool:
        """Return whether the plane at `index` in the file is processed."""
        position = self.layout.get_plane_position(index - self._first_index)
        return not any(value % self._axis_steps[axis] for axis, value in position.items())

    def iter_planes(self, start: int = 0) -> Iterator[Picture]:
        """Yield the selected planes from number `start`. A truncated file raises `ImageError`."""
        if len(self.layout.axes) == 1:
            return self.planes.every(self._step, start * self._step)
        return islice(
            (plane for plane in self.planes if self.is_selected(plane.index)), start, None
        )

    def read_representative_plane(self) -> Picture:
        """Return the middle slice or a later frame, since the first plane may be blank."""
        index = self._first_index + (self.layout.get_axis_length("Z") or 0) // 2
        if self.layout.is_video:
            index = min((self.layout.plane_count or 0) // 2, _FADE_IN_FRAMES)
        try:
            return next(self.planes.every(1, index))
        except ImageError, StopIteration:  # the file is truncated before that plane
            return next(self.planes.every(1, self._first_index))

    def build_metadata(self, plane_count: int) -> StackMetadata:
        """Describe a stack of the first `plane_count` planes. Stage positions become frames."""
        layout, slice_count = self.layout, min(self.slice_count, plane_count)
        return StackMetadata(
            math.ceil(plane_count / slice_count),
            slice_count,
            layout.pixel_size,
            layout.slice_spacing and layout.slice_spacing * self.slice_step,
            layout.frame_interval and layout.frame_interval * self._frame_step,
            [] if layout.is_video else self.planes[self._first_index].read_geotiff_tags(),
        )


class MixedSeries(Series):
    """The selected planes of a file whose images differ in size, channels or calibration.

    An image that `validate` rejects is skipped, and reported by an `ImageError` after the others.
    """

    def __init__(self, planes: Planes, step: int, validate: Callable[[Picture], object]) -> None:
        super().__init__(planes, step)
        self.parts = [Series(planes, step, n) for n in range(len(planes.layout.series))]
        self._errors: dict[Series, ImageError] = {}
        for part in self.parts:
            try:
                validate(planes[part.indices[0]])
            except ImageError as error:
                self._errors[part] = error

    @property
    def plane_count(self) -> int:
        """The number of selected planes in the accepted images."""
        return sum(part.plane_count for part in self.parts if part not in self._errors)

    def get_part(self, index: int) -> Series:
        """Return the image of the plane `index`."""
        return self.parts[self.layout.get_plane_position(index)["P"]]

    def split_items[Item](self, items: Iterable[Item]) -> Iterator[tuple[Series, Iterator[Item]]]:
        """Group one item per selected plane by image. Consume each group before the next."""
        accepted = (part for part in self.parts if part not in self._errors)
        parts = itertools.chain.from_iterable(repeat(part, part.plane_count) for part in accepted)
        for part, pairs in groupby(zip(items, parts, strict=False), itemgetter(1)):
            yield part, map(itemgetter(0), pairs)

    def is_selected(self, index: int) -> bool:
        """Return whether the plane at `index` in the file is processed."""
        return (part := self.get_part(index)) not in self._errors and part.is_selected(index)

    def iter_planes(self, start: int = 0) -> Iterator[Picture]:
        """Yield the selected planes from number `start`, and then report any rejected images."""
        yield from islice((p for p in self.planes if self.is_selected(p.index)), start, None)
        if self._errors:
            numbers = ", ".join(str(n) for n, p in enumerate(self.parts, 1) if p in self._errors)
            cause = str(next(iter(self._errors.values()))).removeprefix(f"{self.planes.name}: ")
            noun = "image" if len(self._errors) == 1 else "images"
            raise ImageError(
                f"{self.planes.name}: skipped {noun} {numbers} of {len(self.parts)}: {cause}"
            )


def select_planes(planes: Planes, step: int, validate: Callable[[Picture], object]) -> Series:
    """Select the planes of a file that a batch processes.

    Args:
        planes: The file.
        step: The stride, at least 1.
        validate: Raises `ImageError` for a plane that the model cannot read.

    Returns:
        A `MixedSeries` if the layouts of the file's images differ, and otherwise a `Series`.
    """
    layouts = set(planes.layout.series)
    is_mixed = len(layouts) > 1 or any("P" in layout.axes for layout in layouts)
    return MixedSeries(planes, step, validate) if is_mixed else Series(planes, step)


@dataclass(frozen=True)
class ProcessedSeries:
    """A series whose first `plane_count` planes are processed and stored in the checkpoint.

    Attributes:
        iter_results: Yields the result of each plane.
        iter_arrays: Yields the array with the given name of each plane.
    """

    series: Series
    plane_count: int
    model: Model
    iter_results: Callable[[], Iterator[Result]]
    iter_arrays: Callable[[str], Iterator[np.ndarray]]

    def write_stack(
        self, path: Path, planes: Iterable[np.ndarray], max_value: int, fill: float, **options: Any
    ) -> None:
        """Write a TIFF stack, with `fill` in the slices missing from a truncated last frame."""
        planes = track_progress(planes, "Writing", self.plane_count)
        stacks = (
            (_pad_stack(group, metadata, fill), metadata)
            for _, group, metadata in self._split_stacks(planes)
        )
        self._write_stacks(path, stacks, max_value, **options)

    def write_label_stack(
        self, path: Path, planes: Iterable[np.ndarray], max_value: int, fill: int, **options: Any
    ) -> None:
        """Write label planes. For a stack, skipped planes get `fill` to align with the input."""
        series, output = self.series, self
        if not series.layout.is_video:
            indices = list(filter(series.is_selected, series.indices))
            is_complete = self.plane_count == len(indices)
            end = len(series.planes) if is_complete else indices[self.plane_count - 1] + 1
            all_planes = select_planes(series.planes, 1, lambda plane: None)
            output = replace(self, series=all_planes, plane_count=end)
            planes = _fill_skipped_planes(planes, series, end, fill)
        output.write_stack(path, planes, max_value, fill, **options)

    def write_drawings[Prediction](
        self,
        path: Path,
        draw: Callable[[Picture, Prediction, int], np.ndarray],
        predictions: Iterable[Prediction],
    ) -> None:
        """Write `draw(plane, prediction, max_side)` of each plane, as a video or as a stack."""

        def draw_frame(pair: tuple[Prediction, Picture]) -> tuple[np.ndarray, float]:
            prediction, plane = pair
            pixels = draw(self.model.open_image(plane), prediction, _get_drawing_side(plane.size))
            return pixels, plane.time or 0.0

        def build_stack(part: Series, frames: Any, metadata: StackMetadata) -> _Stack:
            factor = max(part.layout.size) / _get_drawing_side(part.layout.size)
            size = metadata.pixel_size
            size = size and PixelSize(size.width * factor, size.height * factor, size.unit)
            planes = _pad_stack((pixels for pixels, _ in _match_first_shape(frames)), metadata, 0)
            return planes, replace(metadata, pixel_size=size, geotiff_tags=())

        # With the predictions first, zip stops before it reads past the end of a truncated file.
        pairs = zip(predictions, self.series.iter_planes(), strict=False)
        drawings = track_progress(ordered_map(draw_frame, pairs), "Drawing", self.plane_count)
        if self.series.layout.is_video:
            interval = self.series.build_metadata(self.plane_count).frame_interval
            write_video(path, _match_first_shape(drawings), interval or 1.0)
        else:
            self._write_stacks(path, starmap(build_stack, self._split_stacks(drawings)), 255)

    def _split_stacks[Item](
        self, items: Iterable[Item]
    ) -> Iterator[tuple[Series, Iterator[Item], StackMetadata]]:
        remaining_count = self.plane_count
        for part, group in self.series.split_items(items):
            is_whole_file = part is self.series  # a video's own count is only an estimate
            plane_count = (
                remaining_count if is_whole_file else min(part.plane_count, remaining_count)
            )
            remaining_count -= plane_count
            yield part, group, part.build_metadata(plane_count)

    def _write_stacks(
        self, path: Path, stacks: Iterator[_Stack], max_value: int, **options: Any
    ) -> None:
        if isinstance(self.series, MixedSeries):
            write_series_stacks(path, stacks, **options)
        else:
            write_stack(path, *next(stacks), max_value, **options)


def _get_drawing_side(size: tuple[int, int]) -> int:
    return min(max(*size, _MIN_DRAWING_SIDE_PIXELS), _MAX_DRAWING_SIDE_PIXELS)


def _pad_stack(
    planes: Iterable[np.ndarray], metadata: StackMetadata, fill: float
) -> Iterator[np.ndarray]:
    missing_count = metadata.frame_count * metadata.slice_count
    for plane in planes:
        yield plane
        missing_count -= 1
    yield from repeat(np.full_like(plane, fill), missing_count)


def _fill_skipped_planes(
    planes: Iterable[np.ndarray], series: Series, end: int, fill: int
) -> Iterator[np.ndarray]:
    remaining = iter(planes)
    first_plane = next(remaining)
    remaining = itertools.chain([first_plane], remaining)
    for index in range(end):
        if series.is_selected(index):
            yield next(remaining)
        else:
            yield np.full(series.get_part(index).layout.size[::-1], fill, first_plane.dtype)


def _match_first_shape(
    frames: Iterable[tuple[np.ndarray, float]],
) -> Iterator[tuple[np.ndarray, float]]:
    """Crop or pad frames to the shape of the first, since a legend's line count may vary."""
    shape = None
    for pixels, time in frames:
        shape = shape or pixels.shape
        padding = [(0, max(a - b, 0)) for a, b in zip(shape, pixels.shape, strict=True)]
        yield np.pad(pixels[: shape[0], : shape[1]], padding, constant_values=255), time


def assign_object_ids(results: Iterable[Result], series: Series) -> Iterator[Result]:
    """Number the detections from 1 through the file, merging those of one object in a z-stack.

    An ID therefore identifies one object in the file's instance mask stack.
    """
    object_ids = count(1)
    if any(layout.has_default_spacing for layout in series.layout.series or [series.layout]):
        logger.info("%s: %s", series.planes.name, _DEFAULT_SPACING_NOTICE)
    for part, group in series.split_items(results):
        if "Z" in part.layout.axes:
            yield from _link_volumes(group, part, object_ids)
        else:
            yield from _number_detections(group, object_ids)


def _link_volumes(
    remaining: Iterator[Result], series: Series, object_ids: Iterator[int]
) -> Iterator[Result]:
    while True:
        with tempfile.TemporaryFile("w+", encoding="ascii") as file:
            volume = _SpooledVolume(file, islice(remaining, series.slice_count))
            if not volume.slice_count:
                return
            chains = sorted(link_sections(map(_decode_detections, volume)), key=get_largest_section)
            if series.layout.has_explicit_axes or _infer_is_z_stack(volume, chains, series):
                objects = {next(object_ids): chain for chain in chains}
                yield from _merge_sections(volume, objects, series)
            else:
                yield from _number_detections(volume, object_ids)


class _SpooledVolume:
    """The results of one volume's slices, spooled to a file because they are read repeatedly."""

    def __init__(self, file: IO[str], slices: Iterable[Result]) -> None:
        self._file, self.slice_count = file, 0
        for result in slices:
            print(result.to_json(), file=file)
            self.slice_count += 1

    def __iter__(self) -> Iterator[Result]:
        self._file.seek(0)
        return map(Result.from_json, self._file)


def _number_detections(results: Iterable[Result], object_ids: Iterator[int]) -> Iterator[Result]:
    for result in results:
        yield replace(result, rows=[row | {"object": next(object_ids)} for row in result.rows])


def _decode_detections(result: Result) -> list[Detection]:
    regions = (annotation.region for annotation in result.decode_annotations())
    return [
        Detection(region.box, row["label"], row["view"], row["confidence"], region.mask())
        for row, region in zip(result.rows, regions, strict=True)
    ]


def _infer_is_z_stack(volume: _SpooledVolume, chains: list[SectionChain], series: Series) -> bool:
    """Classify pages without axes: objects end inside a z-stack, but span a time series."""
    spanning_area = ending_area = 0  # areas, not counts: small false positives flicker in both
    for chain in chains:
        area = sum(section.area for section in chain)
        if chain[-1].z - chain[0].z + 1 == volume.slice_count:
            spanning_area += area
        else:
            ending_area += area
    is_z_stack = spanning_area <= ending_area
    notice = _ASSUMED_SLICES_NOTICE if is_z_stack else _ASSUMED_FRAMES_NOTICE
    logger.warning("%s does not say what its pages are. %s", series.planes.name, notice)
    return is_z_stack


def _merge_sections(
    volume: _SpooledVolume, objects: dict[int, SectionChain], series: Series
) -> Iterator[Result]:
    """Yield the slices' results, with each object's row in the slice of its largest section."""
    ids_by_section = {(s.z, s.rank): key for key, chain in objects.items() for s in chain}
    measurements: dict[int, Row] = {}
    open_objects: dict[int, list[Row]] = defaultdict(list)
    for z, result in enumerate(volume):
        for rank, row in enumerate(result.rows):
            if object_id := ids_by_section.get((z, rank)):
                open_objects[object_id].append(row)
                if (chain := objects[object_id])[-1].z == z:
                    sections = open_objects.pop(object_id)
                    measurements[object_id] = _measure_object(sections, chain, series)
    for z, result in enumerate(volume):
        ranks = [rank for rank in range(len(result.rows)) if (z, rank) in ids_by_section]
        sections = [result.rows[rank] | {"object": ids_by_section[z, rank]} for rank in ranks]
        rows = [
            section | measurements.pop(section["object"])
            for section in sections
            if get_largest_section(objects[section["object"]]).z == z
        ]
        yield replace(
            result,
            rows=rows,
            sections=sections,
            encoded_masks=[result.encoded_masks[rank] for rank in ranks],
            volume_continues=z + 1 < volume.slice_count,
        )


def _measure_object(sections: list[Row], chain: SectionChain, series: Series) -> Row:
    """Return the fields of an object's row that aggregate all its sections."""
    layout, areas = series.layout, [section.area for section in chain]
    voxel_count = sum(areas) * series.slice_step  # each slice represents the skipped ones too
    spacing = layout.slice_spacing if layout.pixel_size else 1

    def average_by_area(values: Iterable[float | None]) -> float | None:
        pairs = [pair for pair in zip(values, areas, strict=True) if pair[0] is not None]
        return fmean(*zip(*pairs, strict=True)) if pairs else None

    return {
        "confidence": max(section.confidence for section in chain),
        "box": list(compute_enclosing_box([row["box"] for row in sections])),
        **{
            field: list(map(average_by_area, zip(*(row[field] for row in sections), strict=True)))
            for field in ("centroid", "mean_intensity")
        },
        "volume": compute_volume(voxel_count, layout),
        "voxels": voxel_count,
        "z0": sections[0]["z"],
        "z1": sections[-1]["z"] + 1,
        "centroid_z": spacing and average_by_area(row["z"] * spacing for row in sections),
    }
