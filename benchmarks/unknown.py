"""Open-set recognition: accuracy on known classes, and rejection of unknown ones.

python benchmarks/unknown.py [lookalikes many_classes objects first_labels all_taught]
"""

from collections import defaultdict
from functools import cache
from itertools import product

import numpy as np
from common import (
    DATA_DIRECTORY,
    evaluate_on,
    filter_annotations,
    fit_classifier,
    format_percent,
    get_extractor,
    print_table,
    run_benchmarks,
    train_cached,
)

import sightword

SEEDS = range(5)
OBJECT_SPLIT_COUNT = 20
COLUMNS = ("Taught", "Named rightly", "Untaught refused", "Target")


@cache
def encode_test_regions():
    """Return each test region's class and descriptor, encoded once for all classifiers."""
    extractor, regions = get_extractor(train_cached("msrc21", "deep")), []
    for sample in sightword.read_dataset(DATA_DIRECTORY / "msrc21", "test").samples:
        image, annotations = sample.open()
        annotations = [annotation for annotation in annotations if annotation.region.area >= 100]
        descriptors = extractor.compute_descriptors(
            image, [annotation.region for annotation in annotations]
        )
        regions += zip((annotation.label for annotation in annotations), descriptors, strict=True)
    return regions


def fit_random_subset(count, seed, classes=None):
    """Fit a classifier on `count` random msrc21 examples of each of `classes`."""
    model, by_class = train_cached("msrc21", "deep"), defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(model.examples)):
        by_class[model.examples[index].label].append(model.examples[index])
    examples = [example for name in classes or model.classes for example in by_class[name][:count]]
    return fit_classifier(model, examples)


def measure_open_set(count, seed, known, unknown):
    classifier = fit_random_subset(count, seed, known)
    return compute_rates(classifier, encode_test_regions(), known, unknown)


def compute_rates(classifier, queries, known, unknown):
    """Return the accuracy on the classes `known`, and the rejection rate on `unknown`."""
    predictions = [(label, classifier.predict(row).label) for label, row in queries]
    is_correct = [prediction == label for label, prediction in predictions if label in known]
    is_rejected = [prediction is None for label, prediction in predictions if label in unknown]
    return np.mean(is_correct), np.mean(is_rejected)


def benchmark_lookalikes():
    known = ("cow", "apple", "cup", "car")
    dataset = filter_annotations(
        sightword.read_dataset(DATA_DIRECTORY / "eth80"),
        lambda _, annotation: annotation.label in known,
    )
    dataset.samples = dataset.samples[::10]
    eth = evaluate_on(sightword.train(dataset), "eth80")
    trials = [
        measure_open_set(5, seed, ["cow", "cat", "car"], ["sheep", "dog", "bird"]) for seed in SEEDS
    ]
    eth_rates = eth["accuracy_with_refusals"], eth["untaught_refused"]
    rows = [
        (
            "eth80: cow, apple, cup, car; every tenth crop",
            *map(format_percent, eth_rates),
            "85%; 85%",
        ),
        (
            "msrc21: cow, cat, car; five each",
            *map(format_percent, np.mean(trials, axis=0)),
            "88%; 85%",
        ),
    ]
    print_table("unknown: lookalikes of the taught classes", rows, COLUMNS)


def benchmark_many_classes():
    classes, rows = train_cached("msrc21", "deep").classes, []
    orders = [np.random.default_rng(seed).permutation(classes).tolist() for seed in SEEDS]
    for count, target in ((None, "95%; 95%"), (5, ""), (1, "")):
        trials = [
            measure_open_set(count, seed, order[:14], order[14:])
            for seed, order in enumerate(orders)
        ]
        rows.append(
            (f"{count or 'all'} a class", *map(format_percent, np.mean(trials, axis=0)), target)
        )
    print_table("unknown: 14 of msrc21's classes taught, mean of five draws", rows, COLUMNS)


def benchmark_objects():
    model, queries, trials = train_cached("objects48", "deep"), [], []
    for sample in sightword.read_dataset(DATA_DIRECTORY / "objects48/val").samples:
        image, (annotation,) = sample.open()
        descriptors = get_extractor(model).compute_descriptors(image, [annotation.region])
        queries.append((annotation.label, descriptors[0]))
    for seed in range(OBJECT_SPLIT_COUNT):
        known = set(np.random.default_rng(seed).permutation(sorted(model.classes))[:32])
        classifier = fit_classifier(model, [e for e in model.examples if e.label in known])
        trials.append(compute_rates(classifier, queries, known, set(model.classes) - known))
    rows = [
        (statistic.__name__, *map(format_percent, statistic(trials, axis=0)), "85%; 85%")
        for statistic in (np.mean, np.min, np.max)
    ]
    print_table("unknown: 32 of objects48's classes taught, five examples each", rows, COLUMNS)


def benchmark_first_labels():
    rows = []
    for count in (1, 2, 5):
        classifiers = [fit_random_subset(count, seed, ["cow", "car"]) for seed in SEEDS]
        chances = defaultdict(list)
        for classifier, (label, row) in product(classifiers, encode_test_regions()):
            chances[label].append(classifier.predict(row).chance)
        rows.append((count, *(format_percent(np.mean(chances[name])) for name in ("cow", "sheep"))))
    columns = ("Examples a class", "Cows", "Sheep")
    print_table("unknown: mean chance, with cow and car taught", rows, columns)


def benchmark_all_taught():
    refused = evaluate_on(train_cached("views9", "deep"), "views9")["refused"]
    print_table(
        "unknown: every class taught",
        [("views9 test crops refused", format_percent(refused), "< 5%")],
    )


if __name__ == "__main__":
    run_benchmarks(
        [
            benchmark_lookalikes,
            benchmark_many_classes,
            benchmark_objects,
            benchmark_first_labels,
            benchmark_all_taught,
        ]
    )
