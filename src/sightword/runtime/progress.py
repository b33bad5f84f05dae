"""Progress reports, logging and cancellation for long-running work.

The library prints nothing; the CLI and the studio decide how to display these.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type ProgressListener = Callable[[str, int, int | None], None]  # description, completed, total

logger = logging.getLogger("sightword")
cancellation_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)
_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)


@contextmanager
def use_progress_listener(listener: ProgressListener | None) -> Iterator[None]:
    """Send the calling thread's progress reports to `listener` within a block.

    Args:
        listener: Receives the arguments of `report_progress`. None discards the reports.
    """
    with _listener.set(listener):
        yield


@contextmanager
def use_cancellation_check(check: Callable[[], None]) -> Iterator[None]:
    """Install a cancellation check for the calling thread and its pools within a block.

    Args:
        check: Called by `check_cancelled`. It raises an exception to stop the work.
    """
    with cancellation_check.set(check):
        yield


def check_cancelled() -> None:
    """Run the installed cancellation check, if any. Long loops call this at each iteration."""
    if check := cancellation_check.get():
        check()


@contextmanager
def suppress_thread_logging() -> Iterator[None]:
    """Drop the calling thread's log records within a block, for unrequested background work."""
    thread_id = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    logger.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_thread)


def report_progress(description: str, completed: int, total: int | None) -> None:
    """Check for cancellation, then notify the calling thread's listener.

    Args:
        description: The label of the operation, shown to the user.
        completed: The number of finished steps.
        total: The total number of steps, or None if it is unknown.
    """
    check_cancelled()
    if listener := _listener.get():
        listener(description, completed, total)


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None
) -> Iterator[Item]:
    """Iterate over `items`, and report progress at the start and after each item.

    Args:
        items: The steps of the operation.
        description: The label of the operation, shown to the user.
        total: The number of items, or None if it is unknown.

    Yields:
        The items, unchanged.
    """
    report_progress(description, 0, total)
    for completed, item in enumerate(items, 1):
        yield item
        report_progress(description, completed, total)
