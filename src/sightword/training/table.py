"""Feature tables, which hold what a stage keeps of the training images, and row sampling.

A table is a dict of named columns of equal length. A table without rows has no columns. A column
whose entries differ in shape is an object array. Column names are stored in model files.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sightword.classifiers.scoring import Arrays

type FeatureTable = Arrays

IMAGE_KEY = "image"  # in every table: the `ImageAnnotations.key` of the row's image
ANNOTATION_ID = "place"  # in every table: see `compute_annotation_id`
QUANTIZED_FEATURES = "codes"  # int8 feature vectors: see `features.quantization`
QUANTIZATION_SCALES = "steps"


def make_ragged_column(entries: Sequence[Any]) -> np.ndarray:
    """Make a column whose entries may differ in shape.

    Args:
        entries: One array for each row.

    Returns:
        An object array of shape (len(entries),).
    """
    return np.fromiter(entries, object, len(entries))


def count_rows(table: FeatureTable) -> int:
    """Return the number of rows.

    Args:
        table: A table with an `ANNOTATION_ID` column, or an empty one.
    """
    return len(table[ANNOTATION_ID]) if table else 0


def take_rows(table: FeatureTable, rows: np.ndarray) -> FeatureTable:
    """Select rows of every column.

    Args:
        table: The source table.
        rows: Row indices or a boolean mask.

    Returns:
        A new table, without columns if no row is selected.
    """
    selected = {name: column[rows] for name, column in table.items()}
    return selected if count_rows(selected) else {}


def concatenate_tables(tables: Iterable[FeatureTable]) -> FeatureTable:
    """Concatenate the rows of several tables.

    Args:
        tables: Empty tables are skipped. The others need all columns of the first.

    Returns:
        A table with the columns of the first non-empty one.
    """
    parts = [table for table in tables if table]
    return {name: np.concatenate([p[name] for p in parts]) for name in (parts[0] if parts else ())}


def rank_within_class(classes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Compute each row's position within its class.

    Args:
        classes: (N,) class or group of each row.
        ranks: (N,) sort keys.

    Returns:
        (N,) the number of rows of the same class that sort before each row.
    """
    order = np.lexsort((ranks, classes))
    positions = np.empty(len(order), np.intp)
    positions[order] = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return positions


def sample_balanced(
    classes: np.ndarray,
    budget: float,
    ranks: np.ndarray | None = None,
    costs: np.ndarray | None = None,
) -> np.ndarray:
    """Sample rows round-robin over the classes. Every class keeps at least one row.

    Args:
        classes: (N,) class of each row.
        budget: Limit on the total cost.
        ranks: (N,) priorities, lowest first; a fixed random order if None. With ranks that depend
            only on the row, such as hashes, sampling in stages equals sampling at once.
        costs: (N,) cost of each row; 1 if None.

    Returns:
        Sorted row indices.
    """
    if ranks is None:
        ranks = np.random.default_rng(0).permutation(len(classes))
    positions = rank_within_class(classes, ranks)
    order = np.lexsort((ranks, positions))
    total_costs = np.cumsum(np.ones(len(order)) if costs is None else costs[order])
    return np.sort(order[(total_costs <= budget) | (positions[order] == 0)])


def subsample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Select evenly spaced items.

    Args:
        items: The sequence to sample.
        count: The maximum number of items.

    Returns:
        The selected items, in their original order.
    """
    indices = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(index)] for index in indices]
