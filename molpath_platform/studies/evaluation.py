"""Compute the rows of the `metrics`, `confusion` and `decision_curves` tables from predictions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from molpath_platform.cohorts.values import normalize_key
from molpath_platform.stats import metrics
from molpath_platform.stats.association import adjust_p_values
from molpath_platform.stats.bootstrap import Estimate, MetricKey
from molpath_platform.stats.decision_metrics import DECISION_THRESHOLDS, compute_decision_curve
from molpath_platform.stats.folds import factorize_values
from molpath_platform.stats.roc import IndexArray
from molpath_platform.stats.roc_inference import compute_delong_interval
from molpath_platform.stats.strata import UNKNOWN_SITE, RowGroups
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.warehouse.schema import Row

BOOTSTRAP_RESAMPLES = 1000
_FAMILY_COLUMNS = ("cohort", "split", "level", "metric", "baseline")


def iter_evaluation_sets(
    predictions: pl.DataFrame, training_cohorts: tuple[str, ...]
) -> Iterator[tuple[Row, pl.DataFrame]]:
    """Yield the `cohort` and `split` of each evaluation set, with its predictions.

    Several training cohorts also form a pooled set, with a null `cohort`. In it, a patient who is
    in more than one cohort counts only in the first.

    Args:
        predictions: Predictions with the columns `cohort`, `split` and `patient_id`.
        training_cohorts: The names of the study's training cohorts.
    """
    for (cohort, split), rows in predictions.group_by("cohort", "split", maintain_order=True):
        yield {"cohort": cohort, "split": split}, rows
    is_training_cohort = pl.col("cohort").is_in(training_cohorts)
    pooled = predictions.filter(is_training_cohort, pl.col("split") != "applied")
    if pooled["cohort"].n_unique() > 1:
        first_cohort = pl.col("cohort").first().over(pl.col("patient_id").str.to_lowercase())
        unique_rows = pooled.filter(pl.col("cohort") == first_cohort)
        yield {"cohort": None, "split": pooled["split"][0]}, unique_rows


def filter_labelled(predictions: pl.DataFrame, target: TargetModel) -> pl.DataFrame:
    """Keep the predictions that have a true outcome to evaluate against.

    Args:
        predictions: Predictions with the columns `label` and `time`.
        target: The model. A label outside its classes counts as missing.
    """
    if target.kind == "classes":
        return predictions.filter(pl.col("label").is_in(target.classes))
    return predictions.drop_nulls("time" if target.kind == "survival" else "label")


def select_first_repeat(predictions: pl.DataFrame) -> pl.DataFrame:
    """Keep the rows of `predictions` that are in repeat 0, or all if there is no such column."""
    return predictions.filter(repeat=0) if "repeat" in predictions.columns else predictions


def compute_metric_rows(
    predictions: pl.DataFrame, target: TargetModel, level: str, seed: int
) -> Iterator[Row]:
    """Yield the metrics of all folds and repeats together, then those of each fold of repeat 0.

    Args:
        predictions: The labelled predictions of one evaluation set. With the column `repeat`, it
            has each patient once a repeat. With `site`, within-site metrics are added.
        target: The model that made them.
        level: "patient", "slide" or "tile". Tile metrics have no intervals.
        seed: The random seed of the bootstrap.
    """
    resamples = 0 if level == "tile" else BOOTSTRAP_RESAMPLES
    yield from _evaluate_predictions(predictions, target, level, resamples, seed)
    fold_rows = select_first_repeat(predictions).drop("site", strict=False).drop_nulls("fold")
    for (fold_index,), rows in fold_rows.sort("fold").group_by("fold", maintain_order=True):
        for row in _evaluate_predictions(rows, target, level, 0, seed):
            yield row | {"fold": fold_index, "p": None}


def add_q_values(rows: Sequence[Row]) -> None:
    """Set `q` in those of a study's metric `rows` that have a `p`.

    A family is one metric of one evaluation set, across the study's targets. The rows of single
    classes form families of their own, and so do those of further variants.
    """
    families = defaultdict(list)
    for row in rows:
        if row.get("p") is not None:
            key = (*map(row.get, _FAMILY_COLUMNS), row["class"] is None, row["variant"] is None)
            families[key].append(row)
    for family in families.values():
        for row, q in zip(family, adjust_p_values([row["p"] for row in family]), strict=True):
            row["q"] = q


def compute_confusion_rows(predictions: pl.DataFrame, target: TargetModel) -> Iterator[Row]:
    """Yield every cell of the confusion matrix of repeat 0, including the zeros.

    Args:
        predictions: Predictions with the columns `label` and `predicted`.
        target: The model, whose classes set the order.
    """
    cells = select_first_repeat(predictions).group_by("label", "predicted").len().iter_rows()
    counts = {(label, predicted): count for label, predicted, count in cells}
    for label in target.classes:
        for predicted in target.classes:
            yield {"label": label, "predicted": predicted, "n": counts.get((label, predicted), 0)}


def compute_decision_curve_rows(predictions: pl.DataFrame, target: TargetModel) -> Iterator[Row]:
    """Yield the decision curve of each class that has patients both in it and outside it.

    Args:
        predictions: The labelled patient predictions of one evaluation set, in all repeats.
        target: The model. Only one with classes that is not a part of an ensemble has curves.
    """
    if target.kind != "classes" or target.variant.is_part:
        return
    labels = encode_classes(predictions["label"], target)
    scores = stack_list_column(predictions["scores"], len(target.classes))
    patient_count = len(select_first_repeat(predictions))
    for index in np.unique(labels).tolist() if np.ptp(labels) else ():
        curve = compute_decision_curve(labels == index, scores[:, index], patient_count)
        columns = {"class": target.classes[index], "n": patient_count}
        for values in np.column_stack([DECISION_THRESHOLDS, *curve]).tolist():
            yield columns | dict(zip(("threshold", *curve._fields), values, strict=True))


def stack_list_column(column: pl.Series, width: int) -> np.ndarray:
    """Convert a column of lists to a float64 matrix (rows, width).

    Args:
        column: Lists of numbers.
        width: The length of every list.
    """
    return column.list.to_array(width).to_numpy().astype(np.float64)


def read_row_groups(predictions: pl.DataFrame) -> RowGroups:
    """Read the groups of `predictions` from its column `fold`, and any `repeat` and `site`."""
    # The final model, whose rows have no fold, counts as one more fold.
    folds = encode_values(predictions["fold"].fill_null(-1))
    repeats = sites = None
    if "repeat" in predictions.columns:
        repeats = encode_values(predictions["repeat"])
    if "site" in predictions.columns:
        keys = [site and normalize_key(site) for site in predictions["site"]]
        sites = np.where([key is None for key in keys], UNKNOWN_SITE, factorize_values(keys))
    return RowGroups(folds, repeats, sites)


def encode_values(column: pl.Series) -> IndexArray:
    """Number the values of `column`, which has no nulls, from 0 in sort order."""
    return column.rank("dense").to_numpy().astype(np.intp) - 1


def encode_classes(column: pl.Series, target: TargetModel) -> IndexArray:
    """Return the index in `target.classes` of each class name in `column`."""
    return column.cast(pl.Enum(target.classes)).to_physical().to_numpy().astype(np.intp)


def _evaluate_predictions(
    predictions: pl.DataFrame, target: TargetModel, level: str, resamples: int, seed: int
) -> Iterator[Row]:
    groups = read_row_groups(predictions)
    estimates = _estimate_metrics(predictions, target, level, groups, resamples, seed)
    delong_intervals = {}
    if target.kind == "classes" and level == "patient":
        delong_intervals = _compute_delong_intervals(predictions, target, groups, estimates)
    row_count = len(select_first_repeat(predictions))
    for (metric, class_index), estimate in estimates.items():
        row = {
            "level": level,
            "metric": metric,
            "class": None if class_index is None else target.classes[class_index],
            "n": row_count,
            "value": estimate.value,
        }
        if level != "tile":
            row |= {"ci_low": estimate.low, "ci_high": estimate.high, "p": estimate.p}
        if metric == "auc" and class_index in delong_intervals:
            row["delong_low"], row["delong_high"] = delong_intervals[class_index]
        yield row


def _estimate_metrics(
    predictions: pl.DataFrame,
    target: TargetModel,
    level: str,
    groups: RowGroups,
    resamples: int,
    seed: int,
) -> dict[MetricKey, Estimate]:
    patient_indices = encode_values(predictions["patient_id"])
    if target.kind == "survival":
        time, event, risk = (predictions[name].to_numpy() for name in ("time", "event", "risk"))
        return metrics.compute_survival_metrics(time, event, risk, patient_indices, groups=groups)
    if target.kind == "number":
        return metrics.compute_regression_metrics(
            predictions["label"].cast(pl.Float64).to_numpy(),
            predictions["value"].to_numpy(),
            patient_indices,
            resamples=resamples,
            groups=groups,
            seed=seed,
        )
    class_count = len(target.classes)
    thresholds = is_in_set = None
    if "thresholds" in predictions.columns and not target.variant.is_part:
        thresholds = stack_list_column(predictions["thresholds"], class_count)
    # A method that returns no held-out outputs has neither thresholds nor prediction sets.
    if class_count > 2 and thresholds is not None and np.isnan(thresholds).all():
        thresholds = None
    if "prediction_set" in predictions.columns and predictions["prediction_set"].count():
        class_sets = predictions["prediction_set"].list
        is_in_set = np.column_stack([class_sets.contains(name) for name in target.classes])
    return metrics.compute_classification_metrics(
        encode_classes(predictions["label"], target),
        encode_classes(predictions["predicted"], target),
        stack_list_column(predictions["scores"], class_count),
        patient_indices,
        resamples=resamples,
        thresholds=thresholds,
        is_in_set=is_in_set,
        groups=groups,
        seed=seed,
        includes_decision_metrics=level == "patient" and resamples > 0,
    )


def _compute_delong_intervals(
    predictions: pl.DataFrame,
    target: TargetModel,
    groups: RowGroups,
    estimates: dict[MetricKey, Estimate],
) -> dict[int | None, tuple[float | None, float | None]]:
    """Return the AUC's interval by class index. A binary target also has the overall key None.

    DeLong's interval needs independent scores, and has no width for a perfect score. The main
    interval replaces it in those cases.
    """
    labels = encode_classes(predictions["label"], target)
    scores = stack_list_column(predictions["scores"], len(target.classes))
    is_independent = not groups.is_out_of_fold and predictions["patient_id"].is_unique().all()
    intervals: dict[int | None, tuple[float | None, float | None]] = {}
    for class_index in range(len(target.classes)):
        estimate = estimates.get(("auc", class_index))
        if estimate is None:
            continue
        intervals[class_index] = (estimate.low, estimate.high)
        is_case = labels == class_index
        if is_independent and 1 < is_case.sum() < len(labels) - 1:
            low, high = compute_delong_interval(is_case, scores[:, class_index])
            if low < high:
                intervals[class_index] = (low, high)
    if len(target.classes) == len(intervals) == 2:
        intervals[None] = intervals[1]
    return intervals
