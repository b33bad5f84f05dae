"""Copies among the normal images. An image that is scored against its own copy scores too low."""

from collections.abc import Iterable

import numpy as np

from sightword.features.quantization import dequantize
from sightword.tasks.anomaly_detection.layout import BLOCK_COUNT
from sightword.tasks.anomaly_detection.training_data import get_block_mask
from sightword.tasks.classification.task import ClassificationTask
from sightword.tasks.classification.training_data import build_examples, group_near_duplicates
from sightword.training.table import (
    IMAGE_KEY,
    QUANTIZATION_SCALES,
    QUANTIZED_FEATURES,
    FeatureTable,
)
from sightword.training.training_set import TrainingSet

_MAX_DUPLICATES = 8  # a larger group of similar images comes from a fixed camera, not from copies
# Of the median distance between layouts. A recompressed or shifted copy is at about 0.25, and the
# nearest other part at 0.5 or more.
_MAX_DUPLICATE_DISTANCE = 0.4


def group_duplicates(
    training_set: TrainingSet, table: FeatureTable, rows: np.ndarray
) -> np.ndarray:
    """Return for each of `rows` the lowest key among its image's near-duplicates."""
    keys, block_rows = table[IMAGE_KEY][rows].tolist(), rows[get_block_mask(table)[rows]]
    # A perceptual hash also matches distinct parts of one type, so it is only the fallback.
    groups = (
        _group_by_layout(table, block_rows) if len(block_rows) else _group_by_hash(training_set)
    )
    present = set(keys)
    max_size = min(_MAX_DUPLICATES, len(present) // 2)
    groups = (group & present for group in groups)
    lowest_keys = {key: min(group) for group in groups if len(group) <= max_size for key in group}
    return np.array([lowest_keys.get(key, key) for key in keys])


def _group_by_layout(table: FeatureTable, block_rows: np.ndarray) -> Iterable[set[int]]:
    from scipy.sparse.csgraph import connected_components  # `inspect` does not need SciPy

    keys = table[IMAGE_KEY][block_rows[::BLOCK_COUNT]]
    blocks = dequantize(
        table[QUANTIZED_FEATURES][block_rows], table[QUANTIZATION_SCALES][block_rows]
    )
    layouts = blocks.reshape(len(keys), -1)
    layouts -= layouts.mean(axis=0)
    products = layouts @ layouts.T
    distances = np.sqrt((products.diagonal()[:, None] + products.diagonal() - 2 * products).clip(0))
    count, labels = connected_components(distances < _MAX_DUPLICATE_DISTANCE * np.median(distances))
    return (set(keys[labels == label].tolist()) for label in range(count))


def _group_by_hash(training_set: TrainingSet) -> Iterable[set[int]]:
    examples = build_examples(training_set, training_set.tables[ClassificationTask.name])
    keys_by_group: dict[int, set[int]] = {}
    for example, group in zip(examples, group_near_duplicates(examples).tolist(), strict=True):
        keys_by_group.setdefault(group, set()).add(example.image.key)
    return keys_by_group.values()
