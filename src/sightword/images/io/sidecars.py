"""The GIS files beside an image: a world file, `.prj`, GDAL's `.aux.xml` and `.msk`."""

import codecs
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sightword.images.georeference import AffineTransform, Georeference
from sightword.images.io.calibration import PARSE_ERRORS

_MAX_TEXT_BYTES = 2**24  # an .aux.xml file may hold histograms
_SIDECAR_SUFFIX = re.compile(r"\.(wld|prj|aux\.xml|msk|(t[fi]|j[gp2]|p[gn]|b[pm]|g[fi])\w{0,2}w)$")


@dataclass(frozen=True)
class Sidecars:
    """What the files beside an image state. As in GDAL, `.aux.xml` overrides the image's tags.

    Attributes:
        aux_transform: From `.aux.xml`.
        aux_crs: From `.aux.xml`.
        world_transform: From the world file.
        prj_crs: From `.prj`.
        nodata_values: The text of the nodata value, by zero-based band index.
        mask_path: A TIFF that is 0 at nodata pixels.
        notices: One message for each unreadable file.
    """

    aux_transform: AffineTransform | None = None
    aux_crs: str | None = None
    world_transform: AffineTransform | None = None
    prj_crs: str | None = None
    nodata_values: dict[int, str] = field(default_factory=dict)
    mask_path: Path | None = None
    notices: tuple[str, ...] = ()

    def merge_georeference(
        self, transform: AffineTransform | None = None, crs: str | None = None
    ) -> Georeference | None:
        """Combine the sidecars with the image's own `transform` and `crs`."""
        transform = self.aux_transform or transform or self.world_transform
        return Georeference(transform, self.aux_crs or crs or self.prj_crs) if transform else None

    def get_nodata_values(self, band_count: int, default: str | None = None) -> list[str | None]:
        """Return the nodata value of each band, with `default` where the sidecars have none."""
        return [self.nodata_values.get(band, default) for band in range(band_count)]

    def read_valid_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a boolean mask of `shape`, (height, width), that is False where `.msk` is 0."""
        if not self.mask_path:
            return np.ones(shape, bool)
        import tifffile

        with tifffile.TiffFile(self.mask_path) as tiff:
            page = tiff.pages.first
            if page.shaped[2:4] != shape:
                raise ValueError(f"{self.mask_path.name} is not of the image's size")
            return np.asarray(page.asarray(squeeze=False, maxworkers=1).any(axis=(0, 1, 4)))


def is_sidecar_name(name: str) -> bool:
    """Return whether `name` is that of a file which describes an image beside it."""
    return bool(_SIDECAR_SUFFIX.search(name.lower()))


def find_sidecars(path: Path) -> tuple[Path, ...]:
    """Return the existing sidecar files of the image at `path`."""
    stem, suffix = os.path.splitext(path)  # noqa: PTH122  (Path objects would triple the time)
    world_suffixes = (f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w") if suffix else ()
    names = [f"{path}.aux.xml", f"{path}.msk"]
    for sidecar_suffix in (*world_suffixes, ".wld", ".prj"):
        names += [stem + sidecar_suffix.lower(), stem + sidecar_suffix.upper()]
    return tuple(map(Path, filter(os.path.isfile, names)))


def read_sidecars(paths: Iterable[Path]) -> Sidecars:
    """Parse the result of `find_sidecars`. The first file of each type takes precedence."""
    fields: dict = {}
    notices = []
    for path in paths:
        try:
            match path.suffix.lower():
                case ".xml":
                    fields |= _parse_aux_xml(_read_text(path))
                case ".msk":
                    fields["mask_path"] = path
                case ".prj":
                    fields.setdefault("prj_crs", parse_crs(_read_text(path)))
                case _:
                    fields.setdefault("world_transform", _parse_world_file(_read_text(path)))
        except (*PARSE_ERRORS, OSError) as error:
            notices.append(f"ignoring {path.name}, which is unreadable ({error})")
    return Sidecars(**fields, notices=tuple(notices))


def parse_crs(text: str) -> str:
    """Return `text` as the `crs` of a `Georeference`, or raise `ValueError` if PROJ rejects it."""
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        return CRS(text.strip()).to_wkt()
    except CRSError:
        raise ValueError("expected a CRS as WKT, a PROJ string or an authority code") from None


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_MAX_TEXT_BYTES)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").strip("\0\x1a \r\n")


def _parse_numbers(words: list[str]) -> list[float]:
    numbers = [float(word.replace(",", ".")) for word in words]
    if len(numbers) != 6 or not all(map(math.isfinite, numbers)):
        raise ValueError(f"expected 6 finite numbers, got {len(numbers)} values")
    return numbers


def _parse_world_file(text: str) -> AffineTransform:
    a, d, b, e, x, y = _parse_numbers(text.split()[:6])
    if a * e == b * d:
        raise ValueError("its pixels have an area of 0")
    return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2  # x and y are of the first pixel's center


def _parse_aux_xml(text: str) -> dict:
    from defusedxml.ElementTree import fromstring

    root = fromstring(text)
    shared_values = root.findtext("Metadata/MDI[@key='NODATA_VALUES']", "").split()
    fields: dict = {"nodata_values": dict(enumerate(shared_values))}
    for band in root.iterfind("PAMRasterBand[NoDataValue]"):
        fields["nodata_values"][int(band.get("band", 1)) - 1] = band.findtext("NoDataValue")
    if numbers := root.findtext("GeoTransform"):
        c, a, b, f, d, e = _parse_numbers(numbers.split(","))
        fields["aux_transform"] = (a, b, c, d, e, f)
    if wkt := root.findtext("SRS") or root.findtext(".//SpatialReference/WKT"):  # GDAL; ArcGIS
        fields["aux_crs"] = parse_crs(wkt)
    return fields
