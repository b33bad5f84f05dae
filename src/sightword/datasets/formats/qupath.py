"""QuPath's GeoJSON: one file for each image, with coordinates in pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import PathParts, list_image_stems
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.label_map import DEFAULT_CLASS
from sightword.datasets.shapes import (
    ShapeAnnotator,
    ShapeAttributes,
    compute_bounds,
    flatten_points,
    open_stack,
    validate_finite,
)
from sightword.datasets.stack_positions import compute_plane_index, create_plane_samples
from sightword.images import open_planes
from sightword.runtime.errors import DataError

MAP_COORDINATES_REASON = (
    "map coordinates are not supported; convert the shapes to pixels, or rasterize them as a mask"
)

_QUPATH_PROPERTIES = {"objectType", "object_type", "isLocked"}  # which only QuPath writes
_LEGACY_TYPES = {  # the `id` of a feature before QuPath 0.3
    "PathDetectionObject": "detection",
    "PathCellObject": "cell",
    "PathTileObject": "tile",
    "TMACoreObject": "tmacore",
}
_DETECTION_TYPES = ("detection", "cell")
_MAX_DEGREES = 180  # of a longitude
_MIN_PROJECTED_METERS = 100_000  # the false easting or northing of common projections exceeds it


@dataclass(frozen=True)
class _Feature:
    """A parsed GeoJSON feature."""

    object_type: str
    class_name: object
    name: object
    geometry_type: str
    parts: list[list[float]]  # x, y, x, y, ... of each ring or line, or of all points
    has_holes: bool
    plane: tuple[int, int]  # z and t, from 0
    is_parent: bool = False

    @property
    def is_area(self) -> bool:
        """Whether the geometry is one or more polygons."""
        return self.geometry_type in ("Polygon", "MultiPolygon") and bool(self.parts)

    def compute_bounds(self) -> tuple[float, float, float, float]:
        """Return the bounding box of all parts, which must not be empty."""
        return compute_bounds([value for part in self.parts for value in part])


def read_qupath(index: DatasetIndex) -> ReaderOutput:
    """Yield the image, or each labeled plane of the stack, of each QuPath file."""
    documents = [*index.parse_documents(".geojson"), *index.parse_documents(".json")]
    exports = [(file, d, records) for file, d in documents if (records := _get_records(d))]
    parsed = []
    for file, document, records in exports:
        yield ReadResult(used_files={file})
        with wrap_read_errors(index.get_path(file)):
            stems = list_image_stems(file[-1])
            image = index.match_sidecar(file, stems, may_guess=len(exports) == 1)
            features = list(_parse_features(records))
            if image:
                _validate_pixel_coordinates(index, image, document, features)
                _validate_planes(index, image, features)
            parsed.append((file, stems[0], image, _mark_parents(features)))
    has_classes = any(f.class_name and not f.is_parent for *_, items in parsed for f in items)
    for file, reference, image, features in parsed:
        yield from create_plane_samples(
            index,
            file,
            reference,
            image,
            features,
            lambda feature, layout: compute_plane_index(layout, *feature.plane),
            partial(_add_features, has_classes),
        )


def _get_records(document: Any) -> list[Any]:
    if isinstance(document, dict):
        document = document.get("features", [document])
    if not isinstance(document, list) or not document:
        return []
    is_feature = isinstance(first := document[0], dict) and first.get("type") == "Feature"
    has_keys = _get_properties(first).keys() & {*_QUPATH_PROPERTIES, "classification"}
    return document if is_feature and has_keys else []


def _get_properties(record: Any) -> dict[str, Any]:
    properties = record.get("properties") if isinstance(record, dict) else None
    return properties if isinstance(properties, dict) else {}


def _parse_features(records: list[Any]) -> Iterator[_Feature]:
    for record in records:
        properties = _get_properties(record)
        object_type = properties.get("objectType") or properties.get("object_type")
        object_type = object_type or _LEGACY_TYPES.get(str(record.get("id")), "annotation")
        if object_type != "root":
            yield _parse_feature(
                object_type.lower().replace("_", ""), properties, record["geometry"]
            )
        yield from _parse_features(properties.get("childObjects") or [])


def _parse_feature(object_type: str, properties: dict[str, Any], geometry: Any) -> _Feature:
    if isinstance(class_name := properties.get("classification"), dict):
        class_name = class_name.get("name") or ": ".join(class_name["names"])
    geometry_type, coordinates = geometry["type"], geometry.get("coordinates")
    members = [coordinates] if geometry_type in ("Polygon", "Point") else coordinates
    parts = []
    if geometry_type in ("Polygon", "MultiPolygon"):
        parts = [flatten_points(ring) for polygon in members for ring in polygon]
    elif geometry_type in ("Point", "MultiPoint"):
        parts = [flatten_points(members)]
    for part in parts:
        validate_finite(part)
    plane = geometry.get("plane") or {}  # QuPath omits the first plane
    return _Feature(
        object_type,
        class_name,
        properties.get("name"),
        geometry_type,
        list(filter(None, parts)),
        has_holes=bool(parts) and len(parts) > len(members),
        plane=(max(int(plane.get("z", 0)), 0), max(int(plane.get("t", 0)), 0)),
    )


def _validate_pixel_coordinates(
    index: DatasetIndex, image: PathParts, document: Any, features: list[_Feature]
) -> None:
    """Reject a file that states a CRS, or that only map coordinates explain."""
    if isinstance(document, dict) and document.get("crs"):
        raise DataError(MAP_COORDINATES_REASON)
    if not (bounds := np.array([f.compute_bounds() for f in features if f.parts])).size:
        return
    low, high = bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)
    picture = open_planes(index.get_path(image))[0]
    is_from_qupath = _QUPATH_PROPERTIES & _get_properties(_get_records(document)[0]).keys()
    is_outside = ((high < 0) | (low > picture.size)).any()
    is_subpixel = 0 < (high - low).max() < 1 and np.abs(bounds).max() <= _MAX_DEGREES
    if is_subpixel or (
        (is_outside or not is_from_qupath)
        if picture.is_georeferenced
        else (is_outside and np.abs(bounds).max() > _MIN_PROJECTED_METERS)
    ):
        raise DataError(MAP_COORDINATES_REASON)


def _validate_planes(index: DatasetIndex, image: PathParts, features: list[_Feature]) -> None:
    z, t = max((feature.plane for feature in features), default=(0, 0))
    stack = open_stack(index.get_path(image), index.axes)
    if stack and (stack.layout.get_axis_length("P") or 1) > 1:
        raise DataError(
            f"{image[-1]} holds several images, and the file does not say which one it labels; "
            "save that image as a file of its own"
        )
    if (z or t) and not stack:
        raise DataError(f"a label is on the plane z={z}, t={t}, but {image[-1]} has one plane")


def _mark_parents(features: list[_Feature]) -> list[_Feature]:
    """A parent encloses detections, or has no class and encloses other annotations."""
    located = [feature for feature in features if feature.parts]
    bounds = np.array([feature.compute_bounds() for feature in located]).reshape(-1, 4)
    centers = (bounds[:, :2] + bounds[:, 2:]) / 2
    order = np.argsort(centers[:, 0])
    sorted_xs = centers[order, 0]

    def has_children(parent: _Feature) -> bool:
        box = np.array(parent.compute_bounds())
        nearby = order[slice(*np.searchsorted(sorted_xs, box[::2]))]
        nearby = nearby[(centers[nearby, 1] > box[1]) & (centers[nearby, 1] < box[3])]
        return any(
            located[i] is not parent
            and located[i].plane == parent.plane
            and (
                located[i].object_type in _DETECTION_TYPES
                or (not parent.class_name and _is_strictly_inside(bounds[i], box))
            )
            and _contains_point(parent, centers[i])
            for i in nearby
        )

    return [
        replace(feature, is_parent=True)
        if feature.object_type == "tmacore"
        or (feature.object_type == "annotation" and feature.is_area and has_children(feature))
        else feature
        for feature in features
    ]


def _is_strictly_inside(inner: np.ndarray, outer: np.ndarray) -> bool:
    is_inside = (inner[:2] >= outer[:2]).all() and (inner[2:] <= outer[2:]).all()
    return bool(is_inside and (inner != outer).any())


def _contains_point(feature: _Feature, point: np.ndarray) -> bool:
    """Apply the even-odd rule to all rings."""
    rings = (np.array(part, np.float32).reshape(-1, 2) for part in feature.parts)
    return sum(cv2.pointPolygonTest(ring, point.tolist(), False) > 0 for ring in rings) % 2 == 1


def _add_features(has_classes: bool, features: Sequence[_Feature], shapes: ShapeAnnotator) -> None:
    for feature in features:
        label = feature.class_name if has_classes else feature.name or DEFAULT_CLASS
        if feature.is_parent:
            # Objects were sought only in the parent, so the rest of the image is not background.
            x0, y0, x1, y1 = feature.compute_bounds() if feature.parts else (0, 0, 0, 0)
            covers_image = max(x0, y0) <= 0 and x1 >= shapes.size[0] and y1 >= shapes.size[1]
            skip = shapes.skip_shape if covers_image else shapes.skip_object
            skip(feature.class_name or feature.name, "is a region that holds objects, and not one")
        elif isinstance(label, str) and label.endswith("*"):
            shapes.skip_object(label, "is a class that QuPath ignores")
        elif feature.object_type == "tile" and not feature.class_name:
            shapes.skip_object(feature.name, "is a tile without a class")
        else:
            _add_geometry(shapes, label, feature)
    shapes.has_object_names = not has_classes


def _add_geometry(shapes: ShapeAnnotator, label: object, feature: _Feature) -> None:
    attributes = ShapeAttributes(is_semantic_mask=feature.object_type == "tile")
    match feature.geometry_type:
        case "Polygon" | "MultiPolygon" if feature.has_holes:
            shapes.add_rings(label, feature.parts, attributes)
        case "Polygon" | "MultiPolygon":
            shapes.add_polygons(label, feature.parts, attributes)
        case "Point" | "MultiPoint":
            shapes.add_points(label, [value for part in feature.parts for value in part])
        case "LineString" | "MultiLineString":
            shapes.skip_degenerate(label, "a line")
        case _:
            shapes.skip_unknown_type(label, feature.geometry_type)
