"""The input configuration of a model: which channels it reads, and their intensities."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sightword.images.image import Picture
from sightword.images.intensity import ValueExtent, ValueRange, fit_range
from sightword.images.io import ImageSource
from sightword.images.io.tiff import is_data_band
from sightword.images.tone_mapping import ImageIntensities
from sightword.runtime.errors import ImageError, UsageError
from sightword.runtime.parallel import BoundedCache, ordered_map

MAX_MODEL_CHANNELS = 64  # the number of channels that a model may select

_MAX_ALPHA_PROBE_IMAGES = 8  # decoded to decide whether an ambiguous alpha band is data
_MAX_LISTED_NAMES = 8  # in a message
_NUMBER_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")

# An extent requires decoding, and a trainer requests it again after each edit.
_extent_cache: BoundedCache[ValueExtent] = BoundedCache(10, lambda extent: 0)
_band_extent_cache: BoundedCache[list[ValueExtent]] = BoundedCache(10, lambda b: 200 * len(b))


@dataclass(frozen=True)
class ChannelConfig:
    """The channels that a multichannel model reads.

    Attributes:
        names: The names of all channels in the training files; "" for an unnamed one.
        selected_indices: The zero-based indices into `names` of the channels that are read.
    """

    names: tuple[str, ...]
    selected_indices: tuple[int, ...]

    def find_band_indices(self, image: Picture) -> tuple[int, ...]:
        """Locate the selected channels: by name, in any order, and unnamed ones by position.

        Args:
            image: The image to read.

        Returns:
            The band index in `image` of each selected channel.

        Raises:
            ImageError: If the image has other channels than the training data.
        """
        image_names = image.layout.channel_names
        if len(image_names) + 1 == len(self.names) and image.header.has_ambiguous_alpha:
            is_alpha = _is_binary_alpha(image.read_bands()[..., -1])
            image_names = image_names if is_alpha else (*image_names, "")
        matches = _match_channels(self.names, image_names)
        if not all(index in matches for index in self.selected_indices):
            raise _make_mismatch_error(image, format_channel_names(self.names))
        return tuple(matches[index] for index in self.selected_indices)

    def describe(self, ranges: Sequence[ValueRange]) -> list[dict[str, object]]:
        """Return each selected channel's one-based number, name and item of `ranges`."""
        return [
            {"number": index + 1, "name": self.names[index] or None, "range": list(value_range)}
            for index, value_range in zip(self.selected_indices, ranges, strict=True)
        ]


def _match_channels(names: Sequence[str], image_names: Sequence[str]) -> dict[int, int]:
    """Map indices into `names` to indices into `image_names`.

    Equal names are paired first. If the counts are equal, the remaining channels are paired in
    order, unless both are named.
    """
    unmatched = {index: name.casefold() for index, name in enumerate(image_names)}
    matches = {}
    for index, name in enumerate(names):
        candidates = [i for i, other in unmatched.items() if name and other == name.casefold()]
        if candidates:
            matches[index] = candidates[0]
            del unmatched[candidates[0]]
    if len(names) == len(image_names):
        remaining = [index for index in range(len(names)) if index not in matches]
        pairs = zip(remaining, unmatched, strict=True)
        matches |= {i: j for i, j in pairs if not (names[i] and image_names[j])}
    return matches


def measure_intensities(image: Picture, channels: ChannelConfig | None) -> ImageIntensities:
    """Measure the channels that a model reads. The result is cached for the whole process.

    Args:
        image: The image.
        channels: The model's channel selection, or None for gray and RGB images.

    Returns:
        The sample type, and the extent of each selected channel or of all color bands together.

    Raises:
        ImageError: If the image is unreadable or lacks the selected channels.
    """
    sample_type = "integer" if image.is_high_bit_depth else "byte"
    if channels:
        indices = channels.find_band_indices(image)
        extents = _band_extent_cache.get_or_compute(image.source_key, image.compute_band_extents)
        extents = [extents[index] for index in indices]
    else:
        extents = [_extent_cache.get_or_compute(image.source_key, image.compute_extent)]
    return ImageIntensities("float" if extents[0].is_float else sample_type, extents)


def select_channels(sources: Sequence[ImageSource], channel_spec: str) -> ChannelConfig | None:
    """Choose the channels of a new model.

    Args:
        sources: The training images.
        channel_spec: Comma-separated channel names, one-based numbers or ranges such as "2-4".
            Empty selects all channels.

    Returns:
        The configuration, or None for gray or RGB images with an empty `channel_spec`.

    Raises:
        UsageError: If `channel_spec` names a channel that does not exist.
        ImageError: If the images have different channels, or too many are selected.
    """
    images = []
    for source in sources:
        images.append(image := Picture(source))
        if not channel_spec and _is_unambiguous_gray_or_rgb(image):
            return None  # `validate_gray_or_rgb` rejects any multichannel image later
    names = _infer_channel_names(images, channel_spec)
    if not channel_spec and (len(names) == 1 or (len(names) == 3 and images[0].header.is_color)):
        return None  # the ambiguous band is alpha
    indices = tuple(range(len(names)))
    if channel_spec:
        indices = _parse_channel_spec(channel_spec, names, images[0])
    if len(indices) > MAX_MODEL_CHANNELS:
        raise ImageError(
            f"{images[0].file_name}: {len(indices)} channels exceed a model's limit of "
            f"{MAX_MODEL_CHANNELS}; choose some with --channels"
        )
    # Numbers choose by position only if the files do not share one set of names.
    is_by_number = channel_spec and all(_parse_numbers(t, names) for t in _split_spec(channel_spec))
    name_sets = {frozenset(map(str.casefold, image.layout.channel_names)) for image in images}
    if is_by_number and len(name_sets - {frozenset([""])}) > 1:
        names = ("",) * len(names)
    return ChannelConfig(names, indices)


def compute_dataset_range(sources: Sequence[ImageSource]) -> ValueRange | None:
    """Compute one value range for displaying gray or RGB images without a model.

    Args:
        sources: The images. Of an 8-bit image, at most the header is read.

    Returns:
        The range for the high-bit-depth images, or None if all are 8-bit.
    """
    sources = list(filter(is_high_bit_depth, sources))
    results = ordered_map(lambda source: measure_intensities(Picture(source), None), sources)
    extents = [result.extents[0] for result in results]
    return fit_range(extents) if extents else None


def is_high_bit_depth(source: ImageSource) -> bool:
    """Return whether `source` has more than 8 bits per sample. A JPEG is not opened."""
    return not _has_jpeg_suffix(source) and Picture(source).is_high_bit_depth


def are_grayscale(sources: Sequence[ImageSource]) -> bool:
    """Return whether all `sources` have one channel. A JPEG counts as color, and is not opened."""
    return all(not _has_jpeg_suffix(s) and Picture(s).layout.channels == 1 for s in sources)


def validate_gray_or_rgb(image: Picture, trained_on_grayscale: bool) -> None:
    """Check an input of a model that has no `ChannelConfig`.

    Args:
        image: The input.
        trained_on_grayscale: If true, a color image is accepted, but three other channels, such
            as stains, are not.

    Raises:
        ImageError: If the model cannot read the image's channels.
    """
    header = image.header
    if not header.is_gray_or_rgb or (
        trained_on_grayscale and not header.is_color and image.layout.channels > 1
    ):
        expected = "gray images" if trained_on_grayscale else "gray or RGB images"
        raise _make_mismatch_error(image, expected)


def format_channel_names(names: Sequence[str]) -> str:
    """Format channel `names` for a message, as in "2 channels (DAPI, GFP)"."""
    count = f"{len(names)} channel{'s' * (len(names) != 1)}"
    labels = [name or str(number) for number, name in enumerate(names[:_MAX_LISTED_NAMES], 1)]
    ellipsis = ", …" if len(names) > _MAX_LISTED_NAMES else ""
    return f"{count} ({', '.join(labels)}{ellipsis})" if any(names) else count


def _make_mismatch_error(image: Picture, expected: str) -> ImageError:
    hint = ""
    if image.layout.has_lost_axes:
        hint = "; the file is truncated, and has lost the description of its channels"
    elif not image.layout.has_explicit_axes:
        hint = "; the file does not specify its axes, so if its pages are channels, add --axes CYX"
    return ImageError(
        f"{image.file_name}: the image has {format_channel_names(image.layout.channel_names)}, "
        f"but the model was trained on {expected}{hint}"
    )


def _has_jpeg_suffix(source: ImageSource) -> bool:
    return isinstance(source, str | os.PathLike) and str(source).lower().endswith((".jpg", ".jpeg"))


def _is_binary_alpha(band: np.ndarray) -> bool:
    opaque = 1 if band.dtype.kind in "bf" else np.iinfo(band.dtype).max
    return bool(band.max() == opaque and not ((band > 0) & (band < opaque)).any())


def _infer_channel_names(images: Sequence[Picture], channel_spec: str) -> tuple[str, ...]:
    """Return the names in the first image with the most names, plus "" if its alpha is data."""
    reference = max(images, key=lambda image: sum(map(bool, image.layout.channel_names)))
    names = reference.layout.channel_names
    if not _may_have_data_in_alpha(reference):
        return names
    ambiguous = [image for image in images if image.header.has_ambiguous_alpha]
    probes = ambiguous[:: -(-len(ambiguous) // _MAX_ALPHA_PROBE_IMAGES)]
    data_count = sum(is_data_band(p.read_bands()[..., -1], p.is_georeferenced) for p in probes)
    is_requested = str(len(names) + 1) in _split_spec(channel_spec)
    return (*names, "") if is_requested or 2 * data_count >= len(probes) else names


def _may_have_data_in_alpha(image: Picture) -> bool:
    """A uint8 array with four channels is always RGBA."""
    return image.header.has_ambiguous_alpha and (image.format == "TIFF" or image.is_high_bit_depth)


def _is_unambiguous_gray_or_rgb(image: Picture) -> bool:
    count = image.layout.channels
    is_gray_or_rgb = count == 1 or (count == 3 and image.header.is_color)
    return is_gray_or_rgb and not _may_have_data_in_alpha(image)


def _split_spec(channel_spec: str) -> list[str]:
    return [token.strip() for token in channel_spec.split(",")]


def _parse_numbers(token: str, names: Sequence[str]) -> range:
    """Return the zero-based indices for a one-based number or range; empty if `token` is none."""
    match = _NUMBER_RANGE.fullmatch(token)
    if match and 1 <= int(match[1]) <= int(match[2] or match[1]) <= len(names):
        return range(int(match[1]) - 1, int(match[2] or match[1]))
    return range(0)


def _parse_channel_spec(channel_spec: str, names: Sequence[str], image: Picture) -> tuple[int, ...]:
    folded_names = [name.casefold() for name in names]
    indices: list[int] = []
    for token in _split_spec(channel_spec):
        if numbered := _parse_numbers(token, names):
            indices += numbered
        elif token and token.casefold() in folded_names:
            indices.append(folded_names.index(token.casefold()))
        else:
            raise UsageError(
                f"{image.file_name} has no channel {token!r}; it has "
                f"{format_channel_names(names)}, numbered from 1"
            )
    return tuple(dict.fromkeys(indices))
