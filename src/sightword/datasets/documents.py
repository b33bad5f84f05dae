"""Parsers for text, JSON, XML, YAML and CSV files, with size limits and one-line errors.

The CSV writer is here too, as the parser reverses its escaping.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element, ParseError

from sightword.images import is_image_name
from sightword.runtime.errors import DataError, ImageError, SightwordError

if TYPE_CHECKING:
    from _typeshed import SupportsWrite

MAX_DOCUMENT_BYTES = 10**9
MAX_LIST_BYTES = 10**8
MAX_YAML_BYTES = 10**6

FILE_COLUMNS = (  # normalized titles of a column of image paths, most specific first
    *("filepath", "filepaths", "imagepath", "imgpath", "path"),
    *("filename", "filenames", "file", "imagename", "imagefile", "imgname", "fname"),
    *("image", "images", "img", "photo", "picture", "imageid", "imgid", "id", "name"),
)
_CSV_DELIMITERS = ",;\t"
_HEADER_SEARCH_ROWS = 30  # rows in which the delimiter and the header are detected
_MAX_CELL_CHARACTERS = 10**8  # an RLE mask in one cell exceeds the default limit of `csv`
# Leading apostrophes are part of the pattern, so that the escaping is reversible.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20])")
_NOT_UTF8 = "not UTF-8 text; save it as UTF-8"


class LabelFileError(DataError):
    """A `DataError` whose message already starts with the file name."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))  # quoted values may contain line breaks


@contextmanager
def wrap_read_errors(source: object) -> Iterator[None]:
    """Convert I/O, syntax and schema errors in the block to an error that names the file.

    Args:
        source: Path or description that starts the message.

    Raises:
        LabelFileError: For any such error. An `ImageError` passes through unchanged.
    """
    try:
        yield
    except LabelFileError, ImageError:
        raise
    except SightwordError as error:
        raise LabelFileError(f"{source}: {error}") from None
    except OSError as error:
        raise LabelFileError(f"{error.filename or source}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise LabelFileError(f"{source}: {_NOT_UTF8}") from None
    except json.JSONDecodeError as error:
        raise LabelFileError(f"{source}: not valid JSON ({error})") from None
    except ParseError as error:
        raise LabelFileError(f"{source}: not valid XML ({error})") from None
    except KeyError as error:
        raise LabelFileError(f"{source}: the field {error} is missing") from None
    except MemoryError:
        raise LabelFileError(f"{source}: not enough memory to read the file") from None
    except (
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        detail = " ".join(str(error).split())[:160]
        raise LabelFileError(f"{source}: invalid value for the format ({detail})") from None


def read_bytes(path: Path, max_bytes: int = MAX_DOCUMENT_BYTES) -> bytes:
    """Read a regular file of at most `max_bytes`."""
    with wrap_read_errors(path):
        if (size := path.stat().st_size) > max_bytes:
            raise DataError(f"{size:,} bytes exceed the limit of {max_bytes // 10**6:,} MB")
        if not path.is_file():
            raise DataError("not a regular file")
        return path.read_bytes()


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return (line number, stripped text) for each non-blank line of a UTF-8 file."""
    with wrap_read_errors(path):
        lines = read_bytes(path, MAX_LIST_BYTES).decode("utf-8-sig").splitlines()
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_json(path: Path) -> Any:
    """Parse a JSON file.

    Args:
        path: File of at most `MAX_DOCUMENT_BYTES`.

    Returns:
        The parsed document.

    Raises:
        LabelFileError: If the file is unreadable, too large or not valid JSON.
    """
    with wrap_read_errors(path):
        return json.loads(read_bytes(path))


def read_xml(path: Path) -> Element:
    """Parse an XML file, with entity expansion disabled."""
    from defusedxml import ElementTree

    with wrap_read_errors(path):
        return ElementTree.fromstring(read_bytes(path).lstrip())


def read_yaml(path: Path) -> Any:
    """Parse a YAML file. Scalars stay strings, as a class may be called "no", "null" or "007"."""
    import yaml

    with wrap_read_errors(path):
        try:
            return yaml.load(read_bytes(path, MAX_YAML_BYTES), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise DataError(f"not valid YAML ({' '.join(str(error).split())})") from None


@dataclass(frozen=True)
class CsvTable:
    """A parsed CSV file."""

    titles: list[str]  # as written; empty if the file has no header
    rows: list[list[str]]  # padded to one length
    line_numbers: list[int]  # of each row, for messages
    is_utf8: bool

    @property
    def fields(self) -> list[str]:
        """The normalized column titles."""
        return [normalize_field_name(title) for title in self.titles]

    def get_column(self, index: int) -> list[str]:
        """Return the cells of one column."""
        return [row[index] for row in self.rows]

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Iterate over (line number, row) pairs."""
        return zip(self.line_numbers, self.rows, strict=True)

    def validate_encoding(self) -> None:
        """Raise `DataError` unless the file was UTF-8."""
        if not self.is_utf8:
            raise DataError(_NOT_UTF8)


def read_csv_table(path: Path) -> CsvTable:
    """Parse a CSV file, detecting its delimiter and its header, which may follow title rows.

    Invalid UTF-8 is not an error here, since most tables beside images are not labels.
    """
    text = read_bytes(path).decode("utf-8-sig", "replace").replace("\0", "")
    first_lines = re.split(r"[\r\n]+", text[:10_000])[:_HEADER_SEARCH_ROWS]
    delimiter = max(_CSV_DELIMITERS, key=lambda char: sum(char in line for line in first_lines))
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    with wrap_read_errors(path):
        try:
            stripped_rows = ([_unescape_cell(cell.strip()) for cell in row] for row in reader)
            numbered_rows = [(reader.line_num, row) for row in stripped_rows if any(row)]
        except csv.Error as error:
            raise DataError(f"not valid CSV ({error})") from None
    titles, start = _find_header([row for _, row in numbered_rows[:_HEADER_SEARCH_ROWS]])
    body = [(line_number, row) for line_number, row in numbered_rows[start:] if row != titles]
    width = max([len(titles), *(len(row) for _, row in body)])
    return CsvTable(
        titles and titles + [""] * (width - len(titles)),
        [row + [""] * (width - len(row)) for _, row in body],
        [line_number for line_number, _ in body],
        is_utf8="\ufffd" not in text,
    )


def start_csv(
    stream: SupportsWrite[str], columns: Sequence[str]
) -> Callable[[Iterable[Mapping[str, Any]]], None]:
    """Write a CSV header.

    Args:
        stream: The destination.
        columns: The column titles.

    Returns:
        A function that appends rows. `read_csv_table` reverses its escaping of formulas.
    """
    writer = csv.writer(stream)
    writer.writerow(columns)
    return lambda rows: writer.writerows(
        [_escape_cell(row.get(c)) for c in columns] for row in rows
    )


def _escape_cell(value: Any) -> Any:
    """Lowercase booleans, and prefix an apostrophe to text that a spreadsheet would evaluate."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _find_header(rows: list[list[str]]) -> tuple[list[str], int]:
    """Return the header, and the index of the first data row."""
    candidates = [index for index, row in enumerate(rows) if sum(map(bool, row)) > 1]
    for index in candidates:
        if any(normalize_field_name(cell) in FILE_COLUMNS for cell in rows[index]):
            return rows[index], index + 1
        if any(map(is_image_name, rows[index])):
            preceding = [other for other in candidates if other < index]
            return (rows[preceding[-1]], preceding[-1] + 1) if preceding else ([], index)
    return (rows[candidates[0]], candidates[0] + 1) if candidates else ([], 0)


def normalize_field_name(title: str) -> str:
    """Map `Class Name`, `class_name` and `className` to `classname`."""
    return re.sub(r"[\W_]", "", title).lower()


def parse_non_negative_int(cell: str) -> int | None:
    """Parse `7`, or a spreadsheet's `7.0`. Return None for any other or a negative value."""
    try:
        number = float(cell)
    except ValueError:
        return None
    return int(number) if number.is_integer() and number >= 0 else None
