"""The container of every model format: safetensors arrays, JSON and a checksum. No pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from sightword.classifiers.scoring import Arrays
from sightword.runtime.errors import ModelError
from sightword.runtime.files import write_atomically

_CHECKSUM_LENGTH = 16  # hexadecimal digits, which precede the JSON

type Metadata = dict[str, Any]
type ArrayGroups = dict[str, Arrays]  # each array is stored as "GROUP/KEY"


def write_container(path: Path, metadata: Metadata, groups: ArrayGroups) -> None:
    """Write `metadata` and `groups` to `path`, atomically and deterministically."""
    arrays, vocabularies = {}, {}
    for group, members in groups.items():
        for key, array in members.items():
            if array.dtype.kind == "U":  # safetensors has no string dtype, so store indices
                strings, indices = np.unique(array, return_inverse=True)
                vocabularies[f"{group}/{key}"], array = strings.tolist(), indices.astype(np.int32)
            arrays[f"{group}/{key}"] = np.asarray(array, order="C")
    text = json.dumps(metadata | {"texts": vocabularies}, sort_keys=True)
    # A single metadata key, because safetensors writes several in nondeterministic order.
    write_atomically(path, save(arrays, {"sightword": _compute_checksum(text, arrays) + text}))


def read_container(path: Path) -> tuple[Metadata, ArrayGroups]:
    """Read and verify what `write_container` wrote, or raise `ModelError`."""
    if not path.is_file():
        cause = "a directory, not a model file" if path.is_dir() else "no such file"
        raise ModelError(f"{path}: {cause}")
    try:
        with safe_open(path, "numpy") as file:
            record = (file.metadata() or {}).get("sightword")
            if record is None:
                raise ModelError(f"{path}: not a Sightword model, but another safetensors file")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError, TypeError:
        raise ModelError(f"{path}: not a Sightword model, or truncated") from None
    checksum, text = record[:_CHECKSUM_LENGTH], record[_CHECKSUM_LENGTH:]
    if checksum != _compute_checksum(text, arrays):
        raise ModelError(f"{path}: the model is damaged (its checksum does not match)")
    metadata = json.loads(text)
    groups: ArrayGroups = {}
    for name, array in arrays.items():
        group, key = name.split("/", 1)
        if (strings := metadata["texts"].get(name)) is not None:
            array = np.array(strings, str)[array]
        groups.setdefault(group, {})[key] = array
    return metadata, groups


def _compute_checksum(text: str, arrays: Arrays) -> str:
    digest = xxhash.xxh3_64(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()
