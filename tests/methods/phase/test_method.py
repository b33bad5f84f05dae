"""The phase method: descriptors, feature maps, the classifier and accuracy."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from skimage import data

import sightword
from sightword import Example
from sightword.classifiers.calibration import make_grouped_folds
from sightword.methods import create_method
from sightword.methods.interface import Classifier
from sightword.methods.phase import PUBLISHED_SETTINGS
from sightword.methods.phase.descriptors import (
    CROP_SIZES,
    compute_crop_descriptor,
    compute_phase_image,
)

IMAGE = data.astronaut()
GRAY = cv2.cvtColor(IMAGE, cv2.COLOR_RGB2GRAY)
OBJECT_BOXES = {
    ("face", "upright"): (170, 60, 280, 190),
    ("face", "mirrored"): (170, 60, 280, 190),
    ("shuttle", None): (350, 10, 470, 270),
    ("badge", None): (125, 310, 215, 395),
}


def make_jittered_crop(class_view, rng):
    x0, y0, x1, y1 = OBJECT_BOXES[class_view] + rng.integers(-3, 4, 4)
    return IMAGE[y0:y1, x0:x1][:, :: -1 if class_view[1] == "mirrored" else 1].copy()


def make_examples(count=4):
    rng = np.random.default_rng(0)
    return [
        Example(make_jittered_crop(class_view, rng), *class_view)
        for class_view in OBJECT_BOXES
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def model():
    return sightword.train(make_examples(), "phase")


@pytest.mark.parametrize("settings", [{}, {"phase": "local", "alpha": 0.3, "K": 5}])
@pytest.mark.parametrize("count", [1, 4])
def test_name_jittered_crops_returns_class_and_view(settings, count):
    model, rng = (
        sightword.train(make_examples(count), "phase", **settings),
        np.random.default_rng(1),
    )
    for class_view in OBJECT_BOXES:
        prediction = model.name(make_jittered_crop(class_view, rng))
        assert (prediction.label, prediction.view) == class_view


def test_name_published_settings_recognizes_dimmed_images():
    model = sightword.train(make_examples(), "phase", **PUBLISHED_SETTINGS)
    assert model.info()["dimensions"] == 12
    for example in make_examples():
        prediction = model.name(example.image // 4 + 20)
        assert (prediction.label, prediction.view) == (example.label, example.view)


def test_name_deep_shadow_keeps_prediction_and_unknown_objects_are_rejected(model):
    for class_view in OBJECT_BOXES:
        pixels = make_jittered_crop(class_view, np.random.default_rng(1))
        pixels[:, : pixels.shape[1] // 2] //= 12
        prediction = model.name(pixels)
        assert (prediction.label, prediction.view) == class_view
    for other in (data.coffee(), data.chelsea(), np.full((40, 40, 3), 90, np.uint8)):
        assert model.name(other).label is None


def test_name_box_polygon_or_mask_ignores_background(model):
    polygon = [225, 60, 280, 90, 280, 170, 225, 190, 170, 170, 170, 90]
    mask = cv2.fillPoly(np.zeros_like(GRAY), [np.reshape(polygon, (-1, 2))], 1).astype(bool)
    for region in ({"box": OBJECT_BOXES["face", "upright"]}, {"polygon": polygon}, {"mask": mask}):
        prediction = model.name(IMAGE, **region)
        assert (prediction.label, prediction.view) == ("face", "upright")
    inverted_background = np.where(mask[..., None], IMAGE, 255 - IMAGE)
    expected = model.name(IMAGE, mask=mask).similarity
    assert model.name(inverted_background, mask=mask).similarity == pytest.approx(
        expected, abs=0.02
    )


@pytest.mark.parametrize("variant", CROP_SIZES)
def test_train_uniform_and_tiny_images_learns_their_class(variant):
    blanks = [np.full((side, side, 3), 3 * side, np.uint8) for side in (1, 30, 50)]
    examples = [*make_examples(2), *(Example(blank, "empty") for blank in blanks)]
    model = sightword.train(examples, "phase", phase=variant)
    assert model.name(np.full((20, 70, 3), 200, np.uint8)).label == "empty"


def test_phase_image_global_variant_keeps_phase_with_unit_magnitude():
    gray = cv2.resize(GRAY, CROP_SIZES["global"]).astype(np.float32)
    spectrum = np.fft.fft2(compute_phase_image(gray, "global")).ravel()[1:]
    assert np.allclose(spectrum, np.exp(1j * np.angle(np.fft.fft2(gray))).ravel()[1:], atol=1e-3)


def test_crop_descriptor_global_coefficients_match_phase_image_similarity():
    crops = [GRAY[100:164, x : x + 64].astype(np.float32) for x in (200, 201)]
    local_length = len(compute_crop_descriptor(crops[0], "local")) - 1
    coefficients = [compute_crop_descriptor(gray, "both")[local_length:-1] for gray in crops]
    images = [compute_phase_image(gray, "both").ravel() for gray in crops]

    def compute_cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    assert compute_cosine(*coefficients) == pytest.approx(compute_cosine(*images), abs=1e-5)


def test_feature_map_tile_interior_equals_full_image():
    encoder = create_method("phase", {}, 0).encoder
    patch_size, margin = encoder.geometry.patch_size, encoder.geometry.tile_margin
    full_map = encoder.add_context(encoder.compute_feature_map(GRAY))
    tile = encoder.add_context(
        encoder.compute_feature_map(
            GRAY[20 * patch_size : 70 * patch_size, 31 * patch_size : 90 * patch_size]
        )
    )
    assert (
        full_map.shape[:2] == (512 // patch_size, 512 // patch_size)
        and full_map.dtype == np.float32
    )
    inner = np.s_[margin:-margin, margin:-margin]
    assert np.allclose(tile[inner], full_map[20:70, 31:90][inner], atol=2e-3)
    assert np.isfinite(encoder.compute_feature_map(GRAY[:patch_size, :patch_size])).all()


def test_feature_map_lower_exposure_stays_correlated():
    encoder = create_method("phase", {}, 0).encoder
    bright, dim = (encoder.compute_feature_map(gray).ravel() for gray in (GRAY, GRAY // 3))
    assert np.corrcoef(bright, dim)[0, 1] > 0.95


def test_cross_validate_settings_reused_work_equals_separate_fits():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(5), [60, 40, 30, 12, 4])
    vectors = rng.normal(size=(5, 30))[labels] * 0.4 + rng.normal(size=(len(labels), 30))
    folds = make_grouped_folds(labels, np.arange(len(labels)), 2)
    candidates = [
        {"K": K, "d": d, "alpha": alpha, "equidistant": equidistant}
        for K in (3, 10)
        for d in (2, "auto", 8)
        for alpha in (0.05, 0.7, 1.0)
        for equidistant in (False, True)
    ]
    classifier = create_method("phase", {}, 0).classifier
    predictions = classifier.cross_validate_settings(vectors, labels, folds, candidates)
    assert np.array_equal(
        predictions,
        Classifier.cross_validate_settings(classifier, vectors, labels, folds, candidates),
    )
    assert len(np.unique(predictions, axis=0)) > 10


def test_candidate_settings_many_classes_cover_paper_grid_and_full_rank():
    candidates = create_method("phase", {}, 0).classifier.list_candidate_settings(40)
    assert sum(c.get("d", 99) <= 16 for c in candidates) == 180
    assert {"K": 55, "d": 39, "alpha": 0.7} in candidates


@pytest.mark.slow
def test_load_saved_model_predicts_identically_without_scipy(model, tmp_path):
    model.save(tmp_path / "m.sightword")
    cv2.imwrite(tmp_path / "photo.png", IMAGE[..., ::-1])
    script = (
        "import sys, sightword;"
        "print(sightword.load('m.sightword').name('photo.png', box=(170, 60, 280, 190)));"
        "assert not {'scipy', 'sklearn'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.strip() == repr(model.name(IMAGE, box=(170, 60, 280, 190)))


@pytest.mark.parametrize(
    ("name", "metric", "minimum"),
    [("views9", "f_measure", 0.94), ("yale-light", "accuracy_with_refusals", 0.91)],
)
def test_train_defaults_on_real_data_reach_minimum_score(shared_data, name, metric, minimum):
    model = sightword.train(shared_data / name / "train", "phase")
    assert sightword.evaluate(model, shared_data / name / "test").to_dict()[metric] >= minimum
