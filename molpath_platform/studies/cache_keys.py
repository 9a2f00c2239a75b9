"""List the inputs of a method that the cache keys of its fits and scores cover."""

from collections.abc import Sequence

from molpath_platform.methods.base import Patient
from molpath_platform.methods.registry import METHODS, get_plugin_versions


def list_fit_inputs(method_name: str, patients: Sequence[Patient]) -> list[object]:
    """Return what a fit of the method `method_name` reads from `patients`, for hashing."""
    method = METHODS[method_name]
    patient_inputs = [
        (_list_content_digests(patient), patient.expression, *_list_column_values(patient))
        for patient in patients
    ]
    wild_type_flags = []
    if "wild_type" in method.inputs:
        wild_type_flags = [patient.is_all_wild_type for patient in patients]
    id_pairs = []
    if method.tables:  # Ids affect a built-in method's fit only through its tables.
        id_pairs = [(patient.id, bag.slide_id) for patient in patients for bag in patient.slides]
    return [patient_inputs, wild_type_flags, id_pairs, *_list_plugin_inputs(method_name, patients)]


def list_score_inputs(method_name: str, patient: Patient) -> list[object]:
    """Return what a prediction of the method `method_name` reads from `patient`, for hashing."""
    tables = METHODS[method_name].patient_tables.values()
    stores_slide_ids = any("slide_id" in table.schema for table in tables)
    return [
        _list_content_digests(patient),
        *_list_column_values(patient),
        *(bag.slide_id for bag in patient.slides if stores_slide_ids),
        *_list_plugin_inputs(method_name, [patient]),
    ]


def _list_content_digests(patient: Patient) -> list[str]:
    return [bag.content_digest for bag in patient.slides]


def _list_column_values(patient: Patient) -> list[object]:
    # Released cache keys have a null here for a method without patient columns.
    return list(patient.columns.values()) or [None]


def _list_plugin_inputs(method_name: str, patients: Sequence[Patient]) -> list[object]:
    """Return a plugin's source digest, and the attributes that it can read without declaring."""
    versions = get_plugin_versions(method_name)
    if not versions:
        return []
    attributes = [
        (patient.id, bag.slide_id, bag.preparation)
        for patient in patients
        for bag in patient.slides
    ]
    return [versions, attributes]
