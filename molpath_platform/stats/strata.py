"""The folds, repeats and sites within which rows of predictions are compared."""

from dataclasses import dataclass

import numpy as np

from molpath_platform.stats.roc import FloatArray, IndexArray

UNKNOWN_SITE = -1
WITHIN_SITE_SUFFIX = "_within_site"


@dataclass(frozen=True)
class RowGroups:
    """The non-negative group indices of each row, as arrays (rows,). None means one group."""

    folds: IndexArray | None = None
    """The model that scored the row. The scores of a single model are independent."""
    repeats: IndexArray | None = None
    sites: IndexArray | None = None
    """May hold `UNKNOWN_SITE`."""

    @property
    def is_out_of_fold(self) -> bool:
        """Whether several fold models scored the rows."""
        return self.folds is not None and bool(self.folds.min() < self.folds.max())

    @property
    def has_several_sites(self) -> bool:
        """Whether at least two sites are known."""
        return self.sites is not None and len(np.setdiff1d(self.sites, UNKNOWN_SITE)) > 1

    def list_scopes(self, metric: str) -> list[tuple[str, bool]]:
        """Return (name, by_site) for `metric`, and for its within-site form if sites differ."""
        if not self.has_several_sites:
            return [(metric, False)]
        return [(metric, False), (metric + WITHIN_SITE_SUFFIX, True)]

    def build_strata(self, row_count: int, *, by_fold: bool, by_site: bool) -> IndexArray:
        """Return a stratum index for each row. Rows of different repeats never share one.

        Args:
            row_count: The number of rows.
            by_fold: Whether rows of different folds are in different strata.
            by_site: Whether rows of different sites are. A row of unknown site is then alone.
        """
        keys = [self.repeats, self.folds if by_fold else None]
        if by_site and self.sites is not None:
            unique_indices = self.sites.max() + 1 + np.arange(row_count)
            keys.append(np.where(self.sites == UNKNOWN_SITE, unique_indices, self.sites))
        strata = np.zeros(row_count, np.intp)
        for key in keys:
            if key is not None:
                strata = strata * (key.max() + 1) + key
        # Predefined folds can have any numbers, so sparse indices are renumbered.
        return np.unique(strata, return_inverse=True)[1] if strata.max() > row_count else strata


NO_GROUPS = RowGroups()


def sum_by_patient(patient_indices: IndexArray, values: np.ndarray) -> FloatArray:
    """Sum `values`, (rows, columns), over the rows of each of `patient_indices`, (rows,)."""
    return np.column_stack([np.bincount(patient_indices, column) for column in values.T])
