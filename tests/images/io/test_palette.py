"""Display LUTs, and palettes of real colors."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage import data

from sightword.images import Picture
from sightword.images.masks import read_mask

VALUES = np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8)
RAMP = np.arange(256, dtype=np.uint8)
LUTS = {
    "blue": RAMP[:, None] * np.array([0, 0, 1], np.uint8),
    "hot": cv2.applyColorMap(RAMP, cv2.COLORMAP_HOT).reshape(-1, 3),
    "spectrum": cv2.applyColorMap(RAMP, cv2.COLORMAP_HSV).reshape(-1, 3),
    "16 colors": cv2.applyColorMap(RAMP // 16 * 16, cv2.COLORMAP_JET).reshape(-1, 3),
    "hilo": np.array([(0, 0, 255), *[(n, n, n) for n in range(1, 255)], (255, 0, 0)], np.uint8),
}


def write_imagej(path, values, colors):
    tifffile.imwrite(path, values, imagej=True, colormap=colors.T.astype(np.uint16) << 8)
    return path


def assert_is_gray(path):
    image = Picture(path)
    assert image.layout.channels == 1 and np.array_equal(image.pixels(), np.dstack([VALUES] * 3))


@pytest.mark.parametrize("name", LUTS)
def test_imagej_lut_leaves_values_and_remains_in_mask(tmp_path, name):
    assert_is_gray(path := write_imagej(tmp_path / "a.tif", VALUES, LUTS[name]))
    mask = read_mask(path, Picture(path))
    assert np.array_equal(mask.values, VALUES) and np.array_equal(mask.palette, LUTS[name])


def test_imagej_inverted_lut_leaves_values(tmp_path):
    options = {"description": "ImageJ=1.54f\n", "metadata": None, "photometric": "miniswhite"}
    tifffile.imwrite(tmp_path / "a.tif", VALUES, **options)
    assert_is_gray(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["png", "bmp", "gif", "tif"])
def test_linear_ramp_in_any_format_leaves_values(tmp_path, suffix):
    image = Image.fromarray(VALUES)
    image.putpalette(LUTS["blue"].tobytes())
    image.save(tmp_path / f"a.{suffix}", optimize=False)
    assert_is_gray(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("color_count", [8, 64, 200, 256])
@pytest.mark.parametrize("photo", ["astronaut", "chelsea", "coffee", "immunohistochemistry"])
def test_quantized_photo_stays_in_color(tmp_path, photo, color_count):
    image = Image.fromarray(getattr(data, photo)()[::4, ::4]).quantize(color_count)
    colors = np.zeros((256, 3), np.uint8)
    colors[:color_count] = np.reshape(image.getpalette(), (-1, 3))[:color_count]
    path = write_imagej(tmp_path / "a.tif", np.asarray(image), colors)
    assert np.array_equal(Picture(path).pixels(), image.convert("RGB"))
