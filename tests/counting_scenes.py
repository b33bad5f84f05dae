"""Synthetic scenes with many small discs at known positions, for the tests of counting."""

from dataclasses import dataclass

import cv2
import numpy as np

from sightword.datasets import Annotation, Dataset, Sample
from sightword.images.geometry import Region

RED, ORANGE, BLUE = (200, 50, 50), (210, 130, 50), (50, 70, 200)


@dataclass(frozen=True)
class DiscScene:
    pixels: np.ndarray
    centers: np.ndarray  # (discs, 2)
    colors: list[tuple[int, int, int]]
    radius: int

    def get_centers(self, color=RED):
        return self.centers[[item == color for item in self.colors]]

    def make_boxes(self, label="disc", color=RED, count=None):
        return [
            Annotation(label, Region.from_box([center - self.radius, center + self.radius + 1]))
            for center in self.get_centers(color)[:count]
        ]

    def make_points(self, label="disc", color=RED, count=None):
        return [Annotation(label, Region.from_point(xy)) for xy in self.get_centers(color)[:count]]


def make_scene(seed, colors=(RED,), radius=13, grid_side=6, fill_fraction=0.8, spacing_radii=3.4):
    """Draw discs of alternating `colors` on a jittered grid, over a mottled background."""
    rng, spacing = np.random.default_rng(seed), round(spacing_radii * radius)
    side, jitter = grid_side * spacing, max(spacing // 2 - radius - 2, 0)
    mottle = cv2.resize(rng.normal(0, 8, (12, 12)), (side, side), interpolation=cv2.INTER_CUBIC)
    pixels = np.array([130.0, 150.0, 130.0]) + mottle[..., None]
    cells = rng.permutation(np.argwhere(np.ones((grid_side, grid_side))))
    cells = cells[: round(fill_fraction * len(cells))]
    centers = cells * spacing + spacing // 2 + rng.integers(-jitter, jitter + 1, cells.shape)
    disc_colors = [colors[index % len(colors)] for index in range(len(centers))]
    for center, color in zip(centers.tolist(), disc_colors, strict=True):
        cv2.circle(pixels, center, radius, (rng.uniform(0.9, 1.1) * np.array(color)).tolist(), -1)
    pixels += rng.normal(0, 4, pixels.shape)
    return DiscScene(pixels.clip(0, 255).astype(np.uint8), centers, disc_colors, radius)


def make_sample(scene, annotations, is_fully_annotated=True, **fields):
    """By default the sample is like one from a COCO file, which implies that it is complete."""
    return Sample(scene.pixels, "scene", lambda _: annotations, is_fully_annotated, **fields)


def make_dataset(scenes, annotate, **fields):
    return Dataset([make_sample(scene, annotate(scene), **fields) for scene in scenes])


def assert_finds_exactly(detections, centers, max_distance_pixels=4):
    assert len(detections) == len(centers)
    centroids = np.array([detection.centroid for detection in detections])
    distances = np.linalg.norm(centroids[:, None] - centers, axis=2)
    assert distances.min(axis=0).max() <= max_distance_pixels
