"""Label stacks beside image stacks."""

import numpy as np
import pytest
import tifffile
from roifile import ImagejRoi, roiwrite

import sightword
from sightword import Example, open_planes, read_dataset
from sightword.datasets.export import export_dataset
from sightword.images import PlaneRef
from sightword.runtime.errors import DataError, ImageError
from sightword.tasks.classification.training_data import group_near_duplicates


def make_volume(seed=0, depth=6):
    """Return a stack of bright squares, and a label stack with an instance ID for each."""
    rng = np.random.default_rng(seed)
    instance_ids = np.zeros((depth, 64, 64), np.uint16)
    for z in range(depth):
        for cell in rng.choice(16, 6, replace=False):
            y, x = 16 * (cell // 4) + 3, 16 * (cell % 4) + 3
            instance_ids[z, y : y + 10, x : x + 10] = 1 + cell + 16 * z
    return (rng.normal(300, 20, instance_ids.shape) + 600 * (instance_ids > 0)).astype(
        np.uint16
    ), instance_ids


def write_tiff(path, values, axes=None):
    path.parent.mkdir(exist_ok=True)
    options = {"imagej": True, "metadata": {"axes": axes}} if axes else {}
    tifffile.imwrite(path, values, photometric="minisblack", **options)


def keep_slices(labels, slices, fill_value=0):
    result = np.full_like(labels, fill_value)
    result[slices] = labels[slices]
    return result


def read_areas(sample):
    return sorted((item.label, item.region.area) for item in sample.open()[1])


@pytest.mark.parametrize(
    "names",
    [
        ("a.tif", "a_labels.tif"),
        ("images/a.tif", "masks/a.tif"),
        ("a.ome.tif", "a_labels.tif"),
        ("a.ome.tif", "a_labels.ome.tif"),
        ("images/a.ome.tif", "masks/a.tif"),
        ("images/a.tif", "masks/a.ome.tif"),
    ],
)
def test_stack_with_empty_label_planes_gives_only_labeled_planes(tmp_path, names):
    image, instance_ids = make_volume()
    write_tiff(tmp_path / names[0], image, "ZYX" if ".ome" in names[0] else None)
    write_tiff(tmp_path / names[1], keep_slices(instance_ids, [1, 2, 4]))
    samples = read_dataset(tmp_path).samples
    assert [s.image for s in samples] == [PlaneRef(tmp_path / names[0], z) for z in (1, 2, 4)]
    assert samples[0].name == f"{names[0]}, plane 1"
    assert all(s.is_fully_annotated and read_areas(s) == [("object", 100)] * 6 for s in samples)


@pytest.mark.parametrize(("fill_value", "expected_planes"), [(0, [1]), (255, [1, 3])])
def test_stack_zero_plane_is_background_only_beside_void_planes(
    tmp_path, fill_value, expected_planes
):
    image, instance_ids = make_volume()
    instance_ids[3] = 0
    write_tiff(tmp_path / "a.tif", image)
    write_tiff(
        tmp_path / "a_mask.tif",
        keep_slices((instance_ids > 0).astype(np.uint8), [1, 3], fill_value),
    )
    (tmp_path / "classes.txt").write_text("background\ncell\n")
    samples = read_dataset(tmp_path).samples
    assert [sample.image.index for sample in samples] == expected_planes
    assert read_areas(samples[0]) == [("background", 64 * 64 - 600), ("cell", 600)]


def test_label_stack_without_axes_uses_image_axes(tmp_path):
    image, instance_ids = (item.reshape(2, 3, 64, 64) for item in make_volume())
    write_tiff(tmp_path / "a.tif", np.stack([image, image // 2], axis=2), "TZCYX")
    for labels in instance_ids, np.stack([0 * instance_ids, instance_ids], axis=2):
        tifffile.imwrite(tmp_path / "a_masks.tif", labels, photometric="minisblack")
        image, annotations = read_dataset(tmp_path).samples[4].open()
        assert (image.t, image.z, len(annotations)) == (1, 1, 6)
        assert all(instance_ids[1, 1, a.region.box[1], a.region.box[0]] for a in annotations)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda labels: labels[:5], "has 6 planes, but its labels in a_mask.tif have 5"),
        (lambda labels: labels[0], "have 1"),
        (lambda labels: labels * 0, "nothing is labeled"),
    ],
)
def test_label_stack_mismatched_or_empty_raises(tmp_path, transform, message):
    image, instance_ids = make_volume()
    write_tiff(tmp_path / "a.tif", image)
    write_tiff(tmp_path / "a_mask.tif", transform(instance_ids))
    with pytest.raises(DataError, match=message):
        read_dataset(tmp_path)


def test_stack_training_and_evaluation_group_planes_by_file(tmp_path):
    for split, seeds in ("train", (0, 1)), ("test", (2,)):
        for seed in seeds:
            image, instance_ids = make_volume(seed)
            write_tiff(tmp_path / split / f"{seed}.tif", image)
            write_tiff(
                tmp_path / split / f"{seed}_mask.tif",
                keep_slices((instance_ids > 0) * np.uint8(255), [0, 3]),
            )
    model = sightword.train(tmp_path, "words", initial_words=50)
    result = sightword.evaluate(model, tmp_path, "segment").to_dict()
    assert (result["images"], result["taught_images"]) == (2, 0) and result["mean_iou"] > 0.8
    files = [example.file.split(",")[0] for example in model.examples]
    assert len(set(zip(files, group_near_duplicates(model.examples), strict=True))) == 2
    assert len(set(group_near_duplicates(model.examples))) == 2
    with pytest.raises(ImageError, match=r"got 6 planes.*open_planes"):
        model.segment(tmp_path / "test" / "2.tif")


def test_planes_in_memory_give_examples(tmp_path):
    image, instance_ids = make_volume()
    planes, cell_mask = open_planes(image, "ZYX"), keep_slices(instance_ids > 0, [2, 5])
    examples = [
        Example(planes, "cell", mask=cell_mask),
        Example(planes[2], "dust", box=(0, 0, 2, 2)),
    ]
    samples = read_dataset(examples).samples
    assert [read_areas(item) for item in samples] == [[("cell", 600), ("dust", 4)], [("cell", 600)]]
    write_tiff(tmp_path / "sharp" / "a.tif", image)
    assert len(read_dataset({"sharp": tmp_path / "sharp"}).samples) == 6
    model = sightword.train(examples, "phase")
    assert len(set(group_near_duplicates(model.examples))) == 2  # one file is held out by plane


def test_label_stack_single_real_slice_gives_instances(tmp_path, shared_data):
    instance_ids = tifffile.imread(shared_data / "stacks" / "nuclei3d_labels.tif")
    (tmp_path / "a.tif").write_bytes((shared_data / "stacks" / "nuclei3d.tif").read_bytes())
    for z in range(len(instance_ids)):
        write_tiff(tmp_path / "a_labels.tif", keep_slices(instance_ids, [z]))
        (sample,) = read_dataset(tmp_path).samples
        counts = np.bincount(instance_ids[z].ravel())[1:]
        assert read_areas(sample) == [("object", area) for area in sorted(counts[counts > 0])]


def test_imagej_rois_with_positions_label_their_planes(tmp_path):
    write_tiff(tmp_path / "a.tif", np.zeros((2, 3, 2, 64, 64), np.uint8), "TZCYX")
    rois = [ImagejRoi.frompoints([(5, 5), (20, 5), (20, 30)], name=name) for name in "xyz"]
    rois[0].z_position, rois[0].t_position = 2, 2
    rois[1].position = 4  # the second channel of the second slice
    roiwrite(tmp_path / "a_RoiSet.zip", rois[:2], mode="w")
    opened = [sample.open() for sample in read_dataset(tmp_path).samples]
    assert [(p.t, p.z, label.label) for p, (label,) in opened] == [(0, 1, "y"), (1, 1, "x")]
    roiwrite(tmp_path / "a_RoiSet.zip", rois, mode="w")
    with pytest.raises(DataError, match="'z' does not specify which slice"):
        read_dataset(tmp_path)


def test_stack_labels_without_plane_index_raise(tmp_path):
    image, instance_ids = make_volume()
    write_tiff(tmp_path / "images" / "a.tif", image)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(DataError, match="holds 6 planes, and its labels do not specify which"):
        read_dataset(tmp_path)
    write_tiff(tmp_path / "other" / "a.tif", image, "CYX")
    write_tiff(tmp_path / "other" / "a_mask.tif", instance_ids)
    with pytest.raises(DataError, match=r"has 6 planes, but a\.tif is one plane of 6 channels"):
        read_dataset(tmp_path / "other")


@pytest.mark.parametrize("layout", ["coco", "labelme"])
def test_export_labeled_planes_keep_channels(tmp_path, layout):
    image, instance_ids = make_volume()
    write_tiff(tmp_path / "in" / "a.tif", np.stack([image, image // 2], axis=1), "ZCYX")
    write_tiff(tmp_path / "in" / "a_masks.tif", keep_slices(instance_ids, [1, 4]))
    export_dataset(original := read_dataset(tmp_path / "in"), tmp_path / "out", layout)
    copies = read_dataset(tmp_path / "out").samples
    assert [item.image.name for item in copies] == ["a-plane-1.tif", "a-plane-4.tif"]
    for copy, sample in zip(copies, original.samples, strict=True):
        assert np.array_equal(copy.open()[0].values(), sample.open()[0].values())
        assert read_areas(copy) == read_areas(sample)


def test_stack_without_axes_uses_axes_argument(tmp_path):
    image, instance_ids = make_volume()
    write_tiff(tmp_path / "a.tif", np.stack([image, image // 2], axis=1))
    write_tiff(tmp_path / "a_labels.tif", keep_slices(instance_ids, [1, 4]))
    opened = [sample.open() for sample in read_dataset(tmp_path, axes="ZCYX").samples]
    assert [(plane.z, plane.layout.channels) for plane, _ in opened] == [(1, 2), (4, 2)]
    write_tiff(tmp_path / "a.tif", image)
    write_tiff(tmp_path / "a_labels.tif", instance_ids[0])
    with pytest.raises(DataError, match="--axes CYX"):
        read_dataset(tmp_path)
    (sample,) = read_dataset(tmp_path, axes="CYX").samples
    assert sample.open()[0].layout.channels == 6 and read_areas(sample).count(("object", 100)) == 6
    export_dataset(read_dataset(tmp_path, axes="CYX"), tmp_path / "copy", "coco")
    assert read_dataset(tmp_path / "copy").samples[0].open()[0].layout.channels == 6


def test_read_dataset_video_directory_raises_with_advice(tmp_path):
    (tmp_path / "fox").mkdir()
    (tmp_path / "fox" / "a.mp4").touch()
    with pytest.raises(DataError, match=r"a\.mp4 is a video.*studio"):
        read_dataset(tmp_path)
