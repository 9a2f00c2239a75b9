"""The steps that import the `mutations`, `expression`, `counts` and `gene_sets` files."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from molpath_platform.assets.cohorts.clinical import LINKS_FACET, get_linking_settings, load_linker
from molpath_platform.assets.cohorts.samples import SAMPLES_TABLE
from molpath_platform.assets.plan import CLINICAL, MUTATIONS
from molpath_platform.cohorts.barcodes import rank_tissue
from molpath_platform.cohorts.expression import GeneMatrix, read_gene_sets, read_matrix
from molpath_platform.cohorts.links import PatientLinker
from molpath_platform.cohorts.mutations import read_maf_directory, read_mutations
from molpath_platform.cohorts.sample_directories import SampleDirectory, list_sample_directory
from molpath_platform.cohorts.samples import Sample
from molpath_platform.cohorts.star_counts import read_star_directory
from molpath_platform.config.cohorts import MOLECULAR_KEYS, Cohort
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.fingerprints import COPYING
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, format_step_id
from molpath_platform.engine.store import Rows
from molpath_platform.files import compute_digest
from molpath_platform.warehouse.tables import TABLES
from molpath_platform.warehouse.unused_inputs import UnusedInputs

_ROWS_PER_CHUNK = 500_000
_SAMPLES_SCHEMA = pl.Schema(
    dict.fromkeys(("cohort", "patient_id", "sample_id", "tissue"), pl.String)
)


def build_molecular_steps(project: Project, cohort_name: str) -> Iterator[Step]:
    """Yield a step for each of `mutations`, `expression` and `counts` that a cohort sets.

    Args:
        project: The loaded project.
        cohort_name: The cohort's key in the config.
    """
    cohort = project.config.cohorts[cohort_name]
    for asset_key in MOLECULAR_KEYS:
        if getattr(cohort, asset_key):
            yield Step(
                _build_asset(asset_key, code_version="3"),
                cohort_name,
                _materialize_mutations if asset_key == MUTATIONS else _materialize_matrix,
                {format_step_id(CLINICAL, cohort_name): (LINKS_FACET,)},
                get_linking_settings(cohort),
                partial(_fingerprint_sources, project, cohort, asset_key),
                is_quick=True,
            )


def build_gene_set_steps(project: Project) -> Iterator[Step]:
    """Yield the `gene_sets` step if the config of `project` lists any GMT file."""
    if paths := project.config.gene_sets:
        sources = partial(project.fingerprint_sources, *paths)
        asset = _build_asset("gene_sets", code_version="2")
        yield Step(asset, None, _materialize_gene_sets, sources=sources, is_quick=True)


def _build_asset(asset_key: str, code_version: str) -> Asset:
    description = TABLES[asset_key].description
    return Asset(asset_key, description, "cohorts", (asset_key,), code_version)


def _fingerprint_sources(project: Project, cohort: Cohort, asset_key: str) -> dict[str, str]:
    path = getattr(cohort, asset_key)
    if not path.is_dir():
        return project.fingerprint_sources(path)
    directory = list_sample_directory(cohort, asset_key)
    fingerprints = project.fingerprints.get_fingerprints([*directory.paths, *directory.sheet_paths])
    sources = {directory.get_name(path): text for path, text in fingerprints.items()}
    other_names = list(map(directory.get_name, directory.other_paths))
    return sources | {"the directory's other files": compute_digest(other_names)}


def _list_complete_files(context: StepContext) -> tuple[SampleDirectory, UnusedInputs]:
    """List the files that the step's sources record, and those that are still being written."""
    cohort = context.project.config.cohorts[context.cohort]
    directory = list_sample_directory(cohort, context.step.asset.key)
    sources = context.step.sources()
    paths = [path for path in directory.paths if sources.get(directory.get_name(path)) != COPYING]
    copied_paths = sorted(set(directory.paths) - set(paths))
    entry = directory.describe_files(copied_paths, "It is read once it stops changing.")
    return replace(directory, paths=paths), entry


def _link_samples(
    context: StepContext, linker: PatientLinker, samples: list[Sample]
) -> pl.DataFrame:
    """Return a row of `_SAMPLES_SCHEMA` for each of `samples`."""
    rows = []
    for sample in samples:
        patient_id = linker.resolve_patient_id("sample", sample.case_id or sample.sample_id)
        rows.append((context.cohort, patient_id, sample.sample_id, sample.tissue))
    return pl.DataFrame(rows, _SAMPLES_SCHEMA, orient="row")


def _link_unused(linker: PatientLinker, entries: list[UnusedInputs]) -> list[UnusedInputs]:
    """Replace the case ids of a sample sheet in `entries` by the cohort's patient ids."""
    linked_entries = []
    for entry in entries:
        patient_ids = {
            item: linker.resolve_patient_id("sample", case_id)
            for item, case_id in entry.patient_ids.items()
        }
        linked_entries.append(replace(entry, patient_ids=patient_ids))
    return linked_entries


def _guard_samples(context: StepContext, samples: pl.DataFrame) -> None:
    """Apply the input loss guard to a directory, whose files can disappear one by one."""
    asset_key = context.step.asset.key
    path = getattr(context.project.config.cohorts[context.cohort], asset_key)
    previous = context.read_previous_table(SAMPLES_TABLE)
    previous_ids = set(previous["patient_id"]) if previous is not None and path.is_dir() else set()
    context.guard_against_loss(
        previous_ids - set(samples["patient_id"]),
        len(previous_ids),
        f"patients are missing from `{asset_key}`",
        scope=(path.name, context.step.settings),
    )


def _materialize_mutations(context: StepContext) -> StepOutput:
    path = context.project.config.cohorts[context.cohort].mutations
    assert path is not None
    if path.is_dir():
        directory, copied_files = _list_complete_files(context)
        mutations = read_maf_directory(directory)
        mutations.unused.append(copied_files)
    else:
        mutations = read_mutations(path)
    # Only a patient's tumours of the lowest tissue rank are used, so primary tumours come first.
    samples = sorted(mutations.counts_by_sample, key=lambda sample: rank_tissue(sample.tissue))
    linker = load_linker(context, context.cohort)
    sample_frame = _link_samples(context, linker, samples)
    _guard_samples(context, sample_frame)
    rank_by_patient: dict[str, int] = {}
    counts_by_patient: dict[str, Counter[str]] = {}
    patient_by_ignored_sample: dict[str | int, str] = {}
    for sample, patient_id in zip(samples, sample_frame["patient_id"], strict=True):
        rank = rank_tissue(sample.tissue)
        if sample.tissue != "normal" and rank == rank_by_patient.setdefault(patient_id, rank):
            variant_counts = counts_by_patient.setdefault(patient_id, Counter())
            variant_counts |= mutations.counts_by_sample[sample]  # The maximum count of each gene.
        else:
            patient_by_ignored_sample[sample.sample_id] = patient_id
    rows = []
    for patient_id, variant_counts in sorted(counts_by_patient.items()):
        id_columns: dict[str, object] = {"cohort": context.cohort, "patient_id": patient_id}
        for gene, variant_count in sorted(variant_counts.items()):
            rows.append(id_columns | {"gene": gene, "n_variants": variant_count})
        if not variant_counts:
            # A null gene records that the patient was sequenced and has no variant.
            rows.append(id_columns | {"gene": None, "n_variants": 0})
    reason = "It is normal tissue, or the patient also has a primary tumour sample."
    ignored_samples = UnusedInputs(
        "sample", MUTATIONS, [*patient_by_ignored_sample], reason, patient_by_ignored_sample
    )
    tables: dict[str, Rows] = {MUTATIONS: rows, SAMPLES_TABLE: sample_frame.sort("sample_id")}
    return StepOutput(tables, unused=[*_link_unused(linker, mutations.unused), ignored_samples])


def _materialize_matrix(context: StepContext) -> StepOutput:
    """Convert the cohort's `expression` or `counts` to a long table in gene-major order."""
    asset_key = context.step.asset.key
    path = getattr(context.project.config.cohorts[context.cohort], asset_key)
    linker = load_linker(context, context.cohort)
    table_path = context.project.store.create_temporary_path()
    with tempfile.TemporaryFile(dir=table_path.parent) as spool_file:
        if path.is_dir():
            directory, copied_files = _list_complete_files(context)
            matrix = read_star_directory(directory, spool_file)
            matrix.unused.append(copied_files)
        else:
            clinical = context.scan_table(format_step_id(CLINICAL, context.cohort), "_patients")
            patient_ids = set(clinical.select("patient_id").collect().to_series())
            matrix = read_matrix(
                path,
                lambda label: linker.resolve_patient_id("sample", label) in patient_ids,
                counts=asset_key == "counts",
            )
        samples = _link_samples(context, linker, matrix.samples)
        _guard_samples(context, samples)
        _write_long_table(table_path, matrix, samples)
    tables: dict[str, Rows] = {asset_key: table_path, SAMPLES_TABLE: samples}
    return StepOutput(tables, warnings=matrix.warnings, unused=_link_unused(linker, matrix.unused))


def _write_long_table(path: Path, matrix: GeneMatrix, samples: pl.DataFrame) -> None:
    """Write a row for each gene and sample. Dictionary arrays avoid a copy of each string."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    text_names = [*samples.columns, "gene"]
    text_type = pa.dictionary(pa.int32(), pa.string())
    schema = pa.schema([*((name, text_type) for name in text_names), ("value", pa.float64())])
    genes_per_chunk = max(1, _ROWS_PER_CHUNK // len(samples))
    sample_indices = np.tile(np.arange(len(samples)), min(genes_per_chunk, len(matrix.genes)))
    sample_columns = [
        pa.array(column.to_list(), pa.string()).dictionary_encode().take(sample_indices)
        for column in samples
    ]
    with pq.ParquetWriter(
        path,
        schema,
        compression=dict.fromkeys(text_names, "snappy"),
        use_dictionary=text_names,
        store_schema=False,
    ) as writer:
        for start in range(0, len(matrix.genes), genes_per_chunk):
            genes = matrix.genes[start : start + genes_per_chunk]
            values = matrix.values[start : start + genes_per_chunk].ravel()
            gene_indices = np.arange(len(genes), dtype=np.int32).repeat(len(samples))
            columns = [
                *(column[: len(values)] for column in sample_columns),
                pa.DictionaryArray.from_arrays(gene_indices, genes),
                pa.array(values, mask=np.isnan(values)),
            ]
            writer.write_table(pa.table(columns, schema=schema))


def _materialize_gene_sets(context: StepContext) -> StepOutput:
    frames = []
    for path in context.project.config.gene_sets:
        if gene_sets := read_gene_sets(path):
            columns = {
                "collection": path.name,
                "gene_set": list(gene_sets),
                "gene": list(gene_sets.values()),
            }
            frames.append(pl.DataFrame(columns).explode("gene"))
    return StepOutput({"gene_sets": iter(frames)})
