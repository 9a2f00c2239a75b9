"""Train the bundled mask weights on real images with simulated ink and colour casts.

Run it from the repository's root: python -m scripts.train_masks DATA_DIRECTORY
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import nn
from torch.nn import functional

from molpath_platform.slides.mask_network import (
    CONVOLUTION_COUNTS,
    WEIGHTS_PATH,
    compute_features,
)
from scripts import mask_simulation, mask_sources

CREDIT = (
    "Trained on images from Schüffler et al., J Pathol Inform 2021 (MIT); Kather et al., Sci Rep "
    "2016 (CC BY 4.0); Naylor et al., IEEE TMI 2019 (CC BY 4.0); Abousamra et al., ICCV 2021 "
    "(BSD-3); and OpenSlide's test data (CC0)."
)
_CHANNEL_COUNTS = (8, 16, 24, 32)
_FEATURE_COUNT = 8
_BATCH_SIZE = 12
_SOURCE_PROBABILITIES = (0.52, 0.28, 0.16, 0.04)
"""Of thumbnails, colorectal mosaics, other fields and simulated sections."""


class MaskNet(nn.Module):
    """The layers of `mask_network.run_network`, with batch normalisation for training."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleDict()
        self._add_layer("stem", _FEATURE_COUNT, _CHANNEL_COUNTS[0], 1)
        for level, convolution_count in enumerate(CONVOLUTION_COUNTS):
            fine_count, coarse_count = _CHANNEL_COUNTS[level : level + 2]
            self._add_layer(f"down{level}", fine_count, coarse_count, 2)
            for index in range(convolution_count):
                self._add_layer(f"block{level}_{index}", coarse_count, coarse_count, 3)
            self._add_layer(f"up{level}", coarse_count, fine_count, 1)
            self._add_layer(f"skip{level}", fine_count, fine_count, 1)
        self._add_layer("head", _CHANNEL_COUNTS[0], 3, 1)

    def _add_layer(self, name: str, input_count: int, output_count: int, kernel_px: int) -> None:
        stride = 2 if kernel_px == 2 else 1
        layer = nn.Sequential(
            nn.Conv2d(input_count, output_count, kernel_px, stride, padding=kernel_px // 3)
        )
        if kernel_px > 1:
            layer.append(nn.BatchNorm2d(output_count))
        self.layers[name] = layer

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        activations = self.layers["stem"](features).relu()
        skip_connections = []
        for level, convolution_count in enumerate(CONVOLUTION_COUNTS):
            skip_connections.append(activations)
            activations = self.layers[f"down{level}"](activations).relu()
            for index in range(convolution_count):
                activations = activations + self.layers[f"block{level}_{index}"](activations).relu()
        for level in reversed(range(len(CONVOLUTION_COUNTS))):
            coarse = self.layers[f"up{level}"](activations)
            upsampled = functional.interpolate(coarse, scale_factor=2, mode="bilinear")
            activations = (upsampled + self.layers[f"skip{level}"](skip_connections[level])).relu()
        return self.layers["head"](activations)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the kernels, (height, width, inputs, outputs), and biases of the fused layers."""
        arrays = {}
        for name, (convolution, *normalisation) in self.eval().layers.items():
            if normalisation:
                convolution = nn.utils.fuse_conv_bn_eval(convolution, *normalisation)
            kernel = convolution.weight.detach().permute(2, 3, 1, 0)
            arrays[f"{name}.kernel"] = np.ascontiguousarray(kernel.numpy())
            arrays[f"{name}.bias"] = convolution.bias.detach().numpy()
        return arrays


def iterate_examples(data_directory: Path, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield RGB crops and their label bits, without end."""
    rng = np.random.default_rng(seed)
    source_groups = (
        mask_sources.load_thumbnails(data_directory),
        mask_sources.load_colorectal_mosaics(data_directory, rng),
        mask_sources.load_fields(data_directory),
        mask_sources.draw_simulated_sections(rng),
    )
    while True:
        group_index = rng.choice(len(source_groups), p=_SOURCE_PROBABILITIES)
        if group_index == 0:
            crop = mask_simulation.simulate_thumbnail_crop(source_groups[0], rng)
        else:
            crop = mask_simulation.simulate_field_crop(source_groups[group_index], rng)
        yield mask_simulation.render_example(crop, group_index > 0, rng)


def compute_loss(logits: torch.Tensor, label_bits: np.ndarray) -> torch.Tensor:
    """Compute the mean negative log probability of the classes that `label_bits` permit."""
    is_permitted = np.stack([label_bits >> bit & 1 for bit in range(3)], axis=1)
    probabilities = logits.contiguous().softmax(dim=1)
    return -((probabilities * torch.from_numpy(is_permitted)).sum(dim=1) + 1e-4).log().mean()


def train_network(examples: Iterator[tuple[np.ndarray, np.ndarray]], step_count: int) -> MaskNet:
    """Train a new network for `step_count` batches of `examples`."""
    network = MaskNet().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, step_count, pct_start=0.08)
    losses = []
    for step in range(1, step_count + 1):
        images, label_bits = zip(*(next(examples) for _ in range(_BATCH_SIZE)), strict=True)
        features = torch.from_numpy(np.stack([compute_features(rgb) for rgb in images]))
        loss = compute_loss(network(features.permute(0, 3, 1, 2)), np.stack(label_bits))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 100 == 0:
            mean_loss = np.mean(losses[-100:])
            print(f"step {step}: loss {mean_loss:.4f}, {time.process_time():.0f} CPU s", flush=True)
    return network


def main() -> None:
    """Parse the command line, train, and write the weights."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--steps", type=int, default=8_000)
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    network = train_network(iterate_examples(arguments.data_directory, seed=0), arguments.steps)
    safetensors.numpy.save_file(network.to_arrays(), arguments.output, {"credit": CREDIT})


if __name__ == "__main__":
    main()
