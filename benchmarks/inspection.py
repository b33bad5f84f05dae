"""Anomaly detection: accuracy, speed, and a large training set.

python benchmarks/inspection.py [accuracy few validation speed many]
"""

import tempfile
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import anomaly_sets
import cv2
import numpy as np
import peers
from common import (
    DATA_DIRECTORY,
    evaluate_on,
    format_percent,
    format_speedup,
    print_table,
    run_benchmarks,
    time_interleaved,
    train_cached,
)
from sklearn.metrics import roc_auc_score

import sightword

NORMAL_PATHS = sorted((DATA_DIRECTORY / "tiles/train/good").glob("*"))
REPORTED_SPLITS = {"solar": "test", "tire": "test", "tiles": "test", "juice": "val"}
PATCH_COUNT, PATCH_SIZE, LAYERS = 784, 14, (4, 6)  # of the baseline; they equal Sightword's


def measure_verdicts(model, samples, dataset):
    """Return the image AUROC, the fraction caught and the false positive rate on `samples`."""
    result = sightword.evaluate(model, replace(dataset, samples=samples), "inspect").to_dict()
    return "; ".join(format_percent(result[k]) for k in ("image_auroc", "caught", "false_alarms"))


def benchmark_accuracy():
    """Measure the verdicts from 40 normal images, and with five anomalous ones from `val`."""
    rows = []
    for name, split in REPORTED_SPLITS.items():
        dataset = sightword.read_dataset(DATA_DIRECTORY / name, split)
        paths = sorted(
            p for p in (DATA_DIRECTORY / name).glob("val/*/*") if p.parent.name != "good"
        )
        taught = paths[:: len(paths) // 5][:5]
        samples = [sample for sample in dataset.samples if Path(sample.image) not in taught]
        model = train_cached(name, "deep")
        supervised = model.teach([sightword.Example(path, path.parent.name) for path in taught])
        rows.append((name, *(measure_verdicts(m, samples, dataset) for m in (model, supervised))))
    print_table("inspect: AUROC; caught; false alarms", rows, ("Set", "40 good", "And 5 flawed"))


def benchmark_few():
    """Measure the same with five training images."""
    dataset, results = sightword.read_dataset(DATA_DIRECTORY / "tiles"), []
    for seed in range(3):
        indices = np.random.default_rng(seed).permutation(len(dataset.samples))[:5]
        model = sightword.train(replace(dataset, samples=[dataset.samples[n] for n in indices]))
        result = evaluate_on(model, "tiles", "inspect")
        results.append([result[key] for key in ("image_auroc", "caught", "false_alarms")])
    titles = "image AUROC", "flawed tiles caught", "good tiles flagged"
    rows = zip(
        titles, map(format_percent, np.mean(results, axis=0)), ("≥ 80%", "", "≤ 10%"), strict=True
    )
    print_table("inspect: tiles, from 5 good ones, mean of three draws", rows)


def compute_auroc_by_type(train_pairs, test_pairs, method="deep"):
    """Train on normal images, and return the image AUROC of each anomaly type."""
    model = sightword.train([sightword.Example(image, "good") for image, _ in train_pairs], method)
    normal_scores = [model.inspect(image).score for image, _ in test_pairs]
    is_anomalous = [False] * len(test_pairs) + [True] * len(test_pairs)
    return [
        roc_auc_score(
            is_anomalous,
            normal_scores
            + [model.inspect(anomalies[anomaly_type]).score for _, anomalies in test_pairs],
        )
        for anomaly_type in test_pairs[0][1]
    ]


def benchmark_validation():
    """Measure AUROC on sets made without any test split, so that it may guide settings."""
    rows = []
    for name, make in anomaly_sets.DATASET_FACTORIES.items():
        pairs = make()
        train_pairs, test_pairs = pairs[::2], pairs[1::2]
        aurocs = (
            np.mean(compute_auroc_by_type(subset, test_pairs))
            for subset in (train_pairs, train_pairs[:5])
        )
        rows.append((name, *map(format_percent, aurocs)))
    print_table(
        "inspect: image AUROC on training data", rows, ("Parts", "Half taught", "Five taught")
    )


def build_baseline():
    """Build a baseline with the same layers, whitening and memory bank size, on faiss."""
    import faiss
    import torch
    from transformers import AutoModel

    network = AutoModel.from_pretrained(peers.BACKBONE).eval()
    network.encoder.layer = network.encoder.layer[: max(LAYERS)]
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])

    def extract_patches(pixels):
        shape = np.array(pixels.shape[:2])
        rows, columns = (shape * np.sqrt(PATCH_COUNT / shape.prod())).round().astype(int).tolist()
        resized = torch.tensor(cv2.resize(pixels, (columns * PATCH_SIZE, rows * PATCH_SIZE)))
        batch = ((resized / 255 - mean) / std).permute(2, 0, 1)[None]
        with torch.inference_mode():
            states = network(batch, output_hidden_states=True).hidden_states
            feature_map = torch.hstack(
                [torch.nn.functional.normalize(states[n][0, 1:]) for n in LAYERS]
            )
            feature_map = feature_map.T.reshape(-1, rows, columns)
            feature_map = (feature_map + torch.nn.functional.avg_pool2d(feature_map, 3, 1, 1)) / 2
        return feature_map.flatten(1).T.contiguous().numpy(), (rows, columns)

    memory_bank = np.random.default_rng(0).permutation(
        np.vstack([extract_patches(peers.read_image(p))[0] for p in NORMAL_PATHS[:8]])
    )
    whitening = faiss.PCAMatrix(memory_bank.shape[1], memory_bank.shape[1], -0.5)
    whitening.train(memory_bank)
    index = faiss.IndexFlatL2(memory_bank.shape[1])
    index.add(whitening.apply(memory_bank[:4096]))

    def inspect(pixels):
        vectors, shape = extract_patches(pixels)
        distances = index.search(whitening.apply(vectors), 1)[0]
        return cv2.resize(distances.reshape(shape), pixels.shape[1::-1])

    return inspect


def benchmark_speed():
    """Time one image against the baseline on transformers and faiss."""
    model, peer, image = (
        train_cached("tiles", "deep"),
        build_baseline(),
        peers.read_image(NORMAL_PATHS[3]),
    )
    candidates = {"ours": lambda: model.inspect(image).heatmap, "peer": lambda: peer(image)}
    times = time_interleaved(candidates, rounds=8, pause_seconds=0.05, calls_per_round=3)
    print_table(
        "inspect: speed",
        [("a tile, transformers and faiss", format_speedup(times["peer"], times["ours"]), "≥ 2×")],
    )


def benchmark_many():
    """Train on 1,000 images: 25 random crops and gains of each of the 40 normal tiles."""
    rng = np.random.default_rng(0)

    def augment_image(pixels):
        top, left, bottom, right = rng.integers(1, 16, 4)
        augmented = pixels[top:-bottom, left:-right] * rng.uniform(0.8, 1.2)
        return sightword.Example(augmented.clip(0, 255).astype(np.uint8), "good")

    large = sightword.train(
        [augment_image(peers.read_image(path)) for path in islice(cycle(NORMAL_PATHS), 1000)]
    )
    small, image = train_cached("tiles", "deep"), peers.read_image(NORMAL_PATHS[3])
    with tempfile.TemporaryDirectory() as directory:
        large.save(path := Path(directory, "m"))
        megabytes = path.stat().st_size / 1e6
    times = time_interleaved({40: lambda: small.inspect(image), 1000: lambda: large.inspect(image)})
    rows = [
        ("the model file", f"{megabytes:.0f} MB", "< 100 MB"),
        ("time to ask, against 40 photos", f"{times[1000] / times[40]:.2f}×", "≤ 2×"),
    ]
    print_table("inspect: 1,000 good photos", rows)


if __name__ == "__main__":
    run_benchmarks(
        [benchmark_accuracy, benchmark_few, benchmark_validation, benchmark_speed, benchmark_many]
    )
