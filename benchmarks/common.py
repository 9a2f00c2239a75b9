"""Simulated inputs and timing functions shared by the benchmarks."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import yaml

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue
from molpath_platform.slides.levels import PixelArray

type TableRow = Sequence[object]
type TableRows = Iterator[TableRow]
"""The header of a result table, followed by its data rows."""

MOLPATH_EXECUTABLE = str(Path(sys.executable).with_name("molpath"))
_POLL_INTERVAL_S = 0.25


class CommandUsage(NamedTuple):
    """The resources that a command used."""

    wall_time_s: float
    peak_memory_mb: float
    """The peak resident memory of the largest process: the command or one of its children."""
    cpu_time_s: float
    """The user and system time of the command and its children."""


def simulate_tissue(mpp: float, side_px: int = 2688, seed: int = 0) -> PixelArray:
    """Draw a square RGB image that is entirely covered by tissue.

    Args:
        mpp: Resolution in µm/px.
        side_px: Width and height of the image.
        seed: Seed of the random generator.
    """
    rng = np.random.default_rng(seed)
    return draw_tissue((side_px, side_px), mpp, Morphology(), Stain(), rng, has_edge=False)


@dataclass
class BenchmarkContext:
    """The temporary directory and the command-line options of a benchmark run."""

    directory: Path
    user_slide: Path | None
    include_peers: bool

    @cached_property
    def default_slide(self) -> Path:
        """The slide passed as `--slide`, or else a simulated 40x slide."""
        return self.user_slide or self.simulate_slide("40x", 0.25, (17_920, 13_440))

    @cached_property
    def full_slide(self) -> Path:
        """The slide passed as `--slide`, or else a simulated 40x slide of 16,200 tissue tiles."""
        return self.user_slide or self.simulate_slide("full", 0.25, (67_200, 48_384))

    def simulate_slide(
        self, name: str, mpp: float, size_px: tuple[int, int], **options: Any
    ) -> Path:
        """Write a simulated slide and return its path.

        Args:
            name: File name without the extension.
            mpp: Level-0 resolution in µm/px.
            size_px: Level-0 width and height.
            **options: Further arguments of `write_pyramid`.
        """
        path = self.directory / f"{name}.svs"
        write_pyramid(path, simulate_tissue(mpp), mpp, size_px=size_px, **options)
        return path

    def create_project(self, name: str, slides: Sequence[Path] = (), **config: Any) -> Path:
        """Create a project with one cohort, `all`, and return its root directory.

        Args:
            name: Name of the project directory.
            slides: Slides to link into the cohort.
            **config: Top-level keys of `molpath.yaml`.
        """
        project_root = self.directory / name
        slide_directory = project_root / "slides"
        slide_directory.mkdir(parents=True)
        for slide in slides:
            (slide_directory / slide.name).symlink_to(slide)
        config = {"cohorts": {"all": {"slides": "slides"}}} | config
        (project_root / "molpath.yaml").write_text(yaml.safe_dump(config))
        return project_root

    def create_tiny_encoder(self) -> str:
        """Write a tiny encoder with random weights and return its directory.

        Its inference cost is negligible, so a benchmark measures the pipeline's overhead.
        """
        return self.create_encoder("test_resnet", "tiny")

    def create_encoder(self, architecture: str, name: str) -> str:
        """Write the timm `architecture` with random weights as `name`, and return its directory."""
        import timm
        from safetensors.torch import save_file

        network = timm.create_model(architecture)
        encoder_directory = self.directory / name
        encoder_directory.mkdir(exist_ok=True)
        save_file(network.state_dict(), encoder_directory / "model.safetensors")
        config = {"architecture": architecture, "pretrained_cfg": network.pretrained_cfg}
        (encoder_directory / "config.json").write_text(json.dumps(config))
        return str(encoder_directory)


def measure_min_time(
    function: Callable[[], object],
    repeat_count: int = 3,
    clock: Callable[[], float] = time.process_time,
) -> float:
    """Call `function` repeatedly and return its shortest duration in seconds.

    Args:
        function: The code to time.
        repeat_count: Number of calls.
        clock: Time source. The default measures CPU time.
    """
    durations_s = []
    for _ in range(repeat_count):
        start_time = clock()
        function()
        durations_s.append(clock() - start_time)
    return min(durations_s)


def measure_command(*command: object, allow_failure: bool = False) -> CommandUsage:
    """Run a command and measure its wall time, peak memory and CPU time.

    Args:
        *command: The executable and its arguments.
        allow_failure: Whether a non-zero exit status is accepted.

    Raises:
        RuntimeError: If the command fails and `allow_failure` is false.
    """
    start_time = time.perf_counter()
    rss_samples_bytes = [0]
    cpu_times_s: dict[int, float] = {}
    finished = threading.Event()
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )

    def sample_usage() -> None:
        while not finished.wait(_POLL_INTERVAL_S):
            with suppress(psutil.Error):
                for sampled_process in (process, *process.children()):
                    rss_samples_bytes.append(sampled_process.memory_info().rss)
                    # Workers are killed, so their times do not reach the command's own counters.
                    cpu_times_s[sampled_process.pid] = sum(sampled_process.cpu_times()[:2])

    threading.Thread(target=sample_usage, daemon=True).start()
    _, stderr = process.communicate()
    finished.set()
    if process.returncode and not allow_failure:
        raise RuntimeError(stderr.decode())
    wall_time_s = time.perf_counter() - start_time
    return CommandUsage(wall_time_s, max(rss_samples_bytes) / 1e6, sum(cpu_times_s.values()))
