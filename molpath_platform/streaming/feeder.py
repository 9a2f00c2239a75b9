"""Keep one device busy with batches, for inference and for training."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from molpath_platform.streaming.compilation import CompilationPolicy, compile_forward
from molpath_platform.streaming.network import Network, TensorFunction, map_in_order
from molpath_platform.streaming.transfers import Transfers

_MAX_RUNNING_BATCH_COUNT = 2
"""One batch computes while the next is copied and queued."""
_MAX_PENDING_CHUNK_COUNT = 16


@dataclass(eq=False)
class _Request:
    """Track one submitted chunk, which may be spread over several batches."""

    network: Network
    images: Tensor
    transform: TensorFunction | None
    expected_image_count: int
    future: Future[np.ndarray] = field(default_factory=Future)
    taken_count: int = 0
    completed_count: int = 0
    output: np.ndarray | None = None


class _Piece(NamedTuple):
    request: _Request
    start: int
    stop: int


class DeviceFeeder:
    """Feed one device, so that reading, copying and computing overlap. It is thread-safe.

    On an accelerator, background threads join the chunks of all callers into batches of one size.
    A partial batch is padded, and runs only while the device is idle. On a CPU the network uses
    every core, so each chunk runs in the calling thread, in batches of its own.

    Args:
        device: The torch device.
        is_asynchronous: Overrides whether the device is fed like an accelerator.
    """

    def __init__(self, device: str | torch.device, *, is_asynchronous: bool | None = None) -> None:
        self.device = torch.device(device)
        self.is_asynchronous = (
            self.device.type != "cpu" if is_asynchronous is None else is_asynchronous
        )
        self._transfers = Transfers(self.device)
        self._executor = ThreadPoolExecutor(_MAX_RUNNING_BATCH_COUNT, "feeder")
        self._launch_lock = threading.RLock()
        self._queue_lock = threading.RLock()
        self._requests: list[_Request] = []
        self._running_batch_count = 0
        self._policies: WeakKeyDictionary[Network, CompilationPolicy] = WeakKeyDictionary()

    def allocate_buffer(self, shape: Sequence[int]) -> Tensor:
        """Return a uint8 host tensor of `shape`, which `submit_chunk` takes without a copy."""
        return self._transfers.allocate_host_buffer(shape, torch.uint8)

    def submit_chunk(
        self,
        network: Network,
        images: np.ndarray | Tensor,
        transform: TensorFunction | None = None,
        expected_image_count: int = 0,
    ) -> Future[np.ndarray]:
        """Start to compute the output of `network`, with one row for each image.

        Args:
            network: A network on this device.
            images: One or more uint8 images, (n, height, width, 3). A tensor must come from
                `allocate_buffer`. They must not change until the result is ready.
            transform: Maps these images to others of the same shape and dtype, on the device.
            expected_image_count: The size of the whole job, which decides on compilation.

        Raises:
            ValueError: `images` is empty.
        """
        if not len(images):
            raise ValueError(f"images must not be empty, but its shape is {tuple(images.shape)}")
        staged = images if isinstance(images, Tensor) else self._transfers.stage_array(images)
        request = _Request(network, staged, transform, expected_image_count)
        if self.is_asynchronous:
            with self._queue_lock:
                self._requests.append(request)
                self._start_batches()
        else:
            while not request.future.done():
                self._complete_batch(_take_pieces([request]))
        return request.future

    def map_chunks[K](
        self, network: Network, chunks: Iterable[tuple[K, np.ndarray]]
    ) -> Iterator[tuple[K, np.ndarray]]:
        """Yield (key, output of `network`) for each (key, images) of `chunks`, in their order.

        Up to 16 chunks are read ahead. They may be of any length and from any slides.
        """
        return map_in_order(partial(self.submit_chunk, network), chunks, _MAX_PENDING_CHUNK_COUNT)

    def upload_batches[K](
        self, load_batch: Callable[[K], Sequence[np.ndarray]], keys: Iterable[K], thread_count: int
    ) -> Iterator[list[Tensor]]:
        """Yield the arrays of `load_batch(key)` as tensors on the device, in the order of `keys`.

        Args:
            load_batch: Returns arrays of at least one dimension, such as tiles and their labels.
            keys: One for each batch.
            thread_count: The number of threads that load, pin and copy ahead of the caller.
        """

        def start_uploads(key: K) -> list[Callable[[], Tensor]]:
            staged = [self._transfers.stage_array(array) for array in load_batch(key)]
            start_upload = self._transfers.start_upload
            if self.device.type == "cuda":
                return [start_upload([tensor], len(tensor)) for tensor in staged]
            # MPS is not thread-safe, so the caller copies.
            return [partial(tensor.to, self.device) for tensor in staged]

        with ThreadPoolExecutor(thread_count) as executor:
            for uploads in executor.map(start_uploads, keys, buffersize=thread_count + 1):
                yield [finish_upload() for finish_upload in uploads]

    def _start_batches(self) -> None:
        """Start each full batch, or a partial one on an idle device. The queue is locked."""
        while self._running_batch_count < _MAX_RUNNING_BATCH_COUNT:
            self._requests = [
                request
                for request in self._requests
                if request.taken_count < len(request.images) and not request.future.done()
            ]
            groups: dict[object, list[_Request]] = {}
            for request in self._requests:
                groups.setdefault((request.network, request.images.shape[1:]), []).append(request)
            is_idle = not self._running_batch_count
            # A later group may overtake the oldest only while a batch runs, so none is starved:
            # its clients wait for it, and the device falls idle.
            group = next((group for group in groups.values() if is_idle or _is_full(group)), None)
            if group is None:
                return
            self._running_batch_count += 1
            self._executor.submit(self._run_queued_batch, _take_pieces(group))

    def _run_queued_batch(self, pieces: list[_Piece]) -> None:
        try:
            self._complete_batch(pieces)
        finally:
            with self._queue_lock:
                self._running_batch_count -= 1
                self._start_batches()

    def _complete_batch(self, pieces: list[_Piece]) -> None:
        """Compute a batch, and give its rows or its exception to the requests."""
        try:
            outputs = self._compute_batch(pieces)
        except Exception as error:
            with self._queue_lock:
                for request, _, _ in pieces:
                    if not request.future.done():
                        request.future.set_exception(error)
            return
        offset = 0
        for request, start, stop in pieces:
            with self._queue_lock:
                if request.output is None:
                    shape = (len(request.images), *outputs.shape[1:])
                    request.output = np.empty(shape, outputs.dtype)
            request.output[start:stop] = outputs[offset : offset + stop - start]
            offset += stop - start
            with self._queue_lock:
                request.completed_count += stop - start
                if request.completed_count == len(request.images):
                    request.future.set_result(request.output)

    def _compute_batch(self, pieces: list[_Piece]) -> np.ndarray:
        """Return a row for each image of `pieces`. If memory runs out, halve the batch size."""
        network = pieces[0].request.network
        image_count = sum(stop - start for _, start, stop in pieces)
        batch_size = _get_batch_size(pieces[0].request)
        if image_count > batch_size:
            halves = _split_pieces(pieces, batch_size)
            return np.concatenate([self._compute_batch(half) for half in halves])
        row_count = batch_size if self.is_asynchronous else image_count
        batch_px = network.batch_px
        try:
            outputs = self._run_forward(network.forward, pieces, row_count)[:image_count]
            if network.forward_float32 is not None and not np.isfinite(outputs).all():
                is_finite = np.isfinite(outputs).reshape(image_count, -1).all(axis=1)
                precise = self._run_forward(network.forward_float32, pieces, row_count)
                outputs[~is_finite] = precise[:image_count][~is_finite]
        except torch.OutOfMemoryError:
            if row_count == 1:
                raise
            network.batch_px = batch_px // batch_size * (row_count // 2)
        else:
            self._consider_compilation(pieces[0].request, image_count, batch_size)
            return outputs
        # Outside the handler, the traceback no longer references the activations.
        torch.cuda.empty_cache()
        return self._compute_batch(pieces)

    @torch.inference_mode()
    def _run_forward(
        self, forward: TensorFunction, pieces: list[_Piece], row_count: int
    ) -> np.ndarray:
        with self._launch_lock, self._transfers.select_device():
            sources = [request.images[start:stop] for request, start, stop in pieces]
            images = self._transfers.start_upload(sources, row_count)()
            if any(piece.request.transform for piece in pieces):
                images = _transform_pieces(images, pieces)
            finish_download = self._transfers.start_download(forward(images))
        return finish_download()

    def _consider_compilation(self, request: _Request, image_count: int, batch_size: int) -> None:
        network = request.network
        with self._queue_lock:
            if not (self.is_asynchronous and network.is_compilable):
                return
            policy = self._policies.setdefault(network, CompilationPolicy())
            if policy.record_batch(
                image_count, batch_size, request.expected_image_count, time.monotonic()
            ):
                network.forward = compile_forward(network.forward)
                network.is_compilable = False


@cache
def get_feeder(device: str | torch.device) -> DeviceFeeder:
    """Return this process's feeder of `device`."""
    return DeviceFeeder(device)


def _get_batch_size(request: _Request) -> int:
    return request.network.compute_batch_size(*request.images.shape[1:3])


def _is_full(requests: list[_Request]) -> bool:
    image_count = sum(len(request.images) - request.taken_count for request in requests)
    return image_count >= _get_batch_size(requests[0])


def _take_pieces(requests: list[_Request]) -> list[_Piece]:
    """Take up to one batch of images from the front of `requests`."""
    remaining = [_Piece(request, request.taken_count, len(request.images)) for request in requests]
    pieces, _ = _split_pieces(remaining, _get_batch_size(requests[0]))
    for request, _, stop in pieces:
        request.taken_count = stop
    return pieces


def _split_pieces(pieces: list[_Piece], image_count: int) -> tuple[list[_Piece], list[_Piece]]:
    """Split `pieces` after the first `image_count` images."""
    head = []
    tail = []
    for request, start, stop in pieces:
        middle = min(stop, start + image_count)
        image_count -= middle - start
        if middle > start:
            head.append(_Piece(request, start, middle))
        if middle < stop:
            tail.append(_Piece(request, middle, stop))
    return head, tail


def _transform_pieces(images: Tensor, pieces: list[_Piece]) -> Tensor:
    """Return `images`, with each piece's rows mapped by its request's transform."""
    parts = []
    offset = 0
    for request, start, stop in pieces:
        rows = images[offset : offset + stop - start]
        parts.append(request.transform(rows) if request.transform else rows)
        offset += stop - start
    return torch.cat([*parts, images[offset:]])
