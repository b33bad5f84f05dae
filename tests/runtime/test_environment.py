import pytest

from sightword.runtime import environment
from sightword.runtime.errors import UsageError
from sightword.runtime.parallel import get_thread_count

V2_MOUNT = "30 25 0:26 {root} {mount_point} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1_MOUNT = "33 25 0:29 {root} {mount_point} rw,nosuid - cgroup cgroup rw,cpu,cpuacct"


def make_v1_files(quota):
    return {"cpu.cfs_quota_us": f"{quota}\n", "cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("cgroup", "mount", "root", "files", "expected"),
    [
        ("0::/", V2_MOUNT, "/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", V2_MOUNT, "/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", V2_MOUNT, "/", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/", V2_MOUNT, "/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", V2_MOUNT, "/", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", V2_MOUNT, "/", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "50000 50000"}, 1),
        ("0::/a", V2_MOUNT, "/", {"other/cpu.max": "100000 100000"}, None),
        ("5:cpuset:/x\n4:cpu,cpuacct:/docker/1f", V1_MOUNT, "/docker/1f", make_v1_files(400000), 4),
        ("4:cpu,cpuacct:/\n0::/", V1_MOUNT, "/", make_v1_files(-1), None),
        ("nonsense", V2_MOUNT, "/", {}, None),
    ],
)
def test_read_cpu_quota_parses_cgroup_v1_and_v2(tmp_path, cgroup, mount, root, files, expected):
    (tmp_path / "cgroup").write_text(f"{cgroup}\n")
    (tmp_path / "mountinfo").write_text(
        mount.format(root=root, mount_point=tmp_path / "mount_point")
    )
    for name, content in files.items():
        (tmp_path / "mount_point" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mount_point" / name).write_text(content)
    assert environment.read_cpu_quota(tmp_path) == expected


def test_thread_count_variable_overrides_quota_and_core_count(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(environment, "read_cpu_quota", lambda: 3)
    monkeypatch.delenv("SIGHTWORD_THREADS", raising=False)
    assert get_thread_count() == 3
    monkeypatch.setenv("SIGHTWORD_THREADS", "5")
    assert get_thread_count() == 5


@pytest.mark.parametrize("value", ["0", "-1", "many", "1.5"])
def test_thread_count_invalid_variable_raises_usage_error(monkeypatch, value):
    monkeypatch.setenv("SIGHTWORD_THREADS", value)
    environment.limit_library_threads()  # importing must not fail
    with pytest.raises(UsageError, match="SIGHTWORD_THREADS"):
        get_thread_count()


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports", ["sightword, cv2, scipy.linalg", "cv2, scipy.linalg, sightword"]
)
def test_limit_library_threads_applies_in_any_import_order(run_python, imports):
    counts = run_python(
        f"import {imports}, threadpoolctl\n"
        "print(cv2.getNumThreads(), *(p['num_threads'] for p in threadpoolctl.threadpool_info()))",
        SIGHTWORD_THREADS=1,
        OMP_NUM_THREADS=None,
        OPENBLAS_NUM_THREADS=None,
    )
    assert len(counts) > 1 and set(counts) == {"1"}


@pytest.mark.slow
def test_import_before_onnxruntime_sets_its_opt_out(run_python):
    code = "import os, sightword; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert run_python(code, ORT_DISABLE_TELEMETRY=None) == ["1"]


@pytest.mark.slow
def test_import_after_onnxruntime_disables_its_events(run_python):
    code = """
import onnxruntime
onnxruntime.disable_telemetry_events = lambda: print("disabled")
import sightword
"""
    assert run_python(code) == ["disabled"]


@pytest.mark.slow
def test_import_with_both_libraries_blocked_succeeds(run_python):
    run_python(
        "import sys; sys.modules.update(onnxruntime=None, huggingface_hub=None); import sightword"
    )
