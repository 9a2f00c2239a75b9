"""Join a cohort's clinical tables into one row per patient."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from molpath_platform.cohorts.barcodes import parse_barcode
from molpath_platform.cohorts.clinical_keys import (
    check_configured_names,
    find_unmatched_keys,
    list_column_names,
)
from molpath_platform.cohorts.clinical_rows import PatientRows, assign_rows
from molpath_platform.cohorts.columns import (
    SAMPLE_HEADER_PATTERN,
    SLIDE_HEADER_PATTERN,
    Column,
    Table,
    find_column_name,
    read_slide_sheets,
    read_tables,
)
from molpath_platform.cohorts.id_hints import describe_id_difference
from molpath_platform.cohorts.links import get_path_key
from molpath_platform.cohorts.spreadsheets import normalize_header
from molpath_platform.cohorts.stages import group_stage
from molpath_platform.cohorts.values import (
    Cell,
    clean_column,
    find_canonical_spellings,
    get_class_key,
    is_plain_number,
    normalize_key,
    normalize_text,
)
from molpath_platform.config.cohorts import Cohort
from molpath_platform.errors import format_list
from molpath_platform.warehouse.unused_inputs import UnusedInputs

CONFLICTS_SCHEMA = pl.Schema(
    {"patient_id": pl.String, "column_name": pl.String, "found": pl.String}
)
LINKS_SCHEMA = pl.Schema({"kind": pl.String, "name": pl.String, "patient_id": pl.String})
_RESERVED_COLUMNS = ("cohort", "patient_id")
# The normalized names, in the GDC's and TCGA's tables, of the time that each visit records.
_FOLLOW_UP_TIME_PATTERN = re.compile(
    r"(followups|diagnoses)?(days(to)?(last)?followup|lastcontactdaysto|daystolastknownalive)"
)
_BIOTAB_VISIT_PATTERN = re.compile("bcrfollowup(barcode|uuid)")


@dataclass(frozen=True)
class ClinicalData:
    """The joined contents of a cohort's clinical tables."""

    patients: pl.DataFrame
    """`patient_id`, then a numeric or text column for each column of the tables."""
    conflicts: pl.DataFrame
    """Each patient and column with conflicting values. The value in `patients` is null."""
    links: pl.DataFrame
    """The slides and samples that the tables assign to patients."""
    missing_spellings: pl.DataFrame
    """`patient_id` and some columns of `patients`: the marker, such as `NA`, of each null."""
    warnings: list[str]
    unused: list[UnusedInputs]


@dataclass
class _ColumnValues:
    """The cells of one column in all tables, by patient id."""

    values: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    """Each distinct value, with the name of the last table that contains it."""
    markers: dict[str, str] = field(default_factory=dict)
    """The first spelling of a missing value."""


class _ConflictRow(NamedTuple):
    """A row of `CONFLICTS_SCHEMA`."""

    patient_id: str
    column_name: str
    description: str


class _LinkRow(NamedTuple):
    """A row of `LINKS_SCHEMA`."""

    kind: str
    name: str
    patient_id: str


def read_clinical(cohort: Cohort, key_prefix: str = "") -> ClinicalData:
    """Read the `clinical` tables of `cohort` and join them on patient id.

    Patient ids and headers are compared case-insensitively and keep their first spelling.

    Args:
        cohort: The cohort's settings.
        key_prefix: Its location in the config, such as `cohorts.tcga.`, for naming unused keys.

    Raises:
        ConfigError: A key of `cohort` names a sheet or a column that no table has.
        InputError: A table is malformed, or its patient id column is missing or ambiguous.
    """
    tables = [table for path in cohort.clinical for table in read_tables(path, cohort)]
    slide_tables = []
    if cohort.slide_table and cohort.input_directory:
        slide_tables = read_slide_sheets(cohort.slide_table, cohort)
    check_configured_names(cohort, tables, slide_tables)
    canonical_ids: dict[str, str] = {}
    rows_by_table = [assign_rows(table, cohort, canonical_ids) for table in tables]
    patient_ids = sorted(canonical_ids.values())
    columns = _collect_values(rows_by_table, cohort)
    _keep_last_visits(columns, tables)
    warnings = [*_select_site_column(columns, cohort, patient_ids), *_compare_ids(rows_by_table)]
    patients, conflicts = _merge_values(patient_ids, columns)
    links = {link for rows in rows_by_table for link in _iter_links(rows)}
    return ClinicalData(
        patients=patients,
        conflicts=pl.DataFrame(sorted(conflicts), CONFLICTS_SCHEMA, orient="row"),
        links=pl.DataFrame(sorted(links), LINKS_SCHEMA, orient="row"),
        missing_spellings=_build_missing_spellings(patient_ids, columns),
        warnings=warnings,
        unused=[
            *_list_unread_parts([*tables, *slide_tables]),
            *(entry for rows in rows_by_table for entry in rows.describe_unused()),
            *find_unmatched_keys(cohort, key_prefix, tables, slide_tables),
        ],
    )


def _list_unread_parts(tables: list[Table]) -> Iterator[UnusedInputs]:
    """Yield what `tables` skipped, except a sheet that another of them reads."""
    used_sheets = {(table.path, table.sheet) for table in tables}
    for table in tables:
        for entry in table.unused:
            if entry.kind != "sheet" or (table.path, entry.items[0]) not in used_sheets:
                yield entry


def _compare_ids(rows_by_table: list[PatientRows]) -> Iterator[str]:
    """Yield a warning for each table whose new ids resemble ids that only earlier tables have."""
    earlier_ids: dict[str, None] = {}
    for rows in rows_by_table:
        table_ids = dict.fromkeys(filter(None, rows.patient_ids))
        new_ids = (patient_id for patient_id in table_ids if patient_id not in earlier_ids)
        absent_ids = [patient_id for patient_id in earlier_ids if patient_id not in table_ids]
        if absent_ids and (hint := describe_id_difference(new_ids, absent_ids)):
            yield f"{rows.table.name} does not join the tables before it. {hint}"
        earlier_ids |= table_ids


def _iter_links(rows: PatientRows) -> Iterator[_LinkRow]:
    for kind, pattern in (("slide", SLIDE_HEADER_PATTERN), ("sample", SAMPLE_HEADER_PATTERN)):
        for column in rows.table.find_columns(pattern):
            for name, patient_id in zip(column.parse_ids(), rows.patient_ids, strict=True):
                if name and patient_id:
                    yield _LinkRow(kind, get_path_key(name), patient_id)


def _collect_values(rows_by_table: list[PatientRows], cohort: Cohort) -> dict[str, _ColumnValues]:
    """Parse each column of the tables, and group its cells by patient."""
    column_names = list_column_names([rows.table for rows in rows_by_table])

    def get_key(configured_name: str) -> str:
        return normalize_key(find_column_name(configured_name, column_names) or configured_name)

    mapping_by_key = {get_key(name): mapping for name, mapping in cohort.recode.items()}
    stage_keys = set(map(get_key, cohort.group_stages))
    canonical_names: dict[str, str] = {}
    columns: dict[str, _ColumnValues] = defaultdict(_ColumnValues)
    for rows in rows_by_table:
        for column in rows.table.columns:
            if column is rows.id_column:
                continue
            key = normalize_key(column.name)
            name = f"clinical_{column.name}" if key in _RESERVED_COLUMNS else column.name
            collected = columns[canonical_names.setdefault(normalize_key(name), name)]
            values = _parse_values(rows.table, column, mapping_by_key.get(key, {}))
            if key in stage_keys:
                values = [value and group_stage(value) for value in values]
            for patient_id, cell, value in zip(
                rows.selected_ids, column.cells, values, strict=True
            ):
                if patient_id and value is not None:
                    collected.values[patient_id][value] = rows.table.name
                elif patient_id and cell.strip():
                    collected.markers.setdefault(patient_id, cell.strip())
    return dict(columns)


def _parse_values(table: Table, column: Column, mapping: dict[str, str | None]) -> list[Cell]:
    """Apply the `recode` `mapping` to `column` and clean it. Slide and sample ids stay text."""
    replacements = {get_class_key(old): new or "" for old, new in mapping.items()}
    if replacements:
        cells = [
            replacements.get(get_class_key(normalize_text(cell)), cell) for cell in column.cells
        ]
        column = Column(column.name, cells)
    header = normalize_header(column.name)
    if SLIDE_HEADER_PATTERN.fullmatch(header) or SAMPLE_HEADER_PATTERN.fullmatch(header):
        return column.parse_ids()
    return clean_column(column.cells, table.decimal_mark)


def _keep_last_visits(columns: dict[str, _ColumnValues], tables: list[Table]) -> None:
    """Reduce a table with a row for each visit to the last follow-up time and vital status."""
    has_visit_status = any(table.find_columns(_BIOTAB_VISIT_PATTERN) for table in tables)
    for name, column in columns.items():
        header = normalize_header(name)
        is_time = _FOLLOW_UP_TIME_PATTERN.fullmatch(header)
        is_status = has_visit_status and header == "vitalstatus"
        for patient_id, source_by_value in column.values.items() if is_time or is_status else ():
            if is_time and all(map(is_plain_number, source_by_value)):
                last_value = max(source_by_value, key=float)
            elif is_status and set(map(normalize_key, source_by_value)) == {"alive", "dead"}:
                last_value = max(source_by_value, key=lambda text: normalize_key(text) == "dead")
            else:
                continue
            column.values[patient_id] = {last_value: source_by_value[last_value]}


def _select_site_column(
    columns: dict[str, _ColumnValues], cohort: Cohort, patient_ids: list[str]
) -> list[str]:
    """Make the column `site` hold hospitals only, and return a warning if that replaces values.

    Labs also give that name to the tumour's anatomical site. Replaced values remain available as
    `clinical_site`.
    """
    name = next((name for name in columns if normalize_key(name) == "site"), None)
    configured_name = cohort.site_column and find_column_name(cohort.site_column, columns)
    if configured_name and configured_name != name:
        sites = columns[configured_name]
    elif name and not cohort.site_column:
        prefix = cohort.patient_prefix
        barcode_ids = {text for text in patient_ids if parse_barcode(text.removeprefix(prefix))}
        if not barcode_ids:
            return []
        values = columns[name].values
        sites = _ColumnValues({key: values[key] for key in values if key not in barcode_ids})
    else:
        return []
    warnings = []
    if name:
        new_name = f"clinical_{name}"
        while normalize_key(new_name) in map(normalize_key, columns):
            new_name = f"clinical_{new_name}"
        columns[new_name] = columns.pop(name)
        if not configured_name:
            warnings.append(
                f"`site` is the hospital in the TCGA barcode, and the column {name} is now "
                f"{new_name}. If that column names hospitals, set `site_column: {name}`."
            )
    columns["site"] = sites
    return warnings


def _merge_values(
    patient_ids: list[str], columns: dict[str, _ColumnValues]
) -> tuple[pl.DataFrame, list[_ConflictRow]]:
    """Return one row per patient, with null for conflicting values, and the conflicts."""
    series = [pl.Series("patient_id", patient_ids, pl.String)]
    conflicts = []
    for name, column in columns.items():
        unique_values = {}
        for patient_id, file_by_value in column.values.items():
            if len(file_by_value) == 1 or len(set(map(get_class_key, file_by_value))) == 1:
                unique_values[patient_id] = next(iter(file_by_value))
            else:
                sources = [f"{value!r} in {file}" for value, file in file_by_value.items()]
                conflicts.append(_ConflictRow(patient_id, name, format_list(sources, 4)))
        cells = [unique_values.get(patient_id) for patient_id in patient_ids]
        series.append(_build_typed_series(name, cells))
    return pl.DataFrame(series), conflicts


def _build_missing_spellings(
    patient_ids: list[str], columns: dict[str, _ColumnValues]
) -> pl.DataFrame:
    spellings: dict[str, list[Cell]] = {"patient_id": list(patient_ids)}
    for name, column in columns.items():
        if column.markers:
            spellings[name] = [
                None if patient_id in column.values else column.markers.get(patient_id)
                for patient_id in patient_ids
            ]
    return pl.DataFrame(spellings, dict.fromkeys(spellings, pl.String))


def _build_typed_series(name: str, cells: list[Cell]) -> pl.Series:
    """Build an Int64 or Float64 series, or else a String series with one spelling per class."""
    distinct_cells = {cell for cell in cells if cell is not None}
    is_numeric = all(
        is_plain_number(cell) and get_class_key(cell) == cell for cell in distinct_cells
    )
    if distinct_cells and is_numeric:
        is_integer = all(cell.lstrip("-").isdigit() for cell in distinct_cells)
        return pl.Series(name, cells, pl.String).cast(pl.Int64 if is_integer else pl.Float64)
    spellings = find_canonical_spellings(cells)
    spelling_by_cell = {cell: spellings[get_class_key(cell)] for cell in distinct_cells}
    return pl.Series(name, [cell and spelling_by_cell[cell] for cell in cells], pl.String)
