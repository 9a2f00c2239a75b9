"""The table that accounts for a cohort's slides and patients in a study."""

from collections import Counter
from collections.abc import Mapping, Sequence

import polars as pl

from molpath_platform.errors import SlideFailureCode, format_list
from molpath_platform.reports.content import ReportTable

type _Count = tuple[str, str | None, str | None, int | None, int | None]

_SCHEMA = {
    "stage": pl.String,
    "target": pl.String,
    "reason": pl.String,
    "slides": pl.Int64,
    "patients": pl.Int64,
}
_STAGE_TITLES = {
    "found": "Found",
    "dropped": "Dropped: {reason}",
    "scored": "Scored",
    "unfamiliar": "… unlike the training slides",
    "seen": "… used in training, so not evaluated",
    "unlabelled": "… without a label for {targets}: {reason}",
}
FAILURE_TITLES: Mapping[str, str] = {
    SlideFailureCode.INACCESSIBLE: "the file cannot be opened",
    SlideFailureCode.UNREADABLE: "the file is corrupt or truncated",
    SlideFailureCode.UNSUPPORTED_FORMAT: "unsupported file format",
    SlideFailureCode.NOT_BRIGHTFIELD: "not a brightfield image",
    SlideFailureCode.NOT_HE: "not stained with H&E",
    SlideFailureCode.MPP_MISSING: "unknown resolution (mpp)",
    SlideFailureCode.MPP_IMPLAUSIBLE: "implausible resolution (mpp)",
    SlideFailureCode.TOO_COARSE: "resolution too low for the tiles",
    SlideFailureCode.TOO_LARGE: "too large",
    SlideFailureCode.NO_TISSUE: "no tile passed quality control",
    SlideFailureCode.GATE: "rejected by a gate",
    SlideFailureCode.DUPLICATE: "duplicate of another slide",
    SlideFailureCode.AMBIGUOUS_ID: "slide id shared by different files",
    SlideFailureCode.COPYING: "the file is still being written",
    SlideFailureCode.CHANGED: "the file changed during the run",
    SlideFailureCode.WORKER_CRASHED: "the worker process crashed",
    SlideFailureCode.OUT_OF_MEMORY: "out of memory",
    SlideFailureCode.BAD_FEATURES: "invalid features",
    SlideFailureCode.FEATURES_MISMATCH: "features differ from the rest of the cohort",
    SlideFailureCode.FEATURES_MISSING: "no feature file",
    SlideFailureCode.FEATURES_MISALIGNED: "the features do not fit the slide",
    SlideFailureCode.ANNOTATIONS_MISSING: "no annotation file",
    SlideFailureCode.BAD_ANNOTATIONS: "invalid annotation file",
    SlideFailureCode.NUCLEUS_LABELS_MISSING: "no nucleus label image",
    SlideFailureCode.BAD_NUCLEUS_LABELS: "invalid nucleus label image",
    SlideFailureCode.NO_NUCLEI: "no nuclei found",
    SlideFailureCode.EXCLUDED: "excluded by the configuration",
    SlideFailureCode.REVIEWED: "excluded in a review",
    SlideFailureCode.OTHER: "other causes",
}


def build_inclusion_table(
    cohort: str, stages: Sequence[pl.DataFrame], predictions: pl.DataFrame, labels: pl.DataFrame
) -> ReportTable:
    """Build the table of found, dropped, scored and unlabelled slides and patients.

    Args:
        cohort: The cohort's name, which is the caption.
        stages: The per-slide tables in processing order, starting with `slide_files`. Each has
            `slide_id` and `reason`, and may have `reason_code`.
        predictions: The study's rows of `slide_predictions`.
        labels: The study's rows of `labels`.
    """
    slides = stages[0]
    rows: list[_Count] = [("found", None, None, len(slides), slides["patient_id"].n_unique())]
    for category, slide_count in Counter(find_drop_reasons(stages).values()).most_common():
        rows.append(("dropped", None, category, slide_count, None))
    scored = predictions.unique("slide_id")
    outliers = predictions.filter("unfamiliar").unique("slide_id")
    seen = predictions.filter(split="seen").unique("slide_id")
    for stage, stage_slides in {"scored": scored, "unfamiliar": outliers, "seen": seen}.items():
        if len(stage_slides) or stage == "scored":
            rows.append(
                (stage, None, None, len(stage_slides), stage_slides["patient_id"].n_unique())
            )
    is_scored = pl.col("patient_id").is_in(scored["patient_id"].to_list())
    unlabelled = labels.filter(is_scored).drop_nulls("unlabelled")
    for target, reason, patient_count in sorted(
        unlabelled.group_by("target", "unlabelled").len().iter_rows()
    ):
        rows.append(("unlabelled", target, reason, None, patient_count))
    data = pl.DataFrame(rows, _SCHEMA, orient="row").select(
        pl.lit(cohort).alias("cohort"), pl.all()
    )
    # The targets of a screen share one row if they lack a label for the same reason and count.
    merged = data.group_by(pl.exclude("cohort", "target"), maintain_order=True).agg("target")
    table_rows = [
        [
            _STAGE_TITLES[row["stage"]].format(
                targets=format_list(filter(None, row["target"])), reason=row["reason"]
            ),
            row["slides"],
            row["patients"],
        ]
        for row in merged.iter_rows(named=True)
    ]
    return ReportTable(cohort, ["", "Slides", "Patients"], table_rows, data=data)


def find_drop_reasons(stages: Sequence[pl.DataFrame]) -> dict[str, str]:
    """Return why the first of `stages` that dropped a slide did so, by slide id."""
    category_by_slide: dict[str, str] = {}
    for stage in stages:
        for row in stage.drop_nulls("reason").iter_rows(named=True):
            category = FAILURE_TITLES.get(row.get("reason_code", ""), row["reason"])
            category_by_slide.setdefault(row["slide_id"], category)
    return category_by_slide
