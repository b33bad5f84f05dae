"""Running an encoder on images: normalization, region descriptors, tiling, and a bounded cache."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from operator import attrgetter

import numpy as np

from sightword.features.scale import (
    EncoderWindow,
    ScaleConfig,
    compute_inference_scale,
    compute_tile_size,
    compute_training_scale,
    limit_window_count,
    make_scaled_window,
    resolve_scale,
    select_region_window,
)
from sightword.images import ImageSource, Picture, Planes, ValueRange
from sightword.images.channels import ChannelConfig, measure_intensities, validate_gray_or_rgb
from sightword.images.geometry import Box, Region
from sightword.images.intensity import ChannelView
from sightword.images.tone_mapping import IntensityMapping
from sightword.methods.interface import Encoder, PatchGeometry
from sightword.runtime.parallel import BoundedCache, ordered_map
from sightword.runtime.progress import track_progress

TILE_BLEND_PATCHES = 3  # width of the linear blend between adjacent tiles
_ENCODING_CACHE_MEGABYTES = 48
_DESCRIPTOR_CACHE_MEGABYTES = 128


@dataclass(frozen=True)
class Tile:
    """One of the overlapping parts in which a large feature map is computed."""

    patch_box: Box  # its position in the whole feature map
    weights: np.ndarray  # (rows, columns) for blending: 0 in the margin, which lacks context
    feature_map: np.ndarray  # (rows, columns, C)


def compute_tile_overlap(margin: int) -> int:
    """Return the minimum overlap of adjacent tiles, in patches.

    Args:
        margin: The patches at a tile's edge that lack context.
    """
    return 2 * margin + TILE_BLEND_PATCHES - 1


def compute_tile_spans(
    length: int, tile_size: int, margin: int
) -> list[tuple[int, int, np.ndarray]]:
    """Split `length` patches into equal tiles. Return each one's start, stop and blend weights."""
    overlap = compute_tile_overlap(margin)
    count = max(-(-(length - overlap) // (tile_size - overlap)), 1)
    side = min(-(-(length + (count - 1) * overlap) // count), length)
    ramp = np.clip((np.arange(side, dtype=np.float32) - margin + 1) / TILE_BLEND_PATCHES, 0, 1)
    spans = []
    for start in np.linspace(0, length - side, count).round().astype(int).tolist():
        rising = ramp if start > 0 else np.ones_like(ramp)
        falling = ramp[::-1] if start + side < length else np.ones_like(ramp)
        spans.append((start, start + side, rising * falling))
    return spans


class EncodingCache:
    """Recent encodings and the last decoded file. Models with the same encoder may share it."""

    def __init__(self) -> None:
        get_size = attrgetter("nbytes")
        self.encodings = BoundedCache[np.ndarray](_ENCODING_CACHE_MEGABYTES, get_size)
        # A few descriptors for each of many images, for ranking them by certainty.
        self.descriptors = BoundedCache[np.ndarray](_DESCRIPTOR_CACHE_MEGABYTES, get_size)
        self.last_image: Picture | None = None
        self.last_feature_map = threading.local()  # each thread works on a different image

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return EncodingCache, ()  # another process starts with an empty cache

    def clear(self) -> None:
        """Drop the encodings and the last decoded file."""
        self.encodings.clear()
        self.last_image = None


@dataclass(frozen=True)
class FeatureExtractor:
    """An encoder with its preprocessing configuration. Equal extractors give equal features.

    Attributes:
        encoder: The method's encoder.
        scale_config: Decides the windows and scales.
        intensity: Maps sample values to 8 bits.
        channels: The channel selection, or None for gray and RGB images.
        trained_on_grayscale: Whether all training images were gray.
        resize_factor: Brings the input images to the resolution of the training images.
        cache: Recent encodings.
    """

    encoder: Encoder
    scale_config: ScaleConfig
    intensity: IntensityMapping = field(default_factory=IntensityMapping)
    channels: ChannelConfig | None = None
    trained_on_grayscale: bool = False
    resize_factor: float = 1.0
    cache: EncodingCache = field(default_factory=EncodingCache, compare=False)

    @property
    def geometry(self) -> PatchGeometry:
        """The encoder's patch geometry."""
        return self.encoder.geometry

    @property
    def value_ranges(self) -> tuple[ValueRange, ...]:
        """For a gray or RGB model, linear ranges that reproduce the training images' input."""
        return () if self.channels else tuple(r[0] for r in self.intensity.get_linear_ranges())

    def describe_channels(self) -> list[dict[str, object]]:
        """Return the number, name and linear range of each selected channel, if there are any."""
        channels = self.channels
        return channels.describe(self.intensity.get_linear_ranges()[-1]) if channels else []

    def with_empty_cache(self) -> FeatureExtractor:
        """Return a copy that does not share this extractor's cache."""
        return replace(self, cache=EncodingCache())

    def open_image(
        self, source: ImageSource | Picture | Planes, name: str | None = None
    ) -> Picture:
        """Open an image with the model's channel selection and intensity normalization.

        Args:
            source: A single image or plane.
            name: Replaces the image's name in messages.

        Returns:
            The image, with the curves that `intensity` selects for it.

        Raises:
            ImageError: If the image is unreadable or lacks the training channels.
        """
        source = source.get_single_plane() if isinstance(source, Planes) else source
        image = source if isinstance(source, Picture) else Picture(source, name=name)
        if channels := self.channels:
            curves = self.intensity.select_curves(measure_intensities(image, channels))
            view = ChannelView(channels.find_band_indices(image), curves)
            return image.with_normalization(channel_view=view)
        validate_gray_or_rgb(image, self.trained_on_grayscale)
        is_unchanged = self.intensity.keeps_8_bit and not image.is_high_bit_depth
        if is_unchanged or not self.intensity.is_fitted:
            return image.with_normalization()
        (curve,) = self.intensity.select_curves(measure_intensities(image, None))
        return image.with_normalization(curve)

    def open_cached_image(self, source: ImageSource | Picture) -> Picture:
        """Call `open_image`, but reuse the decoded pixels if `source` is the last file opened."""
        image = self.open_image(source)
        if isinstance(source, str | os.PathLike):
            last = self.cache.last_image
            if last and last.cache_key == image.cache_key:
                return last
            self.cache.last_image = image
        return image

    def encode(self, image: Picture, window: EncoderWindow) -> np.ndarray:
        """Return the encoder's output for `window` of `image`, from the cache if possible."""
        return self.cache.encodings.get_or_compute(
            (image.cache_key, window),
            lambda: self.encoder.encode(image.read_channels(window.box, window.size)),
        )

    def compute_feature_map(self, image: Picture, window: EncoderWindow) -> np.ndarray:
        """Return the (rows, columns, C) feature map of `window`, encoded without tiling."""
        # Feature maps are too large for the LRU cache, but one is often needed twice in a row.
        encoding, last = self.encode(image, window), self.cache.last_feature_map
        if getattr(last, "encoding", None) is not encoding:
            last.encoding, last.feature_map = encoding, self.encoder.compute_feature_map(encoding)
        return last.feature_map

    def compute_descriptors(
        self, image: Picture, regions: Sequence[Region], max_windows: int | None = None
    ) -> np.ndarray:
        """Compute one descriptor for each region.

        Args:
            image: The image that contains the regions.
            regions: The regions, in image pixels.
            max_windows: Limit on the windows encoded for a scene. Unless it is reached, a
                descriptor does not depend on the other regions.

        Returns:
            float32 of shape (len(regions), D).
        """
        uses_crops = self.scale_config.uses_crops
        windows = [self.select_region_window(image, region) for region in regions]
        if max_windows and not uses_crops and len(set(windows)) > max_windows:
            overview = self.select_region_window(image, Region.from_image_size(image.size))
            windows = limit_window_count(windows, regions, overview, max_windows)
        indices_by_window: dict[EncoderWindow, list[int]] = defaultdict(list)
        for index, window in enumerate(windows):
            indices_by_window[window].append(index)
        rows: dict[int, np.ndarray] = {}
        for window, indices in indices_by_window.items():
            descriptors = self.encoder.compute_descriptors(
                self.encode(image, window), window.box, [regions[i] for i in indices], uses_crops
            )
            rows.update(zip(indices, descriptors, strict=True))
        return np.array([rows[index] for index in range(len(regions))], np.float32)

    def compute_inference_scale(self, image: Picture) -> float:
        """Return the scale at which `image` matches the training scenes."""
        config = self.scale_config
        return compute_inference_scale(self.geometry, config, image.size, self.resize_factor)

    def select_region_window(self, image: Picture, region: Region) -> EncoderWindow:
        """Return the window from which the descriptor of `region` is pooled."""
        return select_region_window(
            self.encoder, self.scale_config, image.size, region.box, self.resize_factor
        )

    def select_scene_window(self, image: Picture) -> EncoderWindow:
        """Return the window of the whole `image` for dense prediction."""
        scale = resolve_scale(image, None, self.compute_inference_scale(image))
        return make_scaled_window(self.geometry, (0, 0, *image.size), scale)

    def select_training_window(self, image: Picture, is_crop: bool) -> EncoderWindow:
        """Return the window of a whole training image, which is one example if `is_crop`."""
        region = Region.from_image_size(image.size)
        if is_crop:
            return self.select_region_window(image, region)
        scale = compute_training_scale(self.geometry, region.area, self.scale_config)
        return make_scaled_window(self.geometry, region.box, scale)

    def get_feature_map_shape(self, window: EncoderWindow) -> tuple[int, int]:
        """Return (rows, columns) of the feature map of `window`."""
        patch_size = self.geometry.patch_size
        return window.size[1] // patch_size, window.size[0] // patch_size

    def iter_tiles(
        self,
        image: Picture,
        window: EncoderWindow,
        is_needed: Callable[[Box], bool] = lambda patch_box: True,
    ) -> Iterator[Tile]:
        """Compute the feature map of `window` in overlapping tiles.

        Args:
            image: The image to encode.
            window: The box and the size at which to encode it.
            is_needed: Tiles whose `patch_box` it rejects are skipped, unless there is only one.

        Yields:
            The tiles in row-major order.
        """
        geometry = self.geometry
        rows, columns = self.get_feature_map_shape(window)
        if rows * columns <= geometry.tile_size**2:
            feature_map = self.compute_feature_map(image, window)
            yield Tile((0, 0, columns, rows), np.ones((rows, columns), np.float32), feature_map)
            return
        resized: list[np.ndarray] = []
        lock = threading.Lock()

        def read_pixels(patch_box: Box) -> np.ndarray:
            with lock:  # resized once, and only if some tile is not in the cache
                if not resized:
                    resized.append(image.read_channels(window.box, window.size))
            x0, y0, x1, y1 = (edge * geometry.patch_size for edge in patch_box)
            return resized[0][y0:y1, x0:x1]

        def encode_tile(layout: tuple[Box, np.ndarray, np.ndarray]) -> Tile:
            patch_box, y_weights, x_weights = layout
            encoding = self.cache.encodings.get_or_compute(
                (image.cache_key, window, patch_box),
                lambda: self.encoder.encode(read_pixels(patch_box)),
            )
            weights = np.outer(y_weights, x_weights)
            return Tile(patch_box, weights, self.encoder.compute_feature_map(encoding))

        side = compute_tile_size(geometry, self.scale_config)
        axes = (compute_tile_spans(n, side, geometry.tile_margin) for n in (rows, columns))
        layouts = [
            (patch_box, y_weights, x_weights)
            for (y0, y1, y_weights), (x0, x1, x_weights) in product(*axes)
            if is_needed(patch_box := (x0, y0, x1, y1))
        ]
        yield from track_progress(ordered_map(encode_tile, layouts), "Encoding tiles", len(layouts))

    def project_feature_map(
        self, image: Picture, window: EncoderWindow, projection: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Apply `projection` to each tile of the feature map, and blend the results.

        Args:
            image: The image to encode.
            window: The box and the size at which to encode it.
            projection: Maps (rows, columns, C) features to (rows, columns, M) values.

        Returns:
            float32 of shape (rows, columns, M) for the whole window.
        """
        shape = self.get_feature_map_shape(window)
        total, weight = np.empty(0, np.float32), np.zeros((*shape, 1), np.float32)
        for tile in self.iter_tiles(image, window):
            values = projection(tile.feature_map)
            if not total.size:
                total = np.zeros((*shape, values.shape[2]), np.float32)
            x0, y0, x1, y1 = tile.patch_box
            total[y0:y1, x0:x1] += values * tile.weights[..., None]
            weight[y0:y1, x0:x1, 0] += tile.weights
        total /= weight
        return total
