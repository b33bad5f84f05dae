"""CVAT's XML format for images."""

from collections.abc import Sequence
from functools import partial
from xml.etree.ElementTree import Element

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import find_split_in_name, get_stem
from sightword.datasets.index import DatasetIndex, ReaderOutput
from sightword.datasets.shapes import (
    ShapeAnnotator,
    ShapeAttributes,
    create_shape_sample,
    decode_run_lengths,
    parse_image_size,
)
from sightword.images.geometry import Region, Size
from sightword.runtime.errors import DataError

_AREA_TAGS = ("box", "polygon", "ellipse", "mask")


def read_cvat(index: DatasetIndex) -> ReaderOutput:
    """Yield the images of all CVAT files."""
    for file, document in index.parse_documents(".xml"):
        if document.tag != "annotations":
            continue
        with wrap_read_errors(index.get_path(file)):
            if document.find("track") is not None:
                raise DataError("video tracks are not supported; export as 'CVAT for images'")
            for record in document.iterfind("image"):
                subset, reference = record.get("subset"), record.attrib["name"]
                split = find_split_in_name(subset or get_stem(file[-1]))
                # A project export has the images of each subset in a directory of that name.
                image = index.find_image(
                    file, f"{subset}/{reference}" if subset else reference, split
                )
                size = record.get("width"), record.get("height")
                add_shapes = partial(_add_shapes, record)
                yield create_shape_sample(index, file, reference, image, add_shapes, split, size)


def _add_shapes(record: Element, shapes: ShapeAnnotator) -> None:
    objects: dict[object, list[Element]] = {}
    for element in record:
        group_id = element.get("group_id") if element.tag == "polygon" else None
        key = (element.get("label"), group_id) if group_id and group_id != "0" else element
        objects.setdefault(key, []).append(element)
    area_groups = {e.get("group_id") for e in record if e.tag in _AREA_TAGS} - {None, "0"}
    for elements in objects.values():
        if elements[0].tag == "points" and elements[0].get("group_id") in area_groups:
            shapes.skip_keypoints(elements[0].get("label"))
        else:
            _add_object(shapes, elements)


def _add_object(shapes: ShapeAnnotator, elements: list[Element]) -> None:
    element = elements[0]
    label, angle = element.get("label"), float(element.get("rotation") or 0)
    extras = {item.get("name"): item.text for item in element.iterfind("attribute")}
    attributes = ShapeAttributes.from_dict(extras)

    def get_floats(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    match element.tag:
        case "box":
            shapes.add_box(label, get_floats("xtl", "ytl", "xbr", "ybr"), attributes, angle)
        case "polygon":
            shapes.add_polygons(label, list(map(_parse_points, elements)), attributes)
        case "ellipse":
            center, radii = get_floats("cx", "cy"), get_floats("rx", "ry")
            shapes.add_ellipse(label, center, radii, attributes, angle)
        case "mask":
            x, y, width, height = map(int, get_floats("left", "top", "width", "height"))
            counts = list(map(int, element.attrib["rle"].split(",")))
            if not any(counts[1::2]) or min(width, height) < 1:
                shapes.skip_degenerate(label, "an empty mask")
                return
            decode = partial(_decode_rle, counts, (x, y), parse_image_size(width, height, b""))
            shapes.add_region(label, decode, attributes, (x, y, x + width, y + height))
        case "tag":
            shapes.add_tag(label)
        case "points":
            shapes.add_points(label, _parse_points(element), attributes)
        case "polyline":
            shapes.skip_degenerate(label, element.tag)
        case _:
            shapes.skip_unknown_type(label, element.tag)


def _parse_points(element: Element) -> list[float]:
    return list(map(float, element.attrib["points"].replace(";", ",").split(",")))


def _decode_rle(counts: Sequence[int], origin: tuple[int, int], size: Size) -> Region:
    """CVAT's RLE is row-major, within the bounding box."""
    first_row, rows = decode_run_lengths(counts, *size)
    return Region.from_mask(rows, (origin[0], origin[1] + first_row))
