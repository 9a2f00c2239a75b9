"""Run the worker jobs of pixel-input networks, without importing Dagster, DuckDB or Polars."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from molpath_platform.devices import WorkerResources
from molpath_platform.engine.cache import CacheEntry, SlideJob
from molpath_platform.files import write_arrays
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.slides.levels import OPTICAL_DENSITY, PixelArray
from molpath_platform.slides.patches import KEPT
from molpath_platform.slides.sampling import compute_sampling_order
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.spool import RegionSpool
from molpath_platform.slides.tile_store import store_tiles
from molpath_platform.slides.tiles import CornerArray, TileBatch, TileReader
from molpath_platform.tasks.results import (
    GateExamplesResult,
    TileSampleResult,
    load_tiling_result,
)
from molpath_platform.tasks.tile_inference import parse_stain_fit

SUMMARY_TILE_COUNT = 16


def read_pixels(
    path: Path,
    xy: CornerArray,
    tile_extent_px: int,
    input_px: int,
    stain: dict[str, Any] | None,
    apply_icc: bool = False,
    spool: RegionSpool | None = None,
    *,
    thread_count: int = 1,
) -> Iterator[TileBatch]:
    """Yield a network's input tiles in batches. Training, prediction and reports all use this.

    Args:
        path: The slide file.
        xy: The tiles' top-left corners in level-0 pixels, shape (tiles, 2).
        tile_extent_px: The tile side in level-0 pixels.
        input_px: The side to which tiles are resized.
        stain: The fields of a `StainFit`, or None for no normalisation.
        apply_icc: Whether to convert the slide's pixels to sRGB with its ICC profile.
        spool: Holds tiles that are already decoded.
        thread_count: The number of threads that read ahead of the caller.
    """
    with Slide(path, apply_icc=apply_icc) as slide:
        reader = TileReader(slide, tile_extent_px, input_px, parse_stain_fit(stain), spool=spool)
        yield from reader.stream_batches(xy, thread_count=thread_count)


def load_kept_tiles(patches_path: Path, *columns: str) -> list[np.ndarray]:
    """Load the kept tiles from the tile grid in the `.npz` file `patches_path`.

    Returns:
        The level-0 corners, shape (tiles, 2), followed by one array for each of `columns`.
    """
    with np.load(patches_path) as grid:
        is_kept = grid["reason"] == KEPT
        return [
            grid["xy"][is_kept].astype(np.int64),
            *(grid[column][is_kept] for column in columns),
        ]


def store_tile_sample(
    job: SlideJob,
    resources: WorkerResources,
    *,
    slide_mpp: float,
    size_px: int,
    mpp: float,
    patches: CacheEntry,
    stain: dict[str, Any] | None,
    input_px: int,
    stored_tiles: int,
    apply_icc: bool = False,
    spool: RegionSpool | None = None,
) -> TileSampleResult:
    """Summarise a slide's tiles, and store a spatially uniform sample of them.

    Args:
        job: The slide and its cache entry, which receives pixels (`.rgb`) and corners (`.npz`).
        resources: The worker's thread count.
        slide_mpp: The slide's level-0 resolution, in µm/px.
        size_px: The tile side at `mpp`.
        mpp: The tile resolution, in µm/px.
        patches: The cache entry of the slide's tile grid.
        stain: The fields of a `StainFit`, or None for no normalisation.
        input_px: The side to which tiles are resized.
        stored_tiles: The maximum number of tiles to store. If 0, no file is written.
        apply_icc: Whether to convert the slide's pixels to sRGB with its ICC profile.
        spool: Holds tiles that are already decoded.
    """
    (xy,) = load_kept_tiles(patches.get_path(".npz"))
    tile_extent_px = compute_extent_px(size_px, mpp, slide_mpp)
    sample_xy = xy[compute_sampling_order((xy - xy.min(axis=0)) // tile_extent_px, seed=0)]
    summary_xy = sample_xy[:SUMMARY_TILE_COUNT]
    read_settings = (tile_extent_px, input_px, stain, apply_icc, spool)
    summary_batches = list(read_pixels(job.path, summary_xy, *read_settings))
    summary_pixels = np.concatenate([batch.pixels for batch in summary_batches])
    stored_xy = [np.empty((0, 2), np.int64)]

    def iterate_sample_pixels() -> Iterator[PixelArray]:
        remaining_xy = sample_xy[len(summary_xy) : stored_tiles]
        remaining_batches = read_pixels(
            job.path, remaining_xy, *read_settings, thread_count=resources.thread_count
        )
        for corners, batches in ((summary_xy, summary_batches), (remaining_xy, remaining_batches)):
            for batch in batches:
                is_selected = batch.index < stored_tiles
                stored_xy.append(corners[batch.index[is_selected]])
                yield batch.pixels[is_selected]

    if stored_tiles:
        store_tiles(job.entry.get_path(".rgb"), iterate_sample_pixels())
        write_arrays(job.entry.get_path(".npz"), xy=np.vstack(stored_xy))
    return TileSampleResult(
        files=[".rgb", ".npz"] if stored_tiles else [],
        n_tiles=len(xy),
        mean=compute_appearance_descriptor(summary_pixels).tolist(),
        n_stored=min(len(xy), stored_tiles),
    )


def compute_appearance_descriptor(tiles: PixelArray) -> np.ndarray:
    """Compute 18 colour and texture statistics, used to detect out-of-distribution slides.

    Args:
        tiles: RGB tiles, shape (tiles, height, width, 3).

    Returns:
        Three optical density quantiles and three contrasts for each channel, shape (18,).
    """
    density = OPTICAL_DENSITY[tiles]
    quantiles = np.quantile(density.reshape(-1, 3)[::7], [0.1, 0.5, 0.9], axis=0)
    contrasts = [
        np.abs(density[:, :, offset_px:] - density[:, :, :-offset_px]).mean(axis=(0, 1, 2))
        for offset_px in (1, 3, 9)
    ]
    return np.vstack([quantiles, contrasts]).ravel().astype(np.float32)


def extract_gate_examples(
    job: SlideJob,
    resources: WorkerResources,
    *,
    patches: CacheEntry,
    keep: list[str],
    input_px: int,
    max_tiles: int,
) -> GateExamplesResult:
    """Store a gate's negative, then positive, training tiles from an annotated slide.

    Negatives come from regions that are not in `keep`. If all annotated regions are in `keep`,
    they come from the unannotated tissue.

    Args:
        job: The slide and its cache entry, which receives the pixels (`.rgb`).
        resources: Unused.
        patches: The cache entry of the slide's tile grid.
        keep: The case-folded names of the positive regions.
        input_px: The side to which tiles are resized.
        max_tiles: The maximum number of tiles of each class.
    """
    grid = load_tiling_result(patches)
    xy, region_indices = load_kept_tiles(patches.get_path(".npz"), "region")
    region_names = [(name or "").casefold() for name in grid.regions]
    is_positive = np.isin(region_names, keep)[region_indices]
    is_annotated = np.array([bool(name) for name in region_names])[region_indices]
    is_negative = is_annotated & ~is_positive
    if not is_negative.any():
        is_negative = ~is_annotated & is_annotated.any()
    rng = np.random.default_rng(0)
    xy_by_class = [
        xy[rng.permutation(np.flatnonzero(mask))[:max_tiles]] for mask in (is_negative, is_positive)
    ]
    pixel_batches = (
        batch.pixels
        for class_xy in xy_by_class
        for batch in read_pixels(job.path, class_xy, grid.extent_px, input_px, None)
    )
    store_tiles(job.entry.get_path(".rgb"), pixel_batches)
    return GateExamplesResult(files=[".rgb"], counts=[len(class_xy) for class_xy in xy_by_class])
