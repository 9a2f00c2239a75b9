"""Every supplied file, sheet, row and config key is used, or named in `unused_inputs`."""

import pytest

from molpath_platform import open_project
from molpath_platform.assets.plan import AssetPlan
from molpath_platform.assets.project import load_project
from molpath_platform.assets.unused_keys import find_unused_keys
from molpath_platform.demo.configs import render_demo_config
from molpath_platform.errors import InputError
from molpath_platform.warehouse.unused_inputs import (
    MAX_GROUPS_PER_STEP,
    MAX_NAMES_PER_GROUP,
    UnusedInputs,
    build_unused_frame,
    format_unused_warnings,
    match_patient_rows,
)
from molpath_platform_tests.integration.test_patient_privacy import find_mentions

SLIDES = "cohorts: {c: {slides: s, clinical: p.csv%s}}\n"
FEATURES = "cohorts: {c: {features: f, clinical: p.csv%s}}\n"
STUDY = "studies: {s: {target: y, train: c%s}}\n"
UNUSED_KEYS_BY_CONFIG = {
    SLIDES % "" + STUDY % ", tiles: {mpp: 1}, encoder: a/b, coverage: 0.8": [],
    "cohorts: {c: {clinical: p.csv, mpp: 0.5, slide_table: s.csv, annotations: a}}": [
        "cohorts.c.annotations",
        "cohorts.c.mpp",
        "cohorts.c.slide_table",
    ],
    "cohorts: {c: {slides: s, rename: {a: b}, nucleus_labels: n, time_unit: days}}": [
        "cohorts.c.nucleus_labels",
        "cohorts.c.rename",
        "cohorts.c.time_unit",
    ],
    FEATURES % "" + "tiles: {mpp: 1}\nencoder: a/b\n" + STUDY % ", tiles: {stain: none}": [
        "encoder",
        "studies.s.tiles",
        "tiles",
    ],
    SLIDES % ""
    + "tiles: {regions: tumor, mpp: 2, stain: none, stain_reference: r.png}\n"
    + STUDY % ", tiles: {mpp: 1}": ["tiles.mpp", "tiles.regions", "tiles.stain_reference"],
    SLIDES % "" + "nuclei: {per_slide: 500}\n" + STUDY % ", method: transfer_cnn, encoder: a/b": [
        "nuclei",
        "studies.s.encoder",
    ],
    FEATURES % ", time_unit: days, date_order: day_first"
    + "studies: {s: {target: {time: t, event: e}, train: c, coverage: 0.8}}": [
        "cohorts.c.date_order",
        "studies.s.coverage",
    ],
    FEATURES % ""
    + "associations: {a: {cohort: c, by: y, fdr: 0.1, reference: {z: a}, target: y}}": [
        "associations.a.fdr",
        "associations.a.reference.z",
        "associations.a.target",
    ],
    render_demo_config(all_methods=False): [],
    render_demo_config(all_methods=True): [],
}


@pytest.mark.parametrize("config", UNUSED_KEYS_BY_CONFIG, ids=lambda text: str(len(text)))
def test_keys_without_effect_are_named(tmp_path, config):
    (tmp_path / "molpath.yaml").write_text(config)
    project = load_project(tmp_path)
    entries = find_unused_keys(project.config, AssetPlan(project))
    assert sorted(key for entry in entries for key in entry.items) == UNUSED_KEYS_BY_CONFIG[config]


def test_table_is_bounded_and_counts_every_item():
    entries = [UnusedInputs("row", "a.csv", range(3000), f"Reason {n}.") for n in range(60)]
    frame = build_unused_frame(entries)
    assert len(frame) == MAX_GROUPS_PER_STEP * (MAX_NAMES_PER_GROUP + 1) + 1
    assert frame["n_items"].sum() == 60 * 3000
    warnings = format_unused_warnings(frame)
    assert len(warnings) == 21
    assert (
        warnings[0] == "Not used: 3,000 rows of a.csv (line 0, 1, 2, 3 and 2,996 more). Reason 0."
    )


def test_patient_is_matched_by_id_slide_and_file_name():
    frame = build_unused_frame(
        [
            UnusedInputs("patient", "a.csv", ["7", "17"], "A."),
            UnusedInputs("row", "a.csv", [7, 8], "B.", {8: "7"}),
            UnusedInputs("file", "slides", ["x/7_notes.pdf", "17.pdf", "s.1.xml", "sx1"], "C."),
            UnusedInputs("slide", "slides", ["s.1", "s.1.2"], "D."),
        ]
    )
    matches = frame.filter(match_patient_rows({"7"}, {"s.1"}))
    assert matches["item"].to_list() == ["7", "8", "x/7_notes.pdf", "s.1.xml", "s.1"]


def test_check_run_and_report_show_the_same_entries(published_project):
    published_project.config["encoder"] = "some/encoder"
    check_result = open_project(published_project.save().root).check()
    run_result = published_project.run_successfully()
    rows = published_project.query_rows("FROM unused_inputs ORDER BY ALL")
    assert sorted(tuple(row.values()) for row in check_result.unused) == rows
    assert [row[4] for row in rows] == ["encoder"]
    (warning,) = run_result.step_warnings["unused_keys"]
    assert check_result.notes["Project"] == [warning]
    report_path = published_project.root / "reports" / "s.html"
    assert "encoder: No slides are tiled." in report_path.read_text()

    del published_project.config["encoder"]
    published_project.run_successfully()
    assert published_project.query_rows("FROM unused_inputs") == []
    assert "Unused inputs" not in report_path.read_text()


@pytest.mark.slow
def test_forget_reaches_unused_patients_and_files(published_project):
    published_project.tables["b"]["PAT-9000"] = {"patient_id": "PAT-9000", "age": "unknown"}
    notes_path = published_project.root / "b" / "PAT-9000_notes.pdf"
    notes_path.write_text("Consent withdrawn.")
    published_project.run_successfully()
    assert published_project.query_rows("SELECT kind, item FROM unused_inputs ORDER BY 1") == [
        ("file", notes_path.name),
        ("patient", "PAT-9000"),
    ]
    del published_project.tables["b"]["PAT-9000"]
    handle = open_project(published_project.save().root)
    with pytest.raises(InputError, match=notes_path.name):
        handle.forget("PAT-9000", confirm=True)
    notes_path.unlink()
    handle.forget("PAT-9000", confirm=True)
    assert find_mentions(published_project.root, "PAT-9000") == []


def test_check_names_float_ids_and_keys_that_match_nothing(project):
    for index, row in enumerate(project.tables["train"].values()):
        path = project.root / "train" / f"{row['patient_id']}.h5"
        path.rename(path.with_stem(str(1000 + index)))
        row["patient_id"] = f"{1000 + index}.0"
    project.config["cohorts"]["new"] |= {"mutations": "a.maf"}
    project.config["cohorts"]["train"]["patient_pattern"] = "^P-(.*)"
    (project.root / "a.maf").write_text("gene\tsample\teffect\nTP53\t100\tmissense\n")
    project.add_study("other", train="new", classes=["a", "b", "c"], folds=2)
    result = open_project(project.save().root).check()
    assert any(
        "30 id(s), such as 1000 and 1000.0, differ by the `.0`" in note
        for note in result.notes["Cohort train"]
    )
    reason_by_item = {
        row["item"]: row["reason"] for row in result.unused if row["kind"] != "patient"
    }
    assert reason_by_item.keys() == {
        "cohorts.train.patient_pattern",
        "studies.other.classes.c",
        "100",
    }
    assert "100 and 0100, differ in leading zeros" in reason_by_item["100"]
