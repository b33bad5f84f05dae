"""The deep method: accuracy from many and few examples, numerical fidelity, and speed.

python benchmarks/deep.py [accuracy few teaching methods fidelity speed openvino]
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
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
    print_table,
    run_benchmarks,
    run_measured,
    time_interleaved,
    train_cached,
    without_cache,
)
from unknown import encode_test_regions, fit_random_subset

import sightword
from sightword.classifiers.scoring import l2_normalize
from sightword.methods.deep.backbone import get_shared_backbone
from sightword.runtime.parallel import get_thread_count, mark_worker_thread

SEEDS = range(5)
IMAGE_PATH = DATA_DIRECTORY / "msrc21/test/images/10_12_s.jpg"


def benchmark_accuracy():
    msrc, eth = (
        evaluate_on(train_cached("msrc21", "deep"), "msrc21"),
        evaluate_on(train_cached("eth80", "deep"), "eth80"),
    )
    boxes = evaluate_on(train_cached("msrc21", "deep"), "msrc21", boxes=True)
    views = evaluate_on(train_cached("views9", "deep"), "views9")
    print_table(
        "deep: accuracy",
        [
            ("msrc21 regions", f"{100 * msrc['accuracy']:.2f}%", "≥ 99.5%"),
            ("msrc21 from bounding boxes", format_percent(boxes["accuracy"]), "≥ 95.5%"),
            ("views9 F", f"{100 * views['f_measure']:.2f}", "≥ 99.3"),
            ("eth80", format_percent(eth["accuracy"]), "≥ 92%"),
            ("calibration error, msrc21", f"{msrc['calibration_error']:.3f}", "≤ 0.05"),
            ("calibration error, eth80", f"{eth['calibration_error']:.3f}", "≤ 0.05"),
            (
                "refused: msrc21, views9, eth80",
                ", ".join(format_percent(r["refused"]) for r in (msrc, views, eth)),
                "",
            ),
        ],
    )


def benchmark_few():
    regions, rows = encode_test_regions(), []
    for count, target in ((5, "≥ 98.5%"), (1, "≥ 88%")):
        classifiers = [fit_random_subset(count, seed) for seed in SEEDS]
        is_correct = [
            classifier.predict(row, 0).label == label
            for classifier in classifiers
            for label, row in regions
        ]
        rows.append((f"{count} a class", format_percent(np.mean(is_correct)), target))
    print_table("deep: msrc21 from few examples, mean of five draws", rows)


def benchmark_teaching():
    dataset = sightword.read_dataset(DATA_DIRECTORY / "msrc21")
    full_model = train_cached("msrc21", "deep")
    first = filter_annotations(dataset, lambda _, a: a.label in full_model.classes[:14])
    rest = filter_annotations(dataset, lambda _, a: a.label in full_model.classes[14:])
    models = {
        "all at once": full_model,
        "14 classes, then 7 more": sightword.train(first).teach(rest),
    }
    rows = [
        (
            title,
            format_percent(evaluate_on(model, "msrc21")["accuracy"]),
            format_percent(evaluate_on(model, "msrc21", "segment")["mean_iou"]),
        )
        for title, model in models.items()
    ]
    print_table("deep: teaching msrc21 in two steps", rows, ("", "Regions", "mIoU"))


def benchmark_methods():
    dataset_names = ("msrc21", "eth80", "yale-light")
    rows = [
        (
            method,
            *(
                format_percent(
                    evaluate_on(train_cached(dataset_name, method), dataset_name)["accuracy"]
                )
                for dataset_name in dataset_names
            ),
        )
        for method in ("deep", "words", "phase")
    ]
    print_table("Naming accuracy with defaults", rows, ("Method", *dataset_names))


def benchmark_fidelity():
    image, rows = peers.read_image(IMAGE_PATH), []
    for size in ((224, 224), (322, 210), (140, 518)):
        pixels = cv2.resize(image, size)
        reference = peers.load_torch_backbone()(pixels)
        exact, quantized = (
            get_shared_backbone("dinov2-small", p, "").compute_tokens(pixels)
            for p in ("float32", "int8")
        )
        cosine = (l2_normalize(quantized) * l2_normalize(reference)).sum(axis=1).mean()
        difference = (
            f"float32 within {np.abs(exact - reference).max():.1e}; int8 cosine {cosine:.4f}"
        )
        rows.append((f"tokens at {size[0]}×{size[1]}", difference, ""))
    for task, key in (("name", "accuracy"), ("segment", "pixel_accuracy")):
        models = train_cached("msrc21", "deep", precision="float32"), train_cached("msrc21", "deep")
        exact, quantized = (100 * evaluate_on(model, "msrc21", task)[key] for model in models)
        rows.append((f"msrc21 {key}: float32, int8", f"{exact:.2f}, {quantized:.2f}", "cost ≤ 0.3"))
    print_table("deep: against transformers", rows)


def benchmark_speed():
    model, image = train_cached("msrc9", "deep"), peers.read_image(IMAGE_PATH)
    pixels = cv2.resize(image, (322, 210))
    encoding = time_interleaved(
        {
            "ours": lambda: get_extractor(model).encoder.encode(pixels),
            "float32": lambda: peers.load_torch_backbone()(pixels),
            "bfloat16": lambda: peers.load_torch_backbone("bfloat16")(pixels),
        },
        rounds=12,
        pause_seconds=0.05,
        calls_per_round=7,
    )
    regions = time_interleaved(
        {
            "first": without_cache(model, lambda: model.name(image, box=(40, 60, 220, 180))),
            "further": lambda: model.name(image, box=(100, 20, 300, 160)),
        },
        rounds=31,
    )
    with tempfile.TemporaryDirectory() as directory:
        train_cached("msrc21", "deep").save(Path(directory, "m"))
        commands = (
            (SIGHTWORD_COMMAND, "name", Path(directory, "m"), IMAGE_PATH),
            (sys.executable, "-c", peers.MINIMAL_SCRIPT, IMAGE_PATH),
        )
        our_cost, peer_cost = np.median(
            [[run_measured(*c) for c in commands] for _ in range(5)], axis=0
        )
    print_table(
        "deep: speed",
        [
            (
                "encode 345 tokens, transformers",
                format_speedup(encoding["float32"], encoding["ours"]),
                "≥ 4×",
            ),
            ("the same, in bf16", format_speedup(encoding["bfloat16"], encoding["ours"]), "≥ 2×"),
            ("a further region", format_speedup(regions["first"], regions["further"]), "≥ 20×"),
            (
                "cold sightword name, a minimal script",
                format_speedup(peer_cost[0], our_cost[0]),
                "≥ 5×",
            ),
            ("its peak memory", f"{our_cost[1]:.0f} MB", "< 400 MB"),
        ],
    )


def benchmark_openvino():
    """Compare with the fastest known peer, calibrated on images from the test domain."""
    paths = sorted((DATA_DIRECTORY / "msrc21/train/images").iterdir())[::23]
    scenes, squares = (
        peers.quantize_openvino_network(
            [cv2.resize(peers.read_image(path), size) for path in paths]
        )
        for size in ((322, 210), (224, 224))
    )
    models = {
        dataset_name: sightword.train(subsample_dataset(dataset_name))
        for dataset_name in ("views9", "eth80")
    }
    rows = time_against_openvino(scenes, squares, models, time.perf_counter)
    with ThreadPoolExecutor(1, initializer=mark_worker_thread) as one_core:
        rows += one_core.submit(
            time_against_openvino, scenes, squares, models, time.process_time
        ).result()
    print_table("deep: against OpenVINO with NNCF's int8", rows)

    backbones = (
        get_shared_backbone("dinov2-small", "int8", "").compute_tokens,
        get_shared_backbone("dinov2-small", "int8", "", "graph").compute_tokens,
        peers.compile_openvino_backbone(scenes, get_thread_count()),
    )
    exact, rows = get_shared_backbone("dinov2-small", "float32", "").compute_tokens, []
    for dataset_name in ("msrc21", "nuclei", "blood", "cracks", "steel", "tiles"):
        samples = sightword.read_dataset(DATA_DIRECTORY / dataset_name).samples[:3]
        images = [cv2.resize(sample.open()[0].pixels(), (322, 210)) for sample in samples]
        reference = l2_normalize(np.vstack([exact(image) for image in images]))
        outputs = (l2_normalize(np.vstack([run(image) for image in images])) for run in backbones)
        rows.append(
            (
                dataset_name,
                *(f"{(tokens * reference).sum(axis=1).mean():.4f}" for tokens in outputs),
            )
        )
    columns = ("Set", "Ours", "On ONNX Runtime", "OpenVINO")
    print_table("deep: mean cosine of int8 tokens to float32, to be ≥ 0.99", rows, columns)


def subsample_dataset(dataset_name):
    dataset = sightword.read_dataset(DATA_DIRECTORY / dataset_name)
    return replace(dataset, samples=dataset.samples[::10])


def time_against_openvino(scenes, squares, models, clock):
    """Time both on the calling thread's cores. The peer classifies its class token linearly."""
    scene_tokens, square_tokens = (
        peers.compile_openvino_backbone(n, get_thread_count()) for n in (scenes, squares)
    )
    pixels = cv2.resize(peers.read_image(IMAGE_PATH), (322, 210))
    encoder, weights = get_extractor(models["eth80"]).encoder, np.ones((384, 9), np.float32)
    comparisons = {
        "encode 345 tokens": (lambda: encoder.encode(pixels), lambda: scene_tokens(pixels), 1.1)
    }
    for dataset_name, model in models.items():
        crops = [
            sample.open()[0].pixels() for sample in subsample_dataset(dataset_name).samples[::20]
        ]
        comparisons[f"name {len(crops)} crops of {dataset_name}"] = (
            without_cache(model, lambda model=model, crops=crops: [model.name(c) for c in crops]),
            lambda crops=crops: [
                (square_tokens(cv2.resize(crop, (224, 224)))[0] @ weights).argmax()
                for crop in crops
            ],
            2,
        )
    rows = []
    for title, (run_ours, run_peer, target) in comparisons.items():
        times = time_interleaved(
            {"ours": run_ours, "peer": run_peer}, pause_seconds=0.05, calls_per_round=2, clock=clock
        )
        measured = format_speedup(times["peer"], times["ours"], digits=2)
        rows.append((f"{title}, threads: {get_thread_count()}", measured, f"≥ {target}×"))
    return rows


if __name__ == "__main__":
    run_benchmarks(
        [
            benchmark_accuracy,
            benchmark_few,
            benchmark_teaching,
            benchmark_methods,
            benchmark_fidelity,
            benchmark_speed,
            benchmark_openvino,
        ]
    )
