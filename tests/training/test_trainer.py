"""Incremental training must match a single training run on all annotations."""

from dataclasses import replace

import numpy as np
import pytest
import scenes

import sightword
from sightword import Example
from sightword.datasets import Annotation, Dataset, read_dataset
from sightword.images.geometry import Region
from sightword.methods import create_method
from sightword.trainer import IncrementalTrainer


def get_annotations(model):
    images = model.training_set.images
    return {image.key: (set(image.annotations), image.is_fully_annotated) for image in images}


def predict_pixel_names(model, pixels):
    result = model.segment(pixels)
    return np.array(result.classes)[result.labels]


def split_into_batches(dataset, rng, step_count=3):
    """Distribute the annotations over batches, a third of them first with a wrong class."""
    batches = [[] for _ in range(step_count)]
    for sample in dataset.samples:
        annotations_by_step = [[] for _ in range(step_count)]
        for annotation in sample.open()[1]:
            annotations_by_step[step := rng.integers(step_count)].append(annotation)
            if step and rng.random() < 0.5:
                wrong = str(rng.choice([*scenes.SHAPES, "background", "typo"]))
                annotations_by_step[rng.integers(step)].append(replace(annotation, label=wrong))
        for batch, annotations in zip(batches, annotations_by_step, strict=True):
            batch += (
                [replace(sample, annotate=lambda image, annotations=annotations: annotations)]
                if annotations
                else []
            )
    return [Dataset([batch[i] for i in rng.permutation(len(batch))]) for batch in batches]


def make_mixed_dataset():
    return Dataset(
        [
            *read_dataset(scenes.make_crop_examples(2)).samples,
            *scenes.make_box_dataset(range(5)).samples,
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "dataset_name"), list(enumerate(["boxes", "masks", "mixed"])))
def test_teach_in_any_order_with_corrections_matches_single_run(
    method, train_model, trained_model, seed, dataset_name
):
    dataset = (
        make_mixed_dataset()
        if dataset_name == "mixed"
        else scenes.DATASET_FACTORIES[dataset_name]()
    )
    first, *later = split_into_batches(dataset, np.random.default_rng(seed))
    single_run = (
        train_model(dataset, method)
        if dataset_name == "mixed"
        else trained_model(method, dataset_name)
    )
    incremental = train_model(first, method)
    for batch in later:
        incremental = incremental.teach(batch)
    assert get_annotations(incremental) == get_annotations(single_run)
    assert incremental.info()["framing"] == single_run.info()["framing"]
    pixels, objects = scenes.make_scene(90 + seed)
    for shape, box, _ in objects:
        actual, expected = (
            model.name(pixels, box=box, threshold=0) for model in (incremental, single_run)
        )
        assert actual.label == expected.label == shape
        if method != "words":  # its dictionary comes from the first images
            assert actual.confidence == pytest.approx(expected.confidence, abs=0.03)
            assert actual.similarity == pytest.approx(expected.similarity, abs=0.03)
    assert (
        np.mean(predict_pixel_names(incremental, pixels) == predict_pixel_names(single_run, pixels))
        > 0.97
    )
    for model in (incremental, single_run):
        assert scenes.count_detected_objects(model.detect(pixels, threshold=0)[:3], objects) == 3


def test_teach_new_box_in_known_scene_keeps_other_objects(train_model, tmp_path):
    shapes, size = [*scenes.SHAPES, "star"], (380, 168)
    known, additional = [], []
    for pixels, objects in (scenes.make_scene(seed, shapes, size) for seed in range(5)):
        boxes = [Annotation(shape, Region(box)) for shape, box, _ in objects]
        known.append(
            scenes.make_sample(
                pixels, [a for a in boxes if a.label != "star"], is_fully_annotated=True
            )
        )
        additional.append(
            scenes.make_sample(
                pixels, [a for a in boxes if a.label == "star"], is_fully_annotated=True
            )
        )
    train_model(Dataset(known), "words").save(tmp_path / "m")
    pixels, objects = scenes.make_scene(91, shapes, size)
    detections = sightword.load(tmp_path / "m").teach(Dataset(additional)).detect(pixels)
    assert scenes.count_detected_objects(detections, objects) == len(detections) == 4


@pytest.mark.parametrize("variation", ["one pixel less", "one pixel more", "a box"])
def test_teach_same_object_again_replaces_annotation(train_model, variation):
    pixels, objects = scenes.make_scene(1, ["disc", "cross"])
    (_, box, mask), (_, _, other) = objects
    model = train_model(
        [Example(pixels, "wrong", mask=mask), Example(pixels, "b", mask=other)], "phase"
    )
    new_mask = mask.copy()
    new_mask[(box[1] + box[3]) // 2, (box[0] + box[2]) // 2] = variation != "one pixel less"
    new_mask[box[1], box[0]] = variation == "one pixel more"
    region = {"box": box} if variation == "a box" else {"mask": new_mask}
    model = model.teach([Example(pixels, "right", **region)])
    assert model.info()["classes"] == {"b": 1, "right": 1}
    assert model.segment(pixels).classes == ["b", "right"]


def test_teach_one_mask_component_keeps_other_components(train_model):
    pixels, [(_, _, first), (_, _, second), (_, _, third)] = scenes.make_scene(2)
    old = [Example(pixels, "a", mask=first | second), Example(pixels, "b", mask=third)]
    model = train_model(old, "phase").teach([Example(pixels, "b", mask=first)])
    assert [e.box for e in model.examples if e.label == "a"] == [Region.from_mask(second).box]
    assert model.info()["classes"] == {"a": 1, "b": 2}


def test_teach_image_with_two_classes_keeps_repeated_one(train_model):
    image = scenes.make_crop("disc", 9)
    model = train_model(
        [*scenes.make_crop_examples(1), Example(image, "disc"), Example(image, "cross")], "phase"
    )
    corrected = model.teach([Example(image, "disc")])
    assert corrected.info()["classes"] == {"cross": 1, "disc": 2, "grille": 1}


def test_teach_crop_as_background_removes_its_detections(trained_model, tmp_path):
    discs = [Example(scenes.make_crop("disc", seed), "background") for seed in range(4)]
    trained_model("words", "crops").teach(discs).save(tmp_path / "m")
    pixels, objects = scenes.make_scene(92)
    detections = sightword.load(tmp_path / "m").detect(pixels)
    assert scenes.count_detected_objects(detections, objects) == len(detections) == 2


def test_teach_brighter_images_adds_value_range(train_model, tmp_path):
    def make_frame(shape, seed, black_level):
        return (
            scenes.make_crop(shape, seed).mean(axis=2).astype(np.uint16) * (1 + black_level // 300)
            + black_level
        )

    levels = {"disc": 0, "star": 0, "cross": 1500, "grille": 1500}
    examples = [
        Example(make_frame(s, n, black_level), s)
        for s, black_level in levels.items()
        for n in range(3)
    ]
    train_model(examples[:6], "phase").teach(examples[6:]).save(tmp_path / "m")
    model = sightword.load(tmp_path / "m")
    assert [
        model.name(make_frame(s, 7, black_level)).label for s, black_level in levels.items()
    ] == list(levels)


def test_teach_new_classes_keeps_order_ids_and_colors(trained_model, tmp_path):
    old = trained_model("words", "boxes")
    old.teach(scenes.make_crop_examples(1, ["star"])).teach(
        [Example(scenes.make_background((60, 60), 1), "a")]
    ).save(tmp_path / "m")
    new, (pixels, _) = sightword.load(tmp_path / "m"), scenes.make_scene(3)
    assert new.classes == [*old.classes, "star", "a"]
    assert new.segment(pixels).classes == [*old.segment(pixels).classes, "star", "a"]
    for before, after in (
        (old.class_numbers, new.class_numbers),
        (old.class_colours, new.class_colours),
    ):
        assert before.items() < after.items()
        assert len(set(after.values())) == len(after)


def test_palette_with_used_id_or_color_assigns_another(train_model):
    first = replace(scenes.make_mask_dataset(range(1)), class_numbers={"disc": 7, "unused": 0})
    model = train_model(first, "phase")
    assert model.class_numbers == {"background": 1, "cross": 2, "disc": 7, "grille": 3, "unused": 0}
    additional = read_dataset(scenes.make_crop_examples(1, ["star"]))
    additional.class_numbers, additional.class_colors = (
        {"star": 7},
        {"star": model.class_colours["disc"]},
    )
    model = model.teach(additional)
    assert model.class_numbers["star"] == 4
    assert model.class_colours["star"] != model.class_colours["disc"]


def test_teach_new_class_leaves_base_model_unchanged(method, trained_model, tmp_path):
    trained_model(method, "crops").save(tmp_path / "m")
    old = sightword.load(tmp_path / "m")
    new = old.teach(scenes.make_crop_examples(3, ["star"]))
    assert old.classes == sorted(scenes.SHAPES)
    shapes = [*scenes.SHAPES, "star"]
    assert [new.name(scenes.make_crop(shape, 30), threshold=0).label for shape in shapes] == shapes
    assert "star" in new.segment(scenes.make_scene(1)[0]).classes


def test_teach_skips_duplicates_and_applies_corrections(method, trained_model):
    model = trained_model(method, "crops")
    assert model.teach(scenes.make_crop_examples(2)) is model
    corrected = model.teach([Example(scenes.make_crop("disc", seed), "ball") for seed in range(4)])
    assert corrected.info()["classes"] == {"ball": 4, "cross": 4, "grille": 4}
    pixels, _ = scenes.make_scene(2)
    assert corrected.segment(pixels).classes == ["cross", "grille", "ball"]
    assert {detections.label for detections in corrected.detect(pixels, threshold=0)} <= set(
        corrected.classes
    )


def test_teach_empty_scene_among_duplicates_is_not_skipped(trained_model):
    empty = scenes.make_sample(scenes.make_background((280, 168), 5), [], is_fully_annotated=True)
    model = trained_model("words", "crops").teach(
        Dataset([*read_dataset(scenes.make_crop_examples(1)).samples, empty])
    )
    assert len(model.examples) == 12
    assert "background" in model.segment(scenes.make_scene(3)[0]).classes


def test_incremental_trainer_reused_matches_fresh_training(method, trained_model):
    dataset, settings = (
        scenes.make_mask_dataset(),
        {"initial_words": 200} if method == "words" else {},
    )
    trainer = IncrementalTrainer(create_method(method, settings, 0))
    trainer.fit(Dataset(dataset.samples[:2]))
    pixels, _ = scenes.make_scene(54)
    reused, fresh = trainer.fit(dataset), trained_model(method, "masks")
    assert reused.name(pixels) == fresh.name(pixels)
    assert (reused.segment(pixels).labels == fresh.segment(pixels).labels).all()
