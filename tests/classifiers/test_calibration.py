"""Cross-validation folds and temperature scaling."""

import numpy as np
import pytest

from sightword.classifiers.calibration import (
    fit_inverse_temperature,
    make_exhaustive_folds,
    make_grouped_folds,
)


def test_inverse_temperature_known_factor_is_recovered():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(4000, 4))
    labels = (3 * scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    estimate = fit_inverse_temperature(
        labels, np.arange(4000), lambda folds: (scores[validation] for _, validation in folds), 1.0
    )
    assert estimate == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_grouped_folds_never_split_groups_and_train_on_every_class(seed):
    rng = np.random.default_rng(seed)
    labels = np.unique(rng.geometric(0.4, 60), return_inverse=True)[1]
    groups = rng.integers(0, 20, 60)
    folds = make_grouped_folds(labels, groups, 4)
    assert len(folds) == 4
    for train, validation in folds:
        assert set(labels[train]) == set(labels)
        assert not set(groups[train]) & set(groups[validation])


def test_exhaustive_folds_group_with_unique_class_validates_its_other_classes():
    labels, groups = np.array([0, 1, 2, 0, 1, 0, 1]), np.array([0, 0, 0, 1, 1, 2, 2])
    folds = [
        (train.tolist(), validation.tolist())
        for train, validation in make_exhaustive_folds(labels, groups, 3)
    ]
    assert ([3, 4, 5, 6], [0, 1]) in folds
    assert sorted(row for _, validation in folds for row in validation) == [0, 1, 3, 4, 5, 6]
