"""Results files in CSV, JSON, JSON Lines and COCO, streamed as the results arrive."""

import json
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, Protocol, Self

import xxhash

from sightword.batch.inputs import is_input_name
from sightword.batch.output_manifest import has_valid_mtime_checksum, set_mtime_checksum
from sightword.batch.results import POSITION_FIELDS, Result, Row
from sightword.datasets.documents import read_json, start_csv, wrap_read_errors
from sightword.datasets.export.json_formats import (
    build_coco_annotation,
    build_coco_categories,
    build_coco_image,
    get_coco_bbox,
)
from sightword.datasets.file_names import UNKNOWN, fold_name
from sightword.datasets.formats.coco import encode_rle
from sightword.datasets.label_map import BACKGROUND, normalize_class_name
from sightword.images.geometry import Region, Size
from sightword.runtime.errors import DataError, UsageError
from sightword.runtime.progress import logger
from sightword.storage import is_model_file

type WriterFactory = Callable[[TextStream], Writer]

ROW_FORMATS = ("csv", "json", "jsonl")

# The CSV columns of each field that is not a single cell.
_EXPANDED_COLUMNS = {
    "areas": ("label", "pixels", "share"),
    "box": ("x0", "y0", "x1", "y1"),
    "centroid": ("centroid_x", "centroid_y"),
    "mean_intensity": ("mean_intensity_1", "mean_intensity_2", "mean_intensity_3"),
    "regions": ("regions", "flaw", "x0", "y0", "x1", "y1"),  # their count, and the top-scoring one
}
# The first bytes of every type of results file. Any other file is never replaced.
_RESULT_PREFIXES = (
    b"file,label,view,confidence,",
    b"file,label,pixels,share,",
    b"file,label,count,error",
    b"file,score,flawed,",
    b'{"file": ',
    b'[\n  {"file": ',
    b'[\n  {"image_id": ',
    b"[]\n",
    b'{"info": {}, "categories": ',
)
_COMPARE_CHUNK_BYTES = 2**18


class TextStream(Protocol):
    """The destination of a `Writer`."""

    def write(self, text: str, /) -> object:
        """Append `text`."""


class Writer(ABC):
    """Formats results as text on a stream."""

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream

    @abstractmethod
    def write(self, result: Result) -> None:
        """Write the rows of one result."""

    def close(self) -> None:  # noqa: B027
        """End the document, and leave the stream open."""


class JsonLinesWriter(Writer):
    """One JSON object per row and line."""

    def write(self, result: Result) -> None:
        """Write one line per row."""
        self._stream.write("".join(f"{json.dumps(row)}\n" for row in result.rows))


class JsonWriter(Writer):
    """One JSON array, with one entry per line."""

    _last_entry: str | None = None  # buffered until it is known whether a comma follows

    def write(self, result: Result) -> None:
        """Append the result's entries to the array."""
        for entry in self._build_entries(result):
            self._stream.write("[\n" if self._last_entry is None else f"  {self._last_entry},\n")
            self._last_entry = json.dumps(entry)

    def close(self) -> None:
        """Write the last entry and the closing bracket."""
        self._stream.write("[]\n" if self._last_entry is None else f"  {self._last_entry}\n]\n")

    def _build_entries(self, result: Result) -> list[Row]:
        return result.rows


class CsvWriter(Writer):
    """A CSV table with the columns of `fields`."""

    def __init__(self, fields: Sequence[str], stream: TextStream) -> None:
        columns = [column for field in fields for column in _EXPANDED_COLUMNS.get(field, [field])]
        if "similarity" in fields or "areas" in fields:
            columns.insert(columns.index("scale"), "refused")
        self._write_rows = start_csv(stream, ["file", *columns, *POSITION_FIELDS])

    def write(self, result: Result) -> None:
        """Write the flattened rows."""
        self._write_rows(chain.from_iterable(map(flatten_row, result.rows)))


class CountsWriter(Writer):
    """A CSV row per class in each image, frame or volume. A failure has one row without a count."""

    def __init__(self, classes: Sequence[str], stream: TextStream) -> None:
        self._classes = classes
        self._write_rows = start_csv(stream, ("file", "label", "count", "error", *POSITION_FIELDS))
        self._counts: Counter[str] = Counter()
        self._position: Row = {}  # of the current volume's first slice

    def write(self, result: Result) -> None:
        """Count the result's objects, and write the counts unless its volume continues."""
        if result.error:
            self._write_rows(result.rows)
            return
        self._counts.update(row["label"] for row in result.rows)
        self._position = self._position or result.position | {"file": result.file, "z": None}
        if not result.volume_continues:
            counts = ({"label": name, "count": self._counts[name]} for name in self._classes)
            self._write_rows(self._position | fields for fields in counts)
            self._counts, self._position = Counter(), {}


def get_row_format(path: Path) -> str:
    """Return the entry of `ROW_FORMATS` that is the suffix of `path`, or raise `UsageError`."""
    if (suffix := path.suffix.lower().removeprefix(".")) not in ROW_FORMATS:
        raise UsageError(f"{path}: the name of a results file must end in .csv, .json or .jsonl")
    return suffix


def make_row_writer(format: str, fields: Sequence[str]) -> WriterFactory:
    """Return the writer factory for an entry of `ROW_FORMATS`."""
    if format == "csv":
        return partial(CsvWriter, fields)
    return JsonWriter if format == "json" else JsonLinesWriter


def flatten_row(row: Row) -> Iterator[Row]:
    """Expand a row's nested fields into table columns.

    Args:
        row: A row of a `Result`.

    Yields:
        One flat row, or for `segment` one per class with a nonzero area. The added column
        `refused` distinguishes the label None from a class named "unknown".
    """
    if row["error"]:
        yield row
    elif "regions" in row:
        top_region = [cell for r in row["regions"][:1] for cell in (r["label"], *r["box"])]
        cells = [len(row["regions"]), *top_region]
        yield row | dict(zip(_EXPANDED_COLUMNS["regions"], cells, strict=False))
    elif "areas" in row:
        total = row["width"] * row["height"]
        areas = sorted(row["areas"].items(), key=lambda entry: -entry[1])
        for label, area in *areas, (None, total - sum(row["areas"].values())):
            if area:
                yield (
                    row
                    | _get_label_cells(label)
                    | {"pixels": area, "share": round(area / total, 6)}
                )
    else:
        flat_row = row | _get_label_cells(row["label"])
        for field in _EXPANDED_COLUMNS.keys() & row.keys():
            flat_row.update(zip(_EXPANDED_COLUMNS[field], row[field], strict=False))
        intensities = enumerate(row.get("mean_intensity", ()), 1)
        yield flat_row | {format_intensity_column(number): mean for number, mean in intensities}


def format_intensity_column(channel_number: int) -> str:
    """Return the CSV column of a channel's mean intensity. Channels are numbered from 1."""
    return f"mean_intensity_{channel_number}"


def _get_label_cells(label: str | None) -> Row:
    return {"label": UNKNOWN if label is None else label, "refused": label is None}


class CocoIds:
    """Numbers images from 1 in input order, and categories from 1 in the model's order."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.categories = build_coco_categories([name for name in classes if name != BACKGROUND])
        self.category_ids = {category["name"]: category["id"] for category in self.categories}
        self._image_ids = count(1)

    def assign_image_id(self, result: Result) -> int | str | None:
        """Return the ID of the result's image, or None to omit the image."""
        return next(self._image_ids)


class GroundTruthIds(CocoIds):
    """The IDs of a COCO file. Images are matched by path suffix, and categories by name."""

    def __init__(self, classes: Sequence[str], path: Path) -> None:
        super().__init__(classes)
        self._path = path
        self._images_by_name: dict[str, list[tuple[list[str], int | str]]] = defaultdict(list)
        self._files_by_id: dict[int | str, str] = {}
        document = read_json(path)
        with wrap_read_errors(path):
            ids = {normalize_class_name(c["name"]): c["id"] for c in document["categories"]}
            for image in document["images"]:
                components = _reverse_components(image["file_name"])
                self._images_by_name[components[0]].append((components, image["id"]))
        missing = [name for name in self.category_ids if name not in ids]
        self.category_ids = {name: ids[name] for name in self.category_ids if name in ids}
        if not self.category_ids:
            raise DataError(
                f"{path}: no category matches a class of the model ({', '.join(missing)})"
            )
        if missing:
            logger.warning("Left out, as %s has no such category: %s.", path, ", ".join(missing))

    def assign_image_id(self, result: Result) -> int | str | None:
        """Return the ID whose `file_name` best matches the end of the result's path, or None."""
        components = _reverse_components(result.path)
        ids_by_match = defaultdict(list)
        for candidate, image_id in self._images_by_name.get(components[0], ()):
            match = tuple(a == b for a, b in zip(candidate, components, strict=False))
            ids_by_match[match].append(image_id)
        if not ids_by_match:
            logger.warning("%s does not list %s, so it is left out.", self._path, result.file)
            return None
        image_id, *other_ids = ids_by_match[max(ids_by_match)]
        if other_ids:
            raise DataError(f"{self._path}: several images match {result.file}")
        if (first := self._files_by_id.setdefault(image_id, result.file)) != result.file:
            raise DataError(
                f"{self._path}: image {image_id} matches both {first} and {result.file}"
            )
        return image_id


class CocoWriter(Writer):
    """A COCO file in `directory`. Annotations are spooled to disk while images are listed."""

    def __init__(self, directory: Path, ids: CocoIds, stream: TextStream) -> None:
        super().__init__(stream)
        self._directory, self._ids = directory, ids
        self._image_count = self._annotation_count = 0
        self._spool = tempfile.TemporaryFile("w+", encoding="ascii", dir=directory)  # noqa: SIM115
        stream.write(f'{{"info": {{}}, "categories": {json.dumps(ids.categories)},\n"images": [')

    def write(self, result: Result) -> None:
        """Write the image entry of a successful result, and spool its annotations."""
        if result.error:
            return
        self._image_count += 1
        path = Path(result.path)
        if self._directory in path.parents:  # otherwise absolute, since other tools reject "../"
            path = path.relative_to(self._directory)
        image = build_coco_image(self._image_count, path.as_posix(), result.size)
        self._stream.write(_format_array_entry(image, self._image_count))
        for row, annotation in zip(result.rows, result.decode_annotations(), strict=True):
            self._annotation_count += 1
            ids = self._annotation_count, self._image_count, self._ids.category_ids[row["label"]]
            entry = build_coco_annotation(annotation, result.size, *ids)
            entry["score"] = row["confidence"]
            self._spool.write(_format_array_entry(entry, self._annotation_count))

    def close(self) -> None:
        """Append the spooled annotations, and end the document."""
        with self._spool:
            self._spool.seek(0)
            self._stream.write('\n],\n"annotations": [')
            shutil.copyfileobj(self._spool, self._stream)
            self._stream.write("\n]}\n")


class CocoResultsWriter(JsonWriter):
    """The detection list that pycocotools' `loadRes` reads."""

    def __init__(self, ids: CocoIds, stream: TextStream) -> None:
        super().__init__(stream)
        self._ids = ids

    def _build_entries(self, result: Result) -> list[Row]:
        image_id = None if result.error else self._ids.assign_image_id(result)
        if image_id is None:
            return []
        return [
            {
                "image_id": image_id,
                "category_id": self._ids.category_ids[row["label"]],
                "bbox": get_coco_bbox(annotation.region),
                "score": row["confidence"],
                "segmentation": _encode_compressed_rle(annotation.region, result.size),
            }
            for row, annotation in zip(result.rows, result.decode_annotations(), strict=True)
            if row["label"] in self._ids.category_ids
        ]


def _encode_compressed_rle(region: Region, image_size: Size) -> Row:
    """Encode a region in the only mask format that COCO results allow."""
    from pycocotools import mask as coco_mask

    rle: Any = {"size": list(image_size[::-1]), "counts": encode_rle(region, image_size)}
    return rle | {"counts": coco_mask.frPyObjects(rle, *rle["size"])["counts"].decode()}


def _reverse_components(path: str) -> list[str]:
    return re.split(r"[\\/]+", fold_name(path))[::-1]


def _format_array_entry(entry: Row, number: int) -> str:
    return f"{',' if number > 1 else ''}\n{json.dumps(entry)}"


class ResultsFile:
    """A results file that keeps its old content until the new is complete, and backs up edits.

    Rows stream into the file itself if it is empty or absent, and otherwise into a temporary file.

    Attributes:
        force_backup: Whether to back up the old content even if it is unedited.
    """

    def __init__(self, path: Path, make_writer: WriterFactory) -> None:
        self.force_backup = False
        self._display_path, self._path = path, path.resolve()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._uses_temp_file = self._path.is_file() and self._path.stat().st_size > 0
        temp_path = self._path.with_name(f".{path.name}.draft")
        self._write_path = temp_path if self._uses_temp_file else self._path
        self._file = self._write_path.open("wb")
        self._hasher = xxhash.xxh3_64()
        self._has_success = False
        self._writer = make_writer(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            with self._file:
                self._writer.close()
                if self._uses_temp_file:
                    self._file.flush()
                    os.fsync(self._file.fileno())
            set_mtime_checksum(self._write_path, self._hasher.hexdigest())
            if self._uses_temp_file:
                self._replace_old_file(is_complete=not error_type and self._has_success)
        finally:
            if self._uses_temp_file:
                self._write_path.unlink(missing_ok=True)

    def add_result(self, result: Result) -> None:
        """Pass a result to the writer."""
        self._writer.write(result)
        self._has_success |= not result.error
        if not self._uses_temp_file:
            self._file.flush()
            set_mtime_checksum(self._path, self._hasher.hexdigest())

    def write(self, text: str) -> None:
        """Append the writer's text to the file."""
        content = text.encode(errors="backslashreplace")
        self._hasher.update(content)
        self._file.write(content)

    def _replace_old_file(self, is_complete: bool) -> None:
        path = self._path
        if path.exists():
            shutil.copymode(path, self._write_path)
            if not _starts_with_file(self._write_path, path):
                if not is_complete:
                    return
                if self.force_backup or not has_valid_mtime_checksum(path):
                    backups = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
                    backup = path.rename(next(b for b in backups if not os.path.lexists(b)))
                    message = "What %s held before is kept as %s."
                    logger.warning(message, self._display_path, backup.name)
        self._write_path.replace(path)


def validate_replaceable(path: Path) -> None:
    """Raise `UsageError` unless `path` is absent, empty, or a results file of Sightword."""
    if path.is_dir():
        raise UsageError(f"{path}: expected a file, got a directory")
    if is_input_name(path.name) or (path.is_file() and is_model_file(path)):
        raise UsageError(f"{path}: results cannot replace an image or a model")
    if not path.is_file():
        return
    with path.open("rb+") as file:  # "+" also fails early if the file is not writable
        head = file.read(max(map(len, _RESULT_PREFIXES)))
    if not any(head.startswith(prefix) or prefix.startswith(head) for prefix in _RESULT_PREFIXES):
        raise UsageError(f"{path}: not a Sightword results file, so it is not replaced")


def _starts_with_file(path: Path, prefix_path: Path) -> bool:
    with path.open("rb") as file, prefix_path.open("rb") as prefix_file:
        while chunk := prefix_file.read(_COMPARE_CHUNK_BYTES):
            if file.read(len(chunk)) != chunk:
                return False
    return True
