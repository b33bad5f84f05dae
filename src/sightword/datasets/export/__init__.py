"""Dataset export as COCO, LabelMe or semantic masks, for Sightword and other tools to read."""

import os
from pathlib import Path

from sightword.datasets.export.json_formats import write_coco, write_labelme
from sightword.datasets.export.masks import write_masks
from sightword.datasets.samples import Dataset
from sightword.runtime.errors import UsageError

_WRITERS = {"coco": write_coco, "labelme": write_labelme, "masks": write_masks}


def export_dataset(
    dataset: Dataset,
    output_directory: str | os.PathLike[str],
    dataset_format: str,
    keep_directories: bool = False,
) -> None:
    """Write copies of a dataset's images together with their annotations.

    Args:
        dataset: The dataset, as `read_dataset` returns it.
        output_directory: A new or empty directory.
        dataset_format: "coco", "labelme" or "masks".
        keep_directories: Whether the copies keep the subdirectories of the originals.

    Raises:
        UsageError: If `dataset_format` is unknown, or `output_directory` is not empty.
        SightwordError: If an image or its annotations cannot be read.
    """
    root = Path(output_directory)
    if dataset_format not in _WRITERS:
        raise UsageError(f"dataset_format must be coco, labelme or masks, got {dataset_format!r}")
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise UsageError(f"{root}: an export needs a new or empty directory")
    # Reading all annotations first makes an invalid one fail before anything is written.
    classes = sorted({a.label for sample in dataset.samples for a in sample.open()[1]})
    _WRITERS[dataset_format](dataset, root, classes, keep_directories)
