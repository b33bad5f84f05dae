"""Counting from a few boxes or points, on scenes whose objects are all known."""

import math

import numpy as np
import pytest
import rasterio
from counting_scenes import (
    BLUE,
    ORANGE,
    RED,
    assert_finds_exactly,
    make_dataset,
    make_sample,
    make_scene,
)

import sightword
from sightword.datasets import Dataset, Sample
from sightword.methods import create_method
from sightword.trainer import IncrementalTrainer
from sightword.training.exemplars.head import DESCRIPTOR_PARTS, DescriptorField
from sightword.training.exemplars.mixture import fit_score_mixture

SCENE, UNSEEN_SCENE = make_scene(0), make_scene(9)


def fit_quick_detector(samples, method="words"):
    settings = {"initial_words": 50} if method == "words" else {}
    trainer = IncrementalTrainer(create_method(method, settings, 0))
    return trainer.fit_quick_detector(Dataset(samples))


def make_partial_sample(scene, annotations):
    return make_sample(scene, annotations, is_fully_annotated=False)


def test_descriptor_field_scores_equal_products_with_descriptors():
    rng = np.random.default_rng(0)
    field = DescriptorField(rng.random((9, 13, 130), np.float32), np.array([4.0, 7.0]))
    weights = rng.standard_normal((DESCRIPTOR_PARTS, 130), np.float32)
    expected = field.gather(np.argwhere(np.ones((9, 13)))[:, ::-1]) @ weights.ravel()
    np.testing.assert_allclose(field.compute_scores(weights).ravel(), expected, atol=1e-4)


@pytest.mark.parametrize("object_count", [0, 40, 400])
def test_score_mixture_recovers_object_count(object_count):
    rng = np.random.default_rng(object_count)
    scores = np.append(np.abs(rng.normal(0, 0.2, 500)), rng.normal(1, 0.2, object_count))
    mixture = fit_score_mixture(scores, np.ones(len(scores), bool), rng.normal(1, 0.2, 15))
    assert mixture.probabilities.sum() == pytest.approx(object_count, rel=0.05, abs=4)


def test_quick_detector_from_three_points_finds_and_measures_all(method):
    sample = make_partial_sample(SCENE, SCENE.make_points(count=3))
    detections = fit_quick_detector([sample], method).detect(UNSEEN_SCENE.pixels)
    assert_finds_exactly(detections, UNSEEN_SCENE.centers)
    areas = [detection.area for detection in detections]
    assert np.median(areas) == pytest.approx(math.pi * SCENE.radius**2, rel=0.15)


def test_quick_detector_from_one_box_filters_by_threshold_and_ignores_empty_scene():
    detector = fit_quick_detector([make_partial_sample(SCENE, SCENE.make_boxes(count=1))])
    detections = detector.detect(SCENE.pixels)
    assert_finds_exactly(detections, SCENE.centers)
    assert detections == [d for d in detector.detect(SCENE.pixels, 0) if d.confidence >= 0.5]
    assert detector.detect(make_scene(1, fill_fraction=0).pixels) == []


def test_quick_detector_with_two_classes_separates_them(method):
    scene, unseen = make_scene(0, (RED, BLUE)), make_scene(1, (RED, BLUE))
    annotations = scene.make_boxes("red", RED, 3) + scene.make_points("blue", BLUE, 3)
    detector = fit_quick_detector([make_partial_sample(scene, annotations)], method)
    detections = detector.detect(unseen.pixels)
    for label, color in ("red", RED), ("blue", BLUE):
        assert_finds_exactly([d for d in detections if d.label == label], unseen.get_centers(color))


def test_quick_detector_after_dismissals_drops_lookalikes(method):
    scene, unseen = make_scene(0, (RED, ORANGE)), make_scene(1, (RED, ORANGE))
    annotations = scene.make_boxes(count=3) + scene.make_boxes("background", ORANGE, 2)
    detector = fit_quick_detector([make_partial_sample(scene, annotations)], method)
    assert_finds_exactly(detector.detect(unseen.pixels), unseen.get_centers(RED))


def test_quick_detector_without_objects_is_none():
    sample = make_partial_sample(SCENE, SCENE.make_boxes("background", count=2))
    assert fit_quick_detector([sample]) is None


def test_quick_detector_on_large_image_learns_from_distant_exemplars():
    scene = make_scene(0, grid_side=24)
    detector = fit_quick_detector([make_partial_sample(scene, scene.make_boxes(count=3))], "phase")
    assert_finds_exactly(detector.detect(scene.pixels), scene.centers)


def test_quick_detector_ignores_pixel_values_in_nodata(tmp_path):
    scene, is_valid = make_scene(0), np.tile(np.arange(264) < 176, (264, 1))
    centers = scene.centers[scene.centers[:, 0] < 176]
    annotations = [a for a in scene.make_boxes() if a.region.box[2] <= 176][:3]
    path, transform = tmp_path / "scene.tif", rasterio.Affine(1, 0, 1000, 0, -1, 1000)
    with rasterio.open(
        path, "w", "GTiff", 264, 264, 3, "EPSG:32611", transform, "uint8", nodata=0
    ) as file:
        file.write(np.moveaxis(scene.pixels.clip(1) * is_valid[..., None], 2, 0))
    detector = fit_quick_detector([Sample(path, "scene", lambda _: annotations)])
    assert_finds_exactly(detector.detect(path), centers)


@pytest.fixture(scope="module")
def sparse_model(train_model):
    return train_model(make_dataset([SCENE], lambda scene: scene.make_boxes(count=5)), "words")


def test_model_from_five_boxes_counts_all_and_segments_none_as_background(sparse_model):
    assert_finds_exactly(sparse_model.detect(UNSEEN_SCENE.pixels), UNSEEN_SCENE.centers)
    assert sparse_model.annotation_counts == {"complete": 0, "partial": 1}
    assert sparse_model.expected_count_error is None
    segmentation = sparse_model.segment(SCENE.pixels)
    labels = np.array(segmentation.classes)[segmentation.labels]
    assert set(labels[tuple(SCENE.centers.T[::-1])]) == {"disc"} and "background" in labels
    assert {sparse_model.name(SCENE.pixels, a.region.box).label for a in SCENE.make_boxes()} <= {
        "disc",
        None,
    }


def test_model_saved_and_taught_points_of_new_class_detects_both(sparse_model, tmp_path):
    sparse_model.save(tmp_path / "model.sightword")
    loaded = sightword.load(tmp_path / "model.sightword")
    assert loaded.detect(UNSEEN_SCENE.pixels) == sparse_model.detect(UNSEEN_SCENE.pixels)
    scene, unseen = make_scene(2, (RED, BLUE)), make_scene(3, (RED, BLUE))
    points = scene.get_centers(BLUE)[:3]
    model = loaded.teach([sightword.Example(scene.pixels, "blue", point=xy) for xy in points])
    detections = model.detect(unseen.pixels)
    for label, color in ("disc", RED), ("blue", BLUE):
        assert_finds_exactly([d for d in detections if d.label == label], unseen.get_centers(color))


def test_model_from_all_points_rejects_lookalikes_and_reports_count_error(train_model):
    scenes = [make_scene(seed, (RED, ORANGE)) for seed in range(3)]
    model = train_model(make_dataset(scenes[:2], lambda scene: scene.make_points()), "words")
    assert_finds_exactly(model.detect(scenes[2].pixels), scenes[2].get_centers(RED))
    assert model.annotation_counts == {"complete": 2, "partial": 0}
    assert model.expected_count_error < 0.1
