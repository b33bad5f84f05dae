"""Every command works on a model trained on each type of label."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import scenes
from cli_fixtures import WORDS_OPTIONS
from datasets.data_files import write_file

SHAPES = ("cross", "disc")
IMAGE_SIZE = (190, 100)


def write_crops(seed, pixels, instances):
    for shape, (x0, y0, x1, y1), _ in instances:
        write_file(Path(f"data/{shape}/{seed}.png"), pixels[y0:y1, x0:x1])
    write_file(Path(f"data/background/{seed}.png"), scenes.make_background((60, 60), seed))


def write_labelme(seed, pixels, shapes):
    write_file(Path(f"data/{seed}.png"), pixels)
    shapes = [dict(zip(("label", "shape_type", "points"), s, strict=True)) for s in shapes]
    write_file(Path(f"data/{seed}.json"), {"imagePath": f"{seed}.png", "shapes": shapes})


def write_boxes(seed, pixels, instances, extra_shapes=()):
    shapes = [(shape, "rectangle", [box[:2], box[2:]]) for shape, box, _ in instances]
    write_labelme(seed, pixels, [*shapes, *extra_shapes])


def write_partial_boxes(seed, pixels, instances):
    write_boxes(seed, pixels, instances, [("__ignore__", "rectangle", [(0, 0), (4, 4)])])


def write_polygons(seed, pixels, instances):
    def trace_contour(mask):
        contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        return max(contours, key=len)[:, 0].tolist()

    write_labelme(
        seed, pixels, [(shape, "polygon", trace_contour(mask)) for shape, _, mask in instances]
    )


def write_mask_pair(seed, pixels, values, names):
    write_file(Path(f"data/images/{seed}.png"), pixels)
    write_file(Path(f"data/masks/{seed}.png"), values.astype(np.uint8))
    if names:
        write_file(Path("data/classes.txt"), "\n".join(names))


def write_masks(seed, pixels, instances):
    values = sum((1 + SHAPES.index(shape)) * mask for shape, _, mask in instances)
    write_mask_pair(seed, pixels, values, ("background", *SHAPES))


def write_scribbles(seed, pixels, instances):
    values = np.zeros(IMAGE_SIZE[::-1])
    values[2:5, 4:-4] = 1
    for shape, (x0, y0, x1, y1), _ in instances:
        values[(y0 + y1) // 2 - 1 : (y0 + y1) // 2 + 2, x0 + 6 : x1 - 6] = 2 + SHAPES.index(shape)
    write_mask_pair(seed, pixels, values, ("void", "background", *SHAPES))


def write_instance_masks(seed, pixels, instances):
    write_mask_pair(seed, pixels, sum(n * mask for n, (*_, mask) in enumerate(instances, 1)), ())
    table = Path("data/objects.csv")
    rows = "".join(f"{seed}.png,{n},{shape}\n" for n, (shape, *_) in enumerate(instances, 1))
    write_file(table, (table.read_text() if table.exists() else "file,object,label\n") + rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "write_labels",
    [
        write_crops,
        write_boxes,
        write_partial_boxes,
        write_polygons,
        write_masks,
        write_scribbles,
        write_instance_masks,
    ],
)
def test_all_commands_any_label_type_succeed(run_cli, short_training, write_labels):
    def run_successfully(*arguments):
        result = run_cli(*arguments)
        assert result.status == 0, result.stderr
        return result

    for seed in range(4):
        write_labels(seed, *scenes.make_scene(seed, SHAPES, IMAGE_SIZE))
    pixels, instances = scenes.make_scene(9, SHAPES, IMAGE_SIZE)
    write_file(Path("new.png"), pixels)
    counts = run_successfully("info", "data", "--json", "--sheet", "sheet.html").json["classes"]
    assert [counts[shape] for shape in SHAPES] == [4, 4]
    run_successfully("train", "data", "-o", "model", *WORDS_OPTIONS)
    assert set(SHAPES) <= set(run_successfully("info", "model", "--json").json["classes"])

    for shape, box, _ in instances:
        region = "--box=" + ",".join(map(str, box))
        run_successfully("name", "model", "new.png", region, "--threshold=0", "-o", "name.jsonl")
        assert json.loads(Path("name.jsonl").read_text())["label"] == shape
    run_successfully("segment", "model", "new.png", "-o", "segmented")
    assert set(SHAPES) <= set(run_successfully("info", "segmented", "--json").json["classes"])
    run_successfully(
        "detect", "model", "new.png", "--threshold=0", "-o", "objects.json", "--draw", "drawn"
    )
    assert {row["label"] for row in json.loads(Path("objects.json").read_text())} == set(SHAPES)
    for task in "name", "segment", "detect":
        run_successfully("evaluate", "model", "data", "--task", task, "--report", f"{task}.html")
        assert all(shape in Path(f"{task}.html").read_text() for shape in SHAPES)

    write_file(Path("star/a.png"), scenes.make_crop("star", 0))
    run_successfully("teach", "model", "star")
    assert {*SHAPES, "star"} <= set(run_successfully("info", "model", "--json").json["classes"])
    run_successfully("tune", "data", *WORDS_OPTIONS, "-o", "tuned")
    assert set(SHAPES) <= set(run_successfully("info", "tuned", "--json").json["classes"])
    for dataset_format in "coco", "labelme", "masks":
        run_successfully("export", "data", "-o", dataset_format, "--format", dataset_format)
        exported = run_successfully("info", dataset_format, "--json").json["classes"]
        assert [exported[shape] for shape in SHAPES] == [4, 4]
