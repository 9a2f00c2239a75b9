"""`open_project`, and the handle that it returns."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from molpath_platform.api.parameters import Names, PathArgument, parse_path, require_count

if TYPE_CHECKING:
    import polars as pl

    from molpath_platform.api.check import CheckResult
    from molpath_platform.api.forget import ForgetResult
    from molpath_platform.api.model import Model
    from molpath_platform.api.paper import PaperExport
    from molpath_platform.api.prune import PruneResult
    from molpath_platform.api.results import ProjectResults
    from molpath_platform.api.run import RunResult
    from molpath_platform.api.slide_data import TileImages
    from molpath_platform.api.slide_exports import ExportResult, SlideExporter
    from molpath_platform.cohorts.reviews import Review
    from molpath_platform.slides.features import Features


def open_project(directory: PathArgument = ".") -> Project:
    """Open the project whose `molpath.yaml` is in `directory`.

    Raises:
        ConfigError: The config is missing or invalid.

    Example:
        >>> project = open_project("my-study")
        >>> project.run(studies=["subtype"]).is_success
        True
        >>> leaderboard = project.query("FROM leaderboard")
    """
    from molpath_platform.assets.project import load_project

    return Project(load_project(parse_path("directory", directory)).root)


class Project:
    """Run a project and read its results.

    It holds only `root`, the project's absolute path. Every call reads the current config and
    results, so that edits and other processes' runs take effect at once.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def __repr__(self) -> str:
        return f"Project({str(self.root)!r})"

    def check(self) -> CheckResult:
        """List the problems in the config, the tables and the slide headers."""
        from molpath_platform.api.check import check_project

        return check_project(self.root)

    def run(
        self,
        studies: Names = (),
        cohorts: Names = (),
        *,
        dry_run: bool = False,
        estimate: bool = False,
        accept_loss: bool = False,
    ) -> RunResult:
        """Materialize whatever is stale. A step's failure is in the result, and is not raised.

        Args:
            studies: If not empty, run only these studies and what they depend on.
            cohorts: If not empty, run only these cohorts and what they depend on.
            dry_run: Whether to change nothing, and return what a run would do.
            estimate: Whether to make a dry run that also times a sample, for the tiles, hours
                and disk space in the result's `estimate`.
            accept_loss: Confirms that many slides or labels were removed on purpose.
        """
        from molpath_platform.api.run import plan_run, run_project

        if dry_run or estimate:
            return plan_run(self.root, studies, cohorts, accept_loss=accept_loss, estimate=estimate)
        return run_project(self.root, studies, cohorts, accept_loss=accept_loss)

    def query(
        self, sql: str, parameters: Sequence[object] | Mapping[str, object] | None = None
    ) -> pl.DataFrame:
        """Execute a read-only query on the warehouse.

        Args:
            sql: A DuckDB query.
            parameters: The values of its `?` placeholders, or a mapping for `$name` placeholders.
        """
        from molpath_platform.api.query import execute_query

        return execute_query(self.root, sql, parameters)

    def load_embeddings(self, cohort: str, slide_id: str, *, study: str | None = None) -> Features:
        """Load the tile embeddings of a slide or a feature file.

        Args:
            cohort: The cohort's name.
            slide_id: The id as in the table `slides`.
            study: The study whose embeddings to load. Required if the cohort has several kinds.

        Returns:
            `values`, shape (tiles, features), and `xy`, the top-left corners in level-0 pixels,
            shape (tiles, 2). `xy` is None for a feature file without coordinates.
        """
        from molpath_platform.api.slide_data import load_embeddings

        return load_embeddings(self._load_results(), cohort, slide_id, study)

    def load_tiles(
        self,
        cohort: str,
        slide_id: str,
        *,
        study: str | None = None,
        tiling: str | None = None,
        limit: int | None = None,
    ) -> TileImages:
        """Read the kept tiles of a slide into memory, stain-normalised as for the encoder.

        A slide has gigabytes of tiles, so set `limit` or use `iterate_tiles`.

        Args:
            cohort: The cohort's name.
            slide_id: The id as in the table `slides`.
            study: The study whose tiling to use, if the cohort has several.
            tiling: The name of the tiling, instead of `study`.
            limit: If set, the size of a spatially uniform sample.
        """
        from molpath_platform.api.slide_data import select_tiles

        results = self._load_results()
        tiles = select_tiles(results, cohort, slide_id, study=study, tiling=tiling, limit=limit)
        return tiles.read_all()

    def iterate_tiles(
        self,
        cohort: str,
        slide_id: str,
        *,
        study: str | None = None,
        tiling: str | None = None,
        limit: int | None = None,
        batch_size: int = 64,
    ) -> Iterator[TileImages]:
        """Stream tiles, `batch_size` at a time. The other parameters are as in `load_tiles`."""
        from molpath_platform.api.slide_data import select_tiles

        require_count("batch_size", batch_size)
        results = self._load_results()
        tiles = select_tiles(results, cohort, slide_id, study=study, tiling=tiling, limit=limit)
        return tiles.iterate_batches(batch_size)

    def load_nuclei(
        self, cohort: str, slide_id: str | None = None, *, tiling: str | None = None
    ) -> pl.DataFrame:
        """Load rows of the table `nuclei`: the position and features of each stored nucleus.

        Args:
            cohort: The cohort's name.
            slide_id: The id as in the table `slides`. None selects all slides.
            tiling: The name of the tiling. Required if nuclei are measured in several.
        """
        from molpath_platform.api.slide_data import load_nuclei

        return load_nuclei(self._load_results(), cohort, slide_id, tiling)

    def load_model(self, study: str) -> Model:
        """Load the last model of `study`. If it is not current, its `warnings` say why."""
        from molpath_platform.api.model import load_study_model

        return load_study_model(self.root, study)

    def export_paper(
        self, study: str, directory: PathArgument, *, with_ids: bool = False
    ) -> PaperExport:
        """Write a study's figures, tables, methods text and checklist, for a manuscript.

        Args:
            study: The study's name. Its results must be current.
            directory: The destination. No file that the user created or edited is replaced.
            with_ids: Whether to include the tables and figures that name patients or slides.
        """
        from molpath_platform.api.paper import export_paper

        output_directory = parse_path("directory", directory)
        return export_paper(self._load_results(), study, output_directory, with_ids=with_ids)

    def export_query(self, sql: str, path: PathArgument) -> list[str]:
        """Write the result of `sql` to `path`, a `.csv` or `.parquet` file. Return any warnings."""
        from molpath_platform.api.query import export_query

        return export_query(self.root, sql, parse_path("path", path))

    def export_scores(
        self, study: str, directory: PathArgument, *, cohorts: Names = (), slide_ids: Names = ()
    ) -> ExportResult:
        """Write a study's tile scores as GeoJSON.

        Args:
            study: The study's name.
            directory: The destination, which gets a subdirectory for each cohort.
            cohorts: If not empty, export only these cohorts.
            slide_ids: If not empty, export only these slides.
        """
        return self._create_exporter(directory, cohorts, slide_ids).export_scores(study)

    def export_tissue(
        self, directory: PathArgument, *, cohorts: Names = (), slide_ids: Names = ()
    ) -> ExportResult:
        """Write the outlines of the tissue as GeoJSON. The parameters are as in `export_scores`."""
        return self._create_exporter(directory, cohorts, slide_ids).export_tissue()

    def export_nuclei(
        self,
        directory: PathArgument,
        *,
        cohorts: Names = (),
        slide_ids: Names = (),
        tiling: str | None = None,
        all_features: bool = False,
    ) -> ExportResult:
        """Write the outlines of nuclei as GeoJSON. The other parameters are as in `export_scores`.

        Args:
            tiling: The name of the tiling. Required if nuclei are measured in several.
            all_features: Whether to attach every feature, and not only the 15 morphometric ones.
        """
        exporter = self._create_exporter(directory, cohorts, slide_ids)
        return exporter.export_nuclei(tiling, all_features=all_features)

    def export_tiles(
        self,
        directory: PathArgument,
        *,
        cohorts: Names = (),
        slide_ids: Names = (),
        tiling: str | None = None,
        max_per_slide: int | None = None,
    ) -> ExportResult:
        """Write the kept, normalised tiles as PNG. The other parameters are as in `export_scores`.

        Args:
            tiling: The name of the tiling. Required if there are several.
            max_per_slide: If set, the size of a spatially uniform sample of each slide.
        """
        exporter = self._create_exporter(directory, cohorts, slide_ids)
        return exporter.export_tiles(tiling, max_per_slide)

    def add_review(
        self,
        cohort: str,
        slide_id: str,
        action: str,
        reason: str,
        *,
        reviewer: str | None = None,
        polygon: Sequence[Sequence[float]] | None = None,
    ) -> Review:
        """Write a review to `reviews/`. The next run applies it.

        Args:
            cohort: The cohort's name.
            slide_id: The id as in the table `slides`.
            action: `exclude_slide`, `exclude_region`, `keep_region` or `flag_label`.
            reason: Why. It must not be empty.
            reviewer: The reviewer's name. By default, the user's login name.
            polygon: For a region, its (x, y) vertices in level-0 pixels.
        """
        from molpath_platform.api.reviews import add_review

        return add_review(
            self.root, cohort, slide_id, action, reason, reviewer=reviewer, polygon=polygon
        )

    def list_reviews(self, *, undone: bool = False) -> list[Review]:
        """List the reviews in force, or the `undone` ones, oldest first."""
        from molpath_platform.api.reviews import list_reviews

        return list_reviews(self.root, undone=undone)

    def undo_review(self, review_id: str) -> None:
        """Undo a review. The next run removes its effect."""
        from molpath_platform.api.reviews import undo_review

        undo_review(self.root, review_id)

    def prune(self, *, dry_run: bool = False, tile_history: bool = False) -> PruneResult:
        """Delete the cached files that nothing current uses.

        Args:
            dry_run: Whether to only count the files.
            tile_history: Whether to also drop the tile scores of superseded model versions.
        """
        from molpath_platform.api.prune import prune_project

        return prune_project(self.root, dry_run=dry_run, tile_history=tile_history)

    def forget(self, patient_id: str, *, confirm: bool = False) -> ForgetResult:
        """Remove a withdrawn patient from all stored state, history included.

        Args:
            patient_id: The id as in the table `patients`. It must be gone from the inputs.
            confirm: If false, only list what would be removed. Removal cannot be undone.
        """
        from molpath_platform.api.forget import forget_patient

        return forget_patient(self.root, patient_id, confirm=confirm)

    def _load_results(self) -> ProjectResults:
        from molpath_platform.api.results import ProjectResults
        from molpath_platform.assets.project import load_project

        return ProjectResults(load_project(self.root))

    def _create_exporter(
        self, directory: PathArgument, cohorts: Names, slide_ids: Names
    ) -> SlideExporter:
        from molpath_platform.api.slide_exports import SlideExporter

        output_directory = parse_path("directory", directory)
        return SlideExporter(self._load_results(), output_directory, cohorts, slide_ids)
