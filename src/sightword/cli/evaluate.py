"""The commands that only read a model or a dataset: `evaluate`, `info` and `export`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from sightword.cli import options
from sightword.cli.console import (
    console,
    format_count,
    format_percent,
    format_value,
    print_classes_and_channels,
    print_dataset_source,
)
from sightword.runtime.errors import ModelError, UsageError

ModelOrData = Annotated[
    Path, Argument(metavar="MODEL|DATA", help="A model file, or labelled images.", readable=False)
]
Split = Annotated[
    Literal["train", "val", "test"] | None,
    Option("--part", help="Which part to take, of data that is split. By default train."),
]

_COUNT_METRICS = ("images", "regions", "pixels", "objects", "found")
_METRIC_TITLES = {
    "iou": "IoU",
    "ap": "AP",
    "ap50": "AP50",
    "equal_error": "equal error",
    "mask_ap": "mask AP",
    "mask_ap50": "mask AP50",
    "count_error": "count error",
    "f1": "F1",
}
_MODEL_SUFFIXES = ("", ".sightword", ".safetensors")


def evaluate_model(
    model: options.ModelFile,
    data: options.Data,
    task: Annotated[
        Literal["name", "segment", "detect", "inspect"], Option(help="What to measure.")
    ] = "name",
    threshold: Annotated[
        float | None, Option(metavar="T", help="The threshold of that task's command.")
    ] = None,
    boxes: Annotated[
        bool, Option("--boxes", help="Name each region's bounding box in its place.")
    ] = False,
    classes: Annotated[
        list[str] | None,
        Option("--class", metavar="NAME", help="Measure detection on this class. May be repeated."),
    ] = None,
    false_alarms: options.FalseAlarms = None,
    catch: options.Catch = None,
    roi: options.Roi = None,
    axes: options.Axes = None,
    as_json: options.AsJson = False,
    report: options.Report = None,
) -> None:
    """Measure a model on labelled images.

    Of data that is split, it takes the test part, or else val.
    """
    options.validate_output_file(report, (".html", ".htm"))
    from sightword import evaluation
    from sightword.datasets import read_dataset
    from sightword.trainer import load

    loaded = load(model)
    dataset = read_dataset(data, "test", loaded.classes, axes)
    print_dataset_source(dataset)
    result = evaluation.evaluate(
        loaded,
        dataset,
        task,
        threshold,
        boxes,
        classes,
        false_alarms,
        catch=catch,
        roi=options.parse_roi_option(roi),
    )
    metrics = result.to_dict()
    if as_json:
        console.print_json(metrics)
    else:
        rows = [(title, format_percent(value)) for title, value in result.get_headline_metrics()]
        console.print_table((), rows, "<>")
        _print_class_metrics(metrics)
    if metrics["untaught"]:
        console.print_message(f"Not taught to this model: {', '.join(metrics['untaught'])}.")
    for failure in metrics["failed"]:
        console.print_error(failure["error"])
    if report:
        from sightword.reports import write_report

        write_report(result, report)
        console.print_message(f"Wrote the report to {report}.")
    if metrics["failed"]:
        raise Exit(1)


def show_info(
    path: ModelOrData,
    as_json: options.AsJson = False,
    sheet: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw DATA's labels on a contact sheet: .html, .png or .jpg."),
    ] = None,
    split: Split = None,
    axes: options.Axes = None,
) -> None:
    """Show what a model knows, or how labelled data is understood."""
    if not _is_model(path):
        _show_dataset_info(path, as_json, sheet, split, axes)
        return
    if sheet or split or axes:
        raise UsageError(f"{path}: --sheet, --part and --axes apply only to a dataset, got a model")
    from sightword.trainer import load

    _print_info(load(path).info(), as_json)


def export_model_or_dataset(
    path: ModelOrData,
    output: Annotated[
        Path,
        Option(
            "-o",
            "--output",
            metavar="FILE|DIR",
            help="For a model, a file that ends in .onnx. For data, a new or empty folder.",
        ),
    ],
    dataset_format: Annotated[
        Literal["coco", "labelme", "masks"] | None,
        Option("--format", help="The layout in which to write data. By default coco."),
    ] = None,
    split: Split = None,
    axes: options.Axes = None,
    names_only: Annotated[
        bool, Option("--names-only", help="Leave segmenting out of the ONNX file, for speed.")
    ] = False,
    false_alarms: options.FalseAlarms = None,
    catch: options.Catch = None,
) -> None:
    """Write a model as one ONNX file, or labelled images in another format."""
    if _is_model(path):
        if dataset_format or split or axes:
            raise UsageError(
                f"{path}: --format, --part and --axes apply only to a dataset, got a model"
            )
        _export_model(path, output, names_only, false_alarms, catch)
    elif names_only or (false_alarms, catch) != (None, None) or output.suffix.lower() == ".onnx":
        problem = "not a model; train one first" if path.exists() else "no such file"
        raise UsageError(f"{path}: {problem}")
    else:
        _export_dataset(path, output, dataset_format or "coco", split, axes)


def _is_model(path: Path) -> bool:
    from sightword.storage import is_model_file

    return path.is_file() and (path.suffix.lower() in _MODEL_SUFFIXES or is_model_file(path))


def _export_model(
    path: Path, output: Path, names_only: bool, false_alarms: float | None, catch: float | None
) -> None:
    from sightword.trainer import load

    options.validate_output_file(output, (".onnx",))
    if output.exists() and _is_model(output):
        raise UsageError(f"{output}: the file is a Sightword model, so it is not replaced")
    model = load(path)
    if reason := model.export_obstacle(names_only):
        raise ModelError(f"{path}: {reason}")
    model.export(output, names_only, false_alarms=false_alarms, catch=catch)
    verbs = ["names"]
    if not names_only:
        verbs += ["segments"] * (len(model.clusters) > 1) + ["inspects"] * model.is_for_inspection
    console.print_message(f"Wrote {output}, which {' and '.join(verbs)} images.")


def _export_dataset(
    data: Path, output: Path, dataset_format: str, split: str | None, axes: str | None
) -> None:
    from sightword.datasets import read_dataset
    from sightword.datasets.export import export_dataset

    dataset = read_dataset(data, split or "train", axes=axes)
    print_dataset_source(dataset)
    export_dataset(dataset, output, dataset_format)
    console.print_message(
        f"Wrote {format_count(len(dataset.samples), 'image')} to {output} as {dataset_format}."
    )


def _show_dataset_info(
    data: Path, as_json: bool, sheet: Path | None, split: str | None, axes: str | None
) -> None:
    from sightword.datasets import read_dataset, summarize_dataset

    options.validate_output_file(sheet, (".html", ".htm", ".png", ".jpg", ".jpeg"))
    dataset = read_dataset(data, split or "train", axes=axes)
    if sheet and sheet.exists():
        images = (s.image for s in dataset.samples if isinstance(s.image, Path))
        if any(image.exists() and sheet.samefile(image) for image in images):
            raise UsageError(f"{sheet}: the file is an image of the dataset, so it is not replaced")
    summary = summarize_dataset(dataset)
    _print_info(summary, as_json)
    if sheet:
        from sightword.reports import contact_sheet

        contact_sheet(dataset, sheet)
        console.print_message(f"Drew the labels on {sheet}.")
    if errors := summary["errors"]:
        unusable_count = len(dataset.samples) - summary["images"]
        cause = (
            f"{format_count(unusable_count, 'image')} would stop training; first,"
            if unusable_count
            else "training would stop:"
        )
        console.print_error(f"{cause} {errors[0]}")
        raise Exit(1)


def _print_info(info: dict[str, Any], as_json: bool) -> None:
    if as_json:
        console.print_json(info)
        return
    separate_keys = ("classes", "views", "skipped", "errors", "channels")
    rows = [
        (k.replace("_", " "), format_value(v)) for k, v in info.items() if k not in separate_keys
    ]
    console.print_table((), [row for row in rows if row[1]], "<<")
    console.print_line()
    print_classes_and_channels(info)
    if skipped := info.get("skipped"):
        console.print_line()
        console.print_heading(f"skipped ({len(skipped):,})")
        for line in skipped:
            console.print_line(line)


def _print_class_metrics(metrics: dict[str, Any]) -> None:
    if not metrics["classes"]:
        return
    columns = list(next(iter(metrics["classes"].values())))
    rows = []
    for label, row in metrics["classes"].items():
        cells = (f"{row[c]:,}" if c in _COUNT_METRICS else format_percent(row[c]) for c in columns)
        rows.append((label, *cells))
    console.print_line()
    titles = (_METRIC_TITLES.get(column, column) for column in columns)
    console.print_table(("class", *titles), rows, "<" + ">" * len(columns))
