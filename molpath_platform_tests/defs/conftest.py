"""One built project for the tests of the Dagster definitions, restored before each test."""

import copy
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from molpath_platform.api.run import run_project
from molpath_platform.engine import fingerprints, runner
from molpath_platform.engine.workers import InlineWorkers
from molpath_platform_tests.defs.harness import DagsterHarness
from molpath_platform_tests.helpers.project_builder import ProjectBuilder


@pytest.fixture(autouse=True)
def avoid_worker_processes(monkeypatch):
    monkeypatch.setattr(runner, "LocalWorkers", InlineWorkers)


@pytest.fixture(scope="session")
def built_template(tmp_path_factory):
    """Cohorts `train` and `new`. The study `kind` uses both, and `other` only `train`."""
    directory = tmp_path_factory.mktemp("dagster")
    project = ProjectBuilder(directory / "project")
    project.add_cohort("train", 18).add_cohort("new", 4, first_seed=100)
    project.add_study("kind", apply=["new"], folds=2).add_study("other", target="other", folds=2)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fingerprints, "_SETTLE_S", 0.02)
        monkeypatch.setattr(runner, "LocalWorkers", InlineWorkers)
        assert run_project(project.save().root).is_success
    return project, shutil.copytree(project.root, directory / "template", symlinks=True)


@pytest.fixture
def built_project(built_template):
    """The template as `molpath run` left it, at the path where it was built."""
    project, template_directory = built_template
    shutil.rmtree(project.root)
    shutil.copytree(template_directory, project.root, symlinks=True)
    return copy.deepcopy(project)


@pytest.fixture
def harness(built_project):
    with DagsterHarness(built_project.root) as harness:
        yield harness


@pytest.fixture
def webhook():
    """A server that keeps the bodies of requests in `bodies`, and replies with `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        server.status = 200
        server.url = f"http://127.0.0.1:{server.server_port}/secret"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
