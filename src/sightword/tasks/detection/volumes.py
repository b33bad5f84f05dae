"""3D objects in a z-stack, by linking the detections of consecutive slices.

The constants were tuned on the synthetic volumes of `benchmarks/volumes.py`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sightword.images import Layout, Picture, Planes, open_planes
from sightword.images.geometry import Box, compute_iou, compute_mask_intersection, get_box_size
from sightword.runtime.errors import UsageError
from sightword.tasks.detection import Detection

# Intersection over the smaller section, not IoU, because an object's first section is only its tip.
_MIN_OVERLAP_FRACTION = 2 / 3
_MIN_GAP_IOU = 0.5  # to link two sections over one slice without a detection
_SPLIT_AREA_RATIO = 2 / 3  # to the peaks on both sides: a smaller section separates two objects
_FRAGMENT_DEPTH_RATIO = 0.25  # to the median depth of the class: thinner chains may be dropped


@dataclass(frozen=True, eq=False)
class VolumeDetection:
    """One object in a z-stack.

    Attributes:
        label: The class name.
        view: The view in its largest section, or None.
        confidence: The highest confidence of any section.
        box: (x0, y0, x1, y1) around all sections, in pixels.
        z0: The index of its first slice.
        z1: The index after its last slice.
        voxels: The number of voxels in its mask.
        volume: In `unit` cubed. None if the file has a pixel size but no slice spacing.
        unit: The unit of the pixel size, or "px".
        sections: The detection in each slice, by z.
    """

    label: str
    view: str | None
    confidence: float
    box: Box
    z0: int
    z1: int
    voxels: int
    volume: float | None
    unit: str
    sections: dict[int, Detection] = field(repr=False)

    @property
    def mask(self) -> np.ndarray:
        """Booleans of shape (z1 - z0, box height, box width)."""
        mask = np.zeros((self.z1 - self.z0, *get_box_size(self.box)[::-1]), bool)
        for z, section in self.sections.items():
            x0, y0, x1, y1 = np.subtract(section.box, self.box[:2] * 2)
            mask[z - self.z0, y0:y1, x0:x1] = section.mask
        return mask

    @property
    def centroid(self) -> tuple[float, float, float]:
        """The mask's x and y in pixels, and its z in slices."""
        z, y, x = np.argwhere(self.mask).mean(axis=0).tolist()
        return self.box[0] + x, self.box[1] + y, self.z0 + z


class Section(NamedTuple):
    """A reference to one detection in one slice, without its mask."""

    z: int
    rank: int  # its index among the detections of the slice
    label: str
    area: int
    confidence: float


type SectionChain = list[Section]  # one object, by ascending z
type _ChainEnd = tuple[Detection, SectionChain]  # a chain, with its last detection


def open_slices(stack: Any) -> Sequence[Picture] | Planes:
    """Open the slices of one z-stack.

    Args:
        stack: A file, an array of shape (z, height, width[, channels]), or a list of images.

    Returns:
        The slices, by ascending z.

    Raises:
        UsageError: If the file has a time or position axis.
    """
    if isinstance(stack, list | tuple):
        return [image if isinstance(image, Picture) else Picture(image) for image in stack]
    axes = {3: "ZYX", 4: "ZYXC"}.get(stack.ndim) if isinstance(stack, np.ndarray) else None
    planes = open_planes(stack, axes)
    if planes.layout.axes not in ("", "Z"):
        raise UsageError(
            f"{planes.name}: stack must be one z-stack, got several time points or positions "
            f"(axes {planes.layout.axes}); pass the slices of one, "
            "as in `[plane for plane in sightword.open_planes(file) if plane.t == 0]`"
        )
    return planes


def link_detections(slices: Sequence[Sequence[Detection]], layout: Layout) -> list[VolumeDetection]:
    """Link the detections of a z-stack into 3D objects.

    Args:
        slices: The detections of each slice, by ascending z.
        layout: Provides the pixel size and the slice spacing.

    Returns:
        The objects, by descending confidence.
    """
    objects = []
    for chain in link_sections(slices):
        sections = {section.z: slices[section.z][section.rank] for section in chain}
        voxel_count = sum(section.area for section in chain)
        detection = VolumeDetection(
            chain[0].label,
            sections[get_largest_section(chain).z].view,
            max(section.confidence for section in chain),
            compute_enclosing_box([section.box for section in sections.values()]),
            chain[0].z,
            chain[-1].z + 1,
            voxel_count,
            compute_volume(voxel_count, layout),
            layout.pixel_size.unit if layout.pixel_size else "px",
            sections,
        )
        objects.append(detection)
    return sorted(objects, key=lambda detection: -detection.confidence)


def compute_volume(voxel_count: int, layout: Layout) -> float | None:
    """Convert a voxel count to a physical volume.

    Args:
        voxel_count: The number of voxels.
        layout: Provides the pixel size and the slice spacing.

    Returns:
        The volume in the pixel size's unit cubed; `voxel_count` if there is no pixel size; or None
        if there is a pixel size but no slice spacing.
    """
    pixel_size, spacing = layout.pixel_size, layout.slice_spacing
    if not pixel_size:
        return float(voxel_count)
    return voxel_count * pixel_size.width * pixel_size.height * spacing if spacing else None


def compute_enclosing_box(boxes: Sequence[Sequence[int]]) -> Box:
    """Compute the bounding box of several boxes.

    Args:
        boxes: At least one (x0, y0, x1, y1).

    Returns:
        The smallest box that contains them all.
    """
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return min(x0), min(y0), max(x1), max(y1)


def get_largest_section(chain: SectionChain) -> Section:
    """Find the section that represents an object.

    Args:
        chain: The sections of one object.

    Returns:
        The first section with the largest area.
    """
    return max(chain, key=lambda section: section.area)


def link_sections(slices: Iterable[Sequence[Detection]]) -> list[SectionChain]:
    """Group detections into objects, with the masks of only three slices in memory.

    Args:
        slices: The detections of each slice, by ascending z. They are iterated once.

    Returns:
        The sections of each object.
    """
    chains: list[SectionChain] = []
    active: list[_ChainEnd] = []  # chains that reach the previous slice
    lost: list[_ChainEnd] = []  # chains that end one slice before that
    for z, detections in enumerate(slices):
        matches = _match_chains(active, detections, is_over_gap=False, matched_ranks=())
        matches |= _match_chains(lost, detections, is_over_gap=True, matched_ranks=matches)
        ends = []
        for rank, detection in enumerate(detections):
            if rank not in matches:
                chains.append([])
            chain = matches.get(rank) or chains[-1]
            chain.append(Section(z, rank, detection.label, detection.area, detection.confidence))
            ends.append((detection, chain))
        active, lost = ends, [(last, chain) for last, chain in active if chain[-1].z < z]
    return _drop_fragments([piece for chain in chains for piece in _split_at_area_minima(chain)])


def _match_chains(
    ends: Sequence[_ChainEnd],
    detections: Sequence[Detection],
    is_over_gap: bool,
    matched_ranks: Iterable[int],
) -> dict[int, SectionChain]:
    """Match greedily by mask IoU. Return the chain that each detection continues, by its rank."""
    pairs = []
    boxes = np.array([detection.box for detection in detections]).reshape(-1, 4)
    for index, (last, chain) in enumerate(ends):
        intersects = (boxes[:, :2] < last.box[2:]) & (boxes[:, 2:] > last.box[:2])
        for rank in np.flatnonzero(intersects.all(axis=1)).tolist():
            if (detection := detections[rank]).label != last.label:
                continue
            overlap = compute_mask_intersection(last.box, last.mask, detection.box, detection.mask)
            areas = chain[-1].area, detection.area
            iou = compute_iou(overlap, *areas)
            if (
                iou >= _MIN_GAP_IOU
                if is_over_gap
                else overlap >= _MIN_OVERLAP_FRACTION * min(areas)
            ):
                pairs.append((-iou, index, rank))
    matches: dict[int, SectionChain] = {}
    used_ends, used_ranks = set(), set(matched_ranks)
    for _, index, rank in sorted(pairs):
        if index not in used_ends and rank not in used_ranks:
            matches[rank] = ends[index][1]
            used_ends.add(index)
            used_ranks.add(rank)
    return matches


def _split_at_area_minima(chain: SectionChain) -> Iterator[SectionChain]:
    """Split a chain wherever its area has a deep minimum, as between two stacked objects."""
    pending = [chain]
    while pending:
        chain = pending.pop()
        areas = np.array([section.area for section in chain])
        before, after = np.maximum.accumulate(areas), np.maximum.accumulate(areas[::-1])[::-1]
        ratios = areas / np.minimum(before, after)
        index = int(ratios.argmin())
        if ratios[index] >= _SPLIT_AREA_RATIO:
            yield chain
        else:
            # The minimum itself goes with its smaller neighbor.
            split = index + int(areas[index - 1] < areas[index + 1])
            pending += [chain[split:], chain[:split]]


def _drop_fragments(chains: list[SectionChain]) -> list[SectionChain]:
    """Drop thin chains of low confidence. False positives last only a slice or two."""
    statistics = [(len(chain), max(section.confidence for section in chain)) for chain in chains]
    by_class: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for chain, pair in zip(chains, statistics, strict=True):
        by_class[chain[0].label] += [pair] * len(chain)  # by depth, so fragments barely count
    medians = {label: np.median(values, axis=0) for label, values in by_class.items()}
    return [
        chain
        for chain, (depth, confidence) in zip(chains, statistics, strict=True)
        for median_depth, median_confidence in [medians[chain[0].label]]
        if depth > _FRAGMENT_DEPTH_RATIO * median_depth or confidence >= median_confidence
    ]
