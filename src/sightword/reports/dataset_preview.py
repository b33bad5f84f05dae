"""The contact sheet: thumbnails of a dataset with its annotations, to check how it was parsed."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sightword import drawing
from sightword.datasets import Dataset, Sample
from sightword.evaluation.classification import format_class_view
from sightword.images.color import get_class_color
from sightword.reports.rendering import draw_figures, encode_data_uri, format_css_color, write_page
from sightword.runtime.errors import SightwordError, UsageError
from sightword.runtime.files import replace_atomically
from sightword.runtime.parallel import ordered_map
from sightword.runtime.progress import track_progress
from sightword.training.table import subsample_evenly

_HTML_SUFFIXES, _IMAGE_SUFFIXES = (".html", ".htm"), (".png", ".jpg", ".jpeg", ".webp")
_MAX_THUMBNAILS = 90  # on one sheet
_MAX_SCANNED_SAMPLES = 2000  # that are opened to find examples of every class
_MAX_CAPTIONS = 12  # an image with more annotations gets one caption for each class
_SCENE_SIDE_PIXELS, _CROP_SIDE_PIXELS = 360, 180
_MAX_SHEET_WIDTH_PIXELS, _GAP_PIXELS = 1850, 8


class _Thumbnail(NamedTuple):
    file_name: str
    pixels: np.ndarray
    label_counts: Counter[str]


def contact_sheet(dataset: Dataset, path: str | os.PathLike[str]) -> None:
    """Write thumbnails of up to 90 annotated images, selected to cover as many classes as possible.

    Args:
        dataset: The dataset, as `read_dataset` returns it.
        path: The output file: a page (.html) or a single image (.png, .jpg or .webp).

    Raises:
        UsageError: If `path` has another suffix.
    """
    path = Path(path)
    if path.suffix.lower() not in (*_HTML_SUFFIXES, *_IMAGE_SUFFIXES):
        raise UsageError(
            f"{path}: a contact sheet is written as .html, .png, .jpg or .webp, got {path.suffix!r}"
        )
    samples = subsample_evenly(dataset.samples + dataset.refused_samples, _MAX_SCANNED_SAMPLES)
    side = _CROP_SIDE_PIXELS if all(sample.is_crop for sample in samples) else _SCENE_SIDE_PIXELS
    errors = []

    def read_labels(sample: Sample) -> set[str] | None:
        try:
            return {annotation.label for annotation in sample.open()[1]}
        except SightwordError as error:
            errors.append(str(error))
            return None

    label_sets = track_progress(ordered_map(read_labels, samples), "Reading", len(samples))
    pairs = zip(label_sets, samples, strict=True)
    readable = [(sample, labels) for labels, sample in pairs if labels is not None]
    value_range = Dataset([sample for sample, _ in readable]).compute_value_range()
    classes = sorted({label for _, labels in readable for label in labels})
    palette = {label: get_class_color(index) for index, label in enumerate(classes)}

    def draw_thumbnail(sample: Sample) -> _Thumbnail:
        image, annotations = sample.open(value_range)
        regions = [annotation.region for annotation in annotations]
        colors = [palette[annotation.label] for annotation in annotations]
        captions = names = [format_class_view((a.label, a.view)) for a in annotations]
        if len(names) > _MAX_CAPTIONS:
            first = {name: index for index, name in reversed(list(enumerate(names)))}
            captions = [name if first[name] == index else "" for index, name in enumerate(names)]
        pixels = drawing.read_downscaled(image, side)
        pixels = drawing.draw_regions(
            pixels, regions, captions, colors, size=image.size, longest=side
        )
        return _Thumbnail(sample.name, pixels, Counter(names))

    thumbnails = draw_figures(draw_thumbnail, _select_samples(readable))
    if path.suffix.lower() in _IMAGE_SUFFIXES:
        with replace_atomically(path) as temp_path:
            _build_montage([thumbnail.pixels for thumbnail in thumbnails], side).save(temp_path)
        return
    write_page(
        path,
        "contact.html",
        dataset=dataset,
        side=side,
        skipped=[*dataset.skipped, *sorted(errors)],
        legend=[(label, format_css_color(color)) for label, color in palette.items()],
        thumbnails=[(name, encode_data_uri(pixels), counts) for name, pixels, counts in thumbnails],
    )


def _select_samples(labeled_samples: list[tuple[Sample, set[str]]]) -> list[Sample]:
    """Select an image of each class, then evenly spaced others. They keep the dataset's order."""
    selected: set[int] = set()
    covered_classes: set[str] = set()
    for index, (_, labels) in enumerate(labeled_samples):
        if labels - covered_classes and len(selected) < _MAX_THUMBNAILS:
            selected.add(index)
            covered_classes |= labels
    remaining = [index for index in range(len(labeled_samples)) if index not in selected]
    count = min(_MAX_THUMBNAILS - len(selected), len(remaining))
    selected.update(remaining[rank * len(remaining) // count] for rank in range(count))
    return [labeled_samples[index][0] for index in sorted(selected)]


def _build_montage(images: list[np.ndarray], side: int) -> Image.Image:
    stride = side + _GAP_PIXELS
    column_count = max(min(_MAX_SHEET_WIDTH_PIXELS // stride, len(images)), 1)
    rows = [images[start : start + column_count] for start in range(0, len(images), column_count)]
    tops = np.cumsum([_GAP_PIXELS, *(max(map(len, row)) + _GAP_PIXELS for row in rows)]).tolist()
    sheet = Image.new("RGB", (column_count * stride + _GAP_PIXELS, tops[-1]), "white")
    for row, top in zip(rows, tops, strict=False):
        for column, pixels in enumerate(row):
            left = _GAP_PIXELS + column * stride + (side - pixels.shape[1]) // 2
            sheet.paste(Image.fromarray(pixels), (left, top))
    return sheet
