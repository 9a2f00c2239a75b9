"""Read a slide's header, tile it and fit its stain, without importing Dagster, DuckDB or Polars."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import simplejpeg

from molpath_platform.cohorts.region_names import require_no_regions
from molpath_platform.devices import WorkerResources
from molpath_platform.engine.cache import CacheEntry, SlideJob
from molpath_platform.errors import SlideError, SlideFailure, SlideFailureCode
from molpath_platform.files import write_arrays, write_bytes
from molpath_platform.slides.patches import (
    KEPT,
    MEASUREMENT_SETTINGS,
    REASONS,
    Candidates,
    find_candidates,
    measure_candidates,
)
from molpath_platform.slides.probe import probe_slide
from molpath_platform.slides.slide import Slide
from molpath_platform.tasks.results import (
    CandidatesResult,
    HeaderResult,
    StainResult,
    TilingResult,
)

if TYPE_CHECKING:
    from molpath_platform.cohorts.review_regions import ReviewRegions


def read_header(job: SlideJob, resources: WorkerResources) -> HeaderResult:
    """Check that the slide `job.path` is readable, and return its header's fields."""
    return HeaderResult(asdict(probe_slide(job.path)))


def tile_slide(
    job: SlideJob, resources: WorkerResources, *, apply_icc: bool = False, **settings: Any
) -> TilingResult:
    """Compute a slide's tile grid, and count the tiles by rejection reason.

    Args:
        job: The slide and its cache entry, which receives the grid (`.npz`) and a mask (`.jpg`).
        resources: The worker's device and thread count.
        apply_icc: Whether to convert the slide's pixels to sRGB with its ICC profile.
        **settings: Keyword arguments of `_find_slide_candidates` and of `measure_candidates`.

    Raises:
        SlideError: The slide cannot be tiled.
    """
    measurement_names = (MEASUREMENT_SETTINGS | {"size_px", "mpp"}) & settings.keys()
    with Slide(job.path, apply_icc=apply_icc) as slide:
        patches = measure_candidates(
            slide,
            _take_candidates(job.entry) or _find_slide_candidates(slide, **settings),
            thread_count=resources.thread_count,
            **{name: settings[name] for name in measurement_names},
        )
    region_names, region_indices = np.unique(patches.region, return_inverse=True)
    write_arrays(
        job.entry.get_path(".npz"),
        xy=patches.xy.astype(np.int32),
        reason=patches.reason,
        region=region_indices.astype(np.int32),
        tissue=patches.tissue.astype(np.float32),
        sharpness=patches.sharpness.astype(np.float32),
        nuclei_per_mm2=patches.nuclei_per_mm2.astype(np.float32),
    )
    write_bytes(
        job.entry.get_path(".jpg"), simplejpeg.encode_jpeg(np.ascontiguousarray(patches.thumbnail))
    )
    histogram = np.bincount(patches.reason - KEPT, minlength=len(REASONS) + 1)
    counts = dict(zip(("kept", *REASONS), histogram.tolist(), strict=True))
    lacks_required_circle = settings["pen_circles"] == "require" and not patches.pen_circle_count
    return TilingResult(
        files=[".npz", ".jpg"],
        counts=counts,
        extent_px=patches.extent_px,
        regions=[name or None for name in region_names.tolist()],
        colour_mean=patches.colour_mean,
        colour_std=patches.colour_std,
        white_point=patches.white_point,
        pen_circles=patches.pen_circle_count,
        failure=None if counts["kept"] else _describe_empty_grid(counts, lacks_required_circle),
    )


def build_candidates_job(tiling_job: SlideJob) -> SlideJob[CandidatesResult]:
    """Build the job that does the part of `tiling_job` that reads no tile, for it to continue."""
    entry = _get_candidates_entry(tiling_job.entry)
    return replace(tiling_job, entry=entry, function=_store_candidates)


def _get_candidates_entry(patches: CacheEntry) -> CacheEntry:
    return CacheEntry(patches.directory.with_name("candidates"), patches.key)


def _store_candidates(
    job: SlideJob, resources: WorkerResources, *, apply_icc: bool = False, **settings: Any
) -> CandidatesResult:
    with Slide(job.path, apply_icc=apply_icc) as slide:
        values = vars(_find_slide_candidates(slide, **settings))
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    write_arrays(job.entry.get_path(".npz"), **arrays)
    scalars = {name: value for name, value in values.items() if name not in arrays}
    return CandidatesResult(scalars, files=[".npz"])


def _take_candidates(patches: CacheEntry) -> Candidates | None:
    """Return the stored candidates of the grid `patches`, if there are any, and delete them."""
    entry = _get_candidates_entry(patches)
    candidates = None
    if scalars := (entry.read_result() or {}).get("scalars"):
        with np.load(entry.get_path(".npz")) as arrays:
            candidates = Candidates(**arrays, **scalars)
    for suffix in (".json", ".npz"):
        entry.get_path(suffix).unlink(missing_ok=True)
    return candidates


def _find_slide_candidates(
    slide: Slide,
    *,
    slide_mpp: float,
    annotations: Path | None,
    regions: tuple[str, ...],
    gates: list[CacheEntry],
    refusals: list[str],
    review_regions: ReviewRegions = (),
    **settings: Any,
) -> Candidates:
    """Load a slide's gate scores and annotations, and find its candidate tiles.

    Args:
        slide: The open slide.
        slide_mpp: The slide's level-0 resolution, in µm/px.
        annotations: The slide's annotation file.
        regions: The names of the annotated regions to keep.
        gates: The cache entries of the slide's gate scores.
        refusals: An error message for each gate that could not score the slide.
        review_regions: The regions that reviewers drew on the slide.
        **settings: Keyword arguments of `find_candidates`, and `MEASUREMENT_SETTINGS`.

    Raises:
        SlideError: `refusals` is not empty, or `regions` requires a missing annotation file.
    """
    if refusals:
        raise SlideError(refusals[0], SlideFailureCode.GATE)
    gate_scores = [dict(np.load(gate.get_path(".npz"))) for gate in gates]
    passed_tiles = [
        (scores["xy"][scores["passed"]], int(scores["extent"])) for scores in gate_scores
    ]
    labeller = None
    if annotations is not None:
        from molpath_platform.cohorts.annotations import read_annotations

        slide_annotations = read_annotations(annotations, slide.bounds[:2], slide.y_scale)
        labeller = partial(slide_annotations.label_tiles, keep=regions)
    else:
        require_no_regions(regions)
    if review_regions:
        from molpath_platform.cohorts.review_regions import label_reviewed_tiles

        labeller = partial(label_reviewed_tiles, review_regions, labeller)
    settings = {name: settings[name] for name in settings.keys() - MEASUREMENT_SETTINGS}
    return find_candidates(slide, slide_mpp, gates=passed_tiles, labeller=labeller, **settings)


def _describe_empty_grid(counts: dict[str, int], lacks_required_circle: bool) -> SlideFailure:
    if lacks_required_circle:
        return SlideFailure(
            SlideFailureCode.ANNOTATIONS_MISSING,
            "No tissue is circled in pen. With `tiles.pen_circles: prefer`, all of it is used.",
        )
    details = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    if counts["gate"]:
        return SlideFailure(SlideFailureCode.GATE, f"No tile passed the gates: {details}.")
    return SlideFailure(
        SlideFailureCode.NO_TISSUE,
        f"No usable tissue: {details or 'the image is smaller than one tile'}.",
    )


def fit_stain(
    job: SlideJob,
    resources: WorkerResources,
    *,
    slide_mpp: float,
    method: str,
    reference: Path | None,
    white_balance: bool,
    apply_icc: bool = False,
) -> StainResult:
    """Fit stain normalisation to a sample of a slide's tissue.

    Args:
        job: The slide and its cache entry, which receives a before-and-after preview (`.jpg`).
        resources: Unused.
        slide_mpp: The slide's level-0 resolution, in µm/px.
        method: The normalisation method.
        reference: The target image, or None for the default target.
        white_balance: Whether to map the slide's glass to white first.
        apply_icc: Whether to convert the slide's pixels to sRGB with its ICC profile.
    """
    from molpath_platform.slides.stain_fit import fit_stain_to_pixels, sample_tissue

    with Slide(job.path, apply_icc=apply_icc) as slide:
        windows, white_point = sample_tissue(slide, slide_mpp, white_balance)
    fit = fit_stain_to_pixels(windows, method, reference, white_point)
    if not len(windows):
        return StainResult(asdict(fit))
    original = np.hstack(list(windows[:2]))
    normalized = original.copy()
    fit.apply_in_place(normalized)
    write_bytes(
        job.entry.get_path(".jpg"), simplejpeg.encode_jpeg(np.vstack([original, normalized]))
    )
    return StainResult(asdict(fit), files=[".jpg"])
