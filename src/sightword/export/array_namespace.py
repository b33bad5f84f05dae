"""NumPy's functions for symbolic tensors, so that code written for arrays builds a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sightword.export.tensors import Graph, Operand, Tensor, concatenate, stack


class TensorNamespace:
    """The subset of NumPy that `tasks.anomaly_detection` uses, with NumPy's signatures.

    Args:
        graph: Receives the nodes.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def asarray(self, value: Operand) -> Tensor:
        return self._graph.add_constant(value)

    def arange(self, stop: Tensor, dtype: Any) -> Tensor:
        return stop.arange().astype(dtype)

    def astype(self, x: Operand, dtype: Any) -> Tensor:
        return self.asarray(x).astype(dtype)

    def reshape(self, x: Tensor, shape: Sequence[Operand]) -> Tensor:
        return x.reshape(*shape)

    def permute_dims(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.transpose(*axes)

    def expand_dims(self, x: Tensor, axis: int) -> Tensor:
        return x.expand_dims(axis)

    def take(self, x: Operand, indices: Operand, axis: int) -> Tensor:
        return self.asarray(x).take(indices, axis)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return concatenate(tensors, axis)

    def stack(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return stack(tensors, axis)

    def abs(self, x: Tensor) -> Tensor:
        return x.op("Abs")

    def exp(self, x: Tensor) -> Tensor:
        return x.op("Exp")

    def log(self, x: Tensor) -> Tensor:
        return x.op("Log")

    def sqrt(self, x: Tensor) -> Tensor:
        return x.sqrt()

    def ceil(self, x: Tensor) -> Tensor:
        return x.ceil()

    def round(self, x: Tensor) -> Tensor:
        return x.round()

    def maximum(self, x: Tensor, y: Operand) -> Tensor:
        return x.maximum(y)

    def minimum(self, x: Tensor, y: Operand) -> Tensor:
        return x.minimum(y)

    def clip(self, x: Tensor, low: Operand, high: Operand) -> Tensor:
        return x.clip(low, high)

    def logaddexp(self, x: Tensor, y: Operand) -> Tensor:
        return (x - y).op("Softplus") + y

    def vecdot(self, x: Tensor, y: Operand) -> Tensor:
        return (x * y).reduce("Sum", -1)

    def sum(self, x: Tensor, axis: int | None = None) -> Tensor:
        return _reduce(x, "Sum", axis)

    def mean(self, x: Tensor, axis: int | None = None) -> Tensor:
        return _reduce(x, "Mean", axis)

    def max(self, x: Tensor, axis: int | None = None) -> Tensor:
        return _reduce(x, "Max", axis)

    def min(self, x: Tensor, axis: int | None = None) -> Tensor:
        return _reduce(x, "Min", axis)

    def argmin(self, x: Tensor, axis: int) -> Tensor:
        return x.op("ArgMin", dtype=np.int64, axis=axis, keepdims=0)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return x.op("CumSum", np.int64(axis))

    def sort(self, x: Tensor) -> Tensor:
        inputs = [x, x.get_shape(-1).to_int()]
        return self._graph.add_node("TopK", inputs, [x.dtype, np.int64], largest=0)[0]


def _reduce(x: Tensor, reduction: str, axis: int | None) -> Tensor:
    return x.reduce(reduction) if axis is None else x.reduce(reduction, axis)
