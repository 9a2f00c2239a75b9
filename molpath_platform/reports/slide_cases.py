"""Select the patients whose slides a report shows: right calls beside wrong ones."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import polars as pl

from molpath_platform.reports.content import Status

_MAX_CLASS_COUNT = 6


class CasePatient(NamedTuple):
    """A patient to show."""

    kind: str
    """Why the patient was selected, such as "False negative"."""
    status: Status
    row: dict[str, Any]


class _Selection(NamedTuple):
    kind: str
    status: Status
    condition: pl.Expr
    rank: pl.Expr
    """The patients with the highest values are shown."""


def select_case_patients(
    patients: pl.DataFrame,
    target_kind: str,
    classes: Sequence[str],
    leading_indices: Sequence[int],
    pair_count: int,
) -> list[CasePatient]:
    """Select the clearest right and wrong calls, or without labels the clearest calls.

    Args:
        patients: The first repeat's predictions of the patients who have a slide to draw.
        target_kind: `classes`, `number` or `survival`.
        classes: The target's classes.
        leading_indices: The classes to show first. Of two classes, it is the positive one.
        pair_count: The number of right and of wrong calls for each of two classes. More classes
            and other targets have one of each.

    Returns:
        The patients in display order, each right call before the wrong one that is shown beside it.
    """
    if target_kind == "classes":
        pairs = _iter_class_selections(patients, classes, leading_indices)
    else:
        pairs = _iter_number_selections(patients, target_kind)
    count = pair_count if len(classes) == 2 else 1
    cases: list[CasePatient] = []
    for pair in pairs:
        columns = [
            [
                CasePatient(kind, status, row)
                for row in patients.filter(condition)
                .sort(-rank, "cohort", "patient_id")
                .head(count)
                .to_dicts()
            ]
            for kind, status, condition, rank in pair
        ]
        cases += (case for row in zip_longest(*columns) for case in row if case)
    return cases


def _iter_class_selections(
    patients: pl.DataFrame, classes: Sequence[str], leading_indices: Sequence[int]
) -> Iterator[list[_Selection]]:
    label, predicted = pl.col("label"), pl.col("predicted")
    is_labelled = patients["label"].is_in(list(classes)).any()
    class_indices = list(dict.fromkeys([*leading_indices, *range(len(classes))]))
    for rank, index in enumerate(class_indices[:_MAX_CLASS_COUNT]):
        name = classes[index]
        margin = pl.col("scores").list.get(index)
        if len(classes) == 2:
            margin -= pl.col("thresholds").list.get(index).fill_null(0.5)
        if not is_labelled:
            yield [_Selection("Unlabelled", "info", predicted == name, margin)]
            continue
        wrong_kind = ("False negative", "False positive")[rank] if len(classes) == 2 else "Wrong"
        yield [
            _Selection("Right", "pass", (label == name) & (predicted == name), margin),
            _Selection(wrong_kind, "fail", (label == name) & (predicted != name), -margin),
        ]


def _iter_number_selections(patients: pl.DataFrame, target_kind: str) -> Iterator[list[_Selection]]:
    score = pl.col("risk" if target_kind == "survival" else "value")
    is_high = score > score.median()
    if not patients["time" if target_kind == "survival" else "label"].count():
        yield [
            _Selection("Highest", "info", is_high, score),
            _Selection("Lowest", "info", ~is_high, -score),
        ]
    elif target_kind == "survival":
        time = pl.col("time")
        median_event_time = time.filter("event").median()
        is_early = pl.col("event") & (time <= median_event_time)
        is_late = (time > median_event_time) & (time >= time.median())
        yield [
            _Selection("High risk, early event", "pass", is_early & is_high, score),
            _Selection("Low risk, early event", "fail", is_early & ~is_high, -score),
        ]
        yield [
            _Selection("Low risk, no early event", "pass", is_late & ~is_high, -score),
            _Selection("High risk, no early event", "fail", is_late & is_high, score),
        ]
    else:
        error = score - pl.col("label").cast(pl.Float64)
        is_close = error.abs() <= error.abs().median()
        yield [
            _Selection("High and close", "pass", is_close & is_high, score),
            _Selection("Largest underestimate", "fail", ~is_close & (error < 0), -error),
        ]
        yield [
            _Selection("Low and close", "pass", is_close & ~is_high, -score),
            _Selection("Largest overestimate", "fail", ~is_close & (error > 0), error),
        ]
