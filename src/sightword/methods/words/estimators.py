"""The visual dictionary as a scikit-learn transformer, for pipelines whose input is images."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from sightword.images import Picture, select_region
from sightword.methods.words.dictionary import WordMapper, compute_word_histogram, fit_dictionary
from sightword.runtime.parallel import ordered_map


class VisualDictionary(TransformerMixin, BaseEstimator):
    """Bag of visual words: a filter bank, k-means, and a histogram. Images are not resized.

    Args:
        n_words: Number of k-means clusters.
        random_state: Seed of pixel sampling and of k-means.

    Attributes:
        dictionary_: The fitted arrays.
    """

    def __init__(self, n_words: int = 1200, random_state: int = 0) -> None:
        self.n_words = n_words
        self.random_state = random_state

    def fit(self, X: Sequence[Any], y: Any = None) -> Self:
        """Fit the dictionary on entire images.

        Args:
            X: Images (paths, PIL images or RGB arrays), or (image, mask) pairs. Masks are ignored.
            y: Ignored.

        Returns:
            The fitted estimator.

        Raises:
            ImageError: If an image cannot be read.
        """
        images = (_open_item(item)[0].pixels() for item in X)
        self.dictionary_ = fit_dictionary(images, self.n_words, self.random_state)
        return self

    def transform(self, X: Sequence[Any]) -> np.ndarray:
        """Count the words in each image, or under each mask.

        Args:
            X: Images (paths, PIL images or RGB arrays), or (image, mask) pairs.

        Returns:
            Histograms that each sum to one, shape (len(X), words).

        Raises:
            ImageError: If an image cannot be read.
            RegionError: If a mask is empty, or differs in size from its image.
        """
        check_is_fitted(self)
        map_words = WordMapper(self.dictionary_)

        def compute_histogram(item: Any) -> np.ndarray:
            image, mask = _open_item(item)
            word_map = map_words(image.pixels())
            region = select_region(image, mask=mask)
            weights = region.compute_coverage((0, 0, *image.size), word_map.shape)
            return compute_word_histogram(word_map, weights, len(self.dictionary_["centres"]))

        return np.stack(list(ordered_map(compute_histogram, X)))


def _open_item(item: Any) -> tuple[Picture, Any]:
    source, mask = item if isinstance(item, tuple) else (item, None)
    return Picture(source), mask
