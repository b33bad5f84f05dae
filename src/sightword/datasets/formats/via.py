"""The JSON of VGG Image Annotator 1 and 2, as an export or as a project file."""

import math
from functools import partial
from typing import Any

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import find_split_in_name, get_stem
from sightword.datasets.index import DatasetIndex, ReaderOutput
from sightword.datasets.label_map import DEFAULT_CLASS, is_class_field, is_identifier_field
from sightword.datasets.shapes import (
    ShapeAnnotator,
    ShapeAttributes,
    create_shape_sample,
    flatten_points,
)
from sightword.runtime.errors import DataError


def read_via(index: DatasetIndex) -> ReaderOutput:
    """Yield the images of all VIA files."""
    for file, document in index.parse_documents(".json"):
        if not (records := _get_records(document)):
            continue
        split = find_split_in_name(get_stem(file[-1]))
        with wrap_read_errors(index.get_path(file)):
            regions = [region for record in records for region in _list_values(record["regions"])]
            class_key = _find_class_key(
                [region.get("region_attributes") or {} for region in regions]
                or [record.get("file_attributes") or {} for record in records]
            )
            for record in records:
                reference = record["filename"]
                image = index.find_image(file, reference, split or index.get_split(file))
                add_shapes = partial(_add_regions if regions else _add_tags, record, class_key)
                yield create_shape_sample(index, file, reference, image, add_shapes, split)


def _list_values(collection: Any) -> list[Any]:
    return list(collection.values()) if isinstance(collection, dict) else collection


def _get_records(document: Any) -> list[Any]:
    if isinstance(document, dict):
        document = _list_values(document.get("_via_img_metadata", document))
    first = document[0] if isinstance(document, list) and document else None
    return document if isinstance(first, dict) and {"filename", "regions"} <= first.keys() else []


def _list_selected_options(value: Any) -> list[Any]:
    """A checkbox attribute maps its options to booleans."""
    if isinstance(value, dict):
        return [option for option, is_set in value.items() if is_set]
    return [] if value in (None, "") else [value]


def _find_class_key(attributes: list[dict[str, Any]]) -> str | None:
    """Return the user-defined attribute that holds the class."""
    used_keys = {key for item in attributes for key in item if _list_selected_options(item[key])}
    keys = sorted(key for key in used_keys if key != "view" and not is_identifier_field(key))
    candidates = [key for key in keys if is_class_field(key)]
    candidates = candidates or [key for key in keys if key.lower() in ("name", "type")] or keys
    if len(candidates) > 1:
        raise DataError(
            f"the class could be the attribute {' or '.join(map(repr, candidates))}; "
            "name the correct one, and no other, 'class'"
        )
    return candidates[0] if candidates else None


def _add_tags(record: Any, class_key: str | None, shapes: ShapeAnnotator) -> None:
    for label in _list_selected_options((record.get("file_attributes") or {}).get(class_key)):
        shapes.add_tag(label)


def _add_regions(record: Any, class_key: str | None, shapes: ShapeAnnotator) -> None:
    shapes.has_object_names = class_key is not None and class_key.lower() == "name"
    for region in _list_values(record["regions"]):
        extras = region.get("region_attributes") or {}
        labels = _list_selected_options(extras.get(class_key)) if class_key else [DEFAULT_CLASS]
        for label in labels or [None]:
            _add_shape(shapes, label, region["shape_attributes"], ShapeAttributes.from_dict(extras))


def _add_shape(
    shapes: ShapeAnnotator, label: object, shape: Any, attributes: ShapeAttributes
) -> None:
    def get_floats(*names: str) -> list[float]:
        return [float(shape[name]) for name in names]

    match shape_type := str(shape.get("name")).strip().lower():
        case "rect":
            x, y, width, height = get_floats("x", "y", "width", "height")
            shapes.add_box(label, (x, y, x + width, y + height), attributes)
        case "circle" | "ellipse":
            radii = get_floats("r", "r") if shape_type == "circle" else get_floats("rx", "ry")
            center, angle = get_floats("cx", "cy"), math.degrees(shape.get("theta") or 0)
            shapes.add_ellipse(label, center, radii, attributes, angle)
        case "polygon":
            points = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
            shapes.add_polygons(label, [flatten_points(points)], attributes)
        case "polyline":
            shapes.skip_degenerate(label, "a line")
        case "point":
            shapes.add_point(label, get_floats("cx", "cy"), attributes)
        case _:
            shapes.skip_unknown_type(label, shape_type)
