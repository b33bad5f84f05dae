"""SAM inference: one cached embedding per image window, then one decoder pass per prompt.

Small objects are encoded in zoomed windows. These lie on a fixed grid at each zoom level, so that
nearby objects reuse an embedding, and the window of one object depends on no other object.
"""

import math
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from cachetools import LRUCache

from sightword.images import Picture
from sightword.images.geometry import Box, Region, Size, expand_box, get_box_size, intersect_boxes
from sightword.runtime.onnx_session import OnnxNetwork
from sightword.runtime.parallel import ForkSafeLock
from sightword.runtime.pretrained_weights import (
    MissingWeightsError,
    PretrainedWeights,
    find_weights,
)
from sightword.runtime.progress import logger
from sightword.sam import EMBEDDING_SHAPES, GRID_SIZE, INPUT_SIZE, LOGITS_PER_TOKEN, compute_z_order
from sightword.sam.masks import MaskCandidate, make_filled_region, rank_masks
from sightword.sam.prompts import Prompt, is_inside_box

SAM_WEIGHTS = PretrainedWeights(
    "facebook/sam2.1-hiera-tiny",
    "de431c4043854a71d8101e17995dfe596bf101a5",
    "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
    155_908_064,
)
FIRST_RETRY_DELAY_SECONDS = 30.0  # after a failed download; doubles with each further failure
_GRAPH_VERSION = 2  # raise when either graph changes, so that cached graphs are rebuilt
_MAX_CACHED_EMBEDDINGS = 8  # of 6 MB each
_DECODE_MARGIN_FRACTION = 0.25  # of a box prompt's size: how far the mask may extend beyond it
_WINDOW_OVERLAP_FRACTION = 0.25  # between adjacent windows of one zoom level
_MIN_WINDOW_PIXELS = INPUT_SIZE // 4  # further upscaling adds only blur
_CONTEXT_MARGIN_FRACTION = 0.15  # of an object's size, included in its window on each side
# Size to which `predict_box_masks` zooms a box, in input pixels. Doubling it gains 0.03 IoU, for
# several times the encoder passes.
_MIN_BOX_INPUT_PIXELS = 16

type Embedding = dict[str, np.ndarray]  # keyed as EMBEDDING_SHAPES


class SamPredictor:
    """SAM's encoder and decoder, with an LRU cache of embeddings. Thread-safe.

    Args:
        precision: "int8" or "float32".

    Raises:
        MissingWeightsError: If the graphs are not cached and the weights are unavailable.
    """

    def __init__(self, precision: str = "int8") -> None:
        def build_graph(is_encoder: bool) -> bytes:
            from safetensors.numpy import load_file

            weights = load_file(find_weights(SAM_WEIGHTS))
            from sightword.sam.graphs import build_decoder, build_encoder

            build = build_encoder if is_encoder else build_decoder
            return build(weights, quantize=precision == "int8")

        name = f"{SAM_WEIGHTS.cache_prefix}-{precision}-v{_GRAPH_VERSION}"
        self._encoder = OnnxNetwork(f"{name}-encoder", lambda: build_graph(is_encoder=True))
        self._decoder = OnnxNetwork(f"{name}-decoder", lambda: build_graph(is_encoder=False))
        self._cache = LRUCache[Hashable, tuple[ForkSafeLock, Embedding]](_MAX_CACHED_EMBEDDINGS)
        self._lock = ForkSafeLock()

    def encode(self, image: Picture, window: Box) -> Embedding:
        """Return the embedding of the box `window` of `image`, computing it at most once."""
        key = image.cache_key, window
        with self._lock:
            lock, embedding = self._cache.setdefault(key, (ForkSafeLock(), {}))
        with lock:  # waits for an encoder pass that is in progress instead of repeating it
            if not embedding:
                pixels = image.read(window, (INPUT_SIZE, INPUT_SIZE))
                outputs = self._encoder.run({"pixels": pixels[None]})
                embedding.update(zip(EMBEDDING_SHAPES, outputs, strict=True))
        return embedding

    def clear_cache(self) -> None:
        """Drop all cached embeddings."""
        with self._lock:
            self._cache.clear()

    def decode(
        self,
        embedding: Embedding,
        window: Box,
        prompt: Prompt,
        token_box: Box = (0, 0, GRID_SIZE, GRID_SIZE),
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return mask logits (4, rows, columns) over `token_box`, and their predicted IoU (4,).

        Mask 0 is SAM's single-mask output. Masks 1 to 3 are its outputs for an ambiguous prompt.
        """
        coordinates, labels = prompt.to_labeled_points()
        points = ((coordinates - window[:2]) / get_box_size(window)).astype(np.float32)
        x0, y0, x1, y1 = token_box
        token_indices = compute_z_order(GRID_SIZE)[y0:y1, x0:x1]
        logits, predicted_ious = self._decoder.run(
            {**embedding, "points": points[None], "kinds": labels, "cells": token_indices.ravel()}
        )
        rows, columns = token_indices.shape
        blocks = logits.reshape(len(logits), rows, columns, -1)
        blocks = blocks[..., compute_z_order(LOGITS_PER_TOKEN)]
        shape = len(logits), rows * LOGITS_PER_TOKEN, columns * LOGITS_PER_TOKEN
        return np.ascontiguousarray(blocks.swapaxes(2, 3)).reshape(shape), predicted_ious[0]


class _SamLoader:
    """Loads the predictor once. After a failure it retries in the background, with backoff."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._sam: SamPredictor | None = None
        self._retry_thread: threading.Thread | None = None
        self._retry_time: float | None = None
        self._retry_delay = FIRST_RETRY_DELAY_SECONDS

    def get_sam(self) -> SamPredictor | None:
        """Return the predictor, or None while its weights are unavailable."""
        with self._lock:
            if self._sam is None and self._retry_time is None:
                if error := self._try_load():
                    logger.warning("Going on without SAM, so outlines are rougher: %s.", error)
            elif self._sam is None and self._is_retry_due():
                # Offline, an attempt takes 25 seconds, which must not block a prompt.
                self._retry_thread = threading.Thread(target=self._try_load, daemon=True)
                self._retry_thread.start()
            return self._sam

    def _is_retry_due(self) -> bool:
        is_running = self._retry_thread is not None and self._retry_thread.is_alive()
        return not is_running and time.monotonic() >= (self._retry_time or 0)

    def _try_load(self) -> MissingWeightsError | None:
        try:
            self._sam = SamPredictor()
        except MissingWeightsError as error:
            self._retry_time = time.monotonic() + self._retry_delay
            self._retry_delay *= 2
            return error
        return None


_loader = _SamLoader()


def get_shared_sam() -> SamPredictor | None:
    """Return the process-wide predictor, or None while its weights are unavailable."""
    return _loader.get_sam()


class EncodedWindow:
    """The embedding of the box `window` of an image, ready for any number of prompts."""

    def __init__(self, sam: SamPredictor, image: Picture, window: Box) -> None:
        self.window = window
        self._sam = sam
        self._embedding = sam.encode(image, window)

    def predict_masks(self, prompt: Prompt) -> list[MaskCandidate]:
        """Return up to four masks, best first. With a box, they are decoded only near it.

        Without a box, SAM receives only the first positive point, because further points degrade
        its masks. Negative points then only affect the ranking.
        """
        prompt = replace(prompt, exclude=prompt.exclude[is_inside_box(prompt.exclude, self.window)])
        if prompt.box:
            sam_prompt, box = prompt, expand_box(prompt.bounds, _DECODE_MARGIN_FRACTION)
        else:
            prompt = replace(prompt, points=prompt.points[:1])
            sam_prompt, box = Prompt(prompt.points), self.window
        token_box = self._to_token_box(box)
        origin = token_box[0] * LOGITS_PER_TOKEN, token_box[1] * LOGITS_PER_TOKEN
        logits, ious = self._sam.decode(self._embedding, self.window, sam_prompt, token_box)
        outputs = zip(logits, ious.tolist(), strict=True)
        return rank_masks([MaskCandidate(*pair, self.window, origin) for pair in outputs], prompt)

    def _to_token_box(self, box: Box) -> Box:
        offsets = np.reshape(box, (2, 2)) - self.window[:2]
        (x0, y0), (x1, y1) = (offsets * GRID_SIZE / get_box_size(self.window)).tolist()
        token_box = math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)
        return intersect_boxes(token_box, (0, 0, GRID_SIZE, GRID_SIZE))


def predict_box_masks(image: Picture, boxes: Sequence[Box]) -> list[tuple[Region, float]] | None:
    """Segment the object in each box, independently of the other boxes.

    Args:
        image: The image.
        boxes: (x0, y0, x1, y1) in pixels. They are clipped to the image.

    Returns:
        The mask and predicted IoU for each box; the filled box and 0 if SAM finds no object.
        None if the weights are unavailable.
    """
    if not (sam := get_shared_sam()):
        return None
    boxes = [Region.from_box(box).clip(image.size).box for box in boxes]
    windows = [select_zoom_window(image.size, box, _MIN_BOX_INPUT_PIXELS) for box in boxes]
    results = {}
    for window, pairs in groupby(sorted(zip(windows, boxes, strict=True)), lambda pair: pair[0]):
        encoded = EncodedWindow(sam, image, window)
        results.update({box: _predict_box_mask(encoded, box) for _, box in pairs})
    return [results[box] for box in boxes]


def _predict_box_mask(encoded: EncodedWindow, box: Box) -> tuple[Region, float]:
    for mask in encoded.predict_masks(Prompt(box=box)):
        if region := mask.to_region():
            return region, mask.predicted_iou
    return make_filled_region(box), 0.0


def select_zoom_window(image_size: Size, box: Box, min_input_extent: float) -> Box:
    """Return the largest window in which `box` spans `min_input_extent` input pixels.

    If there is none, return the smallest window that contains `box`.
    """
    window = (0, 0, *image_size)
    required = intersect_boxes(expand_box(box, _CONTEXT_MARGIN_FRACTION), window)
    count = 2  # windows along the longer side of the image
    while compute_input_extent(window, box) < min_input_extent:
        side = round(max(image_size) / (count - (count - 1) * _WINDOW_OVERLAP_FRACTION))
        (x0, x1), (y0, y1) = (_select_span(image_size[i], side, *box[i::2]) for i in (0, 1))
        if side < _MIN_WINDOW_PIXELS or intersect_boxes((x0, y0, x1, y1), required) != required:
            break
        window, count = (x0, y0, x1, y1), 2 * count
    return window


def compute_input_extent(window: Box, box: Box) -> float:
    """Return the longer side of `box` in pixels, after `window` is resized to SAM's input."""
    return INPUT_SIZE * max(get_box_size(box)) / max(get_box_size(window))


def _select_span(length: int, side: int, start: int, stop: int) -> tuple[int, int]:
    """Of evenly spaced spans of size `side`, return the one best centered on [start, stop)."""
    slack = length - side
    if slack <= side * _WINDOW_OVERLAP_FRACTION:
        return 0, length
    # The 1 and the 0.1 compensate for the rounding of `side`.
    step_count = math.ceil((slack - 1) / (side * (1 - _WINDOW_OVERLAP_FRACTION)) - 0.1)
    step = min(max(round((start + stop - side) / 2 / slack * step_count), 0), step_count)
    first = round(step * slack / step_count)
    return first, first + side
