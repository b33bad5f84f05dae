"""The distance from a descriptor to a class view, and the whitening under which it is measured."""

import numpy as np

from sightword.classifiers.scoring import l2_normalize

DISTANCE_EPSILON = 1e-4  # descriptors are stored as float16, so smaller distances are rounding

# A direction is halved if its scatter equals that of one example, plus this fraction of
# the scatter of all examples. Tuned by cross-validation; a third of it or thrice it does as well.
_SCATTER_SHRINKAGE = 0.01


def fit_whitening(
    descriptors: np.ndarray, class_view_ids: np.ndarray, max_direction_count: int
) -> np.ndarray:
    """Find the directions in which examples of one class view differ, as by pose or background.

    Args:
        descriptors: (N, D) unit vectors.
        class_view_ids: (N,) the class view of each descriptor.
        max_direction_count: The maximum number of principal components to attenuate.

    Returns:
        (K, D) orthogonal directions for `apply_whitening`. The squared norm of each is the
        fraction of that component which is removed. K is 0 if no class view has two examples.
    """
    from scipy.linalg import eigh  # inference does not need SciPy

    _, ids, counts = np.unique(class_view_ids, return_inverse=True, return_counts=True)
    degrees_of_freedom = len(ids) - len(counts)
    count = min(max_direction_count, degrees_of_freedom, descriptors.shape[1])
    if not count:
        return descriptors[:0].copy()
    residuals = descriptors - (_sum_by_id(descriptors, ids) / counts[:, None].astype("f4"))[ids]
    is_wide = len(residuals) < residuals.shape[1]  # then the Gram matrix is the smaller one
    matrix = residuals @ residuals.T if is_wide else residuals.T @ residuals
    scatters, vectors = eigh(matrix, subset_by_index=(len(matrix) - count, len(matrix) - 1))
    directions = l2_normalize(vectors.T @ residuals if is_wide else vectors.T)
    floor = matrix.trace() * (1 / degrees_of_freedom + _SCATTER_SHRINKAGE) + DISTANCE_EPSILON
    # As in probabilistic PCA, only the excess over the remaining components is attenuated.
    noise = (matrix.trace() - scatters.sum()) / max(residuals.shape[1] - count, 1)
    removed_fractions = (scatters - noise).clip(0) / (scatters + floor)
    return (np.sqrt(removed_fractions)[:, None] * directions).astype(np.float32)


def apply_whitening(descriptors: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Attenuate the `directions` of `fit_whitening` in `descriptors` (..., D), and renormalize."""
    if not len(directions):
        return descriptors
    return l2_normalize(descriptors - descriptors @ directions.T @ directions)


def _sum_by_id(vectors: np.ndarray, ids: np.ndarray) -> np.ndarray:
    order = np.argsort(ids, kind="stable")
    return np.add.reduceat(vectors[order], np.searchsorted(ids[order], np.arange(ids.max() + 1)))


class ClassViewMetric:
    """The distance of a query to each class view, from its nearest example and from its mean.

    Args:
        descriptors: (N, D) unit vectors of the examples.
        class_view_ids: (N,) consecutive IDs from 0.
        mean_weight: The weight, in [0, 1], of the distance to the mean.
    """

    def __init__(
        self, descriptors: np.ndarray, class_view_ids: np.ndarray, mean_weight: float
    ) -> None:
        self.class_view_ids, self._mean_weight = class_view_ids, mean_weight
        self._order = np.argsort(class_view_ids, kind="stable")
        all_ids = np.arange(class_view_ids.max() + 1)
        self._starts = np.searchsorted(class_view_ids[self._order], all_ids)
        self.sums = _sum_by_id(descriptors, class_view_ids)
        self.means = l2_normalize(self.sums)

    def reduce_max(self, cosines: np.ndarray) -> np.ndarray:
        """Reduce (..., examples) cosines to their maximum per class view, (..., class views)."""
        return np.maximum.reduceat(cosines[..., self._order], self._starts, axis=-1)

    def compute_distances(self, to_example: np.ndarray, to_mean: np.ndarray) -> np.ndarray:
        """Return the weighted geometric mean of two cosine distances, given the cosines.

        It is 0 at an example, and grows faster around an atypical one.
        """
        local, central = ((1 - cosines).clip(0) for cosines in (to_example, to_mean))
        local = np.where(local < DISTANCE_EPSILON, 0, local)
        return local ** (1 - self._mean_weight) * central**self._mean_weight
