"""Read the cache entries of a study's fits."""

from dataclasses import replace
from pathlib import Path

from molpath_platform.engine.cache import CacheEntry
from molpath_platform.errors import DamagedFileError
from molpath_platform.integrity import read_rebuildable_json
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.roles import parse_repeat

INNER_SCORES_SUFFIX = ".inner.npz"


def attach_fit_files(
    plan_index: int, target: TargetModel, entries: dict[str, CacheEntry]
) -> tuple[TargetModel, dict[str, Path]]:
    """Return `target` with the file names of its fits, and the cache path of each file name."""
    cache_paths = {}
    model_files = {}
    table_files: dict[str, dict[str, str]] = {}
    for model_key, entry in entries.items():
        fit_metadata = entry.read_result() or {}
        file_name = f"{plan_index}-{model_key}.safetensors"
        model_files[model_key] = file_name
        cache_paths[file_name] = entry.get_path(".safetensors")
        if parse_repeat(model_key):  # A method's tables have a column for the fold alone.
            continue
        for table_name in fit_metadata["tables"]:
            file_name = f"{plan_index}-{model_key}-{table_name}.parquet"
            table_files.setdefault(table_name, {})[model_key] = file_name
            cache_paths[file_name] = entry.get_path(f".{table_name}.parquet")
    # The last entry is the final model's, which supplies the classes and warnings.
    target = replace(
        target,
        classes=fit_metadata["classes"],
        members=model_files,
        tables=table_files,
        warnings=fit_metadata.get("warnings", []),
    )
    return target, cache_paths


def has_inner_scores(entry: CacheEntry) -> bool:
    """Return whether `entry`, whose files `is_fit_cached` verifies, lists inner scores."""
    return INNER_SCORES_SUFFIX in read_rebuildable_json(entry.get_path(".json")).get("files", ())


def is_fit_cached(entry: CacheEntry) -> bool:
    """Return whether `entry` holds a complete and intact fit."""
    from molpath_platform.studies.fitted_model import read_fitted_model

    result = entry.read_result()
    if result is not None and "digests" not in result:  # Release 0.1.0 stored no digests.
        try:
            read_fitted_model(entry.get_path(".safetensors"))
        except DamagedFileError:
            return False
    return result is not None
