"""Build the step of a survival analysis, grouped by a study's prediction or a clinical column."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from molpath_platform.analyses.covariates import (
    NO_PREDICTION,
    Covariate,
    describe_exclusions,
    list_exclusions,
)
from molpath_platform.assets.analyses.groups import (
    describe_exploratory_groups,
    get_grouping_parents,
    iterate_subgroups,
    load_analysis_patients,
    load_biomarker_levels,
    load_covariates,
)
from molpath_platform.assets.analysis_labels import build_labels
from molpath_platform.assets.cohorts.clinical import get_cohort_settings, get_selection_settings
from molpath_platform.assets.plan import format_survival_key
from molpath_platform.cohorts.outcomes import get_days_per_unit, read_outcome
from molpath_platform.cohorts.patients import Patients
from molpath_platform.config.analyses import Analysis
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput
from molpath_platform.errors import ConfigError, StudyError, prefix_errors
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import describe_unused_keys

if TYPE_CHECKING:
    from molpath_platform.analyses.survival import RowsByTable
    from molpath_platform.analyses.survival_data import SurvivalData

_CODE_VERSION = "3"
_ALL_SEEN_REASON = "No patient is left without those that the model was trained on."
_TABLE_NAMES = (
    "survival_groups",
    "survival_curves",
    "logrank_tests",
    "cox_terms",
    "time_auc",
    "time_roc_curves",
    "survival_patients",
    "biomarker_survival",
    "analysis_exclusions",
)


class SurvivalInputs(NamedTuple):
    """The patients that an analysis selects, with their outcomes and covariates."""

    patients: Patients
    outcome: pl.DataFrame
    """A row for each patient with `time` and `event`, or the exclusion reason in `left_out`."""
    covariates: dict[str, Covariate]
    """By name. A covariate from a study that has no predictions yet is omitted."""


def build_survival_step(project: Project, analysis_name: str) -> Step:
    """Build the step that runs the survival analysis `analysis_name` of `project`."""
    config = project.config
    analysis = config.survival[analysis_name]
    description = (
        f"Kaplan-Meier curves, a log-rank test and Cox models for cohort {analysis.cohort}, by "
        f"{analysis.by}."
    )
    settings = analysis.model_dump()
    settings |= get_cohort_settings(config.cohorts[analysis.cohort], "time_unit", "date_order")
    settings |= {"seed": config.seed, "simulated": config.simulated}
    asset = Asset(
        format_survival_key(analysis_name),
        description,
        "survival",
        _TABLE_NAMES,
        _CODE_VERSION,
        kinds=("lifelines",),
    )
    materialize = partial(_materialize_survival, analysis_name)
    return Step(asset, None, materialize, get_grouping_parents(project, analysis), settings)


def load_survival_inputs(context: StepContext, analysis_name: str) -> SurvivalInputs:
    """Load and validate the inputs of a survival analysis.

    Args:
        context: A context that can read the parents of the analysis.
        analysis_name: The name of the analysis.

    Raises:
        ConfigError: A column or level is unknown, or a column has too many values.
        StudyError: No patient has both an outcome and a group.
    """
    analysis = context.project.config.survival[analysis_name]
    config_key = f"survival.{analysis_name}"
    patients = load_analysis_patients(context, analysis, config_key)
    with prefix_errors(config_key, ConfigError):
        covariates = load_covariates(context, analysis, patients)
        inputs = SurvivalInputs(patients, read_outcome(patients, analysis), covariates)
    _guard_outcomes(context, analysis_name, inputs.outcome)
    with prefix_errors(config_key, ConfigError), prefix_errors(config_key, StudyError):
        _validate_inputs(inputs, analysis)
    return inputs


def _validate_inputs(inputs: SurvivalInputs, analysis: Analysis) -> None:
    """Raise the errors of `load_survival_inputs`. A study without predictions is constant."""
    from molpath_platform.analyses.cox_models import References
    from molpath_platform.analyses.survival import check_columns

    constant = Covariate.from_values(pl.zeros(len(inputs.outcome), eager=True), NO_PREDICTION)
    pending = {name: constant for name in analysis.covariates if name not in inputs.covariates}
    inputs = inputs._replace(covariates=inputs.covariates | pending)
    is_included = _find_exclusion_reasons(inputs, analysis).is_null().to_numpy()
    required_names = (analysis.by, *analysis.strata)
    has_seen = any(inputs.covariates[name].is_seen.any() for name in required_names)
    if not is_included.any() and not has_seen:
        raise StudyError(
            f"no patient has a time, an event and a value of {' and '.join(required_names)}."
        )
    data = _select_data(inputs, analysis, is_included)
    check_columns(data)
    pending_keys = set(map(str.casefold, pending))
    references = analysis.reference.items()
    References.resolve(
        data, {name: level for name, level in references if name.casefold() not in pending_keys}
    )


def _materialize_survival(analysis_name: str, context: StepContext) -> StepOutput:
    from molpath_platform.analyses.site_effects import describe_site_effect
    from molpath_platform.analyses.survival import is_continuous, set_family_q_values
    from molpath_platform.reports.figures.rendering import render_previews
    from molpath_platform.reports.figures.survival_plots import build_survival_figures

    config = context.project.config
    analysis = config.survival[analysis_name]
    inputs = load_survival_inputs(context, analysis_name)
    rows_by_table: dict[str, list[Row]] = defaultdict(list)
    for title, tables in _run_analyses(context, analysis_name, inputs):
        for table_name, rows in tables.items():
            rows_by_table[table_name] += (row | {"analysis": title} for row in rows)
    set_family_q_values(rows_by_table, analysis_name)
    has_outcome = inputs.outcome["left_out"].is_null().to_numpy()
    id_columns = {"section": "survival", "analysis": analysis_name, "cohort": analysis.cohort}
    rows_by_table["analysis_exclusions"] = [
        id_columns | row
        for row in list_exclusions(inputs.covariates, inputs.patients.ids, has_outcome)
    ]
    log_rank_rows, cox_rows = (
        [row for row in rows_by_table[table_name] if row["analysis"] == analysis_name]
        for table_name in ("logrank_tests", "cox_terms")
    )
    exploratory_notice = describe_exploratory_groups(context, analysis, inputs.patients)
    site_notice = describe_site_effect(cox_rows, log_rank_rows[0], analysis.by)
    notices = [notice for notice in (exploratory_notice, site_notice) if notice]
    warnings = [
        *notices,
        *_list_failure_reasons([*log_rank_rows, *cox_rows]),
        *_describe_exclusions(analysis, inputs, rows_by_table["analysis_exclusions"]),
    ]
    for row in rows_by_table["logrank_tests"]:
        row.setdefault("is_exploratory", bool(exploratory_notice))
    unused = []
    by_values = inputs.covariates[analysis.by].values.drop_nulls()
    if analysis.cut != "median" and len(by_values) and not is_continuous(by_values):
        reason = f"{analysis.by} is not continuous, so each of its values is a group."
        unused.append(describe_unused_keys([f"survival.{analysis_name}.cut"], reason))
    declarations = context.project.store.tables
    frames = {name: declarations[name].build_frame(rows_by_table[name]) for name in _TABLE_NAMES}
    figures = build_survival_figures(
        frames, build_labels(config, analysis_name, analysis), analysis
    )
    return StepOutput(
        frames,
        {"notices": notices},
        pictures=render_previews(figures, simulated=config.simulated),
        warnings=warnings,
        unused=unused,
    )


def _find_exclusion_reasons(inputs: SurvivalInputs, analysis: Analysis) -> pl.Series:
    """Return why each patient is excluded from the whole analysis, or null."""
    reasons = []
    for name in (analysis.by, *analysis.strata):
        covariate = inputs.covariates[name]
        reasons.append(pl.when(covariate.is_seen).then(pl.lit(f"seen by {name} in training")))
        reasons.append(pl.when(covariate.values.is_null()).then(pl.lit(f"no {name}")))
    return inputs.outcome.select(pl.coalesce("left_out", *reasons)).to_series()


def _select_data(
    inputs: SurvivalInputs, analysis: Analysis, is_included: np.ndarray
) -> SurvivalData:
    from molpath_platform.analyses.survival_data import SurvivalData

    outcome = inputs.outcome
    terms = {name: inputs.covariates[name] for name in (analysis.by, *analysis.adjust)}
    data = SurvivalData(
        outcome["time"].fill_null(0).to_numpy(),
        outcome["event"].fill_null(False).to_numpy(),
        {name: term.values for name, term in terms.items()},
        {name: inputs.covariates[name].values for name in analysis.strata},
        inputs.patients.frame["site"],
        {name: term.training_labels for name, term in terms.items() if term.training_labels},
    )
    return data.select_patients(is_included)


def _list_failure_reasons(rows: list[Row]) -> list[str]:
    """Return why a log-rank test, or a covariate of a configured Cox model, has no result."""
    reasons = {
        row["reason"]
        for row in rows
        if row.get("reason")
        and "reference" not in row
        and row.get("model") in (None, "univariate", "adjusted")
    }
    return sorted(reasons)


def _describe_exclusions(
    analysis: Analysis, inputs: SurvivalInputs, exclusion_rows: list[Row]
) -> Iterator[str]:
    """Yield the counts of the patients without an outcome, and of those without a covariate."""
    outcome_reasons = inputs.outcome["left_out"]
    for reason, count in sorted(outcome_reasons.drop_nulls().value_counts().iter_rows()):
        yield f"Left out {count:,} patient(s): {reason}."
    scopes = dict.fromkeys(analysis.within, "the subgroups")
    scopes |= {name: f"the Cox models with {name}" for name in analysis.adjust}
    scopes |= dict.fromkeys((analysis.by, *analysis.strata), "the analysis")
    yield from describe_exclusions(exclusion_rows, scopes, outcome_reasons.null_count())


def _guard_outcomes(context: StepContext, analysis_name: str, outcome: pl.DataFrame) -> None:
    """Apply the input loss guard to previously included patients that now lack an outcome."""
    previous_rows = context.read_previous_table("survival_patients")
    previous_ids = set()
    if previous_rows is not None:
        previous_ids = set(previous_rows.filter(pl.col("left_out").is_null())["patient_id"])
    config = context.project.config
    analysis = config.survival[analysis_name]
    context.guard_against_loss(
        previous_ids & set(outcome.drop_nulls("left_out")["patient_id"]),
        len(previous_ids),
        "patients have lost their time or event",
        scope=(
            analysis.model_dump(exclude={"strata"}),
            get_selection_settings(config.cohorts[analysis.cohort]),
        ),
    )


def _run_analyses(
    context: StepContext, analysis_name: str, inputs: SurvivalInputs
) -> Iterator[tuple[str, RowsByTable]]:
    """Yield a title and rows by table for all patients, each subgroup, and their top biomarkers."""
    from molpath_platform.analyses.cox_models import References
    from molpath_platform.analyses.survival import run_survival_analysis, screen_biomarkers

    config = context.project.config
    analysis = config.survival[analysis_name]
    patient_rows = inputs.outcome.with_columns(
        left_out=_find_exclusion_reasons(inputs, analysis), cohort=pl.lit(analysis.cohort)
    )
    is_eligible = patient_rows["left_out"].is_null().to_numpy()
    if not is_eligible.any():
        tables = {"logrank_tests": [{"reason": _ALL_SEEN_REASON}]}
        yield analysis_name, tables | {"survival_patients": patient_rows.to_dicts()}
        return
    references = References.resolve(_select_data(inputs, analysis, is_eligible), analysis.reference)
    levels = load_biomarker_levels(context, analysis, inputs.patients)
    unit_days = get_days_per_unit(inputs.patients, analysis)
    subgroup_terms = {analysis.by} | (set(analysis.adjust) - set(analysis.within))
    for title, subgroup_mask in iterate_subgroups(analysis_name, analysis, inputs.covariates):
        is_included = subgroup_mask & is_eligible
        if not is_included.any():
            continue
        data = _select_data(inputs, analysis, is_included)
        if title != analysis_name:
            data = data.select_covariates(subgroup_terms)
        groups, tables = run_survival_analysis(data, analysis, references, unit_days, config.seed)
        group_names = np.full(len(patient_rows), None)
        group_names[is_included] = groups
        group_column = pl.Series("group_name", group_names.tolist(), pl.String)
        subgroup_rows = patient_rows.with_columns(group_column).filter(subgroup_mask)
        yield title, tables | {"survival_patients": subgroup_rows.to_dicts()}
        if levels is not None:
            yield from screen_biomarkers(title, data, levels[is_included], analysis, unit_days)
