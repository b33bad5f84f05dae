"""The studio's project directory: its file names, its image names, and reading it as a dataset.

A project holds images at any depth, a manifest with the classes, and a label file for each
annotated image. This module does not import pydantic, which is slow to load.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from sightword.datasets.label_map import warn_about_case_variants
from sightword.datasets.samples import Dataset
from sightword.images import IMAGE_SUFFIXES, PlaneRef, open_planes
from sightword.images.io.container import format_plane_name
from sightword.images.io.files import STACK_SUFFIXES, VIDEO_SUFFIXES
from sightword.runtime.errors import DataError, ImageError

PROJECT_FILENAME = "sightword-project.json"
LABELS_DIRECTORY = "sightword-labels"
RESULTS_DIRECTORY = "sightword-results"  # image files in it are outputs, not project images
PROJECT_IMAGE_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES

_MULTI_PLANE_SUFFIXES = VIDEO_SUFFIXES | STACK_SUFFIXES | {".gif"}
_PLANE_NAME_PATTERN = re.compile(r"(.+), plane ([1-9][0-9]{0,8})", re.DOTALL)


def is_project(root: Path) -> bool:
    """Check for a project manifest.

    Args:
        root: Any path.

    Returns:
        Whether `root` is a studio project directory.
    """
    return (root / PROJECT_FILENAME).is_file()


def read_project_method(data: Any) -> tuple[str | None, dict[str, Any]]:
    """Read the method and settings that were selected in the studio.

    Args:
        data: Any training data argument.

    Returns:
        The method's name and its settings, or (None, {}) if `data` is not a project directory.

    Raises:
        DataError: If the project's manifest is invalid.
    """
    if not isinstance(data, str | os.PathLike) or not is_project(Path(data)):
        return None, {}
    from sightword.datasets.project.store import ProjectStore

    manifest = ProjectStore(Path(data)).read_manifest()
    return manifest.method, manifest.settings


def read_project(root: Path, known_classes: Collection[str] = ()) -> Dataset:
    """Read a project as a dataset.

    Args:
        root: The project directory.
        known_classes: A model's classes, to warn about names that differ from them only in case.

    Returns:
        A sample for each annotated image.

    Raises:
        DataError: If the manifest or any label file is invalid.
    """
    from sightword.datasets.project.store import ProjectStore

    store = ProjectStore(root)
    warn_about_case_variants((entry.name for entry in store.read_manifest().classes), known_classes)
    dataset = store.read_dataset()
    if store.read_errors:  # only the studio skips invalid files, as it shows a permanent warning
        raise DataError(store.read_errors[0])
    return dataset


def is_project_image(file_name: str) -> bool:
    """Check a file's suffix.

    Args:
        file_name: A file name or a path.

    Returns:
        Whether the suffix is that of a supported image or video format.
    """
    return file_name[file_name.rfind(".") :].lower() in PROJECT_IMAGE_SUFFIXES


def format_image_name(file_name: str, plane_index: int) -> str:
    """Build the name that identifies one plane of a file within a project.

    Args:
        file_name: The file's path relative to the project root.
        plane_index: The zero-based index of the plane or video frame.

    Returns:
        `file_name` for plane 0, and "FILE, plane N" for the others.
    """
    return format_plane_name(file_name, plane_index) if plane_index else file_name


def parse_image_name(image_name: str) -> tuple[str, int]:
    """Invert `format_image_name`.

    Args:
        image_name: The name of an image within a project.

    Returns:
        The file's relative path and the plane index.
    """
    match = _PLANE_NAME_PATTERN.fullmatch(image_name)
    return (match[1], int(match[2])) if match else (image_name, 0)


def resolve_image_source(path: Path, plane_index: int) -> Path | PlaneRef:
    """Build the source from which one plane of a file is opened.

    Args:
        path: An image, stack or video file.
        plane_index: The zero-based index of the plane.

    Returns:
        A plane reference for a stack or a video, and otherwise `path`.
    """
    with suppress(ImageError):  # the same error is reported later, when the image is opened
        if plane_index or (
            path.suffix.lower() in _MULTI_PLANE_SUFFIXES and open_planes(path).layout.axes
        ):
            return PlaneRef(path, plane_index)
    return path
