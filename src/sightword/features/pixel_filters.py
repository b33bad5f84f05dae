"""A per-pixel filter bank, normalized by local contrast, and photometric augmentation."""

import math

import cv2
import numpy as np

FILTER_COUNT = 22  # responses per pixel
FILTER_RADIUS = 34  # pixels: the largest receptive-field radius in the bank
GAUSSIAN_SIGMAS = (1, 2, 4)  # pixels: the scales of the derivative filters
ENVELOPE_SIZES = (7, 17, 41)  # pixels: kernel sides of the local minimum and maximum
CHROMA_BLUR_SIZES = (3, 13)  # pixels: kernel sides of the box filters on Cr and Cb
CONTRAST_FLOOR = 0.05  # fraction of the luma span: lower local contrast is mostly noise
MIN_LUMA_SPAN = 0.02  # added to the luma span, so that a flat image does not divide by zero
_CHROMA_JITTER_STD = 0.02  # for chroma in [0, 1]

type LumaRange = tuple[float, float]  # an image's black level, and the span to its white level


def compute_pixel_features(pixels: np.ndarray) -> np.ndarray:
    """Apply the filter bank to a whole image.

    Args:
        pixels: RGB uint8 of shape (height, width, 3).

    Returns:
        float32 responses of shape (height * width, FILTER_COUNT).
    """
    return compute_filter_responses(pixels, compute_luma_range(pixels)).reshape(FILTER_COUNT, -1).T


def compute_luma_range(pixels: np.ndarray) -> LumaRange:
    """Estimate the black level and luma span of an image from every fourth row and column.

    Args:
        pixels: RGB uint8 of shape (height, width, 3).

    Returns:
        The 1st percentile of luma in [0, 1], and its distance to the 99th plus `MIN_LUMA_SPAN`.
    """
    subsampled = cv2.cvtColor(np.ascontiguousarray(pixels[::4, ::4]), cv2.COLOR_RGB2YCrCb)
    return _compute_percentile_range(subsampled[..., 0].astype(np.float32) / 255)


def compute_filter_responses(pixels: np.ndarray, luma_range: LumaRange) -> np.ndarray:
    """Apply the filter bank to an image or a crop of one.

    Args:
        pixels: RGB uint8 of shape (height, width, 3).
        luma_range: `compute_luma_range` of the whole image, so that all crops agree.

    Returns:
        float32 responses of shape (FILTER_COUNT, height, width).
    """
    ycrcb = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb).astype(np.float32) / 255
    luma, *chroma = cv2.split(ycrcb)
    black_level, span = luma_range
    smooth = cv2.GaussianBlur(luma, (0, 0), GAUSSIAN_SIGMAS[0])
    responses, gains = [(smooth - black_level) / span], []
    for side in ENVELOPE_SIZES:
        kernel, blur_size = np.ones((side, side), np.uint8), (side // 2 | 1,) * 2
        high, low = (cv2.blur(op(smooth, kernel), blur_size) for op in (cv2.dilate, cv2.erode))
        contrast = np.maximum(high - low, 0)
        gains.append(1 / (contrast + CONTRAST_FLOOR * span))
        responses += [np.sqrt(contrast / span), (smooth - low) * gains[-1]]
    gain, blurred = gains[1], smooth
    for sigma in GAUSSIAN_SIGMAS:
        if sigma > GAUSSIAN_SIGMAS[0]:
            blurred = cv2.GaussianBlur(blurred, (0, 0), sigma * math.sqrt(3) / 2)
        responses += [derivative * gain for derivative in _compute_derivatives(blurred, sigma)]
    responses += [(luma - smooth) * gain, (blurred - smooth) * gain]
    responses += [cv2.blur(plane, (side, side)) for plane in chroma for side in CHROMA_BLUR_SIZES]
    return np.stack(responses)


def _compute_percentile_range(luma: np.ndarray) -> LumaRange:
    black_level, white_level = np.percentile(luma, [1, 99]).tolist()
    return black_level, white_level - black_level + MIN_LUMA_SPAN


def _compute_derivatives(blurred: np.ndarray, sigma: float) -> list[np.ndarray]:
    """Return the scale-normalized gradient magnitude and the two Hessian eigenvalues."""
    x, y = (cv2.Sobel(blurred, -1, *order, ksize=1, scale=sigma / 2) for order in ((1, 0), (0, 1)))
    xx, yy = (cv2.Sobel(blurred, -1, *o, ksize=1, scale=sigma**2 / 2) for o in ((2, 0), (0, 2)))
    xy = cv2.Sobel(blurred, -1, 1, 1, ksize=3, scale=sigma**2 / 4)
    mean, radius = xx + yy, np.sqrt((xx - yy) ** 2 + xy**2)
    return [np.sqrt(x * x + y * y), mean + radius, mean - radius]


def jitter_chroma(responses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add a random color cast to each row, so that a classifier cannot identify images by theirs.

    Args:
        responses: Shape (N, channel groups * FILTER_COUNT).
        rng: The source of the offsets.

    Returns:
        A float32 copy of `responses` with shifted chroma responses.
    """
    groups = responses.astype(np.float32).reshape(len(responses), -1, FILTER_COUNT)
    offsets = _CHROMA_JITTER_STD * rng.standard_normal((*groups.shape[:2], 2), np.float32)
    groups[..., -2 * len(CHROMA_BLUR_SIZES) :] += offsets.repeat(len(CHROMA_BLUR_SIZES), axis=2)
    return groups.reshape(responses.shape)


def augment_photometry(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomize the blur, gamma, exposure, white balance, shading and noise of an image.

    Args:
        pixels: RGB uint8 of shape (height, width, 3).
        rng: The source of the augmentation parameters.

    Returns:
        The augmented copy, of the same shape and dtype.
    """
    values = cv2.GaussianBlur(pixels.astype(np.float32) / 255, (0, 0), rng.uniform(0.2, 1.2))
    black_level, span = _compute_percentile_range(values[::4, ::4])
    gamma, gain = np.exp(rng.uniform([-0.3, -0.5], [0.3, 0.5])).tolist()
    values = cv2.pow(np.maximum(values - black_level, 0) / span, gamma) * (span * gain)
    values *= np.exp(rng.normal(0, 0.04, 3)).astype(np.float32)
    values += max(black_level + rng.uniform(-0.15, 0.15) * span, 0)
    shading = np.exp(rng.normal(0, 0.25, (4, 4))).astype(np.float32)
    values *= cv2.resize(shading, pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC)[..., None]
    noise = rng.standard_normal((*pixels.shape[:2], 1), np.float32)
    values += noise * (rng.uniform(0, 0.02) * span)
    return (values * 255 + 0.5).clip(0, 255).astype(np.uint8)
