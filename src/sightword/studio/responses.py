"""The JSON bodies that describe the project, an image and a training example to the page."""

import os
from typing import Any

from xxhash import xxh3_64_hexdigest

from sightword import TaughtExample
from sightword.datasets import BACKGROUND, is_normal_name
from sightword.datasets.project import PROJECT_IMAGE_SUFFIXES, parse_image_name
from sightword.datasets.project.schema import LabelFile
from sightword.images import Picture
from sightword.methods import METHODS
from sightword.runtime.errors import DataError, format_shell_command
from sightword.studio.background_training import TrainingResult
from sightword.studio.file_transfer import MAX_UPLOAD_BYTES
from sightword.studio.label_import import ExternalLabels
from sightword.studio.rendering import PREVIEW_SIDE_PIXELS, TILE_SIDE_PIXELS
from sightword.studio.session import StudioSession
from sightword.studio.workspace import Snapshot

Json = dict[str, Any]

# Fewer examples of a single class may be the start of a classification project instead.
_MIN_ANOMALY_PROJECT_EXAMPLES = 5
_MIN_COUNTING_PROJECT_OBJECTS = 3


def serialize_state(session: StudioSession) -> Json:
    """Return the project's classes, the model's status and the running jobs."""
    sequence = next(session.state_sequence)
    snapshot, root = session.workspace.snapshot, session.workspace.store.root
    result, base_model = session.trainer.latest, snapshot.base_model
    is_imported = snapshot.manifest.imported
    return {
        "session": session.id,
        "sequence": sequence,
        "version": snapshot.version,
        "revision": snapshot.revision,
        "lessons": snapshot.dataset_hash,
        "listing": session.image_list_version,
        "project": root.name,
        "folder": str(root),
        "base": snapshot.manifest.model,
        "base_is_lost": bool(snapshot.manifest.model and not base_model),
        "learns_views": snapshot.supports_views,
        "method": base_model.method if base_model else snapshot.method_config[0],
        "methods": [{"name": name, "summary": spec.summary} for name, spec in METHODS.items()],
        "classes": _serialize_classes(snapshot),
        "deleted": _serialize_deleted_classes(snapshot),
        "background": BACKGROUND,
        "labelled": len(snapshot.training_marks),
        "first_image": snapshot.max_marks_image,
        "skipped": [*snapshot.dataset.skipped, *result.sample_errors],
        "model": _serialize_model_status(result, snapshot),
        "detects": _rate_detection_use_case(snapshot),
        "detector": _serialize_detector(result, session.heads.detector.fitted_result),
        "inspects": _rate_anomaly_use_case(result),
        "onnx_obstacle": result.model and result.model.export_obstacle(),
        "tasks": session.jobs.to_json(),
        "offer": None if is_imported else _serialize_import_offer(session.external_labels),
        "commands": _build_cli_commands(session, snapshot),
        "upload_limit": MAX_UPLOAD_BYTES,
        "image_suffixes": sorted(PROJECT_IMAGE_SUFFIXES),
        "tile_side": TILE_SIDE_PIXELS,
    }


def serialize_image(session: StudioSession, name: str) -> Json:
    """Return an image's size, marks and planes; raise ImageError if it cannot be decoded."""
    snapshot = session.workspace.snapshot  # read first, so the labels are at least this version
    image, error_message = session.get_image(name), None
    session.get_preview(image, PREVIEW_SIDE_PIXELS)  # raises if the image cannot be displayed
    try:
        label_file = session.workspace.store.read_labels(name) or LabelFile(size=image.size)
    except DataError as error:
        label_file, error_message = LabelFile(size=image.size), str(error)
    wrong_size_marks = label_file.marks if label_file.size != image.size else []
    if wrong_size_marks:
        error_message = "Its labels were drawn when it was {} × {}. ".format(*label_file.size)
        error_message += "Put that image back, or clear them."
    return {
        "name": name,
        "size": image.size,
        "stamp": xxh3_64_hexdigest(os.fsencode(image.cache_key)),
        "version": snapshot.version,
        "complete": label_file.is_fully_annotated,
        "complete_is_explicit": label_file.is_completeness_explicit,
        "marks": [] if wrong_size_marks else [mark.model_dump() for mark in label_file.marks],
        "misplaced": [mark.id for mark in wrong_size_marks],
        "standing": len(snapshot.training_marks.get(name, ())),
        "problem": error_message,
        "planes": _serialize_planes(image, snapshot) if image.is_stack_plane else None,
    }


def _serialize_planes(image: Picture, snapshot: Snapshot) -> Json:
    layout, annotated = image.layout, map(parse_image_name, snapshot.training_marks)
    return {
        "file": image.file_name,
        "axes": list(layout.axes),
        "shape": layout.shape,
        "is_video": layout.is_video,
        "labelled": sorted(index for file, index in annotated if file == image.file_name),
    }


def serialize_example(session: StudioSession, example: TaughtExample) -> Json:
    """Return a training example's class and source region."""
    in_project = example.file in session.workspace.snapshot.training_marks
    return {
        "key": str(example.annotation.annotation_id),  # exceeds JavaScript's safe integers
        "label": example.label,
        "view": example.view,
        "file": example.file,
        "box": example.box,
        "painted": example.annotation.is_semantic_mask,
        "has_thumbnail": in_project or bool(example.thumbnail),
        "in_project": in_project,
    }


def _serialize_classes(snapshot: Snapshot) -> list[Json]:
    base_class_views, counts = snapshot.base_class_views, snapshot.mark_counts
    read_only = {*base_class_views, *((label, None) for label, _ in base_class_views)}
    return [
        {
            **entry.model_dump(include={"id", "name", "color"}),
            "count": counts[entry.id],
            "fixed": (entry.name, None) in read_only,
            "views": [
                {
                    **view.model_dump(include={"id", "name"}),
                    "count": counts[view.id],
                    "fixed": (entry.name, view.name) in read_only,
                }
                for view in entry.views
                if not view.deleted
            ],
        }
        for entry in snapshot.manifest.classes
        if not entry.deleted
    ]


def _serialize_deleted_classes(snapshot: Snapshot) -> list[Json]:
    """Return the deleted classes and views that have marks. `target` addresses an edit to one."""
    deleted = []
    for entry in snapshot.manifest.classes:
        if entry.deleted:
            deleted.append((entry.name, {"op": "class", "id": entry.id}))
        else:
            deleted += [
                (f"{entry.name} / {view.name}", {"op": "view", "class_id": entry.id, "id": view.id})
                for view in entry.views
                if view.deleted
            ]
    return [
        {"name": name, "target": target, "count": count}
        for name, target in deleted
        if (count := snapshot.mark_counts[target["id"]])
    ]


def _serialize_model_status(result: TrainingResult, snapshot: Snapshot) -> Json:
    if result.revision != snapshot.revision:
        return {"status": "learning", "examples": 0}
    if model := result.multiclass_model:
        return {"status": "ready", "examples": len(model.examples)}
    return {
        "status": "error" if result.error else "waiting",
        "examples": 0,
        "error": result.error,
        "lacks_weights": result.is_missing_weights,
    }


def _serialize_detector(result: TrainingResult, fitted: TrainingResult | None) -> Json | None:
    """Return the numbers of fully and partly annotated scenes, and the count error once fitted."""
    if (model := result.detection_model) is None:
        return None
    is_fitted = fitted is result
    count_error = model.expected_count_error if is_fitted else None
    return {**model.annotation_counts, "is_fitted": is_fitted, "count_error": count_error}


def _rate_detection_use_case(snapshot: Snapshot) -> str | None:
    """Return whether counting is "likely" the project's purpose, "possible", or None."""
    marks = [mark for image_marks in snapshot.object_marks.values() for mark in image_marks]
    if len(marks) < _MIN_COUNTING_PROJECT_OBJECTS:
        return "possible" if marks else None
    classes = (entry for entry in snapshot.manifest.classes if not entry.deleted)
    names = {entry.name for entry in classes if snapshot.mark_counts[entry.id]} - {BACKGROUND}
    has_one_class = len(names) == 1 and not (is_normal_name(*names) or snapshot.base_model)
    return "likely" if has_one_class or _has_points(snapshot) else "possible"


def _has_points(snapshot: Snapshot) -> bool:
    marks = (mark for image_marks in snapshot.object_marks.values() for mark in image_marks)
    return any(mark.shape.kind == "point" for mark in marks)


def _rate_anomaly_use_case(result: TrainingResult) -> str | None:
    """Return whether anomaly detection is "likely" the project's purpose, "possible", or None."""
    if (model := result.anomaly_model) is None:
        return None
    if _has_points(result.snapshot):  # "normal" may be one of the counted classes
        return "possible"
    has_normal_class = any(is_normal_name(name) for name in model.classes)
    has_enough_examples = len(model.examples) >= _MIN_ANOMALY_PROJECT_EXAMPLES
    return "likely" if has_normal_class or has_enough_examples else "possible"


def _serialize_import_offer(labels: ExternalLabels) -> Json | None:
    if labels.error:
        return {"problem": labels.error}
    if not labels.dataset or labels.has_date_directories:
        return None
    return {
        "images": len(labels.dataset.samples),
        "layout": labels.dataset.dataset_format,
        "folders": labels.class_directories,
    }


def _build_cli_commands(session: StudioSession, snapshot: Snapshot) -> list[str]:
    """Return shell commands that train the same model and use it."""
    store, base_path = session.workspace.store, snapshot.manifest.model
    train_command = ["teach", str(store.root / base_path)] if base_path else ["train"]
    commands = [
        [*train_command, store.source, "-o", "my.sightword"],
        ["name", "my.sightword", "photo.jpg", "--box", "40,60,220,180"],
        ["segment", "my.sightword", "photos", "-o", "segmented"],
    ]
    return [format_shell_command("sightword", *arguments) for arguments in commands]
