"""Training and prediction with the deep method."""

import cv2
import numpy as np
import pytest
import scenes
from skimage import data

import sightword
from sightword import Example
from sightword.classifiers.scoring import l2_normalize
from sightword.datasets import Dataset
from sightword.images.geometry import Region
from sightword.methods.deep.backbone import get_shared_backbone
from sightword.runtime.errors import DataError

pytestmark = pytest.mark.usefixtures("backbone")


def test_train_small_crops_keeps_smaller_input_size_after_teach_and_load(tmp_path):
    def get_crop_map_shape(model):
        image = model.open_image(data.astronaut())
        visualization = model.visualize_features(image, Region.from_image_size(image.size))[1]
        return visualization.shape[:2]

    images = {"cat": data.chelsea(), "cup": data.coffee()}
    assert get_crop_map_shape(sightword.train({n: [p] for n, p in images.items()})) == (16, 16)
    small = sightword.train({n: [cv2.resize(p, (120, 80))] for n, p in images.items()})
    assert get_crop_map_shape(small.teach({"man": [data.camera()]})) == (12, 12)
    small.save(tmp_path / "m")
    assert get_crop_map_shape(sightword.load(tmp_path / "m")) == (12, 12)


def test_predict_on_graph_engine_agrees_with_default_engine(trained_model, monkeypatch):
    model, (pixels, objects) = trained_model("deep", "masks"), scenes.make_scene(90)

    def predict():
        uncached = model.with_private_cache()
        names = [uncached.name(pixels, box=box) for _, box, _ in objects]
        return names, uncached.segment(pixels).labels

    names, labels = predict()
    graph = get_shared_backbone("dinov2-small", "int8", "", "graph")
    monkeypatch.setattr("sightword.methods.deep.method.DeepEncoder.backbone", graph)
    other_names, other_labels = predict()
    for one, other in zip(names, other_names, strict=True):
        assert one.ranking[0].label == other.ranking[0].label
        assert one.similarity == pytest.approx(other.similarity, abs=0.03)
    assert (labels == other_labels).mean() > 0.99


def test_load_format_2_encodes_with_legacy_graph(model_fixture_directory):
    model = sightword.load(model_fixture_directory / "format-2-deep.sightword")
    pixels = cv2.resize(data.coffee(), (140, 98))
    graph = get_shared_backbone("dinov2-small", "int8", "", "legacy")
    encoding = model.training_set.method.encoder.encode(pixels)
    assert (encoding[-1, 0] == l2_normalize(graph.compute_tokens(pixels))[0]).all()


def test_name_small_object_in_large_image_is_correct(trained_model):
    # Add isolated objects: a model trained on near-duplicate scenes would reject any other context.
    isolated = [
        scenes.make_mask_dataset([n], [shape], (300, 300))
        for shape in scenes.SHAPES
        for n in (7, 8)
    ]
    model = trained_model("deep", "masks").teach(
        Dataset([dataset.samples[0] for dataset in isolated])
    )
    image = np.tile(scenes.make_background((500, 500), 0), (8, 12, 1))
    boxes = {
        shape: (900 * n + 700, 2100, 900 * n + 760, 2160) for n, shape in enumerate(scenes.SHAPES)
    }
    for shape, box in boxes.items():
        scenes.draw_shape(image, shape, box)
    assert [model.name(image, box=box).label for box in boxes.values()] == list(boxes)


def test_name_loose_box_ignores_background(trained_model):
    pixels, objects = scenes.make_scene(90)
    for shape, (x0, y0, x1, y1), _ in objects:
        loose_box = (x0 - 12, y0 - 20, x1 + 12, y1 + 20)
        assert (
            trained_model("deep", "masks").name(pixels, box=loose_box, threshold=0).label == shape
        )


def test_train_invariant_ignores_rotations_and_flips_unless_views_exist():
    cat, cup = (cv2.resize(image, (168, 168)) for image in (data.chelsea(), data.coffee()))
    model = sightword.train({"cat": [cat], "cup": [cup]}, invariant=True)
    for transformed in (np.rot90(cat), cat[:, ::-1]):
        assert model.name(transformed).similarity == pytest.approx(1, abs=1e-3)
    views = [Example(cup, "cup", "right"), Example(cup[:, ::-1], "cup", "left")]
    with pytest.raises(DataError, match="mirror"):
        model.teach(views)
    model = sightword.train(views, invariant=True)
    assert [model.name(np.rot90(example.image)).view for example in views] == ["right", "left"]
