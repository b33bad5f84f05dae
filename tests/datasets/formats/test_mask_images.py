import numpy as np
import pytest
from datasets.data_files import (
    HEIGHT,
    WIDTH,
    read_annotations,
    read_sample_names,
    write_export,
    write_file,
    write_image,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sightword.datasets import read_dataset
from sightword.datasets.export.masks import MaskPalette
from sightword.datasets.label_map import MSRC_LABEL_MAP, read_label_map
from sightword.images import Picture, write_geotiff
from sightword.runtime.errors import DataError

CLASSES = ["background", "cow", "sky"]
LABEL_MAP = "# label:color\nbackground:0,0,0::\ncow:128,0,0::\nsky:0,128,0::\nvoid:9,9,9::"
INDICES = np.zeros((HEIGHT, WIDTH), np.uint8)
INDICES[5:20, 8:30], INDICES[30:, 40:], INDICES[:3] = 1, 2, 255
PALETTE = np.zeros((256, 3), np.uint8)
PALETTE[1], PALETTE[2], PALETTE[255] = (128, 0, 0), (0, 128, 0), (9, 9, 9)
COLORS = PALETTE[INDICES]


def make_palette_mask(palette):
    image = Image.fromarray(INDICES)
    image.putpalette(np.uint8(palette).tobytes())
    return image


def compact_palette(pixels):
    """Return an image with a sorted palette of only the used colors, as PNG optimizers save it."""
    palette, indices = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(indices.reshape(pixels.shape[:2]).astype(np.uint8))
    image.putpalette(palette.tobytes())
    return image


def write_mask_dataset(root, mask, label_map="labelmap.txt", text=LABEL_MAP, name="masks/a.png"):
    write_image(root / "images" / "a.jpg")
    write_file(root / name, mask)
    if label_map:
        write_file(root / label_map, text)
    return root


def read_indices(data, classes=CLASSES):
    labels = np.full((HEIGHT, WIDTH), -1)
    for annotation in read_annotations(data):
        assert annotation.is_semantic_mask
        x0, y0, x1, y1 = annotation.region.box
        labels[y0:y1, x0:x1][annotation.region.mask()] = classes.index(annotation.label)
    return labels


EXPECTED = INDICES.view(np.int8)
MASKS = {
    "RGB": COLORS,
    "index": INDICES,
    "16-bit index": INDICES.astype(np.uint16),
    "index as RGB": np.dstack([INDICES] * 3),
    "palette": make_palette_mask(PALETTE),
    "palette in other colors": make_palette_mask(255 - PALETTE),
    "palette with one other color": make_palette_mask(
        np.where(np.arange(256)[:, None] == 2, 77, PALETTE)
    ),
    "palette all black": make_palette_mask(0 * PALETTE),
    "palette reordered": compact_palette(COLORS),
    "scribbles on a transparent layer": np.dstack(
        [COLORS * (INDICES < 9)[..., None], (INDICES < 9) * np.uint8(100)]
    ),
}


@pytest.mark.parametrize("variant", MASKS)
def test_masks_with_label_map_decode_to_classes(tmp_path, variant):
    assert np.array_equal(read_indices(write_mask_dataset(tmp_path, MASKS[variant])), EXPECTED)


@pytest.mark.parametrize(
    "variant",
    [
        "index",
        "index as RGB",
        "palette",
        "palette in other colors",
        "scribbles on a transparent layer",
    ],
)
def test_masks_with_class_list_decode_to_classes(tmp_path, variant):
    write_mask_dataset(
        tmp_path, MASKS[variant], "classes.txt", "\ufeff_background_\r\n\r\ncow \r\nsky\r\n\r\n"
    )
    assert np.array_equal(read_indices(tmp_path), EXPECTED)


@pytest.mark.parametrize(
    "name",
    [
        "masks/a.BMP",
        "masks/a.jpg.png",
        "masks/a_mask.png",
        "images/a_GT.bmp",
        "GroundTruth/a_GT.bmp",
        "annotations/a.tif",
    ],
)
def test_masks_naming_variants_pair_with_images(tmp_path, name):
    dataset = read_dataset(write_mask_dataset(tmp_path, COLORS, name=name))
    assert read_sample_names(dataset) == ["images/a.jpg"] and not dataset.skipped
    assert np.array_equal(read_indices(dataset), EXPECTED)


@pytest.mark.parametrize("mode", ["L", "RGB", "1"])
@pytest.mark.parametrize(
    "label_map",
    [("labelmap.txt", "background:0,0,0::\ncow:255,255,255::"), ("classes.txt", "background\ncow")],
)
def test_masks_binary_with_two_classes_decode(tmp_path, mode, label_map):
    write_mask_dataset(tmp_path, Image.fromarray(INDICES == 1).convert(mode), *label_map)
    assert np.array_equal(read_indices(tmp_path), INDICES == 1)


def test_masks_255_beside_index_of_second_class_stays_void(tmp_path):
    write_mask_dataset(tmp_path, (INDICES == 1) * np.uint8(255), "classes.txt", "background\ncow")
    write_image(tmp_path / "images" / "b.jpg")
    write_file(tmp_path / "masks" / "b.png", np.ones_like(INDICES))
    assert [a.label for a in read_annotations(tmp_path)] == ["background", "cow"]


def test_masks_without_label_map_use_indices_as_names(tmp_path, caplog):
    assert np.array_equal(
        read_indices(write_mask_dataset(tmp_path, INDICES, None), ["0", "1", "2"]), EXPECTED
    )
    assert "classes go by number" in caplog.text


def test_masks_msrc_without_label_map_use_msrc_names(tmp_path, shared_data):
    write_image(tmp_path / "1_1_s.bmp")
    write_file(tmp_path / "1_1_s_GT.bmp", COLORS * (INDICES < 9)[..., None])
    assert [a.label for a in read_annotations(tmp_path)] == ["building", "grass"]
    published = read_label_map(shared_data / "msrc21" / "train" / "labelmap.txt")
    for color, index in published.color_indices.items():
        assert MSRC_LABEL_MAP.names[MSRC_LABEL_MAP.color_indices[color]] == published.names[index]


def test_masks_beside_voc_boxes_give_object_masks(tmp_path):
    write_export(
        tmp_path, "voc", [("cow", (0, 0, 20, 20))], images="JPEGImages", labels="Annotations"
    )
    write_file(tmp_path / "SegmentationClass" / "a.png", make_palette_mask(PALETTE))
    write_file(tmp_path / "labelmap.txt", LABEL_MAP)
    cow, background, sky = read_annotations(tmp_path)
    assert (cow.region.box, cow.region.area, cow.is_semantic_mask) == (
        (0, 0, 20, 20),
        12 * 15,
        False,
    )
    assert (background.label, sky.region.box) == ("background", (40, 30, 64, 48))


UNKNOWN_COLOR_MASK = np.where((INDICES == 2)[..., None], np.uint8([1, 2, 3]), COLORS)


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (COLORS[1:], {}, r"a\.png: the mask is 64×47 but the image is 64×48"),
        (UNKNOWN_COLOR_MASK, {}, r"a\.png: the color 1,2,3 is missing from .*labelmap\.txt"),
        (compact_palette(UNKNOWN_COLOR_MASK), {}, "the color 1,2,3 is missing"),
        (INDICES // 2, {}, "index 127 is missing"),
        (COLORS, {"name": "masks/a.jpg"}, "save masks as PNG"),
        (COLORS, {"name": "masks/b.png"}, "nothing in masks"),
        (COLORS, {"text": "cow:1,2,3::\nsky:1,2,3::"}, "line 2: sky and cow have the same color"),
        (INDICES, {"text": "My classes\n" + LABEL_MAP}, r"labelmap\.txt: line 1"),
        (COLORS, {"text": "cow:1,2::"}, r"labelmap\.txt: line 1"),
        (COLORS, {"text": "cow:1,2,300::"}, r"labelmap\.txt: line 1"),
    ],
)
def test_masks_invalid_raise_with_cause(tmp_path, mask, options, message):
    with pytest.raises(DataError, match=message):
        read_annotations(write_mask_dataset(tmp_path, mask, **options))


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([1, 3, 254, 255, 256, 300]), st.integers(0, 99), st.booleans())
@pytest.mark.slow
def test_masks_exported_labels_round_trip(tmp_path_factory, count, seed, as_geotiff):
    root, classes = tmp_path_factory.mktemp("out"), [f"a:{n} é" for n in range(count)]
    labels = np.random.default_rng(seed).integers(-1, count, (HEIGHT, WIDTH)).astype(np.int16)
    image = Picture(write_image(root / "images" / "a.jpg"))
    mask_palette = MaskPalette.from_classes(classes, {}, {})
    (root / "labelmap.txt").write_text(mask_palette.format_label_map(), "utf-8")
    if as_geotiff:
        write_geotiff(root / "masks" / "a.tif", labels, mask_palette.colors, image)
    else:
        mask_palette.write_mask(root / "masks" / "a.png", labels, classes)
    assert np.array_equal(read_indices(root, classes), labels)


def test_masks_real_data_match_direct_color_comparison(shared_data):
    root = shared_data / "msrc9" / "train"
    rows = [line.split(":") for line in (root / "labelmap.txt").read_text().splitlines()[2:]]
    for sample in read_dataset(root).samples[::10]:
        pixels = np.asarray(Image.open(root / "masks" / f"{sample.image.stem}.png"))
        areas = {row[0]: (pixels == np.array(row[1].split(","), int)).all(2).sum() for row in rows}
        assert {a.label: a.region.area for a in sample.open()[1]} == {
            n: a for n, a in areas.items() if a
        }
