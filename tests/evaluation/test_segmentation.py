"""Evaluation of the task `segment`."""

import numpy as np
import pytest
from evaluation.synthetic_data import StubModel, make_sample, make_split_image
from sklearn import metrics as reference

from sightword import evaluate
from sightword.datasets import Annotation, Dataset
from sightword.images.geometry import Region
from sightword.tasks.segmentation.task import Segmentation

LEFT, RIGHT = Region((0, 0, 64, 64)), Region((64, 0, 128, 64))


def evaluate_labels(model, labels, classes, annotations, **flags):
    stub = StubModel(
        model, segment=lambda *_: Segmentation(labels.astype(np.int16), classes, None, 1.0, None)
    )
    scene = make_sample(np.zeros((*labels.shape, 3), np.uint8), annotations, **flags)
    return evaluate(stub, Dataset([scene]), "segment").to_dict()


def test_pixel_metrics_random_labels_match_sklearn(model):
    rng = np.random.default_rng(0)
    expected = rng.integers(-1, 4, (1100, 1000))  # two chunks; -1 is void, 3 an unknown class
    predicted = np.where(
        rng.random(expected.shape) < 0.7, expected % 3, rng.integers(-1, 3, expected.shape)
    )
    annotations = [
        Annotation(label, Region.from_mask(expected == index), is_semantic_mask=True)
        for index, label in enumerate([*model.classes, "pink"])
    ]
    result = evaluate_labels(model, predicted, model.classes, annotations)
    counted = (expected >= 0) & (expected < 3)
    pair, mean = (expected[counted], predicted[counted]), {"labels": [0, 1, 2], "average": "macro"}
    assert result["pixel_accuracy"] == pytest.approx(reference.accuracy_score(*pair))
    assert result["class_average"] == pytest.approx(reference.recall_score(*pair, **mean))
    assert result["mean_iou"] == pytest.approx(reference.jaccard_score(*pair, **mean))
    ious = reference.jaccard_score(*pair, labels=[0, 1, 2], average=None)
    assert result["worst_class"] == model.classes[ious.argmin()]
    assert result["worst_iou"] == pytest.approx(ious.min())
    assert result["refused"] == pytest.approx(np.mean(pair[1] < 0))
    assert result["untaught"] == {"pink": (expected == 3).sum()}


@pytest.mark.parametrize(
    ("other", "is_fully_annotated", "is_semantic_mask", "accuracy"),
    [
        ("background", True, False, 0.5),
        ("background", False, False, 1),
        ("background", True, True, 1),
        ("blue", True, False, 1),
    ],
)
def test_unannotated_pixels_count_as_background_only_if_fully_annotated(
    model, other, is_fully_annotated, is_semantic_mask, accuracy
):
    annotations = [Annotation("red", LEFT, is_semantic_mask=is_semantic_mask)]
    result = evaluate_labels(
        model,
        np.zeros((64, 128)),
        ["red", other],
        annotations,
        is_fully_annotated=is_fully_annotated,
    )
    assert result["pixel_accuracy"] == accuracy


def test_headline_metrics_missed_small_class_is_reported_first(model):
    missed = Segmentation(np.zeros((64, 128), np.int16), ["background", "red"], None, 1.0, None)
    defect = [Annotation("red", Region((0, 0, 8, 8)))]
    scene = make_sample(np.zeros((64, 128, 3), np.uint8), defect, is_fully_annotated=True)
    result = evaluate(StubModel(model, segment=lambda *_: missed), Dataset([scene]), "segment")
    assert result.get_headline_metrics()[:3] == [
        ("Mean IoU", pytest.approx(127 / 256, abs=1e-4)),
        ("Worst class (red)", 0),
        ("Pixel accuracy", pytest.approx(127 / 128, abs=1e-4)),
    ]


def test_ground_truth_overlapping_regions_smaller_is_on_top(model):
    annotations = [Annotation("red", Region((5, 5, 15, 15))), Annotation("blue", LEFT)]
    classes = evaluate_labels(model, np.zeros((64, 128)), model.classes, annotations)["classes"]
    assert (classes["red"]["pixels"], classes["blue"]["pixels"]) == (100, 64 * 64 - 100)


def test_evaluate_segment_real_model_has_high_mean_iou(model):
    scene = make_sample(
        make_split_image("red", "blue"), [Annotation("red", LEFT), Annotation("blue", RIGHT)]
    )
    assert evaluate(model, Dataset([scene]), "segment").to_dict()["mean_iou"] > 0.8
