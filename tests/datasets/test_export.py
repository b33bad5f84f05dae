"""Dataset export, read back by Sightword and by other tools."""

from pathlib import Path

import numpy as np
import other_tools
import pytest
from datasets.data_files import HEIGHT, WIDTH, read_annotations, write_image
from PIL import Image
from pycocotools.coco import COCO

from sightword.datasets import Annotation, Dataset, Sample, read_dataset
from sightword.datasets.export import export_dataset
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.runtime.errors import UsageError

RING = np.abs(np.hypot(*(np.indices((20, 20)) - 9.5)) - 7) < 2
SIZE = (WIDTH, HEIGHT)
LABELS = [
    Annotation("café", Region.from_box((1, 2, 11, 9)), view="left"),
    Annotation(
        "tv/monitor",
        Region.from_polygons([[20.3, 1, 40, 3.5, 30, 18], [55, 5, 70, 5, 60, 15]]).clip(SIZE),
    ),
    Annotation("ring", Region.from_mask(RING, (44, 28)), is_semantic_mask=True),
    Annotation("herd", Region.from_mask(RING, (0, 20)), is_crowd=True),
]


@pytest.fixture
def dataset(tmp_path):
    first, second = (write_image(tmp_path / day / "a.jpg") for day in ("mon", "tue"))
    uint16_pixels = np.full((HEIGHT, WIDTH), 3001, np.uint16)
    return Dataset(
        [
            Sample(first, "mon/a.jpg", lambda image: LABELS),
            Sample(second, "tue/a.jpg", lambda image: [], is_fully_annotated=True),
            Sample(
                uint16_pixels,
                "z",
                lambda image: [Annotation("sky", Region.from_image_size(SIZE))],
                is_crop=True,
            ),
        ]
    )


def summarize_samples(dataset):
    return sorted(
        (
            image.pixels().tobytes(), sample.is_fully_annotated, sample.is_crop,
            [(a.label, a.view, a.is_semantic_mask, a.is_crowd, a.region.digest)
             for a in annotations],
        )
        for sample in dataset.samples
        for image, annotations in [sample.open()]
    )  # fmt: skip


@pytest.mark.parametrize("dataset_format", ["coco", "labelme"])
def test_export_json_formats_round_trip_unchanged(tmp_path, dataset, dataset_format):
    export_dataset(dataset, tmp_path / "out", dataset_format)
    reloaded = read_dataset(tmp_path / "out")
    assert (reloaded.dataset_format, reloaded.skipped, reloaded.compute_value_range()) == (
        dataset_format,
        [],
        (0, 4095),
    )
    assert summarize_samples(reloaded) == summarize_samples(dataset)


def test_export_masks_preserves_classes_and_fills_background(tmp_path, dataset):
    export_dataset(dataset, tmp_path / "out", "masks")
    full_image_digest = Region.from_image_size(SIZE).digest
    expected = {a.label: Region.from_mask(a.region.mask(), a.region.box[:2]).digest for a in LABELS}
    expected |= {"background": full_image_digest, "sky": full_image_digest}
    assert {a.label: a.region.digest for a in read_annotations(tmp_path / "out")} == expected


def test_export_coco_pycocotools_reads_same_masks(tmp_path, dataset):
    export_dataset(dataset, tmp_path / "out", "coco")
    reference = COCO(tmp_path / "out" / "annotations.json")
    for annotation_id in (1, 3, 4):
        mask = reference.annToMask(reference.anns[annotation_id])
        assert Region.from_mask(mask).digest == LABELS[annotation_id - 1].region.digest


def test_export_nonempty_directory_raises_and_writes_nothing(tmp_path, dataset):
    with pytest.raises(UsageError, match="new or empty"):
        export_dataset(dataset, tmp_path / "mon", "labelme")
    assert [path.name for path in (tmp_path / "mon").iterdir()] == ["a.jpg"]


def make_dataset(annotations, image=None, is_fully_annotated=False, **dataset_fields):
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8) if image is None else image
    return Dataset(
        [Sample(image, "a", lambda image: annotations, is_fully_annotated)], **dataset_fields
    )


def rasterize_region(region):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    x0, y0, x1, y1 = region.box
    mask[y0:y1, x0:x1] = region.mask()
    return mask


@pytest.mark.slow
def test_export_coco_supervision_reads_same_objects(tmp_path, dataset):
    export_dataset(dataset, out := tmp_path / "out", "coco")
    classes, images = other_tools.read_coco_with_supervision(out, out / "annotations.json")
    pixels, detections = images[0]
    assert (pixels.shape[:2], len(images)) == ((HEIGHT, WIDTH), 3)
    assert [classes[index] for index in detections.class_id] == [a.label for a in LABELS]
    assert detections.xyxy.tolist() == [list(a.region.box) for a in LABELS]
    for mask, annotation in zip(detections.mask, LABELS, strict=True):
        # A pixel whose center lies on a polygon's edge may be inside or outside.
        tolerance = 0.03 * annotation.region.area if annotation.region.polygons else 0
        assert (mask != rasterize_region(annotation.region)).sum() <= tolerance


@pytest.mark.slow
def test_export_labelme_reference_reader_opens_every_file(tmp_path, dataset):
    Image.fromarray(dataset.samples[2].image).save(tmp_path / "deep.png")
    dataset.samples.append(Sample(tmp_path / "deep.png", "deep.png", lambda image: []))
    export_dataset(dataset, tmp_path / "out", "labelme")
    files = {path.stem: other_tools.read_with_labelme(path) for path in tmp_path.glob("out/*.json")}
    assert files.keys() == {"a", "a-2", "z", "deep"}
    box, *_, ring, herd = files["a"].shapes
    assert (box["label"], box["points"]) == ("café", [[1, 2], [11, 9]])
    assert np.array_equal(ring["mask"], LABELS[2].region.mask())
    assert herd["flags"] == {"iscrowd": True}


@pytest.mark.parametrize("dataset_format", ["coco", "labelme", "masks"])
@pytest.mark.parametrize(
    ("name", "orientation"),
    [("a.jpg", 6), ("a.jpg", 3), ("a.png", 8), ("a.webp", 2), ("a.tif", 6), ("a.avif", 6)],
)
def test_export_exif_rotated_image_is_stored_upright(tmp_path, dataset_format, name, orientation):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[:16, :32] = 200
    image = other_tools.save_with_orientation(tmp_path / name, pixels, orientation)
    export_dataset(make_dataset(LABELS, image), tmp_path / "out", dataset_format)
    (sample,) = read_dataset(tmp_path / "out").samples
    assert sample.image.suffix == image.suffix.replace(".avif", ".jpg")
    assert np.abs(other_tools.read_stored_pixels(sample.image) - pixels).mean() < 2


def test_export_rotated_16_bit_image_preserves_values(tmp_path):
    values = np.arange(HEIGHT * WIDTH, dtype=np.uint16).reshape(HEIGHT, WIDTH)
    image = other_tools.save_with_orientation(tmp_path / "a.png", values, 6)
    export_dataset(make_dataset([], image), tmp_path / "out", "coco")
    assert np.array_equal(other_tools.read_stored_pixels(tmp_path / "out/images/a.png"), values)


def test_export_image_with_world_file_keeps_it(tmp_path):
    image = write_image(tmp_path / "scan.png")
    (tmp_path / "scan.pgw").write_text(world_file := "0.5\n0\n0\n-0.5\n1000\n2000\n")
    export_dataset(make_dataset([], image), tmp_path / "out", "coco")
    assert (tmp_path / "out/images/a.pgw").read_text() == world_file


def test_export_heic_image_becomes_jpeg(tmp_path):
    heic = next((Path(__file__).parents[1] / "images" / "fixtures").glob("*.heic"))
    export_dataset(make_dataset([], heic), tmp_path / "out", "coco")
    with Image.open(tmp_path / "out/images/a.jpg", formats=["JPEG"]) as copy:
        assert copy.size == Picture(heic).size


def test_export_masks_overlapping_scribble_and_box_are_both_preserved(tmp_path):
    box, stroke = Region.from_box((10, 10, 40, 30)), np.eye(HEIGHT, WIDTH, dtype=bool)
    stroke[:, 60:] = True  # so the class has more pixels than the box, and a larger box
    labels = [
        Annotation("# 1", Region.from_mask(stroke), is_semantic_mask=True),
        Annotation("box", box),
    ]
    export_dataset(make_dataset(labels, is_fully_annotated=True), tmp_path / "out", "masks")
    masks = {a.label: rasterize_region(a.region) for a in read_annotations(tmp_path / "out")}
    assert np.array_equal(masks["# 1"], stroke)
    assert np.array_equal(masks["box"], rasterize_region(box) & ~stroke)
    assert np.array_equal(masks["background"], ~(rasterize_region(box) | stroke))


@pytest.mark.parametrize(
    "class_ids",
    [
        [0],
        [2, 10],
        [0, 255],
        [1, 254],
        [3, 255, 256],
        [7, 1000],
        [1, 4999],
        range(255),
        range(256),
    ],
    ids=str,
)
@pytest.mark.parametrize("has_gray_colors", [False, True])
def test_export_masks_class_ids_and_colors_round_trip(tmp_path, class_ids, has_gray_colors):
    class_ids = {f"a:{class_id} é": class_id for class_id in class_ids}
    values = np.random.default_rng(0).choice([-1, *class_ids.values()], (HEIGHT, WIDTH))
    labels = [
        Annotation(name, Region.from_mask(values == class_id), is_semantic_mask=True)
        for name, class_id in class_ids.items()
    ]
    colors = {
        name: (min(n, 255),) * 3 for name, n in list(class_ids.items())[:2] if has_gray_colors
    }
    dataset = make_dataset(labels, class_numbers=class_ids, class_colors=colors)
    export_dataset(dataset, tmp_path / "out", "masks")
    written = other_tools.read_stored_pixels(tmp_path / "out/masks/a.png")
    assert np.array_equal(np.where(np.isin(written, list(class_ids.values())), written, -1), values)
    rows = (tmp_path / "out/labelmap.txt").read_text().splitlines()[1:]
    assert all(rows[class_id].startswith(f"{name}:") for name, class_id in class_ids.items())
    assert all(f"{name}:{r},{g},{b}::" in rows for name, (r, g, b) in colors.items())
    reloaded = {a.label: a.region.digest for a in read_annotations(tmp_path / "out")}
    assert reloaded == {a.label: a.region.digest for a in labels}
