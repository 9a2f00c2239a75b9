"""The report's sections that compare a study with gene expression and with other models."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import polars as pl

from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.config.display import Display
from molpath_platform.methods.registry import METHODS
from molpath_platform.reports.content import ReportFigure, Section
from molpath_platform.reports.figures.box_plot import Box, build_box_figure
from molpath_platform.reports.formatting import (
    SPLIT_TITLES,
    format_number,
    format_p_value,
    format_test,
)
from molpath_platform.reports.tables import ColumnSource, build_table

type _Row = Mapping[str, Any]

_CONFIDENCE_KEY = ("cohort", "split", "is_low_confidence")
_SIDE_COLUMNS = ("study", "variant", "cohort")
_PAIR_KEY = ("target", "class", *(f"{name}_{side}" for side in "ab" for name in _SIDE_COLUMNS))
_MAX_OPEN_ROW_COUNT = 12
_MAX_BOX_FIGURE_COUNT = 6
_TEST_TITLES = {"mann_whitney": "Mann-Whitney", "signed_rank": "Wilcoxon signed-rank"}


def build_expression_sections(study: StudyResults) -> Iterator[Section]:
    """Yield the comparisons of the predictions of `study` with gene expression, if it has any."""
    display = study.display
    tests = study.read_table("expression", "expression_tests")
    confidence = (
        study.read_table("expression", "label_confidence")
        .group_by(_CONFIDENCE_KEY)
        .agg(n=pl.len(), accuracy=(pl.col("label") == pl.col("predicted")).mean())
        .sort(_CONFIDENCE_KEY)
    )
    test_columns: dict[str, ColumnSource] = {
        "Cohort": lambda row: display.get_name(row["cohort"]),
        "Measure": _format_expression_measure,
        "Group (patients, median)": partial(_format_expression_group, side="a"),
        "Against": partial(_format_expression_group, side="b"),
        "p": "p",
        "q": "q",
        "Note": "reason",
    }
    confidence_columns: dict[str, ColumnSource] = {
        "Cohort": lambda row: f"{display.get_name(row['cohort'])}, {SPLIT_TITLES[row['split']]}",
        "Expression fits the label": lambda row: "poorly" if row["is_low_confidence"] else "well",
        "Patients": "n",
        "Accuracy": lambda row: format_number(row["accuracy"], 2),
    }
    tables = [
        build_table("Tests", tests, test_columns),
        build_table("Low-confidence labels", confidence, confidence_columns),
    ]
    test_names = [
        _TEST_TITLES[name] for name in tests.drop_nulls("p")["test"].unique(maintain_order=True)
    ]
    methods = (
        f"Predictions were compared with gene expression by {' and '.join(test_names)} tests."
        if test_names
        else ""
    )
    if len(tests) or len(confidence):
        figures = dict(_iter_expression_figures(tests, display))
        yield Section(
            "Against expression",
            tables=tables,
            figures=figures,
            methods=methods,
            subject="expression",
        )


def build_comparison_sections(study: StudyResults) -> Iterator[Section]:
    """Yield the tests between the ROC curves of `study` and others, with each pair once."""
    record = study.context.records.get("comparisons")
    if not record or "comparisons" not in record.tables:
        return
    rows = _load_comparisons(study)
    if rows.is_empty():
        return
    display = study.display
    columns: dict[str, ColumnSource] = {
        "Target": lambda row: (
            display.get_name(row["target"]) if len(study.main_targets) > 1 else None
        ),
        "Class": lambda row: (
            display.get_name(row["class"], row["target"]) if row["class"] else "Macro average"
        ),
        "This study": partial(_format_side, display, "a"),
        "Against": partial(_format_side, display, "b"),
        "AUCs": lambda row: (
            None
            if None in (row["auc_a"], row["auc_b"])
            else f"{row['auc_a']:.2f} vs {row['auc_b']:.2f}"
        ),
        "Paired": "paired",
        "DeLong p (q)": partial(_format_tests, suffix=""),
        "Venkatraman p (q)": partial(_format_tests, suffix="_curve"),
        "Note": "reason",
    }
    yield Section(
        "Comparisons",
        "DeLong's test compares two AUCs, and Venkatraman's test the whole ROC curves. A paired "
        "test uses only the patients on both sides.",
        [build_table("", rows, columns)],
        methods=(
            "ROC curves were compared by DeLong's and Venkatraman's tests, paired where they "
            "share patients."
        ),
        subject="comparisons",
        is_collapsed=len(rows) > _MAX_OPEN_ROW_COUNT,
    )


def _format_expression_measure(row: _Row) -> str:
    return f"{row['gene']} expression" if row["gene"] else "Probability of the class"


def _format_expression_group(row: _Row, side: str) -> str:
    median = row[f"median_{side}"]
    median_text = "" if median is None else f", {format_number(median, 2)}"
    return f"{row[f'group_{side}']} ({row[f'n_{side}']:,}{median_text})"


def _iter_expression_figures(
    tests: pl.DataFrame, display: Display
) -> Iterator[tuple[str, ReportFigure]]:
    for row in tests.drop_nulls(["gene", "p"]).head(_MAX_BOX_FIGURE_COUNT).iter_rows(named=True):
        if not row.get("percentiles_a"):
            continue
        boxes = [
            Box(row[f"group_{side}"], row[f"n_{side}"], row[f"percentiles_{side}"]) for side in "ab"
        ]
        subtitle = (
            f"{display.get_name(row['cohort'])}. {format_test(row['p'])}, "
            f"{format_test(row['q'], 'q')}"
        )
        title = f"{row['gene']} by the call of {display.get_name(row['target'])}"
        figure = build_box_figure(title, subtitle, _format_expression_measure(row), boxes)
        yield f"{row['gene']} {row['cohort']} {row['group_a']} {row['group_b']}", figure


def _format_side(display: Display, side: str, row: _Row) -> str:
    study_name, variant, cohort = (row[f"{name}_{side}"] for name in _SIDE_COLUMNS)
    names = [study_name if study_name != row["study_a"] else None, variant, cohort]
    return ", ".join(map(display.get_name, filter(None, names)))


def _format_tests(row: _Row, suffix: str) -> str | None:
    p, q = row[f"p{suffix}"], row[f"q{suffix}"]
    return None if p is None else f"{format_p_value(p)} ({format_p_value(q)})"


def _load_comparisons(study: StudyResults) -> pl.DataFrame:
    """Load one row for each pair of curves, except those of an ensemble's members."""
    rows = study.context.read_table("comparisons", "comparisons", study_a=study.name)
    member_names = {
        part for other in study.config.studies.values() for part in METHODS[other.method].parts
    }
    has_member = pl.any_horizontal(
        pl.col("variant_a", "variant_b").is_in(sorted(member_names)).fill_null(False)
    )
    # The two comparisons of a binary target are equivalent, so only the first is kept.
    is_binary = pl.col("class").drop_nulls().n_unique().over("target") == 2
    is_first_class = pl.col("class") == pl.col("class").min().over("target")
    # The table lists both orders, and both start with this study if it is on both sides.
    cohort_order = {name: index for index, name in enumerate(study.study.cohorts)}
    rank_a, rank_b = (
        pl.format(
            "{} {}",
            pl.col(f"variant_{side}").fill_null(""),
            pl.col(f"cohort_{side}").replace_strict(cohort_order, default=0),
        )
        for side in "ab"
    )
    is_first_order = (pl.col("study_b") != study.name) | (rank_a < rank_b)
    rows = rows.filter(~has_member, ~is_binary | is_first_class, is_first_order)
    curve_tests = rows.filter(test="venkatraman").select(*_PAIR_KEY, p_curve="p", q_curve="q")
    return rows.filter(test="delong").join(
        curve_tests, on=_PAIR_KEY, how="left", nulls_equal=True, maintain_order="left"
    )
