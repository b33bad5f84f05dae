"""`name`, `segment`, `detect` and `inspect` on any number of files, on all cores or on a cluster.

Each function validates its arguments, registers its outputs with a `Batch`, and runs its `Job`.
A file that fails gives an error row and counts in `Summary.failed`; it raises no exception.
"""

from functools import partial
from pathlib import Path
from typing import Any, Unpack

from sightword.batch.inputs import InputPaths, PathLike
from sightword.batch.jobs import (
    ANOMALOUS_LABEL,
    DetectJob,
    InspectJob,
    NameJob,
    SegmentJob,
    normalize_region,
)
from sightword.batch.results import IMAGE_COPY, Result, Summary
from sightword.batch.runner import Batch, BatchOptions
from sightword.batch.writers.directories import PathTemplates, ResultsDirectory, SortedDirectory
from sightword.batch.writers.files import (
    ROW_FORMATS,
    CocoIds,
    CocoResultsWriter,
    CocoWriter,
    CountsWriter,
    GroundTruthIds,
    WriterFactory,
    format_intensity_column,
    get_row_format,
    make_row_writer,
)
from sightword.batch.writers.labels import (
    InstanceMaskDirectory,
    MaskDirectory,
    validate_coco_path,
    validate_outside_dataset,
)
from sightword.datasets import BACKGROUND
from sightword.datasets.export.masks import MaskPalette
from sightword.datasets.formats.object_table import OBJECT_TABLE_FILENAME
from sightword.datasets.label_map import LABEL_MAP_FILENAME
from sightword.images import Picture
from sightword.images.metadata import RGB_CHANNEL_NAMES
from sightword.model import Model
from sightword.runtime.errors import UsageError
from sightword.tasks.anomaly_detection.threshold import validate_threshold_options

__all__ = [
    "BatchOptions",
    "Result",
    "Summary",
    "detect_files",
    "inspect_files",
    "name_files",
    "segment_files",
]

_DETECT_FORMATS = (*ROW_FORMATS, "coco", "coco-results", "labelme")

_MASK_PATHS: PathTemplates = {
    "image": {"mask": "masks/{name}.png", "geotiff": "geotiffs/{name}.tif"},
    "stack": {"mask": "masks/{name}.tif"},
    "video": {"mask": "masks/{name}.tif"},
}
_OVERLAY_PATHS: PathTemplates = {
    "image": {IMAGE_COPY: "images/{name}{suffix}", "overlay": "overlays/{name}.jpg"},
    "stack": {IMAGE_COPY: "images/{name}{suffix}", "overlay": "overlays/{name}.tif"},
    "video": {"overlay": "overlays/{name}.mp4"},
}
_SEGMENT_PATHS: PathTemplates = {key: _MASK_PATHS[key] | _OVERLAY_PATHS[key] for key in _MASK_PATHS}
_PROBABILITY_PATHS: PathTemplates = {key: {"probabilities": "{name}.tif"} for key in _MASK_PATHS}
_DRAWING_PATHS: PathTemplates = {
    "image": {"drawing": "{name}.jpg"},
    "stack": {"drawing": "{name}.tif"},
    "video": {"drawing": "{name}.mp4"},
}
_LABELME_FILES = {"labelme": "{name}.json", IMAGE_COPY: "{name}{suffix}"}
_LABELME_PATHS: PathTemplates = {"image": _LABELME_FILES, "plane": _LABELME_FILES}


def name_files(
    model: Model,
    inputs: InputPaths,
    output: PathLike | None = None,
    *,
    box: Any = None,
    polygon: Any = None,
    mask: Any = None,
    threshold: float | None = None,
    sort_into: PathLike | None = None,
    **options: Unpack[BatchOptions],
) -> Summary:
    """Classify the same region, or the whole, of each image and plane.

    Args:
        model: A trained model.
        inputs: One or more files, directories or glob patterns.
        output: A .csv, .json or .jsonl file for the rows.
        box: The region as (x0, y0, x1, y1) in pixels.
        polygon: The region as three or more (x, y) points.
        mask: The region as an array of shape (height, width), or the path of such an image.
        threshold: Minimum similarity of a known class, in [0, 1]. Defaults to the model's.
        sort_into: A directory in which each file is copied to a subdirectory for its class.
        **options: `every`, `axes`, `resume`, `cluster` and `on_result`; see `BatchOptions`.

    Returns:
        The counts of processed and failed files.

    Raises:
        UsageError: If an argument is invalid, or an output must not be replaced.
        RegionError: If `box` or `polygon` is malformed.
        ImageError: If `output` exists and no input does.
        ModelError: If the model cannot run, for example without its weights.
    """
    job = NameJob(normalize_region(box, polygon, mask), threshold)
    with Batch(**options) as batch:
        if mask is not None:
            batch.output_config["mask"] = Picture(mask).digest
        if output is not None:
            batch.files[Path(output)] = make_row_writer(get_row_format(Path(output)), job.fields)
        if sort_into is not None:
            batch.add_directory(SortedDirectory(Path(sort_into), model.classes))
        return batch.run(model, job, inputs)


def segment_files(
    model: Model,
    inputs: InputPaths,
    output_directory: PathLike,
    *,
    threshold: float | None = None,
    scale: float | None = None,
    masks_only: bool = False,
    probabilities: PathLike | None = None,
    **options: Unpack[BatchOptions],
) -> Summary:
    """Segment each image and plane into a directory that `train` can read as a dataset.

    Args:
        model: A trained model.
        inputs: One or more files, directories or glob patterns.
        output_directory: Receives masks/, labelmap.txt, areas.csv, and geotiffs/ for GeoTIFFs.
        threshold: Minimum confidence of a labeled pixel, in [0, 1]. By default all are labeled.
        scale: Resize factor applied before encoding. Estimated for each file if None.
        masks_only: Whether to omit overlays/ and the copies of the inputs in images/.
        probabilities: A directory for float32 TIFFs with one channel per class.
        **options: `every`, `axes`, `resume`, `cluster` and `on_result`; see `BatchOptions`.

    Returns:
        The counts of processed and failed files.

    Raises:
        UsageError: If an argument is invalid, or an output must not be replaced.
        ImageError: If areas.csv exists and no input does.
        ModelError: If the model cannot segment.
    """
    if probabilities is not None:
        _validate_probability_directory(Path(probabilities), Path(output_directory))
    with Batch(**options) as batch:
        templates = _MASK_PATHS if masks_only else _SEGMENT_PATHS
        masks = batch.add_directory(MaskDirectory(Path(output_directory), templates))
        model_palette = MaskPalette.from_classes((), model.class_numbers, model.class_colours)
        palette = masks.merge_palette(model_palette)
        batch.output_config["value of --masks-only"] = masks_only
        batch.files[Path(output_directory, "areas.csv")] = make_row_writer("csv", SegmentJob.fields)
        if probabilities is not None:
            directory = batch.add_directory(
                ResultsDirectory(Path(probabilities), _PROBABILITY_PATHS)
            )
            validate_outside_dataset(directory, [LABEL_MAP_FILENAME, OBJECT_TABLE_FILENAME])
        channel_count = 0 if probabilities is None else len(model.classes)
        job = SegmentJob(masks.path, palette, channel_count, threshold=threshold, scale=scale)
        return batch.run(model, job, inputs)


def detect_files(
    model: Model,
    inputs: InputPaths,
    output: PathLike | None = None,
    *,
    format: str | None = None,
    ids_from: PathLike | None = None,
    threshold: float | None = None,
    scale: float | None = None,
    roi: Any = None,
    draw: PathLike | None = None,
    counts: PathLike | None = None,
    labels: PathLike | None = None,
    **options: Unpack[BatchOptions],
) -> Summary:
    """Detect and measure the objects in each image and plane.

    Args:
        model: A trained model.
        inputs: One or more files, directories or glob patterns.
        output: The results file, or a directory for the format "labelme".
        format: "csv", "json", "jsonl", "coco", "coco-results" or "labelme". By default it follows
            from the suffix of `output`, where .coco.json means "coco".
        ids_from: For "coco-results", the COCO file whose image and category IDs to use.
        threshold: Minimum confidence, in [0, 1]. Defaults to `model.detection_threshold`.
        scale: Resize factor applied before encoding. Estimated for each file if None.
        roi: A box, a polygon or a mask, in which an object's centroid must lie.
        draw: A directory for drawings of the outlines.
        counts: A .csv file with one row per image and class.
        labels: A directory for instance masks and their objects.csv.
        **options: `every`, `axes`, `resume`, `cluster` and `on_result`; see `BatchOptions`.

    Returns:
        The counts of processed and failed files.

    Raises:
        UsageError: If an argument is invalid, or an output must not be replaced.
        DataError: If `ids_from` is unreadable, or does not identify the images and classes.
        ImageError: If a results file exists and no input does.
        ModelError: If the model cannot detect.
    """
    if format not in (None, *_DETECT_FORMATS):
        raise UsageError(f"format must be one of {', '.join(_DETECT_FORMATS)}, got {format!r}")
    if ids_from is not None and format != "coco-results":
        raise UsageError(f"--ids-from needs the format coco-results, got {format}")
    if output is None and format:
        raise UsageError(f"the format {format} needs an output: add -o")
    if counts is not None and Path(counts).suffix.lower() != ".csv":
        raise UsageError(f"{counts}: the name of the counts file must end in .csv")
    _validate_distinct_paths({"-o": output, "--draw": draw, "--counts": counts, "--labels": labels})
    if output is not None and not format:
        has_coco_suffix = Path(output).name.lower().endswith(".coco.json")
        format = "coco" if has_coco_suffix else get_row_format(Path(output))
    is_coco = format in ("coco", "coco-results")
    mask_directory = None if labels is None else Path(labels).resolve()
    job = DetectJob(model, is_coco, mask_directory, threshold=threshold, scale=scale, roi=roi)
    with Batch(**options) as batch:
        batch.output_config["format"] = format
        if output is not None and format == "labelme":
            directory = ResultsDirectory(Path(output), _LABELME_PATHS, "labelme")
            validate_outside_dataset(batch.add_directory(directory), [LABEL_MAP_FILENAME])
        elif output is not None and format:
            batch.files[Path(output)] = _make_detect_writer(model, Path(output), format, ids_from)
        if counts is not None:
            classes = [name for name in model.classes if name != BACKGROUND]
            batch.files[Path(counts)] = partial(CountsWriter, classes)
        if labels is not None:
            batch.add_directory(InstanceMaskDirectory(Path(labels))).validate_contents()
        if draw is not None:
            batch.add_directory(ResultsDirectory(Path(draw), _DRAWING_PATHS))
        return batch.run(model, job, inputs)


def inspect_files(
    model: Model,
    inputs: InputPaths,
    output: PathLike | None = None,
    *,
    false_alarms: float | None = None,
    catch: float | None = None,
    roi: Any = None,
    draw: PathLike | None = None,
    sort_into: PathLike | None = None,
    **options: Unpack[BatchOptions],
) -> Summary:
    """Detect anomalies in each image and plane.

    Args:
        model: A model trained on normal examples.
        inputs: One or more files, directories or glob patterns.
        output: A .csv, .json or .jsonl file for the rows.
        false_alarms: The target false positive rate on normal images, in (0, 1); 0.05 by default.
        catch: Instead of `false_alarms`, the target fraction of anomalous images that are flagged.
        roi: The area to inspect: a box, a polygon or a mask.
        draw: A directory for heat maps.
        sort_into: A directory in which each file is copied to good/ or flawed/.
        **options: `every`, `axes`, `resume`, `cluster` and `on_result`; see `BatchOptions`.

    Returns:
        The counts of processed and failed files. An anomalous image is not a failure.

    Raises:
        UsageError: If an argument is invalid, or an output must not be replaced.
        ImageError: If `output` exists and no input does.
        ModelError: If the model cannot inspect.
    """
    validate_threshold_options(false_alarms, catch)
    if draw is not None and sort_into is not None:
        drawing_directory, sorted_directory = Path(draw).resolve(), Path(sort_into).resolve()
        if drawing_directory.is_relative_to(sorted_directory):
            raise UsageError(
                f"{draw}: --draw must be outside the --sort-into directory {sort_into}"
            )
    job = InspectJob(model, draw is not None, false_alarms=false_alarms, catch=catch, roi=roi)
    with Batch(**options) as batch:
        if output is not None:
            batch.files[Path(output)] = make_row_writer(get_row_format(Path(output)), job.fields)
        if draw is not None:
            batch.add_directory(ResultsDirectory(Path(draw), _DRAWING_PATHS))
        if sort_into is not None:
            classes = [job.normal_label, ANOMALOUS_LABEL]
            batch.add_directory(SortedDirectory(Path(sort_into), classes))
        return batch.run(model, job, inputs)


def _validate_probability_directory(directory: Path, output_directory: Path) -> None:
    """Reject a directory in which probability TIFFs would be read back as masks or images."""
    path, output_path = directory.resolve(), output_directory.resolve()
    reserved = (output_path / Path(name).parent for name in _SEGMENT_PATHS["image"].values())
    if path == output_path or any(map(path.is_relative_to, reserved)):
        raise UsageError(
            f"{directory}: --probabilities needs a separate directory, "
            f"such as {output_directory / 'probabilities'}"
        )


def _validate_distinct_paths(paths_by_option: dict[str, PathLike | None]) -> None:
    options_by_path = {}
    if labels := paths_by_option["--labels"]:
        options_by_path[Path(labels, OBJECT_TABLE_FILENAME).resolve()] = "--labels"
    for option, path in paths_by_option.items():
        if path and (other := options_by_path.setdefault(Path(path).resolve(), option)) != option:
            raise UsageError(f"{path}: {option} and {other} must not write to the same path")


def _make_detect_writer(
    model: Model, output: Path, format: str, ids_from: PathLike | None
) -> WriterFactory:
    if format == "coco-results":
        ids = GroundTruthIds(model.classes, Path(ids_from)) if ids_from else CocoIds(model.classes)
        return partial(CocoResultsWriter, ids)
    if format == "coco":
        validate_coco_path(output)
        return partial(CocoWriter, output.parent.resolve(), CocoIds(model.classes))
    extra_channels = range(len(RGB_CHANNEL_NAMES) + 1, model.channel_count + 1)
    return make_row_writer(
        format, (*DetectJob.fields, *map(format_intensity_column, extra_channels))
    )
