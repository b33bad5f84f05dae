"""Fixtures that export models and run the files."""

import json

import pytest

from sightword.runtime.onnx_session import create_session


class ExportedModel:
    """A model and its ONNX file. Calling it on pixels returns the outputs by name."""

    def __init__(self, model, path, **options):
        model.export(path, **options)
        self.model, self.path = model, path
        self.session = create_session(path, thread_count=2)
        properties = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: json.loads(text) for key, text in properties.items()}

    def __call__(self, pixels):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, {"image": pixels}), strict=True))


@pytest.fixture(scope="session")
def export_model(backbone, tmp_path_factory):
    return lambda model, **options: ExportedModel(
        model, tmp_path_factory.mktemp("export") / "farm.onnx", **options
    )


@pytest.fixture(scope="session")
def mask_export(export_model, trained_model):
    return export_model(trained_model("deep", "masks"))
