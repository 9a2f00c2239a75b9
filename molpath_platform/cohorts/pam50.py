"""Nearest-centroid subtype classification from expression, matching genefu's `pam50.robust`."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from molpath_platform.cohorts.spreadsheets import normalize_header, read_spreadsheet
from molpath_platform.cohorts.values import clean_column, find_decimal_mark, is_plain_number
from molpath_platform.errors import InputError

# Previous gene symbol -> current gene symbol.
_CURRENT_SYMBOLS = {"CDCA1": "NUF2", "KNTC2": "NDC80", "ORC6L": "ORC6"}
# Also matches an empty header.
_GENE_HEADER_PATTERN = re.compile(r"|.*(symbol|alias|entrez|ensembl|probe).*|genes?(id|name)?")


@dataclass(frozen=True)
class Centroids:
    """The expression centroid of each subtype."""

    gene_aliases: list[list[str]]
    """For each gene, all of its identifiers. The first is the current one."""
    classes: list[str]
    values: np.ndarray
    """Shape (genes, classes)."""


def read_centroids(path: Path) -> Centroids:
    """Read a table of subtype centroids.

    Args:
        path: A table with one row per gene, at least one gene identifier column, and one numeric
            column per subtype.

    Raises:
        InputError: There are fewer than 3 genes or 2 subtypes, or a value is not a number.
    """
    spreadsheet = read_spreadsheet(path, lambda cell: bool(cell.strip()) and _is_gene_header(cell))
    rows = [row for _, row in spreadsheet.rows]
    decimal_mark = find_decimal_mark(
        (cell.strip() for row in rows for cell in row), spreadsheet.separator
    )
    gene_indices = []
    subtype_columns = {}
    for index, name in enumerate(spreadsheet.header):
        if index == 0 or _is_gene_header(name):
            gene_indices.append(index)
        else:
            subtype_columns[name] = clean_column([row[index] for row in rows], decimal_mark)
    is_numeric = all(
        is_plain_number(cell or "") for column in subtype_columns.values() for cell in column
    )
    if len(subtype_columns) < 2 or len(rows) < 3 or not is_numeric:
        raise InputError(
            f"{path}: centroids need one row per gene (at least 3) and one numeric column per "
            "subtype (at least 2)."
        )
    aliases = [_expand_aliases([row[index] for index in gene_indices]) for row in rows]
    values = np.array(list(subtype_columns.values()), np.float64).T
    return Centroids(aliases, list(subtype_columns), values)


def fit_scaling(profiles: np.ndarray) -> np.ndarray:
    """Compute each gene's 2.5% and 97.5% quantiles over the samples.

    Args:
        profiles: Log expression of shape (samples, genes); NaN where missing.

    Returns:
        The lower and upper quantiles, of shape (2, genes).
    """
    return np.nanquantile(profiles, [0.025, 0.975], axis=0)


def compute_correlations(
    profiles: np.ndarray, scaling: np.ndarray, centroids: np.ndarray
) -> np.ndarray:
    """Compute the Spearman correlation of each scaled sample with each centroid.

    Args:
        profiles: Log expression of shape (samples, genes). NaN values are ignored.
        scaling: The result of `fit_scaling`, of shape (2, genes).
        centroids: Shape (genes, classes).

    Returns:
        Shape (samples, classes). A row is NaN if at least half of the sample's scaled values are
        missing, or if they are constant.
    """
    from scipy.stats import rankdata

    lower, upper = scaling
    scaled_profiles = (profiles - lower) / np.where(upper > lower, upper - lower, np.nan)
    correlations = np.full((len(profiles), centroids.shape[1]), np.nan)
    for sample_index, profile in enumerate(scaled_profiles):
        is_finite = np.isfinite(profile)
        if 2 * is_finite.sum() > len(is_finite) and np.ptp(profile[is_finite]):
            ranks = rankdata(np.column_stack([profile[is_finite], centroids[is_finite]]), axis=0)
            correlations[sample_index] = np.corrcoef(ranks.T)[0, 1:]
    return correlations


def compute_probabilities(correlations: np.ndarray) -> np.ndarray:
    """Clip negative correlations to 0 and normalize each sample's to sum to 1.

    Args:
        correlations: Shape (samples, classes).

    Returns:
        An array of the same shape. A row is NaN if it has no positive correlation.
    """
    clipped = np.maximum(correlations, 0)
    totals = clipped.sum(axis=1, keepdims=True)
    return clipped / np.where(totals > 0, totals, np.nan)


def _is_gene_header(cell: str) -> bool:
    return bool(_GENE_HEADER_PATTERN.fullmatch(normalize_header(cell)))


def _expand_aliases(cells: list[str]) -> list[str]:
    """Return the gene identifiers in `cells` with their current and previous symbols."""
    identifiers = [cell.strip().upper() for cell in cells if cell.strip()]
    current_symbols = [_CURRENT_SYMBOLS.get(identifier, identifier) for identifier in identifiers]
    previous_symbols = [
        previous for previous, current in _CURRENT_SYMBOLS.items() if current in identifiers
    ]
    return list(dict.fromkeys([*current_symbols, *identifiers, *previous_symbols]))
