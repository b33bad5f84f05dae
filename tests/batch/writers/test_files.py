"""Results files: replacement, backups and the COCO formats."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import other_tools
import pytest
from cli_fixtures import (
    OBJECT_BOXES,
    interrupt_after,
    patch_missing_weights,
    read_annotations,
    read_files,
    write_image,
)
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sightword.batch import name_files


@pytest.fixture
def detections(model):
    """The API's detections in in/scene.png, which lies beside an image without objects."""
    write_image("in/empty.png", "background")
    detections = model.detect(write_image("in/scene.png", "scene"))
    assert {detection.label for detection in detections} == {"checks", "stripes"}
    return detections


def test_results_file_never_replaces_input_model_or_results_on_typo(run_cli):
    shutil.copy(write_image("a.png"), "misnamed.csv")
    shutil.copy("m", "model.json")
    run_cli("name", "m", "misnamed.csv", "-o", "./misnamed.csv").assert_error(2, "an input")
    run_cli("name", "m", "a.png", "-o", "model.json").assert_error(2, "a model")
    run_cli("name", "m", "a.png", "-o", "names.csv")
    before = Path("names.csv").read_bytes()
    run_cli("name", "m", "typo", "-o", "names.csv").assert_error(1, "typo: no such file")
    assert Path("names.csv").read_bytes() == before
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("resume", [(), ("--resume",)])
@pytest.mark.parametrize("finished_count", [2, 4])
@pytest.mark.parametrize("mistake", ["typo", "weights", "region"])
def test_results_file_failed_run_keeps_earlier_results(
    run_cli, model, four_images, monkeypatch, mistake, finished_count, resume
):
    with suppress(KeyboardInterrupt):
        name_files(
            model, "in", "n.csv", on_result=interrupt_after(2) if finished_count == 2 else None
        )
    before = Path("n.csv").read_bytes()
    with monkeypatch.context() as patch:
        if mistake == "weights":
            patch_missing_weights(patch)
        arguments = {"typo": ["typo"], "weights": ["in"], "region": ["in", "--box=900,900,999,999"]}
        assert run_cli("name", "m", *arguments[mistake], "-o", "n.csv", *resume).status
    assert Path("n.csv").read_bytes() == before
    assert name_files(model, "in", "n.csv", resume=True).resumed == finished_count % 4


@pytest.mark.parametrize("arguments", [("in/0.png", "typo"), ("in/0.png", "--resume")])
def test_results_file_dropped_rows_are_backed_up(run_cli, four_images, arguments):
    run_cli("name", "m", "in", "-o", "n.csv")
    before = Path("n.csv").read_bytes()
    assert "n.csv.1.bak" in run_cli("name", "m", *arguments, "-o", "n.csv").stderr
    assert Path("n.csv.1.bak").read_bytes() == before


def test_results_file_backs_up_only_edits_and_rejects_foreign_files(run_cli, four_images):
    run_cli("name", "m", "in", "-o", "out/n.csv")
    run_cli("name", "m", "in", "-o", "out/n.csv", "--threshold", 1)
    assert [path.name for path in Path("out").iterdir()] == ["n.csv"]
    edited = Path("out/n.csv").read_bytes().replace(b"unknown", b"zebra", 1)
    Path("out/n.csv").write_bytes(edited)
    run_cli("name", "m", "in", "-o", "out/n.csv")
    assert read_files("out")["n.csv.1.bak"] == edited
    Path("truth.json").write_text(content := json.dumps({"images": [], "annotations": []}))
    run_cli("detect", "m", "in", "-o", "truth.json", "--format", "coco").assert_error(
        2, "truth.json"
    )
    assert Path("truth.json").read_text() == content


def test_results_file_coarse_mtime_is_always_backed_up(run_cli, four_images):
    run_cli("name", "m", "in", "-o", "n.csv")
    os.utime("n.csv", (1_700_000_000, 1_700_000_000))
    assert "n.csv.1.bak" in run_cli("name", "m", "in", "-o", "n.csv", "--threshold", 1).stderr


@pytest.mark.parametrize(
    "output", [("out/a.coco.json",), ("a.json", "--format", "coco"), ("out", "--format", "labelme")]
)
def test_detect_coco_and_labelme_round_trip(run_cli, detections, output):
    assert run_cli("detect", "m", "in", "-o", *output).status == 0

    def encode_objects(instances):
        return [
            (item.label, item.region.rasterize((0, 0, 256, 176)).tobytes()) for item in instances
        ]

    restored = {
        name: encode_objects(annotations)
        for name, annotations in read_annotations(output[0]).items()
    }
    assert restored == {"empty.png": [], "scene.png": encode_objects(detections)}


def test_coco_output_opens_in_pycocotools(run_cli, detections):
    Path("in/bad.png").touch()
    assert run_cli("detect", "m", "in", "-o", "a.coco.json").status == 1
    coco = COCO("a.coco.json")
    results = coco.loadRes(json.loads(Path("a.coco.json").read_text())["annotations"])
    assert [image["file_name"] for image in coco.imgs.values()] == ["in/empty.png", "in/scene.png"]
    assert [a["score"] for a in results.anns.values()] == pytest.approx(
        [d.confidence for d in detections], abs=1e-4
    )
    assert [coco.annToMask(a).sum() for a in coco.anns.values()] == [d.area for d in detections]


@pytest.mark.slow
@pytest.mark.parametrize(("output", "images"), [("a.coco.json", "."), ("out/a.coco.json", "in")])
def test_coco_output_opens_in_supervision(run_cli, detections, output, images):
    run_cli("detect", "m", "in", "-o", output)
    classes, (empty, scene) = other_tools.read_coco_with_supervision(images, output)
    assert len(empty[1]) == 0
    assert [classes[index] for index in scene[1].class_id] == [d.label for d in detections]
    assert scene[1].xyxy.tolist() == [list(d.box) for d in detections]


def test_coco_results_with_ground_truth_ids_are_scored_by_pycocotools(run_cli, detections):
    write_image("in/unlisted.png", "scene")
    ids = {"stripes": 7, "checks": 3}
    files = {40: "elsewhere/scene.png", 17: "C:\\data\\in\\scene.png", 5: "empty.png"}
    boxes = {label: [x0, y0, x1 - x0, y1 - y0] for label, (x0, y0, x1, y1) in OBJECT_BOXES.items()}
    truth = {
        "info": {},
        "images": [{"id": number, "file_name": name} for number, name in files.items()],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [
            {
                "id": n,
                "image_id": 17,
                "category_id": n,
                "bbox": boxes[name],
                "area": 1,
                "iscrowd": 0,
            }
            for name, n in ids.items()
        ],
    }
    Path("truth.json").write_text(json.dumps(truth))
    command = "detect", "m", "in", "-o", "results.json", "--format", "coco-results"
    assert "unlisted.png" in run_cli(*command, "--ids-from", "truth.json").stderr
    coco = COCO("truth.json")
    evaluator = COCOeval(coco, coco.loadRes("results.json"), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    assert evaluator.stats[1] == pytest.approx(1)  # AP at IoU 0.5
    run_cli(*command), run_cli("detect", "m", "in", "-o", "predicted.coco.json")
    predicted = COCO("predicted.coco.json")
    keys = "image_id", "category_id", "bbox", "score"
    assert [[a[key] for key in keys] for a in predicted.loadRes("results.json").anns.values()] == [
        [a[key] for key in keys] for a in predicted.anns.values()
    ]
    run_cli(*command, "--ids-from", "results.json").assert_error(1, "results.json")


def test_results_file_of_earlier_release_is_replaced_without_backup(run_cli):
    Path("n.csv").write_bytes(b"file,label,view,confidence,error\r\n")
    mtime_ns = 1_700_000_000 * 10**9 + 1804200  # the checksum of that content in earlier releases
    os.utime("n.csv", ns=(mtime_ns, mtime_ns))
    assert run_cli("name", "m", write_image("a.png"), "-o", "n.csv").status == 0
    assert [path.name for path in Path().glob("n.csv*")] == ["n.csv"]
