"""The AUC, the C-index and the correlation within folds and sites."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines.utils import concordance_index
from scipy import stats
from scipy.special import ndtr

from molpath_platform.stats.concordance import compute_concordance
from molpath_platform.stats.correlation import estimate_correlation
from molpath_platform.stats.metrics import compute_survival_metrics
from molpath_platform.stats.out_of_fold import estimate_effect
from molpath_platform.stats.pairs import count_roc_pairs, count_survival_pairs
from molpath_platform.stats.strata import UNKNOWN_SITE, RowGroups
from molpath_platform_tests.helpers.rates import (
    COVERAGE_RANGE,
    MAX_FALSE_POSITIVES,
    assert_compatible,
)

ROWS = st.lists(
    st.tuples(st.booleans(), st.integers(0, 4), st.integers(1, 4), st.integers(0, 3)),
    min_size=1,
    max_size=25,
)


def estimate_auc(is_case, scores, groups, patient_indices=None, **options):
    if patient_indices is None:
        patient_indices = np.arange(len(scores))
    count_pairs = partial(count_roc_pairs, is_case)
    concordance = compute_concordance(count_pairs, scores, patient_indices, groups, **options)
    return concordance and concordance.estimate(groups.is_out_of_fold)


def cross_validate_centroids(rng, is_case, folds, effect):
    """Return the out-of-fold scores of a nearest-centroid classifier, and its true AUC."""
    features = rng.normal(size=(len(is_case), 16))
    features[:, 0] += effect * is_case
    scores = np.empty(len(is_case))
    true_aucs = []
    for fold in np.unique(folds):
        is_training = folds != fold
        weights = features[is_training & is_case].mean(0) - features[is_training & ~is_case].mean(0)
        scores[~is_training] = features[~is_training] @ weights
        true_aucs.append(ndtr(effect * weights[0] / np.linalg.norm(weights) / 2**0.5))
    return scores, np.mean(true_aucs)


@given(ROWS)
def test_pair_counts_match_enumeration(rows):
    is_case, scores, time, strata = map(np.array, zip(*rows, strict=True))
    survives_longer = (time > time[:, None]) | ((time == time[:, None]) & ~is_case)
    for counts, is_lower in (
        (count_roc_pairs(is_case, scores, strata), ~is_case),
        (count_survival_pairs(time, is_case, scores, strata), survives_longer),
    ):
        is_pair = is_case[:, None] & is_lower & (strata[:, None] == strata)
        concordant = is_pair * (np.sign(scores[:, None] - scores) + 1) / 2
        assert counts.concordant.tolist() == (concordant.sum(0) + concordant.sum(1)).tolist()
        assert counts.as_higher.tolist() == is_pair.sum(1).tolist()
        assert counts.as_lower.tolist() == is_pair.sum(0).tolist()
        assert counts.tied.tolist() == (concordant == 0.5).sum(1).tolist()


def test_c_index_matches_lifelines():
    rng = np.random.default_rng(0)
    time, risk = rng.integers(1, 30, size=(2, 200)).astype(float)
    event = rng.random(200) < 0.6
    estimate = compute_survival_metrics(time, event, risk, np.arange(200))["c_index", None]
    assert estimate.value == pytest.approx(concordance_index(time, -risk, event))


@pytest.mark.parametrize(("effect", "case_count"), [(0, 50), (0, 10), (1, 50), (2.5, 50)])
def test_out_of_fold_interval_covers_the_true_auc(effect, case_count):
    rng = np.random.default_rng(0)
    is_case = np.arange(100) < case_count
    folds = np.arange(100) % 5
    is_covered = []
    for _ in range(500):
        scores, truth = cross_validate_centroids(rng, is_case, folds, effect)
        estimate = estimate_auc(is_case, scores, RowGroups(folds))
        assert (estimate.p < 0.05) == (not estimate.low <= 0.5 <= estimate.high)
        is_covered.append(estimate.low <= truth <= estimate.high)
    assert_compatible(np.mean(is_covered), len(is_covered), *COVERAGE_RANGE)
    assert effect or 1 - np.mean(is_covered) <= MAX_FALSE_POSITIVES


def test_auc_ignores_the_offset_and_scale_of_each_fold():
    rng = np.random.default_rng(0)
    is_case = np.arange(60) < 20
    folds = np.arange(60) % 4
    scores = rng.normal(size=60) + is_case
    expected = estimate_auc(is_case, scores, RowGroups(folds))
    assert estimate_auc(is_case, scores * (1 + folds) - 9 * folds, RowGroups(folds)) == expected


def test_folds_without_pairs_are_compared_by_distance_from_their_thresholds():
    is_case = np.arange(12) < 6
    # A fold model's probabilities fall when the fold takes cases from its training patients.
    thresholds = np.where(is_case, 0.3, 0.7)
    scores = thresholds + np.where(is_case, 0.1, -0.1)
    for folds in (np.arange(12), np.arange(12) // 3):
        assert estimate_auc(is_case, scores, RowGroups(folds), thresholds=thresholds).value == 1


def test_a_fold_with_one_class_is_left_out():
    is_case = np.array([True, False, True, False, False, False])
    scores = np.array([2.0, 1, 4, 3, 9, 9])
    assert estimate_auc(is_case, scores, RowGroups(np.arange(6) // 2)).value == 1


def test_perfect_and_constant_scores_have_intervals():
    is_case = np.arange(20) < 10
    perfect = estimate_auc(is_case, is_case.astype(float), RowGroups())
    assert 0.7 < perfect.low < 0.85
    assert perfect.value == perfect.high == 1
    constant = estimate_auc(is_case, np.zeros(20), RowGroups())
    assert constant.low < 0.3 and constant.high > 0.7 and constant.p == 1


def test_identical_repeats_do_not_narrow_the_interval():
    rng = np.random.default_rng(0)
    is_case = np.arange(100) < 40
    folds = np.arange(100) % 5
    scores = rng.normal(size=100) + is_case
    single = estimate_auc(is_case, scores, RowGroups(folds))
    patients = np.tile(np.arange(100), 4)
    groups = RowGroups(folds[patients], repeats=np.arange(4).repeat(100))
    repeated = estimate_auc(is_case[patients], scores[patients], groups, patients)
    assert repeated.value == pytest.approx(single.value)
    assert 1 <= (repeated.high - repeated.low) / (single.high - single.low) < 1.05


def test_within_site_auc_removes_a_site_effect():
    rng = np.random.default_rng(0)
    sites = np.arange(600) % 2
    is_case = rng.random(600) < 0.15 + 0.7 * sites
    scores = rng.normal(size=600) + 4 * sites
    groups = RowGroups(rng.integers(5, size=600), sites=sites)
    assert estimate_auc(is_case, scores, groups).low > 0.75
    assert estimate_auc(is_case, scores, groups, by_site=True).p > 0.05
    assert estimate_auc(sites == 1, scores, groups, by_site=True) is None
    unknown = RowGroups(sites=np.full(600, UNKNOWN_SITE))
    assert estimate_auc(is_case, scores, unknown, by_site=True) is None


def test_within_site_auc_weights_sites_by_their_patients():
    # One site of 100 patients is ranked perfectly, and five sites of 20 are ranked backwards.
    sites = np.r_[np.zeros(100, int), 1 + np.arange(100) // 20]
    is_case = np.arange(200) % 2 == 0
    scores = (is_case == (sites == 0)).astype(float)
    estimate = estimate_auc(is_case, scores, RowGroups(sites=sites), by_site=True)
    assert estimate.value == pytest.approx(0.5, abs=0.02)


def test_effect_of_independent_scores_has_the_wald_interval():
    estimate = estimate_effect(0.7, 0.25, noise_weight=0)
    assert (estimate.low, estimate.high) == pytest.approx(stats.norm.interval(0.95, 0.7, 0.25))
    assert estimate_effect(0.7, 0.25).p == pytest.approx(2 * stats.norm.sf(2.8 / 2**0.5))


def test_correlation_matches_scipy_and_ignores_fold_offsets():
    rng = np.random.default_rng(0)
    values = rng.uniform(size=200)
    predictions = values + rng.uniform(size=200)
    patients = np.arange(200)
    estimate = estimate_correlation(values, predictions, patients, RowGroups(), by_site=False)
    expected = stats.pearsonr(values, predictions)
    assert estimate.value == pytest.approx(expected.statistic)
    assert (estimate.low, estimate.high) == pytest.approx(expected.confidence_interval())
    groups = RowGroups(patients % 5)
    shifted = estimate_correlation(values, predictions + 9 * groups.folds, patients, groups, False)
    assert shifted.value == pytest.approx(expected.statistic, abs=0.01)
    assert estimate_correlation(values, 0.1 * groups.folds, patients, groups, False) is None
