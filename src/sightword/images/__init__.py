"""Reading images, stacks and videos as correctly oriented planes of 8-bit channels."""

from sightword.images.geometry import resize
from sightword.images.image import Picture
from sightword.images.intensity import ValueRange
from sightword.images.io import ImageSource
from sightword.images.io.container import PlaneRef
from sightword.images.io.files import (
    IMAGE_SUFFIXES,
    find_images,
    is_image_name,
    is_system_file_name,
)
from sightword.images.io.tiff_writer import write_geotiff
from sightword.images.masks import select_region
from sightword.images.metadata import (
    MAX_CHANNELS,
    MAX_FILE_BYTES,
    MAX_PIXELS,
    MAX_PLANES,
    Layout,
    PixelSize,
)
from sightword.images.planes import Planes, open_planes

__all__ = [
    "IMAGE_SUFFIXES",
    "MAX_CHANNELS",
    "MAX_FILE_BYTES",
    "MAX_PIXELS",
    "MAX_PLANES",
    "ImageSource",
    "Layout",
    "Picture",
    "PixelSize",
    "PlaneRef",
    "Planes",
    "ValueRange",
    "find_images",
    "is_image_name",
    "is_system_file_name",
    "open_planes",
    "resize",
    "select_region",
    "write_geotiff",
]
