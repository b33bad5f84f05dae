"""The pydantic schema of a project's files, which also validates the studio's requests.

A field's JSON key is its alias or, without one, its name. The keys are the file format: to rename
a field, give it its present key as an alias.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from sightword.images.geometry import MAX_COORDINATE, compute_box_area

# Format 2 lacks only the shape `Point` and `LabelFile.is_confirmed`. Format 1 also lacks
# `Manifest.model` and `LabelFile.imported`.
FORMAT_VERSION = 3
IMPORTED_ID_PREFIX = "imported-"  # of the id of a mark that came from another dataset format
FULLY_ANNOTATED_ID = "complete"  # in `LabelFile.imported`: an import has set that flag
MAX_NAME_LENGTH = 200  # characters in the name of a class or a view

Id = Annotated[str, StringConstraints(pattern=r"^[\w-]{1,40}$")]
Name = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH)
]
HexColor = Annotated[str, StringConstraints(pattern=r"^#[0-9a-fA-F]{6}$")]
Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
PixelCoordinate = Annotated[int, Field(ge=0, le=MAX_COORDINATE)]
Points = Annotated[list[tuple[Coordinate, Coordinate]], Field(min_length=1)]

type ClassView = tuple[str, str | None]  # a class name and a view name


class Record(BaseModel):
    """An immutable JSON object that rejects unknown keys and serializes its fields by alias."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True
    )


class WholeImage(Record):
    """The shape of an image-level label."""

    kind: Literal["whole"] = "whole"


class Point(Record):
    """An object's center, as (x, y) in pixels. It marks the pixel that contains it."""

    kind: Literal["point"] = "point"
    point: tuple[Coordinate, Coordinate]


class Rectangle(Record):
    """An axis-aligned box, as (x0, y0, x1, y1) in pixels."""

    kind: Literal["box"] = "box"
    box: tuple[Coordinate, Coordinate, Coordinate, Coordinate]


class Polygons(Record):
    """The union of polygons, each filled by the even-odd rule, as in COCO."""

    kind: Literal["polygon"] = "polygon"
    paths: Annotated[list[Points], Field(min_length=1)]


class Strokes(Record):
    """Polylines that are drawn with a round brush of `radius` pixels."""

    kind: Literal["stroke"] = "stroke"
    paths: Annotated[list[Points], Field(min_length=1)]
    radius: Annotated[float, Field(gt=0, le=10_000)]


class Mask(Record):
    """A run-length encoded mask. `runs` alternates between 0s and 1s, row by row through `box`."""

    kind: Literal["mask"] = "mask"
    box: tuple[PixelCoordinate, PixelCoordinate, PixelCoordinate, PixelCoordinate]
    runs: list[Annotated[int, Field(ge=0)]]

    @model_validator(mode="after")
    def _validate_run_lengths(self) -> Self:
        total, area = sum(self.runs), compute_box_area(self.box)
        if not 0 < total == area:
            raise ValueError(
                f"the runs do not add up to the area of the box: got {total}, expected {area} (> 0)"
            )
        return self


Shape = Annotated[
    WholeImage | Point | Rectangle | Polygons | Strokes | Mask, Field(discriminator="kind")
]


class Mark(Record):
    """One editable shape on an image, with its class.

    Attributes:
        id: Unique within the image.
        shape: The geometry.
        class_id: The id of a `ClassDefinition`. A semantic mask without one is an eraser.
        view_id: The id of one of that class's views.
        is_semantic_mask: Whether it labels pixels rather than one object. It then overwrites
            earlier semantic masks.
        is_crowd: Whether it covers several objects, like COCO's `iscrowd`.
        order: The sort key of the drawing order.
    """

    id: Id
    shape: Shape
    class_id: Id | None = None
    view_id: Id | None = None
    is_semantic_mask: Annotated[bool, Field(alias="paint")] = False
    is_crowd: Annotated[bool, Field(alias="crowd")] = False
    order: int = 0


class LabelFile(Record):
    """The annotations of one image.

    Attributes:
        size: The image's (width, height) in pixels when it was annotated.
        is_fully_annotated: Whether all unannotated pixels are background.
        is_confirmed: Whether the user or the source file states `is_fully_annotated`, although it
            was imported. Most formats only imply it, and training then decides from the data.
        imported: The ids of everything imported so far, so that a repeated import does not revert
            the user's corrections.
        marks: The shapes, in drawing order.
    """

    size: tuple[PixelCoordinate, PixelCoordinate]
    is_fully_annotated: Annotated[bool, Field(alias="complete")] = False
    is_confirmed: Annotated[bool, Field(alias="confirmed")] = False
    imported: list[Id] = []
    marks: list[Mark] = []

    @property
    def is_completeness_explicit(self) -> bool:
        """Whether training must take the image as fully annotated."""
        is_stated = self.is_confirmed or FULLY_ANNOTATED_ID not in self.imported
        return self.is_fully_annotated and is_stated


class View(Record):
    """A named view of a class, such as "front"."""

    id: Id
    name: Name
    deleted: bool = False


class ClassDefinition(Record):
    """A class. Marks refer to it by id, so that renaming or deleting it is one atomic write."""

    id: Id
    name: Name
    color: Annotated[HexColor, Field(alias="colour")]
    views: list[View] = []
    deleted: bool = False


class Manifest(Record):
    """The project-wide file.

    Attributes:
        format: The version of the project format.
        method: The method selected in the studio, or None for the default.
        settings: The settings of that method.
        model: The path of a base model that the project's annotations are added to.
        imported: Whether the directory's annotations in another format have been imported.
        classes: All classes, including deleted ones.
    """

    format: int = FORMAT_VERSION
    method: str | None = None
    settings: dict[str, Any] = {}
    model: str | None = None
    imported: bool = False
    classes: list[ClassDefinition] = []

    def get_class_view(self, mark: Mark) -> ClassView | None:
        """Resolve a mark's class and view ids to names.

        Args:
            mark: A mark of this project.

        Returns:
            The class name and the view name, or None if the class is missing or deleted.
        """
        for entry in self.classes:
            if entry.id == mark.class_id and not entry.deleted:
                views = {view.id: view.name for view in entry.views if not view.deleted}
                return entry.name, views.get(mark.view_id or "")
        return None
