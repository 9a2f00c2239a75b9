"""`molpath run --estimate` on fresh projects of several kinds, against the run that follows."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.arrival import measure_run, write_feature_file
from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, TableRows, simulate_tissue
from molpath_platform import connect
from molpath_platform.demo.pyramid import write_pyramid

_SLIDE_COUNT = 12
_FEATURE_FILE_COUNT = 200
_CNN_OPTIONS = {
    "architecture": "small_cnn",
    "pretrained": False,
    "input_px": 48,
    "epochs": 3,
    "max_tiles": 200,
}
_TILE_COUNT_QUERY = """
    SELECT coalesce((SELECT sum(kept) FROM slide_quality), (SELECT sum(n_tiles) FROM embeddings))
"""


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table, with one row for each kind of project."""
    yield ["Project", "Tiles", "CPU time (s)", "Wall time (s)", "Disk (MB)"]
    for root in create_projects(context):
        yield [root.name, *compare_estimate(root)]


def create_projects(context: BenchmarkContext) -> Iterator[Path]:
    """Write each project in the directory of `context`, and yield its root."""
    tissue = simulate_tissue(0.5)
    slides = [context.directory / f"{index}.svs" for index in range(_SLIDE_COUNT)]
    for index, path in enumerate(slides):
        size_px = (4480 + 448 * index, 5376)
        write_pyramid(path, np.roll(tissue, 97 * index, axis=0), 0.5, size_px=size_px)
    labels_path = context.directory / "labels.csv"
    lines = [f"{index},{'ab'[index % 2]}\n" for index in range(_FEATURE_FILE_COUNT)]
    labels_path.write_text("patient,label\n" + "".join(lines))
    cohorts = {"all": {"slides": "slides", "clinical": str(labels_path)}}
    study = {"target": "label", "train": "all", "folds": 2}
    encoder = context.create_tiny_encoder()
    yield context.create_project(
        "embeddings", slides, cohorts=cohorts, encoder=encoder, studies={"study": study}
    )
    cnn_study = study | {
        "method": "transfer_cnn",
        "tiles": {"size_px": 224, "mpp": 0.5, "min_nuclei_per_mm2": None},
        "options": _CNN_OPTIONS,
    }
    yield context.create_project("tile_cnn", slides, cohorts=cohorts, studies={"study": cnn_study})
    yield context.create_project("nuclei", slides, nuclei={"cohorts": "all"})
    root = context.create_project(
        "feature_files",
        cohorts={"all": {"features": "slides", "clinical": str(labels_path)}},
        studies={"study": study | {"method": "attention_mil"}},
    )
    for index in range(_FEATURE_FILE_COUNT):
        write_feature_file(root / "slides" / f"{index}.h5", index)
    yield root


def compare_estimate(root: Path) -> list[str]:
    """Estimate and then run the project at `root`. Return each figure as estimate / outcome."""
    command = [MOLPATH_EXECUTABLE, "run", "--estimate", "--json", "--project", str(root)]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    estimate = json.loads(output.splitlines()[-1])["estimate"]
    cost = measure_run(root)
    with connect(root) as database:
        ((tile_count,),) = database.execute(_TILE_COUNT_QUERY).fetchall()
    pairs = (
        (estimate["tile_count"], tile_count),
        (3600 * estimate["cpu_hours"], cost.cpu_time_s),
        (3600 * estimate["hours"], cost.wall_time_s),
        (estimate["disk_bytes"] / 1e6, cost.written_mb),
    )
    return [f"{estimated:,.0f} / {actual:,.0f}" for estimated, actual in pairs]
