"""Copy tensors between the host and a device. On CUDA, copies overlap the queued kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor


class Transfers:
    """Copy through pinned memory and a side stream on CUDA, and synchronously elsewhere.

    Args:
        device: The torch device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def allocate_host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialised host tensor of `shape` and `dtype`, pinned on CUDA."""
        with self._select_stream():
            return torch.empty(tuple(shape), dtype=dtype, pin_memory=self._stream is not None)

    def stage_array(self, array: np.ndarray) -> Tensor:
        """Return `array` as a host tensor. On CUDA, it is a pinned copy."""
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        if self._stream is None:
            return tensor
        return self.allocate_host_buffer(tensor.shape, tensor.dtype).copy_(tensor)

    def start_upload(self, pieces: Sequence[Tensor], row_count: int) -> Callable[[], Tensor]:
        """Start to concatenate host tensors on the device.

        Args:
            pieces: Staged tensors that differ only in their first dimension.
            row_count: The first dimension of the result. Rows beyond the pieces are zero.

        Returns:
            A function that returns the result, for use on the calling thread's current stream.
        """
        first = pieces[0]
        if self._device.type == "cpu" and len(pieces) == 1 and len(first) == row_count:
            return lambda: first
        is_asynchronous = self._stream is not None
        with self._select_stream():
            batch = first.new_empty((row_count, *first.shape[1:]), device=self._device)
            offset = 0
            for piece in pieces:
                batch[offset : offset + len(piece)].copy_(piece, non_blocking=is_asynchronous)
                offset += len(piece)
            if offset < row_count:
                batch[offset:].zero_()
        if self._stream is None:
            return lambda: batch
        event = self._stream.record_event()

        def finish_upload() -> Tensor:
            compute_stream = torch.cuda.current_stream(self._device)
            compute_stream.wait_event(event)
            batch.record_stream(compute_stream)
            return batch

        return finish_upload

    def start_download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Queue a copy of `tensor` to the host, and return a function that waits for it."""
        if self._stream is None:
            array = tensor.cpu().numpy()
            return lambda: array
        buffer = self.allocate_host_buffer(tensor.shape, tensor.dtype)
        buffer.copy_(tensor, non_blocking=True)
        event = torch.cuda.Event(blocking=True)  # Otherwise the wait occupies a core.
        event.record(torch.cuda.current_stream(self._device))

        def finish_download() -> np.ndarray:
            event.synchronize()
            return buffer.numpy()

        return finish_download

    def select_device(self) -> AbstractContextManager[object]:
        """Return a context in which the device is the calling thread's current CUDA device."""
        return nullcontext() if self._stream is None else torch.cuda.device(self._device)

    def _select_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
