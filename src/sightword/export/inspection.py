"""The inspection branch of the exported file. It runs the task's own functions on tensors."""

from dataclasses import replace

from sightword.export.encoder import GraphEncoder
from sightword.export.image_ops import interpolate_linear, map_centers, resize
from sightword.export.scale import compute_feature_map_shape, compute_training_scale
from sightword.export.tensors import Tensor, stack
from sightword.features.extractor import FeatureExtractor
from sightword.methods.deep.graph import Weights
from sightword.tasks.anomaly_detection.feature_maps import make_anomaly_extractor
from sightword.tasks.anomaly_detection.framing import Frame, frame_part, make_uniform_frame
from sightword.tasks.anomaly_detection.scorer import score_image
from sightword.tasks.anomaly_detection.scoring import blend_neighbors
from sightword.tasks.anomaly_detection.task import AnomalyDetectionTask


def inspect_image(
    task: AnomalyDetectionTask, weights: Weights, pixels: Tensor, threshold: float
) -> dict[str, Tensor]:
    """Add the nodes of `AnomalyDetectionTask.predict`.

    Args:
        task: A task that `is_dedicated`.
        weights: The backbone's checkpoint.
        pixels: float32 (height, width, 3).
        threshold: The score above which an image is anomalous.

    Returns:
        The tensors "score", "flawed" and "heatmap".
    """
    extractor = make_anomaly_extractor(task.training_set.extractor)
    frame = _frame_image(task, extractor, pixels)
    encoder = GraphEncoder(pixels.graph, extractor, weights, early_exit=True)
    shape = stack([axis.frame_length for axis in frame.axes], 0)
    feature_map = encoder.project_feature_map(frame.pixels, shape, lambda features: features)
    scores = score_image(task.get_memory_bank(), frame, blend_neighbors(feature_map))
    heatmap = scores.grid.expand_dims(2)
    for axis in range(2):
        length = pixels.shape[axis]
        centers = map_centers(length.arange(), length, heatmap.shape[axis])
        heatmap = interpolate_linear(heatmap, centers, axis)
    return {
        "score": scores.score,
        "flawed": scores.score > threshold,
        "heatmap": heatmap.take(0, 2),
    }


def _frame_image(task: AnomalyDetectionTask, extractor: FeatureExtractor, pixels: Tensor) -> Frame:
    """Frame the image at the scale of `features.scale.make_anomaly_window`."""
    geometry, size = extractor.geometry, pixels.get_shape(0, 1)
    config = replace(extractor.scale_config, min_scale=0.0, detail_zoom=1.0)
    area = size.reduce("Prod")
    training_area = area.clip(*task.training_area_range)
    scale = compute_training_scale(replace(extractor, scale_config=config), training_area)
    scale = (scale * (training_area / area).sqrt()).minimum(geometry.max_zoom)
    shape = compute_feature_map_shape(extractor, size, scale)
    if not task.enlarges_part:
        return make_uniform_frame(resize(pixels, shape * geometry.patch_size), shape)

    def read_pixels(height: Tensor | int, width: Tensor | int) -> Tensor:
        return resize(pixels, size.new_indices(height, width).to_float())

    return frame_part(read_pixels, shape, size, geometry)
