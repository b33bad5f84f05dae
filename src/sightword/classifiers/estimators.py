"""scikit-learn estimators around the array functions of this package."""

from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import gammaln
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from sightword.classifiers import lle, scoring
from sightword.classifiers.calibration import Fold, fit_inverse_temperature
from sightword.classifiers.logistic import compute_balanced_weights, fit_logistic_regression
from sightword.classifiers.scoring import Arrays
from sightword.runtime.parallel import single_threaded_blas

_FLOAT_DTYPES = [np.float64, np.float32]
_MIN_FLOAT32_FEATURES = 100  # with fewer, neighbors can be too close for float32 to distinguish


class ScoringClassifier(ClassifierMixin, BaseEstimator):
    """Base class of classifiers whose fit is a dict of arrays that a `scoring` function applies.

    Attributes:
        classes_: The sorted class labels.
        head_: The fitted arrays.
        inverse_temperature_: Cross-validated factor on the scores, applied before the softmax.
    """

    _prior_inverse_temperature: ClassVar[float] = 1.0
    _compute_scores: Callable[[Arrays, np.ndarray], np.ndarray]

    def fit_head(self, X: np.ndarray, labels: np.ndarray) -> Arrays:
        """Fit without input validation or calibration, and without changing the estimator.

        Args:
            X: Shape (samples, features).
            labels: Class indices that use each of 0 to classes - 1, shape (samples,).

        Returns:
            The fitted arrays. Their keys are stored in model files.
        """
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the classifier, and calibrate its probabilities by cross-validation.

        Args:
            X: Shape (samples, features).
            y: Class labels, shape (samples,).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If `X`, `y` or a parameter is invalid.
        """
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.head_ = self.fit_head(X, labels)

        def score_folds(folds: Sequence[Fold]) -> Iterator[np.ndarray]:
            for train, validation in folds:
                yield self._compute_scores(self.fit_head(X[train], labels[train]), X[validation])

        self.inverse_temperature_ = fit_inverse_temperature(
            labels, np.arange(len(X)), score_folds, self._prior_inverse_temperature
        )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict calibrated class probabilities.

        Args:
            X: Shape (samples, features).

        Returns:
            Probabilities in the order of `classes_`, shape (samples, classes).
        """
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        return scoring.softmax(self.inverse_temperature_ * self._compute_scores(self.head_, X))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class.

        Args:
            X: Shape (samples, features).

        Returns:
            Class labels, shape (samples,).
        """
        indices = self.predict_proba(X).argmax(axis=1)  # first, so that it raises NotFittedError
        return self.classes_[indices]


class SoftmaxClassifier(ScoringClassifier):
    """Multinomial logistic regression with balanced class weights.

    Args:
        penalty: L2 weight decay, relative to the total variance of X.
    """

    _compute_scores = staticmethod(scoring.compute_linear_scores)

    def __init__(self, penalty: float = 1e-4) -> None:
        self.penalty = penalty

    def fit_head(self, X: np.ndarray, labels: np.ndarray) -> Arrays:
        """Return a head for `compute_linear_scores`."""
        return fit_logistic_regression(X, labels, compute_balanced_weights(labels), self.penalty)


class KernelClassifier(ScoringClassifier):
    """Logistic regression with a Laplacian kernel and balanced class weights.

    Args:
        penalty: L2 weight decay, relative to the total variance of the kernel features.
        gamma: The kernel is exp(−`gamma` · Manhattan distance / mean Manhattan distance).
        max_landmarks: Maximum number of samples in the Nyström approximation. Beyond it, the cost
            grows linearly with the samples.
    """

    _compute_scores = staticmethod(scoring.compute_kernel_scores)

    def __init__(self, penalty: float = 1e-5, gamma: float = 1.0, max_landmarks: int = 600) -> None:
        self.penalty = penalty
        self.gamma = gamma
        self.max_landmarks = max_landmarks

    def fit_head(self, X: np.ndarray, labels: np.ndarray) -> Arrays:
        """Return a head for `compute_kernel_scores`."""
        # Round-robin selection over the classes gives small classes landmarks too.
        order = np.random.default_rng(0).permutation(len(X))
        order = order[np.argsort(labels[order], kind="stable")]
        rank_in_class = np.arange(len(X)) - np.searchsorted(labels[order], labels[order])
        landmarks = order[np.argsort(rank_in_class, kind="stable")[: self.max_landmarks]]
        distances = scoring.compute_manhattan_distances(X, X[landmarks])
        gamma = self.gamma / max(float(distances.mean()), 1e-12)
        kernel = np.exp(-gamma * distances)
        with single_threaded_blas():
            eigenvalues, eigenvectors = np.linalg.eigh(kernel[landmarks])
            whitening = eigenvectors / np.sqrt(eigenvalues.clip(1e-3))
            head = SoftmaxClassifier(self.penalty).fit_head(kernel @ whitening, labels)
        return {
            "landmarks": X[landmarks],
            "gamma": np.array(gamma),
            "weights": whitening @ head["weights"],
            "bias": head["bias"],
        }


class NearestNeighbours(ScoringClassifier):
    """Majority vote of the nearest samples by Manhattan distance. The nearest one breaks ties.

    Unlike vote fractions, the probabilities are calibrated, even for k = 1.

    Args:
        k: Number of neighbors that vote, at least 1.
    """

    _prior_inverse_temperature = 8.0
    _compute_scores = staticmethod(scoring.compute_knn_scores)

    def __init__(self, k: int = 1) -> None:
        self.k = k

    def fit_head(self, X: np.ndarray, labels: np.ndarray) -> Arrays:
        """Return a head for `compute_knn_scores`."""
        if self.k < 1:
            raise ValueError(f"k must be at least 1, got {self.k}")
        return {"points": X, "classes": labels, "k": np.array(self.k)}


class GaussianClassModels(ScoringClassifier):
    """A Gaussian per class and feature, with its mean and precision marginalized out.

    The prior is Normal-Gamma. Predictions use the Student-t posterior predictive, so a class may
    have a single sample.

    Args:
        strength: Weight of the prior mean, which is 0, in samples.
        shape: Shape of the Gamma prior on the precision.
        rate: Rate of that prior. None derives it from the pooled within-class variance, which
            regularizes small classes.
        decorrelate: Whether to first remove the within-class correlation that all classes have in
            common. Otherwise features are treated as independent.
    """

    _prior_inverse_temperature = 0.2
    _compute_scores = staticmethod(scoring.compute_gaussian_scores)

    def __init__(
        self,
        strength: float = 0.1,
        shape: float = 20,
        rate: float | None = None,
        decorrelate: bool = True,
    ) -> None:
        self.strength = strength
        self.shape = shape
        self.rate = rate
        self.decorrelate = decorrelate

    def fit_head(self, X: np.ndarray, labels: np.ndarray) -> Arrays:
        """Return a head for `compute_gaussian_scores`."""
        one_hot = (np.arange(labels.max() + 1)[:, None] == labels).astype(np.float64)
        counts = one_hot.sum(axis=1, keepdims=True)
        whitening = np.eye(X.shape[1])
        if self.decorrelate:
            residuals = X - (one_hot @ X / counts)[labels]
            eigenvalues, axes = np.linalg.eigh(residuals.T @ residuals)
            if eigenvalues.mean() > 1e-12:
                whitening = axes / np.sqrt(1 + eigenvalues / eigenvalues.mean()) @ axes.T
        X = X @ whitening
        sums, squares = one_hot @ X, one_hot @ X**2
        strength = self.strength + counts
        prior_rate = self.rate
        if prior_rate is None:
            # The total variance, weighted as half a sample, covers the case of one sample a class.
            scatter = (squares - sums**2 / counts).clip(0).sum(axis=0) + X.var(axis=0) / 2
            pooled_variance = scatter / (len(X) - len(counts) + 0.5)
            prior_rate = self.shape * (pooled_variance + pooled_variance.mean()) / 2 + 1e-12
        rate = prior_rate + (squares - sums**2 / strength).clip(0) / 2
        shape = self.shape + counts[:, 0] / 2
        scales = 2 * rate * (strength + 1) / strength
        log_normalizer = X.shape[1] * (gammaln(shape + 0.5) - gammaln(shape))
        return {
            "mixing": whitening,
            "means": sums / strength,
            "spreads": scales,  # degrees of freedom times the squared Student-t scale
            "freedom": 2 * shape,
            "offsets": log_normalizer - np.log(np.pi * scales).sum(axis=1) / 2,
        }


class NearestMean(ScoringClassifier):
    """Nearest-class-mean classifier with calibrated probabilities.

    Args:
        equidistant: Whether to transform the space so that all class means are equidistant. An
            embedding with unit covariance puts large classes near its center, where they would
            otherwise attract every ambiguous sample.
    """

    _prior_inverse_temperature = 8.0
    _compute_scores = staticmethod(scoring.compute_linear_scores)

    def __init__(self, equidistant: bool = False) -> None:
        self.equidistant = equidistant

    def fit_head(self, X: np.ndarray, labels: np.ndarray) -> Arrays:
        """Return a head for `compute_linear_scores`."""
        return lle.fit_nearest_mean(X, labels, self.equidistant)


class SupervisedLLE(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Locally linear embedding that separates classes, after de Ridder and Duin.

    `alpha` times the largest squared distance is added to the squared distance between samples
    of different classes. Memory grows linearly with the samples, and results are deterministic.

    Args:
        n_neighbors: K, the number of neighbors that reconstruct a sample. Unless `alpha` is 0, it
            is capped at the number of other samples in the sample's class.
        n_components: d, the number of dimensions. None selects the number of classes minus one,
            the fewest that separate all classes, or 2 if there is one class.
        alpha: From 0, which is unsupervised LLE and needs no `y`, to 1, where each class collapses
            to a point.
        reg: Fraction of its trace that is added to the diagonal of each local Gram matrix.

    Attributes:
        embedding_: Coordinates of the training samples, centered and with unit covariance, shape
            (samples, n_components).
    """

    def __init__(
        self,
        n_neighbors: int = 15,
        n_components: int | None = None,
        alpha: float = 1.0,
        reg: float = 1e-3,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.alpha = alpha
        self.reg = reg

    def fit(self, X: Any, y: Any = None) -> Self:
        """Compute the embedding of the training samples.

        Args:
            X: Shape (samples, features), with at least two samples.
            y: Class labels, shape (samples,). Optional if `alpha` is 0.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If `X`, `y` or a parameter is invalid.
        """
        check_scalar(self.n_neighbors, "n_neighbors", Integral, min_val=1)
        check_scalar(self.alpha, "alpha", Real, min_val=0, max_val=1)
        check_scalar(self.reg, "reg", Real, min_val=0)
        if y is None:
            X = validate_data(self, X, y, dtype=_FLOAT_DTYPES, ensure_min_samples=2)
            labels = np.zeros(len(X), np.intp)
        else:
            X, y = validate_data(self, X, y, dtype=_FLOAT_DTYPES, ensure_min_samples=2)
            check_classification_targets(y)
            labels = np.unique(y, return_inverse=True)[1]
        n_components = self.n_components
        if n_components is None:
            n_components = int(labels.max()) or min(2, len(X) - 1)
        check_scalar(n_components, "n_components", Integral, min_val=1, max_val=len(X) - 1)
        # Distances come from dot products, which lose precision far from the origin.
        dtype = np.float64 if X.shape[1] < _MIN_FLOAT32_FEATURES else X.dtype
        self._mean = X.mean(axis=0, dtype=dtype)
        self._points = lle.PointSet(X - self._mean)
        graph = lle.NeighborGraph(self._points, labels, self.n_neighbors)
        self.embedding_ = lle.compute_embedding(
            graph, self.n_neighbors, n_components, self.alpha, self.reg
        ).astype(X.dtype)
        self._n_features_out = n_components
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the supervised coordinates of the training samples.

        Args:
            X: Shape (samples, features).
            y: Class labels, shape (samples,). Optional if `alpha` is 0.

        Returns:
            A copy of `embedding_`.
        """
        return self.fit(X, y).embedding_.copy()

    def transform(self, X: Any) -> np.ndarray:
        """Map each sample to the weighted mean of its neighbors' coordinates, without labels.

        Args:
            X: Shape (samples, features).

        Returns:
            Coordinates, shape (samples, n_components).
        """
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_FLOAT_DTYPES, reset=False)
        queries = (X - self._mean).astype(self._mean.dtype, copy=False)
        return lle.project_queries(
            self._points, self.embedding_, queries, self.n_neighbors, self.reg
        ).astype(X.dtype)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.alpha != 0
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
