"""`Georeference`: the position of an image on a map, and the ground size of its pixels."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAP_UNIT = "map unit"  # the unit of lengths in an unknown CRS

# A projection whose lengths are this close to the ground's, such as UTM or a national grid, is
# taken at face value, so that results equal those of a GIS.
_MAX_NOMINAL_SCALE_ERROR = 0.005

type AffineTransform = tuple[float, float, float, float, float, float]


@dataclass(frozen=True)
class Georeference:
    """The mapping from pixels to map coordinates.

    Attributes:
        transform: (a, b, c, d, e, f), in which x = a·column + b·row + c and y = d·column + e·row
            + f, as in rasterio. (0, 0) is the outer corner of the top left pixel. x is the easting
            or longitude, whatever the axis order of the CRS.
        crs: "EPSG:CODE" or WKT, for `pyproj.CRS`; None if the file does not specify it.
    """

    transform: AffineTransform
    crs: str | None = None

    def transform_point(self, column: float, row: float) -> tuple[float, float]:
        """Return the map coordinates x and y of the pixel coordinates `column` and `row`."""
        a, b, c, d, e, f = self.transform
        return a * column + b * row + c, d * column + e * row + f

    def compute_ground_size(self, column: float, row: float) -> tuple[float, float, str]:
        """Compute the size of one pixel on the ground.

        Args:
            column: The x coordinate at which to measure, in pixels.
            row: The y coordinate, in pixels.

        Returns:
            The width, the height and their unit, "m" or `MAP_UNIT`. Their product is the pixel's
            area, also where the pixel is a parallelogram on the ground.
        """
        a, b, _, d, e, _ = self.transform
        ground = self._compute_ground_steps(column, row)
        meters_per_unit = _get_meters_per_unit(self.crs)
        if meters_per_unit is None:
            if ground:
                return *_compute_sides(*ground), "m"
            return *_compute_sides(complex(a, d), complex(b, e)), MAP_UNIT
        nominal = _compute_sides(complex(a, d) * meters_per_unit, complex(b, e) * meters_per_unit)
        actual = _compute_sides(*ground) if ground else nominal
        is_true_to_scale = all(
            math.isclose(*sides, rel_tol=_MAX_NOMINAL_SCALE_ERROR)
            for sides in zip(nominal, actual, strict=True)
        )
        return *(nominal if is_true_to_scale else actual), "m"

    def _compute_ground_steps(self, column: float, row: float) -> tuple[complex, complex] | None:
        """Return the vectors of one column and one row, in meters; None if they are unknown."""
        if not (geodesy := _build_geodesy(self.crs)):
            return None
        transformer, ellipsoid = geodesy
        origin, *neighbors = (
            transformer.transform(*self.transform_point(column + dx, row + dy))
            for dx, dy in ((0, 0), (0.5, 0), (0, 0.5))
        )
        steps = []
        for neighbor in neighbors:
            azimuth, _, distance = ellipsoid.inv(*origin, *neighbor)
            if not 0 < distance < math.inf:
                return None
            angle = math.radians(azimuth)
            steps.append(2 * distance * complex(math.sin(angle), math.cos(angle)))
        return steps[0], steps[1]


def _compute_sides(column_step: complex, row_step: complex) -> tuple[float, float]:
    """Return the rectangle with the area and the side ratio of the two vectors' parallelogram."""
    width, height = abs(column_step), abs(row_step)
    area = abs((column_step.conjugate() * row_step).imag)
    factor = math.sqrt(area / (width * height)) if area else 0
    return width * factor, height * factor


@lru_cache(64)
def _get_meters_per_unit(crs_text: str | None) -> float | None:
    """Return None for an unknown CRS, and for one in angular units."""
    if not crs_text:
        return None
    from pyproj import CRS

    crs = CRS(crs_text)
    return None if crs.is_geographic else crs.axis_info[0].unit_conversion_factor


@lru_cache(64)
def _build_geodesy(crs_text: str | None) -> tuple[Any, Any] | None:
    """Return a transformer to degrees on the CRS's own datum, and that datum's `pyproj.Geod`."""
    if not crs_text:
        return None
    from pyproj import CRS, Transformer
    from pyproj.crs import GeographicCRS
    from pyproj.exceptions import ProjError

    crs = CRS(crs_text)
    if not crs.geodetic_crs:
        return None
    try:
        degrees = GeographicCRS(datum=crs.geodetic_crs.datum)
        return Transformer.from_crs(crs, degrees, always_xy=True), crs.get_geod()
    except ProjError:  # a projection that PROJ cannot invert
        return None
