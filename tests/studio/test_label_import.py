"""Importing labels from other dataset formats."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from studio.api_client import post_json, wait_for_state
from studio.projects import (
    BLUE,
    FAST_SETTINGS,
    GRASS,
    IMAGE_SIZE,
    RED,
    make_box_mark,
    make_paint_mark,
    read_file_tree,
    read_saved_boxes,
    read_saved_masks,
    write_scene,
)

import sightword
from sightword.datasets.export import export_dataset
from sightword.datasets.project.store import ProjectStore
from sightword.runtime.progress import use_progress_listener
from sightword.studio.edits import ClassEdit, MarksEdit, MethodEdit
from sightword.studio.label_import import find_external_labels, import_labels
from sightword.studio.workspace import Workspace


def test_import_class_directories_leaves_images_unchanged(tmp_path, open_tab):
    write_scene(tmp_path / "lawn/near/a.png")
    write_scene(tmp_path / "zebra/b.png", is_striped=True)
    Workspace(tmp_path).apply_edit(MethodEdit(method="words", settings=FAST_SETTINGS))
    images = {
        path: content for path, content in read_file_tree(tmp_path).items() if path.suffix == ".png"
    }
    tab = open_tab(tmp_path, "zebra/b.png")
    expect(tab.page.locator(".banner")).to_contain_text("name your classes (lawn, zebra)?")
    tab.page.get_by_text("Import labels…").click()
    expect(tab.page.locator("#import-preview th")).to_have_text(["lawn", "zebra"])
    assert not (tmp_path / "sightword-labels/zebra").exists()
    tab.page.get_by_role("button", name="Import", exact=True).click()
    expect(tab.page.locator(".entry .name")).to_have_text(["lawn", "near", "zebra"])
    tab.press("w")
    assert tab.wait_for_prediction() == "zebra"
    assert images.items() <= read_file_tree(tmp_path).items()


@pytest.fixture
def export_project(project, tmp_path):
    def export_project(dataset_format="labelme", directory=tmp_path / "export"):
        export_dataset(sightword.read_dataset(project), directory, dataset_format)
        return directory

    return export_project


def run_import(directory):
    workspace = Workspace(directory)
    return import_labels(workspace, find_external_labels(workspace).dataset)


@pytest.mark.parametrize("dataset_format", ["coco", "labelme", "masks"])
def test_import_exported_dataset_preserves_regions(export_project, connect, dataset_format):
    def read_regions(root):
        samples = sightword.read_dataset(root).samples
        return [
            (item.label, item.is_semantic_mask, item.region.digest, sample.is_fully_annotated)
            for sample in samples
            for item in sample.open()[1]
        ]

    directory = export_project(dataset_format)
    before, files, client = read_regions(directory), read_file_tree(directory), connect(directory)
    wait_for_state(client, lambda state: state["offer"])
    assert len(client.get("/api/images").json()) == 2  # mask files are not listed
    preview = post_json(client, "import/preview").json()
    assert preview["classes"] == [["blue", 2], ["grass", 2], ["red", 2]]
    assert (preview["images"], preview["skipped"], read_file_tree(directory)) == (2, [], files)
    assert post_json(client, "import").json() == preview
    assert sightword.read_dataset(directory).dataset_format == "studio project"
    assert read_regions(directory) == before
    assert files.items() <= read_file_tree(directory).items()
    assert post_json(client, "import/preview").json()["images"] == 0


def test_import_repeated_adds_new_marks_and_preserves_edits(export_project):
    directory = export_project()
    Workspace(directory).apply_edit(ClassEdit(id="user", name="brick"))
    Workspace(directory).apply_edit(MarksEdit(image="a.png", put=[make_box_mark("x", "user", RED)]))
    assert run_import(directory).duplicate_count == 1
    blue, grass = ("blue", None, BLUE), ("grass", None, GRASS)
    assert read_saved_boxes(directory)["a.png"] == [blue, grass, ("brick", None, RED)]

    marks = ProjectStore(directory).read_labels("b.png").marks
    Workspace(directory).apply_edit(MarksEdit(image="b.png", remove=[marks[0].id]))
    document = json.loads((directory / "b.json").read_text())
    document["shapes"][1]["points"] = [[100, 10], [130, 40]]
    (directory / "b.json").write_text(json.dumps(document))
    plan = run_import(directory)
    assert (list(plan.label_files), plan.outdated_count) == (["b.png"], 1)
    assert read_saved_boxes(directory)["b.png"] == [("blue", None, (100, 10, 130, 40)), grass]


def test_import_masks_lie_under_user_paint(export_project):
    directory, stroke = export_project("masks"), make_paint_mark("p", "user", (50, 50))
    Workspace(directory).apply_edit(ClassEdit(id="user", name="spot"))
    Workspace(directory).apply_edit(MarksEdit(image="images/a.png", put=[stroke]))
    run_import(directory)
    masks = read_saved_masks(directory, "images/a.png")
    assert masks["spot"][50, 50] and masks["red"][25, 25] and not masks["red"][50, 50]


def test_import_interrupted_is_atomic(export_project, monkeypatch):
    directory = export_project()
    before, dataset = read_file_tree(directory), find_external_labels(Workspace(directory)).dataset

    def stop_at_second_file(step, completed, total):
        if (step, completed) == ("Saving", 1):
            raise InterruptedError

    with use_progress_listener(stop_at_second_file), pytest.raises(InterruptedError):
        import_labels(Workspace(directory), dataset)
    assert {path.name for path in read_file_tree(directory).keys() - before.keys()} <= {".lock"}

    def replace_until_killed(source, target, replace=Path.replace):
        if target == directory / "sightword-labels/b.png.json":
            raise InterruptedError
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Path, "replace", replace_until_killed)
        import_labels(Workspace(directory), dataset)
    assert [len(boxes) for boxes in read_saved_boxes(directory).values()] == [3, 3]


def test_import_format_1_orphan_marks_are_not_trained_as_empty(export_project):
    directory = export_project()
    orphan = make_box_mark("imported-1", "unsaved", RED) | {"order": 1}
    (directory / "sightword-labels").mkdir()
    (directory / "sightword-project.json").write_text('{"format": 1}')
    label_file = {"size": IMAGE_SIZE, "complete": True, "marks": [orphan]}
    (directory / "sightword-labels/a.png.json").write_text(json.dumps(label_file))
    assert read_saved_boxes(directory) == {}
    run_import(directory)
    assert [len(boxes) for boxes in read_saved_boxes(directory).values()] == [3, 3]


def test_import_offer_malformed_file_is_reported_until_fixed(export_project, open_tab):
    directory = export_project()
    valid_json = (directory / "a.json").read_text()
    (directory / "a.json").write_text(valid_json[:-40])
    page = open_tab(directory, "a.png").page
    expect(page.get_by_role("alert")).to_contain_text("a.json")
    (directory / "a.json").write_text(valid_json)
    page.get_by_text("Look again").click()
    expect(page.locator(".banner")).to_contain_text("labels for 2 images")


def test_import_preview_with_splits_uses_training_split(export_project, tmp_path, open_tab):
    for split in ("train", "test"):
        export_project("coco", tmp_path / "split" / split)
    Workspace(tmp_path / "split").apply_edit(MethodEdit(method="words", settings=FAST_SETTINGS))
    page = open_tab(tmp_path / "split").page
    page.locator("#import").click()
    expect(page.locator("#import-preview")).to_contain_text("Only the training part is taken")
    expect(page.locator("#import-preview")).to_contain_text("labels to 2 images")


@pytest.mark.parametrize(
    ("directories", "are_classes"),
    [
        (["2024-05-01", "2024-05-02 beach"], False),
        (["2023/05", "2024/01"], False),
        (["20240501", "1.5.2024", "May 2024"], False),
        (["DCIM/100CANON", "DCIM/101CANON"], False),
        (["."], False),
        (["0", "1", "2"], True),
        (["mayfly", "marmot"], True),
        (["100grams", "200grams", "1000g"], True),
    ],
)
def test_find_external_labels_date_directories_are_not_classes(tmp_path, directories, are_classes):
    for directory in directories:
        write_scene(tmp_path / directory / "a.png")
    (tmp_path / "notes.txt").write_text("From the trip.")
    labels = find_external_labels(Workspace(tmp_path))
    assert labels.error is None
    assert bool(labels.dataset and not labels.has_date_directories) == are_classes
