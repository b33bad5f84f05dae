"""What each batch command computes for one image or plane, and for all planes of a file."""

import json
import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from sightword.batch.inputs import InputFile
from sightword.batch.results import (
    IMAGE_COPY,
    POSITION_FIELDS,
    Result,
    Row,
    Targets,
    encode_mask,
    format_class_view,
)
from sightword.batch.series import VOLUME_FIELDS, ProcessedSeries, Series, assign_object_ids
from sightword.batch.writers.labels import INSTANCE_MASK
from sightword.datasets import BACKGROUND, Annotation
from sightword.datasets.export.image_copies import copy_file
from sightword.datasets.export.json_formats import build_labelme_document
from sightword.datasets.export.masks import MaskPalette
from sightword.datasets.formats.object_table import build_instance_map, write_instance_mask
from sightword.drawing import (
    MAX_SIDE_PIXELS,
    append_legend,
    draw_outlines,
    overlay,
    read_downscaled,
)
from sightword.images import Picture, select_region, write_geotiff
from sightword.images.color import get_class_color
from sightword.images.geometry import Region
from sightword.images.io.tiff_writer import StackMetadata, write_stack
from sightword.images.measurements import measure
from sightword.images.roi import parse_roi
from sightword.model import Model, validate_threshold
from sightword.runtime.errors import UsageError
from sightword.runtime.files import replace_atomically, write_atomically
from sightword.tasks.anomaly_detection.classes import NORMAL_CLASS
from sightword.tasks.anomaly_detection.result import FlawedRegion, Inspection, draw_inspection
from sightword.tasks.detection import Detection

ANOMALOUS_LABEL = "flawed"

# Output column of `detect` -> attribute of `Measurements`, in column order.
_MEASUREMENT_COLUMNS = {
    "area": "area",
    "centroid": "centroid",
    "perimeter": "perimeter",
    "major_axis": "major_axis",
    "minor_axis": "minor_axis",
    "unit": "unit",
    "mean_intensity": "mean_intensity",
}
_SEGMENT_BYTES_PER_PIXEL = 25  # peak memory without probabilities
_PROBABILITY_BYTES_PER_PIXEL = 12  # additional peak memory for each class
_GEOTIFF_VOID_ID = 65535  # the no-data value; it wraps to 255 in an 8-bit mask


class JobOutput(NamedTuple):
    """What a job computed for one image or plane.

    Attributes:
        rows: The command's fields; absent ones become None.
        encoded_masks: One `encode_mask` string per row, if an output needs them.
        arrays: Arrays to hold in the checkpoint until `Job.write_series`, by name.
    """

    rows: list[Row]
    encoded_masks: Sequence[str] = ()
    arrays: dict[str, np.ndarray] | None = None


class Job(ABC):
    """The command-specific steps of a batch. Instances are pickled and sent to workers.

    Attributes:
        command: The CLI command.
        progress_title: The description of the progress bar.
        fields: The fields of a row, between `file` and `POSITION_FIELDS`.
        bytes_per_pixel: An upper bound on the memory that processing an image needs.
        series_unsupported_reason: Why the output cannot describe a stack or a video, or None.
        options: The arguments of the prediction, which a resumed run must repeat.
    """

    command: ClassVar[str]
    progress_title: ClassVar[str]
    fields: ClassVar[tuple[str, ...]]
    bytes_per_pixel: int
    series_unsupported_reason: str | None = None

    def __init__(self, roi: Any = None, **options: Any) -> None:
        validate_threshold(options.get("threshold"))
        if (scale := options.get("scale")) is not None and not 0 < scale < math.inf:
            raise UsageError(f"scale must be a finite number above 0, got {scale}")
        self.options, self._roi = options, None
        if roi is not None:
            (self._roi,) = (parsed := parse_roi(roi)).values()
            options["roi"] = Picture(parsed["mask"]).digest if "mask" in parsed else self._roi

    @abstractmethod
    def process_image(self, model: Model, image: Picture, targets: Targets) -> JobOutput:
        """Predict on one image or plane, and write the temporary files of `targets`."""

    def estimate_resize_factor(self, model: Model, series: Series) -> float | None:
        """Return the resize factor for all planes of a file, or None if the job uses none."""
        if self.options.get("scale") is not None:
            return None
        return model.estimate_resize_factor(series.read_representative_plane())

    def join_planes(
        self, results: Iterator[Result], series: Series, targets: Targets
    ) -> Iterator[Result]:
        """Add the fields that depend on the whole file to the results of its planes."""
        return results

    def write_series(self, processed: ProcessedSeries, targets: Targets) -> list[Row]:
        """Write a file's output stacks and video. Return the rows that its directories need."""
        return []

    def complete_row(self, input_file: InputFile, row: Row) -> Row:
        """Return `row` with every field in output order."""
        defaults = dict.fromkeys((*self.fields, *POSITION_FIELDS))
        return {"file": input_file.display_path, **defaults, **row}

    def make_failure(self, input_file: InputFile, message: str) -> Result:
        """Return the result of a file that failed."""
        row = self.complete_row(input_file, {"error": message})
        return Result.from_input(input_file, [row], error=message)


class NameJob(Job):
    """Classifies the same region, or the whole, of each image."""

    command, progress_title, bytes_per_pixel = "name", "Naming", 8
    fields = ("label", "view", "confidence", "error", "similarity", "familiarity", "scale")

    def __init__(self, region: dict[str, Any], threshold: float | None) -> None:
        super().__init__(**region, threshold=threshold)
        self._region = region

    def process_image(self, model: Model, image: Picture, targets: Targets) -> JobOutput:
        """Return one row with the predicted class."""
        prediction = model.name(image, **self.options)
        row = {
            "label": prediction.label,
            "view": prediction.view,
            "confidence": prediction.confidence,
            "similarity": prediction.similarity,
            "familiarity": prediction.familiarity,
            "scale": prediction.scale,
        }
        return JobOutput([row])

    def estimate_resize_factor(self, model: Model, series: Series) -> float | None:
        """Estimate the factor from the selected region of a representative plane."""
        plane = series.read_representative_plane()
        return model.estimate_resize_factor(plane, [select_region(plane, **self._region)])


def normalize_region(box: Any, polygon: Any, mask: Any) -> dict[str, Any]:
    """Validate a region once, instead of failing on every image.

    Args:
        box: (x0, y0, x1, y1) in pixels, or None.
        polygon: Three or more (x, y) points, or None.
        mask: A mask array or the path of a mask image, or None.

    Returns:
        The keyword arguments `box`, `polygon` and `mask` of `Model.name`.

    Raises:
        UsageError: If more than one is passed.
        RegionError: If the box or the polygon is malformed.
    """
    region = {"box": box, "polygon": polygon, "mask": mask}
    if len(passed := [name for name, value in region.items() if value is not None]) > 1:
        raise UsageError(f"pass only one of box, polygon and mask, got {' and '.join(passed)}")
    if box is not None:
        region["box"] = Region.from_box(box).box
    if polygon is not None:
        region["polygon"] = Region.from_polygons([polygon]).polygons[0].tolist()
    if isinstance(mask, str | os.PathLike):
        region["mask"] = Path(mask).absolute()  # cluster workers have another working directory
    return region


class SegmentJob(Job):
    """Segments each image, and writes its mask, overlay and class probabilities."""

    command, progress_title = "segment", "Segmenting"
    fields = ("areas", "width", "height", "mask", "error", "scale")

    def __init__(
        self, directory: Path, palette: MaskPalette, probability_channel_count: int, **options: Any
    ) -> None:
        super().__init__(**options)
        self._directory, self._palette = directory, palette
        self._with_probabilities = probability_channel_count > 0
        probability_bytes = _PROBABILITY_BYTES_PER_PIXEL * probability_channel_count
        self.bytes_per_pixel = _SEGMENT_BYTES_PER_PIXEL + probability_bytes

    def process_image(self, model: Model, image: Picture, targets: Targets) -> JobOutput:
        """Return one row with the area of each class, and the label map of a plane."""
        segmentation = model.segment(image, self.options["threshold"], self.options["scale"])
        labels, classes, palette = segmentation.labels, segmentation.classes, self._palette
        row: Row = {"areas": segmentation.areas(), "scale": segmentation.scale}
        row["width"], row["height"] = image.size
        arrays = {"labels": labels}
        if self._with_probabilities:
            arrays["probabilities"] = segmentation.probabilities()
        if image.is_stack_plane:
            return JobOutput([row], arrays=arrays)
        colors = [palette.classes[name].color for name in classes]
        if self._with_probabilities:
            tags = image.read_geotiff_tags()
            metadata = StackMetadata(pixel_size=image.pixel_size, geotiff_tags=tags)
            path, channels = (
                targets["probabilities"].temp_path,
                list(zip(classes, colors, strict=True)),
            )
            write_stack(path, [arrays["probabilities"]], metadata, 1, channels=channels)
        palette.write_mask(targets["mask"].temp_path, labels, classes)
        if image.is_georeferenced:
            class_ids = palette.encode_labels(labels, classes, _GEOTIFF_VOID_ID)
            write_geotiff(targets["geotiff"].temp_path, class_ids, palette.colors, image)
        if "overlay" in targets:
            pixels = overlay(read_downscaled(image), labels, classes, colours=colors)
            _write_jpeg(targets["overlay"].temp_path, pixels)
        return JobOutput([row | self._get_mask_field(targets)])

    def join_planes(
        self, results: Iterator[Result], series: Series, targets: Targets
    ) -> Iterator[Result]:
        """Add the path of the file's mask stack to each row."""
        return _update_rows(results, self._get_mask_field(targets))

    def write_series(self, processed: ProcessedSeries, targets: Targets) -> list[Row]:
        """Write the mask and probability stacks, the overlays, and the copy of a stack."""
        palette, void = self._palette, self._palette.void
        classes = list(next(processed.iter_results()).rows[0]["areas"])
        colors = [palette.classes[name].color for name in classes]
        class_colors = list(zip(classes, colors, strict=True))
        label_maps = processed.iter_arrays("labels")
        processed.write_label_stack(
            targets["mask"].temp_path,
            (palette.encode_labels(labels, classes, void.class_id) for labels in label_maps),
            max(len(palette.colors) - 1, void.class_id),
            void.class_id,
            palette=[*palette.colors, *[void.color] * 256][:256],
        )
        if target := targets.get("probabilities"):
            planes = processed.iter_arrays("probabilities")
            processed.write_stack(target.temp_path, planes, 1, np.nan, channels=class_colors)

        def draw_plane(image: Picture, labels: np.ndarray, max_side: int) -> np.ndarray:
            pixels = read_downscaled(image, max_side)
            pixels = overlay(
                pixels, labels, classes, legend=False, colours=colors, longest=max_side
            )
            return append_legend(pixels, [e for e in class_colors if e[0] != BACKGROUND])

        if target := targets.get("overlay"):
            processed.write_drawings(target.temp_path, draw_plane, processed.iter_arrays("labels"))
        if IMAGE_COPY in targets and (stack_path := processed.series.planes.path):
            copy_file(stack_path, targets[IMAGE_COPY].temp_path)
        return []

    def _get_mask_field(self, targets: Targets) -> Row:
        return {"mask": targets["mask"].path.relative_to(self._directory).as_posix()}


class DetectJob(Job):
    """Detects and measures objects, and writes drawings, instance masks and LabelMe files."""

    command, progress_title, bytes_per_pixel = "detect", "Detecting", 15
    fields = (
        *("label", "view", "confidence", "box", "error", "object"),
        *_MEASUREMENT_COLUMNS,
        *("object_image", "scale"),
        *VOLUME_FIELDS,
    )

    def __init__(
        self, model: Model, is_coco: bool, mask_directory: Path | None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._is_coco, self._mask_directory = is_coco, mask_directory
        colors = model.class_colours
        self._colors = {
            name: colors.get(name) or get_class_color(i) for i, name in enumerate(model.classes)
        }
        if is_coco:
            self.series_unsupported_reason = (
                "COCO can refer only to whole image files, not to frames or slices; "
                "write .csv or .json, or save each plane with its masks by --format labelme"
            )

    def process_image(self, model: Model, image: Picture, targets: Targets) -> JobOutput:
        """Return one row per detection."""
        detections = model.detect(
            image, self.options["threshold"], self.options["scale"], roi=self._roi
        )
        regions = [detection.region for detection in detections]
        rows: list[Row] = []
        for detection, measurements in zip(detections, measure(image, detections), strict=True):
            row: Row = {
                "label": detection.label,
                "view": detection.view,
                "confidence": detection.confidence,
                "box": list(detection.box),
                "object": len(rows) + 1,
                "scale": detection.scale,
            }
            for column, attribute in _MEASUREMENT_COLUMNS.items():
                value = getattr(measurements, attribute)
                # A list, so that the row is equal after a JSON round trip through the checkpoint.
                row[column] = list(value) if isinstance(value, tuple) else value
            rows.append(row | self._get_mask_field(targets))
        if "labelme" in targets:
            _write_labelme(targets, image, detections)
        if target := targets.get("drawing"):
            counts = Counter(row["label"] for row in rows).most_common()
            _write_jpeg(target.temp_path, self._draw_detections(image, rows, regions, counts))
        if target := targets.get(INSTANCE_MASK):
            write_instance_mask(target.temp_path, image, regions)
        # The masks of a plane are needed for linking, instance mask stacks and drawings.
        needs_masks = self._is_coco or image.is_stack_plane
        return JobOutput(rows, list(map(encode_mask, regions)) if needs_masks else ())

    def join_planes(
        self, results: Iterator[Result], series: Series, targets: Targets
    ) -> Iterator[Result]:
        """Number the objects through the file, and add the path of its instance mask stack."""
        return _update_rows(assign_object_ids(results, series), self._get_mask_field(targets))

    def write_series(self, processed: ProcessedSeries, targets: Targets) -> list[Row]:
        """Write the instance mask stack and the drawings. Return each object's label, by ID."""
        class_rows = {label: {"label": label} for label in self._colors}  # shared, to save memory
        objects = [class_rows[row["label"]] for r in processed.iter_results() for row in r.rows]

        def build_plane(result: Result) -> np.ndarray:
            sections = zip(result.section_rows, result.decode_annotations(), strict=True)
            regions = [(row["object"], annotation.region) for row, annotation in sections]
            return build_instance_map(result.size, regions, len(objects))

        def draw_plane(image: Picture, result: Result, max_side: int) -> np.ndarray:
            counts = Counter(row["label"] for row in result.section_rows)
            # Every frame lists every class, so that the legend does not move.
            legend = [(label, counts[label]) for label in self._colors if label != BACKGROUND]
            regions = [annotation.region for annotation in result.decode_annotations()]
            return self._draw_detections(image, result.section_rows, regions, legend, max_side)

        if target := targets.get(INSTANCE_MASK):
            planes = map(build_plane, processed.iter_results())
            processed.write_label_stack(target.temp_path, planes, len(objects), 0)
        if target := targets.get("drawing"):
            processed.write_drawings(target.temp_path, draw_plane, processed.iter_results())
        return objects

    def _get_mask_field(self, targets: Targets) -> Row:
        if self._mask_directory is None or INSTANCE_MASK not in targets:
            return {}
        relative_path = targets[INSTANCE_MASK].path.relative_to(self._mask_directory)
        return {"object_image": relative_path.as_posix()}

    def _draw_detections(
        self,
        image: Picture,
        rows: list[Row],
        regions: list[Region],
        class_counts: list[tuple[str, int]],
        max_side: int = MAX_SIDE_PIXELS,
    ) -> np.ndarray:
        return draw_outlines(
            read_downscaled(image, max_side),
            regions,
            [f"{format_class_view(row)} {row['confidence']:.2f}" for row in rows],
            [self._colors[row["label"]] for row in rows],
            [(f"{label}: {count:,}", self._colors[label]) for label, count in class_counts],
            size=image.size,
            longest=max_side,
        )


class InspectJob(Job):
    """Scores each image for anomalies, and draws heat maps.

    Attributes:
        normal_label: The label of an image without anomalies.
    """

    command, progress_title, bytes_per_pixel = "inspect", "Inspecting", 15
    fields = ("score", "flawed", "label", "regions", "error", "threshold")

    def __init__(self, model: Model, with_drawings: bool, **options: Any) -> None:
        super().__init__(**options)
        self._with_drawings = with_drawings
        # A single normal class keeps its name, so that teaching the sorted copies extends it.
        classes = model.normal_classes
        has_class_name = len(classes) == 1 and classes[0] != ANOMALOUS_LABEL
        self.normal_label = classes[0] if has_class_name else NORMAL_CLASS

    def process_image(self, model: Model, image: Picture, targets: Targets) -> JobOutput:
        """Return one row with the anomaly score and regions, and the patch scores of a plane."""
        false_alarms, catch = self.options["false_alarms"], self.options["catch"]
        inspection = model.inspect(image, false_alarms, roi=self._roi, catch=catch)
        if target := targets.get("drawing"):
            _write_jpeg(target.temp_path, _draw_heat_map(image, inspection))
        regions = [
            {"box": list(r.box), "score": r.score, "label": r.label} for r in inspection.regions
        ]
        row = {
            "score": inspection.score,
            "flawed": inspection.flawed,
            "label": ANOMALOUS_LABEL if inspection.flawed else self.normal_label,
            "regions": regions,
            "threshold": inspection.threshold,
        }
        if self._with_drawings and image.is_stack_plane:
            return JobOutput([row], arrays={"patch_scores": inspection.patch_scores})
        return JobOutput([row])

    def estimate_resize_factor(self, model: Model, series: Series) -> float | None:
        """Return None: anomaly scores do not depend on a per-file resize factor."""
        return None

    def write_series(self, processed: ProcessedSeries, targets: Targets) -> list[Row]:
        """Write the heat maps of all planes."""
        patch_scores = processed.iter_arrays("patch_scores")
        inspections = map(_restore_inspection, processed.iter_results(), patch_scores, strict=False)
        processed.write_drawings(targets["drawing"].temp_path, _draw_heat_map, inspections)
        return []


def _restore_inspection(result: Result, patch_scores: np.ndarray) -> Inspection:
    (row,) = result.rows
    return Inspection(
        score=row["score"],
        flawed=row["flawed"],
        threshold=row["threshold"],
        regions=[FlawedRegion(tuple(r["box"]), r["score"], r["label"]) for r in row["regions"]],
        patch_scores=patch_scores,
        size=result.size,
    )


def _draw_heat_map(
    image: Picture, result: Inspection, max_side: int = MAX_SIDE_PIXELS
) -> np.ndarray:
    return draw_inspection(read_downscaled(image, max_side), result, max_side)


def _update_rows(results: Iterable[Result], fields: Row) -> Iterator[Result]:
    return (replace(result, rows=[row | fields for row in result.rows]) for result in results)


def _write_labelme(targets: Targets, image: Picture, detections: list[Detection]) -> None:
    image_path = targets[IMAGE_COPY].path if IMAGE_COPY in targets else Path(image.name)
    annotations = [Annotation(d.label, d.region, d.view) for d in detections]
    scores = [detection.confidence for detection in detections]
    document = build_labelme_document(image_path.name, image.size, annotations, scores)
    write_atomically(targets["labelme"].temp_path, json.dumps(document, indent=2))


def _write_jpeg(path: Path, pixels: np.ndarray) -> None:
    with replace_atomically(path) as temp_path:
        # Chroma subsampling would blur thin outlines.
        Image.fromarray(pixels).save(temp_path, "JPEG", quality=90, subsampling=0)
