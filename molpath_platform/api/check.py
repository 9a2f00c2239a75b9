"""Validate the config, the tables and the slide headers, without processing any slide.

A check executes the input steps of a run in a temporary store, so the two cannot disagree.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from molpath_platform.api.check_slides import (
    check_feature_signatures,
    describe_slides,
    filter_usable_features,
)
from molpath_platform.api.check_steps import (
    check_sql_tests,
    list_file_checks,
    select_checked_steps,
)
from molpath_platform.api.process_state import isolate_process_state
from molpath_platform.api.results import ProjectResults
from molpath_platform.assets.analyses.associations import load_association_inputs
from molpath_platform.assets.analyses.survival import load_survival_inputs
from molpath_platform.assets.cohorts.labels import require_labels
from molpath_platform.assets.graph import build_steps
from molpath_platform.assets.plan import (
    LABELS,
    PATIENTS,
    format_association_key,
    format_survival_key,
)
from molpath_platform.assets.project import load_project
from molpath_platform.assets.studies.training_data import plan_models
from molpath_platform.config.loading import check_input_paths
from molpath_platform.engine.preview import preview_run
from molpath_platform.engine.steps import Step
from molpath_platform.errors import ConfigError, MolPathError, StudyError, prefix_errors
from molpath_platform.methods.base import Bag, Patient
from molpath_platform.slides.features import Features
from molpath_platform.warehouse import unused_inputs
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.sql_models import load_sql_files

_MAX_LISTED_CLASS_COUNT = 12


@dataclass(frozen=True)
class CheckResult:
    """Describe a project's inputs, and the problems that would make a run fail."""

    notes: dict[str, list[str]] = field(default_factory=dict)
    """Counts and warnings, by a heading such as `Cohort tcga` or `Study subtype`."""
    problems: dict[str, int] = field(default_factory=dict)
    """The exit status that each problem causes, by its message."""
    unused: list[Row] = field(default_factory=list)
    """The rows that a run would write to `unused_inputs`, without those from processing slides."""

    @property
    def exit_status(self) -> int:
        """Return the highest exit status of the problems, or 0 if there are none."""
        return max(self.problems.values(), default=0)


def check_project(root: Path) -> CheckResult:
    """Check the project in the directory `root`, and change no result."""
    project = load_project(root)
    steps = build_steps(project)
    result = CheckResult()
    for message in check_input_paths(project.config):
        result.problems[message] = ConfigError.exit_status
    has_all_paths = not result.problems
    checked_steps = select_checked_steps(project.config, steps)
    with (
        isolate_process_state(),
        preview_run(project, steps | checked_steps, checked_steps) as preview,
    ):
        for failure in preview.failures.values():
            result.problems[failure.message] = failure.exit_status
        broken_ids = {step_id for step_id, status in preview.statuses.items() if status.is_broken}
        results = ProjectResults(preview.runner.project, checked_steps.keys() - broken_ids)
        _check_sections(results, steps, result)
        for check_file in list_file_checks(project, results.asset_plan, steps):
            with _record_problem(result):
                if has_all_paths:
                    check_file()
        if not broken_ids:
            for message in check_sql_tests(results.project, steps, checked_steps):
                result.problems[message] = MolPathError.exit_status
    for sql_files in load_sql_files(project.root):
        for file in sql_files.values():
            if file.error_message:
                result.problems[f"{file.label}: {file.error_message}."] = MolPathError.exit_status
    return result


def _check_sections(
    results: ProjectResults, steps: Mapping[str, Step], result: CheckResult
) -> None:
    config = results.config
    project_warnings = []
    analysis_ids = {
        *map(format_survival_key, config.survival),
        *map(format_association_key, config.associations),
    }
    for step_id, record in results.context.records.items():
        if record and unused_inputs.TABLE_NAME in record.tables:
            result.unused.extend(
                results.context.read_table(step_id, unused_inputs.TABLE_NAME).to_dicts()
            )
        if record and steps[step_id].cohort is None and step_id not in analysis_ids:
            project_warnings += record.warnings
    if project_warnings:
        result.notes["Project"] = project_warnings
    for name in config.cohorts:
        _add_notes(result, f"Cohort {name}", _describe_cohort(results, name))
    for name, study in config.studies.items():
        if all(results.get_record(LABELS, cohort) for cohort in study.cohorts):
            _add_notes(result, f"Study {name}", _check_study(results, name, result))
    for name, analysis in config.survival.items():
        if results.get_record(PATIENTS, analysis.cohort):
            step = steps[format_survival_key(name)]
            _add_notes(result, f"Survival {name}", _describe_survival(results, step, name))
    for name, association in config.associations.items():
        if results.get_record(PATIENTS, association.cohort):
            _add_notes(result, f"Association {name}", _describe_association(results, name))


@contextmanager
def _record_problem(result: CheckResult) -> Iterator[None]:
    try:
        yield
    except MolPathError as error:
        result.problems[str(error)] = error.exit_status


def _add_notes(result: CheckResult, heading: str, notes: Iterable[str]) -> None:
    """Add the `notes` that are yielded before any error, and record that error as a problem."""
    result.notes[heading] = []
    with _record_problem(result):
        for note in notes:
            result.notes[heading].append(note)


def _describe_cohort(results: ProjectResults, cohort: str) -> Iterator[str]:
    if not results.get_record(PATIENTS, cohort):
        yield "It could not be read."
        return
    patient_count = results.read_table(PATIENTS, cohort, "patients")["patient_id"].n_unique()
    yield f"{patient_count:,} patients."
    if results.config.cohorts[cohort].input_directory:
        yield from describe_slides(results, cohort)
    label_errors = _list_label_errors(results, cohort)
    for step_id, record in results.context.records.items():
        if record is not None and step_id.endswith(f"[{cohort}]"):
            yield from (
                warning for warning in record.warnings if not warning.endswith(label_errors)
            )
            yield from filter(None, record.checks.values())


def _list_label_errors(results: ProjectResults, cohort: str) -> tuple[str, ...]:
    """Return the errors that the `labels` step recorded. They are listed as problems only."""
    record = results.get_record(LABELS, cohort)
    return tuple(
        metadata["problem"].removeprefix(f"studies.{study_name}: ")
        for study_name, metadata in (record.data if record else {}).items()
        if "problem" in metadata
    )


def _check_study(results: ProjectResults, study_name: str, result: CheckResult) -> Iterator[str]:
    """Yield the label counts of a study, and add its untrainable targets to `result`."""
    study = results.config.studies[study_name]
    for cohort in study.cohorts:
        require_labels(results.context, study_name, cohort)
        labels = results.read_table(LABELS, cohort, "labels", study=study_name)
        for (target,), rows in labels.group_by("target", maintain_order=True):
            class_counts = Counter(rows["label"].drop_nulls())
            summary = f"{rows['unlabelled'].null_count():,} labelled"
            if 0 < len(class_counts) <= _MAX_LISTED_CLASS_COUNT:
                summary = _format_counts(class_counts)
            yield f"{cohort}, {target}: {summary}; {rows['unlabelled'].count():,} unlabelled."
    with _record_problem(result):
        check_feature_signatures(results, study_name)
    if study.model:
        return
    patients = {cohort: _list_patients(results, study_name, cohort) for cohort in study.train}
    for plan in plan_models(results.context, study_name, patients):
        if plan.reason:
            message = f"studies.{study_name}, target {plan.target}: {plan.reason}"
            result.problems[message] = StudyError.exit_status
        if plan.split_plan is None:
            continue
        for repeat in range(plan.split_plan.repeat_count):
            split_plan = plan.split_plan.select_repeat(repeat)
            with _record_problem(result), prefix_errors(f"studies.{study_name}", StudyError):
                for model_key in split_plan.model_keys:
                    split_plan.build_training_data(model_key)


def _list_patients(results: ProjectResults, study_name: str, cohort: str) -> list[Patient]:
    """Return a study's patients with empty bags, which suffice to plan the folds."""
    slides = results.read_table(LABELS, cohort, "study_slides", study=study_name)
    slides = slides.filter(pl.col("left_out").is_null())
    slides = filter_usable_features(results, study_name, cohort, slides)
    empty = Features(np.empty((0, 0), np.float32))
    bags_by_patient: dict[str, list[Bag]] = {}
    for row in slides.iter_rows(named=True):
        bag = Bag(
            row["slide_id"],
            row["fingerprint"],
            0,
            empty.values,
            lambda: empty,
            preparation=row["preparation"],
        )
        bags_by_patient.setdefault(row["patient_id"], []).append(bag)
    return [Patient(patient_id, bags) for patient_id, bags in bags_by_patient.items()]


def _describe_survival(results: ProjectResults, step: Step, analysis_name: str) -> Iterator[str]:
    outcome = load_survival_inputs(replace(results.context, step=step), analysis_name).outcome
    yield f"{outcome['time'].count():,} patients with a time, {outcome['event'].sum():,} events."
    if record := results.get_record(step.id, None):
        yield from record.warnings


def _describe_association(results: ProjectResults, analysis_name: str) -> Iterator[str]:
    patients, _ = load_association_inputs(results.context, analysis_name)
    yield f"{len(patients.frame):,} patients."
    if record := results.get_record(format_association_key(analysis_name), None):
        yield from record.warnings


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))
