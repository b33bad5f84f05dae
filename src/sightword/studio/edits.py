"""The edits of a project, and pure functions that apply one and return its inverse for undo.

An inverse edit holds the values that it expects to find. It is rejected if another tab has changed
them, or if the image was resized, so that an undo never reverts more than its own edit.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field
from xxhash import xxh3_64_hexdigest, xxh32_hexdigest

from sightword import ClassView
from sightword.datasets import normalize_class_name
from sightword.datasets.project.annotations import shape_to_region
from sightword.datasets.project.schema import (
    MAX_NAME_LENGTH,
    ClassDefinition,
    HexColor,
    Id,
    LabelFile,
    Manifest,
    Mark,
    Name,
    PixelCoordinate,
    Record,
    View,
)
from sightword.images.color import get_class_color
from sightword.images.geometry import Size
from sightword.methods import get_method_settings
from sightword.methods.settings import resolve_settings
from sightword.runtime.errors import UsageError
from sightword.studio.geometry import DrawnShape, to_stored_shape

# The editable attributes of a class or view, and their JSON keys.
_ENTRY_JSON_KEYS = {"name": "name", "color": "colour", "deleted": "deleted"}

_ImageSize = tuple[PixelCoordinate, PixelCoordinate]


class DrawnMark(Mark):
    """A mark in a request, whose shape may also be a lasso."""

    shape: DrawnShape  # type: ignore[assignment]


class MarksEdit(Record):
    """Upserts and removes marks by id. Other marks are untouched, so edits from two tabs merge."""

    op: Literal["marks"] = "marks"
    image: str
    put: list[DrawnMark] = Field(default_factory=list)
    remove: list[Id] = Field(default_factory=list)
    is_fully_annotated: Annotated[bool | None, Field(alias="complete")] = None
    is_confirmed: Annotated[bool, Field(alias="confirmed")] = (
        True  # False restores an import's flag
    )
    size: _ImageSize | None = None  # of the image, when the edit was made
    # Set only in an inverse edit: the image's size when `put` was drawn, and the digest that each
    # mark must have (None if it must not exist).
    annotated_size: Annotated[_ImageSize | None, Field(alias="labelled_size")] = None
    expected_digests: Annotated[dict[Id, str | None] | None, Field(alias="expect")] = None


class _EntryEdit(Record):
    """Updates a class or view, or creates it if `id` is new. A None field is left unchanged."""

    id: Id
    name: Name | None = None
    deleted: bool | None = None
    # Set only in an inverse edit: the values that the entry must have, by JSON key, and the number
    # of marks that deleting it may affect.
    expected_values: Annotated[
        dict[Literal["name", "colour", "deleted"], Any], Field(alias="expect")
    ] = Field(default_factory=dict)
    max_mark_count: Annotated[int | None, Field(alias="most_labels")] = None


class ClassEdit(_EntryEdit):
    """Creates, renames, recolors, deletes or restores a class."""

    op: Literal["class"] = "class"
    color: Annotated[HexColor | None, Field(alias="colour")] = None


class ViewEdit(_EntryEdit):
    """Creates, renames, deletes or restores a view of the class `class_id`."""

    op: Literal["view"] = "view"
    class_id: Id


class MethodEdit(Record):
    """Sets the project's method (None for the default) and its settings."""

    op: Literal["method"] = "method"
    method: str | None
    settings: dict[str, Any] = Field(default_factory=dict)


class BaseModelEdit(Record):
    """Sets or clears the path of the model on which the project builds."""

    op: Literal["base"] = "base"
    model: str | None


ManifestEdit = ClassEdit | ViewEdit | MethodEdit | BaseModelEdit
Edit = Annotated[MarksEdit | ManifestEdit, Field(discriminator="op")]


def apply_marks_edit(
    edit: MarksEdit, label_file: LabelFile | None, manifest: Manifest, image_size: Size
) -> tuple[LabelFile, MarksEdit]:
    """Return the edited `label_file` and the inverse edit; raise UsageError on a conflict."""
    label_file = label_file or LabelFile(size=image_size)
    old_marks = {mark.id: mark for mark in label_file.marks}
    if edit.size not in (None, image_size):
        raise UsageError(f"{edit.image} has been resized since")
    for mark_id, digest in (edit.expected_digests or {}).items():
        if _compute_mark_digest(old_marks.get(mark_id)) != digest:
            raise UsageError(f"that label in {edit.image} has been changed since")
    removed_ids, drawn_size = set(edit.remove), edit.annotated_size or image_size
    marks = {mark_id: mark for mark_id, mark in old_marks.items() if mark_id not in removed_ids}
    if marks and label_file.size != drawn_size and (edit.put or edit.is_fully_annotated):
        raise UsageError(f"{edit.image}: its size has changed; clear its old labels first")
    max_order = max([0, *(mark.order for mark in label_file.marks)])
    for order, drawn in enumerate(edit.put, max_order + 1):
        shape = to_stored_shape(drawn.shape, drawn_size)
        mark = Mark.model_validate(dict(drawn) | {"shape": shape, "order": drawn.order or order})
        is_eraser = mark.is_semantic_mask and mark.class_id is None
        if edit.expected_digests is None and not is_eraser and not manifest.get_class_view(mark):
            raise UsageError("that class has been deleted")
        shape_to_region(shape, drawn_size)  # raises RegionError if the shape covers no pixel
        marks[mark.id] = mark
    changed_ids = dict.fromkeys([*edit.remove, *(mark.id for mark in edit.put)])
    sets_flag = edit.is_fully_annotated is not None
    inverse = MarksEdit(
        image=edit.image,
        put=[DrawnMark(**dict(old_marks[key])) for key in changed_ids if key in old_marks],
        remove=[key for key in changed_ids if key not in old_marks],
        is_fully_annotated=label_file.is_fully_annotated if sets_flag else None,
        is_confirmed=label_file.is_confirmed,
        size=image_size,
        annotated_size=label_file.size,
        expected_digests={key: _compute_mark_digest(marks.get(key)) for key in changed_ids},
    )
    flags = edit if sets_flag else label_file
    return LabelFile(
        size=drawn_size if edit.put or not marks else label_file.size,
        is_fully_annotated=bool(flags.is_fully_annotated),
        is_confirmed=bool(flags.is_fully_annotated and flags.is_confirmed and label_file.imported),
        imported=label_file.imported,
        marks=sorted(marks.values(), key=lambda mark: mark.order),
    ), inverse


def _compute_mark_digest(mark: Mark | None) -> str | None:
    return xxh3_64_hexdigest(mark.model_dump_json().encode()) if mark else None


def apply_manifest_edit(
    edit: ManifestEdit, manifest: Manifest, mark_counts: Counter[str | None] | None = None
) -> tuple[Manifest, ManifestEdit]:
    """Return the edited `manifest` and the inverse edit. `mark_counts` is by class or view id."""
    if isinstance(edit, BaseModelEdit):
        inverse: ManifestEdit = BaseModelEdit(model=manifest.model)
        return manifest.model_copy(update={"model": edit.model}), inverse
    if isinstance(edit, MethodEdit):
        if edit.method is not None:
            resolve_settings(edit.method, get_method_settings(edit.method), edit.settings)
        inverse = MethodEdit(method=manifest.method, settings=manifest.settings)
        return manifest.model_copy(update=edit.model_dump(exclude={"op"})), inverse
    mark_count = mark_counts[edit.id] if mark_counts else 0
    if isinstance(edit, ClassEdit):
        if edit.name:
            if (name := normalize_class_name(edit.name)) is None:
                raise UsageError(f"“{edit.name}” means pixels without a label; choose another name")
            edit = edit.model_copy(update={"name": name})
        color = find_unused_color(manifest.classes)
        default_class = ClassDefinition(id=edit.id, name=edit.name or "?", color=color)
        classes, inverse_fields = _upsert_entry(manifest.classes, default_class, edit, mark_count)
        inverse = ClassEdit(id=edit.id, **inverse_fields)
    else:
        parent = next((entry for entry in manifest.classes if entry.id == edit.class_id), None)
        if parent is None:
            raise UsageError(f"class_id must be a class of the project, got {edit.class_id!r}")
        default_view = View(id=edit.id, name=edit.name or "?")
        views, inverse_fields = _upsert_entry(parent.views, default_view, edit, mark_count)
        new_parent = parent.model_copy(update={"views": views})
        classes = [new_parent if entry is parent else entry for entry in manifest.classes]
        inverse = ViewEdit(class_id=parent.id, id=edit.id, **inverse_fields)
    return manifest.model_copy(update={"classes": classes}), inverse


def find_unused_color(classes: list[ClassDefinition]) -> str:
    """Return the first palette color, as "#rrggbb", that no undeleted class has."""
    used = {entry.color.lower() for entry in classes if not entry.deleted}
    colors = (f"#{bytes(get_class_color(index)).hex()}" for index in range(len(used) + 1))
    return next(color for color in colors if color not in used)


def _upsert_entry[Entry: (ClassDefinition, View)](
    entries: list[Entry], default: Entry, edit: _EntryEdit, mark_count: int
) -> tuple[list[Entry], dict[str, Any]]:
    """Apply `edit` to its entry, or to `default` if new. Also return the inverse edit's fields."""
    by_id = {entry.id: entry for entry in entries}
    changes = edit.model_dump(include=set(_ENTRY_JSON_KEYS), exclude_none=True, by_alias=False)
    if edit.id not in by_id and "name" not in changes:
        raise UsageError(f"a new class or view needs a name, got none for id {edit.id!r}")
    old = by_id.get(edit.id, default)
    if any(old.model_dump().get(key) != value for key, value in edit.expected_values.items()):
        raise UsageError(f"“{old.name}” has been changed since")
    if edit.deleted and edit.max_mark_count is not None and mark_count > edit.max_mark_count:
        raise UsageError(f"“{old.name}” has been given labels since; use its bin to delete them")
    used_names = {entry.name for entry in entries if not entry.deleted and entry.id != edit.id}
    if old.deleted and edit.deleted is False and old.name in used_names and not edit.name:
        numbered = (f"{old.name[: MAX_NAME_LENGTH - 10]} ({number})" for number in count(2))
        changes["name"] = next(name for name in numbered if name not in used_names)
    inverse = {key: getattr(old, key) for key in changes} if edit.id in by_id else {"deleted": True}
    new = by_id[edit.id] = old.model_copy(update=changes)
    if not new.deleted and new.name in used_names:
        raise UsageError(f"the name “{new.name}” is taken")
    expected = {_ENTRY_JSON_KEYS[key]: getattr(new, key) for key in inverse}
    inverse |= {"expected_values": expected, "max_mark_count": mark_count}
    return list(by_id.values()), inverse


def index_class_ids(manifest: Manifest) -> dict[ClassView, tuple[str, str | None]]:
    """Map each undeleted (class name, view name) to its (class id, view id)."""
    ids: dict[ClassView, tuple[str, str | None]] = {}
    for entry in manifest.classes:
        if not entry.deleted:
            ids[entry.name, None] = entry.id, None
            views = (view for view in entry.views if not view.deleted)
            ids |= {(entry.name, view.name): (entry.id, view.id) for view in views}
    return ids


def add_class_views(manifest: Manifest, class_views: Iterable[ClassView]) -> Manifest:
    """Add the missing `class_views`. Their ids are hashes of the names, equal in every process."""
    ids = index_class_ids(manifest)
    for label, view in class_views:
        if (label, None) not in ids:
            class_edit = ClassEdit(id=_derive_unused_id(label, manifest), name=label)
            manifest = apply_manifest_edit(class_edit, manifest)[0]
            ids[label, None] = class_edit.id, None
        if (label, view) not in ids:
            view_id = _derive_unused_id(f"{label}/{view}", manifest)
            view_edit = ViewEdit(class_id=ids[label, None][0], id=view_id, name=view)
            manifest = apply_manifest_edit(view_edit, manifest)[0]
            ids[label, view] = view_edit.class_id, view_id
    return manifest


def _derive_unused_id(name: str, manifest: Manifest) -> str:
    used_ids = {entry.id for entry in manifest.classes}
    used_ids |= {view.id for entry in manifest.classes for view in entry.views}
    digest = xxh32_hexdigest(name.encode())
    return _derive_unused_id(digest, manifest) if digest in used_ids else digest
