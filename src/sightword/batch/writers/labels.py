"""Outputs that `train` reads back as labels, and the checks that keep them out of datasets.

Inside a dataset, such outputs would be read instead of the dataset's own labels.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from sightword.batch.inputs import InputSet, compute_file_digest
from sightword.batch.output_manifest import NO_OWNER
from sightword.batch.results import Result, WorkItem
from sightword.batch.writers.directories import (
    OutputDirectory,
    PathTemplates,
    ResultsDirectory,
    move_file,
)
from sightword.datasets.documents import start_csv
from sightword.datasets.export.masks import MaskPalette, PaletteEntry
from sightword.datasets.file_names import (
    OUTPUT_MANIFEST_FILENAME,
    is_image_directory,
    is_label_directory,
    parse_split_name,
    strip_mask_suffix,
)
from sightword.datasets.formats.object_table import (
    OBJECT_COLUMNS,
    OBJECT_TABLE_FILENAME,
    build_object_rows,
    format_image_link,
)
from sightword.datasets.label_map import (
    CLASS_LIST_FILENAMES,
    CLASS_TABLE_FILENAMES,
    LABEL_MAP_FILENAME,
    LabelMap,
    read_label_map,
)
from sightword.images import Picture, is_image_name, is_system_file_name
from sightword.runtime.errors import DataError, ImageError, UsageError
from sightword.runtime.files import write_atomically

type _Signatures = dict[str, re.Pattern[bytes]]  # by suffix, a pattern in a label file's head

INSTANCE_MASK = "objects"  # the output type, and the name of its dataset format

_OBJECTS_SCHEMA = "CREATE TABLE IF NOT EXISTS objects (name BLOB UNIQUE, photo BLOB, labels TEXT)"
_VOID_KEY = ""  # the manifest's name for unlabeled pixels; no class has it

_LABEL_SIGNATURES: _Signatures = {
    ".txt": re.compile(rb"\A\W*\d+(?:[ \t]+[01](?:\.\d+)?\b){4}"),  # YOLO
    ".xml": re.compile(rb"<annotation"),  # Pascal VOC and CVAT
}
_LABELME_SIGNATURE = re.compile(rb'"shapes"\s*:')
# LabelMe or COCO, except the COCO output of `detect`, which holds predictions and not labels.
_JSON_SIGNATURE = re.compile(
    rb'(?s)\A(?!{"info": {}, "categories": ).*"(?:shapes|images|annotations|licenses)"\s*:\s*\['
)
_SIGNATURE_BYTES = 1024  # the length of the head that is searched
_MAX_MASK_COLORS = 256  # an image with more colors is not a mask


class MaskDirectory(ResultsDirectory):
    """The output of `segment`. Classes keep their IDs across runs, and labelmap.txt keeps edits."""

    def __init__(self, path: Path, templates: PathTemplates) -> None:
        super().__init__(path, templates, "mask")
        self._label_map_path = self.path / LABEL_MAP_FILENAME

    def merge_palette(self, model_palette: MaskPalette) -> MaskPalette:
        """Return the directory's palette, extended by the model's classes. Call before `prepare`.

        Raises:
            UsageError: If the directory is a dataset, or its labelmap.txt is foreign or unusable.
        """
        path = self._label_map_path
        self._old_content = path.read_bytes() if path.exists() else None
        if self._old_content is None:
            marker_names = LABEL_MAP_FILENAME, *CLASS_LIST_FILENAMES, *CLASS_TABLE_FILENAMES
            validate_outside_dataset(self, marker_names)
        elif path not in self.manifest:
            raise UsageError(
                f"{self.display_path / path.name}: the file would be overwritten; "
                "choose another directory"
            )
        self._recorded = self._read_recorded_palette() or model_palette
        if self._old_content in (None, self._recorded.format_label_map().encode()):
            self._palette = self._recorded.extend(model_palette)
            self._new_content = self._palette.format_label_map().encode()
        else:
            self._apply_edits(read_label_map(path), model_palette)
        return self._palette

    def prepare(self) -> None:
        """Write labelmap.txt, and record the IDs and colors of new classes in the manifest."""
        self.manifest.claim_paths([self._label_map_path], NO_OWNER)
        if self._new_content != self._old_content:
            write_atomically(self._label_map_path, self._new_content)
        entries = self._palette.classes | self._recorded.classes | {_VOID_KEY: self._recorded.void}
        with self.manifest.transaction():
            for name, (class_id, color) in entries.items():
                statement = "INSERT OR IGNORE INTO codes VALUES (?, ?, ?)"
                self.manifest.execute(statement, name, class_id, bytes(color))

    def _read_recorded_palette(self) -> MaskPalette | None:
        rows = self.manifest.execute("SELECT name, number, colour FROM codes")
        if entries := {
            name: PaletteEntry(class_id, tuple(color)) for name, class_id, color in rows
        }:
            void = entries.pop(_VOID_KEY)
            return MaskPalette(entries, void)
        # A manifest in format 1 has only the names, in the order of their IDs.
        names = [n for (n,) in self.manifest.execute("SELECT name FROM classes ORDER BY rowid")]
        return MaskPalette.from_classes(names, {}, {}) if names else None

    def _apply_edits(self, label_map: LabelMap, model_palette: MaskPalette) -> None:
        """Map each class to its row in the edited labelmap.txt, and append rows for new classes."""
        void, recorded_classes = self._recorded.void, self._recorded.classes
        colors = {class_id: color for color, class_id in label_map.color_indices.items()}
        rows = [PaletteEntry(i, colors.get(i, void.color)) for i in range(len(label_map.names))]
        entries = {}
        for name, entry in (model_palette.classes | recorded_classes).items():
            class_id = self._find_class_id(name, label_map)
            if class_id is not None:
                entries[name] = PaletteEntry(class_id, colors.get(class_id, entry.color))
            elif name in model_palette.classes and (name in recorded_classes or not colors):
                raise self._make_edit_error(f"has no row for the class {name!r}")
        if void.class_id < len(rows) and label_map.names[void.class_id]:
            raise self._make_edit_error(f"assigns the void ID {void.class_id} to a class")
        self._palette = MaskPalette(entries, void).extend(model_palette, rows)
        self._new_content = self._old_content or b""
        if new_rows := self._palette.format_rows(len(rows)):
            self._new_content = self._new_content.rstrip(b"\r\n") + f"\n{new_rows}".encode()

    def _find_class_id(self, name: str, label_map: LabelMap) -> int | None:
        """Match by color first, as earlier masks are read, since the class may be renamed."""
        recorded = self._recorded.classes.get(name)
        if recorded and recorded.color in label_map.color_indices:
            return label_map.color_indices[recorded.color]
        if name in label_map.names:
            return label_map.names.index(name)
        if recorded and recorded.class_id < len(label_map.names):  # renamed and recolored
            is_new_name = label_map.names[recorded.class_id] not in (None, *self._recorded.classes)
            return recorded.class_id if is_new_name else None
        return None

    def _make_edit_error(self, problem: str) -> UsageError:
        path = self.display_path / LABEL_MAP_FILENAME
        return UsageError(f"{path}: the edited file {problem}; fix it, or choose another directory")


class InstanceMaskDirectory(ResultsDirectory):
    """The output of `detect --labels`: an instance mask per input, and one objects.csv.

    The manifest stores each mask's labels, so the table covers all runs, including killed ones.
    """

    def __init__(self, path: Path) -> None:
        files = {INSTANCE_MASK: "{name}.tif"}
        super().__init__(path, {"image": files, "stack": files, "video": files}, INSTANCE_MASK)
        self._table_path = self.path / OBJECT_TABLE_FILENAME
        self.manifest.execute(_OBJECTS_SCHEMA)

    def validate_contents(self) -> None:
        """Raise `UsageError` if objects.csv is a user's, or would shadow other labels."""
        if self.manifest.is_edited(self._table_path):
            raise UsageError(self._describe_table_conflict())
        # An objects.csv takes precedence over every other dataset format.
        signatures = _LABEL_SIGNATURES | {".json": _JSON_SIGNATURE}
        validate_outside_dataset(self, [LABEL_MAP_FILENAME], signatures)

    def commit_outputs(self, item: WorkItem, inputs: InputSet) -> dict[str, Path]:
        """Replace the item's instance mask, and record its labels."""
        paths = super().commit_outputs(item, inputs)
        if item.result:
            self._record_labels(paths[INSTANCE_MASK], item.result)
        return paths

    def register_resumed(self, result: Result) -> None:
        """Record the labels again, since the input image may have moved."""
        self._record_labels(Path(result.output_paths[INSTANCE_MASK]), result)

    def finalize(self) -> None:
        """Write objects.csv for all instance masks in the directory."""
        manifest = self.manifest
        if not manifest.fetch_value("SELECT 1 FROM objects"):
            return
        path, temp_path = self._make_target(self._table_path)
        temp_path.parent.mkdir(exist_ok=True)
        with temp_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            write_rows = start_csv(file, OBJECT_COLUMNS)
            for name, link, labels in manifest.execute("SELECT * FROM objects ORDER BY name"):
                if (self.path / (mask_name := os.fsdecode(name))).exists():
                    write_rows(build_object_rows(mask_name, os.fsdecode(link), json.loads(labels)))
        if manifest.is_edited(path):
            raise DataError(self._describe_table_conflict())
        manifest.claim_paths([path], NO_OWNER)
        with manifest.record_replacement({path: compute_file_digest(temp_path)}):
            move_file(temp_path, path)

    def _record_labels(self, mask_path: Path, result: Result) -> None:
        name = os.fsencode(mask_path.relative_to(self.path).as_posix())
        link = os.fsencode(format_image_link(self.path, Path(result.path)))
        labels = json.dumps([row["label"] for row in result.rows])
        self.manifest.execute("REPLACE INTO objects VALUES (?, ?, ?)", name, link, labels)

    def _describe_table_conflict(self) -> str:
        problem = "was edited" if self._table_path in self.manifest else "would be overwritten"
        path = self.display_path / OBJECT_TABLE_FILENAME
        return f"{path}: the file {problem}; move it away, or choose another directory"


def validate_outside_dataset(
    directory: OutputDirectory,
    marker_names: Sequence[str],
    signatures: _Signatures = _LABEL_SIGNATURES,
) -> None:
    """Raise `UsageError` if `directory` is a dataset or one of its standard subdirectories.

    Args:
        directory: The output directory.
        marker_names: Lowercase file names whose presence marks a dataset.
        signatures: Patterns that identify label files, by suffix.
    """
    root, manifest = _find_dataset_root(directory.path), directory.manifest
    for path in _iter_dataset_files(root, directory.path):
        is_marker = path.name.lower() in marker_names
        if is_marker or (path not in manifest and _is_label_file(path, root, signatures)):
            raise _make_shadowing_error(path, directory.display_path)
    if manifest.has_results() or all(is_system_file_name(path.name) for path in root.iterdir()):
        return
    # Imported here, so that a new directory does not load the dataset readers.
    from sightword.datasets.format_detection import detect_format

    if detect_format(root) not in (None, directory.label_type, "masks"):  # masks were checked above
        subject = "the directory" if root == directory.path else "its parent directory"
        raise UsageError(
            f"{directory.display_path}: {subject} is a labeled dataset, and results in it would be "
            "read instead of its labels; choose another directory"
        )


def validate_coco_path(output: Path) -> None:
    """Raise `UsageError` if a new COCO file would shadow labels, except those of a batch."""
    directory = output.parent.resolve()
    if output.exists() or (directory / OUTPUT_MANIFEST_FILENAME).exists():
        return
    root = _find_dataset_root(directory)
    for path in _iter_dataset_files(root, directory):
        if _is_label_file(path, root, _LABEL_SIGNATURES | {".json": _LABELME_SIGNATURE}):
            raise _make_shadowing_error(path, output)


def _make_shadowing_error(label_path: Path, output: Path) -> UsageError:
    if Path.cwd() in label_path.parents:
        label_path = label_path.relative_to(Path.cwd())
    return UsageError(
        f"{label_path}: results in {output} would be read instead of these labels; "
        "choose another directory"
    )


def _find_dataset_root(directory: Path) -> Path:
    while _is_dataset_subdirectory(directory.name):
        directory = directory.parent
    return directory


def _is_dataset_subdirectory(name: str) -> bool:
    return is_image_directory(name) or is_label_directory(name) or bool(parse_split_name(name))


def _iter_dataset_files(directory: Path, output_directory: Path) -> Iterator[Path]:
    """Yield the files of `directory` and its dataset subdirectories, except other batches'."""
    try:
        paths = sorted(path for path in directory.iterdir() if not is_system_file_name(path.name))
    except OSError:
        return
    yield from (path for path in paths if path.is_file())
    for path in paths:
        is_in_dataset = _is_dataset_subdirectory(path.name) or is_label_directory(directory.name)
        if not (is_in_dataset and path.is_dir()):
            continue
        if path == output_directory or not (path / OUTPUT_MANIFEST_FILENAME).exists():
            yield from _iter_dataset_files(path, output_directory)


def _is_label_file(path: Path, root: Path, signatures: _Signatures) -> bool:
    try:
        if signature := signatures.get(path.suffix.lower()):
            with path.open("rb") as file:
                return bool(signature.search(file.read(_SIGNATURE_BYTES)))
        if not is_image_name(path.name):
            return False
        directory_names = path.parent.relative_to(root).parts
        if strip_mask_suffix(path.name) or any(map(is_label_directory, directory_names)):
            return bool(Image.fromarray(Picture(path).pixels()).getcolors(_MAX_MASK_COLORS))
    except OSError, ImageError:
        pass  # an unreadable file cannot be read as labels either
    return False
