"""Keep the tile samples that a study's fits share in a temporary file, instead of in memory.

The operating system caches the file while memory is free, and can reclaim that memory.
"""

import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from molpath_platform.files import read_exactly
from molpath_platform.methods.base import TrainingData

_BYTES_PER_VALUE = 4


class SpillFile:
    """An unnamed file, whose space is freed with its last `SpilledRows` or when the process ends.

    Args:
        directory: Where to create it on first use. None selects the system's temporary directory.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory

    @classmethod
    def for_training(cls, training: TrainingData) -> SpillFile:
        """Use the disk of the checkpoints of `training`, since /tmp is often small or in memory."""
        get_path = training.get_checkpoint_path
        return cls(get_path("samples").parent if get_path else None)

    @cached_property
    def _file(self) -> IO[bytes]:
        if self._directory:
            self._directory.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append_rows(self, values: np.ndarray) -> SpilledRows:
        """Write `values`, shape (rows, columns), as float32."""
        offset = self._file.tell()
        self._file.write(np.ascontiguousarray(values, np.float32).data)
        self._file.flush()
        return SpilledRows(self, offset, values.shape)

    def read_into(self, output: np.ndarray, offset: int) -> None:
        """Fill the C-contiguous array `output` from byte `offset` on."""
        read_exactly(self._file.fileno(), output.data, offset)


@dataclass(frozen=True)
class SpilledRows:
    """A float32 matrix in a `SpillFile`."""

    file: SpillFile
    offset: int
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def read_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """Read the rows from `start` to `stop`, which is clipped to the row count."""
        rows = np.empty((min(stop, len(self)) - start, self.shape[1]), np.float32)
        self.file.read_into(rows, self.offset + start * self.shape[1] * _BYTES_PER_VALUE)
        return rows


def concatenate_rows(matrices: Sequence[np.ndarray | SpilledRows]) -> NDArray[np.float32]:
    """Concatenate `matrices` as float32. Spilled rows are read straight into the result."""
    result = np.empty((sum(map(len, matrices)), matrices[0].shape[1]), np.float32)
    start = 0
    for matrix in matrices:
        rows = result[start : start + len(matrix)]
        if isinstance(matrix, SpilledRows):
            matrix.file.read_into(rows, matrix.offset)
        else:
            rows[:] = matrix
        start += len(matrix)
    return result
