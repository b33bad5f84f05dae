"""Finding the labels that a project directory holds in another format, and importing them.

An import is atomic. An imported mark's id is a hash of its content, and each label file records the
ids that it has received. A repeated import therefore adds only new marks and reverts no correction.
"""

import math
import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from sightword import ClassView
from sightword.datasets import (
    Dataset,
    Sample,
    WholeImageAnnotator,
    compute_glyph_key,
    is_mask_file,
    read_labeled_path,
)
from sightword.datasets.project import (
    LABELS_DIRECTORY,
    PROJECT_FILENAME,
    format_image_name,
    parse_image_name,
)
from sightword.datasets.project.annotations import region_to_shape, shape_to_region
from sightword.datasets.project.schema import (
    FULLY_ANNOTATED_ID,
    IMPORTED_ID_PREFIX,
    LabelFile,
    Manifest,
    Mark,
    WholeImage,
)
from sightword.images import PlaneRef, is_image_name
from sightword.images.geometry import Region, Size, compute_region_iou
from sightword.images.io.files import walk_files
from sightword.runtime.errors import DataError, SightwordError
from sightword.runtime.progress import suppress_thread_logging, track_progress
from sightword.studio.edits import add_class_views, index_class_ids
from sightword.studio.workspace import Workspace

# The IoU from which an imported mark duplicates one of the user's marks.
_SAME_CLASS_DUPLICATE_IOU = 0.5
_OTHER_CLASS_DUPLICATE_IOU = 0.8
_DUPLICATE_POINT_DISTANCE_PIXELS = 5  # the scatter of two clicks on the center of one object

_YEAR = r"(19|20)\d\d"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_DIRECTORY_PATTERN = re.compile(
    rf"({_YEAR}(\d\d){{0,2}}|\d\d?[-_.]\d\d?[-_.]\d\d(\d\d)?)(?!\d).*"
    rf"|(\d\d?\W*)?{_MONTH}[\W_]*(\d\d?\W+)?{_YEAR}"
    r"|dcim|\d{3}(?-i:[A-Z_][A-Z_0-9]{4})",  # camera directories, such as 100CANON
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ExternalLabels:
    """The labels in another format. If both fields are None, the directory holds none."""

    dataset: Dataset | None = None
    error: str | None = None  # why a label file cannot be read

    @property
    def class_directories(self) -> list[str]:
        """The subdirectory names that an import would turn into classes."""
        if not self.dataset or self.dataset.dataset_format != "crops":
            return []
        annotators = (sample.annotate for sample in self.dataset.samples)
        return sorted({item.label for item in annotators if isinstance(item, WholeImageAnnotator)})

    @property
    def has_date_directories(self) -> bool:
        """Whether more than half of `class_directories` look like dates rather than classes."""
        names = self.class_directories
        return 2 * sum(bool(_DATE_DIRECTORY_PATTERN.fullmatch(name)) for name in names) > len(names)


def find_external_labels(workspace: Workspace) -> ExternalLabels:
    """Read the project directory as a dataset of another format, keeping its listed images."""
    root = workspace.store.root
    try:
        with suppress_thread_logging():
            dataset = read_labeled_path(root)
    except (SightwordError, OSError) as error:
        # A directory of unlabeled images raises too, but with a message that names no label file.
        all_parts = walk_files(root, lambda _: None)
        files = ("/".join(parts) for parts in all_parts if parts[0] != LABELS_DIRECTORY)
        label_files = (name for name in files if not is_image_name(name) or is_mask_file(name))
        message = str(error).replace(os.sep, "/")
        names_label_file = any(name in message for name in label_files if name != PROJECT_FILENAME)
        return ExternalLabels(error=str(error) if names_label_file else None)
    project_files = set(workspace.list_images())
    samples = [
        sample
        for sample in dataset.samples
        if parse_image_name(_get_image_name(workspace, sample))[0] in project_files
    ]
    skipped = [line for line in dataset.skipped if PROJECT_FILENAME not in line]
    if unlisted_count := len(dataset.samples) - len(samples):
        skipped.append(f"{unlisted_count:,} labelled images are not among the project's photos")
    return ExternalLabels(replace(dataset, samples=samples, skipped=skipped) if samples else None)


def _get_image_name(workspace: Workspace, sample: Sample) -> str:
    """Return the project's name for the sample's image, or "" if that is not a file."""
    source = sample.image
    file, plane_index = (source.file, source.index) if isinstance(source, PlaneRef) else (source, 0)
    if not isinstance(file, str | os.PathLike):
        return ""
    relative_path = Path(os.path.relpath(file, workspace.store.root)).as_posix()
    return format_image_name(relative_path, plane_index)


@dataclass
class _SourceLabels:
    """One image's external labels: (class view, mark without class ids) by mark id."""

    image_size: Size
    is_fully_annotated: bool = False
    is_completeness_explicit: bool = False
    marks: dict[str, tuple[ClassView, Mark]] = field(default_factory=dict)


@dataclass
class ImportPlan:
    """The changes that an import makes."""

    manifest: Manifest
    skipped: list[str]
    label_files: dict[str, LabelFile] = field(default_factory=dict)  # changed ones, by image name
    changed_image_count: int = 0  # excluding those in which only `LabelFile.imported` changes
    added_counts: Counter[str] = field(default_factory=Counter)  # by class name
    outdated_count: int = 0  # marks imported earlier, never edited, and no longer in the source
    duplicate_count: int = 0  # marks omitted because the user has annotated the same object


def plan_import(workspace: Workspace, dataset: Dataset) -> ImportPlan:
    """Return what `import_labels` would change, without writing anything."""
    return _build_plan(workspace, *_read_sources(workspace, dataset))


def import_labels(workspace: Workspace, dataset: Dataset) -> ImportPlan:
    """Merge the labels of `dataset` into the project in one transaction, and return the changes."""
    sources, skipped = _read_sources(workspace, dataset)  # slow, so edits are not locked out yet
    with workspace.lock():
        plan = _build_plan(workspace, sources, skipped)
        manifest = plan.manifest.model_copy(update={"imported": True})
        workspace.store.save_transaction(manifest, plan.label_files)
        workspace.refresh()
    return plan


def _read_sources(
    workspace: Workspace, dataset: Dataset
) -> tuple[dict[str, _SourceLabels], list[str]]:
    """Return the labels of `dataset` by image name, and a message for each skipped item."""
    sources: dict[str, _SourceLabels] = {}
    skipped, supports_views = list(dataset.skipped), workspace.snapshot.supports_views
    classes = workspace.snapshot.manifest.classes
    spellings = {
        compute_glyph_key(entry.name): entry.name for entry in classes if not entry.deleted
    }
    for sample in track_progress(dataset.samples, "Reading labels", len(dataset.samples)):
        try:
            image, annotations = sample.open()
        except (SightwordError, OSError) as error:
            skipped.append(str(error))
            continue
        source = sources.setdefault(_get_image_name(workspace, sample), _SourceLabels(image.size))
        source.is_fully_annotated |= sample.is_fully_annotated
        source.is_completeness_explicit |= (
            sample.is_fully_annotated and sample.is_completeness_explicit
        )
        for annotation in annotations:
            mark = Mark(
                id=IMPORTED_ID_PREFIX,
                shape=WholeImage() if sample.is_crop else region_to_shape(annotation.region),
                is_semantic_mask=annotation.is_semantic_mask,
                is_crowd=annotation.is_crowd,
            )
            label = spellings.get(compute_glyph_key(annotation.label), annotation.label)
            class_view = label, annotation.view if supports_views else None
            source.marks[_compute_mark_id(class_view, mark)] = class_view, mark
    return sources, skipped


def _compute_mark_id(class_view: ClassView | None, mark: Mark) -> str:
    content = mark.model_dump_json(include={"shape", "is_semantic_mask", "is_crowd"})
    return IMPORTED_ID_PREFIX + xxh3_64_hexdigest((repr(class_view) + content).encode())


def _build_plan(
    workspace: Workspace, sources: dict[str, _SourceLabels], skipped: list[str]
) -> ImportPlan:
    plan = ImportPlan(workspace.read_manifest(), skipped)
    for name, source in track_progress(sources.items(), "Comparing labels", len(sources)):
        try:
            old = workspace.store.read_labels(name) or LabelFile(size=source.image_size)
            if old.marks and old.size != source.image_size:
                raise DataError(f"{name}: its size has changed; clear its old labels first")
            if (new := _merge_labels(old, source, plan)) != old:
                plan.label_files[name] = new
                plan.changed_image_count += (
                    new.marks != old.marks or new.is_fully_annotated != old.is_fully_annotated
                )
        except (SightwordError, OSError) as error:
            skipped.append(str(error))
    return plan


def _merge_labels(old: LabelFile, source: _SourceLabels, plan: ImportPlan) -> LabelFile:
    """Return `old` merged with `source`, and update the manifest and the counts of `plan`."""
    manifest, imported_ids = plan.manifest, set(old.imported)
    class_ids = {None, *(entry.id for entry in manifest.classes)}

    def is_outdated(mark: Mark) -> bool:
        is_removed = mark.id in imported_ids and mark.id not in source.marks
        return is_removed and mark.id == _compute_mark_id(manifest.get_class_view(mark), mark)

    # In format 1, a cancelled import could leave marks with an unknown class id.
    retained = [mark for mark in old.marks if mark.class_id in class_ids and not is_outdated(mark)]
    plan.outdated_count += sum(map(is_outdated, old.marks))
    candidates = {key: entry for key, entry in source.marks.items() if key not in imported_ids}
    user_marks = [
        (mark, class_view[0], shape_to_region(mark.shape, old.size))
        for mark in retained
        if candidates and mark.id not in source.marks
        if (class_view := manifest.get_class_view(mark))
    ]
    new = {
        key: entry
        for key, entry in candidates.items()
        if not _is_duplicate(*entry, user_marks, source.image_size)
    }
    plan.duplicate_count += len(candidates) - len(new)
    plan.added_counts.update(label for (label, _), _ in new.values())
    plan.manifest = add_class_views(manifest, (class_view for class_view, _ in new.values()))
    ids = index_class_ids(plan.manifest)
    # Imported marks get a lower order than the user's, whose paint must cover them.
    first_order = min([0, *(mark.order for mark in retained)]) - len(new) if retained else 1
    added = []
    for order, (mark_id, (class_view, mark)) in enumerate(new.items(), first_order):
        class_id, view_id = ids[class_view]
        fields = {"id": mark_id, "class_id": class_id, "view_id": view_id, "order": order}
        added.append(mark.model_copy(update=fields))
    sets_flag = source.is_fully_annotated and FULLY_ANNOTATED_ID not in imported_ids
    is_fully_annotated = old.is_fully_annotated or sets_flag
    is_explicit = old.is_completeness_explicit or source.is_completeness_explicit
    return LabelFile(
        size=source.image_size,
        is_fully_annotated=is_fully_annotated,
        is_confirmed=is_fully_annotated and is_explicit,
        imported=[*source.marks, *([FULLY_ANNOTATED_ID] if source.is_fully_annotated else [])],
        marks=added + retained,
    )


def _is_duplicate(
    class_view: ClassView, mark: Mark, user_marks: list[tuple[Mark, str, Region]], image_size: Size
) -> bool:
    """Return whether one of `user_marks` (mark, class name, region) annotates the same object."""
    if mark.is_semantic_mask or not user_marks:
        return any(user_mark.shape == mark.shape for user_mark, _, _ in user_marks)
    region = shape_to_region(mark.shape, image_size)
    return any(
        _is_same_object(region, user_region, is_same_class=label == class_view[0])
        for user_mark, label, user_region in user_marks
        if not user_mark.is_semantic_mask
    )


def _is_same_object(first: Region, second: Region, is_same_class: bool) -> bool:
    if first.is_point and second.is_point:
        return math.dist(first.box[:2], second.box[:2]) <= _DUPLICATE_POINT_DISTANCE_PIXELS
    iou = compute_region_iou(first, second)
    if first.is_point or second.is_point:
        return is_same_class and iou > 0  # the point lies inside the other region
    return iou >= (_SAME_CLASS_DUPLICATE_IOU if is_same_class else _OTHER_CLASS_DUPLICATE_IOU)
