"""The declaration of the table of reviews."""

from molpath_platform.warehouse.schema import COHORT, SLIDE_ID, Table

REVIEW_TABLES: dict[str, Table] = {
    "reviews": Table(
        "Each review that has not been undone, and its effect.",
        f"""{COHORT}{SLIDE_ID}
    patient_id VARCHAR The slide's patient.
    action VARCHAR exclude_slide, exclude_region, keep_region or flag_label.
    reason VARCHAR The reviewer's reason.
    reviewer VARCHAR The reviewer's name.
    reviewed_at TIMESTAMP The time of the review, in UTC.
    status VARCHAR applied, flagged, label_changed, slide_missing or slide_replaced.
    prediction_seen BOOLEAN Whether the patient had a published prediction at `reviewed_at`.
    changed_studies VARCHAR[] For a flag, the studies in which the label has changed since.
    polygon VARCHAR A region's outline in level-0 pixels, as well-known text.
    review_id VARCHAR The name of the review's file in `reviews/`, without its suffix.""",
    ),
}
