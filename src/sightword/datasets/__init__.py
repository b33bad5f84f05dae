"""Labeled images, read from directories, annotation tool exports or memory."""

import lazy_loader

# Inference needs the types that __init__.pyi lists, but none of the readers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
