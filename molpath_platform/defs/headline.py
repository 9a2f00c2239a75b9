"""Each model's headline metric with its interval, as numbers that the UI plots over time."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from molpath_platform.assets.plan import format_study_key
from molpath_platform.engine.store import Store

_HEADLINE_METRICS = ("auc", "c_index", "r2")
_COLUMNS = ("study", "target", "cohort", "split", "metric", "value", "ci_low", "ci_high", "n")
_MAX_PLOTTED_ROWS = 24


def read_headlines(store: Store, study_names: Iterable[str]) -> pl.DataFrame:
    """Return the patient-level headline rows of `metrics` for `study_names`, folds pooled."""
    frames = [pl.DataFrame(schema=store.tables["metrics"].schema).select(_COLUMNS)]
    for study_name in study_names:
        record = store.get_record(format_study_key(study_name, "metrics"))
        if record and store.is_complete(record):
            rows = store.scan_table(record, "metrics").filter(
                pl.col("metric").is_in(_HEADLINE_METRICS),
                pl.all_horizontal(pl.col("fold", "class", "variant").is_null()),
                pl.col("value").is_not_null(),
                level="patient",
            )
            frames.append(rows.select(_COLUMNS).collect())
    return pl.concat(frames)


def build_headline_numbers(headlines: pl.DataFrame, *, names_study: bool) -> dict[str, Any]:
    """Return the value and both bounds of the first `headlines`, under names that stay the same.

    Args:
        headlines: The result of `read_headlines`.
        names_study: Whether the names start with the study.
    """
    numbers: dict[str, float] = {}
    for row in headlines.head(_MAX_PLOTTED_ROWS).iter_rows(named=True):
        scope = f"{row['target']}, {row['cohort'] or 'all training cohorts'}, {row['split']}"
        name = f"{row['metric']} ({scope})"
        if names_study:
            name = f"{row['study']}: {name}"
        values = {name: "value", f"{name} 95% low": "ci_low", f"{name} 95% high": "ci_high"}
        numbers |= {
            label: round(row[column], 4)
            for label, column in values.items()
            if row[column] is not None
        }
    return numbers
