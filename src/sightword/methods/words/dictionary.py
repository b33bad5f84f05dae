"""The k-means dictionary of visual words: fitting it, assigning words, and counting them.

Nearest-word search is approximate, as in an inverted file index: a pixel is compared with a few
coarse centroids, and then with the candidate words of the nearest one.

A dictionary is a dict with these keys, which model files store:
    "mean", "deviation": Standardization of the filter responses, each (17,).
    "centres": The words' centroids, (words, 17).
    "hubs": The coarse centroids, (coarse centroids, 17).
    "candidates": The words to search for each coarse centroid, (coarse centroids, candidates).
    "family": Each word's group among `WORD_GROUP_COUNT`, (words,).
"""

import warnings
from collections.abc import Iterable

import cv2
import numpy as np

from sightword.classifiers.scoring import Arrays, compute_squared_distances
from sightword.methods.words.filters import FILTER_COUNT, STRIDE, apply_filter_bank
from sightword.runtime.jit import jit_compile
from sightword.runtime.parallel import ordered_map

WORD_GROUP_COUNT = 256  # clusters of similar words, which are the bins of the dense histograms
PATCH_SIZE = 8  # pixels
WINDOW_SIZES = (3, 11, 61)  # sides of the dense histograms' windows, in patches
_SAMPLES_PER_WORD = 100  # pixels sampled for k-means
_REFINEMENT_ITERATIONS = 7  # Lloyd iterations on all samples, after k-means on a quarter of them
_COARSE_CENTROID_COUNT, _CANDIDATE_COUNT = 64, 128  # comparisons in the two search stages
_INDEX_BITS = 13  # holds any word index: the settings allow at most 5,000 words
_MAX_FILTER_CHANNELS = 128  # OpenCV's limit for one call


def fit_dictionary(images: Iterable[np.ndarray], word_count: int, seed: int) -> Arrays:
    """Cluster standardized filter responses, sampled evenly from RGB uint8 `images`."""
    rng = np.random.default_rng(seed)
    points = _sample_responses(images, max(word_count * _SAMPLES_PER_WORD, 20_000), rng)
    mean, std = points.mean(axis=0), points.std(axis=0)
    # Gray images have no variance in a and b. The floor bounds the values of later color images.
    std = np.maximum(std, [1.0] * 9 + [0.01] * (FILTER_COUNT - 9)).astype(np.float32)
    points = (points - mean) / std
    centroids = _fit_kmeans(points[::4], word_count, seed)
    coarse = _fit_kmeans(points[::16], _COARSE_CENTROID_COUNT, seed)
    # The centroids have roughly converged, so further iterations can use the approximate search.
    responses = np.ascontiguousarray(points.T)
    for _ in range(_REFINEMENT_ITERATIONS):
        index = _build_search_index(centroids, coarse, _select_candidates(centroids, coarse))
        words = _find_nearest_words(responses, *index)
        counts = np.bincount(words, minlength=len(centroids))[:, None]
        sums = np.column_stack([np.bincount(words, row, len(centroids)) for row in responses])
        centroids = np.where(counts, sums / counts.clip(1), centroids).astype(np.float32)
    group_centroids = _fit_kmeans(centroids, WORD_GROUP_COUNT, seed)
    return {
        "mean": mean,
        "deviation": std,
        "centres": centroids,
        "hubs": coarse,
        "candidates": _select_candidates(centroids, coarse),
        "family": compute_squared_distances(centroids, group_centroids).argmin(axis=1),
    }


def _sample_responses(
    images: Iterable[np.ndarray], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return about `count` shuffled responses, (n, 17), in memory independent of the images."""
    samples: list[np.ndarray] = []
    for image_count, responses in enumerate(ordered_map(apply_filter_bank, images), 1):
        points = responses.reshape(FILTER_COUNT, -1)
        quota = -(-count // image_count)
        indices = rng.choice(points.shape[1], min(quota, points.shape[1]), replace=False)
        samples.append(points[:, indices].T)
        if image_count & (image_count - 1) == 0:  # at each power of two
            samples = [sample[:quota].copy() for sample in samples]
    return rng.permutation(np.concatenate([sample[:quota] for sample in samples]))


def _fit_kmeans(points: np.ndarray, cluster_count: int, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    kmeans = KMeans(
        min(cluster_count, len(points)), init="random", n_init=1, max_iter=5, random_state=seed
    )
    # More than two threads would sum in a nondeterministic order, and change the centroids.
    with warnings.catch_warnings(), threadpool_limits(2, "openmp"):
        warnings.simplefilter("ignore", ConvergenceWarning)  # uniform images give duplicate points
        return kmeans.fit(points).cluster_centers_


def _select_candidates(centroids: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    """Return, for each coarse centroid, the words for which it is closest to being the nearest."""
    distances = compute_squared_distances(coarse, centroids)
    order = np.argsort(distances - distances.min(axis=0), kind="stable")
    return order[:, :_CANDIDATE_COUNT].astype(np.int16, order="C")


def _build_search_index(
    centroids: np.ndarray, coarse: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the last three arguments of `_find_nearest_words`."""
    return coarse.T.copy(), candidates, centroids[candidates].transpose(0, 2, 1).copy()


class WordMapper:
    """Assigns the words of a dictionary to the pixels of images."""

    def __init__(self, dictionary: Arrays) -> None:
        self._mean = dictionary["mean"][:, None]
        self._inverse_std = 1 / dictionary["deviation"][:, None]
        self._index = _build_search_index(
            dictionary["centres"], dictionary["hubs"], dictionary["candidates"]
        )

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Return the int16 word map of an RGB uint8 image, with a word every `STRIDE` pixels."""
        responses = apply_filter_bank(pixels)
        points = responses.reshape(FILTER_COUNT, -1)
        points -= self._mean
        points *= self._inverse_std
        return _find_nearest_words(points, *self._index).reshape(responses.shape[1:])


@jit_compile(fastmath=True, inline="always")
def _find_nearest_column(point: np.ndarray, columns: np.ndarray, distances: np.ndarray) -> np.int64:
    """Return the index of the column nearest to `point`. `distances` is a scratch buffer."""
    count = columns.shape[1]
    for column in range(count):
        total = np.float32(0)
        for axis in range(FILTER_COUNT):
            difference = point[axis] - columns[axis, column]
            total += difference * difference
        distances[column] = total
    # Non-negative floats sort like their bits. With the index in the low bits, min is an argmin.
    bits = distances.view(np.int32)
    best = np.int64(1) << 62
    for column in range(count):
        best = min(best, (np.int64(bits[column]) << _INDEX_BITS) | column)
    return best & ((1 << _INDEX_BITS) - 1)


@jit_compile(fastmath=True)
def _find_nearest_words(
    responses: np.ndarray, coarse: np.ndarray, candidates: np.ndarray, centroids: np.ndarray
) -> np.ndarray:
    """Return the approximately nearest word of each response, (n,) int16. This is the hot loop.

    Shapes: `responses` (17, n); `coarse` centroids (17, C); `candidates` (C, M) word indices; and
    their `centroids` (C, 17, M).
    """
    words = np.empty(responses.shape[1], np.int16)
    point = np.empty(FILTER_COUNT, np.float32)
    distances = np.empty(max(coarse.shape[1], centroids.shape[2]), np.float32)
    for index in range(len(words)):
        for axis in range(FILTER_COUNT):
            point[axis] = responses[axis, index]
        bucket = _find_nearest_column(point, coarse, distances)
        words[index] = candidates[bucket, _find_nearest_column(point, centroids[bucket], distances)]
    return words


def compute_word_histogram(
    word_map: np.ndarray, weights: np.ndarray, word_count: int
) -> np.ndarray:
    """Return the L1-normalized histogram of `word_map`, with `weights` of the same shape."""
    counts = np.bincount(word_map.ravel(), weights.ravel(), word_count)
    return counts / max(counts.sum(), 1e-12)


def compute_local_histograms(group_map: np.ndarray) -> np.ndarray:
    """Return the square roots of the word group histograms in `WINDOW_SIZES` around each patch.

    The shape is (rows, columns, 3 × `WORD_GROUP_COUNT`). The cost is independent of window size.
    """
    step, chunk_size = PATCH_SIZE // STRIDE, _MAX_FILTER_CHANNELS
    height, width = group_map.shape
    rows, columns = -(-height // step), -(-width // step)
    patch_ids = (np.arange(height) // step * columns)[:, None] + np.arange(width) // step
    chunk_ids, channels = np.divmod(group_map, chunk_size)
    bins = (chunk_ids * (rows * columns) + patch_ids) * chunk_size + channels
    bin_count = rows * columns * WORD_GROUP_COUNT
    counts = np.bincount(bins.ravel(), minlength=bin_count).astype(np.float32)
    chunks = counts.reshape(-1, rows, columns, chunk_size)
    pixel_counts = np.bincount(patch_ids.ravel()).reshape(rows, columns).astype(np.float32)
    histograms = np.empty((rows, columns, len(WINDOW_SIZES), len(chunks), chunk_size), np.float32)
    for window, size in enumerate(WINDOW_SIZES):
        normalizers = 1 / _sum_windows(pixel_counts, size)[..., None]
        for index, chunk in enumerate(chunks):
            np.sqrt(_sum_windows(chunk, size) * normalizers, out=histograms[:, :, window, index])
    return histograms.reshape(rows, columns, -1)


def _sum_windows(counts: np.ndarray, size: int) -> np.ndarray:
    """Apply a box filter. Its running sums are exact on integer counts, so tiles agree."""
    return cv2.boxFilter(counts, -1, (size, size), normalize=False, borderType=cv2.BORDER_CONSTANT)
