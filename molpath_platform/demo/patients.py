"""Simulate patients: tumour morphology and clinical data.

Every simulator takes the patient's index in the cohort and the patient's random generator.
"""

from typing import Any, NamedTuple

import numpy as np

from molpath_platform.demo.tissue import Morphology

type PatientRow = dict[str, Any]
"""A row of a clinical table. Its columns depend on the simulator."""

_TUMOUR_FRACTION = 0.6


class SimulatedPatient(NamedTuple):
    """The parameters of a patient's slide, and the patient's clinical data."""

    morphology: Morphology
    clinical_row: PatientRow


def simulate_breast_patient(index: int, rng: np.random.Generator) -> SimulatedPatient:
    """Simulate a patient whose morphology is a noisy predictor of subtype, TP53 and survival."""
    is_basal = bool(rng.random() < 0.45)
    is_mutant = bool(rng.random() < 0.4)
    atypia = _sample_clipped_normal(0.72 if is_basal else 0.28, 0.17, rng)
    lymphocyte_density = _sample_clipped_normal(0.5 if is_basal else 0.3, 0.22, rng)
    row = _simulate_follow_up(56 if is_basal else 61, 2.6 * (atypia - 0.5), rng)
    row["grade"] = "high" if atypia > 0.5 else "low"
    row["subtype"] = "basal" if is_basal else "luminal"
    row["tp53"] = is_mutant
    tumour_span = _sample_tumour_span(rng)
    tumour_density = rng.uniform(1.5, 3)
    is_concordant = rng.random() < 0.93
    has_vacuoles = is_mutant == is_concordant
    morphology = Morphology(atypia, lymphocyte_density, tumour_density, tumour_span, has_vacuoles)
    return SimulatedPatient(morphology, row)


def simulate_subtyped_patient(index: int, rng: np.random.Generator) -> SimulatedPatient:
    """Simulate a patient with one of two ground-truth subtypes, recorded in `planted`.

    Two in five patients are pleomorphic, with larger, more variable nuclei and a higher hazard.
    """
    is_pleomorphic = index % 5 < 2
    atypia = _sample_clipped_normal(0.72 if is_pleomorphic else 0.28, 0.07, rng)
    row = _simulate_follow_up(58, 1.4 * is_pleomorphic - 0.5, rng)
    metastasis_probability = 0.8 if is_pleomorphic else 0.12
    row["planted"] = "pleomorphic" if is_pleomorphic else "regular"
    row["metastasis"] = "yes" if rng.random() < metastasis_probability else "no"
    row["triple_negative"] = "yes" if rng.random() < 0.4 else "no"
    row["purity"] = round(rng.normal(0.72 if is_pleomorphic else 0.6, 0.1), 2)
    return SimulatedPatient(_sample_morphology(atypia, rng), row)


def simulate_control_patient(index: int, rng: np.random.Generator) -> SimulatedPatient:
    """Simulate a negative control: atypia is unimodal, so the cohort has no subtypes."""
    atypia = _sample_clipped_normal(0.5, 0.14, rng)
    return SimulatedPatient(_sample_morphology(atypia, rng), {"atypia": round(atypia, 2)})


def simulate_biopsy_patient(index: int, rng: np.random.Generator) -> SimulatedPatient:
    """Simulate a biopsy with a response grade from 0 to 3 and a receptor status.

    The grade's two bits are encoded either in tissue structure (clefts and capsules) or in the
    nuclei (elongation and chromatin). Receptor status is encoded in nucleus size.
    """
    grade = index % 4
    is_structural = index // 4 % 2 == 0
    is_triple_negative = index // 8 % 2 == 0
    grade_bits = (grade // 2, grade % 2)
    neutral_values = (0.5, 0.5)
    cleft_fraction, capsule_fraction = grade_bits if is_structural else neutral_values
    elongation_level, chromatin_level = neutral_values if is_structural else grade_bits
    morphology = Morphology(
        atypia=0.6 if is_triple_negative else 0.35,
        lymphocyte_density=rng.uniform(0, 0.15),
        tumour_density=6,
        tumour_span=_sample_tumour_span(rng, 0.75),
        cleft_fraction=cleft_fraction,
        capsule_fraction=capsule_fraction,
        nest_spacing_um=12,
        elongation=0.88 + 0.34 * elongation_level,
        chromatin_scale_um=0.7 * 4**chromatin_level,
    )
    receptor_status = "triple negative" if is_triple_negative else "hormone positive"
    is_status_missing = index % 11 == 10
    row = {
        "response": f"RG{grade}",
        "receptors": None if is_status_missing else receptor_status,
        "shows_in": "structure" if is_structural else "nuclei",
    }
    return SimulatedPatient(morphology, row)


def _sample_clipped_normal(mean: float, std: float, rng: np.random.Generator) -> float:
    return float(np.clip(rng.normal(mean, std), 0, 1))


def _sample_morphology(atypia: float, rng: np.random.Generator) -> Morphology:
    lymphocyte_density = rng.uniform(0.15, 0.45)
    tumour_density = rng.uniform(2, 3)
    return Morphology(atypia, lymphocyte_density, tumour_density)


def _sample_tumour_span(
    rng: np.random.Generator, width_fraction: float = _TUMOUR_FRACTION
) -> tuple[float, float]:
    """Align the tumour with the left or the right edge of the slide, with equal probability."""
    return (0.0, width_fraction) if rng.random() < 0.5 else (1 - width_fraction, 1.0)


def _simulate_follow_up(mean_age: float, log_hazard: float, rng: np.random.Generator) -> PatientRow:
    """Simulate age, stage and a right-censored exponential survival time."""
    age = int(np.clip(rng.normal(mean_age, 11), 28, 90))
    stage_index = int(rng.choice(3, p=[0.3, 0.45, 0.25]))
    hazard_ratio = np.exp(log_hazard + 0.025 * (age - 58) + 0.3 * (stage_index - 1))
    death_months = rng.exponential(60 / hazard_ratio)
    censoring_months = rng.uniform(40, 140)
    return {
        "age": age,
        "stage": ("I", "II", "III")[stage_index],
        "months": round(min(death_months, censoring_months), 1),
        "died": int(death_months < censoring_months),
    }
