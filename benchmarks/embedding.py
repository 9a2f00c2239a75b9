"""Throughput of `molpath run` from full-size slides to embeddings, without a GPU.

Every run includes quality control, Macenko normalisation and storing. Start-up is the time of the
same command on a slide of four tiles.
"""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import cv2
import torch

from benchmarks import peer_readers
from benchmarks.common import BenchmarkContext, TableRow, TableRows
from benchmarks.slide_runs import (
    TILE_PX,
    EmbeddingCommand,
    SlideRun,
    TileLocation,
    build_tuned_network,
    copy_slide,
    measure_forward_rate,
)
from molpath_platform.devices import configure_malloc, count_usable_cores

_HEADER = ["Step", "MolPath", "With start-up", "Reference", "Ratio", "Target"]
_REFERENCE_TILE_COUNT = 1500
_DEVICE_LOAD = 0.6
"""The simulated device's rate, as a fraction of what the readers can supply."""
_MAX_DEVICE_CORE_COUNT = 4
_ENCODER_PLUGIN = '''
import time

import torch


class Device(torch.nn.Module):
    """Return a few pixels. Like a GPU, queue each batch behind the last, and use no core."""

    busy_until_s = 0.0

    def forward(self, images):
        start_s = max(self.busy_until_s, time.perf_counter())
        self.busy_until_s = start_s + len(images) * {tile_duration_s}
        time.sleep(max(0, start_s - time.perf_counter()))
        return images[:, :, ::14, ::14].flatten(1)


def build_device():
    return Device()
'''
# The CPU is listed as an accelerator, so it gets a server process, and each core a reader.
_SIMULATED_DEVICE_COMMAND = (
    sys.executable,
    "-c",
    "from molpath_platform import devices; devices.list_accelerators = lambda: ('cpu',); "
    "from molpath_platform.cli.app import main; main()",
)


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table. `MOLPATH_BENCHMARK_ENCODER` names the CPU's timm architecture."""
    yield _HEADER
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        row, reader_rate = measure_free_network(context)
        yield row
        yield measure_simulated_device(context, reader_rate)
        yield measure_cpu_network(context, os.environ.get("MOLPATH_BENCHMARK_ENCODER", "resnet50"))


def measure_free_network(context: BenchmarkContext) -> tuple[TableRow, float]:
    """Compare a run whose network costs nothing with OpenSlide. Also return the run's rate."""
    source = _ENCODER_PLUGIN.format(tile_duration_s=0)
    command = EmbeddingCommand(context, "plugin:build_device", plugin_source=source)
    startup = command.run_startup()
    run = command.run_slides([context.full_slide])
    reference_rate = _measure_openslide_rate(context.full_slide, run.locations)
    label = "A network of no cost, against OpenSlide's bare read (tiles per CPU second)"
    row = _format_row(label, run, startup, reference_rate, "3.3x", "cpu_time_s")
    return row, run.compute_rate(startup, "cpu_time_s")


def measure_simulated_device(context: BenchmarkContext, reader_rate: float) -> TableRow:
    """Feed a device that is slower than the readers, of which each supplies `reader_rate`."""
    core_count = min(count_usable_cores(), _MAX_DEVICE_CORE_COUNT)
    device_rate = _DEVICE_LOAD * core_count * reader_rate
    source = _ENCODER_PLUGIN.format(tile_duration_s=1 / device_rate)
    command = EmbeddingCommand(context, "plugin:build_device", _SIMULATED_DEVICE_COMMAND, source)
    startup = command.run_startup()
    slides = copy_slide(context.full_slide, context.directory, core_count)
    run = command.run_slides(slides)
    for copy in slides[1:]:
        copy.unlink()
    label = "A simulated device, against its fixed rate (tiles/s)"
    return _format_row(label, run, startup, device_rate, "0.9x")


def measure_cpu_network(context: BenchmarkContext, architecture: str) -> TableRow:
    """Compare a run of the timm `architecture` with its forward pass at the best batch size."""
    command = EmbeddingCommand(context, context.create_encoder(architecture, architecture))
    startup = command.run_startup()
    run = command.run_slides([context.full_slide])
    torch.set_num_threads(count_usable_cores())
    configure_malloc()
    network = build_tuned_network(architecture, "cpu")
    reference_rate = max(measure_forward_rate(network, "cpu", size, 8) for size in (4, 8, 32))
    label = f"{architecture} on the CPU, against its tuned forward pass (tiles/s)"
    return _format_row(label, run, startup, reference_rate, "0.95x")


def _measure_openslide_rate(slide: Path, locations: list[TileLocation]) -> float:
    """Return tiles per CPU second, on consecutive rows from the middle of the slide."""
    cv2.setNumThreads(1)
    start = max(0, (len(locations) - _REFERENCE_TILE_COUNT) // 2)
    sample = locations[start : start + _REFERENCE_TILE_COUNT]
    read_tile = peer_readers.create_openslide_reader(str(slide), sample[0][2], TILE_PX)
    start_s = time.process_time()
    for x, y, _ in sample:
        read_tile(x, y)
    return len(sample) / (time.process_time() - start_s)


def _format_row(
    label: str,
    run: SlideRun,
    startup: SlideRun,
    reference_rate: float,
    target: str,
    clock: str = "wall_time_s",
) -> TableRow:
    rate = run.compute_rate(startup, clock)
    rates = (rate, run.compute_rate(clock=clock), reference_rate)
    return [label, *(f"{value:,.1f}" for value in rates), f"{rate / reference_rate:.2f}x", target]
