"""A model's predictions on images outside its training data, as plain values.

In `storage/fixtures`, `NAME.json` holds what the release that saved `NAME.sightword` predicted, and
`NAME-float32.json` what it predicted with the backbone in float32.
"""

import scenes

PIXEL_STRIDE = 6  # of the recorded segmentation


def iter_scenes():
    return (scenes.make_scene(seed, ["disc", "cross"], (170, 84)) for seed in (101, 102))


def record_classifications(model):
    results = []
    for pixels, objects in iter_scenes():
        regions = [{"box": box} for _, box, _ in objects] + [{"mask": m} for _, _, m in objects]
        for region in [*regions, {"box": (40, 10, 130, 70)}, {}]:
            results.append(model.name(pixels, **region, threshold=0))
    return {
        "names": [answer.label for answer in results],
        "similarities": [round(answer.similarity, 4) for answer in results],
        "confidences": [round(answer.confidence, 4) for answer in results],
    }


def record_predictions(model):
    recorded = record_classifications(model) | {"pixels": [], "objects": []}
    for pixels, _ in iter_scenes():
        result = model.segment(pixels)
        indices = result.labels[::PIXEL_STRIDE, ::PIXEL_STRIDE].ravel()
        recorded["pixels"].append("".join(result.classes[index][0] for index in indices))
        recorded["objects"].append(sorted([d.label, list(d.box)] for d in model.detect(pixels)))
    return recorded


def record_detections(model):
    """Return the box and the confidence of each detection."""
    return [[*d.box, round(d.confidence, 4)] for p, _ in iter_scenes() for d in model.detect(p)]


def record_inspections(model):
    """Return the score and the threshold for a crop of each shape."""
    results = (model.inspect(scenes.make_crop(shape, 101)) for shape in scenes.SHAPES)
    return [[round(result.score, 4), round(result.threshold, 4)] for result in results]
