"""Parse the numeric cells of a large table row by row, with one decimal mark for the file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from molpath_platform.cohorts.spreadsheets import Row, Spreadsheet
from molpath_platform.cohorts.values import (
    find_decimal_mark,
    is_missing,
    normalize_text,
    parse_number,
)
from molpath_platform.errors import InputError

_LOOKAHEAD_CELLS = 50_000


class NumberParser:
    """Infer the decimal mark of `spreadsheet` from its first rows, and parse cells with it.

    Iterate over `rows` of this object, since the lookahead has consumed some of the spreadsheet's.
    """

    def __init__(self, spreadsheet: Spreadsheet) -> None:
        first_rows = list(islice(spreadsheet.rows, 1 + _LOOKAHEAD_CELLS // len(spreadsheet.header)))
        self.rows: Iterator[tuple[int, Row]] = chain(first_rows, spreadsheet.rows)
        cells = {cell.strip() for _, row in first_rows for cell in row}
        self._mark = find_decimal_mark(cells, spreadsheet.separator)
        self._path: Path = spreadsheet.path

    def parse_cells(self, line_number: int, cells: Sequence[str]) -> NDArray[np.float64]:
        """Parse the `cells` on line `line_number`. A missing value becomes NaN.

        Raises:
            InputError: A cell is not a finite number, or its decimal mark is ambiguous.
        """
        if self._mark in (".", None) or "." not in "".join(cells):
            # This fails for missing values, decimal commas and thousands separators.
            with suppress(ValueError):
                numbers = np.array(cells, np.float64)
                if not np.isinf(numbers).any():
                    return numbers
        return np.array([self._parse_cell(line_number, normalize_text(cell)) for cell in cells])

    def _parse_cell(self, line_number: int, cell: str) -> float:
        marks = self._mark if self._mark in (".", ",") else ".,"
        if self._mark is None and "," not in cell:
            marks = "."
        candidates = {number for mark in marks if (number := parse_number(cell, mark)) is not None}
        if len(candidates) == 1:
            return candidates.pop()
        if is_missing(cell):
            return np.nan
        problem = "is not a plain number. Correct it"
        if candidates:
            problem = "has a decimal mark or a thousands separator. Write plain numbers, as 1234.5"
        raise InputError(f"{self._path}, line {line_number}: {cell!r} {problem}.")
