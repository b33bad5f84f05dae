"""Locating the pages of a TIFF, and grouping them into series.

tifffile's `series` fails on a truncated file, keeps an object for every page, and opens other files
that the metadata names. So pages are indexed here by the offsets of their image file directories
(IFDs), and only the formats of `tiff_vendors` are delegated to it.

`tiff` is a `tifffile.TiffFile` and `page` a `tifffile.TiffPage`.
"""

import math
import re
import struct
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sightword.images.io.calibration import PARSE_ERRORS
from sightword.images.io.geotiff import get_transform_tag_values
from sightword.images.io.imagej import parse_imagej
from sightword.images.io.ome import parse_ome
from sightword.images.io.tiff_metadata import (
    MAX_PAGES,
    MISSING_PAGE,
    StackDescription,
    parse_resolution_tags,
    parse_shaped,
)
from sightword.images.io.tiff_vendors import parse_vendor_format
from sightword.images.metadata import MAX_PLANES, UNKNOWN_AXIS, validate_stack_shape
from sightword.runtime.errors import ImageError

_DESCRIPTION_TAG = 270  # TIFF tag code
# The names of the images that a slide scanner stores beside the specimen's.
_ASSOCIATED_IMAGE_NAME = re.compile(r"(thumbnail|label|macro|map|probability)( image)?", re.I)
_MAX_COMPARED_SAMPLES = 50_000_000  # a larger page is assumed to have overviews, and not decoded
_MIN_OVERVIEW_CORRELATION = 0.9  # with the downscaled page; allows for JPEG and other filters


@dataclass(frozen=True)
class PageSeries:
    """The pages of one image.

    Attributes:
        description: Its axes and calibration.
        offsets: The IFDs that `description.page_indices` index.
        mask_offsets: The IFD of a page's validity mask, by the IFD of that page.
        is_contiguous: Whether the pages' data follows the first page's, without their own IFDs.
        is_truncated: Whether an unknown number of further pages is lost.
    """

    description: StackDescription
    offsets: Sequence[int]
    mask_offsets: dict[int, int] = field(default_factory=dict)
    is_contiguous: bool = False
    is_truncated: bool = False

    def find_page(self, number: int) -> Any:
        """Return the page whose tags describe page `number`, or None if its data is incomplete."""
        first, pages = self.description.page, self.description.pages
        index = self._get_file_index(number)
        if self.is_contiguous and index != MISSING_PAGE:
            end = first.dataoffsets[0] + (index + 1) * first.nbytes
            return first if end <= first.parent.filehandle.size else None
        if pages is not None:
            page = pages[index] if index < len(pages) else None
        elif 0 <= index < len(self.offsets):
            offset = self.offsets[index]
            page = first if offset == first.offset else _read_page(first.parent, offset)
        else:
            page = None
        if page is None or _get_format(page.keyframe)[:2] != _get_format(first)[:2]:
            return None
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        return page if max(ends, default=math.inf) <= first.parent.filehandle.size else None

    def decode_page(self, number: int) -> np.ndarray:
        """Return the samples of page `number`, or raise `ImageError` if they are incomplete."""
        if (page := self.find_page(number)) is None:
            raise ImageError("the image is damaged or truncated (its pixels end early)")
        if not (self.is_contiguous and (index := self._get_file_index(number))):
            return np.asarray(page.asarray(maxworkers=1))
        file = page.parent.filehandle
        file.seek(page.dataoffsets[0] + index * page.nbytes)
        values = file.read_array(page.parent.byteorder + page.dtype.char, page.size)
        return np.reshape(values, page.shape)

    def decode_mask(self, number: int) -> np.ndarray | None:
        """Return the boolean validity mask of page `number`, or else of the first page, or None."""
        if not self.mask_offsets:
            return None
        pages = self.find_page(number), self.description.page
        for offset in filter(None, (self.mask_offsets.get(page.offset) for page in pages)):
            mask_page = _read_page(self.description.page.parent, offset)
            return np.asarray(mask_page.asarray(squeeze=False, maxworkers=1)[0, 0, ..., 0] != 0)
        return None

    def _get_file_index(self, number: int) -> int:
        indices = self.description.page_indices
        return number if indices is None else int(indices[number])


@dataclass(frozen=True)
class _IfdChain:
    """The linked list of a file's image file directories."""

    offsets: array
    missing_offset: int = 0  # of the first unreadable IFD in a truncated file


def find_series(tiff: Any, directory: Path | None) -> tuple[list[PageSeries], list[str]]:
    """Group the pages of a file into images.

    Args:
        tiff: The open file.
        directory: Its directory, for the companion file of an OME-TIFF; None for bytes.

    Returns:
        The series, and notices that name the images which are skipped. Pages that the file marks
        as overviews or masks are skipped without one.
    """
    chain = _read_ifd_chain(tiff)
    descriptions = _parse_descriptions(tiff, chain, directory)
    is_described = np.zeros(len(chain.offsets), bool)
    for description in descriptions:
        if (indices := description.page_indices) is not None:
            is_described[indices[(indices >= 0) & (indices < len(is_described))]] = True
        else:
            is_described[: None if description.pages else description.page_count] = True
    descriptions, notices = _drop_associated_images(descriptions)
    series = [_locate_pages(description, chain) for description in descriptions]
    if is_described.all():
        return series, notices
    others = array("q", np.array(chain.offsets)[~is_described].tolist())
    main_pages = [description.page for description in descriptions]
    groups, mask_offsets = _group_pages(tiff, replace(chain, offsets=others), main_pages, notices)
    return [replace(each, mask_offsets=mask_offsets) for each in series + groups], notices


def _parse_descriptions(
    tiff: Any, chain: _IfdChain, directory: Path | None
) -> list[StackDescription]:
    """Return the images of the first kind of valid metadata. Corrupt metadata is ignored."""
    page = tiff.pages.first

    def read_page(index: int) -> Any:
        is_present = 0 <= index < len(chain.offsets)
        return _read_complete_page(tiff, chain.offsets[index]) if is_present else None

    def parse_whole_file() -> StackDescription | None:
        description = parse_shaped(page)  # that of a loop of writes covers only the first array
        return description if description and description.page_count >= len(chain.offsets) else None

    for parse in (
        lambda: parse_ome(page, read_page, directory),
        lambda: [None if page.is_reduced else parse_imagej(tiff, page)],
        lambda: parse_vendor_format(tiff),
        lambda: [parse_whole_file()],
    ):
        try:
            if descriptions := list(filter(None, parse())):
                for description in descriptions:
                    validate_stack_shape(description.axes, description.shape)
                return descriptions
        except ImageError:
            raise
        except PARSE_ERRORS:
            continue
    return []


def _drop_associated_images(
    descriptions: list[StackDescription],
) -> tuple[list[StackDescription], list[str]]:
    """Remove a slide's label and macro photo, thumbnails, and pyramid levels stored as images."""
    kept: list[StackDescription] = []
    names = []
    for number, each in enumerate(descriptions, 1):
        is_copy = (
            bool(kept)
            and not each.pixel_size
            and each.page_count in (1, kept[-1].page_count)
            and each.pages is None
            and _is_overview(each.page, kept[-1].page)
        )
        if is_copy or (each.page_count == 1 and _ASSOCIATED_IMAGE_NAME.fullmatch(each.name)):
            names.append(each.name or f"image {number}")
        elif not each.page.is_reduced:
            kept.append(each)
    if not kept:
        return descriptions, []
    return kept, [f"skipping the previews and slide labels: {', '.join(names)}"] if names else []


def _locate_pages(description: StackDescription, chain: _IfdChain) -> PageSeries:
    page, page_count = description.page, description.page_count
    is_contiguous = (
        description.pages is None
        and page.offset == chain.offsets[0]
        and len(chain.offsets) < page_count
        and (_count_contiguous_pages(page, chain) or page_count) >= page_count
    )
    return PageSeries(description, chain.offsets, is_contiguous=is_contiguous)


def _group_pages(
    tiff: Any, chain: _IfdChain, main_pages: list[Any], notices: list[str]
) -> tuple[list[PageSeries], dict[int, int]]:
    """Make a series of each run of undescribed pages with one format and calibration.

    Returns the series and `PageSeries.mask_offsets`, and adds skipped overviews to `notices`.
    """
    if len(chain.offsets) > MAX_PLANES:
        raise ImageError(f"the pages exceed the limit of {MAX_PLANES:,}; save it in parts")
    first_pages: dict[tuple, Any] = {}  # by format
    entries, mask_offsets, missing_offset = [], {}, chain.missing_offset
    previous = main_pages[-1] if main_pages else None
    for offset in chain.offsets:
        if (page := _read_complete_page(tiff, offset)) is None:
            missing_offset = offset
            break
        if page.is_mask:
            if previous and page.shaped[2:4] == previous.shaped[2:4]:
                mask_offsets[previous.offset] = offset
        elif not page.is_reduced:
            previous = page
            first_pages.setdefault(_get_format(page), page)
            entries.append((offset, _get_format(page), _get_page_metadata(page)))
    if not (entries or main_pages):
        return [_describe_run(tiff, _IfdChain(chain.offsets[:1], missing_offset))], {}
    overview_formats = _find_overview_formats(first_pages, main_pages)
    runs: list[array] = []
    run_format, skipped = None, Counter[str]()
    run_metadata: tuple = ()
    for offset, page_format, metadata in entries:
        if page_format in overview_formats:
            page = first_pages[page_format]
            skipped[f"{page.imagewidth}×{page.imagelength}"] += 1
            continue
        pairs = zip(metadata, run_metadata, strict=False)
        if page_format != run_format or any(new and new != old for new, old in pairs):
            runs.append(array("q"))
            run_format, run_metadata = page_format, metadata
        runs[-1].append(offset)
    if skipped:
        sizes = ", ".join(f"{count} of {size}" for size, count in skipped.items())
        notices.append(f"skipping pages that are downscaled copies of another: {sizes}")
    chains = [_IfdChain(run, missing_offset if run is runs[-1] else 0) for run in runs]
    return [_describe_run(tiff, run) for run in chains], mask_offsets


def _get_page_metadata(page: Any) -> tuple:
    """Return what starts a new series if a page states it differently from the previous pages."""
    shape = pixel_size = None
    with suppress(*PARSE_ERRORS):
        pixel_size = parse_resolution_tags(page)
        if page.shaped_description:
            shape = (each.axes, each.shape) if (each := parse_shaped(page)) else "one page"
    return shape, pixel_size, get_transform_tag_values(page)


def _describe_run(tiff: Any, chain: _IfdChain) -> PageSeries:
    page, page_count = _read_page(tiff, chain.offsets[0]), len(chain.offsets)
    array_description = None
    with suppress(*PARSE_ERRORS):
        array_description = parse_shaped(page)
    if not array_description and page_count == 1 and chain.missing_offset:
        page_count = _count_contiguous_pages(page, chain) or 1
    description = array_description or StackDescription(page, page.axes, page.shape)
    array_count = -(-page_count // description.page_count)
    if array_count > 1 or not array_description:
        axes, shape = UNKNOWN_AXIS + description.axes, (array_count, *description.shape)
        description = replace(description, axes=axes, shape=shape)
    is_truncated = bool(chain.missing_offset) or (page_count > 1 and has_lost_description(tiff))
    return replace(_locate_pages(description, chain), is_truncated=is_truncated)


def _find_overview_formats(first_pages: dict[tuple, Any], main_pages: list[Any]) -> set[tuple]:
    """Compare each format's first page with the largest page, and with the last full-size one."""
    if not first_pages:
        return set()
    largest = previous = max([*main_pages, *first_pages.values()], key=lambda page: page.size)
    formats = set()
    for page_format, page in first_pages.items():
        if any(
            _is_overview(page, main) for main in {p.offset: p for p in (largest, previous)}.values()
        ):
            formats.add(page_format)
        else:
            previous = page
    return formats


def _is_overview(page: Any, main: Any) -> bool:
    """Return whether `page` shows the content of `main` at a lower resolution."""
    size = page.imagewidth, page.imagelength
    expected_height = size[0] * main.imagelength / main.imagewidth
    if size[0] >= main.imagewidth or abs(expected_height - size[1]) > 2:
        return False
    if max(main.size, page.size) > _MAX_COMPARED_SAMPLES:
        return True
    try:
        small, large = (
            each.asarray(squeeze=False, maxworkers=1)[:, 0].mean(axis=(0, 3), dtype=np.float32)
            for each in (page, main)
        )
    except Exception:  # reported when that page itself is read
        return False
    with np.errstate(all="ignore"):  # a constant page has no correlation, and is kept
        return any(
            np.corrcoef(cv2.resize(large, size, interpolation=method).ravel(), small.ravel())[0, 1]
            >= _MIN_OVERVIEW_CORRELATION
            for method in (cv2.INTER_AREA, cv2.INTER_NEAREST)
        )


def _read_ifd_chain(tiff: Any) -> _IfdChain:
    """Follow the list for at most `MAX_PAGES`, and stop at a cycle."""
    spec, file = tiff.tiff, tiff.filehandle
    offsets, offset, max_offset = array("q"), tiff.pages.first.offset, 0
    while offset and len(offsets) < MAX_PAGES and (offset > max_offset or offset not in offsets):
        try:
            file.seek(min(offset, file.size))
            (tag_count,) = struct.unpack(spec.tagnoformat, file.read(spec.tagnosize))
            file.seek(min(offset + spec.tagnosize + tag_count * spec.tagsize, file.size))
            (next_offset,) = struct.unpack(spec.offsetformat, file.read(spec.offsetsize))
        except struct.error:
            return _IfdChain(offsets, offset) if offsets else _IfdChain(array("q", [offset]))
        offsets.append(offset)
        offset, max_offset = next_offset, max(max_offset, offset)
    return _IfdChain(offsets)


def _read_page(tiff: Any, offset: int) -> Any:
    import tifffile

    if offset == tiff.pages.first.offset:
        return tiff.pages.first
    tiff.filehandle.seek(offset)
    return tifffile.TiffPage(tiff, index=1)


def _read_complete_page(tiff: Any, offset: int) -> Any:
    """Return None if the IFD at `offset` is truncated or corrupt."""
    with suppress(ValueError, struct.error):
        page = _read_page(tiff, offset)
        return page if page.dataoffsets and page.shape else None
    return None


def _get_format(page: Any) -> tuple:
    return page.shaped, page.dtype, page.photometric


def _count_contiguous_pages(page: Any, chain: _IfdChain) -> int | None:
    """Count the pages whose data lies between the first two IFDs; None if there is one IFD.

    ImageJ and tifffile write a stack's data in one block, with the other IFDs after it or omitted.
    """
    start = page.dataoffsets[0]
    if not page.is_final or start < page.offset:
        return 1
    end = chain.offsets[1] if len(chain.offsets) > 1 else chain.missing_offset
    return max((end - start) // page.nbytes, 1) if end else None


def has_lost_description(tiff: Any) -> bool:
    """Return whether the description was truncated, as OME-XML is written last in a file."""
    spec, file = tiff.tiff, tiff.filehandle
    file.seek(tiff.pages.first.offset)
    (tag_count,) = struct.unpack(spec.tagnoformat, file.read(spec.tagnosize))
    for code, _, length, value in struct.iter_unpack(
        spec.tagheaderformat, file.read(tag_count * spec.tagsize)
    ):
        if code == _DESCRIPTION_TAG and length > len(value):
            return struct.unpack(spec.offsetformat, value)[0] + length > file.size
    return False
