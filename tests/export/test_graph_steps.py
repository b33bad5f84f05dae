"""Each step of the exported graph against its NumPy counterpart."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from skimage import data

from sightword import Example
from sightword.export import image_ops
from sightword.export import scale as graph_scale
from sightword.export import spectrum as graph_spectrum
from sightword.export.encoder import GraphEncoder, add_context
from sightword.export.tensors import Graph, concatenate
from sightword.features.extractor import FeatureExtractor
from sightword.features.pixel_filters import (
    FILTER_RADIUS,
    compute_filter_responses,
    compute_luma_range,
)
from sightword.features.scale import (
    EncoderWindow,
    ScaleConfig,
    compute_inference_scale,
    select_region_window,
)
from sightword.features.spectrum import compute_spectrum
from sightword.images import Picture, resize
from sightword.methods import create_method
from sightword.methods.deep.backbone import find_backbone_weights
from sightword.runtime.onnx_session import create_session
from sightword.tasks.scale_estimation import ScaleEstimator

few_examples = settings(max_examples=40, deadline=None, derandomize=True)
sides = st.integers(1, 300)


def run_graph(build, *arrays):
    graph = Graph()
    inputs = [graph.make_tensor(np.float32, f"input{n}") for n in range(len(arrays))]
    output = graph.add_output("output", build(*inputs), None)
    content = graph.serialize([tensor.to_value_info() for tensor in inputs], [output], {})
    feed = {tensor.name: np.float32(array) for tensor, array in zip(inputs, arrays, strict=True)}
    return create_session(content, thread_count=1).run(None, feed)[0]


def create_deep_encoder():
    return create_method("deep", {}, 0).encoder


@few_examples
@given(sides, sides, sides, sides)
def test_resize_any_size_matches_opencv(height, width, new_height, new_width):
    # OpenCV skips area averaging if one side grows and the other shrinks, as only thin strips do.
    assume((new_height - height) * (new_width - width) >= 0)
    pixels = data.chelsea()[:height, :width]
    resized = run_graph(image_ops.resize, pixels, [new_height, new_width])
    assert np.abs(resized - resize(pixels, (new_width, new_height))).max() <= 1


@few_examples
@given(
    st.integers(1, 9000),
    st.integers(1, 9000),
    st.sampled_from(
        [
            ScaleConfig(True, True, True, min_area=900, max_area=90_000),
            ScaleConfig(False, min_area=60_000, max_area=70_000),
            ScaleConfig(False, False, True, min_scale=1.7, min_area=1e5, max_area=4e6),
            ScaleConfig(False, detail_zoom=2.5, min_area=4096, max_area=150_000),
        ]
    ),
)
def test_scale_rules_any_size_match_features_scale(height, width, scale_config):
    extractor = FeatureExtractor(create_deep_encoder(), scale_config)

    def build(shape):
        scale = graph_scale.compute_inference_scale(extractor, shape.reduce("Prod")).reshape(1)
        return concatenate([scale, graph_scale.compute_classification_shape(extractor, shape)], 0)

    size = width, height
    window = select_region_window(extractor.encoder, scale_config, size, (0, 0, *size))
    expected = [
        compute_inference_scale(extractor.geometry, scale_config, size),
        *extractor.get_feature_map_shape(window),
    ]
    assert run_graph(build, [height, width]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (9, 4)])
def test_add_context_any_shape_matches_deep_encoder(shape):
    feature_map = np.random.default_rng(0).normal(0, 0.3, (*shape, 8)).astype(np.float32)
    assert run_graph(add_context, feature_map) == pytest.approx(
        create_deep_encoder().add_context(feature_map), abs=1e-5
    )


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 112), (29, 28), (53, 75), (3, 300)])
def test_project_feature_map_tiling_matches_extractor(rows, columns):
    # A fake backbone, whose output depends on the tile that contains the patch.
    def encode(pixels):
        return np.float32(pixels[::14, ::14]) - pixels.mean(axis=(0, 1))

    def encode_in_graph(pixels):
        corners = pixels.slice(0, 10**6, 0, step=14).slice(0, 10**6, 1, step=14)
        return [corners - pixels.reduce("Mean", 0, 1)]

    def build(pixels, shape):
        encoder = SimpleNamespace(extractor=extractor, encode=encode_in_graph, _graph=pixels.graph)
        return GraphEncoder.project_feature_map(
            encoder, pixels, shape, lambda feature_map: feature_map
        )

    fake_encoder = SimpleNamespace(
        geometry=create_deep_encoder().geometry,
        encode=encode,
        compute_feature_map=lambda encoding: encoding,
    )
    extractor, size = FeatureExtractor(fake_encoder, ScaleConfig(False)), (14 * columns, 14 * rows)
    pixels = cv2.resize(data.coffee(), size)
    expected = extractor.project_feature_map(
        Picture(pixels), EncoderWindow((0, 0, *size), size), lambda feature_map: feature_map
    )
    assert run_graph(build, pixels, [rows, columns]) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("shape", [(5, 3), (70, 101)])
def test_filter_responses_match_pixel_filters(shape):
    def build(pixels):
        luma_range = image_ops.compute_luma_range(pixels)
        for axis, length in enumerate(map(pixels.new_tensor, shape)):
            indices = image_ops.reflect_indices(
                image_ops.pad_range(0, length, FILTER_RADIUS), length
            )
            pixels = pixels.take(indices, axis)
        return image_ops.crop_margin(
            image_ops.compute_filter_responses(pixels, luma_range), FILTER_RADIUS
        )

    pixels = cv2.resize(data.coffee(), shape[::-1], interpolation=cv2.INTER_AREA)
    assert run_graph(build, pixels) == pytest.approx(
        compute_filter_responses(pixels, compute_luma_range(pixels)), abs=0.02
    )


@pytest.mark.parametrize(
    ("shape", "margin", "scale"),
    [((1, 1), 0, 1), ((9, 200), 0, 1), ((300, 451), 0, 0.7), ((300, 451), 700, 1)],
)
def test_compute_spectrum_any_size_matches_features_spectrum(shape, margin, scale):
    pixels = np.pad(data.chelsea()[: shape[0], : shape[1]], ((margin, 0), (0, margin), (0, 0)))
    slopes, counts = run_graph(
        lambda image, scales: graph_spectrum.compute_spectrum(image, scales[0]), pixels, [scale]
    )
    expected = compute_spectrum(Picture(pixels), scale)
    assert np.array_equal(counts, expected.sample_counts)
    assert slopes[counts > 0] == pytest.approx(expected.slopes[counts > 0], abs=0.02)


def test_estimate_resize_factor_of_changed_scenes_matches_model(backbone, train_model):
    gray = data.coins()[:, :300]
    pixels = np.dstack([gray] * 3)
    examples = [Example(pixels, "coin", mask=gray > 120), Example(pixels, "bg", mask=gray <= 120)]
    model = train_model(examples, "deep")
    weights = load_file(find_backbone_weights("dinov2-small", ""))

    def build(image):
        encoder = GraphEncoder(image.graph, model.training_set.extractor, weights)
        return graph_scale.estimate_resize_factor(model.get_task(ScaleEstimator), encoder, image)

    enlarged = cv2.resize(pixels, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    for image, expected in [
        (np.tile(enlarged, (2, 2, 1)), 0.5),
        (cv2.resize(pixels, (150, 151), interpolation=cv2.INTER_AREA), 2),
        (pixels[:160, :160], 1),
    ]:
        assert model.estimate_resize_factor(image) == pytest.approx(expected, rel=0.01)
        assert run_graph(build, image) == pytest.approx(expected, rel=0.01)
