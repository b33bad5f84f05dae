"""A JPEG, PNG or other single image whose georeferencing or nodata is outside its pixel format."""

from dataclasses import replace

import numpy as np

from sightword.images.color import extract_alpha
from sightword.images.io.calibration import compute_ground_pixel_size
from sightword.images.io.container import Container
from sightword.images.io.files import EncodedImage, open_binary
from sightword.images.io.geotiff import build_geotiff_tags, parse_geojp2_box
from sightword.images.io.nodata import find_nodata_samples, mask_nodata
from sightword.images.io.pillow import decode_image, read_header
from sightword.images.io.sidecars import Sidecars
from sightword.images.metadata import Layout, RawPixels


class GeoreferencedImage(Container):
    """One image that Pillow decodes, with the metadata of its `sidecars` or GeoJP2 box."""

    def __init__(self, source: EncodedImage, sidecars: Sidecars) -> None:
        with open_binary(source) as file:
            georeference = sidecars.merge_georeference(*parse_geojp2_box(file) or ())
        self._source, self._sidecars, self.notices = source, sidecars, sidecars.notices
        header = read_header(source)
        self.header = header = replace(
            header,
            orientation=1 if georeference else header.orientation,  # as in a GeoTIFF
            is_georeferenced=bool(georeference),
            may_have_nodata=bool(georeference or sidecars.nodata_values or sidecars.mask_path),
        )
        pixel_size = compute_ground_pixel_size(georeference, header.size) if georeference else None
        self.layout = Layout(
            header.size,
            channel_names=header.channel_names,
            pixel_size=pixel_size,
            georeference=georeference,
        )

    def read_plane(self, index: int) -> RawPixels:
        """Decode the image. High-bit-depth samples are masked where they are nodata."""
        raw = decode_image(self._source)[1]
        if not isinstance(raw, np.ndarray):
            return raw
        values = np.atleast_3d(raw)
        return mask_nodata(values, *self._find_nodata(values))

    def read_indexed_plane(self, index: int) -> RawPixels:
        """Decode the image with any palette."""
        return decode_image(self._source, keeps_display_lut=True)[1]

    def read_valid_mask(self, index: int) -> np.ndarray | None:
        """Return a mask that is False at nodata pixels, or None without any."""
        return self._find_nodata(self.read_indexed_plane(index))[1]

    def read_geotiff_tags(self) -> list:
        """Return the georeferencing as tags, in the format of tifffile's `extratags`."""
        return build_geotiff_tags(self.layout.georeference) if self.layout.georeference else []

    def _find_nodata(self, raw: RawPixels) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the nodata samples, and the valid pixels or None if all are valid."""
        values = np.atleast_3d(np.asarray(raw))[..., : self.layout.channels]
        is_nodata = find_nodata_samples(values, self._sidecars.get_nodata_values(values.shape[2]))
        is_valid = ~is_nodata.all(axis=2) & self._sidecars.read_valid_mask(values.shape[:2])
        if self.header.is_georeferenced and (alpha := extract_alpha(raw)) is not None:
            is_valid &= alpha != 0
        return is_nodata, None if is_valid.all() else is_valid
