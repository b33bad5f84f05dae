"""Detects the label format at a path, and runs its reader."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sightword.datasets.batch_outputs import find_unedited_outputs
from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import (
    ARCHIVE_SUFFIXES,
    CSV_SUFFIXES,
    SPLITS,
    YAML_SUFFIXES,
    find_split_in_name,
    format_path,
    get_suffix,
    is_image_directory,
    is_label_directory,
    match_sibling_splits,
    parse_split_name,
    strip_mask_suffix,
)
from sightword.datasets.formats.anomaly_masks import read_anomaly_directories
from sightword.datasets.formats.anomaly_table import read_anomaly_tables
from sightword.datasets.formats.cell_counter import read_cell_counter
from sightword.datasets.formats.class_directories import read_class_directories
from sightword.datasets.formats.coco import read_coco
from sightword.datasets.formats.csv_labels import (
    read_csv_labels,
)
from sightword.datasets.formats.cvat import read_cvat
from sightword.datasets.formats.dotdotgoose import read_dotdotgoose
from sightword.datasets.formats.fiftyone import read_fiftyone
from sightword.datasets.formats.imagej import is_roi_file, read_imagej
from sightword.datasets.formats.label_studio import read_label_studio
from sightword.datasets.formats.labelme import read_labelme
from sightword.datasets.formats.masks_with_points import read_masks_and_points
from sightword.datasets.formats.object_table import read_object_tables
from sightword.datasets.formats.qupath import read_qupath
from sightword.datasets.formats.via import read_via
from sightword.datasets.formats.voc import read_voc
from sightword.datasets.formats.yolo import open_yolo_config, read_yolo
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.label_map import LABEL_MAP_FILENAME, TEXT_LABEL_MAP_FILENAMES
from sightword.datasets.samples import Dataset
from sightword.datasets.splits import apply_split_lists, resolve_split
from sightword.datasets.unread_labels import (
    build_unsupported_error,
    find_unread_label_files,
    may_label_all_splits,
    validate_class_directories,
)
from sightword.images import is_image_name, is_system_file_name
from sightword.images.io.files import VIDEO_SUFFIXES
from sightword.runtime.errors import DataError
from sightword.runtime.progress import suppress_thread_logging

# In order of precedence. Class directories come last, since nearly any directory matches them.
_READERS: dict[str, Callable[[DatasetIndex], ReaderOutput]] = {
    "objects": read_object_tables,
    "coco": read_coco,
    "cvat": read_cvat,
    "labelme": read_labelme,
    "voc": read_voc,
    "yolo": read_yolo,
    "visa": read_anomaly_tables,
    "mvtec": read_anomaly_directories,
    "masks": read_masks_and_points,
    "labelstudio": read_label_studio,
    "via": read_via,
    "qupath": read_qupath,
    "imagej": read_imagej,
    "cellcounter": read_cell_counter,
    "dotdotgoose": read_dotdotgoose,
    "fiftyone": read_fiftyone,
    "csv": read_csv_labels,
}
_SUPPORTED_FORMATS = (
    "a directory of images for each class; images/ with masks/ and labelmap.txt; or a COCO, VOC, "
    "YOLO, LabelMe, CVAT, Label Studio, VIA, QuPath, ImageJ, DotDotGoose, FiftyOne or CSV "
    "export with its images"
)
SEGMENT_EXTRAS = ("overlays", "geotiffs", "areas.csv")  # what `segment` writes beside its masks


@dataclass(frozen=True)
class DetectedLabels:
    """The output of the reader whose format matched."""

    dataset_format: str
    index: DatasetIndex
    result: ReadResult


def detect_format(path: Path) -> str | None:
    """Detect the label format of a directory, ignoring Sightword's unedited outputs in it.

    Args:
        path: Directory or label file.

    Returns:
        The name of the format, such as "coco", or None if `path` is not labeled data.
    """
    with suppress(DataError), wrap_read_errors(path), suppress_thread_logging():
        index, _ = _open_index(path, "train")
        if labels := _try_readers(index.exclude_files(find_unedited_outputs(index))):
            return labels.dataset_format
    return None


def detect_labels(
    path: Path, split: str, known_classes: Collection[str], axes: str | None
) -> tuple[DetectedLabels, Dataset]:
    """Return the labels at `path`, and an empty dataset that records what was excluded so far."""
    if not path.exists():
        raise DataError("no such file or directory")
    if path.is_file() and is_image_name(path.name):
        raise DataError(f"got one image, but labeled data is {_SUPPORTED_FORMATS}")
    if path.is_file() and path.name.lower().endswith(YAML_SUFFIXES):
        return _read_yolo_config_labels(path, split), Dataset([], str(path))
    index, dataset = _open_index(path, split)
    index = replace(index, known_classes=known_classes, axes=axes)
    # Unedited outputs are read only if nothing else labels the images.
    outputs = set() if index.scope else find_unedited_outputs(index)
    if outputs and (labels := _try_readers(index.exclude_files(outputs))):
        dataset.skipped.append(
            f"{index.get_path(min(outputs))}: a result of Sightword; "
            "to learn from results, give their folder or file as the data"
        )
    else:
        labels = _run_readers(index, dataset.split)
    result = apply_split_lists(labels.index, labels.result, labels.dataset_format)
    return replace(labels, result=result), dataset


def _read_yolo_config_labels(path: Path, split: str) -> DetectedLabels:
    """Read what a data.yaml selects, regardless of the other files beside it."""
    index, config, splits = open_yolo_config(path, split)
    result = ReadResult(used_files={(path.name,)})
    result.accumulate(read_yolo(index, config, splits))
    if not result.samples or (split in splits and all(s.split != split for s in result.samples)):
        raise DataError(
            "no YOLO labels were found for its images; those of images/a.jpg belong in labels/a.txt"
        )
    return DetectedLabels(
        "yolo", index, result if splits else apply_split_lists(index, result, "yolo")
    )


def _run_readers(index: DatasetIndex, split: str | None = None) -> DetectedLabels:
    """Return the output of the first reader that yields samples. Each runs at most once."""
    result, readers = ReadResult(), iter(_READERS.items())
    for dataset_format, read in readers:
        result.accumulate(read(index))
        if result.samples:
            result.skip_reasons |= index.get_parse_failures()
            _validate_other_label_files(index, result, (read for _, read in readers))
            return DetectedLabels(dataset_format, index, result)
    result.skip_reasons |= index.get_parse_failures()
    if file := next(find_unread_label_files(index, result, None), None):
        raise build_unsupported_error(file)
    top_levels = {file[0] for file in index.images} - set(SEGMENT_EXTRAS)
    if top_levels == {"masks"} and (LABEL_MAP_FILENAME,) in index.files:
        raise DataError("found masks without their images; put the images in images/")
    if not index.scope:
        result.accumulate(read_class_directories(index, result.stray_masks))
    if result.samples:
        validate_class_directories(index, result)
        return DetectedLabels("crops", index, result)
    location = f" in the {split} split" if split else ""
    raise DataError(f"no labeled images were found{location}; {_diagnose_failure(index, result)}")


def _try_readers(index: DatasetIndex) -> DetectedLabels | None:
    """Return None instead of raising, and for a single directory of images."""
    with suppress(DataError):
        labels = _run_readers(index)
        samples = (sample.load([]) for sample in labels.result.samples)
        if labels.dataset_format != "crops" or len({s.annotate for s in samples if s}) > 1:
            return labels
    return None


def _diagnose_failure(index: DatasetIndex, result: ReadResult) -> str:
    for file, reason in index.get_parse_failures().items():
        return f"{format_path(file)} is {reason}"
    if tables := [f for f in index.list_files(*CSV_SUFFIXES) if f not in result.skip_reasons]:
        return f"{format_path(tables[0])} has no rows with both an image and its class"
    if not index.images and (archives := index.list_files(*ARCHIVE_SUFFIXES)):
        return f"{format_path(archives[0])} is an archive, so unpack it first"
    if not index.images and (videos := index.list_files(*VIDEO_SUFFIXES)):
        return f"{format_path(videos[0])} is a video, so label some of its frames in the studio"
    if index.images and len(index.scoped_files) == len(index.images) and not index.scope:
        return "put each class's images in a directory of its name, and pass the parent directory"
    return f"expected {_SUPPORTED_FORMATS}"


# From the user's path to the index of the labels and their images.


def _open_index(path: Path, split: str) -> tuple[DatasetIndex, Dataset]:
    """If each split directory has its own labels, index only that of `split`."""
    dataset = Dataset([], str(path))
    if path.is_file():
        name = path.name.lower()
        if name in (*TEXT_LABEL_MAP_FILENAMES, "obj.data"):
            return DatasetIndex(path.parent), dataset
        if name.endswith(ARCHIVE_SUFFIXES) and not is_roi_file(path):
            raise DataError("the file is an archive; unpack it, and pass the directory as the data")
    index = _index_with_images(path)
    if index.scope or not (split_root := _find_split_root(path)):
        return index, dataset
    root, names = split_root
    splits = match_sibling_splits(names)
    dataset.available_splits = tuple(name for name in SPLITS if name in splits.values())
    dataset.split = split = resolve_split(split, dataset.available_splits)
    selected = [name for name in splits if splits[name] == split]
    selected = [name for name in selected if parse_split_name(name)] or selected
    dataset.skipped += [
        f"{root / name}: outside the {split} part"
        for name in names
        if name not in selected and splits.get(name, split) == split
    ]
    return DatasetIndex(root, subdirectories=selected), dataset


def _index_with_images(path: Path) -> DatasetIndex:
    """If `path` is a label file or directory, root the index at the ancestor with the images."""
    names = Path(os.path.abspath(path)).parts  # noqa: PTH100 - symlinks must not be resolved

    def get_ancestor(depth: int) -> Path:
        return Path(os.path.normpath(path.joinpath(*[".."] * (len(names) - depth))))

    start = len(names) - path.is_file()
    for depth in (start - 1, start - 2):  # labels/ or labels/train/
        is_candidate = depth > 0 and is_label_directory(names[depth])
        if is_candidate and (depth == start - 1 or parse_split_name(names[start - 1])):
            if not path.is_dir() or not _is_self_contained(DatasetIndex(path), get_ancestor(depth)):
                start = depth
            break
    return DatasetIndex(get_ancestor(start), names[start:])


def _is_self_contained(index: DatasetIndex, parent: Path) -> bool:
    """Return whether a directory called `labels` or `masks` also contains the images."""
    names = {name for file in index.images for name in file[:-1]}
    if any(is_image_directory(name) or is_label_directory(name) for name in names):
        return True
    if any(map(index.find_paired_image, index.list_files(".json", ".xml", ".txt"))):
        return True
    if any(index.find_images_by_key(f, s) for f in index.images if (s := strip_mask_suffix(f[-1]))):
        return True
    has_documents = bool(index.images and index.list_files(".json", ".xml", ".csv"))
    has_more = has_documents or not all(map(parse_split_name, names))
    return has_more and not any(is_image_directory(path.name) for path in parent.iterdir())


def _find_split_root(root: Path) -> tuple[Path, list[str]] | None:
    """Return the parent of split directories with their own labels, and its subdirectory names."""
    paths = sorted(path for path in root.iterdir() if not is_system_file_name(path.name))
    names = [path.name for path in paths if path.is_dir()]
    files = [path for path in paths if not path.is_dir()]
    if len(names) == 1 and not find_split_in_name(names[0]) and not is_image_directory(names[0]):
        is_wrapper = all(get_suffix(path.name) in (*ARCHIVE_SUFFIXES, ".md") for path in files)
        child = root / names[0]
        return _find_split_root(child) if is_wrapper and not child.is_symlink() else None
    if not match_sibling_splits(names) or any(map(is_label_directory, names)):
        return None
    return None if any(map(may_label_all_splits, files)) else (root, names)


def _validate_other_label_files(
    index: DatasetIndex,
    result: ReadResult,
    remaining_readers: Iterable[Callable[[DatasetIndex], ReaderOutput]],
) -> None:
    """Reject labels in an unknown format. Those in a second known format are merely skipped."""
    labeled_names = {sample.name for sample in result.samples}
    if unread := set(find_unread_label_files(index, result, labeled_names)):
        other_formats = ReadResult()
        for read in remaining_readers:
            with suppress(DataError):
                other_formats.accumulate(read(index))
        if unknown := unread - other_formats.used_files:
            raise build_unsupported_error(min(unknown))
