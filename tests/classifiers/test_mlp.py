"""The MLP's gradients and its optimizer."""

import numpy as np
import pytest
from gradient_check import assert_gradients_match, perturb_parameters

from sightword.classifiers import mlp
from sightword.classifiers.mlp import AdamW


def test_backward_mlp_matches_finite_differences():
    rng = np.random.default_rng(0)
    parameters, inputs = (
        perturb_parameters(mlp.initialize_mlp(5, 3, rng), rng),
        rng.normal(size=(9, 5)),
    )
    layers = mlp.forward(parameters, inputs)
    gradients = mlp.backward(parameters, layers, 2 * layers[-1])
    assert_gradients_match(
        parameters,
        gradients,
        lambda: (mlp.forward(parameters, inputs)[-1] ** 2).sum(),
        rng,
    )


def test_adamw_ill_conditioned_quadratic_reaches_minimum():
    parameters, curvatures = {"x": np.zeros(3, np.float32)}, np.float32([1, 100, 0.01])
    optimizer = AdamW(parameters, 400, learning_rate=0.1, weight_decay=0)
    for _ in range(400):
        optimizer.step({"x": curvatures * (parameters["x"] - np.float32([1, -2, 3]))})
    assert parameters["x"] == pytest.approx([1, -2, 3], abs=0.01)


@pytest.mark.parametrize("shape", [(200, 32), (16, 64)])
def test_orthogonalize_matrix_keeps_singular_vectors_and_equalizes_values(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    matrix = (left * np.geomspace(30, 1, min(shape)) @ right).astype(np.float32)
    diagonal = left.T @ mlp.orthogonalize_matrix(matrix) @ right.T
    assert diagonal == pytest.approx(np.diag(np.diag(diagonal)), abs=1e-2)
    assert np.diag(diagonal) == pytest.approx(1, abs=0.35)
