"""The worklist, the map and the slide's layers, compared with SQL."""

import re

import matplotlib
import numpy as np
import pytest
from playwright.sync_api import expect

from molpath_platform import open_project
from molpath_platform_tests.viewer.helpers import serve_viewer
from molpath_platform_tests.viewer.test_page.driver import format_viewport

SLIDE = {"cohort": "new", "slide": "new-00"}
VIEWPORT = (192, 144, 1)
TILE_PX = 96


@pytest.fixture
def tab(released_tab):
    yield released_tab
    released_tab.page.unroute_all(behavior="wait")


def query_tiles(project, study, columns):
    return project.query_rows(
        f"SELECT x, y, {columns} FROM tile_predictions WHERE study = ? AND slide_id = 'new-00' "
        "AND variant IS NULL ORDER BY tile",
        study,
    )


def read_tile_colour(tab, layer, x, y):
    return tab.read_overlay_pixel(layer, (x + 1, y + TILE_PX / 2), VIEWPORT)


def get_scale_colour(name, fraction):
    """Return the colour of matplotlib's scale, which the page approximates with nine samples."""
    rgb = matplotlib.colormaps[name](float(fraction))[:3]
    return pytest.approx([255 * channel for channel in rgb], abs=16)


def test_worklist_filters_and_sorts_and_keys_step_through_it(released_project, tab):
    expected = released_project.query_rows(
        "SELECT patient_id, label, predicted FROM patient_calls WHERE study = 'multiscale' "
        "AND cohort = 'train' AND unsure AND NOT is_correct ORDER BY round(confidence, 4) DESC, 1"
    )
    patient_ids = [patient_id for patient_id, *_ in expected]
    assert 2 <= len(patient_ids) <= 12
    page = tab.page
    tab.open()
    page.get_by_label("Study").select_option("multiscale")
    page.get_by_label("Cohort").select_option("train")
    for name in ("Wrong", "Unsure", "Confidence", "Confidence"):
        page.get_by_role("button", name=name).click()
    links = page.locator(".row-link")
    expect(links).to_have_text(patient_ids)
    expect(page.get_by_role("row").nth(1).locator(".class-name")).to_have_text(expected[0][1:])
    expect(page.get_by_role("row").nth(1).locator("img")).to_be_visible()
    query = {"study": "multiscale", "cohort": "train", "filter": "wrong,unsure"}
    tab.wait_until(lambda: tab.get_query() == query | {"sort": "-confidence"})
    page.reload()
    expect(links).to_have_text(patient_ids)

    tab.press_keys("j", "Enter")
    heading = tab.inspector.get_by_role("heading", level=1)
    expect(heading).to_have_text(patient_ids[0])
    tab.press_keys("k", "j")
    expect(heading).to_have_text(patient_ids[1])
    expect(page.locator(".stepper")).to_have_text(f"2 of {len(patient_ids)}")
    page.go_back()
    expect(heading).to_have_text(patient_ids[0])

    tab.press_keys("w", "/")
    page.keyboard.type(patient_ids[1].upper())
    expect(links).to_have_text([patient_ids[1]])
    page.keyboard.type("j")
    tab.get_button("Clear the filters").click()
    expect(page.locator(".filter-bar")).to_contain_text("26 slides")


def test_zoom_moves_the_scale_bar_the_navigator_and_the_url(tab):
    tab.open_slide(study="linear", **SLIDE)
    tab.get_button("40×").click()
    expect(tab.page.locator(".scale-bar")).to_have_text("20 µm40×")
    assert tab.page.locator(".scale-line").bounding_box()["width"] == pytest.approx(80)
    tab.press_keys("+")
    tab.wait_until(lambda: tab.get_query().get("at") == "192,144,0.25")
    navigator = tab.page.locator(".navigator").bounding_box()
    tab.page.mouse.click(
        navigator["x"] + navigator["width"] / 4, navigator["y"] + navigator["height"] / 2
    )
    tab.wait_until(lambda: tab.get_query()["at"] != "192,144,0.25")
    x, y, _ = map(float, tab.get_query()["at"].split(","))
    assert (x, y) == pytest.approx((96, 144), abs=4)
    region = tab.page.locator(".navigator-region").bounding_box()
    expected_fraction = tab.stage.bounding_box()["width"] / 4 / 384
    assert region["width"] / navigator["width"] == pytest.approx(expected_fraction, abs=0.02)


def test_tile_layers_have_fixed_colour_scales(released_project, tab):
    tiles = query_tiles(released_project, "attention", "scores, attention, predicted")
    tab.open_slide(study="attention", at=format_viewport(VIEWPORT), **SLIDE)
    for class_index, name in enumerate("ab"):
        tab.page.get_by_label("Class").select_option(name)
        for x, y, scores, *_ in tiles[::4]:
            expected = get_scale_colour("viridis", scores[class_index])
            assert read_tile_colour(tab, "scores", x, y) == expected

    tab.get_button("Attention").click()
    expect(tab.get_legend("scores")).to_be_hidden()
    expect(tab.get_legend("attention")).to_contain_text("≥5×")
    for x, y, _, attention, _ in tiles[::4]:
        expected = get_scale_colour("inferno", attention * len(tiles) / 5)
        assert read_tile_colour(tab, "attention", x, y) == expected

    tab.press_keys("3")
    x, y, *_, call = tiles[0]
    assert read_tile_colour(tab, "calls", x, y) == {"a": [0, 114, 178], "b": [213, 94, 0]}[call]
    call_count = sum(tile[-1] == call for tile in tiles)
    tab.get_legend("calls").get_by_role("button", name=f"{call} {call_count}").click()
    assert read_tile_colour(tab, "calls", x, y) is None


def test_rejected_tiles_are_shown_by_reason(tab):
    header = {"count": 2, "extent_px": TILE_PX}
    header["reasons"] = [{"code": code, "description": code} for code in ("pen", "background")]
    arrays = {"x": np.int32([0, 96]), "y": np.int32([288, 288]), "reason": np.uint8([0, 1])}
    tab.replace_packed_response("layers/rejected", header, arrays)
    tab.open_slide(study="gated", layers="rejected", at=format_viewport(VIEWPORT), **SLIDE)

    def is_drawn(x):
        """Read two points, of which a stripe covers at most one."""
        points = [(x + 40, 330), (x + 47, 330)]
        return any(tab.read_overlay_pixel("rejected", point, VIEWPORT) for point in points)

    assert (is_drawn(0), is_drawn(96)) == (True, False)
    tab.get_button("Background 1").click()
    assert is_drawn(96)
    tab.page.mouse.click(*tab.to_page_point((40, 330), VIEWPORT))
    expect(tab.page.get_by_label("Selected tile")).to_contain_text("RejectedPen")


def test_normalised_stain_is_blended_by_its_opacity(tab):
    tab.open_slide(study="number", layers="", at=format_viewport(VIEWPORT), **SLIDE)
    scanned = tab.capture_centre(40)
    tab.press_keys("7")
    tab.wait_until(lambda: np.abs(tab.capture_centre(40) - scanned).mean() > 3)
    tab.page.get_by_label("Normalised stain opacity").fill("0")
    tab.wait_until(lambda: (tab.capture_centre(40) == scanned).all())


def test_a_tile_shows_its_scores_and_opens_its_neighbours(released_project, tab):
    tiles = query_tiles(released_project, "linear", "scores")
    x, y, scores = tiles[-1]
    tab.open_slide(study="linear", at=format_viewport(VIEWPORT), **SLIDE)
    tab.page.mouse.click(*tab.to_page_point((x + 5, y + 5), VIEWPORT))
    details = tab.page.get_by_label("Selected tile")
    expect(details).to_contain_text(f"{x}, {y}")
    percentages = details.locator(".number").all_inner_texts()
    assert [int(text.strip("<>%")) for text in percentages] == pytest.approx(
        np.multiply(scores, 100), abs=1
    )

    neighbour = tab.page.locator(".neighbour").first
    _, label, patient_id = neighbour.inner_text().split()
    assert patient_id != "new-00"
    assert label == released_project.query_scalar(
        "SELECT label FROM labels WHERE study = 'linear' AND patient_id = ?", patient_id
    )
    crop_url = neighbour.locator("img").get_attribute("src")
    neighbour.click()
    expect(tab.inspector.get_by_role("heading", level=1)).to_have_text(patient_id)
    expect(details.locator("img")).to_have_attribute("src", crop_url)


def test_evidence_shows_the_most_supporting_and_opposing_tiles(released_project, tab):
    slide_id, call, scores = released_project.query_rows(
        "SELECT slide_id, call.predicted, list(scores[1 + (call.predicted = 'b')::INT]) "
        "FROM tile_predictions AS tile JOIN patient_calls AS call USING (study, cohort) "
        "WHERE study = 'linear' AND slide_id = call.patient_id "
        "GROUP BY ALL HAVING count(DISTINCT tile.predicted) = 2 ORDER BY 1"
    )[0]
    tab.open_slide(study="linear", slide=slide_id)
    for title, expected in (("for", max(scores)), ("against", min(scores))):
        button = tab.page.get_by_label(f"Most {title} {call}").get_by_role("button").first
        assert int(button.inner_text().strip("<>%")) == pytest.approx(100 * expected, abs=1)
    x, y = re.search(r"x=(\d+)&y=(\d+)", button.locator("img").get_attribute("src")).groups()
    button.click()
    centre = f"{int(x) + TILE_PX // 2},{int(y) + TILE_PX // 2}"
    tab.wait_until(lambda: tab.get_query().get("at", "").startswith(centre))
    assert tab.get_query()["tile"] == centre


def test_cascade_shows_the_deciding_stage_and_its_regions(released_project, tab):
    patient_id, stage, why = released_project.query_rows(
        "SELECT patient_id, stage, why FROM cascade_routes WHERE stage = 'forest' ORDER BY 1"
    )[0]
    tab.open_slide(study="cascade", patient=patient_id)
    expect(tab.inspector).to_contain_text(re.compile(f"Decided by the {stage}: {why}", re.I))

    regions = [
        {"x": 0, "y": 0, "extent_px": 192, "scores": [1, 0]},
        {"x": 192, "y": 0, "extent_px": 192, "scores": [0, 1]},
    ]
    decision = {"stage": "forest", "reason": "r", "uses_tile_scores": False, "regions": regions}
    tab.patch_response("slide", lambda slide: slide | {"decision": decision})
    query = {"study": "cascade", "class": "b", "at": format_viewport(VIEWPORT)}
    tab.open_slide(**query, cohort="train", slide="train-07")
    expect(tab.get_legend("scores")).to_contain_text("Forest probability")
    expect(tab.get_button("CNN probability")).to_have_attribute("aria-pressed", "false")
    expect(tab.page.locator("button.gallery-item")).to_have_text(["100%", "0%"])
    for x, fraction in ((0, 0), (192, 1)):
        assert read_tile_colour(tab, "scores", x, 0) == get_scale_colour("viridis", fraction)


@pytest.mark.parametrize(("study", "column"), [("risk", "risk"), ("number", "value")])
def test_numeric_and_survival_targets(released_project, tab, study, column):
    value = released_project.query_scalar(
        f"SELECT {column} FROM patient_predictions WHERE study = ? AND patient_id = 'new-00'", study
    )
    tab.open_slide(study=study, **SLIDE)
    expect(tab.get_legend("scores")).to_contain_text(column.title())
    expect(tab.page.get_by_label(f"Highest {column}")).to_be_visible()
    shown = tab.inspector.locator(".figure strong").first.inner_text()
    assert float(shown) == pytest.approx(value, rel=0.01)


def test_map_is_coloured_by_label_or_call_and_opens_a_slide(released_project, tab):
    tab.open(view="map", study="linear")
    for name, column in (("Call", "predicted"), ("Label", "label")):
        tab.get_button(name).click()
        counts = released_project.query_rows(
            f"SELECT {column}, count(*) FROM patient_calls WHERE study = 'linear' "
            "GROUP BY 1 ORDER BY 1"
        )
        buttons = tab.page.locator(".categories button")
        expect(buttons).to_have_text([f"{value} {count}" for value, count in counts])
    tab.page.get_by_label("Search").fill("train-07")
    expect(tab.page.locator(".filter-bar")).to_contain_text("1 slide")
    tab.wait_for_image()
    point = tab.page.locator("canvas[data-layer=points]").evaluate(
        """canvas => {
            const { width, height } = canvas;
            const { data } = canvas.getContext('2d').getImageData(0, 0, width, height);
            const index = data.findIndex(Boolean) >> 2;
            return { x: index % width, y: Math.floor(index / width) };
        }"""
    )
    tab.stage.hover(position=point)
    expect(tab.page.locator(".map-preview")).to_contain_text("train-07")
    tab.stage.click(position=point)
    expect(tab.inspector.get_by_role("heading", level=1)).to_have_text("train-07")


def test_features_without_coordinates_and_unknown_ids_have_clear_states(tab):
    tab.open(study="features", patient="new_features-00")
    expect(tab.stage).to_contain_text("Features only")
    tab.page.locator("button.gallery-item").first.click()
    expect(tab.page.locator(".neighbour").first).to_be_visible()
    tab.page.get_by_role("tab", name="Review").click()
    expect(tab.get_button("Exclude region")).to_be_disabled()
    for query in ({"patient": "nobody"}, {"cohort": "new", "slide": "nobody"}, {"study": "nobody"}):
        tab.open(**query)
        expect(tab.page.locator(".empty-state")).to_contain_text("nobody")


@pytest.mark.slow
def test_rejected_tiles_and_nuclei_of_a_run(slide_project, open_tab):
    slide_project.config["nuclei"] = {"cohorts": ["new"]}
    polygon = [(0, 0), (112, 0), (112, 336), (0, 336)]
    slide_project.run_successfully()
    open_project(slide_project.root).add_review(
        "new", "0100", "exclude_region", "Ink", polygon=polygon
    )
    slide_project.run_successfully()
    x, y = slide_project.query_rows(
        "SELECT x, y FROM nuclei WHERE slide_id = '0100' ORDER BY area_um2 DESC"
    )[0]
    viewport = (224, 168, 1)
    with serve_viewer(slide_project.root) as url:
        tab = open_tab(url)
        tab.open_slide(slide="0100", layers="rejected,nuclei", at=format_viewport(viewport))
        expect(tab.get_legend("rejected")).to_contain_text("Outside region 3")
        # At this zoom a nucleus is an outline, which a row through its centre crosses.
        points = [(x + offset_px, y) for offset_px in range(-15, 16)]
        tab.wait_until(lambda: any(tab.read_overlay_pixel("nuclei", p, viewport) for p in points))
        assert tab.read_overlay_pixel("nuclei", (50, 168), viewport) is None
        tab.page.close()
