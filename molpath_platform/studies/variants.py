"""Restrict patients' slides, and map their labels, for one variant of a study."""

from dataclasses import replace

from molpath_platform.cohorts.values import get_class_key
from molpath_platform.methods.base import Patient, Variant


def filter_variant_slides(variant: Variant, patient: Patient) -> Patient | None:
    """Return the patient with only the slides that the variant uses, or None if there are none.

    Args:
        variant: Its `preparations` select the slides. None selects all.
        patient: The patient with all of their slides.
    """
    if variant.preparations is None:
        return patient
    slides = [bag for bag in patient.slides if bag.preparation in variant.preparations]
    return replace(patient, slides=slides) if slides else None


def map_variant_label(variant: Variant, label: str | None) -> str | None:
    """Map a label to `CLASS` or `non-CLASS` for a one-versus-rest variant.

    Args:
        variant: Its `versus_rest` is the class. None leaves the label unchanged.
        label: The patient's label, or None if it is missing.
    """
    if variant.versus_rest is None or label is None:
        return label
    is_positive = get_class_key(label) == get_class_key(variant.versus_rest)
    return variant.versus_rest if is_positive else f"non-{variant.versus_rest}"
