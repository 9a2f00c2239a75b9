"""The first screen of a study's report: the result, its interval and the verdict."""

from collections.abc import Sequence
from functools import partial

import polars as pl

from molpath_platform.assets.studies.report.results import StudyResults, TargetResults
from molpath_platform.assets.studies.report.screen_summary import build_screen_summary
from molpath_platform.errors import format_list
from molpath_platform.reports.content import Finding, Headline, ReportFigure, Section, Summary
from molpath_platform.reports.figures.forest_plot import ForestRow, draw_forest_plot
from molpath_platform.reports.figures.plotting import MUTED_COLOUR, get_colour
from molpath_platform.reports.findings import (
    CHANCE,
    find_main_metric,
    find_within_site_metric,
    format_baseline_name,
    is_above_chance,
    list_baseline_metrics,
)
from molpath_platform.reports.formatting import METRIC_TITLES, format_count, format_estimate
from molpath_platform.reports.verdict import (
    COHORT_TOPIC_PREFIX,
    SHIFT,
    add_cautions,
    build_headline,
    sort_findings,
)
from molpath_platform.stats.metrics import CHANCE_LEVELS

_MAX_HEADLINE_COUNT = 4
_MAX_COHORT_FINDING_COUNT = 3


def build_summary(
    study: StudyResults,
    sections_by_target: Sequence[Sequence[Section]],
    study_sections: Sequence[Section],
) -> Summary:
    """Build the first screen.

    Args:
        study: The study's results.
        sections_by_target: The sections of each of `study.main_targets`.
        study_sections: The sections that concern the whole study.
    """
    if any(target.evaluation_sets for target in study.main_targets) and len(study.main_targets) > 1:
        summary = build_screen_summary(study.main_targets, sections_by_target)
    else:
        summary = _build_target_summary(study.main_targets, sections_by_target[0])
    summary.findings += (
        (finding, section) for section in study_sections for finding in section.findings
    )
    if SHIFT not in (finding.topic for finding, _ in summary.findings):
        text = "Not tested: no cohort outside the training data was scored."
        summary.findings.append((Finding(SHIFT, "info", text), None))
    if study.study.model:
        text = (
            f"It was trained on {study.model.trained_at[:10]}, and not retrained for this report."
        )
        summary.findings.append((Finding("Fixed model", "info", text), None))
    summary.findings = sort_findings(summary.findings)
    add_cautions(summary)
    return summary


def _build_target_summary(targets: Sequence[TargetResults], sections: Sequence[Section]) -> Summary:
    """Summarise the one target in `targets`, or several that have no labelled patients."""
    results = next((results for results in targets if results.target.members), targets[0])
    findings = [(finding, section) for section in sections for finding in section.findings]
    summary = Summary(findings=list(findings))
    if not results.target.members:
        summary.verdict = f"No model of {results.title}. {results.target.reason}"
        summary.status = "fail"
        return summary
    figures = (figure for section in sections for figure in section.figures.values())
    summary.figure = next((figure for figure in figures if isinstance(figure, ReportFigure)), None)
    if not results.evaluation_sets:
        summary.headlines = _count_calls(results, has_classes=len(targets) == 1)
        if results.target.kind != "none":
            summary.verdict = f"{results.describe_missing_labels()}, so the accuracy is unknown."
            summary.findings.append(
                (
                    Finding(
                        CHANCE,
                        "info",
                        "Without labels, chance, baselines and site cannot be tested.",
                    ),
                    None,
                )
            )
        elif findings:
            _, summary.status, summary.verdict = summary.findings.pop(0)[0]
        else:
            summary.verdict = "The study has no target, so it has groups but no accuracy."
        return summary
    if results.target.kind == "survival":
        summary.figure = _build_metric_forest(results)
    summary.findings = _merge_cohort_findings(summary.findings)
    for evaluation_set in results.evaluation_sets[:_MAX_HEADLINE_COUNT]:
        row = find_main_metric(results.read_metrics().filter(evaluation_set.row_filter))
        summary.headlines.append(build_headline(evaluation_set.title, row, len(results.classes)))
    main_set = results.evaluation_sets[0]
    main = find_main_metric(results.read_metrics().filter(main_set.row_filter))
    chance = results.assess_set(main_set)[0]
    summary.status = chance.status
    scope = _format_scope(results)
    if chance.status == "warning":
        summary.verdict = f"It is too early to say whether the slides predict {results.title}."
    elif main and is_above_chance(main):
        summary.verdict = f"The model predicts {results.title} better than chance {scope}."
    else:
        summary.verdict = (
            f"The model is not shown to predict {results.title} better than chance {scope}."
        )
    return summary


def _format_scope(results: TargetResults) -> str:
    main_set = results.evaluation_sets[0]
    if main_set.split == "cv":
        return "in cross-validation"
    if main_set.split == "test":
        return "in the held-out patients"
    return f"in {results.display.get_name(str(main_set.cohort))}"


def _merge_cohort_findings(
    findings: list[tuple[Finding, Section | None]],
) -> list[tuple[Finding, Section | None]]:
    """Replace the lines of many further cohorts by one, so that the verdict fits the screen."""
    cohort_items = [item for item in findings if item[0].topic.startswith(COHORT_TOPIC_PREFIX)]
    if len(cohort_items) <= _MAX_COHORT_FINDING_COUNT:
        return findings
    names = [
        finding.topic.removeprefix(COHORT_TOPIC_PREFIX)
        for finding, _ in cohort_items
        if finding.status != "pass"
    ]
    text = (
        f"The result holds without a caution in {len(cohort_items) - len(names)} of "
        f"{len(cohort_items)} further cohorts"
    )
    text += f", but not in {format_list(names)}." if names else "."
    merged = Finding("Other cohorts", "warning" if names else "pass", text)
    return [item for item in findings if item not in cohort_items] + [(merged, cohort_items[0][1])]


def _count_calls(results: TargetResults, *, has_classes: bool) -> list[Headline]:
    """Return the number of scored patients in each cohort, with the counts of their calls."""
    headlines = []
    for patients in results.patients.filter(repeat=0).partition_by("cohort")[:_MAX_HEADLINE_COUNT]:
        counts = sorted(patients["predicted"].drop_nulls().value_counts().iter_rows())
        texts = [f"{count:,} {results.class_titles.get(name, name)}" for name, count in counts]
        cohort_title = results.display.get_name(patients["cohort"][0])
        detail = format_list(texts) if has_classes and texts else ""
        headlines.append(Headline(cohort_title, format_count(len(patients), "patient"), detail))
    return headlines


def _build_metric_forest(results: TargetResults) -> ReportFigure | None:
    """Build a forest plot of the main result, its value within sites, and its baselines."""
    main_set = results.evaluation_sets[0]
    metrics = results.read_metrics().filter(main_set.row_filter)
    main = find_main_metric(metrics)
    if main is None:
        return None
    row_by_label = {"From slides": main, "Within sites": find_within_site_metric(metrics, main)}
    baselines = results.read_table("metrics", "baselines").filter(main_set.row_filter)
    row_by_label |= {
        format_baseline_name(row["baseline"]): row for row in list_baseline_metrics(baselines, main)
    }
    rows = [
        ForestRow(
            label,
            row["value"],
            row["ci_low"],
            row["ci_high"],
            format_estimate(row),
            MUTED_COLOUR if "baseline" in row else get_colour(0),
        )
        for label, row in row_by_label.items()
        if row
    ]
    title = METRIC_TITLES[main["metric"]]
    return ReportFigure(
        f"{title}: {results.title}",
        partial(draw_forest_plot, rows, f"{title} (95% CI)", CHANCE_LEVELS[main["metric"]]),
        pl.DataFrame(
            [row[:4] for row in rows], ["model", "value", "ci_low", "ci_high"], orient="row"
        ),
        subtitle=main_set.title,
        is_preview=True,
    )
