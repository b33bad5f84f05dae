"""`train`, `inspect` and `evaluate` on a dataset in the MVTec format."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from cli_fixtures import interrupt_after, read_csv, read_files, write_image
from PIL import Image
from sklearn.metrics import roc_auc_score

import sightword
from sightword.batch import inspect_files

ANOMALY_BOXES = {"dent": (8, 8, 40, 32), "stain": (30, 36, 60, 60)}
TRAIN_OPTIONS = ("--method", "words", "--set", "initial_words=32")


@pytest.fixture(scope="module")
def mvtec_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("mvtec")
    for seed in range(9):
        write_image(
            root / ("train" if seed < 6 else "test") / f"good/{seed:03}.png", "stripes", seed
        )
    for index, (label, box) in enumerate(ANOMALY_BOXES.items()):
        for seed in range(2):
            path = write_image(root / f"test/{label}/{seed:03}.png", "stripes", 20 + seed)
            image = Image.open(path)
            image.paste((0, 250 * index, 250 * index), box)
            image.save(path)
            mask = Image.new("L", image.size)
            mask.paste(255 if seed else 1, box)
            (root / "ground_truth" / label).mkdir(parents=True, exist_ok=True)
            mask.save(root / f"ground_truth/{label}/{seed:03}_mask.png")
    return root


@pytest.fixture(scope="module")
def anomaly_model(mvtec_dataset):
    return sightword.train(mvtec_dataset, "words", initial_words=32)


def test_read_dataset_mvtec_masks_take_directory_name(mvtec_dataset):
    train, test = (sightword.read_dataset(mvtec_dataset, split) for split in ("train", "test"))
    assert (len(train.samples), train.skipped, test.skipped) == (6, [], [])
    annotations = [(a.label, a.region.box) for sample in test.samples for a in sample.open()[1]]
    assert sorted(annotations) == sorted(
        [*ANOMALY_BOXES.items()] * 2 + [("good", (0, 0, 64, 64))] * 3
    )


def test_inspect_after_train_writes_rows_heat_maps_and_sorted_copies(run_cli, mvtec_dataset):
    assert "sightword inspect" in run_cli("train", mvtec_dataset, "-o", "p", *TRAIN_OPTIONS).stderr
    outputs = "-o", "v.csv", "--draw", "maps", "--sort-into", "sorted"
    for _ in range(2):  # the second run replaces the first one's results
        assert run_cli("inspect", "p", mvtec_dataset / "test", *outputs).status == 0
    rows = [row for row in read_csv("v.csv") if Path(row["file"]).parent.name in ANOMALY_BOXES]
    assert [(row["flawed"], row["regions"]) for row in rows] == [("true", "1")] * 4
    assert len(read_files("maps")) == len(read_files("sorted")) == 7
    assert len(read_files("sorted/good")) >= 2 and len(read_files("sorted/flawed")) >= 4
    table = run_cli("inspect", "p", mvtec_dataset / "test/dent/000.png").stdout.splitlines()
    assert table[1].split()[0] == "flawed"
    run_cli("inspect", "p", mvtec_dataset / "test", "--false-alarms", 5).assert_error(
        2, "false_alarms"
    )
    run_cli("segment", "p", mvtec_dataset / "test", "-o", "s").assert_error(1, "second class")
    run_cli("tune", mvtec_dataset, "--method", "phase").assert_error(1, "two classes")
    assert run_cli("evaluate", "p", mvtec_dataset, "--report", "names.html").status == 0


def test_teach_sorted_copies_keeps_flagging_anomalies(run_cli, mvtec_dataset):
    shutil.copytree(mvtec_dataset / "train/good", "first/cloth")
    messages = run_cli("train", "first", "-o", "p", *TRAIN_OPTIONS).stderr
    assert "Expect false alarms on 5%" in messages and "Too few good images" in messages
    test_directory = mvtec_dataset / "test"
    run_cli("inspect", "p", test_directory, "--catch", 0.9).assert_error(1, "labelled flaws")
    run_cli("inspect", "p", test_directory, "--sort-into", "sorted")
    assert "held out: 4 of 4" in run_cli("teach", "p", "sorted").stderr
    for name, options in {"default.csv": (), "catch.csv": ("--catch", 0.99)}.items():
        run_cli("inspect", "p", test_directory / "dent", "-o", name, *options)
        assert [row["flawed"] for row in read_csv(name)] == ["true"] * 2
    metrics = run_cli(
        "evaluate", "p", mvtec_dataset, "--task", "inspect", "--catch", 0.99, "--json"
    )
    assert metrics.json["threshold"] == pytest.approx(
        float(read_csv("catch.csv")[0]["threshold"]), abs=1e-3
    )


def test_inspect_roi_mask_excludes_anomaly(run_cli, anomaly_model, mvtec_dataset):
    anomaly_model.save("p")
    mask = Image.new("L", (64, 64))
    mask.paste(255, (0, 52, 64, 64))  # beyond the reach of the filters that see the dent
    mask.save("roi.png")
    paths = [mvtec_dataset / f"test/{name}/000.png" for name in ANOMALY_BOXES]
    paths.append(write_image("clean.png", "stripes", 20))  # the same part without a flaw
    dent, stain, clean = (
        run_cli("inspect", "p", path, "--roi", "roi.png", "--json").json[0] for path in paths
    )
    assert dent["score"] == pytest.approx(clean["score"], rel=0.02)
    assert stain["flawed"] and stain["score"] > 10 * clean["score"]


def test_teach_good_class_reports_replaced_normal_class(run_cli, mvtec_dataset):
    shutil.copytree(mvtec_dataset / "train/good", "first/cloth")
    shutil.copytree(mvtec_dataset / "test/good", "later/good")
    run_cli("train", "first", "-o", "p", *TRAIN_OPTIONS)
    assert "only good as sound, and no longer cloth" in run_cli("teach", "p", "later").stderr


def test_inspect_files_resumed_equals_uninterrupted(anomaly_model, mvtec_dataset):
    inspect_files(anomaly_model, mvtec_dataset / "test", "expected.json")
    with pytest.raises(KeyboardInterrupt):
        inspect_files(
            anomaly_model, mvtec_dataset / "test", "resumed.json", on_result=interrupt_after(2)
        )
    assert inspect_files(anomaly_model, mvtec_dataset / "test", "resumed.json", resume=True).resumed
    assert Path("resumed.json").read_text() == Path("expected.json").read_text()


def test_evaluate_inspect_metrics_match_scikit_learn(run_cli, anomaly_model, mvtec_dataset):
    anomaly_model.save("p")
    shutil.copytree(mvtec_dataset, "mvtec")
    # A false negative without a mask.
    shutil.copy(mvtec_dataset / "test/good/008.png", "mvtec/test/dent/unseen.png")
    metrics = run_cli(
        "evaluate", "p", "mvtec", "--task", "inspect", "--json", "--report", "r.html"
    ).json
    paths = sorted(Path("mvtec/test").glob("*/*.png"))
    results = {path: anomaly_model.inspect(path) for path in paths}
    is_anomalous = np.array([path.parent.name != "good" for path in paths])
    scores, flagged = np.array([(r.score, r.flawed) for r in results.values()]).T
    assert metrics["image_auroc"] == pytest.approx(roc_auc_score(is_anomalous, scores))
    assert metrics["caught"] == pytest.approx(flagged[is_anomalous].mean())
    assert metrics["false_alarms"] == pytest.approx(flagged[~is_anomalous].mean())
    del results[Path("mvtec/test/dent/unseen.png")]
    true_masks = np.zeros((len(results), 64, 64), bool)
    for mask, path in zip(true_masks, results, strict=True):
        x0, y0, x1, y1 = ANOMALY_BOXES.get(path.parent.name, (0, 0, 0, 0))
        mask[y0:y1, x0:x1] = True
    expected = roc_auc_score(true_masks.ravel(), np.ravel([r.heatmap for r in results.values()]))
    assert metrics["pixel_auroc"] == pytest.approx(expected, abs=1e-3)
    assert "unseen.png" in Path("r.html").read_text()
