"""Segmentation and detection: accuracy, speed, and a 100-megapixel image.

python benchmarks/whole_images.py [pixels scale fine cars speed large]
"""

import json
import math
import tempfile
from pathlib import Path

import cv2
import numpy as np
import peers
from common import (
    DATA_DIRECTORY,
    SIGHTWORD_COMMAND,
    evaluate_on,
    format_percent,
    format_speedup,
    make_mosaic,
    print_table,
    run_benchmarks,
    run_measured,
    time_interleaved,
    time_predictions,
    train_cached,
    without_cache,
    write_upscaled,
)

import sightword
from sightword.drawing import resize_nearest
from sightword.evaluation.metrics import confusion_matrix, iou, recall_precision_curve
from sightword.evaluation.segmentation import rasterize_ground_truth
from sightword.tasks.detection.sliding_window import generate_windows
from sightword.tasks.segmentation.task import SegmentationTask


def benchmark_pixels():
    """Measure pixel accuracy and mean IoU on each dataset."""
    rows = []
    for dataset_name, test, method, target in (
        ("msrc21", "msrc21", "deep", "≥ 96.5%, mIoU ≥ 93"),
        ("msrc21", "msrc21", "words", "≥ 70%"),
        ("msrc21", "msrc21", "phase", ""),
        ("msrc9/strokes", "msrc9", "deep", "mIoU ≥ 90.5"),
        ("cracks", "cracks", "deep", "mIoU ≥ 72"),
        ("nuclei", "nuclei", "deep", ""),
    ):
        result = evaluate_on(train_cached(dataset_name, method), test, "segment")
        summary = f"{100 * result['pixel_accuracy']:.2f}%, mIoU {100 * result['mean_iou']:.2f}"
        rows.append((f"{dataset_name}, {method}", summary, target))
    print_table("Pixels", rows)


def benchmark_fine():
    """Time `segment` with models that have a pixel refiner."""
    cases = ("cracks", None), ("nuclei", None), ("msrc9", None), ("msrc9", 12)
    time_predictions("segment", lambda name: train_cached(name, "deep"), cases)


def benchmark_scale():
    """Measure segmentation on upscaled images, and on mosaics in which objects are smaller."""
    model = train_cached("msrc9", "deep")
    samples = sightword.read_dataset(DATA_DIRECTORY / "msrc9", "test").samples
    agreements = []
    for sample in samples[::10]:
        original = model.segment(sample.image)
        with tempfile.TemporaryDirectory() as directory:
            large = model.segment(write_upscaled(sample.image, 12, directory))
        agreements.append(
            np.mean(resize_nearest(large.labels, original.labels.shape[::-1]) == original.labels)
        )
    rows = [
        ("Pixels of a 12 MP enlargement that agree", format_percent(np.mean(agreements)), "≥ 95%")
    ]
    opened = [(sample, *sample.open()) for sample in samples]
    scenes = [
        (image.pixels(), rasterize_ground_truth(sample, image, annotations, model.classes)[0])
        for sample, image, annotations in opened
        if image.size == (320, 213)
    ]
    np.random.default_rng(0).shuffle(scenes)
    scenes = scenes[: len(scenes) // 16 * 16]
    for side in (1, 2, 4):
        confusion = 0
        for first in range(0, len(scenes), side**2):
            mosaic_pixels, expected = (
                np.vstack([np.hstack(tiles[row * side :][:side]) for row in range(side)])
                for tiles in zip(*scenes[first : first + side**2], strict=True)
            )
            confusion += confusion_matrix(
                expected, model.segment(mosaic_pixels).labels, len(model.classes)
            )
        summary = f"{100 * iou(confusion).mean():.2f}"
        rows.append((f"mIoU in mosaics of {side}×{side}", summary, "within 1 of 1×1"))
    print_table("msrc9 at other scales", rows)


def is_uiuc_match(box, expected):
    """Apply the UIUC matching rule to a predicted xyxy `box` and a true xywh box."""
    x, y, width, height = expected
    x_offset = ((box[0] + box[2]) / 2 - x - width / 2) / width
    y_offset = ((box[1] + box[3]) / 2 - y - height / 2) / height
    return math.hypot(x_offset, y_offset, (box[2] - box[0]) / width - 1) <= 0.25


def compute_equal_error(model, split):
    """Return the recall at the equal-error point on a split of the UIUC cars."""
    directory = DATA_DIRECTORY / "uiuc-cars" / split
    coco = json.loads((directory / "annotations.json").read_text())
    confidences, is_true_positive = [], []
    for image in coco["images"]:
        unmatched = [a["bbox"] for a in coco["annotations"] if a["image_id"] == image["id"]]
        for detection in model.detect(directory / image["file_name"], threshold=0):
            match = next(
                (expected for expected in unmatched if is_uiuc_match(detection.box, expected)), None
            )
            if match:
                unmatched.remove(match)
            confidences.append(detection.confidence)
            is_true_positive.append(match is not None)
    return recall_precision_curve(
        confidences, is_true_positive, len(coco["annotations"])
    ).equal_error


def benchmark_cars():
    """Measure detection on the UIUC cars."""
    targets = {"deep": ("≥ 99%", "≥ 97%"), "phase": ("≥ 90%", "")}
    rows = [
        (
            f"{method}, {split}",
            format_percent(compute_equal_error(train_cached("uiuc-cars/train", method), split)),
            target,
        )
        for method, pair in targets.items()
        for split, target in zip(("test-single", "test-multi"), pair, strict=True)
    ]
    print_table("UIUC cars: recall at equal error", rows)


def benchmark_speed():
    """Time training, segmentation and detection against other libraries and a naive loop."""
    scribbles = sightword.read_dataset(DATA_DIRECTORY / "msrc9/strokes")
    model, forest = train_cached("msrc9/strokes", "deep"), peers.ForestSegmenter(scribbles)
    images = [
        peers.read_image(path)
        for path in sorted((DATA_DIRECTORY / "msrc9/test/images").iterdir())[::15]
    ]
    resized = [cv2.resize(image, (322, 210)) for image in images]
    segmentation_seconds = time_interleaved(
        {
            "ours": without_cache(model, lambda: list(map(model.segment, images))),
            "forest": lambda: list(map(forest.segment, images)),
            "torch": lambda: list(map(peers.load_torch_backbone(), resized)),
        },
        rounds=7,
        pause_seconds=0.1,
    )
    ours, forest_time, torch_time = (
        seconds / len(images) for seconds in segmentation_seconds.values()
    )
    training_seconds = time_interleaved(
        {
            "ours": lambda: (
                sightword.train(scribbles).get_task(SegmentationTask).get_head("pixels")
            ),
            "forest": lambda: peers.ForestSegmenter(scribbles),
        },
        rounds=7,
        pause_seconds=0.1,
    )
    phase, scene = (
        train_cached("uiuc-cars/train", "phase"),
        peers.read_image(DATA_DIRECTORY / "uiuc-cars/test-single/images/test-1.png"),
    )
    windows = generate_windows(scene.shape, math.sqrt(100 * 40), 100 / 40)
    detection_seconds = time_interleaved(
        {
            "scan": without_cache(phase, lambda: phase.detect(scene)),
            "per_window": without_cache(
                phase, lambda: [phase.name(scene, box=box) for box in windows]
            ),
        },
        rounds=5,
    )
    print_table(
        "Whole images: speed",
        [
            (
                "train from strokes, scikit-image",
                format_speedup(training_seconds["forest"], training_seconds["ours"]),
                "≥ 2×",
            ),
            ("segment a photo, scikit-image", format_speedup(forest_time, ours), "≥ 3×"),
            ("the same, a bare PyTorch forward pass", format_speedup(torch_time, ours), "≥ 4×"),
            (
                f"phase detect at all scales, naming {len(windows)} windows of one",
                format_speedup(detection_seconds["per_window"], detection_seconds["scan"]),
                "≥ 10×",
            ),
        ],
    )


def benchmark_large():
    """Measure the time and memory of a cold `sightword segment` on large images."""
    rows = []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for side in (2500, 10_000):
            make_mosaic(side, side).save(directory / f"{side}.jpg")
        for method in ("deep", "words", "phase"):
            train_cached("msrc21", method).save(directory / method)
            for side in (2500, 10_000):
                command = (
                    "segment",
                    directory / method,
                    directory / f"{side}.jpg",
                    "-o",
                    directory / f"{method}{side}",
                )
                seconds, peak = run_measured(SIGHTWORD_COMMAND, *command)
                summary = (
                    f"{seconds:.1f} s, {seconds / side**2 * 1e6:.2f} s a megapixel, {peak:.0f} MB"
                )
                rows.append((f"{method}, {side**2 / 1e6:g} megapixels", summary, "linear; < 3 GB"))
    print_table("Cold sightword segment", rows)


if __name__ == "__main__":
    run_benchmarks(
        [
            benchmark_pixels,
            benchmark_scale,
            benchmark_fine,
            benchmark_cars,
            benchmark_speed,
            benchmark_large,
        ]
    )
