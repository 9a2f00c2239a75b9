"""Build the `predictions` step, which scores one cohort with a study's model."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from molpath_platform.assets.plan import LABELS, format_study_key
from molpath_platform.assets.studies.calibration import get_calibration_parents, load_calibrations
from molpath_platform.assets.studies.prediction_shards import score_in_shards
from molpath_platform.assets.studies.scorable_cohort import require_scorable_cohort
from molpath_platform.assets.studies.scorer_inputs import get_score_entry, load_model_labels
from molpath_platform.assets.studies.training_data import load_current_model, load_study_patients
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.locks import lock_gpu_if
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import (
    Asset,
    Rows,
    Step,
    StepOutput,
    depend_on_whole,
    format_step_id,
)
from molpath_platform.errors import format_list
from molpath_platform.methods.registry import METHODS
from molpath_platform.studies.roles import APPLIED, SEEN
from molpath_platform.warehouse.unused_inputs import UnusedInputs

if TYPE_CHECKING:
    from molpath_platform.studies.scoring import Scorer

_CODE_VERSION = "5"
_TABLE_NAMES = (
    "patient_predictions",
    "repeat_predictions",
    "patient_scores",
    "slide_predictions",
    "tile_predictions",
    "cohort_shift",
    "tile_calls",
)


def build_predictions_step(
    project: Project, study_name: str, cohort_name: str, input_key: str
) -> Step:
    """Build the step that scores a cohort's tiles, slides and patients.

    Args:
        project: The project that defines the study.
        study_name: The name of the study whose model is applied.
        cohort_name: The name of the cohort to score.
        input_key: The key of the study's input asset.
    """
    study = project.config.studies[study_name]
    method = METHODS[study.method]
    asset = Asset(
        format_study_key(study_name, "predictions"),
        "Tile, slide and patient scores, from a model that was not trained on the patient.",
        f"studies/{study_name}",
        (*_TABLE_NAMES, *method.patient_tables),
        _CODE_VERSION,
        ("numpy",),
    )
    parents = depend_on_whole(
        format_study_key(study_name, "model"), format_step_id(input_key, cohort_name)
    )
    parents |= {format_step_id(LABELS, cohort_name): (study_name,)}
    parents |= get_calibration_parents(study_name, study)
    settings = {
        "is_training": cohort_name in study.train,
        "is_pinned": bool(study.model),
        "has_test_set": bool(study.held_out),
    }
    materialize = partial(_materialize_predictions, study_name, input_key)
    return Step(asset, cohort_name, materialize, parents, settings)


def _materialize_predictions(study_name: str, input_key: str, context: StepContext) -> StepOutput:
    from molpath_platform.studies.cohort_shift import compute_cohort_shift
    from molpath_platform.studies.scoring import Scorer

    cohort_name = context.cohort
    study = context.project.config.studies[study_name]
    is_training_cohort = cohort_name in study.train
    model = load_current_model(context, study_name)
    require_scorable_cohort(context, study_name, cohort_name, input_key, model)

    labels, warnings = load_model_labels(context, study_name, cohort_name, model)
    skips_seen = is_training_cohort and bool(study.held_out)
    get_entry = partial(get_score_entry, context)
    calibrations = load_calibrations(context, study_name)
    scorer = Scorer(model, study_name, cohort_name, labels, get_entry, skips_seen, calibrations)
    all_patients = load_study_patients(context, study_name, cohort_name, input_key)
    patients, excluded_ids_by_reason = scorer.partition_patients(all_patients)
    with lock_gpu_if(METHODS[model.method].uses_gpu):
        tile_predictions = score_in_shards(context, scorer, patients, input_key)
    scorer.add_cohort_rows()
    warnings += _iter_overlap_warnings(scorer, is_training_cohort)
    known_ids = scorer.seen_ids | {
        row["patient_id"] for row in scorer.rows_by_table["patient_predictions"]
    }
    unscored_ids = [patient.id for patient in patients if patient.id not in known_ids]
    excluded_ids_by_reason["no model was trained for their slides' preparation"] = unscored_ids
    # The training cohort of a pinned model can have gained any patients since it was trained.
    is_training_data = is_training_cohort and not study.model
    target, shift = compute_cohort_shift(model, patients, is_training_cohort=is_training_data)
    scorer.rows_by_table["cohort_shift"].append(scorer.get_id_columns(target) | asdict(shift))
    subject = f"The test set of {cohort_name}" if is_training_data else f"Cohort {cohort_name}"
    if shift_warning := shift.format_warning(subject):
        warnings.append(shift_warning)
    tables: dict[str, Rows] = {
        table_name: sorted(
            scorer.rows_by_table[table_name], key=lambda row: row.get("patient_id", "")
        )
        for table_name in context.step.asset.tables
    }
    return StepOutput(
        tables | {"tile_predictions": tile_predictions},
        {"model_version": model.version},
        warnings=warnings,
        unused=[
            UnusedInputs(
                "patient", f"studies.{study_name}", patient_ids, f"No prediction: {reason}."
            )
            for reason, patient_ids in excluded_ids_by_reason.items()
        ],
    )


def _iter_overlap_warnings(scorer: Scorer, is_training_cohort: bool) -> Iterator[str]:
    """Yield warnings for the patients of `scorer` that overlap the model's training data."""
    rows = scorer.rows_by_table["patient_predictions"]
    overlapping_ids = {row["patient_id"] for row in rows if row["split"] not in (APPLIED, SEEN)}
    if overlapping_ids and not is_training_cohort:
        yield (
            f"{format_list(sorted(overlapping_ids), 4)} are also in a training cohort, by id or by "
            "slide. They are scored out of fold, and excluded from this cohort's metrics. If they "
            "are different patients, set `patient_prefix`."
        )
    if scorer.seen_ids and not scorer.skips_seen:
        yield (
            f"Slides or ids of {format_list(sorted(scorer.seen_ids), 4)} trained this model, so "
            "their predictions are optimistically biased. They have `split = 'seen'`, and are left "
            "out of metrics and analyses."
        )
