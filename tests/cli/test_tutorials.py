"""The tutorials in docs/, run as written, give their documented results."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from cli_fixtures import DOCS_DIRECTORY, read_csv


@pytest.fixture
def run_tutorial(run_cli, backbone, skip_outside_ci):
    """Run a page's code blocks in order, and return the last stdout of each command."""

    def run_tutorial(page):
        outputs, namespace = {}, {}
        text = (DOCS_DIRECTORY / page).read_text(encoding="utf-8")
        for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if language == "python":
                exec(code, namespace)
                continue
            for program, *arguments in map(shlex.split, code.splitlines()):
                if program == "python":
                    run_python(arguments)
                    continue
                result = run_cli(*arguments)
                assert (program, result.status) == ("sightword", 0), result.stderr
                outputs[arguments[0]] = result.stdout
        return outputs

    def run_python(arguments):
        process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        if process.returncode:
            skip_outside_ci(f"the sample images are unavailable: {process.stderr}")

    return run_tutorial


def list_stems(directory):
    return {path.stem for path in Path(directory).glob("*.png")}


def test_tutorial_counting_cells_reaches_documented_accuracy(run_tutorial):
    outputs = run_tutorial("counting-cells.md")
    assert re.search(r"nucleus +10\n", outputs["info"])
    assert re.search(r"nucleus +69 ", outputs["evaluate"])
    total_count = sum(int(row["count"]) for row in read_csv("counts.csv"))
    assert total_count == len(read_csv("nuclei.csv")) == pytest.approx(69, rel=0.12)
    percentages = re.findall(
        r"(?:Recall|Precision) at threshold \S+ +([\d.]+)%", outputs["evaluate"]
    )
    assert len(percentages) == 2 and min(map(float, percentages)) > 83


def test_tutorial_inspecting_parts_sorts_all_anomalies(run_tutorial):
    run_tutorial("inspecting-parts.md")
    assert list_stems("sorted/flawed") == {"chip", "crack", "stain"}
    assert list_stems("sorted/good") == {"good-1", "good-2", "good-3"}


def test_tutorial_sorting_images_sorts_classes_and_unknowns(run_tutorial):
    run_tutorial("sorting-photos.md")
    assert list_stems("sorted/unknown") == {"cat", "cup"}
    for label, prefix in {"buildings": "P107", "flowers": "flowers", "tomatoes": "tomato"}.items():
        expected = {name for name in list_stems("inbox") if name.startswith(prefix)}
        assert expected and list_stems(f"sorted/{label}") == expected
