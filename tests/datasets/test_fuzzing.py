"""Any label file gives valid regions, or a one-line error that names the file."""

import copy
import json
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from datasets.data_files import (
    HEIGHT,
    WIDTH,
    make_cell_counter,
    make_coco,
    make_csv,
    make_cvat,
    make_label_studio,
    make_labelme,
    make_qupath,
    make_via,
    make_voc,
    make_yolo,
    write_file,
    write_image,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from sightword.datasets import MAX_CLASSES, read_dataset, summarize_dataset
from sightword.datasets.formats.coco import decode_rle
from sightword.runtime.errors import SightwordError

fuzz_settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)
EDGE_CASE_VALUES = [
    None,
    True,
    0,
    -1,
    0.4,
    63.9,
    1e5,
    1e300,
    10**30,
    float("nan"),
    "",
    "x\ny",
    "3",
    "\0",
    [],
    [[]],
    {},
    [1, 2],
    {"a": 1},
]
EDGE_CASE_TOKENS = [
    "",
    "0",
    "-1",
    "0.001",
    "1e9",
    "99999",
    "nan",
    "inf",
    "x",
    ",",
    ":",
    "\n",
    "[",
    "é",
    "#",
    "void",
]

COCO = make_coco([("cat", (1, 1, 9, 9))] * 4)
COCO["annotations"][1]["segmentation"] = [[1, 1, 30, 2, 20, 30]]
COCO["annotations"][2]["segmentation"] = {"size": [HEIGHT, WIDTH], "counts": [50, 3, 3019]}
COCO["annotations"][3]["segmentation"] = {"size": [HEIGHT, WIDTH], "counts": "b13[n2"}
LABELME = make_labelme()
LABELME["shapes"] += [
    {"label": "o", "shape_type": "circle", "points": [[30, 20], [36, 28]], "group_id": 1},
    {"label": "o", "points": [[1, 1], [30, 2], [20, 30]], "group_id": 1, "flags": {}},
    {"label": "p", "shape_type": "point", "points": [[9, 9]]},
]
SHAPES = (
    '<mask label="m" rle="1, 2, 2, 1" left="10" top="20" width="3" height="2"/>'
    '<ellipse label="e" cx="30" cy="24" rx="20" ry="10" rotation="9"/>'
    '<polygon label="p" points="1,1;30,2;20,30"/>'
)
TEXTS = [
    {"a.xml": make_voc()},
    {"all.csv": make_csv()},
    {"all.csv": "file,x,y,label,plane\na.png,3,4,cat,0\na.png,5,6,cat,0"},
    {"a.xml": make_cell_counter([("cat", [(3, 4, 1)])])},
    {"a.pnt": '{"points": {"a.png": {"cat": [{"x": 3, "y": 4}]}}}'},
    {"labels.json": '{"classes": ["cat"], "labels": {"a": 0}}'},
    {"all.xml": make_cvat(extra_xml=SHAPES)},
    {
        "a.txt": make_yolo() + "0 .1 .1 .9 .2 .5 .8",
        "data.yaml": "train: .\nnames:\n  0: cat\n  1: dog",
    },
    {
        "labelmap.txt": "# label\nvoid:0,0,0::\ncow:128,0,0::",
        "a_mask.png": np.eye(HEIGHT, WIDTH, dtype=np.uint8),
    },
]


def assert_valid_or_one_line_error(root):
    try:
        dataset = read_dataset(root)
        json.dumps(summarize_dataset(dataset))
        for annotation in (a for sample in dataset.samples for a in sample.open()[1]):
            x0, y0, x1, y1 = annotation.region.box
            assert 0 <= x0 < x1 <= WIDTH and 0 <= y0 < y1 <= HEIGHT
            assert annotation.region.area and annotation.label and isinstance(annotation.label, str)
    except SightwordError as error:
        assert str(root) in str(error) and "\n" not in str(error)


def list_slots(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [slot for key in keys for slot in [(node, key), *list_slots(node[key])]]


@fuzz_settings
@given(st.sampled_from([COCO, LABELME, make_label_studio(), make_via(), make_qupath()]), st.data())
def test_json_labels_mutated_values_give_valid_regions_or_error(tmp_path_factory, document, data):
    root, document = tmp_path_factory.mktemp("json"), copy.deepcopy(document)
    for _ in range(data.draw(st.integers(1, 2))):
        slots = list_slots(document)
        node, key = slots[data.draw(st.integers(0, len(slots) - 1))]
        node[key] = copy.deepcopy(data.draw(st.sampled_from(EDGE_CASE_VALUES)))
    write_image(root / "a.png")
    write_file(root / "a.json", document)
    assert_valid_or_one_line_error(root)


@fuzz_settings
@given(st.sampled_from(TEXTS), st.data())
def test_text_labels_mutated_tokens_give_valid_regions_or_error(tmp_path_factory, files, data):
    root = tmp_path_factory.mktemp("text")
    write_image(root / "a.png")
    for name, content in files.items():
        if isinstance(content, str):
            tokens = re.split(r"([\w.]+)", content)
            tokens[data.draw(st.sampled_from(range(1, len(tokens), 2)))] = data.draw(
                st.sampled_from(EDGE_CASE_TOKENS)
            )
            content = "".join(tokens)
        write_file(root / name, content)
    assert_valid_or_one_line_error(root)


@fuzz_settings
@given(st.text("0123456789:;OPQ`aop/", max_size=12))
def test_decode_rle_corrupt_string_stays_in_image_or_raises(compressed):
    try:
        region = decode_rle(compressed, (3, 3))
    except SightwordError:
        return
    assert region.clip((3, 3)) is region


def make_png_with_size(width, height):
    def make_chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = make_chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + make_chunk(b"IDAT" + zlib.compress(bytes(99)))
        + make_chunk(b"IEND")
    )


# The limits, 200 MB and 10 CPU seconds, suffice to reject each input but not to decode it.
RESOURCE_LIMITED_SCRIPT = """
import resource, sys
from sightword.datasets import read_dataset
from sightword.runtime.errors import SightwordError
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 200 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
for root in sys.argv[1:]:
    try:
        print([sample.open() for sample in read_dataset(root).samples])
    except SightwordError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs /proc")
def test_read_dataset_oversized_input_raises_within_memory_limit(tmp_path):
    class_names = [f"c{number}" for number in range(MAX_CLASSES + 1)]
    oversized = make_coco()
    oversized["images"][0].update(width=90_000, height=90_000)
    cases = {
        "pixels": {"cat/b.png": make_png_with_size(16_000, 16_000)},
        "bytes": {"cat/b.png": 3 * 10**9},
        "mask": {"masks/a.png": make_png_with_size(60_000, 60_000)},
        "stated size": {"all.json": oversized},
        "label file": {"all.json": 3 * 10**9},
        "class list": {"a.txt": make_yolo(), "classes.txt": "\n".join(class_names)},
        "categories": {
            "all.json": make_coco() | {"categories": [{"id": n, "name": n} for n in class_names]}
        },
    }
    for case, files in cases.items():
        write_image(tmp_path / case / "a.png")
        for name, content in files.items():
            with write_file(
                tmp_path / case / name, b"" if isinstance(content, int) else content
            ).open("ab") as file:
                if isinstance(content, int):
                    file.truncate(content)  # sparse, so it uses no disk space
    roots = [str(tmp_path / case) for case in cases]
    lines = subprocess.check_output(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *roots], text=True
    ).splitlines()
    for root, line in zip(roots, lines, strict=True):
        assert line.startswith(root) and re.search("exceeds? the limit", line)
