"""Perceptual hashing, to find near-duplicate images that cross-validation must not separate."""

from functools import cache

import cv2
import numpy as np

from sightword.images import Picture
from sightword.images.image import read_thumbnail

_THUMBNAIL_SIDE_PIXELS = 16
_HASH_BITS = 128  # too few to reconstruct an image from
_MAX_HAMMING_DISTANCE = 7  # bits: the images differ by about a fifth of their contrast
_BLOCK_ROWS = 1024  # hashes compared with all others at once


def compute_perceptual_hash(image: Picture) -> np.ndarray:
    """Return the hash of `image` as 16 bytes."""
    gray = cv2.cvtColor(read_thumbnail(image, (0, 0, *image.size)), cv2.COLOR_RGB2GRAY)
    size = (_THUMBNAIL_SIDE_PIXELS, _THUMBNAIL_SIDE_PIXELS)
    return hash_gray_thumbnails(cv2.resize(gray, size, interpolation=cv2.INTER_AREA).ravel())


def hash_gray_thumbnails(gray: np.ndarray) -> np.ndarray:
    """Hash thumbnails by the signs of fixed random projections.

    Args:
        gray: (..., 256) gray levels of flattened 16x16 thumbnails.

    Returns:
        (..., 16) uint8 packed bits. A constant image gives all zeros.
    """
    levels = gray.astype(np.int64)
    # The mean is subtracted in integers, so that no rounding can flip a sign.
    levels = levels * _THUMBNAIL_SIDE_PIXELS**2 - levels.sum(axis=-1, keepdims=True)
    return np.packbits(levels @ _get_projections() > 0, axis=-1)


@cache
def _get_projections() -> np.ndarray:
    # RandomState's stream is frozen, so stored hashes stay comparable with new ones.
    shape = (_THUMBNAIL_SIDE_PIXELS**2, _HASH_BITS)
    return 2 * np.random.RandomState(0).randint(2, size=shape) - 1


def merge_similar_groups(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `groups` (N,), with IDs below N, merged wherever two of the N `hashes` match."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    bits = np.unpackbits(hashes, axis=1)
    signs = (2 * bits.astype(np.float32) - 1) * bits.any(axis=1, keepdims=True)
    for start in range(0, len(signs), _BLOCK_ROWS):
        rows, columns = np.nonzero(
            signs[start : start + _BLOCK_ROWS] @ signs.T >= _HASH_BITS - 2 * _MAX_HAMMING_DISTANCE
        )
        edges = (np.ones(len(rows), bool), (groups[rows + start], groups[columns]))
        components = connected_components(coo_array(edges, (len(signs),) * 2), directed=False)[1]
        groups = components[groups]
    return groups
