"""Quantization of the pretrained weights into the layout that the kernels read."""

import numpy as np
from safetensors.numpy import save

from sightword.methods.deep.graph import Weights, fold_blocks, fold_patch_projection
from sightword.methods.deep.kernels.layout import DOT_LENGTH, HEAD_WIDTH, PANEL_COLUMNS, round_up
from sightword.runtime.graph_builder import quantize_weights


def pack_backbone(weights: Weights) -> bytes:
    """Return a safetensors file of float32 vectors, with each linear layer packed into one.

    The file is cached: increment `jit.KERNELS_VERSION` if its keys or contents change.
    """
    projection, bias = fold_patch_projection(weights)
    depth = projection.shape[1]
    projection = np.pad(projection, ((0, 0), (0, round_up(depth, PANEL_COLUMNS) - depth)))
    quantized, scales = quantize_weights(projection)
    residual = projection - quantized * scales[:, None]
    tensors = {
        # The class token's row is projected like a black patch, which adds the bias back.
        "class_token": weights["embeddings.cls_token"][0, 0] - bias,
        "gain": weights["layernorm.weight"],
        "shift": weights["layernorm.bias"],
        "patches": pack_linear(projection, bias),
        # With 8-bit weights alone, a patch's mean brightness would mask its low-contrast detail.
        "patches.remainder": pack_linear(residual, np.zeros_like(bias)),
    }
    query_scale = np.log2(np.e) / HEAD_WIDTH**0.5  # the attention kernel exponentiates in base 2
    for index, block in enumerate(fold_blocks(weights)):
        query = [tensor * query_scale for tensor in block.query]
        qkv = [np.concatenate(group) for group in zip(query, block.key, block.value, strict=True)]
        tensors |= {
            f"roles.{index}": pack_linear(*qkv),
            f"mix.{index}": pack_linear(*block.attention_output),
            f"expand.{index}": pack_linear(*block.fc1),
            f"contract.{index}": pack_linear(*block.fc2),
        }
    return save(tensors)


def pack_linear(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Pack a (columns, depth) layer: per-column scales, sums and biases, then int8 panels."""
    quantized, scales = quantize_weights(weight)
    header = np.array([scales, scales * quantized.sum(axis=1), bias], np.float32)
    panels = quantized.reshape(len(bias) // PANEL_COLUMNS, PANEL_COLUMNS, -1, DOT_LENGTH)
    panels = panels.transpose(0, 2, 1, 3)
    return np.concatenate([header.view(np.int8).ravel(), panels.ravel()]).view(np.float32)
