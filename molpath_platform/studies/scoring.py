"""Score each patient with a fitted model that was not trained on them, if there is one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import polars as pl

from molpath_platform.cohorts.barcodes import parse_barcode
from molpath_platform.cohorts.values import normalize_key
from molpath_platform.config.calibration import Calibration
from molpath_platform.engine.cache import CacheEntry
from molpath_platform.files import compute_digest, write_arrays
from molpath_platform.methods.base import Arrays, Bag, Patient
from molpath_platform.methods.registry import METHODS
from molpath_platform.studies.adjustment import apply_adjustment, select_adjustments
from molpath_platform.studies.cache_keys import list_score_inputs
from molpath_platform.studies.examples import PATIENT_KEY_PREFIX, get_identity_keys
from molpath_platform.studies.fitted_model import FittedModel, read_fitted_model
from molpath_platform.studies.model_store import StoredModel, TargetModel
from molpath_platform.studies.outputs import MISSING_COORDINATE, predict_patient_arrays
from molpath_platform.studies.prediction_rows import (
    ScoredPatient,
    build_patient_columns,
    build_tile_frame,
    iter_detail_rows,
    iter_slide_columns,
)
from molpath_platform.studies.roles import (
    APPLIED,
    FINAL,
    SEEN,
    TRAIN,
    format_model_key,
    parse_fold_role,
)
from molpath_platform.studies.variants import filter_variant_slides
from molpath_platform.warehouse.schema import Row

type _EncodedTiles = tuple[np.ndarray, np.ndarray]
"""The output of `Method.encode` for some tiles, and their (x, y) coordinates."""

_TILES_PER_FRAME = 200_000
# Scoring a patient with fewer feature values than this is faster than reading cached scores.
_MIN_VALUES_TO_CACHE = 2_000_000
_MODEL_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class _ScoringTask:
    """Identify one patient to score for one of the model's targets."""

    target_index: int
    patient: Patient
    split: str
    model_file_name: str
    fold: int | None = None
    repeat: int = 0


@dataclass
class Scorer:
    """Score one cohort with a stored model, and accumulate the rows of the prediction tables."""

    model: StoredModel
    study_name: str
    cohort_name: str
    labels: list[dict[str, str | None]]
    """For each of the model's targets, the labels by patient id."""
    get_cache_entry: Callable[[str], CacheEntry]
    skips_seen: bool = False
    """Whether to leave out the patients that every fitted model was trained on."""
    calibrations: Sequence[Calibration] = ()
    """The results of `calibrate_on` and `threshold`, which adjust the model's scores in order."""
    rows_by_table: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    seen_ids: set[str] = field(default_factory=set)
    """Patients whose id or slides are in the training data of every fitted model."""

    def __post_init__(self) -> None:
        self._roles = self.model.read_roles()
        self._method = METHODS[self.model.method]
        self._options = self._method.Options.model_validate(self.model.options)
        max_file_bytes = max(path.stat().st_size for path in self.model.files)
        cache_size = max(len(self.model.targets), _MODEL_CACHE_BYTES // max_file_bytes)
        self._load_fitted_model = lru_cache(cache_size)(
            lambda file_name: read_fitted_model(self.model.directory / file_name)
        )

    def partition_patients(
        self, patients: list[Patient]
    ) -> tuple[list[Patient], dict[str, list[str]]]:
        """Split `patients` into those that the method accepts and those that it excludes.

        Returns:
            The accepted patients, sorted by fold so that large models are rarely reloaded, and the
            ids of the excluded patients by reason.
        """
        accepted_patients = []
        excluded_ids_by_reason = defaultdict(list)
        for patient in patients:
            if reason := self._method.get_exclusion_reason(self._options, patient):
                excluded_ids_by_reason[reason].append(patient.id)
            else:
                accepted_patients.append(patient)
        accepted_patients.sort(
            key=lambda patient: [task.model_file_name for task in self._iter_tasks(patient)]
        )
        return accepted_patients, excluded_ids_by_reason

    def score_patients(self, patients: Iterator[Patient]) -> Iterator[pl.DataFrame]:
        """Score `patients`, and yield their `tile_predictions` rows in batches.

        The rows of the other tables accumulate in `rows_by_table`.
        """
        targets = self.model.targets
        pending_by_target: dict[int, list[ScoredPatient]] = defaultdict(list)
        pending_tile_count = 0
        for patient in patients:
            tasks = list(self._iter_tasks(patient))
            # The arrays of a part are among those of its main target, under the part's name.
            main_tasks = [task for task in tasks if not targets[task.target_index].variant.is_part]
            arrays_by_file = self._predict_tasks(main_tasks)
            for task in tasks:
                variant = targets[task.target_index].variant
                prefix = f"{variant.name}." if variant.is_part else ""
                arrays = {
                    key.removeprefix(prefix): values
                    for key, values in arrays_by_file[task.model_file_name].items()
                    if key.startswith(prefix)
                }
                if not arrays:
                    continue
                fitted_model, arrays = self._adjust_scores(task, patient, arrays)
                slide_rows = self._add_patient_rows(task, fitted_model, arrays)
                if "tiles" in arrays:
                    pending_by_target[task.target_index].append(ScoredPatient(slide_rows, arrays))
                    pending_tile_count += len(arrays["tiles"])
            if pending_tile_count >= _TILES_PER_FRAME:
                for target_index in list(pending_by_target):
                    yield build_tile_frame(
                        targets[target_index], pending_by_target.pop(target_index)
                    )
                pending_tile_count = 0
        for target_index, scored_patients in pending_by_target.items():
            yield build_tile_frame(targets[target_index], scored_patients)

    def add_cohort_rows(self) -> None:
        """Add the rows that an unsupervised method computes after every patient is scored."""
        target = next(candidate for candidate in self.model.targets if candidate.members)
        if target.kind != "none" or not self.rows_by_table["patient_predictions"]:
            return
        arrays = self._load_fitted_model(target.members[FINAL]).method
        cohort_tables = self._method.analyse_cohort(arrays, self._options, self.rows_by_table)
        id_columns = self.get_id_columns(target)
        for table_name, rows in cohort_tables.items():
            self.rows_by_table[table_name] += (id_columns | row for row in rows)

    def get_id_columns(self, target: TargetModel) -> Row:
        """Return the columns that identify the rows of `target` in this study and cohort."""
        return {
            "study": self.study_name,
            "model_version": self.model.version,
            "cohort": self.cohort_name,
            **target.id_columns,
        }

    def _iter_tasks(self, patient: Patient) -> Iterator[_ScoringTask]:
        """Yield a task for each target and repeat that scores `patient`, and update `seen_ids`."""
        for index, (target, roles) in enumerate(zip(self.model.targets, self._roles, strict=True)):
            if not target.members:
                continue
            variant_patient = filter_variant_slides(target.variant, patient)
            if not variant_patient:
                continue
            role = find_patient_role(roles, patient)
            if role == SEEN:
                self.seen_ids.add(patient.id)
                if self.skips_seen:
                    continue
            folds = parse_fold_role(role)
            if not folds:
                yield _ScoringTask(index, variant_patient, role, target.members[FINAL])
            for repeat, fold in enumerate(folds):
                file_name = target.members[format_model_key(fold, repeat)]
                yield _ScoringTask(index, variant_patient, "cv", file_name, fold, repeat)

    def _predict_tasks(self, tasks: list[_ScoringTask]) -> dict[str, Arrays]:
        """Return the score arrays of one patient's `tasks` by model file name, using the cache."""
        entries = {}
        for task in tasks:
            bags = task.patient.slides
            if (
                bags[0].stream_features
                or sum(bag.n_tiles * len(bag.mean) for bag in bags) >= _MIN_VALUES_TO_CACHE
            ):
                cache_key = compute_digest(
                    self.model.version,
                    task.model_file_name,
                    *list_score_inputs(self.model.method, task.patient),
                )
                entries[task] = self.get_cache_entry(cache_key)
        arrays_by_task = {
            task: dict(np.load(entry.get_path(".npz")))
            for task, entry in entries.items()
            if entry.read_result()
        }
        uncached_tasks = [task for task in tasks if task not in arrays_by_task]
        for task, encoded_slides in self._encode_slides(uncached_tasks).items():
            fitted_model = self._load_fitted_model(task.model_file_name)
            arrays = predict_patient_arrays(
                self._method,
                self._options,
                fitted_model,
                task.patient,
                encoded_slides,
                includes_tiles=task.repeat == 0,
            )
            arrays_by_task[task] = arrays
            if task in entries:
                write_arrays(entries[task].get_path(".npz"), **arrays)
                entries[task].commit_result({"files": [".npz"]})
        return {task.model_file_name: arrays_by_task[task] for task in tasks}

    def _encode_slides(self, tasks: list[_ScoringTask]) -> dict[_ScoringTask, list[_EncodedTiles]]:
        """Encode the tiles of each slide of each task. A slide is read once for all tasks."""
        encoded: dict[tuple[_ScoringTask, Bag], _EncodedTiles] = {}
        for bag in dict.fromkeys(bag for task in tasks for bag in task.patient.slides):
            bag_tasks = [task for task in tasks if bag in task.patient.slides]
            models = [self._load_fitted_model(task.model_file_name).method for task in bag_tasks]
            for task, tiles in zip(bag_tasks, self._method.encode_slide(models, bag), strict=True):
                xy = tiles.xy
                if xy is None:
                    xy = np.full((len(tiles.values), 2), MISSING_COORDINATE)
                encoded[task, bag] = (tiles.values, xy)
        return {task: [encoded[task, bag] for bag in task.patient.slides] for task in tasks}

    def _adjust_scores(
        self, task: _ScoringTask, patient: Patient, arrays: Arrays
    ) -> tuple[FittedModel, Arrays]:
        """Return the fitted model of `task` and its `arrays`, after `calibrations`."""
        fitted_model = self._load_fitted_model(task.model_file_name)
        if self.model.targets[task.target_index].variant.is_part:
            return fitted_model.drop_thresholds(), arrays
        if not self.calibrations:
            return fitted_model, arrays
        for adjustment in select_adjustments(
            self.calibrations,
            task.target_index,
            _list_lookup_keys(patient),
            is_fold_model=task.fold is not None,
        ):
            fitted_model, arrays = apply_adjustment(adjustment, self._method, fitted_model, arrays)
        return fitted_model, arrays

    def _add_patient_rows(
        self, task: _ScoringTask, fitted_model: FittedModel, arrays: Arrays
    ) -> list[Row]:
        """Add the rows of `task` to `rows_by_table`, and return its `slide_predictions` rows."""
        patient = task.patient
        target = self.model.targets[task.target_index]
        id_columns = self.get_id_columns(target) | {"patient_id": patient.id}
        shared_columns: Row = id_columns | {
            "split": task.split,
            "fold": task.fold,
            "label": None if task.split == SEEN else self.labels[task.target_index].get(patient.id),
        }
        patient_row = shared_columns | build_patient_columns(fitted_model, arrays)
        if task.fold is not None:
            repeat_columns: Row = {"repeat": task.repeat}
            if fitted_model.classes:
                repeat_columns["scores"] = arrays["patient"].tolist()
                repeat_columns["thresholds"] = fitted_model.thresholds
            self.rows_by_table["repeat_predictions"].append(patient_row | repeat_columns)
        if task.repeat:
            return []
        slide_rows = [
            shared_columns | columns
            for columns in iter_slide_columns(fitted_model, patient, arrays)
        ]
        patient_row["unfamiliar"] = any(row["unfamiliar"] for row in slide_rows)
        patient_row["tile_spread"] = float(arrays.get("spread", np.nan))
        self.rows_by_table["patient_predictions"].append(patient_row)
        self.rows_by_table["slide_predictions"] += slide_rows
        for table_name, row in iter_detail_rows(fitted_model, arrays):
            self.rows_by_table[table_name].append(id_columns | row)
        return slide_rows


def find_patient_role(roles: dict[str, str], patient: Patient) -> str:
    """Return the role of `patient`, by their id and slides, in one target's stored `roles`."""
    patient_roles = {roles[key] for key in _list_lookup_keys(patient) if key in roles}
    if len(patient_roles) > 1 or TRAIN in patient_roles:
        return SEEN
    return patient_roles.pop() if patient_roles else APPLIED


def _list_lookup_keys(patient: Patient) -> list[str]:
    keys = get_identity_keys(patient)
    # In `molpath predict`, a patient's id is the name of their slide.
    if barcode := parse_barcode(patient.id):
        keys.append(PATIENT_KEY_PREFIX + normalize_key(barcode.patient_id))
    return keys
