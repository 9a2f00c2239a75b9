"""Consensus clustering against R, and the test of cluster separation."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from molpath_platform.stats.consensus import (
    compute_gap_p_value,
    fit_consensus_clusters,
    match_labels,
)
from molpath_platform_tests.stats.r_reference import (
    load_case,
    read_reference_table,
)


def test_consensus_clusters_match_r():
    frame, _, expected = load_case("consensus_brca")
    profiles = frame[:, 1:].to_numpy().T
    expected_labels = read_reference_table("expected/consensus_brca.classes.csv")
    for row in expected["by_k"]:
        clustering = fit_consensus_clusters(profiles, row["k"], 500, seed=0)
        assert clustering.pac == pytest.approx(row["pac_random"], abs=0.03)
        agreement = adjusted_rand_score(expected_labels[f"k{row['k']}"], clustering.labels)
        assert agreement > row["ari_between_seeds"] - 0.06
    expected_matrix = read_reference_table("expected/consensus_brca.consensus_k2.csv.gz")[:, 1:]
    actual_matrix = fit_consensus_clusters(profiles, 2, 500, seed=0).matrix
    assert np.abs(actual_matrix - expected_matrix.to_numpy()).mean() < 0.02
    assert compute_gap_p_value(profiles, 2, seed=0) <= 0.05


@pytest.mark.parametrize("distribution", ["normal", "uniform", "exponential"])
def test_gap_is_significant_only_for_separated_clusters(distribution):
    rng = np.random.default_rng(0)
    unimodal = 5 * getattr(rng, distribution)(size=(200, 1)) + 0.3 * rng.normal(size=(200, 10))
    assert compute_gap_p_value(unimodal, 2, seed=0) > 0.05
    bimodal = unimodal + 30 * (np.arange(200) % 2)[:, None]
    assert compute_gap_p_value(bimodal, 2, seed=0) <= 0.05


def test_labels_are_matched_one_to_one():
    labels = np.array([0, 0, 1, 1, 2, 2])
    reference_labels = np.array([2, 2, 0, 2, 1, 1])
    assert match_labels(labels, reference_labels, 3).tolist() == [2, 2, 0, 0, 1, 1]
