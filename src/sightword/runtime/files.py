"""Atomic file writes: a crash or a full disk leaves a file's previous content intact."""

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_OWNER_ONLY_MODE = 0o600  # of a temporary file, until it gets the replaced file's mode


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Provide a temporary file that replaces `path` if the block succeeds.

    An existing file keeps its owner and mode. A symbolic link is preserved, and its target is
    replaced. A pipe or device receives the complete content at the end.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        The temporary path to write.

    Raises:
        OSError: If writing fails. Its filename is `path`, not the temporary path.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        is_stream = path.exists() and not path.is_file() and not path.is_dir()
        with _copy_on_exit(path) if is_stream else _rename_on_exit(path) as temp_path:
            yield temp_path
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write a file through `replace_atomically`.

    Args:
        path: The destination.
        content: Bytes, or text to encode as UTF-8.

    Raises:
        OSError: If writing fails.
    """
    with replace_atomically(path) as temp_path:
        temp_path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def _rename_on_exit(path: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    temp_path = target.with_name(f".{uuid.uuid4().hex[:12]}.part{path.suffix}")
    previous_status = None
    with suppress(FileNotFoundError):
        previous_status = target.stat()
    try:
        if previous_status:
            temp_path.touch(_OWNER_ONLY_MODE, exist_ok=False)
        yield temp_path
        with temp_path.open("rb+") as file:
            os.fsync(file.fileno())
        if previous_status:
            _copy_permissions(previous_status, temp_path)
        temp_path.replace(target)
    finally:
        temp_path.unlink(missing_ok=True)


@contextmanager
def _copy_on_exit(stream: Path) -> Iterator[Path]:
    """Buffer the output for a pipe or device, which must be written to and never replaced."""
    with tempfile.TemporaryDirectory() as directory:
        temp_path = Path(directory, stream.name)
        yield temp_path
        with temp_path.open("rb") as source, stream.open("wb") as sink:
            shutil.copyfileobj(source, sink)


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(status.st_mode)
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):  # only root may change a file's owner
                os.chown(path, owner, group)
        if path.stat().st_gid != status.st_gid:  # limit a different group to the "other" bits
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # FAT and some network drives have no modes
        path.chmod(mode)
