"""DINOv2 inference at any input size: pretrained weights, cached artifacts and engine selection."""

import io
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from sightword.methods.deep.kernels.jit import KERNELS_VERSION, detect_host_target
from sightword.methods.deep.kernels.transformer import Transformer
from sightword.runtime.cache import get_cached_file
from sightword.runtime.onnx_session import OnnxNetwork
from sightword.runtime.parallel import ForkSafeLock
from sightword.runtime.pretrained_weights import (
    MissingWeightsError,
    PretrainedWeights,
    find_weights,
)

PATCH_SIZE = 14  # pixels
_GRAPH_VERSION = 3  # in cache file names: increment it when the ONNX graph changes
_LEGACY_GRAPH_VERSION = 1  # of the legacy int8 graph and the float32 graph, which never changed
_MAX_RESIZE_CHANNELS = 128  # OpenCV's limit for one call

BACKBONE_WEIGHTS = {
    "dinov2-small": PretrainedWeights(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        88_249_960,
    ),
    "dinov2-base": PretrainedWeights(
        "facebook/dinov2-base",
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        346_345_912,
    ),
}
# These have outlier tokens so large that the graph's per-tensor int8 scale erases all other tokens.
BACKBONES_WITH_OUTLIERS = ("dinov2-base",)

type Engine = Literal["kernels", "graph", "legacy"]


def find_backbone_weights(name: str, weights_directory: str) -> Path:
    """Locate a backbone's checkpoint, downloading it if necessary.

    Args:
        name: A key of `BACKBONE_WEIGHTS`.
        weights_directory: A directory that holds the checkpoint, or "" for the default locations.

    Returns:
        The path of the safetensors file.

    Raises:
        MissingWeightsError: If no file with the right checksum is available.
    """
    try:
        return find_weights(BACKBONE_WEIGHTS[name], weights_directory)
    except MissingWeightsError as error:
        raise MissingWeightsError(
            f"{error}, or train with --method words or --method phase, which need no download"
        ) from error


class Backbone:
    """A thread-safe DINOv2. `get_shared_backbone` documents the parameters."""

    def __init__(self, name: str, precision: str, weights_directory: str, engine: Engine) -> None:
        needs_float_graph = name in BACKBONES_WITH_OUTLIERS and engine != "legacy"
        graph_precision = "float32" if needs_float_graph else precision
        legacy = engine == "legacy" or graph_precision == "float32"

        # These run only on a cache miss, so a warm start needs neither the checkpoint nor onnx.
        def load_weights() -> dict[str, np.ndarray]:
            from safetensors.numpy import load_file

            return load_file(find_backbone_weights(name, weights_directory))

        def build_onnx(early_exit: bool = False) -> bytes:
            from sightword.methods.deep.graph import build_graph

            return build_graph(load_weights(), graph_precision == "int8", early_exit, legacy)

        def build_positions() -> bytes:
            np.save(file := io.BytesIO(), load_weights()["embeddings.position_embeddings"][0])
            return file.getvalue()

        def build_packed_weights() -> bytes:
            from sightword.methods.deep.kernels.packing import pack_backbone

            return pack_backbone(load_weights())

        prefix = BACKBONE_WEIGHTS[name].cache_prefix
        version = _LEGACY_GRAPH_VERSION if legacy else _GRAPH_VERSION
        graph_name = f"{prefix}-{graph_precision}-v{version}"
        early_name = f"{prefix}-{graph_precision}-early-v{version}"
        self._get_network = cache(lambda: OnnxNetwork(graph_name, build_onnx))
        self._get_early_network = cache(lambda: OnnxNetwork(early_name, lambda: build_onnx(True)))
        cached = get_cached_file(f"{prefix}-positions.npy", build_positions)
        self._positions = np.load(cached if isinstance(cached, Path) else io.BytesIO(cached))
        self._get_positions = lru_cache(maxsize=16)(self._interpolate_positions)
        self._transformer = None
        if engine == "kernels" and precision == "int8":
            filename = f"{prefix}-packed-v{KERNELS_VERSION}.safetensors"
            cached = get_cached_file(filename, build_packed_weights)
            if target := detect_host_target():
                self._transformer = Transformer(cached, target)
        # The small int8 graph is built even if unused, so that the cache works on any CPU.
        if not self._transformer or graph_precision == "int8":
            self._get_network()

    def compute_tokens(self, pixels: np.ndarray) -> np.ndarray:
        """Run the backbone.

        Args:
            pixels: RGB uint8, shape (height, width, 3), with sides divisible by `PATCH_SIZE`.

        Returns:
            The class token, then the patch tokens in row-major order: (1 + patches, channels).
        """
        if self._transformer:
            return self._transformer.compute_tokens(*self._make_inputs(pixels))
        return self._run_network(self._get_network(), pixels)[0]

    def compute_early_tokens(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Run the first half of the backbone.

        Args:
            pixels: As for `compute_tokens`.

        Returns:
            The standardized tokens after a third and after half of the blocks, each with shape
            (1 + patches, channels).
        """
        if self._transformer:
            return self._transformer.compute_early_tokens(*self._make_inputs(pixels))
        with _load_lock:
            network = self._get_early_network()
        return self._run_network(network, pixels)

    def _run_network(self, network: OnnxNetwork, pixels: np.ndarray) -> list[np.ndarray]:
        patches, positions = self._make_inputs(pixels)
        inputs = {"patches": patches[None], "positions": positions[None]}
        return [batch[0] for batch in network.run(inputs)]

    def _make_inputs(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flattened patches (n, 588), and position embeddings (1 + n, channels)."""
        rows, columns = pixels.shape[0] // PATCH_SIZE, pixels.shape[1] // PATCH_SIZE
        patches = pixels.reshape(rows, PATCH_SIZE, columns, PATCH_SIZE * 3).transpose(0, 2, 1, 3)
        return patches.reshape(rows * columns, -1), self._get_positions(rows, columns)

    def _interpolate_positions(self, rows: int, columns: int) -> np.ndarray:
        class_position, positions = self._positions[:1], self._positions[1:]
        side, chunk_count = round(len(positions) ** 0.5), positions.shape[1] // _MAX_RESIZE_CHANNELS
        chunks = [
            cv2.resize(chunk, (columns, rows), interpolation=cv2.INTER_CUBIC)
            for chunk in np.split(positions.reshape(side, side, -1), chunk_count, axis=2)
        ]
        return np.vstack([class_position, np.dstack(chunks).reshape(rows * columns, -1)])


_load_lock = ForkSafeLock()
_load_backbone = cache(Backbone)


def get_shared_backbone(
    name: str, precision: str, weights_directory: str, engine: Engine = "kernels"
) -> Backbone:
    """Get the backbone instance that all models and threads of this process use.

    Args:
        name: A key of `BACKBONE_WEIGHTS`.
        precision: "int8" or "float32".
        weights_directory: A directory that holds the checkpoint, or "" for the default locations.
        engine: "kernels" runs int8 on the VNNI kernels if the CPU supports them, and otherwise
            acts like "graph", which uses ONNX Runtime. "legacy" is the graph with which models of
            formats 1 and 2 were trained.

    Returns:
        The backbone, loaded on the first call with these arguments.

    Raises:
        MissingWeightsError: If the cache is empty and the checkpoint is unavailable.
    """
    with _load_lock:
        return _load_backbone(name, precision, weights_directory, engine)
