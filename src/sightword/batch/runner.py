"""The loop behind `name`, `segment`, `detect` and `inspect`.

`Batch` holds the options and outputs, and passes results to the writers. `_Dispatcher` makes a work
item of each image and plane, and commits finished items to the output directories and the
checkpoint. The items of a stack or a video are its planes, followed by an end marker.
"""

import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, TypedDict, cast

from sightword import __version__
from sightword.batch.checkpoint import CheckpointStore
from sightword.batch.executors import Worker, format_file_error, map_locally
from sightword.batch.inputs import InputFile, InputPaths, InputSet, compute_file_digest
from sightword.batch.jobs import Job
from sightword.batch.results import (
    IMAGE_COPY,
    Result,
    Summary,
    Targets,
    WorkItem,
    compute_output_digests,
)
from sightword.batch.series import ProcessedSeries, Series, select_planes
from sightword.batch.writers.directories import OutputDirectory
from sightword.batch.writers.files import ResultsFile, WriterFactory, validate_replaceable
from sightword.images import MAX_PLANES, PlaneRef, Planes
from sightword.images.io.files import is_image_name, is_stack_name
from sightword.images.planes import open_planes_with_axes_hint
from sightword.model import Model
from sightword.runtime.errors import DataError, ImageError, UsageError
from sightword.runtime.parallel import single_threaded_blas
from sightword.runtime.progress import report_progress

type ResultCallback = Callable[[Result], object]
type _Mapper = Callable[..., Any]
type _Emitted = tuple[Result, bool]  # a result, and whether it came from the checkpoint

_COUNT_DELAY_SECONDS = 0.5  # a shorter batch ends without counting its inputs


class BatchOptions(TypedDict, total=False):
    """The keyword arguments that all batch functions accept.

    Attributes:
        every: Process only every nth frame of a stack or a video. An integer >= 1; default 1.
        axes: The axes of TIFF stacks, such as "TYX", overriding those in their metadata.
        resume: Whether to continue an interrupted batch from its checkpoint. Default False.
        cluster: The address of a dask scheduler. By default the batch runs on this machine.
        on_result: Called with the `Result` of each image and plane, in input order. An exception
            in it stops the batch.
    """

    every: int
    axes: str | None
    resume: bool
    cluster: str | None
    on_result: ResultCallback | None


class Batch:
    """One run's `BatchOptions` and outputs. As a context manager, it closes its directories.

    Attributes:
        files: The writer factory of each results file.
        directories: The output directories.
        output_config: Output settings that a resumed run must repeat, by name.
    """

    def __init__(
        self,
        *,
        every: int = 1,
        axes: str | None = None,
        resume: bool = False,
        cluster: str | None = None,
        on_result: ResultCallback | None = None,
    ) -> None:
        self.every, self.axes = every, axes
        self._resume, self._cluster, self._on_result = resume, cluster, on_result
        self.files: dict[Path, WriterFactory] = {}
        self.directories: list[OutputDirectory] = []
        self.output_config: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        for directory in self.directories:
            directory.close()
        if isinstance(error, sqlite3.Error):
            output = self._primary_output or "batch"
            raise DataError(f"{output}: checkpoint or manifest database error ({error})") from None

    def add_directory[Directory: OutputDirectory](self, directory: Directory) -> Directory:
        """Register an output directory, and return it."""
        self.directories.append(directory)
        return directory

    def run(self, model: Model, job: Job, paths: InputPaths) -> Summary:
        """Run `job` on the files that `paths` match, and write the registered outputs."""
        inputs = InputSet(paths, [directory.path for directory in self.directories])
        self._validate_options(inputs)
        with ExitStack() as stack:
            mapper: _Mapper = map_locally
            if self._cluster is not None:
                from sightword.batch.cluster import Cluster

                mapper = stack.enter_context(Cluster(self._cluster)).map
            path = self._checkpoint_path
            checkpoint = stack.enter_context(closing(CheckpointStore(path, self._primary_output)))
            if path:
                checkpoint.start_run(self._build_run_config(model, job, path), self._resume)
            stack.enter_context(single_threaded_blas())  # once, instead of for every file
            for directory in self.directories:
                directory.prepare()
            dispatcher = _Dispatcher(self, model, job, inputs, checkpoint)
            with ExitStack() as writers:
                for directory in self.directories:
                    writers.callback(directory.finalize)
                files = [writers.enter_context(ResultsFile(*entry)) for entry in self.files.items()]
                callbacks: list[ResultCallback] = [file.add_result for file in files]
                callbacks += [self._on_result] if self._on_result else []
                results = writers.enter_context(closing(dispatcher.iter_results(mapper)))
                summary = _consume_results(results, callbacks, job.progress_title, inputs)
                # Either may be a typing mistake that drops rows which the old file had.
                has_no_checkpoint = self._resume and not checkpoint.is_resuming
                for file in files:
                    file.force_backup = dispatcher.has_missing_input or has_no_checkpoint
            # After a failure the checkpoint stays, so that a resumed run retries only those files.
            checkpoint.is_complete = summary.files > 0 and not summary.failed
        return summary

    @property
    def _primary_output(self) -> Path | None:
        return next(chain(self.files, (d.display_path for d in self.directories)), None)

    @property
    def _checkpoint_path(self) -> Path | None:
        if file := next(iter(self.files), None):
            return file.with_name(f".{file.name}.resume")
        return self.directories[0].path / ".sightword.resume" if self.directories else None

    def _validate_options(self, inputs: InputSet) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise UsageError(f"--every must be an integer >= 1, got {self.every!r}")
        if self._resume and not self._primary_output:
            raise UsageError("--resume needs an output file or directory: add -o")
        for file in self.files:
            exists = file.exists()
            if exists and any(Path(p).exists() and file.samefile(p) for p in inputs.arguments):
                raise UsageError(f"{file}: an input cannot also be the output")
            validate_replaceable(file)
            if exists and inputs.arguments and all(input_file.error for input_file in inputs):
                raise ImageError(next(iter(inputs)).error)

    def _build_run_config(self, model: Model, job: Job, checkpoint_path: Path) -> dict[str, Any]:
        base = checkpoint_path.parent.resolve()  # directories below it may move with the checkpoint
        paths = [directory.path for directory in self.directories]
        paths = [path.relative_to(base) if path.is_relative_to(base) else path for path in paths]
        return {
            "command": job.command,
            "model": model.fingerprint,
            "version of Sightword": __version__,
            "output directory": list(map(str, paths)),
            **job.options,
            **self.output_config,
            "--every": self.every,
            "--axes": self.axes,
        }


def _consume_results(
    results: Iterable[_Emitted], callbacks: list[ResultCallback], title: str, inputs: InputSet
) -> Summary:
    summary = Summary()
    with closing(_InputCounter(inputs)) as counter:
        report_progress(title, 0, None)
        for result, is_resumed in results:
            if result.error or not result.plane_count:
                for callback in callbacks:
                    callback(result)
                summary.resumed_images += is_resumed
            if result.is_plane:
                summary.planes += 1
                continue
            summary.files += 1
            summary.photos += not (result.error or result.plane_count)
            summary.series += result.plane_count > 0
            summary.failed += result.error is not None
            summary.resumed += is_resumed
            total = counter.file_count and max(counter.file_count, summary.files)
            report_progress(title, summary.files, total)
    report_progress(title, summary.files, summary.files)
    return summary


class _InputCounter:
    """Counts the inputs for the progress bar in a background thread, so work starts at once."""

    def __init__(self, inputs: InputSet) -> None:
        self.file_count: int | None = None
        self._timer = threading.Timer(_COUNT_DELAY_SECONDS, self._count_files, [inputs])
        self._timer.daemon = True
        self._timer.start()

    def close(self) -> None:
        """Stop counting."""
        self._timer.cancel()

    def _count_files(self, inputs: InputSet) -> None:
        file_count = 0
        for _ in inputs:
            if self._timer.finished.is_set():
                return
            file_count += 1
        self.file_count = file_count


@dataclass
class _PendingSeries:
    input_file: InputFile
    series: Series
    targets: Targets
    resumed_count: int  # leading planes whose results are in the checkpoint
    error: str | None = None  # the first error ends the file, as every plane would repeat it

    @cached_property
    def digest(self) -> str:
        """The digest of the file's content."""
        return compute_file_digest(self.input_file.path)


class _Dispatcher:
    def __init__(
        self, batch: Batch, model: Model, job: Job, inputs: InputSet, checkpoint: CheckpointStore
    ) -> None:
        self._batch, self._model, self._job = batch, model, job
        self._inputs, self._checkpoint = inputs, checkpoint
        self._pending: deque[_PendingSeries] = deque()
        self.has_missing_input = False  # an argument matched no file, or a directory is unreadable

    def iter_results(self, mapper: _Mapper) -> Generator[_Emitted]:
        """Yield results in input order. A result for the whole file follows its planes."""
        with closing(self._process_items(mapper)) as items:
            for item in items:
                if item.input_file.input_type != "image":
                    yield from self._collect_series(self._pending.popleft(), chain([item], items))
                elif item.is_resumed:
                    yield from self._replay_result(cast(Result, item.result))
                else:
                    yield self._collect_image(item), False
        for result in self._checkpoint.iter_unvisited_results():
            yield from self._replay_result(result)

    # Creating work items.

    def _process_items(self, mapper: _Mapper) -> Generator[WorkItem]:
        items = self._iter_items()
        for item in items:
            if item.result:  # leading finished items need no round trip through the workers
                yield item
                continue
            worker = Worker(self._model, self._job)
            with closing(mapper(worker, chain([item], items))) as processed:
                yield from processed

    def _iter_items(self) -> Iterator[WorkItem]:
        # Earlier outputs count as inputs only if every argument points into their directory.
        excluded = [d for d in self._batch.directories if not self._inputs.is_inside(d.path)]
        for input_file in self._inputs:
            if any(directory.is_output(input_file) for directory in excluded):
                continue
            if input_file.error and self._checkpoint.has_result(input_file):
                continue  # finished and since removed: its result comes with the unvisited ones
            if self._checkpoint.mark_visited(input_file):
                work = self._start_file(input_file)
                yield from [work] if isinstance(work, WorkItem) else self._iter_plane_items(work)

    def _start_file(self, input_file: InputFile) -> WorkItem | _PendingSeries:
        checkpoint = self._checkpoint
        if input_file.error:
            self.has_missing_input |= not checkpoint.is_resuming
            return WorkItem(input_file, result=self._job.make_failure(input_file, input_file.error))
        if restored := checkpoint.restore_result(input_file, self._inputs):
            for directory in self._batch.directories:
                directory.register_resumed(restored)
            return WorkItem(input_file, result=restored, is_resumed=True)
        try:
            planes = self._open_planes(input_file)
            if planes and planes.layout.axes:
                series = select_planes(planes, self._batch.every, self._model.open_image)
                return self._start_series(input_file, series)
            targets = self._reserve_targets(input_file)
            item = WorkItem(input_file, targets, needs_input_digest=checkpoint.is_persistent)
            if planes and isinstance(source := planes[0].source, PlaneRef):  # carries the axes
                return replace(item, plane=(source, None))
            return item
        except Exception as error:
            return WorkItem(input_file, result=self._make_failure(input_file, error))

    def _open_planes(self, input_file: InputFile) -> Planes | None:
        """Return None for a single-image format, so that only a worker opens the file."""
        name = input_file.path.name.lower()
        if is_image_name(name) and not (is_stack_name(name) or name.endswith(".gif")):
            return None
        return open_planes_with_axes_hint(
            input_file.path, self._batch.axes, input_file.display_path
        )

    def _start_series(self, input_file: InputFile, series: Series) -> _PendingSeries:
        if self._job.series_unsupported_reason:
            raise DataError(self._job.series_unsupported_reason)
        input_file = replace(input_file, input_type="video" if series.layout.is_video else "stack")
        targets = self._reserve_targets(input_file)
        writes_stack = any(target.path.suffix == ".tif" for target in targets.values())
        if series.plane_count > MAX_PLANES and writes_stack:
            raise DataError(
                f"an output stack of {series.plane_count:,} frames would exceed the limit of "
                f"{MAX_PLANES:,} planes; add --every"
            )
        resumed_count = self._checkpoint.count_raw_planes(input_file)
        return _PendingSeries(input_file, series, targets, resumed_count)

    def _iter_plane_items(self, pending: _PendingSeries) -> Iterator[WorkItem]:
        self._pending.append(pending)
        input_file = pending.input_file
        end_result = Result.from_input(input_file)
        try:
            model = self._model.with_private_cache()
            estimate_factor = cache(partial(self._job.estimate_resize_factor, model))
            for image in pending.series.iter_planes(pending.resumed_count):
                if pending.error:
                    break
                resize_factor = estimate_factor(pending.series.get_part(image.index))
                targets = self._reserve_targets(input_file.get_plane(image.index))
                plane = cast(PlaneRef, image.source), image.frame
                yield WorkItem(input_file, targets, plane=plane, resize_factor=resize_factor)
        except Exception as error:
            end_result = self._make_failure(input_file, error)
        yield WorkItem(input_file, result=end_result, ends_series=True)

    def _reserve_targets(self, input_file: InputFile) -> Targets:
        targets: Targets = {}
        for directory in self._select_directories(input_file):
            targets |= directory.reserve_targets(input_file, self._inputs)
        return targets

    def _select_directories(self, input_file: InputFile) -> list[OutputDirectory]:
        return [d for d in self._batch.directories if input_file.input_type in d.input_types]

    # Collecting their results.

    def _replay_result(self, restored: Result) -> Iterator[_Emitted]:
        results = chain(self._checkpoint.iter_planes(restored), [restored])
        return ((result, True) for result in results)

    def _collect_image(self, item: WorkItem) -> Result:
        result = cast(Result, item.result)
        if self._checkpoint.is_persistent and not result.error:
            result = self._commit_outputs(item)
            if not result.error:
                self._checkpoint.record_file(item.input_file, item.input_digest, result)
        return result

    def _collect_series(
        self, pending: _PendingSeries, items: Iterator[WorkItem]
    ) -> Iterator[_Emitted]:
        input_file, checkpoint, plane_count = pending.input_file, self._checkpoint, 0
        resumed = islice(checkpoint.iter_raw_planes(input_file), pending.resumed_count)
        results = _track_planes(
            chain(resumed, self._collect_planes(pending, items)), pending.series
        )
        joined = self._job.join_planes(results, pending.series, pending.targets)
        for plane_count, result in enumerate(joined, 1):
            if checkpoint.is_persistent:
                checkpoint.record_plane(plane_count - 1, result)
            yield result, plane_count <= pending.resumed_count
        file_result = Result.from_input(input_file, plane_count=plane_count)
        if plane_count and pending.targets:
            file_result = self._write_series(pending, file_result)
        if error := file_result.error or pending.error:
            file_result = replace(
                self._job.make_failure(input_file, error), plane_count=plane_count
            )
        elif checkpoint.is_persistent:
            checkpoint.finish_series(input_file, pending.digest, file_result)
        yield file_result, False

    def _collect_planes(
        self, pending: _PendingSeries, items: Iterator[WorkItem]
    ) -> Iterator[Result]:
        """Consume the items of one file, up to and including its end marker."""
        for number, item in enumerate(items, pending.resumed_count):
            result = cast(Result, item.result)
            if result.is_plane and item.targets and not pending.error:
                plane = pending.input_file.get_plane(result.position["plane"])
                digest = item.output_digests[IMAGE_COPY]  # the copy represents the plane
                result = self._commit_outputs(replace(item, input_file=plane, input_digest=digest))
            pending.error = pending.error or result.error
            if item.ends_series:
                return
            if pending.error:
                continue
            if self._checkpoint.is_persistent:
                if number == pending.resumed_count:
                    self._checkpoint.start_series(pending.input_file, pending.digest, number)
                self._checkpoint.record_raw_plane(number, result, item.arrays)
            yield result

    def _write_series(self, pending: _PendingSeries, file_result: Result) -> Result:
        """Write the file's output stacks and video from the checkpoint, and commit them."""
        processed = ProcessedSeries(
            pending.series,
            file_result.plane_count,
            self._model,
            partial(self._checkpoint.iter_planes, file_result),
            partial(self._checkpoint.iter_arrays, file_result),
        )
        try:
            item = WorkItem(
                pending.input_file,
                pending.targets,
                replace(file_result, rows=self._job.write_series(processed, pending.targets)),
                output_digests=compute_output_digests(pending.targets),
                input_digest=pending.digest,
            )
        except Exception as error:
            return self._make_failure(pending.input_file, error)
        return self._commit_outputs(item)

    def _commit_outputs(self, item: WorkItem) -> Result:
        result = cast(Result, item.result)
        try:
            for directory in self._select_directories(item.input_file):
                for output_type, path in directory.commit_outputs(item, self._inputs).items():
                    result.output_paths[output_type] = str(path)
        except (DataError, OSError) as error:
            return self._make_failure(item.input_file, error)
        return result

    def _make_failure(self, input_file: InputFile, error: Exception) -> Result:
        return self._job.make_failure(input_file, format_file_error(input_file.display_path, error))


def _track_planes(results: Iterator[Result], series: Series) -> Iterator[Result]:
    title, completed = "Frames" if series.slice_count == 1 else "Slices", 0
    for completed, result in enumerate(results, 1):
        total = max(series.plane_count, completed + 1) if series.plane_count else None
        report_progress(title, completed, total)
        yield result
    report_progress(title, completed, completed)
