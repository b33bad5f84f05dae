"""The features of one image for anomaly detection, and the area in which they are valid."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import cv2
import numpy as np

from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import EncoderWindow, make_anomaly_window
from sightword.images import Picture
from sightword.images.geometry import Box, Size, resize
from sightword.tasks.anomaly_detection.framing import Frame, frame_part, make_uniform_frame
from sightword.tasks.anomaly_detection.layout import BLOCK_COUNT, compute_block_edges
from sightword.tasks.anomaly_detection.scoring import blend_neighbors

_MASK_SIDE = 256  # pixels to which an `AreaMask` is resized
_NODATA_MARGIN = 9  # of those pixels, or about a patch: the outline of nodata looks like an edge
_MIN_COVERAGE = 0.95  # of a patch or a block by the area, for it to be scored
_MAX_ROTATION_OVERSAMPLING = 3  # resolution at which an image is rotated, over that of its patches


class AreaMask:
    """The area of an image that is inspected.

    Args:
        levels: uint8 (`_MASK_SIDE`, `_MASK_SIDE`), from 0 outside the area to 255 inside it.
    """

    def __init__(self, levels: np.ndarray) -> None:
        self._integral = cv2.integral(levels)

    def compute_coverage(self, boxes: np.ndarray) -> np.ndarray:
        """Return the covered fraction of each of `boxes` (..., 4), in fractions of the image."""
        x0, y0, x1, y1 = np.moveaxis(np.rint(boxes * _MASK_SIDE).astype(int), -1, 0)
        x0, y0 = np.minimum(x0, _MASK_SIDE - 1), np.minimum(y0, _MASK_SIDE - 1)
        x1, y1, sums = np.maximum(x1, x0 + 1), np.maximum(y1, y0 + 1), self._integral
        total = sums[y1, x1] - sums[y0, x1] - sums[y1, x0] + sums[y0, x0]
        return total / (255 * (x1 - x0) * (y1 - y0))

    def select_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return which `boxes` lie in the area or, if it is too thin for any, overlap it most."""
        coverage = self.compute_coverage(boxes)
        return coverage > _MIN_COVERAGE * coverage.max()


def make_area_mask(
    is_valid: np.ndarray | None, in_roi: np.ndarray | None = None
) -> AreaMask | None:
    """Return the area that is valid and in the region of interest, or None if that is the image.

    Args:
        is_valid: (height, width): False at nodata pixels. Or None.
        in_roi: (height, width): True in the region of interest. Or None.
    """
    levels = np.full((_MASK_SIDE, _MASK_SIDE), 255, np.uint8)
    if in_roi is not None:
        levels = _resize_mask(in_roi)
    if is_valid is not None:
        kernel = np.ones((2 * _NODATA_MARGIN + 1,) * 2)
        levels[cv2.erode(_resize_mask(is_valid), kernel) < 128] = 0
    return None if levels.min() == 255 else AreaMask(levels)


def _resize_mask(mask: np.ndarray) -> np.ndarray:
    size = _MASK_SIDE, _MASK_SIDE
    return cv2.resize(mask.astype(np.uint8) * 255, size, interpolation=cv2.INTER_AREA)


def make_grid_boxes(y_edges: np.ndarray, x_edges: np.ndarray) -> np.ndarray:
    """Return the (rows, columns, 4) boxes between consecutive edges."""
    corners = np.dstack(np.meshgrid(x_edges, y_edges))
    return np.dstack([corners[:-1, :-1], corners[1:, 1:]])


@dataclass(frozen=True)
class ImageFeatures:
    """A feature map and its geometry.

    Attributes:
        frame: Maps its patches to the image.
        feature_map: (rows, columns, C).
        area: The area that is inspected, or None for the whole image.
    """

    frame: Frame
    feature_map: np.ndarray
    area: AreaMask | None

    @property
    def patch_boxes(self) -> np.ndarray:
        """(rows, columns, 4): each patch's box, in fractions of the image."""
        return make_grid_boxes(
            *(a.map_to_grid(np.arange(a.frame_length + 1)) / a.length for a in self.frame.axes)
        )

    @property
    def block_boxes(self) -> np.ndarray:
        """(`BLOCK_COUNT`, 4): each block's box, in fractions of the image."""
        edges = (compute_block_edges(axis) / axis.length for axis in self.frame.axes)
        return make_grid_boxes(*edges).reshape(-1, 4)

    @property
    def is_block_inspected(self) -> np.ndarray:
        """(`BLOCK_COUNT`,): whether each block lies in `area`."""
        if self.area is None:
            return np.ones(BLOCK_COUNT, bool)
        return self.area.compute_coverage(self.block_boxes) > _MIN_COVERAGE

    @property
    def is_inspected(self) -> np.ndarray:
        """(rows, columns): whether each patch lies in `area`."""
        if self.area is None:
            return np.ones(self.feature_map.shape[:2], bool)
        return self.area.select_boxes(self.patch_boxes)


@dataclass(frozen=True)
class _PixelSource:
    """Pixels that are at the encoder's size already, with what `FeatureExtractor` needs of them."""

    pixels: np.ndarray
    cache_key = None  # each source is encoded with an empty cache

    def read_channels(self, box: Box, size: Size) -> np.ndarray:
        return self.pixels


def make_anomaly_extractor(extractor: FeatureExtractor) -> FeatureExtractor:
    """Return an extractor with the anomaly encoder, an empty cache, and the tiles of training."""
    return replace(
        extractor.with_empty_cache(),
        encoder=extractor.encoder.get_anomaly_encoder(),
        scale_config=replace(extractor.scale_config, max_area=math.inf),
    )


@dataclass(frozen=True)
class AnomalyFeatureExtractor:
    """Computes the features of a dedicated table.

    Attributes:
        extractor: The model's extractor.
        enlarges_part: False for the tables of formats 2 and 3, which have a uniform scale.
    """

    extractor: FeatureExtractor
    enlarges_part: bool

    def extract(self, image: Picture, area: float, mask: AreaMask | None) -> ImageFeatures:
        """Encode `image` with as many patches as a training image of `area` pixels gets."""
        read_pixels = partial(image.read_channels, (0, 0, *image.size))
        return self._extract(read_pixels, image.size, area, mask, image.read_valid_mask())

    def extract_rotated(self, image: Picture, degrees: float) -> ImageFeatures:
        """Encode a training image, rotated about its center. The corners are not inspected."""
        area, geometry = math.prod(image.size), make_anomaly_extractor(self.extractor).geometry
        scale = _MAX_ROTATION_OVERSAMPLING * make_anomaly_window(geometry, image.size, area).scale
        width, height = size = tuple(max(round(n * min(scale, 1)), 1) for n in image.size)
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
        channels = np.moveaxis(image.read_channels((0, 0, *image.size), (width, height)), 2, 0)
        options: dict[str, Any] = {"flags": cv2.INTER_CUBIC, "borderMode": cv2.BORDER_REPLICATE}
        pixels = np.dstack([cv2.warpAffine(c, matrix, size, **options) for c in channels])
        is_valid = image.read_valid_mask()
        is_valid = np.ones((height, width), bool) if is_valid is None else is_valid
        is_valid = cv2.warpAffine(cv2.resize(is_valid.astype(np.uint8), size), matrix, size) > 0
        return self._extract(partial(resize, pixels), image.size, area, make_area_mask(is_valid))

    def _extract(
        self,
        read_pixels: Callable[[Size], np.ndarray],
        size: Size,
        area: float,
        mask: AreaMask | None,
        is_valid: np.ndarray | None = None,
    ) -> ImageFeatures:
        extractor = make_anomaly_extractor(self.extractor)
        geometry, window = extractor.geometry, make_anomaly_window(extractor.geometry, size, area)
        shape = np.array(extractor.get_feature_map_shape(window), np.float32)
        if self.enlarges_part:
            frame = frame_part(
                lambda height, width: read_pixels((int(width), int(height))),
                shape,
                np.array(size[::-1], np.float32),
                geometry,
                is_valid,
            )
            frame = replace(frame, pixels=frame.pixels.astype(np.uint8))
        else:
            frame = make_uniform_frame(read_pixels(window.size), shape)
        source, size = cast(Picture, _PixelSource(frame.pixels)), frame.pixels.shape[1::-1]
        window = EncoderWindow((0, 0, size[0], size[1]), (size[0], size[1]))
        features = ImageFeatures(
            frame, extractor.project_feature_map(source, window, np.asarray), mask
        )
        if mask is None:
            return replace(features, feature_map=blend_neighbors(features.feature_map))
        # A normalized convolution, so that an excluded patch does not enter its neighbors.
        weights = features.is_inspected[..., None].astype(np.float32)
        total = np.maximum(blend_neighbors(weights), np.finfo(np.float32).eps)
        return replace(
            features, feature_map=blend_neighbors(features.feature_map * weights) / total
        )


def extract_fallback_features(
    extractor: FeatureExtractor, image: Picture, mask: AreaMask | None
) -> ImageFeatures:
    """Return the features that match the rows of the segmentation table."""
    if extractor.scale_config.all_whole_images:
        window = extractor.select_training_window(image, is_crop=True)
    else:
        window = extractor.select_scene_window(image)
    feature_map = extractor.project_feature_map(image, window, extractor.encoder.add_context)
    frame = make_uniform_frame(None, np.array(feature_map.shape[:2], np.float32))
    return ImageFeatures(frame, feature_map, mask)
