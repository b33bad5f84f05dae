"""The HTTP server: startup, shutdown, jobs, tiles, and agreement with the API and the CLI."""

import io
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import httpx2
import numpy as np
import pytest
from PIL import Image
from studio.api_client import classify_shape, post_json, wait_for_training
from studio.driver import run_server_process
from studio.projects import FAST_SETTINGS

import sightword
from sightword.runtime.errors import UsageError
from sightword.runtime.progress import report_progress
from sightword.studio import server

TRIANGLE = [[30, 30], [160, 40], [90, 130]]


def run_cli(*arguments):
    command_line = [sys.executable, "-m", "sightword", *map(str, arguments)]
    return subprocess.run(command_line, check=True, capture_output=True, text=True).stdout


def download_model(client, path):
    path.write_bytes(client.get(post_json(client, "export/model").json()["url"]).content)
    return sightword.load(path)


@pytest.mark.parametrize("method", ["words", "deep", "phase"])
def test_predictions_studio_api_and_cli_agree(project, connect, tmp_path, request, method):
    if method == "deep":
        request.getfixturevalue("backbone")
    settings = FAST_SETTINGS if method == "words" else {}
    client = connect(project)
    post_json(client, "edit", op="method", method=method, settings=settings)
    classify_shape(client, kind="whole")  # so that the edit below triggers incremental retraining
    stroke = {"kind": "stroke", "paths": [[[150, 80], [190, 120]]], "radius": 8}
    mark = {"id": "s", "class_id": "blue", "paint": True, "shape": stroke}
    post_json(client, "edit", op="marks", image="a.png", put=[mark])

    model, image_path = sightword.train(project, method, **settings), project / "c.png"
    for shape, region_arguments in [
        ({"kind": "box", "box": [60, 40, 180, 110]}, {"box": (60, 40, 180, 110)}),
        ({"kind": "polygon", "paths": [TRIANGLE]}, {"polygon": TRIANGLE}),
        ({"kind": "whole"}, {}),
    ]:
        response, expected = (
            classify_shape(client, **shape),
            model.name(image_path, **region_arguments),
        )
        assert (response["label"], response["confidence"]) == (expected.label, expected.confidence)
        assert response["similarity"] == expected.similarity
    downloaded = download_model(client, tmp_path / "studio.sightword")
    assert downloaded.name(image_path, polygon=TRIANGLE) == model.name(image_path, polygon=TRIANGLE)
    assert np.array_equal(downloaded.segment(image_path).labels, model.segment(image_path).labels)

    if method == "words":
        run_cli("train", project, "-o", tmp_path / "cli.sightword")
        stdout = run_cli(
            "name", tmp_path / "cli.sightword", image_path, "--box=60,40,180,110", "--json"
        )
        (row,), response = (
            json.loads(stdout),
            classify_shape(client, kind="box", box=[60, 40, 180, 110]),
        )
        assert row["label"] == response["label"] is not None
        assert row["confidence"] == pytest.approx(response["confidence"], abs=1e-4)


def test_tile_at_full_resolution_matches_image(tmp_path, connect):
    ramp = np.dstack([*np.meshgrid(np.arange(1300) / 6, np.arange(700) / 3), np.zeros((700, 1300))])
    Image.fromarray(ramp.astype(np.uint8)).save(tmp_path / "big.png")
    response = connect(tmp_path).get("/api/tile?name=big.png&shrink=1&column=2&row=1")
    assert np.abs(Image.open(io.BytesIO(response.content)) - ramp[512:, 1024:]).mean() < 1.5


def test_telemetry_with_tracer_provider_is_disabled(project, connect, monkeypatch):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient
    from opentelemetry import trace

    provider = MagicMock(spec=trace.TracerProvider)
    provider.get_tracer.return_value = trace.NoOpTracer()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    assert connect(project).get("/api/state").status_code == 200
    assert not provider.get_tracer.called
    TestClient(FastAPI()).get("/")
    assert provider.get_tracer.called  # control: FastAPI's defaults do trace


def test_bind_socket_port_in_use_falls_back_or_raises(monkeypatch):
    with server.bind_socket(0) as first:
        host, port = first.getsockname()
        assert host == "127.0.0.1"
        monkeypatch.setattr(server, "DEFAULT_PORT", port)
        with server.bind_socket(None) as second:
            assert second.getsockname()[1] != port
        with pytest.raises(UsageError, match=f"port {port}"):
            server.bind_socket(port)


@pytest.mark.slow
def test_server_sigint_exits_without_traceback(project):
    with run_server_process(project, stderr=subprocess.PIPE) as (process, url):
        httpx2.get(url, timeout=120, trust_env=False).raise_for_status()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=120)[1]
        assert process.returncode == 0


def test_export_job_cancelled_returns_error(project, connect, monkeypatch):
    def save_forever(self, path):
        while True:
            report_progress("Fitting", 0, 1)
            time.sleep(0.01)

    monkeypatch.setattr(sightword.Model, "save", save_forever)
    wait_for_training(client := connect(project))
    with ThreadPoolExecutor(1) as pool:
        export = pool.submit(post_json, client, "export/model")
        while not export.done():
            post_json(client, "cancel")
    assert export.result().json() == {"error": "Exporting: cancelled"}
