"""Validation sets for anomaly detection, made from training splits only, for choosing settings.

The anomalies are real, or synthesized by other code than that of training. Each set is a list of
pairs: a normal image, and a dictionary with an anomalous image for each anomaly type.
"""

from functools import cache

import cv2
import numpy as np
from common import DATA_DIRECTORY

import sightword


def read_rgb(path):
    """Read an image as RGB."""
    return cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)


def blur_image(image, sigma):
    """Return the float32 Gaussian blur of `image`."""
    return cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma)


def to_uint8(image):
    """Clip to [0, 255] and convert to uint8."""
    return image.clip(0, 255).astype(np.uint8)


@cache
def load_road_images():
    """Return each training image of the road cracks, with its crack mask."""
    directory = DATA_DIRECTORY / "cracks/train"
    masks = (cv2.imread(str(path), 0) for path in sorted((directory / "masks").iterdir()))
    images = map(read_rgb, sorted((directory / "images").iterdir()))
    return [(image, mask != np.median(mask)) for image, mask in zip(images, masks, strict=True)]


@cache
def load_steel_images():
    """Return each training image of the steel defects, with its annotations."""
    opened = (sample.open() for sample in sightword.read_dataset(DATA_DIRECTORY / "steel").samples)
    return [(image.read((0, 0, *image.size), image.size), boxes) for image, boxes in opened]


def apply_log_gain(pixels, log_gain, rng, fraction):
    """Multiply by exp(`log_gain`), randomly rotated and resized to `fraction` of the image side."""
    log_gain = np.rot90(log_gain, rng.integers(4))
    scale = min(fraction * np.sqrt(pixels[..., 0].size), min(pixels.shape[:2]) - 2) / max(
        log_gain.shape
    )
    size = np.maximum(np.multiply(log_gain.shape[::-1], scale).astype(int), 2)
    log_gain = cv2.resize(log_gain, size.tolist(), interpolation=cv2.INTER_AREA)
    y, x = rng.integers(np.subtract(pixels.shape[:2], log_gain.shape))
    result = pixels.astype(np.float32)
    result[y : y + size[1], x : x + size[0]] *= np.exp(log_gain)[..., None]
    return to_uint8(result)


def add_road_crack(pixels, rng):
    """Add the shading of a real road crack."""
    image, mask = load_road_images()[rng.integers(len(load_road_images()))]
    gray, left = np.log(image.mean(axis=2) + 5), rng.integers(380)
    log_gain = (gray - blur_image(gray, 8)) * blur_image(mask, 1)
    rows = np.flatnonzero(mask[:, left : left + 100].any(axis=1))
    crop = log_gain[rows[0] : rows[-1] + 1, left : left + 100].astype(np.float32)
    return apply_log_gain(pixels, crop * rng.uniform(1, 1.8), rng, rng.uniform(0.15, 0.35))


def add_steel_defect(pixels, rng):
    """Add the shading of a real steel defect."""
    classes = ("inclusion", "patches", "scratches")
    defects = [
        (image, a) for image, boxes in load_steel_images() for a in boxes if a.label in classes
    ]
    image, defect = defects[rng.integers(len(defects))]
    x0, y0, x1, y1 = defect.region.box
    gray = np.log(image[y0:y1, x0:x1].mean(axis=2) + 20)
    gray -= np.median(np.concatenate([gray[0], gray[-1], gray[:, 0], gray[:, -1]]))
    gray *= np.sqrt(np.outer(*map(np.hanning, gray.shape)))
    gray *= rng.uniform(0.4, 0.8) / np.abs(gray).max()
    return apply_log_gain(pixels, gray.astype(np.float32), rng, rng.uniform(0.06, 0.25))


def add_pit(pixels, rng):
    """Add a dent that is lit from one side."""
    y, x = np.mgrid[-2:2:40j, -2:2:40j]
    depth = np.exp(-((x**2 + (y * rng.uniform(1, 1.6)) ** 2) ** 2))
    log_gain = -rng.uniform(0.4, 0.9) * depth + 2 * np.gradient(depth)[0]
    return apply_log_gain(pixels, log_gain.astype(np.float32), rng, rng.uniform(0.035, 0.07))


def add_chip(pixels, rng):
    """Add a rough, dark chip at an edge."""
    rotation_count = rng.integers(4)
    pixels = np.rot90(pixels, rotation_count)
    (y, x), side = np.indices(pixels.shape[:2]), np.sqrt(pixels[..., 0].size)
    half_width, depth = side * rng.uniform(0.03, 0.1), side * rng.uniform(0.04, 0.08)
    edge_noise, texture_noise = (blur_image(rng.normal(size=x.shape), sigma) for sigma in (3, 1))
    mask = np.hypot((x - rng.uniform(0, x.max())) / half_width, y / depth) + 2 * edge_noise < 1
    mask, chip_values = (
        blur_image(mask, 0.8),
        np.median(pixels) * rng.uniform(0.3, 0.6) * (1 + texture_noise),
    )
    chipped = pixels + mask[..., None] * (chip_values[..., None] - pixels)
    return np.ascontiguousarray(np.rot90(to_uint8(chipped), -rotation_count))


def add_uneven_band(pixels, rng):
    """Add a band with a different texture contrast and brightness."""
    (y, x), side = np.indices(pixels.shape[:2]), np.sqrt(pixels[..., 0].size)
    angle, (center_y, center_x) = rng.uniform(0, np.pi), rng.uniform(0.2, 0.8, 2) * x.shape
    offset = (x - center_x) * np.cos(angle) + (y - center_y) * np.sin(angle)
    band = blur_image(np.abs(offset) < side * rng.uniform(0.04, 0.12), 3)[..., None]
    smooth = blur_image(pixels, 3)
    other = (smooth + (pixels - smooth) * rng.choice([0.4, 1.8])) * rng.choice([0.8, 1.2])
    return to_uint8(pixels + band * (other - pixels))


def add_foreign_texture(pixels, rng):
    """Blend in a blob of another image."""
    paths = sorted((DATA_DIRECTORY / "msrc21/train/images").iterdir())
    other = cv2.resize(read_rgb(paths[rng.integers(len(paths))]), pixels.shape[1::-1])
    if np.ptp(pixels, axis=2).max() == 0:
        other = other.mean(axis=2, keepdims=True)
    noise = blur_image(rng.normal(size=pixels.shape[:2]), np.sqrt(pixels[..., 0].size) / 16)
    noise *= np.outer(*map(np.hanning, noise.shape)) ** 0.3
    mask = blur_image(noise > np.quantile(noise, 1 - rng.uniform(0.005, 0.02)), 1)[..., None]
    return to_uint8(pixels + 0.6 * mask * (other * pixels.mean() / other.mean() - pixels))


def add_misplaced_patch(pixels, rng):
    """Paste a rotated square from another position in the same image."""
    side = int(np.sqrt(pixels[..., 0].size) * rng.uniform(0.1, 0.18))
    max_offsets = np.subtract(pixels.shape[:2], side)
    (y, x), (v, u) = (rng.uniform(0.2, 0.8, (2, 2)) * max_offsets).astype(int)
    result = pixels.copy()
    result[y : y + side, x : x + side] = np.rot90(pixels[v : v + side, u : u + side])
    return result


def add_anomalies(images, anomaly_types):
    """Pair each image with the result of each function in `anomaly_types`."""
    rng = np.random.default_rng(0)
    return [(image, {add.__name__: add(image, rng) for add in anomaly_types}) for image in images]


def make_tile_set():
    """Return magnetic tiles with synthetic anomalies."""
    images = map(read_rgb, sorted((DATA_DIRECTORY / "tiles/train/good").iterdir()))
    return add_anomalies(
        images,
        (add_road_crack, add_steel_defect, add_pit, add_chip, add_uneven_band, add_foreign_texture),
    )


def make_cup_set():
    """Return cups with synthetic anomalies."""
    images = map(read_rgb, sorted((DATA_DIRECTORY / "eth80/train/cup").rglob("*-090-*")))
    return add_anomalies(
        list(images)[::3][:24], (add_road_crack, add_foreign_texture, add_misplaced_patch)
    )


def make_road_set():
    """Return pairs of a square without a crack and a square with a real crack."""
    pairs = []
    for image, mask in load_road_images():
        squares = [
            np.s_[y : y + 80, x : x + 80] for y in range(0, 241, 80) for x in range(0, 401, 80)
        ]
        normal = [image[square] for square in squares if not mask[square].any()]
        cracked = [image[square] for square in squares if mask[square].sum() > 30]
        pairs += [(a, {"crack": b}) for a, b in zip(normal[::2], cracked[:5], strict=False)]
    return pairs


def make_steel_set():
    """Return pairs of a square outside all boxes and a square on a real defect of one image."""
    pairs = []
    for image, boxes in load_steel_images():
        mask = np.zeros(image.shape[:2], bool)
        for x0, y0, x1, y1 in (a.region.box for a in boxes):
            mask[y0:y1, x0:x1] = True
        squares = [
            np.s_[y : y + 72, x : x + 72] for y in range(0, 129, 16) for x in range(0, 129, 16)
        ]
        squares.sort(key=lambda square: mask[square].mean())
        if not mask[squares[0]].any():
            pairs.append((image[squares[0]], {"defect": image[squares[-1]]}))
    return pairs


def draw_board(layout, shot, anomaly=None):
    """Draw a circuit board, with a small random shift, rotation and gain for each `shot`."""
    layout_rng, rng = np.random.default_rng(layout), np.random.default_rng([layout, shot])
    image, substrate, copper = np.empty((720, 960, 3), np.uint8), (20, 80, 50), (70, 160, 90)
    image[:], tracks, components = substrate, [], []
    for y in range(40, 700, 36):
        x, bend, end = np.sort(layout_rng.integers(30, 930, 3)) + np.array([-20, 0, 20])
        cv2.polylines(
            image,
            [np.array([(x, y), (bend, y), (bend + 12, y + 12), (end, y + 12)])],
            False,
            copper,
            8,
        )
        tracks.append((int(x + bend) // 2, y))
        for center in ((int(x), y), (int(end), y + 12)):
            cv2.circle(image, center, 9, (200, 190, 150), 7)
    for x, y in layout_rng.integers((60, 60), (880, 660), (14, 2)).tolist():
        components.append((x, y, [(30, 30, 30), (170, 130, 80)][layout_rng.integers(2)]))
    (x, y), missing_index = tracks[rng.integers(len(tracks))], rng.integers(len(components))
    for index, (u, v, color) in enumerate(components):
        u, v = rng.integers((u - 2, v - 2), (u + 3, v + 3)).tolist()
        cv2.rectangle(image, (u - 8, v), (u + 48, v + 22), (190, 190, 195), -1)
        if anomaly == "missing" and index == missing_index:
            cv2.rectangle(image, (u + 6, v), (u + 34, v + 22), substrate, -1)
        else:
            cv2.rectangle(image, (u + 4, v), (u + 36, v + 22), color, -1)
    if anomaly == "open":
        cv2.line(image, (x - 3, y - 7), (x + 3, y + 7), substrate, 9)
    elif anomaly == "short":
        cv2.line(image, (x, y), (x + 6, y + 36), copper, 6)
    elif anomaly == "spur":
        cv2.circle(image, (x, y + 7), 7, copper, -1)
    warp = cv2.getRotationMatrix2D((480, 360), rng.normal(0, 1), 1)
    warp[:, 2] += rng.normal(0, 6, 2)
    image = cv2.warpAffine(image, warp, (960, 720), borderMode=cv2.BORDER_REPLICATE)
    image = cv2.resize(image, (480, 360), interpolation=cv2.INTER_AREA) * rng.uniform(0.85, 1.15)
    return to_uint8(image + rng.normal(0, 3, image.shape))


def make_board_set(layouts=(0,) * 24):
    """Return drawn circuit boards, by default all with the same layout."""
    anomaly_types = ("open", "short", "spur", "missing")
    return [
        (
            draw_board(layout, shot),
            {
                anomaly_type: draw_board(layout, shot, anomaly_type)
                for anomaly_type in anomaly_types
            },
        )
        for shot, layout in enumerate(layouts)
    ]


def make_varied_board_set():
    """Return drawn circuit boards, each with its own layout."""
    return make_board_set(range(24))


DATASET_FACTORIES = {
    "tiles": make_tile_set,
    "cups": make_cup_set,
    "road_pieces": make_road_set,
    "steel_pieces": make_steel_set,
    "boards": make_board_set,
    "varied_boards": make_varied_board_set,
}
