"""The `sightword` command: its entry point, its help, and the commands `demo` and `studio`.

Each command imports what it needs when it runs, so that `--help` loads no numerical library.
Command docstrings are help text, and their parameters are documented by the `help` of each option.
"""

import os
import signal
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sightword import __version__
from sightword.cli.console import console, format_value
from sightword.cli.evaluate import evaluate_model, export_model_or_dataset, show_info
from sightword.cli.predict import detect_objects, inspect_images, name_images, segment_images
from sightword.cli.train import teach_model, train_model, tune_model
from sightword.methods import DEFAULT_METHOD, METHODS
from sightword.methods.settings import COMMON_SETTINGS, Setting
from sightword.runtime.errors import SightwordError, UsageError

EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130  # exit statuses; 130 is 128 + SIGINT

_SETTINGS_HELP_COLUMNS = 76  # the width at which the help of a setting wraps


def run_demo(
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="Where to put its files.")
    ] = Path("sightword-demo"),
    method: Annotated[
        str | None,
        Option(metavar="|".join(METHODS), help="By default deep, or words without its weights."),
    ] = None,
) -> None:
    """Train on sample photos, and show the result as a picture."""
    from sightword import demo

    demo.run_demo(output, method)


def run_studio(
    directory: Annotated[
        Path, Argument(metavar="FOLDER", help="Your photos or project. It is made if missing.")
    ] = Path(),
    model: Annotated[
        Path | None, Option("--model", metavar="MODEL", help="Start from this model.")
    ] = None,
    port: Annotated[
        int | None,
        Option(metavar="N", min=0, max=65535, help="By default 8765, or any free port."),
    ] = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
) -> None:
    """Label, teach and ask in a web page on this machine."""
    from sightword.studio import serve

    serve(directory, model, port, not no_browser)


_MAIN_EXAMPLES = [
    "demo",
    "train photos/ -o farm.sightword",
    "name farm.sightword field.jpg --box 40,60,220,180",
    "segment farm.sightword survey/ -o segmented/",
    "studio my-project/",
]
# The function of each command, with its examples. The first word of an example is the command name.
_COMMAND_EXAMPLES: dict[Callable[..., None], list[str]] = {
    run_demo: ["demo", "demo --method words"],
    run_studio: ["studio my-project/", "studio photos/ --model farm.sightword --no-browser"],
    train_model: [
        "train photos/ -o farm.sightword",
        "train coco.json -o parts.sightword --set invariant=true",
        "train masks/ -o soil.sightword --method words --set words=100",
    ],
    teach_model: [
        "teach farm.sightword more-photos/",
        "teach farm.sightword goats/ -o farm-2.sightword",
    ],
    name_images: [
        "name farm.sightword field.jpg --box 40,60,220,180",
        'name farm.sightword "traps/**/*.jpg" -o names.csv --resume',
        "name farm.sightword inbox/ --sort-into sorted/",
    ],
    segment_images: [
        "segment farm.sightword field.jpg -o segmented/",
        "segment land.sightword tiles/ -o cover/ --threshold 0.8 --masks-only",
    ],
    detect_objects: [
        "detect farm.sightword field.jpg --draw boxes/",
        "detect farm.sightword survey/ -o found.coco.json",
        "detect farm.sightword survey/ -o to-correct/ --format labelme",
    ],
    inspect_images: [
        "inspect parts.sightword line/ -o verdicts.csv --draw heat-maps/",
        "inspect parts.sightword line/ --sort-into sorted/ --false-alarms 0.01",
    ],
    evaluate_model: [
        "evaluate farm.sightword test-photos/ --report report.html",
        "evaluate farm.sightword scenes.json --task detect --json",
    ],
    tune_model: [
        "tune photos/ --method auto -o best.sightword",
        "tune faces/ --method phase --report tuning.html",
    ],
    show_info: ["info farm.sightword", "info coco.json --sheet labels.html"],
    export_model_or_dataset: [
        "export farm.sightword -o farm.onnx",
        "export my-project/ -o exported/ --format coco",
    ],
}


def _format_examples(examples: list[str]) -> str:
    # "\b" stops Typer from rewrapping the paragraph.
    return "\n".join(["\b\nExamples:", *(f"  sightword {example}" for example in examples)])


def _format_method_settings() -> str:
    groups = {
        f"--method {name}{' (the default)' * (name == DEFAULT_METHOD)}": (m.summary, m.settings)
        for name, m in METHODS.items()
    }
    groups["Settings of every method"] = "", COMMON_SETTINGS
    return "\n\n".join(
        "\n".join([f"\b\n{title}", *_wrap_text(summary, 2), *map(_format_setting, settings)])
        for title, (summary, settings) in groups.items()
    )


def _format_setting(setting: Setting) -> str:
    lines = _wrap_text(f"{setting.help} Takes {setting.allowed_values}.", 8)
    return "\n".join([f"  --set {setting.name}={format_value(setting.default)}", *lines])


def _wrap_text(text: str, indent: int) -> list[str]:
    return [" " * indent + line for line in textwrap.wrap(text, _SETTINGS_HELP_COLUMNS - indent)]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"sightword {__version__}")
        raise typer.Exit


def _require_command(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Teach your own object classes from a few labelled images; then name, segment and find them.

    Exit status: 0 when all is done, 1 when some input failed, 2 for a wrong call.
    """
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(EXIT_USAGE)


def create_app() -> typer.Typer:
    """Return the Typer application with all commands."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    epilog = _format_examples(_MAIN_EXAMPLES)
    app.callback(invoke_without_command=True, epilog=epilog)(_require_command)
    for function, examples in _COMMAND_EXAMPLES.items():
        epilog = _format_examples(examples)
        if function in (train_model, tune_model):
            epilog += f"\n\n{_format_method_settings()}"
        app.command(examples[0].split()[0], epilog=epilog)(function)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and report any error as one line on stderr.

    Args:
        arguments: The command line without the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0, `EXIT_FAILURE`, `EXIT_USAGE` or `EXIT_INTERRUPTED`.
    """
    with _handle_interrupts(), console.activate():
        try:
            status = create_app()(arguments, prog_name="sightword", standalone_mode=False) or 0
            sys.stdout.flush()
        except typer.TyperException as error:
            context = getattr(error, "ctx", None)
            hint = f" See {context.command_path} --help." if context else ""
            return _report_error(f"{error.format_message().rstrip('.')}.{hint}", error.exit_code)
        except SightwordError as error:
            is_usage_error = isinstance(error, UsageError)
            return _report_error(str(error), EXIT_USAGE if is_usage_error else EXIT_FAILURE)
        except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return EXIT_FAILURE
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            return _report_error(f"{prefix}{error.strerror or error}", EXIT_FAILURE)
        except MemoryError:
            return _report_error("not enough memory", EXIT_FAILURE)
        except KeyboardInterrupt:
            status = EXIT_INTERRUPTED
        if status == EXIT_INTERRUPTED:
            console.print_message(f"Interrupted. {console.interrupt_hint}".strip())
        return status


def _report_error(message: str, status: int) -> int:
    console.print_error(message)
    return status


@contextmanager
def _handle_interrupts() -> Iterator[None]:
    """Let the first Ctrl-C finish the files in progress, and a second kill the process."""

    def raise_interrupt(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    can_install_handler = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if can_install_handler:
        signal.signal(signal.SIGINT, raise_interrupt)
    try:
        yield
    finally:
        if can_install_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
