"""Simulated cohorts whose tile embeddings carry a planted signal of known strength."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.linalg import hadamard

from molpath_platform.methods.base import Bag, Patient
from molpath_platform.slides.features import Features
from molpath_platform.studies.splits import Example

CLASSES = ("a", "b", "c", "d")
TILE_COUNT = 4
_MIN_CLASS_SIZE = 5
_LOG_HAZARD_STD = 1.5
_MEAN_CENSORING_TIME = 2.0
_POPULATION_SIZE = 6000


@dataclass(frozen=True)
class Scenario:
    """A distribution of cohorts."""

    kind: str
    effect: float
    """The distance between two classes, or for 1 SD of a latent value, in SDs of the noise."""
    patient_count: int = 100
    class_fractions: tuple[float, ...] = (0.5, 0.5)
    feature_count: int = 16
    """A power of 2."""


_RARE_CLASS = {"patient_count": 300, "class_fractions": (0.95, 0.05)}
SCENARIOS = {
    "classes, no signal": Scenario("classes", 0),
    "classes, weak": Scenario("classes", 0.9),
    "classes, strong": Scenario("classes", 2),
    "5% class, weak": Scenario("classes", 1, **_RARE_CLASS),
    "5% class, strong": Scenario("classes", 2.2, **_RARE_CLASS),
    "survival, no signal": Scenario("survival", 0),
    "survival, weak": Scenario("survival", 0.8),
    "survival, strong": Scenario("survival", 3),
}


@dataclass(frozen=True)
class Cohort:
    """The tiles (patients, tiles, features) and outcomes (patients,) of simulated patients."""

    tiles: np.ndarray
    values: np.ndarray
    """Class indices, numbers or follow-up times."""
    events: np.ndarray


def simulate_cohort(scenario, seed, encoder_index=0):
    """Draw a cohort. Another `encoder_index` gives the same outcomes with independent noise."""
    rng = np.random.default_rng([1, seed])
    if scenario.kind == "classes":
        latent_values = _draw_labels(scenario.class_fractions, scenario.patient_count, rng)
    else:
        latent_values = rng.normal(size=scenario.patient_count)
    return _draw_patients(scenario, latent_values, rng, encoder_index)


@cache
def simulate_population(scenario):
    """Draw the new patients on whom a model's true performance is measured."""
    rng = np.random.default_rng(0)
    if scenario.kind == "classes":
        class_sizes = np.round(np.multiply(scenario.class_fractions, _POPULATION_SIZE)).astype(int)
        latent_values = np.repeat(np.arange(len(class_sizes)), class_sizes)
    else:
        latent_values = rng.normal(size=_POPULATION_SIZE)
    return _draw_patients(scenario, latent_values, rng, 0)


def build_examples(scenario, cohort):
    """Convert a cohort to the input of `build_split_plan`. Ids sort in the cohort's order."""
    examples = []
    for index, tiles in enumerate(cohort.tiles):
        patient_id = f"{index:05}"
        features = Features(tiles, None)
        bag = Bag(patient_id, patient_id, len(tiles), tiles.mean(axis=0), lambda f=features: f)
        value = cohort.values[index]
        if scenario.kind == "survival":
            outcome = {"time": float(value), "event": bool(cohort.events[index])}
        else:
            outcome = {"label": CLASSES[value] if scenario.kind == "classes" else str(value)}
        examples.append(Example(Patient(patient_id, [bag]), "simulated", **outcome))
    return examples


def _draw_patients(scenario, latent_values, rng, encoder_index):
    patient_count = len(latent_values)
    directions = hadamard(scenario.feature_count) / scenario.feature_count**0.5
    if scenario.kind == "classes":
        signal = directions[latent_values] * 0.5**0.5
    else:
        signal = latent_values[:, None] * directions[0]
    values = latent_values
    events = np.zeros(patient_count, bool)
    if scenario.kind == "survival":
        event_times = rng.exponential(np.exp(-_LOG_HAZARD_STD * latent_values))
        censoring_times = rng.exponential(_MEAN_CENSORING_TIME, patient_count)
        events = event_times <= censoring_times
        values = np.minimum(event_times, censoring_times)
    # Half of the variance of a patient's mean embedding comes from the patient, half from tiles.
    noise_rng = rng.spawn(1 + encoder_index)[-1]
    patient_noise = noise_rng.normal(size=signal.shape) * 0.5**0.5
    tile_shape = (patient_count, TILE_COUNT, scenario.feature_count)
    tile_noise = noise_rng.normal(size=tile_shape) * (TILE_COUNT / 2) ** 0.5
    tiles = (scenario.effect * signal + patient_noise)[:, None] + tile_noise
    return Cohort(tiles.astype(np.float32), values, events)


def _draw_labels(class_fractions, patient_count, rng):
    """Draw independent labels. Redraw a cohort that a study would refuse for a small class."""
    while True:
        labels = rng.choice(len(class_fractions), patient_count, p=class_fractions)
        if np.bincount(labels, minlength=len(class_fractions)).min() >= _MIN_CLASS_SIZE:
            return labels
