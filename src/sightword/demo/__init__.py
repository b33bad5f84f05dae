"""`sightword demo`: train on a few scribbles and boxes, then classify regions outside them."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from rich.console import Console
from rich.table import Table

from sightword import Answer
from sightword.datasets.project import RESULTS_DIRECTORY, is_project
from sightword.demo.sample_project import CLASSES, DEMO_IMAGES, DemoImage, write_project
from sightword.drawing import draw_boxes, overlay
from sightword.images import Picture, is_system_file_name, resize
from sightword.images.color import get_class_color
from sightword.methods import DEFAULT_METHOD
from sightword.model import Model
from sightword.runtime.errors import UsageError, format_shell_command
from sightword.runtime.files import replace_atomically
from sightword.runtime.pretrained_weights import MissingWeightsError
from sightword.trainer import train

__all__ = ["run_demo"]

_OFFLINE_METHOD = "words"  # needs no pretrained weights
_PANEL_HEIGHT_PIXELS, _PANEL_MARGIN_PIXELS = 400, 8
_UNKNOWN_COLOR = (255, 255, 255)  # RGB, of a box that is rejected as unknown

type Predictions = dict[str, list[Answer]]  # by file name, one for each query box


def run_demo(
    output_directory: str | os.PathLike[str] = "sightword-demo", method: str | None = None
) -> None:
    """Print the demo's predictions, and write a studio project, a model and a montage.

    An existing project or model in `output_directory` is left unchanged.

    Args:
        output_directory: A new or empty directory, or an existing studio project.
        method: The method to train. Defaults to "deep", or "words" if its weights are unavailable.

    Raises:
        UsageError: If `output_directory` is neither empty nor a project.
        MissingWeightsError: If `method` is specified and its weights are unavailable.
    """
    root = Path(output_directory)
    is_in_use = root.is_file() or any(not is_system_file_name(p.name) for p in root.glob("*"))
    if is_in_use and not is_project(root):
        raise UsageError(f"{root}: the directory holds other files; choose a new one with -o")
    console = Console(highlight=False, markup=False, soft_wrap=True)
    model_path = root / RESULTS_DIRECTORY / "demo.sightword"
    montage_path = root / RESULTS_DIRECTORY / "demo.png"
    # Train on a fresh copy, so that the user's edits to the project do not change the predictions.
    with tempfile.TemporaryDirectory() as temp_name:
        temp_root = Path(temp_name)
        model = _train_model(temp_root, method, console)
        predictions = {
            i.file_name: [model.name(temp_root / i.file_name, box=box) for _, box in i.queries]
            for i in DEMO_IMAGES
        }
        montage = _draw_montage(model, temp_root, predictions)
        if not is_in_use:
            shutil.copytree(temp_root, root, dirs_exist_ok=True)
    with replace_atomically(montage_path) as temp_path:
        Image.fromarray(montage).save(temp_path, compress_level=3)
    if not model_path.exists():
        model.save(model_path)
    _print_predictions(console, model, predictions)
    console.print(f"\nA picture of this: {montage_path}")
    if is_in_use:
        console.print(f"The project in {root} was there already, and is as you left it.")
    _print_next_steps(console, root, model_path)


def _train_model(root: Path, method: str | None, console: Console) -> Model:
    write_project(root, method or DEFAULT_METHOD)
    try:
        return train(root, method or DEFAULT_METHOD)
    except MissingWeightsError:
        if method:
            raise
    console.print(
        f"The weights of the {DEFAULT_METHOD} method could not be fetched, so the demo goes on "
        f"with {_OFFLINE_METHOD}, which needs no download.\n"
    )
    return _train_model(root, _OFFLINE_METHOD, console)


def _draw_montage(model: Model, root: Path, predictions: Predictions) -> np.ndarray:
    """Draw a row of classified boxes above a row of segmentations."""

    def draw_queries(entry: DemoImage) -> np.ndarray:
        results = predictions[entry.file_name]
        colors = [
            get_class_color(CLASSES.index(r.label)) if r.label else _UNKNOWN_COLOR for r in results
        ]
        captions = [f"{r.label} {r.chance:.0%}" if r.label else "unknown" for r in results]
        boxes = [box for _, box in entry.queries]
        return draw_boxes(Picture(root / entry.file_name).pixels(), boxes, captions, colors)

    def draw_segmentation(entry: DemoImage) -> np.ndarray:
        image = Picture(root / entry.file_name)
        result = model.segment(image)
        labels = np.array([CLASSES.index(name) for name in result.classes])[result.labels]
        return overlay(image.pixels(), labels, CLASSES, legend=False)

    entries = [entry for entry in DEMO_IMAGES if entry.strokes]
    rows = [
        np.hstack([_make_panel(draw(entry)) for entry in entries])
        for draw in (draw_queries, draw_segmentation)
    ]
    return np.vstack(rows)


def _make_panel(pixels: np.ndarray) -> np.ndarray:
    width = round(pixels.shape[1] * _PANEL_HEIGHT_PIXELS / pixels.shape[0])
    margins = ((_PANEL_MARGIN_PIXELS,) * 2,) * 2 + ((0, 0),)
    return np.pad(resize(pixels, (width, _PANEL_HEIGHT_PIXELS)), margins, constant_values=255)


def _print_predictions(console: Console, model: Model, predictions: Predictions) -> None:
    image_count = len({example.image.digest for example in model.examples})
    console.print(
        f"Taught {len(model.classes)} classes from a few strokes and boxes on {image_count} "
        f"photos, with the {model.method} method.\nThese regions touch none of those labels:\n"
    )
    table = Table("Photo", "Box", "Shows", "Answer", "Chance", box=None)
    correct_count = 0
    for entry in DEMO_IMAGES:
        for (label, box), result in zip(entry.queries, predictions[entry.file_name], strict=True):
            correct_count += result.label == label
            probability = f"{result.chance:.0%}" if result.label else ""
            cells = (label or "nothing taught", result.label or "unknown", probability)
            table.add_row(entry.file_name, ",".join(map(str, box)), *cells)
    console.print(table)
    console.print(f"\n{correct_count} of {table.row_count} are right.")


def _print_next_steps(console: Console, root: Path, model_path: Path) -> None:
    entry = DEMO_IMAGES[0]
    box = ",".join(map(str, entry.queries[0][1]))
    commands: dict[str, list[str | Path]] = {
        "Ask and teach in the browser": ["studio", root],
        "Name a region": ["name", model_path, root / entry.file_name, "--box", box],
        "Start on your own photos": ["studio", "my-photos"],
    }
    console.print("\nTry next:", style="bold")
    for title, arguments in commands.items():
        console.print(f"  {title}:\n    {format_shell_command('sightword', *arguments)}")
