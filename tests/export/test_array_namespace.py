"""The functions that `inspect` shares with the exported graph, on tensors against arrays."""

import numpy as np
import pytest

import sightword
from sightword import Example
from sightword.export.tensors import Graph
from sightword.images.geometry import resize
from sightword.runtime.onnx_session import create_session
from sightword.tasks.anomaly_detection.feature_maps import AnomalyFeatureExtractor
from sightword.tasks.anomaly_detection.framing import frame_part
from sightword.tasks.anomaly_detection.scorer import score_image
from sightword.tasks.anomaly_detection.task import AnomalyDetectionTask


def draw_part(seed, spot_level=None):
    pixels = np.random.default_rng(seed).integers(20, 23, (64, 80, 3), np.uint8)
    pixels[16:44, 30:60] += 50
    if spot_level:
        pixels[24:30, 40:46] = spot_level
    return pixels


def test_frame_and_scores_with_annotated_anomalies_match_numpy():
    examples = [Example(draw_part(seed), "good") for seed in range(2)]
    model = sightword.train([*examples, Example(draw_part(3, 5), "pit")], "phase")
    bank, extractor = (
        model.get_task(AnomalyDetectionTask).get_memory_bank(),
        model.training_set.extractor,
    )
    image = draw_part(4, 9)
    features = AnomalyFeatureExtractor(extractor, True).extract(
        extractor.open_image(image), 64 * 80, None
    )
    geometry, graph = extractor.geometry, Graph()
    grid_size = [int(axis.length) * geometry.patch_size for axis in features.frame.axes[::-1]]
    resized = iter(graph.add_constant(resize(image, tuple(s))) for s in ((64, 64), grid_size))
    shapes = np.float32([[64, 80]]) * np.float32([[geometry.max_zoom / geometry.patch_size], [1]])
    frame = frame_part(lambda *_: next(resized), *map(graph.add_constant, shapes), geometry)
    scores = score_image(bank, frame, graph.add_constant(features.feature_map))
    outputs = [
        graph.add_output(f"output{index}", tensor, None)
        for index, tensor in enumerate((frame.pixels, scores.score, scores.grid))
    ]
    pixels, score, grid = create_session(graph.serialize([], outputs, {}), 1).run(None, {})
    expected = score_image(bank, features.frame, features.feature_map)
    assert pixels.shape[0] < grid_size[1]
    np.testing.assert_allclose(pixels, features.frame.pixels, atol=1)
    assert score == pytest.approx(expected.score, rel=1e-2)
    assert np.abs(grid - expected.grid).mean() < 1e-2
