"""Arguments and options that several commands share, and checks that run before any long work.

The aliases are plain assignments, because Typer does not resolve `type` statements.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sightword.runtime.errors import RegionError, UsageError

# With readable=True, Typer would report an unreadable file as a usage error.
ModelFile = Annotated[
    Path, Argument(metavar="MODEL", help="A model file made by train.", readable=False)
]
Data = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="Labelled images: a folder for each class, painted masks, a studio project, "
        "or an export in COCO, Pascal VOC, YOLO, LabelMe or CVAT format.",
        readable=False,
    ),
]
Inputs = Annotated[
    list[str],
    Argument(metavar="INPUT", help="Images, stacks, videos, folders or quoted glob patterns."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting of the method. May be repeated."),
]
Channels = Annotated[
    str | None,
    Option(metavar="LIST", help="Learn from these channels only, such as 1,3-5 or DAPI,GFP."),
]
Axes = Annotated[
    str | None,
    Option("--axes", metavar="AXES", help="What the axes of TIFF stacks are, such as TYX or ZCYX."),
]
Seed = Annotated[int, Option(metavar="N", help="The same data and seed give the same model.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]
Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Also write a report with charts and pictures.")
]
FalseAlarms = Annotated[
    float | None,
    Option(metavar="SHARE", help="The share of good photos that may be flagged. By default 0.05."),
]
Catch = Annotated[
    float | None,
    Option(
        metavar="FRACTION",
        help="The share of flawed photos to flag, in place of --false-alarms. "
        "It needs labelled flaws.",
    ),
]
Roi = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Look only where this mask image is not black. Also takes a box, X0,Y0,X1,Y1, "
        "or a polygon, X,Y,X,Y,X,Y,...",
    ),
]
ClusterAddress = Annotated[
    str | None,
    Option("--cluster", metavar="ADDRESS", help="Run on a dask.distributed cluster's workers."),
]


def parse_settings(pairs: Sequence[str] | None, channels: str | None = None) -> dict[str, str]:
    """Return the settings of `--channels` and each `--set KEY=VALUE`, or raise `UsageError`."""
    settings = {} if channels is None else {"channels": channels}
    for pair in pairs or ():
        key, separator, value = pair.partition("=")
        if not separator:
            raise UsageError(f"--set takes KEY=VALUE, got {pair!r}")
        settings[key.strip()] = value.strip()
    return settings


def parse_numbers(text: str | None, option: str, syntax: str) -> list[float] | None:
    """Parse comma-separated finite numbers, or raise a `UsageError` that shows `syntax`."""
    if text is None:
        return None
    try:
        numbers = [float(number) for number in text.split(",")]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise UsageError(f"{option} takes numbers, {syntax}, got {text!r}")
    return numbers


def parse_roi_option(text: str | None) -> str | list[float] | None:
    """Return the path or the coordinates in `--roi`, or raise `UsageError` if malformed."""
    if text is None or "," not in text or Path(text).exists():
        return text
    from sightword.images.roi import parse_roi

    numbers = parse_numbers(text, "--roi", "X0,Y0,X1,Y1 or X,Y,X,Y,X,Y,..., or a mask file")
    try:
        parse_roi(numbers)
    except RegionError as error:
        raise UsageError(f"--roi: {error}") from None
    return numbers


def validate_output_file(path: Path | None, suffixes: Sequence[str] = ()) -> None:
    """Raise `UsageError` if `path` is not writable, or has none of the `suffixes` passed."""
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"{path}: expected a file, got a directory")
    if suffixes and path.suffix.lower() not in suffixes:
        raise UsageError(f"{path}: the name must end in {' or '.join(suffixes)}")
    ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not ancestor.is_dir():
        raise UsageError(f"{path}: {ancestor} is not a directory")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise UsageError(f"{path}: no permission to write in {ancestor}")


def validate_model_output(path: Path | None) -> None:
    """Raise `UsageError` unless `path` is writable, and absent, empty or a model file."""
    from sightword.storage import is_model_file

    validate_output_file(path)
    if path is None or not path.exists():
        return
    # An empty file, such as mktemp creates, is safe to replace.
    if not (path.is_file() and (is_model_file(path) or not path.stat().st_size)):
        raise UsageError(f"{path}: not a Sightword model, so it is not replaced")
