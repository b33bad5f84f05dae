"""The commands that create a model: `train`, `teach` and `tune`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from sightword.cli import options
from sightword.cli.console import (
    console,
    format_count,
    format_percent,
    format_value,
    print_classes_and_channels,
    print_dataset_source,
)
from sightword.methods import DEFAULT_METHOD, METHODS, get_method_settings
from sightword.methods.settings import resolve_settings
from sightword.runtime.errors import UsageError, quote_shell_argument

if TYPE_CHECKING:
    from sightword.datasets import Dataset
    from sightword.model import Model
    from sightword.tuning import Trial, Tuning

_MAX_LISTED_TRIALS = 8  # the best trials that `tune` prints for a single method


def train_model(
    data: options.Data,
    output: Annotated[Path, Option("-o", "--output", metavar="MODEL", help="The file to write.")],
    method: Annotated[
        str | None,
        Option(
            metavar="|".join(METHODS),
            help=f"How images are described: see below. By default {DEFAULT_METHOD}, "
            "or a studio project's own.",
        ),
    ] = None,
    channels: options.Channels = None,
    axes: options.Axes = None,
    settings: options.Settings = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
    cluster: options.ClusterAddress = None,
) -> None:
    """Learn classes from labelled images, and save a model.

    Of data that is split into train, val and test, it takes the training part.
    """
    overrides = options.parse_settings(settings, channels)
    if method is None:
        from sightword.datasets.project import read_project_method

        method, project_settings = read_project_method(data)
        method, overrides = method or DEFAULT_METHOD, project_settings | overrides
    resolve_settings(method, get_method_settings(method), overrides)
    options.validate_model_output(output)
    from sightword.trainer import train

    with _open_training_data(data, axes, cluster) as (dataset, mapper):
        model = train(dataset, method, seed, mapper=mapper, **overrides)
    _save_model(model, output, as_json)
    _suggest_next_commands(output, data if dataset.split else None, model.is_for_inspection)


def teach_model(
    model: options.ModelFile,
    data: options.Data,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="MODEL", help="Write here, and leave MODEL as it is."),
    ] = None,
    axes: options.Axes = None,
    settings: options.Settings = None,
    as_json: options.AsJson = False,
    cluster: options.ClusterAddress = None,
) -> None:
    """Add examples or classes to a model, without its first images."""
    from sightword.trainer import load

    base_model = load(model)
    if overrides := options.parse_settings(settings):
        base_model = base_model.with_settings(**overrides)
    options.validate_model_output(output or model)
    with _open_training_data(data, axes, cluster, base_model.classes) as (dataset, mapper):
        new_model = base_model.teach(dataset, mapper)
    if added := [label for label in new_model.classes if label not in base_model.classes]:
        console.print_message(f"New classes: {', '.join(added)}.")
    normal_classes = new_model.normal_classes
    if base_model.is_for_inspection and not normal_classes:
        console.print_message(
            "The class names no longer tell which parts are good. To inspect, teach this data "
            "with --set normal=CLASS."
        )
    elif normal_classes and (
        demoted := [name for name in base_model.normal_classes if name not in normal_classes]
    ):
        console.print_message(
            f"From now on inspect takes only {', '.join(normal_classes)} as sound, and no longer "
            f"{', '.join(demoted)}."
        )
    _save_model(new_model, output or model, as_json)


def tune_model(
    data: options.Data,
    method: Annotated[
        str, Option(metavar="|".join([*METHODS, "auto"]), help="auto compares all methods.")
    ] = "auto",
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="MODEL", help="Save the best model.")
    ] = None,
    report: options.Report = None,
    group_by: Annotated[
        Literal["folder"] | None,
        Option(metavar="folder", help="Keep the images of one folder in one fold."),
    ] = None,
    channels: options.Channels = None,
    axes: options.Axes = None,
    settings: options.Settings = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Find the best settings, or method, by cross-validation.

    It uses the training data alone. A setting given with --set is not varied.
    """
    overrides = options.parse_settings(settings, channels)
    if method == "auto":
        known = {setting.name for name in METHODS for setting in get_method_settings(name)}
        if unknown := [name for name in overrides if name not in known]:
            raise UsageError(f"no method has a setting {unknown[0]!r}")
    else:
        resolve_settings(method, get_method_settings(method), overrides)
    options.validate_model_output(output)
    options.validate_output_file(report, (".html", ".htm"))
    from sightword import tuning

    with _open_training_data(data, axes, None) as (dataset, _):
        result = tuning.tune(dataset, method, seed=seed, group_by=group_by, **overrides)
    if output:
        result.model.save(output)
    if as_json:
        console.print_json(result.to_dict())
    else:
        _print_trials(result)
    if report:
        from sightword.reports import write_tuning_report

        write_tuning_report(result, report)
        console.print_message(f"Wrote the report to {report}.")
    if output:
        console.print_message(f"Saved the best model as {output}.")
    else:
        best = result.best
        arguments = [f"{quote_shell_argument(data)} -o MODEL --method {best.method}"]
        arguments += [f"--set {quote_shell_argument(pair)}" for pair in _format_overrides(best)]
        arguments += [f"--axes {axes}"] if axes else []
        arguments += [f"--seed {seed}"] if seed else []
        console.print_message(f"To train it: sightword train {' '.join(arguments)}")


@contextmanager
def _open_training_data(
    data: Path, axes: str | None, cluster: str | None, known_classes: Collection[str] = ()
) -> Iterator[tuple[Dataset, Any]]:
    """Yield the training split, and the `map` function that encodes its images."""
    from sightword.datasets import read_dataset
    from sightword.runtime.parallel import ordered_map

    # Cluster workers have another working directory.
    path = data if cluster is None else data.absolute()
    dataset = read_dataset(path, "train", known_classes, axes)
    print_dataset_source(dataset)
    if cluster is None:
        yield dataset, ordered_map
    else:
        from sightword.batch.cluster import Cluster

        with Cluster(cluster) as workers:
            yield dataset, workers.map


def _save_model(model: Model, path: Path, as_json: bool) -> None:
    model.save(path)
    info = model.info()
    if as_json:
        console.print_json(info)
    else:
        print_classes_and_channels(info)
    console.print_message(
        f"Saved {path}: {format_count(len(info['classes']), 'class')} from "
        f"{format_count(info['regions'], 'region')}, method {model.method}."
    )
    for line in model.format_error_rates():
        console.print_message(line)


def _suggest_next_commands(
    model: Path, split_dataset: Path | None, is_for_inspection: bool
) -> None:
    if is_for_inspection:
        console.print_message(
            "To find flaws, use inspect: name judges a part as a whole, and misses them."
        )
    console.print_message("Try next:")
    if is_for_inspection:
        console.print_message(
            f"  sightword inspect {quote_shell_argument(model)} PHOTO --draw heat-maps"
        )
    else:
        console.print_message(
            f"  sightword name {quote_shell_argument(model)} PHOTO --box X0,Y0,X1,Y1"
        )
        console.print_message(
            f"  sightword segment {quote_shell_argument(model)} PHOTO -o segmented"
        )
    test_data = quote_shell_argument(split_dataset) if split_dataset else "TEST_DATA"
    task = " --task inspect" if is_for_inspection else ""
    console.print_message(
        f"  sightword evaluate {quote_shell_argument(model)} {test_data}{task} --report report.html"
    )


def _print_trials(result: Tuning) -> None:
    """Print each method's default and best trial; for a single method, also its runners-up."""
    defaults = {trial.method: trial for trial in reversed(result.trials)}
    trials = [*result.by_method.values(), *defaults.values()]
    if len(result.by_method) == 1:
        trials += sorted(result.trials, key=lambda trial: -trial.f_measure)[:_MAX_LISTED_TRIALS]
    distinct = [trial for index, trial in enumerate(trials) if trial not in trials[:index]]
    rows = [
        (
            "chosen" if trial == result.best else "",
            trial.method,
            format_percent(trial.accuracy),
            format_percent(trial.f_measure),
            " ".join(_format_overrides(trial)) or "defaults",
        )
        for trial in sorted(distinct, key=lambda trial: (trial != result.best, -trial.f_measure))
    ]
    console.print_table(("", "method", "accuracy", "F-measure", "settings"), rows, "<<>><")
    regions = format_count(result.held_out, "region")
    console.print_message(
        f"Made {format_count(len(result.trials), 'trial')} on {regions} "
        f"held out in {format_count(result.folds, 'fold')}. A gain within noise does not count."
    )


def _format_overrides(trial: Trial) -> list[str]:
    """Return "KEY=VALUE" for each setting that differs from its default."""
    return [
        f"{setting.name}={format_value(trial.settings[setting.name])}"
        for setting in get_method_settings(trial.method)
        if trial.settings.get(setting.name, setting.default) != setting.default
    ]
