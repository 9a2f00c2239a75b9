"""Divide a slide into a tile grid, and keep or reject each tile."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from molpath_platform.slides.cellularity import compute_colour_variance, estimate_nuclei_per_mm2
from molpath_platform.slides.colour_checks import check_glass_colour, check_he_stain
from molpath_platform.slides.focus import MIN_SHARPNESS, compute_sharpness
from molpath_platform.slides.grid import build_grid, sample_windows
from molpath_platform.slides.header import check_enlargement, compute_extent_px
from molpath_platform.slides.levels import PixelArray
from molpath_platform.slides.masks import Masks, read_masks
from molpath_platform.slides.overview import Overview, resize_to_fit
from molpath_platform.slides.sampling import compute_overlap_fraction, compute_sampling_order
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiles import CornerArray, TileBatch, TileReader
from molpath_platform.slides.white_point import balance_white

REASONS = (
    "background",
    "padding",
    "pen",
    "blur",
    "unreadable",
    "outside_region",
    "not_sampled",
    "gate",
    "flat",
    "few_cells",
)
"""The rejection reasons. Their indices are stored in the cache, so only append."""
KEPT = -1
BACKGROUND = REASONS.index("background")
PADDING = REASONS.index("padding")
PEN = REASONS.index("pen")
BLUR = REASONS.index("blur")
UNREADABLE = REASONS.index("unreadable")
OUTSIDE_REGION = REASONS.index("outside_region")
NOT_SAMPLED = REASONS.index("not_sampled")
GATE = REASONS.index("gate")
FLAT = REASONS.index("flat")
FEW_CELLS = REASONS.index("few_cells")
REASON_COLOURS = {PEN: (255, 170, 0), BLUR: (0, 110, 255), UNREADABLE: (255, 0, 0)}
PEN_CIRCLE_REGION = "pen_circle"
MEASUREMENT_SETTINGS = frozenset(
    {"min_nuclei_per_mm2", "min_colour_variance", "max_tiles", "seed", "thread_count", "scan_tiles"}
)
"""The settings that `measure_candidates` takes, and `find_candidates` does not."""
_MAX_PEN_FRACTION = 0.05
_MAX_PADDING_FRACTION = 0.1
_MIN_GATE_OVERLAP = 0.5
_MIN_CIRCLE_OVERLAP = 0.5
_THUMBNAIL_PX = 384

type RegionLabeller = Callable[[CornerArray, int], tuple[NDArray[np.str_], NDArray[np.bool_]]]
"""Maps (corners, extent_px) to each tile's region name, and whether its region is selected."""
type TileScan = Callable[
    [Slide, CornerArray, Callable[[TileBatch], BatchQuality]], Iterable[BatchQuality]
]
"""Reads a slide's tiles at some corners, and yields the result of a function for each batch."""


@dataclass(frozen=True)
class Patches:
    """Hold a slide's tile grid and the quality control result of each tile.

    Attributes:
        xy: The top-left corners in level-0 pixels, (tiles, 2).
        extent_px: The tiles' side length in level-0 pixels.
        reason: An index into `REASONS`, or `KEPT`.
        tissue: The fraction of each tile that is tissue.
        sharpness: The sharpness, or NaN for a tile that was not read.
        nuclei_per_mm2: The estimated nucleus density, or NaN if it was not measured.
        region: The annotated region name, or the empty string.
        thumbnail: An RGB image that shows the kept and the rejected tiles.
        colour_mean: The mean raw RGB value of the kept tiles, or None if no tile is kept.
        colour_std: The standard deviation of the same pixels, or None if no tile is kept.
        white_point: The RGB colour of the slide's glass.
        pen_circle_count: The number of regions circled in pen, or None if none was sought.
    """

    xy: CornerArray
    extent_px: int
    reason: NDArray[np.int8]
    tissue: NDArray[np.float64]
    sharpness: NDArray[np.float64]
    nuclei_per_mm2: NDArray[np.float64]
    region: NDArray[np.str_]
    thumbnail: PixelArray
    colour_mean: list[float] | None
    colour_std: list[float] | None
    white_point: list[float]
    pen_circle_count: int | None


@dataclass(frozen=True)
class Candidates:
    """Hold a tile grid before any tile is read. The fields are as in `Patches`.

    A tile that remains to be read has the `reason` `NOT_SAMPLED`. `thumbnail` shows no reasons,
    and has `thumbnail_scale` pixels for each level-0 pixel.
    """

    xy: CornerArray
    extent_px: int
    reason: NDArray[np.int8]
    tissue: NDArray[np.float64]
    region: NDArray[np.str_]
    thumbnail: PixelArray
    thumbnail_scale: float
    white_point: list[float]
    pen_circle_count: int | None


class BatchQuality(NamedTuple):
    """Hold the measurements of a batch of tiles, and the batch's `index` as `tile_index`."""

    tile_index: NDArray[np.intp]
    reason: np.ndarray
    sharpness: NDArray[np.float64]
    nucleus_density: NDArray[np.float64]
    colour_moments: NDArray[np.float64]


def find_patches(
    slide: Slide, slide_mpp: float, *, size_px: int, mpp: float, **settings: Any
) -> Patches:
    """Tile a slide, and run quality control on each tile.

    Args:
        slide: The open slide.
        slide_mpp: The resolution of level 0 in µm/px.
        size_px: The side length of a tile image.
        mpp: The resolution of a tile image in µm/px.
        **settings: The other arguments of `find_candidates` and of `measure_candidates`.
    """
    measurement = {name: settings.pop(name) for name in MEASUREMENT_SETTINGS & settings.keys()}
    candidates = find_candidates(slide, slide_mpp, size_px=size_px, mpp=mpp, **settings)
    return measure_candidates(slide, candidates, size_px=size_px, mpp=mpp, **measurement)


def find_candidates(
    slide: Slide,
    slide_mpp: float,
    *,
    size_px: int,
    mpp: float,
    min_tissue: float = 0.5,
    require_he: bool = True,
    pen_circles: str = "ignore",
    gates: Sequence[tuple[CornerArray, int]] = (),
    labeller: RegionLabeller | None = None,
) -> Candidates:
    """Tile a slide, and reject tiles by its overview masks, `labeller` and `gates`.

    Args:
        slide: The open slide.
        slide_mpp: The resolution of level 0 in µm/px.
        size_px: The side length of a tile image.
        mpp: The resolution of a tile image in µm/px.
        min_tissue: The minimum fraction of a tile that is tissue.
        require_he: Whether to refuse immunohistochemistry.
        pen_circles: "require" keeps only the tiles that are circled in pen, "prefer" does so if
            the slide has a circle, and "ignore" never does.
        gates: For each gate, the corners and the level-0 extent of the tiles that passed it.
        labeller: Assigns tiles to annotated regions.

    Raises:
        SlideError: The slide is too coarse for `mpp`, has too many tiles, or is not H&E.
    """
    check_enlargement(slide_mpp, mpp)
    extent = compute_extent_px(size_px, mpp, slide_mpp)
    xy = build_grid(slide, extent) * extent + slide.bounds[:2]
    overview, masks = read_masks(slide, slide_mpp)
    check_glass_colour(overview.rgb)
    if require_he:
        windows = sample_windows(slide, slide_mpp, overview, masks.stained)
        check_he_stain(balance_white(windows, masks.white_point))
    tissue_fraction = overview.compute_coverage(masks.tissue, xy, extent)
    is_background = tissue_fraction < max(min_tissue, 1e-9)
    reason = _classify_by_masks(overview, masks, xy, extent, is_background)

    region = np.full(len(xy), "")
    if labeller is not None:
        region, is_selected = labeller(xy, extent)
        reason[(reason == NOT_SAMPLED) & ~is_selected] = OUTSIDE_REGION

    circle_count = None
    if pen_circles != "ignore":
        from molpath_platform.slides.pen_regions import find_pen_circles

        circled, circle_count = find_pen_circles(masks.pen, masks.tissue)
        is_circled = overview.compute_coverage(circled, xy, extent) >= _MIN_CIRCLE_OVERLAP
        region = np.where(is_circled & (region == ""), PEN_CIRCLE_REGION, region)
        if circle_count or pen_circles == "require":
            reason[(reason == NOT_SAMPLED) & ~is_circled] = OUTSIDE_REGION

    for passed_xy, gate_extent in gates:
        overlap = compute_overlap_fraction(xy, extent, passed_xy, gate_extent)
        reason[(reason == NOT_SAMPLED) & (overlap < _MIN_GATE_OVERLAP)] = GATE

    thumbnail = resize_to_fit(overview.rgb, _THUMBNAIL_PX)
    return Candidates(
        xy,
        extent,
        reason,
        tissue_fraction,
        region,
        thumbnail,
        len(thumbnail) / len(overview.rgb) / overview.downsample,
        masks.white_point.tolist(),
        circle_count,
    )


def measure_candidates(
    slide: Slide,
    candidates: Candidates,
    *,
    size_px: int,
    mpp: float,
    min_nuclei_per_mm2: float | None = None,
    min_colour_variance: float = 0,
    max_tiles: int | None = None,
    seed: int = 0,
    thread_count: int = 1,
    scan_tiles: TileScan | None = None,
) -> Patches:
    """Read the tiles that are not yet rejected, and keep or reject each by its pixels.

    Args:
        slide: The open slide.
        candidates: Its result of `find_candidates`.
        size_px: The side length of a tile image.
        mpp: The resolution of a tile image in µm/px.
        min_nuclei_per_mm2: The minimum nucleus density. None skips the measurement.
        min_colour_variance: The minimum colour variance. 0 skips the measurement.
        max_tiles: The maximum number of tiles to keep, sampled evenly. None keeps all.
        seed: The random seed of the sample.
        thread_count: The number of reader threads. With 1, the calling thread reads.
        scan_tiles: Replaces the reader of the tiles. It is called a second time only to replace
            the rejected tiles of a sample.
    """
    xy = candidates.xy
    extent = candidates.extent_px
    cells = (xy - slide.bounds[:2]) // extent
    reason = candidates.reason.copy()
    pending_indices = np.flatnonzero(reason == NOT_SAMPLED)
    if max_tiles is not None:
        pending_indices = pending_indices[compute_sampling_order(cells[pending_indices], seed)]
    sharpness = np.full(len(xy), np.nan)
    nucleus_density = np.full(len(xy), np.nan)
    colour_moments = np.zeros((len(xy), 2, 3), np.float32)
    scan_tiles = scan_tiles or partial(_scan_tiles, extent, size_px, thread_count)
    assess_batch = partial(_assess_batch, mpp, min_colour_variance, min_nuclei_per_mm2)
    # Each iteration reads as many tiles as are still needed, to replace the rejected ones.
    while len(pending_indices):
        needed_count = (max_tiles or len(xy)) - np.count_nonzero(reason == KEPT)
        if not needed_count:
            break
        selected_indices = pending_indices[:needed_count]
        pending_indices = pending_indices[needed_count:]
        for quality in scan_tiles(slide, xy[selected_indices], assess_batch):
            tile_indices = selected_indices[quality.tile_index]
            reason[tile_indices] = quality.reason
            sharpness[tile_indices] = quality.sharpness
            nucleus_density[tile_indices] = quality.nucleus_density
            colour_moments[tile_indices] = quality.colour_moments
    thumbnail = _draw_thumbnail(candidates, cells, reason)
    colour_mean, colour_std = _pool_colour_moments(colour_moments[reason == KEPT])
    return Patches(
        xy,
        extent,
        reason,
        candidates.tissue,
        sharpness,
        nucleus_density,
        candidates.region,
        thumbnail,
        colour_mean,
        colour_std,
        candidates.white_point,
        candidates.pen_circle_count,
    )


def _classify_by_masks(
    overview: Overview, masks: Masks, xy: CornerArray, extent: int, is_background: NDArray[np.bool_]
) -> NDArray[np.int8]:
    """Return each tile's rejection reason, or `NOT_SAMPLED` if the masks do not reject it."""
    has_unreadable_pixels = overview.compute_coverage(overview.unreadable, xy, extent) > 0
    rejections = {
        PADDING: overview.compute_coverage(masks.padding, xy, extent) > _MAX_PADDING_FRACTION,
        PEN: overview.compute_coverage(masks.pen, xy, extent) > _MAX_PEN_FRACTION,
        UNREADABLE: is_background & has_unreadable_pixels,
        BACKGROUND: is_background,
    }
    return np.select(list(rejections.values()), list(rejections), NOT_SAMPLED).astype(np.int8)


def _scan_tiles(
    extent_px: int,
    size_px: int,
    thread_count: int,
    slide: Slide,
    xy: CornerArray,
    assess_batch: Callable[[TileBatch], BatchQuality],
) -> Iterable[BatchQuality]:
    reader = TileReader(slide, extent_px, size_px)
    return reader.map_batches(
        assess_batch, xy, thread_count=thread_count if thread_count > 1 else 0
    )


def _assess_batch(
    mpp: float, min_colour_variance: float, min_nuclei_per_mm2: float | None, batch: TileBatch
) -> BatchQuality:
    """Measure each tile. Its reason is the first check that it fails, or `KEPT`."""
    sharpness = np.array([compute_sharpness(tile, mpp) for tile in batch.pixels])
    nucleus_density = np.full(len(batch.pixels), np.nan)
    rejections = {UNREADABLE: ~batch.readable}
    if min_colour_variance:
        colour_variance = np.array([compute_colour_variance(tile) for tile in batch.pixels])
        rejections[FLAT] = colour_variance < min_colour_variance
    rejections[BLUR] = sharpness < MIN_SHARPNESS
    if min_nuclei_per_mm2 is not None:
        nucleus_density[:] = [estimate_nuclei_per_mm2(tile, mpp) for tile in batch.pixels]
        rejections[FEW_CELLS] = nucleus_density < min_nuclei_per_mm2
    reason = np.select(list(rejections.values()), list(rejections), KEPT)
    colour_moments = np.array([cv2.meanStdDev(tile) for tile in batch.pixels])[..., 0]
    return BatchQuality(batch.index, reason, sharpness, nucleus_density, colour_moments)


def _pool_colour_moments(
    moments: NDArray[np.float32],
) -> tuple[list[float], list[float]] | tuple[None, None]:
    """Pool each tile's RGB mean and standard deviation, (tiles, 2, 3), over all their pixels."""
    if not len(moments):
        return None, None
    means, stds = moments.astype(np.float64).transpose(1, 0, 2)
    pooled_std = np.sqrt(np.mean(stds**2, axis=0) + means.var(axis=0))
    return means.mean(axis=0).tolist(), pooled_std.tolist()


def _draw_thumbnail(
    candidates: Candidates, cells: NDArray[np.int64], reason: NDArray[np.int8]
) -> PixelArray:
    """Draw kept tiles in colour, artefacts tinted by `REASON_COLOURS`, and other tiles in grey."""
    thumbnail = candidates.thumbnail
    scale = candidates.thumbnail_scale
    extent = candidates.extent_px
    # One extra row and column cover the pixels beyond the last complete tile.
    reason_grid = np.full(cells.max(axis=0, initial=0)[::-1] + 2, BACKGROUND, np.int8)
    reason_grid[cells[:, 1], cells[:, 0]] = reason

    def map_pixels_to_cells(axis: int) -> np.ndarray:
        cell_indices = (np.arange(thumbnail.shape[axis]) / scale // extent).astype(int)
        return np.minimum(cell_indices, reason_grid.shape[axis] - 1)

    pixel_reason = reason_grid[map_pixels_to_cells(0)][:, map_pixels_to_cells(1)]
    grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)[..., None]
    thumbnail = np.where((pixel_reason == KEPT)[..., None], thumbnail, grey // 2 + 100)
    for code, colour in REASON_COLOURS.items():
        has_code = pixel_reason == code
        thumbnail[has_code] = thumbnail[has_code] // 2 + np.array(colour, np.uint8) // 2
    return thumbnail
