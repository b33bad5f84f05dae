"""The ONNX graphs against outputs of `transformers`, which benchmarks/sam_peer.py recorded."""

from pathlib import Path

import numpy as np
import pytest
from skimage import data

from sightword.images import Picture
from sightword.runtime import onnx_session
from sightword.sam.predictor import SamPredictor
from sightword.sam.prompts import Prompt

pytestmark = pytest.mark.slow
IMAGE_BOX = (0, 0, 512, 512)
PROMPTS = {
    "click": Prompt(np.array([(220, 300)])),
    "box": Prompt(box=(280, 345, 505, 512)),
    "both": Prompt(np.array([(225, 120)]), np.array([(220, 300)]), (150, 15, 300, 220)),
}


@pytest.fixture(scope="module")
def float32_sam(sam):
    return SamPredictor("float32")


def predict_with_reference(predictor, name):
    reference = np.load(Path(__file__).with_name("transformers.npz"))
    embedding = predictor.encode(Picture(data.astronaut()), IMAGE_BOX)
    logits, ious = predictor.decode(embedding, IMAGE_BOX, PROMPTS[name])
    actual = logits[1:, ::3, ::3], ious[1:]
    return actual, (reference[f"{name}_logits"].astype(float), reference[f"{name}_qualities"])


@pytest.mark.parametrize("name", PROMPTS)
def test_decode_float32_matches_transformers(float32_sam, name):
    actual, expected = predict_with_reference(float32_sam, name)
    assert actual[0] == pytest.approx(expected[0], abs=2e-3, rel=1e-3)  # they are stored as float16
    assert actual[1] == pytest.approx(expected[1], abs=1e-3)


@pytest.mark.parametrize("unsigned", [False, True], ids=["native", "as without VNNI"])
def test_decode_int8_gives_same_masks_as_transformers(sam, monkeypatch, unsigned):
    if unsigned:
        monkeypatch.setattr(onnx_session, "has_int8_saturation", lambda: True)
    predictor = SamPredictor()
    for name in PROMPTS:
        (logits, ious), (expected, expected_ious) = predict_with_reference(predictor, name)
        mask, expected_mask = (maps[expected_ious.argmax()] > 0 for maps in (logits, expected))
        assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > 0.9
        assert ious == pytest.approx(expected_ious, abs=0.1)


def test_decode_token_box_equals_crop_of_full_output(float32_sam):
    embedding = float32_sam.encode(Picture(data.astronaut()), IMAGE_BOX)
    full_logits, _ = float32_sam.decode(embedding, IMAGE_BOX, PROMPTS["box"])
    cropped_logits, _ = float32_sam.decode(
        embedding, IMAGE_BOX, PROMPTS["box"], token_box=(17, 21, 32, 30)
    )
    assert cropped_logits == pytest.approx(full_logits[:, 84:120, 68:128], abs=1e-3)
