"""Validate a precomputed feature file on a worker, and locate and select its tiles."""

import hashlib
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from molpath_platform.cohorts.region_names import require_no_regions
from molpath_platform.devices import WorkerResources
from molpath_platform.engine.cache import SlideJob
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.files import DIGEST_CHARS, write_arrays
from molpath_platform.slides.feature_alignment import (
    TilePositions,
    align_tiles,
    convert_coordinates,
)
from molpath_platform.slides.features import FeatureFile, Features, read_feature_file
from molpath_platform.slides.slide import Slide
from molpath_platform.tasks.results import FeatureResult

if TYPE_CHECKING:
    from molpath_platform.cohorts.review_regions import ReviewRegions

SELECTION_SUFFIX = ".npz"
_NO_COORDINATES = "The feature file has no coordinates."
_NO_MPP = (
    "The coordinates cannot be converted to pixels without the slide's µm/px. Set `mpp` on the "
    "cohort or in the slide table, or add `slides`."
)
_NOT_SQUARE = "The slide's pixels are not square, so neither are the tiles of the feature file."
_NO_EXTENT = "The feature file does not state the size of its tiles. Set `feature_tile_um`."


@dataclass(frozen=True)
class FeatureFileResult(FeatureResult):
    """Summarise the selected tiles of a feature file. It has a file if their `xy` is known."""

    n_file_tiles: int
    """The number of tiles before the annotations were applied."""
    tile_um: float | None
    """The tile side that the file states."""
    extent_px: int | None
    """The tile side in level-0 pixels, if the tiles were located on their slide."""
    note: str | None
    """Why the tiles were not located, or any correction or partial fit."""


def summarize_features(features: Features) -> FeatureResult:
    """Return the tile count, mean, content digest and encoder of `features`."""
    content_hash = hashlib.sha256(np.ascontiguousarray(features.values).data)
    if features.xy is not None:
        content_hash.update(features.xy.tobytes())
    if features.region is not None:
        content_hash.update("\n".join(features.region).encode())
    return FeatureResult(
        n_tiles=len(features.values),
        mean=features.values.mean(axis=0, dtype=np.float64).astype(np.float32).tolist(),
        content=content_hash.hexdigest()[:DIGEST_CHARS],
        encoder=features.encoder,
    )


def summarize_feature_file(
    job: SlideJob,
    resources: WorkerResources,
    *,
    coordinate_path: Path | None,
    slide_path: Path | None,
    annotation_path: Path | None,
    slide_mpp: float | None,
    default_tile_um: float | None,
    regions: tuple[str, ...],
    review_regions: ReviewRegions = (),
) -> FeatureFileResult:
    """Validate a feature file, convert its coordinates, and select its annotated tiles.

    Args:
        job: The feature file and its cache entry, which receives the selection (`.npz`).
        resources: Unused.
        coordinate_path: A separate file that lists the tiles.
        slide_path: The slide to check the coordinates against.
        annotation_path: The slide's annotation file.
        slide_mpp: The slide's level-0 resolution, in µm/px.
        default_tile_um: The tile side, for a file that states none.
        regions: The value of `tiles.regions`.
        review_regions: The regions that reviewers drew on the slide.

    Raises:
        SlideError: The file is invalid, does not fit its slide, or has no tile in the regions.
    """
    file = read_feature_file(job.path, coordinate_path)
    stated_tile_um = file.metadata.tile_um
    file = replace(file, metadata=replace(file.metadata, tile_um=stated_tile_um or default_tile_um))
    with Slide(slide_path) if slide_path else nullcontext() as slide:
        positions = _locate_tiles(file, slide_mpp, slide)
        scan_origin = slide.bounds[:2] if slide else (0, 0)
        problem = _describe_missing_positions(file, positions, slide)

    selection = {} if positions is None else {"xy": positions.xy}
    if not annotation_path:
        require_no_regions(regions)
    if annotation_path or review_regions:
        noun = "annotations" if annotation_path else "reviews"
        if problem:
            raise SlideError(
                f"Its {noun} cannot be applied. {problem}", SlideFailureCode.BAD_ANNOTATIONS
            )
        assert positions is not None
        selection = _select_tiles(positions, annotation_path, scan_origin, regions, review_regions)
    if selection:
        write_arrays(job.entry.get_path(SELECTION_SUFFIX), **selection)
    # Without a slide, missing positions matter only if the file has coordinates.
    note = problem if slide_path or problem == _NO_MPP else None
    if positions and not note:
        note = " ".join(positions.notes)
    return FeatureFileResult(
        **summarize_features(apply_selection(file.features, selection)).to_summary(),
        n_file_tiles=len(file.features.values),
        tile_um=stated_tile_um,
        extent_px=positions.extent_px if positions and slide_path else None,
        note=note or None,
        files=[SELECTION_SUFFIX] if selection else [],
    )


def apply_selection(features: Features, selection: dict[str, np.ndarray]) -> Features:
    """Return `features` with the coordinates, tiles and regions in the arrays `selection`."""
    if "indices" not in selection:
        return replace(features, xy=selection.get("xy"))
    indices = selection["indices"]
    return replace(
        features,
        values=features.values[indices],
        xy=selection["xy"],
        region=selection["region"],
        cellularity=None if features.cellularity is None else features.cellularity[indices],
    )


def _locate_tiles(
    file: FeatureFile, mpp: float | None, slide: Slide | None
) -> TilePositions | None:
    if file.coordinates is None or (slide and slide.y_scale != 1):
        return None
    if slide and file.metadata.um_per_unit:
        # A tool that writes microns takes the mpp from the file, whatever the slide table says.
        mpp = slide.header.mpp or mpp
    positions = convert_coordinates(file.coordinates, file.metadata, mpp)
    if slide is None or positions is None or positions.extent_px is None:
        return positions
    return align_tiles(positions, file.metadata, slide)


def _describe_missing_positions(
    file: FeatureFile, positions: TilePositions | None, slide: Slide | None
) -> str | None:
    if file.coordinates is None:
        return _NO_COORDINATES
    if slide and slide.y_scale != 1:
        return _NOT_SQUARE
    if positions is None and file.metadata.um_per_unit:
        return _NO_MPP
    return None if positions and positions.extent_px else _NO_EXTENT


def _select_tiles(
    positions: TilePositions,
    annotation_path: Path | None,
    scan_origin: tuple[int, int],
    regions: tuple[str, ...],
    review_regions: ReviewRegions,
) -> dict[str, np.ndarray]:
    from molpath_platform.cohorts.annotations import read_annotations
    from molpath_platform.cohorts.review_regions import label_reviewed_tiles

    assert positions.extent_px is not None
    labeller = None
    if annotation_path:
        labeller = partial(read_annotations(annotation_path, scan_origin).label_tiles, keep=regions)
    names, is_kept = label_reviewed_tiles(
        review_regions, labeller, positions.xy, positions.extent_px
    )
    if not is_kept.any():
        raise SlideError(
            "No tile of the feature file lies in the regions that annotations and reviews select.",
            SlideFailureCode.NO_TISSUE,
        )
    indices = np.flatnonzero(is_kept)
    return {"indices": indices, "xy": positions.xy[indices], "region": names[indices]}
