"""File names in output directories, and `--sort-into`."""

import os
import re
import shutil
from pathlib import Path

import pytest
from cli_fixtures import read_annotations, read_files, write_image

import sightword
from sightword.batch import name_files


def test_sort_into_name_collisions_get_distinct_copies_that_are_not_inputs(run_cli):
    for directory in "in/x", "in/y", "in/z/y":
        write_image(f"{directory}/a.png")
    write_image("in/b.png", "checks")
    write_image("in/mixed.png", "scene")
    before = read_files("in")
    for _ in range(2):
        result = run_cli(
            "name", "m", "in", "--sort-into", "in/sorted", "--threshold", 0.99, "--json"
        )
        assert len(result.json) == 5
        copies = read_files("in/sorted")
        assert {re.sub("[0-9a-f]{8}", "TAG", name) for name in copies} == {
            "checks/b.png",
            "stripes/a.png",
            "stripes/a-y.png",
            "stripes/a-TAG.png",
            "unknown/mixed.png",
        }
        assert sorted(copies.values()) == sorted(before.values())
    assert before.items() <= read_files("in").items()


@pytest.mark.parametrize("command", [("segment", "-o"), ("name", "--sort-into")])
def test_image_copy_with_world_file_keeps_georeference(run_cli, command):
    write_image("a.png")
    Path("a.pgw").write_text("2\n0\n0\n-2\n501\n699\n")
    for _ in range(2):
        assert run_cli(command[0], "m", "a.png", command[1], "out").status == 0
    (world_file,) = Path("out").rglob("*.pgw")
    layout = sightword.open_planes(world_file.with_suffix(".png")).layout
    assert layout.georeference.transform == (2, 0, 500, 0, -2, 700)
    world_file.write_text("edited")
    run_cli(command[0], "m", "a.png", command[1], "out")
    assert world_file.read_text() == "edited"


def test_sort_into_changed_class_moves_copy(run_cli):
    write_image("a.png", "scene")
    run_cli("name", "m", "a.png", "--sort-into", "sorted", "--threshold", 1)
    assert list(read_files("sorted")) == ["unknown/a.png"]
    run_cli("name", "m", "a.png", "--sort-into", "sorted", "--threshold", 0)
    assert list(read_files("sorted")) == ["background/a.png"]


def test_sort_into_reused_file_name_keeps_earlier_copy(run_cli):
    contents = []
    for seed in 1, 2:
        contents.append(write_image("card/IMG_1.png", seed=seed).read_bytes())
        os.utime("card/IMG_1.png", (seed, seed))
        run_cli("name", "m", "card", "--sort-into", "sorted")
    assert sorted(read_files("sorted").values()) == sorted(contents)


def test_sort_into_unsafe_class_names_get_distinct_subdirectories():
    labels = {"../up": "stripes", "Unknown": "checks", "..\\up": "background"}
    examples = [
        sightword.Example(write_image(f"in/{texture}.png", texture), label)
        for label, texture in labels.items()
    ]
    model = sightword.train(examples, "words", initial_words=8)
    name_files(model, "in", sort_into="deep/sorted")
    directories = {Path(name).parent for name in read_files("deep")}
    assert len(directories) == 3
    assert all(f.parent.name == "sorted" and f.name.lower() != "unknown" for f in directories)


@pytest.mark.parametrize("directory", ["sorted", "in"])
@pytest.mark.parametrize("name", ["0.png", "renamed.png"])
def test_sort_into_manually_moved_copy_stays(run_cli, four_images, directory, name):
    run_cli("name", "m", "in", "--sort-into", directory)
    Path(directory, "stripes/0.png").rename(Path(directory, "checks", name))
    before = read_files(directory)
    assert run_cli("name", "m", "in", "--sort-into", directory).status == 0
    assert read_files(directory) == before


def test_sort_into_keeps_presorted_images_and_restores_deleted_copies(run_cli, four_images):
    Path("sorted/mine").mkdir(parents=True)
    shutil.copyfile("in/0.png", "sorted/mine/0.png")
    run_cli("name", "m", "in", "--sort-into", "sorted", "--threshold", 0)
    expected = {"mine/0.png", "checks/1.png", "stripes/2.png", "background/3.png"}
    assert set(read_files("sorted")) == expected
    shutil.rmtree("sorted/checks")
    os.utime("in/2.png", (5, 5))
    run_cli("name", "m", "in", "--sort-into", "sorted", "--threshold", 0)
    assert set(read_files("sorted")) == expected


def test_segment_name_collisions_get_distinct_masks_in_every_run(run_cli):
    truth = {"x/a.png": "stripes", "x/a.bmp": "checks", "y/A.png": "background"}
    for path, label in truth.items():
        write_image(path, label)
    run_cli("segment", "m", "x", "-o", "out")
    run_cli("segment", "m", "y", "-o", "out")
    run_cli("segment", "m", "x", "y", "-o", "out")
    largest = {
        Path("out/images", name).read_bytes(): max(regions, key=lambda a: a.region.area).label
        for name, regions in read_annotations("out").items()
    }
    assert largest == {Path(path).read_bytes(): label for path, label in truth.items()}
    assert len({path.name.lower() for path in Path("out/masks").iterdir()}) == 3


def test_segment_subdirectories_round_trip(run_cli):
    for path in "in/a.png", "in/day 1/b.png", "in/day 2/x/c.png", "in/images/d.png":
        write_image(path, "scene")
    run_cli("segment", "m", "in", "-o", "out")
    assert len(read_annotations("out")) == 4
