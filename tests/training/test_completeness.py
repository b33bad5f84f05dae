"""The decision whether images are fully annotated, on scenes whose objects are all known."""

import logging

import cv2
import numpy as np
import pytest
from counting_scenes import ORANGE, RED, make_dataset, make_sample, make_scene

from sightword.datasets import Annotation, Dataset
from sightword.images.geometry import Region
from sightword.methods import create_method
from sightword.training.trainer import Trainer

SCENES = [make_scene(seed) for seed in range(3)]


def build_training_set(dataset, method="words", **settings):
    settings |= {"initial_words": 50} if method == "words" else {}
    return Trainer(create_method(method, settings, 0), {}).build_training_set(dataset)


def list_decisions(dataset, **settings):
    return [record.is_fully_annotated for record in build_training_set(dataset, **settings).images]


@pytest.mark.parametrize(("box_count", "expected"), [(1, False), (5, False), (None, True)])
def test_decision_follows_box_count_and_is_logged(box_count, expected, caplog):
    dataset = make_dataset(SCENES[:2], lambda scene: scene.make_boxes(count=box_count))
    with caplog.at_level(logging.INFO, "sightword"):
        assert list_decisions(dataset) == [expected] * 2
    assert f"{'Fully' if expected else 'Partly'} labelled images: 2 of 2" in caplog.text


def test_decision_with_mixed_images_is_made_for_each():
    counts = (None, 3, 3)
    samples = [make_sample(s, s.make_boxes(count=n)) for s, n in zip(SCENES, counts, strict=True)]
    assert list_decisions(Dataset(samples)) == [True, False, False]


def test_decision_with_lookalikes_left_out_is_complete(method):
    scenes = [make_scene(seed, (RED, ORANGE, ORANGE, ORANGE, ORANGE)) for seed in range(2)]
    dataset = make_dataset(scenes, lambda scene: scene.make_boxes())
    assert list_decisions(dataset, method=method) == [True, True]


def test_decision_with_defects_on_regular_pattern_is_complete(backbone):
    """A template of notches matches the edges of all lines, but those have no notch."""
    samples = []
    for seed in range(2):
        rng, scene, notches = np.random.default_rng(seed), make_scene(seed), []
        scene.pixels[:] = 255
        for y in range(20, 264, 42):
            cv2.line(scene.pixels, (int(rng.integers(30)), y), (264, y), (0, 0, 0), 15)
            if y in (62, 146):
                center = np.array([rng.integers(60, 230), y + rng.choice([-8, 8])])
                cv2.circle(scene.pixels, center.tolist(), 7, (255, 255, 255), -1)
                notches.append(Annotation("notch", Region.from_box([center - 16, center + 16])))
        samples.append(make_sample(scene, notches))
    assert list_decisions(Dataset(samples), method="deep") == [True, True]


def test_setting_or_explicit_flag_overrides_decision():
    def annotate_few(scene):
        return scene.make_boxes(count=3)

    implied = make_dataset(SCENES[:1], annotate_few)
    unflagged = make_dataset(SCENES[:1], annotate_few, is_fully_annotated=False)
    explicit = make_dataset(SCENES[:1], annotate_few, is_completeness_explicit=True)
    complete = make_dataset(SCENES[:1], lambda scene: scene.make_boxes())
    assert list_decisions(implied, annotations="complete") == [True]
    assert list_decisions(unflagged, annotations="complete") == [True]
    assert list_decisions(explicit) == [True]
    assert list_decisions(complete, annotations="partial") == [False]


def test_inferred_background_excludes_unannotated_objects():
    scene = SCENES[0]
    dataset = make_dataset([scene], lambda scene: scene.make_boxes(count=4))
    region = build_training_set(dataset).images[0].inferred_background.region
    is_background = region.rasterize((0, 0, *scene.pixels.shape[1::-1]))
    is_disc = scene.pixels[..., 1] < 90
    assert is_background[is_disc].mean() < 0.03 and is_background[~is_disc].mean() > 0.3


def test_sparse_annotations_taught_again_change_nothing():
    dataset = make_dataset(SCENES[:1], lambda scene: scene.make_boxes(count=4))
    base = build_training_set(dataset)
    assert Trainer(base, {}).build_training_set(dataset) is base
