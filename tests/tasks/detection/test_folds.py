"""Cross-validation folds of images, and of quadrants."""

import numpy as np
import pytest

from sightword.tasks.detection.folds import NO_FOLD, assign_folds
from sightword.tasks.detection.training_data import BACKGROUND_ID, AnnotatedFeatureMap


def make_feature_map(seed, object_count=20, stride=1):
    """Make a map of 24 x 30 cells whose two features are each patch's own x and y."""
    rng, shape = np.random.default_rng(seed), (24 * stride, 30 * stride)
    starts = rng.uniform(0, 19, (object_count, 2))
    boxes = np.hstack([starts, starts + rng.uniform(1, 5, starts.shape)]) * stride
    return AnnotatedFeatureMap(
        seed,
        np.indices(shape, np.int8).T.swapaxes(0, 1)[..., ::-1],
        np.ones(shape),
        np.full(shape, BACKGROUND_ID, np.int16),
        boxes,
        np.ones(object_count),
        np.full(object_count, "cell"),
        np.full(object_count, ""),
        np.full((96, 120), BACKGROUND_ID, np.int16),
        np.zeros((96, 120, 3), np.int8),
        1.0,
    )


@pytest.mark.parametrize(("image_count", "fold_count"), [(2, 2), (3, 3), (4, 4), (9, 4)])
def test_assign_folds_several_images_holds_out_every_image(image_count, fold_count):
    feature_maps = list(map(make_feature_map, range(image_count)))
    parts, fold_ids = assign_folds(feature_maps, np.arange(image_count), 1)
    assert parts == feature_maps and set(fold_ids) == set(range(fold_count))


@pytest.mark.parametrize(("seed", "stride"), [(0, 1), (1, 1), (2, 2), (3, 3)])
def test_assign_folds_one_image_partitions_boxes_and_background(seed, stride):
    item = make_feature_map(seed, stride=stride)
    parts, fold_ids = assign_folds([item], np.zeros(1, int), stride)
    assert sorted(fold_ids) == [0, 1, 2, 3]
    assert (sum(part.has_box for part in parts) == 1).all()
    assert sum((part.instance_ids == BACKGROUND_ID).sum() for part in parts) == 720 * stride**2
    for part in parts:
        boxes, origin = part.boxes[part.has_box], np.tile(part.quantized_features[0, 0], 2)
        assert boxes + origin == pytest.approx(item.boxes[part.has_box], abs=1e-4)
        assert (boxes >= 0).all() and (boxes[:, 2:] <= part.instance_ids.shape[::-1]).all()
        assert part.fine_instance_ids.size * stride**2 == 16 * part.instance_ids.size


def test_assign_folds_one_object_holds_out_nothing():
    item = make_feature_map(0, object_count=1)
    parts, fold_ids = assign_folds([item], np.zeros(1, int), 1)
    assert (parts, fold_ids.tolist()) == ([item], [NO_FOLD])
