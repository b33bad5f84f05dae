"""Multinomial logistic regression by L-BFGS, preconditioned to converge in a few dozen steps."""

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize

from sightword.classifiers.scoring import Arrays
from sightword.runtime.parallel import single_threaded_blas
from sightword.runtime.progress import check_cancelled

_MAX_COVARIANCE_SAMPLES = 1500  # rows from which the preconditioner is estimated


def fit_logistic_regression(
    vectors: np.ndarray,
    labels: np.ndarray,
    sample_weights: np.ndarray,
    penalty: float,
    max_iterations: int = 200,
) -> Arrays:
    """Minimize the weighted mean cross-entropy plus `penalty` / 2 · |W|² · (total variance).

    scikit-learn's solvers reach the same optimum, but need several times as many iterations on
    correlated features.

    Args:
        vectors: Shape (samples, features). Their dtype is used for the computation.
        labels: Class indices, shape (samples,).
        sample_weights: Non-negative weights at any scale, shape (samples,).
        penalty: L2 weight decay. The variance factor makes it invariant to the scale of `vectors`.
        max_iterations: Maximum number of L-BFGS iterations.

    Returns:
        A head for `compute_linear_scores`.
    """
    class_count, dtype = int(labels.max()) + 1, vectors.dtype
    sample_weights = (sample_weights / sample_weights.sum()).astype(dtype)
    rows = np.arange(len(vectors))
    with single_threaded_blas():
        mean = sample_weights @ vectors
        centered = vectors - mean
        variance = float(sample_weights @ np.einsum("ij,ij->i", centered, centered))
        decay = penalty * max(variance, 1e-12)
        preconditioner = _compute_preconditioner(centered, decay, class_count)

        def unpack_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            solution = parameters.astype(dtype).reshape(class_count, -1)
            return solution[:, 1:] @ preconditioner, solution[:, :1]

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            check_cancelled()
            weights, bias = unpack_parameters(parameters)
            # Shape (classes, samples), because operations on long contiguous rows are faster.
            logits = np.ascontiguousarray((centered @ weights.T).T) + bias
            logits -= logits.max(axis=0)
            target_logits = logits[labels, rows]
            errors = np.exp(np.maximum(logits, -30, out=logits), out=logits)
            normalizers = errors.sum(axis=0)
            errors *= sample_weights / normalizers
            errors[labels, rows] -= sample_weights
            cross_entropy = float(sample_weights @ (np.log(normalizers) - target_logits))
            weight_gradient = (errors @ centered + decay * weights) @ preconditioner.T
            gradient = np.column_stack([errors.sum(axis=1), weight_gradient]).astype(np.float64)
            return cross_entropy + decay * float((weights**2).sum()) / 2, gradient.ravel()

        initial = np.zeros(class_count * (len(mean) + 1))
        options = {"maxiter": max_iterations, "ftol": 1e-6, "gtol": 1e-6, "maxcor": 6}
        result = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", options=options)
        weights, bias = unpack_parameters(result.x)
    return {"weights": weights.T.copy(), "bias": bias[:, 0] - weights @ mean}


def compute_balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Weight samples by inverse class frequency.

    Args:
        labels: Class indices, shape (samples,).

    Returns:
        Weights that sum to one within each class, shape (samples,).
    """
    return 1 / np.bincount(labels)[labels]


def _compute_preconditioner(centered: np.ndarray, decay: float, class_count: int) -> np.ndarray:
    """Return a change of variables, (features, features), that approximately whitens the loss."""
    sample = centered[:: -(-len(centered) // _MAX_COVARIANCE_SAMPLES)]
    hessian = (sample.T @ sample).astype(np.float64) / len(sample)
    # The trace term exceeds float32 rounding errors, which could make the matrix indefinite.
    hessian.flat[:: len(hessian) + 1] += 4 * decay * class_count + 1e-6 * hessian.trace()
    inverse, _ = lapack.dtrtri(cholesky(hessian, lower=True, check_finite=False), lower=True)
    return inverse.astype(centered.dtype)
