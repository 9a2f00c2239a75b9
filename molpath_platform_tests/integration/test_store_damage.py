"""Damage to the store ends in a repair or in a message that names the file."""

import json
import shutil
from collections import defaultdict
from itertools import cycle

import duckdb
import numpy as np
import pytest

from molpath_platform import open_project
from molpath_platform.errors import DamagedFileError, MolPathError
from molpath_platform.integrity import read_checked_json, write_checked_json
from molpath_platform.studies import scoring
from molpath_platform.warehouse.tables import HISTORY_TABLES
from molpath_platform_tests.helpers.commands import predict_rows
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")

DAMAGE_KINDS = ("delete", "empty", "truncate", "flip", "empty_object")


def damage_file(path, kind, rng):
    content = bytearray(path.read_bytes())
    match kind:
        case "delete":
            path.unlink()
        case "empty":
            path.write_bytes(b"")
        case "truncate":
            path.write_bytes(content[: rng.integers(len(content) or 1)])
        case "empty_object":
            path.write_bytes(b"{}")
        case "flip":
            # A changed digit leaves JSON valid, so that only a checksum can notice it.
            offsets = np.flatnonzero(np.isin(content, list(b"0123456789")))
            if path.suffix != ".json" or not len(offsets):
                offsets = np.arange(len(content))
            if len(offsets):
                content[rng.choice(offsets)] ^= 1
            path.write_bytes(content)


def read_tables(project):
    """Return the current tables and the history, without times."""
    columns = "COLUMNS(lambda c: c NOT IN ('trained_at', 'replaced_at'))"
    history = {
        name: project.query_rows(f"SELECT {columns} FROM {name} ORDER BY ALL")
        for name in HISTORY_TABLES
    }
    return project.snapshot_tables() | history


def restore_directory(source, destination):
    shutil.rmtree(destination)
    source.copy(destination, follow_symlinks=False, preserve_metadata=True)


def list_files_by_kind(project):
    files_by_kind = defaultdict(list)
    for path in sorted((project.root / ".molpath").rglob("*")):
        if path.is_file():
            top, *rest = path.relative_to(project.root / ".molpath").parts
            detail = rest[0] if top == "cache" else ""
            suffix = path.name if top == "models" and path.suffix == ".json" else path.suffix
            files_by_kind[top, detail, suffix].append(path)
    return files_by_kind


def check_damage_is_handled(project, tmp_path, seed, edit_inputs, select_kind):
    """Damage one file of each selected kind in turn, edit the inputs, and run."""
    rng = np.random.default_rng(seed)
    edit_inputs()
    project.save().root.copy(tmp_path / "saved", follow_symlinks=False, preserve_metadata=True)
    files_by_kind = list_files_by_kind(project)
    published = read_tables(project)
    project.run_successfully()
    expected = read_tables(project)
    repair_count = 0
    for kind in filter(select_kind, files_by_kind):
        restore_directory(tmp_path / "saved", project.root)
        path = files_by_kind[kind][rng.integers(len(files_by_kind[kind]))]
        damage = rng.choice(DAMAGE_KINDS)
        damage_file(path, damage, rng)
        summary = project.run()
        if summary.exit_status == 0:
            assert read_tables(project) == expected, (path, damage)
            repair_count += 1
        else:
            assert path.name in " ".join(summary.errors.values()), (path, damage)
            assert read_tables(project) == published, (path, damage)
    assert repair_count > 0


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 9))]
)
def test_any_damaged_file_is_repaired_or_named(published_project, tmp_path, seed, monkeypatch):
    monkeypatch.setattr(scoring, "_MIN_VALUES_TO_CACHE", 0)
    published_project.tables["a"]["PAT-0000"]["kind"] = "b"
    published_project.run_successfully()

    def edit_inputs():
        if seed % 3 != 2:
            published_project.add_patient("ba"[seed % 3], "PAT-0060", 60)

    # The quick seed damages every third kind of file, and the slow seeds every kind.
    is_selected = cycle([True, False, False] if seed == 0 else [True])
    check_damage_is_handled(
        published_project, tmp_path, seed, edit_inputs, lambda kind: next(is_selected)
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_any_damaged_slide_cache_is_repaired(slide_project, tmp_path, seed):
    slide_project.run_successfully()
    del slide_project.config["survival"]

    def edit_inputs():
        slide_project.add_patient("new", "0200", 200)

    def select_kind(kind):
        return kind[1] in ("headers", "patches", "stains", "embeddings")

    check_damage_is_handled(slide_project, tmp_path, seed, edit_inputs, select_kind)


def test_truncated_fits_are_refitted(published_project):
    before = published_project.snapshot_tables()
    for path in published_project.root.glob(".molpath/cache/fits/*/*.safetensors"):
        path.write_bytes(path.read_bytes()[:100])
    published_project.add_patient("a", "unlabelled", 60, **{"other": "x"})
    published_project.tables["a"]["unlabelled"]["kind"] = None
    assert published_project.run_successfully().models_trained == 1
    assert published_project.query_scalar("SELECT count(*) FROM patient_predictions") == 51
    assert published_project.snapshot_tables()["metrics"] == before["metrics"]


def test_failed_predictions_keep_their_last_rows(published_project, monkeypatch):
    before = published_project.query_rows("FROM patient_predictions")
    published_project.add_patient("a", "PAT-0060", 60)
    monkeypatch.setattr(scoring.Scorer, "score_patients", lambda *_: 1 / 0)
    assert "studies/s/predictions[a]" in published_project.run().failed
    assert published_project.query_rows("FROM patient_predictions") == before


def test_truncated_tables_are_repaired_without_records(published_project):
    before = read_tables(published_project)
    for path in published_project.root.glob(".molpath/tables/*"):
        path.write_bytes(path.read_bytes()[:50])
    shutil.rmtree(published_project.root / ".molpath" / "records")
    assert published_project.run_successfully().models_trained == 0
    assert read_tables(published_project) == before


def test_emptied_state_files_are_rebuilt(published_project):
    before = read_tables(published_project)
    state = published_project.root / ".molpath"
    paths = [*state.glob("records/*.json"), state / "fingerprints.json", state / "format.json"]
    for path in [*paths, state / "history.json"]:
        path.write_bytes(b"")
    with pytest.raises(DamagedFileError, match=r"records/\w+\.json"):
        open_project(published_project.root).prune()
    published_project.run_successfully()
    assert read_tables(published_project) == before
    assert all(json.loads(path.read_bytes()) for path in [*paths, state / "history.json"])


def test_lost_history_table_is_named_until_its_loss_is_accepted(published_project):
    history = read_checked_json(published_project.root / ".molpath" / "history.json")
    file = next(entry["file"] for entry in history.values() if entry["table"] == "metrics")
    published_project.tables["a"]["PAT-0000"]["kind"] = "b"
    published_project.run_successfully()
    before = read_tables(published_project)
    (published_project.root / file).unlink()
    assert file in published_project.run().errors["warehouse"]
    assert read_tables(published_project) == before
    published_project.run_successfully(accept_loss=True)
    assert (
        published_project.query_scalar("SELECT count(DISTINCT model_version) FROM metrics_history")
        == 1
    )
    assert (
        published_project.query_scalar("SELECT count(DISTINCT model_version) FROM models_history")
        == 2
    )


@pytest.mark.parametrize("has_digests", [True, False])
def test_damaged_pinned_model_is_named(published_project, tmp_path, has_digests):
    version = published_project.query_scalar("SELECT model_version FROM models")
    directory = published_project.root / ".molpath" / "models" / "s" / version
    if not has_digests:
        (directory / "digests.json").unlink()
    damage_file(directory / "0-final.safetensors", "flip", np.random.default_rng(0))
    expected_name = "0-final.safetensors" if has_digests else version
    with pytest.raises(DamagedFileError, match=expected_name):
        open_project(published_project.root).load_model("s").export(tmp_path / "export")
    published_project.config["studies"]["s"]["model"] = version
    assert expected_name in published_project.run().errors["studies/s/model"]
    assert published_project.query_scalar("SELECT count(*) FROM patient_predictions") == 50


def test_damaged_export_is_named(published_project, tmp_path):
    rng = np.random.default_rng(0)
    open_project(published_project.root).load_model("s").export(tmp_path / "export")
    for name in ("model.json", "roles.json", "manifest.json", "0-final.safetensors"):
        path = tmp_path / "export" / name
        content = path.read_bytes()
        for kind in ("delete", "empty", "truncate", "empty_object"):
            damage_file(path, kind, rng)
            with pytest.raises(MolPathError, match=name):
                predict_rows(tmp_path, str(tmp_path / "export"), [published_project.root / "b"])
            path.write_bytes(content)


def test_damaged_catalog_and_view_are_named_by_sql(tmp_path):
    project = ProjectBuilder(tmp_path).add_cohort("train", 12).add_study("kind")
    project.write_features("train", "0000", np.random.default_rng(0).normal(size=(310_000, 8)))
    project.run_successfully()
    query = "SELECT sum(confidence) FROM tile_predictions"
    expected = project.query_scalar(query)
    path = max(tmp_path.glob(".molpath/tables/*.parquet"), key=lambda path: path.stat().st_size)
    damage_file(path, "flip", np.random.default_rng(0))
    with pytest.raises(duckdb.Error, match=path.name):
        project.query_scalar(query)
    assert project.query_scalar("SELECT count(*) FROM patient_predictions") == 12

    catalog_path = (tmp_path / "warehouse.duckdb").resolve()
    catalog_path.write_bytes(b"")
    assert str(catalog_path) in project.run_cli("sql", query, status=1).stderr
    project.run_successfully()
    assert project.query_scalar(query) == pytest.approx(expected)


@pytest.mark.slow
def test_damaged_run_log_is_replaced(published_project):
    published_project.add_patient("b", "PAT-0060", 60)
    published_project.run_pipeline_cli()
    for path in published_project.root.glob(".molpath/dagster/**/*.db"):
        path.write_bytes(path.read_bytes()[:1000])
    published_project.add_patient("b", "PAT-0061", 61)
    assert "runs.db is damaged" in published_project.run_cli("run").stderr
    assert published_project.query_scalar("SELECT count(*) FROM patient_predictions") == 52


def test_every_changed_byte_of_checked_json_is_noticed(tmp_path):
    path = tmp_path / "state.json"
    for value in ({}, {"rows": {"a": 12.5}, "text": "é"}):
        write_checked_json(path, value)
        assert read_checked_json(path) == value
        content = path.read_bytes()
        key_start = content.index(b"checksum")
        for offset in set(range(len(content))) - set(range(key_start, key_start + 8)):
            path.write_bytes(
                content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
            )
            with pytest.raises(DamagedFileError):
                read_checked_json(path)
