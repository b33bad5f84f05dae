"""Reading and writing the model file: a training set and its fitted heads."""

from collections.abc import Mapping
from pathlib import Path

from sightword import __version__
from sightword.classifiers.scoring import Arrays
from sightword.methods import create_method, get_method_settings
from sightword.methods.channel_groups import adapt_to_channels
from sightword.runtime.errors import ModelError, UsageError
from sightword.storage.container import ArrayGroups, Metadata, read_container, write_container
from sightword.storage.schema import (
    pack_annotations,
    pack_extractor,
    pack_table,
    unpack_annotations,
    unpack_channels,
    unpack_extractor,
    unpack_table,
)
from sightword.training.training_set import Palette, TrainingSet

FORMAT_VERSION = 4  # of the files that this release writes

type Heads = dict[str, dict[str, Arrays]]  # by task name, then by head name


def write_model(
    path: Path,
    training_set: TrainingSet,
    heads: Heads,
    task_versions: Mapping[str, int],
    fixed_resize_factor: float | None,
) -> None:
    """Write a model file atomically, in the current format.

    Args:
        path: The output file.
        training_set: The method, annotations and feature tables.
        heads: The fitted heads. Every task needs an entry, even if it is empty.
        task_versions: The version of each task's table and heads, by task name.
        fixed_resize_factor: The factor for every image, or None if it is estimated for each.

    Raises:
        OSError: If the file cannot be written.
    """
    method, palette = training_set.method, training_set.palette
    annotation_columns, masks = pack_annotations(training_set.images)
    saved_settings = (item.name for item in get_method_settings(method.name) if item.is_saved)
    metadata = pack_extractor(training_set.extractor) | {
        "format": FORMAT_VERSION,
        "written_by": __version__,
        "method": method.name,
        "descriptor_version": method.encoder.version,
        "pretrained": method.encoder.pretrained_weights,
        "settings": {name: method.settings[name] for name in saved_settings},
        "seed": method.seed,
        "resize_factor": fixed_resize_factor,
        "palette": [(name, i, palette.colors[name]) for name, i in palette.class_ids.items()],
        "labels": annotation_columns,
        "tasks": {t: {"version": task_versions[t], "heads": list(heads[t])} for t in heads},
    }
    groups = {"method": method.encoder.state, "labels": masks}
    for task, task_heads in heads.items():
        groups[task] = pack_table(training_set.tables.get(task, {}))
        groups |= {f"{task}.{name}": head for name, head in task_heads.items()}
    write_container(path, metadata, groups)


def is_model_file(path: Path) -> bool:
    """Check the signature of a file, without validating the rest of it.

    Args:
        path: An existing file.

    Returns:
        Whether it starts as a model file does, even if it is truncated or damaged further on.
    """
    with path.open("rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__":{"sightword":')


def read_model(
    path: Path, task_versions: Mapping[str, int]
) -> tuple[TrainingSet, Heads, int, float | None]:
    """Read a model file of any released format.

    Args:
        path: The model file.
        task_versions: The newest supported version of each task, by task name.

    Returns:
        The training set, the fitted heads, the format version of the file, and any fixed
        resize factor.

    Raises:
        ModelError: If the file is missing, damaged, or incompatible with this release.
    """
    try:
        metadata, groups = read_container(path)
        file_format = metadata["format"]
        if file_format > FORMAT_VERSION:
            raise _make_upgrade_error(path, metadata, f"in format {file_format}")
        if file_format < FORMAT_VERSION:
            from sightword.storage.migrations import MIGRATIONS

            for version, migrate in enumerate(MIGRATIONS, 1):
                if metadata["format"] == version:
                    metadata, groups = migrate(metadata, groups)
        for task, record in metadata["tasks"].items():
            if record["version"] > task_versions.get(task, 0):
                reason = f"with version {record['version']} of the task {task}"
                raise _make_upgrade_error(path, metadata, reason)
        heads = {
            task: {name: groups.get(f"{task}.{name}", {}) for name in record["heads"]}
            for task, record in metadata["tasks"].items()
        }
        training_set = _unpack_training_set(path, metadata, groups)
        return training_set, heads, file_format, metadata["resize_factor"]
    except ModelError:
        raise
    except (UsageError, KeyError, TypeError, ValueError, IndexError) as error:
        raise ModelError(f"{path}: the model is malformed ({error})") from None


def _unpack_training_set(path: Path, metadata: Metadata, groups: ArrayGroups) -> TrainingSet:
    method = create_method(metadata["method"], metadata["settings"], metadata["seed"])
    if channels := unpack_channels(metadata):
        method = adapt_to_channels(method, len(channels.selected_indices))
    encoder = method.encoder
    if (version := metadata["descriptor_version"]) != encoder.version:
        reason = f"with version {version} of the {method.name} descriptors"
        raise _make_upgrade_error(path, metadata, reason)
    if metadata["pretrained"] != encoder.pretrained_weights:
        stored, current = (
            " at ".join(weights.values())
            for weights in (metadata["pretrained"], encoder.pretrained_weights)
        )
        raise ModelError(
            f"{path}: the model was trained with {stored}, but this release uses {current}; "
            f"open it with Sightword {metadata['written_by']}, or train again"
        )
    encoder.state = groups.get("method", {})
    palette = Palette(
        {name: class_id for name, class_id, _ in metadata["palette"]},
        {name: tuple(color) for name, _, color in metadata["palette"]},
    )
    return TrainingSet(
        method,
        unpack_extractor(metadata, encoder),
        unpack_annotations(metadata["labels"], groups["labels"]),
        palette,
        {task: unpack_table(groups.get(task, {})) for task in metadata["tasks"]},
    )


def _make_upgrade_error(path: Path, metadata: Metadata, reason: str) -> ModelError:
    release = metadata["written_by"]
    return ModelError(
        f"{path}: saved by Sightword {release} {reason}; upgrade Sightword to open it"
    )
