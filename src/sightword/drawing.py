"""Drawing segmentations, boxes and regions over an image, at a size suitable for viewing.

A large image is downscaled to `longest` pixels, and a small one is upscaled to leave room for text.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sightword.images import Picture, resize
from sightword.images.color import BACKGROUND, Color, get_class_color
from sightword.images.geometry import Box, Region, Size

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

MAX_SIDE_PIXELS = 2048  # the default limit on a drawing's longer side
_MIN_SIDE_PIXELS = 480  # a smaller image is upscaled until its longer side is this
_MAX_TEXT_CHARACTERS = 40
_MAX_LEGEND_ENTRIES = 30  # the rest are summarized as "and N more"
_OVERLAY_OPACITY, _MASK_OPACITY = 0.5, 0.3  # of the class color, in [0, 1]
_MIN_OBJECT_SIDE_PIXELS = 40  # smaller objects are upscaled, so that outlines hide little of them
_OBJECT_SIDE_PER_THICKNESS = 30  # the ratio of the median object's side to the outline thickness
_POINT_RADIUS_PER_THICKNESS = 2  # the ratio of a point's radius to the outline thickness
_MAX_CAPTIONS = 20  # more would hide the objects

# Pillow's default font has few glyphs beyond ASCII, so common system fonts take precedence.
_FONT_FILES = (
    *("DejaVuSans.ttf", "segoeui.ttf", "Arial Unicode.ttf", "NotoSans-Regular.ttf"),
    *("NotoSansCJK-Regular.ttc", "msyh.ttc", "malgun.ttf", "Nirmala.ttc", "unifont.otf"),
)


def fit_size(size: Size, max_side: int) -> Size:
    """Return `size`, scaled down if necessary so that no side exceeds `max_side` pixels."""
    return _scale_size(size, min(max_side / max(size), 1))


def read_downscaled(image: Picture, max_side: int = MAX_SIDE_PIXELS) -> np.ndarray:
    """Return all of `image` as uint8 RGB, with no side longer than `max_side` pixels."""
    return image.read((0, 0, *image.size), fit_size(image.size, max_side))


def overlay(
    pixels: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    legend: bool = True,
    *,
    colours: Sequence[Color] | None = None,
    longest: int = MAX_SIDE_PIXELS,
) -> np.ndarray:
    """Draw a semantic segmentation by tinting each pixel with its class color.

    Args:
        pixels: uint8 RGB, shape (height, width, 3). It may be a downscaled copy of the image.
        labels: A 2-D array of indices into `classes`. -1 and "background" are not tinted.
        classes: The class names.
        legend: Append a strip that lists each class with its percentage of the area.
        colours: The RGB color of each class. Defaults to the standard palette.
        longest: The maximum length of the image's longer side, in pixels.

    Returns:
        A new uint8 RGB array.
    """
    canvas = _make_canvas(pixels, longest)
    indices = resize_nearest(labels, canvas.shape[1::-1]).astype(np.intp)
    if BACKGROUND in classes:
        indices[indices == classes.index(BACKGROUND)] = -1
    colors = colours or [get_class_color(index) for index in range(len(classes))]
    palette = np.array([*colors, (0, 0, 0)], np.uint8)
    tints = palette[indices]
    # Blend with a gray copy: over the original colors, a tint would not match the legend.
    gray = cv2.cvtColor(cv2.cvtColor(canvas, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    tinted = cv2.addWeighted(gray, 1 - _OVERLAY_OPACITY, tints, _OVERLAY_OPACITY, 0)
    edges = cv2.morphologyEx(indices.astype(np.int16), cv2.MORPH_GRADIENT, np.ones((3, 3))) != 0
    tinted[edges] = tints[edges]
    np.copyto(canvas, tinted, where=(indices >= 0)[..., None])
    if not legend:
        return canvas
    fractions = np.bincount(indices.ravel() + 1, minlength=len(palette))[1:] / indices.size
    present = [i for i in np.argsort(-fractions, kind="stable").tolist() if fractions[i]]
    entries = [(f"{_shorten_text(classes[i])}  {fractions[i]:.1%}", colors[i]) for i in present]
    return append_legend(canvas, entries)


def draw_boxes(
    pixels: np.ndarray,
    boxes: Sequence[Box],
    captions: Sequence[str],
    colours: Sequence[Color],
    *,
    size: Size | None = None,
    longest: int = MAX_SIDE_PIXELS,
) -> np.ndarray:
    """Draw captioned boxes. Earlier boxes are drawn on top.

    Args:
        pixels: uint8 RGB, shape (height, width, 3).
        boxes: Each is x0, y0, x1, y1, in pixels of the full-size image.
        captions: The text of each box; "" for none.
        colours: The RGB color of each box.
        size: The width and height of the full-size image, if `pixels` is a downscaled copy.
        longest: The maximum length of the result's longer side, in pixels.

    Returns:
        A new uint8 RGB array.
    """
    regions = [Region(box) for box in boxes]
    return draw_regions(pixels, regions, captions, colours, size=size, longest=longest)


def draw_regions(
    pixels: np.ndarray,
    regions: Sequence[Region],
    captions: Sequence[str],
    colours: Sequence[Color],
    *,
    size: Size | None = None,
    longest: int = MAX_SIDE_PIXELS,
) -> np.ndarray:
    """Draw captioned regions: points as dots, boxes as outlines, polygons and masks also tinted.

    Args:
        pixels: uint8 RGB, shape (height, width, 3).
        regions: In pixels of the full-size image. Earlier regions are drawn on top.
        captions: The text of each region; "" for none.
        colours: The RGB color of each region.
        size: The width and height of the full-size image, if `pixels` is a downscaled copy.
        longest: The maximum length of the result's longer side, in pixels.

    Returns:
        A new uint8 RGB array.
    """
    items = list(zip(regions, captions, colours, strict=True))
    canvas = _make_canvas(pixels, longest)
    canvas_size: Size = canvas.shape[1::-1]
    thickness = _compute_line_thickness(canvas_size)
    labels = []
    for region, caption, color in reversed(items):
        x0, y0, x1, y1 = _scale_box(region.box, size or pixels.shape[1::-1], canvas_size)
        if region.is_point:
            anchor = _draw_point(canvas, (x0, y0, x1, y1), color)
        elif region.is_box:
            cv2.rectangle(canvas, (x0, y0), (x1 - 1, y1 - 1), color, thickness)
            anchor = x0, y0
        else:
            x, y = _draw_mask(canvas[y0:y1, x0:x1], region.mask(), color, thickness, _MASK_OPACITY)
            anchor = x0 + x, y0 + y
        if caption:
            labels.append((caption, color, anchor, not region.is_box))
    image = Image.fromarray(canvas)
    for caption, color, anchor, is_centered in labels:
        _draw_caption(image, caption, color, anchor, is_centered)
    return np.array(image)


def draw_outlines(
    pixels: np.ndarray,
    regions: Sequence[Region],
    captions: Sequence[str],
    colours: Sequence[Color],
    legend: Sequence[tuple[str, Color]] = (),
    *,
    size: Size | None = None,
    longest: int = MAX_SIDE_PIXELS,
) -> np.ndarray:
    """Draw thin, untinted outlines, which stay readable with hundreds of small objects.

    Args:
        pixels: uint8 RGB, shape (height, width, 3). It is upscaled if the objects are small.
        regions: In pixels of the full-size image. Earlier regions are drawn on top.
        captions: The text of each region. All are omitted if there are more than 20 regions.
        colours: The RGB color of each region.
        legend: Pairs of a text and a color, for a strip below the image.
        size: The width and height of the full-size image, if `pixels` is a downscaled copy.
        longest: The maximum length of the image's longer side, in pixels.

    Returns:
        A new uint8 RGB array.
    """
    size = size or pixels.shape[1::-1]
    sides = [max(region.size) for region in regions if not region.is_point]
    median_side = float(np.median(sides or [max(size)]))
    canvas = _make_canvas(pixels, longest, round(max(size) * _MIN_OBJECT_SIDE_PIXELS / median_side))
    canvas_size: Size = canvas.shape[1::-1]
    drawn_side = median_side * max(canvas_size) / max(size)
    max_thickness = _compute_line_thickness(canvas_size)
    thickness = min(math.ceil(drawn_side / _OBJECT_SIDE_PER_THICKNESS), max_thickness)
    boxes = [_scale_box(region.box, size, canvas_size) for region in regions]
    items = list(zip(regions, boxes, captions, colours, strict=True))[::-1]
    for region, (x0, y0, x1, y1), _, color in items:
        if region.is_point:
            _draw_point(canvas, (x0, y0, x1, y1), color)
        else:
            _draw_mask(canvas[y0:y1, x0:x1], region.mask(), color, thickness, 0)
    image = Image.fromarray(canvas)
    for _, box, caption, color in items if len(items) <= _MAX_CAPTIONS else ():
        if caption:
            _draw_caption(image, caption, color, box[:2], False)
    return append_legend(np.array(image), [(_shorten_text(text), color) for text, color in legend])


def append_legend(canvas: np.ndarray, entries: Sequence[tuple[str, Color]]) -> np.ndarray:
    """Append a legend below a drawing.

    Args:
        canvas: uint8 RGB, shape (height, width, 3).
        entries: Pairs of a text and an RGB color.

    Returns:
        A taller array, also wider if one entry requires it; `canvas` itself without entries.
    """
    if not entries:
        return canvas
    items: list[tuple[str, Color | None]] = list(entries[:_MAX_LEGEND_ENTRIES])
    if len(entries) > _MAX_LEGEND_ENTRIES:
        items.append((f"and {len(entries) - _MAX_LEGEND_ENTRIES} more", None))
    font_size = _compute_font_size(canvas.shape[1::-1])
    texts = [_select_font(text, font_size) for text, _ in items]
    lengths = [round(font.getlength(text)) + 3 * font_size for text, font in texts]
    width, line_height = max(canvas.shape[1], max(lengths)), round(1.7 * font_size)
    positions, x, y = [], 0, canvas.shape[0] + font_size
    for length in lengths:
        if x + length > width:
            x, y = 0, y + line_height
        positions.append((x + font_size // 2, y))
        x += length
    image = Image.new("RGB", (width, y + font_size), "white")
    image.paste(Image.fromarray(canvas))
    draw = ImageDraw.Draw(image)
    for (x, y), (text, font), (_, color) in zip(positions, texts, items, strict=True):
        if color:
            swatch = x, y - font_size // 2, x + font_size, y + font_size // 2
            draw.rectangle(swatch, color, outline="gray")  # the color may be white
        draw.text((x + 1.4 * font_size, y), text, "black", font, anchor="lm")
    return np.array(image)


def resize_nearest(labels: np.ndarray, size: Size) -> np.ndarray:
    """Resize by nearest-neighbor sampling, without copying the input.

    Args:
        labels: A 2-D array of any dtype.
        size: The output width and height.

    Returns:
        A new array of shape (height, width).
    """
    rows, columns = (
        ((np.arange(output_length) + 0.5) * input_length / output_length).astype(np.intp)
        for output_length, input_length in zip(size[::-1], labels.shape, strict=True)
    )
    return labels[np.ix_(rows, columns)]


def _scale_size(size: Size, scale: float) -> Size:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _scale_box(box: Box, image_size: Size, canvas_size: Size) -> Box:
    """Map a box from image to canvas coordinates, clipped and with at least one pixel."""
    x0, y0, x1, y1 = np.rint(box * np.divide(canvas_size * 2, image_size * 2)).astype(int).tolist()
    x0, y0 = min(max(x0, 0), canvas_size[0] - 1), min(max(y0, 0), canvas_size[1] - 1)
    return x0, y0, min(max(x1, x0 + 1), canvas_size[0]), min(max(y1, y0 + 1), canvas_size[1])


def _compute_line_thickness(canvas_size: Size) -> int:
    return max(round(max(canvas_size) / 500), 2)


def _compute_font_size(canvas_size: Size) -> int:
    return max(round(max(canvas_size) / 60), 13)


def _make_canvas(pixels: np.ndarray, max_side: int, min_side: int = 0) -> np.ndarray:
    size: Size = pixels.shape[1::-1]
    side = min(max(*size, _MIN_SIDE_PIXELS, min_side), max_side)
    return np.array(resize(pixels, _scale_size(size, side / max(size))), order="C")


def _draw_point(canvas: np.ndarray, box: Box, color: Color) -> tuple[int, int]:
    """Draw a dot with a black edge at the center of `box`. Return its top right corner (x, y)."""
    x, y = (box[0] + box[2]) // 2, (box[1] + box[3]) // 2
    radius = _POINT_RADIUS_PER_THICKNESS * _compute_line_thickness(canvas.shape[1::-1])
    cv2.circle(canvas, (x, y), radius + 1, (0, 0, 0), cv2.FILLED, cv2.LINE_AA)
    cv2.circle(canvas, (x, y), radius, color, cv2.FILLED, cv2.LINE_AA)
    return x + radius, y - radius


def _draw_mask(
    crop: np.ndarray, mask: np.ndarray, color: Color, thickness: int, opacity: float
) -> tuple[int, int]:
    """Tint and outline `mask`, resized to `crop`, in place. Return its innermost point (x, y)."""
    padded = np.pad(resize_nearest(mask, crop.shape[1::-1]), 1).astype(np.uint8)
    distance = cv2.distanceTransform(padded, cv2.DIST_L2, 3)[1:-1, 1:-1]
    if opacity:
        crop[distance > 0] = (1 - opacity) * crop[distance > 0] + opacity * np.array(color)
    crop[(distance > 0) & (distance <= thickness)] = color
    y, x = np.unravel_index(distance.argmax(), distance.shape)
    return int(x), int(y)


def _draw_caption(
    image: Image.Image, caption: str, color: Color, anchor: tuple[int, int], is_centered: bool
) -> None:
    font_size = _compute_font_size(image.size)
    text, font = _select_font(_shorten_text(caption), font_size)
    width, height = round(font.getlength(text) + 0.6 * font_size), round(1.4 * font_size)
    x, y = anchor
    if is_centered:
        x, y = x - width // 2, y - height // 2
    elif y >= height:
        y -= height
    x, y = max(min(x, image.width - width), 0), max(min(y, image.height - height), 0)
    text_color = "black" if np.dot(color, (0.299, 0.587, 0.114)) > 135 else "white"  # by luma
    draw = ImageDraw.Draw(image)
    draw.rectangle((x, y, x + width, y + height), color)
    draw.text((x + width / 2, y + height / 2), text, text_color, font, anchor="mm")


def _shorten_text(text: str) -> str:
    """Fit `text` on one line. The middle is elided, since captions end in a number."""
    text, half = " ".join(text.split()), _MAX_TEXT_CHARACTERS // 2
    if len(text) <= _MAX_TEXT_CHARACTERS:
        return text
    return f"{text[: half - 1]}...{text[2 - half :]}"


def _select_font(text: str, font_size: int) -> tuple[str, Font]:
    """Return `text` with missing glyphs written as code points, and the font that lacks fewest."""
    font = max(_load_fonts(font_size), key=lambda font: sum(_has_glyph(font, c) for c in text))
    return "".join(c if _has_glyph(font, c) else f"[{ord(c):X}]" for c in text), font


@lru_cache(16)
def _load_fonts(font_size: int) -> list[Font]:
    system_fonts = [ImageFont.truetype(path, font_size) for path in _find_system_fonts()]
    return [*system_fonts, ImageFont.load_default(font_size)]


@cache
def _find_system_fonts() -> list[str]:
    paths = []
    for name in _FONT_FILES:
        with suppress(OSError):
            paths.append(str(ImageFont.truetype(name).path))
    return paths


@lru_cache(4096)
def _has_glyph(font: Font, character: str) -> bool:
    if character.isascii():
        return character.isprintable()
    # A font draws the same placeholder for every character that it lacks.
    return bytes(font.getmask(character)) != bytes(font.getmask("\uffff"))
