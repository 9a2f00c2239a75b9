"""Build a study's `model` step, which trains a model or loads a pinned or imported one."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import partial

import polars as pl

from molpath_platform.assets.plan import AssetPlan, format_encoder_key, format_study_key
from molpath_platform.assets.studies.model_training import StudyTrainer, load_model_version
from molpath_platform.assets.studies.training_data import (
    get_training_parents,
    rename_imported_target,
)
from molpath_platform.cohorts.targets import get_target_names
from molpath_platform.config.manifest import MANIFEST_NAME, Imported
from molpath_platform.config.studies import Study
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import WHOLE, Asset, Step, StepOutput, depend_on_whole
from molpath_platform.errors import ConfigError, InputError
from molpath_platform.files import compute_digest
from molpath_platform.methods.registry import (
    METHODS,
    get_plugin_versions,
    parse_options,
    resolve_study,
)
from molpath_platform.studies.model_store import DIGESTS_NAME, StoredModel, load_model
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import UnusedInputs, describe_unused_keys

_CODE_VERSION = "2"
_TRAINING_KEYS = ("folds", "repeats", "held_out", "split", "coverage", "baseline")


def build_model_step(project: Project, study_name: str, asset_plan: AssetPlan) -> Step:
    """Build the step that provides a study's model.

    Args:
        project: The project that defines the study.
        study_name: The name of the study.
        asset_plan: Supplies the study's input asset and pretrained weights.
    """
    config = project.config
    study = config.studies[study_name]
    asset = _build_asset(study_name, study)
    settings: dict[str, object] = {"simulated": config.simulated, "model": study.model}
    settings |= get_plugin_versions(study.method)
    if study.model:
        settings["training_keys"] = _list_training_keys(study)
        settings["options"] = study.options
    if isinstance(study, Imported):
        manifest = study.manifest
        file_names = (MANIFEST_NAME, *manifest.files) if manifest.files else ()
        source_paths = [manifest.folder / file_name for file_name in file_names]
        settings["targets"] = get_target_names(study)
        return Step(
            asset,
            None,
            partial(_materialize_imported_model, study_name, study),
            settings=settings,
            sources=partial(project.fingerprint_sources, *source_paths),
            is_quick=True,
        )
    if study.model:
        materialize = partial(_materialize_pinned_model, study_name)
        return Step(asset, None, materialize, settings=settings, is_quick=True)
    settings |= study.model_dump(
        include={"method", "folds", "repeats", "split", "coverage", "train", "classes"}
    )
    settings |= {"options": parse_options(study).model_dump(), "seed": config.seed}
    if study.covariates:
        settings["needs_inner_scores"] = True
    if len(study.train) > 1:
        settings["time_units"] = [config.cohorts[name].time_unit for name in study.train]
    parents = get_training_parents(project, study_name, asset_plan.get_input_key(study_name))
    if asset.key in asset_plan.pretrained_encoders:
        parents |= depend_on_whole(format_encoder_key(asset_plan.pretrained_encoders[asset.key]))
    return Step(
        asset,
        None,
        partial(_materialize_trained_model, study_name, asset_plan),
        parents,
        settings,
        estimate=lambda context: StudyTrainer(context, study_name, asset_plan).estimate_work(),
    )


def _build_asset(study_name: str, study: Study) -> Asset:
    method = METHODS[study.method]
    if study.model:
        description = f"The existing model {study.model}, loaded without training."
    else:
        description = method.describe(parse_options(study))
    return Asset(
        format_study_key(study_name, "model"),
        description,
        f"studies/{study_name}",
        ("models", *method.tables),
        f"{_CODE_VERSION}.{method.version}",
        ("pytorch",) if method.uses_gpu else ("scipy",),
    )


def _materialize_trained_model(
    study_name: str, asset_plan: AssetPlan, context: StepContext
) -> StepOutput:
    model = StudyTrainer(context, study_name, asset_plan).train_model()
    return _build_output(context, study_name, model)


def _materialize_pinned_model(study_name: str, context: StepContext) -> StepOutput:
    study = context.project.config.studies[study_name]
    model = load_model_version(context, study_name, study.model or "", "model")
    if model.method != study.method:
        raise ConfigError(
            f"studies.{study_name}.method: version {model.version} was trained with "
            f"{model.method}, not {study.method}."
        )
    return _build_output(context, study_name, model)


def _materialize_imported_model(
    study_name: str, study: Imported, context: StepContext
) -> StepOutput:
    manifest = study.manifest
    expected_digests = {
        manifest.folder / file_name: expected_digest
        for file_name, expected_digest in manifest.files.items()
    }
    for path, actual_digest in context.project.fingerprints.get_fingerprints(
        expected_digests
    ).items():
        if actual_digest != expected_digests[path]:
            raise InputError(
                f"{path} is missing, or is not as it was exported. Copy the model's directory "
                "again."
            )
    model = load_model(manifest.folder)
    if model.method != study.method:
        raise InputError(
            f"{manifest.folder}: {MANIFEST_NAME} names the method {study.method}, but the model "
            f"uses {model.method}. Ask for an unmodified copy."
        )
    for path in model.files:
        if manifest.files and path not in expected_digests:
            raise InputError(f"{path} is not listed in {MANIFEST_NAME}, so it cannot be verified.")
    model = rename_imported_target(study, model)
    output = _build_output(context, study_name, model, is_simulated=manifest.simulated)
    warnings = list(output.warnings)
    if manifest.simulated:
        warnings.append("The model was trained on simulated data.")
    return replace(output, files=[], warnings=warnings)


def _build_output(
    context: StepContext, study_name: str, model: StoredModel, *, is_simulated: bool = False
) -> StepOutput:
    config = context.project.config
    model_columns = {
        "method": model.method,
        "trained_at": datetime.fromisoformat(model.trained_at),
        "contract": json.dumps(model.contract),
        "options": json.dumps(model.options),
    }
    model_rows: list[Row] = []
    method_tables: dict[str, list[pl.DataFrame]] = {
        table_name: [] for table_name in METHODS[model.method].tables
    }
    for target in model.targets:
        id_columns = {"study": study_name, "model_version": model.version} | target.id_columns
        model_rows.append(
            {
                **id_columns,
                **model_columns,
                "kind": target.kind,
                "classes": target.classes or None,
                "n_patients": target.n_patients,
                "reason": target.reason,
                "simulated": is_simulated or config.simulated,
            }
        )
        for table_name, file_name_by_model_key in target.tables.items():
            for model_key, file_name in file_name_by_model_key.items():
                constants = id_columns | {"fold": int(model_key) if model_key.isdigit() else None}
                literals = [pl.lit(value).alias(name) for name, value in constants.items()]
                frame = pl.read_parquet(model.directory / file_name, glob=False)
                method_tables[table_name].append(frame.with_columns(literals))
    # A plugin's edit can change its predictions or report without changing the model's version.
    output_version = compute_digest(
        model.version,
        [target.name for target in model.targets],
        *get_plugin_versions(model.method).values(),
    )
    return StepOutput(
        {"models": model_rows, **{name: iter(frames) for name, frames in method_tables.items()}},
        {"model_version": model.version},
        {WHOLE: output_version},
        [*model.files, *model.private_files, model.directory / DIGESTS_NAME],
        warnings=_collect_warnings(context, study_name, model),
        unused=list(_iter_unused_keys(study_name, config.studies[study_name], model)),
    )


def _list_training_keys(study: Study) -> list[str]:
    """Return the keys that the config sets in `study`, and that only training would read."""
    declared = study.declared if isinstance(study, Imported) else study
    method_defaults = METHODS[study.method].study_defaults
    return [
        key
        for key in ("train", *_TRAINING_KEYS)
        if key in declared.model_fields_set
        and getattr(declared, key) not in (method_defaults.get(key), None, ())
        # A pinned model still pools the metrics of its training cohorts.
        and (key != "train" or isinstance(study, Imported))
        # A recalibration fits the prediction sets again.
        and (key != "coverage" or not study.calibrate_on)
    ]


def _iter_unused_keys(study_name: str, study: Study, model: StoredModel) -> Iterator[UnusedInputs]:
    """Yield the keys of `study` that have no effect, if it applies the existing `model`."""
    if not study.model:
        return
    method = METHODS[model.method]
    stored_options = method.Options.model_validate(model.options)
    keys = _list_training_keys(study)
    keys += (
        f"options.{name}"
        for name, value in parse_options(study)
        if name in study.options
        and name not in method.patient_column_options
        and value != getattr(stored_options, name)
    )
    reason = f"`model: {study.model}` is applied as it was trained. Remove `model` to retrain."
    if "train" in keys:
        reason += " The cohorts in `train` are only scored, as those in `apply` are."
    yield describe_unused_keys((f"studies.{study_name}.{key}" for key in keys), reason)


def _collect_warnings(context: StepContext, study_name: str, model: StoredModel) -> list[str]:
    config = context.project.config
    warnings = [
        f"No model for {target.title}: {target.reason}" for target in model.targets if target.reason
    ]
    warnings += dict.fromkeys(warning for target in model.targets for warning in target.warnings)
    study = resolve_study(config, config.studies[study_name])
    warnings += METHODS[model.method].get_study_warnings(study, config)
    return warnings
