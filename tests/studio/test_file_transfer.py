"""Uploads of images, and downloads of models, results and labels."""

import base64
import csv
import io
import json
import zipfile

import numpy as np
import pytest
from onnxruntime import InferenceSession
from PIL import Image
from playwright.sync_api import expect
from studio.api_client import (
    post_json,
)
from studio.projects import (
    make_project,
    read_file_tree,
    read_saved_boxes,
    write_scene,
)

import sightword
from sightword.studio import file_transfer
from sightword.studio.edits import MethodEdit
from sightword.studio.workspace import Workspace


def test_upload_unsafe_or_existing_name_is_sanitized(project, connect, tmp_path):
    client, before = connect(project), read_file_tree(project)
    content = write_scene(tmp_path / "new.png", 9).read_bytes()
    stored = [
        client.post("/api/upload", params={"name": name}, content=content).json()["name"]
        for name in ("a.png", "a.png", "../../up.png", "C:\\photos\\.été.PNG")
    ]
    assert stored == ["a (2).png", "a (2).png", "up.png", "été.PNG"]
    query = {"name": "x.png", "folder": "../../trip/./day 1/"}
    stored.append(client.post("/api/upload", params=query, content=content).json()["name"])
    assert stored[-1] == "trip/day 1/x.png"
    assert read_file_tree(project) == before | {project / name: content for name in stored}


def test_upload_rejected_leaves_no_file(project, connect, monkeypatch):
    client, before = connect(project), read_file_tree(project)
    png = (project / "a.png").read_bytes()

    def get_upload_error(name, content):
        return client.post("/api/upload", params={"name": name}, content=content).json()["error"]

    assert get_upload_error("cut.png", png[:5000]).startswith("cut.png: ")
    assert "not a kind of image" in get_upload_error("sightword-project.json", b"{}")
    monkeypatch.setattr(file_transfer, "MAX_UPLOAD_BYTES", 1000)
    assert "limit" in get_upload_error("stated.png", png)
    assert "limit" in get_upload_error("streamed.png", iter([png[:800], png[800:1600]]))
    assert read_file_tree(project) == before


def test_drop_image_is_uploaded_and_opened(project, open_tab, tmp_path):
    content = write_scene(tmp_path / "dropped.png", 5).read_bytes()
    tab = open_tab(project, "a.png")
    script = """(encoded) => {
        const dataTransfer = new DataTransfer();
        const bytes = Uint8Array.from(atob(encoded), (char) => char.charCodeAt(0));
        dataTransfer.items.add(new File([bytes], "dropped.png"));
        dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    tab.page.evaluate(script, base64.b64encode(content).decode())
    tab.wait_for_image("dropped.png")
    assert (project / "dropped.png").read_bytes() == content


def test_drop_directory_keeps_subdirectories_and_counts_duplicates(project, open_tab, tmp_path):
    def drop_files(*paths):
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for event_type in ("dragEnter", "dragOver", "drop"):
            event = {"type": event_type, "x": 600, "y": 400, "data": data}
            devtools.send("Input.dispatchDragEvent", event)

    trip = tmp_path / "trip"
    images = [write_scene(trip / "day 1/x.png", 5), write_scene(trip / "day 2/x.png", 6)]
    for name in ("Thumbs.db", "day 1/Thumbs.db", "notes.txt"):
        (trip / name).write_text("no photo")
    page = open_tab(project, "a.png").page
    devtools = page.context.new_cdp_session(page)
    drop_files(trip, trip / "Thumbs.db")
    expect(page.locator("#toasts")).to_have_text(
        "Added 2 images. Left out 1 file that is no image."
    )
    before = read_file_tree(project)
    assert [before[project / path.relative_to(tmp_path)] for path in images] == [
        image.read_bytes() for image in images
    ]
    drop_files(images[1], project / "b.png")
    expect(page.get_by_text("2 images were in the project already.")).to_be_visible()
    assert read_file_tree(project) == before


def test_export_page_all_formats_match_the_model(project, open_tab, tmp_path):
    def download(export_format):
        with page.expect_download() as started:
            page.locator(f"#export-{export_format}").click()
        started.value.save_as(path := tmp_path / started.value.suggested_filename)
        if path.suffix == ".zip":
            zipfile.ZipFile(path).extractall(tmp_path)
            return path.with_suffix("")
        return path

    page = open_tab(project, "a.png").page
    page.get_by_role("button", name="Export").click()
    model = sightword.load(download("model"))
    expect(page.locator("#export-onnx")).to_be_disabled()
    expect(page.get_by_text("a words model cannot be exported to ONNX")).to_be_visible()
    rows = list(csv.DictReader(download("names").read_text("utf-8-sig").splitlines()))
    assert [row["file"] for row in rows] == [str(project / f"{name}.png") for name in "abc"]
    expected = model.name(project / "c.png").confidence
    assert float(rows[2]["confidence"]) == pytest.approx(expected, abs=1e-3)
    assert "c.png" in download("detections").read_text()
    detections = model.detect(project / "c.png")
    counts = csv.DictReader(download("counts").read_text("utf-8-sig").splitlines())
    assert sum(int(row["count"]) for row in counts if "c.png" in row["file"]) == len(detections)
    (instance_mask,) = (path for path in download("objects").rglob("c.*") if path.suffix != ".csv")
    assert np.max(Image.open(instance_mask)) == len(detections)
    mask = Image.open(download("segments") / "masks/c.png")
    assert np.array_equal(mask, model.segment(project / "c.png").labels)
    for dataset_format in ("coco", "labelme", "masks"):
        exported = read_saved_boxes(download(dataset_format))
        assert [sorted(boxes) for boxes in exported.values()] == [
            sorted(boxes) for boxes in read_saved_boxes(project).values()
        ]


def test_export_onnx_predicts_project_classes(project, connect, backbone):
    Workspace(project).apply_edit(MethodEdit(method="deep"))
    client = connect(project)
    session = InferenceSession(client.get(post_json(client, "export/onnx").json()["url"]).content)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    image = np.asarray(Image.open(project / "c.png"))
    (labels,) = session.run(["labels"], {"image": image})
    assert [classes[labels[y, x]] for x, y in ((50, 50), (170, 100))] == ["red", "blue"]


@pytest.mark.parametrize("dataset_format", ["coco", "labelme", "masks"])
def test_export_labels_keeps_paths_and_is_unlisted_when_unpacked(tmp_path, connect, dataset_format):
    names = ["north/x.png", "south/x.png"]
    client = connect(make_project(tmp_path, labeled=names, unlabeled=()))
    archive = client.get(post_json(client, f"export/{dataset_format}").json()["url"]).content
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path / "unpacked")
    exported = read_saved_boxes(tmp_path / f"unpacked/labels-{dataset_format}")
    assert [name.removeprefix("images/") for name in exported] == names
    assert list(map(sorted, exported.values())) == list(
        map(sorted, read_saved_boxes(tmp_path).values())
    )
    post_json(client, "import/look")
    assert client.get("/api/images").json() == names
    assert client.get("/api/state").json()["offer"] is None
