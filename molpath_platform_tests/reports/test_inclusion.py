"""The table that accounts for a cohort's slides."""

import polars as pl

from molpath_platform.errors import SlideFailureCode
from molpath_platform.reports.inclusion import FAILURE_TITLES, build_inclusion_table


def count_dropped_slides(*stages):
    slides = pl.DataFrame({"slide_id": list("abcde"), "patient_id": "p", "reason": None})
    predictions = pl.DataFrame(
        {"slide_id": ["e"], "patient_id": "p", "unfamiliar": False, "split": "seen"}
    )
    labels = pl.DataFrame({"patient_id": ["p"], "target": "kind", "unlabelled": None})
    frames = [slides, *map(pl.DataFrame, stages)]
    table = build_inclusion_table("train", frames, predictions, labels)
    assert ["… used in training, so not evaluated", 1, 1] in table.rows
    return {title: count for title, count, _ in table.rows if title.startswith("Dropped")}


def test_every_failure_code_has_a_title():
    assert FAILURE_TITLES.keys() == set(SlideFailureCode)


def test_slides_are_grouped_by_code_or_else_by_the_whole_reason():
    with_codes = {
        "slide_id": ["a", "b", "c"],
        "reason": ["same content as x", "same content as y", "cannot decode: tile 3"],
        "reason_code": ["duplicate", "duplicate", None],
    }
    without_codes = {"slide_id": ["d"], "reason": ["cannot decode: tile 4"]}
    assert count_dropped_slides(with_codes, without_codes) == {
        "Dropped: duplicate of another slide": 2,
        "Dropped: cannot decode: tile 3": 1,
        "Dropped: cannot decode: tile 4": 1,
    }


def test_slide_is_counted_at_the_first_stage_that_dropped_it():
    first_stage = {"slide_id": ["a"], "reason": ["tissue is normal"]}
    second_stage = {"slide_id": ["a"], "reason": ["no tiles"], "reason_code": ["no_tissue"]}
    assert count_dropped_slides(first_stage, second_stage) == {"Dropped: tissue is normal": 1}
