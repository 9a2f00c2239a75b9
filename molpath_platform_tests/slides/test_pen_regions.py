"""Finding the regions that are circled in pen."""

import cv2
import numpy as np
import pytest

from molpath_platform.slides.pen_regions import find_pen_circles

SHAPE = (300, 400)


def draw_arc(centre, radius, start=0, stop=360, thickness=7):
    canvas = np.zeros(SHAPE, np.uint8)
    return cv2.ellipse(canvas, centre, (radius, radius), 0, start, stop, 1, thickness) > 0


def draw_disc(centre, radius):
    return draw_arc(centre, radius, thickness=-1)


def draw_text(origin):
    return cv2.putText(np.zeros(SHAPE, np.uint8), "80%", origin, 0, 1.2, 255, 4) > 127


TISSUE = np.zeros(SHAPE, bool)
TISSUE[30:270, 40:360] = True
CENTRE = (200, 150)
THREE_CENTRES = ((140, 95), (260, 95), (200, 200))
NOTHING = np.zeros(SHAPE, bool)
CASES = {
    "closed": (draw_arc(CENTRE, 80), draw_disc(CENTRE, 80), 1),
    "open": (draw_arc(CENTRE, 80, 0, 290), draw_disc(CENTRE, 80), 1),
    "half": (draw_arc(CENTRE, 80, 0, 180), draw_arc(CENTRE, 80, 0, 180, -1), 1),
    "dotted": (
        np.any([draw_arc(CENTRE, 80, angle, angle + 3) for angle in range(0, 360, 24)], axis=0),
        draw_disc(CENTRE, 80),
        1,
    ),
    "several": (
        np.any([draw_arc(centre, 50) for centre in THREE_CENTRES], axis=0),
        np.any([draw_disc(centre, 50) for centre in THREE_CENTRES], axis=0),
        3,
    ),
    "closed_by_tissue_edge": (draw_arc((40, 30), 140, -4, 94), draw_disc((40, 30), 140), 1),
    "closed_by_image_edge": (draw_arc((200, -20), 130), draw_disc((200, -20), 130), 1),
    "with_handwriting": (draw_arc(CENTRE, 80) | draw_text((285, 255)), draw_disc(CENTRE, 80), 1),
    "no_ink": (NOTHING, NOTHING, 0),
    "straight_line": (
        cv2.line(np.zeros(SHAPE, np.uint8), (150, 9), (220, 290), 1, 7) > 0,
        NOTHING,
        0,
    ),
    "only_handwriting": (draw_text((150, 160)), NOTHING, 0),
    "circle_on_glass": (draw_arc((18, 150), 14, thickness=3), NOTHING, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_circled_tissue_is_found(case):
    pen, expected, expected_count = CASES[case]
    tissue = TISSUE & ~pen
    circled, circle_count = find_pen_circles(pen, tissue)
    assert circle_count == expected_count
    assert ((circled ^ expected) & tissue).sum() <= 0.1 * (expected & tissue).sum()
