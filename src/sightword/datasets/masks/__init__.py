"""Annotators that decode mask images: semantic, binary and instance masks.

`encoding` selects one of them for a set of masks, from the measurements in `statistics`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.label_map import MAX_CLASSES, LabelMap, compute_voc_color
from sightword.datasets.samples import Annotation
from sightword.images import Picture
from sightword.images.color import Color
from sightword.images.geometry import Box, Region, compute_box_area
from sightword.images.masks import MaskFile, MaskImage, read_mask
from sightword.runtime.errors import DataError

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
TRANSPARENT = -1  # the value of transparent, nodata and NaN pixels
VOID_VALUES = (255, 65535)  # the values of unlabeled pixels in 8-bit and 16-bit masks
MAX_INSTANCES = 1_000_000  # in one mask
_MAX_BOX_COVERAGE = 100  # total area of the boxes of all values, in image areas
_MAX_UNNAMED_COLORS = 256  # in one mask without a label map
_VOC_BORDER_COLOR = compute_voc_color(255)

type ClassNames = list[str | None]  # None marks unlabeled pixels
type BinaryClasses = tuple[str | None, str | None]  # the classes of black and of white


@dataclass(frozen=True)
class ImplicitLabelMap:
    """Names classes by their index or color, for masks without a label map."""

    is_zero_void: bool = False
    is_white_class: bool = False
    uses_colors: bool = False  # even in a mask that has only gray pixels

    def get_index_name(self, index: int) -> str | None:
        """Return the class of a mask index."""
        is_void = index in VOID_VALUES and not self.is_white_class
        return None if is_void or index < 0 or (not index and self.is_zero_void) else str(index)

    def get_color_names(self, colors: list[Color]) -> ClassNames:
        """Return the class of each color of one mask."""
        if len(colors) > _MAX_UNNAMED_COLORS:
            raise DataError(
                f"the mask has {len(colors):,} colors, and no labelmap.txt names them "
                f"(limit: {_MAX_UNNAMED_COLORS})"
            )
        if not self.uses_colors and all(map(_is_gray, colors)):
            return [self.get_index_name(red) for red, _, _ in colors]
        reserved = {BLACK: self.get_index_name(0), _VOC_BORDER_COLOR: None}
        return [reserved.get(color, f"#{bytes(color).hex()}") for color in colors]


@dataclass(frozen=True)
class SemanticMaskAnnotator:
    """An `Annotator` that returns one region for each class in a mask."""

    path: MaskFile
    label_map: LabelMap | ImplicitLabelMap

    def __call__(self, image: Picture) -> list[Annotation]:
        with wrap_read_errors(self.path):
            mask = read_mask(self.path, image)
            values = convert_to_integers(mask)
            boxes = compute_value_boxes(values)
            boxes.pop(TRANSPARENT, None)
            class_boxes: dict[str, dict[int, Box]] = {}
            names = map_values_to_classes(mask, list(boxes), self.label_map)
            for (value, box), name in zip(boxes.items(), names, strict=True):
                if name is not None:
                    class_boxes.setdefault(name, {})[value] = box
        return [
            Annotation(name, extract_region(values, class_boxes[name]), is_semantic_mask=True)
            for name in sorted(class_boxes)
        ]


@dataclass(frozen=True)
class BinaryMaskAnnotator:
    """An `Annotator` for a black and white mask. Soft edges are thresholded at half intensity."""

    path: MaskFile
    names: BinaryClasses

    def __call__(self, image: Picture) -> list[Annotation]:
        with wrap_read_errors(self.path):
            mask = read_mask(self.path, image)
        is_white = convert_to_intensity(mask) > 127
        is_black = ~is_white if mask.is_nodata is None else ~(is_white | mask.is_nodata)
        class_masks = dict(zip(self.names, (is_black, is_white), strict=True))
        return [
            Annotation(name, Region.from_mask(class_masks[name]), is_semantic_mask=True)
            for name in sorted(filter(None, class_masks))
            if class_masks[name].any()
        ]


@dataclass(frozen=True)
class InstanceMaskAnnotator:
    """An `Annotator` for a mask whose values are instance IDs, on a background of 0."""

    path: MaskFile
    labels: str | Mapping[int, str | None]  # the class of all instances, or of each ID

    def __call__(self, image: Picture) -> list[Annotation]:
        with wrap_read_errors(self.path):
            values = convert_to_indices(mask := read_mask(self.path, image))
            if values is None and (mask.is_lossy or not isinstance(self.labels, str)):
                raise DataError("instance IDs must be in a grayscale image, got a color image")
            if values is None:
                values = convert_to_integers(mask)
            boxes = compute_value_boxes(values, MAX_INSTANCES)
            if is_natural_image(boxes, values.size):
                raise DataError("the file looks like a natural image, not an instance mask")
            labels = self._get_labels([value for value in boxes if value > 0], values.itemsize)
        return [
            Annotation(label, extract_region(values, {instance_id: boxes[instance_id]}))
            for instance_id, label in labels.items()
            if label
        ]

    def _get_labels(self, ids: list[int], bytes_per_pixel: int) -> Mapping[int, str | None]:
        if isinstance(self.labels, str):
            # The maximum value is a border as in VOC, unless the IDs count up to it.
            void = VOID_VALUES[bytes_per_pixel > 1]
            return {value: self.labels for value in ids if value != void or void - 1 in ids}
        if missing_ids := [value for value in ids if value not in self.labels]:
            raise DataError(f"object {missing_ids[0]} has no row in objects.csv")
        return {value: self.labels[value] for value in ids}


MaskAnnotator = SemanticMaskAnnotator | BinaryMaskAnnotator | InstanceMaskAnnotator


def convert_to_integers(mask: MaskImage) -> np.ndarray:
    """Return (height, width) indices or packed colors, with `TRANSPARENT` where applicable."""
    values = mask.values
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=TRANSPARENT).clip(TRANSPARENT, 2**24)
        if (values % 1).any():
            raise DataError("mask values must be integers, got fractions")
        values = values.astype(np.int32)
    # A palette often makes its background transparent, which is still a class.
    if mask.alpha is not None and mask.palette is None:
        is_transparent = mask.alpha <= mask.alpha.max() // 2  # scribbles may be translucent
        values = np.where(is_transparent, np.int32(TRANSPARENT), values.astype(np.int32))
    if mask.is_nodata is not None:
        values = np.where(mask.is_nodata, np.int32(TRANSPARENT), values.astype(np.int32))
    return values


def convert_to_indices(mask: MaskImage) -> np.ndarray | None:
    """Return (height, width) indices, even if saved as gray RGB, or None for a color mask."""
    values = convert_to_integers(mask)
    if not mask.is_color:
        return values
    levels = values.astype(np.int32) & 255
    is_transparent = values == TRANSPARENT
    if not ((levels * 0x010101 == values) | is_transparent).all():
        return None
    if is_transparent.any():
        return np.where(is_transparent, TRANSPARENT, levels)
    return levels.astype(np.uint8)


def convert_to_intensity(mask: MaskImage) -> np.ndarray:
    """Return uint8 gray levels. White may be 255 or 65535, or 1.0 in a mask with fractions."""
    values = mask.values
    if mask.palette is not None:
        return mask.palette[:, 1].take(values, mode="clip")
    if values.dtype == np.uint8 or mask.is_color:
        return values.astype(np.uint8, copy=False)
    if values.dtype.kind == "f" and values.max() <= 1 and (values % 1).any():
        return (values * 255).round().astype(np.uint8)
    # Round up, so that low indices do not become black.
    return (np.ceil(values / 257) if values.max() > 255 else values).astype(np.uint8)


def compute_value_boxes(values: np.ndarray, max_count: int = MAX_CLASSES + 1) -> dict[int, Box]:
    """Return the bounding box of each distinct value, computed from runs, as masks have few."""
    width = values.shape[1]
    is_start = np.empty(values.shape, bool)
    np.not_equal(values.ravel()[1:], values.ravel()[:-1], out=is_start.ravel()[1:])
    is_start[:, 0] = True
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=values.size)
    run_values = values.ravel()[starts]
    order = np.argsort(run_values, kind="stable")
    sorted_values = run_values[order]
    offsets = np.flatnonzero(np.concatenate([[True], sorted_values[1:] != sorted_values[:-1]]))
    if len(offsets) > max_count:
        raise DataError(
            f"the file has {len(offsets):,} colors (limit: {max_count:,}), "
            "and looks like a natural image, not a mask"
        )
    ys, xs = np.divmod(starts[order], width)
    edges = [np.minimum.reduceat(edge, offsets) for edge in (xs, ys)]
    edges += [np.maximum.reduceat(edge, offsets) for edge in (xs + lengths[order], ys + 1)]
    boxes = map(tuple, np.transpose(edges).tolist())
    return dict(zip(sorted_values[offsets].tolist(), boxes, strict=True))


def extract_region(values: np.ndarray, boxes: dict[int, Box]) -> Region:
    """Return the pixels whose value is a key of `boxes`."""
    lefts, tops, rights, bottoms = zip(*boxes.values(), strict=True)
    x0, y0, x1, y1 = box = min(lefts), min(tops), max(rights), max(bottoms)
    crop = values[y0:y1, x0:x1]
    return Region(box, bitmap=np.isin(crop, list(boxes)) if len(boxes) > 1 else crop == min(boxes))


def is_natural_image(boxes: dict[int, Box], pixel_count: int) -> bool:
    """Return whether many values are each spread over the whole image, unlike in a mask."""
    return sum(map(compute_box_area, boxes.values())) > _MAX_BOX_COVERAGE * pixel_count


def get_value_color(mask: MaskImage, value: int) -> Color:
    """Return the RGB color of a value in a color or palette mask."""
    if mask.is_color:
        return value & 255, value >> 8 & 255, value >> 16
    if mask.palette is None or value >= len(mask.palette):
        return BLACK
    red, green, blue = mask.palette[value].tolist()
    return red, green, blue


def map_values_to_classes(
    mask: MaskImage, values: list[int], label_map: LabelMap | ImplicitLabelMap
) -> ClassNames:
    """Return the class of each of the distinct `values` in `mask`."""
    colors = [get_value_color(mask, value) for value in values] if mask.is_color else []
    try:
        if isinstance(label_map, ImplicitLabelMap):
            if mask.is_lossy and len(values) > 1:
                raise DataError("the mask is not black and white, and no list names its classes")
            if mask.is_color:
                return label_map.get_color_names(colors)
            return list(map(label_map.get_index_name, values))
        if mask.is_color:
            return _map_colors(colors, label_map)
        if label_map.color_indices and (by_value := _infer_colors(mask, values, label_map)):
            names = _map_colors(list(by_value.values()), label_map)
            return list(map(dict(zip(by_value, names, strict=True)).get, values))
        return [_map_index(value, label_map) for value in values]
    except DataError as error:
        advice = "; JPEG blurs a mask's values, so save masks as PNG" if mask.is_lossy else ""
        raise DataError(f"{error}{advice}") from None


def _infer_colors(
    mask: MaskImage, values: list[int], label_map: LabelMap
) -> dict[int, Color] | None:
    """Return each value's color, if a palette or gray mask encodes classes by color, not index."""
    color_indices = label_map.color_indices
    if mask.palette is None:
        levels = {v: v // 257 if v % 257 == 0 and not label_map.has_index(v) else v for v in values}
        grays = {v: (g, g, g) for v, g in levels.items() if g != 255 or WHITE in color_indices}
        are_mapped = all(gray in color_indices for gray in grays.values())
        is_gray_map = all(map(_is_gray, color_indices))
        return grays if are_mapped and (is_gray_map or any(grays)) else None
    colors = {value: get_value_color(mask, value) for value in values}
    if 255 in colors and not _has_class_at_255(mask, label_map):
        del colors[255]
    indices = {value: color_indices.get(color) for value, color in colors.items()}
    if len(set(colors.values())) < len(colors) and max(colors) < len(label_map.names):
        return None  # several classes have the same color
    # A program that compacts or reorders a palette preserves the colors but not the indices.
    is_reordered = any(indices[v] not in (None, v) and colors[v] != BLACK for v in colors)
    is_compacted = len(mask.palette) < len(label_map.classes)
    return colors if None not in indices.values() or is_reordered or is_compacted else None


def _has_class_at_255(mask: MaskImage, label_map: LabelMap) -> bool:
    """Return whether the last palette color is mapped, and is neither padding nor a duplicate."""
    color = get_value_color(mask, 255)
    index = label_map.color_indices.get(color)
    if color == BLACK or index is None or label_map.names[index] is None:
        return False
    return index == 255 or get_value_color(mask, index) != color


def _map_index(index: int, label_map: LabelMap) -> str | None:
    if label_map.has_index(index):
        return label_map.get_name(index)
    if index in VOID_VALUES or index < 0:
        return None
    detail = f", which ends at {len(label_map.names) - 1}" if index >= len(label_map.names) else ""
    raise DataError(f"index {index} is missing from {label_map.source}{detail}")


def _map_colors(colors: list[Color], label_map: LabelMap) -> ClassNames:
    if all(color in label_map.color_indices for color in colors):
        return [label_map.names[label_map.color_indices[color]] for color in colors]
    if _are_indices_saved_as_rgb(colors, label_map):
        return [_map_index(red, label_map) for red, _, _ in colors]
    indices = label_map.color_indices or {
        color: index for color, index in _get_voc_indices().items() if label_map.has_index(index)
    }
    for color in colors:
        if color not in indices and color != _VOC_BORDER_COLOR:
            rgb = ",".join(map(str, color))
            raise DataError(f"the color {rgb} is missing from {label_map.source}")
    return [label_map.names[indices[color]] if color in indices else None for color in colors]


def _are_indices_saved_as_rgb(colors: list[Color], label_map: LabelMap) -> bool:
    if not all(map(_is_gray, colors)):
        return False
    levels = {red for red, _, _ in colors} - {0, 255}
    if label_map.color_indices and not levels:
        return False  # only black or white, which a map of colors must name
    return all(map(label_map.has_index, levels))


def _is_gray(color: Color) -> bool:
    return len(set(color)) == 1


@cache
def _get_voc_indices() -> dict[Color, int]:
    return {compute_voc_color(index): index for index in range(256)}
