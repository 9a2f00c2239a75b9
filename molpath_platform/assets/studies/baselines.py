"""Evaluate a study's baselines: models of the site, of colour, or of clinical columns alone."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from molpath_platform.assets.tiles.patches import format_patches_key
from molpath_platform.cohorts.values import normalize_key
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.studies.baselines import (
    PatientValues,
    find_known_sites,
    predict_from_columns,
    raise_to_chance,
)
from molpath_platform.studies.evaluation import compute_metric_rows, iter_evaluation_sets
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.splits import SplitPlan
from molpath_platform.warehouse.schema import Row

type SlideKey = tuple[str, str]
"""A cohort's name and a slide id."""
type SlideColours = Mapping[SlideKey, tuple[int, list[float]]]
"""Each slide's number of kept tiles, and the mean and SD of each of their colour channels."""

_MIN_KNOWN_FRACTION = 0.5
_COLOUR_COLUMNS = ("red_mean", "green_mean", "blue_mean", "red_std", "green_std", "blue_std")


def load_slide_colours(context: StepContext, study_name: str, tiling: str) -> SlideColours:
    """Load the unnormalised colour of the slides of `study_name`, as measured on `tiling`."""
    colours = {}
    for cohort_name in context.project.config.studies[study_name].cohorts:
        parent_id = format_step_id(format_patches_key(tiling), cohort_name)
        quality = context.read_table(parent_id, "slide_quality").drop_nulls("colour_mean")
        rows = quality.select("slide_id", "kept", "colour_mean", "colour_std").iter_rows()
        for slide_id, tile_count, mean, std in rows:
            colours[cohort_name, slide_id] = (tile_count, mean + std)
    return colours


@dataclass(frozen=True)
class BaselineEvaluator:
    """Fit and evaluate the baselines of one target, on the study's splits and patients."""

    split_plan: SplitPlan
    target: TargetModel
    patients: pl.DataFrame
    """The study's labelled patient predictions, of every repeat."""
    slides: pl.DataFrame
    """The slide predictions of those patients."""
    labels: pl.DataFrame
    """The target's rows of `labels`, in the order of the study's cohorts."""
    colours: SlideColours
    """Empty if the study has no pixels."""

    def compute_rows(self) -> Iterator[Row]:
        """Yield the rows of `baselines` for each baseline whose inputs exist."""
        # Reversed, so that the first cohort's row takes precedence for a patient in several.
        rows = self.labels.reverse().select("patient_id", "site", "baseline").rows()
        yield from self._evaluate_sites({normalize_key(key): site for key, site, _ in rows})
        if self.colours:
            predictions = predict_from_columns(
                self.split_plan, self._average_colours(), self.patients
            )
            yield from self._evaluate_predictions("colour", predictions)
        if columns := {normalize_key(key): json.loads(text) for key, _, text in rows if text}:
            patients = self.patients.drop_nulls("baseline")
            predictions = predict_from_columns(self.split_plan, columns, patients)
            yield from self._evaluate_predictions("clinical", predictions)

    def _evaluate_sites(self, sites: dict[str, str | None]) -> Iterator[Row]:
        training_ids = [example.patient.id for example in self.split_plan.examples]
        if len({sites[normalize_key(patient_id)] for patient_id in training_ids}) < 2:
            return
        is_site_known = find_known_sites(self.split_plan, sites, self.patients)
        if is_site_known.any():
            columns = {key: {"site": site} for key, site in sites.items()}
            predictions = predict_from_columns(self.split_plan, columns, self.patients)
            # The site says nothing within a site, so the column that adds those metrics is dropped.
            predictions = predictions.drop("site").with_columns(is_site_known=is_site_known)
            yield from self._evaluate_predictions("site", predictions)

    def _evaluate_predictions(self, name: str, predictions: pl.DataFrame) -> Iterator[Row]:
        split_plan = self.split_plan
        for scope_columns, rows in iter_evaluation_sets(predictions, split_plan.study.train):
            # A model of the site cannot score a site that it has not seen, as under `split: site`.
            if name == "site" and rows["is_site_known"].sum() < _MIN_KNOWN_FRACTION * len(rows):
                continue
            for row in compute_metric_rows(rows, self.target, "patient", split_plan.seed):
                yield scope_columns | {"baseline": name} | raise_to_chance(row)

    def _average_colours(self) -> PatientValues:
        """Average the colour of each patient's slides, weighted by their numbers of tiles."""
        scored = self.slides.group_by("cohort", "patient_id", maintain_order=True).agg("slide_id")
        patient_slides = scored.reverse().rows() + [
            (example.cohort, example.patient.id, [bag.slide_id for bag in example.patient.slides])
            for example in self.split_plan.examples
        ]
        values = {}
        for cohort_name, patient_id, slide_ids in patient_slides:
            # A patient of several training cohorts also has slides that `cohort_name` lacks.
            slides = [self.colours.get((cohort_name, slide_id)) for slide_id in slide_ids]
            colour: list[float | None] = [None] * len(_COLOUR_COLUMNS)
            if any(slides):
                tile_counts, colours = zip(*filter(None, slides), strict=True)
                colour = np.average(colours, axis=0, weights=tile_counts).tolist()
            values[normalize_key(patient_id)] = dict(zip(_COLOUR_COLUMNS, colour, strict=True))
        return values
