"""The quick detector, which serves detection requests until the model's own detector is fitted."""

import math
import threading

from sightword.datasets import Dataset, Example
from sightword.drawing import read_downscaled
from sightword.images import Picture
from sightword.runtime.errors import SightwordError
from sightword.studio.background_training import BackgroundTrainer, create_trainer, get_trainer_key
from sightword.studio.workspace import Snapshot
from sightword.trainer import IncrementalTrainer, QuickDetector

_MAX_WARM_UP_PIXELS = 500_000  # a larger image's scale depends too much on the size of its objects
_WARM_UP_THUMBNAIL_SIDE, _WARM_UP_BOX_SIDE = 96, 24  # in pixels


class QuickDetectorCache:
    """Fits a quick detector on request, in the caller's thread, and keeps the latest.

    It has its own trainer, so that it does not wait for the training of an earlier revision.
    """

    def __init__(self, background_trainer: BackgroundTrainer) -> None:
        self._background_trainer, self._lock = background_trainer, threading.Lock()
        self._trainer_key: object = None
        self._trainer: IncrementalTrainer | None = None
        self._revision: str | None = None
        self._detector: QuickDetector | None = None

    def get_or_fit(self, snapshot: Snapshot) -> QuickDetector | None:
        """Return the quick detector of `snapshot`, or None if its annotations allow none."""
        with self._lock:
            if snapshot.revision != self._revision:
                samples = self._background_trainer.select_usable_samples(snapshot.dataset.samples)
                dataset = Dataset(samples, snapshot.dataset.source)
                self._detector = self._fit(snapshot, dataset) if snapshot.object_marks else None
                self._revision = snapshot.revision
            return self._detector

    def warm_up(self, snapshot: Snapshot, image: Picture) -> None:
        """Load the modules and weights, and encode `image` if it is small, before the first click.

        This fits a detector on an arbitrary box, and discards it.
        """
        is_small = math.prod(image.size) <= _MAX_WARM_UP_PIXELS
        source = image if is_small else Picture(read_downscaled(image, _WARM_UP_THUMBNAIL_SIDE))
        side = min(_WARM_UP_BOX_SIDE, *source.size)
        example = Example(source, "object", box=(0, 0, side, side))
        with self._lock:
            if detector := self._fit(snapshot, [example]):
                detector.detect(source)

    def _fit(self, snapshot: Snapshot, data: Dataset | list[Example]) -> QuickDetector | None:
        if snapshot.error:
            return None
        try:
            if self._trainer is None or get_trainer_key(snapshot) != self._trainer_key:
                self._trainer = create_trainer(snapshot)
                self._trainer_key = get_trainer_key(snapshot)
            return self._trainer.fit_quick_detector(data)
        except SightwordError, OSError:  # background training fails likewise, and reports it
            return None
