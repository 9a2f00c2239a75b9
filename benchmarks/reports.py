"""CPU time of rendering one figure, and a page that lists 10,000 patients."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import BenchmarkContext, TableRows
from molpath_platform.paths import format_viewer_url
from molpath_platform.reports.content import (
    Cell,
    Report,
    ReportFigure,
    ReportTable,
    Section,
    Summary,
)
from molpath_platform.reports.figures.plotting import create_panels, create_plot
from molpath_platform.reports.figures.rendering import render_formats
from molpath_platform.reports.page import render_page

_PATIENT_COUNT = 10_000
_REPEAT_COUNT = 5


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table."""
    yield ["Task", "CPU time (ms)", "Size (kB)"]
    for title, is_fixed in (("fixed margins", True), ("constrained layout", False)):
        figure = ReportFigure("ROC", partial(_draw_curves, is_fixed))
        yield [f"An SVG of four curves, with {title}", *_measure_task(partial(_render_svg, figure))]
    yield [f"A page of {_PATIENT_COUNT:,} patients", *_measure_task(_render_patient_list)]


def _measure_task(task: Callable[[], bytes]) -> list[str]:
    size_bytes = len(task())
    start_s = time.process_time()
    for _ in range(_REPEAT_COUNT):
        task()
    duration_ms = 1000 * (time.process_time() - start_s) / _REPEAT_COUNT
    return [f"{duration_ms:,.0f}", f"{size_bytes / 1000:,.0f}"]


def _draw_curves(is_fixed: bool) -> Figure:
    if is_fixed:
        figure, axes = create_plot("x", "y")
    else:
        figure, (axes,) = create_panels(1)
        axes.set(xlabel="x", ylabel="y")
    axes.plot(np.sort(np.random.default_rng(0).random((50, 4)), axis=0), label=list("abcd"))
    axes.legend(loc="lower right")
    return figure


def _render_svg(figure: ReportFigure) -> bytes:
    return render_formats(figure, ["svg"], simulated=False)["svg"]


def _render_patient_list() -> bytes:
    rows = []
    for index in range(_PATIENT_COUNT):
        patient_id = f"TCGA-00-{index:04}"
        url = format_viewer_url(
            study="subtype", target="subtype", cohort="tcga", patient_id=patient_id
        )
        result = Cell("right", status="pass")
        rows.append(
            [Cell(patient_id, url), "tcga", "cross-validated", "Basal", "Basal", "0.91", result]
        )
    table = ReportTable("", list("abcdefg"), rows, is_searchable=True)
    return render_page(Report("", "", Summary(), [Section("", "", [table])]), {}).encode()
