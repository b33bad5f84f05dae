"""Fitting the postprocessing on cross-validated predictions.

They decide how boxes are blended with masks, the confidence model, the default threshold, the
expected count error, and whether to use SAM.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import minimize

from sightword.classifiers.scoring import sigmoid
from sightword.images.geometry import compute_box_iou
from sightword.images.matching import (
    TRUE_POSITIVE,
    compute_match_radii,
    match_centers,
    match_detections,
)
from sightword.tasks.detection import CELL_PIXELS, OBJECTNESS_PER_CELL
from sightword.tasks.detection.dense_head_training import DenseTrainingSample
from sightword.tasks.detection.heads import PostprocessConfig
from sightword.tasks.detection.instance_masks import MaskAssembler, blend_boxes
from sightword.tasks.detection.postprocessing import (
    DensePredictions,
    ScoredBoxes,
    compute_candidate_features,
    fuse_boxes,
    vote_boxes,
)
from sightword.tasks.detection.training_data import IGNORE_ID

_IOU_THRESHOLDS = np.arange(0.5, 0.96, 0.05)  # COCO's
_CANDIDATES_PER_OBJECT, _EXTRA_CANDIDATES = 2, 15  # limit the candidates evaluated per image
_MIN_SAM_IOU_GAIN = 0.03  # that justifies SAM's run time
_DEFAULT_DETECTION_IOU = 0.75  # assumed if validation has no true positive
_SAM_PROMPT_IOU = 0.86  # of the jittered boxes on which SAM was measured
# Means of unit Gaussian priors on the coefficients of the first `compute_candidate_features`: the
# logit, the intercept, and the two overlaps. The other means are 0.
_PLATT_PRIOR = (1.8, 1.5, -1.0, -1.0)
_MIN_PLATT_SLOPE = 0.25  # positive, so that a higher raw score never lowers the confidence
_CONFIDENCE_THRESHOLDS = np.arange(0.15, 0.81, 0.025)  # the candidates for the default
_SMOOTHING_KERNEL = np.array([1, 2, 3, 4, 3, 2, 1]) / 16  # over neighboring thresholds
_BIAS_PENALTY = 0.25  # cost of the error in the total count, relative to that in each image
_THRESHOLD_PENALTY = 2  # cost of a threshold of 0 or 1 relative to 0.5, in miscounted objects


class ValidationOutput(NamedTuple):
    """The outputs of both heads on a sample that they were not trained on. Boxes are in cells."""

    sample: DenseTrainingSample
    predictions: DensePredictions
    windows: ScoredBoxes
    fold_id: int
    is_complete: bool  # all objects of the sample's image are annotated


class _Matches(NamedTuple):
    """Validation candidates, matched to the ground truth. Each field has a row for each."""

    sample_indices: np.ndarray
    class_ids: np.ndarray
    features: np.ndarray  # from `compute_candidate_features`
    max_ious: np.ndarray  # with any object of the same class
    is_center_match: np.ndarray
    is_iou_match: np.ndarray  # (candidates, IoU thresholds)


def fit_postprocess_config(
    outputs: Sequence[ValidationOutput],
    fusion_weights: np.ndarray,
    has_masks: bool,
    sam_iou: float,
    max_object_size: float,
) -> PostprocessConfig:
    """Calibrate on the validation `outputs`. If there are none, the result is the priors.

    Args:
        outputs: Of all folds. Partially annotated images hide false positives, so they are used
            only if no fully annotated one has an object.
        fusion_weights: The weight of the sliding window for each class.
        has_masks: Whether most objects are annotated with a mask or a polygon.
        sam_iou: The mean box IoU of SAM's masks on training objects, or 0 if SAM is not used.
        max_object_size: The square root of the largest training box's area, in cells.
    """
    is_complete = any(output.is_complete and len(output.sample.boxes) for output in outputs)
    outputs = [output for output in outputs if output.is_complete or not is_complete]
    class_count = len(fusion_weights)
    true_counts = np.array(
        [np.bincount(output.sample.class_ids, minlength=class_count) for output in outputs]
    ).reshape(-1, class_count)
    # A hand-drawn box is looser than its object, so a mask's bounding box cannot match it better.
    weights = (1.0, 0.5) if has_masks else (0.0,)
    options = _match_outputs(outputs, fusion_weights, max_object_size, weights)
    mask_box_weight = max(options, key=lambda w: _compute_mean_ap(options[w], true_counts))
    matches = options[mask_box_weight]
    # A match by center alone is counted correctly but outlined badly, so it is half right.
    targets = np.mean([matches.is_center_match, matches.is_iou_match[:, 0]], axis=0)
    coefficients = fit_platt_scaling(matches.features, targets)

    counts = np.zeros((*true_counts.shape, len(_CONFIDENCE_THRESHOLDS)))
    is_reported = sigmoid(matches.features @ coefficients)[:, None] >= _CONFIDENCE_THRESHOLDS
    np.add.at(counts, (matches.sample_indices, matches.class_ids), is_reported)
    miscounts = counts - true_counts[..., None]
    fold_ids = np.array([output.fold_id for output in outputs])

    ious = matches.max_ious[matches.is_iou_match[:, 0]]
    detection_iou = ious.mean() if len(ious) else _DEFAULT_DETECTION_IOU
    # Around a diffuse object SAM only fills its prompt, which is close to the true box already.
    uses_sam = sam_iou > max(detection_iou, 0 if has_masks else _SAM_PROMPT_IOU) + _MIN_SAM_IOU_GAIN
    return PostprocessConfig(
        fusion_weights,
        0.0 if uses_sam else mask_box_weight,  # a mask's box may be too tight as a prompt for SAM
        coefficients,
        round(float(_CONFIDENCE_THRESHOLDS[select_threshold_index(miscounts)]), 3),
        uses_sam,
        max_object_size,
        cross_validate_miscount(miscounts, fold_ids) / true_counts.sum()
        if is_complete
        else math.nan,
    )


def _match_outputs(
    outputs: Sequence[ValidationOutput],
    fusion_weights: np.ndarray,
    max_object_size: float,
    mask_box_weights: Sequence[float],
) -> dict[float, _Matches]:
    """Fuse the best candidates of each output, and match them for each of `mask_box_weights`."""
    no_ids, no_values = np.empty(0, int), np.empty(0)
    features = compute_candidate_features(ScoredBoxes(), no_values, 1.0, len(fusion_weights))
    no_matches = np.empty((0, len(_IOU_THRESHOLDS)), bool)
    empty = _Matches(no_ids, no_ids, features, no_values, no_matches[:, 0], no_matches)
    batches = {weight: [empty] for weight in mask_box_weights}
    for index, (sample, predictions, windows, *_) in enumerate(outputs):
        fused, window_shares = fuse_boxes(vote_boxes(predictions), windows, fusion_weights)
        max_count = _CANDIDATES_PER_OBJECT * len(sample.boxes) + _EXTRA_CANDIDATES
        best = np.arange(min(max_count, len(fused.scores)))
        fused = fused.take(best)
        features = compute_candidate_features(
            fused, window_shares[best], max_object_size, len(fusion_weights)
        )
        mask_boxes = fused.boxes
        if any(mask_box_weights):
            mask_boxes = _compute_mask_boxes(sample, predictions, fused)
        for weight, batch in batches.items():
            blended = fused._replace(boxes=blend_boxes(fused.boxes, mask_boxes, weight))
            batch.append(_match_candidates(index, sample, blended, features))
    return {
        weight: _Matches(*map(np.concatenate, zip(*batch, strict=True)))
        for weight, batch in batches.items()
    }


def _compute_mask_boxes(
    sample: DenseTrainingSample, predictions: DensePredictions, candidates: ScoredBoxes
) -> np.ndarray:
    """Return the bounding box of each candidate's mask, or its own box if the mask is empty."""
    zoom = CELL_PIXELS / OBJECTNESS_PER_CELL
    objectness = cv2.resize(sample.objectness[..., 0], None, fx=zoom, fy=zoom)
    assembler, boxes = MaskAssembler(predictions, objectness, candidates), candidates.boxes.copy()
    for index in range(len(boxes)):
        if mask := assembler.build_mask(index):
            boxes[index] = mask.box
    return boxes


def _match_candidates(
    sample_index: int, sample: DenseTrainingSample, candidates: ScoredBoxes, features: np.ndarray
) -> _Matches:
    """Match by IoU and by center. False positives mostly in an ignored area are left out."""
    boxes, class_ids, _ = candidates
    ious = compute_box_iou(boxes, sample.boxes) * (class_ids[:, None] == sample.class_ids)
    outcomes, _ = match_detections(ious, np.zeros(len(sample.boxes), bool), _IOU_THRESHOLDS)
    is_iou_match, is_center_match = outcomes == TRUE_POSITIVE, np.zeros(len(boxes), bool)
    radii = compute_match_radii(sample.boxes)
    for class_id in np.unique(sample.class_ids):
        rows, columns = class_ids == class_id, sample.class_ids == class_id
        outcomes, _ = match_centers(boxes[rows], sample.boxes[columns], radii[columns])
        is_center_match[rows] = outcomes == TRUE_POSITIVE
    is_counted = is_center_match | is_iou_match[:, 0]
    for index, (x0, y0, x1, y1) in enumerate((boxes * OBJECTNESS_PER_CELL).astype(int).clip(0)):
        ids = sample.instance_ids[y0 : y1 + 1, x0 : x1 + 1]
        is_counted[index] |= 2 * np.count_nonzero(ids == IGNORE_ID) <= ids.size
    indices, max_ious = np.full(len(boxes), sample_index), ious.max(axis=1, initial=0)
    columns = indices, class_ids, features, max_ious, is_center_match, is_iou_match
    return _Matches(*(column[is_counted] for column in columns))


def _compute_mean_ap(matches: _Matches, true_counts: np.ndarray) -> float:
    """Return the uninterpolated average precision, averaged over IoU thresholds and classes."""
    order, totals = np.argsort(-matches.features[:, 0], kind="stable"), true_counts.sum(axis=0)
    class_aps = []
    for class_id in np.flatnonzero(totals):
        is_match = matches.is_iou_match[order][matches.class_ids[order] == class_id]
        precisions = is_match.cumsum(axis=0) / np.arange(1, len(is_match) + 1)[:, None]
        class_aps.append((precisions * is_match).sum() / len(_IOU_THRESHOLDS) / totals[class_id])
    return float(np.mean(class_aps or 0))


def fit_platt_scaling(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the MAP coefficients of a logistic regression on `features`, with soft `targets`."""
    prior = np.pad(_PLATT_PRIOR, (0, features.shape[1] - len(_PLATT_PRIOR)))

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits, offsets = features @ coefficients, coefficients - prior
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + offsets @ offsets / 2
        return loss, (sigmoid(logits) - targets) @ features + offsets

    bounds = [(_MIN_PLATT_SLOPE, None)] + [(None, None)] * (len(prior) - 1)
    return minimize(compute_loss, prior, jac=True, bounds=bounds).x


def select_threshold_index(miscounts: np.ndarray) -> int:
    """Select the threshold with the lowest smoothed count error.

    Args:
        miscounts: Detected minus true counts, of shape (images, classes, candidate thresholds).
    """
    errors = np.abs(miscounts).sum(axis=(0, 1)) + _BIAS_PENALTY * np.abs(miscounts.sum(axis=(0, 1)))
    errors = np.convolve(
        np.pad(errors, len(_SMOOTHING_KERNEL) // 2, "edge"), _SMOOTHING_KERNEL, "valid"
    )
    return int(np.argmin(errors + _THRESHOLD_PENALTY * np.abs(2 * _CONFIDENCE_THRESHOLDS - 1)))


def cross_validate_miscount(miscounts: np.ndarray, fold_ids: np.ndarray) -> float:
    """Sum the absolute `miscounts` of each fold, at the threshold that the other folds select."""
    return sum(
        np.abs(
            miscounts[
                fold_ids == fold_id, :, select_threshold_index(miscounts[fold_ids != fold_id])
            ]
        ).sum()
        for fold_id in np.unique(fold_ids)
    )
