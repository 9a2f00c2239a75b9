"""Read a bag's embeddings, pixels, nuclei and cancer regions from disk, on demand."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from molpath_platform.devices import count_usable_cores, list_accelerators
from molpath_platform.errors import MolPathError, SlideError, SlideFailureCode
from molpath_platform.methods.base import Biopsy
from molpath_platform.nuclei.storage import load_nuclei_by_tile, load_nucleus_sample
from molpath_platform.slides.features import Features, read_features
from molpath_platform.slides.sampling import compute_overlap_fraction
from molpath_platform.slides.tile_store import StoredTiles
from molpath_platform.tasks.features import apply_selection
from molpath_platform.tasks.pixels import load_kept_tiles, read_pixels
from molpath_platform.warehouse.schema import Row

type TileSource = dict[str, Any]
"""The decoded `source` column of `tile_stores`."""

_MIN_GATE_OVERLAP_FRACTION = 0.5


def load_stored_tiles(path: Path, input_px: int) -> Features:
    """Open the tiles of side `input_px` that are stored in the `.rgb` file `path`."""
    stored_tiles: Any = StoredTiles(path, input_px)
    with np.load(path.with_suffix(".npz")) as metadata:
        return Features(stored_tiles, metadata["xy"])


def load_nucleus_features(path: Path, nucleus_count: int) -> Features:
    """Load a sample of `nucleus_count` nuclei from the `.f32` file `path`."""
    return Features(load_nucleus_sample(path, nucleus_count))


def load_embeddings(path: Path, expected_tile_count: int) -> Features:
    """Load the feature file `path`, and check that it still has `expected_tile_count` tiles."""
    try:
        features = read_features(path)
    except SlideError as error:
        raise MolPathError(f"{path}: {error} Delete or replace it, and run again.") from None
    if len(features.values) != expected_tile_count:
        raise MolPathError(f"{path} changed during the run. Run again.")
    return features


def load_feature_file(root: Path, directory: Path, row: Row) -> Features:
    """Load the selected tiles of a precomputed feature file, with level-0 coordinates.

    Args:
        root: The project directory.
        directory: The cohort's `features`.
        row: The slide's row in `embeddings`.
    """
    features = load_embeddings(directory / row["file"], row["n_file_tiles"] or row["n_tiles"])
    if not row["selection_file"]:
        return features
    with np.load(root / row["selection_file"]) as selection:
        return apply_selection(features, dict(selection))


def stream_tile_pixels(
    root: Path, slides_directory: Path, input_px: int, source: TileSource
) -> Iterator[Features]:
    """Yield the pixels of all kept tiles in batches, read from the slide in `source`."""
    (xy,) = load_kept_tiles(root / source["patches"])
    path = slides_directory / source["path"]
    colour_settings = (source["stain"], "apply_icc" in source)
    # A network on the CPU needs the cores itself.
    thread_count = count_usable_cores() if list_accelerators() else 1
    try:
        for batch in read_pixels(
            path, xy, source["extent_px"], input_px, *colour_settings, thread_count=thread_count
        ):
            if not batch.readable.all():
                raise SlideError(
                    "The slide changed during the run. Run again.", SlideFailureCode.CHANGED
                )
            yield Features(batch.pixels, xy[batch.index])
    except SlideError as error:
        raise MolPathError(f"{path}: {error}") from None


def load_biopsy(root: Path, source: TileSource) -> Biopsy:
    """Create a `Biopsy` that reads its nuclei and cancer tiles on demand.

    Args:
        root: The project directory, to which the paths in `source` are relative.
        source: The slide's decoded `source` column in `tile_stores`.
    """
    nuclei_path, *grid_geometry = source.get("nuclei", [None])
    load_regions = (
        partial(load_nuclei_by_tile, root / nuclei_path, *grid_geometry) if nuclei_path else dict
    )
    load_cancer_tiles = partial(_load_cancer_tiles, root, source)
    return Biopsy(source["extent_px"], source["mpp"], load_regions, load_cancer_tiles)


def _load_cancer_tiles(root: Path, source: TileSource) -> np.ndarray | None:
    """Load the corners of cancer tiles from the annotations, else from the gate, else None."""
    patches_path = root / source["patches"]
    xy, region_indices = load_kept_tiles(patches_path, "region")
    region_names = json.loads(patches_path.with_suffix(".json").read_bytes())["regions"]
    if any(region_names):
        normalized_names = [(name or "").casefold() for name in region_names]
        is_cancer_region = np.isin(normalized_names, source["cancer"])
        return xy[is_cancer_region[region_indices]]
    if "gate" not in source:
        return None
    with np.load(root / source["gate"]) as scores:
        passed_xy = scores["xy"][scores["passed"]]
        gate_extent_px = int(scores["extent"])
    overlap_fraction = compute_overlap_fraction(xy, source["extent_px"], passed_xy, gate_extent_px)
    return xy[overlap_fraction >= _MIN_GATE_OVERLAP_FRACTION]
