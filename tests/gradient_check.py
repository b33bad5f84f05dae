"""Checks handwritten gradients against central finite differences."""

import numpy as np
import pytest


def perturb_parameters(parameters, rng):
    return {name: array + rng.normal(0, 0.03, array.shape) for name, array in parameters.items()}


def assert_gradients_match(parameters, gradients, compute_loss, rng):
    for name, values in parameters.items():
        direction = 1e-7 * rng.normal(size=values.shape)
        values += direction
        above = compute_loss()
        values -= 2 * direction
        below = compute_loss()
        values += direction
        expected = pytest.approx((above - below) / 2, rel=1e-4, abs=1e-13)
        assert np.vdot(gradients[name], direction) == expected, name
