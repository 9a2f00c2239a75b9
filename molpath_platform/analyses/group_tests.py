"""Tests between groups of patients, and biomarkers as predictors of a binary outcome."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from molpath_platform.analyses.out_of_fold import TrainingLabels, compute_overlap, correct_test_row
from molpath_platform.cohorts.patients import convert_to_text
from molpath_platform.cohorts.values import get_class_key
from molpath_platform.config.analyses import Association
from molpath_platform.errors import ConfigError, format_list, format_suggestion
from molpath_platform.stats import screens
from molpath_platform.stats.association import MIN_GROUP_SIZE, compare_samples, run_chi_square_test
from molpath_platform.stats.levels import rank_reference_levels, sort_levels
from molpath_platform.warehouse.schema import Row

_MAX_NUMERIC_GROUPS = 5
_MAX_GROUPS = 12
_MIN_PATIENTS_PER_OUTCOME = 5


@dataclass(frozen=True)
class Contrast:
    """One group of patients against a reference group, as two masks (patients,)."""

    group_name: str
    reference_name: str
    is_case: np.ndarray
    is_control: np.ndarray

    @property
    def columns(self) -> Row:
        """Return the table columns that identify the contrast."""
        return {"group_name": self.group_name, "against": self.reference_name}


class Measure(NamedTuple):
    """One value for each patient, to compare between groups."""

    values: pl.Series
    training_labels: TrainingLabels | None = None
    """Set if the values are out-of-fold predictions."""


def assign_groups(values: pl.Series, analysis: Association) -> np.ndarray:
    """Return each patient's group name, or None if their value is missing.

    Args:
        values: The `by` column. Numbers with over five distinct values are split at the median.
        analysis: The analysis's config, for `by` and `reference`.

    Raises:
        ConfigError: There are too many groups, or the configured reference is not among them.
    """
    if values.dtype.is_numeric() and values.drop_nulls().n_unique() > _MAX_NUMERIC_GROUPS:
        values = (values > values.median()).replace_strict({True: "high", False: "low"})
    group_count = values.drop_nulls().n_unique()
    if group_count > _MAX_GROUPS:
        raise ConfigError(f"`by: {analysis.by}` has {group_count} values. `recode` them.")
    groups = np.array(convert_to_text(values), object)
    _resolve_reference(analysis, analysis.by, sorted(set(groups) - {None}), must_exist=True)
    return groups


def build_contrasts(groups: np.ndarray, analysis: Association) -> list[Contrast]:
    """Contrast each group with the reference, or with all other patients if there is none.

    Args:
        groups: (patients,) group names or None. A group under `MIN_GROUP_SIZE` gets no contrast.
        analysis: The analysis's config. Two groups have a reference even if it names none.
    """
    sizes = Counter(groups)
    names = sort_levels(name for name, size in sizes.items() if name and size >= MIN_GROUP_SIZE)
    if len(names) < 2:
        return []
    reference = _resolve_reference(analysis, analysis.by, names)
    if reference:
        return [
            Contrast(name, reference, groups == name, groups == reference)
            for name in names
            if name != reference
        ]
    has_group = np.array([group is not None for group in groups])
    return [
        Contrast(name, "the rest", groups == name, has_group & (groups != name)) for name in names
    ]


def run_group_tests(
    groups: np.ndarray,
    group_contrasts: list[Contrast],
    measures: Mapping[tuple[str, str], Measure],
    group_labels: TrainingLabels | None = None,
) -> list[Row]:
    """Test each measure between groups, and return the rows of `group_tests` without `q`.

    A numeric measure gets a Mann-Whitney test per contrast, and a categorical or binary measure
    one chi-square test over all groups.

    Args:
        groups: (patients,) group names or None.
        group_contrasts: The pairs of groups to compare. If it is empty, so is the result.
        measures: The measures by source and name.
        group_labels: Set if the groups come from out-of-fold predictions.
    """
    if not group_contrasts:
        return []
    return [
        {"source": source, "measure": name} | row
        for (source, name), measure in measures.items()
        for row in _compare_measure(measure, groups, group_contrasts, group_labels)
    ]


def summarize_groups(
    groups: np.ndarray, measures: Mapping[tuple[str, str], Measure]
) -> Iterator[Row]:
    """Yield the rows of `group_summaries`. The arguments are those of `run_group_tests`."""
    masks = {name: groups == name for name in sort_levels(set(groups) - {None})}
    for (source, name), measure in measures.items():
        has_value = measure.values.is_not_null().to_numpy()
        is_numeric = _is_numeric(measure.values)
        values = (
            measure.values.to_numpy()
            if is_numeric
            else np.array(convert_to_text(measure.values), object)
        )
        for group_name, is_in_group in masks.items():
            row = {"source": source, "measure": name, "group_name": group_name}
            sample = values[is_in_group & has_value]
            if is_numeric:
                yield row | {"n": len(sample), "percentiles": compute_box_percentiles(sample)}
            else:
                counts = Counter(sample)
                yield from (
                    row | {"level": level, "n": counts[level]} for level in sort_levels(counts)
                )


def compute_box_percentiles(sample: np.ndarray) -> list[float] | None:
    """Return the percentiles that a box plot shows, or None if `sample` is too small to test."""
    if len(sample) < MIN_GROUP_SIZE:
        return None
    return np.percentile(sample, (5, 25, 50, 75, 95)).tolist()


def select_case_value(name: str, column: pl.Series, analysis: Association) -> str:
    """Return the level of the outcome `column` that is not its reference in `analysis`.

    Raises:
        ConfigError: The outcome `name` is not binary, or lacks its configured reference level.
    """
    levels = sorted({level for level in convert_to_text(column) if level is not None})
    if len(levels) != 2:
        raise ConfigError(f"`outcomes`: {name} must have two values, not {format_list(levels)}.")
    (case_value,) = set(levels) - {_resolve_reference(analysis, name, levels, must_exist=True)}
    return case_value


def predict_outcomes(
    outcomes: Mapping[str, pl.Series],
    biomarkers: np.ndarray,
    is_in_subgroup: np.ndarray,
    analysis: Association,
    seed: int,
) -> dict[str, list[Row]]:
    """Screen the biomarkers against each binary outcome, and cross-validate a model of them.

    Args:
        outcomes: (patients,) columns by name.
        biomarkers: (patients, biomarkers), NaN for a patient without a profile.
        is_in_subgroup: (patients,) true for those to analyse.
        analysis: The analysis's config, for `reference`.
        seed: The random seed of the splits.

    Returns:
        The rows of `biomarker_odds` and `outcome_prediction`, by table name.
    """
    odds_rows: list[Row] = []
    prediction_rows: list[Row] = []
    for name, column in outcomes.items():
        values = np.array(convert_to_text(column), object)
        case_value = select_case_value(name, column, analysis)
        is_used = is_in_subgroup & column.is_not_null().to_numpy() & np.isfinite(biomarkers[:, 0])
        is_case = values[is_used] == case_value
        key_columns = {"outcome": name, "case_value": case_value}
        summary = key_columns | {"n": len(is_case), "cases": int(is_case.sum())}
        if min(is_case.sum(), (~is_case).sum()) < _MIN_PATIENTS_PER_OUTCOME:
            reason = f"Each value needs {_MIN_PATIENTS_PER_OUTCOME} patients."
            prediction_rows.append(summary | {"reason": reason})
            continue
        split_metrics, selection_rates = screens.evaluate_repeated_splits(
            is_case, biomarkers[is_used], seed=seed
        )
        for metric, replicates in split_metrics.items():
            ci_low, ci_high = np.quantile(replicates, [0.025, 0.975])
            estimate = {"value": replicates.mean(), "ci_low": ci_low, "ci_high": ci_high}
            prediction_rows.append(summary | {"metric": metric} | estimate)
        screen = screens.run_logistic_screen(is_case, biomarkers[is_used])
        for row, rate in zip(screen.to_rows("odds_ratio"), selection_rates, strict=True):
            odds_rows.append(key_columns | row | {"selected": rate})
    return {"biomarker_odds": odds_rows, "outcome_prediction": prediction_rows}


def _is_numeric(column: pl.Series) -> bool:
    return column.dtype.is_numeric() and column.drop_nulls().n_unique() > 2


def _compare_measure(
    measure: Measure,
    groups: np.ndarray,
    group_contrasts: list[Contrast],
    group_labels: TrainingLabels | None,
) -> Iterator[Row]:
    column = measure.values
    has_value = column.is_not_null().to_numpy()

    def correct_row(row: Row, is_used: np.ndarray, values: np.ndarray, df: int = 1) -> Row:
        """Correct the p-values for whichever of the two variables is an out-of-fold prediction."""
        group_overlap = compute_overlap(group_labels, is_used, values)
        measure_overlap = compute_overlap(measure.training_labels, is_used, groups)
        return correct_test_row(row, max(group_overlap, measure_overlap), df)

    if _is_numeric(column):
        values = column.to_numpy()
        for contrast in group_contrasts:
            is_case = has_value & contrast.is_case
            is_control = has_value & contrast.is_control
            row = contrast.columns | compare_samples(values[is_case], values[is_control])
            yield correct_row(row, is_case | is_control, values)
        return
    is_used = has_value & np.array([group is not None for group in groups])
    levels = np.array(convert_to_text(column), object)
    row = {"test": "chi_square", "n_a": int(is_used.sum())}
    if min(len(set(groups[is_used])), len(set(levels[is_used]))) < 2:
        yield row | {"reason": "There is only one group, or one value."}
        return
    result = run_chi_square_test(groups[is_used].astype(str), levels[is_used].astype(str))
    test_columns: Row = vars(result.test) | {"fisher_p": result.fisher_p}
    yield correct_row(row | test_columns, is_used, levels, result.degrees_of_freedom)


def _resolve_reference(
    analysis: Association, column: str, levels: list[str], *, must_exist: bool = False
) -> str | None:
    """Return the configured reference level of `column`, in the spelling of `levels`.

    The default for two levels is the first by `rank_reference_levels`. For any other number of
    levels it is None.
    """
    references = {name.casefold(): level for name, level in analysis.reference.items()}
    requested = references.get(column.casefold())
    if requested is not None:
        levels_by_key = {get_class_key(level): level for level in levels}
        if get_class_key(requested) in levels_by_key:
            return levels_by_key[get_class_key(requested)]
        if must_exist and levels:
            raise ConfigError(
                f"`reference`: {column} has no level {requested!r}. "
                f"{format_suggestion(requested, levels)}"
            )
    if len(levels) != 2:
        return None
    return rank_reference_levels(levels)[0]
