"""Finding image files, opening them, and attributing decoder errors to them."""

import io
import logging
import os
import stat
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any

from sightword.images.metadata import MAX_FILE_BYTES
from sightword.runtime.errors import ImageError
from sightword.runtime.progress import logger

type EncodedImage = Path | bytes  # a file, or its content
type FileOpener = Callable[[], AbstractContextManager[IO[bytes]]]
type ErrorHandler = Callable[[OSError], None]

TIFF_SUFFIXES = frozenset(
    {".tif", ".tiff", ".btf", ".tf2", ".tf8", ".gtif", ".gtiff", ".geotiff"}
    | {".svs", ".ndpi", ".scn", ".bif", ".qptiff", ".lsm", ".stk"}
)
STACK_SUFFIXES = TIFF_SUFFIXES | {".czi", ".lif", ".nd2"}  # images that may have several planes
IMAGE_SUFFIXES = STACK_SUFFIXES | frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".png", ".bmp", ".gif", ".webp"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".avif", ".heic", ".heif", ".hif"}
    | {".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx"}
    | {".mts", ".m2ts", ".m2t", ".ts", ".mpg", ".mpeg", ".m2v", ".vob", ".wmv", ".asf", ".flv"}
    | {".ogv", ".mxf", ".dv", ".y4m", ".h264", ".264", ".h265", ".265", ".hevc", ".dav"}
)
_BUFFER_BYTES = 4096  # each seek to a TIFF tag refills the buffer, which by default has 128 KB
_MAX_LISTED_SUFFIXES = 8  # in the notice about skipped files
_SYSTEM_FILE_NAMES = frozenset(
    {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}
)


def is_system_file_name(name: str) -> bool:
    """Return whether `name` is that of a hidden file, or of operating system metadata."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def is_image_name(name: str) -> bool:
    """Return whether `name` ends in one of `IMAGE_SUFFIXES`, in any case."""
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_video_name(name: str) -> bool:
    """Return whether `name` ends in one of `VIDEO_SUFFIXES`, in any case."""
    return name[name.rfind(".") :].lower() in VIDEO_SUFFIXES


def is_tiff_name(name: str) -> bool:
    """Return whether `name` ends in one of `TIFF_SUFFIXES`, in any case."""
    return name[name.rfind(".") :].lower() in TIFF_SUFFIXES


def is_stack_name(name: str) -> bool:
    """Return whether `name` ends in one of `STACK_SUFFIXES`, in any case."""
    return name[name.rfind(".") :].lower() in STACK_SUFFIXES


def format_skipped_files(suffix_counts: Counter[str]) -> str:
    """Return a phrase such as "3 files of unsupported types (2 .cr2, 1 .txt)"."""
    common, total = suffix_counts.most_common(_MAX_LISTED_SUFFIXES), suffix_counts.total()
    counts = [f"{count:,} {suffix or 'without a suffix'}" for suffix, count in common]
    if other_count := total - sum(count for _, count in common):
        counts.append(f"{other_count:,} other")
    noun = "file of an unsupported type" if total == 1 else "files of unsupported types"
    return f"{total:,} {noun} ({', '.join(counts)})"


def has_tiff_signature(file: IO[bytes]) -> bool:
    """Return whether a newly opened file starts as TIFF or BigTIFF, and rewind it."""
    signature = file.read(4)
    file.seek(0)
    return signature in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def find_images(
    directory: str | os.PathLike[str], on_error: ErrorHandler | None = None
) -> Iterator[Path]:
    """Find image files recursively, by suffix.

    Args:
        directory: The root of the search.
        on_error: Receives the error for each unreadable directory, which is then skipped.

    Returns:
        A lazy iterator over the paths, in sorted order.

    Raises:
        OSError: If a directory is unreadable and `on_error` is None.
    """
    root = Path(directory)
    files = walk_files(root, on_error)
    return (root.joinpath(*parts) for parts in files if is_image_name(parts[-1]))


def walk_files(
    directory: Path,
    on_error: ErrorHandler | None = None,
    ancestors: tuple[tuple[int, int], ...] = (),
) -> Iterator[tuple[str, ...]]:
    """List files recursively, without system files. Symbolic links are followed, except cycles.

    Only the listings of the current directory and its ancestors are held in memory.

    Args:
        directory: The root of the search.
        on_error: Receives the error for each unreadable directory, which is then skipped.
        ancestors: The device and inode numbers of the directories above, for the recursion.

    Yields:
        The components of each file's relative path, in sorted order.

    Raises:
        OSError: If a directory is unreadable and `on_error` is None.
    """
    try:
        status = directory.stat()
        if (identity := (status.st_dev, status.st_ino)) in ancestors and status.st_ino:
            return
        with os.scandir(directory) as listing:
            entries = sorted(
                (e.name, _is_directory(e)) for e in listing if not is_system_file_name(e.name)
            )
    except OSError as error:
        if on_error is None:
            raise
        on_error(error)
        return
    for name, is_directory in entries:
        if is_directory:
            descendants = walk_files(directory / name, on_error, (*ancestors, identity))
            yield from ((name, *parts) for parts in descendants)
        else:
            yield (name,)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself; it is listed as a file, and fails when opened
        return False


def get_stat_signature(path: Path) -> str:
    """Return a string of the absolute `path`, times and size, which changes with the file."""
    status = path.stat()
    return f"{path.absolute()}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_size}"


@contextmanager
def open_binary(source: EncodedImage, any_size: bool = False) -> Iterator[IO[bytes]]:
    """Open a non-empty regular file or bytes, of up to `MAX_FILE_BYTES` unless `any_size`."""
    if isinstance(source, Path):
        status = source.stat()
        if not stat.S_ISREG(status.st_mode):
            file_type = "a directory" if stat.S_ISDIR(status.st_mode) else "a device or pipe"
            raise ImageError(f"expected an image file, got {file_type}")
    size_bytes = len(source) if isinstance(source, bytes) else status.st_size
    if not size_bytes:
        raise ImageError("the file is empty")
    if size_bytes > MAX_FILE_BYTES and not any_size:
        raise ImageError(
            f"the file exceeds the limit of {MAX_FILE_BYTES // 10**9} GB, at {size_bytes:,} bytes"
        )
    with (
        io.BytesIO(source)
        if isinstance(source, bytes)
        else source.open("rb", _BUFFER_BYTES) as file
    ):
        yield file


class SharedFile(io.RawIOBase):
    """A file object that reads from a handle of the calling thread, inside `connect`.

    A decoder can thus parse a file's metadata once, and serve many threads with no file left open.
    """

    def __init__(self, open_file: FileOpener) -> None:
        self._open_file, self._local = open_file, threading.local()
        self._size_bytes: int | None = None

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Open the file for this thread. Raise `ImageError` if its size has changed."""
        with self._open_file() as file:
            size_bytes = file.seek(0, os.SEEK_END)
            if self._size_bytes not in (None, size_bytes):
                raise ImageError("the file changed while it was being read")
            file.seek(0)
            self._size_bytes, self._local.file = size_bytes, file
            try:
                yield
            finally:
                del self._local.file

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move this thread's position, and return it."""
        return int(self._local.file.seek(offset, whence))

    def read(self, size: int = -1) -> bytes:
        """Read up to `size` bytes at this thread's position; all remaining ones if negative."""
        return bytes(self._local.file.read(min(size, self._size_bytes or 0)))

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` from this thread's position, and return the number of bytes read."""
        return int(self._local.file.readinto(buffer))


@contextmanager
def wrap_decode_errors(name: str) -> Iterator[None]:
    """Convert any exception in a block to a one-line `ImageError`.

    Args:
        name: The name of the image, which starts the message.

    Raises:
        ImageError: If the block raises any `Exception`.
    """
    try:
        yield
    except ImageError as error:
        raise ImageError(f"{name}: {error}") from None
    except FileNotFoundError:
        raise ImageError(f"{name}: no such file") from None
    except MemoryError:
        raise ImageError(f"{name}: not enough memory to decode the image") from None
    except Exception as error:  # on corrupt files, decoders raise nearly every type
        if isinstance(error, OSError) and error.strerror:
            raise ImageError(f"{name}: {error.strerror}") from None
        detail = " ".join(str(error).split()) or type(error).__name__
        raise ImageError(f"{name}: the image is damaged or truncated ({detail})") from None


def log_file_notice(source: EncodedImage, notice: str) -> None:
    """Tell the user what is skipped in `source`; once, although a command opens it repeatedly."""
    _log_once(str(source.absolute()) if isinstance(source, Path) else "image", notice)


@lru_cache(2**16)
def _log_once(file_name: str, notice: str) -> None:
    logger.warning("%s: %s.", file_name, notice)


@cache
def silence_decoder_log(logger_name: str) -> None:
    """Keep a decoder's warnings off stderr, unless the application has configured logging."""
    logging.getLogger(logger_name).addHandler(logging.NullHandler())
