"""Open-set classification on real datasets, with lower bounds slightly below measured figures."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import sightword
from sightword.tasks.classification.open_set import OpenSetClassifier, fit_classification_head


def fit_classifier(model, examples):
    head = fit_classification_head(model.classifier, examples, with_boxes=False)
    return OpenSetClassifier(model.classifier, head, examples, with_boxes=False)


def test_open_set_with_32_of_48_classes_exceeds_floors(shared_data, backbone):
    model, queries = sightword.train(shared_data / "objects48/train"), []
    for sample in sightword.read_dataset(shared_data / "objects48/val").samples[::2]:
        image, (annotation,) = sample.open()
        descriptors = model.training_set.extractor.compute_descriptors(image, [annotation.region])
        queries.append((annotation.label, descriptors[0]))
    is_correct, is_rejected = [], []
    for start in range(3):
        unknown = sorted(model.classes)[start::3]
        classifier = fit_classifier(model, [e for e in model.examples if e.label not in unknown])
        predictions = [(label, classifier.predict(row).label) for label, row in queries]
        is_correct += [actual == label for label, actual in predictions if label not in unknown]
        is_rejected += [actual is None for label, actual in predictions if label in unknown]
    assert np.mean(is_correct) > 0.83
    assert np.mean(is_rejected) > 0.83


@pytest.fixture(scope="module")
def animal_model(shared_data, backbone):
    """A model of the msrc21 photos of grazing animals (1), cars (7) and sheep (9)."""
    dataset = sightword.read_dataset(shared_data / "msrc21", "train")
    prefixes = ("1_", "7_", "9_")
    samples = [s for s in dataset.samples if s.image.name.startswith(prefixes)]
    return sightword.train(replace(dataset, samples=samples))


def list_largest_examples(model, label):
    """Return one example of `label` from each image, the largest first."""
    examples = [e for e in model.examples if e.label == label]
    examples.sort(key=lambda example: -example.annotation.region.area)
    return list({e.file: e for e in reversed(examples)}.values())[::-1]


def predict_examples(classifier, examples):
    return [classifier.predict(example.descriptor.astype(np.float32)) for example in examples]


def test_chance_from_one_cow_and_one_car_is_doubtful_for_sheep(animal_model):
    cows, cars, sheep = (list_largest_examples(animal_model, n) for n in ("cow", "car", "sheep"))
    chances = [
        answer.chance
        for examples in product(cows[:3], cars[:3])
        for answer in predict_examples(fit_classifier(animal_model, examples), sheep)
    ]
    assert np.mean(chances) < 0.75
    assert max(chances) < 0.88


def test_second_cow_keeps_known_cars_known(animal_model):
    cows, cars = (list_largest_examples(animal_model, name) for name in ("cow", "car"))
    for cow, second_cow, car in zip(cows[:4], cows[1:5], cars[:4], strict=True):
        before, after = (
            {i for i, a in enumerate(predict_examples(classifier, cars)) if a.label == "car"}
            for examples in ([cow, car], [cow, car, second_cow])
            for classifier in [fit_classifier(animal_model, examples)]
        )
        assert len(before) > len(cars) / 2
        assert before <= after
