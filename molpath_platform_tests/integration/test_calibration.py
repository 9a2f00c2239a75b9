"""`calibrate_on` and `threshold` in whole projects, and in the models that they export."""

import json

import h5py
import numpy as np
import pytest

from molpath_platform import load_model, open_project
from molpath_platform.errors import ConfigError
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

THRESHOLD = {"class": "b", "sensitivity": 0.9}
CALLS_QUERY = """
    SELECT cohort, patient_id, predicted, round(confidence, 9), prediction_set
    FROM patient_predictions WHERE study = ? AND cohort != 'train' AND variant IS NULL ORDER BY ALL
"""


def build_hospitals(root):
    """Build a training cohort, and two hospitals whose features are offset towards class a."""
    project = ProjectBuilder(root).add_cohort("train", 30)
    project.add_cohort("local", 26, first_seed=100).add_cohort("new", 8, first_seed=200)
    for path in (*root.glob("local/*.h5"), *root.glob("new/*.h5")):
        with h5py.File(path, "r+") as file:
            file["features"][:, :2] -= 1.2
    return project.add_study("kind", apply=["new"], calibrate_on="local", threshold=THRESHOLD)


def get_sensitivity(project, study, cohort):
    return project.get_metric(study, "sensitivity", cohort, "b")


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    project = build_hospitals(tmp_path_factory.mktemp("calibrated"))
    project.run_successfully()
    open_project(project.root).load_model("kind").export(project.root / "models" / "kind")
    return project


def test_calls_of_patients_slides_and_tiles_follow_the_threshold(calibrated):
    assert get_sensitivity(calibrated, "kind", "local") >= 11 / 13
    for table_name in ("slide_predictions", "tile_predictions"):
        assert calibrated.query_scalar(
            f"""SELECT bool_and((predicted = 'b') = (scores[2] >= threshold))
            FROM {table_name} JOIN patient_scores USING (study, cohort, patient_id)
            WHERE class = 'b'"""
        )
    assert calibrated.query_scalar(
        """SELECT bool_and(p.predicted = s.predicted AND abs(p.confidence - s.confidence) < 1e-9
            AND list_contains(prediction_set, p.predicted))
        FROM patient_predictions p JOIN slide_predictions s USING (study, cohort, patient_id)"""
    )


def test_only_new_patients_get_the_fit_to_all_labels(calibrated):
    rows = calibrated.query_rows(
        """SELECT cohort, bool_and(model_score IS NOT NULL), bool_or(s.threshold = c.threshold),
            bool_and(s.threshold = c.threshold)
        FROM patient_scores s JOIN calibrations c USING (study, class)
        WHERE fold IS NULL GROUP BY ALL ORDER BY ALL"""
    )
    assert rows == [
        ("local", True, False, False),
        ("new", True, True, True),
        ("train", False, False, False),
    ]
    mean_scores = "SELECT avg(model_score), avg(score) FROM patient_scores WHERE cohort = 'local'"
    ((before, after),) = calibrated.query_rows(f"{mean_scores} AND class = 'b'")
    assert before < 0.3
    assert after == pytest.approx(0.5, abs=0.05)


def test_export_names_no_patient_and_predicts_the_same_calls(calibrated):
    directory = calibrated.root / "models" / "kind"
    assert "patient:" not in (directory / "manifest.json").read_text()
    assert "sensitivity of 0.9" in (directory / "MODEL_CARD.md").read_text()
    paths = [calibrated.root / "local", calibrated.root / "new"]
    actual = [
        (row.slide_id, row.predicted, round(row.confidence, 9), row.prediction_set)
        for row in load_model(directory).predict(paths).rows
    ]
    assert sorted(actual) == [row[1:] for row in calibrated.query_rows(CALLS_QUERY, "kind")]


@pytest.mark.slow
def test_keys_change_without_training_and_equal_a_clean_run(tmp_path):
    project = build_hospitals(tmp_path / "project")
    project.run_successfully()
    study = project.config["studies"]["kind"]
    version = project.query_scalar("SELECT model_version FROM models")
    expected_calls = project.query_rows(CALLS_QUERY, "kind")
    rows = open_project(project.root).load_model("kind").predict(project.root / "local").rows
    assert [row.predicted for row in rows] == [row[2] for row in expected_calls[:26]]

    study["threshold"] = {"class": "a", "specificity": 0.5}
    assert "not current" in open_project(project.save().root).load_model("kind").warnings[0]
    for removed_key in (None, "calibrate_on", "threshold"):
        study.pop(removed_key, None)
        assert project.run_successfully().models_trained == 0
        assert project.query_scalar("SELECT model_version FROM models") == version
        clean = project.copy_inputs(tmp_path / str(removed_key))
        clean.run_successfully()
        assert project.snapshot_tables() == clean.snapshot_tables()

    study |= {"model": version, "calibrate_on": "local", "threshold": THRESHOLD}
    project.run_successfully()
    assert project.query_rows(CALLS_QUERY, "kind") == expected_calls

    del project.tables["local"]["0107"]
    (project.root / "local" / "0107.h5").unlink()
    open_project(project.save().root).forget("0107", confirm=True)
    assert project.query_scalar("SELECT max(n) FROM calibrations") == 25

    study["threshold"] = {"class": "b", "sensitivity": 0.95}
    (message,) = project.run_successfully().step_warnings["studies/kind/calibration"]
    assert "at least 19 patients with the class b" in message
    study["threshold"] = {"class": "b", "sensitivity": 0.99}
    (message,) = project.run().errors.values()
    assert "at least 50 patients with the class b, but there are 12" in message


@pytest.mark.slow
def test_imported_model_is_calibrated_and_exported_again(calibrated, tmp_path):
    project = calibrated.copy_inputs(tmp_path / "project")
    project.config["studies"] = {"plain": {"target": "kind", "train": ["train"], "folds": 3}}
    project.run_successfully()
    open_project(project.root).load_model("plain").export(project.root / "models" / "plain")
    manifest = json.loads((project.root / "models" / "plain" / "manifest.json").read_text())
    assert manifest["format"] == 1
    assert "calibrations" not in manifest

    plain = {"model": "models/plain", "apply": ["new"]}
    project.config["studies"] = {
        "same": {"model": "models/kind", "apply": ["local", "new"]},
        "both": plain | {"calibrate_on": "local", "threshold": THRESHOLD},
        "scores": plain | {"calibrate_on": "local"},
        "calls": plain | {"apply": ["local"], "threshold": THRESHOLD},
        "moved": {"model": "models/kind", "calibrate_on": ["local", "new"]},
    }
    with pytest.raises(ConfigError, match="have not been fitted"):
        open_project(project.save().root).load_model("both")
    project.run_successfully()
    expected_calls = calibrated.query_rows(CALLS_QUERY, "kind")
    assert project.query_rows(CALLS_QUERY, "same") == expected_calls
    assert project.query_rows(CALLS_QUERY, "both") == expected_calls
    assert get_sensitivity(project, "calls", "local") >= 11 / 13
    assert project.query_rows(
        "SELECT study, stage, scale IS NOT NULL, required, n FROM calibrations "
        "WHERE fold IS NULL AND study IN ('calls', 'moved', 'scores') ORDER BY ALL"
    ) == [
        ("calls", 0, False, 0.9, 26),
        ("moved", 0, True, 0.9, 26),
        ("moved", 1, True, 0.9, 34),
        ("scores", 0, True, None, 26),
    ]

    model = open_project(project.root).load_model("moved")
    with pytest.raises(ConfigError, match="inputs are never written to"):
        model.export(project.root / "models" / "kind")
    model.export(tmp_path / "moved")
    rows = load_model(tmp_path / "moved").predict([project.root / "local", project.root / "new"])
    assert [row.confidence for row in rows.rows] == pytest.approx(
        [row[3] for row in project.query_rows(CALLS_QUERY, "moved")]
    )


@pytest.mark.slow
def test_training_patients_choose_a_threshold_and_numbers_are_recalibrated(tmp_path):
    project = build_hospitals(tmp_path)
    for index, row in enumerate(
        (*project.tables["train"].values(), *project.tables["local"].values())
    ):
        row["size"] = 10 * (row["kind"] == "b") + np.sin(index)
    project.config["studies"] = {}
    project.add_study("cv", apply=["new"], threshold=THRESHOLD, repeats=2)
    project.add_study(
        "test", held_out="site != 'H0' AND site != 'H1'", threshold=THRESHOLD | {"sensitivity": 0.8}
    )
    project.add_study("size", target={"numeric": "size"}, calibrate_on="local")
    project.add_study("unlabelled", target={"numeric": "size"}, calibrate_on="new")
    project.add_study("list", target=["kind", "other"], threshold=THRESHOLD)
    (message,) = project.run().errors.values()
    assert "in new: `calibrate_on` needs at least 20 labelled patients, but there are 0" in message
    assert get_sensitivity(project, "cv", "train") >= 0.8
    assert project.query_scalar("SELECT max(fold) FROM calibrations WHERE study = 'cv'") == 2
    assert project.query_scalar("SELECT max(n) FROM calibrations WHERE study = 'test'") == 18
    assert project.query_rows(
        "SELECT target FROM calibrations WHERE reason LIKE '%has the classes x, y%'"
    ) == [("other",)]
    ((before, after),) = project.query_rows(
        "SELECT avg(model_value - label::DOUBLE), avg(value - label::DOUBLE) "
        "FROM patient_predictions WHERE study = 'size' AND cohort = 'local'"
    )
    assert before < -3
    assert abs(after) < 0.5
