"""Evaluation of `where` conditions."""

import pytest

from molpath_platform.cohorts.filters import evaluate_condition
from molpath_platform.errors import ConfigError
from molpath_platform_tests.cohorts.helpers import parse_patients

CSV = "id,Age,sex,OS.time,flag\na,17,F,1,1\nb,40,f,2,0\nc,,F,3,1\nd,50,M,4,\n"


def test_condition_ignores_case_and_accepts_dotted_names(tmp_path):
    patients = parse_patients(tmp_path, CSV)
    is_selected = evaluate_condition("age >= 18 AND sex = 'f' AND OS.time > 0", "where", patients)
    assert is_selected.to_list() == [False, True, False, False]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("aeg > 1", "Did you mean 'Age'"),
        ("age >", "SQL condition"),
        ("1); SELECT (1", "SQL"),
        ("age", "age is a value, not a comparison"),
        ("sex = 'f' AND NOT age", "age is a value"),
        ("age = 17 OR 40", "40 is a value"),
        ("age - 17", "is a value"),
        ("sex", "SQL condition"),
        ("age>35),(true", "SQL condition"),
        ("age>35) OR (true", "SQL condition"),
        ("age > 35, true", "SQL condition"),
        ("max(age) > 35", "one value for each row"),
    ],
)
def test_invalid_condition_raises_config_error(tmp_path, condition, message):
    patients = parse_patients(tmp_path, CSV)
    with pytest.raises(ConfigError, match=message):
        evaluate_condition(condition, "where", patients)


def test_column_of_zeros_and_ones_is_a_flag(tmp_path):
    is_selected = evaluate_condition("flag OR age > 45", "where", parse_patients(tmp_path, CSV))
    assert is_selected.to_list() == [True, False, True, True]
