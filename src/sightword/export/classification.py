"""The ONNX equivalent of `OpenSetClassifier.predict`."""

from collections.abc import Sequence

import numpy as np

from sightword.export.tensors import Tensor, l2_normalize
from sightword.methods.interface import ClassifierPriors
from sightword.tasks.classification.metric import DISTANCE_EPSILON
from sightword.tasks.classification.open_set import OpenSetClassifier


def classify_descriptor(
    classifier: OpenSetClassifier,
    priors: ClassifierPriors,
    descriptor: Tensor,
    classes: Sequence[str],
) -> dict[str, Tensor]:
    """Return the outputs of `OpenSetClassifier.predict`, by ONNX output name.

    "label" indexes `classes`, and "view" indexes the class views. Both are -1 for a rejection.
    """
    head, class_views = classifier.head, classifier.class_views
    view_to_class = np.array([[label == name for name in classes] for label, _ in class_views])
    if len(class_views) > 1:
        logits = (descriptor @ head["weights"] + head["bias"]) * head["sharpness"]
        view_probabilities = logits.softmax()
    else:
        view_probabilities = descriptor.new_tensor([[1]])
    probabilities = (view_probabilities @ view_to_class)[0]
    similarities = _compute_similarities(classifier, descriptor)
    similarity = similarities.reduce("Max").clip(0, 1)
    label, is_rejected = probabilities.argmax(), similarity < classifier.threshold
    view = (view_probabilities[0] * descriptor.new_tensor(view_to_class.T)[label]).argmax()
    evidence_weight = descriptor.new_tensor(classifier.evidence_weights)[similarities.argmax()]
    exponent = priors.familiarity_exponent * evidence_weight.where(~is_rejected, 1)
    familiarity = 1 / (1 + ((1 - similarity) / (1 - classifier.threshold)) ** exponent)
    return {
        "probabilities": probabilities,
        "familiarity": familiarity.where(similarity > 0, 0),
        "similarity": similarity,
        "label": label.new_tensor(-1).where(is_rejected, label).astype(np.int32),
        "view": view.new_tensor(-1).where(is_rejected, view).astype(np.int32),
    }


def _compute_similarities(classifier: OpenSetClassifier, descriptor: Tensor) -> Tensor:
    """Return the similarity to each training example, relative to its rejection radius."""
    if len(directions := classifier.head["whitening"]):
        descriptor = l2_normalize(descriptor - descriptor @ directions.T @ directions)
    metric, mean_weight = classifier.metric, float(classifier.head["mean_weight"])
    examples = descriptor.graph.add_constant(classifier.descriptors.T, np.float16).to_float()
    to_examples = (1 - (descriptor @ examples)[0]).maximum(0)
    to_means = (1 - (descriptor @ metric.means.T)[0]).maximum(0)[metric.class_view_ids]
    to_examples = to_examples.new_tensor(0).where(to_examples < DISTANCE_EPSILON, to_examples)
    distances = to_examples ** (1 - mean_weight) * to_means**mean_weight
    scales = classifier.head["radii"][metric.class_view_ids] / (1 - classifier.threshold)
    return 1 - distances / scales
