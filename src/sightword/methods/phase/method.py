"""The encoder, classifier and diagnostics of `phase`. `methods.interface` documents their API."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import cv2
import numpy as np

from sightword.classifiers import lle
from sightword.classifiers.calibration import Fold
from sightword.classifiers.scoring import Arrays, compute_linear_scores
from sightword.images.geometry import Box, Region, Size, resize
from sightword.methods.interface import (
    Classifier,
    ClassifierPriors,
    Diagnostics,
    Encoder,
    PatchGeometry,
)
from sightword.methods.phase.descriptors import (
    CROP_SIZES,
    compute_crop_descriptor,
    compute_phase_image,
)
from sightword.methods.phase.feature_map import (
    PATCH_SIZE,
    TILE_MARGIN,
    compute_phase_features,
    smooth_features,
)
from sightword.methods.settings import Settings

_MIN_QUERIES_FOR_CACHE = 200  # from this many, caching the points' distance matrix is faster

# `ClassifierPriors` by variant, because the similarity of unrelated images depends on it.
_MAX_RADII = {"both": 0.88, "local": 0.84, "global": 0.97, "none": 1.0}
_RELAXED_THRESHOLDS = {"both": 0.2, "local": 0.26, "global": 0.08, "none": 0.0}


class PhaseEncoder(Encoder):
    """Phase descriptors. An encoding is the gray image, uint8 with shape (height, width)."""

    geometry = PatchGeometry(
        patch_size=PATCH_SIZE,
        crop_patch_count=256,
        scene_patch_count=4800,
        min_region_patch_count=64,
        max_zoom=2,
        tile_size=160,
        tile_margin=TILE_MARGIN,
    )
    requires_crops = True
    uses_color = False
    setting_names = ("phase",)
    candidate_settings = ({"phase": "local"},)

    def get_fixed_crop_size(self) -> Size:
        """Return the size that the `phase` setting requires."""
        return CROP_SIZES[self.settings["phase"]]

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Convert to gray."""
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)

    def compute_descriptors(
        self, encoding: np.ndarray, window: Box, regions: Sequence[Region], is_crop: bool
    ) -> np.ndarray:
        """Crop each region, and return its phase descriptor as float32."""
        crops = (self._crop_region(encoding, window, region) for region in regions)
        variant = self.settings["phase"]
        return np.array([compute_crop_descriptor(crop, variant) for crop in crops], np.float32)

    def _crop_region(self, gray: np.ndarray, window: Box, region: Region) -> np.ndarray:
        """Return the region's box at the fixed size, filled with the mean outside the region."""
        size = self.get_fixed_crop_size()
        if region.box != window or gray.shape != size[::-1]:
            scale = np.array(gray.shape[::-1]) / np.subtract(window[2:], window[:2])
            top_left, bottom_right = (np.reshape(region.box, (2, 2)) - window[:2]) * scale
            x0, y0 = np.clip(top_left.round(), 0, np.array(gray.shape[::-1]) - 1).astype(int)
            x1, y1 = np.maximum(bottom_right.round(), (x0 + 1, y0 + 1)).astype(int)
            gray = resize(gray[y0:y1, x0:x1], size)
        crop = gray.astype(np.float32)
        if region.is_box:
            return crop
        coverage = region.compute_coverage(region.box, crop.shape)
        # Boundary pixels are mixed with the background, so they get a low weight.
        alpha = (coverage / max(coverage.max(), 1e-12)) ** 4
        mean = (alpha * crop).sum() / max(alpha.sum(), 1e-12)
        return mean + alpha * (crop - mean)

    def compute_feature_map(self, encoding: np.ndarray) -> np.ndarray:
        """Return dense local phase features."""
        return compute_phase_features(encoding)

    def add_context(self, feature_map: np.ndarray) -> np.ndarray:
        """Average the features over neighboring patches."""
        return smooth_features(feature_map)


class PhaseClassifier(Classifier):
    """Supervised LLE, then the nearest class view mean in the embedding."""

    def __init__(self, settings: Settings, seed: int) -> None:
        super().__init__(settings, seed)
        self.priors = ClassifierPriors(
            inverse_temperature=8.0,
            interclass_distance=_MAX_RADII[settings["phase"]],
            intraclass_ratio=1.1,
            max_radius=_MAX_RADII[settings["phase"]],
            familiarity_exponent=5.0,
            radius_fraction=0.91,
            relaxed_threshold=_RELAXED_THRESHOLDS[settings["phase"]],
            adapts_to_illumination=True,
        )

    def fit(self, descriptors: np.ndarray, class_view_ids: np.ndarray) -> Arrays:
        """Return the training descriptors, their embedding, and a linear head on it."""
        k, alpha, regularization = (self.settings[key] for key in ("K", "alpha", "regulariser"))
        points = lle.PointSet(descriptors)
        graph = lle.NeighborGraph(points, class_view_ids, k)
        dimension_count = _resolve_dimension_count(self.settings, class_view_ids)
        embedding = lle.compute_embedding(graph, k, dimension_count, alpha, regularization)
        return {
            "points": descriptors,
            "lengths": points.squared_norms,
            "embedding": embedding.astype(np.float32),
            **lle.fit_nearest_mean(embedding, class_view_ids, self.settings["equidistant"]),
        }

    def compute_scores(self, head: Arrays, descriptors: np.ndarray) -> np.ndarray:
        """Project into the embedding, and apply the linear head."""
        cache_distances = len(descriptors) >= _MIN_QUERIES_FOR_CACHE
        points = lle.PointSet(head["points"], cache_distances, head["lengths"])
        k, regularization = self.settings["K"], self.settings["regulariser"]
        coordinates = lle.project_queries(points, head["embedding"], descriptors, k, regularization)
        return compute_linear_scores(head, coordinates)

    def iter_validation_scores(
        self,
        descriptors: np.ndarray,
        class_view_ids: np.ndarray,
        folds: Sequence[Fold],
        head: Arrays,
    ) -> Iterator[np.ndarray]:
        """Reuse the embedding of `head`, and only exclude validation samples as neighbors."""
        for train, validation in folds:
            subset = {key: head[key][train] for key in ("points", "lengths", "embedding")}
            yield self.compute_scores(head | subset, descriptors[validation])

    def list_candidate_settings(self, class_view_count: int) -> list[Settings]:
        """Return the paper's grid of K, d and α, plus a grid of K and the regularization."""
        dimension_counts = sorted({*range(6, 17, 2), class_view_count - 1})
        paper_grid = product(range(15, 61, 5), dimension_counts, (0.4, 0.7, 1.0))
        extra_grid = product((3, 5, 10, 20, 30, 45, 60, 90), (1e-4, 1e-3, 1e-2))
        return [
            *({"K": k, "d": d, "alpha": alpha} for k, d, alpha in paper_grid),
            *({"K": k, "regulariser": regularization} for k, regularization in extra_grid),
        ]

    def cross_validate_settings(
        self,
        descriptors: np.ndarray,
        class_view_ids: np.ndarray,
        folds: Sequence[Fold],
        candidates: Sequence[Settings],
    ) -> np.ndarray:
        """Predict what separate fits would, with `_predict_trials` on each fold."""
        trials = [self.settings | overrides for overrides in candidates]
        trials = [t | {"d": _resolve_dimension_count(t, class_view_ids)} for t in trials]
        predictions = np.full((len(candidates), len(class_view_ids)), -1)
        for train, validation in folds:
            predictions[:, validation] = _predict_trials(
                descriptors[train], class_view_ids[train], descriptors[validation], trials
            )
        return predictions


def _resolve_dimension_count(settings: Settings, labels: np.ndarray) -> int:
    return max(int(labels.max()), 1) if settings["d"] == "auto" else settings["d"]


def _predict_trials(
    vectors: np.ndarray, labels: np.ndarray, queries: np.ndarray, trials: Sequence[Settings]
) -> np.ndarray:
    """Return the predicted labels of `queries` under each trial's settings: (trials, queries).

    One neighbor search serves all trials, one set of query weights serves every α and d, and one
    embedding serves every d.
    """
    points, max_k = lle.PointSet(vectors), max(trial["K"] for trial in trials)
    graph = lle.NeighborGraph(points, labels, max_k)
    query_neighbors = points.find_neighbors(queries, max_k)
    # Trial indices by K and regularization, then by α.
    groups: dict[tuple[int, float], dict[float, list[int]]] = defaultdict(dict)
    for index, trial in enumerate(trials):
        k, alpha = trial["K"], trial["alpha"]
        if 0 < alpha < 1 and graph.separates_classes(k, alpha):
            alpha = 1.0
        groups[k, trial["regulariser"]].setdefault(alpha, []).append(index)

    predictions = np.empty((len(trials), len(queries)), np.intp)
    for (k, regularization), by_alpha in groups.items():
        neighbors = query_neighbors.truncate(k)
        weights = lle.compute_projection_weights(points, neighbors, regularization)
        for alpha, indices in by_alpha.items():
            max_d = max(trials[index]["d"] for index in indices)
            if alpha == 1:
                # All class means are zero in further dimensions, so those cannot change the result.
                max_d = min(max_d, int(labels.max()))
            embedding = lle.compute_embedding(graph, k, max_d, alpha, regularization)
            coordinates = lle.interpolate_embedding(embedding, neighbors.indices, weights)
            for index in indices:
                d, equidistant = trials[index]["d"], trials[index]["equidistant"]
                head = lle.fit_nearest_mean(embedding[:, :d], labels, equidistant)
                predictions[index] = compute_linear_scores(head, coordinates[:, :d]).argmax(axis=1)
    return predictions


class PhaseDiagnostics(Diagnostics):
    """A visualization of the phase image."""

    curve_axes = (("K", "d"), ("K", "alpha"), ("K", "regulariser"))
    visualization_title = "Phase image"

    def visualize_features(self, encoding: np.ndarray, head: Arrays) -> np.ndarray:
        """Return the phase image with standardized contrast."""
        variant = self.settings["phase"]
        image = resize(encoding, CROP_SIZES[variant]).astype(np.float32)
        if variant != "none":
            image = compute_phase_image(image, variant)
        image = 128 + 45 * (image - image.mean()) / max(image.std(), 1e-6)
        return np.dstack([image.clip(0, 255).astype(np.uint8)] * 3)

    def get_metadata(self, head: Arrays) -> dict[str, Any]:
        """Return the number of embedding dimensions."""
        return {"dimensions": head["embedding"].shape[1]}
