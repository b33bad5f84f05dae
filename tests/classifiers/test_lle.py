"""Supervised LLE against its published equations and scikit-learn."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_digits, make_swiss_roll
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from sightword import NearestMean, SupervisedLLE


def make_blobs(sizes, feature_count=6, center_std=1.0, seed=0):
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(sizes)), sizes)
    centers = center_std * rng.normal(size=(len(sizes), feature_count))
    return centers[y] + rng.normal(size=(len(y), feature_count)), y


def compute_reference_cost(X, y, K, alpha, reg=1e-3):
    """Return the matrix of equation 5, from equations 6 and 7 as published."""
    D = cdist(X, X, "sqeuclidean")
    D += alpha * D.max() * (y[:, None] != y)
    W = np.zeros_like(D)
    for i in range(len(X)):
        neighbors = np.argsort(D[i])[1 : K + 1]
        Q = (D[i, neighbors][:, None] + D[i, neighbors] - D[np.ix_(neighbors, neighbors)]) / 2
        w = np.linalg.solve(Q + reg * np.trace(Q) * np.eye(K), np.ones(K))
        W[i, neighbors] = w / w.sum()
    residual = np.eye(len(X)) - W
    return residual.T @ residual


@pytest.mark.parametrize(
    "estimator",
    [
        SupervisedLLE(),
        SupervisedLLE(5, 2, alpha=0),
        SupervisedLLE(5, 2, alpha=0.1),
        NearestMean(),
        NearestMean(equidistant=True),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_estimator_any_parameters_passes_scikit_learn_checks(estimator):
    check_estimator(estimator, on_skip=None)


@pytest.mark.parametrize("solver", ["dense", "banded", "lanczos"])
def test_lle_alpha_zero_matches_scikit_learn(solver, monkeypatch):
    X = make_blobs([400], 20)[0] if solver == "lanczos" else make_swiss_roll(400, random_state=0)[0]
    if solver != "dense":
        monkeypatch.setattr("sightword.classifiers.lle._MAX_DENSE_SOLVER_POINTS", 10)
    if solver == "lanczos":
        monkeypatch.setattr("sightword.classifiers.lle._MAX_BANDED_FACTOR_ELEMENTS", 0)
    queries = X[:50] + np.random.default_rng(0).normal(0, 0.1, X[:50].shape)
    actual = SupervisedLLE(12, 3, alpha=0).fit(X)
    expected = LocallyLinearEmbedding(n_neighbors=12, n_components=3, eigen_solver="dense").fit(X)
    embeddings = [
        np.vstack([model.embedding_, model.transform(queries)]) for model in (actual, expected)
    ]
    assert subspace_angles(*embeddings).max() < 1e-4


@pytest.mark.parametrize("alpha", [0, 0.01, 0.05, 0.4, 1])
@pytest.mark.parametrize("d", [1, 2, 7])
def test_lle_any_alpha_minimizes_published_cost(alpha, d):
    X, y = make_blobs([30, 45, 20])
    cost = compute_reference_cost(X, y, 8, alpha)
    Y = SupervisedLLE(8, d, alpha).fit_transform(X, y)
    assert Y.mean(axis=0) == pytest.approx(0, abs=1e-6)
    assert np.allclose(Y.T @ Y / len(Y), np.eye(d), atol=1e-6)
    min_cost = np.linalg.eigvalsh(cost)[1 : d + 1].sum()
    assert np.trace(Y.T @ cost @ Y) / len(Y) == pytest.approx(min_cost, abs=1e-9)


@pytest.mark.parametrize("alpha", [0.5, 1])
@pytest.mark.parametrize("d", [None, 9])
def test_lle_small_classes_and_duplicates_keep_their_labels(alpha, d):
    X, y = make_blobs([1, 3, 40, 6, 4], center_std=5)
    X[y == 3], X[y == 4] = X[y == 3][0], 0
    pipeline = make_pipeline(SupervisedLLE(15, d, alpha), NearestMean(equidistant=True)).fit(X, y)
    assert (pipeline.predict(X + 1e-3) == y).all()


def test_lle_identical_samples_give_finite_coordinates():
    lle = SupervisedLLE(3, 3, alpha=0.5).fit(np.zeros((8, 4)), [0, 1] * 4)
    assert np.isfinite(lle.transform(np.eye(4))).all()


def test_lle_too_few_dimensions_preserves_largest_separation():
    X, y = make_blobs([20, 20, 20])
    X[y == 1] += 50
    Y = SupervisedLLE(5, 1).fit_transform(X, y)[::20, 0]
    assert abs(Y[0] - Y[2]) < 0.1 * abs(Y[0] - Y[1])


def test_lle_transform_is_invariant_to_batch_offset_pickling_and_cache(monkeypatch):
    (X, y), (queries, _) = make_blobs([40, 40]), make_blobs([20], seed=1)
    lle = SupervisedLLE(10, 4, 0.05).fit(X, y)
    coordinates = lle.transform(queries)
    assert np.allclose(np.vstack([lle.transform([row]) for row in queries]), coordinates)
    assert np.array_equal(pickle.loads(pickle.dumps(lle)).transform(queries), coordinates)
    assert np.allclose(lle.fit(X + 1e6, y).transform(queries + 1e6), coordinates, atol=1e-5)
    monkeypatch.setattr("sightword.classifiers.lle._MAX_CACHED_POINTS", 0)
    assert np.allclose(lle.fit(X, y).transform(queries), coordinates)


@pytest.mark.slow
def test_lle_large_fit_allocates_no_square_matrix():
    X, y = make_blobs([4000, 4000], 30)
    tracemalloc.start()
    SupervisedLLE(10, 3, alpha=0.01).fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(X) ** 2 * 8 / 5


def test_lle_grid_search_on_digits_selects_supervision():
    X, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(SupervisedLLE(20), NearestMean())
    search = GridSearchCV(pipeline, {"supervisedlle__alpha": [0, 1]}, cv=3).fit(X[:600], y[:600])
    assert search.best_params_ == {"supervisedlle__alpha": 1}
    assert search.score(X[600:900], y[600:900]) > 0.9


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"alpha": 2}, "alpha"), ({"n_neighbors": 0}, "n_neighbors"), ({"n_components": 10}, "<= 9")],
)
def test_lle_invalid_parameter_raises_with_its_name(parameters, message):
    with pytest.raises(ValueError, match=message):
        SupervisedLLE(**parameters).fit(*make_blobs([5, 5]))


def test_nearest_mean_matches_scikit_learn_and_equidistant_equalizes_distances():
    (X, y), (queries, _) = make_blobs([50, 10, 5, 20]), make_blobs([200], seed=1)
    expected = NearestCentroid().fit(X, y)
    assert (NearestMean().fit(X, y).predict(queries) == expected.predict(queries)).all()
    distances = pdist(NearestMean(equidistant=True).fit(X, y).predict_proba(expected.centroids_))
    assert distances.min() == pytest.approx(distances.max())
