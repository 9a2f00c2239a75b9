"""Cache the tile-level metrics of a set of patients, so that only changed sets are evaluated."""

import hashlib
import json

import polars as pl

from molpath_platform.engine.context import StepContext
from molpath_platform.files import compute_digest
from molpath_platform.studies.evaluation import compute_metric_rows
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.warehouse.schema import Row

_MIN_ROWS_TO_CACHE = 10_000


def get_metric_rows(
    context: StepContext, predictions: pl.DataFrame, target: TargetModel, level: str
) -> list[Row]:
    """Return the result of `compute_metric_rows`, from the cache for many tiles.

    Args:
        context: The context of a `metrics` step.
        predictions: The labelled predictions of one evaluation set.
        target: Their target and variant.
        level: patient, slide or tile.
    """
    seed = context.project.config.seed
    if level != "tile" or len(predictions) < _MIN_ROWS_TO_CACHE:
        return list(compute_metric_rows(predictions, target, level, seed))
    row_digest = hashlib.sha256(predictions.hash_rows().to_numpy().tobytes()).hexdigest()
    key = compute_digest(context.step.asset.code_version, seed, target.classes, row_digest)
    entry = context.project.get_cache_entry("metrics", key)
    context.cache_entries.append(entry)
    summary = entry.read_result()
    if summary is None:
        rows = list(compute_metric_rows(predictions, target, level, seed))
        serialized_rows = json.dumps(rows, default=lambda value: value.tolist())
        summary = entry.commit_result({"rows": json.loads(serialized_rows)})
    return summary["rows"]
