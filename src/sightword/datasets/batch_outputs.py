"""Finds the outputs of `segment` and `detect` in a dataset, which must not change its reading."""

import hashlib
import os
import sqlite3
from contextlib import closing
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

from xxhash import xxh3_64

from sightword.datasets.file_names import (
    OUTPUT_MANIFEST_FILENAME,
    PathParts,
    parse_split_name,
)
from sightword.datasets.index import DatasetIndex
from sightword.runtime.progress import logger

_UNLABELED_OUTPUTS = ("images", "overlays", "geotiffs")  # large, and never read as labels
# Copies that were only sorted into class directories have no stem, and labelmap.txt has no owner.
_OUTPUTS_QUERY = """SELECT name, digest FROM files
    WHERE owner IN (SELECT owner FROM stems) OR NOT length(owner)"""


def find_unedited_outputs(index: DatasetIndex) -> set[PathParts]:
    """Return COCO files of detections, and the files of output directories with no edited label."""
    outputs = {file for file, d in index.parse_documents(".json") if _is_detection_output(d)}
    for directory in {file[:depth] for file in index.files for depth in range(1, len(file))}:
        path = index.get_path(directory)
        if not parse_split_name(directory[-1]) and (path / OUTPUT_MANIFEST_FILENAME).is_file():
            outputs.update(
                (*directory, *file) for file in _list_outputs_if_unedited(index, directory)
            )
    return outputs.intersection(index.files)


def _is_detection_output(document: Any) -> bool:
    if not isinstance(document, dict) or list(document)[:2] != ["info", "categories"]:
        return False
    items = document.get("annotations")
    return isinstance(items, list) and all(isinstance(a, dict) and "score" in a for a in items)


def _read_digests(manifest: Path) -> dict[Path, str | None]:
    """Return the digest of each output in a manifest, which is None until it is written."""
    if manifest.with_name(f"{manifest.name}-wal").exists():
        # A batch was killed or is running, and an immutable connection would ignore its log.
        connection = sqlite3.connect(manifest, timeout=0)
    else:
        connection = sqlite3.connect(format_immutable_uri(manifest.resolve()), uri=True)
    with closing(connection):
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # needs no shared memory
        return {Path(os.fsdecode(n)): digest for n, digest in connection.execute(_OUTPUTS_QUERY)}


def format_immutable_uri(path: PurePath) -> str:
    """Format the SQLite URI that opens an absolute `path` even in a read-only directory.

    SQLite rejects a URI with a host, so the server of a Windows network path goes in its path.
    """
    text = quote(os.fsencode(path.as_posix()), safe="/:")
    return f"file://{text if text.startswith('/') else f'/{text}'}?immutable=1"


def _list_outputs_if_unedited(index: DatasetIndex, parts: PathParts) -> list[PathParts]:
    directory = index.get_path(parts)
    try:
        digests = _read_digests(directory / OUTPUT_MANIFEST_FILENAME)
    except sqlite3.Error as error:
        logger.warning(
            "%s cannot be read (%s), so all files in its folder count as results, not labels.",
            directory / OUTPUT_MANIFEST_FILENAME,
            error,
        )
        return [file[len(parts) :] for file in index.files if file[: len(parts)] == parts]
    for name, digest in digests.items():
        is_label = name.parts[0] not in _UNLABELED_OUTPUTS and name.suffix.lower() != ".jpg"
        if digest and is_label and (directory / name).is_file():
            with (directory / name).open("rb") as file:
                if hashlib.file_digest(file, xxh3_64).hexdigest() != digest:
                    return []
    return [name.parts for name in digests]
