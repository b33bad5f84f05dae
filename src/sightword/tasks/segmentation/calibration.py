"""Calibration of the pixel probabilities: undoing the class weights, and temperature scaling."""

import numpy as np

from sightword.classifiers.calibration import make_exhaustive_folds
from sightword.classifiers.scoring import Arrays, compute_linear_scores, softmax
from sightword.features.quantization import dequantize
from sightword.runtime.parallel import ordered_map
from sightword.tasks.segmentation.heads import (
    CLASS_AREA_EXPONENT,
    compute_class_weights,
    fit_patch_head,
    index_patch_classes,
    is_mostly_scribbles,
)
from sightword.tasks.segmentation.training_data import REGION_PATCH_COUNT, SAMPLE_WEIGHT
from sightword.training.table import (
    ANNOTATION_ID,
    IMAGE_KEY,
    QUANTIZATION_SCALES,
    QUANTIZED_FEATURES,
    FeatureTable,
    take_rows,
)

_FOLD_COUNT = 3
_INVERSE_TEMPERATURES = np.geomspace(0.5, 2.5, 18).tolist()  # candidates, 10% apart
_MIN_PROBABILITY = 1e-9  # added before a logarithm
_TIE_MARGIN = 1e-4  # relative lead of the label over the classes with which it is pooled


def fit_calibration_head(patches: FeatureTable, class_names: list[str]) -> Arrays:
    """Fit what converts the scores of the patch head and of the MLP to probabilities.

    Args:
        patches: A `PatchSampler` table.
        class_names: The classes of the patch head.

    Returns:
        `patch_offsets` and `mlp_offsets` (classes,), the log ratios of each class's area to its
        weight in the training of that head, and the patch head's `inverse_temperature`.
    """
    if not patches:  # format 1 could store a head without its table
        return make_neutral_calibration(len(class_names))
    classes = index_patch_classes(patches, class_names)
    _, regions, counts = np.unique(patches[ANNOTATION_ID], return_inverse=True, return_counts=True)
    # The area, in patches, that each sampled row represents.
    row_areas = patches[SAMPLE_WEIGHT] * patches[REGION_PATCH_COUNT] / counts[regions]
    areas = np.bincount(classes + 1, row_areas, len(class_names) + 1)[1:] + 1
    offsets = np.log(areas / compute_class_weights(patches, classes, len(class_names)))
    if is_mostly_scribbles(patches):  # scribbles do not show the true areas
        offsets = np.zeros_like(offsets)
    inverse_temperature = _fit_inverse_temperature(patches, class_names, row_areas, offsets)
    return {
        "patch_offsets": offsets.astype(np.float32),
        "mlp_offsets": ((1 - CLASS_AREA_EXPONENT) * np.log(areas)).astype(np.float32),
        "inverse_temperature": np.array(inverse_temperature),
    }


def make_neutral_calibration(class_count: int) -> Arrays:
    """Return a result of `fit_calibration_head` for a head without bias or excess confidence."""
    offsets = np.zeros(class_count, np.float32)
    return {"patch_offsets": offsets, "mlp_offsets": offsets, "inverse_temperature": np.array(1.0)}


def rescale_planes(
    probabilities: np.ndarray, exponent: float, log_factors: np.ndarray | float
) -> np.ndarray:
    """Return `probabilities` ** `exponent` * exp(`log_factors`), normalized along axis 0."""
    logits = exponent * np.log(probabilities + _MIN_PROBABILITY) + log_factors
    values = np.exp(np.maximum(logits - logits.max(axis=0), np.log(np.float32(_MIN_PROBABILITY))))
    return values / values.sum(axis=0)


def project_onto_labels(probabilities: np.ndarray, labels: np.ndarray) -> None:
    """Make each pixel's label its most probable class, by the least change, in place.

    The label's probability is averaged with those that exceed the average. This is the Euclidean
    projection onto that constraint, an isotonic regression.

    Args:
        probabilities: Shape (classes, height, width).
        labels: Class indices, shape (height, width).
    """
    own = np.take_along_axis(probabilities, labels[None], 0)[0]
    ys, xs = np.nonzero((probabilities >= own).sum(axis=0) > 1)
    others, entries = probabilities[:, ys, xs], (labels[ys, xs], np.arange(len(ys)))
    others[entries] = 0
    sums = own[ys, xs] + np.cumsum(np.sort(others, axis=0)[::-1], axis=0)
    levels = (sums / np.arange(2, len(others) + 2)[:, None]).max(axis=0)
    others = np.minimum(others, (1 - _TIE_MARGIN) * levels)
    others[entries] = 1 - others.sum(axis=0)
    probabilities[:, ys, xs] = others


def _fit_inverse_temperature(
    patches: FeatureTable, class_names: list[str], row_areas: np.ndarray, offsets: np.ndarray
) -> float:
    """Minimize the cross-entropy on held-out images. Return 1 if none can be held out."""
    classes = index_patch_classes(patches, class_names)

    def compute_losses(fold: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        train, rows = fold[0], fold[1][classes[fold[1]] >= 0]
        head = fit_patch_head(take_rows(patches, train), class_names)
        features = dequantize(patches[QUANTIZED_FEATURES][rows], patches[QUANTIZATION_SCALES][rows])
        logits, targets = compute_linear_scores(head, features), (range(len(rows)), classes[rows])
        likelihoods = [softmax(t * logits + offsets)[targets] for t in _INVERSE_TEMPERATURES]
        return -np.log(np.array(likelihoods) + _MIN_PROBABILITY) @ row_areas[rows]

    folds = make_exhaustive_folds(classes + 1, patches[IMAGE_KEY], _FOLD_COUNT)
    losses = np.sum(list(ordered_map(compute_losses, folds)), axis=0)
    return _INVERSE_TEMPERATURES[np.argmin(losses)] if np.any(losses) else 1.0
