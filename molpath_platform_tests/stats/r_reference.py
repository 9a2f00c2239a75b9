"""Load the reference cases, whose expected values R computed from the same input files."""

import json

import polars as pl
import pytest

from molpath_platform_tests.helpers.data import require_data_file


def load_case(name):
    """Return the input frame, the parameters and the expected values of a reference case."""
    case = json.loads(require_data_file(f"reference/expected/{name}.json").read_text())
    frame = pl.read_csv(
        require_data_file(f"reference/{case['input'][0]}"), infer_schema_length=None
    )
    return frame, case["params"], case["expected"]


def read_reference_table(relative_path, **options):
    return pl.read_csv(require_data_file(f"reference/{relative_path}"), **options)


def approx_reference(expected):
    """Match a number, None or a sequence of them, with a relative tolerance of 1e-4."""
    if isinstance(expected, list | tuple):
        return type(expected)(map(approx_reference, expected))
    return None if expected is None else pytest.approx(expected, rel=1e-4, abs=1e-300)


def approx_permutation_p(expected, permutation_count=5000):
    """Match a p-value within four standard errors of the difference of two permutation tests."""
    standard_error = (2 * expected * (1 - expected) / permutation_count) ** 0.5
    return pytest.approx(expected, abs=4 * standard_error + 1e-3)


def get_floats(frame, column):
    return frame[column].cast(float).to_numpy()


def get_time_and_event(frame):
    return get_floats(frame, "time"), frame["event"].to_numpy() == 1
