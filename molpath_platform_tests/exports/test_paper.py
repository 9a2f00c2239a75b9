"""`molpath export paper`: its files, and what it must never contain or replace."""

import csv
import re
import zlib

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from molpath_platform import open_project
from molpath_platform.cli.export import export_group
from molpath_platform.errors import ConfigError
from molpath_platform.exports.paper.directory import INDEX_NAME, write_export_directory
from molpath_platform.exports.paper.files import PaperFiles
from molpath_platform.exports.paper.identifiers import PLACEHOLDER, IdRedactor
from molpath_platform.reports.content import Report, ReportFigure, ReportTable, Section, Summary
from molpath_platform.reports.figures.plotting import create_plot
from molpath_platform_tests.helpers.project_builder import ProjectBuilder


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def read_searchable_bytes(path):
    """Return the name and content of `path`, with a PDF's streams and two-byte text decoded."""
    content = path.read_bytes()
    for stream in re.findall(rb"stream\n(.*?)endstream", content, re.DOTALL):
        content += zlib.decompressobj().decompress(stream) if stream[:1] == b"x" else b""
    return path.name.encode() + content.replace(b"\0", b"")


def build_project(root, **settings):
    project = ProjectBuilder(root, display={"names": {"kind": "Subtype", "kind=b": "=Basal"}})
    for seed in range(36):
        project.add_patient("train", f"Zq{seed:03}", seed, sex=("F", "M", None)[seed % 3])
    project.tables["train"]["Zq001"]["kind"] = None
    (root / "train" / "Zq002.h5").write_text("truncated")
    return project.add_study("kind", where="patient_id != 'Zq003'", **settings)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    project = build_project(tmp_path_factory.mktemp("paper"), held_out="site IN ('H0', 'H1')")
    project.run_successfully()
    arguments = ["paper", "kind", str(project.root / "paper"), "--project", str(project.root)]
    result = CliRunner().invoke(export_group, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return project


def test_each_figure_has_two_formats_and_source_data(exported):
    paths = list((exported.root / "paper" / "figures").iterdir())
    stems = {path.stem for path in paths}
    assert {"patient_flow", "kind_roc", "kind_decision_curve"} <= stems
    assert {path.name for path in paths} == {
        f"{stem}.{suffix}" for stem in stems for suffix in ("pdf", "svg", "csv")
    }
    assert "Subtype" in (exported.root / "paper" / "figures" / "kind_roc.svg").read_text()


def test_no_file_holds_an_id(exported):
    for path in (exported.root / "paper").rglob("*.*"):
        assert not re.search(rb"Zq0\d\d", read_searchable_bytes(path), re.IGNORECASE), path


def test_table_one_and_the_flow_count_every_patient(exported):
    rows = [row for key, row in exported.tables["train"].items() if key[-3:] not in "001 002 003"]
    groups = [[row for row in rows if (row["site"] in "H0 H1") == is_test] for is_test in (0, 1)]
    header, *table_rows = read_rows(exported.root / "paper" / "table_1.csv")
    assert header[2:] == ["train, training", "train, held out"]
    cells_by_key = {tuple(row[:2]): row[2:] for row in table_rows}
    for index, group in enumerate(groups):
        assert cells_by_key["Patients", ""][index] == str(len(group))
        for key, column, value in (
            (("Subtype", "'=Basal"), "kind", "b"),
            (("sex", "F"), "sex", "F"),
            (("sex", "Missing"), "sex", None),
        ):
            count = sum(row[column] == value for row in group)
            assert cells_by_key[key][index] == f"{count} ({count / len(group):.1%})"
        median = np.median([row["age"] for row in group])
        assert cells_by_key["age", "Median (IQR)"][index].startswith(f"{median:g} (")
    flow = pl.read_csv(exported.root / "paper" / "figures" / "patient_flow.csv")
    assert flow.drop_nulls("patients").select("stage", "patients").rows() == [
        ("found", 36),
        ("excluded", 2),
        ("usable", 34),
        ("not analysed", 1),
        *(("analysed", len(group)) for group in groups),
    ]


def test_checklist_has_every_item(exported):
    rows = read_rows(exported.root / "paper" / "tripod_ai.csv")[1:]
    assert len(rows) == 52
    assert {int(row[0].rstrip("abcdefg")) for row in rows} == set(range(1, 28))
    row_by_item = {row[0]: row for row in rows}
    assert "holding out" in row_by_item["12a"][3]
    assert "AUC" in row_by_item["23a"][3]
    assert row_by_item["17"][2:4] == ["open", ""]


@pytest.mark.slow
def test_ids_are_kept_on_request_and_stale_results_are_refused(tmp_path):
    project = build_project(tmp_path, target={"time": "months", "event": "died"})
    project.config["cohorts"]["train"]["time_unit"] = "months"
    api = open_project(project.save().root)
    with pytest.raises(ConfigError, match="Run `molpath run`"):
        api.export_paper("kind", tmp_path / "paper")
    project.run_successfully()
    with pytest.raises(ConfigError, match="inputs are never written to"):
        api.export_paper("kind", tmp_path / "train" / "paper")
    result = api.export_paper("kind", tmp_path / "paper", with_ids=True)
    assert any(b"Zq004" in path.read_bytes() for path in result.files)

    project.config["display"] |= {"time_unit": "months", "characteristics": ["other"]}
    result = open_project(project.save().root).export_paper("kind", tmp_path / "paper")
    assert result.omitted
    assert not any(b"Zq004" in path.read_bytes() for path in (tmp_path / "paper").rglob("*.*"))
    levels = [row[1] for row in read_rows(tmp_path / "paper" / "table_1.csv")[4:]]
    assert levels == ["x", "y", "Events", "Median follow-up (months)"]

    project.config["display"]["characteristics"] = ["agge"]
    with pytest.raises(ConfigError, match=r"display\.characteristics: No column 'agge'"):
        open_project(project.save().root).export_paper("kind", tmp_path / "paper")
    project.config["studies"]["kind"]["folds"] = 4
    with pytest.raises(ConfigError, match="not current"):
        open_project(project.save().root).export_paper("kind", tmp_path / "paper")


def test_unflagged_ids_are_removed_from_every_kind_of_content():
    def build_figure(label):
        data = pl.DataFrame({"note": ["see AB-12"], "names": [["ab-12"]], "x": [-0.5]})
        return ReportFigure("Of AB-12", lambda: create_plot(label)[0], data)

    table = ReportTable("AB-12", ["", ""], [["@AB-12", "-0.1 (-0.3 to 0.2)"], ["=1+1", 3]])
    figures = {"AB-12": build_figure("x"), "leak": build_figure("ab-12_1.svs")}
    section = Section("About AB-12", "AB-12 failed.", [table], figures, subject="AB-12")
    files = PaperFiles(IdRedactor(["AB-12"]))
    report = Report("AB-12", "", Summary(), [section], ["Without AB-12."])
    files.add_report(report, table, build_figure("y"), table)
    for name, content in files.content_by_name.items():
        assert not re.search(rb"(?i)ab[-_]12", name.encode() + content), name
    assert sum(name.endswith(".pdf") for name in files.content_by_name) == 2
    assert files.content_by_name["table_1.csv"].decode("utf-8-sig").splitlines()[1:] == [
        f"'@{PLACEHOLDER},\N{MINUS SIGN}0.1 (\N{MINUS SIGN}0.3 to 0.2)",
        "'=1+1,3",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tcga-a1-0001-01Z.svs, x_TCGA-A1-0001", "#-01Z.svs, x_#"),
        ("TCGA-A1-00012 and 0007, or 1.Müller 2", "TCGA-A1-00012 and #, or 1.#"),
        ("p = 0.0007, n = 12, 1024 px, 0007.5", "p = 0.0007, n = 12, 1024 px, 0007.5"),
        ("'0007','0007',0007,0007", "'#','#',#,#"),
    ],
)
def test_only_whole_ids_are_replaced(text, expected):
    redactor = IdRedactor(["TCGA-A1-0001", "0007", "12", "1024", "Müller 2"])
    assert redactor.redact_text(text) == expected.replace("#", PLACEHOLDER)


def test_only_unchanged_files_of_an_earlier_export_are_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_export_directory(tmp_path, {"a.csv": b"1", "f/old.csv": b"1", "f/edited.csv": b"1"})
    (tmp_path / "f" / "edited.csv").write_text("mine")
    for name in ("notes.txt", "f/edited.csv", "notes.txt/a.csv", "f"):
        with pytest.raises(ConfigError, match="would replace"):
            write_export_directory(tmp_path, {"a.csv": b"2", name: b"2"})
    assert (tmp_path / "a.csv").read_text() == "1"
    write_export_directory(tmp_path, {"a.csv": b"2"})
    contents = {path.name: path.read_text() for path in tmp_path.rglob("*.*")}
    del contents[INDEX_NAME]
    assert contents == {"a.csv": "2", "edited.csv": "mine", "notes.txt": "mine"}
