"""Cross-validation and the selection of methods and settings."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

import sightword
from sightword import Example
from sightword.runtime.errors import DataError, ModelError, UsageError
from sightword.tuning import ScoredTrial, Trial, assign_folds, cross_validate, select_trial, tune


def make_texture(seed):
    return np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)


def make_image(pattern, seed, color=(1, 1, 1)):
    """Draw a class's pattern, with enough noise that no two images are near-duplicates."""
    pixels = (0.7 * make_texture(pattern) + 0.3 * make_texture(1000 + seed)) * color
    return cv2.resize(pixels.astype(np.uint8), (48, 48), interpolation=cv2.INTER_CUBIC)


def make_examples(count=6, classes=3):
    return [
        Example(make_image(c, c * 50 + i), f"c{c}") for c in range(classes) for i in range(count)
    ]


def write_dataset(root, directories):
    for directory_index, directory in enumerate(directories):
        (root / directory).mkdir(parents=True)
        for index in range(3):
            pixels = make_image(ord(directory[0]), 10 * directory_index + index)
            Image.fromarray(pixels).save(root / directory / f"{index}.png")
    return root


def test_cross_validate_single_image_class_is_excluded_from_its_fold():
    images = [np.hstack([make_image(0, seed), make_image(1, seed + 9)]) for seed in range(3)]
    left, right = (0, 0, 48, 48), (48, 0, 96, 48)
    data = [Example(p, name, box=box) for p in images for name, box in (("a", left), ("b", right))]
    # Nearly the same pixels as the first image's "a", and therefore its nearest neighbor.
    model = sightword.train([*data, Example(images[0], "rare", box=(0, 0, 48, 47))], "phase")
    predictions = dict(zip(model.examples, cross_validate(model).tolist(), strict=True))
    assert all(index == {"a": 0, "b": 1, "rare": -1}[e.label] for e, index in predictions.items())


def test_tune_tied_scores_select_defaults():
    tuning = tune(make_examples(), "phase")
    assert tuning.best == tuning.default == tuning.trials[0]
    assert tuning.best.accuracy == 1 and (tuning.folds, tuning.held_out) == (5, 18)
    assert tuning.model.settings == sightword.train(make_examples(), "phase").settings
    assert len({str(trial.settings) for trial in tuning.trials}) == len(tuning.trials) > 180
    assert json.loads(json.dumps(tuning.to_dict(), allow_nan=False))["best"]["method"] == "phase"


def test_tune_fixed_settings_are_preserved_and_significant_gain_is_selected():
    # Without supervision, the default of one dimension cannot separate two multimodal classes.
    data = [Example(make_image(i % 8, i), f"c{i % 2}") for i in range(64)]
    tuning = tune(data, "phase", alpha="0", K=5, phase="both")
    assert {(t.settings["alpha"], t.settings["K"], t.settings["phase"]) for t in tuning.trials} == {
        (0, 5, "both")
    }
    assert tuning.best.f_measure > tuning.default.f_measure + 0.1
    assert tuning.model.settings == tuning.best.settings


def test_select_trial_insignificant_or_single_image_gain_is_rejected():
    def make_trial(*correct_counts):
        return ScoredTrial(
            Trial("phase", {}, 0, sum(correct_counts) / 100), np.array(correct_counts)
        )

    default, significant = make_trial(0, 0, 0, 0, 0, 0, 1), make_trial(1, 1, 1, 1, 1, 1, 1)
    insignificant, single_image = make_trial(1, 1, 0, 0, 0, 0, 0), make_trial(50, 0, 0, 0, 0, 0, 1)
    assert select_trial([default, insignificant, single_image]) is default
    assert select_trial([default, insignificant, significant, single_image]) is significant


def test_cross_validate_near_duplicates_do_not_leak_between_folds():
    # The labels are arbitrary, so only leakage between folds could predict them.
    data = [
        Example(make_image(scene, scene) // 2 + shot, f"c{scene % 4}")
        for scene in range(40)
        for shot in range(3)
    ]
    model = sightword.train(data, "phase")
    predicted = [model.clusters[index][0] for index in cross_validate(model)]
    assert np.mean([a == e.label for a, e in zip(predicted, model.examples, strict=True)]) < 0.5


def test_assign_folds_regions_of_one_image_stay_together():
    images = [
        np.hstack([make_image(0, i), make_image(1, 50 + i), make_image(0, 99 + i)])
        for i in range(7)
    ]
    data = [
        Example(image, label, box=(48 * index, 0, 48 * index + 48, 48))
        for image in images
        for index, label in enumerate("aba")
    ]
    model = sightword.train(data, "phase")
    sources = np.array([example.image.digest for example in model.examples])
    folds = assign_folds(model).folds
    assert len(folds) == 5
    assert not any(set(sources[train]) & set(sources[validation]) for train, validation in folds)


def test_tune_single_image_class_is_trained_but_not_validated(caplog):
    tuning = tune([*make_examples(), Example(make_image(9, 9), "rare")], "phase", K=5, alpha=1)
    assert "Not tested" in caplog.text and "rare" in caplog.text
    untested = [e.label == "rare" for e in tuning.model.examples]
    assert (cross_validate(tuning.model) == -1).tolist() == untested


def test_tune_no_possible_fold_raises_data_error(tmp_path):
    with pytest.raises(DataError, match="only one photo"):
        tune(make_examples(count=1), "phase")
    assert (cross_validate(sightword.train(make_examples(count=1), "phase")) == -1).all()
    with pytest.raises(DataError, match="only one folder"):
        tune(write_dataset(tmp_path, ["a", "b"]), "phase", group_by="folder")


def test_tune_group_by_directory_holds_out_entire_directories(tmp_path):
    root = write_dataset(
        tmp_path, [f"{label}/{day}" for label in "ab" for day in ("mon", "tue", "wed")]
    )
    tuning = tune(root, "phase", group_by="folder", K=5)
    assert tuning.held_out == 18 and tuning.best.accuracy == tuning.best.f_measure == 1
    assignment = assign_folds(tuning.model, by_directory=True)
    assert not any(
        set(assignment.class_view_ids[k]) & set(assignment.class_view_ids[validation])
        for k, validation in assignment.folds
    )


@pytest.mark.slow
def test_tune_auto_missing_weights_selects_best_remaining_method(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("SIGHTWORD_CACHE", str(tmp_path))
    tints = {"red": (1, 0.4, 0.4), "blue": (0.4, 0.4, 1)}
    colors = [Example(make_image(i, i, tints[t]), t) for i, t in enumerate([*tints] * 12)]
    shapes = [
        Example(np.roll(make_image(0, i), 12 * (i % 4), axis=1), f"c{i % 4}") for i in range(40)
    ]
    for data, expected in ((colors, "words"), (shapes, "phase")):
        tuning = tune(data, "auto", weights=tmp_path, initial_words=4, words=4, K=5, alpha=1)
        assert tuning.model.method == tuning.best.method == expected
        assert list(tuning.by_method) == ["words", "phase"] and list(tuning.skipped) == ["deep"]
    assert "without method deep" in caplog.text
    with pytest.raises(ModelError):
        tune(colors, "deep", weights=tmp_path)


def test_tune_auto_tied_methods_select_default_method(backbone):
    colors = {"red": (1, 0.1, 0.1), "blue": (0.1, 0.1, 1)}
    data = [Example(make_image(i % 2, i, colors[c]), c) for i, c in enumerate([*colors] * 3)]
    tuning = tune(data, "auto", initial_words=4, K=5, alpha=1)
    assert list(tuning.by_method) == ["deep", "words", "phase"]
    assert tuning.model.method == "deep"


@pytest.mark.parametrize(
    "call",
    [{"method": "best"}, {"group_by": "day"}, {"color": 1}, {"K": 0}, {"method": "words", "K": 5}],
)
def test_tune_invalid_arguments_raise_before_reading_data(call):
    with pytest.raises(UsageError):
        tune("missing-directory", **call)
