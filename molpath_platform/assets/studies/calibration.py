"""Build a study's `calibration` step, which fits what `calibrate_on` and `threshold` ask for."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from molpath_platform.assets.plan import LABELS, format_study_key
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.config.calibration import Calibration, TargetCalibration
from molpath_platform.config.manifest import MANIFEST_NAME, Imported
from molpath_platform.config.studies import Study
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.errors import InputError, StudyError, format_list
from molpath_platform.files import compute_digest
from molpath_platform.studies.model_store import StoredModel
from molpath_platform.warehouse.schema import Row

# The patients' folds are in a table, since `molpath forget` erases rows by `patient_id`.
_FOLDS_TABLE_NAME = "_calibration_folds"


def format_calibration_key(study_name: str) -> str:
    """Return the asset key of the calibration of the study `study_name`."""
    return format_study_key(study_name, "calibration")


def get_calibration_parents(study_name: str, study: Study) -> dict[str, tuple[str, ...]]:
    """Return the parents that a step needs to call `load_calibrations`: one step, or none."""
    if _list_source_cohorts(study) or _get_imported_calibrations(study):
        return depend_on_whole(format_calibration_key(study_name))
    return {}


def build_calibration_steps(project: Project, study_name: str, input_key: str) -> Iterator[Step]:
    """Yield the step that calibrates a study's model, if the study or its export asks for one.

    Args:
        project: The project that defines the study.
        study_name: The name of the study.
        input_key: The key of the study's input asset.
    """
    study = project.config.studies[study_name]
    if not get_calibration_parents(study_name, study):
        return
    asset = Asset(
        format_calibration_key(study_name),
        "The recalibration and the threshold, fitted once for each fold of the labelled patients.",
        f"studies/{study_name}",
        ("calibrations",),
        kinds=("scipy",),
    )
    parents = depend_on_whole(format_study_key(study_name, "model"))
    for cohort_name in _list_source_cohorts(study):
        parents |= depend_on_whole(format_step_id(input_key, cohort_name))
        parents[format_step_id(LABELS, cohort_name)] = (study_name,)
    settings = study.model_dump(include={"calibrate_on", "threshold", "coverage", "train"})
    settings["seed"] = project.config.seed
    if imported := _get_imported_calibrations(study):
        settings["imported"] = compute_digest([stage.model_dump_json() for stage in imported])
    materialize = partial(_materialize_calibration, study_name, input_key)
    yield Step(asset, None, materialize, parents, settings)


def load_calibrations(context: StepContext, study_name: str) -> tuple[Calibration, ...]:
    """Load the calibrations of a study's imported model, followed by the study's own.

    Args:
        context: The context of a step that has the parents from `get_calibration_parents`.
        study_name: The name of the study.
    """
    study = context.project.config.studies[study_name]
    imported = _get_imported_calibrations(study)
    if not _list_source_cohorts(study):
        return imported
    key = format_calibration_key(study_name)
    calibration = Calibration.model_validate(context.get_data(key)["calibration"])
    patient_folds = context.read_table(key, _FOLDS_TABLE_NAME).explode("identity")
    targets = {
        index: target.model_copy(
            update={
                "fold_by_identity": dict(
                    patient_folds.filter(target_index=index).select("identity", "fold").iter_rows()
                )
            }
        )
        for index, target in calibration.targets.items()
    }
    return (*imported, calibration.model_copy(update={"targets": targets}))


def is_calibration_available(context: StepContext, study_name: str, model_version: str) -> bool:
    """Return whether `load_calibrations` would give the calibrations of `model_version`."""
    if not _list_source_cohorts(context.project.config.studies[study_name]):
        return True
    record = context.records[format_calibration_key(study_name)]
    data = record.data if record else {}
    return "calibration" in data and data["model_version"] == model_version


def _list_source_cohorts(study: Study) -> tuple[str, ...]:
    """Return the cohorts to whose labelled patients `study` fits a calibration, if it fits one."""
    if study.calibrate_on or not study.threshold:
        return study.calibrate_on
    return study.train or study.apply


def _get_imported_calibrations(study: Study) -> tuple[Calibration, ...]:
    return study.manifest.calibrations if isinstance(study, Imported) else ()


def _materialize_calibration(study_name: str, input_key: str, context: StepContext) -> StepOutput:
    study = context.project.config.studies[study_name]
    model = load_current_model(context, study_name)
    calibrations = list(_get_imported_calibrations(study))
    for calibration in calibrations:
        if not _matches_model(calibration, model):
            raise InputError(
                f"{model.directory / MANIFEST_NAME} has `calibrations` that do not match the "
                "model's classes. Ask for an unmodified copy."
            )
    # The rows omit parts of an imported calibration, so its digest is part of the output.
    data = {"model_version": model.version, "imported": context.step.settings.get("imported")}
    tables = {}
    reason_by_index: dict[int, str] = {}
    if _list_source_cohorts(study):
        calibration, tables[_FOLDS_TABLE_NAME], reason_by_index = _fit_calibration(
            context, study_name, input_key, model
        )
        calibrations.append(calibration)
        data["calibration"] = calibration.model_dump(mode="json")
    rows = [
        row | {"stage": stage}
        for stage, calibration in enumerate(calibrations)
        for index, target in calibration.targets.items()
        for row in _iter_fit_rows(calibration, target, model, index)
    ]
    rows += (
        model.targets[index].id_columns | {"stage": len(calibrations) - 1, "reason": reason}
        for index, reason in reason_by_index.items()
    )
    id_columns = {"study": study_name, "model_version": model.version}
    warnings = [
        f"{model.targets[index].title} keeps the model's own scores and calls. {reason}"
        for index, reason in reason_by_index.items()
    ]
    warnings += _iter_extrapolation_warnings(calibrations[-1], model)
    return StepOutput(
        {"calibrations": [id_columns | row for row in rows], **tables}, data, warnings=warnings
    )


def _fit_calibration(
    context: StepContext, study_name: str, input_key: str, model: StoredModel
) -> tuple[Calibration, pl.DataFrame, dict[int, str]]:
    """Return the study's calibration, its patients' folds, and why any target has none."""
    from molpath_platform.assets.studies.calibration_patients import (
        collect_labelled_scores,
        score_calibration_patients,
    )
    from molpath_platform.studies.calibration_fit import CalibrationFitter

    config = context.project.config
    study = config.studies[study_name]
    cohort_names = _list_source_cohorts(study)
    imported = _get_imported_calibrations(study)
    # A recalibration voids an imported threshold, so its rate is fitted again.
    threshold = study.threshold or (imported[-1].threshold if imported else None)
    patients = score_calibration_patients(
        context, study_name, input_key, cohort_names, model, imported
    )
    targets = {}
    fold_frames = []
    reason_by_index = {}
    for index, target in enumerate(model.targets):
        if not target.members or target.variant.is_part:
            continue
        if target.kind not in ("classes", "number"):
            reason_by_index[index] = "Only classes or a number can be calibrated."
            continue
        labelled_scores, rows = collect_labelled_scores(patients.filter(target.row_filter), target)
        fitter = CalibrationFitter(
            target.classes, bool(study.calibrate_on), threshold, study.coverage, config.seed
        )
        try:
            final, fold_adjustments, folds = fitter.cross_fit(labelled_scores)
        except StudyError as error:
            reason_by_index[index] = str(error)
            continue
        targets[index] = TargetCalibration(
            final=final,
            folds=tuple(fold_adjustments),
            adjusts_fold_models=rows["fold"].count() > 0,
        )
        row_folds = pl.Series(folds).gather(rows["patient_index"])
        fold_frames.append(
            rows.select("patient_id", "identity", target_index=index, fold=row_folds)
        )
    if reason_by_index and all(model.targets[index].variant.name for index in targets):
        index, reason = next(iter(reason_by_index.items()))
        raise StudyError(
            f"studies.{study_name}, target {model.targets[index].title} in "
            f"{format_list(cohort_names)}: {reason}"
        )
    calibration = Calibration(cohorts=cohort_names, threshold=threshold, targets=targets)
    return calibration, pl.concat(fold_frames), reason_by_index


def _iter_extrapolation_warnings(calibration: Calibration, model: StoredModel) -> Iterator[str]:
    from molpath_platform.studies.calibration_fit import format_extrapolation_warning

    titles = [
        model.targets[index].title
        for index, target in calibration.targets.items()
        if target.final.threshold and target.final.threshold.is_extrapolated
    ]
    if titles and calibration.threshold:
        yield f"{format_list(titles)}: {format_extrapolation_warning(calibration.threshold)}"


def _matches_model(calibration: Calibration, model: StoredModel) -> bool:
    """Return whether every index and length in `calibration` is valid for `model`."""
    for index, target in calibration.targets.items():
        if index >= len(model.targets):
            return False
        class_count = len(model.targets[index].classes)
        for adjustment in (target.final, *target.folds):
            if adjustment.threshold and adjustment.threshold.class_index >= class_count:
                return False
            fit = adjustment.recalibration
            expected_lengths = [class_count or 1, class_count, class_count]
            if (
                fit
                and list(map(len, (fit.shift, fit.thresholds, fit.set_floor))) != expected_lengths
            ):
                return False
    return True


def _iter_fit_rows(
    calibration: Calibration, target: TargetCalibration, model: StoredModel, target_index: int
) -> Iterator[Row]:
    """Yield the `calibrations` row of each fit of `target`."""
    target_model = model.targets[target_index]
    for fold, adjustment in ((None, target.final), *enumerate(target.folds)):
        row: Row = target_model.id_columns | {
            "cohorts": list(calibration.cohorts),
            "fold": fold,
            "n": adjustment.patient_count,
        }
        if fit := adjustment.recalibration:
            row |= {"scale": fit.scale, "shift": list(fit.shift)}
        if adjustment.threshold and calibration.threshold:
            row |= {
                "class": target_model.classes[adjustment.threshold.class_index],
                "n_class": adjustment.threshold.class_patient_count,
                "metric": calibration.threshold.metric,
                "required": calibration.threshold.rate,
                "confidence": calibration.threshold.confidence,
                "is_extrapolated": adjustment.threshold.is_extrapolated,
                "threshold": adjustment.threshold.probability,
            }
        yield row
