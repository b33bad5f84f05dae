"""Telling the unedited output of a batch, which may be replaced, from a user's files and edits.

An output directory has a manifest with the digest of each file. The digest is recorded before the
file is written, so no interruption can make a user's work look like a batch's. A single results
file has no directory of its own for a manifest, and carries a checksum in its modification time.
Both formats are shared with earlier releases.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sightword.batch.inputs import InputFile, compute_file_digest
from sightword.batch.state import StateDatabase
from sightword.datasets.file_names import OUTPUT_MANIFEST_FILENAME, fold_name

NO_OWNER = b""  # the owner of a file that describes the whole directory, such as labelmap.txt

# files: every claimed output; its digest is NULL until it is written. `datasets` reads it too.
# outgoing: the previous digest of a file while it is being replaced.
# stems: the relative path, without suffix, that all outputs of an owner share.
# codes: the class IDs and colors in the masks. classes: its predecessor in format 1.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (key BLOB PRIMARY KEY, name BLOB, owner BLOB, digest TEXT);
CREATE INDEX IF NOT EXISTS owners ON files (owner);
CREATE TABLE IF NOT EXISTS outgoing (key BLOB PRIMARY KEY, digest TEXT);
CREATE TABLE IF NOT EXISTS stems (owner BLOB PRIMARY KEY, stem BLOB);
CREATE TABLE IF NOT EXISTS classes (name TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS codes (name TEXT UNIQUE, number INTEGER, colour BLOB)
"""

_MTIME_RESOLUTION_NS = 100  # the finest that Windows stores
_CHECKSUM_PERIOD_NS = 10_000_000  # the checksum is the modification time modulo this


class OutputManifest(StateDatabase):
    """The files that batches wrote to one directory. An `owner` is the key of one input file."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        super().__init__(self._directory / OUTPUT_MANIFEST_FILENAME, _SCHEMA, directory)

    def __contains__(self, path: Path) -> bool:
        return self.get_owner(path) is not None

    def is_needed(self) -> bool:
        """Return whether the manifest lists any file."""
        return bool(self.fetch_value("SELECT 1 FROM files"))

    def has_results(self) -> bool:
        """Return whether any input has outputs here, other than a sorted copy."""
        return bool(self.fetch_value("SELECT 1 FROM stems"))

    def get_owner(self, path: Path) -> bytes | None:
        """Return the owner of the output at the absolute `path`, or None if it is not listed."""
        if self._directory not in path.parents:
            return None
        return self.fetch_value("SELECT owner FROM files WHERE key = ?", self._make_key(path))

    def get_paths(self, owner: bytes) -> list[Path]:
        """Return the absolute paths of the outputs of `owner`."""
        rows = self.execute("SELECT name FROM files WHERE owner = ?", owner)
        return [self._directory / os.fsdecode(name) for (name,) in rows]

    def get_stem(self, owner: bytes) -> Path | None:
        """Return the relative stem of the outputs of `owner`, or None if it has none."""
        stem = self.fetch_value("SELECT stem FROM stems WHERE owner = ?", owner)
        return None if stem is None else Path(os.fsdecode(stem))

    def is_available(self, path: Path, owner: bytes) -> bool:
        """Return whether `path` belongs to `owner`, or is neither listed nor on disk."""
        current_owner = self.get_owner(path)
        return not os.path.lexists(path) if current_owner is None else current_owner == owner

    def is_edited(self, path: Path) -> bool:
        """Return whether `path` holds something that no batch wrote."""
        if not path.is_file():
            return os.path.lexists(path)
        query = "SELECT digest FROM files WHERE key = ?1 UNION "
        query += "SELECT digest FROM outgoing WHERE key = ?1"
        return (compute_file_digest(path),) not in self.execute(query, self._make_key(path))

    def claim_paths(self, paths: Sequence[Path], owner: bytes, stem: Path | None = None) -> None:
        """Reserve the unlisted `paths` for `owner`, and record their common `stem`."""
        with self.transaction():
            for path in paths:
                values = self._make_key(path), os.fsencode(path.relative_to(self._directory)), owner
                self.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?, NULL)", *values)
            if stem:
                self.execute("REPLACE INTO stems VALUES (?, ?)", owner, os.fsencode(stem))

    def release_unused_claims(self) -> None:
        """Free the paths of inputs for which an earlier run wrote nothing."""
        unused_owners = """SELECT owner FROM stems WHERE NOT EXISTS
            (SELECT 1 FROM files WHERE owner = stems.owner AND digest IS NOT NULL)"""
        with self.transaction():
            for table in "files", "stems":
                self.execute(f"DELETE FROM {table} WHERE owner IN ({unused_owners})")

    def remove_path(self, path: Path) -> None:
        """Remove `path` from the manifest, and leave the disk as it is."""
        self.execute("DELETE FROM files WHERE key = ?", self._make_key(path))

    def transfer_outputs(
        self, previous: InputFile, previous_owner: bytes, current: InputFile, owner: bytes
    ) -> None:
        """Assign the outputs of a moved input to its current path."""
        with self.transaction():
            for table in "files", "stems":
                statement = f"UPDATE OR REPLACE {table} SET owner = ? WHERE owner = ?"
                self.execute(statement, owner, previous_owner)
            self.rename_input(previous, current)

    @contextmanager
    def record_replacement(self, new_digests: dict[Path, str]) -> Iterator[None]:
        """Accept both the old and the new content of these unedited files during the block."""
        outgoing = [(self._make_key(p), compute_file_digest(p)) for p in new_digests if p.exists()]
        incoming = [(digest, self._make_key(path)) for path, digest in new_digests.items()]
        with self.transaction():
            self.connection.executemany("REPLACE INTO outgoing VALUES (?, ?)", outgoing)
            self.connection.executemany("UPDATE files SET digest = ? WHERE key = ?", incoming)
        yield
        self.connection.executemany("DELETE FROM outgoing WHERE key = ? AND digest = ?", outgoing)

    def _make_key(self, path: Path) -> bytes:
        """Return a key that is equal for paths that macOS or Windows treats as the same."""
        return os.fsencode(fold_name(path.relative_to(self._directory).as_posix()))


def set_mtime_checksum(path: Path, digest: str) -> None:
    """Encode the content `digest` of a results file in the last digits of its modification time."""
    now = time.time_ns()
    mtime = now - (now - _compute_checksum(digest)) % _CHECKSUM_PERIOD_NS
    with suppress(OSError):  # some network drives refuse; the file then counts as edited
        os.utime(path, ns=(now, mtime))


def has_valid_mtime_checksum(path: Path) -> bool:
    """Return whether a results file is unedited.

    A copy or a file system with coarse timestamps also gives False, which only costs a backup.
    """
    checksum = path.stat().st_mtime_ns % _CHECKSUM_PERIOD_NS
    return checksum == _compute_checksum(compute_file_digest(path))


def _compute_checksum(digest: str) -> int:
    """Map a digest to nanoseconds. Never 0, which every timestamp on FAT and exFAT would match."""
    value_count = _CHECKSUM_PERIOD_NS // _MTIME_RESOLUTION_NS - 1
    return (1 + int(digest, 16) % value_count) * _MTIME_RESOLUTION_NS
