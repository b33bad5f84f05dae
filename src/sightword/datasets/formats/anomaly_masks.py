"""Normal images, and anomalous ones with masks: MVTec AD, LOCO, AD 2, BTAD, VisA and anomalib.

The class of an image is the name of its directory, or its label in a table as VisA has.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np

from sightword.datasets.anomaly_classes import is_anomalous_name, is_normal_name
from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import (
    PathParts,
    fold_name,
    format_path,
    get_stem,
    parse_split_name,
    strip_mask_suffix,
    strip_role,
)
from sightword.datasets.formats.mask_images import MaskPairing, is_mask_content
from sightword.datasets.index import DatasetIndex, LazySample, ReaderOutput, ReadResult
from sightword.datasets.label_map import normalize_class_name
from sightword.datasets.masks import convert_to_intensity
from sightword.datasets.samples import Annotation, WholeImageAnnotator
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.images.masks import read_mask
from sightword.runtime.errors import DataError

type MasksByImage = dict[PathParts, list[PathParts]]

_MAX_CHECKED_MASKS = 3  # that are decoded to confirm the layout
_NUMBERED_MASK = re.compile(r"(.+)[-_]mask[-_]\d+", re.IGNORECASE)


@dataclass(frozen=True)
class AnomalyMaskAnnotator:
    """Labels the union of an image's masks, or the whole image if they are blank."""

    paths: tuple[Path, ...]
    label: str

    def __call__(self, image: Picture) -> list[Annotation]:
        is_anomalous = np.logical_or.reduce([_read_binary_mask(path, image) for path in self.paths])
        if not is_anomalous.any():
            return WholeImageAnnotator(self.label)(image)
        return [Annotation(self.label, Region.from_mask(is_anomalous), is_semantic_mask=True)]


def _read_binary_mask(path: Path, image: Picture) -> np.ndarray:
    """Threshold at half intensity. A mask without white holds defect indices, as in VisA."""
    with wrap_read_errors(path):
        mask = read_mask(path, image)
    is_white = convert_to_intensity(mask) > 127
    return is_white if mask.is_lossy or is_white.any() else mask.values != 0


def create_anomaly_sample(
    index: DatasetIndex, image: PathParts, split: str | None, label: str, masks: Sequence[PathParts]
) -> LazySample:
    """Return a sample with the masks of `label`, or a crop if it is normal or has no masks."""
    if not masks or is_normal_name(label):
        return index.create_sample(image, split, WholeImageAnnotator(label), is_crop=True)
    annotate = AnomalyMaskAnnotator(tuple(map(index.get_path, masks)), label)
    return index.create_sample(image, split, annotate)


def read_anomaly_directories(index: DatasetIndex) -> ReaderOutput:
    """Yield the images of class directories of which some have masks, and a normal one has none."""
    if index.scope:
        return
    mask_files = {f for f in index.images if index.is_in_label_directory(f) or _get_mask_base(f)}
    if not mask_files:
        return
    paths = {d: _get_class_path(index, d) for d in {file[:-1] for file in index.images}}
    images = [file for file in index.images if file not in mask_files and paths[file[:-1]]]
    labels = _assign_labels(images, paths)
    if len(set(labels.values())) < 2:
        return
    masks = _pair_masks(index, labels, sorted(mask_files), paths)
    if not _is_anomaly_layout(index, labels, masks):
        return
    owners: dict[PathParts, PathParts] = {}
    for image, mask in ((image, mask) for image, files in masks.items() for mask in files):
        if (other := owners.setdefault(mask, image)) != image:
            candidates = f"{format_path(other)} or {format_path(image)}"
            raise DataError(f"the mask {format_path(mask)} could belong to {candidates}")
    paired_masks = set(owners)
    reasons = dict.fromkeys(mask_files - paired_masks, "a mask whose image was not found")
    yield ReadResult(used_files=paired_masks, skip_reasons=reasons)
    for image, label in labels.items():
        yield create_anomaly_sample(
            index, image, _get_split(index, image), label, masks.get(image, ())
        )


def _get_mask_base(file: PathParts) -> str | None:
    """Return `a` for `a_mask.png` and `a_mask_1.png`."""
    numbered = _NUMBERED_MASK.fullmatch(get_stem(file[-1]))
    return numbered[1] if numbered else strip_mask_suffix(file[-1])


def _get_split(index: DatasetIndex, file: PathParts) -> str | None:
    return index.get_split(file) or next(filter(None, map(parse_split_name, file[-3:-2])), None)


def _get_class_path(index: DatasetIndex, directory: PathParts) -> PathParts:
    """Remove the components of `directory` that are splits, or roles such as `images`."""
    return tuple(
        name
        for depth, name in enumerate(directory, 1)
        if (stripped := strip_role(name)) and not parse_split_name(stripped)
        if not index.is_split_directory(directory[:depth])
    )


def _assign_labels(
    images: list[PathParts], paths: dict[PathParts, PathParts]
) -> dict[PathParts, str]:
    """The class is the innermost directory, unless that is a subdirectory of a normal one."""
    distinct_paths = {paths[image[:-1]] for image in images}
    # A directory above a normal class is a product, such as that of AD 2's unlabeled images.
    distinct_paths -= {
        path[:depth]
        for path in distinct_paths
        for depth, name in enumerate(path)
        if is_normal_name(name) and not any(map(is_normal_name, path[:depth]))
    }
    depth = len(list(takewhile(lambda n: len(set(n)) == 1, zip(*distinct_paths, strict=False))))
    names = {
        path: normalize_class_name(next(filter(is_normal_name, path[depth:]), path[-1]))
        for path in distinct_paths
    }
    return {image: name for image in images if (name := names.get(paths[image[:-1]]))}


def _pair_masks(
    index: DatasetIndex,
    labels: dict[PathParts, str],
    mask_files: Iterable[PathParts],
    paths: dict[PathParts, PathParts],
) -> MasksByImage:
    by_path: dict[PathParts, list[PathParts]] = defaultdict(list)
    by_parent_path: dict[PathParts, list[PathParts]] = defaultdict(list)
    for image, label in labels.items():
        key = tuple(map(fold_name, (*paths[image[:-1]], get_stem(image[-1]))))
        by_path[key].append(image)
        if not is_normal_name(label):
            by_parent_path[(*key[:-2], key[-1])].append(image)
    masks: MasksByImage = defaultdict(list)
    for mask in mask_files:
        path = tuple(map(fold_name, paths[mask[:-1]]))
        stems = filter(None, (get_stem(mask[-1]), _get_mask_base(mask)))
        keys = [(*path, fold_name(stem)) for stem in stems]
        # LOCO has a directory of masks for each image, and anomalib's `mask` may have no classes.
        matches = (*map(by_path.get, (*keys, path)), *map(by_parent_path.get, keys))
        for image in _select_by_split(index, mask, next(filter(None, matches), [])):
            masks[image].append(mask)
    return dict(masks)


def _select_by_split(
    index: DatasetIndex, mask: PathParts, images: list[PathParts]
) -> list[PathParts]:
    """A mask outside all splits belongs to the test image, if several have its name."""
    if split := _get_split(index, mask):
        return [image for image in images if _get_split(index, image) in (split, None)]
    return [image for image in images if _get_split(index, image) == "test"] or images


def _is_anomaly_layout(
    index: DatasetIndex, labels: dict[PathParts, str], masks: MasksByImage
) -> bool:
    """Tell the layout from semantic masks whose images are grouped in directories."""
    normal_names = set(filter(is_normal_name, set(labels.values())))
    anomalous = [image for image in masks if labels[image] not in normal_names]
    if not anomalous:
        return False
    checked = [masks[image][0] for image in anomalous[:_MAX_CHECKED_MASKS]]
    if not any(is_mask_content(index, mask) for mask in checked):
        return False
    label_map = MaskPairing(index, pairs_masks=False).get_label_map(checked[0])
    if label_map and labels[anomalous[0]] not in label_map.classes:
        return False
    if normal_names:
        normal_masks = [files[0] for i, files in masks.items() if labels[i] in normal_names]
        paths = map(index.get_path, normal_masks[:_MAX_CHECKED_MASKS])
        return not any(_read_binary_mask(path, Picture(path)).any() for path in paths)
    # The normal class may have any name if it alone has no masks, and the rest confirms it.
    masked_labels = {labels[image] for image in masks}
    unmasked_labels = set(labels.values()) - masked_labels
    training_labels = {name for i, name in labels.items() if _get_split(index, i) == "train"}
    return len(unmasked_labels) == 1 and (
        training_labels == unmasked_labels or all(map(is_anomalous_name, masked_labels))
    )
