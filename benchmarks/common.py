"""Helpers for all benchmarks: the data directory, interleaved timing, and result tables."""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, product
from pathlib import Path

from PIL import Image
from rich.console import Console
from rich.table import Table

import sightword
from sightword.tasks.classification.open_set import OpenSetClassifier, fit_classification_head

DATA_DIRECTORY = Path(
    os.environ.get("SIGHTWORD_DATA", Path(__file__).resolve().parents[2] / "shared/data")
)
SIGHTWORD_COMMAND = str(Path(sys.executable).with_name("sightword"))


def time_interleaved(
    candidates,
    rounds=15,
    warm_up=True,
    pause_seconds=0.0,
    calls_per_round=1,
    clock=time.perf_counter,
):
    """Return the median seconds of each callable in `candidates`, by name.

    They run round-robin, so that background load affects them equally. `pause_seconds` lets one
    library's spin-waiting threads go idle before the next candidate runs.
    """
    times = {name: [] for name in candidates}
    for _ in range(rounds + warm_up):
        for name, function in candidates.items():
            time.sleep(pause_seconds)
            for _ in range(calls_per_round):
                start = clock()
                function()
                times[name].append(clock() - start)
    return {
        name: statistics.median(seconds[warm_up * calls_per_round :])
        for name, seconds in times.items()
    }


def run_measured(*command):
    """Run a command, and return its wall time in seconds and its peak RSS in megabytes."""
    # A child inherits its parent's peak RSS, so a small intermediate process launches it.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    result = subprocess.run(
        [sys.executable, "-c", launcher, *map(str, command)], capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(result.stderr)
    seconds, kilobytes = map(float, result.stdout.split())
    return seconds, kilobytes / 1024


def print_table(title, rows, columns=("Measure", "Measured", "Target")):
    """Print `rows` as a table."""
    table = Table(*columns, title=title, title_justify="left")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=130).print(table)


def run_benchmarks(benchmarks):
    """Run the benchmarks that the command line names, without the prefix "benchmark_", or all."""
    logging.getLogger("sightword").setLevel(logging.ERROR)
    by_name = {benchmark.__name__.removeprefix("benchmark_"): benchmark for benchmark in benchmarks}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"unknown benchmark {unknown.pop()!r}; choose from {', '.join(by_name)}")
    if not DATA_DIRECTORY.is_dir():
        sys.exit(
            f"{DATA_DIRECTORY}: no such directory; set SIGHTWORD_DATA (see docs/benchmarks.md)"
        )
    for name in sys.argv[1:] or by_name:
        by_name[name]()


def format_percent(fraction):
    """Format a fraction as a percentage."""
    return f"{100 * fraction:.1f}%"


def format_speedup(peer_seconds, our_seconds, digits=1):
    """Format the speedup over a peer library, with both times."""
    unit, factor = ("s", 1) if our_seconds > 0.3 else ("ms", 1000)
    our_text, peer_text = (f"{seconds * factor:.3g}" for seconds in (our_seconds, peer_seconds))
    return f"{peer_seconds / our_seconds:.{digits}f}× ({our_text} against {peer_text} {unit})"


@cache
def train_cached(dataset_name, method, seed=0, **settings):
    """Train a model on a dataset of the data directory, once for each set of arguments."""
    return sightword.train(DATA_DIRECTORY / dataset_name, method, seed, **settings)


def evaluate_on(model, dataset_name, task="name", **options):
    """Evaluate `model` on a dataset of the data directory, and return the metrics."""
    return sightword.evaluate(model, DATA_DIRECTORY / dataset_name, task, **options).to_dict()


def get_extractor(model):
    """Return the model's feature extractor."""
    return model.training_set.extractor


def fit_classifier(model, examples):
    """Fit a classifier with the model's settings to other examples from the same encoder."""
    head = fit_classification_head(model.classifier, examples, with_boxes=False)
    return OpenSetClassifier(model.classifier, head, examples, with_boxes=False)


def without_cache(model, function):
    """Wrap `function` so that it clears the model's encoding cache before each call."""

    def run():
        get_extractor(model).cache.clear()
        return function()

    return run


def filter_annotations(dataset, predicate):
    """Return `dataset` with the annotations for which `predicate(sample, annotation)` holds."""
    samples = []
    for sample in dataset.samples:
        if selected := [
            annotation for annotation in sample.open()[1] if predicate(sample, annotation)
        ]:
            samples.append(replace(sample, annotate=lambda image, selected=selected: selected))
    return replace(dataset, samples=samples)


def write_upscaled(path, megapixels, directory):
    """Write a JPEG copy of an image with about `megapixels`, and return its path."""
    image = Image.open(path)
    factor = (megapixels * 1e6 / image.width / image.height) ** 0.5
    target = Path(directory, f"{megapixels}-{path.stem}.jpg")
    image.resize([round(side * factor) for side in image.size]).save(target, quality=92)
    return target


def time_predictions(task, load_model, cases):
    """Print the median seconds of `task` on a test image, for each (dataset name, megapixels).

    The images are upscaled to the megapixels, unless those are None.
    """
    rows = []
    for dataset_name, megapixels in cases:
        model = load_model(dataset_name)
        samples = sightword.read_dataset(DATA_DIRECTORY / dataset_name, "test").samples[:4]
        with tempfile.TemporaryDirectory() as directory:
            paths = [sample.image for sample in samples]
            if megapixels:
                paths = [write_upscaled(path, megapixels, directory) for path in paths]
            calls = {p: without_cache(model, partial(getattr(model, task), p)) for p in paths}
            seconds = statistics.median(time_interleaved(calls, rounds=3).values())
        rows.append((dataset_name, megapixels or "original", f"{seconds:.3f}"))
    print_table(task, rows, ("Dataset", "Megapixels", "Seconds per image"))


def make_mosaic(width, height):
    """Tile test images into one PIL image of `width` by `height` pixels."""
    paths = cycle(sorted((DATA_DIRECTORY / "msrc21/test/images").iterdir()))
    canvas = Image.new("RGB", (width, height))
    for corner in product(range(0, width, 320), range(0, height, 213)):
        canvas.paste(Image.open(next(paths)).resize((320, 213)), corner)
    return canvas
