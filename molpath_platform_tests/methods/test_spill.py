"""The temporary file of tile samples."""

import gc

import numpy as np
import psutil
import pytest

from molpath_platform.files import read_exactly
from molpath_platform.methods.common.spill import SpillFile, concatenate_rows


def test_rows_are_read_back_exactly(tmp_path):
    rng = np.random.default_rng(0)
    matrices = [rng.standard_normal((count, 5), np.float32) for count in (3, 1, 40)]
    matrices[2] = np.asfortranarray(matrices[2])
    spill_file = SpillFile(tmp_path / "absent")
    spilled = [spill_file.append_rows(matrix) for matrix in matrices]
    actual = concatenate_rows([spilled[2], matrices[1], spilled[0]])
    np.testing.assert_array_equal(actual, np.vstack(matrices[::-1]))
    np.testing.assert_array_equal(spilled[2].read_rows(30, 50), matrices[2][30:])


def test_file_has_no_name_and_is_closed_with_its_last_rows(tmp_path):
    gc.collect()
    descriptor_count = psutil.Process().num_fds()
    rows = SpillFile(tmp_path).append_rows(np.ones((2, 2)))
    assert list(tmp_path.iterdir()) == []
    assert psutil.Process().num_fds() == descriptor_count + 1
    del rows
    assert psutil.Process().num_fds() == descriptor_count


def test_read_past_the_end_raises(tmp_path):
    (tmp_path / "short").write_bytes(b"abc")
    with (tmp_path / "short").open("rb") as file, pytest.raises(EOFError, match="2 bytes early"):
        read_exactly(file.fileno(), memoryview(bytearray(4)), 1)
