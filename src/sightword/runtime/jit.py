"""Numba compilation with a private, checksummed cache. A cache failure only costs time."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import caching, serialize
from numba.core.compiler_lock import global_compiler_lock
from xxhash import xxh3_64_digest

from sightword.runtime.cache import (
    is_writable_directory,
    iter_private_cache_directories,
    iter_private_subdirectory,
)


def jit_compile(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Create a `numba.njit` decorator that releases the GIL and caches in a private directory.

    Args:
        **options: Passed to `numba.njit`.

    Returns:
        The decorator.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(nogil=True, **options)(function)
        with suppress(RuntimeError):  # no writable directory: each process recompiles
            dispatcher._cache = _FaultTolerantCache(function)
        return dispatcher

    return decorate


def _iter_numba_cache_directories() -> Iterator[Path]:
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        yield from iter_private_subdirectory(Path(configured), "sightword")
    yield from iter_private_cache_directories()


class _PrivateLocator(caching.UserProvidedCacheLocator):
    """Keeps Numba's pickles where no other account can replace them."""

    @classmethod
    def from_function(cls, py_func: Any, py_file: str) -> Any:
        directory = next(filter(is_writable_directory, _iter_numba_cache_directories()), None)
        if directory is None or not Path(py_file).exists():
            return None
        locator = cls(py_func, py_file)
        locator._cache_path = str(directory / "numba" / cls.get_suitable_cache_subpath(py_file))
        return locator


class _ChecksummedCacheImpl(caching.CompileResultCacheImpl):
    """Stores a checksum with machine code, because loading corrupt code crashes the process."""

    _locator_classes = [_PrivateLocator]  # noqa: RUF012

    def reduce(self, cres: Any) -> tuple[bytes, bytes]:
        code = serialize.dumps(super().reduce(cres))
        return xxh3_64_digest(code), code

    def rebuild(self, target_context: Any, payload: tuple[bytes, bytes]) -> Any:
        checksum, code = payload
        if xxh3_64_digest(code) != checksum:
            raise ValueError("the cached machine code does not match its checksum")
        return super().rebuild(target_context, pickle.loads(code))


class _FaultTolerantCache(caching.FunctionCache):
    _impl_class = _ChecksummedCacheImpl

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # a corrupt pickle can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # a full disk, or a corrupt index that could not be replaced
            super().save_overload(sig, data)


if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would deadlock on the compiler lock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
