"""Count concordant pairs within strata, for the AUC and the C-index."""

from dataclasses import dataclass

import numpy as np

from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray

_MAX_PAIRS_PER_BATCH = 2_000_000


@dataclass(frozen=True)
class PairCounts:
    """Counts of the comparable pairs that each row is in, as arrays (rows,)."""

    concordant: FloatArray
    """The pairs that the scores order correctly. A tie counts as half."""
    as_higher: FloatArray
    """The pairs in which the row should have the higher score."""
    as_lower: FloatArray
    tied: FloatArray
    """Those of `as_higher` in which the scores are equal."""
    is_continuous: bool = False
    """Whether the outcome is continuous, as a time is, and not binary."""

    @property
    def paired_count(self) -> int:
        """The number of rows that have a pair, on the side that has fewer."""
        return int(min(np.count_nonzero(self.as_higher), np.count_nonzero(self.as_lower)))


def count_roc_pairs(is_case: BoolArray, scores: FloatArray, strata: IndexArray) -> PairCounts:
    """Count the pairs of a case and a control in the same stratum, with one sort.

    Args:
        is_case: (rows,) true for a case, false for a control.
        scores: (rows,) higher for a case.
        strata: (rows,) non-negative stratum indices.
    """
    order = np.argsort(scores)
    # The narrowest type lets NumPy use a radix sort.
    order = order[np.argsort(strata.astype(np.min_scalar_type(strata.max()))[order], kind="stable")]
    sorted_scores = scores[order]
    sorted_strata = strata[order]
    sorted_cases = is_case[order]
    # A block is a run of tied scores within one stratum.
    is_block_start = np.ones(len(order), bool)
    is_block_start[1:] = sorted_scores[1:] != sorted_scores[:-1]
    is_block_start[1:] |= sorted_strata[1:] != sorted_strata[:-1]
    blocks = is_block_start.cumsum() - 1
    block_strata = sorted_strata[is_block_start]
    block_cases = np.bincount(blocks, sorted_cases)
    block_controls = np.bincount(blocks) - block_cases
    stratum_cases = np.bincount(block_strata, block_cases)
    stratum_controls = np.bincount(block_strata, block_controls)
    controls_below = block_controls.cumsum() - block_controls / 2
    controls_below -= (stratum_controls.cumsum() - stratum_controls)[block_strata]
    cases_above = stratum_cases.cumsum()[block_strata] - block_cases.cumsum() + block_cases / 2
    concordant, tied = np.empty((2, len(order)))
    tied[order] = block_controls[blocks]
    concordant[order] = np.where(sorted_cases, controls_below[blocks], cases_above[blocks])
    return PairCounts(
        concordant,
        as_higher=stratum_controls[strata] * is_case,
        as_lower=stratum_cases[strata] * ~is_case,
        tied=tied * is_case,
    )


def count_survival_pairs(
    time: FloatArray, event: BoolArray, risk: FloatArray, strata: IndexArray
) -> PairCounts:
    """Count Harrell's pairs in each stratum. Censoring at an event's time is the longer survival.

    Args:
        time: (rows,) follow-up times.
        event: (rows,) true for an event, false for censoring.
        risk: (rows,) higher for an earlier event.
        strata: (rows,) non-negative stratum indices.
    """
    concordant, as_higher, as_lower, tied = np.zeros((4, len(time)))
    for rows in _split_by_stratum(strata):
        event_rows = rows[event[rows]]
        batch_size = max(1, _MAX_PAIRS_PER_BATCH // len(rows))
        for start in range(0, len(event_rows), batch_size):
            batch = event_rows[start : start + batch_size]
            is_pair = time[rows] > time[batch, None]
            is_pair |= (time[rows] == time[batch, None]) & ~event[rows]
            is_ordered = is_pair & (risk[rows] < risk[batch, None])
            is_tied = is_pair & (risk[rows] == risk[batch, None])
            as_higher[batch] = is_pair.sum(axis=1)
            as_lower[rows] += is_pair.sum(axis=0)
            tied[batch] = is_tied.sum(axis=1)
            concordant[batch] += is_ordered.sum(axis=1) + tied[batch] / 2
            concordant[rows] += is_ordered.sum(axis=0) + is_tied.sum(axis=0) / 2
    return PairCounts(concordant, as_higher, as_lower, tied, is_continuous=True)


def compute_stratum_quantiles(
    is_case: BoolArray, scores: FloatArray, strata: IndexArray
) -> FloatArray:
    """Put the scores of all strata on one scale, keeping each stratum's ROC curve.

    A score becomes its quantile in its stratum, with cases and controls weighted to the overall
    prevalence. The result is NaN in a stratum that lacks cases or controls.

    Args:
        is_case: (rows,) true for a case, false for a control.
        scores: (rows,) higher for a case.
        strata: (rows,) non-negative stratum indices.
    """
    quantiles = np.zeros(len(scores))
    for rows in _split_by_stratum(strata):
        for is_on_side in (is_case, ~is_case):
            side = np.sort(scores[rows[is_on_side[rows]]])
            ranks = side.searchsorted(scores[rows]) + side.searchsorted(scores[rows], "right")
            quantiles[rows] += is_on_side.mean() * ranks / (2 * len(side) or np.nan)
    return quantiles


def _split_by_stratum(strata: IndexArray) -> list[IndexArray]:
    """Return the row indices of each stratum that occurs in `strata`, (rows,)."""
    order = np.argsort(strata, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
