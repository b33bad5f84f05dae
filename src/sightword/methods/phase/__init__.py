"""The `phase` method: phase images and supervised LLE, after Gill and Levine."""

from typing import TYPE_CHECKING

from sightword.methods.settings import Setting

if TYPE_CHECKING:
    from sightword.methods.interface import MethodClasses

SUMMARY = "Phase images and supervised LLE: shape, viewpoint and hard lighting. No download."
SETTINGS = (
    Setting("K", 30, "Neighbours that rebuild an image.", int, minimum=1, maximum=500),
    Setting("d", "auto", "Dimensions; auto is the clusters less one.", int, ("auto",), 1, 1000),
    Setting("alpha", 1.0, "Supervision: 0 is plain LLE.", float, minimum=0, maximum=1),
    Setting(
        "regulariser", 1e-3, "Evens out the neighbours' weights.", float, minimum=1e-6, maximum=100
    ),
    Setting("equidistant", True, "Space the cluster means evenly, whatever their sizes.", bool),
    Setting(
        "phase",
        "both",
        "Phase at each place (local), of the whole crop as published (global), or plain pixels.",
        choices=("both", "local", "global", "none"),
    ),
)
# The configuration of the paper.
PUBLISHED_SETTINGS = {"phase": "global", "K": 55, "d": 12, "equidistant": False}


def load_classes() -> MethodClasses:
    """Import the method's numerical code, and return its classes."""
    from sightword.methods.phase.method import PhaseClassifier, PhaseDiagnostics, PhaseEncoder

    return PhaseEncoder, PhaseClassifier, PhaseDiagnostics
