"""Which classes are normal: from the setting `normal`, or else from their names."""

import re
from collections.abc import Iterable

from sightword.datasets import BACKGROUND, is_anomalous_name, is_normal_name
from sightword.runtime.errors import ModelError, UsageError
from sightword.training.annotations import collect_class_views
from sightword.training.training_set import TrainingSet

NORMAL_CLASS = "good"  # the label of normal images where no single class provides one

# A class with such a name is never assumed to be normal. It does not show that another one is.
_ANOMALY_TYPE_NAME = re.compile(
    r"(?<![a-z])(?:scratch|crack|dent|hole|stain|broken|bent|missing|contaminat|corro|rust)"
    r"(?:e?s|ed|ion|ded|sion|y)?(?![a-z])"
)


def _collect_classes(training_set: TrainingSet) -> list[str]:
    return sorted({name for name, _ in collect_class_views(training_set.images)})


def _find_declared_classes(training_set: TrainingSet) -> list[str]:
    """Return the classes that the setting `normal` lists. Case matters only between classes."""
    classes, setting = _collect_classes(training_set), training_set.method.settings["normal"]
    names = [setting] if setting in classes else filter(None, map(str.strip, setting.split(",")))
    declared: list[str] = []
    for name in names:
        matches = [name] if name in classes else [c for c in classes if c.lower() == name.lower()]
        if not matches:
            raise UsageError(f"normal must be among the classes {', '.join(classes)}, got {name!r}")
        declared += matches
    return declared


def select_normal_classes(training_set: TrainingSet) -> list[str]:
    """Select the classes that count as normal. All others but the background are anomalies.

    Args:
        training_set: Holds the annotations and the setting `normal`.

    Returns:
        The sorted classes that the setting lists or whose name is a normal verdict. Without any,
        the only class that is not an anomalous verdict, if it labels whole images. Otherwise an
        empty list: the names are ambiguous.

    Raises:
        UsageError: If the setting lists an unknown class.
    """
    classes = _collect_classes(training_set)
    if normal := {*_find_declared_classes(training_set), *filter(is_normal_name, classes)}:
        return sorted(normal)
    others = [name for name in classes if not is_anomalous_name(name) and name != BACKGROUND]
    if len(others) != 1 or _ANOMALY_TYPE_NAME.search(others[0].lower()):
        return []
    # A region of an unknown name may outline a part or an anomaly.
    regions = (a for image in training_set.images if not image.is_crop for a in image.annotations)
    return [] if any(region.class_name == others[0] for region in regions) else others


def select_anomaly_classes(training_set: TrainingSet, normal: Iterable[str]) -> frozenset[str]:
    """Return the classes that are neither `normal` nor the background."""
    return frozenset(_collect_classes(training_set)) - {*normal, BACKGROUND}


def is_anomaly_dataset(training_set: TrainingSet) -> bool:
    """Return whether the data has a normal class, or consists of whole images of one class."""
    images, classes = training_set.images, _collect_classes(training_set)
    is_single_class = len(classes) == 1 and all(image.is_crop for image in images)
    if training_set.method.settings["normal"] or any(map(is_normal_name, classes)):
        return bool(select_normal_classes(training_set))
    if any(map(is_anomalous_name, classes)):
        return is_single_class or bool(select_normal_classes(training_set))
    return is_single_class and len(collect_class_views(images)) == 1


def make_ambiguity_error(training_set: TrainingSet) -> ModelError:
    """Return the error for a model whose `select_normal_classes` is empty."""
    return ModelError(
        f"cannot tell which of the classes {', '.join(_collect_classes(training_set))} shows good "
        f"parts; train or teach with --set normal=CLASS, or teach a class named {NORMAL_CLASS}"
    )
