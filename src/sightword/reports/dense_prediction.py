"""The figures of the reports on entire images: segmentation, detection and anomaly detection."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np

from sightword import drawing
from sightword.datasets import BACKGROUND, Sample
from sightword.evaluation.anomaly_detection import AnomalyDetectionEvaluation, build_anomaly_mask
from sightword.evaluation.detection import DetectionEvaluation, ImageMatches
from sightword.evaluation.metrics import Curve
from sightword.evaluation.segmentation import SegmentationEvaluation, rasterize_ground_truth
from sightword.images.color import get_class_color
from sightword.reports.rendering import (
    ORANGE,
    SKY_BLUE,
    YELLOW,
    Chart,
    build_confusion_chart,
    build_count_chart,
    build_line_chart,
    draw_figures,
    encode_data_uri,
    format_css_color,
)
from sightword.tasks.anomaly_detection.result import draw_inspection

_PANEL_SIDE_PIXELS = 400  # of each image in a row of panels
_DETECTION_SIDE_PIXELS = 720  # of an image with detections
_MAX_CHART_CLASSES = 10  # in one chart
_MAX_LEGEND_CLASSES = 12  # under one segmented image
_MAX_PRECISION_RECALL_POINTS = 120  # on one plotted curve
_THRESHOLD_COUNT = 100  # points on the chart of anomaly thresholds


def build_segmentation_figures(result: SegmentationEvaluation) -> dict[str, Any]:
    """Return the context of `segment.html`."""
    worst = result.worst_images.items
    worst_ids = {id(sample) for sample, _ in worst}
    typical = [entry for entry in result.typical_images.items if id(entry[0]) not in worst_ids]
    labels = [*result.classes, "(refused)"] if result.rejected_fraction else result.classes
    confusion = result.confusion[: len(labels), : len(labels)]
    draw = partial(_draw_segmentation, result)
    return {
        "matrix": build_confusion_chart(confusion, labels, as_percentages=True),
        "worst": draw_figures(draw, worst),
        "typical": draw_figures(draw, typical),
    }


def _draw_segmentation(
    result: SegmentationEvaluation, entry: tuple[Sample, float]
) -> dict[str, Any]:
    """Draw the image, its ground truth, the prediction, and the misclassified pixels."""
    sample, mean_iou = entry
    image, annotations = result.open_sample(sample)
    pixels = drawing.read_downscaled(image, _PANEL_SIDE_PIXELS)
    size = pixels.shape[1::-1]
    expected, names = rasterize_ground_truth(sample, image, annotations, result.classes)
    expected = drawing.resize_nearest(expected, size)
    predicted = drawing.resize_nearest(result.model.segment(image, result.threshold).labels, size)
    error_map = np.repeat(pixels.mean(axis=2, keepdims=True) // 2 + 128, 3, axis=2).astype(np.uint8)
    error_map[(expected != predicted) & (expected >= 0) & (expected < len(result.classes))] = ORANGE
    palette = result.model.class_colours
    colors = [palette.get(n) or get_class_color(len(palette) + i) for i, n in enumerate(names)]
    overlays = [
        drawing.overlay(
            pixels, ids, names, legend=False, longest=_PANEL_SIDE_PIXELS, colours=colors
        )
        for ids in (expected, predicted)
    ]
    areas = np.bincount(np.append(expected, predicted) + 1, minlength=len(names) + 1)[1:]
    return {
        "file": sample.name,
        "mean_iou": mean_iou,
        "images": [encode_data_uri(panel) for panel in (pixels, *overlays, error_map)],
        "legend": [
            (names[index], format_css_color(colors[index]))
            for index in np.argsort(-areas)[:_MAX_LEGEND_CLASSES].tolist()
            if areas[index] and names[index] != BACKGROUND
        ],
    }


def build_detection_figures(result: DetectionEvaluation) -> dict[str, Any]:
    """Return the context of `detect.html`."""
    curve, matches, histograms = result.curve, result.box_matches, result.count_histograms
    by_frequency = sorted(matches, key=lambda label: -matches[label].object_count)
    annotated = [label for label in by_frequency if matches[label].object_count]
    counted = [label for label in by_frequency if histograms[label]]
    class_curves = {label: result.class_curves[label] for label in annotated[:_MAX_CHART_CLASSES]}
    class_counts = {label: histograms[label] for label in counted[:_MAX_CHART_CLASSES]}
    point = curve.equal_error
    crosses_diagonal = point > 0 and curve.precision[-1] <= curve.recall[-1]
    markers = [(point, point, f"equal error {point:.1%}")] if crosses_diagonal else []
    legend = {"found": SKY_BLUE, "false alarm": ORANGE, "missed": YELLOW}
    draw = partial(_draw_detections, result)
    return {
        "curve": _plot_precision_recall({"": curve}, markers),
        "class_curves": len(annotated) > 1 and _plot_precision_recall(class_curves),
        "omits_curves": len(annotated) > _MAX_CHART_CLASSES,
        "counts": counted and build_count_chart(class_counts),
        "omits_counts": len(counted) > _MAX_CHART_CLASSES,
        "worst": draw_figures(draw, result.worst_images.items),
        "typical": draw_figures(draw, result.typical_images.items),
        "legend": [(title, format_css_color(color)) for title, color in legend.items()],
    }


def _plot_precision_recall(
    curves: dict[str, Curve], markers: Sequence[tuple[float, float, str]] = ()
) -> Chart:
    lines = {}
    for name, curve in curves.items():
        indices = curve.subsample_indices(_MAX_PRECISION_RECALL_POINTS)
        lines[name] = curve.recall[indices], curve.precision[indices]
    return build_line_chart(
        lines, "Recall", "Precision", is_unit_square=True, show_points=False, markers=markers
    )


def _draw_detections(result: DetectionEvaluation, matches: ImageMatches) -> dict[str, Any]:
    image, _ = result.open_sample(matches.sample)
    outlines = [
        *((d.region, f"{d.label} {d.confidence:.2f}", ORANGE) for d in matches.false_positives),
        *((instance.region, instance.label, YELLOW) for instance in matches.false_negatives),
        *((d.region, f"{d.label} {d.confidence:.2f}", SKY_BLUE) for d in matches.true_positives),
    ]
    regions, captions, colors = zip(*outlines, strict=True)
    pixels = drawing.read_downscaled(image, _DETECTION_SIDE_PIXELS)
    pixels = drawing.draw_outlines(
        pixels, regions, captions, colors, size=image.size, longest=_DETECTION_SIDE_PIXELS
    )
    caption = (
        f"found: {len(matches.true_positives)}, false alarms: {len(matches.false_positives)}, "
        f"missed: {len(matches.false_negatives)}"
    )
    return {"file": matches.sample.name, "image": encode_data_uri(pixels), "caption": caption}


def build_anomaly_figures(result: AnomalyDetectionEvaluation) -> dict[str, Any]:
    """Return the context of `inspect.html`."""
    draw = partial(_draw_anomalies, result)
    return {
        "chart": _build_threshold_chart(result),
        "false_negatives": draw_figures(draw, result.false_negatives.items),
        "false_positives": draw_figures(draw, result.false_positives.items),
        "true_positives": draw_figures(draw, result.true_positives.items),
    }


def _build_threshold_chart(result: AnomalyDetectionEvaluation) -> Chart:
    """Plot the true and false positive rates against the threshold."""
    summary, all_scores = result.to_dict(), result.anomalous_scores + result.normal_scores
    thresholds = np.quantile(all_scores, np.linspace(0, 1, _THRESHOLD_COUNT))
    lines, markers = {}, []
    for title, scores, rate in (
        ("Flawed photos caught", result.anomalous_scores, summary["caught"]),
        ("Good photos flagged", result.normal_scores, summary["false_alarms"]),
    ):
        if scores:
            rates = 1 - np.searchsorted(sorted(scores), thresholds, "right") / len(scores)
            lines[title] = thresholds, rates
            markers.append((summary["threshold"], rate, f"{rate:.0%}"))
    titles = "Threshold", "Share of photos"
    return build_line_chart(lines, *titles, show_points=False, markers=markers, is_continuous=True)


def _draw_anomalies(result: AnomalyDetectionEvaluation, sample: Sample) -> dict[str, Any]:
    """Draw the image with its annotated anomalies outlined, and the predicted heatmap."""
    image, annotations = result.open_sample(sample)
    inspection = result.inspect_image(image)
    pixels = np.array(drawing.read_downscaled(image, _PANEL_SIDE_PIXELS))
    heatmap = draw_inspection(pixels, inspection, _PANEL_SIDE_PIXELS)
    if (mask := build_anomaly_mask(result.select_anomalies(annotations), image.size)) is not None:
        size = pixels.shape[1::-1]
        coverage = cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA)
        # The outline is offset outward, so that it does not hide a thin anomaly.
        dilated = cv2.dilate((coverage > 0).view(np.uint8), np.ones((7, 7)))
        pixels[cv2.dilate(dilated, np.ones((5, 5))) > dilated] = SKY_BLUE
    images = [encode_data_uri(pixels), encode_data_uri(heatmap)]
    return {"file": sample.name, "score": inspection.score, "images": images}
