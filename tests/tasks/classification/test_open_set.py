"""Rejection of unknown classes, on synthetic descriptors and on textures."""

import cv2
import numpy as np
import pytest
import scenes

import sightword
from sightword import Example
from sightword.classifiers.scoring import l2_normalize
from sightword.methods import create_method
from sightword.tasks.classification.metric import ClassViewMetric, apply_whitening, fit_whitening
from sightword.tasks.classification.radii import fit_rejection_radii

PRIORS = create_method("deep", {}, 0).classifier.priors


def compute_acceptance_rates(
    class_count, examples_per_class, background_weight=0.0, spreads=(0.45,)
):
    """Return the fractions of known and of similar unknown queries that lie within a radius."""
    rng = np.random.default_rng(class_count * examples_per_class)

    def sample_directions(count):
        return l2_normalize(rng.normal(size=(count, 64)))

    centers, background = sample_directions(class_count), sample_directions(1)
    similar_unknown = l2_normalize(centers + 1.8 * sample_directions(class_count))

    def sample_descriptors(centers, count):
        labels = np.arange(count) % class_count
        spread = np.resize(spreads, class_count)[labels] * rng.uniform(0.6, 1.4, count)
        objects = l2_normalize(centers[labels] + spread[:, None] * sample_directions(count))
        return l2_normalize(objects + background_weight * background).astype(np.float32), labels

    known, labels = sample_descriptors(centers, class_count * examples_per_class)
    head = fit_rejection_radii(
        known, labels, np.arange(class_count), np.arange(len(labels)), PRIORS
    )
    known = apply_whitening(known, head["whitening"])
    metric = ClassViewMetric(known, labels, head["mean_weight"])
    rates = []
    for queries, _ in (sample_descriptors(centers, 400), sample_descriptors(similar_unknown, 400)):
        queries = apply_whitening(queries, head["whitening"])
        distances = metric.compute_distances(
            metric.reduce_max(queries @ known.T), queries @ metric.means.T
        )
        rates.append((distances <= head["radii"]).any(axis=1).mean())
    return rates


@pytest.mark.parametrize("background_weight", [0, 5])
@pytest.mark.parametrize(
    ("class_count", "examples_per_class"), [(2, 5), (2, 1000), (200, 5), (20, 40)]
)
def test_rejection_radii_for_any_counts_and_background_reject_similar_unknowns(
    class_count, examples_per_class, background_weight
):
    known, similar_unknown = compute_acceptance_rates(
        class_count, examples_per_class, background_weight
    )
    assert known > 0.9
    assert similar_unknown < 0.1


def test_rejection_radii_with_unequal_variances_accept_both_classes():
    known, similar_unknown = compute_acceptance_rates(2, 200, spreads=(0.1, 0.7))
    assert known > 0.95
    assert similar_unknown < 0.2


def make_texture(seed, grid_size):
    rng = np.random.default_rng(seed)
    gray = cv2.resize(
        rng.random((grid_size, grid_size, 1)), (64, 64), interpolation=cv2.INTER_CUBIC
    )
    return (gray[..., None] * 150 + rng.uniform(0, 100, 3)).clip(0, 255).astype(np.uint8)


@pytest.mark.slow
def test_name_noise_and_stripes_returns_unknown(method):
    grid_sizes = {"fur": 32, "spots": 6}
    examples = [
        Example(make_texture(n + g, g), name) for name, g in grid_sizes.items() for n in range(5)
    ]
    model = sightword.train(examples, method)
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    stripes = np.tile(np.repeat(np.uint8([40, 220]), 4), (64, 8))
    for unknown_image in (noise, stripes):
        answer = model.name(unknown_image)
        assert answer.label is None
        assert answer.chance <= answer.familiarity < 0.5
    assert model.name(examples[0].image).familiarity == pytest.approx(1)


@pytest.mark.slow
def test_name_with_fixed_background_rejects_unknown_objects(backbone):
    background = cv2.resize(make_texture(0, 16), (224, 224))

    def make_image(shape, seed):
        pixels, rng = background.copy(), np.random.default_rng(seed)
        center = tuple((112 + rng.integers(-4, 5, 2)).tolist())
        cv2.drawMarker(pixels, center, (250, 250, 250), shape, 44, 5)
        return pixels

    shapes = {"cross": cv2.MARKER_CROSS, "square": cv2.MARKER_SQUARE}
    model = sightword.train(
        [
            Example(make_image(shape, seed), name)
            for name, shape in shapes.items()
            for seed in range(8)
        ]
    )
    is_correct = [
        model.name(make_image(s, n)).label == name for name, s in shapes.items() for n in (8, 9, 10)
    ]
    assert np.mean(is_correct) > 0.8
    assert model.name(background).label is None
    assert model.name(make_image(cv2.MARKER_TRIANGLE_UP, 0)).label is None


def test_whitening_at_full_rank_matches_regularized_inverse_scatter():
    rng, ids = np.random.default_rng(0), np.arange(12) % 3
    for dimension in (6, 40):  # the scatter matrix, and the Gram matrix
        descriptors = l2_normalize(rng.normal(size=(12, dimension))).astype(np.float32)
        residuals = descriptors - [descriptors[ids == i].mean(axis=0) for i in ids]
        scatter = residuals.T @ residuals
        floor = scatter.trace() * (1 / 9 + 0.01)
        expected = np.linalg.solve(scatter + floor * np.eye(dimension), descriptors.T).T
        actual = apply_whitening(descriptors, fit_whitening(descriptors, ids, 100))
        np.testing.assert_allclose(actual, l2_normalize(expected), atol=1e-3)


def test_rejection_radius_of_single_example_survives_second_example_of_other_class():
    cow, car, offset = np.eye(3, 8, dtype=np.float32)
    descriptors = l2_normalize(np.array([car, cow, cow + 0.3 * offset]))
    before, after = (
        fit_rejection_radii(descriptors[: len(ids)], ids, np.arange(2), np.arange(len(ids)), PRIORS)
        for ids in (np.array([0, 1]), np.array([0, 1, 1]))
    )
    assert after["radii"][0] == pytest.approx(before["radii"][0])
    assert after["radii"][1] < before["radii"][1]


def test_threshold_of_mask_model_applies_to_boxes_and_masks(trained_model):
    model, (pixels, objects) = trained_model("words", "masks"), scenes.make_scene(60)
    assert model.get_open_set_classifier(for_boxes=True).threshold == model.threshold
    assert model.info()["threshold"] == model.threshold
    for region in ({"box": objects[0][1]}, {"mask": objects[0][2]}, {"box": (0, 0, 9, 9)}):
        assert model.name(pixels, **region) == model.name(
            pixels, **region, threshold=model.threshold
        )


def test_evaluate_boxes_with_format_3_model_reports_applied_threshold(model_fixture_directory):
    model = sightword.load(model_fixture_directory / "format-3-words.sightword")
    dataset = scenes.make_mask_dataset([60], ["disc", "cross"])
    threshold = sightword.evaluate(model, dataset, boxes=True).to_dict()["threshold"]
    assert threshold != pytest.approx(model.threshold)
    answer = model.name(scenes.make_scene(60)[0], box=(0, 0, 90, 90))
    odds = answer.familiarity / (1 - answer.familiarity)
    assert odds == pytest.approx(((1 - threshold) / (1 - answer.similarity)) ** 3, rel=1e-2)
