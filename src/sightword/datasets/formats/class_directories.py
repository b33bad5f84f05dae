"""Class directories: one directory for each class, with an optional subdirectory for each view."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from sightword.datasets.file_names import (
    OUTPUT_MANIFEST_FILENAME,
    UNKNOWN,
    DirectoryTree,
    PathParts,
    find_split_directories,
    fold_name,
    format_path,
    get_enclosing_split,
    is_image_directory,
    make_class_directory_names,
    parse_split_name,
)
from sightword.datasets.formats.mask_images import validate_no_mask_directories
from sightword.datasets.index import (
    DatasetIndex,
    ReaderOutput,
    ReadResult,
    find_paired_label_directories,
)
from sightword.datasets.label_map import clean_name, normalize_class_name, validate_class_count
from sightword.datasets.samples import WholeImageAnnotator
from sightword.images import is_image_name
from sightword.runtime.errors import DataError
from sightword.runtime.progress import logger

type LabelPath = tuple[str, ...]  # the directories above an image that may name its class and view

_VIEW_WORD = re.compile(
    "left|right|front|frontal|back|rear|sides?|top|bottom|above|below|up|down|profile|oblique|half"
    "|quarter|three|full|dorsal|ventral|lateral|near|far|view|pose|angle|deg|degrees"
)
_VIEW_ANGLE_STEP_DEGREES = 15  # numeric directory names are views only if all are multiples of it


def read_class_directories(index: DatasetIndex, stray_masks: set[PathParts]) -> ReaderOutput:
    """Yield each image in a class directory, except `stray_masks`, as a crop."""
    images = [f for f in index.scoped_files if is_image_name(f[-1]) and f not in stray_masks]
    sorted_labels = _find_sorted_labels(index, {file[:-1] for file in images})
    refused = [file for file in images if sorted_labels.get(file[:-1], "") is None]
    yield ReadResult(
        refused_images=refused, skip_reasons=dict.fromkeys(refused, "a model sorted it as unknown")
    )
    images = [file for file in images if sorted_labels.get(file[:-1], "") is not None]
    _validate_no_label_directories(index)
    validate_no_mask_directories(index)
    splits = find_split_directories(images, _is_single_split)
    # The split of these is already selected, so any one name serves.
    splits.update({(name,): "train" for name in index.subdirectories})
    directories = {file[:-1] for file in images}
    # With `CLASS/train`, a class that has no `test` is split like the other classes.
    by_level = {(len(directory), directory[-1]): split for directory, split in splits.items()}
    splits.update(
        {d: by_level[len(d), d[-1]] for d in directories if d and (len(d), d[-1]) in by_level}
    )
    # An archive is often extracted to a directory of its own name.
    common = posixpath.commonpath([format_path(directory[:-1]) for directory in splits] or [""])
    prefix = tuple(common.split("/")) if common and not directories & splits.keys() else ()
    label_paths = {
        directory: _get_label_path(directory, splits, prefix) for directory in directories
    }
    counts = Counter(label_paths[file[:-1]] for file in images)
    root_name = Path(os.path.abspath(index.root)).name  # noqa: PTH100
    if _is_root_a_class(root_name, counts, index.known_classes):
        labels = {d: _create_annotator((root_name, *path)) for d, path in label_paths.items()}
    else:
        depth = _count_wrapper_levels(set(counts), index.known_classes)
        labels = {d: _create_annotator(path[depth:]) for d, path in label_paths.items()}
    for directory, label in sorted_labels.items():
        if label and (annotate := labels[directory]) and not annotate.view:
            labels[directory] = WholeImageAnnotator(label)
    validate_class_count(len({annotate.label for annotate in labels.values() if annotate}))
    for file in images:
        if annotate := labels[file[:-1]]:
            yield index.create_sample(
                file, get_enclosing_split(file, splits), annotate, is_crop=True
            )
        else:
            yield ReadResult(skip_reasons={file: "not in a class folder"})


def _find_sorted_labels(
    index: DatasetIndex, directories: set[PathParts]
) -> dict[PathParts, str | None]:
    """Return the class, or None for unknown, where `--sort-into` gave a directory another name."""
    names = make_class_directory_names(dict.fromkeys((*index.known_classes, UNKNOWN)))
    labels = {name: label for label, name in names.items() if name != label}
    paths = {directory: index.get_path(directory).absolute() for directory in directories}
    return {
        directory: labels[path.name]
        for directory, path in paths.items()
        if path.name in labels and path.with_name(OUTPUT_MANIFEST_FILENAME).is_file()
    }


def _validate_no_label_directories(index: DatasetIndex) -> None:
    """`images` beside `masks` is never a pair of classes."""
    directories = {file[:depth] for file in index.scoped_files for depth in range(1, len(file))}
    if paired := find_paired_label_directories(directories):
        directory = format_path(min(paired))
        raise DataError(f"nothing in {directory} is a mask or label file with the name of an image")


def _is_single_split(directory: PathParts, tree: DirectoryTree) -> bool:
    """`train` beside `car` is a class; `train/car` is a split."""
    if directory not in tree:
        return False
    siblings = [(*directory[:-1], name) for name in sorted(tree[directory[:-1]] - {directory[-1]})]
    nested = [sibling for sibling in siblings if sibling in tree]
    if len(siblings) == 1 and nested and tree[directory] & tree[nested[0]]:
        raise DataError(
            f"{format_path(directory)} may be a class with views or a split; "
            "pass it as the data if it is a split, and rename it if it is a class"
        )
    contains_sibling_classes = bool(tree[directory] & {sibling[-1] for sibling in siblings})
    return not nested or contains_sibling_classes


def _get_label_path(
    directory: PathParts, splits: dict[PathParts, str], prefix: PathParts
) -> LabelPath:
    """Remove the components of `directory` that are splits, in `prefix`, or generic."""

    def is_wrapper(ancestor: PathParts) -> bool:
        is_repeated = (
            ancestor[:-1] in splits and ancestor[-1] == ancestor[-2] and ancestor != directory
        )
        # `images` is a wrapper, but `photos` and `pictures` may be classes.
        is_generic = is_image_directory(ancestor[-1]) and ancestor[-1][0] not in "pP"
        return (
            ancestor in splits or ancestor == prefix[: len(ancestor)] or is_repeated or is_generic
        )

    return tuple(
        name for depth, name in enumerate(directory, 1) if not is_wrapper(directory[:depth])
    )


def _create_annotator(path: LabelPath) -> WholeImageAnnotator | None:
    if not path or not (label := normalize_class_name(path[0])):
        return None
    has_view = len(path) > 1 and path[1] != path[0]  # `cat/cat` results from extracting an archive
    return WholeImageAnnotator(label, clean_name(path[1]) if has_view else None)


def _is_root_a_class(name: str, counts: Counter[LabelPath], known_classes: Collection[str]) -> bool:
    """Return whether an existing model is being given the images of the single class `name`."""
    if not known_classes or _has_known_class({path[0] for path in counts if path}, known_classes):
        return False
    is_generic = (
        is_image_directory(name) or parse_split_name(name) or not normalize_class_name(name)
    )
    return _has_known_class({name}, known_classes) or (
        not is_generic and 2 * counts[()] > counts.total()
    )


def _count_wrapper_levels(paths: Collection[LabelPath], known_classes: Collection[str]) -> int:
    """Return the number of directory levels above the classes, as extracting an archive adds."""
    depth = 0
    while _is_wrapper_level([path[depth:] for path in paths], known_classes):
        depth += 1
    return depth


def _is_wrapper_level(paths: list[LabelPath], known_classes: Collection[str]) -> bool:
    outer = {path[0] for path in paths if path}
    inner = {path[1] for path in paths if len(path) > 1}
    if not inner:
        return False
    if len(outer) > 1:
        return _has_known_class(inner, known_classes) and not _has_known_class(outer, known_classes)
    (name,) = outer
    if _has_known_class(inner, known_classes) or inner == outer:
        return True
    if _has_known_class(outer, known_classes):
        return False
    if any(len(path) > 2 for path in paths):
        return True
    if len(inner) == 1 and (name,) in paths:
        return False  # one class, with some of its images in a subdirectory
    are_views = all(map(_is_view_name, inner))
    meaning = "one class, with views" if are_views else "a wrapper round the class folders"
    logger.info("The only folder, %s, is read as %s.", name, meaning)
    return not are_views


def _has_known_class(names: set[str], known_classes: Collection[str]) -> bool:
    folded_names = {fold_name(normalize_class_name(name) or "") for name in names}
    return not folded_names.isdisjoint(map(fold_name, known_classes))


def _is_view_name(name: str) -> bool:
    """Return True for `left`, `front_45`, `0` and `90`, but not for the digits `1` to `9`."""
    words, numbers = re.findall(r"[^\W\d_]+", name.lower()), re.findall(r"\d+", name)
    if words:
        return all(map(_VIEW_WORD.fullmatch, words))
    return bool(numbers) and all(int(number) % _VIEW_ANGLE_STEP_DEGREES == 0 for number in numbers)
