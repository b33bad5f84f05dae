"""From raw head outputs to scored boxes: box voting, NMS, fusion and Platt scaling.

1. `vote_boxes` merges the boxes that the dense head predicts at each sub-cell. A *cell* is the
   dense head's grid unit, and has `SUBCELLS` × `SUBCELLS` sub-cells.
2. `apply_nms` merges the *windows* that the sliding-window head scores.
3. `fuse_boxes` joins the results of the two heads.
4. `score_candidates` calls that, and maps `compute_candidate_features` to the final confidence.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sightword.classifiers.scoring import sigmoid
from sightword.images.geometry import compute_box_areas, compute_box_iou
from sightword.runtime.jit import jit_compile
from sightword.tasks.detection.dense_head import (
    CLASS_CHANNELS,
    DISTANCE_CHANNELS,
    DISTANCE_OFFSET_CELLS,
    FOREGROUND_CHANNEL,
    LOG_DISTANCE_RANGE,
    SUBCELLS,
    compute_cell_centers,
)
from sightword.tasks.detection.heads import PostprocessConfig

_MIN_VOTE_SCORE = 0.05  # sub-cells with a lower class score do not vote
_VOTE_IOU = 0.5  # above this, a sub-cell's box is a vote for an object's box
# Weight of a vote for one side: score**4 / (distance to that side + DISTANCE_OFFSET_CELLS)**3.5.
_VOTE_SCORE_EXPONENT, _VOTE_DISTANCE_EXPONENT = 4, 3.5
_VOTE_ITERATIONS = 2  # times that a seed box moves to the mean of its votes
_DUPLICATE_IOU = 0.6  # a voted box that overlaps one with a higher seed score this much is dropped
_SOFT_NMS_SIGMA = 0.3  # below that, Gaussian soft NMS, once: score *= exp(-max_iou**2 / sigma)

_NMS_IOU = 0.3  # a window that overlaps a better one this much is suppressed
_NMS_CONTAINMENT = 0.7  # or if the intersection is this fraction of the smaller of the two
_NMS_MERGE_IOU = 0.45  # above this, a window is averaged into the better one
_NMS_MAX_WIDTH_RATIO = 8  # windows that start more best-box widths to its left are not compared
_CLASS_SORT_OFFSET = 1e7  # exceeds any coordinate, so that sort keys of classes do not interleave

_FUSION_IOU = 0.5  # above this, boxes of the two heads are one object
_MAX_SIZE_RATIO = 2  # to the largest training object: larger boxes are penalized
_OVERSIZE_LOG_SIGMA = 0.5  # score *= exp(-(log(excess ratio) / sigma)**2)
# All coefficients of the confidence model have a prior of unit variance, so a feature with a larger
# gain is regularized less. A class's own threshold needs many examples.
_FRACTION_GAIN, _CLASS_GAIN = 2, 0.5
_TYPICAL_SIZE_RATIO = 0.5  # to the largest training object: the size at which that feature is 0


class ScoredBoxes(NamedTuple):
    """Candidate boxes (N, 4) as x0, y0, x1, y1, with their classes (N,) and scores (N,)."""

    boxes: np.ndarray = np.empty((0, 4))
    class_ids: np.ndarray = np.empty(0, int)
    scores: np.ndarray = np.empty(0)  # in [0, 1], unless a function documents them as logits

    @classmethod
    def concatenate(cls, batches: Iterable[ScoredBoxes], dtype: type = np.float64) -> ScoredBoxes:
        """Join any number of batches. Boxes and scores are promoted to at least `dtype`."""
        empty = cls(np.empty((0, 4), dtype), np.empty(0, int), np.empty(0, dtype))
        return cls(*map(np.concatenate, zip(empty, *batches, strict=True)))

    def take(self, indices: np.ndarray) -> ScoredBoxes:
        """Return a copy of the rows that an index array or a boolean mask selects."""
        return ScoredBoxes(*(column[indices] for column in self))

    def sort_by_score(self) -> ScoredBoxes:
        """Return a copy in stable order of descending score."""
        return self.take(np.argsort(-self.scores, kind="stable"))


@dataclass(frozen=True)
class DensePredictions:
    """The decoded outputs of the dense head for each sub-cell. Lengths are in cells."""

    boxes: np.ndarray  # (rows, columns, 4)
    distances: np.ndarray  # (rows, columns, 4): to the left, top, right and bottom side
    foreground: np.ndarray  # (rows, columns): the probability of lying in any object
    scores: np.ndarray  # (rows, columns, classes)

    @classmethod
    def from_outputs(cls, outputs: np.ndarray) -> DensePredictions:
        """Decode the raw network outputs, (rows, columns, 5 + classes)."""
        distances = np.exp(outputs[..., DISTANCE_CHANNELS].clip(*LOG_DISTANCE_RANGE))
        centers = compute_cell_centers(outputs.shape) / SUBCELLS
        boxes = np.dstack([centers - distances[..., :2], centers + distances[..., 2:]])
        boxes = boxes.clip(0, np.tile(outputs.shape[1::-1], 2) / SUBCELLS).astype(np.float32)
        foreground = sigmoid(outputs[..., FOREGROUND_CHANNEL])
        return cls(boxes, distances, foreground, sigmoid(outputs[..., CLASS_CHANNELS]))


def vote_boxes(predictions: DensePredictions) -> ScoredBoxes:
    """Merge the sub-cells' boxes into one box per object and class, by descending score."""
    batches = []
    for class_id in np.flatnonzero(predictions.scores.max(axis=(0, 1)) > _MIN_VOTE_SCORE):
        is_voter = predictions.scores[..., class_id] > _MIN_VOTE_SCORE
        scores = predictions.scores[is_voter, class_id].astype(np.float64)
        distances = predictions.distances[is_voter] + DISTANCE_OFFSET_CELLS
        weights = scores[:, None] ** _VOTE_SCORE_EXPONENT / distances**_VOTE_DISTANCE_EXPONENT
        boxes, scores = _merge_votes(
            predictions.boxes[is_voter].astype(np.float64),
            scores,
            weights,
            np.argsort(-scores, kind="stable"),
        )
        batches.append(ScoredBoxes(boxes, np.full(len(scores), class_id), scores))
    return ScoredBoxes.concatenate(batches).sort_by_score()


@jit_compile(fastmath=True)
def _merge_votes(
    boxes: np.ndarray, scores: np.ndarray, weights: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Greedy box voting with soft NMS. `weights` (N, 4) has one weight per side.

    The best unassigned box is a seed, and moves to the weighted mean of the boxes that overlap it.
    Its score is the geometric mean of the seed's score and its support: the sum of score × IoU over
    its votes, divided by the number of sub-cells in the box, and capped at 1.

    `order` sorts by descending score. Numba takes many seconds to compile a sort or an array
    assignment, so the compiled functions of this module have neither.
    """
    is_unassigned = np.ones(len(boxes), np.bool_)
    merged_boxes, merged_scores, count = np.empty_like(boxes), np.empty_like(scores), 0
    for seed in order:
        if not is_unassigned[seed]:
            continue
        box = boxes[seed].copy()
        for _ in range(_VOTE_ITERATIONS):
            weighted_sums, weight_sums = np.zeros(4), np.zeros(4)
            for i in range(len(boxes)):
                if i == seed or (is_unassigned[i] and _compute_iou(box, boxes, i) > _VOTE_IOU):
                    for side in range(4):
                        weighted_sums[side] += weights[i, side] * boxes[i, side]
                        weight_sums[side] += weights[i, side]
            box = weighted_sums / weight_sums
        support = 0.0
        for i in range(len(boxes)):
            iou = _compute_iou(box, boxes, i) if is_unassigned[i] else 0.0
            if iou > _VOTE_IOU or i == seed:
                support += scores[i] * iou
                is_unassigned[i] = False
        max_iou = 0.0
        for earlier in range(count):
            max_iou = max(max_iou, _compute_iou(box, merged_boxes, earlier))
        subcell_count = (box[2] - box[0]) * (box[3] - box[1]) * SUBCELLS**2
        if max_iou < _DUPLICATE_IOU and box[2] > box[0] and box[3] > box[1]:
            score = (scores[seed] * min(support / max(subcell_count, 1), 1)) ** 0.5
            for side in range(4):
                merged_boxes[count, side] = box[side]
            merged_scores[count] = score * np.exp(-(max_iou**2) / _SOFT_NMS_SIGMA)
            count += 1
    return merged_boxes[:count], merged_scores[:count]


@jit_compile(fastmath=True)
def _compute_iou(box: np.ndarray, boxes: np.ndarray, row: int) -> float:
    """Return the IoU of `box` and `boxes[row]`: a scalar version for compiled loops."""
    width = min(box[2], boxes[row, 2]) - max(box[0], boxes[row, 0])
    height = min(box[3], boxes[row, 3]) - max(box[1], boxes[row, 1])
    if width <= 0 or height <= 0:
        return 0.0
    other_area = (boxes[row, 2] - boxes[row, 0]) * (boxes[row, 3] - boxes[row, 1])
    return width * height / ((box[2] - box[0]) * (box[3] - box[1]) + other_area - width * height)


def apply_nms(windows: ScoredBoxes) -> ScoredBoxes:
    """Apply per-class non-maximum suppression to windows whose scores are logits.

    Each surviving box moves to the softmax-weighted mean of the windows that overlap it closely.
    The result is sorted by descending logit.
    """
    boxes, class_ids, logits = windows.take(np.lexsort((windows.boxes[:, 0], windows.class_ids)))
    sort_keys = class_ids * _CLASS_SORT_OFFSET + boxes[:, 0].astype(float)
    indices, merged_boxes = _suppress_sorted_boxes(
        boxes, sort_keys, logits, np.argsort(-logits, kind="stable")
    )
    return ScoredBoxes(merged_boxes, class_ids[indices], logits[indices])


@jit_compile()
def _suppress_sorted_boxes(
    boxes: np.ndarray, sort_keys: np.ndarray, logits: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the surviving boxes, and their merged coordinates.

    `sort_keys` ascend by class and left edge, so a box is compared with one index range only. That
    range includes the box itself, which thus adds its own weight and deactivates itself.
    """
    is_active = np.ones(len(boxes), np.bool_)
    indices, merged_boxes, count = np.empty(len(boxes), np.intp), np.zeros((len(boxes), 4)), 0
    for best in order:
        if not is_active[best]:
            continue
        x0, y0, x1, y1 = boxes[best]
        area, total_weight = (x1 - x0) * (y1 - y0), 0.0
        first = np.searchsorted(sort_keys, sort_keys[best] - _NMS_MAX_WIDTH_RATIO * (x1 - x0))
        for other in range(first, np.searchsorted(sort_keys, sort_keys[best] + x1 - x0)):
            left, top, right, bottom = boxes[other]
            width, height = min(x1, right) - max(x0, left), min(y1, bottom) - max(y0, top)
            if not is_active[other] or width <= 0 or height <= 0:
                continue
            intersection, other_area = width * height, (right - left) * (bottom - top)
            iou = intersection / (area + other_area - intersection)
            if iou > _NMS_MERGE_IOU:
                weight = np.exp(logits[other] - logits[best])
                for side in range(4):
                    merged_boxes[count, side] += weight * boxes[other, side]
                total_weight += weight
            max_intersection = _NMS_CONTAINMENT * min(area, other_area)
            is_active[other] = iou < _NMS_IOU and intersection < max_intersection
        indices[count] = best
        for side in range(4):
            merged_boxes[count, side] /= total_weight
        count += 1
    return indices[:count], merged_boxes[:count]


def fuse_boxes(
    dense: ScoredBoxes, windows: ScoredBoxes, window_weights: np.ndarray
) -> tuple[ScoredBoxes, np.ndarray]:
    """Apply weighted box fusion to the two heads, and sort by descending score.

    Both inputs have boxes in cells, and probabilities as scores.
    `window_weights` (classes,) scales the scores of `windows`, and its complement those of `dense`.
    Each window takes the unmatched dense box with the highest IoU × score. Such a pair is averaged
    by score, and its scores are added. The second result is the window's share of each score.
    """
    dense = dense._replace(scores=dense.scores * (1 - window_weights[dense.class_ids]))
    windows = windows._replace(scores=windows.scores * window_weights[windows.class_ids])
    dense, windows = (head.take(head.scores > 0).sort_by_score() for head in (dense, windows))
    is_same_class = windows.class_ids[:, None] == dense.class_ids
    ious = compute_box_iou(windows.boxes, dense.boxes) * is_same_class
    is_unmatched, shares = np.ones(len(windows.scores), bool), np.zeros(len(dense.scores))
    for index, row in enumerate(ious):
        if len(matches := np.flatnonzero(row > _FUSION_IOU)):
            best = matches[np.argmax(row[matches] * dense.scores[matches])]
            dense.scores[best] += windows.scores[index]
            shares[best] = windows.scores[index] / dense.scores[best]
            dense.boxes[best] += shares[best] * (windows.boxes[index] - dense.boxes[best])
            ious[:, best], is_unmatched[index] = 0, False
    fused = ScoredBoxes.concatenate([dense, windows.take(is_unmatched)])
    order = np.argsort(-fused.scores, kind="stable")
    return fused.take(order), np.append(shares, np.ones(is_unmatched.sum()))[order]


def compute_candidate_features(
    candidates: ScoredBoxes, window_shares: np.ndarray, max_object_size: float, class_count: int
) -> np.ndarray:
    """Return the inputs of the logistic model of the confidence, one row for each candidate.

    Args:
        candidates: The first result of `fuse_boxes`.
        window_shares: Its second result.
        max_object_size: The square root of the largest training box's area, in cells. The score of
            a far larger box is lowered.
        class_count: The number of classes.

    Returns:
        The columns are the logit of the score; 1; the containment in a better box of the same
        class, squared; the IoU with a better box of another class; the window's share; the log
        size; and an indicator for each class, which gives the class its own threshold.
    """
    boxes, class_ids, scores = candidates
    log_sizes = np.log(compute_box_areas(boxes).clip(1e-3) ** 0.5 / max_object_size)
    log_excess = np.maximum(log_sizes - np.log(_MAX_SIZE_RATIO), 0)
    scores = (scores * np.exp(-((log_excess / _OVERSIZE_LOG_SIGMA) ** 2))).clip(1e-6, 1 - 1e-6)
    containments, ious = _compute_max_overlaps(boxes.astype(np.float64), class_ids)
    return np.column_stack(
        [
            np.log(scores / (1 - scores)),
            np.ones(len(scores)),
            _FRACTION_GAIN * np.column_stack([containments**2, ious, window_shares]),
            np.minimum(log_sizes, 0) - np.log(_TYPICAL_SIZE_RATIO),
            _CLASS_GAIN * np.eye(class_count)[class_ids],
        ]
    )


@jit_compile(fastmath=True)
def _compute_max_overlaps(
    boxes: np.ndarray, class_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compare each box with the earlier ones.

    Returns the maximum intersection over the smaller area within its class, and the maximum IoU
    with the other classes.
    """
    containments, ious = np.zeros(len(boxes)), np.zeros(len(boxes))
    for i in range(len(boxes)):
        area = (boxes[i, 2] - boxes[i, 0]) * (boxes[i, 3] - boxes[i, 1])
        for j in range(i):
            iou = _compute_iou(boxes[i], boxes, j)
            if iou > 0 and class_ids[i] == class_ids[j]:
                other_area = (boxes[j, 2] - boxes[j, 0]) * (boxes[j, 3] - boxes[j, 1])
                intersection = iou * (area + other_area) / (1 + iou)
                containments[i] = max(containments[i], intersection / min(area, other_area))
            else:
                ious[i] = max(ious[i], iou)
    return containments, ious


def score_candidates(
    dense: ScoredBoxes, windows: ScoredBoxes, config: PostprocessConfig
) -> tuple[ScoredBoxes, np.ndarray]:
    """Return the fused boxes of both heads by descending raw score, and their confidences."""
    fused, shares = fuse_boxes(dense, windows, config.fusion_weights)
    class_count, coefficients = len(config.fusion_weights), config.platt_coefficients
    features = compute_candidate_features(fused, shares, float(config.max_object_size), class_count)
    # A model of format 3 or earlier has coefficients for the first two features only.
    return fused, sigmoid(features[:, : len(coefficients)] @ coefficients)
