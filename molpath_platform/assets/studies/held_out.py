"""Read a study's predictions without the patients that the scoring model was trained on.

Every statistic of predictions reads them here, since in-sample scores would bias it.
"""

from dataclasses import dataclass

import polars as pl

from molpath_platform.assets.plan import format_study_key
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.studies.roles import SEEN

_ROW_KEY = ("target", "variant", "patient_id")


@dataclass(frozen=True)
class HeldOutRows:
    """Hold one cohort's rows of a prediction table, and the patients that were left out."""

    rows: pl.DataFrame
    seen: pl.DataFrame
    """The `target`, `variant` and `patient_id` of each prediction with `split = 'seen'`."""


def load_held_out(
    context: StepContext, study_name: str, cohort_name: str, table_name: str = "patient_predictions"
) -> HeldOutRows:
    """Load the rows that `scan_held_out` selects with these arguments, and list the others."""
    return HeldOutRows(
        scan_held_out(context, study_name, cohort_name, table_name).collect(),
        _scan_seen(context, _format_parent_id(study_name, cohort_name)).collect(),
    )


def scan_held_out(
    context: StepContext, study_name: str, cohort_name: str, table_name: str = "patient_predictions"
) -> pl.LazyFrame:
    """Scan a table of a `predictions` step, without the rows of patients with `split = 'seen'`.

    Args:
        context: The context of a step that depends on that step.
        study_name: The name of the study.
        cohort_name: The name of the scored cohort.
        table_name: Any table of the step. One without `patient_id` is returned whole.
    """
    parent_id = _format_parent_id(study_name, cohort_name)
    rows = context.scan_table(parent_id, table_name)
    if table_name in ("patient_predictions", "slide_predictions", "tile_predictions"):
        return rows.filter(pl.col("split") != SEEN)
    if "patient_id" not in rows.collect_schema():
        return rows
    seen = _scan_seen(context, parent_id)
    return rows.join(seen, on=_ROW_KEY, how="anti", nulls_equal=True, maintain_order="left")


def _format_parent_id(study_name: str, cohort_name: str) -> str:
    return format_step_id(format_study_key(study_name, "predictions"), cohort_name)


def _scan_seen(context: StepContext, parent_id: str) -> pl.LazyFrame:
    return context.scan_table(parent_id, "patient_predictions").filter(split=SEEN).select(_ROW_KEY)
