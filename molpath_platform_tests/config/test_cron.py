"""Tests of the cron check, against the parser that Dagster's scheduler uses."""

import pytest
from dagster._utils.schedules import cron_string_iterator, is_valid_cron_string
from hypothesis import given
from hypothesis import strategies as st

from molpath_platform.config.cron import check_cron


def assert_dagster_fires(expression):
    assert is_valid_cron_string(expression)
    assert next(cron_string_iterator(1.8e9, expression, "UTC"))


@pytest.mark.parametrize(
    "expression",
    [
        "0 2 * * *",
        "@daily",
        "*/60 22-2 * nov-feb FRI-MON",
        "0 0 29 2 *",
        "0 0 31 2-4 *",
        "5/10 0 * jul 7",
        "0 22-2/2 28-3 * 1-5",
    ],
)
def test_valid_expression_is_accepted(expression):
    assert check_cron(expression) is None
    assert_dagster_fires(expression)


@pytest.mark.parametrize(
    ("expression", "problem"),
    [
        ("0 0 31 2 *", "never occurs"),
        ("0 0 31 apr,jun *", "never occurs"),
        ("0 0 30 2 mon", "never occurs"),
        ("mon 0 * * *", "'mon' is not a valid minute"),
        ("0 0 * * jan", "not a valid weekday"),
        ("0 24 * * *", "not a valid hour"),
        ("0 1-2-3 * * *", "not a valid hour"),
        ("0 0 L * *", "not a valid day"),
        ("*/0 * * * *", "not a valid minute"),
        ("*/90 * * * *", "exceeds the 60 minutes"),
        ("0 0 2 * * *", "five fields"),
    ],
)
def test_meaningless_expression_is_rejected(expression, problem):
    assert problem in check_cron(expression)


FIELD = st.sampled_from(["*", "*", "*/2", "2", "4,6", "30", "31", "6-2", "2-31", "feb", "sun-sat"])


@given(st.tuples(FIELD, FIELD, FIELD))
def test_dagster_fires_every_accepted_expression(fields):
    expression = f"0 0 {' '.join(fields)}"
    if check_cron(expression) is None:
        assert_dagster_fires(expression)
