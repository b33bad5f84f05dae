"""Videos and z-stacks: throughput, memory and object counts.

python benchmarks/planes.py [BENCHMARK...]
"""

import shutil
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import tifffile
from common import (
    DATA_DIRECTORY,
    SIGHTWORD_COMMAND,
    format_percent,
    print_table,
    run_benchmarks,
    run_measured,
    time_interleaved,
    train_cached,
)
from volumes import TISSUES, generate_volume, train_on_three_slices

import sightword
from sightword.images.io.video import write_video
from sightword.runtime.parallel import ordered_map, single_threaded_blas

TEMP_DIRECTORY = tempfile.TemporaryDirectory(prefix="sightword-benchmark-")
ROOT = Path(TEMP_DIRECTORY.name)
VIDEO_PATH = DATA_DIRECTORY / "stacks/people.mp4"


def write_clip(count):
    """Write the first `count` frames of `people.mp4` as a new video, and return its path."""
    if not (path := ROOT / f"{count}.mp4").exists():
        frames = islice(sightword.open_planes(VIDEO_PATH), count)
        write_video(path, ((frame.pixels(), frame.time) for frame in frames), 0.1)
    return path


def benchmark_speed():
    """Time a batch on a video against the same model on frames in memory."""
    people, rows = train_cached("pedestrians/train", "deep"), []
    # A model trained on entire frames is the fastest, so decoding has its largest effect.
    empty, _, occupied = (
        f.pixels() for f in islice(sightword.open_planes(VIDEO_PATH).every(50), 3)
    )
    frame_classifier = sightword.train([(empty, "empty"), (occupied, "occupied")])
    for task, model, count in (
        ("name", frame_classifier, 300),
        ("segment", people, 40),
        ("detect", people, 20),
    ):
        path = write_clip(count)
        frames = [frame.pixels() for frame in sightword.open_planes(path)]

        def predict_arrays(task=task, model=model, frames=frames):
            with single_threaded_blas():
                for _ in ordered_map(
                    lambda f: getattr(model.with_private_cache(), task)(f), frames
                ):
                    pass

        def predict_video(task=task, model=model, path=path):
            batch = getattr(sightword, f"{task}_files")
            if task == "segment":
                summary = batch(model, path, ROOT / "masks", masks_only=True)
            else:
                summary = batch(model, path, ROOT / f"{task}.csv")
            assert not summary.failed

        seconds = time_interleaved({"memory": predict_arrays, "video": predict_video}, rounds=3)
        rates = f"{count / seconds['video']:.1f} against {count / seconds['memory']:.1f}"
        rows.append(
            (task, f"{format_percent(seconds['memory'] / seconds['video'])} ({rates})", "≥ 90%")
        )
    print_table("Frames a second from a video to an output file, against arrays in memory", rows)


def benchmark_memory():
    """Measure the peak memory for 300 planes against 30."""
    train_cached("msrc9/strokes", "deep").save(model := ROOT / "model.sightword")
    volume = generate_volume(TISSUES["loose"], 0)[0].repeat(3, 1).repeat(3, 2)

    def write_stack(count):
        slices = np.resize(volume, (count, *volume.shape[1:]))
        tifffile.imwrite(
            path := ROOT / f"{count}.tif", slices, imagej=True, metadata={"axes": "ZYX"}
        )
        return path

    rows, output_directory = [], ROOT / "out"
    for source_type, write_source in ("video", write_clip), ("stack", write_stack):
        for command, *options in (
            ("segment", "-o", output_directory),
            (
                "detect",
                "--labels",
                output_directory / "labels",
                "--draw",
                output_directory / "drawn",
                "--scale",
                0.5,
            ),
        ):
            peaks = []
            for count in 30, 300:
                peaks.append(
                    run_measured(SIGHTWORD_COMMAND, command, model, write_source(count), *options)[
                        1
                    ]
                )
                shutil.rmtree(output_directory)
            measured = f"{peaks[1] / peaks[0]:.2f}× ({peaks[1]:.0f} against {peaks[0]:.0f} MB)"
            rows.append((f"{command}, {source_type}", measured, "about 1×"))
    print_table("Peak memory for 300 planes, against 30", rows)


def benchmark_counting():
    """Measure the error of object counts in z-stacks."""

    def build_row(title, model, volumes):
        detected_count = sum(len(model.detect_volume(volume)) for volume, _ in volumes)
        true_count = sum(np.count_nonzero(np.unique(labels)) for _, labels in volumes)
        return (
            title,
            f"{detected_count / true_count - 1:+.0%} ({detected_count} of {true_count})",
            "within 15%",
        )

    rows = []
    for name, tissue in TISSUES.items():
        model = train_on_three_slices(*generate_volume(tissue, 0))
        rows.append(
            build_row(
                f"Generated: {name}", model, [generate_volume(tissue, seed) for seed in (1, 2)]
            )
        )
    real = [
        tifffile.imread(DATA_DIRECTORY / f"stacks/nuclei3d{suffix}.tif")
        for suffix in ("", "_labels")
    ]
    rows.append(build_row("nuclei3d", train_on_three_slices(*real), [real]))
    print_table("Objects in z-stacks, taught from three slices", rows)


if __name__ == "__main__":
    run_benchmarks([benchmark_speed, benchmark_memory, benchmark_counting])
