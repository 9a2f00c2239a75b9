"""No stale result is shown as current."""

import os
import subprocess
import sys

import duckdb
import numpy as np
import pytest
import tifffile

from molpath_platform.engine.fingerprints import Fingerprints
from molpath_platform_tests.helpers.commands import invoke_cli
from molpath_platform_tests.helpers.project_builder import ProjectBuilder, draw_test_tissue

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


def test_asset_status_agrees_with_dry_run_after_a_partial_run(published_project):
    published_project.add_study("t", train=["a"], target="other").run_successfully()
    published_project.config["studies"]["t"] |= {"method": "attention_mil"}
    for change_labels in (False, True):
        if change_labels:
            published_project.tables["a"]["PAT-0000"]["other"] = "y"
        published_project.run_successfully(studies=["s"])
        outdated = {
            asset
            for (asset,) in published_project.query_rows(
                "SELECT asset FROM asset_status WHERE status = 'stale'"
            )
        }
        assert "studies/t/model" in outdated
        assert outdated == set(published_project.dry_run().materialized) - {"warehouse"}


def test_edit_between_sampled_blocks_is_seen_and_a_touch_is_not(tmp_path, tiny_encoder):
    project = ProjectBuilder(
        tmp_path, encoder=str(tiny_encoder), tiles={"size_px": 448, "stain": "none"}
    )
    project.config["cohorts"]["a"] = {"slides": "a", "mpp": 0.5}
    (tmp_path / "a").mkdir()
    path = tmp_path / "a" / "slide.tif"
    tifffile.imwrite(path, np.tile(draw_test_tissue(0, (448, 448)), (5, 5, 1)), tile=(224, 224))
    project.run_successfully()
    assert project.query_scalar("SELECT kept FROM slide_quality") == 25
    path.touch()
    assert project.run_successfully().materialized == []

    original = path.read_bytes()
    edited = bytearray(original)
    block_stride = len(original) // 64
    for block in range(3, 61):
        start = len(original) * block // 64 + 4096
        edited[start : start + block_stride - 4100] = b"\xff" * (block_stride - 4100)
    path.write_bytes(edited)
    assert Fingerprints(tmp_path / "other").get_fingerprints([path], sampled=True)[
        path
    ] == project.query_scalar("SELECT fingerprint FROM slides"), (
        "the edit misses every sampled block"
    )
    assert project.run_successfully().slides_processed == 1
    assert project.query_scalar("SELECT kept FROM slide_quality") < 10

    (tmp_path / ".molpath" / "fingerprints.json").unlink()
    assert project.run_successfully().materialized == []
    path.write_bytes(original)
    assert project.run_successfully().slides_processed == 0
    assert project.query_scalar("SELECT kept FROM slide_quality") == 25


def test_sampled_fingerprint_is_the_one_that_exports_store(tmp_path):
    path = tmp_path / "large.svs"
    path.write_bytes(bytes(range(251)) * 20_000)
    assert (
        Fingerprints(tmp_path).get_fingerprints([path], sampled=True)[path]
        == "da1411b0a9a95c2c290a06e5"
    )


def test_changed_mtime_without_a_baseline_counts_as_an_edit(tmp_path):
    path = tmp_path / "large.svs"
    path.write_bytes(bytes(5 << 20))
    fingerprints = Fingerprints(tmp_path)
    seen = [fingerprints.get_fingerprints([path], sampled=True)[path]]
    path.chmod(0o600)
    assert fingerprints.get_fingerprints([path], sampled=True)[path] == seen[0]
    for value in (b"a", b"b"):
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), value, (1 << 20) + 5000)
        seen.append(fingerprints.get_fingerprints([path], sampled=True)[path])
    assert len(set(seen)) == 3


@pytest.mark.parametrize("ending", ["client.close()", "import os; os._exit(0)"])
def test_edit_by_a_read_write_client_is_undone(published_project, ending):
    before = published_project.snapshot_tables()
    script = (
        "import duckdb; client = duckdb.connect('warehouse.duckdb'); "
        f"client.execute('UPDATE patient_predictions SET confidence = 2'); {ending}"
    )
    subprocess.run([sys.executable, "-c", script], cwd=published_project.root, check=True)
    assert published_project.snapshot_tables() != before
    assert published_project.run_successfully().materialized == ["warehouse"]
    assert published_project.snapshot_tables() == before


def test_sql_answers_while_a_client_holds_the_warehouse(published_project):
    query = "SELECT count(*) FROM patient_predictions"
    with duckdb.connect(published_project.root / "warehouse.duckdb"):
        assert published_project.run_cli("sql", query, "--format", "csv").stdout.split()[-1] == "50"
        assert published_project.query_scalar(query) == 50
        published_project.add_patient("b", "PAT-0060", 60)
        published_project.run_successfully()
        assert published_project.query_scalar(query) == 51


def test_failed_input_is_named_by_export_predict_and_report(published_project, tmp_path, capsys):
    report_path = published_project.root / "reports" / "s.html"
    report = report_path.read_text()
    commands = (
        lambda: invoke_cli(
            "--project", published_project.root, "export", "model", "s", tmp_path / "export"
        ),
        lambda: invoke_cli(
            "--project",
            published_project.root,
            "predict",
            "s",
            published_project.root / "b" / "PAT-0040.h5",
        ),
    )
    for command in commands:
        command()
        assert "not current" not in capsys.readouterr().err

    published_project.config["cohorts"]["a"]["recode"] = {"<missing>": {"a": "b"}}
    assert published_project.run().failed == ["clinical[a]"]
    capsys.readouterr()
    for command in commands:
        command()
        message = capsys.readouterr().err
        assert "studies/s/model is not current" in message and "clinical[a] failed" in message
    marked_report = report_path.read_text()
    assert "This report is not current.</b> clinical[a] failed" in marked_report
    assert "<missing>" not in marked_report

    del published_project.config["cohorts"]["a"]["recode"]
    published_project.run_successfully()
    assert report_path.read_text() == report


def test_renamed_study_leaves_no_old_report(published_project):
    (published_project.root / "reports" / "notes.html").write_text("The user's own.")
    published_project.config["studies"] = {"renamed": published_project.config["studies"]["s"]}
    published_project.run_successfully()
    names = {path.name for path in (published_project.root / "reports").iterdir()}
    assert names == {"renamed", "renamed.html", "notes.html", "index.html"}
