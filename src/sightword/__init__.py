"""Teach your own object classes from a few labelled images, then name, segment and find them."""

import lazy_loader

from sightword.runtime import environment as _environment

__version__ = "0.5.0"

# The names in __init__.pyi load on first use, so `import sightword` loads no numerical library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_environment.disable_telemetry()
_environment.limit_library_threads()
