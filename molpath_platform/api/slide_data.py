"""Load the stored embeddings, tiles and nuclei of slides, by slide id."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from molpath_platform.api.parameters import ParameterError, require_count, require_name
from molpath_platform.api.results import ProjectResults
from molpath_platform.assets.cohorts.slides import UsableSlide, load_usable_slides
from molpath_platform.assets.input_loaders import load_feature_file
from molpath_platform.assets.input_specs import NucleusSpec
from molpath_platform.assets.plan import FEATURES, SLIDES
from molpath_platform.assets.tiles.patches import format_patches_key
from molpath_platform.assets.tiles.stain import format_stain_key, parse_stain_fields
from molpath_platform.errors import (
    DamagedFileError,
    SlideError,
    SlideFailureCode,
    format_list,
    prefix_errors,
)
from molpath_platform.slides.features import Features, read_features
from molpath_platform.slides.sampling import compute_sampling_order
from molpath_platform.slides.tiles import TileBatch
from molpath_platform.tasks.pixels import read_pixels

FEATURE_TILING = "features"
"""The name of the tiles of linked feature files, where a tiling is expected."""


@dataclass(frozen=True)
class TileImages:
    """Hold stain-normalised tiles of one slide."""

    pixels: np.ndarray
    """uint8 RGB, shape (tiles, size_px, size_px, 3)."""
    xy: np.ndarray
    """The top-left corners in level-0 pixels, shape (tiles, 2)."""
    extent_px: int
    """A tile's side in level-0 pixels."""


@dataclass(frozen=True)
class TileSelection:
    """Locate kept tiles in the slide at `path`. The other fields are those of `read_pixels`."""

    path: Path
    xy: np.ndarray
    extent_px: int
    size_px: int
    stain: dict[str, Any] | None
    apply_icc: bool

    def read_all(self) -> TileImages:
        """Read all tiles, in the order of `xy`."""
        pixels = np.empty((len(self.xy), self.size_px, self.size_px, 3), np.uint8)
        for batch in self._stream_pixels():
            pixels[batch.index] = batch.pixels
        return TileImages(pixels, self.xy, self.extent_px)

    def iterate_batches(self, batch_size: int) -> Iterator[TileImages]:
        """Yield `batch_size` tiles at a time, in the order that is fastest to decode."""
        tiles = (
            tile
            for batch in self._stream_pixels()
            for tile in zip(batch.pixels, batch.index, strict=True)
        )
        for group in batched(tiles, batch_size, strict=False):
            pixels, indices = zip(*group, strict=True)
            yield TileImages(np.stack(pixels), self.xy[list(indices)], self.extent_px)

    def _stream_pixels(self) -> Iterator[TileBatch]:
        with prefix_errors(str(self.path), SlideError):
            for batch in read_pixels(
                self.path, self.xy, self.extent_px, self.size_px, self.stain, self.apply_icc
            ):
                if not batch.readable.all():
                    raise SlideError(
                        "A kept tile can no longer be decoded. Run `molpath run`.",
                        SlideFailureCode.CHANGED,
                    )
                yield batch


def load_embeddings(
    results: ProjectResults, cohort: str, slide_id: str, study: str | None
) -> Features:
    """Load a slide's tile embeddings. `Project.load_embeddings` documents the parameters."""
    _require_slide(results, cohort, slide_id)
    asset_key = _select_embeddings_key(results, cohort, study)
    row = _read_slide_row(results, asset_key, cohort, "embeddings", slide_id)
    root = results.project.root
    _verify_stored_file(results, asset_key, cohort, row["selection_file"] or row["file"])
    directory = results.config.cohorts[cohort].features
    if directory and asset_key not in results.asset_plan.input_specs:
        return load_feature_file(root, directory, row)
    with prefix_errors(str(root / row["file"]), SlideError):
        return read_features(root / row["file"])


def select_tiles(
    results: ProjectResults,
    cohort: str,
    slide_id: str,
    *,
    study: str | None,
    tiling: str | None,
    limit: int | None,
) -> TileSelection:
    """Locate a slide's kept tiles. `Project.load_tiles` documents the parameters."""
    require_count("limit", limit)
    slide = _find_slide(results, cohort, slide_id)
    asset_plan = results.asset_plan
    if study is not None:
        if tiling is not None:
            raise ParameterError("tiling", "pass `study` or `tiling`, not both.")
        studies = [
            name for name, config in results.config.studies.items() if cohort in config.cohorts
        ]
        require_name("study", study, [*asset_plan.input_spec_by_study, *studies], "study of slides")
        if spec := asset_plan.feature_spec_by_study.get(study):
            return _locate_feature_tiles(results, spec.key, cohort, slide, limit)
        tiling = asset_plan.input_spec_by_study[study].tiling
    tiling = select_tile_source(results, tiling, [cohort])
    return locate_kept_tiles(results, cohort, slide, tiling, limit)


def select_tile_source(results: ProjectResults, tiling: str | None, cohorts: Iterable[str]) -> str:
    """Validate `tiling` against the tilings of `cohorts`, and `FEATURE_TILING` if one is linked."""
    configs = {name: results.config.cohorts[name] for name in cohorts}
    tiled_cohorts = results.asset_plan.tiled_cohorts
    tilings = [name for name, names in tiled_cohorts.items() if configs.keys() & names]
    if any(config.slides and config.features for config in configs.values()):
        tilings.append(FEATURE_TILING)
    return select_tiling(tiling, tilings)


def has_kept_tiles(results: ProjectResults, cohort: str, slide: UsableSlide, tiling: str) -> bool:
    """Return whether `locate_kept_tiles` finds tiles for the same arguments."""
    if tiling == FEATURE_TILING:
        rows = results.read_table(FEATURES, cohort, "embeddings", slide_id=slide.slide_id)
        rows = rows.drop_nulls("extent_px")
    else:
        stain_key = format_stain_key(tiling)
        rows = results.read_table(stain_key, cohort, "normalized_tiles", slide_id=slide.slide_id)
    return bool(rows["reason"].null_count())


def locate_kept_tiles(
    results: ProjectResults, cohort: str, slide: UsableSlide, tiling: str, limit: int | None
) -> TileSelection:
    """Locate the kept tiles of a slide.

    Args:
        results: The project's results.
        cohort: The slide's cohort.
        slide: The slide.
        tiling: The tiling's name, or `FEATURE_TILING`.
        limit: The size of a spatially uniform sample. None selects all, in the order of `patches`.
    """
    if tiling == FEATURE_TILING:
        return _locate_feature_tiles(results, FEATURES, cohort, slide, limit)
    tiles = results.asset_plan.tilings[tiling]
    stain_key = format_stain_key(tiling)
    row = _read_slide_row(results, stain_key, cohort, "normalized_tiles", slide.slide_id)
    stain = parse_stain_fields(row)
    grid = results.read_table(
        format_patches_key(tiling), cohort, "patches", slide_id=slide.slide_id
    )
    extent_px = grid["extent_px"][0]
    xy = grid.filter(pl.col("rejected").is_null()).select("x", "y").cast(pl.Int64).to_numpy()
    xy = _sample_tiles(xy, extent_px, limit)
    return TileSelection(slide.path, xy, extent_px, tiles.size_px, stain, tiles.apply_icc)


def _locate_feature_tiles(
    results: ProjectResults, asset_key: str, cohort: str, slide: UsableSlide, limit: int | None
) -> TileSelection:
    """Locate the tiles of a linked feature file, to be read unnormalised at `tiles.size_px`."""
    row = _read_slide_row(results, asset_key, cohort, "embeddings", slide.slide_id)
    if row["extent_px"] is None:
        raise ParameterError("slide_id", f"{slide.slide_id} has no tile positions. {row['note']}")
    _verify_stored_file(results, asset_key, cohort, row["selection_file"])
    with np.load(results.project.root / row["selection_file"]) as selection:
        xy = _sample_tiles(selection["xy"], row["extent_px"], limit)
    size_px = results.config.tiles.size_px
    return TileSelection(slide.path, xy, row["extent_px"], size_px, stain=None, apply_icc=False)


def _sample_tiles(xy: np.ndarray, extent_px: int, limit: int | None) -> np.ndarray:
    if limit is None:
        return xy
    return xy[compute_sampling_order(xy.clip(0) // extent_px, seed=0)[:limit]]


def _verify_stored_file(results: ProjectResults, asset_key: str, cohort: str, file: str) -> None:
    """Check the project's `file` against its digest, if the record of `asset_key` has one."""
    record = results.get_record(asset_key, cohort)
    expected_digest = record.digests.get(file) if record else None
    path = results.project.root / file
    if expected_digest and results.project.store.digests.get_digest(path) != expected_digest:
        raise DamagedFileError(path)


def load_nuclei(
    results: ProjectResults, cohort: str, slide_id: str | None, tiling: str | None
) -> pl.DataFrame:
    """Load rows of the `nuclei` table. `Project.load_nuclei` documents the parameters."""
    require_name("cohort", cohort, results.config.cohorts, "cohort")
    key_by_tiling = {
        spec.name: key
        for key, spec in results.asset_plan.input_specs.items()
        if isinstance(spec, NucleusSpec) and results.get_record(key, cohort)
    }
    if not key_by_tiling:
        raise ParameterError(
            "cohort",
            f"no nuclei of {cohort} are measured. Set `nuclei: {{cohorts: [{cohort}]}}`, and run.",
        )
    asset_key = key_by_tiling[select_tiling(tiling, key_by_tiling)]
    if slide_id is None:
        return results.read_table(asset_key, cohort, "nuclei")
    _find_slide(results, cohort, slide_id)
    _read_slide_row(results, asset_key, cohort, "slide_nuclei", slide_id)
    return results.read_table(asset_key, cohort, "nuclei", slide_id=slide_id)


def select_tiling(tiling: str | None, valid_names: Collection[str]) -> str:
    """Validate `tiling` against `valid_names`. None is valid if there is exactly one name."""
    if tiling is not None:
        require_name("tiling", tiling, valid_names, "tiling")
        return tiling
    if len(valid_names) != 1:
        names = format_list(valid_names, 20) or "none"
        raise ParameterError("tiling", f"is required. The available tilings are: {names}.")
    return next(iter(valid_names))


def _require_slide(results: ProjectResults, cohort: str, slide_id: str) -> dict[str, Any]:
    """Return the row of a usable slide or feature file in `slide_files`."""
    cohorts = [name for name, config in results.config.cohorts.items() if config.input_directory]
    require_name("cohort", cohort, cohorts, "cohort with slides or feature files")
    _require_materialized(results, SLIDES, cohort)
    slide_ids = results.read_table(SLIDES, cohort, "slide_files")["slide_id"].to_list()
    require_name("slide_id", slide_id, slide_ids, f"slide of {cohort}")
    return _read_slide_row(results, SLIDES, cohort, "slide_files", slide_id)


def _find_slide(results: ProjectResults, cohort: str, slide_id: str) -> UsableSlide:
    row = _require_slide(results, cohort, slide_id)
    if not results.config.cohorts[cohort].slides:
        raise ParameterError("cohort", f"{cohort} has feature files, so it has no tiles.")
    if row["image_reason"]:
        raise ParameterError("slide_id", f"{slide_id} has only features. {row['image_reason']}")
    slides = load_usable_slides(results.context, cohort)
    return next(slide for slide in slides if slide.slide_id == slide_id)


def _require_materialized(results: ProjectResults, asset_key: str, cohort: str) -> None:
    if results.get_record(asset_key, cohort) is None:
        raise ParameterError("cohort", f"{cohort} has no {asset_key} yet. Run the project.")


def _read_slide_row(
    results: ProjectResults, asset_key: str, cohort: str, table_name: str, slide_id: str
) -> dict[str, Any]:
    """Return a slide's row in a per-slide table. Raise if it is absent or has a `reason`."""
    _require_materialized(results, asset_key, cohort)
    rows = results.read_table(asset_key, cohort, table_name, slide_id=slide_id)
    if rows.is_empty():
        raise ParameterError(
            "slide_id",
            f"{slide_id} is not in {asset_key}: it is new, has no kept tile, or is used by no "
            "study. See the tables `slides` and `study_slides`.",
        )
    if reason := rows["reason"][0]:
        raise ParameterError("slide_id", f"{slide_id} is set aside. {reason}")
    return rows.row(0, named=True)


def _list_input_keys(results: ProjectResults, cohort: str, table_name: str) -> list[str]:
    """Return the keys of the materialized inputs of `cohort` that have the table `table_name`."""
    feature_keys = (spec.key for spec in results.asset_plan.feature_spec_by_study.values())
    keys = [*results.asset_plan.input_specs, FEATURES, *feature_keys]
    records = {key: results.get_record(key, cohort) for key in keys}
    return [key for key, record in records.items() if record and table_name in record.tables]


def _select_embeddings_key(results: ProjectResults, cohort: str, study: str | None) -> str:
    keys = _list_input_keys(results, cohort, "embeddings")
    if not keys:
        raise ParameterError(
            "cohort", f"{cohort} has no embeddings. Run a study of it that takes embeddings."
        )
    input_keys = {name: results.asset_plan.get_input_key(name) for name in results.config.studies}
    key_by_study = {name: key for name, key in input_keys.items() if key in keys}
    if study is not None:
        require_name("study", study, key_by_study, f"study with embeddings of {cohort}")
        return key_by_study[study]
    if len(keys) > 1:
        choices = format_list((f"{name} ({key})" for name, key in key_by_study.items()), 20)
        raise ParameterError(
            "study", f"is required, since {cohort} has several embeddings. Choose from: {choices}."
        )
    return keys[0]
