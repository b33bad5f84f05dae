"""Thread pools, and the fork-safe lock and LRU cache that their threads share.

Threads are enough to use all cores, because every expensive step releases the GIL.
"""

import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from typing import Any
from weakref import WeakSet

from cachetools import LRUCache

from sightword.runtime.environment import get_usable_core_count
from sightword.runtime.progress import cancellation_check

_BUFFERED_ITEMS_PER_WORKER = 3  # bounds the memory of results that are not yet consumed
_CACHE_ENTRY_OVERHEAD_BYTES = 500  # added to each value's size, so that empty values count


def register_after_fork(callback: Callable[[], None]) -> None:
    """Call `callback` in each forked child process, on platforms that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


class ForkSafeLock:
    """A context-manager lock that is unlocked in a forked child.

    A child has only the thread that forked, so a lock held by another thread would deadlock it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _fork_safe_locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        if self._lock.locked():
            self._lock.release()


def _reset_locks() -> None:
    for lock in _fork_safe_locks:
        lock._lock = threading.Lock()


_fork_safe_locks: WeakSet[ForkSafeLock] = WeakSet()
register_after_fork(_reset_locks)

_thread_state = threading.local()
_blas_lock = ForkSafeLock()
_blas_limiters: dict[Any, Any] = {}
_blas_reference_count = 0


class BoundedCache[Value]:
    """A thread-safe LRU cache with a memory limit. A pickled copy is empty.

    Args:
        max_megabytes: The limit on the total size of the values, in MiB.
        get_size_bytes: Returns the size of one value.
    """

    def __init__(self, max_megabytes: int, get_size_bytes: Callable[[Value], int]) -> None:
        self._arguments = (max_megabytes, get_size_bytes)
        max_bytes = max_megabytes * 2**20
        # A value above the limit evicts all others but is stored, since it is in current use.
        self._values: LRUCache[Hashable, Value] = LRUCache(
            max_bytes,
            lambda value: min(get_size_bytes(value) + _CACHE_ENTRY_OVERHEAD_BYTES, max_bytes),
        )
        self._lock = ForkSafeLock()

    def get_or_compute(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Look up a value, and compute it on a miss.

        Args:
            key: The cache key.
            compute: Returns the value. It runs outside the lock, so two threads may both call it.

        Returns:
            The cached value; after concurrent misses, the one that was stored first.
        """
        with self._lock:
            value = self._values.get(key)
        if value is None:
            value = compute()
            with self._lock:
                value = self._values.setdefault(key, value)
        return value

    def clear(self) -> None:
        """Remove all values."""
        with self._lock:
            self._values.clear()

    def __reduce__(self) -> tuple[type, tuple[int, Callable[[Value], int]]]:
        return BoundedCache, self._arguments


def get_thread_count() -> int:
    """Return the number of threads that the calling thread may use.

    Returns:
        1 in a pool worker, since the other workers occupy the other cores; else all usable cores.
    """
    if getattr(_thread_state, "is_worker", False):
        return 1
    return get_usable_core_count()


def mark_worker_thread() -> None:
    """Mark the calling thread as a pool worker, so that it starts no nested pools."""
    _thread_state.is_worker = True


@cache
def _find_blas_libraries(is_scipy_loaded: bool) -> Any:
    """The search is slow, so the argument, a cache key, repeats it only for SciPy's BLAS."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads() -> None:
    """Limit BLAS to one thread, because its idle threads spin and starve other pools."""
    global _blas_reference_count
    with _blas_lock:
        _blas_reference_count += 1
        # A module is in sys.modules once its import starts, but has attributes only at the end.
        libraries = _find_blas_libraries(hasattr(sys.modules.get("scipy.linalg"), "blas"))
        if libraries not in _blas_limiters:
            _run_in_thread(lambda: _blas_limiters.update({libraries: libraries.limit(limits=1)}))


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Apply `limit_blas_threads` within a block. The last thread to exit restores the limits."""
    global _blas_reference_count
    limit_blas_threads()
    try:
        yield
    finally:
        with _blas_lock:
            _blas_reference_count -= 1
            while _blas_limiters and not _blas_reference_count and not sys.is_finalizing():
                _run_in_thread(_blas_limiters.popitem()[1].restore_original_limits)


def _run_in_thread(function: Callable[[], None]) -> None:
    """threadpoolctl accepts changes only from the thread that set a limit, until that exits."""
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def ordered_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int | None = None
) -> Iterator[Result]:
    """Apply `function` to `items` in a thread pool, with a bounded number of items in flight.

    The workers inherit the caller's cancellation check. With one worker or one item, no pool is
    started.

    Args:
        function: Called once for each item. Its exceptions propagate to the consumer.
        items: The inputs, consumed lazily.
        worker_count: The number of threads. Defaults to `get_thread_count()`.

    Yields:
        The results, in the order of `items`.
    """
    worker_count = worker_count or get_thread_count()
    remaining = iter(items)
    first_items = list(islice(remaining, 2))
    items = chain(first_items, remaining)
    if worker_count == 1 or len(first_items) < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(
        worker_count, initializer=_initialize_worker, initargs=(cancellation_check.get(),)
    )
    with single_threaded_blas():
        try:
            yield from pool.map(
                function, items, buffersize=_BUFFERED_ITEMS_PER_WORKER * worker_count
            )
        finally:
            pool.shutdown(cancel_futures=True)


def _initialize_worker(check: Callable[[], None] | None) -> None:
    mark_worker_thread()
    cancellation_check.set(check)


def run_concurrently[First, Second](
    first: Callable[[], First], second: Callable[[], Second]
) -> tuple[First, Second]:
    """Call two functions, in parallel if more than one core is available.

    Args:
        first: A function without parameters.
        second: Another such function.

    Returns:
        Their results, in order.
    """
    functions: list[Callable[[], Any]] = [first, second]
    first_result, second_result = ordered_map(lambda function: function(), functions)
    return first_result, second_result
