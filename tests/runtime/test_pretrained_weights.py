import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from sightword.runtime.pretrained_weights import (
    MissingWeightsError,
    PretrainedWeights,
    find_weights,
)

CONTENT = b"published weights"
WEIGHTS = PretrainedWeights(
    "maker/net", "a" * 40, hashlib.sha256(CONTENT).hexdigest(), len(CONTENT)
)
FIND_SCRIPT = (
    f"from sightword.runtime.pretrained_weights import *; print(find_weights({WEIGHTS!r}))"
)


@pytest.fixture
def hub(no_home_environment, request):
    """Environment variables that select a local mock of the Hub, and the requests it received."""
    requests = []
    failure_count = getattr(request, "param", 0)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.headers)
            self.send_response(503 if len(requests) <= failure_count else 200)
            self.send_header("X-Repo-Commit", WEIGHTS.revision)
            self.send_header("ETag", WEIGHTS.sha256)
            self.send_header("Content-Length", str(WEIGHTS.size_bytes))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(CONTENT)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        yield (
            no_home_environment | variables | {"SIGHTWORD_WEIGHTS": None, "HF_HUB_OFFLINE": None},
            requests,
        )
        server.shutdown()


@pytest.mark.slow
def test_download_without_home_sends_no_token_and_happens_once(run_python, hub):
    variables, requests = hub
    first = run_python(FIND_SCRIPT, **variables, HF_TOKEN="hf_made_up")
    assert requests and not any("hf_made_up" in str(headers) for headers in requests)
    requests.clear()
    assert run_python(FIND_SCRIPT, **variables) == first
    assert not requests


@pytest.mark.slow
def test_download_truncated_in_cache_is_fetched_again(run_python, hub):
    (path,) = map(Path, run_python(FIND_SCRIPT, **hub[0]))
    path.write_bytes(CONTENT[:5])
    run_python(FIND_SCRIPT, **hub[0])
    assert path.read_bytes() == CONTENT


@pytest.mark.parametrize(
    "name", ["net.safetensors", "net/model.safetensors", "model (1).safetensors"]
)
def test_find_weights_directory_of_several_files_matches_by_checksum(tmp_path, monkeypatch, name):
    monkeypatch.setenv("SIGHTWORD_WEIGHTS", str(tmp_path))
    (tmp_path / "net").mkdir()
    (tmp_path / "model.safetensors").write_bytes(CONTENT[::-1])
    with pytest.raises(MissingWeightsError, match=r"as net\.safetensors"):
        find_weights(WEIGHTS)
    (tmp_path / name).write_bytes(CONTENT)
    assert find_weights(WEIGHTS) == tmp_path / name


@pytest.mark.slow
@pytest.mark.parametrize("hub", [2], indirect=True)
def test_download_after_server_errors_succeeds(run_python, hub):
    (path,) = map(Path, run_python(FIND_SCRIPT, **hub[0]))
    assert path.read_bytes() == CONTENT


@pytest.mark.slow
def test_download_with_huge_etag_timeout_succeeds(run_python, hub):
    (path,) = map(Path, run_python(FIND_SCRIPT, **hub[0], HF_HUB_ETAG_TIMEOUT=10**10))
    assert path.read_bytes() == CONTENT


@pytest.mark.slow
def test_download_with_client_imported_first_sends_no_telemetry(run_python, hub):
    variables, requests = hub
    host_import = "from huggingface_hub import constants\n"
    run_python(host_import + FIND_SCRIPT, **variables, HF_HUB_DISABLE_TELEMETRY=None)
    # With telemetry on, the client also requests a list of programs to report.
    assert len(requests) == 2  # HEAD and GET of the weights
