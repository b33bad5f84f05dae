"""Inference with fitted heads, and the distances and activations that it needs.

NumPy only, so that prediction never pays for importing scikit-learn. The keys of a head are stored
in model files.
"""

import numpy as np

type Arrays = dict[str, np.ndarray]


def make_contiguous(head: Arrays) -> Arrays:
    """Convert a head to the C order that it has when loaded, as BLAS rounding depends on layout.

    Args:
        head: Named arrays in any memory order.

    Returns:
        The same arrays in C order, copied only where necessary.
    """
    return {name: np.asarray(array, order="C") for name, array in head.items()}


def softmax(logits: np.ndarray) -> np.ndarray:
    """Apply a numerically stable softmax along the last axis.

    Args:
        logits: Shape (..., classes).

    Returns:
        Probabilities of the same shape.
    """
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Apply the logistic function elementwise.

    Args:
        logits: Any shape. Values below -30 are clamped, to avoid overflow and subnormals.

    Returns:
        Probabilities of the same shape.
    """
    return 1 / (1 + np.exp(-np.maximum(logits, -30)))


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors to unit L2 norm along the last axis.

    Args:
        vectors: Shape (..., features).

    Returns:
        An array of the same shape. Zero vectors stay zero.
    """
    norms = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))
    return vectors / np.maximum(norms, 1e-12)[..., None]


def compute_squared_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Compute pairwise squared Euclidean distances.

    Args:
        queries: Shape (queries, features).
        points: Shape (points, features).

    Returns:
        Non-negative distances, shape (queries, points).
    """
    query_norms = np.einsum("ij,ij->i", queries, queries)[:, None]
    point_norms = np.einsum("ij,ij->i", points, points)
    return np.maximum(query_norms + point_norms - 2 * queries @ points.T, 0)


def compute_manhattan_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return L1 distances, shape (queries, points), which one outlier bin cannot dominate."""
    buffer = np.empty(points.shape, np.result_type(queries, points))
    distances = np.empty((len(queries), len(points)), buffer.dtype)
    for query, row in zip(queries, distances, strict=True):
        np.einsum("ij->i", np.abs(np.subtract(points, query, out=buffer), out=buffer), out=row)
    return distances


def compute_linear_scores(head: Arrays, vectors: np.ndarray) -> np.ndarray:
    """Apply a linear classifier.

    Args:
        head: "weights" of shape (features, classes) and "bias" of shape (classes,).
        vectors: Shape (..., features).

    Returns:
        Logits, shape (..., classes).
    """
    return vectors @ head["weights"] + head["bias"]


def compute_kernel_scores(head: Arrays, vectors: np.ndarray) -> np.ndarray:
    """Apply a linear classifier to Laplacian kernel features.

    Args:
        head: The result of `KernelClassifier.fit_head`.
        vectors: Shape (samples, features).

    Returns:
        Logits, shape (samples, classes).
    """
    distances = compute_manhattan_distances(vectors, head["landmarks"])
    return compute_linear_scores(head, np.exp(-float(head["gamma"]) * distances))


def compute_gaussian_scores(head: Arrays, vectors: np.ndarray) -> np.ndarray:
    """Evaluate each class's predictive distribution, an independent Student-t per feature.

    Args:
        head: The result of `GaussianClassModels.fit_head`.
        vectors: Shape (samples, features).

    Returns:
        Log densities up to a constant, shape (samples, classes).
    """
    vectors = vectors @ head["mixing"]
    scores = np.empty((len(vectors), len(head["means"])))
    for index, (mean, scale, dof) in enumerate(
        zip(head["means"], head["spreads"], head["freedom"], strict=True)
    ):
        scores[:, index] = -(dof + 1) / 2 * np.log1p((vectors - mean) ** 2 / scale).sum(axis=1)
    return scores + head["offsets"]


def compute_knn_scores(head: Arrays, vectors: np.ndarray) -> np.ndarray:
    """Count the votes of the k nearest training points.

    Each class also gets less than one vote, by the distance to its nearest point. That term breaks
    ties, and ranks the classes that have no vote.

    Args:
        head: The result of `NearestNeighbours.fit_head`.
        vectors: Shape (samples, features).

    Returns:
        Scores, shape (samples, classes).
    """
    distances = compute_manhattan_distances(vectors, head["points"])
    labels, k = head["classes"], min(int(head["k"]), distances.shape[1])
    one_hot = labels[:, None] == np.arange(labels.max() + 1)
    votes = one_hot[np.argsort(distances, axis=1, kind="stable")[:, :k]].sum(axis=1)
    min_distances = np.stack([distances[:, mask].min(axis=1) for mask in one_hot.T], axis=1)
    proximity = (min_distances.min(axis=1, keepdims=True) + 1e-9) / (min_distances + 1e-9)
    return (votes if k > 1 else 0) + 0.999 * proximity


def merge_bins(histograms: np.ndarray, word_mapping: np.ndarray) -> np.ndarray:
    """Sum the histogram bins of each merged word, and take square roots.

    Args:
        histograms: Shape (samples, words).
        word_mapping: The merged word of each initial word, shape (words,).

    Returns:
        Square roots of the merged histograms, shape (samples, merged words).
    """
    order = np.argsort(word_mapping, kind="stable")
    starts = np.searchsorted(word_mapping[order], np.arange(word_mapping.max() + 1))
    return np.sqrt(np.add.reduceat(histograms[:, order], starts, axis=1))
