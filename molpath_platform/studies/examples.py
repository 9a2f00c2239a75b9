"""A study's patients with their outcomes, and the keys that identify a patient or a slide."""

from dataclasses import dataclass
from functools import cached_property

from molpath_platform.cohorts.values import normalize_key
from molpath_platform.methods.base import Patient

PATIENT_KEY_PREFIX = "patient:"
SLIDE_KEY_PREFIX = "slide:"


@dataclass(frozen=True)
class Example:
    """A patient with their outcome. The fields from `label` on are columns of `labels`."""

    patient: Patient
    cohort: str
    label: str | None = None
    time: float | None = None
    event: bool | None = None
    site: str | None = None
    given_fold: str | None = None
    held_out: bool | None = None

    @property
    def is_labelled(self) -> bool:
        """Return whether the patient has a label or a survival time."""
        return self.label is not None or self.time is not None

    @cached_property
    def identities(self) -> list[str]:
        """Return the identity keys of the patient and of their slides."""
        return get_identity_keys(self.patient)


@dataclass(frozen=True)
class PriorTraining:
    """What trained the networks that a study starts from. None of it can validate the study."""

    sources: str = ""
    """The networks' names, for messages."""
    base_identities: frozenset[str] = frozenset()
    """The identity keys that trained the model of `init_from`."""
    base_sites: frozenset[str] = frozenset()
    """The normalised sites of those patients. Empty unless the study's folds are by site."""
    gate_identities: frozenset[str] = frozenset()
    """The identity keys that trained the study's gates."""

    @cached_property
    def identities(self) -> frozenset[str]:
        """Return the identity keys that trained any of the networks."""
        return self.base_identities | self.gate_identities


def get_identity_keys(patient: Patient) -> list[str]:
    """Return the keys that detect a duplicate patient or slide, within or between cohorts.

    Args:
        patient: Gives one key for the normalised id, and one for each slide hash and fingerprint.
    """
    keys = [PATIENT_KEY_PREFIX + normalize_key(patient.id)]
    for bag in patient.slides:
        keys += [
            SLIDE_KEY_PREFIX + value for value in (bag.content_digest, bag.fingerprint) if value
        ]
    return keys
