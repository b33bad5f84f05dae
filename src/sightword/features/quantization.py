"""Symmetric int8 quantization of feature vectors, which make up most of a model file."""

import numpy as np


def quantize(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantize each vector to int8 with a scale of its own.

    Args:
        vectors: Floats of shape (..., D).

    Returns:
        The int8 values (..., D) and the float32 scales (...).
    """
    scales = (np.maximum(np.abs(vectors).max(axis=-1), 1e-12) / 127).astype(np.float32)
    return np.rint(vectors / scales[..., None]).astype(np.int8), scales


def dequantize(quantized: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Invert `quantize`, up to rounding.

    Args:
        quantized: int8 values of shape (..., D).
        scales: float32 scales of shape (...).

    Returns:
        float32 vectors of shape (..., D).
    """
    return quantized * scales[..., None]
