"""The exemplar head: a linear detector that learns from a few objects and no negative examples.

It contrasts the annotated objects (the *exemplars*) with all positions of their images, so it does
not need to know which other positions are objects. `completeness` uses it to decide whether images
are fully annotated. The detection task uses it for classes with sparse annotations or points.

A *cell* is a detector patch. The head works on a *grid* of `GRID_PER_CELL` positions per cell side.
"""

GRID_PER_CELL = 2
PIXELS_PER_POSITION = 3  # side of a grid position in the resized image that gives colors and masks
