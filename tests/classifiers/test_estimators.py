"""The scikit-learn estimators, against scikit-learn's own."""

import numpy as np
import pytest
import scenes
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import sightword
from sightword.classifiers.logistic import fit_logistic_regression
from sightword.classifiers.scoring import compute_linear_scores, softmax

CLASSIFIERS = ["NearestNeighbours", "GaussianClassModels", "SoftmaxClassifier", "KernelClassifier"]


@pytest.mark.parametrize("name", [*CLASSIFIERS, "WordMerger"])
@pytest.mark.slow
def test_estimator_default_parameters_passes_scikit_learn_checks(name):
    check_estimator(getattr(sightword, name)(), on_skip=None)


@pytest.mark.parametrize("sample_count", [30, 400])
def test_logistic_regression_on_digits_reaches_scikit_learn_optimum(sample_count):
    X, y = (array[:sample_count] for array in load_digits(return_X_y=True))
    penalty = 1e-3
    reference = LogisticRegression(
        alpha=penalty * X.var(axis=0).sum() * sample_count, tol=1e-9, max_iter=9000
    )
    head = fit_logistic_regression(X, y, np.ones(sample_count), penalty)
    assert softmax(compute_linear_scores(head, X)) == pytest.approx(
        reference.fit(X, y).predict_proba(X), abs=0.01
    )


@pytest.mark.parametrize("k", [1, 3, 7])
def test_knn_predictions_equal_scikit_learn(k):
    rng = np.random.default_rng(k)
    X, y, queries = rng.random((80, 5)), rng.integers(0, 2, 80), rng.random((200, 5))
    expected = KNeighborsClassifier(k, metric="manhattan").fit(X, y).predict(queries)
    assert (sightword.NearestNeighbours(k).fit(X, y).predict(queries) == expected).all()


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_estimator_overlapping_classes_confidence_matches_accuracy(name):
    rng = np.random.default_rng(0)
    y = np.arange(2400) % 3
    X = rng.normal(size=(2400, 6)) + 1.8 * np.eye(6)[y]
    probabilities = getattr(sightword, name)().fit(X[:400], y[:400]).predict_proba(X[400:])
    accuracy = np.mean(probabilities.argmax(axis=1) == y[400:])
    assert 0.65 < accuracy == pytest.approx(probabilities.max(axis=1).mean(), abs=0.06)


@pytest.mark.slow
def test_estimator_pipeline_grid_search_classifies_images():
    examples = scenes.make_crop_examples(6)
    images, labels = (
        [example.image for example in examples],
        [example.label for example in examples],
    )
    pipeline = make_pipeline(
        sightword.VisualDictionary(30), sightword.WordMerger(), sightword.NearestNeighbours()
    )
    grid = {"wordmerger__n_words": [4, 12], "nearestneighbours__k": [1, 3]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(images, labels)
    pixels, objects = scenes.make_scene(9)
    shapes = [shape for shape, *_ in objects]
    assert search.best_score_ == 1
    assert search.predict([(pixels, mask) for *_, mask in objects]).tolist() == shapes
