"""The estimated resize factor, as it affects each task."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import scenes
import tifffile

from sightword import Example
from sightword.datasets import Dataset, read_dataset
from sightword.features.extractor import FeatureExtractor
from sightword.images import Picture
from sightword.methods import create_method
from sightword.tasks.scale_estimation import ScaleEstimator
from sightword.tasks.segmentation.task import SegmentationTask
from sightword.training.trainer import Trainer


def resize_by(pixels, factor):
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    return cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=interpolation)


def pad_image(pixels, fill, margins=(0.5, 0.5)):
    widths = [[round(margin * side) for margin in margins] for side in pixels.shape[:2]]
    return np.pad(pixels, [*widths, (0, 0)], constant_values=fill)


def make_sparse_field(pixels):
    """Put a quarter of `pixels` near a corner of a noisy background of 2.5 times their size."""
    height, width = (side // 2 for side in pixels.shape[:2])
    noise = np.random.default_rng(0).normal(0, 1.5, (5 * height, 5 * width, 1))
    field = (np.median(pixels, axis=(0, 1)) + noise).clip(0, 255).astype(np.uint8)
    field[-height - 20 : -20, -width - 20 : -20] = pixels[:height, :width]
    return field


# Each change of an image, and the resize factor that undoes it.
CHANGES = {
    "black margin": (lambda pixels: pad_image(pixels, 0), 1),
    "white margin": (lambda pixels: pad_image(pixels, 255, (2, 0)), 1),
    "narrow margin": (lambda pixels: pad_image(pixels, 0, (0.2, 0.2)), 1),
    "cropped": (lambda pixels: pixels[: len(pixels) // 2, : pixels.shape[1] // 2], 1),
    "tiled": (lambda pixels: np.tile(pixels, (2, 3, 1)), 1),
    "sparse": (make_sparse_field, 1),
    "enlarged": (lambda pixels: resize_by(pixels, 3), 1 / 3),
    "halved": (lambda pixels: resize_by(pixels, 0.5), 2),
    "enlarged and tiled": (lambda pixels: np.tile(resize_by(pixels, 2), (2, 2, 1)), 1 / 2),
}


@pytest.fixture(scope="module")
def nuclei_estimator(backbone, shared_data):
    """An estimator for the real `nuclei`, without the other stages' slow sampling."""
    factories = {stage.name: stage.create_sampler for stage in (ScaleEstimator, SegmentationTask)}
    trainer = Trainer(create_method("deep", {}, 0), factories)
    return ScaleEstimator(
        trainer.build_training_set(read_dataset(shared_data / "nuclei/train")), {}
    )


@pytest.mark.parametrize("change", CHANGES)
def test_estimate_resize_factor_of_changed_nuclei_undoes_only_resizing(
    nuclei_estimator, shared_data, change
):
    apply_change, expected = CHANGES[change]
    extractor = nuclei_estimator.training_set.extractor
    for path in sorted((shared_data / "nuclei/test").glob("*.png"))[:3]:
        image = Picture(apply_change(Picture(path).pixels()))
        assert nuclei_estimator.estimate_resize_factor(extractor, image) == pytest.approx(expected)


@pytest.mark.parametrize("change", ["black margin", "white margin", "narrow margin"])
def test_estimate_resize_factor_of_padded_scene_is_one(method, trained_model, change):
    padded = CHANGES[change][0](scenes.make_scene(88)[0])
    assert trained_model(method, "masks").estimate_resize_factor(padded) == 1


def test_estimate_resize_factor_below_one_is_logged_once(trained_model, caplog):
    training_set = trained_model("words", "masks").training_set
    estimator, pixels = ScaleEstimator(training_set, {}), scenes.make_scene(88)[0]
    caplog.clear()
    for image in np.tile(pixels, (4, 4, 1)), resize_by(pixels, 4), resize_by(pixels[::-1], 4):
        estimator.estimate_resize_factor(training_set.extractor, Picture(image))
    assert len(caplog.messages) == 1 and "about 4.0 times the resolution" in caplog.text


@pytest.mark.parametrize("change", ["enlarged", "halved", "cropped", "padded", "mosaic"])
def test_detect_on_resized_cropped_or_tiled_image_finds_all_objects(method, trained_model, change):
    pixels, objects = scenes.make_scene(88)
    if factor := {"enlarged": 5, "halved": 0.5}.get(change):
        pixels = cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC)
        objects = [(shape, np.multiply(box, factor), None) for shape, box, _ in objects]
    elif change == "cropped":
        pixels, objects = pixels[:, :93], objects[:1]
    elif change == "padded":
        canvas = scenes.make_background((580, 368), 0)
        canvas[:168, :280], pixels = pixels, canvas
    else:
        tiles = [[scenes.make_scene(10 * row + column) for column in range(4)] for row in range(4)]
        pixels = np.vstack([np.hstack([tile[0] for tile in row]) for row in tiles])
        objects = [
            (shape, np.add(box, (280 * column, 168 * row) * 2), None)
            for row in range(4)
            for column in range(4)
            for shape, box, _ in tiles[row][column][1]
        ]
    detections = trained_model(method, "masks").detect(pixels)
    assert scenes.count_detected_objects(detections, objects) == len(detections) == len(objects)


def test_name_on_enlarged_image_scales_back(method, trained_model):
    model, (pixels, objects) = trained_model(method, "masks"), scenes.make_scene(89)
    enlarged = cv2.resize(pixels, None, fx=5, fy=5, interpolation=cv2.INTER_CUBIC)
    for shape, box, _ in objects:
        small, large = model.name(pixels, box=box), model.name(enlarged, box=np.multiply(box, 5))
        assert large.label == shape
        assert large.scale == pytest.approx(small.scale / 5, rel=0.02)


def test_name_on_large_slide_uses_training_scale(method, trained_model):
    model, (pixels, objects) = trained_model(method, "masks"), scenes.make_scene(89)
    slide = np.tile(pixels, (4, 3, 1))
    for shape, box, _ in objects:
        in_scene, in_slide = model.name(pixels, box=box), model.name(slide, box=box, threshold=0)
        assert in_slide.label == shape
        assert 0.63 < in_slide.scale / in_scene.scale < 1.6


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_reported_scale_passed_back_reproduces_result(task, trained_model):
    predict = getattr(trained_model("words", "masks"), task)
    enlarged = scenes.make_scene(90)[0].repeat(4, 0).repeat(4, 1)
    first = predict(enlarged)
    if task == "segment":
        assert first.scale == 0.25 and (predict(enlarged, scale=0.25).labels == first.labels).all()
    else:
        assert first[0].scale < 0.5 and predict(enlarged, scale=first[0].scale) == first


def test_segment_huge_image_with_tiny_training_tiles_warns_of_lower_scale(
    backbone, train_model, monkeypatch, caplog
):
    tile = scenes.make_crop("disc", 0)[:64, :64]
    disc = tile[..., 0] > 200
    model = train_model(
        [Example(tile, "disc", mask=disc), Example(tile, "ground", mask=~disc)], "deep"
    )
    assert model.segment(tile).scale >= 2

    def capture_window(extractor, image, window, projection):
        raise StopIteration(window.size)

    monkeypatch.setattr(FeatureExtractor, "project_feature_map", capture_window)
    with pytest.raises(StopIteration) as captured:
        model.with_resize_factor(1).segment(np.broadcast_to(np.uint8(0), (7000, 7000, 3)))
    assert captured.value.value == (7000, 7000)
    assert "processed at scale 1, below the training images'" in caplog.text


def test_pixel_size_of_other_magnitude_is_ignored(train_model, tmp_path):
    def save_calibrated(seed, microns):
        calibration = {"resolution": (1 / microns,) * 2, "metadata": {"unit": "um"}}
        tifffile.imwrite(
            path := tmp_path / f"{seed}.tif", scenes.make_scene(seed)[0], imagej=True, **calibration
        )
        return path

    samples = [
        replace(item, image=save_calibrated(n, 1))
        for n, item in enumerate(scenes.make_mask_dataset().samples)
    ]
    model = train_model(Dataset(samples), "words")
    assert [model.segment(save_calibrated(9, size)).scale for size in (2, 2e6)] == [2, 1]


def test_detect_on_image_with_black_margin_gives_shifted_boxes(trained_model):
    model, pixels = trained_model("words", "masks"), scenes.make_scene(88)[0]
    boxes = [item.box for item in model.detect(np.pad(pixels, ((30, 200), (50, 300), (0, 0))))]
    assert np.array_equal(np.subtract(boxes, (50, 30) * 2), [d.box for d in model.detect(pixels)])
