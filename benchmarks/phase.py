"""Phase images and supervised LLE: Gill and Levine's experiment, their open questions, and speed.

python benchmarks/phase.py [paper lighting allowance tuned views segments occlusion speed
                            grid memory]
"""

import tempfile
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from common import (
    DATA_DIRECTORY,
    SIGHTWORD_COMMAND,
    fit_classifier,
    get_extractor,
    print_table,
    run_benchmarks,
    run_measured,
    time_interleaved,
)
from PIL import Image
from relighting import relight
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.neighbors import NearestCentroid

import sightword
from sightword.evaluation import metrics
from sightword.images.geometry import Region
from sightword.methods.phase import PUBLISHED_SETTINGS
from sightword.tasks.classification.training_data import index_class_views, stack_descriptors

VARIANTS = {"Published form": PUBLISHED_SETTINGS, "Defaults": {}}
# The paper's Table 1, in percent: recall, and 1 - precision. Its face images differ from ours.
TABLE_1 = {
    ("face", "left90"): (97.65, 1.19),
    ("face", "left45"): (93.53, 1.24),
    ("face", "front"): (93.53, 0),
    ("face", "right45"): (91.18, 3.13),
    ("face", "right90"): (96.47, 0.61),
    ("car", None): (93.82, 1.15),
    ("motorbike", None): (96.37, 4.56),
    ("airplane", None): (89.01, 3.04),
    ("background", None): (96.29, 14.79),
}
# Its Table 2: its own result; Fergus et al.; Dorkó and Schmid; Thureson and Carlsson.
TABLE_2 = {
    "car": (93.81, 88.5, "", ""),
    "airplane": (89.01, 90.2, 98.75, 89.2),
    "motorbike": (96.36, 92.5, 99.5, 94.9),
}


@cache
def read_crops(name, split):
    """Return each crop's pixels, (class, view) and file stem."""
    samples = sightword.read_dataset(DATA_DIRECTORY / name / split).samples
    opened = [sample.open() for sample in samples]
    return [(image.pixels(), (a.label, a.view), image.path.stem) for image, (a,) in opened]


def train_phase(name, **settings):
    return sightword.train(DATA_DIRECTORY / name / "train", "phase", **settings)


def compute_descriptors(model, images):
    describe, opened = get_extractor(model).compute_descriptors, map(model.open_image, images)
    return np.concatenate([describe(x, [Region.from_image_size(x.size)]) for x in opened])


def predict_class_views(model, descriptors):
    """Return each descriptor's nearest class view, without rejection, as in the paper."""
    return model.get_open_set_classifier().predict_probabilities(descriptors).argmax(axis=1)


def compute_confusion(model, name, transform=lambda pixels: pixels):
    images, targets, _ = zip(*read_crops(name, "test"), strict=True)
    predictions = predict_class_views(model, compute_descriptors(model, map(transform, images)))
    targets = [model.clusters.index(class_view) for class_view in targets]
    return metrics.confusion_matrix(targets, predictions, len(model.clusters))


def compute_f_measure(model, confusion):
    return metrics.f_measure(confusion, [label == "background" for label, _ in model.clusters])


def format_percent(fraction):
    return f"{100 * fraction:.1f}"


def benchmark_paper():
    models = [train_phase("views9", **settings) for settings in VARIANTS.values()]
    confusions = [compute_confusion(model, "views9") for model in models]
    get_index = models[0].clusters.index
    order = [get_index(class_view) for class_view in TABLE_1]
    names = [view or label for label, view in TABLE_1]
    for variant, confusion in zip(VARIANTS, confusions, strict=True):
        counts = confusion[np.ix_(order, order)]
        rows = [(name, *row) for name, row in zip(names, counts, strict=True)]
        print_table(f"views9, {variant.lower()}: confusion", rows, ("", *names))
    recalls = [metrics.recall(confusion) for confusion in confusions]
    false_discovery_rates = [1 - metrics.precision(confusion) for confusion in confusions]
    rows = [
        (
            name,
            *(
                f"{format_percent(r[i])} / {format_percent(w[i])}"
                for r, w in zip(recalls, false_discovery_rates, strict=True)
            ),
            "{:.1f} / {:.1f}".format(*published),
        )
        for name, i, published in zip(names, order, TABLE_1.values(), strict=True)
    ]
    scores = [
        format_percent(compute_f_measure(*pair)) for pair in zip(models, confusions, strict=True)
    ]
    rows.append(("F (target for the defaults: 94)", *scores, 95.4))
    print_table("Table 1: recall / 1 − precision", rows, ("", *VARIANTS, "Paper, on its own data"))
    print_table(
        "Table 2: recall, beside the paper's and the equal-error rates that it quotes",
        [
            (
                label,
                *(format_percent(recall[get_index((label, None))]) for recall in recalls),
                *quoted,
            )
            for label, quoted in TABLE_2.items()
        ],
        ("", *VARIANTS, "Paper", "Fergus", "Dorkó", "Thureson"),
    )


def benchmark_lighting():
    variants = {
        "Plain pixels": {"phase": "none"},
        "Published form, K 5, d 19": {**PUBLISHED_SETTINGS, "K": 5, "d": 19},
        **VARIANTS,
    }
    faces = [pixels for pixels, *_ in read_crops("yale-light", "test")]
    others = [
        pixels for pixels, (label, _), _ in read_crops("views9", "test")[::4] if label != "face"
    ]
    rows = []
    for variant, settings in variants.items():
        model = train_phase("yale-light", **settings)
        rejected = [
            np.mean([model.name(x).label is None for x in images]) for images in (faces, others)
        ]
        accuracy = metrics.accuracy(compute_confusion(model, "yale-light"))
        rows.append((variant, *map(format_percent, (accuracy, *rejected))))
    columns = ("", "Accuracy (target 91)", "Faces refused", "Other things refused")
    print_table("yale-light: taught in frontal light, tested beyond 50°", rows, columns)


def benchmark_allowance():
    """Measure the effect of relaxing the threshold for harsh light, on training splits only."""
    rng, model = np.random.default_rng(0), train_phase("yale-light")
    faces = [pixels for pixels, *_ in read_crops("yale-light", "train")]
    people = np.array([label for _, (label, _), _ in read_crops("yale-light", "train")])
    grays = [np.array(Image.fromarray(face[..., 0]).resize((64, 64)), np.float32) for face in faces]
    relit_images = [[relight(gray, rng).astype(np.uint8) for gray in grays] for _ in range(4)]
    relit_descriptors = np.stack(
        [compute_descriptors(model, images) for images in relit_images], axis=1
    )
    objects = [
        pixels for pixels, (label, _), _ in read_crops("views9", "train")[::8] if label != "face"
    ]
    original_descriptors = compute_descriptors(model, faces)
    unrelated = compute_descriptors(model, objects)
    trials = [
        (np.isin(people, rng.permutation(model.classes)[:count]), np.arange(len(faces)) % 3 == n)
        for count, n in product((2, 5, 10, 15), range(3))
    ]

    def measure_rates(is_known, is_validation):
        classifier = fit_classifier(
            model, [model.examples[n] for n in np.flatnonzero(is_known & ~is_validation)]
        )
        test_indices = np.flatnonzero(is_known & is_validation)
        is_correct = [
            classifier.predict(row).label == people[n]
            for n in test_indices
            for row in relit_descriptors[n]
        ]
        unknown = relit_descriptors[~is_known, 0], original_descriptors[~is_known], unrelated
        rejected = ([classifier.predict(row).label is None for row in rows] for rows in unknown)
        return [np.mean(flags) for flags in (is_correct, *rejected)]

    rows = [
        tuple(map(format_percent, np.mean([measure_rates(*trial) for trial in trials], axis=0)))
    ]
    columns = "Named", "Strangers refused", "In good light", "Other things"
    print_table("yale-light's training faces, under simulated light", rows, columns)


def benchmark_tuned():
    tuning = sightword.tune(DATA_DIRECTORY / "views9/train", "phase")
    test_f = compute_f_measure(tuning.model, compute_confusion(tuning.model, "views9"))
    rows = [
        ("Settings tried", len(tuning.trials), ""),
        ("Chosen", tuning.best.settings, ""),
        ("Cross-validated F, defaults", format_percent(tuning.default.f_measure), ""),
        ("Cross-validated F, chosen", format_percent(tuning.best.f_measure), ""),
        ("Best cross-validated F", format_percent(max(t.f_measure for t in tuning.trials)), ""),
        ("Test F", format_percent(test_f), "≥ 95.5"),
    ]
    print_table("views9 after tune", rows)


def get_azimuth_bin(file, count):
    """Return which of `count` azimuth bins an ETH-80 image is in, or None for a top view."""
    polar, azimuth = map(int, Path(file).stem.split("-")[-2:])
    return round(azimuth * count / 360 + 0.01) % count if polar > 60 else None


@cache
def encode_eth80(variant):
    model = train_phase("eth80", **VARIANTS[variant] | {"d": "auto"})
    return model, compute_descriptors(model, [pixels for pixels, *_ in read_crops("eth80", "test")])


def assign_view(example, view):
    return replace(example, annotation=replace(example.annotation, view=str(view)))


def benchmark_views():
    """Measure class accuracy with and without view labels."""
    labels = np.array([label for _, (label, _), _ in read_crops("eth80", "test")])
    results = {}
    for variant in VARIANTS:
        model, descriptors = encode_eth80(variant)
        examples = [assign_view(e, get_azimuth_bin(e.file, 8)) for e in model.examples]
        for title, classifier in (
            ("no views", model.get_open_set_classifier()),
            ("9 views", fit_classifier(model, examples)),
        ):
            predictions = [classifier.predict(descriptor, 0).label for descriptor in descriptors]
            results[f"{variant}, {title}"] = labels == predictions
    subsets = {**{label: labels == label for label in np.unique(labels)}, "All": slice(None)}
    rows = [
        (label, *(format_percent(is_correct[subset].mean()) for is_correct in results.values()))
        for label, subset in subsets.items()
    ]
    print_table("eth80: the class of unseen objects, from 41 viewpoints", rows, ("", *results))


def benchmark_segments():
    """Measure accuracy by the number of azimuth bins, on side views of asymmetric objects."""

    def get_view(label, file, count):
        return None if label in ("apple", "pear", "tomato") else get_azimuth_bin(file, count)

    rows = []
    for count, variant in product((1, 2, 4, 8, 16), VARIANTS):
        model, descriptors = encode_eth80(variant)
        labeled_views = [(e, get_view(e.label, e.file, count)) for e in model.examples]
        classifier = fit_classifier(
            model, [assign_view(e, view) for e, view in labeled_views if view is not None]
        )
        results = []
        for descriptor, (_, (label, _), file) in zip(
            descriptors, read_crops("eth80", "test"), strict=True
        ):
            if (true_view := get_view(label, file, count)) is not None:
                prediction = classifier.predict(descriptor, 0)
                error = (int(prediction.view) - true_view) % count
                results.append((prediction.label == label, error == 0, error in (0, 1, count - 1)))
        rows.append((count, variant, *map(format_percent, np.mean(results, axis=0))))
    print_table(
        "eth80: segments of azimuth", rows, ("Segments", "", "Class", "View", "View within one")
    )


def benchmark_occlusion():
    models = [train_phase("views9", **settings) for settings in VARIANTS.values()]
    occluder_images = [pixels for pixels, (label, _), _ in read_crops("eth80", "train")]

    def occlude(pixels, fraction, textured, rng):
        height, width = (round(side * fraction**0.5) for side in pixels.shape[:2])
        top, left = rng.integers(np.subtract(pixels.shape[:2], (height, width)) + 1)
        source = occluder_images[rng.integers(len(occluder_images))]
        occluder = Image.fromarray(source).resize((width, height))
        occluded = pixels.copy()
        occluded[top : top + height, left : left + width] = occluder if textured else 128
        return occluded

    def format_scores(model, fraction, textured):
        rng = np.random.default_rng(0)
        confusion = compute_confusion(
            model, "views9", lambda p: occlude(p, fraction, textured, rng)
        )
        scores = metrics.accuracy(confusion), compute_f_measure(model, confusion)
        return " / ".join(map(format_percent, scores))

    rows = [
        (
            f"{fraction:.0%}",
            *(format_scores(m, fraction, textured) for m, textured in product(models, (0, 1))),
        )
        for fraction in (0.1, 0.2, 0.3, 0.4, 0.5)
    ]
    columns = [
        f"{variant}, {occluder_type}"
        for variant, occluder_type in product(VARIANTS, ("grey", "another object"))
    ]
    print_table(
        "views9 behind a rectangle at a random place: accuracy / F", rows, ("Hidden", *columns)
    )


@cache
def encode_published():
    model = train_phase("views9", **PUBLISHED_SETTINGS)
    queries = compute_descriptors(model, [pixels for pixels, *_ in read_crops("views9", "test")])
    vectors, labels = stack_descriptors(model.examples)[0], index_class_views(model.examples)[1]
    return model, vectors, labels, queries


def benchmark_speed():
    _, vectors, class_view_ids, queries = encode_published()

    def make_pipeline_runner(embedder):
        def fit_and_predict():
            coordinates = embedder.fit_transform(vectors, class_view_ids)
            classifier = NearestCentroid().fit(coordinates, class_view_ids)
            return classifier.predict(embedder.transform(queries))

        return fit_and_predict

    our_runners = {
        f"SupervisedLLE, d {d}, α {alpha}": make_pipeline_runner(
            sightword.SupervisedLLE(55, d, alpha)
        )
        for d, alpha in ((12, 1), (8, 1), (12, 0))
    }
    peers = {
        f"scikit-learn, {solver}": make_pipeline_runner(
            LocallyLinearEmbedding(n_neighbors=55, n_components=12, eigen_solver=solver)
        )
        for solver in ("arpack", "dense")
    }
    seconds = time_interleaved(our_runners | peers, rounds=3, pause_seconds=0.2)
    peer = min(seconds[name] for name in peers)
    rows = [
        (name, f"{duration:.2f} s", f"{peer / duration:.1f}×") for name, duration in seconds.items()
    ]
    print_table("Fit and predict on views9 vectors, K 55", rows, ("", "Time", "Speed (target 4×)"))


def benchmark_grid():
    model, vectors, class_view_ids, queries = encode_published()
    points = product(range(15, 61, 5), range(6, 17, 2), (0.4, 0.7, 1.0))
    candidates = [{"K": count, "d": d, "alpha": alpha} for count, d, alpha in points]
    rows = np.concatenate([vectors, queries])
    labels = np.pad(class_view_ids, (0, len(queries)))
    fold = np.arange(len(vectors)), np.arange(len(vectors), len(rows))
    predictions = {}

    def run_shared():
        predictions["shared"] = model.classifier.cross_validate_settings(
            rows, labels, [fold], candidates
        )[:, fold[1]]

    def run_separate():
        predictions["separate"] = [
            classifier.compute_scores(classifier.fit(vectors, class_view_ids), queries).argmax(
                axis=1
            )
            for classifier in map(model.classifier.with_settings, candidates)
        ]

    seconds = time_interleaved(
        {"shared": run_shared, "separate": run_separate}, rounds=1, warm_up=False
    )
    rows = [
        ("One sweep", f"{seconds['shared']:.1f} s", ""),
        (f"{len(candidates)} separate fits", f"{seconds['separate']:.1f} s", ""),
        ("Speed", f"{seconds['separate'] / seconds['shared']:.1f}×", "≥ 10×"),
        (
            "Same predictions",
            f"{np.mean(predictions['shared'] == predictions['separate']):.3%}",
            "",
        ),
    ]
    print_table("The paper's grid", rows)


def benchmark_memory(count=20_000):
    rng, sources, rows = np.random.default_rng(0), read_crops("views9", "train"), []
    with tempfile.TemporaryDirectory() as temporary:
        root, model = Path(temporary, "crops"), Path(temporary, "model.sightword")
        for index in range(count):
            pixels, (label, view), _ = sources[index * len(sources) // count]
            top, bottom, left, right = rng.integers(1, min(pixels.shape[:2]) // 6 + 2, 4)
            directory = root / label / (view or "")
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[top:-bottom, left:-right]).save(directory / f"{index}.jpg")
        for title, settings in (("Defaults", ()), ("K 55, d 12, α 0", ("K=55", "d=12", "alpha=0"))):
            options = [word for setting in settings for word in ("--set", setting)]
            command = (SIGHTWORD_COMMAND, "train", root, "-o", model, "--method", "phase", *options)
            seconds, megabytes = run_measured(*command)
            rows.append((title, f"{megabytes:.0f} MB, {seconds:.0f} s", "< 2000 MB"))
    print_table(f"Training on {count:,} crops", rows)


if __name__ == "__main__":
    run_benchmarks(
        [
            benchmark_paper,
            benchmark_lighting,
            benchmark_allowance,
            benchmark_tuned,
            benchmark_views,
            benchmark_segments,
            benchmark_occlusion,
            benchmark_speed,
            benchmark_grid,
            benchmark_memory,
        ]
    )
