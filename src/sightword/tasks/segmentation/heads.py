"""Fitting the segmentation heads: a linear patch classifier, and a per-pixel MLP."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sightword.classifiers.mlp import fit_mlp, predict_mlp
from sightword.classifiers.scoring import Arrays, compute_linear_scores, softmax
from sightword.features.pixel_filters import jitter_chroma
from sightword.features.quantization import dequantize
from sightword.images.matching import compute_mean_iou
from sightword.runtime.parallel import ordered_map, single_threaded_blas
from sightword.tasks.segmentation.training_data import (
    COARSE_FEATURES,
    COARSE_SCALES,
    FOLD_COUNT,
    REGION_PATCH_COUNT,
    SAMPLE_WEIGHT,
    STRATUM_SIZE,
    UNLABELED,
    compute_strata,
    hash_class_name,
)
from sightword.training.table import (
    ANNOTATION_ID,
    IMAGE_KEY,
    QUANTIZATION_SCALES,
    QUANTIZED_FEATURES,
    FeatureTable,
)

USES_SCRIBBLES = "stroked"  # stored name of a flag in the patch head

_L2_PENALTY = 1.0  # divided by the number of rows, so that more data is regularized less
_SCRIBBLE_L2_PENALTY = 0.4
_MIN_PENALTY_ROWS = 400  # lower bound of that divisor
_PSEUDO_LABEL_CONFIDENCE = 0.8  # minimum probability, for a patch between scribbles
CLASS_AREA_EXPONENT = 0.7  # 0 weights all classes equally, 1 by their annotated area
_SCRIBBLE_CLASS_AREA_EXPONENT = 0.25  # lower, as scribbles say little about the true areas

MIN_LOG_PROBABILITY = -12.0  # floor of a patch's log probability, so that the MLP can overrule it
_MLP_STEPS = 400
_MLP_VALIDATION_STEPS = 150  # for each cross-validation fold
_MLP_BATCH_SIZE = 256  # pixels
_LOGIT_NOISE_STD = 1.0  # without noise, the MLP could identify each block by its logits
_IOU_TOLERANCE_PER_CLASS = 0.0015  # beyond two classes: validation has few pixels of each
_MIN_COARSE_GAIN_FRACTION = 0.6  # of the MLP's IoU gain, that must remain with coarse features


def fit_patch_head(patches: FeatureTable, class_names: list[str]) -> Arrays:
    """Fit the linear head on a `PatchSampler` table. It also stores `classes` and a flag."""
    uses_scribbles = is_mostly_scribbles(patches)
    classes = index_patch_classes(patches, class_names)
    is_labeled, weights = classes >= 0, patches[SAMPLE_WEIGHT]
    features = dequantize(patches[QUANTIZED_FEATURES], patches[QUANTIZATION_SCALES])
    class_weights = compute_class_weights(patches, classes, len(class_names))
    penalty = _compute_penalty(is_labeled.sum(), uses_scribbles)
    head = _fit_linear_head(features, classes, weights, class_weights, penalty)
    if uses_scribbles:
        # Self-training: accept confident predictions of classes that are annotated in that image.
        probabilities = softmax(compute_linear_scores(head, features))
        image_indices = np.unique(patches[IMAGE_KEY], return_inverse=True)[1]
        predicted, offsets = probabilities.argmax(axis=1), image_indices * len(class_names)
        is_in_image = np.isin(offsets + predicted, (offsets + classes)[is_labeled])
        is_confident = probabilities.max(axis=1) > _PSEUDO_LABEL_CONFIDENCE
        classes = np.where(~is_labeled & is_in_image & is_confident, predicted, classes)
        head = _fit_linear_head(features, classes, weights, class_weights, penalty)
    return {**head, "classes": np.array(class_names), USES_SCRIBBLES: np.array(uses_scribbles)}


def is_mostly_scribbles(patches: FeatureTable) -> bool:
    """Return whether at least half of the images in a `PatchSampler` table have scribbles."""
    # Only images with scribbles have unlabeled rows.
    scribbled_images = np.unique(patches[IMAGE_KEY][patches["label"] == UNLABELED])
    return 2 * len(scribbled_images) >= len(np.unique(patches[IMAGE_KEY]))


def index_patch_classes(patches: FeatureTable, class_names: list[str]) -> np.ndarray:
    """Return each row's index in `class_names`, or -1 if the row is unlabeled."""
    names, inverse = np.unique(patches["label"], return_inverse=True)
    classes = np.array([-1 if name == UNLABELED else class_names.index(name) for name in names])
    return classes[inverse]


def compute_class_weights(patches: FeatureTable, classes: np.ndarray, count: int) -> np.ndarray:
    """Return the training weights of `count` classes, given the `classes` of the rows."""
    first = np.unique(patches[ANNOTATION_ID], return_index=True)[1]  # one row of each region
    first = first[classes[first] >= 0]
    areas = np.bincount(classes[first], patches[REGION_PATCH_COUNT][first], count) + 1
    uses_scribbles = is_mostly_scribbles(patches)
    return areas ** (_SCRIBBLE_CLASS_AREA_EXPONENT if uses_scribbles else CLASS_AREA_EXPONENT)


def _compute_penalty(row_count: Any, uses_scribbles: bool = False) -> float:
    penalty = _SCRIBBLE_L2_PENALTY if uses_scribbles else _L2_PENALTY
    return penalty / max(row_count, _MIN_PENALTY_ROWS)


def _fit_linear_head(
    features: np.ndarray,
    classes: np.ndarray,
    row_weights: np.ndarray,
    class_weights: np.ndarray,
    penalty: float,
) -> Arrays:
    """Fit logistic regression on the rows of class >= 0. A class's rows sum to its class weight."""
    from sightword.classifiers.logistic import fit_logistic_regression  # imports SciPy

    rows = slice(None) if classes.min() >= 0 else classes >= 0
    present, labels = np.unique(classes[rows], return_inverse=True)
    row_weights = row_weights[rows]
    weights = row_weights * (class_weights[present] / np.bincount(labels, row_weights))[labels]
    iterations = 20 if len(labels) < 10_000 else 30  # a smaller penalty converges more slowly
    fitted = fit_logistic_regression(features[rows], labels, weights, penalty, iterations)
    # A class that smaller regions cover entirely has no rows, and is never predicted.
    head = {
        "weights": np.zeros((features.shape[1], len(class_weights)), np.float32),
        "bias": np.full(len(class_weights), -1e4, np.float32),
    }
    head["weights"][:, present], head["bias"][present] = fitted["weights"], fitted["bias"]
    return head


def fit_refiner_head(blocks: FeatureTable, class_names: list[str]) -> Arrays:
    """Fit an MLP that corrects the patch logits at each pixel, from filter responses.

    Args:
        blocks: A non-empty `PixelBlockSampler` table.
        class_names: The classes of the patch head.

    Returns:
        The MLP's arrays, or nothing if it lowers the cross-validated mean IoU. If the MLP resolves
        thin structures from a coarser feature map too, also a linear head for that map.
    """
    if not (pixels := _PixelDataset.from_table(blocks, class_names)):
        return {}
    with single_threaded_blas():
        features = dequantize(blocks[QUANTIZED_FEATURES], blocks[QUANTIZATION_SCALES])
        logits, head, all_rows = pixels.predict_out_of_fold(features), {}, pixels.folds >= 0
        baseline_iou = pixels.evaluate_logits(logits[pixels.block_indices])
        gain = pixels.cross_validate_mlp(logits) - baseline_iou
        if gain <= -_IOU_TOLERANCE_PER_CLASS * (len(class_names) - 2):
            return {}
        if gain > 0 and COARSE_FEATURES in blocks:
            features = dequantize(blocks[COARSE_FEATURES], blocks[COARSE_SCALES])
            coarse_logits = pixels.predict_out_of_fold(features)
            coarse_gain = pixels.cross_validate_mlp(coarse_logits) - baseline_iou
            if coarse_gain >= _MIN_COARSE_GAIN_FRACTION * gain:
                logits, head = coarse_logits, pixels.fit_linear_head(features, all_rows)
        return head | pixels.fit_mlp(logits, all_rows, _MLP_STEPS)


@dataclass(frozen=True)
class _PixelDataset:
    """The labeled pixels of all blocks. Methods take `features` and `logits` per block."""

    block_indices: np.ndarray  # each pixel's row in the table
    classes: np.ndarray
    filters: np.ndarray
    weights: np.ndarray  # inverse sampling rate of its stratum
    folds: np.ndarray
    class_areas: np.ndarray  # sum of `weights` per class

    @classmethod
    def from_table(cls, table: FeatureTable, class_names: list[str]) -> _PixelDataset | None:
        """Split by image, or else spatially. Return None unless every class is in two folds."""
        class_count = len(class_names)
        keys, inverse = np.unique(table["pixel_classes"], return_inverse=True)
        class_by_key = {hash_class_name(name): index for index, name in enumerate(class_names)}
        classes = np.array([class_by_key.get(key, -1) for key in keys.tolist()])[inverse]
        blocks, pixels = np.nonzero(classes >= 0)
        classes = classes[blocks, pixels]
        images = np.unique(table[IMAGE_KEY], return_inverse=True)[1]
        strata = images * (2 * class_count) + compute_strata(table)
        weights = (table[STRATUM_SIZE] / np.bincount(strata)[strata])[blocks]
        for folds in (images[blocks] % FOLD_COUNT, table["fold"][blocks]):
            counts = np.bincount(classes * FOLD_COUNT + folds, minlength=class_count * FOLD_COUNT)
            is_present = counts.reshape(-1, FOLD_COUNT) > 0
            if is_present.sum(axis=1).min() > 1 and is_present.any(axis=0).all():
                areas = np.bincount(classes, weights)
                return cls(blocks, classes, table["filters"][blocks, pixels], weights, folds, areas)
        return None

    def fit_linear_head(self, features: np.ndarray, rows: np.ndarray) -> Arrays:
        """Fit on the pixels in the mask `rows`, pooled into one row per block and class."""
        class_count = len(self.class_areas)
        pairs, inverse = np.unique(
            self.block_indices[rows] * class_count + self.classes[rows], return_inverse=True
        )
        blocks, classes = np.divmod(pairs, class_count)
        weights = np.bincount(inverse, self.weights[rows])
        class_weights, penalty = (
            self.class_areas**CLASS_AREA_EXPONENT,
            _compute_penalty(len(pairs)),
        )
        return _fit_linear_head(features[blocks], classes, weights, class_weights, penalty)

    def predict_out_of_fold(self, features: np.ndarray) -> np.ndarray:
        """Return (blocks, classes) logits that are as reliable as those of an unseen image."""
        logits = np.zeros((len(features), len(self.class_areas)), np.float32)
        heads = ordered_map(
            lambda fold: self.fit_linear_head(features, self.folds != fold), range(FOLD_COUNT)
        )
        for fold, head in enumerate(heads):
            rows = np.unique(self.block_indices[self.folds == fold])
            logits[rows] = compute_linear_scores(head, features[rows])
        return logits

    def fit_mlp(self, logits: np.ndarray, rows: np.ndarray, steps: int) -> Arrays:
        """Fit the MLP's residual logits by cross-entropy, on the pixels in the mask `rows`."""
        rng, areas = np.random.default_rng(0), self.class_areas
        importance = rows * self.weights * areas[self.classes] ** (CLASS_AREA_EXPONENT - 1)
        # The square root of the importance sets both the sampling rate and the loss weight.
        roots = np.sqrt(importance)
        sampled = rng.choice(len(rows), steps * _MLP_BATCH_SIZE, p=roots / roots.sum())
        loss_weights = (roots[sampled] / roots[sampled].mean()).astype(np.float32)[:, None]
        noise = _LOGIT_NOISE_STD * rng.standard_normal((len(sampled), len(areas)), np.float32)
        log_priors = _clamped_log_softmax(logits[self.block_indices[sampled]] + noise)
        classes = self.classes[sampled]

        def compute_gradient(outputs: np.ndarray, batch: np.ndarray) -> np.ndarray:
            errors = softmax(outputs + log_priors[batch])
            errors[np.arange(len(batch)), classes[batch]] -= 1
            return errors * loss_weights[batch]

        inputs = _make_mlp_inputs(jitter_chroma(self.filters[sampled], rng), log_priors)
        return fit_mlp(inputs, len(areas), compute_gradient, steps, rng)

    def cross_validate_mlp(self, logits: np.ndarray) -> float:
        """Return the mean IoU of MLPs on the pixels that they were not fitted on."""
        refined = _clamped_log_softmax(logits)[self.block_indices]
        mlps = ordered_map(
            lambda fold: self.fit_mlp(logits, self.folds != fold, _MLP_VALIDATION_STEPS),
            range(FOLD_COUNT),
        )
        for fold, mlp in enumerate(mlps):
            rows = self.folds == fold
            refined[rows] += predict_mlp(mlp, _make_mlp_inputs(self.filters[rows], refined[rows]))
        return self.evaluate_logits(refined)

    def evaluate_logits(self, pixel_logits: np.ndarray) -> float:
        """Return the weighted mean IoU of logits of shape (pixels, classes)."""
        predicted, count = pixel_logits.argmax(axis=1), len(self.class_areas)
        intersections = np.bincount(predicted, self.weights * (predicted == self.classes), count)
        predicted_areas = np.bincount(predicted, self.weights, count)
        return compute_mean_iou(intersections, self.class_areas, predicted_areas)


def _make_mlp_inputs(filters: np.ndarray, log_probabilities: np.ndarray) -> np.ndarray:
    return np.hstack([filters, np.exp(log_probabilities / 2)], dtype=np.float32)


def _clamped_log_softmax(logits: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(softmax(logits), np.float32(np.exp(MIN_LOG_PROBABILITY))))
