"""Creating a `Model`: by training, by incremental retraining, or from a file."""

import os
from pathlib import Path
from typing import Any

from sightword.methods import DEFAULT_METHOD, create_method
from sightword.methods.interface import Method
from sightword.model import TASK_VERSIONS, Model, create_trainer, fit_model, read_training_data
from sightword.runtime.parallel import ordered_map
from sightword.storage import read_model
from sightword.tasks.detection.quick_detector import QuickDetector
from sightword.training.trainer import Mapper


class IncrementalTrainer:
    """Trains repeatedly on a dataset that changes little, and encodes only the changed images.

    Args:
        base: A model to which each dataset is added, or a method to train from scratch.
    """

    def __init__(self, base: Model | Method) -> None:
        self._base, self._trainer = base, create_trainer(base, cache_results=True)

    def fit(self, data: Any, mapper: Mapper = ordered_map) -> Model:
        """Train on the current version of the dataset.

        Args:
            data: The entire dataset. A sample counts as unchanged while it is the same object.
            mapper: Maps a function over the images, in order. The default uses all cores.

        Returns:
            A model of the base and `data`. The data of earlier calls has no effect on it.

        Raises:
            DataError: If `data` cannot be read or has no annotations.
        """
        return fit_model(self._trainer, self._base, data, mapper)

    def fit_quick_detector(self, data: Any) -> QuickDetector | None:
        """Fit a preview of the detector, which takes about a second.

        Args:
            data: As for `fit`.

        Returns:
            The detector, or None if no scene has a box, an outline or a point.

        Raises:
            DataError: If `data` cannot be read or has no annotations.
        """
        return QuickDetector.fit(self._trainer, read_training_data(self._base, data))


def train(
    data: Any,
    method: str | None = None,
    seed: int = 0,
    *,
    mapper: Mapper = ordered_map,
    **settings: Any,
) -> Model:
    """Train a model from annotated images.

    Args:
        data: A dataset directory, an annotation file, a studio project, or examples in memory.
        method: "deep", "words" or "phase". Defaults to a studio project's method, with its
            settings, and otherwise to "deep".
        seed: The random seed. The same data and seed give the same model on one machine.
        mapper: Maps a function over the images, in order. The default uses all cores.
        **settings: Settings of the method.

    Returns:
        The model. Its heads are fitted on first use.

    Raises:
        DataError: If `data` cannot be read or has no annotations.
        UsageError: If `method`, `seed` or a setting is invalid.
    """
    if method is None:
        from sightword.datasets.project import read_project_method

        method, project_settings = read_project_method(data)
        method, settings = method or DEFAULT_METHOD, project_settings | settings
    base = create_method(method, settings, seed)
    model = fit_model(create_trainer(base), base, data, mapper)
    model.training_set.extractor.cache.clear()
    return model


def load(path: str | os.PathLike[str]) -> Model:
    """Load a model that this release or an earlier one saved.

    Args:
        path: The model file.

    Returns:
        The model, with its fitted heads.

    Raises:
        ModelError: If the file is missing, damaged, or incompatible with this release.
    """
    return Model(*read_model(Path(path), TASK_VERSIONS))
