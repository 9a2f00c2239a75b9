"""Join a directory of the GDC's per-sample STAR gene counts into a matrix, in bounded memory."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molpath_platform.cohorts.barcodes import parse_barcode
from molpath_platform.cohorts.expression import (
    GeneMatrix,
    is_summary_row,
    normalize_gene_name,
)
from molpath_platform.cohorts.numeric_rows import NumberParser
from molpath_platform.cohorts.sample_directories import SampleDirectory
from molpath_platform.cohorts.samples import Sample, SampleSheetRow, strip_suffixes
from molpath_platform.cohorts.spreadsheets import (
    MAX_TABLE_BYTES,
    normalize_header,
    read_bytes,
    read_spreadsheet,
)
from molpath_platform.errors import InputError
from molpath_platform.warehouse.unused_inputs import UnusedInputs

_COLUMN_BY_KEY = {"counts": "unstranded", "expression": "tpm_unstranded"}
_GDC_HEADER_PATTERN = re.compile(
    rb"(#[^\n]*\n)*(gene_id\tgene_name\tgene_type\tunstranded\t[^\n]*tpm_unstranded[^\n]*)\n"
)
_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class _SpooledValues:
    """The selected `rows` of a (genes, samples) array that `file` holds sample by sample."""

    def __init__(self, file: IO[bytes], shape: tuple[int, int], rows: NDArray[np.intp]) -> None:
        self._file = file
        self._row_count, self._sample_count = shape
        self._rows = rows

    def __getitem__(self, genes: slice) -> NDArray[np.float64]:
        rows = self._rows[genes]
        block = np.empty((self._sample_count, rows[-1] - rows[0] + 1))
        for index, values in enumerate(block):
            offset = (index * self._row_count + rows[0]) * block.itemsize
            os.preadv(self._file.fileno(), [values], offset)
        return block.T[rows - rows[0]]


def read_star_directory(directory: SampleDirectory, spool_file: IO[bytes]) -> GeneMatrix:
    """Read the counts or the TPM of each sample, and name the genes by their symbols.

    Genes with one symbol are merged as in `read_matrix`.

    Args:
        directory: The files of a cohort's `counts` or `expression`.
        spool_file: An empty temporary file, which holds the values while the result is in use.

    Raises:
        InputError: A file is malformed or has other genes than the first, or no file has a sample.
    """
    path_by_sample, unused = _select_files(directory)
    column_name = _COLUMN_BY_KEY[directory.key]
    is_count_matrix = directory.key == "counts"
    first_path = next(iter(path_by_sample.values()))
    genes = _read_file(first_path, column_name, has_symbols=True)
    symbols = pl.col("symbol").str.strip_chars().replace("", None)
    labels = genes.select(pl.coalesce(symbols, "gene_id")).to_series()
    index_by_name: dict[str, int] = {}
    names = [normalize_gene_name(label) for label in labels]
    gene_indices = np.array([index_by_name.setdefault(name, len(index_by_name)) for name in names])
    totals = np.zeros(len(index_by_name) if is_count_matrix else len(genes))
    for path in path_by_sample.values():
        values = _align_values(path, _read_file(path, column_name), first_path, genes["gene_id"])
        if is_count_matrix:
            values = np.bincount(gene_indices, values)
        totals += values
        spool_file.write(values.tobytes())
    spool_file.flush()
    rows = np.arange(len(totals))
    if is_count_matrix:
        names = list(index_by_name)
    else:
        descending_rows = np.argsort(-totals, kind="stable")
        _, first_positions = np.unique(gene_indices[descending_rows], return_index=True)
        rows = np.sort(descending_rows[first_positions])
        names = [names[row] for row in rows]
        reason = "Another gene id with the same symbol has higher values."
        dropped_count = len(genes) - len(rows)
        unused.append(UnusedInputs("row", "each STAR file", [], reason, {}, dropped_count))
    spooled_values = _SpooledValues(spool_file, (len(totals), len(path_by_sample)), rows)
    return GeneMatrix(names, list(path_by_sample), spooled_values, unused=unused)


def _select_files(directory: SampleDirectory) -> tuple[dict[Sample, Path], list[UnusedInputs]]:
    """Return one file for each sample, in the order of the sample ids, and the unused inputs."""
    row_by_path, unused = directory.match_sample_sheet()
    paths_by_sample = defaultdict(list)
    unlisted_paths = []
    for path, row in row_by_path.items():
        if sample := _identify_sample(path, row):
            paths_by_sample[sample].append(path)
        else:
            unlisted_paths.append(path)
    advice = "Put the sample sheet of the GDC's cart in the directory, or set `sample_sheet`."
    if not paths_by_sample:
        raise InputError(f"{directory.root}: no sample sheet lists its STAR files. {advice}")
    unused.append(directory.describe_files(unlisted_paths, f"No sample sheet lists it. {advice}"))
    path_by_sample = {}
    for sample in sorted(paths_by_sample, key=lambda sample: sample.sample_id):
        paths = paths_by_sample[sample]
        if len(paths) > 1:
            paths.sort(key=lambda path: -float(_read_file(path, "unstranded")["value"].sum()))
            names: list[str | int] = list(map(directory.get_name, paths[1:]))
            reason = "Another file of the same sample has at least as many reads."
            patient_ids = dict.fromkeys(names, sample.case_id) if sample.case_id else {}
            unused.append(UnusedInputs("file", directory.key, names, reason, patient_ids))
        path_by_sample[sample] = paths[0]
    return path_by_sample, unused


def _identify_sample(path: Path, row: SampleSheetRow | None) -> Sample | None:
    """Return the sample in `row`, or else the one that the file or its directory is named for."""
    if row and row.samples:
        return row.samples[0]  # Any others are samples of the same case that were pooled.
    name = re.sub(r"[._](rna_seq|augmented|star)[._].*", "", strip_suffixes(path.name), flags=re.I)
    if parse_barcode(path.parent.name) and not parse_barcode(name):
        name = path.parent.name
    return None if _UUID_PATTERN.search(name) and not parse_barcode(name) else Sample.from_id(name)


def _read_file(path: Path, column_name: str, *, has_symbols: bool = False) -> pl.DataFrame:
    """Return the `gene_id`, the `value` in `column_name` and optionally the `symbol` of genes."""
    names = {"gene_id": "gene_id", column_name: "value"}
    if has_symbols:
        names["gene_name"] = "symbol"
    frame = _parse_gdc_layout(path, read_bytes(path, MAX_TABLE_BYTES), names)
    if frame is None or not _has_valid_values(frame, column_name):
        frame = _parse_any_layout(path, names)
    if not _has_valid_values(frame, column_name):
        raise InputError(
            f"{path}: column {column_name} has no rows, or values that are missing, negative or "
            "not whole counts. Download the file again."
        )
    return frame


def _has_valid_values(frame: pl.DataFrame, column_name: str) -> bool:
    values = frame["value"].to_numpy()
    is_valid = np.isfinite(values) & (values >= 0)
    if column_name == _COLUMN_BY_KEY["counts"]:
        is_valid &= values == values.round()
    return len(values) > 0 and bool(is_valid.all())


def _parse_gdc_layout(path: Path, content: bytes, names: dict[str, str]) -> pl.DataFrame | None:
    """Parse a file that is exactly as the GDC writes it, which is fast. Otherwise return None."""
    header = _GDC_HEADER_PATTERN.match(content)
    if not header:
        return None
    if 0 < content.count(b"\t", content.rfind(b"\n")) < header[2].count(b"\t"):
        raise InputError(f"{path} is truncated. Download it again.")
    try:
        frame = pl.read_csv(
            content, separator="\t", comment_prefix="#", columns=list(names), infer_schema=False
        )
        frame = frame.rename(names).cast({"value": pl.Float64})
    except pl.exceptions.PolarsError:
        return None
    frame = frame.filter(~pl.col("gene_id").str.starts_with("N_"))
    return frame if frame["gene_id"].str.starts_with("ENS").all() else None


def _parse_any_layout(path: Path, names: dict[str, str]) -> pl.DataFrame:
    spreadsheet = read_spreadsheet(path, lambda cell: normalize_header(cell) == "geneid")
    header = [normalize_header(name) for name in spreadsheet.header]
    index_by_alias = {}
    for name, alias in names.items():
        if normalize_header(name) not in header:
            raise InputError(
                f"{path} has no column {name}. A directory must hold the GDC's STAR gene counts. "
                "For other data, name one matrix of all samples."
            )
        index_by_alias[alias] = header.index(normalize_header(name))
    value_index = index_by_alias.pop("value")
    parser = NumberParser(spreadsheet)
    id_index = index_by_alias["gene_id"]
    rows = [(line, row) for line, row in parser.rows if not is_summary_row(row[id_index].strip())]
    values = [parser.parse_cells(line, [row[value_index]])[0] for line, row in rows]
    texts = {alias: [row[i].strip() for _, row in rows] for alias, i in index_by_alias.items()}
    frame = pl.DataFrame(texts, dict.fromkeys(texts, pl.String))
    return frame.with_columns(value=pl.Series(values, dtype=pl.Float64))


def _align_values(
    path: Path, frame: pl.DataFrame, first_path: Path, gene_ids: pl.Series
) -> NDArray[np.float64]:
    """Return the values of `frame` in the order of `gene_ids`, the genes of `first_path`."""
    if frame["gene_id"].equals(gene_ids):
        return frame["value"].to_numpy()
    if not frame["gene_id"].sort().equals(gene_ids.sort()):
        raise InputError(
            f"{path} ({len(frame):,} genes) has other genes than {first_path} ({len(gene_ids):,}). "
            "Download a truncated file again, and use files of one gene model."
        )
    return frame.sort("gene_id")["value"].to_numpy()[gene_ids.arg_sort().arg_sort().to_numpy()]
