"""Select the stored embeddings that can be compared with each other."""

from typing import NamedTuple

import polars as pl

from molpath_platform.assets.input_specs import EmbeddingSpec
from molpath_platform.assets.plan import FEATURES
from molpath_platform.engine.steps import format_step_id
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.viewer.selection import get_slide_key
from molpath_platform.viewer.snapshot import Snapshot
from molpath_platform.warehouse.schema import Row


class EmbeddingSet(NamedTuple):
    """Identify the embeddings of one encoder and tiling."""

    asset_key: str
    cohorts: tuple[str, ...]


def find_embedding_set(
    snapshot: Snapshot, study: str | None, cohort: str | None = None
) -> EmbeddingSet | None:
    """Return the embeddings of `study`, or if it takes none, the first others of its cohorts.

    Args:
        snapshot: The project's state.
        study: The study's name. None selects any embeddings.
        cohort: If set, the result must include this cohort.
    """
    config = snapshot.project.config
    plan = snapshot.asset_plan
    sets_by_key = {
        key: EmbeddingSet(key, tuple(spec.studies_by_cohort))
        for key, spec in plan.input_specs.items()
        if isinstance(spec, EmbeddingSpec)
    }
    # Only a study establishes that the feature files of two cohorts are from the same encoder.
    feature_sets_by_study = {
        name: EmbeddingSet(spec.key, tuple(config.studies[name].cohorts))
        for name, spec in plan.feature_spec_by_study.items()
    }
    candidates = [*sets_by_key.values(), *feature_sets_by_study.values()]
    candidates += (EmbeddingSet(FEATURES, (name,)) for name in config.cohorts)
    study_cohorts = list(config.cohorts)
    if study is not None:
        study_set = feature_sets_by_study.get(study) or sets_by_key.get(plan.get_input_key(study))
        candidates = [study_set, *candidates] if study_set else candidates
        study_cohorts = list(config.studies[study].cohorts)
    store = snapshot.project.store
    for candidate in candidates:
        for name in candidate.cohorts:
            is_requested = name == cohort if cohort else name in study_cohorts
            if is_requested and store.get_record(format_step_id(candidate.asset_key, name)):
                return candidate
    return None


def read_embedding_rows(snapshot: Snapshot, embedding_set: EmbeddingSet) -> pl.DataFrame:
    """Read the usable slides' rows of `embeddings`, with their `patient_id` and `mpp`.

    The store is read, since the warehouse does not state which asset a row belongs to.
    """

    def read_rows() -> pl.DataFrame:
        store = snapshot.project.store
        frames = [pl.DataFrame(schema=store.tables["embeddings"].schema)]
        for cohort in embedding_set.cohorts:
            if record := store.get_record(format_step_id(embedding_set.asset_key, cohort)):
                frames.append(store.scan_table(record, "embeddings").collect())
        rows = pl.concat(frames, how="diagonal").filter(pl.col("reason").is_null())
        if len(rows):
            # A cohort of other features fails in the study, but still has its rows.
            rows = rows.filter(n_features=rows["n_features"][0])
        slides = snapshot.slides.filter(status="ok")
        slides = slides.select("cohort", "slide_id", "patient_id", "mpp")
        return rows.join(slides, on=["cohort", "slide_id"], maintain_order="left")

    return snapshot.get_derived_value(embedding_set, read_rows)


def find_embedding_row(
    snapshot: Snapshot, study: str | None, slide: Row
) -> tuple[EmbeddingSet, Row] | None:
    """Return the embeddings of `find_embedding_set` and the row of `slide`, if it has one."""
    embedding_set = find_embedding_set(snapshot, study, slide["cohort"])
    if embedding_set is None:
        return None
    rows = read_embedding_rows(snapshot, embedding_set).filter(**get_slide_key(slide))
    return (embedding_set, rows.row(0, named=True)) if len(rows) else None


def compute_embedded_extent_px(
    snapshot: Snapshot, embedding_set: EmbeddingSet, row: Row
) -> int | None:
    """Return the level-0 side of the tiles of a `row` of `read_embedding_rows`, if it is known."""
    spec = snapshot.asset_plan.input_specs.get(embedding_set.asset_key)
    if spec is None:
        return row["extent_px"]
    tiles = snapshot.asset_plan.tilings[spec.tiling]
    return compute_extent_px(tiles.size_px, tiles.mpp, row["mpp"])
