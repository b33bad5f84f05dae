"""Memory layout, calling convention and CPU targets, common to the kernels and their callers.

A layer's *depth* is its number of inputs, and its *columns* are its outputs.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

TILE_ROWS = 6  # rows multiplied at once, so token arrays are padded to a multiple of this
PANEL_COLUMNS = 16  # columns in one panel of a packed matrix: one vector of int32 accumulators
DOT_LENGTH = 4  # bytes along the depth that one VNNI instruction multiplies and sums per lane
HEAD_WIDTH = 64  # channels per attention head
INT8_MAX, UINT8_MAX = 127, 255  # limits of quantized weights and of quantized activations
# Quantization steps over a row's range. One is spare, so that zero is exactly representable.
ACTIVATION_STEP_COUNT = UINT8_MAX - 1
LAYER_NORM_EPSILON = 1e-6  # added to the variance
HIGH_PRECISION_BLOCK = 0  # in uniform image areas, this block's MLP needs inputs of over 8 bits
POINTER_ARGUMENT_COUNT, INTEGER_ARGUMENT_COUNT = 4, 4  # the signature of every kernel
# int64 fields of a call record: the barrier count, the kernel's address, and its arguments.
CALL_FIELD_COUNT = 2 + POINTER_ARGUMENT_COUNT + INTEGER_ARGUMENT_COUNT

type Count = Any  # a Python int, or an `ir_builder.Value` that a kernel computes at run time


class Target(NamedTuple):
    """A CPU family for which the kernels can be compiled."""

    cpu: str  # LLVM's CPU name
    feature: str  # LLVM's name of the VNNI extension
    lane_count: int  # 32-bit lanes per register
    panel_count: int  # panels multiplied at once: as many as keep the accumulators in registers


TARGETS = (Target("x86-64-v4", "avx512vnni", 16, 4), Target("x86-64-v3", "avxvnni", 8, 1))


class LinearOptions(NamedTuple):
    """The operations that a linear kernel fuses with its matrix product."""

    layer_norm: bool = False  # normalize the inputs
    gelu: bool = False  # apply GELU to the outputs
    accumulate: bool = False  # add to the output buffer, as a residual connection
    two_pass: bool = False  # multiply again, by the quantization residual of the inputs


# The keys are symbol names in the cached object file.
LINEAR_KERNELS = {
    "project": LinearOptions(layer_norm=True),
    "expand": LinearOptions(layer_norm=True, gelu=True),
    "add": LinearOptions(accumulate=True),
    "expand_precisely": LinearOptions(layer_norm=True, gelu=True, two_pass=True),
    "add_precisely": LinearOptions(accumulate=True, two_pass=True),
}


def round_up(count: Count, multiple: int) -> Count:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return (count + (multiple - 1)) // multiple * multiple


def compute_packed_size(columns: Count, depth: Count) -> Count:
    """Return the size of a packed matrix, in float32 elements."""
    return columns * (depth // DOT_LENGTH + 3)


def compute_scratch_size(token_count: int, depth: int) -> int:
    """Return the float32 elements that one thread needs for attention or for a linear layer."""
    columns = round_up(token_count, PANEL_COLUMNS * max(target.panel_count for target in TARGETS))
    keys, values = (
        compute_packed_size(columns, HEAD_WIDTH),
        compute_packed_size(HEAD_WIDTH, columns),
    )
    tile = PANEL_COLUMNS + TILE_ROWS * max(columns, depth) // DOT_LENGTH
    return round_up(keys + values + TILE_ROWS * columns + 2 * tile, PANEL_COLUMNS)


def allocate_aligned(shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Return uninitialized float32 arrays aligned to cache lines, as split loads are slow."""
    sizes = [math.prod(shape) for shape in shapes]
    starts = [0, *accumulate(round_up(size, PANEL_COLUMNS) for size in sizes)]
    buffer = np.empty(starts.pop() + PANEL_COLUMNS, np.float32)
    buffer = buffer[-buffer.ctypes.data // buffer.itemsize % PANEL_COLUMNS :]
    extents = zip(starts, sizes, shapes, strict=True)
    return [buffer[start : start + size].reshape(shape) for start, size, shape in extents]
