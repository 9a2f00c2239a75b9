"""Normalization of numbers and missing values."""

from hypothesis import given
from hypothesis import strategies as st

from molpath_platform.cohorts.values import clean_column


@given(
    hundredths=st.lists(st.integers(-(10**8), 10**8), min_size=1),
    decimal_mark=st.sampled_from([".", ","]),
    has_thousands_separator=st.booleans(),
)
def test_formatted_numbers_round_trip(hundredths, decimal_mark, has_thousands_separator):
    expected = [value / 100 for value in hundredths]
    format_spec = ",.2f" if has_thousands_separator else ".2f"
    cells = [format(number, format_spec) for number in expected]
    if decimal_mark == ",":
        cells = [cell.translate(str.maketrans(".,", ",.")) for cell in cells]
    assert [float(cell) for cell in clean_column(cells, None)] == expected


def test_dash_is_missing_unless_column_contains_plus():
    assert clean_column(["+", "-", "NA"], None) == ["+", "-", None]
    assert clean_column(["3", "-", "none"], None) == ["3", None, "none"]
