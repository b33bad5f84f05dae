"""Output directories, which never replace a file that a user created or edited."""

import errno
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import xxhash

from sightword.batch.inputs import InputFile, InputSet, InputType, compute_file_digest
from sightword.batch.output_manifest import OutputManifest
from sightword.batch.results import IMAGE_COPY, OutputTarget, Result, Targets, WorkItem
from sightword.datasets.export.image_copies import copy_file, get_copy_suffix, list_sidecar_copies
from sightword.datasets.file_names import make_class_directory_names, truncate_stem
from sightword.images import find_images
from sightword.runtime.errors import DataError, UsageError

# For each input type, the relative path of each output type. {name} stands for the output stem, and
# {suffix} for the suffix of the image copy.
type PathTemplates = dict[InputType, dict[str, str]]

_TEMP_DIRECTORY = ".sightword-drafts"

# The images in a sorted directory that the manifest does not list at their current path.
_UNTRACKED_SCHEMA = """
CREATE TEMP TABLE untracked (path BLOB PRIMARY KEY, name BLOB, size INTEGER, digest TEXT);
CREATE INDEX temp.untracked_by_name ON untracked (name, size);
CREATE INDEX temp.untracked_by_content ON untracked (size, digest);
"""


class OutputDirectory(ABC):
    """A directory that is locked for one batch, and tracked by an `OutputManifest`.

    Attributes:
        input_types: The types of input that get files here.
        label_type: The output type that users correct and `train` reads back, or None.
        display_path: The path as it was passed.
        path: The resolved path.
    """

    input_types: Collection[InputType]
    label_type: str | None = None

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path}: a file, not a directory")
        self.display_path, self.path = path, path.resolve()
        self.manifest = OutputManifest(path)

    def is_output(self, input_file: InputFile) -> bool:
        """Return whether a batch wrote `input_file` to this directory."""
        return input_file.path in self.manifest

    def prepare(self) -> None:  # noqa: B027
        """Write the initial files, once the batch has passed all validation."""

    @abstractmethod
    def reserve_targets(self, input_file: InputFile, inputs: InputSet) -> Targets:
        """Return the files that a worker must write for `input_file`."""

    @abstractmethod
    def commit_outputs(self, item: WorkItem, inputs: InputSet) -> dict[str, Path]:
        """Move the outputs of a processed item to their final paths, and return those by type."""

    def register_resumed(self, result: Result) -> None:  # noqa: B027
        """Take account of a result that was restored from the checkpoint."""

    def finalize(self) -> None:  # noqa: B027
        """Write the files that describe the whole directory, also after an interruption."""

    def close(self) -> None:
        """Delete the temporary files, and release the lock."""
        shutil.rmtree(self.path / _TEMP_DIRECTORY, ignore_errors=True)
        self.manifest.close()

    def _make_target(self, path: Path) -> OutputTarget:
        return OutputTarget(path, self.path / _TEMP_DIRECTORY / f"{uuid.uuid4().hex}{path.suffix}")


class ResultsDirectory(OutputDirectory):
    """Holds the files of `templates` for each input, under the input's stem if that is free.

    Edits are checked again in `commit_outputs`, so a file that is edited while its image is being
    processed is safe too.
    """

    def __init__(self, path: Path, templates: PathTemplates, label_type: str | None = None) -> None:
        super().__init__(path)
        self._templates, self.input_types, self.label_type = templates, templates.keys(), label_type
        self.manifest.release_unused_claims()

    def reserve_targets(self, input_file: InputFile, inputs: InputSet) -> Targets:
        """Claim the input's earlier stem, or else the first for which all paths are available."""
        owner, label_type = self._resolve_owner(input_file, inputs), self.label_type
        earlier_stems = filter(None, [self.manifest.get_stem(owner)])
        for stem in chain(
            earlier_stems, _generate_stems(input_file, input_file.relative_path.parent)
        ):
            paths = self._format_paths(stem, input_file)
            claims = list(paths.values())
            if label_type:
                if (
                    self._is_at_copy_path(paths, input_file)
                    and paths[label_type] not in self.manifest
                ):
                    # Under another stem, the new labels would compete with the user's.
                    self._validate_unedited(input_file, paths[label_type])
                # Labels are paired with their image by stem, so a stack claims an image's path too.
                claims.append(self.path / self._templates["image"][label_type].format(name=stem))
            if all(self.manifest.is_available(path, owner) for path in claims):
                break
        if label_type:
            self._validate_unedited(input_file, paths[label_type])  # early, to skip the prediction
        self.manifest.claim_paths(claims, owner, stem)
        return {output_type: self._make_target(path) for output_type, path in paths.items()}

    def commit_outputs(self, item: WorkItem, inputs: InputSet) -> dict[str, Path]:
        """Replace the item's outputs, or raise `DataError` if any of them was edited."""
        output_types = self._templates[item.input_file.input_type]
        targets = {key: item.targets[key] for key in output_types if key in item.output_digests}
        for target in targets.values():
            self._validate_unedited(item.input_file, target.path)
        if not self.is_output(item.input_file):
            self.manifest.record_input(item.input_file, item.input_digest)
        digests = {target.path: item.output_digests[key] for key, target in targets.items()}
        with self.manifest.record_replacement(digests):
            for target in targets.values():
                move_file(target.temp_path, target.path)
        if IMAGE_COPY in targets:
            self._copy_sidecars(item.input_file.path, targets[IMAGE_COPY].path)
        return {output_type: target.path for output_type, target in targets.items()}

    def _copy_sidecars(self, source: Path, copy: Path) -> None:
        """Copy the georeference and nodata files of `source`, except over a user's own."""
        manifest, owner = self.manifest, self.manifest.get_owner(copy)
        for sidecar, path in list_sidecar_copies(source, copy):
            if owner and manifest.is_available(path, owner) and not manifest.is_edited(path):
                manifest.claim_paths([path], owner)
                with manifest.record_replacement({path: compute_file_digest(sidecar)}):
                    copy_file(sidecar, path)

    def _resolve_owner(self, input_file: InputFile, inputs: InputSet) -> bytes:
        """Return the manifest key of an image, which is the same by whichever path it is passed."""
        manifest, owner = self.manifest, os.fsencode(input_file.path)
        original = manifest.get_owner(input_file.path)
        stem = manifest.get_stem(original) if original else None
        if (
            original
            and stem
            and self._is_at_copy_path(self._format_paths(stem, input_file), input_file)
        ):
            return original  # the input is this directory's copy of that image
        if not manifest.get_paths(owner) and (
            previous := manifest.find_moved_input(input_file, inputs)
        ):
            manifest.transfer_outputs(previous, os.fsencode(previous.path), input_file, owner)
        return owner

    def _format_paths(self, stem: Path, input_file: InputFile) -> dict[str, Path]:
        """Return the output paths by type, without the copy if the input already lies there."""
        path = input_file.path
        return {
            output_type: self.path / template.format(name=stem, suffix=get_copy_suffix(path))
            for output_type, template in self._templates[input_file.input_type].items()
            if output_type != IMAGE_COPY
            or self.path / template.format(name=stem, suffix=path.suffix) != path
        }

    def _is_at_copy_path(self, paths: dict[str, Path], input_file: InputFile) -> bool:
        return len(paths) < len(self._templates[input_file.input_type])

    def _validate_unedited(self, input_file: InputFile, path: Path) -> None:
        if self.manifest.is_edited(path):
            output = self.display_path / path.relative_to(self.path)
            raise DataError(
                f"{input_file.display_path}: {output} was edited; delete it to have it replaced"
            )


class SortedDirectory(OutputDirectory):
    """Copies of the inputs in a subdirectory per class, and one for unknown.

    A copy that a user has moved, renamed or edited stays as it is. The subdirectories are flat,
    since `train` would read nested ones as views.
    """

    input_types = ("image", "plane")

    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        super().__init__(path)
        self._subdirectories = make_class_directory_names(classes)
        self._has_untracked_index = False

    def is_output(self, input_file: InputFile) -> bool:
        """Return whether `input_file` is a copy, including one that a user has moved."""
        if self.path not in input_file.path.parents:
            return False
        if super().is_output(input_file):
            return True
        is_new = not (input_file.error or self._is_recorded_input(input_file.path))
        return is_new and any(map(self._is_copy_missing, self.manifest.find_duplicates(input_file)))

    def reserve_targets(self, input_file: InputFile, inputs: InputSet) -> Targets:
        """Request a temporary copy of a plane. An image is copied from its own file."""
        is_plane = input_file.input_type == "plane"
        return {IMAGE_COPY: self._make_target(input_file.path)} if is_plane else {}

    def commit_outputs(self, item: WorkItem, inputs: InputSet) -> dict[str, Path]:
        """Copy the item into the subdirectory of its label, or move its earlier copy there."""
        input_file = item.input_file
        if input_file.input_type == "image":
            return self._sort_file(item, input_file, input_file.path, inputs)
        temp_path = item.targets[IMAGE_COPY].temp_path
        signature = f"{temp_path.stat().st_size}:{input_file.stat_signature}"
        try:
            plane = replace(input_file, stat_signature=signature)
            return self._sort_file(item, plane, temp_path, inputs)
        finally:
            temp_path.unlink()

    def _sort_file(
        self, item: WorkItem, input_file: InputFile, content_path: Path, inputs: InputSet
    ) -> dict[str, Path]:
        assert item.result
        manifest, digest, owner = self.manifest, item.input_digest, _make_copy_owner(input_file)
        directory = self.path / self._subdirectories[item.result.rows[0]["label"]]
        if input_file.path.parent == directory:
            return {}
        recorded_paths = manifest.get_paths(owner)
        if not recorded_paths and (previous := manifest.find_moved_input(input_file, inputs)):
            manifest.transfer_outputs(previous, _make_copy_owner(previous), input_file, owner)
            recorded_paths = manifest.get_paths(owner)
        manifest.record_input(input_file, digest)
        copy = next((path for path in recorded_paths if path.is_file()), None)
        if copy and (copy.parent == directory or compute_file_digest(copy) != digest):
            return {"copy": copy}  # already sorted, or edited
        if not copy and (
            path := self._find_manual_copy(input_file, digest, recorded_paths, inputs)
        ):
            return {"copy": path}
        suffix = input_file.path.suffix
        paths = (directory / f"{stem}{suffix}" for stem in _generate_stems(input_file, Path()))
        target = next(
            p for p in paths if manifest.is_available(p, owner) and not os.path.lexists(p)
        )
        manifest.claim_paths([target], owner)
        if copy:
            move_file(copy, target)  # an earlier run predicted another class
        else:
            copy_file(content_path, target)
        for sidecar, path in list_sidecar_copies(content_path, target):
            if not os.path.lexists(path):
                copy_file(sidecar, path)
        for path in set(recorded_paths) - {target}:
            manifest.remove_path(path)
        return {"copy": target}

    def _is_copy_missing(self, input_file: InputFile) -> bool:
        paths = self.manifest.get_paths(_make_copy_owner(input_file))
        return bool(paths) and not any(map(os.path.exists, paths))

    def _is_recorded_input(self, path: Path) -> bool:
        return self.manifest.get_stat_signature(path) is not None

    def _find_manual_copy(
        self, input_file: InputFile, digest: str, missing_paths: list[Path], inputs: InputSet
    ) -> Path | None:
        """Return where a user put the image, or moved its copy from one of `missing_paths`."""
        self._index_untracked_files()
        size = input_file.size_bytes
        if not missing_paths:
            name = os.fsencode(input_file.path.name)
            paths = self._find_untracked("name = ? AND size = ?", name, size)
            return next(
                (p for p in paths if not inputs.may_contain(p) and _has_digest(p, digest)), None
            )
        for path in self._find_untracked("size = ? AND digest IS NULL", size):
            statement = "UPDATE untracked SET digest = ? WHERE path = ?"
            self.manifest.execute(statement, compute_file_digest(path), os.fsencode(path))
        copy_name = missing_paths[0].name
        same_content = self._find_untracked("size = ? AND digest = ?", size, digest)
        # The copy may have replaced a tracked file of the same name in another class.
        in_other_classes = (self.path / d / copy_name for d in self._subdirectories.values())
        # A copy that was moved and edited is recognized only by its name.
        same_name = self._find_untracked("name = ?", os.fsencode(copy_name))
        edited = (p for p in same_name if not (inputs.may_contain(p) or self._matches_any_input(p)))
        candidates = same_content, (p for p in in_other_classes if _has_digest(p, digest)), edited
        return next(chain(*candidates), None)

    def _matches_any_input(self, path: Path) -> bool:
        return any(self.manifest.find_duplicates(InputFile.from_stat(str(path), path)))

    def _index_untracked_files(self) -> None:
        if self._has_untracked_index:
            return
        self._has_untracked_index = True
        self.manifest.connection.executescript(_UNTRACKED_SCHEMA)
        with self.manifest.transaction():
            for path in find_images(self.path, lambda error: None):
                if path not in self.manifest and path.is_file():
                    values = os.fsencode(path), os.fsencode(path.name), path.stat().st_size
                    self.manifest.execute("INSERT INTO untracked VALUES (?, ?, ?, NULL)", *values)

    def _find_untracked(self, condition: str, *parameters: object) -> Iterator[Path]:
        rows = self.manifest.execute(f"SELECT path FROM untracked WHERE {condition}", *parameters)
        paths = (Path(os.fsdecode(path)) for (path,) in rows.fetchall())
        return (path for path in paths if not self._is_recorded_input(path) and path.is_file())


def move_file(source: Path, target: Path) -> None:
    """Move a file, creating the target's directory and crossing file systems if needed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # a subdirectory may be a link to another disk
            raise OSError(error.errno, error.strerror, str(target)) from error
        copy_file(source, target)
        source.unlink()


def _generate_stems(input_file: InputFile, directory: Path) -> Iterator[Path]:
    """Yield the input's stem, then variants that resolve name collisions without a long search."""
    stem = truncate_stem(input_file.path.stem)
    yield directory / stem
    if parent := input_file.path.parent.name.lstrip("."):
        yield directory / truncate_stem(f"{stem}-{parent}")
    for seed in count():
        yield directory / f"{stem}-{xxhash.xxh32_hexdigest(_make_copy_owner(input_file), seed)}"


def _make_copy_owner(input_file: InputFile) -> bytes:
    """Key by path and stat signature: cameras reuse names, and an old copy may be the last one."""
    return os.fsencode(f"{input_file.path}:{input_file.stat_signature}")


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and compute_file_digest(path) == digest
