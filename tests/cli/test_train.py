"""`train`, `teach` and `tune`."""

import errno
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from cli_fixtures import WORDS_OPTIONS, write_image
from datasets.data_files import write_file
from PIL import Image

import sightword

STRIPE_COLORS = [(60, 150, 60), (220, 50, 40), (40, 60, 220), (240, 230, 60)]
STRIPE_WIDTH = 64


def write_striped_dataset(root, values, colors, names=()):
    """Write two images of vertical stripes, and masks with one of `values` per stripe."""
    stripes = np.repeat(np.arange(len(values)), STRIPE_WIDTH) * np.ones((STRIPE_WIDTH, 1), int)
    for seed in range(2):
        noise = np.random.default_rng(seed).normal(0, 4, (*stripes.shape, 3))
        pixels = (np.array(colors)[stripes] + noise).clip(0, 255).astype(np.uint8)
        write_file(Path(root, f"images/{seed}.png"), pixels)
        write_file(Path(root, f"masks/{seed}.png"), np.array(values, np.uint16)[stripes])
    if names:
        write_file(Path(root, "classes.txt"), "\n".join(names))


def read_stripe_values(mask, mode=None):
    with Image.open(mask) as image:
        values = np.asarray(image.convert(mode) if mode else image)
    return values[STRIPE_WIDTH // 2, STRIPE_WIDTH // 2 :: STRIPE_WIDTH].tolist()


@pytest.mark.slow
def test_train_saves_same_model_as_api(run_cli, crop_dataset, model_file):
    result = run_cli("train", crop_dataset, "-o", "new/m", *WORDS_OPTIONS)
    assert result.status == 0
    assert Path("new/m").read_bytes() == model_file.read_bytes()
    assert result.stdout.splitlines()[1].split() == ["background", "6"]
    assert "Read 18 images" in result.stderr
    assert "sightword name new/m" in result.stderr


@pytest.mark.slow
def test_train_and_evaluate_split_dataset_use_own_splits(run_cli, crop_dataset):
    shutil.copytree(crop_dataset, "data/train")
    write_image("data/test/stripes/a.png")
    write_image("data/test/checks/b.png", "checks")
    write_image("data/test/checks/mislabelled.png", "stripes", seed=98)
    trained = run_cli("train", "data", "-o", "m", *WORDS_OPTIONS, "--json")
    assert trained.json["regions"] == 18
    assert "train part" in trained.stderr
    evaluated = run_cli("evaluate", "m", "data", "--json", "--report", "report.html")
    assert (evaluated.status, evaluated.json["accuracy"]) == (0, pytest.approx(2 / 3, abs=1e-3))
    assert "test part" in evaluated.stderr
    assert "mislabelled.png" in Path("report.html").read_text()
    assert "66.7%" in run_cli("evaluate", "m", "data").stdout


@pytest.mark.slow
def test_teach_new_class_updates_model_or_writes_copy(run_cli):
    write_image("more/mixed/a.png", "scene")
    before = Path("m").read_bytes()
    assert "New classes: mixed" in run_cli("teach", "m", "more", "-o", "copy").stderr
    assert Path("m").read_bytes() == before
    assert run_cli("teach", "m", "more").status == 0
    assert sightword.load("m").classes == sightword.load("copy").classes
    assert "mixed" in sightword.load("m").classes


@pytest.mark.parametrize(
    "command", [("train", "data", "-o", "m", *WORDS_OPTIONS), ("teach", "m", "data")]
)
def test_train_bad_data_leaves_model_unchanged(run_cli, crop_dataset, model_file, command):
    shutil.copytree(crop_dataset, "data")
    Path("data/checks/bad.jpg").write_text("not an image")
    run_cli(*command).assert_error(1, "bad.jpg")
    assert Path("m").read_bytes() == model_file.read_bytes()


@pytest.mark.slow
def test_train_disk_full_leaves_model_unchanged(run_cli, crop_dataset, model_file, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    run_cli("train", crop_dataset, "-o", "m", *WORDS_OPTIONS, "--seed", 1).assert_error(
        1, "m: No space left"
    )
    assert Path("m").read_bytes() == model_file.read_bytes()
    assert [path.name for path in Path().iterdir()] == ["m"]


def test_train_out_of_memory_prints_one_line(run_cli, crop_dataset, monkeypatch):
    def raise_memory_error(*_, **__):
        raise MemoryError

    monkeypatch.setattr("sightword.trainer.train", raise_memory_error)
    run_cli("train", crop_dataset, "-o", "m").assert_error(1, "memory")


@pytest.mark.parametrize("command", [("train", "no-data"), ("teach", "m", "x"), ("tune", "x")])
def test_train_output_not_a_model_is_rejected_before_reading_data(run_cli, command):
    before = write_image("holiday.jpg").read_bytes()
    run_cli(*command, "-o", "holiday.jpg").assert_error(2, "holiday.jpg", "not a Sightword model")
    run_cli(*command, "-o", "holiday.jpg/m").assert_error(2, "is not a directory")
    run_cli(*command, "-o", ".").assert_error(2, "got a directory")
    assert Path("holiday.jpg").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("--method", "magic"), "unknown method"),
        (("--set", "penalti=1"), "did you mean penalty"),
        (("--set", "penalty"), "KEY=VALUE"),
        (("--set", "penalty=lots"), "must be a number"),
        (("--set", "seed=1"), "no setting"),
        (("--seed", "-1"), "seed"),
        (("--colour",), "--colour"),
    ],
)
@pytest.mark.parametrize("command", ["train", "tune"])
def test_train_invalid_arguments_exit_with_usage_error(
    run_cli, crop_dataset, command, arguments, expected_text
):
    run_cli(command, crop_dataset, "-o", "new", "--method", "words", *arguments).assert_error(
        2, expected_text
    )
    assert not Path("new").exists()


@pytest.mark.slow
def test_tune_output_saves_best_model(run_cli, crop_dataset):
    result = run_cli(
        "tune", crop_dataset, *WORDS_OPTIONS, "-o", "best", "--json", "--report", "tuning.html"
    )
    assert result.status == 0
    assert sightword.load("best").settings == result.json["best"]["settings"]
    assert Path("tuning.html").stat().st_size
    table = run_cli("tune", crop_dataset, *WORDS_OPTIONS)
    assert table.stdout.splitlines()[1].split()[:3] == ["chosen", "words", "100.0%"]
    assert "--set initial_words=16" in table.stderr


@pytest.mark.parametrize("values", [[0, 1, 2, 10], [0, 300, 20, 6000]])
@pytest.mark.slow
def test_segment_masks_use_training_class_ids(run_cli, short_training, values):
    write_striped_dataset("data", values, STRIPE_COLORS)
    run_cli("train", "data", "-o", "m", *WORDS_OPTIONS)
    assert run_cli("segment", "m", "data/images", "-o", "out").status == 0
    assert read_stripe_values("out/masks/0.png") == values
    assert set(run_cli("info", "out", "--json").json["classes"]) == set(map(str, values))


@pytest.mark.slow
def test_teach_new_class_keeps_existing_ids_and_colors(run_cli, short_training):
    write_striped_dataset("first", [0, 1], STRIPE_COLORS, ["background", "red"])
    write_striped_dataset("more", [0, 1], STRIPE_COLORS[::2], ["background", "blue"])
    write_striped_dataset("all", [0, 1, 2], STRIPE_COLORS)
    run_cli("train", "first", "-o", "m", *WORDS_OPTIONS)
    run_cli("segment", "m", "first/images", "-o", "before")
    assert run_cli("teach", "m", "more").status == 0
    run_cli("segment", "m", "all/images", "-o", "after")
    assert read_stripe_values("after/masks/0.png") == [0, 1, 2]
    assert read_stripe_values("after/masks/0.png", "RGB")[:2] == read_stripe_values(
        "before/masks/0.png", "RGB"
    )


def test_teach_flat_directory_uses_its_name_as_class(run_cli):
    for seed in range(2):
        write_image(f"goats/{seed}.png", "scene", seed)
    assert "New classes: goats" in run_cli("teach", "m", "goats/").stderr
    assert run_cli("info", "m", "--json").json["classes"]["goats"] == 2


@pytest.mark.parametrize("model_path", ["m", "link"])
@pytest.mark.slow
def test_teach_in_place_keeps_file_mode_and_symlink(run_cli, model_path):
    write_image("goats/a.png", "scene")
    Path("m").chmod(0o600)
    Path("link").symlink_to("m")
    assert run_cli("teach", model_path, "goats").status == 0
    assert stat.S_IMODE(Path("m").stat().st_mode) == 0o600
    assert Path("link").is_symlink() and "goats" in sightword.load("m").classes
