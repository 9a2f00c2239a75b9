"""Fixtures and settings shared by all tests."""

import os
import shutil

import pytest
from hypothesis import settings

from molpath_platform.engine import fingerprints
from molpath_platform.startup import configure_gc
from molpath_platform_tests.helpers.browser import launch_chromium
from molpath_platform_tests.helpers.encoders import save_encoder
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ.pop("DAGSTER_HOME", None)
# Two test processes share two cores, and idle OpenMP threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
configure_gc()


@pytest.fixture(autouse=True)
def shorten_settle_time(monkeypatch):
    """Shorten the wait for input files to stop changing, since tests write them synchronously."""
    monkeypatch.setattr(fingerprints, "_SETTLE_S", 0.02)


@pytest.fixture
def stub_figure_rendering(monkeypatch):
    """Save a fifth of each in-process run, for tests that never read a report's figures."""
    monkeypatch.setattr(
        "molpath_platform.assets.studies.report.writer.render_formats",
        lambda figure, file_formats, simulated: dict.fromkeys(
            file_formats, b'<svg xmlns="http://www.w3.org/2000/svg"/>'
        ),
    )


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("weights") / "tiny")


@pytest.fixture
def project(tmp_path):
    """A project of feature files: 30 patients in `train`, 8 in `new`, and the study `kind`."""
    project = (
        ProjectBuilder(tmp_path / "project")
        .add_cohort("train", 30)
        .add_cohort("new", 8, first_seed=100)
    )
    return project.add_study("kind", apply=["new"])


@pytest.fixture
def slide_project(tmp_path, tiny_encoder):
    """A project of slides: 12 patients in `train`, 2 in `new`, a study and a survival analysis."""
    project = ProjectBuilder(tmp_path / "project", encoder="tiny", tiles={"size_px": 112})
    shutil.copytree(tiny_encoder, project.root / "tiny")
    project.add_cohort("train", 12, "slides").add_cohort("new", 2, "slides", first_seed=100)
    project.config["survival"] = {
        "os": {"cohort": "train", "time": "months", "event": "died", "by": "kind"}
    }
    return project.add_study("kind", apply=["new"])


@pytest.fixture
def page():
    with launch_chromium() as browser:
        yield browser.new_page(viewport={"width": 1800, "height": 1000})
