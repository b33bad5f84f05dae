"""`evaluate`, `info` and `export`."""

import shutil
from pathlib import Path

import pytest
from cli_fixtures import write_image


def test_evaluate_bad_image_is_reported_and_skipped(run_cli, crop_dataset):
    shutil.copytree(crop_dataset, "data")
    Path("data/checks/0.png").write_bytes(Path("data/checks/0.png").read_bytes()[:200])
    result = run_cli("evaluate", "m", "data", "--json")
    result.assert_error(1, "0.png")
    assert result.json["regions"] == 17


def test_info_model_and_dataset_report_same_counts(run_cli, crop_dataset):
    counts = {"images": 18, "regions": 18, "classes": {"background": 6, "checks": 6, "stripes": 6}}
    model_info, dataset_info = (
        run_cli("info", "m", "--json").json,
        run_cli("info", crop_dataset, "--json").json,
    )
    assert counts.items() <= model_info.items()
    assert counts.items() <= dataset_info.items()
    assert model_info["method"] == "words"
    assert "initial_words=16" in run_cli("info", "m").stdout
    assert run_cli("info", crop_dataset, "--sheet", "sheet.png").status == 0
    assert Path("sheet.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("content", [b"", b"\x80\x04pickle", slice(2000)])
def test_info_truncated_or_foreign_model_exits_with_failure(run_cli, content):
    Path("m").write_bytes(Path("m").read_bytes()[content] if type(content) is slice else content)
    run_cli("info", "m").assert_error(1, "m: not a Sightword model")
    run_cli("name", "m", write_image("a.png")).assert_error(1, "m: not a Sightword model")


@pytest.mark.parametrize("dataset_format", ["coco", "labelme", "masks"])
def test_export_dataset_round_trip_keeps_classes(run_cli, crop_dataset, dataset_format):
    assert run_cli("export", crop_dataset, "-o", "out", "--format", dataset_format).status == 0
    assert (
        run_cli("info", "out", "--json").json["classes"]
        == run_cli("info", "m", "--json").json["classes"]
    )
