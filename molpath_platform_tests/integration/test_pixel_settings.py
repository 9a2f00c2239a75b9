"""Pen circles, the built-in tissue gate and the stain checks, in whole projects."""

import cv2
import numpy as np
import pytest

from molpath_platform import open_project, read_tiles
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.slides.images import TINTS, apply_tint, draw_ihc, draw_ink, draw_section

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


def test_slides_are_filtered_by_circle_gate_and_stain(tmp_path, tiny_encoder):
    section, _ = draw_section()
    large_section = np.pad(section[112:560, 112:560], ((0, 896), (0, 896), (0, 0)), "symmetric")
    stroke = cv2.ellipse(np.zeros((1344, 1344), np.uint8), (672, 672), (450, 450), 0, 0, 330, 1, 90)
    images = {
        "circled": draw_ink(large_section, stroke, (0.1, 0.3, 0.8)),
        "tinted": apply_tint(section, TINTS["green"]),
        "ihc": draw_ihc(0.3),
    }
    (tmp_path / "slides").mkdir()
    for name, rgb in images.items():
        write_pyramid(tmp_path / "slides" / f"{name}.svs", rgb, 0.5)
    project = ProjectBuilder(
        tmp_path,
        encoder=str(tiny_encoder),
        cohorts={"main": {"slides": "slides"}},
        gates={"tissue": {"kind": "tissue", "size_px": 112}},
        tiles={"size_px": 112, "pen_circles": "prefer", "gates": "tissue"},
    )
    project.run_successfully()
    query = """
        SELECT slide_id, pen_circles, kept > 0, outside_region > 0, reason_code
        FROM slide_quality WHERE tiling LIKE '%gated%' ORDER BY ALL
    """
    assert project.query_rows(query) == [
        ("circled", 1, True, True, None),
        ("ihc", None, None, None, "gate"),
        ("tinted", 0, True, False, None),
    ]
    for (reason,) in project.query_rows("SELECT reason FROM slide_quality WHERE slide_id = 'ihc'"):
        assert "immunohistochemistry" in reason
    assert project.query_rows("""
        SELECT DISTINCT region, (x + 56 - 672) ^ 2 + (y + 56 - 672) ^ 2 < 450 ^ 2 FROM patches
        WHERE slide_id = 'circled' AND rejected IS NULL AND tiling LIKE '%gated%'
    """) == [("pen_circle", True)]
    gate_query = "SELECT count(*), sum(passed::INT) FROM gate_scores WHERE slide_id = 'tinted'"
    assert project.query_rows(gate_query) == [(36, 16)]

    tiling = project.query_scalar("SELECT min(tiling) FROM embeddings")
    tiles = open_project(tmp_path).load_tiles("main", "tinted", tiling=tiling)
    expected = read_tiles(tmp_path / "slides" / "tinted.svs", tiles.xy, 112, 0.5, "macenko")
    assert (tiles.pixels == expected).all()

    project.config["tiles"]["pen_circles"] = "require"
    project.run_successfully()
    assert project.query_rows(query)[2] == ("tinted", 0, False, True, "annotations_missing")
