"""Installations that are built as users build them, which needs the package registries."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from molpath_platform_tests.helpers.project_builder import ProjectBuilder

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parent.parent


def run_pip(*arguments, **options):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--no-deps"], check=True, **options)


def start_installed_viewer(installation, tmp_path):
    """Run `molpath view` from `installation`, with the dependencies of this environment."""
    project = ProjectBuilder(tmp_path / "project").add_cohort("train", 1).save()
    command = [sys.executable, "-m", "molpath_platform", "view", "--port", "0"]
    return subprocess.Popen(
        [*command, "--project", project.root],
        cwd=installation,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_viewer_works_from_an_installation(source, tmp_path, page):
    requirement = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run_pip("wheel", REPOSITORY, "--wheel-dir", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    installation = tmp_path / "installation"
    run_pip("install", requirement, "--no-compile", "--target", installation)
    vendor_directory = installation / "molpath_platform/viewer/frontend/vendor"
    assert "Redistribution" in (vendor_directory / "openseadragon.LICENSE.txt").read_text()
    with start_installed_viewer(installation, tmp_path) as process:
        try:
            page.goto(process.stdout.readline())
            expect(page.get_by_role("main")).to_contain_text("no results yet", timeout=60_000)
            version = page.evaluate("OpenSeadragon.version.versionStr")
        finally:
            process.terminate()
    assert f'"openseadragon": "{version}"' in (REPOSITORY / "package.json").read_text()


def test_installation_without_node_succeeds_and_the_viewer_names_the_cause(tmp_path):
    directory = tmp_path / "bin"
    directory.mkdir()
    for name in ("git", "git-upload-pack"):
        (directory / name).symlink_to(shutil.which(name))
    installation = tmp_path / "installation"
    environment = os.environ | {"PATH": str(directory)}
    run_pip(
        "install",
        f"git+{REPOSITORY.as_uri()}",
        "--no-compile",
        "--target",
        installation,
        env=environment,
    )
    with start_installed_viewer(installation, tmp_path) as process:
        assert "Install Node.js 26" in process.communicate(timeout=300)[1]
    assert process.returncode != 0
