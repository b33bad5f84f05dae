"""Semantic segmentation from each type of annotation, and its color refiner."""

import copy
from dataclasses import replace

import cv2
import numpy as np
import pytest
import scenes

from sightword.runtime.errors import UsageError
from sightword.tasks.segmentation.refinement.color import ColorRefiner


def compute_object_ious(result, objects):
    return [
        np.sum(predicted & mask) / np.sum(predicted | mask)
        for shape, _, mask in objects
        for predicted in [result.labels == result.classes.index(shape)]
    ]


@pytest.mark.parametrize(
    ("dataset_name", "min_iou"), [("masks", 0.9), ("boxes", 0.55), ("scribbles", 0.4)]
)
def test_segment_from_masks_boxes_or_scribbles_exceeds_min_iou(
    method, train_model, dataset_name, min_iou, monkeypatch
):
    monkeypatch.setattr(scenes, "HATCHED", True)  # phase uses texture, not color
    pixels, objects = scenes.make_scene(70)
    result = train_model(scenes.DATASET_FACTORIES[dataset_name](), method).segment(pixels)
    assert np.mean(compute_object_ious(result, objects)) > min_iou
    assert result.labels.min() >= 0
    assert sum(result.areas().values()) == result.labels.size


def test_segment_from_crops_labels_all_crops(method, trained_model):
    result = trained_model(method, "crops").segment(
        np.hstack([scenes.make_crop(s, 20) for s in scenes.SHAPES])
    )
    thirds = np.split(result.labels, 3, axis=1)
    assert (
        tuple(result.classes[np.bincount(third.ravel()).argmax()] for third in thirds)
        == scenes.SHAPES
    )


def test_color_refiner_on_line_thinner_than_patch_preserves_it():
    line = cv2.line(np.zeros((140, 210), np.uint8), (20, 0), (150, 139), 1, 2)
    pixels = np.where(line[..., None], 200, scenes.make_background((210, 140), 0)).astype(np.uint8)
    coverage = cv2.resize(line.astype(np.float32), (15, 10), interpolation=cv2.INTER_AREA)
    assert coverage.max() < 0.4  # no patch alone would vote for it
    labels = ColorRefiner(
        pixels, np.log(np.dstack([1 - coverage, coverage]) + 1e-4), 14
    ).predict_labels(0.0)
    assert np.sum(labels & line) / np.sum(labels | line) > 0.9


def test_color_refiner_with_small_windows_has_no_seams(monkeypatch):
    pixels, _ = scenes.make_scene(71, size=(320, 240))
    scores = 25 * cv2.GaussianBlur(np.random.default_rng(0).normal(size=(30, 40, 4)), (0, 0), 2)
    refiner = ColorRefiner(pixels, scores.astype(np.float32), 8)
    expected = refiner.predict_labels(0.5)
    monkeypatch.setattr("sightword.tasks.segmentation.refinement.color._WINDOW_PATCHES", 7)
    assert np.mean(refiner.predict_labels(0.5) != expected) < 1e-4


def test_segment_tiled_matches_untiled(method, trained_model):
    model = trained_model(method, "masks").with_private_cache()
    pixels = np.vstack(
        [
            np.hstack([scenes.make_scene(3 * row + column)[0] for column in range(2)])
            for row in range(2)
        ]
    )
    encoder, results = copy.copy(model._extractor.encoder), []  # the original is shared
    model._extractor = replace(model._extractor, encoder=encoder)
    for tile_size in (1000, 2 * encoder.geometry.tile_margin + 16):
        encoder.geometry = replace(encoder.geometry, tile_size=tile_size)
        results.append(model.segment(pixels).labels)
    assert np.mean(results[0] == results[1]) > (0.98 if method == "deep" else 0.9999)


def test_segment_large_image_uses_training_scale(trained_model):
    pixels, objects = scenes.make_scene(72)
    result = trained_model("words", "masks").segment(np.tile(pixels, (9, 6, 1)))
    tiled = [(shape, box, np.tile(mask, (9, 6))) for shape, box, mask in objects]
    assert min(compute_object_ious(result, tiled)) > 0.85


def test_segment_with_explicit_scale_matches_training_size_and_validates_it(trained_model):
    pixels, objects = scenes.make_scene(73)
    enlarged = [(shape, box, mask.repeat(4, 0).repeat(4, 1)) for shape, box, mask in objects]
    result = trained_model("words", "masks").segment(pixels.repeat(4, 0).repeat(4, 1), scale=0.25)
    assert min(compute_object_ious(result, enlarged)) > 0.85
    for scale in (0, -1, 1e6, float("nan")):
        with pytest.raises(UsageError, match="scale"):
            trained_model("words", "masks").segment(pixels, scale=scale)


def test_segment_with_threshold_only_removes_labels(trained_model):
    model, (pixels, _) = trained_model("words", "masks"), scenes.make_scene(74, ["star", "disc"])
    unfiltered, moderate, strict = (
        model.segment(pixels, threshold).labels for threshold in (None, 0.6, 0.9)
    )
    assert 0 < np.sum(moderate < 0) < np.sum(strict < 0) < unfiltered.size
    assert (strict == unfiltered)[strict >= 0].all()
