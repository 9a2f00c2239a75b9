"""CPU time and memory of a run that reads a directory of the GDC's STAR and MAF files."""

import gzip
import os
import uuid
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, TableRows, measure_command

_SAMPLE_COUNTS = (100, 1000)
_GENE_COUNT = 60_660
_VARIANT_COUNT = 100
_MAF_COLUMN_COUNT = 140


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table, with one row per sample count."""
    yield ["Samples", "CPU time (s)", "Peak memory (MB)", "Store (MB)"]
    for sample_count in _SAMPLE_COUNTS:
        root = context.directory / f"gdc_{sample_count}"
        _write_project(root, sample_count)
        start = os.times()
        usage = measure_command(MOLPATH_EXECUTABLE, "run", "--project", root)
        end = os.times()
        cpu_s = (
            end.children_user + end.children_system - start.children_user - start.children_system
        )
        store_bytes = sum(path.stat().st_size for path in root.glob(".molpath/tables/*"))
        yield [sample_count, round(cpu_s), round(usage.peak_memory_mb), round(store_bytes / 1e6)]


def _write_project(root: Path, sample_count: int) -> None:
    """Write the download. Its files are hard links to one STAR file and one MAF, to save space."""
    download = root / "download"
    download.mkdir(parents=True)
    (root / "molpath.yaml").write_text(
        "cohorts: {gdc: {counts: download, expression: download, mutations: download}}"
    )
    content_by_suffix = {
        "rna_seq.augmented_star_gene_counts.tsv": _simulate_star_file(),
        "wxs.aliquot_ensemble_masked.maf.gz": _simulate_maf(),
    }
    lines = ["File ID\tFile Name\tCase ID\tSample ID"]
    for suffix, content in content_by_suffix.items():
        (root / suffix).write_bytes(content)
        for index in range(sample_count):
            file_id = str(uuid.uuid4())
            path = download / file_id / f"{uuid.uuid4()}.{suffix}"
            path.parent.mkdir()
            path.hardlink_to(root / suffix)
            lines.append(f"{file_id}\t{path.name}\tTCGA-00-{index:04}\tTCGA-00-{index:04}-01A")
    (download / "gdc_sample_sheet.tsv").write_text("\n".join(lines))


def _simulate_star_file() -> bytes:
    counts = np.random.default_rng(0).lognormal(3, 3, _GENE_COUNT).astype(int)
    columns = {
        "gene_id": [f"ENSG{index:011}.1" for index in range(_GENE_COUNT)],
        "gene_name": [f"GENE{index}" for index in range(_GENE_COUNT)],
        "gene_type": "protein_coding",
        **dict.fromkeys(("unstranded", "stranded_first", "stranded_second"), counts),
        **{f"{unit}_unstranded": counts / 40 for unit in ("tpm", "fpkm", "fpkm_uq")},
    }
    table = pl.DataFrame(columns).write_csv(separator="\t", float_precision=4)
    return f"# gene-model: GENCODE v36\n{table}".encode()


def _simulate_maf() -> bytes:
    columns = {
        "Hugo_Symbol": [f"GENE{index}" for index in range(_VARIANT_COUNT)],
        "Variant_Classification": "Missense_Mutation",
        "Tumor_Sample_Barcode": "aliquot",
    }
    columns |= {f"annotation_{index}": "text" for index in range(len(columns), _MAF_COLUMN_COUNT)}
    return gzip.compress(pl.DataFrame(columns).write_csv(separator="\t").encode())
