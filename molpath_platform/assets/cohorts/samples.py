"""Build the step that names a cohort's molecular samples that belong to none of its patients."""

from collections.abc import Iterator

from molpath_platform.assets.plan import PATIENTS
from molpath_platform.cohorts.id_hints import describe_id_difference
from molpath_platform.config.cohorts import MOLECULAR_KEYS, Cohort
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.warehouse.unused_inputs import UnusedInputs

SAMPLES_TABLE = "_samples"
"""The table of a molecular step with the `patient_id` and `sample_id` of each of its samples."""
UNMATCHED_SAMPLES = "unmatched_samples"
_ASSET = Asset(
    UNMATCHED_SAMPLES, "The molecular samples that belong to no patient of the cohort.", "cohorts"
)
_LINKING_HINT = (
    "If samples have ids of their own, set `patient_pattern`, or list them in the `sample_id` "
    "column of a clinical table."
)


def build_unmatched_sample_steps(cohort_name: str, cohort: Cohort) -> Iterator[Step]:
    """Yield the step if `cohort` has molecular data.

    It is separate from `patients`, so that an unreadable matrix does not block the studies.
    """
    if keys := _list_molecular_keys(cohort):
        parents = depend_on_whole(*(format_step_id(key, cohort_name) for key in (PATIENTS, *keys)))
        yield Step(_ASSET, cohort_name, _materialize_unmatched_samples, parents, is_quick=True)


def _list_molecular_keys(cohort: Cohort) -> list[str]:
    return [key for key in MOLECULAR_KEYS if getattr(cohort, key)]


def _materialize_unmatched_samples(context: StepContext) -> StepOutput:
    patients = context.scan_table(format_step_id(PATIENTS, context.cohort), "patients")
    patient_ids = set(patients.select("patient_id").collect().to_series())
    unused = []
    for key in _list_molecular_keys(context.project.config.cohorts[context.cohort]):
        samples = context.read_table(format_step_id(key, context.cohort), SAMPLES_TABLE)
        patient_by_sample = {
            sample_id: patient_id
            for sample_id, patient_id in samples.select("sample_id", "patient_id").iter_rows()
            if patient_id not in patient_ids
        }
        unsampled_ids = sorted(patient_ids - set(samples["patient_id"]))
        hint = describe_id_difference(patient_by_sample.values(), unsampled_ids)
        if not hint and len(patient_by_sample) == len(samples):
            hint = _LINKING_HINT
        reason = f"The sample belongs to no patient of the cohort. {hint or ''}".strip()
        unused.append(UnusedInputs("sample", key, [*patient_by_sample], reason, patient_by_sample))
    return StepOutput(unused=unused)
