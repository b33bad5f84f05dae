"""The SQLite store under both the checkpoint and the output manifest.

It provides what they share: an exclusive lock, transactions that survive `kill -9`, and a table of
processed input files that recognizes a file after it was renamed, moved or copied.
"""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sightword.batch.inputs import InputFile, InputSet, compute_file_digest
from sightword.runtime.errors import UsageError

# Exclusive locking lets the write-ahead log work without shared memory, so on network drives too.
_PRAGMAS = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL
"""
# `stamp` is the stat signature, and `tag` is "SIZE:NAME". Existing manifests fix these names.
_INPUTS_SCHEMA = """
CREATE TABLE IF NOT EXISTS sources (path BLOB UNIQUE, stamp TEXT, tag BLOB, digest TEXT);
CREATE INDEX IF NOT EXISTS by_tag ON sources (tag, digest);
CREATE INDEX IF NOT EXISTS by_stamp ON sources (stamp, digest);
PRAGMA user_version = 2
"""
_MAX_DUPLICATES = 100  # per lookup, so that a million identical frames do not take quadratic time


class StateDatabase(ABC):
    """A database that one process holds exclusively, and deletes on close unless it is needed."""

    def __init__(self, path: Path | None, schema: str, output: Path | None) -> None:
        """Open or create the database.

        Args:
            path: The database file, or None for a temporary database.
            schema: SQL statements that create the subclass's tables.
            output: The output that the database describes, for error messages.

        Raises:
            UsageError: If another batch holds the lock.
        """
        self._path = path
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        self.connection = sqlite3.connect(path or "", timeout=0, isolation_level=None)
        try:
            self.connection.executescript(f"{_PRAGMAS}; {schema}; {_INPUTS_SCHEMA};")
        except sqlite3.Error as error:
            self.connection.close()
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise UsageError(f"{output}: another batch is writing to this output") from None
            raise

    @abstractmethod
    def is_needed(self) -> bool:
        """Return whether a later run needs the database file."""

    def close(self) -> None:
        """Release the lock, and delete the file unless a later run needs it."""
        is_needed = self.is_needed()
        self.connection.close()
        if self._path and not is_needed:
            self._path.unlink(missing_ok=True)

    def execute(self, statement: str, *parameters: object) -> sqlite3.Cursor:
        """Run one SQL statement."""
        return self.connection.execute(statement, parameters)

    def fetch_value(self, query: str, *parameters: object) -> Any:
        """Return the first column of the query's first row, or None if it has no rows."""
        row = self.connection.execute(query, parameters).fetchone()
        return row[0] if row else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the statements of the block atomically."""
        with self.connection:
            self.execute("BEGIN")
            yield

    def record_input(self, input_file: InputFile, digest: str) -> None:
        """Store the path, stat signature and content digest of a processed input."""
        values = os.fsencode(input_file.path), input_file.stat_signature, _make_tag(input_file)
        self.execute("REPLACE INTO sources VALUES (?, ?, ?, ?)", *values, digest)

    def get_stat_signature(self, path: Path) -> str | None:
        """Return the recorded stat signature of the input at `path`, or None if it has none."""
        return self.fetch_value("SELECT stamp FROM sources WHERE path = ?", os.fsencode(path))

    def rename_input(self, previous: InputFile, current: InputFile) -> None:
        """Move the record of an input to its current path. Call this inside a transaction."""
        statement = "DELETE FROM sources WHERE path = ? RETURNING digest"
        ((digest,),) = self.execute(statement, os.fsencode(previous.path)).fetchall()
        self.record_input(current, digest)

    def find_moved_input(self, input_file: InputFile, inputs: InputSet) -> InputFile | None:
        """Return the record of `input_file` from before it was renamed, moved, copied or touched.

        A duplicate that is still one of the `inputs` is a separate file, not a move.
        """
        path = input_file.path
        for duplicate in self.find_duplicates(input_file):
            if duplicate.path == path or not os.path.lexists(duplicate.path):
                return duplicate
            if duplicate.path.name == path.name and not inputs.may_contain(duplicate.path):
                return duplicate
        return None

    def find_duplicates(self, input_file: InputFile) -> Iterator[InputFile]:
        """Yield the recorded inputs with the same content, and the same name or stat signature.

        The file is hashed only if the name or the stat signature matches a record.
        """
        digest = ""
        for column, value in ("tag", _make_tag(input_file)), ("stamp", input_file.stat_signature):
            query = f"SELECT path, stamp FROM sources WHERE {column} = ?"
            if self.fetch_value(query, value) is None:
                continue
            try:
                digest = digest or compute_file_digest(input_file.path)
            except OSError:  # the worker will report it
                return
            query += f" AND digest = ? ORDER BY rowid LIMIT {_MAX_DUPLICATES}"
            for encoded_path, stat_signature in self.execute(query, value, digest).fetchall():
                path = Path(os.fsdecode(encoded_path))
                yield InputFile(str(path), path, stat_signature=stat_signature)


def _make_tag(input_file: InputFile) -> bytes:
    return os.fsencode(f"{input_file.size_bytes}:{input_file.path.name}")
