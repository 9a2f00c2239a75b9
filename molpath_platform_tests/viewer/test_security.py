"""Which requests the server refuses, and what it serves beside the API."""

import socket
import subprocess
from urllib.request import urlopen

import pytest

from molpath_platform.errors import ConfigError, MolPathError
from molpath_platform.paths import format_viewer_url
from molpath_platform.viewer import static_files
from molpath_platform.viewer.endpoints import MAX_BODY_BYTES
from molpath_platform_tests.helpers.commands import invoke_cli
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.viewer.helpers import ApiClient

WRITE = {"X-MolPath-Request": "1"}


@pytest.fixture(scope="module")
def unrun_project(tmp_path_factory):
    return ProjectBuilder(tmp_path_factory.mktemp("site")).add_cohort("train", 2).save()


@pytest.fixture(scope="module")
def http(unrun_project):
    return ApiClient(unrun_project.root).http


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:8123", "Origin": "http://localhost:8123"}, 200),
        ({"Host": "[::1]:80", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "localhost:80@other.test"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:8888"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_api_accepts_only_its_own_origin_on_any_port(http, headers, expected_status):
    response = http.get("/viewer/api/project", headers=headers)
    assert response.status_code == expected_status
    assert response.headers["Cache-Control"] == "no-store"
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert "unsafe" not in response.headers["Content-Security-Policy"]


@pytest.mark.parametrize("route", ["reviews", "reviews/undo", "run"])
def test_writes_need_the_header_and_the_origin(http, route):
    url = f"/viewer/api/{route}"
    assert http.post(url, json={}).status_code == 403
    assert (
        http.post(url, json={}, headers=WRITE | {"Origin": "http://other.test"}).status_code == 403
    )
    assert "Access-Control-Allow-Origin" not in http.options(url).headers
    for body in (b"{", b"[]", b"{}" + b" " * MAX_BODY_BYTES):
        assert http.post(url, content=body, headers=WRITE).status_code == 400


def test_reports_link_to_the_viewer_on_the_port_of_the_browser(http, unrun_project):
    directory = unrun_project.root / "reports"
    directory.mkdir()
    url = format_viewer_url(study="a b", slide_id="1&2")
    (directory / "a b.html").write_text(f'<a href="{url}">')
    assert '<a href="a%20b.html">a b</a>' in http.get("/reports/").text
    response = http.get("/reports/a%20b.html", headers={"Sec-Fetch-Site": "cross-site"})
    assert response.text == '<a href="/viewer/?study=a+b&slide=1%262">'
    assert response.headers["Cache-Control"] == "no-cache"
    (directory / "index.html").write_text("The project.")
    assert http.get("/reports/").text == "The project."
    assert http.get("/?study=a", follow_redirects=False).headers["Location"] == "/viewer/?study=a"
    for path in ("/reports/%2e%2e/train.csv", "/viewer/static/%2e%2e/app.py"):
        assert http.get(path).status_code == 404
    assert http.get("/reports/index.html", headers={"Host": "other.test"}).status_code == 403


def test_view_names_a_missing_library_and_a_port_in_use(http, unrun_project, monkeypatch):
    arguments = ("view", "--project", unrun_project.root)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments += ("--port", listener.getsockname()[1])
        monkeypatch.setattr(static_files, "_LIBRARY_PATH", unrun_project.root / "absent.js")
        assert "Node.js 26" in http.get("/viewer/").text
        with pytest.raises(MolPathError, match="without OpenSeadragon"):
            invoke_cli(*arguments)
        monkeypatch.setattr(static_files, "_LIBRARY_PATH", unrun_project.root / "train.csv")
        with pytest.raises(ConfigError, match="Pass another --port"):
            invoke_cli(*arguments)


@pytest.mark.slow
def test_view_prints_its_address_and_exits_cleanly(unrun_project):
    command = unrun_project.build_command("view", "--port", "0")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            with urlopen(process.stdout.readline().strip()) as response:
                assert b"openseadragon" in response.read()
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 0
