"""The text and tables of the section on one association analysis."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from molpath_platform.config.analyses import Association
from molpath_platform.reports.analysis_labels import AnalysisLabels, describe_variance_inflation
from molpath_platform.reports.content import ReportTable, Section
from molpath_platform.reports.figures.association_plots import (
    BUILTIN_SOURCES,
    build_association_figures,
    format_measure,
)
from molpath_platform.reports.formatting import format_estimate, format_number, format_test
from molpath_platform.reports.tables import ColumnSource, build_table
from molpath_platform.stats.levels import sort_levels

type _Tables = Mapping[str, pl.DataFrame]
type _Row = Mapping[str, Any]

_MAX_ROW_COUNT = 10
_MAX_LEVEL_COUNT = 20
_GENE_TEST_TITLES = {
    "edger": "edgeR's quasi-likelihood test",
    "edger_exact": "edgeR's exact test",
    "wilcoxon": "the Wilcoxon test",
}
_METRIC_TITLES = {"auc": "AUC", "sensitivity": "Sensitivity", "specificity": "Specificity"}


def fill_association_section(
    section: Section, tables: _Tables, labels: AnalysisLabels, analysis: Association
) -> None:
    """Add the tables, figures and methods text of an analysis that has run.

    Args:
        section: The section to modify.
        tables: The analysis's tables by name.
        labels: Its display names.
        analysis: Its configuration.
    """
    tests = tables["group_tests"].sort("p", nulls_last=True, maintain_order=True)
    main_tests = tests.filter(analysis=labels.name)
    section.text += describe_variance_inflation(main_tests)
    summaries = tables["group_summaries"].filter(analysis=labels.name)
    section.tables = [
        _build_test_table(
            "Numbers, by the Mann-Whitney test", main_tests.filter(test="mann_whitney"), labels
        ),
        *(
            _build_count_table(test, summaries, labels)
            for test in main_tests.filter(test="chi_square").to_dicts()
        ),
        _build_test_table(
            "In subgroups",
            tests.filter(pl.col("analysis") != labels.name),
            labels,
            tables["group_summaries"],
        ),
        _build_gene_table(tables["differential_expression"], labels),
        _build_outcome_table(tables["outcome_prediction"], labels),
    ]
    section.figures = build_association_figures(tables, labels, analysis)
    section.methods = " ".join(_describe_methods(tables, labels, analysis))


def _build_test_table(
    caption: str, tests: pl.DataFrame, labels: AnalysisLabels, summaries: pl.DataFrame | None = None
) -> ReportTable:
    """Build a table of `tests`, in which only a user's gene set collections are cut short."""
    is_leading = pl.int_range(pl.len()).over("source") < _MAX_ROW_COUNT
    rows = tests.filter(pl.col("source").is_in(BUILTIN_SOURCES) | is_leading)
    note = ""
    if len(rows) < len(tests):
        note = (
            f"{len(rows):,} of {len(tests):,} tests: each gene set collection has only its "
            f"{_MAX_ROW_COUNT} lowest p-values. The table group_tests has all."
        )

    def format_group(row: _Row, side: str) -> str | None:
        if row["test"] == "chi_square":
            return f"all groups ({row['n_a']:,})" if side == "a" else None
        median = row[f"median_{side}"]
        name = labels.format_group(row["group_name" if side == "a" else "against"])
        return (
            f"{name}: {'no median' if median is None else format_number(median)} "
            f"({row[f'n_{side}']:,})"
        )

    def format_note(row: _Row) -> str | None:
        if row["test"] != "chi_square" or row["reason"] or summaries is None:
            return row["reason"]
        return _describe_direction(_select_counts(row, summaries), labels)

    columns: dict[str, ColumnSource] = {
        "Subgroup": lambda row: (
            labels.format_subgroup(row["analysis"]) if row["analysis"] != labels.name else None
        ),
        "Measure": lambda row: format_measure(row["source"], row["measure"], labels),
        "Group: median (patients)": partial(format_group, side="a"),
        "Against": partial(format_group, side="b"),
        "p": "p",
        "q": "q",
        "Note": format_note,
    }
    return build_table(caption, rows, columns, note)


def _select_counts(test: _Row, summaries: pl.DataFrame) -> pl.DataFrame:
    rows = summaries.filter(
        analysis=test["analysis"], source=test["source"], measure=test["measure"]
    )
    return rows.drop("percentiles")


def _describe_direction(counts: pl.DataFrame, labels: AnalysisLabels) -> str:
    """Name the cell of a contingency table with the largest positive Pearson residual."""
    if counts["group_name"].n_unique() < 2:
        return ""
    n = pl.col("n")
    group_size, level_size = n.sum().over("group_name"), n.sum().over("level")
    expected = group_size * level_size / n.sum()
    cells = counts.with_columns(
        residual=(n - expected) / expected.sqrt(),
        fraction=n / group_size,
        other_fraction=(level_size - n) / (n.sum() - group_size),
    )
    cell = cells.row(int(np.argmax(cells["residual"].to_numpy())), named=True)
    return (
        f"The largest excess is {labels.display.get_name(cell['level'], cell['measure'])} in "
        f"{labels.format_group(cell['group_name'])}: {cell['fraction']:.0%}, against "
        f"{cell['other_fraction']:.0%} of the others."
    )


def _build_count_table(test: _Row, summaries: pl.DataFrame, labels: AnalysisLabels) -> ReportTable:
    """Build the contingency table of one chi-square `test`, with a column for each group."""
    counts = _select_counts(test, summaries)
    measure = format_measure(test["source"], test["measure"], labels)
    group_sizes = dict(counts.group_by("group_name", maintain_order=True).agg(pl.sum("n")).rows())
    count_by_cell = {
        (level, group): count
        for level, group, count in counts.select("level", "group_name", "n").rows()
    }
    levels = sort_levels(counts["level"])
    rows: list[list[object]] = [
        [
            labels.display.get_name(level, test["measure"]),
            *(
                f"{count_by_cell.get((level, group), 0):,} "
                f"({count_by_cell.get((level, group), 0) / size:.0%})"
                for group, size in group_sizes.items()
            ),
        ]
        for level in levels[:_MAX_LEVEL_COUNT]
    ]
    rows.append(["All", *(f"{size:,}" for size in group_sizes.values())])
    note = test["reason"]
    if not note:
        fisher = (
            "" if test["fisher_p"] is None else f"; Fisher's exact {format_test(test['fisher_p'])}"
        )
        note = (
            f"Chi-square {format_test(test['p'])}, {format_test(test['q'], 'q')}{fisher}. "
            f"{_describe_direction(counts, labels)}"
        )
    if len(levels) > _MAX_LEVEL_COUNT:
        note += (
            f" {_MAX_LEVEL_COUNT} of {len(levels):,} levels are shown. The table group_summaries "
            "has all."
        )
    header = [measure, *map(labels.format_group, group_sizes)]
    return ReportTable(f"{measure} by {labels.by_title}", header, rows, note=note, data=counts)


def _build_gene_table(genes: pl.DataFrame, labels: AnalysisLabels) -> ReportTable:
    genes = genes.filter("is_significant", analysis=labels.name).sort("p", maintain_order=True)
    columns: dict[str, ColumnSource] = {
        "Gene": "gene",
        "Group": lambda row: labels.format_group(row["group_name"]),
        "Against": lambda row: labels.format_group(row["against"]),
        "log2 fold change": lambda row: format_number(row["log2_fold_change"], 2),
        "p": "p",
        "q": "q",
    }
    note = (
        f"{_MAX_ROW_COUNT} of {len(genes):,} significant results. The table "
        "differential_expression has all."
    )
    return build_table(
        "Leading genes",
        genes.head(_MAX_ROW_COUNT),
        columns,
        note if len(genes) > _MAX_ROW_COUNT else "",
    )


def _build_outcome_table(rows: pl.DataFrame, labels: AnalysisLabels) -> ReportTable:
    columns: dict[str, ColumnSource] = {
        "Subgroup": lambda row: (
            labels.format_subgroup(row["analysis"]) if row["analysis"] != labels.name else None
        ),
        "Outcome": lambda row: (
            f"{labels.format_variable(row['outcome'])} = "
            f"{labels.display.get_name(row['case_value'], row['outcome'])}"
        ),
        "Patients": "n",
        "Cases": "cases",
        "Metric": lambda row: _METRIC_TITLES.get(row["metric"]),
        "Mean (95% of splits)": format_estimate,
        "Note": "reason",
    }
    return build_table("Outcomes from biomarkers, on held-out patients", rows, columns)


def _describe_methods(
    tables: _Tables, labels: AnalysisLabels, analysis: Association
) -> Iterator[str]:
    """Yield a sentence for each computation that has a result in `tables`."""
    tests = tables["group_tests"].drop_nulls("p")
    genes = tables["differential_expression"]
    if tests.is_empty() and genes.is_empty():
        return
    yield f"In {labels.format_population()}, patients were grouped by {labels.by_title}."
    test_titles = {
        "mann_whitney": "numbers by the Mann-Whitney test",
        "chi_square": "categories by the chi-square test",
    }
    if used_titles := [title for name, title in test_titles.items() if name in tests["test"]]:
        yield (
            f"The groups were compared in {' and '.join(used_titles)}, with Benjamini-Hochberg "
            "correction."
        )
    if not tests["source"].is_in(("column", "mutations")).all():
        yield "Gene sets were scored by ssGSEA."
    if len(genes):
        yield (
            f"Genes were tested by {_GENE_TEST_TITLES[genes['test'][0]]}, and were significant at "
            "a "
            f"fold change of {analysis.fold_change:g} and an FDR of {analysis.fdr:g}."
        )
    if len(tables["enrichment"]):
        yield "Their over-representation in gene sets was tested by the hypergeometric test."
    if tables["outcome_prediction"]["value"].count():
        yield (
            "Outcomes were predicted from biomarkers by logistic regression, in 100 random "
            "splits that held out 40% of the patients."
        )
    if (tests["analysis"] != labels.name).any():
        yield (
            "The tests were repeated within each level of "
            f"{', '.join(map(labels.format_variable, analysis.within))}."
        )
