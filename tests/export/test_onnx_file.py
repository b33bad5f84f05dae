"""Exported ONNX files against their source models."""

from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import scenes
from skimage import data

import sightword
from sightword import Example
from sightword.cli import main
from sightword.datasets import Annotation, Dataset
from sightword.images.geometry import Region
from sightword.runtime.errors import ModelError
from sightword.tasks.segmentation.task import PixelRefiner, SegmentationTask


def measure_agreement(exported, pixels, ignored=None):
    """Check the classification outputs, and return the fraction of pixels that match `segment`.

    Pixels to which both assign the class `ignored` are excluded.
    """
    outputs, prediction = exported(pixels), exported.model.name(pixels)
    classes = outputs["classes"]
    assert classes.tolist() == exported.metadata["classes"]
    probabilities = dict(zip(classes, outputs["probabilities"], strict=True))
    assert all(
        abs(probabilities[candidate.label] - candidate.confidence) < 0.2
        for candidate in prediction.ranking
    )
    assert outputs["similarity"] == pytest.approx(prediction.similarity, abs=0.03)
    assert (outputs["label"] == -1) == (outputs["familiarity"] < 0.5)
    result = exported.model.segment(pixels)
    assert outputs["labels"].shape == pixels.shape[:2]
    actual, expected = classes[outputs["labels"]], np.array(result.classes)[result.labels]
    return (actual == expected)[(actual != ignored) | (expected != ignored)].mean()


def test_export_uses_standard_operators_and_contains_no_image(mask_export):
    model = onnx.load(mask_export.path)
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    assert mask_export.metadata["classes"] == mask_export.model.classes
    assert onnx.TensorProto.UINT8 not in {tensor.data_type for tensor in model.graph.initializer}


def test_segment_synthetic_scene_matches_model(mask_export):
    assert measure_agreement(mask_export, scenes.make_scene(70)[0]) > 0.995


@pytest.mark.parametrize("size", [(1, 1), (37, 2), (9, 200)])
def test_segment_degenerate_size_matches_model(mask_export, size):
    assert measure_agreement(mask_export, scenes.make_background(size, 0)) > 0.97


@pytest.mark.parametrize("change", ["enlarged", "extended"])
def test_segment_large_image_selects_same_scale(mask_export, change):
    if change == "enlarged":
        pixels = cv2.resize(scenes.make_scene(71)[0], (1400, 840), interpolation=cv2.INTER_CUBIC)
    else:
        pixels = np.vstack([scenes.make_scene(seed)[0] for seed in range(72, 75)])
    assert measure_agreement(mask_export, pixels) > 0.99


def test_classify_crops_gives_class_and_view_and_rejects_unknown(export_model):
    views = {"disc": "round", "cross": "pointed"}
    examples = [Example(scenes.make_crop(s, n), "solid", views[s]) for s in views for n in range(4)]
    model = sightword.train([*examples, *scenes.make_crop_examples(4, ["grille"])])
    exported = export_model(model, names_only=True)
    for shape in scenes.SHAPES:
        outputs, prediction = exported(pixels := scenes.make_crop(shape, 50)), model.name(pixels)
        assert "labels" not in outputs
        assert outputs["classes"][outputs["label"]] == prediction.label is not None
        assert exported.metadata["views"][outputs["view"]] == views.get(shape)
        assert outputs["familiarity"] == pytest.approx(prediction.familiarity, abs=0.1)
    outputs = exported(data.chelsea())
    assert (outputs["label"], outputs["view"]) == (-1, -1)


def test_export_format_1_model_matches_model(export_model, model_fixture_directory):
    model = sightword.load(model_fixture_directory / "format-1-deep.sightword")
    assert (
        measure_agreement(
            export_model(model), scenes.make_scene(101, ["disc", "cross"], (170, 84))[0]
        )
        > 0.98
    )


def train_on_subset(directory, step):
    dataset = sightword.read_dataset(directory)
    model = sightword.train(replace(dataset, samples=dataset.samples[::step]))
    return model, [sample.open()[0].pixels() for sample in dataset.samples[1::step][:3]]


@pytest.mark.parametrize(("name", "step"), [("msrc9", 20), ("msrc9/strokes", 2)])
def test_segment_real_images_matches_model(export_model, shared_data, name, step):
    model, images = train_on_subset(shared_data / name, step)
    exported = export_model(model)
    assert np.mean([measure_agreement(exported, image) for image in images]) > 0.97


def test_segment_with_mlp_refiner_matches_model_on_cracks(export_model, shared_data):
    model, images = train_on_subset(shared_data / "cracks", 2)
    assert model.get_task(PixelRefiner).get_head("network")
    assert measure_agreement(export_model(model), images[0], ignored=model.classes[0]) > 0.9


def test_segment_with_watershed_refiner_matches_model(export_model):
    examples = []
    for pixels, objects in (scenes.make_scene(seed, ["disc", "cross"]) for seed in range(3)):
        scribbles = {"background": (0, 0, 280, 4)}
        scribbles |= {
            shape: (x0 + 8, (y0 + y1) // 2, x1 - 8, (y0 + y1) // 2 + 3)
            for shape, (x0, y0, x1, y1), _ in objects
        }
        examples.append(
            scenes.make_sample(
                pixels,
                [
                    Annotation(name, Region(box), is_semantic_mask=True)
                    for name, box in scribbles.items()
                ],
            )
        )
    model = sightword.train(Dataset(examples))
    assert model.get_task(SegmentationTask).get_head("pixels")["stroked"]
    assert (
        measure_agreement(
            export_model(model), scenes.make_scene(70, ["disc", "cross"])[0], ignored="background"
        )
        > 0.95
    )


def make_five_channel_examples():
    noise = np.random.default_rng(0).integers(0, 255, (2, 5, 40, 40), np.uint8)
    planes = [sightword.open_planes(array, axes="CYX").get_single_plane() for array in noise]
    return {"a": planes[:1], "b": planes[1:]}


@pytest.mark.parametrize(
    ("make_examples", "settings", "reason"),
    [
        (lambda: scenes.make_crop_examples(1), {"method": "phase"}, "phase model"),
        (lambda: scenes.make_crop_examples(1, ["disc", "cross"]), {"invariant": True}, "invariant"),
        (
            lambda: [Example(scenes.make_crop("disc", 0), "disc", box=(4, 4, 40, 40))],
            {},
            "one class",
        ),
        (make_five_channel_examples, {}, "channels"),
    ],
)
def test_export_unsupported_model_raises_with_reason(
    backbone, tmp_path, make_examples, settings, reason
):
    with pytest.raises(ModelError, match=reason):
        sightword.train(make_examples(), **settings).export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_command_reports_invalid_arguments_and_writes_valid_file(
    backbone, model_fixture_directory, tmp_path, capsys
):
    def run_export(model, output, *options):
        status = main(["export", str(model), "-o", str(tmp_path / output), *options])
        return status, capsys.readouterr().err

    fixtures = model_fixture_directory
    deep, words = (fixtures / f"format-2-{method}.sightword" for method in ("deep", "words"))
    for arguments, expected_status, phrase in [
        ((words, "m.onnx"), 1, "words model cannot be exported"),
        ((deep, "m.sightword"), 2, "must end in .onnx"),
        ((deep, "m.onnx", "--format", "coco"), 2, "apply only to a dataset"),
        ((fixtures, "m.onnx"), 2, "not a model"),
        ((tmp_path / "typo", "m.onnx"), 2, "no such file"),
    ]:
        actual_status, message = run_export(*arguments)
        assert (actual_status, phrase in message) == (expected_status, True), message
    assert not list(tmp_path.iterdir())
    assert run_export(deep, "m.onnx", "--names-only")[0] == 0
    assert "probabilities" in {
        output.name for output in onnx.load(tmp_path / "m.onnx").graph.output
    }
