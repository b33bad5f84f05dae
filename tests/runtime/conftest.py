import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def run_python():
    """Return a function that runs code in a new interpreter and returns its stdout tokens."""

    def run(code, cwd=None, **variables):
        merged = {**os.environ, **variables}
        environment = {name: str(value) for name, value in merged.items() if value is not None}
        process = subprocess.run(
            [sys.executable, "-c", code],
            env=environment,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.split()

    return run


@pytest.fixture
def no_home_environment(tmp_path):
    """Environment variables for a home below a regular file, so not even root can write it."""
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    unset_names = [
        "XDG_CACHE_HOME",
        "HF_HOME",
        "HF_HUB_CACHE",
        "NUMBA_CACHE_DIR",
        "SIGHTWORD_CACHE",
    ]
    return dict.fromkeys(unset_names) | {"HOME": tmp_path / "file/home", "TMPDIR": tmp_path / "tmp"}
