"""Lazy expansion of files, directories and glob patterns into the input files of a batch."""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Literal

import xxhash

from sightword.datasets.file_names import split_mask_stem
from sightword.images.io.files import (
    format_skipped_files,
    is_image_name,
    is_system_file_name,
    is_video_name,
    walk_files,
)
from sightword.images.io.sidecars import is_sidecar_name
from sightword.runtime.progress import logger

type PathLike = str | os.PathLike[str]
type InputPaths = PathLike | Iterable[PathLike]
type InputType = Literal["image", "stack", "video", "plane"]
type _ErrorHandler = Callable[[OSError], None]

_LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
_MAX_CACHED_DIRECTORIES = 16  # the walk returns to a directory after each of its subdirectories


@dataclass(frozen=True)
class InputFile:
    """One input file, or an argument that matched no file.

    Attributes:
        display_path: The path as the user would type it.
        path: The absolute path.
        relative_path: The path below the directory or pattern root that contains the file.
        stat_signature: "SIZE:MTIME_NS", which changes when the file does.
        error: Why the argument yielded no readable file, or None.
        input_type: "image" until the file's header has been read.
    """

    display_path: str
    path: Path
    relative_path: Path = Path()
    stat_signature: str = ""
    error: str | None = None
    input_type: InputType = "image"

    @classmethod
    def from_stat(cls, display_path: str, path: Path, relative_path: Path = Path()) -> InputFile:
        """Stat `path`, and return an entry with its signature or with the `OSError`'s cause."""
        try:
            status = path.stat()
        except OSError as error:
            return cls.from_error(display_path, error.strerror)
        return cls(display_path, path, relative_path, f"{status.st_size}:{status.st_mtime_ns}")

    @classmethod
    def from_error(cls, argument: str, cause: str | None) -> InputFile:
        """Return the entry of an argument that yielded no readable file."""
        return cls(argument, _resolve_parent(Path(argument)), error=f"{argument}: {cause}")

    @property
    def size_bytes(self) -> int:
        """The file size from `stat_signature`, or 0 if there is none."""
        return int(self.stat_signature.partition(":")[0] or 0)

    def get_plane(self, index: int) -> InputFile:
        """Return a virtual entry for one plane, as if this file were a directory of images."""
        name = f"{self.path.stem}-{index:06}{'.jpg' if self.input_type == 'video' else '.tif'}"
        relative_path = self.relative_path.with_name(name)
        return replace(self, path=self.path / name, relative_path=relative_path, input_type="plane")


class InputSet:
    """The files that the INPUT arguments match, excluding output directories nested in them."""

    def __init__(self, paths: InputPaths, output_directories: Sequence[Path] = ()) -> None:
        arguments = [paths] if isinstance(paths, str | os.PathLike) else paths
        self.arguments = [os.fspath(argument) for argument in arguments]
        self._output_directories = [directory.resolve() for directory in output_directories]
        self._notices: dict[str, object] = {}  # each is logged once, by any of the iterations

    def __iter__(self) -> Iterator[InputFile]:
        for argument in self.arguments:
            has_match = False
            errors: list[OSError] = []
            for input_file in self._expand_argument(argument, errors.append):
                has_match = True
                yield input_file
            for error in errors:
                yield InputFile.from_error(str(error.filename), error.strerror)
            if not (has_match or errors):
                yield InputFile.from_error(argument, _describe_no_match(argument))

    def is_inside(self, directory: Path) -> bool:
        """Return whether every argument lies strictly below `directory`."""
        return all(directory in _get_root(path).resolve().parents for path in self.arguments)

    def may_contain(self, path: Path) -> bool:
        """Return whether a file at the absolute `path` could be one of the inputs."""
        for ancestor in path, *path.parents:
            if ancestor in self._roots:
                return True
            if ancestor in self._output_directories:
                return False
        return False

    @cached_property
    def _roots(self) -> set[Path]:
        roots = map(_get_root, self.arguments)
        return {root.resolve() if root.is_dir() else _resolve_parent(root) for root in roots}

    def _log_once(self, key: str, message: str) -> None:
        if self._notices.setdefault(key, token := object()) is token:  # atomic across threads
            logger.info("%s", message)

    def _expand_argument(self, argument: str, on_error: _ErrorHandler) -> Iterator[InputFile]:
        if not argument:
            return
        root = _get_root(argument)
        is_pattern = root != Path(argument)
        if not (is_pattern or root.is_dir()):
            if os.path.lexists(root):
                yield InputFile.from_stat(argument, _resolve_parent(root), Path(root.name))
            return
        paths = _expand_pattern(argument, on_error) if is_pattern else _walk_paths(root, on_error)
        base, depth = root.resolve(), len(root.parts)
        excluded = tuple(f"{d}{os.sep}" for d in self._output_directories if base in d.parents)
        list_stems = lru_cache(_MAX_CACHED_DIRECTORIES)(_list_input_stems)
        skipped_suffixes = Counter[str]()
        for path in paths:
            absolute_path = base.joinpath(*path.parts[depth:])
            if str(absolute_path).startswith(excluded):
                continue
            if not is_input_name(path.name):
                if not (is_sidecar_name(path.name) or is_system_file_name(path.name)):
                    skipped_suffixes[path.suffix.lower()] += 1
            elif not is_pattern and _is_sidecar_mask(path, list_stems):
                message = f"Passing over label images beside their images, such as {path}."
                self._log_once("", message)
            else:
                # A ".." in a pattern must not let an output escape its output directory.
                relative_path = Path(*(name for name in path.parts[depth:] if name != ".."))
                yield InputFile.from_stat(str(path), absolute_path, relative_path)
        if skipped_suffixes:
            message = f"{argument}: passed over {format_skipped_files(skipped_suffixes)}."
            self._log_once(argument, message)


def is_input_name(name: str) -> bool:
    """Return whether the file name has the suffix of an image, a stack or a video."""
    return is_image_name(name) or is_video_name(name)


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal XXH3-64 digest of a file's content."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _walk_paths(directory: Path, on_error: _ErrorHandler) -> Iterator[Path]:
    return (directory.joinpath(*names) for names in walk_files(directory, on_error))


def _is_sidecar_mask(path: Path, list_stems: Callable[[Path], Counter[str]]) -> bool:
    """Return whether `path` is named like `X_masks.tif` and lies beside an image `X`."""
    stem_and_suffix = split_mask_stem(path.stem)
    if not stem_and_suffix or not path.name.lower().endswith(_LOSSLESS_SUFFIXES):
        return False
    stem = stem_and_suffix[0]
    return list_stems(path.parent)[stem] > path.name.startswith(f"{stem}.")  # besides itself


def _list_input_stems(directory: Path) -> Counter[str]:
    """Count the input names by the text before each dot: "a" and "a.ome" for "a.ome.tif"."""
    with suppress(OSError):
        names = filter(is_input_name, os.listdir(directory))  # noqa: PTH208
        return Counter(name[: dot.start()] for name in names for dot in re.finditer(r"\.", name))
    return Counter()


def _resolve_parent(path: Path) -> Path:
    """Make `path` absolute without following a symbolic link in its last component."""
    return path.parent.resolve() / path.name


def _get_root(argument: str) -> Path:
    """Return the argument itself, or the components of a pattern before its first wildcard."""
    if os.path.lexists(argument):  # an existing "scan [1].jpg" is a name, not a pattern
        return Path(argument)
    return Path(*takewhile(lambda name: not glob.has_magic(name), Path(argument).parts))


def _expand_pattern(pattern: str, on_error: _ErrorHandler) -> Iterator[Path]:
    for path in map(Path, sorted(glob.iglob(pattern, recursive=True))):  # noqa: PTH207
        if not path.is_dir():
            if "__MACOSX" not in path.parts:
                yield path
        elif path.name != "__MACOSX" and not pattern.endswith("**"):  # "**" lists the files too
            yield from _walk_paths(path, on_error)


def _describe_no_match(argument: str) -> str:
    if argument and Path(argument).is_dir():
        return "the directory contains no images"
    if glob.has_magic(argument):
        return "no image matches the pattern"
    return "no such file or directory"
