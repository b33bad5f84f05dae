"""Readers from other libraries, to check that they can load Sightword's output."""

import sys
from unittest.mock import MagicMock

import numpy as np
from PIL import Image


def read_coco_with_supervision(images, annotations):
    """Return the class names, and the pixels and detections of each image."""
    from supervision import DetectionDataset

    data = DetectionDataset.from_coco(str(images), str(annotations), mask_rasterizer="pycocotools")
    return data.classes, [(pixels, detections) for _, pixels, detections in data]


def read_with_labelme(path):
    """Load a file with LabelMe's reader, which validates each shape and the image size."""
    # The reader imports Qt, which is not installed, but does not use it.
    sys.modules.setdefault("PySide6", MagicMock())
    from labelme._label_file import read_label_file

    return read_label_file(filename=str(path))


def save_with_orientation(path, pixels, orientation):
    """Save `pixels` so that they are upright only after the EXIF `orientation` is applied."""
    transpose = Image.Transpose
    inverse = {
        2: transpose.FLIP_LEFT_RIGHT,
        3: transpose.ROTATE_180,
        6: transpose.ROTATE_90,
        8: transpose.ROTATE_270,
    }
    exif = Image.Exif()
    exif[274] = orientation
    stored = Image.fromarray(pixels).transpose(inverse[orientation])
    stored.save(path, exif=exif, quality=95, lossless=True)
    return path


def read_stored_pixels(path):
    """Return the pixels as stored, and assert that no EXIF orientation would change them."""
    with Image.open(path) as image:
        assert image.getexif().get(274, 1) == 1
        return np.asarray(image).astype(int)
