"""VisA's tables, `image_anno.csv` and `split_csv/1cls.csv`: an image, its label and its mask."""

from typing import NamedTuple

from sightword.datasets.anomaly_classes import is_normal_name
from sightword.datasets.documents import FILE_COLUMNS, read_csv_table, wrap_read_errors
from sightword.datasets.file_names import CSV_SUFFIXES, PathParts, parse_split_name
from sightword.datasets.formats.anomaly_masks import create_anomaly_sample
from sightword.datasets.formats.csv_columns import is_results_table
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.label_map import is_class_field, normalize_class_name
from sightword.images import is_image_name
from sightword.runtime.errors import DataError

_MASK_COLUMNS = ("mask", "maskpath", "maskfile")
_OFFICIAL_SPLIT_TABLE = ("..", "split_csv", "1cls.csv")  # from the directory of one product
_SEVERAL_DEFECTS_CLASS = "anomaly"  # VisA lists them all in one cell, and has one mask for them


class _Row(NamedTuple):
    image: str
    label: str
    mask: str
    split: str | None


def read_anomaly_tables(index: DatasetIndex) -> ReaderOutput:
    """Yield the listed images. Defect names and splits may come from different tables."""
    tables = {f: rows for f in index.list_files(*CSV_SUFFIXES) if (rows := _read_rows(index, f))}
    if not tables:
        return
    yield ReadResult(used_files=set(tables))
    splits: dict[str, str] = {}  # the first table that assigns one has precedence
    has_official_splits = index.get_path(_OFFICIAL_SPLIT_TABLE).is_file()
    official_rows = _read_rows(index, _OFFICIAL_SPLIT_TABLE) if has_official_splits else []
    for row in (*(row for rows in tables.values() for row in rows), *official_rows):
        if row.split:
            splits.setdefault(row.image, row.split)
    labeled_images = set()
    for file, rows in sorted(tables.items(), key=lambda item: bool(item[1][0].split)):
        for row in rows:
            split = splits.get(row.image)
            if not (image := _find_file(index, file, row.image)):
                yield index.create_skipped_sample(
                    file, split, f"its image {row.image} was not found"
                )
            elif row.image not in labeled_images:
                labeled_images.add(row.image)
                with wrap_read_errors(index.get_path(file)):
                    yield from _read_row(index, file, row, image, split or index.get_split(image))


def _read_row(
    index: DatasetIndex, file: PathParts, row: _Row, image: PathParts, split: str | None
) -> ReaderOutput:
    if not (
        label := normalize_class_name(_SEVERAL_DEFECTS_CLASS if "," in row.label else row.label)
    ):
        yield index.create_skipped_sample(file, split, f"{row.image} has no label")
        return
    masks = [mask] if (mask := _find_file(index, file, row.mask)) else []
    if row.mask and not masks:
        raise DataError(f"the mask {row.mask} was not found")
    yield ReadResult(used_files=set(masks))
    yield create_anomaly_sample(index, image, split, label, masks)


def _read_rows(index: DatasetIndex, file: PathParts) -> list[_Row]:
    """Return no rows unless the table has masks, and a normal class without them."""
    table = read_csv_table(index.get_path(file))
    fields = table.fields
    titles = [
        next((title for title in candidates if title in fields), None)
        for candidates in (FILE_COLUMNS, filter(is_class_field, fields), _MASK_COLUMNS)
    ]
    if None in titles or is_results_table(table):
        return []
    image, label, mask = (fields.index(title) for title in titles if title)
    split = fields.index("split") if "split" in fields else None
    rows = [
        _Row(
            cells[image].replace("\\", "/"),
            cells[label],
            cells[mask].replace("\\", "/") if is_image_name(cells[mask]) else "",
            None if split is None else parse_split_name(cells[split]),
        )
        for cells in table.rows
    ]
    masked_labels = {row.label for row in rows if row.mask}
    unmasked_labels = {row.label for row in rows} - masked_labels
    has_paths = any(_find_file(index, file, row.mask) for row in rows if row.mask)
    if not has_paths or not (unmasked_labels or any(map(is_normal_name, masked_labels))):
        return []
    with wrap_read_errors(index.get_path(file)):
        table.validate_encoding()
    return rows


def _find_file(index: DatasetIndex, table: PathParts, reference: str) -> PathParts | None:
    """VisA's paths start in the parent of the table's directory, which may have been renamed.

    A match by file name alone would be wrong, as all products and masks have the same numbers.
    """
    directory, parts = table[:-1], tuple(n for n in reference.split("/") if n not in ("", "."))
    in_parent = (*directory[:-1], *parts) if directory else ("..", *parts)
    first, *suffixes = [(*directory, *parts[start:]) for start in range(len(parts))] or [()]
    return next(filter(index.is_file, (first, *suffixes[:1], in_parent, *suffixes[1:])), None)
