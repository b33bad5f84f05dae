"""The demo's studio project: images from scikit-image's wheel, with model-made annotations."""

import shutil
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from sightword.datasets.project.schema import (
    ClassDefinition,
    LabelFile,
    Manifest,
    Mark,
    Rectangle,
    Strokes,
)
from sightword.datasets.project.store import ProjectStore
from sightword.images import Picture
from sightword.images.color import get_class_color
from sightword.images.geometry import Box

_STROKE_RADIUS_PIXELS = 6

type Polyline = list[tuple[int, int]]


@dataclass(frozen=True)
class DemoImage:
    """One image, its training annotations by class name, and the boxes to classify in it."""

    file_name: str
    credit: str  # as in the docstrings of `skimage.data`
    strokes: dict[str, list[Polyline]] = field(default_factory=dict)
    boxes: dict[str, list[Box]] = field(default_factory=dict)
    # The expected class, or None for an unknown one, and a box that overlaps no annotation.
    queries: list[tuple[str | None, Box]] = field(default_factory=list)


DEMO_IMAGES = (
    DemoImage(
        "coffee.png",
        "Rachel Michetti, courtesy of Pikolo Espresso Bar; CC0",
        strokes={
            "wood": [[(75, 130), (45, 190), (35, 260), (48, 325), (90, 375), (150, 385)]],
            "saucer": [[(150, 150), (118, 185), (105, 235), (122, 290), (170, 335), (240, 360)]],
            "cup": [
                [(190, 125), (196, 85), (228, 48), (285, 32), (345, 45), (385, 85)],
                [(205, 195), (240, 222), (290, 232), (345, 212)],
            ],
            "coffee": [[(228, 150), (238, 122), (262, 108), (285, 110)]],
        },
        boxes={
            "wood": [(455, 20, 580, 110)],
            "saucer": [(412, 160, 462, 225)],
            "spoon": [(328, 235, 404, 322)],
        },
        queries=[
            ("wood", (490, 240, 585, 370)),
            ("saucer", (408, 250, 450, 305)),
            ("coffee", (297, 115, 352, 168)),
        ],
    ),
    DemoImage(
        "rocket.jpg",
        "SpaceX; public domain",
        strokes={"sky": [[(285, 45), (200, 50), (135, 95), (122, 180), (125, 290)]]},
        boxes={
            "sky": [(232, 150, 295, 310)],
            "tower": [(8, 30, 88, 330), (172, 200, 218, 370)],
            "rocket": [(308, 128, 334, 262)],
        },
        queries=[
            ("sky", (370, 30, 520, 110)),
            ("tower", (565, 130, 640, 330)),
            ("rocket", (308, 270, 336, 385)),
        ],
    ),
    DemoImage(
        "chelsea.png",
        "Stéfan van der Walt; CC0",
        strokes={"fur": [[(200, 30), (130, 45), (75, 90), (70, 160), (125, 205), (205, 200)]]},
        boxes={"eye": [(135, 86, 208, 146)], "fur": [(222, 100, 285, 190)]},
        queries=[("eye", (293, 108, 346, 162)), ("fur", (240, 25, 340, 85))],
    ),
    DemoImage(
        "astronaut.png",
        "NASA; public domain",
        boxes={"rocket": [(365, 5, 462, 280)], "person": [(150, 20, 300, 190)]},
    ),
    DemoImage(
        "camera.png",
        "Lav Varshney; CC0",
        boxes={"sky": [(330, 15, 490, 100)], "person": [(155, 62, 275, 200)]},
    ),
    DemoImage("coins.png", "Brooklyn Museum; no known copyright restrictions"),
    DemoImage("hubble_deep_field.jpg", "NASA; public domain"),
    DemoImage(
        "ihc.png",
        "Center for Microscopy And Molecular Imaging; no known copyright restrictions",
        queries=[(None, (120, 120, 400, 400))],
    ),
)

CLASSES = list(dict.fromkeys(name for i in DEMO_IMAGES for name in (*i.strokes, *i.boxes)))


def write_project(root: Path, method: str) -> None:
    """Write the images, label files, manifest and credits into the existing directory `root`."""
    store = ProjectStore(root)
    for image in DEMO_IMAGES:
        path = root / image.file_name
        shutil.copyfile(str(files("skimage") / "data" / image.file_name), path)
        label_file = LabelFile(size=Picture(path).size, marks=_build_marks(image))
        store.save_labels(image.file_name, label_file)
    classes = [
        ClassDefinition(id=name, name=name, color=f"#{bytes(get_class_color(index)).hex()}")
        for index, name in enumerate(CLASSES)
    ]
    store.save_manifest(Manifest(method=method, classes=classes))
    lines = [
        "# Credits\n",
        "The photos are those that scikit-image ships. Their labels are model-labelled.\n",
        *(f"- {image.file_name}: {image.credit}" for image in DEMO_IMAGES),
    ]
    (root / "CREDITS.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _build_marks(image: DemoImage) -> list[Mark]:
    shapes: list[tuple[str, Strokes | Rectangle]] = [
        (name, Strokes.model_validate({"paths": [path], "radius": _STROKE_RADIUS_PIXELS}))
        for name, paths in image.strokes.items()
        for path in paths
    ]
    shapes += [(name, Rectangle(box=box)) for name, boxes in image.boxes.items() for box in boxes]
    return [
        Mark(
            id=str(order),
            shape=shape,
            class_id=name,
            is_semantic_mask=shape.kind == "stroke",
            order=order,
        )
        for order, (name, shape) in enumerate(shapes, 1)
    ]
