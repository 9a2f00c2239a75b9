"""Read a table as text columns, and find its patient, sample and slide id columns."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from molpath_platform.cohorts.barcodes import parse_barcode
from molpath_platform.cohorts.spreadsheets import Spreadsheet, normalize_header, read_spreadsheets
from molpath_platform.cohorts.values import (
    Cell,
    find_decimal_mark,
    is_missing,
    normalize_key,
    normalize_text,
)
from molpath_platform.config.cohorts import Cohort
from molpath_platform.errors import InputError, format_list
from molpath_platform.warehouse.unused_inputs import UnusedInputs

MAX_CELLS = 20_000_000
MAX_COLUMNS = 5_000
SLIDE_HEADER_PATTERN = re.compile(
    r"(slide|wsi)s?(id|name|file|filename|path)?|file(name|path)?|image(id|name)"
)
SAMPLE_HEADER_PATTERN = re.compile(
    r"sample(id|barcode|name)?|tumou?rsamplebarcode|submitteridsamples"
)
# In descending order of priority.
_PATIENT_HEADER_PATTERNS = (
    re.compile(
        r"patient(id|identifier)?|bcrpatientbarcode|cases?submitterid|tcgaparticipantbarcode"
    ),
    re.compile(r"submitterid|(subject|participant|donor|mouse|animal)(id)?"),
    re.compile(
        r"case(id)?|mrn|pid|(pat|pt|patient|patienten|case|subject)(id|no|nr|num|number|code)"
    ),
    re.compile(r"id"),
    SAMPLE_HEADER_PATTERN,
)
_ID_LABEL_PATTERN = re.compile(
    r"(bcr)?(patient|case|subject|participant|record|sample|slide)(id|identifier|barcode|number)"
)


@dataclass(frozen=True)
class Column:
    """A column's header and raw cells."""

    name: str
    cells: Sequence[str]

    def parse_ids(self) -> list[Cell]:
        """Return the cells as normalized text, None where missing. Numbers are not reformatted."""
        return [None if is_missing(text) else text for text in map(normalize_text, self.cells)]

    def contains_barcodes(self) -> bool:
        """Return whether more than half of the cells are TCGA barcodes."""
        barcode_count = sum(parse_barcode(cell.strip()) is not None for cell in self.cells)
        return 2 * barcode_count > len(self.cells)


@dataclass(frozen=True)
class Table:
    """A clinical table or slide table, as columns of text."""

    path: Path
    columns: list[Column]
    line_numbers: list[int]
    """The 1-based line number of each row in the file."""
    decimal_mark: str | None
    """The result of `find_decimal_mark` for the file."""
    name: str
    """The file's name, followed by the sheet's if several are read."""
    sheet: str | None
    original_names: list[str]
    """The headers before `rename`."""
    unused: list[UnusedInputs]

    def find_columns(self, header_pattern: re.Pattern[str]) -> list[Column]:
        """Return the columns whose normalized header fully matches `header_pattern`."""
        return [
            column
            for column in self.columns
            if header_pattern.fullmatch(normalize_header(column.name))
        ]

    def find_patient_column(self, configured_name: str | None) -> Column | None:
        """Find the column of patient ids.

        Args:
            configured_name: The cohort's `patient_column`. If it is None or not in this table,
                the column is detected from its header.

        Returns:
            The column, or None if there is no candidate.

        Raises:
            InputError: Candidates of equal priority contain different ids.
        """
        column_names = [column.name for column in self.columns]
        if configured_name and (name := find_column_name(configured_name, column_names)):
            return self.columns[column_names.index(name)]
        candidate_groups = [self.find_columns(pattern) for pattern in _PATIENT_HEADER_PATTERNS]
        # TCGA tables also have a `patient_id` or a `case_id` that is not the barcode.
        for column in chain.from_iterable(candidate_groups):
            if column.contains_barcodes() and all(column.parse_ids()):
                return column
        candidates = next(filter(None, candidate_groups), None)
        if candidates is None:
            return None
        first_column, *other_columns = candidates
        conflicting_names = [
            column.name
            for column in other_columns
            if column.parse_ids() != first_column.parse_ids()
        ]
        if conflicting_names:
            raise InputError(
                f"{self.path}: the patient id column is ambiguous among "
                f"{format_list([first_column.name, *conflicting_names])}. Set "
                "`patient_column` on the "
                "cohort."
            )
        return first_column


def find_column_name(name: str, column_names: Iterable[str]) -> str | None:
    """Return the element of `column_names` that the config's `name` refers to, if there is one.

    Letter case is ignored. A GDC prefix, such as `demographic.` in `demographic.vital_status`, may
    be omitted if the rest is unique.
    """
    key = normalize_key(name)
    prefixed_names = []
    for column_name in column_names:
        column_key = normalize_key(column_name)
        if column_key == key:
            return column_name
        if column_key.partition(".")[2] == key:
            prefixed_names.append(column_name)
    return prefixed_names[0] if len(prefixed_names) == 1 else None


def read_tables(path: Path, cohort: Cohort) -> list[Table]:
    """Read a clinical file into memory: one table, or one for each sheet in `sheets`.

    Args:
        path: A file in any format that `read_spreadsheet` supports.
        cohort: Supplies `rename`, which is applied to the headers, `patient_column` and `sheets`.

    Raises:
        InputError: The file is malformed, or exceeds `MAX_COLUMNS` or `MAX_CELLS`.
    """
    is_key_header = _build_header_test(cohort, (*_PATIENT_HEADER_PATTERNS, SLIDE_HEADER_PATTERN))
    spreadsheets = read_spreadsheets(path, is_key_header, cohort.sheets)
    return [_build_table(spreadsheet, cohort, is_key_header) for spreadsheet in spreadsheets]


def read_slide_sheets(path: Path, cohort: Cohort) -> list[Table]:
    """Read a slide table as `read_tables` does, but only from sheets that have a slide column."""
    tables = read_tables(path, cohort)
    if selected_tables := [table for table in tables if table.find_columns(SLIDE_HEADER_PATTERN)]:
        return selected_tables
    is_key_header = _build_header_test(cohort, [SLIDE_HEADER_PATTERN], has_patient_column=False)
    return [_build_table(read_spreadsheets(path, is_key_header, ())[0], cohort, is_key_header)]


def read_table(path: Path, cohort: Cohort) -> Table:
    """Read a slide table, and stack the sheets that `read_slide_sheets` selects."""
    first_table, *other_tables = tables = read_slide_sheets(path, cohort)
    if not other_tables:
        return first_table
    columns_by_table = [
        {normalize_header(column.name): column for column in table.columns} for table in tables
    ]
    if any(columns.keys() != columns_by_table[0].keys() for columns in columns_by_table):
        raise InputError(
            f"{path}: the sheets {format_list(table.sheet for table in tables)} have different "
            "columns, so they cannot be one slide table. Give them the same headers."
        )
    columns = [
        Column(column.name, [cell for other in columns_by_table for cell in other[key].cells])
        for key, column in columns_by_table[0].items()
    ]
    line_numbers = [line_number for table in tables for line_number in table.line_numbers]
    return replace(first_table, columns=columns, line_numbers=line_numbers)


def _rename_column(name: str, cohort: Cohort) -> str:
    key = normalize_key(name) if cohort.rename else ""
    return next((new for old, new in cohort.rename.items() if normalize_key(old) == key), name)


def _build_header_test(
    cohort: Cohort, patterns: Sequence[re.Pattern[str]], *, has_patient_column: bool = True
) -> Callable[[str], bool]:
    """Return a function that tests whether a cell, after `rename`, is a key column's header."""
    configured_name = cohort.patient_column if has_patient_column else None

    def is_key_header(cell: str) -> bool:
        name = _rename_column(cell, cohort)
        if configured_name and find_column_name(configured_name, [name]):
            return True
        header = normalize_header(name)
        return any(pattern.fullmatch(header) for pattern in patterns)

    return is_key_header


def _is_id_label(cell: str) -> bool:
    """Return whether `cell` is a label such as `Patient ID`, as in a second row of headers."""
    return bool(_ID_LABEL_PATTERN.fullmatch(normalize_header(cell)))


def _build_table(
    spreadsheet: Spreadsheet, cohort: Cohort, is_key_header: Callable[[str], bool]
) -> Table:
    key_indices = [index for index, name in enumerate(spreadsheet.header) if is_key_header(name)]
    header_lines = []
    line_numbers = []
    rows: list[list[str]] = []
    for line_number, row in spreadsheet.rows:
        if not rows and key_indices and _is_id_label(row[key_indices[0]]):
            header_lines.append(line_number)
            continue
        line_numbers.append(line_number)
        rows.append(row)
        if len(row) > MAX_COLUMNS or len(rows) * len(row) > MAX_CELLS:
            raise InputError(
                f"{spreadsheet.path} is too large: a patient table is limited to {MAX_COLUMNS:,} "
                f"columns and {MAX_CELLS:,} cells. Configure a gene matrix as `expression` or "
                "`counts`."
            )
    cells_by_column = list(zip(*rows, strict=True)) or [()] * len(spreadsheet.header)
    columns = []
    unnamed_positions = []
    for position, (name, cells) in enumerate(
        zip(spreadsheet.header, cells_by_column, strict=True), 1
    ):
        # A column without a header is a row index, unless it contains barcodes (R's row names).
        if name or Column(name, cells).contains_barcodes():
            columns.append(Column(_rename_column(name, cohort) or "sample", cells))
        elif any(map(str.strip, cells)) and (position > 1 or not all(map(str.isdigit, cells))):
            unnamed_positions.append(f"number {position}")
    distinct_cells = {cell.strip() for column in columns for cell in column.cells}
    unused = [
        *spreadsheet.unused,
        UnusedInputs("row", spreadsheet.name, header_lines, "The row is a further header."),
        UnusedInputs("column", spreadsheet.name, unnamed_positions, "It has no header."),
    ]
    return Table(
        spreadsheet.path,
        columns,
        line_numbers,
        find_decimal_mark(distinct_cells, spreadsheet.separator),
        spreadsheet.name,
        spreadsheet.sheet,
        spreadsheet.header,
        unused,
    )
