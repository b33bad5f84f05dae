"""Labels in a CSV file: a class for each image, a column for each class, or boxes or points."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sightword.datasets.documents import (
    CsvTable,
    parse_non_negative_int,
    read_csv_table,
    wrap_read_errors,
)
from sightword.datasets.file_names import (
    CSV_SUFFIXES,
    UNKNOWN,
    PathParts,
    find_split_in_name,
    fold_name,
    format_path,
    get_stem,
    parse_split_name,
)
from sightword.datasets.formats.class_directories import read_class_directories
from sightword.datasets.formats.csv_columns import (
    FALSE_CELLS,
    TRUE_CELLS,
    Columns,
    find_label_columns,
    find_table_image,
    is_results_table,
)
from sightword.datasets.index import DatasetIndex, LazySample, ReaderOutput, ReadResult
from sightword.datasets.label_map import (
    DEFAULT_CLASS,
    normalize_class_name,
    validate_class_count,
)
from sightword.datasets.samples import WholeImageAnnotator
from sightword.datasets.shapes import ShapeAnnotator, ShapeAttributes, create_shape_sample
from sightword.datasets.stack_positions import create_plane_samples
from sightword.images import open_planes
from sightword.images.io.container import format_plane_name
from sightword.runtime.errors import DataError
from sightword.runtime.progress import suppress_thread_logging

type GroupKey = tuple[str, str | None]  # the reference to an image, and its split
type NumberedRows = list[tuple[int, list[str]]]  # (line number, row)

PREDICTIONS_REASON = "answers, and not labels"

_DECIMAL_COMMA = re.compile(r"(?<=\d),(?!\d{3}$)")  # 1,234 may have a thousands separator


def read_csv_labels(index: DatasetIndex) -> ReaderOutput:
    """Yield the images of all label tables. If several label one image, boxes have precedence."""
    tables = []
    for file in index.list_files(*CSV_SUFFIXES):
        with wrap_read_errors(index.get_path(file)):
            table = read_csv_table(index.get_path(file))
            if _holds_predictions(index, file, table):
                yield ReadResult(skip_reasons={file: PREDICTIONS_REASON})
            elif columns := find_label_columns(index, file, table):
                tables.append((file, table, columns))
    label_files: dict[tuple[str, str | None], PathParts] = {}
    for file, table, columns in sorted(tables, key=lambda item: not item[2].box):
        with wrap_read_errors(index.get_path(file)):
            for item in _read_table(index, file, table, columns):
                if isinstance(item, LazySample) and item.files:
                    other = label_files.setdefault((item.name, item.split), file)
                    if other != file:
                        reason = f"{item.name} is labelled by {other[-1]} already"
                        item = index.create_skipped_sample(file, item.split, reason)
                yield item


def is_label_table(index: DatasetIndex, file: PathParts) -> bool:
    """Return whether a CSV file holds labels. Raise `DataError` if they cannot be interpreted."""
    table = read_csv_table(index.get_path(file))
    return not _holds_predictions(index, file, table) and bool(
        find_label_columns(index, file, table)
    )


def _holds_predictions(index: DatasetIndex, file: PathParts, table: CsvTable) -> bool:
    """Return True for Sightword's output or a competition submission, unless the user named it."""
    return file != index.scope and (is_results_table(table) or "submission" in file[-1].lower())


def _read_table(
    index: DatasetIndex, file: PathParts, table: CsvTable, columns: Columns
) -> ReaderOutput:
    file_split = find_split_in_name(get_stem(file[-1]))
    groups: dict[GroupKey, NumberedRows] = defaultdict(list)
    for line, row in table.iter_rows():
        reference = get_stem(file[-1]) if columns.file is None else row[columns.file]
        split = None if columns.split is None else parse_split_name(row[columns.split])
        if reason := _describe_missing_answer(row, columns):
            yield index.create_skipped_sample(file, split or file_split, f"{reference} {reason}")
        else:
            groups[reference, split or file_split].append((line, row))
    images: dict[GroupKey, PathParts | None] = {
        (reference, split): find_table_image(index, file)
        if columns.file is None
        else index.find_image(file, reference, split or index.get_split(file))
        for reference, split in groups
        if reference
    }
    yield ReadResult(used_files=set(filter(None, images.values())))
    if not (columns.box or index.scope or any(split for _, split in groups)):
        # If the table agrees with the class directories, those also have views and newer images.
        directories, sorted_keys = _match_class_directories(index, groups, images, columns)
        if len(sorted_keys) == len(groups) > 0:
            yield ReadResult(skip_reasons={file: "it repeats the names of the class folders"})
            return
        yield from directories.samples if sorted_keys else ()
        groups = {key: rows for key, rows in groups.items() if key not in sorted_keys}
    yield ReadResult(used_files={file})
    if columns.label is not None and not columns.box:
        validate_class_count(len(set(table.get_column(columns.label))))
    is_normalized = _has_normalized_boxes(table, columns)
    if columns.has_points and not is_normalized:
        _validate_point_spread(table, columns)
    for (reference, split), rows in groups.items():
        image = images.get((reference, split))
        reference = reference or f"in line {rows[0][0]}"
        if image and not columns.box:
            yield from _create_crop_samples(index, file, image, split, rows, columns)
            continue
        if image and columns.has_points:
            _validate_pixel_units(index, image, table)
        add_rows = partial(_add_boxes, columns, is_normalized)
        if columns.plane is not None and rows[0][1][columns.plane]:
            get_plane = partial(_parse_plane, columns.plane)
            yield from create_plane_samples(
                index, file, reference, image, rows, get_plane, add_rows, split
            )
        else:
            size = [_fix_decimal_comma(rows[0][1][i]) for i in columns.image_size]
            width, height = size or ("", "")
            add_shapes = partial(add_rows, rows)
            yield create_shape_sample(
                index, file, reference, image, add_shapes, split, (width, height)
            )


def _describe_missing_answer(row: list[str], columns: Columns) -> str | None:
    """Return why a row of Sightword's results has no label. A corrected label always counts."""
    if columns.label is None:
        return None
    label = row[columns.label]
    if columns.error is not None and row[columns.error] and not label:
        return "has an error instead of an answer"
    is_refused = columns.refused is not None and row[columns.refused].lower() not in FALSE_CELLS
    return "was answered with unknown" if is_refused and label == UNKNOWN else None


def _match_class_directories(
    index: DatasetIndex,
    groups: dict[GroupKey, NumberedRows],
    images: dict[GroupKey, PathParts | None],
    columns: Columns,
) -> tuple[ReadResult, set[GroupKey]]:
    """Return the class directories and the rows that they repeat: none if any row disagrees."""
    directories, keys = ReadResult(), set()
    with suppress(DataError), suppress_thread_logging():
        directories.accumulate(read_class_directories(index, set()))
    samples = {sample.name: sample.load([]) for sample in directories.samples}
    for key, image in images.items():
        if image and (sample := samples.get(format_path(image))):
            assert isinstance(sample.annotate, WholeImageAnnotator)
            labels = [fold_name(item.label) for item in _get_image_labels(groups[key], columns)]
            if labels != [fold_name(sample.annotate.label)]:
                return ReadResult(), set()
            keys.add(key)
    return directories, keys


def _validate_pixel_units(index: DatasetIndex, image: PathParts, table: CsvTable) -> None:
    """ImageJ's Results table starts with an untitled column, and uses the image's unit."""
    is_from_imagej = {"X", "Y"} <= set(table.titles) and not table.titles[0]
    if is_from_imagej and (size := open_planes(index.get_path(image)).layout.pixel_size):
        raise DataError(
            f"X and Y may be in pixels or in {size.unit}, as {image[-1]} is calibrated; save the "
            "points as an ROI, or rename the columns to x and y if they are pixels"
        )


def _validate_point_spread(table: CsvTable, columns: Columns) -> None:
    """Reject longitudes and latitudes, which as pixels would put all points into one."""
    points = {tuple(_parse_box(line, row, columns)) for line, row in table.iter_rows()} - {()}
    if len(points) > 1 and all(max(axis) - min(axis) < 1 for axis in zip(*points, strict=True)):
        raise DataError(
            "all points lie within one pixel, so x and y look like map coordinates, which are not "
            "supported; convert them to pixels"
        )


def _parse_plane(column: int, numbered_row: tuple[int, list[str]], _: object = None) -> int:
    line, row = numbered_row
    if (plane := parse_non_negative_int(_fix_decimal_comma(row[column]))) is None:
        raise DataError(f"line {line}: a plane must be an integer >= 0, got {row[column]!r}")
    return plane


def _get_image_labels(rows: NumberedRows, columns: Columns) -> list[WholeImageAnnotator]:
    labels = []
    for _, row in rows:
        texts = [title for i, title in columns.one_hot.items() if row[i].lower() in TRUE_CELLS]
        texts += [] if columns.label is None else [row[columns.label]]
        view = _get_attributes(row, columns).view
        labels += [
            WholeImageAnnotator(name, view) for name in map(normalize_class_name, texts) if name
        ]
    return list(dict.fromkeys(labels))


def _get_attributes(row: list[str], columns: Columns) -> ShapeAttributes:
    return ShapeAttributes.from_dict({"view": None if columns.view is None else row[columns.view]})


def _create_crop_samples(
    index: DatasetIndex,
    file: PathParts,
    image: PathParts,
    split: str | None,
    rows: NumberedRows,
    columns: Columns,
) -> Iterator[LazySample]:
    rows_by_plane: dict[int | None, NumberedRows] = defaultdict(list)
    for line, row in rows:
        if columns.plane is not None and row[columns.plane]:
            rows_by_plane[_parse_plane(columns.plane, (line, row))].append((line, row))
        else:
            rows_by_plane[None].append((line, row))
    split = split or index.get_split(image, file)
    for plane, plane_rows in rows_by_plane.items():
        name = format_path(image) if plane is None else format_plane_name(format_path(image), plane)
        if len(labels := _get_image_labels(plane_rows, columns)) == 1:
            yield index.create_sample(image, split, labels[0], plane=plane, is_crop=True)
            continue
        names = ", ".join(repr(label.label) for label in labels)
        reason = f"several labels ({names})" if labels else "no label"
        yield replace(index.create_skipped_sample(file, split, f"{name} has {reason}"), name=name)


def _fix_decimal_comma(cell: str) -> str:
    return _DECIMAL_COMMA.sub(".", cell) if "," in cell else cell


def _parse_box(line: int, row: list[str], columns: Columns) -> list[float]:
    """Return the numbers of a box or a point, or none for a row that lists an empty image."""
    cells = [row[column] for column in columns.box]
    if all(cell.lower() in ("", "nan", "na") for cell in cells):
        return []
    try:
        return [
            float(c.replace(",", ".") if c.startswith("0,") else _fix_decimal_comma(c))
            for c in cells
        ]
    except ValueError:
        text = " ".join(cells)[:60]
        expected = "a point must be two" if columns.has_points else "a box must be four"
        raise DataError(f"line {line}: {expected} numbers, got {text!r}") from None


def _has_normalized_boxes(table: CsvTable, columns: Columns) -> bool:
    maxima = (
        max(box) for line, row in table.iter_rows() if (box := _parse_box(line, row, columns))
    )
    cells = (row[column] for row in table.rows for column in columns.box)
    return all(value < 2 for value in maxima) and not all(map(str.isdigit, cells))


def _add_boxes(
    columns: Columns,
    is_normalized: bool,
    rows: Sequence[tuple[int, list[str]]],
    shapes: ShapeAnnotator,
) -> None:
    for line, row in rows:
        label = DEFAULT_CLASS if columns.label is None else row[columns.label]
        if not (box := _parse_box(line, row, columns)):
            if columns.label is not None and label:
                shapes.skip_object(label, f"has no coordinates in line {line}")
            continue
        if is_normalized:
            box = [value * side for value, side in zip(box, shapes.size * 2, strict=False)]
        if columns.has_points:
            shapes.add_point(label, box, _get_attributes(row, columns))
            continue
        x, y, width, height = box
        if columns.box_format == "cxcywh":
            x, y = x - width / 2, y - height / 2
        corners = box if columns.box_format == "xyxy" else (x, y, x + width, y + height)
        shapes.add_box(label, corners, _get_attributes(row, columns))
