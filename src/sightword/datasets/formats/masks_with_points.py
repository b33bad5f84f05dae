"""Masks with a `points.csv` beside them, as Sightword exports images that have points and areas."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sightword.datasets.formats.csv_labels import is_label_table, read_csv_labels
from sightword.datasets.formats.mask_images import read_mask_images
from sightword.datasets.index import DatasetIndex, LazySample, ReaderOutput, ReadResult
from sightword.datasets.samples import Annotation, Annotator, Sample
from sightword.images import Picture
from sightword.images.geometry import Region

POINT_TABLE_FILENAME = "points.csv"


@dataclass(frozen=True)
class _MaskAndPointAnnotator:
    """Returns the table's points, and the mask's regions without the dots that repeat them."""

    annotate_mask: Annotator
    annotate_points: Annotator

    def __call__(self, image: Picture) -> list[Annotation]:
        points = list(self.annotate_points(image))
        areas = (
            _remove_dots(a, points) for a in self.annotate_mask(image) if not a.region.is_point
        )
        return [*filter(None, areas), *points]


def _remove_dots(annotation: Annotation, points: list[Annotation]) -> Annotation | None:
    x0, y0, x1, y1 = annotation.region.box
    mask = np.pad(annotation.region.mask(), 1)
    remainder = mask.copy()
    positions = [p.region.box[:2] for p in points if p.label == annotation.label]
    inside = [(x - x0 + 1, y - y0 + 1) for x, y in positions if x0 <= x < x1 and y0 <= y < y1]
    for x, y in inside:
        remainder[y, x] = False
    for x, y in inside:
        mask[y, x] &= remainder[y - 1 : y + 2, x - 1 : x + 2].any()
    if not mask.any():
        return None
    return replace(annotation, region=Region.from_mask(mask, (x0 - 1, y0 - 1)))


def read_masks_and_points(index: DatasetIndex) -> ReaderOutput:
    """Yield the output of `read_mask_images`, with the points of a table in the root."""
    masks, table, points = ReadResult(), (POINT_TABLE_FILENAME,), ReadResult()
    masks.accumulate(read_mask_images(index))
    if masks.samples and table in index.scoped_files and is_label_table(index, table):
        points.accumulate(read_csv_labels(replace(index, scope=table)))
    point_samples = {sample.name: sample for sample in points.samples}
    masks.samples = [
        replace(s, load=partial(_load_both, s, point_samples.pop(s.name)))
        if s.name in point_samples
        else s
        for s in masks.samples
    ]
    yield masks
    yield replace(points, samples=list(point_samples.values()))


def _load_both(masks: LazySample, points: LazySample, skipped: list[str]) -> Sample | None:
    sample, point_sample = masks.load(skipped), points.load(skipped)
    if not sample or not point_sample or point_sample.is_crop:
        return sample
    return replace(sample, annotate=_MaskAndPointAnnotator(sample.annotate, point_sample.annotate))
