"""The array metrics, against scikit-learn and a published table."""

import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from sightword.evaluation import metrics

# Gill and Levine's Table 1. The last class view is background.
TABLE_1 = np.array(
    [
        [166, 1, 0, 0, 0, 0, 0, 0, 6],
        [1, 159, 0, 0, 0, 0, 0, 0, 10],
        [0, 1, 159, 0, 0, 0, 0, 0, 10],
        [0, 0, 0, 155, 1, 0, 0, 0, 14],
        [0, 0, 0, 4, 164, 0, 0, 0, 2],
        [0, 0, 0, 0, 0, 258, 0, 0, 17],
        [0, 0, 0, 0, 0, 0, 398, 0, 15],
        [0, 0, 0, 1, 0, 1, 11, 478, 46],
        [1, 0, 0, 0, 0, 2, 8, 15, 674],
    ]
)


def test_f_measure_published_confusion_matrix_matches_paper():
    assert round(100 * metrics.f_measure(TABLE_1, np.arange(9) == 8), 1) == 95.4
    # The printed first row adds up to 173 of 170 images, which also shifts the last column.
    recalls = [93.53, 93.53, 91.18, 96.47, 93.82, 96.37, 89.01, 96.29]
    false_discovery_rates = [1.19, 1.24, 0, 3.13, 0.61, 1.15, 4.56, 3.04]
    assert 100 * metrics.recall(TABLE_1)[1:] == pytest.approx(recalls, abs=0.006)
    assert 100 - 100 * metrics.precision(TABLE_1)[:8] == pytest.approx(
        false_discovery_rates, abs=0.006
    )


@pytest.mark.parametrize("seed", range(8))
def test_class_rates_random_labels_match_sklearn(seed):
    rng = np.random.default_rng(seed)
    expected = rng.integers(0, 5, 200)
    predicted = np.where(rng.random(200) < 0.6, expected, rng.integers(1, 6, 200))
    labels = range(7)
    confusion = metrics.confusion_matrix(expected, predicted, 7)
    assert (confusion == reference.confusion_matrix(expected, predicted, labels=labels)).all()
    precision, recall, *_ = reference.precision_recall_fscore_support(
        expected, predicted, labels=labels, average=None, zero_division=np.nan
    )
    np.testing.assert_allclose(metrics.precision(confusion), precision)
    np.testing.assert_allclose(metrics.recall(confusion), recall)
    iou = reference.jaccard_score(expected, predicted, average=None)
    np.testing.assert_allclose(metrics.iou(confusion), [*iou, np.nan])
    without_first = reference.f1_score(expected, predicted, labels=labels[1:], average="micro")
    assert metrics.f_measure(confusion, np.arange(7) == 0) == pytest.approx(without_first)


def test_confusion_matrix_negative_indices_are_ignored():
    assert metrics.confusion_matrix([0, -1, 1], [1, 0, -1], 2).tolist() == [[0, 1], [0, 0]]


def test_reliability_random_confidences_matches_sklearn():
    rng = np.random.default_rng(0)
    confidences = np.append(rng.random(500), [0, 0.5, 1])
    is_correct = rng.random(503) < confidences**2
    _, confidence, accuracies = metrics.reliability(confidences, is_correct)
    np.testing.assert_allclose(
        [accuracies, confidence],
        calibration_curve(is_correct, confidences, n_bins=10, strategy="uniform"),
    )


def test_calibration_error_unequal_bins_are_weighted_by_count():
    error = metrics.calibration_error([0.95, 0.95, 0.95, 0.55], [1, 1, 1, 0])
    assert error == pytest.approx(0.75 * 0.05 + 0.25 * 0.55)


@pytest.mark.parametrize("decimals", [1, 9])
def test_recall_precision_curve_random_scores_matches_sklearn(decimals):
    rng = np.random.default_rng(decimals)
    confidences = rng.random(300).round(decimals)
    is_true_positive = rng.random(300) < confidences
    curve = metrics.recall_precision_curve(confidences, is_true_positive, is_true_positive.sum())
    precision, recall, thresholds = reference.precision_recall_curve(is_true_positive, confidences)
    np.testing.assert_allclose(curve.thresholds, thresholds[::-1])
    np.testing.assert_allclose(curve.precision, precision[-2::-1])
    np.testing.assert_allclose(curve.recall, recall[-2::-1])
    assert {0, len(thresholds) - 1} <= set(curve.subsample_indices(20)) and len(
        curve.subsample_indices(20)
    ) <= 20


@pytest.mark.parametrize(
    ("confidences", "is_true_positive", "objects", "equal_error", "threshold"),
    [
        ([0.9, 0.8, 0.7, 0.6, 0.5], [1, 0, 1, 1, 1], 4, 0.75, 0.6),
        ([0.9, 0.8], [1, 1], 4, 0.5, 0.8),  # precision never falls to recall
        ([0.5] * 4, [1, 1, 0, 0], 2, 0.5, 0.5),  # the order of ties must not change the result
        ([], [], 3, 0, np.nan),
        ([0.5], [0], 0, np.nan, np.nan),
    ],
)
def test_recall_precision_curve_edge_cases_give_expected_equal_error(
    confidences, is_true_positive, objects, equal_error, threshold
):
    curve = metrics.recall_precision_curve(confidences, is_true_positive, objects)
    np.testing.assert_allclose(
        [curve.equal_error, curve.equal_error_threshold], [equal_error, threshold]
    )
