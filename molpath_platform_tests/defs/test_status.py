"""Tests that Dagster shows the planner's statuses, through its GraphQL API."""

import random
import shutil

import pytest

from molpath_platform.api.run import run_project
from molpath_platform.defs.instance import open_instance
from molpath_platform_tests.defs.harness import (
    DagsterHarness,
    parse_stale_ids,
    parse_unpassed_checks,
)

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


def assert_views_agree(project, harness):
    """Compare Dagster's stale set, its checks, `asset_status` and a dry run. Return the set."""
    project.save()
    assert not harness.tick_sensor().run_requests
    nodes = harness.fetch_nodes()
    expected = {step.step_id for step in project.dry_run().planned_steps}
    assert parse_stale_ids(nodes) == expected
    assert parse_unpassed_checks(nodes) == {(step_id, "is_current") for step_id in expected}
    rows = project.query_rows("SELECT asset FROM asset_status WHERE status != 'current'")
    assert {step_id for (step_id,) in rows} == expected
    for node in nodes:
        if (counts := node["partitionStats"]) and not expected:
            assert counts["numMaterialized"] == counts["numPartitions"]
    return expected


def assert_green(project, harness):
    assert assert_views_agree(project, harness) == set()


def test_edited_label_is_stale_with_its_cause_until_reverted(built_project, harness):
    project = built_project
    project.tables["train"]["0000"]["kind"] = "b"
    stale_ids = assert_views_agree(project, harness)
    assert {"clinical[train]", "studies/kind/predictions[new]", "warehouse"} <= stale_ids
    assert not {"clinical[new]", "slides[train]", "studies/other/model"} & stale_ids
    assert "changed: train.csv" in harness.fetch_check("clinical", partition="train")["description"]
    assert "changed: train.csv" in harness.fetch_check("studies/kind/report")["description"]
    report_path = project.root / "reports" / "kind.html"
    assert "This report is not current" in report_path.read_text()

    event_count = harness.count_events()
    harness.tick_sensor()
    assert harness.tick_sensor().skip_message == "No status has changed."
    assert harness.count_events() == event_count

    project.tables["train"]["0000"]["kind"] = "a"
    assert_green(project, harness)
    assert "This report is not current" not in report_path.read_text()
    assert harness.tick_sensor("keep_current").skip_message == "Nothing is stale."


def apply_random_edit(project, harness, rng, index):
    cohort = rng.choice(["train", "new"])
    patient_id = rng.choice(sorted(project.tables[cohort]))
    row = project.tables[cohort][patient_id]
    match rng.choice(["label", "note", "patient", "setting", "revert", "run", "materialize"]):
        case "label":
            column, classes = rng.choice([("kind", "ab"), ("other", "xy")])
            row[column] = classes.replace(row[column], "")
        case "note":
            row["note"] = f"note {index}"
        case "patient":
            project.add_patient(cohort, f"{200 + index:04}", 200 + index)
        case "setting":
            project.config["seed"] = index + 1
        case "revert":
            project.config.pop("seed", None)
            for rows in project.tables.values():
                for other_row in rows.values():
                    other_row["note"] = "-"
        case "run":
            assert run_project(project.root, ["other"]).is_success
        case "materialize":
            assert harness.materialize("labels", partition=cohort).success


@pytest.mark.parametrize(
    ("seed", "edit_count"),
    [(3, 4), *(pytest.param(seed, 8, marks=pytest.mark.slow) for seed in (0, 1))],
)
def test_views_agree_after_seeded_edits(built_project, harness, seed, edit_count):
    rng = random.Random(seed)
    stale_sets = []
    for index in range(edit_count):
        apply_random_edit(built_project, harness, rng, index)
        stale_sets.append(assert_views_agree(built_project, harness))
    assert any(stale_sets)
    if edit_count > 2:  # The schedule's test covers this in the quick suite.
        assert run_project(built_project.root).is_success
        assert parse_stale_ids(harness.fetch_nodes()) == set()
        assert_green(built_project, harness)


def test_materializing_updates_stale_ancestors_first(built_project, harness):
    built_project.tables["train"]["0000"]["kind"] = "b"
    built_project.save()
    assert harness.materialize("clinical", partition="train").success
    stale_ids = parse_stale_ids(harness.fetch_nodes())
    assert {"patients[train]", "labels[train]", "studies/kind/model"} <= stale_ids
    assert "clinical[train]" not in stale_ids

    assert harness.materialize("labels", partition="train").success
    assert harness.fetch_metadata("labels", "train")[0]["outcome"] == "Computed."
    assert harness.fetch_check("patients", partition="train")["success"]

    (built_project.root / "train.csv").write_text("")
    (failure,) = harness.materialize("labels", partition="train").get_step_failure_events()
    assert "clinical[train] failed" in failure.step_failure_data.error.message
    check = harness.fetch_check("studies/kind/model")
    assert (check["severity"], check["description"][:22]) == ("ERROR", "clinical[train] failed")


def test_graph_has_real_edges_and_own_partitions(harness):
    nodes = harness.query(
        "{assetNodes {assetKey {path} groupName description partitionKeys dependencyKeys {path}}}"
    )["assetNodes"]
    nodes = {"/".join(node["assetKey"]["path"]): node for node in nodes}
    assert nodes["studies/kind/predictions"]["partitionKeys"] == ["train", "new"]
    assert nodes["studies/other/predictions"]["partitionKeys"] == ["train"]
    parents = {
        key: {"/".join(parent["path"]) for parent in node["dependencyKeys"]} - {"inputs"}
        for key, node in nodes.items()
    }
    assert parents["patients"] == {"clinical", "slides"}
    assert parents["labels"] >= {"clinical", "patients"}
    assert parents["studies/kind/predictions"] == {
        "studies/kind/model",
        "features/embeddings",
        "labels",
    }
    assert parents["warehouse"] == nodes.keys() - {"warehouse", "inputs"}
    labels = [(node["groupName"], key.rpartition("/")[2]) for key, node in nodes.items()]
    assert len(set(labels)) == len(labels)
    assert all(node["description"] for node in nodes.values())


@pytest.mark.slow
def test_lost_run_log_is_filled_from_the_records(built_project):
    shutil.rmtree(built_project.root / ".molpath" / "dagster")
    open_instance(built_project.root).dispose()
    with DagsterHarness(built_project.root) as harness:
        assert "warehouse" in parse_stale_ids(harness.fetch_nodes())
        assert_green(built_project, harness)
        assert harness.fetch_metadata("clinical", "train")[0]["dagster/row_count"] == 18


def test_config_typo_fails_checks_and_definitions_recover(built_project, harness, monkeypatch):
    warnings = []
    monkeypatch.setattr("molpath_platform.defs.monitor.log_warning", warnings.append)
    config_path = built_project.root / "molpath.yaml"
    config_path.write_text(config_path.read_text().replace("apply:", "aply:"))
    harness.tick_sensor()
    harness.tick_sensor()
    (warning,) = warnings
    assert "unknown key `aply`. Did you mean 'apply'?" in warning
    for key, name in (("inputs", "config_is_valid"), ("warehouse", "is_current")):
        check = harness.fetch_check(key, name)
        assert (check["success"], check["severity"]) == (False, "ERROR")
        assert "unknown key `aply`" in check["description"]

    harness.reload()
    assert parse_unpassed_checks(harness.fetch_nodes()) == {("inputs", "config_is_valid")}
    assert "aply" in harness.tick_sensor("keep_current").skip_message
    built_project.save()
    assert "being reloaded" in harness.tick_sensor().skip_message
    harness.reload()
    assert_green(built_project, harness)

    built_project.config["cohorts"]["new"]["schedule"] = "*/5 * * * *"
    built_project.save()
    assert "being reloaded" in harness.tick_sensor().skip_message
    harness.reload()
    assert harness.definitions.resolve_schedule_def("ingest_new").cron_schedule == "*/5 * * * *"
