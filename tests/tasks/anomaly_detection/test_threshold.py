"""Thresholds and their error rates, against distributions whose tails have a closed form."""

import numpy as np
import pytest

from sightword.runtime.errors import UsageError
from sightword.tasks.anomaly_detection.threshold import (
    compute_rate_interval,
    estimate_exceedance_rate,
    estimate_recall_threshold,
    estimate_threshold,
    validate_threshold_options,
)

TAIL_SCALE = 0.08


def sample_scores(count):
    """Return 2000 sorted samples. The fraction of scores above t is t ** (-1 / TAIL_SCALE)."""
    return np.sort(np.exp(np.random.default_rng(0).exponential(TAIL_SCALE, (2000, count))))


@pytest.mark.parametrize(("count", "rate"), [(5, 0.05), (40, 0.05), (40, 0.01), (300, 0.2)])
def test_estimate_threshold_on_exponential_tail_gives_requested_rate(count, rate):
    rates = [estimate_threshold(row, rate) ** (-1 / TAIL_SCALE) for row in sample_scores(count)]
    assert np.mean(rates) == pytest.approx(rate, rel=0.3)


@pytest.mark.parametrize("count", [19, 40, 100])
def test_compute_rate_interval_covers_true_rate_nine_times_in_ten(count):
    rates = np.array([estimate_threshold(row, 0.05) for row in sample_scores(count)])
    rates **= -1 / TAIL_SCALE
    low, high = compute_rate_interval(0.05, count)
    assert np.mean((low < rates) & (rates < high)) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("rate", [0.001, 0.05, 0.5])
def test_estimate_exceedance_rate_inverts_estimate_threshold(rate):
    scores = sample_scores(40)[0]
    assert estimate_exceedance_rate(scores, estimate_threshold(scores, rate)) == pytest.approx(rate)


@pytest.mark.parametrize(("count", "recall"), [(5, 0.9), (5, 0.99), (40, 0.8), (40, 0.99)])
def test_estimate_recall_threshold_gives_requested_recall(count, recall):
    normal_scores = np.array([0.01])
    thresholds = np.array(
        [
            estimate_recall_threshold(1 / row[::-1], normal_scores, recall)
            for row in sample_scores(count)
        ]
    )
    assert np.mean(thresholds ** (1 / TAIL_SCALE)) == pytest.approx(1 - recall, rel=0.5)


@pytest.mark.parametrize(
    ("false_alarms", "catch", "message"),
    [(None, 1, "catch must be between 0 and 1"), (0.05, 0.9, "pass only one")],
)
def test_validate_threshold_options_invalid_raises_usage_error(false_alarms, catch, message):
    with pytest.raises(UsageError, match=message):
        validate_threshold_options(false_alarms, catch)
