"""The dense head's gradients, its augmentation, and the decoding of its outputs."""

import numpy as np
import pytest
from gradient_check import assert_gradients_match, perturb_parameters

from sightword.images.geometry import compute_box_iou
from sightword.tasks.detection.dense_head import compute_cell_centers, forward
from sightword.tasks.detection.dense_head_training import (
    DenseTrainingSample,
    backward,
    compute_loss,
    initialize_network,
    sample_augmented_crop,
)
from sightword.tasks.detection.postprocessing import DensePredictions, vote_boxes
from sightword.tasks.detection.training_data import BACKGROUND_ID, IGNORE_ID

BOXES = np.array([[0.5, 0.5, 3.0, 3.5], [3.0, 1.0, 5.5, 4.5]])


def rasterize_boxes(boxes, shape, per_cell):
    centers, instance_ids = (
        compute_cell_centers(shape) / per_cell,
        np.full(shape, BACKGROUND_ID, np.int16),
    )
    for index, box in enumerate(boxes):
        instance_ids[((box[:2] < centers) & (centers < box[2:])).all(axis=2)] = index
    return instance_ids


@pytest.mark.parametrize("seed", range(3))
def test_backward_network_and_loss_match_finite_differences(seed):
    rng = np.random.default_rng(seed)
    parameters = perturb_parameters(initialize_network(7, 2, rng), rng)
    inputs, objectness = rng.normal(size=(5, 6, 7)), rng.random((20, 24, 3))
    instance_ids = rasterize_boxes(BOXES, (10, 12), 2)
    instance_ids[-1] = IGNORE_ID
    quality_targets = rng.random(np.count_nonzero(instance_ids >= 0))

    def run_forward():
        outputs, tape = forward(parameters, inputs, objectness)
        return *compute_loss(outputs, instance_ids, BOXES, np.array([1, 0]), quality_targets), tape

    _, gradient, tape = run_forward()
    assert not gradient[-1].any()
    assert_gradients_match(
        parameters, backward(parameters, tape, gradient), lambda: run_forward()[0], rng
    )


@pytest.mark.parametrize("seed", range(10))
def test_sample_augmented_crop_any_seed_keeps_maps_and_boxes_aligned(seed):
    boxes = np.array([[8.0, 6.0, 16.0, 19.0]])
    instance_ids, inside = (
        rasterize_boxes(boxes, (96, 100), 4),
        rasterize_boxes(boxes, (24, 25), 1) >= 0,
    )
    maps, objectness = np.float32(inside[..., None]), np.float32(np.dstack([instance_ids >= 0] * 3))
    sample = DenseTrainingSample(maps, maps, objectness, instance_ids, boxes, np.zeros(1, int))
    crop = sample_augmented_crop(sample, bool(seed % 2), np.random.default_rng(seed))
    for per_cell, weights in (
        (1, crop.pca_components[..., 0]),
        (2, crop.instance_ids >= 0),
        (4, crop.objectness[..., 0]),
    ):
        center = (
            np.average(compute_cell_centers(weights.shape).reshape(-1, 2), 0, weights.ravel())
            / per_cell
        )
        assert center == pytest.approx(crop.boxes.reshape(2, 2).mean(axis=0), abs=0.3)


def test_vote_boxes_touching_objects_get_one_box_each():
    instance_ids, centers = rasterize_boxes(BOXES, (10, 12), 2), compute_cell_centers((10, 12)) / 2
    distances = np.dstack(
        [centers - BOXES[instance_ids, :2], BOXES[instance_ids, 2:] - centers]
    ).clip(0.05)
    noise = np.random.default_rng(0).normal(0, 0.05, distances.shape)
    outputs = np.dstack([np.log(distances) + noise, *[np.where(instance_ids >= 0, 3, -9)] * 2])
    detections = vote_boxes(DensePredictions.from_outputs(outputs))
    assert len(detections.boxes) == 2
    assert compute_box_iou(BOXES, detections.boxes).max(axis=1).min() > 0.95
