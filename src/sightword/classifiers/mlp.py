"""A multilayer perceptron (MLP) with two hidden ReLU layers, and two optimizers, in NumPy.

An MLP is a dict with the keys "weights0", "bias0", ..., "bias2", which model files store.
"""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.runtime.progress import check_cancelled

_ADAM_BETA1, _ADAM_BETA2 = 0.9, 0.99  # decay rates of the first and second moments
_MUON_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Muon's: the steepest slope at 0
_NEWTON_SCHULZ_ITERATIONS = 4  # raises singular values from 1/200 of the largest to about 1
_WARMUP_FRACTION, _DECAY_FRACTION = 0.06, 0.7  # of the steps, in the learning rate schedule
_HIDDEN_UNIT_COUNT = 32
_BATCH_SIZE = 512  # samples per training step
_LEARNING_RATE, _WEIGHT_DECAY = 0.015, 0.01  # of AdamW in `fit_mlp`
_CHUNK_SIZE = 4096  # samples per inference call, so that the activations stay in the CPU cache

# Maps a batch's outputs (batch, outputs) and sample indices to d(loss) / d(outputs).
type LossGradient = Callable[[np.ndarray, np.ndarray], np.ndarray]


class AdamW:
    """AdamW with a trapezoidal learning rate: linear warmup, a plateau, and linear decay.

    Args:
        parameters: The arrays to optimize. The dict's values are replaced by views that `step`
            updates in place.
        step_count: Total number of steps in the schedule.
        learning_rate: Peak learning rate.
        weight_decay: Decoupled weight decay, relative to the learning rate.
    """

    def __init__(
        self,
        parameters: Arrays,
        step_count: int,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        self._step_count, self._learning_rate = step_count, learning_rate
        self._weight_decay = weight_decay
        self._names, self._step = list(parameters), 0
        # All parameters become views of one vector, so that a step is a few vectorized operations.
        self._values = np.concatenate([array.ravel() for array in parameters.values()])
        ends = np.cumsum([array.size for array in parameters.values()])
        for name, view in zip(self._names, np.split(self._values, ends[:-1]), strict=True):
            parameters[name] = view.reshape(parameters[name].shape)
        self._moment1, self._moment2 = np.zeros_like(self._values), np.zeros_like(self._values)

    def step(self, gradients: Arrays) -> None:
        """Update the parameters in place.

        Args:
            gradients: The gradient of the loss, with the keys and shapes of the parameters.
        """
        check_cancelled()
        self._step += 1
        rate = self._learning_rate * _compute_schedule_factor(self._step, self._step_count)
        gradient = np.concatenate([gradients[name].ravel() for name in self._names])
        self._moment1 += (1 - _ADAM_BETA1) * (gradient - self._moment1)
        gradient *= gradient
        # 1e-16 keeps the second moments of unused weights from becoming subnormal, which is slow.
        self._moment2 += (1 - _ADAM_BETA2) * (gradient + 1e-16 - self._moment2)
        bias_correction = math.sqrt(1 - _ADAM_BETA2**self._step) / (1 - _ADAM_BETA1**self._step)
        self._values *= 1 - rate * self._weight_decay
        self._values -= rate * bias_correction * self._moment1 / np.sqrt(self._moment2)


class Muon:
    """Nesterov momentum with orthogonalized updates (Jordan et al. 2024), for weight matrices.

    It trains a small convolutional network in about a third of the steps that AdamW needs.

    Args:
        parameters: The matrices that `step` updates in place.
        step_count: Total number of steps in the schedule, which is that of `AdamW`.
        learning_rate: Peak spectral norm of an update.
        weight_decay: Decoupled weight decay, relative to the learning rate.
    """

    def __init__(
        self, parameters: Arrays, step_count: int, learning_rate: float, weight_decay: float
    ) -> None:
        self._parameters, self._step, self._step_count = parameters, 0, step_count
        self._learning_rate, self._weight_decay = learning_rate, weight_decay
        self._momenta = {name: np.zeros_like(matrix) for name, matrix in parameters.items()}

    def step(self, gradients: Arrays) -> None:
        """Update the parameters in place.

        Args:
            gradients: The gradient of the loss, with the keys and shapes of the parameters.
        """
        self._step += 1
        rate = self._learning_rate * _compute_schedule_factor(self._step, self._step_count)
        for name, matrix in self._parameters.items():
            momentum = self._momenta[name]
            momentum *= _MUON_MOMENTUM
            momentum += gradients[name]
            matrix *= 1 - rate * self._weight_decay
            matrix -= rate * orthogonalize_matrix(gradients[name] + _MUON_MOMENTUM * momentum)


def orthogonalize_matrix(matrix: np.ndarray) -> np.ndarray:
    """Move the singular values of `matrix` to about 1, by Newton-Schulz on its Gram matrix."""
    if matrix.shape[0] < matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    gram = matrix.T @ matrix
    norm = float(np.linalg.norm(gram)) + 1e-20  # at least the largest eigenvalue
    gram /= norm
    identity = np.eye(len(gram), dtype=gram.dtype)
    transform, (a, b, c) = identity / math.sqrt(norm), _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        factor = a * identity + b * gram + c * gram @ gram
        transform, gram = transform @ factor, factor @ gram @ factor
    return matrix @ transform


def clip_gradients(gradients: Arrays, max_norm: float) -> None:
    """Scale `gradients` in place, so that their global L2 norm is at most `max_norm`."""
    norm = math.sqrt(sum(np.vdot(gradient, gradient) for gradient in gradients.values()))
    if norm > max_norm:
        for gradient in gradients.values():
            gradient *= max_norm / norm


def _compute_schedule_factor(step: int, step_count: int) -> float:
    progress = step / step_count
    return min(progress / _WARMUP_FRACTION, 1, (1 - progress + 1 / step_count) / _DECAY_FRACTION)


def predict_mlp(mlp: Arrays, inputs: np.ndarray) -> np.ndarray:
    """Run an MLP on feature vectors.

    Args:
        mlp: The result of `fit_mlp`.
        inputs: Shape (samples, inputs).

    Returns:
        The linear outputs of the last layer, shape (samples, outputs).
    """
    starts = range(0, max(len(inputs), 1), _CHUNK_SIZE)
    return np.concatenate([forward(mlp, inputs[i : i + _CHUNK_SIZE])[-1] for i in starts])


def predict_mlp_planes(mlp: Arrays, plane_groups: Sequence[np.ndarray]) -> np.ndarray:
    """Run an MLP on every pixel of a channels-first image.

    Args:
        mlp: The result of `fit_mlp`.
        plane_groups: float32 arrays of shape (channels, height, width). The inputs are their
            concatenation along the first axis.

    Returns:
        float32 outputs, shape (outputs, height, width).
    """
    _, height, width = plane_groups[0].shape
    outputs = np.empty((len(mlp["bias2"]), height, width), np.float32)
    # Each bias is a last matrix column, multiplied by an extra input of ones.
    matrices = [np.column_stack([mlp[f"weights{n}"].T, mlp[f"bias{n}"]]) for n in range(3)]
    row_count = max(_CHUNK_SIZE // width, 1)
    for top in range(0, height, row_count):
        strips = [group[:, top : top + row_count] for group in plane_groups]
        values = np.concatenate([*strips, np.ones_like(strips[0][:1])])
        values = values.reshape(len(values), -1)
        for matrix in matrices[:2]:
            hidden = np.empty((len(matrix) + 1, values.shape[1]), np.float32)
            np.matmul(matrix, values, out=hidden[:-1])
            hidden[-1] = 1
            values = cv2.max(hidden, 0, dst=hidden)
        outputs[:, top : top + row_count] = (matrices[2] @ values).reshape(len(outputs), -1, width)
    return outputs


def forward(mlp: Arrays, inputs: np.ndarray) -> list[np.ndarray]:
    """Return the activations for `inputs`: the input of each layer, then the outputs."""
    activations = [inputs]
    for index in range(3):
        values = activations[-1] @ mlp[f"weights{index}"]
        values += mlp[f"bias{index}"]
        activations.append(np.maximum(values, 0, out=values) if index < 2 else values)
    return activations


def backward(mlp: Arrays, activations: list[np.ndarray], delta: np.ndarray) -> Arrays:
    """Backpropagate `delta`, the gradient at the outputs, and return the parameter gradients."""
    gradients = {}
    for index in (2, 1, 0):
        gradients[f"weights{index}"] = activations[index].T @ delta
        gradients[f"bias{index}"] = delta.sum(axis=0)
        if index:
            delta = (delta @ mlp[f"weights{index}"].T) * (activations[index] > 0)
    return gradients


def initialize_mlp(input_count: int, output_count: int, rng: np.random.Generator) -> Arrays:
    """Return an MLP with He-initialized hidden layers and a near-zero output layer."""
    mlp, width = {}, _HIDDEN_UNIT_COUNT
    for index, shape in enumerate(((input_count, width), (width, width), (width, output_count))):
        std = (2 / shape[0]) ** 0.5 if index < 2 else 0.01
        mlp[f"weights{index}"] = std * rng.standard_normal(shape, np.float32)
        mlp[f"bias{index}"] = np.zeros(shape[1], np.float32)
    return mlp


def fit_mlp(
    inputs: np.ndarray,
    output_count: int,
    loss_gradient: LossGradient,
    step_count: int,
    rng: np.random.Generator,
) -> Arrays:
    """Train an MLP on standardized inputs, then fold the standardization into its first layer.

    Args:
        inputs: float32 training samples, shape (samples, inputs).
        output_count: Width of the output layer.
        loss_gradient: Maps a batch's outputs and sample indices to the gradient of each sample's
            loss, shape (batch, outputs).
        step_count: Number of minibatch steps.
        rng: Source of the initial weights and the minibatches.

    Returns:
        An MLP that takes unstandardized inputs.
    """
    mean, std = inputs.mean(axis=0), inputs.std(axis=0)
    std += 0.1 * np.median(std) + 1e-6  # so that a constant input is not amplified
    inputs = (inputs - mean) / std
    mlp = initialize_mlp(inputs.shape[1], output_count, rng)
    optimizer = AdamW(mlp, step_count, _LEARNING_RATE, _WEIGHT_DECAY)
    for batch in rng.integers(len(inputs), size=(step_count, _BATCH_SIZE)):
        activations = forward(mlp, inputs[batch])
        delta = loss_gradient(activations[-1], batch) / _BATCH_SIZE
        optimizer.step(backward(mlp, activations, delta))
    weights = mlp["weights0"] / std[:, None]
    return mlp | {"weights0": weights, "bias0": mlp["bias0"] - mean @ weights}
