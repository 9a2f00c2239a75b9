"""The step that computes a study's `metrics`, `confusion` and `baselines` tables."""

from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from molpath_platform.assets.cohorts.labels import format_baseline_facet
from molpath_platform.assets.plan import LABELS, format_study_key
from molpath_platform.assets.studies.held_out import scan_held_out
from molpath_platform.assets.studies.training_data import (
    get_training_parents,
    load_current_model,
    load_training_patients,
    plan_models,
)
from molpath_platform.assets.tiles.patches import format_patches_key
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.studies.model_store import TargetModel

if TYPE_CHECKING:
    from molpath_platform.studies.splits import SplitPlan

_MAX_TILE_COUNT = 2_000_000
_PATIENT_KEY = ["cohort", "patient_id"]
_OUTCOME_COLUMNS = ("time", "event", "site", "baseline")


def build_metrics_step(
    project: Project, study_name: str, input_key: str, tiling: str | None
) -> Step:
    """Build the step that evaluates a study's predictions.

    Args:
        project: The loaded project.
        study_name: The study's key in the config.
        input_key: Key of the asset that holds the study's per-slide inputs.
        tiling: The name of the study's tiling, or None if it has no pixels.
    """
    study = project.config.studies[study_name]
    asset = Asset(
        format_study_key(study_name, "metrics"),
        "Accuracy, AUC and other metrics with 95% intervals, for the study and for its site, "
        "colour and clinical baselines.",
        f"studies/{study_name}",
        ("metrics", "baselines", "confusion", "decision_curves"),
        code_version="3",
        kinds=("scipy",),
    )
    predictions_key = format_study_key(study_name, "predictions")
    parents = depend_on_whole(
        format_study_key(study_name, "model"),
        *(format_step_id(predictions_key, cohort_name) for cohort_name in study.cohorts),
    )
    if not study.model:
        parents |= get_training_parents(project, study_name, input_key)
    if tiling and not study.model:
        patches_key = format_patches_key(tiling)
        parents |= depend_on_whole(*(format_step_id(patches_key, name) for name in study.cohorts))
    for cohort_name in study.cohorts:
        parents[format_step_id(LABELS, cohort_name)] = (
            study_name,
            format_baseline_facet(study_name),
        )
    settings = {"seed": project.config.seed, "train": study.train}
    materialize = partial(_materialize_metrics, study_name, input_key, tiling)
    return Step(asset, None, materialize, parents, settings)


def scan_study_table(
    context: StepContext, study_name: str, table_name: str, target: TargetModel
) -> pl.LazyFrame:
    """Scan one target's rows of a table across a study's cohorts, without in-sample predictions.

    Args:
        context: The context of a step that depends on the table.
        study_name: The study's key in the config.
        table_name: `labels`, or a table of the study's `predictions` asset.
        target: The target and variant to select. `labels` has no variants.
    """
    cohort_names = context.project.config.studies[study_name].cohorts
    if table_name == "labels":
        frames = [
            context.scan_table(format_step_id(LABELS, name), table_name) for name in cohort_names
        ]
        is_target = pl.col("target").eq_missing(target.name)
    else:
        frames = [scan_held_out(context, study_name, name, table_name) for name in cohort_names]
        is_target = target.row_filter
    return pl.concat(frames).filter(is_target, study=study_name)


def load_scored_patients(
    context: StepContext, study_name: str, target: TargetModel
) -> pl.DataFrame:
    """Load one target's patient predictions with their scores, thresholds and outcomes.

    Args:
        context: The context of a step that depends on the study's predictions and labels.
        study_name: The study's key in the config.
        target: The target and variant to select.

    Returns:
        One row per repeat, cohort and patient, in that order. Cohorts are in the study's order. A
        patient who is not cross-validated is in repeat 0 only.
    """
    scan_table = partial(scan_study_table, context, study_name, target=target)
    scores = (
        scan_table("patient_scores")
        .group_by(_PATIENT_KEY)
        .agg(scores="score", thresholds="threshold")
    )
    first_repeat = scan_table("patient_predictions").join(scores, on=_PATIENT_KEY, how="left")
    further_repeats = scan_table("repeat_predictions").filter(pl.col("repeat") > 0)
    outcomes = scan_table("labels").select(*_PATIENT_KEY, *_OUTCOME_COLUMNS)
    patients = pl.concat(
        [first_repeat.with_columns(repeat=0), further_repeats], how="diagonal_relaxed"
    ).join(outcomes, on=_PATIENT_KEY, how="left")
    cohort_names = context.project.config.studies[study_name].cohorts
    cohort_order = pl.col("cohort").cast(pl.Enum(cohort_names))
    return patients.sort("repeat", cohort_order, "patient_id").collect()


def _materialize_metrics(
    study_name: str, input_key: str, tiling: str | None, context: StepContext
) -> StepOutput:
    from molpath_platform.assets.studies.baselines import BaselineEvaluator, load_slide_colours
    from molpath_platform.assets.studies.cached_metrics import get_metric_rows
    from molpath_platform.studies.evaluation import (
        add_q_values,
        compute_confusion_rows,
        compute_decision_curve_rows,
        filter_labelled,
        iter_evaluation_sets,
    )

    config = context.project.config
    study = config.studies[study_name]
    model = load_current_model(context, study_name)
    split_plans = _plan_baseline_splits(context, study_name, input_key)
    colours = load_slide_colours(context, study_name, tiling) if tiling and split_plans else {}
    tables: dict[str, list[dict[str, Any]]] = {name: [] for name in context.step.asset.tables}
    for target in model.targets:
        if not target.members or target.kind == "none":
            continue
        id_columns = {"study": study_name, "model_version": model.version} | target.id_columns
        patients = filter_labelled(load_scored_patients(context, study_name, target), target)
        predictions_by_level = _load_predictions_by_level(context, study_name, target, patients)
        for level, predictions in predictions_by_level.items():
            for scope_columns, scope_rows in iter_evaluation_sets(predictions, study.train):
                for row in get_metric_rows(context, scope_rows, target, level):
                    tables["metrics"].append(id_columns | scope_columns | row)
                for row in compute_confusion_rows(scope_rows, target):
                    tables["confusion"].append(id_columns | scope_columns | {"level": level} | row)
                if level == "patient":
                    for row in compute_decision_curve_rows(scope_rows, target):
                        tables["decision_curves"].append(id_columns | scope_columns | row)
        if split_plan := split_plans.get((target.name, target.variant.name)):
            labels = scan_study_table(context, study_name, "labels", target).collect()
            slides = predictions_by_level["slide"]
            evaluator = BaselineEvaluator(split_plan, target, patients, slides, labels, colours)
            tables["baselines"] += (id_columns | row for row in evaluator.compute_rows())
    add_q_values(tables["metrics"])
    add_q_values(tables["baselines"])
    return StepOutput(tables, {"model_version": model.version})


def _plan_baseline_splits(
    context: StepContext, study_name: str, input_key: str
) -> dict[tuple[str | None, str | None], SplitPlan | None]:
    """Reconstruct the splits that the study was trained with, by (target, variant)."""
    if context.project.config.studies[study_name].model:
        # A pinned model's folds were drawn from labels that may have changed since.
        return {}
    model_plans = plan_models(
        context, study_name, load_training_patients(context, study_name, input_key)
    )
    return {(plan.target, plan.variant.name): plan.split_plan for plan in model_plans}


def _load_predictions_by_level(
    context: StepContext, study_name: str, target: TargetModel, patients: pl.DataFrame
) -> dict[str, pl.DataFrame]:
    """Load the predictions of the levels `patient`, `slide` and, for classification, `tile`."""
    outcomes = patients.lazy().filter(repeat=0).select(*_PATIENT_KEY, "time", "event")
    slides = (
        scan_study_table(context, study_name, "slide_predictions", target)
        .join(outcomes, on=_PATIENT_KEY)
        .sort(*_PATIENT_KEY, "slide_id")
        .collect()
    )
    predictions_by_level = {"patient": patients, "slide": slides}
    if target.kind == "classes":
        stride = int(slides["n_tiles"].sum()) // _MAX_TILE_COUNT + 1
        tiles = (
            scan_study_table(context, study_name, "tile_predictions", target)
            .filter(pl.col("label").is_not_null(), pl.col("tile") % stride == 0)
            .select(*_PATIENT_KEY, "split", "fold", "label", "predicted", "scores")
        )
        predictions_by_level["tile"] = tiles.collect(engine="streaming")
    return predictions_by_level
