import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, jaccard_score

from sightword.images.matching import (
    FALSE_POSITIVE,
    IGNORED,
    TRUE_POSITIVE,
    compute_mean_iou,
    match_detections,
)


def test_match_detections_duplicate_matches_only_where_earlier_detection_failed():
    outcomes, matches = match_detections(np.array([[0.6], [0.9]]), np.zeros(1, bool), [0.5, 0.75])
    assert outcomes.tolist() == [[TRUE_POSITIVE, FALSE_POSITIVE], [FALSE_POSITIVE, TRUE_POSITIVE]]
    assert matches.tolist() == [0]


def test_match_detections_crowd_absorbs_detections_without_free_object():
    outcomes, _ = match_detections(np.array([[0.9, 0.6]] * 3), np.array([True, False]), [0.5])
    assert outcomes.ravel().tolist() == [TRUE_POSITIVE, IGNORED, IGNORED]


def test_match_detections_equal_ious_match_last_object():
    _, matches = match_detections(np.array([[0.7, 0.7]]), np.zeros(2, bool), [0.5])
    assert matches.tolist() == [-1, 0]


@pytest.mark.parametrize("shape", [(0, 2), (2, 0)])
def test_match_detections_empty_input_keeps_shapes(shape):
    outcomes, matches = match_detections(np.zeros(shape), np.zeros(shape[1], bool), [0.5, 0.75])
    assert (outcomes.shape, matches.shape) == ((shape[0], 2), (shape[1],))


def test_compute_mean_iou_excludes_classes_absent_from_ground_truth():
    rng = np.random.default_rng(0)
    truth, predicted = rng.integers(3, size=200), rng.integers(4, size=200)
    counts = confusion_matrix(truth, predicted)
    expected = jaccard_score(truth, predicted, labels=[0, 1, 2], average="macro")
    actual = compute_mean_iou(counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0))
    assert actual == pytest.approx(expected)
