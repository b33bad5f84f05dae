"""Converting between GeoTIFF tags and the transform and CRS of a `Georeference`.

`page` is a `tifffile.TiffPage`. `keys` are its GeoKeys, by tifffile's names.
"""

import io
import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import IO, Any

import numpy as np

from sightword.images.georeference import AffineTransform, Georeference
from sightword.images.io.calibration import PARSE_ERRORS
from sightword.images.io.sidecars import parse_crs

# TIFF tag codes.
_SCALE_TAG, _TIEPOINT_TAG, _MATRIX_TAG = 33550, 33922, 34264
_KEYS_TAG, _DOUBLES_TAG, _TEXT_TAG, _RPC_TAG = 34735, 34736, 34737, 50844
_GEO_TAGS = (_SCALE_TAG, _TIEPOINT_TAG, _MATRIX_TAG, _KEYS_TAG, _DOUBLES_TAG, _TEXT_TAG, _RPC_TAG)
# GeoKey IDs, and values of those keys.
_MODEL_KEY, _RASTER_KEY, _GEOGRAPHIC_KEY = 1024, 1025, 2048
_PROJECTED_KEY, _CITATION_KEY = 3072, 3073
_MODEL_PROJECTED, _MODEL_GEOGRAPHIC, _USER_DEFINED = 1, 2, 32767
_PIXEL_IS_AREA, _PIXEL_IS_POINT = 1, 2
_WKT_PREFIX = "ESRI PE String = "  # in a citation, for a CRS that GeoKeys cannot express
_JP2_SIGNATURE = b"\0\0\0\x0cjP  \r\n\x87\n"
_GEOJP2_UUID = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_MAX_GEOJP2_BYTES = 2**20  # the box holds a GeoTIFF of one pixel
_WGS84_CODE = 4326  # in the EPSG registry

# PROJ's name of each value of ProjCoordTransGeoKey.
_PROJECTIONS = {
    **{1: "tmerc", 3: "omerc +no_uoff", 4: "labrd", 7: "merc", 8: "lcc", 9: "lcc", 10: "laea"},
    **{11: "aea", 12: "aeqd", 13: "eqdc", 14: "stere", 15: "stere", 16: "sterea", 17: "eqc"},
    **{18: "cass", 19: "gnom", 20: "mill", 21: "ortho", 22: "poly", 23: "robin", 24: "sinu"},
    **{25: "vandg", 26: "nzmg", 27: "tmerc +axis=wsu", 28: "cea", 9815: "omerc"},
}
_LAMBERT_ONE_PARALLEL, _POLAR_STEREOGRAPHIC = 9, 15
# The GeoKeys that may hold each PROJ parameter, without the prefix "Proj" and the suffix "GeoKey".
_PARAMETER_KEYS = {
    "lat_0": ("NatOriginLat", "FalseOriginLat", "CenterLat"),
    "lon_0": ("StraightVertPoleLong", "NatOriginLong", "FalseOriginLong", "CenterLong"),
    "lonc": ("CenterLong",),
    "lat_1": ("StdParallel1",),
    "lat_2": ("StdParallel2",),
    "lat_ts": ("StdParallel1",),
    "k_0": ("ScaleAtNatOrigin", "ScaleAtCenter"),
    "alpha": ("AzimuthAngle",),
    "gamma": ("RectifiedGridAngle",),
    "x_0": ("FalseEasting", "FalseOriginEasting", "CenterEasting"),
    "y_0": ("FalseNorthing", "FalseOriginNorthing", "CenterNorthing"),
}


def has_geotiff_tags(page: Any) -> bool:
    """Return whether `page` has any georeferencing tag."""
    return any(code in page.tags for code in _GEO_TAGS)


def get_transform_tag_values(page: Any) -> tuple:
    """Return the values of the tags that position `page` on the map; () without any."""
    codes = (_SCALE_TAG, _TIEPOINT_TAG, _MATRIX_TAG)
    return tuple(np.ravel(page.tags.valueof(code)).tolist() for code in codes if code in page.tags)


def copy_geotiff_tags(page: Any) -> list:
    """Return the georeferencing tags of `page`, in the format of tifffile's `extratags`."""

    def encode_value(value: Any) -> Any:
        return value.encode() if isinstance(value, str) else np.ravel(value).tolist()

    tags = [page.tags[code] for code in _GEO_TAGS if code in page.tags]
    return [(tag.code, int(tag.dtype), tag.count, encode_value(tag.value), True) for tag in tags]


def build_geotiff_tags(georeference: Georeference) -> list:
    """Return the tags that state `georeference`, in the format of tifffile's `extratags`."""
    a, b, c, d, e, f = georeference.transform
    doubles = {_SCALE_TAG: [a, -e, 0], _TIEPOINT_TAG: [0, 0, 0, c, f, 0]}
    if b or d or a < 0 or e > 0:
        doubles = {_MATRIX_TAG: [a, b, 0, c, d, e, 0, f, 0, 0, 0, 0, 0, 0, 0, 1]}
    tags: list = [(code, "d", len(values), values, True) for code, values in doubles.items()]
    if not georeference.crs:
        return tags
    from pyproj import CRS

    crs = CRS(georeference.crs)
    if (code := crs.to_epsg()) and code < _USER_DEFINED:
        model = _MODEL_GEOGRAPHIC if crs.is_geographic else _MODEL_PROJECTED
        crs_key = [_GEOGRAPHIC_KEY if crs.is_geographic else _PROJECTED_KEY, 0, 1, code]
    else:
        text = f"{_WKT_PREFIX}{crs.to_wkt('WKT1_ESRI')}|".encode("ascii", "replace")
        model, crs_key = _USER_DEFINED, [_CITATION_KEY, _TEXT_TAG, len(text), 0]
        tags.append((_TEXT_TAG, "s", 0, text, True))
    directory = [1, 1, 0, 3, _MODEL_KEY, 0, 1, model, _RASTER_KEY, 0, 1, _PIXEL_IS_AREA, *crs_key]
    return [*tags, (_KEYS_TAG, "H", len(directory), directory, True)]


def parse_geotiff_tags(page: Any) -> tuple[AffineTransform | None, str | None]:
    """Return the transform and the CRS that `page` states. Either is None if absent or corrupt."""
    transform, crs = None, None
    keys: dict[str, Any] = {}
    with suppress(*PARSE_ERRORS):
        keys = page.geotiff_tags or {}
    with suppress(*PARSE_ERRORS):
        transform = _parse_transform(page, keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT)
    if keys:
        from pyproj.exceptions import ProjError

        items = tuple((k, v) for k, v in keys.items() if isinstance(v, int | float | str))
        with suppress(*PARSE_ERRORS, ProjError):
            crs = _parse_crs_keys(items)
    return transform, crs


def parse_geojp2_box(file: IO[bytes]) -> tuple[AffineTransform | None, str | None] | None:
    """Like `parse_geotiff_tags` for the GeoTIFF in a JPEG 2000 file; None for any other file."""
    file.seek(0)
    if file.read(len(_JP2_SIGNATURE)) != _JP2_SIGNATURE:
        return None
    while len(header := file.read(8)) == 8 and (size := int.from_bytes(header[:4])) >= 8:
        end = file.tell() + size - 8
        if header[4:] == b"uuid" and file.read(len(_GEOJP2_UUID)) == _GEOJP2_UUID:
            import tifffile

            with suppress(*PARSE_ERRORS):
                content = io.BytesIO(file.read(min(end - file.tell(), _MAX_GEOJP2_BYTES)))
                return parse_geotiff_tags(tifffile.TiffFile(content).pages.first)
        file.seek(end)
    return None


def _parse_transform(page: Any, is_pixel_point: bool) -> AffineTransform | None:
    tiepoints = np.reshape(page.tags.valueof(_TIEPOINT_TAG, ()), (-1, 6))
    if (scale := page.tags.valueof(_SCALE_TAG)) is not None and scale[0] and scale[1]:
        column, row, _, x, y, _ = tiepoints[0] if len(tiepoints) else (0,) * 6
        a, b, c, d, e, f = scale[0], 0, x - column * scale[0], 0, -scale[1], y + row * scale[1]
    elif _MATRIX_TAG in page.tags:
        a, b, _, c, d, e, _, f = np.ravel(page.tags.valueof(_MATRIX_TAG))[:8]
    elif len(tiepoints) >= 3:  # ground control points, to which an affine transform is fitted
        pixels = np.column_stack([tiepoints[:, :2], np.ones(len(tiepoints))])
        (a, b, c), (d, e, f) = np.linalg.lstsq(pixels, tiepoints[:, 3:5])[0].T
    else:
        return None
    if is_pixel_point:
        c, f = c - (a + b) / 2, f - (d + e) / 2
    is_valid = np.isfinite([a, b, c, d, e, f]).all() and a * e != b * d
    return (float(a), float(b), float(c), float(d), float(e), float(f)) if is_valid else None


@lru_cache(64)
def _parse_crs_keys(items: tuple[tuple[str, Any], ...]) -> str | None:
    """Take the keys as pairs, so that the tiles of one survey share a cache entry."""
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    keys = dict(items)
    unit_code, unit_size = keys.get("ProjLinearUnitsGeoKey"), keys.get("ProjLinearUnitSizeGeoKey")
    meters = _get_unit_size(unit_code) or unit_size
    if code := _get_code(keys, "ProjectedCSTypeGeoKey"):
        with suppress(CRSError):
            crs = CRS.from_epsg(code)
            if not meters or math.isclose(crs.axis_info[0].unit_conversion_factor, meters):
                return f"EPSG:{code}"
            return _replace_unit(crs, "LinearUnit", meters)
    for citation in keys.values():
        if match := re.search(rf"{_WKT_PREFIX}(.*\])", str(citation)):
            with suppress(ValueError):
                return parse_crs(match[1])
    if keys.get("GTModelTypeGeoKey") == _MODEL_GEOGRAPHIC:
        code = _get_code(keys, "GeographicTypeGeoKey")
        if code:
            return f"EPSG:{code}"
        radians = _get_unit_size(keys.get("GeogAngularUnitsGeoKey")) or math.radians(1)
        return _replace_unit(_build_geographic_crs(keys), "AngularUnit", radians)
    with suppress(CRSError):
        if conversion := _build_conversion(keys, meters or 1):
            from pyproj.crs import ProjectedCRS

            crs = ProjectedCRS(conversion, geodetic_crs=_build_geographic_crs(keys))
            return _replace_unit(crs, "LinearUnit", meters or 1)
    return parse_crs(f'LOCAL_CS["unknown",UNIT["unknown",{meters}]]') if meters else None


def _get_code(keys: dict[str, Any], name: str) -> int | None:
    """Return the EPSG code in the key `name`, or None if it is absent or user-defined."""
    code = int(keys.get(name, 0))
    return code if 0 < code < _USER_DEFINED else None


def _get_unit_size(code: int | None) -> float | None:
    """Return the EPSG unit `code` in meters or radians."""
    from pyproj.database import get_units_map

    units = get_units_map("EPSG").values() if code else ()
    return next((unit.conv_factor for unit in units if int(unit.code) == code), None)


def _replace_unit(crs: Any, unit_type: str, size: float) -> str:
    """Return the WKT of `crs` with axes whose unit is `size` meters or radians."""
    from pyproj import CRS

    definition = crs.to_json_dict()
    definition.pop("id", None)
    for axis in definition["coordinate_system"]["axis"]:
        axis["unit"] = {"type": unit_type, "name": "unknown", "conversion_factor": size}
    return CRS.from_json_dict(definition).to_wkt()


def _build_geographic_crs(keys: dict[str, Any]) -> Any:
    from pyproj import CRS
    from pyproj.crs import Datum, Ellipsoid, GeographicCRS

    if code := _get_code(keys, "GeographicTypeGeoKey"):
        return CRS.from_epsg(code)
    if code := _get_code(keys, "GeogGeodeticDatumGeoKey"):
        return GeographicCRS(datum=Datum.from_epsg(code))
    major, minor = keys.get("GeogSemiMajorAxisGeoKey"), keys.get("GeogSemiMinorAxisGeoKey")
    if not major and (code := _get_code(keys, "GeogEllipsoidGeoKey")):
        ellipsoid = Ellipsoid.from_epsg(code)
        major, minor = ellipsoid.semi_major_metre, ellipsoid.semi_minor_metre
    if not major:
        return CRS.from_epsg(_WGS84_CODE)
    inverse_flattening = keys.get("GeogInvFlatteningGeoKey")
    shape = f"+rf={inverse_flattening}" if inverse_flattening else f"+b={minor or major}"
    return CRS(f"+proj=longlat +a={major} {shape} +pm={keys.get('GeogPrimeMeridianLongGeoKey', 0)}")


def _build_conversion(keys: dict[str, Any], meters_per_unit: float) -> Any:
    """Return the `CoordinateOperation` of a user-defined projection, or None if it is unknown."""
    from pyproj import CRS
    from pyproj.crs import CoordinateOperation

    if code := _get_code(keys, "ProjectionGeoKey"):
        return CoordinateOperation.from_epsg(code)
    if (method := keys.get("ProjCoordTransGeoKey")) not in _PROJECTIONS:
        return None
    parameters = {}
    for parameter, names in _PARAMETER_KEYS.items():
        if values := [keys[key] for name in names if (key := f"Proj{name}GeoKey") in keys]:
            parameters[parameter] = values[0] * (meters_per_unit if parameter[0] in "xy" else 1)
    latitude = parameters.get("lat_0", 0)
    if method == _LAMBERT_ONE_PARALLEL:
        parameters["lat_1"] = latitude
    elif method == _POLAR_STEREOGRAPHIC:  # the origin's key holds the latitude of true scale
        parameters |= {"lat_0": math.copysign(90, latitude), "lat_ts": latitude}
    text = " ".join(f"+{name}={value}" for name, value in parameters.items())
    return CRS(f"+proj={_PROJECTIONS[method]} {text}").coordinate_operation
