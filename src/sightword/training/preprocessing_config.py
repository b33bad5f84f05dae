"""Fitting the preprocessing and the encoder, before any features are extracted."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sightword.datasets import Dataset, Sample
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import make_preparation_window
from sightword.images import ImageSource, Picture
from sightword.images.channels import (
    ChannelConfig,
    are_grayscale,
    is_high_bit_depth,
    measure_intensities,
    select_channels,
    validate_gray_or_rgb,
)
from sightword.images.geometry import compute_box_area
from sightword.images.tone_mapping import IntensityMapping
from sightword.runtime.parallel import ordered_map
from sightword.training.annotations import ImageAnnotations, collect_class_views
from sightword.training.table import subsample_evenly

_MAX_PREPARATION_IMAGES = 400  # passed to `Encoder.prepare`


class PreprocessingConfig(NamedTuple):
    """The fields of `FeatureExtractor`, by the same names, that map files to 8-bit pixels."""

    intensity: IntensityMapping
    channels: ChannelConfig | None
    trained_on_grayscale: bool


def fit_preprocessing(dataset: Dataset, channel_spec: str) -> PreprocessingConfig:
    """Return the configuration of a new model, given its `channels` setting."""
    sources = [sample.image for sample in dataset.samples]
    channels = select_channels(sources, channel_spec)
    keeps_8_bit = not (channels or all(map(is_high_bit_depth, sources)))
    intensity = _add_intensities(IntensityMapping(keeps_8_bit=keeps_8_bit), sources, channels)
    return PreprocessingConfig(intensity, channels, not channels and are_grayscale(sources))


def extend_preprocessing(base: FeatureExtractor, dataset: Dataset) -> PreprocessingConfig:
    """Return the configuration of `base`, with the exposures of `dataset` added."""
    sources = [sample.image for sample in dataset.samples]
    if base.trained_on_grayscale:
        for source in sources:
            validate_gray_or_rgb(Picture(source), True)
    intensity = _add_intensities(base.intensity, sources, base.channels)
    is_grayscale = base.trained_on_grayscale and are_grayscale(sources)
    return PreprocessingConfig(intensity, base.channels, is_grayscale)


def _add_intensities(
    mapping: IntensityMapping, sources: Sequence[ImageSource], channels: ChannelConfig | None
) -> IntensityMapping:
    if mapping.keeps_8_bit:
        sources = list(filter(is_high_bit_depth, sources))
    images = ordered_map(lambda source: measure_intensities(Picture(source), channels), sources)
    return mapping.add_images(list(images))


def prepare_encoder(
    extractor: FeatureExtractor, samples: Sequence[Sample], images: Sequence[ImageAnnotations]
) -> None:
    """Fit the encoder's state, such as visual words, on a subset of `samples`, in place."""
    config = extractor.scale_config
    if config.uses_crops:
        areas = [compute_box_area(a.box) for image in images for a in image.annotations]
        extractor.encoder.record_crop_areas(areas)
    geometry = extractor.geometry

    def read_pixels(sample: Sample) -> np.ndarray:
        image = extractor.open_image(sample.image)
        window = make_preparation_window(geometry, config, image.size, sample.is_crop)
        return image.read_channels(window.box, window.size)

    subset = subsample_evenly(samples, _MAX_PREPARATION_IMAGES)
    has_views = any(view for _, view in collect_class_views(images))
    extractor.encoder.prepare(
        _ReiterableImages(lambda: ordered_map(read_pixels, subset)), has_views
    )


@dataclass(frozen=True)
class _ReiterableImages:
    """Images that are decoded again on each pass. Each channel group makes one pass."""

    create_iterator: Callable[[], Iterator[np.ndarray]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.create_iterator()
