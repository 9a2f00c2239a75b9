"""Projects whose studies set `covariates` and `subgroups`."""

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from molpath_platform import open_project
from molpath_platform.integrity import read_rebuildable_json, write_checked_json
from molpath_platform.methods.registry import METHODS
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

GAIN_QUERY = "SELECT * EXCLUDE (study) FROM added_value WHERE study = ? ORDER BY ALL"
PLUGIN_SOURCE = """
from molpath_platform.methods.base import FitResult
from molpath_platform.methods.linear_probe import LinearProbe


class WithoutHeldOut(LinearProbe):
    def fit(self, training, options):
        return FitResult(super().fit(training, options).arrays)
"""

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


@pytest.fixture
def project(tmp_path):
    """A project with 60 patients in `train` and 30 in `new`, whose covariates are noise."""
    project = ProjectBuilder(tmp_path / "project")
    project.add_cohort("train", 60).add_cohort("new", 30, first_seed=100)
    for rows in project.tables.values():
        for index, row in enumerate(rows.values()):
            row["stage"] = ("Stage I", "Stage IIA", "Stage IIIB", "Stage X", None)[index // 2 % 5]
            row["size"] = 10 * (row["kind"] == "b") + index % 7
    return project.add_study("kind", apply=["new"])


def read_frame(project, query):
    return open_project(project.root).query(query)


def list_fit_results(project):
    return sorted(project.root.glob(".molpath/cache/fits/*/*.json"))


def test_adding_the_keys_trains_nothing_and_fills_every_table(project):
    project.run_successfully()
    image_rows = project.query_rows("FROM patient_predictions ORDER BY ALL")
    study = project.config["studies"]["kind"]
    study |= {"covariates": ["age", "stage"], "subgroups": ["other", {"age": [50, 65]}, "stage"]}
    summary = project.run_successfully()

    assert not summary.models_trained
    assert {"studies/kind/predictions[train]", "studies/kind/metrics"}.isdisjoint(
        summary.materialized
    )
    query = "FROM patient_predictions WHERE variant IS NULL ORDER BY ALL"
    assert project.query_rows(query) == image_rows
    folds = read_frame(
        project,
        "SELECT count(*) AS n, count(DISTINCT (split, fold)) AS roles "
        "FROM patient_predictions GROUP BY patient_id",
    )
    assert folds.unique().rows() == [(3, 1)]

    gains = read_frame(project, "FROM added_value ORDER BY cohort")
    assert gains.select("cohort", "split", "metric", "n", "is_cross_fitted").rows() == [
        ("new", "applied", "auc", 30, False),
        ("train", "cv", "auc", 60, False),
    ]
    assert (gains["ci_low"] > 0.1).all() and (gains["p"] < 0.01).all()
    scores = read_frame(
        project,
        "FROM patient_scores JOIN patient_predictions USING (variant, cohort, patient_id) "
        "WHERE cohort = 'new' AND class = 'b'",
    )
    for variant in ("clinical", "combined"):
        rows = scores.filter(variant=variant)
        assert gains[variant][0] == pytest.approx(
            roc_auc_score(rows["label"] == "b", rows["score"])
        )
        assert gains[variant].to_list() == pytest.approx(
            read_frame(
                project,
                f"FROM metrics WHERE variant = '{variant}' AND metric = 'auc' "
                "AND fold IS NULL AND class IS NULL ORDER BY cohort",
            )["value"].to_list()
        )
    assert (
        project.query_rows("SELECT clinical_auc, combined_auc FROM leaderboard ORDER BY cohort")
        == gains.select("clinical", "combined").rows()
    )

    ages = [row["age"] for row in project.tables["train"].values()]
    assert project.query_rows(
        "SELECT level, n FROM subgroup_metrics "
        "WHERE cohort = 'train' AND subgroup = 'age' AND metric = 'auc' ORDER BY level_index"
    ) == [
        ("<50", sum(age < 50 for age in ages)),
        ("50 to <65", sum(50 <= age < 65 for age in ages)),
        (">=65", sum(age >= 65 for age in ages)),
    ]
    report = (project.root / "reports" / "kind.html").read_text()
    for text in ("The slides add to age, stage", "Tests of heterogeneity", "(missing)", "Cochran"):
        assert text in report


def test_check_names_each_unusable_column(project):
    for row in project.tables["new"].values():
        row |= {"age": 365 * row["age"], "other": row["other"] + "z"}
        del row["stage"]
    for index, row in enumerate(project.tables["train"].values()):
        row |= {"copy": row["kind"].upper(), "comment": f"seen on day {index}"}
        row["demographic.group"] = row["kind"]
    project.config["studies"]["kind"]["covariates"] = ["age", "other", "stage", "copy"]
    failing_settings = {
        "covariates: No column 'agee' in cohort train": {"covariates": "agee"},
        "covariates: comment has 60 different values": {"covariates": "comment"},
        "covariates: note is empty for the study's patients": {"covariates": "note"},
        "covariates: group is the target's column": {
            "covariates": "group",
            "target": "demographic.group",
        },
        "subgroups: patient_id identifies the patient": {"subgroups": "patient_id"},
        "stage must be numeric, but patient 0000 has": {"subgroups": {"stage": 2}},
    }
    for index, settings in enumerate(failing_settings.values()):
        project.add_study(f"failing{index}", **settings)

    result = open_project(project.save().root).check()

    assert len(result.problems) == len(failing_settings)
    for index, expected in enumerate(failing_settings):
        (problem,) = (text for text in result.problems if f"studies.failing{index}." in text)
        assert expected in problem
    notes = "\n".join(result.notes["Project"])
    for expected in (
        "Check that the units are the same",
        "mostly has values that no training patient has (xz, yz)",
        "No column 'stage' in cohort new",
        "copy determines kind in cohort train",
    ):
        assert expected in notes


@pytest.mark.slow
def test_every_kind_of_target_and_split(project):
    project.add_cohort("second", 24, first_seed=200)
    for cohort, rows in project.tables.items():
        for index, row in enumerate(rows.values()):
            row["three"] = "b" if row["kind"] == "b" else "ac"[index // 2 % 2]
            row["third"] = "uv"[index // 3 % 2]
            if cohort == "second":
                row |= {"stage": "I", "size": 10 * (row["kind"] == "b")}
    for row in project.tables["new"].values():
        del row["stage"]
    (project.root / "plugin.py").write_text(PLUGIN_SOURCE)
    keys = {"covariates": ["age", "stage"], "subgroups": ["site", "age"]}
    project.config["studies"]["kind"] |= keys
    project.add_study("repeated", target="three", repeats=2, **keys)
    project.add_study("sites", target={"time": "months", "event": "died"}, split="site", **keys)
    project.add_study("number", target={"numeric": "size"}, held_out="site IN ('H0', 'H1')", **keys)
    project.add_study("pooled", train=["train", "second"], **keys)
    project.add_study("several", target=["kind", "other", "third", "three"], covariates="other")
    project.add_study("plugin", method="plugin:WithoutHeldOut", **keys)
    try:
        project.run_successfully()
    finally:
        del METHODS["plugin:WithoutHeldOut"]

    gains = read_frame(project, "FROM added_value")
    assert gains.drop_nulls("reason").select("study", "target", "cohort", "reason").rows() == [
        ("kind", "kind", "new", "The cohort has no usable values of stage."),
        ("several", "other", "train", "The target is one of the covariates."),
    ]
    gains = gains.filter(pl.col("reason").is_null())
    assert dict(gains.select("study", "metric").rows()) == {
        "sites": "c_index",
        "number": "r2",
    } | dict.fromkeys(("kind", "repeated", "pooled", "several", "plugin"), "auc")
    assert ((gains["p"] < 0.05) == ((gains["ci_low"] > 0) | (gains["ci_high"] < 0))).all()
    has_signal = pl.col("target").is_in(["kind", "size", "three"])
    assert (gains.filter(has_signal)["difference"] > 0.1).all()
    assert gains.filter(study="pooled")["n"].to_list() == [60, 24, 84]
    assert gains.filter(study="number").select("split", "n").rows() == [("test", 24)]
    assert (
        project.query_scalar(
            "SELECT count(*) FROM repeat_predictions "
            "WHERE study = 'repeated' AND variant = 'combined'"
        )
        == 2 * 60
    )
    assert "for 2 of 3 targets" in (project.root / "reports" / "several.html").read_text()
    assert project.query_scalar("SELECT count(DISTINCT study) FROM subgroup_metrics") == 6


@pytest.mark.slow
def test_labels_of_a_fold_do_not_reach_its_predictions(project):
    for index, row in enumerate(project.tables["train"].values()):
        row["fold"] = index // 2 % 3
    project.config["studies"]["kind"] |= {"folds": "fold", "covariates": ["age", "stage"]}
    query = "FROM patient_scores WHERE class = 'b' AND cohort = 'train'"
    project.run_successfully()
    expected = read_frame(project, query)
    changed_ids = [key for key, row in project.tables["train"].items() if row["fold"] == 0]
    for patient_id in changed_ids:
        row = project.tables["train"][patient_id]
        row["kind"] = "ab"[row["kind"] == "a"]
    project.run_successfully()

    rows = expected.join(read_frame(project, query), on=("variant", "patient_id"), nulls_equal=True)
    is_in_fold = pl.col("patient_id").is_in(changed_ids)
    is_equal = pl.col("score") == pl.col("score_right")
    assert len(rows.filter(is_in_fold, is_equal)) == 3 * len(changed_ids)
    assert rows.filter(~is_in_fold, is_equal).is_empty()


@pytest.mark.slow
def test_pinned_imported_and_forgotten(project, tmp_path):
    study = project.config["studies"]["kind"]
    project.run_successfully()
    version = project.query_scalar("SELECT model_version FROM models")
    open_project(project.root).load_model("kind").export(tmp_path / "exported")
    assert not list((tmp_path / "exported").rglob("inner_scores*"))

    # An earlier release cached no inner scores.
    (scores_path,) = project.root.glob(".molpath/models/kind/*/inner_scores.parquet")
    scores_path.unlink()
    assert list_fit_results(project)
    for path in list_fit_results(project):
        result = read_rebuildable_json(path)
        del result["has_held_out"]
        write_checked_json(path, result | {"files": [".safetensors"]})
    assert not project.run_successfully().models_trained
    study["covariates"] = ["age", "stage"]
    assert project.run_successfully().models_trained
    assert project.query_scalar("SELECT model_version FROM models") == version
    expected = project.query_rows(GAIN_QUERY, "kind")

    study["model"] = version
    imported = {"model": str(tmp_path / "exported"), "apply": ["new"], "covariates": ["age"]}
    project.config["studies"] |= {
        "imported": imported,
        "recalibrated": imported | {"calibrate_on": "new"},
    }
    project.run_successfully()
    assert project.query_rows(GAIN_QUERY, "kind") == expected
    (gain,) = read_frame(project, "FROM added_value WHERE study = 'imported'").to_dicts()
    assert gain["is_cross_fitted"] and gain["split"] == "applied" and gain["p"] < 0.01
    assert project.query_scalar(
        "SELECT difference FROM added_value WHERE study = 'recalibrated'"
    ) == pytest.approx(gain["difference"])

    del project.tables["train"]["0007"]
    (project.root / "train" / "0007.h5").unlink()
    open_project(project.save().root).forget("0007", confirm=True)
    for path in project.root.glob(".molpath/**/*.parquet"):
        frame = pl.read_parquet(path)
        assert "patient_id" not in frame.columns or "0007" not in frame["patient_id"]
    query = "SELECT n FROM added_value WHERE cohort = 'train' AND p < 0.01"
    assert project.query_scalar(query) == 59
