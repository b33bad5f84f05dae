"""The on-disk cache of checksummed files, and its directories, also for a user without a home."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from xxhash import xxh3_64

from sightword.runtime.files import write_atomically


def iter_cache_directories() -> Iterator[Path]:
    """Yield the directories for cached data, best first. A read-only one may still be read."""
    if configured := os.environ.get("SIGHTWORD_CACHE"):
        yield Path(configured).expanduser()
    else:
        yield from _iter_user_cache_directories()
    yield from _iter_temp_directories()


def iter_private_cache_directories() -> Iterator[Path]:
    """Iterate over the cache directories that may hold executable code.

    Yields:
        Directories that no other account can modify, best first.
    """
    for parent in _iter_user_cache_directories():
        yield from iter_private_subdirectory(parent, "code")
    yield from _iter_temp_directories()


def iter_private_subdirectory(parent: Path, prefix: str) -> Iterator[Path]:
    """Create `parent/PREFIX-UID`, and yield it unless another account could modify or swap it."""
    if not hasattr(os, "geteuid"):  # on Windows, the ACL of the user's profile excludes others
        yield parent / prefix
        return
    with suppress(OSError):
        parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        directory = parent.resolve() / f"{prefix}-{os.geteuid()}"
        if not all(map(_protects_entries, directory.parents)):
            return
        directory.mkdir(mode=0o700, exist_ok=True)
        # Another account may have created a directory or a link of that name first.
        status = directory.lstat()
        is_shared = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not is_shared:
            yield directory


def _protects_entries(directory: Path) -> bool:
    """Return whether only this user and root can rename this user's entries in `directory`."""
    status = directory.stat()
    is_shared = status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_user_private_group(status.st_gid)
    )
    is_sticky = bool(status.st_mode & stat.S_ISVTX)
    return status.st_uid in (0, os.geteuid()) and (is_sticky or not is_shared)


def _is_user_private_group(group_id: int) -> bool:
    """Return whether the group holds this user alone, as on systems whose umask is 002."""
    import grp
    import pwd

    try:
        group, user_name = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {user_name}


def _iter_user_cache_directories() -> Iterator[Path]:
    with suppress(RuntimeError, KeyError):  # this user has no home
        if (directory := user_cache_path("sightword")).is_absolute():
            yield directory


def _iter_temp_directories() -> Iterator[Path]:
    with suppress(OSError):
        yield from iter_private_subdirectory(Path(tempfile.gettempdir()), "sightword")


def is_writable_directory(directory: Path) -> bool:
    """Return whether files can be created in `directory`, which is created if it is missing."""
    if not directory.is_absolute() and directory.parts[:1] == ("~",):  # no home to expand to
        return False
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def get_cached_file(
    name: str,
    build: Callable[[], bytes],
    iter_directories: Callable[[], Iterator[Path]] = iter_cache_directories,
) -> Path | bytes:
    """Find a file in the cache, or build and store it.

    The stored name includes a checksum of the content, so a corrupt copy is rebuilt.

    Args:
        name: The file name, without the checksum.
        build: Returns the content on a cache miss.
        iter_directories: Yields the cache directories, best first.

    Returns:
        The path of a verified copy, or the content itself if no directory is writable.
    """
    stem, suffix = Path(name).stem, Path(name).suffix
    for directory in iter_directories():
        with suppress(OSError):
            for path in directory.glob(f"{stem}.*{suffix}"):
                if _has_valid_checksum(path):
                    return path
    content = build()
    for directory in filter(is_writable_directory, iter_directories()):
        path = directory / f"{stem}.{xxh3_64(content).hexdigest()}{suffix}"
        with suppress(OSError):
            write_atomically(path, content)  # safe for killed and concurrent first runs
            return path
    return content


def _has_valid_checksum(path: Path) -> bool:
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, xxh3_64).hexdigest()
    return path.stem.endswith(checksum)
