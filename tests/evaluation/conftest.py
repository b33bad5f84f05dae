import pytest
from evaluation.synthetic_data import train_color_model


@pytest.fixture(scope="session")
def model():
    """A `words` model of the classes blue, green and red."""
    return train_color_model()
