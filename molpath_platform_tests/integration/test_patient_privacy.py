"""Exports name no patient and load no outside file, and a forgotten patient leaves no trace."""

import json
import re

import duckdb
import polars as pl
import pytest

from molpath_platform import open_project
from molpath_platform.errors import ConfigError, InputError, MolPathError
from molpath_platform.files import compute_file_digest
from molpath_platform_tests.helpers.commands import invoke_cli, predict_rows


def find_mentions(directory, text):
    """Return the files that hold `text`, in their name, their bytes or their compressed rows."""
    paths = []
    for path in directory.rglob("*"):
        if not path.is_file():
            continue
        content = path.name + path.read_bytes().decode("latin-1")
        if path.suffix == ".parquet":
            content += repr(pl.read_parquet(path).rows())
        elif path.suffix == ".duckdb":
            with duckdb.connect(path, read_only=True) as database:
                for (table,) in database.execute("SHOW TABLES").fetchall():
                    content += repr(database.table(table).fetchall())
        if text.lower() in content.lower():
            paths.append(str(path.relative_to(directory)))
    return paths


def withdraw_patient(project, cohort, patient_id):
    (project.root / cohort / f"{patient_id}.h5").unlink()
    del project.tables[cohort][patient_id]
    project.save()


def test_export_holds_no_patient_id(published_project, tmp_path):
    published_project.add_patient("b", "PAT-0001", 101, other="y")
    published_project.add_study(
        "pooled", target=["kind", "other"], train=["a", "b"]
    ).run_successfully()
    assert "PAT-0001" in published_project.query_scalar(
        "SELECT reason FROM models WHERE target = 'other'"
    )
    open_project(published_project.root).load_model("pooled").export(tmp_path / "export")
    assert find_mentions(tmp_path / "export", "PAT-") == []
    assert "did not support a model" in (tmp_path / "export" / "MODEL_CARD.md").read_text()
    (row,) = predict_rows(
        tmp_path, str(tmp_path / "export"), [published_project.root / "b" / "PAT-0040.h5"]
    )
    assert row["target"] == "kind"


@pytest.mark.parametrize("member", ["../elsewhere.safetensors", "unlisted.safetensors", None])
def test_export_cannot_name_an_unverified_member(published_project, tmp_path, member):
    export = tmp_path / "export"
    open_project(published_project.root).load_model("s").export(export)
    member = member or str(tmp_path / "absolute.safetensors")
    (export / "0-final.safetensors").copy(export / member)
    model_path = export / "model.json"
    model_path.write_text(model_path.read_text().replace("0-final.safetensors", member))
    manifest = json.loads((export / "manifest.json").read_text())
    manifest["files"]["model.json"] = compute_file_digest(model_path)
    (export / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(MolPathError, match=re.escape(member.rpartition("/")[2])):
        predict_rows(tmp_path, str(export), [published_project.root / "b"])
    published_project.config["studies"]["imported"] = {"model": str(export), "apply": "b"}
    assert published_project.run().failed == ["studies/imported/model"]


def test_manifest_cannot_name_a_path_outside_the_export(published_project, tmp_path):
    export = tmp_path / "export"
    open_project(published_project.root).load_model("s").export(export)
    manifest = json.loads((export / "manifest.json").read_text())
    for edit in (
        {"folder": "../other"},
        {"files": manifest["files"] | {"../other": "0"}},
        {"files": {}},
        {"encoder": "../other"},
        {"encoder_folder": "/other"},
        {"nuclei": {"weights": "../other.safetensors"}},
        {"tiles": manifest["tiles"] | {"stain_reference": "unlisted.png"}},
        {"gates": {"g": {"kind": "tumour", "files": {"": "../other.safetensors"}}}},
        {"study": manifest["study"] | {"encoder": "../other"}},
    ):
        (export / "manifest.json").write_text(json.dumps(manifest | edit))
        with pytest.raises(ConfigError, match=r"manifest\.json"):
            predict_rows(tmp_path, str(export), [published_project.root / "b"])


def test_forget_removes_a_training_patient_everywhere(published_project, capsys):
    first_version = published_project.query_scalar("SELECT model_version FROM models")
    fingerprint = published_project.query_scalar(
        "SELECT fingerprint FROM slides WHERE slide_id = 'PAT-0007'"
    )
    published_project.add_study("pinned", train=["a"]).add_study(
        "too_few", train=["a"], target="rare"
    )
    for index, row in enumerate(published_project.tables["a"].values()):
        row["rare"] = "yes" if index in (7, 8, 9) else "no"
    # The copy is set aside with a warning, which names the patient in Dagster's run log.
    (published_project.root / "a" / "PAT-0007.h5").copy(published_project.root / "a" / "copy.h5")
    published_project.run_pipeline_cli()
    pinned_version = published_project.query_scalar(
        "SELECT model_version FROM models WHERE study = 'pinned'"
    )
    published_project.config["studies"]["pinned"]["model"] = pinned_version
    published_project.save()
    with pytest.raises(InputError, match=r"still in the inputs of clinical\[a\]; slides\[a\]"):
        open_project(published_project.root).forget("PAT-0007", confirm=True)

    withdraw_patient(published_project, "a", "PAT-0007")
    (published_project.root / "a" / "copy.h5").unlink()
    with pytest.raises(ConfigError, match="--yes"):
        invoke_cli("forget", "PAT-0007", "--project", published_project.root)
    assert any("dagster" in path for path in find_mentions(published_project.root, "PAT-0007"))
    others = "FROM patient_predictions_history WHERE patient_id != 'PAT-0007'"
    earlier_rows = published_project.query_rows(
        f"SELECT study, model_version, patient_id, confidence {others}"
    )

    # Without the patient, one class of `too_few` is too small, and that study keeps its last model.
    completed = published_project.run_cli("forget", "pat-0007", "--yes", status=1)
    assert f"model {first_version} of study s" in completed.stdout
    assert f"model {pinned_version} of study pinned" in completed.stdout
    assert find_mentions(published_project.root, "PAT-0007") == []
    assert find_mentions(published_project.root, fingerprint) == []
    assert set(earlier_rows) <= set(
        published_project.query_rows(
            f"SELECT study, model_version, patient_id, confidence {others}"
        )
    )
    assert published_project.query_rows(
        "SELECT study, count(*) FROM patient_predictions GROUP BY 1 ORDER BY 1"
    ) == [
        ("pinned", 39),
        ("s", 49),
        ("too_few", 39),
    ]
    del published_project.config["studies"]["too_few"]
    published_project.config["studies"]["s"]["model"] = first_version
    assert published_project.run_successfully().models_trained == 0
    assert find_mentions(published_project.root, "PAT-0007") == []
    with pytest.raises(ConfigError, match="No patient 'PAT-0007'"):
        open_project(published_project.root).forget("PAT-0007", confirm=True)


def test_forget_removes_an_applied_patient_after_a_run_and_prune(published_project):
    withdraw_patient(published_project, "b", "PAT-0041")
    published_project.run_successfully()
    published_project.run_cli("prune")
    assert find_mentions(published_project.root, "PAT-0041") != []
    before = published_project.snapshot_tables()
    assert "Trained" not in published_project.run_cli("forget", "PAT-0041", "--yes").stdout
    assert find_mentions(published_project.root, "PAT-0041") == []
    assert published_project.snapshot_tables() == before
    assert published_project.run_successfully().materialized == []
