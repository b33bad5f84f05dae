"""The boxes that points receive, against the sizes at which the objects were drawn."""

import cv2
import numpy as np
import pytest
from counting_scenes import BLUE, RED, DiscScene, make_dataset, make_scene
from scipy.spatial import KDTree

from sightword.methods import create_method
from sightword.training.trainer import Trainer


def read_annotations(scene, annotations, base=None):
    trainer = Trainer(base or create_method("phase", {"annotations": "complete"}, 0), {})
    training_set = trainer.build_training_set(make_dataset([scene], lambda _: annotations))
    return training_set, training_set.images[-1].annotations


def get_median_width(annotations):
    return np.median([item.box[2] - item.box[0] for item in annotations])


@pytest.mark.parametrize("radius", [4, 13, 40])
@pytest.mark.parametrize("point_count", [1, 3, None])
@pytest.mark.parametrize("spacing_radii", [2.2, 6])
def test_point_size_for_any_density_matches_diameter(radius, point_count, spacing_radii):
    scene = make_scene(radius, radius=radius, grid_side=4, spacing_radii=spacing_radii)
    _, annotations = read_annotations(scene, scene.make_points(count=point_count))
    assert get_median_width(annotations) == pytest.approx(2 * radius + 1, rel=0.25)


def test_point_size_for_cells_with_only_a_membrane_matches_spacing():
    rng = np.random.default_rng(0)
    centers = (np.argwhere(np.ones((6, 6))) + rng.uniform(0.2, 0.8, (36, 2))) * 40
    distances, _ = KDTree(centers).query(np.argwhere(np.ones((240, 240)))[:, ::-1], 2)
    membranes = (np.diff(distances) < 3).reshape(240, 240).astype(np.uint8)
    pixels = np.dstack([cv2.GaussianBlur(240 - 100 * membranes, (0, 0), 1)] * 3)
    scene = DiscScene(pixels, rng.permutation(centers), [RED] * 36, 20)
    _, annotations = read_annotations(scene, scene.make_points(count=5))
    assert get_median_width(annotations) == pytest.approx(40, rel=0.25)


def test_point_box_at_border_stays_centered_on_point():
    scene = make_scene(0)
    scene.centers[0] = 2, 100
    _, annotations = read_annotations(scene, scene.make_points())
    boxes = np.array([item.box for item in annotations])
    assert np.array_equal((boxes[:, :2] + boxes[:, 2:] - 1) / 2, scene.centers)
    assert boxes.min() == 0 and all(item.is_point for item in annotations)


def test_point_beside_boxes_takes_size_of_own_class():
    scene = make_scene(0, (RED, BLUE))
    loose_boxes = DiscScene(scene.pixels, scene.centers[:1], [RED], 20).make_boxes()
    points = scene.make_points()[1:] + scene.make_points("other", BLUE)
    _, annotations = read_annotations(scene, loose_boxes + points)
    assert get_median_width(a for a in annotations if a.class_name == "disc") == 41
    assert get_median_width(a for a in annotations if a.class_name == "other") < 34


def test_points_taught_again_keep_boxes_and_can_be_dismissed():
    scene = make_scene(0)
    base, annotations = read_annotations(scene, scene.make_points(count=5))
    assert read_annotations(scene, scene.make_points(count=5), base)[0] is base
    _, updated = read_annotations(scene, scene.make_points("background", count=1), base)
    assert {item.box for item in updated} == {item.box for item in annotations}
    assert sorted(item.class_name for item in updated) == ["background", *["disc"] * 4]
