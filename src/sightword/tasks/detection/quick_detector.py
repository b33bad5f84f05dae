"""A detector that fits in about a second, as a preview while a model is being trained."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sightword.datasets import Dataset
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import get_detector_patch_size, resolve_scale
from sightword.images import ImageSource, Picture
from sightword.runtime.parallel import single_threaded_blas
from sightword.tasks.detection import EXEMPLAR_THRESHOLD, Detection
from sightword.tasks.detection.filtering import clip_to_valid_pixels
from sightword.training.annotations import ImageAnnotations
from sightword.training.exemplars.maps import (
    ExemplarEncoder,
    compute_class_sizes,
    compute_min_scale,
)
from sightword.training.trainer import Trainer

if TYPE_CHECKING:
    from sightword.training.exemplars.head import ExemplarHead

_MAX_TRAINING_CELLS = 8000  # their encodings fit in the extractor's cache
_MAX_IMAGE_CELLS = 2000  # which the texture encoder processes in about a second
_MIN_SCALE_FRACTION = 2**-1.5  # of the usual scale: the lower limit, for a large image


@dataclass(frozen=True)
class QuickDetector:
    """The exemplar head on the texture encoder alone. It needs none of a model's tables.

    Attributes:
        threshold: The default minimum confidence.
    """

    _head: ExemplarHead
    _extractor: FeatureExtractor
    threshold: float = EXEMPLAR_THRESHOLD

    @classmethod
    def fit(cls, trainer: Trainer, dataset: Dataset) -> QuickDetector | None:
        """Fit the detector on a bounded sample of a dataset.

        Args:
            trainer: Reads the annotations, and keeps the encodings for the next call.
            dataset: The annotated images.

        Returns:
            The detector, or None if no scene has a box, an outline or a point of an object.

        Raises:
            TooFewLabelsError: If there are no annotations.
        """
        from sightword.training.exemplars.fitting import fit_exemplar_head

        extractor, records, open_image = trainer.read_scenes(dataset)
        if not (class_names := set(compute_class_sizes(records))):
            return None
        encoder = ExemplarEncoder(extractor, is_quick=True)
        min_scale = _compute_quick_scale(extractor, records, class_names)
        maps = encoder.encode_scenes(
            records, class_names, min_scale, _MAX_TRAINING_CELLS, open_image
        )
        head = fit_exemplar_head(maps, class_names)
        return cls(head, extractor) if head else None

    def detect(
        self, image: ImageSource | Picture, threshold: float | None = None
    ) -> list[Detection]:
        """Detect objects, assuming the resolution of the training images.

        Args:
            image: The image.
            threshold: Minimum confidence, in [0, 1]. Defaults to `QuickDetector.threshold`.

        Returns:
            Detections by descending confidence. `threshold` only filters them.
        """
        from sightword.tasks.detection.exemplar_search import detect_with_exemplars

        picture = self._extractor.open_image(image)
        encoder = ExemplarEncoder(self._extractor, is_quick=True)
        threshold = self.threshold if threshold is None else threshold
        scale = resolve_scale(picture, None, self._head.scale)
        with single_threaded_blas():
            detections = detect_with_exemplars(self._head, encoder, picture, threshold, scale)
        return clip_to_valid_pixels(detections, picture.read_valid_mask())


def _compute_quick_scale(
    extractor: FeatureExtractor, records: Sequence[ImageAnnotations], class_names: Collection[str]
) -> float:
    """Return a scale in half octaves, so that encodings stay valid as annotations are added."""
    scale = compute_min_scale(records, class_names, steps_per_octave=2)
    area = statistics.median(math.prod(record.size) for record in records)
    limit = get_detector_patch_size(extractor.geometry) * math.sqrt(_MAX_IMAGE_CELLS / area)
    limit = 2 ** (math.floor(2 * math.log2(limit)) / 2)
    return min(scale, max(limit, _MIN_SCALE_FRACTION * scale))
