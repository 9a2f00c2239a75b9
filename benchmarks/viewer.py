"""The viewer's server at full size: first picture, image tiles, layers, neighbours and worklist."""

import io
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

import numpy as np
import openslide
import psutil
from openslide.deepzoom import DeepZoomGenerator

from benchmarks import viewer_projects as projects
from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, TableRow, TableRows
from molpath_platform.viewer.deep_zoom import TILE_PX

_SLIDE = {"cohort": projects.COHORT, "slide": projects.SLIDE_ID}
_VIEWPORT_TILES = (4, 3)
_VIEWPORT_COUNT_PER_LEVEL = 5
_ZOOM_LEVEL_COUNT = 5
_NEIGHBOUR_COUNT = 10


class _Duration(NamedTuple):
    wall_s: float
    server_cpu_s: float


class _Server:
    """Send requests to a `molpath view` process, one at a time."""

    def __init__(self, process: psutil.Popen, url: str) -> None:
        self._process = process
        self._netloc = urlsplit(url).netloc

    def fetch_route(self, route: str, **parameters: object) -> bytes:
        connection = HTTPConnection(self._netloc)
        connection.request("GET", f"/viewer/api/{route}?{urlencode(parameters)}")
        with connection.getresponse() as response:
            body = response.read()
        connection.close()
        if response.status >= 400:
            raise RuntimeError(body.decode())
        return body

    def fetch_json(self, route: str, **parameters: object) -> Any:
        return json.loads(self.fetch_route(route, **parameters))

    def measure(self, function: Callable[[], object]) -> _Duration:
        start_cpu_s = sum(self._process.cpu_times()[:2])
        start_s = time.perf_counter()
        function()
        wall_s = time.perf_counter() - start_s
        return _Duration(wall_s, sum(self._process.cpu_times()[:2]) - start_cpu_s)

    def get_memory_mb(self) -> float:
        return self._process.memory_info().rss / 1e6


@contextmanager
def _start_server(root: Path) -> Iterator[_Server]:
    command = [MOLPATH_EXECUTABLE, "view", "--project", root, "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            server = _Server(process, process.stdout.readline())
            server.fetch_route("reviews", slide="none")
            yield server
        finally:
            process.terminate()


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table. Each measurement is of a first request, unless it says otherwise."""
    yield ["Measurement", "Wall time (s)", "Server CPU (s)", "Detail", "Target"]
    yield from measure_slide_project(projects.create_slide_project(context), context.default_slide)
    yield from measure_neighbours(*projects.create_embedding_project(context))


def measure_slide_project(root: Path, slide_path: Path) -> TableRows:
    """Yield the rows for the result of `create_slide_project`, whose slide is `slide_path`."""
    with _start_server(root) as server:
        duration = server.measure(
            lambda: (server.fetch_route("project"), server.fetch_route("worklist"))
        )
        yield _format_row(f"Worklist of {projects.SLIDE_COUNT:,} slides", duration, "", "1 s")
        duration = server.measure(lambda: _fetch_first_picture(server))
        image = server.fetch_json("slide", **_SLIDE)["image"]
        size = f"{image['width_px']:,} × {image['height_px']:,} px"
        yield _format_row("First picture", duration, size, "1 s")
        duration = server.measure(lambda: server.fetch_route("thumbnail", **_SLIDE))
        yield _format_row("Thumbnail", duration, "", "")
        duration = server.measure(lambda: server.fetch_route("layers/predictions", **_SLIDE))
        yield _format_row(f"Overlay of {projects.TILE_COUNT:,} tiles", duration, "", "0.5 s")

        tile_corners, _ = projects.find_tissue_tiles(slide_path)
        points = np.random.default_rng(0).permutation(tile_corners).tolist()
        yield _compare_tile_rates(server, slide_path, image, points)

        duration = server.measure(lambda: server.fetch_route("layers/nuclei/density", **_SLIDE))
        yield _format_row(f"Density of {projects.NUCLEUS_COUNT:,} nuclei", duration, "", "")

        def fetch_viewports() -> None:
            for x, y in points[:100]:
                server.fetch_route(
                    "layers/nuclei", left=x, top=y, right=x + 8000, bottom=y + 4500, **_SLIDE
                )

        duration = _Duration(*(value / 100 for value in server.measure(fetch_viewports)))
        detail = f"{server.get_memory_mb():.0f} MB resident after all of the above"
        yield _format_row("Nuclei of one viewport, mean of 100", duration, detail, "")


def _fetch_first_picture(server: _Server) -> None:
    """Open the slide, and fetch the whole of the first level that is over 1,024 px wide or high."""
    image = server.fetch_json("slide", **_SLIDE)["image"]
    level = min(11, image["max_level"])
    extent_px = TILE_PX << (image["max_level"] - level)
    columns, rows = (range(-(-image[side] // extent_px)) for side in ("width_px", "height_px"))
    for column, row in product(columns, rows):
        server.fetch_route("tile", level=level, column=column, row=row, **_SLIDE)


def _compare_tile_rates(
    server: _Server, slide_path: Path, image: dict[str, Any], points: list[list[int]]
) -> TableRow:
    """Read the same viewports on tissue through HTTP, and in this process through OpenSlide."""
    addresses = set()
    point_iterator = iter(points)
    for zoom, _ in product(range(_ZOOM_LEVEL_COUNT), range(_VIEWPORT_COUNT_PER_LEVEL)):
        extent_px = TILE_PX << zoom
        x, y = next(point_iterator)
        for column_offset, row_offset in product(*map(range, _VIEWPORT_TILES)):
            column = x // extent_px + column_offset - 1
            row = y // extent_px + row_offset - 1
            is_inside = 0 <= column * extent_px < image["width_px"]
            level = image["max_level"] - zoom
            # Lower levels were cached by the first picture.
            if is_inside and 0 <= row * extent_px < image["height_px"] and level > 12:
                addresses.add((level, row, column))

    def fetch_tiles() -> None:
        for level, row, column in sorted(addresses):
            server.fetch_route("tile", level=level, column=column, row=row, **_SLIDE)

    duration = server.measure(fetch_tiles)
    with openslide.OpenSlide(slide_path) as slide:
        generator = DeepZoomGenerator(slide, TILE_PX, overlap=0)
        start_s = time.process_time()
        for level, row, column in sorted(addresses):
            generator.get_tile(level, (column, row)).save(io.BytesIO(), "JPEG", quality=85)
        reference_s = time.process_time() - start_s
    detail = (
        f"{len(addresses) / duration.server_cpu_s:.0f} tiles per CPU s with HTTP: "
        f"{reference_s / duration.server_cpu_s:.1f}x DeepZoomGenerator without it"
    )
    return _format_row(f"{len(addresses)} image tiles of {TILE_PX} px", duration, detail, "2x")


def measure_neighbours(root: Path, queries: list[projects.NeighbourQuery]) -> TableRows:
    """Yield the rows for the result of `create_embedding_project`."""
    with _start_server(root) as server:

        def find_neighbours(query: projects.NeighbourQuery) -> set[tuple[str, int]]:
            parameters = {"cohort": projects.COHORT, "slide": query.slide_id, "tile": query.tile}
            result = {"state": "indexing"}
            while result["state"] != "ready":
                result = server.fetch_json("similar", count=_NEIGHBOUR_COUNT, **parameters)
            return {(tile["slide_id"], tile["tile"]) for tile in result["neighbours"]}

        size = f"{projects.EMBEDDED_TILE_COUNT:,} tiles of {projects.FEATURE_COUNT:,} features"
        duration = server.measure(lambda: find_neighbours(queries[0]))
        yield _format_row(f"Indexing {size}, once", duration, "", "")
        recalls = []

        def record_recall(query: projects.NeighbourQuery) -> None:
            expected = set(query.neighbours[:_NEIGHBOUR_COUNT])
            recalls.append(len(find_neighbours(query) & expected) / _NEIGHBOUR_COUNT)

        durations = [server.measure(partial(record_recall, query)) for query in queries]
        duration = _Duration(*map(median, zip(*durations, strict=True)))
        detail = f"recall at {_NEIGHBOUR_COUNT} of {np.mean(recalls):.3f}, on simulated embeddings"
        yield _format_row(f"Neighbours, median of {len(queries)}", duration, detail, "1 s, 0.9")


def _format_row(name: str, duration: _Duration, detail: str, target: str) -> TableRow:
    return [name, f"{duration.wall_s:.3f}", f"{duration.server_cpu_s:.3f}", detail, target]
