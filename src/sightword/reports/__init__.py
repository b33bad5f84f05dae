"""HTML reports. Each is one self-contained file that loads nothing from the network."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sightword.evaluation.base import Evaluation
from sightword.reports.classification import build_classification_figures
from sightword.reports.dataset_preview import contact_sheet
from sightword.reports.dense_prediction import (
    build_anomaly_figures,
    build_detection_figures,
    build_segmentation_figures,
)
from sightword.reports.rendering import write_page
from sightword.reports.validation_curves import write_tuning_report

__all__ = ["contact_sheet", "write_report", "write_tuning_report"]

# By `Evaluation.task`, which is also the stem of the template's file name.
_FIGURE_BUILDERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "name": build_classification_figures,
    "segment": build_segmentation_figures,
    "detect": build_detection_figures,
    "inspect": build_anomaly_figures,
}


def write_report(result: Evaluation[Any], path: str | os.PathLike[str]) -> None:
    """Write the HTML report of an evaluation. It reopens a few of the images to show examples.

    Args:
        result: The return value of `evaluate`.
        path: The output file.
    """
    write_page(
        Path(path),
        f"{result.task}.html",
        metrics=result.to_dict(),
        headlines=result.get_headline_metrics(),
        model=result.model.info(),
        **_FIGURE_BUILDERS[result.task](result),
    )
