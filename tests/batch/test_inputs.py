"""Expansion of input arguments into files."""

import json
import os
from pathlib import Path

import pytest
from cli_fixtures import read_files, write_image

from sightword.batch.inputs import InputSet


def test_inputs_directory_skips_sidecar_masks(run_cli):
    for name in "in/a.png", "in/a_masks.png", "in/face_mask.png":
        write_image(name)
    result = run_cli("name", "m", "in", "--json")
    assert [Path(row["file"]).name for row in result.json] == ["a.png", "face_mask.png"]
    assert result.stderr.count("a_masks.png") == 1
    assert len(run_cli("name", "m", "in/a_masks.png", "--json").json) == 1


def test_inputs_bad_file_gives_error_row_and_batch_continues(run_cli):
    write_image("in/a.png"), write_image("in/c.png", "checks")
    Path("in/b.jpg").write_text("not an image")
    Path("in/._a.png").write_text("resource fork")
    Path("empty").mkdir()
    result = run_cli("name", "m", "in", "gone.png", "empty", "in/*.tif", "-o", "new/names.jsonl")
    rows = [json.loads(line) for line in Path("new/names.jsonl").read_text().splitlines()]
    assert (result.status, result.stdout) == (1, "")
    assert [row["label"] for row in rows] == ["stripes", None, "checks", None, None, None]
    for row in rows[1], *rows[3:]:
        assert row["error"].startswith(f"{row['file']}: ")
        assert f"error: {row['error']}\n" in result.stderr


def test_inputs_unreadable_subdirectory_does_not_hide_siblings(run_cli, monkeypatch):
    for directory in "abc":
        write_image(f"in/{directory}/1.png")
    scandir = os.scandir

    def scandir_or_deny(directory):
        if Path(directory).name == "b":
            raise PermissionError(13, "Permission denied", str(directory))
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", scandir_or_deny)
    rows = run_cli("name", "m", "in", "--json").json
    assert {row["file"]: row["label"] for row in rows} == {
        "in/a/1.png": "stripes",
        "in/b": None,
        "in/c/1.png": "stripes",
    }


@pytest.mark.parametrize(
    ("inputs", "files"),
    [
        (["in/*.png"], ["in/a.png", "in/scan [1].png"]),
        (["in/scan [1].png"], ["in/scan [1].png"]),
        (["in/**"], ["in/a.png", "in/scan [1].png", "in/sub/b.PNG"]),
        (["in/s*"], ["in/scan [1].png", "in/sub/b.PNG"]),
        (["in/sub", "in", "in/sub/../a.png"], ["in/sub/b.PNG", "in/a.png", "in/scan [1].png"]),
    ],
)
def test_inputs_overlapping_arguments_yield_each_file_once_in_order(run_cli, inputs, files):
    write_image("in/a.png"), write_image("in/scan [1].png"), write_image("in/sub/b.PNG")
    Path("in/notes.txt").touch()
    assert [row["file"] for row in run_cli("name", "m", *inputs, "--json").json] == files


@pytest.mark.parametrize("directory", ["in", "in/results", "."])
@pytest.mark.parametrize("inputs", ["in", "in/**/*.*"])
@pytest.mark.parametrize(
    "command", [("segment", "-o"), ("detect", "--draw"), ("name", "--sort-into")]
)
@pytest.mark.slow
def test_inputs_containing_output_directory_exclude_outputs_and_stay_unchanged(
    run_cli, command, inputs, directory
):
    for path in "in/a.jpg", "in/masks/a.png", "in/overlays/a.jpg", "in/stripes/a.jpg":
        write_image(path)
    before = read_files("in")
    for _ in range(2):
        result = run_cli(command[0], "m", inputs, command[1], directory)
        assert result.status == 0
        assert " 4 images" in result.stderr
        assert before.items() <= read_files("in").items()


def test_inputs_unsupported_files_are_counted_in_one_notice(tmp_path, caplog):
    inputs = ["a.MTS", "b.svs", "c.czi", "d.png"]
    (directory := tmp_path / "in").mkdir()
    for name in *inputs, "d.pgw", "d.png.aux.xml", "e.CR2", "f.cr2", "notes.txt", "Thumbs.db":
        (directory / name).touch()
    caplog.set_level("INFO", "sightword")
    input_set = InputSet(directory)
    for _ in range(2):
        assert [input_file.path.name for input_file in input_set] == inputs
    notice = f"{directory}: passed over 3 files of unsupported types (2 .cr2, 1 .txt)."
    assert caplog.messages == [notice]


def test_inputs_with_many_masks_list_directory_twice(tmp_path, monkeypatch):
    for number in range(30):
        (tmp_path / f"{number}.ome.tif").touch()
        (tmp_path / f"{number}_masks.png").touch()
    calls = []
    for name in "listdir", "scandir":
        function = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, f=function: calls.append(path) or f(path))
    assert len(list(InputSet(tmp_path))) == 30 and len(calls) == 2
