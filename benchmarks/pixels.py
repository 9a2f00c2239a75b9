"""Throughput of tile reading, in tiles per CPU second on one thread."""

import json
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from benchmarks import peer_readers
from benchmarks.common import BenchmarkContext, TableRow, TableRows, measure_min_time
from molpath_platform import read_tiles
from molpath_platform.slides.header import compute_extent_px, resolve_mpp
from molpath_platform.slides.patches import KEPT, find_patches
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.stain_fit import fit_stain_to_slide
from molpath_platform.slides.tiles import TileReader

_PEER_TITLES = {
    "tiatoolbox": "TIAToolbox",
    "lazyslide": "LazySlide",
    "torchstain": "OpenSlide with torchstain",
}
_MAX_TILE_COUNT = 1500


def _install_peer(peer: str) -> Path:
    """Create the virtual environment of `peer` if it is missing, and return its interpreter.

    The peers' dependencies conflict with MolPath's and with each other's, so they need separate
    environments. LazySlide reads slides through wsidata.
    """
    packages = ["wsidata"] if peer == "lazyslide" else ["tiatoolbox", "torchstain"]
    # The version is part of the path, so an environment made by another Python is not reused.
    name = f"{packages[0]}-py{sys.version_info.major}.{sys.version_info.minor}"
    environment = Path(__file__).resolve().parent.parent / ".venv-peers" / name
    completion_marker = environment / "ready"
    if not completion_marker.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        pip = environment / "bin/pip"
        subprocess.run(
            [pip, "install", "--quiet", "--no-compile", *packages, "openslide-bin"], check=True
        )
        completion_marker.touch()
    return environment / "bin/python"


class _TileWorkload:
    """The tissue tiles of a slide at 0.5 µm/px, and the ways of reading them.

    Args:
        path: The slide file.
        size_px: Side of a tile after resizing.
        slide_mpp: Overrides the resolution in the slide's header, in µm/px.
        scattered: Whether to read a random tenth of the tiles, offset from the tile grid.
    """

    def __init__(
        self,
        path: Path,
        size_px: int = 224,
        slide_mpp: float | None = None,
        *,
        scattered: bool = False,
    ) -> None:
        with Slide(path) as slide:
            self._mpp = resolve_mpp(slide.header, table_mpp=slide_mpp)[0]
            patches = find_patches(slide, self._mpp, size_px=size_px, mpp=0.5)
        self._path = path
        self._size_px = size_px
        self._extent_px = compute_extent_px(size_px, 0.5, self._mpp)
        self._xy = patches.xy[patches.reason == KEPT][:_MAX_TILE_COUNT]
        if scattered:
            rng = np.random.default_rng(0)
            sampled_xy = rng.permutation(self._xy)[: len(self._xy) // 10]
            # Offset up and left, because OpenSlide returns black beyond the slide's edge.
            offsets_px = rng.integers(self._extent_px // 2, size=sampled_xy.shape)
            self._xy = np.maximum(sampled_xy - offsets_px, 0)

    def read_with_molpath(self, stain: str | None = None) -> None:
        """Stream the tiles as the pipeline does, normalised by the method `stain` if it is set."""
        with Slide(self._path) as slide:
            stain_fit = fit_stain_to_slide(slide, self._mpp, stain, None) if stain else None
            reader = TileReader(slide, self._extent_px, self._size_px, stain_fit)
            deque(reader.stream_batches(self._xy), maxlen=0)

    def read_with_openslide(self, postprocess: Callable[[np.ndarray], object] = id) -> None:
        """Read the tiles with OpenSlide and call `postprocess` on each."""
        read_tile = self._create_openslide_reader()
        for x, y in self._xy.tolist():
            postprocess(read_tile(x, y))

    def read_with_openslide_and_normalize(self) -> None:
        """Read the tiles with OpenSlide and apply one Macenko fit to them with NumPy."""
        with Slide(self._path) as slide:
            transform = np.array(
                fit_stain_to_slide(slide, self._mpp, "macenko", None).transform, np.float32
            )

        def normalize_tile(tile: np.ndarray) -> np.ndarray:
            density = np.log(np.maximum(tile.reshape(-1, 3), 1) / np.float32(255))
            return np.minimum(255 * np.exp(density @ transform.T), 255).astype(np.uint8)

        self.read_with_openslide(normalize_tile)

    def measure_peer_time(self, peer: str) -> float:
        """Return the CPU seconds that `peer` takes to read the tiles in its own environment."""
        request = peer_readers.TimingRequest(
            peer=peer,
            path=str(self._path),
            extent_px=self._extent_px,
            size_px=self._size_px,
            xy=self._xy.tolist(),
        )
        command = [str(_install_peer(peer)), "-I", peer_readers.__file__]
        process = subprocess.run(
            command, input=json.dumps(request), stdout=subprocess.PIPE, text=True, check=True
        )
        return float(process.stdout.splitlines()[-1])

    def compare_with_openslide(self, step: str, target: str) -> TableRow:
        """Time MolPath and OpenSlide, and return the table row named `step`."""
        return self.format_row(
            step,
            "OpenSlide",
            molpath_s=measure_min_time(self.read_with_molpath),
            reference_s=measure_min_time(self.read_with_openslide, repeat_count=2),
            target=target,
            pixel_difference=f"{self._compute_pixel_difference():.2f}",
        )

    def format_row(
        self,
        step: str,
        reference: str,
        *,
        molpath_s: float,
        reference_s: float,
        target: str = "",
        pixel_difference: str = "",
    ) -> TableRow:
        """Format a table row, converting the durations to tiles per second."""
        return [
            step,
            reference,
            f"{len(self._xy) / molpath_s:,.0f}",
            f"{len(self._xy) / reference_s:,.0f}",
            f"{reference_s / molpath_s:.1f}x",
            target,
            pixel_difference,
        ]

    def _create_openslide_reader(self) -> peer_readers.ReadTile:
        return peer_readers.create_openslide_reader(str(self._path), self._extent_px, self._size_px)

    def _compute_pixel_difference(self) -> float:
        """Return the mean absolute difference from OpenSlide over about 50 tiles, on 0 to 255."""
        xy = self._xy[:: max(1, len(self._xy) // 50)]
        read_tile = self._create_openslide_reader()
        actual = read_tiles(self._path, xy, self._size_px, slide_mpp=self._mpp).astype(int)
        reference = [read_tile(x, y) for x, y in xy.tolist()]
        return float(np.abs(actual - reference).mean())


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table, with one row per workload and reference reader."""
    cv2.setNumThreads(1)
    yield [
        "Step",
        "Reference",
        "MolPath rate",
        "Reference rate",
        "Ratio",
        "Target",
        "Mean pixel difference",
    ]
    slide = context.default_slide
    all_tiles = _TileWorkload(slide)
    yield from _benchmark_reading(all_tiles, include_peers=context.include_peers)
    yield from _benchmark_normalization(all_tiles, include_peers=context.include_peers)

    scattered_tiles = _TileWorkload(slide, scattered=True)
    yield scattered_tiles.compare_with_openslide("Scattered tiles, off the grid", "2x")
    slide_20x = context.simulate_slide("20x", 0.5, (8960, 6720))
    yield _TileWorkload(slide_20x).compare_with_openslide("A 20x slide", "2x")
    for size_px in (360, 400, 512):
        yield _TileWorkload(slide, size_px).compare_with_openslide(f"{size_px} px tiles", "2x")
    yield _TileWorkload(slide, slide_mpp=0.2527).compare_with_openslide("mpp 0.2527", "2x")
    jpeg2000_slide = context.simulate_slide("jpeg2000", 0.25, (5376, 5376), codec="jpeg2000")
    jpeg2000_tiles = _TileWorkload(jpeg2000_slide)
    yield jpeg2000_tiles.compare_with_openslide("JPEG 2000 at half resolution", "1.5x")


def _benchmark_reading(workload: _TileWorkload, *, include_peers: bool) -> TableRows:
    step = "Read all tissue tiles"
    yield workload.compare_with_openslide(step, "5x")
    if include_peers:
        for peer in ("tiatoolbox", "lazyslide"):
            yield workload.format_row(
                step,
                _PEER_TITLES[peer],
                reference_s=workload.measure_peer_time(peer),
                molpath_s=measure_min_time(workload.read_with_molpath),
                target="5x",
            )


def _benchmark_normalization(workload: _TileWorkload, *, include_peers: bool) -> TableRows:
    step = "Read and normalise (Macenko), including the fit"
    molpath_s = measure_min_time(lambda: workload.read_with_molpath("macenko"))
    if include_peers:
        yield workload.format_row(
            step,
            _PEER_TITLES["torchstain"],
            molpath_s=molpath_s,
            reference_s=workload.measure_peer_time("torchstain"),
            target="8x",
        )
    yield workload.format_row(
        step,
        "OpenSlide, one fit applied with NumPy",
        molpath_s=molpath_s,
        reference_s=measure_min_time(workload.read_with_openslide_and_normalize, repeat_count=1),
    )
