"""Measure the cost of a piece of work, and extrapolate it from samples of growing size."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

TIMING_BUDGET_S = 3.0
"""A sample stops growing once it takes this much longer than the smallest one."""
_MIN_GROWTH = 3
_MAX_GROWTH = 16
_PREPARATION_RATIO = 3


@dataclass(frozen=True)
class Cost:
    """Hold the resources that some work uses."""

    cpu_s: float = 0
    wall_s: float = 0
    disk_bytes: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.cpu_s + other.cpu_s, self.wall_s + other.wall_s, self.disk_bytes + other.disk_bytes
        )

    def __sub__(self, other: Cost) -> Cost:
        """Subtract `other`. A negative difference is timing noise, and becomes 0."""
        return Cost(
            max(self.cpu_s - other.cpu_s, 0),
            max(self.wall_s - other.wall_s, 0),
            max(self.disk_bytes - other.disk_bytes, 0),
        )

    def __mul__(self, factor: float) -> Cost:
        return Cost(self.cpu_s * factor, self.wall_s * factor, self.disk_bytes * factor)


@dataclass(frozen=True)
class Measurement:
    """Pair the size of a sample, in tiles or patients, with its cost."""

    size: float
    cost: Cost


@dataclass(frozen=True)
class CostLine:
    """Describe a cost that is linear in the size of the work, through two measurements."""

    smallest: Measurement
    largest: Measurement

    @property
    def unit_cost(self) -> Cost:
        """Return the cost of one more unit. From a single size, it is the mean cost."""
        size_difference = self.largest.size - self.smallest.size
        if size_difference <= 0:
            return self.largest.cost * (1 / max(self.largest.size, 1))
        return (self.largest.cost - self.smallest.cost) * (1 / size_difference)

    def predict_cost(self, size: float) -> Cost:
        """Return the cost of work of this `size`."""
        if size < self.largest.size:
            return self.largest.cost - self.unit_cost * (self.largest.size - size)
        return self.largest.cost + self.unit_cost * (size - self.largest.size)


def measure_time[T](function: Callable[[], T]) -> tuple[T, Cost]:
    """Call `function`, and return its result and the time that it took."""
    cpu_start_s = time.process_time()
    wall_start_s = time.perf_counter()
    result = function()
    return result, Cost(time.process_time() - cpu_start_s, time.perf_counter() - wall_start_s)


def measure_directory_bytes(directory: Path) -> int:
    """Return the total size of the files under `directory`."""
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def grow_sample(
    measure: Callable[[int], Measurement], smallest: Measurement, limit: int, max_limit: int
) -> CostLine:
    """Measure ever larger samples, until one is long enough to time or is all of the work.

    Args:
        measure: Does the work on a sample that its argument limits.
        smallest: The result of `measure` for `limit`, without start-up costs.
        limit: The limit of the smallest sample.
        max_limit: The limit at which the sample is all of the work.
    """
    largest = smallest
    # The first growth is modest, because the cost of a unit is not known yet.
    is_cheap = smallest.cost.cpu_s < TIMING_BUDGET_S
    growth: float = 2 * _MIN_GROWTH if is_cheap else _MIN_GROWTH
    while limit < max_limit:
        limit = min(round(limit * growth), max_limit)
        largest, total_cost = measure_time(partial(measure, limit))
        # Preparing a sample, which is not part of its cost, must not take long either.
        preparation_s = (total_cost - largest.cost).cpu_s
        extra_s = max((largest.cost - smallest.cost).cpu_s, preparation_s / _PREPARATION_RATIO)
        if extra_s >= TIMING_BUDGET_S:
            break
        growth = min(max(1.5 * TIMING_BUDGET_S / (extra_s + 1e-9), _MIN_GROWTH), _MAX_GROWTH)
    return CostLine(smallest, largest)
