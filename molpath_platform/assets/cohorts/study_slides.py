"""Select the slides and patients of a cohort that a study uses."""

from collections.abc import Iterator

import polars as pl

from molpath_platform.assets.cohorts.clinical import (
    load_patients,
)
from molpath_platform.assets.plan import SLIDES
from molpath_platform.cohorts.filters import apply_default_exclusions, evaluate_condition
from molpath_platform.cohorts.patients import Patients
from molpath_platform.config.studies import Study
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.errors import ConfigError
from molpath_platform.warehouse.unused_inputs import UnusedInputs


class ConditionError(ConfigError):
    """Report an invalid `where` or `held_out` condition. The message has the full config key."""


def select_study_slides(
    study_name: str, study: Study, patients: Patients, slides: pl.DataFrame
) -> pl.DataFrame:
    """Return a row per slide, with the study's exclusion reason or null in `left_out`."""
    reasons: list[str | None] = [None] * len(slides)
    if study.where:
        config_key = f"studies.{study_name}.where"
        match_mask = evaluate_study_condition(study.where, config_key, patients, slides)
        reasons = [None if is_match else "the study's `where`" for is_match in match_mask]
    if study.slides != "all":
        reasons = apply_default_exclusions(slides, reasons, keep_frozen=study.slides == "primary")
    return slides.select(
        "patient_id",
        "slide_id",
        "preparation",
        "fingerprint",
        left_out=pl.Series(reasons, dtype=pl.String),
    )


def filter_included(study_slides: pl.DataFrame) -> pl.DataFrame:
    """Keep the rows of `study_slides` that have no exclusion reason."""
    return study_slides.filter(pl.col("left_out").is_null())


def describe_excluded_slides(study_name: str, slides: pl.DataFrame) -> Iterator[UnusedInputs]:
    """Yield the `slides` that the study `study_name` leaves out, by reason."""
    for (reason,), rows in slides.drop_nulls("left_out").group_by("left_out", maintain_order=True):
        patient_by_slide = dict(rows.select("slide_id", "patient_id").iter_rows())
        text = f"The study leaves them out: {reason}."
        yield UnusedInputs(
            "slide", f"studies.{study_name}", [*patient_by_slide], text, patient_by_slide
        )


def evaluate_study_condition(
    condition: str, config_key: str, patients: Patients, slides: pl.DataFrame | None = None
) -> pl.Series:
    """Evaluate `condition`, and raise `ConditionError` if it is invalid."""
    try:
        return evaluate_condition(condition, config_key, patients, slides)
    except ConfigError as error:
        raise ConditionError(str(error)) from None


def load_training_subset(context: StepContext, study_name: str, cohort_name: str) -> Patients:
    """Load the patients of a cohort that have a slide in a study, and are not held out.

    Args:
        context: The context of a step that has the cohort's parents from `get_patient_parents`.
        study_name: The name of the study.
        cohort_name: The name of one of its training cohorts.
    """
    study = context.project.config.studies[study_name]
    patients = load_patients(context, cohort_name)
    slides = context.read_table(format_step_id(SLIDES, cohort_name), "slide_files", status="ok")
    study_slides = filter_included(select_study_slides(study_name, study, patients, slides))
    patients = patients.select_subset(study_slides["patient_id"])
    if not study.held_out:
        return patients
    is_held_out = evaluate_condition(study.held_out, f"studies.{study_name}.held_out", patients)
    return patients.select_subset(patients.frame.filter(~is_held_out)["patient_id"])
