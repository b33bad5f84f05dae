"""The backbone's forward pass as a schedule of kernel calls.

Linear layers are partitioned among threads by token, and attention by head. A token's arithmetic
does not depend on which thread runs it, so results do not depend on the thread count.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import load, load_file

from sightword.methods.deep.kernels.jit import KernelLibrary, Stage
from sightword.methods.deep.kernels.layout import (
    ACTIVATION_STEP_COUNT,
    HEAD_WIDTH,
    HIGH_PRECISION_BLOCK,
    LAYER_NORM_EPSILON,
    PANEL_COLUMNS,
    TILE_ROWS,
    Target,
    allocate_aligned,
    compute_scratch_size,
    round_up,
)
from sightword.runtime.onnx_session import get_inference_thread_count

_MLP_RATIO = 4  # hidden width of a block's MLP, relative to the token width


class Transformer:
    """A thread-safe int8 DINOv2, from the file or bytes of `packing.pack_backbone`.

    Its inputs are uint8 `patches` (n, 588) and float32 position embeddings (1 + n, channels).
    """

    def __init__(self, packed: Path | bytes, target: Target) -> None:
        tensors = load_file(packed) if isinstance(packed, Path) else load(packed)
        buffers = allocate_aligned([tensor.shape for tensor in tensors.values()])
        self.tensors = dict(zip(tensors, buffers, strict=True))
        for name, buffer in self.tensors.items():
            buffer[:] = tensors.pop(name)
        self.addresses = {name: tensor.ctypes.data for name, tensor in self.tensors.items()}
        self._block_count = sum(name.startswith("roles.") for name in self.tensors)
        self._kernels = KernelLibrary(target)

    def compute_tokens(self, patches: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the output tokens, shape (1 + n, channels)."""
        (tokens,) = self._forward(patches, positions, [self._block_count])
        tokens *= self.tensors["gain"]
        tokens += self.tensors["shift"]
        return tokens

    def compute_early_tokens(self, patches: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
        """Return the standardized tokens after a third and after half of the blocks."""
        return self._forward(patches, positions, [self._block_count // 3, self._block_count // 2])

    def _forward(
        self, patches: np.ndarray, positions: np.ndarray, output_depths: list[int]
    ) -> list[np.ndarray]:
        """Return the standardized tokens after each number of blocks in `output_depths`."""
        workspace, outputs = _Workspace(self, patches, positions, get_inference_thread_count()), []
        stages = [workspace.schedule_embedding()]
        for block in range(output_depths[-1]):
            # No thread reads another's tokens before attention, so the projection needs no barrier.
            pairs = zip(stages[-1], workspace.schedule_qkv(block), strict=True)
            stages[-1] = [calls + qkv_calls for calls, qkv_calls in pairs]
            stages += [workspace.schedule_attention(), workspace.schedule_output_and_mlp(block)]
            if block + 1 in output_depths:
                self._kernels.run(stages)
                outputs.append(_standardize_tokens(workspace.tokens))
                stages = [[[] for _ in stages[0]]]
        return outputs


class _Workspace:
    """The activation buffers of one forward pass, and the kernel calls that operate on them."""

    def __init__(
        self, network: Transformer, patches: np.ndarray, positions: np.ndarray, thread_count: int
    ) -> None:
        self._layers = network.addresses
        token_count, width = positions.shape
        row_count, value_count = round_up(token_count, TILE_ROWS), patches.shape[1]
        self._input_width = round_up(value_count, PANEL_COLUMNS)
        widths = (self._input_width, width, 3 * width, width, _MLP_RATIO * width)
        scratch_shapes = [(compute_scratch_size(token_count, max(widths)),)] * thread_count
        # The calls hold raw addresses, so this reference is what keeps the memory alive.
        self._buffers = allocate_aligned([(row_count, n) for n in widths] + scratch_shapes)
        self._pixels, self._residual, self._qkv, self._attention, self._hidden, *self._scratch = (
            buffer.ctypes.data for buffer in self._buffers
        )
        pixels, residual = self._buffers[:2]
        pixels[0] = pixels[token_count:] = pixels[:, value_count:] = residual[token_count:] = 0
        pixels[1:token_count, :value_count] = patches
        # This padding column has zero weights, and makes the quantization step one gray level.
        pixels[:, -1] = ACTIVATION_STEP_COUNT
        self.tokens = residual[:token_count]
        self.tokens[:] = positions
        self.tokens[0] += network.tensors["class_token"]
        self._row_ranges = _partition_range(row_count // TILE_ROWS, thread_count, TILE_ROWS)
        self._head_ranges = _partition_range(width // HEAD_WIDTH, thread_count)

    def schedule_embedding(self) -> Stage:
        arguments = self._pixels, self._residual, self._input_width, self.tokens.shape[1]
        return self._schedule_linear(
            ("add", "patches", *arguments), ("add", "patches.remainder", *arguments)
        )

    def schedule_qkv(self, block: int) -> Stage:
        width = self.tokens.shape[1]
        return self._schedule_linear(
            ("project", f"roles.{block}", self._residual, self._qkv, width, 3 * width)
        )

    def schedule_attention(self) -> Stage:
        return [
            [("attend", (self._qkv, 0, self._attention, scratch, *self.tokens.shape, *heads))]
            for scratch, heads in zip(self._scratch, self._head_ranges, strict=True)
        ]

    def schedule_output_and_mlp(self, block: int) -> Stage:
        residual, hidden, width = self._residual, self._hidden, self.tokens.shape[1]
        hidden_width = _MLP_RATIO * width
        suffix = "_precisely" if block == HIGH_PRECISION_BLOCK else ""
        return self._schedule_linear(
            ("add", f"mix.{block}", self._attention, residual, width, width),
            (f"expand{suffix}", f"expand.{block}", residual, hidden, width, hidden_width),
            (f"add{suffix}", f"contract.{block}", hidden, residual, hidden_width, width),
        )

    def _schedule_linear(self, *steps: tuple[str, str, int, int, int, int]) -> Stage:
        """Each step is a kernel, a layer's key, input and output addresses, and their widths."""
        return [
            [
                (kernel, (inputs, self._layers[layer], outputs, scratch, *widths, *rows))
                for kernel, layer, inputs, outputs, *widths in steps
            ]
            for scratch, rows in zip(self._scratch, self._row_ranges, strict=True)
        ]


def _partition_range(count: int, thread_count: int, unit: int = 1) -> list[tuple[int, int]]:
    """Split `count` items of size `unit` evenly, into a (start, stop) pair for each thread."""
    return list(pairwise(count * i // thread_count * unit for i in range(thread_count + 1)))


def _standardize_tokens(tokens: np.ndarray) -> np.ndarray:
    """Return the layer normalization of `tokens`, without the affine transform."""
    centered = tokens - tokens.mean(axis=1, keepdims=True)
    variances = np.einsum("ij,ij->i", centered, centered) / tokens.shape[1]
    centered /= np.sqrt(variances + LAYER_NORM_EPSILON)[:, None]
    return centered
