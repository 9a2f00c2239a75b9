"""Load the labels behind a study's out-of-fold predictions."""

from typing import TYPE_CHECKING

import polars as pl

from molpath_platform.assets.plan import LABELS
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id

if TYPE_CHECKING:
    from molpath_platform.analyses.out_of_fold import TrainingLabels


def load_training_labels(
    context: StepContext, study_name: str, cohort_name: str, predictions: pl.DataFrame
) -> TrainingLabels | None:
    """Load the training labels in the order of `predictions`, or None if none is out of fold.

    Args:
        context: The context of a step that depends on the study's facet of the cohort's `labels`.
        study_name: The name of the study.
        cohort_name: The name of the scored cohort.
        predictions: One target's `patient_predictions`, with nulls for a patient who has none.
    """
    from molpath_platform.analyses.out_of_fold import TrainingLabels

    if "cv" not in predictions["split"]:
        return None
    if predictions["risk"].count():
        outcomes = context.read_table(
            format_step_id(LABELS, cohort_name), "labels", study=study_name
        )
        predictions = predictions.join(
            outcomes.drop_nulls("time").select("patient_id", "time", "event"),
            on="patient_id",
            how="left",
            maintain_order="left",
        )
    return TrainingLabels.from_predictions(predictions)
