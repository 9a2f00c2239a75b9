"""Read delimited text, workbooks and Parquet files as a header and rows of strings."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import polars as pl
from charset_normalizer import from_bytes

from molpath_platform.errors import InputError
from molpath_platform.warehouse.unused_inputs import UnusedInputs

MAX_TABLE_BYTES = 200_000_000
MAX_MOLECULAR_BYTES = 2_000_000_000
_LOOKAHEAD_ROWS = 200
# In descending order of priority.
_SEPARATORS = "\t;,| "
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_SUMMARY_LABELS = ("total", "totals", "grandtotal", "sum", "mean", "average", "median")
_GZIP_MAGIC = b"\x1f\x8b"

type Row = list[str]
type NumberedRows = Iterator[tuple[int, Row]]

csv.field_size_limit(10_000_000)


@dataclass(frozen=True)
class Spreadsheet:
    """A table's header and a single-use iterator over its rows."""

    path: Path
    header: Row
    rows: NumberedRows
    """(line number, cells), with one cell per header. Empty rows and comments are omitted."""
    separator: str | None
    """The field separator, or None if the file is not delimited text."""
    name: str
    """The file's name, followed by the sheet's if several are read."""
    comments: list[str]
    """The `#` lines above the header, with their cells joined by spaces."""
    unused: list[UnusedInputs]
    """The skipped sheets, columns and rows. It is complete once `rows` is exhausted."""
    sheet: str | None = None


class _SeparatorScore(NamedTuple):
    """The evidence for a field separator. Scores are compared in field order."""

    is_likely: bool
    """The separator splits most rows and is not a space."""
    consistent_row_count: int
    """The number of rows with the modal cell count, or 0 unless it splits most rows."""
    priority: int


def normalize_header(name: str) -> str:
    """Reduce the header `name` to case-folded letters and digits, for matching known columns."""
    return re.sub(r"[\W_]+", "", name).casefold()


def is_summary_label(cell: str) -> bool:
    """Return whether `cell` labels a row or column of totals or averages."""
    return normalize_header(cell) in _SUMMARY_LABELS


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8, UTF-16 or Windows-1252 text file.

    Args:
        path: The file, optionally gzip-compressed.
        max_bytes: The limit on its uncompressed size.

    Raises:
        InputError: The file is unreadable, too large or not text.
    """
    encodings = ["utf_8", "utf_16", "cp1252"]
    content = read_bytes(path, max_bytes)
    matches = from_bytes(content, cp_isolation=encodings, threshold=1.1)
    # Valid UTF-8 is UTF-8, even if its statistics resemble those of Windows-1252.
    decoded = min(
        matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None
    )
    if decoded is None or "\0" in str(decoded):
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 CSV or as xlsx."
        )
    return str(decoded)


def read_spreadsheet(
    path: Path, is_key_header: Callable[[str], bool], max_bytes: int = MAX_TABLE_BYTES
) -> Spreadsheet:
    """Open a table and locate its header row.

    Args:
        path: A workbook or Parquet file, recognised by its suffix, or else delimited text.
        is_key_header: Returns whether a cell is the header of a key column. It selects the
            worksheet and distinguishes the header row from title rows above it.
        max_bytes: The limit on the uncompressed size.

    Raises:
        InputError: The file is unreadable, too large, empty or malformed. A malformed row may
            raise only when `rows` is iterated.
    """
    return read_spreadsheets(path, is_key_header, None, max_bytes)[0]


def read_spreadsheets(
    path: Path,
    is_key_header: Callable[[str], bool],
    sheet_names: Sequence[str] | None,
    max_bytes: int = MAX_TABLE_BYTES,
) -> list[Spreadsheet]:
    """Open a file as `read_spreadsheet` does, or those of `sheet_names` that a workbook has."""
    suffix = path.suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        return _read_workbook(path, is_key_header, sheet_names, max_bytes)
    unused: list[UnusedInputs] = []
    separator = None
    if suffix in (".parquet", ".pq"):
        rows = _read_parquet_rows(path, max_bytes, unused)
    else:
        text = read_text(path, max_bytes)
        separator = _detect_separator(text[:4_000_000])
        rows = _parse_delimited_rows(path, text, separator)
    spreadsheet = _split_header(path, path.name, rows, is_key_header, unused)
    return [replace(spreadsheet, separator=separator)]


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Read the file `path`, and decompress it if it is gzipped.

    Raises:
        InputError: The file is unreadable or truncated, or exceeds `max_bytes` uncompressed.
    """
    try:
        _check_size(path, path.stat().st_size, max_bytes)
        content = path.read_bytes()
        if content[:2] == _GZIP_MAGIC:
            stream = gzip.GzipFile(fileobj=io.BytesIO(content))
            # A complete file ends with its uncompressed size, and a truncated one with any bytes.
            if int.from_bytes(content[-4:], "little") > max_bytes:
                _check_size(path, stream.seek(max_bytes + 1), max_bytes)
                stream.rewind()
            content = stream.read(max_bytes + 1)
    except EOFError:
        raise InputError(f"{path} is truncated. Download or copy it again.") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy it again.") from None
    _check_size(path, len(content), max_bytes)
    return content


def _split_header(
    path: Path,
    name: str,
    rows: NumberedRows,
    is_key_header: Callable[[str], bool],
    unused: list[UnusedInputs],
) -> Spreadsheet:
    """Locate the header in `rows`, and append the skipped rows to `unused`."""
    non_empty_rows = ((line_number, row) for line_number, row in rows if any(map(str.strip, row)))
    lookahead_rows = list(islice(non_empty_rows, _LOOKAHEAD_ROWS))
    header_index = _find_header_index([row for _, row in lookahead_rows], is_key_header)
    if header_index is None:
        raise InputError(
            f"{path.with_name(name)} is empty. It needs a header row, then one row per record."
        )
    _, raw_header = lookahead_rows[header_index]
    preamble = lookahead_rows[:header_index]
    comments = [" ".join(row).strip() for _, row in preamble if _is_comment(row)]
    title_lines = [line_number for line_number, row in preamble if not _is_comment(row)]
    unused.append(UnusedInputs("row", name, title_lines, "The row is above the header."))
    first_data_rows = lookahead_rows[header_index + 1 :]
    extra_count = _count_biotab_header_rows([row for _, row in first_data_rows[:2]])
    extra_lines = [line_number for line_number, _ in first_data_rows[:extra_count]]
    unused.append(UnusedInputs("row", name, extra_lines, "The row is a further header."))
    first_data_rows = first_data_rows[extra_count:]
    header = [" ".join(cell.split()) for cell in raw_header]
    # R writes no header cell for its row names.
    row_widths = {len(row) for _, row in first_data_rows}
    if row_widths == {len(header) + 1} and any(row[-1] for _, row in first_data_rows):
        header.insert(0, "")

    def generate_rows() -> NumberedRows:
        skipped_lines = []
        for line_number, row in chain(first_data_rows, non_empty_rows):
            is_short = len(row) < len(header) or not any(islice(row, 1, None))
            if row == raw_header or (is_short and _is_comment(row)):
                skipped_lines.append(line_number)
            else:
                yield line_number, _align_row(path, line_number, row, len(header))
        reason = "The row is a `#` comment, or repeats the header."
        unused.append(UnusedInputs("row", name, skipped_lines, reason))

    return Spreadsheet(path, header, generate_rows(), None, name, comments, unused)


def _count_biotab_header_rows(rows: list[Row]) -> int:
    """Count the `rows` up to that of `CDE_ID:` codes, which ends the header of a TCGA biotab."""
    for index, row in enumerate(rows):
        if 2 * sum(cell.strip().upper().startswith("CDE_ID") for cell in row) > len(row):
            return index + 1
    return 0


def _check_size(path: Path, size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise InputError(
            f"{path} is too large: the limit is {max_bytes / 1e6:,.0f} MB uncompressed. Remove "
            "unused rows and columns."
        )


def _read_workbook(
    path: Path,
    is_key_header: Callable[[str], bool],
    sheet_names: Sequence[str] | None,
    max_bytes: int,
) -> list[Spreadsheet]:
    from molpath_platform.cohorts.workbooks import read_sheets

    content = read_bytes(path, max_bytes)
    with suppress(zipfile.BadZipFile):
        members = zipfile.ZipFile(io.BytesIO(content)).infolist()
        _check_size(path, sum(member.file_size for member in members) // 5, max_bytes)
    sheets, unused_sheets = read_sheets(path, content, is_key_header, sheet_names)
    spreadsheets: list[Spreadsheet] = []
    for sheet in sheets:
        name = f"{path.name} [{sheet.name}]" if len(sheets) > 1 else path.name
        unused = [] if spreadsheets else unused_sheets
        spreadsheet = _split_header(path, name, sheet.iterate_rows(), is_key_header, unused)
        spreadsheets.append(replace(spreadsheet, sheet=sheet.name))
    return spreadsheets


def _read_parquet_rows(path: Path, max_bytes: int, unused: list[UnusedInputs]) -> NumberedRows:
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(path)
        _check_size(path, 4 * metadata.num_rows * metadata.num_columns, max_bytes)
        frame = pl.read_parquet(read_bytes(path, max_bytes))
    except OSError, ValueError, pl.exceptions.PolarsError:
        raise InputError(f"{path} is not a valid Parquet file. Export it again.") from None
    nested_names = [column.name for column in frame if column.dtype.is_nested()]
    unused.append(UnusedInputs("column", path.name, nested_names, "Its values are nested."))
    text_frame = frame.select(
        # pandas stores an integer id column that has missing values as floats.
        column.cast(pl.String).str.strip_suffix(".0" if column.dtype.is_float() else "")
        for column in frame
        if not column.dtype.is_nested()
    ).fill_null("")
    return enumerate(chain([text_frame.columns], map(list, text_frame.iter_rows())), 1)


def _iter_lines(text: str) -> Iterator[str]:
    """Iterate over lines without `StringIO`, which copies `text` at four bytes per character."""
    return (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))


def _detect_separator(text: str) -> str:
    """Return the separator that splits the most rows into the same number of cells."""
    lines = [line for line in islice(_iter_lines(text), 1000) if line.strip() and line[0] != "#"]
    scores = {
        separator: _score_separator(lines[:_LOOKAHEAD_ROWS], separator) for separator in _SEPARATORS
    }
    # Commas and spaces also occur inside cells, so a tab in most rows takes precedence.
    if scores["\t"].is_likely:
        return "\t"
    best_separator = max(scores, key=scores.__getitem__)
    if scores[best_separator].consistent_row_count:
        return best_separator
    # A table of few rows may have as many title rows, which precede its last line.
    return max(",\t;|", key="".join(lines[-1:]).count)


def _score_separator(lines: list[str], separator: str) -> _SeparatorScore:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    row_counts_by_width = Counter(len(row) for row in rows)
    split_row_counts = [count for width, count in row_counts_by_width.items() if width > 1]
    splits_most_rows = sum(split_row_counts) > row_counts_by_width.total() / 2
    return _SeparatorScore(
        is_likely=splits_most_rows and separator != " ",
        consistent_row_count=max(split_row_counts) if splits_most_rows else 0,
        priority=len(_SEPARATORS) - _SEPARATORS.index(separator),
    )


def _parse_delimited_rows(path: Path, text: str, separator: str) -> NumberedRows:
    reader = csv.reader(_iter_lines(text), delimiter=separator, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for row in reader:
            yield line_number, row
            line_number = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path}, line {line_number}: a quotation mark opens a cell but does not close it. "
            "Remove it, or export the table again from a spreadsheet program."
        ) from None


def _is_comment(row: Row) -> bool:
    first_cell = row[0].strip()
    return first_cell.startswith("#") and (first_cell != "#" or not any(row[1:]))


def _find_header_index(rows: list[Row], is_key_header: Callable[[str], bool]) -> int | None:
    """Return the index of the header row, or None if `rows` contains only comments."""
    cell_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    non_comment_indices = {index for index, row in enumerate(rows) if not _is_comment(row)}
    if not non_comment_indices:
        return None
    max_cell_count = max(cell_counts[index] for index in non_comment_indices)
    # Title rows have few non-empty cells.
    wide_indices = [
        index
        for index, cell_count in enumerate(cell_counts)
        if 2 * cell_count > max_cell_count or cell_count == max_cell_count - 1 > 1
    ]
    key_indices = [
        index for index in wide_indices if index < 50 and any(map(is_key_header, rows[index]))
    ]
    # cBioPortal's `#` comment rows contain key headers, but a real header may start with `#` too.
    candidate_indices = [
        *(index for index in key_indices if index in non_comment_indices),
        *key_indices,
        *(index for index in wide_indices if index in non_comment_indices),
    ]
    return candidate_indices[0]


def _align_row(path: Path, line_number: int, row: Row, width: int) -> Row:
    """Pad or trim `row` to `width`, the number of header cells."""
    if len(row) == width:
        return row
    if any(map(str.strip, row[width:])):
        raise InputError(
            f"{path}, line {line_number}: {len(row)} cells, but the header has {width}. Quote "
            "any value that contains the separator."
        )
    return row[:width] + [""] * (width - len(row))
