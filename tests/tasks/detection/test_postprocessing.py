"""Box IoU, fusion and the confidence model."""

import numpy as np
import pytest
from pycocotools import mask as coco

from sightword.images.geometry import compute_box_iou
from sightword.tasks.detection.heads import PostprocessConfig
from sightword.tasks.detection.postprocessing import (
    ScoredBoxes,
    compute_candidate_features,
    fuse_boxes,
    score_candidates,
)


def test_compute_box_iou_random_boxes_equal_pycocotools():
    xywh = np.random.default_rng(0).uniform(1, 30, (20, 4))
    boxes = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    assert compute_box_iou(boxes, boxes) == pytest.approx(coco.iou(xywh, xywh, [0] * 20))


def test_fuse_boxes_matches_are_averaged_and_others_downweighted():
    dense_boxes = ScoredBoxes(
        np.array([[0, 0, 10, 10.0], [20, 0, 30, 10]]), np.array([0, 0]), np.ones(2)
    )
    windows = ScoredBoxes(
        np.array([[2, 0, 12, 10.0], [20, 0, 30, 10]]), np.array([0, 1]), np.ones(2)
    )
    (boxes, class_ids, scores), shares = fuse_boxes(dense_boxes, windows, np.array([0.25, 0.5]))
    assert boxes[0].tolist() == [0.5, 0, 10.5, 10]
    assert (class_ids.tolist(), scores.tolist()) == ([0, 0, 1], [1, 0.75, 0.5])
    assert shares.tolist() == [0.25, 0, 1]


def test_compute_candidate_features_overlaps_refer_to_better_boxes_by_class():
    boxes = np.array([[0, 0, 10, 10.0], [8, 0, 12, 4], [0, 0, 10, 5], [30, 30, 40, 40]])
    candidates = ScoredBoxes(boxes, np.array([0, 0, 1, 0]), np.array([0.9, 0.8, 0.7, 0.6]))
    features = compute_candidate_features(candidates, np.zeros(4), 10, 2)
    assert features[:, 2] / 2 == pytest.approx([0, 0.5**2, 0, 0])
    assert features[:, 3] / 2 == pytest.approx([0, 0, 0.5, 0])


def test_score_candidates_two_coefficients_of_format_3_give_plain_platt_scaling():
    dense = ScoredBoxes(
        np.array([[0, 0, 4, 4.0], [1, 1, 3, 3]]), np.zeros(2, int), np.array([0.8, 0.5])
    )
    config = PostprocessConfig(np.zeros(1), 0, np.array([2, np.log(3)]), 0.5, False, 4)
    assert score_candidates(dense, ScoredBoxes(), config)[1] == pytest.approx([48 / 49, 3 / 4])
