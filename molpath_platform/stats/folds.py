"""Grouped, stratified cross-validation folds, and stratified samples."""

from collections.abc import Hashable, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_MAX_GROUPS_TO_SWAP = 300


def factorize_values(values: Sequence[Hashable]) -> NDArray[np.intp]:
    """Encode values as integers, in order of first appearance.

    Args:
        values: Any hashable values. Renaming them does not change the result.
    """
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(value, len(indices)) for value in values], np.intp)


def find_connected_groups(item_keys: Sequence[Sequence[Hashable]]) -> NDArray[np.intp]:
    """Assign one group index to all items that share a key, directly or transitively.

    Args:
        item_keys: The keys of each item.
    """
    item_count = len(item_keys)
    item_nodes = np.repeat(np.arange(item_count), [len(keys) for keys in item_keys])
    key_nodes = item_count + factorize_values([key for keys in item_keys for key in keys])
    node_count = int(key_nodes.max(initial=item_count)) + 1
    edge_weights = np.ones(len(item_nodes))
    graph = coo_array((edge_weights, (item_nodes, key_nodes)), shape=(node_count, node_count))
    _, components = connected_components(graph, directed=False)
    return factorize_values(components[:item_count].tolist())


def assign_folds(
    strata: Sequence[Hashable], groups: Sequence[Hashable], fold_count: int, seed: int
) -> NDArray[np.intp]:
    """Assign each item a fold index, balancing the strata as far as the groups allow.

    Args:
        strata: The stratum of each item.
        groups: The group of each item. A group is never divided between folds.
        fold_count: The number of folds. Some stay empty if there are fewer groups.
        seed: The random seed.
    """
    stratum_indices = factorize_values(strata)
    group_indices = factorize_values(groups)
    counts = np.zeros((group_indices.max() + 1, stratum_indices.max() + 1))
    np.add.at(counts, (group_indices, stratum_indices), 1)
    group_sizes = counts.sum(axis=1)
    group_count = len(group_sizes)
    # Every stratum has the same total weight, however rare. Group size only breaks ties.
    weights = np.column_stack([counts / counts.sum(axis=0), 1e-2 * group_sizes / group_sizes.sum()])
    order = np.random.default_rng(seed).permutation(group_count)
    order = order[np.argsort(-np.floor(np.log2(group_sizes[order])), kind="stable")]
    fold_loads = np.zeros((fold_count, weights.shape[1]))
    group_folds = np.empty(group_count, np.intp)
    for group in order:
        group_folds[group] = np.argmin(fold_loads @ weights[group])
        fold_loads[group_folds[group]] += weights[group]
    if group_sizes.max() > 1 and group_count <= _MAX_GROUPS_TO_SWAP:
        ordered_folds = group_folds[order]
        _balance_by_swaps(weights[order], ordered_folds, fold_loads)
        group_folds[order] = ordered_folds
    return group_folds[group_indices]


def _balance_by_swaps(weights: np.ndarray, folds: NDArray[np.intp], loads: np.ndarray) -> None:
    """Swap pairs of groups while that lowers the squared loads. Mutate `folds` and `loads`."""
    has_improved = True
    while has_improved:
        has_improved = False
        for group_a, group_b in combinations(range(len(weights)), 2):
            fold_a = folds[group_a]
            fold_b = folds[group_b]
            if fold_a == fold_b:
                continue
            transfer = weights[group_a] - weights[group_b]
            if transfer @ (loads[fold_b] - loads[fold_a] + transfer) < -1e-12:
                loads[fold_a] -= transfer
                loads[fold_b] += transfer
                folds[group_a] = fold_b
                folds[group_b] = fold_a
                has_improved = True


def draw_stratified_sample(
    is_case: NDArray[np.bool_], fraction: float, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Draw the same fraction of cases and of controls without replacement, as a mask.

    Args:
        is_case: (items,) the binary stratum.
        fraction: The fraction of each stratum to draw.
        rng: The random generator.
    """
    is_sampled = np.zeros(len(is_case), bool)
    for is_in_stratum in (is_case, ~is_case):
        stratum_size = is_in_stratum.sum()
        is_sampled[is_in_stratum] = rng.permutation(stratum_size) < round(fraction * stratum_size)
    return is_sampled
