"""Check that a model can score a cohort."""

from molpath_platform.assets.cohorts.labels import require_labels
from molpath_platform.assets.inputs.bags import check_contract
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.studies.model_store import StoredModel


def require_scorable_cohort(
    context: StepContext, study_name: str, cohort_name: str, input_key: str, model: StoredModel
) -> None:
    """Raise if the labels of `cohort_name` are invalid, or its input does not match `model`."""
    require_labels(context, study_name, cohort_name)
    check_contract(
        model.contract,
        context.get_data(format_step_id(input_key, cohort_name)),
        f"studies.{study_name}: cohort {cohort_name} does not match the input of model "
        f"{model.version}",
    )
