"""Migrations of a model file's contents from each old format to the next one."""

import statistics
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.datasets import BACKGROUND, VOID, is_anomalous_name
from sightword.features.spectrum import SLOPE_COUNT
from sightword.images.color import get_class_color
from sightword.images.geometry import Region
from sightword.storage.container import ArrayGroups, Metadata
from sightword.storage.schema import pack_annotations, pack_table, unpack_ragged_column
from sightword.tasks.classification.near_duplicates import hash_gray_thumbnails
from sightword.tasks.scale_estimation import UNKNOWN_STD
from sightword.training.annotations import ImageAnnotations, StoredAnnotation, compute_annotation_id
from sightword.training.table import FeatureTable

_FORMAT_1_EXAMPLE_KEYS = ("label", "view", "file", "source", "place", "box", "image_size")


def migrate_format_1(metadata: Metadata, groups: ArrayGroups) -> tuple[Metadata, ArrayGroups]:
    """Convert the contents of a format 1 file to format 2."""
    examples, patches = metadata["examples"], groups.get("cells", {})
    records, image_keys = _rebuild_annotations(examples, patches)
    annotation_columns, masks = pack_annotations(records)
    areas = [width * height for width, height in examples["image_size"]]
    areas = [int(statistics.median(areas))] if metadata["framing"]["whole_images"] else areas
    class_names = groups["head.pixels"]["classes"].tolist()
    classifier_names = [name for name in ("regions", "boxes") if f"head.{name}" in groups]
    head_names = {"naming": classifier_names, "segmentation": ["pixels"], "detection": ["objects"]}
    migrated = {
        "method": groups.get("method", {}),
        "labels": masks,
        "naming": pack_table(_convert_examples(examples, groups["examples"], image_keys)),
        "segmentation": _convert_patches(patches, records),
        "segmentation.pixels": groups["head.pixels"],
        "detection": pack_table(_convert_feature_maps(groups.get("boards", {}), records)),
        "detection.objects": _convert_detector_head(groups.get("head.windows", {})),
    }
    view_count = len(set(zip(examples["label"], examples["view"], strict=True)))
    for name in classifier_names:
        migrated[f"naming.{name}"] = _convert_classifier_head(groups[f"head.{name}"], view_count)
    return metadata | {
        "format": 2,
        "descriptor_version": 1,
        "pretrained": {k: v for k, v in metadata["facts"].items() if k in ("backbone", "revision")},
        "framing": metadata["framing"] | {"smallest": min(areas), "largest": max(areas)},
        "value_ranges": [metadata["value_range"]] if metadata["value_range"] else [],
        "palette": [(name, i, get_class_color(i)) for i, name in enumerate(class_names)],
        "labels": annotation_columns,
        "tasks": {task: {"version": 1, "heads": names} for task, names in head_names.items()},
    }, migrated


def _rebuild_annotations(
    examples: dict[str, list[Any]], patches: Arrays
) -> tuple[list[ImageAnnotations], list[int]]:
    """Return the annotations by image, and the image key of each example."""
    background_ids = patches["places"][patches["labels"] == BACKGROUND] if patches else np.empty(0)
    background_id_set = set(background_ids.tolist())
    records: dict[int, ImageAnnotations] = {}
    annotations, image_keys = defaultdict(list), []
    rows = zip(*(examples[key] for key in _FORMAT_1_EXAMPLE_KEYS), strict=True)
    for name, view, file, digest, annotation_id, box, size in rows:
        # An annotation ID hashes the region's pixels, so it reveals whether the region was a box.
        is_box = annotation_id == compute_annotation_id(digest, Region(box := tuple(box)))
        is_crop = is_box and box == (0, 0, *size)
        is_fully_annotated = (
            compute_annotation_id(digest, None) in background_id_set and not is_crop
        )
        record = ImageAnnotations(digest, file, tuple(size), (), is_crop, is_fully_annotated)
        records.setdefault(record.key, record)
        annotation = StoredAnnotation(name, view, box, annotation_id, is_mask_missing=not is_box)
        annotations[record.key].append(annotation)
        image_keys.append(record.key)
    return [replace(r, annotations=tuple(annotations[r.key])) for r in records.values()], image_keys


def _convert_examples(
    examples: dict[str, list[Any]], arrays: Arrays, image_keys: list[int]
) -> FeatureTable:
    box_counts, descriptor_dim = np.diff(arrays["box_ends"]), arrays["descriptors"].shape[1]
    box_shapes = np.column_stack([box_counts, np.full_like(box_counts, descriptor_dim)])
    thumbnail_shapes = np.diff(arrays["thumbnail_ends"])[:, None]
    return {
        "image": np.array(image_keys),
        "place": np.array(examples["place"]),
        "box": np.array(examples["box"], np.int32),
        "contrast": np.zeros(len(image_keys), bool),
        "descriptor": arrays["descriptors"],
        "box_descriptors": unpack_ragged_column(arrays["box_descriptors"].ravel(), box_shapes),
        "likeness": hash_gray_thumbnails(arrays["likenesses"]),
        "thumbnail": unpack_ragged_column(arrays["thumbnails"], thumbnail_shapes),
    }


def _convert_patches(patches: Arrays, records: list[ImageAnnotations]) -> FeatureTable:
    if not patches:
        return {}
    image_keys = {compute_annotation_id(record.digest, None): record.key for record in records}
    image_keys |= {a.annotation_id: record.key for record in records for a in record.annotations}
    old_keys = {"label": "labels", "place": "places", "share": "shares", "rank": "ranks"}
    return {
        # An image that was marked empty has patches but no record, so its ID serves as its key.
        "image": np.array([image_keys.get(key, key) for key in patches["places"].tolist()]),
        **{key: patches[old_key] for key, old_key in old_keys.items()},
        **{key: patches[key] for key in ("codes", "steps", "region_cells")},
    }


def _convert_feature_maps(arrays: Arrays, records: list[ImageAnnotations]) -> FeatureTable:
    from sightword.tasks.detection.training_data import add_empty_scene_columns

    if not arrays:
        return {}
    shapes, counts = arrays["shapes"][:, :2], arrays["shapes"][:, 2:]
    feature_shapes = np.hstack([shapes, np.full_like(counts, arrays["codes"].shape[1])])
    box_shapes = np.hstack([counts, np.full_like(counts, 4)])
    annotation_ids = unpack_ragged_column(arrays["places"], counts)
    # Only a scene whose masks are all known can be encoded again. Other rows get the image key 0,
    # so that they are never replaced.
    scenes = (
        r for r in records if not r.is_crop and len(r.usable_annotations) == len(r.annotations)
    )
    image_keys = {a.annotation_id: record.key for record in scenes for a in record.annotations}
    first_ids = [int(ids[0]) if len(ids) else 0 for ids in annotation_ids]
    table = {
        "image": np.array([image_keys.get(key, 0) for key in first_ids]),
        "place": np.array(first_ids),
        "rank": arrays["keys"],
        "codes": unpack_ragged_column(arrays["codes"].ravel(), feature_shapes),
        "steps": unpack_ragged_column(arrays["steps"], shapes),
        "owners": unpack_ragged_column(arrays["owners"], shapes),
        "boxes": unpack_ragged_column(arrays["boxes"].ravel(), box_shapes),
        "sizes": unpack_ragged_column(arrays["sizes"], counts),
        "places": annotation_ids,
    }
    return add_empty_scene_columns(table)


def _convert_classifier_head(head: Arrays, view_count: int) -> Arrays:
    """Format 1 used only the nearest example, and one rejection radius for all class views."""
    radii, zero = np.full(view_count, 1 - head["threshold"]), np.array(0.0)
    return head | {"radii": radii, "mean_weight": zero, "shared": zero}


def _convert_detector_head(head: Arrays) -> Arrays:
    """Format 1 had only the sliding window, and always searched a pyramid."""
    if not head:
        return {}
    arrays = {f"scanner.{key}": array for key, array in head.items()}
    return arrays | {"choices.classes": head["classes"], "choices.pyramid": np.array(True)}


def migrate_format_2(metadata: Metadata, groups: ArrayGroups) -> tuple[Metadata, ArrayGroups]:
    """Convert the contents of a format 2 file to format 3."""
    columns = metadata["labels"] | {"stack": [""] * len(metadata["labels"]["digest"])}
    if metadata["method"] == "deep":  # the kernels round differently from the graph of format 2
        groups["method"] |= {"legacy_graph": np.array(True)}
    if head := groups.get("inspection.reference"):
        # Format 2 scored the six worst patches, and stored synthetic anomalies as a class with a
        # lower gain.
        is_synthetic = head.get("flaw_names", np.empty(0, str)) == VOID
        gains = np.where(is_synthetic, 0.7, 3).astype(np.float32)
        head = head | {"worst_cells": np.array(6), "flaw_gains": gains}
        groups = groups | {"inspection.reference": head}
    changes = {"format": 3, "labels": columns, "channels": None, "taught_grey": False}
    return metadata | changes, groups


def _migrate_value_ranges(metadata: Metadata) -> Metadata:
    """Format 3 had linear ranges, and appended one for training images that the others clipped."""
    if channels := metadata["channels"]:
        sample_type, ranges = channels["sample_type"], channels["ranges"]
        return {"sample_type": sample_type, "keeps_8_bit": False, "linear_ranges": ranges}
    return {"linear_ranges": [[value_range] for value_range in metadata["value_ranges"]]}


def _migrate_texture_statistics(groups: ArrayGroups) -> ArrayGroups:
    """Format 3 had a roughness and a contrast. The spectral slopes that replace it are unknown."""
    fill_values = {"grain": np.nan, "means": 0.0, "spreads": UNKNOWN_STD}

    def convert(key: str, array: np.ndarray) -> np.ndarray:
        if key not in fill_values:
            return array
        slopes = np.full((*array.shape[:-1], SLOPE_COUNT), fill_values[key])
        return np.concatenate([array[..., :1], slopes], axis=-1)

    return groups | {
        name: {key: convert(key, array) for key, array in groups[name].items()}
        for name in ("resolution", "resolution.grain")
        if name in groups
    }


def migrate_format_3(metadata: Metadata, groups: ArrayGroups) -> tuple[Metadata, ArrayGroups]:
    """Convert the contents of a format 3 file to format 4."""
    metadata = metadata | {"intensity": _migrate_value_ranges(metadata)}
    groups = _migrate_texture_statistics(groups)
    metadata, groups = _migrate_normal_classes(metadata, groups)
    columns = metadata["labels"] | {"point": [False] * len(metadata["labels"]["name"])}
    groups = _migrate_detector_head(_migrate_classifier_heads(groups))
    return metadata | {"format": 4, "labels": columns, "resize_factor": None}, groups


def _migrate_detector_head(groups: ArrayGroups) -> ArrayGroups:
    """Format 3 stored no cross-validated count error."""
    head = groups.get("detection.objects", {})
    if "choices.threshold" not in head:
        return groups
    return groups | {"detection.objects": head | {"choices.count_error": np.array(np.nan)}}


def _migrate_normal_classes(
    metadata: Metadata, groups: ArrayGroups
) -> tuple[Metadata, ArrayGroups]:
    """Format 3 took all classes as normal unless one was `good`. That holds until the next fit."""
    names = sorted(name for name in set(metadata["labels"]["name"]) if not is_anomalous_name(name))
    head = groups.get("inspection.reference", {}) | {"normal_classes": np.array(names, str)}
    task = metadata["tasks"].get("inspection", {"version": 1}) | {"heads": ["reference"]}
    tasks = metadata["tasks"] | {"inspection": task}
    return metadata | {"tasks": tasks}, groups | {"inspection.reference": head}


def _migrate_classifier_heads(groups: ArrayGroups) -> ArrayGroups:
    """Format 3 had no whitening, and a familiarity that ignored the number of examples."""
    defaults = {"whitening": np.empty((0, 0), np.float32), "evidence_count": np.array(0)}
    names = [name for name in ("naming.regions", "naming.boxes") if groups.get(name)]
    return groups | {name: groups[name] | defaults for name in names}


MIGRATIONS = migrate_format_1, migrate_format_2, migrate_format_3  # the first is from format 1
