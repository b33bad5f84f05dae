"""Batch throughput, and the time and memory of every command and API call.

    python benchmarks/batches.py [BENCHMARK...]

SIGHTWORD_BENCHMARK_SHARE=0.1 scales down the larger inputs, for a quick check.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import (
    DATA_DIRECTORY,
    SIGHTWORD_COMMAND,
    format_speedup,
    make_mosaic,
    print_table,
    run_benchmarks,
    run_measured,
    time_interleaved,
    without_cache,
)
from PIL import Image, ImageOps

import sightword
from sightword.batch import detect_files, name_files, segment_files
from sightword.methods import METHODS

SIZE_FRACTION = float(os.environ.get("SIGHTWORD_BENCHMARK_SHARE", 1))
TEMP_DIRECTORY = tempfile.TemporaryDirectory(prefix="sightword-benchmark-")
ROOT = Path(TEMP_DIRECTORY.name)
SCENES = DATA_DIRECTORY / "msrc9/strokes"
COST_COLUMNS = ("Work", "Seconds", "Peak MB")


def scale_count(count):
    """Multiply an input count by `SIZE_FRACTION`, with a minimum of 2."""
    return max(round(count * SIZE_FRACTION), 2)


def list_source_images():
    """Return the paths of the MSRC test images."""
    return sorted((DATA_DIRECTORY / "msrc21/test/images").iterdir())


@cache
def write_thumbnails(count):
    """Write JPEGs of at most 128 pixels a side, 1,000 in each subdirectory."""
    directory, originals = ROOT / f"thumbnails-{count}", []
    for index, source in enumerate(islice(cycle(list_source_images()), count)):
        path = directory / str(index // 1000) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if len(originals) < 250:
            ImageOps.contain(Image.open(source), (128, 128)).save(path)
            originals.append(path)
        else:
            shutil.copy(originals[index % 250], path)
    return directory


@cache
def write_large_images(count):
    """Write 12-megapixel JPEGs with the detail and file size of a phone's."""
    directory = ROOT / f"photos-{count}"
    directory.mkdir()
    make_mosaic(4000, 3000).save(directory / "0.jpg", quality=90)
    for index in range(1, count):
        shutil.copy(directory / "0.jpg", directory / f"{index}.jpg")
    return directory


@cache
def train_model_file(method):
    """Train and save a model, and return its path."""
    sightword.train(SCENES, method).save(path := ROOT / f"{method}.sightword")
    return path


def measure_command(title, *arguments):
    """Run a `sightword` command, and return a table row with its time and peak memory."""
    seconds, megabytes = run_measured(SIGHTWORD_COMMAND, *arguments)
    return title, f"{seconds:.2f}", f"{megabytes:.0f}"


def time_call(function):
    """Return the wall time of `function()` in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@contextmanager
def restrict_cores(count):
    """Restrict this process and its children to `count` cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def benchmark_photos():
    """Time the classification of large JPEGs against a loop on Pillow and transformers."""
    from peers import load_torch_backbone

    directory, model = write_large_images(scale_count(24)), sightword.load(train_model_file("deep"))
    compute_tokens = load_torch_backbone()

    def run_peer():
        for path in sorted(directory.iterdir()):
            image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
            compute_tokens(np.array(image.resize((294, 224), Image.Resampling.BICUBIC)))

    candidates = {"ours": lambda: name_files(model, directory), "peer": run_peer}
    times = time_interleaved(candidates, rounds=3, pause_seconds=0.3)
    row = (
        "deep, against Pillow and transformers",
        format_speedup(times["peer"], times["ours"]),
        "≥ 5×",
    )
    print_table(f"Naming {scale_count(24)} JPEGs of 12 megapixels, models loaded", [row])


def benchmark_cores():
    """Time the entire command, including start-up, on two cores against one."""
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("the benchmark cores needs at least 2 cores, got 1")
    rows = []
    for method, count in ("deep", 400), ("words", 20_000), ("phase", 20_000):
        command = (
            "name",
            train_model_file(method),
            write_thumbnails(scale_count(count)),
            "-o",
            ROOT / "names.csv",
        )
        seconds = {}
        for allowed in 1, 2:
            with restrict_cores(allowed):
                seconds[allowed] = run_measured(SIGHTWORD_COMMAND, *command)[0]
        rows.append(
            (
                f"{method}, {scale_count(count)} thumbnails",
                format_speedup(*seconds.values()),
                "≥ 1.7×",
            )
        )
    print_table("Two cores against one", rows)


def benchmark_processes():
    """Time a process pool against a thread pool on files that are fast to process."""
    rows, directory = [], write_thumbnails(scale_count(6000))
    for method in "words", "phase":
        function = partial(
            name_files, sightword.load(train_model_file(method)), directory, ROOT / "names.csv"
        )
        with patch("sightword.batch.executors.PROCESS_POOL_MAX_SECONDS_PER_ITEM", 0):
            threads = time_call(function)
        rows.append((method, format_speedup(threads, time_call(function)), "above 1×"))
    print_table(f"{scale_count(6000)} thumbnails in processes, against threads", rows)


def benchmark_growth():
    """Measure how time and memory grow with ten times the files."""
    rows = []
    for method, count in (
        ("deep", scale_count(150)),
        ("words", scale_count(1500)),
        ("phase", scale_count(1500)),
    ):
        command = SIGHTWORD_COMMAND, "name", train_model_file(method), "-o", ROOT / "names.csv"
        small, large = (run_measured(*command, write_thumbnails(n)) for n in (count, 10 * count))
        for index, (unit, target) in enumerate([("s", "≤ 11×"), ("MB", "≤ 1.2×")]):
            before, after = small[index], large[index]
            measured = f"{after / before:.2f}× ({before:.1f} to {after:.1f} {unit})"
            rows.append((f"{method}, from {count} files", measured, target))
    print_table("Ten times the files", rows)


def benchmark_million(method):
    """Extrapolate the throughput of each task to a million images."""
    model, rows = sightword.load(train_model_file(method)), []
    for task, batch, output, small, large in (
        ("name", name_files, ROOT / "names.csv", 200, 16),
        ("segment", segment_files, ROOT / f"segmented-{method}", 40, 2),
        ("detect", detect_files, ROOT / "found.csv", 40, 2),
    ):
        batch(model, write_thumbnails(2), output)  # warm-up
        for size_name, write_images, count in (
            ("thumbnails", write_thumbnails, small),
            ("12 MP", write_large_images, large),
        ):
            rate = scale_count(count) / time_call(
                partial(batch, model, write_images(scale_count(count)), output)
            )
            rows.append((task, size_name, f"{rate:.3g}", f"{1e6 / rate / 3600:.1f}"))
    columns = "Task", "Images", "A second", "Hours for a million"
    print_table(f"{method}: rates on {len(os.sched_getaffinity(0))} cores", rows, columns)


def benchmark_commands(method):
    """Measure each command from a cold start."""
    model, output_directory = ROOT / "trained.sightword", ROOT / method
    rows = [
        measure_command("--help", "--help"),
        measure_command("train, 16 scenes", "train", SCENES, "-o", model, "--method", method),
        measure_command("tune", "tune", SCENES, "--method", method),
        measure_command("info MODEL", "info", model),
        measure_command(
            "info DATA --sheet", "info", SCENES, "--sheet", output_directory / "sheet.png"
        ),
        measure_command("export", "export", SCENES, "-o", output_directory / "exported"),
    ]
    for task in "name", "segment", "detect":
        options = "--task", task, "--report", output_directory / "report.html"
        rows.append(
            measure_command(f"evaluate {task}, with report", "evaluate", model, SCENES, *options)
        )
    for size_name, directory in (
        ("thumbnail", write_thumbnails(2) / "0"),
        ("12 MP", write_large_images(2)),
    ):
        image, data = directory / "0.jpg", output_directory / size_name / "data"
        shutil.copytree(directory, data / "new")
        rows += [
            measure_command(f"name, one {size_name}", "name", model, image),
            measure_command(
                f"name --box, one {size_name}", "name", model, image, "--box", "10,10,70,70"
            ),
            measure_command(
                f"segment, one {size_name}",
                "segment",
                model,
                image,
                "-o",
                output_directory / size_name / "masks",
            ),
            measure_command(
                f"detect --draw, one {size_name}",
                "detect",
                model,
                image,
                "--draw",
                output_directory / size_name / "b",
            ),
            measure_command(
                f"teach, two {size_name}",
                "teach",
                model,
                data,
                "-o",
                output_directory / "taught.sightword",
            ),
        ]
    print_table(f"{method}: commands, from a cold start", rows, COST_COLUMNS)


def benchmark_calls(method):
    """Time each API call with an empty encoding cache."""
    path = train_model_file(method)
    model = sightword.load(path)
    calls = {
        "train, 16 scenes": lambda: sightword.train(SCENES, method),
        "load": lambda: sightword.load(path),
        "save": lambda: model.save(ROOT / "copy.sightword"),
        "evaluate": lambda: sightword.evaluate(model, SCENES),
    }
    for size_name, directory in (
        ("thumbnail", write_thumbnails(2) / "0"),
        ("12 MP", write_large_images(2)),
    ):
        image = directory / "0.jpg"
        calls |= {
            f"name, {size_name}": partial(model.name, image),
            f"name a box, {size_name}": partial(model.name, image, box=(10, 10, 70, 70)),
            f"similar, {size_name}": partial(model.similar, image),
            f"segment, {size_name}": partial(model.segment, image),
            f"detect, {size_name}": partial(model.detect, image),
            f"teach, {size_name}": partial(model.teach, [sightword.Example(image, "new")]),
        }
    rows = []
    for name, call in calls.items():
        seconds = time_call(without_cache(model, call))
        if seconds < 3:  # in a longer call, first-use costs are negligible
            seconds = min(time_call(without_cache(model, call)) for _ in range(2))
        rows.append((name, f"{1000 * seconds:.1f}"))
    print_table(f"{method}: API calls, nothing cached", rows, ("Call", "Milliseconds"))


def benchmark_files(method):
    """Measure a batch of 10,000 files."""
    count = scale_count(10_000)
    command = "name", train_model_file(method), write_thumbnails(count)
    rows = [measure_command("name -o", *command, "-o", ROOT / "names.csv")]
    if method == "words":  # copying costs the same for every method
        rows.append(measure_command("name --sort-into", *command, "--sort-into", ROOT / "sorted"))
    print_table(f"{method}: {count:,} files", rows, COST_COLUMNS)


@cache
def write_class_directories(count):
    """Write a dataset in which each class is five overlapping crops of one image."""
    directory = ROOT / "classes"
    for source in list_source_images()[:count]:
        (directory / source.stem).mkdir(parents=True)
        for shift in range(0, 50, 10):
            crop = Image.open(source).crop((shift, shift, shift + 160, shift + 160))
            crop.save(directory / source.stem / f"{shift}.jpg")
    return directory


def benchmark_classes(method):
    """Measure the commands on a model with 200 classes."""
    data, model, image = (
        write_class_directories(scale_count(200)),
        ROOT / "many.sightword",
        list_source_images()[0],
    )
    rows = [
        measure_command("train", "train", data, "-o", model, "--method", method),
        measure_command("name", "name", model, image),
        measure_command("segment", "segment", model, image, "-o", ROOT / f"many-{method}"),
        measure_command("detect", "detect", model, image),
        measure_command(
            "evaluate, with report", "evaluate", model, data, "--report", ROOT / "report.html"
        ),
    ]
    print_table(f"{method}: {scale_count(200)} classes of five crops", rows, COST_COLUMNS)


def benchmark_coco():
    """Measure reading a COCO file with 125,000 polygons."""
    directory, rng = write_thumbnails(scale_count(5000)), np.random.default_rng(0)
    images = [
        {"id": index, "file_name": path.relative_to(directory).as_posix()}
        | dict(zip(("width", "height"), Image.open(path).size, strict=True))
        for index, path in enumerate(sorted(directory.rglob("*.jpg")))
    ]
    angles = np.linspace(0, 2 * np.pi, 50, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    annotations = [
        {
            "id": index,
            "image_id": index % len(images),
            "category_id": index % 80,
            "bbox": [10, 10, 60, 60],
            "iscrowd": 0,
            "segmentation": [
                (40 + circle * rng.uniform(20, 30, (50, 1))).round(2).ravel().tolist()
            ],
        }
        for index in range(scale_count(125_000))
    ]
    categories = [{"id": index, "name": f"class {index}"} for index in range(80)]
    path = directory / "annotations.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    rows = [
        measure_command("info", "info", path),
        measure_command("info --sheet", "info", path, "--sheet", ROOT / "s.png"),
    ]
    print_table(f"A COCO file of {path.stat().st_size / 1e6:.0f} MB", rows, COST_COLUMNS)
    path.unlink()


def bind_method(benchmark, method):
    """Bind `method`, and append it to the name of the benchmark."""
    bound = partial(benchmark, method)
    bound.__name__ = f"{benchmark.__name__}_{method}"
    return bound


if __name__ == "__main__":
    by_method = [
        bind_method(p, m)
        for p in (
            benchmark_million,
            benchmark_commands,
            benchmark_calls,
            benchmark_files,
            benchmark_classes,
        )
        for m in METHODS
    ]
    with TEMP_DIRECTORY:
        run_benchmarks(
            [
                benchmark_photos,
                benchmark_cores,
                benchmark_processes,
                benchmark_growth,
                *by_method,
                benchmark_coco,
            ]
        )
