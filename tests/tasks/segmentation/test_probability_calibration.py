"""Calibration of the pixel probabilities."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import scenes
from scipy.optimize import minimize

import sightword
from sightword.evaluation.metrics import calibration_error
from sightword.evaluation.segmentation import rasterize_ground_truth
from sightword.tasks.segmentation.calibration import project_onto_labels


def test_project_onto_labels_matches_constrained_least_squares():
    rng = np.random.default_rng(0)
    original, labels = rng.dirichlet(np.ones(4), 20), rng.integers(4, size=20)
    projected = original.T[:, None].astype(np.float32)
    project_onto_labels(projected, labels[None])
    assert (projected.argmax(axis=0) == labels).all()
    for actual, point, label in zip(projected[:, 0].T, original, labels, strict=True):
        expected = minimize(
            lambda p, point=point: np.sum((p - point) ** 2),
            point,
            constraints={"type": "ineq", "fun": lambda p, k=label: p[k] - np.delete(p, k)},
            tol=1e-10,
        ).x
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_probabilities_after_pickling_are_equal(trained_model):
    result = trained_model("words", "masks").segment(scenes.make_scene(77)[0], refine=False)
    copy = pickle.loads(pickle.dumps(result))
    assert np.array_equal(copy.probabilities(), result.probabilities())


def predict_labeled_pixels(train_samples, validation_samples, dataset):
    """Return the probabilities (pixels, classes) and the true classes of held-out pixels."""
    model, parts = sightword.train(replace(dataset, samples=train_samples)), []
    for sample in validation_samples:
        image, annotations = sample.open()
        result = model.segment(sample.image)
        probabilities = result.probabilities()
        assert (probabilities.argmax(axis=2) == result.labels).all()
        truth, _ = rasterize_ground_truth(sample, image, annotations, result.classes)
        is_labeled = (truth >= 0) & (truth < len(result.classes))
        parts.append((probabilities[is_labeled][::7], truth[is_labeled][::7]))
    return map(np.concatenate, zip(*parts, strict=True))


def test_probabilities_of_rare_class_sum_to_its_area(shared_data, backbone):
    dataset = sightword.read_dataset(shared_data / "cracks/train")
    samples = dataset.samples
    probabilities, truth = predict_labeled_pixels(samples[:3], samples[3:], dataset)
    areas = np.bincount(truth)
    assert probabilities[:, areas.argmin()].sum() == pytest.approx(areas.min(), rel=0.3)


def test_probabilities_of_many_classes_have_low_calibration_error(shared_data, backbone):
    train, validation = (
        sightword.read_dataset(shared_data / "msrc21", split) for split in ("train", "val")
    )
    probabilities, truth = predict_labeled_pixels(
        train.samples[::5], validation.samples[::2], train
    )
    is_correct = probabilities.argmax(axis=1) == truth
    assert calibration_error(probabilities.max(axis=1), is_correct) < 0.04
