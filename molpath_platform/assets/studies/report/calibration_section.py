"""The report's section on what `calibrate_on` and `threshold` fitted, and how well it holds."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from molpath_platform.assets.studies.report.decision_sections import (
    build_estimate_table,
    index_metric_rows,
)
from molpath_platform.assets.studies.report.results import TargetResults
from molpath_platform.config.manifest import Imported
from molpath_platform.reports.content import Finding, Section, Status
from molpath_platform.reports.evaluation_set import EvaluationSet
from molpath_platform.reports.formatting import format_estimate, format_number

_RATE_HEADINGS = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
}

type _Fit = Mapping[str, Any]
"""A row of `calibrations` that was fitted to all of its patients."""


def build_calibration_sections(results: TargetResults) -> Iterator[Section]:
    """Yield the recalibration and the threshold of a target, if it has either."""
    rows = results.read_table("calibration", "calibrations").filter(pl.col("fold").is_null())
    if rows.is_empty():
        return
    fits = rows.filter(pl.col("reason").is_null()).sort("stage").to_dicts()
    has_threshold = bool(fits and fits[-1]["class"])
    section = Section(
        f"{'Threshold' if has_threshold else 'Recalibration'}: {results.title}",
        " ".join(_describe_fit(results, fit) for fit in fits),
        notices=[f"It was not fitted. {reason}" for reason in rows["reason"].drop_nulls()],
        methods=" ".join(sentence for fit in fits for sentence in _iter_methods(results, fit)),
    )
    if has_threshold and fits[-1]["is_extrapolated"]:
        section.notices.append(
            "There are too few such patients to measure this rate, so the threshold lies beyond "
            "their most extreme score, and assumes that the scores' logits are normal."
        )
    if has_threshold:
        _add_rates(section, results, fits[-1])
    yield section


def _is_imported(results: TargetResults, fit: _Fit) -> bool:
    study = results.study.study
    return isinstance(study, Imported) and fit["stage"] < len(study.manifest.calibrations)


def _format_source(results: TargetResults, fit: _Fit) -> str:
    names = " and ".join(map(results.display.get_name, fit["cohorts"]))
    return f"the exporting project's {names}" if _is_imported(results, fit) else names


def _format_goal(results: TargetResults, fit: _Fit) -> str:
    class_title = results.class_titles[fit["class"]]
    return f"a {fit['metric']} of {100 * fit['required']:g}% for {class_title}"


def _describe_fit(results: TargetResults, fit: _Fit) -> str:
    patients = f"{fit['n']:,} labelled patients of {_format_source(results, fit)}"
    sentences = []
    if fit["scale"] is not None:
        slope = format_number(fit["scale"], 2)
        sentences.append(f"The scores are recalibrated to {patients}, with a slope of {slope}.")
        patients = "them"
    if fit["class"]:
        sentences.append(
            f"The threshold for {_format_goal(results, fit)} is a probability of "
            f"{format_number(fit['threshold'])}. It was chosen on {patients}, of whom "
            f"{fit['n_class']:,} have that class."
        )
    return " ".join(sentences)


def _iter_methods(results: TargetResults, fit: _Fit) -> Iterator[str]:
    source = _format_source(results, fit)
    if fit["scale"] is not None and results.classes:
        yield (
            f"Probabilities were recalibrated to {source} by temperature scaling with an offset "
            "for each class, and the Youden thresholds and prediction sets were fitted again."
        )
    elif fit["scale"] is not None:
        yield f"Predictions were recalibrated to {source} by linear regression."
    if fit["class"]:
        confidence = fit["confidence"]
        guarantee = f"with a probability of {confidence:g}" if confidence else "on average"
        estimator = (
            "normal bound of the logits"
            if fit["is_extrapolated"]
            else "order statistic of the scores"
        )
        yield (
            f"The threshold was the {estimator} in {source} that gives new "
            f"patients {_format_goal(results, fit)} {guarantee}. It replaced the model's own rule "
            "for calling that class."
        )
    yield (
        f"This was cross-fitted: each labelled patient of {source} was scored with a fit that left "
        "out their fold, and all other patients with the fit to all of them."
    )


def _add_rates(section: Section, results: TargetResults, fit: _Fit) -> None:
    """Add the rates that the threshold reaches in each evaluation set that it applies to."""
    rows_by_title = {}
    for item in results.evaluation_sets:
        is_source = _is_source(results, fit, item)
        if item.split == "cv" and not is_source:
            continue
        metric_rows = index_metric_rows(results, item)
        title = f"{item.title}, cross-fitted" if is_source else item.title
        rows_by_title[title] = (metric_rows, fit["class"])
        if rate := metric_rows.get((fit["metric"], fit["class"])):
            other_metric = "specificity" if fit["metric"] == "sensitivity" else "sensitivity"
            text = (
                f"{title}: {fit['metric']} {format_estimate(rate)} for {fit['required']:g} required"
            )
            if other_rate := metric_rows.get((other_metric, fit["class"])):
                text += f", at a {other_metric} of {other_rate['value']:.2f}"
            section.findings.append(
                Finding("Threshold", _get_rate_status(rate, fit, is_source), f"{text}.")
            )
    if rows_by_title:
        table = build_estimate_table("At the threshold", rows_by_title, _RATE_HEADINGS, "Patients")
        note = (
            "Where it was fitted, the required rate is reached nearly by construction, and the "
            "other rate is its cost. Only another cohort tests whether the threshold transfers."
        )
        section.tables.append(replace(table, note=note))


def _is_source(results: TargetResults, fit: _Fit, item: EvaluationSet) -> bool:
    """Return whether the labels of `item` are among those that `fit` was fitted to."""
    study = results.study.study
    cohort_names = [item.cohort] if item.cohort else study.train
    if _is_imported(results, fit) or set(cohort_names).isdisjoint(fit["cohorts"]):
        return False
    return item.split != "cv" or not study.calibrate_on or item.cohort in (None, *study.train)


def _get_rate_status(rate: Mapping[str, Any], fit: _Fit, is_source: bool) -> Status:
    if rate["ci_high"] < fit["required"]:
        return "fail"
    if is_source:
        return "info"
    return "pass" if rate["value"] >= fit["required"] else "warning"
