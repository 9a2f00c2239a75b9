"""Read expression and count matrices in either orientation, and GMT gene sets."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from molpath_platform.cohorts.barcodes import parse_barcode
from molpath_platform.cohorts.count_scale import restore_counts
from molpath_platform.cohorts.numeric_rows import NumberParser
from molpath_platform.cohorts.samples import Sample
from molpath_platform.cohorts.spreadsheets import (
    MAX_MOLECULAR_BYTES,
    MAX_TABLE_BYTES,
    Spreadsheet,
    is_summary_label,
    normalize_header,
    read_spreadsheet,
    read_text,
)
from molpath_platform.cohorts.values import is_missing, normalize_text
from molpath_platform.errors import InputError, format_list
from molpath_platform.warehouse.unused_inputs import UnusedInputs

_ENSEMBL_ID_PATTERN = re.compile(r"(ENS[A-Z]*G\d{11})(\.\d+)?(_PAR_Y)?")
_SYMBOL_HEADER_PATTERN = re.compile(r"(hugo|hgnc|gene)?symbol|genename")
_GENE_HEADER_PATTERN = re.compile(
    rf"{_SYMBOL_HEADER_PATTERN.pattern}"
    r"|genes?(id)?|ens(embl)?(gene)?(id)?|entrez(gene)?(id)?|probe(id)?|hybridizationref"
)
_METADATA_HEADER_PATTERN = re.compile(
    rf"{_GENE_HEADER_PATTERN.pattern}|description|genetype|chr|start|end|strand|length"
)
# Columns of the per-sample files of STAR, RSEM, Salmon, kallisto and Cufflinks.
_MEASURE_HEADER_PATTERN = re.compile(
    r"(tpm|fpkm|fpkmuq)?unstranded|stranded(first|second)|nunmapped|eff(ective)?length"
    r"|expectedcount|numreads|estcounts|rawcount|scaledestimate|tpm|fpkm"
)
_COMMON_GENES = frozenset(
    {"ACTB", "GAPDH", "TP53", "TRP53", "ESR1", "ERBB2", "MKI67", "EGFR", "CD8A"}
)
# HTSeq and STAR write summary rows such as `__no_feature` and `N_unmapped`.
_SUMMARY_ROW_PREFIXES = ("__", "N_")


class GeneRows(Protocol):
    """A (genes, samples) array, which need not be in memory."""

    def __getitem__(self, genes: slice, /) -> NDArray[np.float64]: ...


@dataclass(frozen=True)
class GeneMatrix:
    """Expression values or counts, with one row per distinct gene."""

    genes: list[str]
    samples: list[Sample]
    values: GeneRows
    """NaN where missing."""
    warnings: list[str] = field(default_factory=list)
    unused: list[UnusedInputs] = field(default_factory=list)


def read_matrix(
    path: Path, is_patient: Callable[[str], bool], *, counts: bool = False
) -> GeneMatrix:
    """Read a gene-by-sample or sample-by-gene matrix.

    Args:
        path: A file in any format that `read_spreadsheet` supports.
        is_patient: Returns whether a row or column label belongs to a patient of the cohort. It
            is used to detect the orientation.
        counts: Whether the values are read counts. Duplicate rows of a gene are summed if so;
            otherwise the row with the highest sum is kept. Counts in log2(count + 1) are inverted.

    Raises:
        InputError: The file is malformed, its orientation cannot be detected, a sample is
            duplicated, it holds the measures of a single sample, or `counts` are not counts.
    """
    spreadsheet = read_spreadsheet(path, _is_gene_header, MAX_MOLECULAR_BYTES)
    _reject_sample_measures(spreadsheet)
    row_labels, column_labels, values = _read_values(spreadsheet, is_patient)
    column_score = _score_sample_axis(column_labels, is_patient)
    row_score = _score_sample_axis(row_labels, is_patient)
    if column_score == row_score and not _is_gene_header(spreadsheet.header[0]):
        raise InputError(
            f"{path}: neither the rows nor the columns match this cohort's patients. Label the "
            "samples by patient id, or name the gene column `gene`."
        )
    if column_score >= row_score:
        gene_labels = row_labels
        samples = column_labels
    else:
        gene_labels = column_labels
        samples = row_labels
        values = values.T

    if duplicates := [name for name, count in Counter(samples).items() if count > 1]:
        raise InputError(
            f"{path}: sample {format_list(duplicates)} appears more than once. Remove the "
            "duplicates."
        )
    warnings = []
    if counts and restore_counts(path, values):
        warnings.append(f"{path.name} holds log2(count + 1), which was inverted to counts.")
    genes = [normalize_gene_name(label) for label in gene_labels]
    index_by_gene = _merge_duplicate_genes(genes, values, counts)
    unused = spreadsheet.unused
    if len(index_by_gene) < len(genes):
        values = values[list(index_by_gene.values())]
        if not counts:
            reason = "Another row of the same gene has higher values."
            duplicate_count = len(genes) - len(index_by_gene)
            unused.append(UnusedInputs("row", path.name, [], reason, {}, duplicate_count))
    return GeneMatrix([*index_by_gene], [*map(Sample.from_id, samples)], values, warnings, unused)


def read_gene_sets(path: Path) -> dict[str, list[str]]:
    """Read the GMT file at `path` into a mapping from gene set name to distinct genes.

    A duplicate set name is suffixed with the set's description.

    Raises:
        InputError: The file is unreadable, or a line has no genes.
    """
    gene_sets = {}
    for line_number, line in enumerate(read_text(path, MAX_TABLE_BYTES).splitlines(), 1):
        if not line.strip() or line.startswith("#"):
            continue
        cells = [cell.strip(' "') for cell in line.split("\t")]
        if not any(cells[2:]):
            raise InputError(
                f"{path}, line {line_number}: a GMT line needs a name, a description and at least "
                "one gene, separated by tabs."
            )
        name, description, *genes = cells
        if name in gene_sets:
            name = f"{name} ({description})"
        gene_sets[name] = list(dict.fromkeys(normalize_gene_name(gene) for gene in genes if gene))
    return gene_sets


def _is_gene_header(cell: str) -> bool:
    return bool(_GENE_HEADER_PATTERN.fullmatch(normalize_header(cell)))


def _split_columns(
    header: list[str], is_patient: Callable[[str], bool]
) -> tuple[list[int], list[int]]:
    """Return the indices of the label columns, with gene symbols first, and of the values."""
    keys = [normalize_header(name) for name in header]
    gene_indices = [index for index, key in enumerate(keys) if _GENE_HEADER_PATTERN.fullmatch(key)]
    starts_with_sample = gene_indices and (parse_barcode(header[0]) or is_patient(header[0]))
    label_indices = gene_indices if starts_with_sample else list(dict.fromkeys([0, *gene_indices]))
    label_indices.sort(key=lambda index: not _SYMBOL_HEADER_PATTERN.fullmatch(keys[index]))
    value_indices = [
        index
        for index, key in enumerate(keys)
        if index not in label_indices
        and header[index]
        and not _METADATA_HEADER_PATTERN.fullmatch(key)
        and not is_summary_label(key)
    ]
    return label_indices, value_indices


def _reject_sample_measures(spreadsheet: Spreadsheet) -> None:
    header = spreadsheet.header
    names = [name for name in header if _MEASURE_HEADER_PATTERN.fullmatch(normalize_header(name))]
    if names:
        raise InputError(
            f"{spreadsheet.path} holds measures of one sample ({format_list(names, 4)}). Name the "
            "directory of all the GDC's STAR files, with its sample sheet, or one matrix of all "
            "samples."
        )


def _read_values(
    spreadsheet: Spreadsheet, is_patient: Callable[[str], bool]
) -> tuple[list[str], list[str], NDArray[np.float64]]:
    """Return the row labels, the column labels and the values. Add to `spreadsheet.unused`."""
    header = spreadsheet.header
    label_indices, value_indices = _split_columns(header, is_patient)
    parser = NumberParser(spreadsheet)
    row_labels = []
    rows: list[NDArray[np.float64]] = []
    skipped_lines = []
    for line_number, row in parser.rows:
        labels = (normalize_text(row[index]) for index in label_indices)
        label = next((text for text in labels if not is_missing(text)), "")
        # Firehose has a second header row, which repeats the name of the measure.
        if not label or is_summary_row(label) or (not rows and _is_gene_header(label)):
            skipped_lines.append(line_number)
            continue
        row_labels.append(label)
        rows.append(parser.parse_cells(line_number, list(map(row.__getitem__, value_indices))))
    if not rows or not value_indices:
        raise InputError(
            f"{spreadsheet.path} contains no matrix. It needs genes on one axis and samples on the "
            "other."
        )
    used_indices = {*label_indices, *value_indices}
    names = [name or f"number {n + 1}" for n, name in enumerate(header) if n not in used_indices]
    reason = "It is neither a gene nor a sample."
    spreadsheet.unused.append(UnusedInputs("row", spreadsheet.name, skipped_lines, reason))
    spreadsheet.unused.append(UnusedInputs("column", spreadsheet.name, names, reason))
    return row_labels, [header[index] for index in value_indices], np.array(rows)


def is_summary_row(label: str) -> bool:
    """Return whether `label` names a total, or reads that belong to no gene."""
    return label.startswith(_SUMMARY_ROW_PREFIXES) or is_summary_label(label)


def normalize_gene_name(label: str) -> str:
    """Upper-case `label`, and remove an Ensembl version or a suffix such as `|7157`."""
    match = _ENSEMBL_ID_PATTERN.fullmatch(label.upper())
    return match[1] if match else label.upper().partition("|")[0]


def _score_sample_axis(labels: Sequence[str], is_patient: Callable[[str], bool]) -> float:
    """Return the fraction of `labels` that are samples, minus 1 if any is a recognised gene."""
    sample_count = sum(bool(parse_barcode(label)) or is_patient(label) for label in labels)
    has_genes = any(
        _ENSEMBL_ID_PATTERN.match(label) or label.upper() in _COMMON_GENES for label in labels
    )
    return sample_count / len(labels) - int(has_genes)


def _merge_duplicate_genes(
    genes: list[str], values: NDArray[np.float64], is_count_matrix: bool
) -> dict[str, int]:
    """Merge each gene's rows of `values` into its first row, in place, and return those rows."""
    first_indices: dict[str, int] = {}
    for index, gene in enumerate(genes):
        first_index = first_indices.setdefault(gene, index)
        if first_index == index:
            continue
        if is_count_matrix:
            values[first_index] += values[index]
        elif np.nansum(values[index]) > np.nansum(values[first_index]):
            values[first_index] = values[index]
    return first_indices
