"""The results of a study and of each of its targets, as section builders receive them."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import polars as pl

from molpath_platform.assets.plan import AssetPlan, format_study_key
from molpath_platform.assets.studies.metrics import load_scored_patients, scan_study_table
from molpath_platform.assets.studies.report.galleries import GalleryBuilder
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.config.cohorts import DAYS_PER_UNIT
from molpath_platform.config.outcomes import Dates, Outcome
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.methods.registry import METHODS
from molpath_platform.reports.content import CaptionedImage, Finding, ReportFigure
from molpath_platform.reports.evaluation_set import EvaluationSet, list_plotted_classes
from molpath_platform.reports.findings import IS_OVERALL, assess_result
from molpath_platform.reports.formatting import format_number, format_scope_title
from molpath_platform.reports.target import TargetReport
from molpath_platform.studies.evaluation import (
    filter_labelled,
    iter_evaluation_sets,
    read_row_groups,
    select_first_repeat,
)
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.roles import SEEN

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_OPEN_TARGET_COUNT = 3
_MAX_SCREEN_GALLERY_COUNT = 5


class StudyResults:
    """Read the stored results of a study.

    Args:
        context: A context that can read the parents of the study's report step.
        name: The study's key in the config.
        reads_slides: Whether slide images may be rendered.
    """

    def __init__(self, context: StepContext, name: str, *, reads_slides: bool = True) -> None:
        self.context = context
        self.name = name
        self.display = context.project.config.display
        self.config = context.project.config
        self.study = self.config.studies[name]
        self.model = load_current_model(context, name)
        self.method = METHODS[self.model.method]
        self.asset_plan = AssetPlan(context.project)
        self._reads_slides = reads_slides
        self._frames: dict[tuple[str, str], pl.DataFrame] = {}
        self.simulated = self.config.simulated or bool(
            self.read_table("model", "models")["simulated"].any()
        )

    @cached_property
    def targets(self) -> list[TargetResults]:
        """The results of each target and variant, except the members of an ensemble."""
        targets = self.model.targets
        return [TargetResults(self, target) for target in targets if not target.variant.is_part]

    @property
    def main_targets(self) -> list[TargetResults]:
        """The results of each target's main model."""
        return [results for results in self.targets if results.variant is None]

    @property
    def is_screen(self) -> bool:
        """Whether there are so many targets that their own sections are collapsed and brief."""
        return len(self.main_targets) > _MAX_OPEN_TARGET_COUNT

    @property
    def baseline_titles(self) -> list[str]:
        """The display names of the columns of the clinical baseline."""
        return list(map(self.display.get_name, self.study.baseline))

    @property
    def prediction_step_ids(self) -> list[str]:
        """The id of each cohort's `predictions` step."""
        asset_key = format_study_key(self.name, "predictions")
        return [format_step_id(asset_key, cohort) for cohort in self.study.cohorts]

    @cached_property
    def patient_predictions(self) -> pl.DataFrame:
        """Every cohort's rows of that table, including those of patients who trained the model."""
        step_ids = self.prediction_step_ids
        frames = [self.context.read_table(step_id, "patient_predictions") for step_id in step_ids]
        return pl.concat(frames, how="diagonal")

    @cached_property
    def galleries(self) -> GalleryBuilder | None:
        """The renderer of slide images, or None if no slide can or may be read."""
        if not self._reads_slides:
            return None
        input_spec = self.asset_plan.get_input_spec(self.name)
        galleries = GalleryBuilder(self.context, self.name, self.model, input_spec)
        return galleries if galleries.slides else None

    def read_table(self, asset_name: str, table_name: str) -> pl.DataFrame:
        """Read a table of the study's unpartitioned asset `asset_name`, such as `metrics`.

        The table is empty if the asset is not materialized, or its record predates the table.
        """
        if (asset_name, table_name) not in self._frames:
            step_id = format_study_key(self.name, asset_name)
            record = self.context.records.get(step_id)
            declaration = self.context.project.store.tables[table_name]
            frame = declaration.build_frame([])
            if record and table_name in record.tables:
                frame = declaration.conform_frame(self.context.read_table(step_id, table_name))
            self._frames[asset_name, table_name] = frame
        return self._frames[asset_name, table_name]


class TargetResults(TargetReport):
    """Read the results of `target`, which is one of `study.model.targets`."""

    def __init__(self, study: StudyResults, target: TargetModel) -> None:
        self.study = study
        self.target = target
        self.display = study.display
        self.title = self.display.get_name(target.name or "groups")
        if target.variant.name:
            self.title += f" ({self.display.get_name(target.variant.name)})"
        self.classes: Sequence[str] = target.classes
        self.class_titles = {
            name: self.display.get_name(name, target.name) for name in target.classes
        }
        """The display name of each class."""
        self.variant = target.variant.name
        self.model_version = study.model.version
        self.options = study.method.Options.model_validate(study.model.options)
        self.has_slides = study.galleries is not None

    @cached_property
    def patients(self) -> pl.DataFrame:
        """The rows of `load_scored_patients`, with or without a label."""
        return load_scored_patients(self.study.context, self.study.name, self.target)

    @cached_property
    def evaluation_sets(self) -> list[EvaluationSet]:
        """The labelled patients of each cohort and split. The main result is the first."""
        if self.target.kind == "none" or not self.target.members:
            return []
        labelled = filter_labelled(self.patients, self.target)
        evaluation_sets = []
        for scope, rows in iter_evaluation_sets(labelled, self.study.study.train):
            cohort, split = scope["cohort"], scope["split"]
            cohort_name = cohort and self.display.get_name(cohort)
            title = format_scope_title(cohort_name, split, len(select_first_repeat(rows)))
            evaluation_sets.append(EvaluationSet(cohort, split, title, rows, read_row_groups(rows)))
        return sorted(evaluation_sets, key=lambda item: item.cohort is not None)

    @cached_property
    def plotted_indices(self) -> list[int]:
        """The indices of all classes, or of the positive one of two, which a threshold may name."""
        threshold_classes = self.read_table("calibration", "calibrations")["class"].drop_nulls()
        return list_plotted_classes(self.classes, next(reversed(threshold_classes.to_list()), None))

    @property
    def palette_titles(self) -> dict[str, str]:
        """`class_titles` in the order of their colours. Of two, the positive class is orange."""
        items = list(self.class_titles.items())
        return dict(items[::-1] if self.plotted_indices == [0] else items)

    @property
    def has_slide_cases(self) -> bool:
        """Whether slides are shown. In a screen, that is only for the targets with the lowest p."""
        if not self.study.is_screen:
            return True
        metrics = self.study.read_table("metrics", "metrics")
        rows = metrics.filter(
            IS_OVERALL, pl.col("variant").is_null(), pl.col("value") > 0.5, metric="auc"
        )
        names = rows.sort("p", "target", nulls_last=True)["target"].unique(maintain_order=True)
        return self.variant is None and self.target.name in names.head(_MAX_SCREEN_GALLERY_COUNT)

    def describe_missing_labels(self) -> str:
        """Return the clause that says why the target has no evaluation set."""
        splits = self.study.patient_predictions.filter(self.target.row_filter)["split"]
        if SEEN in splits:
            return "No patient has a label other than those who trained the model"
        return "No scored patient has a label"

    def assess_set(self, evaluation_set: EvaluationSet) -> list[Finding]:
        """Return the findings of `assess_result` for one of `evaluation_sets`."""
        return assess_result(
            self.read_metrics().filter(evaluation_set.row_filter),
            self.read_table("metrics", "baselines").filter(evaluation_set.row_filter),
            evaluation_set.groups.has_several_sites,
            self.study.baseline_titles,
        )

    def format_time(self, cohort: str, time: float) -> str:
        """Format a `time` from the `labels` of `cohort`, which is in days if its unit is known."""
        target = self.study.study.target
        has_dates = isinstance(target, Outcome) and isinstance(target.time, Dates)
        if not has_dates and not self.study.config.cohorts[cohort].time_unit:
            return format_number(time)
        unit = self.display.time_unit or "years"
        return f"{format_number(time / DAYS_PER_UNIT[unit], 1)} {unit}"

    def format_figure_name(self, name: str, evaluation_set: EvaluationSet) -> str:
        """Format a key of `Section.figures`: `name`, then the set unless it is the main one."""
        if evaluation_set is self.evaluation_sets[0]:
            return name
        return f"{name} {evaluation_set.cohort} {evaluation_set.split}"

    def read_table(self, asset_name: str, table_name: str) -> pl.DataFrame:
        """Read the target's rows of `StudyResults.read_table`."""
        return self.study.read_table(asset_name, table_name).filter(self.target.row_filter)

    def read_fit_table(self, table_name: str) -> pl.DataFrame:
        return self.read_table("model", table_name).filter(pl.col("fold").is_null())

    def read_prediction_table(self, table_name: str, **column_values: object) -> pl.DataFrame:
        study = self.study
        records = map(study.context.get_record, study.prediction_step_ids)
        is_method_table = table_name in study.method.patient_tables
        if is_method_table and any(table_name not in record.tables for record in records):
            # The predictions were stored before the method declared this table.
            return study.method.patient_tables[table_name].build_frame([])
        rows = scan_study_table(study.context, study.name, table_name, self.target)
        return rows.filter(True, **column_values).collect()

    def read_metrics(self) -> pl.DataFrame:
        return self.read_table("metrics", "metrics")

    def save_figures(
        self, figures: Mapping[str, Figure], previews: Collection[str] = ()
    ) -> dict[str, ReportFigure]:
        return {
            caption: ReportFigure(
                f"{caption}: {self.title}",
                partial(figures.__getitem__, caption),
                # The content of a figure that was drawn elsewhere is unknown.
                has_ids=True,
                is_preview=caption in previews,
            )
            for caption in figures
        }

    def render_slide_map(
        self, cohort: str, slide_id: str, squares: pl.DataFrame, side_um: float | None = None
    ) -> list[CaptionedImage]:
        if self.study.galleries is None:
            return []
        return self.study.galleries.render_class_map(
            cohort, slide_id, squares, list(self.class_titles.values()), side_um
        )

    def render_tiles(
        self,
        locations: pl.DataFrame,
        *,
        side_um: float | None = None,
        is_centred: bool = False,
        size_px: int = 160,
    ) -> list[CaptionedImage]:
        if self.study.galleries is None:
            return []
        return self.study.galleries.render_tiles(locations, side_um, is_centred, size_px)
