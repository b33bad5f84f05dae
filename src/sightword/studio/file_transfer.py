"""Uploads of images into the project, and downloads of models, results and labels from it."""

import filecmp
import os
import re
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Literal

from starlette.concurrency import run_in_threadpool

from sightword.datasets import Dataset
from sightword.datasets.project import LABELS_DIRECTORY, RESULTS_DIRECTORY, is_project_image
from sightword.images import open_planes
from sightword.model import Model
from sightword.runtime.errors import ImageError
from sightword.runtime.progress import track_progress
from sightword.studio.workspace import DOWNLOAD_MARKER, Workspace, validate_decodable

UPLOAD_PATH = "/api/upload"
MAX_UPLOAD_BYTES = 200 * 2**20
_MAX_STEM_BYTES = 180  # leaves room in a file name for a number and the label file's suffix

ModelFormat = Literal["model", "onnx"]
ResultFormat = Literal["names", "detections", "counts", "objects", "segments", "flaws"]
LabelFormat = Literal["coco", "labelme", "masks"]


async def store_upload(
    workspace: Workspace,
    file_name: str,
    directory: str,
    content_length: int,
    chunks: AsyncIterator[bytes],
    project_files: Sequence[str],
) -> tuple[str, bool]:
    """Stream an image into the project's subdirectory `directory`, never overwriting a file.

    Return its name in the project, and whether it is new. It is not new if an identical file
    exists in `directory`, or under the same trailing path among `project_files`.
    """
    target = _sanitize_upload_path(file_name, directory)
    _validate_upload_size(file_name, content_length)
    suffix = f"/{target}"
    candidates = [name for name in project_files if name.endswith(suffix)]
    temp_path = workspace.store.root / f".{uuid.uuid4().hex}.part"
    try:
        with temp_path.open("xb") as file:
            async for chunk in chunks:
                _validate_upload_size(file_name, file.tell() + len(chunk))
                file.write(chunk)
        return await run_in_threadpool(_commit_upload, workspace, temp_path, target, candidates)
    finally:
        temp_path.unlink(missing_ok=True)


def _validate_upload_size(file_name: str, size_bytes: int) -> None:
    if size_bytes > MAX_UPLOAD_BYTES:
        raise ImageError(
            f"{file_name}: larger than the {MAX_UPLOAD_BYTES // 2**20} MB limit for uploads; "
            "copy it into the project's folder instead"
        )


def _sanitize_upload_path(file_name: str, directory: str) -> PurePosixPath:
    """Return a portable relative path with no "..", hidden component or reserved character."""

    def split_path(path: str) -> list[str]:
        components = re.split(r"[/\\]", re.sub(r'[\x00-\x1f<>:"|?*]', "_", path))
        return [component.strip(". ") for component in components]

    def truncate(text: str) -> str:
        return text.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")

    file = PurePosixPath(split_path(file_name)[-1])
    parents = [truncate(component) for component in split_path(directory) if component]
    if not is_project_image(file.name):
        raise ImageError(f"{file_name}: not a kind of image that Sightword reads")
    if parents and parents[0].lower() in (LABELS_DIRECTORY, RESULTS_DIRECTORY):
        raise ImageError(f"{file_name}: the project keeps no photos in {parents[0]}")
    return PurePosixPath(*parents, truncate(file.stem) + file.suffix)


def _commit_upload(
    workspace: Workspace, temp_path: Path, target: PurePosixPath, duplicate_candidates: list[str]
) -> tuple[str, bool]:
    """Validate `temp_path`, and rename it to `target` or a numbered variant unless a duplicate."""

    def is_duplicate(path: Path) -> bool:
        return path.is_file() and not path.is_symlink() and filecmp.cmp(path, temp_path, False)

    validate_decodable(open_planes(temp_path, name=str(target))[0])
    with temp_path.open("rb+") as file:
        os.fsync(file.fileno())
    root = workspace.store.root
    for candidate in duplicate_candidates:
        if is_duplicate(root / candidate):
            return candidate, False
    with workspace.lock():
        if target.parent.parts:
            workspace.store.resolve_path(str(target.parent)).mkdir(parents=True, exist_ok=True)
        name, numbers = target, count(2)
        while os.path.lexists(root / name):
            if is_duplicate(root / name):
                return str(name), False
            name = target.with_stem(f"{target.stem} ({next(numbers)})")
        temp_path.rename(root / name)
    return str(name), True


class DownloadStore:
    """Writes downloads to a temporary directory, which holds the latest of each format."""

    def __init__(self) -> None:
        self._root = tempfile.TemporaryDirectory(prefix="sightword-", ignore_cleanup_errors=True)
        self.paths: dict[str, Path] = {}  # by format

    def close(self) -> None:
        """Delete all downloads."""
        self._root.cleanup()

    def write_model(self, model_format: ModelFormat, model: Model, stem: str) -> Path:
        """Write `model` as `stem`.sightword or `stem`.onnx."""
        if model_format == "onnx":
            model.export(path := self._create_path(f"{stem}.onnx"))
        else:
            model.save(path := self._create_path(f"{stem}.sightword"))
        return self._register(model_format, path)

    def write_results(
        self,
        result_format: ResultFormat,
        model: Model,
        image_paths: list[Path],
        detection_threshold: float | None,
    ) -> tuple[Path, int]:
        """Run a batch job; return its CSV or ZIP file, and the number of images that failed."""
        from sightword import batch

        directory = self._create_path(result_format)
        csv_path = directory.with_suffix(".csv")
        detect_files = partial(batch.detect_files, threshold=detection_threshold)
        match result_format:
            case "names":
                summary = batch.name_files(model, image_paths, csv_path)
            case "detections":
                summary = detect_files(model, image_paths, csv_path)
            case "counts":
                summary = detect_files(model, image_paths, counts=csv_path)
            case "objects":
                summary = detect_files(model, image_paths, labels=directory)
            case "segments":
                summary = batch.segment_files(model, image_paths, directory)
            case "flaws":
                summary = batch.inspect_files(model, image_paths, csv_path)
        path = _move_to_zip(directory) if directory.is_dir() else csv_path
        return self._register(result_format, path), summary.failed

    def write_labels(self, label_format: LabelFormat, dataset: Dataset) -> Path:
        """Write the labels and images of `dataset` as a ZIP file."""
        from sightword.datasets.export import export_dataset

        directory = self._create_path(f"labels-{label_format}")
        export_dataset(dataset, directory, label_format, keep_directories=True)
        return self._register(label_format, _move_to_zip(directory))

    def _create_path(self, name: str) -> Path:
        """Return the path `name` in a new, empty directory."""
        return Path(tempfile.mkdtemp(dir=self._root.name)) / name

    def _register(self, export_format: str, path: Path) -> Path:
        if export_format in self.paths:
            shutil.rmtree(self.paths[export_format].parent, ignore_errors=True)
        self.paths[export_format] = path
        return path


def _move_to_zip(directory: Path) -> Path:
    """Replace `directory` with a ZIP file of its non-hidden files, and return that file."""
    files = sorted(path for path in directory.rglob("[!.]*") if path.is_file())
    zip_path = directory.with_suffix(".zip")
    # No compression: the images are compressed already.
    with zipfile.ZipFile(zip_path, "w", strict_timestamps=False) as archive:
        archive.writestr(f"{directory.name}/{DOWNLOAD_MARKER}", "")
        for path in track_progress(files, "Packing", len(files)):
            archive.write(path, path.relative_to(directory.parent))
    shutil.rmtree(directory)
    return zip_path
