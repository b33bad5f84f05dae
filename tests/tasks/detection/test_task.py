"""Detection from every type of annotation, end to end."""

import numpy as np
import pytest
import scenes
from scenes import count_detected_objects

import sightword
from sightword.datasets import Annotation, Dataset
from sightword.images.geometry import Region
from sightword.tasks.detection import task
from sightword.tasks.detection.heads import DetectorHead


@pytest.mark.parametrize("dataset_name", ["boxes", "masks", "crops"])
def test_detect_any_annotation_type_finds_objects_once_and_none_in_empty_scenes(
    method, trained_model, dataset_name
):
    model, (pixels, objects) = trained_model(method, dataset_name), scenes.make_scene(80)
    detections = model.detect(pixels)
    assert count_detected_objects(model.detect(pixels, threshold=0)[:3], objects) == 3
    assert (
        count_detected_objects(detections, objects)
        == len(detections)
        >= (2 if (method, dataset_name) == ("phase", "crops") else 3)
    )
    assert model.detect(scenes.make_background((280, 168), 81)) == []
    assert model.detect(np.full((168, 280, 3), 128, np.uint8)) == []


def test_detect_scribble_annotations_finds_all_objects(backbone, trained_model):
    pixels, objects = scenes.make_scene(82)
    assert count_detected_objects(trained_model("deep", "scribbles").detect(pixels), objects) == 3


def test_detect_threshold_only_filters_candidates(method, trained_model):
    model, (pixels, _) = (
        trained_model(method, "boxes"),
        scenes.make_scene(83, [*scenes.SHAPES, "star"], (380, 168)),
    )
    candidates = model.detect(pixels, threshold=0)
    confidences = [detection.confidence for detection in candidates]
    assert confidences == sorted(set(confidences), reverse=True)
    for threshold in (0.01, 0.2, confidences[1]):
        expected = [detection for detection in candidates if detection.confidence >= threshold]
        assert model.detect(pixels, threshold) == expected
    assert len(expected) == 2 < len(candidates)


def test_detect_small_tiles_finds_same_objects(trained_model, monkeypatch):
    pixels, objects = scenes.make_scene(84)
    monkeypatch.setattr(task, "_TILE_CELLS", 8)
    detections = trained_model("words", "boxes").detect(pixels)
    assert count_detected_objects(detections, objects) == len(detections) == 3


def test_detect_partial_annotations_finds_all_objects(method, train_model):
    samples = [
        scenes.make_sample(
            pixels, [Annotation(shape, Region(box)) for shape, box, _ in objects[:1]]
        )
        for pixels, objects in map(scenes.make_scene, range(12))
    ]
    pixels, objects = scenes.make_scene(85)
    assert (
        count_detected_objects(train_model(Dataset(samples), method).detect(pixels), objects) == 3
    )


def test_detect_negative_images_lower_false_positive_score(trained_model):
    def make_distractor(seed):
        pixels, [(_, (x0, y0, x1, y1), _)] = scenes.make_scene(seed, ["disc"])
        pixels[y0 + 22 : y1 - 22, x0 + 22 : x1 - 22] = (250, 190, 120)
        return pixels

    model = trained_model("words", "boxes")
    retrained = model.teach(
        Dataset(
            [
                scenes.make_sample(make_distractor(seed), [], is_fully_annotated=True)
                for seed in range(6)
            ]
        )
    )
    before, after = (
        version.detect(make_distractor(86), threshold=0)[0].confidence
        for version in (model, retrained)
    )
    assert after < model.detection_threshold < before
    pixels, objects = scenes.make_scene(87)
    assert count_detected_objects(retrained.detect(pixels), objects) == 3


def test_detect_box_annotations_runs_no_other_task(trained_model, monkeypatch):
    model, (pixels, objects) = trained_model("words", "boxes"), scenes.make_scene(84)
    for name in ("segment", "get_open_set_classifier"):
        monkeypatch.setattr(type(model), name, lambda *_, **__: pytest.fail("another task ran"))
    assert count_detected_objects(model.detect(pixels), objects) == 3


@pytest.mark.parametrize("name", ["format-1-phase", "format-2-words", "format-3-phase"])
def test_detector_head_round_trip_preserves_keys_dtypes_and_values(model_fixture_directory, name):
    model = sightword.load(model_fixture_directory / f"{name}.sightword")
    expected = model.get_task(task.DetectionTask).get_head("objects")
    actual = DetectorHead.from_arrays(expected).to_arrays()
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_array_equal(actual[key], array, strict=True)
