"""The `deep` encoder in standard ONNX operators, with tiling for images of any size."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sightword.export.image_ops import resize, resize_bicubic
from sightword.export.tensors import Graph, Tensor, concatenate, l2_normalize, stack
from sightword.features.extractor import TILE_BLEND_PATCHES, FeatureExtractor, compute_tile_overlap
from sightword.features.scale import compute_tile_size
from sightword.methods.deep.backbone import PATCH_SIZE
from sightword.methods.deep.graph import Weights, add_backbone
from sightword.methods.deep.kernels.layout import HEAD_WIDTH
from sightword.methods.deep.method import CONTEXT_INVERSE_TEMPERATURE
from sightword.runtime.graph_builder import GraphBuilder, Value, quantize_weights


class GraphEncoder:
    """Adds the backbone's nodes to a graph on each call. Its weights are stored only once.

    With `early_exit`, it gives the features of `EarlyLayerEncoder`.
    """

    def __init__(
        self, graph: Graph, extractor: FeatureExtractor, weights: Weights, early_exit: bool = False
    ) -> None:
        self.extractor, self._graph, self._early_exit = extractor, graph, early_exit
        quantize = extractor.encoder.settings["precision"] == "int8"
        self._builder = _StandardOpsBuilder(graph, weights, quantize)
        self._positions = weights["embeddings.position_embeddings"][0]

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalized patch tokens (rows, columns, channels), and the class token.

        The sides of `pixels` must be multiples of `PATCH_SIZE`.
        """
        shape, width = pixels.get_shape(0, 1) / PATCH_SIZE, self._positions.shape[1]
        patches = pixels.reshape(shape[0], PATCH_SIZE, shape[1], -1).transpose(0, 2, 1, 3)
        patches = patches.reshape(1, -1, 3 * PATCH_SIZE**2)
        side = round((len(self._positions) - 1) ** 0.5)
        positions = pixels.new_tensor(self._positions[1:].reshape(side, side, width))
        positions = resize_bicubic(positions, shape).reshape(-1, width)
        positions = concatenate([pixels.new_tensor(self._positions[:1]), positions], 0)
        names = add_backbone(self._builder, patches.name, positions.name, self._early_exit)
        layers = [l2_normalize(self._graph.make_tensor(np.float32, name)[0]) for name in names]
        tokens = concatenate(layers, 1)
        return tokens.slice(1, tokens.get_shape(0)).reshape(shape, width * len(layers)), tokens[0]

    def project_feature_map(
        self, pixels: Tensor, shape: Tensor, projection: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Encode `pixels` in tiles, to `shape` (rows, columns), and blend their `projection`s."""
        geometry, resized = self.extractor.geometry, resize(pixels, shape * PATCH_SIZE)
        overlap = compute_tile_overlap(geometry.tile_margin)
        tile_size = compute_tile_size(geometry, self.extractor.scale_config)
        counts = ((shape - overlap) / (tile_size - overlap)).ceil().maximum(1)
        counts = counts.where(shape.reduce("Prod") > geometry.tile_size**2, 1)
        sides = ((shape + (counts - 1) * overlap) / counts).ceil().minimum(shape)

        def add_tile(index: Tensor, total: Tensor) -> Tensor:
            row = ((index + 0.5) / counts[1]).floor()
            position = stack([row, index - row * counts[1]], 0)
            starts = (position * (shape - sides) / (counts - 1).maximum(1)).round()
            remainders, tile, ramps = shape - starts - sides, resized, []
            for axis in range(2):
                tile = tile.slice(
                    starts[axis] * PATCH_SIZE, (starts + sides)[axis] * PATCH_SIZE, axis
                )
                span = sides[axis], starts[axis], remainders[axis]
                ramps.append(_compute_blend_weights(*span, geometry.tile_margin))
            weights = ramps[0].reshape(-1, 1, 1) * ramps[1].reshape(-1, 1)
            # The last channel accumulates the weights, for the final normalization.
            weighted = concatenate([projection(self.encode(tile)[0]) * weights, weights], 2)
            return total + weighted.op("Pad", shape.new_indices(starts, 0, remainders, 0))

        tile_count, zeros = counts.reduce("Prod"), shape.new_tensor(np.zeros((1, 1, 1)))
        total = self._graph.add_loop(tile_count, zeros, add_tile)
        return total.slice(0, -1, axis=2) / total.take([-1], 2)


def add_context(feature_map: Tensor) -> Tensor:
    """Append context channels as `DeepEncoder.add_context` does."""
    shape = feature_map.get_shape(0, 1)
    keys = feature_map.slice(0, shape[0], 0, step=2).slice(0, shape[1], 1, step=2)
    keys = keys.reshape(-1, feature_map.get_shape(2))
    context = (feature_map @ (CONTEXT_INVERSE_TEMPERATURE * keys).transpose(1, 0)).softmax() @ keys
    means = feature_map
    for axis in range(2):
        indices = shape[axis].arange()
        before, after = (means.take((indices + n).clip(0, shape[axis] - 1), axis) for n in (-1, 1))
        means = (before + means + after) / 3
    return concatenate([feature_map, context + means], 2)


def _compute_blend_weights(side: Tensor, before: Tensor, after: Tensor, margin: int) -> Tensor:
    """Return `compute_tile_spans`' weights for a tile with `before` and `after` patches outside."""
    rising = ((side.arange() - margin + 1) / TILE_BLEND_PATCHES).clip(0, 1)
    falling = rising[side - 1 - side.arange()]
    return rising.where(before > 0, 1) * falling.where(after > 0, 1)


class _StandardOpsBuilder(GraphBuilder):
    """A builder without ONNX Runtime's contrib operators.

    Weights may be stored as int8, but are multiplied as float32, on which all runtimes agree.
    """

    def __init__(self, graph: Graph, weights: Weights, quantize: bool) -> None:
        super().__init__(weights, quantize)
        self._graph = graph
        self._dequantized: dict[tuple[str, str], Tensor] = {}

    def op(self, op_type: str, *inputs: Value, **attributes: Any) -> str:
        first, *others = map(self._to_tensor, inputs)
        return first.op(op_type, *others, **attributes).name

    def gelu(self, x: str) -> str:
        values = self._to_tensor(x)
        return (values * ((values / 2**0.5).op("Erf") + 1) * 0.5).name

    def attention(self, queries: Value, keys: Value, values: Value, head_count: int) -> str:
        inputs = map(self._to_tensor, (queries, keys, values))
        q, k, v = (tensor.reshape(-1, head_count, HEAD_WIDTH) for tensor in inputs)
        logits = (q * HEAD_WIDTH**-0.5).transpose(1, 0, 2) @ k.transpose(1, 2, 0)
        attended = logits.softmax() @ v.transpose(1, 0, 2)
        return attended.transpose(1, 0, 2).reshape(1, -1, head_count * HEAD_WIDTH).name

    def linear(self, x: str, weight: np.ndarray, bias: np.ndarray) -> str:
        if not self.quantize:
            return self.float_linear(x, weight, bias)
        int8_weight, column_scales = quantize_weights(weight)
        quantized, scales = map(self._graph.add_constant, (int8_weight.T, column_scales))
        if (key := (quantized.name, scales.name)) not in self._dequantized:
            self._dequantized[key] = self._graph.hoist_nodes(lambda: quantized.to_float() * scales)
        return (self._to_tensor(x) @ self._dequantized[key] + bias).name

    def _to_tensor(self, value: Value) -> Tensor:
        if isinstance(value, str):
            return self._graph.make_tensor(np.float32, value)
        return self._graph.add_constant(value)
