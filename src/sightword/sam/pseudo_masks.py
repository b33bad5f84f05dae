"""Pseudo-masks from SAM for training objects that are annotated only with a box."""

from collections.abc import Sequence
from dataclasses import dataclass

from sightword.datasets import BACKGROUND
from sightword.images import Picture
from sightword.images.geometry import Region, compute_region_iou, get_box_size
from sightword.training.annotations import AnnotatedImage, ImageAnnotations, StoredAnnotation
from sightword.training.training_set import TrainingSet

_MAX_IMAGES, _MAX_BOXES = 16, 300  # about ten CPU seconds in total
_MIN_BOX_IOU = 0.7  # between the annotated box and the bounding box of SAM's mask
_MIN_PREDICTED_IOU = 0.8  # SAM's estimate for its mask
_MIN_BOX_FRACTION = 1 / 24  # of the image's longer side: smaller boxes each need an encoder pass
_IMAGE_KEY_LIMIT = 2**63  # image keys are uniform hashes below this


@dataclass(frozen=True)
class PseudoMaskGenerator:
    """Generates masks for a hash-selected subset of images, which is stable as labels are added.

    Attributes:
        image_fraction: The fraction of images that get masks: a power of 1/2, or 0.
    """

    image_fraction: float

    @classmethod
    def from_training_set(cls, training_set: TrainingSet) -> PseudoMaskGenerator:
        """Choose the largest fraction of images that fits the time budget.

        Args:
            training_set: Provides the method and the annotations.

        Returns:
            A generator, whose fraction is 0 if SAM is not to be used or there are no boxes.
        """
        if not can_use_sam(training_set):
            return cls(0.0)
        counts = [count for record in training_set.images if (count := len(_select_boxes(record)))]
        fraction = 1.0
        while fraction * len(counts) > _MAX_IMAGES or fraction * sum(counts) > _MAX_BOXES:
            fraction /= 2
        return cls(fraction if counts else 0.0)

    def skips_image(self, record: ImageAnnotations) -> bool:
        """Check whether an image is outside the selected subset.

        Args:
            record: The annotations of the image.

        Returns:
            True if other images get pseudo-masks but this one does not.
        """
        return self.image_fraction > 0 and record.key >= self.image_fraction * _IMAGE_KEY_LIMIT

    def generate_masks(self, annotated: AnnotatedImage) -> dict[int, Region]:
        """Predict masks for box annotations. Several tasks need them, so they are cached.

        Args:
            annotated: A training image. Its `box_masks` holds the cached result.

        Returns:
            The masks that pass the IoU checks, by annotation ID.
        """
        if annotated.record.key >= self.image_fraction * _IMAGE_KEY_LIMIT:
            return {}
        if annotated.box_masks is None:
            annotated.box_masks = _predict_masks(annotated.image, _select_boxes(annotated.record))
        return annotated.box_masks


def can_use_sam(training_set: TrainingSet) -> bool:
    """Check whether training and detection may load SAM.

    Args:
        training_set: Provides the method.

    Returns:
        False for a method without pretrained weights, which must never cause a download.
    """
    return bool(training_set.method.encoder.pretrained_weights)


def _select_boxes(record: ImageAnnotations) -> list[StoredAnnotation]:
    return [
        annotation
        for annotation in record.usable_annotations
        if not (record.is_crop or annotation.compressed_mask or annotation.is_crowd)
        and annotation.class_name != BACKGROUND
        and max(get_box_size(annotation.box)) >= _MIN_BOX_FRACTION * max(record.size)
    ]


def _predict_masks(image: Picture, annotations: Sequence[StoredAnnotation]) -> dict[int, Region]:
    from sightword.sam.predictor import predict_box_masks

    results = annotations and predict_box_masks(image, [item.box for item in annotations])
    return {
        annotation.annotation_id: Region(annotation.box, bitmap=mask.rasterize(annotation.box))
        for annotation, (mask, predicted_iou) in zip(annotations, results or (), strict=False)
        if predicted_iou >= _MIN_PREDICTED_IOU
        and compute_region_iou(Region(annotation.box), mask) >= _MIN_BOX_IOU
    }
