"""Counts from five exemplars an image and from points, with floors near the published figures."""

from dataclasses import replace

import numpy as np
import pytest

import sightword


def keep_random_annotations(dataset, count, seed):
    """Keep `count` annotations of each image. As in a COCO file, nothing marks it as partial."""
    rng, samples = np.random.default_rng(seed), []
    for sample in dataset.samples:
        _, annotations = sample.open()
        kept = [annotations[index] for index in rng.choice(len(annotations), count, replace=False)]
        samples.append(replace(sample, annotate=lambda _, kept=kept: kept))
    return replace(dataset, samples=samples)


@pytest.mark.parametrize(
    ("name", "exemplar_count", "min_f1", "max_count_error"),
    [
        ("nuclei", 5, 0.92, 0.07),
        ("trees", 5, 0.58, 0.6),
        ("marrow", None, 0.87, 0.09),
        ("marrow", 5, 0.83, 0.31),
    ],
)
def test_counts_from_exemplars_or_points_reach_floors(
    shared_data, backbone, name, exemplar_count, min_f1, max_count_error
):
    train, test = (sightword.read_dataset(shared_data / name / part) for part in ("train", "test"))
    if exemplar_count:
        train = keep_random_annotations(train, exemplar_count, seed=100)
    model = sightword.train(train)
    assert model.annotation_counts["partial"] == (3 if exemplar_count else 0)
    result = sightword.evaluate(model, test, "detect").to_dict()
    assert result["f1"] >= min_f1
    assert result["count_error"] <= max_count_error
