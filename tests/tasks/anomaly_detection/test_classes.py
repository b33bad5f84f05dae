"""The choice of the normal classes."""

import numpy as np
import pytest

import sightword
from sightword import Example
from sightword.runtime.errors import ModelError, UsageError


def make_image(seed):
    return np.random.default_rng(seed).integers(256, size=(24, 24, 3), dtype=np.uint8)


def train_classes(names, box=None, **settings):
    examples = [Example(make_image(seed), name, box=box) for seed, name in enumerate(names)]
    return sightword.train(examples, "phase", **settings)


@pytest.mark.parametrize(
    ("names", "normal", "expected"),
    [
        (["normal", "abnormal"], "", ["normal"]),
        (["OK", "NG", "kratzer"], "", ["OK"]),
        (["pass", "good", "defect"], "", ["good", "pass"]),
        (["cloth"], "", ["cloth"]),
        (["cloth", "flawed"], "", ["cloth"]),
        (["heil", "kratzer"], "Heil", ["heil"]),
        (["a", "b", "c"], "a, b", ["a", "b"]),
    ],
)
def test_normal_classes_follow_names_and_setting(names, normal, expected):
    model = train_classes(names, normal=normal)
    assert (model.normal_classes, model.is_for_inspection) == (expected, True)


@pytest.mark.parametrize(
    ("names", "box"),
    [
        (["heil", "kratzer"], None),
        (["a", "b", "defect"], None),
        (["scratches", "defect"], None),
        (["flawed"], None),
        (["kratzer"], (2, 2, 20, 20)),
    ],
)
def test_inspect_with_ambiguous_names_raises_model_error(names, box):
    with pytest.raises(ModelError, match="normal=CLASS"):
        train_classes(names, box).inspect(make_image(9))


def test_train_with_unknown_normal_class_raises_usage_error():
    with pytest.raises(UsageError, match="among the classes a, b, got 'c'"):
        train_classes(["a", "b"], normal="c")


def test_teach_ambiguous_class_keeps_table_until_normal_is_set():
    model = train_classes(["cloth", "cloth"])
    expected = model.inspect(make_image(9)).score
    model = model.teach([Example(make_image(5), "kratzer")])
    assert model.normal_classes == []
    assert model.with_settings(normal="cloth").inspect(make_image(9)).score == pytest.approx(
        expected
    )
