import shutil
from pathlib import Path

import pytest

CORRUPTIONS = {
    "truncated": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: data[: len(data) // 2] + b"\1" * 64 + data[len(data) // 2 + 64 :],
}
MODULE_SOURCE = """
from sightword.runtime.jit import jit_compile

@jit_compile()
def triangle(n):
    return sum(range(n + 1))
"""
CALL_SCRIPT = "from loop import triangle; print(triangle(100), len(triangle.stats.cache_hits))"


@pytest.fixture(scope="module")
def cached_module(run_python, tmp_path_factory):
    """A directory with the module, and with its compiled code in `cache`."""
    directory = tmp_path_factory.mktemp("jit")
    (directory / "loop.py").write_text(MODULE_SOURCE)
    run_python(CALL_SCRIPT, directory, NUMBA_CACHE_DIR=directory / "cache")
    shutil.copytree(directory / "cache", directory / "copy")
    # A copy of the cache must be valid, or the tests of corruption would prove nothing.
    assert run_python(CALL_SCRIPT, directory, NUMBA_CACHE_DIR=directory / "copy") == ["5050", "1"]
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "corruption"), [("nbi", "truncated"), ("nbc", "truncated"), ("nbc", "overwritten")]
)
def test_jit_compile_corrupt_cache_recompiles_once(
    run_python, cached_module, tmp_path, suffix, corruption
):
    shutil.copytree(cached_module / "cache", tmp_path / "cache")
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    cache = tmp_path / "cache"
    runs = [run_python(CALL_SCRIPT, cached_module, NUMBA_CACHE_DIR=cache) for _ in range(2)]
    assert runs == [["5050", "0"], ["5050", "1"]]


@pytest.mark.slow
def test_jit_compile_read_only_install_without_home_works(
    run_python, tmp_path, no_home_environment
):
    (tmp_path / "loop.py").write_text(MODULE_SOURCE)
    (tmp_path / "__pycache__").touch()
    assert [run_python(CALL_SCRIPT, tmp_path, **no_home_environment) for _ in "ab"] == [
        ["5050", "0"],
        ["5050", "1"],
    ]
    disable_temp_directory = (
        f"import tempfile; tempfile.tempdir = '{no_home_environment['HOME']}'\n"
    )
    assert run_python(disable_temp_directory + CALL_SCRIPT, tmp_path, **no_home_environment) == [
        "5050",
        "0",
    ]


def test_source_uses_njit_only_through_jit_compile():
    sources = (Path(__file__).parents[2] / "src").rglob("*.py")
    assert [path.name for path in sources if "njit" in path.read_text("utf-8")] == ["jit.py"]


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "NUMBA_CACHE_DIR"])
def test_jit_compile_cache_writable_by_others_is_not_loaded(
    run_python, tmp_path, no_home_environment, variable
):
    (tmp_path / "loop.py").write_text(MODULE_SOURCE)
    variables = no_home_environment | {variable: tmp_path / "cache"}
    assert [run_python(CALL_SCRIPT, tmp_path, **variables)[1] for _ in range(2)] == ["0", "1"]
    (tmp_path / "cache").chmod(0o777)
    assert run_python(CALL_SCRIPT, tmp_path, **variables) == ["5050", "0"]
