"""Synthetic textures, a model trained on them, and helpers for the tests of `cli` and `batch`."""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sightword
from sightword.cli import main
from sightword.runtime.errors import ModelError

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
CLASS_COLORS = {"background": (60, 150, 60), "checks": (40, 60, 220), "stripes": (220, 50, 40)}
OBJECT_BOXES = {"stripes": (16, 32, 80, 96), "checks": (160, 80, 224, 144)}
WORDS_OPTIONS = ("--method", "words", "--set", "initial_words=16")


def make_texture(label, seed, size=(64, 64)):
    y, x = np.indices(size[::-1])
    is_dark = {"stripes": x // 4 % 2, "checks": (x // 4 + y // 4) % 2, "background": 0 * x}[label]
    noise = np.random.default_rng(seed).normal(0, 6, (*x.shape, 3))
    pixels = (1 - 0.6 * is_dark)[..., None] * CLASS_COLORS[label] + noise
    return pixels.clip(0, 255).astype(np.uint8)


def make_pixels(label, seed=0):
    """Return the texture of a class, or for "scene" a 256x176 image with both `OBJECT_BOXES`."""
    if label != "scene":
        return make_texture(label, seed)
    pixels = make_texture("background", seed, (256, 176))
    for name, (x0, y0, x1, y1) in OBJECT_BOXES.items():
        pixels[y0:y1, x0:x1] = make_texture(name, seed)
    return pixels


def write_image(path, label="stripes", seed=99):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_pixels(label, seed)).save(path)
    return Path(path)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_files(directory):
    """Return the content of each non-hidden file below `directory`, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in sorted(Path(directory).rglob("*"))
        if path.is_file() and not path.name.startswith(".")
    }


def interrupt_after(result_count):
    """Return an `on_result` callback that raises KeyboardInterrupt at result `result_count`."""
    call_numbers = count(1)

    def on_result(result):
        if next(call_numbers) == result_count:
            raise KeyboardInterrupt

    return on_result


def read_annotations(data):
    """Return the annotations that `train` would read, by image file name."""
    samples = sightword.read_dataset(data).samples
    return {Path(sample.image).name: sample.open()[1] for sample in samples}


def edit_file(path):
    """Append bytes that no batch writes, and return the content. Images and JSON stay valid."""
    with Path(path).open("ab") as file:
        file.write(b" \n")
    return Path(path).read_bytes()


def patch_missing_weights(patch):
    def raise_model_error(*arguments, **options):
        raise ModelError("the weights are missing")

    for task in "name", "segment", "detect":
        patch.setattr(sightword.Model, task, raise_model_error)


@dataclass
class CliResult:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def assert_error(self, status, *substrings):
        """Assert the exit status, and that the only error line is last and has the substrings."""
        errors = [line for line in self.stderr.splitlines() if line.startswith("error: ")]
        assert (self.status, len(errors)) == (status, 1), self.stderr
        assert self.stderr.splitlines()[-1] == errors[0], self.stderr
        assert all(substring in errors[0] for substring in substrings), errors[0]


@pytest.fixture(scope="session")
def crop_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("crops")
    for label in CLASS_COLORS:
        for seed in range(6):
            write_image(root / label / f"{seed}.png", label, seed)
    return root


@pytest.fixture(scope="session")
def model(crop_dataset):
    return sightword.train(crop_dataset, "words", initial_words=16)


@pytest.fixture(scope="session")
def model_file(tmp_path_factory, model):
    model.save(path := tmp_path_factory.mktemp("model") / "textures.sightword")
    return path


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, model_file):
    """Run each test in a directory that contains only the model file, named `m`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_file, "m")


@pytest.fixture
def inspector_file(model, working_directory):
    """Save the model as `inspector`, with all its classes declared normal."""
    model.with_settings(normal=model.classes).save("inspector")


@pytest.fixture
def short_training(monkeypatch):
    """Cut the gradient steps of the neural heads, for tests that do not measure their accuracy."""
    for name, value in {
        "detection.dense_head_training._STEP_COUNT_RANGE": (20, 20),
        "detection.training_data._OBJECTNESS_STEP_COUNT": 60,
        "segmentation.heads._MLP_STEPS": 40,
        "segmentation.heads._MLP_VALIDATION_STEPS": 15,
    }.items():
        monkeypatch.setattr(f"sightword.tasks.{name}", value)


@pytest.fixture
def run_cli(capsys):
    def run_cli(*arguments):
        capsys.readouterr()
        return CliResult(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run_cli


@pytest.fixture
def start_process():
    """Start `python -m MODULE ...`. Processes that outlive the test are killed."""
    processes = []

    def start_process(*arguments, module="sightword", **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        command = [sys.executable, "-m", module, *map(str, arguments)]
        processes.append(subprocess.Popen(command, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def four_images():
    for number, label in enumerate(("stripes", "checks", "stripes", "scene")):
        write_image(f"in/{number}.png", label, 50 + number)


@pytest.fixture
def many_images():
    """Enough rows to fill a pipe, so that a run blocks until its stdout is read."""
    for number in range(150):
        label = ("stripes", "checks")[number % 2]
        write_image(Path("in", *["x" * 200] * 4, f"{number:03}.png"), label, number)
