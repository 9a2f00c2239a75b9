"""Score the tiles of one slide with a gate, in a worker process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from molpath_platform.devices import WorkerResources
from molpath_platform.engine.cache import CacheEntry, SlideJob
from molpath_platform.files import write_arrays
from molpath_platform.slides.tiles import CornerArray
from molpath_platform.slides.tissue_gate import compute_tissue_probabilities
from molpath_platform.streaming.network import Network
from molpath_platform.tasks.pixels import load_kept_tiles
from molpath_platform.tasks.results import GateScoresResult, load_tiling_result
from molpath_platform.tasks.tile_inference import TileInference, run_inference_alone


@dataclass(frozen=True)
class _GateSpec:
    """Implement `NetworkSpec` for the gate in the file `path`, which is named by its hash."""

    path: Path

    def load_network(self, device: str) -> Network:
        from molpath_platform.networks.classifier import deserialize_classifier

        return deserialize_classifier(load_file(self.path)).move_to_device(device).build_network()


def apply_builtin_gate(
    job: SlideJob, resources: WorkerResources, *, patches: CacheEntry, model: Path, **arguments: Any
) -> GateScoresResult:
    """Score every tile of the grid in `patches` from its measurements, without reading pixels."""
    with np.load(patches.get_path(".npz")) as grid:
        xy = grid["xy"].astype(np.int64)
        probability = compute_tissue_probabilities(
            model, grid["reason"], grid["tissue"], grid["sharpness"]
        )
    return _write_scores(job, xy, probability)


def apply_trained_gate(
    job: SlideJob, resources: WorkerResources, **arguments: Any
) -> GateScoresResult:
    """Score the kept tiles of `job` with `resources`. `GateScorer` describes `arguments`."""
    (xy,) = load_kept_tiles(arguments["patches"].get_path(".npz"))
    return run_inference_alone(GateScorer(job, resources, xy, **arguments), resources)


class GateScorer(TileInference[GateScoresResult]):
    """Score each kept tile of a slide with a trained gate.

    Args:
        job: The slide and its cache entry, which receives the scores (`.npz`).
        resources: The worker's device and thread count.
        xy: The corners of the tiles that may be kept, (tiles, 2).
        model: The gate's weights file.
        input_px: The side to which tiles are resized.
        **arguments: Those that are taken from `job`: the tiling's `patches`, `size_px`, `mpp` and
            `slide_mpp`, and the `threshold` above which a tile passes.
    """

    def __init__(
        self,
        job: SlideJob[GateScoresResult],
        resources: WorkerResources,
        xy: CornerArray,
        *,
        model: Path,
        input_px: int,
        **arguments: Any,
    ) -> None:
        super().__init__(job, resources, xy, _GateSpec(model), input_px)

    def write_result(self) -> GateScoresResult:
        """Write the scores. That of a tile that has become unreadable is 0."""
        (xy,) = load_kept_tiles(self.job.arguments["patches"].get_path(".npz"))
        logits, is_scored = self.collect_outputs(xy)
        probability = np.zeros(len(xy), np.float32)
        if is_scored.any():
            probability[is_scored] = np.exp(logits[:, 1] - np.logaddexp(*logits.T))
        return _write_scores(self.job, xy, probability)


def _write_scores(job: SlideJob, xy: CornerArray, probability: np.ndarray) -> GateScoresResult:
    write_arrays(
        job.entry.get_path(".npz"),
        xy=xy,
        extent=load_tiling_result(job.arguments["patches"]).extent_px,
        probability=probability,
        passed=probability > job.arguments["threshold"],
    )
    return GateScoresResult(files=[".npz"])
