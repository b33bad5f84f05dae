"""COCO JSON: boxes, polygons, compressed and uncompressed RLE, crowds and panoptic PNGs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import (
    PathParts,
    find_split_in_name,
    get_stem,
    resolve_unicode_path,
)
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.label_map import validate_class_count
from sightword.datasets.shapes import (
    ShapeAnnotator,
    ShapeAttributes,
    compute_bounds,
    create_shape_sample,
    decode_run_lengths,
)
from sightword.images import Picture
from sightword.images.geometry import Region, Size
from sightword.images.masks import MaskImage, read_mask
from sightword.runtime.errors import DataError
from sightword.runtime.progress import logger

_UNSUPPORTED_KEYS = {
    "keypoints",
    "points",
    "point",
    "polygon",
    "poly",
    "box",
    "rbox",
    "obb",
    "mask",
}
_BBOX_TOLERANCE_PIXELS = 1  # some tools round a bbox to integers
# Each character holds five bits of a number; from "P" on, it has the continuation bit.
_COMPRESSED_RLE = re.compile(r"(?:[P-o]{0,6}[0-O])+")
_SINGLE_RUN = re.compile(r"[P-o]*[0-O]")


def read_coco(index: DatasetIndex) -> ReaderOutput:
    """Yield the images of all COCO files. If several label one image, instances have precedence."""
    documents = [pair for pair in index.parse_documents(".json") if _is_coco(pair[1])]
    label_files: dict[tuple[PathParts, str | None], PathParts] = {}
    for file, document in sorted(documents, key=lambda pair: _rank_document(*pair)):
        with wrap_read_errors(index.get_path(file)):
            yield from _read_document(index, file, document, label_files)


def _is_coco(document: Any) -> bool:
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        return False
    return "caption" not in _get_first_annotation(document)


def _get_first_annotation(document: dict[str, Any]) -> dict[str, Any]:
    annotations = document["annotations"]
    first = annotations[0] if isinstance(annotations, list) and annotations else None
    return first if isinstance(first, dict) else {}


def _rank_document(file: PathParts, document: dict[str, Any]) -> tuple[bool, ...]:
    first = _get_first_annotation(document)
    is_prediction = "score" in first
    return not first, is_prediction, "instances" not in file[-1], "segments_info" in first


def _read_document(
    index: DatasetIndex,
    file: PathParts,
    document: Any,
    label_files: dict[tuple[PathParts, str | None], PathParts],
) -> ReaderOutput:
    """`label_files` has the first file that labels each (image, split), and is extended."""
    categories = document.get("categories") or []
    validate_class_count(len(categories))
    names = {str(category["id"]): category["name"] for category in categories}
    if not names and document["annotations"]:
        logger.warning("%s has no categories, so classes go by number.", index.get_path(file))
    by_image_id = defaultdict(list)
    for annotation in document["annotations"]:
        by_image_id[str(annotation["image_id"])].append(annotation)
    ids = [str(record["id"]) for record in document["images"]]
    if len(set(ids)) < len(ids):
        raise DataError("two images have the same id, so their annotations are ambiguous")
    split = find_split_in_name(get_stem(file[-1]))
    png_directory = index.get_path(file).with_suffix("")
    yield ReadResult(used_files={file})
    # Label Studio records the stored size, but shapes as the browser displayed the image.
    info = document.get("info")
    follows_exif = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    create_sample = partial(create_shape_sample, index, file, follows_exif=follows_exif)
    for image_id, record in zip(ids, document["images"], strict=True):
        reference, annotations = record["file_name"], by_image_id.pop(image_id, [])
        image = index.find_image(file, reference, split or index.get_split(file))
        if image and (other := label_files.setdefault((image, split), file)) != file:
            reason = f"{reference} is labelled by {other[-1]} already"
            yield index.create_skipped_sample(file, split, reason)
            continue
        add_shapes = partial(_add_annotations, record, annotations, names, png_directory)
        size, is_crop = (record.get("width"), record.get("height")), record.get("crop") is True
        yield create_sample(reference, image, add_shapes, split, size, is_crop=is_crop)
    for image_id, annotations in by_image_id.items():
        reason = f"image id {image_id} is not listed, but has {len(annotations)} annotations"
        yield index.create_skipped_sample(file, split, reason)


def _add_annotations(
    record: Any,
    annotations: list[Any],
    names: dict[str, Any],
    png_directory: Path,
    shapes: ShapeAnnotator,
) -> None:
    shapes.is_fully_annotated = record.get("complete") is not False
    shapes.is_completeness_explicit = isinstance(record.get("complete"), bool)
    if not annotations and "category_id" in record:
        annotations = [{"category_id": record["category_id"]}]
    for annotation in annotations:
        for item in annotation.get("segments_info", (annotation,)):
            category_id = str(item["category_id"])
            if names and category_id not in names:
                raise DataError(f"category id {category_id} is not among the categories")
            label, is_crowd = names.get(category_id, category_id), item.get("iscrowd") in (1, "1")
            attributes = ShapeAttributes.from_dict(item.get("attributes"), is_crowd)
            if item is annotation:
                _add_object(shapes, label, item, attributes)
            else:
                path = png_directory / resolve_unicode_path(png_directory, annotation["file_name"])
                shapes.add_region(label, partial(_read_segment, path, int(item["id"])), attributes)


def _add_object(
    shapes: ShapeAnnotator, label: Any, annotation: Any, attributes: ShapeAttributes
) -> None:
    segmentation, bbox = annotation.get("segmentation") or [], annotation.get("bbox")
    if point := _get_point(annotation):
        shapes.add_point(label, point, attributes)
        return
    if isinstance(segmentation, dict):
        height, width = segmentation["size"]
        if (width, height) != shapes.size:
            image_size = "×".join(map(str, shapes.size))
            raise DataError(
                f"a mask of {label!r} is {width}×{height}, but its image is {image_size}"
            )
        if not _is_empty_rle(counts := segmentation["counts"]):
            shapes.add_region(label, partial(decode_rle, counts, shapes.size), attributes)
            return
        segmentation = []
    is_nested = not segmentation or isinstance(segmentation[0], list)
    polygons = segmentation if is_nested else [segmentation]
    if len(polygons) == 1 and _equals_bbox(polygons[0], bbox):
        shapes.add_box(label, compute_bounds(polygons[0]), attributes)
    elif any(len(polygon) >= 6 for polygon in polygons):
        shapes.add_polygons(label, polygons, attributes)
    elif bbox and any(bbox):
        if len(bbox) != 4:
            raise DataError(f"bbox must be four numbers, x, y, width and height, got {len(bbox)}")
        x, y, width, height = map(float, bbox)
        extras = annotation.get("attributes")  # where CVAT stores the rotation of a box
        angle = float(extras.get("rotation") or 0) if isinstance(extras, dict) else 0
        shapes.add_box(label, (x, y, x + width, y + height), attributes, angle)
    elif annotation.get("segmentation") or annotation.keys() & _UNSUPPORTED_KEYS:
        shapes.skip_object(label, "has neither a box nor an outline")
    else:
        shapes.add_tag(label)


def _get_point(annotation: Any) -> list[float] | None:
    """Return the only keypoint of an annotation that has no area beyond that pixel."""
    keypoints, bbox = annotation.get("keypoints") or annotation.get("point"), annotation.get("bbox")
    if not isinstance(keypoints, list) or len(keypoints) not in (2, 3) or keypoints[2:] == [0]:
        return None
    has_area = max(map(float, bbox[2:])) > 1 if bbox else bool(annotation.get("segmentation"))
    return None if has_area else keypoints[:2]


def _equals_bbox(polygon: list[float], bbox: Any) -> bool:
    """Return whether a polygon only repeats the bbox, as tools write for a box without a mask."""
    if len(polygon) not in (8, 10) or not bbox or len(bbox) != 4:
        return False
    xs, ys = polygon[::2], polygon[1::2]
    points = list(zip(xs, ys, strict=True))
    if not len(set(xs)) == len(set(ys)) == 2 or len(set(points)) != 4:
        return False
    if any(a[0] != b[0] and a[1] != b[1] for a, b in pairwise([*points, points[0]])):
        return False
    xywh = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
    return all(abs(a - float(b)) <= _BBOX_TOLERANCE_PIXELS for a, b in zip(xywh, bbox, strict=True))


def _read_segment(path: Path, segment_id: int) -> Region:
    return Region.from_mask(_read_panoptic_png(path, Picture(path).cache_key).values == segment_id)


@lru_cache(4)
def _read_panoptic_png(path: Path, cache_key: str) -> MaskImage:
    return read_mask(path, Picture(path))


def encode_rle(region: Region, image_size: Size) -> list[int]:
    """Encode a region as COCO's uncompressed RLE.

    Args:
        region: Region inside the image.
        image_size: (width, height) in pixels.

    Returns:
        Column-major run lengths, starting with a run of background.
    """
    (x0, y0, x1, y1), (width, height) = region.box, image_size
    columns = np.zeros((x1 - x0, height), bool)
    columns[:, y0:y1] = region.mask().T
    changes = np.flatnonzero(np.diff(columns.ravel(), prepend=False, append=False)) + x0 * height
    counts = np.diff(changes, prepend=0, append=width * height).tolist()
    return counts if counts[-1] else counts[:-1]


def decode_rle(counts: str | Sequence[int], image_size: Size) -> Region:
    """Decode COCO's column-major RLE, compressed or not."""
    lengths = _decompress_counts(counts) if isinstance(counts, str) else counts
    first_column, columns = decode_run_lengths(lengths, image_size[1], image_size[0])
    return Region.from_mask(columns.T, (first_column, 0))


def _is_empty_rle(counts: str | Sequence[int]) -> bool:
    return bool(_SINGLE_RUN.fullmatch(counts)) if isinstance(counts, str) else not any(counts[1::2])


def _decompress_counts(compressed: str) -> np.ndarray:
    """Not delegated to pycocotools, which would read past the end of a corrupt string."""
    if not _COMPRESSED_RLE.fullmatch(compressed):
        raise DataError("a compressed run-length mask is corrupt")
    codes = np.frombuffer(compressed.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes < 32)
    starts = np.concatenate([[0], ends[:-1] + 1])
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, ends - starts + 1))
    counts = np.add.reduceat((codes & 31) << shifts, starts)
    counts -= (codes[ends] & 16) << (shifts[ends] + 1)
    for offset in (1, 2):  # from the fourth on, each count is a delta from the one two before it
        counts[offset::2] = np.cumsum(counts[offset::2])
    return counts
