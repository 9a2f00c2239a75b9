"""CPU time of the `comparisons` step, with every pair of curves uncached."""

import time
from collections import defaultdict

import numpy as np

from benchmarks.common import BenchmarkContext, TableRows
from molpath_platform.assets.project import load_project
from molpath_platform.assets.studies.comparisons import build_comparison_steps
from molpath_platform.engine.runner import Runner
from molpath_platform.engine.steps import WHOLE
from molpath_platform.engine.store import MaterializationRecord, Store
from molpath_platform.warehouse.schema import Row

_PATIENTS_PER_COHORT = 100
_CLASSES = ("a", "b", "c")
_FOLD_COUNT = 5


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table, with one row for each size of project."""
    yield ["Studies", "Cohorts", "Rows", "CPU time (s)"]
    # The first size also loads the compiled loops.
    for study_count, cohort_count in ((1, 2), (4, 6), (10, 10)):
        row_count, cpu_time_s = measure_step(context, study_count, cohort_count)
        yield [study_count, cohort_count, f"{row_count:,}", f"{cpu_time_s:.1f}"]


def measure_step(
    context: BenchmarkContext, study_count: int, cohort_count: int
) -> tuple[int, float]:
    """Return the row count and the CPU time in seconds, if every study scores every cohort."""
    cohorts = [f"c{index}" for index in range(cohort_count)]
    study = {"target": "label", "train": cohorts[0], "apply": cohorts[1:]}
    root = context.create_project(
        f"comparisons{study_count}x{cohort_count}",
        cohorts={name: {"features": "slides", "clinical": "labels.csv"} for name in cohorts},
        studies={f"s{index}": dict(study) for index in range(study_count)},
    )
    project = load_project(root)
    (step,) = build_comparison_steps(project)
    for index, parent_id in enumerate(step.parents):
        _store_predictions(project.store, parent_id, index % cohort_count, index)
    with Runner(project, {step.id: step}, is_quiet=True) as runner:
        start_s = time.process_time()
        record, _ = runner.execute_step(step)
        return record.rows["comparisons"], time.process_time() - start_s


def _store_predictions(store: Store, step_id: str, cohort_index: int, seed: int) -> None:
    """Store simulated scores as the output of `step_id`. The first cohort's are out of fold."""
    rng = np.random.default_rng(seed)
    tables: dict[str, list[Row]] = defaultdict(list, repeat_predictions=[])
    for index in range(_PATIENTS_PER_COHORT):
        key = {"target": "label", "patient_id": f"{cohort_index}-{index}"}
        label = _CLASSES[index % len(_CLASSES)]
        split = (
            {"split": "applied"} if cohort_index else {"split": "cv", "fold": index % _FOLD_COUNT}
        )
        tables["patient_predictions"].append(key | split | {"label": label})
        for name in _CLASSES:
            score = rng.normal() + (name == label)
            tables["patient_scores"].append(key | {"class": name, "score": score, "threshold": 0.5})
    files = {name: store.put_table(name, rows)[0] for name, rows in tables.items()}
    store.commit_outcome(step_id, MaterializationRecord({}, {WHOLE: step_id}, files, {}))
