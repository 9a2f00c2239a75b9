"""Access to the public test data, which is stored outside the repository."""

import os
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
DATA_DIRECTORY = Path(
    os.environ.get("MOLPATH_TEST_DATA", REPOSITORY_ROOT.parent / "shared" / "data")
)


def require_data_file(relative_path):
    """Return the path of a data file. Its absence skips the test, or fails it if CI is set."""
    if not (DATA_DIRECTORY / relative_path).exists():
        stop_test = pytest.fail if os.environ.get("CI") else pytest.skip
        stop_test(f"{relative_path} is not under MOLPATH_TEST_DATA ({DATA_DIRECTORY}).")
    return DATA_DIRECTORY / relative_path
