"""SAM masks from a click or a box: accuracy, and fidelity and speed against `transformers`.

python benchmarks/selection.py [accuracy fidelity speed]
"""

import cv2
import numpy as np
from common import DATA_DIRECTORY, format_speedup, print_table, run_benchmarks, time_interleaved

import sightword
from sightword.images import Picture
from sightword.images.geometry import compute_iou
from sightword.runtime.parallel import get_thread_count
from sightword.sam import INPUT_SIZE
from sightword.sam.predictor import SamPredictor, get_shared_sam, predict_box_masks
from sightword.sam.prompts import Prompt

MAX_OBJECTS_PER_IMAGE = 15


def iter_test_images(name):
    """Yield each test image with a random subset of its regions."""
    for sample in sightword.read_dataset(DATA_DIRECTORY / name / "test").samples:
        image, annotations = sample.open()
        indices = np.random.default_rng(0).permutation(len(annotations))[:MAX_OBJECTS_PER_IMAGE]
        yield image, [annotations[index].region for index in indices]


def find_innermost_point(mask):
    """Return the (x, y) of the mask pixel that is farthest from the boundary."""
    distances = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
    return divmod(int(distances.argmax()), mask.shape[1])[::-1]


def compute_mask_iou(a, b):
    """Return the IoU of two boolean masks of the same shape."""
    return compute_iou(*map(np.count_nonzero, (a & b, a, b)))


def benchmark_accuracy():
    """Measure the mean IoU of the masks from one click and from the true box."""
    rows = []
    for name, targets in (("pedestrians", (0.75, 0.85, "")), ("nuclei", ("", "", ""))):
        scores = []
        for image, regions in iter_test_images(name):
            window = (0, 0, *image.size)
            box_masks = predict_box_masks(image, [region.box for region in regions])
            for region, (box_mask, _) in zip(regions, box_masks, strict=True):
                true_mask = region.rasterize(window)
                ious = [
                    compute_mask_iou(m, true_mask)
                    for m in sightword.select(image.path, [find_innermost_point(true_mask)])
                ]
                scores.append(
                    (ious[0], max(ious), compute_mask_iou(box_mask.rasterize(window), true_mask))
                )
        titles = ("one click, first outline", "one click, best of three", "true box")
        for title, score, target in zip(titles, np.mean(scores, axis=0), targets, strict=True):
            rows.append((f"{name}: {title}", f"{score:.3f}", target))
    print_table("Mean IoU", rows)


def benchmark_fidelity():
    """Measure the IoU of the masks with those of `transformers`, at each precision."""
    from sam_peer import ReferenceSam

    peer, window = ReferenceSam(), (0, 0, INPUT_SIZE, INPUT_SIZE)
    networks = {precision: SamPredictor(precision) for precision in ("float32", "int8")}
    agreement = {precision: [] for precision in networks}
    for image, regions in list(iter_test_images("pedestrians"))[:10]:
        square = Picture(image.read((0, 0, *image.size), (INPUT_SIZE, INPUT_SIZE)))
        true_mask = regions[0].rasterize((0, 0, *image.size)).view(np.uint8)
        point = find_innermost_point(cv2.resize(true_mask, (INPUT_SIZE, INPUT_SIZE)) > 0)
        expected = peer.decode(peer.encode(square.pixels()), [point])[0].numpy()
        for precision, sam in networks.items():
            logits, _ = sam.decode(sam.encode(square, window), window, Prompt(np.array([point])))
            agreement[precision] += map(
                compute_mask_iou, logits[1:] > 0, expected > 0, strict=False
            )
    rows = [(precision, f"{np.mean(scores):.4f}", "") for precision, scores in agreement.items()]
    print_table("IoU of the network's masks with those of transformers", rows)


def benchmark_speed():
    """Time the first click and each further click against `transformers`."""
    import torch
    from sam_peer import ReferenceSam

    torch.set_num_threads(get_thread_count())
    image, regions = next(iter_test_images("pedestrians"))
    relative_point = np.divide(
        find_innermost_point(regions[0].rasterize((0, 0, *image.size))), image.size
    )
    peer, rows = ReferenceSam(), []
    for size in (image.size, (4000, 3000)):
        pixels, point = cv2.resize(image.pixels(), size), (relative_point * size).astype(int)
        first, further = time_clicks(peer, pixels, point)
        rows.append((f"{size[0]}×{size[1]}: first click", first, "2×"))
        rows.append((f"{size[0]}×{size[1]}: each further click", further, "2×"))
    print_table(f"Against transformers at {INPUT_SIZE} pixels, on {get_thread_count()} cores", rows)


def time_clicks(peer, pixels, point):
    """Return the formatted speedups of the first click and of a further click."""
    size, encoding = pixels.shape[1::-1], peer.encode(pixels)

    def select_uncached():
        get_shared_sam().clear_cache()
        sightword.select(pixels, [point])

    first = {"peer": lambda: peer.select(peer.encode(pixels), point, size), "ours": select_uncached}
    further = {
        "peer": lambda: peer.select(encoding, point, size),
        "ours": lambda: sightword.select(pixels, [point]),
    }
    times = (
        time_interleaved(first, 5, pause_seconds=0.1),
        time_interleaved(further, 7, pause_seconds=0.1, calls_per_round=3),
    )
    return [format_speedup(seconds["peer"], seconds["ours"]) for seconds in times]


if __name__ == "__main__":
    run_benchmarks([benchmark_accuracy, benchmark_fidelity, benchmark_speed])
