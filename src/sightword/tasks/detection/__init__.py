"""Object detection. This module holds its result type and its units.

Two heads propose boxes, which are fused: a dense head, which suits small and crowded objects, and
a sliding-window classifier, which needs few examples and suits large or diffuse objects.
Classes with sparse annotations or points go to the exemplar head: see `training.exemplars`.

A *patch* is one position of the encoder's feature map, and the unit of the sliding window. A
*cell* is a square of `stride` × `stride` patches, and the unit of the dense head.
"""

from dataclasses import dataclass, field

import numpy as np

from sightword.images.geometry import Box, Region

CELL_PIXELS = 12  # side of a cell in the resized image from which objectness is predicted
OBJECTNESS_PER_CELL = 4  # objectness values per cell side, as the dense head receives them
OBJECTNESS_CHANNELS = 3  # foreground, and the distance from the boundary with two cutoffs
EXEMPLAR_THRESHOLD = 0.5  # the confidence at which the exemplar head counts best


@dataclass(frozen=True)
class Detection:
    """One detected object.

    Attributes:
        box: (x0, y0, x1, y1) in pixels, with the far edges excluded.
        label: The class name.
        view: The most likely view of the class, or None if it has no views.
        confidence: The score, in [0, 1].
        mask: Booleans of the size of `box`, with at least one set.
        scale: The resize factor at which the image was searched.
    """

    box: Box
    label: str
    view: str | None
    confidence: float
    mask: np.ndarray = field(compare=False, repr=False)
    scale: float = field(default=1.0, compare=False, repr=False)

    @property
    def region(self) -> Region:
        """The box and the mask as one region."""
        return Region(self.box, bitmap=None if self.mask.all() else self.mask)

    @property
    def area(self) -> int:
        """The area of the mask, in pixels."""
        return int(np.count_nonzero(self.mask))

    @property
    def centroid(self) -> tuple[float, float]:
        """The mask's (x, y) in pixels. As in scikit-image, the first pixel's center is at 0."""
        ys, xs = np.nonzero(self.mask)
        return self.box[0] + float(xs.mean()), self.box[1] + float(ys.mean())
