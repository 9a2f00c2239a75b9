"""Find and erase all data about a patient in a project's store."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path

import polars as pl

from molpath_platform.assets.cohorts.reviews import REVIEWS
from molpath_platform.assets.plan import WAREHOUSE
from molpath_platform.assets.warehouse.publish import delete_reports
from molpath_platform.cohorts.links import get_slide_key
from molpath_platform.cohorts.reviews import Review, read_reviews
from molpath_platform.cohorts.slide_matching import list_slide_keys, qualify_slide_id
from molpath_platform.cohorts.values import normalize_key
from molpath_platform.engine import pruning
from molpath_platform.engine.freshness import StepState, make_plan
from molpath_platform.engine.history import load_history, save_history
from molpath_platform.engine.preview import preview_run
from molpath_platform.engine.project import Project
from molpath_platform.engine.redaction import PatientIdentity
from molpath_platform.engine.steps import Step
from molpath_platform.engine.store import MaterializationRecord, Store, StoredTable
from molpath_platform.errors import format_list
from molpath_platform.files import compute_digest, write_atomically
from molpath_platform.paths import REPORTS_NAME, WAREHOUSE_NAME
from molpath_platform.studies.examples import PATIENT_KEY_PREFIX, SLIDE_KEY_PREFIX
from molpath_platform.studies.model_store import (
    MODEL_NAME,
    StoredModel,
    load_verified_model,
    write_model,
    write_model_digests,
)
from molpath_platform.studies.roles import TEST
from molpath_platform.warehouse import unused_inputs

_REPORT_TITLE_END = " · MolPath</title>"


@dataclass(frozen=True)
class PatientTraces:
    """The identifiers, models and input paths that a project stores for one patient."""

    identity: PatientIdentity
    trained_models: list[StoredModel]
    """The stored models that were trained on the patient's data."""
    input_paths: list[str]
    """The paths of the patient's files, as recorded in the fingerprint cache."""


def find_patient_traces(project: Project, patient_id: str) -> PatientTraces | None:
    """Search a project's store for a patient, and return None if there is no match.

    Args:
        project: The project to search.
        patient_id: The patient id, which is compared after key normalisation.
    """
    patient_ids, slides, digests = _search_tables(project.store, patient_id)
    trained_models = []
    for model in _load_models(project.store):
        roles = set()
        for target_roles in model.read_roles():
            for key in _list_role_keys(target_roles, patient_id):
                patient_ids.add(patient_id)
                digests.add(key.removeprefix(SLIDE_KEY_PREFIX))
                roles.add(target_roles[key])
        if roles - {TEST}:
            trained_models.append(model)
    identity = PatientIdentity(
        frozenset({patient_id, *patient_ids}), frozenset(slides), frozenset(digests)
    )
    slide_keys = set(map(get_slide_key, identity.slide_ids))
    input_paths = [
        path
        for path, fingerprint in project.fingerprints.list_paths().items()
        if fingerprint in digests
        or identity.pattern.search(path)
        or not slide_keys.isdisjoint(_list_file_keys(path))
    ]
    is_file_name = any(
        normalize_key(Path(path).stem) == normalize_key(patient_id) for path in input_paths
    )
    if not patient_ids and not is_file_name:
        return None
    return PatientTraces(identity, trained_models, input_paths)


def find_remaining_inputs(
    project: Project, steps: Mapping[str, Step], identity: PatientIdentity
) -> list[str]:
    """Return the inputs that still contain the patient, or contained them and are unreadable now.

    Args:
        project: The project to search.
        steps: All steps of the project, by id.
        identity: The patient's ids, slides and slide digests.
    """
    # Reviews are not the user's own files, and are erased with the patient.
    steps = {step_id: step for step_id, step in steps.items() if step.asset.key != REVIEWS}
    quick_step_ids = [step.id for step in steps.values() if step.is_quick and step.cohort]
    remaining_inputs = []
    with preview_run(project, steps, quick_step_ids, accept_loss=True) as result:
        store = result.runner.project.store
        for step in (steps[step_id] for step_id in quick_step_ids):
            record = store.get_record(step.id)
            if record and _has_patient_rows(store, record, identity):
                failure = result.failures.get(step.id)
                if failure:
                    remaining_inputs.append(f"{step.id} ({failure.message})")
                elif record.sources:
                    remaining_inputs.append(_describe_step(store, step.id, record, identity))
    slide_keys = {(cohort, get_slide_key(slide_id)) for cohort, slide_id in identity.slides}
    for step in steps.values():
        if step.cohort and not remaining_inputs:
            remaining_inputs += (
                name
                for name in step.sources()
                if any((step.cohort, key) in slide_keys for key in _list_file_keys(name))
            )
    return remaining_inputs


def find_patient_reviews(
    root: Path, identity: PatientIdentity, *, undone: bool = False
) -> list[tuple[Path, Review]]:
    """Return the files of the patient's reviews in force, or of the `undone` ones."""
    return [
        (path, review)
        for path, review in read_reviews(root, undone=undone).items()
        if review.patient_id in identity.patient_ids or review.fingerprint in identity.digests
    ]


def erase_patient(project: Project, steps: Mapping[str, Step], traces: PatientTraces) -> None:
    """Erase `traces` from the store and the reports, and leave the warehouse unpublished.

    History and models, by which the patient is found, are changed last, so that an interrupted
    erasure can be repeated. Call it under the project's lock, after a run.

    Args:
        project: The project to modify.
        steps: All steps of the project, by id.
        traces: The result of `find_patient_traces`.
    """
    store = project.store
    identity = traces.identity
    plan = make_plan(steps, store)
    (project.root / WAREHOUSE_NAME).unlink(missing_ok=True)
    for name in ("catalogs", "failures", "spill"):
        shutil.rmtree(store.state / name, ignore_errors=True)
    for step in steps.values():
        record = store.get_record(step.id)
        if record is None:
            continue
        if step.id == WAREHOUSE or "sql" in step.asset.kinds or "report" in record.data:
            # These can contain patient data in any form. They are rebuilt from the erased tables.
            delete_reports(store, [record])
            store.delete_record(step.id)
        else:
            _redact_record(
                store, step.id, record, identity, plan[step.id].state == StepState.CURRENT
            )
    _delete_unrecorded_reports(project.root, identity)
    for path, _ in find_patient_reviews(project.root, identity, undone=True):
        path.unlink()
    pruning.delete_files(pruning.find_unused_cache_files(store))
    project.fingerprints.remove_paths(traces.input_paths)
    history = {
        key: identity.redact_stored_table(store, entry)
        for key, entry in load_history(store.state).items()
    }
    save_history(store.state, history)
    pruning.delete_files(pruning.find_unused_tables(store, immediately=True))
    for model in _load_models(store):
        _redact_model(model, identity)


def _list_file_keys(path: str) -> list[str]:
    """List the keys of the slides that the file `path` may belong to, with qualified ids."""
    directory_name = Path(path).parent.name
    keys = list_slide_keys(path)
    return keys + [get_slide_key(qualify_slide_id(f"{directory_name}/{key}")) for key in keys]


def _search_tables(
    store: Store, patient_id: str
) -> tuple[set[str], set[tuple[str, str]], set[str]]:
    """Return the patient's id spellings, (cohort, slide_id) pairs and slide digests."""
    patient_ids = set[str]()
    slides = set[tuple[str, str]]()
    digests = set[str]()
    for path in (store.state / "tables").glob("*.parquet"):
        if not store.digests.is_table_intact(path):
            continue
        table = pl.scan_parquet(path, glob=False)
        columns = table.collect_schema()
        # Tile rows repeat their slide's row, and `patients` has columns that the user named.
        if columns.get("patient_id") != pl.String or "tile" in columns:
            continue
        stored_ids = table.select("patient_id").drop_nulls().unique().collect().to_series()
        spellings = [
            stored_id
            for stored_id in stored_ids
            if normalize_key(stored_id) == normalize_key(patient_id)
        ]
        patient_ids.update(spellings)
        is_slide_table = "model_version" in columns or "fingerprint" in columns
        if spellings and is_slide_table and {"cohort", "slide_id"} <= columns.keys():
            rows = table.filter(pl.col("patient_id").is_in(spellings)).collect()
            slides.update(rows.select("cohort", "slide_id").drop_nulls().iter_rows())
            for column in columns.keys() & {"fingerprint", "feature_fingerprint"}:
                digests.update(rows[column].drop_nulls())
    return patient_ids, slides, digests


def _load_models(store: Store) -> Iterator[StoredModel]:
    return (load_verified_model(path.parent) for path in store.models.glob(f"*/*/{MODEL_NAME}"))


def _list_role_keys(roles: Mapping[str, str], patient_id: str) -> list[str]:
    """Return the patient's key in `roles`, and the keys of their slides, which follow it."""
    keys = list(roles)
    patient_key = PATIENT_KEY_PREFIX + normalize_key(patient_id)
    if patient_key not in roles:
        return []
    index = keys.index(patient_key)
    if index and keys[index - 1].startswith(PATIENT_KEY_PREFIX):
        return [patient_key]  # Keys inherited through `init_from` are sorted, not grouped.
    return [
        patient_key,
        *takewhile(lambda key: key.startswith(SLIDE_KEY_PREFIX), keys[index + 1 :]),
    ]


def _has_patient_rows(
    store: Store, record: MaterializationRecord, identity: PatientIdentity
) -> bool:
    tables = (
        pl.scan_parquet(store.get_table_paths(file), glob=False) for file in record.tables.values()
    )
    return any(
        len(table.filter(identity.match_rows(table.collect_schema())).head(1).collect())
        for table in tables
    )


def _describe_step(
    store: Store, step_id: str, record: MaterializationRecord, identity: PatientIdentity
) -> str:
    """Return `step_id`, followed by any of its unused files whose names identify the patient."""
    file = record.tables.get(unused_inputs.TABLE_NAME)
    if file is None:
        return step_id
    rows = pl.read_parquet(store.get_table_path(file), glob=False)
    paths = rows.filter(identity.match_rows(rows.schema), kind="file")["item"]
    return f"{step_id} ({format_list(paths)})" if len(paths) else step_id


def _redact_record(
    store: Store,
    step_id: str,
    record: MaterializationRecord,
    identity: PatientIdentity,
    is_current: bool,
) -> None:
    """Keep the other patients' rows of a step that could not be rerun, and mark it as stale."""
    entries = [
        identity.redact_stored_table(store, StoredTable(name, file, record.rows[name]))
        for name, file in record.tables.items()
    ]
    tables = {entry.table: entry.file for entry in entries}
    if is_current and tables == record.tables:
        return
    redacted = replace(
        record,
        inputs=identity.redact_value(record.inputs) | {"source:a forgotten patient": ""},
        tables=tables,
        rows={entry.table: entry.rows for entry in entries},
        data=identity.redact_value(record.data),
        checks=identity.redact_value(record.checks),
        warnings=identity.redact_value(record.warnings),
        pictures={},
    )
    if tables != record.tables:
        versions = {
            facet: compute_digest(version, tables) for facet, version in record.versions.items()
        }
        redacted = replace(redacted, versions=versions, cached=[], files=[], digests={})
    store.commit_outcome(step_id, redacted)


def _delete_unrecorded_reports(root: Path, identity: PatientIdentity) -> None:
    """Delete reports that match `identity`, which release 0.1.0 orphaned on a study's rename."""
    for path in (root / REPORTS_NAME).glob("*.html"):
        page = path.read_text("utf-8", "replace")
        if _REPORT_TITLE_END in page and identity.pattern.search(page):
            path.unlink()


def _redact_model(model: StoredModel, identity: PatientIdentity) -> None:
    """Erase the patient from the roles, messages and tables of `model`. Its weights stay."""
    erased_keys = {
        PATIENT_KEY_PREFIX + normalize_key(patient_id) for patient_id in identity.patient_ids
    }
    erased_keys |= {SLIDE_KEY_PREFIX + slide_digest for slide_digest in identity.digests}
    roles = [
        {key: role for key, role in target_roles.items() if key not in erased_keys}
        for target_roles in model.read_roles()
    ]
    targets = [
        replace(
            target,
            reason=identity.redact_value(target.reason),
            warnings=identity.redact_value(target.warnings),
        )
        for target in model.targets
    ]
    table_files = (files.values() for target in targets for files in target.tables.values())
    for name in chain(*table_files, (path.name for path in model.private_files)):
        redacted = identity.redact_table(model.directory / name)
        if redacted is not None:
            with write_atomically(model.directory / name) as temporary_path:
                redacted.sink_parquet(temporary_path)
    write_model(replace(model, targets=targets), roles, {})
    write_model_digests(model)
