"""Read the sheets of a workbook in bounded memory, and choose those that hold a table."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import fastexcel
import polars as pl
from defusedxml import ElementTree

from molpath_platform.cohorts.values import normalize_key
from molpath_platform.errors import InputError
from molpath_platform.warehouse.unused_inputs import UnusedInputs

# The reader allocates every cell of the rectangle that encloses the non-empty ones.
_MAX_EMPTY_CELLS = 5_000_000
_MAX_EMPTY_CELLS_PER_VALUE = 10
_MAX_CELLS = 50_000_000
_HEADER_SEARCH_ROWS = 30
_SCAN_BYTES = 4 << 20
_XLSX_CELL_PATTERN = re.compile(
    rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]{1,3})(\d{1,7})["'][^>]*(?<!/)>"""
)
_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


@dataclass
class _Extent:
    """The rectangle from A1 that encloses the non-empty cells of a sheet."""

    row_count: int = 0
    column_count: int = 0
    value_count: int = 0
    farthest_cell: tuple[int, int] = (0, 0)
    """The 1-based row and column of the cell that spans the largest rectangle."""

    def add_cell(self, row: int, column: int) -> None:
        self.row_count = max(self.row_count, row)
        self.column_count = max(self.column_count, column)
        self.value_count += 1
        if row * column > self.farthest_cell[0] * self.farthest_cell[1]:
            self.farthest_cell = (row, column)

    @property
    def is_too_large(self) -> bool:
        limit = _MAX_EMPTY_CELLS + _MAX_EMPTY_CELLS_PER_VALUE * self.value_count
        return self.row_count * self.column_count > min(limit, _MAX_CELLS)


class Sheet(NamedTuple):
    """The non-empty rows of a sheet."""

    name: str
    is_visible: bool
    row_numbers: pl.Series
    cells: pl.DataFrame
    header_index: int | None
    """The index of the first row with a key header, if one of the first rows has one."""

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the 1-based number and the cells of each row."""
        return zip(self.row_numbers, map(list, self.cells.iter_rows()), strict=True)

    def describe_size(self) -> str:
        """Return the name and the number of data rows, as in `Discovery (30 rows)`."""
        return f"{self.name} ({len(self.cells) - (self.header_index or 0) - 1:,} rows)"


def read_sheets(
    path: Path,
    content: bytes,
    is_key_header: Callable[[str], bool],
    sheet_names: Sequence[str] | None,
) -> tuple[list[Sheet], list[UnusedInputs]]:
    """Read the requested sheets of a workbook, or else its first visible sheet with a key header.

    Args:
        path: The file, for messages.
        content: The file's bytes.
        is_key_header: Returns whether a cell is the header of a key column.
        sheet_names: The cohort's `sheets`, or None if that key does not apply to this file.

    Returns:
        At least one sheet, and an entry for each other sheet that is not empty.

    Raises:
        InputError: The file is not a workbook, or a sheet to be read spans too many cells.
    """
    try:
        workbook = _Workbook(path, content, is_key_header)
        requested_keys = set(map(normalize_key, sheet_names or ()))
        names = [name for name in workbook.names if normalize_key(name) in requested_keys]
        sheets = [workbook.read_sheet(name) for name in names] or [workbook.find_default_sheet()]
        used_names = [sheet.name for sheet in sheets]
        unused = []
        for name in workbook.names:
            if name in used_names:
                continue
            reason = "It is not in `sheets`."
            if not names:
                reason = workbook.explain_omission(name, sheets[0], sheet_names is not None)
            if reason:
                unused.append(UnusedInputs("sheet", path.name, [name], reason))
    except fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, SyntaxError, ValueError:
        raise InputError(
            f"{path} cannot be opened as a workbook. Remove any password and save it again as xlsx."
        ) from None
    return sheets, unused


class _Workbook:
    def __init__(self, path: Path, content: bytes, is_key_header: Callable[[str], bool]) -> None:
        self._path = path
        self._is_key_header = is_key_header
        self._extents: dict[str, _Extent] = {}
        # The older xls format is no archive, and has at most 65,536 rows of 256 cells.
        if zipfile.is_zipfile(io.BytesIO(content)):
            archive = zipfile.ZipFile(io.BytesIO(content))
            if "content.xml" in archive.namelist():
                self._extents = _measure_ods_sheets(archive)
                for name in self._extents:  # Opening an ods file loads all of its sheets.
                    self._check_extent(name)
            elif "xl/workbook.xml" in archive.namelist():
                self._extents = _measure_xlsx_sheets(archive)
            else:
                raise ValueError("unknown format")
        self._reader = fastexcel.read_excel(content)
        self.names = self._reader.sheet_names

    def read_sheet(self, name: str) -> Sheet:
        self._check_extent(name)
        worksheet = self._reader.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        cells = worksheet.to_polars()
        row_numbers = pl.Series(dtype=pl.Int64)
        if cells.width:
            has_value = cells.select(pl.any_horizontal(pl.all().str.strip_chars() != ""))
            row_numbers = has_value.to_series().fill_null(False).arg_true() + 1
            cells = cells[row_numbers - 1].fill_null("")
        header_indices = (
            index
            for index, row in enumerate(cells.head(_HEADER_SEARCH_ROWS).iter_rows())
            if any(map(self._is_key_header, row))
        )
        is_visible = worksheet.visible == "visible"
        return Sheet(name, is_visible, row_numbers, cells, next(header_indices, None))

    def find_default_sheet(self) -> Sheet:
        """Return the first visible sheet with a key header, or else the first non-empty one."""
        fallback = Sheet("", True, pl.Series(dtype=pl.Int64), pl.DataFrame(), None)
        for sheet in map(self.read_sheet, self.names):
            if sheet.is_visible and sheet.header_index is not None:
                return sheet
            if sheet.is_visible and fallback.cells.is_empty():
                fallback = sheet
        return fallback

    def explain_omission(self, name: str, default: Sheet, is_configurable: bool) -> str:
        """Return why the sheet `name` is not read beside `default`, or "" if it is empty."""
        if self._extents.get(name, _Extent()).is_too_large:
            return f"Only sheet {default.name} is read."
        sheet = self.read_sheet(name)
        if sheet.cells.is_empty():
            return ""
        if not sheet.is_visible:
            return "It is hidden."
        if sheet.header_index is None:
            return "It has no id column."
        advice = "Save it as a file of its own to use it."
        if is_configurable:
            advice = f"To join both, set `sheets: [{default.name}, {name}]` on the cohort."
        return f"Only {default.describe_size()} is read, not {sheet.describe_size()}. {advice}"

    def _check_extent(self, name: str) -> None:
        extent = self._extents.get(name, _Extent())
        if extent.is_too_large:
            row, column = extent.farthest_cell
            raise InputError(
                f"{self._path}, sheet {name}: its {extent.value_count:,} values span "
                f"{extent.row_count:,} rows and {extent.column_count:,} columns, which is too "
                f"large. Delete cell {format_column_letters(column)}{row} and any other cell "
                "outside the table, or save the table as CSV."
            )


def format_column_letters(column: int) -> str:
    """Return the spreadsheet name of the 1-based `column`, such as `AZ` for 52."""
    quotient, remainder = divmod(column - 1, 26)
    return (format_column_letters(quotient) if quotient else "") + chr(ord("A") + remainder)


def _parse_column_letters(letters: bytes) -> int:
    column = 0
    for letter in letters:
        column = 26 * column + letter - ord("A") + 1
    return column


def _measure_xlsx_sheets(archive: zipfile.ZipFile) -> dict[str, _Extent]:
    """Measure each sheet by its cells' addresses. Its `dimension` element is often wrong."""
    members = {name.casefold(): name for name in archive.namelist()}
    if "xl/_rels/workbook.xml.rels" not in members:
        raise ValueError("no relationships")
    relationships = ElementTree.fromstring(archive.read(members["xl/_rels/workbook.xml.rels"]))
    target_by_id = {element.get("Id"): element.get("Target", "") for element in relationships}
    extents = {}
    for element in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        relationship_id = next((text for key, text in element.items() if key[-3:] == "}id"), None)
        member = PurePosixPath("/xl", target_by_id.get(relationship_id, "").removeprefix("xl/"))
        if name := members.get(str(member)[1:].casefold()):
            with archive.open(name) as file:
                extents[element.get("name", "")] = _measure_xlsx_cells(file)
    return extents


def _measure_xlsx_cells(file: IO[bytes]) -> _Extent:
    extent = _Extent()
    remainder = b""
    while block := file.read(_SCAN_BYTES):
        text, _, remainder = (remainder[-1000:] + block).rpartition(b">")
        for letters, row in _XLSX_CELL_PATTERN.findall(text + b">"):
            extent.add_cell(int(row), _parse_column_letters(letters))
    return extent


def _measure_ods_sheets(archive: zipfile.ZipFile) -> dict[str, _Extent]:
    """Measure each sheet. In this format, one element may stand for many equal rows or cells."""
    extents = {}
    extent = _Extent()
    row = 0
    with archive.open("content.xml") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag == f"{_ODS_NAMESPACE}table-row":
                row += int(element.get(f"{_ODS_NAMESPACE}number-rows-repeated", 1))
                column = 0
                for cell in element:
                    column += int(cell.get(f"{_ODS_NAMESPACE}number-columns-repeated", 1))
                    if len(cell) or any(key.endswith("}value-type") for key in cell.attrib):
                        extent.add_cell(row, column)
                element.clear()
            elif element.tag == f"{_ODS_NAMESPACE}table":
                extents[element.get(f"{_ODS_NAMESPACE}name", "")] = extent
                extent = _Extent()
                row = 0
    return extents
