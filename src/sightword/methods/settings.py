"""Declarations of settings, which `--help` can list without importing a numerical library."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sightword.runtime.errors import UsageError

type Settings = dict[str, Any]

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Setting:
    """The declaration of one setting.

    Attributes:
        name: The name in `--set`, in keyword arguments and in model files.
        default: The value if none is passed.
        help: The description in `--help`.
        value_type: `str`, `bool`, `int` or `float`.
        choices: The valid strings. For a numeric setting, strings that are valid besides numbers.
        minimum: Inclusive lower bound of a number.
        maximum: Inclusive upper bound of a number.
        is_saved: False for a machine-specific setting, which model files omit.
        is_list: Whether an iterable is accepted, and stored as a comma-separated string.
    """

    name: str
    default: Any
    help: str
    value_type: type = str
    choices: tuple[str, ...] = ()
    minimum: float = 0
    maximum: float = 1e9
    is_saved: bool = True
    is_list: bool = False

    def parse(self, value: Any) -> Any:
        """Validate and convert a value.

        Args:
            value: A Python value, or its text from the command line.

        Returns:
            One of `choices`, or a value of `value_type`.

        Raises:
            UsageError: If `value` has the wrong type or is out of range.
        """
        if self.is_list and not isinstance(value, str):
            items = value if isinstance(value, Iterable) else [] if value is None else [value]
            value = ",".join(map(str, items))
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if text in self.choices or (self.value_type is str and not self.choices):
            return text
        try:
            if self.value_type is bool:
                return _BOOLEANS[text.lower()]
            if self.value_type is not str and self.minimum <= self.value_type(text) <= self.maximum:
                return self.value_type(text)
        except KeyError, ValueError:
            pass
        raise UsageError(
            f"setting {self.name} must be {self._format_values('an integer')}, got {text!r}"
        )

    @property
    def allowed_values(self) -> str:
        """The valid values, as a phrase for `--help`."""
        return self._format_values("a whole number")

    def _format_values(self, integer_phrase: str) -> str:
        bounds = f"from {self.minimum:g} to {self.maximum:g}"
        phrases = {
            bool: ["true", "false"],
            int: [f"{integer_phrase} {bounds}"],
            float: [f"a number {bounds}"],
        }
        return " or ".join([*self.choices, *phrases.get(self.value_type, [])]) or "text"


COMMON_SETTINGS = (
    Setting(
        "framing",
        "auto",
        "Look at a region cut out (crop) or in its surroundings (scene); auto follows the data.",
        choices=("auto", "crop", "scene"),
    ),
    Setting("thumbnails", False, "Keep a small picture of each example in the model.", bool),
    Setting(
        "channels",
        "",
        "The channels to learn from, by name or by number from 1, with commas. By default all.",
        is_list=True,
    ),
    Setting(
        "annotations",
        "auto",
        "Whether every object in an image is labelled (complete) or only some (partial); "
        "auto follows the data.",
        choices=("auto", "complete", "partial"),
    ),
    Setting(
        "normal",
        "",
        "The classes of good parts, with commas, where their names do not tell.",
        is_list=True,
    ),
)


def resolve_settings(
    method: str, definitions: Sequence[Setting], overrides: Mapping[str, Any]
) -> Settings:
    """Validate overrides, and fill in the defaults.

    Args:
        method: The method's name, for error messages.
        definitions: The settings that the method accepts.
        overrides: Values by setting name.

    Returns:
        A value for every setting, in the order of `definitions`.

    Raises:
        UsageError: If an override has an unknown name or an invalid value.
    """
    by_name = {setting.name: setting for setting in definitions}
    for name in overrides:
        if name not in by_name:
            matches = difflib.get_close_matches(name, by_name, n=1)
            names = ", ".join(by_name)
            hint = f"did you mean {matches[0]}?" if matches else f"its settings are {names}"
            raise UsageError(f"method {method} has no setting {name!r}; {hint}")
    return {
        name: setting.parse(overrides[name]) if name in overrides else setting.default
        for name, setting in by_name.items()
    }
