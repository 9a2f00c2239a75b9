"""The web application of a project: the viewer, its API and the reports."""

from pathlib import Path
from threading import Thread

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from molpath_platform.paths import VIEWER_PATH
from molpath_platform.viewer.routes import ViewerApi
from molpath_platform.viewer.security import SecurityMiddleware
from molpath_platform.viewer.static_files import build_static_routes


def build_app(root: Path, *, preload: bool = False) -> Starlette:
    """Build the application for the project at `root`.

    With `preload`, a thread reads the first screen's data while the user opens a browser.

    Raises:
        ConfigError: The project's config is invalid.
    """
    api = ViewerApi(root)
    if preload:
        Thread(target=api.preload_worklist).start()
    return Starlette(
        routes=[
            Route("/", _redirect_to_viewer),
            *api.build_routes(),
            *build_static_routes(api.root),
        ],
        middleware=[Middleware(SecurityMiddleware)],
    )


def _redirect_to_viewer(request: Request) -> Response:
    query = request.url.query
    return RedirectResponse(f"{VIEWER_PATH}?{query}" if query else VIEWER_PATH)
