"""Assign the rows of a clinical table to patients, and select those whose values are used."""

from collections.abc import Iterator
from dataclasses import dataclass

from molpath_platform.cohorts.barcodes import get_tissue_rank, parse_barcode
from molpath_platform.cohorts.columns import (
    SAMPLE_HEADER_PATTERN,
    SLIDE_HEADER_PATTERN,
    Column,
    Table,
)
from molpath_platform.cohorts.links import infer_patient_id
from molpath_platform.cohorts.spreadsheets import is_summary_label, normalize_header
from molpath_platform.cohorts.values import Cell, normalize_key
from molpath_platform.config.cohorts import Cohort
from molpath_platform.errors import InputError, format_list
from molpath_platform.warehouse.unused_inputs import UnusedInputs


@dataclass(frozen=True)
class PatientRows:
    """The patient of each row of a table."""

    table: Table
    id_column: Column
    patient_ids: list[Cell]
    """None for a row without an id, and for a row of totals."""
    selected_ids: list[Cell]
    """`patient_ids`, with None also for the rows whose values are ignored."""

    def describe_unused(self) -> Iterator[UnusedInputs]:
        """Yield the rows that have no patient, and those whose values are ignored."""
        rows = list(zip(self.table.line_numbers, self.patient_ids, self.selected_ids, strict=True))
        yield UnusedInputs(
            "row",
            self.table.name,
            [line for line, patient_id, _ in rows if not patient_id],
            f"There is no patient id in column {self.id_column.name}.",
        )
        patient_by_line: dict[str | int, str] = {
            line: patient_id for line, patient_id, selected in rows if patient_id and not selected
        }
        reason = "The row describes normal tissue, or a tumour other than the patient's primary."
        yield UnusedInputs("row", self.table.name, list(patient_by_line), reason, patient_by_line)


def assign_rows(table: Table, cohort: Cohort, canonical_ids: dict[str, str]) -> PatientRows:
    """Find the patient of each row of `table`.

    Args:
        table: A clinical table.
        cohort: Supplies `patient_column`, `patient_pattern` and `patient_prefix`.
        canonical_ids: The first spelling of each id, by its key. New ids are added to it.

    Raises:
        InputError: The patient id column is missing or ambiguous.
    """
    id_column, parsed_ids = _parse_patient_ids(table, cohort)
    patient_ids: list[Cell] = []
    for cell, patient_id in zip(id_column.cells, parsed_ids, strict=True):
        if not patient_id or is_summary_label(cell):
            patient_ids.append(None)
        else:
            patient_ids.append(canonical_ids.setdefault(normalize_key(patient_id), patient_id))
    selected_ids = _mask_non_primary_rows(table, id_column, patient_ids)
    return PatientRows(table, id_column, patient_ids, selected_ids)


def _parse_patient_ids(table: Table, cohort: Cohort) -> tuple[Column, list[Cell]]:
    """Return the id column of `table` and each row's patient id, with `patient_prefix`."""
    patient_ids: list[Cell] = []
    if id_column := table.find_patient_column(cohort.patient_column):
        for text in id_column.parse_ids():
            barcode = parse_barcode(text or "")
            patient_id = barcode.patient_id if barcode else text
            patient_ids.append(patient_id and cohort.patient_prefix + patient_id)
        return id_column, patient_ids
    if slide_columns := table.find_columns(SLIDE_HEADER_PATTERN):
        for text in slide_columns[0].parse_ids():
            patient_ids.append(text and cohort.patient_prefix + infer_patient_id(text, cohort))
        return slide_columns[0], patient_ids
    raise InputError(
        f"{table.path}: no patient id column was detected. Set `patient_column` on the cohort "
        f"to one of: {format_list((column.name for column in table.columns), 20)}."
    )


def _mask_non_primary_rows(table: Table, id_column: Column, patient_ids: list[Cell]) -> list[Cell]:
    """Return `patient_ids` with None for the rows whose values must be ignored.

    Normal-tissue rows are always ignored. Rows of other tumours are ignored if the patient has a
    primary-tumour row.
    """
    ranks = [0] * len(patient_ids)
    for column in (id_column, *table.find_columns(SAMPLE_HEADER_PATTERN)):
        ranks = [
            max(rank, get_tissue_rank(sample_id))
            for rank, sample_id in zip(ranks, column.parse_ids(), strict=True)
        ]
    # The GDC writes one row per diagnosis and flags the primary disease.
    for column in table.columns:
        if normalize_header(column.name).endswith("diagnosisisprimarydisease"):
            ranks = [
                rank or int(normalize_key(cell) != "true")
                for rank, cell in zip(ranks, column.cells, strict=True)
            ]
    min_ranks: dict[Cell, int] = {}
    for patient_id, rank in zip(patient_ids, ranks, strict=True):
        # The default of 1 excludes rank 2, normal tissue.
        min_ranks[patient_id] = min(rank, min_ranks.get(patient_id, 1))
    return [
        patient_id if rank == min_ranks[patient_id] else None
        for patient_id, rank in zip(patient_ids, ranks, strict=True)
    ]
