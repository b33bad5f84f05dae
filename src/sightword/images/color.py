"""Color: conversion of decoded pixels to 8-bit sRGB, false-color composites, and class colors."""

import colorsys
import io
from collections.abc import Iterator
from functools import lru_cache
from itertools import cycle
from typing import Any

import cv2
import numpy as np
from PIL import Image

from sightword.images.intensity import (
    ToneCurve,
    compute_extent,
    get_color_bands,
    infer_native_range,
    select_valid_samples,
)
from sightword.images.metadata import RawPixels

type Color = tuple[int, int, int]  # red, green, blue, each in [0, 255]

BACKGROUND = "background"  # the class of pixels outside all objects; overlays do not tint it

# Okabe and Ito's palette, then part of Paul Tol's: both are colorblind-safe.
_PALETTE = "E69F00 56B4E9 009E73 F0E442 0072B2 D55E00 CC79A7 332288 44AA99 882255 999933 DDDDDD"
_TWO_CHANNEL_COLORS = ((1, 0, 1), (0, 1, 0))  # magenta and green, which are colorblind-safe
_EXTRA_CHANNEL_COLORS = ((1, 0, 1), (0, 1, 1), (1, 1, 0), (1, 1, 1))  # after red, green and blue
_STRIP_PIXELS = 2**21  # larger images are converted in strips, to avoid full-size copies
_MIN_TRANSPARENT_FRACTION = 0.02  # for a cutout in which most pixels are not fully opaque


def get_class_color(index: int) -> Color:
    """Return the color of a class, which overlays, reports and the studio share.

    Args:
        index: The class index, from 0.

    Returns:
        A distinct color for each index, never black.
    """
    palette = _PALETTE.split()
    if index < len(palette):
        red, green, blue = bytes.fromhex(palette[index])
    else:
        hue, lightness = index * 0.618034 % 1, 0.3 + 0.5 * (index * 0.754878 % 1)
        saturation = 0.45 + 0.45 * (index * 0.56984 % 1)
        red, green, blue = (round(255 * v) for v in colorsys.hls_to_rgb(hue, lightness, saturation))
    return red, green, blue


def composite_channels(pixels: np.ndarray) -> np.ndarray:
    """Render uint8 (height, width, channels) as RGB: the maximum over the colorized channels."""
    channel_count = pixels.shape[2]
    if channel_count == 1:
        return np.repeat(pixels, 3, axis=2)
    if channel_count == 2:
        return np.ascontiguousarray(pixels[..., np.argmax(_TWO_CHANNEL_COLORS, axis=0)])
    rgb = np.array(pixels[..., :3])
    for index, color in zip(range(3, channel_count), cycle(_EXTRA_CHANNEL_COLORS)):
        np.maximum(rgb, pixels[..., index, None] * np.array(color, np.uint8), out=rgb)
    return rgb


def convert_to_rgb(
    raw: RawPixels, icc_profile: bytes | None, tone_curve: ToneCurve | None = None
) -> np.ndarray:
    """Convert pixels of any mode and bit depth to sRGB. A cutout is composited onto white.

    Args:
        raw: The decoded pixels.
        icc_profile: Their color profile; None for sRGB.
        tone_curve: Maps the samples to 8 bits. Defaults to their native range.

    Returns:
        uint8, shape (height, width, 3). It may be a view of `raw`.
    """
    alpha = extract_alpha(raw)
    if isinstance(raw, Image.Image):
        pixels = _convert_pil_image(raw, icc_profile)
        pixels = _convert_array(pixels, tone_curve) if tone_curve else pixels
    else:
        pixels = _convert_array(raw, tone_curve)
        if icc_profile and _build_srgb_transform(icc_profile, "RGB"):
            pixels = _convert_pil_image(Image.fromarray(pixels), icc_profile)
    if alpha is None or not _is_cutout(alpha):
        return pixels
    inverted = cv2.multiply(cv2.bitwise_not(pixels), cv2.merge([alpha] * 3), scale=1 / 255)
    return cv2.bitwise_not(inverted, inverted)


def _is_cutout(alpha: np.ndarray) -> bool:
    """False for a translucent image, and for one with an infrared band in place of alpha."""
    transparent_fraction = 1 - np.count_nonzero(alpha) / alpha.size
    if transparent_fraction in (0, 1):
        return False
    return bool(
        transparent_fraction >= _MIN_TRANSPARENT_FRACTION
        or 2 * np.count_nonzero(alpha == 255) > alpha.size
    )


def extract_alpha(raw: RawPixels) -> np.ndarray | None:
    """Return the alpha band as uint8 of shape (height, width), or None if there is none."""
    if isinstance(raw, Image.Image):
        if not raw.has_transparency_data:
            return None
        return np.asarray((raw if "A" in raw.mode[1:] else raw.convert("RGBA")).getchannel("A"))
    if raw.ndim == 2 or raw.shape[2] not in (2, 4):
        return None
    alpha = np.ma.getdata(raw)[..., -1]
    if alpha.dtype == np.uint8:
        return np.ascontiguousarray(alpha)
    return ToneCurve(0, float(select_valid_samples(alpha).max(initial=0)) or 1).to_uint8(alpha)


def _iter_strips(width: int, height: int) -> Iterator[slice]:
    row_count = max(_STRIP_PIXELS // width, 1)
    return (slice(top, min(top + row_count, height)) for top in range(0, height, row_count))


def _convert_array(values: np.ndarray, tone_curve: ToneCurve | None) -> np.ndarray:
    colors = get_color_bands(values)
    if colors.dtype == bool:
        pixels = colors * np.uint8(255)
    elif colors.dtype == np.uint8 and not tone_curve:
        pixels = np.ascontiguousarray(colors)
    else:
        tone_curve = tone_curve or ToneCurve(*infer_native_range(compute_extent(values)))
        pixels = np.empty(colors.shape, np.uint8)
        for rows in _iter_strips(colors.shape[1], colors.shape[0]):
            pixels[rows] = tone_curve.to_uint8(colors[rows])
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else pixels


def _convert_pil_image(image: Image.Image, icc_profile: bytes | None) -> np.ndarray:
    mode = "CMYK" if image.mode == "CMYK" else "RGB"
    transform = _build_srgb_transform(icc_profile, mode) if icc_profile else None

    def convert_strip(strip: Image.Image) -> np.ndarray:
        if strip.mode == "P" and strip.has_transparency_data:
            strip = strip.convert("RGBA")
        strip = strip if strip.mode == mode else strip.convert(mode)
        strip = transform.apply(strip) if transform else strip
        return np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))

    if image.width * image.height <= _STRIP_PIXELS:
        return convert_strip(image)
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for rows in _iter_strips(*image.size):
        pixels[rows] = convert_strip(image.crop((0, rows.start, image.width, rows.stop)))
    return pixels


@lru_cache(8)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> Any:
    """Return None if the profile is already sRGB, or describes a color space other than `mode`."""
    if icc_profile[16:20].strip() != mode.encode():
        return None
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if "srgb" in (source.profile.profile_description or "").lower().split():
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:  # image viewers also ignore a corrupt profile
        return None
