"""Array functions that run on NumPy arrays and on the symbolic tensors of `export`.

`framing` and `scoring` call only the functions of an array's namespace, so the same code computes
the result of `inspect` and builds the exported graph. They must not branch on an array's values.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

_BLOCK_ROWS = 128  # so that their distances to a memory bank stay in the CPU cache

type Array = Any  # an `np.ndarray` or an `export.tensors.Tensor`


def get_namespace(array: Array) -> Any:
    """Return `numpy`, or the `export.array_namespace.TensorNamespace` of a symbolic tensor."""
    return array.__array_namespace__()


def map_row_blocks(function: Callable[[Array], Array], array: Array) -> Array:
    """Apply a row-wise `function` with bounded memory. A symbolic tensor is one block."""
    if not isinstance(array, np.ndarray):
        return function(array)
    starts = range(0, len(array), _BLOCK_ROWS)
    return np.concatenate([function(array[start : start + _BLOCK_ROWS]) for start in starts])


def compute_ramp(values: Array, start: Array, stop: Array) -> Array:
    """Map `start` to 0 and `stop` to 1 linearly, and clip to that range."""
    return get_namespace(values).clip((values - start) / (stop - start), 0, 1)


def gather(array: Array, positions: Array, axis: int) -> Array:
    """Select along `axis` at the non-negative float `positions`, rounded down."""
    xp = get_namespace(array)
    return xp.take(array, xp.astype(positions, np.int64), axis=axis)


def compute_squared_norms(vectors: Array) -> Array:
    """Return the squared L2 norms along the last axis."""
    return get_namespace(vectors).vecdot(vectors, vectors)


def compute_top_mean(values: Array, count: int) -> Array:
    """Return the mean of the `count` highest `values`, or of all if there are fewer."""
    xp = get_namespace(values)
    return xp.mean(xp.sort(xp.reshape(values, (-1,)))[-count:])
