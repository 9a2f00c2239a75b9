"""Stratified cross-validation folds."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from molpath_platform.stats.folds import assign_folds


@given(st.lists(st.integers(0, 3), min_size=10, max_size=80), st.integers(2, 6), st.integers(0, 99))
def test_class_counts_differ_by_at_most_one_between_folds(labels, fold_count, seed):
    folds = assign_folds(labels, range(len(labels)), fold_count, seed)
    for label in set(labels):
        counts = np.bincount(folds[np.array(labels) == label], minlength=fold_count)
        assert np.ptp(counts) <= 1
    assert len(set(folds)) == fold_count
