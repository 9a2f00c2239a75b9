"""Measure `molpath run` and every network on CUDA, by the wall clock and with random weights."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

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
from molpath_platform.devices import count_usable_cores

_VIT = "vit_large_patch16_224"
_RESNET = "resnet50"
_FEW_CORES = 4
_MANY_CORES = 16
_LOADER_BATCH_SIZE = 128
_LOADER_DURATION_S = 8
_FORWARD_BATCH_SIZE = 256
_FORWARD_DURATION_S = 2
_COMPILATION_DEADLINE_S = 280
"""The compiled baseline is skipped after this time, so that the benchmark ends in six minutes."""

type _ReaderFactory = Callable[[str, int, int], peer_readers.ReadTile]


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield a header and a row for each measurement, and report each on standard error at once."""
    yield ["Step", "MolPath", "Baseline", "Ratio", "Target"]
    if not torch.cuda.is_available():
        yield ["Skipped: no CUDA device", "", "", "", ""]
        return
    start_s = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", file=sys.stderr)
    for row in measure_rows(context, "cuda"):
        print(f"[{time.perf_counter() - start_s:.0f} s]", *row, sep=" | ", file=sys.stderr)
        yield row


def measure_rows(context: BenchmarkContext, device: str) -> TableRows:
    """Yield the rows of the benchmark. `device` must be the one that `molpath run` selects."""
    from benchmarks import gpu_networks

    start_s = time.perf_counter()
    core_count = min(_MANY_CORES, count_usable_cores())
    few_core_count = min(_FEW_CORES, core_count)
    slides = copy_slide(context.full_slide, context.directory, core_count)
    command = EmbeddingCommand(context, context.create_encoder(_VIT, "vit"))
    vit = build_tuned_network(_VIT, device)
    vit_startup = command.run_startup()
    with _limit_cores(few_core_count):
        run = command.run_slides(slides[:few_core_count])
        baseline = _measure_fastest_loader(vit, device, slides[0], run.locations)
    yield _format_row(f"ViT-L, {few_core_count} cores", run, vit_startup, *baseline, "2.5x")

    vit_label = f"ViT-L, {core_count} cores"
    with _limit_cores(core_count):
        vit_run = command.run_slides(slides[: max(1, core_count // 2)])
        rate = measure_forward_rate(vit, device, _FORWARD_BATCH_SIZE, _FORWARD_DURATION_S)
        yield _format_row(vit_label, vit_run, vit_startup, rate, "bare network", "0.9x")

        command = EmbeddingCommand(context, context.create_encoder(_RESNET, "resnet"))
        startup = command.run_startup()
        run = command.run_slides(slides)
        resnet = build_tuned_network(_RESNET, device)
        baseline = _measure_fastest_loader(resnet, device, slides[0], run.locations)
        yield _format_row(f"ResNet-50, {core_count} cores", run, startup, *baseline, "2.5x")
        for copy in slides[1:]:
            copy.unlink()
        yield from gpu_networks.measure_training(context.directory, slides[0], device)
        yield from gpu_networks.measure_nuclei(context.directory, slides[0], device)

    if time.perf_counter() - start_s > _COMPILATION_DEADLINE_S:
        yield [f"{vit_label}, against the compiled network", "Skipped for time", "", "", ""]
        return
    from molpath_platform.streaming.compilation import compile_forward

    start_s = time.perf_counter()
    rate = measure_forward_rate(
        compile_forward(vit), device, _FORWARD_BATCH_SIZE, _FORWARD_DURATION_S
    )
    name = f"bare network, after {time.perf_counter() - start_s:.0f} s of `torch.compile`"
    yield _format_row(vit_label, vit_run, vit_startup, rate, name, "")


def _format_row(
    label: str, run: SlideRun, startup: SlideRun, baseline_rate: float, baseline: str, target: str
) -> TableRow:
    rate = run.compute_rate(startup)
    return [
        f"`molpath run`, {label}, {run.tile_count:,} tiles (tiles/s)",
        f"{rate:,.0f}; {run.compute_rate():,.0f} with start-up",
        f"{baseline_rate:,.0f} ({baseline})",
        f"{rate / baseline_rate:.2f}x",
        target,
    ]


@contextmanager
def _limit_cores(core_count: int) -> Iterator[None]:
    """Restrict this thread, and the processes that it starts, to `core_count` cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


class _SlideTiles(Dataset):
    """Repeat the tiles at `locations`. Each worker of a DataLoader opens the slide on first use."""

    def __init__(
        self, create_reader: _ReaderFactory, slide: Path, locations: list[TileLocation]
    ) -> None:
        self._create_reader = create_reader
        self._slide = slide
        self._locations = locations

    @cached_property
    def _read_tile(self) -> peer_readers.ReadTile:
        _, _, extent_px = self._locations[0]
        return self._create_reader(str(self._slide), extent_px, TILE_PX)

    def __len__(self) -> int:
        return 100 * len(self._locations)

    def __getitem__(self, index: int) -> np.ndarray:
        x, y, _ = self._locations[index % len(self._locations)]
        return self._read_tile(x, y)


def _measure_fastest_loader(
    network: Any, device: str, slide: Path, locations: list[TileLocation]
) -> tuple[float, str]:
    """Return the rate and the name of the faster DataLoader. cuCIM is timed if it is installed."""
    factories = {"OpenSlide": peer_readers.create_openslide_reader}
    if find_spec("cucim"):
        factories["cuCIM"] = peer_readers.create_cucim_reader
    return max(
        (
            _measure_loader(network, device, _SlideTiles(factory, slide, locations)),
            f"{name} DataLoader",
        )
        for name, factory in factories.items()
    )


@torch.inference_mode()
def _measure_loader(network: Any, device: str, dataset: _SlideTiles) -> float:
    """Return the steady rate of a DataLoader and `network`, without quality control or stain."""
    worker_count = len(os.sched_getaffinity(0))
    loader = DataLoader(
        dataset,
        _LOADER_BATCH_SIZE,
        num_workers=worker_count,
        pin_memory=device != "cpu",
        multiprocessing_context="fork",
    )
    dtype = next(network.parameters()).dtype
    batches = iter(loader)

    def embed_round() -> list[Tensor]:
        """Take one batch from each worker, since they finish theirs at about the same time."""
        images = (next(batches).to(device, non_blocking=True) for _ in range(worker_count))
        return [network(batch.permute(0, 3, 1, 2).to(dtype) / 255) for batch in images]

    # The batches that the workers prefetch while the network warms up are not timed.
    for _ in range(3):
        outputs = embed_round()
    outputs[-1].cpu()
    outputs = []
    start_s = time.perf_counter()
    while time.perf_counter() < start_s + _LOADER_DURATION_S:
        outputs += embed_round()
    return len(torch.cat(outputs).cpu()) / (time.perf_counter() - start_s)
