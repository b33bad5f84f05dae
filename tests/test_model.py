"""The public `Model`: classification, caching and argument errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scenes
from PIL import Image

import sightword
from sightword import Example
from sightword.images.geometry import Region
from sightword.runtime.errors import RegionError, UsageError
from sightword.tasks.classification.task import make_grid_regions


@pytest.mark.parametrize("dataset_name", ["crops", "masks", "boxes"])
def test_name_box_in_new_scene_gives_its_class(method, trained_model, dataset_name):
    pixels, objects = scenes.make_scene(50)
    for shape, box, _ in objects:
        answer = trained_model(method, dataset_name).name(pixels, box=box, threshold=0)
        assert answer.label == shape
        assert sum(candidate.confidence for candidate in answer.ranking) == pytest.approx(1)
        assert answer.confidence == max(candidate.confidence for candidate in answer.ranking)


def test_name_mask_or_polygon_gives_its_class(method, trained_model):
    pixels, objects = scenes.make_scene(51)
    for shape, (x0, y0, x1, y1), mask in objects:
        assert trained_model(method, "masks").name(pixels, mask=mask).label == shape
        polygon = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
        assert (
            trained_model(method, "boxes").name(pixels, polygon=polygon, threshold=0).label == shape
        )


def test_name_box_with_crop_model_equals_cropped_image(method, trained_model):
    pixels, [(_, (x0, y0, x1, y1), _), *_] = scenes.make_scene(52)
    model = trained_model(method, "crops")
    assert model.name(pixels, box=(x0, y0, x1, y1)) == model.name(pixels[y0:y1, x0:x1])


def test_name_path_pil_image_and_array_give_equal_answers(method, trained_model, tmp_path):
    pixels, model = scenes.make_crop("cross", 40), trained_model(method, "crops")
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert (
        model.name(pixels) == model.name(Image.fromarray(pixels)) == model.name(tmp_path / "a.png")
    )


def test_name_changed_file_or_array_bypasses_cache(trained_model, tmp_path):
    model, pixels = trained_model("words", "crops"), np.zeros((72, 72, 3), np.uint8)
    for shape in scenes.SHAPES:
        pixels[:] = scenes.make_crop(shape, 40)
        Image.fromarray(pixels).save(tmp_path / "a.png")
        assert model.name(pixels).label == model.name(tmp_path / "a.png").label == shape


def test_name_other_requests_do_not_change_answer(method, trained_model):
    model, (pixels, objects) = trained_model(method, "masks"), scenes.make_scene(53)
    boxes = [box for _, box, _ in objects] + [(3, 3, 15, 12), (0, 0, 280, 168)]

    def name_with_empty_cache(box):
        return model.with_private_cache().name(pixels, box=box)

    expected = list(map(name_with_empty_cache, boxes))
    assert model.name_regions(pixels, list(map(Region, boxes))) == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(name_with_empty_cache, boxes)) == expected


def test_name_out_of_distribution_image_is_unknown_unless_threshold_is_zero(method, trained_model):
    from skimage.data import text

    model = trained_model(method, "crops")
    assert model.name(scenes.make_crop("disc", 41)).label == "disc"
    outlier = model.name(text())
    assert (outlier.label, outlier.view, len(outlier.ranking)) == (None, None, 3)
    assert model.name(text(), threshold=0).label == outlier.ranking[0].label
    assert model.name(scenes.make_crop("disc", 41), threshold=1).label is None


def test_name_one_example_per_view_sums_view_confidences(method, train_model):
    names = {"disc": ("coin", None), "cross": ("sign", "plus"), "grille": ("sign", "bars")}
    model = train_model(
        [Example(scenes.make_crop(shape, 0), *name) for shape, name in names.items()], method
    )
    for shape, name in names.items():
        answer = model.name(scenes.make_crop(shape, 7), threshold=0)
        assert (answer.label, answer.view) == name
        assert sorted(candidate.label for candidate in answer.ranking) == ["coin", "sign"]
        assert sum(candidate.confidence for candidate in answer.ranking) == pytest.approx(1)


def test_similar_with_thumbnails_lists_nearest_examples(train_model):
    model = train_model(scenes.make_crop_examples(), "words", thumbnails=True)
    (example, similarity), *rest = model.similar(scenes.make_crop("cross", 2), count=3)
    assert (example.label, len(rest), example.thumbnail[:2]) == ("cross", 2, b"\xff\xd8")
    assert similarity == pytest.approx(1, abs=1e-3)
    assert not any(e.thumbnail for e in model.with_settings(thumbnails=False).examples)


@pytest.mark.parametrize("size", [(160, 240), (240, 160)])
def test_estimate_certainty_any_orientation_covers_every_pixel_once(trained_model, size):
    assert sum(
        region.compute_coverage((0, 0, *size), size[::-1]) for region in make_grid_regions(size, 3)
    ).all()
    assert sum(region.area for region in make_grid_regions(size, 3)) == size[0] * size[1]
    model = trained_model("words", "masks")
    assert model.estimate_certainty(scenes.make_background(size, 5)) > model.estimate_certainty(
        scenes.make_background(size, 5) // 4
    )


def test_model_blank_and_one_pixel_images_train_and_predict(method, train_model):
    blank = {
        "black": [np.zeros((40, 40, 3), np.uint8)],
        "white": [np.full((1, 1, 3), 255, np.uint8)],
    }
    model = train_model(blank, method)
    for size in ((1, 1), (3, 900), (50, 50)):
        pixels = np.zeros((*size, 3), np.uint8)
        assert 0 <= model.name(pixels).confidence <= 1
        assert model.segment(pixels).labels.shape == size
        assert all(
            0 <= detection.confidence <= 1 for detection in model.detect(pixels, threshold=0)
        )


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"box": (500, 0, 600, 9)}, RegionError, "outside"),
        ({"box": (5, 5, 5, 9)}, RegionError, "empty"),
        ({"mask": np.zeros((72, 72), bool)}, RegionError, "empty"),
        ({"mask": np.ones((9, 9), bool)}, RegionError, "9×9"),
        ({"box": (0, 0, 9, 9), "polygon": [0, 0, 9, 0, 9, 9]}, UsageError, "one of"),
        ({"threshold": 7}, UsageError, "threshold"),
    ],
)
def test_name_invalid_argument_error_states_cause(trained_model, arguments, error, cause):
    with pytest.raises(error, match=cause):
        trained_model("words", "crops").name(scenes.make_crop("disc", 0), **arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"method": "magic"}, "unknown method"),
        ({"method": "words", "wrods": 5}, "did you mean words"),
        ({"method": "words", "k": 0}, "must be an integer"),
        ({"method": "words", "classifier": "svm"}, "kernel or logistic"),
        ({"method": "words", "words": 90, "initial_words": 50}, "at most initial_words"),
        ({"method": "words", "seed": -1}, "seed"),
    ],
)
def test_train_invalid_setting_error_states_cause(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        sightword.train(scenes.make_crop_examples(1), **arguments)


def test_train_single_class_scenes_add_background_class(train_model):
    assert train_model(scenes.make_crop_examples(2, ["disc"]), "words").classes == ["disc"]
    assert train_model(scenes.make_box_dataset(range(2), ["disc"]), "words").classes == [
        "background",
        "disc",
    ]
