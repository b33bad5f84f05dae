import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

import sightword
from sightword.storage import FORMAT_VERSION

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.slow
def test_wheel_contains_every_source_file_and_runs_outside_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    sources = {
        path.relative_to(ROOT / "src")
        for path in (ROOT / "src/sightword").rglob("*.*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {path for path in sources if not (tmp_path / "site" / path).is_file()} == set()
    script = """
import sightword
from skimage import data
model = sightword.train({"cat": [data.chelsea()], "cup": [data.coffee()]}, "phase")
print(sightword.__file__, model.name(data.coffee(), box=(4, 4, 596, 396)).label)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path / "site", text=True
    )
    assert output.split() == [str(tmp_path / "site/sightword/__init__.py"), "cup"]


def test_changelog_starts_with_current_version():
    versions = re.findall(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert versions[0] == sightword.__version__


def test_version_is_raised_with_the_model_format():
    """A new format needs a new release number, and a row here."""
    first_releases = {1: "0.1.0", 2: "0.2.0", 3: "0.3.0", 4: "0.5.0"}
    assert Version(sightword.__version__) >= Version(first_releases[FORMAT_VERSION])
