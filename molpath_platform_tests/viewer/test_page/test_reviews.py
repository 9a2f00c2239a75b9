"""Reviews and reruns in the browser, and the states of a project that changes."""

import numpy as np
import pytest
from playwright.sync_api import expect

from molpath_platform.api.reviews import list_reviews
from molpath_platform.engine.locks import lock_project
from molpath_platform_tests.viewer.helpers import serve_viewer
from molpath_platform_tests.viewer.test_page.conftest import MARKUP_ID, SCAN_ORIGIN
from molpath_platform_tests.viewer.test_page.driver import format_viewport

TABLET = {"viewport": {"width": 820, "height": 1100}, "has_touch": True, "color_scheme": "dark"}
# A Playwright route can miss a request that follows it at once.
FAIL_NEXT_POST = """() => {
    const originalFetch = window.fetch;
    window.fetch = (url, options) => {
        if (options?.method !== "POST") return originalFetch(url, options);
        window.fetch = originalFetch;
        return Promise.reject(new TypeError("Failed to fetch"));
    };
}"""


def save_review(tab, reason):
    tab.page.get_by_label("Reason").fill(reason)
    tab.press_keys("Enter")
    item = tab.page.locator(".review", has_text=reason)
    expect(item).to_contain_text("Pending")
    return item


def undo_reviews(tab, project):
    tab.open(view="reviews")
    for count in range(len(list_reviews(project.root)), 0, -1):
        expect(tab.get_button("Undo")).to_have_count(count)
        tab.get_button("Undo").first.click()
    expect(tab.get_button("Undo")).to_have_count(0)
    assert list_reviews(project.root) == []


def count_scored_tiles(project, slide_id):
    return project.query_scalar(
        "SELECT count(*) FROM tile_predictions WHERE slide_id = ?", slide_id
    )


def test_a_drawn_region_and_an_excluded_slide_are_applied_by_a_rerun(grid_project, grid_tab):
    tab = grid_tab
    viewport = (*np.add(SCAN_ORIGIN, (640, 384)), 2)
    corners = np.add(SCAN_ORIGIN, [(760, 240), (920, 240), (920, 520), (760, 520)])
    tab.open_slide(cohort="train", slide="bounded", at=format_viewport(viewport), layers="calls")
    expect(tab.get_legend("calls")).to_contain_text("b 5")
    tab.press_keys("e")
    tab.page.mouse.move(*tab.to_page_point(corners[0], viewport))
    tab.page.mouse.down()
    for corner in corners[1:]:
        tab.page.mouse.move(*tab.to_page_point(corner, viewport))
    tab.page.mouse.up()
    expect(tab.page.get_by_label("Reason")).to_be_focused()
    save_review(tab, "A fold")
    (review,) = list_reviews(grid_project.root)
    assert np.array(review.polygon) == pytest.approx(corners, abs=viewport[2])
    assert tab.read_overlay_pixel("reviews", corners.mean(axis=0), viewport) is not None

    tab.open_slide(patient="twice", layers="calls")
    tab.page.get_by_role("link", name="Slide 2").click()
    expect(tab.inspector).to_contain_text("second")
    tab.press_keys("x")
    save_review(tab, "Wrong block")
    status = tab.page.locator(".run-status")
    expect(status).to_contain_text("2 reviews pending")
    tab.get_button("Rerun").click()
    expect(status).to_contain_text("Running")
    expect(status).to_contain_text("Run finished", timeout=300_000)
    expect(tab.inspector).to_contain_text("Set aside")
    assert count_scored_tiles(grid_project, "bounded") == 7
    tab.open(filter="set_aside")
    expect(tab.page.get_by_role("row").nth(1)).to_contain_text("second")
    expect(tab.page.locator(".filter-bar")).to_contain_text("1 slide")

    undo_reviews(tab, grid_project)
    expect(status).to_contain_text("2 reviews pending")
    tab.open_slide(cohort="train", slide="bounded", layers="calls")
    expect(tab.get_legend("calls")).to_contain_text("b 3")
    grid_project.run_successfully()
    expect(tab.get_legend("calls")).to_contain_text("b 5")
    expect(status).not_to_contain_text("pending")


def test_two_tabs_lose_no_review_and_text_stays_text(grid_project, grid_tab, open_tab):
    tablet = open_tab(grid_tab.url, **TABLET)
    viewport = (640, 384, 2)
    corners = [(520, 300), (900, 300), (700, 600)]
    for tab in (grid_tab, tablet):
        tab.open_slide(patient=MARKUP_ID, at=format_viewport(viewport), panel="review")
    tablet.get_button("Keep region").tap()
    for corner in corners:
        tablet.page.touchscreen.tap(*tablet.to_page_point(corner, viewport))
    tablet.get_button("Finish").tap()
    tablet.page.get_by_label("Reason").fill("Tumour")

    grid_tab.press_keys("f")
    save_review(grid_tab, MARKUP_ID)
    tablet.refresh_status()
    expect(tablet.page.locator(".review .reason")).to_have_text([MARKUP_ID])
    expect(tablet.inspector.get_by_role("heading", level=1)).to_have_text(MARKUP_ID)
    tablet.get_button("Save").tap()
    for tab in (tablet, grid_tab):
        expect(tab.page.locator(".review .reason")).to_have_text(["Tumour", MARKUP_ID])
    reviews = {review.action: review for review in list_reviews(grid_project.root)}
    assert np.array(reviews["keep_region"].polygon) == pytest.approx(np.array(corners), abs=2)
    assert reviews["flag_label"].slide_id == MARKUP_ID
    assert tablet.page.evaluate("document.body.scrollWidth") == TABLET["viewport"]["width"]
    tablet.page.close()
    undo_reviews(grid_tab, grid_project)


def test_a_keyboard_draft_survives_stray_keys_and_a_failed_request(grid_project, grid_tab):
    tab = grid_tab
    tab.open_slide(cohort="train", slide="plain", at="640,384,1")
    tab.press_keys("e", "Space", "ArrowRight", "j", "w", "Space", "ArrowDown", "Space", "Enter")
    tab.page.get_by_label("Reason").fill("Ink")
    tab.page.evaluate(FAIL_NEXT_POST)
    tab.press_keys("Enter")
    expect(tab.inspector.get_by_role("alert")).to_contain_text("Not saved")
    save_review(tab, "Ink")
    (review,) = list_reviews(grid_project.root)
    assert (review.slide_id, len(review.polygon)) == ("plain", 3)
    assert tuple(review.polygon[0]) == (640, 384)
    undo_reviews(tab, grid_project)


def test_missing_slide_features_only_and_run_in_progress(grid_project, grid_tab, tmp_path):
    tab = grid_tab
    path = grid_project.root / "slides" / "z.svs"
    moved_path = path.move(tmp_path / "z.svs")
    for slide_id, title in (("z", "The slide file is missing"), ("features_only", "Features only")):
        tab.open_slide(cohort="train", slide=slide_id, at="640,384,2")
        expect(tab.stage).to_contain_text(title)
        assert tab.read_overlay_pixel("scores", (600, 300), (640, 384, 2)) is not None
    moved_path.move(path)

    status = tab.page.locator(".run-status")
    with lock_project(grid_project.root):
        tab.refresh_status()
        tab.get_button("Running").click()
        expect(tab.page.locator(".run-log")).to_contain_text("started elsewhere")
    tab.press_keys("Escape")
    tab.refresh_status()
    expect(status).not_to_contain_text("Running")


def test_project_without_a_run_and_a_server_that_stops(open_tab, project):
    with serve_viewer(project.save().root) as url:
        tab = open_tab(url)
        expect(tab.page.get_by_role("main")).to_contain_text("There are no results yet")
        expect(tab.get_button("Run the project")).to_be_visible()
    tab.refresh_status()
    expect(tab.page.get_by_role("alert")).to_contain_text("does not respond")
    tab.page.close()
