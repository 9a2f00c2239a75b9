"""Score slides outside any cohort, by executing the pipeline's steps in a temporary project."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from molpath_platform.api.results import ProjectResults
from molpath_platform.assets.graph import build_analysis_steps
from molpath_platform.assets.plan import format_study_key
from molpath_platform.assets.project import create_temporary_project
from molpath_platform.config.cohorts import Cohort
from molpath_platform.config.manifest import Manifest, apply_manifest
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.freshness import include_ancestors
from molpath_platform.engine.project import Project
from molpath_platform.engine.runner import Runner, StepFailed
from molpath_platform.engine.steps import format_step_id
from molpath_platform.engine.workers import InlineWorkers
from molpath_platform.errors import ConfigError
from molpath_platform.slides.discovery import SlideFiles

COHORT = "loose"
STUDY = "model"
PREDICTIONS_KEY = format_study_key(STUDY, "predictions")
_MAX_INLINE_SLIDE_COUNT = 8
"""Up to this many slides, starting workers takes longer than it saves."""


@dataclass(frozen=True)
class TrustedPlugins:
    """Name the method and the encoder that the user, and not only a manifest, has asked for."""

    project_directory: Path
    """The directory in which their modules are searched first."""
    method: str | None = None
    encoder: str | None = None


@dataclass(frozen=True)
class SlideScorer:
    """Apply the model of `manifest` to slides, each of which counts as one patient."""

    temporary_directory: Path
    manifest: Manifest
    plugins: TrustedPlugins
    takes_slides: bool
    """False if the model takes feature files."""
    mpp: float | None = None
    preparation: str | None = None
    patient_values: Mapping[str, object] = field(default_factory=dict)
    """The value for all slides of each of the method's `patient_column_options`."""

    def score_slides(
        self, slides: Sequence[SlideFiles], max_tiles: int | None = None
    ) -> ProjectResults:
        """Score `slides`, on a sample of `max_tiles` tiles each if that is set."""
        project = self._create_project(slides, max_tiles)
        steps = {step.id: step for step in build_analysis_steps(project)}
        required_ids = include_ancestors(steps, [format_step_id(PREDICTIONS_KEY, COHORT)])
        with Runner(project, steps, is_quiet=True, accepts_loss=True) as runner:
            runner.selected_ids = required_ids
            if len(slides) <= _MAX_INLINE_SLIDE_COUNT:
                runner.workers = InlineWorkers()
            for step in (step for step in steps.values() if step.id in required_ids):
                try:
                    runner.execute_step(step)
                except StepFailed as error:
                    if runner.failures[step.id].exit_status == ConfigError.exit_status:
                        raise ConfigError(str(error)) from error
                    raise
        return ProjectResults(project, required_ids)

    def _create_project(self, slides: Sequence[SlideFiles], max_tiles: int | None) -> Project:
        table_path = self.temporary_directory / "slides.csv"
        config = self._build_config(table_path, max_tiles)
        project = create_temporary_project(self.temporary_directory, config, slides)
        text = self._format_slide_table([slide.slide_id for slide in slides])
        if not table_path.exists() or table_path.read_text("utf-8") != text:
            table_path.write_text(text, "utf-8")
            project.fingerprints.add_complete_file(table_path)
        return replace(project, plugin_directory=self.plugins.project_directory)

    def _build_config(self, table_path: Path, max_tiles: int | None) -> Config:
        cohort = Cohort.model_validate(
            {
                "slides" if self.takes_slides else "features": Path("/"),
                "slide_table": table_path,
                "clinical": [table_path] if self.patient_values else [],
            }
        )
        options = {}
        for option, value in self.patient_values.items():
            column_names = list(_build_columns(option, value))
            options[option] = column_names if isinstance(value, list | tuple) else column_names[0]
        study = Study.model_validate(
            {
                "apply": COHORT,
                "model": str(self.manifest.folder),
                "method": self.plugins.method,
                "encoder": self.plugins.encoder,
                "slides": "all",
                "tiles": Tiles(max_per_slide=max_tiles) if max_tiles else Tiles(),
                "options": options,
            }
        )
        config = Config(cohorts={COHORT: cohort}, studies={STUDY: study}, seed=self.manifest.seed)
        return apply_manifest(config, STUDY, self.manifest)

    def _format_slide_table(self, slide_ids: list[str]) -> str:
        columns: dict[str, Any] = {
            "slide": slide_ids,
            "patient_id": slide_ids,
            "mpp": self.mpp,
            "preparation": self.preparation,
        }
        for option, value in self.patient_values.items():
            columns |= _build_columns(option, value)
        columns = {name: values for name, values in columns.items() if values is not None}
        return pl.DataFrame(columns).write_csv()


def _build_columns(option: str, value: object) -> dict[str, str]:
    """Return the clinical columns for `option`: one, or one for each item of a list `value`."""
    if isinstance(value, list | tuple):
        return {
            f"given_{option}_{index}": "" if item is None else str(item)
            for index, item in enumerate(value)
        }
    return {f"given_{option}": str(value)}
