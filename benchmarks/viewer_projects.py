"""Simulated projects of the sizes that the viewer's benchmarks need."""

import math
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, measure_command
from molpath_platform.nuclei.columns import NUCLEUS_COLUMNS, get_column_indices
from molpath_platform.slides.header import resolve_mpp
from molpath_platform.slides.masks import read_masks
from molpath_platform.slides.slide import Slide
from molpath_platform.warehouse.catalog import amend_catalog

COHORT = "all"
SLIDE_ID = "large"
SLIDE_COUNT = 10_000
TILE_COUNT = 50_000
NUCLEUS_COUNT = 1_000_000
EMBEDDED_TILE_COUNT = 1_000_000
FEATURE_COUNT = 1024
_TRAINING_PATIENT_COUNT = 24
_EMBEDDED_SLIDE_COUNT = 100
_LATENT_COUNT = 96
_TISSUE_TYPE_COUNT = 200
_QUERY_SLIDE_COUNT = 25
_COPIED_TABLES = (
    "slides",
    "study_slides",
    "slide_predictions",
    "labels",
    "patients",
    "patient_predictions",
    "patient_scores",
)


class NeighbourQuery(NamedTuple):
    """A tile, and the (slide id, tile) of its exact nearest neighbours in other patients."""

    slide_id: str
    tile: int
    neighbours: list[tuple[str, int]]


def find_tissue_tiles(slide_path: Path) -> tuple[np.ndarray, int]:
    """Return the corners of `TILE_COUNT` tiles that cover the slide's tissue, and their side."""
    with Slide(slide_path) as slide:
        overview, masks = read_masks(slide, resolve_mpp(slide.header)[0])
        left, top, right, bottom = slide.bounds
    extent_px = int(0.95 * overview.downsample * math.sqrt(masks.tissue.sum() / TILE_COUNT))
    y, x = np.mgrid[top : bottom - extent_px : extent_px, left : right - extent_px : extent_px]
    xy = np.column_stack([x.ravel(), y.ravel()])
    coverage = overview.compute_coverage(masks.tissue, xy, extent_px)
    return xy[np.sort(np.argsort(-coverage, kind="stable")[:TILE_COUNT])], extent_px


def create_slide_project(context: BenchmarkContext) -> Path:
    """Create and run a project whose study scores `TILE_COUNT` tiles of the slide `SLIDE_ID`.

    The features are simulated. The slide's nuclei, and the copies of its rows that fill the
    worklist, are added to the published warehouse, so another run removes them. A second call
    returns the same project.
    """
    if (context.directory / "viewer").exists():
        return context.directory / "viewer"
    root = context.create_project(
        "viewer",
        simulated=True,
        cohorts={COHORT: {"slides": "slides", "features": "features", "clinical": "patients.csv"}},
        studies={"study": {"target": "label", "train": COHORT, "folds": 3}},
    )
    slide_path = context.default_slide
    (root / "slides" / f"{SLIDE_ID}{slide_path.suffix}").symlink_to(slide_path)
    (root / "features").mkdir()
    rng = np.random.default_rng(0)
    xy, extent_px = find_tissue_tiles(slide_path)
    signal = np.sin(xy / extent_px / 25).sum(axis=1, keepdims=True)
    with h5py.File(root / "features" / f"{SLIDE_ID}.h5", "w") as file:
        file["features"] = (rng.normal(size=(len(xy), 16)) + 0.5 * signal).astype(np.float32)
        file.create_dataset("coords", data=xy).attrs["patch_size_level0"] = extent_px
    lines = ["patient,label", f"{SLIDE_ID},a"]
    for index in range(_TRAINING_PATIENT_COUNT):
        values = rng.normal(size=(20, 16)) + rng.normal(index % 2 - 0.5, 0.4)
        np.save(root / "features" / f"small{index}.npy", values)
        lines.append(f"small{index},{'ab'[index % 2]}")
    (root / "patients.csv").write_text("\n".join(lines))
    measure_command(MOLPATH_EXECUTABLE, "run", "--project", root)

    _write_nuclei(root / "nuclei.f32", xy, extent_px, rng)
    with amend_catalog(root, None) as catalog:
        catalog.database.execute(
            "INSERT INTO slide_nuclei (cohort, tiling, slide_id, n_found, corner, extent_px, file) "
            "VALUES (?, 'simulated', ?, ?, ?, ?, 'nuclei.f32')",
            [COHORT, SLIDE_ID, NUCLEUS_COUNT, xy[0].tolist(), extent_px],
        )
        copy_count = SLIDE_COUNT - _TRAINING_PATIENT_COUNT - 1
        for table in _COPIED_TABLES:
            columns = {"patient_id", "slide_id", "fingerprint"}
            columns &= set(catalog.database.table(table).columns)
            replacements = ", ".join(f"'patient' || index AS {column}" for column in columns)
            catalog.database.execute(
                f"INSERT INTO {table} SELECT {table}.* REPLACE ({replacements}) "
                f"FROM {table}, range({copy_count}) AS copies(index) WHERE patient_id = ?",
                [SLIDE_ID],
            )
    return root


def _write_nuclei(path: Path, xy: np.ndarray, extent_px: int, rng: np.random.Generator) -> None:
    rows = np.zeros((len(xy), len(NUCLEUS_COLUMNS)), np.float32)
    shape_indices = get_column_indices("major_axis_um", "minor_axis_um", "orientation_degrees")
    with path.open("wb") as file:
        for _ in range(NUCLEUS_COUNT // len(xy)):
            rows[:, get_column_indices("x", "y")] = xy + rng.uniform(0, extent_px, xy.shape)
            rows[:, shape_indices] = rng.uniform((6, 4, -90), (12, 6, 90), (len(xy), 3))
            rows.tofile(file)


def create_embedding_project(context: BenchmarkContext) -> tuple[Path, list[NeighbourQuery]]:
    """Create and run a project of `EMBEDDED_TILE_COUNT` tiles, and find some exact neighbours.

    The embeddings imitate an encoder's: a common offset, a decaying spectrum, overlapping tissue
    types in proportions that differ by slide, a shift for each slide, and noise in every feature.
    """
    root = context.create_project("embeddings", cohorts={COHORT: {"features": "slides"}})
    rng = np.random.default_rng(0)
    tile_count = EMBEDDED_TILE_COUNT // _EMBEDDED_SLIDE_COUNT

    def draw_normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    spectrum = np.arange(1, _LATENT_COUNT + 1, dtype=np.float32)[:, None] ** -0.5
    axes = spectrum * draw_normal(_LATENT_COUNT, FEATURE_COUNT)
    type_centres = draw_normal(_TISSUE_TYPE_COUNT, _LATENT_COUNT)
    offset = 3 * draw_normal(FEATURE_COUNT)
    noise = sliding_window_view(1.5 * draw_normal(40 * EMBEDDED_TILE_COUNT), FEATURE_COUNT)
    paths = [root / "slides" / f"slide{index}.npy" for index in range(_EMBEDDED_SLIDE_COUNT)]
    for path in paths:
        type_fractions = rng.dirichlet(np.full(_TISSUE_TYPE_COUNT, 0.2))
        latents = type_centres[rng.choice(_TISSUE_TYPE_COUNT, tile_count, p=type_fractions)]
        latents += draw_normal(tile_count, _LATENT_COUNT) + 0.7 * draw_normal(_LATENT_COUNT)
        # Drawing a billion values is slow, so each tile takes its noise at a random offset.
        values = latents @ axes + offset + noise[rng.integers(len(noise), size=tile_count)]
        np.save(path, values.astype(np.float16))
    measure_command(MOLPATH_EXECUTABLE, "run", "--project", root)
    return root, _find_exact_neighbours(paths)


def _find_exact_neighbours(paths: list[Path]) -> list[NeighbourQuery]:
    """Compare the first tile of some of the feature files `paths` with every other slide's."""
    query_paths = paths[:_QUERY_SLIDE_COUNT]
    queries = np.array([np.load(path, mmap_mode="r")[0] for path in query_paths], np.float32)
    similarities = []
    for path in paths:
        values = np.load(path).astype(np.float32)
        similarities.append(queries @ values.T / np.sqrt(np.einsum("ij,ij->i", values, values)))
    results = []
    for index, scores in enumerate(np.stack(similarities, axis=1)):
        scores[index] = -np.inf
        best = np.unravel_index(np.argsort(-scores, axis=None)[:100], scores.shape)
        neighbours = [(paths[slide].stem, int(tile)) for slide, tile in zip(*best, strict=True)]
        results.append(NeighbourQuery(paths[index].stem, 0, neighbours))
    return results
