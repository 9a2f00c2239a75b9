"""The report's statements on chance, site and baselines."""

import polars as pl
import pytest

from molpath_platform.reports.findings import assess_result
from molpath_platform.warehouse.tables import TABLES

STRONG = {"metric": "auc", "value": 0.85, "ci_low": 0.78, "ci_high": 0.9, "p": 1e-6, "q": 1e-6}


def assess_rows(rows, baseline_rows=(), has_several_sites=False):
    metrics, baselines = (
        pl.DataFrame([row | {"level": "patient"} for row in table_rows], TABLES[name].schema)
        for name, table_rows in (("metrics", rows), ("baselines", baseline_rows))
    )
    return {
        finding.topic: finding
        for finding in assess_result(metrics, baselines, has_several_sites, ["age", "stage"])
    }


@pytest.mark.parametrize(
    ("value", "high", "p", "expected_status", "expected_text"),
    [
        (0.52, 0.65, 0.8, "fail", "Site explains this result"),
        (0.6, 0.9, 0.5, "warning", "Site may explain this result"),
        (0.7, 0.8, 0.01, "warning", "Site explains part of this result"),
        (0.8, 0.95, 0.1, "info", "Too few patients share a site"),
        (0.84, 0.9, 1e-5, "pass", "The result holds"),
    ],
)
def test_site_verdict_depends_on_the_within_site_interval(
    value, high, p, expected_status, expected_text
):
    within_site = {"metric": "auc_within_site", "value": value, "ci_low": 0.3, "ci_high": high}
    finding = assess_rows([STRONG, within_site | {"p": p}], has_several_sites=True)["Site"]
    assert finding.status == expected_status
    assert finding.text.startswith(expected_text)


def test_untestable_site_does_not_pass():
    assert assess_rows([STRONG], has_several_sites=True)["Site"].text.startswith("Site may explain")
    assert assess_rows([STRONG])["Site"].status == "info"


@pytest.mark.parametrize(
    ("changes", "expected_status", "expected_text"),
    [
        ({}, "pass", "above chance, which is 0.5 (p < 0.0001)"),
        ({"metric": "pearson_r", "value": 0.3}, "pass", "above chance, which is 0 "),
        ({"p": 0.2}, "fail", "not distinguishable from chance (p = 0.20)"),
        ({"p": 0.02, "q": 0.3}, "warning", "number of targets (q = 0.30)"),
        ({"p": 0.0498, "q": 0.0498}, "pass", "p = 0.0498"),
        ({"value": 0.2}, "fail", "below chance"),
        ({"p": None}, "warning", "Too few patients"),
    ],
)
def test_chance_verdict(changes, expected_status, expected_text):
    finding = assess_rows([STRONG | changes])["Chance"]
    assert finding.status == expected_status
    assert expected_text in finding.text


@pytest.mark.parametrize(
    ("changes", "expected_status", "expected_text"),
    [
        ({"value": 0.83}, "warning", "which the model does not clearly beat."),
        ({"value": 0.88}, "warning", "which the model does not beat."),
        ({"value": 0.83, "p": 0.4}, "info", "not clearly above"),
        ({"value": 0.6}, "pass", "above every baseline"),
    ],
)
def test_baseline_verdict_names_the_clinical_columns(changes, expected_status, expected_text):
    finding = assess_rows([STRONG], [STRONG | {"baseline": "clinical"} | changes])["Baselines"]
    assert finding.status == expected_status
    assert expected_text in finding.text
    assert "(age, stage)" in finding.text


def test_result_at_chance_passes_nothing():
    weak = STRONG | {"value": 0.44, "ci_low": 0.3, "ci_high": 0.6, "p": 0.4}
    baseline = weak | {"baseline": "site", "value": 0.5, "p": 1.0}
    findings = assess_rows([weak], [baseline], has_several_sites=True)
    assert "pass" not in {finding.status for finding in findings.values()}
