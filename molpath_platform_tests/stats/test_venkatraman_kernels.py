"""The permutations of Venkatraman's tests, against their definitions."""

from itertools import combinations, product

import numpy as np
import pytest

from molpath_platform.stats import venkatraman_kernels as kernels


def integrate_by_interpolation(cases_a, cases_b):
    prevalence = np.r_[cases_a, cases_b].mean()
    curves = []
    for cases in (cases_a, cases_b):
        case_mass = prevalence * cases.cumsum() / cases.sum()
        control_mass = (1 - prevalence) * (~cases).cumsum() / (~cases).sum()
        curves.append((case_mass + control_mass, case_mass - control_mass))
    grid = np.sort(np.r_[curves[0][0], curves[1][0]]).clip(max(curves[0][0][0], curves[1][0][0]))
    return np.trapezoid(abs(np.interp(grid, *curves[0]) - np.interp(grid, *curves[1])), grid)


def test_paired_permutations_swap_ranks():
    rng = np.random.default_rng(0)
    is_case = rng.random(40) < 0.4
    ranks = np.array([rng.permutation(40), rng.permutation(40)])
    flags = rng.integers(4, size=(50, 40), dtype=np.uint8)
    actual = kernels.compute_paired_statistics(is_case, ranks.argsort(axis=1), flags)
    for statistic, row_flags in zip(actual, flags, strict=True):
        untied_ranks = ranks + 0.5 * (row_flags[ranks] >> 1 != [[0], [1]])
        permuted = np.where(row_flags & 1, untied_ranks[::-1], untied_ranks)
        labels_a, labels_b = is_case[permuted.argsort(axis=1)].astype(int)
        assert statistic == 2 * abs((labels_a - labels_b).cumsum()).sum()


def test_unpaired_permutations_are_uniform_over_all_divisions():
    pooled = np.array([0, 1, 0, 0, 1, 0, 1, 1, 0, 1, 0], bool)
    expected = []
    for cases, controls in product(
        combinations(np.flatnonzero(pooled), 2), combinations(np.flatnonzero(~pooled), 4)
    ):
        is_in_a = np.isin(np.arange(len(pooled)), [*cases, *controls])
        expected.append(integrate_by_interpolation(pooled[is_in_a], pooled[~is_in_a]))
    random_bits = np.random.default_rng(0).integers(2**32, size=(11, 40_000), dtype=np.uint32)
    labels = kernels.divide_samples(pooled, 2, 4, random_bits)
    actual = kernels.integrate_error_differences(*labels, pooled.mean())
    assert abs(actual[:, None] - expected).min(axis=1).max() < 1e-12
    limits = np.array(expected) + 1e-9
    assert (actual[:, None] < limits).mean(axis=0) == pytest.approx(
        (np.array(expected)[:, None] < limits).mean(axis=0), abs=0.01
    )
