"""The selection of a study's slides, and their assignment to splits."""

import re
import shutil

import numpy as np
import pytest

from molpath_platform_tests.helpers.project_builder import ProjectBuilder

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


def test_site_folds_held_out_sets_and_pooled_cohorts(project):
    project.add_cohort("second", 12, first_seed=200)
    project.add_study("by_site", split="site")
    project.add_study("fixed", held_out="site = 'H0'")
    project.add_study("pooled", train=["train", "second"], baseline=["age", "kind"])
    project.run_successfully()
    folds_per_site = project.query_rows(
        "SELECT count(DISTINCT fold) FROM patient_predictions "
        "JOIN patients USING (cohort, patient_id) WHERE study = 'by_site' GROUP BY site"
    )
    assert folds_per_site == [(1,)] * 5
    split_sizes = project.query_rows(
        "SELECT split, count(*) FROM patient_predictions WHERE study = 'fixed' GROUP BY 1"
    )
    assert split_sizes == [("test", 6)]
    stratum_sizes = project.query_rows(
        "SELECT count(*) FROM patient_predictions WHERE cohort = 'second' GROUP BY fold, label"
    )
    assert stratum_sizes == [(2,)] * 6
    assert project.get_metric("pooled", cohort=None) > 0.9
    baseline_query = (
        "SELECT value FROM baselines WHERE study = 'pooled' AND cohort IS NULL AND fold IS NULL "
        "AND metric = 'auc' AND class IS NULL AND baseline = ?"
    )
    assert project.query_scalar(baseline_query, "clinical") == 1
    assert project.query_scalar(baseline_query, "site") < 0.7
    comparison_query = (
        "SELECT paired, n_a FROM comparisons WHERE study_a = ? AND cohort_a = ? "
        "AND study_b = 'kind' AND cohort_b = 'train' AND class = 'b' AND p > 0"
    )
    assert project.query_rows(comparison_query, "fixed", "train") == [(True, 6)] * 2
    assert project.query_rows(comparison_query, "kind", "new") == [(False, 8)] * 2


def test_training_patient_or_slide_is_excluded_from_external_metrics(project):
    project.add_patient("new", "0004", 400)
    shutil.copy(project.root / "train" / "0005.h5", project.root / "new" / "renamed.h5")
    project.tables["new"]["renamed"] = project.tables["train"]["0005"] | {"patient_id": "renamed"}
    project.run_successfully()
    split_query = "SELECT split, fold FROM patient_predictions WHERE cohort = ? AND patient_id = ?"
    assert project.query_rows(split_query, "new", "0004") == project.query_rows(
        split_query, "train", "0004"
    )
    assert project.query_rows(split_query, "new", "renamed") == project.query_rows(
        split_query, "train", "0005"
    )
    external_patient_count = project.query_scalar(
        "SELECT DISTINCT n FROM metrics WHERE split = 'applied' AND level = 'patient'"
    )
    assert external_patient_count == 8
    project.config["cohorts"]["new"]["patient_prefix"] = "N"
    project.run_successfully()
    assert project.query_rows(split_query, "new", "N0004") == [("applied", None)]


def test_tcga_study_uses_primary_ffpe_slides_and_reports_exclusions(tmp_path):
    project = ProjectBuilder(tmp_path).add_cohort("train", 1).add_study("kind")
    rng = np.random.default_rng(0)
    (tmp_path / "train" / "0000.h5").unlink()
    project.tables["train"] = {
        index: {"patient_id": f"TCGA-A{index % 3}-{index:04}", "kind": "ab"[index % 2]}
        for index in range(12)
    }
    for row in project.tables["train"].values():
        for suffix in ("01Z-00-DX1", "01A-01-TS1", "11A-01-TS1"):
            project.write_features(
                "train", f"{row['patient_id']}-{suffix}", rng.normal(size=(3, 4))
            )
    project.add_study("frozen", where="preparation = 'frozen'")
    project.add_study("all", slides="all")
    project.run_successfully()
    study_suffixes = project.query_rows(
        "SELECT study, list(DISTINCT slide_id[14:] ORDER BY slide_id[14:]) FROM slide_predictions "
        "GROUP BY 1 ORDER BY 1"
    )
    assert study_suffixes == [
        ("all", ["01A-01-TS1", "01Z-00-DX1", "11A-01-TS1"]),
        ("frozen", ["01A-01-TS1"]),
        ("kind", ["01Z-00-DX1"]),
    ]
    assert "Dropped: tissue is normal" in (tmp_path / "reports" / "kind.html").read_text()
    assert project.query_scalar("SELECT count(DISTINCT site) FROM patients") == 3


@pytest.mark.parametrize(
    ("settings", "expected_status", "expected_pattern"),
    [
        ({"classes": ["a", "b", "c"]}, 1, "Too few patients in a class.*c has 0"),
        (
            {"classes": ["LumA", "Basal"]},
            1,
            r"match none of the values of kind in cohort train \(a, b\)",
        ),
        ({"where": "age > 1000"}, 1, "no patient"),
        ({"split": "site", "folds": 6}, 1, "6 folds need as many sites"),
        ({"baseline": "agee"}, 2, "Did you mean 'age'"),
    ],
)
def test_infeasible_study_fails_with_its_cause(
    project, settings, expected_status, expected_pattern
):
    project.config["studies"]["kind"] |= settings
    summary = project.run()
    assert summary.exit_status == expected_status
    assert re.search(expected_pattern, summary.errors["studies/kind/model"])
