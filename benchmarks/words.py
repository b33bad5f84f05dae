"""The visual dictionary: He and Wang's experiment, accuracy, shortcuts, speed and memory.

python benchmarks/words.py [paper accuracy shortcuts speed scale]
"""

import tempfile
from pathlib import Path

import numpy as np
import peers
from common import (
    DATA_DIRECTORY,
    SIGHTWORD_COMMAND,
    evaluate_on,
    filter_annotations,
    format_percent,
    format_speedup,
    get_extractor,
    make_mosaic,
    print_table,
    run_benchmarks,
    run_measured,
    time_interleaved,
    train_cached,
    without_cache,
)
from PIL import Image
from sklearn.metrics import pairwise_distances_argmin

import sightword

PAPER_CLASSES = ("building", "car", "face", "grass", "cow")
SEEDS = range(5)


def benchmark_paper():
    train, test = (
        filter_annotations(
            sightword.read_dataset(DATA_DIRECTORY / "msrc9", split),
            lambda _, a: a.label in PAPER_CLASSES,
        )
        for split in ("train", "test")
    )
    model = sightword.train(train, "words", initial_words=50, classifier="knn")
    variants = {
        f"50 words{merged}, k = {k}": model.with_settings(words=size, k=k)
        for size, merged in ((50, ""), (11, " merged to 11"))
        for k in (1, 3, 5)
    }
    rows = []
    for title, variant in {**variants, "Defaults": sightword.train(train, "words")}.items():
        result = sightword.evaluate(variant, test).to_dict()
        recalls = [result["classes"][name]["recall"] for name in PAPER_CLASSES]
        rows.append((title, *map(format_percent, [result["accuracy"], *recalls, min(recalls)])))
    rows.append(("He and Wang: 11 words, k = 1", *[""] * 6, "82.2%"))
    print_table(
        "The report's experiment on msrc9", rows, ("", "All", *PAPER_CLASSES, "Worst class")
    )


def benchmark_accuracy():
    def format_row(title, models, dataset_name, target, **options):
        scores = [evaluate_on(model, dataset_name, **options)["accuracy"] for model in models]
        first, low, high = map(format_percent, (scores[0], min(scores), max(scores)))
        spread = f"seed 0: {first}; {low} to {high}"
        return title, f"{format_percent(np.mean(scores))} ({spread})", target

    models = [train_cached("msrc9", "words", seed) for seed in SEEDS]
    others = {
        name: [m.with_settings(classifier=name) for m in models]
        for name in ("logistic", "knn", "gaussian")
    }
    print_table(
        "words: mean of five seeds",
        [
            format_row("msrc9 regions", models, "msrc9", "≥ 95%"),
            ("words kept", [model.info()["words"] for model in models], "≤ 250"),
            *(
                format_row(f"with {name}", variant_models, "msrc9", "≥ 92%")
                for name, variant_models in others.items()
            ),
            format_row("msrc9 from bounding boxes", models, "msrc9", "", boxes=True),
            format_row(
                "msrc21 regions", [train_cached("msrc21", "words", s) for s in SEEDS], "msrc21", ""
            ),
            (
                "msrc9 calibration error",
                f"{evaluate_on(models[0], 'msrc9')['calibration_error']:.3f}",
                "",
            ),
        ],
    )


def benchmark_shortcuts():
    """Measure the accuracy cost of subsampling and approximate search, with the same dictionary."""
    approximate, exact = [], []
    for seed in SEEDS:
        model = train_cached("msrc9", "words", seed)
        encoder, classifier = get_extractor(model).encoder, model.classifier
        state, labels, rows = encoder.state, {}, {}
        for split in ("train", "test"):
            labels[split], rows[split] = [], []
            for sample in sightword.read_dataset(DATA_DIRECTORY / "msrc9", split).samples:
                image, annotations = sample.open()
                responses = peers.compute_scipy_responses(image.pixels())
                points = (responses - state["mean"]) / state["deviation"]
                words = pairwise_distances_argmin(points, state["centres"])
                annotations = [a for a in annotations if split == "train" or a.region.area >= 100]
                labels[split] += [model.classes.index(a.label) for a in annotations]
                word_map, window = words.reshape(image.size[::-1]), (0, 0, *image.size)
                regions = [annotation.region for annotation in annotations]
                rows[split] += list(encoder.compute_descriptors(word_map, window, regions, False))
        head = classifier.fit(np.float32(rows["train"]), np.array(labels["train"]))
        scores = classifier.compute_scores(head, np.float32(rows["test"]))
        exact.append(np.mean(scores.argmax(axis=1) == labels["test"]))
        approximate.append(evaluate_on(model, "msrc9")["accuracy"])
    figures = f"{100 * np.mean(approximate):.2f} against {100 * np.mean(exact):.2f}"
    print_table(
        "words: shortcuts", [("msrc9, against every pixel and every word", figures, "cost ≤ 0.3")]
    )


def benchmark_speed():
    root = DATA_DIRECTORY / "msrc9"
    dataset = sightword.read_dataset(root)
    model, baseline = train_cached("msrc9", "words"), peers.BagOfWordsBaseline(dataset)
    image = peers.read_image(DATA_DIRECTORY / "msrc9/test/images/1_10_s.jpg")
    predict_with_faiss = baseline.build_faiss_predictor()
    classification = time_interleaved(
        {
            "ours": without_cache(model, lambda: model.name(image)),
            "scipy": lambda: baseline.predict(image),
            "faiss": lambda: predict_with_faiss(image),
        },
        rounds=31,
        pause_seconds=0.1,
    )
    with tempfile.TemporaryDirectory() as directory:
        training = time_interleaved(
            {
                "ours": lambda: sightword.train(root, "words").get_open_set_classifier(),
                "saved": lambda: sightword.train(root, "words").save(Path(directory, "m")),
                "scipy": lambda: peers.BagOfWordsBaseline(dataset),
            },
            rounds=3,
        )
    print_table(
        "words: speed",
        [
            (
                "name a 320×213 photo, SciPy + scikit-learn",
                format_speedup(classification["scipy"], classification["ours"]),
                "≥ 8×",
            ),
            (
                "the same, OpenCV + faiss",
                format_speedup(classification["faiss"], classification["ours"]),
                "≥ 2×",
            ),
            (
                "train on msrc9, SciPy + scikit-learn",
                format_speedup(training["scipy"], training["ours"]),
                "≥ 4×",
            ),
            (
                "with fitting segment and detect, and saving",
                format_speedup(training["scipy"], training["saved"]),
                "",
            ),
        ],
    )


def benchmark_scale():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        source, tenfold = DATA_DIRECTORY / "msrc9/train", directory / "tenfold"
        model, large_image = directory / "m.sightword", directory / "large.jpg"
        for subdirectory in ("images", "masks"):
            (tenfold / subdirectory).mkdir(parents=True)
            for path in (source / subdirectory).iterdir():
                for copy in range(10):  # cropped differently, to avoid duplicate detection
                    image = Image.open(path)
                    image.crop((copy, 0, *image.size)).save(
                        tenfold / subdirectory / f"{copy}{path.name}"
                    )
        (tenfold / "labelmap.txt").write_bytes((source / "labelmap.txt").read_bytes())
        make_mosaic(6000, 4000).save(large_image)
        commands = {
            "train on 1,200 photos": ("train", tenfold, "-o", model, "--method", "words"),
            "train on 120 photos": ("train", source, "-o", model, "--method", "words"),
            "name a 24-megapixel photo": ("name", model, large_image),
            "name a box in it": ("name", model, large_image, "--box", "900,900,1100,1050"),
        }
        costs = {
            title: run_measured(SIGHTWORD_COMMAND, *command) for title, command in commands.items()
        }
    rows = [
        (title, f"{seconds:.2f} s", f"{peak:.0f} MB") for title, (seconds, peak) in costs.items()
    ]
    print_table("words: cold commands", rows, ("Command", "Time", "Peak memory"))


if __name__ == "__main__":
    run_benchmarks(
        [benchmark_paper, benchmark_accuracy, benchmark_shortcuts, benchmark_speed, benchmark_scale]
    )
