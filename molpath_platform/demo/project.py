"""Write the demo's simulated cohorts and its config."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from molpath_platform.demo.configs import DEMO_HEADER, render_demo_config
from molpath_platform.demo.molecular_data import build_centroids, simulate_molecular_files
from molpath_platform.demo.patients import (
    PatientRow,
    SimulatedPatient,
    simulate_biopsy_patient,
    simulate_breast_patient,
    simulate_control_patient,
    simulate_subtyped_patient,
)
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.demo.tissue import Morphology, Stain, add_blur, add_pen, draw_tissue
from molpath_platform.devices import count_usable_cores
from molpath_platform.engine.progress import log_message, track_progress
from molpath_platform.errors import ConfigError
from molpath_platform.files import write_bytes, write_json
from molpath_platform.paths import CONFIG_NAME


class _CohortSpec(NamedTuple):
    patient_count: int
    sites: tuple[str, ...]
    simulate_patient: Callable[[int, np.random.Generator], SimulatedPatient]


_SLIDE_SIZE_PX = (1120, 896)
_SLIDE_MPP = 0.5
_ARTEFACT_PROBABILITY = 0.15
_TRAINING_SITES = ("North", "South", "East")
_DEFAULT_COHORTS = ("discovery", "clinic")
# A cohort's index in this dictionary is part of its seed.
_COHORT_SPECS = {
    "discovery": _CohortSpec(72, _TRAINING_SITES, simulate_breast_patient),
    "clinic": _CohortSpec(28, ("West",), simulate_breast_patient),
    "outlined": _CohortSpec(24, _TRAINING_SITES, simulate_breast_patient),
    "mouse": _CohortSpec(45, ("North",), simulate_subtyped_patient),
    "human": _CohortSpec(70, ("East", "West"), simulate_subtyped_patient),
    "plain": _CohortSpec(36, ("North",), simulate_control_patient),
    "biopsies": _CohortSpec(96, ("North",), simulate_biopsy_patient),
}
_STAINS_BY_SITE = {
    "North": Stain(),
    "South": Stain((0.66, 0.70, 0.26), (0.20, 0.92, 0.28), 1.15),
    "East": Stain((0.55, 0.76, 0.36), (0.08, 0.86, 0.48), 0.85),
    "West": Stain((0.60, 0.72, 0.34), (0.16, 0.90, 0.40), 1.05),
}


def write_demo(root: Path, *, all_methods: bool = False, seed: int = 0) -> None:
    """Write the demo project. Complete cohorts and an edited config are left unchanged.

    Args:
        root: Project directory. It must be missing, empty or an existing demo.
        all_methods: Write the config and cohorts of `molpath demo --all`.
        seed: Seed of the simulation.

    Raises:
        ConfigError: `root` contains other files, or `all_methods` would replace an edited config.
    """
    _write_config(root, all_methods=all_methods)
    centroids_path = root / "centroids.csv"
    if not centroids_path.exists():
        write_bytes(centroids_path, build_centroids().write_csv().encode())
    for cohort_index, cohort in enumerate(_COHORT_SPECS):
        is_required = all_methods or cohort in _DEFAULT_COHORTS
        if is_required and not (root / cohort / "patients.csv").exists():
            _write_cohort(root / cohort, [seed, cohort_index])


def _write_config(root: Path, *, all_methods: bool) -> None:
    config_path = root / CONFIG_NAME
    existing_text = config_path.read_text() if config_path.exists() else ""
    if not existing_text.startswith(DEMO_HEADER) and root.exists() and any(root.iterdir()):
        raise ConfigError(f"{root} is not empty, and is not a demo. Specify a new directory.")
    if existing_text in ("", render_demo_config(all_methods=False)):
        write_bytes(config_path, render_demo_config(all_methods=all_methods).encode())
    elif all_methods and "gated_cnn" not in existing_text:
        raise ConfigError(
            f"{config_path} has been edited, and --all would replace it. Specify a new directory."
        )


def _write_cohort(cohort_directory: Path, seed: list[int]) -> None:
    cohort = cohort_directory.name
    spec = _COHORT_SPECS[cohort]

    def write_patient(index: int) -> PatientRow:
        patient_id = f"{cohort[0].upper()}{index + 1:03}"
        site = spec.sites[index % len(spec.sites)]
        rng = np.random.default_rng([*seed, index + 1])
        morphology, clinical_row = spec.simulate_patient(index, rng)
        write_slide(cohort_directory, patient_id, morphology, _STAINS_BY_SITE[site], rng)
        return {"patient_id": patient_id, "site": site} | clinical_row

    log_message(f"Simulating {spec.patient_count} patients for {cohort}")
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        pending_rows = pool.map(write_patient, range(spec.patient_count))
        rows = list(track_progress(pending_rows, "simulating", spec.patient_count))
    for file_name, text in simulate_molecular_files(rows, np.random.default_rng(seed)).items():
        write_bytes(cohort_directory / file_name, text.encode())
    # patients.csv is written last, because it marks the cohort as complete.
    clinical_table = pl.DataFrame(rows).drop("tp53", strict=False)
    write_bytes(cohort_directory / "patients.csv", clinical_table.write_csv().encode())


def write_slide(
    cohort_directory: Path,
    slide_id: str,
    morphology: Morphology,
    stain: Stain,
    rng: np.random.Generator,
) -> None:
    """Simulate a slide, with random pen and blur artefacts, and its tumour annotation.

    Args:
        cohort_directory: The files are written to its `slides` and `regions` subdirectories.
        slide_id: Stem of the .svs and .geojson files.
        morphology: Parameters of the tissue.
        stain: The site's stain. Its strength is varied by up to 10%.
        rng: Source of all random draws.
    """
    stain = replace(stain, strength=stain.strength * rng.uniform(0.9, 1.1))
    rgb = draw_tissue(_SLIDE_SIZE_PX, _SLIDE_MPP, morphology, stain, rng)
    for add_artefact in (add_pen, add_blur):
        if rng.random() < _ARTEFACT_PROBABILITY:
            add_artefact(rgb, _SLIDE_MPP, rng)
    slide_path = cohort_directory / "slides" / f"{slide_id}.svs"
    write_pyramid(slide_path, rgb, _SLIDE_MPP, downsamples=(1, 4))

    width, height = _SLIDE_SIZE_PX
    left, right = (fraction * width for fraction in morphology.tumour_span)
    ring = [(left, 0), (right, 0), (right, height), (left, height), (left, 0)]
    annotation = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"classification": {"name": "Tumor"}},
    }
    write_json(cohort_directory / "regions" / f"{slide_id}.geojson", annotation)
