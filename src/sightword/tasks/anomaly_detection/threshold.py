"""Decision thresholds from held-out image scores, and the error rates to expect of them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sightword.runtime.errors import UsageError

DEFAULT_FALSE_POSITIVE_RATE = 0.05  # fraction of normal images
# With fewer, a new normal image exceeds all of their scores more often than the default rate.
MIN_NORMAL_IMAGES = round(1 / DEFAULT_FALSE_POSITIVE_RATE) - 1

_CONFIDENCE_LEVEL = 0.9  # of the interval of the false positive rate
_TAIL_FRACTION = 0.25  # of the held-out scores, from which the tail beyond them is estimated
_PRIOR_TAIL_SCALE = 0.1  # increase of the log score as false positives become e times rarer
_PRIOR_TAIL_COUNT = 2  # pseudo-count of that prior


def validate_threshold_options(false_alarms: float | None, catch: float | None) -> None:
    """Check the user's `false_alarms` and `catch` arguments.

    Args:
        false_alarms: The fraction of normal images to flag, or None.
        catch: The fraction of anomalous images to flag, or None.

    Raises:
        UsageError: If both are given, or if one is not in (0, 1).
    """
    for name, value, example in (("false_alarms", false_alarms, 0.05), ("catch", catch, 0.99)):
        if value is not None and not 0 < value < 1:
            raise UsageError(f"{name} must be between 0 and 1, such as {example}, got {value:g}")
    if false_alarms is not None and catch is not None:
        raise UsageError(
            f"false_alarms and catch both set the threshold, so pass only one, got "
            f"false_alarms {false_alarms:g} and catch {catch:g}"
        )


def estimate_threshold(scores: np.ndarray, false_positive_rate: float) -> float:
    """Return the score that this fraction of new normal images is expected to exceed.

    `scores` are the sorted held-out scores. A new image exceeds the highest of n scores once in
    n + 1 times. For lower rates, log scores are assumed to have an exponential tail.
    """
    extrapolation = 1 / (false_positive_rate * (len(scores) + 1))
    if extrapolation <= 1:
        return float(np.quantile(scores, 1 - false_positive_rate, method="weibull"))
    return float(scores[-1] * math.pow(extrapolation, _estimate_tail_scale(scores)))


def estimate_exceedance_rate(scores: np.ndarray, threshold: float) -> float:
    """Return the fraction of new scores above `threshold`. It inverts `estimate_threshold`."""
    count = len(scores)
    if threshold > scores[-1]:
        return math.pow(scores[-1] / threshold, 1 / _estimate_tail_scale(scores)) / (count + 1)
    return float(np.interp(threshold, scores, np.arange(count, 0, -1), left=count + 1)) / (
        count + 1
    )


def _estimate_tail_scale(scores: np.ndarray) -> float:
    tail = np.log(scores[-1 - int(_TAIL_FRACTION * len(scores)) :])
    excess = (tail[1:] - tail[0]).sum() + _PRIOR_TAIL_COUNT * _PRIOR_TAIL_SCALE
    return float(excess / (len(tail) - 1 + _PRIOR_TAIL_COUNT))


def estimate_recall_threshold(
    anomalous_scores: np.ndarray, normal_scores: np.ndarray, recall: float
) -> float:
    """Return the score that the fraction `recall` of new anomalous images is expected to exceed.

    Both arrays are sorted held-out scores. An anomaly does not lower an image's score, so the
    threshold is at least the one that would flag as many normal images.
    """
    return max(
        1 / estimate_threshold(1 / scores[::-1], 1 - recall)
        for scores in (anomalous_scores, normal_scores)
    )


def compute_rate_interval(false_positive_rate: float, image_count: int) -> tuple[float, float]:
    """Return the confidence interval of the rate that a threshold from `image_count` scores gives.

    The fraction of any distribution above the k-th highest of n samples follows Beta(k, n + 1 - k).
    The upper bound does not rely on extrapolation beyond the highest sample.
    """
    from scipy.special import betaincinv  # `inspect` does not need SciPy

    rank, tail = false_positive_rate * (image_count + 1), (1 - _CONFIDENCE_LEVEL) / 2
    low, high = (
        float(betaincinv(k, image_count + 1 - k, probability))
        for k, probability in ((rank, tail), (max(rank, 1), 1 - tail))
    )
    return low, high


def format_calibration(description: Mapping[str, Any]) -> list[str]:
    """Format the error rates to expect, for `train` and `teach` to print.

    Args:
        description: The result of `AnomalyDetectionTask.describe`.

    Returns:
        One message for each line.
    """
    count, (low, high) = description["normal_images"], description["false_alarms_interval"]
    images = f"{count} good image{'s' * (count != 1)}"
    lines = [
        f"Expect false alarms on {description['false_alarms']:.0%} of good parts: between "
        f"{low:.0%} and {high:.0%}, with {_CONFIDENCE_LEVEL:.0%} confidence from {images}."
    ]
    if flawed_count := description["flawed_images"]:
        caught_count = round(description["caught"] * flawed_count)
        lines.append(f"Flawed images caught when held out: {caught_count} of {flawed_count}.")
    if not description["has_enough_images"]:
        lines.append(
            f"Too few good images to trust a pass: with {images} the threshold is an estimate, "
            f"and flaws may stay below it. Teach at least {MIN_NORMAL_IMAGES}, preferably 40."
        )
    return lines
