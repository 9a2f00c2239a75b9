"""Fit a study's models: one for each fold, and a final one on every training patient."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from molpath_platform.assets.encoders import get_pinned_weights
from molpath_platform.assets.inputs.bags import check_contract
from molpath_platform.assets.plan import AssetPlan
from molpath_platform.assets.studies.fit_cache import (
    INNER_SCORES_SUFFIX,
    attach_fit_files,
    has_inner_scores,
    is_fit_cached,
)
from molpath_platform.assets.studies.training_data import (
    ModelPlan,
    load_current_model,
    load_training_patients,
    plan_models,
)
from molpath_platform.engine.cache import CacheEntry
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.locks import lock_gpu_if
from molpath_platform.engine.progress import track_progress
from molpath_platform.engine.steps import WorkEstimate, format_step_id
from molpath_platform.errors import ConfigError, StudyError, format_suggestion
from molpath_platform.files import compute_digest, write_arrays, write_atomically, write_bytes
from molpath_platform.methods.base import Arrays, TrainingData, Variant
from molpath_platform.methods.registry import METHODS, parse_options
from molpath_platform.studies.cache_keys import list_fit_inputs
from molpath_platform.studies.model_store import (
    StoredModel,
    TargetModel,
    load_verified_model,
    save_model,
    write_model_digests,
)
from molpath_platform.studies.roles import FINAL, TRAIN, format_model_key

if TYPE_CHECKING:
    from molpath_platform.studies.splits import SplitPlan


@dataclass
class StudyTrainer:
    """Fit and store the models of one study, reusing cached fits."""

    context: StepContext
    study_name: str
    asset_plan: AssetPlan

    def __post_init__(self) -> None:
        self.study = self.context.project.config.studies[self.study_name]
        self.method = METHODS[self.study.method]
        self.options = parse_options(self.study)
        self.input_key = self.asset_plan.get_input_key(self.study_name)
        self._inner_frames: list[pl.DataFrame] = []

    def train_model(self) -> StoredModel:
        """Fit every target and variant, and store them as one model version.

        Raises:
            StudyError: The data supports none of the targets.
        """
        plans = self._list_plans()
        if not any(plan.split_plan for plan in plans):
            raise StudyError(
                " ".join(
                    f"studies.{self.study_name}, target {plan.target}: {plan.reason}"
                    for plan in plans
                )
            )
        contract = self._resolve_contract()
        base_model = self._load_base_model()
        if base_model is not None and not self.study.init_from:
            check_contract(
                base_model.contract,
                contract,
                f"studies.{self.study_name}: version {base_model.version} was trained on "
                "different input",
            )
        targets: list[TargetModel] = []
        roles_by_target = []
        source_paths: dict[str, Path] = {}
        for plan_index, plan in enumerate(plans):
            target = TargetModel(plan.target, plan.kind, plan.variant, reason=plan.reason)
            roles = _collect_roles(plan)
            if plan.split_plan:
                target, cache_paths = attach_fit_files(plan_index, target, self._fit_plan(plan))
                target = replace(
                    target,
                    n_patients=len(plan.split_plan.examples),
                    warnings=plan.split_plan.warnings + target.warnings,
                )
                source_paths |= cache_paths
            targets.append(target)
            roles_by_target.append(roles)
            if plan.split_plan:
                for part_name in self.method.parts:
                    part_variant = Variant(part_name, is_part=True)
                    targets.append(replace(target, variant=part_variant, tables={}))
                    roles_by_target.append(roles)
        model = save_model(
            self.context.project.store.models / self.study_name,
            method=self.study.method,
            options=self.options.model_dump(mode="json"),
            contract=contract,
            targets=targets,
            roles=roles_by_target,
            files=source_paths,
        )
        if self._inner_frames:
            with write_atomically(model.inner_scores_path) as temporary_path:
                pl.concat(self._inner_frames).write_parquet(temporary_path)
            write_model_digests(model)
        return model

    def estimate_work(self) -> WorkEstimate:
        """Count the targets that have an uncached fit, or all if a parent has no result yet."""
        if not all(self.context.records.values()):
            return WorkEstimate(training_count=self.study.target_count)
        untrained_targets = set()
        for plan in self._list_plans():
            for _, repeat, fold_key in _iter_fits(plan):
                _, entry = self._prepare_fit(plan, repeat, fold_key)
                if not is_fit_cached(entry) or self._lacks_inner_scores(plan, entry):
                    untrained_targets.add(plan.target)
        return WorkEstimate(training_count=len(untrained_targets))

    def _list_plans(self) -> list[ModelPlan]:
        patients_by_cohort = load_training_patients(self.context, self.study_name, self.input_key)
        return list(plan_models(self.context, self.study_name, patients_by_cohort))

    def _resolve_contract(self) -> dict[str, Any]:
        """Return the input signature of the training cohorts, which must all agree on it."""
        contracts = [
            self.context.get_data(format_step_id(self.input_key, cohort_name))
            for cohort_name in self.study.train
        ]
        reference = next(contract for contract in contracts if contract["n_features"])
        for cohort_name, contract in zip(self.study.train, contracts, strict=True):
            check_contract(
                reference,
                contract,
                f"studies.{self.study_name}: the input of cohort {cohort_name} differs from that "
                "of another training cohort",
            )
        return reference

    def _load_base_model(self) -> StoredModel | None:
        """Return the model that training starts from: `init_from`, or a version in `options`."""
        if self.study.init_from:
            return load_current_model(self.context, self.study.init_from)
        version = self.method.get_base_model_version(self.options)
        if not version:
            return None
        return load_model_version(self.context, self.study_name, version, "options")

    def _prepare_fit(
        self, plan: ModelPlan, repeat: int, fold_key: str
    ) -> tuple[TrainingData, CacheEntry]:
        """Return the training data of one fit, and the cache entry keyed by all of its inputs."""
        assert plan.split_plan is not None
        training_data = plan.split_plan.select_repeat(repeat).build_training_data(fold_key)
        base_model = self._load_base_model()
        encoder_slug = self.asset_plan.pretrained_encoders.get(self.context.step.id)
        weights, weights_version = get_pinned_weights(self.context, self.asset_plan, encoder_slug)
        target = training_data.target
        cache_key = compute_digest(
            self.context.step.asset.code_version,
            (self.study.method, self.options.model_dump(), self.study.coverage, training_data.seed),
            (plan.variant.name, weights_version, base_model and base_model.version),
            *list_fit_inputs(self.study.method, training_data.patients),
            (target.kind, target.classes, target.values.tolist(), target.events.tolist()),
            [validation_indices.tolist() for _, validation_indices in training_data.splits],
        )
        training_data = replace(training_data, variant=plan.variant.name, weights=weights)
        return training_data, self.context.project.get_cache_entry("fits", cache_key)

    def _fit_plan(self, plan: ModelPlan) -> dict[str, CacheEntry]:
        """Fit the models of `plan`, and return their cache entries by model key.

        Each fit is cached when it completes, so that training resumes after the last complete fold.
        """
        from molpath_platform.studies.inner_scores import build_inner_frame

        assert plan.split_plan is not None
        fits = list(_iter_fits(plan))
        description = f"{self.context.step.id} {plan.target or ''}"
        entries = {}
        inner_frames = []
        for model_key, repeat, fold_key in track_progress(fits, description, len(fits)):
            training_data, entry = self._prepare_fit(plan, repeat, fold_key)
            entries[model_key] = entry
            self.context.cache_entries.append(entry)
            if not is_fit_cached(entry) or self._needs_refit(plan, entry):
                self._fit_and_cache(training_data, entry)
                self.context.trained_models.add(f"{self.study_name} {plan.target}")
            if self._lacks_inner_scores(plan, entry):
                repeat_plan = plan.split_plan.select_repeat(repeat)
                self._fit_inner_folds(repeat_plan, fold_key, training_data, entry)
                self.context.trained_models.add(f"{self.study_name} {plan.target}")
            if not plan.variant.name and has_inner_scores(entry):
                with np.load(entry.get_path(INNER_SCORES_SUFFIX)) as arrays:
                    outputs = arrays["outputs"]
                inner_frames.append(
                    build_inner_frame(plan.target, model_key, training_data, outputs)
                )
        if len(inner_frames) == len(fits):
            self._inner_frames += inner_frames
        return entries

    def _lacks_inner_scores(self, plan: ModelPlan, entry: CacheEntry) -> bool:
        """Return whether `covariates` need inner held-out scores that the fit `entry` lacks."""
        is_stacked = self.study.covariates and plan.kind != "none" and not plan.variant.name
        return bool(is_stacked) and not has_inner_scores(entry)

    def _needs_refit(self, plan: ModelPlan, entry: CacheEntry) -> bool:
        """Return whether `entry` predates the caching of inner scores, and they are needed."""
        result = entry.read_result() if self._lacks_inner_scores(plan, entry) else None
        return result is not None and "has_held_out" not in result

    def _fit_inner_folds(
        self, split_plan: SplitPlan, fold_key: str, training_data: TrainingData, entry: CacheEntry
    ) -> None:
        """Add inner scores to the fit `entry` of a method that returns no held-out outputs."""
        from molpath_platform.studies.fitted_model import read_fitted_model
        from molpath_platform.studies.inner_scores import predict_inner_folds

        training_data = replace(training_data, base_model=self._load_base_arrays())
        with lock_gpu_if(self.method.uses_gpu):
            outputs = predict_inner_folds(
                self.method, self.options, split_plan, fold_key, training_data
            )
        outputs = read_fitted_model(entry.get_path(".safetensors")).calibrate_outputs(outputs)
        write_arrays(entry.get_path(INNER_SCORES_SUFFIX), outputs=outputs)
        result = entry.read_result() or {}
        entry.commit_result(result | {"files": [*result["files"], INNER_SCORES_SUFFIX]})

    def _load_base_arrays(self) -> Arrays | None:
        from molpath_platform.studies.fitted_model import load_fitted_model

        base_model = self._load_base_model()
        return load_fitted_model(base_model).method if base_model else None

    def _fit_and_cache(self, training_data: TrainingData, entry: CacheEntry) -> None:
        from molpath_platform.studies.fitted_model import fit_calibrated_model

        base_arrays = self._load_base_arrays()
        with lock_gpu_if(self.method.uses_gpu), entry.manage_checkpoints() as get_checkpoint_path:
            training_data = replace(
                training_data, base_model=base_arrays, get_checkpoint_path=get_checkpoint_path
            )
            fitted_model, fit_result = fit_calibrated_model(
                self.method, self.options, training_data, self.study.coverage
            )
            write_bytes(entry.get_path(".safetensors"), fitted_model.to_bytes())
            suffixes = [".safetensors"]
            if fit_result.held_out is not None:
                outputs = fitted_model.calibrate_outputs(fit_result.held_out)
                write_arrays(entry.get_path(INNER_SCORES_SUFFIX), outputs=outputs)
                suffixes.append(INNER_SCORES_SUFFIX)
            for table_name, frame in fit_result.tables.items():
                suffix = f".{table_name}.parquet"
                with write_atomically(entry.get_path(suffix)) as temporary_path:
                    frame.write_parquet(temporary_path)
                suffixes.append(suffix)
            entry.commit_result(
                {
                    "files": suffixes,
                    "has_held_out": fit_result.held_out is not None,
                    "classes": fitted_model.classes,
                    "tables": list(fit_result.tables),
                    "warnings": list(fit_result.warnings),
                },
            )


def load_model_version(
    context: StepContext, study_name: str, version: str, config_key: str
) -> StoredModel:
    """Load and verify a stored version of a study's model.

    Args:
        context: Supplies the project's store.
        study_name: The name of the study.
        version: The model version.
        config_key: The study's config key that names `version`, for the error message.

    Raises:
        ConfigError: The study has no such version.
    """
    study_directory = context.project.store.models / study_name
    stored_versions = sorted(path.name for path in study_directory.glob("[!.]*/"))
    if version not in stored_versions:
        raise ConfigError(
            f"studies.{study_name}.{config_key}: this study has no version {version!r}. "
            f"{format_suggestion(version, stored_versions)}"
        )
    return load_verified_model(study_directory / version)


def _collect_roles(plan: ModelPlan) -> dict[str, str]:
    """Return the role of each identity key, including those that trained a base model or gate."""
    roles = dict.fromkeys(sorted(plan.prior_training.identities), TRAIN)
    if plan.split_plan:
        examples = plan.split_plan.examples
        for example, role in zip(examples, plan.split_plan.stored_roles, strict=True):
            roles |= dict.fromkeys(example.identities, role)
    return roles


def _iter_fits(plan: ModelPlan) -> Iterator[tuple[str, int, str]]:
    """Yield each fit's stored model key, its repeat, and its key in that repeat's split plan."""
    if not plan.split_plan:
        return
    for repeat in range(plan.split_plan.repeat_count):
        for fold_key in plan.split_plan.select_repeat(repeat).model_keys:
            if fold_key != FINAL:
                yield format_model_key(int(fold_key), repeat), repeat, fold_key
    yield FINAL, 0, FINAL
