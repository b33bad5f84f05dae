"""The HTTP routes for classification, segmentation, inspection, cross-validation and exports.

Each prediction holds the `revision` of the annotations on which its model was trained.
"""

import base64
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Body, HTTPException, Response
from fastapi.responses import FileResponse
from pydantic import Field

from sightword import TaughtExample
from sightword.datasets import BACKGROUND
from sightword.datasets.project.schema import Record
from sightword.images.image import encode_thumbnail
from sightword.model import Model
from sightword.runtime.errors import DataError, SightwordError
from sightword.runtime.progress import logger
from sightword.studio.background_training import TrainingResult, find_read_errors
from sightword.studio.file_transfer import LabelFormat, ModelFormat, ResultFormat
from sightword.studio.geometry import drawn_shape_to_region
from sightword.studio.project_routes import ImageRequest, ShapeRequest
from sightword.studio.rendering import encode_anomaly_map, encode_overlay
from sightword.studio.responses import Json, serialize_example
from sightword.studio.session import Session, StudioSession

router = APIRouter()

_NEIGHBOR_COUNT = 4  # nearest training examples per prediction
_MAX_CANDIDATES = 5  # ranked classes per prediction
_MIN_FAMILIARITY = 0.8  # below this probability of a known class, a prediction is marked uncertain
_CERTAINTY_BUDGET_SECONDS = 0.25  # per request, so that the page's other requests are not delayed


class CertaintyRequest(Record):
    """The names of the images to score, in order."""

    images: list[str]


class SlowHeadRequest(ImageRequest):
    """With `allow_stale`, an earlier model may respond while the head is being refitted."""

    allow_stale: Annotated[bool, Field(alias="or_earlier")] = False


@router.post("/ask")
def classify_region(session: Session, body: ShapeRequest) -> Json:
    """Return the predicted class of a region, and its nearest training examples."""
    result = session.wait_for_training()
    if (model := result.multiclass_model) is None:
        return {"revision": result.revision, "answer": None}
    image = session.get_image(body.image, model)
    region = drawn_shape_to_region(body.shape, image.size)
    with session.jobs.run_job("Looking"):
        resize_factor = model.estimate_resize_factor(image, [region])
        scaled_model = model.with_resize_factor(resize_factor)
        prediction = scaled_model.name_regions(image, [region])[0]
        query: Json = (
            {"box": region.box}
            if region.is_box
            else {"mask": region.rasterize((0, 0, *image.size))}
        )
        neighbors = scaled_model.similar(image, **query, count=_NEIGHBOR_COUNT)
    return {
        "revision": result.revision,
        "answer": {
            **asdict(prediction),
            "ranking": [asdict(candidate) for candidate in prediction.ranking[:_MAX_CANDIDATES]],
            "chance": prediction.chance,
            "doubtful": prediction.familiarity < _MIN_FAMILIARITY,
            "threshold": model.get_open_set_classifier(region.is_box).threshold,
        },
        "shrink": resize_factor,
        "nearest": [
            serialize_example(session, example) | {"similarity": similarity}
            for example, similarity in neighbors
        ],
    }


@router.get("/example")
def get_example_thumbnail(session: Session, key: int) -> Response:
    """Return the thumbnail of the training example whose annotation id is `key`."""
    model = session.trainer.latest.multiclass_model
    for example in model.examples if model else ():
        if example.annotation.annotation_id == key and (jpeg := _get_thumbnail(session, example)):
            headers = {"cache-control": "private, max-age=3600"}  # `key` is a hash of the pixels
            return Response(jpeg, headers=headers, media_type="image/jpeg")
    raise HTTPException(404)


def _get_thumbnail(session: StudioSession, example: TaughtExample) -> bytes:
    """Return the model's stored thumbnail, or crop the project's image if its digest matches."""
    if example.thumbnail or example.file not in session.workspace.snapshot.training_marks:
        return example.thumbnail
    image = session.open_image(example.file)

    def crop_thumbnail() -> bytes:
        is_same_image = image.digest == example.image.digest
        return encode_thumbnail(image, example.annotation.region) if is_same_image else b""

    key = (image.cache_key, example.annotation.annotation_id)
    return session.jpeg_cache.get_or_compute(key, crop_thumbnail)


@router.post("/certainty")
def estimate_certainties(session: Session, body: CertaintyRequest) -> Json:
    """Return the certainty of as many leading images as time allows; None if one is unreadable."""
    result, deadline = session.wait_for_training(), time.monotonic() + _CERTAINTY_BUDGET_SECONDS
    model = result.multiclass_model
    values: list[float | None] = []
    for name in body.images:
        if model is None or (values and time.monotonic() > deadline):
            break
        values.append(_estimate_certainty(session, model, name))
    is_crop_model = bool(model and all(example.image.is_crop for example in model.examples))
    return {"revision": result.revision, "values": values, "of_whole": is_crop_model}


def _estimate_certainty(session: StudioSession, model: Model, name: str) -> float | None:
    try:
        return model.estimate_certainty(session.open_image(name, model))
    except SightwordError, OSError:
        return None
    except Exception:  # otherwise the page would retry this image forever, and rank no other
        logger.exception("%s could not be ranked", name)
        return None


@router.post("/overlay")
def get_overlay(session: Session, body: ImageRequest) -> Response:
    """Return the segmentation as a PNG, without waiting for the pixel refiner to be fitted."""
    result = session.wait_for_training()
    return _render_overlay(session, result, result.multiclass_model, body.image)


@router.post("/overlay/refined")
def get_refined_overlay(session: Session, body: ImageRequest) -> Response:
    """Return the refined segmentation as a PNG, or status 204 if the model has no refiner."""
    result, model = session.wait_for_head(session.heads.refiner, allow_stale=False)
    refining_model = model if model and model.has_pixel_refiner else None
    return _render_overlay(session, result, refining_model, body.image)


def _render_overlay(
    session: StudioSession, result: TrainingResult, model: Model | None, image_name: str
) -> Response:
    headers = {"x-revision": result.revision}
    if model is None:
        return Response(status_code=204, headers=headers)
    labels, class_names, resize_factor = session.segment_image(result, model, image_name)
    headers["x-shrink"] = str(resize_factor)
    classes = session.workspace.snapshot.manifest.classes
    colors_by_name = {entry.name: entry.color for entry in classes if not entry.deleted}
    colors = [None if name == BACKGROUND else colors_by_name.get(name) for name in class_names]
    return Response(encode_overlay(labels, colors), headers=headers, media_type="image/png")


@router.post("/inspect")
def detect_anomalies(session: Session, body: SlowHeadRequest) -> Json:
    """Return the image's anomaly score, its anomalous regions, and a base64 PNG heatmap."""
    result, model = session.wait_for_head(session.heads.anomaly_detector, body.allow_stale)
    if model is None:
        return {"revision": result.revision, "map": None}
    with session.jobs.run_job("Inspecting"):
        inspection = model.inspect(session.get_image(body.image, model))
    return {
        "revision": result.revision,
        "map": base64.b64encode(encode_anomaly_map(inspection)).decode(),
        "score": inspection.score,
        "threshold": inspection.threshold,
        "flawed": inspection.flawed,
        "regions": [asdict(region) for region in inspection.regions],
    }


@router.post("/judge")
def cross_validate_model(session: Session) -> Json:
    """Return the cross-validated accuracy, the confusion matrix and a 3D embedding."""
    from sightword.evaluation.embedding import embed
    from sightword.evaluation.metrics import confusion_matrix
    from sightword.tuning import cross_validate

    result = session.wait_for_training()
    if (model := result.multiclass_model) is None:
        return {"revision": result.revision, "error": result.error}
    with session.jobs.run_job("Cross-validating"):
        predicted, points = cross_validate(model), embed(model, dimensions=3)
    # `truth` and `predicted` index the class views. An untested example is predicted as negative.
    indices = {class_view: index for index, class_view in enumerate(model.clusters)}
    truth = np.array([indices[example.label, example.view] for example in model.examples])
    labels = np.array([label for label, _ in model.clusters])
    is_correct = (labels[truth] == labels[predicted])[predicted >= 0]
    rows = zip(model.examples, truth.tolist(), predicted.tolist(), points.tolist(), strict=True)
    return {
        "revision": result.revision,
        "lessons": result.snapshot.dataset_hash,
        "method": model.method,
        "accuracy": float(is_correct.mean()) if len(is_correct) else None,
        "clusters": [{"label": label, "view": view} for label, view in model.clusters],
        "confusion": confusion_matrix(truth, predicted, len(model.clusters)).tolist(),
        "examples": [
            serialize_example(session, example)
            | {"cluster": true_index, "named": predicted_index, "point": point}
            for example, true_index, predicted_index, point in rows
        ],
    }


@router.post("/export/{kind}")
def create_download(
    session: Session,
    kind: ModelFormat | ResultFormat | LabelFormat,
    threshold: Annotated[float | None, Body(embed=True, ge=0, le=1)] = None,
) -> Json:
    """Write an export in the format `kind`; return its URL and the number of images omitted.

    `threshold` is the minimum confidence of detections; None for the model's default.
    """
    store, downloads, failed_count = session.workspace.store, session.downloads, 0
    with session.jobs.run_job("Exporting"):
        match kind:
            case "coco" | "labelme" | "masks":
                dataset = session.workspace.snapshot.dataset
                errors = zip(dataset.samples, find_read_errors(dataset.samples), strict=True)
                readable = [sample for sample, error in errors if not error]
                if not readable:
                    raise DataError("no image that can be read is labelled yet")
                failed_count = len(dataset.samples) - len(readable) + len(dataset.skipped)
                path = downloads.write_labels(kind, replace(dataset, samples=readable))
            case "model" | "onnx":
                path = downloads.write_model(kind, _require_model(session), store.root.name)
            case _:
                paths = [Path(store.source, name) for name in session.list_images()]
                if not paths:
                    raise DataError("the project has no images yet")
                model = _require_model(session)
                path, failed_count = downloads.write_results(kind, model, paths, threshold)
    return {"url": f"/api/download/{kind}", "name": path.name, "failed": failed_count}


def _require_model(session: StudioSession) -> Model:
    result = session.wait_for_training()
    if (model := result.detection_model or result.anomaly_model) is None:
        raise DataError(result.error or "the project has no model yet: label some objects first")
    return model


@router.get("/download/{kind}")
def get_download(session: Session, kind: str) -> FileResponse:
    """Return the latest export in the format `kind`."""
    if (path := session.downloads.paths.get(kind)) is None:
        raise HTTPException(404)
    return FileResponse(path, filename=path.name)
