"""Describe a network for inference. Importing this module does not import torch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

type TensorFunction = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Network:
    """Hold a network that is on its device. Each row of its output depends on one image only.

    Attributes:
        forward: Maps uint8 images (n, height, width, 3) on the device to a tensor (n, ...). It is
            called in inference mode, and should not wait for the device.
        batch_px: The number of pixels in a batch. Each out-of-memory error halves it.
        input_px: The side to which `forward` resizes images, if it does. It sizes the batches.
        forward_float32: Replaces each row that `forward` returns with NaN or infinity.
        is_compilable: Whether `torch.compile` may replace `forward` in a long job.
    """

    forward: TensorFunction
    batch_px: int
    input_px: int | None = None
    forward_float32: TensorFunction | None = None
    is_compilable: bool = False

    def compute_batch_size(self, height: int, width: int) -> int:
        """Return the number of images of `height` by `width` pixels in a batch."""
        return max(1, self.batch_px // (self.input_px**2 if self.input_px else height * width))


class NetworkSpec(Protocol):
    """Identify a network across processes. Implement it as a frozen dataclass."""

    def __hash__(self) -> int: ...

    def load_network(self, device: str) -> Network:
        """Load the network on the torch device `device`."""


def map_in_order[K](
    submit: Callable[[np.ndarray], Future[np.ndarray]],
    chunks: Iterable[tuple[K, np.ndarray]],
    max_pending_count: int,
) -> Iterator[tuple[K, np.ndarray]]:
    """Yield (key, result) for each (key, images) of `chunks`, in their order.

    Args:
        submit: Starts the computation on one chunk's images.
        chunks: Consumed lazily, in the calling thread.
        max_pending_count: The maximum number of chunks that are submitted but not yielded.
    """
    pending: deque[tuple[K, Future[np.ndarray]]] = deque()
    for key, images in chunks:
        pending.append((key, submit(images)))
        while pending and (len(pending) >= max_pending_count or pending[0][1].done()):
            completed_key, future = pending.popleft()
            yield completed_key, future.result()
    for key, future in pending:
        yield key, future.result()
