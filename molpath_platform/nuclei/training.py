"""Train or fine-tune the nucleus network."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from molpath_platform.devices import configure_malloc, get_default_device
from molpath_platform.networks.classifier import convert_to_images
from molpath_platform.nuclei.augmentation import TrainingExample, sample_batch
from molpath_platform.nuclei.network import NucleusNet

_BATCH_SIZE = 12
_WARMUP_FRACTION = 0.03


def run_training_steps(
    network: NucleusNet,
    examples: Sequence[TrainingExample],
    *,
    step_count: int,
    learning_rate: float,
    seed: int = 0,
) -> Iterator[float]:
    """Train `network` in place, running one step per iteration and yielding its loss.

    Args:
        network: The network to train. It is moved to the best available device.
        examples: Annotated images to sample crops from.
        step_count: Number of optimiser steps.
        learning_rate: Base rate of a cosine schedule with linear warm-up.
        seed: Seed of the crop sampling and augmentation.
    """
    configure_malloc()
    device = torch.device(get_default_device())
    network.train().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(
        network.parameters(), learning_rate, weight_decay=0.05, fused=True
    )
    use_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    rng = np.random.default_rng(seed)
    for step in range(step_count):
        progress = (step + 1) / step_count
        cosine_decay = (1 + math.cos(math.pi * progress)) / 2
        optimiser.param_groups[0]["lr"] = learning_rate * min(
            progress / _WARMUP_FRACTION, cosine_decay
        )
        tiles, targets = sample_batch(examples, _BATCH_SIZE, rng)
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            outputs = network(convert_to_images(tiles, device)).float()
        loss = _compute_loss(outputs, torch.from_numpy(targets).to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield float(loss.detach())


def _compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Sum the foreground's cross-entropy and Dice losses and the depth's weighted squared error."""
    logits, predicted_depth = outputs.unbind(1)
    foreground, true_depth = targets.unbind(1)
    probabilities = logits.sigmoid()
    dice = (2 * (probabilities * foreground).sum() + 1) / ((probabilities + foreground).sum() + 1)
    depth_weights = foreground + 0.1
    return (
        functional.binary_cross_entropy_with_logits(logits, foreground)
        + 0.5 * (1 - dice)
        + 6 * (depth_weights * (predicted_depth - true_depth) ** 2).sum() / depth_weights.sum()
    )
