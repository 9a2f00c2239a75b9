"""Volcano plots, gene set enrichment charts and box plots of an association analysis."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from molpath_platform.config.analyses import Association
from molpath_platform.reports.analysis_labels import AnalysisLabels
from molpath_platform.reports.content import ReportFigure
from molpath_platform.reports.figures.box_plot import Box, build_box_figure
from molpath_platform.reports.figures.plotting import (
    REFERENCE_LINE_STYLE,
    create_plot,
    get_colour,
    shorten_text,
)
from molpath_platform.reports.formatting import format_test

type _Tables = Mapping[str, pl.DataFrame]

BUILTIN_SOURCES = ("column", "mutations", "markers")
"""The sources of `group_tests` that have few measures, unlike a user's gene set collection."""
_CONTRAST_COLUMNS = ("analysis", "group_name", "against")
_MAX_VOLCANO_COUNT = 6
_MAX_BOX_FIGURE_COUNT = 9
_LABELLED_GENE_COUNT = 4
_MAX_GENE_SET_COUNT = 12


def build_association_figures(
    tables: _Tables, labels: AnalysisLabels, analysis: Association
) -> dict[str, ReportFigure]:
    """Build the figures of an association analysis.

    Args:
        tables: The analysis's tables by name.
        labels: Its display names.
        analysis: Its configuration, which sets the significance thresholds.

    Returns:
        The figures by name. A figure without data is omitted.
    """
    figures = dict(_iter_box_figures(tables, labels))
    contrasts = tables["differential_expression"].partition_by(_CONTRAST_COLUMNS)
    for index, genes in enumerate(contrasts[:_MAX_VOLCANO_COUNT]):
        figures[f"Volcano {index + 1}" if index else "Volcano"] = ReportFigure(
            f"Genes: {_format_contrast(genes, labels)}",
            partial(_draw_volcano, genes, analysis),
            genes,
            subtitle=_format_subtitle(genes, labels),
            caption=(
                f"Dashed lines mark a fold change of {analysis.fold_change:g} and an FDR of "
                f"{analysis.fdr:g}. The genes with the lowest p-values are listed."
            ),
            is_preview=index == 0,
        )
    enriched_sets = tables["enrichment"].filter(
        pl.col("q") < analysis.fdr, pl.col("direction") != "either"
    )
    if len(enriched_sets):
        gene_sets = enriched_sets.partition_by(_CONTRAST_COLUMNS)[0]
        top_sets = gene_sets.sort("q", maintain_order=True).head(_MAX_GENE_SET_COUNT)
        figures["Over-represented gene sets"] = ReportFigure(
            f"Over-represented gene sets: {_format_contrast(gene_sets, labels)}",
            partial(_draw_enrichment, top_sets),
            top_sets,
            subtitle=_format_subtitle(gene_sets, labels),
            caption=(
                f"{len(top_sets)} of {len(gene_sets):,} significant sets, with the direction and "
                "number of their significant genes."
            ),
            is_preview=True,
        )
    return figures


def format_measure(source: str, measure: str, labels: AnalysisLabels) -> str:
    """Format the `source` and `measure` of a row of `group_tests`."""
    if source == "column":
        return labels.format_variable(measure)
    if source == "mutations":
        return "mutation burden"
    return f"{labels.display.get_name(measure)} score"


def _format_contrast(rows: pl.DataFrame, labels: AnalysisLabels) -> str:
    return " vs ".join(map(labels.format_group, rows.select("group_name", "against").row(0)))


def _format_subtitle(rows: pl.DataFrame, labels: AnalysisLabels) -> str:
    return f"{labels.format_population(rows['analysis'][0])}, by {labels.by_title}"


def _iter_box_figures(
    tables: _Tables, labels: AnalysisLabels
) -> Iterator[tuple[str, ReportFigure]]:
    """Yield the box plots of the built-in sources, then of the gene sets with the lowest p."""
    tests = tables["group_tests"].filter(analysis=labels.name, test="mann_whitney").drop_nulls("p")
    tests = tests.sort(~pl.col("source").is_in(BUILTIN_SOURCES), "p", maintain_order=True)
    summaries = tables["group_summaries"].filter(analysis=labels.name).drop_nulls("percentiles")
    first_tests = tests.unique(["source", "measure"], keep="first", maintain_order=True)
    for test in first_tests.head(_MAX_BOX_FIGURE_COUNT).iter_rows(named=True):
        rows = summaries.filter(source=test["source"], measure=test["measure"])
        boxes = [
            Box(labels.format_group(name), patient_count, percentiles)
            for name, patient_count, percentiles in rows.select(
                "group_name", "n", "percentiles"
            ).rows()
        ]
        if not boxes:
            continue
        measure = format_measure(test["source"], test["measure"], labels)
        test_text = f"{format_test(test['p'])}, {format_test(test['q'], 'q')}"
        if len(boxes) > 2:
            test_text = (
                f"Lowest {format_test(test['q'], 'q')}, for "
                f"{labels.format_group(test['group_name'])}"
            )
        subtitle = f"{labels.format_population()}. {test_text}"
        figure = build_box_figure(f"{measure} by {labels.by_title}", subtitle, measure, boxes)
        yield f"Box plot {test['source']} {test['measure']}", figure


def _draw_volcano(genes: pl.DataFrame, analysis: Association) -> Figure:
    footer_in = 0.24 + 0.14 * _LABELLED_GENE_COUNT
    figure, axes = create_plot("log2 fold change", "–log10 FDR", height_in=2.3, footer_in=footer_in)
    genes = genes.sort("p", maintain_order=True).with_columns(
        minus_log_q=-pl.col("q").clip(1e-300).log10()
    )
    directions = np.where(genes["is_significant"], genes["log2_fold_change"].sign(), 0)
    for direction, colour in ((0, "#bbbbbb"), (-1, get_colour(0)), (1, get_colour(1))):
        selected = genes.filter(directions == direction)
        points = (selected["log2_fold_change"], selected["minus_log_q"])
        axes.plot(*points, ".", color=colour, markersize=3, rasterized=True)
        if direction:
            names = [
                shorten_text(name, 1.6) for name in selected["gene"].head(_LABELLED_GENE_COUNT)
            ]
            lines = [f"{len(selected):,} {'up' if direction > 0 else 'down'}", *names]
            x, alignment = (1, "right") if direction > 0 else (0, "left")
            axes.text(
                x,
                -0.22,
                "\n".join(lines),
                transform=axes.transAxes,
                ha=alignment,
                va="top",
                size=8,
                color=colour,
            )
            axes.axvline(direction * np.log2(analysis.fold_change), **REFERENCE_LINE_STYLE)
    axes.axhline(-np.log10(analysis.fdr), **REFERENCE_LINE_STYLE)
    x_limit = 1.1 * max(np.abs(genes["log2_fold_change"].fill_null(0).to_numpy()).max(), 1)
    axes.set_xlim(-x_limit, x_limit)
    axes.locator_params(nbins=5, integer=True)
    return figure


def _draw_enrichment(gene_sets: pl.DataFrame) -> Figure:
    """Draw a bar for each of `gene_sets`, below its name."""
    bar_count = len(gene_sets)
    figure, axes = create_plot("–log10 FDR", width_in=4, height_in=0.33 * bar_count, left_in=0.17)
    axes.yaxis.set_visible(False)
    colours = [get_colour(1 if direction == "up" else 0) for direction in gene_sets["direction"]]
    axes.barh(range(bar_count), -np.log10(gene_sets["q"].clip(1e-300)), 0.35, color=colours)
    for index, row in enumerate(gene_sets.iter_rows(named=True)):
        label = (
            f"{shorten_text(row['gene_set'], 3.1)} ({row['direction']}, {row['overlap']} of "
            f"{row['set_size']})"
        )
        axes.text(0.01, index - 0.28, label, size=8, transform=axes.get_yaxis_transform())
    axes.set_ylim(bar_count - 0.6, -0.65)
    axes.locator_params(axis="x", nbins=5)
    return figure
