"""Directories of per-sample MAF and STAR files with a sample sheet, and the GDC's follow-up."""

import tempfile

import pytest

from molpath_platform.cohorts.mutations import read_maf_directory
from molpath_platform.cohorts.outcomes import read_outcome
from molpath_platform.cohorts.sample_directories import list_sample_directory
from molpath_platform.cohorts.samples import Sample
from molpath_platform.cohorts.star_counts import read_star_directory
from molpath_platform.config.cohorts import Cohort
from molpath_platform.config.outcomes import Outcome
from molpath_platform.errors import InputError
from molpath_platform_tests.cohorts.gdc_download import GENES, GdcDownload, save_clinical_tables
from molpath_platform_tests.cohorts.helpers import (
    SAVED_FORMS,
    list_unused,
    read_patients,
    save_table,
)
from molpath_platform_tests.helpers.project_builder import ProjectBuilder


def read_star(directory, key="counts", **settings):
    """Return the matrix, and its values by gene."""
    with tempfile.TemporaryFile() as file:
        cohort = Cohort(**{key: directory}, **settings)
        matrix = read_star_directory(list_sample_directory(cohort, key), file)
        rows = [*matrix.values[:1].tolist(), *matrix.values[1:].tolist()]
        return matrix, dict(zip(matrix.genes, rows, strict=True))


def read_mafs(directory, **settings):
    cohort = Cohort(mutations=directory, **settings)
    mutations = read_maf_directory(list_sample_directory(cohort, "mutations"))
    return mutations, {sample: list(genes) for sample, genes in mutations.counts_by_sample.items()}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_each_saved_form_gives_the_same_results(tmp_path, form):
    download = GdcDownload(tmp_path / "download", form)
    download.add_star_file("C3L-2", "C3L-2-31", [1001, 0, 20, 4], "normal")
    download.add_star_file("C3L-1", "C3L-1-01", [30, 4, 2, 12345], genes=GENES[::-1])
    download.add_maf("C3L-1", "C3L-1-01", ["TP53", "KRAS"])
    download.add_maf("C3L-2", "C3L-2-02", [], "metastasis")
    download.save_sample_sheet()
    matrix, counts = read_star(download.directory)
    assert matrix.samples == [
        Sample("C3L-1-01", "primary", "C3L-1"),
        Sample("C3L-2-31", "normal", "C3L-2"),
    ]
    assert counts == {"TP53": [12345, 1001], "PLCXD1": [6, 20], "ESR1": [30, 4]}
    _, tpm = read_star(download.directory, "expression")
    assert tpm == {"TP53": [1543.125, 125.125], "PLCXD1": [0.5, 2.5], "ESR1": [3.75, 0.5]}
    assert read_mafs(download.directory)[1] == {
        Sample("C3L-1-01", "primary", "C3L-1"): ["TP53", "KRAS"],
        Sample("C3L-2-02", "metastasis", "C3L-2"): [],
    }


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_living_patients_need_the_follow_up_table(tmp_path, form):
    outcomes = {f"TCGA-AA-000{n}": (1000 + n, n == 0, {}) for n in range(3)}
    paths = save_clinical_tables(tmp_path, outcomes, form)
    outcome = Outcome(time=["days_to_death", "days_to_follow_up"], event="vital_status")
    assert read_outcome(read_patients(*paths), outcome)["time"].to_list() == [1000, 1001, 1002]
    outcome = Outcome(time=["days_to_death", "days_to_last_follow_up"], event="vital_status")
    with pytest.raises(InputError, match=r"2 of the 2 patients without an event.*follow_up\.tsv"):
        read_outcome(read_patients(paths[0]), outcome)


def test_every_file_and_row_is_used_or_named(tmp_path):
    download = GdcDownload(tmp_path / "download")
    repeated_path = download.add_star_file("TCGA-AA-0001", "TCGA-AA-0001-01A", [1, 1, 1, 1])
    deepest_path = download.add_star_file("TCGA-AA-0001", "TCGA-AA-0001-01A", [9, 1, 1, 1])
    missing_path = download.add_star_file("TCGA-AA-0002", "TCGA-AA-0002-01A", [1, 1, 1, 1])
    partial_path = missing_path.rename(f"{missing_path}.partial")
    download.add_maf("TCGA-AA-0001", "TCGA-AA-0001-01A", ["TP53"])
    sheet_path = download.save_sample_sheet(tmp_path)
    unlisted_path = download.add_star_file("TCGA-AA-0003", "TCGA-AA-0003-01A", [1, 1, 1, 1])
    empty_path = download.add_maf("TCGA-AA-0003", "TCGA-AA-0003-01A", [])
    log_path = save_table(deepest_path.parent / "logs" / f"{deepest_path.name}.parcel", [["x"]])

    def describe_files(*paths):
        return {("file", str(path.relative_to(download.directory))) for path in paths}

    settings = {"sample_sheet": sheet_path}
    matrix, counts = read_star(download.directory, mutations=download.directory, **settings)
    assert counts["TP53"] == [9]
    assert set(list_unused(matrix.unused)) == {
        ("row", 4),
        *describe_files(repeated_path, unlisted_path),
    }
    mutations, _ = read_mafs(download.directory, counts=download.directory, **settings)
    assert set(list_unused(mutations.unused)) == describe_files(empty_path, log_path, partial_path)


def test_older_sample_sheet_matches_files_that_were_moved(tmp_path):
    download = GdcDownload(tmp_path / "download")
    path = download.add_maf("P1", "S1", [])
    (tmp_path / "flat").mkdir()
    path.move_into(tmp_path / "flat")
    rows = [["File ID", "File Name", "Case ID", "Sample ID", "Sample Type"]]
    rows.append(["x", path.name, "P1, P1", "N1, S1", "Blood Derived Normal, Recurrent Tumor"])
    save_table(tmp_path / "flat" / "gdc_sample_sheet.tsv", rows)
    assert read_mafs(tmp_path / "flat")[1] == {Sample("S1", "recurrence", "P1"): []}


def test_star_files_need_a_sample_sheet_unless_named_for_their_samples(tmp_path):
    download = GdcDownload(tmp_path)
    path = download.add_star_file("P1", "S1", [1, 2, 3, 4])
    with pytest.raises(InputError, match="no sample sheet lists"):
        read_star(tmp_path)
    for name in ("TCGA-AA-0001-11A.rna_seq.augmented_star_gene_counts.tsv", "TCGA-AA-0001-11A.tsv"):
        path = path.rename(tmp_path / name)
        assert read_star(tmp_path)[0].samples == [Sample("TCGA-AA-0001-11A", "normal")]


@pytest.mark.parametrize("removed_bytes", [3, 20, 26, 65, 400])
def test_truncated_star_file_is_named(tmp_path, removed_bytes):
    download = GdcDownload(tmp_path)
    download.add_star_file("P1", "S1", [1, 2, 3, 4])
    path = download.add_star_file("P2", "S2", [1, 2, 3, 4000])
    download.save_sample_sheet()
    path.write_bytes(path.read_bytes()[:-removed_bytes])
    if removed_bytes == 3:  # The columns that are read are complete.
        assert read_star(tmp_path)[1]["ESR1"] == [4, 4000]
        return
    with pytest.raises(InputError, match=path.name):
        read_star(tmp_path)


def test_star_file_with_thousands_separators_and_totals(tmp_path):
    download = GdcDownload(tmp_path)
    path = download.add_star_file("P1", "S1", [12345, 2, 3, 4])
    download.save_sample_sheet()
    path.write_text(path.read_text().replace("12345", "12,345") + "  \nTotal\t\t\t12354\n")
    assert read_star(tmp_path)[1] == {"TP53": [12345], "PLCXD1": [5], "ESR1": [4]}


def test_directory_is_read_again_as_files_arrive_and_guarded_as_they_vanish(tmp_path):
    download = GdcDownload(tmp_path / "download")
    paths = [download.add_maf(f"P{index}", f"S{index}", ["TP53"]) for index in range(12)]
    download.save_sample_sheet()
    late_path = paths[0].rename(tmp_path / "late")
    project = ProjectBuilder(tmp_path, cohorts={"c": {"mutations": "download"}})
    project.run_successfully()
    assert project.query_rows("SELECT item, patient_id FROM unused_inputs") == [("2", "P0")]
    late_path.rename(paths[0])
    project.run_successfully()
    assert project.query_scalar("SELECT count(*) FROM mutations") == 12
    assert project.query_rows("FROM unused_inputs") == []
    for path in paths[1:]:
        path.unlink()
    assert "patients are missing from `mutations`" in project.dry_run().errors["mutations[c]"]
