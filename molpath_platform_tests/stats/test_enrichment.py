"""Gene set enrichment against R's clusterProfiler and GSVA."""

import numpy as np
import pytest

from molpath_platform.cohorts.expression import read_gene_sets
from molpath_platform.stats.enrichment import compute_ssgsea, run_over_representation_tests
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.stats.r_reference import (
    approx_reference,
    load_case,
    read_reference_table,
)


@pytest.fixture
def hallmark_sets():
    return read_gene_sets(require_data_file("reference/inputs/hallmark.gmt"))


def test_over_representation_matches_r(hallmark_sets):
    frame, _, expected = load_case("ora_tnbc_hallmark")
    genes = frame["gene"].str.to_uppercase().to_list()
    rows = run_over_representation_tests(genes, frame["selected"].to_numpy() == 1, hallmark_sets)
    columns = ("overlap", "n_selected", "set_size", "n_universe", "p", "q")
    actual = {row["gene_set"]: [row[column] for column in columns] for row in rows}
    expected_rows = read_reference_table(expected["table"]).iter_rows()
    assert actual == {name: approx_reference(values) for name, *values in expected_rows}


def test_ssgsea_matches_r(hallmark_sets):
    frame, _, expected = load_case("ssgsea_tnbc_hallmark")
    genes = frame["gene"].str.to_uppercase().to_list()
    scores = compute_ssgsea(genes, frame[:, 1:].to_numpy(), hallmark_sets)
    score_range = np.ptp(list(scores.values()))
    for name, sample, normalised, raw in read_reference_table(expected["scores"]).iter_rows():
        actual = scores[name][frame.columns.index(sample) - 1]
        assert (actual, actual / score_range) == approx_reference((raw, normalised))
