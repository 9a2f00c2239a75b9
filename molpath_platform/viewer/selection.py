"""Resolve the study and the target that a request selects, and the inputs behind them."""

import json
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from molpath_platform.assets.input_specs import NucleusSpec, RegionSpec
from molpath_platform.errors import format_suggestion
from molpath_platform.methods.base import Method
from molpath_platform.methods.registry import METHODS
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.snapshot import Snapshot
from molpath_platform.warehouse.schema import Row


@dataclass(frozen=True)
class Selection:
    """Identify one model of a study. A project without studies or models has an empty one."""

    study: str | None = None
    model: Row = field(default_factory=dict)
    """The row of `models`."""

    @property
    def target(self) -> str:
        """Return the target's name, which is empty for an unsupervised study."""
        return self.model.get("target") or ""

    @property
    def kind(self) -> str:
        """Return `classes`, `number`, `survival` or `none`."""
        return self.model.get("kind") or "none"

    @property
    def classes(self) -> list[str]:
        """Return the classes, in the order of the scores."""
        return self.model.get("classes") or []

    @property
    def signature(self) -> dict[str, Any]:
        """Return the model's input signature."""
        return json.loads(self.model.get("contract") or "{}")

    @property
    def id_columns(self) -> Row:
        """Return the filters that select this model's rows. Without a model, they select none."""
        if not self.model:
            return {"study": None}
        return {name: self.model[name] for name in ("study", "target", "variant")}

    def to_json(self) -> dict[str, Any]:
        """Return the fields by which an answer states what was selected."""
        return {name: getattr(self, name) for name in ("study", "target", "kind", "classes")}


def list_models(snapshot: Snapshot, study: str) -> list[Row]:
    """List the rows of `models` of `study`, for every target and variant."""
    models = snapshot.get_derived_value("models", lambda: snapshot.read_table("models"))
    return models.filter(study=study).to_dicts()


def resolve_selection(snapshot: Snapshot, study: str | None, target: str | None) -> Selection:
    """Select the main model of `target` in `study`. For an empty name, select the first."""
    studies = snapshot.project.config.studies
    study = study or next(iter(studies), None)
    if study is None:
        return Selection()
    if study not in studies:
        message = f"There is no study {study}. {format_suggestion(study, studies)}"
        raise ViewerError(ErrorCode.NOT_FOUND, message)
    models = {row["target"]: row for row in list_models(snapshot, study) if not row["variant"]}
    if target and models and target not in models:
        suggestion = format_suggestion(target, filter(None, models))
        raise ViewerError(ErrorCode.NOT_FOUND, f"{study} has no target {target}. {suggestion}")
    fitted_models = (row for row in models.values() if not row["reason"])
    default_model = next(fitted_models, next(iter(models.values()), {}))
    return Selection(study, models.get(target, {}) if target else default_model)


def list_variants(snapshot: Snapshot, selection: Selection) -> dict[str, Selection]:
    """Return the other models of the selected target, by variant name."""
    return {
        row["variant"]: Selection(selection.study, row)
        for row in list_models(snapshot, selection.study or "")
        if row["variant"] and (row["target"] or "") == selection.target
    }


def select_slide_variant(snapshot: Snapshot, selection: Selection, slide: Row) -> Selection:
    """Return the model that scores `slide`: that of its preparation, if the study has one."""
    return list_variants(snapshot, selection).get(slide["preparation"], selection)


def find_method(selection: Selection) -> tuple[Method, Any] | None:
    """Return the method and the options of the selected model, unless its plugin is gone."""
    method = METHODS.get(selection.model.get("method", ""))
    if method is None:
        return None
    return method, method.Options.model_validate(json.loads(selection.model["options"]))


def find_tiling(snapshot: Snapshot, study: str | None, cohort: str) -> str | None:
    """Return the tiling that `study` uses for `cohort`, or else the cohort's first one."""
    plan = snapshot.asset_plan
    tilings = [name for name, cohorts in plan.tiled_cohorts.items() if cohort in cohorts]
    spec = plan.input_spec_by_study.get(study or "")
    if spec and spec.tiling in tilings:
        return spec.tiling
    if study in plan.feature_spec_by_study:
        return None  # Another study's rejected tiles would not explain this one's result.
    return min(tilings, key=lambda name: name in plan.gate_tilings.values(), default=None)


def find_nucleus_row(snapshot: Snapshot, study: str | None, slide: Row) -> Row | None:
    """Return the slide's row of `slide_nuclei` that `study` uses, or else the largest."""
    plan = snapshot.asset_plan
    spec = plan.input_spec_by_study.get(study or "")
    if isinstance(spec, RegionSpec):
        spec = plan.input_specs[spec.nuclei_key]
    tiling = spec.name if isinstance(spec, NucleusSpec) else ""
    rows = snapshot.read_table("slide_nuclei", **get_slide_key(slide), reason=None)
    rows = rows.sort(pl.col("tiling") == tiling, "n_found", descending=True)
    return next(rows.iter_rows(named=True), None)


def get_slide_key(slide: Row) -> dict[str, str]:
    """Return the filters that select the rows of `slide`."""
    return {"cohort": slide["cohort"], "slide_id": slide["slide_id"]}
