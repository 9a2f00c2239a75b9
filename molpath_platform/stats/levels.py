"""The order of a categorical variable's levels, and its default reference level."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from molpath_platform.stats.roc import BoolArray

_NEGATIVE_LEVEL_PATTERN = re.compile(
    r"0|no|false|neg|negative|absent|none|never|wt|wild[ _-]?type|low", re.IGNORECASE
)
_MIN_REFERENCE_EVENTS = 5
_MIN_REFERENCE_FRACTION = 0.05


def sort_levels(levels: Iterable[str]) -> list[str]:
    """Sort the distinct `levels` alphabetically, ignoring case and comparing digits as numbers."""

    def get_sort_key(level: str) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]+)", level.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], level

    return sorted(set(levels), key=get_sort_key)


def rank_reference_levels(levels: Iterable[str]) -> list[str]:
    """Sort `levels`, with those first that name an absence, such as `no`, `low` or `wild_type`."""
    return sorted(
        sort_levels(levels), key=lambda level: not _NEGATIVE_LEVEL_PATTERN.fullmatch(level)
    )


def select_cox_reference(values: np.ndarray, event: BoolArray) -> str:
    """Select the first level by `rank_reference_levels` that has enough patients and events.

    A small reference level would widen the interval of every other level. Of only two levels, one
    event is enough, since the choice merely inverts the hazard ratio.

    Args:
        values: (patients,) the levels.
        event: (patients,) true for an event, false for censoring.

    Returns:
        The level. If none is large enough, the one with the most events.
    """
    patient_counts = Counter(values)
    event_counts = Counter(values[event])
    levels = rank_reference_levels(patient_counts)
    if len(levels) == 2 and event_counts[levels[0]]:
        return levels[0]
    for level in levels:
        is_common = patient_counts[level] >= _MIN_REFERENCE_FRACTION * len(values)
        if is_common and event_counts[level] >= _MIN_REFERENCE_EVENTS:
            return level
    return max(levels, key=event_counts.__getitem__)
