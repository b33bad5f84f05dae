"""Verdicts on real parts, with bounds slightly beyond the published figures."""

import pytest

import sightword


@pytest.mark.parametrize(
    ("name", "split", "min_auroc", "min_recall", "max_false_positive_rate"),
    [("solar", "test", 0.95, 0.72, 0.1), ("juice", "val", 0.9, 0.77, 0.17)],
)
def test_inspect_from_40_normal_images_meets_floors(
    shared_data, backbone, name, split, min_auroc, min_recall, max_false_positive_rate
):
    model = sightword.train(sightword.read_dataset(shared_data / name, "train"))
    dataset = sightword.read_dataset(shared_data / name, split)
    result = sightword.evaluate(model, dataset, "inspect").to_dict()
    assert result["image_auroc"] > min_auroc
    assert result["caught"] > min_recall
    assert result["false_alarms"] <= max_false_positive_rate
