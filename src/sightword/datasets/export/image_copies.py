"""Image copies that align with their annotations in any tool, including one that ignores EXIF."""

import filecmp
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from sightword.datasets.file_names import fold_name
from sightword.datasets.samples import Annotation, Dataset, Sample
from sightword.images import ImageSource, Picture, PlaneRef, is_image_name
from sightword.images.color import get_class_color
from sightword.images.geometry import Size
from sightword.images.io import load_image
from sightword.images.io.files import wrap_decode_errors
from sightword.images.io.sidecars import find_sidecars
from sightword.images.io.tiff_writer import StackMetadata, write_stack
from sightword.images.metadata import apply_orientation
from sightword.runtime.files import replace_atomically
from sightword.runtime.progress import track_progress

# Few tools can open these formats, so their copies are JPEG files.
_TRANSCODED_FORMATS = ("HEIF", "AVIF")
_TRANSCODED_SUFFIXES = (".heic", ".heif", ".hif", ".avif")
_JPEG_QUALITY = 95  # Pillow's scale, from 0 to 100


def copy_images(
    dataset: Dataset,
    directory: Path,
    keep_directories: bool = False,
    high_bit_depth_as_tiff: bool = False,
) -> Iterator[tuple[str, Sample, Size, Sequence[Annotation]]]:
    """Copy each image to `directory`, under a unique stem.

    Yields:
        The copy's path relative to `directory`, the sample, its image size and its annotations.
    """
    directory.mkdir(parents=True, exist_ok=True)
    samples = dataset.samples
    parents = [Path(sample.name).parent.parts if keep_directories else () for sample in samples]
    if all(parent[:1] == (directory.name,) for parent in parents):  # avoids images/images/
        parents = [parent[1:] for parent in parents]
    stem_counts: dict[str, int] = {}
    pairs = zip(samples, parents, strict=True)
    for sample, parent in track_progress(pairs, "Exporting", len(samples)):
        image, annotations = sample.open()
        directory.joinpath(*parent).mkdir(parents=True, exist_ok=True)
        stem = base = "/".join([*parent, Path(sample.name).stem.lstrip(".") or "image"])
        if image.is_stack_plane:
            stem = base = f"{base}-plane-{image.index}"
        while fold_name(stem) in stem_counts:
            stem_counts[fold_name(base)] += 1
            stem = f"{base}-{stem_counts[fold_name(base)]}"
        stem_counts[fold_name(stem)] = 1
        # A byte-for-byte copy would lose the axes that a PlaneRef specifies.
        path = None if isinstance(sample.image, PlaneRef) else image.path
        source = path if path and is_image_name(path.name) else None
        is_multichannel = image.layout.channels > 1 and not image.header.is_color
        needs_tiff = not source or (high_bit_depth_as_tiff and image.format != "TIFF")
        if image.is_stack_plane or (is_multichannel and not source):
            target = directory / (stem + (".jpg" if image.layout.is_video else ".tif"))
            write_plane(image, target)
        elif image.is_high_bit_depth and needs_tiff:
            target = directory / f"{stem}.tif"
            _write_high_bit_depth(sample.image, image, target, "TIFF")
        elif source:
            target = directory / (stem + get_copy_suffix(source))
            write_upright_copy(source, image, target)
            for sidecar, sidecar_target in list_sidecar_copies(source, target):
                copy_file(sidecar, sidecar_target)
        else:
            target = directory / f"{stem}.png"
            Image.fromarray(image.pixels()).save(target)
        yield target.relative_to(directory).as_posix(), sample, image.size, annotations


def list_sidecar_copies(source: Path, target: Path) -> list[tuple[Path, Path]]:
    """List the sidecar files, such as a world file, that belong beside the copy of an image.

    Args:
        source: An image file.
        target: Its existing copy.

    Returns:
        Each sidecar of `source` with its path beside `target`. There are none for a re-encoded
        copy, as a georeference and a nodata mask refer to the stored pixels.
    """
    if not (sidecars := find_sidecars(source)) or not filecmp.cmp(source, target):
        return []
    return [(s, target.with_name(target.stem + s.name[len(source.stem) :])) for s in sidecars]


def get_copy_suffix(source: Path) -> str:
    """Get the suffix of the file that `write_upright_copy` writes.

    Args:
        source: An image file.

    Returns:
        ".jpg" for HEIC and AVIF, and otherwise the suffix of `source`.
    """
    return ".jpg" if source.suffix.lower() in _TRANSCODED_SUFFIXES else source.suffix


def write_upright_copy(source: Path, image: Picture, target: Path) -> None:
    """Copy an image file. It is re-encoded only if EXIF rotates it, or if it is HEIC or AVIF.

    Args:
        source: The image file.
        image: The same file, opened.
        target: The output file, with the suffix that `get_copy_suffix` returns.
    """
    is_transcoded = image.format in _TRANSCODED_FORMATS
    if image.orientation == 1 and not is_transcoded:
        copy_file(source, target)
        return
    with replace_atomically(target) as temp_path:
        if image.is_high_bit_depth:
            _write_high_bit_depth(source, image, temp_path, image.format)
        elif is_transcoded or image.format == "JPEG":
            _write_jpeg(image.pixels(), temp_path)
        else:
            Image.fromarray(image.pixels()).save(temp_path, image.format, lossless=True)


def write_plane(plane: Picture, target: Path) -> None:
    """Write a video frame as JPEG, or a stack's plane as TIFF with its raw values and pixel size.

    Args:
        plane: The frame or plane.
        target: The output file.
    """
    if plane.layout.is_video:
        with replace_atomically(target) as temp_path:
            pixels = plane.pixels() if plane.is_high_bit_depth else plane.read_bands()
            _write_jpeg(np.ma.getdata(pixels), temp_path)
        return
    names = plane.layout.channel_names
    values = np.ma.getdata(plane.read_bands())[..., : len(names)]
    is_gray_or_rgb = len(names) == 1 or (plane.header.is_color and len(names) == 3)
    write_stack(
        target,
        [values[..., 0] if len(names) == 1 else values],
        StackMetadata(pixel_size=plane.pixel_size, geotiff_tags=plane.read_geotiff_tags()),
        math.ceil(values[np.isfinite(values)].max(initial=1)),
        channels=[] if is_gray_or_rgb else [(n, get_class_color(i)) for i, n in enumerate(names)],
    )


def copy_file(source: Path, target: Path) -> None:
    """Copy a file atomically, with its access and modification times.

    Args:
        source: The file to copy.
        target: The output file, which is replaced if it exists.
    """
    with replace_atomically(target) as temp_path:
        shutil.copyfile(source, temp_path)
        status = source.stat()
        os.utime(temp_path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _write_jpeg(pixels: np.ndarray, path: Path) -> None:
    Image.fromarray(pixels).save(path, "JPEG", quality=_JPEG_QUALITY, subsampling=0)


def _write_high_bit_depth(
    source: ImageSource, image: Picture, target: Path, file_format: str | None
) -> None:
    """Write the raw values, with the EXIF orientation applied, as PNG or otherwise as TIFF."""
    import imagecodecs
    import tifffile

    with wrap_decode_errors(image.name):
        values = apply_orientation(np.asarray(load_image(source)[1]), image.orientation)
    if file_format == "PNG":
        target.write_bytes(imagecodecs.png_encode(values))
    else:
        is_color = values.shape[2:] in ((3,), (4,))
        photometric, tags = "rgb" if is_color else None, image.read_geotiff_tags()
        tifffile.imwrite(target, values, photometric=photometric, extratags=tags)
