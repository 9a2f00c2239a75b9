"""A cohort's patients, with typed access to their clinical columns and mutation status."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import polars as pl

from molpath_platform.cohorts.barcodes import parse_barcode
from molpath_platform.cohorts.columns import find_column_name
from molpath_platform.cohorts.values import (
    AMBIGUOUS_NUMBER_SUFFIX,
    find_canonical_spellings,
    format_number,
    get_class_key,
    is_plain_number,
    normalize_key,
    parse_number,
)
from molpath_platform.config.cohorts import Cohort
from molpath_platform.errors import ConfigError, InputError, format_list, format_suggestion

MUTANT = "mutant"
WILD_TYPE = "wild_type"


class ColumnNotFoundError(ConfigError):
    """The config names a clinical column or mutated gene that the cohort does not have."""


def assemble_patients(
    patient_ids: Iterable[str],
    clinical: pl.DataFrame,
    slide_sites: dict[str, str],
    cohort: Cohort,
) -> pl.DataFrame:
    """Build a frame with one row per patient, sorted by id.

    Args:
        patient_ids: The patients to include. Duplicates are ignored.
        clinical: The `patients` frame that `read_clinical` returns.
        slide_sites: The site of each patient according to the slide table.
        cohort: Supplies `site_column`, and `patient_prefix`, which precedes a barcode.

    Returns:
        `patient_id`, `site`, then the clinical columns. Without `site_column`, the site comes
        from the TCGA barcode, else from `slide_sites`, else from `clinical`.
    """
    frame = pl.DataFrame({"patient_id": sorted(set(patient_ids))}, {"patient_id": pl.String})
    frame = frame.join(clinical, on="patient_id", how="left", maintain_order="left")
    site_columns = [name for name in frame.columns if normalize_key(name) == "site"]
    clinical_sites = (
        convert_to_text(frame[site_columns[0]]) if site_columns else [None] * len(frame)
    )
    sites = []
    for patient_id, clinical_site in zip(frame["patient_id"], clinical_sites, strict=True):
        site = clinical_site
        if normalize_key(cohort.site_column or "site") == "site":
            site = slide_sites.get(patient_id) or site
        barcode = parse_barcode(patient_id.removeprefix(cohort.patient_prefix))
        sites.append(barcode.site if barcode and not cohort.site_column else site)
    spellings = find_canonical_spellings(sites)
    canonical_sites = [site and spellings[get_class_key(site)] for site in sites]
    return frame.drop(site_columns).insert_column(1, pl.Series("site", canonical_sites, pl.String))


def convert_to_text(column: pl.Series) -> list[str | None]:
    """Convert `column` to strings, keeping nulls and writing the number `1.0` as `1`."""
    if column.dtype.is_numeric():
        return [None if value is None else format_number(value) for value in column]
    return column.cast(pl.String).to_list()


@dataclass(frozen=True)
class Patients:
    """The patients of one cohort. Every column accessor returns one value per row of `frame`."""

    name: str
    """The cohort's name."""
    cohort: Cohort
    frame: pl.DataFrame
    """The result of `assemble_patients`."""
    conflicts: pl.DataFrame
    """The `conflicts` frame that `read_clinical` returns."""
    mutations: pl.DataFrame | None = None
    """`patient_id` and `gene`. A sequenced patient with no variant has one row with a null gene."""
    missing_spellings: pl.DataFrame | None = None
    """The `missing_spellings` frame that `read_clinical` returns."""

    @property
    def ids(self) -> list[str]:
        """The patient ids, in row order."""
        return self.frame["patient_id"].to_list()

    @property
    def source(self) -> str:
        """The names of the cohort and its clinical files, for error messages."""
        file_names = format_list(path.name for path in self.cohort.clinical)
        return f"cohort {self.name} ({file_names})" if file_names else f"cohort {self.name}"

    def select_subset(self, patient_ids: Iterable[str]) -> Patients:
        """Return the subset whose ids are in `patient_ids`, in the existing row order."""
        return replace(self, frame=self.frame.filter(pl.col("patient_id").is_in(list(patient_ids))))

    def get_column(self, name: str) -> pl.Series:
        """Return a clinical column, or else a gene's mutation status.

        Args:
            name: A case-insensitive column name or gene symbol. A GDC prefix, such as
                `demographic.` in `demographic.vital_status`, may be omitted if the rest is unique.

        Raises:
            ColumnNotFoundError: `name` is neither a column nor a mutated gene.
            InputError: A patient has conflicting values in the column.
        """
        if column_name := find_column_name(name, self.frame.columns):
            self.check_conflicts(column_name)
            return self.frame[column_name]
        genes: list[str] = []
        if self.mutations is not None:
            genes = self.mutations["gene"].drop_nulls().unique().sort().to_list()
        if name.upper() in genes:
            return self.get_mutation_status(name)
        kind = "column or mutated gene" if genes else "column"
        suggestion = format_suggestion(name, [*self.frame.columns, *genes])
        raise ColumnNotFoundError(f"No {kind} {name!r} in {self.source}. {suggestion}")

    def get_missing_spellings(self, name: str) -> pl.Series:
        """Return the text, such as `Not applicable`, of each missing value in the column `name`.

        The result is null where the cell is empty or has a value, and for a gene.
        """
        column_name = find_column_name(name, self.frame.columns)
        spellings = self.missing_spellings
        if spellings is None or not column_name or column_name not in spellings.columns[1:]:
            return pl.Series(name, [None] * len(self.frame), pl.String)
        spelling_by_patient = dict(
            zip(spellings["patient_id"], spellings[column_name], strict=True)
        )
        return pl.Series(name, list(map(spelling_by_patient.get, self.ids)), pl.String)

    def get_mutation_status(self, gene: str) -> pl.Series:
        """Return `MUTANT` or `WILD_TYPE` for `gene`, and null for unsequenced patients."""
        assert self.mutations is not None
        status_by_patient = dict.fromkeys(self.mutations["patient_id"].unique(), WILD_TYPE)
        mutant_ids = self.mutations.filter(pl.col("gene") == gene.upper())["patient_id"]
        status_by_patient |= dict.fromkeys(mutant_ids, MUTANT)
        statuses = [status_by_patient.get(patient_id) for patient_id in self.ids]
        return pl.Series(gene, statuses, pl.String)

    def get_numeric_column(self, name: str) -> pl.Series:
        """Return the column `name` as Float64.

        Raises:
            InputError: A value is not a number, or its decimal mark is ambiguous.
        """
        column = self.get_column(name)
        if column.dtype.is_numeric():
            return column.cast(pl.Float64)
        for patient_id, text in zip(self.ids, column, strict=True):
            if text is not None and parse_number(text) is None:
                is_ambiguous = AMBIGUOUS_NUMBER_SUFFIX in text
                remedy = "Write it without a thousands separator" if is_ambiguous else "Correct it"
                raise InputError(
                    f"{self.source}: {column.name} must be numeric, but patient {patient_id} has "
                    f"{text!r}. {remedy}, or `recode` it."
                )
        numbers = [text and parse_number(text) for text in column]
        return pl.Series(column.name, numbers).cast(pl.Float64)

    def get_covariate(self, name: str) -> pl.Series:
        """Return the column `name` as Float64 if it is numeric, and otherwise as categories.

        A text column counts as numeric if more than 10, and more than half, of its distinct values
        are numbers. A typo then raises `InputError` instead of making the column categorical.
        """
        column = self.get_column(name)
        if column.dtype.is_numeric():
            return column.cast(pl.Float64)
        distinct_values = column.drop_nulls().unique()
        number_count = sum(
            is_plain_number(text) or AMBIGUOUS_NUMBER_SUFFIX in text for text in distinct_values
        )
        if number_count > max(10, len(distinct_values) / 2):
            return self.get_numeric_column(name)
        return column

    def check_conflicts(self, column_name: str) -> None:
        """Raise `InputError` if any of these patients has conflicting values in `column_name`."""
        conflicts = self.conflicts.filter(
            pl.col("column_name").str.to_lowercase() == column_name.lower(),
            pl.col("patient_id").is_in(self.ids),
        )
        if conflicts.is_empty():
            return
        patient_id, _, description = conflicts.row(0)
        other_patients = f", as do {len(conflicts) - 1:,} more" if len(conflicts) > 1 else ""
        raise InputError(
            f"{self.source}: patient {patient_id} has conflicting values of {column_name} "
            f"({description}){other_patients}. Keep one value per patient."
        )
