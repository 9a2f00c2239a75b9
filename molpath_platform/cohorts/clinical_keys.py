"""Check the keys of a cohort that name sheets, columns or values against its tables."""

from collections.abc import Iterator, Sequence

from molpath_platform.cohorts.columns import Table, find_column_name
from molpath_platform.cohorts.values import get_class_key, normalize_key, normalize_text
from molpath_platform.config.cohorts import Cohort
from molpath_platform.errors import ConfigError, format_list, format_suggestion
from molpath_platform.warehouse.unused_inputs import UnusedInputs, describe_unused_keys


def check_configured_names(
    cohort: Cohort, tables: Sequence[Table], slide_tables: Sequence[Table]
) -> None:
    """Raise `ConfigError` if `cohort` names a sheet or a column that its tables do not have.

    Args:
        cohort: The cohort's settings.
        tables: Its clinical tables.
        slide_tables: The sheets of its `slide_table`, if it has one.
    """
    all_tables = [*tables, *slide_tables]
    sheet_names = [table.sheet for table in all_tables if table.sheet]
    for name in cohort.sheets:
        if sheet_names and normalize_key(name) not in map(normalize_key, sheet_names):
            entries = (entry for table in all_tables for entry in table.unused)
            other_names = (str(entry.items[0]) for entry in entries if entry.kind == "sheet")
            suggestion = format_suggestion(name, [*sheet_names, *other_names])
            raise ConfigError(f"`sheets`: no workbook has a sheet {name!r}. {suggestion}")
    configured_columns = [("recode", name) for name in cohort.recode]
    configured_columns += (("group_stages", name) for name in cohort.group_stages)
    if cohort.patient_column and not cohort.slide_table:
        configured_columns.append(("patient_column", cohort.patient_column))
    has_slide_sites = find_column_name("site", list_column_names(slide_tables)) is not None
    if cohort.site_column and not (has_slide_sites and normalize_key(cohort.site_column) == "site"):
        if not tables:
            raise ConfigError("`site_column` needs a `clinical` table, or a slide table's `site`.")
        configured_columns.append(("site_column", cohort.site_column))
    column_names = list_column_names(tables)
    for config_key, name in configured_columns:
        if tables and find_column_name(name, column_names) is None:
            raise ConfigError(
                f"`{config_key}`: no column {name!r} in "
                f"{format_list(table.name for table in tables)}. "
                f"{format_suggestion(name, column_names)}"
            )


def find_unmatched_keys(
    cohort: Cohort, key_prefix: str, tables: Sequence[Table], slide_tables: Sequence[Table]
) -> Iterator[UnusedInputs]:
    """Yield the keys of `cohort` that match nothing in its tables.

    Args:
        cohort: The cohort's settings.
        key_prefix: The cohort's location in the config, such as `cohorts.tcga.`.
        tables: Its clinical tables.
        slide_tables: The sheets of its `slide_table`, if it has one.
    """
    all_tables = [*tables, *slide_tables]
    if not all_tables:
        return
    if cohort.sheets and not any(table.sheet for table in all_tables):
        yield describe_unused_keys([f"{key_prefix}sheets"], "No table of the cohort is a workbook.")
    headers = [name for table in all_tables for name in table.original_names]
    for name in cohort.rename:
        if normalize_key(name) not in map(normalize_key, headers):
            reason = f"No table has this column. {format_suggestion(name, headers)}"
            yield describe_unused_keys([f"{key_prefix}rename.{name}"], reason)
    all_names = list_column_names(all_tables)
    if cohort.patient_column and find_column_name(cohort.patient_column, all_names) is None:
        reason = f"No table has this column. {format_suggestion(cohort.patient_column, all_names)}"
        yield describe_unused_keys([f"{key_prefix}patient_column"], reason)
    for name, mapping in cohort.recode.items() if tables else ():
        column_key = normalize_key(find_column_name(name, list_column_names(tables)) or name)
        value_keys = {
            get_class_key(normalize_text(cell))
            for table in tables
            for column in table.columns
            if normalize_key(column.name) == column_key
            for cell in set(column.cells)
        }
        # The reason lists no values, since those of an id column would identify patients.
        unmatched_values = (value for value in mapping if get_class_key(value) not in value_keys)
        yield describe_unused_keys(
            (f"{key_prefix}recode.{name}.{value}" for value in unmatched_values),
            "No row has this value. Only whole cells are matched.",
        )


def list_column_names(tables: Sequence[Table]) -> list[str]:
    """Return the distinct column names of `tables`, each in its first spelling."""
    name_by_key: dict[str, str] = {}
    for table in tables:
        for column in table.columns:
            name_by_key.setdefault(normalize_key(column.name), column.name)
    return list(name_by_key.values())
