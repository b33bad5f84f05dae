"""Counting from five exemplars an image, and from points.

python benchmarks/counting.py [nuclei trees marrow]
"""

from dataclasses import replace

import numpy as np
from common import DATA_DIRECTORY, format_percent, print_table, run_benchmarks

import sightword

EXEMPLAR_COUNT = 5  # in each training image
FIRST_SEED = 100  # lower seeds served to choose the settings


def keep_random_annotations(dataset, seed):
    """Keep a few annotations of each image, without marking it as partially annotated."""
    rng, samples = np.random.default_rng(seed), []
    for sample in dataset.samples:
        _, annotations = sample.open()
        kept = [annotations[i] for i in rng.choice(len(annotations), EXEMPLAR_COUNT, replace=False)]
        samples.append(replace(sample, annotate=lambda _, kept=kept: kept))
    return replace(dataset, samples=samples)


def report_counts(dataset_name, draw_count, uses_all_labels=False):
    """Print F1 and the count error on the test split, for each draw of exemplars."""
    train = sightword.read_dataset(DATA_DIRECTORY / dataset_name / "train")
    seeds = range(FIRST_SEED, FIRST_SEED + draw_count)
    datasets = {f"seed {seed}": keep_random_annotations(train, seed) for seed in seeds}
    rows = []
    for name, dataset in (datasets | ({"all labels": train} if uses_all_labels else {})).items():
        test = DATA_DIRECTORY / dataset_name / "test"
        result = sightword.evaluate(sightword.train(dataset), test, "detect").to_dict()
        rows.append((name, format_percent(result["f1"]), format_percent(result["count_error"])))
    print_table(dataset_name, rows, ("", "F1", "Count error"))


def benchmark_nuclei():
    """Count nuclei from outlines."""
    report_counts("nuclei", 3)


def benchmark_trees():
    """Count tree crowns from boxes."""
    report_counts("trees", 5)


def benchmark_marrow():
    """Count bone marrow cells from points."""
    report_counts("marrow", 3, uses_all_labels=True)


if __name__ == "__main__":
    run_benchmarks([benchmark_nuclei, benchmark_trees, benchmark_marrow])
