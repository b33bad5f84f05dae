"""The state of one running studio: its workspace, background training, downloads and caches."""

import json
import threading
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from fastapi import Depends, Request

from sightword.datasets import is_mask_file
from sightword.images import Picture
from sightword.images.geometry import Box, get_box_size
from sightword.model import Model
from sightword.runtime.errors import ImageError
from sightword.runtime.parallel import BoundedCache
from sightword.studio.background_training import (
    BackgroundTrainer,
    HeadScheduler,
    ScheduledHead,
    TrainingResult,
)
from sightword.studio.file_transfer import DownloadStore
from sightword.studio.jobs import JobRegistry
from sightword.studio.label_import import ExternalLabels, find_external_labels
from sightword.studio.quick_detection import QuickDetectorCache
from sightword.studio.rendering import apply_own_tone_curve, encode_preview
from sightword.studio.workspace import Workspace

_MODEL_TIMEOUT_SECONDS = 1  # after which a request gets status 202, and the page retries it
_JPEG_CACHE_MEGABYTES = 64
_IMAGE_CACHE_MEGABYTES = 400
_DETECTION_CACHE_MEGABYTES = 16  # of JSON text
_SEGMENTATION_CACHE_MEGABYTES = 128


class ModelNotReadyError(Exception):
    """The model for the current revision is still being trained."""


class CachedSegmentation(NamedTuple):
    """A `Segmentation` without its reference to the image's pixels."""

    labels: np.ndarray
    classes: list[str]
    resize_factor: float  # from the image's resolution to that of the training images


class StudioSession:
    """The services and caches that all requests share. Its threads run until `close`."""

    def __init__(self, root: Path, model_path: Path | None = None):
        self.id = uuid.uuid4().hex
        self.state_sequence = count()  # numbers the state responses, so the page can order them
        self.workspace = Workspace(root, model_path)
        self.jobs = JobRegistry()
        self.trainer = BackgroundTrainer(self.workspace, self.jobs)
        self.heads = HeadScheduler(self.trainer, self.jobs)
        self.quick_detectors = QuickDetectorCache(self.trainer)
        self.downloads = DownloadStore()
        self.external_labels = ExternalLabels()
        self.image_list_version = 0  # incremented to make the page reload the list of images
        self.listed_images: list[str] = []  # the latest result of `list_images`
        self.jpeg_cache = BoundedCache[bytes](_JPEG_CACHE_MEGABYTES, len)
        self.detection_cache = BoundedCache[dict[str, Any]](
            _DETECTION_CACHE_MEGABYTES, lambda response: len(json.dumps(response))
        )
        self._image_cache = BoundedCache[Picture](_IMAGE_CACHE_MEGABYTES, _estimate_decoded_bytes)
        self._segmentation_cache = BoundedCache[CachedSegmentation](
            _SEGMENTATION_CACHE_MEGABYTES, lambda segmentation: segmentation.labels.nbytes
        )
        threading.Thread(target=self.scan_external_labels, daemon=True).start()

    def stop_jobs(self) -> None:
        """Cancel all jobs, and stop background training."""
        self.jobs.cancel()
        self.trainer.close()
        self.heads.close()

    def close(self) -> None:
        """Stop all jobs, and delete the downloads."""
        self.stop_jobs()
        self.downloads.close()

    def wait_for_training(self) -> TrainingResult:
        """Return the result for the current revision; raise ModelNotReadyError on timeout."""
        result = self.trainer.wait_for_result(_MODEL_TIMEOUT_SECONDS)
        if result is None:
            raise ModelNotReadyError
        return result

    def wait_for_head(
        self, head: ScheduledHead, allow_stale: bool
    ) -> tuple[TrainingResult, Model | None]:
        """Return a result whose `head` is fitted, and its model; None if the labels allow none."""
        result = self.wait_for_training()
        if head.get_model(result) is None:
            return result, None
        fitted = self.heads.request_head(head, result, _MODEL_TIMEOUT_SECONDS, allow_stale)
        if fitted is None:
            raise ModelNotReadyError
        return fitted, head.get_model(fitted)

    def list_images(self) -> list[str]:
        """Return the project's images, without the unannotated mask files of external labels."""
        names, external = self.workspace.list_images(), self.external_labels.dataset
        if external and external.dataset_format != "crops":
            annotated = self.workspace.snapshot.class_ids_by_file
            names = [name for name in names if name in annotated or not is_mask_file(name)]
        self.listed_images = names
        return names

    def open_image(self, name: str, model: Model | None = None) -> Picture:
        """Open an image with the normalization of `model`, or else for display.

        For display, a multichannel image has the channels of the latest model, if compatible.
        """
        image, latest_model = self.workspace.open_image(name), self.trainer.latest.model
        if model:
            return model.open_image(image)
        if image.header.is_gray_or_rgb and image.is_high_bit_depth:
            return apply_own_tone_curve(image)
        with suppress(ImageError):  # the latest model was trained on other channels
            return latest_model.open_image(image) if latest_model else image
        return image

    def get_image(self, name: str, model: Model | None = None) -> Picture:
        """Like `open_image`, but cached, so that later requests reuse the decoded pixels."""
        image = self.open_image(name, model)
        return self._image_cache.get_or_compute(image.cache_key, lambda: image)

    def get_crop(self, image: Picture, window: Box) -> Picture:
        """Return `window` of `image` as a separate image, cached for later SAM prompts."""
        if window == (0, 0, *image.size):
            return image
        return self._image_cache.get_or_compute(
            (image.cache_key, window), lambda: Picture(image.read(window, get_box_size(window)))
        )

    def get_preview(self, image: Picture, max_side: int) -> bytes:
        """Return `image` as a cached JPEG of at most `max_side` pixels per side."""
        return self.jpeg_cache.get_or_compute(
            (image.cache_key, max_side), lambda: encode_preview(image, max_side)
        )

    def segment_image(self, result: TrainingResult, model: Model, name: str) -> CachedSegmentation:
        """Return the cached segmentation of an image, refined if that head is already fitted."""
        image = self.get_image(name, model)
        refine = self.heads.refiner.fitted_result is result and model.has_pixel_refiner

        def compute_segmentation() -> CachedSegmentation:
            resize_factor = model.estimate_resize_factor(image)
            segmentation = model.with_resize_factor(resize_factor).segment(image, refine=refine)
            return CachedSegmentation(segmentation.labels, segmentation.classes, resize_factor)

        key = (result.revision, image.cache_key, refine)
        with self.jobs.run_job("Segmenting", lambda: self.trainer.latest is not result):
            return self._segmentation_cache.get_or_compute(key, compute_segmentation)

    def scan_external_labels(self) -> ExternalLabels:
        """Update and return `external_labels`."""
        labels = self.external_labels = find_external_labels(self.workspace)
        self.image_list_version += labels.dataset is not None
        return labels


def _estimate_decoded_bytes(image: Picture) -> int:
    """Return three bytes per pixel, plus a third more for the image pyramid."""
    return 4 * image.size[0] * image.size[1]


async def _get_session(request: Request) -> StudioSession:
    return request.app.state.session


# The type of a route parameter into which FastAPI injects the session.
Session = Annotated[StudioSession, Depends(_get_session)]
