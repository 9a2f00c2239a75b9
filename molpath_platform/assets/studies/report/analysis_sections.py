"""Read the results of survival analyses and associations, and build their sections."""

from collections.abc import Iterator, Sequence

import polars as pl

from molpath_platform.assets.analysis_labels import build_labels
from molpath_platform.assets.plan import format_association_key, format_survival_key
from molpath_platform.engine.context import StepContext
from molpath_platform.methods.registry import resolve_study_name
from molpath_platform.reports.association_section import fill_association_section
from molpath_platform.reports.content import Finding, Section
from molpath_platform.reports.survival_section import (
    describe_survival_analysis,
    fill_survival_section,
)
from molpath_platform.warehouse.association_tables import ASSOCIATION_TABLES
from molpath_platform.warehouse.survival_tables import SURVIVAL_TABLES


def build_analysis_sections(context: StepContext, study_name: str | None) -> Iterator[Section]:
    """Yield the analyses by the predictions of `study_name`, or for None those by a column."""
    config = context.project.config
    for name, analysis in config.survival.items():
        if resolve_study_name(config, analysis.by) == study_name:
            yield build_survival_section(context, name)
    for name, association in config.associations.items():
        if resolve_study_name(config, association.by) == study_name:
            yield build_association_section(context, name)


def build_survival_section(context: StepContext, name: str) -> Section:
    """Build the section of the survival analysis `name`, whose record `context` must have."""
    analysis = context.project.config.survival[name]
    labels = build_labels(context.project.config, name, analysis)
    section = Section(
        f"Survival: {labels.title}", describe_survival_analysis(labels, analysis), subject=name
    )
    if tables := _load_results(context, format_survival_key(name), list(SURVIVAL_TABLES), section):
        fill_survival_section(section, tables, labels, analysis)
    return section


def build_association_section(context: StepContext, name: str) -> Section:
    """Build the section of the association analysis `name`, whose record `context` must have."""
    analysis = context.project.config.associations[name]
    labels = build_labels(context.project.config, name, analysis)
    section = Section(f"Associations: {labels.title}", labels.describe_groups(), subject=name)
    if tables := _load_results(
        context, format_association_key(name), list(ASSOCIATION_TABLES), section
    ):
        fill_association_section(section, tables, labels, analysis)
    return section


def _load_results(
    context: StepContext, key: str, table_names: Sequence[str], section: Section
) -> dict[str, pl.DataFrame]:
    """Return the tables of the asset `key`, if any, and add its messages to `section`."""
    store = context.project.store
    if failure := store.get_failure(key):
        section.notices.append(f"The analysis failed. {failure.message}")
        section.findings.append(
            Finding("Failed analysis", "warning", f"{section.title} has no results.")
        )
        section.has_ids = True
        return {}
    record = context.records[key]
    if record is None:
        section.notices.append("The analysis has not been run.")
        return {}
    section.notices = list(record.data.get("notices", []))
    section.has_ids = bool(record.warnings)
    warnings = [warning for warning in record.warnings if warning not in section.notices]
    section.text = " ".join([section.text, *warnings])
    # The record of a blocked analysis may be from a version that lacks newer tables and columns.
    return {
        name: store.tables[name].conform_frame(context.read_table(key, name))
        if name in record.tables
        else store.tables[name].build_frame([])
        for name in table_names
    }
