"""Mask images, in a label directory or as `X_mask.png` beside `X.png`.

Also recognizes unpaired masks by their content, so that they do not become training images.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from sightword.datasets.file_names import (
    MaskHint,
    PathParts,
    fold_name,
    format_path,
    get_mask_hint,
    get_stem,
    get_suffix,
    has_label_keyword,
    strip_mask_suffix,
)
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.label_map import (
    CLASS_LIST_FILENAMES,
    CLASS_TABLE_FILENAMES,
    LABEL_MAP_FILENAME,
    TEXT_LABEL_MAP_FILENAMES,
    LabelMap,
    read_class_table,
    read_label_map,
)
from sightword.datasets.masks.encoding import MaskSet, infer_mask_encoding
from sightword.datasets.masks.statistics import MaskPairs, are_binary_masks, find_labeled_planes
from sightword.datasets.shapes import apply_axes, open_stack
from sightword.datasets.splits import index_training_split
from sightword.images import PlaneRef, is_image_name, open_planes
from sightword.images.masks import read_mask
from sightword.runtime.errors import DataError, SightwordError
from sightword.runtime.progress import logger

type FilePairs = list[tuple[PathParts, PathParts]]  # (image, mask)

_IMAGE_STEM_SUFFIXES = ("_img", "_image")  # Cellpose pairs `X_img.tif` with `X_masks.tif`
_OME = ".ome"  # a secondary extension, which only one of the image and its mask may have
_LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".pgm", ".pbm")
_ARRAY_FILE = re.compile(r"(.+)\.(npy|npz|h5|hdf5)", re.IGNORECASE)
_PREDICTED_STEM = re.compile(
    r".*(cp_masks|segmentation|predictions|identities)(\.ome)?", re.IGNORECASE
)
_SUFFIXED_STEM = re.compile(r"(.+)([-_. ][^-_. ]*[a-z][^-_. ]*)")
_DOT_WORDS = r"(?:dots?|points?|cent(?:er|re|roid)s)(?:[-_ ]?(?:masks?|maps?))?"
_DOT_STEM = re.compile(rf"(.+?)([-_. ]|(?<=\d)){_DOT_WORDS}", re.IGNORECASE)
_DOT_DIRECTORY = re.compile(rf"(?:gt[-_ ]?)?{_DOT_WORDS}", re.IGNORECASE)
_MSRC_STEM = re.compile(r"\d+_\d+_s_GT")
_NUMBERED_STEM = re.compile(r"(.+)[-_]\d+")
_MASK_KEYWORD = re.compile(
    r"mask|label|annot|ground.?truth|segm|trimap|(?<![a-z])gt", re.IGNORECASE
)

_MIN_MASK_FRACTION = 0.1  # of the image files, if only their names indicate masks
_MAX_MASK_TRANSITION_RATE = 0.15  # fraction of a mask's pixels that differ from their left neighbor
_MIN_IMAGE_TRANSITION_RATE = 0.5  # the same fraction for a natural image
_MIN_PAIRED_FRACTION = 0.9  # of the files in a directory of masks
_MAX_COMPARED_DIRECTORIES = 8  # more directories are classes whose files have the same numbers
_MAX_COMPARED_PAIRS = 3  # that are decoded for each group of suspected masks


class MaskPairing:
    """Pairs the masks in an index with their images, and finds their label maps.

    Attributes:
        masks: The mask of each image.
        dot_masks: The masks whose name or directory says that they hold dots.
        result: The label map files that were consulted, and the masks that were not paired.
    """

    def __init__(self, index: DatasetIndex, pairs_masks: bool = True) -> None:
        self._index = index
        self._get_directory_label_map = cache(self._find_label_map)
        self._read_label_map = cache(_read_label_map_or_table)
        self.masks: dict[PathParts, PathParts] = {}
        self.result = ReadResult()
        self.dot_masks: set[PathParts] = set()
        if pairs_masks:
            self._pair_masks()

    def _pair_masks(self) -> None:
        index, scoped_files = self._index, set(self._index.scoped_files)
        files = [file for file in index.images if file in scoped_files]
        dot_pairs = [(image, file) for file in files if (image := _find_dotted_image(index, file))]
        if not all(is_mask_content(index, mask) for _, mask in dot_pairs[:_MAX_COMPARED_PAIRS]):
            dot_pairs = []  # images with markers drawn on them
        self.dot_masks = {mask for _, mask in dot_pairs}
        masks = [
            file
            for file in files
            if index.is_in_label_directory(file) or strip_mask_suffix(file[-1])
            if file not in self.dot_masks
        ]
        # A manual annotation has precedence over a tool's prediction for the same image.
        for mask in sorted(masks, key=lambda f: bool(_PREDICTED_STEM.fullmatch(get_stem(f[-1])))):
            self._pair_mask(mask)
        for image, mask in dot_pairs:
            self._add_pair(image, mask)

    def _add_pair(self, image: PathParts, mask: PathParts) -> None:
        if (first := self.masks.setdefault(image, mask)) != mask:
            self.result.skip_reasons[mask] = f"{format_path(first)} labels that image already"

    def _pair_mask(self, mask: PathParts) -> None:
        index, is_in_label_directory = self._index, self._index.is_in_label_directory(mask)
        base = strip_mask_suffix(mask[-1])
        stems = [base]
        if is_in_label_directory:
            full = get_stem(mask[-1])
            stems = [full, base, get_stem(full) if is_image_name(full) else None]  # a.jpg.png
        stems += [base + suffix for suffix in _IMAGE_STEM_SUFFIXES if base]
        stems += [s.removesuffix(_OME) if s.endswith(_OME) else s + _OME for s in stems if s]
        for stem in filter(None, stems):
            images = index.find_source_images(mask, stem)
            if not images and is_in_label_directory and self.get_label_map(mask):
                reference = format_path((*mask[:-1], f"{stem}."))
                image = index.find_image(mask, reference, index.get_split(mask))
                images = [image] if image else []
            if len(images) > 1:
                candidates = " or ".join(map(format_path, images))
                raise DataError(f"the mask {format_path(mask)} could belong to {candidates}")
            if images:
                self._add_pair(images[0], mask)
                return
        if is_in_label_directory:
            self.result.skip_reasons[mask] = "a mask whose image was not found"

    def group_pairs(self) -> list[tuple[LabelMap | None, MaskHint, FilePairs]]:
        """Group the pairs by label map and name hint. The masks of a group have one encoding."""
        groups = defaultdict(list)
        for image, mask in sorted(self.masks.items()):
            label_map = self.get_label_map(mask)
            groups[label_map and label_map.source, get_mask_hint(mask[-1])].append((image, mask))
        return [
            (self.get_label_map(pairs[0][1]), hint, pairs) for (_, hint), pairs in groups.items()
        ]

    def get_label_map(self, mask: PathParts) -> LabelMap | None:
        """Return the label map, class list or class table that is nearest above `mask`."""
        return self._get_directory_label_map(mask[:-1])

    def _find_label_map(self, directory: PathParts) -> LabelMap | None:
        def read_nearest(*names: str) -> LabelMap | None:
            if not (file := self._index.find_nearest_file(directory, names)):
                return None
            self.result.used_files.add(file)
            return self._read_label_map(self._index.get_path(file))

        label_map = read_nearest(*TEXT_LABEL_MAP_FILENAMES, *CLASS_TABLE_FILENAMES)
        label_map = label_map or read_nearest(*TEXT_LABEL_MAP_FILENAMES)
        if label_map and Path(label_map.source).name.lower() == LABEL_MAP_FILENAME:
            class_list = read_nearest(*CLASS_LIST_FILENAMES, *CLASS_TABLE_FILENAMES)
            return replace(label_map, class_list=class_list)
        return label_map


def _find_dotted_image(index: DatasetIndex, file: PathParts) -> PathParts | None:
    """Return the image of `a_dots.png`, `dots/a.png`, or `001dots.png` beside `001cell.png`."""
    stem, match = get_stem(file[-1]), _DOT_STEM.fullmatch(get_stem(file[-1]))
    directory = tuple("masks" if _DOT_DIRECTORY.fullmatch(name) else name for name in file[:-1])
    if not match and directory == file[:-1]:
        return None
    bases = (match[1], match[1] + match[2]) if match else ()
    stems = [base + suffix for base in bases for suffix in ("", "cell", *_IMAGE_STEM_SUFFIXES)]
    for candidate in stems or [stem]:
        if len(images := index.find_source_images((*directory, file[-1]), candidate)) == 1:
            return images[0]
    return None


def _read_label_map_or_table(path: Path) -> LabelMap | None:
    is_table = path.name.lower() in CLASS_TABLE_FILENAMES
    return read_class_table(path) if is_table else read_label_map(path)


def read_mask_images(index: DatasetIndex) -> ReaderOutput:
    """Yield each image that has a mask, or report the masks as strays if they are too few."""
    pairing = MaskPairing(index)
    _validate_no_array_masks(index, pairing)
    masks = list(pairing.masks.values())
    has_label_map = any(list(map(pairing.get_label_map, masks)))
    yield pairing.result
    is_explicit = has_label_map or any(map(index.is_in_label_directory, masks))
    if not masks or (not is_explicit and len(masks) < _MIN_MASK_FRACTION * len(index.images)):
        # One `X_mask.png` among class directories does not make all other images unlabeled.
        strays = {f for f in index.images if strip_mask_suffix(f[-1]) and _is_mask_like(index, f)}
        reasons = dict.fromkeys(strays, "a mask among images without one")
        yield ReadResult(stray_masks=strays, skip_reasons=reasons | pairing.result.skip_reasons)
        _validate_no_unrecognized_masks(index, strays)
        return
    _validate_one_mask_per_image(index, masks)
    # Held-out masks must have the encoding of the training masks, however few they are.
    training_paths = {}
    if training_index := index_training_split(index):
        for label_map, hint, pairs in MaskPairing(training_index).group_pairs():
            training_paths[label_map and label_map.names, hint] = _get_paths(training_index, pairs)
    samples = []
    for label_map, hint, pairs in pairing.group_pairs():
        paths = training_paths.get((label_map and label_map.names, hint)) or _get_paths(
            index, pairs
        )
        planes = [pair for image, mask in paths for pair in _pair_planes(image, mask, index.axes)]
        has_msrc_names = all(_MSRC_STEM.fullmatch(get_stem(mask[-1])) for _, mask in pairs)
        has_dot_names = all(mask in pairing.dot_masks for _, mask in pairs)
        encoding = infer_mask_encoding(
            MaskSet(planes or paths, label_map, hint, has_msrc_names, has_dot_names)
        )
        if encoding.notice:
            (logger.info if label_map else logger.warning)("%s: %s", index.root, encoding.notice)
        yield ReadResult(class_numbers=encoding.class_numbers, class_colors=encoding.class_colors)
        for image, mask in pairs:
            split = index.get_split(mask, image)
            annotate = encoding.create_annotator(index.get_path(mask))
            samples.append(
                index.create_sample(
                    image, split, annotate, mask, is_fully_annotated=encoding.is_fully_annotated
                )
            )
    yield from sorted(samples, key=lambda sample: sample.name.split("/"))


def _get_paths(index: DatasetIndex, pairs: FilePairs) -> list[tuple[Path, Path]]:
    return [(index.get_path(image), index.get_path(mask)) for image, mask in pairs]


def _pair_planes(image: Path, mask: Path, axes: str | None) -> MaskPairs:
    """Return each labeled plane of a stack with its mask plane, or the one pair of a 2D image."""
    if not (stack := open_stack(image, axes)):
        return [(apply_axes(image, axes), mask)]
    return [
        (PlaneRef(image, plane.index, axes), plane) for plane in find_labeled_planes(mask, stack)
    ]


def _validate_no_array_masks(index: DatasetIndex, pairing: MaskPairing) -> None:
    for file in index.scoped_files:
        if not (_ARRAY_FILE.fullmatch(file[-1]) and (stem := strip_mask_suffix(file[-1]))):
            continue
        if any(image not in pairing.masks for image in index.find_images_by_key(file, stem)):
            cause = (
                "is a pickle, which could run code, and is not opened; "
                "in Cellpose, use File > Save masks as PNG/tif"
                if file[-1].lower().endswith("_seg.npy")
                else "holds labels as an array, which is not supported; export them as TIFF or PNG"
            )
            raise DataError(f"{format_path(file)} {cause}")


def _validate_one_mask_per_image(index: DatasetIndex, masks: Iterable[PathParts]) -> None:
    """The objects in `a_mask_1.png` would become background if only `a_mask.png` were read."""
    by_stem = {(*m[:-1], get_stem(m[-1])): m for m in masks if strip_mask_suffix(m[-1])}
    for file in index.images:
        numbered = _NUMBERED_STEM.fullmatch(get_stem(file[-1]))
        first = by_stem.get((*file[:-1], numbered[1])) if numbered else None
        if first and _is_mask_like(index, file):
            raise DataError(
                f"{format_path(file)} is a second mask beside {first[-1]}; merge them into one file"
            )


def _validate_no_unrecognized_masks(index: DatasetIndex, stray_masks: set[PathParts]) -> None:
    """Reject a group of mask-like files that each have the stem and size of a natural image."""
    for pairs in _group_by_stem_pattern([f for f in index.images if f not in stray_masks]):
        compared = pairs[:: -(-len(pairs) // _MAX_COMPARED_PAIRS)]
        if all(_is_mask_for_image(index, mask, image) for image, mask in compared):
            image, mask = map(format_path, compared[0])
            raise DataError(
                f"{mask} looks like a mask of {image}; put images in images/ and their masks in "
                "masks/, or end each mask's name in _mask"
            )


def validate_no_mask_directories(index: DatasetIndex) -> None:
    """Reject a directory of mask-like files with label keywords, if others hold natural images."""
    by_directory = defaultdict(list)
    for file in index.images:
        by_directory[file[:-1]].append(file)
    suspects = {
        directory
        for directory, files in by_directory.items()
        if all(_MASK_KEYWORD.search(format_path(file)) for file in files)
        and is_mask_content(index, files[0])
    }
    images = [files[0] for directory, files in by_directory.items() if directory not in suspects]
    images = images[:_MAX_COMPARED_DIRECTORIES]
    for directory in sorted(suspects)[:_MAX_COMPARED_DIRECTORIES]:
        masks = by_directory[directory][:_MAX_COMPARED_PAIRS]
        if any(_is_mask_for_image(index, mask, image) for mask in masks for image in images) or (
            _is_named_as_labels(index, masks[0]) and _differ_from_images(index, masks, images)
        ):
            raise DataError(
                f"{format_path(masks[0])} looks like a mask, but matches no image by name; "
                "put images in images/, and their masks under the same names in masks/"
            )


def _is_named_as_labels(index: DatasetIndex, file: PathParts) -> bool:
    return index.is_in_label_directory(file) or any(map(has_label_keyword, file[:-1]))


def _differ_from_images(
    index: DatasetIndex, masks: list[PathParts], images: list[PathParts]
) -> bool:
    """Return whether `masks` are binary or uniform, and `images` are not all like that."""
    if are_binary_masks(map(index.get_path, masks)):
        return not images or not all(are_binary_masks([index.get_path(image)]) for image in images)
    return not all(is_mask_content(index, image) for image in images)


def is_mask_content(index: DatasetIndex, file: PathParts) -> bool:
    """Return whether an image file consists of uniform areas, or is a black and white JPEG."""
    return _is_mask_like(index, file) or are_binary_masks([index.get_path(file)])


def _group_by_stem_pattern(files: list[PathParts]) -> list[FilePairs]:
    """Return groups of files that are all named after other images by the same pattern."""
    file_counts = Counter(file[:-1] for file in files)
    by_stem = {(file[:-1], fold_name(get_stem(file[-1]))): file for file in reversed(files)}
    groups: dict[tuple[PathParts, PathParts, str], FilePairs] = defaultdict(list)
    for file in files:
        if get_suffix(file[-1]) not in _LOSSLESS_SUFFIXES:
            continue
        directory, full_stem = file[:-1], fold_name(get_stem(file[-1]))
        match = _SUFFIXED_STEM.fullmatch(full_stem)
        for stem, suffix in [(full_stem, ""), *([(match[1], match[2])] if match else [])]:
            for other in (
                file_counts if len(file_counts) <= _MAX_COMPARED_DIRECTORIES else [directory]
            ):
                if (image := by_stem.get((other, stem), file)) != file:
                    groups[directory, other, suffix].append((image, file))
    return [
        pairs
        for (directory, other, _), pairs in groups.items()
        if len(pairs) >= _MIN_PAIRED_FRACTION * file_counts[directory] / (1 + (directory == other))
    ]


def _is_mask_like(index: DatasetIndex, file: PathParts) -> bool:
    is_lossless = get_suffix(file[-1]) in _LOSSLESS_SUFFIXES
    return (
        is_lossless and _compute_transition_rate(index.get_path(file)) <= _MAX_MASK_TRANSITION_RATE
    )


def _is_mask_for_image(index: DatasetIndex, mask: PathParts, image: PathParts) -> bool:
    mask_path, image_path = index.get_path(mask), index.get_path(image)
    try:
        has_same_size = open_planes(mask_path).layout.size == open_planes(image_path).layout.size
    except SightwordError:
        return False
    return (
        has_same_size
        and 0 < _compute_transition_rate(mask_path) <= _MAX_MASK_TRANSITION_RATE
        and _compute_transition_rate(image_path) > _MIN_IMAGE_TRANSITION_RATE
    )


def _compute_transition_rate(path: Path) -> float:
    """Return the fraction of pixels that differ from their left neighbor; NaN if unreadable."""
    try:
        planes = open_planes(path)
        middle = planes[len(planes) // 2]
        values = read_mask(middle.source, middle).values
    except SightwordError:
        return np.nan
    return np.count_nonzero(values[:, 1:] != values[:, :-1]) / values.size
