"""Tests that a change recomputes exactly the steps that depend on it."""

import shutil
import threading
import time
from dataclasses import replace

import duckdb
import numpy as np
import pytest

from molpath_platform import open_project
from molpath_platform.assets.cohorts import labels as labels_step
from molpath_platform.engine import fingerprints, pruning
from molpath_platform.studies import fitted_model
from molpath_platform_tests.helpers.encoders import save_encoder
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


def get_work_counts(result):
    """Return (slides processed, models trained) of a run summary or its JSON form."""
    summary = result if isinstance(result, dict) else vars(result)
    return summary["slides_processed"], summary["models_trained"]


def test_cli_run_recomputes_only_affected_steps(slide_project):
    project = slide_project.add_study("other", target="other")
    assert get_work_counts(project.run_pipeline_cli()) == (14, 2)
    assert project.run_pipeline_cli() == {
        "materialized": [],
        "failed": [],
        "slides_processed": 0,
        "models_trained": 0,
    }

    project.add_patient("new", "0200", 200)
    dry_run_output = project.run_cli("run", "--dry-run").stdout
    assert "added: 0200.svs" in dry_run_output
    assert "would process 1 slide and train 0 models" in dry_run_output
    summary = project.run_pipeline_cli()
    assert get_work_counts(summary) == (1, 0)
    assert not [name for name in summary["materialized"] if "[train]" in name or "other" in name]
    assert (
        project.query_scalar("SELECT split FROM patient_predictions WHERE patient_id = '0200'")
        == "applied"
    )

    project.tables["train"]["0003"]["note"] = "rescanned"
    summary = project.run_pipeline_cli()
    assert get_work_counts(summary) == (0, 0)
    assert not [name for name in summary["materialized"] if "model" in name or "tiles/" in name]

    project.tables["train"]["0003"]["other"] = "x"
    assert get_work_counts(project.dry_run()) == (0, 1)
    summary = vars(project.run_successfully())
    assert get_work_counts(summary) == (0, 1)
    assert [name for name in summary["materialized"] if name.endswith("/model")] == [
        "studies/other/model"
    ]

    (project.root / "train" / "0005.svs").unlink()
    assert get_work_counts(vars(project.run_successfully())) == (0, 2)
    tables = project.snapshot_tables()
    table_names = [name for name, rows in tables.items() if any("0005" in row for row in rows)]
    assert table_names == ["unused_inputs"], "the patient's clinical row has no slide"


def apply_random_edit(project, rng, edit_index):
    cohort = ["train", "new"][rng.integers(2)]
    files = sorted((project.root / cohort).iterdir())
    file = files[rng.integers(len(files))]
    match rng.integers(6):
        case 0:
            project.add_patient(cohort, f"9{edit_index:03}", 1000 + edit_index)
        case 1 if len(files) > 3:
            file.unlink()
        case 2:
            is_class_b = project.tables[cohort][file.stem]["kind"] == "b"
            project.add_patient(cohort, file.stem, 2000 + 2 * edit_index + is_class_b)
        case 3:
            project.tables[cohort][file.stem]["kind"] = "ab"[rng.integers(2)]
        case 4:
            project.tables[cohort][file.stem]["age"] += 1
        case _:
            project.config["seed"] = int(rng.integers(3))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
)
def test_incremental_build_matches_fresh_build(project, tmp_path, seed):
    project.config["survival"] = {
        "os": {"cohort": "train", "time": "months", "event": "died", "by": "kind", "adjust": "age"}
    }
    rng = np.random.default_rng(seed)
    project.run_successfully()
    for edit_index in range(8):
        apply_random_edit(project, rng, edit_index)
        project.run_successfully()
    fresh_project = project.copy_inputs(tmp_path / "fresh")
    fresh_project.run_successfully()
    assert project.snapshot_tables() == fresh_project.snapshot_tables()


@pytest.mark.parametrize("round_count", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_incremental_slide_build_matches_fresh_build(slide_project, tmp_path, round_count):
    rng = np.random.default_rng(11)
    slide_project.run_successfully()
    for edit_index in range(round_count):
        apply_random_edit(slide_project, rng, 2 * edit_index)
        apply_random_edit(slide_project, rng, 2 * edit_index + 1)
        slide_project.run_successfully()
    fresh_project = slide_project.copy_inputs(tmp_path / "fresh")
    fresh_project.run_successfully()
    assert slide_project.snapshot_tables() == fresh_project.snapshot_tables()


def test_slides_are_reprocessed_only_when_their_inputs_change(slide_project, tmp_path):
    project = slide_project
    project.run_successfully()
    project.add_study("second", target="other", tiles={"size_px": 112})
    assert get_work_counts(project.run_successfully()) == (0, 1), (
        "studies with equal tile settings share embeddings"
    )

    project.root = shutil.move(project.root, tmp_path / "it's [moved]")
    shutil.copytree(project.root / "train", tmp_path / "archive", copy_function=shutil.copy)
    shutil.rmtree(project.root / "train")
    project.config["cohorts"]["train"]["slides"] = str(tmp_path / "archive")
    assert project.run_successfully().materialized == ["warehouse"]

    (project.root / project.query_scalar("SELECT min(file) FROM embeddings")).unlink()
    assert project.dry_run().slides_processed == 1
    assert get_work_counts(project.run_successfully()) == (1, 0)

    (project.root / "regions").mkdir()
    project.config["cohorts"]["new"]["annotations"] = "regions"
    assert get_work_counts(project.run_successfully()) == (0, 0)
    square_geojson = (
        '{"type": "Polygon", "coordinates": [[[0, 0], [224, 0], [224, 224], [0, 224], [0, 0]]]}'
    )
    (project.root / "regions" / "0100.geojson").write_text(square_geojson)
    assert get_work_counts(project.run_successfully()) == (1, 0)
    assert (
        project.query_scalar("SELECT count(*) FROM tile_predictions WHERE slide_id = '0100'") == 4
    )

    save_encoder(project.root / "tiny", seed=1)
    assert get_work_counts(project.dry_run()) == (14, 2)
    summary = project.run_successfully()
    assert get_work_counts(summary) == (14, 2)
    assert not [name for name in summary.materialized if "patches" in name or "normalized" in name]


def test_new_code_version_reruns_only_its_step(project, monkeypatch):
    project.run_successfully()
    monkeypatch.setattr(labels_step, "ASSET", replace(labels_step.ASSET, code_version="next"))
    assert project.run_successfully().materialized == ["labels[train]", "labels[new]"]


def test_deleted_outputs_are_rebuilt_identically(project):
    project.run_successfully()
    before = project.snapshot_tables()
    for pattern in (
        "warehouse.duckdb",
        "reports/*.html",
        ".molpath/tables/*",
        ".molpath/models/*/*/0-1.*",
    ):
        for path in project.root.glob(pattern):
            path.unlink()
        summary = project.run_successfully()
        assert summary.materialized and summary.models_trained == 0, pattern
        assert project.snapshot_tables() == before


def test_dry_run_changes_nothing(project):
    assert get_work_counts(project.dry_run()) == (38, 1)
    assert not (project.root / "warehouse.duckdb").exists()
    assert get_work_counts(project.run_successfully()) == (38, 1)


def test_model_history_and_version_pinning(project):
    project.run_successfully()
    first_version = project.query_scalar("SELECT model_version FROM models")
    first_predictions = project.query_rows(
        "SELECT patient_id, confidence FROM patient_predictions ORDER BY 1"
    )
    project.tables["train"]["0000"]["kind"] = "b"
    project.run_successfully()
    assert (
        project.query_scalar("SELECT DISTINCT model_version FROM tile_predictions") != first_version
    )
    assert (
        project.query_scalar(
            "SELECT is_current FROM models_history WHERE model_version = ?", first_version
        )
        is False
    )
    history_query = (
        "SELECT patient_id, confidence FROM patient_predictions_history WHERE model_version = "
        "? ORDER BY 1"
    )
    assert project.query_rows(history_query, first_version) == first_predictions

    project.config["studies"]["kind"]["model"] = first_version
    project.add_patient("train", "0300", 300)
    assert get_work_counts(project.run_successfully()) == (1, 0)
    assert (
        project.query_scalar("SELECT DISTINCT model_version FROM patient_predictions")
        == first_version
    )
    assert (
        project.query_rows(
            "SELECT patient_id, confidence FROM patient_predictions WHERE patient_id != "
            "'0300' ORDER BY 1"
        )
        == first_predictions
    )
    assert (
        project.query_scalar("SELECT split FROM patient_predictions WHERE patient_id = '0300'")
        == "applied"
    )

    project.config["studies"]["kind"]["model"] = "nonesuch"
    assert first_version in project.run().errors["studies/kind/model"]


def test_prune_keeps_models_history_and_current_results(project, monkeypatch):
    project.run_successfully()
    project.tables["train"]["0000"]["kind"] = "b"
    project.run_successfully()

    def glob_files(pattern):
        return {path for path in project.root.glob(pattern) if path.is_file()}

    retained_files = glob_files(".molpath/models/**/*") | glob_files("train/*")
    cache_files = glob_files(".molpath/cache/**/*")
    before = project.snapshot_tables()
    monkeypatch.setattr(pruning, "GRACE_S", -1)
    open_project(project.root).prune()
    assert glob_files(".molpath/cache/**/*") < cache_files
    assert all(path.exists() for path in retained_files)
    assert project.run_successfully().materialized == []
    (project.root / "warehouse.duckdb").unlink()
    project.run_successfully()
    assert project.snapshot_tables() == before
    assert (
        project.query_scalar("SELECT count(DISTINCT model_version) FROM tile_predictions_history")
        == 2
    )


def test_training_resumes_from_last_completed_fold(project, monkeypatch):
    original_fit_member = fitted_model.fit_calibrated_model
    calls = []

    def fail_third_call(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise RuntimeError("simulated failure")
        return original_fit_member(*arguments)

    monkeypatch.setattr(fitted_model, "fit_calibrated_model", fail_third_call)
    assert project.run().failed == ["studies/kind/model"]
    project.run_successfully()
    assert len(calls) == 5, "three folds, the final model, and the failed attempt"


def test_failed_study_keeps_results_and_does_not_block_other_studies(project):
    project.add_study("other", target="other").run_successfully()
    project.config["studies"]["other"]["target"] = "othr"
    project.add_patient("new", "0200", 200)
    summary = project.run()
    assert (summary.failed, summary.exit_status) == (["studies/other/model"], 2)
    assert "Did you mean 'other'" in summary.errors["studies/other/model"]
    assert project.query_scalar("SELECT count(*) FROM patient_calls WHERE patient_id = '0200'") == 1
    assert (
        project.query_scalar("SELECT count(*) FROM patient_predictions WHERE study = 'other'") == 30
    )
    assert (
        project.query_scalar(
            "SELECT status FROM asset_status WHERE asset = 'studies/other/metrics'"
        )
        == "blocked"
    )
    project.config["studies"]["other"]["target"] = "other"
    assert get_work_counts(project.run_successfully()) == (0, 0)
    assert project.query_scalar("SELECT DISTINCT status FROM asset_status") == "current"


def test_selection_by_study_and_cohort(project):
    project.add_study("other", target="other")
    assert get_work_counts(project.run_successfully(studies=["other"])) == (30, 1)
    assert project.query_scalar("SELECT DISTINCT study FROM leaderboard") == "other"
    project.run_successfully(cohorts=["train"])
    assert project.query_scalar("SELECT DISTINCT cohort FROM patient_predictions") == "train"
    assert get_work_counts(project.run_successfully()) == (8, 0)


def test_removed_study_remains_only_in_history(project):
    project.run_successfully()
    project.config["studies"] = {}
    project.run_successfully()
    assert project.query_scalar("SELECT count(*) FROM patient_predictions") == 0
    assert project.query_scalar("SELECT count(*) FROM patient_predictions_history") == 38


def test_file_being_copied_is_deferred(project, monkeypatch):
    project.run_successfully()
    monkeypatch.setattr(fingerprints, "_SETTLE_S", 0.5)
    project.add_patient("new", "0200", 200)
    path = project.root / "new" / "0200.h5"
    stop_event = threading.Event()
    content = path.read_bytes()

    def copy_slowly():
        with path.open("wb", buffering=0) as file:
            for byte in content:
                file.write(bytes([byte]))
                stop_event.wait(0.02)

    copy_thread = threading.Thread(target=copy_slowly)
    copy_thread.start()
    time.sleep(0.05)
    try:
        assert project.run_successfully().slides_processed == 0
    finally:
        stop_event.set()
        copy_thread.join()
    assert "being copied" in project.query_scalar(
        "SELECT reason FROM slides WHERE slide_id = '0200'"
    )
    assert project.run_successfully().slides_processed == 1


def test_sampled_fingerprint_detects_edit_in_large_file(tmp_path):
    path = tmp_path / "big.svs"
    with path.open("wb") as file:
        file.truncate(200 << 30)
    fingerprint_cache = fingerprints.Fingerprints(tmp_path)
    before = fingerprint_cache.get_fingerprints([path], sampled=True)[path]
    with path.open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"edited")
    assert fingerprint_cache.get_fingerprints([path], sampled=True)[path] != before


@pytest.mark.slow
def test_open_connection_keeps_its_snapshot_and_does_not_block_runs(project):
    project.run_successfully()
    count_query = "SELECT count(*) FROM patient_predictions"
    with duckdb.connect(str(project.root / "warehouse.duckdb"), read_only=True) as connection:
        for seed in range(200, 204):
            project.add_patient("new", f"0{seed}", seed)
            if seed == 200:
                project.run_pipeline_cli()
            else:
                project.run_successfully()
            assert connection.execute(count_query).fetchall() == [(38,)]
        assert project.query_scalar(count_query) == 42


def test_large_tables_are_views_that_survive_project_move(tmp_path):
    project = ProjectBuilder(tmp_path / "before").add_cohort("train", 12).add_study("kind")
    project.write_features("train", "0000", np.random.default_rng(0).normal(size=(310_000, 8)))
    project.run_successfully()
    rows = project.query_scalar("SELECT count(*) FROM tile_predictions")
    assert (
        project.query_scalar(
            "SELECT count(*) FROM duckdb_views() WHERE view_name = 'tile_predictions'"
        )
        == 1
    )
    project.root = shutil.move(project.root, tmp_path / "it's [after]")
    assert project.query_scalar("SELECT count(*) FROM tile_predictions") == rows > 310_000
    assert project.run_successfully().materialized == ["warehouse"]
    assert project.query_scalar("SELECT count(*) FROM tile_predictions") == rows
