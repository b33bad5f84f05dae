"""The registry of long-running jobs, whose progress the page shows and which it can cancel."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from sightword.runtime.progress import use_cancellation_check, use_progress_listener

_FOREGROUND_PRIORITY_SECONDS = 1.0  # background jobs pause while a foreground job is younger
_URGENT_PRIORITY_SECONDS = 3.0  # all other jobs pause while an urgent job is younger
_PAUSE_POLL_SECONDS = 0.01


class JobCancelledError(Exception):
    """A job was stopped. Not a SightwordError, which per-file loops catch as one bad file."""


class JobObsoleteError(JobCancelledError):
    """A job was stopped because its inputs have changed."""


@dataclass(eq=False)
class Job:
    """The progress of one running job."""

    title: str
    is_background: bool = False
    is_urgent: bool = False
    is_visible: bool = True
    step: str = ""
    completed: int = 0
    total: int | None = None
    is_cancelled: bool = False
    id: int = field(default_factory=count().__next__)
    start_time: float = field(default_factory=time.monotonic)

    @property
    def elapsed_seconds(self) -> float:
        """The time since the job started."""
        return time.monotonic() - self.start_time

    def has_priority_over(self, other: Job) -> bool:
        """Return whether `other` must pause now, to leave the processor to this job."""
        if self.is_urgent:
            return not other.is_urgent and self.elapsed_seconds < _URGENT_PRIORITY_SECONDS
        is_recent = self.elapsed_seconds < _FOREGROUND_PRIORITY_SECONDS
        return other.is_background and not self.is_background and is_recent

    def to_json(self) -> dict[str, object]:
        """Return the job as an item of `tasks` in the response of /api/state."""
        return {
            "title": self.title,
            "in_background": self.is_background,
            "shown": self.is_visible,
            "step": self.step,
            "done": self.completed,
            "total": self.total,
            "cancelled": self.is_cancelled,
            "id": self.id,
            "started": self.start_time,
            "seconds": self.elapsed_seconds,
        }


class JobRegistry:
    """The jobs that are running, in any thread. Readers iterate over a copy of the list."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []

    @contextmanager
    def run_job(
        self,
        title: str,
        is_obsolete: Callable[[], bool] = lambda: False,
        is_background: bool = False,
        is_urgent: bool = False,
    ) -> Iterator[Job]:
        """Register the `with` block as a job, and record the progress that it reports.

        Each cancellation check inside the block raises JobObsoleteError if `is_obsolete()`, or
        JobCancelledError if the job was cancelled. It first yields to jobs with priority.
        """
        job = Job(title, is_background, is_urgent, is_visible=not is_background)

        def check_cancelled() -> None:
            while any(other.has_priority_over(job) for other in list(self._jobs)):
                time.sleep(_PAUSE_POLL_SECONDS)
            if is_obsolete():
                raise JobObsoleteError(f"{title}: no longer needed")
            if job.is_cancelled:
                raise JobCancelledError(f"{title}: cancelled")

        def record_progress(step: str, completed: int, total: int | None) -> None:
            job.step, job.completed, job.total = step, completed, total

        self._jobs.append(job)
        try:
            with use_progress_listener(record_progress), use_cancellation_check(check_cancelled):
                yield job
        finally:
            self._jobs.remove(job)

    def to_json(self) -> list[dict[str, object]]:
        """Return the visible jobs."""
        return [job.to_json() for job in list(self._jobs) if job.is_visible]

    def cancel(self, job_id: int | None = None) -> None:
        """Cancel the job `job_id`, or all jobs if that is None."""
        for job in list(self._jobs):
            job.is_cancelled |= job_id in (None, job.id)
