"""The embedding of training examples."""

import numpy as np
from evaluation.synthetic_data import make_crop, train_model

from sightword.evaluation.embedding import embed
from sightword.training.table import sample_balanced


def test_embed_distinct_classes_are_separated_but_not_collapsed(model):
    coordinates, labels = embed(model), np.array([example.label for example in model.examples])
    distances = np.linalg.norm(coordinates[:, None] - coordinates, axis=2) + 9 * np.eye(
        len(coordinates)
    )
    assert coordinates.shape == (18, 3) and np.abs(coordinates).max() <= 1
    assert (labels[distances.argmin(axis=1)] == labels).all()
    assert all(coordinates[labels == label].std(axis=0).max() > 0.01 for label in model.classes)


def test_embed_mislabeled_example_lies_near_true_class():
    samples = [make_crop(color, seed) for color in ("red", "blue") for seed in range(8)]
    model = train_model([*samples, make_crop("red", 50, "blue", name="stray")])
    coordinates, files = embed(model, 2), np.array([example.file for example in model.examples])
    red, blue = (coordinates[np.char.startswith(files, c)].mean(axis=0) for c in ("red", "blue"))
    mislabeled = coordinates[files == "stray"]
    assert np.linalg.norm(mislabeled - red) < np.linalg.norm(mislabeled - blue)


def test_embed_two_examples_are_far_apart():
    coordinates = embed(train_model([make_crop("red", 0), make_crop("blue", 0)]))
    assert coordinates.shape == (2, 3) and np.linalg.norm(coordinates[0] - coordinates[1]) > 1


def test_sample_balanced_small_class_is_fully_retained():
    class_views = np.repeat([0, 1, 2], [500, 3, 100])
    assert np.bincount(class_views[sample_balanced(class_views, 43)]).tolist() == [20, 3, 20]
