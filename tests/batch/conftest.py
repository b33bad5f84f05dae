"""The fixtures that the tests of `cli` and `batch` share."""

from cli_fixtures import (  # noqa: F401
    crop_dataset,
    four_images,
    inspector_file,
    many_images,
    model,
    model_file,
    run_cli,
    short_training,
    start_process,
    working_directory,
)
