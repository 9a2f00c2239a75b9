"""The reports of whole projects, opened in a browser."""

import re

import pytest

from molpath_platform.assets.graph import load_results
from molpath_platform.assets.project import load_project
from molpath_platform.assets.studies.report.builder import build_study_report
from molpath_platform.engine import fingerprints
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.reports.browser_checks import (
    assert_fits_phone,
    assert_prints_every_column,
    read_first_screen,
)

HTML_LABEL = "<script>document.title='$x$'</script>"
EXPECTED_PHRASES = (
    "ROC",
    "Confusion",
    "Calibration",
    "Kaplan-Meier",
    "attention",
    "Top tile",
    "Site alone",
    "Colour alone",
    "Set coverage",
    "3-fold",
)
CORE_TOPICS = ("Chance", "Baselines", "Site", "Shift")


def build_report(project, study_name):
    context = load_results(load_project(project.root), f"studies/{study_name}/report")
    return build_study_report(context, study_name, reads_slides=False)


@pytest.fixture(scope="module")
def feature_project(tmp_path_factory):
    """A screen of four targets, a number, a time to an event, and analyses by a column."""
    project = ProjectBuilder(tmp_path_factory.mktemp("features"))
    for seed in range(40):
        noise = {"third": "pq"[seed // 4 % 2], "fourth": "uv"[seed // 8 % 2]}
        project.add_patient("train", f"PAT-{seed:04}", seed, score=seed % 2 + seed / 100, **noise)
    project.config["cohorts"]["train"]["time_unit"] = "months"
    outcome = {"time": "months", "event": "died"}
    project.add_study("screen", target=["kind", "other", "third", "fourth"])
    project.add_study("number", target={"numeric": "score"})
    project.add_study("risk", target=outcome)
    analysis = outcome | {"cohort": "train"}
    project.config["survival"] = {
        "by_column": analysis
        | {
            "by": "kind",
            "where": "age > 31",
            "adjust": ["age"],
            "within": "other",
            "horizons_years": [2],
        },
        "broken": analysis | {"by": "risk", "adjust": ["missing_column"]},
    }
    project.config["associations"] = {
        "table": {"cohort": "train", "by": "kind", "columns": ["age", "died"]}
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fingerprints, "_SETTLE_S", 0.02)
        assert project.run().failed == ["survival/broken"]
    return project


def test_report_of_slides_is_self_contained_and_escapes_html(slide_project, page):
    slide_project.config["cohorts"]["train"]["recode"] = {"kind": {"a": HTML_LABEL}}
    slide_project.config["studies"]["kind"] |= {"method": "attention_mil", "options": {"epochs": 1}}
    slide_project.run_successfully()
    attention_sums = slide_project.query_rows(
        "SELECT DISTINCT round(sum(attention), 4) FROM tile_predictions GROUP BY patient_id"
    )
    assert attention_sums == [(1,)]
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    report_directory = slide_project.root / "reports"
    first_screen = read_first_screen(page, report_directory / "kind.html")
    for phrase in (f"AUC {slide_project.get_metric('kind'):.2f}", "95% CI", *CORE_TOPICS):
        assert phrase in first_screen
    assert page.title() == "kind · MolPath"
    assert len(requested_urls) == 1
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    text = page.inner_text("body")
    for phrase in (HTML_LABEL, "not the patients' labels", *EXPECTED_PHRASES):
        assert phrase in text
    call_by_patient = dict(
        slide_project.query_rows("SELECT patient_id, predicted FROM patient_predictions")
    )
    links = page.locator(".list a[href*='/viewer/']")
    assert sorted(links.all_inner_texts()) == sorted(call_by_patient)
    headings = page.locator(".cases h3").all_inner_texts()
    assert headings
    for heading in headings:
        patient_id, call = re.fullmatch(r".+ · (\d+): .*called (.+)", heading).groups()
        assert call == call_by_patient[patient_id]
    roc = (report_directory / "kind" / "kind_roc.svg").read_text()
    assert roc.startswith("<?xml") and "ROC: kind" in roc and "train, cross-validated" in roc
    assert_prints_every_column(page)
    assert_fits_phone(page)


def test_screen_is_short_and_prints_its_collapsed_tables(feature_project, page):
    first_screen = read_first_screen(page, feature_project.root / "reports" / "screen.html")
    assert "1 of 4 targets is predicted better than chance: kind." in first_screen
    assert all(topic in first_screen for topic in CORE_TOPICS)
    assert page.evaluate("document.body.scrollHeight") < 3500
    assert (feature_project.root / "reports" / "screen" / "fourth_roc.svg").exists()
    assert_prints_every_column(page)
    page.get_by_role("link", name="third", exact=True).click()
    assert page.get_by_role("heading", name="Results: third").is_visible()


@pytest.mark.parametrize(
    ("study_name", "metric", "title"),
    [("number", "pearson_r", "Pearson's r"), ("risk", "c_index", "C-index")],
)
def test_summary_has_the_main_metric_of_each_target_kind(
    feature_project, study_name, metric, title
):
    summary = build_report(feature_project, study_name).summary
    assert (
        summary.headlines[0].value
        == f"{title} {feature_project.get_metric(study_name, metric):.2f}"
    )
    assert [finding.topic for finding, _ in summary.findings[:4]] == list(CORE_TOPICS)
    assert summary.figure.data is not None


def test_failed_analysis_is_not_described_as_done(feature_project):
    report = build_report(feature_project, "risk")
    assert "Failed analysis" in [finding.topic for finding, _ in report.summary.findings]
    assert not re.search("Kaplan|Cox regression|missing_column", " ".join(report.methods))


def test_only_flagged_content_has_patient_ids(feature_project):
    report = build_report(feature_project, "number")
    for _, table in report.iter_tables():
        assert table.has_ids or "PAT-" not in f"{table.rows}{table.data}"
    assert any("PAT-0039" in str(table.rows) for _, table in report.iter_tables())
    for _, figure in report.iter_figures():
        assert not figure.has_ids and "PAT-" not in figure.data.write_json()


def test_project_page_lists_studies_and_analyses_by_a_column(feature_project, page):
    read_first_screen(page, feature_project.root / "reports" / "index.html")
    text = page.inner_text("body")
    for phrase in (
        "1 of 4 targets",
        "The endpoint is died, timed by months",
        "where age > 31",
        "Median, years (95% CI)",
        "kind: b vs a",
        "Hazard ratios in subgroups, adjusted",
        "ROC at year 2",
        "likelihood-ratio p",
        "The largest excess is",
        "Whiskers",
    ):
        assert phrase in text
    assert "broken" not in text and "PAT-" not in page.content()
    assert_prints_every_column(page)
    assert_fits_phone(page)
    page.get_by_role("link", name="number", exact=True).click()
    assert page.title() == "number · MolPath"


def test_group_summaries_match_the_patients(feature_project):
    rows = feature_project.tables["train"].values()
    query = (
        "SELECT n, percentiles[3] FROM group_summaries WHERE measure = ? AND group_name = 'b' "
        "ORDER BY level"
    )
    ages = sorted(row["age"] for row in rows if row["kind"] == "b")
    assert feature_project.query_rows(query, "age") == [(20, (ages[9] + ages[10]) / 2)]
    death_count = sum(row["died"] for row in rows if row["kind"] == "b")
    assert feature_project.query_rows(query, "died")[-1] == (death_count, None)
