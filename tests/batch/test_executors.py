"""Threads, processes and the memory budget."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scenes
from cli_fixtures import write_image
from PIL import Image

import sightword
from sightword.batch import executors, name_files
from sightword.batch.executors import MemorySemaphore

# Emulates Windows, where getppid() does not change when the parent exits.
SITECUSTOMIZE = "import os; parent = os.getppid(); os.getppid = lambda: parent"
BATCH_SCRIPT = """
import itertools, pathlib, time, sightword
from sightword.batch import executors, inputs, jobs, results
worker = executors.Worker(sightword.load("m"), jobs.NameJob({}, None))
items = itertools.repeat(results.WorkItem(inputs.InputFile("a.png", pathlib.Path("a.png"))))
executors._CHUNK_SIZE = 1
for _ in executors._map_in_processes(worker, items):
    print("working", flush=True)
    time.sleep(600)
"""


def test_name_files_many_inputs_bounds_lookahead_and_cache(model, many_images, monkeypatch):
    from sightword.batch import inputs

    walked_paths, lookaheads, walk_files = [], [], inputs.walk_files
    main_thread = threading.current_thread()

    def record_walk(*arguments, **options):
        for path in walk_files(*arguments, **options):
            walked_paths.extend([path] * (threading.current_thread() is main_thread))
            yield path

    monkeypatch.setattr(inputs, "walk_files", record_walk)
    monkeypatch.setattr("sightword.runtime.parallel.get_thread_count", lambda: 4)
    model._extractor.cache.clear()
    name_files(
        model, "in", on_result=lambda _: lookaheads.append(len(walked_paths) - len(lookaheads))
    )
    assert len(lookaheads) == 150
    assert max(lookaheads) < 30
    assert not model._extractor.cache.encodings._values


def test_memory_semaphore_many_threads_stays_within_capacity():
    semaphore, reserved, snapshots, lock = MemorySemaphore(100), [], [], threading.Lock()

    def reserve_memory(size):
        with semaphore.reserve(size):
            with lock:
                reserved.append(size)
                snapshots.append(tuple(reserved))
            threading.Event().wait(0.002)
            with lock:
                reserved.remove(size)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(reserve_memory, [10, 30, 30, 250, 60, 10, 10, 100] * 8))
    assert all(sum(sizes) <= 100 or sizes == (250,) for sizes in snapshots)
    assert any(len(sizes) > 1 for sizes in snapshots)


@pytest.mark.slow
def test_map_locally_process_pool_gives_same_rows_as_threads(tmp_path, monkeypatch):
    model = sightword.train(scenes.make_crop_examples(2), "phase")
    for number in range(60):
        pixels = scenes.make_crop(scenes.SHAPES[number % 3], number)
        Image.fromarray(pixels).save(tmp_path / f"{number:02}.png")
    (tmp_path / "40.png").write_text("not an image")
    # Too large for a subprocess, so the parent processes it.
    Image.fromarray(np.tile(pixels, (20, 21, 1))).save(tmp_path / "50.png")

    def collect_rows():
        results = []
        sightword.name_files(model, tmp_path, on_result=results.append)
        return [result.rows for result in results]

    thread_rows, started = collect_rows(), []
    map_in_processes = executors._map_in_processes
    monkeypatch.setattr(
        executors,
        "_map_in_processes",
        lambda *arguments: started.append(1) or map_in_processes(*arguments),
    )
    for name, value in {
        "_TIMED_ITEM_COUNT": 2,
        "PROCESS_POOL_MAX_SECONDS_PER_ITEM": 60,
        "_CHUNK_SIZE": 2,
    }.items():
        monkeypatch.setattr(executors, name, value)
    monkeypatch.setattr(executors, "get_thread_count", lambda: 2)
    assert collect_rows() == thread_rows
    assert started
    assert [row["file"][-6:] for (row,) in thread_rows if row["error"]] == ["40.png"]


@pytest.mark.slow
def test_process_pool_parent_killed_workers_exit(tmp_path, monkeypatch):
    write_image("a.png")
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", BATCH_SCRIPT], **pipes) as parent:
        started = parent.stdout.readline()
        parent.kill()
        assert started == b"working\n"
        assert parent.communicate(timeout=60)[0] == b""  # the workers hold the pipe until they end
