"""Small synthetic images and datasets with exact ground truth."""

import cv2
import numpy as np
from pycocotools import mask as coco

from sightword import Example
from sightword.datasets import Annotation, Dataset, Sample
from sightword.images.geometry import Region

SHAPES = ("disc", "cross", "grille")
HATCHED = False  # whether the disc and the cross are filled with lines
_COLORS = {
    "disc": (250, 130, 120),
    "cross": (10, 20, 150),
    "grille": (235, 225, 60),
    "star": (230, 60, 220),
}


def make_background(size, seed):
    rng = np.random.default_rng(seed)
    noise = cv2.GaussianBlur(rng.normal(0, 40, size[::-1]), (0, 0), 1.5)
    return (np.array([70, 120, 70]) + noise[..., None]).clip(0, 255).astype(np.uint8)


def draw_shape(pixels, shape, box):
    """Draw `shape` so that it fills `box`, and return its mask."""
    x0, y0, x1, y1 = box
    ys, xs = np.ogrid[-1 : 1 : (y1 - y0) * 1j, -1 : 1 : (x1 - x0) * 1j]
    inside = {
        "disc": xs**2 + ys**2 <= 1,
        "cross": (abs(xs) < 0.35) | (abs(ys) < 0.35),
        "grille": np.ones((y1 - y0, x1 - x0), bool),
        "star": abs(xs) ** 0.6 + abs(ys) ** 0.6 <= 1,
    }[shape]
    mask = np.zeros(pixels.shape[:2], bool)
    mask[y0:y1, x0:x1] = inside
    pixels[mask] = _COLORS[shape]
    if shape == "grille":
        pixels[y0:y1, x0:x1][inside & (np.cos(5 * np.pi * xs) > 0.3)] = (30, 30, 20)
    elif HATCHED:
        phase = ys + (xs if shape == "disc" else 0 * xs)
        pixels[y0:y1, x0:x1][inside & (np.cos(7 * np.pi * phase) > 0.3)] //= 4
    return mask


def make_scene(seed, shapes=SHAPES, size=(280, 168)):
    """Return pixels, and (shape, box, mask) for each of `shapes`, side by side in random order."""
    rng = np.random.default_rng(seed)
    pixels, objects = make_background(size, seed), []
    for index, shape in enumerate(rng.permutation(shapes).tolist()):
        side = int(rng.integers(52, 68))
        x = index * size[0] // len(shapes) + int(rng.integers(6, 20))
        y = int(rng.integers(7, size[1] - side - 7))
        box = (x, y, x + side, y + side)
        objects.append((shape, box, draw_shape(pixels, shape, box)))
    return pixels, objects


def make_crop(shape, seed):
    pixels = make_background((72, 72), seed)
    x, y = np.random.default_rng(seed).integers(1, 6, 2).tolist()
    draw_shape(pixels, shape, (x, y, x + 65, y + 65))
    return pixels


def make_crop_examples(count=4, shapes=SHAPES):
    return [Example(make_crop(shape, seed), shape) for shape in shapes for seed in range(count)]


def make_sample(pixels, annotations, is_fully_annotated=False):
    return Sample(pixels, "scene", lambda image: annotations, is_fully_annotated)


def make_mask_dataset(seeds=range(4), shapes=SHAPES, size=(280, 168)):
    samples = []
    for pixels, objects in (make_scene(seed, shapes, size) for seed in seeds):
        masks = {shape: mask for shape, _, mask in objects}
        masks["background"] = ~np.any(list(masks.values()), axis=0)
        annotations = [
            Annotation(name, Region.from_mask(mask), is_semantic_mask=True)
            for name, mask in masks.items()
        ]
        samples.append(make_sample(pixels, annotations))
    return Dataset(samples)


def make_box_dataset(seeds=range(6), shapes=SHAPES, is_fully_annotated=True):
    samples = []
    for pixels, objects in (make_scene(seed, shapes) for seed in seeds):
        annotations = [Annotation(shape, Region(box)) for shape, box, _ in objects]
        samples.append(make_sample(pixels, annotations, is_fully_annotated))
    return Dataset(samples)


def make_scribble_dataset(seeds=range(4)):
    samples = []
    for pixels, objects in map(make_scene, seeds):
        scribbles = {"background": (4, 2, 270, 5)}
        for shape, (x0, y0, x1, y1), _ in objects:
            scribbles[shape] = (x0 + 6, (y0 + y1) // 2 - 1, x1 - 6, (y0 + y1) // 2 + 2)
        annotations = [
            Annotation(name, Region(box, bitmap=Region(box).mask()), is_semantic_mask=True)
            for name, box in scribbles.items()
        ]
        samples.append(make_sample(pixels, annotations))
    return Dataset(samples)


DATASET_FACTORIES = {
    "crops": make_crop_examples,
    "boxes": make_box_dataset,
    "masks": make_mask_dataset,
    "scribbles": make_scribble_dataset,
}


def compute_reference_iou(a, b):
    """Return the IoU of two boxes, as pycocotools computes it."""
    return coco.iou(*([[*box[:2], box[2] - box[0], box[3] - box[1]]] for box in (a, b)), [0])[0, 0]


def count_detected_objects(detections, objects):
    """Count the objects of a scene that have a detection of their class with an IoU of 0.5."""
    return sum(
        any(d.label == shape and compute_reference_iou(d.box, box) >= 0.5 for d in detections)
        for shape, box, _ in objects
    )
