"""DINOv2's weights as linear layers with all constant factors folded in, and its ONNX graph."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from sightword.methods.deep.kernels.layout import HEAD_WIDTH, HIGH_PRECISION_BLOCK
from sightword.runtime.graph_builder import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    GraphBuilder,
    fold_layer_norm,
)

type Weights = Mapping[str, np.ndarray]  # the tensors of a checkpoint, by their names in it
type Layer = tuple[np.ndarray, np.ndarray]  # weight (outputs, inputs), and bias (outputs,)


class Block(NamedTuple):
    """A transformer block. Layer norms' affine transforms and layer scales are folded in."""

    query: Layer
    key: Layer
    value: Layer
    attention_output: Layer
    fc1: Layer
    fc2: Layer


def fold_patch_projection(weights: Weights) -> Layer:
    """Return the patch embedding of row-major RGB bytes, with ImageNet normalization folded in."""
    kernel, bias = _get_layer(weights, "embeddings.patch_embeddings.projection")
    kernel = kernel.transpose(0, 2, 3, 1) / IMAGENET_STD
    bias = (bias - (kernel * IMAGENET_MEAN).sum(axis=(1, 2, 3))).astype(np.float32)
    return (kernel.reshape(len(bias), -1) / 255).astype(np.float32), bias


def fold_blocks(weights: Weights) -> list[Block]:
    """Return the linear layers of every transformer block, in order."""
    block_count = sum(name.endswith("norm1.weight") for name in weights)
    return [_fold_block(weights, f"encoder.layer.{index}") for index in range(block_count)]


def _fold_block(weights: Weights, prefix: str) -> Block:
    def fold_norm(name: str, norm_name: str) -> Layer:
        layer, norm = (_get_layer(weights, f"{prefix}.{key}") for key in (name, norm_name))
        return fold_layer_norm(layer, norm)

    def fold_scale(name: str, scale_name: str) -> Layer:
        weight, bias = _get_layer(weights, f"{prefix}.{name}")
        scale = weights[f"{prefix}.{scale_name}.lambda1"]
        return weight * scale[:, None], bias * scale

    return Block(
        query=fold_norm("attention.attention.query", "norm1"),
        key=fold_norm("attention.attention.key", "norm1"),
        value=fold_norm("attention.attention.value", "norm1"),
        attention_output=fold_scale("attention.output.dense", "layer_scale1"),
        fc1=fold_norm("mlp.fc1", "norm2"),
        fc2=fold_scale("mlp.fc2", "layer_scale2"),
    )


def _get_layer(weights: Weights, name: str) -> Layer:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def build_graph(
    weights: Weights, quantize: bool, early_exit: bool = False, legacy: bool = False
) -> bytes:
    """Serialize the backbone as a graph for ONNX Runtime.

    Its inputs are "patches", uint8 (1, n, 588), and "positions", float32 (1, 1 + n, channels).

    Args:
        weights: The checkpoint.
        quantize: Whether linear layers run in int8.
        early_exit: See `add_backbone`.
        legacy: Whether `HIGH_PRECISION_BLOCK` is quantized too, as for model formats 1 and 2.

    Returns:
        The ONNX model. Each of its outputs has shape (1, 1 + n, channels).
    """
    builder = GraphBuilder(weights, quantize)
    width, input_width = fold_patch_projection(weights)[0].shape
    patches = builder.add_input("patches", np.uint8, [1, "patches", input_width])
    positions = builder.add_input("positions", np.float32, [1, "tokens", width])
    patches = builder.op("Cast", patches, to=TensorProto.FLOAT)
    float_block = None if legacy else HIGH_PRECISION_BLOCK
    outputs = add_backbone(builder, patches, positions, early_exit, float_block)
    return builder.serialize(dict.fromkeys(outputs, (1, "tokens", width)))


def add_backbone(
    builder: GraphBuilder,
    patches: str,
    positions: str,
    early_exit: bool = False,
    float_block: int | None = None,
) -> list[str]:
    """Add the backbone's nodes to a graph.

    Args:
        builder: A builder that holds the checkpoint.
        patches: Name of the float32 patches, shape (1, n, 588), with values from 0 to 255.
        positions: Name of the position embeddings, shape (1, 1 + n, channels).
        early_exit: Whether to stop after half of the blocks.
        float_block: Index of a block whose MLP is not quantized.

    Returns:
        The name of the output tokens, shape (1, 1 + n, channels). With `early_exit`, the names of
        the standardized tokens after a third and after half of the blocks.
    """
    x = builder.float_linear(patches, *fold_patch_projection(builder.weights))
    x = builder.op("Concat", builder.weights["embeddings.cls_token"], x, axis=1)
    states, blocks = [builder.op("Add", x, positions)], fold_blocks(builder.weights)
    for index, block in enumerate(blocks[: len(blocks) // 2] if early_exit else blocks):
        states.append(_add_block(builder, states[-1], block, index == float_block))
    if early_exit:
        width = len(blocks[0].attention_output[1])
        return [builder.standardize(x, width) for x in (states[len(blocks) // 3], states[-1])]
    return [builder.layer_norm(states[-1], "layernorm")]


def _add_block(builder: GraphBuilder, x: str, block: Block, has_float_mlp: bool) -> str:
    width = len(block.attention_output[1])
    normalized = builder.standardize(x, width)
    q, k, v = (
        builder.linear(normalized, *layer) for layer in (block.query, block.key, block.value)
    )
    attended = builder.attention(q, k, v, width // HEAD_WIDTH)
    x = builder.op("Add", x, builder.linear(attended, *block.attention_output))
    linear = builder.float_linear if has_float_mlp else builder.linear
    hidden = builder.gelu(linear(builder.standardize(x, width), *block.fc1))
    return builder.op("Add", x, linear(hidden, *block.fc2))
