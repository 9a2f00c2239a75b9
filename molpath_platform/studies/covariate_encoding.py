"""Convert patients' covariates to a design matrix, with parameters from the training rows only.

A ridge model standardises each column in each inner fold. A column that is nearly constant there
would give extreme scores to the other rows, so no column is rare, heavy-tailed or mean-imputed.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from molpath_platform.cohorts.stages import group_stage
from molpath_platform.cohorts.study_columns import MAX_DISCRETE_VALUES, ColumnValue
from molpath_platform.stats.roc import FloatArray

_STAGE_RANKS = {"0": 0.0, "I": 1.0, "II": 2.0, "III": 3.0, "IV": 4.0}
_CLIP_QUANTILES = (0.01, 0.99)
_KNOT_QUANTILES = (0.1, 0.5, 0.9)
_MIN_PATIENTS_FOR_SPLINE = 50
_MIN_LEVEL_SIZE = 5


def encode_covariates(
    rows: Sequence[Sequence[ColumnValue]],
    training_count: int,
    min_level_size: int = _MIN_LEVEL_SIZE,
) -> FloatArray:
    """Return the design matrix, (rows, columns). It has no missing value.

    Args:
        rows: Each patient's value of each covariate, which has either numbers or levels.
        training_count: The number of training rows, which come first. Only they determine the
            levels, medians, limits and knots.
        min_level_size: A level, or missingness, with fewer training rows gets no indicator.
    """
    # The constant column keeps the matrix two-dimensional if no covariate has a value.
    columns = [np.zeros(len(rows))]
    for values in zip(*rows, strict=True):
        columns += _iter_columns(values, training_count, min_level_size)
    return np.column_stack(columns)


def _iter_columns(
    values: Sequence[ColumnValue], training_count: int, min_level_size: int
) -> Iterator[FloatArray]:
    training_values = set(values[:training_count]) - {None}
    if not training_values:
        return
    if all(isinstance(value, float) for value in training_values):
        yield from _iter_number_columns(values, training_count, min_level_size)
        return
    # Main stages are ordered, and are the same however a cohort spells their substages.
    ranks = {value: _STAGE_RANKS.get(group_stage(str(value))) for value in set(values)}
    training_ranks = [ranks[value] for value in training_values if ranks[value] is not None]
    if 2 * len(training_ranks) > len(training_values):
        stages = [ranks[value] for value in values]
        yield from _iter_number_columns(stages, training_count, min_level_size)
        if len(set(training_ranks)) == len(training_values):
            return
    yield from _iter_indicators(values, training_count, min_level_size)


def _iter_number_columns(
    values: Sequence[ColumnValue], training_count: int, min_level_size: int
) -> Iterator[FloatArray]:
    """Yield the numbers, their missingness, and columns for an effect that is not linear."""
    numbers = np.array(values, np.float64)
    is_missing = np.isnan(numbers)
    observed = numbers[:training_count][~is_missing[:training_count]]
    numbers[is_missing] = np.quantile(observed, 0.5, method="lower")
    value_count = len(np.unique(observed))
    has_spline = value_count > MAX_DISCRETE_VALUES and len(observed) >= _MIN_PATIENTS_FOR_SPLINE
    if has_spline:
        numbers = numbers.clip(*np.quantile(observed, _CLIP_QUANTILES, method="nearest"))
    yield numbers
    if training_count - len(observed) >= min_level_size:
        yield is_missing.astype(np.float64)
    if 2 < value_count <= MAX_DISCRETE_VALUES:
        yield from _iter_indicators(numbers.tolist(), training_count, min_level_size)
    low, middle, high = np.quantile(observed, _KNOT_QUANTILES)
    if has_spline and low < middle < high:
        # The non-linear term of a natural cubic spline, which is linear beyond its knots.
        cubes = np.maximum(numbers - np.array([[low], [middle], [high]]), 0) ** 3
        terms = np.array([[high - middle], [low - high], [middle - low]]) * cubes
        yield terms.sum(axis=0) / (high - middle) / (high - low) ** 2


def _iter_indicators(
    levels: Sequence[Hashable], training_count: int, min_level_size: int
) -> Iterator[FloatArray]:
    """Yield an indicator of each level, including None. An unseen level gets the training mean."""
    counts = Counter(levels[:training_count])
    indices = {level: index for index, level in enumerate(sorted(counts, key=repr))}
    codes = np.array([indices.get(level, -1) for level in levels])
    for level, index in indices.items():
        if counts[level] >= min_level_size:
            yield np.where(codes < 0, counts[level] / training_count, codes == index)
