"""Plain statements of how a result stands against chance, the baselines and the site."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from molpath_platform.errors import format_list
from molpath_platform.reports.content import Finding, Status
from molpath_platform.reports.formatting import (
    METRIC_TITLES,
    SIGNIFICANCE_LEVEL,
    format_estimate,
    format_test,
)
from molpath_platform.stats.metrics import CHANCE_LEVELS
from molpath_platform.stats.strata import WITHIN_SITE_SUFFIX

type MetricRow = Mapping[str, Any]

CHANCE = "Chance"
BASELINES = "Baselines"
SITE = "Site"
IS_OVERALL = pl.col("fold").is_null() & pl.col("class").is_null() & (pl.col("level") == "patient")
"""Selects the rows of `metrics` or `baselines` for all patients, folds and classes."""


def find_main_metric(metrics: pl.DataFrame) -> MetricRow | None:
    """Return the AUC, C-index or correlation among one evaluation set's rows of `metrics`."""
    rows = metrics.filter(IS_OVERALL, pl.col("metric").is_in(list(CHANCE_LEVELS)))
    return next(rows.drop_nulls("value").iter_rows(named=True), None)


def find_within_site_metric(metrics: pl.DataFrame, main: MetricRow) -> MetricRow | None:
    """Return the row of `metrics` that has the metric of `main` within sites."""
    rows = metrics.filter(IS_OVERALL, metric=main["metric"] + WITHIN_SITE_SUFFIX)
    return next(rows.drop_nulls("value").iter_rows(named=True), None)


def list_baseline_metrics(baselines: pl.DataFrame, main: MetricRow) -> list[MetricRow]:
    """Return the rows of `baselines` that have the metric of `main`, highest first."""
    rows = baselines.filter(IS_OVERALL, metric=main["metric"]).drop_nulls("value")
    return list(rows.sort("value", descending=True, maintain_order=True).iter_rows(named=True))


def assess_result(
    metrics: pl.DataFrame,
    baselines: pl.DataFrame,
    has_several_sites: bool,
    clinical_columns: Sequence[str] = (),
) -> list[Finding]:
    """Return the findings of one evaluation set: chance, then baselines and site if it is tested.

    Args:
        metrics: One target's rows of `metrics`, for one cohort and split.
        baselines: The same rows of `baselines`.
        has_several_sites: Whether the evaluated patients come from more than one site.
        clinical_columns: The display names of the columns of the clinical baseline.
    """
    main = find_main_metric(metrics)
    if main is None or main["p"] is None or main["ci_low"] is None:
        text = "Too few patients have different outcomes for a test against chance."
        return [Finding(CHANCE, "warning", text)]
    site = _assess_site(main, find_within_site_metric(metrics, main), has_several_sites)
    return [
        Finding(CHANCE, *_assess_chance(main)),
        Finding(
            BASELINES,
            *_assess_baselines(main, list_baseline_metrics(baselines, main), clinical_columns),
        ),
        Finding(SITE, *site),
    ]


def format_baseline_name(name: str, clinical_columns: Sequence[str] = ()) -> str:
    """Format a value of the `baseline` column, such as "Site alone" or "age, stage alone"."""
    if name == "clinical" and clinical_columns:
        return f"Clinical alone ({format_list(clinical_columns)})"
    return f"{name.title()} alone"


def is_above_chance(row: MetricRow) -> bool:
    """Return whether the metric in `row` is significantly above chance, before any correction."""
    chance = CHANCE_LEVELS[row["metric"].removesuffix(WITHIN_SITE_SUFFIX)]
    return row["p"] is not None and row["p"] < SIGNIFICANCE_LEVEL and row["value"] > chance


def _assess_chance(main: MetricRow) -> tuple[Status, str]:
    subject = f"The {METRIC_TITLES[main['metric']]}"
    tests = format_test(main["p"])
    if main["p"] >= SIGNIFICANCE_LEVEL:
        return "fail", f"{subject} is not distinguishable from chance ({tests})."
    if not is_above_chance(main):
        return "fail", f"{subject} is below chance ({tests}), so the scores should not be used."
    if main["q"] >= SIGNIFICANCE_LEVEL:
        return "warning", (
            f"{subject} is not significant after correcting for the number of targets "
            f"({format_test(main['q'], 'q')})."
        )
    if main["q"] != main["p"]:
        tests += f", {format_test(main['q'], 'q')}"
    return (
        "pass",
        f"{subject} is above chance, which is {CHANCE_LEVELS[main['metric']]:g} ({tests}).",
    )


def _assess_baselines(
    main: MetricRow, baselines: Sequence[MetricRow], clinical_columns: Sequence[str]
) -> tuple[Status, str]:
    if not baselines:
        return "info", "No baseline of site, colour or clinical columns applies to these patients."
    title = METRIC_TITLES[main["metric"]]
    columns = f" ({format_list(clinical_columns)})" if clinical_columns else ""
    subjects = {
        "site": "The site alone reaches",
        "colour": "The mean and SD of the slides' colour alone reach",
        "clinical": f"The clinical columns{columns} alone reach",
    }
    matches = [row for row in baselines if is_above_chance(row) and row["value"] >= main["ci_low"]]
    if matches:
        statements = [
            f"{subjects[row['baseline']]} {title} {format_estimate(row)}" for row in matches
        ]
        verdict = (
            "does not beat" if matches[0]["value"] >= main["value"] else "does not clearly beat"
        )
        sentences = [f"{statements[0]}, which the model {verdict}", *statements[1:]]
        return "warning", ". ".join(sentences) + "."
    values = ", ".join(
        f"{row['baseline']}{columns if row['baseline'] == 'clinical' else ''} {row['value']:z.2f}"
        for row in baselines
    )
    if is_above_chance(main) and baselines[0]["value"] < main["ci_low"]:
        return "pass", f"The model's interval is above every baseline's {title}: {values}."
    return "info", f"The model is not clearly above its baselines: {values}."


def _assess_site(
    main: MetricRow, within_site: MetricRow | None, has_several_sites: bool
) -> tuple[Status, str]:
    if not has_several_sites:
        return "info", "Not tested: the patients have one site, or none is recorded."
    if not is_above_chance(main):
        return "info", "Not assessed, since the result is not above chance."
    if within_site is None or within_site["p"] is None:
        return (
            "warning",
            "Site may explain this result: no site has enough different outcomes to tell.",
        )
    title = METRIC_TITLES[main["metric"]]
    chance = CHANCE_LEVELS[main["metric"]]
    estimate = format_estimate(within_site)
    fall = (
        f"between patients of the same site, the {title} falls from {main['value']:.2f} to "
        f"{estimate}."
    )
    is_lower = within_site["ci_high"] < main["value"]
    has_lost_half = within_site["value"] - chance < (main["value"] - chance) / 2
    if has_lost_half and not is_above_chance(within_site):
        if is_lower:
            return "fail", f"Site explains this result: {fall}"
        return "warning", f"Site may explain this result: {fall}"
    if is_lower:
        return "warning", f"Site explains part of this result: {fall}"
    if is_above_chance(within_site):
        return "pass", f"The result holds between patients of the same site: {title} {estimate}."
    return "info", f"Too few patients share a site to confirm the result there: {title} {estimate}."
