"""Saving and loading: round trips, released formats, privacy and damaged files."""

import errno
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import scenes
from PIL import Image
from recorded_answers import (
    record_classifications,
    record_detections,
    record_inspections,
    record_predictions,
)
from safetensors.numpy import save_file
from scipy import stats

import sightword
from sightword import Example, storage
from sightword.methods.deep.backbone import get_shared_backbone
from sightword.methods.deep.method import DeepEncoder
from sightword.model import TASK_TYPES
from sightword.runtime.errors import ModelError
from sightword.storage.container import read_container, write_container
from sightword.storage.migrations import migrate_format_1
from sightword.tasks.classification.task import ClassificationTask
from sightword.tasks.segmentation.task import PixelRefiner

FIXTURES = Path(__file__).with_name("fixtures")
NOISE_DRAW_COUNT = 16


@pytest.fixture(scope="module")
def model_bytes(trained_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "shapes.sightword"
    trained_model("words", "crops").save(path)
    return path.read_bytes()


def test_save_and_load_preserves_all_predictions(method, trained_model, tmp_path):
    model, (pixels, objects) = trained_model(method, "masks"), scenes.make_scene(60)
    model.save(tmp_path / "m")
    loaded = sightword.load(tmp_path / "m")
    for _, box, mask in objects:
        assert loaded.name(pixels, box=box) == model.name(pixels, box=box)
        assert loaded.name(pixels, mask=mask) == model.name(pixels, mask=mask)
    assert (loaded.segment(pixels).labels == model.segment(pixels).labels).all()
    assert loaded.detect(pixels, threshold=0) == model.detect(pixels, threshold=0)
    assert loaded.info() == model.info()
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "m").read_bytes()


def test_save_same_data_and_seed_gives_identical_bytes(
    method, train_model, trained_model, tmp_path
):
    trained_model(method, "masks").save(tmp_path / "a")
    train_model(scenes.make_mask_dataset(), method).save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def read_recorded_answers(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def load_without_quantization(path):
    """Load a model whose answers do not depend on the processor: `deep` runs in float32."""
    model = sightword.load(path)
    if model.method == "deep":
        model.training_set.method.encoder.settings["precision"] = "float32"
    return model


def find_differences(actual, expected):
    """Return the kinds of answer that differ by more than float32 rounding can explain."""
    actual_pixels, expected_pixels = (
        np.array(list("".join(record["pixels"]))) for record in (actual, expected)
    )
    is_equal = {
        "names": actual["names"] == expected["names"],
        "similarities": np.allclose(actual["similarities"], expected["similarities"], atol=1e-3),
        "confidences": np.allclose(actual["confidences"], expected["confidences"], atol=5e-3),
        "pixels": np.mean(actual_pixels == expected_pixels) > 0.995,
        "objects": all(
            [label for label, _ in detected] == [label for label, _ in recorded]
            # A coordinate near a half may round to either integer.
            and np.allclose([box for _, box in detected], [box for _, box in recorded], atol=1)
            for detected, recorded in zip(actual["objects"], expected["objects"], strict=True)
        ),
    }
    return [key for key, equal in is_equal.items() if not equal]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.slow
def test_load_released_format_gives_recorded_answers(method, version, tmp_path):
    name = f"format-{version}-{method}"
    expected = read_recorded_answers(f"{name}-float32" if method == "deep" else name)
    sightword.load(FIXTURES / f"{name}.sightword").save(tmp_path / "resaved")
    for path, file_format in (FIXTURES / f"{name}.sightword", version), (tmp_path / "resaved", 4):
        model = load_without_quantization(path)
        assert model.info()["format"] == file_format
        assert find_differences(record_predictions(model), expected) == []


@pytest.mark.parametrize(("version", "engine"), [(1, "legacy"), (2, "legacy"), (3, "graph")])
def test_int8_recorded_answers_lie_within_rounding_noise(backbone, monkeypatch, version, engine):
    """Processors differ in the last bit of float32 sums. Rounding activations to int8 amplifies
    that into an independent draw of the quantization noise, and so does a last-bit change of the
    input here. The answers recorded on another processor must be one more such draw.
    """
    network = get_shared_backbone("dinov2-small", "int8", "", engine)
    monkeypatch.setattr(DeepEncoder, "backbone", network)
    get_positions, rng = network._get_positions, np.random.default_rng(0)

    def get_perturbed_positions(rows, columns):
        positions = get_positions(rows, columns)
        return (positions + rng.normal(0, 1e-7, positions.shape)).astype(np.float32)

    monkeypatch.setattr(network, "_get_positions", get_perturbed_positions)
    path = FIXTURES / f"format-{version}-deep.sightword"
    draws = [record_classifications(sightword.load(path)) for _ in range(NOISE_DRAW_COUNT)]
    recorded = read_recorded_answers(path.stem)
    for key in ("similarities", "confidences"):
        values = np.array([draw[key] for draw in draws])
        # The prediction interval of one more draw, at 1 in 100,000 for each answer.
        radius = stats.t.isf(0.5e-5, len(values) - 1) * np.sqrt(1 + 1 / len(values))
        errors = np.abs(recorded[key] - values.mean(axis=0))
        assert (errors <= radius * values.std(axis=0, ddof=1) + 1e-3).all()


def test_load_format_4_gives_recorded_answers(backbone):
    model = load_without_quantization(FIXTURES / "format-4-deep.sightword")
    expected = read_recorded_answers("format-4-deep-float32")
    assert find_differences(record_predictions(model), expected) == []


@pytest.mark.parametrize(
    ("name", "record", "tolerances"),
    [
        ("format-4-counter", record_detections, {"atol": [1, 1, 1, 1, 5e-3]}),
        ("format-4-inspector", record_inspections, {"rtol": 5e-3}),
    ],
)
def test_load_exemplar_or_anomaly_head_gives_recorded_answers(name, record, tolerances):
    actual = record(sightword.load(FIXTURES / f"{name}.sightword"))
    expected = read_recorded_answers(name)
    assert len(actual) == len(expected) > 0
    assert np.allclose(actual, expected, **tolerances)


def test_load_format_3_keeps_pixel_network():
    assert (
        sightword.load(FIXTURES / "format-3-phase.sightword")
        .get_task(PixelRefiner)
        .get_head("network")
    )


def test_recorded_answers_changed_descriptors_are_detected(backbone, monkeypatch):
    monkeypatch.setattr("sightword.methods.deep.method._BACKGROUND_WEIGHT", 0)
    model = load_without_quantization(FIXTURES / "format-1-deep.sightword")
    expected = read_recorded_answers("format-1-deep-float32")
    assert "similarities" in find_differences(record_predictions(model), expected)


@pytest.mark.slow
def test_teach_format_1_model_replaces_annotation(method):
    model = sightword.load(FIXTURES / f"format-1-{method}.sightword")
    pixels, objects = scenes.make_scene(0, ["disc", "cross"], (170, 84))
    [mask] = [mask for shape, _, mask in objects if shape == "disc"]
    before = model.info()["classes"]
    corrected = model.teach([Example(pixels, "ball", mask=mask)])
    after = {"disc": 0} | corrected.info()["classes"]
    assert after == before | {"ball": 1, "disc": before["disc"] - 1}
    assert "cross" in {detection.label for detection in corrected.detect(pixels)}
    assert corrected.segment(pixels).areas()["cross"] > 1000


def test_save_default_settings_stores_no_pixels_or_absolute_path(method, train_model, tmp_path):
    pixels, objects = scenes.make_scene(0)
    Image.fromarray(pixels).save(image_path := tmp_path / "photo.png")
    examples = [Example(image_path, shape, mask=mask) for shape, _, mask in objects]
    train_model([*examples, *scenes.make_crop_examples(1)], method).save(tmp_path / "m")
    metadata, groups = read_container(tmp_path / "m")
    assert "photo.png" in metadata["labels"]["file"]
    assert tmp_path.name not in json.dumps(metadata)
    # Pixels would be unsigned bytes. The only such arrays are outlines and 128-bit hashes.
    uint8_shapes = {
        key: array.shape
        for members in groups.values()
        for key, array in members.items()
        if array.dtype == np.uint8 and array.size and key != "outline"
    }
    assert uint8_shapes == {"likeness": (6, 16)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"descriptor_version": 9}, "version 9 of the deep descriptors"),
        ({"pretrained": {"backbone": "facebook/dinov2-small", "revision": "abc"}}, "at abc"),
        ({"tasks": {"naming": {"version": 9, "heads": []}}}, "version 9 of the task naming"),
    ],
)
def test_load_incompatible_component_raises_model_error(tmp_path, change, cause):
    metadata, groups = migrate_format_1(*read_container(FIXTURES / "format-1-deep.sightword"))
    write_container(tmp_path / "m", metadata | change, groups)
    with pytest.raises(ModelError, match=cause):
        sightword.load(tmp_path / "m")


@pytest.mark.slow
def test_load_format_1_supports_all_tasks_and_teach(method):
    """The fixtures were saved from `scenes` by the first release. Never write them again."""
    model = sightword.load(FIXTURES / f"format-1-{method}.sightword")
    pixels, objects = scenes.make_scene(0, ["disc", "cross"], (170, 84))
    retrained = model.teach(scenes.make_crop_examples(1, ["star"]))
    for version in (model, retrained):
        result, detections = version.segment(pixels), version.detect(pixels, threshold=0)
        for shape, box, mask in objects:
            assert version.name(pixels, box=box).label == shape
            assert np.mean(result.labels[mask] == result.classes.index(shape)) > 0.8
        assert {best.label for best in detections[:2]} == {"disc", "cross"}
    assert all(example.thumbnail for example in model.examples)


@pytest.mark.parametrize("seed", range(30))
def test_load_truncated_or_corrupted_file_raises_model_error(model_bytes, tmp_path, seed):
    rng, content = np.random.default_rng(seed), bytearray(model_bytes)
    position = int(np.exp(rng.uniform(0, np.log(len(content)))))
    if seed % 2:
        del content[position:]
    else:
        content[position] ^= 0x55
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(ModelError, match=str(tmp_path / "m")):
        sightword.load(tmp_path / "m")


def test_load_foreign_file_raises_model_error(tmp_path):
    save_file({"weights": np.zeros(3)}, tmp_path / "tensors")
    (tmp_path / "pickled").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "empty").touch()
    for name in ("tensors", "pickled", "empty"):
        with pytest.raises(ModelError, match="not a Sightword model"):
            sightword.load(tmp_path / name)
    with pytest.raises(ModelError, match="no such file"):
        sightword.load(tmp_path / "missing")


def test_load_newer_format_requests_upgrade(trained_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        trained_model("words", "crops").save(tmp_path / "m")
    with pytest.raises(ModelError, match="upgrade"):
        sightword.load(tmp_path / "m")


def test_save_full_disk_leaves_only_old_file(trained_model, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "m").write_bytes(b"the old model")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        trained_model("words", "crops").save(tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the old model"]


def test_fingerprint_depends_on_fixed_scale_and_survives_saving(tmp_path):
    model = sightword.load(FIXTURES / "format-3-words.sightword")
    model.save(tmp_path / "m")
    assert sightword.load(tmp_path / "m").fingerprint == model.fingerprint
    variants = model, model.with_resize_factor(1.0), model.with_resize_factor(0.5)
    assert len({variant.fingerprint for variant in variants}) == 3
    variants[2].save(tmp_path / "m")
    loaded, pixels = sightword.load(tmp_path / "m"), scenes.make_scene(101)[0]
    assert loaded.fingerprint == variants[2].fingerprint
    assert loaded.segment(pixels).scale == variants[2].segment(pixels).scale
    assert loaded.segment(pixels).scale != model.segment(pixels).scale


def test_with_settings_keeps_unaffected_heads_and_fixed_scale():
    model = sightword.load(FIXTURES / "format-3-words.sightword").with_resize_factor(0.5)
    changed = model.with_settings(classifier="knn")
    for task_type in TASK_TYPES:
        expected = model.get_task(task_type).fitted_heads
        assert expected or not task_type.head_names
        if task_type is ClassificationTask:
            expected = {}
        assert changed.get_task(task_type).fitted_heads.keys() == expected.keys()
    assert changed.estimate_resize_factor(scenes.make_scene(101)[0]) == 0.5
    assert model.with_settings(thumbnails=False).get_task(ClassificationTask).fitted_heads
