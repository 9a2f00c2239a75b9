"""Tests of a project whose `tile_predictions` has many shards."""

import polars as pl
import pytest
from click.testing import CliRunner

from molpath_platform import open_project
from molpath_platform.api.erasure import erase_patient, find_patient_traces
from molpath_platform.assets.graph import build_steps
from molpath_platform.assets.project import load_project
from molpath_platform.assets.warehouse import history as history_tables
from molpath_platform.assets.warehouse import publish
from molpath_platform.cli.app import molpath
from molpath_platform.engine import shards
from molpath_platform.engine.execution import execute_stale_steps
from molpath_platform.engine.freshness import include_ancestors
from molpath_platform.engine.history import load_history
from molpath_platform.engine.runner import Runner
from molpath_platform.studies import scoring
from molpath_platform_tests.helpers.project_builder import ProjectBuilder, create_inline_launcher

TILES = "FROM tile_predictions ORDER BY ALL"
CURRENT_HISTORY = (
    "SELECT * EXCLUDE (is_current, replaced_at) FROM tile_predictions_history WHERE is_current "
    "ORDER BY ALL"
)
REPLACED = (
    "SELECT DISTINCT patient_id FROM tile_predictions_history WHERE replaced_at IS NOT NULL "
    "ORDER BY 1"
)
VERSION_COUNT = "SELECT count(DISTINCT model_version) FROM {}_history"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_ROW_COUNT", 40)
    monkeypatch.setattr(history_tables, "ROW_GROUP_SIZE", 1)
    monkeypatch.setattr(publish, "_MAX_COPIED_ROWS", 300)
    builder = ProjectBuilder(tmp_path / "project")
    for index in range(54):
        builder.add_patient("a" if index < 24 else "b", f"PAT-{index:04}", index)
    builder.add_study("s", train=["a"], apply=["b"])
    return builder


def publish_predictions(project):
    """Run only the steps that these tests read, and return those that were computed."""
    loaded = load_project(project.save().root)
    steps = build_steps(loaded)
    requested_ids = ["studies/s/predictions[a]", "studies/s/predictions[b]", "warehouse"]
    step_ids = include_ancestors(steps, [*requested_ids, "sql/versions"])
    with Runner(loaded, steps, is_quiet=True) as runner:
        selected_steps = {step.id: step for step in steps.values() if step.id in step_ids}
        execute_stale_steps(runner, selected_steps, create_inline_launcher(runner))
    assert runner.failures == {}
    return runner.materialized


def list_shard_paths(project):
    store = load_project(project.root).store
    return store.get_table_paths(
        store.get_record("studies/s/predictions[b]").tables["tile_predictions"]
    )


def remove_patient(project, patient_id):
    (project.root / "b" / f"{patient_id}.h5").unlink()
    del project.tables["b"][patient_id]


def test_changes_rewrite_few_shards_and_equal_a_clean_run(project, monkeypatch, tmp_path):
    publish_predictions(project)
    first_paths = list_shard_paths(project)
    assert len(first_paths) > 5
    scored_ids = []
    predict = scoring.predict_patient_arrays

    def record_prediction(method, options, model, patient, *arguments, **keywords):
        scored_ids.append(patient.id)
        return predict(method, options, model, patient, *arguments, **keywords)

    monkeypatch.setattr(scoring, "predict_patient_arrays", record_prediction)
    project.add_patient("b", "PAT-0030x", 100)
    publish_predictions(project)
    assert "PAT-0030x" in scored_ids
    assert len(scored_ids) <= 10
    assert len(set(first_paths) - set(list_shard_paths(project))) <= 3
    assert project.query_rows(REPLACED) == []

    project.tables["b"]["PAT-0040"]["kind"] = "b"
    remove_patient(project, "PAT-0050")
    publish_predictions(project)
    assert project.query_rows(REPLACED) == [("PAT-0040",), ("PAT-0050",)]

    project.add_patient("b", "PAT-0050", 50)
    project.add_patient("b", "PAT-0025", 101)
    damaged_path = list_shard_paths(project)[len(first_paths) // 2 - 1]
    damaged_path.write_bytes(b"")
    publish_predictions(project)
    assert project.query_rows(REPLACED) == [("PAT-0025",), ("PAT-0040",)]
    assert project.query_rows(CURRENT_HISTORY) == project.query_rows(TILES)
    clean_project = project.copy_inputs(tmp_path / "clean")
    publish_predictions(clean_project)
    for table in ("tile_predictions", "slide_predictions", "patient_predictions", "patient_scores"):
        query = f"FROM {table} ORDER BY ALL"
        assert project.query_rows(query) == clean_project.query_rows(query), table
    assert [path.name for path in list_shard_paths(project)] == [
        path.name for path in list_shard_paths(clean_project)
    ]


def test_superseded_shards_are_redacted_and_pruned(project):
    sql_directory = project.root / "dbt_like_sql"
    sql_directory.mkdir()
    (sql_directory / "versions.sql").write_text(VERSION_COUNT.format("tile_predictions"))
    publish_predictions(project)
    remove_patient(project, "PAT-0030")
    project.config["seed"] = 1
    publish_predictions(project)
    others = "FROM tile_predictions_history WHERE patient_id != 'PAT-0030' ORDER BY ALL"
    expected_rows = project.query_rows(others)
    loaded = load_project(project.root)
    erase_patient(loaded, build_steps(loaded), find_patient_traces(loaded, "PAT-0030"))
    publish_predictions(project)
    assert project.query_rows("FROM tile_predictions_history ORDER BY ALL") == expected_rows
    for path in project.root.glob(".molpath/tables/*"):
        content = (
            pl.read_parquet(path).write_json() if path.suffix == ".parquet" else path.read_text()
        )
        assert "PAT-0030" not in content, path

    api = open_project(project.root)
    offered = api.prune()
    assert offered.superseded_model_count == 1
    output = CliRunner().invoke(molpath, ["prune", "--project", str(project.root)]).stdout
    assert "--tile-history` would free another" in output
    assert api.prune(dry_run=True, tile_history=True).size_bytes == offered.tile_history_bytes
    assert project.query_scalar(VERSION_COUNT.format("tile_predictions")) == 2

    def measure_tables():
        return sum(path.stat().st_size for path in project.root.glob(".molpath/tables/*"))

    size_bytes = measure_tables()
    tiles = project.query_rows(TILES)
    api.prune(tile_history=True)
    assert size_bytes - measure_tables() == offered.tile_history_bytes > 0
    assert project.query_scalar(VERSION_COUNT.format("tile_predictions")) == 1
    assert project.query_scalar(VERSION_COUNT.format("slide_predictions")) == 2
    assert project.query_rows(CURRENT_HISTORY) == project.query_rows(TILES) == tiles
    history = load_history(loaded.store.state)
    assert publish_predictions(project) == ["sql/versions", "warehouse"]
    assert project.query_scalar("FROM versions") == 1
    assert load_history(loaded.store.state) == history
    assert api.prune().superseded_model_count == 0
