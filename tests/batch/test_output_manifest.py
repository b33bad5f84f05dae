"""No run, interruption or mistake may destroy a user's edits or finished results."""

import random
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from cli_fixtures import (
    edit_file,
    interrupt_after,
    patch_missing_weights,
    read_csv,
    read_files,
    write_image,
)
from PIL import Image

import sightword
from sightword.batch import detect_files, name_files, segment_files
from sightword.batch.checkpoint import CheckpointStore
from sightword.batch.writers import directories
from sightword.runtime.errors import SightwordError

BATCH_FUNCTIONS = {
    "segment": lambda model, inputs, **options: segment_files(model, inputs, "out", **options),
    "labelme": lambda model, inputs, **options: detect_files(
        model, inputs, "out", format="labelme", **options
    ),
    "sort": lambda model, inputs, **options: name_files(
        model, inputs, "out/names.csv", sort_into="out/sorted", **options
    ),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("batch_name", BATCH_FUNCTIONS)
@pytest.mark.slow
def test_random_event_sequence_keeps_edits_and_duplicates_nothing(
    model, four_images, monkeypatch, batch_name, seed
):
    rng, inputs = random.Random(f"{batch_name}{seed}"), Path("in")
    edited = {}

    def run_batch(paths=None, **options):
        with suppress(KeyboardInterrupt, SightwordError):
            BATCH_FUNCTIONS[batch_name](
                model, paths or inputs, resume=rng.random() < 0.6, **options
            )

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    def list_outputs():
        names = [name for name in read_files("out") if name.endswith((".png", ".jpg", ".json"))]
        return [Path("out", name) for name in names]

    run_batch(on_result=interrupt_after(2))
    for step in range(14):
        event = rng.choice(["run", "stop", "crash", "fail", "typo", "weights", "rename", "edit"])
        tables = {path: path.read_bytes() for path in Path("out").glob("*.csv")}
        with monkeypatch.context() as patch:
            if event == "run":
                run_batch(threshold=rng.choice([None, 0.5, 1]))
            elif event == "stop":
                run_batch(on_result=interrupt_after(rng.randint(1, 3)))
            elif event == "crash":
                crash_points = (directories, "move_file"), (directories, "copy_file")
                patch.setattr(
                    *rng.choice([*crash_points, (CheckpointStore, "record_file")]), raise_interrupt
                )
                run_batch()
            elif event == "fail":
                patch.setattr(sightword.Model, "open_image", lambda *_: 1 / 0)
                run_batch()
            elif event == "typo":
                run_batch("typo")
            elif event == "weights":
                patch_missing_weights(patch)
                run_batch()
            elif event == "rename":
                inputs = inputs.rename(f"in-{step}")
        if event in ("typo", "weights"):
            assert all(
                len(p.read_bytes().splitlines()) >= len(old.splitlines())
                for p, old in tables.items()
            )
        if event == "edit" or step == 0:
            path = rng.choice([p for p in list_outputs() if p not in edited] or list(edited))
            if batch_name == "sort" and path not in edited and rng.random() < 0.7:
                Path("out/sorted/mine").mkdir(exist_ok=True)
                path = path.rename(Path("out/sorted/mine", path.name))
                edited[path] = path.read_bytes()
            else:
                edited[path] = edit_file(path)
        assert {path: path.read_bytes() for path in edited} == edited, (step, event)
    summary = BATCH_FUNCTIONS[batch_name](model, inputs)
    assert {path: path.read_bytes() for path in edited} == edited
    assert summary.failed == (0 if batch_name == "sort" else len({path.stem for path in edited}))
    files_per_input = {"segment": 3, "labelme": 2, "sort": 1}[batch_name]
    stems = [path.stem for path in list_outputs()]
    assert set(stems) == set("0123")
    assert max(map(stems.count, stems)) == files_per_input
    if batch_name == "sort":
        assert len(read_csv("out/names.csv")) == 4


def test_segment_mask_edited_during_prediction_is_not_replaced(model, four_images, monkeypatch):
    segment_files(model, "in/0.png", "out")
    segment, corrected = sightword.Model.segment, []

    def edit_and_segment(*arguments):
        corrected.append(edit_file("out/masks/0.png"))
        return segment(*arguments)

    monkeypatch.setattr(sightword.Model, "segment", edit_and_segment)
    assert segment_files(model, "in/0.png", "out").failed == 1
    assert [Path("out/masks/0.png").read_bytes()] == corrected


@pytest.mark.parametrize("second_input", ["in/day", "out/images", "copied"])
def test_segment_same_image_by_another_path_keeps_one_mask(run_cli, second_input):
    write_image("in/day/a.png")
    shutil.copytree("in", "copied", copy_function=shutil.copyfile)
    run_cli("segment", "m", "in", "-o", "out")
    assert run_cli("segment", "m", second_input, "-o", "out").status == 0
    assert list(read_files("out/masks")) == list(read_files("out/images")) == ["day/a.png"]


def test_manifest_format_1_accepts_new_masks_and_keeps_edits(model, four_images):
    segment_files(model, "in", "out")
    with closing(sqlite3.connect("out/.sightword-files")) as manifest:
        manifest.executescript(
            "INSERT INTO classes SELECT name FROM codes WHERE name != '' ORDER BY number;"
            "UPDATE files SET digest = NULL WHERE CAST(name AS TEXT) NOT GLOB 'masks/[012]*';"
            "DROP TABLE codes; DROP TABLE stems; DROP TABLE sources; DROP TABLE outgoing"
        )
    corrected = edit_file("out/masks/3.png")
    assert segment_files(model, "in", "out", threshold=0.9, masks_only=True).failed == 1
    # Format 1 has no digests of overlays and image copies, so they count as edited.
    before = read_files("out/overlays")
    assert segment_files(model, "in", "out", threshold=0.9).failed == 4
    assert read_files("out/overlays") == before
    assert Path("out/masks/3.png").read_bytes() == corrected


def test_segment_edited_mask_is_not_replaced(run_cli):
    run_cli("segment", "m", write_image("a.png"), "-o", "out")
    Image.new("P", (64, 64), 1).save("out/masks/a.png")
    corrected = Path("out/masks/a.png").read_bytes()
    run_cli("segment", "m", "a.png", "-o", "out").assert_error(1, "out/masks/a.png was edited")
    assert Path("out/masks/a.png").read_bytes() == corrected
