"""Evaluation of the task `detect`, against pycocotools where it has the same metric."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from evaluation.synthetic_data import (
    StubModel,
    make_crop,
    make_detection,
    make_patch,
    make_sample,
    train_color_model,
)
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sightword import Detection, evaluate, read_dataset
from sightword.datasets import Annotation, Dataset
from sightword.images.geometry import Region

LEFT, RIGHT = Region((0, 0, 64, 64)), Region((64, 0, 128, 64))


def evaluate_detections(model, scenes, is_fully_annotated=True, **options):
    """Evaluate (annotations, detections) pairs. The pixel value of an image is its index."""
    samples = [
        make_sample(
            np.full((200, 200, 3), index, np.uint8),
            annotations,
            is_fully_annotated=is_fully_annotated,
        )
        for index, (annotations, _) in enumerate(scenes)
    ]
    stub = StubModel(
        model,
        detect=lambda image, threshold: scenes[image.pixels()[0, 0, 0]][1],
        detection_threshold=0.5,
    )
    return evaluate(stub, Dataset(samples), "detect", **options).to_dict()


def make_red_detection(box, confidence):
    return make_detection(box, "red", confidence)


def make_ellipse(box):
    y, x = np.ogrid[-1 : 1 : (box[3] - box[1]) * 1j, -1 : 1 : (box[2] - box[0]) * 1j]
    return Region(box, bitmap=x**2 + y**2 < 1.05)


def make_mask_detection(region, label, confidence):
    return Detection(region.box, label, None, confidence, region.mask())


def encode_rle(region, size):
    x0, y0, x1, y1 = region.box
    full_mask = np.zeros(size[::-1], np.uint8, order="F")
    full_mask[y0:y1, x0:x1] = region.mask()
    return coco_mask.encode(full_mask)


def compute_coco_precisions(coco, results, iou_type):
    """Return (IoU thresholds, recalls, classes) precisions; NaN for a class without objects."""
    evaluator = COCOeval(coco, results, iou_type)
    evaluator.params.maxDets, evaluator.params.areaRng = [500], [[0, np.inf]]
    evaluator.evaluate()
    evaluator.accumulate()
    precisions = evaluator.eval["precision"][..., 0, 0]
    return np.where(precisions < 0, np.nan, precisions)


def make_random_scene(rng, classes):
    def draw_box():
        corner = rng.integers(5, 120, 2)
        return np.append(corner, corner + rng.integers(20, 70, 2))

    def make_ellipse_detection(corners, label, confidence):
        return make_mask_detection(
            make_ellipse(tuple(corners.tolist())), label, round(confidence, 2)
        )

    annotations = [
        Annotation(
            str(rng.choice(classes[:2])),
            make_ellipse(tuple(draw_box().tolist())),
            is_crowd=is_crowd,
        )
        for is_crowd in (rng.random(rng.integers(0, 7)) < 0.2).tolist()
    ]
    detections = [
        make_ellipse_detection(a.region.box + rng.integers(-5, 6, 4), a.label, rng.uniform(0.3, 1))
        for a in annotations
        for _ in range(rng.integers(0, 3))
    ]
    false_positive_labels = rng.choice(classes, rng.choice([3, 1700], p=[0.95, 0.05])).tolist()
    return annotations, detections + [
        make_ellipse_detection(draw_box(), c, rng.uniform(0, 0.7)) for c in false_positive_labels
    ]


def build_coco(scenes, classes, is_prediction):
    records = []
    for image, scene in enumerate(scenes):
        for item in scene[is_prediction]:
            x0, y0, x1, y1 = item.box if is_prediction else item.region.box
            records.append(
                {
                    "id": len(records) + 1,
                    "image_id": image,
                    "category_id": classes.index(item.label),
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "segmentation": encode_rle(item.region, (200, 200)),
                    "area": (x1 - x0) * (y1 - y0),
                    **({"score": item.confidence} if is_prediction else {"iscrowd": item.is_crowd}),
                }
            )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image, "width": 200, "height": 200} for image in range(len(scenes))],
        "categories": [{"id": index} for index in range(len(classes))],
        "annotations": records,
    }
    coco.createIndex()
    return coco


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_ap_random_scenes_matches_pycocotools_without_output(model, seed, capsys):
    rng = np.random.default_rng(seed)
    scenes = [make_random_scene(rng, model.classes) for _ in range(25)]
    result = evaluate_detections(model, scenes)
    assert capsys.readouterr().out == ""
    coco_pair = [build_coco(scenes, model.classes, is_prediction) for is_prediction in (0, 1)]
    for iou_type, key in ("segm", "mask_ap"), ("bbox", "ap"):
        expected = compute_coco_precisions(*coco_pair, iou_type)
        assert 0.05 < result[key] < 0.9
        assert result[key] == pytest.approx(np.nanmean(expected))
        assert result[f"{key}50"] == pytest.approx(np.nanmean(expected[0]))
        assert result["classes"]["green"][key] == pytest.approx(expected[..., 1].mean())
        assert result["classes"]["red"][key] is None
    assert result["ap75"] == pytest.approx(np.nanmean(expected[5]))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "images"), [("nuclei", 2), ("pedestrians", 20)])
def test_ap_real_masks_matches_pycocotools(model, shared_data, name, images):
    directory, rng = shared_data / name / "train", np.random.default_rng(0)
    coco, data = COCO(directory / "annotations.json"), read_dataset(directory)
    ((category, label),) = [(c["id"], c["name"]) for c in coco.cats.values()]
    ids = {entry["file_name"]: index for index, entry in coco.imgs.items()}
    data = replace(data, samples=data.samples[:images])
    detections, records = {}, []
    for scene in data.samples:
        image, annotations = scene.open()
        detections[image.path] = []
        for annotation in annotations * 2:
            shift = rng.normal(0, 0.06, 2) * annotation.region.size
            corner = (annotation.region.box[:2] + shift).round().astype(int).tolist()
            region = Region.from_mask(annotation.region.mask(), corner).clip(image.size)
            detections[image.path].append(make_mask_detection(region, label, score := rng.random()))
            record = {"image_id": ids[Path(scene.image).name], "category_id": category}
            records.append(
                record | {"score": score, "segmentation": encode_rle(region, image.size)}
            )
    stub = StubModel(model, classes=[label], detect=lambda p, threshold: detections[p.path])
    result = evaluate(stub, data, "detect").to_dict()
    coco.imgs = {index: coco.imgs[index] for index in {r["image_id"] for r in records}}
    for iou_type, key in ("bbox", "ap"), ("segm", "mask_ap"):
        expected = compute_coco_precisions(coco, coco.loadRes([dict(r) for r in records]), iou_type)
        assert result[key] == pytest.approx(expected.mean())


def test_mask_ap_box_only_objects_are_ignored(model):
    disc = make_ellipse(LEFT.box)
    boxes = [Annotation("red", RIGHT)], [make_mask_detection(make_ellipse(RIGHT.box), "red", 0.9)]
    assert evaluate_detections(model, [boxes])["mask_ap"] is None
    mixed = [Annotation("red", disc), *boxes[0]], [make_mask_detection(disc, "red", 0.8), *boxes[1]]
    assert evaluate_detections(model, [boxes, mixed])["mask_ap"] == 1


def test_count_error_opposite_errors_do_not_cancel(model):
    two = [Annotation("red", LEFT), Annotation("red", RIGHT)]
    too_few = (
        two,
        [
            make_red_detection(LEFT.box, 0.9),
            make_red_detection(RIGHT.box, 0.4),
            make_detection(RIGHT.box, "blue", 0.9),
        ],
    )
    too_many = two, [make_red_detection(LEFT.box, 0.9)] * 3
    result = evaluate_detections(model, [too_few, too_many])
    assert result["count_error"] == 3 / 4
    assert {name: (c["found"], c["count_error"]) for name, c in result["classes"].items()} == {
        "blue": (1, None),
        "green": (0, None),
        "red": (4, 2 / 4),
    }
    assert evaluate_detections(model, [too_few], threshold=0.3, classes=["red"])["count_error"] == 0
    assert (
        evaluate_detections(model, [(two, [make_red_detection(LEFT.box, 0.9)] * 602)])[
            "count_error"
        ]
        == 300
    )


@pytest.mark.parametrize(("is_fully_annotated", "error"), [(True, 1), (False, 0)])
def test_count_error_crowds_and_unannotated_areas_are_ignored(model, is_fully_annotated, error):
    annotations = [Annotation("red", LEFT), Annotation("red", RIGHT, is_crowd=True)]
    boxes = [LEFT.box, (70, 0, 90, 20), (100, 0, 120, 20), (0, 100, 50, 150)]
    result = evaluate_detections(
        model, [(annotations, [make_red_detection(box, 0.9) for box in boxes])], is_fully_annotated
    )
    assert result["count_error"] == error


@pytest.mark.parametrize(("is_fully_annotated", "precision"), [(True, 1 / 4), (False, 1 / 3)])
def test_precision_unannotated_detection_is_ignored_only_if_partially_annotated(
    model, is_fully_annotated, precision
):
    annotations = [Annotation("red", LEFT), Annotation("blue", RIGHT)]
    boxes = [(100, 100, 160, 160), RIGHT.box, LEFT.box, LEFT.box]
    result = evaluate_detections(
        model, [(annotations, [make_red_detection(box, 0.9) for box in boxes])], is_fully_annotated
    )
    assert (result["precision"], result["recall"]) == (pytest.approx(precision), 0.5)


def test_evaluate_detect_semantic_mask_gives_one_object_per_component(model):
    mask = np.zeros((200, 200), bool)
    mask[10:40, 20:60] = mask[100:150, 110:130] = mask[180:185, 180:185] = True
    annotations = [
        Annotation("red", Region.from_mask(mask), is_semantic_mask=True),
        Annotation("green", Region((0, 50, 50, 90)), is_semantic_mask=True),
        Annotation("pink", Region((150, 0, 200, 50)), is_semantic_mask=True),
    ]
    detections = [
        make_red_detection((20, 10, 60, 40), 0.9),
        make_red_detection((110, 100, 130, 150), 0.4),
    ]
    result = evaluate_detections(model, [(annotations, detections)], classes=["red"])
    assert (result["objects"], result["ap"], result["recall"]) == (2, 1, 0.5)
    assert (list(result["classes"]), result["untaught"]) == (["red"], {"pink": 1})
    assert evaluate_detections(model, [(annotations, detections)], threshold=0.3)["recall"] == 2 / 3


def test_evaluate_detect_over_500_objects_reaches_full_recall(model):
    boxes = [(x, y, x + 5, y + 5) for x in range(0, 180, 7) for y in range(0, 180, 7)]
    scene = (
        [Annotation("red", Region(box)) for box in boxes],
        [make_red_detection(box, 0.9) for box in boxes],
    )
    assert evaluate_detections(model, [scene])["equal_error"] == 1


def test_evaluate_detect_no_detections_scores_zero(model):
    result = evaluate_detections(model, [([Annotation("red", LEFT)], [])], is_fully_annotated=False)
    assert (result["ap"], result["equal_error"], result["precision"]) == (0, 0, None)


def test_evaluate_detect_real_model_has_high_ap50():
    model = train_color_model(green="background")
    pixels, box = make_patch("green", 7, (160, 128)), (48, 32, 80, 64)
    pixels[32:64, 48:80] = make_crop("red", 8).image
    scene = make_sample(pixels, [Annotation("red", Region(box))], is_fully_annotated=True)
    assert evaluate(model, Dataset([scene]), "detect").to_dict()["ap50"] > 0.4


def make_centered_detection(x, y, confidence):
    return make_red_detection((x - 4, y - 4, x + 4, y + 4), confidence)


def test_evaluate_f1_boxes_match_within_half_of_at_least_the_median_size():
    boxes = [(0, 0, 40, 40), (60, 0, 100, 40), (138, 18, 142, 22), (0, 100, 100, 200)]
    detections = [
        make_centered_detection(39, 20, 0.9),  # 19 px from the center of a 40 px box
        make_centered_detection(20, 20, 0.8),  # a duplicate
        make_centered_detection(80, 41, 0.8),  # 21 px: out of range
        make_centered_detection(155, 20, 0.7),  # the 4 px box has the median size, 40 px
        make_centered_detection(95, 150, 0.6),  # 45 px from the center of a 100 px box
        make_centered_detection(80, 20, 0.4),  # below the threshold
    ]
    annotations = [Annotation("red", Region(box)) for box in boxes]
    result = evaluate_detections(train_color_model(), [(annotations, detections)])
    assert result["f1"] == result["classes"]["red"]["f1"] == pytest.approx(2 * 3 / (5 + 4))
    assert (result["count_error"], result["recall"]) == (1 / 4, 0)


def test_evaluate_points_match_within_half_the_median_spacing_and_have_no_ap():
    points = [Annotation("red", Region.from_point((x, 50))) for x in (20, 50, 80, 180)]
    detections = [make_centered_detection(x, y, 0.9) for x, y in ((20, 64), (50, 67), (180, 50))]
    scenes = [(points, detections), (points[:1], [make_centered_detection(22, 50, 0.9)])]
    result = evaluate_detections(train_color_model(), scenes)
    assert (result["recall"], result["precision"], result["count_error"]) == (3 / 5, 3 / 4, 1 / 5)
    assert result["f1"] == pytest.approx(2 * 3 / (4 + 5))
    assert result["ap"] is result["mask_ap"] is None
