"""Fitting the memory bank of normal patches, in PCA-whitened coordinates. `scoring` applies it.

The functions take a table of patches, which `training_data.AnomalyPatchSampler` describes, and
indices of its rows. The table's `rank` column is a random sampling priority, not a score order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sightword.classifiers.scoring import Arrays, l2_normalize
from sightword.features.quantization import dequantize, quantize
from sightword.tasks.anomaly_detection.array_ops import compute_squared_norms
from sightword.tasks.anomaly_detection.scoring import (
    ANOMALY_DIRECTION,
    BANK_SCALES,
    DEVIATIONS,
    PROTOTYPE_CLASSES,
    PROTOTYPE_GAINS,
    PROTOTYPE_STARTS,
    PROTOTYPES,
    SYNTHETIC_BIAS,
    SYNTHETIC_WEIGHTS,
    MemoryBank,
    whiten_features,
)
from sightword.training.table import (
    ANNOTATION_ID,
    QUANTIZATION_SCALES,
    QUANTIZED_FEATURES,
    FeatureTable,
    rank_within_class,
    sample_balanced,
)

# Names of table columns, as the model file spells them.
IS_OUTLIER = "unusual"  # the patch was kept for its distance from the mean, not sampled at random
IS_SYNTHETIC = "pasted"

UNMODIFIED_ID = 0  # the annotation ID of a synthetic image's patches that have no anomaly
MAX_PATCHES_PER_ANOMALY = 32

_MAX_WHITENING_PATCHES = 10_000
_VARIANCE_SHRINKAGE = 1.0  # times the mean variance, added to each: new images vary in new ways
_VARIANCE_EPSILON = 1e-8  # for identical images
_BLOCK_ROWS = 2048  # patches processed at once, so that memory stays bounded

_RANDOM_BANK_PATCHES = 2048  # the initial bank; its size sets the search time
_CORESET_ROUNDS = 6  # batched greedy k-center: each adds the candidates farthest from the bank
_CORESET_PATCHES_PER_ROUND = 512
_CORESET_CANDIDATES = 8192  # the patches with the largest Mahalanobis distances

_MAX_PROTOTYPES = 1024
_PROTOTYPES_PER_ANOMALY = 3  # more, from an image without a mask, are mostly normal surface
_MIN_PROTOTYPE_SCORE_FRACTION = 0.7  # of an anomaly's top score: lower patches show normal surface
_PROTOTYPE_GAIN = 0.3  # score *= 1 + this * cosine to the nearest prototype
_DIRECTION_GAIN = 0.4  # score *= exp(this * cosine to the direction of all prototypes)

# These, and `synthetic_anomalies`, were tuned by `benchmarks/inspection.py validation`.
_SYNTHETIC_CLASS_WEIGHT = 0.25  # the positives' fraction of that classifier's total sample weight
_SYNTHETIC_L2_PENALTY = 1e-4
_SYNTHETIC_ITERATIONS = 30
_SYNTHETIC_SIZE_EXPONENT = 0.3  # an anomaly's loss weight is its patch count to this power
_MAX_NEGATIVE_PATCHES = 6000  # from real normal images


class BankRows(NamedTuple):
    """The rows of a table that a head stores.

    Attributes:
        entries: Indices of the normal patches in the memory bank: the random sample, then the
            coreset, which starts with the least usual patches.
        prototypes: Indices of the patches that represent annotated anomalies.
    """

    entries: np.ndarray
    prototypes: np.ndarray


def fit_metric(
    patches: FeatureTable, normal_rows: np.ndarray, synthetic_rows: np.ndarray
) -> Arrays:
    """Fit the whitening and, if there are synthetic anomalies, their classifier.

    Args:
        patches: The table.
        normal_rows: Indices of the normal patches to use.
        synthetic_rows: Indices of the patches of synthetic copies, pasted on or not, to use.

    Returns:
        The part of a head that does not depend on `BankRows`.
    """
    random_rows = _select_random_rows(patches, normal_rows)
    metric = fit_whitening(patches, random_rows)
    return metric | _fit_synthetic_classifier(metric, patches, random_rows, synthetic_rows)


def select_bank_rows(
    metric: Arrays, patches: FeatureTable, normal_rows: np.ndarray, anomaly_labels: np.ndarray
) -> BankRows:
    """Select a random sample and a coreset of the normal patches, and the prototypes.

    Args:
        metric: The result of `fit_metric`.
        patches: The table, with N rows.
        normal_rows: Indices of the normal patches.
        anomaly_labels: (N,) each patch's anomaly class, or "".

    Returns:
        The selected rows.
    """
    entries = sample_rows(patches, _select_random_rows(patches, normal_rows), _RANDOM_BANK_PATCHES)
    if len(others := np.setdiff1d(normal_rows, entries)):
        order = np.argsort(-compute_squared_mahalanobis(metric, patches, others))
        others = others[order[:_CORESET_CANDIDATES]]
        entries = np.append(entries, _select_coreset(metric, patches, entries, others))
    if not (anomaly_labels != "").any():
        return BankRows(entries, entries[:0])
    head = metric | make_entries(metric, patches, entries)
    return BankRows(entries, _select_prototypes(head, patches, anomaly_labels))


def _select_random_rows(patches: FeatureTable, rows: np.ndarray) -> np.ndarray:
    random_rows = rows[~patches[IS_OUTLIER][rows]]
    return random_rows if len(random_rows) else rows


def _select_coreset(
    metric: Arrays, patches: FeatureTable, entries: np.ndarray, candidate_rows: np.ndarray
) -> np.ndarray:
    """Run batched greedy k-center, by the weighted and the unweighted distance in turn."""
    candidates, selected = whiten_rows(metric, patches, candidate_rows), []
    scores = np.full((2, len(candidates)), np.inf)
    for index in range(min(_CORESET_ROUNDS, -(-len(candidates) // _CORESET_PATCHES_PER_ROUND))):
        bank = MemoryBank(metric | make_entries(metric, patches, entries))
        scores = np.minimum(scores, bank.score_whitened(candidates).distances)
        entries = candidate_rows[np.argsort(-scores[index % 2])[:_CORESET_PATCHES_PER_ROUND]]
        selected.append(entries)
    return np.concatenate(selected)


def make_entries(metric: Arrays, patches: FeatureTable, rows: np.ndarray) -> Arrays:
    """Return the head arrays of a memory bank of `rows`. Each has one item for each row."""
    quantized, scales = quantize(whiten_rows(metric, patches, rows))
    return {"bank": quantized, BANK_SCALES: scales}


def make_prototypes(
    head: Arrays, patches: FeatureTable, rows: np.ndarray, anomaly_labels: np.ndarray
) -> Arrays:
    """Return the arrays that add the prototypes `rows`, sorted by class, to a head with a bank."""
    if not len(rows):
        return {}
    names, starts = np.unique(anomaly_labels[rows], return_index=True)
    prototypes = l2_normalize(whiten_rows(head, patches, rows))
    # What the prototypes share with the least usual normal patches is no sign of an anomaly.
    unusual = head["bank"][_RANDOM_BANK_PATCHES:][:_CORESET_PATCHES_PER_ROUND].astype(np.float32)
    normal_mean = l2_normalize(unusual).sum(axis=0) / max(len(unusual), 1)
    return {
        PROTOTYPES: prototypes.astype(np.float16),
        ANOMALY_DIRECTION: _DIRECTION_GAIN * l2_normalize(prototypes.mean(axis=0) - normal_mean),
        PROTOTYPE_STARTS: starts,
        PROTOTYPE_CLASSES: names,
        PROTOTYPE_GAINS: np.full(len(names), _PROTOTYPE_GAIN, np.float32),
    }


def score_rows(head: Arrays, patches: FeatureTable, rows: np.ndarray) -> np.ndarray:
    """Return the weighted and the unweighted distances of `rows`, shape (len(rows), 2)."""
    bank = MemoryBank(head)
    blocks = (whiten_rows(head, patches, block) for block in _iter_blocks(rows))
    return np.vstack([np.column_stack(bank.score_whitened(block).distances) for block in blocks])


def _fit_synthetic_classifier(
    head: Arrays, patches: FeatureTable, normal_rows: np.ndarray, synthetic_rows: np.ndarray
) -> Arrays:
    """Fit logistic regression of synthetic anomalies against normal and unmodified patches."""
    from sightword.classifiers.logistic import fit_logistic_regression  # imports SciPy

    ids = patches[ANNOTATION_ID]
    is_positive = ids[synthetic_rows] != UNMODIFIED_ID
    if not len(positives := synthetic_rows[is_positive]):
        return {}
    real_negatives = sample_rows(patches, normal_rows, _MAX_NEGATIVE_PATCHES)
    negatives = np.concatenate([real_negatives, synthetic_rows[~is_positive]])
    _, anomaly_indices, sizes = np.unique(ids[positives], return_inverse=True, return_counts=True)
    weights = sizes[anomaly_indices] ** (_SYNTHETIC_SIZE_EXPONENT - 1)
    weights *= _SYNTHETIC_CLASS_WEIGHT / weights.sum()
    negative_weight = (1 - _SYNTHETIC_CLASS_WEIGHT) / len(negatives)
    weights = np.append(weights, np.full(len(negatives), negative_weight))
    rows = np.concatenate([positives, negatives])
    # Sorted by rank, with ties broken by content, so that the order of the images has no effect.
    order = np.lexsort((patches[QUANTIZATION_SCALES][rows], patches["rank"][rows]))
    features, labels = (
        whiten_rows(head, patches, rows[order]),
        (order < len(positives)).astype(int),
    )
    fitted = fit_logistic_regression(
        features, labels, weights[order], _SYNTHETIC_L2_PENALTY, _SYNTHETIC_ITERATIONS
    )
    # The difference of the two softmax columns is the logit of the anomaly class.
    keys = {"weights": SYNTHETIC_WEIGHTS, "bias": SYNTHETIC_BIAS}
    return {keys[name]: np.array(array[..., 1] - array[..., 0]) for name, array in fitted.items()}


def _select_prototypes(
    head: Arrays, patches: FeatureTable, anomaly_labels: np.ndarray
) -> np.ndarray:
    """Return the rows of the highest-scoring patches of each annotated anomaly, by class."""
    rows = np.flatnonzero(anomaly_labels != "")
    scores = score_rows(head, patches, rows)[:, 0]
    anomaly_indices = np.unique(patches[ANNOTATION_ID][rows], return_inverse=True)[1]
    max_scores = np.zeros(anomaly_indices.max() + 1)
    np.maximum.at(max_scores, anomaly_indices, scores)
    positions = rank_within_class(anomaly_indices, -scores)
    is_high = scores >= _MIN_PROTOTYPE_SCORE_FRACTION * max_scores[anomaly_indices]
    is_candidate = (positions < _PROTOTYPES_PER_ANOMALY) & is_high
    rows = rows[is_candidate]
    ranks = positions[is_candidate] + patches["rank"][rows] / 1e3  # the random rank breaks ties
    classes = np.unique(anomaly_labels[rows], return_inverse=True)[1]
    selected = sample_balanced(classes, _MAX_PROTOTYPES, ranks)
    return rows[selected[np.argsort(classes[selected], kind="stable")]]


def fit_whitening(patches: FeatureTable, rows: np.ndarray) -> Arrays:
    """Fit regularized PCA whitening.

    Returns the `mean`, and the whitening matrix `axes` (C, C): the principal components by
    descending variance, each divided by its regularized standard deviation in `DEVIATIONS`.
    """
    features = _dequantize_rows(patches, sample_rows(patches, rows, _MAX_WHITENING_PATCHES))
    mean = features.mean(axis=0)
    features -= mean
    variances, axes = np.linalg.eigh(features.T @ features / len(features))
    variances = variances.clip(0) + _VARIANCE_SHRINKAGE * variances.mean() + _VARIANCE_EPSILON
    deviations = np.sqrt(variances[::-1]).astype(np.float32)
    axes = (axes[:, ::-1] / deviations).astype(np.float32, order="C")
    return {"mean": mean, "axes": axes, DEVIATIONS: deviations}


def compute_squared_mahalanobis(
    whitening: Arrays, patches: FeatureTable, rows: np.ndarray
) -> np.ndarray:
    """Return the squared Mahalanobis distances of `rows` from the mean."""
    blocks = (whiten_rows(whitening, patches, block) for block in _iter_blocks(rows))
    return np.concatenate([compute_squared_norms(block) for block in blocks])


def sample_rows(patches: FeatureTable, rows: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` `rows` of lowest rank: a random sample, independent of image order."""
    return rows[np.argsort(patches["rank"][rows], kind="stable")[:count]]


def _iter_blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS))


def _dequantize_rows(patches: FeatureTable, rows: np.ndarray) -> np.ndarray:
    return dequantize(patches[QUANTIZED_FEATURES][rows], patches[QUANTIZATION_SCALES][rows])


def whiten_rows(whitening: Arrays, patches: FeatureTable, rows: np.ndarray) -> np.ndarray:
    """Return the features of `rows` in the coordinates of the memory bank."""
    return whiten_features(whitening, _dequantize_rows(patches, rows))
