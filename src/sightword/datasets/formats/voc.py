"""Pascal VOC, its dialects and LabelMe 3: one XML file for each image, and optional class masks."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import get_stem
from sightword.datasets.formats.mask_images import MaskPairing
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.label_map import BACKGROUND, VOC_LABEL_MAP, normalize_class_name
from sightword.datasets.masks import SemanticMaskAnnotator
from sightword.datasets.samples import Annotation, Annotator, Sample
from sightword.datasets.shapes import ShapeAnnotator, compute_bounds, create_shape_sample
from sightword.images import Picture
from sightword.images.geometry import Region, compute_box_area, intersect_boxes
from sightword.runtime.errors import DataError

_SHAPE_TAGS = {"object", "bndbox", "robndbox", "polygon", "bbox", "box", "xmin", "points"}
_ROTATION = re.compile(r"\brotation=(-?[\d.]+)")


def read_voc(index: DatasetIndex) -> ReaderOutput:
    """Yield the image of each VOC file, and the images that have only a class mask."""
    documents = [pair for pair in index.parse_documents(".xml") if pair[1].tag == "annotation"]
    if not documents:
        return
    pairing = MaskPairing(index)
    elements = (element for _, xml in documents for element in xml.iterfind("object/name"))
    names = {normalize_class_name(element.text) for element in elements}
    default_label_map = VOC_LABEL_MAP if names and names <= set(VOC_LABEL_MAP.names) else None
    mask_annotators = {}
    for image_file, mask in pairing.masks.items():
        if label_map := pairing.get_label_map(mask) or default_label_map:
            mask_annotators[image_file] = SemanticMaskAnnotator(index.get_path(mask), label_map)
            numbers, colors = label_map.class_numbers, label_map.class_colors
            yield ReadResult(
                used_files={image_file, mask}, class_numbers=numbers, class_colors=colors
            )
        else:
            yield ReadResult(
                skip_reasons={mask: "no labelmap.txt or classes.txt names its classes"}
            )
    yield pairing.result
    for file, document in documents:
        reference = (document.findtext("filename") or document.findtext("path") or "").strip()
        with wrap_read_errors(index.get_path(file)):
            image, referenced_images = index.match_document(file, reference)
        yield ReadResult(used_files=referenced_images)
        reference, add_shapes = reference or get_stem(file[-1]), partial(_add_objects, document)
        sample = create_shape_sample(
            index, file, reference, image, add_shapes, size=_get_size(document)
        )
        if image in mask_annotators:
            load = partial(_load_with_mask, sample.load, mask_annotators.pop(image))
            sample = replace(sample, load=load)
        yield sample
    for image, annotate in mask_annotators.items():
        yield index.create_sample(image, index.get_split(image), annotate)


def _load_with_mask(
    load: Callable[[list[str]], Sample | None], annotate_mask: Annotator, skipped: list[str]
) -> Sample | None:
    sample = load(skipped)
    return sample and replace(sample, annotate=_MaskedBoxAnnotator(sample.annotate, annotate_mask))


@dataclass(frozen=True)
class _MaskedBoxAnnotator:
    """Gives each box the mask pixels of its class. A class without a box is a semantic mask."""

    annotate_boxes: Annotator
    annotate_mask: Annotator

    def __call__(self, image: Picture) -> list[Annotation]:
        objects = self.annotate_boxes(image)
        masks = {annotation.label: annotation for annotation in self.annotate_mask(image)}
        annotations = [
            replace(item, region=_crop_mask(masks[item.label].region, item.region))
            if item.label in masks
            else item
            for item in objects
        ]
        unboxed = sorted(masks.keys() - {item.label for item in objects})
        # In a fully annotated image, the background is implicit.
        return annotations if unboxed == [BACKGROUND] else annotations + [masks[n] for n in unboxed]


def _crop_mask(mask: Region, box: Region) -> Region:
    """Return the pixels of `mask` in the bounding box of `box`, or `box` if it has none."""
    x0, y0, x1, y1 = intersection = intersect_boxes(box.box, mask.box)
    if not compute_box_area(intersection):
        return box

    def get_slices(region: Region) -> tuple[slice, slice]:
        left, top = region.box[:2]
        return slice(y0 - top, y1 - top), slice(x0 - left, x1 - left)

    bitmap = np.zeros(box.size[::-1], bool)
    bitmap[get_slices(box)] = mask.mask()[get_slices(mask)]
    return Region(box.box, bitmap=bitmap) if bitmap.any() else box


def _get_size(document: Element) -> tuple[str, str]:
    width = document.findtext("size/width") or document.findtext("imagesize/ncols") or ""
    height = document.findtext("size/height") or document.findtext("imagesize/nrows") or ""
    return width.strip(), height.strip()


def _add_objects(document: Element, shapes: ShapeAnnotator) -> None:
    objects = document.findall("object") or document.findall("objects/object")
    if not objects and any(element.tag.lower() in _SHAPE_TAGS for element in document.iter()):
        raise DataError("the shapes do not follow the Pascal VOC schema; export as VOC or COCO")
    for item in objects:
        if (item.findtext("deleted") or "").strip() != "1":
            _add_object(shapes, item)


def _add_object(shapes: ShapeAnnotator, item: Element) -> None:
    label, angle = item.findtext("name"), _parse_rotation(item)
    polygons = [polygon for polygon in map(_parse_polygon, item.findall("polygon")) if polygon]
    if polygons and item.findtext("type") == "bounding_box":
        shapes.add_box(label, compute_bounds(polygons[0]), angle=angle)
    elif polygons and (len(polygons[0]) >= 6 or item.find("bndbox") is None):
        shapes.add_polygons(label, polygons)
    elif (box := item.find("robndbox")) is not None and box.find("cx") is None:
        shapes.add_polygons(label, [_parse_polygon(box)])
    elif box is not None:
        x, y, width, height, radians = _get_floats(box, "cx", "cy", "w", "h", "angle")
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        shapes.add_box(label, corners, angle=math.degrees(radians))
    elif (box := item.find("bndbox")) is not None:
        x0, y0, x1, y1 = compute_bounds(_get_floats(box, "xmin", "ymin", "xmax", "ymax"))
        shapes.add_box(label, (x0 - 1, y0 - 1, x1, y1), angle=angle)  # VOC is 1-based and inclusive
    else:
        shapes.skip_object(label, "has no bndbox or polygon")


def _get_floats(parent: Element, *tags: str) -> list[float]:
    texts = {child.tag: child.text for child in parent}
    return [float(texts[tag] or "") for tag in tags]


def _parse_polygon(polygon: Element) -> list[float]:
    """Parse `<x1>`, `<y1>`, ..., or points that each have an `<x>` and a `<y>`."""
    xs, ys = ([e.text or "" for e in polygon.iter() if e.tag.startswith(axis)] for axis in "xy")
    return [float(value) for point in zip(xs, ys, strict=True) for value in point]


def _parse_rotation(item: Element) -> float:
    """Return the clockwise degrees, which CVAT stores among the attributes of an object."""
    text = item.findtext("rotation")
    if (attributes := item.find("attributes")) is not None:
        match = _ROTATION.search(attributes.text or "")
        text = (
            attributes.findtext("attribute[name='rotation']/value") or (match and match[1]) or text
        )
    return float((text or "").strip() or 0)
