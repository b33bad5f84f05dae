"""The reference SAM 2.1 tiny in `transformers`, at Sightword's input size.

python benchmarks/sam_peer.py writes the reference outputs for the tests in tests/sam.
"""

from pathlib import Path

import cv2
import numpy as np
import torch
from skimage import data
from transformers import Sam2Config, Sam2Model

from sightword.sam import INPUT_SIZE
from sightword.sam.predictor import SAM_WEIGHTS

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class ReferenceSam:
    """The `transformers` implementation, with the weights that Sightword pins."""

    def __init__(self):
        pinned = {"revision": SAM_WEIGHTS.revision, "token": False}
        config = Sam2Config.from_pretrained(SAM_WEIGHTS.repository, **pinned)
        config.prompt_encoder_config.image_size = INPUT_SIZE
        config.vision_config.backbone_feature_sizes = [
            [INPUT_SIZE // stride] * 2 for stride in (4, 8, 16)
        ]
        self.network = Sam2Model.from_pretrained(
            SAM_WEIGHTS.repository, config=config, **pinned
        ).eval()

    @torch.inference_mode()
    def encode(self, pixels):
        """Return the image embeddings of RGB `pixels`."""
        square = torch.tensor(cv2.resize(pixels, (INPUT_SIZE, INPUT_SIZE)))
        batch = ((square / 255 - MEAN) / STD).permute(2, 0, 1)[None]
        return self.network.get_image_embeddings(batch)

    @torch.inference_mode()
    def decode(self, embeddings, points=(), exclude=(), box=None):
        """Return the logits and predicted IoU of three masks. Coordinates are input pixels."""
        prompt = {}
        if points:
            prompt["input_points"] = torch.tensor([[[*points, *exclude]]]).float()
            prompt["input_labels"] = torch.tensor([[[1] * len(points) + [0] * len(exclude)]])
        if box:  # the network shifts coordinates to pixel centers, but these are box edges
            prompt["input_boxes"] = torch.tensor([[box]]).float() - 0.5
        output = self.network(image_embeddings=embeddings, **prompt)
        return output.pred_masks[0, 0], output.iou_scores[0, 0]

    def select(self, embeddings, point, size):
        """Return three masks of `size` for a click, by descending predicted IoU."""
        logits, predicted_ious = self.decode(
            embeddings, [(np.divide(point, size) * INPUT_SIZE).tolist()]
        )
        ordered = logits[predicted_ious.argsort(descending=True)][None]
        return (
            torch.nn.functional.interpolate(ordered, size[::-1], mode="bilinear")[0] > 0
        ).numpy()


if __name__ == "__main__":
    peer = ReferenceSam()
    embeddings = peer.encode(data.astronaut())
    prompts = {
        "click": {"points": [(220, 300)]},
        "box": {"box": (280, 345, 505, 512)},
        "both": {"points": [(225, 120)], "exclude": [(220, 300)], "box": (150, 15, 300, 220)},
    }
    arrays = {}
    for name, prompt in prompts.items():
        logits, predicted_ious = peer.decode(embeddings, **prompt)
        arrays[f"{name}_logits"] = logits.numpy()[:, ::3, ::3].astype(np.float16)
        arrays[f"{name}_qualities"] = predicted_ious.numpy()
    np.savez_compressed(Path(__file__).parents[1] / "tests/sam/transformers.npz", **arrays)
