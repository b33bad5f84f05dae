"""The interface between methods and tasks. Tasks depend on it, and never on a specific method.

A *patch* is the square of pixels that one vector of a dense feature map covers. A *descriptor* is
one unit vector for a region. A *class view* is a class together with one of its optional views;
the papers call it a cluster.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from sightword.classifiers.calibration import Fold
from sightword.classifiers.scoring import Arrays
from sightword.images.geometry import Box, Region, Size
from sightword.methods.settings import Settings


@dataclass(frozen=True)
class PatchGeometry:
    """The input sizes at which an encoder works best.

    Attributes:
        patch_size: Side of a patch, which is the stride of the feature map, in pixels.
        crop_patch_count: Number of patches to which a crop is resized.
        scene_patch_count: Number of patches for a small scene. It grows sublinearly with the area.
        min_region_patch_count: A region that covers fewer patches is encoded at a larger scale.
        max_zoom: Maximum upscaling factor. It is 1 if the features are not scale-invariant.
        tile_size: Side of the largest tile that is encoded in one call, in patches.
        tile_margin: Width of the border of a tile that lacks context, in patches.
        window_size_range: Sizes of the sliding windows that one feature map can serve, as square
            roots of their areas, in patches.
        min_tile_size: Lower bound of the tile side in patches, for encoders whose features depend
            on the entire tile. See `features.scale.compute_tile_size`.
        window_bins: Pooling bins along each side of a sliding window.
    """

    patch_size: int
    crop_patch_count: int
    scene_patch_count: int
    min_region_patch_count: float
    max_zoom: float
    tile_size: int
    tile_margin: int
    window_size_range: tuple[float, float] = (11, 16)
    min_tile_size: float = math.inf
    window_bins: int = 6


@dataclass(frozen=True)
class ClassifierPriors:
    """Priors for calibration and open-set rejection, which dominate when examples are few.

    Distances are cosine distances between descriptors: one minus their similarity.

    Attributes:
        inverse_temperature: Factor that converts scores to logits.
        interclass_distance: Typical distance between examples of different classes.
        intraclass_ratio: Distance from a class within which most of its new examples lie, as a
            fraction of `interclass_distance`.
        max_radius: Upper bound of a rejection radius. Unrelated images are farther from any class.
        familiarity_exponent: Decrease in the log odds of familiarity when the distance grows by a
            factor of e.
        radius_fraction: Fraction of the intraclass distance that a rejection radius includes. It is
            larger for methods whose classes overlap anyway.
        relaxed_threshold: Upper bound of the similarity threshold for an object with an inaccurate
            box or poor lighting.
        adapts_to_illumination: Whether the method still recognizes objects under lighting that
            lowers all similarities, so that the threshold should be lowered with them.
        whitened_direction_count: Principal components of the variation within classes that are
            attenuated before distances are measured.
        mean_weight: Exponent, in [0, 1], of the distance to a class view's mean in the geometric
            mean with the distance to its nearest example.
    """

    inverse_temperature: float
    interclass_distance: float
    intraclass_ratio: float
    max_radius: float
    familiarity_exponent: float
    radius_fraction: float
    relaxed_threshold: float
    adapts_to_illumination: bool = False
    whitened_direction_count: int = 0
    mean_weight: float = 0.5


class Encoder(ABC):
    """Maps pixels to an encoding, and an encoding to region descriptors or a dense feature map.

    Args:
        settings: The method's resolved settings.
        seed: Random seed for `prepare`.

    Attributes:
        version: Stored in model files. Increment it when the same pixels give other features.
        geometry: The input sizes at which the encoder works best.
        uses_color: If False, a multichannel image is encoded one channel at a time.
        input_channel_count: Channels that `encode` takes: three for each channel group.
        requires_crops: Whether each descriptor needs its own encoding, and not a scene's.
        is_fitted_on_pixels: Whether `prepare` depends on the images, and on nothing else.
        setting_names: The settings that change the features.
        candidate_settings: Alternative values of those settings, for `tune`.
        state: The arrays that `prepare` fitted. Model files store them under the same keys, and
            incremental training keeps them.
    """

    version: ClassVar[int] = 1
    geometry: ClassVar[PatchGeometry]
    uses_color: ClassVar[bool] = True
    input_channel_count: int = 3
    requires_crops: ClassVar[bool] = False
    is_fitted_on_pixels: ClassVar[bool] = False
    setting_names: ClassVar[tuple[str, ...]] = ()
    candidate_settings: ClassVar[tuple[Settings, ...]] = ()

    def __init__(self, settings: Settings, seed: int) -> None:
        self.settings = settings
        self.seed = seed
        self.state: Arrays = {}

    @property
    def crop_patch_count(self) -> int:
        """`geometry.crop_patch_count`, or fewer if `record_crop_areas` found the crops small."""
        return self.geometry.crop_patch_count

    @property
    def pretrained_weights(self) -> dict[str, str]:
        """Identifiers of the required pretrained weights. A model loads only if they match."""
        return {}

    @property
    def is_flip_invariant(self) -> bool:
        """Whether mirror images have the same features, which makes views impossible to learn."""
        return False

    @property
    def is_rotation_invariant(self) -> bool:
        """Whether images that differ by quarter turns have the same features."""
        return bool(self.settings.get("invariant"))

    def record_crop_areas(self, areas: Sequence[int]) -> None:  # noqa: B027
        """Adapt to the size of the training crops. Called before `prepare`, for crop models only.

        Args:
            areas: Area of each training crop, in pixels.
        """

    def prepare(self, images: Iterable[np.ndarray], has_views: bool) -> None:  # noqa: B027
        """Fit the `state` that `encode` needs.

        Args:
            images: A lazy, re-iterable sample of the training images at their training scale,
                each uint8 with shape (height, width, `input_channel_count`).
            has_views: Whether any training annotation has a view.
        """

    def create_group_encoder(self, group_count: int) -> Encoder:
        """Return an unprepared encoder of this type for one of `group_count` channel groups."""
        return type(self)(self.settings, self.seed)

    def get_fixed_crop_size(self) -> Size | None:
        """Get the size at which every crop must be encoded.

        Returns:
            (width, height) in pixels, or None if the size follows from `geometry`.
        """
        return None

    @abstractmethod
    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Run the expensive step, whose result callers cache. Must be thread-safe.

        Args:
            pixels: uint8, shape (height, width, `input_channel_count`).

        Returns:
            The encoding, in a layout that is specific to the method.
        """

    @abstractmethod
    def compute_descriptors(
        self, encoding: np.ndarray, window: Box, regions: Sequence[Region], is_crop: bool
    ) -> np.ndarray:
        """Pool an encoding into one descriptor per region.

        Args:
            encoding: The result of `encode` for `window`.
            window: The encoded box, in image coordinates.
            regions: Regions in image coordinates.
            is_crop: Whether `window` is the region's own bounding box.

        Returns:
            Unit vectors, shape (regions, features). The dot product of two is the similarity that
            open-set rejection uses.
        """

    def convert_to_scene_descriptors(self, descriptors: np.ndarray) -> np.ndarray:
        """Convert descriptors of entire windows from `is_crop=True` to `is_crop=False`.

        Args:
            descriptors: Shape (regions, crop features).

        Returns:
            Unit vectors, shape (regions, scene features).
        """
        return descriptors

    @abstractmethod
    def compute_feature_map(self, encoding: np.ndarray) -> np.ndarray:
        """Compute a feature vector for each patch.

        Args:
            encoding: The result of `encode`.

        Returns:
            float32, shape (rows, columns, channels).
        """

    def add_context(self, feature_map: np.ndarray) -> np.ndarray:
        """Aggregate information from other patches, as the input of the patch classifier.

        Args:
            feature_map: Shape (rows, columns, channels).

        Returns:
            A feature map with the same rows and columns, and possibly more channels.
        """
        return feature_map

    def get_anomaly_encoder(self) -> Encoder:
        """Get the encoder whose feature map is most sensitive to small surface defects.

        Returns:
            An encoder with the same `state`. Its encodings may have another layout.
        """
        return self

    def select_visualized_encoding(self, encoding: np.ndarray) -> np.ndarray:
        """Select the input of `Diagnostics.visualize_features`.

        Args:
            encoding: The result of `encode`.

        Returns:
            The encoding of the first channel group.
        """
        return encoding


class Classifier(ABC):
    """Maps descriptors to one score per class view. Fitted arrays are returned, not stored.

    Args:
        settings: The method's resolved settings.
        seed: Random seed for `fit`.
    """

    priors: ClassifierPriors

    def __init__(self, settings: Settings, seed: int) -> None:
        self.settings = settings
        self.seed = seed

    @abstractmethod
    def fit(self, descriptors: np.ndarray, class_view_ids: np.ndarray) -> Arrays:
        """Fit a head.

        Args:
            descriptors: Shape (samples, features).
            class_view_ids: Labels that use each of 0 to class views - 1, shape (samples,).

        Returns:
            The fitted arrays. Model files store them under the same keys.
        """

    @abstractmethod
    def compute_scores(self, head: Arrays, descriptors: np.ndarray) -> np.ndarray:
        """Score descriptors.

        Args:
            head: The result of `fit`.
            descriptors: Shape (samples, features).

        Returns:
            Logits up to a factor that the caller calibrates, shape (samples, class views).
        """

    def iter_validation_scores(
        self,
        descriptors: np.ndarray,
        class_view_ids: np.ndarray,
        folds: Sequence[Fold],
        head: Arrays,
    ) -> Iterator[np.ndarray]:
        """Compute out-of-fold scores, for calibration.

        Args:
            descriptors: Shape (samples, features).
            class_view_ids: Shape (samples,).
            folds: Folds whose training indices cover every class view.
            head: The fit on all samples. A subclass may reuse its expensive arrays.

        Yields:
            The scores of each fold, shape (validation samples, class views).
        """
        for train, validation in folds:
            fold_head = self.fit(descriptors[train], class_view_ids[train])
            yield self.compute_scores(fold_head, descriptors[validation])

    @abstractmethod
    def list_candidate_settings(self, class_view_count: int) -> list[Settings]:
        """List the classifier settings that `tune` searches.

        Args:
            class_view_count: Number of class views in the model.

        Returns:
            Overrides of the current settings.
        """

    def cross_validate_settings(
        self,
        descriptors: np.ndarray,
        class_view_ids: np.ndarray,
        folds: Sequence[Fold],
        candidates: Sequence[Settings],
    ) -> np.ndarray:
        """Predict out of fold for many settings. Subclasses reuse work between candidates.

        Args:
            descriptors: Shape (samples, features).
            class_view_ids: Shape (samples,).
            folds: Folds whose training indices cover every class view.
            candidates: Overrides of the current settings.

        Returns:
            Predicted class view IDs, shape (candidates, samples). They are -1 for samples that no
            fold validates.
        """
        predictions = np.full((len(candidates), len(class_view_ids)), -1)
        for row, overrides in zip(predictions, candidates, strict=True):
            classifier = self.with_settings(overrides)
            for train, validation in folds:
                head = classifier.fit(descriptors[train], class_view_ids[train])
                scores = classifier.compute_scores(head, descriptors[validation])
                row[validation] = scores.argmax(axis=1)
        return predictions

    def with_settings(self, overrides: Settings) -> Self:
        """Create a classifier with other settings.

        Args:
            overrides: Values that replace the current ones.

        Returns:
            A new classifier of the same type and seed.
        """
        return type(self)({**self.settings, **overrides}, self.seed)


class Diagnostics(ABC):
    """The method-specific content of reports and of `info`.

    Args:
        settings: The method's resolved settings.

    Attributes:
        curve_axes: For each validation plot, the setting on its x axis, and the setting that has
            one line per value, or None.
        visualization_title: Caption of the result of `visualize_features`.
    """

    curve_axes: ClassVar[tuple[tuple[str, str | None], ...]]
    visualization_title: ClassVar[str]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def visualize_features(self, encoding: np.ndarray, head: Arrays) -> np.ndarray:
        """Render an encoding as an image.

        Args:
            encoding: The result of `Encoder.select_visualized_encoding`.
            head: The result of `Classifier.fit`.

        Returns:
            RGB uint8, shape (height, width, 3), at any size.
        """

    def compute_histograms(self, descriptors: np.ndarray, head: Arrays) -> np.ndarray | None:
        """Convert descriptors to the histograms that the classifier receives.

        Args:
            descriptors: Shape (samples, features).
            head: The result of `Classifier.fit`.

        Returns:
            Shape (samples, bins), or None if the method's descriptors are not histograms.
        """
        return None

    def get_metadata(self, head: Arrays) -> dict[str, Any]:
        """Summarize a fit.

        Args:
            head: The result of `Classifier.fit`.

        Returns:
            Entries for `Model.info`.
        """
        return {}


type MethodClasses = tuple[type[Encoder], type[Classifier], type[Diagnostics]]


@dataclass(frozen=True, eq=False)
class Method:
    """An instantiated method: the result of `create_method`.

    Attributes:
        name: Its key in `METHODS`.
        settings: A validated value for every setting.
        seed: Random seed.
        encoder: Maps pixels to features.
        classifier: Maps descriptors to scores.
        diagnostics: Supplies report content.
    """

    name: str
    settings: Settings
    seed: int
    encoder: Encoder
    classifier: Classifier
    diagnostics: Diagnostics
