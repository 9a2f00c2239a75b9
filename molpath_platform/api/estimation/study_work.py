"""Estimate a study's training and scoring, by timing one fit and its predictions on a sample."""

import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from molpath_platform import devices
from molpath_platform.api.estimation import sample_patients
from molpath_platform.api.estimation.costs import (
    Cost,
    CostLine,
    Measurement,
    grow_sample,
    measure_directory_bytes,
    measure_time,
)
from molpath_platform.api.estimation.slide_work import SlideBatch, SlideWork
from molpath_platform.assets.encoders import get_pinned_weights
from molpath_platform.assets.plan import SLIDES, AssetPlan, format_study_key
from molpath_platform.assets.studies.prediction_shards import write_tile_shard
from molpath_platform.assets.studies.training_data import (
    load_current_model,
    load_study_patients,
    load_training_patients,
    plan_models,
)
from molpath_platform.engine.cache import CacheEntry
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.locks import lock_gpu_if
from molpath_platform.engine.preview import Preview
from molpath_platform.engine.steps import format_step_id
from molpath_platform.errors import MolPathError, format_list
from molpath_platform.methods.base import Patient, TrainingData
from molpath_platform.methods.registry import METHODS, parse_options
from molpath_platform.studies.fitted_model import FittedModel, fit_calibrated_model
from molpath_platform.studies.model_store import StoredModel, TargetModel, save_model
from molpath_platform.studies.roles import FINAL
from molpath_platform.studies.scoring import Scorer

_MIN_PATIENTS_PER_SPLIT = 4
_MIN_STORED_TILE_COUNT = 2
_MIN_SCORED_TILE_COUNT = 16
_MAX_SCORED_PATIENT_COUNT = 64
_TIMED_EPOCH_COUNT = 3
_EPOCHS_PER_PATIENCE = 1.75
"""Early stopping cannot be foreseen. It takes `patience` epochs after the best one."""


@dataclass(frozen=True)
class TrainingWork:
    """Hold the estimate of a study's training."""

    cost: Cost
    max_cost: Cost
    """The cost if no network stops early."""


@dataclass
class StudySampler:
    """Estimate the study `study_name` of the dry run `preview`, with files in `directory`."""

    preview: Preview
    study_name: str
    slide_work: Sequence[tuple[SlideBatch, SlideWork]]
    directory: Path
    _sample_model: StoredModel | None = None
    _model_count: int = 1
    """How many of the study's targets and variants `_sample_model` stands for."""
    _tiles_per_slide: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._project = self.preview.runner.project
        self._study = self._project.config.studies[self.study_name]
        self._method = METHODS[self._study.method]
        self._asset_plan = AssetPlan(self._project)
        self._input_key = self._asset_plan.get_input_key(self.study_name)
        self._has_pixels = "pixels" in self._method.inputs
        self._fitted_model: FittedModel | None = None

    def estimate_training(self) -> TrainingWork:
        """Time the final fit of the first target, and scale it to all of the study's fits."""
        context = self._create_context(
            format_study_key(self.study_name, "model"), self._study.train
        )
        if missing_ids := [key for key in context.step.required if not context.records[key]]:
            raise MolPathError(f"It needs {format_list(missing_ids, 3)}, not yet computed.")
        patients_by_cohort = {
            cohort: self._resize_patients(cohort, patients)
            for cohort, patients in load_training_patients(
                context, self.study_name, self._input_key
            ).items()
        }
        all_plans = list(plan_models(context, self.study_name, patients_by_cohort))
        plans = [(plan, plan.split_plan) for plan in all_plans if plan.split_plan]
        if not plans:
            raise MolPathError(all_plans[0].reason or "No target can be trained.")
        fit_patients = [
            split_plan.select_repeat(repeat).build_training_data(key).patients
            for _, split_plan in plans
            for repeat in range(split_plan.repeat_count)
            for key in split_plan.select_repeat(repeat).model_keys
            if key != FINAL or not repeat
        ]
        plan, split_plan = plans[0]
        encoder_slug = self._asset_plan.pretrained_encoders.get(context.step.id)
        weights, _ = get_pinned_weights(context, self._asset_plan, encoder_slug)
        training = split_plan.select_repeat(0).build_training_data(FINAL)
        training = replace(training, variant=plan.variant.name, weights=weights)
        start_cost, predict_cost = self._time_fits(training)
        self._store_sample_model(TargetModel(plan.target, plan.kind, plan.variant))
        self._model_count = len(plans)

        assert self._fitted_model is not None
        # A fit is stored in the cache, and in the model's version.
        disk_cost = Cost(disk_bytes=2 * len(self._fitted_model.to_bytes()))
        target_count = len({plan.target for plan, _ in plans})
        stale_fraction = min(
            1, self.preview.estimates[context.step.id].training_count / target_count
        )
        costs = [
            sum((predict_cost(patients, count) + disk_cost for patients in fit_patients), Cost())
            for count in self._count_epochs()
        ]
        return TrainingWork(
            *(self._set_wall_time(start_cost + cost * stale_fraction) for cost in costs)
        )

    def estimate_scoring(self, cohort: str) -> tuple[int, int, Cost]:
        """Return the numbers of slides and tiles of `cohort` to score, and the cost of that."""
        step_id = format_step_id(format_study_key(self.study_name, "predictions"), cohort)
        context = self._create_context(step_id, [cohort])
        patients = load_study_patients(context, self.study_name, cohort, self._input_key)
        patients = self._resize_patients(cohort, patients)
        slide_count = self._count_unscored_slides(step_id, cohort, patients)
        if not slide_count:
            return 0, 0, Cost()
        tile_count = round(slide_count * self._tiles_per_slide[cohort])
        if (
            not context.records[format_study_key(self.study_name, "model")]
            and not self._sample_model
        ):
            raise MolPathError("It needs a model that could not be timed.")
        model = self._sample_model or load_current_model(context, self.study_name)
        if self._has_pixels:
            measure = partial(self._score_tiles, model, patients[0])
            limits = (_MIN_SCORED_TILE_COUNT, round(self._tiles_per_slide[cohort]))
            start_cost, line = _time_samples(measure, *limits)
            cost = line.predict_cost(self._tiles_per_slide[cohort]) * slide_count
        else:
            measure = partial(self._score_patients, model, patients)
            start_cost, line = _time_samples(
                measure, 1, min(len(patients), _MAX_SCORED_PATIENT_COUNT)
            )
            cost = line.predict_cost(slide_count)
        cost *= self._model_count
        if self._sample_model and cohort in self._study.train:
            # Only the first repeat has tile rows.
            cost = replace(cost * self._study.repeats, disk_bytes=cost.disk_bytes)
        return slide_count, tile_count, self._set_wall_time(start_cost + cost)

    def _create_context(self, step_id: str, cohorts: Sequence[str]) -> StepContext:
        """Return the context of `step_id`, with borrowed inputs for `cohorts` that lack theirs."""
        runner = self.preview.runner
        step = runner.steps[step_id]
        for parent_id in step.parents:
            if "encoders" in runner.steps[parent_id].asset.tables:
                runner.execute_step(runner.steps[parent_id])
        context = runner.create_context(step)
        records = dict(context.records)
        store = self._project.store
        for cohort in cohorts:
            input_id = format_step_id(self._input_key, cohort)
            works = [
                (batch, work) for batch, work in self.slide_work if input_id in work.sample_records
            ]
            if works:
                batch, work = max(works, key=lambda pair: len(pair[0].paths))
                slides_record = store.get_record(format_step_id(SLIDES, cohort))
                assert slides_record is not None
                slides = (
                    store.scan_table(slides_record, "slide_files").filter(status="ok").collect()
                )
                sample_record = work.sample_records[input_id]
                records[input_id] = sample_patients.borrow_inputs(
                    store, sample_record, slides["slide_id"]
                )
                self._tiles_per_slide[cohort] = work.tile_count / len(batch.paths)
            elif record := records[input_id]:
                rows = store.scan_table(record, next(iter(record.tables)))
                mean_count = rows.select(pl.col("n_tiles").mean()).collect().item()
                self._tiles_per_slide[cohort] = mean_count or 0
            else:
                raise MolPathError(f"It needs {input_id}, which could not be timed.")
        return replace(context, records=records)

    def _resize_patients(self, cohort: str, patients: list[Patient]) -> list[Patient]:
        """Give the bags that hold only a sample of a slide's embeddings their expected size."""
        input_id = format_step_id(self._input_key, cohort)
        is_sampled = any(input_id in work.sample_records for _, work in self.slide_work)
        is_complete = bool(self._project.config.cohorts[cohort].features)
        if "embeddings" not in self._method.inputs or is_complete or not is_sampled:
            return patients
        tile_count = max(1, round(self._tiles_per_slide[cohort]))
        return [sample_patients.resize_embeddings(patient, tile_count) for patient in patients]

    def _time_fits(
        self, training: TrainingData
    ) -> tuple[Cost, Callable[[Sequence[Patient], float], Cost]]:
        """Return the start-up cost, and the cost of a fit as a function of patients and epochs."""
        class_count = max(2, len(training.target.classes))
        min_count = len(training.splits) * max(_MIN_PATIENTS_PER_SPLIT, class_count)
        if self._has_pixels:
            sample = sample_patients.select_training_patients(training, min_count)
            max_tile_count = getattr(
                self._asset_plan.input_specs[self._input_key], "max_stored_tiles", 0
            )
            stored_counts = [min(count, max_tile_count) for count in self._tiles_per_slide.values()]
            stored_count = sum(stored_counts) / len(stored_counts)
            measure_tiles = partial(self._fit_tiles, sample)
            start_cost, line = _time_samples(
                measure_tiles, _MIN_STORED_TILE_COUNT, round(stored_count)
            )

            def predict_tile_cost(patients: Sequence[Patient], epoch_count: float) -> Cost:
                tile_count = sample_patients.count_slides(patients) * stored_count
                return line.predict_cost(tile_count * epoch_count)

            return start_cost, predict_tile_cost
        measure_patients = partial(self._fit_patients, training)
        start_cost, line = _time_samples(measure_patients, min_count, len(training.patients))
        epoch_ratio = 0.0
        if max(self._count_epochs()) > 1:
            longer = measure_patients(round(line.largest.size), _TIMED_EPOCH_COUNT)
            epoch_s = (longer.cost - line.largest.cost).cpu_s / (_TIMED_EPOCH_COUNT - 1)
            epoch_ratio = epoch_s / line.largest.cost.cpu_s

        def predict_patient_cost(patients: Sequence[Patient], epoch_count: float) -> Cost:
            return line.predict_cost(len(patients)) * (1 + (epoch_count - 1) * epoch_ratio)

        return start_cost, predict_patient_cost

    def _fit_tiles(self, training: TrainingData, tile_count: int) -> Measurement:
        patients = [
            sample_patients.limit_pixels(patient, tile_count) for patient in training.patients
        ]
        return Measurement(
            tile_count * len(patients), self._time_fit(replace(training, patients=patients), 1)
        )

    def _fit_patients(
        self, training: TrainingData, patient_count: int, epoch_count: int = 1
    ) -> Measurement:
        sample = sample_patients.select_training_patients(training, patient_count)
        return Measurement(len(sample.patients), self._time_fit(sample, epoch_count))

    def _time_fit(self, training: TrainingData, epoch_count: int) -> Cost:
        options: Any = parse_options(self._study)
        if "epochs" in type(options).model_fields:
            options = options.model_copy(update={"epochs": epoch_count})
        checkpoint_directory = Path(tempfile.mkdtemp(dir=self.directory))
        training = replace(training, get_checkpoint_path=checkpoint_directory.joinpath)
        fit = partial(fit_calibrated_model, self._method, options, training, self._study.coverage)
        with lock_gpu_if(self._method.uses_gpu):
            (self._fitted_model, _), cost = measure_time(fit)
        return cost

    def _count_epochs(self) -> tuple[float, float]:
        """Return the expected and the maximum number of epochs, which are 1 without epochs."""
        options: Mapping[str, Any] = parse_options(self._study).model_dump()
        max_count = options.get("epochs", 1)
        return min(max_count, _EPOCHS_PER_PATIENCE * options.get("patience", max_count)), max_count

    def _store_sample_model(self, target: TargetModel) -> None:
        assert self._fitted_model is not None
        path = Path(tempfile.mkdtemp(dir=self.directory)) / "0-final.safetensors"
        path.write_bytes(self._fitted_model.to_bytes())
        self._sample_model = save_model(
            path.parent,
            method=self._study.method,
            options=parse_options(self._study).model_dump(mode="json"),
            contract={},
            targets=[
                replace(target, classes=self._fitted_model.classes, members={FINAL: path.name})
            ],
            roles=[{}],
            files={path.name: path},
        )

    def _count_unscored_slides(self, step_id: str, cohort: str, patients: list[Patient]) -> int:
        slide_count = sample_patients.count_slides(patients)
        model_key = format_study_key(self.study_name, "model")
        record = self._project.store.get_record(step_id)
        model_record = self._project.store.get_record(model_key)
        if self._sample_model or not record or not model_record:
            return slide_count
        if record.data["model_version"] != model_record.data["model_version"]:
            return slide_count
        work = self.preview.estimates.get(format_step_id(self._input_key, cohort))
        return min(slide_count, len(work.slide_paths) if work else 0)

    def _score_tiles(self, model: StoredModel, patient: Patient, tile_count: int) -> Measurement:
        cost = self._time_scoring(model, [sample_patients.limit_pixels(patient, tile_count)])
        return Measurement(tile_count, cost)

    def _score_patients(
        self, model: StoredModel, patients: Sequence[Patient], patient_count: int
    ) -> Measurement:
        sample = patients[:: len(patients) // patient_count][:patient_count]
        return Measurement(sample_patients.count_slides(sample), self._time_scoring(model, sample))

    def _time_scoring(self, model: StoredModel, patients: Sequence[Patient]) -> Cost:
        cache_directory = Path(tempfile.mkdtemp(dir=self.directory))

        def get_cache_entry(key: str) -> CacheEntry:
            return CacheEntry(cache_directory, uuid.uuid4().hex)

        labels: list[dict[str, str | None]] = [{} for _ in model.targets]
        scorer = Scorer(model, self.study_name, "", labels, get_cache_entry)
        store = self._project.store
        with lock_gpu_if(self._method.uses_gpu):
            shard, cost = measure_time(partial(write_tile_shard, store, scorer, iter(patients)))
        shard_bytes = (store.root / shard.file).stat().st_size
        return replace(cost, disk_bytes=shard_bytes + measure_directory_bytes(cache_directory))

    def _set_wall_time(self, cost: Cost) -> Cost:
        """Limit the wall time of work on the CPU to its CPU time, so other load does not count."""
        if self._method.uses_gpu and devices.list_accelerators():
            return cost
        return replace(cost, wall_s=min(cost.wall_s, cost.cpu_s))


def _time_samples(
    measure: Callable[[int], Measurement], limit: int, max_limit: int
) -> tuple[Cost, CostLine]:
    """Return the start-up cost of `measure`, and `grow_sample` with these arguments."""
    limit = max(1, min(limit, max_limit))
    warm_up = measure(limit)
    smallest = measure(limit)
    return warm_up.cost - smallest.cost, grow_sample(measure, smallest, limit, max_limit)
