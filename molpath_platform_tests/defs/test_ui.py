"""Tests of real Dagster servers, in Chromium and over HTTP."""

import json
import os
import signal
import socket
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette

from molpath_platform.defs.home import prepare_dagster_home
from molpath_platform.defs.server import start_ui_server
from molpath_platform.errors import ConfigError
from molpath_platform_tests.defs.harness import fetch_nodes, parse_stale_ids, parse_unpassed_checks
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT
from molpath_platform_tests.helpers.project_builder import MOLPATH_EXECUTABLE

EARLIER_SETTINGS_PATH = Path(__file__).with_name("dagster_0.1.0.yaml")
LOCATION = {"repositoryLocationName": "molpath", "repositoryName": "__repository__"}
PREDICTION_COUNT = "SELECT count(*) FROM patient_predictions WHERE patient_id = ?"
SLOW_ASSET = """
import pathlib, time
import dagster as dg

@dg.asset
def slow():
    pathlib.Path(__file__).with_name("started").touch()
    for _ in range(3000):
        time.sleep(0.2)
"""


def wait_until(condition, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while True:
        with suppress(OSError):
            if result := condition():
                return result
        assert time.monotonic() < deadline
        time.sleep(2)


def query_graphql(url, query, **variables):
    request = urllib.request.Request(
        f"{url}/graphql",
        json.dumps({"query": query, "variables": variables}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response)["data"]


def fetch_asset_partitions(url):
    nodes = query_graphql(url, "{assetNodes {assetKey {path} partitionKeys}}")["assetNodes"]
    return {"/".join(node["assetKey"]["path"]): node["partitionKeys"] for node in nodes}


def fetch_runs(url):
    query = "{runsOrError {... on Runs {results {id jobName status}}}}"
    return query_graphql(url, query)["runsOrError"]["results"]


def fetch_sensor(url, name):
    query = """query($selector: SensorSelector!) {sensorOrError(sensorSelector: $selector) {
      ... on Sensor {sensorState {id ticks(limit: 3) {skipReason}}}
    }}"""
    return query_graphql(url, query, selector=LOCATION | {"sensorName": name})["sensorOrError"]


def stop_sensor(url, name):
    state_id = fetch_sensor(url, name)["sensorState"]["id"]
    query_graphql(url, "mutation($id: String!) {stopSensor(id: $id) {__typename}}", id=state_id)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def find_free_port():
    """Return a free port, whose default port for reports is free too."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", port + 100)):
            return port


@contextmanager
def run_server(command, **options):
    port = find_free_port()
    process = psutil.Popen([*command, "--port", str(port)], start_new_session=True, **options)
    try:
        wait_until(lambda: fetch_asset_partitions(f"http://127.0.0.1:{port}"))
        yield f"http://127.0.0.1:{port}", port, process
    finally:
        with suppress(psutil.NoSuchProcess):
            server_processes = [process, *process.children(recursive=True)]
            for server_process in server_processes:
                with suppress(psutil.NoSuchProcess):
                    server_process.kill()
        process.wait()


def test_ui_shows_a_change_and_the_sensor_publishes_it(built_project, page, tmp_path):
    project = built_project
    workspace_path = project.root / "workspace.yaml"
    workspace_path.write_text(f"{workspace_path.read_text()}      working_directory: .\n")
    output_path = tmp_path / "output.txt"
    with (
        output_path.open("w") as output,
        run_server(project.build_command("ui"), stdout=output, stderr=output) as (
            url,
            port,
            process,
        ),
    ):
        (dagster_process,) = (child for child in process.children() if "dev" in child.cmdline())
        assert str(workspace_path) in dagster_process.cmdline()
        for server_process in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                for connection in server_process.net_connections():
                    assert connection.status != "LISTEN" or connection.laddr.ip == "127.0.0.1"
        query = partial(query_graphql, url)
        stop_sensor(url, "keep_current")
        project.add_patient("new", "0200", 200)
        project.save()
        wait_until(lambda: "warehouse" in parse_stale_ids(fetch_nodes(query)))

        expect.set_options(timeout=90_000)
        page.goto(f"{url}/assets/studies/kind/report")
        expect(page.get_by_text("Unsynced").first).to_be_visible()
        report_url = page.locator("a[href$='/kind.html']").first.get_attribute("href")
        assert report_url == f"http://127.0.0.1:{port + 100}/reports/kind.html"
        viewer_url = page.locator("a[href*='/viewer/']").first.get_attribute("href")
        assert viewer_url == f"http://127.0.0.1:{port + 100}/viewer/?study=kind"
        assert page.request.get(viewer_url.replace("?", "api/worklist?")).json()["study"] == "kind"
        page.goto(report_url)
        expect(page.get_by_role("alert")).to_contain_text("added: 0200.h5")
        page.close()

        selector = LOCATION | {"sensorName": "keep_current"}
        start = "mutation($s: SensorSelector!) {startSensor(sensorSelector: $s) {__typename}}"
        query(start, s=selector)
        wait_until(lambda: [run["status"] for run in fetch_runs(url)] == ["SUCCESS"] * 2)
        assert project.query_scalar(PREDICTION_COUNT, "0200") == 1
        wait_until(lambda: not parse_unpassed_checks(fetch_nodes(query)))
        assert parse_stale_ids(fetch_nodes(query)) == set()

        os.killpg(process.pid, signal.SIGINT)  # What a terminal does on Ctrl-C.
        assert process.wait(120) == 0
    assert not is_listening(port)
    terminal_output = output_path.read_text()
    assert "✓ warehouse" in terminal_output
    assert "DEBUG" not in terminal_output and "Traceback" not in terminal_output


@pytest.mark.slow
def test_ui_recovers_from_a_typo_and_keeps_a_terminated_run_stopped(built_project, tmp_path):
    project = built_project
    output_path = tmp_path / "output.txt"
    with (
        output_path.open("w") as output,
        run_server(project.build_command("ui"), stdout=output, stderr=output) as (
            url,
            port,
            process,
        ),
    ):
        config_path = project.root / "molpath.yaml"
        config_path.write_text(config_path.read_text().replace("apply:", "aply:"))
        wait_until(lambda: "unknown key `aply`" in output_path.read_text())
        reload = (
            'mutation {reloadRepositoryLocation(repositoryLocationName: "molpath") {__typename}}'
        )
        query_graphql(url, reload)
        wait_until(lambda: fetch_asset_partitions(url).keys() == {"inputs"})
        project.add_cohort("later", 12, first_seed=300).add_study("added", train=["later"]).save()
        wait_until(lambda: "studies/added/model" in fetch_asset_partitions(url))
        assert fetch_asset_partitions(url)["slides"] == ["train", "new", "later"]
        wait_until(lambda: [run["status"] for run in fetch_runs(url)] == ["SUCCESS"] * 2)
        assert project.query_scalar(PREDICTION_COUNT, "0300") == 1

        (project.root / "defs").mkdir()
        (project.root / "defs" / "slow.py").write_text(SLOW_ASSET)
        wait_until((project.root / "defs" / "started").exists)
        run_id = next(run["id"] for run in fetch_runs(url) if run["jobName"] == "refresh")
        terminate = "mutation($id: String!) {terminateRun(runId: $id) {__typename}}"
        result = query_graphql(url, terminate, id=run_id)
        assert result["terminateRun"]["__typename"] == "TerminateRunSuccess"
        wait_until(lambda: "was terminated" in str(fetch_sensor(url, "keep_current")))
        statuses = [run["status"] for run in fetch_runs(url) if run["jobName"] == "refresh"]
        assert statuses == ["CANCELED", "SUCCESS", "SUCCESS"]
        assert "Traceback" not in output_path.read_text()

        process.kill()
        wait_until(lambda: not is_listening(port))


@pytest.mark.slow
def test_dagster_dev_serves_slides_with_an_edited_earlier_dagster_yaml(slide_project, page):
    project = slide_project
    (project.root / "dagster.yaml").write_text(f"{EARLIER_SETTINGS_PATH.read_text()}# Edited.\n")
    project.run_pipeline_cli()
    dagster = str(Path(MOLPATH_EXECUTABLE).with_name("dagster"))
    command = [dagster, "dev", "-w", "workspace.yaml", "--host", "127.0.0.1"]
    environment = os.environ | {"MOLPATH_PROJECT": ""}
    with run_server(command, cwd=project.root, env=environment) as (url, _, _):
        assert [run["status"] for run in fetch_runs(url)] == ["SUCCESS"]
        assert parse_stale_ids(fetch_nodes(partial(query_graphql, url))) == set()
        page.goto(
            f"{url}/assets/tiles/112px_0p5mpp_macenko/patches?view=partitions&partition=train"
        )
        page.get_by_text("[Show Markdown]").first.click(timeout=90_000)
        expect(page.locator("img[src^='data:image/jpeg']").first).to_be_visible(timeout=90_000)
        page.close()
        project.add_patient("new", "0200", 200)
        wait_until(lambda: project.query_scalar(PREDICTION_COUNT, "0200"))


def test_only_an_unedited_earlier_dagster_yaml_is_upgraded(tmp_path):
    earlier_settings = EARLIER_SETTINGS_PATH.read_text()
    edited_settings = f"{earlier_settings}# Edited.\n"
    current_settings = (REPOSITORY_ROOT / "dagster.yaml").read_text()
    for settings, expected in ((earlier_settings, current_settings), [edited_settings] * 2):
        (tmp_path / "dagster.yaml").write_text(settings)
        assert (prepare_dagster_home(tmp_path) / "dagster.yaml").read_text() == expected


def test_ui_names_the_option_of_a_pages_port_that_is_in_use(built_project):
    port = find_free_port()
    with (
        socket.create_server(("127.0.0.1", port + 100)),
        pytest.raises(ConfigError, match=f"Port {port + 100} .* --reports-port"),
    ):
        start_ui_server(built_project.root, Starlette(), port)
