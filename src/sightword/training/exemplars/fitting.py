"""Fitting the exemplar head: a linear discriminant against all positions, then self-training."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from sightword.datasets import BACKGROUND, Annotation, Instance, extract_instances
from sightword.images.geometry import Region, compute_box_area, intersect_boxes
from sightword.runtime.parallel import single_threaded_blas
from sightword.training.exemplars import GRID_PER_CELL
from sightword.training.exemplars.head import (
    DESCRIPTOR_PARTS,
    RIVAL_SIZE_RATIO,
    ChannelProjection,
    ClassTemplate,
    DescriptorField,
    ExemplarHead,
    Peaks,
    find_peaks,
)
from sightword.training.exemplars.maps import ExemplarMap
from sightword.training.exemplars.mixture import fit_score_mixture, select_count_threshold

_COMPONENT_COUNTS = (32, 16)  # principal components of the texture encoder, and of the main one
_PCA_SAMPLE_COUNT, _PCA_ITERATIONS = 3000, 4  # cells; of the subspace iteration
_COLOR_STD = 0.5  # total of the color channels, where that of each encoder's components is 1
_COLOR_STD_FLOOR = 0.1  # of the mean over the channels, so that flat channels are not amplified
_COVARIANCE_SAMPLE_COUNT = 6000  # grid positions
_SHRINKAGE = 2.0  # added to the covariance's diagonal, in mean variances
_SIZE_STDS = (0.0, 1.9)  # the sizes that are searched: above the exemplars' mean, in their spread
_SELF_TRAINING_ROUNDS = 2
_MIN_EXEMPLAR_WEIGHT = 0.5  # in the mean of the objects; the detected ones get the remainder
_SINGLE_EXEMPLAR_SCORE = 0.6  # assumed leave-one-out score of a class's only exemplar
_MATCH_DISTANCE = 0.5  # in object sizes: a peak this near an exemplar's center is that exemplar
_SEARCH_OFFSET = 0.2  # in object sizes: how far from its center an exemplar's score may peak
_DIP_STDS = 0.3  # `ClassTemplate.min_dip`, in standard deviations of the clutter's scores
_HARD_NEGATIVE_SCORE = 0.3  # known negatives above it are added to the covariance
_NEGATIVE_WEIGHT, _MAX_NEGATIVE_WEIGHT = 0.05, 0.5  # of each, and of all; all positions weigh 1
_FEW_EXEMPLARS = 50  # with more, hard negatives are mostly borderline objects, and weigh less
# Where clutter scores high, the mixture counts ambiguous peaks as objects. So its threshold is
# raised toward this fraction of the objects' mean score, by at most the excess of the clutter's
# standard deviation over that of a plain background.
_MIN_OBJECT_FRACTION, _PLAIN_CLUTTER_STD = 0.68, 0.08
_SLOPE_RANGE = (4, 30)  # of `ClassTemplate.slope`
# In radii of a box's inscribed ellipse: the object surely fills the first, and the ring between
# the others is its surround.
_CORE_RADIUS, _RING_RADII = 0.8, (1.15, 1.6)
_MASK_SHRINKAGE, _MAX_MASK_EXEMPLARS = 0.3, 200


@dataclass(frozen=True, eq=False)
class Scene:
    """A map with its projected channels and decoded annotations."""

    source: ExemplarMap
    channels: np.ndarray  # (grid rows, grid columns, channels)
    instances: Sequence[Instance]
    backgrounds: Sequence[Annotation]

    def to_pixels(self, positions: np.ndarray) -> np.ndarray:
        """Convert (x, y) grid positions to their centers in image pixels."""
        return (positions + 0.5) * self.source.stride + self.source.box[:2]

    def to_positions(self, points: np.ndarray) -> np.ndarray:
        """Convert (x, y) image pixels to the nearest grid positions."""
        positions = ((points - self.source.box[:2]) / self.source.stride).astype(int)
        return positions.clip(0, np.array(self.channels.shape[1::-1]) - 1)

    def compute_coverage(self, regions: Sequence[Region]) -> np.ndarray:
        """Return the fraction of each grid position that the `regions` cover."""
        total = np.zeros(self.channels.shape[:2], np.float32)
        for region in regions:
            if compute_box_area(intersect_boxes(region.box, box := self.source.box)):
                rows, columns, coverage = region.compute_local_coverage(box, total.shape)
                total[rows, columns] += coverage
        return total.clip(max=1)


def prepare_scenes(maps: Sequence[ExemplarMap]) -> tuple[ChannelProjection, list[Scene]]:
    """Fit the projection to the valid positions of `maps`, and apply it to each of them."""
    maps = sorted(maps, key=lambda item: (item.record.key, item.box))
    weights = [
        _fit_components(np.concatenate([_select_valid_cells(m, index) for m in maps]), count)
        for index, count in enumerate(_COMPONENT_COUNTS[: len(maps[0].features)])
    ]
    stds = np.concatenate([item.colors[item.is_valid] for item in maps]).std(axis=0, dtype=float)
    gains = _COLOR_STD / len(stds) ** 0.5 / (stds + _COLOR_STD_FLOOR * stds.mean() + 1e-6)
    uncentered = ChannelProjection(weights, gains.astype(np.float32), np.zeros(1, np.float32))
    stacks = [
        uncentered.stack_channels(
            [uncentered.project_features(*pair) for pair in enumerate(item.features)],
            item.colors,
            item.is_valid,
        )
        for item in maps
    ]
    total = sum(stack.sum(axis=(0, 1), dtype=float) for stack in stacks)
    mean = np.asarray(total / sum(item.is_valid.sum() for item in maps), np.float32)
    scenes = []
    for item, stack in zip(maps, stacks, strict=True):
        annotations = item.record.decode_annotations()
        instances = extract_instances(annotations, item.record.has_scribbles)
        backgrounds = [annotation for annotation in annotations if annotation.label == BACKGROUND]
        scenes.append(
            Scene(item, (stack - mean) * item.is_valid[..., None], instances, backgrounds)
        )
    return ChannelProjection(weights, uncentered.color_gains, mean), scenes


def _select_valid_cells(item: ExemplarMap, encoder_index: int) -> np.ndarray:
    features = item.features[encoder_index]
    blocks = item.is_valid.reshape(len(features), GRID_PER_CELL, -1, GRID_PER_CELL)
    return features[blocks.any(axis=(1, 3))]


def _fit_components(vectors: np.ndarray, count: int) -> np.ndarray:
    """Return a basis of the principal subspace, scaled so that the total variance in it is 1."""
    vectors = vectors[:: 1 + len(vectors) // _PCA_SAMPLE_COUNT]
    vectors = vectors - vectors.mean(axis=0)
    basis = np.random.default_rng(0).standard_normal((vectors.shape[1], count), np.float32)
    for _ in range(_PCA_ITERATIONS):
        basis = np.linalg.qr(vectors.T @ (vectors @ basis))[0]
    return basis / np.float32(np.linalg.norm(vectors @ basis) / len(vectors) ** 0.5 + 1e-6)


class SceneCandidates(NamedTuple):
    """The peaks of one class in one scene, and what the annotations say about each."""

    peaks: Peaks
    exemplar_indices: np.ndarray  # of the exemplar that it matches, among all scenes', or -1
    is_unannotated: np.ndarray  # no annotation explains it
    is_negative: np.ndarray  # an annotation says that it is no object of the class


class ClassTrainer:
    """Fits the template of one class.

    Args:
        scenes: The result of `prepare_scenes`. At least one has an exemplar.
        name: The class.

    Attributes:
        sizes: See `ClassTemplate.sizes`.
        exemplars: The objects of the class in each scene.
    """

    def __init__(self, scenes: Sequence[Scene], name: str) -> None:
        self._scenes, self._name = scenes, name
        self.exemplars = [select_exemplars(scene, name) for scene in scenes]
        self.sizes = _compute_search_sizes(scenes, self.exemplars)
        self._fields = [
            [DescriptorField(scene.channels, size / scene.source.stride) for size in self.sizes]
            for scene in scenes
        ]
        self._covariance = self._compute_covariance()
        self._descriptors, self._neighborhoods = self._gather_exemplars()

    def _compute_covariance(self) -> np.ndarray:
        rng, samples = np.random.default_rng(0), []
        total = sum(scene.source.is_valid.sum() for scene in self._scenes) * len(self.sizes)
        for scene, fields in zip(self._scenes, self._fields, strict=True):
            positions = np.argwhere(scene.source.is_valid)[:, ::-1]
            for field in fields:
                is_sampled = rng.random(len(positions)) < _COVARIANCE_SAMPLE_COUNT / total
                samples.append(field.gather(positions[is_sampled]))
        descriptors = np.concatenate(samples)
        covariance = (descriptors.T @ descriptors / len(descriptors)).astype(float)
        ridge = _SHRINKAGE * covariance.diagonal().mean() + 1e-9
        return covariance + ridge * np.eye(len(covariance))

    def _gather_exemplars(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each exemplar's descriptor (N, D), and those near it at each size (N, M, D)."""
        offsets = (np.argwhere(np.ones((3, 3))) - 1) * _SEARCH_OFFSET * self.sizes[0]
        descriptors, neighborhoods = [], []
        for scene, fields, group in zip(self._scenes, self._fields, self.exemplars, strict=True):
            if not group:
                continue
            positions = scene.to_positions(_get_centers(group)[:, None] + offsets).reshape(-1, 2)
            nearby = np.array([field.gather(positions) for field in fields])
            nearby = nearby.reshape(len(fields), len(group), len(offsets), -1)
            ratios = np.divide.outer([item.size for item in group], self.sizes.prod(axis=1) ** 0.5)
            size_indices = np.abs(np.log(ratios)).argmin(axis=1)
            descriptors.append(nearby[size_indices, np.arange(len(group)), len(offsets) // 2])
            neighborhoods.append(np.concatenate(nearby, axis=1))
        return np.concatenate(descriptors), np.concatenate(neighborhoods)

    def fit_weights(
        self,
        detected_sum: np.ndarray | float = 0.0,
        detected_count: float = 0.0,
        negatives: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit the linear discriminant.

        Args:
            detected_sum: The sum of the descriptors of the unannotated objects.
            detected_count: Their expected number.
            negatives: Descriptors that should score 0.

        Returns:
            The weights (DESCRIPTOR_PARTS, channels), and each exemplar's leave-one-out score.
        """
        count, covariance = len(self._descriptors), self._covariance
        if negatives is not None and len(negatives):
            total_weight = _MAX_NEGATIVE_WEIGHT * min(_FEW_EXEMPLARS / count, 1)
            weight = min(_NEGATIVE_WEIGHT, total_weight / len(negatives))
            covariance = covariance + weight * negatives.T @ negatives
        fraction = max(count / (count + detected_count), _MIN_EXEMPLAR_WEIGHT)
        exemplar_mean = self._descriptors.mean(axis=0)
        mean = fraction * exemplar_mean + (1 - fraction) * detected_sum / max(detected_count, 1e-9)
        held_out = mean - fraction * (self._descriptors - exemplar_mean) / max(count - 1, 1)
        solutions = np.linalg.solve(covariance, np.vstack([mean, held_out]).T).T
        solutions = (solutions / (solutions[0] @ mean + 1e-12)).astype(np.float32)
        scores = np.einsum("nmd,nd->nm", self._neighborhoods, solutions[1:]).max(axis=1)
        if count == 1:
            scores = np.array([_SINGLE_EXEMPLAR_SCORE])
        return solutions[0].reshape(DESCRIPTOR_PARTS, -1), scores

    def find_candidates(self, weights: np.ndarray, min_dip: float) -> list[SceneCandidates]:
        """Find the peaks in each scene, and compare them with its annotations."""
        results, offset = [], 0
        for scene, fields, group in zip(self._scenes, self._fields, self.exemplars, strict=True):
            score_maps = np.array([field.compute_scores(weights) for field in fields])
            grid_sizes = self.sizes / scene.source.stride
            peaks = find_peaks(score_maps, grid_sizes, scene.source.is_valid, min_dip)
            points, (xs, ys) = scene.to_pixels(peaks.positions), peaks.positions.T
            size = self.sizes[0].prod() ** 0.5
            objects = [item for item in scene.instances if not item.is_ignored]
            nearest = _find_nearest_object(points, group, size)
            indices = np.full(len(points), -1)
            matched, first = np.unique(nearest, return_index=True)  # the strongest peak of each
            indices[first[matched >= 0]] = matched[matched >= 0] + offset
            offset += len(group)

            own = [item for item in objects if item.label == self._name]
            rivals = [
                item
                for item in objects
                if item.label != self._name
                and 1 / RIVAL_SIZE_RATIO < item.size / size < RIVAL_SIZE_RATIO
            ]
            crowds = [i.region for i in scene.instances if i.is_ignored and i.label == self._name]
            is_own = _find_nearest_object(points, own, size) >= 0
            is_own |= scene.compute_coverage(crowds)[ys, xs] > 0
            is_negative = scene.compute_coverage([a.region for a in scene.backgrounds])[ys, xs] > 0
            is_negative |= _find_nearest_object(points, rivals, size) >= 0
            results.append(
                SceneCandidates(peaks, indices, ~is_own & ~is_negative, ~is_own & is_negative)
            )
        return results

    def fit_template(self, is_complete: Sequence[bool]) -> tuple[ClassTemplate, np.ndarray]:
        """Fit the template with self-training.

        Args:
            is_complete: For each scene, whether all of its objects are annotated.

        Returns:
            The template. And for each scene, its count minus the number of its exemplars, at the
            threshold that the other complete images give; NaN unless it is one of two or more.
        """
        weights, exemplar_scores = self.fit_weights()
        min_dip, negatives = 0.0, self._descriptors[:0]
        for round_index in range(_SELF_TRAINING_ROUNDS + 1):
            groups = self.find_candidates(weights, min_dip)
            scene_indices = np.repeat(np.arange(len(groups)), [len(g.peaks.scores) for g in groups])
            scores = np.concatenate([group.peaks.scores for group in groups])
            _, *columns = zip(*groups, strict=True)
            exemplar_indices, is_unannotated, is_negative = map(np.concatenate, columns)
            is_negative |= is_unannotated & np.array(is_complete)[scene_indices]
            is_free = is_unannotated | is_negative
            mixture = fit_score_mixture(scores[is_free], ~is_negative[is_free], exemplar_scores)
            if round_index == _SELF_TRAINING_ROUNDS:
                break
            descriptors = self._gather_peaks(groups)
            is_hard = is_negative & (scores > _HARD_NEGATIVE_SCORE)
            negatives = np.concatenate([negatives, descriptors[is_hard]])
            detected = mixture.probabilities @ descriptors[is_free], mixture.probabilities.sum()
            weights, exemplar_scores = self.fit_weights(*detected, negatives)
            min_dip = _DIP_STDS * mixture.clutter_std

        is_matched = exemplar_indices >= 0
        scores[is_matched] = exemplar_scores[exemplar_indices[is_matched]]
        threshold = select_count_threshold(
            scores, len(exemplar_scores) + mixture.probabilities.sum()
        )
        if not all(is_complete):
            limit = threshold + max(mixture.clutter_std - _PLAIN_CLUTTER_STD, 0)
            threshold = float(np.clip(_MIN_OBJECT_FRACTION * mixture.object_mean, threshold, limit))
        slope = threshold / mixture.clutter_std**2
        slope += (mixture.object_mean - threshold) / mixture.object_std**2
        slope = float(np.clip(slope, *_SLOPE_RANGE))
        mask_weights = self._fit_mask_weights(groups, threshold)
        template = ClassTemplate(
            self._name, self.sizes, weights, min_dip, threshold, slope, mask_weights
        )
        return template, self._cross_validate_counts(scores, scene_indices, np.array(is_complete))

    def whiten_matches(
        self, groups: Sequence[SceneCandidates], min_score: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return whitened descriptors: of the exemplars, and of unannotated peaks from `min_score`.

        An exemplar is described at its peak if it has one, as the other objects are.
        """
        descriptors, exemplars = self._gather_peaks(groups), self._descriptors.copy()
        indices = np.concatenate([group.exemplar_indices for group in groups])
        exemplars[indices[indices >= 0]] = descriptors[indices >= 0]
        is_match = np.concatenate(
            [g.is_unannotated & (g.peaks.scores >= min_score) for g in groups]
        )
        whitening = np.linalg.inv(np.linalg.cholesky(self._covariance)).T
        return exemplars @ whitening, descriptors[is_match] @ whitening

    def _gather_peaks(self, groups: Sequence[SceneCandidates]) -> np.ndarray:
        descriptors = []
        for fields, (peaks, *_) in zip(self._fields, groups, strict=True):
            by_size = np.array([field.gather(peaks.positions) for field in fields])
            descriptors.append(by_size[peaks.size_indices, np.arange(len(peaks.scores))])
        return np.concatenate(descriptors)

    def _cross_validate_counts(
        self, scores: np.ndarray, scene_indices: np.ndarray, is_complete: np.ndarray
    ) -> np.ndarray:
        keys = np.array([scene.source.record.key for scene in self._scenes])
        counts, errors = np.array(list(map(len, self.exemplars))), np.full(len(keys), np.nan)
        for index in np.flatnonzero(is_complete):
            is_other = is_complete & (keys != keys[index])
            if count := counts[is_other].sum():
                threshold = select_count_threshold(scores[is_other[scene_indices]], count)
                errors[index] = np.sum(scores[scene_indices == index] >= threshold) - counts[index]
        return errors

    def _fit_mask_weights(self, groups: Sequence[SceneCandidates], threshold: float) -> np.ndarray:
        """Regress the coverage of the positions in and around the exemplars on their channels."""
        inputs, targets = [], []
        for scene, exemplars, group in zip(self._scenes, self.exemplars, groups, strict=True):
            peaks, shape = group.peaks, scene.channels.shape[:2]
            points = scene.to_pixels(np.argwhere(np.ones(shape))[:, ::-1])
            # A neighboring object is no part of an exemplar's surround.
            centers = scene.to_pixels(peaks.positions[peaks.scores >= threshold])
            distances = KDTree(centers / self.sizes[0]).query(points / self.sizes[0])[0]
            is_clear, is_valid = distances > _CORE_RADIUS / 2, scene.source.is_valid.ravel()
            for item in exemplars[: _MAX_MASK_EXEMPLARS // len(groups) + 1]:
                radii = 2 * np.hypot(*((points - _get_centers([item])) / item.region.size).T)
                if item.region.is_box:
                    target = 1.0 * (radii <= max(_CORE_RADIUS, radii.min()))
                    is_outside = radii > _RING_RADII[0]
                else:
                    target = scene.compute_coverage([item.region]).ravel()
                    is_outside = target == 0
                is_used = (target > 0) | (
                    is_outside & (radii < _RING_RADII[1]) & is_clear & is_valid
                )
                channels = scene.channels.reshape(len(points), -1)[is_used]
                inputs.append(channels - channels.mean(axis=0))
                targets.append(target[is_used] - target[is_used].mean())
        design = np.concatenate(inputs, dtype=float)
        gram = design.T @ design
        gram += (_MASK_SHRINKAGE * gram.diagonal().mean() + 1e-9) * np.eye(len(gram))
        return np.linalg.solve(gram, design.T @ np.concatenate(targets)).astype(np.float32)


def select_exemplars(scene: Scene, name: str) -> list[Instance]:
    """Return the objects of the class `name` whose centers are in the scene's window."""
    objects = [item for item in scene.instances if item.label == name and not item.is_ignored]
    centers, box = _get_centers(objects), scene.source.box
    indices = np.flatnonzero(((centers >= box[:2]) & (centers < box[2:])).all(axis=1))
    return sorted((objects[index] for index in indices), key=lambda item: item.region.box)


def _compute_search_sizes(
    scenes: Sequence[Scene], exemplars: Sequence[Sequence[Instance]]
) -> np.ndarray:
    """Return `ClassTemplate.sizes`, from the exemplars that no image border cuts, if any."""
    rows = [
        (*item.region.box, *scene.source.record.size)
        for scene, group in zip(scenes, exemplars, strict=True)
        for item in group
    ]
    starts, stops, image_sizes = np.split(np.array(rows), 3, axis=1)
    is_whole = ((starts > 0) & (stops < image_sizes)).all(axis=1)
    extents = (stops - starts)[is_whole | ~is_whole.any()]
    sides = extents.prod(axis=1) ** 0.5
    aspect = np.median(extents[:, 0] / extents[:, 1]) ** np.array([0.5, -0.5])
    return np.outer(sides.mean() * np.exp(np.log(sides).std() * np.array(_SIZE_STDS)), aspect)


def _get_centers(objects: Sequence[Instance]) -> np.ndarray:
    return np.reshape([item.region.box for item in objects], (-1, 2, 2)).mean(axis=1)


def _find_nearest_object(
    points: np.ndarray, objects: Sequence[Instance], min_size: float
) -> np.ndarray:
    """Return the index of each point's nearest object, or -1 if that is too far to match."""
    if not objects:
        return np.full(len(points), -1)
    distances, indices = KDTree(_get_centers(objects)).query(points)
    sizes = np.maximum([item.size for item in objects], min_size)
    return np.where(distances <= _MATCH_DISTANCE * sizes[indices], indices, -1)


def fit_exemplar_head(
    maps: Sequence[ExemplarMap], class_names: Collection[str]
) -> ExemplarHead | None:
    """Fit the exemplar head.

    Args:
        maps: The encoded training windows.
        class_names: The classes to detect.

    Returns:
        The head, or None if no window has an object of these classes.
    """
    if not maps:
        return None
    with single_threaded_blas():
        projection, scenes = prepare_scenes(maps)
        is_complete = [scene.source.record.is_fully_annotated for scene in scenes]
        templates, miscount, total = [], 0.0, 0
        for name in sorted(class_names):
            if any(select_exemplars(scene, name) for scene in scenes):
                trainer = ClassTrainer(scenes, name)
                template, errors = trainer.fit_template(is_complete)
                templates.append(template)
                miscount += np.nansum(np.abs(errors))
                total += sum(len(trainer.exemplars[i]) for i in np.flatnonzero(~np.isnan(errors)))
    scale = float(np.median([item.scale for item in maps]))
    count_error = miscount / total if total else np.nan
    return ExemplarHead(projection, templates, scale, count_error) if templates else None
