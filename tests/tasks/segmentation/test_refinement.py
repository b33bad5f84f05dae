"""Boundaries finer than a patch, and the per-pixel probabilities."""

import cv2
import numpy as np
import pytest
import scenes
from scipy import ndimage

import sightword
from sightword import Example
from sightword.features.pixel_filters import (
    FILTER_RADIUS,
    compute_filter_responses,
    compute_luma_range,
)
from sightword.tasks.segmentation.refinement import argmax_planes, interpolate_bilinear
from sightword.tasks.segmentation.task import PixelRefiner


def make_scratched_image(seed, size=(224, 168)):
    """Return a gray texture with thin lines no darker than its darkest areas, and their mask."""
    rng = np.random.default_rng(seed)
    texture = cv2.GaussianBlur(rng.normal(0, 300, size[::-1]), (0, 0), 4)
    lines = np.zeros(size[::-1], np.uint8)
    for start, end in (rng.random((4, 2, 2)) * size).astype(int).tolist():
        cv2.line(lines, start, end, 1, 2)
    gray = 140 + texture - 35 * lines + rng.normal(0, 3, lines.shape)
    return np.dstack([gray.clip(0, 255).astype(np.uint8)] * 3), lines > 0


def make_scratch_examples(seeds):
    return [
        Example(pixels, name, mask=mask)
        for pixels, lines in map(make_scratched_image, seeds)
        for name, mask in (("scratch", lines), ("background", ~lines))
    ]


def compute_class_iou(result, name, truth):
    predicted = result.labels == result.classes.index(name)
    return np.sum(predicted & truth) / np.sum(predicted | truth)


@pytest.fixture(scope="module")
def scratch_model(train_model):
    return train_model(make_scratch_examples(range(3)), "words")


@pytest.mark.slow
def test_mlp_refiner_on_thin_lines_segments_them(method, train_model):
    pixels, lines = make_scratched_image(9)
    assert (
        compute_class_iou(
            train_model(make_scratch_examples(range(3)), method).segment(pixels), "scratch", lines
        )
        > 0.75
    )


def test_mlp_refiner_from_one_image_segments_thin_lines(train_model):
    pixels, lines = make_scratched_image(9)
    assert (
        compute_class_iou(
            train_model(make_scratch_examples([0]), "words").segment(pixels), "scratch", lines
        )
        > 0.75
    )


@pytest.mark.slow
def test_refiner_with_informative_pixels_uses_coarse_map(backbone):
    model, (pixels, _) = sightword.train(make_scratch_examples(range(3))), make_scratched_image(9)
    full_scale = model.get_task(PixelRefiner).training_set.extractor.compute_inference_scale(
        model.open_image(pixels)
    )
    assert model.segment(pixels).scale == full_scale / 2 == 1


def test_refiner_with_uninformative_pixels_has_empty_head(train_model):
    """Two classes of the same noise, distinguished only by a distant stripe."""

    def make_example(seed):
        pixels = np.random.default_rng(seed).integers(100, 140, (64, 64, 3), np.uint8)
        pixels[:, :32] = 255 * (seed % 2)
        mask = np.broadcast_to(np.arange(64) < 16, (64, 64))
        return Example(pixels, "ab"[seed % 2], mask=mask)

    model = train_model([make_example(seed) for seed in range(6)], "words")
    assert model.get_task(PixelRefiner).table and not model.get_task(PixelRefiner).get_head(
        "network"
    )


def test_mlp_refiner_on_enlarged_image_runs_at_training_resolution(scratch_model):
    pixels, lines = make_scratched_image(9)
    enlarged = cv2.resize(pixels, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC)
    result = scratch_model.segment(enlarged, scale=scratch_model.segment(pixels).scale / 3)
    assert compute_class_iou(result, "scratch", lines.repeat(3, 0).repeat(3, 1)) > 0.75


def test_mlp_refiner_with_small_windows_has_no_seams(scratch_model, monkeypatch):
    pixels, _ = make_scratched_image(10)
    expected = scratch_model.segment(pixels).probabilities()
    monkeypatch.setattr("sightword.tasks.segmentation.refinement.mlp._MAX_WINDOW_PIXELS", 60)
    np.testing.assert_allclose(scratch_model.segment(pixels).probabilities(), expected, atol=0.01)


def test_filter_responses_beyond_radius_are_independent():
    pixels = make_scratched_image(11)[0]
    expected, luma_range = (
        compute_filter_responses(pixels, compute_luma_range(pixels)),
        compute_luma_range(pixels),
    )
    cropped = compute_filter_responses(pixels[:, : 100 + FILTER_RADIUS], luma_range)
    np.testing.assert_allclose(cropped[..., :100], expected[..., :100], atol=1e-3)


def test_mlp_refiner_after_teach_is_retained(scratch_model):
    pixels, lines = make_scratched_image(9)
    assert (
        compute_class_iou(
            scratch_model.teach(make_scratch_examples([3])).segment(pixels), "scratch", lines
        )
        > 0.75
    )


def test_refiner_of_format_2_model_after_teach_has_no_table(model_fixture_directory):
    model = sightword.load(model_fixture_directory / "format-2-words.sightword")
    assert not model.teach(scenes.make_mask_dataset([7])).get_task(PixelRefiner).table


@pytest.mark.parametrize("dataset_name", ["scratches", "boxes", "scribbles"])
@pytest.mark.parametrize("zoom", [1, 2])
def test_labels_with_and_without_threshold_match_probabilities(
    dataset_name, zoom, trained_model, scratch_model
):
    model = scratch_model if dataset_name == "scratches" else trained_model("words", dataset_name)
    pixels = (make_scratched_image(9) if dataset_name == "scratches" else scenes.make_scene(75))[0]
    pixels = pixels.repeat(zoom, 0).repeat(zoom, 1)
    result = model.segment(pixels, scale=1 / zoom)
    probabilities = result.probabilities()
    assert probabilities.shape == (*pixels.shape[:2], len(result.classes))
    assert probabilities.dtype == np.float32 and probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(axis=2), 1, atol=1e-4)
    assert (probabilities.argmax(axis=2) == result.labels).all()
    is_rejected = model.segment(pixels, 0.75, 1 / zoom).labels < 0
    assert is_rejected.any() and (is_rejected == (probabilities.max(axis=2) < 0.75)).all()


def test_watershed_refiner_on_scribbles_leaves_no_halo(method, trained_model):
    pixels, objects = scenes.make_scene(76)
    result = trained_model(method, "scribbles").segment(pixels)
    distances = ndimage.distance_transform_edt(~np.any([mask for *_, mask in objects], axis=0))
    ring = result.labels[(distances > 2) & (distances < 10)]
    assert np.mean(ring != result.classes.index("background")) < 0.1


def test_interpolate_bilinear_matches_scipy():
    rng = np.random.default_rng(0)
    values = rng.random((2, 5, 7), np.float32)
    ys, xs = (np.sort(rng.uniform(0, length, 20)) for length in (5, 7))
    points = np.meshgrid(ys - 0.5, xs - 0.5, indexing="ij")
    expected = [ndimage.map_coordinates(plane, points, order=1, mode="nearest") for plane in values]
    np.testing.assert_allclose(interpolate_bilinear(values, ys, xs), expected, atol=1e-5)
    assert (argmax_planes(values) == values.argmax(0)).all()
