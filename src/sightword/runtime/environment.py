"""Process-wide settings of third-party libraries: thread limits and telemetry.

`import sightword` applies them, so this module imports only the standard library at its top.
"""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from sightword.runtime.errors import UsageError

# BLAS, OpenMP and OpenCV read these when they load. OpenCV's must stay last.
_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def disable_telemetry() -> None:
    """Turn off the telemetry of ONNX Runtime and the Hugging Face client for this process.

    Each reads its environment variable once, on import, so a loaded one is switched directly.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if sys.modules.get("onnxruntime"):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
    if sys.modules.get("huggingface_hub"):
        from huggingface_hub import constants

        constants.HF_HUB_DISABLE_TELEMETRY = True


def get_usable_core_count() -> int:
    """Return the number of cores that this process may use.

    Returns:
        `SIGHTWORD_THREADS` if it is set, else the cgroup quota; at most the CPU affinity count.

    Raises:
        UsageError: If `SIGHTWORD_THREADS` is not a positive integer.
    """
    if configured := os.environ.get("SIGHTWORD_THREADS", "").strip():
        if not configured.isdecimal() or int(configured) < 1:
            raise UsageError(f"SIGHTWORD_THREADS must be an integer >= 1, got {configured!r}")
        return min(int(configured), _count_visible_cores())
    return min(_count_visible_cores(), read_cpu_quota() or sys.maxsize)


def limit_library_threads() -> None:
    """Limit BLAS, OpenMP and OpenCV, which default to all visible cores, to the usable ones."""
    with suppress(UsageError):  # raised again, and reported, when work starts
        if (core_count := get_usable_core_count()) < _count_visible_cores():
            _set_thread_limits(core_count)


def _set_thread_limits(thread_count: int) -> None:
    # An OMP_NUM_THREADS set by the user already controls BLAS, and takes precedence.
    names = _THREAD_COUNT_VARIABLES
    for name in names[-1:] if "OMP_NUM_THREADS" in os.environ else names:
        os.environ.setdefault(name, str(thread_count))
    if (cv2 := sys.modules.get("cv2")) and cv2.getNumThreads() > thread_count:
        cv2.setNumThreads(thread_count)
    if "numpy" in sys.modules:
        from threadpoolctl import ThreadpoolController

        for library in ThreadpoolController().lib_controllers:
            library.set_num_threads(min(library.num_threads, thread_count))


def _count_visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def read_cpu_quota(proc_directory: Path = Path("/proc/self")) -> int | None:
    """Return the lowest cgroup CPU quota of a process in cores, rounded up, or None."""
    quotas = []
    with suppress(OSError, ValueError):
        for directory in _iter_cgroup_directories(proc_directory):
            for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
                with suppress(OSError, ValueError):  # no such file, or a quota of "max"
                    fields = " ".join((directory / name).read_text() for name in files).split()
                    quota, period = map(int, fields)
                    if quota > 0 and period > 0:
                        quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _iter_cgroup_directories(proc_directory: Path) -> Iterator[Path]:
    """Yield the directories of the process's CPU cgroup and of its ancestors."""
    groups = {}
    for line in os.fsdecode((proc_directory / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in os.fsdecode((proc_directory / "mountinfo").read_bytes()).splitlines():
        mount, _, filesystem = line.partition(" - ")
        if group := groups.get(filesystem.partition(" ")[0]):
            root, mount_point = mount.split()[3:5]
            # In a container, the process's cgroup is often mounted as the root cgroup.
            relative = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, ancestor) for ancestor in (relative, *relative.parents))
