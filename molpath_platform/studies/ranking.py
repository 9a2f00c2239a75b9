"""Compute the concordance, as `metrics` defines it, of a frame of patient predictions."""

from collections.abc import Callable
from functools import partial

import polars as pl

from molpath_platform.stats.concordance import (
    Concordance,
    average_concordances,
    compute_concordance,
)
from molpath_platform.stats.pairs import PairCounts, count_roc_pairs, count_survival_pairs
from molpath_platform.studies.evaluation import encode_values, read_row_groups, stack_list_column
from molpath_platform.studies.model_store import TargetModel

CONCORDANCE_METRICS = {"classes": "auc", "survival": "c_index"}
"""The name of the metric that `compute_target_concordance` returns, by the kind of target."""


def compute_target_concordance(
    predictions: pl.DataFrame,
    target: TargetModel,
    count_time_pairs: Callable[..., PairCounts] = count_survival_pairs,
) -> Concordance | None:
    """Return the macro AUC or the C-index within folds, or None if no patients form a pair.

    Args:
        predictions: The labelled predictions of one evaluation set, with each patient once a
            repeat. The influences of the result are in the order of `patient_id`.
        target: A model of classes or of a time to an event.
        count_time_pairs: For a time to an event, a function like `count_survival_pairs`.
    """
    patient_indices = encode_values(predictions["patient_id"])
    groups = read_row_groups(predictions.drop("site", strict=False))
    if target.kind == "survival":
        time, event, risk = (predictions[name].to_numpy() for name in ("time", "event", "risk"))
        count_pairs = partial(count_time_pairs, time, event)
        return compute_concordance(count_pairs, risk, patient_indices, groups)
    class_count = len(target.classes)
    scores = stack_list_column(predictions["scores"], class_count)
    thresholds = stack_list_column(predictions["thresholds"], class_count)
    aucs = [
        compute_concordance(
            partial(count_roc_pairs, (predictions["label"] == target.classes[index]).to_numpy()),
            scores[:, index],
            patient_indices,
            groups,
            thresholds=thresholds[:, index],
        )
        for index in ([1] if class_count == 2 else range(class_count))
    ]
    defined_aucs = [auc for auc in aucs if auc is not None]
    return average_concordances(defined_aucs) if defined_aucs else None
