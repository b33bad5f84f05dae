"""The `deep` method: logistic regression on features of a frozen DINOv2 backbone."""

from typing import TYPE_CHECKING

from sightword.methods.settings import Setting

if TYPE_CHECKING:
    from sightword.methods.interface import MethodClasses

SUMMARY = "A frozen DINOv2 backbone: the most accurate from few examples. Downloads 88 MB once."
SETTINGS = (
    Setting(
        "backbone",
        "dinov2-small",
        "dinov2-base is about three times slower, and downloads 346 MB.",
        choices=("dinov2-small", "dinov2-base"),
    ),
    Setting(
        "precision",
        "int8",
        "float32 takes two to three times as long.",
        choices=("int8", "float32"),
    ),
    Setting("weights", "", "A folder that holds the backbone's model.safetensors.", is_saved=False),
    Setting(
        "invariant",
        False,
        "Ignore rotation and, unless there are views, mirroring. Up to eight times slower.",
        bool,
    ),
    Setting("penalty", 3e-5, "Weight decay of the classifier.", float, minimum=1e-8, maximum=1000),
)


def load_classes() -> MethodClasses:
    """Import the method's numerical code, and return its classes."""
    from sightword.methods.deep.method import DeepClassifier, DeepDiagnostics, DeepEncoder

    return DeepEncoder, DeepClassifier, DeepDiagnostics
