"""Build the `clinical` and `patients` steps of a cohort."""

import re
from collections.abc import Iterator
from functools import partial

import polars as pl

from molpath_platform.assets.plan import CLINICAL, MUTATIONS, PAM50, PATIENTS, SLIDES
from molpath_platform.cohorts.clinical import read_clinical
from molpath_platform.cohorts.filters import evaluate_condition
from molpath_platform.cohorts.id_hints import describe_id_difference
from molpath_platform.cohorts.links import PatientLinker
from molpath_platform.cohorts.patients import Patients, assemble_patients
from molpath_platform.config.cohorts import MOLECULAR_KEYS, Cohort
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.errors import ConfigError, format_list, prefix_errors
from molpath_platform.files import compute_digest
from molpath_platform.warehouse.unused_inputs import UnusedInputs, describe_unused_keys

LINKS_FACET = "links"
WHERE_EXCLUSION_REASON = "Left out by the cohort's `where`."
_LINKING_HINT = (
    "If the patient id is only part of a file name, set `patient_pattern` or `slide_table`."
)
CLINICAL_ASSET = Asset(
    CLINICAL,
    "The cohort's patient tables, read and joined on patient.",
    "cohorts",
    ("clinical_columns",),
    "2",
)
PATIENTS_ASSET = Asset(
    PATIENTS,
    "The cohort's patients: those with a slide, or all of them if the cohort has no slides.",
    "cohorts",
    ("patients",),
    "2",
)


def get_cohort_settings(cohort: Cohort, *keys: str) -> dict[str, object]:
    """Return the values of the config `keys` of `cohort`, in the order of `keys`."""
    return {key: getattr(cohort, key) for key in keys}


def get_linking_settings(cohort: Cohort) -> dict[str, object]:
    """Return the settings of `cohort` that link table rows and slides to patient ids."""
    keys = ("patient_column", "patient_pattern", "patient_prefix", "rename")
    return get_cohort_settings(cohort, *keys, *_select_set_keys(cohort, "sheets", "site_column"))


def get_selection_settings(cohort: Cohort) -> dict[str, object]:
    """Return the settings of `cohort` that decide which patients have which values."""
    keys = ("recode", "where", *_select_set_keys(cohort, "group_stages"))
    return get_linking_settings(cohort) | get_cohort_settings(cohort, *keys)


def build_clinical_step(project: Project, cohort_name: str) -> Step:
    """Build the step that reads and joins the `clinical` tables of cohort `cohort_name`."""
    cohort = project.config.cohorts[cohort_name]
    slide_table = cohort.slide_table if cohort.input_directory else None
    settings = get_linking_settings(cohort) | {
        "recode": cohort.recode,
        "group_stages": cohort.group_stages,
        "has_slide_table": bool(cohort.slide_table),
        "clinical": [path.name for path in cohort.clinical],
    }
    return Step(
        CLINICAL_ASSET,
        cohort_name,
        _materialize_clinical,
        settings=settings,
        sources=partial(project.fingerprint_sources, *cohort.clinical, slide_table),
        is_quick=True,
    )


def build_patients_step(project: Project, cohort_name: str) -> Step:
    """Build the step that lists the patients of cohort `cohort_name`."""
    cohort = project.config.cohorts[cohort_name]
    parent_keys = [CLINICAL, *_iter_optional_asset_keys(cohort)]
    if cohort.pam50:
        parent_keys.append(PAM50)
    if not cohort.input_directory and not cohort.clinical:
        parent_keys += [key for key in ("expression", "counts") if getattr(cohort, key)]
    parents = depend_on_whole(*(format_step_id(key, cohort_name) for key in parent_keys))
    settings = get_cohort_settings(
        cohort, "where", "patient_prefix", "site_column", "patient_pattern", "mpp"
    )
    return Step(
        PATIENTS_ASSET, cohort_name, _materialize_patients, parents, settings, is_quick=True
    )


def get_patient_parents(project: Project, cohort_name: str) -> dict[str, tuple[str, ...]]:
    """Return the parents that a step needs to call `load_patients` for cohort `cohort_name`."""
    cohort = project.config.cohorts[cohort_name]
    parent_keys = (CLINICAL, PATIENTS, *_iter_optional_asset_keys(cohort))
    return depend_on_whole(*(format_step_id(key, cohort_name) for key in parent_keys))


def load_patients(
    context: StepContext, cohort_name: str, frame: pl.DataFrame | None = None
) -> Patients:
    """Load a cohort's patients, with their clinical conflicts and mutations.

    Args:
        context: The context of a step that has the parents from `get_patient_parents`.
        cohort_name: The name of the cohort.
        frame: One row per patient. By default, the table of the cohort's `patients` step.
    """
    cohort = context.project.config.cohorts[cohort_name]
    if frame is None:
        frame = context.read_table(format_step_id(PATIENTS, cohort_name), "patients").drop("cohort")
    mutations = None
    if cohort.mutations:
        mutations = context.read_table(format_step_id(MUTATIONS, cohort_name), "mutations")
    clinical_step_id = format_step_id(CLINICAL, cohort_name)
    conflicts = context.read_table(clinical_step_id, "_conflicts")
    spellings = context.read_table(clinical_step_id, "_missing_spellings")
    return Patients(cohort_name, cohort, frame, conflicts, mutations, spellings)


def load_linker(context: StepContext, cohort_name: str) -> PatientLinker:
    """Build the patient linker of cohort `cohort_name` from the output of its `clinical` step."""
    clinical_step_id = format_step_id(CLINICAL, cohort_name)
    patient_ids = context.scan_table(clinical_step_id, "_patients").select("patient_id").collect()
    links = context.read_table(clinical_step_id, "_links")
    return PatientLinker(
        context.project.config.cohorts[cohort_name], patient_ids.to_series(), links
    )


def assemble_slide_patients(
    context: StepContext, cohort_name: str, slides: pl.DataFrame
) -> pl.DataFrame:
    """Return one row, with the clinical columns, for each patient in `slides`.

    Args:
        context: The context of a step that depends on the cohort's `clinical` step.
        cohort_name: The name of the cohort.
        slides: One row per slide, with `patient_id` and `site` columns.
    """
    site_by_patient = dict(slides.drop_nulls("site").select("patient_id", "site").iter_rows())
    clinical = context.read_table(format_step_id(CLINICAL, cohort_name), "_patients")
    cohort = context.project.config.cohorts[cohort_name]
    return assemble_patients(slides["patient_id"], clinical, site_by_patient, cohort)


def _select_set_keys(cohort: Cohort, *keys: str) -> list[str]:
    """Omit unset `keys`, since a stored input loss guard is void once its settings change."""
    return [key for key in keys if getattr(cohort, key)]


def _iter_optional_asset_keys(cohort: Cohort) -> Iterator[str]:
    if cohort.input_directory:
        yield SLIDES
    if cohort.mutations:
        yield MUTATIONS


def _materialize_clinical(context: StepContext) -> StepOutput:
    cohort_name = context.cohort
    config_key = f"cohorts.{cohort_name}"
    with prefix_errors(config_key, ConfigError):
        clinical = read_clinical(context.project.config.cohorts[cohort_name], f"{config_key}.")
    _guard_patient_rows(context, clinical.patients)
    conflict_counts = dict(clinical.conflicts["column_name"].value_counts().iter_rows())
    column_rows = [
        {
            "cohort": cohort_name,
            "column_name": column.name,
            "n_conflicts": conflict_counts.get(column.name, 0),
            "kind": "number" if column.dtype.is_numeric() else "text",
            "n_values": column.count(),
            "n_distinct": column.drop_nulls().n_unique(),
        }
        for column in clinical.patients.get_columns()[1:]
    ]
    links_digest = compute_digest(clinical.patients["patient_id"].to_list(), clinical.links.rows())
    return StepOutput(
        {
            "clinical_columns": column_rows,
            "_patients": clinical.patients,
            "_conflicts": clinical.conflicts,
            "_links": clinical.links,
            "_missing_spellings": clinical.missing_spellings,
        },
        facets={LINKS_FACET: links_digest},
        warnings=clinical.warnings,
        unused=clinical.unused,
    )


def _guard_patient_rows(context: StepContext, rows: pl.DataFrame) -> None:
    """Apply the input loss guard to the patients that are missing from `rows`.

    Only the cohort's patients count, because a table may list many patients without a slide.
    """
    previous_rows = context.read_previous_table("_patients")
    cohort_patients = context.read_previous_table(
        "patients", format_step_id(PATIENTS, context.cohort)
    )
    previous_ids = set() if previous_rows is None else set(previous_rows["patient_id"])
    if cohort_patients is not None:
        previous_ids &= set(cohort_patients["patient_id"])
    cohort = context.project.config.cohorts[context.cohort]
    context.guard_against_loss(
        previous_ids - set(rows["patient_id"]),
        len(previous_ids),
        "patients are missing from the `clinical` tables",
        scope=(get_linking_settings(cohort), len(cohort.clinical)),
    )


def _materialize_patients(context: StepContext) -> StepOutput:
    cohort_name = context.cohort
    cohort = context.project.config.cohorts[cohort_name]
    clinical = context.read_table(format_step_id(CLINICAL, cohort_name), "_patients")
    warnings = []
    unused = []
    if cohort.input_directory:
        all_slides = context.read_table(format_step_id(SLIDES, cohort_name), "slide_files")
        slides = all_slides.filter(pl.col("reason").ne_missing(WHERE_EXCLUSION_REASON))
        frame = _join_pam50_calls(context, assemble_slide_patients(context, cohort_name, slides))
        candidate_ids = set(all_slides["patient_id"])
        slideless_ids = [text for text in clinical["patient_id"] if text not in candidate_ids]
        reason = "No slide or feature file has this patient id."
        unused.append(UnusedInputs("patient", CLINICAL, slideless_ids, reason))
        unused += _find_unmatched_slide_keys(cohort_name, cohort, all_slides)
        has_clinical_row = pl.col("patient_id").is_in(clinical["patient_id"].to_list())
        unmatched_slides = slides.filter(~has_clinical_row)
        if cohort.clinical and len(unmatched_slides):
            hint = describe_id_difference(unmatched_slides["patient_id"], slideless_ids)
            warnings.append(
                f"{len(unmatched_slides):,} of {len(slides):,} slides have no row in the patient "
                f"tables: {format_list(unmatched_slides['slide_id'], 4)}. {hint or _LINKING_HINT}"
            )
    else:
        frame = _assemble_patients_without_slides(context, clinical)
        candidate_ids = set(frame["patient_id"])
        if cohort.where:
            patients = load_patients(context, cohort_name, frame)
            config_key = f"cohorts.{cohort_name}.where"
            frame = frame.filter(evaluate_condition(cohort.where, config_key, patients))
    excluded_ids = sorted(candidate_ids - set(frame["patient_id"]))
    unused.append(UnusedInputs("patient", CLINICAL, excluded_ids, WHERE_EXCLUSION_REASON))
    tables = {"patients": frame.with_columns(cohort=pl.lit(cohort_name))}
    return StepOutput(tables, warnings=warnings, unused=unused)


def _find_unmatched_slide_keys(
    cohort_name: str, cohort: Cohort, slides: pl.DataFrame
) -> Iterator[UnusedInputs]:
    """Yield the keys of `cohort` that apply to none of its `slides`."""
    prefix = f"cohorts.{cohort_name}."
    mpp_sources = set(slides.filter(status="ok")["mpp_source"].drop_nulls())
    if cohort.mpp and mpp_sources and "cohort" not in mpp_sources:
        reason = "Every slide states its own. To override those, add `mpp` to a `slide_table`."
        yield describe_unused_keys([f"{prefix}mpp"], reason)
    # The pattern of a cohort with molecular data may be meant for its samples.
    if cohort.patient_pattern and not any(getattr(cohort, key) for key in MOLECULAR_KEYS):
        pattern = re.compile(cohort.patient_pattern)
        if len(slides) and not any(map(pattern.search, slides["slide_id"])):
            yield describe_unused_keys([f"{prefix}patient_pattern"], "It matches no slide id.")


def _assemble_patients_without_slides(context: StepContext, clinical: pl.DataFrame) -> pl.DataFrame:
    """Return the patients of the `clinical` tables or, without those, of the molecular tables."""
    cohort_name = context.cohort
    cohort = context.project.config.cohorts[cohort_name]
    patient_ids = clinical["patient_id"].to_list()
    if not cohort.clinical:
        for key in (MUTATIONS, "expression", "counts"):
            if getattr(cohort, key):
                table = context.scan_table(format_step_id(key, cohort_name), key)
                patient_ids.extend(table.select("patient_id").unique().collect().to_series())
    return _join_pam50_calls(context, assemble_patients(patient_ids, clinical, {}, cohort))


def _join_pam50_calls(context: StepContext, frame: pl.DataFrame) -> pl.DataFrame:
    """Add a `pam50_call` column to `frame` if the cohort sets `pam50`."""
    if not context.project.config.cohorts[context.cohort].pam50:
        return frame
    if "pam50_call" in map(str.lower, frame.columns):
        raise ConfigError(
            f"cohorts.{context.cohort}: the patient tables already have a pam50_call column. "
            "`rename` it, or remove `pam50`."
        )
    calls = context.read_table(format_step_id(PAM50, context.cohort), "pam50_calls", is_used=True)
    return frame.join(
        calls.select("patient_id", pam50_call="call"),
        on="patient_id",
        how="left",
        maintain_order="left",
    )
