"""Held-out masks use the encoding that was inferred from the training masks."""

import numpy as np
import pytest
from datasets.data_files import (
    HEIGHT,
    WIDTH,
    read_boxes,
    write_file,
    write_image,
)

SQUARES = [(x, y, x + 6, y + 6) for x in range(2, 58, 10) for y in (4, 20, 36)]
SCRIBBLES = [(4, 10, 40, 12), (10, 30, 60, 32)]


@pytest.mark.parametrize(
    ("boxes", "label"), [(SQUARES, "object"), (SCRIBBLES, "1")], ids=["objects", "strokes"]
)
@pytest.mark.parametrize(
    ("template", "data"),
    [
        ("{split}/{role}", "."),
        ("{split}/{role}", "test"),
        ("{role}/{split}", "."),
        ("{role}/{split}", "masks/test"),
    ],
)
def test_encoding_held_out_mask_with_one_region_follows_training_masks(
    tmp_path, boxes, label, template, data
):
    for split, split_boxes in ("train", boxes), ("test", boxes[:1]):
        values = np.zeros((HEIGHT, WIDTH), np.uint8)
        for number, (x0, y0, x1, y1) in enumerate(split_boxes, 1):
            values[y0:y1, x0:x1] = number
        write_image(tmp_path / template.format(split=split, role="images") / f"{split}.png")
        write_file(tmp_path / template.format(split=split, role="masks") / f"{split}.png", values)
    assert read_boxes(tmp_path / data, "test") == [(label, boxes[0])]
