"""The read-only index of a dataset's files that readers query, and the values that they return."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sightword.datasets.documents import read_bytes, read_json, read_xml
from sightword.datasets.file_names import (
    DirectoryTree,
    PathParts,
    find_split_directories,
    find_split_in_name,
    fold_name,
    format_path,
    get_enclosing_split,
    get_stem,
    is_image_directory,
    is_label_directory,
    is_under_label_directory,
    is_under_visualization_directory,
    resolve_unicode_path,
    strip_role,
    strip_upload_prefix,
)
from sightword.datasets.samples import Annotator, Sample
from sightword.images import PlaneRef, is_image_name, is_system_file_name
from sightword.images.color import Color
from sightword.images.io.container import format_plane_name
from sightword.images.io.files import walk_files
from sightword.images.io.sidecars import is_sidecar_name
from sightword.runtime.errors import DataError

_STUDIO_DIRECTORIES = ("sightword-labels", "sightword-results")
_LABEL_KEYS = re.compile(
    rb'"(shapes|images|annotations|imagePath|shape_attributes|objectType)"|<annotation'
)
_PATH_SEPARATORS = re.compile(r"[\\/]+")
_COLUMN_DELIMITER = re.compile("[,;\t]")
_REMOVED_ON_UPLOAD = re.compile(r"[^-\w.]")

type ReaderOutput = Iterator[LazySample | ReadResult]


@dataclass(frozen=True)
class LazySample:
    """A labeled image that is loaded only if its split is selected."""

    name: str
    split: str | None
    load: Callable[[list[str]], Sample | None]  # appends a line to the list for each skipped item
    files: Collection[PathParts] = ()  # the image and label files that it uses


@dataclass
class ReadResult:
    """Samples, and what reading them showed about the files and the classes.

    A reader is a generator of `LazySample`s and partial `ReadResult`s, which the caller
    accumulates. The files that a reader recognized are thus known even if it then raises.
    """

    samples: list[LazySample] = field(default_factory=list)
    used_files: set[PathParts] = field(default_factory=set)
    skip_reasons: dict[PathParts, str] = field(default_factory=dict)
    stray_masks: set[PathParts] = field(default_factory=set)  # masks among class directories
    class_numbers: dict[str, int] = field(default_factory=dict)
    class_colors: dict[str, Color] = field(default_factory=dict)
    refused_images: list[PathParts] = field(default_factory=list)  # sorted as unknown by a model

    def accumulate(self, items: Iterable[LazySample | ReadResult]) -> None:
        """Add a reader's output. A class keeps its first number and color."""
        for item in items:
            if isinstance(item, LazySample):
                self.samples.append(item)
                self.used_files.update(item.files)
                continue
            self.samples += item.samples
            self.used_files |= item.used_files
            self.skip_reasons |= item.skip_reasons
            self.stray_masks |= item.stray_masks
            self.refused_images += item.refused_images
            for name, number in item.class_numbers.items():
                self.class_numbers.setdefault(name, number)
            for name, color in item.class_colors.items():
                self.class_colors.setdefault(name, color)


class ImageIndex:
    """Looks up images by a reference: a path that may be stale, foreign or without an extension."""

    def __init__(self, images: Iterable[PathParts]) -> None:
        self._by_stem: dict[str, list[PathParts]] = defaultdict(list)
        for file in images:
            self._by_stem[fold_name(get_stem(file[-1]))].append(file)

    def get_by_stem(self, folded_stem: str) -> Sequence[PathParts]:
        """Return the images whose folded stem is `folded_stem`."""
        return self._by_stem.get(folded_stem, ())

    def find_candidates(self, reference: str) -> list[PathParts]:
        """Return all images that `reference` may denote."""
        *directories, name = _split_reference(reference)
        # If the referenced directory exists, a file of that name elsewhere is another image.
        parent = directories[-1] if directories and strip_role(directories[-1]) else ""
        by_stem = self._by_parent_and_stem.get(parent, self._by_stem)
        stems = dict.fromkeys((get_stem(name), name))
        files = [file for stem in stems for file in by_stem.get(stem, ())]
        if not any(stem in self._by_stem for stem in stems):
            files = self._find_renamed_uploads(name)
            if by_stem is not self._by_stem:
                files = [file for file in files if parent in map(fold_name, file[-2:-1])]
        return [
            f for f in files if fold_name(f[-1]) == name or not is_under_label_directory(f[:-1])
        ]

    def find_best(self, document: PathParts, reference: str, split: str | None) -> PathParts | None:
        """Return the image that `reference` in `document` denotes. Raise `DataError` on a tie."""
        candidates = self.find_candidates(reference)
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        *directories, name = _split_reference(reference)
        hints = {fold_name(word) for word in (*document[:-1], *get_stem(document[-1]).split("_"))}

        def score_match(file: PathParts) -> tuple[int, ...]:
            return (
                fold_name(file[-1]) == name,
                not is_under_label_directory(file[:-1]),
                _count_matching_directories(file, directories),
                bool(split) and split in map(find_split_in_name, file[:-1]),
                len(hints.intersection(map(fold_name, file[:-1]))),
            )

        best, second, *_ = sorted(candidates, key=score_match, reverse=True)
        if score_match(best) == score_match(second):
            raise DataError(f"{reference} could be {format_path(best)} or {format_path(second)}")
        return best

    def find_listed(self, list_file: PathParts, line: str) -> list[PathParts]:
        """Return the best matches for a line of a split list. A mask or class may end the line."""
        for reference in (line, line.split()[0], _COLUMN_DELIMITER.split(line)[0].strip('"')):
            if candidates := self.find_candidates(reference):
                break
        if len(candidates) < 2:
            return candidates
        directories = [name for name in _split_reference(reference)[:-1] if name.strip(".")]
        relative_to_list = [*map(fold_name, list_file[:-1]), *directories]

        def score_match(file: PathParts) -> tuple[int, ...]:
            parent = [*map(fold_name, file[:-1])]
            return (
                parent == relative_to_list,
                parent == directories,
                _count_matching_directories(file, directories),
                file[: len(list_file) - 1] == list_file[:-1],
            )

        best_score = max(map(score_match, candidates))
        return [file for file in candidates if score_match(file) == best_score]

    def _find_renamed_uploads(self, name: str) -> list[PathParts]:
        """Strip the prefix on one side only: two different prefixes are two different uploads."""
        stem = _sanitize_upload_name(get_stem(fold_name(unquote(name))))
        by_full_stem, by_stripped_stem = self._by_upload_name
        return by_full_stem.get(strip_upload_prefix(stem)) or by_stripped_stem.get(stem, [])

    @cached_property
    def _by_upload_name(self) -> tuple[dict[str, list[PathParts]], dict[str, list[PathParts]]]:
        by_full_stem: dict[str, list[PathParts]] = defaultdict(list)
        by_stripped_stem: dict[str, list[PathParts]] = defaultdict(list)
        for stem, files in self._by_stem.items():
            by_full_stem[_sanitize_upload_name(stem)] += files
            by_stripped_stem[strip_upload_prefix(_sanitize_upload_name(stem))] += files
        return by_full_stem, by_stripped_stem

    @cached_property
    def _by_parent_and_stem(self) -> dict[str, dict[str, list[PathParts]]]:
        images: dict[str, dict[str, list[PathParts]]] = defaultdict(lambda: defaultdict(list))
        for stem, files in self._by_stem.items():
            for file in files:
                if len(file) > 1:
                    images[fold_name(file[-2])][stem].append(file)
        return images


@dataclass(frozen=True, eq=False)
class DatasetIndex:
    """The files under a dataset root. Listings and parsed documents are cached on first use.

    Attributes:
        root: Directory that all `PathParts` are relative to.
        scope: File or directory whose labels are read. Their images may be outside it.
        subdirectories: If not empty, the only subdirectories of `root` that are indexed.
        explicit_files: If not None, the files to index, instead of a listing of `root`.
        known_classes: Classes of the model that the data is for.
        axes: Axes that the user specified for TIFF stacks.
    """

    root: Path
    scope: PathParts = ()
    subdirectories: Sequence[str] = ()
    explicit_files: list[PathParts] | None = None
    known_classes: Collection[str] = ()
    axes: str | None = None
    _documents: dict[str, list[tuple[PathParts, Any]]] = field(default_factory=dict, init=False)
    _parse_failures: dict[PathParts, str] = field(default_factory=dict, init=False)
    _directory_keys: dict[PathParts, PathParts] = field(default_factory=dict, init=False)

    def exclude_files(self, files: Collection[PathParts]) -> DatasetIndex:
        """Return an index without `files`."""
        return replace(self, explicit_files=[file for file in self.files if file not in files])

    def get_path(self, file: PathParts) -> Path:
        """Return the path of `file` on disk."""
        return self.root.joinpath(*file)

    def get_path_string(self, file: PathParts) -> str:
        """Return the path of `file` as a string, which is ten times faster than `get_path`."""
        return os.path.join(self.root, *file)  # noqa: PTH118

    @cached_property
    def files(self) -> list[PathParts]:
        """All indexed files, except sidecars such as world files, which belong to an image."""
        if self.explicit_files is not None:
            return self.explicit_files
        return [file for file in self._walk_files() if not is_sidecar_name(file[-1])]

    def _walk_files(self) -> list[PathParts]:
        if not self.subdirectories:
            return [file for file in walk_files(self.root) if file[0] not in _STUDIO_DIRECTORIES]
        paths = sorted(self.root.iterdir())
        return [(p.name,) for p in paths if p.is_file() and not is_system_file_name(p.name)] + [
            (name, *file) for name in self.subdirectories for file in walk_files(self.root / name)
        ]

    @cached_property
    def scoped_files(self) -> list[PathParts]:
        """The files in `scope`."""
        if self.scope and self.get_path(self.scope).is_file():
            return [self.scope]
        return [file for file in self.files if file[: len(self.scope)] == self.scope]

    @property
    def is_single_file(self) -> bool:
        """Whether `scope` is one label file."""
        return self.scoped_files == [self.scope]

    @cached_property
    def images(self) -> list[PathParts]:
        """All image files, including masks but not visualizations of labels."""
        return [f for f in self.files if is_image_name(f[-1]) and f not in self.visualizations]

    @cached_property
    def visualizations(self) -> set[PathParts]:
        """The image files that show rendered labels."""
        directories = set(filter(is_under_visualization_directory, {f[:-1] for f in self.files}))
        return {file for file in self.files if file[:-1] in directories and is_image_name(file[-1])}

    @cached_property
    def image_index(self) -> ImageIndex:
        """An `ImageIndex` of `images`."""
        return ImageIndex(self.images)

    def list_files(self, *suffixes: str) -> list[PathParts]:
        """Return the files in `scope`, other than `images`, that end in one of `suffixes`."""
        return [file for file in self._scoped_non_images if file[-1].lower().endswith(suffixes)]

    @cached_property
    def _scoped_non_images(self) -> list[PathParts]:
        images = set(self.images)
        return [file for file in self.scoped_files if file not in images]

    def parse_documents(self, suffix: str) -> list[tuple[PathParts, Any]]:
        """Return each JSON or XML file with its content. Raise only for malformed label files."""
        if suffix not in self._documents:
            self._documents[suffix] = list(self._iter_documents(suffix))
        return self._documents[suffix]

    def get_parse_failures(self) -> dict[PathParts, str]:
        """Return the reason for each file that `parse_documents` has omitted so far."""
        return dict(self._parse_failures)

    def _iter_documents(self, suffix: str) -> Iterator[tuple[PathParts, Any]]:
        for file in self.list_files(suffix):
            path = self.get_path(file)
            try:
                document = read_json(path) if suffix != ".xml" else read_xml(path)
            except DataError:
                is_label_file = file == self.scope or _LABEL_KEYS.search(read_bytes(path))
                if is_label_file or self.find_paired_image(file):
                    raise
                self._parse_failures[file] = f"not valid {suffix[1:].upper()}"
                continue
            if isinstance(document, dict) and document.get("imageData"):
                document["imageData"] = True  # LabelMe's embedded images would exhaust the memory
            yield file, document

    def find_nearest_file(self, directory: PathParts, names: Sequence[str]) -> PathParts | None:
        """Return the file with one of `names` in `directory` or its closest ancestor."""
        for depth in range(len(directory), -1, -1):
            for name in names:
                if file := self._non_images_by_lowercase_name.get((*directory[:depth], name)):
                    return file
        # If the root is one split, a file beside it applies to all splits.
        if find_split_in_name((root := self.root.resolve()).name):
            paths = (root.parent / name for name in names)
            return next(((str(path),) for path in paths if path.is_file()), None)
        return None

    @cached_property
    def _non_images_by_lowercase_name(self) -> dict[PathParts, PathParts]:
        return {(*f[:-1], f[-1].lower()): f for f in self.files if not is_image_name(f[-1])}

    def get_split(self, *files: PathParts | None) -> str | None:
        """Return the split of the first of `files` that is in a split directory."""
        splits = (get_enclosing_split(file, self._split_directories) for file in files if file)
        return next(filter(None, splits), None)

    @cached_property
    def _split_directories(self) -> dict[PathParts, str]:
        def is_single_split(directory: PathParts, tree: DirectoryTree) -> bool:
            return sum(bool(strip_role(name)) for name in tree[directory[:-1]]) <= 2

        return {} if self.is_single_file else find_split_directories(self.files, is_single_split)

    def is_split_directory(self, directory: PathParts) -> bool:
        """Return whether `directory` is a split, or one of the selected `subdirectories`."""
        is_selected = len(directory) == 1 and directory[0] in self.subdirectories
        return is_selected or directory in self._split_directories

    def is_file(self, file: PathParts) -> bool:
        """Return whether `file` exists, even if it is not indexed."""
        return _is_file(self.get_path_string(file))

    def get_pairing_key(self, file: PathParts, stem: str | None = None) -> PathParts:
        """Return a key that is equal for `images/a/1.jpg` and `labels/a/1.txt`."""
        directory = file[:-1]
        if directory not in self._directory_keys:
            self._directory_keys[directory] = tuple(filter(None, map(strip_role, directory)))
        return (*self._directory_keys[directory], fold_name(stem or get_stem(file[-1])))

    def find_images_by_key(self, file: PathParts, stem: str | None = None) -> list[PathParts]:
        """Return the other images with the pairing key of `file`, or of `stem` in its directory."""
        images = self._images_by_pairing_key.get(self.get_pairing_key(file, stem), ())
        return [image for image in images if image != file]

    @cached_property
    def _images_by_pairing_key(self) -> dict[PathParts, list[PathParts]]:
        images = defaultdict(list)
        for file in self.images:
            images[self.get_pairing_key(file)].append(file)
        return images

    def find_source_images(self, file: PathParts, stem: str) -> list[PathParts]:
        """Return the result of `find_images_by_key` without the images in label directories."""
        return [f for f in self.find_images_by_key(file, stem) if not self.is_in_label_directory(f)]

    def find_paired_image(self, file: PathParts) -> PathParts | None:
        """Return the only image with the pairing key of a label file."""
        images = [
            image
            for image in self.find_images_by_key(file)
            if not self.is_in_label_directory(image) or image[:-1] == file[:-1]
        ]
        return images[0] if len(images) == 1 else None

    def is_in_label_directory(self, file: PathParts) -> bool:
        """Return whether `file` is in a directory such as `masks` or `labels/train`."""
        return file[:-1] in self._label_directories

    @cached_property
    def _label_directories(self) -> set[PathParts]:
        """Beside `images`, all of `masks` holds labels, even a subdirectory called `images`."""
        parents = {file[:-1] for file in (*self.files, *self.scoped_files)}
        ancestors = {parent[:depth] for parent in parents for depth in range(1, len(parent) + 1)}
        paired = find_paired_label_directories(ancestors)
        return {
            directory
            for directory in parents | ancestors
            if is_under_label_directory(directory)
            or any(directory[:depth] in paired for depth in range(len(directory)))
        }

    def find_image(
        self, document: PathParts, reference: str, split: str | None = None
    ) -> PathParts | None:
        """Return the image that `document` refers to by a path that may be stale or foreign."""
        image = self._find_relative_image(document, reference)
        image = image or self.image_index.find_best(document, reference, split)
        if not image and is_image_name(reference) and not reference.startswith(("//", "\\\\")):
            path = resolve_unicode_path("", reference)
            return (path,) if Path(path).is_absolute() and _is_file(path) else None
        return image

    def match_document(
        self, document: PathParts, reference: str | None = None
    ) -> tuple[PathParts | None, set[PathParts]]:
        """Return the image of a single-image label file, and all images that the file refers to.

        The name of `document` has precedence over `reference`, which a rename leaves stale.
        """
        image = None
        if self.is_single_file and reference:
            image = self._find_relative_image(document, reference)
        if image := image or self.find_paired_image(document):
            return image, {image}
        image = referenced = self.find_image(document, reference) if reference else None
        if not image or self._has_other_label_file(image, document):
            image = self.find_image(document, format_path(document), self.get_split(document))
        images = {file for file in (referenced, image) if file}
        return None if image and self._has_other_label_file(image, document) else image, images

    def match_sidecar(
        self, document: PathParts, stems: list[str], may_guess: bool
    ) -> PathParts | None:
        """Return the image of a label file that records none, by one of `stems`.

        With `may_guess`, fall back to the only image in the directory of `document`.
        """
        for stem in stems:
            if images := self.find_source_images(document, stem):
                if len(images) > 1:
                    raise DataError(f"the file could label {' or '.join(map(format_path, images))}")
                return images[0]
        for stem in stems:
            if image := self.find_image(document, f"{stem}.", self.get_split(document)):
                return image
        siblings = self._images_by_directory_key.get(self.get_pairing_key(document)[:-1], [])
        return siblings[0] if may_guess and len(siblings) == 1 else None

    @cached_property
    def _images_by_directory_key(self) -> dict[PathParts, list[PathParts]]:
        images = defaultdict(list)
        for file in self.images:
            images[self.get_pairing_key(file)[:-1]].append(file)
        return images

    def _has_other_label_file(self, image: PathParts, document: PathParts) -> bool:
        key = self.get_pairing_key(image), document[-1].rpartition(".")[2].lower()
        return self._label_files.get(key, document) != document

    @cached_property
    def _label_files(self) -> dict[tuple[PathParts, str], PathParts]:
        files = self._non_images_by_lowercase_name.values()
        return {(self.get_pairing_key(f), f[-1].rpartition(".")[2].lower()): f for f in files}

    def _find_relative_image(self, document: PathParts, reference: str) -> PathParts | None:
        relative_path = reference.replace("\\", "/")
        if relative_path.startswith("/") or not is_image_name(relative_path):
            return None
        for prefix in ("", "images/", "../images/", "../JPEGImages/"):
            path = posixpath.normpath(format_path((*document[:-1], prefix + relative_path)))
            file = tuple(resolve_unicode_path(self.root, path).split("/"))
            if _is_file(self.get_path_string(file)):
                return file
        return None

    def create_sample(
        self,
        image: PathParts,
        split: str | None,
        annotate: Annotator,
        mask: PathParts | None = None,
        plane: int | None = None,
        *,
        is_fully_annotated: bool = False,
        is_crop: bool = False,
    ) -> LazySample:
        """Return a sample that needs no loading."""
        sample = Sample(
            self.get_path(image), format_path(image), annotate, is_fully_annotated, is_crop
        )
        if plane is not None:
            source = PlaneRef(self.get_path(image), plane, self.axes)
            sample = replace(sample, image=source, name=format_plane_name(sample.name, plane))
        return LazySample(sample.name, split, lambda skipped: sample, (image, mask or image))

    def create_skipped_sample(self, file: PathParts, split: str | None, reason: str) -> LazySample:
        """Return a placeholder that reports `reason` for `file` if its split is selected."""
        line = f"{self.get_path(file)}: {reason}"
        return LazySample(
            file[-1], split or self.get_split(file), lambda skipped: skipped.append(line)
        )


def find_paired_label_directories(directories: Collection[PathParts]) -> set[PathParts]:
    """Return the label directories that have an image directory as a sibling."""
    parents = {directory[:-1] for directory in directories if is_image_directory(directory[-1])}
    return {d for d in directories if is_label_directory(d[-1]) and d[:-1] in parents}


def _split_reference(reference: str) -> list[str]:
    return [fold_name(component) for component in _PATH_SEPARATORS.split(reference)]


def _count_matching_directories(file: PathParts, directories: Sequence[str]) -> int:
    """Compare the parents of `file` with `directories`, aligned at the innermost."""
    pairs = zip(map(fold_name, reversed(file[:-1])), reversed(directories), strict=False)
    return sum(actual == expected for actual, expected in pairs)


def _sanitize_upload_name(name: str) -> str:
    return _REMOVED_ON_UPLOAD.sub("", name.replace(" ", "_"))


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises on a name that is too long
