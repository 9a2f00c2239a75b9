"""CPU time and log growth of the Dagster sensors, on a project of 10,000 feature files."""

import time
from collections.abc import Callable
from pathlib import Path

import dagster as dg  # noqa: TID251
import h5py
import numpy as np

from benchmarks.common import BenchmarkContext, TableRows
from molpath_platform.api.run import run_project
from molpath_platform.defs.instance import open_instance
from molpath_platform.defs.location import build_definitions

_ARCHIVE_FILE_COUNT = 10_000
_STUDY_FILE_COUNT = 20


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the cost of idle ticks, of ticks after a change, and of the run that follows."""
    yield ["Action", "CPU time (s)", "Events", "Growth of the log (kB)"]
    root = context.create_project(
        "sensors",
        cohorts={
            "archive": {"features": "archive"},
            "train": {"features": "train", "clinical": "patients.csv"},
            "new": {"features": "new"},
        },
        studies={"study": {"target": "label", "train": "train", "apply": "new", "folds": 2}},
    )
    rng = np.random.default_rng(0)

    def write_features(cohort: str, index: int) -> None:
        (root / cohort).mkdir(exist_ok=True)
        with h5py.File(root / cohort / f"{cohort}{index}.h5", "w") as file:
            file["features"] = rng.normal(size=(4, 8)).astype(np.float32)

    file_counts = {"archive": _ARCHIVE_FILE_COUNT, "train": _STUDY_FILE_COUNT, "new": 1}
    for cohort, file_count in file_counts.items():
        for index in range(file_count):
            write_features(cohort, index)
    rows = "".join(f"train{index},{'ab'[index % 2]}\n" for index in range(_STUDY_FILE_COUNT))
    (root / "patients.csv").write_text(f"patient,label\n{rows}")
    assert run_project(root).is_success

    definitions = build_definitions(root)
    cursors: dict[str, str | None] = {}
    with open_instance(root) as instance:

        def tick_sensor(name: str = "report_status") -> None:
            sensor_context = dg.build_sensor_context(
                instance, cursors.get(name), definitions=definitions
            )
            cursors[name] = (
                definitions.resolve_sensor_def(name).evaluate_tick(sensor_context).cursor
            )

        def measure_action(title: str, action: Callable[[], object]) -> list[str]:
            event_count = instance.event_log_storage.get_maximum_record_id() or 0
            size_bytes = _measure_log_bytes(root)
            start_s = time.process_time()
            action()
            return [
                title,
                f"{time.process_time() - start_s:.1f}",
                str((instance.event_log_storage.get_maximum_record_id() or 0) - event_count),
                f"{(_measure_log_bytes(root) - size_bytes) / 1000:.0f}",
            ]

        tick_sensor()
        yield measure_action("`report_status`, no change", tick_sensor)
        yield measure_action("`keep_current`, no change", lambda: tick_sensor("keep_current"))
        write_features("new", 1)
        yield measure_action("`report_status`, a new file in the applied cohort", tick_sensor)
        yield measure_action("The run that scores it", lambda: run_project(root))
        tick_sensor()
        write_features("archive", _ARCHIVE_FILE_COUNT)
        yield measure_action("`report_status`, a new file among the 10,000", tick_sensor)


def _measure_log_bytes(root: Path) -> int:
    return sum(path.stat().st_size for path in (root / ".molpath" / "dagster").rglob("*.db"))
