"""Add, list and undo reviews. None of these waits for a run, and the next run applies them."""

import getpass
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import shapely
from pydantic import ValidationError

from molpath_platform.api.parameters import ParameterError, require_name
from molpath_platform.assets.cohorts.reviews import format_patient_labels
from molpath_platform.assets.cohorts.slide_listing import FAILURE_BY_PLACEHOLDER_FINGERPRINT
from molpath_platform.assets.plan import FEATURES, LABELS, SLIDES, format_study_key
from molpath_platform.assets.project import load_project
from molpath_platform.cohorts.review_regions import build_area
from molpath_platform.cohorts.reviews import (
    Review,
    archive_reviews,
    describe_problem,
    read_reviews,
    write_review,
)
from molpath_platform.config.loading import iterate_input_paths
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import format_step_id
from molpath_platform.errors import ConfigError
from molpath_platform.paths import REVIEWS_NAME
from molpath_platform.warehouse.schema import Row


def add_review(
    root: Path,
    cohort: str,
    slide_id: str,
    action: str,
    reason: str,
    *,
    reviewer: str | None = None,
    polygon: Sequence[Sequence[float]] | None = None,
) -> Review:
    """Validate a review, and write it to the project at `root`.

    Args:
        root: The project directory.
        cohort: The cohort's name.
        slide_id: The id as in the table `slides`.
        action: `exclude_slide`, `exclude_region`, `keep_region` or `flag_label`.
        reason: Why. It must not be empty.
        reviewer: The reviewer's name. By default, the user's login name.
        polygon: For a region, its (x, y) vertices in level-0 pixels, as in the table `patches`.

    Raises:
        ConfigError: An argument is invalid, or the slide is not known to the last run.
    """
    project = load_project(root)
    require_name("cohort", cohort, project.config.cohorts, "cohort")
    _require_own_directory(project)
    slides = _scan_table(project, SLIDES, cohort, "slide_files").collect()
    require_name("slide_id", slide_id, slides["slide_id"].to_list(), f"slide of {cohort}")
    slide = slides.filter(slide_id=slide_id).row(0, named=True)
    reviewed_at = datetime.now(UTC)
    fields = {
        "review_id": f"{reviewed_at:%Y%m%d-%H%M%S}-{secrets.token_hex(4)}",
        "cohort": cohort,
        "slide_id": slide_id,
        "action": action,
        "reason": reason,
        "reviewer": reviewer or getpass.getuser(),
        "reviewed_at": reviewed_at,
        "patient_id": slide["patient_id"],
        "prediction_seen": _has_prediction(project, slide["patient_id"]),
        "polygon": polygon,
    }
    if slide["fingerprint"] not in FAILURE_BY_PLACEHOLDER_FINGERPRINT:
        fields["fingerprint"] = slide["fingerprint"]
    if action == "flag_label":
        labels = _scan_table(project, LABELS, cohort, "labels").collect()
        fields["labels"] = format_patient_labels(labels, slide["patient_id"])
    try:
        review = Review.model_validate(fields)
    except ValidationError as error:
        raise ConfigError(f"Invalid review: {describe_problem(error)}.") from None
    if review.polygon:
        _check_region(project, slide, review.polygon)
    write_review(project.root, review)
    return review


def undo_review(root: Path, review_id: str) -> None:
    """Move the review `review_id` to `reviews/undone/`. Undoing it again has no effect.

    Raises:
        ConfigError: The project at `root` has no such review.
    """
    items = [item for item in read_reviews(root).items() if item[1].review_id == review_id]
    if not items and all(other.review_id != review_id for other in list_reviews(root, undone=True)):
        raise ParameterError("review_id", f"there is no review {review_id!r}.")
    archive_reviews(root, items)


def list_reviews(root: Path, *, undone: bool = False) -> list[Review]:
    """List the reviews in force, or the `undone` ones, oldest first, whether or not applied yet."""
    return list(read_reviews(root, undone=undone).values())


def _scan_table(project: Project, asset_key: str, cohort: str, table_name: str) -> pl.LazyFrame:
    """Scan the last output of a step, which is empty if the step has not run."""
    record = project.store.get_record(format_step_id(asset_key, cohort))
    if record is None:
        return pl.LazyFrame(schema=project.store.tables[table_name].schema)
    return project.store.scan_table(record, table_name)


def _has_prediction(project: Project, patient_id: str | None) -> bool:
    scans = (
        _scan_table(project, format_study_key(name, "predictions"), cohort, "patient_predictions")
        for name, study in project.config.studies.items()
        for cohort in study.cohorts
    )
    is_patient = pl.col("patient_id").eq_missing(patient_id)
    return any(len(scan.filter(is_patient).head(1).collect()) for scan in scans)


def _require_own_directory(project: Project) -> None:
    directory = (project.root / REVIEWS_NAME).resolve()
    for key, path in iterate_input_paths(project.config):
        if path.resolve() == directory:
            raise ConfigError(
                f"Reviews are written to {directory}, but that is the input directory of {key}. "
                "Rename the input directory."
            )


def _check_region(project: Project, slide: Row, polygon: Sequence[Sequence[float]]) -> None:
    """Raise ParameterError unless `polygon` can select tiles of `slide`."""
    if slide["width_px"] is None or slide["image_reason"]:
        raise ParameterError("polygon", f"{slide['slide_id']} has no readable slide to draw on.")
    if (
        not build_area(polygon)
        .intersection(shapely.box(0, 0, slide["width_px"], slide["height_px"]))
        .area
    ):
        raise ParameterError("polygon", "encloses no part of the slide.")
    embeddings = _scan_table(project, FEATURES, slide["cohort"], "embeddings")
    features = embeddings.filter(pl.col("reason").is_null(), slide_id=slide["slide_id"]).collect()
    if len(features) and features["extent_px"][0] is None:
        raise ParameterError(
            "polygon", f"the positions of the tiles in {slide['feature_path']} are not known."
        )
