"""Exported ONNX files against their source models.

python benchmarks/exporting.py [agreement]
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from common import DATA_DIRECTORY, format_percent, print_table, run_benchmarks, train_cached

import sightword
from sightword.runtime.onnx_session import create_session
from sightword.runtime.parallel import get_thread_count

# The training dataset, the test dataset, and the number of test images.
DATASETS = (
    ("msrc9", "msrc9", 60),
    ("msrc9/strokes", "msrc9", 30),
    ("cracks", "cracks", 10),
    ("eth80", "eth80", 300),
)


def compare_predictions(model, images, names_only):
    with tempfile.TemporaryDirectory() as directory:
        model.export(path := Path(directory, "model.onnx"), names_only)
        session = create_session(path, get_thread_count())
    output_names = [output.name for output in session.get_outputs()]
    label_matches, rejection_matches, pixel_matches, minority_matches, seconds = [], [], [], [], []
    for image in images:
        start = time.perf_counter()
        outputs = dict(zip(output_names, session.run(None, {"image": image}), strict=True))
        seconds.append(time.perf_counter() - start)
        prediction = model.name(image)
        label_matches.append(
            outputs["classes"][outputs["probabilities"].argmax()] == prediction.ranking[0].label
        )
        rejection_matches.append((outputs["label"] < 0) == (prediction.label is None))
        if not names_only:
            result = model.segment(image)
            actual = outputs["classes"][outputs["labels"]]
            expected = np.array(result.classes)[result.labels]
            majority_class = result.classes[np.bincount(result.labels.ravel()).argmax()]
            pixel_matches.append((actual == expected).ravel())
            minority_matches.append(
                (actual == expected)[(actual != majority_class) | (expected != majority_class)]
            )
    percentages = [
        format_percent(np.hstack(matches).mean()) if matches else ""
        for matches in (label_matches, rejection_matches, pixel_matches, minority_matches)
    ]
    return *percentages, f"{np.median(seconds):.2f} s"


def benchmark_agreement():
    rows = []
    for train_name, test_name, count in DATASETS:
        model = train_cached(train_name, "deep")
        samples = sightword.read_dataset(DATA_DIRECTORY / test_name, "test").samples
        images = [sample.open()[0].pixels() for sample in samples[:: len(samples) // count][:count]]
        results = compare_predictions(model, images, names_only=train_name == "eth80")
        rows.append((train_name, len(images), *results))
    columns = ("Set", "Images", "Class ≥ 99%", "Unknown", "Pixels ≥ 97%", "Uncommon pixels", "Time")
    print_table("ONNX files: the share of answers that are their model's", rows, columns)


if __name__ == "__main__":
    run_benchmarks([benchmark_agreement])
