"""Compilation, caching, loading and multithreaded execution of the kernels.

llvmlite is used directly, because importing Numba takes as long as classifying an image.
"""

import ctypes
import platform
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from sightword.methods.deep.kernels.layout import LINEAR_KERNELS, TARGETS, Target
from sightword.runtime.cache import get_cached_file, iter_private_cache_directories

KERNELS_VERSION = 3  # in cache file names: increment it when a kernel or the packing changes
_RETRY_INTERVAL_SECONDS = 2e-4  # sleep after the dispatcher times out at a barrier

type KernelCall = tuple[str, Sequence[int]]  # a kernel's name; its addresses and integers
type Stage = list[list[KernelCall]]  # each thread's calls between two barriers


@cache
def detect_host_target() -> Target | None:
    """Return the fastest target that this CPU supports, or None if it lacks VNNI."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return None
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    return next((target for target in TARGETS if features.get(target.feature)), None)


class KernelLibrary:
    """The machine code of `codegen` for one target, loaded from the cache or compiled."""

    def __init__(self, target: Target) -> None:
        from llvmlite import binding

        variant = f"{platform.system()}-{target.feature}-{target.lane_count}"
        filename = f"kernels-{variant}-v{KERNELS_VERSION}.o"
        cached = get_cached_file(
            filename, lambda: compile_kernels(target), iter_private_cache_directories
        )
        object_code = cached.read_bytes() if isinstance(cached, Path) else cached
        machine = _create_target_machine(target)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        get_address = self._engine.get_function_address
        self._addresses = {name: get_address(name) for name in (*LINEAR_KERNELS, "attend")}
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)
        self._dispatch = prototype(get_address("run"))
        self._engine.detach()  # never freed: other threads may run it during interpreter shutdown

    def run(self, stages: Sequence[Stage]) -> None:
        """Run `stages` in order, on one thread per call list, with a barrier after each stage."""
        records: list[list[tuple[int, ...]]] = [[] for _ in stages[0]]
        for stage in stages:
            barrier_count = sum(map(len, records))
            for queue, calls in zip(records, stage, strict=True):
                queue += [(barrier_count, self._addresses[name], *args) for name, args in calls]
        main_calls, *worker_calls = (np.array(queue, np.int64) for queue in records)
        completed_count, cancelled = np.zeros(1, np.int64), threading.Event()

        def run_calls(calls: np.ndarray) -> None:
            next_call = np.zeros(1, np.int64)
            addresses = [array.ctypes.data for array in (calls, completed_count, next_call)]
            while True:
                self._dispatch(*addresses, len(calls))
                if next_call[0] == len(calls) or cancelled.wait(_RETRY_INTERVAL_SECONDS):
                    return

        with ThreadPoolExecutor(len(records)) as pool:
            try:
                results = pool.map(run_calls, worker_calls)
                run_calls(main_calls)
                list(results)
            finally:
                cancelled.set()  # otherwise workers would wait forever after a KeyboardInterrupt


def compile_kernels(target: Target) -> bytes:
    """Return an optimized object file with all kernels for `target`."""
    from llvmlite import binding, ir

    from sightword.methods.deep.kernels.codegen import emit_kernels

    source, machine = ir.Module(), _create_target_machine(target)
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    emit_kernels(source, target)
    module = binding.parse_assembly(str(source), binding.create_context())
    module.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _create_target_machine(target: Target) -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        target.cpu, f"+{target.feature}", opt=3, jit=True
    )
