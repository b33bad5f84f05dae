"""LabelMe JSON: one file for each image, which it may embed."""

import base64
import math
from functools import partial
from typing import Any

from sightword.datasets.documents import read_json, wrap_read_errors
from sightword.datasets.file_names import PathParts, format_path, get_stem
from sightword.datasets.index import DatasetIndex, LazySample, ReaderOutput, ReadResult
from sightword.datasets.samples import Sample
from sightword.datasets.shapes import (
    ShapeAnnotator,
    ShapeAttributes,
    approximate_ellipse,
    combine_regions,
    compute_bounds,
    create_shape_sample,
    parse_image_size,
    validate_finite,
)
from sightword.images import Picture
from sightword.images.geometry import Region, Size
from sightword.runtime.errors import DataError, ImageError

_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")
_AREA_TYPES = (*_POLYGON_TYPES, "rectangle", "circle", "mask")
_POINT_TYPES = ("point", "points")
_EXPORT_FLAGS = {"crop", "partly_labelled"}  # written by Sightword


def read_labelme(index: DatasetIndex) -> ReaderOutput:
    """Yield the image of each LabelMe file."""
    documents = [
        (f, d) for f, d in index.parse_documents(".json") if isinstance(d, dict) and "shapes" in d
    ]
    # A flag that is set on images with shapes, such as "checked", is a status and not a class.
    status_flags = _EXPORT_FLAGS.union(*(_list_set_flags(d) for _, d in documents if d["shapes"]))
    for file, document in documents:
        with wrap_read_errors(index.get_path(file)):
            reference = document.get("imagePath") or get_stem(file[-1])
            image, referenced_images = index.match_document(file, reference)
            yield ReadResult(used_files=referenced_images)
            yield _create_sample(index, file, document, reference, image, status_flags)


def _create_sample(
    index: DatasetIndex,
    file: PathParts,
    document: Any,
    reference: str,
    image: PathParts | None,
    status_flags: set[str],
) -> LazySample:
    size = document.get("imageWidth"), document.get("imageHeight")
    add_shapes = partial(_add_shapes, document, status_flags)
    is_crop = _get_flags(document).get("crop") is True
    # A file of that name elsewhere may be another image; the embedded one is what was labeled.
    if not document.get("imageData") or (
        image and image == index.find_paired_image(file) and _has_size(index, image, size)
    ):
        return create_shape_sample(
            index, file, reference, image, add_shapes, size=size, is_crop=is_crop
        )

    def load_embedded_sample(skipped: list[str]) -> Sample | None:
        path = index.get_path(file)
        with wrap_read_errors(path):
            content = base64.b64decode(read_json(path)["imageData"])
            embedded = Picture(content, name=f"{path}, embedded image")
            labeled_size = parse_image_size(*size, content) if all(size) else embedded.size
            shapes = ShapeAnnotator(str(path), labeled_size, skipped)
            add_shapes(shapes)
            return shapes.build_sample(content, format_path(file), is_crop)

    return LazySample(
        format_path(image or file), index.get_split(file), load_embedded_sample, [file]
    )


def _has_size(index: DatasetIndex, image: PathParts, size: tuple[Any, Any]) -> bool:
    try:
        return Picture(index.get_path(image)).size == size
    except ImageError:
        return False


def _get_flags(record: Any) -> dict[str, Any]:
    return flags if isinstance(flags := record.get("flags"), dict) else {}


def _list_set_flags(document: Any) -> list[str]:
    return [name for name, is_set in _get_flags(document).items() if is_set is True]


def _add_shapes(document: Any, status_flags: set[str], shapes: ShapeAnnotator) -> None:
    for flag in _list_set_flags(document):
        if flag not in status_flags:
            shapes.add_tag(flag)
    is_partial = _get_flags(document).get("partly_labelled")
    shapes.is_fully_annotated = is_partial is not True
    shapes.is_completeness_explicit = isinstance(is_partial, bool)
    objects: dict[Any, list[Any]] = {}
    for shape in document["shapes"]:
        shape["shape_type"] = (shape.get("shape_type") or "polygon").strip().lower()
    area_groups = {s.get("group_id") for s in document["shapes"] if s["shape_type"] in _AREA_TYPES}
    for position, shape in enumerate(document["shapes"]):
        shape_type, group_id = shape["shape_type"], shape.get("group_id")
        if shape_type in _AREA_TYPES:
            # Shapes with the same class and group form one object.
            key = position if group_id is None else (shape["label"], group_id)
            objects.setdefault(key, []).append(shape)
        elif shape_type in _POINT_TYPES and group_id is not None and group_id in area_groups:
            shapes.skip_keypoints(shape["label"])
        elif shape_type in _POINT_TYPES:
            objects[position] = [shape]
        elif shape_type in ("line", "linestrip"):
            shapes.skip_degenerate(shape["label"], f"a {shape_type}")
        else:
            shapes.skip_unknown_type(shape.get("label"), shape_type)
    for group in objects.values():
        first, label = group[0], group[0]["label"]
        attributes = ShapeAttributes.from_dict({**_get_flags(first), "view": first.get("view")})
        if first["shape_type"] in _POINT_TYPES:
            shapes.add_points(label, _parse_points(first), attributes)
        elif any(shape["shape_type"] == "mask" for shape in group):
            shapes.add_bitmap(label, partial(_rasterize_group, group, shapes.size), attributes)
        elif len(group) == 1 and first["shape_type"] == "rectangle":
            shapes.add_box(label, _parse_bounds(first), attributes)
        else:
            shapes.add_polygons(label, list(map(_convert_to_polygon, group)), attributes)


def _parse_points(shape: Any) -> list[float]:
    return [float(value) for x, y in shape["points"] for value in (x, y)]


def _parse_bounds(shape: Any) -> tuple[float, float, float, float]:
    validate_finite(coordinates := _parse_points(shape))
    return compute_bounds(coordinates)


def _convert_to_polygon(shape: Any) -> list[float]:
    if shape["shape_type"] == "circle":
        x, y, edge_x, edge_y = _parse_points(shape)
        return approximate_ellipse((x, y), [math.dist((x, y), (edge_x, edge_y))] * 2)
    if shape["shape_type"] == "rectangle":
        x0, y0, x1, y1 = _parse_bounds(shape)
        return [x0, y0, x1, y0, x1, y1, x0, y1]
    return _parse_points(shape)


def _rasterize_group(group: list[Any], size: Size) -> Region:
    return combine_regions([_convert_to_region(shape).clip(size) for shape in group])


def _convert_to_region(shape: Any) -> Region:
    if shape["shape_type"] != "mask":
        return Region.from_polygons([_convert_to_polygon(shape)])
    x0, y0, _, _ = _parse_bounds(shape)
    try:
        pixels = Picture(base64.b64decode(shape["mask"]), name="a mask shape").pixels()
    except ImageError as error:
        raise DataError(str(error)) from None
    return Region.from_mask(pixels[..., 0], (int(x0), int(y0)))
