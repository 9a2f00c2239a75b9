"""Test a scored cohort against the training patients of the model that scored it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from molpath_platform.methods.base import Patient
from molpath_platform.stats.shift import compute_shift_test
from molpath_platform.studies.fitted_model import load_fitted_model
from molpath_platform.studies.model_store import StoredModel, TargetModel
from molpath_platform.studies.roles import APPLIED, TEST
from molpath_platform.studies.scoring import find_patient_role
from molpath_platform.studies.variants import filter_variant_slides

_NO_REFERENCE_REASON = (
    "The model holds no summary of its training patients, because an earlier MolPath trained it, "
    "or it had too few. Retrain it."
)


@dataclass(frozen=True)
class CohortShift:
    """Hold the result of a shift test. The fields are columns of the table `cohort_shift`."""

    n: int
    """The number of tested patients: those whom the model was not trained on."""
    distance: float | None = None
    spread_ratio: float | None = None
    p: float | None = None
    is_shifted: bool | None = None
    reason: str | None = None

    def format_warning(self, subject: str) -> str | None:
        """Return the warning about `subject`, such as "Cohort clinic", or None if there is none."""
        if self.reason:
            return f"{subject} cannot be tested for a shift from the training data. {self.reason}"
        if not self.is_shifted:
            return None
        return (
            f"{subject} is shifted from the training patients (distance {self.distance:.2f}, "
            f"spread ratio {self.spread_ratio:.2f}). The model's accuracy, probabilities and "
            "prediction sets may not hold there. Check the tissue, stain and scanner, and "
            "validate the model on labelled patients."
        )


def compute_cohort_shift(
    model: StoredModel, patients: Sequence[Patient], *, is_training_cohort: bool = False
) -> tuple[TargetModel, CohortShift]:
    """Test those of `patients` that `model` was not trained on.

    Args:
        model: The stored model.
        patients: The scored patients of one cohort.
        is_training_cohort: If true, only the patients of a `held_out` test set are tested.

    Returns:
        The target whose final model was the reference, and the result. Of the targets that score
        the most of `patients`, it is the one with the most training patients.
    """
    tested_roles = (TEST,) if is_training_cohort else (TEST, APPLIED)
    candidates = []
    for target, roles in zip(model.targets, model.read_roles(), strict=True):
        if target.members and not target.variant.is_part:
            scored = [filter_variant_slides(target.variant, patient) for patient in patients]
            candidates.append((target, roles, [patient for patient in scored if patient]))
    target, roles, scored_patients = max(
        candidates, key=lambda candidate: (len(candidate[2]), candidate[0].n_patients)
    )
    means = [
        patient.mean
        for patient in scored_patients
        if find_patient_role(roles, patient) in tested_roles
    ]
    if not means:
        return target, CohortShift(0, distance=0.0, spread_ratio=1.0, p=1.0, is_shifted=False)
    fitted_model = load_fitted_model(model, target)
    if not fitted_model.shift_reference:
        return target, CohortShift(len(means), reason=_NO_REFERENCE_REASON)
    result = compute_shift_test(
        fitted_model.shift_reference, fitted_model.novelty_model, np.array(means)
    )
    return target, CohortShift(len(means), *result)
