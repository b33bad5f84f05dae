"""Evaluation of a model on labeled data, with one module for each task."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from sightword.runtime.errors import UsageError

if TYPE_CHECKING:
    from sightword.evaluation.base import Evaluation
    from sightword.model import Model

TASK_NAMES = ("name", "segment", "detect", "inspect")


def evaluate(
    model: Model,
    data: Any,
    task: str = "name",
    threshold: float | None = None,
    boxes: bool = False,
    classes: Collection[str] | None = None,
    false_alarms: float | None = None,
    *,
    catch: float | None = None,
    roi: Any = None,
) -> Evaluation[Any]:
    """Compare the predictions of `model` with the annotations of `data`.

    Args:
        model: The model to evaluate.
        data: Anything that `read_dataset` accepts. If it has splits, the test split is used, or
            else the validation split.
        task: "name", "segment", "detect" or "inspect".
        threshold: Replaces the task's default threshold, in [0, 1]. Not valid for "inspect".
        boxes: For "name" only: classify each region's bounding box instead of its mask.
        classes: For "detect" only: the classes to evaluate. Defaults to all but the background.
        false_alarms: For "inspect" only: the false positive rate, in (0, 1), that sets the
            threshold.
        catch: For "inspect" only, instead of `false_alarms`: the recall that sets the threshold.
        roi: For "inspect" only: the area to inspect, as a box, a polygon or a mask.

    Returns:
        The finished evaluation. Its `to_dict()` gives the metrics, and `reports.write_report`
        renders it.

    Raises:
        UsageError: If an argument is out of range or does not apply to `task`.
        DataError: If no image of `data` can be read, or none has annotations for `task`.
    """
    # Imported here so that importing `evaluation.metrics` does not load the model and the readers.
    from sightword.datasets import read_dataset
    from sightword.evaluation.anomaly_detection import AnomalyDetectionEvaluation
    from sightword.evaluation.classification import ClassificationEvaluation
    from sightword.evaluation.detection import DetectionEvaluation
    from sightword.evaluation.segmentation import SegmentationEvaluation
    from sightword.model import validate_threshold

    if task not in TASK_NAMES:
        raise UsageError(f"unknown task {task!r}; choose from {', '.join(TASK_NAMES)}")
    if threshold is not None and task == "inspect":
        raise UsageError(
            f"threshold does not apply to the task inspect, got {threshold}; "
            "set the share of false alarms instead"
        )
    for name, value in {"false_alarms": false_alarms, "catch": catch, "roi": roi}.items():
        if value is not None and task != "inspect":
            raise UsageError(f"{name} applies only to the task inspect, got task {task!r}")
    validate_threshold(threshold)
    if boxes and task != "name":
        raise UsageError(f"boxes applies only to the task name, got task {task!r}")
    if classes and task != "detect":
        raise UsageError(f"classes applies only to the task detect, got task {task!r}")
    dataset = read_dataset(data, "test", model.classes)
    if task == "name":
        return ClassificationEvaluation(model, dataset, threshold, boxes).run()
    if task == "inspect":
        return AnomalyDetectionEvaluation(model, dataset, false_alarms, catch, roi).run()
    if task == "segment":
        return SegmentationEvaluation(model, dataset, threshold).run()
    class_names = [classes] if isinstance(classes, str) else classes
    return DetectionEvaluation(model, dataset, threshold, class_names).run()
