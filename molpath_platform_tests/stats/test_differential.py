"""Differential expression against edgeR."""

import numpy as np
import pytest

from molpath_platform.stats.differential import run_edger_test
from molpath_platform_tests.stats.r_reference import (
    load_case,
    read_reference_table,
)


@pytest.mark.parametrize("test_name", ["ql", "exact"])
def test_differential_expression_matches_edger(test_name):
    frame, _, expected = load_case("edger_tnbc")
    expected_genes = read_reference_table("expected/edger_tnbc.genes.csv.gz")
    is_tumour = (read_reference_table("inputs/tnbc_samples.csv")["group"] == "tumor").to_numpy()
    counts = frame[:, 1:].to_numpy().astype(float)
    result = run_edger_test(counts, is_tumour, exact=test_name == "exact")
    assert frame["gene"].filter(result.is_tested).to_list() == expected_genes["gene"].to_list()
    expected_changes = expected_genes[f"{test_name}_logFC"]
    np.testing.assert_allclose(result.log2_fold_change, expected_changes, atol=2e-3)
    expected_p = expected_genes[f"{test_name}_p"]
    np.testing.assert_allclose(np.log(result.p), np.log(expected_p), rtol=0.01, atol=0.01)
    assert result.is_tested.sum() == expected["genes_kept"]
