"""Wall time of `molpath run` on many small slides: the first, an incremental and a no-op run."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.common import (
    MOLPATH_EXECUTABLE,
    BenchmarkContext,
    TableRows,
    measure_command,
    simulate_tissue,
)
from molpath_platform.demo.pyramid import write_pyramid

_SLIDE_SIDE_PX = 224


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table for 1,000 and 10,000 slides."""
    yield [
        "Slides",
        "First run (s)",
        "Largest process (MB)",
        "After adding one slide (s)",
        "No-op run (s)",
        "No-op run / `import dagster`",
    ]
    tissue = simulate_tissue(0.5)
    rng = np.random.default_rng(0)
    for slide_count in (1000, 10_000):
        project_root = context.create_project(
            f"scale{slide_count}",
            cohorts={"all": {"slides": "slides", "clinical": "patients.csv"}},
            encoder=context.create_tiny_encoder(),
            tiles={"size_px": 112},
            studies={"study": {"target": "label", "train": "all"}},
        )
        patient_lines = [f"{index},{'ab'[index % 2]}\n" for index in range(slide_count)]
        (project_root / "patients.csv").write_text("patient,label\n" + "".join(patient_lines))
        slide_directory = project_root / "slides"
        for index in range(slide_count):
            _write_random_crop(slide_directory / f"{index}.svs", tissue, rng)
        extra_slide = project_root / f"{slide_count}.svs"
        _write_random_crop(extra_slide, tissue, rng)

        command = (MOLPATH_EXECUTABLE, "run", "--project", project_root)
        first_run = measure_command(*command)
        extra_slide.rename(slide_directory / extra_slide.name)
        incremental_run = measure_command(*command)
        no_op_s = _measure_min_wall_time(*command)
        import_s = _measure_min_wall_time(sys.executable, "-c", "import dagster")
        yield [
            f"{slide_count:,}",
            f"{first_run.wall_time_s:.0f}",
            f"{first_run.peak_memory_mb:.0f}",
            f"{incremental_run.wall_time_s:.0f}",
            f"{no_op_s:.2f}",
            f"{no_op_s / import_s:.1f}x",
        ]


def _write_random_crop(path: Path, tissue: np.ndarray, rng: np.random.Generator) -> None:
    x, y = rng.integers(len(tissue) - _SLIDE_SIDE_PX, size=2)
    crop = tissue[y : y + _SLIDE_SIDE_PX, x : x + _SLIDE_SIDE_PX]
    write_pyramid(path, crop, 0.5, downsamples=(1,))


def _measure_min_wall_time(*command: object) -> float:
    return min(measure_command(*command).wall_time_s for _ in range(5))
