"""Simulated mutations, expression and subtype centroids. The gene effects are fictitious."""

from typing import Any

import numpy as np
import polars as pl

from molpath_platform.cohorts.marker_sets import MARKER_SETS
from molpath_platform.demo.patients import PatientRow

_MAF_COLUMNS = ["Hugo_Symbol", "Variant_Classification", "Tumor_Sample_Barcode"]
_SIGNAL_GENES = [f"PLANTED{index:02}" for index in range(20)]
_NULL_GENES = [f"SIM{index:03}" for index in range(800)]
_RECEPTOR_GENES = ("ESR1", "PGR")
_CENTROID_GENES = (*_RECEPTOR_GENES, *(f"SIM{index:02}" for index in range(22)))
_BASAL_CENTROID = np.r_[-1.0, -1.0, np.cos(np.arange(22) * 2.4)]


def build_centroids() -> pl.DataFrame:
    """Return the basal and luminal centroids, with one row per gene."""
    return pl.DataFrame(
        {
            "symbol": _CENTROID_GENES,
            "basal": _BASAL_CENTROID.round(3),
            "luminal": (-_BASAL_CENTROID).round(3),
        }
    )


def simulate_molecular_files(
    patients: list[PatientRow], rng: np.random.Generator
) -> dict[str, str]:
    """Simulate a cohort's molecular data files.

    Args:
        patients: Rows with a `patient_id`. A `tp53` column produces mutations and expression. A
            `planted` column produces gene sets, mutations and read counts.
        rng: Source of all random draws.

    Returns:
        The text of each file, keyed by file name. Empty if the rows have neither column.
    """
    if "tp53" in patients[0]:
        return {
            "mutations.maf": _format_tsv(_simulate_driver_mutations(patients, rng)),
            "expression.tsv": _format_tsv(_simulate_expression(patients, rng)),
        }
    if "planted" in patients[0]:
        return {
            "sets.gmt": _format_gene_sets(),
            "mutations.maf": _format_tsv(_simulate_passenger_mutations(patients, rng)),
            "counts.tsv": _format_tsv(_simulate_counts(patients, rng)),
        }
    return {}


def _format_tsv(table: pl.DataFrame) -> str:
    return table.write_csv(separator="\t")


def _format_gene_sets() -> str:
    """Return a GMT file with one set that contains the signal genes, and 20 null sets."""
    gene_sets = {"PLANTED_PROGRAMME": [*_SIGNAL_GENES, *_NULL_GENES[:10]]}
    gene_sets |= {f"UNRELATED_{index + 1}": _NULL_GENES[index::20] for index in range(20)}
    lines = ["\t".join([name, "simulated", *genes]) for name, genes in gene_sets.items()]
    return "\n".join(lines) + "\n"


def _simulate_counts(patients: list[PatientRow], rng: np.random.Generator) -> pl.DataFrame:
    """Simulate read counts, with signal genes and T-cell markers up in the pleomorphic subtype."""
    marker_genes = [gene for marker_set in MARKER_SETS.values() for gene in marker_set]
    genes = [*_SIGNAL_GENES, *marker_genes, *_NULL_GENES]
    baseline_means = rng.lognormal(5, 1.2, len(genes))
    is_signal = np.isin(genes, _SIGNAL_GENES)
    is_t_cell_marker = np.isin(genes, MARKER_SETS["t_cell"])
    fold_changes = np.select([is_signal, is_t_cell_marker], [3, 1.8], 1)
    columns: dict[str, Any] = {"gene": genes}
    for patient in patients:
        means = baseline_means * rng.uniform(0.6, 1.6)
        if patient["planted"] == "pleomorphic":
            means *= fold_changes
        columns[patient["patient_id"]] = rng.poisson(rng.gamma(6, means / 6))
    return pl.DataFrame(columns)


def _simulate_passenger_mutations(
    patients: list[PatientRow], rng: np.random.Generator
) -> pl.DataFrame:
    """Simulate mutations in null genes, with a higher burden in the pleomorphic subtype."""
    rows = []
    for patient in patients:
        poisson_mean = 14 if patient["planted"] == "pleomorphic" else 9
        mutation_count = 1 + rng.poisson(poisson_mean)
        for gene_index in rng.integers(len(_NULL_GENES), size=mutation_count):
            rows.append((_NULL_GENES[gene_index], "Missense_Mutation", patient["patient_id"]))
    return pl.DataFrame(rows, _MAF_COLUMNS, orient="row")


def _simulate_expression(patients: list[PatientRow], rng: np.random.Generator) -> pl.DataFrame:
    columns: dict[str, Any] = {"gene": _CENTROID_GENES}
    for patient in patients:
        basal_score = rng.normal(1 if patient["subtype"] == "basal" else -1, 0.55)
        noise = rng.normal(0, 0.6, len(_CENTROID_GENES))
        columns[patient["patient_id"]] = (6 + basal_score * _BASAL_CENTROID + noise).round(3)
    return pl.DataFrame(columns)


def _simulate_driver_mutations(
    patients: list[PatientRow], rng: np.random.Generator
) -> pl.DataFrame:
    """Simulate TP53 (visible in morphology), KRAS (independent of it) and CDH1 (one patient)."""
    rows = []
    for index, patient in enumerate(patients):
        status_by_gene = {"TP53": patient["tp53"], "KRAS": rng.random() < 0.35, "CDH1": index == 0}
        for gene, is_mutant in status_by_gene.items():
            classification = "Missense_Mutation" if is_mutant else "Silent"
            rows.append((gene, classification, patient["patient_id"]))
    return pl.DataFrame(rows, _MAF_COLUMNS, orient="row")
