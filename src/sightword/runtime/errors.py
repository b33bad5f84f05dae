"""User-facing errors, and shell quoting for the commands that messages suggest.

Each error message is one line that names the file or parameter, and the cause.
"""

import re
import shlex
import sys

_WINDOWS_SAFE_ARGUMENT = re.compile(r"[\w.:/\\+-]+")


class SightwordError(Exception):
    """Base class of every error caused by invalid input, as opposed to a bug in Sightword."""


class UsageError(SightwordError, ValueError):
    """An invalid call: an unknown method or setting, or mutually exclusive arguments."""


class ImageError(SightwordError, ValueError):
    """An image that cannot be read."""


class RegionError(SightwordError, ValueError):
    """A region that is malformed, empty or outside its image."""


class DataError(SightwordError, ValueError):
    """Labeled data that cannot be parsed or used for training."""


class TooFewLabelsError(DataError):
    """Training data with too few classes or annotations to fit a classifier."""


class ModelError(SightwordError, ValueError):
    """A model file that cannot be read, or whose backbone weights are missing."""


def quote_shell_argument(argument: object) -> str:
    """Quote one argument for the shell of the current platform.

    Args:
        argument: Any value; it is converted with `str`.

    Returns:
        The text, quoted for cmd.exe on Windows and for a POSIX shell elsewhere, if necessary.
    """
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    if _WINDOWS_SAFE_ARGUMENT.fullmatch(text):
        return text
    # cmd.exe supports only double quotes, and a backslash before a quote would escape it.
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", text) + '"'


def format_shell_command(*arguments: object) -> str:
    """Format a command that the user can paste into a shell.

    Args:
        *arguments: The program and its arguments.

    Returns:
        The quoted arguments, separated by spaces.
    """
    return " ".join(map(quote_shell_argument, arguments))
