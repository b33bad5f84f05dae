"""The rows and files of `segment` and `detect`."""

from pathlib import Path

import numpy as np
import other_tools
import pytest
import tifffile
from cli_fixtures import make_pixels, read_annotations, read_csv, write_image
from PIL import ExifTags, Image

import sightword


@pytest.fixture
def detections(model):
    """The API's detections in in/scene.png, which lies beside an image without objects."""
    write_image("in/empty.png", "background")
    detections = model.detect(write_image("in/scene.png", "scene"))
    assert {detection.label for detection in detections} == {"checks", "stripes"}
    return detections


def test_rows_image_with_exif_has_capture_time(run_cli, inspector_file):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:05:01 21:30:05"
    Image.fromarray(make_pixels("scene")).save("trap.jpg", exif=exif, quality=95)
    for command in "name", "detect", "inspect":
        rows = run_cli(command, "inspector", "trap.jpg", "--json").json
        assert rows[0]["captured"] == "2024-05-01T21:30:05"


def test_segment_probabilities_of_geotiff_keep_georeferencing(run_cli):
    geotiff_tags = [(33550, 12, 3, (2, 2, 0), True), (33922, 12, 6, (0, 0, 0, 500, 900, 0), True)]
    geotiff_tags += [(34735, 3, 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633), True)]
    scene = make_pixels("scene").clip(1)
    scene[:8] = 0
    tifffile.imwrite("map.tif", scene, extratags=[*geotiff_tags, (42113, 2, 0, "0", True)])
    assert (
        run_cli("segment", "m", "map.tif", "-o", "out", "--probabilities", "probabilities").status
        == 0
    )
    with (
        tifffile.TiffFile("probabilities/map.tif") as output,
        tifffile.TiffFile("map.tif") as original,
    ):
        assert output.geotiff_metadata == original.geotiff_metadata
        total = output.asarray().sum(axis=0)
    assert np.isnan(total[:8]).all() and np.allclose(total[8:], 1, atol=1e-5)


@pytest.mark.slow
def test_segment_writes_masks_areas_and_overlays(run_cli, model, short_training):
    # Each class fills a third, so that none can vanish.
    thirds = [np.asarray(Image.open(write_image("a.png", label))) for label in model.classes]
    Image.fromarray(np.hstack([np.tile(third, (3, 2, 1)) for third in thirds])).save("a.png")
    (row,) = run_cli("segment", "m", "a.png", "-o", "out", "--json").json
    expected = model.segment("a.png")
    with Image.open(Path("out", row["mask"])) as mask, Image.open("out/overlays/a.jpg") as overlay:
        assert mask.mode == "P"
        assert np.array_equal(mask, expected.labels)
        assert overlay.height / overlay.width > 1 / 2  # the legend lies below
    areas = {name: int((expected.labels == i).sum()) for i, name in enumerate(model.classes)}
    assert row["areas"] == areas
    assert {r["label"]: int(r["pixels"]) for r in read_csv("out/areas.csv")} == areas
    assert {a.label: a.region.area for a in read_annotations("out")["a.png"]} == areas
    result = run_cli("train", "out", "-o", "again", "--method", "words", "--set", "initial_words=8")
    assert result.status == 0
    assert sightword.load("again").classes == model.classes
    assert "Skipped" not in result.stderr


def test_segment_unlabeled_pixels_count_as_unknown(run_cli, model):
    write_image("a.png", "scene")
    run_cli("segment", "m", "a.png", "-o", "out", "--threshold", 0.9, "--masks-only")
    missing = int((model.segment("a.png", threshold=0.9).labels == -1).sum())
    assert read_csv("out/areas.csv")[-1]["label"] == "unknown"
    assert int(read_csv("out/areas.csv")[-1]["pixels"]) == missing
    with Image.open("out/masks/a.png") as mask:
        assert (np.asarray(mask) == 255).sum() == missing
    assert not Path("out/images").exists()


def test_segment_geotiff_keeps_georeferencing(run_cli, model):
    tags = {33550: (0.5, 0.5, 0.0), 33922: (0.0, 0.0, 0.0, 500000.0, 4100000.0, 0.0)}
    keys = (1, 1, 0, 1, 3072, 0, 1, 32633)
    extra = [(code, "d", len(v), v, True) for code, v in tags.items()] + [(34735, "H", 8, keys)]
    pixels = np.asarray(Image.open(write_image("a.png", "scene")))
    tifffile.imwrite("field.tif", pixels, photometric="rgb", extratags=extra)
    assert run_cli("segment", "m", "field.tif", "a.png", "-o", "out").status == 0
    assert [path.name for path in Path("out/geotiffs").iterdir()] == ["field.tif"]
    with tifffile.TiffFile("out/geotiffs/field.tif") as result:
        assert {code: result.pages[0].tags[code].value for code in tags} == tags
        assert result.pages[0].tags[34735].value == keys
        assert np.array_equal(result.asarray(), model.segment(pixels).labels)
    assert set(read_annotations("out")) == {"a.png", "field.tif"}


def test_detect_gives_row_per_object(run_cli, detections):
    rows = run_cli("detect", "m", "in", "--json", "-o", "objects.csv", "--draw", "drawn").json
    assert [(r["file"], r["label"], tuple(r["box"]), r["confidence"]) for r in rows] == [
        ("in/scene.png", d.label, d.box, d.confidence) for d in detections
    ]
    corners = [[int(r[c]) for c in ("x0", "y0", "x1", "y1")] for r in read_csv("objects.csv")]
    assert corners == [row["box"] for row in rows]
    assert sorted(path.name for path in Path("drawn").iterdir())[-2:] == ["empty.jpg", "scene.jpg"]
    assert run_cli("detect", "m", "in/empty.png", "--json").json == []
    assert ",".join(map(str, detections[0].box)) in run_cli("detect", "m", "in").stdout


@pytest.mark.slow
def test_image_copy_with_exif_orientation_aligns_with_labels(run_cli):
    pixels = other_tools.read_stored_pixels(write_image("scene.png", "scene"))
    other_tools.save_with_orientation("a.png", pixels.astype(np.uint8), 6)
    run_cli("segment", "m", "a.png", "-o", "out")
    run_cli("detect", "m", "a.png", "-o", "boxes", "--format", "labelme")
    for copy in "out/images/a.png", "boxes/a.png":
        assert np.array_equal(other_tools.read_stored_pixels(copy), pixels)
    assert other_tools.read_stored_pixels("out/masks/a.png").shape == pixels.shape[:2]
    shapes = other_tools.read_with_labelme("boxes/a.json").shapes
    assert {shape["label"] for shape in shapes} == {"checks", "stripes"}


@pytest.mark.parametrize("class_ids", [(0, 2, 10), (0, 255, 1), (5, 300, 255)])
@pytest.mark.slow
def test_masks_and_drawings_use_model_ids_and_colors(run_cli, model, monkeypatch, class_ids):
    class_ids = dict(zip(model.classes, class_ids, strict=True)) | {"untrained": 3}
    colors = dict(zip(class_ids, [(0, 0, 0), (255, 0, 255), (0, 255, 255), (9, 9, 9)], strict=True))
    monkeypatch.setattr(sightword.Model, "class_numbers", class_ids)
    monkeypatch.setattr(sightword.Model, "class_colours", colors)
    run_cli("segment", "m", write_image("a.png", "scene"), "-o", "out", "--threshold", 0.9)
    expected, mask = model.segment("a.png", 0.9), other_tools.read_stored_pixels("out/masks/a.png")
    for index, name in enumerate(expected.classes):
        assert np.array_equal(mask == class_ids[name], expected.labels == index)
    assert 3 not in mask
    areas = {name: area for name, area in expected.areas().items() if area}
    assert {a.label: a.region.area for a in read_annotations("out")["a.png"]} == areas
    (
        run_cli("segment", "m", "a.png", "-o", "out"),
        run_cli("detect", "m", "a.png", "--draw", "drawn"),
    )
    for drawing in "out/overlays/a.jpg", "drawn/a.jpg":
        distances = np.abs(other_tools.read_stored_pixels(drawing) - colors["stripes"]).max(axis=2)
        assert distances.min() < 20
