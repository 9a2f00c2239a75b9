"""Tests of the sensor, the schedules, and the metadata of the runs that they launch."""

import json
import time

import dagster as dg
import pytest

from molpath_platform.assets.cohorts import slides
from molpath_platform.defs.automation import load_current_steps
from molpath_platform.engine import progress
from molpath_platform.engine.execution import select_scheduled_steps
from molpath_platform.engine.freshness import make_plan
from molpath_platform_tests.defs.harness import parse_stale_ids, parse_unpassed_checks

PREDICTION_COUNT = "SELECT count(*) FROM patient_predictions WHERE patient_id = ?"


def parse_records(table):
    return [json.loads(record) for record in table["records"]]


def test_schedule_tick_carries_a_training_slide_to_the_warehouse(
    built_project, harness, monkeypatch
):
    monkeypatch.setattr(progress, "_LISTENER_INTERVAL_S", -1)
    project = built_project
    project.add_patient("train", "Müller", 41)
    project.save()
    assert "Left to other cohorts' schedules" in harness.tick_schedule("new").skip_message
    result = harness.execute_request(harness.tick_schedule("train"))
    assert result.success
    assert project.query_scalar(PREDICTION_COUNT, "Müller") == 2
    assert project.dry_run().planned_steps == []
    assert harness.tick_schedule("train").skip_message == "Nothing is stale."
    nodes = harness.fetch_nodes()
    assert parse_stale_ids(nodes) == set()
    assert {name for _, name in parse_unpassed_checks(nodes)} <= {"config_is_valid"}

    messages = [entry.user_message for entry in harness.instance.all_logs(result.run_id)]
    assert "features/embeddings[train]: 1 of 1, 0:00:00 left" in messages
    runs = harness.query("{runsOrError {... on Runs {results {tags {key}}}}}")["runsOrError"]
    visible_tags = {tag["key"] for run in runs["results"] for tag in run["tags"]}
    assert visible_tags == {"molpath/why", "molpath/launched_by", "dagster/schedule_name"}
    assert harness.query("{instance {runQueuingSupported}}")["instance"]["runQueuingSupported"]

    name = "auc (kind, train, cv)"
    plotted = [
        (entry["model_version"], entry[name], entry[f"{name} 95% low"], entry[f"{name} 95% high"])
        for entry in harness.fetch_metadata("studies/kind/metrics")
    ]
    expected = project.query_rows(
        "SELECT model_version, round(value, 4), round(ci_low, 4), round(ci_high, 4) "
        "FROM metrics_history WHERE study = 'kind' AND cohort = 'train' AND metric = 'auc' "
        "AND level = 'patient' AND fold IS NULL AND class IS NULL ORDER BY is_current DESC"
    )
    assert len(plotted) == 2 and plotted == expected
    leaderboard = harness.fetch_metadata("sql/leaderboard")[0]
    assert leaderboard[f"kind: {name}"] == plotted[0][1]
    assert {row["study"] for row in parse_records(leaderboard["preview"])} == {"kind", "other"}
    clinical = harness.fetch_metadata("clinical", "train")[0]
    assert clinical["dagster/row_count"] == 19
    assert parse_records(clinical["preview"])[0]["patient_id"] == "0000"


def test_schedule_leaves_other_cohorts_files_unless_they_are_required(built_project):
    built_project.config["cohorts"]["spare"] = {"clinical": "new.csv"}
    built_project.add_patient("new", "0200", 200)
    built_project.add_patient("train", "0201", 201)
    project, steps = load_current_steps(built_project.save().root)
    plan = make_plan(steps, project.store)
    selected_ids = select_scheduled_steps(steps, plan, project.store, "new").keys()
    assert {"slides[new]", "slides[train]", "studies/other/report", "warehouse"} <= selected_ids
    assert not {"clinical[spare]", "patients[spare]"} & selected_ids


def test_every_slide_set_aside_is_listed_by_a_failed_check(built_project, harness):
    for index in range(7):
        (built_project.root / "new" / f"Müller-{index}.h5").write_bytes(b"\0\xff" * (index + 9))
    tick = harness.tick_sensor("keep_current")
    assert tick.run_requests[0].tags["molpath/why"].startswith("slides[new]: added: Müller-0.h5")
    assert harness.execute_request(tick).success
    check = harness.fetch_check("features/embeddings", "no_slide_is_set_aside", "new")
    assert not check["success"]
    rows = parse_records(check["slides"])
    assert [(row["slide_id"], row["reason"]) for row in rows] == built_project.query_rows(
        "SELECT slide_id, reason FROM slides WHERE status = 'set_aside' ORDER BY 1"
    )
    assert len(rows) == 7
    metadata = harness.fetch_metadata("features/embeddings", "new")[0]
    assert metadata["slides set aside"] == check["slides"]
    assert metadata["notes"].isprintable() and "\\x" not in metadata["notes"]
    assert harness.fetch_check("features/embeddings", "no_slide_is_set_aside", "train")["success"]


def test_terminated_run_stays_stopped(built_project, harness, monkeypatch):
    def terminate_run(context):
        (run,) = harness.instance.get_runs(limit=1)
        harness.instance.report_run_canceling(run)
        raise dg.DagsterExecutionInterruptedError

    def request_and_terminate():
        with monkeypatch.context() as patch:
            patch.setattr(slides, "materialize_slides", terminate_run)
            harness.execute_request(harness.tick_sensor("keep_current"))
        assert harness.instance.get_runs(limit=1)[0].status == dg.DagsterRunStatus.CANCELED
        assert "was terminated" in harness.tick_sensor("keep_current").skip_message

    built_project.add_patient("new", "0200", 200)
    built_project.save()
    request_and_terminate()
    assert "was terminated" in harness.tick_schedule("new").skip_message
    assert harness.tick_sensor("keep_current", last_sensor_start_time=time.time()).run_requests
    built_project.add_patient("new", "0201", 201)
    built_project.save()
    request_and_terminate()
    time.sleep(1)  # SQLite stores the creation time of a run in whole seconds.
    assert harness.materialize("clinical", partition="train").success
    assert harness.tick_sensor("keep_current").run_requests


@pytest.mark.slow
def test_failed_step_is_retried_by_the_schedule_only(built_project, harness):
    query_path = built_project.root / "dbt_like_sql" / "broken.sql"
    query_path.parent.mkdir()
    query_path.write_text("SELECT missing FROM patients")
    harness.reload()
    assert not harness.execute_request(harness.tick_sensor("keep_current")).success
    assert harness.tick_sensor("keep_current").skip_message == "Waiting for a fix to sql/broken."
    assert harness.tick_schedule("new").run_requests
    assert harness.fetch_check("sql/broken")["severity"] == "ERROR"
    harness.tick_sensor()
    assert parse_stale_ids(harness.fetch_nodes()) == {"sql/broken"}
    assert harness.tick_sensor("keep_current").skip_message == "Waiting for a fix to sql/broken."
