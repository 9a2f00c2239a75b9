"""The report sections of `multiscale_svm`: heterogeneity, the PCA and the tile clusters."""

from collections.abc import Iterator, Mapping
from functools import partial

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from molpath_platform.methods.common.scatter import PointGroup, draw_scatter
from molpath_platform.methods.multiscale_svm.predict import MIXED_GROUP, NEITHER_GROUP
from molpath_platform.reports.content import Gallery, ReportFigure, Section
from molpath_platform.reports.figures.plotting import (
    REFERENCE_LINE_STYLE,
    create_plot,
    get_colour,
)
from molpath_platform.reports.formatting import format_count
from molpath_platform.reports.tables import build_table
from molpath_platform.reports.target import TargetReport

_MAX_MAP_COUNT = 2
_GROUP_COLOURS = {MIXED_GROUP: "#222222", NEITHER_GROUP: "#aaaaaa"}
_SELECTION_RULES = {
    "user": "Your `cancer_clusters` selected the cancer-rich clusters.",
    "annotations": "A cluster is cancer-rich if over 80% of its annotated tiles lie in cancer.",
    "cellularity": "A cluster is cancer-rich if its nuclei are as dense as the median tile's.",
    "nothing": "Nothing identified cancer-rich clusters, so all tiles were used.",
}


def build_sections(report: TargetReport) -> Iterator[Section]:
    """Yield the main model's sections. An imported model has only that on heterogeneity."""
    if report.variant is not None:
        return
    tumours = report.read_prediction_table("heterogeneity")
    if len(tumours):
        yield _build_heterogeneity_section(report, tumours)
    clusters = report.read_fit_table("tile_clusters")
    if len(clusters):
        yield _build_cluster_section(report, clusters)


def _build_heterogeneity_section(report: TargetReport, tumours: pl.DataFrame) -> Section:
    pair = tumours.select("class_a", "class_b").row(0)
    name_a, name_b = (report.class_titles[name] for name in pair)
    group_titles = {
        pair[0]: name_a,
        pair[1]: name_b,
        MIXED_GROUP: "Mixed",
        NEITHER_GROUP: "Neither",
    }
    mixed_share = report.options.mixed_share
    summary = (
        tumours.group_by("cohort", "group_name")
        .agg(pl.len().alias("n"), pl.col("share_a", "share_b").median())
        .sort("cohort", pl.col("group_name").cast(pl.Enum(list(group_titles))))
    )
    table = build_table(
        "Heterogeneity groups",
        summary,
        {
            "Cohort": lambda row: report.display.get_name(row["cohort"]),
            "Group": lambda row: group_titles[row["group_name"]],
            "Patients": "n",
            f"Median votes for {name_a}": lambda row: f"{row['share_a']:.0%}",
            f"Median votes for {name_b}": lambda row: f"{row['share_b']:.0%}",
        },
    )
    colours = {name: get_colour(report.classes.index(name)) for name in pair} | _GROUP_COLOURS
    styles = {name: (title, colours[name]) for name, title in group_titles.items()}
    figures = {}
    for (cohort,), rows in tumours.sort("cohort").group_by("cohort", maintain_order=True):
        points = rows.select("group_name", "share_a", "share_b").sort(pl.all())
        figures[f"votes {cohort}"] = ReportFigure(
            f"Tile votes: {report.title}",
            partial(_draw_votes, points, styles, mixed_share),
            points,
            subtitle=f"{report.display.get_name(cohort)} (n = {len(rows):,})",
            caption="A point is a tumour. Those above and right of the dashed lines are mixed.",
        )
    text = (
        f"A tumour is mixed if over {mixed_share:.0%} of its voting tiles are for {name_a}, and "
        f"over {mixed_share:.0%} for {name_b}. Otherwise it takes the class whose share most "
        "exceeds a threshold that was fitted on inner folds, which can be low for a rare class. "
        "A tile votes for its largest SVM margin, without calibration, so a tumour's group can "
        "differ from its call."
    )
    galleries = list(_iter_mixed_tumour_maps(report, tumours)) if report.has_slides else []
    return Section(f"Heterogeneity: {report.title}", text, [table], figures, galleries)


def _iter_mixed_tumour_maps(report: TargetReport, tumours: pl.DataFrame) -> Iterator[Gallery]:
    """Yield maps of the votes of the most evenly mixed tumours that have coordinates."""
    votes = report.read_prediction_table("mixed_tumour_votes")
    mixed_tumours = tumours.join(votes, on=("cohort", "patient_id"), how="semi").sort(
        -pl.min_horizontal("share_a", "share_b"), "cohort", "patient_id"
    )
    class_index = pl.col("vote").cast(pl.Enum(report.classes)).to_physical()
    for row in mixed_tumours.head(_MAX_MAP_COUNT).iter_rows(named=True):
        tiles = votes.filter(cohort=row["cohort"], patient_id=row["patient_id"])
        images = []
        for (slide_id,), slide_tiles in tiles.group_by("slide_id", maintain_order=True):
            squares = slide_tiles.select("x", "y", class_index=class_index)
            images += report.render_slide_map(row["cohort"], slide_id, squares)
        shares = ", ".join(
            f"{row[f'share_{side}']:.0%} {report.class_titles[row[f'class_{side}']]}"
            for side in "ab"
        )
        if images:
            yield f"Mixed tumour {row['patient_id']}: {shares}", images


def _build_cluster_section(report: TargetReport, clusters: pl.DataFrame) -> Section:
    text = _SELECTION_RULES[clusters["chosen_by"][0]]
    table = build_table(
        "Tile clusters of the final model",
        clusters,
        {
            "Cluster": "cluster",
            "Sampled tiles": "n_tiles",
            "Nuclei per mm²": "nuclei_per_mm2",
            "Share in cancer": "cancer_share",
            "Used": "is_cancer_rich",
        },
    )
    galleries = []
    if report.has_slides:
        text += (
            " To choose them yourself, set the options `clusters_of: "
            f"{report.model_version}` and `cancer_clusters: [their numbers]`."
        )
        examples = report.read_fit_table("cluster_examples")
        for cluster, is_rich in clusters.select("cluster", "is_cancer_rich").iter_rows():
            heading = f"Cluster {cluster}: {'cancer-rich' if is_rich else 'not used'}"
            galleries.append((heading, report.render_tiles(examples.filter(cluster=cluster))))
    figures = {}
    variance = report.read_fit_table("component_variance")
    if len(variance):
        variance = variance.select("scale", "component", "cumulative_share")
        kept_count = min(report.options.components, variance["component"].n_unique())
        min_share = variance.filter(component=kept_count)["cumulative_share"].to_numpy().min()
        figures["PCA variance"] = ReportFigure(
            f"Variance kept by the PCA: {report.title}",
            partial(_draw_variance, variance, kept_count),
            variance,
            subtitle=f"Final model, {format_count(int(clusters['n_tiles'].sum()), 'tile')}",
            caption=(
                f"The dashed line marks the {kept_count:,} components that the model uses. They "
                f"keep at least {min_share:.1%} of each scale's variance."
            ),
        )
    return Section(f"Tile features and clusters: {report.title}", text, [table], figures, galleries)


def _draw_votes(
    points: pl.DataFrame, styles: Mapping[str, tuple[str, str]], mixed_share: float
) -> Figure:
    """Draw the vote shares. `styles` has each group's title and colour, the two classes first."""
    groups = [
        PointGroup(title, colour, points.filter(group_name=name).drop("group_name").to_numpy())
        for name, (title, colour) in styles.items()
    ]
    figure, axes = draw_scatter(
        groups, f"Votes for {groups[0].title}", f"Votes for {groups[1].title}"
    )
    far_share = 1 - mixed_share
    axes.plot(
        [mixed_share, mixed_share, far_share],
        [far_share, mixed_share, mixed_share],
        **REFERENCE_LINE_STYLE,
    )
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _draw_variance(variance: pl.DataFrame, kept_count: int) -> Figure:
    figure, axes = create_plot(
        "Principal components", "Variance explained", height_in=2, left_in=0.72
    )
    for (scale,), rows in variance.sort("scale", "component").group_by(
        "scale", maintain_order=True
    ):
        label = "Smallest field" if scale == 1 else f"{2 ** (scale - 1)} times as wide"
        axes.plot([0, *rows["component"]], [0, *rows["cumulative_share"]], label=label)
    axes.axvline(kept_count, **REFERENCE_LINE_STYLE)
    axes.set(xlim=(0, None), ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if variance["scale"].n_unique() > 1:
        axes.legend(loc="lower center")
    return figure
