"""Fitting each class view's rejection radius, beyond which a query is of an unknown class.

Distances are compared with other distances, never with a constant: what all images share, such as
a fixed camera's background, shrinks them all equally.
"""

from typing import Any

import numpy as np

from sightword.classifiers.scoring import Arrays, l2_normalize
from sightword.methods.interface import ClassifierPriors
from sightword.tasks.classification.metric import (
    DISTANCE_EPSILON,
    ClassViewMetric,
    apply_whitening,
    fit_whitening,
)
from sightword.training.table import sample_balanced

# Tuned on training data, by fitting on some classes and querying the others too.
_EXTENT_STDS = 1.5  # a class's extent is its mean validation distance plus this many deviations
_PRIOR_RELATIVE_STD = 0.15  # of that mean: two examples give one distance, and so no variance
_INTERCLASS_FRACTION = 0.18  # of the distance between classes, added to each radius
# More examples separate known from unknown better, so fewer known ones need be rejected.
_REFERENCE_EXAMPLE_COUNT = 60
_EXTENT_GROWTH_EXPONENT = 0.075  # extents grow as (count / _REFERENCE_EXAMPLE_COUNT) ** this
# Few examples miss some appearances, and with many classes the interclass term cannot compensate.
_MAX_FEW_SHOT_WIDENING = 0.4  # fraction of the extent
_FEW_SHOT_MIN_CLASSES = 4  # widening applies above this class count
_FEW_SHOT_MAX_EXAMPLES = 16  # and below this many examples per class view
_MAX_RADIUS_FRACTION = 0.88  # of the radius of a single example: the limit of that widening
_MAX_NARROWING_EXPONENT = 1.25  # beyond it, overlapping classes lose over 15% of known queries
_CLASS_VIEW_PRIOR_COUNT = 8  # pseudo-count of the model's mean extent, for each class view
_MODEL_PRIOR_COUNT = 1  # pseudo-count of the method's priors
_SINGLE_CLASS_DISTANCE_RATIO = 2.0  # assumed interclass distance of a single class, in extents

_MAX_VALIDATION_EXAMPLES = 3000  # whose distances are measured
_BLOCK_ROWS = 256  # examples measured at once
_WHITENING_FOLD_COUNT = 4
_THRESHOLD_DECIMALS = 4  # as `Model.info` reports it

INTERCLASS_COSINE = "shared"  # stored name of an array in the head


def fit_rejection_radii(
    descriptors: np.ndarray,
    class_view_ids: np.ndarray,
    classes: np.ndarray,
    groups: np.ndarray,
    priors: ClassifierPriors,
) -> Arrays:
    """Fit the distance from each class view beyond which a query is unknown.

    Args:
        descriptors: (N, D) unit vectors.
        class_view_ids: (N,) the class view of each descriptor.
        classes: (V,) the class index of each class view.
        groups: (N,) validation groups. A descriptor is not compared with its own group.
        priors: The method's priors.

    Returns:
        `radii` (V,), the similarity `threshold`, the `whitening` under which both apply, and
        two scalars that inference needs.
    """
    rows = sample_balanced(class_view_ids, _MAX_VALIDATION_EXAMPLES)
    ids = class_view_ids[rows]
    intraclass, interclass = _cross_validate_distances(
        descriptors, class_view_ids, classes, groups, rows, priors
    )
    distances = [intraclass[(ids == i) & np.isfinite(intraclass)] for i in range(len(classes))]
    gap = np.mean(np.bincount(ids, interclass) / np.bincount(ids))
    radii = _estimate_radii(distances, gap, classes.max() + 1, len(class_view_ids), priors)
    radii = radii.clip(10 * DISTANCE_EPSILON, priors.max_radius)
    has_distances = np.median([len(values) for values in distances]) > 0
    if has_distances and np.median(np.concatenate(distances)) > priors.max_radius:
        # The examples are as distant as unrelated images, so a wide radius would admit only those.
        radii = radii / 2
    whitening = fit_whitening(descriptors[rows], ids, priors.whitened_direction_count)
    descriptors = apply_whitening(descriptors, whitening)
    means = ClassViewMetric(descriptors, class_view_ids, priors.mean_weight).means
    cosines, is_other_class = descriptors[rows] @ means.T, classes[ids, None] != classes
    is_adaptive = priors.adapts_to_illumination and is_other_class.any()
    return {
        "radii": radii,
        "threshold": np.array(round(1 - radii.mean(), _THRESHOLD_DECIMALS)),
        "whitening": whitening,
        "mean_weight": np.array(priors.mean_weight),
        INTERCLASS_COSINE: np.array(cosines[is_other_class].mean() if is_adaptive else 0.0),
    }


def _estimate_radii(
    distances: list[np.ndarray],
    gap: float,
    class_count: int,
    example_count: int,
    priors: ClassifierPriors,
) -> np.ndarray:
    """Combine each class view's validation `distances` with `gap`, the interclass distance."""
    counts = np.array([len(values) for values in distances])
    examples_per_view = example_count / len(distances)
    widening = _compute_few_shot_factor(class_count, examples_per_view)
    extents = widening * np.array([_estimate_extent(values) for values in distances])
    extents *= (counts.sum() / _REFERENCE_EXAMPLE_COUNT) ** _EXTENT_GROWTH_EXPONENT
    mean_extent = extents[counts > 0].mean() if counts.any() else 0.0
    if class_count == 1:
        gap = min(_SINGLE_CLASS_DISTANCE_RATIO * mean_extent, 1)
        gap = _apply_prior(gap, counts.sum(), priors.interclass_distance, _MODEL_PRIOR_COUNT)
    prior_extent = priors.intraclass_ratio * gap
    prior_radius = priors.radius_fraction * prior_extent + _INTERCLASS_FRACTION * gap
    pooled_extent = _apply_prior(mean_extent, counts.sum(), prior_extent, _MODEL_PRIOR_COUNT)
    extents = _apply_prior(extents, counts, pooled_extent, _CLASS_VIEW_PRIOR_COUNT)
    radii = priors.radius_fraction * extents + _INTERCLASS_FRACTION * gap
    if priors.intraclass_ratio < 1:  # otherwise classes overlap at any radius
        # Unknown classes are as near as other known ones, so dense classes limit the widening.
        max_fraction = _MAX_RADIUS_FRACTION + (1 - _MAX_RADIUS_FRACTION) / examples_per_view
        min_factor = widening**-_MAX_NARROWING_EXPONENT
        radii *= np.clip(max_fraction * prior_radius / max(radii.mean(), 1e-9), min_factor, 1)
    # A class view without distances keeps the prior: examples of other classes must not shrink it.
    return np.where(counts > 0, radii, prior_radius)


def _cross_validate_distances(
    descriptors: np.ndarray,
    class_view_ids: np.ndarray,
    classes: np.ndarray,
    groups: np.ndarray,
    rows: np.ndarray,
    priors: ClassifierPriors,
) -> np.ndarray:
    """Return `_compute_validation_distances`, each under a whitening fitted without its group."""
    distances, direction_count = np.empty((2, len(rows))), priors.whitened_direction_count
    folds = groups[rows] % (_WHITENING_FOLD_COUNT if direction_count else 1)
    for fold in np.unique(folds):
        train, validation = rows[folds != fold], np.flatnonzero(folds == fold)
        whitening = fit_whitening(descriptors[train], class_view_ids[train], direction_count)
        whitened = apply_whitening(descriptors, whitening)
        metric = ClassViewMetric(whitened, class_view_ids, priors.mean_weight)
        for block in np.array_split(validation, -(-len(validation) // _BLOCK_ROWS)):
            distances[:, block] = _compute_validation_distances(
                metric, whitened, classes, groups, rows[block]
            )
    return distances


def _compute_validation_distances(
    metric: ClassViewMetric,
    descriptors: np.ndarray,
    classes: np.ndarray,
    groups: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    """Return (2, rows): the leave-one-group-out intraclass distance, and the interclass distance.

    Each is infinite where there is nothing to compare with.
    """
    queries, ids = descriptors[rows], metric.class_view_ids[rows]
    cosines = queries @ descriptors.T
    distances = metric.compute_distances(metric.reduce_max(cosines), queries @ metric.means.T)
    interclass = np.where(classes[ids, None] == classes, np.inf, distances).min(axis=1)
    same_view, same_group = ids[:, None] == metric.class_view_ids, groups[rows, None] == groups
    is_reference, is_excluded = same_view & ~same_group, same_view & same_group
    nearest = np.where(is_reference, cosines, -1).max(axis=1)
    means = l2_normalize(metric.sums[ids] - is_excluded.astype(np.float32) @ descriptors)
    intraclass = metric.compute_distances(nearest, np.einsum("ij,ij->i", queries, means))
    return np.array([np.where(is_reference.any(axis=1), intraclass, np.inf), interclass])


def _estimate_extent(distances: np.ndarray) -> float:
    if not len(distances):
        return 0.0
    mean, count = distances.mean(), max(len(distances) - 2, 0)
    variance = _apply_prior(distances.var(), count, (_PRIOR_RELATIVE_STD * mean) ** 2, 1)
    return float(mean + _EXTENT_STDS * np.sqrt(variance))


def _compute_few_shot_factor(class_count: int, examples_per_view: float) -> float:
    many_classes = 1 - _FEW_SHOT_MIN_CLASSES / class_count
    few_examples = 1 - examples_per_view / _FEW_SHOT_MAX_EXAMPLES
    return 1 + _MAX_FEW_SHOT_WIDENING * max(many_classes, 0) * max(few_examples, 0)


def _apply_prior(estimate: Any, count: Any, prior: float, prior_count: int) -> Any:
    return (count * estimate + prior_count * prior) / (count + prior_count)
