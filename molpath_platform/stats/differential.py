"""Differential expression between two groups of samples."""

from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
from scipy import stats

from molpath_platform.stats.roc import BoolArray, FloatArray

EDGER_MISSING_MESSAGE = (
    "edgeR's test needs the GPL package edgepython. From the MolPath directory, run `pip install "
    '".[edger]"`, or set `test: wilcoxon`.'
)


@dataclass(frozen=True)
class DifferentialExpression:
    """The result of a test of each gene."""

    is_tested: BoolArray
    """(genes,) true for those that passed the filter. The other fields cover only these."""
    log2_fold_change: FloatArray
    log2_mean: FloatArray
    p: FloatArray


def has_edger() -> bool:
    """Check whether the optional package edgepython is installed."""
    return find_spec("edgepython") is not None


def run_edger_test(
    counts: FloatArray, is_case: BoolArray, *, exact: bool = False
) -> DifferentialExpression:
    """Test genes as edgeR 3 does, after filterByExpr, TMM normalisation and estimateDisp.

    Args:
        counts: (genes, samples) read counts.
        is_case: (samples,) true for the numerator group of the fold change.
        exact: Use the exact test instead of the quasi-likelihood F-test.
    """
    import edgepython as edge

    group = is_case.astype(int)
    is_tested = np.asarray(edge.filter_by_expr(edge.make_dgelist(counts, group=group), group=group))
    if not is_tested.any():
        return DifferentialExpression(is_tested, *np.empty((3, 0)))
    design = np.column_stack([np.ones(len(group)), group])
    dge_list = edge.calc_norm_factors(edge.make_dgelist(counts[is_tested], group=group))
    dge_list = edge.estimate_disp(dge_list, design, legacy_span=True)
    if exact:
        table = edge.exact_test(dge_list)["table"]
    else:
        table = edge.glm_ql_ftest(edge.glm_ql_fit(dge_list, design, legacy=True), coef=1)["table"]
    return DifferentialExpression(is_tested, *table[["logFC", "logCPM", "PValue"]].to_numpy().T)


def run_wilcoxon_test(log2_values: FloatArray, is_case: BoolArray) -> DifferentialExpression:
    """Run Wilcoxon's rank-sum test on each gene that is not constant.

    Args:
        log2_values: (genes, samples) log2 expression.
        is_case: (samples,) true for the numerator group of the fold change.
    """
    is_tested = np.ptp(log2_values, axis=1) > 0
    tested_values = log2_values[is_tested]
    controls = tested_values[:, ~is_case]
    cases = tested_values[:, is_case]
    p = stats.mannwhitneyu(cases, controls, axis=1, method="asymptotic").pvalue
    log2_fold_change = cases.mean(axis=1) - controls.mean(axis=1)
    return DifferentialExpression(is_tested, log2_fold_change, tested_values.mean(axis=1), p)


def compute_log2_cpm(counts: FloatArray) -> FloatArray:
    """Compute log2(CPM + 1), with median-of-ratios normalisation against composition bias.

    Args:
        counts: (genes, samples) read counts.
    """
    cpm = 1e6 * counts / counts.sum(axis=0).clip(1)
    log_cpm = np.log(cpm[(cpm > 0).all(axis=1)])
    if len(log_cpm):
        log_ratios = log_cpm - log_cpm.mean(axis=1, keepdims=True)
        cpm = cpm / np.exp(np.median(log_ratios, axis=0))
    return np.log2(cpm + 1)
