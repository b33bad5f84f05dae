"""Processing work items on this machine, in threads or, for very small images, in processes."""

import errno
import math
import multiprocessing
import os
import pickle
import signal
import sqlite3
import tempfile
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sightword.batch.checkpoint import compress_array
from sightword.batch.inputs import compute_file_digest
from sightword.batch.jobs import Job, JobOutput
from sightword.batch.results import (
    IMAGE_COPY,
    POSITION_FIELDS,
    Result,
    Row,
    WorkItem,
    compute_output_digests,
)
from sightword.datasets.export.image_copies import write_plane, write_upright_copy
from sightword.images import Picture
from sightword.model import Model
from sightword.runtime.errors import ModelError, SightwordError
from sightword.runtime.parallel import (
    get_thread_count,
    limit_blas_threads,
    mark_worker_thread,
    ordered_map,
)
from sightword.trainer import load

MEMORY_BUDGET_BYTES = 2_500_000_000  # for all images that one process holds at a time
# Items faster than this spend their time in the interpreter, where threads contend for the GIL.
PROCESS_POOL_MAX_SECONDS_PER_ITEM = 0.005

_WARM_UP_ITEM_COUNT = 8  # not timed, as they include lazy loading
_TIMED_ITEM_COUNT = 300  # timed in threads, to choose between threads and processes
_CHUNK_SIZE = 64  # work items per submission to a process
_MIN_CHUNK_COUNT = 12  # with fewer left, starting processes takes longer than the work
_MAX_PROCESS_COUNT = 8  # the parent cannot record results faster than this many produce them
_MAX_SUBPROCESS_PIXELS = 2_000_000  # larger images return to the parent, which budgets memory

_FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # every later file would fail too

_subprocess_worker: Worker  # set in each pool process by `_initialize_process`


class MemorySemaphore:
    """Admits threads in turn while their memory fits. An oversized request runs alone."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = self._free_bytes = capacity_bytes
        self._queue_lock = threading.Lock()
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, size_bytes: int) -> Iterator[None]:
        """Block until `size_bytes` are free, and hold them during the block."""
        size_bytes = min(size_bytes, self._capacity_bytes)
        with self._queue_lock, self._released:
            self._released.wait_for(lambda: self._free_bytes >= size_bytes)
            self._free_bytes -= size_bytes
        try:
            yield
        finally:
            with self._released:
                self._free_bytes += size_bytes
                self._released.notify()


class Worker:
    """A picklable callable that runs a job on a work item. A bad file becomes an error row."""

    def __init__(self, model: Model, job: Job) -> None:
        self._model, self._job = model, job
        self._memory = MemorySemaphore(MEMORY_BUDGET_BYTES)

    def __call__(self, item: WorkItem, max_pixels: float = math.inf) -> WorkItem:
        """Return `item` with its result, or unchanged if its image exceeds `max_pixels`."""
        if item.result:
            return item
        source, frame = item.plane or (item.input_file.path, None)
        try:
            name = item.input_file.display_path
            image = Picture(source, name=name, frame=frame)
            return self._process_item(item, image) if math.prod(image.size) <= max_pixels else item
        except Exception as error:  # one bad file must not end a run of a million
            failure = self._job.make_failure(item.input_file, format_file_error(name, error))
            return replace(item, result=failure, plane=None)

    def __reduce__(self) -> tuple[Any, ...]:
        with tempfile.TemporaryDirectory() as directory:
            self._model.save(path := Path(directory, "model"))
            return _unpickle_worker, (path.read_bytes(), self._job)

    def _process_item(self, item: WorkItem, image: Picture) -> WorkItem:
        input_file, position = item.input_file, _get_position(image)
        rows, masks, arrays = self._run_job(item, image)
        rows = [self._job.complete_row(input_file, row | position) for row in rows]
        result = Result.from_input(
            input_file, rows, size=image.size, encoded_masks=list(masks), position=position
        )
        return replace(
            item,
            result=result,
            arrays={name: compress_array(array) for name, array in (arrays or {}).items()},
            output_digests=compute_output_digests(item.targets),
            input_digest=compute_file_digest(input_file.path) if item.needs_input_digest else "",
            plane=None,
        )

    def _run_job(self, item: WorkItem, image: Picture) -> JobOutput:
        model = self._model.with_private_cache()  # no other file can reuse these encodings
        if item.resize_factor is not None:
            model = model.with_resize_factor(item.resize_factor)
        with self._memory.reserve(math.prod(image.size) * self._job.bytes_per_pixel):
            image = model.open_image(image)  # may decode it, to measure its exposure
            output = self._job.process_image(model, image, item.targets)
            if (copy := item.targets.get(IMAGE_COPY)) and image.is_stack_plane:
                write_plane(image, copy.temp_path)
            elif copy:
                write_upright_copy(item.input_file.path, image, copy.temp_path)
        return output


def format_file_error(file: str, error: Exception) -> str:
    """Return the one-line message of an error row, or re-raise an error that must end the batch."""
    if isinstance(error, ModelError | sqlite3.Error):
        raise error
    if isinstance(error, SightwordError):
        message = str(error) if str(error).startswith(file) else f"{file}: {error}"
    elif isinstance(error, OSError):
        if error.errno in _FATAL_ERRNOS:
            raise error
        location = f" ({error.filename})" if error.filename else ""
        message = f"{file}: {error.strerror or error}{location}"
    elif isinstance(error, MemoryError):
        message = f"{file}: not enough memory for this image"
    else:
        message = f"{file}: {type(error).__name__}: {error}"
    return " ".join(message.splitlines())


def _get_position(image: Picture) -> Row:
    if not image.is_stack_plane:
        captured = image.captured and image.captured.isoformat()
        return dict.fromkeys(POSITION_FIELDS) | {"captured": captured}
    seconds = image.time and round(image.time, 6)
    return dict(zip(POSITION_FIELDS, (image.index, image.z, image.t, seconds, None), strict=True))


def _unpickle_worker(model_bytes: bytes, job: Job) -> Worker:
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "model")).write_bytes(model_bytes)
        return Worker(load(path), job)


def map_locally(worker: Worker, items: Iterable[WorkItem]) -> Iterator[WorkItem]:
    """Yield `worker(item)` in input order, using all cores of this machine."""
    remaining = iter(items)
    first_plane: list[WorkItem] = []
    if get_thread_count() > 1:
        yield from ordered_map(worker, islice(remaining, _WARM_UP_ITEM_COUNT))
        start = time.perf_counter()
        yield from ordered_map(worker, islice(remaining, _TIMED_ITEM_COUNT))
        if time.perf_counter() - start < _TIMED_ITEM_COUNT * PROCESS_POOL_MAX_SECONDS_PER_ITEM:
            images = _take_until_plane(remaining, first_plane)
            with closing(_map_in_processes(worker, images)) as chunks:
                for chunk in chunks:
                    is_processed = all(item.result for item in chunk)
                    yield from chunk if is_processed else ordered_map(worker, chunk)
    yield from ordered_map(worker, chain(first_plane, remaining))


def _take_until_plane(items: Iterator[WorkItem], first_plane: list[WorkItem]) -> Iterator[WorkItem]:
    """Stop at the first plane: the pool queues hundreds of items, too many for decoded frames."""
    for item in items:
        if item.plane:
            first_plane.append(item)
            return
        yield item


def _map_in_processes(worker: Worker, items: Iterator[WorkItem]) -> Generator[list[WorkItem]]:
    """Yield chunks in input order. The caller processes the items that have no result."""
    chunks = iter(lambda: list(islice(items, _CHUNK_SIZE)), [])
    process_count = min(get_thread_count(), _MAX_PROCESS_COUNT)
    first_chunks = list(islice(chunks, _MIN_CHUNK_COUNT))
    if len(first_chunks) < _MIN_CHUNK_COUNT:
        yield from first_chunks
        return
    # Unlike multiprocessing, loky does not run the user's script again in each process.
    from loky import BrokenProcessPool, ProcessPoolExecutor

    # Only this process holds the sending end, so the pipe closes however this process ends.
    receiver, sender = multiprocessing.Pipe(duplex=False)
    pool = ProcessPoolExecutor(
        process_count, initializer=_initialize_process, initargs=(pickle.dumps(worker), receiver)
    )
    try:
        pending = deque(pool.submit(_process_chunk, chunk) for chunk in first_chunks)
        while pending:
            for chunk in islice(chunks, max(3 * process_count - len(pending), 0)):
                pending.append(pool.submit(_process_chunk, chunk))
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise SightwordError("a worker process was killed; add --resume to continue") from None
    finally:
        pool.shutdown(kill_workers=True)
        receiver.close()
        sender.close()


def _initialize_process(pickled_worker: bytes, parent_pipe: Any) -> None:
    global _subprocess_worker

    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            parent_pipe.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=exit_with_parent, daemon=True).start()
    mark_worker_thread()
    _subprocess_worker = pickle.loads(pickled_worker)
    limit_blas_threads()


def _process_chunk(items: list[WorkItem]) -> list[WorkItem]:
    return [_subprocess_worker(item, _MAX_SUBPROCESS_PIXELS) for item in items]
