"""The tiles that review regions select."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from molpath_platform.cohorts.review_regions import build_area, label_reviewed_tiles

XY = np.array([(x, y) for y in range(0, 80, 10) for x in range(0, 80, 10)])
INTERVALS = st.lists(st.integers(-1, 9), min_size=2, max_size=2, unique=True).map(sorted)
RECTANGLES = st.tuples(st.sampled_from(["keep_region", "exclude_region"]), INTERVALS, INTERVALS)


@given(st.lists(RECTANGLES, max_size=4))
def test_rectangles_on_the_grid_select_like_masks(rectangles):
    masks = {action: np.zeros((8, 8), bool) for action in ("keep_region", "exclude_region")}
    regions = []
    for action, (left, right), (top, bottom) in rectangles:
        masks[action][max(top, 0) : bottom, max(left, 0) : right] = True
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        regions.append((action, 10 * np.array(corners)))
    keeps_all = all(action != "keep_region" for action, _ in regions)
    is_annotated = XY[:, 0] != 30
    names = np.where(is_annotated, "tumour", "")
    actual = label_reviewed_tiles(regions, lambda xy, extent_px: (names, is_annotated), XY, 10)
    expected = ((masks["keep_region"] | keeps_all) & ~masks["exclude_region"]).ravel()
    assert (actual[0] == names).all()
    assert (actual[1] == expected & is_annotated).all()


def test_outline_that_crosses_itself_keeps_every_loop():
    assert build_area([(0, 0), (10, 10), (10, 0), (0, 10)]).area == 50
    square = [(0, 0), (10, 0), (10, 10), (0, 10)]
    assert build_area(square * 2).area == 100
