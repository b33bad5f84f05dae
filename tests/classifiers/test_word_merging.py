"""Word merging and Gaussian class models, which use the same Normal-Gamma model."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

import sightword
from sightword.classifiers.scoring import compute_gaussian_scores
from sightword.classifiers.word_merging import (
    PRIOR_RATE,
    PRIOR_SHAPE,
    PRIOR_STRENGTH,
    compute_evidence_constant,
)


def compute_predictive(observations, strength=PRIOR_STRENGTH, shape=PRIOR_SHAPE, rate=PRIOR_RATE):
    """Return the Student-t posterior predictive, by updating the prior one value at a time."""
    mean = 0.0
    for value in observations:
        rate += strength * (value - mean) ** 2 / (2 * (strength + 1))
        mean, strength, shape = (
            (strength * mean + value) / (strength + 1),
            strength + 1,
            shape + 0.5,
        )
    return stats.t(2 * shape, mean, np.sqrt(rate * (strength + 1) / (shape * strength)))


def compute_log_evidence(values):
    """Return the log marginal likelihood of each column of `values` under the prior."""
    count = len(values)
    scatter = (values**2).sum(axis=0) - values.sum(axis=0) ** 2 / (PRIOR_STRENGTH + count)
    return compute_evidence_constant(count) - (PRIOR_SHAPE + count / 2) * np.log(
        PRIOR_RATE + scatter / 2
    )


def test_evidence_closed_form_equals_chain_of_predictives():
    values = np.random.default_rng(0).random(12)
    chain = sum(
        compute_predictive(values[:index]).logpdf(value) for index, value in enumerate(values)
    )
    assert compute_log_evidence(values[:, None])[0] == pytest.approx(chain)


def test_gaussian_scores_equal_student_t_log_densities():
    rng = np.random.default_rng(0)
    X, y, query = rng.random((9, 3)), np.array([0] * 8 + [1]), rng.random(3)
    model = sightword.GaussianClassModels(
        PRIOR_STRENGTH, PRIOR_SHAPE, PRIOR_RATE, decorrelate=False
    ).fit(X, y)
    expected = [
        sum(compute_predictive(X[y == c, j]).logpdf(query[j]) for j in range(3)) for c in (0, 1)
    ]
    assert compute_gaussian_scores(model.head_, query[None])[0] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(4))
def test_word_merger_greedy_search_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    y = np.arange(30) % 3
    X = np.array([rng.dirichlet(alpha) for alpha in rng.uniform(0.3, 4, (3, 14))[y]])

    def compute_score(words):
        roots = np.sqrt(np.column_stack([X[:, sorted(word)].sum(axis=1) for word in words]))
        return (
            sum(compute_log_evidence(roots[y == c]) for c in range(3)) - compute_log_evidence(roots)
        ).sum()

    merger = sightword.WordMerger().fit(X, y)
    words = {frozenset([index]) for index in range(14)}
    for score in merger.scores_:
        assert score == pytest.approx(compute_score(words), abs=0.01)
        word_mapping = merger.compute_word_mapping(len(words))
        assert {
            frozenset(np.flatnonzero(word_mapping == word)) for word in set(word_mapping)
        } == words
        words = max(
            (words - {a, b} | {a | b} for a, b in combinations(words, 2)), key=compute_score
        )
    assert merger.n_words_ == 14 - merger.scores_.argmax()
    assert sightword.WordMerger(5).fit(X, y).transform(X).shape == (30, 5)
    assert sightword.WordMerger(min_words=13).fit(X, y).n_words_ >= 13
