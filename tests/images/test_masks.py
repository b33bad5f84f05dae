import io

import numpy as np
import pytest
from PIL import Image

from sightword.images import Picture, select_region
from sightword.images.geometry import Region
from sightword.runtime.errors import RegionError, UsageError

IMAGE = Picture(np.zeros((60, 80, 3), np.uint8), name="input.jpg")
DISK = np.hypot(*(np.indices((60, 80)) - [[[25]], [[45]]])) < 17
WHITE = DISK * np.uint8(255)


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def encode_indexed_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return encode_image(image)


JPEG = encode_image(Image.fromarray(WHITE), "JPEG", quality=70)
MASKS = {
    "bool": DISK,
    "lists": DISK.tolist(),
    "integers": DISK.astype(np.int64),
    "probabilities": DISK * 0.8 + 0.1,
    "PIL": Image.fromarray(DISK),
    "0 and 1": encode_image(Image.fromarray(DISK.astype(np.uint8))),
    "16-bit": encode_image(Image.fromarray(DISK.astype(np.uint16))),
    "dark blue": encode_image(Image.fromarray(DISK[..., None] * np.uint8([0, 0, 1]))),
    "palette": encode_indexed_image(DISK, [0, 0, 0, 128, 0, 0]),
    "palette, black last": encode_indexed_image(~DISK, [255, 255, 255, 0, 0, 0]),
    "palette without black": encode_indexed_image(DISK, [68, 1, 84, 253, 231, 36]),
    "alpha only": encode_image(Image.fromarray(np.dstack([0 * WHITE] * 3 + [WHITE]))),
    "opaque": np.dstack([WHITE] * 3 + [0 * WHITE + 255]),
    "JPEG": JPEG,
    "decoded JPEG": np.asarray(Image.open(io.BytesIO(JPEG)).convert("RGB")),
}


@pytest.mark.parametrize("mask_format", MASKS)
def test_select_region_any_mask_format_selects_same_pixels(mask_format):
    assert select_region(IMAGE, mask=MASKS[mask_format]).digest == Region.from_mask(DISK).digest


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        ({"mask": DISK[1:]}, "the mask is 80×59 but the image is 80×60"),
        ({"mask": 0 * WHITE}, "empty"),
        ({"box": (90, 0, 99, 9)}, "outside"),
        ({"polygon": [1, 1, 5, 5, 9, 9]}, "empty"),
    ],
)
def test_select_region_invalid_input_error_names_image(selection, cause):
    with pytest.raises(RegionError, match=f"input.jpg: .*{cause}"):
        select_region(IMAGE, **selection)


def test_select_region_box_and_mask_raises_usage_error():
    with pytest.raises(UsageError):
        select_region(IMAGE, box=(0, 0, 5, 5), mask=DISK)
