"""Build the `reviews` asset, which lists a cohort's reviews and their effect."""

from collections.abc import Iterator
from datetime import UTC

import polars as pl

from molpath_platform.assets.cohorts.slide_reviews import (
    ReviewMatch,
    fingerprint_reviews,
    list_cohort_reviews,
    match_reviews,
)
from molpath_platform.assets.plan import LABELS, SLIDES
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.errors import format_list
from molpath_platform.warehouse.schema import Row

REVIEWS = "reviews"
ASSET = Asset(
    REVIEWS,
    "The slides, regions and labels that reviewers excluded, kept or flagged in the viewer.",
    "cohorts",
    (REVIEWS,),
)


def build_reviews_step(project: Project, cohort_name: str, *, has_labels: bool) -> Step:
    """Build the step that lists the reviews of `cohort_name`.

    Args:
        project: The project.
        cohort_name: The name of a cohort that has slides or feature files.
        has_labels: Whether a study uses the cohort, which then has a `labels` step.
    """
    optional_ids = [format_step_id(LABELS, cohort_name)] if has_labels else []
    return Step(
        ASSET,
        cohort_name,
        _materialize_reviews,
        depend_on_whole(format_step_id(SLIDES, cohort_name), *optional_ids),
        {"cohorts": sorted(project.config.cohorts)},
        lambda: fingerprint_reviews(list_cohort_reviews(project, cohort_name)),
        optional=frozenset(optional_ids),
        is_quick=True,
    )


def format_patient_labels(labels: pl.DataFrame, patient_id: str | None) -> dict[str, str | None]:
    """Return the label of `patient_id` in each `study/target` of `labels`, as text."""
    outcome = pl.format("time {}, event {}", "time", "event")
    rows = labels.filter(pl.col("patient_id").eq_missing(patient_id)).select(
        key=pl.format("{}/{}", "study", "target"), label=pl.coalesce("label", outcome)
    )
    return dict(rows.iter_rows())


def _materialize_reviews(context: StepContext) -> StepOutput:
    cohort_name = context.cohort
    reviews = list_cohort_reviews(context.project, cohort_name)
    if not reviews:
        return StepOutput({REVIEWS: []})
    slides = context.read_table(format_step_id(SLIDES, cohort_name), "slide_files").to_dicts()
    labels_id = format_step_id(LABELS, cohort_name)
    labels = context.read_table(labels_id, "labels") if context.records.get(labels_id) else None
    matches = [
        match
        for match in match_reviews(reviews, cohort_name, slides)
        if match.slide or match.review.cohort == cohort_name
    ]
    rows = [_build_row(match, labels) | {"cohort": cohort_name} for match in matches]
    return StepOutput({REVIEWS: rows}, warnings=list(_format_warnings(matches)))


def _build_row(match: ReviewMatch, labels: pl.DataFrame | None) -> Row:
    review, slide, is_replaced = match
    row = review.model_dump(
        include={"slide_id", "patient_id", "action", "reason", "reviewer"}
        | {"prediction_seen", "review_id"}
    )
    row["reviewed_at"] = review.reviewed_at.astimezone(UTC).replace(tzinfo=None)
    if review.polygon:
        vertices = (f"{x:.1f} {y:.1f}" for x, y in (*review.polygon, review.polygon[0]))
        row["polygon"] = f"POLYGON (({', '.join(vertices)}))"
    if slide is None:
        return row | {"status": "slide_missing"}
    row |= {"slide_id": slide["slide_id"], "patient_id": slide["patient_id"]}
    if review.action != "flag_label":
        return row | {"status": "slide_replaced" if is_replaced and review.polygon else "applied"}
    current = {} if labels is None else format_patient_labels(labels, slide["patient_id"])
    changed_keys = (key for key, label in review.labels.items() if current.get(key, label) != label)
    studies = sorted({key.partition("/")[0] for key in changed_keys})
    return row | {"status": "label_changed" if studies else "flagged", "changed_studies": studies}


def _format_warnings(matches: list[ReviewMatch]) -> Iterator[str]:
    replaced = [match.review for match in matches if match.is_replaced]
    if slide_ids := {review.slide_id for review in replaced if review.action == "exclude_slide"}:
        yield (
            f"The file of {format_list(sorted(slide_ids), 4)} was replaced after a review excluded "
            "it. It stays excluded until the review is undone."
        )
    if slide_ids := {review.slide_id for review in replaced if review.is_region}:
        yield (
            f"The file of {format_list(sorted(slide_ids), 4)} was replaced, so the regions that "
            "were drawn on it are not applied. Undo them, and draw them again."
        )
