"""The stored keys of the model file, and conversions between objects and their stored form.

Each key table maps a field name to its key in the file. Fields may be renamed; keys may not.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import ScaleConfig
from sightword.images.channels import ChannelConfig
from sightword.images.tone_mapping import IntensityMapping
from sightword.methods.interface import Encoder
from sightword.storage.container import Metadata
from sightword.training.annotations import ImageAnnotations, StoredAnnotation
from sightword.training.table import FeatureTable, make_ragged_column

_SCALE_CONFIG_KEYS = {
    "uses_crops": "crops",
    "all_whole_images": "whole_images",
    "has_whole_images": "some_whole",
    "min_scale": "least_scale",
    "detail_zoom": "detail",
    "min_area": "smallest",
    "max_area": "largest",
}
_CHANNEL_CONFIG_KEYS = {
    "names": "names",
    "selected_indices": "chosen",
}
_INTENSITY_KEYS = {
    "sample_type": "sample_type",
    "white_level": "white_level",
    "curves": "curves",
    "keeps_8_bit": "keeps_8_bit",
    "linear_ranges": "linear_ranges",
    "exposures": "exposures",
}
_IMAGE_KEYS = {
    "digest": "digest",
    "file": "file",
    "size": "size",
    "is_crop": "crop",
    "is_fully_annotated": "complete",
    "pixel_size_meters": "pixel_metres",
    "stack_digest": "stack",
}
_ANNOTATION_KEYS = {
    "class_name": "name",
    "view": "view",
    "box": "box",
    "annotation_id": "place",
    "compressed_mask": "outline",
    "is_semantic_mask": "painted",
    "is_crowd": "crowd",
    "is_mask_missing": "outline_lost",
    "is_point": "point",
}
_SHAPES_SUFFIX = ".shapes"  # of the array that holds the shapes of a ragged column's entries


def _get_stored_values(instance: object, keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(instance, field) for field, key in keys.items()}


def _get_field_values(stored: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {field: stored[key] for field, key in keys.items() if key in stored}


def pack_extractor(extractor: FeatureExtractor) -> Metadata:
    """Return the metadata entries for everything in `extractor` except its encoder."""
    channels = extractor.channels
    return {
        "framing": _get_stored_values(extractor.scale_config, _SCALE_CONFIG_KEYS),
        "intensity": _get_stored_values(extractor.intensity, _INTENSITY_KEYS),
        "channels": channels and _get_stored_values(channels, _CHANNEL_CONFIG_KEYS),
        "taught_grey": extractor.trained_on_grayscale,
    }


def unpack_channels(metadata: Metadata) -> ChannelConfig | None:
    """Return the channel configuration, or None for a model of gray or RGB images."""
    if not (stored := metadata["channels"]):
        return None
    fields = {field: _to_tuples(stored[key]) for field, key in _CHANNEL_CONFIG_KEYS.items()}
    return ChannelConfig(**fields)


def unpack_extractor(metadata: Metadata, encoder: Encoder) -> FeatureExtractor:
    """Invert `pack_extractor`. Scale keys that an old format lacks get their defaults."""
    intensity = _get_field_values(metadata["intensity"], _INTENSITY_KEYS)
    return FeatureExtractor(
        encoder,
        ScaleConfig(**_get_field_values(metadata["framing"], _SCALE_CONFIG_KEYS)),
        IntensityMapping.from_tuples(**{f: _to_tuples(v) for f, v in intensity.items()}),
        unpack_channels(metadata),
        metadata["taught_grey"],
    )


def _to_tuples(value: Any) -> Any:
    """Convert JSON lists to tuples, recursively."""
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value


def pack_table(table: FeatureTable) -> Arrays:
    """Flatten each ragged column to its concatenated entries and an array of their shapes."""
    arrays = {}
    for key, column in table.items():
        if column.dtype == object:
            arrays[key + _SHAPES_SUFFIX] = np.array([entry.shape for entry in column], np.int64)
            column = np.concatenate([entry.ravel() for entry in column])
        arrays[key] = column
    return arrays


def unpack_table(arrays: Arrays) -> FeatureTable:
    """Invert `pack_table`."""
    table = {key: array for key, array in arrays.items() if not key.endswith(_SHAPES_SUFFIX)}
    for key in table:
        if (shapes := arrays.get(key + _SHAPES_SUFFIX)) is not None:
            table[key] = unpack_ragged_column(table[key], shapes)
    return table


def unpack_ragged_column(flat: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Split `flat` into a ragged column with one entry for each row of `shapes`."""
    pairs = zip(_compute_slices(shapes.prod(axis=1)), shapes.tolist(), strict=True)
    return make_ragged_column([flat[span].reshape(shape) for span, shape in pairs])


def _compute_slices(lengths: Any) -> list[slice]:
    return [slice(*span) for span in pairwise([0, *np.cumsum(lengths).tolist()])]


def pack_annotations(records: Sequence[ImageAnnotations]) -> tuple[Metadata, Arrays]:
    """Return JSON columns for all images and annotations, and the compressed masks as arrays."""
    annotations = [annotation for record in records for annotation in record.annotations]
    columns = _to_columns(records, _IMAGE_KEYS) | _to_columns(annotations, _ANNOTATION_KEYS)
    columns["file"] = list(map(_strip_private_path, columns["file"]))
    columns["label_count"] = [len(record.annotations) for record in records]
    masks = [np.frombuffer(mask, np.uint8) for mask in columns.pop("outline")]
    return columns, pack_table({"outline": make_ragged_column(masks)})


def unpack_annotations(columns: Metadata, arrays: Arrays) -> list[ImageAnnotations]:
    """Invert `pack_annotations`."""
    columns = columns | {"outline": [mask.tobytes() for mask in unpack_table(arrays)["outline"]]}
    annotations = [StoredAnnotation(**row) for row in _iter_rows(columns, _ANNOTATION_KEYS)]
    rows = zip(
        _iter_rows(columns, _IMAGE_KEYS), _compute_slices(columns["label_count"]), strict=True
    )
    return [ImageAnnotations(**row, annotations=tuple(annotations[span])) for row, span in rows]


def _to_columns(instances: Sequence[object], keys: Mapping[str, str]) -> dict[str, list[Any]]:
    return {key: [getattr(item, field) for item in instances] for field, key in keys.items()}


def _iter_rows(columns: Metadata, keys: Mapping[str, str]) -> Iterable[dict[str, Any]]:
    for values in zip(*(columns[key] for key in keys.values()), strict=True):
        yield dict(zip(keys, map(_to_tuples, values), strict=True))


def _strip_private_path(file: str) -> str:
    """Reduce a path that is absolute or leaves the dataset to its name, for privacy."""
    path = PureWindowsPath(file)  # accepts both separators
    return path.name if path.anchor or ".." in path.parts else file
