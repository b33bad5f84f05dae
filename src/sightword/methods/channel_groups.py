"""Multichannel support for any method: channels are encoded in groups, and the features joined."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.images.geometry import Box, Region, Size
from sightword.images.intensity import CHANNEL_GROUP_SIZE, count_channel_groups
from sightword.methods.interface import Encoder, Method

_MAX_FEATURE_CHANNELS = 3072  # per patch; further groups are added in by a count sketch
_PROBE_SIDE_PATCHES = 4  # of the blank image that measures an encoder's feature width


def adapt_to_channels(method: Method, channel_count: int) -> Method:
    """Make a method accept images with any number of channels.

    Args:
        method: A method whose encoder has not been prepared.
        channel_count: Number of image channels.

    Returns:
        `method` itself if one group suffices, else a copy with a `ChannelGroupEncoder`.
    """
    encoder = method.encoder
    group_count = count_channel_groups(channel_count) if encoder.uses_color else channel_count
    if group_count == 1:
        return method
    encoders = [encoder.create_group_encoder(group_count) for _ in range(group_count)]
    return replace(method, encoder=ChannelGroupEncoder(encoders, channel_count))


class ChannelGroupEncoder(Encoder):
    """Runs one encoder per channel group. See `Encoder` for the methods.

    An encoding stacks those of the groups along a new first axis. Feature vectors are concatenated
    and divided by the square root of the group count, which preserves their norm.
    """

    def __init__(self, encoders: Sequence[Encoder], channel_count: int) -> None:
        self.encoders, self._channel_count, first = encoders, channel_count, encoders[0]
        self.settings, self.seed = first.settings, first.seed
        for name in Encoder.__annotations__:
            setattr(self, name, getattr(first, name))
        self.input_channel_count = CHANNEL_GROUP_SIZE * count_channel_groups(channel_count)

    @property
    def state(self) -> Arrays:
        """The state of all groups, with keys prefixed by "GROUP_INDEX."."""
        states = enumerate(encoder.state for encoder in self.encoders)
        return {f"{index}.{key}": array for index, state in states for key, array in state.items()}

    @state.setter
    def state(self, arrays: Arrays) -> None:
        for index, encoder in enumerate(self.encoders):
            prefix = f"{index}."
            keys = (key for key in arrays if key.startswith(prefix))
            encoder.state = {key.removeprefix(prefix): arrays[key] for key in keys}

    @property
    def crop_patch_count(self) -> int:
        return self.encoders[0].crop_patch_count

    @property
    def pretrained_weights(self) -> dict[str, str]:
        return self.encoders[0].pretrained_weights

    @property
    def is_flip_invariant(self) -> bool:
        return self.encoders[0].is_flip_invariant

    @property
    def is_rotation_invariant(self) -> bool:
        return self.encoders[0].is_rotation_invariant

    def get_fixed_crop_size(self) -> Size | None:
        """Return the size that all groups have in common."""
        return self.encoders[0].get_fixed_crop_size()

    def record_crop_areas(self, areas: Sequence[int]) -> None:
        """Pass `areas` to every group."""
        for encoder in self.encoders:
            encoder.record_crop_areas(areas)

    def prepare(self, images: Iterable[np.ndarray], has_views: bool) -> None:
        """Prepare each group on its channels, iterating over `images` once per group."""
        for index, encoder in enumerate(self.encoders):
            encoder.prepare((self._extract_group(pixels, index) for pixels in images), has_views)

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Return the groups' encodings, stacked."""
        groups = enumerate(self.encoders)
        return np.stack([encoder.encode(self._extract_group(pixels, i)) for i, encoder in groups])

    def compute_descriptors(
        self, encoding: np.ndarray, window: Box, regions: Sequence[Region], is_crop: bool
    ) -> np.ndarray:
        """Return the concatenation of the groups' descriptors."""
        pairs = zip(self.encoders, encoding, strict=True)
        return _concatenate_groups(
            [encoder.compute_descriptors(item, window, regions, is_crop) for encoder, item in pairs]
        )

    def convert_to_scene_descriptors(self, descriptors: np.ndarray) -> np.ndarray:
        """Convert each group's slice of `descriptors`."""
        convert = self.encoders[0].convert_to_scene_descriptors
        return _map_groups(convert, descriptors, len(self.encoders))

    def compute_feature_map(self, encoding: np.ndarray) -> np.ndarray:
        """Concatenate the groups' feature maps, up to `_MAX_FEATURE_CHANNELS`."""
        slots: list[np.ndarray] = []
        for index, encoder in enumerate(self.encoders):
            features, slot = encoder.compute_feature_map(encoding[index]), index % self._slot_count
            if index < self._slot_count:
                slots.append(features)
            else:  # a count sketch, which preserves dot products in expectation
                order, signs = _make_signed_permutation(index, features.shape[2])
                slots[slot] = slots[slot] + features[..., order] * signs
        return np.concatenate(slots, axis=2) / np.float32(math.sqrt(len(self.encoders)))

    def add_context(self, feature_map: np.ndarray) -> np.ndarray:
        """Add context to each slot of `feature_map` separately."""
        return _map_groups(self.encoders[0].add_context, feature_map, self._slot_count)

    def get_anomaly_encoder(self) -> Encoder:
        """Return the grouped form of the groups' anomaly encoders."""
        return self._anomaly_encoder

    def select_visualized_encoding(self, encoding: np.ndarray) -> np.ndarray:
        """Return the first group's encoding."""
        return encoding[0]

    @cached_property
    def _anomaly_encoder(self) -> Encoder:
        encoders = [encoder.get_anomaly_encoder() for encoder in self.encoders]
        return ChannelGroupEncoder(encoders, self._channel_count)

    @cached_property
    def _slot_count(self) -> int:
        """The number of groups whose features fit side by side in a feature map."""
        first, side = self.encoders[0], _PROBE_SIDE_PATCHES * self.geometry.patch_size
        probe = np.zeros((side, side, CHANNEL_GROUP_SIZE), np.uint8)
        width = first.compute_feature_map(first.encode(probe)).shape[2]
        return min(len(self.encoders), max(_MAX_FEATURE_CHANNELS // width, 1))

    def _extract_group(self, pixels: np.ndarray, index: int) -> np.ndarray:
        if self.uses_color:
            start = CHANNEL_GROUP_SIZE * index
            return np.ascontiguousarray(pixels[..., start : start + CHANNEL_GROUP_SIZE])
        return np.repeat(pixels[..., index, None], CHANNEL_GROUP_SIZE, axis=2)


def _concatenate_groups(vectors: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(vectors, axis=-1) / math.sqrt(len(vectors))


def _map_groups(
    function: Callable[[np.ndarray], np.ndarray], vectors: np.ndarray, group_count: int
) -> np.ndarray:
    """Undo `_concatenate_groups`, apply `function` to each group, and concatenate again."""
    groups = np.array_split(vectors, group_count, -1)
    return _concatenate_groups([function(group * math.sqrt(group_count)) for group in groups])


@cache
def _make_signed_permutation(seed: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.RandomState(seed)  # its stream is frozen, which saved models rely on
    return rng.permutation(width), rng.choice([-1, 1], width).astype(np.float32)
