"""LLVM IR for the kernels: fused linear layers, attention, and the dispatcher that calls them.

Activations are quantized to uint8 with a scale and offset per token, so that a token with outliers
does not degrade the others. Weights are int8 with a scale per column. Increment
`jit.KERNELS_VERSION` after any change to the emitted code.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from operator import add
from typing import Any

import numpy as np
from llvmlite import ir
from scipy.special import ndtr

from sightword.methods.deep.kernels.ir_builder import (
    FLOAT32,
    INT8,
    INT32,
    INT64,
    LANE_COUNT,
    POINTER,
    Function,
    Operand,
    Pointer,
    Value,
    Variable,
)
from sightword.methods.deep.kernels.layout import (
    ACTIVATION_STEP_COUNT,
    CALL_FIELD_COUNT,
    DOT_LENGTH,
    HEAD_WIDTH,
    INT8_MAX,
    INTEGER_ARGUMENT_COUNT,
    LAYER_NORM_EPSILON,
    LINEAR_KERNELS,
    PANEL_COLUMNS,
    POINTER_ARGUMENT_COUNT,
    TILE_ROWS,
    UINT8_MAX,
    LinearOptions,
    Target,
    compute_packed_size,
    round_up,
)

_MIN_SCALE = 1e-12  # lower bound of a quantization scale, which is used as a divisor
_HEAD_OFFSETS = range(0, HEAD_WIDTH, LANE_COUNT)  # first channel of each vector in a head
_MASKED_LOGIT = -1e30  # attention logit of the columns that pad the keys
_GELU_CLAMP = 3.75  # beyond ± this, the normal CDF is treated as 0 or 1
_GELU_TERM_COUNT, _EXP2_TERM_COUNT = 7, 3  # give errors well below the 8-bit rounding error
_MIN_EXPONENT = -30.0  # arguments of the base-2 exponential are clamped to this
_MANTISSA_BITS = 23  # of float32
# A few tenths of a millisecond. After that, the awaited thread has probably been descheduled.
_MAX_SPIN_COUNT = 10_000

type _VectorLoader = Callable[[Value], Value]  # maps an index to the vector that starts there


def emit_kernels(module: Any, target: Target) -> None:
    """Add every kernel for `target`, and the dispatcher, to an llvmlite `ir.Module`."""
    for name, options in LINEAR_KERNELS.items():
        _emit_linear_kernel(module, target, name, options)
    _emit_attention_kernel(module, target)
    _emit_dispatcher(module)


class _QuantizedTile:
    """`TILE_ROWS` uint8 rows in `buffer`. A byte b represents `offsets[row] + scales[row] * b`."""

    def __init__(self, buffer: Pointer, depth: Operand) -> None:
        self.offsets, self.scales = buffer, buffer + TILE_ROWS
        self._data, self.depth = (buffer + LANE_COUNT).view(INT8), depth
        self.end = buffer + LANE_COUNT + depth * TILE_ROWS // DOT_LENGTH

    def get_row(self, row: Value) -> Pointer:
        return self._data + row * self.depth


class _PackedMatrix:
    """A view of `buffer` in the layout of `packing.pack_linear`."""

    def __init__(self, buffer: Pointer, columns: Value, depth: Value) -> None:
        self.columns, self.group_count = columns, depth // DOT_LENGTH
        self.scales, self.sums, self.biases = buffer, buffer + columns, buffer + columns * 2
        self._panels = (buffer + columns * 3).view(INT32)
        self.end = buffer + compute_packed_size(columns, depth)

    def get_panel(self, column: Value) -> Pointer:
        """Return the panel at `column`: (groups, PANEL_COLUMNS) int32s of four weights each."""
        return self._panels + column * self.group_count


def _emit_linear_kernel(module: Any, target: Target, name: str, options: LinearOptions) -> None:
    """Emit `name(inputs, layer, outputs, scratch, depth, columns, start_row, stop_row)`."""
    function = Function(module, name, POINTER_ARGUMENT_COUNT, INTEGER_ARGUMENT_COUNT)
    inputs, layer, outputs, scratch = function.pointers
    depth, columns, start_row, stop_row = function.integers
    tiles, matrix = [_QuantizedTile(scratch, depth)], _PackedMatrix(layer, columns, depth)
    if options.two_pass:
        tiles.append(_QuantizedTile(tiles[0].end, depth))
    for tile_start in function.range(start_row, stop_row, TILE_ROWS):
        for row in function.range(0, TILE_ROWS):
            source = inputs + (tile_start + row) * depth
            load: _VectorLoader = source.load_vector
            for tile in tiles:
                load = _quantize_row(load, tile, row)
            if options.layer_norm:
                _fold_layer_norm(source, tiles, row)
        for tile in tiles:
            is_residual = tile is not tiles[0]
            for tile_row, column, result in _multiply_tile(target, tile, matrix, not is_residual):
                index = (tile_start + tile_row) * columns + column
                if options.accumulate or is_residual:
                    result = outputs.load_vector(index) + result
                outputs[index] = (
                    _apply_gelu(result) if options.gelu and tile is tiles[-1] else result
                )
    function.builder.ret_void()


def _quantize_row(load: _VectorLoader, tile: _QuantizedTile, row: Value) -> _VectorLoader:
    """Quantize the values of `load` into `row` of `tile`. Returns a loader of the residual."""
    function = row.function
    minima, maxima = Variable(function.splat(0.0)), Variable(function.splat(0.0))
    for index in function.range(0, tile.depth, LANE_COUNT):
        values = load(index)
        minima.value, maxima.value = minima.value.minimum(values), maxima.value.maximum(values)
    low, high = minima.value.reduce(Value.minimum), maxima.value.reduce(Value.maximum)
    scale = ((high - low) * (1 / ACTIVATION_STEP_COUNT)).maximum(_MIN_SCALE)
    inverse_scale = scale.reciprocal()
    zero_point = (-low * inverse_scale).call_intrinsic("ceil")
    for index in function.range(0, tile.depth, LANE_COUNT):
        quantized = load(index).fma(inverse_scale, zero_point).round_to_int()
        tile.get_row(row)[index] = quantized.cast("trunc", INT8)
    tile.offsets[row], tile.scales[row] = -zero_point * scale, scale

    def load_residual(index: Value) -> Value:
        unrounded = load(index).fma(inverse_scale, zero_point)
        return (unrounded - unrounded.call_intrinsic("rint")) * scale

    return load_residual


def _fold_layer_norm(source: Pointer, tiles: list[_QuantizedTile], row: Value) -> None:
    """Layer-normalize the quantized `source` by changing only the offset and scale of `row`."""
    function, depth = source.function, source.function.to_value(tiles[0].depth)
    sums, squares = Variable(function.splat(0.0)), Variable(function.splat(0.0))
    for index in function.range(0, depth, LANE_COUNT):
        values = source.load_vector(index)
        sums.value, squares.value = sums.value + values, values.fma(values, squares.value)
    mean, mean_square = (total.value.reduce(add) / depth.to_float() for total in (sums, squares))
    variance = (mean_square - mean * mean).maximum(0.0)
    inverse_std = (variance + LAYER_NORM_EPSILON).call_intrinsic("sqrt").reciprocal()
    tiles[0].offsets[row] -= mean
    for tile in tiles:
        tile.offsets[row] *= inverse_std
        tile.scales[row] *= inverse_std


def _multiply_tile(
    target: Target, tile: _QuantizedTile, matrix: _PackedMatrix, add_bias: bool = True
) -> Iterator[tuple[int, Value, Value]]:
    """Emit `tile @ matrix`. Yields the row, first column and float32 values of each vector."""
    function = matrix.columns.function
    rows = [tile.get_row(function.to_value(row)).view(INT32) for row in range(TILE_ROWS)]
    keys = list(product(range(TILE_ROWS), range(target.panel_count)))
    for start in function.range(0, matrix.columns, target.panel_count * PANEL_COLUMNS):
        columns = [start + panel * PANEL_COLUMNS for panel in range(target.panel_count)]
        accumulators = {key: Variable(function.splat(0, INT32)) for key in keys}
        for group in function.range(0, matrix.group_count):
            weights = [matrix.get_panel(c).load_vector(group * PANEL_COLUMNS) for c in columns]
            for (row, panel), accumulator in accumulators.items():
                inputs = rows[row][group].splat()
                accumulator.value = _emit_vpdpbusd(
                    target, accumulator.value, inputs, weights[panel]
                )
        for panel, column in enumerate(columns):
            scales, sums, biases = (
                array.load_vector(column) for array in (matrix.scales, matrix.sums, matrix.biases)
            )
            for row in range(TILE_ROWS):
                scaled = accumulators[row, panel].value.to_float() * scales
                offset = sums.fma(tile.offsets[row], biases if add_bias else 0.0)
                yield row, column, scaled.fma(tile.scales[row], offset)


def _emit_vpdpbusd(target: Target, accumulator: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each lane of `accumulator` the dot product of that lane's four uint8s and int8s."""
    function, values = accumulator.function, (accumulator, unsigned, signed)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * target.lane_count}"
    registers = []
    for start in range(0, LANE_COUNT, target.lane_count):
        lanes = range(start, start + target.lane_count)
        operands = [function.shuffle(value.ir_value, value.ir_value, lanes) for value in values]
        registers.append(function.call(name, ir.VectorType(INT32, target.lane_count), operands))
    return Value(function, function.shuffle(registers[0], registers[-1], range(LANE_COUNT)))


def _emit_attention_kernel(module: Any, target: Target) -> None:
    """Emit `attend(qkv, unused, outputs, scratch, token_count, width, start_head, stop_head)`.

    A row of `qkv` holds one token's queries, keys and values. Logits are base-2 exponents. Queries
    are processed one tile at a time, so that the logits stay in the CPU cache.
    """
    function = Function(module, "attend", POINTER_ARGUMENT_COUNT, INTEGER_ARGUMENT_COUNT)
    qkv, _, outputs, scratch = function.pointers
    token_count, width, start_head, stop_head = function.integers
    stride, head_width = width * 3, function.to_value(HEAD_WIDTH)
    columns = round_up(token_count, target.panel_count * PANEL_COLUMNS)
    keys = _PackedMatrix(scratch, columns, head_width)
    values = _PackedMatrix(keys.end, head_width, round_up(token_count, DOT_LENGTH))
    logits = values.end
    buffer = logits + columns * TILE_ROWS  # used in turn for a key, the queries and the weights
    queries, weights = _QuantizedTile(buffer, HEAD_WIDTH), _QuantizedTile(buffer, columns)
    for head in function.range(start_head, stop_head):
        source, destination = qkv + head * HEAD_WIDTH, outputs + head * HEAD_WIDTH
        _pack_keys(source + width, stride, token_count, keys, buffer)
        _pack_values(source + width * 2, stride, token_count, values)
        for tile_start in function.range(0, token_count, TILE_ROWS):
            for row in function.range(0, TILE_ROWS):
                _quantize_row((source + (tile_start + row) * stride).load_vector, queries, row)
            for tile_row, column, vector in _multiply_tile(target, queries, keys):
                logits[columns * tile_row + column] = vector
            for row in function.range(0, TILE_ROWS):
                _quantize_softmax(logits + row * columns, token_count, weights, row)
            for tile_row, column, vector in _multiply_tile(target, weights, values):
                destination[(tile_start + tile_row) * width + column] = vector
    function.builder.ret_void()


def _quantize_softmax(
    logits: Pointer, token_count: Value, weights: _QuantizedTile, row: Value
) -> None:
    """Write the softmax of `logits` to `row` of `weights`, with the largest at full scale.

    The values are centered, so weight that is lost to rounding goes to their mean.
    """
    function = logits.function
    maxima, sums = Variable(function.splat(_MASKED_LOGIT)), Variable(function.splat(0.0))
    for index in function.range(0, token_count, LANE_COUNT):
        maxima.value = maxima.value.maximum(logits.load_vector(index))
    max_logit = maxima.value.reduce(Value.maximum)
    for index in function.range(0, token_count, LANE_COUNT):
        exponentials = _apply_exp2(logits.load_vector(index) - max_logit, ACTIVATION_STEP_COUNT)
        sums.value += exponentials
        weights.get_row(row)[index] = exponentials.round_to_int().cast("trunc", INT8)
    weights.offsets[row], weights.scales[row] = 0.0, sums.value.reduce(add).reciprocal()


def _pack_keys(
    source: Pointer, stride: Value, token_count: Value, keys: _PackedMatrix, buffer: Pointer
) -> None:
    """Pack one column per token, after subtracting the mean key, to which softmax is invariant."""
    function = source.function
    means = _compute_channel_means(source, stride, token_count)
    for token in function.range(0, token_count):
        key = source + token * stride
        vectors = [key.load_vector(i) - mean for i, mean in zip(_HEAD_OFFSETS, means, strict=True)]
        magnitudes = reduce(Value.maximum, (vector.call_intrinsic("fabs") for vector in vectors))
        scale = _compute_int8_scale(magnitudes.reduce(Value.maximum))
        quantized = [(vector * scale.reciprocal()).round_to_int() for vector in vectors]
        for channel, vector in zip(_HEAD_OFFSETS, quantized, strict=True):
            buffer.view(INT8)[channel] = vector.cast("trunc", INT8)
        column = keys.get_panel(token - token % PANEL_COLUMNS) + token % PANEL_COLUMNS
        for group in range(HEAD_WIDTH // DOT_LENGTH):
            column[group * PANEL_COLUMNS] = buffer.view(INT32)[group]
        keys.scales[token], keys.biases[token] = scale, 0.0
        keys.sums[token] = reduce(add, quantized).reduce(add).to_float() * scale
    for token in function.range(token_count, keys.columns):
        keys.scales[token], keys.sums[token], keys.biases[token] = 0.0, 0.0, _MASKED_LOGIT


def _pack_values(source: Pointer, stride: Value, token_count: Value, values: _PackedMatrix) -> None:
    """Pack one centered column per channel. The channel's mean becomes the column's bias."""
    function, means = source.function, _compute_channel_means(source, stride, token_count)
    for channel, mean in zip(_HEAD_OFFSETS, means, strict=True):
        max_magnitude = Variable(function.splat(0.0))
        for token in function.range(0, token_count):
            magnitude = (source.load_vector(token * stride + channel) - mean).call_intrinsic("fabs")
            max_magnitude.value = max_magnitude.value.maximum(magnitude)
        scale = _compute_int8_scale(max_magnitude.value)
        inverse_scale = scale.reciprocal()
        for group in function.range(0, values.group_count):
            packed = function.splat(0, INT32)
            for byte in range(DOT_LENGTH):
                # Padding repeats the last token, and gets an attention weight of zero.
                token = (group * DOT_LENGTH + byte).minimum(token_count - 1)
                centered = source.load_vector(token * stride + channel) - mean
                quantized = (centered * inverse_scale).round_to_int()
                packed |= (quantized & UINT8_MAX) << INT8.width * byte
            values.get_panel(function.to_value(channel))[group * PANEL_COLUMNS] = packed
        values.scales[channel], values.biases[channel] = scale, mean
        values.sums[channel] = function.splat(0.0)  # the attention weights have a zero offset


def _compute_channel_means(source: Pointer, stride: Value, token_count: Value) -> list[Value]:
    """Emit the mean over tokens of one head's channels, as a vector per `_HEAD_OFFSETS` item."""
    sums = [Variable(source.function.splat(0.0)) for _ in _HEAD_OFFSETS]
    for token in source.function.range(0, token_count):
        for channel, total in zip(_HEAD_OFFSETS, sums, strict=True):
            total.value += source.load_vector(token * stride + channel)
    return [total.value / token_count.to_float() for total in sums]


def _compute_int8_scale(max_magnitude: Value) -> Value:
    return (max_magnitude * (1 / INT8_MAX)).maximum(_MIN_SCALE)


def _apply_gelu(x: Value) -> Value:
    """Emit x · Φ(x), with Φ - 0.5 approximated by an odd polynomial."""
    nodes = _GELU_CLAMP * np.cos(np.linspace(0, np.pi / 2, 100, endpoint=False))
    weights = nodes.copy()
    weights[0] *= 1000  # an error at the clamp would grow linearly with x beyond it
    centered_cdf = (ndtr(nodes) - 0.5) / (2 * ndtr(_GELU_CLAMP) - 1)
    coefficients = np.polyfit(nodes**2, centered_cdf / nodes, _GELU_TERM_COUNT - 1, w=weights)
    clamped = x.maximum(-_GELU_CLAMP).minimum(_GELU_CLAMP)
    return x * _evaluate_polynomial(clamped * clamped, coefficients).fma(clamped, 0.5)


def _apply_exp2(exponent: Value, factor: float) -> Value:
    """Emit `factor * 2**exponent`, for `exponent` <= 0."""
    nodes = (1 + np.cos(np.linspace(0, np.pi, 100))) / 2
    coefficients = np.polyfit(nodes, factor * 2**nodes, _EXP2_TERM_COUNT - 1, w=2**-nodes)
    exponent = exponent.maximum(_MIN_EXPONENT)
    floor = exponent.call_intrinsic("floor")
    bits = _evaluate_polynomial(exponent - floor, coefficients).cast("bitcast", INT32)
    return (bits + (floor.cast("fptosi", INT32) << _MANTISSA_BITS)).cast("bitcast", FLOAT32)


def _evaluate_polynomial(x: Value, coefficients: np.ndarray) -> Value:
    """Emit Horner's method, for `coefficients` in descending order of degree."""
    result = x.function.splat(float(coefficients[0]))
    for coefficient in coefficients[1:]:
        result = result.fma(x, float(coefficient))
    return result


def _emit_dispatcher(module: Any) -> None:
    """Emit `run(calls, completed_count, next_call, call_count)`, which runs without the GIL.

    A record in `calls` holds a barrier count, a kernel's address, and the kernel's arguments. The
    call starts once `completed_count`, an atomic counter common to all threads, reaches the barrier
    count. After `_MAX_SPIN_COUNT` polls the function returns early. Calling it again resumes from
    the thread's own `next_call`.
    """
    function = Function(module, "run", pointer_count=3, integer_count=1)
    calls, completed_count, next_call = (pointer.view(INT64) for pointer in function.pointers)
    builder, pointers = function.builder, slice(POINTER_ARGUMENT_COUNT)
    for index in function.range(next_call[0], function.integers[0]):
        barrier_count, kernel, *arguments = (
            calls[index * CALL_FIELD_COUNT + field].ir_value for field in range(CALL_FIELD_COUNT)
        )
        ready_block = builder.append_basic_block()
        for _ in function.range(0, _MAX_SPIN_COUNT):
            count = builder.load_atomic(completed_count.ir_value, "acquire", align=8, typ=INT64)
            with builder.if_then(builder.icmp_signed(">=", count, barrier_count)):
                builder.branch(ready_block)
            function.call("llvm.x86.sse2.pause", ir.VoidType(), [])
        builder.ret_void()
        builder.position_at_end(ready_block)
        arguments[pointers] = [builder.inttoptr(value, POINTER) for value in arguments[pointers]]
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(kernel, signature.as_pointer()), arguments)
        builder.atomic_rmw("add", completed_count.ir_value, INT64(1), "release")
        next_call[0] = index + 1
    builder.ret_void()
