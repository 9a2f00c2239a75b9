"""Segment and measure the nuclei of one slide in a worker process."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from molpath_platform.devices import WorkerResources
from molpath_platform.engine.cache import CacheEntry, SlideJob
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.files import write_atomically
from molpath_platform.nuclei.columns import MORPHOMETRIC_COLUMNS, get_column_indices
from molpath_platform.nuclei.storage import MAX_NUCLEUS_SAMPLE_SIZE, load_nucleus_sample
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.slides.slide import Slide
from molpath_platform.tasks.pixels import load_kept_tiles
from molpath_platform.tasks.results import NucleusResult

if TYPE_CHECKING:
    from molpath_platform.nuclei.slide_nuclei import NucleusBlock


def iterate_nucleus_blocks(
    slide: Slide,
    resources: WorkerResources,
    *,
    slide_mpp: float,
    size_px: int,
    mpp: float,
    patches: CacheEntry,
    stain: dict[str, Any] | None,
    weights: Path | None,
    labels: Path | None,
) -> Iterator[NucleusBlock]:
    """Yield the measured nuclei in a slide's kept tiles, block by block.

    Args:
        slide: The open slide.
        resources: The worker's device and thread count.
        slide_mpp: The slide's level-0 resolution, in µm/px.
        size_px: The tile side at `mpp`.
        mpp: The tile resolution, in µm/px.
        patches: The cache entry of the slide's tile grid.
        stain: The fields of a `StainFit`, or None for no normalisation.
        weights: The segmentation network's weights, used if `labels` is None.
        labels: The slide's nucleus label image.

    Raises:
        SlideError: Both `labels` and `weights` are None.
    """
    from molpath_platform.nuclei.slide_labels import open_slide_labels
    from molpath_platform.nuclei.slide_nuclei import build_network_segmenter, extract_slide_nuclei
    from molpath_platform.slides.stain import StainFit

    (xy,) = load_kept_tiles(patches.get_path(".npz"))
    fit = StainFit(**stain) if stain else None
    extract_blocks = partial(
        extract_slide_nuclei,
        slide,
        slide_mpp,
        xy,
        size_px,
        mpp,
        stain=fit,
        thread_count=resources.thread_count,
    )
    if labels is not None:
        with open_slide_labels(labels, slide.header) as read_labels:
            yield from extract_blocks(read_labels)
    elif weights is None:
        raise SlideError(
            "There is no label image with this slide's name in `nucleus_labels`.",
            SlideFailureCode.NUCLEUS_LABELS_MISSING,
        )
    else:
        from molpath_platform.nuclei.segment import SegmentationSpec
        from molpath_platform.streaming.client import NetworkClient

        with NetworkClient(SegmentationSpec.from_path(weights), resources) as client:
            yield from extract_blocks(build_network_segmenter(client.map_chunks, mpp))


def find_nuclei(
    job: SlideJob, resources: WorkerResources, *, apply_icc: bool = False, **arguments: Any
) -> NucleusResult:
    """Write the measurements of all nuclei to the job's `.f32` file, and return their summary.

    Args:
        job: The slide and its cache entry.
        resources: The worker's device and thread count.
        apply_icc: Whether to convert the slide's pixels to sRGB with its ICC profile.
        **arguments: The keyword arguments of `iterate_nucleus_blocks`.

    Raises:
        SlideError: No nucleus was found.
    """
    (xy,) = load_kept_tiles(arguments["patches"].get_path(".npz"))
    path = job.entry.get_path(".f32")
    nucleus_count = 0
    with (
        Slide(job.path, apply_icc=apply_icc) as slide,
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        for block in iterate_nucleus_blocks(slide, resources, **arguments):
            file.write(block.values.astype(np.float32).tobytes())
            nucleus_count += len(block.values)
        if not nucleus_count:
            raise SlideError("No nuclei were found in its tissue.", SlideFailureCode.NO_NUCLEI)
    sample = np.ma.masked_invalid(
        load_nucleus_sample(path, MAX_NUCLEUS_SAMPLE_SIZE)[
            :, get_column_indices(*MORPHOMETRIC_COLUMNS)
        ]
    )
    tile_extent_px = compute_extent_px(
        arguments["size_px"], arguments["mpp"], arguments["slide_mpp"]
    )
    tile_area_mm2 = (tile_extent_px * arguments["slide_mpp"] / 1000) ** 2
    return NucleusResult(
        files=[".f32"],
        n_tiles=len(xy),
        n_found=nucleus_count,
        nuclei_per_mm2=nucleus_count / (len(xy) * tile_area_mm2),
        mean=sample.mean(axis=0).filled(0).tolist(),
        corner=xy[0].tolist(),
        extent_px=tile_extent_px,
    )
