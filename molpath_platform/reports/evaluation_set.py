"""The labelled patients of one cohort and split, which one column of results describes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from molpath_platform.stats.levels import rank_reference_levels
from molpath_platform.stats.strata import RowGroups

_REMAINDER = re.compile(r"others?|rest|normal|benign|no[nt]?[ _-].+", re.IGNORECASE)


class EvaluationSet(NamedTuple):
    """The labelled predictions of one cohort and split."""

    cohort: str | None
    """None for the pooled training cohorts."""
    split: str
    title: str
    """Such as "tcga, cross-validated (n = 855)"."""
    patients: pl.DataFrame
    """One row per patient and repeat, with `label`, `predicted`, `scores` and `thresholds`."""
    groups: RowGroups

    @property
    def row_filter(self) -> pl.Expr:
        """The filter that selects this set's rows of `metrics` and of similar tables."""
        return pl.col("cohort").eq_missing(self.cohort) & (pl.col("split") == self.split)

    @property
    def first_repeat(self) -> pl.DataFrame:
        """The rows of repeat 0, which has each patient once."""
        return self.patients.filter(repeat=0)

    def get_scores(self) -> np.ndarray:
        """Return the (rows, classes) probabilities of `patients`."""
        return self.patients["scores"].explode().to_numpy().reshape(len(self.patients), -1)


def list_plotted_classes(classes: Sequence[str], positive_class: str | None = None) -> list[int]:
    """Return the indices of the `classes` to plot. Two are symmetric, so only the positive counts.

    Unless `positive_class` names it, that is the one whose name is no absence or remainder.
    """
    if len(classes) != 2:
        return list(range(len(classes)))
    if positive_class is None:
        ranked = sorted(
            rank_reference_levels(classes), key=lambda name: not _REMAINDER.fullmatch(name)
        )
        positive_class = ranked[1]
    return [classes.index(positive_class)]
