"""The recipe of docs/tcga.md runs on a directory in the layout of a GDC download."""

import re
import shutil

import pytest
import yaml

from molpath_platform import open_project
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.errors import InputError
from molpath_platform_tests.cohorts.gdc_download import GdcDownload, save_clinical_tables
from molpath_platform_tests.cohorts.helpers import save_table
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT
from molpath_platform_tests.helpers.project_builder import ProjectBuilder, draw_test_tissue

PATIENT_IDS = [f"TCGA-0{'ABCDE'[index // 4]}-X{index:03}" for index in range(20)]
SLIDELESS_ID = "TCGA-0F-X020"


@pytest.mark.usefixtures("stub_figure_rendering")
def test_recipe_runs_on_a_gdc_download(tmp_path, tiny_encoder):
    page = (REPOSITORY_ROOT / "docs" / "tcga.md").read_text()
    (recipe,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    project = ProjectBuilder(tmp_path, **yaml.safe_load(recipe), encoder=str(tiny_encoder))
    download = GdcDownload(tmp_path / "gdc_download")
    outcomes = {}
    for index, case_id in enumerate([*PATIENT_IDS, SLIDELESS_ID]):
        is_mutant = index % 2
        sample_id = f"{case_id}-01A"
        outcomes[case_id] = (
            100 + 37 * index,
            index % 3 == 0,
            {"demographic.age_at_index": 40 + index * 7 % 30},
        )
        download.add_maf(case_id, sample_id, ["TP53"] * is_mutant)
        download.add_star_file(case_id, sample_id, [800 * is_mutant + index + 50, 900, 0, 700])
        if case_id != SLIDELESS_ID:
            name = f"{case_id}-01Z-00-DX1.{{}}.svs"
            path = download.reserve_path(name, "Slide Image", case_id, {sample_id: "primary"})
            tissue = draw_test_tissue(index, (448, 224), atypia=is_mutant)
            write_pyramid(path, tissue, 0.5, downsamples=(1,))
    log_path = save_table(path.parent / "logs" / f"{path.name}.parcel", [["segments"]])
    download.add_star_file(PATIENT_IDS[0], f"{PATIENT_IDS[0]}-11A", [1, 1, 1, 1], "normal")
    download.save_sample_sheet()
    save_clinical_tables(tmp_path, outcomes)

    handle = open_project(project.save().root)
    assert handle.check().problems == {}
    project.run_successfully()
    assert project.query_rows(
        "SELECT label, count(*) FROM patient_predictions GROUP BY 1 ORDER BY 1"
    ) == [
        ("mutant", 10),
        ("wild_type", 10),
    ]
    assert project.query_scalar("SELECT count(DISTINCT site) FROM patients") == 5
    assert project.query_rows(
        "SELECT patient_id, time, event FROM survival_patients ORDER BY 1"
    ) == [(case_id, *outcomes[case_id][:2]) for case_id in PATIENT_IDS]
    assert project.query_rows(
        "SELECT tissue, counts.value, expression.value FROM counts "
        "JOIN expression USING (patient_id, sample_id, tissue, gene) "
        "WHERE patient_id = ? AND gene = 'TP53' ORDER BY 1",
        PATIENT_IDS[0],
    ) == [("normal", 1, 0.125), ("primary", 50, 6.25)]
    assert (
        project.query_scalar("SELECT arg_max(gene, log2_fold_change) FROM differential_expression")
        == "TP53"
    )
    assert project.query_rows(
        "SELECT kind, source, item FROM unused_inputs WHERE item IS NOT NULL ORDER BY ALL"
    ) == [
        ("file", "mutations", str(log_path.relative_to(download.directory))),
        ("patient", "clinical", SLIDELESS_ID),
        *(("sample", key, f"{SLIDELESS_ID}-01A") for key in ("counts", "expression", "mutations")),
    ]
    assert project.run_successfully().materialized == []

    # The rows of the sample sheet are the last trace of a patient whose files were deleted.
    del outcomes[SLIDELESS_ID]
    save_clinical_tables(tmp_path, outcomes)
    for file_id, _, _, case_ids, *_ in download.sheet_rows:
        if SLIDELESS_ID in case_ids:
            shutil.rmtree(download.directory / file_id)
    with pytest.raises(InputError, match=r"still in the inputs of mutations\[tcga\]"):
        handle.forget(SLIDELESS_ID)
