"""ONNX equivalents of `SegmentationTask.predict` and its color, MLP and watershed refiners."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.export import image_ops as ops
from sightword.export.encoder import GraphEncoder, add_context
from sightword.export.scale import compute_feature_map_shape, compute_inference_scale
from sightword.export.tensors import Tensor, concatenate, stack
from sightword.features.pixel_filters import FILTER_RADIUS
from sightword.features.scale import COARSE_SCALE_FACTOR, MAX_REFINEMENT_ZOOM, MAX_UPSCALED_PIXELS
from sightword.tasks.segmentation.heads import MIN_LOG_PROBABILITY
from sightword.tasks.segmentation.refinement import color, mlp, watershed
from sightword.tasks.segmentation.task import find_background_index

_STRIP_PIXELS = 2**18  # labeled per loop iteration, which bounds the memory for class scores
_PATCH_OFFSETS = np.arange(-color.NEIGHBORHOOD_RADIUS, color.NEIGHBORHOOD_RADIUS + 1)
_FOUR_NEIGHBORS = ((0, 1), (0, -1), (1, 1), (1, -1))  # (axis, offset)
_AXIAL_COST, _DIAGONAL_COST = 0.955, 1.3693  # chamfer weights of OpenCV's distance transform
_INFINITE_COST = 1e4  # of a pixel that propagation has not reached
_STEP_COST = 2**-10  # per pixel, so that the nearer marker wins if two paths cross equal edges
_FLOOD_STEPS_PER_RADIUS = 4  # a watershed path may have to detour around an object
_HISTOGRAM_BINS = 8  # per color channel

# Maps a start row and a row count to class scores, shape (row count, width, classes).
type _StripScorer = Callable[[Tensor, Tensor], Tensor]


def segment_image(
    encoder: GraphEncoder, head: Arrays, refiner_head: Arrays, pixels: Tensor, resize_factor: Tensor
) -> Tensor:
    """Return int32 indices into `head["classes"]`, shape (height, width)."""
    extractor, shape = encoder.extractor, pixels.get_shape(0, 1)
    is_coarse, patch_size = "weights" in refiner_head, extractor.geometry.patch_size
    area = (shape * resize_factor).reduce("Prod")
    scale = compute_inference_scale(extractor, area) * resize_factor
    max_scale = (MAX_UPSCALED_PIXELS / shape.reduce("Prod")).sqrt().maximum(1)
    encoder_scale = (scale * (COARSE_SCALE_FACTOR if is_coarse else 1)).minimum(max_scale)
    map_shape = compute_feature_map_shape(extractor, shape, encoder_scale)

    def compute_logits(tokens: Tensor) -> Tensor:
        vectors, linear = (tokens, refiner_head) if is_coarse else (add_context(tokens), head)
        return vectors @ linear["weights"] + linear["bias"]

    logits = encoder.project_feature_map(pixels, map_shape, compute_logits)
    # `SegmentationTask` runs the color refiner at full size, which would be slow for little gain.
    has_scribbles = head.get("stroked")
    zoom = (MAX_REFINEMENT_ZOOM * scale).minimum(max_scale)
    zoom = zoom.minimum(resize_factor if refiner_head or has_scribbles else 1)
    refined_shape = (shape * zoom).round().maximum(1)
    pixels = ops.resize(pixels, refined_shape)
    score_strip: _StripScorer
    if refiner_head:
        score_strip = _MlpRefiner(_ColorRefiner(pixels, logits, patch_size), refiner_head).predict
    elif has_scribbles:
        refiner = _ColorRefiner(pixels, _sharpen_logits(logits), patch_size)
        labels = _argmax_in_strips(refiner.predict, refined_shape, refined_shape)
        radius = watershed.SNAP_RADIUS * refined_shape[0] / (map_shape[0] * patch_size)
        background, class_count = find_background_index(head["classes"]), len(head["classes"])
        labels = _snap_boundaries(labels.to_float(), pixels, radius, background, class_count)
        score_strip = _make_one_hot_scorer(labels, class_count)
    else:
        score_strip = _ColorRefiner(pixels, logits, patch_size).predict
    return _argmax_in_strips(score_strip, refined_shape, shape)


def _make_one_hot_scorer(labels: Tensor, class_count: int) -> _StripScorer:
    def score_strip(start: Tensor, count: Tensor) -> Tensor:
        strip = labels.slice(start, start + count).expand_dims(2)
        return strip.equal(np.arange(class_count)).to_float()

    return score_strip


def _argmax_in_strips(score_strip: _StripScorer, source_shape: Tensor, shape: Tensor) -> Tensor:
    """Resize scores bilinearly from `source_shape` to `shape`, and return their argmax."""
    height = (_STRIP_PIXELS / shape[1]).ceil()
    xs = ops.map_centers(shape[1].arange(), shape[1], source_shape[1])

    def add_strip(index: Tensor, labels: Tensor) -> Tensor:
        rows = (shape[0] - index * height).minimum(height).arange() + index * height
        ys = ops.map_centers(rows, shape[0], source_shape[0])
        top, bottom, _ = ops.compute_linear_taps(ys, source_shape[0])
        scores = score_strip(top[0], bottom[-1] - top[0] + 1)
        scores = ops.interpolate_linear(ops.interpolate_linear(scores, xs, 1), ys - top[0], 0)
        return concatenate([labels, scores.argmax().astype(np.int32).reshape(-1)], 0)

    empty = shape.graph.add_constant(np.empty(0, np.int32))
    return shape.graph.add_loop((shape[0] / height).ceil(), empty, add_strip).reshape(shape)


class _ColorModes(NamedTuple):
    """The k-means color clusters of each patch."""

    means: Tensor  # (patches, modes, 3)
    variances: Tensor  # (patches, modes)
    fractions: Tensor  # (patches, modes), of the patch's pixels


class _ColorRefiner:
    """`refinement.color`, for `logits` (rows, columns, classes) that span all of `pixels`."""

    def __init__(self, pixels: Tensor, logits: Tensor, patch_size: int) -> None:
        self.pixels, self.logits = pixels, logits
        self._shape = shape = logits.get_shape(0, 1)
        priors = (color.LOGIT_SCALE * logits).softmax().reshape(-1, 1, logits.get_shape(2))
        cutoff = (priors.reduce("Max", 2, keepdims=True) / 2).minimum(color.MIN_CLASS_PROBABILITY)
        priors = _l1_normalize(priors.new_tensor(0).where(priors < cutoff, priors))
        colors = _convert_colors(ops.resize(pixels, shape * patch_size))
        colors = colors.reshape(shape[0], patch_size, shape[1], patch_size, 3)
        self._modes = _find_modes(colors.transpose(0, 2, 4, 1, 3).reshape(-1, 3, patch_size**2))
        self._beliefs = _propagate_beliefs(priors, self._modes, shape)

    def predict(self, start: Tensor, count: Tensor) -> Tensor:
        """Return class probabilities (count, width, classes) for `count` rows from `start`."""
        colors, votes = _convert_colors(self.pixels.slice(start, start + count)), []
        height, width = (self.pixels.get_shape(axis)[0] for axis in range(2))
        ys = ops.map_centers(count.arange() + start, height, self._shape[0])
        xs = ops.map_centers(width.arange(), width, self._shape[1])
        top, bottom, y_fraction = ops.compute_linear_taps(ys, self._shape[0])
        left, right, x_fraction = ops.compute_linear_taps(xs, self._shape[1])
        for rows, y_weights in ((top, 1 - y_fraction), (bottom, y_fraction)):
            for columns, x_weights in ((left, 1 - x_fraction), (right, x_fraction)):
                patches = (rows.expand_dims(1) * self._shape[1] + columns).to_int()
                mean, variance, fraction = (field[patches] for field in self._modes)
                distances = (colors.expand_dims(2) - mean).reduce("SumSquare", 3)
                weights = y_weights.reshape(-1, 1, 1) * x_weights.expand_dims(1) * (fraction + 1e-6)
                weights *= _compute_affinity(distances, color.PIXEL_NOISE_VARIANCE + variance)
                votes.append(weights.expand_dims(2) @ self._beliefs[patches])
        return _l1_normalize(votes[0].op("Sum", *votes[1:]).take(0, 2))


def _convert_colors(pixels: Tensor) -> Tensor:
    return (ops.convert_to_ycrcb(pixels) * np.diag(color.LUMA_WEIGHTING)).round()


def _find_modes(colors: Tensor) -> _ColorModes:
    """Run two k-means iterations on (patches, 3, pixels), with farthest-point initialization."""

    def compute_distances(means: Tensor) -> Tensor:
        return (colors.expand_dims(1) - means.expand_dims(3)).reduce("SumSquare", 2)

    points = colors.transpose(0, 2, 1)
    means = points.reduce("Mean", 1, keepdims=True)
    for _ in range(1, color.MODE_COUNT):
        farthest = compute_distances(means).reduce("Min", 1).argmax().reshape(-1, 1, 1)
        means = concatenate([means, points.op("GatherND", farthest, batch_dims=1)], 1)
    for _ in range(2):
        distances = compute_distances(means)
        assignments = (-distances).argmax(1).expand_dims(1)
        one_hot = assignments.equal(np.arange(color.MODE_COUNT)[:, None]).to_float()
        counts = one_hot.reduce("Sum", 2, keepdims=True)
        means = (one_hot @ points / counts.maximum(1)).where(counts > 0, means)
    variances = (one_hot * distances).reduce("Sum", 2) / counts.take(0, 2).maximum(1)
    return _ColorModes(means, variances, one_hot.reduce("Mean", 2))


def _propagate_beliefs(priors: Tensor, modes: _ColorModes, shape: Tensor) -> Tensor:
    """Return each mode's class probabilities, from the patches' `priors` (patches, 1, classes)."""
    neighbors, spatial_weights = _index_neighbors(shape)
    count, class_count = len(_PATCH_OFFSETS) ** 2 * color.MODE_COUNT, priors.get_shape(2)
    neighbor_means = modes.means[neighbors].reshape(-1, 1, count, 3)
    distances = (modes.means.expand_dims(2) - neighbor_means).reduce("SumSquare", 3)
    variances = modes.variances.expand_dims(2) + modes.variances[neighbors].reshape(-1, 1, count)
    weights = (modes.fractions[neighbors] * spatial_weights.expand_dims(2)).reshape(-1, 1, count)
    weights *= _compute_affinity(distances, variances + color.MODE_NOISE_VARIANCE)
    beliefs = concatenate([priors] * color.MODE_COUNT, 1)
    for _ in range(color.PROPAGATION_ITERATIONS):
        votes = weights @ beliefs[neighbors].reshape(-1, count, class_count) + 1e-6
        beliefs = _l1_normalize(votes.where(priors > 0, 0))
        for _ in range(2):
            marginals = modes.fractions.expand_dims(1) @ beliefs + 1e-9
            beliefs = _l1_normalize(beliefs * (priors / marginals) ** color.PRIOR_STRENGTH)
    return beliefs


def _index_neighbors(shape: Tensor) -> tuple[Tensor, Tensor]:
    """Return flat indices and spatial weights, each (patches, neighbors). Off-map weights are 0."""
    ys = shape[0].arange().reshape(-1, 1, 1, 1) + _PATCH_OFFSETS[:, None]
    xs = shape[1].arange().reshape(-1, 1, 1) + _PATCH_OFFSETS
    rows, columns = ys.clip(0, shape[0] - 1), xs.clip(0, shape[1] - 1)
    is_outside = (rows - ys).op("Abs") + (columns - xs).op("Abs") > 0
    weights = ys.new_tensor(0).where(is_outside, color.SPATIAL_KERNEL)
    indices, count = (rows * shape[1] + columns).to_int(), len(_PATCH_OFFSETS) ** 2
    return indices.reshape(-1, count), weights.reshape(-1, count)


def _compute_affinity(squared_distances: Tensor, variances: Tensor) -> Tensor:
    return (1 + squared_distances / (4 * variances)).op("Reciprocal") ** 3


def _l1_normalize(votes: Tensor) -> Tensor:
    return votes / (votes.reduce("Sum", -1, keepdims=True) + 1e-30)


class _MlpRefiner:
    """`refinement.mlp`: corrects the patch logits per pixel, and fuses them with color votes."""

    def __init__(self, color_refiner: _ColorRefiner, head: Arrays) -> None:
        self._color_refiner, self._head = color_refiner, head
        self._luma_range = ops.compute_luma_range(color_refiner.pixels)

    def predict(self, start: Tensor, count: Tensor) -> Tensor:
        """Return class probabilities (count, width, classes) for `count` rows from `start`."""
        pixels, logits = self._color_refiner.pixels, self._color_refiner.logits
        shape, map_shape = pixels.get_shape(0, 1), logits.get_shape(0, 1)
        radius = mlp.SMOOTHING_RADIUS

        def pad_indices(margin: int) -> tuple[Tensor, Tensor]:
            rows, columns = ops.pad_range(start, count, margin), ops.pad_range(0, shape[1], margin)
            return ops.reflect_indices(rows, shape[0]), ops.reflect_indices(columns, shape[1])

        rows, columns = pad_indices(radius + FILTER_RADIUS)
        responses = ops.compute_filter_responses(pixels[rows].take(columns, 1), self._luma_range)
        responses = ops.crop_margin(responses, FILTER_RADIUS)
        for axis, indices in enumerate(pad_indices(radius)):
            coordinates = ops.map_centers(indices, shape[axis], map_shape[axis])
            logits = ops.interpolate_linear(logits, coordinates, axis)
        priors = _apply_clamped_softmax(logits)
        inputs = concatenate([responses.transpose(1, 2, 0), priors.sqrt()], 2)
        logits = (priors.op("Log") + self._forward(inputs)).transpose(2, 0, 1)
        kernel = ops.make_gaussian_kernel(mlp.SMOOTHING_SIGMA, 2 * radius + 1)
        logits = ops.crop_margin(ops.blur(logits, kernel), radius)
        color_logits = (1 + self._color_refiner.predict(start, count) / color.COLOR_VOTE_FLOOR).op(
            "Log"
        )
        return _apply_clamped_softmax((logits.transpose(1, 2, 0) + color_logits) / 2)

    def _forward(self, values: Tensor) -> Tensor:
        for index in range(3):
            values = values.op("Relu") if index else values
            values = values @ self._head[f"weights{index}"] + self._head[f"bias{index}"]
        return values


def _apply_clamped_softmax(logits: Tensor) -> Tensor:
    return (logits - logits.reduce("Max", 2, keepdims=True)).maximum(MIN_LOG_PROBABILITY).softmax()


def _sharpen_logits(logits: Tensor) -> Tensor:
    """Apply the unsharp mask of `refinement.watershed.sharpen_scores`."""
    kernel = ops.make_gaussian_kernel(watershed.UNSHARP_SIGMA)
    blurred = _blur_padded(logits.transpose(2, 0, 1), kernel, reflect=False).transpose(1, 2, 0)
    return logits + watershed.UNSHARP_AMOUNT * (logits - blurred)


def _blur_padded(planes: Tensor, kernel: np.ndarray, reflect: bool) -> Tensor:
    """Blur (channels, height, width) with a reflected border, or else a replicated one."""
    margin = len(kernel) // 2
    for axis in (1, 2):
        length = planes.get_shape(axis)[0]
        indices = ops.pad_range(0, length, margin)
        indices = ops.reflect_indices(indices, length) if reflect else indices.clip(0, length - 1)
        planes = planes.take(indices, axis)
    return ops.crop_margin(ops.blur(planes, kernel), margin)


def _snap_boundaries(
    labels: Tensor, pixels: Tensor, radius: Tensor, background: int | None, class_count: int
) -> Tensor:
    """Move each boundary of `labels` to the strongest nearby edge, as `refinement.watershed` does.

    ONNX has no distance transform or watershed, so both are computed by iterated relaxation.
    """
    kernel = ops.make_gaussian_kernel(1, 5)
    planes = _blur_padded(pixels.transpose(2, 0, 1), kernel, reflect=True).round()
    boundaries = _compute_morphological_gradient(labels) > 0
    depths = _compute_distance_transform(boundaries, watershed.MAX_HALO_DEPTH_RATIO * radius)
    ridges = (depths > 1) & ~(depths < ops.dilate(depths, len(watershed.RIDGE_KERNEL)) - 0.5)
    markers = ridges | ~(depths < radius)
    if background is not None:
        is_halo = _match_background_color(planes, labels, markers, background, class_count)
        markers &= ~(is_halo & (depths < watershed.MAX_HALO_DEPTH_RATIO * radius))
    step_count = (_FLOOD_STEPS_PER_RADIUS * radius).ceil()
    basins, lines = _compute_watershed(planes, labels, markers, step_count)
    gradient = _compute_morphological_gradient(planes).reduce("Max", 0)
    new_strength = _compute_masked_mean(lines, gradient, radius)
    old_strength = _compute_masked_mean(boundaries, gradient, radius)
    min_strength = watershed.MIN_EDGE_STRENGTH_RATIO * (old_strength + watershed.GRADIENT_NOISE)
    is_accepted = new_strength > min_strength
    if background is not None:
        is_accepted |= labels.equal(background) | basins.equal(background)
    return basins.where(is_accepted & ~lines, labels)


def _compute_morphological_gradient(planes: Tensor) -> Tensor:
    return ops.dilate(planes, 3) - ops.erode(planes, 3)


def _shift_values(values: Tensor, axis: int, offset: int) -> Tensor:
    """Return each element's neighbor at `offset` along `axis`, replicating the border."""
    length = values.get_shape(axis)[0]
    return values.take((length.arange() + offset).clip(0, length - 1), axis)


def _compute_distance_transform(boundaries: Tensor, max_distance: Tensor) -> Tensor:
    """Return the chamfer distance to `boundaries`, which is valid up to `max_distance`."""

    def relax_distances(_: Tensor, distances: Tensor) -> Tensor:
        neighbors = (_shift_values(distances, *shift) for shift in _FOUR_NEIGHBORS)
        axial = distances.op("Min", *neighbors) + _AXIAL_COST
        return distances.op("Min", axial, ops.erode(distances, 3) + _DIAGONAL_COST)

    initial = max_distance.new_tensor(0).where(boundaries, _INFINITE_COST)
    return initial.graph.add_loop((max_distance / _AXIAL_COST).ceil(), initial, relax_distances)


def _compute_watershed(
    planes: Tensor, labels: Tensor, markers: Tensor, step_count: Tensor
) -> tuple[Tensor, Tensor]:
    """Give each pixel the label of the marker from which it has the minimax path over gradients.

    Also returns the watershed lines: where two basins meet, the pixel with the higher cost.
    """
    gradients = [
        (planes - _shift_values(planes, axis + 1, offset)).op("Abs").reduce("Max", 0)
        for axis, offset in _FOUR_NEIGHBORS
    ]

    def relax_costs(_: Tensor, state: Tensor) -> Tensor:
        costs, basins = state[0], state[1]
        for shift, gradient in zip(_FOUR_NEIGHBORS, gradients, strict=True):
            new_costs = _shift_values(costs, *shift).maximum(gradient) + _STEP_COST
            basins = _shift_values(basins, *shift).where(new_costs < costs, basins)
            costs = costs.minimum(new_costs)
        return stack([costs, basins], 0)

    initial = stack([labels.new_tensor(0).where(markers, _INFINITE_COST), labels], 0)
    state = labels.graph.add_loop(step_count, initial, relax_costs)
    costs, basins = state[0], state[1]
    lines = (
        ~basins.equal(_shift_values(basins, *shift)) & (costs > _shift_values(costs, *shift))
        for shift in _FOUR_NEIGHBORS
    )
    return basins, reduce(or_, lines)


def _compute_masked_mean(mask: Tensor, values: Tensor, radius: Tensor) -> Tensor:
    """Return the mean of `values` under `mask`, in a square of side 3 × `radius` at each pixel."""
    half_side = ((3 * radius).round() / 2).floor()
    sums = stack([values * mask.to_float(), mask.to_float()], 0)
    for axis in (1, 2):
        length = sums.get_shape(axis)[0]
        last, first = ((length.arange() + n).clip(0, length - 1) for n in (half_side, -half_side))
        cumulative = sums.op("CumSum", axis)
        sums = cumulative.take(last, axis) - (cumulative - sums).take(first, axis)
    return sums[0] / sums[1].maximum(1)


def _match_background_color(
    planes: Tensor, labels: Tensor, markers: Tensor, background: int, class_count: int
) -> Tensor:
    """Return where a pixel's color is much more frequent in the background than in its class."""
    bin_count, strides = _HISTOGRAM_BINS**3, _HISTOGRAM_BINS ** np.arange(3).reshape(3, 1, 1)
    color_ids = ((planes * (_HISTOGRAM_BINS / 256)).floor() * strides).reduce("Sum", 0)
    bins = (labels * bin_count + color_ids).to_int()
    counts = labels.new_tensor(np.zeros(class_count * bin_count)).op(
        "ScatterElements", bins.reshape(-1), markers.to_float().reshape(-1), reduction="add"
    )
    counts = counts.reshape(class_count, -1)
    frequencies = counts / counts.reduce("Sum", 1, keepdims=True).maximum(1)
    margins = frequencies[background] - watershed.BACKGROUND_COLOR_RATIO * frequencies
    return margins.reshape(-1)[bins] > 0
