"""Synthetic z-stacks of nuclei, with ground-truth instance labels."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from scipy import ndimage
from scipy.spatial.transform import Rotation
from skimage.segmentation import relabel_sequential

import sightword

SIDE_PIXELS = 128


class Tissue(NamedTuple):
    """The parameters of a synthetic volume."""

    radius: float  # in pixels
    step: float  # between slices, in pixels
    slice_count: int
    spacing: float  # minimum center distance divided by the summed radii; below 1, nuclei touch
    noise: float  # standard deviation, relative to the brightest nucleus


TISSUES = {
    "loose": Tissue(8, 2, 24, 1.4, 0.08),
    "packed": Tissue(7, 1, 40, 0.9, 0.12),
    "packed, thick slices": Tissue(9, 4, 16, 0.9, 0.1),
    "packed, dim": Tissue(6, 1, 32, 0.85, 0.35),
}


def generate_volume(tissue, seed):
    """Return a uint8 volume and its labels. Nuclei are rotated ellipsoids, blurred most in z."""
    rng = np.random.default_rng(seed)
    shape, steps = (tissue.slice_count, SIDE_PIXELS, SIDE_PIXELS), np.array([tissue.step, 1, 1])
    centers, radii = np.empty((0, 3)), np.empty(0)
    for _ in range(1500):
        center, radius = rng.random(3) * shape * steps, tissue.radius * rng.uniform(0.8, 1.2)
        if (np.linalg.norm(centers - center, axis=1) > tissue.spacing * (radii + radius)).all():
            centers, radii = np.vstack([centers, center]), np.append(radii, radius)
    labels, min_distances = np.zeros(shape, np.uint16), np.ones(shape)
    coordinates = np.moveaxis(np.indices(shape), 0, -1) * steps
    for instance_id, (center, radius) in enumerate(zip(centers, radii, strict=True), 1):
        window = tuple(
            slice(
                max(int((position - 1.3 * radius) / step), 0),
                int((position + 1.3 * radius) / step) + 1,
            )
            for position, step in zip(center, steps, strict=True)
        )
        axes = Rotation.random(rng=rng).as_matrix() / (radius * rng.uniform(0.75, 1.25, 3))
        distances = np.linalg.norm((coordinates[window] - center) @ axes, axis=-1)
        labels[window][distances < min_distances[window]] = instance_id
        min_distances[window] = np.minimum(min_distances[window], distances)
    brightness = np.append(0, rng.uniform(0.45, 1, len(radii)))[labels] * (1 - min_distances**6 / 2)
    texture = 1 + 2 * ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    intensity = ndimage.gaussian_filter(brightness * texture, np.array([2, 0.8, 0.8]) / steps)
    intensity += rng.normal(0.1, tissue.noise, shape)
    return (200 * intensity).clip(0, 255).astype(np.uint8), labels


def train_on_three_slices(volume, labels):
    """Train on the slices at a quarter, a half and three quarters of the depth."""
    with tempfile.TemporaryDirectory() as directory:
        for subdirectory, stack in ("images", volume), ("masks", labels):
            Path(directory, subdirectory).mkdir()
            for z in np.arange(1, 4) * len(volume) // 4:
                plane = relabel_sequential(stack[z])[0] if subdirectory == "masks" else stack[z]
                tifffile.imwrite(Path(directory, subdirectory, f"{z}.tif"), plane)
        return sightword.train(directory)
