"""Interrupting and resuming a batch."""

import errno
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from cli_fixtures import interrupt_after, read_csv, read_files, write_image

import sightword
from sightword.batch import detect_files, name_files, segment_files
from sightword.runtime.errors import UsageError


@pytest.fixture
def six_images():
    for number in range(6):
        write_image(f"in/{number}.png", "scene", number)


def run_interrupted(batch, *arguments, after=3, **options):
    with pytest.raises(KeyboardInterrupt):
        batch(*arguments, on_result=interrupt_after(after), **options)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_resume_after_signal_equals_uninterrupted(
    run_cli, start_process, many_images, signal_number
):
    run_cli("name", "m", "in", "-o", "expected.csv", "--sort-into", "expected")
    command = "name", "m", "in", "-o", "names.csv", "--sort-into", "sorted"
    process = start_process(*command, "--json", preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    for _ in range(20):
        process.stdout.readline()
    run_cli(*command, "--resume").assert_error(2, "another batch is writing")
    process.send_signal(signal_number)
    errors = process.communicate()[1]
    if signal_number == signal.SIGINT:
        assert (process.returncode, errors.count("\n")) == (130, 1)
        assert "--resume" in errors
    assert 19 <= len(read_csv("names.csv")) < 150
    with Path("names.csv").open("a") as file:
        file.write('"in/half a ro')
    result = run_cli(*command, "--resume")
    assert result.status == 0
    assert "before resuming" in result.stderr
    assert Path("names.csv").read_bytes() == Path("expected.csv").read_bytes()
    assert read_files("sorted") == read_files("expected")


@pytest.mark.parametrize(
    ("batch", "output", "options"),
    [
        (name_files, "names.json", {}),
        (segment_files, "", {}),
        (detect_files, "objects.coco.json", {}),
        (detect_files, "", {"format": "labelme"}),
    ],
)
def test_resume_any_output_format_equals_uninterrupted(model, six_images, batch, output, options):
    batch(model, "in", Path("expected", output), **options)
    run_interrupted(batch, model, "in", Path("resumed", output), **options)
    summary = batch(sightword.load("m"), "in", Path("resumed", output), resume=True, **options)
    assert (summary.files, summary.resumed, summary.failed) == (6, 3, 0)
    assert read_files("resumed") == read_files("expected")


def test_resume_different_model_or_options_is_rejected(run_cli, model, six_images):
    run_interrupted(segment_files, model, "in", "out")
    before = read_files("out")
    model.teach([sightword.Example(write_image("new.png", "scene"), "mixed")]).save("other")
    command = "in", "-o", "out", "--resume"
    run_cli("segment", "other", *command).assert_error(2, "another model")
    run_cli("segment", "m", *command, "--threshold", 0.5).assert_error(2, "another threshold")
    run_cli("segment", "m", *command, "--masks-only").assert_error(2, "--masks-only")
    assert read_files("out") == before
    assert "3 of them before resuming" in run_cli("segment", "m", *command).stderr


def test_resume_different_region_is_rejected(model, six_images):
    run_interrupted(name_files, model, "in", "names.csv", box=(0, 0, 50, 50))
    with pytest.raises(UsageError, match="another box"):
        name_files(model, "in", "names.csv", box=(0, 0, 50, 51), resume=True)


@pytest.mark.parametrize("inputs", ["in", [f"in/{number}.png" for number in range(6)]])
def test_resume_keeps_removed_inputs_and_reprocesses_changed_inputs(model, six_images, inputs):
    run_interrupted(name_files, model, inputs, "names.csv", threshold=0)
    Path("in/0.png").unlink()
    write_image("in/1.png", "checks")
    summary = name_files(model, inputs, "names.csv", threshold=0, resume=True)
    labels = [(row["file"], row["label"]) for row in read_csv("names.csv")]
    assert (summary.resumed, summary.failed) == (2, 0)
    assert sorted(file for file, _ in labels) == [f"in/{number}.png" for number in range(6)]
    assert ("in/1.png", "checks") in labels


def test_resume_retries_only_failed_files(model, six_images):
    Path("in/2.png").write_text("still uploading")
    assert name_files(model, "in", "names.csv").failed == 1
    shutil.copy("in/1.png", "in/2.png")
    assert name_files(model, "in", "names.csv", resume=True).resumed == 5
    assert [row["error"] for row in read_csv("names.csv")] == [""] * 6


def test_resume_after_disk_full_continues(run_cli, six_images, monkeypatch):
    copy = shutil.copyfile

    def copy_or_fail(source, target):
        if Path(source).name == "4.png":
            raise OSError(errno.ENOSPC, "No space left on device")
        copy(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_or_fail)
        run_cli("segment", "m", "in", "-o", "out").assert_error(1, "No space left")
    assert (
        "4 of them before resuming" in run_cli("segment", "m", "in", "-o", "out", "--resume").stderr
    )


@pytest.mark.parametrize(
    ("move", "inputs", "output"),
    [
        (lambda: shutil.move("job/in", "job/new"), "job/new", "job/out"),
        (lambda: shutil.move("job", "moved"), "moved/in", "moved/out"),
        (lambda: shutil.copytree("job/in", "new", copy_function=shutil.copyfile), "new", "job/out"),
        (lambda: shutil.move("job/in/0.png", "job/in/9.png"), "job/in", "job/out"),
    ],
)
@pytest.mark.slow
def test_resume_recognizes_moved_files(model, four_images, move, inputs, output):
    shutil.move("in", "job/in")
    with pytest.raises(KeyboardInterrupt):
        segment_files(model, "job/in", "job/out", on_result=interrupt_after(2))
    move()
    summary = segment_files(model, inputs, output, resume=True)
    assert (summary.files, summary.resumed, summary.failed) == (4, 2, 0)
    listed = {row["file"] for row in read_csv(f"{output}/areas.csv")}
    assert listed == {str(path) for path in Path(inputs).iterdir()}
    assert len(read_files(f"{output}/masks")) == 4


def test_resume_checkpoint_of_earlier_release_starts_again(model, six_images):
    with closing(sqlite3.connect(".names.csv.resume")) as database:
        database.executescript(
            "CREATE TABLE recipe (json TEXT); INSERT INTO recipe VALUES ('{}');"
            "CREATE TABLE finished (path BLOB UNIQUE, stamp, tag, digest, json);"
            "CREATE INDEX by_tag ON finished (tag, digest)"
        )
    summary = name_files(model, "in", "names.csv", resume=True)
    assert (summary.files, summary.resumed, summary.failed) == (6, 0, 0)
    assert not Path(".names.csv.resume").exists()
