"""ImageJ ROIs: .roi files, and the ZIP archive of them that the ROI Manager saves."""

import re
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sightword.datasets.documents import MAX_LIST_BYTES, read_bytes, wrap_read_errors
from sightword.datasets.file_names import (
    PathParts,
    fold_name,
    get_stem,
    get_suffix,
    list_image_stems,
)
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.label_map import DEFAULT_CLASS
from sightword.datasets.object_names import is_uuid
from sightword.datasets.shapes import ShapeAnnotator, flatten_points
from sightword.datasets.stack_positions import (
    compute_plane_index,
    convert_imagej_position,
    create_plane_samples,
)
from sightword.images import Layout, is_system_file_name
from sightword.runtime.errors import DataError

if TYPE_CHECKING:
    from roifile import ImagejRoi

_GENERATED_NAME = re.compile(r"\d+(-\d+)*")  # a number, or the position as in 0020-0024
_DUPLICATE_NAME = re.compile(r"(.+?)(-\d+)+")  # ImageJ renames a second `cell` to `cell-1`


class _Item(NamedTuple):
    """An ROI, or one of its points."""

    label: str
    roi: ImagejRoi
    point: list[float] | None = None
    stack_position: int = 0


def read_imagej(index: DatasetIndex) -> ReaderOutput:
    """Yield each image, or plane of a stack, that has ROIs."""
    files = [f for f in index.list_files(".roi", ".zip") if is_roi_file(index.get_path(f))]
    files_by_image: dict[PathParts, list[PathParts]] = defaultdict(list)
    for file in files:
        is_single_roi = get_suffix(file[-1]) == ".roi"
        with wrap_read_errors(index.get_path(file)):
            may_guess = is_single_roi or len(files) == 1
            image = index.match_sidecar(file, list_image_stems(file[-1]), may_guess)
            if not image and len(file) > 1:  # a ZIP that was extracted to a directory of its name
                stems = list_image_stems(f"{file[-2]}.zip")
                image = index.match_sidecar(file[:-1], stems, is_single_roi)
        yield ReadResult(used_files={file})
        if image:
            files_by_image[image].append(file)
        else:
            reason = "no image has its name, as a.tif would for a_RoiSet.zip"
            yield index.create_skipped_sample(file, None, reason)
    for image, roi_files in files_by_image.items():
        with wrap_read_errors(index.get_path(roi_files[0])):
            items = list(_read_items(list(map(index.get_path, roi_files)), image[-1]))
        yield from create_plane_samples(
            index, roi_files[0], image[-1], image, items, _compute_plane_index, _add_items
        )


def is_roi_file(path: Path) -> bool:
    """Return whether `path` is a .roi file, or a ZIP archive of nothing else."""
    if get_suffix(path.name) == ".roi":
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return {get_suffix(member.filename) for member in _list_members(archive)} == {".roi"}
    except zipfile.BadZipFile:
        return False


def _list_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    files = (member for member in archive.infolist() if not member.is_dir())
    return [file for file in files if not any(map(is_system_file_name, file.filename.split("/")))]


def _read_contents(path: Path) -> list[tuple[str, bytes]]:
    if get_suffix(path.name) == ".roi":
        return [(path.name, read_bytes(path, MAX_LIST_BYTES))]
    with zipfile.ZipFile(path) as archive:
        members = _list_members(archive)
        if (size := sum(member.file_size for member in members)) > MAX_LIST_BYTES:
            limit = MAX_LIST_BYTES // 10**6
            raise DataError(f"{size:,} uncompressed bytes exceed the limit of {limit} MB")
        return [(Path(member.filename).name, archive.read(member)) for member in members]


def _read_rois(paths: list[Path], image_name: str) -> Iterator[tuple[str, ImagejRoi]]:
    """Yield each ROI with its class, which is its name unless ImageJ generated that."""
    from roifile import ImagejRoi

    named_rois = []
    for path in paths:
        with wrap_read_errors(path):
            try:
                rois = [(name, ImagejRoi.frombytes(data)) for name, data in _read_contents(path)]
            except (zipfile.BadZipFile, zlib.error, struct.error, RuntimeError, EOFError) as error:
                raise DataError(f"the file is corrupt ({error})") from None
        # `a_points.roi` is named after its image, and not after a class.
        is_sidecar = get_suffix(path.name) == ".roi" and fold_name(get_stem(image_name)) in map(
            fold_name, list_image_stems(path.name)
        )
        for name, roi in rois:
            is_unnamed = is_sidecar and roi.name in (None, "", get_stem(name))
            named_rois.append((image_name if is_unnamed else roi.name or get_stem(name), roi))
    names = {name for name, _ in named_rois}
    image_names = {fold_name(image_name), fold_name(get_stem(image_name))}
    for name, roi in named_rois:
        duplicate = _DUPLICATE_NAME.fullmatch(name)
        label = duplicate[1] if duplicate and duplicate[1] in names else name
        if _GENERATED_NAME.fullmatch(label) or is_uuid(label) or fold_name(label) in image_names:
            label = f"group {roi.group}" if roi.group else DEFAULT_CLASS
        yield label, roi


def _read_items(paths: list[Path], image_name: str) -> Iterator[_Item]:
    """Yield each ROI, but each point of a multi-point ROI, with its own counter and slice."""
    for label, roi in _read_rois(paths, image_name):
        if roi.roitype.name != "POINT":
            yield _Item(label, roi)
            continue
        points = roi.coordinates(multi=True)[0].tolist()
        counters, positions = (
            [0] * len(points) if values is None else values.tolist()
            for values in (roi.counters, roi.counter_positions)
        )
        for point, counter, position in zip(points, counters, positions, strict=True):
            prefix = "" if label == DEFAULT_CLASS else f"{label} "
            yield _Item(f"{prefix}counter {counter}" if counter else label, roi, point, position)


def _compute_plane_index(item: _Item, layout: Layout) -> int:
    """ImageJ positions start at 1, and 0 means all."""
    roi = item.roi
    if not item.stack_position and (roi.z_position or roi.t_position):
        return compute_plane_index(layout, max(roi.z_position - 1, 0), max(roi.t_position - 1, 0))
    if position := item.stack_position or roi.position:
        return convert_imagej_position(layout, position)
    raise DataError(
        f"the ROI {roi.name!r} does not specify which slice it is on; in the ROI Manager's "
        "options, associate ROIs with slices"
    )


def _add_items(items: Sequence[_Item], shapes: ShapeAnnotator) -> None:
    shapes.has_object_names = True
    for label, roi, point, _ in items:
        if point:
            shapes.add_point(label, point)
            continue
        roi_type = roi.roitype.name.lower()
        x0, y0, x1, y1 = map(float, (roi.left, roi.top, roi.right, roi.bottom))
        if roi.subpixelrect:
            x0, y0, x1, y1 = roi.xd, roi.yd, roi.xd + roi.widthd, roi.yd + roi.heightd
        try:
            rings = [flatten_points(ring.tolist()) for ring in roi.coordinates(multi=True)]
        except NotImplementedError, RuntimeError:
            shapes.skip_unknown_type(label, "curve")
            continue
        if roi.subtype.name in ("TEXT", "IMAGE"):
            shapes.skip_shape(label, "is an overlay, and not a region")
        elif roi.composite:
            shapes.add_rings(label, rings)
        elif roi_type == "rect":
            shapes.add_box(label, (x0, y0, x1, y1))
        elif roi_type == "oval":
            shapes.add_ellipse(
                label, ((x0 + x1) / 2, (y0 + y1) / 2), ((x1 - x0) / 2, (y1 - y0) / 2)
            )
        elif roi_type in ("polygon", "freehand", "traced"):
            shapes.add_polygons(label, rings)
        elif roi_type in ("line", "polyline", "freeline", "angle"):
            shapes.skip_degenerate(label, "a line")
        else:
            shapes.skip_unknown_type(label, roi_type)
