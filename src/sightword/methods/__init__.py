"""The registry of recognition methods. A method's numerical code is imported when it is created."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from sightword.methods import deep, phase, words
from sightword.methods.settings import COMMON_SETTINGS, Setting, resolve_settings
from sightword.runtime.errors import UsageError

if TYPE_CHECKING:
    from sightword.methods.interface import Method, MethodClasses


class MethodSpec(NamedTuple):
    """A registry entry.

    Attributes:
        summary: One line for `--help` and the studio.
        settings: The settings that are specific to the method.
        load_classes: Imports and returns the method's encoder, classifier and diagnostics classes.
    """

    summary: str
    settings: tuple[Setting, ...]
    load_classes: Callable[[], MethodClasses]


DEFAULT_METHOD = "deep"
METHODS = {
    "deep": MethodSpec(deep.SUMMARY, deep.SETTINGS, deep.load_classes),
    "words": MethodSpec(words.SUMMARY, words.SETTINGS, words.load_classes),
    "phase": MethodSpec(phase.SUMMARY, phase.SETTINGS, phase.load_classes),
}


def get_method_settings(method: str) -> tuple[Setting, ...]:
    """List the settings that a method accepts.

    Args:
        method: A key of `METHODS`.

    Returns:
        The method's specific settings, then the common ones.

    Raises:
        UsageError: If `method` is not registered.
    """
    if method not in METHODS:
        raise UsageError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    return (*METHODS[method].settings, *COMMON_SETTINGS)


def create_method(name: str, settings: Mapping[str, Any], seed: int) -> Method:
    """Import a method's code, and instantiate it with an unprepared encoder.

    Args:
        name: A key of `METHODS`.
        settings: Values that override the defaults, as Python values or command-line strings.
        seed: Random seed, in [0, 2**32).

    Returns:
        The method, with a validated value for every setting.

    Raises:
        UsageError: If `name`, a setting or `seed` is invalid.
    """
    values = resolve_settings(name, get_method_settings(name), settings)
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise UsageError(f"seed must be an integer from 0 to {2**32 - 1}, got {seed!r}")
    from sightword.methods.interface import Method

    encoder_class, classifier_class, diagnostics_class = METHODS[name].load_classes()
    encoder, classifier = encoder_class(values, seed), classifier_class(values, seed)
    return Method(name, values, seed, encoder, classifier, diagnostics_class(values))
