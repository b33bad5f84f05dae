"""Segmenting from points and boxes, with SAM and with the GrabCut fallback."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import distance_transform_edt
from skimage import data

import sightword
from sightword.images import Picture
from sightword.runtime.errors import RegionError, UsageError
from sightword.sam import selection
from sightword.sam.predictor import predict_box_masks
from sightword.sam.selection import encode_ahead

slow = pytest.mark.slow


def compute_mask_iou(a, b):
    return (a & b).sum() / (a | b).sum()


def draw_discs(size, *circles):
    """Return discs of different colors on a gray texture, and the mask of each."""
    background = cv2.resize(data.gravel(), size) // 8 + 110
    pixels, masks = np.dstack([background] * 3), []
    for (x, y, radius), color in zip(circles, [(220, 40, 30), (20, 50, 210)], strict=False):
        mask = cv2.circle(np.zeros(size[::-1], np.uint8), (x, y), radius, 1, cv2.FILLED) > 0
        pixels[mask] = color
        masks.append(mask)
    return pixels, masks


@pytest.fixture(params=[pytest.param("network", marks=slow), "offline"])
def any_backend(request, monkeypatch):
    if request.param == "network":
        request.getfixturevalue("sam")
    else:
        monkeypatch.setattr(selection, "get_shared_sam", lambda: None)


@pytest.mark.parametrize(
    "prompt", [{"points": [(90, 110)]}, {"points": (90.7, 110.2)}, {"box": (35, 50, 150, 165)}]
)
def test_select_point_or_box_gives_object_mask(any_backend, prompt):
    pixels, (left, _) = draw_discs((400, 240), (90, 110, 50), (300, 120, 40))
    masks = sightword.select(pixels, **prompt)
    assert 1 <= len(masks) <= 3
    assert all(mask.dtype == bool and mask.shape == (240, 400) for mask in masks)
    assert compute_mask_iou(masks[0], left) > 0.9


def test_select_further_points_add_and_remove_parts(any_backend):
    pixels, (left, right) = draw_discs((400, 240), (150, 120, 50), (235, 120, 40))
    left &= ~right
    assert (
        compute_mask_iou(sightword.select(pixels, [(140, 120), (245, 120)])[0], left | right) > 0.9
    )
    assert (
        compute_mask_iou(sightword.select(pixels, [(140, 120)], exclude=[(245, 120)])[0], left)
        > 0.9
    )


@slow
@pytest.mark.parametrize("radius", [9, 40])
def test_select_small_object_in_large_image_is_segmented(any_backend, radius):
    pixels, (expected,) = draw_discs((4000, 3000), (2710, 640, radius))
    box = (2706 - radius, 636 - radius, 2715 + radius, 645 + radius)
    assert compute_mask_iou(sightword.select(pixels, [(2712, 641)])[0], expected) > 0.8
    assert compute_mask_iou(sightword.select(pixels, box=box)[0], expected) > 0.8


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (40, 50)])
def test_select_blank_or_tiny_image_mask_contains_point(any_backend, shape):
    for box in (None, (0, 0, *shape[::-1])):
        for mask in sightword.select(np.zeros(shape, np.uint8), [(0, 0)], box=box):
            assert mask.shape == shape and mask[0, 0]


def test_select_rotated_and_rewritten_file_uses_current_upright_pixels(any_backend, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for x in (80, 220):
        pixels, (expected,) = draw_discs((300, 200), (x, 70, 40))
        Image.fromarray(np.rot90(pixels)).save(tmp_path / "photo.jpg", exif=exif, predicted_iou=95)
        assert (
            compute_mask_iou(sightword.select(tmp_path / "photo.jpg", [(x, 70)])[0], expected) > 0.9
        )


@pytest.mark.parametrize(
    ("prompt", "error", "pattern"),
    [
        ({}, UsageError, "give a point"),
        ({"exclude": [(1, 1)]}, UsageError, "give a point"),
        ({"points": [(1, 1)], "exclude": [(1, 1)]}, UsageError, "1,1 is in both"),
        ({"points": [(1, 1)] * 1000}, UsageError, "at most 256 points, got 1,000"),
        ({"points": [(20, 35)]}, RegionError, "20,35 .* outside the 40×30"),
        ({"points": [(-1, 5)]}, RegionError, "outside"),
        ({"points": [(np.nan, 5)]}, RegionError, "outside"),
        ({"points": [(1, 2, 3)]}, RegionError, "pairs of numbers"),
        ({"points": "here"}, RegionError, "pairs of numbers"),
        ({"box": (9, 9, 2, 2)}, RegionError, "empty"),
    ],
)
def test_select_invalid_prompt_raises_before_loading_sam(monkeypatch, prompt, error, pattern):
    monkeypatch.setattr(selection, "get_shared_sam", pytest.fail)
    with pytest.raises(error, match=pattern):
        sightword.select(np.zeros((30, 40, 3), np.uint8), **prompt)


OFFLINE_SCRIPT = """
import sys, time, sightword
time.sleep = lambda seconds: None  # skips the backoff of the download client
from sightword.images import Picture
from sightword.sam.predictor import predict_box_masks
from skimage.data import coins
print(sightword.select(coins(), [(335, 45)])[0].sum(), flush=True)
sys.stdin.readline()
sightword.select(coins(), [(155, 50)])
image = Picture(coins())
print(predict_box_masks(image, [(0, 0, 9, 9)]), sightword.encode_ahead(image))
"""


@slow
def test_select_offline_warns_once_and_delays_the_next_attempt(tmp_path):
    calls = []

    def close_connections(server):
        with suppress(OSError):
            while True:
                connection, address = server.accept()
                calls.append(address)
                connection.close()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=close_connections, args=[server], daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "SIGHTWORD_CACHE": str(tmp_path),
            "SIGHTWORD_WEIGHTS": "",
            "no_proxy": "*",
        }
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(
            [sys.executable, "-c", OFFLINE_SCRIPT], env=environment, text=True, **pipes
        )
        area, attempt_count = int(process.stdout.readline()), len(calls)
        rest, log_output = process.communicate("\n")
    assert area == pytest.approx(np.pi * 29**2, rel=0.2)
    assert rest.split() == ["None", "False"]
    assert 0 < attempt_count == len(calls)
    assert len(log_output.splitlines()) == 1 and "SIGHTWORD_WEIGHTS" in log_output


@slow
def test_predict_box_masks_batched_or_threaded_gives_equal_results(sam):
    pixels, expected_masks = draw_discs((1600, 1000), (400, 500, 200), (1300, 300, 14))
    image = Picture(pixels)
    boxes = [(215, 290, 620, 680), (1284, 284, 1318, 316), (1590, 990, 1700, 1100)]
    batched = predict_box_masks(image, boxes)
    min_ious = 0.95, 0.8  # the small disc is only four logits wide
    for (region, predicted_iou), expected, min_iou in zip(
        batched, expected_masks, min_ious, strict=False
    ):
        assert (
            compute_mask_iou(region.rasterize((0, 0, *image.size)), expected) > min_iou
            and predicted_iou > 0.7
        )
    sam.clear_cache()
    with ThreadPoolExecutor(3) as pool:
        individual = list(pool.map(lambda box: predict_box_masks(image, [box])[0], boxes))
    assert [(r.digest, q) for r, q in individual] == [(r.digest, q) for r, q in batched]


@slow
def test_encode_ahead_later_prompts_skip_encoder(sam, monkeypatch):
    assert encode_ahead(Picture(data.coffee()))
    monkeypatch.setattr(sam._encoder, "run", pytest.fail)
    assert sightword.select(data.coffee(), [(290, 140)])[0][140, 290]
    assert len(predict_box_masks(Picture(data.coffee()), [(170, 15, 410, 300)])) == 1


@slow
def test_select_point_on_person_gives_entire_person(sam, shared_data):
    scores = []
    for sample in sightword.read_dataset(shared_data / "pedestrians/train").samples[::2]:
        image, annotations = sample.open()
        for annotation in annotations:
            expected = annotation.region.rasterize((0, 0, *image.size))
            y, x = np.unravel_index(distance_transform_edt(expected).argmax(), expected.shape)
            scores.append(compute_mask_iou(sightword.select(image.path, [(x, y)])[0], expected))
    assert np.mean(scores) > 0.8
