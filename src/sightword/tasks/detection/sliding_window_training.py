"""Fitting the sliding-window head: the feature reducer, the anchors, and the templates.

The templates are a logistic regression on sampled windows, refitted after hard negative mining.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from sightword.classifiers.logistic import fit_logistic_regression
from sightword.classifiers.scoring import l2_normalize
from sightword.images.geometry import compute_box_areas, compute_box_iou
from sightword.methods.interface import PatchGeometry
from sightword.runtime.jit import jit_compile
from sightword.runtime.parallel import ordered_map
from sightword.tasks.detection.heads import (
    Anchors,
    FeatureReducer,
    SlidingWindowHead,
    WindowTemplates,
)
from sightword.tasks.detection.sliding_window import (
    MAX_WINDOW_RATIO,
    OVERHANG_FRACTION,
    PART_FREQUENCIES,
    compute_integral_image,
    iter_window_logits,
    list_window_sizes,
    pool_rois,
    reduce_features,
    select_top_views,
    split_integral_images,
)
from sightword.tasks.detection.training_data import IGNORE_ID, AnnotatedFeatureMap
from sightword.training.annotations import ClassView

_PCA_DIM = 21
_PCA_GAIN, _PART_GAIN = 0.4, 4.0  # output scales: a larger map is regularized less in the templates
_PATCH_SAMPLE_COUNT = 8000
_MIN_PATCHES_PER_CLASS = 60
_BACKGROUND_SAMPLE_FRACTION = 1 / 3  # of _PATCH_SAMPLE_COUNT
_CLASSIFIER_L2_PENALTY, _CLASSIFIER_MAX_ITERATIONS = 3e-4, 25
_RIDGE_FRACTION = 0.3  # of the mean variance, so that weak components are not amplified
# An unannotated patch is background if its cosine similarity to every object patch is under this
# fraction of this quantile of the nearest-neighbor similarities among object patches.
_BACKGROUND_SIMILARITY_FRACTION, _BACKGROUND_SIMILARITY_QUANTILE = 0.8, 0.3

_ASPECT_RATIO_STEP = 2**0.5  # ratio of consecutive anchor aspect ratios
_MAX_ASPECT_STEPS = 7  # from a square: about 11:1
_ASPECT_MARGIN_STEPS = 1.5  # widens a view's range at each end, divided by sqrt(example count)

_WINDOW_COUNT, _MAX_WINDOWS_PER_MAP = 10_000, 300  # sampled; as many again are mined
_MIN_MINED_MAPS = 8  # `sample_fraction` does not reduce the mined maps below this
_UNIFORM_WINDOW_FRACTION = 0.25  # the other sampled windows are jittered ground-truth boxes
_JITTER_STDS = (0.06, 0.35, 0.06, 0.35, 0.5)  # of the log zoom, used in rotation
_SHIFT_JITTER_RATIO, _STRETCH_JITTER_RATIO = 0.7, 0.6  # relative to the zoom's jitter
_MIN_WINDOWS_PER_OBJECT = 6
_POSITIVE_IOU, _NEGATIVE_IOU = 0.68, 0.48  # windows between the two are ignored
# A window is no negative if this fraction of it is unannotated, or in an instance without a box.
_MAX_UNANNOTATED_FRACTION, _MAX_UNBOXED_FRACTION = 0.3, 0.2
_MISALIGNED_IOU = 0.15  # above this, a window can be a negative even in an unannotated area
_MIN_NEGATIVE_CLASS_PEAK = 0.1  # of the typical probability: easier negatives are subsampled
_HARD_NEGATIVE_LOGIT = -3  # negatives above this are mined

_TEMPLATE_L2_PENALTY, _SHARED_L2_PENALTY = 1e-3, 1e-5
_SHARED_INPUT_GAIN = 4  # preconditions the barely penalized shared weights, which converge last
_POSITIVE_WEIGHT_FRACTION = 0.3  # of the total sample weight, however few the positives are
# The prefilter's thresholds are this quantile over the positives: divided by the factor for the
# fill, and lowered by the margin for the shared logit.
_PREFILTER_QUANTILE, _PREFILTER_FILL_FACTOR, _PREFILTER_LOGIT_MARGIN = 0.05, 3, 3


def fit_feature_reducer(
    feature_maps: Sequence[AnnotatedFeatureMap],
    class_names: Sequence[str],
    rng: np.random.Generator,
) -> FeatureReducer:
    """Fit the part regressor, a PCA and a softmax patch classifier, as one linear map."""
    vectors, labels = _sample_patches(feature_maps, class_names, rng)
    mean, output_count = vectors.mean(axis=0), len(class_names) + 1
    variances, axes = np.linalg.eigh(np.cov(vectors[:: 1 + len(vectors) // 3000].T))
    variances, axes = variances[::-1][:_PCA_DIM], axes[:, ::-1][:, :_PCA_DIM]
    axes = _PCA_GAIN * axes / np.sqrt(variances + _RIDGE_FRACTION * variances.mean() + 1e-12)

    vectors, labels = vectors[labels >= 0], labels[labels >= 0]
    present, indices = np.unique(labels, return_inverse=True)
    sample_weights = np.bincount(indices)[indices] ** -0.5
    classifier = fit_logistic_regression(
        vectors, indices, sample_weights, _CLASSIFIER_L2_PENALTY, _CLASSIFIER_MAX_ITERATIONS
    )
    weights, bias = np.zeros((len(mean), output_count)), np.full(output_count, -1e4)
    weights[:, present], bias[present] = classifier["weights"], classifier["bias"]
    logits = vectors @ weights + bias
    probabilities = 1 / np.exp(logits - logits[np.arange(len(labels)), labels, None]).sum(axis=1)
    counts = np.bincount(labels, None, output_count).clip(1)
    typical_probabilities = np.bincount(labels, probabilities, output_count) / counts
    part_weights, part_bias = _fit_part_regressor(feature_maps, len(mean))
    return FeatureReducer(
        np.hstack([part_weights, axes, weights]).astype(np.float32),
        np.concatenate([part_bias, -mean @ axes, bias]).astype(np.float32),
        np.maximum(typical_probabilities[:-1], 1e-3).astype(np.float32),
    )


def _sample_patches(
    feature_maps: Sequence[AnnotatedFeatureMap],
    class_names: Sequence[str],
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return class-balanced features and labels: `len(class_names)` is background, -1 unknown."""
    background_label, label_maps = len(class_names), []
    for item in feature_maps:
        lookup = [class_names.index(n) if n in class_names else -1 for n in item.labels.tolist()]
        label_maps.append(np.array([*lookup, background_label, -1])[item.instance_ids].ravel())
    labels = np.concatenate(label_maps)
    counts = np.bincount(labels + 1, minlength=len(class_names) + 2)
    quotas = np.full(len(counts), max(_PATCH_SAMPLE_COUNT // len(counts), _MIN_PATCHES_PER_CLASS))
    quotas[-1] = _PATCH_SAMPLE_COUNT * _BACKGROUND_SAMPLE_FRACTION
    is_sampled = rng.random(len(labels)) * counts[labels + 1] < quotas[labels + 1]
    masks = np.split(is_sampled, np.cumsum(list(map(len, label_maps)))[:-1])
    vectors = np.concatenate(
        [
            item.dequantize(mask.reshape(item.instance_ids.shape))
            for item, mask in zip(feature_maps, masks, strict=True)
        ]
    )
    labels = labels[is_sampled]
    if counts[-1] < counts[0]:  # there are fewer background patches than unannotated ones
        labels[_find_pseudo_background(vectors, labels, background_label)] = background_label
    return vectors, labels


def _find_pseudo_background(
    vectors: np.ndarray, labels: np.ndarray, background_label: int
) -> np.ndarray:
    """Return the indices of unannotated patches that resemble no annotated object patch."""
    vectors = l2_normalize(vectors)
    objects = np.flatnonzero((labels >= 0) & (labels != background_label))
    unannotated = np.flatnonzero(labels < 0)
    if len(objects) < 2:
        return unannotated[:0]
    # Rows are ordered by feature map, so the two halves come mostly from different images.
    first, second = np.array_split(vectors[objects][:: 1 + len(objects) // 2000], 2)
    reference = np.quantile((first @ second.T).max(axis=1), _BACKGROUND_SIMILARITY_QUANTILE)
    similarities = (vectors[unannotated] @ np.vstack([first, second]).T).max(axis=1)
    return unannotated[similarities < _BACKGROUND_SIMILARITY_FRACTION * reference]


def _fit_part_regressor(
    feature_maps: Sequence[AnnotatedFeatureMap], feature_dim: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a ridge regression from a patch to the cosine encoding of its position in its box."""
    vectors, positions = [np.empty((0, feature_dim), np.float32)], [np.empty((0, 2))]
    for item in feature_maps:
        centers = np.indices(item.instance_ids.shape)[::-1].transpose(1, 2, 0)[:, :, None] + 0.5
        relative = (centers - item.boxes[:, :2]) / (item.boxes[:, 2:] - item.boxes[:, :2])
        instance_ids = item.instance_ids[..., None]
        is_unoccluded = (instance_ids < 0) | (instance_ids == np.arange(len(item.boxes)))
        indices = np.nonzero(is_unoccluded & ((relative > 0) & (relative < 1)).all(axis=3))
        stride = 1 + len(indices[0]) * len(feature_maps) // _PATCH_SAMPLE_COUNT
        ys, xs, objects = (axis[::stride] for axis in indices)
        vectors.append(item.dequantize((ys, xs)))
        positions.append(relative[ys, xs, objects])
    inputs = np.concatenate(vectors)
    if not len(inputs):
        return np.zeros((feature_dim, len(PART_FREQUENCIES))), np.zeros(len(PART_FREQUENCIES))
    targets = np.cos(np.pi * np.concatenate(positions)[:, None] * PART_FREQUENCIES).prod(axis=2)
    mean = inputs.mean(axis=0)
    scatter = (inputs - mean).T @ (inputs - mean)
    ridge = (_RIDGE_FRACTION * np.trace(scatter) / len(scatter) + 1e-9) * np.eye(len(scatter))
    weights = _PART_GAIN * np.linalg.solve(scatter + ridge, (inputs - mean).T @ targets)
    return weights, -mean @ weights


@dataclass(frozen=True)
class _ReducedMap:
    """A reduced feature map, with the ground truth that labels its windows."""

    maps: np.ndarray
    boxes: np.ndarray  # (objects, 4)
    view_ids: np.ndarray  # (objects,)
    ignore_table: np.ndarray  # integral image: unannotated, then each class's unboxed instances


class _WindowBatch(NamedTuple):
    """Training pairs of a window and a class view. All but `descriptors` have a row per pair."""

    descriptors: np.ndarray  # (windows, bins * descriptor_dim)
    window_indices: np.ndarray
    view_ids: np.ndarray
    is_positive: np.ndarray
    class_probabilities: np.ndarray  # (pairs, bins): the input of the shared template


def fit_sliding_window(
    geometry: PatchGeometry,
    feature_maps: Sequence[AnnotatedFeatureMap],
    class_views: Sequence[ClassView],
    reducer: FeatureReducer,
    anchors: Anchors,
    uses_pyramid: bool,
    rng: np.random.Generator,
    sample_fraction: float = 1.0,
) -> SlidingWindowHead:
    """Fit the templates, on `sample_fraction` of the usual number of windows.

    Without a pyramid, the window size has no upper limit.
    """
    class_names, bins = sorted({name for name, _ in class_views}), geometry.window_bins
    reduced_maps = [_reduce_map(reducer, item, class_views, class_names) for item in feature_maps]
    min_size, max_size = geometry.window_size_range
    size_range = (min_size, max_size if uses_pyramid else math.inf)
    quota = mining_quota = min(
        int(sample_fraction * _WINDOW_COUNT) // len(reduced_maps), _MAX_WINDOWS_PER_MAP
    )

    def sample_batch(reduced: _ReducedMap) -> _WindowBatch:
        boxes = _sample_windows(anchors, reduced, size_range, quota, rng)
        return _build_batch(reducer, anchors, reduced, boxes, bins)

    def mine_batch(reduced: _ReducedMap) -> _WindowBatch:
        boxes = _mine_hard_negatives(head, reduced, size_range, mining_quota, bins)
        return _build_batch(reducer, anchors, reduced, boxes, bins)

    batches = list(map(sample_batch, reduced_maps))
    object_sizes = np.concatenate([item.object_sizes[item.has_box] for item in feature_maps])
    templates = _fit_templates(reducer, anchors, batches, bins)
    size_quantiles = np.quantile(object_sizes, [0.1, 0.5])
    head = SlidingWindowHead(reducer, anchors, templates, np.array(class_names), size_quantiles)
    # Mining scans entire maps, so its time falls only with their number.
    mined_count = max(round(sample_fraction * len(reduced_maps)), _MIN_MINED_MAPS)
    if mined_count < len(reduced_maps):
        mining_quota = quota * len(reduced_maps) // mined_count
        reduced_maps = [reduced_maps[i] for i in rng.permutation(len(reduced_maps))[:mined_count]]
    batches += ordered_map(mine_batch, reduced_maps)
    return replace(head, templates=_fit_templates(reducer, anchors, batches, bins))


def share_pca(reducers: Sequence[FeatureReducer]) -> list[FeatureReducer]:
    """Give all reducers the PCA of the first, so that their descriptors are interchangeable."""
    first = reducers[0]
    is_pca = np.isin(range(len(first.bias)), range(len(PART_FREQUENCIES), first.descriptor_dim))
    return [
        replace(
            reducer,
            weights=np.where(is_pca, first.weights, reducer.weights),
            bias=np.where(is_pca, first.bias, reducer.bias),
        )
        for reducer in reducers
    ]


def average_heads(heads: Sequence[SlidingWindowHead]) -> SlidingWindowHead:
    """Average the weights of heads that share their anchors and PCA, into one linear model."""

    def average_fields(items: Sequence[Any]) -> Any:
        columns = zip(*(vars(item).values() for item in items), strict=True)
        return type(items[0])(*(np.mean(column, axis=0) for column in columns))

    return replace(
        heads[0],
        reducer=average_fields([head.reducer for head in heads]),
        templates=average_fields([head.templates for head in heads]),
        size_quantiles=np.mean([head.size_quantiles for head in heads], axis=0),
    )


def _reduce_map(
    reducer: FeatureReducer,
    item: AnnotatedFeatureMap,
    class_views: Sequence[ClassView],
    class_names: list[str],
) -> _ReducedMap:
    ignore_maps = np.zeros((*item.instance_ids.shape, 1 + len(class_names)), np.float32)
    ignore_maps[..., 0] = item.instance_ids == IGNORE_ID
    for index in np.flatnonzero(~item.has_box & np.isin(item.labels, class_names)):
        ignore_maps[item.instance_ids == index, 1 + class_names.index(item.labels[index])] = 1
    return _ReducedMap(
        reduce_features(reducer, item.dequantize()),
        item.boxes[item.has_box],
        np.array([class_views.index(class_view) for class_view in item.boxed_class_views], int),
        compute_integral_image(ignore_maps),
    )


def _compute_aspect_steps(boxes: np.ndarray) -> np.ndarray:
    aspect_ratios = (boxes[:, 2] - boxes[:, 0]) / (boxes[:, 3] - boxes[:, 1])
    return np.log(aspect_ratios) / np.log(_ASPECT_RATIO_STEP)


def fit_anchors(
    feature_maps: Sequence[AnnotatedFeatureMap], class_views: Sequence[ClassView]
) -> Anchors:
    """Give each class view a range of one geometric series of ratios, so views reuse windows."""
    class_ids = np.unique([name for name, _ in class_views], return_inverse=True)[1]
    steps = _compute_aspect_steps(np.concatenate([m.boxes[m.has_box] for m in feature_maps]))
    steps = steps.clip(-_MAX_ASPECT_STEPS, _MAX_ASPECT_STEPS)
    view_ids = np.array([class_views.index(v) for m in feature_maps for v in m.boxed_class_views])
    median = np.median(steps)
    offsets = np.arange(-2 * _MAX_ASPECT_STEPS, 2 * _MAX_ASPECT_STEPS + 1)
    is_enabled = np.zeros((len(offsets), len(class_ids)), bool)
    for view_id in range(len(class_ids)):
        view_steps = steps[view_ids == view_id] if (view_ids == view_id).any() else steps
        margin = _ASPECT_MARGIN_STEPS / np.sqrt(len(view_steps))
        first, last = np.round(np.quantile(view_steps, [0.05, 0.95]) - median + [-margin, margin])
        is_enabled[:, view_id] = (offsets >= first) & (offsets <= last)
    is_used = is_enabled.any(axis=1)
    aspect_ratios = _ASPECT_RATIO_STEP ** (median + offsets[is_used])
    return Anchors(aspect_ratios, is_enabled[is_used], class_ids)


def _sample_windows(
    anchors: Anchors,
    reduced: _ReducedMap,
    size_range: tuple[float, float],
    quota: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return about `quota` windows: uniformly placed ones, and jittered ground-truth boxes."""
    (min_size, max_size), extent = size_range, np.array(reduced.maps.shape[1::-1])
    log_range = np.log(min_size), np.log(max(min(max_size, extent.min()), min_size))
    sizes = np.exp(rng.uniform(*log_range, int(_UNIFORM_WINDOW_FRACTION * quota) + 1))
    sides = sizes[:, None] * rng.choice(anchors.aspect_ratios, len(sizes))[:, None] ** [0.5, -0.5]
    inset = sides * (0.5 - OVERHANG_FRACTION)
    centers = inset + rng.random(sides.shape) * (extent - 2 * inset)
    sizes = np.sqrt(compute_box_areas(reduced.boxes))
    objects = reduced.boxes[(sizes > min_size / 2) & (sizes < max_size * _ASPECT_RATIO_STEP)]
    if len(objects):
        count = int((1 - _UNIFORM_WINDOW_FRACTION) * quota)
        count = max(count, _MIN_WINDOWS_PER_OBJECT * len(objects))
        boxes = objects[np.arange(count) % len(objects)]
        stds = np.array(_JITTER_STDS)[np.arange(count) // len(objects) % len(_JITTER_STDS), None]
        box_centers, box_sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        shift, stretch = rng.normal(0, 1, (2, count, 2)) * stds
        zoom = rng.normal(0, 1, (count, 1)) * stds
        centers = np.vstack([centers, box_centers + _SHIFT_JITTER_RATIO * shift * box_sides])
        sides = np.vstack([sides, box_sides * np.exp(zoom + _STRETCH_JITTER_RATIO * stretch)])
    return np.hstack([centers - sides / 2, centers + sides / 2]).astype(np.float32)


def _label_windows(anchors: Anchors, reduced: _ReducedMap, boxes: np.ndarray) -> np.ndarray:
    """Return (boxes, class views): 1 for a positive, -1 for a negative, and 0 to ignore."""
    class_ids = anchors.class_ids
    max_ious = np.zeros((len(boxes), class_ids.max() + 1), np.float32)
    labels = np.zeros((len(boxes), len(class_ids)), np.int8)
    for ious, view_id in zip(compute_box_iou(reduced.boxes, boxes), reduced.view_ids, strict=True):
        np.maximum(max_ious[:, class_ids[view_id]], ious, out=max_ious[:, class_ids[view_id]])
        labels[ious >= _POSITIVE_IOU, view_id] = 1
    ignored = pool_rois(reduced.ignore_table, boxes, 1, 0)[:, 0]
    is_decidable = (ignored[:, :1] < _MAX_UNANNOTATED_FRACTION) | (max_ious > _MISALIGNED_IOU)
    is_decidable &= ignored[:, 1:] < _MAX_UNBOXED_FRACTION
    labels[(is_decidable & (max_ious < _NEGATIVE_IOU))[:, class_ids]] = -1
    return labels


def _build_batch(
    reducer: FeatureReducer, anchors: Anchors, reduced: _ReducedMap, boxes: np.ndarray, bins: int
) -> _WindowBatch:
    """Pool the features of `boxes`, for all positive pairs and the plausible negative ones."""
    labels = _label_windows(anchors, reduced, boxes)
    descriptor_table, probability_table = split_integral_images(reducer, reduced.maps)
    anchor_steps = np.log(anchors.aspect_ratios) / np.log(_ASPECT_RATIO_STEP)
    nearest_anchors = np.abs(_compute_aspect_steps(boxes)[:, None] - anchor_steps).argmin(axis=1)
    probabilities = pool_rois(probability_table, boxes, bins, 1).transpose(0, 2, 1)
    # Most classes are clearly absent from most windows. One such pair per window represents them.
    peaks = (probabilities.max(axis=2) / reducer.typical_probabilities)[:, anchors.class_ids]
    is_plausible = (peaks > _MIN_NEGATIVE_CLASS_PEAK) & select_top_views(peaks)
    is_plausible[np.arange(len(boxes)), np.arange(len(boxes)) % is_plausible.shape[1]] = True
    is_plausible &= anchors.is_enabled[nearest_anchors]
    rows, view_ids = np.nonzero((labels > 0) | ((labels < 0) & is_plausible))
    used_rows, window_indices = np.unique(rows, return_inverse=True)
    descriptors = pool_rois(descriptor_table, boxes[used_rows], bins, 1)
    return _WindowBatch(
        descriptors.reshape(len(used_rows), math.prod(descriptors.shape[1:])),
        window_indices,
        view_ids,
        labels[rows, view_ids] > 0,
        probabilities[rows, anchors.class_ids[view_ids]],
    )


def _mine_hard_negatives(
    head: SlidingWindowHead,
    reduced: _ReducedMap,
    size_range: tuple[float, float],
    quota: int,
    bins: int,
) -> np.ndarray:
    """Return about `quota` of the negative windows with the highest logits."""
    extent = np.sqrt(reduced.maps.shape[0] * reduced.maps.shape[1])
    sizes = list_window_sizes(size_range[0], min(size_range[1], MAX_WINDOW_RATIO * extent))
    box_batches, logit_batches = [np.empty((0, 4), np.float32)], [np.empty(0)]
    for boxes, view_ids, logits in iter_window_logits(head, reduced.maps, sizes[::2], bins):
        is_hard = logits.max(axis=1) > _HARD_NEGATIVE_LOGIT
        is_negative = _label_windows(head.anchors, reduced, boxes[is_hard])[:, view_ids] < 0
        box_batches.append(boxes[is_hard])
        logit_batches.append(np.where(is_negative, logits[is_hard], -np.inf).max(axis=1))
    logits = np.concatenate(logit_batches)
    count = min(3 * quota, np.count_nonzero(logits > _HARD_NEGATIVE_LOGIT))
    order = np.argsort(-logits, kind="stable")[:count]
    return np.concatenate(box_batches)[order[:: 1 + len(order) // (quota + 1)]]


def _fit_templates(
    reducer: FeatureReducer, anchors: Anchors, batches: Sequence[_WindowBatch], bins: int
) -> WindowTemplates:
    """Fit all templates jointly, as an L2-regularized logistic regression, with L-BFGS."""
    pairs = _WindowBatch(*map(np.concatenate, zip(*batches, strict=True)))
    descriptors, window_indices, view_ids, is_positive, probabilities = pairs
    starts = np.cumsum([0, *(len(batch.descriptors) for batch in batches[:-1])])
    window_indices += np.repeat(starts, [len(batch.window_indices) for batch in batches])
    weights = np.where(
        is_positive,
        _POSITIVE_WEIGHT_FRACTION / max(is_positive.sum(), 1),
        (1 - _POSITIVE_WEIGHT_FRACTION) / max((~is_positive).sum(), 1),
    )
    side, view_count = bins + 2, len(anchors.class_ids)
    ones = np.ones((len(probabilities), 1), np.float32)
    shared_inputs = _SHARED_INPUT_GAIN * np.hstack([probabilities, ones])
    counts = (view_count * descriptors.shape[1], shared_inputs.shape[1], view_count)
    penalties = np.repeat([_TEMPLATE_L2_PENALTY, _SHARED_L2_PENALTY, _TEMPLATE_L2_PENALTY], counts)

    def split_parameters(flat: np.ndarray) -> list[np.ndarray]:
        return np.split(flat.astype(np.float32), np.cumsum(counts)[:-1])

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        templates, shared, bias = split_parameters(flat)
        templates = templates.reshape(view_count, -1)
        logits = shared_inputs @ shared + bias[view_ids]
        d_templates, d_logits = _apply_templates(
            logits, templates, descriptors, window_indices, view_ids, is_positive, weights
        )
        d_bias = np.bincount(view_ids, d_logits, view_count)
        gradient = np.concatenate([d_templates.ravel(), d_logits @ shared_inputs, d_bias])
        loss = weights @ np.logaddexp(0, np.where(is_positive, -logits, logits))
        return loss + penalties @ flat**2 / 2, gradient + penalties * flat

    options = {"maxiter": 40, "maxcor": 6, "ftol": 1e-5}
    fit = minimize(
        compute_loss, np.zeros(sum(counts)), jac=True, method="L-BFGS-B", options=options
    )
    templates, shared, bias = split_parameters(fit.x)
    shared = _SHARED_INPUT_GAIN * shared
    positives = is_positive if is_positive.any() else slice(None)
    fills = probabilities[positives].reshape(-1, side, side)[:, 1:-1, 1:-1].mean(axis=(1, 2))
    fills /= reducer.typical_probabilities[anchors.class_ids[view_ids[positives]]]
    shared_logits = probabilities[positives] @ shared[:-1]
    return WindowTemplates(
        templates.reshape(view_count, side * side, -1).transpose(1, 2, 0).copy(),
        shared[:-1],
        bias + shared[-1],
        np.quantile(fills, [_PREFILTER_QUANTILE])[0] / _PREFILTER_FILL_FACTOR,
        np.quantile(shared_logits, [_PREFILTER_QUANTILE])[0] - _PREFILTER_LOGIT_MARGIN,
    )


@jit_compile(fastmath=True)
def _apply_templates(
    logits: np.ndarray,
    templates: np.ndarray,
    descriptors: np.ndarray,
    window_indices: np.ndarray,
    view_ids: np.ndarray,
    is_positive: np.ndarray,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Add the templates' scores to `logits` in place, and return the gradients by both.

    Memory bandwidth is the bottleneck, so each descriptor serves both passes while it is cached.
    """
    d_templates, d_logits = np.zeros_like(templates), np.empty_like(logits)
    for pair in range(len(window_indices)):
        descriptor = descriptors[window_indices[pair]]
        template, d_template = templates[view_ids[pair]], d_templates[view_ids[pair]]
        total = np.float32(0)
        for index in range(len(descriptor)):
            total += descriptor[index] * template[index]
        logits[pair] += total
        probability = 1 / (1 + np.exp(-min(max(logits[pair], -20), 20)))
        d_logits[pair] = weights[pair] * (probability - is_positive[pair])
        for index in range(len(descriptor)):
            d_template[index] += d_logits[pair] * descriptor[index]
    return d_templates, d_logits
