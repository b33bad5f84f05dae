"""The classification task: prediction, nearest examples, and certainty for active learning."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from sightword.classifiers.scoring import Arrays
from sightword.features.extractor import FeatureExtractor
from sightword.images import Picture
from sightword.images.geometry import Region, Size
from sightword.runtime.parallel import single_threaded_blas
from sightword.tasks.base import Task
from sightword.tasks.classification.open_set import (
    Answer,
    OpenSetClassifier,
    fit_classification_head,
)
from sightword.tasks.classification.training_data import (
    ExampleSampler,
    TaughtExample,
    build_examples,
    index_class_views,
)
from sightword.tasks.nodata import exclude_nodata
from sightword.training.annotations import collect_class_views
from sightword.training.training_set import TrainingSet

_MAX_WINDOWS = 3  # encoded per training image
_SMALL_SET_MAX_WINDOWS = 8  # the same, for at most _SMALL_SET_IMAGES images
_SMALL_SET_IMAGES = 4
_CERTAINTY_GRID_SIZE = 3  # regions per side; also the number of least certain regions averaged


class ClassificationTask(Task):
    """Predicts the class and view of a region, or rejects it as unknown."""

    name, version = "naming", 2
    head_names = ("regions", "boxes")  # a model trained on masks has a second head for box queries

    def __init__(self, training_set: TrainingSet, heads: dict[str, Arrays]) -> None:
        super().__init__(training_set, heads)
        self.examples = build_examples(training_set, self.table)
        self.class_views = index_class_views(self.examples)[0]
        self._has_masks = any(len(example.box_descriptors) for example in self.examples)
        self._classifiers: dict[str, OpenSetClassifier] = {}

    @staticmethod
    def create_sampler(training_set: TrainingSet) -> ExampleSampler:
        """Return the sampler for this number of images and classes."""
        is_small_set = len(training_set.images) <= _SMALL_SET_IMAGES
        return ExampleSampler(
            stores_thumbnails=training_set.method.settings["thumbnails"],
            max_windows=_SMALL_SET_MAX_WINDOWS if is_small_set else _MAX_WINDOWS,
            adds_negatives=len(collect_class_views(training_set.images)) == 1,
        )

    def fit_head(self, head_name: str) -> Arrays:
        """Fit one head. That for boxes is empty if no example is a mask."""
        if head_name == "boxes" and not self._has_masks:
            return {}
        classifier = self.training_set.method.classifier
        head = fit_classification_head(classifier, self.examples, with_boxes=head_name == "boxes")
        if head_name == "boxes":
            # The threshold only scales the similarities, so one value serves boxes and masks.
            head["threshold"] = self.get_head("regions")["threshold"]
        return head

    def get_classifier(self, for_boxes: bool = False) -> OpenSetClassifier:
        """Return the classifier for mask queries, or for box queries if `for_boxes`."""
        name = "boxes" if for_boxes and self._has_masks else "regions"
        if name not in self._classifiers:
            base, head = self.training_set.method.classifier, self.get_head(name)
            self._classifiers[name] = OpenSetClassifier(base, head, self.examples, name == "boxes")
        return self._classifiers[name]

    def predict(
        self,
        extractor: FeatureExtractor,
        image: Picture,
        regions: Sequence[Region],
        threshold: float | None,
    ) -> list[Answer]:
        """Classify regions of one image.

        Args:
            extractor: The extractor, with the image's resize factor.
            image: The input image.
            regions: The regions, in image pixels.
            threshold: The minimum similarity of a known class, or None for the fitted one.

        Returns:
            One answer for each region, from its pixels that hold data. Without any, it is unknown.
        """
        is_valid, answers = image.read_valid_mask(), []
        remainders = [exclude_nodata(region, is_valid) for region in regions]
        regions = [a or b for a, b in zip(remainders, regions, strict=True)]
        with single_threaded_blas():
            descriptors = extractor.compute_descriptors(image, regions)
            for region, remainder, descriptor in zip(regions, remainders, descriptors, strict=True):
                answer = self.get_classifier(region.is_box).predict(descriptor, threshold)
                if remainder is None:
                    answer = replace(answer, label=None, view=None, similarity=0.0, familiarity=0.0)
                scale = extractor.select_region_window(image, region).scale
                answers.append(replace(answer, scale=scale))
        return answers

    def find_similar_examples(
        self, extractor: FeatureExtractor, image: Picture, region: Region, count: int
    ) -> list[tuple[TaughtExample, float]]:
        """Find the training examples nearest to a region.

        Args:
            extractor: The extractor, with the image's resize factor.
            image: The input image.
            region: The query region.
            count: The maximum number of examples.

        Returns:
            Pairs of an example and its similarity in [0, 1], most similar first.
        """
        region = exclude_nodata(region, image.read_valid_mask()) or region
        classifier, best = self.get_classifier(region.is_box), np.zeros(len(self.examples))
        with single_threaded_blas():
            descriptor = extractor.compute_descriptors(image, [region])[0]
        similarities = classifier.compute_similarities(descriptor).clip(0, 1)
        np.maximum.at(best, classifier.example_indices, similarities)
        nearest = np.argsort(-best, kind="stable")[:count]
        return [(self.examples[index], float(best[index])) for index in nearest]

    def estimate_certainty(self, extractor: FeatureExtractor, image: Picture) -> float:
        """Score an image for active learning, where the least certain is annotated first.

        Args:
            extractor: The model's extractor.
            image: The input image.

        Returns:
            The mean `Answer.chance`, in [0, 1], of the least certain regions of a grid. It is 1 if
            all pixels are nodata.
        """
        classifier, config = self.get_classifier(for_boxes=True), extractor.scale_config

        def compute_descriptors() -> np.ndarray:
            grid_size = 1 if config.all_whole_images else _CERTAINTY_GRID_SIZE
            is_valid, grid = image.read_valid_mask(), make_grid_regions(image.size, grid_size)
            regions = [part for box in grid if (part := exclude_nodata(box, is_valid))]
            # A separate cache, or scanning a directory would evict the image that is being edited.
            descriptors = extractor.with_empty_cache().compute_descriptors(image, regions)
            return descriptors.astype(np.float16)

        # Descriptors stay valid after a refit, so ranking a directory again needs no encoding.
        key = (extractor.encoder, config, image.cache_key)
        descriptors = extractor.cache.descriptors.get_or_compute(key, compute_descriptors)
        probabilities = [classifier.predict(row).chance for row in descriptors.astype(np.float32)]
        return float(np.mean(sorted(probabilities)[:_CERTAINTY_GRID_SIZE] or 1.0))


def make_grid_regions(size: Size, count: int) -> list[Region]:
    """Split an image of `size` into `count` x `count` boxes, or fewer if it has fewer pixels."""
    count = min(count, *size)
    xs, ys = ([side * n // count for n in range(count + 1)] for side in size)
    spans = product(pairwise(xs), pairwise(ys))
    return [Region((x0, y0, x1, y1)) for (x0, x1), (y0, y1) in spans]
