"""Validation curves, which plot a score against a method's settings, and the tuning report."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sightword.classifiers.calibration import make_grouped_folds
from sightword.datasets import BACKGROUND
from sightword.evaluation import metrics
from sightword.methods import create_method
from sightword.methods.settings import Settings
from sightword.model import Model
from sightword.reports.rendering import MAX_TABLE_ROWS, Chart, build_line_chart, write_page
from sightword.runtime.progress import report_progress
from sightword.tasks.classification.training_data import (
    group_near_duplicates,
    index_class_views,
    stack_descriptors,
)
from sightword.training.table import sample_balanced

if TYPE_CHECKING:
    from sightword.tuning import Tuning

_FOLD_COUNT = 3  # of the cross-validation in a classification report
_MAX_EXAMPLES = 1500  # training examples that it uses, which bounds its run time


@dataclass(frozen=True)
class GridSlice:
    """The trials on one plot, which differ only in `x_setting` and `line_setting`."""

    x_setting: str
    line_setting: str | None  # each of its values gets a line
    trial_indices: list[int]
    fixed_settings: Settings  # the settings that vary only outside this slice


def write_tuning_report(tuning: Tuning, path: str | os.PathLike[str]) -> None:
    """Write the HTML report of a tuning run: the methods compared, their curves and the trials.

    Args:
        tuning: The return value of `tune`.
        path: The output file.
    """
    methods = [_build_method_section(tuning, name) for name in tuning.by_method]
    write_page(Path(path), "tuning.html", tuning=tuning, model=tuning.model.info(), methods=methods)


def _build_method_section(tuning: Tuning, name: str) -> dict[str, Any]:
    selected, title = tuning.by_method[name], _get_score_title(tuning.model)
    trials = [trial for trial in tuning.trials if trial.method == name]
    grid, scores = [t.settings for t in trials], {i: t.f_measure for i, t in enumerate(trials)}
    curve_axes = create_method(name, selected.settings, 0).diagnostics.curve_axes
    slices = select_slices(curve_axes, grid, selected.settings)
    ranked = sorted(trials, key=lambda trial: (trial is not selected, -trial.f_measure))
    return {
        "name": name,
        "selected": selected,
        "default": trials[0],
        "overrides": {k: v for k, v in selected.settings.items() if v != trials[0].settings[k]},
        "charts": [_plot_slice(grid_slice, grid, scores, title) for grid_slice in slices],
        "varied_settings": _list_varied_settings(grid),
        "trials": ranked[:MAX_TABLE_ROWS],
        "trial_count": len(trials),
    }


def build_validation_curves(model: Model) -> dict[str, Any] | None:
    """Cross-validate on the training examples, so that choosing from a plot leaks no test data.

    Returns:
        The charts, or None if no setting varies or no foreground example can be held out.
    """
    classifier, diagnostics = model.classifier, model.diagnostics
    overrides = [{}, *classifier.list_candidate_settings(len(model.clusters))]
    grid = [{**model.settings, **override} for override in overrides]
    fitted_settings = diagnostics.get_metadata(model.get_open_set_classifier().head)
    slices = select_slices(diagnostics.curve_axes, grid, {**model.settings, **fitted_settings})
    rows = sample_balanced(index_class_views(model.examples)[1], _MAX_EXAMPLES)
    examples = [model.examples[row] for row in rows]
    class_view_ids = index_class_views(examples)[1]
    folds = make_grouped_folds(class_view_ids, group_near_duplicates(examples), _FOLD_COUNT)
    if not slices or not folds:
        return None
    indices = sorted({index for grid_slice in slices for index in grid_slice.trial_indices})
    report_progress("Trying settings", 0, None)
    predictions = classifier.cross_validate_settings(
        stack_descriptors(examples)[0], class_view_ids, folds, [overrides[i] for i in indices]
    )
    report_progress("Trying settings", 1, 1)
    is_background = [label == BACKGROUND for label, _ in model.clusters]
    scores = {
        index: metrics.f_measure(
            metrics.confusion_matrix(class_view_ids, row, len(is_background)), is_background
        )
        for index, row in zip(indices, predictions, strict=True)
    }
    if np.isnan(list(scores.values())).any():  # only background examples were held out
        return None
    title = _get_score_title(model)
    return {
        "charts": [_plot_slice(grid_slice, grid, scores, title) for grid_slice in slices],
        "fold_count": len(folds),
        "example_count": sum(len(validation_indices) for _, validation_indices in folds),
    }


def select_slices(
    curve_axes: Sequence[tuple[str, str | None]], grid: Sequence[Settings], reference: Settings
) -> list[GridSlice]:
    """For each (x, line) pair of settings, select the slice of `grid` to plot.

    It is the slice with the most lines, then the nearest to `reference`, then the largest.
    """

    def rank_slice(candidate: GridSlice) -> tuple[int, int, int]:
        indices, line = candidate.trial_indices, candidate.line_setting
        line_count = len({grid[index][line] for index in indices}) if line else 1
        match_count = sum(reference.get(k) == v for k, v in candidate.fixed_settings.items())
        return line_count, match_count, len(indices)

    slices = []
    for x_setting, line_setting in curve_axes:
        keys = [key for key in _list_varied_settings(grid) if key not in (x_setting, line_setting)]
        groups = defaultdict(list)
        for index, settings in enumerate(grid):
            if not isinstance(settings[x_setting], str):
                groups[tuple(settings[key] for key in keys)].append(index)
        candidates = [
            GridSlice(x_setting, line_setting, indices, dict(zip(keys, values, strict=True)))
            for values, indices in groups.items()
            if len({grid[index][x_setting] for index in indices}) > 1
        ]
        if candidates:
            best_rank = max(map(rank_slice, candidates))
            ties = [candidate for candidate in candidates if rank_slice(candidate) == best_rank]
            slices.append(ties[len(ties) // 2])  # the middle of the grid, not its edge
    return slices


def _list_varied_settings(grid: Sequence[Settings]) -> list[str]:
    return [key for key in grid[0] if len({settings[key] for settings in grid}) > 1]


def _plot_slice(
    grid_slice: GridSlice, grid: Sequence[Settings], scores: Mapping[int, float], title: str
) -> Chart:
    x_setting, line_setting = grid_slice.x_setting, grid_slice.line_setting
    lines: dict[Any, dict[float, float]] = defaultdict(dict)
    for index in grid_slice.trial_indices:
        lines[line_setting and grid[index][line_setting]][grid[index][x_setting]] = scores[index]
    values_by_line = defaultdict(
        list
    )  # identical lines would overlap, so they get one legend entry
    for value, line in lines.items():
        values_by_line[tuple(sorted(line.items()))].append(str(value))
    named_lines = {
        f"{line_setting} = {', '.join(values)}" if line_setting else "": np.transpose(points)
        for points, values in values_by_line.items()
    }
    suffix = f", for each {line_setting}" if line_setting else ""
    return {
        **build_line_chart(named_lines, x_setting, title),
        "title": f"{title} against {x_setting}{suffix}",
        "fixed_settings": ", ".join(f"{k} = {v}" for k, v in grid_slice.fixed_settings.items()),
    }


def _get_score_title(model: Model) -> str:
    """Without views and a background class, the F-measure equals the accuracy."""
    is_accuracy = len(model.clusters) == len(model.classes) and BACKGROUND not in model.classes
    return "Accuracy" if is_accuracy else "F-measure"
