"""The detector's fitted heads as typed values, and the keys under which they are stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sightword.classifiers.scoring import Arrays


@dataclass(frozen=True)
class LinearMap:
    """An affine map of patch features: `features @ weights + bias`."""

    weights: np.ndarray  # (feature dim, outputs)
    bias: np.ndarray  # (outputs,)

    @classmethod
    def from_stack(cls, maps: Sequence[LinearMap]) -> LinearMap:
        """Return one map whose outputs are those of `maps`, concatenated."""
        return cls(np.hstack([m.weights for m in maps]), np.hstack([m.bias for m in maps]))


@dataclass(frozen=True)
class FeatureReducer:
    """Projects patch features to part positions, PCA components and class logits, in that order."""

    weights: np.ndarray  # (feature dim, descriptor_dim + classes + 1); the last is the background
    bias: np.ndarray
    typical_probabilities: np.ndarray  # (classes,): mean probability on the class's own patches

    @property
    def descriptor_dim(self) -> int:
        """The number of outputs before the class logits."""
        return len(self.bias) - len(self.typical_probabilities) - 1

    @property
    def classifier(self) -> LinearMap:
        """The map to the logits of each class and then the background."""
        return LinearMap(self.weights[:, self.descriptor_dim :], self.bias[self.descriptor_dim :])


@dataclass(frozen=True)
class Anchors:
    """The window shapes that are scanned for each class view."""

    aspect_ratios: np.ndarray  # (ratios,): width / height
    is_enabled: np.ndarray  # (ratios, class views) bool
    class_ids: np.ndarray  # (class views,): the class of each


@dataclass(frozen=True)
class WindowTemplates:
    """The weights of the window classifier, and the thresholds of its two-stage prefilter."""

    weights: np.ndarray  # (bins, descriptor_dim, class views)
    shared_weights: np.ndarray  # (bins,): applied to the class probability of any class view
    bias: np.ndarray  # (class views,)
    min_fill: float  # of a window's mean class probability, over the typical probability
    min_shared_logit: float


@dataclass(frozen=True)
class SlidingWindowHead:
    """The fitted sliding-window classifier."""

    reducer: FeatureReducer
    anchors: Anchors
    templates: WindowTemplates
    class_names: np.ndarray
    size_quantiles: np.ndarray  # 10th and 50th percentile of the training objects' size, in pixels


@dataclass(frozen=True)
class PostprocessConfig:
    """How candidates become detections. It is calibrated on validation images."""

    fusion_weights: np.ndarray  # (classes,): weight of the sliding window against the dense head
    mask_box_weight: float  # 0 keeps the regressed box; 1 replaces it with the mask's bounding box
    platt_coefficients: np.ndarray  # on the columns of `postprocessing.compute_candidate_features`
    threshold: float  # the default minimum confidence
    uses_sam: bool  # whether SAM's masks replace those of the dense head
    max_object_size: float  # of the training objects, as sqrt(box area) in cells
    count_error: float = math.nan  # cross-validated, over the true count; NaN if unknown


@dataclass(frozen=True)
class DenseHead:
    """The fitted dense head: an ensemble of networks, each with its own patch classifier."""

    objectness_mlp: Arrays
    pca: LinearMap
    classifiers: Sequence[LinearMap]
    networks: Sequence[Arrays]
    postprocess_config: PostprocessConfig


@dataclass(frozen=True)
class DetectorHead:
    """All fitted parts of the detector. At least one of the two heads is present."""

    class_names: np.ndarray  # sorted; the classes for which some annotation gives an extent
    uses_pyramid: bool  # the sliding window learned from crops, so it must search all scales
    sliding_window: SlidingWindowHead | None  # None if its fusion weights are all 0
    dense: DenseHead | None  # None if no training scene has a box

    def to_arrays(self) -> Arrays:
        """Return all parts as flat arrays, under the keys of the model file."""
        arrays = _pack_fields(self, "choices.")
        if window := self.sliding_window:
            for component in (window, window.reducer, window.anchors, window.templates):
                arrays |= _pack_fields(component, "scanner.")
        if dense := self.dense:
            arrays |= {f"cues.{key}": array for key, array in dense.objectness_mlp.items()}
            arrays |= _pack_fields(dense.pca, "directions.")
            arrays |= _pack_fields(dense.postprocess_config, "choices.")
            for index, network in enumerate(dense.networks):
                arrays |= _pack_fields(dense.classifiers[index], f"member{index}.class_")
                arrays |= {f"member{index}.{key}": array for key, array in network.items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> DetectorHead:
        """Rebuild a head from the result of `to_arrays`."""
        groups: dict[str, Arrays] = {}
        for name, array in sorted(arrays.items()):
            group, key = name.split(".")
            groups.setdefault(group, {})[key] = array
        sliding_window = dense = None
        if scanner := groups.get("scanner"):
            sliding_window = _unpack_fields(
                SlidingWindowHead,
                scanner,
                reducer=_unpack_fields(FeatureReducer, scanner),
                anchors=_unpack_fields(Anchors, scanner),
                templates=_unpack_fields(WindowTemplates, scanner),
            )
        if members := [group for name, group in groups.items() if name.startswith("member")]:
            classifiers = [LinearMap(m.pop("class_weights"), m.pop("class_bias")) for m in members]
            pca = _unpack_fields(LinearMap, groups["directions"])
            config = _unpack_fields(PostprocessConfig, groups["choices"])
            dense = DenseHead(groups["cues"], pca, classifiers, members, config)
        return _unpack_fields(cls, groups["choices"], sliding_window=sliding_window, dense=dense)


# Field name -> key in the model file. The keys are fixed by the file format.
_STORED_KEYS: dict[type, dict[str, str]] = {
    DetectorHead: {"class_names": "classes", "uses_pyramid": "pyramid"},
    LinearMap: {"weights": "weights", "bias": "bias"},
    SlidingWindowHead: {"class_names": "classes", "size_quantiles": "sizes"},
    FeatureReducer: {"weights": "projection", "bias": "offset", "typical_probabilities": "typical"},
    Anchors: {"aspect_ratios": "aspects", "is_enabled": "shapes", "class_ids": "class_of"},
    WindowTemplates: {
        "weights": "templates",
        "shared_weights": "shared",
        "bias": "bias",
        "min_fill": "least_fill",
        "min_shared_logit": "least_shared",
    },
    PostprocessConfig: {
        "fusion_weights": "trust",
        "mask_box_weight": "tightness",
        "platt_coefficients": "calibration",
        "threshold": "threshold",
        "uses_sam": "sam",
        "max_object_size": "largest",
        "count_error": "count_error",
    },
}


def _pack_fields(component: object, prefix: str) -> Arrays:
    keys = _STORED_KEYS[type(component)]
    return {prefix + key: np.asarray(getattr(component, name)) for name, key in keys.items()}


def _unpack_fields[T](component_type: type[T], arrays: Arrays, **nested: Any) -> T:
    # `[()]` turns a 0-d array into a scalar of the same dtype, and leaves other arrays unchanged.
    fields = {name: arrays[key][()] for name, key in _STORED_KEYS[component_type].items()}
    return component_type(**fields, **nested)
