"""Apply networks to a slide's tiles as they are decoded."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from molpath_platform.devices import WorkerResources, configure_malloc, resolve_device
from molpath_platform.encoders.spec import StainTransform
from molpath_platform.engine.cache import JobResult, SlideJob
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.slides.levels import PixelArray
from molpath_platform.slides.patches import KEPT, BatchQuality
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.spool import RegionSpool
from molpath_platform.slides.tiles import (
    CornerArray,
    TileBatch,
    TileReader,
    compute_batch_size,
    crop_concentric_views,
)
from molpath_platform.streaming.client import NetworkClient
from molpath_platform.streaming.network import NetworkSpec

if TYPE_CHECKING:
    from molpath_platform.slides.stain import StainFit

type IndexArray = NDArray[np.intp]


class TileChunk(NamedTuple):
    """Hold tiles' rows in `TileInference.xy`, and their (tiles, views, side, side, 3) pixels."""

    rows: IndexArray
    views: PixelArray


class TileInference[R: JobResult](ABC):
    """Collect one network's output for the tiles of one slide, which are pushed to it.

    Args:
        job: The job whose result this computes.
        resources: The worker's device and thread count.
        xy: The corners of all tiles that may be pushed, (tiles, 2).
        spec: The network.
        input_px: The side at which tiles must be read.
        stain: The normalisation to apply. On a GPU it runs there, unless that needs OpenCV.
        scales: The scales of the concentric views whose outputs are concatenated.

    Attributes:
        values: The outputs, (tiles, features), or None before the first.
        is_done: Whether each row of `values` is set, or will be by the submitted chunks.
    """

    def __init__(
        self,
        job: SlideJob[R],
        resources: WorkerResources,
        xy: CornerArray,
        spec: NetworkSpec,
        input_px: int,
        stain: StainFit | None = None,
        scales: tuple[int, ...] = (1,),
    ) -> None:
        self.job = job
        self.xy = xy
        self.input_px = input_px
        self.values: NDArray[np.float32] | None = None
        self.is_done = np.zeros(len(xy), bool)
        self.computed_count = 0
        self._client = NetworkClient(spec, resources)
        self._scales = scales
        self._stain = stain
        self._transform = None
        tables = stain.factor_tables if stain else None
        if tables is not None and self._client.is_accelerated and scales == (1,):
            self._stain = None
            self._transform = StainTransform(tables)
        self._is_batched_by_slide = not _has_free_cores(resources)
        self._buffered: list[TileChunk] = []
        self._pending: deque[tuple[IndexArray, Future[np.ndarray]]] = deque()

    @abstractmethod
    def write_result(self) -> R:
        """Write the job's files, once its tile grid is cached and all tiles have been pushed."""

    def close(self) -> None:
        """Release the connection to the network."""
        self._client.close()

    def prepare_chunk(
        self, rows: IndexArray, pixels: PixelArray, is_kept: np.ndarray, *, is_shared: bool
    ) -> TileChunk:
        """Select and normalise the tiles that are kept and have no output. It is thread-safe.

        Args:
            rows: The tiles' rows in `xy`.
            pixels: Their images, (tiles, input_px, input_px, 3).
            is_kept: Whether each is kept.
            is_shared: Whether other networks take `pixels` too, so that they must not change.
        """
        is_selected = is_kept & ~self.is_done[rows]
        if (is_shared and self._stain is not None) or not is_selected.all():
            pixels = pixels[is_selected]
        if self._stain is not None:
            for tile in pixels:
                self._stain.apply_in_place(tile)
        if self._scales == (1,) or not len(pixels):
            return TileChunk(rows[is_selected], pixels[:, None])
        views = list(crop_concentric_views(pixels, self._scales))
        return TileChunk(rows[is_selected], np.stack(views, axis=1))

    def add_chunk(self, chunk: TileChunk) -> None:
        """Submit a result of `prepare_chunk`, and wait if too many are pending."""
        if not len(chunk.rows):
            return
        if not self._is_batched_by_slide:
            self._submit_chunk(chunk)
            return
        # On a CPU, the last bits of an output depend on its batch. So the batches must be the same
        # whether or not rejected tiles were read among these.
        self._buffered.append(chunk)
        batch_size = compute_batch_size(self.input_px)
        if sum(len(buffered.rows) for buffered in self._buffered) >= batch_size:
            rows, views = _concatenate_chunks(self._buffered)
            stop = len(rows) // batch_size * batch_size
            self._buffered = [TileChunk(rows[stop:], views[stop:])] if stop < len(rows) else []
            for start in range(0, stop, batch_size):
                batch = slice(start, start + batch_size)
                self._submit_chunk(TileChunk(rows[batch], views[batch]))

    def collect_outputs(self, xy: CornerArray) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Wait for all chunks. Return the outputs that exist for `xy`, and a mask of these."""
        if self._buffered:
            self._submit_chunk(_concatenate_chunks(self._buffered))
            self._buffered = []
        while self._pending:
            self._store_oldest_output()
        target_rows, source_rows = match_corners(xy, self.xy)
        rows = np.zeros(len(xy), np.intp)
        rows[target_rows] = source_rows
        has_output = np.zeros(len(xy), bool)
        has_output[target_rows] = self.is_done[source_rows]
        if self.values is None:
            return np.empty((0, 0), np.float32), has_output
        return self.values[rows[has_output]], has_output

    def store_outputs(self, rows: IndexArray, outputs: np.ndarray) -> None:
        """Set `rows` of `values` to `outputs`, (tiles, features)."""
        if self.values is None:
            self.values = np.empty((len(self.xy), outputs.shape[1]), np.float32)
        self.values[rows] = outputs
        self.is_done[rows] = True

    def _submit_chunk(self, chunk: TileChunk) -> None:
        images = chunk.views.reshape(-1, *chunk.views.shape[2:])
        image_count = len(self.xy) * len(self._scales)
        future = self._client.submit_chunk(images, self._transform, image_count)
        self._pending.append((chunk.rows, future))
        self.computed_count += len(chunk.rows)
        max_count = self._client.max_pending_count
        while self._pending and (len(self._pending) > max_count or self._pending[0][1].done()):
            self._store_oldest_output()

    def _store_oldest_output(self) -> None:
        rows, future = self._pending.popleft()
        self.store_outputs(rows, future.result().reshape(len(rows), -1))


def compute_job_extent_px(job: SlideJob) -> int:
    """Return the side, in level-0 pixels, of the tiles that `job` reads."""
    arguments = job.arguments
    return compute_extent_px(arguments["size_px"], arguments["mpp"], arguments["slide_mpp"])


def feed_tiles(
    reader: TileReader,
    xy: CornerArray,
    inferences: Sequence[TileInference],
    resources: WorkerResources,
    assess_batch: Callable[[TileBatch], BatchQuality] | None = None,
) -> Iterator[BatchQuality]:
    """Read tiles, and push them to `inferences`. The caller must exhaust the iterator.

    Args:
        reader: Reads at the `input_px` of each inference, among other sizes.
        xy: The `xy` of the inferences.
        inferences: The networks to apply.
        resources: The worker's device and thread count.
        assess_batch: If given, every tile is read, and only those that it keeps are pushed.

    Yields:
        The results of `assess_batch`.
    """
    configure_malloc()
    is_needed = np.full(len(xy), assess_batch is not None)
    for inference in inferences:
        is_needed |= ~inference.is_done
    needed_rows = np.flatnonzero(is_needed)

    def prepare_batch(batch: TileBatch) -> tuple[BatchQuality | None, list[TileChunk]]:
        quality = assess_batch(batch) if assess_batch else None
        is_kept = quality.reason == KEPT if quality else batch.readable
        pixels = {reader.size_px: batch.pixels, **batch.extra_pixels}
        return quality, [
            inference.prepare_chunk(
                needed_rows[batch.index],
                pixels[inference.input_px],
                is_kept,
                is_shared=len(inferences) > 1,
            )
            for inference in inferences
        ]

    for quality, chunks in reader.map_batches(
        prepare_batch,
        xy[needed_rows],
        thread_count=resources.thread_count if resources.thread_count > 1 else 0,
        reads_ahead=not inferences or _has_free_cores(resources),
    ):
        for inference, chunk in zip(inferences, chunks, strict=True):
            inference.add_chunk(chunk)
        if quality:
            yield quality


def feed_missing_tiles(
    inferences: Sequence[TileInference],
    resources: WorkerResources,
    spool: RegionSpool | None = None,
    extra_sizes_px: Collection[int] = (),
) -> None:
    """Open the slide of `inferences`, which have one `xy`, and push the tiles that they lack.

    Args:
        inferences: The networks to apply. If they lack no tile, the slide is not opened.
        resources: The worker's device and thread count.
        spool: As in `TileReader`.
        extra_sizes_px: Further sides to read, for `spool`.
    """
    if all(inference.is_done.all() for inference in inferences):
        return
    first = inferences[0]
    with Slide(first.job.path, apply_icc=first.job.arguments.get("apply_icc", False)) as slide:
        reader = TileReader(
            slide,
            compute_job_extent_px(first.job),
            first.input_px,
            extra_sizes_px={*(inference.input_px for inference in inferences), *extra_sizes_px},
            spool=spool,
        )
        deque(feed_tiles(reader, first.xy, inferences, resources), maxlen=0)


def run_inference_alone[R: JobResult](inference: TileInference[R], resources: WorkerResources) -> R:
    """Read the tiles that `inference` lacks with `resources`, and return its result."""
    with closing(inference):
        feed_missing_tiles([inference], resources)
        return inference.write_result()


def match_corners(xy: CornerArray, other_xy: CornerArray) -> tuple[IndexArray, IndexArray]:
    """Return the rows of `xy`, and those of `other_xy`, that have the same corner."""
    packed = (corners[:, 0] << 32 | corners[:, 1] for corners in (xy, other_xy))
    _, rows, other_rows = np.intersect1d(next(packed), next(packed), return_indices=True)
    return rows, other_rows


def parse_stain_fit(stain: dict[str, Any] | None) -> StainFit | None:
    """Build a `StainFit` from its fields, `stain`. Without them, Numba is not imported."""
    if not stain:
        return None
    from molpath_platform.slides.stain import StainFit

    return StainFit(**stain)


def _has_free_cores(resources: WorkerResources) -> bool:
    """Return whether networks run elsewhere than on this worker's cores."""
    return resources.server_address is not None or resolve_device(resources) != "cpu"


def _concatenate_chunks(chunks: Sequence[TileChunk]) -> TileChunk:
    if len(chunks) == 1:
        return chunks[0]
    rows, views = zip(*chunks, strict=True)
    return TileChunk(np.concatenate(rows), np.concatenate(views))
