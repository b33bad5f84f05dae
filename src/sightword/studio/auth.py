"""Middleware for token authentication, origin checks, request size limits and security headers.

The token excludes other accounts on the machine, which can reach the loopback interface too. The
origin checks exclude other websites, which can make a browser send requests to it.
"""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sightword.studio.file_transfer import UPLOAD_PATH

MAX_REQUEST_BYTES = 32 * 2**20  # uploads have a separate limit

_MISSING_TOKEN_MESSAGE = "Open the whole address that “sightword studio” printed, with its token."
_LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")  # any port, for SSH tunnels
_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class AuthMiddleware:
    """Requires `token` in the query string, or in the cookie that such a request sets."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        # Browsers share cookies between ports, so the name includes the port.
        cookie_name = "sightword-" + re.sub(r"\W", "-", request.headers.get("host", ""))
        has_query_token = self._is_valid_token(request.query_params.get("token"))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers.setdefault("cache-control", "no-cache")
                if has_query_token:
                    attributes = "HttpOnly; Path=/; SameSite=Lax"
                    headers.append("set-cookie", f"{cookie_name}={self._token}; {attributes}")
            await send(message)

        rejection = _check_origin_and_size(scope["path"], request.headers)
        if not (
            rejection or has_query_token or self._is_valid_token(request.cookies.get(cookie_name))
        ):
            create_response = PlainTextResponse if scope["path"] == "/" else create_error_response
            rejection = create_response(_MISSING_TOKEN_MESSAGE, 403)
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _is_valid_token(self, token: str | None) -> bool:
        return secrets.compare_digest((token or "").encode(), self._token.encode())


def create_error_response(message: str, status_code: int) -> Response:
    """Return the JSON response whose `error` the page shows to the user."""
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status_code)


def _check_origin_and_size(path: str, headers: Headers) -> Response | None:
    """Return an error response for a cross-origin or oversized request, and otherwise None."""
    host = headers.get("host", "")
    is_cross_origin = (
        not _LOOPBACK_HOST_PATTERN.fullmatch(host)
        or headers.get("origin", f"http://{host}") != f"http://{host}"
        # Another site may link to the page, but may not fetch any other path.
        or (path != "/" and headers.get("sec-fetch-site", "none") not in ("none", "same-origin"))
    )
    if is_cross_origin:
        return create_error_response("The studio only answers its own page.", 403)
    is_oversized = int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES
    if path != UPLOAD_PATH and (is_oversized or "transfer-encoding" in headers):
        limit = MAX_REQUEST_BYTES // 2**20
        return create_error_response(f"A request must state a length of at most {limit} MB.", 413)
    return None
