"""Linking of slides to patients."""

import polars as pl
import pytest

from molpath_platform.cohorts.clinical import LINKS_SCHEMA
from molpath_platform.cohorts.filters import apply_default_exclusions
from molpath_platform.cohorts.links import PatientLinker, get_path_key, read_slide_table
from molpath_platform.config.cohorts import Cohort
from molpath_platform_tests.helpers.data import require_data_file


def test_patient_id_sources_apply_in_order_of_precedence(tmp_path):
    slide_table = tmp_path / "slides.csv"
    slide_table.write_text(
        'Slide,Patient,MPP,Preparation\nscans/A1.svs,listed,"0,25",Fresh frozen\n'
    )
    cohort = Cohort(
        slides=tmp_path, slide_table=slide_table, patient_pattern=r"^P(\d+)_", patient_prefix="x"
    )
    clinical_links = pl.DataFrame(
        [("slide", "a1", "xoverridden"), ("slide", "p1_a", "xclinical")], LINKS_SCHEMA, orient="row"
    )
    barcode = "TCGA-A1-A0SB-11A-01-TS1.uuid"
    expected = [
        ("a1", "xlisted"),
        ("P1_a", "xclinical"),
        ("P02_a", "x02"),
        (barcode, "xTCGA-A1-A0SB"),
        ("1.10", "x1.10"),
    ]
    links = PatientLinker(cohort, [], clinical_links).link_slides(
        slide_id for slide_id, _ in expected
    )
    assert [(slide_id, link.patient_id) for slide_id, link in links.items()] == expected
    assert links["a1"].mpp == 0.25
    assert links["a1"].preparation == "frozen"
    assert links[barcode].tissue == "normal"


@pytest.mark.parametrize(
    ("file_name", "slide_count", "patient_count", "ffpe_count", "normal_count"),
    [
        ("gdc_manifest.TCGA-BRCA.txt", 3109, 1097, 1133, 399),
        ("gdc_manifest.TCGA-STAD.txt", 1197, 443, 442, 123),
    ],
)
def test_gdc_manifest_gives_patient_preparation_and_tissue(
    file_name, slide_count, patient_count, ffpe_count, normal_count
):
    path = require_data_file(f"tables/slide-manifests/{file_name}")
    slide_ids = [name[:-4] for name in pl.read_csv(path, separator="\t")["filename"]]
    linker = PatientLinker(
        Cohort(slides=path.parent, slide_table=path), [], LINKS_SCHEMA.to_frame()
    )
    slides = pl.DataFrame(list(linker.link_slides(slide_ids).values()))
    assert len(slides) == slide_count
    assert slides["patient_id"].n_unique() == patient_count
    assert len(slides.filter(preparation="ffpe")) == ffpe_count
    assert len(slides.filter(tissue="normal")) == normal_count
    reasons = apply_default_exclusions(slides, [None] * slide_count)
    assert reasons.count(None) == len(slides.filter(preparation="ffpe", tissue="primary"))


@pytest.mark.parametrize(
    "relative_path",
    [
        "label-tables/stamp/TCGA-BRCA-DX_SLIDE.csv",
        "label-tables/stamp/TCGA-STAD-DX_SLIDE.csv",
        "label-tables/slideflow/breast_labels.csv",
        "label-tables/clam/tcga_brca.csv",
        "slide-manifests/gdc_manifest_20170302_003611.txt",
    ],
)
def test_third_party_slide_table_is_read(relative_path):
    path = require_data_file(f"tables/{relative_path}")
    links = read_slide_table(Cohort(slides=path.parent, slide_table=path))
    data_lines = [line for line in path.read_text().splitlines()[1:] if line.strip()]
    assert 0.98 * len(data_lines) <= len(links) <= len(data_lines)
    assert all(link.patient_id in (None, key[:12].upper()) for key, link in links.items())


@pytest.mark.parametrize("source", ["slide_table", "clinical"])
def test_slides_of_one_name_are_linked_by_directory(tmp_path, source):
    rows = [("/scans/P00/a/HE.svs", "first"), ("P01\\a\\he.svs", "second"), ("old/B.svs", "third")]
    slide_table = tmp_path / "slides.csv"
    pl.DataFrame(rows, ["slide", "patient"], orient="row").write_csv(slide_table)
    link_rows = [("slide", get_path_key(path), patient_id) for path, patient_id in rows]
    linker = PatientLinker(
        Cohort(slides=tmp_path, slide_table=slide_table if source == "slide_table" else None),
        [],
        pl.DataFrame(link_rows if source == "clinical" else [], LINKS_SCHEMA, orient="row"),
    )
    expected = {"P00/a/HE": "first", "x/P01/a/HE": "second", "P02/a/HE": "HE", "new/B": "third"}
    links = linker.link_slides(expected)
    assert {name: link.patient_id for name, link in links.items()} == expected
    assert list(filter(linker.is_listed_by_path, expected)) == ["P00/a/HE", "x/P01/a/HE"]
