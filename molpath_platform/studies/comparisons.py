"""Tests between the ROC curves of two studies, or of two cohorts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from molpath_platform.stats import roc_inference
from molpath_platform.stats.concordance import (
    Concordance,
    compute_difference_variance,
    pair_within_folds,
    summarize_pairs,
)
from molpath_platform.stats.pairs import compute_stratum_quantiles, count_roc_pairs
from molpath_platform.stats.roc import TestResult
from molpath_platform.stats.roc_inference import RocSample
from molpath_platform.studies.evaluation import encode_values, read_row_groups
from molpath_platform.warehouse.schema import Row

_TEST_NAMES = ("delong", "venkatraman")
_OPPOSITE_SUFFIXES = {"_a": "_b", "_b": "_a"}


@dataclass(frozen=True)
class Curve:
    """One side of a comparison."""

    auc: Concordance | None
    """Within folds, over all repeats."""
    sample: RocSample
    """The patients of repeat 0, with all folds on one scale. A score is NaN if it has no pair."""
    is_out_of_fold: bool


class ClassScores:
    """Hold one class's scores on one side of many comparisons, and build its curves once.

    Args:
        frame: The columns `person`, `repeat`, `fold`, `is_case`, `score` and `threshold`.
    """

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame
        self.people = frozenset(frame["person"])
        self._curves: dict[frozenset[str], Curve] = {}

    def build_curve(self, people: frozenset[str]) -> Curve:
        """Return the curve of those of the side's patients who are in `people`."""
        if people not in self._curves:
            is_included = pl.col("person").is_in(list(people))
            self._curves[people] = _build_curve(self.frame.filter(is_included))
        return self._curves[people]


def build_curve_pair(side_a: ClassScores, side_b: ClassScores) -> tuple[Curve, Curve, bool]:
    """Return the curves of `side_a` and `side_b`, and whether they are paired.

    Sides that share any patient are paired, and their curves have only the shared patients.
    """
    shared_people = side_a.people & side_b.people
    return (
        side_a.build_curve(shared_people or side_a.people),
        side_b.build_curve(shared_people or side_b.people),
        bool(shared_people),
    )


def compare_curves(side_a: ClassScores, side_b: ClassScores, seed: int) -> Iterator[Row]:
    """Yield a row of the `comparisons` table for DeLong's test, and one for Venkatraman's.

    Args:
        side_a: The scores of the first curve.
        side_b: The scores of the second curve. `build_curve_pair` selects the patients.
        seed: The random seed of the permutations.
    """
    curve_a, curve_b, is_paired = build_curve_pair(side_a, side_b)
    curves = (curve_a, curve_b)
    sample_a, sample_b = (curve.sample for curve in curves)
    row: Row = {"paired": is_paired, "n_a": len(sample_a.scores), "n_b": len(sample_b.scores)}
    reason = None
    if is_paired and not np.array_equal(sample_a.is_case, sample_b.is_case):
        reason = "At least one patient has different labels in the two curves."
    else:
        sample_a, sample_b = _drop_missing_scores(sample_a, sample_b, is_paired)
        if not _has_both_classes(sample_a) or not _has_both_classes(sample_b):
            reason = "Too few patients are in the class, or outside it."
    auc_a, auc_b = (curve.auc for curve in curves)
    if reason or auc_a is None or auc_b is None:
        yield from (row | {"test": name, "reason": reason} for name in _TEST_NAMES)
        return
    is_out_of_fold = (curves[0].is_out_of_fold, curves[1].is_out_of_fold)
    variance, factor = compute_difference_variance((auc_a, auc_b), is_out_of_fold, is_paired)
    if any(is_out_of_fold):
        delong = roc_inference.run_z_test(auc_a.value - auc_b.value, factor * variance)
    else:
        delong = _run_delong_test(sample_a, sample_b, is_paired)
    venkatraman = _run_venkatraman_test(sample_a, sample_b, is_paired, factor, seed)
    row |= {"auc_a": auc_a.value, "auc_b": auc_b.value}
    for name, result in zip(_TEST_NAMES, (delong, venkatraman), strict=True):
        yield row | {"test": name, "statistic": result.statistic, "p": result.p}


def swap_comparison_sides(row: Row) -> Row:
    """Return the same comparison with the sides a and b exchanged.

    Args:
        row: A row of the `comparisons` table. DeLong's statistic changes sign.
    """
    swapped_row = {}
    for column, value in row.items():
        suffix = column[-2:]
        swapped_row[column[:-2] + _OPPOSITE_SUFFIXES.get(suffix, suffix)] = value
    if row["test"] == "delong" and "statistic" in row:
        swapped_row["statistic"] = -row["statistic"]
    return swapped_row


def _build_curve(frame: pl.DataFrame) -> Curve:
    frame = frame.sort("repeat", "person")
    groups = read_row_groups(frame)
    is_case = frame["is_case"].to_numpy()
    scores, strata, counts = pair_within_folds(
        partial(count_roc_pairs, is_case),
        frame["score"].to_numpy(),
        groups,
        thresholds=frame["threshold"].to_numpy(),
    )
    if groups.is_out_of_fold:
        scores = compute_stratum_quantiles(is_case, scores, strata)
    is_first = (frame["repeat"] == 0).to_numpy()
    return Curve(
        summarize_pairs(counts, encode_values(frame["person"])),
        RocSample(is_case[is_first], scores[is_first]),
        groups.is_out_of_fold,
    )


def _drop_missing_scores(
    sample_a: RocSample, sample_b: RocSample, is_paired: bool
) -> tuple[RocSample, RocSample]:
    mask_a = np.isfinite(sample_a.scores)
    mask_b = np.isfinite(sample_b.scores)
    if is_paired:
        mask_a = mask_b = mask_a & mask_b
    return (
        RocSample(sample_a.is_case[mask_a], sample_a.scores[mask_a]),
        RocSample(sample_b.is_case[mask_b], sample_b.scores[mask_b]),
    )


def _has_both_classes(sample: RocSample) -> bool:
    return bool(1 < sample.is_case.sum() < len(sample.is_case) - 1)


def _run_delong_test(sample_a: RocSample, sample_b: RocSample, is_paired: bool) -> TestResult:
    if is_paired:
        return roc_inference.run_paired_delong_test(*sample_a, sample_b.scores)
    return roc_inference.run_unpaired_delong_test(sample_a, sample_b)


def _run_venkatraman_test(
    sample_a: RocSample, sample_b: RocSample, is_paired: bool, variance_factor: float, seed: int
) -> TestResult:
    if is_paired:
        return roc_inference.run_paired_venkatraman_test(
            *sample_a, sample_b.scores, variance_factor=variance_factor, seed=seed
        )
    return roc_inference.run_unpaired_venkatraman_test(
        sample_a, sample_b, variance_factor=variance_factor, seed=seed
    )
