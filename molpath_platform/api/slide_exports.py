"""Export tile scores, tissue and nuclei as GeoJSON, and normalised tiles as PNG."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import imagecodecs

from molpath_platform.api.parameters import Names, parse_names, require_count, require_name
from molpath_platform.api.process_state import isolate_process_state
from molpath_platform.api.results import ProjectResults
from molpath_platform.api.slide_data import (
    FEATURE_TILING,
    has_kept_tiles,
    locate_kept_tiles,
    select_tile_source,
    select_tiling,
)
from molpath_platform.assets.cohorts.slides import UsableSlide, load_usable_slides
from molpath_platform.assets.input_specs import NucleusSpec
from molpath_platform.assets.inputs.scored_slides import load_scored_slides
from molpath_platform.assets.plan import FEATURES, SLIDES, format_study_key
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.assets.tiles.stain import format_stain_key
from molpath_platform.devices import WorkerResources, count_usable_cores
from molpath_platform.engine.cache import SlideJob
from molpath_platform.engine.progress import track_progress
from molpath_platform.engine.steps import format_step_id
from molpath_platform.errors import ConfigError, SlideError, StudyError, format_list, prefix_errors
from molpath_platform.exports import geojson
from molpath_platform.exports.destination import require_not_input
from molpath_platform.files import sanitize_file_name
from molpath_platform.slides.slide import Slide

_TILES_PER_BATCH = 64


@dataclass(frozen=True)
class ExportResult:
    """Describe an export of slides."""

    directory: Path
    item_count: int
    """The number of tiles, outlines or nuclei that were written."""
    is_simulated: bool
    warnings: list[str]
    """The exported results that are not current, with the causes."""


class SlideExporter:
    """Export the last results of slides, to one subdirectory per cohort.

    Args:
        results: The project's results.
        output_directory: The destination, which must be outside the project's inputs.
        cohorts: If not empty, export only these cohorts.
        slide_ids: If not empty, export only these slides.
    """

    def __init__(
        self, results: ProjectResults, output_directory: Path, cohorts: Names, slide_ids: Names
    ) -> None:
        self._results = results
        self._directory = output_directory
        self._cohorts = parse_names(cohorts)
        self._slide_ids = parse_names(slide_ids)
        self._warnings: list[str] = []
        require_not_input(results.project.root, results.config, output_directory)
        for cohort in self._cohorts:
            require_name("cohorts", cohort, results.config.cohorts, "cohort")

    def export_scores(self, study: str) -> ExportResult:
        """Write the tile predictions of `study`, in one file per slide and target."""
        results = self._results
        cohorts = results.config.cohorts
        studies = [
            name
            for name, settings in results.config.studies.items()
            if any(cohorts[cohort].slides for cohort in settings.cohorts)
        ]
        require_name("study", study, studies, "study of slides")
        asset_key = format_study_key(study, "predictions")
        slides = self._select_slides(asset_key)
        model = load_current_model(results.context, study)
        input_key = results.asset_plan.get_input_key(study)
        load_slides = cache(
            lambda cohort: load_scored_slides(results.context, cohort, input_key, model.contract)
        )
        tile_count = 0
        skipped_ids = []
        for cohort, slide in slides:
            if slide.slide_id not in load_slides(cohort):
                skipped_ids.append(slide.slide_id)
                continue
            rows = results.read_table(
                asset_key, cohort, "tile_predictions", slide_id=slide.slide_id
            )
            extent_px = load_slides(cohort)[slide.slide_id].extent_px
            for target in model.targets:
                tiles = rows.filter(target.row_filter)
                if not tiles.is_empty():
                    path = self._get_path(cohort, slide, f"{study}.{target.title}")
                    shapes = geojson.iter_tile_shapes(tiles, target.classes, extent_px)
                    with _open_slide(slide) as reader:
                        tile_count += geojson.write_geojson(path, reader, shapes)
        if skipped_ids:
            self._warnings.append(
                f"{format_list(skipped_ids, 4)} have no features that were located on the slide. "
                "See `reason` and `note` in the table `embeddings`."
            )
        return self._build_result(tile_count, "tiles")

    def export_tissue(self) -> ExportResult:
        """Write the outlines of the tissue."""
        outline_count = 0
        for cohort, slide in self._select_slides(SLIDES):
            path = self._get_path(cohort, slide, "tissue")
            with _open_slide(slide) as reader:
                shapes = geojson.iter_tissue_shapes(reader, slide.mpp)
                outline_count += geojson.write_geojson(path, reader, shapes)
        return self._build_result(outline_count, "outlines")

    @isolate_process_state()
    def export_nuclei(self, tiling: str | None, *, all_features: bool) -> ExportResult:
        """Write the outlines of nuclei. They are not stored, so the tiles are segmented again.

        Args:
            tiling: The tiling's name. It may be None if there is only one.
            all_features: Whether to attach every feature, and not only the morphometric ones.
        """
        from molpath_platform.assets.inputs.nuclei import build_nucleus_jobs
        from molpath_platform.tasks.nuclei import iterate_nucleus_blocks

        results = self._results
        asset_plan = results.asset_plan
        specs = {
            spec.name: spec
            for spec in asset_plan.input_specs.values()
            if isinstance(spec, NucleusSpec)
        }
        if not specs:
            raise ConfigError("No nuclei are measured. Set `nuclei: {cohorts: [NAME]}`, and run.")
        spec = specs[select_tiling(tiling, specs)]

        @cache
        def find_completed_jobs(cohort: str) -> dict[str, SlideJob]:
            context = results.get_step_context(spec.key, cohort)
            return {
                job.slide_id: job
                for job in build_nucleus_jobs(spec, asset_plan.tilings[spec.tiling], context)
                if "files" in (results.project.read_result(job.entry) or {})
            }

        resources = WorkerResources("auto", count_usable_cores())
        nucleus_count = 0
        for cohort, slide in self._select_slides(spec.key):
            if job := find_completed_jobs(cohort).get(slide.slide_id):
                path = self._get_path(cohort, slide, "nuclei")
                arguments = dict(job.arguments)
                with _open_slide(slide, apply_icc=arguments.pop("apply_icc")) as reader:
                    blocks = iterate_nucleus_blocks(reader, resources, **arguments)
                    shapes = geojson.iter_nucleus_shapes(blocks, every_feature=all_features)
                    nucleus_count += geojson.write_geojson(path, reader, shapes)
        return self._build_result(nucleus_count, "nuclei")

    def export_tiles(self, tiling: str | None, max_per_slide: int | None) -> ExportResult:
        """Write the kept tiles, normalised, as `cohort/slide_id/x_y.png`.

        Args:
            tiling: The tiling's name. It may be None if there is only one.
            max_per_slide: The size of a spatially uniform sample. None selects all tiles.
        """
        require_count("max_per_slide", max_per_slide)
        results = self._results
        tiling = select_tile_source(results, tiling, self._cohorts or results.config.cohorts)
        asset_key = FEATURES if tiling == FEATURE_TILING else format_stain_key(tiling)
        encode_png = partial(imagecodecs.png_encode, level=1)
        tile_count = 0
        with ThreadPoolExecutor(count_usable_cores()) as pool:
            for cohort, slide in self._select_slides(asset_key):
                if not has_kept_tiles(results, cohort, slide, tiling):
                    continue
                selection = locate_kept_tiles(results, cohort, slide, tiling, max_per_slide)
                directory = self._directory / cohort / slide.slide_id
                directory.mkdir(parents=True, exist_ok=True)
                for batch in selection.iterate_batches(_TILES_PER_BATCH):
                    images = pool.map(encode_png, batch.pixels)
                    for (x, y), content in zip(batch.xy, images, strict=True):
                        (directory / f"{x}_{y}.png").write_bytes(content)
                tile_count += len(selection.xy)
        return self._build_result(tile_count, "tiles")

    def _select_slides(self, asset_key: str) -> Iterator[tuple[str, UsableSlide]]:
        """Return the requested slides of the cohorts for which `asset_key` is materialized."""
        results = self._results
        cohorts: Iterable[str] = dict.fromkeys(self._cohorts or results.config.cohorts)
        slides = [
            (cohort, slide)
            for cohort in cohorts
            if results.config.cohorts[cohort].slides and results.get_record(asset_key, cohort)
            for slide in load_usable_slides(results.context, cohort)
        ]
        if not slides:
            raise ConfigError(
                f"No selected cohort has slides and {asset_key} yet. Run `molpath run`."
            )
        step_ids = dict.fromkeys(format_step_id(asset_key, cohort) for cohort, _ in slides)
        self._warnings = results.list_staleness_warnings(list(step_ids))
        valid_ids = {slide.slide_id: None for _, slide in slides}
        for slide_id in self._slide_ids:
            require_name("slide_ids", slide_id, valid_ids, "usable slide")
        if self._slide_ids:
            slides = [pair for pair in slides if pair[1].slide_id in self._slide_ids]
        return track_progress(slides, "exporting", len(slides))

    def _get_path(self, cohort: str, slide: UsableSlide, layer_name: str) -> Path:
        file_name = f"{slide.slide_id}.{sanitize_file_name(layer_name)}.geojson"
        return self._directory / cohort / file_name

    def _build_result(self, item_count: int, noun: str) -> ExportResult:
        if not item_count:
            raise StudyError(f"There are no such {noun} to export.")
        is_simulated = self._results.config.simulated
        return ExportResult(self._directory, item_count, is_simulated, self._warnings)


def _open_slide(slide: UsableSlide, *, apply_icc: bool = False) -> Slide:
    with prefix_errors(str(slide.path), SlideError):
        return Slide(slide.path, apply_icc=apply_icc)
