"""Infers whether the values in a set of masks are dots, binary, classes, scribbles or IDs.

`_RULES`, at the end of this module, is the decision table: the first condition that holds wins.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice, pairwise, tee
from pathlib import Path

from sightword.datasets.file_names import MaskHint
from sightword.datasets.label_map import BACKGROUND, DEFAULT_CLASS, MSRC_LABEL_MAP, LabelMap
from sightword.datasets.masks import (
    BLACK,
    VOID_VALUES,
    WHITE,
    BinaryClasses,
    BinaryMaskAnnotator,
    ImplicitLabelMap,
    InstanceMaskAnnotator,
    SemanticMaskAnnotator,
    get_value_color,
    map_values_to_classes,
)
from sightword.datasets.masks.dots import (
    MAX_DOT_SIDE_PIXELS,
    DotMaskAnnotator,
    are_dot_masks,
    count_dots_by_value,
    has_void_background,
)
from sightword.datasets.masks.statistics import (
    MaskPairs,
    MaskStatistics,
    are_binary_masks,
    count_max_ids_per_file,
    sample_mask_statistics,
)
from sightword.datasets.samples import Annotator
from sightword.images import PlaneRef
from sightword.images.color import Color
from sightword.runtime.errors import DataError

_SUPERMAJORITY_FRACTION = 0.75  # of masks or regions, for a property to hold for the set
_CONCLUSIVE_ID_COUNT = 16  # IDs in one image, which few semantic masks reach
_SUGGESTIVE_ID_COUNT = 6  # IDs in one image that imply instances together with other evidence
_CONCLUSIVE_MASK_COUNT = 8  # masks with consecutive IDs that imply instances
_MAX_COMPARED_IMAGES = 4  # images that are decoded to compare the colors of their regions
_MIN_GRAY_STEP = 30  # 8-bit levels between class values that were picked to be visible
_MIN_SCRIBBLE_ZERO_FRACTION = 0.5  # of the pixels of a mask whose name suggests scribbles

_NO_LABEL_MAP = "No labelmap.txt or classes.txt names the masks' values, so classes go by"
_COLOR_NOTICE = f"{_NO_LABEL_MAP} colour."
_NUMBER_NOTICE = (
    f"{_NO_LABEL_MAP} number. If the values number objects, give their one class in a classes.txt."
)
_SCRIBBLE_NOTICE = (
    "The masks hold strokes, so 0 is unlabelled and classes go by number or colour. "
    "If 0 is a class, name it on the first line of a classes.txt, and the others after it."
)
_MSRC_NOTICE = "There is no labelmap.txt, so MSRC's names are used."


@dataclass(frozen=True)
class MaskEncoding:
    """How to decode each mask of a set."""

    create_annotator: Callable[[Path], Annotator]
    notice: str = ""  # tells the user how the values were interpreted, and how to override that
    is_fully_annotated: bool = False
    class_numbers: dict[str, int] = field(default_factory=dict)
    class_colors: dict[str, Color] = field(default_factory=dict)


@dataclass
class MaskSet:
    """Masks that have one encoding, and the lazily computed evidence for the rules."""

    pairs: MaskPairs
    optional_label_map: LabelMap | None
    hint: MaskHint
    has_msrc_names: bool  # every stem is like `1_9_s_GT`
    has_dot_names: bool = False

    @property
    def has_label_map(self) -> bool:
        """Whether a label map, class list or class table applies to the masks."""
        return self.optional_label_map is not None

    @property
    def label_map(self) -> LabelMap:
        """The label map, for rules that have checked `has_label_map`."""
        assert self.optional_label_map is not None
        return self.optional_label_map

    @cached_property
    def statistics(self) -> list[MaskStatistics]:
        """The measurements of a sample of the masks."""
        return list(self.iter_statistics())

    def iter_statistics(self) -> Iterator[MaskStatistics]:
        """Iterate over `statistics`, and decode each mask only when it is first reached."""
        return tee(self._unconsumed_statistics, 1)[0]

    @cached_property
    def _unconsumed_statistics(self) -> Iterator[MaskStatistics]:
        return tee(sample_mask_statistics(self.pairs), 1)[0]

    @property
    def index_masks(self) -> list[MaskStatistics]:
        """The sampled masks that are not in color."""
        return [mask for mask in self.statistics if not mask.is_color]

    @property
    def has_color(self) -> bool:
        """Whether any sampled mask is in color."""
        return any(mask.is_color for mask in self.statistics)

    @property
    def max_index(self) -> int:
        """The largest non-void value in `index_masks`."""
        return max((value for mask in self.index_masks for value in mask.ids), default=0)

    @property
    def has_single_name(self) -> bool:
        """Whether the label map is one foreground class and nothing else."""
        return len(self.label_map.names) == len(self.label_map.foreground_classes) == 1

    @property
    def max_dot_side(self) -> int | None:
        """The side in pixels up to which a spot is a dot, or None if every spot is one."""
        return None if self.has_dot_names else MAX_DOT_SIDE_PIXELS

    @cached_property
    def binary_classes(self) -> BinaryClasses | None:
        """The classes of black and white, or None if the label map has no class for white."""
        if not self.has_label_map:
            return "0", "255"
        names, class_list = _get_binary_classes(self.label_map), self.label_map.class_list
        if (
            names
            and class_list
            and (other := _get_binary_classes(class_list))
            and other[1] != names[1]
        ):
            raise self.label_map.build_conflict_error("white", names[1], other[1])
        return names

    @cached_property
    def has_scribbles(self) -> bool:
        """Whether the masks hold scribbles, so that 0 is unlabeled.

        Unless the file name says so, that needs two distinct IDs: one thin class may be a crack.
        """
        masks = self.statistics
        if self.hint == MaskHint.SCRIBBLES:
            return True
        if len({value for mask in masks for value in mask.ids}) < 2:
            return False
        if self.hint == MaskHint.LIKELY_SCRIBBLES:
            return _is_supermajority(
                mask.zero_fraction > _MIN_SCRIBBLE_ZERO_FRACTION for mask in masks
            )
        if any(mask.has_void for mask in masks) and not _has_spaced_gray_levels(masks):
            return False  # another value marks the unlabeled pixels
        return _is_supermajority(mask.has_scribbles_on_zero for mask in masks)


def infer_mask_encoding(masks: MaskSet) -> MaskEncoding:
    """Return the encoding of the first rule whose condition holds for `masks`."""
    return next(build(masks) for applies, build in _RULES if applies(masks))


def _has_dots(masks: MaskSet) -> bool:
    if masks.hint in (MaskHint.SCRIBBLES, MaskHint.INSTANCES):
        return False
    decoded_masks = ((mask.decoded_mask, mask.values) for mask in masks.iter_statistics())
    return are_dot_masks(decoded_masks, masks.max_dot_side)


def _is_binary(masks: MaskSet) -> bool:
    if not masks.binary_classes or masks.hint == MaskHint.INSTANCES:
        return False
    return are_binary_masks(mask for _, mask in masks.pairs)


def _has_listed_colors(masks: MaskSet) -> bool:
    return masks.has_label_map and bool(masks.label_map.color_indices)


def _has_instances_of_listed_class(masks: MaskSet) -> bool:
    """The label map has one foreground class; the file name or unlisted values imply instances."""
    if not masks.has_label_map or len(masks.label_map.foreground_classes) != 1:
        return False
    if any(mask.decoded_mask.is_lossy for mask in masks.statistics):
        return False
    return masks.hint == MaskHint.INSTANCES or (
        masks.max_index > 1
        and not masks.label_map.has_index(masks.max_index)
        and (masks.has_single_name or _are_instance_ids(masks.index_masks, masks.hint))
        and not _has_one_based_list(masks)
    )


def _has_foreground_name_only(masks: MaskSet) -> bool:
    """The list is one name, for the value 1 or for a color."""
    if not masks.has_label_map:
        return False
    return masks.has_single_name and (masks.max_index == 1 or masks.has_color)


def _has_one_based_list(masks: MaskSet) -> bool:
    """napari and ilastik reserve 0 for unlabeled pixels, so their users list no name for it."""
    if not masks.has_label_map:
        return False
    names = masks.label_map.names
    if masks.max_index != len(names) or names[0] is None or masks.label_map.missing_indices:
        return False
    if masks.hint == MaskHint.ONE_BASED:
        return True
    is_hinted = masks.hint in (MaskHint.SCRIBBLES, MaskHint.LIKELY_SCRIBBLES)
    return (is_hinted or names[0] != BACKGROUND) and masks.has_scribbles


def _is_msrc(masks: MaskSet) -> bool:
    return masks.has_msrc_names and all(
        mask.is_color or mask.decoded_mask.palette is not None for mask in masks.statistics
    )


def _has_unnamed_instances(masks: MaskSet) -> bool:
    if masks.hint == MaskHint.INSTANCES:
        return True
    outweighs_scribbles = (
        count_max_ids_per_file(masks.statistics) >= _CONCLUSIVE_ID_COUNT
        or masks.hint == MaskHint.LIKELY_INSTANCES
        or not masks.has_scribbles
    )
    if masks.has_color:  # as label images are saved for display
        is_hinted = masks.hint == MaskHint.LIKELY_INSTANCES
        min_count = _SUGGESTIVE_ID_COUNT if is_hinted else _CONCLUSIVE_ID_COUNT
        if count_max_ids_per_file(masks.statistics) < min_count:
            return False
    return outweighs_scribbles and _are_instance_ids(masks.statistics, masks.hint)


def _are_instance_ids(masks: list[MaskStatistics], hint: MaskHint) -> bool:
    """Return whether the values identify instances, and not classes.

    Required: lossless masks whose values are mostly single connected components on a background.
    Then one of these decides: the file name, a large or consecutive set of IDs whose size varies
    between images, or regions that have similar colors in the image.
    """
    id_counts = {len(mask.ids) for mask in masks}
    max_count = count_max_ids_per_file(masks)
    if hint in (MaskHint.SCRIBBLES, MaskHint.ONE_BASED) or max_count < 2:
        return False
    if _has_spaced_gray_levels(masks) or any(mask.decoded_mask.is_lossy for mask in masks):
        return False
    if not _is_supermajority(mask.has_background for mask in masks):
        return False
    region_count = sum(len(mask.regions) for mask in masks)
    if sum(mask.connected_region_count for mask in masks) < _SUPERMAJORITY_FRACTION * region_count:
        return False
    is_high_bit_depth = all(mask.is_high_bit_depth for mask in masks)
    is_consecutive = all(mask.has_consecutive_ids for mask in masks)
    if hint == MaskHint.LIKELY_INSTANCES and (is_high_bit_depth or is_consecutive):
        return True
    if not is_high_bit_depth and len(masks) > 2 and len({tuple(mask.ids) for mask in masks}) == 1:
        return False  # the same values in every image are classes
    max_id = max(value for mask in masks for value in mask.ids)
    if max_count >= _CONCLUSIVE_ID_COUNT or max_id > 255:
        return True
    # A few slices of an instance volume have a few scattered IDs.
    is_scattered = max_count >= _SUGGESTIVE_ID_COUNT and max_id >= 2 * max_count
    if is_high_bit_depth and is_scattered and isinstance(masks[0].image, PlaneRef):
        return True
    if hint == MaskHint.LIKELY_SCRIBBLES or not (is_consecutive or is_high_bit_depth):
        return False
    if is_consecutive and len(id_counts) > 1 and max_count > 2:
        # With class indices, some image would lack a low value and have a higher one.
        is_conclusive = len(masks) >= _CONCLUSIVE_MASK_COUNT and len(id_counts) > 2
        if is_high_bit_depth or is_conclusive or max_count >= _SUGGESTIVE_ID_COUNT:
            return True
    comparable = [mask for mask in masks if len(mask.ids) > 1]
    return _is_supermajority(
        mask.has_similar_regions() for mask in comparable[:_MAX_COMPARED_IMAGES]
    )


def _has_spaced_gray_levels(masks: list[MaskStatistics]) -> bool:
    """Return whether the values are like 0, 128 and 255, so that white is a class and not void."""
    levels = sorted({0, *(value for mask in masks for value in mask.boxes_by_value)})
    if any(mask.is_color for mask in masks) or levels[-1] not in VOID_VALUES:
        return False
    min_step = _MIN_GRAY_STEP * levels[-1] // 255
    return len(levels) > 2 and all(high - low >= min_step for low, high in pairwise(levels))


def _is_supermajority(conditions: Iterable[bool]) -> bool:
    votes = list(conditions)
    return bool(votes) and sum(votes) >= _SUPERMAJORITY_FRACTION * len(votes)


def _get_binary_classes(label_map: LabelMap) -> BinaryClasses | None:
    """Return the classes (black, white), or None if white has none. Black is None if unlabeled."""
    names, colors = label_map.names, label_map.color_indices
    if WHITE in colors or label_map.has_index(255):
        white = names[colors.get(WHITE, 255)]
        has_black = BLACK in colors if WHITE in colors else label_map.has_index(0)
        black = names[colors.get(BLACK, 0)] if has_black else BACKGROUND
        return (black, white) if white not in (None, black) else None
    classes, foreground = label_map.classes, label_map.foreground_classes
    if len(classes) == 1 and foreground:
        return (None if names[0] is None and label_map.has_index(0) else BACKGROUND), classes[0]
    if len(classes) != 2:
        return None
    return (BACKGROUND, foreground[0]) if BACKGROUND in classes else (classes[0], classes[1])


def _build_binary_encoding(masks: MaskSet) -> MaskEncoding:
    names = masks.binary_classes
    assert names is not None
    return MaskEncoding(
        partial(BinaryMaskAnnotator, names=names),
        f"The masks are black and white, so white is the class {names[1]!r}."
        + ("" if masks.has_label_map else " To name it, put its name in a classes.txt."),
        class_numbers={name: value for name, value in zip(names, (0, 255), strict=True) if name},
        class_colors={name: rgb for name, rgb in zip(names, (BLACK, WHITE), strict=True) if name},
    )


def _build_dot_encoding(masks: MaskSet) -> MaskEncoding:
    classes = _infer_dot_classes(masks)
    notice = "The masks hold dots, so each dot marks one object"
    if isinstance(classes, str):
        notice += f" of the class {classes!r}"
    advice = "" if masks.has_label_map else " To name the classes, list them in a classes.txt."
    is_on_void = isinstance(classes, LabelMap) and any(
        has_void_background(mask.decoded_mask, classes) for mask in masks.statistics
    )
    return MaskEncoding(
        partial(DotMaskAnnotator, classes=classes, max_side=masks.max_dot_side),
        f"{notice}.{advice}",
        is_fully_annotated=not is_on_void,
        class_numbers=classes.class_numbers if isinstance(classes, LabelMap) else {},
        class_colors=classes.class_colors if isinstance(classes, LabelMap) else {},
    )


def _infer_dot_classes(masks: MaskSet) -> str | LabelMap | ImplicitLabelMap:
    counts = [count_dots_by_value(mask.decoded_mask, mask.values) for mask in masks.statistics]
    values = set().union(*counts)
    is_lossy = any(mask.decoded_mask.is_lossy for mask in masks.statistics)
    if not masks.has_label_map:
        are_ids = all(count == 1 for by_value in counts for count in by_value.values())
        if is_lossy or are_ids or not 1 < len(values) < _CONCLUSIVE_ID_COUNT:
            return DEFAULT_CLASS
        return ImplicitLabelMap(is_white_class=True, uses_colors=masks.has_color)
    label_map = masks.label_map
    is_white = is_lossy or values <= set(VOID_VALUES)
    if is_white and masks.binary_classes and (name := masks.binary_classes[1]):
        return name
    if label_map.color_indices:
        return label_map
    if len(label_map.foreground_classes) == 1:
        return label_map.foreground_classes[0]
    if label_map.names[0] in (None, BACKGROUND) or label_map.missing_indices:
        return label_map
    return replace(label_map, names=(BACKGROUND, *label_map.names))  # 0 is never a dot


def _build_instance_encoding(masks: MaskSet) -> MaskEncoding:
    name = masks.label_map.foreground_classes[0] if masks.has_label_map else DEFAULT_CLASS
    advice = "" if masks.has_label_map else " To name it, put its name alone in a classes.txt."
    return MaskEncoding(
        partial(InstanceMaskAnnotator, labels=name),
        f"The masks' values number objects, all of the class {name!r}.{advice} "
        "If the values are classes, name them in a classes.txt, one a line, from 0.",
        # Nodata beside a background of 0 is unlabeled, and must not become background.
        is_fully_annotated=not any(
            mask.decoded_mask.is_nodata is not None and 0 in mask.boxes_by_value
            for mask in masks.statistics
        ),
        class_numbers={BACKGROUND: 0, name: 1},
    )


def _build_listed_color_encoding(masks: MaskSet) -> MaskEncoding:
    first_mask = islice(masks.iter_statistics(), 1)  # the map already has every color
    return _build_semantic_encoding(masks.label_map, first_mask)


def _build_foreground_encoding(masks: MaskSet) -> MaskEncoding:
    return _build_one_based_encoding(
        masks, None if masks.hint == MaskHint.SCRIBBLES else BACKGROUND
    )


def _build_one_based_encoding(masks: MaskSet, zero_class: str | None = None) -> MaskEncoding:
    label_map = replace(masks.label_map, names=(zero_class, *masks.label_map.names))
    notice = (
        f"The names in {label_map.source} count from 1, and 0 is {zero_class or 'unlabelled'}. "
        "To say otherwise, add a first line that names 0."
    )
    return _build_semantic_encoding(label_map, masks.statistics, notice)


def _build_zero_based_encoding(masks: MaskSet) -> MaskEncoding:
    return _build_semantic_encoding(masks.label_map, masks.statistics)


def _build_msrc_encoding(masks: MaskSet) -> MaskEncoding:
    return _build_semantic_encoding(MSRC_LABEL_MAP, masks.statistics, _MSRC_NOTICE)


def _build_implicit_encoding(masks: MaskSet, notice: str) -> MaskEncoding:
    is_white_class = _has_spaced_gray_levels(masks.statistics)
    label_map = ImplicitLabelMap(masks.has_scribbles, is_white_class, masks.has_color)
    return _build_semantic_encoding(label_map, masks.statistics, notice)


def _build_semantic_encoding(
    label_map: LabelMap | ImplicitLabelMap, statistics: Iterable[MaskStatistics], notice: str = ""
) -> MaskEncoding:
    """Return a semantic encoding with the class numbers and colors that exports should reuse.

    They start from `label_map`. Colors that the masks use are added, and the gray levels of masks
    that were matched by color replace the map's class numbers.
    """
    numbers = dict(label_map.class_numbers) if isinstance(label_map, LabelMap) else {}
    colors = dict(label_map.class_colors) if isinstance(label_map, LabelMap) else {}
    for mask_statistics in statistics:
        mask, values = mask_statistics.decoded_mask, list(mask_statistics.boxes_by_value)
        if mask.is_color and not mask_statistics.is_color:
            continue  # indices that were saved as gray RGB: their colors are not class colors
        with suppress(DataError):  # the error is reported when the sample is opened
            names = map_values_to_classes(mask, values, label_map)
            for value, name in zip(values, names, strict=True):
                if name and (mask.is_color or mask.palette is not None):
                    if (color := get_value_color(mask, value)) not in colors.values():
                        colors.setdefault(name, color)
                elif name and numbers.get(name, value) != value and colors:
                    # Gray masks that were decoded by color: the levels are the class numbers.
                    numbers = {n: red for n, (red, *rest) in colors.items() if rest == [red, red]}
                if name and name.isdecimal() and isinstance(label_map, ImplicitLabelMap):
                    numbers[name] = int(name)
    create_annotator = partial(SemanticMaskAnnotator, label_map=label_map)
    return MaskEncoding(create_annotator, notice, False, numbers, colors)


_RULES: list[tuple[Callable[[MaskSet], bool], Callable[[MaskSet], MaskEncoding]]] = [
    (_has_dots, _build_dot_encoding),
    (_is_binary, _build_binary_encoding),
    # With a label map:
    (_has_listed_colors, _build_listed_color_encoding),
    (_has_instances_of_listed_class, _build_instance_encoding),
    (_has_foreground_name_only, _build_foreground_encoding),
    (_has_one_based_list, _build_one_based_encoding),
    (lambda masks: masks.has_label_map, _build_zero_based_encoding),
    # Without a label map:
    (_is_msrc, _build_msrc_encoding),
    (_has_unnamed_instances, _build_instance_encoding),
    (lambda masks: masks.has_scribbles, partial(_build_implicit_encoding, notice=_SCRIBBLE_NOTICE)),
    (lambda masks: masks.has_color, partial(_build_implicit_encoding, notice=_COLOR_NOTICE)),
    (lambda masks: True, partial(_build_implicit_encoding, notice=_NUMBER_NOTICE)),
]
