"""Tests of run logs outside the project's SQLite files: PostgreSQL, and a shared DAGSTER_HOME."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import dagster as dg
import pytest
import yaml

from molpath_platform import open_project
from molpath_platform.api.run import run_project
from molpath_platform_tests.defs.harness import DagsterHarness, parse_stale_ids
from molpath_platform_tests.defs.test_status import assert_green, assert_views_agree
from molpath_platform_tests.defs.test_ui import fetch_runs, find_free_port, run_server, wait_until
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT
from molpath_platform_tests.integration.test_patient_privacy import find_mentions, withdraw_patient

INSTRUCTIONS = (REPOSITORY_ROOT / "docs" / "dagster.md").read_text().partition("## PostgreSQL")[2]


@pytest.fixture
def postgres():
    """Start a server with the database `molpath`. Yield its port, and a function that dumps it."""
    pytest.importorskip("dagster_postgres")
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:

        def run_program(name, *arguments):
            command = [Path(initdb).resolve().with_name(name), *arguments]
            return subprocess.run(
                command, user=user, cwd=directory, check=True, capture_output=True
            )

        def read_table_files():
            # ANALYZE copies values into the statistics, as autovacuum does at some time.
            run_program("psql", *connection, "-c", "ANALYZE", "-c", "CHECKPOINT", "molpath")
            dump = run_program("pg_dump", *connection, "molpath").stdout
            paths = [path for path in Path(directory, "data", "base").rglob("*") if path.is_file()]
            return dump + b"".join(map(Path.read_bytes, paths))

        if user:
            shutil.chown(directory, user)
        connection = ["-h", "127.0.0.1", "-p", str(port), "-U", "molpath"]
        run_program("initdb", "--no-sync", "-U", "molpath", "-A", "trust", "-E", "UTF8", "data")
        options = f"-h 127.0.0.1 -p {port} -k {directory} -F"
        run_program("pg_ctl", "start", "-D", "data", "-l", "log", "-o", options)
        try:
            run_program("createdb", *connection, "molpath")
            yield port, read_table_files
        finally:
            run_program("pg_ctl", "stop", "-D", "data", "-m", "immediate")


def show_patient_in_dagster(project, harness):
    """Put PAT-7 in a cause of staleness, a run's tag and a preview."""
    project.add_patient("new", "PAT-7", 7)
    assert "slides[new]" in assert_views_agree(project, harness)
    assert harness.execute_request(harness.tick_sensor("keep_current")).success
    assert "PAT-7" in str(harness.fetch_metadata("patients", "new"))


def forget_patient(project):
    withdraw_patient(project, "new", "PAT-7")
    assert open_project(project.root).forget("PAT-7", confirm=True).run.is_success


@pytest.mark.slow
def test_documented_postgres_setup(built_project, postgres, monkeypatch):
    project = built_project
    port, read_table_files = postgres
    storage = yaml.safe_load(re.search(r"```text\n(.*?)```", INSTRUCTIONS, re.DOTALL)[1])
    settings_path = project.root / "dagster.yaml"
    settings_path.write_text(yaml.safe_dump(yaml.safe_load(settings_path.read_text()) | storage))
    project.add_patient("new", "0200", 200)
    monkeypatch.delenv("DAGSTER_POSTGRES_URL", raising=False)
    assert "DAGSTER_POSTGRES_URL" in project.run_cli("run", status=2).stderr
    name, url = re.search(r"export (\w+)=(\S+)", INSTRUCTIONS).groups()
    monkeypatch.setenv(name, url.replace(":5432/", f":{port}/"))
    assert run_project(project.root).models_trained == 0
    with DagsterHarness(project.root) as harness:
        assert type(harness.instance.event_log_storage).__name__ == "PostgresEventLogStorage"
        assert_green(project, harness)
        show_patient_in_dagster(project, harness)
    with run_server(project.build_command("ui")) as (url, _, _):
        project.add_patient("new", "PAT-7b", 9)
        project.save()
        wait_until(lambda: [run["status"] for run in fetch_runs(url)] == ["SUCCESS"] * 3)
    assert b"PAT-7" in read_table_files()
    withdraw_patient(project, "new", "PAT-7b")
    forget_patient(project)
    assert b"PAT-7" not in read_table_files()
    assert find_mentions(project.root / ".molpath" / "dagster", "PAT-7") == []
    with DagsterHarness(project.root) as harness:
        assert_green(project, harness)


@pytest.mark.slow
def test_forget_keeps_other_runs_in_a_shared_home(built_project, tmp_path, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    with DagsterHarness(built_project.root) as harness:
        other_run = dg.materialize(
            [dg.asset(name="other")(lambda: None)], instance=harness.instance
        )
        harness.instance.report_runless_asset_event(dg.AssetObservation("other"))
        harness.tick_sensor()
        show_patient_in_dagster(built_project, harness)
    assert find_mentions(tmp_path, "PAT-7")
    forget_patient(built_project)
    assert find_mentions(tmp_path, "PAT-7") == []
    with DagsterHarness(built_project.root) as harness:
        assert harness.instance.get_run_by_id(other_run.run_id)
        assert harness.instance.fetch_observations(dg.AssetKey("other"), 1).records
        assert parse_stale_ids(harness.fetch_nodes()) == set()
