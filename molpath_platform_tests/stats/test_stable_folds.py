"""Stratified folds that change little when one patient is removed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molpath_platform.stats.stable_folds import (
    assign_patient_folds,
    assign_site_folds,
    find_quartile_levels,
)

STRATA = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=10, max_size=60)


def build_keys(count):
    return np.array([f"p{index}" for index in range(count)])


def measure_mean_moves(assign_subset, patient_count, seed_count, removal_count):
    """Return how many others change fold, on average, under `assign_subset(indices, seed)`."""
    rng = np.random.default_rng(0)
    move_counts = []
    for seed in range(seed_count):
        folds = assign_subset(np.arange(patient_count), seed)
        for removed_index in rng.choice(patient_count, removal_count):
            indices = np.delete(np.arange(patient_count), removed_index)
            move_counts.append((assign_subset(indices, seed) != folds[indices]).sum())
    return np.mean(move_counts)


@given(STRATA, st.integers(2, 10), st.integers(0, 99))
def test_patient_folds_are_stratified_and_independent_of_order(strata, fold_count, seed):
    levels, cohorts = np.array(strata).T
    keys = build_keys(len(strata))
    folds = assign_patient_folds(keys, levels, cohorts, fold_count, seed)
    assert len(set(folds)) == fold_count
    for level, cohort in set(strata):
        for mask in (levels == level, (levels == level) & (cohorts == cohort)):
            assert np.ptp(np.bincount(folds[mask], minlength=fold_count)) <= 1
    reversed_folds = assign_patient_folds(keys[::-1], levels[::-1], cohorts[::-1], fold_count, seed)
    assert (reversed_folds[::-1] == folds).all()


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2)), min_size=2), st.integers(2, 6))
def test_groups_stay_whole_and_fill_every_fold(rows, fold_count):
    groups, levels = np.array(rows).T
    keys = groups.astype(str)
    for folds in (
        assign_patient_folds(keys, levels, 0 * levels, fold_count, 0),
        assign_site_folds(keys, levels, fold_count, 0),
    ):
        assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
        assert len(set(folds)) == min(fold_count, len(set(groups)))


def test_class_of_two_sites_is_never_confined_to_one_fold():
    sites = np.repeat(np.arange(12), 20)
    levels = np.isin(np.arange(len(sites)), [0, 1, 2, 3, 20]).astype(int)
    for seed in range(100):
        folds = assign_site_folds(sites.astype(str), levels, 3, seed)
        assert folds[0] != folds[20]


@pytest.mark.parametrize("fold_count", [5, 10])
@pytest.mark.parametrize("is_numeric", [False, True])
def test_removing_one_patient_moves_fewer_than_five(fold_count, is_numeric):
    rng = np.random.default_rng(1)
    keys = build_keys(200)
    values = rng.normal(size=len(keys))
    cohorts = rng.integers(0, 1 if is_numeric else 2, len(keys))

    def assign_subset(indices, seed):
        levels = np.digitize(values[indices], [0.5, 1.3])
        if is_numeric:
            levels = find_quartile_levels(keys[indices], values[indices], seed)
        return assign_patient_folds(keys[indices], levels, cohorts[indices], fold_count, seed)

    assert measure_mean_moves(assign_subset, len(keys), 10, 10) < 5
