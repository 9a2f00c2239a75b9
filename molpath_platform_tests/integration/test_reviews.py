"""Reviews change only what they touch, and undoing them restores the earlier results."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from molpath_platform import MolPathError, open_project
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")

LEFT_HALF = [(0, 0), (224, 0), (224, 336), (0, 336)]
TOP_ROW = [(-50, -50), (500, -50), (500, 112), (-50, 112)]


def list_kept_tiles(builder, slide_id):
    query = "SELECT x, y FROM patches WHERE slide_id = ? AND rejected IS NULL"
    return set(builder.query_rows(query, slide_id))


def test_reviews_of_slides(slide_project):
    builder = slide_project
    del builder.config["survival"]
    builder.run_successfully()
    original_tables = builder.snapshot_tables()
    original_tiles = list_kept_tiles(builder, "0100")
    project = open_project(builder.root)
    for polygon, message in [
        (None, "need a polygon"),
        ([(0, 0), (9, 9)], "at least 3"),
        ([(0, 0), (9, 9), (18, 18)], "encloses no part"),
        ([(900, 0), (999, 0), (999, 99)], "encloses no part"),
        ([(0, 0), (9, 0), (float("nan"), 9)], "finite"),
    ]:
        with pytest.raises(MolPathError, match=message):
            project.add_review("new", "0100", "keep_region", "tumour", polygon=polygon)

    reason = "fold'); DROP TABLE slides; -- <b>"
    reviews = [
        project.add_review("new", "0100", "keep_region", "tumour", polygon=LEFT_HALF),
        project.add_review("new", "0100", "exclude_region", reason, polygon=TOP_ROW, reviewer="Ng"),
        project.add_review("new", "0101", "exclude_slide", "wrong block"),
    ]
    result = builder.run_successfully()
    assert not [step_id for step_id in result.materialized if "[train]" in step_id]
    assert not result.models_trained
    expected_tiles = {(x, y) for x, y in original_tiles if x < 224 and y >= 112}
    assert list_kept_tiles(builder, "0100") == expected_tiles != set()
    query = "SELECT DISTINCT x, y FROM tile_predictions WHERE cohort = 'new'"
    assert set(builder.query_rows(query)) == expected_tiles
    query = "SELECT reason_code FROM slides WHERE slide_id = '0101'"
    assert builder.query_scalar(query) == "reviewed"
    query = "SELECT reason, status, prediction_seen FROM reviews WHERE reviewer = 'Ng'"
    assert builder.query_rows(query) == [(reason, "applied", True)]
    page = (builder.root / "reports" / "kind.html").read_text()
    assert "of 2 patients, 2 of them after their prediction was seen" in page
    assert "-- &lt;b&gt;" in page

    for review in reviews:
        project.undo_review(review.review_id)
    builder.run_successfully()
    assert builder.snapshot_tables() == original_tables
    assert len(project.list_reviews(undone=True)) == 3


@pytest.fixture
def cohort_project(tmp_path):
    """A project without a study, which has been run."""
    builder = ProjectBuilder(tmp_path / "project").add_cohort("train", 8)
    builder.run_successfully()
    return builder


def test_reviews_follow_their_slides(cohort_project):
    builder = cohort_project
    project = open_project(builder.root)
    with ThreadPoolExecutor(5) as pool:
        slide_ids = [f"{index:04}" for index in range(5)]
        list(
            pool.map(lambda id_: project.add_review("train", id_, "exclude_slide", "x"), slide_ids)
        )
    directory = builder.root / "train"
    (directory / "0000.h5").rename(directory / "0000_a.h5")
    (directory / "0001.h5").unlink()
    builder.write_features("train", "0002", [[1.0] * 8])
    result = builder.run_successfully()
    assert builder.query_rows("SELECT slide_id, status FROM reviews ORDER BY ALL") == [
        ("0000_a", "applied"),
        ("0001", "slide_missing"),
        ("0002", "applied"),
        ("0003", "applied"),
        ("0004", "applied"),
    ]
    assert "0002 was replaced" in result.step_warnings["reviews[train]"][0]
    assert builder.query_scalar("SELECT count(*) FROM slides WHERE status = 'ok'") == 3

    shutil.move(builder.root / "reviews", builder.root.parent)
    assert "5 of 5 review files are missing" in builder.dry_run().errors["slides[train]"]
    shutil.move(builder.root.parent / "reviews", builder.root)

    builder.config["cohorts"] = {"renamed": builder.config["cohorts"]["train"]}
    builder.run_successfully()
    query = "SELECT slide_id FROM slides WHERE reason_code = 'reviewed'"
    assert builder.query_rows(query) == [("0000_a",), ("0003",), ("0004",)]

    (builder.root / "reviews" / "._a.review.json").write_bytes(b"\0\5\x16\7")
    (builder.root / "reviews" / "a.review.json").write_text("{")
    assert "reviews/a.review.json is not a valid" in builder.dry_run().errors["slides[renamed]"]


@pytest.mark.slow
def test_forget_erases_reviews(cohort_project):
    builder = cohort_project
    project = open_project(builder.root)
    reviews = [project.add_review("train", "0003", "exclude_slide", "x") for _ in range(6)]
    project.undo_review(reviews[0].review_id)
    other_review = project.add_review("train", "0004", "exclude_slide", "x")
    builder.run_successfully()
    del builder.tables["train"]["0003"]
    (builder.save().root / "train" / "0003.h5").unlink()
    assert project.forget("0003", confirm=True).run.is_success
    assert project.list_reviews() == [other_review]
    assert project.list_reviews(undone=True) == []
    assert builder.query_rows("SELECT slide_id FROM reviews") == [("0004",)]


def test_flagged_label_changes_no_result_until_it_is_corrected(project):
    project.run_successfully()
    api = open_project(project.root)
    for arguments, message in [
        (("train", "0003", "flag_label", " "), "reason"),
        (("train", "0003", "delete", "x"), "action"),
        (("train", "../0003", "flag_label", "x"), "no slide of train"),
        (("trian", "0003", "flag_label", "x"), "no cohort"),
    ]:
        with pytest.raises(MolPathError, match=message):
            api.add_review(*arguments)
    with pytest.raises(MolPathError, match="no readable slide"):
        api.add_review("train", "0003", "keep_region", "x", polygon=LEFT_HALF)
    with pytest.raises(MolPathError, match="no review"):
        api.undo_review("../molpath")

    api.add_review("new", "0100", "flag_label", "looks like b")
    api.add_review("new", "0101", "flag_label", "looks like a")
    pending_ids = project.dry_run().materialized
    assert [step_id for step_id in pending_ids if "[" in step_id] == ["reviews[new]"]
    project.tables["new"]["0100"]["kind"] = "b"
    project.run_successfully()
    assert project.query_rows("SELECT slide_id, status, changed_studies FROM reviews") == [
        ("0100", "label_changed", ["kind"]),
        ("0101", "flagged", []),
    ]
    page = (project.root / "reports" / "kind.html").read_text()
    assert "of 1 patient, 1 of them after their prediction was seen" in page
