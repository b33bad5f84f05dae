"""Infers the role of each column of a label table, from its title and its cells."""

import re
from dataclasses import dataclass, field, replace

from sightword.datasets.documents import FILE_COLUMNS, CsvTable
from sightword.datasets.file_names import (
    PathParts,
    find_split_in_name,
    get_stem,
    has_label_keyword,
    list_image_stems,
    parse_split_name,
    strip_role,
)
from sightword.datasets.index import DatasetIndex
from sightword.datasets.label_map import (
    is_class_field,
    is_identifier_field,
)
from sightword.images import is_image_name
from sightword.runtime.errors import DataError

type Rows = list[list[str]]

_EXTENTS = ("w h", "width height", "bboxwidth bboxheight", "bboxw bboxh", "boxwidth boxheight")
_CORNERS = (
    "xmin ymin xmax ymax",
    "minx miny maxx maxy",
    "left top right bottom",
    "xtl ytl xbr ybr",
)
_ORIGINS = ("x y", "bboxx bboxy", "left top", "xmin ymin", "x1 y1")
_CENTERS = ("cx cy", "xc yc", "xcenter ycenter", "centerx centery", "xcentre ycentre")
_BOX_FORMATS = {
    **dict.fromkeys((*_CORNERS, "x0 y0 x1 y1", "x1 y1 x2 y2"), "xyxy"),
    **{f"{center} {extent}": "cxcywh" for center in _CENTERS for extent in _EXTENTS},
    **{f"{origin} {extent}": "xywh" for origin in _ORIGINS for extent in _EXTENTS},
}
_POINTS = (
    *("x y", "cx cy", "xc yc", "xcenter ycenter", "centerx centery", "xcentre ycentre"),
    *("centrex centrey", "centroidx centroidy", "pointx pointy", "posx posy", "xpos ypos"),
    *("positionx positiony", "markerx markery", "xpx ypx", "xpixel ypixel", "xcoord ycoord"),
    *("axis2 axis1", "axis1 axis0", "centroid1 centroid0"),  # napari and scikit-image
    *("col row", "column row"),
)
_IMAGE_SIZES = ("imagewidth imageheight", "imgwidth imgheight", "width height")
_SHAPE_FIELD = re.compile(
    r"b?box(es)?|boundingbox(es)?|encodedpixels|rle|maskrle|polygons?|(key)?points|segmentation"
    r"|regionshapeattributes|geometry|wkt|predictionstring|.*[xy](min|max)|x\d?|c[xy]"
)
# Columns that say who labeled an object, when or where, and never what it is.
_PROVENANCE_FIELD = re.compile(
    r"(annotator|observer|label+er|rater|reviewer|operator|author|user|worker|(created|updated)by)"
    r"(name|id)?|date|time|datetime|timestamp|(created|updated)(at)?|notes?|comments?|remarks?"
    r"|site|location|camera|survey|units?"
)
_CLASS_NUMBER_FIELDS = ("type", "counter")  # in the tables of Cell Counter and the multi-point tool
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_ROTATED_BOX_FIELDS = {"x3", "x4", "angle", "rotation", "theta"}
# Headerless tables, such as RetinaNet's and Make Sense's, by (column count, image column).
_IMPLICIT_HEADERS = {
    (2, 0): ["file", "the other"],
    (2, 1): ["the other", "file"],
    (3, 0): ["file", "x", "y"],
    (4, 0): ["file", "x", "y", "label"],
    (6, 3): ["label", "x", "y", "file", "imagewidth", "imageheight"],
    (6, 0): ["file", "x1", "y1", "x2", "y2", "label"],
    (8, 5): ["label", "x", "y", "w", "h", "file", "imagewidth", "imageheight"],
}
TRUE_CELLS, FALSE_CELLS = ("1", "1.0", "true", "yes", "x"), ("0", "0.0", "false", "no", "")
_MAX_SAMPLED_ROWS = 200  # from which the meaning of the columns is inferred
_MAX_DISTINCT_ROWS = 2  # that may each have a class of their own in an untitled class column
_COLUMN_ADVICE = (
    "name the columns file and label, and those of a point x and y, or of a box xmin, ymin, xmax "
    "and ymax"
)


@dataclass(frozen=True)
class Columns:
    """The column index of each role."""

    file: int | None  # None if the table is named after its one image
    label: int | None = None
    one_hot: dict[int, str] = field(default_factory=dict)  # the class of each column
    view: int | None = None
    split: int | None = None
    box: tuple[int, ...] = ()  # four columns, or two for a point
    box_format: str = ""  # "xyxy", "xywh", "cxcywh" or "xy"
    image_size: tuple[int, ...] = ()
    plane: int | None = None
    refused: int | None = None  # in Sightword's results
    error: int | None = None  # likewise

    @property
    def has_points(self) -> bool:
        """Whether each row is a point."""
        return self.box_format == "xy"


def find_label_columns(index: DatasetIndex, file: PathParts, table: CsvTable) -> Columns | None:
    """Return None for a table that is not labels. Raise for labels that cannot be interpreted."""
    if is_results_table(table):
        columns = _get_result_columns(table)
    else:
        columns = _infer_columns(index, file, table)
    if columns:
        table.validate_encoding()
    return columns


def is_results_table(table: CsvTable) -> bool:
    """Return whether a table has the columns of `name`, `detect`, `segment` or `inspect`."""
    fields = set(table.fields)
    return {"file", "label", "error"} <= fields and bool(
        {"confidence", "share", "count", "flawed"} & fields
    )


def _get_result_columns(table: CsvTable) -> Columns | None:
    fields = table.fields
    if not {"confidence", "flawed"} & set(fields):
        raise DataError("the table holds counts or areas, which do not say where objects are")
    positions = {name: position for position, name in enumerate(fields)}
    # The box of a verdict is only that of its worst region, and its label is that of the image.
    box, box_format = ((), "") if "flawed" in fields else _find_box_columns(fields)
    columns = Columns(
        positions["file"],
        positions["label"],
        view=positions.get("view"),
        box=box,
        box_format=box_format,
        plane=positions.get("plane"),
        refused=positions.get("refused"),
        error=positions["error"],
    )
    return columns if table.rows else None


def _infer_columns(index: DatasetIndex, file: PathParts, table: CsvTable) -> Columns | None:
    if not table.rows:
        return None
    rows = table.rows[:: len(table.rows) // _MAX_SAMPLED_ROWS + 1]
    image_column = _find_image_column(index, table, rows)
    if not table.titles:
        return None if image_column is None else _infer_headerless(index, file, table, image_column)
    fields = table.fields
    box, box_format = _find_box_columns(fields)
    if not box and (box := _find_point_columns(table)):
        box_format = "xy"
    if image_column is None and not (box and find_table_image(index, file)):
        return None
    others = [
        column
        for column in range(len(fields))
        if column != image_column and table.titles[column]
        if not any(is_image_name(row[column]) for row in rows)
    ]
    split = next((i for i in others if _is_split_column(fields[i], table.get_column(i))), None)
    view = next((i for i in others if fields[i] == "view"), None)
    plane_field = "axis0" if "axis2" in fields else "plane"
    plane = next((i for i in others if fields[i] == plane_field), None)
    others = [
        i for i in others if i not in (split, view, *box) and not is_identifier_field(fields[i])
    ]
    label = _find_class_column(table, others)
    refused = fields.index("refused") if "refused" in fields else None
    columns = Columns(image_column, label, {}, view, split, box, box_format, refused=refused)
    if box:
        columns = replace(columns, plane=plane)
    if columns.has_points and _are_image_positions(index, file, rows, columns):
        return None
    if columns.has_points and not any(_SHAPE_FIELD.fullmatch(fields[i]) for i in others):
        return _complete_box_columns(table, columns, others)
    if len(box) == 4 and not _ROTATED_BOX_FIELDS & set(fields):
        return _complete_box_columns(table, columns, others)
    is_required = image_column is not None and _must_be_labels(index, file, rows, image_column)
    shape_columns = [i for i in (*others, *box) if _SHAPE_FIELD.fullmatch(fields[i])]
    if columns.label is not None and any(row[columns.label][:2] in ("[{", '{"') for row in rows):
        shape_columns.append(columns.label)
    if shape_columns:
        raise DataError(
            f"the shapes in the column {table.titles[shape_columns[0]]!r} are not supported; "
            f"export them as JSON or COCO, or {_COLUMN_ADVICE}"
        )
    if columns.label is not None:
        return columns
    return _infer_class_columns(table, columns, others, is_required)


def _find_image_column(index: DatasetIndex, table: CsvTable, rows: Rows) -> int | None:
    def rank_column(column: int) -> tuple[bool, bool, int]:
        cells = [row[column] for row in rows if row[column]]
        name = table.fields[column] if table.titles else ""
        title_rank = FILE_COLUMNS.index(name) if name in FILE_COLUMNS else len(FILE_COLUMNS)
        has_suffixes = 2 * sum(map(is_image_name, cells)) > len(cells)
        # Any numeric column would match images called 1.jpg and 2.jpg.
        may_match = has_suffixes or name in FILE_COLUMNS or not any(map(_is_number, cells))
        has_matches = may_match and any(map(index.image_index.find_candidates, cells))
        return has_matches, has_suffixes, -title_rank

    ranks = [rank_column(column) for column in range(len(rows[0]))]
    best = max(ranks)
    if best[0] or best[1]:
        return ranks.index(best)
    # A table whose images are all missing is still labels. `id` and `name` are too generic.
    specific_names = FILE_COLUMNS[: FILE_COLUMNS.index("id")]
    candidates = [i for i, name in enumerate(table.fields) if name in specific_names]
    return candidates[0] if candidates and any(map(is_class_field, table.titles)) else None


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _list_text_columns(table: CsvTable, columns: list[int]) -> list[int]:
    return [i for i in columns if not all(map(_is_number, filter(None, table.get_column(i))))]


def _infer_headerless(
    index: DatasetIndex, file: PathParts, table: CsvTable, image_column: int
) -> Columns | None:
    first_row = table.rows[0]
    if titles := _IMPLICIT_HEADERS.get((len(first_row), image_column)):
        box = _find_box_columns(titles)[0] or [i for i, t in enumerate(titles) if t in ("x", "y")]
        # Two numbers for each image, and not for each object, may be anything.
        is_ambiguous = len(box) == 2 and len(set(table.get_column(image_column))) == len(table.rows)
        if not is_ambiguous and all(_is_number(first_row[i]) or not first_row[i] for i in box):
            return _infer_columns(index, file, replace(table, titles=titles))
    rows = table.rows[:_MAX_SAMPLED_ROWS]
    if len(first_row) > 1 and _must_be_labels(index, file, rows, image_column):
        raise DataError(f"the table has no header; add one, and {_COLUMN_ADVICE}")
    return None


def _find_box_columns(fields: list[str]) -> tuple[tuple[int, ...], str]:
    field_set = set(fields)
    for names, box_format in _BOX_FORMATS.items():
        if field_set.issuperset(names.split()):
            return tuple(map(fields.index, names.split())), box_format
    return (), ""


def _find_point_columns(table: CsvTable) -> tuple[int, ...]:
    fields = table.fields
    if "axis3" in fields or "centroid2" in fields or {"w", "h"} & set(fields):
        return ()
    pairs = (names.split() for names in _POINTS if set(fields).issuperset(names.split()))
    columns = tuple(map(fields.index, next(pairs, ())))
    return columns if columns and any(table.get_column(columns[0])) else ()


def _are_image_positions(
    index: DatasetIndex, file: PathParts, rows: Rows, columns: Columns
) -> bool:
    """Beside class directories, one x and y for each image says where it was taken or cut."""
    if columns.file is None or len({row[columns.file] for row in rows}) < len(rows):
        return False
    is_named_as_points = "point" in file[-1].lower()
    return not is_named_as_points and not _must_be_labels(index, file, rows, columns.file)


def find_table_image(index: DatasetIndex, file: PathParts) -> PathParts | None:
    """Return the image of a table that is named after it, as `a.csv` or `a.tif-points.tsv` is."""
    matches = (index.find_source_images(file, stem) for stem in list_image_stems(file[-1]))
    return index.find_paired_image(file) or next((m[0] for m in matches if len(m) == 1), None)


def _is_split_column(name: str, cells: list[str]) -> bool:
    """A class column is excluded, as its only class may be `train`."""
    return (
        not is_class_field(name) and any(cells) and all(map(parse_split_name, filter(None, cells)))
    )


def _find_class_column(table: CsvTable, columns: list[int]) -> int | None:
    """Find the class column by its title. Class names have precedence over class IDs."""
    fields = table.fields
    candidates = [column for column in columns if is_class_field(fields[column])]
    candidates = _list_text_columns(table, candidates) or candidates
    candidates = [i for i in candidates if fields[i].startswith(("label", "class"))] or candidates
    if len(candidates) > 1 and len({tuple(table.get_column(i)) for i in candidates}) > 1:
        titles = " or ".join(repr(table.titles[column]) for column in candidates)
        raise DataError(f"the class could be in the column {titles}; rename all but one")
    return candidates[0] if candidates else None


def _complete_box_columns(table: CsvTable, columns: Columns, others: list[int]) -> Columns:
    fields = table.fields
    unassigned = {fields[column] for column in others}
    size = next(
        (names.split() for names in _IMAGE_SIZES if unassigned.issuperset(names.split())), []
    )
    columns = replace(columns, image_size=tuple(map(fields.index, size)))
    if columns.label is not None:
        return columns
    others = [column for column in others if not _PROVENANCE_FIELD.fullmatch(fields[column])]
    # A column whose values all differ identifies objects.
    text_columns = [
        column
        for column in _list_text_columns(table, others)
        if not _is_identifier_column(table.get_column(column))
    ]
    if len(text_columns) > 1:
        raise _build_ambiguous_class_error(table)
    number_columns = [
        i for i in others if fields[i] in _CLASS_NUMBER_FIELDS and len(set(table.get_column(i))) > 1
    ]
    return replace(columns, label=next(iter(text_columns or number_columns), None))


def _is_identifier_column(cells: list[str]) -> bool:
    has_digits = all(re.search(r"\d", cell) for cell in cells)
    return has_digits and len(set(cells)) == len(cells) > _MAX_DISTINCT_ROWS


def _must_be_labels(index: DatasetIndex, file: PathParts, rows: Rows, image_column: int) -> bool:
    """Return True if the table is named like labels, or its images are in no class directories."""
    if file == index.scope or has_label_keyword(file[-1]) or find_split_in_name(get_stem(file[-1])):
        return True
    directories = {
        tuple(name for name in map(strip_role, image[:-1]) if not find_split_in_name(name))
        for image in index.images
    }
    references = (row[image_column] for row in rows)
    return len(directories) == 1 and any(map(index.image_index.find_candidates, references))


def _infer_class_columns(
    table: CsvTable, columns: Columns, others: list[int], is_required: bool
) -> Columns | None:
    """Find one-hot columns or a class column by their content, when no title names the class."""
    boolean_cells = TRUE_CELLS + FALSE_CELLS
    flags = [
        i for i in others if all(cell.lower() in boolean_cells for cell in table.get_column(i))
    ]
    if len(flags) > 1:
        true_counts = (sum(row[i].lower() in TRUE_CELLS for i in flags) for row in table.rows)
        if is_required or (flags == others and all(count == 1 for count in true_counts)):
            return replace(columns, one_hot={column: table.titles[column] for column in flags})
    if not is_required or not others:
        return None
    if len(others) == 1:
        cells = [cell for cell in table.get_column(others[0]) if cell]
        # Captions, dates and sizes differ from row to row.
        if len(set(cells)) < len(cells) or all(cell.isalpha() for cell in cells):
            return replace(columns, label=others[0])
    raise _build_ambiguous_class_error(table)


def _build_ambiguous_class_error(table: CsvTable) -> DataError:
    titles = ", ".join(filter(None, table.titles))[:100]
    return DataError(
        f"cannot tell which of the columns ({titles}) holds the class; {_COLUMN_ADVICE}"
    )
