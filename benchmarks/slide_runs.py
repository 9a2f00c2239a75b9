"""Time `molpath run` from slides to embeddings, and the references that it is compared with."""

import shutil
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import BenchmarkContext, CommandUsage, measure_command
from molpath_platform import connect

TILE_PX = 224
_MOLPATH_COMMAND = (sys.executable, "-m", "molpath_platform")

type TileLocation = tuple[int, int, int]
"""The x and y of a tile's corner, and its side, in level-0 pixels."""


@dataclass(frozen=True)
class SlideRun:
    """Hold the resources that one run used, and the tiles that it embedded."""

    usage: CommandUsage
    tile_count: int
    locations: list[TileLocation]
    """The tiles of the first slide, by rows."""

    def compute_rate(self, startup: SlideRun | None = None, clock: str = "wall_time_s") -> float:
        """Return tiles per second of the field `clock`, less the tiles and time of `startup`."""
        if startup is None:
            return self.tile_count / getattr(self.usage, clock)
        duration_s = getattr(self.usage, clock) - getattr(startup.usage, clock)
        return (self.tile_count - startup.tile_count) / duration_s


@dataclass(frozen=True)
class EmbeddingCommand:
    """Run `command`, which stands for `molpath`, with `encoder` and the default tile settings."""

    context: BenchmarkContext
    encoder: str
    command: Sequence[str] = _MOLPATH_COMMAND
    plugin_source: str | None = None
    """The content of the project's `plugin.py`."""

    def run_slides(self, slides: Sequence[Path]) -> SlideRun:
        """Embed `slides` in a new project, which is then deleted."""
        root = self.context.create_project("slide_run", slides, encoder=self.encoder)
        if self.plugin_source:
            (root / "plugin.py").write_text(self.plugin_source)
        time.sleep(2)  # A run waits for files that have just changed.
        usage = measure_command(*self.command, "run", "--project", root)
        with connect(root) as database:
            ((slide_count, tile_count),) = database.execute(
                "SELECT count(n_tiles), sum(n_tiles) FROM embeddings"
            ).fetchall()
            locations = database.execute(
                "SELECT x, y, extent_px FROM patches WHERE rejected IS NULL "
                "AND slide_id = (SELECT min(slide_id) FROM embeddings) ORDER BY y, x"
            ).fetchall()
        shutil.rmtree(root)
        if slide_count != len(slides):
            raise RuntimeError(f"Only {slide_count} of {len(slides)} slides were embedded.")
        return SlideRun(usage, tile_count, locations)

    def run_startup(self) -> SlideRun:
        """Embed a slide of four tiles, which costs the imports, the weights and the warehouse."""
        return self.run_slides([self.context.simulate_slide("startup", 0.25, (896, 896))])


def copy_slide(slide: Path, directory: Path, slide_count: int) -> list[Path]:
    """Return `slide_count` slides: `slide`, and copies in `directory` that are not duplicates."""

    def write_copy(index: int) -> Path:
        path = Path(shutil.copyfile(slide, directory / f"copy{index}{slide.suffix}"))
        with path.open("ab") as file:
            file.write(bytes(index))
        return path

    with ThreadPoolExecutor(8) as executor:
        return [slide, *executor.map(write_copy, range(1, slide_count))]


def build_tuned_network(architecture: str, device: str) -> Any:
    """Build a timm network with folded batch norm, channels-last, and in float16 on CUDA."""
    import timm
    from torch.fx.experimental.optimization import fuse

    network: Any = timm.create_model(architecture, num_classes=0).eval()
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules()):
        network = fuse(network)
    dtype = torch.float32 if device == "cpu" else torch.float16
    return network.to(device, dtype, memory_format=torch.channels_last)


@torch.inference_mode()
def measure_forward_rate(
    forward: Callable[[torch.Tensor], torch.Tensor], device: str, batch_size: int, duration_s: float
) -> float:
    """Return the tiles per second of a tuned network on a batch that is already on `device`."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    shape = (batch_size, TILE_PX, TILE_PX, 3)
    images = torch.randn(shape, device=device, dtype=dtype).permute(0, 3, 1, 2)
    forward(images).cpu()
    start_s = time.perf_counter()
    batch_count = 1
    output = forward(images)
    while time.perf_counter() < start_s + duration_s:
        output = forward(images)
        batch_count += 1
    output.cpu()
    return batch_count * batch_size / (time.perf_counter() - start_s)
