"""If `molpath check` finds no problem, `molpath run` does not fail on the inputs."""

import random

import numpy as np
import pytest
from PIL import Image

from molpath_platform.api.check import check_project
from molpath_platform.errors import MolPathError
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")

COLUMNS = ("kind", "other", "age", "months", "died", "site", "note")
CELLS = ("", "NA", "0", "1", "2", "-5", "1e308", "inf", "a", "A ", "x", "1,5", "Dead", "*", "é'\"")
CONDITIONS = ("age > 60", "age > 88", "age", "kind = 'a'", "site = 'H1'", "false", "died", "x > 1")
NAMES = ("status", "label", "time", "patient", "cohort", "slide_id", "^a.*$", "a b", "AGE", "kind")
SQL = (
    ("marts/m", "SELECT age::INTEGER + 1 AS age, kind FROM patients"),
    ("marts/m", "SELECT note, predicted FROM patients JOIN patient_predictions USING (patient_id)"),
    ("marts/m", "SELECT weight FROM patients"),
    ("tests/t", "FROM patients WHERE age IS NULL"),
    ("tests/t", "FROM patient_predictions WHERE weight > 1;"),
    ("tests/t", "FROM patients ANTI JOIN embeddings ON slide_id = patient_id WHERE false"),
)


def edit_cells(project, rng):
    rows = list(project.tables[rng.choice("ab")].values())
    column = rng.choice(COLUMNS)
    cell = rng.choice(CELLS)
    for row in rng.sample(rows, rng.choice([1, 3, len(rows) - 1, len(rows)])):
        row[column] = cell


def rename_column(project, rng):
    cohort = project.config["cohorts"][rng.choice("ab")]
    cohort.setdefault("rename", {})[rng.choice(COLUMNS)] = rng.choice(NAMES)


def set_condition(project, rng):
    sections = [*project.config["cohorts"].values(), project.config["studies"]["s"]]
    rng.choice(sections)["where"] = rng.choice(CONDITIONS)


def edit_study(project, rng):
    values_by_key = {
        "target": [*COLUMNS, {"numeric": "age"}, {"time": "months", "event": "died"}],
        "baseline": COLUMNS,
        "split": ["site"],
        "folds": [2, 30, "site", "kind"],
        "classes": [["a", "b", "c"], ["a", "x"]],
        "train": [["a", "b"], ["b"]],
    }
    key = rng.choice(list(values_by_key))
    project.config["studies"]["s"][key] = rng.choice(values_by_key[key])


def add_analysis(project, rng):
    analysis = {"cohort": rng.choice("ab"), "by": rng.choice(["s", *COLUMNS])}
    analysis[rng.choice(["within", "where"])] = rng.choice([*COLUMNS, *CONDITIONS[:2]])
    if rng.random() < 0.5:
        project.config["associations"] = {"x": analysis | {"columns": rng.choice(COLUMNS)}}
    else:
        outcome = {"time": "months", "event": "died", "adjust": rng.choice(COLUMNS)}
        project.config["survival"] = {"os": analysis | outcome}


def damage_features(project, rng):
    cohort = rng.choice("ab")
    patient_ids = list(project.tables[cohort])
    values = rng.choice([np.zeros((3, 8)), np.ones((3, 5)), np.full((3, 8), np.nan), None])
    for patient_id in rng.sample(patient_ids, rng.choice([1, 4, len(patient_ids)])):
        if values is None:
            (project.root / cohort / f"{patient_id}.h5").write_text(patient_id)
        else:
            project.write_features(cohort, patient_id, values + rng.random())


def add_sql_file(project, rng):
    name, query = rng.choice(SQL)
    path = project.root / "dbt_like_sql" / f"{name}.sql"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(query)


EDITS = (edit_cells, edit_cells, rename_column, set_condition, edit_study, edit_study)
EDITS += (add_analysis, add_analysis, damage_features, add_sql_file)


def read_records(project):
    return {path: path.read_bytes() for path in project.root.glob(".molpath/records/*")}


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))]
)
def test_run_succeeds_after_a_check_without_problems(published_project, seed):
    rng = random.Random(seed)
    for edit in rng.choices(EDITS, k=2):
        edit(published_project, rng)
    records = read_records(published_project)
    try:
        problems = check_project(published_project.save().root).problems
    except MolPathError as error:
        problems = {str(error): error.exit_status}
    assert read_records(published_project) == records
    assert not any("molpath ui" in message for message in problems), "an unexpected exception"
    if not problems:
        published_project.run_successfully()


def test_check_reads_references_weights_tiles_and_sql(tmp_path):
    project = ProjectBuilder(tmp_path, tiles={"stain_reference": "reference.png"})
    project.add_cohort("main", 1, "slides")
    project.config["cohorts"]["examples"] = {"labelled_tiles": "tiles", "mpp": 0.5}
    project.config["gates"] = {"g": {"kind": "tissue", "train": "examples", "size_px": 32}}
    project.config["nuclei"] = {"cohorts": "main", "weights": "weights.safetensors"}
    files = {
        "reference.png": "text",
        "weights.safetensors": "text",
        "dbt_like_sql/tests/adults.sql": "FROM patients WHERE age > 17",
        "dbt_like_sql/tests/scored.sql": "FROM patients ANTI JOIN slide_quality USING (cohort)",
        "dbt_like_sql/tests/typo.sql": "FROM slide_quality WHERE blurr > 1",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "tiles" / "tissue").mkdir(parents=True)
    Image.new("RGB", (16, 16)).save(tmp_path / "tiles" / "tissue" / "small.png")
    result = check_project(project.save().root)
    expected_texts = ["a stain reference must be", "nucleus weights", "16 px on its shorter side"]
    expected_texts += ["adults.sql returns rows", "blurr"]
    for expected_text, message in zip(expected_texts, result.problems, strict=True):
        assert expected_text in message

    (tmp_path / "dbt_like_sql" / "m.sql").write_text("SELECT kind::INTEGER FROM patients")
    assert any("m.sql: Conversion Error" in text for text in check_project(tmp_path).problems)
