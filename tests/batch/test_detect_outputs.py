"""The outputs of `detect` for known masks: measurements, counts, instance masks and COCO."""

import json
from pathlib import Path

import numpy as np
import other_tools
import pytest
import tifffile
from cli_fixtures import interrupt_after, read_csv, read_files
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from skimage.measure import regionprops

import sightword
from sightword.batch import detect_files
from sightword.datasets.formats.object_table import write_instance_mask
from sightword.images import Picture
from sightword.images.geometry import Region

Y, X = np.indices((40, 60))
RING = abs(np.hypot(X - 14, Y - 15) - 8) < 3
TWO_DISCS = (np.hypot(X - 40, Y - 8) < 5) | (np.hypot(X - 57, Y - 14) < 4)
BOX = (X >= 30) & (Y >= 30)
SHAPES = [("stripes", RING), ("checks", TWO_DISCS), ("stripes", BOX)]
ALL_OUTPUTS = {"counts": "counts.csv", "labels": "objects"}


@pytest.fixture(autouse=True)
def requested_scales(monkeypatch):
    """Stub `detect` to return as many `SHAPES` as the first pixel's value; record its scales."""
    requested = []

    def detect(self, image, threshold, scale, roi=None):
        requested.append(scale)
        regions = [(label, Region.from_mask(mask)) for label, mask in SHAPES]
        detections = [
            sightword.Detection(r.box, label, None, 0.9, r.mask()) for label, r in regions
        ]
        return detections[: image.values()[0, 0, 0]]

    monkeypatch.setattr(sightword.Model, "detect", detect)
    return requested


def write_micrograph(path, object_count=3):
    Path(path).parent.mkdir(exist_ok=True)
    values = (object_count + X * Y * 20).astype(np.uint16)
    tifffile.imwrite(path, values, imagej=True, resolution=(4, 4), metadata={"unit": "um"})
    return values


def read_instances(data):
    """Return the label and full-size mask of each instance, by image file name."""
    detections = {}
    for sample in sightword.read_dataset(data).samples:
        detections[Path(sample.image).name] = instances = []
        for annotation in sample.open()[1]:
            x0, y0, x1, y1 = annotation.region.box
            mask = np.pad(annotation.region.mask(), ((y0, 40 - y1), (x0, 60 - x1)))
            instances.append((annotation.label, mask.tolist()))
    return detections


def get_expected_instances(count=3):
    return [(label, mask.tolist()) for label, mask in SHAPES[:count]]


def test_detect_rows_match_regionprops_of_instance_mask(run_cli, requested_scales):
    values = write_micrograph("in/a.tif")
    result = run_cli("detect", "m", "in", "-o", "rows.csv", "--labels", "labels", "--scale", 2)
    assert "Found 3 objects in 1 image (stripes: 2, checks: 1)" in result.stderr
    rows = read_csv("rows.csv")
    assert ",".join(rows[0]).startswith("file,label,view,confidence,x0,y0,x1,y1,error,object,")
    with tifffile.TiffFile(Path("labels", rows[0]["object_image"])) as file:
        id_map = file.asarray()
        assert (id_map.dtype, file.pages[0].resolution) == (np.uint16, (4, 4))
        assert "unit=\\u00B5m" in file.pages[0].description
    columns = "object area centroid_y centroid_x perimeter major_axis minor_axis mean_intensity_1"
    for row, p in zip(rows, regionprops(id_map, values, spacing=0.25), strict=True):
        axes = p.axis_major_length, p.axis_minor_length
        expected = [p.label, p.area, *p.centroid, p.perimeter, *axes, p.intensity_mean]
        assert [float(row[column]) for column in columns.split()] == pytest.approx(expected)
        assert (row["unit"], row["mean_intensity_2"]) == ("µm", "")
    assert requested_scales == [2]
    assert "18.8 µm²" in run_cli("detect", "m", "in").stdout
    run_cli("detect", "m", "in", "--scale", 0).assert_error(2, "scale")


def test_detect_counts_include_zeros_and_are_not_read_as_labels(run_cli):
    write_micrograph("in/a.tif"), write_micrograph("in/b.tif", 0), Path("in/c.tif").touch()
    for _ in range(2):
        assert run_cli("detect", "m", "in", "--counts", "counts.csv").status == 1
    assert [
        (r["file"], r["label"], r["count"], bool(r["error"])) for r in read_csv("counts.csv")
    ] == [
        ("in/a.tif", "checks", "1", False),
        ("in/a.tif", "stripes", "2", False),
        ("in/b.tif", "checks", "0", False),
        ("in/b.tif", "stripes", "0", False),
        ("in/c.tif", "", "", True),
    ]
    assert not list(Path().glob("*.bak"))
    Path("in/c.tif").unlink()
    assert sightword.read_dataset(".").dataset_format == "crops"


@pytest.mark.parametrize(
    "output",
    [
        ("--labels", "out", "--counts", "out/counts.csv", "-o", "out/rows.csv"),
        ("--labels", "images"),
        ("--labels", "labels"),
        ("-o", "a.coco.json"),
        ("-o", "out", "--format", "labelme"),
    ],
)
def test_detect_masks_round_trip_exactly(run_cli, output):
    write_micrograph("images/a.tif"), write_micrograph("images/b.tif", 0)
    for _ in range(2):
        assert run_cli("detect", "m", "images", *output).status == 0
        assert read_instances(output[1]) == {"a.tif": get_expected_instances(), "b.tif": []}


@pytest.mark.slow
def test_detect_masks_open_in_other_tools(run_cli):
    from supervision import DetectionDataset

    write_micrograph("a.tif")
    masks = np.array([mask for _, mask in SHAPES])
    for output in (
        ["a.coco.json"],
        ["r.json", "--format", "coco-results"],
        ["out", "--format", "labelme"],
    ):
        assert run_cli("detect", "m", "a.tif", "-o", *output).status == 0
    coco = COCO("a.coco.json")
    for index in coco, coco.loadRes("r.json"):
        assert np.array_equal([index.annToMask(a) for a in index.anns.values()], masks)
    results = json.loads(Path("r.json").read_text())
    for areas in (
        [a["area"] for a in coco.anns.values()],
        coco_mask.area([r["segmentation"] for r in results]),
    ):
        assert np.array_equal(areas, masks.sum(axis=(1, 2)))
    data = DetectionDataset.from_coco(".", "a.coco.json", mask_rasterizer="pycocotools")
    assert np.array_equal(data[0][2].mask, masks)
    ring, two_discs, box = other_tools.read_with_labelme("out/a.json").shapes
    for shape, mask in (ring, RING), (two_discs, TWO_DISCS):
        (x0, y0), (x1, y1) = np.int_(shape["points"])
        assert np.array_equal(shape["mask"], mask[y0 : y1 + 1, x0 : x1 + 1])
    assert box["shape_type"] == "rectangle"


@pytest.mark.parametrize("output", ["rows.csv", "rows.coco.json", None])
def test_detect_files_resumed_equals_uninterrupted(model, requested_scales, output):
    for number in range(4):
        write_micrograph(f"in/{number}.tif", number)
    with pytest.raises(KeyboardInterrupt):
        detect_files(model, "in", output, on_result=interrupt_after(3), **ALL_OUTPUTS)
    assert read_instances("objects") == {
        f"{number}.tif": get_expected_instances(number) for number in range(3)
    }
    Path("in").rename("moved")
    Path("objects/1.tif").unlink()
    assert detect_files(model, "moved", output, resume=True, **ALL_OUTPUTS).resumed == 2
    resumed = read_files(".")
    detect_files(model, "moved", output, **ALL_OUTPUTS)
    assert read_files(".") == resumed
    assert read_instances("objects") == {
        f"{number}.tif": get_expected_instances(number) for number in range(4)
    }


def test_detect_labels_keeps_earlier_masks_and_edits(run_cli):
    write_micrograph("x/a.tif"), write_micrograph("y/b.tif", 2)
    run_cli("detect", "m", "x", "--labels", "out"), run_cli("detect", "m", "y", "--labels", "out")
    tifffile.imwrite("out/a.tif", RING.astype(np.uint16))
    assert "out/a.tif was edited" in run_cli("detect", "m", "x", "y", "--labels", "out").stderr
    assert read_instances("out") == {
        "a.tif": get_expected_instances(1),
        "b.tif": get_expected_instances(2),
    }
    table = Path("out/objects.csv")
    written = table.read_bytes()
    table.write_bytes(written.replace(b"checks", b"dots"))
    before = read_files("out")
    run_cli("detect", "m", "y", "--labels", "out").assert_error(2, "objects.csv", "edited")
    assert read_files("out") == before
    table.unlink()
    run_cli("detect", "m", "y", "--labels", "out")
    assert table.read_bytes() == written


@pytest.mark.parametrize(
    ("user_file", "content", "options"),
    [
        ("out/objects.csv", "file,object,label\n", ("--labels", "out")),
        ("out/truth.json", '{"images": [], "annotations": []}', ("--labels", "out")),
        ("out/a.txt", "0 0.5 0.5 0.1 0.1", ("--labels", "out")),
        ("counts.csv", "file,label,count\n", ("--counts", "counts.csv")),
        ("note", "", ("--counts", "a.csv", "-o", "a.csv")),
        ("note", "", ("--counts", "out/objects.csv", "--labels", "out")),
        ("note", "", ("--draw", "out", "--labels", "out")),
        ("note", "", ("--counts", "a.json")),
    ],
)
def test_detect_conflicting_output_paths_are_rejected(run_cli, user_file, content, options):
    write_micrograph("a.tif")
    Path(user_file).parent.mkdir(exist_ok=True)
    Path(user_file).write_text(content)
    before = read_files(".")
    run_cli("detect", "m", "a.tif", *options).assert_error(2)
    assert read_files(".") == before


def test_write_instance_mask_overlap_puts_smaller_then_earlier_on_top():
    boxes = [(2, 0, 4, 1), (0, 0, 6, 1), (3, 0, 5, 1)]
    write_instance_mask(Path("a.tif"), Picture(np.zeros((1, 7))), list(map(Region, boxes)))
    assert tifffile.imread("a.tif").tolist() == [[2, 2, 1, 1, 3, 2, 0]]


@pytest.mark.slow
def test_write_instance_mask_more_than_16_bits_round_trips():
    tifffile.imwrite("photo.tif", np.zeros((256, 257), np.uint8))
    regions = [Region((x, y, x + 1, y + 1)) for y in range(256) for x in range(257)]
    write_instance_mask(Path("out/a.tif"), Picture("photo.tif"), regions)
    rows = "".join(f"a.tif,{n},dot,../photo.tif\n" for n in range(1, len(regions) + 1))
    Path("out/objects.csv").write_text(f"file,object,label,image\n{rows}")
    (sample,) = sightword.read_dataset("out").samples
    assert [a.region.box for a in sample.open()[1]] == [region.box for region in regions]
