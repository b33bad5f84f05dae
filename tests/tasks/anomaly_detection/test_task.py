"""Anomaly detection, on synthetic cloth with anomalies at known positions."""

from functools import cache

import cv2
import numpy as np
import pytest
import scenes

import sightword
from sightword import Example
from sightword.runtime.errors import ModelError, UsageError
from sightword.storage.container import read_container
from sightword.tasks.anomaly_detection import training_data
from sightword.tasks.anomaly_detection.synthetic_anomalies import paste_anomalies
from sightword.tasks.anomaly_detection.task import AnomalyDetectionTask

BOX = (56, 24, 80, 48)


def make_cloth(seed, anomaly=None, box=BOX):
    rng, (y, x) = np.random.default_rng(seed), np.indices((80, 112))
    weave = 30 * np.sin((x + rng.uniform(0, 8)) * np.pi / 4) + rng.normal(0, 4, x.shape)
    pixels = (weave[..., None] + (150, 130, 100)).astype(np.uint8)
    window = np.s_[box[1] : box[3], box[0] : box[2]]
    if anomaly == "hole":
        pixels[window] = 20
    elif anomaly == "patch":
        pixels[window] = np.where(y[window][..., None] // 3 % 2, (40, 60, 200), 230)
    return pixels


def make_normal_examples(seeds, label="good"):
    return [Example(make_cloth(seed), label) for seed in seeds]


@pytest.fixture(scope="module")
def get_cloth_model(train_model):
    return cache(lambda method: train_model(make_normal_examples(range(8)), method))


def test_inspect_anomalous_image_locates_anomaly(method, get_cloth_model):
    result = get_cloth_model(method).inspect(make_cloth(50, "patch"))
    assert result.flawed and result.score > result.threshold > 1
    assert result.heatmap.shape == (80, 112)
    y, x = np.unravel_index(result.heatmap.argmax(), result.heatmap.shape)
    assert BOX[0] - 4 <= x < BOX[2] + 4 and BOX[1] - 4 <= y < BOX[3] + 4
    assert scenes.compute_reference_iou(result.regions[0].box, BOX) > 0.2
    assert result.regions[0].label is None


def test_inspect_normal_images_are_rarely_flagged(method, get_cloth_model):
    results = [get_cloth_model(method).inspect(make_cloth(seed)) for seed in range(100, 110)]
    assert sum(result.flawed for result in results) <= 2
    assert all(bool(result.regions) == result.flawed for result in results)


@pytest.mark.parametrize("rate", [0, 1, 5, float("nan")])
def test_inspect_rate_out_of_range_raises_usage_error(get_cloth_model, rate):
    with pytest.raises(UsageError, match="false_alarms must be between 0 and 1"):
        get_cloth_model("phase").inspect(make_cloth(0), rate)


def test_inspect_after_teach_and_reload_matches_single_run(get_cloth_model, train_model, tmp_path):
    train_model(make_normal_examples(range(5, 8)), "phase").teach(
        make_normal_examples(range(5))
    ).save(tmp_path / "m")
    models = get_cloth_model("phase"), sightword.load(tmp_path / "m")
    single_run, incremental = (model.inspect(make_cloth(50, "hole")) for model in models)
    assert incremental.threshold == pytest.approx(single_run.threshold, rel=1e-3)
    np.testing.assert_allclose(incremental.heatmap, single_run.heatmap, rtol=1e-2)


@pytest.mark.parametrize("max_patches", [50_000, 3000])
def test_teach_false_positive_with_dedicated_table_suppresses_it(
    train_model, monkeypatch, max_patches
):
    monkeypatch.setattr(training_data, "_MAX_PATCHES", max_patches)
    monkeypatch.setattr(training_data, "_RANDOM_PATCHES", max_patches // 3)
    model, false_positive = (
        train_model(make_normal_examples(range(24)), "phase"),
        make_cloth(50, "patch"),
    )
    assert model.inspect(false_positive).flawed
    model = model.teach([Example(false_positive, "good")])
    table = model.get_task(AnomalyDetectionTask).table
    assert (~table["pasted"] & ~table["block"]).sum() <= max_patches
    assert not model.inspect(false_positive).flawed


@pytest.mark.parametrize("dataset_name", ["crops", "boxes", "format-1"])
def test_teach_false_positive_with_fallback_table_suppresses_it(
    trained_model, dataset_name, model_fixture_directory
):
    path = model_fixture_directory / "format-1-phase.sightword"
    model = (
        sightword.load(path) if dataset_name == "format-1" else trained_model("phase", dataset_name)
    )
    model = model.with_settings(normal=model.classes)
    image = scenes.make_scene(0, ["disc", "cross"], (170, 84))[0].copy()
    image[20:48, 70:98] = np.where(np.indices((28, 28))[0][..., None] // 3 % 2, (250, 0, 250), 0)
    assert model.inspect(image).flawed
    model = model.teach([Example(image, "disc")]).teach(
        [Example(scenes.make_crop("cross", 77), "cross")]
    )
    assert not model.inspect(image).flawed


def test_paste_anomalies_outside_alpha_changes_nothing():
    for seed, shape in enumerate([(80, 112, 3), (14, 14, 3), (14, 560, 6)] * 5):
        rng = np.random.default_rng(seed)
        image = rng.integers(256, size=shape, dtype=np.uint8)
        modified, maps = paste_anomalies(image, rng)
        is_changed = (modified != image).any(axis=2)
        assert is_changed.any()
        assert not is_changed[sum(alpha for alpha, _ in maps) == 0].any()


def test_single_class_model_saves_no_detector_until_second_class(train_model, tmp_path):
    discs, crosses = (
        [Example(scenes.make_crop(k, n), k) for n in range(4)] for k in ("disc", "cross")
    )
    train_model(discs, "phase").save(tmp_path / "m")
    assert not read_container(tmp_path / "m")[0]["tasks"]["detection"]["heads"]
    model = sightword.load(tmp_path / "m").teach(crosses)
    detections = model.detect(scenes.make_scene(0, ["disc", "cross"], (170, 84))[0], threshold=0)
    assert {item.label for item in detections} == {"disc", "cross"}


@pytest.mark.parametrize("region", [{}, {"box": (16, 32, 40, 56)}])
def test_annotated_anomalies_raise_scores_and_label_regions(get_cloth_model, region):
    anomaly_classes, baseline = ("hole", "patch"), get_cloth_model("phase")
    model = baseline.teach(
        [Example(make_cloth(60, k, (16, 32, 40, 56)), k, **region) for k in anomaly_classes]
    )
    for name in anomaly_classes:
        before, after = (item.inspect(make_cloth(50, name)) for item in (baseline, model))
        assert after.score / after.threshold > before.score / before.threshold
        assert after.regions[0].label == name


def test_threshold_with_duplicate_images_is_not_lower(train_model):
    images = [cv2.resize(make_cloth(n)[:, : 40 + 9 * n], (112, 80)) for n in range(6)]
    once = train_model([Example(image, "good") for image in images], "phase")
    twice = once.teach([Example(image + 1, "good") for image in images])
    ratios = [(r := model.inspect(make_cloth(50))).score / r.threshold for model in (once, twice)]
    assert ratios[1] == pytest.approx(ratios[0], rel=0.2)


def test_inspect_from_one_training_image_flags_anomaly(method, train_model):
    model = train_model(make_normal_examples([0], "cloth"), method)
    assert model.inspect(make_cloth(50, "patch")).flawed
    assert not model.inspect(make_cloth(0)).flawed


def test_single_class_model_names_but_rejects_segment_and_detect(method, get_cloth_model):
    model = get_cloth_model(method)
    assert (model.name(make_cloth(0)).label, model.info()["classes"]) == ("good", {"good": 8})
    assert model.name(scenes.make_crop("disc", 0)).label is None
    for predict in (model.segment, model.detect):
        with pytest.raises(ModelError, match="second class"):
            predict(make_cloth(0))


@pytest.mark.parametrize("is_format_1", [False, True])
def test_inspect_without_dedicated_table_scores_anomaly_higher(
    method, trained_model, is_format_1, model_fixture_directory
):
    path = model_fixture_directory / f"format-1-{method}.sightword"
    model = sightword.load(path) if is_format_1 else trained_model(method, "boxes")
    model = model if is_format_1 else model.with_settings(normal=model.classes)
    assert not model.get_task(AnomalyDetectionTask).table
    pixels = scenes.make_scene(0, ["disc", "cross"], (170, 84))[0]
    modified = pixels.copy()
    modified[20:60, 60:110] = np.where(
        np.indices((40, 50))[0][..., None] // 3 % 2, (250, 0, 250), 0
    )
    baseline, anomalous = model.inspect(pixels), model.inspect(modified)
    assert anomalous.heatmap[20:60, 60:110].mean() > 1.2 * baseline.heatmap[20:60, 60:110].mean()


def test_format_2_model_reproduces_recorded_scores_and_accepts_teach(model_fixture_directory):
    model = sightword.load(model_fixture_directory / "format-2-inspector.sightword")
    baseline, holed = model.inspect(make_cloth(50)), model.inspect(make_cloth(50, "hole"))
    answers = baseline.score, holed.score, baseline.threshold
    assert answers == pytest.approx((2.4444, 39.052, 2.0465), rel=0.01)
    assert holed.regions[0].label == "hole"
    model = model.teach(make_normal_examples([50]))
    assert not model.inspect(make_cloth(50)).flawed
    assert model.inspect(make_cloth(50, "hole")).regions[0].label == "hole"
