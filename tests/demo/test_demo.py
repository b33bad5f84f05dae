"""The `demo` command."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from studio.projects import read_file_tree

import sightword
from sightword.datasets.project.store import ProjectStore
from sightword.demo import run_demo
from sightword.demo.sample_project import DEMO_IMAGES, write_project
from sightword.runtime.errors import UsageError
from sightword.studio.edits import ClassEdit
from sightword.studio.workspace import Workspace


def parse_correct_count(output):
    return int(re.search(r"(\d+) of 9 are right", output)[1])


def test_demo_queries_overlap_no_annotation(tmp_path):
    write_project(tmp_path, "words")
    queries = {entry.file_name: entry.queries for entry in DEMO_IMAGES}
    for sample in sightword.read_dataset(tmp_path).samples:
        image, annotations = sample.open()
        is_annotated = np.zeros(image.size[::-1], bool)
        for annotation in annotations:
            x0, y0, x1, y1 = annotation.region.box
            is_annotated[y0:y1, x0:x1] |= annotation.region.mask()
        assert not any(
            is_annotated[y0:y1, x0:x1].any() for _, (x0, y0, x1, y1) in queries[sample.name]
        )


@pytest.mark.slow
def test_demo_missing_weights_falls_back_to_words(tmp_path):
    missing_directory = str(tmp_path / "nothing")
    environment = os.environ | {
        "SIGHTWORD_WEIGHTS": missing_directory,
        "XDG_CACHE_HOME": missing_directory,
    }
    command = [sys.executable, "-m", "sightword", "demo"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "goes on with words" in output
    assert parse_correct_count(output) >= 6
    assert "sightword studio sightword-demo" in output
    assert Image.open(tmp_path / "sightword-demo/sightword-results/demo.png").width > 1000
    assert ProjectStore(tmp_path / "sightword-demo").read_manifest().method == "words"
    assert len(Workspace(tmp_path / "sightword-demo").list_images()) == len(DEMO_IMAGES)


def test_run_demo_existing_project_is_unchanged_and_predictions_are_correct(
    tmp_path, capsys, backbone
):
    write_project(tmp_path, "words")
    Workspace(tmp_path).apply_edit(ClassEdit(id="wood", name="table"))
    (tmp_path / "coffee.png").unlink()
    before = read_file_tree(tmp_path)
    run_demo(tmp_path)
    output = capsys.readouterr().out
    assert "with the deep method" in output
    assert parse_correct_count(output) >= 8
    added = read_file_tree(tmp_path).items() - before.items()
    assert sorted(path.name for path, _ in added) == ["demo.png", "demo.sightword"]


def test_run_demo_nonempty_directory_raises_usage_error(tmp_path):
    (tmp_path / "coffee.png").write_text("mine")
    with pytest.raises(UsageError, match="holds other files"):
        run_demo(tmp_path)
    assert (tmp_path / "coffee.png").read_text() == "mine"
