"""The NumPy form of the mask network, against the torch form that is trained."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from molpath_platform.slides import mask_network
from scripts.train_masks import MaskNet


def test_inference_matches_torch(monkeypatch):
    torch.manual_seed(0)
    network = MaskNet()
    rgb = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
    features = mask_network.compute_features(rgb)
    batch = torch.from_numpy(features).permute(2, 0, 1)[None]
    network(batch)  # This gives batch normalisation its statistics.
    arrays = network.to_arrays()
    monkeypatch.setattr(mask_network, "_load_weights", lambda: arrays)
    expected = network(batch)[0].permute(1, 2, 0).detach().numpy()
    assert mask_network.run_network(features) == pytest.approx(expected, abs=1e-4)


def test_blocks_leave_no_seams(monkeypatch):
    rgb = np.random.default_rng(0).integers(100, 256, (150, 131, 3), np.uint8)
    expected = mask_network.compute_logits(rgb)
    monkeypatch.setattr(mask_network, "_BLOCK_PX", 64)
    assert np.abs(mask_network.compute_logits(rgb) - expected).max() < 0.1


def test_masks_do_not_import_torch():
    script = """
import sys
import numpy as np
import molpath_platform.tasks.slides
from molpath_platform import compute_masks
compute_masks(np.full((8, 8, 3), 240, np.uint8), mpp=4)
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
