"""Every rule of scale: which window of an image is encoded, and at what size.

A *scale* is encoder pixels per image pixel. A *resize factor* brings an input image to the
resolution of the training images; `tasks.scale_estimation` decides it from the image's content.
The rules here depend only on sizes, never on pixel values. Areas are in pixels.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np

from sightword.images import Picture
from sightword.images.geometry import (
    Box,
    Region,
    Size,
    compute_box_area,
    get_box_size,
    intersect_boxes,
)
from sightword.methods.interface import Encoder, Method, PatchGeometry
from sightword.runtime.errors import UsageError
from sightword.runtime.progress import logger

MAX_TRAINING_PATCHES = 20_000  # limit on upscaling a training image for small or thin objects
MIN_DENSE_PATCHES = 345  # a smaller image is upscaled to this many patches for dense prediction
MAX_UPSCALED_PIXELS = 32_000_000  # limit on automatic upscaling
MAX_REQUESTED_PIXELS = 500_000_000  # limit on an explicit `scale`
MAX_WINDOW_TILES = 4  # longest side of a window that is encoded in one pass, in tile sides
MAX_NATIVE_AREA_RATIO = 1.5  # an image within this factor of the training area is never resized
MAX_AREA_RATIO = 2.5  # within this factor, a resolution is kept unless the evidence is very strong
DEFAULT_SCENE_AREA = 640 * 480  # pixels: replaces the training area if only crops were trained on
COARSE_SCALE_FACTOR = 0.5  # scale of the pixel refiner's coarse feature map, over the usual one
MAX_REFINEMENT_ZOOM = 2  # highest scale of the pixel filters, over the encoder's scale

_MIN_ZOOM_FOR_COARSE_MAP = 1.6  # training scale, over the scale that image size alone gives
_MAX_PIXEL_SIZE_RATIO = 32  # pixel sizes further apart are wrong metadata, or of unrelated scenes
_MAX_SURVEYED_IMAGES = 32  # images whose annotations decide the `ScaleConfig`
_MIN_OBJECT_PIXELS = 10  # square root of the box area: smaller objects cause no more upscaling
_LOWER_QUARTILE_OBJECT_PIXELS = 28  # target size of that quartile of objects: two `deep` patches
_SMALLEST_CLASS_OBJECT_PIXELS = 22  # target median size of the smallest class
_THIN_CLASS_QUANTILE = 0.2  # the quantile of the classes' mask thicknesses that counts as thin
_THIN_CLASS_PATCHES = 2.5  # target thickness of a thin class
_MAX_DETAIL_ZOOM = 4  # upper bound of `ScaleConfig.detail_zoom`
_DETECTOR_PATCH_PIXELS = 14  # nominal side of a detector patch
_DETECTOR_MIN_PATCHES = 345  # for a small image; the count grows with the square root of the area
_DETECTOR_MAX_SCALE = 4  # limit on upscaling for the detector


@dataclass(frozen=True)
class EncoderWindow:
    """A box of an image, and the size to which it is resized for the encoder.

    Attributes:
        box: (x0, y0, x1, y1) in image pixels.
        size: (width, height) in encoder pixels.
    """

    box: Box
    size: Size

    @property
    def scale(self) -> float:
        """Encoder pixels per image pixel: the geometric mean over both axes."""
        return math.sqrt(self.size[0] * self.size[1] / compute_box_area(self.box))


@dataclass(frozen=True)
class ScaleConfig:
    """What a model stores about the scale of its training images.

    Attributes:
        uses_crops: Each region is cropped before encoding, instead of pooled from its scene.
        all_whole_images: Every example is a whole image, and none is a region of a scene.
        has_whole_images: At least one example is a whole image.
        min_scale: The scale that the small objects need.
        detail_zoom: Additional upscaling of scenes, for thin structures in semantic masks.
        min_area: Area of the smallest training image, in pixels.
        max_area: Area of the largest training image, in pixels.
    """

    uses_crops: bool
    all_whole_images: bool = False
    has_whole_images: bool = False
    min_scale: float = 0.0
    detail_zoom: float = 1.0
    min_area: float = 0.0
    max_area: float = math.inf

    def clamp_area(self, area: float) -> float:
        """Return `area` clamped to the range of the training images' areas."""
        return min(max(area, self.min_area), self.max_area)


class AnnotationSummary(Protocol):
    """What `fit_scale_config` reads of a `training.annotations.ImageAnnotations`."""

    @property
    def key(self) -> int: ...
    @property
    def size(self) -> Size: ...
    @property
    def is_crop(self) -> bool: ...
    @property
    def annotations(self) -> Sequence[object]: ...
    @property
    def object_sizes(self) -> list[tuple[str, float]]: ...
    @property
    def mask_thicknesses(self) -> list[tuple[str, float]]: ...


# Fitting the configuration


def fit_scale_config(
    method: Method, images: Sequence[AnnotationSummary], allow_crops: bool = True
) -> ScaleConfig:
    """Choose between crop and scene encoding, and the scale, from the annotations alone.

    One annotated scene selects scene encoding, because a crop can be treated as a small scene.

    Args:
        method: Supplies the `framing` setting and the patch geometry.
        images: The annotations of all training images.
        allow_crops: False forces scene encoding.

    Returns:
        The configuration for the whole training set.
    """
    annotated = [image for image in images if image.annotations] or images
    scenes = [image for image in annotated if not image.is_crop]
    mode = method.settings["framing"]
    uses_crops = method.encoder.requires_crops or mode == "crop" or (mode == "auto" and not scenes)
    areas = [image.size[0] * image.size[1] for image in scenes or annotated]
    areas = areas if scenes else [int(statistics.median(areas))]
    surveyed = sorted(scenes, key=lambda image: image.key)[:_MAX_SURVEYED_IMAGES]  # keys are hashes
    return ScaleConfig(
        uses_crops=uses_crops and allow_crops,
        all_whole_images=not scenes,
        has_whole_images=len(scenes) < len(annotated),
        min_scale=_compute_min_scale(surveyed),
        detail_zoom=_compute_detail_zoom(method.encoder.geometry, surveyed),
        min_area=min(areas),
        max_area=max(areas),
    )


def _compute_min_scale(scenes: Sequence[AnnotationSummary]) -> float:
    """Return the scale for small objects, in quarter octaves so that it seldom changes."""
    sizes_by_class = defaultdict(list)
    for scene in scenes:
        for class_name, size in scene.object_sizes:
            sizes_by_class[class_name].append(max(size, _MIN_OBJECT_PIXELS))
    if not sizes_by_class:
        return 0.0
    quartile = np.quantile(np.concatenate(list(sizes_by_class.values())), 0.25)
    smallest = min(np.median(sizes) for sizes in sizes_by_class.values())
    scale = max(_LOWER_QUARTILE_OBJECT_PIXELS / quartile, _SMALLEST_CLASS_OBJECT_PIXELS / smallest)
    return 2 ** (round(4 * math.log2(scale)) / 4)


def _compute_detail_zoom(geometry: PatchGeometry, scenes: Sequence[AnnotationSummary]) -> float:
    """Return the zoom, in half octaves, that resolves the thin structures of semantic masks."""
    patch_counts, thicknesses_by_class = [], defaultdict(list)
    for scene in scenes:
        area = scene.size[0] * scene.size[1]
        patches_per_pixel = compute_training_scale(geometry, area) / geometry.patch_size
        patch_counts.append(area * patches_per_pixel**2)
        for class_name, thickness in scene.mask_thicknesses:
            thicknesses_by_class[class_name].append(thickness * patches_per_pixel)
    if not thicknesses_by_class:
        return 1.0
    medians = [np.median(thicknesses) for thicknesses in thicknesses_by_class.values()]
    thin = np.quantile(medians, _THIN_CLASS_QUANTILE, method="lower")
    max_zoom = math.sqrt(MAX_TRAINING_PATCHES / max(patch_counts))
    zoom = min(_THIN_CLASS_PATCHES / thin, max_zoom, _MAX_DETAIL_ZOOM)
    return 2 ** (max(round(2 * math.log2(zoom)), 0) / 2)


# The resize factor


def match_pixel_size(pixel_size: float, training_pixel_sizes: Sequence[float]) -> float | None:
    """Compute the resize factor from physical pixel sizes.

    Args:
        pixel_size: That of the input image, in meters.
        training_pixel_sizes: Those of the training images that have one, in meters.

    Returns:
        The factor to the nearest size within the training range, or None if there are no training
        sizes or the factor is implausible.
    """
    if not training_pixel_sizes:
        return None
    ratio = pixel_size / min(max(pixel_size, min(training_pixel_sizes)), max(training_pixel_sizes))
    return ratio if 1 / _MAX_PIXEL_SIZE_RATIO <= ratio <= _MAX_PIXEL_SIZE_RATIO else None


def propose_resize_factor(config: ScaleConfig, size: Size, for_regions: bool) -> float | None:
    """Compute the resize factor that applies if an image is a resized training-like scene.

    Args:
        config: The model's scale configuration.
        size: (width, height) of the image.
        for_regions: If true, only an image beyond `MAX_AREA_RATIO` times the area gets a factor.

    Returns:
        The factor, or None if the area is within `MAX_NATIVE_AREA_RATIO` of the training areas.
    """
    area = size[0] * size[1]
    expected_area = config.clamp_area(area)
    if config.all_whole_images:
        expected_area = min(area, max(config.max_area, DEFAULT_SCENE_AREA))
    is_too_small = not for_regions and expected_area / area > MAX_NATIVE_AREA_RATIO
    is_too_large = area / expected_area > (MAX_AREA_RATIO if for_regions else MAX_NATIVE_AREA_RATIO)
    return math.sqrt(expected_area / area) if is_too_large or is_too_small else None


# Whole images


def compute_training_scale(
    geometry: PatchGeometry, area: float, scale_config: ScaleConfig | None = None
) -> float:
    """Compute the scale at which a training scene is encoded.

    Args:
        geometry: The encoder's patch geometry.
        area: The scene's area.
        scale_config: Adds the upscaling for small objects and thin structures, unless None.

    Returns:
        The scale. Above `scene_patch_count`, the patch count grows with the root of `area`.
    """
    native_count = area / geometry.patch_size**2
    count = max(geometry.scene_patch_count, math.sqrt(geometry.scene_patch_count * native_count))
    scale = math.sqrt(count / native_count)
    if scale_config:
        min_scale = min(scale_config.min_scale, math.sqrt(MAX_TRAINING_PATCHES / native_count))
        scale = max(scale, min(scale * scale_config.detail_zoom, 2), min_scale)
    return min(scale, geometry.max_zoom)


def compute_inference_scale(
    geometry: PatchGeometry, scale_config: ScaleConfig, size: Size, resize_factor: float = 1.0
) -> float:
    """Compute the scale for dense prediction: that of the training images nearest in area.

    Args:
        geometry: The encoder's patch geometry.
        scale_config: The model's scale configuration.
        size: (width, height) of the image.
        resize_factor: Brings the image to the training resolution.

    Returns:
        The scale, including `resize_factor`.
    """
    area = (size[0] * resize_factor) * (size[1] * resize_factor)
    training_area, patch_area = scale_config.clamp_area(area), geometry.patch_size**2
    if scale_config.all_whole_images and scale_config.uses_crops:
        # Small crops are upscaled in training, which would be too slow for a whole scene.
        scale = min(math.sqrt(geometry.crop_patch_count * patch_area / training_area), 1.0)
    else:
        scale = compute_training_scale(geometry, training_area, scale_config)
    min_scale = math.sqrt(MIN_DENSE_PATCHES * patch_area / area)
    return max(scale, min(min_scale, geometry.max_zoom)) * resize_factor


def compute_max_scale(size: Size) -> float:
    """Return the highest automatic scale for an image of `size`. It is at least 1."""
    return max(math.sqrt(MAX_UPSCALED_PIXELS / (size[0] * size[1])), 1)


def resolve_scale(image: Picture, requested_scale: float | None, default_scale: float) -> float:
    """Validate a requested scale, or fall back on the default.

    Args:
        image: The image to be encoded.
        requested_scale: The user's `scale`, or None.
        default_scale: The automatic scale, which is limited by `compute_max_scale`. A warning is
            logged if that limit applies.

    Returns:
        The scale to use.

    Raises:
        UsageError: If `requested_scale` is not positive, or exceeds `MAX_REQUESTED_PIXELS`.
    """
    width, height = image.size
    limit = (MAX_REQUESTED_PIXELS / (width * height)) ** 0.5
    if requested_scale is not None and not 0 < requested_scale <= limit:
        raise UsageError(
            f"{image.name}: scale must be in (0, {math.floor(limit * 100) / 100:g}] for a "
            f"{width}x{height} image (limit: {MAX_REQUESTED_PIXELS // 10**6} megapixels), "
            f"got {requested_scale}"
        )
    if requested_scale:
        return requested_scale
    if (max_scale := compute_max_scale(image.size)) < default_scale:
        _log_scale_limit(image.file_name, max_scale, default_scale)
    return min(default_scale, max_scale)


@lru_cache  # logs once for a file, whose planes and tasks each resolve the scale
def _log_scale_limit(file_name: str, max_scale: float, default_scale: float) -> None:
    logger.warning(
        "%s is processed at scale %.3g, below the training images' %.3g, because automatic "
        "upscaling stops at %d megapixels. Small objects may be missed: set the scale option to "
        "%.3g, or split the image.",
        *(file_name, max_scale, default_scale, MAX_UPSCALED_PIXELS // 10**6, default_scale),
    )


def compute_tile_size(geometry: PatchGeometry, scale_config: ScaleConfig) -> int:
    """Compute the tile side for large images, so that a tile holds no more than a training image.

    Args:
        geometry: The encoder's patch geometry.
        scale_config: The model's scale configuration.

    Returns:
        The side in patches.
    """
    area = scale_config.max_area
    if scale_config.all_whole_images or math.isinf(area):
        return geometry.tile_size
    side = math.sqrt(area) * compute_training_scale(geometry, area, scale_config)
    return int(min(max(side / geometry.patch_size + 1, geometry.min_tile_size), geometry.tile_size))


def make_scaled_window(geometry: PatchGeometry, box: Box, scale: float) -> EncoderWindow:
    """Make the window that shows `box` at about `scale`.

    Args:
        geometry: The encoder's patch geometry.
        box: (x0, y0, x1, y1) in image pixels.
        scale: Encoder pixels per image pixel.

    Returns:
        A window whose sides are rounded to a positive number of patches.
    """
    return _round_to_patches(box, scale, geometry.patch_size)


def _round_to_patches(box: Box, scale: float, patch_size: int) -> EncoderWindow:
    columns, rows = (max(round(side * scale / patch_size), 1) for side in get_box_size(box))
    return EncoderWindow(box, (columns * patch_size, rows * patch_size))


def make_preparation_window(
    geometry: PatchGeometry, scale_config: ScaleConfig, size: Size, is_crop: bool
) -> EncoderWindow:
    """Make the window of a whole training image for `Encoder.prepare`.

    Args:
        geometry: The encoder's patch geometry.
        scale_config: The model's scale configuration.
        size: (width, height) of the image.
        is_crop: Whether the whole image is one example.

    Returns:
        The window at the training scale, with a limit on its patch count.
    """
    area = size[0] * size[1]
    max_patches = geometry.crop_patch_count if is_crop else 4 * geometry.scene_patch_count
    max_scale = math.sqrt(max_patches * geometry.patch_size**2 / area)
    scale = min(compute_training_scale(geometry, area, scale_config), max_scale)
    return make_scaled_window(geometry, (0, 0, *size), scale)


# Regions


def select_region_window(
    encoder: Encoder, scale_config: ScaleConfig, size: Size, box: Box, resize_factor: float = 1.0
) -> EncoderWindow:
    """Select the window from whose encoding a region's descriptor is pooled.

    Args:
        encoder: The method's encoder.
        scale_config: The model's scale configuration.
        size: (width, height) of the image.
        box: The region's bounding box.
        resize_factor: Brings the image to the training resolution.

    Returns:
        The region's crop, or the coarsest window of an image pyramid that gives the region enough
        patches. Nearby regions share pyramid windows.
    """
    if scale_config.uses_crops or (scale_config.has_whole_images and box == (0, 0, *size)):
        return _make_crop_window(encoder, box)
    geometry = encoder.geometry
    area = size[0] * size[1]
    training_area = min(area * resize_factor**2, scale_config.max_area)
    training_scale = compute_training_scale(geometry, training_area, scale_config)
    tile_area = (geometry.tile_size * geometry.patch_size) ** 2
    encoded_area = min(training_area * training_scale**2, tile_area)
    max_scale = (geometry.max_zoom if geometry.max_zoom > 1 else training_scale) * resize_factor
    scale = math.sqrt(encoded_area / area)
    # In a scene much larger than the training images, a window covers about as much as they did.
    min_scale = math.sqrt(encoded_area / training_area / MAX_AREA_RATIO) * resize_factor
    window_box = (0, 0, *size)
    # A long, thin scribble does not count as a small region.
    box_area = max(compute_box_area(box), max(get_box_size(box)) ** 2 / 3)
    min_area = geometry.min_region_patch_count * geometry.patch_size**2
    while (box_area * scale**2 < min_area or scale < min_scale) and scale < 0.99 * max_scale:
        next_scale = min(2 * scale, max_scale)
        next_box = _find_enclosing_window(box, size, encoded_area / next_scale**2)
        if next_box is None:
            break
        window_box, scale = next_box, next_scale
    return _make_bounded_window(geometry, window_box, scale)


def limit_window_count(
    windows: Sequence[EncoderWindow], regions: Sequence[Region], overview: EncoderWindow, count: int
) -> list[EncoderWindow]:
    """Reassign `regions` from their `windows` to at most `count` windows, including `overview`.

    The most used windows are selected greedily. Each region gets the one nearest in scale to its
    original window among those that contain it.
    """
    selected, uncovered = [overview], list(zip(windows, regions, strict=True))

    def contains(window: EncoderWindow, region: Region) -> bool:
        return intersect_boxes(window.box, region.box) == region.box

    while uncovered and len(selected) < count:
        selected.append(Counter(window for window, _ in uncovered).most_common(1)[0][0])
        uncovered = [(w, region) for w, region in uncovered if not contains(selected[-1], region)]
    return [
        min(
            (window for window in selected if contains(window, region)),
            key=lambda window: abs(math.log(window.scale / original.scale)),
        )
        for original, region in zip(windows, regions, strict=True)
    ]


def _make_crop_window(encoder: Encoder, box: Box) -> EncoderWindow:
    if fixed_size := encoder.get_fixed_crop_size():
        return EncoderWindow(box, fixed_size)
    geometry = encoder.geometry
    scale = math.sqrt(encoder.crop_patch_count * geometry.patch_size**2 / compute_box_area(box))
    return _make_bounded_window(geometry, box, scale if geometry.max_zoom > 1 else min(scale, 1))


def _make_bounded_window(geometry: PatchGeometry, box: Box, scale: float) -> EncoderWindow:
    """Limit the longer side, or a box one patch thick could get thousands of patches."""
    max_side = MAX_WINDOW_TILES * geometry.tile_size * geometry.patch_size
    return make_scaled_window(geometry, box, min(scale, max_side / max(get_box_size(box))))


def _find_enclosing_window(box: Box, size: Size, area: float) -> Box | None:
    """Center a window of `area` on `box`, at a stride of a quarter side. None if it cuts `box`."""
    short = min(math.sqrt(area), *size)
    sides = (area / short, short) if size[0] >= size[1] else (short, area / short)
    spans = []
    for axis, exact_side in enumerate(sides):
        side = min(max(round(exact_side), 1), size[axis])
        centered = (box[axis] + box[axis + 2] - side) / 2
        start = min(max(round(round(centered / (side / 4)) * side / 4), 0), size[axis] - side)
        if box[axis] < start or box[axis + 2] > start + side:
            return None
        spans.append((start, start + side))
    return spans[0][0], spans[1][0], spans[0][1], spans[1][1]


# Pixel refinement and anomaly detection


def compute_refinement_size(size: Size, scale: float, resize_factor: float = 1.0) -> Size:
    """Compute the size at which the pixel filters are applied to an image.

    Args:
        size: (width, height) of the image.
        scale: The encoder's scale, including `resize_factor`.
        resize_factor: Brings the image to the training resolution.

    Returns:
        (width, height) in pixels.
    """
    factor = min(resize_factor, MAX_REFINEMENT_ZOOM * scale, compute_max_scale(size))
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def allows_coarse_map(geometry: PatchGeometry, scale_config: ScaleConfig) -> bool:
    """Decide whether the pixel refiner should try a feature map at `COARSE_SCALE_FACTOR`.

    Args:
        geometry: The encoder's patch geometry.
        scale_config: The model's scale configuration.

    Returns:
        Whether a typical training image is upscaled enough for that.
    """
    area = math.sqrt(scale_config.min_area * scale_config.max_area)
    min_scale = _MIN_ZOOM_FOR_COARSE_MAP * min(compute_training_scale(geometry, area), 1)
    return compute_training_scale(geometry, area, scale_config) >= min_scale


def make_anomaly_window(geometry: PatchGeometry, size: Size, area: float) -> EncoderWindow:
    """Make the window of a whole image for anomaly detection.

    Args:
        geometry: The anomaly encoder's patch geometry.
        size: (width, height) of the image.
        area: The area of the training image to match.

    Returns:
        A window with as many patches as a training image of `area` gets.
    """
    scale = compute_training_scale(geometry, area) * math.sqrt(area / (size[0] * size[1]))
    return make_scaled_window(geometry, (0, 0, *size), min(scale, geometry.max_zoom))


# Object detection. A detector patch is a square of encoder patches.


def get_detector_stride(geometry: PatchGeometry) -> int:
    """Return the side of a detector patch in encoder patches.

    Args:
        geometry: The encoder's patch geometry.
    """
    return max(round(_DETECTOR_PATCH_PIXELS / geometry.patch_size - 0.01), 1)


def get_detector_patch_size(geometry: PatchGeometry) -> int:
    """Return the side of a detector patch in encoder pixels.

    Args:
        geometry: The encoder's patch geometry.
    """
    return get_detector_stride(geometry) * geometry.patch_size


def compute_detector_scale(geometry: PatchGeometry, area: float, min_scale: float) -> float:
    """Compute the scale at which the detector encodes a scene.

    Args:
        geometry: The encoder's patch geometry.
        area: The scene's area.
        min_scale: `ScaleConfig.min_scale`.

    Returns:
        Encoder pixels per image pixel.
    """
    side = _DETECTOR_PATCH_PIXELS
    patch_count = max(_DETECTOR_MIN_PATCHES, math.sqrt(_DETECTOR_MIN_PATCHES * area) / side)
    patches_per_pixel = max(math.sqrt(patch_count / area), min_scale / side)
    return min(patches_per_pixel * get_detector_patch_size(geometry), _DETECTOR_MAX_SCALE)


def make_detector_window(geometry: PatchGeometry, box: Box, scale: float) -> EncoderWindow:
    """Make the window that shows `box` to the detector at about `scale`.

    Args:
        geometry: The encoder's patch geometry.
        box: (x0, y0, x1, y1) in image pixels.
        scale: Encoder pixels per image pixel.

    Returns:
        A window whose sides are rounded to a positive number of detector patches.
    """
    return _round_to_patches(box, scale, get_detector_patch_size(geometry))
