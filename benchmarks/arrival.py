"""The cost of one more slide in a cohort of 1,000 slides of 15,000 tiles, through `molpath run`."""

import resource
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, TableRows, measure_command
from molpath_platform import open_project
from molpath_platform.integrity import get_stamp

_TRAINING_SLIDE_COUNT = 40
_APPLIED_SLIDE_COUNT = 1000
_ARRIVAL_COUNT = 3
_TILES_PER_SLIDE = 15_000
_FEATURE_COUNT = 8
_GRID_SIDE = 130
_TILE_EXTENT_PX = 448


class _RunCost(NamedTuple):
    cpu_time_s: float
    """Of the command and its workers."""
    wall_time_s: float
    written_mb: float
    """The whole size of every file that is new or modified."""


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table, with a row for the first run, each arrival and a retraining."""
    yield ["Run", "CPU time (s)", "Written (MB)", "Target"]
    root = create_project(context)
    yield _format_row("First run", measure_run(root), "")
    for index in range(_ARRIVAL_COUNT):
        neighbour_index = _APPLIED_SLIDE_COUNT * (index + 1) // (_ARRIVAL_COUNT + 1)
        write_feature_file(root / "new" / f"N{neighbour_index:04}b.h5", 10_000 + index)
        yield _format_row("One more applied slide", measure_run(root), "10 s and 20 MB")
    (root / "train" / "T0000.h5").unlink()
    retraining_cost = measure_run(root)
    history_mb = open_project(root).prune(dry_run=True).tile_history_bytes / 1e6
    yield _format_row(
        f"Retraining, which keeps {history_mb:.0f} MB of history", retraining_cost, ""
    )


def create_project(context: BenchmarkContext) -> Path:
    """Write the project's inputs in the directory of `context`, and return its root."""
    root = context.create_project(
        "arrival",
        cohorts={
            "train": {"features": "train", "clinical": "train.csv"},
            "new": {"features": "new"},
        },
        studies={"study": {"target": "label", "train": "train", "apply": "new"}},
    )
    lines = [f"T{index:04},{'ab'[index % 2]}\n" for index in range(_TRAINING_SLIDE_COUNT)]
    (root / "train.csv").write_text("patient,label\n" + "".join(lines))
    for index in range(_TRAINING_SLIDE_COUNT):
        write_feature_file(root / "train" / f"T{index:04}.h5", index)
    for index in range(_APPLIED_SLIDE_COUNT):
        write_feature_file(root / "new" / f"N{index:04}.h5", _TRAINING_SLIDE_COUNT + index)
    return root


def write_feature_file(path: Path, seed: int) -> None:
    """Write features on a grid with random gaps to `path`. An odd `seed` shifts their mean."""
    rng = np.random.default_rng(seed)
    cells = np.sort(rng.choice(_GRID_SIDE**2, _TILES_PER_SLIDE, replace=False))
    slide_mean = 0.5 * rng.normal(size=_FEATURE_COUNT) + 0.5 * (seed % 2)
    values = rng.standard_normal((_TILES_PER_SLIDE, _FEATURE_COUNT), np.float32) + slide_mean
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = values.astype(np.float16)
        xy = np.column_stack([cells % _GRID_SIDE, cells // _GRID_SIDE]) * _TILE_EXTENT_PX
        file["coords"] = xy.astype(np.int32)


def measure_run(root: Path) -> _RunCost:
    """Run `molpath run` in the project at `root`."""
    previous_stamps = _list_stamps(root)
    start_s = _get_child_cpu_time_s()
    usage = measure_command(MOLPATH_EXECUTABLE, "run", "--project", root)
    cpu_time_s = _get_child_cpu_time_s() - start_s
    stamps = _list_stamps(root).items()
    written_bytes = sum(stamp[0] for path, stamp in stamps if previous_stamps.get(path) != stamp)
    return _RunCost(cpu_time_s, usage.wall_time_s, written_bytes / 1e6)


def _list_stamps(root: Path) -> dict[Path, list[int]]:
    paths = (path for path in root.rglob("*") if path.is_file(follow_symlinks=False))
    return {path: get_stamp(path) for path in paths}


def _get_child_cpu_time_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _format_row(title: str, cost: _RunCost, target: str) -> list[str]:
    return [title, f"{cost.cpu_time_s:.1f}", f"{cost.written_mb:.1f}", target]
