"""The parts of a first screen that every kind of study shares."""

from collections import Counter
from collections.abc import Iterable

from molpath_platform.reports.content import Finding, Headline, Section, Summary
from molpath_platform.reports.findings import BASELINES, CHANCE, SITE, MetricRow
from molpath_platform.reports.formatting import METRIC_TITLES, format_interval

COHORT_TOPIC_PREFIX = "In "
"""Starts the topic of the finding on a cohort other than the main one."""
SHIFT = "Shift"
_MAX_FINDINGS_PER_TOPIC = 2
_STATUSES_FROM_WORST = ("fail", "warning", "pass", "info")
_LEADING_TOPICS = (CHANCE, BASELINES, SITE, "Added value", SHIFT, "Reviews")


def build_headline(label: str, row: MetricRow | None, class_count: int = 0) -> Headline:
    """Build the headline of the metric in `row`, which averages any `class_count` above 2."""
    if row is None or row["value"] is None:
        return Headline(label, "No estimate", "too few different outcomes")
    title = ("Macro " if class_count > 2 else "") + METRIC_TITLES[row["metric"]]
    detail = "no interval"
    if row["ci_low"] is not None:
        detail = f"95% CI {format_interval(row['ci_low'], row['ci_high'])}"
    return Headline(label, f"{title} {row['value']:z.2f}", detail)


def sort_findings(
    findings: Iterable[tuple[Finding, Section | None]],
) -> list[tuple[Finding, Section | None]]:
    """Sort `findings`: the leading topics in a fixed order, then the others, then their notes.

    Of many findings on one topic, only the worst are kept. The rest stay in their sections.
    """
    items = list(findings)
    counts: Counter[str] = Counter()
    for item in sorted(items, key=lambda item: _STATUSES_FROM_WORST.index(item[0].status)):
        counts[item[0].topic] += 1
        if counts[item[0].topic] > _MAX_FINDINGS_PER_TOPIC:
            items.remove(item)
    topics = list(
        dict.fromkeys(
            [*_LEADING_TOPICS, *(finding.topic for finding, _ in items if finding.status != "info")]
        )
    )
    return sorted(
        items,
        key=lambda item: topics.index(item[0].topic) if item[0].topic in topics else len(topics),
    )


def add_cautions(summary: Summary) -> None:
    """Name the topics of any cautions in the verdict of `summary`, unless it is negative anyway."""
    cautions = [
        finding
        for finding, _ in summary.findings
        if finding.status in ("warning", "fail") and finding.topic != CHANCE
    ]
    if not cautions or summary.status == "fail":
        return
    summary.status = "warning"
    if any(finding[:2] == (SITE, "fail") for finding in cautions):
        summary.status = "fail"
        summary.verdict = f"{summary.verdict.removesuffix('.')}, but site explains the result."
        return
    topics = dict.fromkeys(
        f"the result in {topic.removeprefix(COHORT_TOPIC_PREFIX)}"
        if topic.startswith(COHORT_TOPIC_PREFIX)
        else topic.lower()
        for topic, _, _ in cautions
    )
    *first_topics, last_topic = topics
    subject = f"cautions on {', '.join(first_topics)} and" if first_topics else "caution on"
    summary.verdict += f" See the {subject} {last_topic}."
