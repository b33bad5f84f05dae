"""The exemplar head's feature table, and the choice of the classes that this head detects."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.datasets import BACKGROUND
from sightword.features.extractor import FeatureExtractor
from sightword.features.quantization import dequantize, quantize
from sightword.tasks.base import Stage
from sightword.training.annotations import AnnotatedImage, ImageAnnotations
from sightword.training.exemplars.maps import (
    ExemplarEncoder,
    ExemplarMap,
    compute_min_scale,
    plan_windows,
    select_small_classes,
)
from sightword.training.scene_windows import group_by_rarest_class
from sightword.training.table import (
    ANNOTATION_ID,
    IMAGE_KEY,
    QUANTIZATION_SCALES,
    QUANTIZED_FEATURES,
    FeatureTable,
    concatenate_tables,
    count_rows,
    make_ragged_column,
    sample_balanced,
    take_rows,
)
from sightword.training.training_set import FeatureSampler, TrainingSet

_MAX_TABLE_CELLS = 18_000  # 21 MB with `deep`
_MIN_DENSE_OBJECTS = 20  # drawn in fully annotated images: enough for the dense head on their own


class ExemplarStage(Stage):
    """Holds the table from which `DetectionTask` fits the exemplar head."""

    name, version = "exemplars", 1
    head_names = ()

    @staticmethod
    def create_sampler(training_set: TrainingSet) -> FeatureSampler:
        """Plan which images of `training_set` contribute feature maps."""
        return ExemplarSampler.plan(training_set, select_exemplar_classes(training_set.images))

    def create_incremental_sampler(self, training_set: TrainingSet) -> FeatureSampler:
        """Leave the classes that the other heads have learned to them: their images are gone."""
        images = self.training_set.images
        known = {annotation.class_name for record in images for annotation in record.annotations}
        excluded = known - list_table_classes(self.training_set)
        return ExemplarSampler.plan(
            training_set, select_exemplar_classes(training_set.images) - excluded
        )

    def fit_head(self, head_name: str) -> Arrays:
        """Raise KeyError, as this stage has no head."""
        raise KeyError(head_name)


def select_exemplar_classes(images: Sequence[ImageAnnotations]) -> set[str]:
    """Return the classes that the dense head cannot learn, and the exemplar head can.

    The dense head needs drawn extents in fully annotated images. Without those, the exemplar head
    takes the classes that are small or annotated mostly with points, and have no crops.
    """
    totals, points, drawn, excluded = Counter[str](), Counter[str](), Counter[str](), {BACKGROUND}
    for record in images:
        for item in record.annotations:
            if record.is_crop or item.is_semantic_mask:
                excluded.add(item.class_name)
            elif not item.is_crowd:
                totals[item.class_name] += 1
                points[item.class_name] += item.is_point
                drawn[item.class_name] += record.is_fully_annotated and not item.is_point
    names = {
        n for n in totals.keys() - excluded if drawn[n] < min(totals[n] / 2, _MIN_DENSE_OBJECTS)
    }
    small = select_small_classes(images) if names else set()
    return {name for name in names if name in small or 2 * points[name] > totals[name]}


def list_table_classes(training_set: TrainingSet) -> set[str]:
    """Return the classes for which the rows of the exemplar table were sampled."""
    table = training_set.tables.get(ExemplarStage.name, {})
    annotations = training_set.annotations_by_id
    keys = (key for row in table.get("exemplars", ()) for key in row.tolist())
    return {annotations[key].class_name for key in keys if key in annotations}


@dataclass(frozen=True)
class ExemplarSampler(FeatureSampler):
    """Gives one row for each encoded window."""

    class_names: frozenset[str] = frozenset()
    min_scale: float = 0.0
    cell_limits: frozenset[tuple[int, int]] = frozenset()  # by image key

    @classmethod
    def plan(cls, training_set: TrainingSet, class_names: set[str]) -> ExemplarSampler:
        """Select the images from their annotations alone."""
        if not class_names:
            return cls()
        images, geometry = training_set.images, training_set.extractor.geometry
        min_scale = compute_min_scale(images, class_names)
        counts = plan_windows(geometry, images, class_names, min_scale, _MAX_TABLE_CELLS)
        return cls(frozenset(class_names), min_scale, frozenset(counts.items()))

    def sample_image(self, extractor: FeatureExtractor, annotated: AnnotatedImage) -> FeatureTable:
        """Encode the image, if it was selected."""
        if not (count := dict(self.cell_limits).get(annotated.record.key)):
            return {}
        maps = ExemplarEncoder(extractor).encode_scene(annotated, self.min_scale, count)
        annotations = annotated.record.annotations
        ids = [a.annotation_id for a in annotations if a.class_name in self.class_names]
        return concatenate_tables(_build_row(item, np.array(ids, np.int64)) for item in maps)

    def reduce_table(self, table: FeatureTable, training_set: TrainingSet) -> FeatureTable:
        """Apply the budget, which the rows of an earlier model count toward."""
        if not table:
            return table
        annotations = training_set.annotations_by_id
        names = [
            [annotations[key].class_name for key in keys.tolist() if key in annotations]
            for keys in table["exemplars"]
        ]
        costs = np.array([scales[..., 0].size for scales in table[QUANTIZATION_SCALES]])
        groups = group_by_rarest_class(names)
        return take_rows(table, sample_balanced(groups, _MAX_TABLE_CELLS, table[IMAGE_KEY], costs))


def _build_row(item: ExemplarMap, exemplar_ids: np.ndarray) -> FeatureTable:
    codes, scales = zip(*map(quantize, item.features), strict=True)
    entries = {
        QUANTIZED_FEATURES: np.dstack(codes),
        QUANTIZATION_SCALES: np.dstack(scales),
        "colors": item.colors.astype(np.float16),
        "valid": item.is_valid,
        "exemplars": exemplar_ids,
    }
    return {key: make_ragged_column([entry]) for key, entry in entries.items()} | {
        ANNOTATION_ID: np.zeros(1, np.int64),
        "widths": np.array([[features.shape[2] for features in item.features]]),
        "window": np.array([item.box]),
        "scale": np.array([item.scale]),
    }


def read_exemplar_maps(training_set: TrainingSet) -> list[ExemplarMap]:
    """Return the rows of the exemplar table, with the current annotations of their images."""
    table = training_set.tables.get(ExemplarStage.name, {})
    records, maps = {record.key: record for record in training_set.images}, []
    for index in range(count_rows(table)):
        row = {key: column[index] for key, column in table.items()}
        blocks = np.split(row[QUANTIZED_FEATURES], row["widths"].cumsum()[:-1], axis=2)
        features = [dequantize(b, row[QUANTIZATION_SCALES][..., i]) for i, b in enumerate(blocks)]
        record, box = records[int(row[IMAGE_KEY])], tuple(row["window"].tolist())
        colors = row["colors"].astype(np.float32)
        maps.append(ExemplarMap(record, box, float(row["scale"]), features, colors, row["valid"]))
    return maps
