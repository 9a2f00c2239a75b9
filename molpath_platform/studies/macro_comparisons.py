"""Test whether two studies, or two cohorts, have the same macro AUC."""

from collections.abc import Mapping

import numpy as np

from molpath_platform.stats.concordance import average_concordances, compute_difference_variance
from molpath_platform.stats.roc_inference import run_z_test
from molpath_platform.studies.comparisons import ClassScores, Curve, build_curve_pair
from molpath_platform.warehouse.schema import Row

type ScoresByClass = Mapping[str, ClassScores]
"""The scores of one side, by class key."""

_MIN_CLASS_SIZE = 2


def can_compare_macro(side_a: ScoresByClass, side_b: ScoresByClass) -> bool:
    """Return whether `side_a` and `side_b` have the same three or more classes."""
    return len(side_a) > 2 and side_a.keys() == side_b.keys()


def compare_macro_aucs(side_a: ScoresByClass, side_b: ScoresByClass) -> Row:
    """Return the row of `comparisons` for DeLong's test of the mean one-vs-rest AUC.

    If the sides share any patient, the test is paired and uses only the shared patients. The mean
    covers the classes that have enough patients on both sides.

    Args:
        side_a: The scores of the first side.
        side_b: The scores of the second side, for which `can_compare_macro` is true.
    """
    row: Row = {"test": "delong"}
    auc_pairs = []
    for key in sorted(side_a):
        curve_a, curve_b, is_paired = build_curve_pair(side_a[key], side_b[key])
        is_case_a = curve_a.sample.is_case
        is_case_b = curve_b.sample.is_case
        row |= {"paired": is_paired, "n_a": len(is_case_a), "n_b": len(is_case_b)}
        if is_paired and not np.array_equal(is_case_a, is_case_b):
            return row | {"reason": "At least one patient has different labels in the two curves."}
        if curve_a.auc and curve_b.auc and _is_large_enough(curve_a) and _is_large_enough(curve_b):
            auc_pairs.append((curve_a.auc, curve_b.auc))
    if len(auc_pairs) < 2:
        return row | {"reason": "Fewer than two classes have enough patients."}
    macro_a, macro_b = map(average_concordances, zip(*auc_pairs, strict=True))
    is_out_of_fold = (curve_a.is_out_of_fold, curve_b.is_out_of_fold)
    variance, factor = compute_difference_variance((macro_a, macro_b), is_out_of_fold, is_paired)
    result = run_z_test(macro_a.value - macro_b.value, factor * variance)
    return row | {
        "auc_a": macro_a.value,
        "auc_b": macro_b.value,
        "statistic": result.statistic,
        "p": result.p,
    }


def _is_large_enough(curve: Curve) -> bool:
    is_case = curve.sample.is_case
    return bool(min(is_case.sum(), (~is_case).sum()) >= _MIN_CLASS_SIZE)
