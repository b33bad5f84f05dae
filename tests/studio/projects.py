"""Small synthetic images, a red and a blue square on green, and studio projects of them."""

import numpy as np
from PIL import Image

from sightword.datasets import read_dataset
from sightword.studio.edits import ClassEdit, MarksEdit, MethodEdit
from sightword.studio.workspace import Workspace

IMAGE_SIZE = (240, 160)
RED, BLUE, GRASS = (20, 20, 84, 84), (140, 70, 204, 134), (20, 100, 110, 150)
BOXES = {"red": RED, "blue": BLUE, "grass": GRASS}
FAST_SETTINGS = {"initial_words": 24, "words": 12}  # of the method "words"


def write_scene(path, seed=0, is_striped=False, shading=16):
    """Write an image and return `path`. With `is_striped`, it resembles none of the classes."""
    pixels = np.full((*IMAGE_SIZE[::-1], 3), (70, 140, 60), float)
    for (x0, y0, x1, y1), color in ((RED, (200, 40, 40)), (BLUE, (40, 60, 200))):
        pixels[y0:y1, x0:x1] = color
    if is_striped:
        pixels[:] = np.where(np.arange(IMAGE_SIZE[0]) // 6 % 2, 250, 5)[:, None]
    pixels += np.random.default_rng(seed).normal(0, 6, pixels.shape)
    # Vary the illumination by seed, so that the images are not near-duplicates.
    illumination = np.random.default_rng(seed).uniform(-shading, shading, (4, 6, 1))
    pixels += illumination.repeat(40, axis=0).repeat(40, axis=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def make_box_mark(mark_id, class_id, box):
    return {"id": mark_id, "class_id": class_id, "shape": {"kind": "box", "box": list(box)}}


def make_point_mark(mark_id, class_id, point):
    return {"id": mark_id, "class_id": class_id, "shape": {"kind": "point", "point": list(point)}}


def make_paint_mark(mark_id, class_id, *points, radius=6):
    shape = {"kind": "stroke", "paths": [points], "radius": radius}
    return {"id": mark_id, "class_id": class_id, "paint": True, "shape": shape}


def make_whole_image_mark(class_id):
    return {"id": "w", "class_id": class_id, "shape": {"kind": "whole"}}


def make_project(
    root, labeled=("a.png", "b.png"), unlabeled=("c.png",), classes=tuple(BOXES), shading=16
):
    """Write a project in which each `labeled` image has one box per class, and return `root`."""
    for seed, name in enumerate((*labeled, *unlabeled)):
        write_scene(root / name, seed, shading=shading)
    workspace = Workspace(root)
    workspace.apply_edit(MethodEdit(method="words", settings=FAST_SETTINGS))
    for name in classes:
        workspace.apply_edit(ClassEdit(id=name, name=name))
    for image in labeled:
        marks = [make_box_mark(name, name, BOXES[name]) for name in classes]
        workspace.apply_edit(MarksEdit(image=image, put=marks))
    return root


def read_saved_boxes(root):
    """Return each image's (class, view, box) tuples, as `sightword train` reads them."""
    return {
        sample.name: [(item.label, item.view, item.region.box) for item in sample.open()[1]]
        for sample in read_dataset(root).samples
    }


def read_saved_points(root):
    """Return the (class, x, y) of every point, as `sightword train` reads them."""
    annotations = (item for sample in read_dataset(root).samples for item in sample.open()[1])
    return [(item.label, *item.region.box[:2]) for item in annotations if item.region.is_point]


def read_saved_masks(root, image_name):
    """Return the mask of each class in one image."""
    (sample,) = (sample for sample in read_dataset(root).samples if sample.name == image_name)
    image, annotations = sample.open()
    masks = {}
    for annotation in annotations:
        mask = annotation.region.rasterize((0, 0, *image.size))
        masks[annotation.label] = masks.get(annotation.label, False) | mask
    return masks


def read_file_tree(root):
    """Return the bytes of each file under `root`, by path."""
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
