"""Tests of association against R."""

import numpy as np
import polars as pl
import pytest

from molpath_platform.stats import association
from molpath_platform_tests.stats.r_reference import (
    approx_reference,
    get_floats,
    load_case,
)


@pytest.mark.parametrize("name", ["asah_ties", "brca", "brca_small"])
def test_mann_whitney_matches_r(name):
    frame, parameters, expected = load_case(f"mann_whitney_{name}")
    frame = frame.head(parameters.get("first_n_rows", len(frame)))
    group = pl.col(parameters["group"]).cast(str)
    p_values = []
    for row in expected:
        complete_rows = frame.drop_nulls(row["variable"])
        samples = [
            get_floats(complete_rows.filter(group == str(level)), row["variable"])
            for level in parameters["levels"]
        ]
        result = association.run_mann_whitney_test(*samples)
        assert [result.statistic, result.p] == approx_reference([row["W"], row["p"]])
        p_values.append(result.p)
    expected_q_values = [row["p_bh"] for row in expected]
    assert association.adjust_p_values(p_values) == approx_reference(expected_q_values)


@pytest.mark.parametrize("name", ["brca", "brca_small"])
def test_signed_rank_matches_r(name):
    frame, parameters, expected = load_case(f"signed_rank_{name}")
    frame = frame.head(parameters.get("first_n_rows") or len(frame))
    for row in expected:
        samples = [get_floats(frame, f"{row['variable']}_{suffix}") for suffix in "ab"]
        result = association.run_signed_rank_test(*samples)
        assert [result.statistic, result.p] == approx_reference([row["V"], row["p"]])


def test_chi_square_matches_r():
    frame, _, expected = load_case("chisq_brca")
    for row in expected:
        complete_rows = frame.drop_nulls([row["a"], row["b"]])
        result, df, fisher_p = association.run_chi_square_test(
            complete_rows[row["a"]].to_list(), complete_rows[row["b"]].to_list()
        )
        actual = [result.statistic, df, result.p, fisher_p]
        assert actual == approx_reference([row[key] for key in ("chisq", "df", "p", "fisher_p")])


def test_compare_samples_reports_the_documented_test_names():
    samples = (np.array([1.0, 2, 4]), np.array([3.0, 5, 9]))
    assert association.compare_samples(*samples)["test"] == "mann_whitney"
    paired_row = association.compare_samples(*samples, association.run_signed_rank_test)
    assert paired_row["test"] == "signed_rank"
