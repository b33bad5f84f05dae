"""The XML of ImageJ's Cell Counter plugin: one file of typed points for each image."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from xml.etree.ElementTree import Element

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import PathParts, get_stem
from sightword.datasets.index import DatasetIndex, ReaderOutput
from sightword.datasets.label_map import DEFAULT_CLASS
from sightword.datasets.shapes import ShapeAnnotator
from sightword.datasets.stack_positions import convert_imagej_position, create_plane_samples

_GENERATED_PREFIX = re.compile(r"^(?:CellCounter_|Counter Window - )+")
_DEFAULT_TYPE_NAME = re.compile(r"Type \d+")


class _Marker(NamedTuple):
    label: str
    point: tuple[float, float]
    stack_position: int  # from 1


def read_cell_counter(index: DatasetIndex) -> ReaderOutput:
    """Yield the image, or each marked plane of the stack, of each Cell Counter file."""
    documents = [p for p in index.parse_documents(".xml") if p[1].tag == "CellCounter_Marker_File"]
    markers_by_file = {}
    for file, document in documents:
        with wrap_read_errors(index.get_path(file)):
            markers_by_file[file] = _parse_markers(document)
    labels = {marker.label for markers in markers_by_file.values() for marker in markers}
    has_one_default_type = (
        len(labels) == 1
        and all(map(_DEFAULT_TYPE_NAME.fullmatch, labels))
        and labels.isdisjoint(index.known_classes)
    )
    label_files: dict[PathParts, PathParts] = {}
    for file, document in documents:
        title = (document.findtext("Image_Properties/Image_Filename") or "").strip()
        stem, reference = (_GENERATED_PREFIX.sub("", n) for n in (get_stem(file[-1]), title))
        with wrap_read_errors(index.get_path(file)):
            # The file's name has precedence, as a rename leaves the recorded title stale.
            image = index.match_sidecar(file, [stem], may_guess=False)
            image = image or index.find_image(file, reference, index.get_split(file))
            image = image or index.match_sidecar(file, [], may_guess=len(documents) == 1)
        if image and (other := label_files.setdefault(image, file)) != file:
            reason = f"{image[-1]} is labelled by {other[-1]} already"
            yield index.create_skipped_sample(file, None, reason)
            continue
        yield from create_plane_samples(
            index,
            file,
            reference or stem,
            image,
            markers_by_file[file],
            lambda marker, layout: convert_imagej_position(layout, marker.stack_position),
            partial(_add_markers, has_one_default_type),
        )


def _parse_markers(document: Element) -> list[_Marker]:
    markers = []
    for number, group in enumerate(document.iterfind("Marker_Data/Marker_Type"), 1):
        label = (group.findtext("Name") or "").strip()  # older versions write no names
        label = label or f"Type {int(group.findtext('Type') or number)}"
        for marker in group.iterfind("Marker"):
            values = {child.tag: float(child.text or "") for child in marker}
            point = values["MarkerX"], values["MarkerY"]
            markers.append(_Marker(label, point, int(values.get("MarkerZ", 1))))
    return markers


def _add_markers(is_unnamed: bool, markers: Sequence[_Marker], shapes: ShapeAnnotator) -> None:
    for marker in markers:
        shapes.add_point(DEFAULT_CLASS if is_unnamed else marker.label, marker.point)
