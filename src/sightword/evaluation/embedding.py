"""A low-dimensional embedding of the training examples for plots, from any method's descriptors."""

from collections.abc import Sequence

import numpy as np

from sightword.classifiers import lle
from sightword.model import Model
from sightword.tasks.classification.training_data import (
    TaughtExample,
    index_class_views,
    stack_descriptors,
)
from sightword.training.table import sample_balanced

_NEIGHBOR_COUNT = 15  # K of LLE, as in Gill and Levine's Figure 3
_REGULARIZATION = 1e-2  # of the local Gram matrices in LLE
_MAX_LANDMARKS = 1500  # examples that LLE is fitted on; all others are only projected
_RESIDUAL_SCALE = 0.12  # spread within a class view, relative to the spread between class views


def embed(model: Model, dimensions: int = 3) -> np.ndarray:
    """Embed a model's training examples so that similar ones lie close together.

    Args:
        model: A trained model.
        dimensions: Number of output dimensions.

    Returns:
        Coordinates in [-1, 1], of shape (len(model.examples), dimensions).
    """
    return embed_examples(model.examples, dimensions)


def embed_examples(examples: Sequence[TaughtExample], dimensions: int = 3) -> np.ndarray:
    """Fit supervised LLE on landmarks, then project every example as an out-of-sample point.

    Fully supervised LLE collapses each class view to a point, however poorly the descriptors
    separate. An example that is projected from its neighbors in other images lands where a test
    image would. A small offset by its residual from the class view's mean keeps the points of a
    well-separated class view distinct.

    Args:
        examples: Training examples of one model.
        dimensions: Number of output dimensions.

    Returns:
        Coordinates in [-1, 1], of shape (len(examples), dimensions).
    """
    descriptors, class_view_ids = stack_descriptors(examples)[0], index_class_views(examples)[1]
    image_ids = np.unique([example.image.digest for example in examples], return_inverse=True)[1]
    landmarks = sample_balanced(class_view_ids, _MAX_LANDMARKS)
    points = lle.PointSet(descriptors[landmarks])
    graph = lle.NeighborGraph(points, class_view_ids[landmarks], _NEIGHBOR_COUNT)
    embedding = lle.compute_embedding(graph, _NEIGHBOR_COUNT, dimensions, 1.0, _REGULARIZATION)

    # A class view that occurs in only one image must be reconstructed from that same image.
    pairs = np.unique(np.column_stack([class_view_ids, image_ids])[landmarks], axis=0)
    has_other_images = (np.bincount(pairs[:, 0]) > 1)[class_view_ids]
    coordinates = np.zeros((len(examples), dimensions))
    for rows in lle.iter_blocks(len(examples), points.block_row_count):
        distances = points.compute_distances(descriptors[rows])
        is_same_image = image_ids[rows, None] == image_ids[landmarks]
        distances[is_same_image & has_other_images[rows, None]] = np.inf
        neighbors = lle.select_nearest(distances, _NEIGHBOR_COUNT)
        weights = lle.compute_reconstruction_weights(points, neighbors, _REGULARIZATION)
        coordinates[rows] = lle.interpolate_embedding(embedding, neighbors.indices, weights)
    residuals = _project_residuals(descriptors, class_view_ids, landmarks, dimensions)
    coordinates += _RESIDUAL_SCALE * residuals
    coordinates -= (coordinates.min(axis=0) + coordinates.max(axis=0)) / 2
    return coordinates / max(np.linalg.norm(coordinates, axis=1).max(), 1e-9)


def _project_residuals(
    descriptors: np.ndarray, class_view_ids: np.ndarray, landmarks: np.ndarray, dimensions: int
) -> np.ndarray:
    """Return the PCA projection of the residuals from the class view means, at unit variance."""
    from sklearn.utils.extmath import randomized_svd

    rows, row_ids = descriptors[landmarks], class_view_ids[landmarks]
    means = np.array([rows[row_ids == index].mean(axis=0) for index in range(row_ids.max() + 1)])
    pca_components = randomized_svd(rows - means[row_ids], dimensions, random_state=0)[2].T
    residuals = descriptors @ pca_components - (means @ pca_components)[class_view_ids]
    residuals /= max(residuals.std(), 1e-3)
    return np.pad(residuals, ((0, 0), (0, dimensions - residuals.shape[1])))
