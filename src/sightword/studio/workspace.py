"""An open project and its snapshots. Each edit rereads the files, which are authoritative."""

import os
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from sightword import ClassView
from sightword.datasets import BACKGROUND, Dataset, compute_glyph_key
from sightword.datasets.project import (
    RESULTS_DIRECTORY,
    is_project,
    is_project_image,
    parse_image_name,
    resolve_image_source,
)
from sightword.datasets.project.schema import Manifest, Mark
from sightword.datasets.project.store import ProjectStore
from sightword.images import Picture
from sightword.images.io.files import walk_files
from sightword.methods import DEFAULT_METHOD
from sightword.model import Model
from sightword.runtime.errors import DataError, ImageError, SightwordError, UsageError
from sightword.studio.edits import (
    BaseModelEdit,
    ClassEdit,
    Edit,
    ManifestEdit,
    MarksEdit,
    MethodEdit,
    ViewEdit,
    add_class_views,
    apply_manifest_edit,
    apply_marks_edit,
    index_class_ids,
)
from sightword.trainer import load

DOWNLOAD_MARKER = ".sightword-download"  # images in a directory with this file are not listed
_MIN_SIMILAR_MARKS_IOU = 0.8  # of two sets of marks: one more mark is a small change from four on


@dataclass(frozen=True)
class Snapshot:
    """The state of a project at one time."""

    manifest: Manifest
    revision: str  # a random id, which changes whenever the model must be retrained
    version: int = 0  # incremented by every change, including a class color
    dataset: Dataset = field(default_factory=lambda: Dataset([]))
    marks: dict[str, list[Mark]] = field(default_factory=dict)  # the visible ones, by image name
    base_model: Model | None = None  # the model on which the project builds
    error: str | None = None  # why the project cannot be trained

    @property
    def method_config(self) -> tuple[str, dict[str, Any]]:
        """The name of the project's method, and its settings."""
        return self.manifest.method or DEFAULT_METHOD, self.manifest.settings

    @property
    def base_class_views(self) -> list[ClassView]:
        """The base model's classes and views, which cannot be renamed or deleted."""
        return self.base_model.clusters if self.base_model else []

    @property
    def supports_views(self) -> bool:
        """False if the base model is invariant to mirroring."""
        return not self.base_model or self.base_model.supports_views

    @cached_property
    def training_marks(self) -> dict[str, list[Mark]]:
        """The marks of each image in `dataset`, by image name."""
        return {sample.name: self.marks[sample.name] for sample in self.dataset.samples}

    @cached_property
    def object_marks(self) -> dict[str, list[Mark]]:
        """The points, boxes and outlines of single objects, for each image that has any."""
        classes = (entry for entry in self.manifest.classes if not entry.deleted)
        class_ids = {entry.id for entry in classes if entry.name != BACKGROUND}

        def is_object(mark: Mark) -> bool:
            is_area = mark.is_semantic_mask or mark.is_crowd or mark.shape.kind == "whole"
            return mark.class_id in class_ids and not is_area

        return {
            image_name: objects
            for image_name, marks in self.training_marks.items()
            if (objects := list(filter(is_object, marks)))
        }

    @cached_property
    def dataset_hash(self) -> str:
        """A hash of the samples' identities. Unlike `revision`, it ignores the method."""
        return f"{hash(tuple(map(id, self.dataset.samples))):x}"

    @cached_property
    def mark_counts(self) -> Counter[str | None]:
        """The number of marks, by class id and by view id."""
        marks = (mark for image_marks in self.marks.values() for mark in image_marks)
        return Counter(key for mark in marks for key in (mark.class_id, mark.view_id))

    @cached_property
    def max_marks_image(self) -> str | None:
        """The name of the training image with the most marks."""
        marks = self.training_marks
        return max(marks, key=lambda image_name: len(marks[image_name]), default=None)

    @cached_property
    def class_ids_by_file(self) -> dict[str, list[str]]:
        """The sorted class ids in each annotated file, over all its planes."""
        ids_by_file: dict[str, set[str]] = {}
        for image_name, marks in self.training_marks.items():
            class_ids = ids_by_file.setdefault(parse_image_name(image_name)[0], set())
            class_ids.update(mark.class_id for mark in marks if mark.class_id)
        return {file: sorted(class_ids) for file, class_ids in ids_by_file.items()}

    @cached_property
    def _mark_keys(self) -> set[tuple[str, str, str | None]]:
        items = self.training_marks.items()
        return {(name, mark.id, mark.class_id) for name, marks in items for mark in marks}

    def has_similar_marks(self, other: Snapshot) -> bool:
        """Return whether a model of this snapshot can substitute for one of `other` for a while."""
        base_count = len(self.base_model.examples) if self.base_model else 0
        shared_count = base_count + len(self._mark_keys & other._mark_keys)
        total_count = base_count + len(self._mark_keys | other._mark_keys)
        return shared_count >= _MIN_SIMILAR_MARKS_IOU * total_count

    @property
    def training_inputs(self) -> object:
        """All that determines the model, for comparing snapshots."""
        return self.method_config, self.base_model, self.error, self.dataset_hash


class Workspace:
    """Applies edits to a project's files, and keeps `snapshot` up to date with them.

    Args:
        root: The project directory.
        model_path: A model file on which to build. The project records it for later sessions.
    """

    def __init__(self, root: Path, model_path: Path | None = None) -> None:
        self.store = ProjectStore(root)
        self.revision_changed = threading.Event()
        self._lock = threading.RLock()
        self._load_model = lru_cache(1)(load)
        self._unsaved_base_path: str | None = None  # until the first edit creates the project file
        self.snapshot = Snapshot(self.store.read_manifest(), uuid.uuid4().hex)
        if model_path:
            path, root = model_path.resolve(), self.store.root
            self._load_model(path)
            is_inside = path.is_relative_to(root)
            self._unsaved_base_path = path.relative_to(root).as_posix() if is_inside else str(path)
            if is_project(root) and self._unsaved_base_path != self.snapshot.manifest.model:
                self.apply_edit(BaseModelEdit(model=self._unsaved_base_path))
        self.refresh()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads, and other studio processes on the same directory."""
        with self._lock, self.store.lock():
            yield

    def read_manifest(self) -> Manifest:
        """Read the manifest from disk, and add the base model's classes to it."""
        return self._read_manifest_and_base_model()[0]

    def apply_edit(self, edit: Edit) -> Edit:
        """Apply and save `edit`, and return its inverse."""
        with self.lock():
            inverse = (
                self._edit_marks(edit) if isinstance(edit, MarksEdit) else self._edit_manifest(edit)
            )
            self._unsaved_base_path = None
            self.refresh()
        return inverse

    def _edit_marks(self, edit: MarksEdit) -> MarksEdit:
        manifest, old_labels = self.read_manifest(), self.store.read_labels(edit.image)
        image = self.open_image(edit.image)
        if old_labels is None:
            validate_decodable(image)
        new_labels, inverse = apply_marks_edit(edit, old_labels, manifest, image.size)
        # This also upgrades the format, before a label file gets a shape that the old one lacks.
        if manifest != self.store.read_stored_manifest():
            self.store.save_manifest(manifest)
        self.store.save_labels(edit.image, new_labels)
        return inverse

    def _edit_manifest(self, edit: ManifestEdit) -> ManifestEdit:
        self.refresh()  # so that `mark_counts` includes marks that another process has saved
        snapshot = self.snapshot
        manifest, inverse = apply_manifest_edit(edit, self.read_manifest(), snapshot.mark_counts)
        if isinstance(edit, ClassEdit) and edit.name:
            _validate_distinct_name(edit.id, edit.name, manifest)
        has_base_classes = set(snapshot.base_class_views) <= index_class_ids(manifest).keys()
        if snapshot.base_model and (isinstance(edit, MethodEdit) or not has_base_classes):
            raise UsageError("the opened model's method, classes and views are fixed")
        if isinstance(edit, ViewEdit) and not edit.deleted and not snapshot.supports_views:
            raise UsageError("the opened model ignores mirroring, so it cannot learn views")
        self.store.save_manifest(manifest)
        return inverse

    def refresh(self, force_retrain: bool = False) -> None:
        """Update `snapshot` from the files, whichever process changed them."""
        with self._lock:
            old = self.snapshot
            try:
                self.store.recover_transaction()
                manifest, base_model, load_error = self._read_manifest_and_base_model()
                new = replace(old, manifest=manifest, base_model=base_model, error=load_error)
                dataset = self.store.read_dataset(new.supports_views)
                new = replace(new, dataset=dataset, marks=self.store.get_visible_marks())
            except (DataError, OSError) as error:
                new = replace(old, error=str(error))
            if force_retrain or new.training_inputs != old.training_inputs:
                self.snapshot = replace(new, revision=uuid.uuid4().hex, version=old.version + 1)
                self.revision_changed.set()
            elif new != old:
                self.snapshot = replace(new, version=old.version + 1)

    def try_refresh(self) -> None:
        """Call `refresh`, unless an edit holds the lock. That edit will refresh when it ends."""
        if self._lock.acquire(blocking=False):
            try:
                self.refresh()
            finally:
                self._lock.release()

    def list_images(self) -> list[str]:
        """Return the relative paths of the project's images, without results and downloads."""
        root = self.store.root
        # For speed, resolve each directory once, and a file only if it is a symlink.
        is_inside = cache(lambda path: Path(os.path.realpath(path)).is_relative_to(root))

        @cache
        def is_input_directory(parts: tuple[str, ...]) -> bool:
            if not parts:
                return True
            is_output = parts == (RESULTS_DIRECTORY,) or os.path.lexists(
                root.joinpath(*parts, DOWNLOAD_MARKER)
            )
            return not is_output and is_input_directory(parts[:-1])

        names = []
        for parts in walk_files(root, on_error=lambda error: None):
            name = "/".join(parts)
            if is_project_image(name) and is_input_directory(parts[:-1]) and _is_unicode(name):
                path = f"{root}/{name}"
                if is_inside(path if os.path.islink(path) else path.rpartition("/")[0]):  # noqa: PTH114
                    names.append(name)
        return names

    def open_image(self, image_name: str) -> Picture:
        """Open an image of the project lazily; raise ImageError if it does not exist."""
        file, plane_index = parse_image_name(image_name)
        path = self.store.resolve_path(file)
        if not is_project_image(file) or not path.is_file():
            raise ImageError(f"{file}: no such image in the project")
        return Picture(resolve_image_source(path, plane_index), name=file)

    def _read_manifest_and_base_model(self) -> tuple[Manifest, Model | None, str | None]:
        """Return the manifest, its base model, and an error message if that cannot be loaded."""
        manifest = self.store.read_manifest()
        if self._unsaved_base_path and not manifest.model:
            manifest = manifest.model_copy(update={"model": self._unsaved_base_path})
        if not manifest.model:
            return manifest, None, None
        try:
            base_model = self._load_model(self.store.root / manifest.model)
        except (SightwordError, OSError) as error:
            return manifest, None, f"This project builds on a model that cannot be opened: {error}"
        return add_class_views(manifest, base_model.clusters), base_model, None


def _validate_distinct_name(class_id: str, name: str, manifest: Manifest) -> None:
    """Raise UsageError if `name` prints like the name of a class other than `class_id`."""
    for entry in manifest.classes:
        is_other = entry.id != class_id and not entry.deleted
        if is_other and compute_glyph_key(entry.name) == compute_glyph_key(name):
            raise UsageError(f"the name “{entry.name}” is taken")


def validate_decodable(image: Picture) -> None:
    """Decode `image`, to raise ImageError for a truncated file whose header is valid."""
    image.read((0, 0, *image.size), (8, 8))


def _is_unicode(name: str) -> bool:
    """Return whether the file name has no surrogate escapes, which JSON responses cannot encode."""
    return name.encode(errors="replace").decode() == name
