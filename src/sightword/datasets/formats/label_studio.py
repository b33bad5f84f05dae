"""Label Studio's JSON and JSON-MIN: tasks with shapes in percent of the EXIF-oriented image."""

import math
import re
from collections import defaultdict
from functools import partial
from typing import Any
from urllib.parse import parse_qs, urlsplit

import numpy as np

from sightword.datasets.documents import normalize_field_name, wrap_read_errors
from sightword.datasets.file_names import PathParts, find_split_in_name, get_stem
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.label_map import DEFAULT_CLASS
from sightword.datasets.shapes import ShapeAnnotator, create_shape_sample
from sightword.images import is_image_name
from sightword.images.geometry import Region, Size
from sightword.runtime.errors import DataError

type ImageKey = tuple[str, int]  # a field of a task's data, and the index in it if it is a list

_IMAGE_LEVEL_KEYS = {"choices", "taxonomy", "text", "rating", "number", "datetime", "ranker"}
_AREA_KEYS = {"height", "points", "radiusX", "rle"}
_METADATA_KEYS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"}
_BRUSH_CHANNELS = 4  # a brush mask is stored as an RGBA image


def read_label_studio(index: DatasetIndex) -> ReaderOutput:
    """Yield the tasks of all Label Studio files."""
    for file, document in index.parse_documents(".json"):
        tasks = document if isinstance(document, list) else [document]
        if not any(map(_is_task, tasks)):
            continue
        split = find_split_in_name(get_stem(file[-1]))
        yield ReadResult(used_files={file})
        with wrap_read_errors(index.get_path(file)):
            multi_image_tasks = (t for t in tasks if len(_get_image_references(t)) > 1)
            labeled_keys = {
                key for t in multi_image_tasks for key, _ in _get_result_values(t) or ()
            }
            for task in tasks:
                yield from _read_task(index, file, split, task, labeled_keys)


def _read_task(
    index: DatasetIndex, file: PathParts, split: str | None, task: Any, labeled_keys: set[str]
) -> ReaderOutput:
    """`labeled_keys` are the data fields that have results in any task; others are only shown."""
    if not (references := _get_image_references(task)):
        yield index.create_skipped_sample(file, split, f"task {task.get('id')} names no image file")
        return
    values = _get_result_values(task)
    for key, reference in references.items():
        image = index.find_image(file, reference, split or index.get_split(file))
        if values is None or (len(references) > 1 and key[0] not in labeled_keys):
            yield ReadResult(used_files={image or file})
            yield index.create_skipped_sample(file, split, f"{reference} was not labelled")
        else:
            add_shapes = partial(_add_results, values.get(key, []))
            yield create_shape_sample(index, file, reference, image, add_shapes, split)


def _is_task(task: Any) -> bool:
    if not isinstance(task, dict):
        return False
    if "data" in task:
        is_task = isinstance(task["data"], dict) and (
            "annotations" in task or "completions" in task
        )
    else:
        is_task = {"annotation_id", "annotator"} <= task.keys()
    return is_task and bool(_get_image_references(task))


def _get_image_references(task: Any) -> dict[ImageKey, str]:
    """Return the task's images. Beside a path or a URL, a bare file name is only metadata."""
    references = {
        (key, position): reference
        for key, field in task.get("data", task).items()
        for position, value in enumerate(field if isinstance(field, list) else [field])
        if isinstance(value, str) and (reference := _parse_image_url(value))
    }
    paths = {key: reference for key, reference in references.items() if "/" in reference}
    return paths or references


def _parse_image_url(text: str) -> str | None:
    url, _, query = text.partition("?")
    path = parse_qs(query).get("d", [url])[0]  # local files are served as ?d=PATH
    if not is_image_name(path):
        return None
    return urlsplit(path).path.lstrip("/") if "://" in path else path


def _get_result_values(task: Any) -> dict[ImageKey, list[dict[str, Any]]] | None:
    """Return each image's regions and choices, or None if the task was never completed."""
    keys = list(_get_image_references(task))
    if "data" not in task:
        if len(keys) > 1:
            raise DataError("JSON-MIN omits which image of a task a label is on; export as JSON")
        return {keys[0]: _get_json_min_values(task)} if task.get("annotation_id") else None
    annotations = task.get("annotations") or task.get("completions") or []
    completed = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not completed:
        return None
    selected = next((item for item in completed if item.get("ground_truth")), completed[-1])
    results = [result for result in selected["result"] if "value" in result]  # a relation has none
    area_ids = {r.get("id") for r in results if r["value"].keys() & _AREA_KEYS} - {None}
    # A region's shape, labels and choices may be separate results with the same id.
    regions: dict[ImageKey, dict[object, dict[str, Any]]] = defaultdict(dict)
    for position, result in enumerate(results):
        if key := _find_image_key(result, keys, task["data"]):
            value = regions[key].setdefault(result.get("id") or position, {})
            value.update(result["value"])
            if result.get("parentID") in area_ids:
                value["parentID"] = result["parentID"]
    return {key: list(values.values()) for key, values in regions.items()}


def _find_image_key(result: Any, keys: list[ImageKey], data: dict[str, Any]) -> ImageKey | None:
    """Return the image of a result, or None if it labels other data, such as a text.

    `to_name` is the name of a tag in the labeling interface, which the export does not map to a
    field of `data`. By convention the two are equal, or end in the same word or number.
    """
    target, fields = result.get("to_name") or "", list(dict.fromkeys(key for key, _ in keys))
    if target in data and target not in fields and not result.get("original_width"):
        return None
    if len(fields) > 1:
        for normalize in (str, normalize_field_name, _get_last_word):
            matches = [field for field in fields if normalize(field) == normalize(target)]
            if len(matches) == 1:
                return matches[0], result.get("item_index") or 0
        raise DataError(
            f"to_name {target!r} matches none of a task's images ({', '.join(fields)}); "
            "give each Image tag the name of its data field"
        )
    return fields[0], result.get("item_index") or 0


def _get_last_word(name: str) -> str:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name.replace("img", "image"))
    return words[-1].lower() if words else name


def _get_json_min_values(task: Any) -> list[dict[str, Any]]:
    """JSON-MIN puts results beside the task's data, and writes a single choice as a string."""
    values = []
    for field in task.values():
        if isinstance(field, list):
            values += [value for value in field if isinstance(value, dict)]
        elif isinstance(field, dict) and "choices" in field:
            values.append(field)
    texts = {
        key: text
        for key, text in task.items()
        if isinstance(text, str) and key not in _METADATA_KEYS and not _parse_image_url(text)
    }
    choices = [texts[key] for key in ("choice", "label", "class") if key in texts]
    return values or [{"choices": [text]} for text in choices or texts.values()]


def _add_results(values: list[dict[str, Any]], shapes: ShapeAnnotator) -> None:
    for value in values:
        choices = [*value.get("choices", ()), *(path[-1] for path in value.get("taxonomy", ()))]
        if value.keys() <= _IMAGE_LEVEL_KEYS:
            for choice in choices:
                shapes.add_tag(choice)
            continue
        label_keys = [key for key in value if key.endswith("labels")]
        labels = [name for key in label_keys for name in value[key]]
        for label in labels or choices[:1] or [None if label_keys else DEFAULT_CLASS]:
            _add_shape(shapes, label, value)


def _add_shape(shapes: ShapeAnnotator, label: object, value: dict[str, Any]) -> None:
    def to_pixels(x: float, y: float) -> list[float]:
        return [float(x) * shapes.size[0] / 100, float(y) * shapes.size[1] / 100]

    angle = float(value.get("rotation") or 0)
    if "rle" in value:
        shapes.add_bitmap(label, partial(_decode_brush_rle, bytes(value["rle"]), shapes.size))
    elif "points" in value:
        shapes.add_polygons(label, [[v for point in value["points"] for v in to_pixels(*point)]])
    elif "radiusX" in value:
        center = to_pixels(value["x"], value["y"])
        shapes.add_ellipse(
            label, center, to_pixels(value["radiusX"], value["radiusY"]), angle=angle
        )
    elif "height" in value:
        x, y = to_pixels(value["x"], value["y"])
        width, height = to_pixels(value["width"], value["height"])
        # The box rotates about its top left corner, which moves its center.
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        x += (width * (cos - 1) - height * sin) / 2
        y += (width * sin + height * (cos - 1)) / 2
        shapes.add_box(label, (x, y, x + width, y + height), angle=angle)
    elif "x" in value:
        if value.get("parentID"):
            shapes.skip_keypoints(label)
        else:
            shapes.add_point(label, to_pixels(value["x"], value["y"]))
    else:
        shapes.skip_unknown_type(label, ", ".join(value))


def _decode_brush_rle(encoded: bytes, size: Size) -> Region:
    """Decode a bit stream: a header, then runs of either one repeated value or literal values."""
    bits = format(int.from_bytes(b"\1" + encoded), "b")
    position = 1

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise DataError("a brush mask is truncated")
        return int(bits[position - count : position], 2)

    value_count, value_bits = read_bits(32), read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    if value_count != size[0] * size[1] * _BRUSH_CHANNELS:
        pixel_count = value_count // _BRUSH_CHANNELS
        raise DataError(
            f"a brush mask has {pixel_count:,} pixels, but its image is {size[0]}×{size[1]}"
        )
    alpha, start = np.zeros(size[0] * size[1], np.uint8), 0
    while start < value_count:
        is_repeated = read_bits(1)
        stop = min(start + read_bits(length_bits[read_bits(2)]) + 1, value_count)
        pixels = slice(start // _BRUSH_CHANNELS, stop // _BRUSH_CHANNELS)
        if is_repeated:
            alpha[pixels] = read_bits(value_bits)
        else:
            values = [read_bits(value_bits) for _ in range(start, stop)]
            alpha[pixels] = values[(-start - 1) % _BRUSH_CHANNELS :: _BRUSH_CHANNELS]
        start = stop
    return Region.from_mask(alpha.reshape(size[::-1]) > alpha.max() // 2)
