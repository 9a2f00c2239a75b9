"""Differential expression and gene set enrichment between groups of patients."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy.stats import false_discovery_control

from molpath_platform.analyses.group_tests import Contrast
from molpath_platform.analyses.out_of_fold import (
    TrainingLabels,
    compute_inflation,
    correct_p_values,
)
from molpath_platform.config.analyses import Association
from molpath_platform.stats import differential
from molpath_platform.stats.association import MIN_GROUP_SIZE
from molpath_platform.stats.enrichment import (
    GeneSets,
    compute_ssgsea,
    run_over_representation_tests,
)
from molpath_platform.warehouse.schema import Row

_GENES_PER_BATCH = 2000


@dataclass(frozen=True)
class PatientExpression:
    """The read counts or the log2 expression of an analysis's patients."""

    names: list[str]
    values: np.ndarray
    """(genes, patients with a sample)."""
    has_sample: np.ndarray
    """(patients,) true for those that are columns of `values`."""
    are_counts: bool

    @cached_property
    def log2_values(self) -> np.ndarray:
        """Return the values on a log2 scale, as normalised CPM if they are counts."""
        return differential.compute_log2_cpm(self.values) if self.are_counts else self.values


def compute_gene_set_scores(genes: PatientExpression, gene_sets: GeneSets) -> dict[str, np.ndarray]:
    """Compute ssGSEA scores, divided by their range over the whole collection as GSVA does.

    Args:
        genes: The expression matrix.
        gene_sets: One collection's genes by set name.

    Returns:
        (patients,) scores by set name, which are NaN for a patient without a sample.
    """
    raw_scores = compute_ssgsea(genes.names, genes.log2_values, gene_sets)
    scores = np.full((len(raw_scores), len(genes.has_sample)), np.nan)
    if raw_scores:
        raw_matrix = np.array(list(raw_scores.values()))
        scores[:, genes.has_sample] = raw_matrix / (np.ptp(raw_matrix) or 1)
    return dict(zip(raw_scores, scores, strict=True))


def run_differential_analysis(
    genes: PatientExpression,
    contrasts: list[Contrast],
    collections: Mapping[str, GeneSets],
    analysis: Association,
    group_labels: TrainingLabels | None = None,
) -> dict[str, list[Row]]:
    """Test each gene, and then each gene set, in every contrast that has enough samples.

    Args:
        genes: The expression matrix. Values that are not counts always use Wilcoxon's test.
        contrasts: The pairs of groups to compare.
        collections: Gene sets by collection name.
        analysis: The analysis's config, for `test`, `fdr` and `fold_change`.
        group_labels: Set if the groups come from out-of-fold predictions.

    Returns:
        The rows of `differential_expression` and `enrichment`, by table name.
    """
    gene_rows: list[Row] = []
    enrichment_rows: list[Row] = []
    test_name = analysis.test if genes.are_counts else "wilcoxon"
    for contrast in contrasts:
        is_case = contrast.is_case[genes.has_sample]
        is_control = contrast.is_control[genes.has_sample]
        if min(is_case.sum(), is_control.sum()) < MIN_GROUP_SIZE:
            continue
        results = _run_gene_tests(genes, is_case, is_control, test_name, analysis, group_labels)
        gene_rows += (contrast.columns | {"test": test_name} | row for row in results.to_dicts())
        enrichment_rows += (
            contrast.columns | row for row in _compute_enrichment_rows(results, collections)
        )
    return {"differential_expression": gene_rows, "enrichment": enrichment_rows}


def _run_gene_tests(
    genes: PatientExpression,
    is_case: np.ndarray,
    is_control: np.ndarray,
    test_name: str,
    analysis: Association,
    group_labels: TrainingLabels | None,
) -> pl.DataFrame:
    is_used = is_case | is_control
    if test_name == "wilcoxon":
        result = differential.run_wilcoxon_test(genes.log2_values[:, is_used], is_case[is_used])
    else:
        result = differential.run_edger_test(
            genes.values[:, is_used], is_case[is_used], exact=test_name == "edger_exact"
        )
    p = result.p.clip(0, 1)
    if group_labels:
        labels = group_labels.select(genes.has_sample).select(is_used)
        batches = np.array_split(np.flatnonzero(result.is_tested), 1 + len(p) // _GENES_PER_BATCH)
        overlaps = [
            labels.compute_overlaps(genes.log2_values[np.ix_(batch, is_used)].T)
            for batch in batches
        ]
        p = correct_p_values(p, compute_inflation(np.concatenate(overlaps)))
    q = false_discovery_control(p)
    has_large_change = np.abs(result.log2_fold_change) > np.log2(analysis.fold_change)
    return pl.DataFrame(
        {
            "gene": pl.Series(genes.names).filter(result.is_tested),
            "log2_fold_change": result.log2_fold_change,
            "log2_mean": result.log2_mean,
            "p": p,
            "q": q,
            "is_significant": (q < analysis.fdr) & has_large_change,
        }
    )


def _compute_enrichment_rows(
    gene_results: pl.DataFrame, collections: Mapping[str, GeneSets]
) -> Iterator[Row]:
    gene_names = gene_results["gene"].to_list()
    is_significant = gene_results["is_significant"].to_numpy()
    log2_fold_change = gene_results["log2_fold_change"].to_numpy()
    selections = {
        "either": is_significant,
        "up": is_significant & (log2_fold_change > 0),
        "down": is_significant & (log2_fold_change < 0),
    }
    for direction, is_selected in selections.items():
        for collection, gene_sets in collections.items():
            for row in run_over_representation_tests(gene_names, is_selected, gene_sets):
                yield {"direction": direction, "collection": collection, **row}
