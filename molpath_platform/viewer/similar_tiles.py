"""Find the tiles of other patients that are most similar to a tile."""

import threading
from concurrent.futures import Future, wait
from contextlib import suppress

import numpy as np

from molpath_platform.assets.input_loaders import load_embeddings, load_feature_file
from molpath_platform.cohorts.values import normalize_key
from molpath_platform.errors import MolPathError
from molpath_platform.files import compute_digest
from molpath_platform.viewer import tile_index
from molpath_platform.viewer.embedding_sets import (
    EmbeddingSet,
    compute_embedded_extent_px,
    find_embedding_row,
    read_embedding_rows,
)
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.responses import Json
from molpath_platform.viewer.selection import Selection, get_slide_key
from molpath_platform.viewer.snapshot import Snapshot
from molpath_platform.viewer.tile_index import NO_COORDINATE, Neighbour, SlideShard
from molpath_platform.viewer.worklist import get_worklist_frame
from molpath_platform.warehouse.schema import Row

_CACHE_KIND = "similar_tiles"
_INDEXING_WAIT_S = 1
_SHARD_KEY_COLUMNS = ("content", "file", "file_fingerprint", "selection_file")
_NEIGHBOUR_COLUMNS = ("patient_id", "label", "predicted", "site", "has_image", "image_version")


class _Index:
    """Open the shard of each slide of `embedding_set` in a thread, writing any that is missing.

    A shard's name is a hash of its embeddings, so it cannot be stale. No record references it, so
    `molpath prune` and `molpath forget` delete it.
    """

    def __init__(self, snapshot: Snapshot, embedding_set: EmbeddingSet) -> None:
        self.key = (snapshot.version, embedding_set)
        self.rows = read_embedding_rows(snapshot, embedding_set).drop("mean").to_dicts()
        """The rows of `embeddings`. Once `completion` is done, only those that have a shard."""
        self.shards: list[SlideShard] = []
        self.progress = 0.0
        self.unreadable_count = 0
        self.is_cancelled = False
        self.completion = Future[None]()
        self._project = snapshot.project
        self._has_feature_files = embedding_set.asset_key not in snapshot.asset_plan.input_specs
        threading.Thread(target=self._open_shards, daemon=True).start()

    def _open_shards(self) -> None:
        indexed_rows = []
        try:
            for completed_count, row in enumerate(self.rows, 1):
                if self.is_cancelled:
                    return
                if shard := self._open_shard(row):
                    self.shards.append(shard)
                    indexed_rows.append(row)
                self.progress = completed_count / len(self.rows)
        except Exception as error:
            self.completion.set_exception(error)
        else:
            self.unreadable_count = len(self.rows) - len(indexed_rows)
            self.rows = indexed_rows
            self.completion.set_result(None)

    def _open_shard(self, row: Row) -> SlideShard | None:
        """Return None if the embeddings of `row` were deleted or replaced since the last run."""
        project = self._project
        key = compute_digest(tile_index.FORMAT_VERSION, *map(row.get, _SHARD_KEY_COLUMNS))
        path = project.get_cache_entry(_CACHE_KIND, key).get_path("")
        with suppress(FileNotFoundError, ValueError):
            return SlideShard(path, row["n_features"])
        directory = project.config.cohorts[row["cohort"]].features
        try:
            if directory and self._has_feature_files:
                if project.fingerprints.has_other_content(directory / row["file"]):
                    return None
                features = load_feature_file(project.root, directory, row)
            else:
                features = load_embeddings(project.root / row["file"], row["n_tiles"])
        except MolPathError, OSError:
            return None
        tile_index.write_shard(path, features.values, features.xy)
        return SlideShard(path, row["n_features"])


class SimilarTiles:
    """Search the embeddings that were last requested. Only their cluster centres are in memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._index: _Index | None = None

    def find_neighbours(
        self,
        snapshot: Snapshot,
        selection: Selection,
        slide: Row,
        location: int | tuple[float, float],
        count: int,
    ) -> Json:
        """Return the nearest tiles of other patients, or the progress of the indexing.

        Args:
            snapshot: The project's state.
            selection: The study whose embeddings are compared, and the target of the labels.
            slide: The slide of the query tile.
            location: The tile's row in the slide's embeddings, or a level-0 point in the tile.
            count: The maximum number of neighbours.
        """
        embeddings = find_embedding_row(snapshot, selection.study, slide)
        if embeddings is None:
            raise ViewerError(ErrorCode.UNAVAILABLE, "This slide has no embeddings to compare.")
        embedding_set, row = embeddings
        index = self._get_index(snapshot, embedding_set)
        if not wait([index.completion], _INDEXING_WAIT_S).done:
            return {"state": "indexing", "progress": index.progress}
        try:
            index.completion.result()
            extent_px = compute_embedded_extent_px(snapshot, embedding_set, row)
            query, *neighbours = _search_index(index, row, location, extent_px, count)
        except OSError as error:
            with self._lock:
                self._index = None
            if isinstance(error, FileNotFoundError):  # The index was pruned, so rebuild it.
                return {"state": "indexing", "progress": 0.0}
            message = f"The index cannot be written to {snapshot.project.store.cache}: {error}"
            raise ViewerError(ErrorCode.UNAVAILABLE, message) from None
        worklist = get_worklist_frame(snapshot, selection)

        def describe_tile(neighbour: Neighbour) -> Json:
            tile_row = index.rows[neighbour.slide_index]
            slide_key = get_slide_key(tile_row)
            entry = worklist.filter(**slide_key).select(_NEIGHBOUR_COLUMNS).row(0, named=True)
            tile_extent_px = compute_embedded_extent_px(snapshot, embedding_set, tile_row)
            has_position = neighbour.x != NO_COORDINATE
            return {
                **slide_key,
                **entry,
                "tile": neighbour.tile,
                "x": neighbour.x if has_position else None,
                "y": neighbour.y if has_position else None,
                "extent_px": tile_extent_px,
                "similarity": round(min(neighbour.similarity, 1), 4),
            }

        return {
            "state": "ready",
            "query": describe_tile(query),
            "neighbours": list(map(describe_tile, neighbours)),
            "unreadable_slide_count": index.unreadable_count,
        }

    def _get_index(self, snapshot: Snapshot, embedding_set: EmbeddingSet) -> _Index:
        with self._lock:
            if self._index is None or self._index.key != (snapshot.version, embedding_set):
                if self._index is not None:
                    self._index.is_cancelled = True
                self._index = _Index(snapshot, embedding_set)
            return self._index


def _search_index(
    index: _Index,
    row: Row,
    location: int | tuple[float, float],
    extent_px: int | None,
    count: int,
) -> list[Neighbour]:
    """Return the tile at `location` of the slide of `row`, followed by its neighbours."""
    slide_keys = list(map(get_slide_key, index.rows))
    if get_slide_key(row) not in slide_keys:
        raise ViewerError(
            ErrorCode.UNAVAILABLE,
            "The embeddings of this slide have changed since the last run. Run `molpath run`.",
        )
    slide_index = slide_keys.index(get_slide_key(row))
    shard = index.shards[slide_index]
    tiles = shard.map_tiles()
    row_index = _locate_tile(tiles, location, extent_px)
    patient_key = normalize_key(row["patient_id"])
    is_other_patient = [normalize_key(other["patient_id"]) != patient_key for other in index.rows]
    return [
        Neighbour(1.0, slide_index, *tiles[["tile", "x", "y"]][row_index].item()),
        *tile_index.search_shards(
            index.shards, shard.decode_vector(row_index), np.array(is_other_patient), count
        ),
    ]


def _locate_tile(
    tiles: np.ndarray, location: int | tuple[float, float], extent_px: int | None
) -> int:
    """Return the index in `tiles` of the tile at `location`. Of overlapping ones, the nearest."""
    if isinstance(location, int):
        indices = np.flatnonzero(tiles["tile"] == location)
    else:
        offsets_px = np.subtract(location, np.column_stack([tiles["x"], tiles["y"]]), dtype=float)
        side_px = extent_px or 0
        indices = np.flatnonzero(((offsets_px >= 0) & (offsets_px < side_px)).all(axis=1))
        indices = indices[np.argsort(np.abs(offsets_px[indices] - side_px / 2).sum(axis=1))]
    if not len(indices):
        raise ViewerError(ErrorCode.UNAVAILABLE, "There is no embedded tile at this position.")
    return int(indices[0])
