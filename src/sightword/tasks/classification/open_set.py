"""Open-set classification: calibrated class probabilities, and rejection of unknown classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sightword.classifiers.calibration import fit_inverse_temperature
from sightword.classifiers.scoring import Arrays, softmax
from sightword.methods.interface import Classifier
from sightword.tasks.classification.metric import ClassViewMetric, apply_whitening
from sightword.tasks.classification.radii import INTERCLASS_COSINE, fit_rejection_radii
from sightword.tasks.classification.training_data import (
    TaughtExample,
    assign_validation_groups,
    index_class_views,
    stack_descriptors,
)

# For a class of fewer examples, n, the log odds of familiarity are scaled by (n + 1) / (this + 1).
# Tuned on the log loss over both lookalikes and unrelated classes.
_FULL_EVIDENCE_COUNT = 7

_INVERSE_TEMPERATURE = "sharpness"  # stored name of an array in the head


@dataclass(frozen=True)
class Candidate:
    """One class in `Answer.ranking`.

    Attributes:
        label: The class name.
        view: The most probable view of this class.
        confidence: The class's probability, summed over its views.
    """

    label: str
    view: str | None
    confidence: float


@dataclass(frozen=True)
class Answer:
    """The classification of one region.

    Attributes:
        label: The best class, or None if the region is rejected as unknown.
        view: The most probable view of that class, or None.
        confidence: The probability of the best class, given that the region is of a known class.
        similarity: To the nearest training example, in [0, 1]. The threshold applies to it.
        ranking: Every class, by descending confidence.
        familiarity: The probability that the region is of a known class.
        scale: The scale at which the region was encoded.
    """

    label: str | None
    view: str | None
    confidence: float
    similarity: float
    ranking: tuple[Candidate, ...]
    familiarity: float
    scale: float = 1.0

    @property
    def chance(self) -> float:
        """The probability that the best class is correct, allowing for unknown classes."""
        return self.confidence * self.familiarity

    def __repr__(self) -> str:
        return (
            f"Answer(label={self.label!r}, view={self.view!r}, "
            f"confidence={self.confidence:.3f}, similarity={self.similarity:.3f}, "
            f"familiarity={self.familiarity:.3f})"
        )


class OpenSetClassifier:
    """A fitted classification head, ready for inference.

    Args:
        classifier: The method's closed-set classifier.
        head: The result of `fit_classification_head`.
        examples: The examples on which `head` was fitted.
        with_boxes: Whether `head` was also fitted on the boxes around masks.
    """

    def __init__(
        self,
        classifier: Classifier,
        head: Arrays,
        examples: Sequence[TaughtExample],
        with_boxes: bool,
    ) -> None:
        self._classifier, self.head = classifier, head
        self.class_views, class_view_ids = index_class_views(examples)
        descriptors, self.example_indices = stack_descriptors(examples, with_boxes)
        self.descriptors = apply_whitening(descriptors, head["whitening"])
        self.threshold = float(head["threshold"])
        # For sliding windows, which fit their objects worse than the training regions do.
        self.relaxed_threshold = min(self.threshold, classifier.priors.relaxed_threshold)
        self.metric = ClassViewMetric(
            self.descriptors, class_view_ids[self.example_indices], float(head["mean_weight"])
        )
        labels = [label for label, _ in self.class_views]
        counts = Counter(example.label for example in examples)
        example_counts = np.array([counts[label] for label in labels])[self.metric.class_view_ids]
        # For each row of `descriptors`. An unknown lookalike may lie anywhere within a radius that
        # was estimated from few examples.
        self.evidence_weights = np.minimum((example_counts + 1) / (head["evidence_count"] + 1), 1)
        self._class_starts = np.flatnonzero(
            [True, *map(str.__ne__, labels[1:], labels, strict=False)]
        )

    def predict_probabilities(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the calibrated probabilities (N, class views) of `descriptors` (N, D)."""
        if len(self.class_views) == 1:
            return np.ones((len(descriptors), 1))
        scores = self._classifier.compute_scores(self.head, descriptors).astype(np.float64)
        return softmax(self.head[_INVERSE_TEMPERATURE] * scores)

    def predict(self, descriptor: np.ndarray, threshold: float | None = None) -> Answer:
        """Classify one descriptor. There is no batch form, as BLAS rounds batches differently.

        Args:
            descriptor: (D,) float32.
            threshold: The minimum similarity of a known class. Defaults to the fitted one.

        Returns:
            The answer, with a `scale` of 1.
        """
        probabilities = self.predict_probabilities(descriptor[None])[0]
        ranking = []
        for start, views in zip(
            self._class_starts, np.split(probabilities, self._class_starts[1:]), strict=True
        ):
            label, view = self.class_views[start + views.argmax()]
            ranking.append(Candidate(label, view, min(float(views.sum()), 1.0)))
        ranking.sort(key=lambda candidate: -candidate.confidence)
        best = ranking[0]
        similarities = self.compute_similarities(descriptor)
        nearest = similarities.argmax()
        similarity = min(max(float(similarities[nearest]), 0.0), 1.0)
        is_known = similarity >= (self.threshold if threshold is None else threshold)
        return Answer(
            label=best.label if is_known else None,
            view=best.view if is_known else None,
            confidence=best.confidence,
            similarity=similarity,
            ranking=tuple(ranking),
            familiarity=self._compute_familiarity(
                similarity, float(self.evidence_weights[nearest])
            ),
        )

    def compute_similarities(self, descriptor: np.ndarray) -> np.ndarray:
        """Return the similarity to each row of `descriptors`. It is `threshold` at every radius."""
        metric, descriptor = self.metric, apply_whitening(descriptor, self.head["whitening"])
        # einsum, because BLAS would wake its threads.
        to_examples, to_means = (
            np.einsum("ij,j->i", rows, descriptor) for rows in (self.descriptors, metric.means)
        )
        distances = metric.compute_distances(to_examples, to_means[metric.class_view_ids])
        radii = self._adapt_radii(to_means)
        return 1 - distances * (1 - self.threshold) / radii[metric.class_view_ids]

    def _adapt_radii(self, to_means: np.ndarray) -> np.ndarray:
        """Return the rejection radii for a query with these cosines to the class view means.

        Harsh illumination lowers the similarity to every class, including the true one. If less
        remains of what the classes share, it suffices that one class stands out from the others.
        """
        priors = self._classifier.priors
        radii, training_cosine = self.head["radii"], float(self.head[INTERCLASS_COSINE])
        if training_cosine < 1 - priors.max_radius or training_cosine <= 0:
            return radii
        query_cosine = max(float(np.sort(to_means)[:-1].mean()), 0.0)
        exponent = min(query_cosine / training_cosine, 1) ** 2
        min_cosines = query_cosine * ((1 - radii) / training_cosine) ** exponent
        return np.maximum(radii, 1 - min_cosines.clip(priors.relaxed_threshold))

    def _compute_familiarity(self, similarity: float, evidence_weight: float) -> float:
        """Return the probability of a known class, if known and unknown are equally common."""
        exponent = self._classifier.priors.familiarity_exponent
        if similarity > self.threshold:
            exponent *= evidence_weight
        known, unknown = (1 - self.threshold) ** exponent, (1 - similarity) ** exponent
        return known / (known + unknown) if similarity > 0 else 0.0


def fit_classification_head(
    classifier: Classifier, examples: Sequence[TaughtExample], with_boxes: bool
) -> Arrays:
    """Fit the closed-set classifier, its temperature, and the rejection radii.

    Args:
        classifier: The method's closed-set classifier.
        examples: The training examples.
        with_boxes: Also fit on the boxes around masks.

    Returns:
        The head of an `OpenSetClassifier`.
    """
    descriptors, example_indices = stack_descriptors(examples, with_boxes)
    class_views, ids = index_class_views(examples)
    ids, groups = ids[example_indices], assign_validation_groups(examples)[example_indices]
    head = classifier.fit(descriptors, ids) if len(class_views) > 1 else {}
    inverse_temperature = fit_inverse_temperature(
        ids,
        groups,
        lambda folds: classifier.iter_validation_scores(descriptors, ids, folds, head),
        classifier.priors.inverse_temperature,
    )
    classes = np.unique([label for label, _ in class_views], return_inverse=True)[1]
    rejection = fit_rejection_radii(descriptors, ids, classes, groups, classifier.priors)
    return {
        **head,
        **rejection,
        _INVERSE_TEMPERATURE: np.array(inverse_temperature),
        "evidence_count": np.array(_FULL_EVIDENCE_COUNT),
    }
