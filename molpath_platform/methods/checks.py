"""Load the methods that a config names, and check the config against them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from molpath_platform.config.analyses import Analysis, Association
from molpath_platform.config.checks import (
    check_nuclei_mpp,
    format_validation_errors,
    list_base_studies,
)
from molpath_platform.config.manifest import Imported, format_override_error
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study, TargetKind
from molpath_platform.errors import MolPathError, format_list, format_suggestion
from molpath_platform.methods.base import FIT_COLUMNS, InputKind, Method
from molpath_platform.methods.common.tile_gate import parse_gate_options
from molpath_platform.methods.registry import (
    format_unnamed_plugin_error,
    is_builtin_method,
    load_method,
    locate_method_errors,
    resolve_study,
    resolve_study_name,
)
from molpath_platform.warehouse.schema import MODEL_COLUMNS, Table

_OPTIONS_BY_INPUT = {
    "pixels": ("input_px", "max_tiles"),
    "regions": ("region_tiles", "cancer_regions"),
}
"""The attributes that `Method.Options` needs for the platform to prepare each kind of input."""


def load_study_methods(config: Config, root: Path) -> tuple[dict[str, Method], list[str]]:
    """Load and register the method of each study, unless only an exported model names it.

    Args:
        config: The project's config.
        root: The project directory, which is searched for plugins.

    Returns:
        The valid methods by study name, and a `key: message` line for each of the other studies.
    """
    method_by_study = {}
    problems = []
    for name, study in config.studies.items():
        key = f"studies.{name}.method"
        is_named = not isinstance(study, Imported) or "method" in study.declared.model_fields_set
        if not is_named and not is_builtin_method(study.method):
            problems.append(f"{key}: {format_unnamed_plugin_error(study.model, study.method)}")
            continue
        try:
            method = load_method(study.method, root)
        except MolPathError as error:
            problems.append(f"{key}: {error}")
            continue
        if messages := list(check_declarations(method)):
            problems += (f"{key}: {study.method}: {message}" for message in messages)
        else:
            method_by_study[name] = method
    return method_by_study, problems


def check_declarations(method: Method) -> Iterator[str]:
    """Yield a message for each invalid class attribute of `method`."""
    for attribute, literal in (("inputs", InputKind), ("targets", TargetKind)):
        values = getattr(method, attribute)
        valid_values = get_args(literal.__value__)
        if not values or not set(values) <= set(valid_values):
            yield f"`{attribute}` must be a tuple of {format_list(valid_values)}, not {values!r}."
    if not hasattr(method.Options, "model_fields"):
        yield f"`Options` must be a subclass of StrictModel, not {method.Options!r}."
        return
    option_names = {*method.Options.model_fields, *dir(method.Options)}
    for input_kind in method.inputs:
        for option_name in _OPTIONS_BY_INPUT.get(input_kind, ()):
            if option_name not in option_names:
                yield f"the input `{input_kind}` needs the option `{option_name}`."
    for option_name in method.patient_column_options:
        if option_name not in option_names:
            yield f"`patient_column_options` lists {option_name!r}, which is not in `Options`."
    for table_name, table in method.tables.items():
        yield from _check_table(table_name, table, FIT_COLUMNS, "FIT_COLUMNS")
    for table_name, table in method.patient_tables.items():
        cohort_columns = f"{MODEL_COLUMNS}\ncohort VARCHAR The cohort."
        yield from _check_table(table_name, table, cohort_columns, "PATIENT_COLUMNS")


def check_method_settings(config: Config, method_by_study: dict[str, Method]) -> Iterator[str]:
    """Yield a `key: message` line for each error in `config` that depends on a method.

    Args:
        config: The project's config.
        method_by_study: The result of `load_study_methods`. Other studies are not checked.
    """
    for name, gate in config.gates.items():
        try:
            parse_gate_options(gate)
        except ValidationError as error:
            yield from format_validation_errors(error, ("gates", name, "options"))
    for name, method in method_by_study.items():
        try:
            with locate_method_errors(config.studies[name].method):
                yield from _check_options(name, config.studies[name], method)
                yield from _check_study(config, name, method)
        except MolPathError as error:
            yield f"studies.{name}.method: {error}"
        yield from _check_init_from(config, name, method_by_study)
    for section in ("survival", "associations"):
        for name, analysis in getattr(config, section).items():
            if analysis.cohort in config.cohorts:
                yield from _check_analysis(config, f"{section}.{name}", analysis, method_by_study)


def _check_table(name: str, table: Table, key_layout: str, layout_name: str) -> Iterator[str]:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        yield f"the table name {name!r} may have only lower-case letters, digits and `_`."
    try:
        column_names = set(table.schema)
    except KeyError, TypeError:
        yield f"each line of table {name} must have a column name, an SQL type and a description."
        return
    if not column_names >= set(Table("", key_layout).schema):
        yield f"table {name} must start with {layout_name}."
    if table.query or table.has_history:
        yield f"table {name} cannot set `query` or `has_history`."


def _check_options(name: str, study: Study, method: Method) -> Iterator[str]:
    if isinstance(study, Imported):
        fixed_options = study.declared.options.keys() - method.patient_column_options
        if fixed_options:
            yield format_override_error(name, min(fixed_options))
            return
    try:
        options = method.Options.model_validate(study.options)
    except ValidationError as error:
        yield from format_validation_errors(error, ("studies", name, "options"))
    else:
        method.describe(options)  # If it raises, the step graph cannot be built.


def _check_study(config: Config, name: str, method: Method) -> Iterator[str]:
    key = f"studies.{name}"
    study = config.studies[name]
    resolved_study = resolve_study(config, study)
    if not study.target and "none" not in method.targets and not study.model:
        yield f"{key}.target: {study.method} needs a target. Name a column or a gene."
    for gate_name in resolved_study.gates:
        if gate_name not in config.gates:
            yield (
                f"{key}.gates: no gate {gate_name!r}. {format_suggestion(gate_name, config.gates)}"
            )
    for message in method.check_study(resolved_study, config):
        yield f"{key}: {message}"
    if "nuclei" in method.inputs:
        yield from check_nuclei_mpp(key, resolved_study.tiles.mpp)
    cohorts = [config.cohorts[cohort] for cohort in study.cohorts if cohort in config.cohorts]
    lacks_slides = any(cohort.features and not cohort.slides for cohort in cohorts)
    if lacks_slides and (study.gates or "embeddings" not in method.inputs):
        requirement = "gates need" if study.gates else f"{study.method} needs"
        yield f"{key}: {requirement} slides, not precomputed features. Add `slides`."


def _check_init_from(
    config: Config, name: str, method_by_study: dict[str, Method]
) -> Iterator[str]:
    chain = list_base_studies(config, name)
    methods = [method_by_study[study] for study in chain if study in method_by_study]
    if len(chain) > 1 and not all("pixels" in method.inputs for method in methods):
        yield (
            f"studies.{name}.init_from: both studies must train tile networks, as "
            "transfer_cnn does."
        )


def _check_analysis(
    config: Config, key: str, analysis: Analysis | Association, method_by_study: dict[str, Method]
) -> Iterator[str]:
    for covariate in analysis.covariates:
        study_name = resolve_study_name(config, covariate)
        if not study_name:
            continue
        study = config.studies[study_name]
        if analysis.cohort not in study.cohorts:
            yield (
                f"{key}: {study_name} does not score {analysis.cohort}. Add it to the study's "
                "`apply`."
            )
        # The genes of a screen are not known until it has run.
        target_names = study.target if isinstance(study.target, tuple) else [analysis.target]
        if study.target_count > 1 and not (analysis.target and analysis.target in target_names):
            yield f"{key}.target: must name one of the targets of {study_name}."
    if isinstance(analysis, Association):
        method = method_by_study.get(resolve_study_name(config, analysis.by) or "")
        if analysis.outcomes and not (method and "nuclei" in method.inputs):
            yield (
                f"{key}.outcomes: these are predicted from biomarkers, so `by` must be a "
                "morphometric_subtypes study. Use `columns`."
            )
