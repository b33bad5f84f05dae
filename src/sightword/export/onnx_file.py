"""The exported file's input, outputs and metadata, and its classification branch."""

import json
from typing import Any, cast

import numpy as np
from safetensors.numpy import load_file

from sightword import __version__
from sightword.export.classification import classify_descriptor
from sightword.export.encoder import GraphEncoder
from sightword.export.image_ops import resize
from sightword.export.inspection import inspect_image
from sightword.export.scale import compute_classification_shape, estimate_resize_factor
from sightword.export.segmentation import segment_image
from sightword.export.tensors import Graph, Tensor, concatenate, l2_normalize
from sightword.methods.deep.backbone import find_backbone_weights
from sightword.methods.deep.method import DeepEncoder
from sightword.tasks.anomaly_detection.task import AnomalyDetectionTask
from sightword.tasks.classification.task import ClassificationTask
from sightword.tasks.scale_estimation import ScaleEstimator
from sightword.tasks.segmentation.task import PixelRefiner, SegmentationTask


def build_onnx(
    classification: ClassificationTask,
    segmentation: SegmentationTask,
    refiner: PixelRefiner,
    scale_estimator: ScaleEstimator,
    class_names: list[str],
    names_only: bool,
    inspection: AnomalyDetectionTask | None = None,
    inspection_threshold: float = 0.0,
    fixed_resize_factor: float | None = None,
) -> bytes:
    """Serialize a model for which `get_unsupported_reason` returns None.

    Args:
        classification: The model's classification task.
        segmentation: Its segmentation task.
        refiner: Its pixel refiner.
        scale_estimator: Its scale estimator.
        class_names: Its classes, in output order.
        names_only: Whether to omit segmentation.
        inspection: Its anomaly detection task, if that is to be exported too.
        inspection_threshold: The score above which an image is anomalous.
        fixed_resize_factor: Replaces the estimate of `scale_estimator`, unless None.

    Returns:
        An ONNX model with the input, outputs and metadata that docs/exporting.md describes.

    Raises:
        MissingWeightsError: If the backbone's checkpoint is unavailable.
    """
    method, extractor = classification.training_set.method, classification.training_set.extractor
    graph, classifier = Graph(), classification.get_classifier(for_boxes=True)
    weights = load_file(
        find_backbone_weights(method.settings["backbone"], method.settings["weights"])
    )
    encoder, image = GraphEncoder(graph, extractor, weights), graph.make_tensor(np.uint8, "image")
    pixels, can_segment = image.to_float(), not names_only and len(classifier.class_views) > 1
    head = segmentation.get_head("pixels") if can_segment else {}
    # Box annotations imply a background class, which only segmentation may have.
    pixel_classes = head["classes"].tolist() if head else []
    classes = list(dict.fromkeys(class_names + pixel_classes))
    metadata: dict[str, Any] = {"classes": classes, "threshold": classifier.threshold}
    metadata |= {"sightword": __version__, "pretrained": method.encoder.pretrained_weights}

    descriptor = _compute_descriptor(encoder, pixels)
    tensors = classify_descriptor(classifier, method.classifier.priors, descriptor, classes)
    if any(views := [view for _, view in classifier.class_views]):
        metadata["views"] = views
    else:
        del tensors["view"]
    if extractor.value_ranges:
        metadata["value_ranges"] = extractor.value_ranges
    if head:
        if fixed_resize_factor is None:
            resize_factor = estimate_resize_factor(scale_estimator, encoder, pixels)
        else:
            resize_factor = pixels.new_tensor(fixed_resize_factor)
        indices = segment_image(encoder, head, refiner.get_head("network"), pixels, resize_factor)
        class_ids = graph.add_constant([classes.index(name) for name in pixel_classes], np.int32)
        tensors["labels"] = class_ids[indices]
    tensors["classes"] = graph.add_constant(classes, object)  # browsers cannot read the metadata
    if inspection:
        tensors |= inspect_image(inspection, weights, pixels, inspection_threshold)
        metadata["inspection_threshold"] = inspection_threshold

    shapes: dict[str, Any] = dict.fromkeys(("probabilities", "classes"), (len(classes),))
    shapes["labels"] = shapes["heatmap"] = ("height", "width")
    outputs = [graph.add_output(name, tensors[name], shapes.get(name, [])) for name in tensors]
    properties = {key: json.dumps(value) for key, value in metadata.items()}
    return graph.serialize([image.to_value_info(["height", "width", 3])], outputs, properties)


def _compute_descriptor(encoder: GraphEncoder, pixels: Tensor) -> Tensor:
    """Return the descriptor (1, features) of the entire image: there is no background to remove."""
    extractor = encoder.extractor
    shape = compute_classification_shape(extractor, pixels.get_shape(0, 1))
    feature_map, class_token = encoder.encode(resize(pixels, shape * extractor.geometry.patch_size))
    descriptor = l2_normalize(feature_map.reduce("Mean", 0, 1))
    if extractor.scale_config.uses_crops:
        class_token *= cast(DeepEncoder, extractor.encoder).class_token_weight
        descriptor = l2_normalize(concatenate([descriptor, class_token], 0))
    return descriptor.expand_dims(0)
