"""Class names, and the files that map mask indices and colors to them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from sightword.datasets.documents import (
    CsvTable,
    normalize_field_name,
    parse_non_negative_int,
    read_csv_table,
    read_lines,
    wrap_read_errors,
)
from sightword.images.color import BACKGROUND as BACKGROUND
from sightword.images.color import Color
from sightword.runtime.errors import DataError
from sightword.runtime.progress import logger

VOID = "void"  # the name of unlabeled pixels
DEFAULT_CLASS = "object"  # the class of shapes and instances that have no class name
MAX_CLASSES = 5000  # in one dataset
_MAX_LABEL_MAP_ROWS = 70_000  # one for each value of a 16-bit mask, plus comments

LABEL_MAP_FILENAME = "labelmap.txt"
CLASS_LIST_FILENAMES = (
    "classes.txt",
    "class_names.txt",
    "obj.names",
    "classes.names",
    "labels.txt",
    "_darknet.labels",
)
TEXT_LABEL_MAP_FILENAMES = (LABEL_MAP_FILENAME, *CLASS_LIST_FILENAMES)
CLASS_TABLE_FILENAMES = ("_classes.csv", "class_dict.csv")  # Roboflow, CamVid

_UNPRINTABLE = re.compile("[\\x00-\\x1f\\x7f-\\x9f\\u2028\\u2029\\ud800-\\udfff]+")
# Soft hyphens, zero-width spaces, direction marks and BOMs. Joiners change how a name prints.
_INVISIBLE = re.compile("[\\xad\\u200b\\u200e\\u200f\\u202a-\\u202e\\u2060\\u2066-\\u2069\\ufeff]")
_IDENTIFIER_FIELD = re.compile(
    r"(obj(ect)?|instance|annotation|roi|region|point|cell|track|survey)?"
    r"([gu]?uid|id|index|number|nr|no)|unnamed0"
)
_VOID_NAMES = {VOID, "unlabelled", "unlabeled", "ignore", "__ignore__"}
_CLASS_FIELD = re.compile(
    r"(labels?|class(es)?|category|species)(name|id|index)?|classlabel|classification|choice"
    r"|breed|diagnosis|target"
)
# `# 1`, `#2 screw`, `C#` and `#ff0000` are class names, not comments.
_COMMENT = re.compile(r"(?:^|(?<=\s)(?=#\s))#(?!\s*\d+$|\d|[0-9a-f]{6}$).*")
_COLOR_ROW = re.compile(r"(.*?):\s*(\d{1,9})\s*,\s*(\d{1,9})\s*,\s*(\d{1,9})\s*(?::.*)?")
_COMMENTED_OUT_ROW = re.compile(r"# (?! *\d+$)")
_NAME_ROW = re.compile(r"([^:]*)(?::(?::.*)?)?")
_NUMBERED_ROW = re.compile(r"(\d{1,9})(\s*[:=\t]\s*|[,;]? +|[,;](?!\d))(\S.*)")

_VOC_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)
_MSRC_NAMES = (
    "void building grass tree cow horse sheep sky mountain aeroplane water face car bicycle "
    "flower sign bird book chair - - road cat dog body boat"
)


def normalize_class_name(text: object) -> str | None:
    """Normalize the Unicode form, whitespace and reserved spellings of a class name.

    Args:
        text: Class name as a string or an integer, or None.

    Returns:
        The class name, or None if `text` is empty or marks unlabeled pixels.

    Raises:
        DataError: If `text` has another type.
    """
    if text is None:
        return None
    if not isinstance(text, str | int):
        raise DataError(f"a class name must be text, got {type(text).__name__}")
    return _normalize_text(str(text))


@lru_cache(MAX_CLASSES)  # a large export names each class many thousands of times
def _normalize_text(text: str) -> str | None:
    name = clean_name(text)
    if not name or name.lower() in _VOID_NAMES:
        return None
    return BACKGROUND if name.lower() in (BACKGROUND, "_background_", "__background__") else name


def clean_name(text: str) -> str:
    """Return a class or view name in NFC, with single spaces and no invisible characters."""
    # macOS stores directory names as NFD, whereas editors write NFC.
    visible = _UNPRINTABLE.sub(" ", _INVISIBLE.sub("", text))
    return " ".join(unicodedata.normalize("NFC", visible).split())


def is_identifier_field(title: str) -> bool:
    """Return whether a column or attribute with this title identifies single objects."""
    return _IDENTIFIER_FIELD.fullmatch(normalize_field_name(title)) is not None


def is_class_field(title: str) -> bool:
    """Return whether a column or attribute with this title holds class names."""
    return _CLASS_FIELD.fullmatch(normalize_field_name(title)) is not None


def warn_about_case_variants(names: Iterable[str], known_classes: Iterable[str] = ()) -> None:
    """Log a warning about class names that differ only in case, which is usually a typo.

    Args:
        names: Class names in the dataset.
        known_classes: Class names of the model, which are compared with `names` only.
    """
    variants = defaultdict(set)
    for name in names:
        variants[name.casefold()].add(name)
    for name in known_classes:
        if name.casefold() in variants:
            variants[name.casefold()].add(name)
    groups = [" and ".join(map(repr, sorted(v))) for v in variants.values() if len(v) > 1]
    if groups:
        logger.warning(
            "These classes differ only in case, and are kept apart: %s.", "; ".join(sorted(groups))
        )


def validate_class_count(count: int) -> None:
    """Raise `DataError` if `count` exceeds `MAX_CLASSES`."""
    if count > MAX_CLASSES:
        raise DataError(f"{count:,} classes exceed the limit of {MAX_CLASSES:,}")


@dataclass(frozen=True)
class LabelMap:
    """The class of each mask index and color.

    Attributes:
        source: Path or description, for messages.
        names: Class name by index; None marks unlabeled pixels.
        color_indices: Index by RGB color; empty for a class list.
        missing_indices: Indices that a class table omits.
        class_list: The class list that accompanies a labelmap.txt, which must agree with it.
    """

    source: str
    names: tuple[str | None, ...]
    color_indices: dict[Color, int] = field(default_factory=dict)
    missing_indices: frozenset[int] = frozenset()
    class_list: LabelMap | None = None

    @property
    def classes(self) -> list[str]:
        """The distinct class names, in index order."""
        return [name for name in dict.fromkeys(self.names) if name is not None]

    @property
    def foreground_classes(self) -> list[str]:
        """`classes` without the background."""
        return [name for name in self.classes if name != BACKGROUND]

    @cached_property
    def class_numbers(self) -> dict[str, int]:
        """The first index of each class."""
        return {name: self.names.index(name) for name in self.classes}

    @cached_property
    def class_colors(self) -> dict[str, Color]:
        """The first color of each class."""
        rows = reversed(self.color_indices.items())
        return {name: color for color, index in rows if (name := self.names[index])}

    def has_index(self, index: int) -> bool:
        """Return whether the map has a row for `index`."""
        return 0 <= index < len(self.names) and index not in self.missing_indices

    def get_name(self, index: int) -> str | None:
        """Return the class of an existing `index`. Raise `DataError` if `class_list` disagrees."""
        name, other = self.names[index], self.class_list
        if other is None or not other.has_index(index) or other.names[index] == name:
            return name
        # A class list that was made for boxes omits the background.
        shifted_names = self.names[1 : len(other.names) + 1]
        if self.names[0] in (BACKGROUND, None) and shifted_names == other.names:
            return name
        raise self.build_conflict_error(f"index {index}", name, other.names[index])

    def build_conflict_error(self, value: str, name: str | None, other: str | None) -> DataError:
        """Return the error for a `value` that is `name` here but `other` in `class_list`."""
        return DataError(
            f"{value} is {name or VOID} in {self.source} but {other or VOID} in "
            f"{self.class_list and self.class_list.source}; "
            "remove the file that is wrong for these masks"
        )


def compute_voc_color(index: int) -> Color:
    """Return a color of the Pascal VOC palette, which MSRC, LabelMe and CVAT also use."""
    red, green, blue = (
        sum((index >> (3 * bit + band) & 1) << (7 - bit) for bit in range(8)) for band in range(3)
    )
    return red, green, blue


def _build_standard_label_map(source: str, text: str) -> LabelMap:
    names = text.split()
    colors = {compute_voc_color(index): index for index, name in enumerate(names) if name != "-"}
    return LabelMap(source, tuple(normalize_class_name(name.strip("-")) for name in names), colors)


VOC_LABEL_MAP = _build_standard_label_map("the Pascal VOC classes", _VOC_NAMES)
MSRC_LABEL_MAP = _build_standard_label_map("the MSRC classes", _MSRC_NAMES)


def read_label_map(path: Path) -> LabelMap:
    """Read a labelmap.txt, or a class list with one name on each line.

    Args:
        path: The file. Its name selects the syntax.

    Returns:
        The label map.

    Raises:
        DataError: If the file is unreadable, malformed or empty, or has too many classes.
    """
    lines = read_lines(path)
    with wrap_read_errors(path):
        parse = _parse_color_map if path.name.lower() == LABEL_MAP_FILENAME else _parse_class_list
        label_map = parse(path, lines)
        if not label_map.names:
            raise DataError("the file names no classes")
        return label_map


def _parse_class_list(path: Path, lines: list[tuple[int, str]]) -> LabelMap:
    names = [name for _, line in lines if (name := _COMMENT.sub("", line))]
    if names[:1] == ["__ignore__"]:  # LabelMe counts from -1
        del names[0]
    validate_class_count(len(names))
    return LabelMap(str(path), tuple(map(normalize_class_name, _apply_explicit_indices(names))))


def _apply_explicit_indices(lines: list[str]) -> list[str]:
    """Sort and strip rows such as `1: dog` and `0: cat`. `1 euro` and `2 euro` are class names."""
    rows = [row for line in lines if (row := _NUMBERED_ROW.fullmatch(line))]
    if len(rows) < len(lines) or len({row[3] for row in rows}) < len(rows):
        return lines
    rows.sort(key=lambda row: int(row[1]))
    if [int(row[1]) for row in rows] == list(range(len(rows))):
        return [row[3] for row in rows]
    if any(row[2].strip(" ") for row in rows) and not any(row[3][0].isdigit() for row in rows):
        raise DataError(f"numbered classes need one line for each index from 0 to {len(rows) - 1}")
    return lines


def _parse_color_map(path: Path, lines: list[tuple[int, str]]) -> LabelMap:
    if len(lines) > _MAX_LABEL_MAP_ROWS:
        raise DataError(f"{len(lines):,} rows exceed the limit of {_MAX_LABEL_MAP_ROWS:,}")
    has_only_names = not any(":" in line for _, line in lines if not line.startswith("#"))
    # Sightword's exports have no commented-out rows, and a class name may start with "# ".
    is_exported = all(
        any(line.startswith(mark) for _, line in lines) for mark in ("# label:color_rgb", "void:")
    )
    names: list[str | None] = []
    color_indices: dict[Color, int] = {}
    for number, line in lines:
        color_row = _COLOR_ROW.fullmatch(line)
        is_commented_out = color_row and _COMMENTED_OUT_ROW.match(color_row[1]) and not is_exported
        if is_commented_out or (line.startswith("#") and not color_row):
            continue
        # Among color rows, a bare line is a title or a typo, and would shift every later index.
        row = color_row or (_NAME_ROW.fullmatch(line) if ":" in line or has_only_names else None)
        if not row or (color_row and max(map(int, color_row.groups()[1:])) > 255):
            raise DataError(f"line {number} must be like 'cow:0,0,128::', got {line[:60]!r}")
        names.append(normalize_class_name(row[1]))
        if color_row:
            red, green, blue = map(int, color_row.groups()[1:])
            first_name = names[color_indices.setdefault((red, green, blue), len(names) - 1)]
            if first_name != names[-1]:
                raise DataError(
                    f"line {number}: {row[1]} and {first_name or VOID} have the same color, "
                    f"{red},{green},{blue}"
                )
    validate_class_count(len(set(names) - {None}))
    return LabelMap(str(path), tuple(names), color_indices)


def read_class_table(path: Path) -> LabelMap | None:
    """Read a CSV of pixel values or colors. Return None for Roboflow's table of image labels."""
    table = read_csv_table(path)
    if "filename" in table.fields:
        return None
    with wrap_read_errors(path):
        table.validate_encoding()
        validate_class_count(len(table.rows))
        return _parse_class_table(str(path), table)


def _parse_class_table(source: str, table: CsvTable) -> LabelMap:
    fields = table.fields
    has_colors = {"r", "g", "b"} <= set(fields)
    value_fields, max_value = (["r", "g", "b"], 255) if has_colors else (["pixelvalue"], 65535)
    column = next((i for i, f in enumerate(fields) if f == "name" or is_class_field(f)), None)
    if column is None or value_fields[0] not in fields or not table.rows:
        raise DataError("expected rows under the header 'Pixel Value, Class' or 'name, r, g, b'")
    names: dict[int, str | None] = {}
    color_indices: dict[Color, int] = {}
    for line, row in table.iter_rows():
        # Roboflow does not quote a name that contains a comma.
        name = row[column] if any(fields[column + 1 :]) else ", ".join(filter(None, row[column:]))
        numbers = (parse_non_negative_int(row[fields.index(field)]) for field in value_fields)
        values = [number for number in numbers if number is not None and number <= max_value]
        if len(values) < len(value_fields) or not name:
            raise DataError(f"line {line} needs a class and integers in [0, {max_value}]")
        index = first_index = len(names) if has_colors else values[0]
        if has_colors:
            first_index = color_indices.setdefault((values[0], values[1], values[2]), index)
        names.setdefault(index, normalize_class_name(name))
        if names[first_index] != normalize_class_name(name):
            raise DataError(f"line {line}: {name} has the value of {names[first_index] or VOID}")
    indices = range(max(names) + 1)
    missing_indices = frozenset(indices) - names.keys()
    return LabelMap(source, tuple(map(names.get, indices)), color_indices, missing_indices)
