"""The dense head's forward pass: a small anchor-free network that regresses a box per sub-cell.

Its inputs are PCA components of the features, layout features of a linear patch classifier's map,
and objectness maps. Cells are too coarse to locate a boundary or separate small objects, so pixel
information is needed; objectness provides it in a form that a model can store without the image.

Cells pass a 1×1 and three residual 3×3 convolutions, are pixel-shuffled into 2×2 sub-cells, take
in the objectness, and pass one more residual convolution. Each sub-cell outputs its log distances
to the four sides of its object's box, a foreground logit, and one logit per class.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from sightword.classifiers.mlp import predict_mlp
from sightword.classifiers.scoring import Arrays, sigmoid, softmax
from sightword.features.pixel_filters import compute_pixel_features
from sightword.images.intensity import split_channel_groups
from sightword.runtime.jit import jit_compile
from sightword.tasks.detection import CELL_PIXELS, OBJECTNESS_CHANNELS, OBJECTNESS_PER_CELL

SUBCELLS = 2  # sub-cells per cell side
DISTANCE_CHANNELS, FOREGROUND_CHANNEL, CLASS_CHANNELS = slice(4), 4, slice(5, None)  # outputs
LOG_DISTANCE_RANGE = (-3, 5)  # 0.05 to 150 cells
DISTANCE_OFFSET_CELLS = 0.5  # added before a logarithm or a division, so that 0 is no singularity
DILATIONS = (1, 2, 4)  # of the residual convolutions on cells
# The network's inputs per cell besides the PCA components: see `run_network`.
EXTRA_INPUT_COUNT = 4 + OBJECTNESS_CHANNELS * OBJECTNESS_PER_CELL**2 + 8
_OBJECTNESS_MEAN = 0.3  # a typical value, subtracted to center the input
_CLASS_PRIOR_FLOOR = 0.02  # lets the network override the patch classifier
_MAX_LAYOUT_DISTANCE_CELLS = 48

type Tape = dict[str, np.ndarray]  # the layer inputs and ReLU masks that backpropagation needs


def predict_objectness(mlp: Arrays, pixels: np.ndarray) -> np.ndarray:
    """Return the objectness of each pixel: (height, width, OBJECTNESS_CHANNELS), in [0, 1]."""
    features = [compute_pixel_features(group) for group in split_channel_groups(pixels)]
    logits = predict_mlp(mlp, np.hstack(features) if features[1:] else features[0])
    return sigmoid(logits).reshape(*pixels.shape[:2], OBJECTNESS_CHANNELS)


def downsample_objectness(objectness: np.ndarray) -> np.ndarray:
    """Resize from `CELL_PIXELS` to `OBJECTNESS_PER_CELL` values per cell side."""
    size = tuple(side * OBJECTNESS_PER_CELL // CELL_PIXELS for side in objectness.shape[1::-1])
    return cv2.resize(objectness, size, interpolation=cv2.INTER_AREA)


def pool_patches(maps: np.ndarray, stride: int) -> np.ndarray:
    """Average-pool (rows, columns, channels) from patches to cells."""
    rows, columns = maps.shape[0] // stride, maps.shape[1] // stride
    return maps.reshape(rows, stride, columns, stride, -1).mean((1, 3)) if stride > 1 else maps


def run_ensemble(
    networks: Sequence[Arrays], inputs: np.ndarray, pca_dim: int, objectness: np.ndarray
) -> np.ndarray:
    """Average the outputs of `networks`.

    The channels of `inputs` are `pca_dim` components, then the patch logits for each network.
    """
    pca_components, all_logits = np.split(inputs, [pca_dim], axis=2)
    outputs = [
        run_network(network, pca_components, logits, objectness, is_mirrored=False)[0]
        for network, logits in zip(networks, np.split(all_logits, len(networks), 2), strict=True)
    ]
    return np.mean(outputs, axis=0)


def run_network(
    network: Arrays,
    pca_components: np.ndarray,
    logits: np.ndarray,
    objectness: np.ndarray,
    is_mirrored: bool,
) -> tuple[np.ndarray, Tape]:
    """Assemble the inputs, call `forward`, and add the patch classifier's log probabilities.

    `logits` are the patch classifier's, (rows, columns, classes + 1), with the background last.
    """
    probabilities = softmax(logits)
    objectness = 2 * (objectness - _OBJECTNESS_MEAN)
    inputs = np.concatenate(
        [
            pca_components,
            2 * (1 - probabilities[..., -1:]),
            2 * probabilities.max(axis=2, keepdims=True),
            # The constant 1 contrasts with the zero padding at the image border. The flag is
            # needed because a mirrored map still holds the features of the unmirrored image.
            np.broadcast_to(np.array([1, is_mirrored]), (*probabilities.shape[:2], 2)),
            space_to_depth(objectness, OBJECTNESS_PER_CELL),
            np.log(_compute_run_lengths(np.sqrt(probabilities)) + DISTANCE_OFFSET_CELLS),
            np.log(_compute_component_distances(probabilities.argmax(axis=2))),
        ],
        axis=2,
        dtype=np.float32,
    )
    outputs, tape = forward(network, inputs, objectness)
    priors = _upsample_bilinear_2x(probabilities[..., :-1])
    outputs[..., CLASS_CHANNELS] += np.log(priors + _CLASS_PRIOR_FLOOR)
    return outputs, tape


def forward(network: Arrays, inputs: np.ndarray, objectness: np.ndarray) -> tuple[np.ndarray, Tape]:
    """Map `inputs` (rows, columns, channels) to outputs (2 * rows, 2 * columns, 5 + classes).

    The layer names are the keys of the weights in the model file.
    """
    tape: Tape = {}

    def apply_linear(name: str, values: np.ndarray) -> np.ndarray:
        tape[name] = flat = values.reshape(-1, values.shape[2])
        outputs = flat @ network[name]
        outputs += network[f"{name}_bias"]
        return outputs.reshape(*values.shape[:2], -1)

    def apply_relu(name: str, values: np.ndarray) -> np.ndarray:
        tape[f"{name}_relu_mask"] = values > 0
        return np.maximum(values, 0)

    def apply_residual(name: str, values: np.ndarray, dilation: int) -> np.ndarray:
        tape[name] = taps = make_taps(apply_relu(name, values), dilation)
        weights = network[name].reshape(9, -1, values.shape[2])
        return values + convolve_taps(taps, weights, values.shape) + network[f"{name}_bias"]

    hidden = apply_linear("entry", inputs)
    for dilation in DILATIONS:
        hidden = apply_residual(f"cells{dilation}", hidden, dilation)
    hidden = _depth_to_space(apply_linear("shuffle", apply_relu("shuffle", hidden)), SUBCELLS)
    subcell_objectness = space_to_depth(objectness, OBJECTNESS_PER_CELL // SUBCELLS)
    hidden += apply_linear("cues", _unfold_3x3(subcell_objectness))
    outputs = apply_linear("exit", apply_relu("exit", apply_residual("subcells", hidden, 1)))
    outputs += apply_linear("shortcut", inputs).repeat(SUBCELLS, axis=0).repeat(SUBCELLS, axis=1)
    return outputs, tape


def space_to_depth(maps: np.ndarray, block_size: int) -> np.ndarray:
    """Move each square of `block_size` positions a side into the channel axis."""
    rows, columns = maps.shape[0] // block_size, maps.shape[1] // block_size
    blocks = maps.reshape(rows, block_size, columns, -1).transpose(0, 2, 1, 3)
    return blocks.reshape(rows, columns, -1)


def _depth_to_space(maps: np.ndarray, block_size: int) -> np.ndarray:
    rows, columns = maps.shape[:2]
    blocks = maps.reshape(rows, columns, block_size, -1).transpose(0, 2, 1, 3)
    return blocks.reshape(rows * block_size, columns * block_size, -1)


def make_taps(maps: np.ndarray, dilation: int) -> np.ndarray:
    """Return the nine shifted views of a 3×3 convolution's input: (3, 3, positions, channels).

    All share one zero-padded buffer, which unlike im2col's ninefold copy stays in the CPU cache.
    The positions are in row-major order, with `dilation` columns of padding after each row.
    """
    rows, columns, channels = maps.shape
    padded = np.zeros((rows + 2 * dilation + 2, columns + dilation, channels), maps.dtype)
    padded[dilation : dilation + rows, dilation:] = maps
    y_stride, x_stride, channel_stride = padded.strides
    strides = (y_stride * dilation, x_stride * dilation, x_stride, channel_stride)
    return np.lib.stride_tricks.as_strided(
        padded, (3, 3, rows * padded.shape[1], channels), strides
    )


def convolve_taps(taps: np.ndarray, weights: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Apply `weights` (9, inputs, outputs) to the `make_taps` of a map of `shape`."""
    outputs = taps[0, 0] @ weights[0]
    for index in range(1, 9):
        outputs += taps[divmod(index, 3)] @ weights[index]
    return outputs.reshape(shape[0], -1, weights.shape[2])[:, : shape[1]]


def _unfold_3x3(maps: np.ndarray) -> np.ndarray:
    """Return the zero-padded 3×3 neighborhoods (im2col), as (rows, columns, 9 * channels)."""
    rows, columns, channels = maps.shape
    taps = make_taps(maps, 1).reshape(3, 3, rows, columns + 1, channels)[:, :, :, :columns]
    return taps.transpose(2, 3, 0, 1, 4).reshape(rows, columns, -1)


def compute_cell_centers(shape: tuple[int, ...]) -> np.ndarray:
    """Return the center (x, y) of each position of a grid, as (rows, columns, 2) float32."""
    return np.indices(shape[:2], np.float32)[::-1].transpose(1, 2, 0) + 0.5


@jit_compile(fastmath=True)
def _upsample_bilinear_2x(maps: np.ndarray) -> np.ndarray:
    """Upsample from cells to sub-cells. `cv2.resize` accepts only 128 channels."""
    rows, columns, channels = maps.shape
    result = np.empty((SUBCELLS * rows, SUBCELLS * columns, channels), np.float32)
    for y in range(SUBCELLS * rows):
        row, far_row = y // 2, min(max(y // 2 + 2 * (y % 2) - 1, 0), rows - 1)
        for x in range(SUBCELLS * columns):
            column, far_column = x // 2, min(max(x // 2 + 2 * (x % 2) - 1, 0), columns - 1)
            for k in range(channels):
                near = 3 * maps[row, column, k] + maps[row, far_column, k]
                far = 3 * maps[far_row, column, k] + maps[far_row, far_column, k]
                result[y, x, k] = (3 * near + far) / 16
    return result


@jit_compile(fastmath=True)
def _compute_run_lengths(sqrt_probabilities: np.ndarray) -> np.ndarray:
    """Return the expected number of same-class cells to the left, top, right and bottom."""
    rows, columns, channels = sqrt_probabilities.shape
    lengths = np.zeros((rows, columns, 4), np.float32)
    for side, (dy, dx) in enumerate(((0, -1), (-1, 0), (0, 1), (1, 0))):
        for i in range(rows):
            y = i if dy <= 0 else rows - 1 - i
            for j in range(columns):
                x = j if dx <= 0 else columns - 1 - j
                if 0 <= y + dy < rows and 0 <= x + dx < columns:
                    overlap = 0.0  # the Bhattacharyya coefficient of the two distributions
                    for k in range(channels):
                        overlap += (
                            sqrt_probabilities[y, x, k] * sqrt_probabilities[y + dy, x + dx, k]
                        )
                    length = overlap**2 * (1 + lengths[y + dy, x + dx, side])
                    lengths[y, x, side] = min(length, _MAX_LAYOUT_DISTANCE_CELLS)
    return lengths


def _compute_component_distances(class_ids: np.ndarray) -> np.ndarray:
    """Return each cell's distances to the four sides of its connected component's box."""
    xywh = np.empty((*class_ids.shape, 4), np.float32)
    for class_id in np.unique(class_ids):
        mask = class_ids == class_id
        _, components, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        xywh[mask] = stats[components[mask], :4]
    left_top = compute_cell_centers(class_ids.shape) - xywh[..., :2]
    return np.minimum(np.dstack([left_top, xywh[..., 2:] - left_top]), _MAX_LAYOUT_DISTANCE_CELLS)
