"""The encoder, classifier and diagnostics of `words`. `methods.interface` documents their API."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sightword.classifiers import scoring
from sightword.classifiers.calibration import Fold
from sightword.classifiers.scoring import Arrays, merge_bins
from sightword.images.color import get_class_color
from sightword.images.geometry import Box, Region
from sightword.methods.interface import (
    Classifier,
    ClassifierPriors,
    Diagnostics,
    Encoder,
    PatchGeometry,
)
from sightword.methods.settings import Settings
from sightword.methods.words.dictionary import (
    PATCH_SIZE,
    WINDOW_SIZES,
    WordMapper,
    compute_local_histograms,
    compute_word_histogram,
    fit_dictionary,
)
from sightword.methods.words.filters import STRIDE, apply_filter_bank
from sightword.runtime.errors import UsageError

if TYPE_CHECKING:
    from sightword.classifiers.word_merging import WordMerger

_MIN_RING_WIDTH = 8  # of the background ring around a box, in word map pixels
# With few examples the evidence favors two words, which generalize poorly, so "auto" is bounded.
_AUTO_WORD_COUNT_RANGE = (150, 250)
_CANDIDATE_WORD_COUNTS = (5, 11, 25, 50, 100, 200, 400, 800)  # that `tune` searches
_MAX_MERGE_SAMPLES = 2000  # more regions slow the merge search, and hardly change its result

# Each classifier's scoring function, and a factor that brings its scores to the scale of logits.
_SCORERS = {
    "kernel": (scoring.compute_kernel_scores, 1.0),
    "logistic": (scoring.compute_linear_scores, 1.0),
    "knn": (scoring.compute_knn_scores, 8.0),
    "gaussian": (scoring.compute_gaussian_scores, 0.2),
}


class WordsEncoder(Encoder):
    """Visual word histograms. An encoding is an int16 word map, and `state` is the dictionary."""

    geometry = PatchGeometry(
        patch_size=PATCH_SIZE,
        crop_patch_count=1200,
        scene_patch_count=4800,
        min_region_patch_count=math.inf,  # texture must be encoded at its training scale
        max_zoom=1,
        tile_size=160,
        tile_margin=WINDOW_SIZES[-1] // 2 + 4,  # the radii of the widest window and widest filter
        window_size_range=(5, math.inf),
        window_bins=4,
    )
    is_fitted_on_pixels = True
    setting_names = ("initial_words",)

    def prepare(self, images: Iterable[np.ndarray], has_views: bool) -> None:
        """Fit the dictionary."""
        self.state = fit_dictionary(images, self.settings["initial_words"], self.seed)

    def create_group_encoder(self, group_count: int) -> Encoder:
        """Divide the words among the groups, as merging time is quadratic in their total."""
        word_count = max(-(-self.settings["initial_words"] // group_count), 2)
        return WordsEncoder(self.settings | {"initial_words": word_count}, self.seed)

    @cached_property
    def _word_mapper(self) -> WordMapper:
        return WordMapper(self.state)

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Return the word map."""
        return self._word_mapper(pixels)

    def compute_descriptors(
        self, encoding: np.ndarray, window: Box, regions: Sequence[Region], is_crop: bool
    ) -> np.ndarray:
        """Return the square root of each region's word histogram."""
        return np.sqrt([self._compute_histogram(encoding, window, region) for region in regions])

    def _compute_histogram(self, word_map: np.ndarray, window: Box, region: Region) -> np.ndarray:
        groups, coverage = self.state["family"], region.compute_coverage(window, word_map.shape)
        histogram = compute_word_histogram(word_map, coverage, len(groups))
        if not region.is_box or region.box == window:
            return histogram
        # Down-weight word groups that are as frequent around the box as in it: they are background.
        ring = region.compute_ring_coverage(window, word_map.shape, _MIN_RING_WIDTH)
        outside = compute_word_histogram(word_map, ring, len(groups))
        outside = outside * ring.sum() / (ring.sum() + 50)
        inside, outside = np.bincount(groups, histogram), np.bincount(groups, outside)
        histogram *= (inside / (inside + outside + 1e-12))[groups] ** 2
        return histogram / max(histogram.sum(), 1e-12)

    def compute_feature_map(self, encoding: np.ndarray) -> np.ndarray:
        """Return histograms of word groups in three windows around each patch."""
        return compute_local_histograms(self.state["family"][encoding])

    def get_anomaly_encoder(self) -> Encoder:
        """Return a `FilterResponseEncoder` with the same state."""
        encoder = FilterResponseEncoder(self.settings, self.seed)
        encoder.state = self.state
        return encoder


class FilterResponseEncoder(WordsEncoder):
    """Unquantized filter responses. Quantization would map any anomaly to a normal word."""

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Return the standardized responses, shape (rows, columns, 17)."""
        responses = apply_filter_bank(pixels).transpose(1, 2, 0)
        return (responses - self.state["mean"]) / self.state["deviation"]

    def compute_feature_map(self, encoding: np.ndarray) -> np.ndarray:
        """Return the mean and standard deviation of each response in each patch."""
        step = PATCH_SIZE // STRIDE
        patches = encoding.reshape(len(encoding) // step, step, -1, step, encoding.shape[2])
        return np.dstack([patches.mean(axis=(1, 3)), patches.std(axis=(1, 3))])


class WordsClassifier(Classifier):
    """Bayesian word merging, then the classifier that the `classifier` setting selects.

    Only fitting imports scikit-learn.
    """

    priors = ClassifierPriors(
        inverse_temperature=1.0,
        interclass_distance=0.6,
        intraclass_ratio=1.0,
        max_radius=0.75,
        familiarity_exponent=3.0,
        radius_fraction=0.83,
        relaxed_threshold=0.6,
    )

    def __init__(self, settings: Settings, seed: int) -> None:
        super().__init__(settings, seed)
        words, limit = settings["words"], settings["initial_words"]
        if words != "auto" and words > limit:
            raise UsageError(f"setting words must be at most initial_words ({limit}), got {words}")

    def fit(self, descriptors: np.ndarray, class_view_ids: np.ndarray) -> Arrays:
        """Return the classifier's head, with the word mapping under "merged_word"."""
        word_mapping = self._fit_merger(descriptors, class_view_ids).merged_word_
        return self._fit_head(descriptors, class_view_ids, word_mapping)

    def _fit_merger(self, descriptors: np.ndarray, labels: np.ndarray) -> WordMerger:
        from sightword.classifiers.word_merging import WordMerger

        word_count = None if self.settings["words"] == "auto" else self.settings["words"]
        rows = np.random.default_rng(self.seed).permutation(len(labels))[:_MAX_MERGE_SAMPLES]
        rows.sort()
        merger = WordMerger(word_count, *_AUTO_WORD_COUNT_RANGE)
        return merger.fit(descriptors[rows] ** 2, labels[rows])

    def _fit_head(
        self, descriptors: np.ndarray, labels: np.ndarray, word_mapping: np.ndarray
    ) -> Arrays:
        from sightword.classifiers import estimators

        estimator = {
            "kernel": estimators.KernelClassifier(self.settings["penalty"]),
            "logistic": estimators.SoftmaxClassifier(self.settings["penalty"]),
            "knn": estimators.NearestNeighbours(self.settings["k"]),
            "gaussian": estimators.GaussianClassModels(),
        }[self.settings["classifier"]]
        head = estimator.fit_head(merge_bins(descriptors**2, word_mapping), labels)
        return {"merged_word": word_mapping, **head}

    def compute_scores(self, head: Arrays, descriptors: np.ndarray) -> np.ndarray:
        """Merge the histogram bins, and apply the classifier."""
        score, factor = _SCORERS[self.settings["classifier"]]
        return factor * score(head, merge_bins(descriptors**2, head["merged_word"]))

    def iter_validation_scores(
        self,
        descriptors: np.ndarray,
        class_view_ids: np.ndarray,
        folds: Sequence[Fold],
        head: Arrays,
    ) -> Iterator[np.ndarray]:
        """Refit the classifier for each fold, reusing the word mapping of `head`."""
        for train, validation in folds:
            refit = self._fit_head(descriptors[train], class_view_ids[train], head["merged_word"])
            yield self.compute_scores(refit, descriptors[validation])

    def list_candidate_settings(self, class_view_count: int) -> list[Settings]:
        """Return a grid of word counts and classifiers, plus values of `k` and `penalty`."""
        counts = [n for n in _CANDIDATE_WORD_COUNTS if n <= self.settings["initial_words"]]
        return [
            *({"words": n, "classifier": name} for n in ("auto", *counts) for name in _SCORERS),
            *({"classifier": "knn", "k": k} for k in (3, 5, 7, 9, 15)),
            *({"classifier": "kernel", "penalty": penalty} for penalty in (1e-6, 1e-4, 1e-3)),
        ]

    def cross_validate_settings(
        self,
        descriptors: np.ndarray,
        class_view_ids: np.ndarray,
        folds: Sequence[Fold],
        candidates: Sequence[Settings],
    ) -> np.ndarray:
        """Search for merges once per fold, since one sequence passes through every word count."""
        predictions = np.full((len(candidates), len(class_view_ids)), -1)
        for train, validation in folds:
            training_data = descriptors[train], class_view_ids[train]
            merger = self.with_settings({"words": "auto"})._fit_merger(*training_data)
            for row, overrides in zip(predictions, candidates, strict=True):
                classifier = self.with_settings(overrides)
                count = classifier.settings["words"]
                mapping = merger.compute_word_mapping(merger.n_words_ if count == "auto" else count)
                head = classifier._fit_head(*training_data, mapping)
                scores = classifier.compute_scores(head, descriptors[validation])
                row[validation] = scores.argmax(axis=1)
        return predictions


class WordsDiagnostics(Diagnostics):
    """Word maps and merged histograms."""

    curve_axes = (("words", "classifier"), ("k", None))
    visualization_title = "Word map: a colour for each merged word"

    def visualize_features(self, encoding: np.ndarray, head: Arrays) -> np.ndarray:
        """Color each pixel by its merged word."""
        mapping = head["merged_word"]
        palette = np.array([get_class_color(word) for word in range(mapping.max() + 1)], np.uint8)
        return palette[mapping[encoding]]

    def compute_histograms(self, descriptors: np.ndarray, head: Arrays) -> np.ndarray:
        """Return histograms over the merged words."""
        return merge_bins(descriptors**2, head["merged_word"]) ** 2

    def get_metadata(self, head: Arrays) -> dict[str, Any]:
        """Return the number of merged words."""
        return {"words": int(head["merged_word"].max()) + 1}
