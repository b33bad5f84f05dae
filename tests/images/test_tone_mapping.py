"""One mapping for a model's life, which neither outliers nor exposure can blank."""

from itertools import permutations
from pathlib import Path

import cv2
import numpy as np
import pytest

import sightword
from sightword import Example
from sightword.images import Picture
from sightword.images.channels import ChannelConfig, measure_intensities
from sightword.images.intensity import ToneCurve, compute_extent
from sightword.images.tone_mapping import IntensityMapping
from sightword.methods import create_method
from sightword.storage.container import read_container, write_container

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "storage" / "fixtures"
SIDE = 96
SETTINGS = {"method": "words", "initial_words": 30}


def make_scene(seed, background=300, foreground=900, count=4):
    """Return float values of noisy discs, and their mask."""
    rng, mask = np.random.default_rng(seed), np.zeros((SIDE, SIDE), np.uint8)
    for center in rng.integers(12, SIDE - 12, (count, 2)).tolist():
        cv2.circle(mask, center, 10, 1, -1)
    return np.where(mask, foreground, background) + rng.normal(0, 12, mask.shape), mask > 0


def make_frame(seed, gain=1.0, **options):
    return np.rint(gain * make_scene(seed, **options)[0]).astype(np.uint16)


def add_frames(frames, mapping=None):
    mapping = mapping or IntensityMapping(keeps_8_bit=False)
    return mapping.add_images([measure_intensities(Picture(frame), None) for frame in frames])


def render(mapping, frame):
    (curve,) = mapping.select_curves(measure_intensities(Picture(frame), None))
    return Picture(frame).with_normalization(curve).pixels()[..., 0].astype(int)


def compute_disc_iou(model, frame, mask):
    result = model.segment(frame, refine=False)
    predicted = result.labels == result.classes.index("disc")
    return (predicted & mask).sum() / (predicted | mask).sum()


@pytest.fixture(scope="module")
def mapping():
    return add_frames(map(make_frame, range(3)))


@pytest.fixture(scope="module")
def disc_model():
    examples = []
    for seed in range(3):
        frame, mask = make_frame(seed), make_scene(seed)[1]
        examples += [Example(frame, "disc", mask=mask), Example(frame, "ground", mask=~mask)]
    return sightword.train(examples, **SETTINGS)


@pytest.mark.parametrize("gain", [1 / 16, 1 / 4, 1 / 2, 2, 4, 16, 64])
def test_segment_at_other_exposure_keeps_iou(disc_model, gain):
    assert compute_disc_iou(disc_model, make_frame(9, gain), make_scene(9)[1]) > 0.9


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: (4 * (values - 280) + 280).astype(np.uint16),  # the camera's offset stays
        lambda values: (values + 5000).astype(np.uint16),
        lambda values: (values / 65535).astype(np.float32),
        lambda values: values.astype(np.float32) * 1e6,
        lambda values: (values / 4).astype(np.uint8),
        lambda values: cv2.normalize(values, None, 0, 255, cv2.NORM_MINMAX).astype(np.uint8),
    ],
)
def test_select_curves_for_other_offset_or_units_gives_same_input(mapping, convert):
    difference = render(mapping, convert(make_scene(9)[0])) - render(mapping, make_frame(9))
    assert np.abs(difference).mean() < 6


@pytest.mark.parametrize("gain", [1, 4, 1 / 4])
def test_select_curves_for_empty_field_keeps_background_level(mapping, gain):
    expected = np.median(render(mapping, make_frame(9)))
    assert np.abs(render(mapping, make_frame(9, gain, count=0)) - expected).max() < 20


def test_select_curves_for_crop_padding_or_artifact_is_unchanged(mapping):
    frame, artifact = make_frame(9), make_frame(9)
    artifact[:20, :20] = 40000 + frame[:20, :20]
    for image in make_frame(9, background=900), np.pad(frame, 90), frame[:40, :40], artifact:
        assert mapping.select_curves(measure_intensities(Picture(image), None)) == mapping.curves


@pytest.mark.parametrize("level", [300, 29000])
@pytest.mark.parametrize("spot", [-250, 3000])
def test_select_curves_with_dark_or_bright_spot_keeps_level_of_surroundings(level, spot):
    mapping = add_frames([make_frame(0, background=level, count=0)])
    for seed in range(1, 6):
        frame = make_frame(seed, background=level, foreground=level + spot, count=1)
        expected = mapping.curves[0].to_uint8(frame)
        assert abs(np.median(render(mapping, frame)) - np.median(expected)) < 10


@pytest.mark.parametrize("channel_count", [1, 2, 3, 7])
@pytest.mark.parametrize("outlier", [65535, 4e4, 1e20, np.inf, -np.inf, np.nan, -9999, -3.4e38])
def test_add_images_with_outliers_in_every_channel_fits_same_curves(channel_count, outlier):
    bands = np.array([make_scene(seed)[0] for seed in range(channel_count)], np.float32)
    corrupted = bands.copy()
    corrupted[np.random.default_rng(0).random(bands.shape) < 0.01] = outlier
    corrupted[:, 40:44, 40:44] = corrupted[:, :, 7] = outlier
    channels = ChannelConfig(("",) * channel_count, tuple(range(channel_count)))
    expected, actual = (
        measure_intensities(sightword.open_planes(item, "CYX")[0], channels)
        for item in (bands, corrupted)
    )
    clean_mapping = IntensityMapping().add_images([expected])
    assert IntensityMapping().add_images([actual]).curves == clean_mapping.curves
    assert clean_mapping.select_curves(actual) == clean_mapping.curves


@pytest.mark.parametrize("shape", [(64, 64), (64, 64, 3), (400, 400), (900, 1100, 3)])
def test_pixels_without_model_ignore_hot_pixels_and_untagged_nodata(shape):
    values = np.random.default_rng(0).uniform(300, 900, shape).astype(np.float32)
    expected = Picture(values.copy()).pixels()
    values[:20], values[30, 30] = np.finfo(np.float32).min, 1e9
    assert np.array_equal(Picture(values).pixels()[31:], expected[31:])


def test_compute_extent_of_degenerate_images_is_finite():
    assert compute_extent(np.full((9, 9), np.nan)).is_empty
    assert compute_extent(np.full((1, 1), 7, np.uint16)).high == 7
    assert compute_extent(np.eye(50, dtype=np.uint16) * 700).high == 700


def test_add_images_with_one_corrupt_image_keeps_contrast_of_others():
    frames = [make_frame(0), make_frame(1), make_frame(2, foreground=60000)]
    assert np.ptp(render(add_frames(frames), frames[0])) > 30


@pytest.mark.parametrize("gains", [*permutations([1 / 4, 1, 4]), (1 / 4, 64), (64, 1 / 4)])
def test_add_images_in_any_order_keeps_earlier_input_and_orders_brightness(gains):
    mapping, inputs = None, {}
    for gain in gains:
        mapping = add_frames([make_frame(seed, gain) for seed in range(2)], mapping)
        inputs[gain] = render(mapping, make_frame(0, gain))
        assert np.ptp(inputs[gain]) >= 10
    assert all(np.array_equal(render(mapping, make_frame(0, g)), inputs[g]) for g in gains)
    assert np.diff([inputs[gain].mean() for gain in sorted(gains)]).min() > 5


@pytest.mark.parametrize("order", [("dim", "bright"), ("bright", "dim"), None])
@pytest.mark.parametrize("method", ["words", "deep"])
def test_name_of_dim_and_bright_classes_in_any_order_is_correct(train_model, method, order):
    gains = {"dim": 1, "bright": 4}
    data = {name: [make_frame(seed, gain) for seed in range(3)] for name, gain in gains.items()}
    if order:
        model = train_model({order[0]: data[order[0]]}, method).teach({order[1]: data[order[1]]})
    else:
        model = train_model(data, method)
    for name, gain in gains.items():
        assert [model.name(make_frame(s, gain), threshold=0).label for s in (8, 9)] == [name] * 2


def test_incremental_trainer_with_brighter_class_equals_training_at_once():
    trainer = sightword.IncrementalTrainer(create_method("phase", {}, 0))
    examples = [Example(make_frame(seed, gain), str(gain)) for gain in (1, 4) for seed in (0, 1)]
    trainer.fit(examples[:2])
    assert trainer.fit(examples).fingerprint == sightword.train(examples, "phase").fingerprint


def test_load_restores_curves_and_exposures(tmp_path):
    model = sightword.train({"a": [make_frame(0)], "b": [make_frame(1, 2)]}, "phase")
    model.save(tmp_path / "model")
    loaded, frame = sightword.load(tmp_path / "model"), make_frame(9, 16)
    assert np.array_equal(loaded.open_image(frame).pixels(), model.open_image(frame).pixels())
    metadata, _ = read_container(tmp_path / "model")
    assert metadata["intensity"]["curves"] == [[0, 2048, 0, 64]]


def test_load_of_format_3_ranges_keeps_linear_input_and_learns_brighter_class(tmp_path):
    path = tmp_path / "model"
    metadata, groups = read_container(FIXTURE_DIRECTORY / "format-3-phase.sightword")
    write_container(path, metadata | {"value_ranges": [[0, 255], [0, 1023]]}, groups)
    old = sightword.load(path)
    new = old.teach({"bright": [make_frame(0, 4)]})
    for gain, white in (0.2, 255), (1, 1023):
        frame = make_frame(9, gain)
        for model in old, new:
            actual = model.open_image(frame).pixels()[..., 0]
            assert np.abs(actual - frame * (255 / white)).max() <= 0.501
    assert np.ptp(old.open_image(make_frame(9, 4)).pixels()) > 100
    bright = new.open_image(make_frame(9, 4)).pixels()
    assert bright.min() > 180 and np.ptp(bright) > 20


def test_tone_curve_is_monotonic_and_linear_between_black_and_white():
    curve, values = ToneCurve(100, 227, 64, 64), np.r_[-np.inf, -3000:9000, np.inf]
    levels = curve.to_uint8(values).astype(int)
    assert np.diff(levels).min() == 0 and (levels[0], levels[-1]) == (0, 255)
    assert np.array_equal(curve.to_uint8(np.arange(100, 228)), np.arange(64, 192))
    assert curve.linear_range == (36, 291)
    counts = np.arange(2**17).astype(np.uint16)  # enough for the lookup table
    assert np.array_equal(curve.to_uint8(counts)[:9000], levels[3001:-1])
