"""Codes for an unassessed stage, and the grouping of stages."""

import pytest

from molpath_platform.cohorts.stages import find_unstaged_values, group_stage


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("Stage I|Stage IIA|STAGE X|Stage X|stage_x", "STAGE X|Stage X|stage_x"),
        ("I|IIB|X|unstaged|Not staged", "X|unstaged|Not staged"),
        ("1|2|3|x", "x"),
        ("T1c|T2|Tis|TX|pTx", "TX|pTx"),
        ("N0 (i-)|N1mi|NX", "NX"),
        ("M0|cM0 (i+)|M1|MX", "MX"),
        ("G1|G2|High Grade|GX", "GX"),
        ("CA|NY|TN|TX", ""),
        ("US|MX|MA", ""),
        ("X|Y|7|17", ""),
        ("A|B|X", ""),
        ("X", ""),
    ],
)
def test_unstaged_values_depend_on_the_column(values, expected):
    assert find_unstaged_values(values.split("|")) == set(filter(None, expected.split("|")))


@pytest.mark.parametrize(
    ("expected", "values"),
    [
        ("0", "Stage 0|0is|Stage 0a|Stage Tis"),
        ("I", "STAGE I|Stage IA|ib|IA2|Stage IS|1|1.0|pStage IB"),
        ("II", "Stage II|STAGE IIB|stage_iia|2a|ypIIA|Stage II, NOS"),
        ("III", "Stage III|IIIC1|FIGO IIIA1ii|Stadium 3 b|Stage IIID"),
        ("IV", "Stage IV|IVB|stage 4"),
    ],
)
def test_substages_are_grouped(expected, values):
    assert {group_stage(text) for text in values.split("|")} == {expected}


@pytest.mark.parametrize("text", ["I/II NOS", "Stage X", "T2", "12", "localized", ""])
def test_other_values_are_not_grouped(text):
    assert group_stage(text) == text
