"""The studio: a local web app for annotating images, and querying and evaluating their model."""

import os
from pathlib import Path

__all__ = ["serve"]


def serve(
    directory: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    port: int | None = None,
    open_browser: bool = True,
) -> None:
    """Serve the studio on the loopback interface until interrupted, and print its URL to stdout.

    Args:
        directory: The project directory. It is created if missing.
        model: A model file on which the project builds. The project records its path.
        port: The TCP port; 0 for any free one. Defaults to 8765, or a free port if that is in use.
        open_browser: Whether to open the URL in a browser, if the machine has a display.

    Raises:
        UsageError: If `directory` is a file, `port` cannot be bound, or the environment variable
            SIGHTWORD_TOKEN holds an invalid character.
        DataError: If the project file cannot be parsed.
        ModelError: If `model` cannot be loaded.
    """
    from sightword.studio.server import run_server

    run_server(Path(directory), Path(model) if model else None, port, open_browser)
