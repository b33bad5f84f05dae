"""The checkpoint of a batch. `--resume` rewrites the outputs from it, so no row is duplicated."""

import io
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from sightword.batch.inputs import InputFile, InputSet
from sightword.batch.results import Result
from sightword.batch.state import StateDatabase
from sightword.runtime.errors import UsageError
from sightword.runtime.progress import logger

# `finished` is the table of an earlier release's checkpoint, which is not resumed. Its indexes have
# the names that `StateDatabase` needs.
_SCHEMA = """
DROP TABLE IF EXISTS finished;
CREATE TABLE IF NOT EXISTS run_config (json TEXT);
CREATE TABLE IF NOT EXISTS records (path BLOB, type, number, content, UNIQUE (path, type, number));
CREATE TEMP TABLE visited (path BLOB PRIMARY KEY) WITHOUT ROWID
"""
# Record types. The `number` of a plane's record counts the processed planes of its file from 0.
_FILE = "file"  # the result of an image, or the one that closes a series; its number is 0
_PLANE = "plane"  # a plane's result as the writers get it, after `Job.join_planes`
_RAW_PLANE = "raw_plane"  # a plane's result as the worker returned it, until the file is finished
_ARRAY_PREFIX = "array:"  # followed by the name of a plane's array, until the file is finished

_UNFINISHED = "unfinished"  # the `error` in the file record of a partly processed series


class CheckpointStore(StateDatabase):
    """The successful results so far. Failures are not stored, so a resumed batch retries them.

    Attributes:
        is_persistent: False without a `path`, when only the visited inputs are tracked.
        is_resuming: Whether `start_run` found a checkpoint to resume.
        is_complete: Set when every file has succeeded, so that `close` deletes the checkpoint.
    """

    def __init__(self, path: Path | None, output: Path | None) -> None:
        super().__init__(path, _SCHEMA, output)
        self.is_persistent = path is not None
        self.is_resuming = self.is_complete = False
        self._output = output
        self._directory = path.parent.resolve() if path else Path()
        self._pending_config: str | None = None

    def is_needed(self) -> bool:
        """Return whether the checkpoint holds results of an incomplete batch."""
        return not self.is_complete and bool(self.fetch_value("SELECT 1 FROM sources"))

    def start_run(self, run_config: dict[str, Any], resume: bool) -> None:
        """Resume the stored run, or prepare to replace it.

        Args:
            run_config: Everything that determines a result, keyed by its name in error messages.
            resume: Whether to continue the stored run, if there is one.

        Raises:
            UsageError: If the run to resume had a different `run_config`.
        """
        config_json = json.dumps(run_config)
        stored_json = self.fetch_value("SELECT json FROM run_config")
        if resume and stored_json:
            stored, current = json.loads(stored_json), json.loads(config_json)
            if changed := [n for n in current | stored if stored.get(n) != current.get(n)]:
                raise UsageError(
                    f"{self._output}: cannot resume a batch that was started with another "
                    f"{' and '.join(changed)}; omit --resume to start again"
                )
            self.is_resuming = True
            return
        if resume:
            logger.info("%s has no unfinished batch, so all files are done anew.", self._output)
        # Stored with the first result: a run without one must leave the old checkpoint intact.
        self._pending_config = config_json

    def mark_visited(self, input_file: InputFile) -> bool:
        """Mark a file as an input of this run. Return False if it was marked already."""
        statement = "INSERT OR IGNORE INTO visited VALUES (?)"
        return self.execute(statement, os.fsencode(input_file.path)).rowcount > 0

    def has_result(self, input_file: InputFile) -> bool:
        """Return whether the resumed run finished a file at this path."""
        result = self._read_result(input_file.path, _FILE) if self.is_resuming else None
        return result is not None and not result.error

    def restore_result(self, input_file: InputFile, inputs: InputSet) -> Result | None:
        """Return the resumed run's result, unless the file changed or an output is missing."""
        if not self.is_resuming:
            return None
        is_recorded = self.get_stat_signature(input_file.path) is not None
        if not is_recorded and (previous := self.find_moved_input(input_file, inputs)):
            self._move_records(previous, input_file)
        if not self._is_unchanged(input_file):
            return None
        result = next(self._iter_results(_FILE, input_file.display_path, input_file.path))
        is_intact = _has_all_outputs(result) and all(
            map(_has_all_outputs, self.iter_planes(result))
        )
        return result if is_intact and not result.error else None

    def count_raw_planes(self, input_file: InputFile) -> int:
        """Return how many leading planes the resumed run processed. Call `restore_result` first."""
        if not (self.is_resuming and self._is_unchanged(input_file)):
            return 0
        return sum(1 for _ in takewhile(_has_all_outputs, self.iter_raw_planes(input_file)))

    def record_file(self, input_file: InputFile, digest: str, result: Result) -> None:
        """Store the result of a file. The first call of a new run discards the old checkpoint."""
        with self.transaction():
            if self._pending_config:
                for table in "sources", "records", "run_config":
                    self.execute(f"DELETE FROM {table}")
                self.execute("INSERT INTO run_config VALUES (?)", self._pending_config)
            self.record_input(input_file, digest)
            self._write_result(_FILE, 0, result)
        self._pending_config = None

    def start_series(self, input_file: InputFile, digest: str, resumed_count: int) -> None:
        """Mark a series as unfinished, and discard all but its first `resumed_count` planes."""
        self.record_file(input_file, digest, Result.from_input(input_file, error=_UNFINISHED))
        statement = "DELETE FROM records WHERE path = ? AND type != ? AND number >= ?"
        self.execute(statement, os.fsencode(input_file.path), _FILE, resumed_count)

    def record_raw_plane(self, number: int, result: Result, arrays: dict[str, bytes]) -> None:
        """Store a worker's result for a plane, with its arrays from `compress_array`."""
        with self.transaction():
            self._write_result(_RAW_PLANE, number, result)
            for name, content in arrays.items():
                self._write_record(result.path, _ARRAY_PREFIX + name, number, content)

    def record_plane(self, number: int, result: Result) -> None:
        """Store a plane's final result."""
        self._write_result(_PLANE, number, result)

    def finish_series(self, input_file: InputFile, digest: str, result: Result) -> None:
        """Store the result that closes a series, and discard its raw planes and arrays."""
        self.record_file(input_file, digest, result)
        statement = "DELETE FROM records WHERE path = ? AND type NOT IN (?, ?)"
        self.execute(statement, os.fsencode(input_file.path), _FILE, _PLANE)

    def iter_raw_planes(self, input_file: InputFile) -> Iterator[Result]:
        """Yield the workers' results for the planes of an unfinished series."""
        return self._iter_results(_RAW_PLANE, input_file.display_path, input_file.path)

    def iter_planes(self, file_result: Result) -> Iterator[Result]:
        """Yield the final plane results of the series that `file_result` closes."""
        results = self._iter_results(_PLANE, file_result.file, file_result.path)
        return islice(results, file_result.plane_count)

    def iter_arrays(self, file_result: Result, name: str) -> Iterator[np.ndarray]:
        """Yield the array called `name` of each plane of the series that `file_result` closes."""
        for number in range(file_result.plane_count):
            content = self._read_record(file_result.path, _ARRAY_PREFIX + name, number)
            yield np.load(io.BytesIO(zlib.decompress(content)), allow_pickle=False)

    def iter_unvisited_results(self) -> Iterator[Result]:
        """Yield the resumed run's results for files that are no longer among the inputs."""
        if not self.is_resuming:
            return
        for (path,) in self.execute(
            "SELECT path FROM sources WHERE path NOT IN visited ORDER BY rowid"
        ):
            if (result := self._read_result(os.fsdecode(path), _FILE)) and not result.error:
                yield result

    def _is_unchanged(self, input_file: InputFile) -> bool:
        return self.get_stat_signature(input_file.path) == input_file.stat_signature

    def _move_records(self, previous: InputFile, current: InputFile) -> None:
        with self.transaction():
            self.rename_input(previous, current)
            statement = "UPDATE OR REPLACE records SET path = ? WHERE path = ?"
            self.execute(statement, os.fsencode(current.path), os.fsencode(previous.path))
            renamed = next(self._iter_results(_FILE, current.display_path, current.path))
            self._write_result(_FILE, 0, renamed)

    def _iter_results(self, record_type: str, file: str, path: Path | str) -> Iterator[Result]:
        """Yield results under the file's current name, one query each, as writes may interleave."""
        for number in count():
            if not (result := self._read_result(path, record_type, number)):
                return
            rows = [row | {"file": file} for row in result.rows]
            yield replace(result, file=file, path=str(path), rows=rows)

    def _write_result(self, record_type: str, number: int, result: Result) -> None:
        # Output paths are stored relative to the checkpoint, so that they can move together.
        prefix = f"{self._directory}{os.sep}"
        output_paths = {key: path.removeprefix(prefix) for key, path in result.output_paths.items()}
        content = replace(result, output_paths=output_paths).to_json()
        self._write_record(result.path, record_type, number, content)

    def _read_result(self, path: Path | str, record_type: str, number: int = 0) -> Result | None:
        if not (content := self._read_record(path, record_type, number)):
            return None
        result = Result.from_json(content)
        paths = {key: str(self._directory / name) for key, name in result.output_paths.items()}
        return replace(result, output_paths=paths)

    def _write_record(self, path: str, record_type: str, number: int, content: str | bytes) -> None:
        key = os.fsencode(path), record_type, number
        self.execute("REPLACE INTO records VALUES (?, ?, ?, ?)", *key, content)

    def _read_record(self, path: Path | str, record_type: str, number: int) -> Any:
        query = "SELECT content FROM records WHERE path = ? AND type = ? AND number = ?"
        return self.fetch_value(query, os.fsencode(path), record_type, number)


def compress_array(array: np.ndarray) -> bytes:
    """Serialize an array for `CheckpointStore.record_raw_plane`."""
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return zlib.compress(buffer.getbuffer(), 1)


def _has_all_outputs(result: Result) -> bool:
    return all(map(os.path.exists, result.output_paths.values()))
