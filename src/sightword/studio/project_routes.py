"""The HTTP routes that need no trained model: state, edits, imports, images and shape tools.

Image routes send only re-encoded pixels, never the bytes of a file.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Query, Request, Response
from pydantic import Field

from sightword import encode_ahead, select_regions
from sightword.datasets import BACKGROUND, Annotation, Dataset
from sightword.datasets.project.annotations import build_annotations, region_to_shape
from sightword.datasets.project.schema import LabelFile, PixelCoordinate, Record
from sightword.images import Picture
from sightword.images.geometry import (
    MAX_COORDINATE,
    Box,
    Region,
    compute_box_area,
    get_box_size,
    intersect_boxes,
    translate_box,
)
from sightword.runtime.errors import ImageError, UsageError
from sightword.studio import geometry
from sightword.studio.edits import Edit, MarksEdit, index_class_ids
from sightword.studio.file_transfer import store_upload
from sightword.studio.geometry import DrawnShape, drawn_shape_to_region
from sightword.studio.label_import import ImportPlan, import_labels, plan_import
from sightword.studio.rendering import PREVIEW_SIDE_PIXELS, THUMBNAIL_SIDE_PIXELS, encode_tile
from sightword.studio.responses import Json, serialize_image, serialize_state
from sightword.studio.session import Session, StudioSession
from sightword.studio.workspace import Workspace

router = APIRouter()

# SAM sees a larger image much downscaled, so it gets a crop if the user has zoomed in.
_SAM_CROP_MIN_SIDE_PIXELS = 1024

Point = tuple[PixelCoordinate, PixelCoordinate]
PixelBox = tuple[PixelCoordinate, PixelCoordinate, PixelCoordinate, PixelCoordinate]
TileIndex = Annotated[int, Query(ge=0, le=MAX_COORDINATE)]


class ImageRequest(Record):
    """A request about the image named `image`."""

    image: str


class ShapeRequest(ImageRequest):
    """A request about a region of an image."""

    shape: DrawnShape


class ViewportRequest(ImageRequest):
    """A request with the region of the image that is visible on screen."""

    window: PixelBox | None = None


class SamRequest(ViewportRequest):
    """SAM prompts: positive `points`, negative `exclude` points, and a `box`."""

    points: tuple[Point, ...] = ()
    exclude: tuple[Point, ...] = ()
    box: PixelBox | None = None
    # Also return the segmentation's connected component under a single point.
    include_segment: Annotated[bool, Field(alias="with_patch")] = False


class PointRequest(ImageRequest):
    """A request about the pixel `point`, (x, y)."""

    point: Point


class ClassViewRequest(ImageRequest):
    """A request about a class and view, by name."""

    label: str
    view: str | None = None


class ShapeOperation(Record):
    """An operation and its operand. "stretch" resizes to the operand's bounding box."""

    operation: Annotated[Literal["add", "subtract", "stretch"], Field(alias="how")]
    shape: DrawnShape


class ShapeOperationRequest(ShapeRequest):
    """A request to apply `change` to `shape`."""

    change: ShapeOperation


@router.get("/state")
def get_state(session: Session) -> Json:
    """Return the project's state, after reading any changes from disk."""
    session.workspace.try_refresh()
    return serialize_state(session)


@router.get("/labelled")
def get_class_ids_by_file(session: Session) -> dict[str, list[str]]:
    """Return the class ids in each annotated file."""
    return session.workspace.snapshot.class_ids_by_file


@router.post("/edit")
def apply_edit(session: Session, edit: Annotated[Edit, Body()]) -> Json:
    """Save an edit, and return its inverse with the new state."""
    inverse, image = session.workspace.apply_edit(edit), None
    if isinstance(edit, MarksEdit):
        with suppress(ImageError):  # the edit is saved even if the image can no longer be decoded
            image = serialize_image(session, edit.image)
    return {"undo": inverse.model_dump(), "state": serialize_state(session), "image": image}


@router.post("/refit")
def retrain_model(session: Session) -> None:
    """Start a new revision, to retry training after an error."""
    session.workspace.refresh(force_retrain=True)


@router.post("/cancel")
def cancel_job(session: Session, task: Annotated[int | None, Body(embed=True)] = None) -> None:
    """Cancel the job with the id `task`, or all jobs."""
    session.jobs.cancel(task)


@router.post("/import/look")
def scan_external_labels(session: Session) -> None:
    """Search the directory again for labels in another format."""
    session.scan_external_labels()


@router.post("/import/preview")
def preview_import(session: Session) -> Json:
    """Return what an import would change."""
    return _run_import(session, plan_import)


@router.post("/import")
def apply_import(session: Session) -> Json:
    """Import the external labels, and return what changed."""
    return _run_import(session, import_labels)


def _run_import(session: StudioSession, run: Callable[[Workspace, Dataset], ImportPlan]) -> Json:
    with session.jobs.run_job("Importing"):
        labels = session.scan_external_labels()
        if labels.dataset is None:
            raise UsageError(labels.error or "the folder holds no labels in a known layout")
        plan = run(session.workspace, labels.dataset)
    return {
        "layout": labels.dataset.dataset_format,
        "part": labels.dataset.split,
        "parts": labels.dataset.available_splits,
        "images": plan.changed_image_count,
        "classes": sorted(plan.added_counts.items()),
        "outdated": plan.outdated_count,
        "overruled": plan.duplicate_count,
        "skipped": plan.skipped,
    }


@router.get("/images")
def list_images(session: Session) -> list[str]:
    """Return the names of the project's image files."""
    return session.list_images()


@router.get("/image")
def get_image(session: Session, name: str) -> Json:
    """Return an image's size, marks and planes."""
    return serialize_image(session, name)


@router.get("/thumbnail")
def get_thumbnail(session: Session, name: str) -> Response:
    """Return a gallery thumbnail, without adding the decoded image to the cache."""
    jpeg = session.get_preview(session.open_image(name), THUMBNAIL_SIDE_PIXELS)
    return Response(jpeg, media_type="image/jpeg")


@router.get("/preview")
def get_preview(session: Session, name: str) -> Response:
    """Return the downscaled image that the canvas shows."""
    jpeg = session.get_preview(session.get_image(name), PREVIEW_SIDE_PIXELS)
    return Response(jpeg, media_type="image/jpeg")


@router.get("/tile")
def get_tile(
    session: Session, name: str, shrink: TileIndex, column: TileIndex, row: TileIndex
) -> Response:
    """Return one tile of the image, downsampled by the factor `shrink`."""
    jpeg = encode_tile(session.get_image(name), shrink, column, row)
    return Response(jpeg, media_type="image/jpeg")


@router.post("/upload")
async def upload_image(
    session: Session,
    request: Request,
    name: str,
    directory: Annotated[str, Query(alias="folder")] = "",
) -> Json:
    """Store the request body as the image `name` in the project's subdirectory `directory`."""
    content_length = int(request.headers.get("content-length", 0))
    stored_name, is_new = await store_upload(
        session.workspace, name, directory, content_length, request.stream(), session.listed_images
    )
    session.image_list_version += is_new
    return {"name": stored_name, "is_new": is_new}


@router.post("/prepare")
def prefetch_sam_embedding(session: Session, body: ViewportRequest) -> None:
    """Run SAM's image encoder ahead of the first prompt."""
    image = session.get_image(body.image)
    encode_ahead(session.get_crop(image, _select_sam_window(image, body.window)))


@router.post("/pick")
def predict_outlines(session: Session, body: SamRequest) -> Json:
    """Return SAM's candidate shapes for the prompts, best first."""
    image = session.get_image(body.image)
    point_boxes = [(x, y, x + 1, y + 1) for x, y in body.points + body.exclude]
    window = _select_sam_window(image, body.window, point_boxes + ([body.box] if body.box else []))
    left, top = window[:2]
    positive_points = [(x - left, y - top) for x, y in body.points]
    negative_points = [(x - left, y - top) for x, y in body.exclude]
    box = body.box and translate_box(body.box, (-left, -top))
    with session.jobs.run_job("Outlining"):
        crop = session.get_crop(image, window)
        regions = select_regions(crop, positive_points, negative_points, box)
    regions = [replace(region, box=translate_box(region.box, (left, top))) for region in regions]
    if body.include_segment and len(point_boxes) == 1 and not box:
        regions += _find_segment_at(session, body.image, body.points[0])
    return {"outlines": [region_to_shape(region).model_dump() for region in regions]}


@router.post("/paint/part")
def find_painted_component(session: Session, body: PointRequest) -> Json | None:
    """Return the connected component of a semantic mask that contains the point."""
    for annotation in _read_semantic_masks(session, body.image):
        if component := geometry.find_component_at(annotation.region, body.point):
            return _serialize_semantic_mask(session, replace(annotation, region=component))
    return None


@router.post("/paint/all")
def find_painted_class(session: Session, body: ClassViewRequest) -> Json | None:
    """Return the image's semantic mask of a class and view."""
    for annotation in _read_semantic_masks(session, body.image):
        if (annotation.label, annotation.view) == (body.label, body.view):
            return _serialize_semantic_mask(session, annotation)
    return None


@router.post("/mend")
def apply_shape_operation(session: Session, body: ShapeOperationRequest) -> Json:
    """Return the shape that results from the operation. Nothing is saved."""
    image_size = session.get_image(body.image).size
    region = drawn_shape_to_region(body.shape, image_size)
    operand = drawn_shape_to_region(body.change.shape, image_size)
    match body.change.operation:
        case "add":
            region = geometry.unite_regions([region, operand])
        case "subtract":
            region = geometry.subtract_region(region, operand)
        case "stretch":
            region = geometry.resize_region(region, operand.box)
    return region_to_shape(region).model_dump()


def _select_sam_window(
    image: Picture, visible_box: Box | None, prompt_boxes: Sequence[Box] = ()
) -> Box:
    """Return `visible_box` if it is a close-up that contains the prompts, else the full image.

    A close-up lets SAM resolve smaller objects, at the cost of another encoder pass.
    """
    full_box, long_side = (0, 0, *image.size), max(image.size)
    window = intersect_boxes(visible_box or full_box, full_box)
    is_close_up = (
        long_side > _SAM_CROP_MIN_SIDE_PIXELS
        and compute_box_area(window)
        and 2 * max(get_box_size(window)) < long_side
    )
    contains_prompts = all(intersect_boxes(box, window) == box for box in prompt_boxes)
    return window if is_close_up and contains_prompts else full_box


def _find_segment_at(session: StudioSession, image_name: str, point: Point) -> list[Region]:
    """Return the predicted foreground component at `point`, if any and if the model is ready."""
    result = session.trainer.wait_for_result(0)
    if not result or not result.multiclass_model:
        return []
    segmentation = session.segment_image(result, result.multiclass_model, image_name)
    class_index = segmentation.labels[point[1], point[0]]
    if class_index < 0 or segmentation.classes[class_index] == BACKGROUND:
        return []
    class_region = Region.from_mask(segmentation.labels == class_index)
    component = geometry.find_component_at(class_region, point)
    return [component] if component else []


def _read_semantic_masks(session: StudioSession, image_name: str) -> list[Annotation]:
    image, manifest = session.get_image(image_name), session.workspace.snapshot.manifest
    label_file = session.workspace.store.read_labels(image_name) or LabelFile(size=image.size)
    class_views = [manifest.get_class_view(mark) for mark in label_file.marks]
    annotations = build_annotations(label_file, class_views, image)
    return [annotation for annotation in annotations if annotation.is_semantic_mask]


def _serialize_semantic_mask(session: StudioSession, annotation: Annotation) -> Json:
    ids = index_class_ids(session.workspace.snapshot.manifest)
    class_id, view_id = ids[annotation.label, annotation.view]
    shape = region_to_shape(annotation.region).model_dump()
    return {"shape": shape, "class_id": class_id, "view_id": view_id}
