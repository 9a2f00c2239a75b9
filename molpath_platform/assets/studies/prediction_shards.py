"""Score a cohort one shard at a time, and reuse the shards whose patients are unchanged."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from compression import zstd
from itertools import islice
from typing import TYPE_CHECKING, Any

import polars as pl

from molpath_platform.assets.inputs.bags import read_input_table
from molpath_platform.assets.plan import LABELS
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.progress import track_progress
from molpath_platform.engine.shard_index import Shard
from molpath_platform.engine.shards import ShardCache, partition_members, write_shard
from molpath_platform.engine.steps import format_step_id
from molpath_platform.engine.store import Store, StoredTable
from molpath_platform.files import compute_digest, write_bytes
from molpath_platform.methods.base import Patient
from molpath_platform.studies.cache_keys import list_score_inputs
from molpath_platform.warehouse.schema import Row

if TYPE_CHECKING:
    from molpath_platform.studies.scoring import Scorer

_TABLE_NAME = "tile_predictions"
_CALLS_TABLE_NAME = "tile_calls"
_FLOAT32_COLUMNS = ("confidence", "risk", "value")
"""They are copied from the tiles' scores, which are float32."""
_ROWS_SUFFIX = ".json.zst"


def score_in_shards(
    context: StepContext, scorer: Scorer, patients: Sequence[Patient], input_key: str
) -> StoredTable:
    """Store `tile_predictions`, and add the rows of the other tables to `scorer.rows_by_table`.

    Args:
        context: The context of a `predictions` step.
        scorer: The scorer of the step's study and cohort.
        patients: The patients to score, in an order that does not depend on earlier runs.
        input_key: The key of the study's input asset.
    """
    store = context.project.store
    target_count = sum(
        bool(target.members) and not target.variant.is_part for target in scorer.model.targets
    )
    groups = partition_members(
        store.tables[_TABLE_NAME],
        [patient.id for patient in patients],
        [target_count * sum(bag.n_tiles for bag in patient.slides) for patient in patients],
    )
    model_digest = _compute_model_digest(context, scorer, input_key)
    patient_inputs = _list_patient_inputs(context, scorer, patients, input_key)
    caches = [
        ShardCache(context, _TABLE_NAME, (model_digest, patient_inputs[group])) for group in groups
    ]
    cached_shards = [cache.load_shard() for cache in caches]
    pending_patients = [
        patient
        for group, shard in zip(groups, cached_shards, strict=True)
        if shard is None
        for patient in patients[group]
    ]
    pending = track_progress(pending_patients, context.step.id, len(pending_patients))
    shards = [
        shard or _score_shard(context, scorer, islice(pending, len(patients[group])), cache)
        for group, cache, shard in zip(groups, caches, cached_shards, strict=True)
    ]
    next(pending, None)  # Exhausting the iterator closes its progress bar.
    for cache in caches:
        content = json.loads(zstd.decompress(cache.entry.get_path(_ROWS_SUFFIX).read_bytes()))
        for table_name, rows in content["rows"].items():
            scorer.rows_by_table[table_name] += rows
        context.cache_entries += (
            context.project.get_cache_entry(kind, key) for kind, key in content["cache_entries"]
        )
    return store.put_shards(_TABLE_NAME, shards)


def write_tile_shard(store: Store, scorer: Scorer, patients: Iterator[Patient]) -> Shard:
    """Score `patients` with `scorer`, and write their rows of `tile_predictions` to `store`."""
    frames = scorer.score_patients(patients)
    return write_shard(store, store.tables[_TABLE_NAME], frames, _FLOAT32_COLUMNS)


def _score_shard(
    context: StepContext, scorer: Scorer, patients: Iterator[Patient], cache: ShardCache
) -> Shard:
    """Score `patients`, and commit their tile rows and all their other rows to `cache`."""
    cohort_rows = scorer.rows_by_table
    scorer.rows_by_table = defaultdict(list)
    entry_offset = len(context.cache_entries)
    shard = write_tile_shard(context.project.store, scorer, patients)
    scorer.rows_by_table[_CALLS_TABLE_NAME] = _count_tile_calls(context.project.store, shard)
    content = {
        "rows": scorer.rows_by_table,
        # The patients' cached scores must outlive pruning, for when the shard is written again.
        "cache_entries": [
            (entry.directory.name, entry.key) for entry in context.cache_entries[entry_offset:]
        ],
    }
    scorer.rows_by_table = cohort_rows
    serialized_content = json.dumps(content, default=lambda value: value.tolist()).encode()
    write_bytes(cache.entry.get_path(_ROWS_SUFFIX), zstd.compress(serialized_content))
    cache.commit_shard(shard, [_ROWS_SUFFIX])
    return shard


def _count_tile_calls(store: Store, shard: Shard) -> list[Row]:
    """Return the rows of `tile_calls` for `shard`, so that SQL models need not scan every tile."""
    key_columns = [name for name in store.tables[_CALLS_TABLE_NAME].schema if name != "n_tiles"]
    tiles = pl.scan_parquet(store.root / shard.file, glob=False)
    counts = (
        tiles.filter(pl.col("predicted").is_not_null(), pl.col("attention").fill_null(1) > 0)
        .group_by(key_columns)
        .agg(n_tiles=pl.len())
    )
    return counts.sort(key_columns).collect().to_dicts()


def _compute_model_digest(context: StepContext, scorer: Scorer, input_key: str) -> str:
    """Hash all the inputs of the step, except for those that `_list_patient_inputs` covers."""
    patient_parents = {format_step_id(key, context.cohort) for key in (input_key, LABELS)}
    parent_versions = {
        parent_id: [record.versions.get(facet) for facet in context.step.parents[parent_id]]
        for parent_id, record in context.records.items()
        if record and parent_id not in patient_parents
    }
    return compute_digest(
        dict(context.step.settings),
        dict(context.step.sources()),
        parent_versions,
        [target.id_columns for target in scorer.model.targets],
        scorer.model.read_roles(),
    )


def _list_patient_inputs(
    context: StepContext, scorer: Scorer, patients: Sequence[Patient], input_key: str
) -> list[Any]:
    """Return, for each of `patients`, everything about them that their rows depend on."""
    input_rows = read_input_table(context, input_key, context.cohort).drop("mean")
    input_row_by_slide = {row["slide_id"]: row for row in input_rows.iter_rows(named=True)}
    return [
        (
            patient.id,
            [labels.get(patient.id) for labels in scorer.labels],
            list_score_inputs(scorer.model.method, patient),
            [
                (input_row_by_slide[bag.slide_id], bag.fingerprint, bag.preparation)
                for bag in patient.slides
            ],
        )
        for patient in patients
    ]
