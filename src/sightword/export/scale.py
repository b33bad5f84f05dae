"""ONNX equivalents of `features.scale` and `tasks.scale_estimation`, for a dynamic image size.

A `shape` is a float32 tensor (height, width), and an `area` is in pixels.
"""

import math

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.export.encoder import GraphEncoder, add_context
from sightword.export.image_ops import interpolate_linear, resize
from sightword.export.spectrum import compute_spectrum, crop_content
from sightword.export.tensors import Tensor, l2_normalize, stack
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import (
    DEFAULT_SCENE_AREA,
    MAX_AREA_RATIO,
    MAX_NATIVE_AREA_RATIO,
    MAX_TRAINING_PATCHES,
    MAX_WINDOW_TILES,
    MIN_DENSE_PATCHES,
)
from sightword.tasks import scale_estimation as estimation


def compute_feature_map_shape(extractor: FeatureExtractor, shape: Tensor, scale: Tensor) -> Tensor:
    """Return the (rows, columns) of patches for an image of `shape` that is resized by `scale`."""
    return (shape * scale / extractor.geometry.patch_size).round().maximum(1)


def compute_training_scale(extractor: FeatureExtractor, area: Tensor) -> Tensor:
    """Return the scale of `features.scale.compute_training_scale`."""
    geometry, config = extractor.geometry, extractor.scale_config
    patch_count, scene_count = area / geometry.patch_size**2, geometry.scene_patch_count
    scale = ((scene_count * patch_count).sqrt().maximum(scene_count) / patch_count).sqrt()
    min_scale = (MAX_TRAINING_PATCHES / patch_count).sqrt().minimum(config.min_scale)
    scale = scale.maximum((scale * config.detail_zoom).minimum(2)).maximum(min_scale)
    return scale.minimum(geometry.max_zoom)


def compute_inference_scale(extractor: FeatureExtractor, area: Tensor) -> Tensor:
    """Return the scale of `features.scale.compute_inference_scale`, with no resize factor."""
    geometry, config = extractor.geometry, extractor.scale_config
    clamped_area, patch_area = area.clip(config.min_area, config.max_area), geometry.patch_size**2
    if config.all_whole_images and config.uses_crops:
        scale = (geometry.crop_patch_count * patch_area / clamped_area).sqrt().minimum(1)
    else:
        scale = compute_training_scale(extractor, clamped_area)
    min_scale = (MIN_DENSE_PATCHES * patch_area / area).sqrt()
    return scale.maximum(min_scale.minimum(geometry.max_zoom))


def compute_classification_shape(extractor: FeatureExtractor, shape: Tensor) -> Tensor:
    """Return the feature map shape of `select_region_window` for the entire image."""
    geometry, config, area = extractor.geometry, extractor.scale_config, shape.reduce("Prod")
    tile_side = geometry.tile_size * geometry.patch_size
    if config.uses_crops or config.has_whole_images:
        input_area = area.new_tensor(extractor.encoder.crop_patch_count * geometry.patch_size**2)
    else:
        clamped_area = area.minimum(config.max_area)
        input_area = clamped_area * compute_training_scale(extractor, clamped_area) ** 2
        input_area = input_area.minimum(tile_side**2)
    scale = (input_area / area).sqrt().minimum(MAX_WINDOW_TILES * tile_side / shape.reduce("Max"))
    return compute_feature_map_shape(extractor, shape, scale)


def estimate_resize_factor(
    estimator: estimation.ScaleEstimator, encoder: GraphEncoder, pixels: Tensor
) -> Tensor:
    """Return `ScaleEstimator.estimate_resize_factor` for an image without a physical pixel size."""
    config, area = encoder.extractor.scale_config, pixels.get_shape(0, 1).reduce("Prod")
    if not len(estimator.reference_features):
        return area.new_tensor(1)
    expected_area = area.clip(config.min_area, config.max_area)
    if config.all_whole_images:
        expected_area = area.minimum(max(config.max_area, DEFAULT_SCENE_AREA))
    area_ratio = (area / expected_area).maximum(expected_area / area)

    def select_factor() -> Tensor:
        factor, evidence = (expected_area / area).sqrt(), area.new_tensor(0)
        min_evidence = estimation.MIN_EVIDENCE_WITHOUT_SPECTRUM
        if estimator.has_spectrum:
            scale = compute_training_scale(encoder.extractor, expected_area).minimum(1)
            best = _compare_spectra(estimator.get_head("grain"), pixels, scale, factor)
            evidence, factor, min_evidence = best[0], best[1], estimation.MIN_EVIDENCE

        def decide_with_probes() -> Tensor:
            probe_evidence = _compare_probes(estimator, encoder, pixels, factor)
            total = evidence * estimation.SPECTRUM_WEIGHT + probe_evidence
            return factor.where(total > min_evidence, 1)

        lower, upper = estimation.UNDECIDED_EVIDENCE
        return pixels.graph.add_if(
            (area_ratio > MAX_AREA_RATIO) & (evidence > lower) & (evidence < upper),
            decide_with_probes,
            lambda: factor.where(evidence > estimation.MIN_EVIDENCE_WITHOUT_PROBES, 1),
        )

    is_atypical = area_ratio > MAX_NATIVE_AREA_RATIO
    return pixels.graph.add_if(is_atypical, select_factor, lambda: area.new_tensor(1))


def _compare_spectra(head: Arrays, pixels: Tensor, scale: Tensor, area_factor: Tensor) -> Tensor:
    """Return (2,): the highest evidence for a factor up to `area_factor`, and that factor."""
    means, variances = head["means"][1:], head["spreads"][1:] ** 2
    table = np.vstack([np.column_stack([means, variances]), [0, estimation.UNKNOWN_STD**2]])
    native = compute_spectrum(pixels, scale)
    log_factor = area_factor.op("Log") / math.log(2)

    def update_best(index: Tensor, best: Tensor) -> Tensor:
        octaves = log_factor.where(index < 1, log_factor.op("Sign") * index)
        factor = area_factor.where(index < 1, pixels.new_tensor(2) ** octaves)
        resized = pixels.graph.add_if(
            factor < 1, lambda: compute_spectrum(pixels, scale * factor), lambda: native
        )
        positions = octaves.maximum(0) + np.arange(len(means)) + 0.5
        shifted = interpolate_linear(pixels.new_tensor(table[..., None]), positions, 0)
        shifted = shifted.reshape(-1, 2).transpose(1, 0)
        counts, mean_variances = native[1].minimum(resized[1]), (shifted[1] + variances) / 2
        is_known = ((counts > 0) & (mean_variances < estimation.UNKNOWN_STD)).to_float()
        weights = is_known / (mean_variances + estimation.SLOPE_SAMPLE_VARIANCE / counts.maximum(1))
        native_loss, resized_loss = (
            _compute_student_t_loss((weights * error * error).reduce("Sum"), is_known.reduce("Sum"))
            for error in (native[0] - means, resized[0] - shifted[0])
        )
        evidence = native_loss - resized_loss - index.minimum(1) * estimation.INTERMEDIATE_PENALTY
        return stack([evidence, factor], 0).where(evidence > best[0], best)

    trip_count = (log_factor.op("Abs") - estimation.INTERMEDIATE_MARGIN_OCTAVES).ceil().maximum(1)
    return pixels.graph.add_loop(trip_count, pixels.new_tensor([-np.inf, 1]), update_best)


def _compare_probes(
    estimator: estimation.ScaleEstimator, encoder: GraphEncoder, pixels: Tensor, factor: Tensor
) -> Tensor:
    """Return the evidence for `factor` in the features of a native and a resized probe window."""
    extractor, shape = encoder.extractor, pixels.get_shape(0, 1)
    head, references = estimator.get_head("grain"), estimator.reference_features
    scale = compute_inference_scale(extractor, (shape * factor).reduce("Prod"))
    patches = compute_feature_map_shape(extractor, shape, scale * factor.minimum(1))
    max_patch_count = estimation.PROBE_AREA_RATIO * extractor.geometry.scene_patch_count
    fraction = (max_patch_count / patches.reduce("Prod")).sqrt().minimum(1)
    size = (patches * fraction).floor().maximum(1) * extractor.geometry.patch_size
    keys = pixels.graph.add_constant(references, np.float16).to_float().transpose(1, 0)

    def add_mismatch(index: Tensor, evidence: Tensor) -> Tensor:
        sides = size / scale.where(index < 1, scale * factor)
        sides = shape.where((sides / shape).reduce("Min") > estimation.FULL_IMAGE_FRACTION, sides)
        feature_map = encoder.encode(resize(crop_content(pixels, sides), size))[0]
        vectors = add_context(feature_map).reshape(-1, references.shape[1])
        vector_count = vectors.get_shape(0)[0]
        step = 1 + (vector_count / estimation.MAX_QUERY_PATCHES).floor()
        queries = l2_normalize(vectors[(vector_count / step).ceil().arange() * step])
        distance = (1 - (queries @ keys).reduce("Max", 1).reduce("Mean")).maximum(1e-6)
        mismatch = distance.op("Log") * estimation.DISTANCE_WEIGHT
        if head:
            z_score = (_compute_roughness(feature_map) - head["means"][0]) / head["spreads"][0]
            mismatch += _compute_student_t_loss(z_score * z_score, z_score.new_tensor(1))
        return evidence + mismatch * (1 - 2 * index)

    return pixels.graph.add_loop(shape.new_tensor(2), shape.new_tensor(0), add_mismatch)


def _compute_roughness(features: Tensor) -> Tensor:
    """Return the log of the mean cosine distance between adjacent patches."""
    shape = features.get_shape(0, 1)
    y_sum, x_sum = (
        (features.slice(1, shape[axis], axis) * features.slice(0, -1, axis)).reduce("Sum")
        for axis in (0, 1)
    )
    pair_count = (2 * shape.reduce("Prod") - shape.reduce("Sum")).maximum(1)
    return (1 - (y_sum + x_sum) / pair_count).maximum(1e-6).op("Log")


def _compute_student_t_loss(squared_distance: Tensor, dimension_count: Tensor) -> Tensor:
    degrees = estimation.STUDENT_T_DEGREES
    return (dimension_count + degrees) / 2 * (squared_distance / degrees + 1).op("Log")
