"""Draw the cross-validation folds of a study's patients, or read them from a column."""

from collections.abc import Sequence

import numpy as np

from molpath_platform.cohorts.values import normalize_key
from molpath_platform.errors import StudyError, format_list
from molpath_platform.methods.base import Target
from molpath_platform.stats.folds import find_connected_groups
from molpath_platform.stats.stable_folds import (
    assign_patient_folds,
    assign_site_folds,
    find_quartile_levels,
)
from molpath_platform.studies.examples import Example

_MAX_PREDEFINED_FOLDS = 100


def draw_folds(
    examples: Sequence[Example], target: Target, fold_count: int, by_site: bool, seed: int
) -> np.ndarray:
    """Draw folds stratified by outcome, and by cohort unless `by_site`.

    Args:
        examples: The patients. Those who share a slide get the same fold.
        target: Their outcomes.
        fold_count: The number of folds.
        by_site: Whether the patients of a site get the same fold.
        seed: The random seed.
    """
    patient_keys = [normalize_key(example.patient.id) for example in examples]
    if target.kind == "classes":
        levels = target.values
    elif target.kind == "number":
        levels = find_quartile_levels(patient_keys, target.values, seed)
    else:
        levels = target.events.astype(np.intp)
    if by_site:
        site_keys = [normalize_key(example.site or "") for example in examples]
        return assign_site_folds(find_group_keys(examples, site_keys), levels, fold_count, seed)
    cohorts = np.unique([example.cohort for example in examples], return_inverse=True)[1]
    group_keys = find_group_keys(examples, patient_keys)
    return assign_patient_folds(group_keys, levels, cohorts, fold_count, seed)


def find_group_keys(examples: Sequence[Example], keys: list[str]) -> list[str]:
    """Return the lowest of `keys` among the examples linked to each by a key or an identity."""
    links = [[*example.identities, (key,)] for example, key in zip(examples, keys, strict=True)]
    groups = find_connected_groups(links).tolist()
    key_by_group: dict[int, str] = {}
    for group, key in zip(groups, keys, strict=True):
        key_by_group[group] = min(key, key_by_group.get(group, key))
    return [key_by_group[group] for group in groups]


def read_predefined_folds(examples: Sequence[Example], column: str) -> list[str]:
    """Return the folds in `column`: unchanged if all are integers, else numbered in sort order."""
    if missing_ids := [example.patient.id for example in examples if example.given_fold is None]:
        raise StudyError(
            f"`folds: {column}`: {format_list(missing_ids, 3)} have a label but no fold."
        )
    values = [example.given_fold or "" for example in examples]
    names = sorted(set(values))
    if not 2 <= len(names) <= _MAX_PREDEFINED_FOLDS:
        raise StudyError(
            f"`folds: {column}` must hold 2 to {_MAX_PREDEFINED_FOLDS} values, and holds "
            f"{len(names)}."
        )
    if all(name.isdigit() and name == str(int(name)) for name in names):
        return values
    return [str(names.index(value)) for value in values]
