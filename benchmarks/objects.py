"""Detection, instance masks and counting: accuracy and training cost.

python benchmarks/objects.py [accuracy few merged teaching speed]
"""

import tempfile
from dataclasses import replace
from functools import cache
from itertools import combinations, product
from pathlib import Path

import numpy as np
from common import (
    DATA_DIRECTORY,
    SIGHTWORD_COMMAND,
    evaluate_on,
    format_percent,
    print_table,
    run_benchmarks,
    run_measured,
    time_predictions,
)

import sightword
from sightword.datasets import Annotation
from sightword.images.geometry import Region

MSRC_OBJECT_CLASSES = [
    *("cow", "sheep", "aeroplane", "face", "car", "bicycle", "flower", "sign"),
    *("bird", "book", "chair", "cat", "dog", "body", "boat"),
]


TARGETS = {
    "pedestrians": "AP 77",
    "nuclei": "AP 77, count 5%",
    "trees": "F1 70, count 20%",
    "blood": "AP 51, count 20%",
    "steel": "AP 24, count 35%",
    "msrc21": "AP 55, count 15%",
}
METRIC_COLUMNS = ("AP", "AP50", "Mask AP", "F1", "Count error", "Expected")
TEMP_DIRECTORY = tempfile.TemporaryDirectory()


@cache
def train_with_cli(dataset_name):
    """Run a cold `sightword train`, and return the model path, seconds and peak megabytes."""
    path = Path(TEMP_DIRECTORY.name, f"{dataset_name}.sightword")
    return path, *run_measured(
        SIGHTWORD_COMMAND, "train", DATA_DIRECTORY / dataset_name, "-o", path
    )


def evaluate_detection(model, dataset_name):
    """Return the formatted AP, AP50, mask AP, F1, count error and expected count error."""
    result = evaluate_on(
        model,
        dataset_name,
        "detect",
        classes=MSRC_OBJECT_CLASSES if dataset_name == "msrc21" else None,
    )
    keys = ("ap", "ap50", "mask_ap", "f1", "count_error")
    rates = [*(result[key] for key in keys), model.expected_count_error]
    return ["" if rate is None else format_percent(rate) for rate in rates]


def benchmark_accuracy():
    """Measure detection accuracy and the cost of training on each dataset."""
    rows = []
    for dataset_name, target in TARGETS.items():
        path, seconds, peak = train_with_cli(dataset_name)
        cost = f"{seconds:.0f} s, {peak:.0f} MB"
        rows.append(
            (dataset_name, *evaluate_detection(sightword.load(path), dataset_name), cost, target)
        )
    columns = ("", *METRIC_COLUMNS, "Train and save (30 s, 2 GB)", "Target")
    print_table("Objects", rows, columns)


def benchmark_few():
    """Train on each subset of one or two of the three training images."""
    rows = []
    for dataset_name, image_count in product(("trees", "nuclei"), (1, 2)):
        dataset = sightword.read_dataset(DATA_DIRECTORY / dataset_name)
        for samples in combinations(dataset.samples, image_count):
            model = sightword.train(replace(dataset, samples=list(samples)))
            rows.append((dataset_name, image_count, *evaluate_detection(model, dataset_name)))
    print_table("From few images", rows, ("", "Images", *METRIC_COLUMNS))


def benchmark_merged():
    """Train on one semantic mask for each image, in which touching nuclei are one component."""

    def merge_instances(sample):
        image, annotations = sample.open()
        mask = np.any([a.region.rasterize((0, 0, *image.size)) for a in annotations], axis=0)
        masks = {"nucleus": mask, "background": ~mask}
        merged = [
            Annotation(name, Region.from_mask(m), is_semantic_mask=True)
            for name, m in masks.items()
        ]
        return replace(sample, annotate=lambda image: merged, is_fully_annotated=False)

    nuclei = sightword.read_dataset(DATA_DIRECTORY / "nuclei")
    model = sightword.train(replace(nuclei, samples=list(map(merge_instances, nuclei.samples))))
    print_table(
        "nuclei from merged masks",
        [evaluate_detection(model, "nuclei")],
        METRIC_COLUMNS,
    )


def benchmark_teaching():
    """Compare incremental training in two steps with training at once."""
    rows = []
    for dataset_name in ("pedestrians", "nuclei", "blood"):
        dataset, path = (
            sightword.read_dataset(DATA_DIRECTORY / dataset_name),
            Path(TEMP_DIRECTORY.name, "half.sightword"),
        )
        first, second = (replace(dataset, samples=dataset.samples[start::2]) for start in (0, 1))
        sightword.train(first).save(path)
        models = sightword.load(path).teach(second), sightword.load(train_with_cli(dataset_name)[0])
        rows.append(
            (dataset_name, *(evaluate_detection(model, dataset_name)[0] for model in models))
        )
    print_table("AP (target: within 2)", rows, ("", "In two steps", "At once"))


def benchmark_speed():
    """Time `detect` on test images."""
    cases = ("nuclei", None), ("blood", None), ("pedestrians", 2), ("pedestrians", 12)
    time_predictions("detect", lambda name: sightword.load(train_with_cli(name)[0]), cases)


if __name__ == "__main__":
    run_benchmarks(
        [benchmark_accuracy, benchmark_few, benchmark_merged, benchmark_teaching, benchmark_speed]
    )
