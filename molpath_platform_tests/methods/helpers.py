"""Options and synthetic data that the tests of methods, networks and nuclei share."""

import numpy as np

from molpath_platform.demo.patients import simulate_subtyped_patient
from molpath_platform.demo.project import write_slide
from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue

SMALL_CNN_OPTIONS = {
    "architecture": "small_cnn",
    "pretrained": False,
    "input_px": 32,
    "batch_size": 16,
}


def draw_labelled_tissue(seed, size_px=(768, 512), morphology=None):
    """Draw tissue at 0.5 µm/px, and return its RGB image and its nucleus label image."""
    labels = np.zeros(size_px[::-1], np.int32)
    rng = np.random.default_rng(seed)
    morphology = morphology or Morphology(0.3, tumour_density=3)
    rgb = draw_tissue(size_px, 0.5, morphology, Stain(), rng, has_edge=False, labels=labels)
    return rgb, labels


def add_demo_cohort(project, cohort, generate_patient, seeds):
    """Add a slide, its annotations and a clinical row for each seed, with patient id `P<seed>`."""
    rows = project.tables.setdefault(cohort, {})
    for seed in seeds:
        patient_id = f"P{seed}"
        rng = np.random.default_rng(seed)
        morphology, row = generate_patient(seed, rng)
        write_slide(project.root / cohort, patient_id, morphology, Stain(), rng)
        rows[patient_id] = row | {"patient_id": patient_id}
    project.config["cohorts"][cohort] = {"slides": f"{cohort}/slides", "clinical": f"{cohort}.csv"}


def add_subtyped_patients(project, cohort, seeds):
    """Add a clinical row with a planted subtype for each seed, with patient id `T<seed>`.

    Returns:
        By patient id, the tumour's morphology and the random generator to draw its slide with.
    """
    rows = project.tables.setdefault(cohort, {})
    tumours = {}
    for seed in seeds:
        patient_id = f"T{seed}"
        rng = np.random.default_rng(seed)
        morphology, row = simulate_subtyped_patient(seed, rng)
        rows[patient_id] = {"patient_id": patient_id} | row
        tumours[patient_id] = (morphology, rng)
    project.config["cohorts"][cohort] = {"clinical": f"{cohort}.csv", "time_unit": "months"}
    return tumours
