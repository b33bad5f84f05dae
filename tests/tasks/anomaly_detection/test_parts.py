"""Inspection of a drawn part on a backdrop: framing, layout, areas, rotation and export."""

import cv2
import numpy as np
import pytest
import tifffile

import sightword
from sightword import Example
from sightword.images.geometry import resize
from sightword.methods.deep.method import EarlyLayerEncoder
from sightword.runtime.errors import ModelError
from sightword.runtime.onnx_session import create_session
from sightword.tasks.anomaly_detection.framing import frame_part

SIDE = 96
PART_BOX = (24, 20, 72, 76)
CODE_BOX = (0, 0, 96, 16)  # on the backdrop


def draw_part(seed, has_label=True, spot=None, degrees=0.0):
    """Draw a plate with stripes and a label, on a plain backdrop."""
    rng, image = np.random.default_rng(seed), np.full((SIDE, SIDE, 3), 40, np.uint8)
    x0, y0, x1, y1 = PART_BOX
    image[y0:y1, x0:x1] = 170
    image[y0:y1, x0 + 2 : x1 : 6] = 120
    if has_label:
        image[28:44, 34:62] = (230, 200, 40)
    if spot:
        cv2.circle(image, spot, 3, (0, 0, 0), -1)
    matrix = cv2.getRotationMatrix2D((47.5, 47.5), degrees + rng.normal(0, 1), 1)
    matrix[:, 2] += rng.normal(0, 0.7, 2)
    image = cv2.warpAffine(image, matrix, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE)
    return (image + rng.normal(0, 1.5, image.shape)).clip(0, 255).astype(np.uint8)


def add_code(image, seed):
    """Print a random pattern of random contrast in `CODE_BOX`."""
    rng, image = np.random.default_rng(seed), image.copy()
    image[2:10, 30:62] = np.kron(
        rng.integers(rng.integers(60, 256), size=(2, 8, 1)), np.ones((4, 4, 1))
    )
    return image


def train_parts(images, method="phase", **settings):
    return sightword.train([Example(image, "good") for image in images], method, **settings)


def frame_image(image):
    def read_pixels(height, width):
        return resize(image, (int(width), int(height)))

    shapes = np.float32([[12, 12], image.shape[:2]])
    return frame_part(read_pixels, *shapes, EarlyLayerEncoder.geometry)


@pytest.fixture(scope="module")
def part_model():
    return train_parts(map(draw_part, range(20)))


def test_frame_part_on_backdrop_enlarges_part_and_keeps_backdrop():
    image = draw_part(0)
    image[:6, :6] = 255
    pixels = frame_image(image).pixels
    assert (pixels[..., 0] > 100).mean() > 1.5 * (image[..., 0] > 100).mean()
    assert pixels[0, 0, 0] > 200
    assert pixels[..., 0].size == pytest.approx((12 * 14) ** 2, rel=0.35)


@pytest.mark.parametrize("noise", [0, 40])
def test_frame_part_on_surface_with_spot_only_resizes(noise):
    image = (
        (np.random.default_rng(0).normal(150, noise, (SIDE, SIDE, 3))).clip(0, 255).astype(np.uint8)
    )
    image[40:43, 40:43] = 0
    np.testing.assert_array_equal(frame_image(image).pixels, resize(image, (168, 168)))


def test_inspect_part_without_label_is_flagged_at_label(part_model):
    result = part_model.inspect(draw_part(50, has_label=False))
    y, x = np.unravel_index(result.heatmap.argmax(), result.heatmap.shape)
    assert result.flawed and 28 <= x < 68 and 22 <= y < 50


def test_inspect_new_normal_parts_are_flagged_at_requested_rate(part_model):
    flags = [part_model.inspect(draw_part(seed), 0.3).flawed for seed in range(100, 140)]
    assert np.mean(flags) == pytest.approx(0.3, abs=0.2)


def test_inspect_roi_ignores_anomaly_outside_and_finds_it_inside(part_model):
    image = draw_part(50, spot=(48, 66))
    assert part_model.inspect(image, roi=(20, 50, 76, 80)).flawed
    result = part_model.inspect(image, 0.01, roi=(0, 0, SIDE, 48))
    assert not result.flawed and not result.heatmap[56:].any()


def test_inspect_roi_without_variable_area_lowers_threshold():
    model = train_parts(add_code(draw_part(seed), seed) for seed in range(10))
    image = add_code(draw_part(50), 50)
    roi = 0, CODE_BOX[3], SIDE, SIDE
    assert model.inspect(image, roi=roi).threshold < model.inspect(image).threshold


def test_inspect_nodata_is_not_scored(part_model, tmp_path):
    image = draw_part(50).clip(1)
    image[80:, :20] = 0
    tifffile.imwrite(tmp_path / "part.tif", image, extratags=[(42113, "s", 0, "0")])
    assert part_model.inspect(image, 0.01).flawed
    assert not part_model.inspect(tmp_path / "part.tif", 0.01).flawed


def test_inspect_rotated_part_is_flagged_only_if_training_parts_were_not_rotated(part_model):
    model = train_parts(draw_part(seed, degrees=15 * seed) for seed in range(24))
    images = [draw_part(50 + index, degrees=40 + 67 * index) for index in range(5)]
    assert all(part_model.inspect(image).flawed for image in images)
    assert sum(model.inspect(image).flawed for image in images) <= 1


def test_info_reports_interval_and_too_few_images(part_model):
    enough, few = (
        m.info()["inspection"] for m in (part_model, train_parts(map(draw_part, range(3))))
    )
    assert (enough["has_enough_images"], few["has_enough_images"]) == (True, False)
    # The highest of three scores is exceeded by a fraction above x with probability (1 - x) ** 3.
    assert few["false_alarms_interval"][1] == pytest.approx(1 - 0.05 ** (1 / 3), abs=1e-3)


def test_inspect_catch_sets_threshold_from_held_out_anomalies(part_model):
    with pytest.raises(ModelError, match="labelled flaws"):
        part_model.inspect(draw_part(50), catch=0.9)
    images = [draw_part(60 + n, spot=(30 + 3 * n, 52 + n)) for n in range(14)]
    model = part_model.teach([Example(image, "flawed") for image in images[::2]])
    assert model.normal_classes == ["good"]
    assert all(model.inspect(image, catch=0.99).flawed for image in images[1::2])
    assert not all(model.inspect(image, catch=0.2).flawed for image in images[1::2])


def test_export_inspection_model_matches_inspect(backbone, tmp_path):
    model = train_parts(map(draw_part, range(2)), "deep", precision="float32")
    model.export(tmp_path / "part.onnx")
    session = create_session(tmp_path / "part.onnx", thread_count=1)
    for image, is_flawed in ((draw_part(0), False), (draw_part(50, has_label=False), True)):
        score, flawed, heatmap = session.run(["score", "flawed", "heatmap"], {"image": image})
        expected = model.inspect(image)
        assert flawed == expected.flawed == is_flawed
        assert score == pytest.approx(expected.score, rel=0.03)
        assert np.abs(heatmap - expected.heatmap).mean() < 0.02
