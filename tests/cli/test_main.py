"""The entry point: help, version and lazy imports."""

import re
import shlex
import subprocess
import sys

import pytest
import typer
from cli_fixtures import DOCS_DIRECTORY, write_image

import sightword
from sightword.cli import create_app
from sightword.methods import METHODS, get_method_settings

COMMANDS = typer.main.get_command(create_app()).commands
NUMERICAL_LIBRARIES = {
    "numpy",
    "scipy",
    "sklearn",
    "cv2",
    "numba",
    "onnxruntime",
    "PIL",
    "matplotlib",
}


def list_imported_modules(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(process.stderr.split())


def test_help_imports_no_numerical_library():
    calls = [["--help"], ["--version"], *([name, "--help"] for name in COMMANDS)]
    code = f"from sightword.cli import main\nassert not any(map(main, {calls}))"
    modules = list_imported_modules(code)
    assert "sightword" in modules
    assert not modules & NUMERICAL_LIBRARIES


def test_name_one_image_imports_no_unneeded_library(crop_dataset, backbone):
    sightword.train(crop_dataset, "deep").save("deep")
    write_image("a.jpg")
    modules = list_imported_modules(
        "from sightword.cli import main\nassert not main(['name', 'deep', 'a.jpg'])"
    )
    assert "sightword.methods.deep.backbone" in modules
    unneeded = {"scipy", "sklearn", "numba", "matplotlib", "tifffile", "pillow_heif", "fastapi"}
    assert not modules & (unneeded | {"rich", "distributed", "loky", "huggingface_hub"})


@pytest.mark.parametrize("command", ["train", "tune"])
def test_help_of_training_commands_lists_every_setting(run_cli, command):
    text = run_cli(command, "--help").stdout
    assert all(
        f"--set {s.name}=" in text for method in METHODS for s in get_method_settings(method)
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_examples_in_help_and_docs_parse(run_cli, command):
    help_text = run_cli(command, "--help").stdout
    docs_text = "".join(
        (DOCS_DIRECTORY / name).read_text() for name in ("cli.md", "batches.md", "video.md")
    )
    for text in help_text, docs_text:
        examples = re.findall(rf"^ *sightword {command}\b([^#\n]*)", text, re.MULTILINE)
        assert examples
        for example in examples:
            COMMANDS[command].make_context(command, shlex.split(example))


def test_docs_mention_every_option():
    text = (DOCS_DIRECTORY / "cli.md").read_text()
    options = [p.opts for command in COMMANDS.values() for p in command.params]
    assert not [opts for opts in options if opts[0][0] == "-" and f"`{opts[0]}" not in text]


def test_version_through_python_module_prints_version(start_process):
    assert start_process("--version").communicate() == (f"sightword {sightword.__version__}\n", "")


def test_main_without_command_prints_help_as_usage_error(run_cli):
    result = run_cli()
    assert (result.status, result.stdout) == (2, "")
    assert "Commands:" in result.stderr
