"""Naming conventions: the role and the split that a file or directory name implies."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum
from pathlib import Path

from sightword.images import is_image_name

type PathParts = tuple[str, ...]  # the components of a path, relative to the dataset root
type DirectoryTree = dict[PathParts, set[str]]  # the subdirectory names of each directory

SPLITS = ("train", "val", "test")
UNKNOWN = "unknown"  # the label, or the directory, of what a model refused to name
OUTPUT_MANIFEST_FILENAME = ".sightword-files"  # in each directory that a batch writes to
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
CSV_SUFFIXES = (".csv", ".tsv")
YAML_SUFFIXES = (".yaml", ".yml")

_MAX_STEM_BYTES = 200  # most file systems allow 255, and a name may need a hash and a suffix
_FORBIDDEN_CHARACTER = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$')
_RESERVED_NAME = re.compile(r"con|prn|aux|nul|(com|lpt)\d|", re.IGNORECASE)  # on Windows


class MaskHint(Enum):
    """What the end of a mask's stem implies about its values. Each value is a regex."""

    NONE = "gt|mask|labels?|labell?ed|seg|segmentation|object[ _]predictions"
    INSTANCES = "cp_masks|object[ _-]identities|instances?"  # Cellpose, ilastik
    LIKELY_INSTANCES = "masks"  # Cellpose
    SCRIBBLES = "scribbles?|strokes"
    LIKELY_SCRIBBLES = "annotations?|(?-i:Labels)"  # Convpaint, ilastik
    ONE_BASED = "simple[ _]segmentation"  # ilastik


# The shortest image stem matches, so that `a_cp_masks` belongs to `a`.
_MASK_STEM = re.compile(
    rf"(.+?)[-_.]({'|'.join(hint.value for hint in MaskHint)})(?:\.ome)?", re.IGNORECASE
)
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
_SPLIT_LIST = re.compile(r"([a-z]+?)[-_ ]?(?:list|files|ids|images|split)?[-_ ]?\d*\.(?:txt|csv)")
_IMAGE_DIRECTORIES = r"images?|imgs?|jpegimages|photos|pictures|img_dir"
_LABEL_DIRECTORIES = (
    r"masks?|gt|ground_?truths?|segmentations?|segmentationclass(png|aug|raw)?"
    r"|(?:instance|semantic|binary|label|seg)[-_ ]?(?:masks|labels|maps)"
    r"|labels?|annotations?|anns?|ann_dir|xmls?|jsons?"
)
_ROLE = re.compile(rf"(?:^|[-_ ])(?:({_IMAGE_DIRECTORIES})|({_LABEL_DIRECTORIES}))$", re.IGNORECASE)
_VISUALIZATION_DIRECTORY = re.compile(
    r"segmentationobject.*|.*visuali[sz]ation|overlays|geotiffs", re.IGNORECASE
)
_LABEL_KEYWORD = re.compile(
    r"label|annot|ground.?truth|(?<![a-z])(gt|anns?|b?box(es)?|masks?|rois?|roiset)(?![a-z])",
    re.IGNORECASE,
)
_SIDECAR_AFFIX = re.compile(
    r"^(?:rois?|roiset)[-_ ]|[-_. ](?:rois?|roiset|annotations?|labels?|objects|points)$| - .*",
    re.IGNORECASE,
)
# Eight hexadecimal digits that are not a date, or a complete UUID.
_UPLOAD_PREFIX = re.compile(
    r"^(?:(?!(?:19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(?:(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})?(?:-|__))+"
)


def fold_name(name: str) -> str:
    """Normalize a name for comparison.

    Args:
        name: A file, directory or class name.

    Returns:
        The name, in NFC and case-folded.
    """
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).casefold()


def get_stem(filename: str) -> str:
    """Return `filename` without its last extension."""
    return filename.rpartition(".")[0] or filename


def get_suffix(filename: str) -> str:
    """Return the last extension, in lower case and with its dot."""
    return filename[len(get_stem(filename)) :].lower()


def format_path(file: PathParts) -> str:
    """Return the path with forward slashes."""
    return "/".join(file)


def resolve_unicode_path(root: str | os.PathLike[str], relative_path: str) -> str:
    """Find the Unicode normalization that a path has on disk, which a copy between systems changes.

    Args:
        root: Directory that `relative_path` starts from.
        relative_path: Path with forward slashes.

    Returns:
        The path with each component in its existing form, NFC or NFD, or else unchanged.
    """
    if relative_path.isascii():
        return relative_path

    def find_existing_form(prefix: str, name: str) -> str | None:
        forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        return next((f for f in forms if os.path.lexists(os.path.join(root, prefix + f))), None)  # noqa: PTH118

    if existing_path := find_existing_form("", relative_path):
        return existing_path
    resolved = ""
    for component in relative_path.split("/"):
        resolved += f"{find_existing_form(resolved, component) or component}/"
    return resolved[:-1]


def truncate_stem(stem: str) -> str:
    """Shorten `stem` to a length that every file system allows."""
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[:-1]
    return stem


def make_class_directory_names(classes: Iterable[str]) -> dict[str | None, str]:
    """Name the directories that images are sorted into.

    Args:
        classes: The classes of a model.

    Returns:
        A distinct name that is valid on every operating system, for each class and for None.
    """
    names: dict[str | None, str] = {None: UNKNOWN}
    used_names = {UNKNOWN}
    for label in classes:
        name = truncate_stem(_FORBIDDEN_CHARACTER.sub("_", label))
        while fold_name(name) in used_names or _RESERVED_NAME.fullmatch(name):
            name += "_"
        used_names.add(fold_name(name))
        names[label] = name
    return names


def is_image_directory(name: str) -> bool:
    """Test for a conventional name of an image directory.

    Args:
        name: Directory name.

    Returns:
        True for names such as `images` and `JPEGImages`.
    """
    return re.fullmatch(_IMAGE_DIRECTORIES, name, re.IGNORECASE) is not None


def is_label_directory(name: str) -> bool:
    """Test for a conventional name of a label directory.

    Args:
        name: Directory name.

    Returns:
        True for names such as `masks` and `train_masks`; False for `no_mask`, which is a class.
    """
    role = _ROLE.search(name)
    return role is not None and bool(role[2]) and strip_role(name) != fold_name(name)


def strip_role(name: str) -> str:
    """Fold a directory name, and reduce `images` to "" and `train_masks` to "train"."""
    role = _ROLE.search(name)
    prefix = name[: role.start()] if role else name
    return fold_name(prefix if not prefix or parse_split_name(prefix) else name)


def is_under_label_directory(directories: Sequence[str]) -> bool:
    """Return whether the innermost role is labels. A dataset root may itself be called `masks`."""
    roles = (name for name in reversed(directories) if strip_role(name) != fold_name(name))
    return is_label_directory(next(roles, ""))


def is_under_visualization_directory(directories: Sequence[str]) -> bool:
    """Return whether a directory holds rendered labels, as `segment` and VOC exporters write."""
    return any(map(_VISUALIZATION_DIRECTORY.fullmatch, directories))


def split_mask_stem(stem: str) -> tuple[str, str] | None:
    """Split the stem of a mask file.

    Args:
        stem: File name without its extension.

    Returns:
        ("X", "mask") for `X_mask`, or None if the stem has no mask suffix.
    """
    return (match[1], match[2]) if (match := _MASK_STEM.fullmatch(stem)) else None


def strip_mask_suffix(filename: str) -> str | None:
    """Get the stem of the image that a mask file is named after.

    Args:
        filename: File name with its extension.

    Returns:
        "X" for `X_GT.bmp` or `X_mask.png`, or None if the name has no mask suffix.
    """
    return match[0] if (match := split_mask_stem(get_stem(filename))) else None


def get_mask_hint(filename: str) -> MaskHint:
    """Return what the mask suffix of `filename` implies."""
    _, suffix = split_mask_stem(get_stem(filename)) or ("", "")
    hints = (hint for hint in reversed(MaskHint) if re.fullmatch(hint.value, suffix, re.IGNORECASE))
    return next(hints, MaskHint.NONE)


def is_mask_file(path: str | os.PathLike[str]) -> bool:
    """Test whether an image holds labels, from its path alone.

    Args:
        path: Path relative to the dataset root.

    Returns:
        True if it has a mask suffix, or is under a label or visualization directory.
    """
    *directories, filename = Path(path).parts
    return (
        bool(strip_mask_suffix(filename))
        or is_under_label_directory(directories)
        or is_under_visualization_directory(directories)
    )


def has_label_keyword(filename: str) -> bool:
    """Return True for names such as `labels.xlsx`, `train_gt.mat` and `RoiSet.zip`."""
    return _LABEL_KEYWORD.search(get_stem(filename)) is not None


def strip_upload_prefix(name: str) -> str:
    """Return `a.jpg` for `0a1b2c3d-a.jpg`, as Label Studio renames an upload."""
    return _UPLOAD_PREFIX.sub("", name)


def list_image_stems(filename: str) -> list[str]:
    """Return the image stems that `a.json`, `a.tif.geojson` or `a_RoiSet.zip` may refer to."""
    stem = get_stem(filename)
    base = _SIDECAR_AFFIX.sub("", stem)
    stems = (stem, base, get_stem(base) if is_image_name(base) else "", base and f"{base}.ome")
    return list(dict.fromkeys(filter(None, stems)))


def parse_split_name(name: str) -> str | None:
    """Parse the name of a split.

    Args:
        name: A name such as `Training` or `valid`.

    Returns:
        "train", "val" or "test", or None unless the entire name denotes a split.
    """
    return _SPLIT_ALIASES.get(name.lower())


def find_split_in_name(name: str) -> str | None:
    """Return the first split that a word of `name` denotes, as in `instances_val2017`."""
    return next(filter(None, map(_SPLIT_ALIASES.get, _extract_words(name))), None)


def parse_split_list_name(filename: str) -> str | None:
    """Return the split whose images a file such as `val.txt` or `train_list.txt` lists."""
    match = _SPLIT_LIST.fullmatch(filename.lower())
    return parse_split_name(match[1]) if match else None


def match_sibling_splits(names: Collection[str]) -> dict[str, str]:
    """Return the split of each sibling directory, if together they form two or more splits."""
    splits = {name: split for name in names if (split := find_split_in_name(name))}
    exact_splits = {split for name, split in splits.items() if parse_split_name(name)}
    affixes = {tuple(w for w in _extract_words(name) if w not in _SPLIT_ALIASES) for name in splits}
    # `train_station` and `test_tube` are classes; `seg_train` and `seg_test` are splits.
    is_likely = len(names) - len(splits) <= 3 and (bool(exact_splits) or len(affixes) == 1)
    return splits if len(exact_splits) > 1 or (is_likely and len(set(splits.values())) > 1) else {}


def find_split_directories(
    files: Iterable[PathParts], is_single_split: Callable[[PathParts, DirectoryTree], bool]
) -> dict[PathParts, str]:
    """Return the split of each split directory.

    `is_single_split` decides on a directory called `train` or `test` that has no sibling split.
    """
    tree: DirectoryTree = defaultdict(set)
    for directory in {file[:-1] for file in files}:
        for depth, name in enumerate(directory):
            tree[directory[:depth]].add(name)
    tree = dict(tree)
    directories = {}
    for parent, names in tree.items():
        splits = match_sibling_splits(names) or {
            name: split
            for name in names
            if (split := parse_split_name(name)) and name.lower() != "valid"
            if is_single_split((*parent, name), tree)
        }
        directories.update({(*parent, name): split for name, split in splits.items()})
    return directories


def get_enclosing_split(file: PathParts, directories: dict[PathParts, str]) -> str | None:
    """Return the split of the innermost of `directories` that contains `file`."""
    ancestors = (file[:depth] for depth in range(len(file) - 1, 0, -1))
    return next(filter(None, map(directories.get, ancestors)), None) if directories else None


def _extract_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())
