"""Gene set enrichment: clusterProfiler's over-representation test, and GSVA's ssGSEA."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
from scipy import sparse, stats

from molpath_platform.stats.roc import BoolArray, FloatArray

type GeneSets = Mapping[str, Sequence[str]]

_MIN_SET_SIZE = 10
_MAX_SET_SIZE = 500
_SSGSEA_ALPHA = 0.25


class EnrichmentRow(TypedDict):
    """The over-representation test of one gene set, by column of the `enrichment` table."""

    n_selected: int
    n_universe: int
    gene_set: str
    set_size: int
    overlap: int
    p: float
    q: float


def run_over_representation_tests(
    genes: Sequence[str], is_selected: BoolArray, gene_sets: GeneSets
) -> list[EnrichmentRow]:
    """Run a hypergeometric test on each set that has 10 to 500 tested genes, and a selected one.

    Args:
        genes: The tested genes. Those that are in any set form the universe.
        is_selected: (genes,) true for the genes of interest.
        gene_sets: Genes by set name.
    """
    membership = _build_membership_matrix(genes, gene_sets)
    is_in_universe = membership.sum(axis=0) > 0
    selected_count = int(is_selected[is_in_universe].sum())
    universe_size = int(is_in_universe.sum())
    sizes = membership.sum(axis=1)
    overlaps = membership @ is_selected
    indices = np.flatnonzero((overlaps > 0) & (sizes >= _MIN_SET_SIZE) & (sizes <= _MAX_SET_SIZE))
    p_values = stats.hypergeom.sf(
        overlaps[indices] - 1, universe_size, sizes[indices], selected_count
    )
    q_values = stats.false_discovery_control(p_values)
    set_names = list(gene_sets)
    return [
        EnrichmentRow(
            n_selected=selected_count,
            n_universe=universe_size,
            gene_set=set_names[index],
            set_size=int(sizes[index]),
            overlap=int(overlaps[index]),
            p=p,
            q=q,
        )
        for index, p, q in zip(indices, p_values.tolist(), q_values.tolist(), strict=True)
    ]


def compute_ssgsea(
    genes: Sequence[str], expression: FloatArray, gene_sets: GeneSets
) -> dict[str, FloatArray]:
    """Compute unnormalised ssGSEA scores.

    The sum of the running enrichment has a closed form: each gene contributes once for each step
    from its position to the end of the ranking.

    Args:
        genes: The measured genes.
        expression: (genes, samples).
        gene_sets: Genes by set name.

    Returns:
        (samples,) scores for each set that contains at least two of `genes`, but not all.
    """
    membership = _build_membership_matrix(genes, gene_sets)
    gene_count = len(genes)
    sizes = membership.sum(axis=1)
    indices = np.flatnonzero((sizes >= 2) & (sizes < gene_count))
    membership = membership[indices]
    total_steps = gene_count * (gene_count + 1) / 2
    scores = np.empty((len(indices), expression.shape[1]))
    for sample_index, values in enumerate(expression.T):
        ranks = stats.rankdata(values).astype(int)
        steps = np.empty(gene_count)
        steps[np.argsort(-ranks, kind="stable")] = np.arange(gene_count, 0, -1)
        weights = ranks**_SSGSEA_ALPHA
        set_sums = membership @ np.column_stack([weights * steps, weights, steps])
        weighted_steps, set_weights, set_steps = set_sums.T
        miss_sums = (total_steps - set_steps) / (gene_count - sizes[indices])
        scores[:, sample_index] = weighted_steps / set_weights - miss_sums
    set_names = list(gene_sets)
    return {set_names[index]: row for index, row in zip(indices, scores, strict=True)}


def _build_membership_matrix(genes: Sequence[str], gene_sets: GeneSets) -> sparse.csr_array:
    """Return (sets, genes), with 1 where the set contains the gene."""
    gene_indices = {gene: index for index, gene in enumerate(genes)}
    columns: list[int] = []
    row_starts = [0]
    for members in gene_sets.values():
        columns += sorted({gene_indices[gene] for gene in members if gene in gene_indices})
        row_starts.append(len(columns))
    components = (np.ones(len(columns)), np.array(columns, np.intp), np.array(row_starts))
    return sparse.csr_array(components, (len(gene_sets), len(genes)))
