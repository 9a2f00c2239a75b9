"""The AUC and the C-index within folds, with intervals and tests that hold in cross-validation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from molpath_platform.stats.bootstrap import Estimate
from molpath_platform.stats.out_of_fold import compute_variance_factor, invert_z_test
from molpath_platform.stats.pairs import PairCounts
from molpath_platform.stats.roc import FloatArray, IndexArray
from molpath_platform.stats.strata import RowGroups

type _PairCounter = Callable[[FloatArray, IndexArray], PairCounts]

CHANCE = 0.5
_PRIOR_DEGREES_OF_FREEDOM = 20
_MIN_SUM_OF_SQUARES = 1e-18
_MIN_VARIANCE_RATIO = 0.5


@dataclass(frozen=True)
class Concordance:
    """The fraction of concordant pairs, and the terms of its variance for independent scores."""

    value: float
    influences: FloatArray
    """(patients,) each patient's first-order contribution to the error of `value`."""
    pair_variance: float
    """The variance of single pairs, which the squared `influences` count twice."""
    null_variance: float
    """The variance of random, untied scores, which scales the prior of `unit_variance`."""

    @cached_property
    def unit_variance(self) -> float:
        """The variance divided by value * (1 - value), which is nearly independent of the value.

        The empirical estimate is shrunk towards `null_variance`, the more so the fewer patients
        it rests on. A perfect score thereby still has a positive variance.
        """
        prior = self.null_variance / (CHANCE * (1 - CHANCE))
        squares = self.influences**2
        if squares.sum() < _MIN_SUM_OF_SQUARES:
            return prior
        empirical = max(squares.sum() - self.pair_variance, 0) / (self.value * (1 - self.value))
        degrees_of_freedom = squares.sum() ** 2 / (squares @ squares)
        weight = degrees_of_freedom / (degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM)
        return float(weight * empirical + (1 - weight) * prior)

    def get_variance_factor(self, hypothesis: float, chance: float = CHANCE) -> float:
        """Return the variance factor of out-of-fold scores, if the true value is `hypothesis`."""
        variance = self.unit_variance * hypothesis * (1 - hypothesis)
        if variance <= 0:
            return 1.0
        return compute_variance_factor((hypothesis - chance) / math.sqrt(variance))

    def estimate(self, is_out_of_fold: bool, chance: float = CHANCE) -> Estimate:
        """Compute a score interval like Wilson's, and the p-value against `chance`."""

        def get_standard_error(hypothesis: float) -> float:
            variance = self.unit_variance * hypothesis * (1 - hypothesis)
            if is_out_of_fold:
                variance *= self.get_variance_factor(hypothesis, chance)
            return math.sqrt(variance)

        return invert_z_test(self.value, get_standard_error, chance, (0.0, 1.0))


class PairedRows(NamedTuple):
    """The scores and strata, each (rows,), from which `counts` were counted."""

    scores: FloatArray
    strata: IndexArray
    counts: PairCounts


def pair_within_folds(
    count_pairs: _PairCounter,
    scores: FloatArray,
    groups: RowGroups,
    *,
    by_site: bool = False,
    thresholds: FloatArray | None = None,
) -> PairedRows:
    """Pair the rows that share a fold, since two fold models' scores are not comparable.

    If that leaves most rows without a pair, as leave-one-out does, pair them across folds instead.

    Args:
        count_pairs: Maps scores and strata, each (rows,), to their pairs.
        scores: (rows,) the scores.
        groups: The folds, repeats and sites of the rows.
        by_site: Whether a pair must also share a site.
        thresholds: (rows,) the decision threshold of each row's model, or NaN. If pairs span
            folds, subtracting it removes each model's offset without using a held-out label.
    """
    strata = groups.build_strata(len(scores), by_fold=True, by_site=by_site)
    within = PairedRows(scores, strata, count_pairs(scores, strata))
    if not groups.is_out_of_fold or (within.counts.as_higher + within.counts.as_lower).all():
        return within
    if thresholds is not None and not np.isnan(thresholds).any():
        scores = scores - thresholds
    strata = groups.build_strata(len(scores), by_fold=False, by_site=by_site)
    across = PairedRows(scores, strata, count_pairs(scores, strata))
    return across if across.counts.paired_count > 2 * within.counts.paired_count else within


def compute_concordance(
    count_pairs: _PairCounter,
    scores: FloatArray,
    patient_indices: IndexArray,
    groups: RowGroups,
    *,
    by_site: bool = False,
    thresholds: FloatArray | None = None,
) -> Concordance | None:
    """Apply `pair_within_folds` and then `summarize_pairs`, which describe the arguments."""
    _, strata, counts = pair_within_folds(
        count_pairs, scores, groups, by_site=by_site, thresholds=thresholds
    )
    # Pairs grow with the square of a site's size. Van Elteren's weights make each patient count
    # about equally, so that the largest site does not decide the result alone.
    weights = 1 / (np.bincount(strata)[strata] + 1) if by_site else 1.0
    return summarize_pairs(counts, patient_indices, weights)


def summarize_pairs(
    counts: PairCounts, patient_indices: IndexArray, weights: FloatArray | float = 1.0
) -> Concordance | None:
    """Reduce pair counts to their concordance, or None if there is no pair.

    Args:
        counts: The pairs of each row.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
        weights: (rows,) the weight of each row's pairs, which is constant within a stratum.
    """
    total_weight = float((weights * counts.as_higher).sum())
    if not total_weight:
        return None
    value = min(float((weights * counts.concordant).sum()) / (2 * total_weight), 1.0)
    fractions = weights / total_weight
    residuals = counts.concordant - value * (counts.as_higher + counts.as_lower)
    influences = np.bincount(patient_indices, fractions * residuals)
    # The sum of (concordance - value)² over pairs, with each pair counted once.
    squared_errors = counts.concordant * (0.5 - value) + counts.as_higher * value**2
    pair_variance = float((fractions**2 * (squared_errors - counts.tied / 4)).sum())
    imbalance = counts.as_higher - counts.as_lower
    null_variance = float((fractions**2 * (imbalance**2 + counts.as_higher)).sum()) / 12
    # The rows of one patient are taken to be fully correlated.
    null_variance *= len(patient_indices) / len(influences)
    if counts.is_continuous:
        # For normal data, the variance then falls about as the square of value * (1 - value).
        null_variance *= max(4 * value * (1 - value), _MIN_VARIANCE_RATIO)
    return Concordance(value, influences, pair_variance, null_variance)


def average_concordances(concordances: Sequence[Concordance]) -> Concordance:
    """Average the one-vs-rest `concordances` of the same patients."""
    count = len(concordances)
    null_stds = np.sqrt([concordance.null_variance for concordance in concordances])
    # Scores and class indicators each correlate by -1 / (count - 1) between classes of equal size.
    correlation = 1 / max(count - 1, 1) ** 2
    null_variance = (1 - correlation) * (null_stds @ null_stds) + correlation * null_stds.sum() ** 2
    return Concordance(
        sum(concordance.value for concordance in concordances) / count,
        np.mean([concordance.influences for concordance in concordances], axis=0),
        sum(concordance.pair_variance for concordance in concordances) / count**2,
        float(null_variance) / count**2,
    )


def compute_difference_variance(
    concordances: tuple[Concordance, Concordance],
    is_out_of_fold: tuple[bool, bool],
    is_paired: bool,
) -> tuple[float, float]:
    """Compute the variance of the difference of two concordances, if their true values are equal.

    Args:
        concordances: The two estimates.
        is_out_of_fold: For each, whether its scores are out of fold.
        is_paired: Whether they have the same patients, in the same order.

    Returns:
        The variance for independent scores, and the factor that corrects it.
    """
    first, second = concordances
    common_value = (first.value + second.value) / 2
    variances = [item.unit_variance * common_value * (1 - common_value) for item in concordances]
    variance = sum(variances)
    norms = np.linalg.norm(first.influences) * np.linalg.norm(second.influences)
    if is_paired and norms > _MIN_SUM_OF_SQUARES:
        correlation = float(first.influences @ second.influences / norms)
        variance -= 2 * correlation * math.sqrt(math.prod(variances))
    if variance < _MIN_SUM_OF_SQUARES:
        return 0.0, 1.0
    # The signal that two similar models share cancels, so their difference may be all fitted noise.
    noise_variance = sum(
        is_widened * own_variance * (item.get_variance_factor(common_value) - 1)
        for item, own_variance, is_widened in zip(
            concordances, variances, is_out_of_fold, strict=True
        )
    )
    return variance, 1 + min(noise_variance / variance, 1.0)
