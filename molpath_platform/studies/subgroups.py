"""Compute the rows of `subgroup_metrics` from the predictions of one evaluation set."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from molpath_platform.cohorts.study_columns import MISSING_LEVEL
from molpath_platform.reports.evaluation_set import list_plotted_classes
from molpath_platform.stats import heterogeneity
from molpath_platform.stats.association import adjust_p_values
from molpath_platform.stats.bootstrap import Estimate, bootstrap_statistics
from molpath_platform.stats.correlation import estimate_correlation
from molpath_platform.stats.proportions import estimate_proportion
from molpath_platform.stats.roc import FloatArray
from molpath_platform.studies.evaluation import (
    BOOTSTRAP_RESAMPLES,
    encode_values,
    read_row_groups,
    select_first_repeat,
)
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.ranking import CONCORDANCE_METRICS, compute_target_concordance
from molpath_platform.warehouse.schema import Row

MIN_LEVEL_SIZE = 5
"""A level with fewer patients has no values. A test needs as many events, or of each class."""
MIN_MACRO_CLASS_SIZE = 2
"""With more than two classes, a test needs this many of each, since their AUCs are averaged."""
_MIN_CORRELATION_TEST_SIZE = 15
_MAX_CORRELATION = 1 - 1e-12


@dataclass(frozen=True)
class _LevelResult:
    """One metric in one level."""

    estimate: Estimate | None = None
    test_input: Any = None
    """The level's element of the argument of `_Metric.run_test`."""
    reason: str | None = None
    """Why the level has no estimate, or is not tested."""


@dataclass(frozen=True)
class _Metric:
    """How one metric is estimated in a level, and compared between levels."""

    name: str
    evaluate_level: Callable[[pl.DataFrame], _LevelResult]
    run_test: Callable[[Sequence[Any]], float]
    class_name: str | None = None


def compute_subgroup_rows(
    predictions: pl.DataFrame, target: TargetModel, seed: int, positive_class: str | None = None
) -> Iterator[Row]:
    """Yield a row for each metric and level of one subgroup, or none if all levels are missing.

    Args:
        predictions: The labelled patient predictions of one evaluation set, of every repeat, with
            the columns `level` and `level_index`.
        target: The model that made them.
        seed: The random seed.
        positive_class: Of two classes, that of the sensitivity. By default, the one that the
            report plots.
    """
    if (predictions["level"] == MISSING_LEVEL).all():
        return
    predictions = predictions.drop("site", strict=False).sort("level_index", maintain_order=True)
    levels = [
        (
            {"level": rows["level"][0], "level_index": rows["level_index"][0]}
            | {"n": len(select_first_repeat(rows))},
            rows,
        )
        for rows in predictions.partition_by("level_index")
    ]
    for metric in _list_metrics(predictions, target, seed, positive_class):
        metric_rows = []
        test_inputs = []
        for level_columns, rows in levels:
            result = _LevelResult(reason=f"The level has fewer than {MIN_LEVEL_SIZE} patients.")
            if level_columns["n"] >= MIN_LEVEL_SIZE:
                result = metric.evaluate_level(rows)
            reason = result.reason
            if reason is None and level_columns["level"] == MISSING_LEVEL:
                reason = "Patients without a value are not tested."
            if reason is None:
                test_inputs.append(result.test_input)
            row = level_columns | {"metric": metric.name, "class": metric.class_name}
            if estimate := result.estimate:
                row |= {"value": estimate.value, "ci_low": estimate.low, "ci_high": estimate.high}
            metric_rows.append(row | {"reason": reason})
        p = metric.run_test(test_inputs) if len(test_inputs) > 1 else None
        for row in metric_rows:
            if p is None and row["reason"] is None:
                row["reason"] = "No other level can be tested."
            yield row | {"p_heterogeneity": p, "is_tested": row["reason"] is None}


def add_heterogeneity_q_values(rows: Sequence[Row]) -> None:
    """Set `q_heterogeneity` in a study's `rows`. A family is one metric of one evaluation set."""
    families: dict[tuple[object, ...], dict[tuple[str, str], list[Row]]] = {}
    for row in rows:
        if row["p_heterogeneity"] is not None:
            family = families.setdefault(
                (row["cohort"], row["split"], row["metric"]), defaultdict(list)
            )
            family[row["target"], row["subgroup"]].append(row)
    for family in families.values():
        q_values = adjust_p_values([tests[0]["p_heterogeneity"] for tests in family.values()])
        for test_rows, q in zip(family.values(), q_values, strict=True):
            for row in test_rows:
                row["q_heterogeneity"] = q


def _list_metrics(
    predictions: pl.DataFrame, target: TargetModel, seed: int, positive_class: str | None
) -> list[_Metric]:
    """Return the metrics of `target`, with its main one first."""
    compare_means = partial(_compare_means, seed)
    if target.kind == "number":
        return [
            _Metric("pearson_r", _evaluate_correlation, _compare_correlations),
            _Metric("mae", partial(_evaluate_absolute_error, seed), compare_means),
        ]
    class_names = [name for name in target.classes if (predictions["label"] == name).any()]
    evaluate_concordance = partial(_evaluate_concordance, target, class_names)
    name = CONCORDANCE_METRICS[target.kind]
    metrics = [_Metric(name, evaluate_concordance, heterogeneity.compare_concordances)]
    if target.kind == "classes":
        metrics.append(_Metric("accuracy", partial(_evaluate_calls, None), compare_means))
    if len(target.classes) == 2:
        (index,) = list_plotted_classes(target.classes, positive_class)
        positive = target.classes[index]
        negative = target.classes[1 - index]
        metrics += [
            _Metric("sensitivity", partial(_evaluate_calls, positive), compare_means, positive),
            _Metric("specificity", partial(_evaluate_calls, negative), compare_means, positive),
        ]
    return metrics


def _evaluate_concordance(
    target: TargetModel, class_names: Sequence[str], rows: pl.DataFrame
) -> _LevelResult:
    """Evaluate the `rows` of one level. `class_names` are those in the whole evaluation set."""
    patients = select_first_repeat(rows)
    concordance = compute_target_concordance(rows, target)
    test_input = concordance
    reason = None
    if target.kind == "survival":
        if concordance is None:
            return _LevelResult(reason="No event precedes another patient's last follow-up.")
        test_input = compute_target_concordance(rows, target, heterogeneity.count_pairs_for_test)
        if patients["event"].sum() < MIN_LEVEL_SIZE:
            reason = f"The level has fewer than {MIN_LEVEL_SIZE} events."
    else:
        if concordance is None:
            return _LevelResult(reason=f"Every patient is {patients['label'][0]}.")
        count, name = min(((patients["label"] == name).sum(), name) for name in class_names)
        min_class_size = MIN_LEVEL_SIZE if len(class_names) == 2 else MIN_MACRO_CLASS_SIZE
        if not count:
            reason = f"No patient is {name}, so the mean is over the other classes."
        elif count < min_class_size:
            reason = f"Fewer than {min_class_size} patients are {name}."
    estimate = concordance.estimate(read_row_groups(rows).is_out_of_fold)
    return _LevelResult(estimate, test_input, reason)


def _evaluate_calls(label: str | None, rows: pl.DataFrame) -> _LevelResult:
    """Estimate the fraction of right calls among the `rows` with `label`, or among all."""
    if label is not None:
        rows = rows.filter(label=label)
        if rows.is_empty():
            return _LevelResult(reason=f"No patient is {label}.")
    fractions = _average_by_patient(rows, pl.col("predicted") == pl.col("label"))
    return _LevelResult(estimate_proportion(fractions, np.ones(len(fractions))), fractions)


def _evaluate_absolute_error(seed: int, rows: pl.DataFrame) -> _LevelResult:
    errors = _average_by_patient(rows, (pl.col("value") - pl.col("label").cast(pl.Float64)).abs())
    estimates = bootstrap_statistics(
        lambda weights: {"mae": weights @ errors / len(errors)},
        len(errors),
        resamples=BOOTSTRAP_RESAMPLES,
        seed=seed,
    )
    return _LevelResult(estimates["mae"], errors)


def _evaluate_correlation(rows: pl.DataFrame) -> _LevelResult:
    groups = read_row_groups(rows)
    values = rows["label"].cast(pl.Float64).to_numpy()
    patient_indices = encode_values(rows["patient_id"])
    estimate = estimate_correlation(
        values, rows["value"].to_numpy(), patient_indices, groups, False
    )
    if estimate is None:
        return _LevelResult(reason="The values or the predictions do not vary.")
    patients = select_first_repeat(rows)
    if len(patients) < _MIN_CORRELATION_TEST_SIZE:
        reason = f"The level has fewer than {_MIN_CORRELATION_TEST_SIZE} patients."
        return _LevelResult(estimate, reason=reason)
    # Each fold's mean costs a degree of freedom, unless the folds are too small to be used.
    fold_count = min(patients["fold"].n_unique(), len(patients) // 2)
    fisher_z = math.atanh(np.clip(estimate.value, -_MAX_CORRELATION, _MAX_CORRELATION))
    return _LevelResult(estimate, (fisher_z, 1 / (len(patients) - fold_count - 2)))


def _compare_correlations(estimates: Sequence[tuple[float, float]]) -> float:
    fisher_z, variances = np.transpose(estimates)
    return heterogeneity.compare_estimates(fisher_z, variances)


def _compare_means(seed: int, level_values: Sequence[FloatArray]) -> float:
    level_indices = np.repeat(np.arange(len(level_values)), list(map(len, level_values)))
    return heterogeneity.compare_means(np.concatenate(level_values), level_indices, seed)


def _average_by_patient(rows: pl.DataFrame, expression: pl.Expr) -> FloatArray:
    """Return the mean of `expression` over each patient's repeats."""
    means = rows.group_by("patient_id", maintain_order=True).agg(mean=expression.mean())
    return means["mean"].to_numpy()
