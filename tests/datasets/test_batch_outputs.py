"""Sightword's own results, read back as labels or found inside a dataset."""

import io
import shutil
import sqlite3
from contextlib import closing
from pathlib import PureWindowsPath

import numpy as np
import pytest
from datasets.data_files import (
    HEIGHT,
    WIDTH,
    read_boxes,
    read_class_views,
    write_class_directories,
    write_file,
    write_image,
)

from sightword.batch.inputs import compute_file_digest
from sightword.batch.jobs import DetectJob, InspectJob, NameJob
from sightword.batch.output_manifest import OutputManifest
from sightword.batch.results import Result
from sightword.batch.writers.files import CountsWriter, CsvWriter
from sightword.datasets import read_dataset
from sightword.datasets.batch_outputs import format_immutable_uri
from sightword.datasets.file_names import OUTPUT_MANIFEST_FILENAME
from sightword.runtime.errors import DataError


def write_results(path, job_type, rows):
    writer = CsvWriter(job_type.fields, stream := io.StringIO())
    for number, row in enumerate(rows):
        name = write_image(path.with_name(f"-{number}.png")).name
        writer.write(Result(name, name, [{"file": name, "error": None} | row]))
    return write_file(path, stream.getvalue())


def test_results_of_name_read_back_without_escapes_and_refusals(tmp_path):
    labels = ["+ve", "-ve", "=1", "'+ve", "'tis", "unknown"]
    rows = [{"label": label} for label in (*labels, None)] + [{"error": "truncated"}]
    path = write_results(tmp_path / "names.csv", NameJob, rows)
    assert read_class_views(path) == labels
    assert len(read_dataset(path).skipped) == 2
    write_file(path, path.read_text().replace(",error,", ",notes,"))
    assert read_class_views(path) == labels
    write_file(path, path.read_text().replace("-6.png,unknown", "-6.png,cat"))
    assert read_class_views(path) == [*labels, "cat"]


def test_results_of_detect_error_row_is_not_an_empty_scene(tmp_path):
    rows = [{"label": "+ve", "box": (1, 2, 9, 9), "object": 1}, {"error": "out of memory"}]
    dataset = read_dataset(write_results(tmp_path / "objects.csv", DetectJob, rows))
    assert (len(dataset.samples), read_boxes(dataset)) == (1, [("+ve", (1, 2, 9, 9))])


def test_results_of_inspect_label_whole_images_only_if_named(tmp_path):
    regions = [{"label": None, "box": (1, 2, 9, 9)}]
    rows = [{"label": "flawed", "regions": regions}, {"label": "good", "regions": []}]
    path = write_results(tmp_path / "verdicts.csv", InspectJob, rows)
    assert read_boxes(path) == [(label, (0, 0, WIDTH, HEIGHT)) for label in ("flawed", "good")]
    assert read_class_views(write_class_directories(tmp_path, "a", "b")) == ["a", "b"]


def test_results_of_counts_raise(tmp_path):
    write_image(tmp_path / "a.png")
    CountsWriter(["cell"], stream := io.StringIO()).write(Result("a.png", "a.png", []))
    with pytest.raises(DataError, match="counts or areas"):
        read_dataset(write_file(tmp_path / "counts.csv", stream.getvalue()))


def test_results_of_segment_areas_table_does_not_replace_masks(tmp_path):
    write_image(tmp_path / "images/a.png")
    write_file(tmp_path / "masks/a.png", np.tri(HEIGHT, WIDTH, dtype=np.uint8))
    rows = "images/a.png,cat,9,0.1,masks/a.png,\nb.png,,,,,truncated"
    write_file(tmp_path / "areas.csv", f"file,label,pixels,share,mask,error\n{rows}")
    assert read_dataset(tmp_path).dataset_format == "masks"


def test_results_sorted_directories_give_model_classes_and_no_unknown(tmp_path):
    write_class_directories(tmp_path, "Tumor_ Positive", "unknown", "unknown_")
    assert "unknown" in read_class_views(tmp_path)
    write_file(tmp_path / OUTPUT_MANIFEST_FILENAME, b"")
    dataset = read_dataset(tmp_path, known_classes=["Tumor: Positive"])
    assert read_class_views(dataset) == ["Tumor: Positive", "unknown"]
    assert [sample.name for sample in dataset.refused_samples] == ["unknown/1.png"]


@pytest.mark.parametrize("state", ["closed", "running", "killed", "corrupt"])
def test_outputs_with_manifest_in_any_state_are_not_labels(tmp_path, state):
    root = write_class_directories(tmp_path / "set #1", "cat", "dog")
    write_image(root / "out/images/a.png")
    mask = write_file(root / "out/masks/a.png", np.tri(HEIGHT, WIDTH, dtype=np.uint8))
    with closing(OutputManifest(root / "out")) as manifest:
        manifest.claim_paths([mask, root / "out/images/a.png"], b"a", mask.relative_to(root))
        with manifest.record_replacement({mask: compute_file_digest(mask)}):
            pass
        if state == "running":
            assert read_class_views(root) == ["cat", "dog"]
        if state == "killed":
            root = shutil.copytree(root, tmp_path / "copy")
    if state == "corrupt":
        write_file(root / "out" / OUTPUT_MANIFEST_FILENAME, "not a database" * 99)
    assert read_class_views(root) == ["cat", "dog"]


def test_outputs_uri_of_network_path_is_accepted_by_sqlite(tmp_path):
    assert format_immutable_uri(PureWindowsPath("C:/a b/c")) == "file:///C:/a%20b/c?immutable=1"
    assert format_immutable_uri(PureWindowsPath(r"\\nas\lab\c")).startswith("file:////nas/lab/c")
    with closing(sqlite3.connect(tmp_path / "c")) as connection:
        connection.execute("CREATE TABLE files (name)")
    if not tmp_path.drive:  # on POSIX, //tmp/x has the form of a network path, and is /tmp/x
        uri = format_immutable_uri(PureWindowsPath(f"/{tmp_path}/c"))
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            assert connection.execute("SELECT * FROM files").fetchall() == []
