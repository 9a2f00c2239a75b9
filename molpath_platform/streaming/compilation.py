"""Decide whether `torch.compile` repays its cost, and continue without it if it fails."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from molpath_platform.streaming.network import TensorFunction

COMPILATION_COST_S = 60.0
"""An assumed value for a ViT-L with an empty compiler cache."""
SAVED_TIME_FRACTION = 0.12
"""The lowest gain that is published for timm's vision transformers."""
_MIN_TIMED_BATCH_COUNT = 32
"""More than the readers can queue while the network loads."""
_MIN_BATCH_FILL = 0.95

_logger = logging.getLogger(__name__)


@dataclass
class CompilationPolicy:
    """Time one network's batches, and say when the rest of the job repays compilation."""

    _image_count: int = 0
    _window_start_s: float = 0
    _window_batch_count: int = 0
    _window_image_count: int = 0

    def record_batch(
        self, image_count: int, batch_size: int, expected_image_count: int, now_s: float
    ) -> bool:
        """Record a finished batch, and return whether to compile now.

        Only consecutive full batches are timed. Partial ones show that the readers are the limit,
        so that a faster network would gain nothing.

        Args:
            image_count: The number of images in the batch, without padding.
            batch_size: Its capacity.
            expected_image_count: The number of images in the whole job.
            now_s: The time at which it finished.
        """
        self._image_count += image_count
        if image_count < _MIN_BATCH_FILL * batch_size or not self._window_start_s:
            self._window_start_s = now_s
            self._window_batch_count = 0
            self._window_image_count = 0
            return False
        self._window_batch_count += 1
        self._window_image_count += image_count
        if self._window_batch_count < _MIN_TIMED_BATCH_COUNT:
            return False
        image_duration_s = (now_s - self._window_start_s) / self._window_image_count
        remaining_s = (expected_image_count - self._image_count) * image_duration_s
        return remaining_s * SAVED_TIME_FRACTION > COMPILATION_COST_S


def compile_forward(forward: TensorFunction) -> TensorFunction:
    """Return `forward` compiled at its first call. After any error, it runs uncompiled."""
    compiled: TensorFunction | None = None

    def run_forward(images: Tensor) -> Tensor:
        nonlocal compiled
        if compiled is forward:
            return forward(images)
        try:
            compiled = compiled or torch.compile(forward, dynamic=False)
            return compiled(images)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # For example, the machine has no C compiler or no Triton.
            _logger.info("torch.compile failed, so the network runs uncompiled: %s", error)
            compiled = forward
            return forward(images)

    return run_forward
