"""The writer for semantic masks: class ids and colors, palette PNG files, and labelmap.txt."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
from PIL import Image

from sightword.datasets.documents import start_csv
from sightword.datasets.export.image_copies import copy_images
from sightword.datasets.label_map import BACKGROUND, LABEL_MAP_FILENAME, VOID
from sightword.datasets.samples import Annotation, Dataset
from sightword.images.color import Color, get_class_color
from sightword.runtime.files import replace_atomically, write_atomically

_UINT8_MAX, _UINT16_MAX = 255, 65535  # the preferred void ids of 8-bit and 16-bit masks
_BLACK, _VOC_VOID_COLOR = (0, 0, 0), (224, 224, 192)  # RGB; the second is used if black is taken
_LABEL_MAP_HEADER = "# label:color_rgb:parts:actions\n"
_POINTS_FILENAME = "points.csv"


class PaletteEntry(NamedTuple):
    """The pixel value and the RGB color of one class in a mask file."""

    class_id: int
    color: Color


@dataclass(frozen=True)
class MaskPalette:
    """A unique pixel value and color for each class.

    Attributes:
        classes: The entry of each class, by name.
        void: The entry of pixels without a class.
    """

    classes: dict[str, PaletteEntry]
    void: PaletteEntry

    @classmethod
    def from_classes(
        cls, classes: Iterable[str], class_ids: Mapping[str, int], colors: Mapping[str, Color]
    ) -> Self:
        """Create a palette that keeps the requested ids and colors where they are unique.

        Args:
            classes: Class names to include, in addition to the keys of `class_ids`.
            class_ids: Requested pixel values, by class name.
            colors: Requested RGB colors, by class name.

        Returns:
            The palette.
        """
        entries = _allocate_entries([*class_ids, *classes], class_ids, colors, ())
        used_ids = {entry.class_id for entry in entries.values()}
        used_colors = {entry.color for entry in entries.values()}
        free_ids = (value for value in range(_UINT8_MAX, -1, -1) if value not in used_ids)
        fits_uint8 = max(used_ids, default=0) <= _UINT8_MAX
        void_id = next(free_ids, _UINT16_MAX) if fits_uint8 else _UINT16_MAX
        void_color = _VOC_VOID_COLOR if _BLACK in used_colors else _BLACK
        return cls(entries, PaletteEntry(void_id, _find_unused_color(void_color, used_colors)))

    def extend(self, requested: MaskPalette, reserved: Iterable[PaletteEntry] = ()) -> MaskPalette:
        """Add the classes that only `requested` has, with their ids and colors if those are free.

        Args:
            requested: The palette to take new classes from.
            reserved: Further ids and colors that the new classes must not get.

        Returns:
            A new palette, in which the existing entries are unchanged.
        """
        new = {name: entry for name, entry in requested.classes.items() if name not in self.classes}
        class_ids = {name: entry.class_id for name, entry in new.items()}
        colors = {name: entry.color for name, entry in new.items()}
        used = [*self.classes.values(), self.void, *reserved]
        return MaskPalette(
            self.classes | _allocate_entries(new, class_ids, colors, used), self.void
        )

    @property
    def colors(self) -> list[Color]:
        """The color of each pixel value up to the highest class id; the void color in the gaps."""
        by_id = dict(self.classes.values())
        return [by_id.get(value, self.void.color) for value in range(max(by_id, default=-1) + 1)]

    def format_label_map(self) -> str:
        """Format labelmap.txt.

        Returns:
            A header, a row for each pixel value up to the highest class id, and a void row.
        """
        return f"{_LABEL_MAP_HEADER}{self.format_rows(0)}{_format_row(VOID, self.void.color)}"

    def format_rows(self, first_id: int) -> str:
        """Format rows of labelmap.txt. A row's index is its id, so an unused id gets a void row.

        Args:
            first_id: The pixel value of the first row to include.

        Returns:
            One line for each pixel value from `first_id` to the highest class id.
        """
        names = {entry.class_id: name for name, entry in self.classes.items()}
        rows = list(enumerate(self.colors))[first_id:]
        return "".join(_format_row(names.get(class_id, VOID), color) for class_id, color in rows)

    def encode_labels(self, labels: np.ndarray, classes: Sequence[str], void_id: int) -> np.ndarray:
        """Convert class indices to pixel values.

        Args:
            labels: Indices into `classes`, with -1 for no class.
            classes: Class names of this palette.
            void_id: The pixel value for -1.

        Returns:
            An array of the same shape: uint8 if all ids fit, and otherwise uint16.
        """
        lookup_table = np.array([*(self.classes[name].class_id for name in classes), void_id])
        needs_uint16 = max(len(self.colors) - 1, void_id) > _UINT8_MAX
        return lookup_table.astype(np.uint16 if needs_uint16 else np.uint8)[labels]

    def write_mask(self, path: Path, labels: np.ndarray, classes: Sequence[str]) -> None:
        """Write a palette PNG or, if an id exceeds 255, a 16-bit grayscale PNG.

        Args:
            path: The output file.
            labels: Indices into `classes`, of shape (height, width), with -1 for no class.
            classes: Class names of this palette.
        """
        image = Image.fromarray(self.encode_labels(labels, classes, self.void.class_id))
        if image.mode == "L":
            colors = [*self.colors, *[self.void.color] * 256][:256]
            image.putpalette(bytes(channel for color in colors for channel in color))
        with replace_atomically(path) as temp_path:
            image.save(temp_path, "PNG", compress_level=3)


def write_masks(dataset: Dataset, root: Path, classes: list[str], keep_directories: bool) -> None:
    """Write `root/images`, `root/masks` and `root/labelmap.txt`.

    A point is one pixel of its mask. It is also a row of `root/points.csv`, because a mask cannot
    distinguish it from the other pixels of its class.
    """
    if BACKGROUND not in classes and any(sample.is_fully_annotated for sample in dataset.samples):
        classes = [*classes, BACKGROUND]
    palette = MaskPalette.from_classes(classes, dataset.class_numbers, dataset.class_colors)
    indices = {name: index for index, name in enumerate(classes)}
    point_rows = []
    for name, sample, size, annotations in copy_images(dataset, root / "images", keep_directories):
        fill_value = indices[BACKGROUND] if sample.is_fully_annotated else -1
        labels = np.full(size[::-1], fill_value, np.int16)
        _paint_by_area(labels, annotations, indices)
        palette.write_mask((root / "masks" / name).with_suffix(".png"), labels, classes)
        for point in (annotation for annotation in annotations if annotation.region.is_point):
            x, y = point.region.box[:2]
            point_rows.append({"file": f"images/{name}", "x": x, "y": y, "label": point.label})
    write_atomically(root / LABEL_MAP_FILENAME, palette.format_label_map())
    if point_rows:
        text = io.StringIO()
        start_csv(text, list(point_rows[0]))(point_rows)
        write_atomically(root / _POINTS_FILENAME, text.getvalue().encode())


def _paint_by_area(
    labels: np.ndarray, annotations: Sequence[Annotation], indices: Mapping[str, int]
) -> None:
    """Paint `annotations` into `labels`, so that each pixel gets the smallest region on it.

    A semantic mask is one region for an entire class, so its connected components are compared.
    """
    min_areas = np.full(labels.shape, labels.size, np.int32)
    for annotation in annotations:
        x0, y0, x1, y1 = annotation.region.box
        mask, window = annotation.region.mask(), np.s_[y0:y1, x0:x1]
        is_semantic = annotation.is_semantic_mask
        areas = _compute_component_areas(mask) if is_semantic else np.count_nonzero(mask)
        is_on_top = mask & (areas <= min_areas[window])
        labels[window][is_on_top] = indices[annotation.label]
        np.copyto(min_areas[window], areas, where=is_on_top)


def _compute_component_areas(mask: np.ndarray) -> np.ndarray:
    """Return, for each pixel, the area of the connected component that contains it."""
    _, components, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    return np.take(statistics[:, cv2.CC_STAT_AREA], np.asarray(components, np.int32))


def _format_row(name: str, color: Color) -> str:
    return f"{' '.join(name.splitlines())}:{','.join(map(str, color))}::\n"


def _allocate_entries(
    names: Iterable[str],
    class_ids: Mapping[str, int],
    colors: Mapping[str, Color],
    reserved: Sequence[PaletteEntry],
) -> dict[str, PaletteEntry]:
    """Give each name a unique id and color. The requested ones have priority."""
    names = list(dict.fromkeys(names))
    used_ids = {entry.class_id for entry in reserved}
    used_colors = {entry.color for entry in reserved}
    granted_ids = {}
    for name in names:
        if 0 <= (class_id := class_ids.get(name, -1)) < _UINT16_MAX and class_id not in used_ids:
            granted_ids[name] = class_id
            used_ids.add(class_id)
    # Gaps are not filled: the user's masks may use those values for unlabeled pixels.
    first_free_id = max(used_ids - {_UINT8_MAX, _UINT16_MAX}, default=-1) + 1
    free_ids = (value for value in count(first_free_id) if value not in used_ids)
    entries = {}
    for name in sorted(names, key=lambda name: name not in colors):
        class_id = granted_ids[name] if name in granted_ids else next(free_ids)
        color = _find_unused_color(colors.get(name) or get_class_color(class_id), used_colors)
        entries[name] = PaletteEntry(class_id, color)
        used_colors.add(color)
    return entries


def _find_unused_color(color: Color, used_colors: set[Color]) -> Color:
    """Increment `color` as a 24-bit integer until it is not in `used_colors`."""
    red, green, blue = color
    while (red, green, blue) in used_colors:
        red, green, blue = ((int.from_bytes([red, green, blue]) + 1) % 2**24).to_bytes(3)
    return red, green, blue
