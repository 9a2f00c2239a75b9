"""Normalise tile coordinates, partition slides into windows, and sample tiles for training."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from scipy.spatial import KDTree

from molpath_platform.methods.base import EncodedTiles, IndexArray, Patient
from molpath_platform.methods.common.spill import SpilledRows, SpillFile

_SPACING_SAMPLE_TILES = 1024
_HASHED_FEATURE_COUNT = 64


@dataclass(frozen=True)
class TileSet[FeaturesT: (np.ndarray, SpilledRows) = np.ndarray]:
    """Tiles of one slide, whose embeddings are in host memory or in a file."""

    features: FeaturesT
    """Unstandardised embeddings, shape (tiles, features)."""
    positions: np.ndarray
    """Coordinates in units of the tile spacing, shape (tiles, 2). NaN if the slide has none."""
    window_index: IndexArray
    """The index of each tile's window within the slide, shape (tiles,)."""

    @staticmethod
    def from_slide(slide: EncodedTiles, window_tiles: int | None) -> TileSet:
        """Normalise the coordinates of `slide`, and assign its tiles to windows.

        Args:
            slide: All tiles of one slide.
            window_tiles: The maximum number of tiles in a window. None is equivalent to 1.
        """
        positions = _normalize_coordinates(slide)
        return TileSet(
            slide.values, positions, _assign_windows(slide.values, positions, window_tiles)
        )

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self: TileSet, indices: np.ndarray) -> TileSet:
        return TileSet(self.features[indices], self.positions[indices], self.window_index[indices])


type TileBag = Sequence[TileSet | TileSet[SpilledRows]]
"""The tiles that give one output, as a `TileSet` for each slide."""

# Folds share `Patient` objects, so each patient's slides are read once.
_sample_cache: WeakKeyDictionary[Patient, dict[tuple[int, int | None, int], TileBag]] = (
    WeakKeyDictionary()
)


def sample_tiles(
    patient: Patient, max_tiles: int, window_tiles: int | None, seed: int, spill_file: SpillFile
) -> TileBag:
    """Sample whole windows from the slides of `patient`, and cache the result.

    Args:
        patient: The patient, whose slides are loaded one at a time.
        max_tiles: The maximum number of tiles. At least one window is sampled.
        window_tiles: The maximum number of tiles in a window. None samples single tiles.
        seed: The seed of the sample.
        spill_file: Receives the embeddings of a sample that is not cached.
    """
    samples = _sample_cache.setdefault(patient, {})
    key = (max_tiles, window_tiles, seed)
    if key not in samples:
        samples[key] = [
            TileSet(spill_file.append_rows(tiles.features), tiles.positions, tiles.window_index)
            for tiles in _read_sample(patient, max_tiles, window_tiles, seed)
        ]
    return samples[key]


def _read_sample(
    patient: Patient, max_tiles: int, window_tiles: int | None, seed: int
) -> list[TileSet]:
    sizes_by_slide = [
        np.diff(_compute_window_bounds(bag.n_tiles, window_tiles)) for bag in patient.slides
    ]
    window_sizes = np.concatenate(sizes_by_slide)
    order = np.random.default_rng(seed).permutation(len(window_sizes))
    is_sampled = np.empty(len(order), bool)
    is_sampled[order] = window_sizes[order].cumsum() <= max_tiles
    is_sampled[order[0]] = True

    slide_starts = np.cumsum([len(sizes) for sizes in sizes_by_slide])[:-1]
    sample = []
    for bag, window_mask in zip(patient.slides, np.split(is_sampled, slide_starts), strict=True):
        if window_mask.any():
            features = bag.load_features()
            tiles = TileSet.from_slide(EncodedTiles(features.values, features.xy), window_tiles)
            sample.append(tiles[window_mask[tiles.window_index]])
    return sample


def _normalize_coordinates(slide: EncodedTiles) -> np.ndarray:
    """Move the origin to the tiles' corner, and divide by the median nearest-neighbour distance."""
    if slide.xy is None:
        return np.full((len(slide.values), 2), np.nan, np.float32)
    xy = slide.xy.astype(np.float64)
    xy -= xy.min(axis=0)
    # Complex numbers sort much faster than rows.
    unique_points = np.unique(xy @ np.array([1, 1j]))
    if len(unique_points) == 1:
        return xy.astype(np.float32)
    points = np.column_stack([unique_points.real, unique_points.imag])
    stride = math.ceil(len(points) / _SPACING_SAMPLE_TILES)
    distances, _ = KDTree(points, balanced_tree=False).query(points[::stride], k=[2])
    return (xy / np.median(distances)).astype(np.float32)


def _compute_window_bounds(tile_count: int, window_tiles: int | None) -> IndexArray:
    """Return the offsets, shape (windows + 1,), of windows that differ by at most one tile."""
    window_count = math.ceil(tile_count / (window_tiles or 1))
    return np.arange(window_count + 1) * tile_count // window_count


def _assign_windows(
    features: np.ndarray, positions: np.ndarray, window_tiles: int | None
) -> IndexArray:
    """Return each tile's window index, by recursive bisection of the longer side (a k-d tree).

    A hash of the features breaks ties. The windows are therefore independent of the order of the
    tiles, and are pseudo-random samples of a slide that has no coordinates.
    """
    tile_count = len(features)
    bounds = _compute_window_bounds(tile_count, window_tiles)
    window_count = len(bounds) - 1
    window_index = np.repeat(np.arange(window_count), np.diff(bounds))
    if window_count in (1, tile_count):
        return window_index

    hashes = [zlib.crc32(row.tobytes()) for row in features[:, :_HASHED_FEATURE_COUNT]]
    order = np.argsort(hashes, kind="stable")
    positions = np.nan_to_num(positions)
    pending_ranges = [(0, window_count)]
    while pending_ranges:
        start, stop = pending_ranges.pop()
        if stop - start == 1:
            continue
        indices = order[bounds[start] : bounds[stop]]
        points = positions[indices]
        # Rounding makes the axis independent of the sub-pixel errors of another resolution.
        axis = np.ptp(points, axis=0).round().argmax()
        indices[:] = indices[np.lexsort((points[:, 1 - axis], points[:, axis]))]
        middle = (start + stop) // 2
        pending_ranges += [(start, middle), (middle, stop)]
    return window_index[np.argsort(order)]
