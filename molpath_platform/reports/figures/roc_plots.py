"""ROC curves whose areas are the reported AUCs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from molpath_platform.reports.content import ReportFigure
from molpath_platform.reports.evaluation_set import EvaluationSet
from molpath_platform.reports.figures.plotting import (
    LEGEND_ROW_IN,
    MUTED_COLOUR,
    REFERENCE_LINE_STYLE,
    add_legend,
    create_plot,
    get_colour,
    shorten_text,
)
from molpath_platform.stats.concordance import PairedRows, pair_within_folds
from molpath_platform.stats.mean_roc import FALSE_POSITIVE_RATES, compute_mean_roc_curve
from molpath_platform.stats.pairs import count_roc_pairs
from molpath_platform.stats.roc import compute_auc, compute_roc_curve

MACRO_LABEL = "Macro average"
_MAX_LABEL_WIDTH_IN = 1.75
_GRID = np.r_[0, FALSE_POSITIVE_RATES]


class RocCurve(NamedTuple):
    """One line of a ROC figure."""

    label: str
    false_positive_rates: np.ndarray
    sensitivities: np.ndarray
    auc_text: str
    colour: str
    line_style: str = "-"


def build_roc_figure(
    title: str,
    subtitle: str,
    curves: Sequence[RocCurve],
    caption: str = "",
    *,
    is_preview: bool = False,
) -> ReportFigure:
    """Build a figure of one or more `curves`. The other arguments are fields of `ReportFigure`."""
    data = pl.concat(
        pl.DataFrame(
            {
                "curve": curve.label,
                "false_positive_rate": curve.false_positive_rates.astype(float),
                "sensitivity": curve.sensitivities.astype(float),
            }
        )
        for curve in curves
    )
    draw = partial(_draw_roc_curves, curves)
    return ReportFigure(
        title, draw, data, subtitle=subtitle, caption=caption, is_preview=is_preview
    )


def iter_roc_curves(
    evaluation_set: EvaluationSet,
    class_titles: Mapping[str, str],
    class_indices: Sequence[int],
    auc_texts: Mapping[tuple[str, str | None], str],
) -> Iterator[RocCurve]:
    """Yield each class's curve, then the averages, or for two classes the extreme folds.

    Args:
        evaluation_set: The predictions.
        class_titles: The display name of each class, in the order of `scores`.
        class_indices: The classes to plot.
        auc_texts: The formatted estimates by metric and class.
    """
    classes = list(class_titles)
    patients = evaluation_set.patients
    scores = evaluation_set.get_scores()
    is_label = patients["label"].to_numpy()[:, None] == np.array(classes, object)
    curves = []
    for index in class_indices:
        if ("auc", classes[index]) not in auc_texts:
            continue
        pairs = pair_within_folds(
            partial(count_roc_pairs, is_label[:, index]),
            scores[:, index],
            evaluation_set.groups,
            thresholds=patients["thresholds"].list.get(index).to_numpy(),
        )
        x, y = _trace_curve(is_label[:, index], pairs)
        title = class_titles[classes[index]]
        curves.append(RocCurve(title, x, y, auc_texts["auc", classes[index]], get_colour(index)))
    yield from curves
    if not curves:
        return
    if len(classes) == 2:
        yield from _iter_extreme_folds(is_label[:, index], pairs)
        return
    grid_curves = [np.interp(FALSE_POSITIVE_RATES, *curve[1:3]) for curve in curves]
    macro = np.r_[0, np.mean(grid_curves, axis=0)]
    yield RocCurve(MACRO_LABEL, _GRID, macro, auc_texts["auc", None], "black", "--")
    micro = compute_mean_roc_curve(
        is_label.ravel(), scores.ravel(), pairs.strata.repeat(len(classes))
    )
    if micro is not None and (auc_text := auc_texts.get(("auc_micro", None))):
        yield RocCurve("Micro average", _GRID, np.r_[0, micro], auc_text, MUTED_COLOUR, ":")


def _trace_curve(is_case: np.ndarray, pairs: PairedRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and true positive rates of the curve whose area is the reported AUC."""
    if len(np.unique(pairs.strata)) == 1:
        _, sensitivity, specificity = compute_roc_curve(is_case, pairs.scores)
        return 1 - specificity[::-1], sensitivity[::-1]
    # The folds' curves are averaged vertically: each case is placed among its fold's controls.
    is_paired_case = pairs.counts.as_higher > 0
    weights = pairs.counts.as_higher[is_paired_case]
    placements = 1 - pairs.counts.concordant[is_paired_case] / weights
    order = np.argsort(placements)
    sensitivity = np.r_[0, weights[order].cumsum() / weights.sum()]
    return np.r_[0, placements[order].repeat(2), 1], sensitivity.repeat(2)


def _iter_extreme_folds(is_case: np.ndarray, pairs: PairedRows) -> Iterator[RocCurve]:
    """Yield the curves of the folds with the lowest and the highest AUC, if there are two."""
    masks = [pairs.strata == stratum for stratum in np.unique(pairs.strata)]
    folds = [(is_case[mask], pairs.scores[mask]) for mask in masks if np.ptp(is_case[mask] * 1)]
    if len(folds) < 2:
        return
    folds.sort(key=lambda fold: compute_auc(*fold))
    for label, line_style, fold in (
        ("Lowest fold", ":", folds[0]),
        ("Highest fold", "--", folds[-1]),
    ):
        _, sensitivity, specificity = compute_roc_curve(*fold)
        auc_text = f"{compute_auc(*fold):.2f}"
        yield RocCurve(
            label, 1 - specificity[::-1], sensitivity[::-1], auc_text, MUTED_COLOUR, line_style
        )


def _draw_roc_curves(curves: Sequence[RocCurve]) -> Figure:
    footer_in = LEGEND_ROW_IN * len(curves)
    figure, axes = create_plot("1 – specificity", "Sensitivity", footer_in=footer_in)
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    for curve in curves:
        axes.plot(
            curve.false_positive_rates,
            curve.sensitivities,
            curve.line_style,
            color=curve.colour,
            linewidth=1.5 if curve.line_style == "-" else 1,
            # The leading space keeps a name that starts with an underscore in the legend.
            label=f" {shorten_text(curve.label, _MAX_LABEL_WIDTH_IN)}: AUC {curve.auc_text}",
        )
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
    add_legend(figure)
    return figure
