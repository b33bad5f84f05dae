"""Assigns the shapes of a label file to the planes of a stack."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sightword.datasets.documents import wrap_read_errors
from sightword.datasets.file_names import PathParts
from sightword.datasets.index import DatasetIndex, LazySample
from sightword.datasets.shapes import ShapeAnnotator, create_shape_sample, open_stack
from sightword.images import Layout
from sightword.images.metadata import RGB_CHANNEL_NAMES
from sightword.runtime.errors import DataError


def create_plane_samples[T](
    index: DatasetIndex,
    document: PathParts,
    reference: str,
    image: PathParts | None,
    items: Sequence[T],
    compute_plane: Callable[[T, Layout], int],
    add_items: Callable[[Sequence[T], ShapeAnnotator], None],
    split: str | None = None,
) -> Iterator[LazySample]:
    """Yield one sample for a single image, or one for each plane of a stack that has items.

    Args:
        index: The dataset's files.
        document: The label file.
        reference: How `document` refers to the image, for messages.
        image: The image file, or None if it is missing.
        items: The shapes of the image, in the reader's own type.
        compute_plane: Returns the plane index of an item. It is called only for a stack.
        add_items: Adds the items of one plane.
        split: As for `create_shape_sample`.

    Raises:
        DataError: If an item's plane is not in the stack.
    """
    create_sample = partial(create_shape_sample, index, document, reference, image, split=split)
    if not image or not (stack := open_stack(index.get_path(image), index.axes)):
        yield create_sample(partial(add_items, items))
        return
    items_by_plane = defaultdict(list)
    with wrap_read_errors(index.get_path(document)):
        for item in items:
            if not 0 <= (plane := compute_plane(item, stack.layout)) < len(stack):
                raise DataError(
                    f"a label is on plane {plane}, but {image[-1]} has {len(stack)} planes"
                )
            items_by_plane[plane].append(item)
    for plane in sorted(items_by_plane):
        yield create_sample(partial(add_items, items_by_plane[plane]), plane=plane)


def compute_plane_index(layout: Layout, z: int, t: int) -> int:
    """Convert a slice and a time point, both from 0. Tools disagree on which a single axis is."""
    if len(layout.axes) < 2 and not (z and t):
        return z or t
    if z >= (slice_count := layout.get_axis_length("Z") or 1):
        raise DataError(f"a label is on slice {z}, but the image has {slice_count} slices")
    return t * slice_count + z


def convert_imagej_position(layout: Layout, position: int) -> int:
    """Convert ImageJ's flat stack position, which starts at 1 and also counts channels."""
    is_rgb = layout.channel_names[:3] == RGB_CHANNEL_NAMES
    return (position - 1) // (1 if is_rgb else layout.channels)
