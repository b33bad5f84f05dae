"""Supervised locally linear embedding (LLE), and a nearest-mean classifier for its output.

Equation numbers refer to Gill and Levine. All distances are squared Euclidean. N is the number of
training points, K that of neighbors, and d that of embedding dimensions.

Projecting new vectors needs only NumPy. The functions that fit an embedding import SciPy
themselves, so that inference with a saved model never loads it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from sightword.classifiers.scoring import Arrays

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_BLOCK_ELEMENTS = 2**21  # in a temporary array
_MIN_BLOCK_ROWS = 256  # a matrix product with fewer rows is memory-bound
_MAX_CACHED_POINTS = 4096  # up to this N, the N × N distance matrix may be cached
_MAX_DENSE_SOLVER_POINTS = 1500  # larger graph components use an iterative eigensolver
_MAX_BANDED_FACTOR_ELEMENTS = 20_000_000  # limits the memory of the banded Cholesky factor
_PSEUDOINVERSE_RTOL = 1e-3  # directions where the class means vary less than this are not scaled


@dataclass(frozen=True)
class Neighbors:
    """The K nearest neighbors of n queries, nearest first.

    Attributes:
        indices: Shape (n, K).
        distances: Shape (n, K). A row with fewer than K neighbors is padded with infinity.
    """

    indices: np.ndarray
    distances: np.ndarray

    def truncate(self, count: int) -> Neighbors:
        """Return the nearest `count` neighbors of each query."""
        return Neighbors(self.indices[:, :count], self.distances[:, :count])


def iter_blocks(length: int, block_size: int) -> Iterator[slice]:
    """Split a range into consecutive blocks.

    Args:
        length: Number of items.
        block_size: Items per block, at least 1.

    Returns:
        The slice of each block.
    """
    return (slice(start, start + block_size) for start in range(0, length, block_size))


def select_nearest(distances: np.ndarray, count: int) -> Neighbors:
    """Select the smallest values in each row of a distance matrix.

    Args:
        distances: Shape (queries, points).
        count: Number of neighbors. It is capped at the number of points.

    Returns:
        Their columns and values, sorted by distance and then by column.
    """
    count = min(count, distances.shape[1])
    columns = np.argpartition(distances, count - 1, axis=1)[:, :count]
    values = np.take_along_axis(distances, columns, axis=1)
    order = np.lexsort((columns, values), axis=1)
    return Neighbors(*(np.take_along_axis(array, order, axis=1) for array in (columns, values)))


class PointSet:
    """Training vectors, with a brute-force neighbor search in blocks of bounded memory.

    Args:
        vectors: Shape (N, features).
        cache_distances: Whether a small set computes its N × N distance matrix once and keeps it.
        squared_norms: Precomputed squared L2 norms of `vectors`, shape (N,).

    Attributes:
        block_row_count: Number of queries to process at a time.
        tolerance: Distances below this are indistinguishable from rounding error.
    """

    def __init__(
        self,
        vectors: np.ndarray,
        cache_distances: bool = True,
        squared_norms: np.ndarray | None = None,
    ) -> None:
        if squared_norms is None:
            squared_norms = np.einsum("ij,ij->i", vectors, vectors)
        self.vectors, self.squared_norms = vectors, squared_norms
        self.block_row_count = max(_MAX_BLOCK_ELEMENTS // len(vectors), _MIN_BLOCK_ROWS)
        self._is_cached = cache_distances and len(vectors) <= _MAX_CACHED_POINTS
        self.tolerance = 64 * np.finfo(vectors.dtype).eps * float(squared_norms.mean()) + 1e-30

    def __len__(self) -> int:
        return len(self.vectors)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_distance_matrix"}

    @cached_property
    def _distance_matrix(self) -> np.ndarray:
        return self.compute_distances(self.vectors)

    def compute_distances(self, queries: np.ndarray) -> np.ndarray:
        """Compute the distances from new vectors to all points.

        Args:
            queries: Shape (queries, features).

        Returns:
            Squared distances, shape (queries, N).
        """
        norms = np.einsum("ij,ij->i", queries, queries)
        return _convert_to_distances(queries @ self.vectors.T, norms, self.squared_norms)

    def compute_row_distances(self, rows: np.ndarray) -> np.ndarray:
        """Return the distances from the points with indices `rows` to all points: (rows, N)."""
        if self._is_cached:
            return self._distance_matrix[rows]
        return self.compute_distances(self.vectors[rows])

    def compute_local_distances(self, indices: np.ndarray) -> np.ndarray:
        """Return the pairwise distances within each row of `indices` (n, K): (n, K, K)."""
        if self._is_cached:
            return self._distance_matrix.take(indices[:, :, None] * len(self) + indices[:, None, :])
        products = np.stack([(vectors := self.vectors[row]) @ vectors.T for row in indices])
        norms = self.squared_norms[indices]
        return _convert_to_distances(products, norms, norms)

    def find_neighbors(self, queries: np.ndarray, count: int) -> Neighbors:
        """Find the nearest points of new vectors.

        Args:
            queries: Shape (queries, features).
            count: Number of neighbors. It is capped at N.

        Returns:
            The neighbors of each query.
        """
        blocks = [
            select_nearest(self.compute_distances(queries[rows]), count)
            for rows in iter_blocks(len(queries), self.block_row_count)
        ]
        return Neighbors(
            np.concatenate([block.indices for block in blocks]),
            np.concatenate([block.distances for block in blocks]),
        )


def _convert_to_distances(
    products: np.ndarray, row_norms: np.ndarray, column_norms: np.ndarray
) -> np.ndarray:
    """Turn dot products into squared distances in place, given the squared norms."""
    products *= -2
    products += row_norms[..., :, None]
    products += column_norms[..., None, :]
    return np.maximum(products, 0, out=products)


class NeighborGraph:
    """Supervised neighborhoods (equation 7) for every K and α, from one search.

    Each point's nearest neighbors are found separately within its class and outside it.
    Supervision adds one constant to all interclass distances, which changes the order of neither
    list, so the neighbors for any α are a merge of the two.

    Args:
        points: The training points.
        labels: Class index of each point, shape (N,).
        max_neighbor_count: The largest K that will be requested.
    """

    def __init__(self, points: PointSet, labels: np.ndarray, max_neighbor_count: int) -> None:
        self.points, self.labels = points, labels
        self._max_neighbor_count = min(max_neighbor_count, len(points) - 1)

    def select_neighbors(self, count: int, alpha: float) -> tuple[Neighbors, float]:
        """Return the neighbors by equation 7, and the interclass penalty in their distances.

        If `alpha` is above 0, a point gets no more neighbors than its class could supply.
        Otherwise a small class would be reconstructed from others, and be absorbed by them.
        """
        intraclass = self._intraclass.truncate(count)
        if alpha == 1:
            return intraclass, 0.0
        interclass, max_distance = self._interclass
        penalty = alpha * max_distance
        distances = np.hstack([self._intraclass.distances, interclass.distances + penalty])
        merged = select_nearest(distances, intraclass.indices.shape[1])
        indices = np.hstack([self._intraclass.indices, interclass.indices])
        indices = np.take_along_axis(indices, merged.indices, axis=1)
        if alpha:
            padding = np.isinf(intraclass.distances)
            indices[padding], merged.distances[padding] = intraclass.indices[padding], np.inf
        return Neighbors(indices, merged.distances), penalty

    def separates_classes(self, count: int, alpha: float) -> bool:
        """Test whether an α below 1 gives the same neighborhoods as full supervision.

        Args:
            count: K.
            alpha: Supervision strength, in [0, 1].

        Returns:
            Whether every neighbor has the class of its point.
        """
        neighbors, _ = self.select_neighbors(count, alpha)
        return bool((self.labels == self.labels[neighbors.indices].T).all())

    @cached_property
    def _intraclass(self) -> Neighbors:
        return self._search_neighbors(is_intraclass=True)[0]

    @cached_property
    def _interclass(self) -> tuple[Neighbors, float]:
        return self._search_neighbors(is_intraclass=False)

    def _search_neighbors(self, is_intraclass: bool) -> tuple[Neighbors, float]:
        """Return the neighbors, and the largest distance between any two points."""
        points, max_distance = self.points, 0.0
        indices = np.repeat(np.arange(len(points))[:, None], self._max_neighbor_count, axis=1)
        distances = np.full(indices.shape, np.inf, points.vectors.dtype)
        for label in range(self.labels.max() + 1):
            members = np.flatnonzero(self.labels == label)
            columns = members if is_intraclass else np.flatnonzero(self.labels != label)
            count = min(self._max_neighbor_count, len(columns) - is_intraclass)
            for block in iter_blocks(len(members), points.block_row_count):
                rows = members[block]
                matrix = points.compute_row_distances(rows)
                max_distance = max(max_distance, float(matrix.max()))
                matrix[np.arange(len(rows)), rows] = np.inf
                if count:
                    nearest = select_nearest(matrix.take(columns, axis=1), count)
                    indices[rows, :count] = columns[nearest.indices]
                    distances[rows, :count] = nearest.distances
        return Neighbors(indices, distances), max_distance


def compute_reconstruction_weights(
    points: PointSet,
    neighbors: Neighbors,
    regularization: float,
    labels: np.ndarray | None = None,
    penalty: float = 0.0,
) -> np.ndarray:
    """Solve for the affine weights that best reconstruct each query from its neighbors.

    Args:
        points: The training points.
        neighbors: The neighbors of n queries. Their distances must already include `penalty`.
        regularization: Fraction of its trace that is added to each local Gram matrix's diagonal.
        labels: Class index of each point, shape (N,). Needed only with `penalty`.
        penalty: Added to the distance between neighbors of different classes (equation 7).

    Returns:
        Weights of shape (n, K). A row sums to one, or is zero if the query has no neighbor.
    """
    count = neighbors.indices.shape[1]
    weights = np.empty(neighbors.indices.shape)
    for rows in iter_blocks(len(weights), max(_MAX_BLOCK_ELEMENTS // 16 // count**2, 1)):
        indices, is_valid = neighbors.indices[rows], np.isfinite(neighbors.distances[rows])
        distances = np.where(is_valid, neighbors.distances[rows], 0)
        gram = distances[:, :, None] + distances[:, None, :]  # twice equation 6
        gram -= points.compute_local_distances(indices)
        if penalty and labels is not None:
            gram -= penalty * (labels[indices][:, :, None] != labels[indices][:, None, :])
        if not is_valid.all():
            gram *= is_valid[:, :, None] & is_valid[:, None, :]
        ridge = 2 * np.maximum(regularization * distances.sum(axis=1), points.tolerance)
        gram[:, np.arange(count), np.arange(count)] += ridge[:, None]
        solution = np.linalg.solve(gram, is_valid[..., None].astype(float))[..., 0]
        weights[rows] = solution / np.where(is_valid[:, :1], solution.sum(axis=1, keepdims=True), 1)
    return weights


def compute_projection_weights(
    points: PointSet, neighbors: Neighbors, regularization: float
) -> np.ndarray:
    """Compute reconstruction weights that map a duplicate of a training point exactly onto it.

    Args:
        points: The training points.
        neighbors: The neighbors of n new vectors.
        regularization: See `compute_reconstruction_weights`.

    Returns:
        Weights of shape (n, K).
    """
    weights = compute_reconstruction_weights(points, neighbors, regularization)
    is_duplicate = neighbors.distances <= points.tolerance
    rows = is_duplicate[:, 0]
    weights[rows] = is_duplicate[rows] / is_duplicate[rows].sum(axis=1, keepdims=True)
    return weights


def interpolate_embedding(
    embedding: np.ndarray, indices: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Compute weighted sums of the neighbors' embedding coordinates (equation 8).

    Args:
        embedding: Shape (N, d).
        indices: Neighbor indices, shape (n, K).
        weights: Neighbor weights, shape (n, K).

    Returns:
        Coordinates, shape (n, d).
    """
    block_size = _MAX_BLOCK_ELEMENTS // (indices.shape[1] * embedding.shape[1]) + 1
    blocks = iter_blocks(len(indices), block_size)
    return np.concatenate([(weights[b, None] @ embedding[indices[b]])[:, 0] for b in blocks])


def project_queries(
    points: PointSet,
    embedding: np.ndarray,
    queries: np.ndarray,
    neighbor_count: int,
    regularization: float,
) -> np.ndarray:
    """Map new vectors into an existing embedding.

    Args:
        points: The training points.
        embedding: Their coordinates, shape (N, d).
        queries: Shape (n, features).
        neighbor_count: K.
        regularization: See `compute_reconstruction_weights`.

    Returns:
        Coordinates, shape (n, d).
    """
    neighbors = points.find_neighbors(queries, neighbor_count)
    weights = compute_projection_weights(points, neighbors, regularization)
    return interpolate_embedding(embedding, neighbors.indices, weights)


def compute_embedding(
    graph: NeighborGraph,
    neighbor_count: int,
    dimension_count: int,
    alpha: float,
    regularization: float,
) -> np.ndarray:
    """Compute the embedding that best preserves the reconstruction weights (equation 5).

    Supervision splits the neighbor graph into connected components, each of which contributes a
    zero eigenvalue. Those eigenvectors, except the constant one, are constructed in closed form.
    Only the remaining ones are solved for, one component at a time.

    Args:
        graph: The neighborhoods of the training points.
        neighbor_count: K.
        dimension_count: d.
        alpha: Supervision strength, from 0 (unsupervised) to 1.
        regularization: See `compute_reconstruction_weights`.

    Returns:
        Centered coordinates with unit covariance, shape (N, d). The first columns equal the
        embedding for a smaller d. Columns beyond N - 1 are zero.
    """
    from scipy import sparse

    points, labels = graph.points, graph.labels
    components, size = labels, len(points)
    if alpha < 1:
        neighbors, _ = graph.select_neighbors(neighbor_count, alpha)
        components = _label_components(neighbors, labels if alpha else np.arange(size))
    columns = _compute_null_vectors(points.vectors, components, dimension_count)
    if missing_count := min(dimension_count, size - 1) - columns.shape[1]:
        neighbors, penalty = graph.select_neighbors(neighbor_count, alpha)
        weights = compute_reconstruction_weights(points, neighbors, regularization, labels, penalty)
        row_starts = np.arange(size + 1) * weights.shape[1]
        weight_matrix = sparse.csr_array(
            (weights.flatten(), neighbors.indices.flatten(), row_starts), shape=(size, size)
        )
        residual = (sparse.diags_array(weights.sum(axis=1)) - weight_matrix).tocsr()
        columns = np.hstack([columns, _solve_components(residual, components, missing_count)])
    signs = np.sign(columns[np.abs(columns).argmax(axis=0), np.arange(columns.shape[1])])
    return np.pad(columns * signs * size**0.5, ((0, 0), (0, dimension_count - len(signs))))


def _label_components(neighbors: Neighbors, groups: np.ndarray) -> np.ndarray:
    """Return each point's connected component, in the graph whose nodes are the `groups`."""
    from scipy.sparse import coo_array, csgraph

    edges = (np.repeat(groups, neighbors.indices.shape[1]), groups[neighbors.indices].ravel())
    adjacency = coo_array((np.ones(len(edges[0]), bool), edges), shape=(groups.max() + 1,) * 2)
    return csgraph.connected_components(adjacency, directed=False)[1][groups]


def _compute_null_vectors(
    vectors: np.ndarray, components: np.ndarray, max_count: int
) -> np.ndarray:
    """Return orthonormal columns that are constant on each component and sum to zero.

    All have eigenvalue zero, so they are ordered by the variance of the component means that they
    explain.
    """
    from scipy import linalg, sparse

    root_sizes, size = np.sqrt(np.bincount(components)), len(components)
    one_hot = sparse.csr_array((np.ones(size, vectors.dtype), (components, np.arange(size))))
    basis = linalg.null_space(root_sizes[None])
    means = basis.T @ (one_hot @ vectors / root_sizes[:, None])
    principal_axes = np.linalg.eigh(means @ means.T)[1][:, ::-1][:, :max_count]
    return (basis @ principal_axes / root_sizes[:, None])[components]


def _solve_components(residual: csr_array, components: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` eigenvectors of smallest eigenvalue that sum to zero on each component."""
    eigenpairs = []
    for component in np.flatnonzero(np.bincount(components) > 1):
        rows = np.flatnonzero(components == component)
        values, vectors = _solve_eigenproblem(residual[rows][:, rows], min(count, len(rows) - 1))
        eigenpairs += [(value, rows, v) for value, v in zip(values, vectors.T, strict=True)]
    eigenpairs.sort(key=lambda eigenpair: eigenpair[0])
    columns = np.zeros((len(components), count))
    for column, (_, rows, vector) in zip(columns.T, eigenpairs, strict=False):
        column[rows] = vector
    return columns


def _solve_eigenproblem(residual: csr_array, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` smallest eigenpairs of RᵀR, with R = I - W, except the constant vector."""
    from scipy import linalg, sparse
    from scipy.sparse.csgraph import reverse_cuthill_mckee
    from scipy.sparse.linalg import LinearOperator, eigsh

    size = residual.shape[0]
    magnitudes = abs(residual)
    upper_bound = float((magnitudes.T @ magnitudes.sum(axis=1)).max()) + 1  # of the eigenvalues
    if size <= _MAX_DENSE_SOLVER_POINTS or 4 * count > size:
        dense = residual.toarray()
        cost = dense.T @ dense + upper_bound / size  # the constant vector's eigenvalue is largest
        return linalg.eigh(cost, subset_by_index=(0, count - 1), check_finite=False)

    order = reverse_cuthill_mckee((magnitudes + magnitudes.T).tocsr(), symmetric_mode=True)
    permuted = residual[order][:, order]
    bandwidth = min(2 * int(np.abs(np.subtract(*permuted.nonzero())).max()), size - 1)
    if size * bandwidth <= _MAX_BANDED_FACTOR_ELEMENTS:
        # A low-dimensional manifold has eigenvalues near zero, which only shift-invert separates.
        upper = sparse.triu(permuted.T @ permuted).tocoo()
        bands = np.zeros((bandwidth + 1, size), order="F")
        bands[bandwidth + upper.row - upper.col, upper.col] = upper.data
        bands[bandwidth] += 1e-13 * upper_bound
        factor = linalg.cholesky_banded(bands, overwrite_ab=True)

        def apply_operator(vector: np.ndarray) -> np.ndarray:
            return linalg.cho_solve_banded((factor, False), vector, check_finite=False)
    else:
        # A graph with too large a bandwidth to factorize mixes fast, so Lanczos converges unaided.
        def apply_operator(vector: np.ndarray) -> np.ndarray:
            return upper_bound * vector - permuted.T @ (permuted @ vector)

    def apply_centered_operator(vector: np.ndarray) -> np.ndarray:
        result = apply_operator(vector - vector.mean())
        return result - result.mean()

    vectors = np.empty((size, count))
    vectors[order] = eigsh(
        LinearOperator((size, size), apply_centered_operator, dtype=float),
        count,
        which="LA",
        v0=np.random.default_rng(0).standard_normal(size),
        ncv=min(2 * count + 40, size),
        tol=1e-9,
    )[1]
    return ((residual @ vectors) ** 2).sum(axis=0), vectors


def fit_nearest_mean(vectors: np.ndarray, labels: np.ndarray, equidistant: bool) -> Arrays:
    """Fit a nearest-class-mean classifier, in the form of a linear one.

    Args:
        vectors: Shape (samples, features).
        labels: Class indices that use each of 0 to classes - 1, shape (samples,).
        equidistant: Whether to whiten the class means first, which makes them equidistant.

    Returns:
        A head for `compute_linear_scores`. A score is the negated squared distance to a class
        mean, up to a constant, in units of the typical squared distance between two means.
    """
    class_sizes = np.bincount(labels)
    means = np.zeros((len(class_sizes), vectors.shape[1]))
    np.add.at(means, labels, vectors)
    means /= class_sizes[:, None]
    center = means.mean(axis=0)
    offsets = weights = means - center
    if equidistant:
        weights = np.linalg.pinv(offsets, rtol=_PSEUDOINVERSE_RTOL).T
    norms = (weights * offsets).sum(axis=1)
    scale = 2 * norms.sum() / max(len(class_sizes) - 1, 1) or 1.0
    return {"weights": 2 * weights.T / scale, "bias": -(2 * weights @ center + norms) / scale}
