"""Writers for COCO and LabelMe JSON, and the record builders that batch detection also uses."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sightword.datasets.export.image_copies import copy_images
from sightword.datasets.formats.coco import encode_rle
from sightword.datasets.samples import Annotation, Dataset, Sample
from sightword.images.geometry import Region, Size
from sightword.runtime.files import write_atomically

_LABELME_VERSION = "5.4.0"  # the first version with mask shapes
_COCO_VISIBLE = 2  # the visibility flag of a keypoint that is labeled and visible


def write_coco(dataset: Dataset, root: Path, classes: list[str], keep_directories: bool) -> None:
    """Write `root/annotations.json`, and copies of the images in `root/images`."""
    categories, point_classes = build_coco_categories(classes), set()
    category_ids = {category["name"]: category["id"] for category in categories}
    images = []
    records: list[dict[str, Any]] = []
    copies = copy_images(dataset, root / "images", keep_directories)
    for image_id, (name, sample, size, annotations) in enumerate(copies, 1):
        flags = _omit_empty(crop=sample.is_crop)
        if _is_completeness_known(sample):
            flags["complete"] = sample.is_fully_annotated
        images.append(build_coco_image(image_id, f"images/{name}", size) | flags)
        for annotation in annotations:
            ids = len(records) + 1, image_id, category_ids[annotation.label]
            records.append(build_coco_annotation(annotation, size, *ids))
            if annotation.region.is_point:
                point_classes.add(annotation.label)
    for category in categories:
        if category["name"] in point_classes:
            category |= {"keypoints": ["center"], "skeleton": []}
    document = {"info": {}, "images": images, "annotations": records, "categories": categories}
    write_atomically(root / "annotations.json", json.dumps(document))


def build_coco_image(image_id: int, file_name: str, size: Size) -> dict[str, Any]:
    """Build an entry of COCO's `images`.

    Args:
        image_id: The entry's id.
        file_name: The image's path, as it is to be stored.
        size: (width, height) in pixels.

    Returns:
        The JSON object.
    """
    return {"id": image_id, "file_name": file_name, "width": size[0], "height": size[1]}


def build_coco_categories(classes: Sequence[str]) -> list[dict[str, Any]]:
    """Build COCO's `categories`.

    Args:
        classes: The class names.

    Returns:
        A JSON object for each class, with ids from 1.
    """
    return [{"id": category_id, "name": name} for category_id, name in enumerate(classes, 1)]


def build_coco_annotation(
    annotation: Annotation, image_size: Size, annotation_id: int, image_id: int, category_id: int
) -> dict[str, Any]:
    """Build an entry of COCO's `annotations`.

    Args:
        annotation: The annotation to convert.
        image_size: (width, height) in pixels, for run-length encoding.
        annotation_id: The entry's id.
        image_id: The id of its image.
        category_id: The id of its class.

    Returns:
        The JSON object. A view and the semantic mask flag are stored under `attributes`. A point
        is a box of one pixel with one keypoint.
    """
    region = annotation.region
    attributes = _omit_empty(view=annotation.view, painted=annotation.is_semantic_mask)
    keypoint = {"keypoints": [*_get_pixel_center(region), _COCO_VISIBLE], "num_keypoints": 1}
    return {
        "id": annotation_id,
        "image_id": image_id,
        "category_id": category_id,
        "bbox": get_coco_bbox(region),
        "area": int(region.area),
        "segmentation": _build_coco_segmentation(region, image_size),
        "iscrowd": int(annotation.is_crowd),
        **(keypoint if region.is_point else {}),
        **_omit_empty(attributes=attributes),
    }


def get_coco_bbox(region: Region) -> list[int]:
    """Convert a region's bounding box to COCO's convention.

    Args:
        region: Any region.

    Returns:
        [x, y, width, height] in pixels.
    """
    return [int(value) for value in (*region.box[:2], *region.size)]


def _build_coco_segmentation(region: Region, image_size: Size) -> Any:
    if region.bitmap is not None:
        return {"size": list(image_size[::-1]), "counts": encode_rle(region, image_size)}
    if region.polygons:
        return [polygon.ravel().tolist() for polygon in region.polygons]
    x0, y0, x1, y1 = map(int, region.box)  # pycocotools fails on an empty segmentation
    return [[x0, y0, x1, y0, x1, y1, x0, y1]]


def write_labelme(dataset: Dataset, root: Path, classes: list[str], keep_directories: bool) -> None:
    """Write copies of the images in `root`, each with a LabelMe JSON file beside it."""
    # LabelMe opens 16-bit images only as TIFF.
    copies = copy_images(dataset, root, keep_directories, high_bit_depth_as_tiff=True)
    for name, sample, size, annotations in copies:
        document = build_labelme_document(Path(name).name, size, annotations)
        document["flags"] = _omit_empty(crop=sample.is_crop)
        if _is_completeness_known(sample):
            document["flags"]["partly_labelled"] = not sample.is_fully_annotated
        write_atomically((root / name).with_suffix(".json"), json.dumps(document, indent=2))


def build_labelme_document(
    image_path: str,
    size: Size,
    annotations: Sequence[Annotation],
    scores: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Build the LabelMe document of one image.

    Args:
        image_path: The image's path relative to the document's directory.
        size: (width, height) in pixels.
        annotations: The image's annotations. One with several polygons becomes a group of shapes.
        scores: A confidence for each annotation, if they are predictions.

    Returns:
        The JSON object.
    """
    shapes = []
    for index, annotation in enumerate(annotations):
        geometries = _build_labelme_geometries(annotation.region)
        common_fields = {
            "label": annotation.label,
            "group_id": index if len(geometries) > 1 else None,
            "description": "",
            "flags": _omit_empty(painted=annotation.is_semantic_mask, iscrowd=annotation.is_crowd),
            **_omit_empty(view=annotation.view),
            **({} if scores is None else {"score": float(scores[index])}),
        }
        shapes += [common_fields | geometry for geometry in geometries]
    return {
        "version": _LABELME_VERSION,
        "flags": {},
        "shapes": shapes,
        "imagePath": image_path,
        "imageData": None,
        "imageHeight": size[1],
        "imageWidth": size[0],
    }


def _build_labelme_geometries(region: Region) -> list[dict[str, Any]]:
    x0, y0, x1, y1 = map(int, region.box)
    if region.is_point:
        return [{"shape_type": "point", "points": [_get_pixel_center(region)]}]
    if region.is_box:
        return [{"shape_type": "rectangle", "points": [[x0, y0], [x1, y1]]}]
    if region.polygons:
        return [{"shape_type": "polygon", "points": points.tolist()} for points in region.polygons]
    png = io.BytesIO()
    Image.fromarray(region.mask().astype(np.uint8)).save(png, "PNG")
    corners = [[x0, y0], [x1 - 1, y1 - 1]]  # the corners of a mask shape are inclusive
    return [
        {"shape_type": "mask", "points": corners, "mask": base64.b64encode(png.getvalue()).decode()}
    ]


def _is_completeness_known(sample: Sample) -> bool:
    """False if the source format only implies a fully annotated image, as the export then does."""
    return sample.is_completeness_explicit or not sample.is_fully_annotated


def _get_pixel_center(point: Region) -> list[float]:
    return [float(coordinate) + 0.5 for coordinate in point.box[:2]]


def _omit_empty(**fields: Any) -> dict[str, Any]:
    """Return the keyword arguments whose values are truthy. The keywords are JSON keys."""
    return {name: value for name, value in fields.items() if value}
