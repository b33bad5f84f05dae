"""Builds a `Dataset` from a path or from in-memory examples, and summarizes what was read."""

import gc
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from sightword.datasets import project
from sightword.datasets.class_names import find_spelling_aliases
from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import SPLITS, UNKNOWN, PathParts, format_path
from sightword.datasets.format_detection import SEGMENT_EXTRAS, DetectedLabels, detect_labels
from sightword.datasets.formats.anomaly_masks import AnomalyMaskAnnotator
from sightword.datasets.index import DatasetIndex
from sightword.datasets.label_map import (
    CLASS_LIST_FILENAMES,
    TEXT_LABEL_MAP_FILENAMES,
    clean_name,
    normalize_class_name,
    read_label_map,
    validate_class_count,
    warn_about_case_variants,
)
from sightword.datasets.masks import InstanceMaskAnnotator, MaskAnnotator
from sightword.datasets.masks.dots import DotMaskAnnotator
from sightword.datasets.masks.statistics import find_labeled_planes
from sightword.datasets.object_names import find_numbering_aliases, is_uuid
from sightword.datasets.points import resolve_enclosed_points
from sightword.datasets.samples import (
    Annotation,
    Annotator,
    Dataset,
    Example,
    Sample,
    WholeImageAnnotator,
    is_file_source,
)
from sightword.datasets.shapes import ShapeAnnotator, apply_axes, open_stack
from sightword.datasets.splits import select_split
from sightword.images import (
    Picture,
    PlaneRef,
    Planes,
    find_images,
    is_image_name,
    open_planes,
    select_region,
)
from sightword.images.channels import format_channel_names
from sightword.images.io.container import format_plane_name
from sightword.images.metadata import is_channels_last_shape
from sightword.runtime.errors import DataError, RegionError, SightwordError, UsageError
from sightword.runtime.parallel import ordered_map
from sightword.runtime.progress import logger, track_progress

_DOCUMENTATION_PREFIXES = ("readme", "licen", "source", "copying", "obj.data")
# The formats in which a user types each shape's label, as they declare no list of classes.
_FREE_TEXT_FORMATS = ("labelme", "voc", "via", "qupath", "imagej", "csv")
_MAX_LISTED_FILES = 20  # skipped files of one directory and reason that get a line each
_JPEG_END_MARKER = b"\xff\xd9"


def read_dataset(
    data: Any, split: str = "train", known_classes: Collection[str] = (), axes: str | None = None
) -> Dataset:
    """Detect the format of labeled data and read it, logging the split used and what was skipped.

    Args:
        data: A directory, a label file, a studio project, a `Dataset` (returned as is), or
            in-memory examples: `Example`s, (image, label) pairs, or {label: images}.
        split: "train", "val" or "test", if the data has splits. "val" and "test" fall back to
            each other.
        known_classes: Classes of the model that the data is for. They distinguish a class
            directory from one that only contains the class directories.
        axes: Axes of the TIFF stacks under a path, such as "ZCYX".

    Returns:
        The dataset. Its annotations are computed when a sample is opened.

    Raises:
        DataError: If the labels are missing, malformed, ambiguous or in an unsupported format.
        ImageError: If an in-memory image, or an image that must be opened now, is invalid.
        UsageError: If `split` is not one of the three names.
    """
    if isinstance(data, Dataset):
        return data
    if not isinstance(data, str | os.PathLike):
        dataset = _read_examples(data, known_classes)
    elif project.is_project(Path(data)):
        dataset = project.read_project(Path(data), known_classes)
    else:
        dataset = read_labeled_path(Path(data), split, known_classes, axes)
    if dataset.split:
        splits = ", ".join(dataset.available_splits)
        logger.info("Using the %s part of %s (it has: %s).", dataset.split, dataset.source, splits)
    if dataset.skipped:
        more = len(dataset.skipped) - 1
        suffix = f" (and {more} more, which `sightword info` lists)" if more else ""
        logger.warning("Skipped %s%s", dataset.skipped[0], suffix)
    return dataset


def read_labeled_path(
    path: Path, split: str = "train", known_classes: Collection[str] = (), axes: str | None = None
) -> Dataset:
    """Read the label files at `path`, even if it is also a studio project.

    Args:
        path: A directory or a label file.
        split: As for `read_dataset`.
        known_classes: As for `read_dataset`.
        axes: As for `read_dataset`.

    Returns:
        The dataset, with each unused file listed in `skipped`.

    Raises:
        DataError: If the labels are missing, malformed, ambiguous or in an unsupported format.
        UsageError: If `split` is not "train", "val" or "test".
    """
    if split not in SPLITS:
        raise UsageError(f"split must be train, val or test, got {split!r}")
    with wrap_read_errors(path), _disable_garbage_collection():
        labels, dataset = detect_labels(path, split, known_classes, axes)
        result, dataset.dataset_format = labels.result, labels.dataset_format
        for lazy_sample in select_split(result.samples, split, dataset):
            if sample := lazy_sample.load(dataset.skipped):
                dataset.samples.append(sample)
        if not dataset.samples:
            cause = f" ({dataset.skipped[0]})" if dataset.skipped else ""
            raise DataError(f"none of the labeled images could be used{cause}")
        _drop_untagged_samples(dataset)
        dataset.samples = _expand_stacks(dataset.samples, axes)
        dataset.class_numbers, dataset.class_colors = result.class_numbers, result.class_colors
        if dataset.dataset_format in _FREE_TEXT_FORMATS:
            _merge_numbered_objects(dataset, labels.index)
        dataset.samples = resolve_enclosed_points(dataset.samples, known_classes, dataset.skipped)
        classes = {name for sample in dataset.samples for name in _list_classes(sample.annotate)}
        validate_class_count(len(classes))
        if name := next(filter(is_uuid, sorted(classes.difference(known_classes))), None):
            raise DataError(f"{name} is a UUID, and not a class; give the classes names")
        dataset.skipped += _describe_unused_files(labels)
        dataset.refused_samples = [
            Sample(
                labels.index.get_path(f), format_path(f), WholeImageAnnotator(UNKNOWN), is_crop=True
            )
            for f in result.refused_images
        ]
    _unify_spellings(dataset, classes | dataset.class_numbers.keys(), known_classes)
    return dataset


def _merge_numbered_objects(dataset: Dataset, index: DatasetIndex) -> None:
    """Replace the names that identify single objects, such as `cell_7`, with their class."""
    annotators = [
        sample.annotate
        for sample in dataset.samples
        if isinstance(sample.annotate, ShapeAnnotator) and not sample.is_crop
    ]
    names = [[s.label for s in a.shapes if not s.attributes.is_semantic_mask] for a in annotators]
    are_object_names = all(annotator.has_object_names for annotator in annotators)
    declared_classes = set(index.known_classes)
    if not find_numbering_aliases(names, declared_classes, are_object_names):
        return
    if class_list := index.find_nearest_file((), CLASS_LIST_FILENAMES):
        declared_classes.update(read_label_map(index.get_path(class_list)).classes)
    if aliases := find_numbering_aliases(names, declared_classes, are_object_names):
        for annotator in annotators:
            annotator.shapes = [
                shape._replace(label=aliases.get(shape.label, shape.label))
                for shape in annotator.shapes
            ]
        logger.info(
            "Names such as %r number objects, so their class is %r. "
            "If they are classes, list them in a classes.txt.",
            *min(aliases.items()),
        )


def _unify_spellings(dataset: Dataset, names: set[str], known_classes: Collection[str]) -> None:
    """Make one class of names that print alike, and warn about those that differ in case."""
    if aliases := find_spelling_aliases(names, known_classes):
        dataset.samples = [replace(sample, class_aliases=aliases) for sample in dataset.samples]
        dataset.class_numbers = {aliases.get(n, n): v for n, v in dataset.class_numbers.items()}
        dataset.class_colors = {aliases.get(n, n): v for n, v in dataset.class_colors.items()}
    warn_about_case_variants({aliases.get(name, name) for name in names}, known_classes)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """A large export parses to millions of live objects, which each collection would traverse."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _list_classes(annotate: Annotator) -> list[str]:
    """Return the classes that are known without opening an image."""
    if isinstance(annotate, ShapeAnnotator):
        return [shape.label for shape in annotate.shapes]
    if isinstance(annotate, InstanceMaskAnnotator) and not isinstance(annotate.labels, str):
        return list(filter(None, annotate.labels.values()))
    return (
        [annotate.label] if isinstance(annotate, WholeImageAnnotator | AnomalyMaskAnnotator) else []
    )


def _drop_untagged_samples(dataset: Dataset) -> None:
    """If all labels are image-level, an image without one is unlabeled, and not a negative."""
    annotators = [s.annotate for s in dataset.samples if isinstance(s.annotate, ShapeAnnotator)]
    has_tags = any(shapes.is_tagged for shapes in annotators)
    if has_tags and all(shapes.is_tagged or not shapes.shapes for shapes in annotators):
        dataset.skipped += [f"{s.name}: it has no label" for s in dataset.samples if not s.is_crop]
        dataset.samples = [sample for sample in dataset.samples if sample.is_crop]


def _describe_unused_files(labels: DetectedLabels) -> Iterator[str]:
    index, result, dataset_format = labels.index, labels.result, labels.dataset_format
    reasons = dict.fromkeys(index.visualizations, "a picture of labels") | result.skip_reasons
    groups: dict[tuple[PathParts, str], list[PathParts]] = defaultdict(list)
    for file in index.scoped_files:
        name = file[-1].lower()
        if file in result.used_files or name in TEXT_LABEL_MAP_FILENAMES:
            continue
        if dataset_format != "crops" and file[0] in SEGMENT_EXTRAS:
            continue
        if is_image_name(name):
            reason = f"no {dataset_format} labels name this image"
        elif name.startswith(_DOCUMENTATION_PREFIXES) or name.endswith(".md"):
            continue
        else:
            reason = (
                "not an image, or not in a supported format"
                if dataset_format == "crops"
                else f"not read as {dataset_format} labels"
            )
        groups[file[:-1], reasons.get(file, reason)].append(file)
    for (_, reason), files in groups.items():
        if len(files) <= _MAX_LISTED_FILES:
            yield from (f"{index.get_path(file)}: {reason}" for file in files)
        else:
            yield f"{index.get_path(files[0])} and {len(files) - 1:,} more in its folder: {reason}"


def _expand_stacks(samples: list[Sample], axes: str | None = None) -> list[Sample]:
    """Replace the sample of each stack with one sample for each of its labeled planes."""
    expanded, unlabeled_count = [], 0
    for sample in samples:
        if stack := open_stack(sample.image, axes):
            expanded += (planes := _create_plane_samples(sample, stack))
            unlabeled_count += len(stack) - len(planes)
            continue
        if axes and isinstance(sample.image, Path):
            sample = replace(sample, image=apply_axes(sample.image, axes))
        if isinstance(sample.annotate, MaskAnnotator | DotMaskAnnotator) and (
            masks := open_stack(sample.annotate.path)
        ):
            channels = format_channel_names(open_planes(sample.image).layout.channel_names)
            raise DataError(
                f"{masks.name} has {len(masks)} planes, but {sample.name} is one plane of "
                f"{channels}"
            )
        expanded.append(sample)
    if unlabeled_count:
        logger.info("Left out %d planes on which nothing is labelled.", unlabeled_count)
    if samples and not expanded:
        raise DataError("nothing is labeled on any plane of the label stacks")
    return expanded


def _create_plane_samples(sample: Sample, stack: Planes) -> list[Sample]:
    annotate = sample.annotate
    annotators: dict[int, Annotator]
    if isinstance(annotate, WholeImageAnnotator):
        annotators = dict.fromkeys(range(len(stack)), annotate)
    elif isinstance(annotate, MaskAnnotator | DotMaskAnnotator):
        masks = find_labeled_planes(Path(str(annotate.path)), stack)
        annotators = {mask.index: replace(annotate, path=mask) for mask in masks}
    else:
        raise DataError(
            f"{sample.name} holds {len(stack)} planes, and its labels do not specify which they "
            "belong to; label it with a label stack, or in the studio"
        )
    return [
        replace(sample, image=stack[i].source, name=format_plane_name(sample.name, i), annotate=a)
        for i, a in annotators.items()
    ]


# In-memory examples.


@dataclass(frozen=True)
class _ExampleAnnotator:
    """An `Annotator` for the boxes, polygons and masks that examples give for one image."""

    examples: list[tuple[int, WholeImageAnnotator, Example]] = field(default_factory=list)

    def __call__(self, image: Picture) -> list[Annotation]:
        annotations = []
        for number, parsed, example in self.examples:
            try:
                region = select_region(
                    image, example.box, example.polygon, example.mask, example.point
                )
            except RegionError as error:
                raise RegionError(f"example {number}: {error}") from None
            annotations.append(
                Annotation(parsed.label, region, parsed.view, example.mask is not None)
            )
        return annotations


def _read_examples(data: Any, known_classes: Collection[str]) -> Dataset:
    dataset = Dataset([])
    annotators: dict[object, _ExampleAnnotator] = {}
    classes = set()
    examples = enumerate(_iter_examples(data), 1)
    for number, example in ((n, plane) for n, item in examples for plane in _expand_planes(item)):
        image = example.image.source if isinstance(example.image, Picture) else example.image
        name = str(image) if is_file_source(image) else f"example {number}"
        if not (parsed := _parse_label(example, number)):
            dataset.skipped.append(f"{name}: {example.label!r} is no class")
            continue
        classes.add(parsed.label)
        validate_class_count(len(classes))
        key: object = name
        if not is_file_source(image):
            Picture(image, name=name)  # so that an invalid image is reported with its number
            key = (id(image.file), image.index) if isinstance(image, PlaneRef) else id(image)
        if all(s is None for s in (example.box, example.polygon, example.mask, example.point)):
            dataset.samples.append(Sample(image, name, parsed, is_crop=True))
            continue
        # One sample has all regions of an image, so that it is decoded and encoded once.
        if key not in annotators:
            annotators[key] = _ExampleAnnotator()
            dataset.samples.append(Sample(image, name, annotators[key]))
        annotators[key].examples.append((number, parsed, example))
    dataset.samples = _expand_stacks(dataset.samples)
    _unify_spellings(dataset, classes, known_classes)
    return dataset


def _iter_examples(data: Any) -> Iterator[Example]:
    if isinstance(data, Mapping):
        for label, images in data.items():
            yield from (Example(image, label) for image in _list_images(images))
        return
    if isinstance(data, Example):
        data = [data]
    if not isinstance(data, Iterable) or isinstance(data, bytes | np.ndarray):
        raise DataError(
            "data must be a path, or examples: Example(...), (image, label) pairs, or "
            f"{{label: [images]}}; got {type(data).__name__}"
        )
    for number, item in enumerate(data, 1):
        if isinstance(item, Example):
            yield item
        elif isinstance(item, Sequence) and not isinstance(item, str | bytes) and len(item) == 2:
            yield Example(*item)
        else:
            raise DataError(
                f"example {number} is neither an Example nor an (image, label) pair, "
                f"got {type(item).__name__}"
            )


def _expand_planes(example: Example) -> Iterator[Example]:
    """Expand an example of `Planes` to all planes, or those on which its mask stack is nonzero."""
    planes = example.image
    if not isinstance(planes, Planes):
        yield example
    elif example.mask is None or len(planes) == 1:
        yield from (replace(example, image=plane) for plane in planes)
    else:
        masks, shape = np.asarray(example.mask), (*planes.layout.shape, *planes.layout.size[::-1])
        if masks.shape != shape:
            raise DataError(f"mask must have the shape of the planes, {shape}, got {masks.shape}")
        for index, mask in enumerate(masks.reshape(-1, *shape[-2:])):
            if mask.any():
                yield replace(example, image=planes[index], mask=mask)


def _list_images(images: Any) -> Iterable[Any]:
    """Convert one image, a directory, or a collection or batch of images to an iterable."""
    if isinstance(images, str | os.PathLike):
        return find_images(images) if Path(images).is_dir() else [images]
    if isinstance(images, np.ndarray):
        is_gray_or_color = images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)
        return [images] if is_gray_or_color or is_channels_last_shape(images.shape) else images
    is_single = isinstance(images, Image.Image | bytes) or not isinstance(images, Iterable)
    return [images] if is_single else images


def _parse_label(example: Example, number: int) -> WholeImageAnnotator | None:
    """Return the normalized class and view of an example, or None for a void label."""
    label, view = example.label, example.view
    if not isinstance(label, str | int | np.integer) or not str(label).strip():
        actual = repr(label) if isinstance(label, str) else type(label).__name__
        raise DataError(f"example {number}: label must be text or an integer, got {actual}")
    label = str(label)
    if view is None and "/" in label:
        label, view = label.split("/", 1)
    if not (name := normalize_class_name(label)):
        return None
    return WholeImageAnnotator(name, None if view is None else clean_name(str(view)) or None)


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Count the images and regions of a dataset, and validate each sample.

    Args:
        dataset: The result of `read_dataset`.

    Returns:
        A JSON-serializable dict with the keys "images", "regions", "classes", "views", "layout",
        "part", "parts", "skipped" and "errors" (those that would stop training), and "points" if
        that many of the regions are points. An image that cannot be opened is listed, and not
        counted.
    """
    counts: Counter[tuple[str, str | None]] = Counter()
    errors, point_count = [], 0
    outcomes = ordered_map(_validate_sample, dataset.samples)
    for outcome in track_progress(outcomes, "Reading labels", len(dataset.samples)):
        if isinstance(outcome, str):
            errors.append(outcome)
        else:
            counts.update((label, view) for label, view, _ in outcome)
            point_count += sum(is_point for *_, is_point in outcome)
    classes: Counter[str] = Counter()
    views: dict[str, dict[str, int]] = {}
    for label, view in sorted(counts, key=lambda class_view: (class_view[0], class_view[1] or "")):
        classes[label] += counts[label, view]
        if view:
            views.setdefault(label, {})[view] = counts[label, view]
    is_untrainable = not counts and dataset.split not in ("val", "test")
    no_regions = f"{dataset.source}: no labeled regions to train on"
    return {
        "images": len(dataset.samples) - len(errors),
        "regions": counts.total(),
        **({"points": point_count} if point_count else {}),
        "classes": dict(classes),
        "views": views,
        "layout": dataset.dataset_format,
        "part": dataset.split,
        "parts": list(dataset.available_splits),
        "skipped": dataset.skipped + errors,
        "errors": errors or ([no_regions] if is_untrainable else []),
    }


def _validate_sample(sample: Sample) -> list[tuple[str, str | None, bool]] | str:
    """Return the class, the view and `is_point` of each region, or the error message."""
    try:
        image = Picture(sample.image, name=sample.image_name)
        if (
            isinstance(shapes := sample.annotate, ShapeAnnotator)
            and not image.header.may_have_nodata
        ):
            shapes.validate_shapes(image)
            aliases = sample.class_aliases
            regions = [
                (aliases.get(s.label, s.label), s.attributes.view, s.is_point)
                for s in shapes.shapes
            ]
        else:
            regions = [(a.label, a.view, a.region.is_point) for a in sample.read_annotations(image)]
        if not (image.path and _is_intact(image.path, image.format)):
            image.pixels()
    except SightwordError as error:
        return str(error)
    return regions


def _is_intact(path: Path, image_format: str | None) -> bool:
    """Return True if a check that is much faster than decoding shows the file to be complete."""
    with suppress(OSError, SyntaxError, ValueError):
        if image_format == "JPEG":
            with path.open("rb") as file:
                file.seek(-len(_JPEG_END_MARKER), os.SEEK_END)
                return file.read() == _JPEG_END_MARKER
        if image_format == "PNG":
            with PngImagePlugin.PngImageFile(path) as image:
                image.verify()
            return True
    return False
