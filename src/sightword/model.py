"""The public `Model`. It connects the tasks, so that no task calls another."""

import copy
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import xxhash

from sightword.datasets import Dataset
from sightword.features.extractor import FeatureExtractor
from sightword.images import ImageSource, Picture, select_region
from sightword.images.color import Color
from sightword.images.geometry import Box, Region, translate_box
from sightword.images.metadata import RGB_CHANNEL_NAMES
from sightword.images.padding import remove_padding
from sightword.images.roi import select_roi
from sightword.methods import METHODS, create_method
from sightword.methods.interface import Classifier, Diagnostics, Method
from sightword.runtime.errors import ModelError, UsageError
from sightword.runtime.files import write_atomically
from sightword.runtime.parallel import ordered_map, single_threaded_blas
from sightword.runtime.progress import track_progress
from sightword.storage import FORMAT_VERSION, Heads, write_model
from sightword.tasks.anomaly_detection.result import Inspection
from sightword.tasks.anomaly_detection.task import AnomalyDetectionTask
from sightword.tasks.anomaly_detection.threshold import format_calibration
from sightword.tasks.base import Stage
from sightword.tasks.classification.open_set import Answer, OpenSetClassifier
from sightword.tasks.classification.task import ClassificationTask
from sightword.tasks.classification.training_data import TaughtExample
from sightword.tasks.detection import Detection
from sightword.tasks.detection.exemplar_table import ExemplarStage
from sightword.tasks.detection.filtering import clip_to_valid_pixels, select_in_roi
from sightword.tasks.detection.task import DetectionTask
from sightword.tasks.detection.volumes import VolumeDetection, link_detections, open_slices
from sightword.tasks.scale_estimation import ScaleEstimator
from sightword.tasks.segmentation.task import PixelRefiner, Segmentation, SegmentationTask
from sightword.training.table import count_rows, make_ragged_column
from sightword.training.trainer import Mapper, Trainer
from sightword.training.training_set import TrainingSet

# Every task, and the stages that serve them. The slowest to fit comes first.
TASK_TYPES: tuple[type[Stage], ...] = (
    DetectionTask,
    AnomalyDetectionTask,
    ClassificationTask,
    PixelRefiner,
    ScaleEstimator,
    SegmentationTask,
    ExemplarStage,
)
TASK_VERSIONS = {task_type.name: task_type.version for task_type in TASK_TYPES}

type Image = ImageSource | Picture


class Model:
    """A trained model. Create one with `sightword.train` or `sightword.load`.

    A model is immutable and thread-safe. Each task's head is fitted on first use, and all of them
    by `save`. An `image` argument is a path, a PIL image, an array of shape (height, width,
    channels), or a plane from `open_planes`. Coordinates are pixels of the upright image.

    Attributes:
        classes: The class names, in the order in which they were first added.
        clusters: The (class, view) pairs that the classifier distinguishes.
        examples: The training regions.
        training_set: The annotations and feature tables from which the heads are fitted.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        heads: Heads | None = None,
        file_format: int = FORMAT_VERSION,
        fixed_resize_factor: float | None = None,
    ) -> None:
        self.training_set, self._file_format = training_set, file_format
        self._extractor, self._fixed_resize_factor = training_set.extractor, fixed_resize_factor
        self._tasks = {
            cls: cls(training_set, (heads or {}).get(cls.name, {})) for cls in TASK_TYPES
        }
        classification = self.get_task(ClassificationTask)
        self.examples, self.clusters = classification.examples, classification.class_views
        self.classes = training_set.palette.sort_classes(name for name, _ in self.clusters)

    def __repr__(self) -> str:
        return f"<Model {self.method}: {len(self.classes)} classes, {len(self.examples)} examples>"

    @property
    def method(self) -> str:
        """The name of the method: "deep", "words" or "phase"."""
        return self.training_set.method.name

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of all the method's settings."""
        return dict(self.training_set.method.settings)

    @property
    def class_numbers(self) -> dict[str, int]:
        """The pixel value of each class in output masks. `teach` never changes one."""
        return dict(self.training_set.palette.class_ids)

    @property
    def class_colours(self) -> dict[str, Color]:
        """The RGB color of each class in output masks and overlays."""
        return dict(self.training_set.palette.colors)

    @property
    def threshold(self) -> float:
        """The default similarity below which `name` answers "unknown"."""
        return self.get_open_set_classifier().threshold

    @property
    def detection_threshold(self) -> float:
        """The default minimum confidence of `detect`."""
        return self.get_task(DetectionTask).threshold

    @property
    def expected_count_error(self) -> float | None:
        """The cross-validated miscount of `detect`, as a fraction of the true count.

        It is None without fully labeled images to hold out. Reading this fits the detector.
        """
        return self.get_task(DetectionTask).expected_count_error

    @property
    def annotation_counts(self) -> dict[str, int]:
        """The numbers of scenes that training treated as "complete" and as "partial"."""
        flags = [r.is_fully_annotated for r in self.training_set.images if not r.is_crop]
        return {"complete": sum(flags), "partial": len(flags) - sum(flags)}

    @property
    def supports_views(self) -> bool:
        """False if the encoder is flip-invariant, so that `teach` rejects views."""
        return not self._extractor.encoder.is_flip_invariant

    @property
    def has_pixel_refiner(self) -> bool:
        """Whether `segment` refines boundaries with a pixel network. Reading this fits it."""
        return bool(self.get_task(PixelRefiner).get_head("network"))

    @property
    def normal_classes(self) -> list[str]:
        """The classes that `inspect` treats as normal. Empty if their names are ambiguous."""
        return list(self.get_task(AnomalyDetectionTask).normal_classes)

    @property
    def is_for_inspection(self) -> bool:
        """Whether the model was trained on a normal class, or on entire images of one class."""
        return self.get_task(AnomalyDetectionTask).is_for_inspection

    @property
    def channel_count(self) -> int:
        """The number of channels in the training files, selected or not. Gray counts as RGB."""
        return len(channels.names if (channels := self._extractor.channels) else RGB_CHANNEL_NAMES)

    @property
    def classifier(self) -> Classifier:
        """The method's classifier, without any fitted state."""
        return self.training_set.method.classifier

    @property
    def diagnostics(self) -> Diagnostics:
        """The method's visualizations and metadata, for reports."""
        return self.training_set.method.diagnostics

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for models with the same settings, scale and training data."""
        method, records = self.training_set.method, self.training_set.images
        annotations = [(r.key, r.annotations, r.is_fully_annotated) for r in records]
        inputs = method.name, dict(method.settings), annotations, self._fixed_resize_factor
        digest = xxhash.xxh3_64(repr(inputs).encode())
        digest.update(self.get_task(ClassificationTask).table["descriptor"].tobytes())
        return f"{digest.hexdigest()}-{method.seed}"

    def name(
        self,
        image: Image,
        box: Any = None,
        polygon: Any = None,
        mask: Any = None,
        threshold: float | None = None,
    ) -> Answer:
        """Classify one region of an image, or the entire image if no region is passed.

        Args:
            image: The image.
            box: (x0, y0, x1, y1), with the far edges excluded.
            polygon: Three or more (x, y) points.
            mask: A mask of the image's size, as an array or a file.
            threshold: The similarity, in [0, 1], below which the label is None for "unknown".
                0 never rejects. Defaults to `Model.threshold`.

        Returns:
            The best class and view, and the ranking of all classes.

        Raises:
            ImageError: If `image` cannot be read.
            RegionError: If the region is malformed, empty or outside the image.
            UsageError: If several regions are passed, or `threshold` is out of range.
        """
        image = self._extractor.open_cached_image(image)
        return self.name_regions(image, [select_region(image, box, polygon, mask)], threshold)[0]

    def name_regions(
        self, image: Image, regions: Sequence[Region], threshold: float | None = None
    ) -> list[Answer]:
        """Classify several regions of one image, each exactly as `name` would.

        Args:
            image: The image.
            regions: Regions inside the image.
            threshold: As for `name`.

        Returns:
            One answer for each region.

        Raises:
            UsageError: If `threshold` is out of range.
        """
        validate_threshold(threshold)
        image = self._extractor.open_cached_image(image)
        extractor = self._get_scaled_extractor(image, regions)
        return self.get_task(ClassificationTask).predict(extractor, image, regions, threshold)

    def similar(
        self, image: Image, box: Any = None, polygon: Any = None, mask: Any = None, count: int = 5
    ) -> list[tuple[TaughtExample, float]]:
        """Find the training examples that are most similar to a region.

        Args:
            image: The image.
            box: As for `name`.
            polygon: As for `name`.
            mask: As for `name`.
            count: The maximum number of results.

        Returns:
            Pairs of an example and its similarity in [0, 1], most similar first.

        Raises:
            RegionError: If the region is malformed, empty or outside the image.
        """
        image = self._extractor.open_cached_image(image)
        region = select_region(image, box, polygon, mask)
        extractor = self._get_scaled_extractor(image, [region])
        task = self.get_task(ClassificationTask)
        return task.find_similar_examples(extractor, image, region, count)

    def segment(
        self,
        image: Image,
        threshold: float | None = None,
        scale: float | None = None,
        *,
        refine: bool = True,
    ) -> Segmentation:
        """Assign a class to every pixel.

        Args:
            image: The image.
            threshold: Minimum confidence, in [0, 1]. Pixels below it get the label -1.
            scale: Resize factor applied before encoding. Estimated from `image` if None.
            refine: If False, skip the pixel network: boundaries are coarser, but a newly trained
                model need not fit that network first.

        Returns:
            The label map, of shape (height, width), with its classes and probabilities.

        Raises:
            ModelError: If the model has fewer than two classes or views.
            UsageError: If `threshold` or `scale` is out of range.
        """
        validate_threshold(threshold)
        self._require_two_classes("segment")
        image = self._extractor.open_cached_image(image)
        extractor = self._get_scaled_extractor(image) if scale is None else self._extractor
        refiner = self.get_task(PixelRefiner).get_head("network") if refine else {}
        return self.get_task(SegmentationTask).predict(extractor, image, threshold, scale, refiner)

    def detect(
        self,
        image: Image,
        threshold: float | None = None,
        scale: float | None = None,
        *,
        roi: Any = None,
    ) -> list[Detection]:
        """Detect object instances.

        Args:
            image: The image.
            threshold: Minimum confidence, in [0, 1]. 0 returns every candidate. Defaults to
                `detection_threshold`.
            scale: Resize factor applied before encoding. Estimated from `image` if None.
            roi: A box, a polygon or a mask. Only objects whose centroid is in it are returned.

        Returns:
            Detections, sorted by descending confidence. None covers a nodata pixel.

        Raises:
            RegionError: If `roi` is malformed, empty or outside the image.
            ModelError: If the model has one class, and no box, outline or point of it.
            UsageError: If `threshold` or `scale` is out of range.
        """
        validate_threshold(threshold)
        if not self.get_task(DetectionTask).supports_single_class:
            self._require_two_classes("detect")
        image = self._extractor.open_cached_image(image)
        region, full_image = select_roi(image, roi), image
        config, origin = self._extractor.scale_config, (0, 0)
        if not config.all_whole_images:  # for a model of crops, the rectangle may be an object
            image, origin = remove_padding(image, config.min_area / 2)
        extractor = self._get_scaled_extractor(image) if scale is None else self._extractor
        detector, windows = self.get_task(DetectionTask), None
        threshold = detector.threshold if threshold is None else threshold
        search_scale = detector.compute_scale(extractor, image, scale)
        # The other tasks are fitted and run only if the detector's own annotations fall short.
        with single_threaded_blas():
            if detector.uses_pyramid:
                classifier = self.get_open_set_classifier(for_boxes=True)
                windows = detector.search_pyramid(extractor, image, threshold, scale, classifier)
            output = detector.predict(extractor, image, threshold, search_scale, windows)
            if output.needs_masks or detector.classes_without_boxes:
                segmentation = self.segment(image, scale=scale)
                output = detector.merge_segmentation(output, segmentation, threshold)
            detections = [
                replace(d, box=translate_box(d.box, origin), scale=output.scale)
                for d in output.detections
            ]
            detections = clip_to_valid_pixels(detections, full_image.read_valid_mask())
            detections = select_in_roi(detections, region)
            if any(detection.label in detector.classes_with_views for detection in detections):
                classifier = self.get_open_set_classifier(for_boxes=True)
                detections = detector.assign_views(extractor, full_image, detections, classifier)
        return sorted(detections, key=lambda detection: -detection.confidence)

    def detect_volume(
        self, stack: Any, threshold: float | None = None, scale: float | None = None
    ) -> list[VolumeDetection]:
        """Detect 3D objects in a z-stack, by linking detections that overlap in adjacent slices.

        Args:
            stack: A file, an array of shape (z, height, width[, channels]), or a list of images.
            threshold: As for `detect`.
            scale: As for `detect`. If None, it is estimated once, from the middle slice.

        Returns:
            The objects, sorted by descending confidence.

        Raises:
            ModelError: If the model has one class, and no box, outline or point of it.
            UsageError: If `stack` has a time or position axis, or an argument is out of range.
        """
        slices = open_slices(stack)
        if not len(slices):
            return []
        model = self.with_scale_of(slices[len(slices) // 2]) if scale is None else self
        detections = ordered_map(lambda plane: model.detect(plane, threshold, scale), slices)
        return link_detections(list(detections), slices[0].layout)

    def inspect(
        self,
        image: Image,
        false_alarms: float | None = None,
        *,
        roi: Any = None,
        catch: float | None = None,
    ) -> Inspection:
        """Find anomalies: areas that are unlike the `normal_classes`.

        Args:
            image: The image.
            false_alarms: The target fraction of normal images that are flagged, in (0, 1). The
                default is 0.05.
            roi: The area to inspect: a box, a polygon or a mask. It has its own threshold.
            catch: Instead of `false_alarms`, the target fraction of anomalous images that are
                flagged, in (0, 1). It needs annotated anomalies.

        Returns:
            The anomaly score, the verdict, a heat map and the anomalous regions.

        Raises:
            ModelError: If the normal class is unknown, or `catch` has no annotated anomalies.
            UsageError: If `false_alarms` or `catch` is out of range, or both are given.
        """
        image = self._extractor.open_cached_image(image)
        task, roi = self.get_task(AnomalyDetectionTask), select_roi(image, roi)
        return task.predict(self._extractor, image, false_alarms, roi=roi, catch=catch)

    def get_inspection_threshold(
        self, false_alarms: float | None = None, *, catch: float | None = None
    ) -> float:
        """Get the decision threshold of `inspect`.

        Args:
            false_alarms: As for `inspect`.
            catch: As for `inspect`.

        Returns:
            The anomaly score above which an image is flagged.

        Raises:
            UsageError: If `false_alarms` or `catch` is out of range, or both are given.
        """
        return self.get_task(AnomalyDetectionTask).compute_threshold(false_alarms, catch)

    def format_error_rates(self) -> list[str]:
        """Describe the errors to expect of `detect` and `inspect`, as `train` prints them.

        Returns:
            One message for each line. The detector is described only if it is fitted.
        """
        lines, detector = [], self._describe_detector()
        if (count_error := detector.get("count_error")) is not None:
            lines.append(
                f"Expected count error: {count_error:.0%}, by cross-validation, on images like "
                "the training images."
            )
        elif detector and self.annotation_counts["partial"] and not self.is_for_inspection:
            lines.append(
                "The count error is unknown without fully labelled images. To measure it, label "
                "one fully and run evaluate --task detect."
            )
        inspection = self.get_task(AnomalyDetectionTask).describe()
        return lines + (format_calibration(inspection) if inspection else [])

    def estimate_certainty(self, image: Image) -> float:
        """Score an image for active learning.

        Args:
            image: The image.

        Returns:
            The probability, in [0, 1], that its least certain areas are classified correctly.
        """
        task = self.get_task(ClassificationTask)
        return task.estimate_certainty(self._extractor, self.open_image(image))

    def teach(self, data: Any, mapper: Mapper = ordered_map) -> Model:
        """Train on further data, without the earlier images. This model is not changed.

        Args:
            data: A path or examples in memory, as for `train`. An object that is annotated again
                takes its new label.
            mapper: Maps a function over the images, in order. The default uses all cores.

        Returns:
            A model of the old and the new data; this model if `data` adds nothing.

        Raises:
            DataError: If `data` cannot be read or has no annotations.
        """
        return fit_model(create_trainer(self), self, data, mapper)

    def with_settings(self, **settings: Any) -> Model:
        """Change classifier settings, without encoding the training images again.

        Args:
            **settings: New values for settings of the method. `thumbnails=False` drops thumbnails.
                `annotations` applies to the images that are taught afterward.

        Returns:
            A new model of the same examples, with the fitted heads that the changes do not affect.

        Raises:
            UsageError: If a setting is unknown or invalid, or would change the features.
        """
        old, tables = self.training_set.method, self.training_set.tables
        new = create_method(old.name, old.settings | settings, old.seed)
        changed = [name for name in old.settings if new.settings[name] != old.settings[name]]
        if old.settings["thumbnails"] and "thumbnails" in changed:
            table = tables[ClassificationTask.name]
            thumbnails = make_ragged_column([np.empty(0, np.uint8)] * count_rows(table))
            tables = {**tables, ClassificationTask.name: table | {"thumbnail": thumbnails}}
            changed.remove("thumbnails")
        for name in changed:
            if name in (*old.encoder.setting_names, "framing", "thumbnails", "channels"):
                raise UsageError(
                    f"changing {name} from {old.settings[name]!r} to {new.settings[name]!r} "
                    "needs the images: train again"
                )
        heads = {task.name: task.fitted_heads for task in self._tasks.values()}
        if any(s.is_saved and s.name in changed for s in METHODS[old.name].settings):
            del heads[ClassificationTask.name]  # only this task uses the method's classifier
        if "normal" in changed:
            del heads[AnomalyDetectionTask.name]
        method = replace(new, encoder=old.encoder)
        training_set = replace(self.training_set, method=method, tables=tables)
        return Model(training_set, heads, fixed_resize_factor=self._fixed_resize_factor)

    def with_scale_of(self, image: Image) -> Model:
        """Estimate the scale once, as for all frames of a video or all slices of a stack.

        Args:
            image: A representative image.

        Returns:
            This model, assuming that every image has the resolution of `image`. `save` and
            `with_settings` keep that assumption, and `teach` drops it.
        """
        return self.with_resize_factor(self.estimate_resize_factor(image))

    def estimate_resize_factor(self, image: Image, regions: Sequence[Region] = ()) -> float:
        """Compare the resolution of an image with that of the training images.

        Args:
            image: The image.
            regions: If only these are to be classified, a costly estimate may be skipped.

        Returns:
            The factor by which `image` must be resized to match the training resolution.
        """
        return self._get_scaled_extractor(self.open_image(image), regions).resize_factor

    def with_resize_factor(self, resize_factor: float) -> Model:
        """Turn off scale estimation.

        Args:
            resize_factor: A result of `estimate_resize_factor`.

        Returns:
            This model, applying `resize_factor` to every image.
        """
        model = copy.copy(self)
        model._fixed_resize_factor = float(resize_factor)
        return model

    def with_private_cache(self) -> Model:
        """Keep the encodings of images that are processed only once out of the shared cache.

        Returns:
            This model, with an empty encoding cache of its own.
        """
        model = copy.copy(self)
        model._extractor = self._extractor.with_empty_cache()
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Fit all remaining heads, and write the model to one file, atomically.

        Args:
            path: The output file.

        Raises:
            OSError: If the file cannot be written.
        """
        # With one class these heads are unusable. Their tables are still saved, for `teach`.
        skipped: list[type[Stage]] = []
        if len(self.clusters) < 2:
            skipped = [PixelRefiner, SegmentationTask]
            skipped += [] if self.get_task(DetectionTask).supports_single_class else [DetectionTask]
        tasks = [task for task_type, task in self._tasks.items() if task_type not in skipped]
        jobs = [(task, name) for task in tasks for name in task.head_names]
        for task, name in jobs:
            if task.fits_on_all_cores:
                task.get_head(name)
        heads: Heads = {task_type.name: {} for task_type in TASK_TYPES}
        fits = track_progress(
            ordered_map(lambda j: j[0].get_head(j[1]), jobs), "Fitting", len(jobs)
        )
        for head, (task, name) in zip(fits, jobs, strict=True):
            heads[task.name][name] = head
        write_model(Path(path), self.training_set, heads, TASK_VERSIONS, self._fixed_resize_factor)

    def export(
        self,
        path: str | os.PathLike[str],
        names_only: bool = False,
        *,
        false_alarms: float | None = None,
        catch: float | None = None,
    ) -> None:
        """Write one ONNX file that classifies, segments and inspects images without Sightword.

        Args:
            path: The output file.
            names_only: If True, leave out segmentation, so that the file runs several times faster.
                It does not inspect either.
            false_alarms: As for `inspect`: it sets the threshold of the output `flawed`.
            catch: Likewise.

        Raises:
            ModelError: If `export_obstacle` returns a reason.
        """
        from sightword.export.onnx_file import build_onnx

        if reason := self.export_obstacle(names_only):
            raise ModelError(reason)
        task = self.get_task(AnomalyDetectionTask)
        inspects = task.is_dedicated and not names_only
        if not inspects and (false_alarms is not None or catch is not None):
            raise UsageError("false_alarms and catch apply only to a file that inspects")
        content = build_onnx(
            self.get_task(ClassificationTask),
            self.get_task(SegmentationTask),
            self.get_task(PixelRefiner),
            self.get_task(ScaleEstimator),
            self.classes,
            names_only,
            fixed_resize_factor=self._fixed_resize_factor,
            inspection=task if inspects else None,
            inspection_threshold=task.compute_threshold(false_alarms, catch) if inspects else 0.0,
        )
        write_atomically(Path(path), content)

    def export_obstacle(self, names_only: bool = False) -> str | None:
        """Check whether `export` supports this model.

        Args:
            names_only: As for `export`.

        Returns:
            The reason why it does not, or None if it does.
        """
        from sightword.export import get_unsupported_reason

        has_task = len(self.clusters) > 1 or self.get_task(AnomalyDetectionTask).is_dedicated
        return get_unsupported_reason(self.training_set, names_only or has_task)

    def info(self) -> dict[str, Any]:
        """Describe the model.

        Returns:
            Its method, settings, classes and example counts, as JSON-compatible values. The
            detector's threshold and count error are included once it is fitted, as by `save`.
        """
        method, channels = self.training_set.method, self._extractor.channels
        counts = Counter((example.label, example.view) for example in self.examples)
        views: dict[str, dict[str, int]] = {}
        for label, view in self.clusters:
            if view:
                views.setdefault(label, {})[view] = counts[label, view]
        head, scene_counts = self.get_open_set_classifier().head, self.annotation_counts
        inspection = self.get_task(AnomalyDetectionTask).describe()
        return {
            "method": self.method,
            "format": self._file_format,
            "images": len({example.image.digest for example in self.examples}),
            "regions": len(self.examples),
            "classes": dict(sorted(Counter(example.label for example in self.examples).items())),
            "views": views,
            "framing": "crop" if self._extractor.scale_config.uses_crops else "scene",
            **({"channels": self._extractor.describe_channels()} if channels else {}),
            "threshold": round(self.threshold, 4),
            **({"annotations": scene_counts} if any(scene_counts.values()) else {}),
            **self._describe_detector(),
            **({"inspection": inspection} if inspection else {}),
            "seed": method.seed,
            "settings": self.settings,
            **method.encoder.pretrained_weights,
            **(method.diagnostics.get_metadata(head) if len(self.clusters) > 1 else {}),
        }

    def get_task[T: Stage](self, task_type: type[T]) -> T:
        """Get this model's instance of a task or stage.

        Args:
            task_type: One of `TASK_TYPES`.

        Returns:
            The instance, which holds its feature table and fitted heads.
        """
        return cast(T, self._tasks[task_type])

    def get_open_set_classifier(self, for_boxes: bool = False) -> OpenSetClassifier:
        """Get the classifier behind `name`, and fit it if necessary.

        Args:
            for_boxes: Whether to get the variant for box regions, which differs from the default
                if the model was trained on masks.

        Returns:
            The fitted classifier.
        """
        return self.get_task(ClassificationTask).get_classifier(for_boxes)

    def open_image(self, image: Image, name: str | None = None) -> Picture:
        """Open an image with the channels and value ranges of the training images.

        Args:
            image: The image.
            name: Its name in error messages.

        Returns:
            The open image.

        Raises:
            ImageError: If `image` cannot be read, or lacks the model's channels.
        """
        return self._extractor.open_image(image, name)

    def visualize_features(self, image: Picture, region: Region) -> tuple[Box, np.ndarray]:
        """Render the features that the method computes for a region.

        Args:
            image: An open image.
            region: A region inside it.

        Returns:
            The box that is encoded for `region`, and an RGB visualization of its features.
        """
        window = self._get_scaled_extractor(image, [region]).select_region_window(image, region)
        encoding = self._extractor.encode(image, window)
        encoding = self._extractor.encoder.select_visualized_encoding(encoding)
        head = self.get_open_set_classifier().head
        return window.box, self.diagnostics.visualize_features(encoding, head)

    def _describe_detector(self) -> dict[str, float | None]:
        if not any(self.get_task(DetectionTask).fitted_heads.values()):
            return {}
        error = self.expected_count_error
        threshold = round(self.detection_threshold, 4)
        return {"detection_threshold": threshold, "count_error": error and round(error, 4)}

    def _get_scaled_extractor(
        self, image: Picture, regions: Sequence[Region] = ()
    ) -> FeatureExtractor:
        factor = self._fixed_resize_factor or self.get_task(ScaleEstimator).estimate_resize_factor(
            self._extractor, image, regions
        )
        return replace(self._extractor, resize_factor=factor)

    def _require_two_classes(self, command: str) -> None:
        if len(self.clusters) < 2:
            raise ModelError(
                f"the model knows only {self.classes[0]!r}, and {command} needs a second class, "
                "such as background; teach it one, or use inspect to find flaws"
            )


def create_trainer(base: Model | Method, cache_results: bool = False) -> Trainer:
    """Return a trainer that builds every task's table: on top of a model, or from scratch."""
    if isinstance(base, Model):
        factories = {task.name: task.create_incremental_sampler for task in base._tasks.values()}
        return Trainer(base.training_set, factories, cache_results)
    return Trainer(base, {cls.name: cls.create_sampler for cls in TASK_TYPES}, cache_results)


def read_training_data(base: Model | Method, data: Any) -> Dataset:
    """Read the training split of `data`, which is to extend `base`."""
    from sightword.datasets import read_dataset  # loads every format's reader

    return read_dataset(data, known_classes=base.classes if isinstance(base, Model) else ())


def fit_model(trainer: Trainer, base: Model | Method, data: Any, mapper: Mapper) -> Model:
    """Run the `trainer` of `base` on `data`. Return `base` itself if `data` adds nothing to it."""
    training_set = trainer.build_training_set(read_training_data(base, data), mapper)
    if isinstance(base, Model) and training_set is base.training_set:
        return base
    return Model(training_set)


def validate_threshold(threshold: float | None) -> None:
    """Check a confidence or similarity threshold.

    Args:
        threshold: The value, or None for the default.

    Raises:
        UsageError: If it is outside [0, 1].
    """
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"threshold must be from 0 to 1, got {threshold}")
