"""Deciding whether images are fully annotated, where their format only implies it.

If all objects are annotated, they are the best matches of a template that is fitted on them. If
only a few are, they rank among many equally good matches, and cannot be told from those. Matches
that differ from the annotated objects are clutter, or were left out on purpose.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import cv2
import numpy as np

from sightword.classifiers.scoring import compute_squared_distances
from sightword.datasets import BACKGROUND, Annotation
from sightword.features.extractor import FeatureExtractor
from sightword.images import Picture
from sightword.images.geometry import Region, get_box_size
from sightword.runtime.parallel import single_threaded_blas
from sightword.training.annotations import ImageAnnotations, StoredAnnotation
from sightword.training.exemplars.fitting import (
    ClassTrainer,
    Scene,
    prepare_scenes,
    select_exemplars,
)
from sightword.training.exemplars.maps import (
    ExemplarEncoder,
    compute_min_scale,
    select_small_classes,
)

_MAX_SURVEYED_CELLS = 12_000  # a few CPU seconds with `deep`
# The fraction of matches that are nearer to another match than an exemplar is to any. It is 0.5 if
# the exemplars are a random sample of the matches, and 1 if they are another kind of object.
_MAX_NOVELTY = 0.8
_MAX_COMPARED_MATCHES = 500
_MIN_SQUARED_DISTANCE = 1e-3  # between whitened descriptors: less is rounding error
_MIN_MISSING_PER_IMAGE = 3  # fewer unannotated objects may be false positives
# Unannotated objects over annotated ones, from which a set is partially annotated: by the number of
# its annotations. A large set is seldom meant as a few examples, so it needs more evidence.
_ANNOTATION_COUNTS, _MIN_MISSING_RATIOS = (20, 60), (0.5, 2.0)
_OUTLIER_FACTOR = 3  # one image overrules its set if its ratio differs from the limit this much
_DOUBTFUL_SCORE_FRACTION = 0.6  # of the threshold: a peak above it may be an object
_DOUBTFUL_RADIUS = 0.65  # in object sizes, around such a peak


def decide_completeness(
    extractor: FeatureExtractor,
    records: Sequence[ImageAnnotations],
    open_image: Callable[[ImageAnnotations], Picture],
    is_partial: bool = False,
) -> list[ImageAnnotations]:
    """Find the images that have many unannotated objects.

    Args:
        extractor: Encodes the images.
        records: Scenes whose format implies that they are fully annotated.
        open_image: Opens the image of a record.
        is_partial: Whether the user says that none is fully annotated.

    Returns:
        The records of those images, with `is_fully_annotated` cleared. Those that were surveyed
        have an `inferred_background`.
    """
    class_names = select_small_classes(records)
    annotated = [r for r in records if any(a.class_name in class_names for a in r.annotations)]
    is_small = [name in class_names for record in records for name, _ in record.object_sizes]
    scenes: list[Scene] = []
    if 2 * sum(is_small) > len(is_small):  # a few small objects do not represent the set
        encoder = ExemplarEncoder(extractor, is_quick=True)
        min_scale = compute_min_scale(annotated, class_names)
        maps = encoder.encode_scenes(
            annotated, class_names, min_scale, _MAX_SURVEYED_CELLS, open_image
        )
        scenes = prepare_scenes(maps)[1] if maps else []
    names = sorted(n for n in class_names if any(select_exemplars(s, n) for s in scenes))
    with single_threaded_blas():
        keys = {r.key for r in records} if is_partial else _find_partial(records, scenes, names)
        backgrounds = _infer_backgrounds(scenes, names, keys) if keys else {}
    return [
        replace(record, is_fully_annotated=False, inferred_background=backgrounds.get(record.key))
        for record in records
        if record.key in keys
    ]


def count_missing_objects(
    scenes: Sequence[Scene], class_names: Collection[str]
) -> tuple[Counter[int], Counter[int]]:
    """Return the number of exemplars, and the estimated number of other objects, by image key."""
    annotated_counts, missing_counts = Counter[int](), Counter[int]()
    for name in class_names:
        trainer = ClassTrainer(scenes, name)
        weights, exemplar_scores = trainer.fit_weights()
        groups = trainer.find_candidates(weights, min_dip=np.inf)
        lower_quartile, threshold = np.quantile(exemplar_scores, [0.25, 0.5])
        if _compute_novelty(*trainer.whiten_matches(groups, lower_quartile)) > _MAX_NOVELTY:
            threshold = np.inf
        for scene, exemplars, group in zip(scenes, trainer.exemplars, groups, strict=True):
            if any(item.label == name for item in scene.instances):
                count = np.sum(group.is_unannotated & (group.peaks.scores >= threshold))
                annotated_counts[scene.source.record.key] += len(exemplars)
                missing_counts[scene.source.record.key] += 2 * int(count)  # half reach the median
    return annotated_counts, missing_counts


def _compute_novelty(exemplars: np.ndarray, matches: np.ndarray) -> float:
    """Compare nearest-neighbor distances between descriptors: see `_MAX_NOVELTY`."""
    matches = matches[:: 1 + len(matches) // _MAX_COMPARED_MATCHES]
    if len(matches) < 2:
        return 1.0
    match_distances = np.sort(compute_squared_distances(matches, matches), axis=1)[:, 1]
    exemplar_distances = compute_squared_distances(exemplars, matches).min(axis=1)
    return float(np.mean(exemplar_distances[:, None] > match_distances + _MIN_SQUARED_DISTANCE))


def _find_partial(
    records: Sequence[ImageAnnotations], scenes: Sequence[Scene], class_names: Collection[str]
) -> set[int]:
    """Return the keys of the partially annotated images."""
    annotated_counts, missing_counts = count_missing_objects(scenes, class_names)
    if not annotated_counts:
        return set()
    # Above 1, an image is partially annotated. Each ratio is noisy, so the median decides.
    annotation_count = sum(len(record.object_sizes) for record in records)
    min_ratio = np.interp(annotation_count, _ANNOTATION_COUNTS, _MIN_MISSING_RATIOS)
    ratios = {
        key: missing_counts[key] / max(min_ratio * count, _MIN_MISSING_PER_IMAGE)
        for key, count in annotated_counts.items()
    }
    if np.median(list(ratios.values())) <= 1:
        return {key for key, ratio in ratios.items() if ratio > _OUTLIER_FACTOR}
    typical_count = np.median(list(annotated_counts.values()))
    return {record.key for record in records} - {
        key
        for key, ratio in ratios.items()
        if ratio < 1 / _OUTLIER_FACTOR and annotated_counts[key] > typical_count
    }


def _infer_backgrounds(
    scenes: Sequence[Scene], class_names: Collection[str], partial_keys: Collection[int]
) -> dict[int, StoredAnnotation]:
    """Return the area of each partially annotated scene that is far from all possible objects."""
    is_complete = [scene.source.record.key not in partial_keys for scene in scenes]
    masks = [scene.source.is_valid.astype(np.uint8) for scene in scenes]
    for name in class_names:
        trainer = ClassTrainer(scenes, name)
        template, _ = trainer.fit_template(is_complete)
        groups = trainer.find_candidates(template.weights, min_dip=0.0)
        for scene, mask, (peaks, *_) in zip(scenes, masks, groups, strict=True):
            is_doubtful = peaks.scores >= _DOUBTFUL_SCORE_FRACTION * template.threshold
            radii = np.rint(_DOUBTFUL_RADIUS * template.sizes / scene.source.stride).astype(int)
            axes = radii[peaks.size_indices[is_doubtful]].tolist()
            for center, axis in zip(peaks.positions[is_doubtful].tolist(), axes, strict=True):
                cv2.ellipse(mask, center, axis, 0, 0, 360, (0,), cv2.FILLED)
    backgrounds = {}
    for scene, mask in zip(scenes, masks, strict=True):
        record, box = scene.source.record, scene.source.box
        mask[scene.compute_coverage([a.region for a in record.usable_annotations]) > 0] = 0
        if record.key in partial_keys and record.key not in backgrounds and mask.any():
            pixels = cv2.resize(mask, get_box_size(box), interpolation=cv2.INTER_NEAREST_EXACT)
            if pixels.any():
                annotation = Annotation(BACKGROUND, Region.from_mask(pixels > 0, box[:2]))
                backgrounds[record.key] = StoredAnnotation.from_annotation(
                    annotation, record.digest
                )
    return backgrounds
