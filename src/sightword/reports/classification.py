"""The figures of the classification report, for `name.html` and `embedding.html`."""

from functools import partial
from typing import Any

import cv2
import numpy as np

from sightword.drawing import fit_size
from sightword.evaluation import metrics
from sightword.evaluation.classification import (
    MAX_EXAMPLES_PER_CLASS,
    ClassificationEvaluation,
    RegionResult,
    format_class_view,
)
from sightword.evaluation.embedding import embed_examples
from sightword.images import Picture
from sightword.images.geometry import Region, expand_box, get_box_size
from sightword.model import Model
from sightword.reports.rendering import (
    YELLOW,
    Chart,
    build_confusion_chart,
    build_line_chart,
    draw_figures,
    encode_data_uri,
    get_line_color,
)
from sightword.reports.validation_curves import build_validation_curves
from sightword.tasks.classification.training_data import index_class_views, stack_descriptors
from sightword.training.table import sample_balanced

_MAX_CLASSES = 40  # that get example thumbnails and a mean histogram
_THUMBNAIL_SIDE_PIXELS = 160
_VISUALIZATION_SIDE_PIXELS = 400
_MAX_SCENE_VISUALIZATIONS, _MAX_CROP_VISUALIZATIONS = 3, 12  # figures of the method's features
_MAX_EMBEDDING_POINTS = 1500  # training examples in the scatter plot
_MAX_HISTOGRAM_EXAMPLES = 5000  # training examples in the mean histograms


def build_classification_figures(result: ClassificationEvaluation) -> dict[str, Any]:
    """Return the context of `name.html`."""
    model, view_confusion = result.model, result.class_view_confusion
    recalls = dict(zip(model.classes, metrics.recall(result.confusion), strict=True))
    tested = [label for label in model.classes if not np.isnan(recalls[label])]
    labels = sorted(sorted(tested, key=recalls.__getitem__)[:_MAX_CLASSES])
    examples = [
        (label, result.correct_examples[label].items, result.incorrect_examples[label].items)
        for label in labels
    ]
    by_class = [[*correct, *incorrect] for _, correct, incorrect in examples]
    regions = [*result.top_errors.items, *result.false_accepts.items]
    regions += [region for class_regions in by_class for region in class_regions]
    unique_regions = {id(region): region for region in regions}.values()
    thumbnails = dict(draw_figures(lambda r: (id(r), _draw_thumbnail(result, r)), unique_regions))

    def get_thumbnails(regions: list[RegionResult]) -> list[dict[str, Any]]:
        return [thumbnails[id(region)] for region in regions if id(region) in thumbnails]

    has_classifier = len(model.clusters) > 1
    has_views = len(model.clusters) > len(model.classes)
    view_names = list(map(format_class_view, model.clusters))
    return {
        "class_matrix": build_confusion_chart(result.confusion, model.classes),
        "class_view_matrix": has_views and build_confusion_chart(view_confusion, view_names),
        "errors": get_thumbnails(result.top_errors.items),
        "error_count": int(view_confusion.sum() - view_confusion.trace()),
        "false_accepts": get_thumbnails(result.false_accepts.items),
        "examples": [
            (label, get_thumbnails(correct), get_thumbnails(incorrect))
            for label, correct, incorrect in examples
        ],
        "omitted_class_count": len(tested) - len(labels),
        "reliability": _build_reliability_diagram(result),
        "rejection_chart": _build_rejection_chart(result) if result.unknown_class_counts else None,
        "visualization_title": model.diagnostics.visualization_title,
        "visualizations": _draw_visualizations(result, by_class if has_classifier else []),
        "histograms": has_classifier and _build_mean_histograms(model),
        "embedding": _build_embedding(model),
        "curves": has_classifier and build_validation_curves(model),
    }


def _open_region(result: ClassificationEvaluation, entry: RegionResult) -> tuple[Picture, Region]:
    image, annotations = result.open_sample(entry.sample)
    return image, result.get_query_region(annotations[entry.annotation_index])


def _draw_thumbnail(result: ClassificationEvaluation, entry: RegionResult) -> dict[str, Any]:
    """Draw the region with an outline, inside a dimmed margin of context."""
    image, region = _open_region(result, entry)
    window = Region(expand_box(region.box, 0.15)).clip(image.size).box
    pixels = image.read(window, fit_size(get_box_size(window), _THUMBNAIL_SIDE_PIXELS))
    coverage = region.compute_coverage(window, pixels.shape[:2])
    pixels = (pixels * (0.35 + 0.65 * coverage[..., None])).clip(0, 255).astype(np.uint8)
    mask = (coverage >= coverage.max() / 2).astype(np.uint8)
    pixels[cv2.dilate(mask, np.ones((3, 3))) > mask] = YELLOW
    return {
        "image": encode_data_uri(pixels),
        "file": entry.sample.name,
        "ground_truth": format_class_view(entry.ground_truth),
        "predicted": format_class_view(entry.predicted),
        "probability": entry.probability,
        "is_rejected": entry.is_rejected,
    }


def _draw_visualizations(
    result: ClassificationEvaluation, regions_by_class: list[list[RegionResult]]
) -> list[dict[str, Any]]:
    """Visualize the features of a few distinct images, taken from the classes round-robin."""
    by_image = {
        regions[rank].sample.name: regions[rank]
        for rank in range(MAX_EXAMPLES_PER_CLASS)
        for regions in regions_by_class
        if rank < len(regions)
    }
    is_crop = result.model.info()["framing"] == "crop"
    entries = list(by_image.values())
    max_count = _MAX_CROP_VISUALIZATIONS if is_crop else _MAX_SCENE_VISUALIZATIONS
    return draw_figures(partial(_draw_features, result, is_crop), entries[:max_count])


def _draw_features(
    result: ClassificationEvaluation, is_crop: bool, entry: RegionResult
) -> dict[str, Any]:
    image, region = _open_region(result, entry)
    region = region if is_crop else Region.from_image_size(image.size)
    window, features = result.model.visualize_features(image, region)
    size = fit_size(get_box_size(window), _VISUALIZATION_SIDE_PIXELS)
    pixels = image.read(window, size)
    features = cv2.resize(features, size, interpolation=cv2.INTER_NEAREST_EXACT)
    panels = [pixels, features]
    if not is_crop:
        panels.append(cv2.addWeighted(pixels, 0.6, features, 0.4, 0))
    caption = format_class_view(entry.ground_truth) if is_crop else entry.sample.name
    return {"images": list(map(encode_data_uri, panels)), "caption": caption}


def _build_reliability_diagram(result: ClassificationEvaluation) -> dict[str, Any]:
    counts, confidences, accuracies = metrics.reliability(result.confidences, result.is_correct)
    width = 100 // len(counts)
    lines, weights = {"": (confidences, accuracies)}, counts[counts > 0]
    chart = build_line_chart(lines, "Confidence", "Accuracy", is_unit_square=True, weights=weights)
    bins = [
        (f"{width * i} to {width * (i + 1)}%", int(count), confidences[i], accuracies[i])
        for i, count in enumerate(counts)
        if count
    ]
    return {"chart": chart, "bins": bins}


def _build_rejection_chart(result: ClassificationEvaluation) -> Chart:
    summary = result.to_dict()
    curve, threshold = summary["refusal_curve"], summary["threshold"]
    lines = {
        "Taught, named rightly": (curve["thresholds"], curve["named"]),
        "Untaught, refused": (curve["thresholds"], curve["refused"]),
    }
    rates = summary["accuracy_with_refusals"], summary["untaught_refused"]
    markers = [(threshold, rate, f"{rate:.0%}") for rate in rates if rate is not None]
    titles = "Similarity threshold", "Share of regions"
    return build_line_chart(lines, *titles, show_points=False, markers=markers, is_continuous=True)


def _build_mean_histograms(model: Model) -> dict[str, Any] | None:
    """Return each class's mean histogram as an SVG path, 100 units high and one unit for a bin.

    Returns None if the method's descriptors are not histograms.
    """
    rows = sample_balanced(index_class_views(model.examples)[1], _MAX_HISTOGRAM_EXAMPLES)
    examples = [model.examples[row] for row in rows]
    histograms = model.diagnostics.compute_histograms(
        stack_descriptors(examples)[0], model.get_open_set_classifier().head
    )
    if histograms is None:
        return None
    labels, names = np.array([example.label for example in examples]), model.classes[:_MAX_CLASSES]
    means = np.array([histograms[labels == name].mean(axis=0) for name in names])
    means = means[:, np.lexsort((-means.max(axis=0), means.argmax(axis=0)))]
    classes = [
        {
            "label": name,
            "color": get_line_color(index),
            "peak": mean.max(),
            "path": f"M0 100{''.join(f'V{100 - 100 * v:.0f}h1' for v in mean / mean.max())}V100",
        }
        for index, (name, mean) in enumerate(zip(names, means, strict=True))
    ]
    omitted_count = len(model.classes) - len(names)
    return {"bin_count": means.shape[1], "classes": classes, "omitted_count": omitted_count}


def _build_embedding(model: Model) -> dict[str, Any]:
    """Return the JSON that `embedding.js` reads. A point is [x, y, z, class view index, file]."""
    class_view_ids = index_class_views(model.examples)[1]
    rows = sample_balanced(class_view_ids, _MAX_EMBEDDING_POINTS)
    coordinates = embed_examples([model.examples[row] for row in rows]).round(3).tolist()
    return {
        "clusters": [
            {"name": format_class_view(class_view), "colour": get_line_color(index)}
            for index, class_view in enumerate(model.clusters)
        ],
        "points": [
            [*xyz, int(class_view_ids[row]), model.examples[row].file[-60:]]
            for xyz, row in zip(coordinates, rows, strict=True)
        ],
    }
