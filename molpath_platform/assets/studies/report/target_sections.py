"""The report's sections on the metrics of one target, and on its ensemble's members."""

from collections.abc import Iterable, Iterator

import polars as pl

from molpath_platform.assets.studies.metrics import scan_study_table
from molpath_platform.assets.studies.report.results import TargetResults
from molpath_platform.errors import format_list
from molpath_platform.reports.content import Finding, ReportFigure, Section
from molpath_platform.reports.evaluation_set import EvaluationSet
from molpath_platform.reports.figures import study_plots
from molpath_platform.reports.figures.plotting import get_colour
from molpath_platform.reports.figures.roc_plots import (
    MACRO_LABEL,
    RocCurve,
    build_roc_figure,
    iter_roc_curves,
)
from molpath_platform.reports.formatting import format_estimate
from molpath_platform.reports.metric_tables import (
    build_level_table,
    build_member_tables,
    build_metric_tables,
)
from molpath_platform.reports.verdict import COHORT_TOPIC_PREFIX

_MAX_BAR_COUNT = 400
_BASELINE_INPUTS = {
    "site": "the patient's site",
    "colour": "the mean and SD of the tiles' colours",
}


def build_result_sections(results: TargetResults) -> Iterator[Section]:
    """Yield the metrics and figures of each evaluation set of a supervised target."""
    if results.target.kind == "none":
        return
    if not results.evaluation_sets:
        yield Section(f"Results: {results.title}", f"{results.describe_missing_labels()}.")
    for evaluation_set in results.evaluation_sets:
        metrics = results.read_metrics().filter(evaluation_set.row_filter)
        baselines = results.read_table("metrics", "baselines").filter(evaluation_set.row_filter)
        tables = build_metric_tables(
            metrics, baselines, results.display, results.study.baseline_titles
        )
        tables.append(build_level_table(metrics))
        figures = {
            results.format_figure_name(name, evaluation_set): figure
            for name, figure in _iter_figures(results, evaluation_set)
        }
        section = Section(
            f"Results: {results.title}",
            _describe_results(results, evaluation_set, has_baselines=len(baselines) > 0),
            tables,
            figures,
            findings=results.assess_set(evaluation_set),
            methods=_describe_baselines(results, baselines),
        )
        if evaluation_set is not results.evaluation_sets[0]:
            _mark_secondary(section, results, evaluation_set)
        yield section


def build_member_sections(results: TargetResults) -> Iterator[Section]:
    """Yield the comparison of an ensemble with its members."""
    study = results.study
    if not results.evaluation_sets or results.variant or not study.method.parts:
        return
    is_in_ensemble = pl.col("variant").is_null() | pl.col("variant").is_in(study.method.parts)
    metrics = study.read_table("metrics", "metrics").filter(
        is_in_ensemble, target=results.target.name
    )
    tables = build_member_tables(metrics, results.classes, study.model.method, results.display)
    text = "A member is evaluated on the patients that it can score."
    figures = _build_member_figures(results) if results.classes and not study.is_screen else {}
    yield Section(f"Ensemble members: {results.title}", text, tables, figures)


def build_method_sections(results: TargetResults) -> Iterable[Section]:
    """Return the sections that the study's method builds."""
    return results.study.method.build_report_sections(results)


def _mark_secondary(
    section: Section, results: TargetResults, evaluation_set: EvaluationSet
) -> None:
    """Name the cohort in `section`, and reduce its findings to one line of the first screen."""
    cohort_title = results.display.get_name(str(evaluation_set.cohort))
    section.title += f" in {cohort_title}"
    chance, *others = section.findings
    cautions = [finding for finding in others if finding.status in ("warning", "fail")]
    section.notices = [finding.text for finding in cautions]
    if results.evaluation_sets[0].cohort is None and evaluation_set.split != "applied":
        # A training cohort is a part of the main result, not a further test of it.
        section.findings = []
        if chance.status != "pass":
            section.notices.insert(0, chance.text)
        return
    status, text = chance.status, chance.text
    if status == "pass" and cautions:
        status = "warning"
        text += f" {section.notices.pop()}"
    section.findings = [Finding(COHORT_TOPIC_PREFIX + cohort_title, status, text)]


def _describe_results(
    results: TargetResults, evaluation_set: EvaluationSet, *, has_baselines: bool
) -> str:
    text = f"{evaluation_set.title}. Results are by patient, with 95% intervals."
    if len(results.classes) > 2:
        text += " The AUC is the mean over the classes."
    if (repeat_count := evaluation_set.patients["repeat"].n_unique()) > 1:
        text += (
            f" Metrics and ROC curves cover all {repeat_count} repeats, and the other figures the "
            "first."
        )
    if has_baselines and not results.study.study.covariates:
        text += (
            " A baseline shows what is possible without morphology. Slides that do not beat one "
            "may still add to it, which the study's `covariates` would test."
        )
    return text


def _describe_baselines(results: TargetResults, baselines: pl.DataFrame) -> str:
    # Every set must give the same sentence, so that the methods text has it once.
    names = results.study.read_table("metrics", "baselines")["baseline"].unique(maintain_order=True)
    inputs = _BASELINE_INPUTS | {"clinical": format_list(results.study.baseline_titles, 100)}
    if baselines.is_empty():
        return ""
    return (
        "Baselines were ridge models, on the same folds, of each of these alone: "
        f"{'; '.join(inputs[name] for name in names)}."
    )


def _iter_figures(
    results: TargetResults, evaluation_set: EvaluationSet
) -> Iterator[tuple[str, ReportFigure]]:
    title = results.title
    is_main = evaluation_set is results.evaluation_sets[0] and not results.study.is_screen
    is_preview = is_main and results.variant is None
    if results.target.kind == "number":
        yield (
            "Agreement",
            study_plots.build_agreement_figure(title, evaluation_set, is_preview=is_preview),
        )
    if not results.classes:
        return
    if curves := _list_roc_curves(results, evaluation_set):
        caption = "AUCs have 95% intervals."
        if evaluation_set.groups.is_out_of_fold:
            caption += " Each curve is the mean of the folds' curves."
        yield (
            "ROC",
            build_roc_figure(
                f"ROC: {title}", evaluation_set.title, curves, caption, is_preview=is_preview
            ),
        )
    yield (
        "Confusion",
        study_plots.build_confusion_figure(
            title, evaluation_set, results.class_titles, is_preview=is_preview
        ),
    )
    yield (
        "Calibration",
        study_plots.build_calibration_figure(
            title, evaluation_set, results.class_titles, results.plotted_indices
        ),
    )
    if is_preview and (figure := _build_class_bars(results, evaluation_set)):
        yield "Tile calls", figure


def _list_roc_curves(results: TargetResults, evaluation_set: EvaluationSet) -> list[RocCurve]:
    metrics = results.read_metrics().filter(
        evaluation_set.row_filter, pl.col("fold").is_null(), level="patient"
    )
    rows = metrics.filter(pl.col("metric").is_in(("auc", "auc_micro"))).drop_nulls("value")
    auc_texts = {
        (row["metric"], row["class"]): format_estimate(row) for row in rows.iter_rows(named=True)
    }
    return list(
        iter_roc_curves(evaluation_set, results.class_titles, results.plotted_indices, auc_texts)
    )


def _build_class_bars(results: TargetResults, evaluation_set: EvaluationSet) -> ReportFigure | None:
    """Build the bars of an even sample of the slides, so that its cost is bounded."""
    patients = evaluation_set.first_repeat.select("cohort", "patient_id")
    slides = results.read_prediction_table("slide_predictions").join(
        patients, on=patients.columns, how="semi"
    )
    slides = slides.sort("label", "cohort", "slide_id")
    sample = slides.gather_every(len(slides) // _MAX_BAR_COUNT + 1).select("cohort", "slide_id")
    study = results.study
    tile_counts = (
        scan_study_table(study.context, study.name, "tile_predictions", results.target)
        .filter(pl.col("slide_id").is_in(sample["slide_id"].to_list()))
        .group_by("cohort", "slide_id", "label", "predicted")
        .len("tiles")
        .collect(engine="streaming")
        .join(sample, on=sample.columns, how="semi")
    )
    # With one tile a slide, as with slide-level features, the bars repeat the confusion matrix.
    if tile_counts["tiles"].sum() <= len(sample):
        return None
    subtitle = evaluation_set.title
    if len(sample) < len(slides):
        subtitle += f", {len(sample):,} of {len(slides):,} slides"
    return study_plots.build_class_bar_figure(
        results.title, subtitle, tile_counts, results.palette_titles
    )


def _build_member_figures(results: TargetResults) -> dict[str, ReportFigure]:
    """Build the ROC curves of all members in one figure, and each member's confusion matrix."""
    study = results.study
    main_set = results.evaluation_sets[0]
    members = [
        TargetResults(study, target)
        for target in study.model.targets
        if target.variant.is_part and target.name == results.target.name
    ]
    curves: list[RocCurve] = []
    figures = {}
    for index, member in enumerate([results, *members]):
        for evaluation_set in member.evaluation_sets:
            if evaluation_set[:2] != main_set[:2]:
                continue
            name = results.display.get_name(member.variant or study.model.method)
            member_curves = _list_roc_curves(member, evaluation_set)
            if len(results.classes) > 2:
                member_curves = [curve for curve in member_curves if curve.label == MACRO_LABEL]
            curves += (
                curve._replace(label=name, colour=get_colour(index), line_style="-")
                for curve in member_curves[:1]
            )
            if member.variant:
                figures[f"Confusion {member.variant}"] = study_plots.build_confusion_figure(
                    member.title, evaluation_set, results.class_titles
                )
    if not curves:
        return figures
    roc = build_roc_figure(f"ROC of the members: {results.title}", main_set.title, curves)
    return {"ROC of members": roc} | figures
