"""Build a report's tables from data frames."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from molpath_platform.reports.content import ReportTable
from molpath_platform.reports.formatting import format_number, format_p_value

type ColumnSource = str | Callable[[Mapping[str, Any]], object]
"""A column's name, or a function from a row to the cell."""

_MODEL_ID_COLUMNS = frozenset({"study", "target", "model_version"})
_ID_COLUMNS = frozenset({"patient_id", "slide_id", "sample_id"})


def build_table(
    caption: str, frame: pl.DataFrame, columns: Mapping[str, ColumnSource], note: str = ""
) -> ReportTable:
    """Build a table with one row per row of `frame`, without the columns that are empty.

    Args:
        caption: The table's caption.
        frame: The data, which becomes `ReportTable.data`. A column of ids sets `has_ids`.
        columns: The source of each column by its heading, in display order. Floats are rounded,
            booleans become "yes" or "no", and `p`, `q` and `*_p` are formatted as p-values.
        note: The text below the table.

    Example:
        build_table("Gain", rows, {"Cohort": "cohort", "AUC (95% CI)": format_estimate, "p": "p"})
    """
    rows = frame.to_dicts()
    cells_by_heading = {
        heading: [_format_cell(row, source) for row in rows] for heading, source in columns.items()
    }
    cells_by_heading = {
        heading: cells
        for heading, cells in cells_by_heading.items()
        if any(cell not in (None, "") for cell in cells)
    }
    return ReportTable(
        caption,
        list(cells_by_heading),
        list(map(list, zip(*cells_by_heading.values(), strict=True))),
        note=note,
        data=frame,
        has_ids=has_id_column(frame),
    )


def build_table_with_headings(frame: pl.DataFrame, headings: dict[str, str]) -> ReportTable:
    """Build a table without a caption from the columns of `frame` that are keys of `headings`."""
    rows = [[_format_cell(row, name) for name in headings] for row in frame.iter_rows(named=True)]
    data = frame.select(list(headings))
    return ReportTable("", list(headings.values()), rows, data=data, has_ids=has_id_column(data))


def build_table_from_frame(
    frame: pl.DataFrame, caption: str = "", keep_column: str = ""
) -> ReportTable:
    """Build a table from every column of `frame` that is not entirely null.

    The headings are the column names. `build_table` sets other headings.

    Args:
        frame: The data. The columns `study`, `target` and `model_version` are omitted.
        caption: The table's caption.
        keep_column: One of those three columns to include nevertheless.
    """
    omitted_columns = _MODEL_ID_COLUMNS - {keep_column}
    headings = {
        column.name: column.name.replace("_", " ")
        for column in frame.get_columns()
        if column.count() and column.name not in omitted_columns
    }
    return replace(build_table_with_headings(frame, headings), caption=caption)


def has_id_column(frame: pl.DataFrame) -> bool:
    """Return whether `frame` has a column of patient, slide or sample ids."""
    return not _ID_COLUMNS.isdisjoint(frame.columns)


def _format_cell(row: Mapping[str, Any], source: ColumnSource) -> object:
    value = row[source] if isinstance(source, str) else source(row)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return value
    if isinstance(source, str) and (source in ("p", "q") or source.endswith("_p")):
        return format_p_value(value)
    return format_number(value)
