"""Template rendering, and the data of the images, charts and matrices in `macros.html`."""

import base64
import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import ArrayLike
from PIL import Image

from sightword import __version__
from sightword.evaluation import metrics
from sightword.images.color import Color, get_class_color
from sightword.runtime.errors import SightwordError
from sightword.runtime.files import write_atomically
from sightword.runtime.parallel import ordered_map
from sightword.runtime.progress import logger, track_progress, use_progress_listener

type Chart = dict[str, Any]  # the argument of the `chart` or the `matrix` macro

MAX_TABLE_ROWS = 300  # bounds the size of a report
BLUE, ORANGE = (0, 114, 178), (213, 94, 0)  # RGB: correct and incorrect, as in style.css
SKY_BLUE, YELLOW = (86, 180, 233), (240, 228, 66)  # RGB: outlines on images

_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 466, 10, 250  # the plot area, in SVG user units
_MAX_TICK_INTERVALS = 6  # on an axis with round ticks
_MAX_MATRIX_TABLE_SIZE = 30  # classes; a larger confusion matrix is drawn as an image
_MAX_CONFUSED_PAIRS = 15  # rows of the table beside such an image


def write_page(path: Path, template_name: str, **context: Any) -> None:
    """Render a template with `context`, and write it atomically."""
    page = _get_environment().get_template(template_name).render(context)
    write_atomically(path, page.encode(errors="replace"))  # file names may hold lone surrogates


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("sightword.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=_format_percent, number="{:,}".format)
    environment.globals.update(version=__version__, max_rows=MAX_TABLE_ROWS)
    return environment


def _format_percent(fraction: float | None) -> str:
    return "–" if fraction is None or math.isnan(fraction) else f"{fraction:.1%}"


def encode_data_uri(pixels: np.ndarray, file_format: str = "jpeg") -> str:
    """Encode an RGB array as a base64 data URI."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format, quality=80)
    return f"data:image/{file_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def format_css_color(color: Color) -> str:
    """Format an RGB color as "#rrggbb"."""
    return f"#{bytes(color).hex()}"


def get_line_color(index: int) -> str:
    """Return the CSS color of class `index`, with its luma limited to stay visible on white."""
    red, green, blue = color = get_class_color(index)
    gain = min(175 / float(np.dot(color, (0.299, 0.587, 0.114))), 1)
    return format_css_color((round(red * gain), round(green * gain), round(blue * gain)))


def draw_figures[Item, Figure](
    draw: Callable[[Item], Figure], items: Iterable[Item]
) -> list[Figure]:
    """Map `draw` over `items` in parallel. An unreadable image is skipped with a warning."""

    def try_draw(item: Item) -> Figure | None:
        try:
            with use_progress_listener(None):
                return draw(item)
        except SightwordError as error:
            logger.warning("Not shown: %s", error)
            return None

    items = list(items)
    figures = track_progress(ordered_map(try_draw, items), "Drawing", len(items))
    return [figure for figure in figures if figure is not None]


def build_line_chart(
    lines: Mapping[str, ArrayLike],
    x_title: str,
    y_title: str,
    *,
    is_unit_square: bool = False,
    show_points: bool = True,
    weights: np.ndarray | None = None,
    markers: Sequence[tuple[float, float, str]] = (),
    is_continuous: bool = False,
) -> Chart:
    """Lay out a line chart whose y axis is a percentage.

    Args:
        lines: The x and y values of each line, of shape (2, points), by legend name.
        x_title: The title of the x axis.
        y_title: The title of the y axis.
        is_unit_square: Whether both axes span [0, 1], with a diagonal guide.
        show_points: Whether to draw a circle at each point.
        weights: If set, the points are not connected, and their areas grow with these weights.
        markers: The x, y and caption of each highlighted point.
        is_continuous: Whether the x axis gets round ticks, instead of a tick at each x value.
    """
    series = {name: np.array(points, float) for name, points in lines.items()}
    series = {name: points[:, np.isfinite(points).all(axis=0)] for name, points in series.items()}
    xs, ys = np.hstack(list(series.values()))
    if is_unit_square:
        x_ticks = y_ticks = np.linspace(0, 1, 6)
    else:
        x_ticks, y_ticks = np.unique(xs), _compute_fraction_ticks(ys.min(), ys.max())
    if is_continuous:
        x_ticks = _compute_round_ticks(np.append(xs, [x for x, _, _ in markers]))
    is_log = not is_continuous and x_ticks[0] > 0 and x_ticks[-1] >= 30 * x_ticks[0]
    transform = np.log if is_log else np.asarray

    def scale_x(x: ArrayLike) -> np.ndarray:
        return np.interp(transform(x), transform(x_ticks[[0, -1]]), (_LEFT, _RIGHT)).round(1)

    def scale_y(y: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(y), y_ticks[[0, -1]], (_BOTTOM, _TOP)).round(1)

    x_labels: list[tuple[float, str]] = []
    for tick, position in zip(x_ticks, scale_x(x_ticks), strict=True):
        if not x_labels or position - x_labels[-1][0] >= 26:  # closer labels would overlap
            x_labels.append((position, f"{tick:.0%}" if is_unit_square else f"{tick:g}"))
    radii = None if weights is None else (2 + 9 * np.sqrt(weights / weights.sum())).round(1)
    return {
        "bounds": (_LEFT, _RIGHT, _TOP, _BOTTOM),
        "x_title": x_title,
        "y_title": y_title,
        "x_ticks": x_labels,
        "y_ticks": [(scale_y(tick), f"{100 * tick:.4g}%") for tick in y_ticks],
        "show_diagonal": is_unit_square,
        "show_points": show_points,
        "markers": [(scale_x(x), scale_y(y), caption) for x, y, caption in markers],
        "lines": [
            {
                "name": name,
                "color": get_line_color(index + 4),
                "radii": radii,
                "points": [
                    (scale_x(x), scale_y(y), f"{x_title} = {x:.4g}: {y:.1%}") for x, y in points.T
                ],
            }
            for index, (name, points) in enumerate(series.items())
        ],
    }


def build_count_chart(histograms: Mapping[str, Mapping[tuple[int, int], int]]) -> Chart:
    """Lay out a scatter plot from each class's number of images by (true, detected) count."""
    max_count = max(max(pair) for histogram in histograms.values() for pair in histogram)
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    step = next(step for step in steps if max_count <= _MAX_TICK_INTERVALS * step)
    ticks = range(0, max_count + step, step)

    def scale(value: int, start: int, end: int) -> float:
        return round(start + (end - start) * value / ticks[-1], 1)

    def build_point(true: int, detected: int, image_count: int) -> tuple[float, float, str]:
        tooltip = f"{true:,} true, {detected:,} found, in {image_count:,} of the images"
        return scale(true, _LEFT, _RIGHT), scale(detected, _BOTTOM, _TOP), tooltip

    return {
        "bounds": (_LEFT, _RIGHT, _TOP, _BOTTOM),
        "x_title": "True count",
        "y_title": "Found count",
        "x_ticks": [(scale(tick, _LEFT, _RIGHT), f"{tick:,}") for tick in ticks],
        "y_ticks": [(scale(tick, _BOTTOM, _TOP), f"{tick:,}") for tick in ticks],
        "show_diagonal": True,
        "show_points": True,
        "markers": [],
        "lines": [
            {
                "name": name,
                "color": get_line_color(index + 4),
                "points": [build_point(*pair, images) for pair, images in histogram.items()],
                "radii": [round(3 + math.log(images), 1) for images in histogram.values()],
            }
            for index, (name, histogram) in enumerate(histograms.items())
        ],
    }


def _compute_round_ticks(values: np.ndarray) -> np.ndarray:
    low, high = values.min(), values.max()
    steps = (digit * 10.0**power for power in count(-3) for digit in (1, 2, 5))
    step = next(step for step in steps if high - low <= _MAX_TICK_INTERVALS * step)
    first = math.floor(low / step)
    return np.arange(first, max(math.ceil(high / step), first + 1) + 1) * step


def _compute_fraction_ticks(low: float, high: float) -> np.ndarray:
    step = next(s for s in (0.01, 0.02, 0.05, 0.1, 0.2) if high - low <= 5 * s)
    last = max(math.ceil(high / step - 1e-9), 2)
    return np.arange(min(math.floor(low / step + 1e-9), last - 2), last + 1) * step


def build_confusion_chart(
    confusion: np.ndarray, labels: Sequence[str], as_percentages: bool = False
) -> Chart:
    """Lay out a confusion matrix as a table or, if it is large, as a heatmap and its top errors."""
    fractions = np.nan_to_num(metrics.divide_or_nan(confusion, confusion.sum(1, keepdims=True)))
    # The square root makes rare errors visible.
    opacities = np.where(confusion > 0, 0.08 + 0.92 * np.sqrt(fractions), 0)
    if len(labels) > _MAX_MATRIX_TABLE_SIZE:
        return _build_confusion_heatmap(confusion, labels, fractions, opacities)

    def build_cell(row: int, column: int) -> tuple[str, float]:
        text, fraction = str(confusion[row, column] or ""), fractions[row, column]
        if as_percentages:
            text = f"{100 * fraction:.0f}" if fraction > 0.005 else ""
        return text, round(float(opacities[row, column]), 2)

    recalls, precisions = metrics.recall(confusion), metrics.precision(confusion)
    rows = [
        {
            "label": label,
            "recall": recalls[row],
            "false_discovery_rate": 1 - precisions[row],
            "cells": [build_cell(row, column) for column in range(len(labels))],
        }
        for row, label in enumerate(labels)
    ]
    return {"labels": labels, "rows": rows, "image": None}


def _build_confusion_heatmap(
    confusion: np.ndarray, labels: Sequence[str], fractions: np.ndarray, opacities: np.ndarray
) -> Chart:
    is_diagonal = np.eye(len(labels), dtype=bool)
    inverted_colors = 255 - np.array([ORANGE, BLUE], np.uint8)[is_diagonal.view(np.uint8)]
    pixels = 255 - (opacities[..., None].astype(np.float16) * inverted_colors).astype(np.uint8)
    rows, columns = np.nonzero(confusion * ~is_diagonal)
    order = np.argsort(-confusion[rows, columns], kind="stable")[:_MAX_CONFUSED_PAIRS]
    pairs = [
        (labels[row], labels[column], int(confusion[row, column]), fractions[row, column])
        for row, column in zip(rows[order], columns[order], strict=True)
    ]
    return {"labels": labels, "image": encode_data_uri(pixels, "png"), "pairs": pairs}
