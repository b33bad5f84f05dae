"""FiftyOne's `labels.json` beside `data/`: a class, or boxes in fractions, for each image stem."""

from functools import partial
from typing import Any

from sightword.datasets.documents import parse_non_negative_int, wrap_read_errors
from sightword.datasets.file_names import PathParts, format_path
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.shapes import ShapeAnnotator, ShapeAttributes, create_shape_sample
from sightword.runtime.errors import DataError


def read_fiftyone(index: DatasetIndex) -> ReaderOutput:
    """Yield the images of all classification and detection exports."""
    for file, document in index.parse_documents(".json"):
        if not isinstance(document, dict) or not isinstance(document.get("labels"), dict):
            continue
        with wrap_read_errors(index.get_path(file)):
            images = {key: _find_image(index, file, key) for key in document["labels"]}
        if not any(images.values()):
            continue
        yield ReadResult(used_files={file})
        for key, value in document["labels"].items():
            if value is None:
                yield ReadResult(used_files={images[key] or file})
                yield index.create_skipped_sample(file, None, f"{key} was not labelled")
            else:
                add_shapes = partial(_add_labels, value, document.get("classes"))
                yield create_shape_sample(index, file, key, images[key], add_shapes)


def _find_image(index: DatasetIndex, file: PathParts, key: str) -> PathParts | None:
    """A key is a path below `data`, usually without its extension."""
    *directories, stem = key.split("/")
    images = index.find_images_by_key((*file[:-1], "data", *directories, ""), stem)
    return (
        images[0] if len(images) == 1 else index.find_image(file, format_path((*directories, stem)))
    )


def _get_class(label: object, classes: list[str]) -> object:
    """Return the class at an index, or a name that the list omits."""
    position = parse_non_negative_int(str(label))
    if position is None and isinstance(label, str):
        return label
    if position is None or position >= len(classes):
        raise DataError(f"a label must be in [0, {len(classes) - 1}], got {label}")
    return classes[position]


def _add_labels(value: Any, classes: list[str] | None, shapes: ShapeAnnotator) -> None:
    for item in value if isinstance(value, list) else [value]:
        record = item if isinstance(item, dict) else {"label": item}
        label = record["label"]
        if classes and label is not None and label not in classes:
            label = _get_class(label, classes)
        if "bounding_box" not in record:
            shapes.add_tag(label)
            continue
        sides = shapes.size * 2
        x, y, width, height = (v * s for v, s in zip(record["bounding_box"], sides, strict=True))
        attributes = ShapeAttributes.from_dict(record.get("attributes"))
        shapes.add_box(label, (x, y, x + width, y + height), attributes)
