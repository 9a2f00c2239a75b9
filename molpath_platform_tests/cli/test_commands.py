"""Tests of config validation, the commands and user-defined SQL models."""

import json
import re
import subprocess
import sys

import pytest

from molpath_platform.assets.project import load_project
from molpath_platform.config.loading import load_config
from molpath_platform.errors import ConfigError
from molpath_platform.warehouse.lineage import extract_table_names
from molpath_platform_tests.helpers.commands import invoke_cli
from molpath_platform_tests.helpers.project_builder import MOLPATH_EXECUTABLE

MINIMAL_CONFIG = "cohorts: {a: {features: f}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cohorts: is required"),
        ("cohorts: {a: {slide: x}}", "cohorts.a: unknown key `slide`. Did you mean 'slides'"),
        ("cohorts: {a: {}}", "cohorts.a: needs a source of data"),
        ("cohorts: {a: }", "cohorts.a: must be a mapping"),
        ("cohorts: {../a: {slides: x}}", "a name may have"),
        ("cohorts: {a: {slides: x, schedule: nightly}}", "cohorts.a.schedule"),
        ("cohorts: {a: {slides: x, patient_pattern: '('}}", "cohorts.a.patient_pattern"),
        ("cohorts:\n\ta: 1", "line 2"),
        (MINIMAL_CONFIG + MINIMAL_CONFIG, "line 2: `cohorts` appears twice"),
        (MINIMAL_CONFIG + "version: 2", "version"),
        (
            MINIMAL_CONFIG + "tiles: {size_px: big, stain: makenko}",
            "tiles.size_px: .*\n.*tiles.stain: .*macenko",
        ),
        (
            MINIMAL_CONFIG + "studies: {s: {target: t, train: [b]}}",
            "studies.s.train: no cohort 'b'",
        ),
        (MINIMAL_CONFIG + "studies: {s: {train: a}}", "studies.s.target"),
        (
            MINIMAL_CONFIG + "studies: {s: {target: {time: t}, train: a}}",
            "studies.s.target: set either `event`",
        ),
        (
            MINIMAL_CONFIG + "studies: {s: {target: t, train: a, method: linear}}",
            "Did you mean 'linear_probe'",
        ),
        (MINIMAL_CONFIG + "studies: {s: {target: t, train: a, folds: 1}}", "studies.s.folds"),
        (
            MINIMAL_CONFIG + "studies: {s: {target: t, train: a, options: {penality: 1}}}",
            "studies.s.options: .*'penalty'",
        ),
        (
            MINIMAL_CONFIG + "survival: {v: {cohort: b, time: t, event: e, by: x}}",
            "survival.v.cohort",
        ),
    ],
)
def test_config_error_names_key_and_fix(tmp_path, text, message):
    (tmp_path / "molpath.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_project(tmp_path)


def test_config_scalars_are_not_coerced(tmp_path):
    (tmp_path / "molpath.yaml").write_text(
        MINIMAL_CONFIG + "studies: {1: {target: on, train: a, classes: [yes, no, 007, 1.10]}}",
        "utf-16",
    )
    assert load_config(tmp_path).studies["1"].classes == ("yes", "no", "007", "1.10")


def test_init_config_loads_with_examples_uncommented(tmp_path):
    subprocess.run([MOLPATH_EXECUTABLE, "init", tmp_path], check=True)
    assert invoke_cli("check", "--project", tmp_path) == 0
    text = (tmp_path / "molpath.yaml").read_text()
    with pytest.raises(ConfigError, match="already exists"):
        invoke_cli("init", tmp_path)
    (tmp_path / "molpath.yaml").write_text(re.sub(r"(?m)^( *)# (?= *\w+:)", r"\1", text))
    assert load_config(tmp_path).survival["by_subtype"].by == "subtype"


def test_exit_statuses_and_output_formats(project):
    assert "molpath run" in project.run_cli("sql", "SELECT 1", status=2).stderr
    assert "Did you mean 'kind'" in project.run_cli("run", "--study", "knid", status=2).stderr
    project.config["cohorts"]["train"]["clinical"] = "absent.csv"
    assert "cohorts.train.clinical: there is no file" in project.run_cli("run", status=2).stderr
    project.config["cohorts"]["train"]["clinical"] = "train.csv"
    project.add_study("TP53-status é", classes=["a", "b", "c"])
    project.run_cli("run", status=2)
    project.config["studies"]["TP53-é"] = project.config["studies"].pop("TP53-status é")
    project.tables["train"]["0001"]["note"] = "=1+1"
    assert project.run_pipeline_cli(status=1)["failed"] == ["studies/TP53-é/model"]

    query = (
        "SELECT patient_id, note, -1.5 AS d, 'nan'::DOUBLE AS n FROM patients WHERE "
        "patient_id = '0001'"
    )
    process = project.run_cli("sql", query, "--format", "json")
    assert json.loads(process.stdout) == [
        {"patient_id": "0001", "note": "=1+1", "d": -1.5, "n": None}
    ]
    assert "Not current: studies/TP53-é/model" in process.stderr
    assert (
        project.run_cli("sql", query, "--format", "csv").stdout.splitlines()[1]
        == "0001,'=1+1,-1.5,nan"
    )
    assert project.run_cli("sql", query).stdout.splitlines()[2].startswith("0001")
    assert "read-only" in project.run_cli("sql", "DROP TABLE patients", status=2).stderr
    assert "patients" in project.run_cli("sql", "FROM patient", status=2).stderr


def test_cli_and_query_modules_import_no_heavy_library():
    script = "import sys, molpath_platform.cli.app, molpath_platform.cli.query; print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "dagster", "polars"} & set(module_names.split())


def test_check_reports_all_problems_without_processing_slides(project, capsys):
    del project.tables["train"]["0000"]
    (project.root / "train" / "0001.h5").unlink()
    project.add_study("typo", target="kinds").add_study("rare", target="note")
    project.config["survival"] = {
        "os": {"cohort": "train", "time": "month", "event": "died", "by": "kind"}
    }
    assert invoke_cli("check", "--project", project.save().root) == 2
    output = capsys.readouterr().out
    for expected_text in (
        "no row in the patient tables: 0000",
        "1 patient of clinical (0001). No slide or feature file",
        "a 14, b 14",
        "3 problem(s)",
        "Did you mean 'kind'",
        "Did you mean 'months'",
        "Too few patients",
    ):
        assert expected_text in output
    assert not (project.root / "warehouse.duckdb").exists()
    assert not list(project.root.glob(".molpath/models/*"))


def test_demo_rejects_non_empty_directory(tmp_path):
    (tmp_path / "thesis.txt").touch()
    assert (
        subprocess.run([MOLPATH_EXECUTABLE, "demo", tmp_path], capture_output=True).returncode == 2
    )
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("query", "expected_tables"),
    [
        ("WITH a AS (FROM b), c AS (FROM a) FROM c JOIN D USING (x)", {"b", "d"}),
        ("WITH slides AS (FROM slides) FROM slides", {"slides"}),
        ("FROM (WITH a AS (FROM b) FROM a) UNION ALL FROM a", {"a", "b"}),
        ("WITH RECURSIVE r AS (FROM a UNION ALL FROM r) FROM r; -- FROM z", {"a"}),
    ],
)
def test_lineage_lists_referenced_tables(query, expected_tables):
    assert extract_table_names(query) == expected_tables


def test_user_sql_models_and_data_tests(project):
    def write_sql_file(name, query):
        (project.root / "dbt_like_sql" / name).parent.mkdir(parents=True, exist_ok=True)
        (project.root / "dbt_like_sql" / name).write_text(query)

    write_sql_file("staging/old.sql", "-- The elderly.\nFROM patients WHERE age > 70; -- done")
    write_sql_file(
        "marts/old_calls.sql",
        "SELECT count(*) AS n FROM {{ ref('old') }} JOIN stg_calls USING (cohort, patient_id)",
    )
    project.run_successfully()
    assert project.query_scalar("FROM old_calls") == project.query_scalar(
        "SELECT count(*) FROM patients WHERE age > 70"
    )
    assert (
        project.query_scalar("SELECT comment FROM duckdb_tables() WHERE table_name = 'old'")
        == "The elderly."
    )
    write_sql_file("staging/old.sql", "FROM patients WHERE age > 50")
    assert project.run_successfully().materialized == ["sql/old", "sql/old_calls", "warehouse"]

    write_sql_file("tests/none_old.sql", "FROM old")
    write_sql_file("tests/no_slides.sql", "FROM slides")
    for name, query in {
        "typo": "FROM patient",
        "a": "FROM b",
        "b": "FROM a",
        "drops": "DROP TABLE slides",
        "slides": "SELECT 1",
        "unbound": "SELECT nope FROM slides",
        "outside": f"FROM read_csv('{project.root}/train.csv')",
    }.items():
        write_sql_file(f"marts/{name}.sql", query)
    errors = project.run().errors
    assert errors.keys() == {
        f"sql/{name}"
        for name in ("typo", "a", "b", "drops", "slides", "unbound", "outside", "old:none_old")
    } | {"warehouse:no_slides"}
    assert "Did you mean 'patients'" in errors["sql/typo"]
    assert project.query_scalar("SELECT count(*) FROM slides") == 38
