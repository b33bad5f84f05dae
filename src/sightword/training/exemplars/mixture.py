"""Positive-unlabeled estimation of which peaks are objects, from the distribution of scores."""

from typing import NamedTuple

import numpy as np

_ITERATIONS = 60
_INITIAL_OBJECT_FRACTION = 0.3
_MIN_OBJECT_STD, _MIN_CLUTTER_STD = 0.15, 0.03  # in scores; few samples underestimate a spread
_HALF_WEIGHT_EXEMPLARS = 3  # this many exemplars weigh half as much as the unannotated objects


class ScoreMixture(NamedTuple):
    """The fitted mixture of object and clutter scores."""

    probabilities: np.ndarray  # that each unannotated peak is an object
    object_mean: float
    object_std: float
    clutter_std: float  # of a half-normal distribution from 0


def fit_score_mixture(
    scores: np.ndarray, is_unknown: np.ndarray, exemplar_scores: np.ndarray
) -> ScoreMixture:
    """Fit a normal distribution of objects and a half-normal one of clutter, by EM.

    The exemplars are taken as a sample of all objects, so they anchor the first distribution.

    Args:
        scores: The positive scores of the peaks that match no exemplar.
        is_unknown: For each of them, False if it is known to be no object of the class.
        exemplar_scores: The leave-one-out score of each exemplar. At least one.

    Returns:
        The mixture.
    """
    count = len(exemplar_scores)
    mean, std = exemplar_scores.mean(), max(exemplar_scores.std(), _MIN_OBJECT_STD)
    clutter_std = max(np.median(scores) if len(scores) else 0, _MIN_CLUTTER_STD)
    fraction, all_scores = _INITIAL_OBJECT_FRACTION, np.concatenate([scores, exemplar_scores])
    for _ in range(_ITERATIONS):
        # Above the mean the density is held constant, so that the probability is monotonic.
        log_ratios = (scores / clutter_std) ** 2 / 2 - ((scores - mean).clip(max=0) / std) ** 2 / 2
        log_odds = log_ratios + np.log(fraction * clutter_std / (2 * (1 - fraction) * std))
        probabilities = is_unknown * (1 + np.tanh(log_odds / 2)) / 2
        total = probabilities.sum()
        fraction = (total + 1) / (is_unknown.sum() + 2)
        exemplar_weight = max(total / (count + _HALF_WEIGHT_EXEMPLARS), 1)
        weights = np.append(probabilities, np.full(count, exemplar_weight))
        mean = np.average(all_scores, weights=weights)
        std = max(np.average((all_scores - mean) ** 2, weights=weights) ** 0.5, _MIN_OBJECT_STD)
        variance = (1 - probabilities) @ scores**2 / (len(scores) - total + 1)
        clutter_std = max(variance**0.5, _MIN_CLUTTER_STD)
    return ScoreMixture(probabilities, float(mean), float(std), float(clutter_std))


def select_count_threshold(scores: np.ndarray, count: float) -> float:
    """Return the threshold that `count` of the `scores` reach, midway between two of them."""
    ranked = np.append(np.sort(scores)[::-1], 0)
    index = int(np.clip(round(count), 1, max(len(scores), 1)))
    return float(ranked[index - 1 : index + 1].mean())
