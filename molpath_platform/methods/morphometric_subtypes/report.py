"""The report sections of `morphometric_subtypes`: the subtypes and their leading biomarkers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from molpath_platform.methods.common.scatter import PointGroup, draw_scatter
from molpath_platform.methods.morphometric_subtypes.options import describe_unstable_clusters
from molpath_platform.nuclei.columns import format_feature_names
from molpath_platform.reports.content import Finding, ReportFigure, ReportTable, Section
from molpath_platform.reports.figures.plotting import create_plot, get_colour
from molpath_platform.reports.tables import build_table
from molpath_platform.reports.target import TargetReport
from molpath_platform.stats.pca import compute_pca

_STABILITY_COLUMNS = {"Ambiguous pairs": "pac", "p of the gaps": "gap_p", "Stable": "is_stable"}
_OTHER_COHORT_COLOUR = "#cccccc"
_NUCLEUS_CROP_UM = 32
_NUCLEUS_CROP_PX = 112


def build_sections(report: TargetReport) -> Iterator[Section]:
    """Yield the section on the subtypes, then example nuclei if the slides are available."""
    yield _build_subtype_section(report)
    biomarkers = report.read_fit_table("biomarkers")
    if report.has_slides and len(biomarkers):
        yield _build_biomarker_section(report, biomarkers)


def _build_subtype_section(report: TargetReport) -> Section:
    candidates = report.read_prediction_table("candidate_subtypes")
    is_exploratory = candidates["is_exploratory"].any()
    figures = {}
    matrix = report.read_fit_table("consensus_matrix")
    if len(matrix):
        figures["Consensus matrix"] = _build_consensus_figure(matrix, is_exploratory=is_exploratory)
    profiles = report.read_prediction_table("morphometric_profiles").join(
        candidates, on=("cohort", "patient_id"), maintain_order="left"
    )
    if len(profiles):
        figures |= _iter_profile_figures(report, profiles)
    tables = _build_subtype_tables(report)
    text = "No stable clusters were found, so there are no subtypes."
    finding = Finding("Subtypes", "fail", text)
    if is_exploratory:
        is_forced = len(report.classes) > 1
        cluster_count = len(report.classes) if is_forced else candidates["group_name"].n_unique()
        text = describe_unstable_clusters(cluster_count, is_forced=is_forced)
        if is_forced:
            finding = Finding("Subtypes", "warning", text)
        sizes = candidates.group_by("cohort", "group_name").len("n").sort("cohort", "group_name")
        tables.append(
            build_table(
                "Exploratory groups, which are not subtypes",
                sizes,
                {
                    "Cohort": partial(_get_name, report, "cohort"),
                    "Group": "group_name",
                    "Patients": "n",
                },
            )
        )
    elif len(report.classes) > 1:
        text = f"{len(report.classes)} stable subtypes were found in the training patients."
        finding = Finding("Subtypes", "pass", text)
    return Section("Subtypes", text, tables, figures, findings=[finding])


def _get_name(report: TargetReport, column: str, row: Mapping[str, Any]) -> str:
    return report.display.get_name(row[column])


def _build_subtype_tables(report: TargetReport) -> list[ReportTable]:
    cohort_column = {"Cohort": partial(_get_name, report, "cohort")}
    stability = build_table(
        "Stability of each number of clusters",
        report.read_fit_table("consensus_scores"),
        {
            "Clusters": "k",
            "Patients in the smallest": "smallest",
            **_STABILITY_COLUMNS,
            "Chosen": "is_chosen",
        },
        "A pair of patients is ambiguous if it shares a cluster in 10% to 90% of the resamples. "
        "p is how often a uniform cloud has gaps as deep between its clusters.",
    )
    if len(report.classes) < 2:
        return [stability]
    counts = build_table(
        "Patients by subtype",
        report.read_prediction_table("refined_subtypes")
        .group_by("cohort", "transferred", refined="group_name")
        .len("n")
        .sort(pl.all()),
        {
            **cohort_column,
            "Transferred subtype": partial(_get_name, report, "transferred"),
            "Refined subtype": partial(_get_name, report, "refined"),
            "Patients": "n",
        },
        "A transferred subtype is that of the nearest training mean. A refined one comes from "
        "clustering the cohort itself, if those clusters are stable.",
    )
    rows = report.read_prediction_table("subtype_separation")
    separation = build_table(
        "Separation of the subtypes",
        rows,
        {
            **cohort_column,
            "Subtypes": "labels",
            "Patients": "n",
            "Pseudo-F": "permanova_f",
            "R²": "permanova_r2",
            "p": "permanova_p",
        },
        "PERMANOVA describes the separation. It tests nothing, since the groups were made from "
        "these profiles.",
    )
    agreement = build_table(
        "Subtypes found again in each cohort",
        rows.filter(labels="refined"),
        {
            **cohort_column,
            **_STABILITY_COLUMNS,
            "Agreement with the transferred": lambda row: f"{row['agreement']:.0%}",
            "χ²": "chi2",
            "p of χ²": "chi2_p",
        },
    )
    return [stability, counts, separation, agreement]


def _build_biomarker_section(report: TargetReport, biomarkers: pl.DataFrame) -> Section:
    descriptions = dict(biomarkers.select("biomarker", "description").iter_rows())
    examples = report.read_fit_table("biomarker_examples")
    galleries = []
    for (biomarker,), nuclei in examples.group_by("biomarker", maintain_order=True):
        images = report.render_tiles(
            nuclei, side_um=_NUCLEUS_CROP_UM, is_centred=True, size_px=_NUCLEUS_CROP_PX
        )
        description = format_feature_names(descriptions[biomarker])
        galleries.append((f"Biomarker {biomarker}: {description}", images))
    text = (
        f"Those that vary most between patients. Each picture is {_NUCLEUS_CROP_UM} µm wide, with "
        "its nucleus in the middle."
    )
    return Section("Leading biomarkers", text, galleries=galleries)


def _build_consensus_figure(rows: pl.DataFrame, *, is_exploratory: bool) -> ReportFigure:
    """Build the heat map of one model's `rows` of the `consensus_matrix` table."""
    matrix = np.array(rows["consensus"].to_list())
    columns = [f"consensus_{position}" for position in rows["position"]]
    source_data = rows.select("position", "cluster").hstack(
        pl.DataFrame(matrix, columns, orient="row")
    )
    stability = ", not stable" if is_exploratory else ""
    return ReportFigure(
        f"Consensus of {rows['cluster'].n_unique()} morphometric clusters{stability}",
        partial(_draw_consensus_matrix, matrix),
        source_data,
        subtitle=f"Training patients (n = {len(rows):,})",
        caption="Stable clusters appear as dark squares on a white background.",
        is_preview=True,
    )


def _draw_consensus_matrix(matrix: np.ndarray) -> Figure:
    figure, axes = create_plot(
        "Patients", "Patients", width_in=2.6, left_in=0.25, right_in=0.75, bottom_in=0.25
    )
    image = axes.imshow(matrix, cmap="Blues", vmin=0, vmax=1)
    colour_axes = axes.inset_axes((1.04, 0, 0.05, 1))
    figure.colorbar(image, colour_axes, label="Share of resamples in one cluster")
    axes.set(xticks=[], yticks=[])
    return figure


def _iter_profile_figures(
    report: TargetReport, profiles: pl.DataFrame
) -> Iterator[tuple[str, ReportFigure]]:
    """Yield a figure of each cohort's profiles on two principal components.

    The components are fitted to all cohorts together, which makes a shift between them visible.

    Args:
        report: Supplies the display names.
        profiles: The `morphometric_profiles` rows of all cohorts, with their candidate subtypes.
    """
    scores = compute_pca(np.array(profiles["profile"].to_list())).scores
    xy = scores[:, :2]
    shares = xy.var(axis=0) / (scores.var(axis=0).sum() or 1)
    axis_labels = [f"Component {index + 1} ({share:.0%})" for index, share in enumerate(shares)]
    points = pl.DataFrame(
        {
            "cohort": profiles["cohort"],
            "group": profiles["group_name"],
            "component_1": xy[:, 0],
            "component_2": xy[:, -1],
        }
    )
    for cohort, patient_count in points.group_by("cohort", maintain_order=True).len().iter_rows():
        figure = ReportFigure(
            "Morphometric profiles",
            partial(_draw_profiles, report, points, cohort, axis_labels),
            points.sort(pl.all()),
            subtitle=f"{report.display.get_name(cohort)} (n = {patient_count:,})",
            caption="A point is a patient, and a percentage is a share of the variance.",
            is_preview=cohort == points["cohort"][0],
        )
        yield f"Profiles {cohort}", figure


def _draw_profiles(
    report: TargetReport, points: pl.DataFrame, cohort: str, axis_labels: Sequence[str]
) -> Figure:
    xy = points.select("component_1", "component_2").to_numpy()
    is_in_cohort = (points["cohort"] == cohort).to_numpy()
    groups = [PointGroup("Other cohorts", _OTHER_COHORT_COLOUR, xy[~is_in_cohort])]
    for index, name in enumerate(points["group"].unique().sort()):
        is_in_group = is_in_cohort & (points["group"] == name).to_numpy()
        groups.append(PointGroup(report.display.get_name(name), get_colour(index), xy[is_in_group]))
    return draw_scatter(groups, axis_labels[0], axis_labels[-1])[0]
