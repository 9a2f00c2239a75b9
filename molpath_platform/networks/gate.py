"""Apply a trained gate to tiles."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from molpath_platform.networks.classifier import TileClassifier, deserialize_classifier


def compute_gate_probabilities(gate_path: Path, tiles: np.ndarray, device: str) -> np.ndarray:
    """Return each tile's probability of the class that the gate keeps.

    Args:
        gate_path: The gate's safetensors file.
        tiles: uint8 (n, size, size, 3) pixels.
        device: The torch device to run on.
    """
    logits = _load_gate(gate_path, device).compute_logits(tiles)
    return torch.from_numpy(logits).softmax(dim=1)[:, 1].numpy()


@lru_cache(maxsize=2)
def _load_gate(gate_path: Path, device: str) -> TileClassifier:
    return deserialize_classifier(load_file(gate_path)).move_to_device(device)
