"""Account for every patient of a study: who was analysed in which role, and who was not."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import polars as pl

from molpath_platform.assets.inputs.bags import load_bags
from molpath_platform.assets.plan import LABELS, format_study_key
from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.assets.studies.scorer_inputs import load_model_labels
from molpath_platform.engine.steps import format_step_id
from molpath_platform.reports.formatting import SPLIT_TITLES
from molpath_platform.studies.roles import SEEN, TRAIN
from molpath_platform.studies.scoring import find_patient_role

_SPLIT_ORDER = (TRAIN, "cv", "discovery", "test", "applied")
_NO_LABEL = "no label"
_SEEN = "trained the model"
_NOT_SCORED = "not usable by the method"


@dataclass(frozen=True)
class PatientGroup:
    """The analysed patients of one cohort and split."""

    cohort: str
    split: str
    """A value of the column `split`, or `train` for the training patients beside a test set."""
    patient_ids: list[str]
    slide_count: int
    labels: pl.DataFrame
    """These patients' rows of `labels`, in which a label is spelled as the model's class."""

    @property
    def split_title(self) -> str:
        """Return the role of the patients, such as "cross-validated"."""
        return "training" if self.split == TRAIN else SPLIT_TITLES[self.split]


@dataclass(frozen=True)
class CohortPopulation:
    """The patients of one cohort who have a usable slide."""

    cohort: str
    patient_count: int
    slide_count: int
    omitted_counts: dict[str, int]
    """The number of patients who were not analysed, by reason."""
    groups: list[PatientGroup]


def load_population(study: StudyResults, cohort: str) -> CohortPopulation:
    """Assign each patient of `cohort` with a usable slide to a group, or to a reason for omission.

    A patient is analysed if they have a label for at least one target of `study`. In a cohort
    without any label, every scored patient is.
    """
    context = study.context
    patients = load_bags(context, study.name, cohort, study.asset_plan.get_input_key(study.name))
    labels = _load_labels(study, cohort)
    labelled = labels.filter(pl.col("label").is_not_null() | pl.col("time").is_not_null())
    predictions_id = format_step_id(format_study_key(study.name, "predictions"), cohort)
    predictions = context.read_table(predictions_id, "patient_predictions")
    if len(labelled):
        predictions = predictions.join(labelled, on=("target", "patient_id"), how="semi")
    split_by_patient = dict(predictions.select("patient_id", "split").reverse().iter_rows())
    labelled_ids = set(labelled["patient_id"])
    has_training_set = bool(study.study.held_out) and cohort in study.study.train
    roles = study.model.read_roles() if has_training_set else []
    omitted_counts: Counter[str] = Counter()
    patients_by_split = defaultdict(list)
    for patient in patients:
        split = split_by_patient.get(patient.id)
        if split is None and any(find_patient_role(item, patient) == SEEN for item in roles):
            split = TRAIN
        if labelled_ids and patient.id not in labelled_ids:
            omitted_counts[_NO_LABEL] += 1
        elif split in (None, SEEN):
            omitted_counts[_SEEN if split else _NOT_SCORED] += 1
        else:
            patients_by_split[split].append(patient)
    groups = []
    for split in sorted(patients_by_split, key=_SPLIT_ORDER.index):
        patient_ids = [patient.id for patient in patients_by_split[split]]
        slide_count = sum(len(patient.slides) for patient in patients_by_split[split])
        group_labels = labels.filter(pl.col("patient_id").is_in(patient_ids))
        groups.append(PatientGroup(cohort, split, patient_ids, slide_count, group_labels))
    slide_count = sum(len(patient.slides) for patient in patients)
    return CohortPopulation(cohort, len(patients), slide_count, dict(omitted_counts), groups)


def _load_labels(study: StudyResults, cohort: str) -> pl.DataFrame:
    """Return the cohort's `labels` for the targets with a model. An unknown class is no label."""
    labels = study.context.read_table(format_step_id(LABELS, cohort), "labels", study=study.name)
    labels_by_target, _ = load_model_labels(study.context, study.name, cohort, study.model)
    frames = {}
    for target, label_by_patient in zip(study.model.targets, labels_by_target, strict=True):
        if target.members and target.name not in frames:
            rows = labels.filter(pl.col("target").eq_missing(target.name))
            values = [label_by_patient.get(patient_id) for patient_id in rows["patient_id"]]
            frames[target.name] = rows.with_columns(label=pl.Series(values, dtype=pl.String))
    return pl.concat(frames.values())
