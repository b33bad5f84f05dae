"""The project's files, and projects that build on a base model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from playwright.sync_api import expect
from studio.api_client import add_box, classify_shape, post_json, wait_for_training
from studio.driver import run_server_process
from studio.projects import (
    BLUE,
    FAST_SETTINGS,
    RED,
    make_box_mark,
    make_point_mark,
    make_project,
    read_file_tree,
    read_saved_boxes,
    read_saved_points,
    write_scene,
)

import sightword
from sightword import train
from sightword.datasets import read_dataset
from sightword.datasets.project.annotations import region_to_shape, shape_to_region
from sightword.datasets.project.schema import Strokes
from sightword.datasets.project.store import ProjectStore
from sightword.images.geometry import Region
from sightword.methods.words.method import WordsEncoder
from sightword.runtime.errors import DataError, UsageError
from sightword.studio.edits import ClassEdit, MarksEdit, ViewEdit
from sightword.studio.workspace import Workspace


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """A model of the default project. Shared, because its first `save` fits all its heads."""
    return sightword.train(make_project(tmp_path_factory.mktemp("base")))


def test_base_model_new_labels_match_teach(base_model, connect, tmp_path):
    directory = tmp_path / "other"
    write_scene(directory / "c.png", is_striped=True)
    base_model.save(tmp_path / "base.sightword")
    client = connect(directory, tmp_path / "base.sightword")
    post_json(client, "edit", op="class", id="z", name="zebra")
    add_box(client, "1", class_id="z")
    expected = base_model.teach(directory).name(directory / "c.png", box=BLUE)
    response = classify_shape(client, kind="box", box=BLUE)
    assert (response["label"], response["confidence"]) == ("zebra", expected.confidence)
    base_class = client.get("/api/state").json()["classes"][0]
    assert (
        "fixed"
        in post_json(client, "edit", op="class", id=base_class["id"], deleted=True).json()["error"]
    )


def test_label_file_corrupt_is_reported_and_unchanged(project, connect):
    path = project / "sightword-labels/a.png.json"
    path.write_text("<<<<<<< HEAD")
    client = connect(project)
    assert "a.png.json: not valid JSON" in add_box(client, "1", image="a.png").json()["error"]
    assert "a.png.json" in wait_for_training(client)["skipped"][0]
    assert "a.png.json" in client.get("/api/image?name=a.png").json()["problem"]
    assert classify_shape(client, kind="box", box=RED)["label"] == "red"
    assert path.read_text() == "<<<<<<< HEAD"


def test_open_directory_without_edits_writes_nothing(tmp_path, connect):
    write_scene(tmp_path / "cats/a.png")
    before, client = read_file_tree(tmp_path), connect(tmp_path)
    assert client.get("/api/images").json() == ["cats/a.png"]
    assert client.get("/api/state").json()["classes"] == []
    assert read_file_tree(tmp_path) == before


def test_base_model_option_predicts_and_leaves_file_unchanged(
    base_model, open_tab, exit_stack, tmp_path
):
    base_model.save(path := tmp_path / "base.sightword")
    before = path.read_bytes()
    write_scene(tmp_path / "other/x.png", 7)
    _, url = exit_stack.enter_context(run_server_process(tmp_path / "other", "--model", path))
    tab = open_tab(url, "x.png")
    tab.drag_box(*BLUE)
    assert tab.wait_for_prediction() == "blue"
    tab.press("Enter")
    expect(tab.page.locator("#model-status")).to_have_text("words · 7 examples")
    assert read_saved_boxes(tmp_path / "other") == {"x.png": [("blue", None, BLUE)]}
    assert path.read_bytes() == before


def test_base_model_deleted_shows_recoverable_error(base_model, open_tab, tmp_path):
    base_model.save(path := tmp_path / "base.sightword")
    write_scene(tmp_path / "other/x.png", 7)
    Workspace(tmp_path / "other", path).apply_edit(
        MarksEdit(image="x.png", is_fully_annotated=True)
    )
    assert Workspace(tmp_path / "other").snapshot.base_model.classes == ["blue", "grass", "red"]
    path.unlink()
    page = open_tab(tmp_path / "other", "x.png").page
    expect(page.get_by_role("alert")).to_contain_text("base.sightword")
    page.get_by_text("Go on without it").click()
    expect(page.locator("#model-status")).to_have_text("Needs more labels")


def test_base_model_without_view_support_ignores_views(base_model, project, connect, monkeypatch):
    base_model.save(path := project / "base.sightword")
    workspace = Workspace(project)
    workspace.apply_edit(ViewEdit(class_id="red", id="v", name="top"))
    mark = make_box_mark("x", "red", RED) | {"view_id": "v"}
    workspace.apply_edit(MarksEdit(image="c.png", put=[mark]))
    monkeypatch.setattr(
        WordsEncoder, "is_flip_invariant", True
    )  # as for `deep` with invariant=true
    client = connect(project, path)
    assert wait_for_training(client)["model"] == {"status": "ready", "examples": 7}
    response = post_json(client, "edit", op="view", class_id="red", id="w", name="side")
    assert "cannot learn views" in response.json()["error"]
    assert ProjectStore(project).read_manifest().model == "base.sightword"


@pytest.mark.parametrize("saved_again", [False, True])
def test_project_format_1_is_read(tmp_path, saved_again):
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "shed").mkdir()
    for name in ("field.png", "shed/one.png"):
        Image.new("RGB", (40, 30)).save(tmp_path / name)
    if saved_again:
        workspace = Workspace(tmp_path)
        before = workspace.read_manifest()
        for edit in (ClassEdit(id="a", name="x"), MarksEdit(image="field.png", remove=["2", "5"])):
            workspace.apply_edit(workspace.apply_edit(edit))
        assert json.loads((tmp_path / "sightword-project.json").read_text())["format"] == 3
        assert workspace.read_manifest() == before
    field, crop = read_dataset(tmp_path).samples
    assert (field.is_fully_annotated, field.is_crop, crop.is_fully_annotated, crop.is_crop) == (
        True,
        False,
        False,
        True,
    )
    assert [
        (item.label, item.view, item.region.area, item.is_semantic_mask, item.is_crowd)
        for item in field.open()[1]
    ] == [
        ("cow", "left", 60, False, False),
        ("cow", None, 50, False, True),
        ("grass", None, 5 + 20 - 5, True, False),
    ]
    assert crop.open()[1][0].region.box == (0, 0, 40, 30)


@pytest.mark.parametrize("adds_point", [False, True])
def test_project_format_2_is_read_and_upgraded_by_an_edit(tmp_path, adds_point):
    shutil.copytree(Path(__file__).with_name("format2"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "shed").mkdir()
    for name in ("empty.png", "field.png", "shed/one.png"):
        Image.new("RGB", (40, 30)).save(tmp_path / name)
    planes = np.zeros((2, 30, 40), np.uint8)
    tifffile.imwrite(tmp_path / "stack.tif", planes, imagej=True, metadata={"axes": "ZYX"})
    files, workspace = read_file_tree(tmp_path), Workspace(tmp_path)
    manifest = workspace.read_manifest()
    assert read_file_tree(tmp_path) == files
    if adds_point:
        edit = MarksEdit(image="field.png", put=[make_point_mark("p", "a", (7, 28))])
        inverse = workspace.apply_edit(edit)
        assert json.loads((tmp_path / "sightword-project.json").read_text())["format"] == 3
        assert read_saved_points(tmp_path) == [("cow", 7, 28)]
        workspace.apply_edit(inverse)
        label_path = tmp_path / "sightword-labels/field.png.json"
        assert label_path.read_bytes() == files[label_path]
    assert workspace.read_manifest() == manifest
    assert (manifest.method, manifest.settings) == ("words", {"initial_words": 20})
    assert read_saved_points(tmp_path) == []  # a box of one pixel stays a box
    # Recorded with release 0.4.0, which wrote the fixture.
    assert read_saved_boxes(tmp_path) == {
        "empty.png": [],
        "field.png": [
            ("goat", None, (30, 10, 38, 18)),
            ("cow", "left", (2, 3, 12, 9)),
            ("cow", None, (20, 0, 30, 5)),
            ("cow", None, (15, 15, 16, 16)),
            ("grass", None, (0, 20, 25, 26)),
        ],
        "shed/one.png": [("cow", None, (0, 0, 40, 30))],
        "stack.tif, plane 1": [("cow", None, (1, 1, 9, 9))],
    }
    samples = read_dataset(tmp_path).samples
    assert [item.region.area for item in samples[1].open()[1]] == [64, 60, 50, 1, 20]
    assert [(s.is_fully_annotated, s.is_completeness_explicit, s.is_crop) for s in samples] == [
        (True, True, False),
        (True, False, False),  # imported
        (False, False, True),
        (False, False, False),
    ]


def test_class_name_that_prints_like_another_is_rejected(project):
    with pytest.raises(UsageError, match="“red” is taken"):
        Workspace(project).apply_edit(ClassEdit(id="x", name="re\u200bd"))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)).filter(np.any))
def test_mask_shape_round_trip_preserves_region(mask):
    region = Region.from_mask(mask, (3, 2))
    decoded = shape_to_region(region_to_shape(region), (20, 20))
    assert decoded.box == region.box
    assert np.array_equal(decoded.mask(), region.mask())


@pytest.mark.parametrize("length", [0, 200])
def test_stroke_shape_area_matches_capsule(length):
    region = shape_to_region(Strokes(paths=[[(50, 50), (50 + length, 50)]], radius=30), (400, 100))
    assert region.area == pytest.approx(np.pi * 30**2 + 60 * length, rel=0.03)


def test_project_moved_reads_same_labels(project):
    before = read_saved_boxes(project)
    assert read_saved_boxes(project.rename(project.with_name("élan vital"))) == before


def test_train_without_method_uses_project_method(project):
    model = train(project, words=8)
    assert (model.method, model.settings["initial_words"], model.settings["words"]) == (
        "words",
        FAST_SETTINGS["initial_words"],
        8,
    )
    assert train(project, "phase").method == "phase"


def test_read_dataset_unchanged_image_reuses_sample(project):
    store = ProjectStore(project)
    before = store.read_dataset().samples
    Workspace(project).apply_edit(MarksEdit(image="b.png", remove=["red"]))
    Workspace(project).apply_edit(ClassEdit(id="blue", color="#123456"))
    assert [old is new for old, new in zip(before, store.read_dataset().samples, strict=True)] == [
        True,
        False,
    ]


def test_read_dataset_missing_image_is_skipped(project):
    (project / "a.png").unlink()
    dataset = read_dataset(project)
    assert [sample.name for sample in dataset.samples] == ["b.png"]
    assert dataset.skipped[0].startswith("a.png")


def test_read_dataset_resized_image_raises_until_labels_are_cleared(project):
    Image.new("RGB", (300, 300)).save(project / "a.png")
    with pytest.raises(DataError, match=r"a\.png: the image is 300×300 but was 240×160"):
        read_saved_boxes(project)
    Workspace(project).apply_edit(MarksEdit(image="a.png", remove=["red", "blue", "grass"]))
    assert list(read_saved_boxes(project)) == ["b.png"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("sightword-project.json", json.dumps({"format": 4, "new": 1}), "upgrade Sightword"),
        ("sightword-labels/a.png.json", "<<<<<<< HEAD", "not valid JSON"),
        ("sightword-labels/a.png.json", '{"size": [1]}', "size"),
    ],
)
def test_read_dataset_invalid_file_error_names_it(project, file, content, message):
    (project / file).write_text(content)
    with pytest.raises(DataError, match=f"{file}.*{message}"):
        read_dataset(project)


def test_label_file_with_bom_and_crlf_reads_same_labels(project):
    before, path = read_saved_boxes(project), project / "sightword-labels/a.png.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_saved_boxes(project) == before


def test_read_dataset_case_variant_class_logs_warning(project, caplog):
    read_dataset(
        project, known_classes=[ProjectStore(project).read_manifest().classes[0].name.upper()]
    )
    assert "differ only in case" in caplog.text


def test_read_dataset_symlink_outside_project_is_skipped(project, tmp_path):
    (project / "a.png").unlink()
    (project / "a.png").symlink_to(write_scene(tmp_path / "outside.png"))
    assert list(read_saved_boxes(project)) == ["b.png"]
