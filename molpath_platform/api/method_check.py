"""`check_method`, which tests a method on simulated patients and in a temporary project."""

import tempfile
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import polars as pl
import yaml

from molpath_platform.api.model import load_model, load_study_model
from molpath_platform.api.results import ProjectResults
from molpath_platform.assets.graph import build_steps
from molpath_platform.assets.plan import format_study_key
from molpath_platform.assets.project import load_project
from molpath_platform.engine.runner import Runner, StepFailed
from molpath_platform.engine.workers import InlineWorkers
from molpath_platform.files import write_json
from molpath_platform.methods.base import Method
from molpath_platform.methods.checks import check_declarations
from molpath_platform.methods.registry import METHODS
from molpath_platform.methods.testing import (
    ContractError,
    require_condition,
    simulate_column_value,
    simulate_patient,
)
from molpath_platform.paths import CONFIG_NAME
from molpath_platform.studies.method_contract import MethodContract

_STUDY = "check"
_PATIENT_INDICES = {"train": range(24), "new": range(24, 25)}
_SLIDE_SIZE_PX = (512, 384)
_MPP = 0.5
_TARGET_BY_KIND = {
    "classes": "check_class",
    "number": {"numeric": "check_number"},
    "survival": {"time": "check_number", "event": "check_event"},
    "none": "none",
}
_SCORE_COLUMNS = ("confidence", "risk", "value")


def check_method(method: Method | type[Method], options: Mapping[str, Any] | None = None) -> None:
    """Check that a method follows the contract of `Method`, on simulated data.

    The method must be deterministic, learn a planted signal and find none in noise. It is then
    run in a temporary project, through its report, an export and a prediction with that export.

    Args:
        method: A subclass of `Method`, or an instance.
        options: The study's `options`. Choose values that train quickly on 45 small patients.

    Raises:
        ContractError: A check failed. The message names the check and the violation.
    """
    instance = method() if isinstance(method, type) else method
    require_condition(isinstance(instance, Method), f"`method` must be a Method, not {method!r}.")
    problems = list(check_declarations(instance))
    require_condition(not problems, f"{type(instance).__name__}: {' '.join(problems)}")
    contract = MethodContract(instance, instance.Options.model_validate(options or {}))
    for check in contract.list_checks():
        _run_check(instance, check.__name__, check)
    _run_check(instance, check_project.__name__, partial(check_project, contract))


def check_project(contract: MethodContract) -> None:
    """Run a study of `contract.method`, export its model, and predict with the export."""
    method_name = f"{type(contract.method).__name__}_{uuid.uuid4().hex[:6]}"
    METHODS[method_name] = contract.method
    try:
        with tempfile.TemporaryDirectory(prefix="molpath-") as directory:
            project = _CheckProject(contract, Path(directory).resolve())
            project.write_inputs(method_name)
            project.run_steps()
            project.check_export()
    finally:
        del METHODS[method_name]


def _run_check(method: Method, check_name: str, check: Callable[[], None]) -> None:
    try:
        check()
    except Exception as error:
        is_expected = isinstance(error, ContractError)
        message = str(error) if is_expected else f"{type(error).__name__}: {error}"
        raise ContractError(f"{type(method).__name__} failed {check_name}: {message}") from error


@dataclass(frozen=True)
class _CheckProject:
    """A project in the directory `root`, with one study of the method under test."""

    contract: MethodContract
    root: Path

    @property
    def takes_slides(self) -> bool:
        return "embeddings" not in self.contract.method.inputs

    def get_input_path(self, cohort_name: str, patient_index: int) -> Path:
        suffix = ".svs" if self.takes_slides else ".h5"
        return self.root / cohort_name / f"P{patient_index}{suffix}"

    def write_inputs(self, method_name: str) -> None:
        """Write the config, and a slide or feature file and a clinical row for each patient."""
        cohorts = {}
        for name, patient_indices in _PATIENT_INDICES.items():
            (self.root / name).mkdir()
            write_input = self._write_slide if self.takes_slides else self._write_features
            for index in patient_indices:
                write_input(self.get_input_path(name, index), index)
            source_key = "slides" if self.takes_slides else "features"
            cohorts[name] = {source_key: name, "clinical": f"{name}.csv"}
            # The new cohort lacks the patient columns, as a slide in `molpath predict` does.
            column_names = self._list_patient_columns() if name == "train" else []
            rows = [_build_clinical_row(index, column_names) for index in patient_indices]
            pl.DataFrame(rows).write_csv(self.root / f"{name}.csv")
        study = {
            "method": method_name,
            "options": self.contract.options.model_dump(mode="json", exclude_unset=True),
            "target": _TARGET_BY_KIND[self.contract.main_kind],
            "train": "train",
            "apply": "new",
            "folds": 2,
        }
        if self.takes_slides:
            study["tiles"] = {"size_px": 128, "mpp": _MPP, "min_nuclei_per_mm2": 0}
        if "regions" in self.contract.method.inputs:
            cohorts["train"]["annotations"] = "annotations"
        config = {"simulated": True, "cohorts": cohorts, "studies": {_STUDY: study}}
        (self.root / CONFIG_NAME).write_text(yaml.safe_dump(config), "utf-8")

    def run_steps(self) -> None:
        """Run every step in this process, and raise the original exception of one that fails."""
        project = load_project(self.root)
        steps = build_steps(project)
        with Runner(project, steps, is_quiet=True) as runner:
            runner.workers = InlineWorkers()
            for step in steps.values():
                try:
                    runner.execute_step(step)
                except StepFailed as error:
                    cause = error.__cause__ or error
                    raise ContractError(f"The step {step.id} raised {cause!r}.") from cause

    def check_export(self) -> None:
        """Check that the exported model predicts the new patient as the project did."""
        load_study_model(self.root, _STUDY).export(self.root / "export")
        model = load_model(self.root / "export", project_directory=self.root)
        predictions = model.predict(self.get_input_path("new", _PATIENT_INDICES["new"][0]))
        results = ProjectResults(load_project(self.root))
        asset_key = format_study_key(_STUDY, "predictions")
        expected = _select_scores(results.read_table(asset_key, "new", "patient_predictions"))
        actual = _select_scores(predictions.to_polars())
        require_condition(expected.size, "The study made no prediction for a new patient.")
        require_condition(
            actual.shape == expected.shape and np.allclose(actual, expected, equal_nan=True),
            f"The exported model predicts {actual.tolist()}, not {expected.tolist()}.",
        )

    def _list_patient_columns(self) -> list[str]:
        column_names: list[str] = []
        for option in self.contract.method.patient_column_options:
            value = getattr(self.contract.options, option)
            column_names += [value] if isinstance(value, str) else value or []
        return column_names

    def _write_features(self, path: Path, patient_index: int) -> None:
        shift = 2 * (patient_index % 2)
        patient = simulate_patient(
            self.contract.method, self.contract.options, patient_index, shift
        )
        features = patient.slides[0].load_features()
        with h5py.File(path, "w") as file:
            file["features"] = features.values
            file["coords"] = features.xy

    def _write_slide(self, path: Path, patient_index: int) -> None:
        from molpath_platform.demo.pyramid import write_pyramid
        from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue

        morphology = Morphology(atypia=patient_index % 2, tumour_density=3)
        rng = np.random.default_rng(patient_index)
        rgb = draw_tissue(_SLIDE_SIZE_PX, _MPP, morphology, Stain(), rng, has_edge=False)
        write_pyramid(path, rgb, _MPP, downsamples=(1,))
        if "regions" in self.contract.method.inputs:
            right, bottom = _SLIDE_SIZE_PX
            ring = [(0, 0), (right, 0), (right, bottom), (0, bottom), (0, 0)]
            annotation = {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": {"classification": {"name": self.contract.options.cancer_regions[0]}},
            }
            write_json(self.root / "annotations" / f"{path.stem}.geojson", annotation)


def _build_clinical_row(patient_index: int, column_names: list[str]) -> dict[str, object]:
    return dict.fromkeys(column_names, simulate_column_value(patient_index)) | {
        "patient_id": f"P{patient_index}",
        "check_class": "ab"[patient_index % 2],
        "check_number": 60 - 30 * (patient_index % 2) + patient_index,
        "check_event": int(patient_index % 5 > 0),
    }


def _select_scores(predictions: pl.DataFrame) -> np.ndarray:
    """Return the _SCORE_COLUMNS of each variant in `predictions`."""
    return predictions.sort("variant").select(_SCORE_COLUMNS).to_numpy()
