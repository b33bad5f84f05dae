"""The token, origin checks, and confinement to the project directory."""

import queue
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx2
import pytest
from studio.api_client import add_box, post_json
from studio.driver import run_server_thread
from studio.projects import read_file_tree, write_scene

from sightword.studio import server


def test_request_without_token_is_forbidden(project, exit_stack):
    url, before = exit_stack.enter_context(run_server_thread(project)), read_file_tree(project)
    origin = url.partition("?")[0]
    with httpx2.Client(base_url=origin, trust_env=False) as client:
        for path in ("/", "/js/main.js", "/api/state", "/api/preview?name=a.png", "/?token=é0"):
            assert client.get(path).status_code == 403
        assert post_json(client, "edit", op="class", id="red", deleted=True).status_code == 403
        assert "token" in client.get("/").text
        assert not client.cookies
        assert "httponly" in client.get(url).headers["set-cookie"].lower()
        assert client.get("/api/preview?name=a.png").status_code == 200
    assert read_file_tree(project) == before


def test_open_in_browser_argument_omits_token(monkeypatch):
    opened = queue.Queue()
    monkeypatch.setattr(server.webbrowser, "open", opened.put)
    with server._open_in_browser("http://127.0.0.1:1/?token=secret"):
        argument = opened.get(timeout=60)
        page = Path(url2pathname(urlsplit(argument).path))
        assert "secret" not in argument and "token=secret" in page.read_text()
        assert page.parent.stat().st_mode & 0o077 == 0
    assert not page.exists()


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "example.test"},
        {"host": "localhost.example.test"},
        {"origin": "http://example.test"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_request_cross_origin_is_forbidden(project, connect, headers):
    client, before = connect(project), read_file_tree(project)
    edit = {"op": "class", "id": "red", "deleted": True}
    assert client.get("/api/preview?name=a.png", headers=headers).status_code == 403
    assert client.post("/api/edit", json=edit, headers=headers).status_code == 403
    assert read_file_tree(project) == before


def test_image_routes_path_outside_project_is_rejected(project, connect, tmp_path):
    outside = write_scene(tmp_path / "private/secret.png")
    (project / "link.png").symlink_to(outside)
    (project / "linked").symlink_to(outside.parent)
    client = connect(project)
    assert client.get("/api/images").json() == ["a.png", "b.png", "c.png"]
    for name in ("../private/secret.png", str(outside), "link.png", "linked/secret.png", "a\0.png"):
        for path in ("image", "preview", "thumbnail"):
            assert "inside the project" in client.get(f"/api/{path}", params={"name": name}).text
        assert add_box(client, "1", image=name).status_code == 400
    for path in ("/%2e%2e/app.py", "/a.png", "/docs", "/openapi.json", "/api/download/a.png"):
        assert client.get(path).status_code == 404
    assert "default-src 'none'" in client.get("/").headers["content-security-policy"]


def test_edit_symlinked_label_directory_is_rejected(project, connect, tmp_path):
    write_scene(project / "sub/d.png")
    (outside := tmp_path / "elsewhere").mkdir()
    (project / "sightword-labels/sub").symlink_to(outside)
    assert add_box(connect(project), "1", image="sub/d.png").status_code == 400
    assert not read_file_tree(outside)


@pytest.mark.parametrize("name", ["sightword-project.json", "sightword-labels/c.png.json", "d.png"])
def test_write_symlinked_file_is_not_followed(project, connect, tmp_path, name):
    client, content = connect(project), write_scene(tmp_path / "new.png", 9).read_bytes()
    (outside := tmp_path / "elsewhere").mkdir()
    (project / name).unlink(missing_ok=True)
    (project / name).symlink_to(outside / "file")
    assert add_box(client, "1").status_code == (200 if name == "d.png" else 400)
    client.post("/api/upload", params={"name": "d.png"}, content=content)
    assert not read_file_tree(outside)
