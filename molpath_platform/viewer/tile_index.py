"""An inverted-file index for the cosine similarity of tile embeddings.

Each slide is clustered by itself, so a new slide changes no other slide's files. A tile is stored
as the 8-bit difference between its unit vector and its cluster's centre. A search ranks the centres
of all slides and then reads the best clusters up to a fixed count and size, so its time barely
grows with the cohort. If all clusters fit those limits, the search is exhaustive.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from molpath_platform.files import write_bytes

FORMAT_VERSION = 1
NO_COORDINATE = np.iinfo(np.int32).min
MAX_SCAN_BYTES = 200 << 20
_MAX_SCAN_CLUSTER_COUNT = 2500
_MAX_CODE = 127
_TRAINING_TILES_PER_CLUSTER = 24
_CLUSTERING_ITERATION_COUNT = 4
_ROWS_PER_BLOCK = 256
_ROWS_PER_ASSIGNMENT = 16_384


class Neighbour(NamedTuple):
    """Describe a tile that a search found."""

    similarity: float
    slide_index: int
    tile: int
    x: int
    """The left edge in level-0 pixels, or `NO_COORDINATE`."""
    y: int


class SlideShard:
    """Read the index of one slide. No file stays open.

    Args:
        path: The path of the slide's files, without a suffix.
        feature_count: The embedding dimension.

    Raises:
        OSError: A file is missing.
        ValueError: A file is truncated.
    """

    def __init__(self, path: Path, feature_count: int) -> None:
        self._tiles_path = path.with_suffix(".tiles")
        self._tile_type = _build_row_type(feature_count, "tile", "x", "y")
        content = path.with_suffix(".clusters").read_bytes()
        self.clusters = np.frombuffer(content, _build_row_type(feature_count, "start", "count"))
        expected_size_bytes = int(self.clusters["count"].sum()) * self._tile_type.itemsize
        if not len(self.clusters) or self._tiles_path.stat().st_size != expected_size_bytes:
            raise ValueError(f"{self._tiles_path} does not have {expected_size_bytes} bytes.")

    def map_tiles(self) -> np.ndarray:
        """Memory-map the `tile`, `x`, `y`, `scale` and `code` of each tile, ordered by cluster."""
        return np.asarray(np.memmap(self._tiles_path, self._tile_type, "r"))

    def decode_vector(self, row_index: int) -> np.ndarray:
        """Return the unit vector of the tile at `row_index` of `map_tiles`."""
        cluster = self.clusters[np.searchsorted(self.clusters["start"], row_index, "right") - 1]
        tile = self.map_tiles()[row_index]
        return cluster["scale"] * cluster["code"] + tile["scale"] * tile["code"]


def write_shard(path: Path, values: np.ndarray, xy: np.ndarray | None) -> None:
    """Index one slide.

    Args:
        path: The path of the slide's files, without a suffix.
        values: The embeddings, (tiles, features).
        xy: The tiles' corners in level-0 pixels, (tiles, 2), if they are known.
    """
    vectors = _normalize_rows(values)
    centres = _fit_centres(vectors)
    blocks = np.array_split(vectors, -(-len(vectors) // _ROWS_PER_ASSIGNMENT))
    assignments = np.concatenate([(block @ centres.T).argmax(axis=1) for block in blocks])
    used_indices, counts = np.unique(assignments, return_counts=True)
    clusters = np.zeros(len(counts), _build_row_type(values.shape[1], "start", "count"))
    clusters["count"] = counts
    clusters["start"] = np.cumsum(counts) - counts
    _quantize_rows(centres[used_indices], clusters)

    tiles = np.zeros(len(values), _build_row_type(values.shape[1], "tile", "x", "y"))
    tiles["tile"] = np.argsort(assignments, kind="stable")
    tiles["x"], tiles["y"] = (NO_COORDINATE, NO_COORDINATE) if xy is None else xy[tiles["tile"]].T
    for cluster in clusters:
        members = tiles[cluster["start"] :][: cluster["count"]]
        _quantize_rows(vectors[members["tile"]] - cluster["scale"] * cluster["code"], members)
    write_bytes(path.with_suffix(".tiles"), tiles.tobytes())
    write_bytes(path.with_suffix(".clusters"), clusters.tobytes())


def search_shards(
    shards: Sequence[SlideShard], query: np.ndarray, is_searched: np.ndarray, count: int
) -> list[Neighbour]:
    """Return the most similar tiles, best first.

    Args:
        shards: The index of each slide.
        query: A unit vector.
        is_searched: Whether to search each of `shards`.
        count: The maximum number of results.
    """
    slide_indices = np.flatnonzero(is_searched).tolist()
    if not slide_indices:
        return []
    clusters = [shards[index].clusters for index in slide_indices]
    centre_scores = [_score_rows(rows, query) for rows in clusters]
    tile_counts = np.concatenate([rows["count"] for rows in clusters])
    all_scores = np.concatenate(centre_scores)
    order = np.argsort(-all_scores)
    last_rank = np.searchsorted(np.cumsum(tile_counts[order]), MAX_SCAN_BYTES // len(query))
    min_score = all_scores[order[min(int(last_rank), _MAX_SCAN_CLUSTER_COUNT, len(order) - 1)]]

    neighbours: list[Neighbour] = []
    for slide_index, rows, scores in zip(slide_indices, clusters, centre_scores, strict=True):
        is_scanned = scores >= min_score
        if not is_scanned.any():
            continue
        tiles = shards[slide_index].map_tiles()
        tile_scores = np.full(len(tiles), -np.inf, np.float32)
        scanned_clusters = rows[["start", "count"]][is_scanned].tolist()
        for (start, size), score in zip(scanned_clusters, scores[is_scanned], strict=True):
            members = slice(start, start + size)
            tile_scores[members] = score + _score_rows(tiles[members], query)
        threshold = neighbours[-1].similarity if len(neighbours) == count else -np.inf
        candidates = np.flatnonzero(tile_scores > threshold)
        for index in candidates[np.argsort(-tile_scores[candidates])[:count]]:
            location = tiles[["tile", "x", "y"]][index].item()
            neighbours.append(Neighbour(float(tile_scores[index]), slide_index, *location))
        neighbours = sorted(neighbours, reverse=True)[:count]
    return neighbours


def _build_row_type(feature_count: int, *integer_fields: str) -> np.dtype:
    fields = [(name, "<i4") for name in integer_fields]
    return np.dtype([*fields, ("scale", "<f4"), ("code", "i1", (feature_count,))])


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.einsum("ij,ij->i", values, values))
    return (values / np.where(norms > 0, norms, 1)[:, None]).astype(np.float32, copy=False)


def _fit_centres(vectors: np.ndarray) -> np.ndarray:
    """Fit the square root of the tile count as unit centres, by spherical k-means on a sample."""
    cluster_count = math.isqrt(len(vectors))
    order = np.random.default_rng(0).permutation(len(vectors))
    sample = vectors[order[: cluster_count * _TRAINING_TILES_PER_CLUSTER]]
    centres = sample[:cluster_count]
    for _ in range(_CLUSTERING_ITERATION_COUNT):
        is_member = (sample @ centres.T).argmax(axis=1) == np.arange(cluster_count)[:, None]
        centres = _normalize_rows(is_member.astype(np.float32) @ sample)
    return centres


def _quantize_rows(vectors: np.ndarray, rows: np.ndarray) -> None:
    """Set the `scale` and `code` of `rows`, whose product approximates `vectors`."""
    scales = np.maximum(np.abs(vectors).max(axis=1) / _MAX_CODE, np.finfo(np.float32).tiny)
    rows["scale"] = scales
    rows["code"] = np.rint(vectors / scales[:, None])


def _score_rows(rows: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Return the dot products of quantized `rows` with `query`, in blocks that fit a CPU cache."""
    codes = rows["code"]
    products = [
        codes[start : start + _ROWS_PER_BLOCK].astype(np.float32) @ query
        for start in range(0, len(codes), _ROWS_PER_BLOCK)
    ]
    return np.concatenate(products) * rows["scale"]
