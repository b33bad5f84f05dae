"""Set up `.venv` with uv and run a development task. `make` and `make.cmd` call this script.

It uses only the standard library and runs on any Python from 3.9, because the interpreter that
`.python-version` names may not be installed yet.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
VENV_BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
UV_DIRECTORY = ROOT / ".uv"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
WHEELS_ONLY = ("--only-binary", ":all:")


def run_command(*command: object) -> None:
    subprocess.run([str(argument) for argument in command], cwd=ROOT, check=True)


def run_uv(*arguments: object) -> None:
    """Run the uv on PATH, or else a copy that pip installs into the clone."""
    search_path = os.pathsep.join([*os.get_exec_path(), str(UV_DIRECTORY / "bin")])
    if not shutil.which("uv", path=search_path):
        pip_install = sys.executable, "-m", "pip", "install", "--quiet", *WHEELS_ONLY
        run_command(*pip_install, "--upgrade", "--target", UV_DIRECTORY, "uv")
    run_command(shutil.which("uv", path=search_path), *arguments)


def install_project(*options: str) -> None:
    """Install the pinned dependencies into `.venv`, replacing one of another Python version."""
    if not (VENV / f"python-{PYTHON_VERSION}").exists():
        run_uv("venv", "--clear", "--seed", "--python", PYTHON_VERSION, VENV)
        (VENV / f"python-{PYTHON_VERSION}").touch()
    run_uv(
        *("pip", "install", "--python", VENV, *WHEELS_ONLY),
        *("--no-binary", "sightword", "--editable", "."),
        *("--constraints", "constraints.txt", *options),
    )


def install_node_modules() -> bool:
    """Install the packages in `package.json`, and return False if npm is missing."""
    if npm := shutil.which("npm"):
        run_command(npm, "install", "--no-audit", "--no-fund")
    return npm is not None


def run_demo() -> None:
    install_project()
    run_command(VENV_BIN / "sightword", "demo")
    run_command(VENV_BIN / "sightword", "studio", "sightword-demo")


def run_tests() -> None:
    install_project("--group", "dev")
    install_node_modules()
    run_command(VENV_BIN / "pytest", "--numprocesses", "auto")


def run_quick_tests() -> None:
    install_project("--group", "dev")
    run_command(VENV_BIN / "pytest", "-m", "not slow and not browser")


def run_linters() -> None:
    install_project("--group", "dev")
    run_command(VENV_BIN / "ruff", "check")
    run_command(VENV_BIN / "ruff", "format", "--check")
    run_command(VENV_BIN / "mypy")
    run_command(VENV_BIN / "lint-imports")
    if not install_node_modules():
        sys.exit("ESLint needs npm, which is not on PATH; install Node.js 26")
    run_command(shutil.which("npx"), "--no-install", "eslint", "src")


def build_docs() -> None:
    install_project("--group", "docs")
    run_command(VENV_BIN / "zensical", "build", "--clean", "--strict")


def check_wheel() -> None:
    """Build a wheel, install it outside the checkout, and name an image with its command."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        bin_directory = directory / "venv" / VENV_BIN.name
        run_uv("build", "--wheel", "--out-dir", directory)
        run_uv("venv", "--python", PYTHON_VERSION, bin_directory.parent)
        run_uv(
            *("pip", "install", "--python", bin_directory.parent, "--quiet", *WHEELS_ONLY),
            *("--constraints", "constraints.txt", *directory.glob("*.whl")),
        )
        script = shutil.copy(ROOT / "tests" / "installed_wheel_check.py", directory)
        subprocess.run([str(bin_directory / "python"), script], cwd=directory, check=True)


def upgrade_constraints() -> None:
    run_uv(
        *("pip", "compile", "pyproject.toml", "--group", "dev", "--group", "docs"),
        *("--universal", "--upgrade"),
        *("--python-version", PYTHON_VERSION, "--no-annotate", "--quiet", *WHEELS_ONLY),
        *("--custom-compile-command", "make constraints", "--output-file", "constraints.txt"),
    )


TASKS = {
    "demo": run_demo,
    "test": run_tests,
    "quick": run_quick_tests,
    "lint": run_linters,
    "docs": build_docs,
    "wheel": check_wheel,
    "constraints": upgrade_constraints,
}


def main() -> None:
    # The tests start hundreds of interpreters, and each would compile every library again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    parser = argparse.ArgumentParser(prog="make")
    parser.add_argument("task", choices=TASKS)
    try:
        TASKS[parser.parse_args().task]()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{' '.join(error.cmd)} exited with status {error.returncode}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
