"""Training one dense network: its samples, augmentation, loss and backward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from sightword.classifiers.mlp import AdamW, Muon, clip_gradients
from sightword.classifiers.scoring import Arrays, sigmoid, softmax
from sightword.images.geometry import compute_box_areas
from sightword.tasks.detection import OBJECTNESS_CHANNELS, OBJECTNESS_PER_CELL
from sightword.tasks.detection.dense_head import (
    CLASS_CHANNELS,
    DILATIONS,
    DISTANCE_CHANNELS,
    DISTANCE_OFFSET_CELLS,
    EXTRA_INPUT_COUNT,
    FOREGROUND_CHANNEL,
    LOG_DISTANCE_RANGE,
    SUBCELLS,
    Tape,
    convolve_taps,
    make_taps,
    pool_patches,
    run_network,
    space_to_depth,
)
from sightword.tasks.detection.heads import LinearMap
from sightword.tasks.detection.training_data import BACKGROUND_ID, IGNORE_ID, AnnotatedFeatureMap

_PCA_DIM = 96
_PCA_SAMPLE_COUNT = 6000  # patches
_PCA_WHITENING_EXPONENT = 0.25  # each component is divided by its variance to this power
_PCA_OUTPUT_STD = 0.3  # small, so that objectness and layout, which generalize better, dominate
_PSEUDO_BACKGROUND_PROBABILITY = 0.8  # above this, an unannotated cell counts as background

_CELL_WIDTH, _SUBCELL_WIDTH = 64, 32  # hidden channels
_INITIAL_LOG_DISTANCE, _INITIAL_CLASS_LOGIT = 0.7, -2.5  # output biases: 2 cells, and a low prior

_EPOCHS = 20  # passes over the cells, within _STEP_COUNT_RANGE
_STEP_COUNT_RANGE = (120, 400)
_OUTPUT_LAYERS = ("exit", "shortcut")  # AdamW trains these and the biases, and Muon the others
_ADAM_LEARNING_RATE, _MUON_LEARNING_RATE = 6e-3, 0.05
_WEIGHT_DECAY, _MAX_GRADIENT_NORM = 0.03, 3
_DROPOUT_RATE = 0.1  # of the PCA components, in each step
_CROP_AREA_CELLS, _MAX_CROP_SIDE_CELLS = 400, 32
_MAX_LOG_ZOOM, _MAX_LOG_STRETCH = 0.3, 0.15  # of the random scaling: isotropic, and per axis
_MAX_LOG_MAGNIFICATION, _MAX_MAGNIFIED_CELLS = 0.7, 8  # see `_compute_max_log_magnification`
_OBJECT_CROP_PROBABILITY = 0.5  # crops on objects, so that sparse objects and rare classes occur

_IOU_LOSS_WEIGHT, _DISTANCE_LOSS_WEIGHT = 2, 0.5
_CLASS_LOSS_WEIGHT, _FOREGROUND_LOSS_WEIGHT = 2, 0.5
_HUBER_DELTA = 0.1  # in log distance
_NEAR_SIDE_WEIGHT = 3  # sub-cells near a side dominate its vote, so their errors weigh more
_MIN_LOSS_NORMALIZER = 30  # positive sub-cells: keeps a nearly empty crop from dominating


@dataclass(frozen=True)
class DenseTrainingSample:
    """The inputs and targets of the dense network for one feature map."""

    pca_components: np.ndarray  # (rows, columns, components)
    logits: np.ndarray  # (rows, columns, classes + 1), from the patch classifier
    objectness: np.ndarray  # OBJECTNESS_PER_CELL values per cell side
    instance_ids: np.ndarray  # at the same resolution: indices into `boxes`, or a negative ID
    boxes: np.ndarray  # (objects, 4) in cells
    class_ids: np.ndarray  # (objects,)
    relative_scale: float = 1.0  # the scale of this map, over the current inference scale


def fit_pca(feature_maps: Sequence[AnnotatedFeatureMap]) -> LinearMap:
    """Fit a partially whitened PCA on a subsample of the patches."""
    stride = 1 + sum(item.instance_ids.size for item in feature_maps) // _PCA_SAMPLE_COUNT
    vectors = np.concatenate(
        [item.dequantize().reshape(item.instance_ids.size, -1)[::stride] for item in feature_maps]
    )
    mean = vectors.mean(axis=0)
    variances, axes = np.linalg.eigh((vectors - mean).T @ (vectors - mean) / len(vectors))
    variances = variances[::-1][:_PCA_DIM].clip(1e-4 * variances[-1] + 1e-12)
    gains = variances**-_PCA_WHITENING_EXPONENT
    output_std = np.mean(variances * gains**2) ** 0.5
    weights = axes[:, ::-1][:, :_PCA_DIM] * gains * _PCA_OUTPUT_STD / output_std
    return LinearMap(weights.astype(np.float32), (-mean @ weights).astype(np.float32))


def build_training_sample(
    feature_map: AnnotatedFeatureMap,
    pca: LinearMap,
    classifier: LinearMap,
    class_names: Sequence[str],
    stride: int,
    relative_scale: float,
    pseudo_label_background: bool,
) -> DenseTrainingSample:
    """Project a feature map to the network's inputs. Instances without a box are ignored.

    With `pseudo_label_background`, unannotated cells that `classifier` confidently predicts as
    background become background.
    """
    projection = LinearMap.from_stack([pca, classifier])
    inputs = pool_patches(feature_map.dequantize() @ projection.weights + projection.bias, stride)
    pca_components, logits = np.split(inputs, [len(pca.bias)], axis=2)
    indices = np.flatnonzero(feature_map.has_box)
    id_lookup = np.array(
        [IGNORE_ID] * len(feature_map.boxes) + [BACKGROUND_ID, IGNORE_ID], np.int16
    )
    id_lookup[indices] = range(len(indices))
    instance_ids = id_lookup[feature_map.fine_instance_ids]
    if pseudo_label_background:
        is_background = softmax(logits)[..., -1] > _PSEUDO_BACKGROUND_PROBABILITY
        is_background = is_background.repeat(OBJECTNESS_PER_CELL, 0).repeat(OBJECTNESS_PER_CELL, 1)
        instance_ids[is_background & (feature_map.fine_instance_ids == IGNORE_ID)] = BACKGROUND_ID
    return DenseTrainingSample(
        np.ascontiguousarray(pca_components),
        np.ascontiguousarray(logits),
        feature_map.dequantize_objectness(),
        instance_ids,
        feature_map.boxes[indices] / stride,
        np.array([class_names.index(name) for name, _ in feature_map.boxed_class_views], int),
        relative_scale,
    )


def fit_network(samples: Sequence[DenseTrainingSample], rng: np.random.Generator) -> Arrays:
    """Train one network, on one augmented crop per step."""
    cell_count = sum(
        sample.instance_ids.size / (OBJECTNESS_PER_CELL * sample.relative_scale) ** 2
        for sample in samples
    )
    step_count = int(np.clip(_EPOCHS * cell_count / _CROP_AREA_CELLS, *_STEP_COUNT_RANGE))
    pca_dim, class_count = samples[0].pca_components.shape[2], samples[0].logits.shape[2] - 1
    network = initialize_network(pca_dim + EXTRA_INPUT_COUNT, class_count, rng)
    hidden = {k: v for k, v in network.items() if v.ndim == 2 and k not in _OUTPUT_LAYERS}
    others = {k: v for k, v in network.items() if k not in hidden}
    optimizers = (
        Muon(hidden, step_count, _MUON_LEARNING_RATE, _WEIGHT_DECAY),
        AdamW(others, step_count, _ADAM_LEARNING_RATE, _WEIGHT_DECAY),
    )
    network |= others  # the views that AdamW updates
    max_log_magnification = _compute_max_log_magnification(samples)
    for _, sample in zip(range(step_count), _iter_shuffled(samples, rng), strict=False):
        is_mirrored = rng.random() < 0.5
        scale = sample.relative_scale / np.exp(rng.uniform(0, max_log_magnification))
        crop = sample_augmented_crop(replace(sample, relative_scale=scale), is_mirrored, rng)
        dropout_mask = (rng.random(pca_dim) > _DROPOUT_RATE) / np.float32(1 - _DROPOUT_RATE)
        outputs, tape = run_network(
            network, crop.pca_components * dropout_mask, crop.logits, crop.objectness, is_mirrored
        )
        _, gradient = compute_loss(outputs, crop.instance_ids, crop.boxes, crop.class_ids)
        gradients = backward(network, tape, gradient)
        clip_gradients(gradients, _MAX_GRADIENT_NORM)
        for optimizer in optimizers:
            optimizer.step(gradients)
    return network


def _compute_max_log_magnification(samples: Sequence[DenseTrainingSample]) -> float:
    """Return the range of a further random magnification: the interquartile range of log sizes.

    Where sizes vary, new images have objects larger than any in training, which the network would
    split into objects of the usual size. The median object stays under `_MAX_MAGNIFIED_CELLS`.
    """
    areas = np.concatenate([compute_box_areas(s.boxes / s.relative_scale) for s in samples])
    lower, median, upper = np.quantile(np.log(areas) / 2, [0.25, 0.5, 0.75])
    limit = min(np.log(_MAX_MAGNIFIED_CELLS) - median, _MAX_LOG_MAGNIFICATION)
    return float(max(min(upper - lower, limit), 0))


def _iter_shuffled[T](items: Sequence[T], rng: np.random.Generator) -> Iterator[T]:
    while True:
        yield from (items[index] for index in rng.permutation(len(items)))


def initialize_network(input_count: int, class_count: int, rng: np.random.Generator) -> Arrays:
    """Return random initial parameters for `dense_head.forward`."""

    def draw_weights(fan_in: int, fan_out: int, gain: float) -> np.ndarray:
        return rng.standard_normal((fan_in, fan_out), np.float32) * (gain / fan_in) ** 0.5

    objectness_input_count = 9 * OBJECTNESS_CHANNELS * (OBJECTNESS_PER_CELL // SUBCELLS) ** 2
    network = {
        "entry": draw_weights(input_count, _CELL_WIDTH, 1),
        **{f"cells{d}": draw_weights(9 * _CELL_WIDTH, _CELL_WIDTH, 0.5) for d in DILATIONS},
        "shuffle": draw_weights(_CELL_WIDTH, SUBCELLS**2 * _SUBCELL_WIDTH, 0.5),
        "cues": draw_weights(objectness_input_count, _SUBCELL_WIDTH, 1),
        "subcells": draw_weights(9 * _SUBCELL_WIDTH, _SUBCELL_WIDTH, 0.5),
        "exit": draw_weights(_SUBCELL_WIDTH, 5 + class_count, 0.003),
        "shortcut": draw_weights(input_count, 5 + class_count, 0),
    }
    network |= {f"{name}_bias": np.zeros_like(weights[0]) for name, weights in network.items()}
    network["exit_bias"][DISTANCE_CHANNELS] = _INITIAL_LOG_DISTANCE
    network["exit_bias"][CLASS_CHANNELS] = _INITIAL_CLASS_LOGIT
    return network


def backward(network: Arrays, tape: Tape, gradient: np.ndarray) -> Arrays:
    """Backpropagate the `gradient` of the outputs of `dense_head.forward` to each parameter."""
    gradients = {}

    def record_gradients(name: str, gradient: np.ndarray) -> np.ndarray:
        flat = gradient.reshape(-1, gradient.shape[2])
        gradients[name] = tape[name].T @ flat
        gradients[f"{name}_bias"] = np.ones(len(flat), flat.dtype) @ flat
        return flat

    def backward_linear(name: str, gradient: np.ndarray) -> np.ndarray:
        relu_mask = tape[f"{name}_relu_mask"]
        return (record_gradients(name, gradient) @ network[name].T).reshape(
            relu_mask.shape
        ) * relu_mask

    def backward_residual(name: str, gradient: np.ndarray, dilation: int) -> np.ndarray:
        taps, width = make_taps(gradient, dilation), gradient.shape[2]
        flat = taps[1, 1]  # `gradient` itself, with zeros at the positions of the padding
        gradients[name] = (tape[name].swapaxes(2, 3) @ flat).reshape(-1, width)
        gradients[f"{name}_bias"] = np.ones(len(flat), flat.dtype) @ flat
        flipped = network[name].reshape(9, width, width)[::-1].transpose(0, 2, 1)
        return gradient + convolve_taps(taps, flipped, gradient.shape) * tape[f"{name}_relu_mask"]

    subcells = (gradient[y::SUBCELLS, x::SUBCELLS] for y, x in np.ndindex(SUBCELLS, SUBCELLS))
    record_gradients("shortcut", np.asarray(sum(subcells)))
    gradient = backward_residual("subcells", backward_linear("exit", gradient), 1)
    record_gradients("cues", gradient)
    gradient = backward_linear("shuffle", space_to_depth(gradient, SUBCELLS))
    for dilation in reversed(DILATIONS):
        gradient = backward_residual(f"cells{dilation}", gradient, dilation)
    record_gradients("entry", gradient)
    return gradients


def sample_augmented_crop(
    sample: DenseTrainingSample, is_mirrored: bool, rng: np.random.Generator
) -> DenseTrainingSample:
    """Resample the maps into a randomly scaled crop. Its `instance_ids` are per sub-cell."""
    extent = np.array(sample.pca_components.shape[1::-1])
    log_zoom = rng.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM)
    log_stretch = rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH, 2)
    strides = sample.relative_scale * np.exp(log_zoom + log_stretch)  # source cells per crop cell
    # A crop should contain entire objects, or the network never sees both of their ends.
    boxes = sample.boxes
    object_size = np.median(boxes[:, 2:] - boxes[:, :2], axis=0) if len(boxes) else 0
    size = np.clip(1.5 * object_size / strides, _CROP_AREA_CELLS**0.5, _MAX_CROP_SIDE_CELLS)
    size = np.minimum(np.maximum(extent / strides, 1), size).astype(int)
    max_origin = np.maximum(extent - size * strides, 0)
    origin = rng.uniform(0, max_origin)
    if len(boxes) and rng.random() < _OBJECT_CROP_PROBABILITY:
        weights = 1 / np.bincount(sample.class_ids)[sample.class_ids]
        box = boxes[rng.choice(len(weights), p=weights / weights.sum())]
        center = (box[:2] + box[2:]) / 2
        origin = np.clip(center - rng.uniform(0.2, 0.8, 2) * size * strides, 0, max_origin)
    if is_mirrored:
        origin[0], strides[0] = origin[0] + size[0] * strides[0], -strides[0]

    def warp_fine_map(maps: np.ndarray, output_per_cell: int, interpolation: int) -> np.ndarray:
        scale = strides * OBJECTNESS_PER_CELL / output_per_cell
        matrix = np.column_stack([np.diag(scale), origin * OBJECTNESS_PER_CELL + scale / 2 - 0.5])
        flags, dsize = interpolation | cv2.WARP_INVERSE_MAP, (size * output_per_cell).tolist()
        return cv2.warpAffine(maps, matrix, dsize, flags=flags, borderMode=cv2.BORDER_REPLICATE)

    x_weights, y_weights = (
        _compute_lerp_weights(origin[i] + (np.arange(size[i]) + 0.5) * strides[i], extent[i])
        for i in (0, 1)
    )

    def resample_cells(maps: np.ndarray) -> np.ndarray:
        rows = y_weights @ maps.reshape(len(maps), -1)
        return x_weights @ rows.reshape(len(y_weights), *maps.shape[1:])

    corners = ((boxes.reshape(-1, 2, 2) - origin) / strides).clip(0, size)
    return DenseTrainingSample(
        resample_cells(sample.pca_components),
        resample_cells(sample.logits),
        warp_fine_map(sample.objectness, OBJECTNESS_PER_CELL, cv2.INTER_LINEAR),
        warp_fine_map(sample.instance_ids, SUBCELLS, cv2.INTER_NEAREST),
        np.sort(corners, axis=1).reshape(-1, 4),
        sample.class_ids,
    )


def _compute_lerp_weights(positions: np.ndarray, length: int) -> np.ndarray:
    """Return linear interpolation weights (positions, length) for cells centered at i + 0.5."""
    offsets = (positions - 0.5).clip(0, length - 1)[:, None] - np.arange(length)
    return np.maximum(1 - np.abs(offsets), 0).astype(np.float32)


def compute_loss(
    outputs: np.ndarray,
    instance_ids: np.ndarray,
    boxes: np.ndarray,
    class_ids: np.ndarray,
    quality_targets: np.ndarray | None = None,
) -> tuple[float, np.ndarray]:
    """Return the loss and its gradient by `outputs`.

    Boxes, in cells, get an IoU loss and a Huber loss on log distances; the foreground gets binary
    cross-entropy; classes get the quality focal loss. Its target is the IoU of the predicted box,
    without a gradient, unless `quality_targets` fix it for a gradient check.
    """
    ys, xs = np.nonzero(instance_ids >= 0)
    positive_ids = instance_ids[ys, xs]
    # An object's total weight grows with the square root of its area.
    weights = np.bincount(positive_ids)[positive_ids].astype(outputs.dtype) ** -0.5
    weights *= len(weights) / max(weights.sum(), 1e-9)
    centers = (np.column_stack([xs, ys]) + 0.5) / SUBCELLS
    distances = np.hstack([centers - boxes[positive_ids, :2], boxes[positive_ids, 2:] - centers])
    box_losses, box_gradients, ious = _compute_box_loss(
        outputs[ys, xs, DISTANCE_CHANNELS], distances.clip(0.05).astype(outputs.dtype)
    )

    gradient = np.zeros_like(outputs)
    gradient[ys, xs, DISTANCE_CHANNELS] = box_gradients * weights[:, None]
    is_labeled = (instance_ids != IGNORE_ID).astype(outputs.dtype)
    foreground_logits, is_foreground = outputs[..., FOREGROUND_CHANNEL], instance_ids >= 0
    gradient[..., FOREGROUND_CHANNEL] = (
        _FOREGROUND_LOSS_WEIGHT * is_labeled * (sigmoid(foreground_logits) - is_foreground)
    )
    foreground_loss = np.vdot(is_labeled, _compute_cross_entropy(foreground_logits, is_foreground))
    loss = box_losses @ weights + _FOREGROUND_LOSS_WEIGHT * foreground_loss

    logits = np.ascontiguousarray(outputs[..., CLASS_CHANNELS])
    targets, class_weights = np.zeros_like(logits), is_labeled[..., None] * _CLASS_LOSS_WEIGHT
    targets[ys, xs, class_ids[positive_ids]] = ious if quality_targets is None else quality_targets
    class_weights[ys, xs, 0] *= weights
    probabilities, entropies = sigmoid(logits), _compute_cross_entropy(logits, targets)
    errors = probabilities - targets
    weighted_errors = class_weights * errors
    gradient[..., CLASS_CHANNELS] = weighted_errors * (
        errors * errors + 2 * probabilities * (1 - probabilities) * entropies
    )
    loss += np.vdot(weighted_errors * errors, entropies)
    normalizer = max(len(positive_ids), _MIN_LOSS_NORMALIZER)
    return float(loss) / normalizer, gradient / normalizer


def _compute_cross_entropy(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    softplus = np.maximum(logits, 0) + np.log(1 + np.exp(-np.minimum(np.abs(logits), 30)))
    return softplus - targets * logits


def _compute_box_loss(
    log_distances: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the loss, its gradient and the IoU, for (N, 4) left, top, right, bottom distances."""
    distances = np.exp(log_distances.clip(*LOG_DISTANCE_RANGE))

    def compute_side_lengths(ltrb: np.ndarray) -> np.ndarray:
        """Return (height, width, height, width): the derivative of the area by each distance."""
        return np.tile((ltrb[:, :2] + ltrb[:, 2:])[:, ::-1], 2)

    inner, predicted, true = map(
        compute_side_lengths, (np.minimum(distances, targets), distances, targets)
    )
    intersection = inner[:, 0] * inner[:, 1]
    union = predicted[:, 0] * predicted[:, 1] + true[:, 0] * true[:, 1] - intersection
    ious = intersection / union
    d_intersection = inner * (distances < targets)
    d_iou = (d_intersection - ious[:, None] * (predicted - d_intersection)) / union[:, None]

    errors = np.log((distances + DISTANCE_OFFSET_CELLS) / (targets + DISTANCE_OFFSET_CELLS))
    d_huber = (errors / _HUBER_DELTA).clip(-1, 1)
    weights = _DISTANCE_LOSS_WEIGHT * (1 + _NEAR_SIDE_WEIGHT / (targets + DISTANCE_OFFSET_CELLS))
    huber_losses = (weights * d_huber * (errors - _HUBER_DELTA * d_huber / 2)).sum(1)
    gradients = distances * (
        weights * d_huber / (distances + DISTANCE_OFFSET_CELLS) - _IOU_LOSS_WEIGHT * d_iou
    )
    return _IOU_LOSS_WEIGHT * (1 - ious) + huber_losses, gradients, ious
