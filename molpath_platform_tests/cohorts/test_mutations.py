"""Reading mutation tables, and genes as study targets."""

from collections import Counter

import polars as pl
import pytest

from molpath_platform.cohorts.mutations import read_mutations
from molpath_platform.errors import InputError
from molpath_platform_tests.cohorts.helpers import SAVED_FORMS, list_unused, save_table
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import ProjectBuilder


def test_maf_reproduces_published_labels(tmp_path):
    maf_path = require_data_file("tables/mutations/TCGA-STAD.firehose.maf.gz")
    project = ProjectBuilder(tmp_path, cohorts={"stad": {"mutations": str(maf_path)}})
    project.run_successfully()
    expected = pl.read_csv(require_data_file("tables/mutations/TCGA-STAD.five_gene_labels.csv"))
    patient_ids = {
        patient_id for (patient_id,) in project.query_rows("SELECT patient_id FROM patients")
    }
    assert patient_ids == set(expected["patient"])
    for gene in expected.columns[1:]:
        rows = project.query_rows("SELECT patient_id FROM mutations WHERE gene = ?", gene)
        mutant_ids = {patient_id for (patient_id,) in rows}
        assert mutant_ids == set(expected.filter(pl.col(gene) == 1)["patient"])


def test_xena_table_has_expected_sample_count():
    mutations = read_mutations(require_data_file("tables/mutations/TCGA-BRCA.muse_snv.tsv.gz"))
    assert len(mutations.counts_by_sample) == 983


def test_laml_maf_has_expected_sample_and_mutant_counts():
    mutations = read_mutations(require_data_file("tables/mutations/tcga_laml.maf.gz"))
    counts_by_sample = mutations.counts_by_sample
    assert len(counts_by_sample) == 193
    assert sum("FLT3" in variant_counts for variant_counts in counts_by_sample.values()) == 52
    unused_count = sum(len(entry.items) + entry.unlisted_count for entry in mutations.unused)
    assert unused_count + sum(map(Counter.total, counts_by_sample.values())) == 2207


MAF_HEADER = ["Hugo_Symbol", "Variant_Classification", "Tumor_Sample_Barcode", "Mutation_Status"]


def read_genes_by_sample(path):
    counts_by_sample = read_mutations(path).counts_by_sample
    return {sample.sample_id: list(counts) for sample, counts in counts_by_sample.items()}


def test_only_somatic_variants_count(tmp_path):
    statuses = ["Somatic", "", "Unknown", "Wildtype", "None", "LOH", "GERMLINE", "Somatic"]
    rows = [["TP53", "Nonsense_Mutation", f"P{n}", text, ""] for n, text in enumerate(statuses)]
    rows[-1][-1] = "Invalid"
    header = [*MAF_HEADER, "Validation_Status"]
    path = save_table(tmp_path / "a.maf", [header, *rows])
    assert read_genes_by_sample(path) == {f"P{n}": ["TP53"] * (n < 3) for n in range(8)}
    assert list_unused(read_mutations(path).unused) == [("row", line) for line in range(5, 10)]
    with pytest.raises(InputError, match=r"4 row\(s\): Mutation_Status is Germline"):
        read_mutations(save_table(path, [header, *rows[3:]]))


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize(
    "comment",
    [
        ["#sequenced_samples: A B  C"],
        ["#Sequenced_Samples:", "A", "B", "C"],
        ["#tumor.aliquots.submitter_id A,B,C"],
    ],
)
def test_listed_samples_without_a_variant_are_wild_type(tmp_path, comment, form):
    rows = [["#version 2.4"], comment, MAF_HEADER, ["TP53", "Splice_Site", "A", "Somatic"]]
    path = save_table(tmp_path / "data_mutations.txt", rows, form)
    assert read_genes_by_sample(path) == {"A": ["TP53"], "B": [], "C": []}


def test_study_uses_mutation_status_as_target(project):
    variant_lines = []
    for patient_id, row in project.tables["train"].items():
        effect = "Missense_Mutation" if row["kind"] == "b" else "Silent"
        variant_lines.append(f"{patient_id}\t{effect}\tTP53")
    maf_lines = [
        "#version 2.4",
        "Tumor_Sample_Barcode\tVariant_Classification\tHugo_Symbol",
        *variant_lines[:-2],  # The last two patients are not sequenced.
        "0001\tNonsense_Mutation\tKRAS",
    ]
    (project.root / "variants.maf").write_text("\n".join(maf_lines))
    project.config["cohorts"]["train"]["mutations"] = "variants.maf"
    project.config["studies"]["kind"]["target"] = ["TP53", "KRAS", "CDH1"]
    project.run_successfully()
    label_counts = project.query_rows(
        "SELECT label, count(*) FROM patient_predictions WHERE cohort = 'train' "
        "GROUP BY 1 ORDER BY 1"
    )
    assert label_counts == [("mutant", 14), ("wild_type", 14), (None, 2)]
    assert "mutant has 1" in project.query_scalar("SELECT reason FROM models WHERE target = 'KRAS'")
    assert project.get_metric("kind") > 0.9
