"""The viewer's page in Chromium at full size: worklist, first picture, overlay and panning."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import Browser, Page

from benchmarks import viewer_projects as projects
from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, TableRow, TableRows
from molpath_platform_tests.helpers.browser import launch_chromium

_SLIDE_QUERY = f"?cohort={projects.COHORT}&slide={projects.SLIDE_ID}"
_STARTUP_WAIT_MS = 2000
_PAN_KEY_COUNT = 12
_PAN_KEY_INTERVAL_MS = 250
_PAN_MAGNIFICATIONS = {"2×": "density", "5×": "dots", "20×": "ellipses"}

_WAIT_FOR_FRAME = """async selector => {
    while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    return performance.now() / 1000;
}"""
_PRESS_KEY = """key => {
    const start = performance.now() / 1000;
    document.dispatchEvent(new KeyboardEvent("keydown", { key }));
    return start;
}"""
_RECORD_FRAME_TIMES = """async ([keyCount, intervalMs]) => {
    const times = [await new Promise(requestAnimationFrame)];
    for (let index = 1; index <= keyCount; index++) {
        const key = ["ArrowRight", "ArrowDown", "ArrowLeft"][Math.ceil(3 * index / keyCount) - 1];
        document.dispatchEvent(new KeyboardEvent("keydown", { key }));
        const end = times.at(-1) + intervalMs;
        while (times.at(-1) < end) times.push(await new Promise(requestAnimationFrame));
    }
    return times;
}"""


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table. The CPU time is that of the server and the browser together."""
    yield ["Measurement", "Wall time (s)", "CPU (s)", "Detail", "Target"]
    yield from measure_page(projects.create_slide_project(context))


def measure_page(root: Path) -> TableRows:
    """Yield the rows for the result of `create_slide_project`."""
    with launch_chromium() as browser:
        with _open_page(browser, root) as (page, url):
            name = f"Worklist of {projects.SLIDE_COUNT:,} slides"
            yield _measure_load(page, name, url, ".row-link")
        with _open_page(browser, root) as (page, url):
            url += f"{_SLIDE_QUERY}&layers="
            yield _measure_load(page, "First picture", url, ".stage[aria-busy=false]")
            page.wait_for_load_state("networkidle")
            yield _measure_overlay(page)
            page.keyboard.press("1")
            for magnification, shape in (("20×", None), *_PAN_MAGNIFICATIONS.items()):
                page.get_by_role("button", name=magnification, exact=True).click()
                page.wait_for_timeout(1500)
                page.evaluate(_WAIT_FOR_FRAME, ".stage[aria-busy=false]")
                layer = f"{projects.NUCLEUS_COUNT:,} nuclei as {shape}" if shape else "no layer"
                yield _measure_panning(page, f"A frame of panning at {magnification}, {layer}")
                if shape is None:
                    page.keyboard.press("6")


@contextmanager
def _open_page(browser: Browser, root: Path) -> Iterator[tuple[Page, str]]:
    """Yield a blank page and the URL of a new server, so that neither has cached anything."""
    command = [MOLPATH_EXECUTABLE, "view", "--project", root, "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with browser.new_page(viewport={"width": 1440, "height": 860}) as page:
                page.goto(f"{url}static/icon.svg")
                page.wait_for_timeout(_STARTUP_WAIT_MS)
                yield page, url
        finally:
            process.terminate()


def _get_cpu_s() -> float:
    """Return the CPU time of the server and the browser, without Playwright's driver."""
    total_s = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "run-driver" not in process.cmdline():
                total_s += sum(process.cpu_times()[:4])
    return total_s


def _measure_load(page: Page, name: str, url: str, selector: str) -> TableRow:
    start_cpu_s = _get_cpu_s()
    page.goto(url, wait_until="commit")
    wall_s = page.evaluate(_WAIT_FOR_FRAME, selector)
    cpu_s = _get_cpu_s() - start_cpu_s
    return [name, f"{wall_s:.2f}", f"{cpu_s:.2f}", "from the page's first request", "1 s"]


def _measure_overlay(page: Page) -> TableRow:
    """Add the drawing time to that of the request, which the page made in advance."""
    request_s = page.evaluate(
        "performance.getEntries().find(({ name }) => name.includes('predictions')).duration / 1000"
    )
    start_cpu_s = _get_cpu_s()
    start_s = page.evaluate(_PRESS_KEY, "1")
    drawing_s = page.evaluate(_WAIT_FOR_FRAME, "canvas[data-layer=scores]:not([hidden])") - start_s
    cpu_s = _get_cpu_s() - start_cpu_s
    detail = f"{request_s:.2f} s of it is the request, whose CPU time is in the first picture's"
    name = f"Overlay of {projects.TILE_COUNT:,} tiles"
    return [name, f"{request_s + drawing_s:.2f}", f"{cpu_s:.2f}", detail, "0.5 s"]


def _measure_panning(page: Page, name: str) -> TableRow:
    start_cpu_s = _get_cpu_s()
    times_ms = page.evaluate(_RECORD_FRAME_TIMES, [_PAN_KEY_COUNT, _PAN_KEY_INTERVAL_MS])
    intervals_s = np.diff(times_ms) / 1000
    cpu_s = (_get_cpu_s() - start_cpu_s) / len(intervals_s)
    detail = (
        f"{1 / intervals_s.mean():.0f} frames/s; "
        f"95th percentile {np.quantile(intervals_s, 0.95):.3f} s"
    )
    return [name, f"{np.median(intervals_s):.3f}", f"{cpu_s:.3f}", detail, "smooth"]
