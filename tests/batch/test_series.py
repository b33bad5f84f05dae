"""Videos and stacks in every batch command."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from cli_fixtures import (
    OBJECT_BOXES,
    interrupt_after,
    make_pixels,
    read_csv,
    read_files,
    write_image,
)
from PIL import Image
from videos import save_video

import sightword
from sightword.images import PixelSize

FRAME_LABELS = ["stripes", "stripes", "checks", "background", "checks", "stripes"]
HYPERSTACK_OPTIONS = {
    "imagej": True,
    "resolution": (2, 2),
    "metadata": {"axes": "TZYXS", "unit": "um", "spacing": 3, "finterval": 1.5},
}


@pytest.fixture
def texture_video():
    frames = [make_pixels(label, seed) for seed, label in enumerate(FRAME_LABELS)]
    return save_video("in/clip.mkv", frames, [0, 40, 100, 500, 540, 1000], "ffv1", "bgr0")


@pytest.fixture
def scene_video():
    """Both objects in each of five frames."""
    return save_video(
        "in/film.mov", (make_pixels("scene", n) for n in range(5)), None, "png", "rgb24"
    )


@pytest.fixture
def stack():
    """Two time points of four slices. Checks lie in slices 1 to 3, and stripes in 0 to 2."""
    volume = np.stack([make_pixels("scene", seed) for seed in range(4)])
    for z, label in (0, "checks"), (3, "stripes"):
        x0, y0, x1, y1 = OBJECT_BOXES[label]
        volume[z, y0:y1, x0:x1] = make_pixels("background")
    Path("in").mkdir(exist_ok=True)
    tifffile.imwrite("in/cells.tif", np.stack([volume, volume]), **HYPERSTACK_OPTIONS)
    return Path("in/cells.tif")


def read_tiff(path):
    with tifffile.TiffFile(path) as file:
        return file.asarray(), file.series[0].axes, file.imagej_metadata


def test_name_video_gives_row_per_frame_with_index_and_time(run_cli, texture_video):
    write_image("in/z.png", "checks")
    result = run_cli("name", "m", "in", "-o", "names.csv")
    assert "Named 1 image and 6 frames of 1 file" in result.stderr
    rows = read_csv("names.csv")
    assert list(rows[0])[:8] == [
        *("file", "label", "view", "confidence", "error", "similarity", "familiarity", "refused")
    ]
    assert [row["label"] for row in rows] == [*FRAME_LABELS, "checks"]
    assert [row["frame"] for row in rows] == [*"012345", ""]
    assert [row["time"] for row in rows] == ["0.0", "0.04", "0.1", "0.5", "0.54", "1.0", ""]
    rows = run_cli("name", "m", texture_video, "--every", 2, "--json").json
    assert [(row["plane"], row["time"]) for row in rows] == [(0, 0), (2, 0.1), (4, 0.54)]
    assert "in/clip.mkv (frame 3, 0.50 s)" in run_cli("name", "m", texture_video).stdout
    run_cli("name", "m", texture_video, "--every", 0).assert_error(2, "--every")


def test_every_hyperstack_skips_frames_and_keeps_slices(run_cli, stack):
    rows = run_cli("name", "m", stack, "--json").json
    positions = [(row["plane"], row["frame"], row["z"], row["time"]) for row in rows]
    assert positions == [(4 * t + z, t, z, 1.5 * t) for t in range(2) for z in range(4)]
    assert run_cli("name", "m", stack, "--json", "--every", 2).json == rows[:4]


def test_segment_stack_keeps_shape_and_calibration(run_cli, model, stack):
    rows = run_cli("segment", "m", stack, "-o", "out", "--json").json
    assert {row["mask"] for row in rows} == {"masks/cells.tif"} and len(rows) == 8
    masks, axes, metadata = read_tiff("out/masks/cells.tif")
    assert (masks.shape, axes) == ((2, 4, 176, 256), "TZYX")
    assert (metadata["spacing"], metadata["finterval"]) == (3, 1.5)
    assert sightword.open_planes("out/masks/cells.tif").layout.pixel_size == PixelSize(
        0.5, 0.5, "µm"
    )
    expected = model.segment(tifffile.imread(stack)[1, 3])
    id_map = np.array([model.class_numbers[name] for name in expected.classes])
    assert (masks[1, 3] == id_map[expected.labels]).all()
    assert read_tiff("out/overlays/cells.tif")[1] == "TZYXS"
    assert Path("out/images/cells.tif").read_bytes() == stack.read_bytes()
    restored = [sample.image.index for sample in sightword.read_dataset("out").samples]
    assert restored == np.flatnonzero(masks.any(axis=(2, 3))).tolist() != []


def test_segment_probabilities_have_named_channel_per_class(run_cli, model, stack):
    image_path = write_image("in/plain.png", "scene")
    rows = run_cli(
        "segment", "m", "in", "-o", "out", "--probabilities", "out/probabilities", "--json"
    ).json
    expected = model.segment(image_path)
    assert rows[-1]["scale"] == expected.scale
    values, axes, metadata = read_tiff("out/probabilities/plain.tif")
    assert (axes, metadata["Labels"]) == ("CYX", expected.classes)
    assert np.array_equal(np.moveaxis(values, 0, -1), expected.probabilities())
    values, axes, metadata = read_tiff("out/probabilities/cells.tif")
    assert (axes, values.shape[:3], metadata["spacing"]) == ("TZCYX", (2, 4, 3), 3)
    last = model.segment(tifffile.imread(stack)[1, 3]).probabilities()
    assert np.array_equal(np.moveaxis(values[1, 3], 0, -1), last)
    dataset = sightword.read_dataset("out")
    assert dataset.dataset_format == "masks" and not any(
        "probabilities" in s.name for s in dataset.samples
    )
    for path in "out", "out/masks/more":
        run_cli("segment", "m", image_path, "-o", "out", "--probabilities", path).assert_error(
            2, "separate directory"
        )
    run_cli("segment", "m", image_path, "-o", "new", "--probabilities", "out").assert_error(
        2, "labels"
    )


@pytest.mark.parametrize("command", [["name"], ["detect"], ["segment", "-o", "out"]])
def test_resize_factor_of_video_is_estimated_once(run_cli, scene_video, monkeypatch, command):
    factors = []

    def estimate_factor(*_):
        factors.append(1.1 + 0.1 * len(factors))
        return factors[-1]

    monkeypatch.setattr(
        "sightword.tasks.scale_estimation.ScaleEstimator.estimate_resize_factor", estimate_factor
    )
    rows = run_cli(command[0], "m", scene_video, "--json", "--every", 2, *command[1:]).json
    assert len(factors) == len({row["scale"] for row in rows}) == 1


def test_detect_object_across_slices_gives_one_row(run_cli, model, stack):
    outputs = (
        "-o",
        "objects.json",
        "--counts",
        "counts.csv",
        "--labels",
        "objects",
        "--draw",
        "drawn",
    )
    assert "Found 4 objects in 8 slices of 1 file" in run_cli("detect", "m", stack, *outputs).stderr
    rows = json.loads(Path("objects.json").read_text())
    assert sorted((row["frame"], row["label"], row["z0"], row["z1"]) for row in rows) == [
        (t, *extent) for t in range(2) for extent in [("checks", 1, 4), ("stripes", 0, 3)]
    ]
    counts = [(row["frame"], row["label"], row["count"]) for row in read_csv("counts.csv")]
    assert counts == [(t, label, "1") for t in "01" for label in ("checks", "stripes")]
    id_map, axes, _ = read_tiff("objects/cells.tif")
    assert (axes, np.unique(id_map).tolist()) == ("TZYX", [0, 1, 2, 3, 4])
    for row in rows:
        z, y, x = np.nonzero(id_map[row["frame"]] == row["object"])
        assert (row["voxels"], row["volume"]) == (len(z), len(z) * 0.5 * 0.5 * 3)
        assert row["centroid"] == pytest.approx([x.mean() * 0.5, y.mean() * 0.5])
        assert row["centroid_z"] == pytest.approx(z.mean() * 3)
        assert row["box"] == [x.min(), y.min(), x.max() + 1, y.max() + 1]
    table_rows = [(int(row["object"]), row["label"]) for row in read_csv("objects/objects.csv")]
    assert table_rows == [(row["object"], row["label"]) for row in rows]
    restored = sightword.read_dataset("objects").samples[3].open()[1]
    assert {item.label for item in restored} - {"background"} == {"checks"}
    assert read_tiff("drawn/cells.tif")[0].shape[:2] == (2, 4)
    detections = model.detect_volume([p for p in sightword.open_planes(stack) if p.t == 0])
    assert {(item.label, item.volume, item.mask.sum(), item.box) for item in detections} == {
        (row["label"], row["volume"], row["voxels"], tuple(row["box"])) for row in rows[:2]
    }
    with pytest.raises(sightword.SightwordError, match="several time points"):
        model.detect_volume(stack)


def test_detect_no_axes_and_ending_objects_assumes_slices(run_cli, stack):
    tifffile.imwrite("pages.tif", tifffile.imread(stack)[0], photometric="rgb")
    result = run_cli("detect", "m", "pages.tif", "--json")
    assert len(result.json) == 2 and "--axes TYX" in result.stderr
    rows = run_cli("detect", "m", "pages.tif", "--json", "--axes", "TYX").json
    assert [(r["frame"], r["volume"]) for r in rows] == [(t, None) for t in (0, 1, 1, 2, 2, 3)]


def test_detect_no_axes_and_spanning_objects_assumes_frames(run_cli):
    tifffile.imwrite("pages.tif", np.stack([make_pixels("scene")] * 2), photometric="rgb")
    result = run_cli("detect", "m", "pages.tif", "--json")
    assert [(r["plane"], r["volume"]) for r in result.json] == [(n, None) for n in (0, 0, 1, 1)]
    assert "--axes ZYX" in result.stderr
    assert len(run_cli("detect", "m", "pages.tif", "--json", "--axes", "ZYXS").json) == 2


def test_axes_option_makes_ambiguous_stack_readable(run_cli, stack):
    rows = [row | {"time": None} for row in run_cli("name", "m", stack, "--json").json]
    tifffile.imwrite(stack, tifffile.imread(stack), photometric="rgb")
    tifffile.imwrite("in/photo.tif", make_pixels("checks"))
    run_cli("name", "m", stack).assert_error(1, "--axes")
    *planes, image_row = run_cli("name", "m", "in", "--json", "--axes", "TZYX").json
    assert planes == rows and (image_row["label"], image_row["plane"]) == ("checks", None)


def test_axes_option_channel_pages_train_and_predict(run_cli):
    for label in "checks", "stripes":
        Path("data", label).mkdir(parents=True)
        for seed in range(3):
            pages = [make_pixels("background", seed)[..., 0], make_pixels(label, seed)[..., 0]]
            tifffile.imwrite(f"data/{label}/{seed}.tif", np.stack(pages))
    assert run_cli("train", "data", "-o", "two", "--method", "words", "--axes", "CYX").status == 0
    run_cli("name", "two", "data/checks/0.tif").assert_error(1, "2 channels", "--axes CYX")
    tifffile.imwrite(
        truncated := Path("cut.ome.tif"), np.stack([pages] * 2), metadata={"axes": "ZCYX"}
    )
    truncated.write_bytes(truncated.read_bytes()[:-2000])
    run_cli("name", "two", truncated).assert_error(
        1, "truncated", "lost the description of its channels"
    )
    rows = run_cli("name", "two", "data", "--axes", "CYX", "--json", "--sort-into", "sorted").json
    assert [row["label"] for row in rows] == ["checks"] * 3 + ["stripes"] * 3
    assert Path("sorted/checks/0.tif").read_bytes() == Path("data/checks/0.tif").read_bytes()
    assert run_cli("evaluate", "two", "data", "--axes", "CYX", "--json").json["accuracy"] == 1


@pytest.mark.parametrize(
    ("axes", "selected_indices"), [("TZYXS", [0, 1, 2, 3]), ("ZYXS", [0, 3, 6])]
)
def test_label_stack_skipped_planes_are_blank_and_round_trip(
    run_cli, stack, axes, selected_indices
):
    if axes == "ZYXS":
        slices = tifffile.imread(stack).reshape(8, 176, 256, 3)
        tifffile.imwrite(stack, slices, imagej=True, metadata={"axes": axes})
    run_cli("segment", "m", stack, "-o", "out", "--every", 3)
    run_cli("detect", "m", stack, "--labels", "objects", "--every", 3)
    for directory, file in ("out", "out/masks/cells.tif"), ("objects", "objects/cells.tif"):
        assert read_tiff(file)[0].shape == tifffile.imread(stack).shape[:-1]
        assert [
            sample.image.index for sample in sightword.read_dataset(directory).samples
        ] == selected_indices


def test_name_animated_gif_is_treated_as_video(run_cli):
    first, *rest = (Image.fromarray(make_pixels(label)) for label in FRAME_LABELS[1:4])
    first.save("a.gif", append_images=rest, save_all=True, duration=[100, 300, 100])
    first.save("b.gif")
    rows = run_cli("name", "m", "a.gif", "b.gif", "--json").json
    assert [row["label"] for row in rows] == [*FRAME_LABELS[1:4], FRAME_LABELS[1]]
    assert [row["time"] for row in rows] == [0, 0.1, 0.4, None]
    Path("a.gif").write_bytes(Path("a.gif").read_bytes()[:-500])
    rows = run_cli("name", "m", "a.gif", "--json").json
    assert [row["frame"] for row in rows] == [0, 1, None] and "truncated" in rows[-1]["error"]


def test_draw_video_keeps_timestamps(run_cli, scene_video, texture_video, inspector_file):
    run_cli("detect", "m", scene_video, "--draw", "drawn", "--counts", "counts.csv", "--every", 2)
    assert [frame.time for frame in sightword.open_planes("drawn/film.mp4")] == [0, 0.2, 0.4]
    assert [(r["frame"], r["count"]) for r in read_csv("counts.csv")] == [
        (n, "1") for n in "002244"
    ]
    assert run_cli("inspect", "inspector", texture_video, "--draw", "heat").status == 0
    assert run_cli("segment", "m", texture_video, "-o", "out").status == 0
    for drawing in "heat/clip.mp4", "out/overlays/clip.mp4":
        assert [frame.time for frame in sightword.open_planes(drawing)][-2:] == [0.54, 1]
    assert read_tiff("out/masks/clip.tif")[0].shape == (6, 64, 64)


def test_read_dataset_video_labels_are_not_samples(run_cli, scene_video):
    run_cli("segment", "m", scene_video, "-o", "out", "--every", 4)
    run_cli("info", "out").assert_error(1, "masks without their images")
    run_cli("detect", "m", scene_video, "--labels", "objects", "--every", 4)
    run_cli("info", "objects").assert_error(1, "only videos")
    run_cli("detect", "m", write_image("a.png", "scene"), "--labels", "objects")
    assert len(sightword.read_dataset("objects").samples) == 1


def test_sort_into_video_copies_frames_and_keeps_manual_moves(run_cli, texture_video):
    run_cli("name", "m", texture_video, "--sort-into", "sorted")
    names = {f"{label}/clip-{n:06}.jpg" for n, label in enumerate(FRAME_LABELS)}
    assert set(read_files("sorted")) == names
    shutil.move("sorted/stripes/clip-000000.jpg", "sorted/checks")
    corrected = read_files("sorted")
    assert run_cli("name", "m", texture_video, "--sort-into", "sorted").status == 0
    assert read_files("sorted") == corrected


def test_detect_planes_writes_labelme_and_rejects_coco(run_cli, scene_video, stack):
    assert (
        run_cli("detect", "m", "in", "-o", "fix", "--format", "labelme", "--every", 4).status == 0
    )
    samples = {sample.name: sample for sample in sightword.read_dataset("fix").samples}
    assert list(samples) == [
        *(f"cells-00000{z}.tif" for z in range(4)),
        "film-000000.jpg",
        "film-000004.jpg",
    ]
    image, annotations = samples["cells-000001.tif"].open()
    assert (image.pixels() == tifffile.imread(stack)[0, 1]).all() and image.pixel_size
    assert {item.label for item in annotations} >= {"checks", "stripes"}
    run_cli("detect", "m", scene_video, "-o", "a.coco.json").assert_error(1, "COCO", "labelme")


@pytest.mark.parametrize("result_count", [2, 7, 10])
def test_resume_inside_series_equals_uninterrupted(
    model, scene_video, stack, monkeypatch, result_count
):
    def run_batch(directory, **options):
        outputs = {name: f"{directory}/{name}" for name in ("draw", "labels")}
        outputs |= {"output": f"{directory}/objects.json", "counts": f"{directory}/counts.csv"}
        return sightword.detect_files(model, "in", **outputs, **options)

    run_batch("expected")
    with pytest.raises(KeyboardInterrupt):
        run_batch("resumed", on_result=interrupt_after(result_count))
    assert not Path("resumed/draw/film.mp4").exists()
    detect_calls, detect = [], sightword.Model.detect
    monkeypatch.setattr(
        sightword.Model, "detect", lambda *a, **k: detect_calls.append(1) or detect(*a, **k)
    )
    summary = run_batch("resumed", resume=True)
    assert result_count <= summary.resumed_images == 13 - len(detect_calls)
    assert read_files("resumed") == read_files("expected")


def test_resume_follows_moved_video_and_reprocesses_changed_video(model, texture_video):
    with pytest.raises(KeyboardInterrupt):
        sightword.segment_files(model, "in", "out", on_result=interrupt_after(3))
    shutil.copytree("out", "other")
    Path("in").rename("moved")
    with pytest.raises(sightword.SightwordError, match="another --every"):
        sightword.segment_files(model, "moved", "out", resume=True, every=2)
    assert sightword.segment_files(model, "moved", "out", resume=True).resumed_images == 3
    sightword.segment_files(model, "moved", "expected")
    assert read_files("out") == read_files("expected")
    save_video(texture_video, [make_pixels("checks")] * 2)
    summary = sightword.segment_files(model, "in", "other", resume=True)
    assert (summary.planes, summary.resumed_images) == (2, 0)


def test_segment_truncated_file_gives_readable_planes_and_error(run_cli, texture_video, stack):
    for path in texture_video, stack:
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    for resume in [], ["--resume"]:
        assert run_cli("segment", "m", "in", "-o", "out", *resume).status == 1
        for name, planes in ("cells.tif", 5), ("clip.mkv", 4):
            *rows, last = (row for row in read_csv("out/areas.csv") if name in row["file"])
            assert {row["plane"] for row in rows} == set(map(str, range(planes)))
            assert "truncated" in last["error"]
    masks = read_tiff("out/masks/cells.tif")[0]
    assert masks.shape[:2] == (2, 4) and (masks[1, 1:] == 255).all() and (masks[1, 0] < 255).all()
    assert len(list(sightword.open_planes("out/overlays/clip.mp4"))) == 4


def test_name_error_in_every_frame_is_reported_once(run_cli, texture_video):
    write_image("in/z.png", "scene")
    result = run_cli("name", "m", "in", "--box", "100,100,150,150", "--json")
    assert [(row["file"], bool(row["error"])) for row in result.json] == [
        ("in/clip.mkv", True),
        ("in/z.png", False),
    ]


def test_detect_edited_label_stack_is_not_replaced(run_cli, stack):
    run_cli("detect", "m", stack, "--labels", "objects", "--every", 2)
    tifffile.imwrite("objects/cells.tif", edited := np.zeros((5, 176, 256), np.uint16))
    run_cli("detect", "m", stack, "--labels", "objects").assert_error(1, "was edited")
    assert np.array_equal(tifffile.imread("objects/cells.tif"), edited)


def test_segment_too_many_frames_fails_before_processing(run_cli):
    path = save_video("long.avi", [make_pixels("checks")], codec="mpeg4")
    content = bytearray(path.read_bytes())
    length = content.index(b"strh") + 40
    content[length : length + 4] = (200_000).to_bytes(4, "little")
    path.write_bytes(content)
    run_cli("segment", "m", path, "-o", "out").assert_error(1, "200,000", "100,000", "--every")


@pytest.mark.slow
def test_segment_long_video_memory_is_constant(model, monkeypatch):
    # One thread makes the peak repeatable.
    monkeypatch.setattr("sightword.runtime.parallel.get_usable_core_count", lambda: 1)

    def measure_peak_bytes(count):
        path = save_video(f"{count}.mp4", [make_pixels("checks").repeat(2, 0).repeat(2, 1)] * count)
        tracemalloc.start()
        sightword.segment_files(model, path, f"out{count}", scale=0.5)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(2)
    short_peak, long_peak = measure_peak_bytes(10), measure_peak_bytes(100)
    assert long_peak - short_peak < 90 * 128 * 128  # less than a byte for each additional pixel


@pytest.fixture
def mixed_file():
    """A z-stack at 0.5 µm, an image of five channels, and one smaller image at 0.25 µm."""
    scene = make_pixels("scene")
    with tifffile.TiffWriter(path := Path("mixed.ome.tif")) as file:
        for array, axes, size in (
            (np.stack([scene] * 3), "ZYXS", 0.5),
            (np.zeros((5, 40, 40), np.uint8), "CYX", 1),
            (scene[:128, :128], "YXS", 0.25),
        ):
            metadata = {"axes": axes, "PhysicalSizeX": size, "PhysicalSizeZ": 2}
            file.write(array, metadata=metadata, photometric="rgb" if "S" in axes else "minisblack")
    return path


def test_detect_mixed_series_measures_each_and_reports_rejected_one(run_cli, mixed_file):
    options = "--json", "--scale", "1", "--labels", "objects", "--draw", "drawn"
    result = run_cli("detect", "m", mixed_file, *options)
    *rows, failure = result.json
    assert result.status == 1 and "skipped image 2 of 3" in failure["error"]
    volume, section = (row for row in rows if row["label"] == "stripes")
    assert volume["volume"] == volume["voxels"] * 0.5**2 * 2
    assert (section["plane"], section["volume"]) == (4, None)
    labels = sightword.open_planes("objects/mixed.ome.tif")
    for actual, expected in zip(labels, sightword.open_planes(mixed_file), strict=True):
        assert (actual.size, actual.pixel_size) == (expected.size, expected.pixel_size)
    for row, pixel_area in (volume, 0.5**2), (section, 0.25**2):
        assert row["area"] == (labels[row["plane"]].values() == row["object"]).sum() * pixel_area
    assert len(sightword.open_planes("drawn/mixed.ome.tif")) == 4


def test_segment_mixed_series_output_is_reproducible_and_reads_back(run_cli, mixed_file):
    for directory in "a", "b":
        run_cli(
            "segment",
            "m",
            mixed_file,
            "-o",
            directory,
            "--every",
            "2",
            "--probabilities",
            f"p{directory}",
        )
    assert read_files("a") == read_files("b") and read_files("pa") == read_files("pb")
    samples = sightword.read_dataset("a").samples
    assert [sample.image.index for sample in samples] == [0, 2, 4]
