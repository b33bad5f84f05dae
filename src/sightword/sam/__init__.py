"""Promptable segmentation with SAM 2.1 tiny, which needs no trained model.

`selection` holds the public functions. This module holds the tensor sizes and the token order
that the ONNX graphs and their callers share.
"""

from functools import cache

import numpy as np

INPUT_SIZE = 512  # pixels per side: half the published size, at a quarter of the cost
GRID_SIZE = INPUT_SIZE // 16  # tokens per side of the image embedding
LOGITS_PER_TOKEN = 4  # mask logits per token, along each axis
EMBEDDING_DIM = 256  # channels per token

# Decoder input names and shapes of the encoder outputs: every prompt-independent tensor.
EMBEDDING_SHAPES = {
    "image": [1, GRID_SIZE**2, EMBEDDING_DIM],
    "keys": [1, GRID_SIZE**2, EMBEDDING_DIM // 2],
    "values": [1, GRID_SIZE**2, EMBEDDING_DIM // 2],
    "queries": [1, GRID_SIZE**2, EMBEDDING_DIM // 2],
    "details": [GRID_SIZE**2, EMBEDDING_DIM],
    "fine_details": [GRID_SIZE**2, 2 * EMBEDDING_DIM],
}


@cache
def compute_z_order(side: int) -> np.ndarray:
    """Return the Z-order (Morton) index of each token of a square grid, as (side, side).

    In Z-order every aligned square of 2, 4 or 8 tokens is contiguous, so window attention,
    pooling and upsampling need no copies.
    """
    if side == 1:
        return np.zeros((1, 1), np.int64)
    half = compute_z_order(side // 2)
    return np.block([[half, half + half.size], [half + 2 * half.size, half + 3 * half.size]])
