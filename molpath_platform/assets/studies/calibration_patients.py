"""Score the labelled patients to which a study's calibration is fitted."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from molpath_platform.assets.studies.scorable_cohort import require_scorable_cohort
from molpath_platform.assets.studies.scorer_inputs import get_score_entry, load_model_labels
from molpath_platform.assets.studies.training_data import load_study_patients
from molpath_platform.config.calibration import Calibration
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.locks import lock_gpu_if
from molpath_platform.engine.progress import track_progress
from molpath_platform.methods.registry import METHODS
from molpath_platform.studies.calibration_fit import LabelledScores
from molpath_platform.studies.evaluation import encode_classes, stack_list_column
from molpath_platform.studies.examples import get_identity_keys
from molpath_platform.studies.model_store import StoredModel, TargetModel
from molpath_platform.studies.roles import APPLIED
from molpath_platform.studies.scoring import Scorer
from molpath_platform.warehouse.tables import TABLES

_ROW_KEY = ("target", "variant", "patient_id")


def score_calibration_patients(
    context: StepContext,
    study_name: str,
    input_key: str,
    cohort_names: Sequence[str],
    model: StoredModel,
    imported: Sequence[Calibration],
) -> pl.DataFrame:
    """Score the labelled patients of some cohorts, except those that the model has seen.

    Args:
        context: The context of a step that depends on the cohorts' input and `labels` steps.
        study_name: The name of the study.
        input_key: The key of the study's input asset.
        cohort_names: The cohorts to score.
        model: The study's model.
        imported: The calibrations that came with the model.

    Returns:
        Rows of `patient_predictions`, with the patient's `scores` and `identity` keys as lists.
    """
    study = context.project.config.studies[study_name]
    frames = []
    for cohort_name in cohort_names:
        require_scorable_cohort(context, study_name, cohort_name, input_key, model)
        labels, _ = load_model_labels(context, study_name, cohort_name, model)
        get_entry = partial(get_score_entry, context)
        scorer = Scorer(
            model,
            study_name,
            cohort_name,
            labels,
            get_entry,
            skips_seen=True,
            calibrations=imported,
        )
        patients, _ = scorer.partition_patients(
            [
                patient
                for patient in load_study_patients(context, study_name, cohort_name, input_key)
                if any(target_labels.get(patient.id) for target_labels in labels)
            ]
        )
        with lock_gpu_if(METHODS[model.method].uses_gpu):
            for _ in scorer.score_patients(
                track_progress(patients, context.step.id, len(patients))
            ):
                pass
        identities = pl.DataFrame(
            [(patient.id, get_identity_keys(patient)) for patient in patients],
            {"patient_id": pl.String, "identity": pl.List(pl.String)},
            orient="row",
        )
        rows = _read_predictions(scorer).join(identities, on="patient_id").sort("patient_id")
        if study.calibrate_on and cohort_name not in study.train:
            # As in `metrics`, training patients do not count as this cohort's.
            rows = rows.filter(split=APPLIED)
        frames.append(rows)
    return pl.concat(frames)


def collect_labelled_scores(
    rows: pl.DataFrame, target: TargetModel
) -> tuple[LabelledScores, pl.DataFrame]:
    """Keep one of the rows that share a patient id or a slide.

    Args:
        rows: One target's rows of the result of `score_calibration_patients`.
        target: That target.

    Returns:
        The distinct patients' scores, and `rows` with each one's `patient_index` among them.
    """
    index_by_identity: dict[str, int] = {}
    first_row_indices: list[int] = []
    patient_indices = []
    for row_index, identities in enumerate(rows["identity"].to_list()):
        known_indices = (index_by_identity[key] for key in identities if key in index_by_identity)
        patient_index = next(known_indices, len(first_row_indices))
        if patient_index == len(first_row_indices):
            first_row_indices.append(row_index)
        index_by_identity |= dict.fromkeys(identities, patient_index)
        patient_indices.append(patient_index)
    distinct_rows = rows[first_row_indices]
    if target.classes:
        scores = stack_list_column(distinct_rows["scores"], len(target.classes))
        labels: np.ndarray = encode_classes(distinct_rows["label"], target)
    else:
        scores = distinct_rows.select("value").to_numpy()
        labels = distinct_rows["label"].cast(pl.Float64).to_numpy()
    folds = distinct_rows["fold"]
    labelled_scores = LabelledScores(
        distinct_rows["identity"].list.first().to_list(),
        scores,
        labels,
        None if folds.has_nulls() else folds.to_numpy().astype(np.intp),
    )
    return labelled_scores, rows.with_columns(
        patient_index=pl.Series(patient_indices, dtype=pl.Int64)
    )


def _read_predictions(scorer: Scorer) -> pl.DataFrame:
    predictions, scores = (
        pl.DataFrame(scorer.rows_by_table[table_name], TABLES[table_name].schema)
        for table_name in ("patient_predictions", "patient_scores")
    )
    scores = scores.group_by(_ROW_KEY).agg(scores="score")
    return predictions.drop_nulls("label").join(scores, on=_ROW_KEY, how="left", nulls_equal=True)
