"""Stratified cross-validation folds that change little when a patient is added or removed.

A hash of its key gives each group of patients a priority and a preference for each fold. The
result depends only on the present patients, and most groups keep their fold after a change.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from molpath_platform.stats.roc import FloatArray, IndexArray

_HASH_BYTES = 8
# The weight of a site's hashed preferences against the balance of the folds. With less, the folds
# are better balanced, but more patients move when one is removed.
_SITE_PREFERENCE_WEIGHT = 6.0
_SIZE_BUCKET_BASE = 8
_QUANTILE_TOLERANCE = 0.1


def assign_patient_folds(
    keys: Sequence[str], levels: IndexArray, cohorts: IndexArray, fold_count: int, seed: int
) -> IndexArray:
    """Assign each patient a fold index, so that every stratum is divided evenly.

    Each group takes the first fold in its preference order that has capacity left, which is
    consistent hashing with bounded loads. If all keys are distinct, the folds' counts of a level
    differ by at most one, both within each cohort and in total.

    Args:
        keys: The key of each patient's group. A group is never divided between folds.
        levels: (patients,) the index of the outcome's level, such as the class.
        cohorts: (patients,) the index of the cohort.
        fold_count: The number of folds. Some stay empty only if there are fewer groups.
        seed: The random seed.
    """
    group_keys, groups = np.unique(keys, return_inverse=True)
    stratum_codes, strata = np.unique(levels * (cohorts.max() + 1) + cohorts, return_inverse=True)
    stratum_levels = stratum_codes // (cohorts.max() + 1)
    capacities = _divide_strata(np.bincount(strata), stratum_levels, fold_count, seed).tolist()
    strata_by_group: list[list[int]] = [[] for _ in group_keys]
    for group, stratum in zip(groups.tolist(), strata.tolist(), strict=True):
        strata_by_group[group].append(stratum)
    hashes = _hash_keys(group_keys.tolist(), 1 + fold_count, seed)
    preferences = hashes[:, 1:].argsort(axis=1).tolist()
    empty_folds = set(range(fold_count))
    folds = np.empty(len(group_keys), np.intp)
    for rank, group in enumerate(np.lexsort((hashes[:, 0], -np.bincount(groups))).tolist()):
        candidates = preferences[group]
        if len(empty_folds) >= len(group_keys) - rank:
            candidates = [fold for fold in candidates if fold in empty_folds]
        fold = _select_fold(candidates, strata_by_group[group], capacities)
        for stratum in strata_by_group[group]:
            capacities[fold][stratum] -= 1
        empty_folds.discard(fold)
        folds[group] = fold
    return folds[groups]


def assign_site_folds(
    keys: Sequence[str], levels: IndexArray, fold_count: int, seed: int
) -> IndexArray:
    """Assign each patient a fold index, where the groups are too large for exact stratification.

    From the largest to the smallest, each group takes the fold of the lowest cost. The cost rises
    with the fold's size and with its count of the group's levels, and includes a hashed preference.
    The arguments are those of `assign_patient_folds`.
    """
    group_keys, groups = np.unique(keys, return_inverse=True)
    level_indices = np.unique(levels, return_inverse=True)[1]
    counts = np.zeros((len(group_keys), level_indices.max() + 1))
    np.add.at(counts, (groups, level_indices), 1)
    sizes = counts.sum(axis=1)
    level_totals = counts.sum(axis=0)
    hashes = _hash_keys(group_keys.tolist(), 1 + fold_count, seed)
    # The hash offsets each group's bucket limits, so that groups of similar size rarely swap.
    size_buckets = np.ceil(np.log(sizes) / math.log(_SIZE_BUCKET_BASE) + hashes[:, 0])
    fold_counts = np.zeros((fold_count, counts.shape[1]))
    folds = np.empty(len(group_keys), np.intp)
    for rank, group in enumerate(np.lexsort((hashes[:, 0], -size_buckets))):
        midpoints = fold_count * (fold_counts + counts[group] / 2)
        level_weights = counts[group] / level_totals
        costs = (
            (midpoints.sum(axis=1) / len(groups)) ** 2
            + (midpoints / level_totals) ** 2 @ level_weights / level_weights.sum()
            - _SITE_PREFERENCE_WEIGHT * np.log(hashes[group, 1:])
        )
        # The model of a fold that held every patient of a level could not learn that level.
        completes_level = (fold_counts + counts[group] == level_totals) & (counts[group] > 0)
        is_avoided = (completes_level & (fold_counts > 0)).any(axis=1)
        is_occupied = fold_counts.any(axis=1)
        if (~is_occupied).sum() >= len(group_keys) - rank:
            is_avoided = is_occupied
        folds[group] = np.lexsort((costs, is_avoided))[0]
        fold_counts[folds[group]] += counts[group]
    return folds[groups]


def find_quartile_levels(keys: Sequence[str], values: FloatArray, seed: int) -> IndexArray:
    """Bin `values` near their quartiles, at cut points that rarely move with one patient.

    Each cut point is the value of the patient with the lowest hash near that quartile.

    Args:
        keys: The key of each patient.
        values: (patients,) a numeric outcome.
        seed: The random seed.
    """
    order = np.lexsort((np.array(keys), values))
    hashes = _hash_keys([f"quartile:{key}" for key in keys], 1, seed)[order, 0]
    cut_points = []
    for quantile in (0.25, 0.5, 0.75):
        start = math.floor((quantile - _QUANTILE_TOLERANCE) * len(values))
        stop = math.ceil((quantile + _QUANTILE_TOLERANCE) * len(values))
        cut_points.append(values[order[start + hashes[start:stop].argmin()]])
    return np.digitize(values, sorted(cut_points))


def _hash_keys(keys: Sequence[str], column_count: int, seed: int) -> FloatArray:
    """Return pseudo-random numbers from 0 to 1, (keys, column_count). A row depends on its key."""
    digests = b"".join(
        hashlib.shake_128(f"{seed}:{key}".encode()).digest(_HASH_BYTES * column_count)
        for key in keys
    )
    return np.frombuffer(digests, "<u8").reshape(-1, column_count) / 2.0 ** (8 * _HASH_BYTES)


def _divide_strata(
    stratum_sizes: IndexArray, stratum_levels: IndexArray, fold_count: int, seed: int
) -> IndexArray:
    """Return each fold's capacity for each stratum, (folds, strata). They sum to its size."""
    capacities = np.tile(stratum_sizes // fold_count, (fold_count, 1))
    keys = [f"stratum:{index}" for index in range(len(stratum_sizes))]
    hashes = _hash_keys(keys, fold_count, seed)
    for index, remainder in enumerate(stratum_sizes % fold_count):
        level_sizes = capacities[:, stratum_levels == stratum_levels[index]].sum(axis=1)
        folds = np.lexsort((hashes[index], capacities.any(axis=1), level_sizes))
        capacities[folds[:remainder], index] += 1
    return capacities


def _select_fold(candidates: list[int], strata: list[int], capacities: list[list[int]]) -> int:
    """Return the first of `candidates` with capacity for the most of a group's `strata`."""
    if len(strata) == 1:
        return next((fold for fold in candidates if capacities[fold][strata[0]] > 0), candidates[0])
    counts = Counter(strata).items()
    return max(
        candidates,
        key=lambda fold: sum(min(count, capacities[fold][stratum]) for stratum, count in counts),
    )
