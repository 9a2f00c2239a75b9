"""Classify pixels as glass, stain or pen with a small U-Net, in NumPy.

Quality control runs in every worker, and importing torch would take longer than the network.
`scripts/train_masks.py` defines the same layers in torch, and writes the weights.
"""

from functools import cache
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from molpath_platform.slides.levels import WHITE, PixelArray

type FeatureMap = NDArray[np.float32]
"""Activations, (height, width, channels)."""

GLASS, STAIN, PEN = range(3)
WEIGHTS_PATH = Path(__file__).with_name("mask_weights.safetensors")
CONVOLUTION_COUNTS = (1, 1, 3)
"""The number of 3 by 3 convolutions at each of the three downsampled levels."""
_BLOCK_PX = 512
_MARGIN_PX = 40
_STRIDE_PX = 2 ** len(CONVOLUTION_COUNTS)
_FLARE = 4
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + _FLARE) / (WHITE + _FLARE))
_OPPONENT_AXES = np.array([[1 / 3, 1 / 3, 1 / 3], [-2, 2, 0], [0, 2, -2]], np.float32)


def compute_logits(rgb: PixelArray) -> FeatureMap:
    """Compute the logits of `GLASS`, `STAIN` and `PEN`, in blocks so that memory is bounded.

    Args:
        rgb: A white-balanced image at 4 µm/px or coarser, (height, width, 3).
    """
    height, width = rgb.shape[:2]
    padding = [(_MARGIN_PX, _MARGIN_PX + -side_px % _STRIDE_PX) for side_px in (height, width)]
    padded = np.pad(rgb, [*padding, (0, 0)], "symmetric")
    logits = np.empty((height, width, 3), np.float32)
    padded_block_px = _BLOCK_PX + 2 * _MARGIN_PX
    for y, x in product(range(0, height, _BLOCK_PX), range(0, width, _BLOCK_PX)):
        block = padded[y : y + padded_block_px, x : x + padded_block_px]
        block_logits = run_network(compute_features(block))[_MARGIN_PX:, _MARGIN_PX:]
        target = logits[y : y + _BLOCK_PX, x : x + _BLOCK_PX]
        target[:] = block_logits[: target.shape[0], : target.shape[1]]
    return logits


def compute_features(rgb: PixelArray) -> FeatureMap:
    """Compute the network's 8 input channels from the white-balanced image `rgb`.

    They are the mean optical density and two colour differences, the same three with small values
    amplified, and the two differences relative to the mean, which give the hue.
    """
    opponent = cv2.transform(cv2.LUT(rgb, _DENSITY), _OPPONENT_AXES)
    mean, first_difference, second_difference = cv2.split(opponent)
    linear = [mean, first_difference, second_difference]
    amplified = [channel / (np.abs(channel) + 0.15) for channel in linear]
    hue = [channel / (mean + 0.15) for channel in linear[1:]]
    return cv2.merge(linear + amplified + hue)


def run_network(features: FeatureMap) -> FeatureMap:
    """Map `features`, whose height and width are multiples of 8, to three logits per pixel."""
    activations = _apply_relu(_apply_convolution(features, "stem"))
    skip_connections = []
    for level, convolution_count in enumerate(CONVOLUTION_COUNTS):
        skip_connections.append(activations)
        activations = _apply_relu(_apply_convolution(activations, f"down{level}"))
        for index in range(convolution_count):
            activations += _apply_relu(_apply_convolution(activations, f"block{level}_{index}"))
    for level in reversed(range(len(CONVOLUTION_COUNTS))):
        coarse = _apply_convolution(activations, f"up{level}")
        activations = cv2.resize(coarse, None, fx=2, fy=2, interpolation=cv2.INTER_LINEAR)
        activations += _apply_convolution(skip_connections[level], f"skip{level}")
        _apply_relu(activations)
    return _apply_convolution(activations, "head")


def _apply_convolution(activations: FeatureMap, layer: str) -> FeatureMap:
    """Apply `layer`. A 2 by 2 kernel has a stride of 2, and a 3 by 3 kernel has zero padding."""
    weights = _load_weights()
    kernel = weights[f"{layer}.kernel"]
    kernel_px, _, input_count, output_count = kernel.shape
    if kernel_px == 3:
        activations = np.pad(activations, ((1, 1), (1, 1), (0, 0)))
    stride = 2 if kernel_px == 2 else 1
    windows = sliding_window_view(activations, (kernel_px, kernel_px, input_count))
    windows = windows[::stride, ::stride]
    height, width = windows.shape[:2]
    output = windows.reshape(height * width, -1) @ kernel.reshape(-1, output_count)
    # Adding whole rows is several times faster than broadcasting over the short channel axis.
    output = output.reshape(height, -1)
    output += np.tile(weights[f"{layer}.bias"], width)
    return output.reshape(height, width, output_count)


def _apply_relu(activations: FeatureMap) -> FeatureMap:
    return np.maximum(activations, 0, out=activations)


@cache
def _load_weights() -> dict[str, FeatureMap]:
    return safetensors.numpy.load_file(WEIGHTS_PATH)
