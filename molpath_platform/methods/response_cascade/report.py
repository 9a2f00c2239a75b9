"""The report sections of `response_cascade`: its routing, its regions and its models of nuclei."""

from collections.abc import Iterator

import polars as pl

from molpath_platform.methods.response_cascade.options import PART_NAMES
from molpath_platform.methods.response_cascade.region_report import (
    PATIENT_KEY,
    build_region_section,
)
from molpath_platform.methods.response_cascade.routing import MAX_MARGIN
from molpath_platform.nuclei.columns import format_feature_names
from molpath_platform.reports.content import Section
from molpath_platform.reports.tables import build_table
from molpath_platform.reports.target import TargetReport

_TOP_FEATURE_COUNT = 15
_STATISTIC_TITLES = {"mean": "mean", "std": "standard deviation"}
_PAIRING_TITLES = {"nearest": "nearest neighbour", "radius": "neighbours within 20 µm"}
_RANGE_TITLES = {"region": "region's range", "cohort": "cohort's range", "zero": "range from zero"}


def build_sections(report: TargetReport) -> Iterator[Section]:
    """Yield the sections on which stage decided, on the regions, and on the models of nuclei."""
    patients = report.read_prediction_table("patient_predictions")
    routes = report.read_prediction_table("cascade_routes").join(
        patients.select(*PATIENT_KEY, "split", "label", "predicted"), on=PATIENT_KEY
    )
    yield _build_routing_section(report, routes)
    yield build_region_section(
        report, routes.select(*PATIENT_KEY, "split", "label", "predicted", "stage")
    )
    fits = report.read_fit_table("cascade_fits")
    if len(fits):
        yield _build_model_section(report, fits)


def _build_routing_section(report: TargetReport, routes: pl.DataFrame) -> Section:
    is_correct = pl.col("label") == pl.col("predicted")
    stages = routes.group_by("cohort", "stage", "why").agg(
        n=pl.len(), n_labelled=is_correct.count(), n_correct=is_correct.sum()
    )
    text = "The SVMs and forests pass on patients with too few nuclei."
    if unreached_count := (routes["cnn_threshold"] == MAX_MARGIN).sum():
        text += (
            f" For {unreached_count:,} of {len(routes):,} patients, no margin could select the "
            "CNN, because their model's validation patients did not show that it reaches "
            f"`cnn_precision` ({report.options.cnn_precision:g})."
        )
    table = build_table(
        "Which stage decided",
        stages.sort("cohort", "stage", "why"),
        {
            "Cohort": lambda row: report.display.get_name(row["cohort"]),
            "Decided by": lambda row: PART_NAMES[row["stage"]],
            "Because": "why",
            "Patients": "n",
            "Correct calls": lambda row: (
                f"{row['n_correct']:,} of {row['n_labelled']:,}" if row["n_labelled"] else None
            ),
        },
    )
    return Section(f"The cascade: {report.title}", text, [table])


def _build_model_section(report: TargetReport, fits: pl.DataFrame) -> Section:
    fit_table = build_table(
        "The final model",
        fits,
        {
            "CNN's margin threshold": "cnn_threshold",
            "Training regions": "n_regions",
            "Combinations of grade and subtype": "n_combinations",
            "Out-of-bag error, combinations": "oob_error",
            "Out-of-bag error, grade alone": "oob_error_grade_only",
        },
        "The forests' out-of-bag error is by region, so a patient's other regions bias it low.",
    )
    features = report.read_fit_table("feature_importance").sort("forest", descending=True)
    feature_table = build_table(
        "Leading features",
        features.head(_TOP_FEATURE_COUNT),
        {
            "Feature of nuclei": lambda row: format_feature_names(row["feature"].partition(".")[0]),
            "Statistic over the region": lambda row: _describe_statistic(row["feature"]),
            "Importance in the forest": lambda row: f"{row['forest']:.2%}",
            "Importance in the SVM": lambda row: f"{row['svm']:.2%}",
        },
        "Importance is the share of the forest's decrease in impurity, or of the SVM's squared "
        f"weights, among {len(features):,} features.",
    )
    return Section(f"Models of nuclei: {report.title}", tables=[fit_table, feature_table])


def _describe_statistic(feature: str) -> str:
    """Describe the part of one of REGION_FEATURE_NAMES that follows the nuclear feature."""
    _, *settings, statistic = feature.split(".")
    if not settings:
        return _STATISTIC_TITLES[statistic]
    pairing, value_range = settings
    return (
        f"{statistic.replace('_', ' ')} ({_PAIRING_TITLES[pairing]}, {_RANGE_TITLES[value_range]})"
    )
