"""State in plain words whether differences between sites explain a survival result."""

import math

from molpath_platform.analyses.cox_models import SITE_MODEL_NAMES
from molpath_platform.warehouse.schema import Row

_ALPHA = 0.05
_MAX_RETAINED_FRACTION = 0.5
_UNCERTAIN_VERDICT = "Site cannot be ruled out as the cause of this result"


def describe_site_effect(cox_rows: list[Row], log_rank_row: Row, by_name: str) -> str | None:
    """Compare the most significant term of `by` with its site-stratified counterpart.

    Args:
        cox_rows: The rows of `cox_terms` of one analysis.
        log_rank_row: Its row of `logrank_tests`.
        by_name: The analysis's `by`.

    Returns:
        A statement if a significant term loses half of its log hazard ratio or its significance
        within sites, for the univariate model or else the adjusted one; or else if only the
        log-rank test is significant, and not within sites. Otherwise None.
    """
    rows = [row for row in cox_rows if row["covariate"] == by_name]
    for model_name, site_model_name in SITE_MODEL_NAMES.items():
        pooled_rows = [row for row in rows if row["model"] == model_name and "p" in row]
        site_rows = {row["term"]: row for row in rows if row["model"] == site_model_name}
        if not pooled_rows or not site_rows:
            continue
        pooled = min(pooled_rows, key=lambda row: row["p"])
        if min(pooled["p"] * len(pooled_rows), pooled["lr_p"]) >= _ALPHA:
            continue
        if statement := _compare_terms(pooled, site_rows.get(pooled["term"], {})):
            return statement
    site_p = log_rank_row.get("site_stratified_p")
    cox_p_values = [
        row.get("p", 1) for row in rows if row["model"] == SITE_MODEL_NAMES["univariate"]
    ]
    if site_p is not None and log_rank_row.get("p", 1) < _ALPHA <= min([site_p, *cox_p_values]):
        return (
            f"{_UNCERTAIN_VERDICT}: the log-rank test has p = {log_rank_row['p']:.2g}, and "
            f"p = {site_p:.2g} among patients of the same site."
        )
    return None


def _compare_terms(pooled: Row, stratified: Row) -> str | None:
    pooled_text = (
        f"{pooled['term']} has a hazard ratio of {_format_result(pooled)} in the "
        f"{pooled['model']} model"
    )
    if "p" not in stratified or stratified["reference"] != pooled["reference"]:
        return (
            f"This result cannot be separated from site: {pooled_text}, and it cannot be "
            "estimated among patients of the same site."
        )
    retained_fraction = math.log(stratified["hazard_ratio"]) / math.log(pooled["hazard_ratio"])
    is_significant = stratified["p"] < _ALPHA
    if retained_fraction > _MAX_RETAINED_FRACTION:
        if is_significant:
            return None
        verdict = _UNCERTAIN_VERDICT
    elif is_significant and retained_fraction > 0:
        verdict = "Site explains much of this result"
    else:
        verdict = "Site explains this result"
    return (
        f"{verdict}: {pooled_text}, and of {_format_result(stratified)} among patients of the "
        "same site."
    )


def _format_result(row: Row) -> str:
    return f"{row['hazard_ratio']:.3g} (p = {row['p']:.2g})"
