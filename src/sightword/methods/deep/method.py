"""The encoder, classifier and diagnostics of `deep`. `methods.interface` documents their API."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from sightword.classifiers.scoring import Arrays, compute_linear_scores, l2_normalize, softmax
from sightword.images.geometry import Box, Region
from sightword.methods.deep.backbone import (
    BACKBONE_WEIGHTS,
    PATCH_SIZE,
    Backbone,
    get_shared_backbone,
)
from sightword.methods.interface import (
    Classifier,
    ClassifierPriors,
    Diagnostics,
    Encoder,
    PatchGeometry,
)
from sightword.methods.settings import Settings

CONTEXT_INVERSE_TEMPERATURE = 5  # of the attention over similar tokens in `add_context`
_SMALL_CROP_PATCH_COUNT = 144  # crops smaller than this gain almost nothing from more upscaling
_CLASS_TOKEN_WEIGHT = 1.5  # against the mean patch token of a crop, which separates classes less
_BACKGROUND_WEIGHT = 0.2  # attention mixes background into every token; pooling subtracts this much
_FOREGROUND_EXPONENT = 8  # sharpens the foreground probability of the tokens in a box
_AFFINITY_INVERSE_TEMPERATURE = 7.0  # affinity = exp(this * cosine similarity)
_REFERENCE_TOKEN_COUNT = 48  # sampled from inside a box, and as many from the ring around it


class DeepEncoder(Encoder):
    """DINOv2 tokens.

    An encoding holds unit vectors, shape (rows + 1, columns, channels). Its last row repeats the
    class token.
    """

    geometry = PatchGeometry(
        patch_size=PATCH_SIZE,
        crop_patch_count=256,
        scene_patch_count=345,
        min_region_patch_count=12,
        max_zoom=4,
        tile_size=28,
        tile_margin=2,
        min_tile_size=20,
        window_size_range=(4, math.inf),
    )
    setting_names = ("backbone", "precision", "invariant")

    @property
    def crop_patch_count(self) -> int:
        is_small = self.state.get("small_crops")
        return _SMALL_CROP_PATCH_COUNT if is_small else self.geometry.crop_patch_count

    @property
    def class_token_weight(self) -> float:
        """The weight of the class token in a crop's descriptor. It is 1 in formats 1 to 3."""
        return float(self.state.get("class_token_weight", 1))

    @property
    def pretrained_weights(self) -> dict[str, str]:
        weights = BACKBONE_WEIGHTS[self.settings["backbone"]]
        return {"backbone": weights.repository, "revision": weights.revision}

    @property
    def is_flip_invariant(self) -> bool:
        return bool(self.state["mirrors"])

    @property
    def backbone(self) -> Backbone:
        """The process-wide backbone for these settings, loaded on first access."""
        name, precision, directory = (
            self.settings[k] for k in ("backbone", "precision", "weights")
        )
        is_legacy = self.state.get("legacy_graph")
        return get_shared_backbone(name, precision, directory, "legacy" if is_legacy else "kernels")

    def record_crop_areas(self, areas: Sequence[int]) -> None:
        """Select one crop size for the model, because descriptors vary with the input size."""
        is_small = np.median(areas) <= _SMALL_CROP_PATCH_COUNT * PATCH_SIZE**2
        self.state["small_crops"] = np.array(is_small)
        self.state["class_token_weight"] = np.array(_CLASS_TOKEN_WEIGHT)

    def prepare(self, images: Iterable[np.ndarray], has_views: bool) -> None:
        """Decide whether to average over horizontal flips. `images` is not read."""
        self.state["mirrors"] = np.array(self.settings["invariant"] and not has_views)

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Return the tokens, averaged over rotations and flips if `invariant` is set."""
        rotations = range(4 if self.is_rotation_invariant else 1)
        x_steps = (1, -1) if self.is_flip_invariant else (1,)
        # Averaging over a group of transforms, each undone afterwards, makes it equivariant.
        encodings = [self._encode_transformed(pixels, k, x) for k in rotations for x in x_steps]
        return encodings[0] if len(encodings) == 1 else l2_normalize(np.sum(encodings, axis=0))

    def _encode_transformed(self, pixels: np.ndarray, rotation: int, x_step: int) -> np.ndarray:
        """Encode after a flip (`x_step` -1) and `rotation` quarter turns, then undo both."""
        pixels = np.rot90(pixels[:, ::x_step], rotation)
        tokens = self._compute_tokens(pixels)
        patches = tokens[1:].reshape(
            pixels.shape[0] // PATCH_SIZE, pixels.shape[1] // PATCH_SIZE, -1
        )
        patches = np.rot90(patches, -rotation)[:, ::x_step]
        return np.concatenate([patches, np.broadcast_to(tokens[0], (1, *patches.shape[1:]))])

    def _compute_tokens(self, pixels: np.ndarray) -> np.ndarray:
        return l2_normalize(self.backbone.compute_tokens(pixels))

    def get_anomaly_encoder(self) -> Encoder:
        """Return an `EarlyLayerEncoder` with the same state."""
        encoder = EarlyLayerEncoder(self.settings, self.seed)
        encoder.state = self.state
        return encoder

    def compute_descriptors(
        self, encoding: np.ndarray, window: Box, regions: Sequence[Region], is_crop: bool
    ) -> np.ndarray:
        """Pool the patch tokens of each region. For a crop, append the class token."""
        patches = self.compute_feature_map(encoding)
        if not is_crop:
            return np.array([_pool_region(patches, window, region) for region in regions])
        # The class token summarizes the window, so it describes only a region that fills it.
        sums = (
            np.einsum("ij,ijk->k", region.compute_coverage(window, patches.shape[:2]), patches)
            for region in regions
        )
        class_token = self.class_token_weight * encoding[-1, 0]
        return l2_normalize(np.array([np.append(l2_normalize(x), class_token) for x in sums]))

    def convert_to_scene_descriptors(self, descriptors: np.ndarray) -> np.ndarray:
        """Drop the class token, and renormalize."""
        return l2_normalize(descriptors[:, : descriptors.shape[1] // 2])

    def compute_feature_map(self, encoding: np.ndarray) -> np.ndarray:
        """Return the patch tokens."""
        return encoding[:-1]

    def add_context(self, feature_map: np.ndarray) -> np.ndarray:
        """Append the sum of self-attention and a 3×3 mean, which helps with sparse labels."""
        width = feature_map.shape[2]
        queries, keys = feature_map.reshape(-1, width), feature_map[::2, ::2].reshape(-1, width)
        context = softmax(queries @ (CONTEXT_INVERSE_TEMPERATURE * keys).T) @ keys
        padded = np.pad(feature_map, ((1, 1), (1, 1), (0, 0)), "edge")
        column_sums = padded[:-2] + padded[1:-1] + padded[2:]
        window_sums = column_sums[:, :-2] + column_sums[:, 1:-1] + column_sums[:, 2:]
        context += window_sums.reshape(context.shape) / 9
        return np.dstack([feature_map, context.reshape(feature_map.shape)])


class EarlyLayerEncoder(DeepEncoder):
    """Two early layers at a higher resolution. They respond to scratches, the last to objects."""

    geometry = replace(DeepEncoder.geometry, scene_patch_count=784, tile_size=40)
    crop_patch_count = geometry.crop_patch_count

    def _compute_tokens(self, pixels: np.ndarray) -> np.ndarray:
        layers = self.backbone.compute_early_tokens(pixels)
        return np.hstack([l2_normalize(tokens) for tokens in layers])


def _pool_region(patches: np.ndarray, window: Box, region: Region) -> np.ndarray:
    """Pool the tokens (rows, columns, channels) of `window` over `region`, minus the background."""
    tokens = patches.reshape(-1, patches.shape[2])
    coverage = region.compute_coverage(window, patches.shape[:2]).ravel()
    if region.is_box:
        ring = region.compute_ring_coverage(window, patches.shape[:2]).ravel()
        inside = coverage * _compute_foreground_weights(tokens, coverage, ring)
    else:
        inside = (coverage / max(coverage.max(), 1e-9)) ** 3  # boundary tokens mix two classes
    outside = (1 - coverage) ** 2
    weights = inside / max(inside.sum(), 1e-30) - _BACKGROUND_WEIGHT * outside / (outside.sum() + 1)
    return l2_normalize(np.einsum("i,ij->j", weights, tokens))


def _compute_foreground_weights(
    tokens: np.ndarray, coverage: np.ndarray, ring: np.ndarray
) -> np.ndarray:
    """Return weights in [0, 1], high for tokens more similar to the box than to its `ring`."""
    weights = np.ones_like(coverage)
    if not ring.any():
        return weights
    rows = np.flatnonzero(coverage)
    references = tokens[np.concatenate([_sample_systematic(coverage), _sample_systematic(ring)])]
    affinities = np.exp(_AFFINITY_INVERSE_TEMPERATURE * (tokens[rows] @ references.T))
    box_affinity, ring_affinity = affinities.reshape(len(rows), 2, -1).mean(axis=2).T
    ring_affinity *= ring.sum() / (ring.sum() + 1)
    weights[rows] = (box_affinity / (box_affinity + ring_affinity)) ** _FOREGROUND_EXPONENT
    return weights


def _sample_systematic(weights: np.ndarray) -> np.ndarray:
    """Return `_REFERENCE_TOKEN_COUNT` indices at evenly spaced quantiles of `weights`."""
    cumulative, count = np.cumsum(weights), _REFERENCE_TOKEN_COUNT
    return np.searchsorted(cumulative, (np.arange(count) + 0.5) * cumulative[-1] / count)


class DeepClassifier(Classifier):
    """Logistic regression with balanced class weights."""

    priors = ClassifierPriors(
        inverse_temperature=1.5,
        interclass_distance=0.75,
        intraclass_ratio=0.81,
        max_radius=0.8,
        familiarity_exponent=7.0,
        radius_fraction=0.78,
        relaxed_threshold=0.65,
        whitened_direction_count=32,
        mean_weight=0.7,
    )

    def fit(self, descriptors: np.ndarray, class_view_ids: np.ndarray) -> Arrays:
        """Return a linear head. SciPy is imported here, because inference does not need it."""
        from sightword.classifiers.logistic import compute_balanced_weights, fit_logistic_regression

        weights, penalty = compute_balanced_weights(class_view_ids), self.settings["penalty"]
        return fit_logistic_regression(descriptors, class_view_ids, weights, penalty)

    def compute_scores(self, head: Arrays, descriptors: np.ndarray) -> np.ndarray:
        """Return the logits of the linear head."""
        return compute_linear_scores(head, descriptors)

    def list_candidate_settings(self, class_view_count: int) -> list[Settings]:
        """Return a logarithmic grid of penalties."""
        return [{"penalty": penalty} for penalty in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)]


class DeepDiagnostics(Diagnostics):
    """A PCA visualization of the tokens."""

    curve_axes = (("penalty", None),)
    visualization_title = "Tokens, coloured by their three main directions"

    def visualize_features(self, encoding: np.ndarray, head: Arrays) -> np.ndarray:
        """Map the first three principal components of the patch tokens to RGB."""
        patches = encoding[:-1]
        tokens = patches.reshape(-1, patches.shape[2])
        tokens = tokens - tokens.mean(axis=0)
        colors = tokens @ np.linalg.eigh(tokens.T @ tokens)[1][:, :-4:-1]
        colors = (colors - colors.min(axis=0)) / np.maximum(np.ptp(colors, axis=0), 1e-6)
        return (255 * colors).astype(np.uint8).reshape(*patches.shape[:2], 3)
