"""An ordered `map` over the workers of a dask.distributed cluster with a shared file system."""

import pickle
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Self

from sightword import __version__
from sightword.runtime.errors import SightwordError, UsageError, quote_shell_argument
from sightword.runtime.parallel import limit_blas_threads, mark_worker_thread
from sightword.runtime.progress import logger

try:
    import cloudpickle
    import distributed
    from distributed.client import FutureCancelledError
except ImportError:
    _requirement = quote_shell_argument("dask[distributed]")
    raise UsageError(
        f"a cluster needs Sightword's cluster extra: pip install {_requirement}"
    ) from None

_MAX_CHUNK_SIZE = 8  # items per dask task; scheduling one takes about as long as a thumbnail
_MAX_CHUNK_BYTES = 2**19  # limits a chunk of video frames, which are sent decoded
_CHUNKS_PER_THREAD = 4  # chunks in flight for each worker thread
_THREAD_COUNT_REFRESH_CHUNKS = 64  # chunks between queries of the cluster's size
_TIMEOUT_SECONDS = 10  # for connecting, and before checking whether any worker is left


class ClusterError(SightwordError):
    """The cluster is unreachable, or cannot run the work."""


class Cluster:
    """A connection to a running dask scheduler, to be used as a context manager.

    Pass its `map` as the `mapper` of `train` or `teach`.
    """

    def __init__(self, address: str) -> None:
        """Connect to the scheduler.

        Args:
            address: The scheduler's address, such as "tcp://127.0.0.1:8786".

        Raises:
            UsageError: If `address` is malformed.
            ClusterError: If no scheduler responds.
        """
        if ":" not in address:
            raise UsageError(f"cluster must be an address like tcp://HOST:8786, got {address!r}")
        self._address = address
        try:
            self._client = distributed.Client(
                address, timeout=_TIMEOUT_SECONDS, set_as_default=False
            )
        except ValueError as error:
            raise UsageError(f"{address}: not a valid cluster address ({error})") from None
        except OSError:
            raise ClusterError(f"{address}: no dask scheduler responds at this address") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def map[Item, Output](
        self, function: Callable[[Item], Output], items: Iterable[Item]
    ) -> Iterator[Output]:
        """Apply `function` to each item on the cluster's workers.

        Args:
            function: A picklable callable. It is sent once to each worker, including later ones.
            items: Picklable arguments, which are consumed lazily.

        Yields:
            The return values, in the order of `items`.

        Raises:
            ClusterError: If a machine lacks this version of Sightword, several workers die on the
                same items, or the connection to the scheduler is lost.
        """
        plugin_name = f"sightword-{uuid.uuid4().hex}"
        try:
            plugin = _FunctionPlugin(cloudpickle.dumps(function))
            self._client.register_plugin(plugin, name=plugin_name)
        except ImportError as error:
            raise ClusterError(
                f"{self._address}: install Sightword on the scheduler and every worker ({error})"
            ) from None
        try:
            yield from self._iter_outputs(plugin_name, iter(items))
        except distributed.KilledWorker:
            raise ClusterError(
                f"{self._address}: several workers died on the same files, possibly out of memory"
            ) from None
        except FutureCancelledError, distributed.comm.CommClosedError:
            raise ClusterError(
                f"{self._address}: the connection to the scheduler was lost"
            ) from None
        finally:
            if self._client.status == "running":
                with suppress(OSError):
                    self._client.unregister_worker_plugin(plugin_name)

    def _iter_outputs(self, plugin_name: str, items: Iterator[Any]) -> Iterator[Any]:
        pending: deque[Any] = deque()
        max_pending = submitted = 0
        while chunk := _pickle_chunk(items, min(1 + submitted // _MAX_CHUNK_SIZE, _MAX_CHUNK_SIZE)):
            if submitted % _THREAD_COUNT_REFRESH_CHUNKS == 0:
                max_pending = _CHUNKS_PER_THREAD * max(self._count_threads(), 2)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                pending.append(self._client.submit(_process_chunk, plugin_name, chunk, pure=False))
            submitted += 1
            while len(pending) >= max_pending:
                yield from self._wait_for_chunk(pending.popleft())
        while pending:
            yield from self._wait_for_chunk(pending.popleft())

    def _wait_for_chunk(self, future: Any) -> list[Any]:
        has_warned = False
        while not future.done():
            with suppress(TimeoutError):
                future.exception(timeout=_TIMEOUT_SECONDS)
            if not (future.done() or has_warned or self._count_threads()):
                logger.warning("Waiting for a worker: start one with dask worker %s", self._address)
                has_warned = True
        return future.result()

    def _count_threads(self) -> int:
        if self._client.status != "running":
            raise FutureCancelledError("sightword", "the scheduler is gone")
        return sum(self._client.nthreads().values())


class _FunctionPlugin(distributed.WorkerPlugin):
    """Holds the mapped function on each worker, and unpickles it on first use."""

    def __init__(self, pickled_function: bytes) -> None:
        self._pickled_function, self._client_version = pickled_function, __version__

    def setup(self, worker: Any) -> None:
        """Initialize the unpicklable state. dask calls this on each worker."""
        self._lock = threading.Lock()
        self._function: Callable[[Any], Any] | None = None

    def get_function(self) -> Callable[[Any], Any]:
        """Return the function, or raise `ClusterError` if the Sightword versions differ."""
        if self._client_version != __version__:
            raise ClusterError(
                f"a worker has Sightword {__version__}, expected {self._client_version}"
            )
        with self._lock:
            if self._function is None:
                self._function, self._pickled_function = pickle.loads(self._pickled_function), b""
                limit_blas_threads()  # the worker's threads already occupy its cores
            return self._function


def _pickle_chunk(items: Iterator[Any], max_count: int) -> list[bytes]:
    """Pickle the next items, so that dask does not search each of them for futures."""
    chunk: list[bytes] = []
    for item in islice(items, max_count):
        chunk.append(cloudpickle.dumps(item))
        if sum(map(len, chunk)) > _MAX_CHUNK_BYTES:
            break
    return chunk


def _process_chunk(plugin_name: str, pickled_items: list[bytes]) -> list[Any]:
    mark_worker_thread()
    plugin: Any = distributed.get_worker().plugins[plugin_name]
    return list(map(plugin.get_function(), map(pickle.loads, pickled_items)))
