"""Wall time of `molpath predict` on a slide of 10,000 tiles, with and without `--tolerance`."""

import json
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, TableRows
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue

_SLIDE_SIDE_PX = 100 * 224
_PATCH_SIDE_PX = 1120


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table for the full prediction and for three tolerances."""
    yield [
        "Tolerance",
        "Tiles read",
        "Standard error",
        "Difference from the full prediction",
        "Seconds",
        "Ratio",
        "Target",
    ]
    project_root = context.directory / "demo"
    subprocess.run([MOLPATH_EXECUTABLE, "demo", project_root], check=True, capture_output=True)
    slide = context.directory / "mixed.svs"
    _write_mixed_slide(slide)
    time.sleep(2)  # A file that was just modified is treated as still being copied.

    full_prediction, full_s = _measure_prediction(project_root, slide)
    yield ["Every tile", f"{full_prediction['n_tiles']:,}", "", "", f"{full_s:.1f}", "", ""]
    for tolerance in ("0.03", "0.02", "0.01"):
        prediction, duration_s = _measure_prediction(project_root, slide, "--tolerance", tolerance)
        difference = abs(prediction["scores"]["basal"] - full_prediction["scores"]["basal"])
        yield [
            tolerance,
            f"{prediction['n_tiles']:,}",
            f"{prediction['standard_error']:.4f}",
            f"{difference:.4f}",
            f"{duration_s:.1f}",
            f"{full_s / duration_s:.1f}x",
            "5x",
        ]


def _write_mixed_slide(path: Path) -> None:
    """Write a mosaic of both subtypes, so that the tile scores have a high variance."""
    rng = np.random.default_rng(0)

    def draw_patch() -> np.ndarray:
        morphology = Morphology(rng.random(), rng.random() / 2, rng.uniform(0.5, 3))
        size_px = (_PATCH_SIDE_PX, _PATCH_SIDE_PX)
        return draw_tissue(size_px, 0.5, morphology, Stain(), rng, has_edge=False)

    mosaic = np.vstack([np.hstack([draw_patch() for _ in range(6)]) for _ in range(6)])
    write_pyramid(path, mosaic, 0.5, size_px=(_SLIDE_SIDE_PX, _SLIDE_SIDE_PX))


def _measure_prediction(
    project_root: Path, slide: Path, *options: str
) -> tuple[dict[str, Any], float]:
    """Run `molpath predict` and return its JSON result and its wall time in seconds."""
    command = [MOLPATH_EXECUTABLE, "predict", "subtype", str(slide), "--json"]
    command += ["--project", str(project_root), *options]
    start_time = time.perf_counter()
    (prediction,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return prediction, time.perf_counter() - start_time
