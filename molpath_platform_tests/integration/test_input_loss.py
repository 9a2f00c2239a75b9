"""Inputs that disappear in bulk fail their step, and the history only grows."""

import shutil

import pytest

from molpath_platform import open_project
from molpath_platform.api.run import run_project
from molpath_platform.engine import pruning
from molpath_platform.engine.loss import check_loss
from molpath_platform.errors import InputError, SlideError
from molpath_platform.tasks import features as feature_tasks
from molpath_platform.warehouse.tables import HISTORY_TABLES
from molpath_platform_tests.helpers.project_builder import create_inline_launcher

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


def read_history(project):
    return {
        table: set(
            map(
                repr, project.query_rows(f"SELECT * EXCLUDE (is_current, replaced_at) FROM {table}")
            )
        )
        for table in HISTORY_TABLES
    }


def read_results(project):
    return {
        table: rows for table, rows in project.snapshot_tables().items() if table != "asset_status"
    }


def assert_history_grew(before, after):
    assert all(rows <= after[table] for table, rows in before.items())


def test_empty_cohort_directory_fails_and_keeps_results(published_project, tmp_path, monkeypatch):
    results = read_results(published_project)
    history = read_history(published_project)
    cached_paths = set(published_project.root.glob(".molpath/cache/**/*.json"))
    (published_project.root / "b").rename(tmp_path / "disk")
    (published_project.root / "b").mkdir()

    summary = published_project.run()
    assert (summary.failed, summary.exit_status) == (["slides[b]"], 1)
    assert "10 of 10 slides" in summary.errors["slides[b]"]
    monkeypatch.setattr(pruning, "GRACE_S", -1)
    open_project(published_project.root).prune()
    assert (read_results(published_project), read_history(published_project)) == (results, history)
    assert set(published_project.root.glob(".molpath/cache/**/*.json")) == cached_paths
    assert (
        published_project.query_scalar("SELECT status FROM asset_status WHERE asset = 'slides[b]'")
        == "failed"
    )

    # The other cohort still trains a new model, beside the last results of the lost one.
    published_project.add_patient("a", "PAT-0100", 100)
    assert published_project.run().models_trained == 1
    counts = "SELECT cohort, count(*) FROM patient_predictions GROUP BY 1 ORDER BY 1"
    assert published_project.query_rows(counts) == [("a", 41), ("b", 10)]

    (tmp_path / "disk").replace(published_project.root / "b")
    assert published_project.run_successfully().slides_processed == 0
    assert (
        published_project.query_scalar(
            "SELECT count(DISTINCT model_version) FROM patient_predictions"
        )
        == 1
    )


def test_dangling_link_is_an_error(published_project, tmp_path):
    (tmp_path / "disk").mkdir()
    for path in sorted((published_project.root / "a").iterdir())[:20]:
        path.move_into(tmp_path / "disk")
    (published_project.root / "a" / "hospital2").symlink_to(tmp_path / "disk")
    assert published_project.run_successfully().models_trained == 0
    results = read_results(published_project)

    (tmp_path / "disk").rename(tmp_path / "unmounted")
    for accept_loss in (False, True):
        assert (
            "hospital2 is a dangling link"
            in published_project.run(accept_loss=accept_loss).errors["slides[a]"]
        )
    assert read_results(published_project) == results

    (published_project.root / "a" / "hospital2").unlink()
    assert "20 of 40 slides" in published_project.run().errors["slides[a]"]
    assert published_project.dry_run(accept_loss=True).failed == []
    assert read_results(published_project) == results
    assert published_project.run_pipeline_cli("--accept-loss")["models_trained"] == 1
    assert published_project.query_scalar("SELECT n_patients FROM models") == 20
    assert published_project.run_successfully().materialized == []


def test_removing_or_renaming_a_few_slides_needs_no_flag(published_project):
    for path in sorted((published_project.root / "a").iterdir())[:3]:
        path.unlink()
    (published_project.root / "b" / "moved").mkdir()
    for path in (published_project.root / "b").glob("*.h5"):
        path.move_into(published_project.root / "b" / "moved")
    published_project.run_successfully()
    assert published_project.query_scalar("SELECT n_patients FROM models") == 37


@pytest.mark.parametrize(
    ("lost_count", "previous_count", "is_allowed"),
    [
        (0, 0, True),
        (1, 1, False),
        (3, 4, True),
        (5, 10, False),
        (8, 40, True),
        (9, 40, False),
        (50, 10_000, True),
        (51, 10_000, False),
    ],
)
def test_loss_threshold(lost_count, previous_count, is_allowed):
    lost_ids = [str(index) for index in range(lost_count)]
    if is_allowed:
        assert check_loss(lost_ids, previous_count, "slides are missing") is None
    else:
        with pytest.raises(InputError, match="--accept-loss"):
            check_loss(lost_ids, previous_count, "slides are missing")


def test_truncated_clinical_table_fails_and_keeps_results(published_project):
    results = read_results(published_project)
    path = published_project.root / "a.csv"
    path.write_text("\n".join(path.read_text().splitlines()[:25]))
    summary = run_project(published_project.root, launcher=create_inline_launcher)
    assert "16 of 40 patients" in summary.errors["clinical[a]"]
    assert read_results(published_project) == results
    summary = run_project(published_project.root, launcher=create_inline_launcher, accept_loss=True)
    assert summary.exit_status == 0
    assert published_project.query_scalar("SELECT n_patients FROM models") == 24


def test_blanked_labels_and_outcomes_fail_unless_the_config_changed(published_project):
    published_project.config["survival"] = {
        "os": {"cohort": "a", "time": "months", "event": "died", "by": "other"}
    }
    published_project.config["studies"]["s"]["where"] = "patient_id >= 'PAT-0016'"
    published_project.run_successfully()
    assert published_project.query_scalar("SELECT n_patients FROM models") == 24
    for row in list(published_project.tables["a"].values())[30:]:
        row.update(kind=None, months=None)
    summary = published_project.run()
    assert "10 of 24 slides of study s" in summary.errors["labels[a]"]
    assert "10 of 40 patients" in summary.errors["survival/os"]
    assert published_project.query_scalar("SELECT n_patients FROM models") == 24
    assert published_project.query_scalar("SELECT sum(n) FROM survival_groups") == 40


def test_disk_that_fails_during_a_run_trains_no_model(published_project, monkeypatch):
    def fail_to_read(*paths):
        raise SlideError("Unreadable.") from OSError(5, "Input/output error")

    for index in range(100, 120):
        published_project.add_patient("a", f"PAT-{index:04}", index)
    with monkeypatch.context() as patch:
        patch.setattr(feature_tasks, "read_feature_file", fail_to_read)
        summary = published_project.run()
    assert "20 of 60 slides could not be read" in summary.errors["features/embeddings[a]"]
    assert summary.models_trained == 0
    published_project.run_successfully()
    assert published_project.query_scalar("SELECT n_patients FROM models") == 60


def test_emptied_annotation_directory_fails(slide_project):
    slide_project.config["studies"] = slide_project.config["survival"] = {}
    slide_project.config["cohorts"] = {"new": {"slides": "new", "annotations": "regions"}}
    (slide_project.root / "regions").mkdir()
    square = '{"type": "Polygon", "coordinates": [[[0, 0], [224, 0], [224, 224], [0, 224]]]}'
    for slide_id in ("0100", "0101"):
        (slide_project.root / "regions" / f"{slide_id}.geojson").write_text(square)
    slide_project.run_successfully()
    shutil.rmtree(slide_project.root / "regions")
    (slide_project.root / "regions").mkdir()
    (message,) = slide_project.run().errors.values()
    assert "2 of 2 annotation files" in message
    assert slide_project.query_scalar("SELECT count(*) FROM patches WHERE rejected IS NULL") == 8


def test_history_keeps_rows_that_one_model_version_replaced(published_project):
    history = read_history(published_project)
    removed_path = published_project.root / "b" / "PAT-0040.h5"
    content = removed_path.read_bytes()
    removed_path.unlink()
    published_project.add_patient("b", "PAT-0041", 1001)
    published_project.add_patient("b", "PAT-0060", 60)
    assert published_project.run_successfully().models_trained == 0
    assert_history_grew(history, read_history(published_project))
    replaced = "SELECT DISTINCT patient_id FROM {}_history WHERE replaced_at IS NOT NULL ORDER BY 1"
    for table in ("patient_predictions", "patient_scores", "slide_predictions", "tile_predictions"):
        assert published_project.query_rows(replaced.format(table)) == [
            ("PAT-0040",),
            ("PAT-0041",),
        ]
        current = (
            f"SELECT * EXCLUDE (is_current, replaced_at) FROM {table}_history WHERE is_current"
        )
        assert published_project.query_rows(
            f"{current} ORDER BY ALL"
        ) == published_project.query_rows(f"FROM {table} ORDER BY ALL")

    history = read_history(published_project)
    removed_path.write_bytes(content)
    published_project.run_successfully()
    assert_history_grew(history, read_history(published_project))
    assert published_project.query_rows(replaced.format("patient_predictions")) == [("PAT-0041",)]

    published_project.tables["a"]["PAT-0000"]["kind"] = "b"
    published_project.run_successfully()
    assert published_project.query_rows(
        "SELECT count(*), count(DISTINCT patient_id) FROM version_changes"
    ) == [(51, 51)]
