"""What a model keeps of its training images, which suffices to refit it without them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Protocol

from sightword.datasets import Dataset
from sightword.features.extractor import FeatureExtractor
from sightword.images.color import Color, get_class_color
from sightword.methods.interface import Method
from sightword.runtime.parallel import ForkSafeLock
from sightword.training.annotations import AnnotatedImage, ImageAnnotations, StoredAnnotation
from sightword.training.table import FeatureTable, concatenate_tables


@dataclass(frozen=True)
class Palette:
    """Each class's ID and color, in order of first appearance. Neither ever changes.

    It includes classes that a dataset only lists, and classes that no longer have annotations.

    Attributes:
        class_ids: The value of each class in output masks.
        colors: The RGB color of each class.
    """

    class_ids: dict[str, int] = field(default_factory=dict)
    colors: dict[str, Color] = field(default_factory=dict)

    def add_classes(
        self, annotated: Iterable[str], implicit: Iterable[str], dataset: Dataset
    ) -> Palette:
        """Return a palette with the `annotated` classes, the `implicit` ones, then `dataset`'s.

        A new class gets the ID and color that `dataset` specifies if they are unused. A numeric
        class name counts as a specified ID.
        """
        all_names = dict.fromkeys([*sorted(annotated), *implicit, *dataset.class_numbers])
        names = [name for name in all_names if name not in self.class_ids]
        numeric = {name: int(name) for name in names if name.isascii() and name.isdigit()}
        requested_ids = {name: n for name, n in numeric.items() if n < 2**16}
        requested_ids |= dataset.class_numbers
        default_colors = map(get_class_color, count())
        return Palette(
            _assign_unique(self.class_ids, names, requested_ids, count()),
            _assign_unique(self.colors, names, dataset.class_colors, default_colors),
        )

    def sort_classes(self, names: Iterable[str]) -> list[str]:
        """Return the distinct `names` in the palette's order."""
        present = set(names)
        return [name for name in self.class_ids if name in present]


def _assign_unique[Value](
    existing: dict[str, Value],
    names: Sequence[str],
    requested: Mapping[str, Value],
    defaults: Iterator[Value],
) -> dict[str, Value]:
    """Extend `existing` with each name's requested value if unused, or the next unused default."""
    granted, used = {}, set(existing.values())
    for name in names:
        if (value := requested.get(name)) is not None and value not in used:
            granted[name] = value
            used.add(value)
    unused = (value for value in defaults if value not in used)
    return existing | {name: granted[name] if name in granted else next(unused) for name in names}


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The annotations, which are the source of truth, and the features derived from them.

    Attributes:
        method: The encoder, classifier and settings.
        extractor: The preprocessing with which the features were extracted.
        images: One record for each training image.
        palette: The classes' IDs and colors.
        tables: The sampled features, by stage name.
    """

    method: Method
    extractor: FeatureExtractor
    images: Sequence[ImageAnnotations]
    palette: Palette
    tables: Mapping[str, FeatureTable]

    @cached_property
    def annotations_by_id(self) -> dict[int, StoredAnnotation]:
        """The annotations of all images."""
        return {a.annotation_id: a for image in self.images for a in image.annotations}


class FeatureSampler(Protocol):
    """Builds one stage's feature table. Equal samplers give equal rows for an image.

    A sampler must be hashable, as it is part of a cache key. The defaults keep every row.
    """

    def sample_image(
        self, extractor: FeatureExtractor, annotated: AnnotatedImage, /
    ) -> FeatureTable:
        """Return rows for one image, which depend on no other. The trainer adds `IMAGE_KEY`."""

    def reduce_table(self, table: FeatureTable, training_set: TrainingSet) -> FeatureTable:
        """Return a bounded sample of the rows of many images. It may be applied repeatedly."""
        return table

    def finalize_table(
        self,
        new_rows: FeatureTable,
        base_set: TrainingSet | None,
        retained_rows: FeatureTable,
        training_set: TrainingSet,
    ) -> FeatureTable:
        """Combine the new rows with those of the base model.

        Args:
            new_rows: The reduced rows of the images that were just sampled.
            base_set: The training set that is being extended, if any.
            retained_rows: The rows of `base_set` that are still valid.
            training_set: The training set that is being built.

        Returns:
            The table to store.
        """
        return self.reduce_table(concatenate_tables([retained_rows, new_rows]), training_set)


class LazyTables(Mapping[str, FeatureTable]):
    """Tables that are finalized on first access, so that no stage waits for another's."""

    def __init__(self) -> None:
        self._entries: dict[str, FeatureTable | Callable[[], FeatureTable]] = {}
        self._locks: dict[str, ForkSafeLock] = {}

    def set_factory(self, stage_name: str, factory: Callable[[], FeatureTable]) -> None:
        """Register the function that computes the table of `stage_name`."""
        self._entries[stage_name], self._locks[stage_name] = factory, ForkSafeLock()

    def __getitem__(self, stage_name: str) -> FeatureTable:
        with self._locks[stage_name]:
            if callable(entry := self._entries[stage_name]):
                self._entries[stage_name] = entry = entry()
            return entry

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
