"""Refuse requests from other sites, and set the security headers of every response."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from molpath_platform.paths import VIEWER_PATH
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.responses import build_error_response

API_PATH = f"{VIEWER_PATH}api"
WRITE_HEADER = "X-MolPath-Request"
# Any port is accepted, since that of an SSH forward differs from the server's.
_LOCAL_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_COMMON_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_OPENSEADRAGON_STYLE_HASH = "'sha256-9xTiqzfwFaL2SGb1rmr8gysEwVVjIvqWAgmZgqFqpEE='"
_VIEWER_POLICY = (
    f"{_COMMON_POLICY}; script-src 'self'; style-src 'self' {_OPENSEADRAGON_STYLE_HASH}; "
    "img-src 'self' data: blob:; font-src 'self'; connect-src 'self'; worker-src 'self' blob:"
)
# A report's own policy narrows this to the hash of its script, which cannot call the API.
_REPORT_POLICY = (
    f"{_COMMON_POLICY}; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src 'self' data:; font-src data:"
)
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class SecurityMiddleware:
    """Check each HTTP request before `app` receives it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                is_viewer = scope["path"].startswith(VIEWER_PATH)
                headers["Content-Security-Policy"] = _VIEWER_POLICY if is_viewer else _REPORT_POLICY
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        reason = _get_rejection_reason(scope["method"], scope["path"], Headers(scope=scope))
        app = (
            build_error_response(ViewerError(ErrorCode.FORBIDDEN, reason)) if reason else self._app
        )
        await app(scope, receive, send_with_headers)


def _get_rejection_reason(method: str, path: str, headers: Headers) -> str | None:
    host = headers.get("Host", "")
    if not _LOCAL_HOST_PATTERN.fullmatch(host):  # Prevents DNS rebinding.
        return "The Host header must be 127.0.0.1 or localhost."
    if headers.get("Origin", f"http://{host}") != f"http://{host}":
        return "The Origin header must be the viewer's own."
    # Other sites may link to the pages, but may not even probe for slide ids with an image.
    fetch_site = headers.get("Sec-Fetch-Site", "none")
    if path.startswith(API_PATH) and fetch_site not in ("same-origin", "none"):
        return "The API accepts requests from the viewer's own page only."
    # A browser lets another site set a custom header only after a preflight, which is refused.
    if method not in ("GET", "HEAD") and WRITE_HEADER not in headers:
        return f"A {method} request must have the header {WRITE_HEADER}."
    return None
