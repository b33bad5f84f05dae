"""Zoom windows, and loading the shared predictor."""

from unittest.mock import Mock

import numpy as np

from sightword.images.geometry import get_box_size, intersect_boxes
from sightword.runtime.pretrained_weights import MissingWeightsError
from sightword.sam import predictor
from sightword.sam.predictor import compute_input_extent, select_zoom_window


def test_select_zoom_window_random_box_is_contained_and_large():
    rng = np.random.default_rng(0)
    for _ in range(500):
        size = tuple(int(side) for side in 10 ** rng.uniform(0, 4.3, 2))
        width, height = (int(side ** rng.random()) for side in size)
        x, y = (int(rng.integers(slack + 1)) for slack in (size[0] - width, size[1] - height))
        box = x, y, x + width, y + height
        window = select_zoom_window(size, box, 48)
        assert intersect_boxes(window, (0, 0, *size)) == window
        assert intersect_boxes(window, box) == box
        assert compute_input_extent(window, box) >= 40 or max(get_box_size(window)) < 330


def test_shared_sam_after_failure_is_retried_in_background(monkeypatch):
    network = object()
    monkeypatch.setattr(
        predictor, "SamPredictor", Mock(side_effect=[MissingWeightsError("503"), network])
    )
    monkeypatch.setattr(predictor, "FIRST_RETRY_DELAY_SECONDS", 0)
    loader = predictor._SamLoader()
    assert loader.get_sam() is None
    loader.get_sam()
    loader._retry_thread.join()
    assert loader.get_sam() is network
