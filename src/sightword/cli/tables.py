"""The tables of the batch commands, printed row by row. The file is last, so its width is free.

This module loads numerical libraries, so commands import it only when they run.
"""

from abc import abstractmethod
from itertools import chain
from typing import ClassVar

from sightword.batch.results import Result, Row, format_class_view
from sightword.batch.writers.files import Writer, flatten_row
from sightword.cli.console import console, format_percent, format_table_row, measure_width
from sightword.datasets.file_names import UNKNOWN
from sightword.model import Model

_MIN_INTEGER_QUANTITY = 100  # a smaller area or volume is shown with three significant digits


class _Table(Writer):
    column_widths: ClassVar[dict[str, int]]  # of the columns between the label and the file

    def __init__(self, model: Model) -> None:
        super().__init__(console)
        labels = [_format_label({"label": label, "view": view}) for label, view in model.clusters]
        label_width = max(map(measure_width, [*labels, UNKNOWN]))
        self._widths = [label_width, *self.column_widths.values(), 0]
        self._alignments = f"<{'>' * len(self.column_widths)}<"
        self._has_header = False
        self._deferred_rows: list[Row] = []

    def write(self, result: Result) -> None:
        """Print the result's rows. A leading failure waits: alone, its error message suffices."""
        if result.error and not (self._has_header or self._deferred_rows):
            self._deferred_rows = result.rows
            return
        for row in chain.from_iterable(map(flatten_row, [*self._deferred_rows, *result.rows])):
            self._print_row(row)
        self._deferred_rows = []

    @abstractmethod
    def _format_cells(self, row: Row) -> list[str]: ...

    def _get_titles(self, first_row: Row) -> list[str]:
        return list(self.column_widths)

    def _print_row(self, row: Row) -> None:
        if not self._has_header:
            self._has_header = True
            titles = ["label", *self._get_titles(row), "file"]
            console.print_heading(format_table_row(titles, self._widths, self._alignments))
        if row["error"]:
            cells = ["error", *[""] * len(self.column_widths), _format_location(row)]
        else:
            cells = [_format_label(row), *self._format_cells(row), _format_location(row)]
        self._stream.write(f"{format_table_row(cells, self._widths, self._alignments)}\n")


class _NameTable(_Table):
    column_widths: ClassVar = {"chance": 6, "similarity": 10}

    def _format_cells(self, row: Row) -> list[str]:
        # The probability is that of the best class, which would mislead beside "unknown".
        probability = None if row["refused"] else row["confidence"] * row["familiarity"]
        return [format_percent(probability), f"{row['similarity']:.3f}"]


class _SegmentTable(_Table):
    column_widths: ClassVar = {"share": 6, "pixels": 11}

    def _format_cells(self, row: Row) -> list[str]:
        return [format_percent(row["share"]), f"{row['pixels']:,}"]


class _DetectTable(_Table):
    column_widths: ClassVar = {"confidence": 10, "box": 19, "area": 13}

    def _format_cells(self, row: Row) -> list[str]:
        unit, is_calibrated = row["unit"], row["unit"] != "px"
        if not row.get("voxels"):
            size = _format_quantity(row["area"], f"{unit}²" if is_calibrated else unit)
        elif is_calibrated and row["volume"]:
            size = _format_quantity(row["volume"], f"{unit}³")
        else:
            size = f"{row['voxels']:,} voxels"
        return [format_percent(row["confidence"]), ",".join(map(str, row["box"])), size]

    def _get_titles(self, first_row: Row) -> list[str]:
        return ["confidence", "box", "volume" if first_row.get("voxels") else "area"]


class _InspectTable(_Table):
    column_widths: ClassVar = {"score": 6, "threshold": 9, "regions": 7, "worst": 19}

    def _format_cells(self, row: Row) -> list[str]:
        box = "{x0},{y0},{x1},{y1}".format_map(row) if row["regions"] else "-"
        return [f"{row['score']:.2f}", f"{row['threshold']:.2f}", str(row["regions"]), box]


TABLES: dict[str, type[_Table]] = {
    "name": _NameTable,
    "segment": _SegmentTable,
    "detect": _DetectTable,
    "inspect": _InspectTable,
}


def _format_quantity(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if value >= _MIN_INTEGER_QUANTITY else f"{value:.3g} {unit}"


def _format_location(row: Row) -> str:
    """Return the row's file, followed by the position of its plane if it has one."""
    if row.get("plane") is None:
        return row["file"]
    z = row["z"]
    if row.get("voxels") and row["z1"] - row["z0"] > 1:
        z = f"{row['z0']} to {row['z1'] - 1}"
    values = {"frame {}": row["frame"], "{:.2f} s": row["time"], "z {}": z}
    position = ", ".join(template.format(v) for template, v in values.items() if v is not None)
    return f"{row['file']} ({position or 'plane {plane}'.format_map(row)})"


def _format_label(row: Row) -> str:
    label = row.get("flaw") or format_class_view(row)
    return f"{label} (class)" if label.lower() == UNKNOWN and not row.get("refused") else label
