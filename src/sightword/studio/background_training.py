"""Background threads that retrain the model after edits, and fit its slow heads when idle."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from sightword.datasets import Dataset, Sample
from sightword.images import PlaneRef
from sightword.methods import create_method
from sightword.model import Model
from sightword.runtime.errors import ImageError, SightwordError, TooFewLabelsError
from sightword.runtime.parallel import ordered_map
from sightword.runtime.pretrained_weights import MissingWeightsError
from sightword.runtime.progress import logger, track_progress
from sightword.studio.jobs import Job, JobCancelledError, JobObsoleteError, JobRegistry
from sightword.studio.workspace import Snapshot, Workspace, validate_decodable
from sightword.trainer import IncrementalTrainer

IDLE_DELAY_SECONDS = 2.0  # without an edit, before a head that was not requested is fitted
_REQUESTED_DELAY_SECONDS = 0.3  # before a requested head is fitted, so faster predictions go first
_POLL_INTERVAL_SECONDS = 0.05
_JOIN_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class TrainingResult:
    """The result of training on one snapshot. No model and no error means too few annotations."""

    snapshot: Snapshot
    model: Model | None = None
    error: str | None = None
    is_missing_weights: bool = False
    sample_errors: tuple[str, ...] = ()  # a message for each image that was excluded

    @property
    def revision(self) -> str:
        """The revision of the snapshot."""
        return self.snapshot.revision

    @property
    def multiclass_model(self) -> Model | None:
        """The model, if it has two or more class views or extends a base model."""
        model = self.model
        return model if model and (len(model.clusters) > 1 or self.snapshot.base_model) else None

    @property
    def detection_model(self) -> Model | None:
        """The model, if it can detect. With annotated objects, one class is enough."""
        return self.model if self.snapshot.object_marks else self.multiclass_model

    @property
    def anomaly_model(self) -> Model | None:
        """The model, if its annotations suit anomaly detection and one class is clearly normal."""
        model = self.model
        return model if model and model.is_for_inspection and model.normal_classes else None


class BackgroundTrainer:
    """Retrains in a thread when the revision changes. Edits made meanwhile share the next run."""

    def __init__(self, workspace: Workspace, jobs: JobRegistry) -> None:
        self._workspace, self._jobs = workspace, jobs
        self.latest = TrainingResult(replace(workspace.snapshot, revision=""))
        self._result_ready = threading.Condition()
        self._is_closed = False
        self._trainer_key = get_trainer_key(workspace.snapshot)
        self._trainer: IncrementalTrainer | None = None
        # Both by id(sample). The first holds each validated sample, so that its id is not reused.
        self._read_errors: dict[int, tuple[Sample, str | None]] = {}
        self._mismatch_errors: dict[int, str] = {}  # readable, but incompatible with the others
        workspace.revision_changed.set()
        self._thread = threading.Thread(target=self._run_loop, name="trainer", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        """Whether `latest` is the result for the current revision."""
        return self.latest.revision == self._workspace.snapshot.revision

    def wait_for_result(self, timeout_seconds: float | None = None) -> TrainingResult | None:
        """Return the result for the current revision, or None on timeout."""
        with self._result_ready:
            self._result_ready.wait_for(lambda: self.is_current or self._is_closed, timeout_seconds)
            return self.latest if self.is_current else None

    def select_usable_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return `samples` without those that are known to make training fail."""
        excluded = self._get_sample_errors()
        return [sample for sample in samples if id(sample) not in excluded]

    def close(self) -> None:
        """Stop the thread, and release the callers of `wait_for_result`."""
        with self._result_ready:
            self._is_closed = True
            self._result_ready.notify_all()
        self._workspace.revision_changed.set()
        self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _run_loop(self) -> None:
        while self._workspace.revision_changed.wait() and not self._is_closed:
            self._workspace.revision_changed.clear()
            snapshot = self._workspace.snapshot
            if snapshot.revision == self.latest.revision:
                continue
            if get_trainer_key(snapshot) != self._trainer_key:
                self._trainer_key, self._trainer = get_trainer_key(snapshot), None
            try:
                with self._jobs.run_job("Learning", partial(self._is_obsolete, snapshot)):
                    result = TrainingResult(snapshot, self._train(snapshot), snapshot.error)
            except JobObsoleteError:
                self._workspace.revision_changed.set()
                continue
            except (SightwordError, OSError, JobCancelledError) as error:
                is_missing_weights = isinstance(error, MissingWeightsError)
                result = TrainingResult(snapshot, None, str(error), is_missing_weights)
            except Exception as error:  # if the thread died, every later prediction would hang
                logger.exception("Learning failed")
                result = TrainingResult(snapshot, None, f"learning failed: {error!r}")
            sample_errors = tuple(self._get_sample_errors().values())
            with self._result_ready:
                self.latest = replace(result, sample_errors=sample_errors)
                self._result_ready.notify_all()

    def _is_obsolete(self, snapshot: Snapshot) -> bool:
        latest = self._workspace.snapshot
        if self._is_closed or get_trainer_key(latest) != self._trainer_key:
            return True
        # The first few objects determine the scale, so each may invalidate the encodings so far.
        has_new_objects = latest is not snapshot and bool(snapshot.object_marks)
        return has_new_objects and not snapshot.has_similar_marks(latest)

    def _train(self, snapshot: Snapshot) -> Model | None:
        """Train on `snapshot`, retrying without the samples that cause an error."""
        samples, cached = snapshot.dataset.samples, self._read_errors
        self._read_errors = {key: cached[key] for key in map(id, samples) if key in cached}
        self._mismatch_errors = {}
        while not snapshot.error:
            usable_samples = self.select_usable_samples(samples)
            try:
                return self._fit_samples(snapshot, usable_samples)
            except JobCancelledError, MissingWeightsError:
                raise
            except Exception as error:
                if not self._exclude_failing_samples(usable_samples, error):
                    raise
        return None

    def _fit_samples(self, snapshot: Snapshot, samples: list[Sample]) -> Model | None:
        self._trainer = self._trainer or create_trainer(snapshot)
        try:
            return self._trainer.fit(Dataset(samples, snapshot.dataset.source))
        except TooFewLabelsError:
            return snapshot.base_model

    def _exclude_failing_samples(self, samples: list[Sample], error: Exception) -> bool:
        """Record the samples that may have caused `error`, and return whether there are any.

        This decodes every image again, so it runs only after training has failed.
        """
        unvalidated = [sample for sample in samples if id(sample) not in self._read_errors]
        read_errors = find_read_errors(unvalidated)
        for sample, read_error in zip(unvalidated, read_errors, strict=True):
            self._read_errors[id(sample)] = sample, read_error
        if any(read_errors):
            return True
        mismatch_errors = {
            id(sample): str(error)
            for sample in samples
            if isinstance(error, ImageError) and _is_error_about(sample, error)
        }
        self._mismatch_errors |= mismatch_errors
        return bool(mismatch_errors)

    def _get_sample_errors(self) -> dict[int, str]:
        validated = self._read_errors.copy()  # requests call this while the thread adds entries
        read_errors = {key: error for key, (_, error) in validated.items() if error}
        return read_errors | self._mismatch_errors


def create_trainer(snapshot: Snapshot) -> IncrementalTrainer:
    """Return a trainer for the base model of `snapshot`, or else for its method."""
    return IncrementalTrainer(snapshot.base_model or create_method(*snapshot.method_config, seed=0))


def get_trainer_key(snapshot: Snapshot) -> object:
    """Return the value whose change invalidates the IncrementalTrainer and its cached features."""
    return snapshot.base_model or snapshot.method_config


def find_read_errors(samples: Sequence[Sample]) -> list[str | None]:
    """Return for each sample why its image or annotations cannot be read, or None if they can."""
    errors = ordered_map(_find_read_error, samples)
    return list(track_progress(errors, "Checking images", len(samples)))


def _find_read_error(sample: Sample) -> str | None:
    try:
        validate_decodable(sample.open()[0])
    except (SightwordError, OSError) as error:
        return str(error) if _is_error_about(sample, error) else f"{sample.name}: {error}"
    return None


def _is_error_about(sample: Sample, error: Exception) -> bool:
    """Return whether the message of `error` starts with the sample's file path."""
    file = sample.image.file if isinstance(sample.image, PlaneRef) else sample.image
    return str(error).startswith((f"{file!s}: ", f"{file!s}, "))


@dataclass(eq=False)
class ScheduledHead:
    """A head that takes seconds to fit, and the state of its background fitting."""

    title: str
    get_model: Callable[[TrainingResult], Model | None]  # None if the labels do not allow this head
    fit: Callable[[Model], object]  # accesses the head, which the model fits lazily
    should_prefit: Callable[[TrainingResult], bool] = lambda result: False  # before any request
    fitted_result: TrainingResult | None = None  # the latest result for which the head is fitted
    requested_revision: str | None = None
    attempted_revision: str | None = None
    error: Exception | None = None  # of the latest attempt
    job: Job | None = None


class HeadScheduler:
    """Fits each slow head in its own thread. Meanwhile an earlier result can serve requests."""

    def __init__(self, trainer: BackgroundTrainer, jobs: JobRegistry) -> None:
        self._trainer, self._jobs = trainer, jobs
        self.detector = ScheduledHead(
            "Learning to detect",
            lambda result: result.detection_model,
            lambda model: (model.detection_threshold, model.expected_count_error),
            lambda result: bool(result.snapshot.object_marks),
        )
        # Never prefitted: the page requests it at once if the project suits anomaly detection.
        self.anomaly_detector = ScheduledHead(
            "Learning what is sound",
            lambda result: result.anomaly_model,
            lambda model: model.get_inspection_threshold(),
        )
        self.refiner = ScheduledHead(
            "Learning the edges",
            lambda result: result.multiclass_model,
            lambda model: model.has_pixel_refiner,
        )
        self._attempt_finished, self._closed = threading.Condition(), threading.Event()
        self._threads = [
            threading.Thread(target=self._run_loop, args=(head,), name=head.title, daemon=True)
            for head in (self.detector, self.anomaly_detector, self.refiner)
        ]
        for thread in self._threads:
            thread.start()

    def request_head(
        self, head: ScheduledHead, result: TrainingResult, timeout_seconds: float, allow_stale: bool
    ) -> TrainingResult | None:
        """Return `result` once its `head` is fitted, or None on timeout.

        With `allow_stale`, return an earlier result whose head is fitted instead of waiting. If
        fitting failed, its exception is raised here.
        """
        with self._attempt_finished:
            head.requested_revision = result.revision
            if head.job:
                head.job.is_visible = True
            if not (allow_stale and head.fitted_result):
                self._attempt_finished.wait_for(
                    lambda: head.attempted_revision == result.revision, timeout_seconds
                )
            if head.attempted_revision == result.revision and head.fitted_result is not result:
                error, head.error, head.requested_revision = head.error, None, None
                if error:
                    raise error
                # The attempt was skipped, or its error has been raised: schedule another.
                head.attempted_revision, head.requested_revision = None, result.revision
            return head.fitted_result if allow_stale or head.fitted_result is result else None

    def close(self) -> None:
        """Stop the threads."""
        self._closed.set()
        for thread in self._threads:
            thread.join(_JOIN_TIMEOUT_SECONDS)

    def _run_loop(self, head: ScheduledHead) -> None:
        result, result_time = self._trainer.latest, time.monotonic()
        while not self._closed.wait(_POLL_INTERVAL_SECONDS):
            if self._trainer.latest is not result:
                result, result_time = self._trainer.latest, time.monotonic()
            is_requested = head.requested_revision == result.revision
            delay = _REQUESTED_DELAY_SECONDS if is_requested else IDLE_DELAY_SECONDS
            is_due = time.monotonic() - result_time > delay
            if is_due and head.attempted_revision != result.revision and self._trainer.is_current:
                self._fit_head(head, result)

    def _fit_head(self, head: ScheduledHead, result: TrainingResult) -> None:
        def is_obsolete() -> bool:
            trainer = self._trainer
            return self._closed.is_set() or trainer.latest is not result or not trainer.is_current

        model, fit_error = head.get_model(result), None
        is_needed = model is not None and bool(
            head.requested_revision or head.should_prefit(result)
        )
        try:
            if model and is_needed:
                with self._jobs.run_job(head.title, is_obsolete, is_background=True) as job:
                    head.job, job.is_visible = job, head.requested_revision == result.revision
                    head.fit(model)
        except JobObsoleteError:
            return
        except Exception as error:  # `request_head` raises it
            fit_error = error
        with self._attempt_finished:
            head.attempted_revision, head.error = result.revision, fit_error
            head.fitted_result = result if is_needed and not fit_error else head.fitted_result
            self._attempt_finished.notify_all()
