"""Export of a model as one ONNX file that classifies and segments without Sightword.

The submodules reimplement `features` and `tasks` in ONNX operators, and import their constants
from there. `tests/export` compares each step with its NumPy counterpart. This module does not
import onnx, so checking whether a model is exportable is cheap.
"""

from sightword.methods.deep.backbone import BACKBONES_WITH_OUTLIERS
from sightword.training.training_set import TrainingSet


def get_unsupported_reason(training_set: TrainingSet, has_enough_classes: bool) -> str | None:
    """Check whether a model can be exported.

    Args:
        training_set: The model's training set.
        has_enough_classes: Whether the model can segment or inspect, or only classification is
            exported.

    Returns:
        An error message, or None if the model can be exported.
    """
    method, settings = training_set.method, training_set.method.settings
    if method.name != "deep":
        return f"a {method.name} model cannot be exported to ONNX; train with the method deep"
    if training_set.extractor.channels:
        return (
            "ONNX export supports only gray or RGB input, but the model was trained on other "
            "channels"
        )
    if settings["invariant"]:
        return "a model with invariant=true cannot be exported to ONNX; train without it"
    is_inaccurate = (
        settings["backbone"] in BACKBONES_WITH_OUTLIERS and settings["precision"] == "int8"
    )
    if is_inaccurate and method.encoder.state.get("legacy_graph"):
        return (
            f"a {settings['backbone']} model with the int8 quantization of an earlier release "
            "cannot be exported to ONNX; train again"
        )
    if not has_enough_classes:
        return (
            "the model knows one class, so it cannot segment, and it was not trained for inspect; "
            "teach it a second class, or export names only"
        )
    return None
