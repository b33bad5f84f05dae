"""Every detection has a mask, touching objects are separated, and the scale is automatic."""

import logging

import cv2
import numpy as np
import pytest
import scenes
import tifffile
from scenes import count_detected_objects

import sightword
from sightword.datasets import Annotation, Dataset, Sample, extract_instances
from sightword.images.geometry import Region, compute_region_iou
from sightword.sam import predictor

pytestmark = pytest.mark.slow


def make_cell_image(seed, radius=9, side=200):
    """Draw bright discs on a dark background. Every third position has a touching pair."""
    rng, centers = np.random.default_rng(seed), []
    grid = np.arange(3 * radius, side - 3 * radius, 6 * radius)
    for index, point in enumerate((x, y) for x in grid for y in grid):
        center, angle = point + rng.uniform(-0.5, 0.5, 2) * radius, rng.uniform(0, np.pi)
        step = 0.85 * radius * np.array([np.cos(angle), np.sin(angle)])
        centers += [center - step, center + step] if index % 3 == 0 else [center]
    distances = np.linalg.norm(np.indices((side, side)).T[:, :, None] - centers, axis=3)
    instance_ids = np.where(distances.min(axis=2) <= radius, distances.argmin(axis=2) + 1, 0)
    intensity = cv2.GaussianBlur(np.float32(instance_ids > 0), (0, 0), 1) * 150 + 20
    pixels = (intensity + rng.normal(0, 4, intensity.shape)).clip(0, 255).astype(np.uint8)
    return pixels, [Region.from_mask(instance_ids == n) for n in range(1, instance_ids.max() + 1)]


def make_semantic_masks(regions, size):
    mask = np.any([region.rasterize((0, 0, *size)) for region in regions], axis=0)
    masks = {"cell": mask, "background": ~mask}
    return [
        Annotation(name, Region.from_mask(m), is_semantic_mask=True) for name, m in masks.items()
    ]


def compute_worst_iou(detections, regions):
    return min(
        max(compute_region_iou(detection.region, region) for detection in detections)
        for region in regions
    )


def test_extract_instances_touching_discs_are_split_unless_all_are_pairs():
    pixels, regions = make_cell_image(0, side=260)
    instances = extract_instances(make_semantic_masks(regions, pixels.shape))
    assert len(instances) == len(regions) and compute_worst_iou(instances, regions) > 0.8
    pairs = [
        r
        for r in regions
        if sum(compute_region_iou(Region(r.box), Region(o.box)) > 0 for o in regions) > 1
    ]
    assert 2 * len(extract_instances(make_semantic_masks(pairs, pixels.shape))) == len(pairs) > 4


@pytest.mark.parametrize(("has_instance_masks", "radius"), [(True, 9), (False, 9), (True, 5)])
def test_detect_small_touching_objects_are_counted_and_segmented(
    method, train_model, has_instance_masks, radius
):
    def make_cell_sample(seed):
        pixels, regions = make_cell_image(seed, radius, 22 * radius)
        if has_instance_masks:
            return scenes.make_sample(
                pixels, [Annotation("cell", r) for r in regions], is_fully_annotated=True
            )
        return scenes.make_sample(pixels, make_semantic_masks(regions, pixels.shape))

    pixels, regions = make_cell_image(9, radius, 22 * radius)
    detections = train_model(Dataset([make_cell_sample(seed) for seed in range(4)]), method).detect(
        pixels
    )
    assert len(detections) == len(regions)
    assert compute_worst_iou(detections, regions) > 0.7


def test_train_tiny_object_logs_warning(train_model, caplog):
    pixels, objects = scenes.make_scene(0)
    labels = [Annotation(shape, Region(box)) for shape, box, _ in objects * 2]
    labels += [
        Annotation(shape, Region((*box[:2], box[2] - 1, box[3]))) for shape, box, _ in objects
    ]
    labels.append(Annotation("disc", Region((1, 1, 4, 4))))
    with caplog.at_level(logging.WARNING, "sightword"):
        train_model(
            Dataset([scenes.make_sample(pixels, labels, is_fully_annotated=True)]), "phase"
        ).detect(pixels)
    assert "1 of the 7 objects" in caplog.text


@pytest.mark.parametrize("dataset_name", ["boxes", "masks", "crops", "scribbles"])
def test_detect_any_annotation_type_masks_follow_shapes(backbone, sam, trained_model, dataset_name):
    pixels, objects = scenes.make_scene(80)
    detections = trained_model("deep", dataset_name).detect(pixels)
    for detection in detections:
        assert (
            detection.mask.dtype == bool
            and detection.mask.shape == Region(detection.box).size[::-1]
        )
    # The cross's bounding box would give 0.58. Scribbles leave a halo, which costs about as much.
    min_iou = 0.5 if dataset_name == "scribbles" else 0.85
    assert (
        compute_worst_iou(detections, [Region.from_mask(mask) for _, _, mask in objects]) > min_iou
    )


def test_detect_boxes_mixed_with_scribbles_finds_all_objects(train_model):
    samples = [
        scenes.make_sample(box_sample.image, [*box_sample.open()[1], scribble_sample.open()[1][0]])
        for box_sample, scribble_sample in zip(
            scenes.make_box_dataset().samples, scenes.make_scribble_dataset().samples, strict=False
        )
    ]
    pixels, objects = scenes.make_scene(80)
    assert (
        count_detected_objects(train_model(Dataset(samples), "phase").detect(pixels), objects) == 3
    )


def test_detect_large_sparse_scene_finds_small_objects(backbone):
    def make_sparse_scene(seed):
        rng, pixels = np.random.default_rng(seed), scenes.make_background((1100, 700), seed)
        corners = np.array([[0, 0], [550, 0], [0, 350], [550, 350]]) + rng.integers(10, 300, (4, 2))
        objects = [
            (s, (*corner, *np.add(corner, 24).tolist()), None)
            for s, corner in zip(["disc", "cross"] * 2, corners.tolist(), strict=True)
        ]
        for shape, box, _ in objects:
            scenes.draw_shape(pixels, shape, box)
        return pixels, objects

    samples = [
        scenes.make_sample(
            pixels, [Annotation(s, Region(box)) for s, box, _ in objects], is_fully_annotated=True
        )
        for pixels, objects in map(make_sparse_scene, range(2))
    ]
    pixels, objects = make_sparse_scene(9)
    detections = sightword.train(Dataset(samples)).detect(pixels)
    assert count_detected_objects(detections, objects) == len(detections) == 4


def test_segment_box_annotations_learn_true_boundaries(backbone, sam, trained_model):
    pixels, objects = scenes.make_scene(70)
    result = trained_model("deep", "boxes").segment(pixels)
    for shape, _, mask in objects:
        predicted = result.labels == result.classes.index(shape)
        assert np.sum(predicted & mask) / np.sum(predicted | mask) > 0.85


def test_detect_without_sam_finds_all_objects(backbone, monkeypatch):
    monkeypatch.setattr(predictor, "get_shared_sam", lambda: None)
    pixels, objects = scenes.make_scene(80)
    for data in (scenes.make_box_dataset(range(4)), scenes.make_crop_examples(4)):
        assert count_detected_objects(sightword.train(data).detect(pixels), objects) == 3


def test_detect_method_without_pretrained_weights_never_loads_sam(train_model, monkeypatch):
    monkeypatch.setattr(predictor, "get_shared_sam", lambda: pytest.fail("SAM was loaded"))
    assert train_model(scenes.make_box_dataset(range(2)), "phase").detect(scenes.make_scene(80)[0])


def test_detect_calibrated_files_use_pixel_size_for_scale(train_model, tmp_path):
    def write_tiff(name, pixels, microns):
        calibration = {"resolution": (1 / microns,) * 2, "metadata": {"unit": "um"}}
        tifffile.imwrite(tmp_path / name, pixels, imagej=True, **calibration)
        return tmp_path / name

    samples = [
        Sample(
            write_tiff(f"{seed}.tif", pixels, 1.0),
            f"{seed}.tif",
            lambda _, annotations=labels: annotations,
            True,
        )
        for seed, (pixels, regions) in enumerate(map(make_cell_image, range(4)))
        for labels in [[Annotation("cell", region) for region in regions]]
    ]
    pixels, regions = make_cell_image(9)
    # About the size of the training images, so only the pixel size reveals the magnification.
    magnified = cv2.resize(pixels[:54, :54], (216, 216), interpolation=cv2.INTER_CUBIC)
    detections = train_model(Dataset(samples), "phase").detect(
        write_tiff("closer.tif", magnified, 0.25)
    )
    assert [round(detection.area / 16 / regions[0].area) for detection in detections] == [1, 1]
