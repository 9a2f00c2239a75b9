"""Reading expression matrices, count matrices and gene sets."""

import numpy as np
import pytest

from molpath_platform.cohorts.count_scale import restore_counts
from molpath_platform.cohorts.expression import read_gene_sets, read_matrix
from molpath_platform.errors import InputError
from molpath_platform_tests.cohorts.helpers import SAVED_FORMS, list_unused, save_table
from molpath_platform_tests.helpers.data import require_data_file

GENES_IN_ROWS = "x,0001,0002\nAbc,1.5,2\nDEF,NA,4\n"
GENES_IN_COLUMNS = ";ABC;DEF\n0001;1,5;\n0002;2;4\n"
CBIOPORTAL_LAYOUT = "Hugo_Symbol\tEntrez_Gene_Id\t0001\t0002\nABC\t9\t1.5\t2\nDEF\t8\t\t4\n"


@pytest.mark.parametrize(
    ("relative_path", "shape", "first_gene"),
    [
        ("pam50/TCGA-BRCA.pam50_genes.log2fpkm.tsv", (50, 1219), "ACTR3B"),
        ("rnaseq-counts/tcga_tnbc_paired.htseq_counts.tsv.gz", (32870, 18), "ENSG00000000003"),
        ("rnaseq-counts/TCGABRCAsub_GEX_RawCounts.txt.gz", (5000, 100), "ENSG00000153002"),
        ("rnaseq-counts/airway_rawcounts.csv.gz", (64102, 8), "ENSG00000000003"),
    ],
)
def test_public_matrix_has_expected_shape(relative_path, shape, first_gene):
    matrix = read_matrix(require_data_file(f"tables/{relative_path}"), lambda label: False)
    assert matrix.values.shape == shape
    assert matrix.genes[0] == first_gene


@pytest.fixture(scope="module")
def real_counts():
    path = require_data_file("tables/rnaseq-counts/tcga_tnbc_paired.htseq_counts.tsv.gz")
    matrix = read_matrix(path, lambda label: False, counts=True)
    assert not matrix.warnings
    return matrix.values


@pytest.mark.parametrize(("decimals", "tolerance"), [(12, 0), (4, 1e-4), (2, 1e-2)])
def test_rounded_log_counts_are_inverted(tmp_path, real_counts, decimals, tolerance):
    values = np.log2(real_counts + 1).round(decimals)
    assert restore_counts(tmp_path, values)
    np.testing.assert_allclose(values, real_counts, rtol=tolerance)


def test_expected_counts_are_kept_and_their_logarithm_is_inverted(tmp_path, real_counts):
    rng = np.random.default_rng(0)
    is_fractional = rng.random(real_counts.shape) < 0.3
    expected_counts = real_counts + is_fractional * rng.random(real_counts.shape).round(2)
    values = expected_counts.copy()
    assert not restore_counts(tmp_path, values)
    np.testing.assert_array_equal(values, expected_counts)
    values = np.log2(values + 1).round(4)
    assert restore_counts(tmp_path, values)
    np.testing.assert_allclose(values, expected_counts, rtol=1e-4, atol=1e-4)


def test_other_scales_are_not_counts(tmp_path, real_counts):
    counts_per_million = 1e6 * real_counts / real_counts.sum(axis=0)
    for values in (
        np.log1p(real_counts),
        np.log10(real_counts + 1),
        np.log2(counts_per_million + 1),
    ):
        with pytest.raises(InputError, match="as `expression`"):
            restore_counts(tmp_path, values)
    path = require_data_file("tables/pam50/TCGA-BRCA.pam50_genes.log2fpkm.tsv")
    with pytest.raises(InputError, match="not read counts"):
        read_matrix(path, lambda label: False, counts=True)


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_xena_counts_are_inverted_in_each_saved_form(tmp_path, form):
    counts = np.random.default_rng(0).negative_binomial(2, 0.01, (41, 3))
    names = [*(f"ENSG{index:011}.4" for index in range(40)), "__no_feature"]
    rows = [[name, *row] for name, row in zip(names, np.log2(counts + 1).tolist(), strict=True)]
    header = ["Ensembl_ID", *(f"TCGA-AA-000{index}-01A" for index in range(3))]
    path = save_table(tmp_path / "htseq_counts.tsv.gz", [header, *rows], form)
    matrix = read_matrix(path, lambda label: False, counts=True)
    np.testing.assert_array_equal(matrix.values, counts[:-1])
    assert "log2(count + 1), which was inverted" in matrix.warnings[0]
    assert list_unused(matrix.unused)[-1] == ("row", 44 if form == "title_rows" else 42)


@pytest.mark.parametrize(
    "header",
    [
        "gene_id gene_name gene_type unstranded stranded_first tpm_unstranded",
        "gene_id transcript_id(s) length effective_length expected_count TPM",
        "Name Length EffectiveLength TPM NumReads",
        "N_unmapped 12 12 12",
    ],
)
def test_measures_of_one_sample_are_not_samples(tmp_path, header):
    names = header.split()
    path = save_table(tmp_path / "a.tsv", [names, ["ENSG00000141510", *[1] * (len(names) - 1)]])
    with pytest.raises(InputError, match="measures of one sample"):
        read_matrix(path, lambda label: False)


@pytest.mark.parametrize(
    "content",
    [
        "gene\tP1\tP2\nA\t12,345\t1,000,000\nB\t7\t40.5\n",
        "gene;P1;P2\nA;12.345;1.000.000\nB;7;40,5\n",
        "gene,P1,P2,Total,\nA,12345,1000000,1012345,\nB,7,40.5,47.5,\nTotal,12352,1000040.5,,\n",
        "P1,P2,Length,Gene\n12345,1000000,90,A\n7,40.5,80,B\n",
        "Hybridization REF\tP1\tP2\ngene_id\tcount\tcount\nA|1\t12345\t1e6\nB|2\t7\t40.5\n",
    ],
)
def test_edited_matrix_gives_the_same_counts(tmp_path, content):
    (tmp_path / "counts.txt").write_text(content)
    matrix = read_matrix(tmp_path / "counts.txt", {"P1", "P2"}.__contains__, counts=True)
    assert matrix.genes == ["A", "B"]
    assert matrix.values.tolist() == [[12345, 1e6], [7, 40.5]]


@pytest.mark.parametrize(
    ("row", "message"),
    [("A\t12,345", "thousands separator"), ("A;12.345", "thousands separator"), ("A,inf", "plain")],
)
def test_ambiguous_or_infinite_value_is_an_error(tmp_path, row, message):
    (tmp_path / "counts.txt").write_text(f"gene{row[1]}P1\n{row}\n")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_matrix(tmp_path / "counts.txt", lambda label: False, counts=True)


def test_matrix_layouts_give_same_expression_table(project):
    project.config["studies"] = {}
    project.config["cohorts"]["train"]["expression"] = "rna.txt"
    for content in (GENES_IN_ROWS, GENES_IN_COLUMNS, CBIOPORTAL_LAYOUT):
        (project.root / "rna.txt").write_text(content)
        project.run_successfully()
        assert project.query_rows(
            "SELECT patient_id, gene, value FROM expression ORDER BY ALL"
        ) == [
            ("0001", "ABC", 1.5),
            ("0001", "DEF", None),
            ("0002", "ABC", 2),
            ("0002", "DEF", 4),
        ]


def test_undetectable_orientation_raises_input_error(tmp_path):
    path = tmp_path / "rna.txt"
    path.write_text(GENES_IN_ROWS)
    with pytest.raises(InputError, match="neither the rows nor the columns"):
        read_matrix(path, lambda label: False)


def test_public_gmt_files_are_loaded(project):
    expected_set_counts = {
        require_data_file("tables/gene-sets/h.all.v7.0.symbols.gmt"): 50,
        require_data_file("tables/gene-sets/ReactomePathways.gmt"): 2504,
        require_data_file("tables/gene-sets/gpl3/ConsensusTME_BRCA.gmt"): 19,
    }
    project.config["studies"] = {}
    project.config["gene_sets"] = [str(path) for path in expected_set_counts]
    project.run_successfully()
    assert {path: len(read_gene_sets(path)) for path in expected_set_counts} == expected_set_counts
    assert (
        project.query_scalar("SELECT count(*) FROM gene_sets WHERE gene_set = 'HALLMARK_HYPOXIA'")
        == 200
    )
