"""Symbolic tensors with a NumPy-like API. An operation adds an ONNX node, and computes nothing."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import xxhash
from onnx import helper, numpy_helper

OPSET_VERSION, IR_VERSION = 18, 8  # old enough for the runtimes of 2023

type Operand = Any  # a `Tensor`, or a number, list or array that becomes a constant


class Graph:
    """An ONNX graph of standard operators. Subgraphs may use any tensor of an enclosing scope."""

    def __init__(self) -> None:
        self._scopes: list[list[Any]] = [[]]  # the nodes of the graph and of each open subgraph
        self._constants: dict[str, Any] = {}
        self._name_counter = count()

    def make_tensor(self, dtype: Any, name: str = "") -> Tensor:
        """Return a handle to the tensor `name`, or to a new unique name. No node is added."""
        return Tensor(self, name or f"t{next(self._name_counter)}", np.dtype(dtype))

    def add_constant(self, value: Operand, dtype: Any = None) -> Tensor:
        """Add an initializer, once per distinct value. float64 becomes float32."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, dtype, order="C")
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        initializer = numpy_helper.from_array(array)
        name = initializer.name = "c" + xxhash.xxh3_64_hexdigest(initializer.SerializeToString())
        self._constants.setdefault(name, initializer)
        return Tensor(self, name, array.dtype)

    def add_node(
        self, op_type: str, inputs: Sequence[Operand], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Tensor]:
        """Add a node to the current scope, and return one output for each of `dtypes`."""
        names = [self.add_constant(value).name for value in inputs]
        outputs = [self.make_tensor(dtype) for dtype in dtypes]
        node = helper.make_node(op_type, names, [output.name for output in outputs], **attributes)
        self._scopes[-1].append(node)
        return outputs

    def add_loop(
        self, trip_count: Tensor, initial: Tensor, step: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Add a Loop of `state = step(index, state)` with a float index. Returns the last state."""
        index, condition, state = map(self.make_tensor, (np.int64, bool, initial.dtype))
        inputs = [index.to_value_info([]), condition.to_value_info([]), state.to_value_info()]
        body = self._build_subgraph(inputs, lambda: [condition, step(index.to_float(), state)])
        operands = [trip_count.to_int(), True, initial]
        return self.add_node("Loop", operands, [initial.dtype], body=body)[0]

    def add_if(
        self, condition: Tensor, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]
    ) -> Tensor:
        """Add an If whose branches both give float32. Only the selected branch is executed."""
        branches = {
            "then_branch": self._build_subgraph([], lambda: [if_true()]),
            "else_branch": self._build_subgraph([], lambda: [if_false()]),
        }
        return self.add_node("If", [condition], [np.float32], **branches)[0]

    def hoist_nodes(self, build: Callable[[], Tensor]) -> Tensor:
        """Add the nodes of `build` to the outermost scope, where every subgraph can use them."""
        scopes, self._scopes = self._scopes, self._scopes[:1]
        result, self._scopes = build(), scopes
        return result

    def add_output(self, name: str, tensor: Tensor, shape: Sequence[int | str]) -> Any:
        """Expose `tensor` as `name`, and return its ValueInfoProto for `serialize`."""
        self._scopes[0].append(helper.make_node("Identity", [tensor.name], [name]))
        return Tensor(self, name, tensor.dtype).to_value_info(shape)

    def serialize(
        self, inputs: Sequence[Any], outputs: Sequence[Any], metadata: dict[str, str]
    ) -> bytes:
        """Return the ONNX model, given the ValueInfoProtos of its `inputs` and `outputs`."""
        constants = list(self._constants.values())
        model = helper.make_model(
            helper.make_graph(self._scopes[0], "sightword", inputs, outputs, constants),
            opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
            ir_version=IR_VERSION,
            producer_name="sightword",
        )
        helper.set_model_props(model, metadata)
        return model.SerializeToString()

    def _build_subgraph(self, inputs: Sequence[Any], build: Callable[[], list[Tensor]]) -> Any:
        self._scopes.append([])
        outputs = [tensor.op("Identity").to_value_info() for tensor in build()]
        name = f"g{next(self._name_counter)}"
        return helper.make_graph(self._scopes.pop(), name, inputs, outputs)


def _make_unary_op(op_type: str) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.op(op_type)


def _make_binary_op(op_type: str, dtype: Any = None) -> Callable[[Tensor, Operand], Tensor]:
    return lambda tensor, other: tensor.op(op_type, tensor.new_tensor(other), dtype=dtype)


class Tensor:
    """A symbolic tensor. Sizes and indices are float32 too, and are cast where ONNX needs int64."""

    __array_ufunc__ = None  # makes an array on the left defer to the reflected operators here

    __add__ = __radd__ = _make_binary_op("Add")
    __sub__ = _make_binary_op("Sub")
    __mul__ = __rmul__ = _make_binary_op("Mul")
    __truediv__ = _make_binary_op("Div")
    __pow__ = _make_binary_op("Pow")
    __matmul__ = _make_binary_op("MatMul")
    __and__ = _make_binary_op("And")
    __or__ = _make_binary_op("Or")
    __gt__ = _make_binary_op("Greater", bool)
    __lt__ = _make_binary_op("Less", bool)
    equal = _make_binary_op("Equal", bool)
    maximum = _make_binary_op("Max")
    minimum = _make_binary_op("Min")
    __invert__ = _make_unary_op("Not")
    __neg__ = _make_unary_op("Neg")
    sqrt = _make_unary_op("Sqrt")
    floor = _make_unary_op("Floor")
    ceil = _make_unary_op("Ceil")
    round = _make_unary_op("Round")

    def __init__(self, graph: Graph, name: str, dtype: np.dtype) -> None:
        self.graph, self.name, self.dtype = graph, name, dtype

    def to_value_info(self, shape: Sequence[int | str] | None = None) -> Any:
        """Return a ValueInfoProto. A string in `shape` names a dynamic axis."""
        element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, element_type, shape)

    def op(self, op_type: str, *others: Operand, dtype: Any = None, **attributes: Any) -> Tensor:
        """Apply an ONNX operator with one output, of `dtype` or else of this tensor's dtype."""
        return self.graph.add_node(op_type, [self, *others], [dtype or self.dtype], **attributes)[0]

    def new_tensor(self, value: Operand) -> Tensor:
        """Return `value` as a constant of this graph and dtype. A `Tensor` is left unchanged."""
        return self.graph.add_constant(value, self.dtype)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.new_tensor(other) - self

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.new_tensor(other) / self

    def __bool__(self) -> bool:
        raise TypeError(f"symbolic tensor {self.name} has no truth value; use where or add_if")

    def __getitem__(self, index: Operand) -> Tensor:
        """Gather along the first axis, or apply one slice, or a tuple of slices, without steps."""
        slices = index if isinstance(index, tuple) else (index,)
        if not isinstance(slices[0], slice):
            return self.take(index, 0)
        result = self
        for axis, item in enumerate(slices):
            stop = np.iinfo(np.int64).max if item.stop is None else item.stop
            result = result.slice(item.start or 0, stop, axis)
        return result

    def __array_namespace__(self) -> Any:
        from sightword.export.array_namespace import TensorNamespace  # it imports this module

        return TensorNamespace(self.graph)

    @property
    def shape(self) -> Tensor:
        """The lengths of all axes, as a float32 vector."""
        return self.op("Shape", dtype=np.int64).to_float()

    def clip(self, low: Operand, high: Operand) -> Tensor:
        """Clamp to [`low`, `high`]. The bounds are broadcast."""
        return self.maximum(low).minimum(high)

    def softmax(self) -> Tensor:
        """Apply a softmax along the last axis."""
        return self.op("Softmax", axis=-1)

    def where(self, condition: Tensor, other: Operand) -> Tensor:
        """Select this tensor where `condition` is true, and `other` elsewhere."""
        return condition.op("Where", self, self.new_tensor(other), dtype=self.dtype)

    def reduce(self, reduction: str, *axes: int, keepdims: bool = False) -> Tensor:
        """Apply the ONNX operator "Reduce" + `reduction` over `axes`, or over all if none."""
        return self.op(f"Reduce{reduction}", *([axes] if axes else []), keepdims=int(keepdims))

    def argmax(self, axis: int = -1) -> Tensor:
        """Return the int64 index of the first maximum along `axis`."""
        return self.op("ArgMax", dtype=np.int64, axis=axis, keepdims=0)

    def astype(self, dtype: Any) -> Tensor:
        """Cast to `dtype`, unless the tensor already has it."""
        if self.dtype == dtype:
            return self
        return self.op("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def to_float(self) -> Tensor:
        """Cast to float32."""
        return self.astype(np.float32)

    def to_int(self) -> Tensor:
        """Cast to int64."""
        return self.astype(np.int64)

    def get_shape(self, *axes: int) -> Tensor:
        """Return the lengths of `axes`, as a float32 vector."""
        return self.op("Shape", dtype=np.int64)[axes].to_float()

    def take(self, indices: Operand, axis: int) -> Tensor:
        """Gather `indices` along `axis`."""
        return self.op("Gather", self.graph.add_constant(indices, np.int64).to_int(), axis=axis)

    def slice(self, start: Operand, stop: Operand, axis: int = 0, step: int = 1) -> Tensor:
        """Select `start:stop:step` along `axis`."""
        return self.op("Slice", self.new_indices(start), self.new_indices(stop), [axis], [step])

    def reshape(self, *shape: Operand) -> Tensor:
        """Reshape. An item of `shape` may be a vector of several lengths."""
        return self.op("Reshape", self.new_indices(*shape))

    def transpose(self, *axes: int) -> Tensor:
        """Permute the axes."""
        return self.op("Transpose", perm=axes)

    def expand_dims(self, *axes: int) -> Tensor:
        """Insert axes of length one."""
        return self.op("Unsqueeze", axes)

    def arange(self) -> Tensor:
        """Return 0, 1, ... up to but excluding this scalar."""
        return self.new_tensor(0).op("Range", self, self.new_tensor(1))

    def new_indices(self, *items: Operand) -> Tensor:
        """Concatenate numbers and tensors into an int64 vector of this graph."""
        if not any(isinstance(item, Tensor) for item in items):
            return self.graph.add_constant(items, np.int64)
        vectors = [
            item.to_int().reshape(-1) if isinstance(item, Tensor) else self.new_indices(item)
            for item in items
        ]
        return concatenate(vectors, 0)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Join `tensors` along an existing axis."""
    return tensors[0].op("Concat", *tensors[1:], axis=axis)


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Join `tensors` along a new axis."""
    return concatenate([tensor.expand_dims(axis) for tensor in tensors], axis)


def l2_normalize(vectors: Tensor) -> Tensor:
    """Scale `vectors` to unit L2 norm along the last axis."""
    return vectors / vectors.reduce("L2", -1, keepdims=True).maximum(1e-12)
