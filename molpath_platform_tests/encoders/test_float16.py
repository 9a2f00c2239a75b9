"""The arithmetic that a GPU uses, on the CPU, against the documented tolerance."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from molpath_platform.encoders import pretrained
from molpath_platform.encoders.pretrained import Encoder
from molpath_platform.encoders.spec import StainTransform
from molpath_platform.encoders.weights import Weights
from molpath_platform.slides.stain_fit import fit_stain_to_pixels
from molpath_platform_tests.helpers.encoders import save_encoder
from molpath_platform_tests.helpers.project_builder import draw_test_tissue

TOLERANCE = 0.01
TILES = np.stack([draw_test_tissue(seed, (64, 64)) for seed in range(3)])


def build_checked_encoder(directory):
    """Return a float16 encoder, after comparing each of its embeddings with float32."""
    weights = Weights("random", directory)
    encoder = Encoder(weights, uses_float16=True)
    actual = encoder.embed(TILES)
    expected = Encoder(weights).embed(TILES)
    assert actual.dtype == np.float32
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < TOLERANCE
    return encoder


@pytest.fixture(autouse=True)
def shrink_probe(monkeypatch):
    monkeypatch.setattr(pretrained, "_PROBE_PX", 64)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_float16_weights_stay_within_tolerance(tmp_path, architecture):
    assert build_checked_encoder(save_encoder(tmp_path, architecture)).has_float16_weights


def test_weights_that_overflow_stay_in_float32(tmp_path):
    path = save_encoder(tmp_path) / "model.safetensors"
    arrays = load_file(path)
    save_file(arrays | {"conv1.6.weight": arrays["conv1.6.weight"] * 1e7}, path)
    assert not build_checked_encoder(tmp_path).has_float16_weights


def test_overflow_after_conversion_is_repeated_with_the_original_weights(tiny_encoder):
    weights = Weights("tiny", tiny_encoder)
    encoder = Encoder(weights, uses_float16=True)
    forward = encoder.network.forward
    encoder.network.forward = lambda tiles: forward(tiles) * torch.inf
    np.testing.assert_array_equal(encoder.embed(TILES), Encoder(weights).embed(TILES))


@pytest.mark.parametrize("white_point", [None, np.array([240.0, 228.0, 235.0])])
def test_stain_on_the_device_equals_stain_in_the_reader(white_point):
    fit = fit_stain_to_pixels(TILES, "macenko", None, white_point)
    noise = np.random.default_rng(0).integers(256, size=TILES.shape, dtype=np.uint8)
    expected = np.concatenate([TILES, noise])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    actual = StainTransform(fit.factor_tables)(torch.tensor(expected, device=device)).cpu().numpy()
    for tile in expected:
        fit.apply_in_place(tile)
    differences = np.abs(actual.astype(int) - expected)
    assert differences.max() <= 1
    assert differences.mean() < 1e-3
