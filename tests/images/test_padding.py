import cv2
import numpy as np
import pytest
from skimage import data

from sightword.images import Picture
from sightword.images.padding import find_unpadded_box


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize(("before", "after"), [(40, 90), (0, 300), (25, 0)])
def test_find_unpadded_box_of_padded_photo_is_the_photo(fill, before, after):
    image = Picture(np.pad(data.coins(), (before, after), constant_values=fill))
    assert find_unpadded_box(image, 1000) == (before, before, before + 384, before + 303)


def test_find_unpadded_box_of_photo_or_objects_on_flat_background_is_none():
    blank = np.zeros((200, 200), np.uint8)
    disc = cv2.circle(blank.copy(), (100, 100), 80, 200, -1)
    small_square = np.pad(np.full((20, 20), 200, np.uint8), 90)
    for pixels in data.coins(), blank, disc, small_square:
        assert find_unpadded_box(Picture(pixels), 1000) is None


def test_crop_of_padded_photo_reads_as_the_photo():
    padded = Picture(np.pad(data.coins(), 40))
    cropped, expected = padded.crop(find_unpadded_box(padded, 1000)), Picture(data.coins())
    assert cropped.size == expected.size and cropped.cache_key != padded.cache_key
    window = (10, 20, 330, 260), (40, 30)
    assert np.array_equal(cropped.read(*window), expected.read(*window))
