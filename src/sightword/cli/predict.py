"""The batch commands `name`, `segment`, `detect` and `inspect`."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from sightword.cli import options
from sightword.cli.console import console, format_count
from sightword.runtime.errors import RegionError, UsageError

if TYPE_CHECKING:
    from sightword.batch import Result, Summary

Scale = Annotated[
    float | None, Option(metavar="S", help="Magnify the images by this, and not as in training.")
]
RowsFile = Annotated[
    Path | None,
    Option("-o", "--output", metavar="FILE", help="Write a .csv, .jsonl or .json file."),
]

_MAX_SUMMARY_CLASSES = 20  # classes whose counts the summary line lists
_SUMMARY_VERBS = {"name": "Named", "segment": "Segmented", "inspect": "Inspected"}


def _declare_batch_options(
    every: Annotated[
        int, Option(metavar="N", help="Of a video or a stack, take only every Nth frame.")
    ] = 1,
    axes: options.Axes = None,
    resume: Annotated[
        bool, Option("--resume", help="Finish an interrupted run, keeping what it has done.")
    ] = False,
    cluster: options.ClusterAddress = None,
) -> None:
    """Never called: its parameters are the options that `_add_batch_options` appends."""


def _add_batch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `**batch_options` by the shared options in the signature that Typer reads."""
    *parameters, _ = inspect.signature(command).parameters.values()
    parameters += inspect.signature(_declare_batch_options).parameters.values()
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


@_add_batch_options
def name_images(
    model: options.ModelFile,
    inputs: options.Inputs,
    box: Annotated[
        str | None,
        Option(metavar="X0,Y0,X1,Y1", help="Name this box, in pixels from the top left."),
    ] = None,
    polygon: Annotated[
        str | None, Option(metavar="X,Y,X,Y,...", help="Name the inside of this outline.")
    ] = None,
    mask: Annotated[
        Path | None,
        Option(metavar="FILE", help="Name the pixels that are not black in this image."),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(
            metavar="T",
            help="Answer unknown below this similarity, from 0 (never) to 1. "
            "The model has its own default.",
        ),
    ] = None,
    as_json: options.AsJson = False,
    output: RowsFile = None,
    sort_into: Annotated[
        Path | None,
        Option(metavar="DIR", help="Copy each photo or frame to DIR/CLASS or DIR/unknown."),
    ] = None,
    **batch_options: Any,
) -> None:
    """Name a region of each image, or the whole image."""
    regions = {"--box": box, "--polygon": polygon, "--mask": mask}
    if len(passed := [option for option, value in regions.items() if value is not None]) > 1:
        raise UsageError(
            f"pass only one of --box, --polygon and --mask, got {' and '.join(passed)}"
        )
    corners = options.parse_numbers(box, "--box", "X0,Y0,X1,Y1")
    points = options.parse_numbers(polygon, "--polygon", "X,Y,X,Y,X,Y,...")
    options.validate_output_file(output)
    from sightword.batch import name_files
    from sightword.batch.jobs import normalize_region

    try:
        batch_options |= normalize_region(corners, points, mask)
    except RegionError as error:
        raise UsageError(f"{inputs[0]}: {error}") from None
    run = partial(
        name_files, output=output, threshold=threshold, sort_into=sort_into, **batch_options
    )
    _run_batch("name", run, model, inputs, [output, sort_into], as_json, show_table=not output)


@_add_batch_options
def segment_images(
    model: options.ModelFile,
    inputs: options.Inputs,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.")],
    threshold: Annotated[
        float | None,
        Option(metavar="T", help="Leave pixels below this confidence, from 0 to 1, unlabelled."),
    ] = None,
    scale: Scale = None,
    masks_only: Annotated[
        bool, Option("--masks-only", help="Write no overlays and no copies of the photos.")
    ] = False,
    probabilities: Annotated[
        Path | None,
        Option(metavar="DIR", help="Save a TIFF of each image with a channel for each class."),
    ] = None,
    as_json: options.AsJson = False,
    **batch_options: Any,
) -> None:
    """Label every pixel of each image.

    DIR gets masks, overlays and each class's area, in a layout that train reads back.
    """
    from sightword.batch import segment_files

    run = partial(
        segment_files,
        output_directory=output,
        threshold=threshold,
        scale=scale,
        masks_only=masks_only,
        probabilities=probabilities,
        **batch_options,
    )
    _run_batch("segment", run, model, inputs, [output, probabilities], as_json, show_table=True)


@_add_batch_options
def detect_objects(
    model: options.ModelFile,
    inputs: options.Inputs,
    threshold: Annotated[
        float | None,
        Option(
            metavar="T", help="Report objects from this confidence up; 0 gives every candidate."
        ),
    ] = None,
    scale: Scale = None,
    roi: options.Roi = None,
    as_json: options.AsJson = False,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="FILE",
            help="Write a .csv, .jsonl, .json or .coco.json file; for LabelMe, a folder.",
        ),
    ] = None,
    output_format: Annotated[
        Literal["csv", "json", "jsonl", "coco", "coco-results", "labelme"] | None,
        Option("--format", help="The format of -o, where its name does not tell."),
    ] = None,
    ids_from: Annotated[
        Path | None,
        Option(metavar="FILE", help="For coco-results, use the ids of this COCO ground truth."),
    ] = None,
    draw: Annotated[
        Path | None,
        Option(metavar="DIR", help="Save each image, stack or video with its outlines."),
    ] = None,
    counts: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write a count for each image and class.")
    ] = None,
    labels: Annotated[
        Path | None,
        Option(metavar="DIR", help="Save 16-bit images that number the objects, as for Fiji."),
    ] = None,
    **batch_options: Any,
) -> None:
    """Find, outline, count and measure the taught objects in each image."""
    if output_format != "labelme":
        options.validate_output_file(output)
    options.validate_output_file(counts)
    from sightword.batch import detect_files

    run = partial(
        detect_files,
        output=output,
        format=output_format,
        ids_from=ids_from,
        threshold=threshold,
        scale=scale,
        roi=options.parse_roi_option(roi),
        draw=draw,
        counts=counts,
        labels=labels,
        **batch_options,
    )
    outputs = [output, counts, labels, draw]
    _run_batch("detect", run, model, inputs, outputs, as_json, show_table=not (output or counts))


@_add_batch_options
def inspect_images(
    model: options.ModelFile,
    inputs: options.Inputs,
    false_alarms: options.FalseAlarms = None,
    catch: options.Catch = None,
    roi: options.Roi = None,
    as_json: options.AsJson = False,
    output: RowsFile = None,
    draw: Annotated[
        Path | None, Option(metavar="DIR", help="Save a heat map of each image, with its flaws.")
    ] = None,
    sort_into: Annotated[
        Path | None,
        Option(metavar="DIR", help="Copy each photo or frame to DIR/good or DIR/flawed."),
    ] = None,
    **batch_options: Any,
) -> None:
    """Find flaws: what is unlike the good examples.

    Those are its only class, or a class called good, normal, ok or the like, or the one that
    train was given with --set normal=CLASS.
    """
    options.validate_output_file(output)
    from sightword.batch import inspect_files

    run = partial(
        inspect_files,
        output=output,
        false_alarms=false_alarms,
        catch=catch,
        roi=options.parse_roi_option(roi),
        draw=draw,
        sort_into=sort_into,
        **batch_options,
    )
    outputs = [output, draw, sort_into]
    _run_batch("inspect", run, model, inputs, outputs, as_json, show_table=not output)


def _run_batch(
    command: str,
    run: Callable[..., Summary],
    model_path: Path,
    inputs: list[str],
    outputs: list[Path | None],
    as_json: bool,
    show_table: bool,
) -> None:
    """Call `run(model, inputs, on_result=...)`, printing its rows and then a summary line."""
    from sightword.batch.writers.files import JsonWriter
    from sightword.cli.tables import TABLES
    from sightword.trainer import load

    model = load(model_path)
    writer = JsonWriter(console) if as_json else TABLES[command](model) if show_table else None
    paths = [str(path) for path in outputs if path]
    output_list = " and ".join(filter(None, [", ".join(paths[:-1]), *paths[-1:]]))
    label_counts: Counter[str] = Counter()
    plane_nouns: set[str] = set()

    def print_result(result: Result) -> None:
        if result.is_plane:
            plane_nouns.add("frame" if result.position["z"] is None else "slice")
        if result.error:
            console.print_error(result.error)
        elif command in ("detect", "inspect"):
            label_counts.update(row["label"] for row in result.rows)
        if writer:
            writer.write(result)

    if paths:
        console.interrupt_hint = "Add --resume to the same command to finish."
    summary = run(model, inputs, on_result=print_result)
    if writer:
        writer.close()
    if summary.planes or (summary.photos and (paths or summary.files > 1 or command == "detect")):
        plane_noun = plane_nouns.pop() if len(plane_nouns) == 1 else "plane"
        line = _format_summary(command, summary, label_counts, plane_noun)
        console.print_message(f"{line}. Wrote {output_list}" if paths else f"{line}.")
    if summary.failed:
        raise Exit(1)


def _format_summary(
    command: str, summary: Summary, label_counts: Counter[str], plane_noun: str
) -> str:
    verb = _SUMMARY_VERBS.get(command) or f"Found {format_count(label_counts.total(), 'object')} in"
    totals = [format_count(summary.photos, "image")] if summary.photos else []
    if summary.planes:
        files = format_count(summary.series, "file")
        totals.append(f"{format_count(summary.planes, plane_noun)} of {files}")
    line = f"{verb} {' and '.join(totals)}"
    if label_counts:
        counts = [f"{name}: {n:,}" for name, n in label_counts.most_common(_MAX_SUMMARY_CLASSES)]
        line += f" ({', '.join(counts)}{', ...' * (len(label_counts) > _MAX_SUMMARY_CLASSES)})"
    if summary.resumed_images:
        line += f"; {summary.resumed_images:,} of them before resuming"
    if summary.failed:
        failed = format_count(summary.failed, "file") if summary.planes else f"{summary.failed:,}"
        line += f"; {failed} failed"
    return line
