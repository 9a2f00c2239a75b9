"""Typing, parsing and binning the columns of `covariates` and `subgroups`."""

import polars as pl
import pytest
from pydantic import ValidationError

from molpath_platform.cohorts.patients import Patients
from molpath_platform.cohorts.study_columns import (
    assign_levels,
    find_default_cuts,
    is_numeric_column,
    parse_numbers,
)
from molpath_platform.config.cohorts import Cohort
from molpath_platform.config.studies import Study
from molpath_platform.errors import InputError

AGES = [str(age) for age in range(40, 60)]


def parse_texts(texts):
    frame = pl.DataFrame({"patient_id": [f"P{index}" for index in range(len(texts))]})
    return parse_numbers(Patients("train", Cohort(clinical="a.csv"), frame, frame), "age", texts)


@pytest.mark.parametrize(
    ("name", "texts", "expected"),
    [
        ("grade", ["1", "2", "3", None], True),
        ("age", [*AGES, ">89", "90+"], True),
        ("age", [f"{age} years" for age in AGES], True),
        ("age", [*AGES, "4O"], True),
        ("site", AGES, False),
        ("centre", [f"0{age}" for age in AGES], False),
        ("her2", ["0", "1+", "2+", "3+"], False),
        ("stage", ["1", "1a", "1b", "1c", "2", "2a", "2b", "3", "3a", "3b", "3c", "4"], False),
    ],
)
def test_numbers_are_told_from_levels(name, texts, expected):
    assert is_numeric_column(name, texts) == expected


def test_bounds_and_units_are_parsed():
    texts = ["45", ">89", "90+", "1 year", "2.5 Years", None, "1e-05"]
    assert parse_texts(texts) == [45, 89, 90, 1, 2.5, None, 1e-5]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [(["45", "forty"], "patient P1 has 'forty'"), (["3 cm", "12 mm"], "different units")],
)
def test_unusable_numbers_are_reported(texts, expected):
    with pytest.raises(InputError, match=expected):
        parse_texts(texts)


def test_a_bin_includes_its_lower_edge():
    assert assign_levels([49.9, 50.0, 65.0], (50, 65)) == {
        49.9: ("<50", 0),
        50.0: ("50 to <65", 1),
        65.0: (">=65", 2),
        None: ("(missing)", 3),
    }


def test_levels_ignore_case_and_sort_naturally():
    levels = assign_levels(["H10", "h2", "H2", "H2", None], ())
    assert levels == {"h2": ("H2", 0), "H2": ("H2", 0), "H10": ("H10", 1), None: ("(missing)", 2)}


def test_only_continuous_columns_get_default_cuts():
    assert find_default_cuts([float(age) for age in range(30, 91)]) == (50, 70)
    assert find_default_cuts([0.0] * 90 + [float(count) for count in range(1, 12)]) == (1,)
    assert find_default_cuts([1.0, 2.0, 3.0, None]) == ()


def test_subgroups_accept_names_and_cut_points():
    study = Study(train="a", subgroups=["race", {"age": ["65", "50"], "size": "2"}])
    expected = [("race", ()), ("age", (50, 65)), ("size", (2,))]
    assert [(subgroup.column, subgroup.cuts) for subgroup in study.subgroups] == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"target": "kind", "covariates": ["age", "KIND"]}, "KIND is in `target`"),
        ({"target": {"time": "months", "event": "died"}, "covariates": "months"}, "in `target`"),
        ({"target": {"numeric": "size"}, "covariates": "size"}, "size is in `target`"),
        ({"subgroups": [{"age": "old"}]}, "cut points"),
        ({"subgroups": [{"age": []}]}, "cut points"),
        ({"subgroups": [["age"]]}, "use a column name"),
        ({"subgroups": ["age", {"AGE": 50}]}, "lists a column twice"),
    ],
)
def test_invalid_keys_are_rejected(settings, expected):
    with pytest.raises(ValidationError, match=expected):
        Study(train="a", **settings)
