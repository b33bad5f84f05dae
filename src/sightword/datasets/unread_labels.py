"""Finds files that look like labels, but that no reader used.

Ignoring them would turn directory names into classes, or labeled images into negatives.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from sightword.datasets.anomaly_classes import is_normal_name
from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import (
    ARCHIVE_SUFFIXES,
    CSV_SUFFIXES,
    YAML_SUFFIXES,
    PathParts,
    fold_name,
    format_path,
    get_stem,
    get_suffix,
    has_label_keyword,
    list_image_stems,
    parse_split_name,
)
from sightword.datasets.formats.csv_labels import (
    PREDICTIONS_REASON,
    is_label_table,
)
from sightword.datasets.formats.qupath import MAP_COORDINATES_REASON
from sightword.datasets.formats.yolo import read_yolo_config
from sightword.datasets.index import DatasetIndex, ReadResult
from sightword.datasets.label_map import TEXT_LABEL_MAP_FILENAMES
from sightword.datasets.project import PROJECT_FILENAME
from sightword.datasets.samples import WholeImageAnnotator
from sightword.images import is_image_name
from sightword.runtime.errors import DataError

_EXPORT_ADVICE = (
    "export the labels as COCO, Pascal VOC, YOLO or CSV, or move the file away if it holds none"
)
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".feather")
_ALWAYS_LABELS = (
    ".tfrecord",
    ".tfrecords",
    ".record",
    ".qpdata",
    ".ndpa",
    ".annotations",
    ".labels",
)
_MAP_SUFFIXES = (".shp", ".kml", ".gpkg", ".geojson")
_SIDECARS = (".mat", ".nrrd", ".nii", ".pts", *_MAP_SUFFIXES)
_CONTAINERS = (".npy", ".npz", ".h5", ".hdf5", ".pkl", ".pickle", ".pt", ".db", ".sqlite")
_STRUCTURED_TEXT = (".json", ".jsonl", ".ndjson", ".manifest", ".xml", *YAML_SUFFIXES)
_LINE_TEXT = (".txt", ".lst", *CSV_SUFFIXES)

_DATA_SUFFIXES = (*_STRUCTURED_TEXT, *_LINE_TEXT, *_SIDECARS, *_CONTAINERS, *_SPREADSHEETS)
_LABEL_STEM = re.compile(
    r"(.*[-_. ])?(labels?|annotations?|ground.?truth|gt|targets?|classes|y)"
    r"([-_. ](train|val|test))?"
)
_QUOTED_KEY = re.compile(r'["/>]([^"/<>]+)(?=["<])')

_FIELD_TEMPLATE = rb'(?:"(?:%s)"\s*:|<(?:%s)[\s>]|\s(?:%s)=")'
_SHAPE_WORDS = (
    rb"b(?:ounding|nd)?[-_]?box(?:es)?|box(?:es|2d)?|polygons?|poly2d|points|vertex|vertices|xy"
    rb"|segmentation|shapes|coordinates|x_?min|rle|annotations?|objects|regions"
)
_CLASS_WORDS = rb"labels?|class(?:es|[-_]?(?:name|title|id))?|classifications?|category(?:_id)?"
_SHAPE_FIELD = re.compile(_FIELD_TEMPLATE % ((_SHAPE_WORDS,) * 3), re.IGNORECASE)
_CLASS_FIELD = re.compile(_FIELD_TEMPLATE % ((_CLASS_WORDS,) * 3), re.IGNORECASE)
_PREDICTION_JSON = re.compile(rb'\s*\[?\s*\{\s*"file":.*"(?:confidence|error|areas)":', re.DOTALL)
_FOUR_NUMBERS = re.compile(r"(?:(?<![\w.:/-])-?\d+(?:\.\d+)?[\s,;()]+){3}-?\d+(?:\.\d+)?(?![\w:/])")
_FILENAME = re.compile(r'[^"\'<>/\\\s,;=]+\.\w{3,4}\b')
_EXCERPT_BYTES = 200_000  # read from each end of an unrecognized file
_EXCERPT_LINES = 200  # examined in an unrecognized text file


def may_label_all_splits(path: Path) -> bool:
    with wrap_read_errors(path):
        if (suffix := get_suffix(path.name)) in CSV_SUFFIXES:
            return is_label_table(DatasetIndex(path.parent), (path.name,))
        if suffix in YAML_SUFFIXES:
            config = read_yolo_config(path)
            return config is not None and bool(config.get_references("train"))
        if suffix not in (".json", ".xml") or _PREDICTION_JSON.match(
            excerpt := _read_excerpt(path)
        ):
            return False
        return bool(_SHAPE_FIELD.search(excerpt) or _CLASS_FIELD.search(excerpt))


def find_unread_label_files(
    index: DatasetIndex, result: ReadResult, labeled_names: Collection[str] | None
) -> Iterator[PathParts]:
    """Yield unused files that look like the labels of an image that is not in `labeled_names`.

    If no reader matched, `labeled_names` is None and every file that looks like labels counts.
    """

    def has_unlabeled(images: list[PathParts]) -> bool:
        return labeled_names is None or any(format_path(f) not in labeled_names for f in images)

    for file in index.scoped_files:
        name = file[-1]
        if (
            file in result.used_files
            or is_image_name(name)
            or name.lower() in TEXT_LABEL_MAP_FILENAMES
        ):
            continue
        if name == PROJECT_FILENAME:
            yield from [file] if len(file) > 1 and labeled_names is None else []
            continue
        paired = [
            f for stem in list_image_stems(name) for f in index.find_images_by_key(file, stem)
        ]
        if labeled_names is None:  # KITTI has the labels of image_2/ in label_2/
            paired = paired or list(index.image_index.get_by_stem(fold_name(get_stem(name))))
        if (paired and not has_unlabeled(paired)) or result.skip_reasons.get(
            file
        ) == PREDICTIONS_REASON:
            continue
        with wrap_read_errors(index.get_path(file)):
            images = _find_labeled_images(index, file, paired)
        if images is not None and has_unlabeled(images):
            yield file


def validate_class_directories(index: DatasetIndex, result: ReadResult) -> None:
    """Raise `DataError` if a file beside the class directories seems to hold the real classes."""
    files = [
        file
        for file in index.list_files(*_DATA_SUFFIXES)
        if file not in result.used_files and file not in result.skip_reasons
    ]
    if not files:
        return
    annotators = {sample.annotate for item in result.samples if (sample := item.load([]))}
    classes = {fold_name(a.label) for a in annotators if isinstance(a, WholeImageAnnotator)}
    is_single = len(classes) == 1 and not any(map(is_normal_name, classes))
    is_single &= classes.isdisjoint(map(fold_name, index.known_classes))
    stems = {fold_name(get_stem(file[-1])) for file in index.images}
    image_directories = {file[:-1] for file in index.images}
    # A class list names a class as a value, but not as a key of a container or in a path.
    names = "|".join(map(re.escape, sorted(classes)))
    class_pattern = re.compile(rf'(?<![^\W_])(?:{names})(?![^\W_]|[/\\]|"\s*:\s*[\[{{])')
    for file in files:
        name, suffix = file[-1].lower(), get_suffix(file[-1])
        is_beside = is_single and file[:-1] not in image_directories
        is_label_name = _LABEL_STEM.fullmatch(get_stem(name)) is not None
        if not (is_beside or is_label_name or suffix in _STRUCTURED_TEXT):
            continue
        with wrap_read_errors(index.get_path(file)):
            excerpt = _read_excerpt(index.get_path(file))
        text = fold_name(excerpt.decode(errors="replace"))
        if class_pattern.search(text) or _PREDICTION_JSON.match(excerpt) or '"caption"' in text:
            continue
        keys = stems.intersection(_QUOTED_KEY.findall(text))
        has_keys = 2 * len(keys) > min(len(stems), _EXCERPT_LINES)
        is_label_name &= is_single or name not in TEXT_LABEL_MAP_FILENAMES
        if (
            is_label_name
            or (has_keys and (is_beside or _CLASS_FIELD.search(excerpt)))
            or (is_beside and suffix in _SIDECARS)
        ):
            raise build_unsupported_error(file)


def build_unsupported_error(file: PathParts) -> DataError:
    suffix = get_suffix(file[-1])
    if file[-1] == PROJECT_FILENAME:
        return DataError(
            f"{format_path(file[:-1])} is a studio project; pass that directory as the data"
        )
    if suffix in ARCHIVE_SUFFIXES:
        advice = "unpack it"
    elif suffix in _SPREADSHEETS:
        advice = "save it as CSV with the columns file and label, or move it away if it holds none"
    elif suffix in CSV_SUFFIXES:
        advice = "its rows must name existing images, in a column called file"
    elif suffix in _MAP_SUFFIXES:
        advice = f"GeoJSON is read as QuPath writes it, and {MAP_COORDINATES_REASON}"
    elif suffix in YAML_SUFFIXES:
        advice = f"pass a YOLO data file itself as the data; otherwise {_EXPORT_ADVICE}"
    else:
        advice = _EXPORT_ADVICE
    return DataError(f"{format_path(file)} looks like labels, but in no supported format; {advice}")


def _read_excerpt(path: Path) -> bytes:
    """Read both ends of a file, since a long list of images may precede the first label."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        head = file.read(_EXCERPT_BYTES)
        file.seek(max(len(head), path.stat().st_size - _EXCERPT_BYTES))
        return (head + file.read()).replace(b"\0", b"")


def _find_labeled_images(
    index: DatasetIndex, file: PathParts, paired: list[PathParts]
) -> list[PathParts] | None:
    """Return the images that `file` is known to label, or None if it does not look like labels."""
    suffix, path = get_suffix(file[-1]), index.get_path(file)
    has_split_name = (
        parse_split_name(get_stem(file[-1])) and suffix not in _LINE_TEXT + ARCHIVE_SUFFIXES
    )
    has_label_name = (
        has_label_keyword(file[-1]) or index.is_in_label_directory(file) or has_split_name
    )
    if suffix in _ALWAYS_LABELS or (suffix in _SIDECARS and paired):
        return paired
    if suffix in ARCHIVE_SUFFIXES:
        is_unpacked = path.with_name(file[-1].split(".")[0]).is_dir()
        return paired if has_label_name and not is_unpacked else None
    if suffix in _SPREADSHEETS + _SIDECARS + _CONTAINERS:
        return paired if has_label_name else None
    if suffix not in _STRUCTURED_TEXT + _LINE_TEXT:
        return None
    excerpt = _read_excerpt(path)
    text = excerpt.decode(errors="replace")
    if suffix in _LINE_TEXT:
        lines = [line for line in text.splitlines()[:_EXCERPT_LINES] if line.strip()]
        box_count = sum(bool(_FOUR_NUMBERS.search(line)) for line in lines)
        if (paired or has_label_name) and box_count and 2 * box_count >= len(lines):
            return paired or _find_mentioned_images(index, text)
        return None if suffix in CSV_SUFFIXES else _find_listed_images(index, lines)
    has_shapes, has_classes = _SHAPE_FIELD.search(excerpt), _CLASS_FIELD.search(excerpt)
    if _PREDICTION_JSON.match(excerpt) or (b'"caption"' in excerpt and not has_classes):
        return None
    images = paired or _find_mentioned_images(index, text)
    if has_label_name and (images or has_shapes):
        return images
    # A geographic location also has `coordinates` or `regions`, and is not a label.
    fields = (match[0].lower() for match in _SHAPE_FIELD.finditer(excerpt))
    has_geometry = any(b"coordinates" not in field and b"regions" not in field for field in fields)
    return (
        images if images and (has_classes or has_geometry or (has_shapes and not paired)) else None
    )


def _find_mentioned_images(index: DatasetIndex, text: str) -> list[PathParts]:
    names = {name for name in _FILENAME.findall(text[:_EXCERPT_BYTES]) if is_image_name(name)}
    return [image for name in names for image in index.image_index.find_candidates(name)]


def _find_listed_images(index: DatasetIndex, lines: list[str]) -> list[PathParts] | None:
    """Recognize lines of an image and its boxes, or a class that its directory does not imply."""
    rows = []
    for line in lines:
        name, *labels = re.split(r"[\s,;]+", line.strip(), maxsplit=1)
        if labels and is_image_name(name) and (images := index.image_index.find_candidates(name)):
            rows.append((images[0], labels[0]))
    if not rows or 2 * len(rows) <= len(lines):
        return None
    classes = {fold_name(label) for _, label in rows}
    are_classes = len(classes) < len(rows) and not any(" " in name for name in classes)
    directories = {image[:-1] for image, _ in rows}
    follows_directories = len({(image[:-1], label) for image, label in rows}) == len(directories)
    has_boxes = any(_FOUR_NUMBERS.search(label) for _, label in rows)
    return (
        [image for image, _ in rows]
        if has_boxes or (are_classes and not follows_directories)
        else None
    )
