"""Risk models and survival analyses, read from the warehouse."""

import numpy as np
import pytest
from scipy.stats import false_discovery_control

from molpath_platform import open_project
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

RESULT_COLUMNS = {"cox_terms": "hazard_ratio", "logrank_tests": "p", "time_auc": "auc"}


def test_risk_model_and_survival_analyses_fill_their_tables(tmp_path):
    project = ProjectBuilder(tmp_path).add_cohort("train", 90)
    project.add_study("risk", target={"time": "months", "event": "died"})
    project.config["cohorts"]["train"]["time_unit"] = "months"
    project.config["cohorts"]["table"] = {"clinical": "train.csv", "where": "age >= 40"}
    outcome = {"cohort": "train", "time": "months", "event": "died"}
    risk_settings = {
        "by": "risk",
        "adjust": ["age"],
        "stepwise": True,
        "horizons_years": [2, 100],
        "cut": "optimal",
    }
    kind_settings = {"cohort": "table", "by": "kind", "reference": {"kind": "B"}, "adjust": "site"}
    project.config["survival"] = {
        "by_risk": outcome | risk_settings,
        "by_kind": outcome | kind_settings,
        "no_events": outcome | {"by": "kind", "where": "died = 0"},
    }
    project.run_successfully()

    rows = project.query_rows(
        "SELECT fold, months, risk, died FROM patient_predictions "
        "JOIN patients USING (cohort, patient_id)"
    )
    fold, time, risk, died = np.array(rows, float).T[:, :, None]
    outlives = (time < time.T) | ((time == time.T) & (died.T == 0))
    expected_c_index = (risk > risk.T)[(fold == fold.T) & (died == 1) & outlives].mean()
    assert project.get_metric("risk", "c_index") == pytest.approx(expected_c_index, abs=1e-6)

    hazard_ratio = project.query_scalar(
        "SELECT hazard_ratio FROM cox_terms "
        "WHERE analysis = 'by_kind' AND model = 'adjusted' AND term = 'kind=a'"
    )
    assert hazard_ratio < 0.5
    expected_count = project.query_scalar(
        "SELECT count(*) FROM patients WHERE cohort = 'train' AND age >= 40"
    )
    actual_count = project.query_scalar(
        "SELECT sum(n) FROM survival_groups WHERE analysis = 'by_kind'"
    )
    assert actual_count == expected_count

    group_names = project.query_rows(
        "SELECT group_name FROM survival_groups WHERE analysis = 'by_risk'"
    )
    assert group_names == [("high",), ("low",)]
    assert (
        project.query_scalar("SELECT p FROM cox_terms WHERE model = 'stepwise' AND term = 'risk'")
        < 0.01
    )
    assert (
        project.query_scalar("SELECT auc FROM time_auc WHERE model = 'gain' AND horizon_years = 2")
        > 0.1
    )

    inflation_query = "SELECT DISTINCT variance_inflation FROM {} WHERE analysis = 'by_risk'"
    assert project.query_scalar(inflation_query.format("logrank_tests")) == pytest.approx(2)
    inflations = project.query_rows(
        "SELECT covariate, max(variance_inflation) FROM cox_terms WHERE model = 'adjusted' "
        "AND analysis = 'by_risk' GROUP BY ALL"
    )
    assert dict(inflations) == pytest.approx({"risk": 2, "age": 1})
    ((ci_low, p),) = project.query_rows(
        "SELECT ci_low, p FROM time_auc WHERE model = 'gain' AND horizon_years = 2"
    )
    assert ci_low > 0 and p < 0.01

    for table, column in RESULT_COLUMNS.items():
        has_reason_query = f"SELECT DISTINCT reason IS NOT NULL FROM {table} WHERE {column} IS NULL"
        assert project.query_rows(has_reason_query) == [(True,)]


def query_messages(project, asset):
    return project.query_scalar("SELECT message FROM asset_status WHERE asset = ?", asset)


def test_sites_exclusions_and_subgroups(tmp_path):
    project = ProjectBuilder(tmp_path)
    rng = np.random.default_rng(0)
    rows = project.tables["c"] = {}
    for index in range(300):
        site = index % 30
        rows[index] = {
            "patient_id": f"P{index}",
            "site": f"H{site}",
            "score": site / 10 + rng.normal(0, 0.7),
            "months": rng.exponential(100 * np.exp(-site / 10)),
            "died": int(rng.random() < 0.6),
            "stage": rng.choice(["STAGE X", "Stage IA", "Stage IB", "Stage IIIA"]).item(),
            "menopause": ["pre", "post", "Not applicable", "pre", "post", None][index // 50],
            "arm": "xyz"[index // 100],
        }
    project.config["cohorts"]["c"] = {"clinical": "c.csv", "group_stages": "stage"}
    grouping = {"cohort": "c", "by": "score"}
    outcome = grouping | {"time": "months", "event": "died"}
    project.config["survival"] = {
        "os": outcome | {"adjust": ["stage", "menopause"], "within": "arm"},
        "stratified": outcome | {"strata": ["site"]},
    }
    project.config["associations"] = {
        "clinical": grouping | {"columns": ["menopause", "months"], "within": "arm"}
    }
    project.run_successfully()

    messages = query_messages(project, "survival/os")
    assert "Site explains this result" in messages
    cox_query = "SELECT hazard_ratio, p FROM cox_terms WHERE analysis = ? AND model = ?"
    assert project.query_rows(cox_query, "stratified", "univariate") == project.query_rows(
        cox_query, "os", "site_stratified"
    )
    assert project.query_rows(
        "SELECT DISTINCT term, reference FROM cox_terms WHERE covariate = 'stage'"
    ) == [("stage=III", "I")]

    unstaged_count = sum(row["stage"] == "STAGE X" for row in rows.values())
    assert project.query_rows(
        "SELECT section, column_name, spelling, count(*) FROM analysis_exclusions "
        "GROUP BY ALL ORDER BY ALL"
    ) == [
        ("associations", "menopause", "Not applicable", 50),
        ("associations", "menopause", None, 50),
        ("survival", "menopause", "Not applicable", 50),
        ("survival", "menopause", None, 50),
        ("survival", "stage", "STAGE X", unstaged_count),
    ]
    for asset in ("survival/os", "associations/clinical"):
        assert "no menopause: 50 'Not applicable', 50 blank" in query_messages(project, asset)

    for family, test_count in (
        ("logrank_tests WHERE", 3),
        ("cox_terms WHERE model = 'adjusted' AND covariate = 'score' AND", 3),
        ("group_tests WHERE", 4),
    ):
        query = f"SELECT p, q FROM {family} analysis LIKE '%]' AND p IS NOT NULL"
        p_values, q_values = np.array(project.query_rows(query)).T
        assert len(p_values) == test_count
        assert q_values == pytest.approx(false_discovery_control(p_values))


def test_patients_who_trained_an_imported_model_are_left_out(tmp_path):
    source = ProjectBuilder(tmp_path / "source").add_cohort("train", 30)
    source.add_study("risk", target={"time": "months", "event": "died"}).run_successfully()
    project = ProjectBuilder(tmp_path / "project").add_cohort("c", 50)
    open_project(source.root).load_model("risk").export(project.root / "model")
    project.config["studies"] = {"risk": {"model": "model", "apply": "c"}}
    outcome = {"cohort": "c", "time": "months", "event": "died"}
    only_seen = {"by": "risk", "where": "patient_id < '0030'"}
    project.config["survival"] = {
        "by": outcome | {"by": "risk"},
        "adjusted": outcome | {"by": "kind", "adjust": "risk"},
        "seen": outcome | only_seen,
    }
    project.config["associations"] = {
        "groups": {"cohort": "c", "by": "risk", "columns": "months"},
        "none": {"cohort": "c", "columns": "months"} | only_seen,
    }
    project.run_successfully()

    assert project.query_rows(
        "SELECT analysis, n, variance_inflation FROM cox_terms "
        "WHERE term = 'risk' AND model = 'univariate' ORDER BY ALL"
    ) == [("adjusted", 20, 1), ("by", 20, 1)]
    assert project.query_rows("SELECT analysis, n_a + n_b FROM group_tests") == [("groups", 20)]
    seen_counts = project.query_rows(
        "SELECT analysis, count(*) FROM analysis_exclusions WHERE cause = 'seen' GROUP BY ALL"
    )
    assert dict(seen_counts) == dict.fromkeys(("by", "adjusted", "seen", "groups", "none"), 30)
    assert "trained on" in project.query_scalar(
        "SELECT reason FROM logrank_tests WHERE analysis = 'seen'"
    )
    assert "30 seen by the model in training" in (project.root / "reports/risk.html").read_text()
