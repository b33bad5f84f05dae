"""The base classes of everything that a model trains."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from sightword.classifiers.scoring import Arrays, make_contiguous
from sightword.features.extractor import FeatureExtractor
from sightword.images import Picture
from sightword.runtime.parallel import ForkSafeLock
from sightword.training.table import FeatureTable
from sightword.training.training_set import FeatureSampler, TrainingSet


class Stage(ABC):
    """A trainable part of a model: a feature table, and heads that are fitted on first use.

    Args:
        training_set: Holds the annotations and this stage's table.
        heads: Heads that are already fitted, by name.
    """

    name: ClassVar[str]  # the key of its table and heads in the model file
    version: ClassVar[int]  # of the layout of its table and heads, stored in the model file
    head_names: ClassVar[tuple[str, ...]]
    fits_on_all_cores: ClassVar[bool] = False  # if so, it is not fitted concurrently with others

    def __init__(self, training_set: TrainingSet, heads: dict[str, Arrays]) -> None:
        self.training_set = training_set
        self._heads = dict(heads)
        self._locks = {name: ForkSafeLock() for name in self.head_names}

    @property
    def table(self) -> FeatureTable:
        """The features that this stage sampled from the training images."""
        return self.training_set.tables.get(self.name, {})

    @staticmethod
    @abstractmethod
    def create_sampler(training_set: TrainingSet) -> FeatureSampler:
        """Configure the sampler from the annotations. `training_set` has no tables yet."""

    def create_incremental_sampler(self, training_set: TrainingSet) -> FeatureSampler:
        """Configure the sampler for a `training_set` that extends `self.training_set`."""
        return self.create_sampler(training_set)

    @abstractmethod
    def fit_head(self, head_name: str) -> Arrays:
        """Fit one of `head_names` from the table and the annotations."""

    @property
    def fitted_heads(self) -> dict[str, Arrays]:
        """The heads that are fitted so far, by name."""
        return dict(self._heads)

    def get_head(self, head_name: str) -> Arrays:
        """Return one of `head_names`, fitting it on first use. Thread-safe."""
        with self._locks[head_name]:
            if head_name not in self._heads:
                self._heads[head_name] = make_contiguous(self.fit_head(head_name))
            return self._heads[head_name]


class Task(Stage):
    """A stage whose predictions `Model` returns. Other stages only supply inputs to tasks."""

    @abstractmethod
    def predict(
        self, extractor: FeatureExtractor, image: Picture, *args: Any, **kwargs: Any
    ) -> Any:
        """Run the task on `image`. Each task defines its further parameters and its result."""
