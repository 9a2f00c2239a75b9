"""The rows of the `gpu` benchmark for tile network training and for nuclei, by the wall clock.

With the device `cpu`, the sizes are tiny and only show that the code runs.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import (
    MOLPATH_EXECUTABLE,
    BenchmarkContext,
    TableRow,
    TableRows,
    measure_command,
)
from molpath_platform import connect
from molpath_platform.devices import WorkerResources, count_usable_cores
from molpath_platform.methods.common.tile_cnn import TileCnn
from molpath_platform.methods.gated_cnn import GatedCnn
from molpath_platform.methods.transfer_cnn import TransferCnn
from molpath_platform.networks.classifier import build_classifier, convert_to_images
from molpath_platform.networks.tile_dataset import TileDataset
from molpath_platform.networks.training import (
    autocast_for_training,
    select_training_dtype,
    train_classifier,
)
from molpath_platform.nuclei.columns import BUNDLED_WEIGHTS_PATH
from molpath_platform.nuclei.segment import SegmentationSpec
from molpath_platform.nuclei.slide_nuclei import build_network_segmenter, extract_slide_nuclei
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tile_store import StoredTiles, store_tiles
from molpath_platform.streaming.client import NetworkClient

_STORE_COUNT = 8
_WARM_UP_STEP_COUNT = 8
_HOVER_NEXT_S_PER_MM2 = 1.8
_NUCLEUS_TILE_PX = 256
_NUCLEUS_MPP = 0.5
_MAX_NUCLEUS_TILE_COUNT = 5000


def measure_training(directory: Path, slide: Path, device: str) -> TableRows:
    """Yield [step, MolPath, baseline, ratio, target] for one epoch of each paper's network.

    Args:
        directory: Receives the tile stores.
        slide: Unused, because the speed does not depend on the pixels.
        device: The default torch device.
    """
    tiny_options = {"architecture": "small_cnn", "input_px": 32, "batch_size": 16}
    for method, step_count in ((TransferCnn(), 256), (GatedCnn(), 96)):
        overrides: dict[str, Any] = tiny_options if device == "cpu" else {}
        options = method.Options(epochs=1, learning_rate=1e-5, **overrides)
        yield _measure_epoch(directory, method, options, step_count)


def measure_nuclei(directory: Path, slide: Path, device: str) -> TableRows:
    """Yield [step, MolPath, baseline, ratio, target] for segmenting and measuring every nucleus.

    Args:
        directory: Receives the project.
        slide: A slide that states its resolution.
        device: The default torch device.
    """
    project_root = BenchmarkContext(directory, slide, include_peers=False).create_project(
        "gpu_nuclei", [slide], nuclei={"cohorts": "all", "per_slide": "all"}
    )
    run_s = measure_command(MOLPATH_EXECUTABLE, "run", "--project", project_root).wall_time_s
    with connect(project_root) as database:
        query = "SELECT x, y FROM patches WHERE rejected IS NULL ORDER BY y, x"
        corners = np.array(database.execute(query).fetchall())
        ((slide_mpp, nucleus_count),) = database.execute(
            "SELECT mpp, n_found FROM slides JOIN slide_nuclei USING (slide_id)"
        ).fetchall()

    def extract_nuclei(tile_corners: np.ndarray) -> None:
        thread_count = count_usable_cores()
        spec = SegmentationSpec.from_path(BUNDLED_WEIGHTS_PATH)
        with (
            Slide(slide) as reader,
            NetworkClient(spec, WorkerResources(device, thread_count)) as client,
        ):
            segmenter = build_network_segmenter(client.map_chunks, _NUCLEUS_MPP)
            geometry = (slide_mpp, tile_corners, _NUCLEUS_TILE_PX, _NUCLEUS_MPP)
            for _ in extract_slide_nuclei(reader, *geometry, segmenter, thread_count=thread_count):
                pass

    timed_corners = corners[:_MAX_NUCLEUS_TILE_COUNT]
    extract_nuclei(corners[:16])
    step_s = _measure_seconds(partial(extract_nuclei, timed_corners))
    yield _format_nucleus_row("Read, segment and measure nuclei", step_s, len(timed_corners), "0.1")
    label = f"`molpath run` with start-up, QC and the table of {nucleus_count:,} nuclei"
    yield _format_nucleus_row(label, run_s, len(corners), "")


def _measure_seconds(function: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    function()
    return time.perf_counter() - start_s


def _format_nucleus_row(label: str, duration_s: float, tile_count: int, target: str) -> TableRow:
    area_mm2 = tile_count * (_NUCLEUS_TILE_PX * _NUCLEUS_MPP / 1000) ** 2
    s_per_mm2 = duration_s / area_mm2
    return [
        f"{label}, {area_mm2:.0f} mm², against HoVer-NeXt as published (s/mm²)",
        f"{s_per_mm2:.3f}",
        _HOVER_NEXT_S_PER_MM2,
        f"{_HOVER_NEXT_S_PER_MM2 / s_per_mm2:.1f}x",
        target,
    ]


def _measure_epoch(directory: Path, method: TileCnn, options: Any, step_count: int) -> TableRow:
    """Compare `train_classifier` with a loop of the same precision, layout and optimizer."""
    shape = (options.batch_size, options.input_px, options.input_px, 3)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    stores = [StoredTiles(directory / f"{index}.rgb", shape[1]) for index in range(_STORE_COUNT)]
    for store in stores:
        store_tiles(store.path, [pixels])
    labels = np.arange(options.batch_size) % 2
    config = method.build_training_config(options)
    network = build_classifier(options.architecture, method.head, 2, options.input_px)
    device = network.move_to_device().mean.device
    images = convert_to_images(pixels, device)
    targets = torch.from_numpy(labels).to(device)
    dtype = select_training_dtype(device)
    optimizer = config.build_optimizer(network)

    def train_from_store(batch_count: int) -> None:
        epoch_stores = [stores[index % _STORE_COUNT] for index in range(batch_count)]
        training_set = TileDataset(epoch_stores, np.tile(labels, batch_count))
        train_classifier(network, training_set, TileDataset([pixels], labels), config, seed=0)

    def train_on_resident_tensors(batch_count: int) -> float:
        network.train()
        for _ in range(batch_count):
            with autocast_for_training(dtype):
                loss = torch.nn.functional.cross_entropy(network(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()  # Reading the loss waits for the device.

    rates = []
    for train in (train_from_store, train_on_resident_tensors):
        train(_WARM_UP_STEP_COUNT)
        rates.append(step_count * options.batch_size / _measure_seconds(partial(train, step_count)))
    return [
        f"Train {options.architecture} from the store, {options.input_px} px, against the bare "
        "network on resident tensors (tiles/s)",
        *(f"{rate:,.0f}" for rate in rates),
        f"{rates[0] / rates[1]:.0%}",
        "90%",
    ]
