"""Reading and writing a project's files. No path outside the project directory is accessed."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from pydantic import ValidationError

from sightword.datasets.file_names import resolve_unicode_path
from sightword.datasets.project import (
    LABELS_DIRECTORY,
    PROJECT_FILENAME,
    format_image_name,
    parse_image_name,
    resolve_image_source,
)
from sightword.datasets.project.annotations import build_annotations, select_visible_marks
from sightword.datasets.project.schema import (
    FORMAT_VERSION,
    ClassView,
    LabelFile,
    Manifest,
    Mark,
    Record,
)
from sightword.datasets.samples import Dataset, Sample
from sightword.runtime.errors import DataError, RegionError
from sightword.runtime.files import write_atomically
from sightword.runtime.progress import track_progress

type StatSignature = tuple[int, int, int]  # modification time in ns, size in bytes, inode

_STAGING_DIRECTORY = f"{LABELS_DIRECTORY}/.draft"  # a transaction that is being written
_PENDING_DIRECTORY = f"{LABELS_DIRECTORY}/.pending"  # one that is complete but not yet applied


class _CachedLabelFile(NamedTuple):
    signature: StatSignature | None
    label_file: LabelFile
    image_path: Path | None  # None if it would lie outside the project


class _CachedSample(NamedTuple):
    inputs: tuple[LabelFile, list[ClassView | None]]  # with `image_signature`, the cache key
    image_signature: StatSignature | None  # None if the image is missing
    visible_marks: list[Mark]
    sample: Sample | None  # None if the image has nothing to train on


class ProjectStore:
    """Access to one project directory.

    A label file is parsed again only if it has changed, and an unchanged image keeps the same
    `Sample` object, so that callers can cache by identity.

    Args:
        root: The project directory.

    Attributes:
        source: `root` as it was passed, for messages.
        root: The resolved project directory.
        read_errors: The error of each label file that the last `read_dataset` skipped.
    """

    def __init__(self, root: Path) -> None:
        self.source = str(root)
        self.root = root.resolve()
        self.read_errors: list[str] = []
        self._label_cache: dict[str, _CachedLabelFile] = {}
        self._sample_cache: dict[str, _CachedSample] = {}

    def resolve_path(self, relative_path: str) -> Path:
        """Join a path to the project root, and check that it stays inside the project.

        Args:
            relative_path: A path with "/" separators.

        Returns:
            The absolute path, which need not exist.

        Raises:
            DataError: If the path is not normalized, or it or a symlink in it leaves the project.
        """
        path = self.root / relative_path
        is_invalid = "\0" in relative_path or {"", ".", ".."} & set(relative_path.split("/"))
        if is_invalid or not Path(os.path.realpath(path)).is_relative_to(self.root):
            raise DataError(f"{relative_path}: not a file inside the project")
        return path

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the project's inter-process write lock, after applying any pending transaction."""
        with FileLock(self.resolve_path(f"{LABELS_DIRECTORY}/.lock")):
            self._commit_pending()
            yield

    def recover_transaction(self) -> None:
        """Finish a `save_transaction` that a killed process left partly applied."""
        if self.resolve_path(_PENDING_DIRECTORY).is_dir():
            with self.lock():
                pass

    def read_manifest(self) -> Manifest:
        """Read the manifest.

        Returns:
            The manifest in the current format, or an empty one if the file does not exist.

        Raises:
            DataError: If the file is invalid or has a newer format.
        """
        return (self.read_stored_manifest() or Manifest()).model_copy(
            update={"format": FORMAT_VERSION}
        )

    def read_stored_manifest(self) -> Manifest | None:
        """Read the manifest without upgrading its `format`.

        Returns:
            The file's content, or None if it does not exist.

        Raises:
            DataError: If the file is invalid or has a newer format.
        """
        path = self.resolve_path(PROJECT_FILENAME)
        return _read_record(path, Manifest) if path.exists() else None

    def read_labels(self, image_name: str) -> LabelFile | None:
        """Read one image's label file.

        Args:
            image_name: The image's name within the project.

        Returns:
            The file's content, or None if it does not exist.

        Raises:
            DataError: If the file is invalid, or `image_name` leaves the project.
        """
        path = self._resolve_label_path(image_name)
        return _read_record(path, LabelFile) if path.exists() else None

    def save_manifest(self, manifest: Manifest) -> None:
        """Write the manifest atomically.

        Args:
            manifest: The new content.
        """
        write_atomically(self.resolve_path(PROJECT_FILENAME), _serialize_manifest(manifest))

    def save_labels(self, image_name: str, label_file: LabelFile) -> None:
        """Write one image's label file atomically, or delete it if it would be empty.

        Args:
            image_name: The image's name within the project.
            label_file: The new content.

        Raises:
            DataError: If `image_name` leaves the project.
        """
        path = self._resolve_label_path(image_name)
        if label_file.marks or label_file.is_fully_annotated or label_file.imported:
            write_atomically(path, _serialize_labels(label_file))
        else:
            path.unlink(missing_ok=True)
        self._label_cache.pop(image_name, None)

    def save_transaction(self, manifest: Manifest, label_files: Mapping[str, LabelFile]) -> None:
        """Write all of the files or none of them. The caller must hold `lock`.

        The commit point is one rename, of the staging directory to the pending directory.

        Args:
            manifest: The new manifest.
            label_files: The new label files, by image name.
        """
        staging = self.resolve_path(_STAGING_DIRECTORY)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            write_atomically(staging / PROJECT_FILENAME, _serialize_manifest(manifest))
            for name, label_file in track_progress(label_files.items(), "Saving", len(label_files)):
                relative_path = self._resolve_label_path(name).relative_to(self.root)
                write_atomically(staging / relative_path, _serialize_labels(label_file))
            staging.rename(self.resolve_path(_PENDING_DIRECTORY))
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self._commit_pending()

    def read_dataset(self, with_views: bool = True) -> Dataset:
        """Read all label files. Invalid ones go to `read_errors` and to the dataset's `skipped`.

        Args:
            with_views: If false, the annotations have classes but no views.

        Returns:
            A sample for each annotated image, sorted by name.

        Raises:
            DataError: If the manifest is invalid.
        """
        self.recover_transaction()
        manifest, label_cache, sample_cache = self.read_manifest(), {}, {}
        dataset, self.read_errors = Dataset([], self.source, "studio project"), []
        class_ids = {None, *(entry.id for entry in manifest.classes)}
        for name, signature in self._list_label_files():
            try:
                _, labels, image_path = label_cache[name] = self._load_label_file(name, signature)
                class_views = [manifest.get_class_view(mark) for mark in labels.marks]
                if not with_views:
                    class_views = [pair and (pair[0], None) for pair in class_views]
                cached = self._load_sample(name, labels, class_views, image_path)
            except (DataError, OSError) as error:
                self.read_errors.append(str(error))
                continue
            if labels.is_fully_annotated and any(m.class_id not in class_ids for m in labels.marks):
                # The objects of the missing classes would be trained as background.
                dataset.skipped.append(f"{name}: the project lacks its classes; import again")
            elif cached.sample and not cached.image_signature:
                dataset.skipped.append(f"{name}: labelled, but the image is not in the project")
            else:
                sample_cache[name] = cached
        self._label_cache, self._sample_cache = label_cache, sample_cache
        dataset.samples = [cached.sample for cached in sample_cache.values() if cached.sample]
        dataset.skipped += self.read_errors
        return dataset

    def get_visible_marks(self) -> dict[str, list[Mark]]:
        """List the marks of the last `read_dataset` that are not erased or overwritten.

        Returns:
            The marks by image name, including those of deleted classes.
        """
        return {name: cached.visible_marks for name, cached in self._sample_cache.items()}

    def _load_label_file(self, name: str, signature: StatSignature | None) -> _CachedLabelFile:
        if (cached := self._label_cache.get(name)) and cached.signature == signature:
            return cached
        labels = self.read_labels(name) or LabelFile(size=(0, 0))
        try:
            return _CachedLabelFile(signature, labels, self.resolve_path(parse_image_name(name)[0]))
        except DataError:
            return _CachedLabelFile(signature, labels, None)

    def _load_sample(
        self, name: str, labels: LabelFile, class_views: list[ClassView | None], path: Path | None
    ) -> _CachedSample:
        inputs, signature = (labels, class_views), _read_stat_signature(path) if path else None
        cached = self._sample_cache.get(name)
        if cached and (cached.inputs, cached.image_signature) == (inputs, signature):
            return cached
        try:
            marks = select_visible_marks(labels, class_views)
        except RegionError as error:
            raise DataError(f"{self._resolve_label_path(name)}: {error}") from None
        labeled_ids = {
            mark.id for mark, pair in zip(labels.marks, class_views, strict=True) if pair
        }
        shape_types = [mark.shape.kind for mark in marks if mark.id in labeled_ids]
        source = resolve_image_source(path or self.root, parse_image_name(name)[1])
        annotate, is_crop = partial(build_annotations, *inputs), shape_types == ["whole"]
        sample = Sample(
            source,
            name,
            annotate,
            labels.is_fully_annotated,
            is_crop,
            labels.is_completeness_explicit,
        )
        is_trainable = shape_types or labels.is_fully_annotated
        return _CachedSample(inputs, signature, marks, sample if is_trainable else None)

    def _commit_pending(self) -> None:
        """Move the files of a pending transaction to their final paths. It is idempotent."""
        pending = self.resolve_path(_PENDING_DIRECTORY)
        if not pending.is_dir():
            return
        label_paths = pending.glob(f"{LABELS_DIRECTORY}/**/*.json")
        for path in [*pending.glob(PROJECT_FILENAME), *label_paths]:
            if path.is_file():
                source = self.resolve_path(path.relative_to(self.root).as_posix())
                target = self.resolve_path(path.relative_to(pending).as_posix())
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
        shutil.rmtree(pending)

    def _resolve_label_path(self, image_name: str) -> Path:
        relative_path = f"{LABELS_DIRECTORY}/{image_name}.json"
        return self.resolve_path(resolve_unicode_path(self.root, relative_path))

    def _list_label_files(self) -> list[tuple[str, StatSignature | None]]:
        """Return the image name and signature of every label file, sorted by name."""
        base = str(self.resolve_path(LABELS_DIRECTORY))
        paths = [
            f"{directory}/{file}"
            for directory, _, files in os.walk(base)
            for file in files
            if file.endswith(".json")
            and f"{os.sep}." not in f"{directory[len(base) :]}{os.sep}{file}"
        ]
        signatures: dict[str, StatSignature | None] = {}
        for path in paths:
            stored_name = path[len(base) + 1 : -len(".json")].replace(os.sep, "/")
            file_name, plane_index = parse_image_name(stored_name)
            name = format_image_name(resolve_unicode_path(self.root, file_name), plane_index)
            # Of two Unicode normalization forms, prefer the one that the image file has.
            if name == stored_name or name not in signatures:
                signatures[name] = _read_stat_signature(path)
        return sorted(signatures.items())


def _read_stat_signature(path: Path | str) -> StatSignature | None:
    """Return a value that changes when the file is written or replaced; None if it is missing."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except FileNotFoundError, NotADirectoryError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _read_record[RecordType: Record](path: Path, record_type: type[RecordType]) -> RecordType:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: not valid JSON ({error})") from None
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DataError(f"{path}: saved in format {version}; upgrade Sightword to open it")
    try:
        return record_type.model_validate(content, by_alias=True, by_name=False)
    except ValidationError as error:
        first = error.errors()[0]
        raise DataError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _serialize_manifest(manifest: Manifest) -> str:
    content = {"format": FORMAT_VERSION, **manifest.model_dump(exclude_defaults=True)}
    return _format_json(content, "classes")


def _serialize_labels(labels: LabelFile) -> str:
    empty_fields = {name for name in ("is_confirmed", "imported") if not getattr(labels, name)}
    content = labels.model_dump(exclude={"marks", *empty_fields})
    content["marks"] = [
        {**mark.model_dump(exclude_defaults=True), "shape": mark.shape.model_dump()}
        for mark in labels.marks
    ]
    return _format_json(content, "marks")


def _format_json(content: dict[str, Any], list_key: str) -> str:
    """Put each item of `content[list_key]` on one line, so that a diff shows which one changed."""
    dumps = partial(json.dumps, ensure_ascii=False)
    lines = [f" {dumps(key)}: {dumps(value)}" for key, value in content.items() if key != list_key]
    items = ",\n".join(f"  {dumps(item)}" for item in content.get(list_key, []))
    return "{\n" + ",\n".join([*lines, f' "{list_key}": [\n{items}\n ]']) + "\n}\n"
