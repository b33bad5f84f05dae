"""The options and the output of `name`."""

import numpy as np
import pytest
from cli_fixtures import OBJECT_BOXES, read_csv, read_files, write_image
from PIL import Image

import sightword


def test_name_region_options_match_api(run_cli, model):
    write_image("a.png", "scene")
    x0, y0, x1, y1 = box = OBJECT_BOXES["checks"]
    polygon = (x0, y0, x1, y0, x1, y1)
    mask = np.zeros((176, 256), np.uint8)
    mask[y0:y1, x0:x1] = 255
    Image.fromarray(mask).save("mask.png")
    for option, value in ("box", box), ("polygon", polygon), ("mask", ["mask.png"]):
        (row,) = run_cli(
            "name", "m", "a.png", f"--{option}", ",".join(map(str, value)), "--json"
        ).json
        expected = model.name(
            "a.png", **{option: mask if option == "mask" else value}, threshold=None
        )
        assert (row["label"], row["confidence"]) == (expected.label, expected.confidence)
        assert expected.ranking[0].label == "checks"
        assert list(row)[:5] == ["file", "label", "view", "confidence", "error"]


def test_name_unknown_is_null_in_json_and_text_elsewhere(run_cli):
    arguments = "name", "m", write_image("a.png", "scene"), "--threshold", 1
    assert run_cli(*arguments, "--json", "-o", "names.csv").json[0]["label"] is None
    assert read_csv("names.csv")[0]["label"] == "unknown"
    assert run_cli(*arguments).stdout.splitlines()[1].startswith("unknown ")


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        (("--box", "1,2,3"), 2, "four numbers"),
        (("--box", "a,b,c,d"), 2, "--box takes numbers"),
        (("--box", "0,0,nan,9"), 2, "--box takes numbers"),
        (("--box", "9,9,5,5"), 2, "a.png: the box 9,9,5,5 is empty"),
        (("--polygon", "1,2,3,4"), 2, "three or more points"),
        (("--box", "0,0,9,9", "--mask", "a.png"), 2, "got --box and --mask"),
        (("--threshold", "1.5"), 2, "threshold"),
        (("--threshold", "nan"), 2, "threshold"),
        (("-o", "names.xlsx"), 2, ".csv"),
        (("--resume",), 2, "-o"),
        (("--sort-into", "a.png"), 2, "not a directory"),
        (("--cluster", "nowhere"), 2, "address"),
        (("--box", "500,500,600,600"), 1, "a.png: the region 500,500,600,600 lies outside"),
        (("--mask", "gone.png"), 1, "gone.png"),
    ],
)
def test_name_invalid_input_prints_one_line(run_cli, arguments, status, expected_text):
    result = run_cli("name", "m", write_image("a.png"), *arguments)
    result.assert_error(status, expected_text)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


@pytest.mark.slow
def test_name_class_called_unknown_differs_from_rejection(run_cli):
    examples = [
        (write_image(f"{texture}.png", texture), name)
        for texture, name in (("stripes", "unknown"), ("checks", "b"))
    ]
    sightword.train(examples, "words", initial_words=8).save("m")
    arguments = (
        "name",
        "m",
        "stripes.png",
        write_image("odd.png", "background"),
        "--threshold",
        0.95,
    )
    table = run_cli(*arguments, "--sort-into", "sorted").stdout.splitlines()[1:]
    assert [line.split("  ")[0] for line in table] == ["unknown (class)", "unknown"]
    assert ["%" in line for line in table] == [True, False]
    assert set(read_files("sorted")) == {"unknown_/stripes.png", "unknown/odd.png"}
    run_cli(*arguments, "-o", "n.csv")
    rows = [(row["label"], row["refused"]) for row in read_csv("n.csv")]
    assert rows == [("unknown", "false"), ("unknown", "true")]
    run_cli("segment", "m", "stripes.png", "-o", "out")
    assert [read_csv("out/areas.csv")[0][key] for key in ("label", "refused")] == list(rows[0])
