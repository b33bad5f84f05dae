"""The base class of all evaluations: one parallel pass over a dataset, and the common JSON keys."""

import math
from abc import ABC, abstractmethod
from bisect import insort
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from sightword.datasets import Annotation, Dataset, Sample
from sightword.images import Picture
from sightword.model import Model
from sightword.runtime.errors import DataError, ImageError, RegionError, SightwordError
from sightword.runtime.parallel import ordered_map
from sightword.runtime.progress import logger, track_progress, use_progress_listener

_INVERSE_GOLDEN_RATIO = 0.618034  # its multiples modulo 1 are a low-discrepancy sequence


class TopK[Item]:
    """The `capacity` items with the highest scores. Ties go to the item that was pushed first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: list[tuple[float, Item]] = []

    def push(self, score: float, item: Item) -> None:
        """Insert `item`, and drop the lowest-scoring item if the capacity is exceeded."""
        insort(self._entries, (score, item), key=lambda entry: -entry[0])
        del self._entries[self._capacity :]

    @property
    def items(self) -> list[Item]:
        """The items, by descending score."""
        return [item for _, item in self._entries]


class Evaluation[ImageResult](ABC):
    """Accumulated metrics of one task. It holds no pixels: a report reopens its example images.

    Attributes:
        task: The value of `evaluate`'s `task` argument that selects this class.
        image_count: Number of images evaluated.
        training_image_count: Number of evaluated images that the model was also trained on.
        failures: The sample name and error message of each image that could not be evaluated.
        unknown_class_counts: Regions, pixels or objects of each class that the model lacks.
    """

    task: ClassVar[str]

    def __init__(self, model: Model, dataset: Dataset, threshold: float | None) -> None:
        self.model = model
        self.dataset = dataset
        self.threshold = threshold
        self.image_count = 0
        self.training_image_count = 0
        self.failures: list[tuple[str, str]] = []
        self.unknown_class_counts: Counter[str] = Counter()

    def __repr__(self) -> str:
        headlines = self.get_headline_metrics()
        text = ", ".join(f"{title} {value:.1%}" for title, value in headlines if value is not None)
        return f"<Evaluation of {self.task} on {self.image_count} images: {text}>"

    def run(self) -> Self:
        """Evaluate every sample of the dataset. Unreadable images are listed in `failures`.

        Returns:
            This evaluation.

        Raises:
            DataError: If no image can be read, or none has annotations for the task.
        """
        samples, source = self.dataset.samples, self.dataset.source
        training_digests = {example.image.digest for example in self.model.examples}
        outcomes = track_progress(
            ordered_map(self._try_sample, samples), "Evaluating", len(samples)
        )
        for outcome, sample in zip(outcomes, samples, strict=True):
            if isinstance(outcome, SightwordError):
                self.failures.append((sample.name, str(outcome)))
                continue
            digest, result = outcome
            self.image_count += 1
            self.training_image_count += digest in training_digests
            self._accumulate(sample, result)
        if self.failures and not self.image_count:
            raise DataError(f"{source}: no image could be evaluated; {self.failures[0][1]}")
        if self._is_empty():
            raise DataError(f"{source}: the dataset has nothing labeled to evaluate on")
        if self.training_image_count:
            logger.warning(
                "The model was taught from %d of these %d images, so the figures lean high.",
                self.training_image_count,
                self.image_count,
            )
        return self

    def to_dict(self) -> dict[str, Any]:
        """Serialize the result.

        Returns:
            JSON-compatible values. Rates are in [0, 1], or None where they are undefined.
        """
        return _to_json_value(
            {
                "task": self.task,
                "method": self.model.method,
                "source": self.dataset.source,
                "part": self.dataset.split,
                "images": self.image_count,
                "taught_images": self.training_image_count,
                **self._compute_task_fields(),
                "untaught": dict(sorted(self.unknown_class_counts.items())),
                "failed": [{"file": file, "error": error} for file, error in self.failures],
                "skipped": self.dataset.skipped,
            }
        )

    def get_headline_metrics(self) -> list[tuple[str, float | None]]:
        """List the main metrics for display.

        Returns:
            Pairs of a title and a rate, which is None where it is undefined.
        """
        return list(_to_json_value(self._compute_headlines()).items())

    def open_sample(self, sample: Sample) -> tuple[Picture, Sequence[Annotation]]:
        """Open a sample's image with the model's value range and channels.

        Args:
            sample: A sample of the dataset.

        Returns:
            The image and its annotations.

        Raises:
            SightwordError: If the image or its annotations cannot be read.
        """
        image = self.model.open_image(sample.image, sample.image_name)
        return image, sample.read_annotations(image)

    def _try_sample(self, sample: Sample) -> tuple[str, ImageResult] | SightwordError:
        """Return the image's digest and result, or the error that prevented its evaluation."""
        try:
            with use_progress_listener(None):
                image, annotations = self.open_sample(sample)
                return image.digest, self._evaluate_image(sample, image, annotations)
        except (ImageError, RegionError, DataError) as error:
            return error.with_traceback(None)

    @abstractmethod
    def _evaluate_image(
        self, sample: Sample, image: Picture, annotations: Sequence[Annotation]
    ) -> ImageResult:
        """Run the model on one image. Called concurrently from several threads."""

    @abstractmethod
    def _accumulate(self, sample: Sample, result: ImageResult) -> None:
        """Add one image's result to the totals. Called on one thread, in dataset order."""

    @abstractmethod
    def _is_empty(self) -> bool:
        """Return whether the totals hold nothing to report."""

    @abstractmethod
    def _compute_task_fields(self) -> dict[str, Any]:
        """Return the task's entries of `to_dict`."""

    @abstractmethod
    def _compute_headlines(self) -> dict[str, float]:
        """Return the main metrics by display title."""


def compute_sampling_priority(index: int) -> float:
    """Map `index` to [0, 1) so that the top priorities are spread evenly over the dataset."""
    return index * _INVERSE_GOLDEN_RATIO % 1


def columns_to_rows(row_names: Sequence[str], **columns: Any) -> dict[str, dict[str, Any]]:
    """Transpose `columns` into a dictionary with one row for each of `row_names`."""
    return {
        name: {key: column[index] for key, column in columns.items()}
        for index, name in enumerate(row_names)
    }


def _to_json_value(value: Any) -> Any:
    """Recursively convert NumPy values to built-in types, and NaN to None."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind != "f":
            return value.tolist()  # skips the NaN scan, which is slow on a large confusion matrix
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
