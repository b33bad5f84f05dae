"""Training, from scratch or incrementally: merge the annotations, then sample changed images."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sightword.datasets import BACKGROUND, Dataset, Sample
from sightword.features.extractor import FeatureExtractor
from sightword.features.scale import ScaleConfig, fit_scale_config
from sightword.images import Picture, PlaneRef
from sightword.images.channels import ChannelConfig
from sightword.methods import create_method
from sightword.methods.channel_groups import adapt_to_channels
from sightword.methods.interface import Method
from sightword.runtime.errors import DataError, TooFewLabelsError
from sightword.runtime.parallel import ordered_map
from sightword.runtime.progress import logger, report_progress, track_progress
from sightword.training.annotations import (
    AnnotatedImage,
    ImageAnnotations,
    StoredAnnotation,
    collect_class_views,
    unite_annotations,
    update_annotations,
)
from sightword.training.point_sizes import assign_point_boxes
from sightword.training.preprocessing_config import (
    PreprocessingConfig,
    extend_preprocessing,
    fit_preprocessing,
    prepare_encoder,
)
from sightword.training.table import (
    ANNOTATION_ID,
    IMAGE_KEY,
    FeatureTable,
    concatenate_tables,
    count_rows,
    take_rows,
)
from sightword.training.training_set import FeatureSampler, LazyTables, Palette, TrainingSet

# An order-preserving parallel map, over local threads or a cluster.
type Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
type SamplerFactory = Callable[[TrainingSet], FeatureSampler]
type _RowCacheKey = tuple[FeatureExtractor, ImageAnnotations, FeatureSampler]

_REDUCE_INTERVAL_IMAGES = 64  # pending rows are reduced this often, so that memory stays bounded


class _SamplingJob(NamedTuple):
    sample: Sample
    record: ImageAnnotations
    samplers: dict[str, FeatureSampler]  # by stage name


class Trainer:
    """Builds training sets.

    Args:
        start: A method, to train from scratch, or the training set to extend.
        sampler_factories: For each stage name, the function that creates its sampler.
        cache_results: Keep each image's annotations and rows, so that a later call processes only
            what changed. A sample counts as unchanged while it is the same object.
    """

    def __init__(
        self,
        start: Method | TrainingSet,
        sampler_factories: Mapping[str, SamplerFactory],
        cache_results: bool = False,
    ) -> None:
        self._base = start if isinstance(start, TrainingSet) else None
        self._method = start.method if isinstance(start, TrainingSet) else start
        self._sampler_factories, self._cache_results = sampler_factories, cache_results
        self._extractor: FeatureExtractor | None = None  # the last one prepared without a base
        self._preparation_key: object = None  # the inputs with which that one was prepared
        # By `id(sample)`. Holding the sample prevents the reuse of its ID.
        self._record_cache: dict[int, tuple[Sample, ImageAnnotations]] = {}
        self._row_cache: dict[_RowCacheKey, FeatureTable] = {}

    def build_training_set(self, dataset: Dataset, mapper: Mapper = ordered_map) -> TrainingSet:
        """Add a dataset to the base, if there is one.

        Args:
            dataset: The annotated images.
            mapper: Runs the per-image work.

        Returns:
            A new training set, or the base itself if `dataset` adds nothing to it.

        Raises:
            TooFewLabelsError: If there are no annotations.
            DataError: If `dataset` has views and the encoder is flip-invariant.
        """
        base = self._base
        records, changed_samples, extractor = self._read_dataset(dataset, mapper)
        if base and not changed_samples:
            return base
        images = list(records.values())
        class_views = collect_class_views(images)
        if extractor.encoder.is_flip_invariant and any(view for _, view in class_views):
            raise DataError(
                f"{dataset.source}: the model ignores mirroring, so it cannot learn views; "
                "train a new one on all the data"
            )
        has_background = any(i.is_fully_annotated or i.inferred_background for i in images)
        implicit = [BACKGROUND] if has_background else []
        # With a single class, the background gets examples too: see `ExampleSampler`.
        classes = {name for name, _ in class_views} | set(implicit if len(class_views) == 1 else ())
        palette = (base.palette if base else Palette()).add_classes(classes, implicit, dataset)
        training_set = TrainingSet(self._method, extractor, images, palette, tables := LazyTables())
        samplers = {name: create(training_set) for name, create in self._sampler_factories.items()}
        jobs = [_SamplingJob(s, records[key], samplers) for key, s in changed_samples.items()]
        new_tables = self._build_tables(training_set, jobs, samplers, mapper)
        changed_keys = list(changed_samples)

        def finalize_table(name: str, new_rows: FeatureTable) -> FeatureTable:
            old_rows = base.tables.get(name, {}) if base else {}
            retained_rows = _drop_stale_rows(old_rows, training_set, changed_keys)
            return samplers[name].finalize_table(new_rows, base, retained_rows, training_set)

        for name, new_rows in new_tables.items():
            tables.set_factory(name, partial(finalize_table, name, new_rows))
        return training_set

    def read_scenes(
        self, dataset: Dataset
    ) -> tuple[FeatureExtractor, list[ImageAnnotations], Callable[[ImageAnnotations], Picture]]:
        """Run the steps of `build_training_set` that precede sampling.

        Args:
            dataset: The annotated images.

        Returns:
            The extractor, the records of the scenes that `dataset` changes, and a function that
            opens the image of such a record.

        Raises:
            TooFewLabelsError: If there are no annotations.
        """
        records, samples, extractor = self._read_dataset(dataset, ordered_map)
        scenes = [records[key] for key in samples if not records[key].is_crop]
        return extractor, scenes, partial(_open_image, extractor, samples)

    def _read_dataset(
        self, dataset: Dataset, mapper: Mapper
    ) -> tuple[dict[int, ImageAnnotations], dict[int, Sample], FeatureExtractor]:
        """Return all records and a sample for each changed one, by key, and the extractor."""
        base = self._base
        old_records = {record.key: record for record in base.images} if base else {}
        incoming, samples = self._read_incoming(dataset, mapper)
        if base:
            preprocessing = extend_preprocessing(base.extractor, dataset)
        else:
            report_progress("Preparing", 0, None)
            preprocessing = fit_preprocessing(dataset, self._method.settings["channels"])
        reader = FeatureExtractor(self._method.encoder, ScaleConfig(False), *preprocessing)
        open_image = partial(_open_image, reader, samples)

        records, duplicate_count = dict(old_records), 0
        for record in assign_point_boxes(incoming, list(old_records.values()), open_image):
            if old := old_records.get(record.key):
                duplicate_count += len(set(old.annotations) & set(record.annotations))
            records[record.key] = update_annotations(old, record) if old else record
        if duplicate_count and not self._cache_results:
            logger.info("Skipped %d examples that the model already had.", duplicate_count)
        if not collect_class_views(records.values()):
            raise TooFewLabelsError(f"{dataset.source}: no labelled regions to learn from")
        extractor = self._prepare_extractor(dataset, list(records.values()), preprocessing)

        samples = {key: s for key, s in samples.items() if records[key] != old_records.get(key)}
        for record in self._decide_completeness(extractor, records, samples):
            old = old_records.get(record.key)
            if old and not old.is_fully_annotated and old.annotations == record.annotations:
                record = old  # the same labels were taught again, and the decision stands
            records[record.key] = record
        samples = {key: s for key, s in samples.items() if records[key] != old_records.get(key)}
        return records, samples, extractor

    def _read_incoming(
        self, dataset: Dataset, mapper: Mapper
    ) -> tuple[list[ImageAnnotations], dict[int, Sample]]:
        """Return one record for each distinct labeled image, and its first sample by its key."""
        records: dict[int, ImageAnnotations] = {}
        samples: dict[int, Sample] = {}
        is_complete = self._method.settings["annotations"] == "complete"
        for sample, record in self._read_records(dataset.samples, mapper):
            # Outside a semantic mask's classes, pixels are unlabeled and not background.
            has_objects = any(not item.is_semantic_mask for item in record.annotations)
            if is_complete and has_objects and not record.is_crop:
                record = replace(record, is_fully_annotated=True)
            if record.annotations or record.is_fully_annotated:
                earlier = records.get(record.key)
                records[record.key] = unite_annotations(earlier, record) if earlier else record
                samples.setdefault(record.key, sample)
        if not records:
            raise TooFewLabelsError(f"{dataset.source}: no labelled images to learn from")
        return list(records.values()), samples

    def _decide_completeness(
        self,
        extractor: FeatureExtractor,
        records: Mapping[int, ImageAnnotations],
        samples: Mapping[int, Sample],
    ) -> list[ImageAnnotations]:
        """Return the records of the `samples` that only seemed to be fully annotated."""
        mode = self._method.settings["annotations"]
        candidates = [
            records[key]
            for key, sample in samples.items()
            if records[key].is_fully_annotated
            and (
                mode == "partial"
                or (sample.is_fully_annotated and not sample.is_completeness_explicit)
            )
        ]
        if mode == "complete" or not candidates:
            return []
        from sightword.training.completeness import decide_completeness  # loads SciPy

        open_image = partial(_open_image, extractor, samples)
        partial_records = decide_completeness(extractor, candidates, open_image, mode == "partial")
        if mode == "auto" and not self._cache_results:
            _log_completeness(len(partial_records), len(candidates))
        return partial_records

    def _read_records(
        self, samples: Sequence[Sample], mapper: Mapper
    ) -> list[tuple[Sample, ImageAnnotations]]:
        """Pair each sample with its record, reading only those that are not cached."""
        unread = [sample for sample in samples if id(sample) not in self._record_cache]
        records = track_progress(mapper(_read_record, unread), "Reading labels", len(unread))
        pairs = self._record_cache | {id(s): (s, r) for s, r in zip(unread, records, strict=True)}
        self._record_cache = {id(s): pairs[id(s)] for s in samples if self._cache_results}
        return [pairs[id(sample)] for sample in samples]

    def _prepare_extractor(
        self,
        dataset: Dataset,
        images: Sequence[ImageAnnotations],
        preprocessing: PreprocessingConfig,
    ) -> FeatureExtractor:
        if base := self._base:
            config = fit_scale_config(self._method, images, base.extractor.scale_config.uses_crops)
            return replace(base.extractor, scale_config=config, **preprocessing._asdict())
        extractor, method = self._extractor, self._method
        config = fit_scale_config(method, images)
        # Only an encoder that is fitted on pixels is slow to prepare. It is valid while they are.
        key = ([image.key for image in images], config.min_scale, config.detail_zoom, preprocessing)
        if not (extractor and key == self._preparation_key and method.encoder.is_fitted_on_pixels):
            method = create_method(method.name, method.settings, method.seed)
            method = adapt_to_channels(method, _count_channels(preprocessing.channels))
            candidate = FeatureExtractor(method.encoder, config, *preprocessing)
            prepare_encoder(candidate, dataset.samples, images)
            # Keeping an equivalent encoder keeps the cached encodings and rows valid.
            if not (extractor and _have_equal_encoders(extractor, candidate)):
                extractor, self._method = candidate, method
        self._preparation_key = key
        self._extractor = replace(extractor, scale_config=config, **preprocessing._asdict())
        report_progress("Preparing", 1, 1)
        return self._extractor

    def _build_tables(
        self,
        training_set: TrainingSet,
        jobs: list[_SamplingJob],
        samplers: dict[str, FeatureSampler],
        mapper: Mapper,
    ) -> dict[str, FeatureTable]:
        """Run `jobs`, and return the reduced rows of each stage."""
        # A training image is encoded at its own scale, whatever the sizes of the others.
        config = replace(training_set.extractor.scale_config, min_area=0.0, max_area=math.inf)
        extractor = replace(training_set.extractor, scale_config=config)
        results = self._iter_image_rows(extractor, jobs, mapper)
        pending_by_stage: dict[str, list[FeatureTable]] = {name: [] for name in samplers}
        for count, rows in enumerate(track_progress(results, "Studying images", len(jobs)), 1):
            for name, pending in pending_by_stage.items():
                pending.append(rows[name])
                # Reducing copies the rows reduced so far, so it waits for as many new ones.
                is_due = count % _REDUCE_INTERVAL_IMAGES == 0 and (
                    sum(map(count_rows, pending[1:])) >= count_rows(pending[0])
                )
                if is_due or count == len(jobs):
                    table = concatenate_tables(pending)
                    pending[:] = [samplers[name].reduce_table(table, training_set)]
        return {name: pending[0] for name, pending in pending_by_stage.items()}

    def _iter_image_rows(
        self, extractor: FeatureExtractor, jobs: list[_SamplingJob], mapper: Mapper
    ) -> Iterator[dict[str, FeatureTable]]:
        """Yield each job's rows by stage name, running only the samplers that miss the cache."""
        old_cache, self._row_cache = self._row_cache, {}  # entries that no job uses are evicted
        cache = self._row_cache

        # Split each job into the rows that are cached, and the samplers that have to run.
        plans = []
        for sample, record, samplers in jobs:
            cached_rows, missing_samplers = {}, {}
            for name, sampler in samplers.items():
                if (key := (extractor, record, sampler)) in old_cache:
                    cached_rows[name] = cache[key] = old_cache[key]
                else:
                    missing_samplers[name] = sampler
            plans.append((cached_rows, _SamplingJob(sample, record, missing_samplers)))
        del old_cache  # frees the evicted rows before sampling

        # Results arrive in job order. A fully cached image is not opened.
        uncached_jobs = [job for _, job in plans if job.samplers]
        results = iter(mapper(partial(_sample_image, extractor), uncached_jobs))
        for cached_rows, job in plans:
            new_rows = next(results) if job.samplers else {}
            if self._cache_results:
                for name, rows in new_rows.items():
                    cache[extractor, job.record, job.samplers[name]] = rows
            yield cached_rows | new_rows
        next(results, None)  # exhausts the mapper, so that it releases its workers


def _read_record(sample: Sample) -> ImageAnnotations:
    image, annotations = sample.open()
    stored = (StoredAnnotation.from_annotation(a, image.digest) for a in annotations)
    # A stack is identified by its first plane, so that its path and length do not matter.
    source = sample.image
    stack_digest = Picture(replace(source, index=0)).digest if isinstance(source, PlaneRef) else ""
    return ImageAnnotations(
        digest=image.digest,
        file=sample.name,
        size=image.size,
        annotations=tuple(dict.fromkeys(stored)),
        is_crop=sample.is_crop,
        is_fully_annotated=sample.is_fully_annotated,
        pixel_size_meters=image.pixel_size.meters if image.pixel_size else None,
        stack_digest=stack_digest if image.is_stack_plane else "",
    )


def _open_image(
    extractor: FeatureExtractor, samples: Mapping[int, Sample], record: ImageAnnotations
) -> Picture:
    return extractor.open_image(samples[record.key].image, samples[record.key].image_name)


def _log_completeness(partial_count: int, image_count: int) -> None:
    if partial_count:
        logger.info(
            "Partly labelled images: %d of %d. Unlabelled objects like the labelled ones are not "
            "learned as background. Set annotations=complete to override.",
            partial_count,
            image_count,
        )
    else:
        logger.info(
            "Fully labelled images: %d of %d. What has no label is learned as background. Set "
            "annotations=partial to override.",
            image_count,
            image_count,
        )


def _sample_image(extractor: FeatureExtractor, job: _SamplingJob) -> dict[str, FeatureTable]:
    sample, record, samplers = job
    annotated = AnnotatedImage(extractor.open_image(sample.image, sample.image_name), record)
    tables = {name: s.sample_image(extractor, annotated) for name, s in samplers.items()}
    return {
        name: table and {**table, IMAGE_KEY: np.full(count_rows(table), record.key)}
        for name, table in tables.items()
    }


def _drop_stale_rows(
    table: FeatureTable, training_set: TrainingSet, resampled_keys: list[int]
) -> FeatureTable:
    """Drop the rows of resampled images, except those that cannot be extracted again."""
    if not table:
        return table
    annotations = training_set.annotations_by_id.values()
    irreplaceable_ids = [a.annotation_id for a in annotations if a.is_mask_missing]
    is_resampled = np.isin(table[IMAGE_KEY], resampled_keys)
    return take_rows(table, ~is_resampled | np.isin(table[ANNOTATION_ID], irreplaceable_ids))


def _count_channels(channels: ChannelConfig | None) -> int:
    return len(channels.selected_indices) if channels else 1


def _have_equal_encoders(a: FeatureExtractor, b: FeatureExtractor) -> bool:
    old, new = a.encoder.state, b.encoder.state
    return (
        _count_channels(a.channels) == _count_channels(b.channels)
        and old.keys() == new.keys()
        and all(np.array_equal(old[name], new[name]) for name in old)
    )
