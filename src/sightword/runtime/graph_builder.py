"""Building an ONNX graph from pretrained tensors, one operator at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

CONTRIB_DOMAIN = "com.microsoft"  # ONNX Runtime's fused operators
# Input normalization of networks pretrained on ImageNet, for RGB values in [0, 1].
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])

type Value = str | np.ndarray  # the name of a tensor in the graph, or a constant
type Shape = Sequence[int | str]  # a string names a dynamic dimension
type Layer = tuple[np.ndarray, np.ndarray]  # weight, bias


class GraphBuilder:
    """Accumulates the nodes of an ONNX graph.

    A method named after an operator appends it, and returns the name of its output tensor.

    Args:
        weights: The pretrained tensors, by name.
        quantize: Use int8 linear layers. Their input scale is computed dynamically for each call,
            so the items of one batch would affect each other.
    """

    def __init__(self, weights: Mapping[str, np.ndarray], quantize: bool) -> None:
        self.weights = weights
        self.quantize = quantize
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add_input(self, name: str, dtype: type, shape: Shape) -> str:
        """Declare a graph input, and return its name."""
        self._inputs.append(_make_value_info(name, dtype, shape))
        return name

    def op(self, op_type: str, *inputs: Value, **attributes: Any) -> str:
        """Append an operator with one output.

        Args:
            op_type: The ONNX operator name.
            *inputs: Tensor names, or arrays to store as initializers.
            **attributes: Passed to `onnx.helper.make_node`.

        Returns:
            The name of the output tensor.
        """
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def get_layer(self, name: str) -> Layer:
        """Return the pretrained weight and bias of the layer `name`."""
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def reshape(self, x: str, *shape: int) -> str:
        """Append a Reshape to a constant shape."""
        return self.op("Reshape", x, np.array(shape, np.int64))

    def gelu(self, x: str) -> str:
        """Append a fused GELU activation."""
        return self.op("Gelu", x, domain=CONTRIB_DOMAIN)

    def attention(self, queries: Value, keys: Value, values: Value, head_count: int) -> str:
        """Append multi-head attention on inputs of shape (batch, tokens, heads × head width)."""
        return self.op(
            "Attention", queries, keys, values, q_num_heads=head_count, kv_num_heads=head_count
        )

    def layer_norm(self, x: str, name: str, epsilon: float = 1e-6) -> str:
        """Append layer normalization with the gain and bias of the layer `name`."""
        return self.op("LayerNormalization", x, *self.get_layer(name), epsilon=epsilon)

    def float_linear(self, x: str, weight: np.ndarray, bias: np.ndarray) -> str:
        """Append a linear layer that is never quantized. `weight` is (outputs, inputs)."""
        return self.op("Add", self.op("MatMul", x, weight.T), bias)

    def linear(self, x: str, weight: np.ndarray, bias: np.ndarray) -> str:
        """Append a linear layer, in int8 if `quantize` is set. `weight` is (outputs, inputs)."""
        if not self.quantize:
            return self.float_linear(x, weight, bias)
        quantized, scales = quantize_weights(weight)
        zeros = np.zeros(len(scales), np.int8)
        return self.op(
            "DynamicQuantizeMatMul", x, quantized.T, scales, zeros, bias, domain=CONTRIB_DOMAIN
        )

    def layer_norm_linears(self, x: str, norm_name: str, layers: Sequence[Layer]) -> list[str]:
        """Append the layer normalization `norm_name`, and each of `layers` on its output."""
        x = self.standardize(x, layers[0][0].shape[1])
        norm = self.get_layer(norm_name)
        return [self.linear(x, *fold_layer_norm(layer, norm)) for layer in layers]

    def standardize(self, x: str, width: int) -> str:
        """Append layer normalization without gain or bias, over a last axis of length `width`."""
        return self.op("LayerNormalization", x, np.ones(width, np.float32), epsilon=1e-6)

    def serialize(self, outputs: Mapping[str, Shape]) -> bytes:
        """Serialize the graph.

        Args:
            outputs: The shape of each float32 output, by tensor name.

        Returns:
            The content of an ONNX file.
        """
        declared = [_make_value_info(name, np.float32, shape) for name, shape in outputs.items()]
        return helper.make_model(
            helper.make_graph(self._nodes, "sightword", self._inputs, declared, self._constants),
            opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid(CONTRIB_DOMAIN, 1)],
            ir_version=11,
        ).SerializeToString()

    def _add_constant(self, array: np.ndarray) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.ascontiguousarray(array), name))
        return name


def quantize_weights(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantize a linear layer symmetrically, with one scale for each output.

    Args:
        weight: Shape (outputs, inputs).

    Returns:
        The int8 weights, and the scales of shape (outputs,) that convert them back.
    """
    scales = np.maximum(np.abs(weight).max(axis=1), 1e-12) / np.iinfo(np.int8).max
    return np.round(weight / scales[:, None]).astype(np.int8), scales


def fold_layer_norm(layer: Layer, norm: Layer) -> Layer:
    """Fold the affine step of a layer normalization into the linear layer that follows it.

    The layer then receives standardized inputs, which have a lower quantization error.

    Args:
        layer: The weight, of shape (outputs, inputs), and the bias of the linear layer.
        norm: The gain and bias of the normalization, each of shape (inputs,).

    Returns:
        The weight and bias of the combined layer.
    """
    (weight, bias), (gain, shift) = layer, norm
    return weight * gain, (bias + weight @ shift.astype(float)).astype(np.float32)


def build_saturation_probe() -> bytes:
    """Build a graph that sums 64 `values` through maximal int8 weights, to detect saturation."""
    graph = GraphBuilder({}, quantize=True)
    values = graph.add_input("values", np.float32, [16, 64])
    sums = graph.linear(values, np.ones((16, 64), np.float32), np.zeros(16, np.float32))
    return graph.serialize({sums: [16, 16]})


def _make_value_info(name: str, dtype: type, shape: Shape) -> Any:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)
