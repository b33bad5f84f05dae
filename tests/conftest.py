"""Fixtures that all tests share: pretrained networks, real datasets and cached trained models."""

import os
from functools import cache
from pathlib import Path

import pytest
import scenes

import sightword  # disables telemetry before any test imports onnxruntime

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# A test that uses one of these trains a real model, or starts another process.
SLOW_FIXTURES = {
    "backbone",
    "connect",
    "sam",
    "shared_data",
    "start_process",
    "train_model",
    "trained_model",
}


def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.browser)
        elif SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def skip_or_fail(reason):
    """Skip on a contributor's machine. In CI, fail, because nothing may be missing there."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def skip_outside_ci():
    return skip_or_fail


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        skip_or_fail("the real datasets are not in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def model_fixture_directory():
    """Model files that earlier releases saved, with their recorded predictions."""
    return Path(__file__).parent / "storage" / "fixtures"


@pytest.fixture(scope="session")
def backbone():
    from sightword.methods.deep.backbone import get_shared_backbone
    from sightword.runtime.pretrained_weights import MissingWeightsError

    try:
        return get_shared_backbone("dinov2-small", "int8", "")
    except MissingWeightsError as error:
        skip_or_fail(str(error))


@pytest.fixture(scope="session")
def sam():
    from sightword.sam.predictor import get_shared_sam

    return get_shared_sam() or skip_or_fail("the weights of SAM are unavailable")


@pytest.fixture(scope="session", params=["words", "phase", "deep"])
def method(request):
    if request.param == "deep":
        request.getfixturevalue("backbone")
    return request.param


@pytest.fixture(scope="session")
def train_model():
    """`sightword.train`, with a small dictionary that keeps `words` fast."""

    def train(data, method, **settings):
        defaults = {"initial_words": 200} if method == "words" else {}
        return sightword.train(data, method, **defaults, **settings)

    return train


@pytest.fixture(scope="session")
def trained_model(train_model):
    """Return the model of a method on one of `scenes.DATASET_FACTORIES`, trained only once."""
    return cache(lambda method, name: train_model(scenes.DATASET_FACTORIES[name](), method))
