"""Assigning samples to the train, val and test splits, and selecting one split."""

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sightword.datasets.documents import LabelFileError, read_lines
from sightword.datasets.file_names import (
    SPLITS,
    PathParts,
    find_split_in_name,
    fold_name,
    format_path,
    get_stem,
    match_sibling_splits,
    parse_split_list_name,
)
from sightword.datasets.index import DatasetIndex, ImageIndex, LazySample, ReadResult
from sightword.datasets.samples import Dataset
from sightword.runtime.errors import DataError

_FALLBACK_SPLITS = {"train": "train", "val": "test", "test": "val"}
# A later list overrides an earlier one, so that a held-out image is never trained on.
_LIST_ORDER = ("train", "test", "val")


def resolve_split(requested: str, available: Collection[str]) -> str:
    """Return `requested` if it is available, else the other held-out split, else the only one."""
    for split in (requested, _FALLBACK_SPLITS[requested]):
        if split in available:
            return split
    if len(available) > 1:
        raise DataError("found val and test splits but no train split; pass the one to train on")
    return next(iter(available))


def select_split(samples: list[LazySample], requested: str, dataset: Dataset) -> list[LazySample]:
    """Return the samples of the `requested` split, and record the selection in `dataset`."""
    splits = {sample.split for sample in samples}
    if len(splits) == 1:
        if splits == {"train"} and requested != "train" and not dataset.split:
            dataset.split, dataset.available_splits = "train", ("train",)  # so that it is logged
        return samples
    # If only held-out splits are marked, the unmarked samples are the training split.
    default = None if "train" in splits else "train"
    available = tuple(s for s in SPLITS if s in splits or (None in splits and s == default))
    dataset.split = resolve_split(requested, available)
    dataset.available_splits = tuple(s for s in SPLITS if s in available + dataset.available_splits)
    dataset.skipped += [
        f"{sample.name}: in no part of the split"
        for sample in samples
        if not (sample.split or default)
    ]
    return [sample for sample in samples if (sample.split or default) == dataset.split]


def apply_split_lists(index: DatasetIndex, result: ReadResult, dataset_format: str) -> ReadResult:
    """Return `result` with samples of no split assigned by train.txt, val.txt and test.txt."""
    used_files = result.used_files | {file for file in index.files if "ImageSets" in file}
    lists: dict[PathParts, list[PathParts]] = defaultdict(list)
    for file in index.files:
        is_label_table = dataset_format == "csv" and file in used_files
        if (
            parse_split_list_name(file[-1])
            and not index.find_paired_image(file)
            and not is_label_table
        ):
            lists[file[:-1]].append(file)
            used_files.add(file)
    if not lists or all(sample.split for sample in result.samples):
        return replace(result, used_files=used_files)
    images = ImageIndex({tuple(sample.name.split("/")) for sample in result.samples})
    preferred = "segmentation" if dataset_format == "masks" else "main"
    splits: dict[str, str] = {}
    for directory in sorted(lists, key=lambda d: (preferred not in map(fold_name, d), d)):
        listed_splits = _read_split_lists(index, lists[directory], images)
        # Lists of the same images define another task or fold, and do not extend these splits.
        is_other_task = bool(splits) and "ImageSets" in directory
        if not is_other_task and not listed_splits.keys() & splits.keys():
            splits |= listed_splits
    samples = [s if s.split else replace(s, split=splits.get(s.name)) for s in result.samples]
    return replace(result, samples=samples, used_files=used_files)


def _read_split_lists(
    index: DatasetIndex, files: list[PathParts], images: ImageIndex
) -> dict[str, str]:
    """Return the split of each image name in the list `files`."""
    list_splits = {file: parse_split_list_name(file[-1]) or "train" for file in files}
    splits: dict[str, str] = {}
    for file, split in sorted(list_splits.items(), key=lambda item: _LIST_ORDER.index(item[1])):
        for number, line in read_lines(index.get_path(file)):
            names = list(map(format_path, images.find_listed(file, line)))
            is_ambiguous = len(set(map(get_stem, names))) > 1
            if is_ambiguous and any(splits.get(name, split) != split for name in names):
                raise LabelFileError(
                    f"{index.get_path(file)}: line {number} could be {names[0]} or {names[1]}, "
                    "and another split lists it too; list each image by its path"
                )
            splits.update(dict.fromkeys(names, split))
    return splits


def index_training_split(index: DatasetIndex) -> DatasetIndex | None:
    """If `index` is a val or test directory, return an index of its sibling train directory."""
    path = index.get_path(tuple(index.subdirectories[:1]) or index.scope)
    path = Path(os.path.abspath(path))  # noqa: PTH100 - symlinks must not be resolved
    if find_split_in_name(path.name) not in ("val", "test"):
        return None
    with suppress(OSError):
        splits = match_sibling_splits(sorted(p.name for p in path.parent.iterdir() if p.is_dir()))
        for name in (name for name, split in splits.items() if split == "train"):
            if index.scope:
                return DatasetIndex(index.root, (*index.scope[:-1], name))
            return DatasetIndex(path.parent, subdirectories=[name])
    return None
