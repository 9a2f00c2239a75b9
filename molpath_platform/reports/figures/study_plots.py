"""Confusion matrices, calibration curves, agreement plots and class bars of a study."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from molpath_platform.reports.content import ReportFigure
from molpath_platform.reports.evaluation_set import EvaluationSet
from molpath_platform.reports.figures.plotting import (
    LEGEND_ROW_IN,
    REFERENCE_LINE_STYLE,
    add_legend,
    create_plot,
    get_colour,
    measure_text_in,
    shorten_text,
)

type _ClassTitles = Mapping[str, str]
"""The display name of each class, in the order of `scores` and of their colours."""

_MAX_TICK_LABEL_WIDTH_IN = 1.2
_MAX_LEGEND_WIDTH_IN = 3.2
_MAX_VECTOR_POINT_COUNT = 1500


def build_confusion_figure(
    target_title: str,
    evaluation_set: EvaluationSet,
    class_titles: _ClassTitles,
    *,
    is_preview: bool = False,
) -> ReportFigure:
    """Build the confusion matrix of the first repeat of `evaluation_set`."""
    pair_counts = evaluation_set.first_repeat.group_by("label", "predicted").len().iter_rows()
    count_by_pair = {(label, call): count for label, call, count in pair_counts}
    rows = [
        (label, call, count_by_pair.get((label, call), 0))
        for label in class_titles
        for call in class_titles
    ]
    data = pl.DataFrame(rows, ["label", "predicted", "patients"], orient="row")
    counts = data["patients"].to_numpy().reshape(len(class_titles), -1)
    return ReportFigure(
        f"Confusion matrix: {target_title}",
        partial(_draw_confusion_matrix, counts, list(class_titles.values())),
        data,
        subtitle=evaluation_set.title,
        caption="Counts of patients, shaded by the fraction of each true class.",
        is_preview=is_preview,
    )


def build_calibration_figure(
    target_title: str,
    evaluation_set: EvaluationSet,
    class_titles: _ClassTitles,
    class_indices: Sequence[int],
) -> ReportFigure:
    """Build the calibration curves of `class_indices`, in the first repeat of `evaluation_set`."""
    classes = list(class_titles)
    is_first = (evaluation_set.patients["repeat"] == 0).to_numpy()
    scores = evaluation_set.get_scores()[is_first]
    labels = evaluation_set.first_repeat["label"].to_numpy()
    bin_count = min(len(labels), np.clip(len(labels) // 20, 3, 10))
    rows = [
        (
            classes[index],
            len(members),
            scores[members, index].mean(),
            (labels[members] == classes[index]).mean(),
        )
        for index in class_indices
        for members in np.array_split(np.argsort(scores[:, index]), bin_count)
    ]
    columns = ["class", "patients", "mean_probability", "observed_fraction"]
    data = pl.DataFrame(rows, columns, orient="row")
    return ReportFigure(
        f"Calibration: {target_title}",
        partial(_draw_calibration_curves, data, class_titles),
        data,
        subtitle=evaluation_set.title,
        caption=(
            f"Patients are in {bin_count} bins of equal size. Probabilities that can be taken at "
            "face value lie on the diagonal."
        ),
    )


def build_agreement_figure(
    target_title: str, evaluation_set: EvaluationSet, *, is_preview: bool = False
) -> ReportFigure:
    """Build the plot of predicted against true values of the first repeat of `evaluation_set`."""
    data = evaluation_set.first_repeat.select(
        true=pl.col("label").cast(pl.Float64), predicted="value"
    )
    return ReportFigure(
        f"Agreement: {target_title}",
        partial(_draw_agreement, data),
        data.sort(data.columns),
        subtitle=evaluation_set.title,
        caption="Each point is a patient. The dashed line is perfect agreement.",
        is_preview=is_preview,
    )


def build_class_bar_figure(
    target_title: str, subtitle: str, tile_counts: pl.DataFrame, class_titles: _ClassTitles
) -> ReportFigure:
    """Build a stacked bar for each slide, of the fractions of its tiles that take each class.

    Args:
        target_title: The target's display name.
        subtitle: Names the slides.
        tile_counts: The columns `cohort`, `slide_id`, `label`, `predicted` and `tiles`.
        class_titles: The display name of each class.
    """
    classes = list(class_titles)
    fractions = [
        (pl.col("tiles").filter(pl.col("predicted") == name).sum() / pl.sum("tiles")).alias(
            f"fraction {name}"
        )
        for name in classes
    ]
    slides = (
        tile_counts.group_by("cohort", "slide_id", "label")
        .agg(fractions)
        .drop("cohort", "slide_id")
    )
    data = pl.concat(
        slides.filter(label=name).sort(f"fraction {name}", *slides.columns, descending=True)
        for name in classes
    )
    return ReportFigure(
        f"Tile calls in each slide: {target_title}",
        partial(_draw_class_bars, data, class_titles),
        data,
        subtitle=subtitle,
        caption=(
            "Each bar is a slide, divided by the calls of its tiles. A tile has no label of its "
            "own, so it may rightly differ from its patient."
        ),
    )


def _draw_confusion_matrix(counts: np.ndarray, titles: Sequence[str]) -> Figure:
    titles = [shorten_text(title, _MAX_TICK_LABEL_WIDTH_IN) for title in titles]
    label_in = max(map(measure_text_in, titles))
    side_in = max(min(2.5, 2.95 - label_in), 0.36 * len(titles))
    is_rotated = label_in > 0.9 * side_in / len(titles)
    figure, axes = create_plot(
        "Predicted",
        "True",
        width_in=side_in,
        height_in=side_in,
        left_in=label_in + 0.42,
        bottom_in=0.48 + is_rotated * 0.66 * label_in,
    )
    positions = range(len(titles))
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.pcolormesh(positions, positions, fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour)
    if is_rotated:
        axes.set_xticks(positions, titles, rotation=40, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(positions, titles)
    axes.set_yticks(positions, titles)
    axes.set_ylim(len(titles) - 0.5, -0.5)
    return figure


def _draw_calibration_curves(data: pl.DataFrame, class_titles: _ClassTitles) -> Figure:
    curves = data.partition_by("class")
    footer_in = LEGEND_ROW_IN * len(curves)
    figure, axes = create_plot("Predicted probability", "Observed fraction", footer_in=footer_in)
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    for curve in curves:
        class_name = curve["class"][0]
        axes.plot(
            curve["mean_probability"],
            curve["observed_fraction"],
            "o-",
            markersize=3,
            color=get_colour(list(class_titles).index(class_name)),
            label=f" {shorten_text(class_titles[class_name], _MAX_LEGEND_WIDTH_IN)}",
        )
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
    add_legend(figure)
    return figure


def _draw_agreement(data: pl.DataFrame) -> Figure:
    figure, axes = create_plot("True", "Predicted", width_in=2.6, left_in=0.8)
    is_rasterized = len(data) > _MAX_VECTOR_POINT_COUNT
    axes.plot(
        data["true"], data["predicted"], ".", markersize=4, alpha=0.6, rasterized=is_rasterized
    )
    axes.axline((data["true"][0], data["true"][0]), slope=1, **REFERENCE_LINE_STYLE)
    axes.locator_params(nbins=4)
    return figure


def _draw_class_bars(data: pl.DataFrame, class_titles: _ClassTitles) -> Figure:
    """Draw the slides of each true class as one block of adjacent horizontal bars."""
    blocks = data.partition_by("label")
    titles = [
        shorten_text(class_titles[block["label"][0]], _MAX_TICK_LABEL_WIDTH_IN) for block in blocks
    ]
    left_in = max(map(measure_text_in, titles)) + 0.42
    figure, axes = create_plot(
        "Fraction of tiles",
        "Slides, by true class",
        width_in=3.37 - left_in,
        height_in=max(2.6, 0.25 * len(blocks)),
        left_in=left_in,
        footer_in=LEGEND_ROW_IN * len(class_titles),
    )
    # Each block has a height of 1, of which a tenth is a gap.
    y = np.concatenate(
        [index + np.linspace(0, 0.9, len(block) + 1) for index, block in enumerate(blocks)]
    )
    gap = np.zeros((1, len(class_titles)))
    fractions = np.vstack(
        [rows for block in blocks for rows in (block.drop("label").to_numpy(), gap)]
    )
    edges = np.c_[np.zeros(len(y)), fractions.cumsum(axis=1)]
    for index, title in enumerate(class_titles.values()):
        label = f" tiles called {shorten_text(title, _MAX_LEGEND_WIDTH_IN - 0.8)}"
        left, right = edges[:, index], edges[:, index + 1]
        axes.fill_betweenx(
            y, left, right, step="post", color=get_colour(index), linewidth=0, label=label
        )
    axes.set_yticks(np.arange(len(blocks)) + 0.45, titles)
    axes.set(xlim=(0, 1), xticks=(0, 0.5, 1), ylim=(len(blocks) - 0.1, 0))
    add_legend(figure)
    return figure
