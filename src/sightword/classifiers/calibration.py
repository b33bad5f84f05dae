"""Grouped cross-validation folds, and temperature scaling fitted on them."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from sightword.classifiers.scoring import softmax

type Fold = tuple[np.ndarray, np.ndarray]  # training indices, validation indices

_CALIBRATION_FOLD_COUNT = 4
_PRIOR_PENALTY_NATS = 2.0  # for an inverse temperature that is a factor of e from the prior
_LABEL_SMOOTHING = 0.01  # the minimum error rate assumed on new images


def make_grouped_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int) -> list[Fold]:
    """Make folds that never split a group, and whose training indices cover every class.

    A group is never used for validation if it contains a class that occurs in one fold only.

    Args:
        labels: Class index of each sample, shape (samples,).
        groups: Group ID of each sample, shape (samples,).
        fold_count: Maximum number of folds.

    Returns:
        The folds that have at least one validation sample.
    """
    fold_ids, is_testable = _assign_folds(labels, groups, fold_count)
    is_eligible = ~np.isin(groups, groups[~is_testable])
    masks = [(fold_ids == fold) & is_eligible for fold in range(fold_count)]
    return [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks if mask.any()]


def make_exhaustive_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int) -> list[Fold]:
    """Make folds that validate every sample whose class also occurs in another fold.

    The other samples of a validated group are excluded from training too, because they have the
    same lighting and background. So the training indices may lack some classes.

    Args:
        labels: Class index of each sample, shape (samples,).
        groups: Group ID of each sample, shape (samples,).
        fold_count: Maximum number of folds.

    Returns:
        The folds that have a validation sample and at least two training classes. A classifier
        of one class could make no error.
    """
    fold_ids, is_testable = _assign_folds(labels, groups, fold_count)
    folds = [
        (np.flatnonzero(fold_ids != fold), np.flatnonzero((fold_ids == fold) & is_testable))
        for fold in range(fold_count)
    ]
    return [
        (train, validation)
        for train, validation in folds
        if len(validation) and np.ptp(labels[train])
    ]


def _assign_folds(
    labels: np.ndarray, groups: np.ndarray, fold_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Assign groups to folds greedily, so that each class occurs in as many folds as possible.

    Returns each sample's fold, and whether the sample's class occurs in two or more folds.
    """
    _, groups = np.unique(groups, return_inverse=True)
    class_sizes = np.bincount(labels)
    group_rows = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    counts = np.zeros((fold_count, len(class_sizes)))
    fold_ids = np.empty(len(labels), np.intp)
    for rows in sorted(group_rows, key=lambda rows: (class_sizes[labels[rows]].min(), -len(rows))):
        load = (counts[:, labels[rows]] / class_sizes[labels[rows]]).sum(axis=1)
        fold_ids[rows] = fold = int(np.argmin(load + 1e-9 * counts.sum(axis=1)))
        np.add.at(counts[fold], labels[rows], 1)
    return fold_ids, ((counts > 0).sum(axis=0) > 1)[labels]


def fit_inverse_temperature(
    labels: np.ndarray,
    groups: np.ndarray,
    score_folds: Callable[[Sequence[Fold]], Iterable[np.ndarray]],
    prior: float,
) -> float:
    """Fit the factor on scores that minimizes the cross-validated cross-entropy.

    Args:
        labels: Class index of each sample, shape (samples,).
        groups: Group ID of each sample, shape (samples,). No fold splits a group.
        score_folds: Given folds, yields the scores of each fold's validation samples, with shape
            (validation samples, classes).
        prior: The inverse temperature toward which the estimate is regularized.

    Returns:
        The inverse temperature. It is `prior` if there is one class, or no valid fold.
    """
    folds = make_grouped_folds(labels, groups, _CALIBRATION_FOLD_COUNT)
    if not folds or labels.max() == 0:
        return prior
    scores = np.concatenate(list(score_folds(folds)))
    targets = np.concatenate([labels[validation] for _, validation in folds])
    rows = np.arange(len(targets))
    negative_scores = scores.copy()
    negative_scores[rows, targets] = -np.inf
    hardest_negatives = negative_scores.argmax(axis=1)

    def compute_loss(log_factor: float) -> float:
        log_p = np.log(softmax(prior * np.exp(log_factor) * scores.astype(np.float64)) + 1e-12)
        positive, negative = log_p[rows, targets], log_p[rows, hardest_negatives]
        log_likelihoods = (1 - _LABEL_SMOOTHING) * positive + _LABEL_SMOOTHING * negative
        return _PRIOR_PENALTY_NATS * log_factor**2 - log_likelihoods.sum()

    coarse = min(np.arange(-4, 4.1, 0.5), key=compute_loss)
    return float(prior * np.exp(min(coarse + np.arange(-0.4, 0.41, 0.05), key=compute_loss)))
