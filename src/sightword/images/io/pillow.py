"""Decoding single-image formats such as JPEG, PNG and HEIC with Pillow, and their EXIF data."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from importlib import import_module
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from sightword.images.io.files import (
    EncodedImage,
    has_tiff_signature,
    log_file_notice,
    open_binary,
    silence_decoder_log,
)
from sightword.images.io.palette import is_display_lut
from sightword.images.metadata import Header, RawPixels, make_channel_names, parse_orientation
from sightword.runtime.errors import ImageError

# Image.open would apply Pillow's process-wide pixel limit, and try formats such as EPS that run
# other programs. So these plugins are called directly, the most common first.
_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "BMP": "Bmp",
    "PPM": "Ppm",
    "GIF": "Gif",
    "WEBP": "WebP",
    "AVIF": "Avif",
    "JPEG2000": "Jpeg2K",
}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_MP_ENTRY_TAG = 0xB002  # lists the images of an MPO file
_GRAY_MODES = ("1", "L", "LA", "La")
_HIGH_BIT_DEPTH_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")

_TAG = ExifTags.Base
# The DateTime tag is excluded: editors set it to the time of saving.
_CAPTURE_TIME_TAGS = (
    (_TAG.DateTimeOriginal, _TAG.SubsecTimeOriginal, _TAG.OffsetTimeOriginal),
    (_TAG.DateTimeDigitized, _TAG.SubsecTimeDigitized, _TAG.OffsetTimeDigitized),
)
_TIMESTAMP = re.compile(r"(\d{4})\D(\d\d)\D(\d\d)\D(\d\d:\d\d(?::\d\d)?)")
_UTC_OFFSET = re.compile(r"[+-][01]\d:[0-5]\d")


def read_header(source: EncodedImage) -> Header:
    """Read the header of a single-image file, without decoding its pixels."""
    with open_binary(source) as file:
        image = _open_image(file)
        entries = (getattr(image, "mpinfo", None) or {}).get(_MP_ENTRY_TAG, ())
        if sum(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries) > 1:
            log_file_notice(source, "reading only the first view of this stereo or panorama file")
        return _parse_file_header(image)


def decode_image(
    source: EncodedImage, downscale_factor: int = 1, keeps_display_lut: bool = False
) -> tuple[Header, RawPixels]:
    """Decode a single-image file.

    Args:
        source: The file, or its content.
        downscale_factor: 1, or for a JPEG also 2, 4 or 8.
        keeps_display_lut: Whether to keep a palette that only colorizes intensities.

    Returns:
        The header, and the pixels as stored.
    """
    with open_binary(source) as file:
        image = _open_image(file)
        header = _parse_file_header(image)
        if header.is_high_bit_depth and image.mode not in _HIGH_BIT_DEPTH_MODES:
            file.seek(0)
            return header, _decode_16_bit_color(file.read(), header)
        if downscale_factor > 1:
            image.draft(None, (image.width // downscale_factor, image.height // downscale_factor))
        try:
            image.load()
        except OSError:
            if header.format != "JPEG2000":
                raise
            import imagecodecs  # Pillow rejects some of GDAL's tilings

            file.seek(0)
            pixels = np.asarray(imagecodecs.jpeg2k_decode(file.read()))
            return header, pixels if header.is_high_bit_depth else Image.fromarray(pixels)
        if image.mode == "P" and not (header.is_color or keeps_display_lut):
            return header, Image.fromarray(np.asarray(image))
        return header, np.asarray(image) if header.is_high_bit_depth else image


def load_pil_image(image: Image.Image) -> tuple[Header, RawPixels]:
    """Load the pixels of a PIL image that the caller has opened or created."""
    is_high_bit_depth = image.mode in _HIGH_BIT_DEPTH_MODES
    Header(image.size)  # rejects an oversized image before it is decoded
    image.load()  # for a TIFF, this also applies and clears the orientation
    header = _make_header(image, image.format, is_high_bit_depth)
    return header, np.asarray(image) if is_high_bit_depth else image


def _open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    prefix = file.read(32)
    file.seek(0)
    if prefix[4:8] == b"ftyp" and prefix[8:12] in _HEIF_BRANDS and b"avif" not in prefix:
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    if prefix.startswith(np.lib.format.MAGIC_PREFIX):
        raise ImageError(
            "NumPy files are not supported; save it as a TIFF, or in Python pass its array and "
            'axes, as in sightword.open_planes(np.load(file), axes="ZYX")'
        )
    for image_format, plugin in _PLUGINS.items():
        if image_format not in Image.OPEN:
            import_module(f"PIL.{plugin}ImagePlugin")
        factory, accepts = Image.OPEN[image_format]
        if accepts and accepts(prefix[:16]) is True:
            return factory(file, "")
    raise ImageError(
        "not an image in a known format "
        "(JPEG, PNG, TIFF, BMP, PGM, GIF, WebP, AVIF, HEIC, JPEG 2000; CZI, LIF, ND2; videos)"
    )


def _parse_file_header(image: ImageFile.ImageFile) -> Header:
    # The additional frames of a phone's MPO file are previews, depth maps or gain maps.
    image_format = "JPEG" if image.format == "MPO" else image.format
    header = _make_header(image, image_format, _is_high_bit_depth(image))
    if image_format != "JPEG" and (frame_count := getattr(image, "n_frames", 1)) > 1:
        raise ImageError(
            f"expected one frame, got {frame_count} frames; save it as a video or as a TIFF stack"
        )
    if _has_display_lut(image):
        return replace(header, channel_names=make_channel_names(1, False), is_color=False)
    return header


def _has_display_lut(image: Image.Image) -> bool:
    if image.mode != "P" or not image.palette or "transparency" in image.info:
        return False
    raw_mode, content = image.palette.getdata()  # `getpalette` would decode the pixels
    if raw_mode not in ("RGB", "BGR", "BGRX") or len(content) % len(raw_mode):
        return False
    colors = np.frombuffer(bytes(content), np.uint8).reshape(-1, len(raw_mode))[:, :3]
    return is_display_lut(colors, is_from_microscopy_software=False)


def _make_header(image: Image.Image, image_format: str | None, is_high_bit_depth: bool) -> Header:
    is_color = image.mode not in _GRAY_MODES + _HIGH_BIT_DEPTH_MODES
    orientation, icc_profile = _read_orientation(image), image.info.get("icc_profile")
    return Header(
        image.size,
        image_format,
        orientation,
        is_high_bit_depth,
        icc_profile=icc_profile if isinstance(icc_profile, bytes) else None,
        channel_names=make_channel_names(3 if is_color else 1, is_color),
        is_color=is_color,
    )


def _read_orientation(image: Image.Image) -> int:
    if not any("exif" in key or "xmp" in key for key in map(str, image.info)) and image.format:
        return 1
    try:
        exif = Image.Image.getexif(image)  # the PNG plugin's override would decode the pixels
        return parse_orientation(exif.get(_TAG.Orientation))
    except Exception:  # image viewers also ignore corrupt metadata
        return 1


def _is_high_bit_depth(image: ImageFile.ImageFile) -> bool:
    if image.mode in _HIGH_BIT_DEPTH_MODES:
        return True
    decoder_args: Any = image.tile[0].args if image.tile else ""
    if image.format == "PNG":
        return ";16" in decoder_args
    return image.format == "PPM" and isinstance(decoder_args[-1], int) and decoder_args[-1] > 255


def _decode_16_bit_color(content: bytes, header: Header) -> np.ndarray:
    """Pillow keeps only the top 8 bits of color samples, which leaves 12-bit data 16 levels."""
    if header.format == "PNG":
        import imagecodecs

        silence_decoder_log("imagecodecs")
        return np.asarray(imagecodecs.png_decode(content))
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ImageError("the image is damaged or truncated")
    return pixels[..., ::-1]


def read_capture_time(source: EncodedImage | Image.Image) -> datetime | None:
    """Return the EXIF capture time of an image, also of a TIFF, or None if it has no valid one."""
    try:
        if isinstance(source, Image.Image):
            return _parse_capture_time(source.getexif())
        with open_binary(source, any_size=True) as file:
            if not has_tiff_signature(file):
                return _parse_capture_time(Image.Image.getexif(_open_image(file)))
            exif = Image.Exif()
            exif.load_from_fp(file)
            return _parse_capture_time(exif)
    except Exception:  # image viewers also ignore corrupt metadata
        return None


def _parse_capture_time(exif: Image.Exif) -> datetime | None:
    tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    for codes in _CAPTURE_TIME_TAGS:
        timestamp, fraction, offset = (_decode_text(tags.get(code, "")) for code in codes)
        if match := _TIMESTAMP.match(timestamp):
            text = "{}-{}-{}T{}".format(*match.groups())
            text += f".{fraction}" if fraction.isdecimal() else ""
            text += offset if _UTC_OFFSET.fullmatch(offset) else ""
            with suppress(ValueError):  # a camera whose clock was never set writes zeros
                return datetime.fromisoformat(text)
    return None


def _decode_text(value: object) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip("\0 ")
