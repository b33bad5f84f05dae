"""Drawn textures whose classes are known, a model of them, and ways to run the command."""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sightword
from sightword.cli import main

COLOURS = {"background": (60, 150, 60), "checks": (40, 60, 220), "stripes": (220, 50, 40)}
OBJECTS = {"stripes": (16, 32, 80, 96), "checks": (160, 80, 224, 144)}


def texture(label, seed=0, size=(64, 64)):
    y, x = np.indices(size[::-1])
    dark = {"stripes": x // 4 % 2, "checks": (x // 4 + y // 4) % 2, "background": 0 * x}[label]
    noise = np.random.default_rng(seed).normal(0, 6, (*x.shape, 3))
    return ((1 - 0.6 * dark)[..., None] * COLOURS[label] + noise).clip(0, 255).astype(np.uint8)


def scene(seed=0):
    pixels = texture("background", seed, (256, 176))
    for label, (x0, y0, x1, y1) in OBJECTS.items():
        pixels[y0:y1, x0:x1] = texture(label, seed)
    return pixels


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return Path(path)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def failed_with(self, status, *words):
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.status, len(errors)) == (status, 1), self.err
        assert self.err.splitlines()[-1] == errors[0]
        assert all(word in errors[0] for word in words), errors[0]


@pytest.fixture(scope="session")
def objects():
    return OBJECTS


@pytest.fixture(scope="session")
def photo():
    """Save a texture, or the scene with both objects."""
    return lambda path, label="stripes", seed=99: save(
        path, scene(seed) if label == "scene" else texture(label, seed)
    )


@pytest.fixture(scope="session")
def crops(tmp_path_factory, photo):
    root = tmp_path_factory.mktemp("crops")
    for label in COLOURS:
        for seed in range(6):
            photo(root / label / f"{seed}.png", label, seed)
    return root


@pytest.fixture(scope="session")
def model(crops):
    return sightword.train(crops, "words", initial_words=16)


@pytest.fixture(scope="session")
def model_file(tmp_path_factory, model):
    model.save(path := tmp_path_factory.mktemp("model") / "textures.sightword")
    return path


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, model_file):
    """Each test runs in a folder that holds only the model, as `m`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_file, "m")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def start():
    """Start `python -m MODULE ...`. What still runs at the end of the test is killed."""
    processes = []

    def start(*arguments, module="sightword", **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        command = [sys.executable, "-m", module, *map(str, arguments)]
        processes.append(subprocess.Popen(command, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def read_csv():
    def read(path):
        with Path(path).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return read


@pytest.fixture(scope="session")
def files_in():
    """The bytes of each visible file under a folder."""
    return lambda folder: {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(Path(folder).rglob("*"))
        if path.is_file() and not path.name.startswith(".")
    }
