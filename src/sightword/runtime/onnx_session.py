"""ONNX Runtime sessions for graphs that are built on first use and cached on disk."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from sightword.runtime.cache import get_cached_file
from sightword.runtime.environment import disable_telemetry
from sightword.runtime.parallel import ForkSafeLock, get_thread_count, register_after_fork

_MAX_INFERENCE_THREADS = 8  # with more, networks this small only wait for their slowest thread


class OnnxNetwork:
    """A thread-safe ONNX network, with one lazily created session for each thread count.

    Args:
        name: The cache key of the graph. It must change whenever the output of `build` does.
        build: Returns the serialized graph on a cache miss.
    """

    def __init__(self, name: str, build: Callable[[], bytes]) -> None:
        self._find_graph = lambda: get_cached_file(f"{name}.onnx", build)
        self._graph = self._find_graph()
        self._sessions: dict[int, Any] = {}
        self._lock = ForkSafeLock()
        _networks.add(self)

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Run inference.

        Args:
            inputs: An array for each input name of the graph.

        Returns:
            All outputs, in the order of the graph.
        """
        return self._get_session(get_inference_thread_count()).run(None, inputs)

    def _get_session(self, thread_count: int) -> Any:
        with self._lock:
            if thread_count not in self._sessions:
                if isinstance(self._graph, Path) and not self._graph.exists():
                    self._graph = self._find_graph()  # the cache was cleared since __init__
                session = create_session(self._graph, thread_count, has_int8_saturation())
                self._sessions[thread_count] = session
            return self._sessions[thread_count]


def get_inference_thread_count() -> int:
    """Return the number of threads for one forward pass started by the calling thread."""
    return min(get_thread_count(), _MAX_INFERENCE_THREADS)


@cache
def has_int8_saturation() -> bool:
    """Return whether this CPU saturates sums of uint8 × int8 products, as x86 without VNNI does."""

    def build_graph() -> bytes:
        from sightword.runtime.graph_builder import build_saturation_probe

        return build_saturation_probe()

    probe = create_session(get_cached_file("probe-v1.onnx", build_graph), thread_count=1)
    (sums,) = probe.run(None, {"values": np.ones((16, 64), np.float32)})
    return not np.allclose(sums, 64, rtol=1e-3)


def create_session(
    graph: Path | bytes, thread_count: int, use_unsigned_weights: bool = False
) -> Any:
    """Create an ONNX Runtime session on the CPU.

    Args:
        graph: The path or content of an ONNX file.
        thread_count: The number of intra-operator threads.
        use_unsigned_weights: Multiply uint8 × uint8, which gives the same sums without
            saturation but takes about 1.5 times as long.

    Returns:
        An `onnxruntime.InferenceSession`.
    """
    import onnxruntime

    disable_telemetry()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.enable_mem_pattern = False  # it would retain a memory plan for every image shape
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if use_unsigned_weights:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _leak_inherited_sessions() -> None:
    """Destroying a session joins its threads, which a forked child lacks, so it must leak."""
    for network in _networks:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(network._sessions))
        network._sessions = {}


_networks: WeakSet[OnnxNetwork] = WeakSet()
register_after_fork(_leak_inherited_sessions)
