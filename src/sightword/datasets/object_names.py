"""Tells the names that identify single objects, such as `cell_2` or a UUID, from class names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from sightword.datasets.label_map import DEFAULT_CLASS

type NumbersByImage = list[list[int]]  # each in the order of the label file

_UUID = re.compile(
    r"(?:(.*?)[-_ :]+)??\{?[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\}?", re.IGNORECASE
)
_NUMBERED_NAME = re.compile(r"(.*?)[-_ #.:(]*(\d{1,9})\)?")
_GENERIC_STEM = re.compile(
    r"[\W\d_]*|roi|annotation|detection|obj(ect)?|instance|region|shape|selection|polygon|point"
    r"|mask|label|id",
    re.IGNORECASE,
)
# `type 1` and `tooth 2` are classes, and so are the vertebrae `L1` to `L5`.
_CATEGORY_STEM = re.compile(
    r"[A-Z]|(?i:(.*[-_ ])?(class|type|kind|category|group|counter|grade|stage|level|phase|size|zone"
    r"|score|species|digit|tooth|rib|vertebra|finger|chr(omosome)?))"
)
_DIGITS = set(range(10))
_MIN_SEQUENCE_DENSITY = 0.6  # fraction of a range of numbers that remains after deletions
# Objects in one image from which the values of a class field count as running numbers.
_MIN_SEQUENCE_LENGTH = 3  # with a stem, or with a length that varies between images
_CONCLUSIVE_SEQUENCE_LENGTH = 6
_MIN_SHORT_SEQUENCE_COUNT = 4  # such as `cat1`, `cat2` or a lone `dog1`, which count together
_MIN_IDENTIFIER_COUNT = 6  # names in a dataset that never repeat, and are therefore not classes
_IDENTIFIER = re.compile(r"\d(?:\D*\d){2}")  # has three digits, unlike `CD20` and `L5`
_LONG_IDENTIFIER = re.compile(r"\d(?:\D*\d){7}")  # has eight digits, unlike most part numbers


def is_uuid(name: str) -> bool:
    """Return whether `name` is a UUID and nothing else."""
    return (match := _UUID.fullmatch(name)) is not None and not match[1]


def find_numbering_aliases(
    names_by_image: Sequence[Sequence[str]],
    known_classes: Collection[str],
    are_object_names: bool,
) -> dict[str, str]:
    """Find the names that identify one object, such as `17`, `cell_2` or a UUID.

    Args:
        names_by_image: The name of each shape in each image.
        known_classes: Names that a model or a class list declares, which remain classes.
        are_object_names: Whether the format names objects, as ImageJ does, and has no class field.

    Returns:
        The class of each such name: its stem, or `DEFAULT_CLASS` if it has no specific one.
    """
    all_names = {name for names in names_by_image for name in names}.difference(known_classes)
    aliases = _find_uuid_aliases(names_by_image, all_names, are_object_names)
    matches = {n: m for n in all_names - aliases.keys() if (m := _NUMBERED_NAME.fullmatch(n))}
    groups: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for image_index, names in enumerate(names_by_image):
        for match in filter(None, map(matches.get, names)):
            groups[match[1]][image_index].append(int(match[2]))
    numbers = {
        stem: list(group.values())
        for stem, group in groups.items()
        if not _CATEGORY_STEM.fullmatch(stem)
    }
    stems = {stem for stem in numbers if _is_numbering(stem, numbers[stem], are_object_names)}
    if _are_short_sequences([values for stem in numbers if stem for values in numbers[stem]]):
        stems |= set(filter(None, numbers))
    # Beside `cell_1` to `cell_9`, a single `debris_1` is numbered too.
    stems |= {
        stem
        for stem in numbers
        if (stem in known_classes or (stem and any(stems))) and _is_sequence(numbers[stem])
    }
    aliases |= {name: _get_stem_class(m[1]) for name, m in matches.items() if m[1] in stems}
    if aliases or not _are_identifiers(names_by_image, all_names, are_object_names):
        return aliases
    stem_counts = Counter(match[1] for match in matches.values())
    return dict.fromkeys(all_names, DEFAULT_CLASS) | {
        name: _get_stem_class(match[1])
        for name, match in matches.items()
        if stem_counts[match[1]] > 1 and not re.search(r"\d", match[1])
    }


def _are_identifiers(
    names_by_image: Sequence[Sequence[str]], candidates: set[str], are_object_names: bool
) -> bool:
    """Return whether many objects each have their own name with digits, such as a timestamp."""
    if not (
        sum(map(len, names_by_image)) == len(candidates) >= _MIN_IDENTIFIER_COUNT
        and max(map(len, names_by_image)) >= _MIN_SEQUENCE_LENGTH
        and all(map(_IDENTIFIER.search, candidates))
    ):
        return False
    if are_object_names or all(map(_LONG_IDENTIFIER.search, candidates)):
        return True
    # Otherwise they may be part numbers with one example each, which come in any order.
    matches = {n: m for n in candidates if (m := _NUMBERED_NAME.fullmatch(n))}
    if len(matches) < len(candidates) or any(re.search(r"\d", m[1]) for m in matches.values()):
        return False
    return _are_ascending([[int(matches[name][2]) for name in names] for names in names_by_image])


def _get_stem_class(stem: str | None) -> str:
    return stem if stem and not _GENERIC_STEM.fullmatch(stem) else DEFAULT_CLASS


def _find_uuid_aliases(
    names_by_image: Iterable[Sequence[str]], candidates: set[str], are_object_names: bool
) -> dict[str, str]:
    """A UUID that repeats in a class field is the key of a class, and has no alias."""
    aliases = {n: _get_stem_class(m[1]) for n in candidates if (m := _UUID.fullmatch(n))}
    use_count = sum(name in aliases for names in names_by_image for name in names)
    return aliases if are_object_names or use_count == len(aliases) else {}


def _is_numbering(stem: str, numbers: NumbersByImage, are_object_names: bool) -> bool:
    if are_object_names and _GENERIC_STEM.fullmatch(stem):
        return True
    lengths = set(map(len, numbers))
    if not _is_sequence(numbers):
        # A filter leaves `nucleus_7` and `nucleus_31`, whereas `CD4` and `IL-6` are acronyms.
        is_word = are_object_names and stem != stem.upper()
        return is_word and max(lengths) >= _MIN_SEQUENCE_LENGTH and _are_unique(numbers)
    if are_object_names:
        return max(lengths) > 1
    if not stem and all(set(values) == _DIGITS for values in numbers):
        return False
    is_irregular = len(lengths) > 1 or not _has_repeats_across_images(numbers)
    is_conclusive = is_irregular and len(set().union(*numbers)) > len(_DIGITS)
    if not (is_conclusive or (stem and _GENERIC_STEM.fullmatch(stem)) or _are_ascending(numbers)):
        return False
    has_evidence = bool(stem) or (is_irregular and len(numbers) > 1)
    return max(lengths) >= (_MIN_SEQUENCE_LENGTH if has_evidence else _CONCLUSIVE_SEQUENCE_LENGTH)


def _are_short_sequences(numbers: NumbersByImage) -> bool:
    """Return whether many lists each count up from 1, and some but not all end there."""
    return (
        len(numbers) >= _MIN_SHORT_SEQUENCE_COUNT
        and 1 < sum(len(values) > 1 for values in numbers) < len(numbers)
        and all(values == list(range(1, len(values) + 1)) for values in numbers)
    )


def _are_ascending(numbers: NumbersByImage) -> bool:
    """Return whether most images list their numbers in order, as numbers or as text.

    Objects are numbered as they are drawn, whereas classes come in any order.
    """
    verdicts = [v in (sorted(v), sorted(v, key=str)) for v in numbers if len(v) > 1]
    return 2 * sum(verdicts) > len(verdicts)


def _are_unique(numbers: NumbersByImage) -> bool:
    return all(len(set(values)) == len(values) for values in numbers)


def _has_repeats_across_images(numbers: NumbersByImage) -> bool:
    return len(set().union(*numbers)) < sum(map(len, numbers))


def _is_sequence(numbers: NumbersByImage) -> bool:
    """Return whether the numbers count up from 0 or 1, in each image or over all of them."""
    if not _are_unique(numbers):
        return False
    if not _has_repeats_across_images(numbers):
        numbers = [[value for values in numbers for value in values]]
    return min(map(min, numbers)) <= 1 and all(
        len(values) >= _MIN_SEQUENCE_DENSITY * max(values) for values in numbers
    )
