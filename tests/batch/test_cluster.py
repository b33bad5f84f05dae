"""A real scheduler and two workers, as `dask scheduler` and `dask worker` start them."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
from cli_fixtures import WORDS_OPTIONS, read_files, write_image
from PIL import Image
from videos import save_video

from sightword.batch import name_files

LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture
def dask_cluster(start_process, tmp_path_factory, skip_outside_ci):
    try:
        from distributed import Client
    except ImportError:
        skip_outside_ci("the cluster extra is not installed")
    working_directory = tmp_path_factory.mktemp("cluster")  # so that relative paths fail
    scheduler_file = working_directory / "scheduler.json"
    no_output = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)

    def start_dask(*arguments):
        common_options = "--scheduler-file", scheduler_file, *LOOPBACK_OPTIONS
        return start_process(
            *arguments, *common_options, module="dask", cwd=working_directory, **no_output
        )

    scheduler = start_dask("scheduler", "--port", 0)
    workers = [start_dask("worker", "--nthreads", 1, "--no-nanny") for _ in range(2)]
    while not (scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}")):
        assert scheduler.poll() is None
        time.sleep(0.05)
    address = json.loads(scheduler_file.read_text())["address"]
    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
    return address, scheduler, workers


def test_cluster_results_equal_local_results(
    run_cli, dask_cluster, model, crop_dataset, inspector_file
):
    """One test, because a cluster starts slowly and the last step kills it."""
    from sightword.batch.cluster import Cluster, ClusterError

    address, scheduler, workers = dask_cluster

    class UnpickleProbe:
        """Replaces a model, and unpickles to a different value on each transfer."""

        def __reduce__(self):
            return os.urandom, (8,)

    probe = UnpickleProbe()
    with Cluster(address) as cluster:
        outputs = set(cluster.map(lambda _: (time.sleep(0.01), os.getpid(), probe)[1:], range(100)))
    assert sorted(pid for pid, _ in outputs) == sorted(worker.pid for worker in workers)

    for number in range(3):
        write_image(f"scenes/{number}.png", "scene", number)
    frames = [np.asarray(Image.open(f"scenes/{number}.png")) for number in range(2)]
    save_video("scenes/film.mp4", frames)
    tifffile.imwrite("scenes/stack.tif", np.stack(frames), imagej=True, metadata={"axes": "ZYXS"})
    write_image("more/mixed/a.png", "scene")
    for directory, cluster_options in ("local", ()), ("remote", ("--cluster", address)):
        for command in (
            ("train", os.path.relpath(crop_dataset), "-o", f"{directory}/trained", *WORDS_OPTIONS),
            ("teach", "m", "more", "-o", f"{directory}/updated"),
            ("segment", "m", "scenes", "-o", f"{directory}/segmented"),
            (
                "inspect",
                "inspector",
                "scenes",
                "-o",
                f"{directory}/anomalies.csv",
                "--draw",
                f"{directory}/maps",
            ),
            (
                "detect",
                "m",
                "scenes",
                "-o",
                f"{directory}/objects.csv",
                "--draw",
                f"{directory}/drawn",
            ),
            (
                "detect",
                "m",
                "scenes",
                "--counts",
                f"{directory}/n.csv",
                "--labels",
                f"{directory}/masks-by-object",
            ),
        ):
            result = run_cli(*command, *cluster_options)
            assert result.status == 0, result.stderr
    assert read_files("remote") == read_files("local")

    for number in range(200):
        write_image(f"in/{number:03}.png", ("stripes", "checks")[number % 2], number)
    Path("in/100.png").write_text("not an image")

    def make_kill_callback(process):
        return lambda result: result.file == "in/040.png" and process.kill()

    name_files(model, "in", "local.csv")
    summary = name_files(
        model, "in", "remote.csv", cluster=address, on_result=make_kill_callback(workers[0])
    )
    assert workers[0].wait() == -9
    assert (summary.files, summary.failed) == (200, 1)
    assert Path("remote.csv").read_bytes() == Path("local.csv").read_bytes()

    with pytest.raises(ClusterError, match="scheduler was lost"):
        name_files(
            model, "in", "interrupted.csv", cluster=address, on_result=make_kill_callback(scheduler)
        )
    assert name_files(model, "in", "interrupted.csv", resume=True).resumed > 40
    assert Path("interrupted.csv").read_bytes() == Path("local.csv").read_bytes()


def test_cluster_unreachable_scheduler_prints_one_line(run_cli, monkeypatch):
    monkeypatch.setattr("sightword.batch.cluster._TIMEOUT_SECONDS", 0.3)
    with socket.socket() as bound_socket:  # bound, so that no one else listens there
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        result = run_cli("name", "m", write_image("a.png"), "--cluster", address, "-o", "names.csv")
    result.assert_error(1, address, "no dask scheduler")
    assert not Path("names.csv").exists()
