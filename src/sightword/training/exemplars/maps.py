"""The input of the exemplar head: which windows are encoded, at what scale, and their features."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from sightword.datasets import BACKGROUND
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import (
    EncoderWindow,
    ScaleConfig,
    compute_detector_scale,
    get_detector_patch_size,
    get_detector_stride,
    make_detector_window,
)
from sightword.images import Picture
from sightword.images.geometry import Box, get_box_size
from sightword.images.intensity import split_channel_groups
from sightword.methods.interface import PatchGeometry
from sightword.runtime.parallel import ordered_map
from sightword.training.annotations import AnnotatedImage, ImageAnnotations
from sightword.training.exemplars import GRID_PER_CELL, PIXELS_PER_POSITION
from sightword.training.scene_windows import select_scenes

_OBJECT_PIXELS = 33  # target median size of the smallest class: 2.4 cells
_UPSCALING_EXPONENT = 0.75  # smaller objects get fewer cells: upscaling is slow
_MIN_OBJECT_PIXELS = 10  # smaller objects cause no more upscaling
# Of the square root of the image area. Few objects above this size fit in an image, so there are
# too few other positions to contrast them with.
_MAX_RELATIVE_SIZE = 0.25
_MIN_CELLS_PER_IMAGE = 4000  # so that an ordinary image is encoded whole, as it is for detection
_TILE_CELLS = 28  # side of the windows into which a larger image is divided
_ENVELOPE_PIXELS = 21  # side of the local minimum and maximum filters: 3.5 cells
_RELATIVE_CONTRAST_FLOOR, _CONTRAST_FLOOR = 0.1, 0.01  # of the image's luma span; of white


@dataclass(frozen=True, eq=False)
class ExemplarMap:
    """One encoded window of a training image, with the image's annotations.

    Attributes:
        record: The image's record.
        box: The window, in image pixels.
        scale: The scale at which it was encoded.
        features: For each encoder, float32 of shape (cell rows, cell columns, channels).
        colors: `compute_color_channels`, averaged over each grid position.
        is_valid: Booleans on the grid, False at nodata.
    """

    record: ImageAnnotations
    box: Box
    scale: float
    features: Sequence[np.ndarray]
    colors: np.ndarray
    is_valid: np.ndarray

    @property
    def stride(self) -> np.ndarray:
        """The (x, y) side of a grid position, in image pixels."""
        return np.divide(get_box_size(self.box), self.is_valid.shape[::-1])


@dataclass(frozen=True)
class _TextureWindow(EncoderWindow):
    """Equals no `EncoderWindow`, so that two encoders can share the extractor's cache."""


class ExemplarEncoder:
    """Encodes windows with the method's texture encoder and, unless `is_quick`, its main one.

    Args:
        extractor: The model's extractor.
        is_quick: Use only the texture (anomaly) encoder, which for `deep` takes a third of the
            time of both.
    """

    def __init__(self, extractor: FeatureExtractor, is_quick: bool = False) -> None:
        # The tile size depends on the scale configuration, which changes with the annotations.
        main = replace(extractor, scale_config=ScaleConfig(uses_crops=False))
        texture_encoder = main.encoder.get_anomaly_encoder()
        self._extractors = [replace(main, encoder=texture_encoder)]
        if not (is_quick or texture_encoder is main.encoder):
            self._extractors.append(main)
        self.geometry = extractor.geometry

    def compute_features(
        self,
        image: Picture,
        window: EncoderWindow,
        project: Callable[[int, np.ndarray], np.ndarray] = lambda index, features: features,
    ) -> list[np.ndarray]:
        """Compute one map of cells for each encoder.

        Args:
            image: The image.
            window: A result of `make_detector_window`.
            project: Maps an encoder's index and a tile of its features to the values to keep.

        Returns:
            Arrays of shape (cell rows, cell columns, channels).
        """
        stride, maps = get_detector_stride(self.geometry), []
        for index, extractor in enumerate(self._extractors):
            key = window if index else _TextureWindow(window.box, window.size)
            values = extractor.project_feature_map(image, key, partial(project, index))
            rows, columns = values.shape[0] // stride, values.shape[1] // stride
            maps.append(values.reshape(rows, stride, columns, stride, -1).mean(axis=(1, 3)))
        return maps

    def encode_scene(
        self, annotated: AnnotatedImage, min_scale: float, max_cells: int
    ) -> list[ExemplarMap]:
        """Encode a training image or, if it is large, the tiles that hold its annotations.

        Args:
            annotated: The image and its annotations.
            min_scale: The result of `compute_min_scale`.
            max_cells: Limit on the total area of the windows.

        Returns:
            One map for each window.
        """
        image, record = annotated.image, annotated.record
        scale = compute_detector_scale(self.geometry, math.prod(record.size), min_scale)
        cell_size, maps = get_detector_patch_size(self.geometry) / scale, []
        for box in _select_windows(record, cell_size, max_cells):
            features = self.compute_features(image, make_detector_window(self.geometry, box, scale))
            colors = compute_color_channels(image, box, features[0].shape[:2])
            is_valid = read_valid_positions(image, box, features[0].shape[:2])
            maps.append(ExemplarMap(record, box, scale, features, pool_pixels(colors), is_valid))
        return [item for item in maps if item.is_valid.any()]

    def encode_scenes(
        self,
        images: Sequence[ImageAnnotations],
        class_names: Collection[str],
        min_scale: float,
        max_cells: int,
        open_image: Callable[[ImageAnnotations], Picture],
    ) -> list[ExemplarMap]:
        """Encode the windows that `plan_windows` selects. `open_image` opens a record's image."""
        counts = plan_windows(self.geometry, images, class_names, min_scale, max_cells)

        def encode(record: ImageAnnotations) -> list[ExemplarMap]:
            annotated = AnnotatedImage(open_image(record), record)
            return self.encode_scene(annotated, min_scale, counts[record.key])

        groups = ordered_map(encode, [record for record in images if record.key in counts])
        return [item for group in groups for item in group]


def _select_windows(record: ImageAnnotations, cell_size: float, max_cells: int) -> list[Box]:
    """Return the entire image, or its tiles with the most annotations, rare classes first."""
    if math.prod(record.size) <= max_cells * cell_size**2:
        return [(0, 0, *record.size)]
    size = np.array(record.size)
    tile_counts = np.maximum(np.rint(size / (_TILE_CELLS * cell_size)), 1).astype(int)
    class_counts = Counter(item.class_name for item in record.annotations)
    weights: dict[tuple[int, ...], float] = defaultdict(float)
    for item in record.annotations:
        tile = np.add(item.box[:2], item.box[2:]) * tile_counts // (2 * size)
        weights[tuple(tile.tolist())] += 1 / class_counts[item.class_name]
    count = max(int(max_cells * cell_size**2 / np.prod(size / tile_counts)), 1)
    tiles = sorted(weights, key=lambda tile: (-round(weights[tile], 9), tile))[:count]
    corners = (np.add(tile, [[0], [1]]) * size // tile_counts for tile in tiles)
    return [tuple(box.ravel().tolist()) for box in corners]


def compute_class_sizes(images: Sequence[ImageAnnotations]) -> dict[str, tuple[float, float]]:
    """Return each class's median object size in scenes: in pixels, and relative to the image."""
    sizes = defaultdict(list)
    for record in images:
        if not (record.is_crop or record.has_scribbles):
            for name, size in record.object_sizes:
                sizes[name].append((size, size / math.sqrt(math.prod(record.size))))
    return {name: tuple(np.median(values, axis=0).tolist()) for name, values in sizes.items()}


def select_small_classes(images: Sequence[ImageAnnotations]) -> set[str]:
    """Return the classes of which many objects would fit in one of the `images`."""
    sizes = compute_class_sizes(images)
    return {name for name, (_, fraction) in sizes.items() if fraction <= _MAX_RELATIVE_SIZE}


def compute_min_scale(
    images: Sequence[ImageAnnotations], class_names: Collection[str], steps_per_octave: int = 4
) -> float:
    """Return the scale for the smallest class, rounded so that it seldom changes."""
    sizes = compute_class_sizes(images)
    size = max(min(sizes[name][0] for name in class_names), _MIN_OBJECT_PIXELS)
    octaves = math.log2(_OBJECT_PIXELS / size)
    octaves = min(octaves, _UPSCALING_EXPONENT * octaves)
    return 2 ** (round(steps_per_octave * octaves) / steps_per_octave)


def plan_windows(
    geometry: PatchGeometry,
    images: Sequence[ImageAnnotations],
    class_names: Collection[str],
    min_scale: float,
    max_cells: int,
) -> dict[int, int]:
    """Divide a budget among images, from their annotations alone.

    Args:
        geometry: The encoder's patch geometry.
        images: The training records.
        class_names: The classes to detect. Scenes with these or with background are candidates.
        min_scale: The result of `compute_min_scale`.
        max_cells: The budget. It is exceeded if that is necessary to include every class.

    Returns:
        The maximum number of cells of each selected image, by its key.
    """
    names = {*class_names, BACKGROUND}
    images = [
        record
        for record in images
        if not record.is_crop and any(item.class_name in names for item in record.annotations)
    ]
    cell_limit = max(max_cells // len(images), _MIN_CELLS_PER_IMAGE)
    selected = select_scenes(geometry, images, min_scale, max_cells, cell_limit)
    return {record.key: cell_limit for record in selected}


def compute_color_channels(image: Picture, box: Box, cell_shape: tuple[int, ...]) -> np.ndarray:
    """Compute the pixel features of a window.

    Args:
        image: The image.
        box: The window, in image pixels.
        cell_shape: Its (rows, columns) in cells.

    Returns:
        float32 with `PIXELS_PER_POSITION` pixels per grid position. For each channel group: YCrCb,
        and the gradient magnitude and the luma relative to the local contrast.
    """
    height, width = (side * GRID_PER_CELL * PIXELS_PER_POSITION for side in cell_shape)
    kernel, channels = np.ones((_ENVELOPE_PIXELS,) * 2, np.uint8), []
    for group in split_channel_groups(image.read_channels(box, (width, height))):
        ycrcb = cv2.cvtColor(group.astype(np.float32) / 255, cv2.COLOR_RGB2YCrCb)
        luma = cv2.GaussianBlur(ycrcb[..., 0], (0, 0), 1)
        gradient = np.hypot(cv2.Sobel(luma, -1, 1, 0), cv2.Sobel(luma, -1, 0, 1))
        blur_size = (_ENVELOPE_PIXELS // 2 | 1,) * 2
        high, low = (cv2.blur(op(luma, kernel), blur_size) for op in (cv2.dilate, cv2.erode))
        span = float(np.ptp(np.percentile(luma[::2, ::2], [1, 99])))
        contrast = high - low + (_RELATIVE_CONTRAST_FLOOR * span + _CONTRAST_FLOOR)
        channels += [ycrcb, gradient / contrast, (luma - low) / contrast]
    return np.dstack(channels)


def pool_pixels(pixels: np.ndarray) -> np.ndarray:
    """Average the result of `compute_color_channels` over each grid position."""
    size = pixels.shape[1] // PIXELS_PER_POSITION, pixels.shape[0] // PIXELS_PER_POSITION
    planes = np.moveaxis(pixels, 2, 0)
    return np.dstack([cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in planes])


def read_valid_positions(image: Picture, box: Box, cell_shape: tuple[int, ...]) -> np.ndarray:
    """Return whether each grid position of the window `box` is mostly data, and not nodata."""
    rows, columns = (side * GRID_PER_CELL for side in cell_shape)
    if (is_valid := image.read_valid_mask()) is None:
        return np.ones((rows, columns), bool)
    window = is_valid[box[1] : box[3], box[0] : box[2]].astype(np.uint8)
    return cv2.resize(window, (columns, rows), interpolation=cv2.INTER_AREA) > 0
