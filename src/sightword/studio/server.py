"""The FastAPI app, its error handler, and the uvicorn server that runs it on loopback."""

import mimetypes
import os
import re
import secrets
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

from sightword.runtime.errors import SightwordError, UsageError
from sightword.studio import detection_routes, model_routes, project_routes
from sightword.studio.auth import AuthMiddleware, create_error_response
from sightword.studio.jobs import JobCancelledError, JobObsoleteError
from sightword.studio.session import ModelNotReadyError, StudioSession

LOOPBACK_ADDRESS = "127.0.0.1"
DEFAULT_PORT = 8765  # tried first if no port is requested


def run_server(
    directory: Path, model_path: Path | None, port: int | None, open_browser: bool
) -> None:
    """Serve the project in `directory` until interrupted. See `sightword.studio.serve`."""
    token = os.environ.get("SIGHTWORD_TOKEN") or secrets.token_hex(24)
    if not re.fullmatch(r"[\w-]+", token, re.ASCII):
        raise UsageError("SIGHTWORD_TOKEN may hold only letters, digits, - and _")
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory}: not a directory")
    with bind_socket(port) as listener, closing(StudioSession(directory, model_path)) as session:
        directory.mkdir(parents=True, exist_ok=True)
        server, url = create_server(session, token), format_url(listener, token)
        print(f"Sightword studio is at {url}", flush=True)
        print("Edits are saved as you go. Press Ctrl-C to stop.", file=sys.stderr)
        browser = _open_in_browser(url) if open_browser and _has_display() else nullcontext()
        with browser, suppress(KeyboardInterrupt):
            server.run([listener])


def bind_socket(port: int | None) -> socket.socket:
    """Listen on the loopback `port`. If None, try `DEFAULT_PORT` and then any free port."""
    try:
        listener = socket.create_server((LOOPBACK_ADDRESS, DEFAULT_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return bind_socket(0)
        cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else "not in [0, 65535]"
        raise UsageError(f"cannot listen on port {port} ({cause}); choose another --port") from None
    # Connections inherit this. Without it, a small response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket, token: str) -> str:
    """Return the URL of the page, including `token`."""
    return f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/?token={token}"


def create_server(session: StudioSession, token: str) -> uvicorn.Server:
    """Return a server for `session` that cancels its jobs on shutdown."""
    config = uvicorn.Config(
        _create_app(session, token),
        log_level="warning",
        ws="none",
        lifespan="off",
        proxy_headers=False,
        server_header=False,
    )

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            session.stop_jobs()  # otherwise shutdown would wait for a running export
            await super().shutdown(sockets)

    return Server(config)


def _create_app(session: StudioSession, token: str) -> FastAPI:
    app = FastAPI(
        openapi_url=None,  # also disables the documentation pages, which load external scripts
        # Otherwise environment variables could enable the export of requests, with file names.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.session = session
    for router in (project_routes.router, model_routes.router, detection_routes.router):
        app.include_router(router, prefix="/api")
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may map it to another type
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    request_errors = (SightwordError, OSError, RequestValidationError, ClientDisconnect)
    for error_type in (*request_errors, ModelNotReadyError, JobCancelledError):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(AuthMiddleware, token=token)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    """Map `error` to a status: 202 (retry), 409 (cancelled), 507 (I/O error) or 400."""
    match error:
        case ModelNotReadyError() | JobObsoleteError():
            return JSONResponse({}, 202)
        case JobCancelledError():
            return create_error_response(str(error), 409)
        case RequestValidationError():
            first = error.errors()[0]
            return create_error_response(f"{first['loc'][-1]}: {first['msg']}", 400)
        case OSError(filename=None):
            return create_error_response(error.strerror or str(error), 507)
        case OSError():
            return create_error_response(f"{error.filename}: {error.strerror}", 507)
    return create_error_response(str(error), 400)


@contextmanager
def _open_in_browser(url: str) -> Iterator[None]:
    """Open `url` through a private redirect file, as other accounts can read process arguments."""
    with tempfile.TemporaryDirectory(prefix="sightword-") as directory:
        page = Path(directory, "studio.html")
        page.write_text(f'<meta http-equiv="refresh" content="0; url={url}">', "utf-8")
        threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()
        yield


def _has_display() -> bool:
    """Without a display, `webbrowser` would take over the terminal with a text browser."""
    variables = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    return sys.platform != "linux" or any(map(os.environ.get, variables))
