"""Joining clinical tables, and reading unedited downloads from public data portals."""

import pandas as pd
import polars as pl
import pytest

from molpath_platform.cohorts.clinical import read_clinical
from molpath_platform.cohorts.id_hints import describe_id_difference
from molpath_platform.cohorts.patients import assemble_patients
from molpath_platform.config.cohorts import Cohort
from molpath_platform.errors import ConfigError, InputError
from molpath_platform_tests.cohorts.helpers import (
    CSV_NAME,
    list_unused,
    parse_patients,
    read_patients,
)
from molpath_platform_tests.helpers.data import require_data_file


def test_tables_are_joined_on_case_insensitive_patient_id(tmp_path):
    (tmp_path / "a.csv").write_text("Patient,Subtyp\nP1,Luminal A\np2,BASAL\nP3,Basal\nP4,Basal\n")
    (tmp_path / "b.csv").write_text("MRN;AGE\np1;50\nP2;61\n")
    patients = read_patients(
        tmp_path / "a.csv",
        tmp_path / "b.csv",
        rename={"subtyp": "SUBTYPE"},
        recode={"subtype": {"luminal a": "LumA"}},
    )
    assert patients.get_column("subtype").to_list() == ["LumA", "Basal", "Basal", "Basal"]
    age_by_patient = dict(zip(patients.ids, patients.get_column("Age"), strict=True))
    assert age_by_patient["p2"] == 61


@pytest.mark.parametrize("content", ["name,t,e\na,5,1\n", "patient,patient_id,t,e\na,b,5,1\n"])
def test_missing_or_ambiguous_id_column_raises_error_with_file_name(tmp_path, content):
    with pytest.raises(InputError, match="patient_column") as error_info:
        parse_patients(tmp_path, content)
    assert CSV_NAME in str(error_info.value)


@pytest.mark.parametrize(
    ("relative_path", "patient_count"),
    [
        ("tcga-cdr/TCGA-CDR-SupplementalTableS1.xlsx", 11160),
        ("gdc-clinical/brca-2019/clinical.tsv.gz", 1036),
        ("gdc-clinical/brca-139-cases/clinical.tsv", 139),
        ("gdc-clinical/lihc-2025/clinical.tsv.gz", 377),
        ("cbioportal/brca_tcga_pan_can_atlas_2018/data_clinical_patient.txt", 1084),
        ("cbioportal/brca_tcga_pan_can_atlas_2018_clinical_data.tsv", 1084),
        ("cbioportal/stad_tcga_pan_can_atlas_2018/data_clinical_patient.txt", 440),
        ("cbioportal/stad_tcga_pan_can_atlas_2018/data_clinical_sample.txt", 440),
        ("xena/TCGA-BRCA.survival.tsv.gz", 1084),
        ("pam50/TCGA-PAM50-subtype.txt", 1087),
        ("mutations/TCGA-STAD.five_gene_labels.csv", 393),
        ("rnaseq-counts/TCGABRCAsub_clinical.txt", 100),
        ("rnaseq-counts/tcga_tnbc_paired.samples.csv", 9),
        ("rnaseq-counts/airway_metadata.csv", 8),
    ],
)
def test_public_table_has_expected_patient_count(relative_path, patient_count):
    patients = read_patients(require_data_file(f"tables/{relative_path}"))
    assert len(patients.ids) == patient_count


@pytest.mark.parametrize(
    ("relative_path", "id_column", "value_column"),
    [
        ("xena/BRCA_clinicalMatrix.txt", "sampleID", "PAM50Call_RNAseq"),
        (
            "xena/TCGA-BRCA.GDC_phenotype.tsv.gz",
            "submitter_id.samples",
            "age_at_initial_pathologic_diagnosis",
        ),
        ("label-tables/stamp/TCGA-BRCA-DX_CLINI.xlsx", "PATIENT", "BRCA_Subtype_PAM50"),
        ("label-tables/stamp/TCGA-STAD-DX_CLINI.xlsx", "PATIENT", "TP53_anymut"),
        ("label-tables/slideflow/breast_labels.csv", "patient", "ER_Status_By_IHC"),
        ("label-tables/clam/tcga_brca.csv", "case_id", "survival_months"),
        ("label-tables/clam/tcga_stad.csv", "case_id", "censorship"),
        ("label-tables/clam/tumor_subtyping_dummy_clean.csv", "case_id", None),
        ("mutations/tcga_laml_annot.tsv", "Tumor_Sample_Barcode", "FAB_classification"),
    ],
)
def test_public_table_ids_match_reference_reader(relative_path, id_column, value_column):
    path = require_data_file(f"tables/{relative_path}")
    if path.suffix == ".xlsx":
        reference = pl.read_excel(path, infer_schema_length=0)
    else:
        reference = pd.read_csv(path, sep="," if path.suffix == ".csv" else "\t", dtype=str)
    patients = read_patients(path)
    assert set(patients.ids) == {barcode[:12] for barcode in reference[id_column]}
    if value_column is not None:
        assert patients.get_column(value_column).count() > len(patients.ids) / 2


def test_cbioportal_subtype_counts():
    patients = read_patients(
        require_data_file(
            "tables/cbioportal/brca_tcga_pan_can_atlas_2018/data_clinical_patient.txt"
        )
    )
    assert dict(patients.get_column("SUBTYPE").value_counts().iter_rows()) == {
        "BRCA_LumA": 499,
        "BRCA_LumB": 197,
        "BRCA_Basal": 171,
        "BRCA_Her2": 78,
        "BRCA_Normal": 36,
        None: 103,
    }


def test_normal_tissue_row_is_ignored():
    # This patient has a normal-tissue row with the call Normal and a tumour row with Basal.
    patients = read_patients(
        require_data_file("tables/xena/BRCA_clinicalMatrix.txt")
    ).select_subset(["TCGA-A7-A0CE"])
    assert patients.get_column("PAM50Call_RNAseq").to_list() == ["Basal"]


SITE_CSV = (
    "patient,Site,hospital\nTCGA-AA-0001,cecum,Leeds\nTCGA-AA-0002,,Leeds\n"
    "TCGA-BB-0003,rectum,\nTCGA-BB-0003,colon,\n"
)


@pytest.mark.parametrize(
    ("site_column", "expected_sites"),
    [(None, ["AA", "AA", "BB"]), ("Hospital", ["Leeds", "Leeds", None])],
)
def test_anatomical_site_does_not_replace_the_hospital(tmp_path, site_column, expected_sites):
    patients = parse_patients(tmp_path, SITE_CSV, site_column=site_column)
    assert patients.get_column("site").to_list() == expected_sites
    assert patients.frame["clinical_Site"].to_list() == ["cecum", None, None]


def test_site_column_is_never_mixed_with_barcodes(tmp_path):
    patients = parse_patients(tmp_path, SITE_CSV, site_column="site")
    assert patients.frame["site"].to_list() == ["cecum", None, None]
    with pytest.raises(ConfigError, match="`site_column`: no column 'centre'"):
        parse_patients(tmp_path, SITE_CSV, site_column="centre")


@pytest.mark.parametrize(("site_column", "expected_site"), [(None, "AA"), ("site", "cecum")])
def test_barcode_precedes_the_site_of_a_slide_table(tmp_path, site_column, expected_site):
    sites = {"TCGA-AA-0001": "cecum", "lab-1": "Leeds"}
    clinical = pl.DataFrame(schema={"patient_id": pl.String})
    frame = assemble_patients(sites, clinical, sites, Cohort(slides=".", site_column=site_column))
    assert frame["site"].to_list() == [expected_site, "Leeds"]


@pytest.mark.parametrize(
    "name", ["follow_ups.days_to_follow_up", "days_to_last_followup", "last_contact_days_to"]
)
def test_greatest_follow_up_time_is_used(tmp_path, name):
    patients = parse_patients(tmp_path, f"id,{name}\na,118\na,1237\na,'--\na,237\nb,-3\nb,0\n")
    assert patients.get_column(name).to_list() == [1237, 0]


def test_death_ends_the_visits_of_a_biotab(tmp_path):
    content = "bcr_patient_barcode,bcr_followup_barcode,vital_status\na,a-F1,Alive\na,a-F2,Dead\n"
    assert parse_patients(tmp_path, content).get_column("vital_status").to_list() == ["Dead"]
    with pytest.raises(InputError, match="conflicting values"):
        parse_patients(tmp_path, content.replace("bcr_followup_", "")).get_column("vital_status")


def test_spellings_of_missing_values_are_kept(tmp_path):
    patients = parse_patients(
        tmp_path,
        "id,response,stage\na,Not applicable,Stage IIIA\nb,,STAGE X\nc,NA,Stage IIB\nc,partial,\n"
        "d,refused,Stage IIA\nd,,Stage IIB\n",
        recode={"response": {"refused": None}},
        group_stages="Stage",
    )
    spellings = patients.get_missing_spellings("Response")
    assert spellings.to_list() == ["Not applicable", None, None, "refused"]
    assert patients.get_column("stage").to_list() == ["III", None, "II", "II"]
    assert patients.get_missing_spellings("stage").to_list() == [None, "STAGE X", None, None]
    assert patients.get_missing_spellings("site").count() == 0


def test_skipped_rows_columns_and_keys_are_named(tmp_path):
    path = tmp_path / CSV_NAME
    path.write_text(
        "Gastric study,,,\nsample,demographic.sex,grade,\nTCGA-AA-0001-01,F,1,seen twice\n"
        "TCGA-AA-0001-11,F,0,\n,M,2,\n# withdrawn\nTotal,,3,\n"
    )
    cohort = Cohort(
        clinical=path,
        rename={"Grade": "g", "grde": "h"},
        recode={"sex": {"f": "female", "m ale": "male"}, "g": {"1.0": "low"}},
        sheets="Data",
    )
    clinical = read_clinical(cohort, "cohorts.c.")
    assert clinical.patients.rows() == [("TCGA-AA-0001", "female", "low")]
    assert sorted(list_unused(clinical.unused), key=str) == [
        ("column", "number 4"),
        ("key", "cohorts.c.recode.sex.m ale"),
        ("key", "cohorts.c.rename.grde"),
        ("key", "cohorts.c.sheets"),
        *(("row", line_number) for line_number in (1, 4, 5, 6, 7)),
    ]


@pytest.mark.parametrize(
    ("unmatched_id", "known_id", "expected_text"),
    [
        ("1000", "1000.0", "1000 and 1000.0, differ by the `.0`"),
        ("1000", "1000,0", "`.0`"),
        ("007", "7", "leading zeros"),
        ("P007", "p7", "leading zeros"),
        ("P.01", "P-01", "punctuation"),
        ("X12.3", "12-3", "the `X` that R adds"),
        ("123456789012", "1.23457E+11", "rounded"),
    ],
)
def test_difference_between_similar_ids_is_named(unmatched_id, known_id, expected_text):
    assert expected_text in describe_id_difference([unmatched_id, "zz"], [known_id, "yy"])
    assert describe_id_difference(["10"], ["1", "100"]) is None


def test_tables_whose_ids_differ_by_a_decimal_get_a_warning(tmp_path):
    (tmp_path / "a.csv").write_text("id,age\n1000,50\n")
    (tmp_path / "b.csv").write_text("id,grade\n1000.0,2\n")
    (warning,) = read_clinical(Cohort(clinical=[tmp_path / "a.csv", tmp_path / "b.csv"])).warnings
    assert "b.csv does not join" in warning and "`.0`" in warning
