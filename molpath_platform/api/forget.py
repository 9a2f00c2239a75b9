"""Remove a withdrawn patient from all stored state."""

from dataclasses import dataclass
from pathlib import Path

from molpath_platform.api.erasure import (
    PatientTraces,
    erase_patient,
    find_patient_reviews,
    find_patient_traces,
    find_remaining_inputs,
)
from molpath_platform.api.parameters import ParameterError
from molpath_platform.api.process_state import isolate_process_state
from molpath_platform.api.run import RunResult, run_project
from molpath_platform.assets.graph import build_steps
from molpath_platform.assets.plan import WAREHOUSE
from molpath_platform.assets.project import load_project
from molpath_platform.cohorts.reviews import archive_reviews
from molpath_platform.engine.locks import lock_project, lock_statuses
from molpath_platform.errors import ConfigError, InputError, MolPathError


@dataclass(frozen=True)
class ForgetResult:
    """Describe what a project stored about a patient."""

    slide_count: int
    trained_models: list[tuple[str, str]]
    """The (study, version) of each model trained on the patient. Their weights are kept."""
    run: RunResult | None
    """The run that rebuilt the warehouse after the removal. None if nothing was removed."""


def forget_patient(root: Path, patient_id: str, *, confirm: bool = False) -> ForgetResult:
    """Erase a patient from the warehouse, history, caches, reviews, reports and run log.

    Args:
        root: The project directory.
        patient_id: The id as in the `patients` table.
        confirm: If false, only list what would be erased.

    Raises:
        ConfigError: The project stores nothing about the patient.
        InputError: The patient is still in the project's inputs.
    """
    if not isinstance(patient_id, str):
        raise ParameterError("patient_id", f"expected a string, but got {patient_id!r}.")
    root = load_project(root).root
    with lock_project(root), isolate_process_state():
        project = load_project(root)
        traces = find_patient_traces(project, patient_id)
        if traces is None:
            raise ConfigError(f"No patient {patient_id!r} is in this project's stored state.")
        if inputs := find_remaining_inputs(project, build_steps(project), traces.identity):
            raise InputError(
                f"Patient {patient_id} is still in the inputs of {'; '.join(inputs)}. MolPath "
                "never changes inputs, and the next run would read the patient again. Remove "
                "their files and rows first."
            )
        return ForgetResult(
            len(traces.identity.slides),
            [(model.directory.parent.name, model.version) for model in traces.trained_models],
            _erase_and_rebuild(root, patient_id, traces) if confirm else None,
        )


def _erase_and_rebuild(root: Path, patient_id: str, traces: PatientTraces) -> RunResult:
    from molpath_platform.defs.erasure import erase_run_log

    archive_reviews(root, find_patient_reviews(root, traces.identity))
    # Results that were computed with the patient are replaced before their traces are erased.
    result = run_project(root)
    if WAREHOUSE in result.errors or result.is_halted:
        lines = [f"Patient {patient_id} was not removed. Fix these errors, and repeat."]
        lines += (f"{step_id}: {message}" for step_id, message in result.errors.items())
        raise MolPathError("\n  ".join(lines))
    project = load_project(root)
    steps = build_steps(project)
    with lock_statuses(root):  # A running UI would copy stored messages to the erased log.
        erase_run_log(root, steps)
        # The tables of users' assets can contain patient data in any form, so they are rebuilt.
        for step in steps.values():
            if step.asset.is_user_defined:
                project.store.delete_record(step.id)
        erase_patient(project, steps, traces)
    return run_project(root)
