"""The HTTP routes for detections, and for the measurements of annotated objects."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import numpy as np
from fastapi import APIRouter
from pydantic import Field

from sightword import Detection, measure
from sightword.datasets import Annotation
from sightword.datasets.project.annotations import region_to_shape, shape_to_region
from sightword.images import Picture
from sightword.images.geometry import Region
from sightword.model import Model
from sightword.studio.edits import index_class_ids
from sightword.studio.jobs import JobObsoleteError
from sightword.studio.model_routes import SlowHeadRequest
from sightword.studio.project_routes import ImageRequest
from sightword.studio.responses import Json
from sightword.studio.session import ModelNotReadyError, Session, StudioSession
from sightword.studio.workspace import Snapshot

router = APIRouter()


class DetectionRequest(SlowHeadRequest):
    """With `allow_stale`, the quick detector may respond too.

    Attributes:
        threshold: Also return the candidates below the default threshold, down to this confidence.
    """

    threshold: Annotated[float, Field(ge=0, le=1)] = 1


@router.post("/detect")
def detect_objects(session: Session, body: DetectionRequest) -> Json:
    """Return detections by descending confidence, and the detector's default `threshold`."""
    snapshot, result = session.workspace.snapshot, session.heads.detector.fitted_result
    # After a small correction the earlier detector is preferred, so that no other object changes.
    if body.allow_stale and result and result.snapshot.has_similar_marks(snapshot):
        model = result.detection_model
    elif body.allow_stale and (response := _run_quick_detector(session, snapshot, body)):
        return response
    else:
        result, model = session.wait_for_head(session.heads.detector, body.allow_stale)
    if model is None:
        return {"revision": result.revision, "found": [], "threshold": None}
    image = session.get_image(body.image, model)
    return session.detection_cache.get_or_compute(
        (result.revision, image.cache_key, body.threshold),
        lambda: _run_model(session, result.snapshot, model, image, body.threshold),
    )


@router.post("/detect/prepare")
def prefetch_quick_encodings(session: Session, body: ImageRequest) -> None:
    """Run the quick detector ahead of the first request, which then finds the image encoded."""
    snapshot = session.workspace.snapshot
    if snapshot.object_marks:
        _run_quick_detector(session, snapshot, DetectionRequest(image=body.image))
        return
    with session.jobs.run_job("Preparing to count", is_urgent=True):
        session.quick_detectors.warm_up(snapshot, session.get_image(body.image))


def _run_quick_detector(
    session: StudioSession, snapshot: Snapshot, body: DetectionRequest
) -> Json | None:
    def is_obsolete() -> bool:
        return session.workspace.snapshot.revision != snapshot.revision

    try:
        with session.jobs.run_job("Detecting", is_obsolete, is_urgent=True):
            if (detector := session.quick_detectors.get_or_fit(snapshot)) is None:
                return None
            image = session.get_image(body.image)
            detections = detector.detect(image, min(body.threshold, detector.threshold))
            items = _serialize_detections(snapshot, image, detections)
    except JobObsoleteError:
        raise ModelNotReadyError from None
    return {
        "revision": snapshot.revision,
        "quick": True,
        "threshold": detector.threshold,
        "found": items,
    }


def _run_model(
    session: StudioSession, snapshot: Snapshot, model: Model, image: Picture, min_confidence: float
) -> Json:
    with session.jobs.run_job("Detecting"):
        resize_factor, threshold = model.estimate_resize_factor(image), model.detection_threshold
        scaled_model = model.with_resize_factor(resize_factor)
        detections = scaled_model.detect(image, min(min_confidence, threshold))
        return {
            "revision": snapshot.revision,
            "threshold": threshold,
            "shrink": resize_factor,
            "found": _serialize_detections(snapshot, image, detections),
        }


def _serialize_detections(
    snapshot: Snapshot, image: Picture, detections: Sequence[Detection]
) -> list[Json]:
    """The page accepts a detection as its `point` or `box` if one is set, else as its `outline`."""
    ids, shape_kinds = index_class_ids(snapshot.manifest), _find_majority_shape_kinds(snapshot)
    items = []
    for detection, measurements in zip(detections, measure(image, detections), strict=True):
        # Ids, not names: a class may have been renamed since a stale model was trained.
        class_id, view_id = ids[detection.label, detection.view]
        item: Json = {
            "class_id": class_id,
            "view_id": view_id,
            "confidence": detection.confidence,
            "outline": region_to_shape(detection.region).model_dump(),
            "measured": asdict(measurements),
        }
        if (kind := shape_kinds.get(class_id, "box")) != "outline":
            region = _find_center_point(detection) if kind == "point" else Region(detection.box)
            item[kind] = region_to_shape(region).model_dump()
        items.append(item)
    return items


def _find_center_point(detection: Detection) -> Region:
    """Return the pixel of the mask that is nearest to its centroid, which may lie outside it."""
    pixels = np.argwhere(detection.mask)[:, ::-1]
    nearest = pixels[np.square(pixels - pixels.mean(axis=0)).sum(axis=1).argmin()]
    return Region.from_point(nearest + detection.box[:2])


def _find_majority_shape_kinds(snapshot: Snapshot) -> dict[str | None, str]:
    """Return "box", "point" or "outline" by class id. A tie gives the first of these.

    The masks that are predicted for a class without outlines are too poor to train on.
    """
    counts: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
    kinds_by_shape = {"whole": "box", "box": "box", "point": "point"}
    for marks in snapshot.training_marks.values():
        for mark in marks:
            counts[mark.class_id][kinds_by_shape.get(mark.shape.kind, "outline")] += 1
    ids = index_class_ids(snapshot.manifest)
    for example in snapshot.base_model.examples if snapshot.base_model else ():
        stored = example.annotation
        kind = "point" if stored.is_point else "outline" if stored.compressed_mask else "box"
        counts[ids[example.label, None][0]][kind] += 1
    return {
        class_id: max(("box", "point", "outline"), key=kind_counts.__getitem__)
        for class_id, kind_counts in counts.items()
    }


@router.post("/measure")
def measure_marks(session: Session, body: ImageRequest) -> dict[str, Json]:
    """Return the measurements of the image's annotated objects by mark id. Points have none."""
    image = session.get_image(body.image)
    marks = session.workspace.snapshot.object_marks.get(body.image, [])
    marks = [mark for mark in marks if mark.shape.kind != "point"]
    annotations = [Annotation("", shape_to_region(mark.shape, image.size)) for mark in marks]
    rows = zip(marks, measure(image, annotations), strict=True)
    return {mark.id: asdict(measurements) for mark, measurements in rows}
