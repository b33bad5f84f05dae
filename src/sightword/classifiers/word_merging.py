"""Bayesian merging of the visual words that do not discriminate between classes.

The square root of each histogram bin is modeled as Gaussian, with a Normal-Gamma prior. A bin's
score is its log evidence summed over the classes, minus its log evidence with all samples in one
class. A greedy search merges the pair of words that raises the total score most.
"""

from typing import Any, Self

import numpy as np
from scipy.special import gammaln
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from sightword.classifiers.scoring import merge_bins
from sightword.runtime.jit import jit_compile
from sightword.runtime.parallel import ordered_map

PRIOR_STRENGTH, PRIOR_SHAPE, PRIOR_RATE = 0.1, 0.01, 0.01  # Normal-Gamma λ, a and b, with μ = 0
_WORDS_PER_TASK = 64  # rows of the pair score matrix that one thread computes at a time


class WordMerger(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Bayesian word merging (Winn, Criminisi and Minka 2005).

    Args:
        n_words: Number of words after merging. None selects the number, from `min_words` to
            `max_words`, at which the labels are most probable.
        min_words: Lower bound of the automatic selection.
        max_words: Upper bound of the automatic selection, or None for no bound.

    Attributes:
        n_words_: Number of words after merging.
        merged_word_: The merged word of each initial word, shape (words,).
        merges_: The target and source word of each merge, shape (words - 2, 2).
        scores_: Log odds of the labels after 0, 1, 2, ... merges, shape (words - 1,).
    """

    def __init__(
        self, n_words: int | None = None, min_words: int = 2, max_words: int | None = None
    ) -> None:
        self.n_words = n_words
        self.min_words = min_words
        self.max_words = max_words

    def fit(self, X: Any, y: Any) -> Self:
        """Search for the sequence of merges, and select the number of words.

        Args:
            X: Normalized histograms, shape (samples, words).
            y: Class labels, shape (samples,).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If `X` has negative values, or `n_words` is below 2.
        """
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_non_negative(X, "WordMerger")
        if self.n_words is not None and self.n_words < 2:
            raise ValueError(f"n_words must be at least 2, got {self.n_words}")
        self.merges_, self.scores_ = _search_merges(X, np.unique(y, return_inverse=True)[1])
        initial = X.shape[1]
        sizes = initial - np.arange(len(self.scores_))
        is_valid = (sizes >= min(self.min_words, initial)) & (sizes <= (self.max_words or initial))
        best_size = int(sizes[np.where(is_valid, self.scores_, -np.inf).argmax()])
        self.n_words_ = self._n_features_out = min(self.n_words or best_size, initial)
        self.merged_word_ = self.compute_word_mapping(self.n_words_)
        return self

    def compute_word_mapping(self, n_words: int) -> np.ndarray:
        """Stop the fitted sequence of merges at another dictionary size.

        Args:
            n_words: Number of words after merging.

        Returns:
            The merged word of each initial word, shape (words,).
        """
        roots = np.arange(self.n_features_in_)
        for target, source in self.merges_[: max(len(roots) - n_words, 0)][::-1]:
            roots[source] = roots[target]
        return np.unique(roots, return_inverse=True)[1]

    def transform(self, X: Any) -> np.ndarray:
        """Merge histogram bins.

        Args:
            X: Normalized histograms, shape (samples, words).

        Returns:
            Square roots of the merged bins, shape (samples, `n_words_`).

        Raises:
            ValueError: If `X` has negative values, or another number of columns than in `fit`.
        """
        check_is_fitted(self)
        X = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        check_non_negative(X, "WordMerger")
        return merge_bins(X, self.merged_word_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def compute_evidence_constant(sample_count: int) -> float:
    """Return the terms of a bin's log evidence that depend only on `sample_count`."""
    return (
        gammaln(PRIOR_SHAPE + sample_count / 2)
        - gammaln(PRIOR_SHAPE)
        + PRIOR_SHAPE * np.log(PRIOR_RATE)
        + np.log(PRIOR_STRENGTH / (PRIOR_STRENGTH + sample_count)) / 2
        - sample_count / 2 * np.log(2 * np.pi)
    )


def _search_merges(histograms: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge greedily until two words remain. Returns `WordMerger.merges_` and `scores_`."""
    class_sizes: np.ndarray = np.bincount(labels)
    bins = np.ascontiguousarray(histograms[np.argsort(labels, kind="stable")], np.float32)
    offset = sum(map(compute_evidence_constant, class_sizes))
    offset -= compute_evidence_constant(len(labels))
    word_count = bins.shape[1]
    pair_scores = np.empty((word_count, word_count), np.float32)

    def score_rows(start: int) -> None:
        _score_pairs(bins, class_sizes, offset, start, start + _WORDS_PER_TASK, pair_scores)

    list(ordered_map(score_rows, range(0, word_count, _WORDS_PER_TASK)))
    return _merge_greedily(bins, class_sizes, offset, pair_scores)


@jit_compile(fastmath=True)
def _score_merges(
    bins: np.ndarray, class_sizes: np.ndarray, offset: float, column: np.ndarray, scores: np.ndarray
) -> None:
    """Write to `scores[i]` the score of `column + bins[:, i]`. Rows are sorted by class."""
    width = len(scores)
    sums, squares = np.zeros(width, np.float32), np.zeros(width, np.float32)
    pooled_sums, pooled_squares = np.zeros(width, np.float32), np.zeros(width, np.float32)
    totals = np.full(width, offset)
    row = 0
    for class_size in class_sizes:
        sums[:] = 0
        squares[:] = 0
        for _ in range(class_size):
            addend, values = column[row], bins[row]
            for word in range(width):
                merged = values[word] + addend
                sums[word] += np.sqrt(merged)
                squares[word] += merged
            row += 1
        _add_evidence(totals, sums, squares, class_size, 1.0)
        pooled_sums += sums
        pooled_squares += squares
    _add_evidence(totals, pooled_sums, pooled_squares, row, -1.0)
    scores[:] = totals


@jit_compile(fastmath=True, inline="always")
def _add_evidence(
    totals: np.ndarray, sums: np.ndarray, squares: np.ndarray, count: int, sign: float
) -> None:
    """Add `sign` times the data-dependent term of each bin's log evidence to `totals`."""
    factor, exponent = np.float32(1 / (PRIOR_STRENGTH + count)), sign * (PRIOR_SHAPE + count / 2)
    for index in range(len(totals)):
        scatter = squares[index] - sums[index] * sums[index] * factor
        totals[index] -= exponent * np.log(np.float32(PRIOR_RATE) + np.float32(0.5) * scatter)


@jit_compile()
def _score_pairs(
    bins: np.ndarray,
    class_sizes: np.ndarray,
    offset: float,
    start: int,
    stop: int,
    scores: np.ndarray,
) -> None:
    """Fill the symmetric `scores` for the pairs whose larger word is in [`start`, `stop`)."""
    for word in range(start, min(stop, len(scores))):
        _score_merges(bins, class_sizes, offset, bins[:, word].copy(), scores[word, :word])
        scores[:word, word] = scores[word, :word]


@jit_compile()
def _merge_greedily(
    bins: np.ndarray, class_sizes: np.ndarray, offset: float, gains: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run the search. `gains` holds the pair scores on entry; it and `bins` are overwritten."""
    # The remaining words occupy the first `size` columns, so that each step is one dense pass.
    size = bins.shape[1]
    word_ids = np.arange(size)
    scores = np.empty(size, np.float32)
    _score_merges(bins, class_sizes, offset, np.zeros(len(bins), np.float32), scores)
    for word in range(size):
        gains[word] -= scores + scores[word]
        gains[word, word] = -np.inf
    best_match = np.array([gains[word].argmax() for word in range(size)])
    merges = np.empty((max(size - 2, 0), 2), np.int64)
    totals = np.full(len(merges) + 1, scores.astype(np.float64).sum())
    for step in range(len(merges)):
        best = np.array([gains[word, best_match[word]] for word in range(size)]).argmax()
        target, source = min(best, best_match[best]), max(best, best_match[best])
        merges[step] = word_ids[target], word_ids[source]
        totals[step + 1] = totals[step] + gains[target, source]
        scores[target] += scores[source] + gains[target, source]
        bins[:, target] += bins[:, source]

        # Move the last word into the column that `source` freed.
        size -= 1
        is_stale = (best_match == target) | (best_match == source)
        is_stale[source], is_stale[target] = is_stale[size], True
        word_ids[source], scores[source] = word_ids[size], scores[size]
        best_match[source] = best_match[size]
        best_match[best_match == size] = source
        bins[:, source] = bins[:, size]
        gains[source, :size] = gains[size, :size]
        gains[:size, source] = gains[size, :size]
        gains[source, source] = -np.inf

        # Rescore the merged word against all others.
        row = gains[target, :size]
        _score_merges(bins, class_sizes, offset, bins[:, target].copy(), row)
        row -= scores[:size] + scores[target]
        row[target] = -np.inf
        gains[:size, target] = row
        for word in range(size):
            if is_stale[word]:
                best_match[word] = gains[word, :size].argmax()
            elif row[word] > gains[word, best_match[word]]:
                best_match[word] = target
    return merges, totals
