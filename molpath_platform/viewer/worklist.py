"""The project's studies and cohorts, and the list of its slides with their patients' results."""

from urllib.parse import quote

import polars as pl

from molpath_platform.engine.freshness import StepState
from molpath_platform.paths import REPORTS_NAME
from molpath_platform.viewer.responses import Json, encode_columns
from molpath_platform.viewer.selection import Selection, list_models, list_variants
from molpath_platform.viewer.snapshot import Snapshot

_PATIENT_KEY = ["cohort", "patient_id"]
_SLIDE_KEY = ["cohort", "slide_id"]
_SLIDE_COLUMNS = ("site", "status", "reason", "has_image", "image_version", "preparation")
_PREDICTION_COLUMNS = (
    "split",
    "label",
    "predicted",
    "confidence",
    "prediction_set",
    "value",
    "risk",
    "unfamiliar",
)
_PROBABILITY_DECIMALS = 4
_MAX_OUTDATED_STEP_COUNT = 20


def describe_project(snapshot: Snapshot) -> Json:
    """Describe the state, cohorts and studies of the project."""
    config = snapshot.project.config
    slide_counts = dict(snapshot.slides["cohort"].value_counts().iter_rows())
    return {
        "name": snapshot.project.root.name,
        "simulated": config.simulated,
        "state": "never_run" if snapshot.slides.is_empty() else "ready",
        "version": snapshot.version,
        "config_error": snapshot.config_error,
        "outdated": snapshot.get_derived_value("outdated", lambda: _list_outdated_steps(snapshot)),
        "cohorts": [
            {"name": name, "has_slides": bool(cohort.slides), "slide_count": slide_counts[name]}
            for name, cohort in config.cohorts.items()
            if name in slide_counts
        ],
        "studies": [_describe_study(snapshot, name) for name in config.studies],
    }


def _list_outdated_steps(snapshot: Snapshot) -> list[Json]:
    """List the rows of `asset_status` of the steps that are not current, failed ones first."""
    statuses = snapshot.read_table("asset_status").filter(pl.col("status") != StepState.CURRENT)
    is_failed = pl.col("status") == StepState.FAILED
    return statuses.sort(~is_failed, maintain_order=True).head(_MAX_OUTDATED_STEP_COUNT).to_dicts()


def _describe_study(snapshot: Snapshot, name: str) -> Json:
    study = snapshot.project.config.studies[name]
    has_report = (snapshot.project.root / REPORTS_NAME / f"{name}.html").is_file()
    selections = [Selection(name, row) for row in list_models(snapshot, name) if not row["variant"]]
    return {
        "name": name,
        "method": study.method,
        "cohorts": list(study.cohorts),
        "report_url": f"../{REPORTS_NAME}/{quote(name)}.html" if has_report else None,
        "targets": [
            {
                "name": selection.target,
                "kind": selection.kind,
                "classes": selection.classes,
                "reason": selection.model["reason"],
            }
            for selection in selections
        ],
    }


def build_worklist(snapshot: Snapshot, selection: Selection) -> Json:
    """List every slide of the project, with the results of `selection`."""
    snapshot.require_results()
    return selection.to_json() | encode_columns(get_worklist_frame(snapshot, selection))


def get_worklist_frame(snapshot: Snapshot, selection: Selection) -> pl.DataFrame:
    """Return the rows of `build_worklist`, which the snapshot caches."""
    return snapshot.get_derived_value(
        ("worklist", selection.study, selection.target),
        lambda: _join_results(snapshot, selection),
    )


def _join_results(snapshot: Snapshot, selection: Selection) -> pl.DataFrame:
    study = snapshot.project.config.studies.get(selection.study or "")
    slides = snapshot.slides.select(*_PATIENT_KEY, "slide_id", *_SLIDE_COLUMNS)
    parts = []
    for preparation, variant in list_variants(snapshot, selection).items():
        is_prepared = pl.col("preparation").eq_missing(preparation)
        if len(prepared_slides := slides.filter(is_prepared)):
            slides = slides.filter(~is_prepared)
            parts.append(_join_predictions(snapshot, variant, selection.classes, prepared_slides))
    parts.append(_join_predictions(snapshot, selection, selection.classes, slides))
    labels = snapshot.read_table(
        "labels", [*_PATIENT_KEY, "target", "label", "time", "event"], study=selection.study
    )
    labels = labels.filter(pl.col("target").fill_null("") == selection.target).drop("target")
    exclusions = snapshot.read_table(
        "study_slides", [*_SLIDE_KEY, "left_out"], study=selection.study
    )
    return (
        pl.concat(parts)
        .join(labels, on=_PATIENT_KEY, how="left", suffix="_in_table")
        .join(exclusions.unique(_SLIDE_KEY), on=_SLIDE_KEY, how="left")
        .with_columns(
            label=pl.coalesce("label", "label_in_table"),
            in_study=pl.col("cohort").is_in(list(study.cohorts) if study else []),
            is_wrong=(pl.col("predicted") != pl.col("label")).fill_null(False),
            is_unsure=(pl.col("prediction_set").list.len() > 1).fill_null(False),
            is_unfamiliar=pl.col("unfamiliar").fill_null(False),
        )
        .drop("label_in_table", "unfamiliar")
        .sort(*_PATIENT_KEY, "slide_id", nulls_last=True)
    )


def _join_predictions(
    snapshot: Snapshot, variant: Selection, classes: list[str], slides: pl.DataFrame
) -> pl.DataFrame:
    """Add the predictions of `variant` to `slides`, with scores in the order of `classes`."""
    filters = variant.id_columns
    patients = snapshot.read_table(
        "patient_predictions", [*_PATIENT_KEY, *_PREDICTION_COLUMNS], **filters
    )
    scores = snapshot.read_table("patient_scores", [*_PATIENT_KEY, "class", "score"], **filters)
    class_scores = [
        pl.col("score").filter(pl.col("class") == name).sum().round(_PROBABILITY_DECIMALS)
        for name in classes
    ]
    scores = scores.group_by(_PATIENT_KEY).agg(
        expression.alias(f"score_{index}") for index, expression in enumerate(class_scores)
    )
    score_list = pl.concat_list(pl.exclude(_PATIENT_KEY)) if classes else pl.lit(None)
    slide_predictions = snapshot.read_table(
        "slide_predictions", [*_SLIDE_KEY, "predicted", "confidence", "value", "risk"], **filters
    ).select(
        *_SLIDE_KEY,
        slide_predicted="predicted",
        slide_confidence=pl.col("confidence").round(_PROBABILITY_DECIMALS),
        slide_value=pl.coalesce("value", "risk"),
    )
    return (
        slides.join(patients, on=_PATIENT_KEY, how="left")
        .join(scores.select(*_PATIENT_KEY, scores=score_list), on=_PATIENT_KEY, how="left")
        .join(slide_predictions, on=_SLIDE_KEY, how="left")
        .with_columns(pl.col("confidence").round(_PROBABILITY_DECIMALS))
    )
