"""Inferring the mask encoding: binary, instance IDs, scribbles or class indices."""

import csv
import shutil

import cv2
import numpy as np
import pytest
import tifffile
from datasets.data_files import (
    HEIGHT,
    WIDTH,
    read_annotations,
    read_boxes,
    read_sample_names,
    write_file,
    write_image,
)
from PIL import Image
from skimage.measure import regionprops

from sightword.datasets import read_dataset
from sightword.datasets.formats.object_table import (
    OBJECT_COLUMNS,
    build_object_rows,
    format_image_link,
    write_instance_mask,
)
from sightword.datasets.masks import statistics
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.runtime.errors import DataError

DISC = cv2.circle(np.zeros((HEIGHT, WIDTH), np.uint8), (29, 22), 13, 255, -1)
SQUARES = [(x, y, x + 8, y + 8) for y in (2, 13, 24, 35) for x in (2, 14, 26, 38, 50)]
SCRIBBLES = [(4, 4, 40, 7), (10, 20, 60, 23), (4, 30, 7, 46)]


def make_mask(boxes, values=None, dtype=np.uint8):
    mask = np.zeros((HEIGHT, WIDTH), dtype)
    for value, (x0, y0, x1, y1) in zip(values or range(1, 99), boxes, strict=False):
        mask[y0:y1, x0:x1] = value
    return mask


def write_mask_dataset(root, *masks, name="masks/{}.png", classes=None, brightness=0):
    """Write masks and noisy images, in which the masked pixels are brighter by `brightness`."""
    for number, mask in enumerate(masks):
        noise = np.random.default_rng(number).integers(20, 60, (HEIGHT, WIDTH), np.uint8)
        pixels = noise + (mask > 0) * np.uint8(brightness) if brightness else noise
        write_file(root / ("images" if "/" in name else ".") / f"{number}.png", pixels)
        write_file(root / name.format(number), mask)
    if classes:
        write_file(root / ("labelmap.txt" if ":" in classes else "classes.txt"), classes)
    return root


def read_labels(source):
    return sorted({annotation.label for annotation in read_annotations(source)})


def make_palette_image(indices, palette):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).tobytes())
    return image


BLURRED = cv2.GaussianBlur(DISC, (0, 0), 1.2)
BINARY_MASKS = {
    "gray.jpg": DISC,
    "rgb.jpg": np.dstack([DISC] * 3),
    "blurred.png": BLURRED,
    "blurred-16.png": BLURRED * np.uint16(257),
    "blurred-float.tif": BLURRED / np.float32(255),
    "doubled.png": cv2.blur(DISC, (3, 1)),
    "one-bit.png": DISC > 0,
    "one-bit.tif": DISC > 0,
    "16-bit.png": DISC * np.uint16(257),
    "255-in-16.tif": DISC.astype(np.uint16),
    "gray-palette.png": make_palette_image(DISC, np.arange(256).repeat(3)),
    "white-first.png": make_palette_image(DISC == 0, [255, 255, 255, 0, 0, 0]),
    "gray.gif": DISC,
}


@pytest.mark.parametrize("variant", BINARY_MASKS)
@pytest.mark.parametrize(
    "classes", [None, "cow", "background\ncow", "cow:255,255,255::\nbackground:0,0,0::"]
)
def test_encoding_binary_mask_gives_two_classes(tmp_path, variant, classes):
    name = "masks/{}" + variant[-4:]
    dataset = read_dataset(
        write_mask_dataset(tmp_path, BINARY_MASKS[variant], name=name, classes=classes)
    )
    black, white = read_annotations(dataset)
    expected = {"background": 0, "cow": 255} if classes else {"0": 0, "255": 255}
    assert {black.label: 0, white.label: 255} == expected == dataset.class_numbers
    assert black.region.area + white.region.area == DISC.size
    assert np.count_nonzero(black.region.mask() != (DISC == 0)) <= 8  # blur rounds off the tips


def test_encoding_blank_binary_mask_is_background(tmp_path):
    write_mask_dataset(tmp_path, 0 * DISC, DISC, name="masks/{}.jpg", classes="cow")
    assert [a.label for a in read_annotations(tmp_path)] == ["background", "background", "cow"]


def test_encoding_zero_one_mask_with_one_name_adds_background(tmp_path):
    assert read_labels(write_mask_dataset(tmp_path, DISC // 255, classes="cow")) == [
        "background",
        "cow",
    ]


@pytest.mark.parametrize("third_box", [SQUARES[4], (0, 46, 64, 47)])
def test_encoding_third_gray_level_keeps_white_a_class(tmp_path, third_box):
    mask = DISC | make_mask([third_box], [128])
    assert read_labels(write_mask_dataset(tmp_path / "plain", mask)) == ["0", "128", "255"]
    gray_map = "a:0,0,0::\nb:128,128,128::\nc:255,255,255::"
    stored = [mask, mask * np.uint16(257), make_palette_image(mask, np.arange(256).repeat(3))]
    annotations = read_annotations(
        write_mask_dataset(tmp_path / "named", *stored, classes=gray_map)
    )
    assert [a.label for a in annotations] == [*"abc"] * 3


def test_encoding_multiclass_jpeg_raises(tmp_path):
    with pytest.raises(DataError, match=r"0\.jpg: .*save masks as PNG"):
        read_annotations(
            write_mask_dataset(
                tmp_path, DISC | make_mask([(44, 0, 64, 20)], [128]), name="masks/{}.jpg"
            )
        )


@pytest.mark.parametrize("classes", [None, "background\ncow", "background:0,0,0::\ncow:128,0,0::"])
def test_encoding_voc_border_color_is_unlabeled(tmp_path, classes):
    mask = np.uint8([(0, 0, 0), (128, 0, 0)])[DISC // 255]
    mask[:2] = 224, 224, 192
    annotations = read_annotations(write_mask_dataset(tmp_path, mask, classes=classes))
    assert len(annotations) == 2 and sum(a.region.area for a in annotations) == (HEIGHT - 2) * WIDTH


def make_instance_masks(*counts, dtype=np.uint8):
    return [make_mask(SQUARES[:count], dtype=dtype) for count in counts]


@pytest.mark.parametrize(
    ("masks", "options"),
    [
        (make_instance_masks(3, 0, 4, dtype=np.uint16), {}),
        (make_instance_masks(20), {}),
        (make_instance_masks(1, 2, 3, 1, 2, 2, 3, 1), {}),
        (make_instance_masks(3, 3), {"brightness": 150}),
        (make_instance_masks(2, 2), {"name": "{}_masks.tif"}),
        (make_instance_masks(1), {"name": "{}_cp_masks.png"}),
        (make_instance_masks(2), {"name": "{}_Object Identities.tif"}),
        (make_instance_masks(20), {"name": "{}_labels.tif"}),
        ([make_mask(SQUARES[:3], [255, 700, 9000], np.uint16)], {}),
        (make_instance_masks(2, 2, 2), {"classes": "cell"}),
        (make_instance_masks(20), {"classes": "background\ncell"}),
    ],
)
def test_encoding_instance_ids_give_objects(tmp_path, caplog, masks, options):
    caplog.set_level("INFO")
    dataset = read_dataset(write_mask_dataset(tmp_path, *masks, **options))
    name = "cell" if "classes" in options else "object"
    boxes = [SQUARES[: len(np.unique(mask)) - 1] for mask in masks]
    assert read_boxes(dataset) == [(name, box) for image in boxes for box in image]
    assert all(s.is_fully_annotated for s in dataset.samples) and not any(
        a.is_semantic_mask for a in read_annotations(dataset)
    )
    assert "number objects" in caplog.text and "classes.txt" in caplog.text


@pytest.mark.parametrize(
    ("masks", "options"),
    [
        (make_instance_masks(3, 3), {}),
        (make_instance_masks(3, 3, dtype=np.uint16), {}),
        (make_instance_masks(20, 20, 20), {}),
        ([make_mask(SQUARES, [1, 2]), make_mask(SQUARES, [2, 3])], {"brightness": 150}),
        ([make_mask(SQUARES, [1, 2, 3] * 4)], {"name": "{}_masks.png"}),
        ([np.tile(np.arange(32, dtype=np.uint8).repeat(2), (HEIGHT, 1))], {}),
        ([make_mask(SQUARES[:2]) + 1], {"name": "{}_Simple Segmentation.tif"}),
        ([make_mask(SCRIBBLES, [1, 1, 1])], {}),
    ],
)
def test_encoding_class_indices_stay_classes(tmp_path, caplog, masks, options):
    assert read_labels(write_mask_dataset(tmp_path, *masks, **options)) == sorted(
        map(str, np.unique(masks))
    )
    assert "If the values number objects" in caplog.text


@pytest.mark.parametrize(
    ("mask", "options", "expected"),
    [
        (make_mask(SCRIBBLES), {}, ["1", "2", "3"]),
        (make_mask(SCRIBBLES), {"classes": "a\nb\nc"}, ["a", "b", "c"]),
        (make_mask(SCRIBBLES), {"classes": "road\na\nb\nc"}, ["a", "b", "c", "road"]),
        (make_mask(SQUARES[:2]), {"name": "{}_annotations.tif"}, ["1", "2"]),
        (make_mask(SQUARES[:2]), {"name": "{}_Labels.png", "classes": "background\nb"},
         ["b", "background"]),
        (make_mask(SQUARES[:1]) + 1, {"name": "{}_Simple Segmentation.png", "classes": "a\nb"},
         ["a", "b"]),
        (np.uint8([(0, 0, 0), (255, 0, 0), (0, 0, 255)])[make_mask(SCRIBBLES[:2])], {},
         ["#0000ff", "#ff0000"]),
    ],
)  # fmt: skip
def test_encoding_zero_between_scribbles_is_unlabeled_unless_named(
    tmp_path, mask, options, expected
):
    dataset = read_dataset(write_mask_dataset(tmp_path, mask, **options))
    assert read_labels(dataset) == expected and not dataset.samples[0].is_fully_annotated


def test_encoding_large_dataset_samples_few_masks(tmp_path, monkeypatch):
    opened, read = [], statistics.read_mask
    monkeypatch.setattr(statistics, "read_mask", lambda *a: opened.append(a[0]) or read(*a))
    read_dataset(write_mask_dataset(tmp_path, *make_instance_masks(2) * 100))
    # One mask rules out the binary encoding, and 24 are measured.
    assert len(opened) == 1 + 24 and max(int(path.stem) for path in opened) > 80


def test_mask_pairing_cellpose_names_prefer_manual_mask(tmp_path):
    write_image(tmp_path / "a_img.png")
    write_file(tmp_path / "a_img_seg.npy", b"never opened")
    with pytest.raises(DataError, match=r"a_img_seg\.npy is a pickle.*Save masks"):
        read_dataset(tmp_path)
    write_file(tmp_path / "a_img_cp_masks.png", make_instance_masks(5)[0])
    write_file(tmp_path / "a_masks.png", make_instance_masks(2)[0])
    assert read_sample_names(tmp_path) == ["a_img.png"] and len(read_annotations(tmp_path)) == 2


def test_encoding_stardist_labels_match_scikit_image(tmp_path, shared_data):
    for name in ("nuclei2d.tif", "nuclei2d_labels.tif"):
        shutil.copy(shared_data / "stacks" / name, tmp_path)
    expected = regionprops(tifffile.imread(tmp_path / "nuclei2d_labels.tif"))
    assert [a.region.area for a in read_annotations(tmp_path)] == [item.area for item in expected]


@pytest.mark.parametrize("name", ["truth/{}.png", "truth/{}_1stHO.png", "cells/{}_manual.png"])
def test_mask_pairing_unrecognized_mask_names_raise(tmp_path, name):
    for number in range(3):
        write_image(tmp_path / "cells" / f"{number}.png")
        write_file(tmp_path / name.format(number), DISC)
    with pytest.raises(DataError, match=r"looks like a mask of cells/0\.png"):
        read_dataset(tmp_path)


def test_mask_pairing_stray_mask_among_crops_is_skipped(tmp_path):
    for name in [*range(11), "face_mask"]:
        write_image(tmp_path / "people" / f"{name}.png")
    write_file(tmp_path / "people" / "0_mask.png", DISC)
    dataset = read_dataset(tmp_path)
    assert len(dataset.samples) == 12 and "0_mask.png: a mask" in dataset.skipped[0]


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_object_table_written_instances_round_trip(tmp_path, suffix):
    boxes = [(x, y, x + 2, y + 2) for x in range(0, WIDTH, 3) for y in range(0, HEIGHT, 3)][:300]
    annotations = [(f"kind, {n % 3} é", box) for n, box in enumerate(boxes)]
    rows = []
    for name, objects in [("a", annotations), ("empty", [])]:
        source_image = Picture(write_image(tmp_path / "photos" / f"{name}.jpg"))
        image = tmp_path / "out" / f"{name}.{suffix}"
        write_instance_mask(image, source_image, [Region(box) for _, box in objects])
        link = format_image_link(image.parent, source_image.path)
        rows += build_object_rows(image.name, link, [label for label, _ in objects])
    with (tmp_path / "out" / "objects.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([OBJECT_COLUMNS, *(row.values() for row in rows)])
    dataset = read_dataset(tmp_path / "out")
    assert read_boxes(dataset) == annotations and not dataset.skipped
    assert [sample.is_fully_annotated for sample in dataset.samples] == [True, True]


def test_object_table_handwritten_is_read_or_raises(tmp_path):
    write_mask_dataset(tmp_path, *make_instance_masks(2))
    table = write_file(tmp_path / "objects.csv", "File;Object;Label\n0.png;2;'-ve\n0.png;1;cow")
    assert read_boxes(tmp_path) == [("cow", SQUARES[0]), ("-ve", SQUARES[1])]
    for rows, message in [
        ("0.png,1,cow", "object 2 has no row"),
        ("0.png,one,cow", "line 2 needs"),
        ("0.png,1,cow\n0.png,1,dog", "second label"),
        ("9.png,1,cow", "'9.png' was not found"),
    ]:
        write_file(table, f"file,object,label\n{rows}")
        with pytest.raises(DataError, match=message):
            read_annotations(tmp_path)
