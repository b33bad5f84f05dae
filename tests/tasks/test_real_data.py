"""Accuracy on real datasets, with lower bounds slightly below the published figures."""

from dataclasses import replace

import pytest

import sightword


def test_words_on_msrc9_exceeds_accuracy_floor(shared_data):
    model = sightword.train(shared_data / "msrc9", "words")
    assert model.info()["words"] <= 250
    for classifier, min_accuracy in (("kernel", 0.93), ("knn", 0.9), ("gaussian", 0.91)):
        result = sightword.evaluate(
            model.with_settings(classifier=classifier), shared_data / "msrc9"
        )
        assert result.to_dict()["accuracy"] > min_accuracy


def test_deep_from_scribbles_exceeds_accuracy_and_iou_floors(shared_data, backbone):
    model = sightword.train(shared_data / "msrc9/strokes")
    test = sightword.read_dataset(shared_data / "msrc9/test")
    test = replace(test, samples=test.samples[::2])
    assert sightword.evaluate(model, test).to_dict()["accuracy"] > 0.96
    assert sightword.evaluate(model, test, boxes=True).to_dict()["accuracy"] > 0.88
    assert sightword.evaluate(model, test, "segment").to_dict()["mean_iou"] > 0.86


def test_detect_cars_from_crops_exceeds_ap_floor(shared_data, backbone):
    crops = sightword.read_dataset(shared_data / "uiuc-cars/train")
    test_split = sightword.read_dataset(shared_data / "uiuc-cars/test-single")
    for method in ("deep", "phase"):
        model = sightword.train(replace(crops, samples=crops.samples[::5]), method)
        result = sightword.evaluate(
            model, replace(test_split, samples=test_split.samples[:30]), "detect"
        )
        assert result.to_dict()["ap50"] > 0.85


def test_detect_many_classes_on_msrc21_exceeds_ap_floor(shared_data, backbone, sam):
    object_classes = [
        "cow",
        "sheep",
        "aeroplane",
        "car",
        "bicycle",
        "sign",
        "bird",
        "chair",
        "cat",
        "dog",
    ]
    train_split, validation_split = (
        sightword.read_dataset(shared_data / "msrc21", split) for split in ("train", "val")
    )
    model = sightword.train(replace(train_split, samples=train_split.samples[::3]))
    result = sightword.evaluate(
        model,
        replace(validation_split, samples=validation_split.samples[::2]),
        "detect",
        classes=object_classes,
    )
    assert result.to_dict()["ap"] > 0.5


@pytest.mark.parametrize(
    ("dataset_name", "floors", "max_count_error"),
    [
        ("nuclei", {"ap": 0.76, "mask_ap": 0.76, "f1": 0.95}, 0.06),
        ("trees", {"f1": 0.61}, 0.6),
        ("blood", {"ap": 0.46, "f1": 0.76}, 0.37),
    ],
)
def test_detect_complete_annotations_meets_accuracy_and_count_limits(
    shared_data, backbone, sam, dataset_name, floors, max_count_error
):
    model = sightword.train(shared_data / dataset_name)
    test_split = sightword.read_dataset(shared_data / dataset_name, "test")
    result = sightword.evaluate(model, test_split, "detect").to_dict()
    assert {key: result[key] for key, floor in floors.items() if result[key] < floor} == {}
    assert result["count_error"] < max_count_error
    assert 0 < model.expected_count_error < max_count_error
