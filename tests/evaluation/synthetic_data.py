"""Small synthetic images of noisy colors, and models trained on them."""

import numpy as np

import sightword
from sightword import Detection
from sightword.datasets import Annotation, Dataset, Sample
from sightword.images.geometry import Region

COLORS = {"red": (200, 40, 40), "green": (40, 180, 60), "blue": (40, 60, 200)}


def make_patch(color, seed, size=(32, 32)):
    noise = np.random.default_rng(seed).normal(0, 12, (size[1], size[0], 3))
    return (COLORS.get(color, color) + noise).clip(0, 255).astype(np.uint8)


def make_sample(pixels, annotations, name="image", **flags):
    return Sample(pixels, name, lambda image: annotations, **flags)


def make_crop(color, seed, label=None, view=None, name=None):
    annotation = Annotation(label or color, Region((0, 0, 32, 32)), view)
    return make_sample(
        make_patch(color, seed), [annotation], name or f"{color}{seed}", is_crop=True
    )


def train_model(samples, method="words"):
    settings = {"initial_words": 24, "words": 24} if method == "words" else {}
    return sightword.train(Dataset(samples), method, **settings)


def train_color_model(**labels):
    return train_model([make_crop(c, seed, labels.get(c)) for c in COLORS for seed in range(6)])


def make_split_image(left, right, seed=0):
    return np.hstack([make_patch(left, seed, (64, 64)), make_patch(right, seed + 1, (64, 64))])


def make_detection(box, label, confidence):
    return Detection(box, label, None, confidence, Region(box).mask())


class StubModel:
    """A proxy for a real model that overrides some of its attributes."""

    def __init__(self, model, **replacements):
        self._model = model
        vars(self).update(replacements)

    def __getattr__(self, name):
        return getattr(self._model, name)
