import os
import tempfile

import pytest

from sightword.runtime.cache import get_cached_file, iter_private_subdirectory

CONTENT = bytes(range(256)) * 40
CORRUPTIONS = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: data[: len(data) // 2] + b"\1" * 64 + data[len(data) // 2 + 64 :],
}


@pytest.fixture
def fallback_cache_directory(no_home_environment, monkeypatch):
    monkeypatch.setenv("SIGHTWORD_CACHE", str(no_home_environment["HOME"]))
    monkeypatch.setattr(tempfile, "tempdir", str(no_home_environment["TMPDIR"]))
    return no_home_environment["TMPDIR"] / f"sightword-{os.geteuid()}"


@pytest.mark.parametrize("corruption", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_get_cached_file_corrupt_copy_is_rebuilt_once(tmp_path, monkeypatch, corruption):
    monkeypatch.setenv("SIGHTWORD_CACHE", str(tmp_path))
    get_cached_file("net-2.1.onnx", lambda: CONTENT).write_bytes(corruption(CONTENT))
    assert get_cached_file("net-2.1.onnx", lambda: CONTENT).read_bytes() == CONTENT
    assert get_cached_file("net-2.1.onnx", pytest.fail).read_bytes() == CONTENT


def test_get_cached_file_unwritable_cache_uses_private_temp_directory(fallback_cache_directory):
    assert get_cached_file("net.onnx", lambda: CONTENT).parent == fallback_cache_directory
    assert fallback_cache_directory.stat().st_mode & 0o777 == 0o700
    assert get_cached_file("net.onnx", pytest.fail).read_bytes() == CONTENT


@pytest.mark.parametrize("ownership", ["shared", "link"])
def test_get_cached_file_temp_directory_controlled_by_others_is_not_used(
    fallback_cache_directory, tmp_path, ownership
):
    if ownership == "link":
        (tmp_path / "elsewhere").mkdir(0o700)
        fallback_cache_directory.symlink_to(tmp_path / "elsewhere")
    else:
        fallback_cache_directory.mkdir()
        fallback_cache_directory.chmod(0o777)
    assert get_cached_file("net.onnx", lambda: CONTENT) == CONTENT
    assert not list(fallback_cache_directory.iterdir())


@pytest.mark.parametrize(("mode", "is_used"), [(0o755, True), (0o1777, True), (0o777, False)])
def test_private_subdirectory_requires_parent_that_protects_it(tmp_path, mode, is_used):
    (parent := tmp_path / "cache").mkdir()
    parent.chmod(mode)
    directories = list(iter_private_subdirectory(parent / "sightword", "code"))
    assert [path.stat().st_mode & 0o777 for path in directories] == [0o700] * is_used
