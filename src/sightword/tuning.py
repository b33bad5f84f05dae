"""Selection of a method and its settings by grouped cross-validation on the training data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from sightword.classifiers.calibration import Fold, make_exhaustive_folds
from sightword.datasets import BACKGROUND, Dataset, read_dataset
from sightword.evaluation import metrics
from sightword.evaluation.classification import format_class_view
from sightword.methods import DEFAULT_METHOD, METHODS, create_method, get_method_settings
from sightword.methods.settings import Settings
from sightword.model import Model
from sightword.runtime.errors import DataError, ModelError, UsageError
from sightword.runtime.progress import logger, track_progress
from sightword.tasks.classification.training_data import (
    group_near_duplicates,
    index_class_views,
    stack_descriptors,
)
from sightword.trainer import train

AUTO_METHOD = "auto"

_MAX_FOLDS = 5  # fewer are used if the data has fewer groups
_MIN_Z_SCORE = 2.0  # standard errors by which a trial must beat the baseline to replace it


@dataclass(frozen=True)
class Trial:
    """The cross-validated scores of one method with one combination of settings.

    Attributes:
        method: The method's name.
        settings: All its settings, so that `train(data, method, **settings)` reproduces the model.
        accuracy: The fraction of validation examples with the correct class.
        f_measure: The F-measure over classes and views, without the background, in [0, 1].
    """

    method: str
    settings: dict[str, Any]
    accuracy: float
    f_measure: float

    def to_dict(self) -> dict[str, Any]:
        """Return the trial as JSON-compatible values."""
        return {
            "method": self.method,
            "settings": dict(self.settings),
            "accuracy": self.accuracy,
            "f_measure": self.f_measure,
        }


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`.

    Attributes:
        model: The model trained on all the data with the settings of `best`.
        best: The selected trial.
        trials: All trials. The first trial of each method has its default settings.
        folds: Number of cross-validation folds.
        held_out: Number of examples that were in a validation fold.
        by_method: The selected trial of each method.
        skipped: The error message of each method that could not run.
        group_by: The `group_by` argument of `tune`.
    """

    model: Model
    best: Trial
    trials: list[Trial] = field(repr=False)
    folds: int
    held_out: int
    by_method: dict[str, Trial] = field(repr=False)
    skipped: dict[str, str] = field(default_factory=dict)
    group_by: str | None = None

    @property
    def default(self) -> Trial:
        """The trial of the selected method with its default settings."""
        return next(trial for trial in self.trials if trial.method == self.best.method)

    def to_dict(self) -> dict[str, Any]:
        """Serialize the result.

        Returns:
            Everything but the model, as JSON-compatible values.
        """
        return {
            "best": self.best.to_dict(),
            "default": self.default.to_dict(),
            "by_method": {name: trial.to_dict() for name, trial in self.by_method.items()},
            "skipped": self.skipped,
            "folds": self.folds,
            "group_by": self.group_by,
            "regions": len(self.model.examples),
            "held_out": self.held_out,
            "trials": [trial.to_dict() for trial in self.trials],
        }


@dataclass(frozen=True)
class FoldAssignment:
    """Cross-validation folds over a model's examples, in which no image is on both sides."""

    folds: list[Fold]
    image_groups: np.ndarray  # (examples,); near-duplicate images have the same group
    class_view_ids: np.ndarray  # (examples,)
    view_to_class: np.ndarray  # (class views,): the class index of each class view
    scores_class_only: bool  # entire views are held out, so a view cannot be predicted

    @property
    def validation_indices(self) -> np.ndarray:
        """The indices of all examples that are in a validation fold."""
        return np.concatenate([indices for _, indices in self.folds])


@dataclass(frozen=True, eq=False)
class ScoredTrial:
    """A trial, with the paired observations for the significance test."""

    trial: Trial
    correct_counts: np.ndarray  # (image groups,): correctly classified examples in each


def tune(
    data: Any,
    method: str = AUTO_METHOD,
    seed: int = 0,
    group_by: str | None = None,
    **settings: Any,
) -> Tuning:
    """Cross-validate candidate settings on the training data, and train a model with the best.

    The regions of one image, and near-duplicate images, are always in the same fold.

    Args:
        data: Anything that `read_dataset` accepts. Only its training split is read.
        method: A method's name, or "auto" to compare all methods.
        seed: The random seed for training.
        group_by: "folder" also keeps the images of one directory in the same fold.
        **settings: Settings that stay fixed. With "auto", each applies to the methods that have it.

    Returns:
        The trained model and all trials.

    Raises:
        UsageError: If `method`, `group_by` or a setting is invalid.
        DataError: If the data has fewer than two classes, or no example can be held out.
        ModelError: If the named method's weights are unavailable. "auto" skips such a method.
    """
    if group_by not in (None, "folder"):
        raise UsageError(f"group_by must be 'folder' or None, got {group_by!r}")
    settings_by_method = _distribute_settings(method, settings, seed)
    dataset = read_dataset(data)
    assignment: FoldAssignment | None = None
    trials: list[Trial] = []
    finalists: dict[ScoredTrial, Model] = {}
    skipped: dict[str, str] = {}
    for name, fixed_settings in settings_by_method.items():
        try:
            model = train(dataset, name, seed, **fixed_settings)
        except ModelError as error:
            if method != AUTO_METHOD:
                raise
            skipped[name] = str(error)
            logger.warning("Going on without method %s: %s", name, error)
            continue
        if len(model.clusters) < 2:
            raise DataError(
                f"{dataset.source}: tuning needs at least two classes, got {len(model.clusters)}"
            )
        if assignment is None:
            assignment = assign_folds(model, by_directory=bool(group_by))
            _validate_folds(assignment, model, dataset.source, by_directory=bool(group_by))
        models = _run_trials(model, dataset, assignment, fixed_settings)
        trials += [scored.trial for scored in models]
        selected = select_trial(list(models))
        finalists[selected] = models[selected].with_settings(**selected.trial.settings)
    assert assignment  # only methods that need pretrained weights can be skipped
    best = select_trial(list(finalists))
    by_method = {scored.trial.method: scored.trial for scored in finalists}
    counts = len(assignment.folds), len(assignment.validation_indices)
    return Tuning(finalists[best], best.trial, trials, *counts, by_method, skipped, group_by)


def cross_validate(model: Model) -> np.ndarray:
    """Compute out-of-fold predictions for a model's training examples. It reads no images.

    Args:
        model: A trained model.

    Returns:
        For each of `model.examples`, the predicted index into `model.clusters`, or -1 if the
        example's class and view occur in no other image.
    """
    return _predict_out_of_fold(model, assign_folds(model), [{}])[0]


def assign_folds(model: Model, by_directory: bool = False) -> FoldAssignment:
    """Split `model.examples` into folds, grouped by image and optionally by directory."""
    class_view_ids = index_class_views(model.examples)[1]
    view_to_class = np.array([model.classes.index(label) for label, _ in model.clusters])
    groups = image_groups = group_near_duplicates(model.examples)
    if by_directory:
        directories = [str(PurePath(example.file).parent) for example in model.examples]
        groups = _merge_groups(image_groups, directories)
    folds, scores_class_only = make_exhaustive_folds(class_view_ids, groups, _MAX_FOLDS), False
    if by_directory:
        # In CLASS/DIRECTORY/image.jpg each directory is a view, which must be held out entirely.
        class_folds = make_exhaustive_folds(view_to_class[class_view_ids], groups, _MAX_FOLDS)
        if sum(len(fold[1]) for fold in class_folds) > 2 * sum(len(fold[1]) for fold in folds):
            folds, scores_class_only = class_folds, True
    return FoldAssignment(folds, image_groups, class_view_ids, view_to_class, scores_class_only)


def select_trial(scored_trials: Sequence[ScoredTrial]) -> ScoredTrial:
    """Return the highest F-measure among the first trial and those significantly better than it.

    The maximum of hundreds of equivalent trials always exceeds the baseline by chance. So a trial
    must pass a paired test, in which all regions of one image are one observation.
    """
    baseline = scored_trials[0]

    def is_significantly_better(scored: ScoredTrial) -> bool:
        gains = scored.correct_counts - baseline.correct_counts
        return bool(gains.sum() > _MIN_Z_SCORE * np.linalg.norm(gains))

    eligible = [baseline, *filter(is_significantly_better, scored_trials[1:])]
    return max(eligible, key=lambda scored: scored.trial.f_measure)


def _distribute_settings(method: str, settings: Settings, seed: int) -> dict[str, Settings]:
    """Return the fixed settings of each method to try, with the default method first."""
    if method != AUTO_METHOD and method not in METHODS:
        choices = ", ".join([AUTO_METHOD, *METHODS])
        raise UsageError(f"unknown method {method!r}; choose from {choices}")
    by_method = {method: settings}
    if method == AUTO_METHOD:
        by_method = {
            name: {
                s.name: settings[s.name] for s in get_method_settings(name) if s.name in settings
            }
            for name in dict.fromkeys([DEFAULT_METHOD, *METHODS])
        }
        if unknown := sorted(set(settings).difference(*by_method.values())):
            raise UsageError(f"no method has a setting {unknown[0]!r}")
    for name, fixed_settings in by_method.items():
        create_method(name, fixed_settings, seed)  # validates them before any data is read
    return by_method


def _merge_groups(image_groups: np.ndarray, directories: Sequence[str]) -> np.ndarray:
    """Return the connected components of the bipartite graph of image groups and directories."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    nodes = np.unique(directories, return_inverse=True)[1] + image_groups.max() + 1
    edges = coo_array((np.ones(len(nodes), bool), (image_groups, nodes)), (nodes.max() + 1,) * 2)
    return connected_components(edges, directed=False)[1][image_groups]


def _validate_folds(
    assignment: FoldAssignment, model: Model, source: str, by_directory: bool
) -> None:
    """Raise DataError if there are no folds, and log what they leave untested."""
    unit = "folder" if by_directory else "photo (near-duplicates count as one)"
    if not assignment.folds:
        advice = "do not group by folder" if by_directory else "train with the defaults"
        raise DataError(
            f"{source}: nothing can be held out, as each class or view comes from only "
            f"one {unit}; add more, or {advice}"
        )
    if assignment.scores_class_only:
        logger.info("The folders are views, so only the class is judged.")
    view_ids = assignment.class_view_ids
    if untested := np.setdiff1d(view_ids, view_ids[assignment.validation_indices]).tolist():
        names = [format_class_view(model.clusters[index]) for index in untested]
        summary = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        logger.warning("Not tested, for lack of a second %s: %s.", unit, summary)


def _run_trials(
    model: Model, dataset: Dataset, assignment: FoldAssignment, fixed_settings: Settings
) -> dict[ScoredTrial, Model]:
    """Return every trial of one method, defaults first, with the model that has its descriptors."""
    method = create_method(model.method, model.settings, model.classifier.seed)

    def score_candidates(base: Model, candidates: Iterable[Settings]) -> dict[ScoredTrial, Model]:
        overrides = _deduplicate_candidates(base.settings, candidates, fixed_settings)
        predictions = _predict_out_of_fold(base, assignment, overrides)
        pairs = zip(overrides, predictions, strict=True)
        return {_score_trial(base, assignment, *pair): base for pair in pairs}

    candidates = method.classifier.list_candidate_settings(len(model.clusters))
    models = score_candidates(model, [{}, *candidates])
    best = max(models, key=lambda scored: scored.trial.f_measure).trial.settings
    best_overrides = {key: value for key, value in best.items() if value != model.settings[key]}
    # Each encoder setting costs a pass over the images, so it gets only two classifier settings.
    encoder_candidates = [{}, *method.encoder.candidate_settings]
    for override in _deduplicate_candidates(model.settings, encoder_candidates, fixed_settings)[1:]:
        retrained = train(dataset, model.method, method.seed, **fixed_settings, **override)
        models |= score_candidates(retrained, [{}, best_overrides])
    return models


def _deduplicate_candidates(
    current: Settings, candidates: Iterable[Settings], fixed: Settings
) -> list[Settings]:
    """Reduce each candidate to its changes of settings that are not `fixed`, and drop repeats."""
    unique = {}
    for candidate in candidates:
        overrides = {k: v for k, v in candidate.items() if k not in fixed and v != current[k]}
        unique[frozenset(overrides.items())] = overrides
    return list(unique.values())


def _predict_out_of_fold(
    model: Model, assignment: FoldAssignment, candidates: Sequence[Settings]
) -> np.ndarray:
    """Return (candidates, examples) class view indices, with -1 for examples never held out."""
    descriptors, folds = stack_descriptors(model.examples)[0], assignment.folds
    predictions = np.full((len(candidates), len(descriptors)), -1)
    for fold in track_progress(folds, f"Cross-validating {model.method}", len(folds)):
        train_indices, validation_indices = fold
        # A classifier needs consecutive labels, and a fold may lack some class views.
        labels = np.zeros_like(assignment.class_view_ids)
        view_ids, labels[train_indices] = np.unique(
            assignment.class_view_ids[train_indices], return_inverse=True
        )
        output = model.classifier.cross_validate_settings(descriptors, labels, [fold], candidates)
        predictions[:, validation_indices] = view_ids[output[:, validation_indices]]
    return predictions


def _score_trial(
    model: Model, assignment: FoldAssignment, overrides: Settings, predictions: np.ndarray
) -> ScoredTrial:
    rows, view_to_class = assignment.validation_indices, assignment.view_to_class
    true_ids, predicted_ids = assignment.class_view_ids[rows], predictions[rows]
    labels = [label for label, _ in model.clusters]
    accuracy = float(np.mean(view_to_class[true_ids] == view_to_class[predicted_ids]))
    if assignment.scores_class_only:
        true_ids, predicted_ids = view_to_class[true_ids], view_to_class[predicted_ids]
        labels = model.classes
    is_background = np.array(labels) == BACKGROUND
    confusion = metrics.confusion_matrix(true_ids, predicted_ids, len(labels))
    f_measure = metrics.f_measure(
        confusion, None if is_background[true_ids].all() else is_background
    )
    return ScoredTrial(
        Trial(model.method, {**model.settings, **overrides}, accuracy, f_measure),
        np.bincount(assignment.image_groups[rows], true_ids == predicted_ids),
    )
