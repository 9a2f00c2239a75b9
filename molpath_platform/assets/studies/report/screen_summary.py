"""The first screen of a study with several targets: a count, a ranked forest plot and a table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from molpath_platform.assets.studies.report.results import TargetResults
from molpath_platform.errors import format_list
from molpath_platform.reports.content import (
    Cell,
    Finding,
    Headline,
    ReportFigure,
    ReportTable,
    Section,
    Status,
    Summary,
    format_anchor,
)
from molpath_platform.reports.evaluation_set import EvaluationSet
from molpath_platform.reports.figures.forest_plot import ForestRow, draw_forest_plot
from molpath_platform.reports.figures.plotting import MUTED_COLOUR, get_colour
from molpath_platform.reports.findings import (
    BASELINES,
    CHANCE,
    SITE,
    find_main_metric,
    find_within_site_metric,
    list_baseline_metrics,
)
from molpath_platform.reports.formatting import (
    format_estimate,
    format_number,
    format_scope_title,
    format_test,
)
from molpath_platform.reports.tables import build_table
from molpath_platform.reports.verdict import COHORT_TOPIC_PREFIX, build_headline
from molpath_platform.stats.concordance import CHANCE as CHANCE_AUC
from molpath_platform.warehouse.schema import Row

_MAX_HEADLINE_COUNT = 4
_MAX_NAME_COUNT = 10
_PHRASES = {
    BASELINES: ("Above every baseline", "A baseline is not clearly beaten"),
    SITE: ("Holds within sites", "Site may explain some or all of the result"),
    "Added value": ("The slides add to the covariates", "No gain over the covariates is shown"),
}
"""By topic, the phrases for the targets that passed and for those that did not."""
_DEFAULT_PHRASES = ("Holds", "See the caution")


def build_screen_summary(
    targets: Sequence[TargetResults], sections_by_target: Sequence[Sequence[Section]]
) -> Summary:
    """Summarise `targets`, some of which have labelled patients, from the sections of each."""
    rows_by_scope: dict[tuple[str | None, str], list[Row]] = defaultdict(list)
    for results in targets:
        for evaluation_set in results.evaluation_sets:
            rows_by_scope[evaluation_set.cohort, evaluation_set.split].append(
                _summarize_target(results, evaluation_set)
            )
    frames = {
        _format_scope(targets[0], scope, rows): pl.DataFrame(rows, infer_schema_length=None).sort(
            "value", descending=True, nulls_last=True, maintain_order=True
        )
        for scope, rows in rows_by_scope.items()
    }
    (main_title, main), *further_frames = frames.items()
    passed_titles = main.filter(is_significant=True)["target"].to_list()
    summary = Summary(status="pass" if passed_titles else "fail")
    summary.verdict = (
        f"None of the {len(targets)} targets is shown to be predicted better than chance."
    )
    if passed_titles:
        verb = "is" if len(passed_titles) == 1 else "are"
        summary.verdict = (
            f"{len(passed_titles)} of {len(targets)} targets {verb} predicted better than chance: "
            f"{format_list(passed_titles, _MAX_NAME_COUNT)}."
        )
    if len(targets) <= _MAX_HEADLINE_COUNT:
        summary.headlines = [
            build_headline(f"{row['target']} (n = {row['patients']:,})", row)
            for row in main.to_dicts()
        ]
    else:
        best = main.row(0, named=True)
        summary.headlines = [
            Headline(
                main_title, f"{len(passed_titles)} of {len(targets)}", "above chance at q < 0.05"
            ),
            build_headline(f"Highest, so optimistic: {best['target']}", best),
        ]
    findings = [_assess_chance(main), *_merge_findings(targets, sections_by_target, passed_titles)]
    if further_frames and passed_titles:
        findings.append(_assess_replication(further_frames, passed_titles))
    if missing_titles := [results.title for results in targets if not results.target.members]:
        findings.append(
            Finding(
                "No model", "info", f"No model could be fitted for {format_list(missing_titles)}."
            )
        )
    summary.findings = [(finding, None) for finding in findings]
    summary.tables = [
        _build_screen_table(title, frame, has_links=targets[0].study.is_screen)
        for title, frame in frames.items()
    ]
    summary.figure = _build_screen_forest(targets[0], main_title, main)
    return summary


def _format_scope(
    results: TargetResults, scope: tuple[str | None, str], rows: Sequence[Row]
) -> str:
    cohort, split = scope
    counts = {row["patients"] for row in rows}
    title = format_scope_title(cohort and results.display.get_name(cohort), split, max(counts))
    return title.replace("(n =", "(n ≤") if len(counts) > 1 else title


def _summarize_target(results: TargetResults, evaluation_set: EvaluationSet) -> Row:
    metrics = results.read_metrics().filter(evaluation_set.row_filter)
    baselines = results.read_table("metrics", "baselines").filter(evaluation_set.row_filter)
    main = find_main_metric(metrics) or {}
    within_site = find_within_site_metric(metrics, main) if main else None
    best_baseline = next(iter(list_baseline_metrics(baselines, main)), {}) if main else {}
    labels = evaluation_set.first_repeat["label"]
    positive = results.classes[results.plotted_indices[0]]
    chance, *others = results.assess_set(evaluation_set)
    cautions = [
        finding.topic.lower() for finding in others if finding.status in ("warning", "fail")
    ]
    return {
        "target": results.title,
        "subject": results.target.title,
        "patients": len(labels),
        "positives": int((labels == positive).sum()) if len(results.classes) == 2 else None,
        "metric": "auc",
        **{name: main.get(name) for name in ("value", "ci_low", "ci_high", "p", "q")},
        "auc_within_site": within_site["value"] if within_site else None,
        "best_baseline": best_baseline.get("baseline"),
        "best_baseline_auc": best_baseline.get("value"),
        "is_significant": chance.status == "pass",
        "cautions": " and ".join(cautions),
    }


def _assess_chance(rows: pl.DataFrame) -> Finding:
    passed_count = int(rows["is_significant"].sum())
    text = f"q < 0.05 for {passed_count} of the {len(rows)} tested. q corrects for their number."
    nominal_rows = rows.drop_nulls("p").filter(
        pl.col("p") < 0.05, pl.col("value") > CHANCE_AUC, is_significant=False
    )
    if len(nominal_rows):
        text += (
            f" Only before that correction: {format_list(nominal_rows['target'], _MAX_NAME_COUNT)}."
        )
    return Finding(CHANCE, "pass" if passed_count else "fail", text)


def _merge_findings(
    targets: Sequence[TargetResults],
    sections_by_target: Sequence[Sequence[Section]],
    passed_titles: Sequence[str],
) -> Iterator[Finding]:
    """Yield one finding for each topic, over the targets that are above chance."""
    findings_by_topic: dict[str, dict[str, Finding]] = defaultdict(dict)
    for results, sections in zip(targets, sections_by_target, strict=True):
        for finding in (finding for section in sections for finding in section.findings):
            if finding.topic != CHANCE and not finding.topic.startswith(COHORT_TOPIC_PREFIX):
                findings_by_topic[finding.topic][results.title] = finding
    for topic, finding_by_title in findings_by_topic.items():
        findings = {
            title: finding_by_title[title] for title in passed_titles if title in finding_by_title
        }
        passed = [title for title, finding in findings.items() if finding.status == "pass"]
        cautioned = [
            title for title, finding in findings.items() if finding.status in ("warning", "fail")
        ]
        undecided = [title for title in findings if title not in (*passed, *cautioned)]
        texts = {finding.text for finding in findings.values()}
        if undecided and len(texts) == 1:
            yield Finding(topic, "info", texts.pop())
        elif findings:
            phrases = (*_PHRASES.get(topic, _DEFAULT_PHRASES), "Undecided")
            sentences = [
                f"{phrase} for {format_list(titles, _MAX_NAME_COUNT)}."
                for phrase, titles in zip(phrases, (passed, cautioned, undecided), strict=True)
                if titles
            ]
            status: Status = "warning" if cautioned else "pass" if passed else "info"
            yield Finding(topic, status, " ".join(sentences))
        elif topic in _PHRASES:
            yield Finding(topic, "info", "Not assessed, since no target is above chance.")


def _assess_replication(
    frames: Sequence[tuple[str, pl.DataFrame]], passed_titles: Sequence[str]
) -> Finding:
    sentences = []
    is_confirmed = True
    for title, frame in frames:
        confirmed = frame.filter(pl.col("target").is_in(list(passed_titles)), is_significant=True)[
            "target"
        ]
        is_confirmed &= len(confirmed) == len(passed_titles)
        names = format_list(confirmed, _MAX_NAME_COUNT) if len(confirmed) else "none"
        sentences.append(f"Confirmed in {title}: {names}.")
    return Finding("Other cohorts", "pass" if is_confirmed else "warning", " ".join(sentences))


def _format_verdict(row: Row) -> Cell:
    if not row["is_significant"]:
        return Cell("not significant" if row["p"] is not None else "not testable", status="info")
    if row["cautions"]:
        return Cell(f"yes, but see {row['cautions']}", status="warning")
    return Cell("yes", status="pass")


def _build_screen_table(title: str, rows: pl.DataFrame, *, has_links: bool) -> ReportTable:
    return build_table(
        f"Targets by AUC: {title}",
        rows,
        {
            "Target": lambda row: Cell(
                row["target"], f"#{format_anchor(row['subject'])}" if has_links else None
            ),
            "Patients": "patients",
            "Positive": "positives",
            "AUC (95% CI)": format_estimate,
            "p": "p",
            "q": "q",
            "AUC within sites": lambda row: format_number(row["auc_within_site"], 2),
            "Best baseline": lambda row: (
                row["best_baseline"] and f"{row['best_baseline']} {row['best_baseline_auc']:.2f}"
            ),
            "Above chance": lambda row: _format_verdict(dict(row)),
        },
    )


def _build_screen_forest(results: TargetResults, subtitle: str, rows: pl.DataFrame) -> ReportFigure:
    forest_rows = [
        ForestRow(
            row["target"],
            row["value"],
            row["ci_low"],
            row["ci_high"],
            "not testable"
            if row["q"] is None
            else f"{row['value']:.2f}, {format_test(row['q'], 'q')}",
            get_colour(0) if row["is_significant"] else MUTED_COLOUR,
        )
        for row in rows.iter_rows(named=True)
    ]
    return ReportFigure(
        f"AUC of each target: {results.display.get_name(results.study.name)}",
        partial(draw_forest_plot, forest_rows, "AUC (95% CI)", CHANCE_AUC),
        rows.drop("subject"),
        subtitle=f"{subtitle}. Blue is q < 0.05.",
        is_preview=True,
    )
