"""The confidence model, the default threshold and the expected count error."""

import math

import numpy as np
import pytest

from sightword.classifiers.scoring import sigmoid
from sightword.tasks.detection.dense_head import compute_cell_centers
from sightword.tasks.detection.dense_head_training import DenseTrainingSample
from sightword.tasks.detection.postprocessing import (
    DensePredictions,
    ScoredBoxes,
    score_candidates,
    vote_boxes,
)
from sightword.tasks.detection.postprocessing_training import (
    ValidationOutput,
    fit_platt_scaling,
    fit_postprocess_config,
)
from sightword.tasks.detection.training_data import BACKGROUND_ID

BOXES = np.array([(x, 0, x + 2, 2) for x in range(0, 40, 4)], float)


def make_output(scores, object_count, fold_id, is_complete=True):
    """Predict all ten `BOXES` with `scores`. The first `object_count` are annotated."""
    centers = compute_cell_centers((4, 80)) / 2
    indices = (centers[..., 0] // 4).astype(int)
    distances = np.dstack([centers - BOXES[indices, :2], BOXES[indices, 2:] - centers]).clip(0.05)
    score_map = np.where(centers[..., 0] % 4 < 2, np.array(scores)[indices], 0)
    predictions = DensePredictions(BOXES[indices], distances, score_map, score_map[..., None])
    maps, instance_ids = np.zeros((2, 40, 1)), np.full((8, 160), BACKGROUND_ID)
    sample = DenseTrainingSample(
        maps, maps, maps, instance_ids, BOXES[:object_count], np.zeros(object_count, int)
    )
    return ValidationOutput(sample, predictions, ScoredBoxes(), fold_id, is_complete)


def fit_config(outputs):
    return fit_postprocess_config(outputs, np.zeros(1), False, 0.0, 2.0)


def count_detections(output, config):
    _, confidences = score_candidates(vote_boxes(output.predictions), ScoredBoxes(), config)
    return np.count_nonzero(confidences >= config.threshold)


def test_fit_platt_scaling_logistic_data_recovers_coefficients():
    rng, expected = np.random.default_rng(0), np.array([0.7, -1, 0.5, -2, 0])
    features = rng.normal(size=(5000, 5))
    targets = rng.random(5000) < sigmoid(features @ expected)
    assert fit_platt_scaling(features, targets) == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(("true_score", "false_score"), [(0.2, 0.08), (0.9, 0.6)])
def test_fit_postprocess_config_any_score_range_gives_exact_counts(true_score, false_score):
    outputs = [
        make_output([true_score] * n + [false_score] * (10 - n), n, n % 4) for n in range(2, 10)
    ]
    config = fit_config(outputs)
    assert [count_detections(output, config) for output in outputs] == list(range(2, 10))
    assert config.count_error == 0


def test_fit_postprocess_config_missed_objects_give_their_share_as_count_error():
    outputs = [make_output([0.9] * 6 + [0] * 4, 8, fold_id) for fold_id in range(4)]
    assert fit_config(outputs).count_error == 2 / 8


def test_fit_postprocess_config_partial_annotations_do_not_move_threshold_or_give_count_error():
    complete = [make_output([0.9] * 5 + [0.2] * 5, 5, fold_id) for fold_id in range(2)]
    partial = [make_output([0.9] * 10, 1, fold_id, is_complete=False) for fold_id in range(4)]
    assert count_detections(complete[0], fit_config(complete + partial)) == 5
    assert math.isnan(fit_config(partial).count_error)
    assert math.isnan(fit_config([]).count_error)
