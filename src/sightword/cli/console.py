"""Terminal output: results on stdout; messages and progress bars on stderr."""

import io
import json
import logging
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from typer import style

from sightword.runtime.progress import logger, use_progress_listener

if TYPE_CHECKING:
    from sightword.datasets import Dataset

_BAR_DELAY_SECONDS = 0.5  # a shorter task gets no progress bar
_REFRESH_INTERVAL_SECONDS = 0.1

# Control codes, bidirectional overrides, and the surrogates of undecodable bytes in a file name.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_text(text: object) -> str:
    """Return `text` as one line that a terminal displays without interpreting it."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_count(count: int, noun: str) -> str:
    """Return the count and the noun, such as "1 image" or "2 classes"."""
    suffix = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_percent(fraction: float | None) -> str:
    """Return a fraction as a percentage with one decimal, or "-" for None."""
    return "-" if fraction is None else f"{fraction:.1%}"


def format_value(value: Any) -> str:
    """Return a setting's value, or a collection of them, as the command line spells it."""
    if isinstance(value, dict):
        return " ".join(f"{key}={format_value(item)}" for key, item in value.items() if item != "")
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def measure_width(value: object) -> int:
    """Return the number of terminal columns that the escaped `value` occupies."""
    if (text := escape_text(value)).isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def format_table_row(cells: Sequence[object], widths: Sequence[int], alignments: str) -> str:
    """Pad cells to `widths`, without truncating. `alignments` has "<" or ">" for each column."""
    padded = []
    for cell, width, alignment in zip(map(escape_text, cells), widths, alignments, strict=True):
        padding = " " * (width - measure_width(cell))
        padded.append(cell + padding if alignment == "<" else padding + cell)
    return "  ".join(padded).rstrip()


class Console(logging.Handler):
    """Prints results, log messages and, on a terminal, transient progress bars for long tasks.

    Attributes:
        interrupt_hint: Advice to print after Ctrl-C.
    """

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.interrupt_hint = ""
        self._tasks: dict[str, tuple[float, int, int | None]] = {}  # start time, completed, total
        self._progress: Any = None  # a rich Progress, while any bar is visible
        self._render_lock = threading.RLock()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Receive log messages and progress reports during the block."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        self.interrupt_hint, previous_level = "", logger.level
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        finished = threading.Event()
        if is_terminal := sys.stderr.isatty():
            threading.Thread(target=self._refresh_until, args=[finished], daemon=True).start()
        try:
            with use_progress_listener(self._update_task if is_terminal else None):
                yield
        finally:
            finished.set()
            with self._render_lock:
                self._tasks.clear()
                self._render_bars()
            logger.removeHandler(self)
            logger.setLevel(previous_level)

    def write(self, text: str) -> None:
        """Write complete lines to stdout, unescaped."""
        is_terminal = sys.stdout.isatty()
        with self._render_lock if is_terminal else nullcontext():  # a full pipe must not stall bars
            if is_terminal and self._progress:
                self._progress.console.out(text, end="", highlight=False)
            else:
                sys.stdout.write(text)
                sys.stdout.flush()

    def print_line(self, line: str = "") -> None:
        """Print one escaped line to stdout."""
        self.write(f"{escape_text(line)}\n")

    def print_heading(self, line: str) -> None:
        """Print one line to stdout, in bold on a terminal."""
        is_bold = sys.stdout.isatty() and not self._progress
        self.write(f"{style(line, bold=True) if is_bold else line}\n")

    def print_json(self, document: Any) -> None:
        """Print an indented JSON document to stdout."""
        self.write(f"{json.dumps(document, indent=2)}\n")

    def print_table(
        self, header: Sequence[str], rows: Iterable[Sequence[object]], alignments: str
    ) -> None:
        """Print a table to stdout. `header` may be empty."""
        lines = [header, *rows] if header else list(rows)
        widths = [max(map(measure_width, column)) for column in zip(*lines, strict=True)]
        if header:
            self.print_heading(format_table_row(lines.pop(0), widths, alignments))
        self.write("".join(f"{format_table_row(line, widths, alignments)}\n" for line in lines))

    def print_message(self, message: str) -> None:
        """Print one escaped line to stderr, above any progress bars."""
        with self._render_lock:
            if self._progress:
                self._progress.console.out(escape_text(message), highlight=False)
            else:
                print(escape_text(message), file=sys.stderr, flush=True)

    def print_error(self, message: str) -> None:
        """Print "error: MESSAGE" to stderr."""
        self.print_message(f"error: {message}")

    def emit(self, record: logging.LogRecord) -> None:
        """Print a log record to stderr."""
        self.print_message(record.getMessage())

    def _update_task(self, name: str, completed: int, total: int | None) -> None:
        with self._render_lock:
            if completed == total:
                self._tasks.pop(name, None)
                if not self._tasks:
                    self._render_bars()  # immediately, since later code may print directly
            else:
                is_running = completed and name in self._tasks
                start = self._tasks[name][0] if is_running else time.monotonic()
                self._tasks[name] = start, completed, total

    def _refresh_until(self, finished: threading.Event) -> None:
        while not finished.wait(_REFRESH_INTERVAL_SECONDS):
            with self._render_lock:
                self._render_bars()

    def _render_bars(self) -> None:
        cutoff = time.monotonic() - _BAR_DELAY_SECONDS
        long_tasks = {name: task for name, task in self._tasks.items() if task[0] < cutoff}
        if not long_tasks:
            if self._progress:
                self._progress.stop()
            self._progress = None
            return
        progress = self._progress = self._progress or _start_progress()
        bar_ids = {bar.description: bar.id for bar in progress.tasks}
        for name in bar_ids.keys() - long_tasks.keys():
            progress.remove_task(bar_ids[name])
        for name, (_, completed, total) in long_tasks.items():
            if name not in bar_ids:
                bar_ids[name] = progress.add_task(name, total=total, completed=completed, count="")
            count = (
                f"{completed:,} of {total:,}" if total else f"{completed:,}" if completed else ""
            )
            progress.update(bar_ids[name], completed=completed, total=total, count=count)
        progress.refresh()


def _start_progress() -> Any:
    from rich.console import Console as RichConsole
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[count]}"),
        TimeRemainingColumn(),
        console=RichConsole(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    progress.start()
    return progress


console = Console()


def print_dataset_source(dataset: Dataset) -> None:
    """Report a dataset's size and format. The reader itself logs the split and skipped files."""
    images = format_count(len(dataset.samples), "image")
    console.print_message(
        f"Read {images} from {dataset.source} (layout: {dataset.dataset_format})."
    )


def print_classes_and_channels(info: dict[str, Any]) -> None:
    """Print the class table and any channel table of `Model.info` or `summarize_dataset`."""
    views = info.get("views") or {}
    rows = [
        (label, f"{count:,}", ", ".join(f"{v} ({n:,})" for v, n in views.get(label, {}).items()))
        for label, count in info["classes"].items()
    ]
    console.print_table(("class", "regions", "views" if views else ""), rows, "<><")
    if channels := info.get("channels"):
        rows = [
            (
                str(channel["number"]),
                channel["name"] or "",
                "{:g} to {:g}".format(*channel["range"]),
            )
            for channel in channels
        ]
        console.print_line()
        console.print_table(("channel", "name", "range"), rows, "><<")
