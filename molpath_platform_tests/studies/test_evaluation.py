"""A study's metrics and prediction flags, read from the warehouse."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from molpath_platform.studies.baselines import raise_to_chance
from molpath_platform_tests.helpers.project_builder import ProjectBuilder


def test_metrics_match_scikit_learn(project):
    for index, row in enumerate(project.tables["train"].values()):
        if index % 5 == 0:
            row["kind"] = "c"
    project.run_successfully()
    rows = project.query_rows(
        "SELECT label, predicted, scores, fold FROM slide_predictions WHERE cohort = 'train'"
    )
    labels, predictions, scores, folds = map(np.array, zip(*rows, strict=True))

    def average_fold_aucs(average):
        compute_auc = partial(sklearn_metrics.roc_auc_score, multi_class="ovr", average=average)
        return np.mean([compute_auc(labels[folds == k], scores[folds == k]) for k in range(3)])

    expected = {
        "accuracy": sklearn_metrics.accuracy_score(labels, predictions),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(labels, predictions),
        "kappa": sklearn_metrics.cohen_kappa_score(labels, predictions),
        "precision": sklearn_metrics.precision_score(
            labels, predictions, average="macro", zero_division=0
        ),
        "f1": sklearn_metrics.f1_score(labels, predictions, average="macro"),
        # Each fold has 10 patients, with the same number of each class.
        "auc": average_fold_aucs("macro"),
        "auc_micro": average_fold_aucs("micro"),
        "brier": sklearn_metrics.brier_score_loss(labels, scores),
    }
    assert {name: project.get_metric("kind", name) for name in expected} == pytest.approx(expected)
    cells = project.query_rows(
        "SELECT n FROM confusion WHERE cohort = 'train' AND level = 'patient' "
        "ORDER BY label, predicted"
    )
    expected_counts = sklearn_metrics.confusion_matrix(labels, predictions).ravel().tolist()
    assert [count for (count,) in cells] == expected_counts
    # The cohort `new` lacks class c, so its macro AUC covers the other two.
    assert project.get_metric("kind", cohort="new") > 0.9
    levels = project.query_rows("SELECT DISTINCT level FROM metrics ORDER BY 1")
    assert levels == [("patient",), ("slide",), ("tile",)]
    threshold_metric_count = project.query_scalar(
        "SELECT count(*) FROM metrics WHERE metric IN ('sensitivity', 'specificity') "
        "AND cohort = 'train' AND fold IS NULL"
    )
    assert threshold_metric_count == 6


def test_apply_cohort_with_unknown_labels_warns_until_recoded(project):
    for row in project.tables["new"].values():
        row["kind"] = {"a": "Luminal", "b": "Basal"}[row["kind"]]
    project.run_successfully()
    assert "match none" in project.query_scalar(
        "SELECT message FROM asset_status WHERE asset = 'studies/kind/predictions[new]'"
    )
    project.config["cohorts"]["new"]["recode"] = {"kind": {"luminal": "A", "basal": "B"}}
    project.run_successfully()
    assert project.get_metric("kind", cohort="new") > 0.9


def test_out_of_distribution_slide_is_flagged(project):
    features = np.random.default_rng(0).normal(size=(6, 8)) + 5 * np.cos(np.arange(8))
    project.write_features("new", "0100", features)
    project.run_successfully()
    assert project.query_scalar(
        "SELECT unfamiliar FROM patient_predictions WHERE patient_id = '0100'"
    )
    assert project.query_scalar("SELECT avg(unfamiliar::INT) FROM slide_predictions") < 0.2


def test_site_effect_is_reported_over_repeats_and_targets(tmp_path):
    project = ProjectBuilder(tmp_path).add_cohort("train", 80)
    rng = np.random.default_rng(0)
    for index, (patient_id, row) in enumerate(project.tables["train"].items()):
        site_index = index % 4
        # The features show only the site, and 18 of a site's 20 patients have the same class.
        row |= {"site": f"H{site_index}", "kind": "ab"[(site_index + (index < 8)) % 2]}
        row["other"] = rng.choice(["x", "y"]).item()
        features = rng.normal(size=(4, 8)) + 3 * (site_index % 2)
        project.write_features("train", patient_id, features)
    project.add_study("both", target=["kind", "other"], folds=2, repeats=2)
    project.add_study("by_site", folds=2, split="site")
    project.run_successfully()
    overall = (
        "FROM metrics WHERE study = 'both' AND level = 'patient' AND fold IS NULL AND class IS NULL"
    )
    (kind, other) = project.query_rows(
        f"SELECT value, p, q, n, delong_low = ci_low {overall} AND metric = 'auc' ORDER BY target"
    )
    assert kind[2:] == (pytest.approx(2 * kind[1]), 80, True)
    assert other[1] == other[2] > 0.05
    folds = project.query_rows(
        "SELECT list(label = 'b'), list(scores[2]) FROM repeat_predictions "
        "WHERE study = 'both' AND target = 'kind' GROUP BY repeat, fold"
    )
    assert len(folds) == 4
    assert kind[0] == pytest.approx(
        np.mean([sklearn_metrics.roc_auc_score(*fold) for fold in folds])
    )
    compared_aucs = project.query_rows("SELECT auc_a FROM comparisons WHERE study_a = 'both'")
    assert compared_aucs == [(pytest.approx(kind[0]),)] * 4
    assert (
        project.query_scalar(
            f"SELECT p {overall} AND target = 'kind' AND metric = 'auc_within_site'"
        )
        > 0.05
    )
    assert project.query_rows("SELECT DISTINCT study FROM baselines") == [("both",)]
    report = (project.root / "reports" / "both.html").read_text()
    for phrase in ("explain", "The site alone reaches", "not distinguishable", "repeated 2 times"):
        assert phrase in report


def test_baseline_below_chance_is_raised_to_chance():
    row = {"metric": "auc", "value": 0.3, "ci_low": 0.2, "ci_high": 0.55, "p": 0.08}
    assert raise_to_chance(row) == row | {"value": 0.5, "ci_low": 0.5, "p": 1}
    assert raise_to_chance(row | {"metric": "brier"})["value"] == 0.3
