"""What release 0.1.0 stored, in format version 1, opens whole and gives the same results.

`scripts/write_format_fixture.py` wrote the archive with that release, on simulated data. The
archive is never regenerated: a later format gets an archive of its own.
"""

import json
import shutil
import tarfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from click.testing import CliRunner

from molpath_platform.cli.app import molpath
from molpath_platform.encoders.spec import EncoderSpec
from molpath_platform.engine import pruning
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

ARCHIVE_PATH = Path(__file__).parent.parent / "fixtures" / "format_1.tar.zst"
RELEASED_METHODS = {
    "linear_probe",
    "attention_mil",
    "transfer_cnn",
    "multiscale_svm",
    "gated_cnn",
    "morphometric_subtypes",
    "response_cascade",
}
# Networks differ in their last float32 digits between processors and versions of torch.
SCORE_TOLERANCE = 1e-3
PREDICTION_COLUMNS = ("predicted", "confidence", "risk", "value", "prediction_set", "unfamiliar")
LINEAR_TILING = "tiling = '96px_0p5mpp_macenko' ORDER BY ALL"
CLEAN_RUN_QUERIES = (
    f"FROM patches WHERE {LINEAR_TILING}",
    f"FROM slide_quality WHERE {LINEAR_TILING}",
    f"FROM normalized_tiles WHERE {LINEAR_TILING}",
    "SELECT study, patient_id, predicted, confidence FROM patient_predictions "
    "WHERE study IN ('features', 'linear') ORDER BY ALL",
)


@pytest.fixture
def release_directory(tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.fixture
def expected(release_directory):
    return json.loads((release_directory / "expected.json").read_bytes())


@pytest.fixture
def released_project(release_directory):
    directory = release_directory / "project"
    return ProjectBuilder(directory, **yaml.safe_load((directory / "molpath.yaml").read_bytes()))


def run_command(*arguments):
    result = CliRunner().invoke(molpath, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def query_rows(project, query):
    return json.loads(run_command("sql", query, "--format", "json", "--project", project.root))


def assert_history_is_kept(project, expected):
    for table, expected_rows in expected["history"].items():
        columns = [column for column in expected_rows[0] if column != "is_current"]
        stored_rows, released_rows = (
            {json.dumps([row[column] for column in columns]) for row in rows}
            for rows in (query_rows(project, f"FROM {table}_history"), expected_rows)
        )
        assert released_rows <= stored_rows, table
    for table, row_count in expected["row_counts"].items():
        if table.endswith("_history"):
            assert project.query_scalar(f"SELECT count(*) FROM {table}") >= row_count, table


def assert_same_predictions(actual_rows, expected_rows):
    def index_rows(rows):
        return {(row["slide_id"], row["variant"]): row for row in rows}

    actual_by_key = index_rows(actual_rows)
    assert actual_by_key.keys() == index_rows(expected_rows).keys()
    for key, expected_row in index_rows(expected_rows).items():
        for column in ("model_version", *PREDICTION_COLUMNS):
            expected_value = pytest.approx(expected_row[column], abs=SCORE_TOLERANCE)
            assert actual_by_key[key][column] == expected_value, (key, column)


def assert_studies_predict_as_released(project, expected):
    for study, expected_rows in expected["predictions"].items():
        query = f"SELECT *, patient_id AS slide_id FROM patient_predictions WHERE study = '{study}'"
        assert_same_predictions(query_rows(project, query), expected_rows)


def test_warehouse_opens_without_a_run(released_project, expected):
    assert {row["method"] for row in expected["history"]["models"]} == RELEASED_METHODS
    for table, row_count in expected["row_counts"].items():
        assert released_project.query_scalar(f"SELECT count(*) FROM {table}") == row_count, table
    assert_history_is_kept(released_project, expected)


def test_first_run_equals_a_clean_run_and_prune_keeps_history(
    released_project, expected, monkeypatch
):
    clean_directory = released_project.root.with_name("clean")
    ignored = shutil.ignore_patterns(".molpath", "warehouse.duckdb*", "reports")
    shutil.copytree(released_project.root, clean_directory, ignore=ignored)
    clean_project = ProjectBuilder(clean_directory, **released_project.config)
    studies = ["features", "linear"]
    clean_project.run_successfully(studies=studies)
    assert released_project.run_successfully(studies=studies).slides_processed > 0
    summary = released_project.run_successfully(studies=studies)
    assert (summary.slides_processed, summary.models_trained) == (0, 0)
    for query in CLEAN_RUN_QUERIES:
        expected_rows = clean_project.query_rows(query)
        assert expected_rows
        assert released_project.query_rows(query) == expected_rows, query

    version_query = "SELECT count(*) FROM models_history WHERE study = 'features'"
    version_count = released_project.query_scalar(version_query)
    released_project.config["seed"] = 1
    assert released_project.run_successfully(studies=["features"]).models_trained == 1
    monkeypatch.setattr(pruning, "GRACE_S", -1)
    run_command("prune", "--project", released_project.root)
    assert_history_is_kept(released_project, expected)
    assert released_project.query_scalar(version_query) == version_count + 1


@pytest.mark.slow
def test_pinned_model_reuses_the_released_embeddings(released_project, expected, monkeypatch):
    expected_rows = expected["predictions"]["linear"]
    study = released_project.config["studies"]["linear"]
    study.update(model=expected_rows[0]["model_version"], train=[])
    del released_project.config["survival"]
    monkeypatch.setattr(EncoderSpec, "load_network", Mock(side_effect=AssertionError))
    assert released_project.run_successfully(studies=["linear"]).models_trained == 0
    assert_studies_predict_as_released(released_project, {"predictions": {"linear": expected_rows}})


def test_pinned_models_predict_as_released(released_project, expected):
    shutil.rmtree(released_project.root / ".molpath" / "cache")
    del released_project.config["survival"]
    for name, study in released_project.config["studies"].items():
        # A cohort of a new name has no stored predictions, so every slide is scored again.
        cohort = f"later_{study['apply']}"
        released_project.config["cohorts"][cohort] = {
            key: value
            for key, value in released_project.config["cohorts"][study["apply"]].items()
            if key != "clinical"
        }
        model_version = expected["predictions"][name][0]["model_version"]
        study.update(model=model_version, train=[], apply=cohort)
    for cohort in ("new", "train_features", "new_features"):
        del released_project.config["cohorts"][cohort]
    # The gate is retrained to other weights, but the pinned model keeps the released ones.
    released_project.config["gates"]["tumour"]["options"] = released_project.config["gates"][
        "tumour"
    ]["options"] | {"learning_rate": 0.05}
    gate_query = "SELECT gate_version FROM gates WHERE gate = 'tumour'"
    released_gate_version = released_project.query_scalar(gate_query)
    assert released_project.run_successfully().models_trained == 1
    assert released_project.query_scalar(gate_query) != released_gate_version
    assert released_project.run_successfully().slides_processed == 0
    assert_studies_predict_as_released(released_project, expected)
    export_directory = released_project.root.with_name("gated_export")
    run_command("export", "model", "gated", export_directory, "--project", released_project.root)
    assert [path.stem for path in export_directory.glob("gates/*")] == [released_gate_version]
    assert_history_is_kept(released_project, expected)


def test_exports_predict_as_released(release_directory, released_project, expected):
    for name, expected_rows in expected["predictions"].items():
        export_directory = release_directory / "exports" / name
        slide_directory = released_project.root / released_project.config["studies"][name]["apply"]
        actual_rows = json.loads(
            run_command("predict", export_directory, slide_directory, "--json")
        )
        assert_same_predictions(actual_rows, expected_rows)
        for actual_row, expected_row in zip(actual_rows, expected_rows, strict=True):
            assert actual_row.keys() >= expected_row.keys()
            expected_scores = pytest.approx(expected_row["scores"], abs=SCORE_TOLERANCE)
            assert actual_row["scores"] == expected_scores, name


def test_exports_apply_in_another_project(release_directory, released_project, expected):
    recipient = ProjectBuilder(
        release_directory / "recipient",
        cohorts={
            "new": {"slides": "../project/new"},
            "new_features": {"features": "../project/new_features"},
        },
        nuclei={"weights": "../exports/morphometric/nuclei/weights.safetensors"},
        studies={
            name: {"model": f"../exports/{name}", "apply": study["apply"]}
            for name, study in released_project.config["studies"].items()
        },
    )
    assert recipient.run_successfully().models_trained == 0
    assert_studies_predict_as_released(recipient, expected)
