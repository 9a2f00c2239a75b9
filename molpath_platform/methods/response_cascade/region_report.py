"""The report section on the cascade's regions: their accuracy, their location and their t-SNE."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from molpath_platform.methods.common.scatter import PointGroup, draw_scatter
from molpath_platform.methods.response_cascade.options import PART_NAMES
from molpath_platform.reports.content import Gallery, ReportFigure, ReportTable, Section
from molpath_platform.reports.figures.plotting import get_colour
from molpath_platform.reports.formatting import format_count, format_estimate, format_scope_title
from molpath_platform.reports.tables import build_table
from molpath_platform.reports.target import TargetReport
from molpath_platform.warehouse.schema import Row

PATIENT_KEY = ("cohort", "patient_id")
_SCORE_COLUMN_BY_PART = {
    "svm_grade_only": "grade_scores",
    "svm": "crossed_scores",
    "forest": "forest_scores",
}
_RESAMPLE_COUNT = 1000
_MAX_MAP_COUNT = 4
_MIN_TSNE_POINT_COUNT = 6
_MAX_TSNE_POINT_COUNT = 2000


def build_region_section(report: TargetReport, patients: pl.DataFrame) -> Section:
    """Build the section from `patients`: PATIENT_KEY, `split`, `label`, `predicted`, `stage`."""
    regions = (
        report.read_prediction_table("region_predictions")
        .join(patients, on=PATIENT_KEY)
        .sort(*PATIENT_KEY, "slide_id", "y", "x")
    )
    labelled_regions = regions.filter(pl.col("label").is_in(list(report.classes)))
    figures = {}
    if labelled_regions.select(PATIENT_KEY).n_unique() >= _MIN_TSNE_POINT_COUNT:
        figures = dict(_iter_tsne_figures(report, labelled_regions))
    return Section(
        f"Regions: {report.title}",
        f"The SVM and the forest score the nuclei of squares of {report.options.region_side_um:g} "
        "µm, which are chosen where the CNN finds cancer.",
        [_build_accuracy_table(report, labelled_regions)],
        figures,
        list(_iter_region_maps(report, regions)) if report.has_slides else [],
    )


def measure_region_accuracy(
    labels: np.ndarray, calls: np.ndarray, patient_ids: Sequence[str]
) -> Row:
    """Return the accuracy as `value` with its 95% interval, and Cohen's `kappa`.

    Args:
        labels: The class index of each region's patient.
        calls: The class index that was predicted for each region.
        patient_ids: Each region's patient. The bootstrap resamples patients, not regions.
    """
    is_correct = labels == calls
    patient_indices = np.unique(patient_ids, return_inverse=True)[1]
    correct_counts = np.bincount(patient_indices, is_correct)
    region_counts = np.bincount(patient_indices)
    samples = np.random.default_rng(0).choice(
        len(region_counts), (_RESAMPLE_COUNT, len(region_counts))
    )
    resampled = correct_counts[samples].sum(axis=1) / region_counts[samples].sum(axis=1)
    # Without variation between patients, the bootstrap says nothing about the uncertainty.
    interval = np.quantile(resampled, [0.025, 0.975]).tolist() if np.ptp(resampled) else [None] * 2
    accuracy = float(is_correct.mean())
    chance = sum((labels == index).mean() * (calls == index).mean() for index in np.unique(labels))
    return {
        "n_regions": len(labels),
        "value": accuracy,
        "ci_low": interval[0],
        "ci_high": interval[1],
        "kappa": float((accuracy - chance) / (1 - chance)) if chance < 1 else None,
    }


def _build_accuracy_table(report: TargetReport, regions: pl.DataFrame) -> ReportTable:
    rows = []
    for (cohort, split), scope_regions in regions.group_by("cohort", "split", maintain_order=True):
        for part, score_column in _SCORE_COLUMN_BY_PART.items():
            scored = scope_regions.drop_nulls(score_column)
            if scored.is_empty():
                continue
            accuracy = measure_region_accuracy(
                scored["label"].cast(pl.Enum(report.classes)).to_physical().to_numpy(),
                scored[score_column].list.arg_max().to_numpy(),
                scored["patient_id"].to_list(),
            )
            scope = {"cohort": cohort, "split": split, "n": scored["patient_id"].n_unique()}
            rows.append(scope | {"member": part} | accuracy)
    return build_table(
        "Accuracy by region",
        pl.DataFrame(rows, infer_schema_length=None),
        {
            "Patients": lambda row: format_scope_title(
                report.display.get_name(row["cohort"]), row["split"], row["n"]
            ),
            "Member": lambda row: PART_NAMES[row["member"]],
            "Regions": "n_regions",
            "Accuracy (95% CI)": format_estimate,
            "Kappa": "kappa",
        },
        "A region has its patient's label. The intervals resample patients, and treat the fitted "
        "models as fixed.",
    )


def _iter_region_maps(report: TargetReport, regions: pl.DataFrame) -> Iterator[Gallery]:
    """Yield a map for each called class. A patient for whom the SVM decided is preferred."""
    slides = (
        regions.group_by("cohort", "slide_id", "predicted", "label", "stage")
        .len()
        .sort("predicted", pl.col("stage") != "svm", -pl.col("len").cast(int), "cohort", "slide_id")
        .unique("predicted", keep="first", maintain_order=True)
    )
    for row in slides.head(_MAX_MAP_COUNT).iter_rows(named=True):
        squares = regions.filter(cohort=row["cohort"], slide_id=row["slide_id"]).select(
            "x", "y", class_index=pl.col("crossed_scores").list.arg_max()
        )
        images = report.render_slide_map(
            row["cohort"], row["slide_id"], squares, report.options.region_side_um
        )
        heading = (
            f"The SVM's calls of {format_count(row['len'], 'chosen region')}. The "
            f"{PART_NAMES[row['stage']]} decided, and called the patient "
            f"{report.class_titles[row['predicted']]}"
        )
        if row["label"]:
            heading += f" (labelled {report.class_titles.get(row['label'], row['label'])})"
        if images:
            yield heading, images


def _iter_tsne_figures(
    report: TargetReport, regions: pl.DataFrame
) -> Iterator[tuple[str, ReportFigure]]:
    # Folds can have different subtypes, so the score columns are aligned by subtype name.
    region_subtypes = regions["subtypes"].to_list()
    names = sorted({name for subtypes in region_subtypes for name in subtypes}, key=str)
    aligned_scores = []
    for subtypes, subtype_scores in zip(
        region_subtypes, regions["subtype_scores"].to_list(), strict=True
    ):
        scores_by_name = dict(zip(subtypes, subtype_scores, strict=True))
        aligned_scores.append([scores_by_name.get(name, 0) for name in names])
    scores_by_labelling = {"grade alone": np.array(regions["grade_scores"].to_list())}
    if len(names) > 1:
        crossed_scores = regions["crossed_scores"].to_list()
        scores_by_labelling["grade and subtype"] = np.hstack([crossed_scores, aligned_scores])
    patient_indices = regions.select(pl.struct(PATIENT_KEY).rle_id()).to_series().to_numpy()
    _, first_rows, region_counts = np.unique(patient_indices, return_index=True, return_counts=True)
    labels = regions["label"].to_numpy()
    cohorts = ", ".join(map(report.display.get_name, regions["cohort"].unique().sort()))
    for labelling, scores in scores_by_labelling.items():
        patient_scores = np.add.reduceat(scores, first_rows) / region_counts[:, None]
        for unit, points in (
            ("region", _compute_tsne(scores, labels)),
            ("patient", _compute_tsne(patient_scores, labels[first_rows])),
        ):
            yield (
                f"t-SNE {unit}s {labelling}",
                ReportFigure(
                    f"t-SNE of the SVM of {labelling}: {report.title}",
                    partial(_draw_tsne, report, points),
                    points,
                    subtitle=f"{cohorts} ({format_count(len(points), unit)})",
                    caption=(
                        f"A point is a held-out {unit}, coloured by the true label. Nearby points "
                        "have similar scores, and larger distances have no meaning."
                    ),
                ),
            )


def _compute_tsne(scores: np.ndarray, labels: np.ndarray) -> pl.DataFrame:
    """Embed a sample of `scores`, shape (points, scores), and return `label`, `x` and `y`."""
    from sklearn.manifold import TSNE

    indices = np.random.default_rng(0).permutation(len(scores))[:_MAX_TSNE_POINT_COUNT]
    tsne = TSNE(perplexity=min(30, len(indices) / 5), max_iter=300, init="random", random_state=0)
    x, y = tsne.fit_transform(scores[indices]).T
    return pl.DataFrame({"label": labels[indices].tolist(), "x": x, "y": y})


def _draw_tsne(report: TargetReport, points: pl.DataFrame) -> Figure:
    groups = [
        PointGroup(title, get_colour(index), points.filter(label=name).drop("label").to_numpy())
        for index, (name, title) in enumerate(report.class_titles.items())
    ]
    figure, axes = draw_scatter(groups, "t-SNE 1", "t-SNE 2")
    axes.set(xticks=[], yticks=[])
    return figure
