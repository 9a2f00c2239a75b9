"""Serve the viewer's page and the project's reports."""

import html
import os
from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from molpath_platform.paths import DEFAULT_VIEWER_URL, REPORTS_NAME, VIEWER_PATH

FRONTEND_DIRECTORY = Path(__file__).with_name("frontend")
_LIBRARY_PATH = FRONTEND_DIRECTORY / "vendor" / "openseadragon.min.js"
_REPORTS_PATH = f"/{REPORTS_NAME}"
_PROJECT_PAGE_NAMES = ("project.index.html", "index.html")


def get_setup_error() -> str | None:
    """Return why the page cannot work in this installation, or None if it can."""
    if _LIBRARY_PATH.is_file():
        return None
    return (
        "This installation was built without OpenSeadragon, which the viewer needs. Install "
        "Node.js 26, and then install MolPath again. In a checkout, run `npm ci`."
    )


def build_static_routes(root: Path) -> list[BaseRoute]:
    """Return the routes of the page, and of the reports of the project at `root`."""
    reports_directory = root / REPORTS_NAME

    def list_reports(request: Request) -> Response:
        for name in _PROJECT_PAGE_NAMES:
            if (reports_directory / name).is_file():
                return RedirectResponse(f"{_REPORTS_PATH}/{name}")
        links = "".join(
            f'<li><a href="{quote(path.name)}">{html.escape(path.stem)}</a></li>'
            for path in sorted(reports_directory.glob("*.html"))
        )
        return HTMLResponse(
            f"<!doctype html><title>Reports</title><h1>Reports</h1><ul>{links}</ul>"
            f'<p><a href="{VIEWER_PATH}">Open the viewer</a></p>'
        )

    def get_page(request: Request) -> Response:
        if error := get_setup_error():
            return PlainTextResponse(error, 503)
        return HTMLResponse((FRONTEND_DIRECTORY / "index.html").read_bytes())

    return [
        Route(VIEWER_PATH, get_page),
        Mount(f"{VIEWER_PATH}static", _RevalidatedFiles(FRONTEND_DIRECTORY)),
        Route(f"{_REPORTS_PATH}/", list_reports),
        Mount(_REPORTS_PATH, _ReportFiles(reports_directory)),
    ]


class _RevalidatedFiles(StaticFiles):
    """Serve files that change under the same URL, from a `directory` that may not exist yet."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory=directory, check_dir=False)

    async def check_config(self) -> None:
        """Accept a missing directory."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


class _ReportFiles(_RevalidatedFiles):
    """Make the links to the viewer relative to the server, whose port the browser may not use."""

    def file_response(
        self,
        full_path: str | os.PathLike[str],
        stat_result: os.stat_result,
        scope: Scope,
        status_code: int = 200,
    ) -> Response:
        path = Path(full_path)
        if path.suffix != ".html":
            return super().file_response(path, stat_result, scope, status_code)
        absolute_link = f'href="{DEFAULT_VIEWER_URL}'.encode()
        return HTMLResponse(
            path.read_bytes().replace(absolute_link, f'href="{VIEWER_PATH}'.encode())
        )
