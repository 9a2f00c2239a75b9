"""Match a cohort's reviews to its slides, and apply those that exclude slides or regions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from molpath_platform.cohorts.reviews import Polygon, Review, read_reviews
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.loss import get_allowed_loss
from molpath_platform.engine.project import Project
from molpath_platform.errors import SlideFailure, SlideFailureCode
from molpath_platform.files import compute_digest
from molpath_platform.paths import REVIEWS_NAME
from molpath_platform.warehouse.schema import Row

REGIONS_KEY = "review_regions"
"""The key, in the data of the `slides` step, of each slide's (action, polygon) pairs."""
_SOURCE_PREFIX = f"{REVIEWS_NAME}: "
_EXCLUDED = SlideFailure(SlideFailureCode.REVIEWED, "Excluded in a review.")


class ReviewMatch(NamedTuple):
    """A review, and the row of `slide_files` that it refers to, if there is one."""

    review: Review
    slide: Row | None
    is_replaced: bool = False
    """Whether the slide has the reviewed id, but other content."""


def list_cohort_reviews(project: Project, cohort_name: str) -> list[Review]:
    """List the reviews of `cohort_name`, and those whose cohort was renamed or removed."""
    cohorts = project.config.cohorts
    reviews = {review.review_id: review for review in read_reviews(project.root).values()}
    return [
        review
        for review in reviews.values()
        if review.cohort == cohort_name or review.cohort not in cohorts
    ]


def fingerprint_reviews(reviews: Iterable[Review]) -> dict[str, str]:
    """Return the sources of a step that reads `reviews`."""
    return {
        _SOURCE_PREFIX + review.review_id: compute_digest(review.model_dump_json())
        for review in reviews
    }


def list_exclusion_reviews(project: Project, cohort_name: str) -> list[Review]:
    """List the reviews that can change which slides or tiles of `cohort_name` are used."""
    reviews = list_cohort_reviews(project, cohort_name)
    return [review for review in reviews if review.action != "flag_label"]


def match_reviews(
    reviews: Iterable[Review], cohort_name: str, slides: Sequence[Row]
) -> list[ReviewMatch]:
    """Find the slide of each of `reviews`: by its content, or else by its id in `cohort_name`.

    A review of a duplicate applies to the copy that is used.
    """
    slide_by_id = {slide["slide_id"]: slide for slide in slides}
    slide_by_fingerprint = {
        slide["fingerprint"]: slide
        for slide in slides
        if slide.get("reason_code") != SlideFailureCode.DUPLICATE
    }
    matches = []
    for review in reviews:
        named_slide = slide_by_id.get(review.slide_id) if review.cohort == cohort_name else None
        if named_slide and review.fingerprint in (None, named_slide["fingerprint"]):
            slide = slide_by_fingerprint.get(review.fingerprint)
            is_duplicate = named_slide.get("reason_code") == SlideFailureCode.DUPLICATE
            matches.append(ReviewMatch(review, slide if is_duplicate else named_slide))
        elif review.fingerprint in slide_by_fingerprint:
            matches.append(ReviewMatch(review, slide_by_fingerprint[review.fingerprint]))
        else:
            matches.append(ReviewMatch(review, named_slide, is_replaced=named_slide is not None))
    return matches


def apply_reviews(context: StepContext, rows: list[Row]) -> dict[str, list[tuple[str, Polygon]]]:
    """Set the excluded `rows` of `slide_files` aside in place, and return the regions by slide id.

    A replaced slide stays excluded, but its regions are dropped: they outline other pixels.
    """
    reviews = list_exclusion_reviews(context.project, context.cohort)
    _guard_reviews(context, reviews)
    regions_by_slide = defaultdict(list)
    for review, slide, is_replaced in match_reviews(reviews, context.cohort, rows):
        if slide is None or slide["reason"]:
            continue
        if review.polygon is None:
            slide |= _EXCLUDED.to_columns()
        elif not is_replaced:
            regions_by_slide[slide["slide_id"]].append((str(review.action), review.polygon))
    return dict(regions_by_slide)


def _guard_reviews(context: StepContext, reviews: list[Review]) -> None:
    """Fail if many reviews have disappeared without being undone, as in an incomplete copy."""
    record = context.project.store.get_record(context.step.id)
    previous_names = {
        name for name in (record.sources if record else ()) if name.startswith(_SOURCE_PREFIX)
    }
    lost_names = previous_names - fingerprint_reviews(reviews).keys()
    if len(lost_names) > get_allowed_loss(0):
        lost_names -= _list_stored_sources(context.project.root)
    if len(lost_names) > get_allowed_loss(0):
        lost_ids = [name.removeprefix(_SOURCE_PREFIX) for name in lost_names]
        context.guard_against_loss(lost_ids, len(previous_names), "review files are missing")


def _list_stored_sources(root: Path) -> set[str]:
    """Return the source names of the reviews of all cohorts, including the undone ones."""
    reviews = read_reviews(root) | read_reviews(root, undone=True)
    return set(fingerprint_reviews(reviews.values()))
