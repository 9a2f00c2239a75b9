"""List the reviews on disk, and whether the published results reflect each."""

from datetime import UTC
from pathlib import Path

from molpath_platform.api.reviews import list_reviews
from molpath_platform.cohorts.reviews import REVIEW_SUFFIX, Review
from molpath_platform.files import compute_digest
from molpath_platform.integrity import get_stamp
from molpath_platform.paths import REVIEWS_NAME
from molpath_platform.viewer.responses import Json
from molpath_platform.viewer.snapshot import Snapshot
from molpath_platform.warehouse.schema import Row

_REVIEW_FIELDS = {"cohort", "slide_id", "action", "reason", "reviewer", "polygon"}


def compute_version(root: Path) -> str:
    """Return a digest that changes when a review of the project at `root` is added or undone."""
    paths = sorted((root / REVIEWS_NAME).glob(f"*{REVIEW_SUFFIX}"))
    return compute_digest([(path.name, get_stamp(path)) for path in paths])


def describe_reviews(snapshot: Snapshot, cohort: str, slide_id: str) -> Json:
    """List the reviews, newest first. An undone one is listed until a run has applied that.

    Args:
        snapshot: The project's state.
        cohort: If not empty, list only this cohort's reviews.
        slide_id: If not empty, list only this slide's reviews.
    """
    root = snapshot.project.root
    version = compute_version(root)
    published_rows = snapshot.read_table("reviews", ["review_id", "slide_id", "status"])
    row_by_id = {row["review_id"]: row for row in published_rows.to_dicts()}
    review_by_id = {
        review.review_id: review
        for review in (*list_reviews(root, undone=True), *list_reviews(root))
        if not review.undone_at or review.review_id in row_by_id
    }
    descriptions = [
        describe_review(review, row_by_id.get(review_id))
        for review_id, review in review_by_id.items()
    ]
    descriptions.sort(key=lambda description: description["reviewed_at"], reverse=True)
    return {
        "version": version,
        "reviews": [
            description
            for description in descriptions
            if cohort in ("", description["cohort"]) and slide_id in ("", description["slide_id"])
        ],
    }


def describe_review(review: Review, published_row: Row | None) -> Json:
    """Describe `review`, whose row in the warehouse's `reviews`, if any, is `published_row`."""
    is_undone = review.undone_at is not None
    return review.model_dump(include=_REVIEW_FIELDS) | {
        "id": review.review_id,
        # The published row has the present id of a slide whose file was renamed.
        "slide_id": published_row["slide_id"] if published_row else review.slide_id,
        "reviewed_at": review.reviewed_at.astimezone(UTC).isoformat(timespec="microseconds"),
        "is_undone": is_undone,
        "is_applied": is_undone == (published_row is None),
        "status": published_row["status"] if published_row else None,
    }
