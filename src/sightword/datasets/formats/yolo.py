"""YOLO: a text file of normalized boxes or polygons for each image, and an optional data.yaml."""

import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sightword.datasets.documents import (
    MAX_LIST_BYTES,
    read_bytes,
    read_lines,
    read_yaml,
    wrap_read_errors,
)
from sightword.datasets.file_names import (
    SPLITS,
    YAML_SUFFIXES,
    PathParts,
    find_split_in_name,
    fold_name,
    get_stem,
    get_suffix,
    is_image_directory,
    parse_split_list_name,
    resolve_unicode_path,
    strip_mask_suffix,
    strip_upload_prefix,
)
from sightword.datasets.index import DatasetIndex, LazySample, ReaderOutput, ReadResult
from sightword.datasets.label_map import (
    CLASS_LIST_FILENAMES,
    MAX_CLASSES,
    read_label_map,
    validate_class_count,
)
from sightword.datasets.shapes import ShapeAnnotator, create_shape_sample
from sightword.images import is_image_name, is_system_file_name
from sightword.images.io.files import walk_files
from sightword.runtime.errors import DataError
from sightword.runtime.progress import logger

type ClassNames = dict[int, str | None]
type SplitImages = dict[str, set[PathParts]]
type Configs = dict[PathParts, YoloConfig]  # by directory, the most likely one first

_LABEL_LINE = re.compile(rb"(?m)^\W*\d[\d.]*([ \t,;]+[-+\d.e]+){4}")
_OTHER_LABEL_SUFFIXES = (".json", ".xml", ".csv", ".geojson", ".roi", ".zip", ".mat")
_STANDARD_CONFIG_STEMS = ("data", "dataset")
_MAX_SAMPLED_FILES = 20  # from which the line format is inferred
_MAX_OVERSHOOT = 1.0  # further outside [0, 1], coordinates are pixels and not normalized
_TOLERANCE = 0.02  # normalized distance by which a box may leave its image, or a keypoint its box
_VISIBILITY_FLAGS = {0, 1, 2}  # of a keypoint, as in COCO


def read_yolo(
    index: DatasetIndex, config: YoloConfig | None = None, splits: SplitImages | None = None
) -> ReaderOutput:
    """Yield each image with a label file, and the negative images that need none.

    `config` and `splits` are the result of `open_yolo_config`, if the user named a data.yaml.
    """
    files = [file for file in index.list_files(".txt") if _may_be_label_file(index, file)]
    contents = (read_bytes(index.get_path(file), MAX_LIST_BYTES) for file in files)
    if not any(_LABEL_LINE.search(content.replace(b"\0", b"")) for content in contents):
        return
    images: dict[PathParts, PathParts | None] = {}  # by label file
    for file in files:
        with wrap_read_errors(index.get_path(file)):
            image, referenced_images = index.match_document(file)
        yield ReadResult(used_files=referenced_images)
        if image or index.is_in_label_directory(file):
            images[file] = image
    if not images:
        return
    if config:
        configs: Configs = {(): config}
    else:
        yaml_files = [file for file in index.files if file[-1].lower().endswith(YAML_SUFFIXES)]
        yield ReadResult(used_files=set(yaml_files))
        configs = _find_configs(index, yaml_files)
    if not splits:
        splits, list_files = _merge_config_splits(index, configs)
        yield ReadResult(used_files=list_files)
    held_out = splits.get("val", set()) | splits.get("test", set())
    if overlap := len(splits.get("train", set()) & held_out):
        logger.warning("The data file puts %d of its training images in val or test too.", overlap)
    line_format = _infer_line_format(index, [file for file in images if images[file]], configs)
    get_names = cache(partial(_find_class_names, index, configs))
    if not all(get_names(file[:-1]) for file in images):
        logger.warning("%s has no classes.txt or data.yaml, so classes go by number.", index.root)
    for file, image in images.items():
        add_shapes = partial(_add_lines, index.get_path(file), get_names(file[:-1]), line_format)
        sample = create_shape_sample(index, file, get_stem(file[-1]), image, add_shapes)
        yield from _assign_splits(sample, image, splits)
    for image in _find_negative_images(index, images, splits):
        sample = create_shape_sample(index, image, image[-1], image, lambda shapes: None)
        yield from _assign_splits(sample, image, splits)


def _may_be_label_file(index: DatasetIndex, file: PathParts) -> bool:
    name = file[-1].lower()
    is_list = name in CLASS_LIST_FILENAMES or parse_split_list_name(name)
    is_other = is_list or name.startswith(("readme", "licen"))
    return "ImageSets" not in file and (not is_other or index.find_paired_image(file) is not None)


def _find_class_names(index: DatasetIndex, configs: Configs, directory: PathParts) -> ClassNames:
    if (config := _get_nearest_config(configs, directory)) and (names := config.names):
        return names
    file = index.find_nearest_file(directory, CLASS_LIST_FILENAMES)
    return dict(enumerate(read_label_map(index.get_path(file)).names)) if file else {}


def _assign_splits(
    sample: LazySample, image: PathParts | None, splits: SplitImages
) -> list[LazySample]:
    """A config may put an image in several splits, and overrides the directory names."""
    samples = [replace(sample, split=split) for split, images in splits.items() if image in images]
    return samples or [replace(sample, split=None) if image and sample.split in splits else sample]


def _find_negative_images(
    index: DatasetIndex, images: dict[PathParts, PathParts | None], splits: SplitImages
) -> list[PathParts]:
    """Return the images without objects, which in YOLO's directory structure need no label file.

    If label files are beside their images, a missing one means that the image is not labeled yet.
    """
    labeled = set(images.values())
    unlabeled = [file for file in index.images if file not in labeled]
    if not unlabeled or index.is_single_file:
        return []
    get_key = index.get_pairing_key
    in_labeled_split = set().union(*(files for files in splits.values() if files & labeled))
    directories = {
        image[:-1] for file, image in images.items() if image and image[:-1] != file[:-1]
    }
    # A label file without an image may belong to an image that was renamed.
    uncertain_directories = {get_key(file)[:-1] for file, image in images.items() if not image}
    other_labels = {get_key(f) for f in index.files if get_suffix(f[-1]) in _OTHER_LABEL_SUFFIXES}
    other_labels.update(get_key(f) for f in unlabeled if index.is_in_label_directory(f))
    other_labels.update(get_key(f, stem) for f in unlabeled if (stem := strip_mask_suffix(f[-1])))

    def is_in_yolo_structure(image: PathParts) -> bool:
        return image in in_labeled_split or any(
            ancestor in directories
            and (ancestor == image[:-1] or any(map(is_image_directory, ancestor)))
            for ancestor in (image[:depth] for depth in range(len(image)))
        )

    return [
        image
        for image in unlabeled
        if is_in_yolo_structure(image) and not strip_mask_suffix(image[-1])
        if (key := get_key(image)) not in other_labels and key[:-1] not in uncertain_directories
    ]


# Label lines. Their columns have no names, so the format is inferred from the values.


@dataclass(frozen=True)
class _LineFormat:
    """What follows the shape in each line of a dataset."""

    has_keypoints: bool = False
    has_track_id: bool = False


def _infer_line_format(
    index: DatasetIndex, files: list[PathParts], configs: Configs
) -> _LineFormat:
    if any("kpt_shape" in config.content for config in configs.values()):
        return _LineFormat(has_keypoints=True)
    paths = map(index.get_path, files[:: len(files) // _MAX_SAMPLED_FILES + 1])
    lines = [line.split()[1:] for path in paths for _, line in read_lines(path) if line[0] != "#"]
    try:
        rows = [list(map(float, tokens)) for tokens in lines if len(tokens) >= 4]
    except ValueError:
        return _LineFormat()  # `_add_lines` reports the error with its line number
    if not rows or not np.isfinite([sum(row) for row in rows]).all():
        return _LineFormat()
    ends_in_integer = all(len(t) > 4 and t[-1].isdigit() and t[-1] != "0" for t in lines)
    return _LineFormat(_are_poses(rows), ends_in_integer and any(row[-1] > 1 for row in rows))


def _add_lines(
    path: Path, names: ClassNames, line_format: _LineFormat, shapes: ShapeAnnotator
) -> None:
    for number, line in read_lines(path):
        if line.startswith("#"):
            continue
        tokens = line.split()
        try:
            class_id, *values = map(float, tokens)
        except ValueError:
            class_id, values = 0, []
        if len(values) < 4 or not class_id.is_integer() or not 0 <= class_id < MAX_CLASSES:
            raise DataError(
                f"line {number} must be a class ID and four or more coordinates, "
                f"separated by spaces, got {line[:60]!r}"
            )
        if names and int(class_id) not in names:
            raise DataError(
                f"line {number}: class {class_id:g} is not among the {len(names)} named"
            )
        label = names.get(int(class_id), str(int(class_id)))
        if len(values) > 4:
            values = _extract_coordinates(number, tokens[1:], values, line_format)
        if not all(-_MAX_OVERSHOOT <= value <= 1 + _MAX_OVERSHOOT for value in values):
            raise DataError(
                f"line {number}: coordinates must be fractions of the image size, in [0, 1], "
                f"got {line[:60]!r}"
            )
        pixels = [value * shapes.size[position % 2] for position, value in enumerate(values)]
        if len(pixels) == 4:
            x, y, width, height = pixels
            shapes.add_box(label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        else:
            shapes.add_polygons(label, [pixels])


def _extract_coordinates(
    number: int, tokens: list[str], values: list[float], line_format: _LineFormat
) -> list[float]:
    """Drop the keypoints, confidence and track ID that line `number` may have."""
    if line_format.has_keypoints or _has_visibility_flags(values):
        return values[:4]
    has_track_id = tokens[-1].isdigit() and (line_format.has_track_id or values[-1] > 1)
    if len(values) == 5:
        if tokens[0].lstrip("-").isdigit() and "." in tokens[-1]:
            return values[1:]  # FairMOT puts the track ID first
        if not has_track_id and not 0 <= values[-1] <= 1:
            raise DataError(
                f"line {number}: {tokens[-1]} is neither a confidence nor a track ID; "
                "write a rotated box as its four corners"
            )
    if len(values) == 6 and tokens[-1] == "1" and "." in tokens[-2] and _starts_with_box(values):
        return values[:4]  # a confidence, and track ID 1
    # An unpaired value at the end is a confidence.
    return values[: (len(values) - has_track_id) // 2 * 2]


def _starts_with_box(values: Sequence[float]) -> bool:
    x, y, width, height = values[:4]
    return all(
        0 < side / 2 <= min(center, 1 - center) + _TOLERANCE
        for center, side in ((x, width), (y, height))
    )


def _has_visibility_flags(values: list[float]) -> bool:
    """Return whether `values` is a box, then x, y and 0, 1 or 2 for each keypoint."""
    if len(values) < 7 or values[6] not in _VISIBILITY_FLAGS:
        return False
    flags = values[6::3]
    if not _VISIBILITY_FLAGS.issuperset(flags):
        return False
    # Seven values may also be a triangle with a confidence, and a polygon may touch the border.
    return 2 in flags or (len(values) % 3 == 1 and (len(flags) > 3 or _starts_with_box(values)))


def _are_poses(rows: list[list[float]]) -> bool:
    """Return whether the rows have keypoints with no visibility flag, or with a confidence."""
    length = len(rows[0])
    if length < 8 or any(len(row) != length or not _starts_with_box(row) for row in rows):
        return False
    polygons = (np.array(row[: length // 2 * 2], np.float32).reshape(-1, 2) for row in rows)
    if all(map(cv2.isContourConvex, polygons)):
        return False
    # A confidence and a track ID may follow the last keypoint.
    layouts = [(stride, length - extra_count) for stride in (2, 3) for extra_count in (0, 1, 2)]
    return any(
        all(_spans_box(row[:4], np.reshape(row[4:end], (-1, stride))[:, :2]) for row in rows)
        for stride, end in layouts
        if (end - 4) % stride == 0 and end - 4 >= 2 * stride
    )


def _spans_box(box: list[float], keypoints: np.ndarray) -> bool:
    center, size = np.array(box[:2]), np.array(box[2:])
    visible = keypoints[(keypoints > 0).any(axis=1)]  # a hidden keypoint is at (0, 0)
    if (np.abs(visible - center) > size * 0.6 + _TOLERANCE).any():
        return False
    return len(visible) < len(keypoints) or bool((np.ptp(visible, axis=0) > size / 4).any())


# The data.yaml, and the files that its paths select.


@dataclass(frozen=True, eq=False)
class YoloConfig:
    """A parsed data.yaml: the class names, and the images of each split."""

    path: Path
    content: dict[str, Any]

    @property
    def names(self) -> ClassNames:
        """The class name of each class ID."""
        with wrap_read_errors(self.path):
            names = self.content.get("names") or []
            validate_class_count(len(names))
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            by_id = {int(class_id): name for class_id, name in pairs}
            if isinstance(names, str) or not all(isinstance(name, str) for name in by_id.values()):
                raise DataError(
                    f"`names` must list the classes or map IDs to them, got {names!r:.60}"
                )
        return by_id

    def get_references(self, split: str) -> list[str]:
        """Return the paths, as written, that define `split`."""
        paths = self.content.get(split) or (split == "val" and self.content.get("validation")) or []
        paths = [paths] if isinstance(paths, str) else paths
        return [path.replace("\\", "/") for path in paths if path not in ("null", "~")]

    def resolve_reference(self, reference: str, may_guess: bool = False) -> str | None:
        """Return the absolute path of the directory or list file that `reference` denotes."""
        roots, directory = self._find_roots(), _make_absolute(self.path.parent)
        # Roboflow's paths start with a spurious `../`, which Ultralytics also drops.
        for relative in (reference, reference.removeprefix("../")):
            paths = {path for root in roots or [directory] if (path := _find_path(root, relative))}
            if len(paths) > 1:
                candidates = " or ".join(sorted(paths))
                raise DataError(f"{reference} could be {candidates}; make `path` absolute")
            if paths:
                return paths.pop()
        # A path that was written on another machine has a stale prefix.
        is_stale = may_guess or not roots or _is_absolute(reference)
        names, directory_name = reference.strip("/").split("/"), Path(directory).name
        starts = (i for i in range(1, len(names)) if is_stale or names[i - 1] == directory_name)
        tails = ("/".join(names[start:]) for start in starts)
        matches = (_find_path(directory, tail) for tail in tails if not is_image_directory(tail))
        return next(filter(None, matches), None)

    def _find_roots(self) -> list[str]:
        """Ultralytics resolves a relative `path` against the working directory or `datasets`."""
        root, directory = self.content.get("path"), _make_absolute(self.path.parent)
        if not root or root in ("null", "~"):
            return [directory]
        root = root.replace("\\", "/")
        roots = [
            path for base in (directory, _make_absolute(".")) if (path := _find_path(base, root))
        ]
        fallbacks = (
            _find_path(directory, f"{up}/{root}") for up in ("..", "datasets", "../datasets")
        )
        return roots or ([] if _is_absolute(root) else [*filter(None, fallbacks)][:1])


def _make_absolute(path: str | Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 - symlinks must not be resolved


def _is_absolute(reference: str) -> bool:
    return reference.startswith("/") or reference[1:3] == ":/"


def _find_path(root: str, relative: str) -> str | None:
    """Return the absolute path of `relative` under `root`, if it exists."""
    if relative.startswith("//"):  # Windows would connect to that server
        return None
    path = os.path.join(root, resolve_unicode_path(root, relative))  # noqa: PTH118
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
        return None
    normalized, resolved = _make_absolute(path), os.path.realpath(path)
    return normalized if os.path.realpath(normalized) == resolved else resolved


def read_yolo_config(path: Path) -> YoloConfig | None:
    """Return None for another program's YAML, which is not parsed and so may be malformed."""
    is_likely = _has_standard_name(path.name) or b"names" in read_bytes(path, MAX_LIST_BYTES)
    content = read_yaml(path) if is_likely else None
    if isinstance(content, dict) and {"names", "nc"} & content.keys():
        return YoloConfig(path, content)
    return None


def _rank_config_name(filename: str) -> int:
    stem = get_stem(filename).lower()
    return (*_STANDARD_CONFIG_STEMS, stem).index(stem)


def _has_standard_name(filename: str) -> bool:
    return get_stem(filename).lower() in _STANDARD_CONFIG_STEMS


def _find_configs(index: DatasetIndex, files: list[PathParts]) -> Configs:
    # If the root is one split, a config beside it applies to all splits.
    if find_split_in_name((root := index.root.resolve()).name):
        files = files + [("..", path.name) for path in sorted(root.parent.glob("[!.]*.y*ml"))]
    configs: Configs = {}
    for file in sorted(files, key=lambda file: (_rank_config_name(file[-1]), len(file))):
        if not (config := read_yolo_config(index.get_path(file))):
            continue
        first = configs.setdefault(file[:-1], config)
        if not _has_standard_name(first.path.name) and first.names != config.names:
            raise DataError(
                f"{first.path.name} and {file[-1]} name the classes differently; "
                "pass the correct one as the data"
            )
    return configs


def _get_nearest_config(configs: Configs, directory: PathParts) -> YoloConfig | None:
    """Return the config in `directory` or its closest ancestor, or else the most likely one."""
    ancestors = (configs.get(directory[:depth]) for depth in range(len(directory), -1, -1))
    return next(filter(None, ancestors), None) or next(iter(configs.values()), None)


def _merge_config_splits(
    index: DatasetIndex, configs: Configs
) -> tuple[SplitImages, set[PathParts]]:
    """Return the images of each split, over all configs, and the list files that were read."""
    splits: SplitImages = {}
    list_files = set()
    configs = {directory: config for directory, config in configs.items() if directory != ("..",)}
    directories = () if index.scope else {file[:-1] for file in index.images}
    root = _make_absolute(index.root)
    for config in filter(
        None, {_get_nearest_config(configs, directory) for directory in directories}
    ):
        with wrap_read_errors(config.path):
            for split, reference in ((s, r) for s in SPLITS for r in config.get_references(s)):
                if not (path := config.resolve_reference(reference, may_guess=True)):
                    continue
                target = Path(os.path.relpath(path, root)).parts
                if Path(path).is_file() and not is_image_name(path):
                    list_files.add(target)
                    lines = (line for _, line in read_lines(Path(path)))
                    images = [
                        f for line in lines for f in index.image_index.find_listed(target, line)
                    ]
                else:
                    images = [file for file in index.images if file[: len(target)] == target]
                if images:
                    splits.setdefault(split, set()).update(images)
    return splits, list_files


def open_yolo_config(path: Path, split: str) -> tuple[DatasetIndex, YoloConfig, SplitImages]:
    """Return an index of only the files that a data.yaml selects, the config, and its splits."""
    content = read_yaml(path)
    if not isinstance(content, dict) or not {"names", *SPLITS} & content.keys():
        raise DataError("not a YOLO data file, which has `train`, `val` and `names`")
    config = YoloConfig(path, content)
    if not (splits := _list_split_images(config, split)):
        return DatasetIndex(path.parent), config, {}
    images = set().union(*splits.values())
    paths = images | _find_label_files(images)
    root = os.path.commonpath([_make_absolute(path.parent), *map(os.path.dirname, paths)])
    files = {p: tuple(p[len(root) :].lstrip(os.sep).split(os.sep)) for p in paths}  # noqa: PTH206
    class_lists = [] if config.names else path.parent.glob("classes.txt")
    all_files = {*files.values(), *(Path(os.path.relpath(p, root)).parts for p in class_lists)}
    index_root = Path(root if path.is_absolute() else os.path.relpath(root))
    index = DatasetIndex(index_root, explicit_files=sorted(all_files))
    return index, config, {name: {files[p] for p in members} for name, members in splits.items()}


def _list_split_images(config: YoloConfig, requested: str) -> dict[str, set[str]]:
    splits: dict[str, set[str]] = {}
    missing = {}
    for split in SPLITS:
        for reference in config.get_references(split):
            path = config.resolve_reference(reference)
            if images := _list_images(config, path) if path else None:
                splits.setdefault(split, set()).update(images)
            else:
                missing[split] = reference
    # Roboflow writes a test split whether or not it exists.
    if requested == "test" and "test" not in splits and config.get_references("val"):
        requested = "val"
    if requested in missing or (missing and not splits):
        split = requested if requested in missing else next(iter(missing))
        raise DataError(f"no images were found at {missing[split]}, the path of `{split}`")
    return splits


def _list_images(config: YoloConfig, path: str) -> list[str]:
    """Return the images in a directory or a list file, or the image that `path` is."""
    if Path(path).is_dir():
        return [os.path.join(path, *f) for f in walk_files(Path(path)) if is_image_name(f[-1])]  # noqa: PTH118
    if is_image_name(path):
        return [path]
    directory, images, missing = str(Path(path).parent), [], []
    for _, line in read_lines(Path(path)):
        if is_image_name(reference := line.replace("\\", "/")):
            if image := _resolve_listed_image(config, directory, reference):
                images.append(image)
            else:
                missing.append(line)
    if missing and images:
        logger.warning(
            "%s lists %d images that were not found, such as %s.", path, len(missing), missing[0]
        )
    return images


def _resolve_listed_image(config: YoloConfig, directory: str, reference: str) -> str | None:
    """Ultralytics resolves `./a.jpg` in the list's directory, and `a.jpg` in the working one."""
    path = _find_path(directory, reference) or config.resolve_reference(reference)
    if path or reference.startswith("./"):
        return path
    # CVAT starts each line with a `data/` that is not in its export.
    cvat_reference = posixpath.normpath(reference).removeprefix("data/")
    return _find_path(_make_absolute("."), reference) or _find_path(directory, cvat_reference)


def _find_label_files(images: Iterable[str]) -> set[str]:
    """Look in the path with its last `images` replaced by `labels`, or else beside the images."""
    stems_by_directory: dict[str, set[str]] = {}
    for image in images:
        directory, name = os.path.split(image)
        stems_by_directory.setdefault(directory, set()).add(fold_name(get_stem(name)))
    files: set[str] = set()
    for directory, stems in stems_by_directory.items():
        head, separator, tail = f"{directory}{os.sep}".rpartition(f"{os.sep}images{os.sep}")
        label_directory = (separator and _find_path(head + os.sep, f"labels/{tail}")) or directory
        files.update(
            os.path.join(label_directory, path.name)  # noqa: PTH118
            for path in Path(label_directory).glob("*.[tT][xX][tT]")
            if not is_system_file_name(path.name)
            if (stem := fold_name(get_stem(path.name))) in stems
            or strip_upload_prefix(stem) in stems
        )
    return files
