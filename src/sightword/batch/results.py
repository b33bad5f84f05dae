"""The records that pass through a batch: work items, their results, and the final summary."""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sightword.batch.inputs import InputFile, compute_file_digest
from sightword.datasets.samples import Annotation
from sightword.images import PlaneRef
from sightword.images.geometry import Region, compute_box_area, get_box_size
from sightword.images.io.container import Frame

type Row = dict[str, Any]

POSITION_FIELDS = ("plane", "z", "frame", "time", "captured")  # the last fields of every row
IMAGE_COPY = "image_copy"  # the output type of a copy of the input image

# Attribute of `Result` -> its key in a checkpoint record.
_RECORD_KEYS = {
    "file": "file",
    "path": "path",
    "rows": "rows",
    "error": "error",
    "size": "size",
    "output_paths": "outputs",
    "encoded_masks": "masks",
    "position": "position",
    "sections": "sections",
    "volume_continues": "continues",
    "plane_count": "planes",
}


@dataclass(frozen=True)
class Result:
    """The output rows of one image or plane.

    Attributes:
        file: The input path as it was passed.
        path: The absolute input path.
        rows: One row per object for `detect`, and exactly one row otherwise.
        error: Why the file failed, or None. A failure has one row, which repeats the message, and
            follows the results of any planes that succeeded.
        size: (width, height) of the upright image, in pixels.
        output_paths: The files written for this input, by output type.
        encoded_masks: One `encode_mask` string per row of `section_rows`, if an output needs them.
        position: The values of `POSITION_FIELDS` in the rows.
        sections: For a z-stack, one row per object that crosses this slice; `rows` lists an object
            only in its largest slice. None if the sections are the rows.
        volume_continues: Whether the next result is the next slice of the same volume.
        plane_count: The number of processed planes, if the result closes a stack or a video.
    """

    file: str
    path: str
    rows: list[Row]
    error: str | None = None
    size: tuple[int, int] = (0, 0)
    output_paths: dict[str, str] = field(default_factory=dict)
    encoded_masks: list[str] = field(default_factory=list)
    position: Row = field(default_factory=dict)
    sections: list[Row] | None = None
    volume_continues: bool = False
    plane_count: int = 0

    @classmethod
    def from_input(cls, input_file: InputFile, rows: Sequence[Row] = (), **fields: Any) -> Result:
        """Return a result with the paths of `input_file`."""
        return cls(input_file.display_path, str(input_file.path), list(rows), **fields)

    @classmethod
    def from_json(cls, text: str) -> Result:
        """Parse the output of `to_json`."""
        record = json.loads(text)
        record["size"] = tuple(record["size"])
        return cls(**{attribute: record[key] for attribute, key in _RECORD_KEYS.items()})

    def to_json(self) -> str:
        """Serialize the result as one line of JSON."""
        return json.dumps({key: getattr(self, name) for name, key in _RECORD_KEYS.items()})

    @property
    def is_plane(self) -> bool:
        """Whether the result belongs to one plane of a stack or a video."""
        return self.position.get("plane") is not None

    @property
    def section_rows(self) -> list[Row]:
        """One row per object that is visible in this image or plane."""
        return self.rows if self.sections is None else self.sections

    def decode_annotations(self) -> list[Annotation]:
        """Return the label and region of each row in `section_rows` of a `detect` result."""
        return [
            Annotation(row["label"], _decode_mask(tuple(row["box"]), encoded_mask), row["view"])
            for row, encoded_mask in zip(self.section_rows, self.encoded_masks, strict=True)
        ]


@dataclass
class Summary:
    """The counts of a finished batch.

    Attributes:
        files: Input files, including those that failed.
        failed: Files that failed.
        resumed: Files whose results came from the checkpoint of an interrupted run.
        photos: Files that were processed as a single image.
        series: Stacks and videos that yielded at least one plane.
        planes: Planes of those stacks and videos.
        resumed_images: Single images and planes whose results came from the checkpoint.
    """

    files: int = 0
    failed: int = 0
    resumed: int = 0
    photos: int = 0
    series: int = 0
    planes: int = 0
    resumed_images: int = 0


class OutputTarget(NamedTuple):
    """An output file. A worker writes `temp_path`; only the main process moves it to `path`."""

    path: Path
    temp_path: Path


type Targets = dict[str, OutputTarget]  # by output type, such as "mask" or "drawing"


@dataclass(frozen=True)
class WorkItem:
    """One image or plane on its way to a worker and back.

    Attributes:
        input_file: The file that contains it.
        targets: The output files to write.
        result: None until the item is processed.
        is_resumed: Whether `result` came from the checkpoint.
        needs_input_digest: Whether the worker must compute `input_digest`.
        input_digest: The digest of the input's content.
        output_digests: The digest of each temporary file that was written, by output type.
        plane: The plane to read, and its decoded frame if the file is a video.
        resize_factor: Estimated once for all planes of a file; None to estimate it per image.
        arrays: Compressed arrays of a processed plane, by name.
        ends_series: Marks the item after a file's last plane, whose result has any read error.
    """

    input_file: InputFile
    targets: Targets = field(default_factory=dict)
    result: Result | None = None
    is_resumed: bool = False
    needs_input_digest: bool = False
    input_digest: str = ""
    output_digests: dict[str, str] = field(default_factory=dict)
    plane: tuple[PlaneRef, Frame | None] | None = None
    resize_factor: float | None = None
    arrays: dict[str, bytes] = field(default_factory=dict)
    ends_series: bool = False


def compute_output_digests(targets: Targets) -> dict[str, str]:
    """Return the digest of each temporary file that exists, by output type."""
    return {
        output_type: compute_file_digest(target.temp_path)
        for output_type, target in targets.items()
        if target.temp_path.exists()
    }


def format_class_view(row: Row) -> str:
    """Return "LABEL/VIEW", or only the label if the row has no view."""
    return f"{row['label']}/{row['view']}" if row.get("view") else row["label"]


def encode_mask(region: Region) -> str:
    """Return a region's mask as compact text for JSON; "" if the region fills its box."""
    if region.is_box:
        return ""
    return base64.b64encode(zlib.compress(np.packbits(region.mask()).tobytes())).decode()


def _decode_mask(box: tuple[int, int, int, int], encoded_mask: str) -> Region:
    if not encoded_mask:
        return Region(box)
    bits = np.frombuffer(zlib.decompress(base64.b64decode(encoded_mask)), np.uint8)
    mask = np.unpackbits(bits, count=compute_box_area(box)).view(bool)
    return Region(box, bitmap=mask.reshape(get_box_size(box)[::-1]))
