"""Evaluation of the task `name`, and the behavior that all evaluations have in common."""

import gc
import json

import numpy as np
import pytest
from evaluation.synthetic_data import (
    make_crop,
    make_patch,
    make_sample,
    make_split_image,
    train_model,
)
from PIL import Image

from sightword import evaluate
from sightword.datasets import Annotation, Dataset, Sample
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.runtime.errors import DataError, UsageError


def evaluate_samples(model, samples, **options):
    result = evaluate(model, Dataset(samples), **options).to_dict()
    return json.loads(json.dumps(result, allow_nan=False))


def test_evaluate_one_wrong_label_gives_expected_counts(model):
    samples = [
        make_crop("red", 10),
        make_crop("red", 11),
        make_crop("green", 12),
        make_crop("green", 13, "red"),
    ]
    result = evaluate_samples(model, samples)
    assert result["confusion"] == {
        "labels": ["blue", "green", "red"],
        "counts": [[0, 0, 0], [0, 1, 0], [0, 1, 2]],
    }
    assert (result["accuracy"], result["regions"], result["view_accuracy"]) == (0.75, 4, None)
    assert result["classes"]["green"] == {"regions": 1, "recall": 1, "precision": 0.5, "refused": 0}
    assert result["classes"]["blue"]["recall"] is None


def test_evaluate_all_rejected_lowers_only_accuracy_with_refusals(model):
    result = evaluate_samples(model, [make_crop("red", 10), make_crop("blue", 11)], threshold=1)
    assert (result["accuracy"], result["accuracy_with_refusals"], result["refused"]) == (1, 0, 1)


def test_evaluate_unknown_classes_are_counted_separately(model):
    samples = [make_crop("red", 10), make_crop("red", 11, "pink"), make_crop("blue", 12, "navy")]
    for threshold in (0, 1):
        result = evaluate_samples(model, samples, threshold=threshold)
        assert (result["regions"], result["accuracy"]) == (1, 1)
        assert result["untaught"] == {"navy": 1, "pink": 1}
        assert result["untaught_refused"] == threshold


def test_evaluate_views_and_background_give_expected_f_measure():
    class_views = {"red": ("toy", "left"), "green": ("toy", "right"), "blue": ("background", None)}
    model = train_model(
        [make_crop(c, seed, *class_views[c]) for c in class_views for seed in range(5)]
    )
    samples = [
        make_crop("red", 10, "toy", "left"),
        make_crop("green", 11, "toy", "left"),  # correct class, wrong view
        make_crop("green", 12, "toy"),  # no annotated view, so only the class is scored
        make_crop("blue", 13, "background"),
        make_crop("red", 14, "background"),
    ]
    result = evaluate_samples(model, samples)
    assert (result["accuracy"], result["view_accuracy"]) == (0.8, 0.5)
    recall, precision = 2 / 3, 2 / 4
    assert result["f_measure"] == pytest.approx(2 * recall * precision / (recall + precision))
    assert result["clusters"]["toy/left"] == {"regions": 2, "recall": 0.5, "precision": 0.5}


@pytest.mark.parametrize(("is_semantic_mask", "region_count"), [(True, 1), (False, 2)])
def test_evaluate_small_region_is_skipped_only_in_semantic_mask(
    model, is_semantic_mask, region_count
):
    boxes = ((0, 0, 10, 10), (20, 20, 29, 31))
    annotations = [
        Annotation("red", Region(box), is_semantic_mask=is_semantic_mask) for box in boxes
    ]
    assert (
        evaluate_samples(model, [make_sample(make_patch("red", 9), annotations)])["regions"]
        == region_count
    )


def test_evaluate_boxes_option_classifies_bounding_box(model):
    pixels, frame = make_patch("blue", 9, (270, 270)), np.ones((270, 270), bool)
    frame[30:-30, 30:-30] = False
    pixels[frame] = make_patch("red", 9, (270, 270))[frame]
    samples = [make_sample(pixels, [Annotation("red", Region.from_mask(frame))])]
    assert evaluate_samples(model, samples)["accuracy"] == 1
    assert evaluate_samples(model, samples, boxes=True)["accuracy"] == 0


def test_evaluate_unreadable_image_is_listed_as_failed(model, tmp_path):
    for color in ("red", "blue"):
        (tmp_path / color).mkdir()
        Image.fromarray(make_patch(color, 20)).save(tmp_path / color / "good.png")
    (tmp_path / "red" / "cut.png").write_bytes((tmp_path / "red" / "good.png").read_bytes()[:200])
    result = evaluate(model, tmp_path).to_dict()
    assert (result["images"], result["accuracy"]) == (2, 1)
    assert [failure["file"] for failure in result["failed"]] == ["red/cut.png"]


def test_evaluate_no_usable_image_raises_data_error(model, tmp_path):
    with pytest.raises(DataError, match=r"no image could be evaluated.*gone\.png"):
        evaluate_samples(model, [make_sample(tmp_path / "gone.png", [])])
    with pytest.raises(DataError, match="nothing labeled"):
        evaluate_samples(model, [make_sample(make_split_image("red", "blue"), [])])


def test_evaluate_training_image_logs_warning(model, caplog):
    assert (
        evaluate_samples(model, [make_crop("red", 0), make_crop("red", 30)])["taught_images"] == 1
    )
    assert "taught from 1 of these 2" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"task": "count"},
        {"threshold": 2},
        {"task": "segment", "boxes": True},
        {"classes": ["red"]},
        {"task": "detect", "classes": ["pink"]},
    ],
)
def test_evaluate_invalid_arguments_raise_usage_error(model, options):
    with pytest.raises(UsageError):
        evaluate_samples(model, [make_crop("red", 10)], **options)


@pytest.mark.slow
def test_evaluation_after_run_retains_no_images_or_regions(model):
    def annotate(image):
        return [Annotation("green", Region.from_image_size(image.size))]

    def count_live_objects():
        gc.collect()
        return sum(type(value) in (Picture, Region) for value in gc.get_objects())

    dataset = Dataset(
        [Sample(make_patch("red", seed), "image", annotate) for seed in range(40, 140)]
    )
    before = count_live_objects()
    result = evaluate(model, dataset)
    assert count_live_objects() - before < 5
    assert result.to_dict()["regions"] == 100 and len(result.top_errors.items) == 40


def test_refusal_curve_each_threshold_matches_direct_evaluation(model):
    samples = [make_crop(name, seed) for name in ("red", "blue", "green") for seed in (20, 21)]
    samples += [make_crop("red", 22, "pink"), make_crop("blue", 23, "navy")]
    curve = evaluate_samples(model, samples)["refusal_curve"]
    for point in (0, len(curve["thresholds"]) // 2, -1):
        result = evaluate_samples(model, samples, threshold=curve["thresholds"][point])
        assert result["accuracy_with_refusals"] == curve["named"][point]
        assert result["untaught_refused"] == curve["refused"][point]
