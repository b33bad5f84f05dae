"""Estimating the resize factor of an input image from its content.

An image larger or smaller than the training images is either a similar scene at another
resolution, or a larger or smaller field of view at the same resolution. The second hypothesis is
the default. Evidence against it is a log likelihood ratio, which comes from the image's spatial
spectrum and, unless that is decisive, from the encoder's features of one probe window.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sightword.classifiers.scoring import Arrays, l2_normalize
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import (
    MAX_AREA_RATIO,
    EncoderWindow,
    compute_training_scale,
    make_scaled_window,
    match_pixel_size,
    propose_resize_factor,
)
from sightword.features.spectrum import SLOPE_COUNT, Spectrum, compute_spectrum, find_content_box
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.runtime.parallel import single_threaded_blas
from sightword.runtime.progress import logger
from sightword.tasks.base import Stage
from sightword.tasks.segmentation.task import SegmentationTask
from sightword.training.annotations import AnnotatedImage, compute_annotation_id
from sightword.training.table import ANNOTATION_ID, QUANTIZED_FEATURES, FeatureTable, take_rows
from sightword.training.training_set import FeatureSampler, TrainingSet

PROBE_AREA_RATIO = 1.2  # patches of a probe window, over `scene_patch_count`
FULL_IMAGE_FRACTION = 0.9  # a larger probe becomes the whole image, whose encoding tasks reuse
MAX_QUERY_PATCHES = 128  # of a probe window, compared with the reference patches
_MAX_REFERENCE_PATCHES = 3000  # taken from the segmentation table

# Thresholds and weights of the log evidence, chosen on resized, padded, cropped and tiled training
# images of nine datasets.
MIN_EVIDENCE = 0.5
MIN_EVIDENCE_WITHOUT_SPECTRUM = 0.25  # for a model that has only the probes' evidence
MIN_EVIDENCE_WITHOUT_PROBES = 2.0  # an image within `MAX_AREA_RATIO` is never probed
UNDECIDED_EVIDENCE = (-5.0, 3.5)  # of the spectrum; outside this interval no probe is encoded
SPECTRUM_WEIGHT = 0.4  # beside the probes, since the spectra of photos hardly depend on scale
INTERMEDIATE_PENALTY = 2.0  # for a factor that implies both resizing and another field of view
DISTANCE_WEIGHT = 3.0  # of the log ratio of the probes' distances to the reference patches

# Intermediate factors are powers of two, since finer steps would follow variation in object size.
INTERMEDIATE_MARGIN_OCTAVES = 0.25  # between the last of them and the factor that the area implies
STUDENT_T_DEGREES = 3  # heavy tails, so that one outlying statistic does not decide alone
SLOPE_SAMPLE_VARIANCE = 4.0  # of a slope, times the number of pixels on which it is measured
UNKNOWN_STD = 1e3  # of a statistic that no training image has
# A few training scenes understate the variation of the roughness, and of each slope.
_PRIOR_TEXTURE_STDS = np.array([0.1, *[0.05] * SLOPE_COUNT])
_MAX_TEXTURE_IMAGES = 200  # rows of the table

_TEXTURE = "grain"  # the stored name of the table's column, and of the head


@dataclass(frozen=True)
class TextureSampler(FeatureSampler):
    """Samples one row per scene: its log roughness, then its spectral slopes or NaN."""

    def sample_image(self, extractor: FeatureExtractor, annotated: AnnotatedImage) -> FeatureTable:
        """Measure a scene at the training scale, where it has content. Crops give no row."""
        if annotated.record.is_crop:
            return {}
        image, geometry = annotated.image, extractor.geometry
        window = extractor.select_training_window(image, is_crop=False)
        side = math.sqrt(geometry.scene_patch_count) * geometry.patch_size / window.scale
        corners = np.reshape(find_content_box(image, np.full(2, side)), (2, 2))
        x, y = corners.mean(axis=0) / image.size * extractor.get_feature_map_shape(window)[::-1]
        tile, *_ = extractor.iter_tiles(
            image, window, lambda box: box[0] <= x < box[2] and box[1] <= y < box[3]
        )
        spectrum = compute_spectrum(image, _compute_spectrum_scale(extractor, image))
        slopes = np.where(spectrum.sample_counts > 0, spectrum.slopes, np.nan)
        return {
            ANNOTATION_ID: np.array([compute_annotation_id(image.digest, None)]),
            _TEXTURE: np.array([(_compute_roughness(tile.feature_map), *slopes)]),
        }

    def reduce_table(self, table: FeatureTable, training_set: TrainingSet) -> FeatureTable:
        """Keep the scenes with the lowest hashes."""
        return table and take_rows(table, np.argsort(table[ANNOTATION_ID])[:_MAX_TEXTURE_IMAGES])


class ScaleEstimator(Stage):
    """Decides the `FeatureExtractor.resize_factor` with which the tasks process an image."""

    name, version = "resolution", 2
    head_names = (_TEXTURE,)

    def __init__(self, training_set: TrainingSet, heads: dict[str, Arrays]) -> None:
        super().__init__(training_set, heads)
        self._cache_key = object()  # separates its decisions in a cache that models may share
        self._reported_octaves: set[int] = set()  # of the factors below 1 that have been logged

    @staticmethod
    def create_sampler(training_set: TrainingSet) -> TextureSampler:
        """Return the sampler, which has no parameters."""
        return TextureSampler()

    def fit_head(self, head_name: str) -> Arrays:
        """Return the means and standard deviations of the texture statistics, if there are any."""
        if not self.table:
            return {}
        textures = np.ma.masked_invalid(self.table[_TEXTURE])
        stds = np.hypot(textures.std(axis=0).filled(UNKNOWN_STD), _PRIOR_TEXTURE_STDS)
        return {"means": textures.mean(axis=0).filled(0), "spreads": stds}

    @property
    def has_spectrum(self) -> bool:
        """False for a model of crops, and for one of format 3 or earlier."""
        head = self.get_head(_TEXTURE)
        return bool(head) and bool(head["spreads"][1] < UNKNOWN_STD)

    @cached_property
    def reference_features(self) -> np.ndarray:
        """(N, C) unit feature vectors of training patches. N may be 0."""
        table = self.training_set.tables.get(SegmentationTask.name, {})
        features = table.get(QUANTIZED_FEATURES, np.empty((0, 1)))
        step = 1 + len(features) // _MAX_REFERENCE_PATCHES
        return l2_normalize(features[::step].astype(np.float32))

    def estimate_resize_factor(
        self, extractor: FeatureExtractor, image: Picture, regions: Sequence[Region] = ()
    ) -> float:
        """Estimate the factor that brings an image to the resolution of the training images.

        Physical pixel sizes decide if the files specify them. Otherwise the first factor below 1
        in each octave is logged as a warning.

        Args:
            extractor: The model's extractor, with a resize factor of 1.
            image: The input image.
            regions: The regions to classify, if that is the only task. The content is then not
                tested if it would change no window, nor for a small image, where the test costs
                many times the classification and does not improve its accuracy.

        Returns:
            The resize factor: below 1 for an image of higher resolution.
        """
        if pixel_size := image.pixel_size and image.pixel_size.meters:
            sizes = [r.pixel_size_meters for r in self.training_set.images if r.pixel_size_meters]
            if factor := match_pixel_size(pixel_size, sizes):
                return factor
        factor = propose_resize_factor(extractor.scale_config, image.size, bool(regions))
        if factor is None or not len(self.reference_features):
            return 1.0
        resized = replace(extractor, resize_factor=factor)
        if regions and all(
            resized.select_region_window(image, r) == extractor.select_region_window(image, r)
            for r in regions
        ):
            return 1.0
        factor = extractor.cache.encodings.get_or_compute(
            (image.cache_key, self._cache_key),
            lambda: np.array(self._select_factor(resized, image)),
        ).item()
        octave = round(math.log2(factor))
        if factor < 1 and octave not in self._reported_octaves:
            self._reported_octaves.add(octave)
            logger.warning(
                "%s has about %.1f times the resolution of the training images, judging by its "
                "content, so it and similar images are downscaled to match. The scale option "
                "overrides this.",
                image.name,
                1 / factor,
            )
        return factor

    def _select_factor(self, resized: FeatureExtractor, image: Picture) -> float:
        """Return 1, `resized.resize_factor`, or a factor between them."""
        factor, evidence = resized.resize_factor, 0.0
        is_probed = max(factor, 1 / factor) ** 2 > MAX_AREA_RATIO
        min_evidence = MIN_EVIDENCE if self.has_spectrum else MIN_EVIDENCE_WITHOUT_SPECTRUM
        if self.has_spectrum:
            evidence, factor = self._compare_spectra(resized, image)
        if not (is_probed and UNDECIDED_EVIDENCE[0] < evidence < UNDECIDED_EVIDENCE[1]):
            return factor if evidence > MIN_EVIDENCE_WITHOUT_PROBES else 1.0
        probe_evidence = self._compare_probes(replace(resized, resize_factor=factor), image)
        return factor if SPECTRUM_WEIGHT * evidence + probe_evidence > min_evidence else 1.0

    def _compare_spectra(self, resized: FeatureExtractor, image: Picture) -> tuple[float, float]:
        """Return the highest evidence for a factor up to `resized.resize_factor`, and that one."""
        head, scale = self.get_head(_TEXTURE), _compute_spectrum_scale(resized, image)
        means, variances = head["means"][1:], head["spreads"][1:] ** 2
        native = compute_spectrum(image, scale)

        def compute_evidence(factor: float) -> float:
            if factor < 1:
                spectrum = compute_spectrum(image, scale * factor)
                return _compare_slopes(native, means, spectrum, means, variances)
            # Upscaling adds no detail, so the image is compared with coarser training octaves.
            octaves = np.arange(SLOPE_COUNT + 1)
            shifted_means, shifted_variances = (
                np.interp(octaves[:-1] + math.log2(factor), octaves, np.append(values, unknown))
                for values, unknown in ((means, 0), (variances, UNKNOWN_STD**2))
            )
            mean_variances = (variances + shifted_variances) / 2
            return _compare_slopes(native, means, native, shifted_means, mean_variances)

        log_factor = math.log2(resized.resize_factor)
        exponents = range(1, math.ceil(abs(log_factor) - INTERMEDIATE_MARGIN_OCTAVES))
        intermediate_factors = [2 ** math.copysign(exponent, log_factor) for exponent in exponents]
        candidates = [(compute_evidence(f) - INTERMEDIATE_PENALTY, f) for f in intermediate_factors]
        return max([(compute_evidence(resized.resize_factor), resized.resize_factor), *candidates])

    def _compare_probes(self, resized: FeatureExtractor, image: Picture) -> float:
        """Return the evidence for `resized.resize_factor` in two windows of equal patch counts."""
        geometry, references = resized.geometry, self.reference_features
        resized_scale, image_box = resized.compute_inference_scale(image), (0, 0, *image.size)
        native_scale = resized_scale / resized.resize_factor
        size = make_scaled_window(geometry, image_box, min(native_scale, resized_scale)).size
        patches = np.array(size) // geometry.patch_size
        fraction = min(math.sqrt(PROBE_AREA_RATIO * geometry.scene_patch_count / patches.prod()), 1)
        width, height = ((patches * fraction).astype(int).clip(1) * geometry.patch_size).tolist()

        def compute_mismatch(scale: float) -> float:
            sides = np.array([width, height]) / scale
            is_full_image = min(sides / image.size) > FULL_IMAGE_FRACTION
            box = image_box if is_full_image else find_content_box(image, sides)
            feature_map = resized.compute_feature_map(image, EncoderWindow(box, (width, height)))
            features = resized.encoder.add_context(feature_map).reshape(-1, references.shape[1])
            queries = l2_normalize(features[:: 1 + len(features) // MAX_QUERY_PATCHES])
            distance = max(1 - (queries @ references.T).max(axis=1).mean(), 1e-6)
            mismatch = DISTANCE_WEIGHT * math.log(distance)
            if head := self.get_head(_TEXTURE):
                z_score = (_compute_roughness(feature_map) - head["means"][0]) / head["spreads"][0]
                mismatch += _compute_student_t_loss(z_score**2, 1)
            return mismatch

        with single_threaded_blas():
            return compute_mismatch(native_scale) - compute_mismatch(resized_scale)


def _compute_spectrum_scale(extractor: FeatureExtractor, image: Picture) -> float:
    """Return the scale of the training images nearest in area, without any upscaling."""
    config = extractor.scale_config
    area = config.clamp_area(image.size[0] * image.size[1])
    return min(compute_training_scale(extractor.geometry, area, config), 1)


def _compare_slopes(
    native: Spectrum,
    native_means: np.ndarray,
    resized: Spectrum,
    resized_means: np.ndarray,
    variances: np.ndarray,
) -> float:
    """Return the log ratio of the likelihoods of `resized` and `native`, each about its means."""
    counts = np.minimum(native.sample_counts, resized.sample_counts)
    is_known = (counts > 0) & (variances < UNKNOWN_STD)
    weights = is_known / (variances + SLOPE_SAMPLE_VARIANCE / counts.clip(1))
    native_loss, resized_loss = (
        _compute_student_t_loss(weights @ (spectrum.slopes - means) ** 2, is_known.sum())
        for spectrum, means in ((native, native_means), (resized, resized_means))
    )
    return native_loss - resized_loss


def _compute_student_t_loss(squared_distance: float, dimension_count: float) -> float:
    """Return a multivariate Student's t negative log likelihood, up to a constant."""
    exponent = (STUDENT_T_DEGREES + dimension_count) / 2
    return exponent * math.log1p(squared_distance / STUDENT_T_DEGREES)


def _compute_roughness(feature_map: np.ndarray) -> float:
    """Return the log of the mean cosine distance between adjacent patches."""
    features = l2_normalize(feature_map)
    pairs = ((features[1:], features[:-1]), (features[:, 1:], features[:, :-1]))
    cosines = np.concatenate([np.einsum("ijk,ijk->ij", a, b).ravel() for a, b in pairs])
    return float(np.log(max(1 - cosines.sum() / max(len(cosines), 1), 1e-6)))
