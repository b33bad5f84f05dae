"""Instance masks with an `objects.csv` that has the class of each ID and the image of each mask."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

import numpy as np
from PIL import Image

from sightword.datasets.documents import parse_non_negative_int, read_csv_table, wrap_read_errors
from sightword.datasets.file_names import PathParts, format_path, get_stem, strip_mask_suffix
from sightword.datasets.formats.csv_columns import is_results_table
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.label_map import normalize_class_name, validate_class_count
from sightword.datasets.masks import InstanceMaskAnnotator
from sightword.images import Picture
from sightword.images.geometry import Region, Size, paint_regions
from sightword.images.io.files import is_video_name
from sightword.images.io.tiff_writer import build_imagej_calibration
from sightword.runtime.errors import DataError, UsageError
from sightword.runtime.files import replace_atomically

OBJECT_TABLE_FILENAME = "objects.csv"
OBJECT_COLUMNS = ("file", "object", "label", "image")  # the last is optional

_MAX_UINT16_ID = 65535  # larger IDs need a 32-bit mask


def read_object_tables(index: DatasetIndex) -> ReaderOutput:
    """Yield the images of each objects.csv."""
    for table in index.list_files(OBJECT_TABLE_FILENAME):
        if table[-1].lower() == OBJECT_TABLE_FILENAME:
            with wrap_read_errors(index.get_path(table)):
                yield from _read_table(index, table)


def _read_table(index: DatasetIndex, file: PathParts) -> ReaderOutput:
    table = read_csv_table(index.get_path(file))
    fields = table.fields
    if not {"file", "object"} <= set(fields) or is_results_table(table):
        return  # another program's table, or the rows of `detect -o objects.csv`
    table.validate_encoding()
    if "label" not in fields or not table.rows:
        raise DataError("expected rows under the header 'file, object, label'")
    yield ReadResult(used_files={file})
    labels_by_mask: dict[str, dict[int, str | None]] = defaultdict(dict)
    references: dict[str, str] = {}
    for line, cells in table.iter_rows():
        row = dict(zip(fields, cells, strict=True))
        labels = labels_by_mask[row["file"]]
        references[row["file"]] = references.get(row["file"]) or row.get("image", "")
        if not (row["object"] or row["label"]):
            continue
        object_id, label = parse_non_negative_int(row["object"]), normalize_class_name(row["label"])
        if not object_id or not row["label"]:
            raise DataError(
                f"line {line} needs an object ID >= 1 and a label, "
                f"got {row['object']!r} and {row['label']!r}"
            )
        if labels.setdefault(object_id, label) != label:
            raise DataError(f"line {line} gives object {object_id} of {row['file']} a second label")
    validate_class_count(
        len({name for labels in labels_by_mask.values() for name in labels.values()})
    )
    if all(map(is_video_name, references.values())):
        raise DataError("the table labels only videos; save frames with `detect --format labelme`")
    for name, labels in labels_by_mask.items():
        if is_video_name(references[name]):
            continue
        mask = _find_mask(index, file, name)
        image = _find_image(index, file, mask, references[name])
        split = index.get_split(mask, image)
        annotate = InstanceMaskAnnotator(index.get_path(mask), labels)
        is_complete = None not in labels.values()
        yield index.create_sample(image, split, annotate, mask, is_fully_annotated=is_complete)


def _find_mask(index: DatasetIndex, table: PathParts, name: str) -> PathParts:
    for directory in ((), ("masks",), ("labels",)):
        file = (*table[:-1], *directory, *re.split(r"[\\/]", name))
        if index.get_path(file).is_file():
            return file
    raise DataError(f"the instance mask {name!r} was not found")


def _find_image(
    index: DatasetIndex, table: PathParts, mask: PathParts, reference: str
) -> PathParts:
    if reference and (image := index.find_image(table, reference)) and image != mask:
        return image
    for stem in filter(None, (get_stem(mask[-1]), strip_mask_suffix(mask[-1]))):
        if len(images := index.find_images_by_key(mask, stem)) == 1:
            return images[0]
    raise DataError(
        f"the image of {format_path(mask)} was not found{f' at {reference}' if reference else ''}; "
        "give its path in the column 'image', or put it in images/ beside the table"
    )


def format_image_link(directory: Path, image_path: Path) -> str:
    """Format a value for the column `image`.

    Args:
        directory: Directory of the table.
        image_path: The source image.

    Returns:
        A relative POSIX path, or an absolute path if the image is on another Windows drive.
    """
    image_path, directory = image_path.resolve(), directory.resolve()
    if image_path.anchor != directory.anchor:
        return str(image_path)
    return PurePath(os.path.relpath(image_path, directory)).as_posix()


def build_object_rows(
    mask_name: str, image_link: str, labels: Sequence[str]
) -> list[dict[str, str]]:
    """Build the rows of objects.csv for one instance mask.

    Args:
        mask_name: Path of the mask, relative to the table.
        image_link: Result of `format_image_link`.
        labels: The class of each ID, from 1.

    Returns:
        One row for each object, keyed by `OBJECT_COLUMNS`. An image without objects has one row.
    """
    objects = [(str(object_id), label) for object_id, label in enumerate(labels, 1)]
    return [
        dict(zip(OBJECT_COLUMNS, (mask_name, object_id, label, image_link), strict=True))
        for object_id, label in objects or [("", "")]
    ]


def build_instance_map(
    size: Size, regions: Iterable[tuple[int, Region]], max_id: int
) -> np.ndarray:
    """Paint regions with their IDs. Where they overlap, the smaller, or else the first, is on top.

    Args:
        size: (width, height) of the image, in pixels.
        regions: (ID, region) pairs.
        max_id: Largest ID that the dtype must hold.

    Returns:
        A uint16 or uint32 array of shape (height, width), with 0 for the background.
    """
    instance_map = np.zeros(size[::-1], np.uint32 if max_id > _MAX_UINT16_ID else np.uint16)
    by_area = sorted(regions, key=lambda item: item[1].area)
    paint_regions(instance_map, [(region, object_id) for object_id, region in reversed(by_area)])
    return instance_map


def write_instance_mask(path: Path, image: Picture, regions: Sequence[Region]) -> None:
    """Write the regions, with IDs from 1, as a 16-bit PNG or a 16-bit or 32-bit TIFF.

    Args:
        path: Output file. Its suffix selects the format.
        image: Source image. A TIFF gets its pixel size and georeferencing.
        regions: The objects. Where they overlap, the smaller is on top.

    Raises:
        UsageError: If `path` is a PNG and the IDs do not fit in 16 bits.
    """
    is_png = path.suffix.lower() == ".png"
    if is_png and len(regions) > _MAX_UINT16_ID:
        raise UsageError(f"{path}: {len(regions):,} objects do not fit in 16 bits")
    instance_map = build_instance_map(image.size, enumerate(regions, 1), len(regions))
    with replace_atomically(path) as temp_path:
        if is_png:
            Image.fromarray(instance_map).save(temp_path, "PNG")
        else:
            import tifffile

            options = build_imagej_calibration(image.pixel_size, len(regions))
            tags = image.read_geotiff_tags()
            tifffile.imwrite(temp_path, instance_map, compression="zlib", extratags=tags, **options)
